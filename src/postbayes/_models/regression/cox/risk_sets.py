"""Sums over the rows that are at risk at each event, with Efron's (1977) correction for ties.

Say that m events share a time, that S is the total of some value over the rows then at risk, and E its total over
those m. Efron's partial likelihood has one *term* S − (k / m) E for each k = 0, …, m − 1. Once the rows are sorted from
the latest time to the earliest, every term is a weighted mean of two running sums, so all of them take O(n).
"""

from functools import lru_cache
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import eigh_tridiagonal

from postbayes._data.formulas import Known
from postbayes._data.formulas.known import EXACT

AnyArray = Any
"""An array of NumPy's or, in compiled code, of JAX's."""

_NODES = 8
"""Gauss's rule with so many nodes sums a block of Efron's terms to 12 digits."""


class RiskSets(NamedTuple):
    """Where each term finds its rows. It is a pytree. Positions are among the sorted rows.

    Attributes:
        is_event: Whether each row, in the table's order, ends in an event.
        order: The rows by stratum and then from the latest time, with those censored at a time before its events.
        is_first: Whether each position starts a stratum.
        last: For each term, the position of the last of its tied events.
        before: The position before the first of them; −1 at the start of a stratum.
        fraction: Its k / m.
        share: Its share of the tied events: 1 / m, more if it stands for several terms, and 0 if it is padding.
        entry_order: The rows by stratum and then from the latest entry. It and the next are None without entries.
        waiting: For each term, the position there of the last row that has not yet entered, or −1.
    """

    is_event: AnyArray
    order: AnyArray
    is_first: AnyArray
    last: AnyArray
    before: AnyArray
    fraction: AnyArray
    share: AnyArray
    entry_order: AnyArray | None = None
    waiting: AnyArray | None = None

    @classmethod
    def of(cls, time: np.ndarray, known: Known, frequency: np.ndarray) -> Self:
        """The risk sets of the table in which each row has so many copies."""
        is_event = frequency > 0
        if known.censoring is not None:
            is_event &= known.censoring == EXACT
        strata = np.zeros(time.size, dtype=int) if known.strata is None else known.strata
        ranks, entry_ranks = _ranks_from_latest(time, known.entry)
        span = 2 * time.size
        keys = span * strata.astype(np.int64) + ranks
        order = np.argsort(2 * keys + is_event)
        is_first = np.diff(strata[order], prepend=-1) != 0

        events = np.flatnonzero(is_event[order])
        starts = np.flatnonzero(np.diff(keys[order[events]], prepend=-1))
        first, last = events[starts], events[np.append(starts, events.size)[1:] - 1]
        ties, fraction, share = _efron_terms(np.add.reduceat(frequency[order[events]], starts))
        before = np.where(is_first[first], -1, first - 1)
        sets = cls(is_event, order, is_first, last[ties], before[ties], fraction, share)
        if entry_ranks is None:
            return sets

        # A row is at risk on (entry, time], so one that enters at the time of an event is still waiting.
        entry_keys = keys - ranks + entry_ranks
        entry_order = np.argsort(entry_keys)
        waiting = np.searchsorted(entry_keys[entry_order], keys[order[last]], side="right") - 1
        is_in_stratum = strata[entry_order[waiting]] == strata[order[last]]
        return sets._replace(entry_order=entry_order, waiting=np.where(is_in_stratum, waiting, -1)[ties])

    def padded(self) -> Self:
        """The same with idle terms, up to a multiple of a quarter of the rows. Like tables then share compiled code."""
        step = -(-self.order.size // 4)
        names = ["last", "before", "fraction", "share", *([] if self.waiting is None else ["waiting"])]
        return self._replace(
            **{name: np.pad(getattr(self, name), (0, -self.last.size % step)) for name in names}
        )

    def sums(self, values: AnyArray) -> AnyArray:
        """Each term's S − (k / m) E, from values with the rows along their last axis."""
        running = _running_sums(_take(values, self.order), self.is_first)
        sums = (1 - self.fraction) * _take(running, self.last) + self.fraction * _at(running, self.before)
        if self.entry_order is None:
            return sums
        return sums - _at(_running_sums(_take(values, self.entry_order), self.is_first), self.waiting)

    def event_sums(self, values: AnyArray) -> AnyArray:
        """Each term's share of E."""
        running = _running_sums(_take(values * self.is_event, self.order), self.is_first)
        return self.share * (_take(running, self.last) - _at(running, self.before))

    def sums_by_row(self, values: np.ndarray) -> np.ndarray:
        """The transpose of `sums`: each row's total of the values of the terms in which it is at risk."""
        placed = self._placed(self.last, (1 - self.fraction) * values)
        totals = self._from_later_positions(
            placed + self._placed(self.before, self.fraction * values), self.order
        )
        if self.entry_order is None or self.waiting is None:
            return totals
        return totals - self._from_later_positions(self._placed(self.waiting, values), self.entry_order)

    def means_by_event(self, values: np.ndarray) -> np.ndarray:
        """The transpose of `event_sums`: the mean value of the terms at each row's event, or 0 if it has none."""
        placed = self._placed(self.last, self.share * values)[self.is_event[self.order]]
        has_terms = np.zeros(self.order.size, dtype=bool)
        has_terms[self.last] = True
        ends = np.flatnonzero(has_terms[self.is_event[self.order]])
        means = np.zeros(self.order.size)
        means[self.order[self.is_event[self.order]]] = np.repeat(placed[ends], np.diff(ends, prepend=-1))
        return means

    @property
    def rows(self) -> np.ndarray:
        """For each term, one of the rows whose event it belongs to."""
        return self.order[self.last]

    def _placed(self, positions: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The total of the terms' values at each position."""
        return np.bincount(positions + 1, values, self.order.size + 1)[1:]

    def _from_later_positions(self, placed: np.ndarray, order: np.ndarray) -> np.ndarray:
        """Each row's total of the values from its position to the end of its stratum."""
        is_last = np.roll(self.is_first, -1)
        totals = np.empty(order.size)
        totals[order] = _running_sums(placed[::-1], is_last[::-1])[::-1]
        return totals


def _take(values: AnyArray, positions: AnyArray) -> AnyArray:
    """The values at these positions of their last axis. JAX is a quarter faster if it need not check them."""
    if isinstance(values, np.ndarray):
        return values.take(positions, axis=-1)
    return values.at[positions].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _at(running: AnyArray, positions: AnyArray) -> AnyArray:
    """The running sums at these positions, with 0 for −1."""
    return _take(running, positions.clip(0)) * (positions >= 0)


def _running_sums(values: AnyArray, is_first: AnyArray) -> AnyArray:
    """Cumulative sums along the last axis, which start again in each stratum. JAX takes one vector at a time.

    Differences of one long sum would lose the digits of a stratum whose hazards are far below the others'.
    """
    if not isinstance(values, np.ndarray):

        def add(total: AnyArray, row: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
            total = jnp.where(row[1], 0.0, total) + row[0]
            return total, total

        return jax.lax.scan(add, jnp.zeros(()), (values, is_first))[1]

    starts = np.flatnonzero(is_first)
    if starts.size == 1:
        return np.cumsum(values, axis=-1)
    sums, lengths = np.empty(values.shape), np.diff(starts, append=is_first.size)
    for length in np.unique(lengths):
        positions = starts[lengths == length, None] + np.arange(length)
        sums[..., positions] = np.cumsum(values[..., positions], axis=-1)
    return sums


def _ranks_from_latest(time: np.ndarray, entry: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
    """The rank of each time and of each entry among them all. Times that differ only by rounding share one, as in R."""
    times = time if entry is None else np.concatenate([time, entry])
    order = np.argsort(-times)
    descending = times[order]
    is_new = descending[:-1] - descending[1:] > 1e-13 * np.abs(descending[:-1])
    ranks = np.zeros(times.size, dtype=np.int64)
    ranks[order[1:]] = np.cumsum(is_new)
    return ranks[: time.size], None if entry is None else ranks[time.size :]


def _efron_terms(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For ties of so many events, the tie that each term belongs to, its fraction and its share."""
    distinct, kinds = np.unique(counts, return_inverse=True)
    rules = [_rule_for_tie(int(count)) for count in [*distinct, 1]]  # The last serves a table with no events.
    sizes = np.array([len(fraction) for fraction, _ in rules])
    lengths = sizes[kinds]
    ties = np.repeat(np.arange(counts.size), lengths)
    within_tie = np.arange(ties.size) - (np.cumsum(lengths) - lengths)[ties]
    positions = (np.cumsum(sizes) - sizes)[kinds[ties]] + within_tie
    fraction, share = (np.concatenate(parts)[positions] for parts in zip(*rules, strict=True))
    return ties, fraction, share


def _rule_for_tie(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The fractions and shares that stand for the terms of m tied events. There are O(log m) of them.

    As a function of j = m − k, a term's log is singular only at some j ≤ 0. So it is smooth on each block from a
    power of two to the next, where a few nodes sum it as well as all the terms would.
    """
    starts = [2**power for power in range(count.bit_length())]
    rules = [_gauss_rule(min(start, count + 1 - start)) for start in starts]
    j = np.concatenate([start + nodes for start, (nodes, _) in zip(starts, rules, strict=True)])
    return 1 - j / count, np.concatenate([weights for _, weights in rules]) / count


@lru_cache(maxsize=1024)
def _gauss_rule(length: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and weights of Gauss's rule for a sum over 0, …, length − 1 (Golub and Welsch 1969)."""
    if length <= _NODES:
        return np.arange(length, dtype=float), np.ones(length)
    k = np.arange(1, _NODES)
    off_diagonal = k * np.sqrt((float(length) ** 2 - k**2) / (16 * k**2 - 4))
    nodes, vectors = eigh_tridiagonal(np.full(_NODES, (length - 1) / 2), off_diagonal)
    return nodes, length * vectors[0] ** 2
