"""The parameters that completions and chats share, as the fields of a GenerateRequest."""

import json

from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom_gateway import limits
from tokenloom_gateway.http.errors import bad_value
from tokenloom_gateway.http.parameters import Parameters, checked, checked_ids

# Each parameter's field. Those that OpenAI lacks are named as vLLM names them, if it has them.
_COUNTS = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "n": "num_sequences",
    "num_beams": "num_beams",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "truncate_prompt_tokens": "truncate_prompt_tokens",
}
_NUMBERS = (
    *("temperature", "top_p", "min_p", "length_penalty"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_FLAGS = ("ignore_eos", "early_stopping")
_SAME = (*_NUMBERS, *_FLAGS, "model", "top_k", "stop", "stop_token_ids", "regex")
PARAMETER_OF = {
    **{name: name for name in _SAME},
    **{field: name for name, field in _COUNTS.items()},
    "json_schema": "response_format",
}


def read_settings(body: Parameters) -> GenerateRequest:
    """A request with no prompt yet. Ranges are left to the request path."""
    fields = {field: body.count(name) for name, field in _COUNTS.items()}
    request = GenerateRequest(
        **fields,  # type: ignore[arg-type]
        **{name: body.get(name, float) for name in _NUMBERS},  # type: ignore[arg-type]
        **{name: body.get(name, bool) for name in _FLAGS},  # type: ignore[arg-type]
        model=body.get("model", str) or "",
        top_k=body.count("top_k"),
        stop=_stops(body),
        stop_token_ids=checked_ids("stop_token_ids", body.get("stop_token_ids", list) or []),
    )
    if (schema := _schema(body)) is not None:
        if "regex" in body:
            raise bad_value("regex", "cannot go with response_format; remove one")
        request.json_schema = schema
    elif "regex" in body:
        request.regex = body.need("regex", str)
    if (seed := body.get("seed", int)) is not None:
        request.seed = seed % 2**64  # OpenAI's may be negative.
    if not request.HasField("temperature") and request.num_beams <= 1:
        request.temperature = 1
    body.get("user", str)  # A label, which asks nothing of the answer.
    body.only("logit_bias", {})
    return request


def _schema(body: Parameters) -> str | None:
    if "response_format" not in body:
        return None
    with body.nested("response_format") as wanted:
        kind = wanted.choice("type", "text", "json_object", "json_schema")
        if kind != "json_schema":
            return '{"type":"object"}' if kind == "json_object" else None
        with wanted.nested("json_schema") as described:
            described.get("name", str)
            described.get("description", str)
            described.get("strict", bool)  # It allows an answer to stray, and none does.
            path, schema = described.path("schema"), described.any("schema")
    try:
        return checked(path, json.dumps(schema, ensure_ascii=False, separators=(",", ":")), str)
    except RecursionError:
        raise bad_value(path, "is nested too deeply") from None


def _stops(body: Parameters) -> list[str]:
    stop = body.any("stop") if "stop" in body else []
    if not isinstance(stop, list):
        return [checked("stop", stop, str)]
    limits.at_most("stop", len(stop), "strings", limits.MAX_STOPS)
    return [checked(f"stop[{index}]", each, str) for index, each in enumerate(stop)]
