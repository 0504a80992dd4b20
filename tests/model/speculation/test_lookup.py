from hypothesis import given
from hypothesis import strategies as st

from tokenloom_model.speculation.lookup import LONG_MATCH, Lookup


def followers(tokens, length):
    """The tokens that have come after the last `length` before."""
    ends = range(length, len(tokens))
    return {tokens[end] for end in ends if tokens[end - length : end] == tokens[-length:]}


def test_the_longer_match_wins_over_the_later():
    lookup = Lookup([1, 2, 3, 4, 5, 6, 7, 9, 5, 8, 1, 2, 3, 4, 5])
    assert (lookup.matched, lookup.draft(3)) == (5, [6, 7, 9])


def test_a_loop_is_drafted_past_the_end_of_the_text():
    assert Lookup([9, 1, 2, 1, 2]).draft(5) == [1, 2, 1, 2, 1]


def test_each_guess_is_judged_by_the_token_that_came():
    lookup = Lookup(tokens := [1, 2, 3, 1])
    tokens += [2, 3, 7, 8]
    assert list(lookup.catch_up()) == [(1, True), (2, True), (3, False)]
    assert lookup.matched == 0


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=12), min_size=1, max_size=8))
def test_a_match_is_real_and_none_that_is_indexed_is_missed(pieces):
    lookup = Lookup(tokens := pieces[0])
    for piece in [[], *pieces[1:]]:
        tokens += piece
        list(lookup.catch_up())
        assert lookup.matched >= max((n for n in (1, 2, 4) if followers(tokens, n)), default=0)
        if lookup.matched:
            assert lookup.draft(1)[0] in followers(tokens, min(lookup.matched, LONG_MATCH))
