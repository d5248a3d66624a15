"""Stand-ins for censored values, so that the rough fits, which know nothing of censoring, can read every row.

They come from a robust linear fit with logistic noise, on a scale on which the response is unbounded. That noise has
closed forms and a concave likelihood, and its tails lie between the Normal's and the extreme value's. The stand-ins set
only starts, the scales of default priors and suspicions of errors: no posterior reads them.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, log_expit

from postbayes._data import scales
from postbayes._data.formulas import Known
from postbayes._data.formulas.known import EXACT, INTERVAL, LEFT, RIGHT
from postbayes._engines import newton
from postbayes._models.regression.families.base import Family
from postbayes._models.regression.least_squares import mm_estimate, trimmed_fits

LOGISTIC_MAD = scales.NORMAL_MAD * np.log(3)
"""What `scales.mad` gives for logistic noise of scale 1."""

_FAR = 7.0
"""A row so many logistic scales out, where the tail area is a thousandth, has no say in the fit."""

_RIDGE = 0.05
"""It keeps finite the coefficient of a level with no events."""

_EXTREME_VALUE_SCALE = 1.4
"""At this scale the extreme-value distribution has the quartile range of the standard logistic."""

_WIDEST = 40.0
"""An open end lies so many scales from the fit."""


class Bounds(NamedTuple):
    """The ends between which each row lies, on the scale of the family's usual link. An exact row's are equal."""

    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def of(cls, family: Family, y: np.ndarray, known: Known, offset: np.ndarray | float) -> Self:
        """The rows' ends less an offset. An end on the edge of the family's support is open."""
        low, high = family.support

        def transformed(ends: np.ndarray | None, is_open: np.ndarray, infinity: float) -> np.ndarray:
            ends = y if ends is None else np.where(known.censoring == INTERVAL, ends, y)
            is_open = is_open | (ends <= low) | (ends >= high)
            values = family.linearise(np.where(is_open, y, ends), None, family.links[0])
            return np.where(is_open, infinity, values - offset)

        lower = transformed(known.lower, known.censoring == LEFT, -np.inf)
        return cls(lower, transformed(known.upper, known.censoring == RIGHT, np.inf))

    @property
    def is_closed(self) -> np.ndarray:
        """Whether each row has two ends."""
        return np.isfinite(self.lower) & np.isfinite(self.upper)

    def are_near(self, fitted: np.ndarray, scale: float, weights: np.ndarray) -> np.ndarray:
        """Which rows are not far out. If few rows have events, those all lie low, and so may lie further."""
        below, above = (
            _FAR - np.log(np.average(np.isfinite(end), weights=weights) + 1e-12) for end in self[::-1]
        )
        return (self.upper > fitted - below * scale) & (self.lower < fitted + above * scale)


def fit_logistic(x: np.ndarray, bounds: Bounds, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """The fitted values and the noise's scale, by maximum likelihood on the rows that are not far out.

    The first judge of that is a trimmed fit which takes each row to lie at an end.
    """
    ends = np.where(
        np.isfinite(bounds.upper), bounds.upper, np.where(np.isfinite(bounds.lower), bounds.lower, 0)
    )
    level, unit = scales.median(ends, weights), scales.spread(ends, weights) or 1.0
    x = np.column_stack([np.ones(len(x)), x[:, np.ptp(x, axis=0) > 0]])
    target = (ends - level) / unit
    fitted = np.full(ends.size, level)
    if weights.sum() > x.shape[1] + 1:
        fitted += unit * x @ mm_estimate(x, target, weights, trimmed_fits(x, target, weights)[0])

    # If most rows are censored at about one time, only the others show the size of the noise.
    scale = scales.spread(ends - fitted, weights) / LOGISTIC_MAD
    if weights @ bounds.is_closed > 0:
        scale = max(scale, scales.median(np.abs(ends - fitted)[bounds.is_closed], weights[bounds.is_closed]))
    scale = max(scale, 1e-7 * unit)

    is_near = np.zeros(ends.size, dtype=bool)
    for _ in range(4):
        was_near, is_near = is_near, bounds.are_near(fitted, scale, weights)
        if np.array_equal(was_near, is_near):
            break
        standardised = Bounds(*((end[is_near] - fitted[is_near]) / scale for end in bounds))
        coefficients, precision = _maximise(x[is_near], standardised, weights[is_near])
        scale = max(scale / precision, 1e-7 * unit)
        fitted = fitted + scale * x @ coefficients
    return fitted, scale


def _maximise(x: np.ndarray, bounds: Bounds, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """The γ and h at which z = h y − xᵀγ is likeliest to be standard logistic. The problem is concave (Olsen 1978).

    A row's probability is F(b) − F(a) = F(b) F(−a) (1 − exp(a − b)), and an exact row's density is h F(z) F(−z).
    """
    has_lower, has_upper = (weights * np.isfinite(end) for end in bounds)
    lower, upper = (np.nan_to_num(end, posinf=0, neginf=0) for end in bounds)
    minus_a, b = np.column_stack([x, -lower]), np.column_stack([-x, upper])
    widths = np.maximum(upper - lower, 1e-9)[bounds.is_closed]
    ridge = np.append(np.full(x.shape[1], _RIDGE), 0)
    ridge[0] /= 100

    def evaluate(_: np.ndarray, points: np.ndarray) -> newton.Derivatives:
        (point,) = points
        value, gradient, curvature = -ridge @ point**2 / 2, -ridge * point, np.diag(ridge)
        for columns, counts in ((minus_a, has_lower), (b, has_upper)):
            z = columns @ point
            value += counts @ log_expit(z)
            gradient = gradient + counts * expit(-z) @ columns
            curvature = curvature + columns.T * (counts * expit(z) * expit(-z)) @ columns

        # A Gamma(2, 1) prior bounds h if all the rows are one-sided.
        h, counts = point[-1], weights[bounds.is_closed]
        ratios = widths / np.expm1(h * widths)
        value += counts @ np.log(-np.expm1(-h * widths)) + np.log(h) - h
        gradient[-1] += counts @ ratios + 1 / h - 1
        curvature[-1, -1] += counts @ (ratios * (ratios + widths)) + h**-2
        return np.array([value if h > 0 else -np.inf]), gradient[None], curvature[None]

    def should_stop(point: np.ndarray, move: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return np.sum(move * gradient, axis=1) < 1e-3

    (point,) = newton.maximise(evaluate, np.eye(b.shape[1])[-1:], should_stop, max_steps=40).point
    return point[:-1], float(point[-1])


def impute(family: Family, bounds: Bounds, fitted: np.ndarray, scale: float) -> np.ndarray:
    """A value for each row, from the noise between its ends.

    The quantiles follow the golden ratio through the censored rows, in the order of their ends. So they are spread
    evenly, and do not depend on the order of the table. None is so extreme as to look like an error. For that reason
    the log of a Weibull or gamma value, whose upper tail is short, gets extreme-value noise of the logistic's spread.
    """
    rows = np.flatnonzero(bounds.lower < bounds.upper)
    rows = rows[np.lexsort((fitted[rows], bounds.lower[rows], bounds.upper[rows]))]
    levels = 0.02 + 0.96 * ((0.5 + np.arange(rows.size) * (np.sqrt(5) - 1) / 2) % 1)
    z = np.array([(end[rows] - fitted[rows]) / scale for end in bounds]).clip(-_WIDEST, _WIDEST)

    # The cumulative hazard H = −log P(Z > z) of the value is a standard exponential, between those of the ends.
    has_short_tail = family.links[0] == "log"
    first, last = np.log(2) * np.exp(z / _EXTREME_VALUE_SCALE) if has_short_tail else np.logaddexp(0, z)
    hazards = first - np.log1p(levels * np.expm1(first - last))
    drawn = (
        _EXTREME_VALUE_SCALE * np.log(hazards / np.log(2)) if has_short_tail else np.log(np.expm1(hazards))
    )

    values = bounds.lower.copy()
    values[rows] = (fitted[rows] + scale * drawn).clip(bounds.lower[rows], bounds.upper[rows])
    return values


def information_shares(bounds: Bounds, fitted: np.ndarray, scale: float) -> np.ndarray:
    """Each row's observed information about its location, f(a) + f(b), over the ⅓ that an uncensored row expects."""
    a, b = ((end - fitted) / scale for end in bounds)
    return 3 * (expit(a) * expit(-a) + expit(b) * expit(-b))


def with_values(family: Family, y: np.ndarray, known: Known, values: np.ndarray) -> tuple[np.ndarray, Known]:
    """The responses with these values, on the scale of `Bounds`, in the censored rows; and what is then known."""
    low, high = family.support
    with np.errstate(over="ignore"):
        imputed = family.centre(values, family.links[0]).clip(
            max(low + 1e-150, -1e150), min(high - 1e-15, 1e150)
        )
    uncensored = known._replace(censoring=None, lower=None, upper=None, entry=None)
    return np.where(known.censoring == EXACT, y, imputed), uncensored
