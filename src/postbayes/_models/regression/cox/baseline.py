"""The cumulative baseline hazard Λ of each stratum, with what it takes to draw it along with the coefficients.

At the estimate β̂, Λ(t) adds up the steps d / S (Breslow 1972, with Efron's ties). Away from it,

    log Λ(t) = log Λ̂(t) − G(t)ᵀ (β − β̂) / Λ̂(t) + √V(t) z / Λ̂(t),    G = ∫ x̄ dΛ̂,    V = ∫ dΛ̂ / S,

where z is a standard Normal. That is Tsiatis's (1981) variance, on the scale of `survfit(conf.type = "log-log")`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtri, stdtrit

from postbayes._data.units import Units
from postbayes._models.noise.spread import FEWEST_ROWS
from postbayes._models.problem import Problem
from postbayes._models.regression.cox.partial import Partial
from postbayes._models.regression.cox.risk_sets import RiskSets
from postbayes._models.regression.cox.rows import as_written

_MAX_KNOTS = 500
_DESIGN_TIMES = 16
"""A design's effect on V is measured at so many times, and interpolated."""

_UNITS_A_COEFFICIENT = 10
"""With fewer clusters, the correlation of Λ̂ with β̂ that they show is mostly chance."""


class Curve(NamedTuple):
    """One stratum's Λ, V and G, which rise in steps or along straight lines.

    Attributes:
        starts: The time at which each rise begins.
        times: That at which it ends. A step has the same.
        sums: Λ, V and each element of G after each rise, shaped (2 + coefficients, rises).
        end: The time up to which the stratum was followed.
    """

    starts: np.ndarray
    times: np.ndarray
    sums: np.ndarray
    end: float

    def at(self, times: np.ndarray) -> np.ndarray:
        """The `sums` at these times."""
        sums = np.pad(self.sums, [(0, 0), (1, 0)])
        done = np.searchsorted(self.times, times, side="right")
        is_rising = np.append(self.starts, np.inf)[done] < times
        rises, values = done[is_rising], sums[:, done]
        shares = (times[is_rising] - self.starts[rises]) / (self.times - self.starts)[rises]
        values[:, is_rising] += shares * (sums[:, rises + 1] - sums[:, rises])
        return values


@dataclass(frozen=True)
class Baseline:
    """The baseline hazards, for a row whose predictors less the `reference` give η = `level`.

    Attributes:
        coefficients: β̂.
        curve: Gives a stratum's curve from its label, which is empty if there are no strata. None if it has none.
        is_pooled: Whether the curves come from a file that has no rows.
    """

    coefficients: np.ndarray
    level: float
    curve: Callable[[str], Curve | None]
    is_pooled: bool

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        """The baseline that `FittedHazards.pooled` described."""
        cuts = np.cumsum(stored["sizes"], dtype=int)[:-1]
        pieces = zip(stored["strata"], np.split(stored["knots"], cuts, axis=1), stored["ends"], strict=False)
        curves = {label: Curve(knots[0], knots[1], knots[2:], end) for label, knots, end in pieces}
        return cls(stored["coefficients"], stored["level"], curves.get, is_pooled=True)

    def survival(
        self, curve: Curve, times: np.ndarray, coefficients: np.ndarray, z: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        """The map from a row's η under each draw to its survival, shaped (draws, times)."""
        sums = curve.at(times)
        divisor = np.where(sums[0] > 0, sums[0], 1)
        change = np.outer(z, np.sqrt(sums[1])) - (coefficients - self.coefficients) @ sums[2:]
        with np.errstate(divide="ignore"):
            log_hazard = np.log(sums[0]) - self.level + change / divisor
        return lambda eta: np.exp(-np.exp(np.minimum(eta[:, None] + log_hazard, 50)))


@dataclass(frozen=True)
class FittedHazards:
    """The fitted rows at β̂, from which each stratum's curve is made when it is first needed.

    Attributes:
        units: Their design, in which a row that was set aside has no copies.
        strata: Each row's position in `labels`.
        rate: The power to which the likelihood was raised, which divides V.
    """

    rows: Partial
    time: np.ndarray
    units: Units
    strata: np.ndarray
    labels: tuple[str, ...]
    rate: float

    @classmethod
    def of(
        cls,
        problem: Problem,
        reference: np.ndarray,
        coefficients: np.ndarray,
        is_kept: np.ndarray,
        rate: float,
    ) -> Self:
        """Those of a problem's kept rows."""
        built, time = as_written(problem), problem.y[0]
        units = problem.units.with_frequency(problem.frequency * is_kept)
        sets, offset = RiskSets.of(time, built.known, units.frequency), built.offset
        x = np.ascontiguousarray((built.x - reference).T)
        rows = Partial(sets, x, 0.0 if offset is None else offset, units.loss_weights, coefficients)
        if built.strata is None:
            return cls(rows, time, units, np.zeros(time.size, dtype=int), ("",), rate)
        return cls(rows, time, units, built.strata.codes, built.strata.levels, rate)

    @cached_property
    def baseline(self) -> Baseline:
        """The curves with a step at each event."""
        positions = {label: position for position, label in enumerate(self.labels)}

        @cache
        def curve(label: str) -> Curve | None:
            return self._curve(positions[label]) if label in positions else None

        return Baseline(self.rows.coefficients, self._level, curve, is_pooled=False)

    def pooled(self) -> dict[str, Any]:
        """What a file holds: curves in which every number pools `FEWEST_ROWS` rows or more."""
        counts = np.bincount(self.strata, self.units.frequency * self.rows.sets.is_event, len(self.labels))
        kept = np.flatnonzero(counts >= FEWEST_ROWS).tolist()
        curves = [self._pooled_curve(stratum) for stratum in kept]
        knots = [np.vstack([curve.starts, curve.times, curve.sums]) for curve in curves]
        return {
            "coefficients": self.rows.coefficients,
            "level": self._level,
            "strata": [self.labels[stratum] for stratum in kept],
            "sizes": [curve.times.size for curve in curves],
            "ends": [curve.end for curve in curves],
            "knots": np.hstack([np.zeros((4 + len(self.rows.x), 0)), *knots]),
        }

    @cached_property
    def _level(self) -> float:
        return float(np.average(self.rows.eta, weights=self.rows.weights))

    @cached_property
    def _term_strata(self) -> np.ndarray:
        return self.strata[self.rows.sets.rows]

    def _terms(self, stratum: int) -> np.ndarray:
        """A stratum's terms, from the earliest."""
        return np.arange(*np.searchsorted(self._term_strata, [stratum, stratum + 1]))[::-1]

    def _curve(self, stratum: int) -> Curve | None:
        rows, terms = self.rows, self._terms(stratum)
        if not terms.size:
            return None
        steps = rows.steps[terms]
        sums = np.cumsum([steps, steps / rows.totals[terms], *(steps * rows.means[:, terms])], axis=1)
        times = self.time[rows.sets.rows[terms]]
        ends_tie = np.append(times[1:] != times[:-1], True)
        times, sums = times[ends_tie], sums[:, ends_tie]
        if self.units.arguments and self.rate == 1:
            sums = self._under_design(stratum, times, sums)

        factor = np.exp(self._level - rows.level)
        sums *= factor
        sums[1] *= factor / self.rate
        end = float(self.time[(self.strata == stratum) & self.units.present].max())
        return Curve(times, times, sums, end)

    @cached_property
    def _influences(self) -> np.ndarray:
        """How far each row moves β̂."""
        return self.rows.score_residuals() @ np.linalg.pinv(self.rows.information(), hermitian=True)

    def _under_design(self, stratum: int, times: np.ndarray, sums: np.ndarray) -> np.ndarray:
        """The sums with the V that the design gives, and with Λ̂'s regression on β̂ taken into G.

        At fixed coefficients, a row moves Λ̂(t) by ∫ dM / S up to t.
        """
        rows, sets, units, size = self.rows, self.rows.sets, self.units, len(self.rows.x)
        chosen = np.unique(np.round((times.size - 1) * np.linspace(0, 1, _DESIGN_TIMES) ** 2).astype(int))
        columns = []
        for time in times[chosen]:
            jumps = ((self._term_strata == stratum) & (self.time[sets.rows] <= time)) / rows.totals
            columns.append(sets.means_by_event(jumps) - rows.risk * sets.sums_by_row(jumps * rows.steps))
        covariance = units.score_covariance(
            np.column_stack([self._influences, *columns]) * units.scale[:, None]
        )

        slopes, variances = np.zeros((size, chosen.size)), np.diag(covariance)[size:]
        count = min((grouping.rank for grouping in units.groupings), default=units.observations)
        if count >= _UNITS_A_COEFFICIENT * size:
            sds = np.sqrt(np.diag(covariance)[:size, None]) + 1e-300
            inverse = np.linalg.pinv(covariance[:size, :size] / sds / sds.T, hermitian=True)
            slopes = inverse @ (covariance[:size, size:] / sds) / sds
            variances = np.maximum(variances - np.sum(slopes * covariance[:size, size:], axis=0), 0)
        variances = variances * (stdtrit(count, 0.975) / ndtri(0.975)) ** 2

        def interpolated(ratios: np.ndarray) -> np.ndarray:
            return np.interp(np.arange(times.size), chosen, ratios)

        moved = [sums[0] * interpolated(slope / sums[0, chosen]) for slope in slopes]
        return np.vstack([sums[0], sums[1] * interpolated(variances / sums[1, chosen]), sums[2:] - moved])

    def _pooled_curve(self, stratum: int) -> Curve:
        """A curve whose rises each pool several events, at times that several events share or that average several."""
        curve = self._curve(stratum)
        assert curve is not None
        own = np.flatnonzero((self.strata == stratum) & self.units.present)
        own = own[np.argsort(self.time[own])]
        events = own[self.rows.sets.is_event[own]]
        positions = np.searchsorted(curve.times, self.time[events]).clip(max=curve.times.size - 1)
        counts = np.bincount(positions, self.units.frequency[events], curve.times.size).astype(int)
        ends = _ends_of_runs(counts)

        # A knot lies at the mean time of the events on either side of it, unless many share the run's last time.
        is_shared = counts[ends] >= FEWEST_ROWS
        nearby = _mean_of_copies(curve.times, counts, np.cumsum(counts)[ends] + FEWEST_ROWS // 2)
        knots = np.maximum.accumulate(np.where(is_shared, curve.times[ends], nearby))
        first_mean = np.average(curve.times[: ends[0] + 1], weights=counts[: ends[0] + 1])
        starts = np.append(max(2 * first_mean - knots[0], min(first_mean, 0)), knots[:-1])
        is_step = is_shared & (2 * counts[ends] >= np.diff(np.cumsum(counts)[ends], prepend=0))
        copies = self.units.frequency[own].astype(int)
        end = max(_mean_of_copies(self.time[own], copies, copies.sum()[None])[0], knots[-1])
        return Curve(np.where(is_step, knots, starts), knots, curve.sums[:, ends], float(end))


def _ends_of_runs(counts: np.ndarray) -> np.ndarray:
    """The last position of each run of enough events. Any that are left over join the last run."""
    totals, least = np.cumsum(counts), max(FEWEST_ROWS, counts.sum() // _MAX_KNOTS)
    ends = [int(np.searchsorted(totals, least))]
    while totals[-1] - totals[ends[-1]] >= least:
        ends.append(int(np.searchsorted(totals, totals[ends[-1]] + least)))
    return np.array([*ends[:-1], counts.size - 1])


def _mean_of_copies(values: np.ndarray, copies: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """With the values repeated so many times, the mean of the `FEWEST_ROWS` that come before each stop."""
    totals = np.cumsum(copies)
    places = np.minimum(stops, totals[-1])[:, None] - np.arange(FEWEST_ROWS)
    return values[np.searchsorted(totals, places)].mean(axis=1)
