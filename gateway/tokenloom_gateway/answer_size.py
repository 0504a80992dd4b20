"""Bounds an answer that the gateway holds whole."""

from tokenloom.runtime.errors import invalid, overloaded
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway import limits


class AnswerSize:
    """Counts the tokens in one answer, each alternative as one more."""

    def __init__(self, call: "AnswerSize | None" = None):
        """The answers of one `call` share the limit, and one that finds it taken can come again."""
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
            if self._call._count + count > limits.MAX_ANSWER_TOKENS:
                problem = f"the call's other answers fill its {limits.MAX_ANSWER_TOKENS} tokens"
                raise overloaded(f"{problem}; send this request again", retry_after=0)
            self._call._count += count
        self._count += count


def _check(count: int) -> None:
    if count > limits.MAX_ANSWER_TOKENS:
        raise invalid(
            f"the answer would hold at least {count} tokens and alternatives, and the limit is "
            f"{limits.MAX_ANSWER_TOKENS}; ask for fewer outputs, tokens or log-probabilities"
        )
