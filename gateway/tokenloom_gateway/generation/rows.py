"""Turns a planned request into rows for a model worker, with no default left to apply."""

import copy
import secrets

from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom.v1.worker_pb2 import Beams, Row, Sampling
from tokenloom_gateway.admission import validation
from tokenloom_gateway.admission.sampling import (
    output_count,
    samples,
    scores_prompt,
    temperature,
    value_of,
)
from tokenloom_gateway.dispatch.tokenizers import ModelTokenizer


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
        repetition_penalty=value_of(request, "repetition_penalty", 1),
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
        length_penalty=value_of(request, "length_penalty", 1),
        early_stopping=request.early_stopping,
    )


def _sampling(request: GenerateRequest, seed: int) -> Sampling:
    return Sampling(
        temperature=temperature(request),
        top_k=request.top_k,
        top_p=value_of(request, "top_p", 1),
        min_p=request.min_p,
        seed=seed,
    )
