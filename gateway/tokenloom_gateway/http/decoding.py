"""The parameters that completions and chats share, as the fields of a GenerateRequest."""

from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom_gateway.admission import limits
from tokenloom_gateway.admission.sampling import is_only_scored
from tokenloom_gateway.http.errors import bad_value
from tokenloom_gateway.http.parameters import (
    Parameters,
    checked,
    checked_count,
    checked_ids,
    checked_json,
    shown,
)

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
_SAME = (
    *(*_NUMBERS, *_FLAGS, "model", "top_k", "stop", "stop_token_ids", "regex"),
    *("logit_bias", "cache_salt"),
)
_ANY_OBJECT = '{"type":"object"}'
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
        model_defaults=True,
        cache_salt=body.get("cache_salt", str) or "",
        top_k=_top_k(body),
        logit_bias=_biases(body),
        stop=_stops(body),
        stop_token_ids=_stop_tokens(body),
    )
    if (schema := _schema(body)) is not None:
        if "regex" in body:
            raise bad_value("regex", "cannot go with response_format; remove one")
        request.json_schema = schema
    elif "regex" in body:
        request.regex = body.need("regex", str)
    if (seed := body.get("seed", int)) is not None:
        request.seed = seed % 2**64  # OpenAI's may be negative.
    if request.HasField("top_p") and request.top_p == 0:  # Only the likeliest token is left.
        request.top_p, request.temperature = 1, 0
    body.ignore(user=str)
    return request


def avoid_equal_samples(request: GenerateRequest) -> None:
    """Of samples that would all be the same, only one is asked for."""
    greedy = request.HasField("temperature") and request.temperature == 0
    certain = greedy or request.top_k == 1 or request.min_p == 1 or is_only_scored(request)
    if certain and request.num_beams <= 1 and 1 < request.num_sequences <= limits.MAX_SEQUENCES:
        request.num_sequences = 1


def _top_k(body: Parameters) -> int | None:
    top_k = body.get("top_k", int)
    return top_k and checked_count("top_k", 0 if top_k == -1 else top_k)  # vLLM's "off" is -1.


def _biases(body: Parameters) -> dict[int, float]:
    given, biases = body.get("logit_bias", dict) or {}, {}
    limits.at_most("logit_bias", len(given), "tokens", limits.MAX_BIASES)
    for token, bias in given.items():
        if not (token.isascii() and token.isdigit() and len(token) <= 10):
            raise bad_value("logit_bias", f"has the key {shown(token)}, which is not a token id")
        biases[checked_count("logit_bias", int(token))] = checked("logit_bias", bias, float)
    return biases


def _stop_tokens(body: Parameters) -> list[int]:
    tokens = body.get("stop_token_ids", list) or []
    limits.at_most("stop_token_ids", len(tokens), "ids", limits.MAX_STOP_TOKENS)
    return checked_ids("stop_token_ids", tokens)


def _schema(body: Parameters) -> str | None:
    if "response_format" not in body:
        return None
    with body.nested("response_format") as wanted:
        kind = wanted.choice("type", "text", "json_object", "json_schema")
        if kind != "json_schema":
            return _ANY_OBJECT if kind == "json_object" else None
        with wanted.nested("json_schema") as described:
            described.ignore(name=str, description=str, strict=bool)  # No answer strays.
            if "schema" not in described:
                return _ANY_OBJECT
            path, schema = described.path("schema"), described.any("schema")
    return checked_json(path, schema, limits.MAX_SCHEMA_BYTES)


def _stops(body: Parameters) -> list[str]:
    stop = body.any("stop") if "stop" in body else []
    if not isinstance(stop, list):
        return [checked("stop", stop, str)] if stop != "" else []
    limits.at_most("stop", len(stop), "strings", limits.MAX_STOPS)
    return [checked(f"stop[{index}]", each, str) for index, each in enumerate(stop) if each != ""]
