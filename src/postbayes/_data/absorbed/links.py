"""How the levels of absorbed factors are linked by their rows, which decides how many effects are free.

A constant can be added to one factor's effects and taken from another's, within any set of levels that no row links
to the rest (Abowd, Creecy and Kramarz 2002). So each such *component* costs one free effect. A factor that is nested
in another has a component for each of its levels, and adds nothing.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

_TRIAL_ROWS_A_LEVEL = 30


class Partition(NamedTuple):
    """A division of the rows. `sign` is 1 for a factor's levels, and −1 for the components that two factors share."""

    sign: int
    codes: np.ndarray

    @property
    def size(self) -> int:
        """The number of parts that have rows."""
        return int(np.count_nonzero(np.bincount(self.codes)))


def components(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A label for each row's component, from its codes in two factors."""
    # Each level of the first factor ties all its rows to one level of the second.
    partner, size = np.zeros(first.max() + 1, dtype=second.dtype), int(second.max()) + 1
    partner[first] = second

    def labels_from(rows: slice) -> np.ndarray:
        ends = partner[first[rows]], second[rows]
        links = sparse.coo_array((np.ones(ends[1].size, dtype=bool), ends), shape=(size, size))
        return connected_components(links, directed=False)[1]

    step = first.size // (_TRIAL_ROWS_A_LEVEL * size)
    if step > 1 and not labels_from(slice(None, None, step)).any():  # A few rows often link everything.
        return np.zeros(first.size, dtype=int)
    return labels_from(slice(None)).astype(int)[second]


def partitions(factors: Sequence[np.ndarray]) -> list[Partition]:
    """The factors, and the components that each shares with an earlier one.

    The projection on the effects is near the signed sum of the projections on these, and equals it in a balanced
    table (Tjur 1984). Their signed sizes add up to the number of free effects: exactly for one or two factors, and
    otherwise to at least that number.
    """
    ordered = sorted((Partition(1, codes) for codes in factors), key=lambda factor: -factor.size)
    shared = []
    for position, factor in enumerate(ordered[1:], start=1):
        with_earlier = [Partition(-1, components(other.codes, factor.codes)) for other in ordered[:position]]
        shared.append(max(with_earlier, key=lambda partition: partition.size))
    return ordered + shared


def link_tags(factors: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A whole number for each level of each factor. Those of a row add up to 0 only if its levels are linked.

    They are effects that change no fitted value: a random constant in each component, with opposite signs.
    """
    rng, tags = np.random.default_rng(0), [np.zeros(codes.max() + 1, dtype=np.int64) for codes in factors]
    for first, second in combinations(sorted(range(len(factors)), key=lambda index: -tags[index].size), 2):
        labels = components(factors[first], factors[second])
        if labels.any():
            constants = rng.integers(2**40, size=labels.max() + 1)[labels]
            tags[first][factors[first]] = tags[first][factors[first]] + constants
            tags[second][factors[second]] = tags[second][factors[second]] - constants
    return tags
