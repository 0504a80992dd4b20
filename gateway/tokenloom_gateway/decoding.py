"""Checks a request's decoding settings and turns them into rows, with no default left."""

import copy
import math
import secrets
from collections.abc import Iterator

from tokenloom.runtime.errors import invalid
from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom.v1.worker_pb2 import Beams, Row, Sampling
from tokenloom_gateway import limits, validation
from tokenloom_gateway.text.directory import ModelTokenizer

# Each field's least and greatest value, and what leaves it without effect.
_RANGES: dict[str, tuple[float, float, str]] = {
    "temperature": (0, math.inf, "0 is greedy"),
    "top_p": (0, 1, "1 turns it off"),
    "min_p": (0, 1, "0 turns it off"),
    "repetition_penalty": (0.01, 100, "1 turns it off"),
    "presence_penalty": (-2, 2, "0 turns it off"),
    "frequency_penalty": (-2, 2, "0 turns it off"),
    "length_penalty": (-10, 10, "the default is 1"),
    "num_sequences": (1, limits.MAX_SEQUENCES, "the default is 1"),
    "num_beams": (1, limits.MAX_BEAMS, "1 turns beam search off"),
    "no_repeat_ngram_size": (0, limits.MAX_NGRAM, "0 turns it off"),
    "logprobs": (0, limits.MAX_ALTERNATIVES, "0 gives no alternatives"),
    "prompt_logprobs": (0, limits.MAX_ALTERNATIVES, "0 gives no alternatives"),
}
_FILTERS_OFF = {"top_k": 0, "top_p": 1, "min_p": 0}
_BEAM_DEFAULTS = {"length_penalty": 1, "early_stopping": False}


def _value(request: GenerateRequest, field: str, default: float) -> float:
    return getattr(request, field) if request.HasField(field) else default  # type: ignore[arg-type]


def _changed(request: GenerateRequest, defaults: dict[str, int]) -> Iterator[str]:
    return (name for name, default in defaults.items() if _value(request, name, default) != default)


def output_count(request: GenerateRequest) -> int:
    return request.num_sequences or 1


def sequence_count(request: GenerateRequest) -> int:
    return max(request.num_beams, output_count(request))


def _temperature(request: GenerateRequest) -> float:
    hints = ("top_k", "top_p", "min_p", "seed")
    sampling = output_count(request) > 1 or any(request.HasField(hint) for hint in hints)  # type: ignore[arg-type]
    return _value(request, "temperature", float(sampling and request.num_beams <= 1))


def samples(request: GenerateRequest) -> bool:
    return _temperature(request) != 0


def filters(request: GenerateRequest) -> bool:
    return any(_changed(request, _FILTERS_OFF))


def is_only_scored(request: GenerateRequest) -> bool:
    return _value(request, "max_new_tokens", 1) == 0


def scores_prompt(request: GenerateRequest) -> bool:
    return request.HasField("prompt_logprobs") or is_only_scored(request)


def check_settings(request: GenerateRequest) -> None:
    """Refuses what is out of range, and what cannot do what the caller meant."""
    for field, (least, most, hint) in _RANGES.items():
        value = _value(request, field, least)
        # The slack is for a bound such as 0.01, which a 32-bit field cannot hold exactly.
        if not (math.isfinite(value) and least - abs(least) * 1e-6 <= value <= most):
            allowed = (
                f"from {least} to {most}" if most < math.inf else f"finite and at least {least}"
            )
            raise invalid(f"{field} is {value:.10g}; it must be {allowed} ({hint})")
    if _value(request, "top_p", 1) == 0:
        raise invalid(
            "top_p is 0, which keeps no token; it must be above 0 and at most 1 "
            "(1 turns it off, and temperature 0 is greedy)"
        )
    limits.at_most("stop", len(request.stop), "strings", limits.MAX_STOPS)
    limits.at_most("stop_token_ids", len(request.stop_token_ids), "ids", limits.MAX_STOP_TOKENS)
    limits.at_most("logit_bias", len(request.logit_bias), "tokens", limits.MAX_BIASES)
    for token, bias in sorted(request.logit_bias.items()):
        if not -100 <= bias <= 100:
            raise invalid(f"logit_bias is {bias:g} for token {token}; it must be from -100 to 100")
    for index, stop in enumerate(request.stop):
        limits.at_most(f"stop[{index}]", len(stop), "characters", limits.MAX_STOP_CHARACTERS)
        if not stop:
            raise invalid(f"stop[{index}] is empty, so it would match at once; remove it")
    if is_only_scored(request) and sequence_count(request) > 1:
        raise invalid("max_new_tokens is 0, which only scores; remove num_beams and num_sequences")
    if request.num_beams > 1:
        _check_beams(request)
    else:
        _check_draws(request)


def _check_beams(request: GenerateRequest) -> None:
    if field := next(_changed(request, {"temperature": 0} | _FILTERS_OFF), None):
        raise invalid(
            f"{field} is {getattr(request, field):g}, which asks for sampling, and num_beams is "
            f"{request.num_beams}; beam search does not sample, so remove one of them"
        )
    if request.stop:
        raise invalid("stop strings do not work with num_beams; use stop_token_ids instead")
    if output_count(request) > request.num_beams:
        raise invalid(
            f"num_sequences is {request.num_sequences} and num_beams only {request.num_beams}; "
            "raise num_beams to at least that"
        )


def check_beam_settings(request: GenerateRequest) -> None:
    if request.num_beams <= 1 and (field := next(_changed(request, _BEAM_DEFAULTS), None)):
        raise invalid(f"{field} applies only to beam search; set num_beams above 1, or remove it")


def _check_draws(request: GenerateRequest) -> None:
    if not request.model_defaults:  # If so, the checkpoint may have beams.
        check_beam_settings(request)
    if output_count(request) > 1:
        for certain, cause, fix in (
            (_temperature(request) == 0, "temperature 0", "raise temperature or set num_beams"),
            (request.top_k == 1, "top_k 1", "raise top_k"),
            (request.min_p == 1, "min_p 1", "lower min_p"),
        ):
            if certain:
                raise invalid(
                    f"num_sequences is {request.num_sequences}, but with {cause} they would all "
                    f"be the same; {fix}"
                )


def choose_seed(request: GenerateRequest) -> int | None:
    """None unless it samples. A drawn seed survives JSON, whose numbers are doubles."""
    if not samples(request):
        return None
    return request.seed if request.HasField("seed") else secrets.randbits(53)


def make_rows(
    request: GenerateRequest,
    tokenizer: ModelTokenizer,
    max_new_tokens: int,
    seed: int | None,
    grammar: str,
) -> list[Row]:
    """One row for each sample, or one for all the beams. The first also scores the prompt."""
    validation.check_ids("stop_token_ids", request.stop_token_ids, tokenizer.vocab_size)
    validation.check_ids("logit_bias", [*request.logit_bias], tokenizer.vocab_size)
    shared = Row(
        max_new_tokens=max_new_tokens,
        min_new_tokens=request.min_new_tokens,
        end_tokens=() if request.ignore_eos else tokenizer.end_tokens,
        stop_tokens=request.stop_token_ids,
        repetition_penalty=_value(request, "repetition_penalty", 1),
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        no_repeat_ngram_size=request.no_repeat_ngram_size,
        logit_bias=request.logit_bias,
        alternatives=request.logprobs if request.HasField("logprobs") else None,
        grammar=grammar,
        beams=_beams(request) if request.num_beams > 1 else None,
        sampling=None if seed is None else _sampling(request, seed),
    )
    rows = [shared]
    for index in range(1, 1 if seed is None else output_count(request)):
        rows.append(copy.deepcopy(shared))
        rows[-1].sampling.sequence_index = index
    if scores_prompt(request):
        rows[0].score_from = 1
        rows[0].prompt_alternatives = request.prompt_logprobs
    return rows


def _beams(request: GenerateRequest) -> Beams:
    return Beams(
        width=request.num_beams,
        returned=output_count(request),
        length_penalty=_value(request, "length_penalty", 1),
        early_stopping=request.early_stopping,
    )


def _sampling(request: GenerateRequest, seed: int) -> Sampling:
    return Sampling(
        temperature=_temperature(request),
        top_k=request.top_k,
        top_p=_value(request, "top_p", 1),
        min_p=request.min_p,
        seed=seed,
    )
