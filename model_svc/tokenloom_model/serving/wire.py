"""Protobuf messages to and from the engine's own types."""

import dataclasses
import hashlib
import math
import secrets
from collections.abc import Iterable
from functools import partial
from typing import Any

from tokenloom.runtime import features
from tokenloom.runtime.errors import invalid, unavailable
from tokenloom.v1 import generation_pb2, worker_pb2
from tokenloom_model.cache.pool import BLOCK_SIZE
from tokenloom_model.decoding.beams import BeamRow, BeamSettings
from tokenloom_model.decoding.pooling import PoolingRow
from tokenloom_model.decoding.rules import Constraint, Rules
from tokenloom_model.decoding.single import SingleRow
from tokenloom_model.scheduling.queries import Logprob, Pool, SamplingParams
from tokenloom_model.scheduling.rows import Finish, Prefilled, Prompt, Row, Update
from tokenloom_model.serving.speech_wire import read_speech_row, write_heard
from tokenloom_model.startup import ServedModel

_MAX_BIAS = 100
# Each rule takes the row's field of the same name.
_RULES = [rule.name for rule in dataclasses.fields(Rules) if hasattr(worker_pb2.Row(), rule.name)]
_FINISH_REASONS = {
    None: generation_pb2.FINISH_REASON_UNSPECIFIED,
    Finish.LENGTH: generation_pb2.FINISH_REASON_LENGTH,
    Finish.EOS: generation_pb2.FINISH_REASON_EOS,
    Finish.STOP: generation_pb2.FINISH_REASON_STOP,
}


def hello(model: ServedModel) -> worker_pb2.Hello:
    own_list = f"{model.fingerprint}:worker:{secrets.token_hex(8)}"
    return worker_pb2.Hello(
        model=model.name,
        fingerprint=model.fingerprint,
        tokenizer_hash=model.card.tokenizer_hash,
        backend=model.backend,
        precision=model.precision,
        exact=model.exact,
        sampling_defaults=worker_pb2.SamplingDefaults(**vars(model.sampling_defaults)),
        context_length=model.card.context_length,
        cache_tokens=model.engine.scheduler.longest_sequence(model.card.context_length),
        max_sequences=model.engine.scheduler.max_sequences,
        block_tokens=BLOCK_SIZE,
        frees_blocks=bool(model.engine.scheduler.layout.windows),
        tasks=features.tasks_of(model.card.speech is not None, model.card.pooling is not None),
        features=features.FEATURES,
        own_list=own_list,
        home_list=f"{own_list}:home",
        prefix_cache=model.prefix_cache,
        prefill_token_seconds=model.step_seconds / model.engine.scheduler.step_tokens,
        speech=model.card.speech is not None,
        adapters=model.adapters,
    )


def read_row(
    message: worker_pb2.Row,
    tokens: list[int],
    model: ServedModel,
    constraint: Constraint | None = None,
) -> Row:
    """Raises RequestError for a row that this worker could never finish."""
    if unknown := features.unknown_field(message):  # Ignoring it could give a wrong answer.
        raise unavailable(f"the model worker does not know {unknown}; upgrade it")
    if message.adapter not in model.adapter_places:
        raise unavailable(f"the model worker lacks the adapter {message.adapter}")
    _check_bounds(message, tokens, model)
    # Without the prefix cache, the rows of one request still share their blocks.
    scope = message.scope if model.prefix_cache else message.request.to_bytes(8)
    if message.adapter:  # Its keys and values are its own.
        scope = hashlib.sha256(message.adapter.encode() + scope).digest()
    prompt = Prompt(tokens, scope, message.score_from or None, message.prompt_alternatives)
    settings: dict[str, Any] = {name: getattr(message, name) for name in _RULES} | {
        "end_tokens": frozenset(message.end_tokens),
        "stop_tokens": frozenset(message.stop_tokens),
        "logit_bias": dict(message.logit_bias),
        "alternatives": message.alternatives if message.HasField("alternatives") else None,
    }
    rules = Rules(**settings, constraint=constraint, bans=model.bans)
    row: Row
    if model.card.pooling or message.HasField("pooling"):
        row = _read_pooling_row(message, prompt, model)
    elif model.card.speech or message.HasField("audio"):
        row = read_speech_row(message, prompt, rules, model.card.speech, partial(_decode, message))
    else:
        row = _decode(message, rules, prompt)
    row.bulk, row.caller = message.bulk, message.caller
    row.adapter = model.adapter_places[message.adapter]
    row.request = message.group or message.request

    # The gateway checks this, but only against the workers that it knew at the time.
    if not (scheduler := model.engine.scheduler).can_run(row):
        needed, size = map(scheduler.tokens_in, (scheduler.peak_blocks(row), scheduler.blocks.size))
        state = scheduler.tokens_in(scheduler.layout.state_blocks)
        states = f" (a sequence's two recurrent states take {2 * state} of those)" if state else ""
        raise invalid(
            f"the request can need {needed} tokens of KV cache{states} and {row.width} sequences, "
            f"and the worker has {size} and {scheduler.max_sequences}; ask for less, or raise its "
            "--kv-cache-tokens or --max-sequences"
        )
    return row


def _read_pooling_row(message: worker_pb2.Row, prompt: Prompt, model: ServedModel) -> Row:
    if not (model.card.pooling and message.HasField("pooling")) or message.score_from:
        raise invalid(f"{model.name} can {'only' if model.card.pooling else 'not'} embed or rerank")
    second_from = min(message.pooling.second_from, len(prompt.tokens))
    return PoolingRow(prompt, Pool(message.pooling.dimensions, second_from), model.whole_texts)


def _decode(message: worker_pb2.Row, rules: Rules, prompt: Prompt) -> Row:
    if message.HasField("beams"):
        b = message.beams
        return BeamRow(
            prompt, rules, BeamSettings(b.width, b.returned, b.length_penalty, b.early_stopping)
        )
    s = message.sampling
    draw = SamplingParams(s.temperature, s.top_k, s.top_p, s.min_p, s.seed, s.sequence_index)
    return SingleRow(prompt, rules, draw, message.generated)


def _check_bounds(message: worker_pb2.Row, tokens: list[int], model: ServedModel) -> None:
    """The gateway has validated the row, but the kernels index memory by these numbers."""
    length = len(tokens) + message.max_new_tokens
    if not tokens or length > model.card.context_length:
        raise invalid(f"the row's {length} tokens do not fit the model's context")
    if len(message.generated) >= max(message.max_new_tokens, 1):
        raise invalid("the row already has all the tokens that it may generate")
    named = (*message.end_tokens, *message.stop_tokens, *message.logit_bias)
    largest = max(*tokens, *message.generated, *named, 0)
    if largest >= model.card.vocab_size:
        raise invalid(f"token id {largest} is outside the model's vocabulary")
    if not 0 <= message.sampling.temperature < math.inf:
        raise invalid(f"temperature {message.sampling.temperature} is not a finite number from 0")
    for token, bias in message.logit_bias.items():
        if not abs(bias) <= _MAX_BIAS:
            raise invalid(f"logit_bias {bias} for token {token} is not within ±{_MAX_BIAS}")


def write_event(event: Prefilled | Update, message: worker_pb2.RowUpdate) -> None:
    if isinstance(event, Prefilled):
        message.prompt.cached_tokens = event.cached_tokens
        message.prompt.SetInParent()
        _write_logprobs(event.logprobs, message.prompt.score)
        if event.heard:
            write_heard(event.heard, message.prompt.speech)
        return
    message.position = event.position
    output = message.output
    output.SetInParent()
    output.index = event.index
    output.token_ids.extend(choice.token for choice in event.choices)
    _write_logprobs((choice.logprob for choice in event.choices if choice.logprob), output)
    output.finish_reason = _FINISH_REASONS[event.finish]
    if event.finish:
        message.token_ends.extend(event.token_ends)
        message.vector = event.vector
    if event.score is not None:
        output.score = event.score


def _write_logprobs(
    logprobs: Iterable[Logprob], message: generation_pb2.Output | generation_pb2.TextScore
) -> None:
    for value, alternatives in logprobs:
        message.logprobs.append(value)
        if alternatives:
            tokens, values = zip(*alternatives, strict=True)
            message.alternatives.add(token_ids=tokens, logprobs=values)
