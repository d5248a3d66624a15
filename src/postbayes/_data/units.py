"""How the rows were gathered: which of them are independent, and how much each one counts.

A unit is one copy of a row or, if there are clusters, one cluster. Strata, a second clustering or an order in time
tie the units to one another, as their `groupings` say. Whatever counts units, adds up scores by unit, resamples them
or leaves them out asks `Units`, so another way of gathering rows is added here.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from postbayes._data import side_columns
from postbayes._data.absorbed.leverage import Crossing, EffectLeverage
from postbayes._data.groupings import Grouping, combine
from postbayes._data.resampling import Blocks, Clusters, Crossed, Resampler, Strata
from postbayes._errors import plural

SideColumns = Mapping[str, pd.Series]

FEWEST_PANEL_PERIODS = 4
"""With fewer, shocks that a panel's units share cannot be measured, and only the clusters count."""

_LABELS = ("cluster", "second_cluster", "period", "stratum", "stratum_size")

_LARGEST_URN = 10**9 - 1
"""NumPy cannot draw without replacement from more."""


@dataclass(frozen=True, eq=False)
class Units:
    """The sampling design of some rows. Every array has one entry for each row.

    Attributes:
        index: The rows' labels.
        frequency: How many copies each row stands for; 0 for a masked row.
        scale: A factor on each row's loss that does not change how many observations there are.
        cluster: The code of each row's cluster, counted from 0. It and the next four are None where they do not apply.
        second_cluster: The same for a second clustering, which crosses the first.
        period: The rank of each row's time among the distinct times.
        stratum: The code of each row's stratum. No cluster lies in two.
        stratum_size: How many units were drawn in the row's stratum, with those that have no row here.
        is_weighted: Whether `scale` holds sampling weights, scaled to a mean of 1.
        effects: What absorbed fixed effects take of the rows' noise, if there are any.
    """

    index: pd.Index
    frequency: np.ndarray
    scale: np.ndarray
    cluster: np.ndarray | None = None
    second_cluster: np.ndarray | None = None
    period: np.ndarray | None = None
    stratum: np.ndarray | None = None
    stratum_size: np.ndarray | None = None
    is_weighted: bool = False
    effects: EffectLeverage | None = None

    @classmethod
    def of(cls, frequency: np.ndarray, cluster: np.ndarray | None = None) -> Self:
        """The design of rows that have no labels but their positions."""
        return cls(pd.RangeIndex(frequency.size), frequency, np.ones(frequency.size), cluster)

    @classmethod
    def plain(cls, index: pd.Index) -> Self:
        """Independent rows that each count once."""
        return cls(index, np.ones(len(index)), np.ones(len(index)))

    # Other designs, made from this one.

    def with_side_columns(self, side: SideColumns, sampled: SideColumns | None = None) -> Self:
        """The design that the user describes, by a value for each row under the names in `SIDE_COLUMNS`.

        A row of weight 0 is masked. If some rows have been dropped, `sampled` has the columns as they were before,
        since a stratum's size counts every cluster that was drawn.
        """
        units = self
        if "frequency" in side:
            units = units.with_frequency(
                units.frequency * side_columns.checked_frequencies(side["frequency"])
            )
        if "weights" in side:
            units = units._with_weights(side_columns.checked_weights(side["weights"]))
        present = units.present
        if not present.any():
            return units
        kept = side if present.all() else {name: column.loc[present] for name, column in side.items()}

        labels = _design_labels(kept, sampled or side)
        for name, values in labels.items():  # A masked row is given the first label.
            labels[name] = np.full(present.size, values[0])
            labels[name][present] = values
        return replace(units, **labels)

    def _with_weights(self, weights: np.ndarray) -> Self:
        frequency = self.frequency * (weights > 0)
        mean = np.average(weights, weights=frequency) if frequency.any() else 1.0
        return replace(self, frequency=frequency, scale=self.scale * weights / mean, is_weighted=True)

    def with_frequency(self, frequency: np.ndarray) -> Self:
        """The same rows with so many copies of each."""
        return replace(self, frequency=frequency)

    def with_effects(self, effects: EffectLeverage) -> Self:
        """The same rows, once fixed effects have been absorbed."""
        return replace(self, scale=self.scale * effects.factor, effects=effects)

    def independent(self) -> Self:
        """The same rows, treated as independent of one another. They keep their weights."""
        return replace(self, **dict.fromkeys(_LABELS))

    def take(self, rows: np.ndarray) -> Self:
        """The design of some rows, chosen by position or by a mask."""
        arrays = {name: getattr(self, name) for name in ("frequency", "scale", *_LABELS)}
        taken = {name: values[rows] for name, values in arrays.items() if values is not None}
        return replace(
            self, index=pd.Index(self.index[rows]), effects=self.effects and self.effects.take(rows), **taken
        )

    # Describing.

    @property
    def are_independent(self) -> bool:
        """Whether each copy of a row was drawn on its own, with or without weights."""
        return self.cluster is None and self.period is None and self.stratum is None

    @property
    def arguments(self) -> list[str]:
        """The arguments of `fit` that describe this design, apart from `frequency`."""
        is_given = {
            "cluster": self.cluster is not None,
            "time": self.period is not None,
            "weights": self.is_weighted,
            "strata": self.stratum is not None,
        }
        return [name for name in is_given if is_given[name]]

    def describe(self) -> str:
        """The design in a few words, such as `weighted, 30 clusters, 15 strata`. Empty for plain rows."""

        def distinct(codes: np.ndarray) -> int:
            return int(np.count_nonzero(np.bincount(codes, self.frequency)))

        parts = ["weighted"] if self.is_weighted else []
        if self.cluster is not None:
            crossed = "" if self.second_cluster is None else f" × {distinct(self.second_cluster):,}"
            parts.append(f"{self.count:,}{crossed} clusters")
        if self.period is not None:
            parts.append(plural(distinct(self.period), "period"))
        if self.stratum is not None:
            count = distinct(self.stratum)
            parts.append("1 stratum" if count == 1 else f"{count:,} strata")
        return ", ".join(parts)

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

    @property
    def design_scale(self) -> np.ndarray:
        """`scale` without the factor that fixed effects put in it."""
        return self.scale if self.effects is None else self.scale / self.effects.factor

    @property
    def effective_frequency(self) -> np.ndarray:
        """The frequencies times any sampling weights, scaled to add up to Kish's effective number of rows."""
        if not self.is_weighted:
            return self.frequency
        weights = self.frequency * self.design_scale
        return weights * weights.sum() / (weights @ self.design_scale)

    @property
    def population_frequency(self) -> np.ndarray:
        """Whole numbers in proportion to the rows' shares of the population, for medians and the like."""
        if not self.is_weighted:
            return self.frequency
        return self.frequency * np.maximum(np.round(1024 * self.design_scale), 1)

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

    @cached_property
    def groupings(self) -> tuple[Grouping, ...]:
        """The groupings whose sums of squares estimate a variance.

        Independent rows have none, and most designs one. Two clusterings and a panel have three: the clusters, the
        second clusters or the periods, and the overlap of those two.
        """
        if self.stratum is not None and self.stratum_size is not None:
            return (Grouping.of_strata(self.codes, self.stratum, self.stratum_size),)
        if self.cluster is None:
            return () if self.period is None else (Grouping.of_periods(self.period, is_panel=False),)
        first = Grouping.of_clusters(self.cluster)
        if self.second_cluster is not None:
            second = Grouping.of_clusters(self.second_cluster)
        elif self.period is not None and self.period.max() + 1 >= FEWEST_PANEL_PERIODS:
            second = Grouping.of_periods(self.period, is_panel=True)
        else:
            return (first,)
        return first, second, second.within(self.cluster)

    @cached_property
    def crossings(self) -> dict[Grouping, Crossing | None]:
        """For each of the `groupings`, the levels of any fixed effects that cross its units."""
        effects = self.effects
        return {
            way: effects and effects.crossing(way, self.frequency, self.design_scale)
            for way in self.groupings
        }

    def score_covariance(self, scores: np.ndarray) -> np.ndarray:
        """The sampling covariance of the total of centred scores: Σ s sᵀ over independent units (White 1982).

        The rows' scores are shaped (rows, parameters), and include `scale`. Nothing allows for small samples.
        """
        if self.are_independent:
            return scores.T * self.frequency @ scores
        parts = [grouping.covariance(grouping.adder(self.frequency) @ scores) for grouping in self.groupings]
        return parts[0] if len(parts) == 1 else combine(*parts)

    # Resampling.

    @property
    def is_crossed(self) -> bool:
        """Whether the clusters cross other clusters, or periods."""
        return len(self.groupings) > 1

    @cached_property
    def resampler(self) -> Resampler | None:
        """What draws the rows' weights if the design ties the units together. None if they are independent."""
        if self.stratum is not None and self.stratum_size is not None:
            return Strata.of(self.codes, self.stratum, self.stratum_size, self.present)
        if self.is_crossed:
            second = self.groupings[1]
            return Crossed(
                Clusters(self.codes), Blocks(second) if second.is_series else Clusters(second.codes)
            )
        return Blocks(self.groupings[0]) if self.period is not None and self.cluster is None else None

    @property
    def cells(self) -> np.ndarray:
        """Each row's cell. The design's variance depends on nothing but the cells' totals."""
        return self.groupings[-1].codes if self.groupings else self.codes

    def with_fewer_cells(self, most: int) -> Self:
        """The design with crossed clusters and periods merged, until they form at most so many cells.

        Its variance allows for all the same correlations, and has fewer degrees of freedom.
        """
        if not self.is_crossed or self.groupings[-1].count <= most:
            return self
        first, second, _ = self.groupings
        count = min(second.count, max(math.isqrt(most), most // first.count))
        merged = replace(self, cluster=first.codes % (most // count))
        if second.is_series:
            return replace(merged, period=second.codes * count // second.count)
        return replace(merged, second_cluster=second.codes % count)

    def random_weights(self, rng: np.random.Generator) -> np.ndarray:
        """The rows' weights in one draw of the Bayesian bootstrap."""
        if self.resampler is None:
            return self.weights(rng.gamma(self.copies))
        return self.loss_weights * self.resampler.weights(rng, 1)[0]

    def resample(self, seed: int, index: int) -> np.ndarray:
        """The rows' weights in one bootstrap resample, which the same seed and index give again."""
        rng, count = np.random.default_rng([seed, index]), self.count
        if self.resampler is not None:
            return self.scale * self._resample_design(self.resampler, rng)
        if count > 4 * self.copies.size:
            return self.weights(rng.multinomial(count, self.copies / count))
        return self.weights(np.bincount(rng.choice(self.sequence, count), minlength=self.copies.size))

    def balanced_resamples(
        self, count: int, size: int | None, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        """The rows' frequencies in `count` resamples of `size` units, by default as many as the data have.

        The resamples are dealt from one shuffled pack that holds every unit equally often. That is the balanced
        bootstrap (Davison, Hinkley and Schechtman 1986), which takes nearly all chance out of the pooled mean.
        Those of a design that ties the units together are drawn independently, and take no `size`.
        """
        if self.resampler is not None:
            yield from (self._resample_design(self.resampler, rng) for _ in range(count))
            return
        size = size or self.count
        pack = self.copies * -(-count * size // self.count)
        for _ in range(count):
            if pack.sum() > _LARGEST_URN:
                dealt = rng.multinomial(size, self.copies / self.count)
            else:
                dealt = rng.multivariate_hypergeometric(pack, size)
                pack = pack - dealt
            yield 1.0 * dealt if self.cluster is None else self.frequency * dealt[self.cluster]

    def _resample_design(self, resampler: Resampler, rng: np.random.Generator) -> np.ndarray:
        """The rows' frequencies in one resample. One that has no rows, as a small subpopulation may, is drawn again."""
        while True:
            frequency = self.frequency * resampler.counts(rng)
            if frequency.any():
                return frequency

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


def _design_labels(side: SideColumns, sampled: SideColumns) -> dict[str, np.ndarray]:
    """Those of the `_LABELS` that the side columns give."""
    labels = {}
    for name in ("cluster", "second_cluster"):
        if name in side:
            labels[name] = side_columns.label_codes("cluster", side[name])
    if "time" in side:
        labels["period"] = side_columns.time_ranks(side["time"])
        side_columns.refuse_repeated_times(side["time"], labels["period"], side.get("cluster"))
    if "strata" in side:
        labels["stratum"] = side_columns.label_codes("strata", side["strata"])
        labels["stratum_size"] = _stratum_sizes(side["strata"], sampled)
        if "cluster" in side:  # Surveys often number the clusters afresh in each stratum.
            labels["cluster"] = side_columns.pair_codes(labels["stratum"], labels["cluster"])
    for name in labels.keys() & {"cluster", "second_cluster"}:
        side_columns.refuse_one_cluster(side[name], labels[name])
    return labels


def _stratum_sizes(strata: pd.Series, sampled: SideColumns) -> np.ndarray:
    """How many clusters, or else rows, were sampled in each of these rows' strata."""
    was_drawn = np.all([sampled[name].notna() for name in ("strata", "cluster") if name in sampled], axis=0)
    # These rows come first, so that their strata have the same codes as those that were drawn.
    both = pd.Series(pd.concat([strata, sampled["strata"].loc[was_drawn]], ignore_index=True))
    codes, drawn = np.split(side_columns.label_codes("strata", both), [len(strata)])
    if "cluster" in sampled:
        clusters = side_columns.label_codes("cluster", sampled["cluster"].loc[was_drawn])
        drawn = drawn[~pd.Index(side_columns.pair_codes(drawn, clusters)).duplicated()]
    return np.bincount(drawn)[codes]
