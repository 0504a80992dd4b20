"""What a request's sampling parameters mean, and the defaults that a checkpoint gives them."""

from collections.abc import Iterator
from typing import Any

from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom.v1.worker_pb2 import SamplingDefaults
from tokenloom_gateway.admission import chats

FILTERS_OFF = {"top_k": 0, "top_p": 1, "min_p": 0}
_BEAMS = ("num_beams", "length_penalty", "early_stopping")


def value_of(request: GenerateRequest, field: str, default: float) -> float:
    return getattr(request, field) if request.HasField(field) else default  # type: ignore[arg-type]


def changed(request: GenerateRequest, defaults: dict[str, int]) -> Iterator[str]:
    return (
        name for name, default in defaults.items() if value_of(request, name, default) != default
    )


def output_count(request: GenerateRequest) -> int:
    return request.num_sequences or 1


def sequence_count(request: GenerateRequest) -> int:
    return max(request.num_beams, output_count(request))


def temperature(request: GenerateRequest) -> float:
    hints = ("top_k", "top_p", "min_p", "seed")
    sampling = output_count(request) > 1 or any(request.HasField(hint) for hint in hints)  # type: ignore[arg-type]
    return value_of(request, "temperature", float(sampling and request.num_beams <= 1))


def samples(request: GenerateRequest) -> bool:
    return temperature(request) != 0


def filters(request: GenerateRequest) -> bool:
    return any(changed(request, FILTERS_OFF))


def is_only_scored(request: GenerateRequest) -> bool:
    return value_of(request, "max_new_tokens", 1) == 0


def scores_prompt(request: GenerateRequest) -> bool:
    return request.HasField("prompt_logprobs") or is_only_scored(request)


_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def with_defaults(
    request: GenerateRequest, checkpoint: SamplingDefaults, prompt_tokens: int, budget: int
) -> GenerateRequest:
    """A default that is at odds with the request gives way. `budget` is the most new tokens."""
    stated: dict[str, Any] = {field.name: value for field, value in checkpoint.ListFields()}
    if _searches(request, checkpoint):
        names = [*_BEAMS, "repetition_penalty"]
    else:
        names = [*_SAMPLING, "repetition_penalty"]
        # A checkpoint that does not sample has no say in a request that asks for samples.
        asks = output_count(request) > 1 or filters(request)
        if "temperature" not in stated or (asks and not checkpoint.temperature):
            stated["temperature"] = 1
    if not chats.is_bound(request):  # Either could prevent a valid answer.
        names += "no_repeat_ngram_size", "min_new_tokens"
        if least := max(checkpoint.min_new_tokens, checkpoint.min_length - prompt_tokens):
            stated["min_new_tokens"] = min(least, budget)
    filled = GenerateRequest(**{name: stated[name] for name in names if name in stated})
    filled.MergeFrom(request)
    return filled


def _searches(request: GenerateRequest, checkpoint: SamplingDefaults) -> bool:
    if request.HasField("num_beams"):
        return request.num_beams > 1
    other = request.temperature or filters(request) or request.stop
    enough = checkpoint.num_beams >= max(output_count(request), 2)
    return enough and not other and not is_only_scored(request)
