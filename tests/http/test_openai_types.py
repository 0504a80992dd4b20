"""Walks the openai package's request types, so that a field which it gains cannot be overlooked."""

import typing

import pytest
from openai.types import chat, completion_create_params
from openai.types.audio import transcription_create_params, translation_create_params
from openai.types.shared_params.response_format_json_schema import JSONSchema

from tests.support import speech

USER = {"role": "user", "content": "the cat"}
TOOL = {"type": "function", "function": {"name": "f"}}
PART = {"type": "text", "text": "the cat"}
PLAIN = {"model": "org/tiny", "max_tokens": 6, "seed": 1}


class Field(typing.NamedTuple):
    same: tuple = ()  # Values that leave the answer as it is.
    changes: tuple = ()
    refused: tuple = ()  # By name: they ask for what no model here can do.
    needs_tools: tuple = ()  # Refused by this model, whose template has none. See tests/agents.
    beside: typing.Mapping = {}


def same(*values, **options):
    return Field(same=values, **options)


SHARED = {
    "model": same("org/tiny"),
    "frequency_penalty": same(0, None, changes=[-2], beside={"max_tokens": 60}),
    "presence_penalty": same(0, None, changes=[-2], beside={"max_tokens": 60}),
    "logit_bias": same({}, None, changes=[{"300": 100}]),
    "max_tokens": same(6, changes=[1]),
    "n": same(1, None, changes=[2], beside={"temperature": 0}),
    "seed": same(1, changes=[-1]),
    "stop": same(None, [], "", ["", "zebra"]),
    "stream": same(False, None),
    "stream_options": same(None, {"include_usage": True, "include_obfuscation": True}),
    "temperature": same(1, None, changes=[0, 2], beside={"max_tokens": 60}),
    "top_p": same(1, None, changes=[0]),
    "user": same("someone"),
}
COMPLETION = SHARED | {
    "prompt": same("the cat", ["the cat"], changes=[None, [5], [[5], [6]]]),
    "best_of": same(1, None, changes=[64]),
    "echo": same(False, None, changes=[True]),
    "logprobs": same(None, changes=[0, 5]),
    "suffix": same(None, "", refused=["end"]),
}
CHAT = SHARED | {
    "messages": same([USER], changes=[[USER, USER]]),
    "audio": same(None, refused=[{"format": "wav", "voice": "ash"}]),
    "function_call": same("none", "auto", refused=[{"name": "f"}]),
    "functions": same([], refused=[[TOOL["function"]]]),
    "logprobs": same(False, None, changes=[True]),
    "max_completion_tokens": same(6, None),
    "metadata": same(None, {"team": "a"}),
    "modalities": same(None, [], ["text"], refused=[["text", "audio"]]),
    "moderation": same(None, refused=[{"model": "m"}]),
    "parallel_tool_calls": same(True, False),
    "prediction": same(None, {"type": "content", "content": "the"}),
    "prompt_cache_key": same(None, "key"),
    "prompt_cache_options": same({"mode": "explicit", "ttl": "30m"}),
    "prompt_cache_retention": same(None, "in_memory", "24h"),
    "reasoning_effort": same(None, "none", "high"),
    "response_format": same({"type": "text"}, changes=[{"type": "json_object"}]),
    "safety_identifier": same(None, "someone"),
    "service_tier": same(None, "auto", "default", "flex", "scale", "priority", "fast"),
    "store": same(None, True, False),
    "tool_choice": same(
        "none",
        needs_tools=["auto", "required", TOOL],
        beside={"tools": [TOOL], "tool_choice": "none"},
    ),
    "tools": same([], [TOOL], beside={"tool_choice": "none"}),
    "top_logprobs": same(None, 0, changes=[20], beside={"logprobs": True}),
    "verbosity": same(None, "medium", refused=["low"]),
    "web_search_options": same(refused=[{}]),
}
MESSAGE = {
    "role": same(),
    "content": same("the cat", [PART], [PART | {"prompt_cache_breakpoint": {"mode": "explicit"}}]),
    "name": same("ann"),
}
ASSISTANT = MESSAGE | {
    "content": same("the cat", [{"type": "refusal", "refusal": "the cat"}], changes=[None, []]),
    "refusal": same(None, changes=["no"]),
    "audio": same(None, refused=[{"id": "a"}]),
    "function_call": same(None, refused=[{"name": "f", "arguments": "{}"}]),
    "tool_calls": same([], changes=[[TOOL | {"id": "a"}]]),
}
SCHEMA = {
    "name": same("other"),
    "description": same("a thing"),
    "strict": same(True, False, None),
    "schema": same({"type": "object"}, changes=[{"type": "array"}]),
}
TRANSLATION = {
    "file": same(),
    "model": same("whisper-1"),
    "prompt": same(""),
    "response_format": same("json"),
    "temperature": same(0, 0.5, 1),
}
TRANSCRIPTION = TRANSLATION | {
    "chunking_strategy": same("auto"),
    "include": same(refused=[["logprobs"]]),
    "keywords": same(["the"]),
    "known_speaker_names": same(refused=[["ann"]]),
    "known_speaker_references": same(refused=[["data:,"]]),
    "language": same("en"),
    "languages": same(["en"], refused=[["en", "de"]]),
    "stream": same("false"),
    "timestamp_granularities": same(
        ["segment"], ["word"], ["word", "segment"], beside={"response_format": "verbose_json"}
    ),
}


def fields_of(kind):
    return sorted(kind.__required_keys__ | kind.__optional_keys__)


def walk(post, name, field):
    """`post` takes the fields that differ from a plain request's."""

    def answer(fields):
        body = (response := post(fields)).json()
        assert response.status_code == 200, body
        return body.get("choices", body.get("text"))

    plain = answer(field.beside)
    for value in field.same:
        assert answer({**field.beside, name: value}) == plain, value
    for value in field.changes:
        assert answer({**field.beside, name: value}) != plain, value
    for value in field.refused:
        error = post({**field.beside, name: value}).json()["error"]
        assert (error["param"].split(".")[-1], error["code"]) == (name, "unsupported_parameter")
    for value in field.needs_tools:
        assert "cannot show tools" in post({**field.beside, name: value}).json()["error"]["message"]


def chat_with(web, fields):
    return web.post("/v1/chat/completions", json=PLAIN | {"messages": [USER]} | fields)


@pytest.mark.parametrize(
    "name", fields_of(completion_create_params.CompletionCreateParamsStreaming)
)
def test_a_field_of_a_completion(web, name):
    plain = PLAIN | {"prompt": "the cat"}
    walk(lambda fields: web.post("/v1/completions", json=plain | fields), name, COMPLETION[name])


@pytest.mark.parametrize(
    "name", fields_of(chat.completion_create_params.CompletionCreateParamsStreaming)
)
def test_a_field_of_a_chat(web, name):
    walk(lambda fields: chat_with(web, fields), name, CHAT[name])


@pytest.mark.parametrize(
    ("role", "name"),
    [
        (role, name)
        for role in ("developer", "system", "user", "assistant")
        for name in fields_of(getattr(chat, f"ChatCompletion{role.title()}MessageParam"))
    ],
)
def test_a_field_of_a_message(web, role, name):
    def post(fields):
        messages = [USER | {"role": role} | fields]
        return chat_with(web, {"messages": messages, "logprobs": True})

    walk(post, name, (ASSISTANT if role == "assistant" else MESSAGE)[name])


@pytest.mark.parametrize("name", fields_of(JSONSchema))
def test_a_field_of_a_schema(web, name):
    def post(fields):
        wanted = {"type": "json_schema", "json_schema": {"name": "thing"} | fields}
        return chat_with(web, {"response_format": wanted})

    walk(post, name, SCHEMA[name])


@pytest.mark.parametrize(
    ("path", "name"),
    [
        (path, name)
        for path, kind in {
            "transcriptions": transcription_create_params.TranscriptionCreateParamsStreaming,
            "translations": translation_create_params.TranslationCreateParams,
        }.items()
        for name in fields_of(kind)
    ],
)
def test_a_field_of_an_audio_request(web, path, name):
    file = speech.encode(speech.silence(0.1), "wav", "pcm_s16le")

    def post(fields):
        form = {f"{key}[]" if isinstance(v, list) else key: v for key, v in fields.items()}
        return web.post(f"/v1/audio/{path}", data=form, files={"file": file})

    walk(post, name, (TRANSCRIPTION if path == "transcriptions" else TRANSLATION)[name])
