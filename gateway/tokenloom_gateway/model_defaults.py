"""Fills in what a request leaves out from what the checkpoint recommends."""

from typing import Any

from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom.v1.worker_pb2 import SamplingDefaults
from tokenloom_gateway import decoding

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_BEAMS = ("num_beams", "length_penalty", "early_stopping")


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
        asks = decoding.output_count(request) > 1 or decoding.filters(request)
        if "temperature" not in stated or (asks and not checkpoint.temperature):
            stated["temperature"] = 1
    if not request.HasField("format"):  # Either could prevent a valid answer.
        names += "no_repeat_ngram_size", "min_new_tokens"
        if least := max(checkpoint.min_new_tokens, checkpoint.min_length - prompt_tokens):
            stated["min_new_tokens"] = min(least, budget)
    filled = GenerateRequest(**{name: stated[name] for name in names if name in stated})
    filled.MergeFrom(request)
    return filled


def _searches(request: GenerateRequest, checkpoint: SamplingDefaults) -> bool:
    if request.HasField("num_beams"):
        return request.num_beams > 1
    other = request.temperature or decoding.filters(request) or request.stop
    enough = checkpoint.num_beams >= max(decoding.output_count(request), 2)
    return enough and not other and not decoding.is_only_scored(request)
