"""The openai and anthropic packages and the Python client, on a small model given a template."""

import json
from pathlib import Path

import anthropic
import httpx2
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.forked import ForkedDeployment
from tests.support.formats import record
from tests.support.processes import SMOLLM2, free_port
from tokenloom import Client

TEMPLATE = Path(__file__).parents[2] / "examples/tools.jinja"
ORIGIN = "https://app.example"
SCHEMA = record(unit={"enum": ["celsius", "kelvin"]}, city={"type": "string", "maxLength": 12})
FUNCTION = {"name": "get_weather", "description": "Get the weather.", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSE_TOOLS = [{"type": "function", "strict": True} | FUNCTION]
MESSAGE_TOOLS = [{"name": "get_weather", "description": "Get the weather.", "input_schema": SCHEMA}]
USER = {"role": "user", "content": "What is the weather in Paris?"}
GREEDY = {"model": "small", "extra_body": {"temperature": 0}}
THINKING = {"type": "enabled", "budget_tokens": 12}
RESULT = "It is 23 degrees."


@pytest.fixture(scope="module")
def service(integration, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text("key\n")
    with ForkedDeployment() as deployment:
        flags = [f"--model=small={SMOLLM2}", f"--chat-template={TEMPLATE}", f"--api-keys={keys}"]
        deployment.serve(*flags, f"--http-port={(port := free_port())}", f"--cors-origin={ORIGIN}/")
        deployment.url = f"http://127.0.0.1:{port}"
        yield deployment


@pytest.fixture
def web(service):
    with httpx2.Client(base_url=service.url, headers={"X-Api-Key": "key"}, trust_env=False) as web:
        web.timeout = 60
        yield web


@pytest.fixture
def api(service, web):
    return openai.OpenAI(base_url=f"{service.url}/v1", api_key="key", http_client=web)


@pytest.fixture
def claude(service, web):
    return anthropic.Anthropic(base_url=service.url, api_key="key", http_client=web)


@pytest.fixture
def client(service):
    with Client(service.address, api_key="key") as client:
        yield client


@pytest.fixture(scope="module")
def expected(service):
    """Over gRPC: a call after reasoning, and the answer to its result."""
    with Client(service.address, api_key="key") as client:
        options = {"tools": CHAT_TOOLS, "max_new_tokens": 200}
        first = client.generate(
            [USER], tool_choice="get_weather", reasoning_effort="low", **options
        )
        [call] = first.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
        options |= {"tool_choice": "auto", "max_new_tokens": 8}
        second = client.generate([USER, first.message, result], **options)
    assert (first.finish_reason, call.complete, first.text) == ("tool_calls", True, "")
    assert json.loads(call.arguments).keys() == SCHEMA["properties"].keys()
    assert 0 < first.usage.reasoning_tokens < first.usage.generated_tokens
    assert second.text
    return first, call, second


def test_a_tool_loop_in_chat_completions(api, expected):
    first, call, second = expected
    named = {"type": "function", "function": {"name": "get_weather"}}
    options = GREEDY | {"tools": CHAT_TOOLS, "tool_choice": named, "reasoning_effort": "low"}
    whole = api.chat.completions.create(messages=[USER], max_tokens=200, **options)
    with api.chat.completions.stream(messages=[USER], max_tokens=200, **options) as stream:
        pieces = [e.arguments_delta for e in stream if e.type.endswith("arguments.delta")]
        streamed = stream.get_final_completion()
    assert "".join(pieces) == call.arguments
    assert whole.usage.completion_tokens_details.reasoning_tokens == first.usage.reasoning_tokens
    for completion in (whole, streamed):
        message = (choice := completion.choices[0]).message
        [made] = message.tool_calls
        assert (choice.finish_reason, message.reasoning_content) == ("tool_calls", first.reasoning)
        assert (made.id, made.function.name) == (call.id, call.name)
        assert made.function.arguments == call.arguments
        messages = [USER, message, {"role": "tool", "tool_call_id": made.id, "content": RESULT}]
        answer = api.chat.completions.create(
            messages=messages, tools=CHAT_TOOLS, tool_choice="auto", max_tokens=8, **GREEDY
        )
        assert answer.choices[0].message.content == second.text
        assert answer.usage.prompt_tokens_details.cached_tokens >= 0.9 * whole.usage.prompt_tokens


def test_a_tool_loop_in_responses(api, expected):
    first, call, second = expected
    options = GREEDY | {"tools": RESPONSE_TOOLS, "reasoning": {"effort": "low"}}
    options |= {
        "tool_choice": {"type": "function", "name": "get_weather"},
        "max_output_tokens": 200,
    }
    whole = api.responses.create(input=USER["content"], **options)
    with api.responses.stream(input=[USER], **options) as stream:
        pieces = [e.delta for e in stream if e.type == "response.function_call_arguments.delta"]
        streamed = stream.get_final_response()
    assert "".join(pieces) == call.arguments
    for response in (whole, streamed):
        thought, made = response.output
        assert (response.status, thought.content[0].text) == ("completed", first.reasoning)
        assert (made.call_id, made.name, made.arguments) == (call.id, call.name, call.arguments)
        output = [{"type": "input_text", "text": RESULT}]
        result = {"type": "function_call_output", "call_id": made.call_id, "output": output}
        answer = api.responses.create(
            input=[USER, thought, made, result],
            tools=RESPONSE_TOOLS,
            **GREEDY | {"tool_choice": "auto", "max_output_tokens": 8},
        )
        assert answer.output_text == second.text
        assert answer.usage.input_tokens_details.cached_tokens >= 0.9 * whole.usage.input_tokens


def test_a_tool_loop_in_messages(claude, expected):
    first, call, second = expected
    options = GREEDY | {"tools": MESSAGE_TOOLS, "max_tokens": 200, "messages": [USER]}
    options |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}
    options |= {"tool_choice": {"type": "tool", "name": "get_weather"}}
    whole = claude.messages.create(**options)
    with claude.messages.stream(**options) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        streamed = stream.get_final_message()
    assert "".join(pieces) == call.arguments
    del options["max_tokens"], options["extra_body"]
    assert claude.messages.count_tokens(**options).input_tokens == first.usage.prompt_tokens
    for message in (whole, streamed):
        thought, made = message.content
        assert (message.stop_reason, thought.thinking) == ("tool_use", first.reasoning)
        assert (made.id, made.name, made.input) == (call.id, call.name, json.loads(call.arguments))
        usage = message.usage
        assert usage.input_tokens + usage.cache_read_input_tokens == first.usage.prompt_tokens
        result = {"type": "tool_result", "tool_use_id": made.id, "content": RESULT}
        turns = [{"role": "assistant", "content": message.content}, USER | {"content": [result]}]
        answer = claude.messages.create(
            messages=[USER, *turns],
            tools=MESSAGE_TOOLS,
            **GREEDY | {"tool_choice": {"type": "auto"}, "max_tokens": 8},
        )
        assert answer.content[0].text == second.text
        assert answer.usage.cache_read_input_tokens >= 0.9 * first.usage.prompt_tokens


def events(web, path, **body):
    text = web.post(path, json={"stream": True, "temperature": 0} | body).text
    pairs = [each.split("\ndata: ") for each in text.strip().split("\n\n")]
    found = [json.loads(data) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event['type']}" for event in found]
    return found


def test_every_event_of_a_response_has_its_type(web):
    found = events(
        web, "/v1/responses", input="Hi", reasoning={"effort": "low"}, max_output_tokens=20
    )
    found += events(web, "/v1/responses", input="Hi", tools=RESPONSE_TOOLS, tool_choice="required")
    for event in found:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in found[:5]] == [*range(5)]
    assert Response(**found[-1]["response"]).output[0].type == "function_call"


def test_every_event_of_a_message_has_its_type(web):
    found = events(
        web,
        "/v1/messages",
        messages=[USER],
        thinking=THINKING,
        max_tokens=24,
        output_config={"format": {"type": "json_schema", "schema": SCHEMA}},
    )
    for event in found:
        TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event)
    kinds = [each["content_block"]["type"] for each in found if "content_block" in each]
    assert kinds == ["thinking", "text"]
    assert [each["type"] for each in found[-3:]] == [
        "content_block_stop",
        "message_delta",
        "message_stop",
    ]


def test_a_call_that_is_cut_is_never_passed_off_as_whole(api, claude, web, client):
    whole = client.generate([USER], tools=CHAT_TOOLS, tool_choice="get_weather")
    most = whole.usage.generated_tokens - 14
    [call] = (
        cut := client.generate(
            [USER], tools=CHAT_TOOLS, tool_choice="required", max_new_tokens=most
        )
    ).tool_calls
    assert (cut.finish_reason, call.complete, cut.text) == ("length", False, "")
    [choice] = api.chat.completions.create(
        messages=[USER], tools=CHAT_TOOLS, tool_choice="required", max_tokens=most, **GREEDY
    ).choices
    assert (choice.finish_reason, choice.message.content) == ("length", None)
    assert choice.message.tool_calls[0].function.arguments == call.arguments
    options = {"tools": RESPONSE_TOOLS, "tool_choice": "required", "max_output_tokens": most}
    found = events(web, "/v1/responses", input=[USER], **options)
    assert not [event for event in found if event["type"].endswith(".done")]
    response = found[-1]["response"]
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
    message = claude.messages.create(
        messages=[USER], tools=MESSAGE_TOOLS, tool_choice={"type": "any"}, max_tokens=most, **GREEDY
    )
    assert (message.stop_reason, message.content) == ("max_tokens", [])


def test_a_custom_tool_in_a_namespace_takes_text(web):
    custom = {"type": "custom", "name": "echo", "description": "Repeats a word."}
    tools = [{"type": "namespace", "name": "shell", "description": "", "tools": [custom]}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    found = events(web, "/v1/responses", input="Echo hello.", max_output_tokens=200, **options)
    [call] = found[-1]["response"]["output"]
    assert (call["type"], call["namespace"], call["name"]) == ("custom_tool_call", "shell", "echo")
    assert "".join(event.get("delta", "") for event in found) == call["input"] != ""
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "ok"}
    body = {"input": [USER, call, result], "tools": tools, "max_output_tokens": 1}
    assert web.post("/v1/responses", json=body).status_code == 200


def test_a_message_stops_is_continued_and_keeps_to_a_format(claude):
    options = GREEDY | {"max_tokens": 60}
    begun = [USER | {"content": "Count to ten."}, {"role": "assistant", "content": "1, 2, 3,"}]
    message = claude.messages.create(messages=begun, stop_sequences=["6"], **options)
    assert (message.content[0].text, message.stop_sequence) == (" 4, 5, ", "6")
    assert message.stop_reason == "stop_sequence"
    wanted = {"format": {"type": "json_schema", "schema": SCHEMA}}
    thought, text = claude.messages.create(
        messages=[USER], thinking=THINKING, output_config=wanted, **options
    ).content
    assert thought.thinking
    assert json.loads(text.text).keys() == SCHEMA["properties"].keys()


def test_the_context_bounds_a_large_max_tokens(web):
    body = {"messages": [USER | {"content": "Say hi."}], "max_tokens": 32_000, "temperature": 0}
    assert web.post("/v1/messages", json=body).json()["stop_reason"] == "end_turn"


def test_a_header_that_differs_in_each_request_is_not_in_the_prompt(claude):
    def count(*texts):
        system = [{"type": "text", "text": text} for text in texts]
        return claude.messages.count_tokens(model="small", system=system, messages=[USER])

    assert count("x-anthropic-billing-header: cch=1f", "Be brief.") == count("Be brief.") != count()


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type", "'item_reference'"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "'web_search'; use 'function'"),
        (
            {"input": [USER | {"content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
            "image",
        ),
        ({"tool_choice": "required"}, "tool_choice", "there are no tools"),
        ({"reasoning": {"effort": "x"}}, "reasoning.effort", "one of none"),
        ({"max_output_tokens": 10**6}, "max_output_tokens", "exceed the model's context"),
        ({"max_tokens": 5}, "max_tokens", "use max_output_tokens"),
        ({"input": []}, "input", "is empty"),
    ],
)
def test_a_response_is_refused_by_name(web, body, param, words):
    error = web.post("/v1/responses", json={"input": "Hi"} | body).json()["error"]
    assert error["param"] == param
    assert words in error["message"]


@pytest.mark.parametrize(
    ("body", "key", "status", "kind", "words"),
    [
        ({}, "wrong", 401, "authentication_error", "does not know"),
        ({"model": "other"}, "key", 404, "not_found_error", "other"),
        ({"max_tokens": None}, "key", 400, "invalid_request_error", "max_tokens is required"),
        ({"system": "a " * 9000}, "key", 400, "invalid_request_error", "prompt is too long"),
        (
            {"messages": [USER | {"content": [{"type": "image"}]}]},
            "key",
            400,
            "invalid_request_error",
            "'image'",
        ),
    ],
)
def test_a_messages_error_has_anthropics_shape(web, body, key, status, kind, words):
    body = {"messages": [USER], "max_tokens": 1} | body
    answer = web.post("/v1/messages", json=body, headers={"X-Api-Key": key})
    error = answer.json()["error"]
    assert (answer.status_code, answer.json()["type"], error["type"]) == (status, "error", kind)
    assert words in error["message"]


def test_the_tool_runner_goes_on_without_a_thread(claude):
    runner = claude.beta.messages.tool_runner(
        model="small", max_tokens=2, tools=[], messages=[USER]
    )
    assert runner.until_done().usage.output_tokens == 2


def test_tokenize_and_detokenize(web, client):
    answer = web.post("/tokenize", json={"prompt": "naïve 🙈"}).json()
    ids = client.tokenize("naïve 🙈")
    assert answer == {"count": len(ids), "max_model_len": 8192, "tokens": ids}
    assert web.post("/detokenize", json={"tokens": ids}).json() == {"prompt": "naïve 🙈"}
    chat = web.post("/tokenize", json={"messages": [USER], "tools": CHAT_TOOLS}).json()["tokens"]
    assert chat == client.tokenize([USER], tools=CHAT_TOOLS) != client.tokenize([USER])
    assert web.post("/detokenize", json={"tokens": [10**6]}).json()["error"]["param"] == "tokens"
    assert web.post("/tokenize", json={}).json()["error"]["param"] == "prompt"


def test_only_a_listed_origin_may_read_answers(web):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    first = web.options("/v1/messages", headers=asked | {"Origin": ORIGIN, "X-Api-Key": ""})
    assert (first.status_code, first.headers["Access-Control-Allow-Headers"]) == (204, "x-api-key")
    for origin, allowed in ((ORIGIN, ORIGIN), ("https://other.example", None)):
        for answer in (
            web.options("/v1/models", headers=asked | {"Origin": origin}),
            web.get("/v1/models", headers={"Origin": origin}),
            web.post("/v1/messages", headers={"Origin": origin}),
        ):
            assert answer.headers.get("Access-Control-Allow-Origin") == allowed


def test_a_format_does_not_drive_the_model_into_reasoning_that_is_off(client):
    plain = client.generate([USER], json_schema=SCHEMA, max_new_tokens=40)
    assert (plain.usage.reasoning_tokens, json.loads(plain.text).keys()) == (0, {"unit", "city"})
    asked = client.generate([USER], json_schema=SCHEMA, max_new_tokens=60, reasoning_budget=8)
    assert asked.usage.reasoning_tokens
    assert json.loads(asked.text).keys() == {"unit", "city"}
