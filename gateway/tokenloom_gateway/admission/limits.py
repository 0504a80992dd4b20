"""Bounds on one call and on what callers share, each well above real use. docs/api.md has them."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Sized

from tokenloom.runtime.errors import invalid, overloaded
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.admission.counts import Count
from tokenloom_gateway.admission.errors import bad_field

MAX_TEXT_BYTES = 2 << 20  # One prompt or text.
MAX_CALL_TEXT_BYTES = 8 << 20  # All the texts of one call.
MAX_CALL_TOKENS = 1 << 20  # All the token ids of one call.
MAX_ANSWER_TOKENS = 1 << 22  # In an answer that is not streamed, with each of their alternatives.
MAX_DECODED_CHARACTERS = 16 << 20  # That the token ids of one call spell.
MAX_CALL_FIELDS = 1 << 18  # Messages, strings and objects: what takes memory however short it is.
MAX_HELD_BYTES = 512 << 20  # Of all the requests on one gateway.
HELD_BYTES_A_TOKEN = 40  # In a Python list.
MAX_ITEMS = 1024  # Requests, texts or lists of ids in one call.
MAX_POOLED_TEXTS = 2048  # To embed or rerank in one call.
MAX_ID_CHARACTERS = 256  # An Exchange id or a cache_salt.
MAX_OPEN_REQUESTS = 4096  # On one Exchange.
MAX_OPEN_CALLS = 16_384  # On one gateway.
MAX_TRANSCRIPTIONS = 1024  # On one gateway. Each has a thread and a few MB.
MAX_WINDOWS_AHEAD = 128  # On one gateway, beyond one for each file. Each holds 2 MB.
MAX_AUDIO_GAP_SECONDS = 60  # Between a caller's chunks.
MAX_SEQUENCES = 128
MAX_BEAMS = 64
MAX_NGRAM = 64  # Finding repeats costs a worker this much for each token of the sequence.
MAX_ALTERNATIVES = 20
MAX_STOPS = 32
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKENS = 256
MAX_BIASES = 1024
MAX_TOOLS = 512
MAX_TOOL_NAME_CHARACTERS = 128
MAX_SCHEMA_BYTES = 128 << 10
MAX_REGEX_BYTES = 16 << 10
MAX_COMPILE_SECONDS = 5.0  # Of processor time, for one schema or regex.
MAX_WINDOWS = 16_384  # In one Score.
_TIMES_THE_REST = 7  # A caller may hold this many times what it leaves: alone, 7/8 of it all.
Take = Callable[[int], None]


def at_most(field: str, amount: int, unit: str, limit: int) -> None:
    if amount > limit:
        raise bad_field(field, f"has {amount} {unit}; the limit is {limit}")


def check_items(field: str, items: Sized) -> None:
    at_most(field, len(items), "items", MAX_ITEMS)


def check_text(field: str, text: str) -> int:
    size = len(text.encode())
    at_most(field, size, "bytes", MAX_TEXT_BYTES)
    return size


def check_texts(field: str, texts: Sequence[str]) -> None:
    check_items(field, texts)
    total = sum(check_text(f"{field}[{index}]", text) for index, text in enumerate(texts))
    at_most(field, total, "bytes in all", MAX_CALL_TEXT_BYTES)


class AnswerSize:
    """Bounds an answer that is held whole. Each alternative counts as one more token."""

    def __init__(self, call: "AnswerSize | None" = None):
        """The answers of one `call` share the limit. One that finds it used up may be retried."""
        self._call = call
        self._count = 0

    def add_prompt(self, request: pb.GenerateRequest, tokens: int) -> None:
        self._add(tokens * (1 + request.prompt_logprobs))

    def add_output(self, request: pb.GenerateRequest, tokens: int) -> None:
        self._add(tokens * (1 + request.logprobs))

    def expect(self, request: pb.GenerateRequest, outputs: int) -> None:
        """Refuses now what is sure to pass the limit later."""
        endless = request.ignore_eos and not (request.stop or request.stop_token_ids)
        least = max(request.min_new_tokens, request.max_new_tokens if endless else 0)
        _check(self._count + outputs * least * (1 + request.logprobs))

    def withdraw(self) -> None:
        self._add(-self._count)

    def _add(self, count: int) -> None:
        _check(self._count + count)
        if self._call:
            if self._call._count + count > MAX_ANSWER_TOKENS:
                problem = f"the call's other answers fill its {MAX_ANSWER_TOKENS} tokens"
                raise overloaded(f"{problem}; send this request again", retry_after=0)
            self._call._count += count
        self._count += count


def _check(count: int) -> None:
    if count > MAX_ANSWER_TOKENS:
        raise invalid(
            f"the answer would hold at least {count} tokens and alternatives, and the limit is "
            f"{MAX_ANSWER_TOKENS}; ask for fewer outputs, tokens or log-probabilities"
        )


class Allowance:
    """A bound that callers share, and that none of them can use up for the rest."""

    def __init__(self, limit: int, what: str, used: Count | None = None):
        """`what` is counted, such as "open calls"."""
        self.limit = limit
        self._used = used or Count()
        self._what = what
        self._held: Counter[str] = Counter()
        self._lock = threading.Lock()

    @property
    def used(self) -> int:
        return self._used.total

    @contextlib.contextmanager
    def claim(self, caller: str, amount: int = 0) -> Iterator[Take]:
        """Gives a function that takes more, or with a negative amount gives some back.

        Either raises RequestError. A caller's only claim may take all that is free, so whatever
        is refused can succeed later.
        """
        claimed = 0

        def take(more: int) -> None:
            nonlocal claimed
            with self._lock:
                own, free = self._held[caller], self.limit - self._used.add(more)
                fair = own == claimed or own + more <= _TIMES_THE_REST * free
                if more > 0 and not (fair and free >= 0):
                    used = self._used.add(-more)
                    raise overloaded(
                        f"this gateway has {used} {self._what}, {own} of them this "
                        f"caller's; the limit is {self.limit}, and some is kept for other callers"
                    )
                claimed += more
                self._held[caller] += more
                if not self._held[caller]:
                    del self._held[caller]

        take(amount)
        try:
            yield take
        finally:
            take(-claimed)
