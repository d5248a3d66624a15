"""Decide whether the rows agree with the family's noise, and if they do not, learn it from their residuals.

    y = centre + unit × spread(x) × z,    z ~ shape

The unit is the family's sd where that varies between rows. A positive response is taken on the log scale.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.polynomial.hermite_e import hermevander
from scipy.special import expit, logit

from postbayes._models.noise.spread import FEWEST_ROWS, Spread, Variables, fit_spread

_FITTED_VALUE, _FAMILY_SD = "(fitted value)", "(family's sd)"
_ODDS_FOR_THE_FAMILY = 4
_TAIL_ROWS = 10
_MAX_KNOTS = 31
_CRITICAL_Z = 2.8
"""A moment of the Normal scores is wrong if it is so many standard errors out."""


@dataclass(frozen=True)
class Expected:
    """What a fit expects of some rows.

    Attributes:
        centre: The posterior mean of each row's mean.
        sd: The family's sd.
        support: The least and the greatest value that each row can take.
        predictors: What else the spread may depend on.
    """

    centre: np.ndarray
    sd: np.ndarray
    support: tuple[np.ndarray, np.ndarray]
    predictors: Variables

    def only(self, rows: np.ndarray) -> "Expected":
        """What the fit expects of some of the rows."""
        predictors = {name: values[rows] for name, values in self.predictors.items()}
        low, high = self.support
        return Expected(self.centre[rows], self.sd[rows], (low[rows], high[rows]), predictors)

    def variables(self) -> Variables:
        """All that the spread may depend on."""
        return {_FITTED_VALUE: self.centre, _FAMILY_SD: self.sd, **self.predictors}

    def unit(self, is_scaled: bool, is_logged: bool) -> np.ndarray:
        """What each row's residual is divided by."""
        if not is_scaled:
            return np.ones(len(self.centre))
        return self.sd / self.centre if is_logged else self.sd


@dataclass(frozen=True)
class ObservedRows:
    """The fitted rows.

    Attributes:
        y: The responses.
        expected: What the fit expects of them.
        centre_variance: The posterior variance of each one's mean.
        scores: Their quantile residuals under the family; NaN if it has none.
        copies: How many rows each stands for.
        is_discounted: Whether the fit all but ignored it.
        is_count: Whether the family is discrete.
    """

    y: np.ndarray
    expected: Expected
    centre_variance: np.ndarray
    scores: np.ndarray
    copies: np.ndarray
    is_discounted: np.ndarray
    is_count: bool = False


@dataclass(frozen=True)
class Shape:
    """The quantile function of standardised residuals, kept as a few averages that give away no single row.

    It is straight between its knots on the logit scale, with an exponential tail beyond each end.

    Attributes:
        levels: The knots' probabilities, in rising order.
        knots: Each is the mean of a run of at least five residuals.
        tail_scales: The mean distance beyond the first knot, and beyond the last.
        tail_rows: How many rows each of those means rests on.
    """

    levels: tuple[float, ...]
    knots: tuple[float, ...]
    tail_scales: tuple[float, float]
    tail_rows: float

    @classmethod
    def of(cls, z: np.ndarray, copies: np.ndarray, at_floor: np.ndarray, at_ceiling: np.ndarray) -> Self:
        """Summarise residuals. One at the response's floor or ceiling is censored: it might have gone further."""
        order, count = np.argsort(z), copies.sum()
        z, masses = z[order], copies[order] / count
        masses = _kaplan_meier(masses, at_ceiling[order])
        masses = _kaplan_meier(masses[::-1], at_floor[order][::-1])[::-1]
        cumulative, integral = np.append(0, np.cumsum(masses)), np.append(0, np.cumsum(masses * z))

        def mean_between(low: np.ndarray | list[float], high: np.ndarray | list[float]) -> np.ndarray:
            area = np.interp(high, cumulative, integral) - np.interp(low, cumulative, integral)
            return area / np.subtract(high, low)

        tail_rows = max(float(np.clip(count / 5, FEWEST_ROWS, _TAIL_ROWS)), count / 2000)
        edges = _run_edges(tail_rows, count) / count
        knots = mean_between(edges[:-1], edges[1:])
        # The mean of k order statistics from the j-th on has the expected level (j + (k − 1) / 2) / (n + 1).
        levels = (count * (edges[:-1] + edges[1:]) + 1) / 2 / (count + 1)

        # Beyond an end knot, the outermost row counts as the next one does, and so as a censored exponential.
        one_row, inner = 1 / count, (edges[0] + edges[1]) / 2
        beyond = mean_between([one_row, 1 - inner], [inner, 1 - one_row])
        second_outermost = mean_between([one_row, 1 - 2 * one_row], [2 * one_row, 1 - one_row])
        rows = float(count * inner - 1)
        scales = np.abs(beyond - knots[[0, -1]]) + np.abs(second_outermost - knots[[0, -1]]) / rows
        tail_scales = tuple(scales.round(2).tolist())
        return cls(tuple(levels.tolist()), tuple(knots.round(2).tolist()), tail_scales, rows)

    def quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        """The residual below which each of these shares lies.

        A tail's scale β is known from m rows only, so its predictive quantile is β m ((p₀ / p)^(1/m) − 1).
        """
        inside = np.interp(logit(probabilities), logit(self.levels), self.knots)
        rarity = np.maximum([self.levels[0] / probabilities, (1 - self.levels[-1]) / (1 - probabilities)], 1)
        below, above = self.tail_rows * (rarity ** (1 / self.tail_rows) - 1)
        return inside - self.tail_scales[0] * below + self.tail_scales[1] * above


def _kaplan_meier(masses: np.ndarray, is_censored: np.ndarray) -> np.ndarray:
    """Kaplan and Meier's masses: each censored row shares its own among the later rows. The last keeps its own."""
    remaining = np.cumsum(masses[::-1])[::-1]
    hazards = np.where(is_censored, 0, masses / np.maximum(remaining, 1e-300))
    hazards[-1] = 1
    return masses.sum() * hazards * np.append(1, np.cumprod(1 - hazards)[:-1])


def _run_edges(tail_rows: float, count: float) -> np.ndarray:
    """The ranks that cut the rows between the two tails into runs, which are shortest near the tails."""
    wanted = count * expit(np.linspace(logit(tail_rows / count), 0, _MAX_KNOTS // 2 + 1))
    lower = [tail_rows]
    for rank in wanted[1:-1]:
        if lower[-1] + FEWEST_ROWS <= rank <= (count - FEWEST_ROWS) / 2:
            lower.append(rank)
    return np.array([*lower, *(count - rank for rank in reversed(lower))])


@dataclass(frozen=True)
class Noise:
    """The noise that the residuals show. It is a few dozen numbers, none of them about a single row.

    Attributes:
        spread: How its size varies.
        shape: Its distribution at a spread of 1.
        is_scaled: Whether it is in units of the family's sd.
        is_logged: Whether it adds to the logarithm of the response.
        is_count: Whether new responses are rounded.
        limits: The floor and the ceiling at which many responses are tied, or else infinite.
    """

    spread: Spread
    shape: Shape
    is_scaled: bool
    is_logged: bool
    is_count: bool
    limits: tuple[float, float]

    def responses(self, centres: np.ndarray, expected: Expected, levels: np.ndarray) -> np.ndarray:
        """New responses, from each row's mean under each draw, shaped (rows, draws), and the noise's levels."""
        spread = self.spread.at(expected.variables(), len(centres))
        size = spread * expected.unit(self.is_scaled, self.is_logged)
        noise = size[:, None] * self.shape.quantiles(levels)
        values = centres * np.exp(noise) if self.is_logged else centres + noise
        if self.is_count:
            # A count's interval includes both its ends, so plain rounding would cover too much.
            values = np.round(values - 0.25 * np.sign(levels - 0.5)) + 0.0  # Adding 0 turns −0 into 0.
        low, high = expected.support
        return np.clip(np.clip(values, *self.limits), low[:, None], high[:, None])

    def stored(self) -> dict[str, Any]:
        """The noise as plain data."""
        return asdict(self)

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        """The reverse of `stored`."""
        parts = {"spread": Spread.restored(stored["spread"]), "shape": Shape(**stored["shape"])}
        return cls(**{**stored, **parts})


def learn_noise(rows: ObservedRows) -> Noise | None:
    """The noise of a clean row, or None if the family's own will do or the rows are too few to tell."""
    believed = rows.copies * ~rows.is_discounted
    if believed.sum() < 3 * FEWEST_ROWS or _agrees_with_family(rows, believed):
        return None
    y, expected = rows.y, rows.expected
    low, high = expected.support
    is_logged = not rows.is_count and bool(np.all((low == 0) & (high == np.inf) & (y > 0)))
    is_scaled = sds_differ(expected.unit(True, is_logged))
    unit = expected.unit(is_scaled, is_logged)
    if is_logged:
        residuals = np.log(y / expected.centre) / unit
        centre_variance = rows.centre_variance / (unit * expected.centre) ** 2
    else:
        residuals = (y - expected.centre) / unit
        centre_variance = rows.centre_variance / unit**2
    if not residuals[believed > 0].any():
        return None
    spread, local, believed = _spread_of_clean_rows(rows, residuals, believed)

    # The fit has moved towards each row: Var(residual) = Var(noise) − Var(fitted mean).
    z = residuals / local
    squared_spread = np.maximum(local**2, np.average(local**2, weights=believed))
    variance = squared_spread * np.average(z**2, weights=believed)
    z = z * np.sqrt(1 + np.minimum(centre_variance / variance, 3))

    limits = (-np.inf, np.inf) if rows.is_count else (_tied_floor(y, believed), -_tied_floor(-y, believed))
    at_floor, at_ceiling = y <= np.maximum(low, limits[0]), y >= np.minimum(high, limits[1])
    is_kept = believed > 0
    shape = Shape.of(z[is_kept], believed[is_kept], at_floor[is_kept], at_ceiling[is_kept])
    return Noise(spread, shape, is_scaled, is_logged, rows.is_count, limits)


def _spread_of_clean_rows(
    rows: ObservedRows, residuals: np.ndarray, believed: np.ndarray
) -> tuple[Spread, np.ndarray, np.ndarray]:
    """The spread, its value at each row, and the copies of each row that are believed in the end."""
    # The mean size of a small count's residual says little of its tail, where its sd does.
    power, variables = 2 if rows.is_count else 1, rows.expected.variables()
    spread, local = fit_spread(residuals, believed, variables, power=power)
    # A row that looked gross beside the family's noise may be ordinary beside its own.
    for _ in range(3 if rows.is_discounted.any() else 0):
        kept = rows.copies * (~rows.is_discounted | _within_tails(residuals / local, rows.copies))
        if np.array_equal(kept, believed):
            break
        believed = kept
        spread, local = fit_spread(residuals, believed, variables, power=power)
    return spread, local, believed


def missing_predictors(spread: Spread, predictors: Variables) -> list[str]:
    """The predictors that the spread depends on, and that are not among these."""
    known = {_FITTED_VALUE, _FAMILY_SD, *predictors}
    return sorted({term.variable for term in spread.terms} - known)


def sds_differ(sd: np.ndarray) -> bool:
    """Whether the rows' sds are finite, and differ."""
    return bool(np.all((sd > 0) & (sd < np.inf)) and np.ptp(sd) > 1e-9 * sd.max())


def _tied_floor(y: np.ndarray, copies: np.ndarray) -> float:
    """The least response, if many rows are tied there and it is 0 or they pile up; otherwise −∞."""
    distinct, position = np.unique(y[copies > 0], return_inverse=True)
    counts = np.bincount(position, copies[copies > 0])
    if distinct.size < 2 or counts[0] < max(FEWEST_ROWS, 0.01 * counts.sum()):
        return -np.inf
    return float(distinct[0]) if distinct[0] == 0 or counts[0] > counts[1] else -np.inf


def _agrees_with_family(rows: ObservedRows, copies: np.ndarray) -> bool:
    """Whether the quantile residuals look standard Normal, and equally so for every kind of row.

    The means of the Hermite polynomials He₁ to He₄ test their centre, variance, skewness and kurtosis.
    """
    expected, has_scores = rows.expected, bool(np.isfinite(rows.scores).all())
    scores = rows.scores if has_scores else (rows.y - expected.centre) / expected.sd
    if not np.isfinite(scores).all() or not scores[copies > 0].any():
        return True
    leverage = np.minimum(np.nan_to_num(rows.centre_variance / expected.sd**2), 0.6)
    scores = np.clip(scores / np.sqrt(1 - leverage), -4, 4)
    moments = copies @ hermevander(scores, 4)[:, 1:] / np.sqrt(copies.sum() * np.array([1, 2, 6, 24]))
    if np.abs(moments if has_scores else moments[:2]).max() > _CRITICAL_Z:
        return False
    spread, _ = fit_spread(scores, copies, expected.variables(), odds=_ODDS_FOR_THE_FAMILY)
    return not spread.terms


def _within_tails(z: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Which residuals the tails of the others can explain.

    Each side gets an exponential tail beyond its 70% point, first from two quantiles that gross errors cannot
    move and then from the rows inside the cut. The cut lies where one row in 500 is expected beyond.
    """
    inside = np.ones(len(z), dtype=bool)
    for side in (z, -z):
        order = np.argsort(side)
        shares = np.cumsum(copies[order]) / copies.sum()
        low, start, high = np.interp([0.6, 0.7, 0.85], shares, side[order])
        scale, reach = (high - low) / np.log(0.4 / 0.15), np.log(0.3 / 0.002)
        for _ in range(3):
            tail = (side > start) & (side <= start + reach * scale)
            if tail.any():
                scale = np.average(side[tail] - start, weights=copies[tail])
        inside &= side <= start + reach * scale
    return inside
