"""Score statistics that are computed at each posterior draw, and the tail areas of their means.

If the model is right, one draw of φ and the effects is as good as the truth (Johnson 2007): given it, the rows are
independent, and so are the effects. So a statistic z of independent residuals has the variance 1 at each draw. Its
mean over the draws is a score of the marginal likelihood (Fisher's identity), and by the law of total variance

    Var(E[z | y]) = 1 − E Var(z | y),

which is how a test allows for all that was fitted.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import chdtrc

from postbayes._models.mixed.model import adder

TINY = 1e-300
"""Added to a divisor that is 0 where a group has no rows."""

_LEAST_VARIANCE = 0.2
"""Var(E[z | y]) is too uncertain to be taken as less than this."""

_LEAST_SKEWNESS = 0.01
"""A statistic with less is as good as Normal."""

_CONFIRMING_LEVEL = 0.05


class Evidence(NamedTuple):
    """The chance of so large a statistic if the model is right, and the size of what it measures."""

    p_value: float
    size: float


def tail_area(statistic: np.ndarray, variance: np.ndarray, third: np.ndarray | float = 0.0) -> float:
    """The upper tail area of a statistic's mean, from its value and its second and third cumulants at each draw."""
    if not np.all(variance > 0):
        return 1.0
    z = statistic / np.sqrt(variance)
    skewness = max(np.mean(third / variance**1.5), _LEAST_SKEWNESS)

    # Var(z | y) is taken two Monte Carlo errors below its estimate, and the mean's own error is added.
    over_draws = z.var(ddof=1)
    at_least = over_draws * (1 - 2 * np.sqrt(2 / z.size))
    variance_of_mean = max(1 - at_least, _LEAST_VARIANCE) + over_draws / z.size

    # A χ² has the skewness √(8 / df) (Pearson 1959). What was fitted takes away df as it does variance.
    df = 8 / skewness**2 * min(variance_of_mean, 1)
    chi_squared = df + np.sqrt(2 * df) * z.mean() / np.sqrt(variance_of_mean)
    return float(chdtrc(df, max(chi_squared, 0)))


class Residuals:
    """Residuals of mean 0 that are independent at each draw.

    Attributes:
        values: Shaped (rows, draws).
        copies: How often each row counts.
    """

    def __init__(self, values: np.ndarray, variances: np.ndarray, copies: np.ndarray) -> None:
        """The model gives the `variances` up to a factor, which is estimated."""
        self.values, self.copies = values, copies
        squares = values**2
        variances = variances * (copies @ squares) / (copies @ variances + TINY)
        self._observed, self._expected = _Powers.of(squares), _Powers.of(variances)

    def share_an_effect(self, codes: np.ndarray, x: np.ndarray | None = None) -> Evidence:
        """Test for an effect that varies by these codes, and multiplies any x, as Lin (1997) does.

        With w = x × the residual, each level adds (Σ w)² − Σ w² to the statistic, which has the mean 0. The size is
        the sd of the levels' totals over the model's, which is about the factor on the standard error of x.
        """
        if x is None:
            x = np.ones(codes.size)
        has_pairs = np.bincount(codes, self.copies * (x != 0)) > 1
        if has_pairs.sum() < 2:
            return Evidence(1.0, 1.0)
        totals = adder(codes, has_pairs.size, self.copies * x) @ self.values
        observed = self._observed.by_level(codes, self.copies, x)
        expected = self._expected.by_level(codes, self.copies, x)

        # Levels with much information count alike, so that a few cannot decide.
        typical = np.median(expected.first[has_pairs], axis=0)
        weights = has_pairs[:, None] / (expected.first + typical + TINY)
        excess = np.sum(weights * (totals**2 - observed.first), axis=0)

        # Uneven noise and rare events make the model's cumulants too small, so the observed ones must confirm them.
        p_value = tail_area(excess, *expected.cumulants(weights))
        confirming = tail_area(excess, *observed.cumulants(weights))
        if confirming > _CONFIRMING_LEVEL:
            p_value = max(p_value, confirming)

        inflation = 1 + np.mean(excess / (np.sum(weights * observed.first, axis=0) + TINY))
        return Evidence(p_value, float(np.sqrt(max(inflation, 0))))

    def follow(self, x: np.ndarray) -> Evidence:
        """A two-sided test of a trend in x, which may differ by draw. The size is the change for an sd of x."""
        count, squares = self.copies.sum(), self._observed.first
        x = x.reshape(len(x), -1)
        x = x - self.copies @ x / count
        total = self.copies @ (x * self.values)

        x_squares = self.copies @ x**2
        variance = x_squares * (self.copies @ squares) / count
        third = (self.copies @ (x * x * x)) * (self.copies @ (squares * self.values)) / count
        p_value = 2 * min(tail_area(total, variance, third), tail_area(-total, variance, -third))
        return Evidence(p_value, float(np.mean(total / (np.sqrt(count * x_squares) + TINY))))


class _Powers(NamedTuple):
    """v, v² and v³ for some variances v, or the sums of those."""

    first: np.ndarray
    second: np.ndarray
    third: np.ndarray

    @classmethod
    def of(cls, v: np.ndarray) -> Self:
        return cls(v, v * v, v * v * v)

    def by_level(self, codes: np.ndarray, copies: np.ndarray, x: np.ndarray) -> Self:
        """The sums of the powers of x² v."""
        count = int(codes.max()) + 1
        return self._make(
            adder(codes, count, copies * x ** (2 * power)) @ values for power, values in enumerate(self, 1)
        )

    def cumulants(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of the weighted total of (Σ w)² − Σ w² over the levels, where each w has the variance v.

        κ₂ = 2 ((Σ v)² − Σ v²),    κ₃ = 8 ((Σ v)³ − 3 Σ v Σ v² + 2 Σ v³).
        """
        v = weights * self.first
        squares = weights**2 * self.second
        cubes = weights * weights**2 * self.third
        return 2 * np.sum(v * v - squares, axis=0), 8 * np.sum(v * (v * v - 3 * squares) + 2 * cubes, axis=0)
