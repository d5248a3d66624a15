"""Score tests of a mixed model, made on its posterior draws, and so alike for every family and structure of groups.

If the model is right, one draw of φ and the effects is as good as the truth (Johnson 2007): given it, the rows are
independent, and so are the effects. So a statistic z of independent residuals has the variance 1 at each draw. Its
mean over the draws is a score of the marginal likelihood (Fisher's identity), and by the law of total variance

    Var(E[z | y]) = 1 − E Var(z | y),

which is how the test allows for all that was fitted. Arrays by row are shaped (rows, draws).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.special import chdtrc

from postbayes._checks.mixed.fit import MixedFit
from postbayes._models.mixed.coordinates import Effects, Points
from postbayes._models.mixed.model import Factor, Mixed, adder
from postbayes._models.regression.families.base import LINKS

LEVEL = 0.005
"""The chance of a false alarm from each check, however many tests it makes."""

_FEWEST_DRAWS, _MOST_DRAWS = 16, 256
_TERMS = 2**20

_LEAST_SHARE = 0.2
"""The share of a statistic's variance that the draws leave is too uncertain to be taken as less."""

_CONFIRMING_LEVEL = 0.05
_TINY = 1e-300


class Evidence(NamedTuple):
    """The chance of so large a statistic if the model is right, and the size of what it measures."""

    p_value: float
    size: float


def _chance(total: np.ndarray, variance: np.ndarray, third: np.ndarray | float = 0.0) -> float:
    """The upper tail area of a statistic's mean, from its value and its second and third cumulants at each draw.

    The tail is that of a χ² with the same cumulants (Pearson 1959), whose df shrink with the variance.
    """
    if not np.all(variance > 0):
        return 1.0
    z, error = total / np.sqrt(variance), np.sqrt(2 / total.size)
    fitted_share = z.var(ddof=1)
    share = max(1 - fitted_share * (1 - 2 * error), _LEAST_SHARE) + fitted_share / z.size
    df = 8 * min(share, 1) / max(np.mean(third / variance**1.5), 0.01) ** 2
    return float(chdtrc(df, max(df + z.mean() * np.sqrt(2 * df / share), 0)))


class _Terms:
    """Terms of mean 0 that are independent at each draw, with the variances that the model gives them."""

    def __init__(self, values: np.ndarray, variances: np.ndarray, copies: np.ndarray) -> None:
        self.values, self.copies, squares = values, copies, values**2
        variances = variances * (copies @ squares) / (copies @ variances + _TINY)
        self._observed, self._expected = ([v, v * v, v * v * v] for v in (squares, variances))

    def alike_within(self, codes: np.ndarray, x: np.ndarray | None = None) -> Evidence:
        """Test for an effect that multiplies x and varies by these codes, as Lin (1997) does.

        With w = x × the term, a level's (Σ w)² − Σ w² has the mean 0. With v the variance of w, it has

            κ₂ = 2 ((Σ v)² − Σ v²),    κ₃ = 8 ((Σ v)³ − 3 Σ v Σ v² + 2 Σ v³).

        Uneven noise and rare events make those too small, so the test must be confirmed with w² for v. The size is
        the sd of the levels' totals over the model's, which is about the factor on the standard error of x.
        """
        x, count = np.ones(codes.size) if x is None else x, int(codes.max()) + 1
        first, *even = (adder(codes, count, self.copies * x**power) for power in (1, 2, 4, 6))
        observed, expected = (
            [by_level @ power for by_level, power in zip(even, powers, strict=True)]
            for powers in (self._observed, self._expected)
        )
        has_pairs = np.bincount(codes, self.copies * (x != 0)) > 1
        if has_pairs.sum() < 2:
            return Evidence(1.0, 1.0)
        # Levels with much information count alike, so that a few cannot decide.
        weights = has_pairs[:, None] / (expected[0] + np.median(expected[0][has_pairs], axis=0) + _TINY)
        excess = np.sum(weights * ((first @ self.values) ** 2 - observed[0]), axis=0)

        def chance(v: np.ndarray, squares: np.ndarray, cubes: np.ndarray) -> float:
            v, squares, cubes = weights * v, weights**2 * squares, weights**2 * weights * cubes
            third = 8 * np.sum(v * (v * v - 3 * squares) + 2 * cubes, axis=0)
            return _chance(excess, 2 * np.sum(v * v - squares, axis=0), third)

        p_value = chance(*expected)
        if p_value < _CONFIRMING_LEVEL and (confirming := chance(*observed)) > _CONFIRMING_LEVEL:
            p_value = confirming
        ratio = np.mean(excess / (np.sum(weights * observed[0], axis=0) + _TINY))
        return Evidence(p_value, float(np.sqrt(max(1 + ratio, 0))))

    def follow(self, x: np.ndarray) -> Evidence:
        """A two-sided test of a trend in x, which may differ by draw. The size is the change for an sd of x."""
        shares = self.copies / self.copies.sum()
        x = x.reshape(len(x), -1) - shares @ x
        spread = np.sqrt(shares @ x**2)
        total = np.einsum("r,rn,rn->n", self.copies, np.broadcast_to(x, self.values.shape), self.values)
        variance = self.copies @ x**2 * (shares @ self._observed[0])
        third = self.copies @ (x * x * x) * self._third_moment
        p_value = 2 * min(_chance(total, variance, third), _chance(-total, variance, -third))
        return Evidence(p_value, float(np.mean(total / (self.copies.sum() * spread + _TINY))))

    @cached_property
    def _third_moment(self) -> np.ndarray:
        return self.copies @ (self._observed[0] * self.values) / self.copies.sum()


@dataclass(frozen=True, eq=False)
class ScoreTests:
    """The tests of one posterior. Rows and effects that were discounted take no part."""

    model: Mixed
    points: Points
    effects: Effects

    @classmethod
    def of(cls, fit: MixedFit) -> Self:
        """The tests on as many draws as the table's size allows."""
        most = int(np.clip(_TERMS // len(fit.model.x), _FEWEST_DRAWS, _MOST_DRAWS))
        is_whole = fit.model.weights == fit.task.problem.frequency
        model = replace(fit.model, weights=fit.model.weights * is_whole)
        return cls(model, fit.points(most), fit.effects(most))

    # Missing terms.

    def slope(self, factor: Factor, x: np.ndarray) -> Evidence | None:
        """Test whether the slope of x varies by group. None if x does not vary within groups."""
        within = self._within(factor, x)
        return self._scores.alike_within(factor.codes, within) if within.any() else None

    def varies_within(self, factor: Factor, x: np.ndarray) -> bool:
        """Whether x varies within any of a factor's groups."""
        return bool(self._within(factor, x).any())

    def unit(self, codes: np.ndarray) -> Evidence:
        """Test whether the rows that share one of these codes share an effect."""
        return self._scores.alike_within(codes)

    def coarser_unit(self, position: int, codes: np.ndarray) -> Evidence:
        """The same, for codes that hold whole groups of a factor, whose effects would take in the shared one."""
        factor = self.model.factors[position]
        of_group = np.zeros(factor.count, dtype=np.intp)
        of_group[factor.codes] = codes
        return self._first_effects(position).alike_within(of_group)

    def group_means(self, position: int, x: np.ndarray) -> Evidence:
        """Test whether a factor's effects follow the groups' means of x (Mundlak 1978). The size is a correlation."""
        means = self._group_means(self.model.factors[position], x)
        if np.ptp(means) <= 1e-9 * np.ptp(x):
            return Evidence(1.0, 0.0)
        return self._first_effects(position).follow(means)

    def neighbours(self, factor: Factor, first: np.ndarray, second: np.ndarray) -> Evidence:
        """Test whether these pairs of rows, each within a group, are alike. The size is their correlation."""
        by_group = factor.adder(self.model.weights)
        information = by_group @ self._information / (by_group.sum(axis=1)[:, None] + _TINY)
        scale = np.sqrt(information + np.median(information, axis=0) + _TINY)[factor.codes[first]]
        earlier, later = self._scores.values[first] / scale, self._scores.values[second] / scale
        products = earlier * later
        total = products.sum(axis=0)
        correlation = np.mean(total / (np.sum(earlier**2 + later**2, axis=0) / 2 + _TINY))
        return Evidence(_chance(total, np.sum(products**2, axis=0)), float(correlation))

    # The noise. The size of each test is the sd of the noise's scale, as a share of its mean.

    @property
    def has_free_noise(self) -> bool:
        """Whether the rows' Pearson residuals all have one distribution, of a scale that is fitted."""
        family = self.model.rows.family
        return not family.is_discrete and family.support[1] == np.inf

    def noise_by_group(self, factor: Factor) -> Evidence:
        """Test whether some groups are noisier than others, as Levene (1960) does."""
        p_value, ratio = self._sizes.alike_within(factor.codes)
        rows = np.bincount(factor.codes, self.model.weights)
        others = rows @ (rows - 1) / rows.sum() + _TINY
        variance = np.average(self._sizes.values**2, axis=0, weights=self.model.weights).mean()
        return Evidence(p_value, float(np.sqrt(max(ratio**2 - 1, 0) * variance / others)))

    def noise_by(self, x: np.ndarray | None) -> Evidence:
        """Test whether the noise follows x, or else the fitted mean, or its distance from the middle (Glejser 1969)."""
        x = self._eta if x is None else x
        centred = x - np.average(x, axis=0, weights=self.model.weights)
        limit = 3 * np.sqrt(np.average(centred**2, axis=0, weights=self.model.weights))
        centred = centred.clip(-limit, limit)
        p_value, size = min(self._sizes.follow(centred), self._sizes.follow(np.abs(centred)))
        return Evidence(2 * p_value, abs(size))

    def dispersion(self) -> Evidence | None:
        """Dean's (1992) test of Poisson and binomial counts, with Pearson's dispersion. None for other rows."""
        rows, mean = self.model.rows, self._mean
        if rows.family.extras or rows.family.is_binary:
            return None
        trials = np.full(len(mean), np.inf) if rows.trials is None else np.maximum(rows.trials, 1)
        copies, pairs = self.model.weights * (trials > 1), (1 - 1 / trials)[:, None]
        if not copies.any():
            return None
        chance, mean = (0, mean) if rows.trials is None else (mean, mean * trials[:, None])
        residuals, variance = rows.y[:, None] - mean, mean * (1 - chance) + _TINY
        # Rows of a small variance have wild terms, and count for less.
        weights = variance / (1 + variance)
        excess = (residuals**2 - variance - (1 - 2 * chance) * residuals) / (1 + variance)
        third = pairs * weights**2 * (8 * weights + 4 * (1 - 2 * chance) ** 2 / (1 + variance))
        p_value = _chance(copies @ excess, 2 * copies @ (pairs * weights**2), copies @ third)
        return Evidence(p_value, float(1 + np.mean(copies @ excess / (copies @ weights))))

    # What they are made of.

    @cached_property
    def _eta(self) -> np.ndarray:
        eta = self.model.fixed_predictor(self.points.coefficients)
        for factor, own in zip(self.model.factors, self.effects, strict=True):
            eta += factor.predictor(own)
        return np.where(self._is_present, eta, eta[np.argmax(self._is_present)])

    @property
    def _is_present(self) -> np.ndarray:
        return self.model.weights[:, None] > 0

    @cached_property
    def _mean(self) -> np.ndarray:
        return LINKS[self.model.rows.link].mean(self._eta)

    @cached_property
    def _derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows' scores in η and their information, in a unit whose sixth power cannot overflow."""
        first, second = self.model.rows.derivatives(self._eta, self.points.extras)
        first, second = np.where(self._is_present, first, 0), np.where(self._is_present, second.clip(0), 0)
        unit = second.mean(axis=0) + _TINY
        return first / np.sqrt(unit), second / unit

    @property
    def _information(self) -> np.ndarray:
        return self._derivatives[1]

    @cached_property
    def _scores(self) -> _Terms:
        return _Terms(*self._derivatives, self.model.weights)

    @cached_property
    def _sizes(self) -> _Terms:
        """Each Pearson residual's size over the mean size, less 1. Far ones are pulled in."""
        rows, copies, mean = self.model.rows, self.model.weights, self._mean
        sd = np.sqrt(rows.family.variance(mean.ravel())).reshape(mean.shape)
        sizes = np.where(self._is_present, np.abs(rows.modelled_value[:, None] - mean) / sd, 0)
        sizes = np.minimum(sizes, 5 * np.average(sizes, axis=0, weights=copies))
        return _Terms(sizes / np.average(sizes, axis=0, weights=copies) - 1, np.ones(sizes.shape), copies)

    def _first_effects(self, position: int) -> _Terms:
        """The first effect of each of a factor's groups, in units of its sd."""
        factor = self.model.factors[position]
        is_usual = np.bincount(factor.codes, self.model.weights, factor.count) > 0
        if factor.extra is not None:
            is_usual &= ~factor.extra.any(axis=(0, 1))
        values = self.effects[position][0].T / self.points.roots[position][0, 0]
        return _Terms(values * is_usual[:, None], np.ones(values.shape), 1.0 * is_usual)

    def _within(self, factor: Factor, x: np.ndarray) -> np.ndarray:
        """x less its group's mean, over its range."""
        within = (x - self._group_means(factor, x)[factor.codes]) / (np.ptp(x) + _TINY)
        return np.where((np.abs(within) > 1e-9) & (self.model.weights > 0), within, 0)

    def _group_means(self, factor: Factor, x: np.ndarray) -> np.ndarray:
        trials = self.model.rows.trials
        by_group = factor.adder(self.model.weights * (1 if trials is None else trials))
        return by_group @ x / (by_group.sum(axis=1) + _TINY)
