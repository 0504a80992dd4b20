"""Takes the choice of drafts away from timings."""

import contextlib
import math
from unittest import mock

from tokenloom_model.speculation import advisor
from tokenloom_model.speculation.policy import Orders


@contextlib.contextmanager
def always_drafting(count):
    """Each step drafts so many tokens if it can: by the drafter if there is one, or by lookup."""

    def choose(offers, terms):
        looked_up, ordered, budget = {}, {}, terms.budget
        for index, offer in enumerate(offers):
            if length := min(count, offer.reach or len(offer.lookup), budget):
                (ordered if offer.reach else looked_up)[index] = length
                budget -= length
        return Orders(looked_up, ordered, math.inf)

    with (
        mock.patch.multiple(advisor, choose=choose, _REST_STEPS=0),
        mock.patch.object(advisor.Terms, "least_gain", -1.0),
    ):
        yield
