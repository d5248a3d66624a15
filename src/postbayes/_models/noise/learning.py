"""Decide whether the rows agree with the family's noise, and if they do not, learn it from their residuals.

    y = centre + unit × spread(x) × z,    z ~ shape

The unit is the family's sd where that varies between rows. A positive response is taken on the log scale.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.polynomial.hermite_e import hermevander

from postbayes._models.noise.shape import Shape, within_tails
from postbayes._models.noise.spread import FEWEST_ROWS, Spread, Variables, fit_spread

_FITTED_VALUE, _FAMILY_SD = "(fitted value)", "(family's sd)"
_ODDS_FOR_THE_FAMILY = 4
_CLEAR = 2.8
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
        """The same for some of the rows."""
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
class Rows:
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
        size = self.spread.at(expected.variables(), len(centres)) * expected.unit(
            self.is_scaled, self.is_logged
        )
        noise = size[:, None] * self.shape.quantiles(levels)
        values = centres * np.exp(noise) if self.is_logged else centres + noise
        if self.is_count:
            # A count's interval includes both its ends, so plain rounding would cover too much.
            values = np.round(values - 0.25 * np.sign(levels - 0.5))
        low, high = expected.support
        return np.clip(np.clip(values, *self.limits), low[:, None], high[:, None])

    def stored(self) -> dict[str, Any]:
        """The noise as plain data."""
        return asdict(self)

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        """The reverse of `stored`."""
        return cls(
            **{**stored, "spread": Spread.restored(stored["spread"]), "shape": Shape(**stored["shape"])}
        )


def learn_noise(rows: Rows) -> Noise | None:
    """The noise of a clean row, or None if the family's own will do or the rows are too few to tell."""
    believed = rows.copies * ~rows.is_discounted
    if believed.sum() < 3 * FEWEST_ROWS or _agrees_with_family(rows, believed):
        return None
    expected, variables = rows.expected, rows.expected.variables()
    low, high = expected.support
    is_logged = not rows.is_count and bool(np.all((low == 0) & (high == np.inf) & (rows.y > 0)))
    is_scaled = varies(expected.unit(True, is_logged))
    unit = expected.unit(is_scaled, is_logged)
    residuals = (np.log(rows.y / expected.centre) if is_logged else rows.y - expected.centre) / unit
    uncertainty = rows.centre_variance / (unit * expected.centre if is_logged else unit) ** 2
    if not residuals[believed > 0].any():
        return None

    # The mean size of a small count's residual says little of its tail, where its sd does.
    power = 2 if rows.is_count else 1
    spread, local = fit_spread(residuals, believed, variables, power=power)
    # A row that looked gross beside the family's noise may be ordinary beside its own.
    for _ in range(3 if rows.is_discounted.any() else 0):
        kept = rows.copies * (~rows.is_discounted | within_tails(residuals / local, rows.copies))
        if np.array_equal(kept, believed):
            break
        believed = kept
        spread, local = fit_spread(residuals, believed, variables, power=power)

    # The fit has moved towards each row: Var(residual) = Var(noise) − Var(fitted mean).
    z = residuals / local
    variance = np.maximum(local**2, np.average(local**2, weights=believed)) * np.average(
        z**2, weights=believed
    )
    z = z * np.sqrt(1 + np.minimum(uncertainty / variance, 3))

    limits = (-np.inf, np.inf) if rows.is_count else (_floor(rows.y, believed), -_floor(-rows.y, believed))
    at_floor, at_ceiling = rows.y <= np.maximum(low, limits[0]), rows.y >= np.minimum(high, limits[1])
    kept = believed > 0
    shape = Shape.of(z[kept], believed[kept], at_floor[kept], at_ceiling[kept])
    return Noise(spread, shape, is_scaled, is_logged, rows.is_count, limits)


def lacking(spread: Spread, predictors: Variables) -> list[str]:
    """The predictors that the spread depends on, and that are not among these."""
    known = {_FITTED_VALUE, _FAMILY_SD, *predictors}
    return sorted({term.variable for term in spread.terms} - known)


def varies(sd: np.ndarray) -> bool:
    """Whether the rows' sds are finite, and differ."""
    return bool(np.all((sd > 0) & (sd < np.inf)) and np.ptp(sd) > 1e-9 * sd.max())


def _floor(y: np.ndarray, copies: np.ndarray) -> float:
    """The least response, if many rows are tied there and it is 0 or they pile up; otherwise −∞."""
    distinct, position = np.unique(y[copies > 0], return_inverse=True)
    counts = np.bincount(position, copies[copies > 0])
    is_common = distinct.size > 1 and counts[0] >= max(FEWEST_ROWS, 0.01 * counts.sum())
    return float(distinct[0]) if is_common and (distinct[0] == 0 or counts[0] > counts[1]) else -np.inf


def _agrees_with_family(rows: Rows, copies: np.ndarray) -> bool:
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
    if np.abs(moments if has_scores else moments[:2]).max() > _CLEAR:
        return False
    return not fit_spread(scores, copies, expected.variables(), odds=_ODDS_FOR_THE_FAMILY)[0].terms
