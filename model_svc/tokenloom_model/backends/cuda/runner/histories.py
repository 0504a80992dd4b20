"""The tokens of rows that have penalties, kept on the device so that a step sends only new ones."""

from collections.abc import Sequence
from itertools import repeat

import numpy as np
import torch

from tokenloom_model.backends.cuda.runner.buffers import Words
from tokenloom_model.cache.table import Ints

_GROWTH = 1024  # A history that grows by more is sent again, to a larger region.


class Histories:
    """Regions are handed out in order and never freed. Once they run out, all are forgotten."""

    def __init__(self, words: int, reads: int, device: torch.device):
        """A round of so many reads may send so many words."""
        size = 4 * words + reads * _GROWTH
        self.on_device = torch.zeros(size, dtype=torch.int32, device=device)
        self._used = 0
        self._kept: list[Ints] = []  # By region, so that no other object takes their ids.
        self._region_of: dict[int, int] = {}
        # By region: where it begins, how long it is, and how much is filled. The last is no region.
        self._regions = np.zeros((3, size // _GROWTH + 1), np.int32)

    def find(self, histories: Sequence[Ints], lengths: Words) -> tuple[Words, Words]:
        """Each one's region, or -1 if it needs one, and how many of its tokens are there."""
        found = map(self._region_of.get, map(id, histories), repeat(-1))
        regions = np.fromiter(found, np.int32, len(histories))
        regions[self._regions[1, regions] < lengths] = -1
        if self._used + int((lengths[regions < 0] + _GROWTH).sum()) > len(self.on_device):
            self._used, self._kept, self._region_of, regions[:] = 0, [], {}, -1
        return regions, np.minimum(self._regions[2, regions], lengths)

    def fill(self, histories: Sequence[Ints], lengths: Words, regions: Words) -> Words:
        """Takes some of what `find` was given and gave, and returns where their regions begin.

        They count as filled to those lengths from now on.
        """
        for index in np.flatnonzero(regions < 0).tolist():
            regions[index] = region = self._region_of[id(histories[index])] = len(self._kept)
            room = int(lengths[index]) + _GROWTH
            self._regions[:, region] = self._used, room, 0
            self._kept.append(histories[index])
            self._used += room
        np.maximum.at(self._regions[2], regions, lengths)
        return np.asarray(self._regions[0, regions])
