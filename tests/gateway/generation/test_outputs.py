from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import tiny
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.dispatch.vocabulary import Vocabulary
from tokenloom_gateway.generation.outputs import Detokenizer, Joined, OutputText, StopMatcher

WORDS = st.lists(st.sampled_from(["the", " cat", " ", "a", "t", "\n", "🦩"]), min_size=1).map(
    "".join
)


@pytest.fixture(scope="module", params=[tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer])
def tokenizer(request):
    return request.param()


def by_brute_force(tokenizer, ids, stops):
    for count in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[:count])
        if starts := [text.index(stop) for stop in stops if stop in text]:
            return text[: min(starts)], ids[:count], pb.FINISH_REASON_STOP
    return tokenizer.decode(ids), ids, pb.FINISH_REASON_LENGTH


@settings(max_examples=300)
@given(
    WORDS,
    st.lists(WORDS.map(lambda text: text[-4:]), min_size=1, max_size=3),
    st.sets(st.integers(1, 30)),
)
def test_stops_do_not_depend_on_how_tokens_are_grouped(tokenizer, text, stops, cuts):
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    output, parts = OutputText(Detokenizer(Vocabulary(tokenizer.to_str())), stops), []
    for start, end in pairwise([0, *sorted(cut for cut in cuts if cut < len(ids)), len(ids)]):
        if not output.finished:
            finish = pb.FINISH_REASON_LENGTH if end == len(ids) else None
            parts.append(
                pb.Output(token_ids=ids[start:end], logprobs=ids[start:end], finish_reason=finish)
            )
            output.fill(parts[-1])
    joined = Joined(pb.Output())
    for part in parts:
        joined.add(part)
    whole = joined.finish()
    assert (whole.text, whole.token_ids, whole.finish_reason) == by_brute_force(
        tokenizer, ids, stops
    )
    assert whole.logprobs == list(whole.token_ids)


def test_only_a_possible_start_of_a_stop_is_held_back():
    matcher = StopMatcher(["aab"])
    assert [matcher.push(text) for text in ("xa", "a", "a", "c", "a")] == ["x", "", "a", "aac", ""]
    assert matcher.rest() == "a"


def test_the_earliest_match_wins():
    assert StopMatcher(["cd", "bcde"]).push("abcdef") == "a"
