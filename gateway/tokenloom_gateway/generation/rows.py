"""Turns a planned request into rows for a model worker, with no default left to apply."""

import copy
import secrets
from typing import Any

from google.protobuf.message import Message

from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom.v1.worker_pb2 import Beams, Row, Sampling
from tokenloom_gateway.admission import sampling, validation
from tokenloom_gateway.dispatch.tokenizers import ModelTokenizer


def choose_seed(request: GenerateRequest) -> int | None:
    """None unless it samples. A random seed survives JSON, whose numbers are doubles."""
    if not sampling.samples(request):
        return None
    return request.seed if request.HasField("seed") else secrets.randbits(53)


def make_rows(
    request: GenerateRequest,
    tokenizer: ModelTokenizer,
    max_new_tokens: int,
    seed: int | None,
    bounds: Row,
) -> list[Row]:
    """One row for each sample, or one for all the beams. The first also scores the prompt.

    `bounds` has the end tokens, the grammar and the outline.
    """
    validation.check_ids("stop_token_ids", request.stop_token_ids, tokenizer.vocab_size)
    validation.check_ids("logit_bias", [*request.logit_bias], tokenizer.vocab_size)
    fields = _namesakes(request, Row, repetition_penalty=1)
    fields["max_new_tokens"] = max_new_tokens
    shared = Row(
        **fields,
        stop_tokens=request.stop_token_ids,
        alternatives=request.logprobs if request.HasField("logprobs") else None,
        beams=_beams(request) if request.num_beams > 1 else None,
    )
    shared.MergeFrom(bounds)
    if seed is not None:
        fields = _namesakes(
            request, Sampling, temperature=sampling.temperature(request), top_p=1, seed=seed
        )
        shared.sampling.CopyFrom(Sampling(**fields))
    rows = [shared]
    for index in range(1, 1 if seed is None else sampling.output_count(request)):
        rows.append(copy.deepcopy(shared))
        rows[-1].sampling.sequence_index = index
    if sampling.scores_prompt(request):
        rows[0].score_from = 1
        rows[0].prompt_alternatives = request.prompt_logprobs
    return rows


def _beams(request: GenerateRequest) -> Beams:
    return Beams(
        width=request.num_beams,
        returned=sampling.output_count(request),
        length_penalty=sampling.value_of(request, "length_penalty", 1),
        early_stopping=request.early_stopping,
    )


def _namesakes(request: GenerateRequest, kind: type[Message], **defaults: Any) -> dict[str, Any]:
    """The fields that the request sets and `kind` has too, so that a new one needs no code here."""
    names = kind.DESCRIPTOR.fields_by_name
    return defaults | {f.name: value for f, value in request.ListFields() if f.name in names}
