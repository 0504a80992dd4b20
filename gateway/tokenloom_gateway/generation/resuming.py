"""Takes a request up where a broken stream left it."""

from collections.abc import Iterator, Sequence

from tokenloom.runtime.errors import invalid
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.worker_pb2 import Row
from tokenloom_gateway.admission import validation
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.slices import all_in_slices
from tokenloom_gateway.generation.outputs import OutputText

_TOKENS_A_STEP = 64


async def catch_up(
    progress: pb.Progress, text: OutputText, row: Row, vocab_size: int, caller: Caller
) -> pb.Output | None:
    """Replays an output's tokens into its text, and returns any of that which has not arrived.

    What is held back, for a possible stop string or half a character, is then held back again.
    """
    field, tokens = f"received for index {progress.index}", progress.token_ids
    if len(tokens) > row.max_new_tokens:
        raise invalid(f"{field} has {len(tokens)} tokens; max_new_tokens is {row.max_new_tokens}")
    validation.check_ids(field, tokens, vocab_size)
    parts = await all_in_slices(_replayed(field, tokens, text, row), caller)
    data = "".join(piece for piece, _ in parts).encode()
    if progress.text_bytes > len(data):
        raise invalid(f"{field} has text_bytes {progress.text_bytes}; its tokens give {len(data)}")
    try:
        rest = data[progress.text_bytes :].decode()
    except UnicodeDecodeError:
        raise invalid(f"{field} has text_bytes {progress.text_bytes}, inside a character") from None
    if not rest:
        return None
    return pb.Output(index=progress.index, text=rest, finish_reason=parts[-1][1])


def _replayed(
    field: str, tokens: Sequence[int], text: OutputText, row: Row
) -> Iterator[tuple[str, "pb.FinishReason.ValueType"]]:
    endings = {*row.end_tokens, *row.stop_tokens}
    for start in range(0, len(tokens), _TOKENS_A_STEP):
        some = tokens[start : start + _TOKENS_A_STEP]
        last = start + len(some) == len(tokens)
        reason = _finish_reason(tokens, row) if last else pb.FINISH_REASON_UNSPECIFIED
        part = pb.Output(token_ids=some, finish_reason=reason)
        text.fill(part)
        stopped_early = len(part.token_ids) < len(some) or (text.finished and not last)
        if stopped_early or endings.intersection(some[:-1] if last else some):
            raise invalid(f"{field} goes on past a token or a stop string that ends the output")
        yield part.text, part.finish_reason


def _finish_reason(tokens: Sequence[int], row: Row) -> "pb.FinishReason.ValueType":
    if tokens[-1] in row.stop_tokens:
        return pb.FINISH_REASON_STOP
    if tokens[-1] in row.end_tokens:
        return pb.FINISH_REASON_EOS
    full = len(tokens) == row.max_new_tokens
    return pb.FINISH_REASON_LENGTH if full else pb.FINISH_REASON_UNSPECIFIED
