"""OpenAI's batch format, parameter names and messages, as the client's.

A row keeps them as they are written, so that its hash does not depend on this translation.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from tokenloom.cli.batch.rows import BadRowError, plain_name
from tokenloom.runtime.errors import quoted
from tokenloom_gateway.admission.limits import MAX_SEQUENCES

CHAT_URL, COMPLETION_URL = "/v1/chat/completions", "/v1/completions"
_EMBEDDING_URL = "/v1/embeddings"
_EMBEDDING_URLS = (_EMBEDDING_URL, _EMBEDDING_URL.removeprefix("/v1"))
_COMPLETION_TOKENS = 16  # OpenAI's default. A chat has none.
_PROMPT_OF = {CHAT_URL: "messages", COMPLETION_URL: "prompt"}
_RENAMED = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "n": "num_sequences",
    "chat_template_kwargs": "template_args",
}
NAMES = frozenset({*_RENAMED, "response_format", "top_logprobs", "add_generation_prompt"})
# These label a request, or say how to deliver, store or speed up its answer.
_ASK_NOTHING = {
    *("user", "metadata", "store", "safety_identifier", "service_tier", "stream", "stream_options"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction"),
    "parallel_tool_calls",
}
# What is not supported, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "modalities": (["text"], []),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "suffix": ("",),
    "echo": (False,),
}


def _body(line: Mapping[str, Any], ignored: Collection[str]) -> dict[str, Any]:
    passed_over = {*map(plain_name, ignored)}
    for name in sorted(line.keys() - {"custom_id", "method", "url", "body"} - passed_over):
        raise BadRowError(f"the field {quoted(name)} is outside the body; move it there")
    if str(line.get("method", "POST")).upper() != "POST":
        raise BadRowError(f"method is {_shown(line['method'])}; it must be POST")
    body = _members(line["body"], passed_over | _ASK_NOTHING)
    if not isinstance(body.get("model", ""), str):
        raise BadRowError("model must be text")
    return body


def _only_prompt(name: str, given: Any) -> Any:
    if isinstance(given, list) and given and isinstance(given[0], str | list):
        if len(given) > 1:
            raise BadRowError(f"{name} is a list of {len(given)}; give each a line of its own")
        return given[0]
    return given


def unwrap_embedding(line: Mapping[str, Any], ignored: Collection[str]) -> dict[str, Any]:
    """The members of a line's body that decide its vector."""
    body = _body(line, [*ignored, "encoding_format"])
    if line.get("url", _EMBEDDING_URL) not in _EMBEDDING_URLS:
        raise BadRowError(f"url is {_shown(line['url'])}; with --embed it must be {_EMBEDDING_URL}")
    if "input" not in body:
        raise BadRowError(f"the body has no input, which {_EMBEDDING_URL} needs")
    return body | {"input": _only_prompt("input", body["input"])}


def unwrap(line: Mapping[str, Any], ignored: Collection[str]) -> dict[str, Any]:
    """The members of a line's body that decide its answer, and its `url`."""
    body = _body(line, ignored)
    if line.get("url") in _EMBEDDING_URLS:
        raise BadRowError(f"a request to {_EMBEDDING_URL} needs --embed")
    url = line.get("url", CHAT_URL if "messages" in body else COMPLETION_URL)
    # Azure's files leave the version out.
    url = next((each for each in _PROMPT_OF if url in (each, each.removeprefix("/v1"))), None)
    if not url:
        raise BadRowError(f"url is {_shown(line['url'])}; it must be {' or '.join(_PROMPT_OF)}")
    if _PROMPT_OF[url] not in body:
        raise BadRowError(f"the body has no {_PROMPT_OF[url]}, which {url} needs")
    for tools, choice in (("tools", "tool_choice"), ("functions", "function_call")):
        if body.get(choice) == "none":
            body.pop(tools, None)
    arguments = body.get("chat_template_kwargs", {})
    if body.get("reasoning_effort") == "none" and isinstance(arguments, dict):
        body["chat_template_kwargs"] = {"enable_thinking": False} | arguments
    for name, neutral in (_NEUTRAL | {"best_of": (body.get("n", 1),)}).items():
        if body.pop(name, neutral[0]) not in neutral:
            raise BadRowError(f"{name} is not supported, except as {json.dumps(neutral[0])}")
    if "prompt" in body:
        body["prompt"] = _only_prompt("prompt", body["prompt"])
    return body | {"url": url}


def options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A row's settings under the client's names, and with its ranges."""
    given = dict(settings)
    is_request = given.pop("url", None)
    given.pop("model", None)
    result: dict[str, Any] = {}
    source: dict[str, str] = {}
    for name, value in given.items():
        field = _RENAMED.get(name, name)
        if name == "response_format":
            field, value = "json_schema", _schema(value)
        if value is not None and result.setdefault(field, value) != value:
            raise BadRowError(f"{source[field]} and {name} differ; remove one")
        source[field] = name
    if not isinstance(result.get("template_args") or {}, dict):
        raise BadRowError(f"{source['template_args']} must be an object")
    _read_logprobs(result)
    if "logit_bias" in result:
        result["logit_bias"] = _biases(result["logit_bias"])
    if result.get("top_k") == -1:
        result["top_k"] = 0
    if result.get("top_p") == 0:
        result |= {"top_p": 1, "temperature": 0}  # Only the likeliest token is left.
    if is_request:
        if type(result.get("seed")) is int:
            result["seed"] %= 2**64
        if isinstance(stop := result.get("stop"), str | list):
            stops = [stop] if isinstance(stop, str) else stop
            result["stop"] = [each for each in stops if each != ""]
    return result


def defaults(url: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """What a body means by leaving a setting out, unless a flag of the job gives it."""
    least = count if isinstance(count := given.get("min_new_tokens"), int) else 0
    result: dict[str, Any] = {"model_defaults": True}
    if url == COMPLETION_URL:
        result["max_new_tokens"] = max(_COMPLETION_TOKENS, least)
    return result


def equal_samples(given: Mapping[str, Any]) -> int:
    """How many samples are asked for, if they would all be the same, which gRPC refuses. Else 1."""
    certain = given.get("temperature") == 0 or 1 in (given.get("top_k"), given.get("min_p"))
    count = given.get("num_sequences", 1)
    fits = isinstance(count, int) and 1 < count <= MAX_SEQUENCES
    return int(count) if certain and fits and given.get("num_beams", 1) in (0, 1) else 1


def _biases(written: Any) -> dict[int, Any]:
    """JSON's keys are text."""
    if not isinstance(written, dict) or not all(re.fullmatch("[0-9]{1,10}", k) for k in written):
        raise BadRowError('logit_bias must be an object of token ids, such as {"50256": -100}')
    if len(biases := {int(key): bias for key, bias in written.items()}) < len(written):
        raise BadRowError("logit_bias has a token id twice")
    return biases


def _read_logprobs(result: dict[str, Any]) -> None:
    alternatives, wanted = result.pop("top_logprobs", 0), result.get("logprobs")
    if alternatives and wanted is not True:
        raise BadRowError("top_logprobs needs logprobs to be true")
    if isinstance(wanted, bool):
        result["logprobs"] = alternatives if wanted else None


def _schema(wanted: Any) -> Any:
    kind = wanted.get("type") if isinstance(wanted, dict) else None
    if kind not in ("text", "json_object", "json_schema"):
        raise BadRowError("response_format must have the type text, json_object or json_schema")
    if kind != "json_schema":
        _only("response_format", wanted, "type")
        return {"type": "object"} if kind == "json_object" else None
    described = _only("response_format", wanted, "type", "json_schema").get("json_schema")
    if not isinstance(described, dict):
        raise BadRowError("response_format.json_schema must be an object with a schema")
    path = "response_format.json_schema"
    members = _only(path, described, "name", "description", "strict", "schema")
    return members.get("schema", {"type": "object"})


def messages(chat: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With text for content. Their roles are as they were."""
    return [_message(f"messages[{at}]", message) for at, message in enumerate(chat)]


def _message(path: str, written: dict[str, Any]) -> dict[str, Any]:
    # An answer that is sent back whole has these too. `parsed` repeats its content.
    empty = [name for name in ("tool_calls", "annotations") if written.get(name) == []]
    given = _members(written, {*empty, "parsed"})
    message = _only(path, given, "role", "content", "name", "refusal")
    content = message.get("content", "")
    if isinstance(content, list):
        content = "\n".join(_text(f"{path}.content[{at}]", each) for at, each in enumerate(content))
    refusal = message.pop("refusal", "")
    if not isinstance(content, str) or not isinstance(refusal, str):
        raise BadRowError(f"{path}.content must be text or a list of parts")
    return message | {"content": "\n".join(filter(None, (content, refusal)))}


def _text(path: str, part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in ("text", "refusal"):
        raise BadRowError(f"{path} has the type {_shown(kind)}; only parts of text are supported")
    text = _only(path, part, "type", kind, "prompt_cache_breakpoint").get(kind)
    if not isinstance(text, str):
        raise BadRowError(f"{path}.{kind} must be text")
    return text


def _members(value: Mapping[str, Any], passed_over: Collection[str] = ()) -> dict[str, Any]:
    return {k: v for k, v in value.items() if v is not None and k not in passed_over}


def _only(path: str, value: Mapping[str, Any], *allowed: str) -> dict[str, Any]:
    members = _members(value)
    if others := [name for name in members if name not in allowed]:
        raise BadRowError(f"{path} has {quoted(others[0])}, which is not supported")
    return members


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:200]
