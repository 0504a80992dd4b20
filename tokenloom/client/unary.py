"""Takes a list of unary calls through refusals and broken connections. No I/O."""

from collections.abc import Generator
from typing import Any

from tokenloom.client.calls import Calls
from tokenloom.client.results import TokenloomError, retry_hint
from tokenloom.client.retries import Retries
from tokenloom.v1 import generation_pb2 as pb

# Yields seconds to wait and a message to call with. Is sent the response, or the error.
Steps = Generator[tuple[float, Any], Any, Any]


def steps(plan: Calls, retries: Retries) -> Steps:
    responses = []
    for message in plan.messages:
        response = yield from _answer(message, 0, retries)
        if isinstance(response, pb.GenerateBatchResponse):
            yield from _answer_refused(message, response, retries)
        retries.progressed()
        responses.append(response)
    return plan.read(responses)


def _answer(message: Any, pause: float, retries: Retries) -> Steps:
    while isinstance(outcome := (yield pause, message), TokenloomError):
        pause = retries.pause_after(outcome)
    return outcome


def _answer_refused(
    batch: pb.GenerateBatchRequest, response: pb.GenerateBatchResponse, retries: Retries
) -> Steps:
    """Fills in the items that were refused with a hint to try again."""
    pending = list(zip(batch.requests, response.results, strict=True))
    while refused := [pair for pair in pending if retry_hint(pair[1].error) is not None]:
        if len(refused) < len(pending):
            retries.progressed()
        hint = max(retry_hint(result.error) or 0 for _, result in refused)
        if (pause := retries.pause_for(hint)) is None:
            return
        pending = refused
        again = pb.GenerateBatchRequest(requests=[request for request, _ in pending])
        answers = yield from _answer(again, pause, retries)
        for (_, result), answer in zip(pending, answers.results, strict=True):
            result.CopyFrom(answer)
