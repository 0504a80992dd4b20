"""Turns the client's arguments into messages."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

from tokenloom.client.building import build, invalid, json_text
from tokenloom.client.chats import Chat, ChatOptions, chat_message
from tokenloom.v1 import generation_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:50051"
CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.min_reconnect_backoff_ms", 5_000),  # In fact, how long connecting may take.
    # A gateway whose host is gone sends nothing, not even a reset.
    ("grpc.keepalive_time_ms", 6_000),
    ("grpc.keepalive_timeout_ms", 6_000),
    ("grpc.http2.ping_timeout_ms", 6_000),  # Without it, the line above has no effect.
    ("grpc.http2.max_pings_without_data", 0),
)
_SEQUENCES_AT_ONCE = 512

Priority = Literal["interactive", "bulk"]
Prompt = str | Sequence[int] | Chat
Texts = list[str] | tuple[str, ...]  # Not Sequence[str], which one text is too.
Prompts = Texts | Sequence[Sequence[int]] | Sequence[Chat] | list[Prompt]


class GenerateOptions(ChatOptions, total=False):
    """Fields of GenerateRequest, described in docs/api.md. None leaves one absent."""

    model: str | None
    max_new_tokens: int | None
    min_new_tokens: int | None
    ignore_eos: bool
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    num_sequences: int | None
    model_defaults: bool
    num_beams: int | None
    length_penalty: float | None
    early_stopping: bool | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    no_repeat_ngram_size: int | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    json_schema: str | Mapping[str, Any] | bool | None  # As text, or as `json.loads` gives it.
    regex: str | None
    logprobs: int | None
    prompt_logprobs: int | None
    truncate_prompt_tokens: int | None
    literal_special_tokens: bool
    priority: Priority | None
    fingerprint: str | None
    cache_salt: str | None


def is_single(value: object) -> bool:
    """Whether this is one text, chat or list of ids, as against a list of them."""
    if isinstance(value, str):
        return True
    if isinstance(value, bytes) or not isinstance(value, Sequence):
        raise TypeError(
            f"expected text, a chat, token ids or a list of them, not {type(value).__name__}"
        )
    return len(value) > 0 and isinstance(value[0], Integral | Mapping)


def fields_from(options: Mapping[str, Any], kind: Any, default_model: str) -> dict[str, Any]:
    """`kind` is the TypedDict that lists the options."""
    if unknown := options.keys() - kind.__optional_keys__:
        raise TypeError(f"unknown option {min(unknown)!r}")
    return {**options, "model": options.get("model") or default_model}


def priority_number(priority: str | None) -> int:
    if priority not in (None, "interactive", "bulk"):
        raise invalid(f"priority cannot be {priority!r}: it is 'interactive' or 'bulk'")
    return pb.PRIORITY_BULK if priority == "bulk" else pb.PRIORITY_UNSPECIFIED


def _schema_text(options: GenerateOptions) -> str:
    if options.get("regex") is not None:  # A message would keep only the later one.
        raise invalid("give json_schema or regex, not both")
    schema = options["json_schema"]
    return schema if isinstance(schema, str) else json_text("json_schema", schema)


def generate_requests(
    prompts: Iterable[Any], options: GenerateOptions, model: str
) -> list[pb.GenerateRequest]:
    fields = fields_from(options, GenerateOptions, model)
    for_chats = {name: fields.pop(name, None) for name in ChatOptions.__annotations__}
    fields["priority"] = priority_number(options.get("priority"))
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]  # Or each of its characters would be a stop.
    if fields.get("json_schema") is not None:
        fields["json_schema"] = _schema_text(options)
    shared = build(pb.GenerateRequest, **fields)
    requests = []
    for prompt in prompts:
        if isinstance(prompt, str):
            request = build(pb.GenerateRequest, text=prompt)
        elif is_single(prompt) and isinstance(prompt[0], Mapping):
            request = pb.GenerateRequest(chat=chat_message(prompt, options))
        else:
            request = build(pb.GenerateRequest, token_ids={"ids": list(prompt)})
        request.MergeFrom(shared)
        requests.append(request)
    given = next(filter(for_chats.get, for_chats), None)
    if given and requests and not any(request.HasField("chat") for request in requests):
        raise invalid(f"{given} applies only to chats, and no prompt is one")
    return requests


def prompts_at_once(requests: list[pb.GenerateRequest]) -> int:
    """How much of a list to send at a time. A gateway's backlog counts each sample."""
    samples = max((request.num_sequences for request in requests), default=1)
    return max(_SEQUENCES_AT_ONCE // max(samples, 1), 1)
