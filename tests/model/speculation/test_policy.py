import math
from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenloom_model.scheduling.costs import Load, Sparsity, StepCost
from tokenloom_model.speculation.policy import Offer, Terms, choose

chances = st.floats(0.05, 0.99)
offers = st.builds(
    lambda first, each, length, chance, reach, setup: Offer(
        [first * each**n for n in range(length)], chance, reach, setup
    ),
    *(chances, chances, st.integers(0, 4), chances, st.integers(0, 4), st.sampled_from([0, 3])),
)


def terms_for(rows, budget=99):
    return Terms(
        rows,
        budget,
        lambda drafted: math.hypot(17, 1.6 * (rows + drafted)),
        lambda drafting: math.hypot(5, 0.8 * drafting),
    )


def rate(offers, terms, lengths):
    """A length is positive for lookup, and negative for the drafter."""
    tokens, seconds = terms.certain, terms.step_seconds(sum(map(abs, lengths)))
    for offer, length in zip(offers, lengths, strict=True):
        tokens += sum(offer.lookup[: max(length, 0)])
        tokens += sum(offer.chance**n for n in range(1, 1 - length))
        seconds += offer.setup * (length < 0)
    for done in range(-min(lengths)):
        seconds += terms.round_seconds(sum(-length > done for length in lengths))
    return tokens / seconds


@settings(max_examples=200)
@given(st.lists(offers, min_size=1, max_size=3), st.sampled_from([0, 0, 4, 30]))
def test_the_choice_is_near_the_best_of_all(offers, others):
    terms = terms_for(len(offers) + others)
    orders = choose(offers, terms)
    chosen = [orders.lookup.get(n, 0) - orders.drafter.get(n, 0) for n in range(len(offers))]
    assert math.isclose(orders.rate, rate(offers, terms, chosen))
    every = product(*(range(-offer.reach, len(offer.lookup) + 1) for offer in offers))
    assert orders.rate >= 0.95 * max(rate(offers, terms, lengths) for lengths in every)


@given(st.lists(offers, min_size=1, max_size=6), st.integers(0, 5))
def test_drafts_keep_within_the_budget_and_their_sources(offers, budget):
    lookup, drafter, _ = choose(offers, terms_for(len(offers), budget))
    assert sum(lookup.values()) + sum(drafter.values()) <= budget
    assert not lookup.keys() & drafter.keys()
    assert all(length <= len(offers[n].lookup) for n, length in lookup.items())
    assert all(length <= offers[n].reach for n, length in drafter.items())


def test_the_more_rows_there_are_the_surer_a_draft_must_be():
    def drafted(rows, chance):
        return bool(choose([Offer([chance])] * rows, terms_for(rows)).lookup)

    assert [drafted(rows, 0.2) for rows in (1, 8, 32)] == [True, False, False]
    assert [drafted(rows, 0.7) for rows in (1, 8, 32)] == [True, True, False]
    assert drafted(32, 0.99)


def with_cost(cost):
    return Terms(1, 99, lambda drafted: cost.seconds(Load(1 + drafted)), lambda rows: 0)


def test_a_doubtful_token_is_not_worth_the_experts_that_it_would_fetch():
    doubtful = [Offer([0.3])]
    assert choose(doubtful, with_cost(StepCost(17, 1))).lookup == {0: 1}
    assert not choose(doubtful, with_cost(StepCost(17, 1, 0, Sparsity(1, 0.5, 1 / 32)))).lookup


def test_a_long_draft_pays_once_every_expert_is_fetched_although_its_first_token_does_not():
    terms, gains = with_cost(StepCost(17, 0.1, 0, Sparsity(1, 0.95, 1 / 4))), [0.6] * 20
    assert not choose([Offer(gains[:1])], terms).lookup
    assert terms.least_gain < 0.6
    assert choose([Offer(gains)], terms).lookup == {0: 20}
