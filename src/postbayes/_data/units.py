"""How the rows were gathered: which of them are independent, and how much each one counts.

An independent unit is one copy of a row or, if there are clusters, one cluster. Whatever counts units, adds up
scores by unit, resamples them or leaves them out asks `Units`, so another way of gathering rows is added here.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from postbayes._errors import DataError, plural

_LARGEST_URN = 10**9 - 1
"""NumPy cannot draw without replacement from more."""


@dataclass(frozen=True, eq=False)
class Units:
    """The sampling design of some rows. Every array has one entry for each row.

    Attributes:
        index: The rows' labels.
        frequency: How many copies each row stands for; 0 for a masked row.
        scale: A factor on each row's loss that does not change how many observations there are.
        cluster: The code of each row's cluster, counted from 0. None if the rows are independent.
    """

    index: pd.Index
    frequency: np.ndarray
    scale: np.ndarray
    cluster: np.ndarray | None = None

    @classmethod
    def of(cls, frequency: np.ndarray, cluster: np.ndarray | None = None) -> Self:
        """The design of rows that have no labels but their positions."""
        return cls(pd.RangeIndex(frequency.size), frequency, np.ones(frequency.size), cluster)

    @classmethod
    def plain(cls, index: pd.Index) -> Self:
        """Independent rows that each count once."""
        return cls(index, np.ones(len(index)), np.ones(len(index)))

    # Other designs, made from this one.

    def with_side_columns(self, side: Mapping[str, pd.Series]) -> Self:
        """The design that the user describes, by a value for each row under the names of `fit`'s arguments."""
        units = self
        if "frequency" in side:
            units = units.with_frequency(units.frequency * checked_frequencies(side["frequency"]))
        if "cluster" in side:
            cluster = np.zeros(len(units.index), dtype=int)
            cluster[units.present] = _cluster_codes(side["cluster"].loc[units.present])
            units = replace(units, cluster=cluster)
        return units

    def with_frequency(self, frequency: np.ndarray) -> Self:
        """The same rows with so many copies of each."""
        return replace(self, frequency=frequency)

    def independent(self) -> Self:
        """The same rows, treated as independent of one another."""
        return replace(self, cluster=None)

    def take(self, rows: np.ndarray) -> Self:
        """The design of some rows, chosen by position or by a mask."""
        cluster = None if self.cluster is None else self.cluster[rows]
        return type(self)(pd.Index(self.index[rows]), self.frequency[rows], self.scale[rows], cluster)

    # Counting.

    @property
    def is_clustered(self) -> bool:
        """Whether the units are clusters."""
        return self.cluster is not None

    @property
    def noun(self) -> str:
        """What a message calls one unit."""
        return "cluster" if self.is_clustered else "row"

    @property
    def present(self) -> np.ndarray:
        """Which rows are not masked."""
        return self.frequency > 0

    @property
    def observations(self) -> int:
        """The number of rows, copies included."""
        return int(self.frequency.sum())

    @property
    def count(self) -> int:
        """The number of units, copies included."""
        return int(self.copies.sum()) if self.is_clustered else self.observations

    @cached_property
    def codes(self) -> np.ndarray:
        """The distinct unit to which each row belongs."""
        return np.arange(self.frequency.size) if self.cluster is None else self.cluster

    @cached_property
    def copies(self) -> np.ndarray:
        """How many there are of each distinct unit."""
        if self.cluster is None:
            return self.frequency.astype(np.int64)
        return (np.bincount(self.cluster, self.frequency) > 0).astype(np.int64)

    @cached_property
    def sequence(self) -> np.ndarray:
        """The units in order, with copies side by side."""
        return np.repeat(np.arange(self.copies.size), self.copies)

    # The rows' weights in a loss.

    @property
    def loss_weights(self) -> np.ndarray:
        """Each row's weight in the total loss."""
        return self.scale * self.frequency

    @cached_property
    def row_weights(self) -> np.ndarray:
        """Each row's weight in one copy of its unit."""
        return self.loss_weights if self.is_clustered else self.scale * self.present

    def weights(self, copies: np.ndarray) -> np.ndarray:
        """Each row's weight in data that hold so many copies of each distinct unit."""
        return self.row_weights * copies[self.codes]

    def without_unit(self, weights: np.ndarray, unit: int) -> np.ndarray:
        """These weights of the rows, once one copy of a unit is left out."""
        remaining = np.array(weights)
        if self.cluster is None:
            remaining[unit] -= self.scale[unit]
        else:
            remaining[self.cluster == unit] = 0
        return remaining

    @property
    def shares(self) -> np.ndarray:
        """Each row's share of a mean in which every unit counts equally."""
        sizes = 1 if self.cluster is None else np.bincount(self.cluster, self.frequency)[self.cluster]
        return self.frequency / sizes / self.count

    # Adding up by unit.

    def totals(self, values: np.ndarray) -> np.ndarray:
        """The weighted total over one copy of each distinct unit, from values with rows along the last axis."""
        weighted = np.where(self.row_weights != 0, values, 0) * self.row_weights
        if self.cluster is None:
            return weighted
        order = np.argsort(self.cluster, kind="stable")
        starts = np.searchsorted(self.cluster[order], np.arange(self.copies.size))
        return np.add.reduceat(weighted[..., order], starts, axis=-1)

    def scores_by_unit(self, scores: np.ndarray) -> np.ndarray:
        """Each distinct unit's score, from the rows' scores shaped (rows, parameters), which include `scale`."""
        if self.cluster is None:
            return scores
        return np.column_stack([np.bincount(self.cluster, self.frequency * column) for column in scores.T])

    def score_covariance(self, scores: np.ndarray) -> np.ndarray:
        """Σ s sᵀ over the units: the sampling covariance of the total of centred scores (White 1982).

        The rows' scores are shaped (rows, parameters), and include `scale`.
        """
        by_unit = self.scores_by_unit(scores)
        if self.is_clustered:
            return by_unit.T @ by_unit
        return by_unit.T * self.frequency @ by_unit

    # Resampling.

    def resample(self, seed: int, index: int) -> np.ndarray:
        """The rows' weights in one bootstrap resample, which the same seed and index give again."""
        rng, count = np.random.default_rng([seed, index]), self.count
        if count > 4 * self.copies.size:
            return self.weights(rng.multinomial(count, self.copies / count))
        return self.weights(np.bincount(rng.choice(self.sequence, count), minlength=self.copies.size))

    def balanced_resamples(
        self, count: int, size: int | None, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        """The rows' frequencies in `count` resamples of `size` units, by default as many as the data have.

        The resamples are dealt from one shuffled pack that holds every unit equally often. That is the balanced
        bootstrap (Davison, Hinkley and Schechtman 1986), which takes nearly all chance out of the pooled mean.
        """
        size = size or self.count
        pack = self.copies * -(-count * size // self.count)
        for _ in range(count):
            if pack.sum() > _LARGEST_URN:
                dealt = rng.multinomial(size, self.copies / self.count)
            else:
                dealt = rng.multivariate_hypergeometric(pack, size)
                pack = pack - dealt
            yield 1.0 * dealt if self.cluster is None else self.frequency * dealt[self.cluster]

    def halves(self, count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """The rows' frequencies in `count` random halves of the units, each followed by the other half.

        An estimate varies over these as over bootstrap resamples, and no unit is repeated.
        """
        for done in range(0, count, 2):
            half = self.hold_out(self.count // 2, rng)
            yield from (half, self.frequency - half)[: count - done]

    def hold_out(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """How many copies of each row lie in `count` units, drawn without replacement.

        Frequencies give the very choice that the expanded table would.
        """
        if self.cluster is not None:
            chosen = rng.choice(np.unique(self.cluster), count, replace=False)
            return self.frequency * np.isin(self.cluster, chosen)
        if count > 10**7:
            return rng.multivariate_hypergeometric(self.copies, count).astype(float)
        positions = rng.choice(self.observations, count, replace=False)
        rows = np.searchsorted(np.cumsum(self.frequency), positions, side="right")
        return np.bincount(rows, minlength=self.frequency.size).astype(float)


def checked_frequencies(column: pd.Series) -> np.ndarray:
    """How many copies each row stands for, from the user's column."""
    values = pd.Series(pd.to_numeric(column, errors="coerce")).astype("float64").to_numpy()
    is_invalid = ~np.isfinite(values) | (values < 0) | (values != np.floor(values))
    if is_invalid.any():
        raise DataError(
            f"frequency{_column_name(column)} needs whole numbers of 0 or more, but has "
            f"{other_values(column, is_invalid)}. It counts copies of a row; survey weights are not supported."
        )
    if not values.any():
        raise DataError(f"frequency{_column_name(column)} is 0 in every row, which leaves no rows.")
    return values


def other_values(column: pd.Series, is_invalid: np.ndarray) -> str:
    """A phrase for a column's invalid values: `3 other values (first: 2.5 in row 14)`."""
    first = int(np.argmax(is_invalid))
    value = column.iloc[first]
    shown = f"{value:.15g}" if isinstance(value, float) else value
    return f"{plural(int(is_invalid.sum()), 'other value')} (first: {shown} in row {column.index[first]})"


def _cluster_codes(column: pd.Series) -> np.ndarray:
    """Number the clusters from 0, in the order in which they first appear."""
    codes = pd.factorize(column)[0]
    is_missing = codes < 0
    if is_missing.any():
        raise DataError(
            f"cluster{_column_name(column)} is missing in {plural(int(is_missing.sum()), 'row')} "
            f"(first: row {column.index[int(is_missing.argmax())]})."
        )
    return codes


def _column_name(column: pd.Series) -> str:
    return "" if column.name is None else f' column "{column.name}"'
