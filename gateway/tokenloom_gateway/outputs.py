"""Gives one output its text as its tokens arrive, and ends it at a stop string."""

import io
from collections.abc import Sequence

from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.text.detokenizer import Detokenizer
from tokenloom_gateway.text.stops import StopMatcher


class Joined:
    """The parts of one output, gathered as they come: each would take far more memory apart."""

    def __init__(self, whole: pb.Output):
        self._whole = whole
        self._text = io.StringIO(newline="")

    def add(self, part: pb.Output) -> None:
        self._whole.MergeFrom(part)
        self._text.write(part.text)

    def finish(self) -> pb.Output:
        self._whole.text = self._text.getvalue()
        return self._whole


class OutputText:
    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str]):
        self._detokenizer = detokenizer
        self._stops = StopMatcher(stops) if stops else None
        self.finished = False

    def fill(self, output: pb.Output) -> None:
        """Sets the text. At a stop string it also drops the tokens that came after."""
        ended_by_token = output.finish_reason in (pb.FINISH_REASON_EOS, pb.FINISH_REASON_STOP)
        tokens = output.token_ids[: -1 if ended_by_token else None]
        if self._stops:
            self._fill_until_stop(output, tokens, self._stops)
        else:
            output.text = self._detokenizer.push(tokens)
            output.text += self._detokenizer.rest() if output.finish_reason else ""
        self.finished = bool(output.finish_reason)

    def _fill_until_stop(self, output: pb.Output, tokens: list[int], stops: StopMatcher) -> None:
        """Goes token by token, so that the result does not depend on how they were grouped."""
        pieces = []
        for count, token in enumerate(tokens, 1):
            settled = self._detokenizer.push([token])
            pieces.append(stops.push(settled, self._detokenizer.unsettled()))
            if stops.stopped:
                del output.token_ids[count:], output.logprobs[count:], output.alternatives[count:]
                break
        else:
            if output.finish_reason:
                pieces += stops.push(self._detokenizer.rest()), stops.rest()
        if stops.stopped:
            output.finish_reason = pb.FINISH_REASON_STOP
        output.text = "".join(pieces)
