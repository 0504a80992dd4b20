"""When a detected language is believed, and where it may change inside a clip."""

from collections import Counter
from itertools import groupby

from tokenloom_gateway.speech.activity import Span
from tokenloom_gateway.speech.audio.samples import RATE
from tokenloom_gateway.speech.runner import Hypothesis
from tokenloom_gateway.speech.windows import Clip

# Seconds of speech, and the probability that is then enough to leave the language so far.
_CLEAR = ((1.5, 0.9), (3, 0.8), (6, 0.5))
_DOUBTFUL = 0.5
_LEAST_LEAD = 1.0  # Of another language's probability, summed over the stretches.
_LONG_RUN, _POOR_LOGPROB = 3, -0.5
_INWARD, _OUTWARD = 2 * RATE, 3 * RATE  # How far a change can be from the edge of such a run.


def is_clear(heard: Hypothesis, clip: Clip) -> bool:
    return any(
        clip.speech >= seconds * RATE and heard.language_probability >= probability
        for seconds, probability in _CLEAR
    )


def foreign_part(heard: Hypothesis, clip: Clip) -> Clip | None:
    """The longest part that does not sound like the language of the whole.

    Of a clip in two languages, the model names one and is sure of it.
    """
    stretches = {
        span: likeliest
        for (start, end), likeliest in heard.stretches.items()
        if 2 * clip.speech_in(span := Span(clip.start + start, clip.start + end)) >= span.length
    }
    runs = groupby(stretches, lambda span: stretches[span].get(heard.language, 0) < _DOUBTFUL)
    doubted = [{span: stretches[span] for span in run} for doubtful, run in runs if doubtful]
    suspect = [_suspect(run, heard) for run in doubted]
    if not 0 < len(run := max(suspect, key=len, default=[])) < len(stretches):
        return None
    start, end = clip.span
    if run[0] != min(stretches):
        start = clip.cut_near(run[0].start, _OUTWARD, _INWARD)
    if run[-1] != max(stretches):
        end = clip.cut_near(run[-1].end, _INWARD, _OUTWARD)
    return clip.part(start, end) if start < end else None


def _suspect(run: dict[Span, dict[str, float]], heard: Hypothesis) -> list[Span]:
    """Stretches often name odd languages. A sign is that they agree, or that the text is poor."""
    spans, totals = list(run), sum(map(Counter, run.values()), Counter[str]())
    ((rival, total),) = totals.most_common(1)
    if total - totals[heard.language] >= _LEAST_LEAD:
        named = [span for span in spans if run[span].get(rival) == max(run[span].values())] or spans
        return [span for span in spans if named[0] <= span <= named[-1]]
    return spans if len(run) >= _LONG_RUN and heard.mean_logprob < _POOR_LOGPROB else []
