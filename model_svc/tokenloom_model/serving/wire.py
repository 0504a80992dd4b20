"""Protobuf messages to and from the engine's own types."""

from tokenloom.runtime.errors import invalid
from tokenloom.v1 import generation_pb2, worker_pb2
from tokenloom_model.decoding.single import SingleRow
from tokenloom_model.scheduling.blocks import BLOCK_SIZE
from tokenloom_model.scheduling.rows import Finish, Row, Update
from tokenloom_model.startup import LoadedModel

_FINISH_REASONS = {
    None: generation_pb2.FINISH_REASON_UNSPECIFIED,
    Finish.LENGTH: generation_pb2.FINISH_REASON_LENGTH,
    Finish.EOS: generation_pb2.FINISH_REASON_EOS,
}


def hello(model: LoadedModel) -> worker_pb2.Hello:
    return worker_pb2.Hello(
        model=model.name,
        fingerprint=model.fingerprint,
        tokenizer_hash=model.card.tokenizer_hash,
        backend=model.backend,
        precision=model.precision,
        exact=model.exact,
        context_length=model.card.context_length,
        cache_tokens=model.engine.scheduler.blocks.size * BLOCK_SIZE,
        max_sequences=model.engine.scheduler.max_sequences,
    )


def read_row(message: worker_pb2.Row, prompt: list[int], model: LoadedModel) -> Row:
    """Raises RequestError for a row that this worker could never finish.

    The gateway has validated it, but the kernels index memory by these numbers.
    """
    length = len(prompt) + message.max_new_tokens
    if not (prompt and len(prompt) < length <= model.card.context_length):
        raise invalid(f"the row's {length} tokens do not fit the model's context")
    if max(prompt) >= model.card.vocab_size:
        raise invalid(f"token id {max(prompt)} is outside the model's vocabulary")
    row = SingleRow(prompt, message.max_new_tokens, message.end_tokens)
    scheduler = model.engine.scheduler
    if not scheduler.fits(row):
        raise invalid(
            f"the request can need {row.peak_blocks * BLOCK_SIZE} tokens of KV cache and the "
            f"worker has {scheduler.blocks.size * BLOCK_SIZE}; shorten it or lower max_new_tokens"
        )
    return row


def write_update(update: Update, attempt: int, step: worker_pb2.Step) -> None:
    output = step.updates.add(attempt=attempt, position=update.position).output
    output.token_ids.extend(update.tokens)
    output.finish_reason = _FINISH_REASONS[update.finish]
