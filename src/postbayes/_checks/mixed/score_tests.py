"""Score tests of a mixed model, made on its posterior draws, and so alike for every family and structure of groups.

Arrays by row are shaped (rows, draws).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from postbayes._checks.mixed.fit import MixedFit
from postbayes._checks.mixed.score_statistics import TINY, Evidence, Residuals, tail_area
from postbayes._models.mixed.coordinates import Effects, Points
from postbayes._models.mixed.model import Factor, Mixed
from postbayes._models.regression.families.links import LINKS

LEVEL = 0.005
"""The chance of a false alarm from each check, however many tests it makes."""

_FEWEST_DRAWS, _MOST_DRAWS = 16, 256
_ROWS_TIMES_DRAWS = 2**20


@dataclass(frozen=True, eq=False)
class ScoreTests:
    """The tests of one posterior. Rows and effects that were discounted take no part."""

    model: Mixed
    points: Points
    effects: Effects

    @classmethod
    def of(cls, fit: MixedFit) -> Self:
        """The tests on as many draws as the table's size allows."""
        draws = int(np.clip(_ROWS_TIMES_DRAWS // len(fit.model.x), _FEWEST_DRAWS, _MOST_DRAWS))
        has_full_weight = fit.model.weights == fit.task.problem.frequency
        model = replace(fit.model, weights=fit.model.weights * has_full_weight)
        return cls(model, fit.points(draws), fit.effects(draws))

    # Missing terms.

    def varies_within(self, factor: Factor, x: np.ndarray) -> bool:
        """Whether x varies within any of a factor's groups."""
        return bool(self._within(factor, x).any())

    def slope(self, factor: Factor, x: np.ndarray) -> Evidence:
        """Test whether the slope of x varies by group."""
        return self._scores.share_an_effect(factor.codes, self._within(factor, x))

    def unit(self, codes: np.ndarray) -> Evidence:
        """Test whether the rows that share one of these codes share an effect."""
        return self._scores.share_an_effect(codes)

    def coarser_unit(self, position: int, codes: np.ndarray) -> Evidence:
        """The same, for codes that hold whole groups of a factor, whose effects would take in the shared one."""
        code_of_group = self.model.factors[position].holders(codes)
        return self._first_effects(position).share_an_effect(code_of_group)

    def group_means(self, position: int, x: np.ndarray) -> Evidence:
        """Test whether a factor's effects follow the groups' means of x (Mundlak 1978). The size is a correlation."""
        means = self._group_means(self.model.factors[position], x)
        if np.ptp(means) <= 1e-9 * np.ptp(x):
            return Evidence(1.0, 0.0)
        return self._first_effects(position).follow(means)

    def neighbours(self, factor: Factor, first: np.ndarray, second: np.ndarray) -> Evidence:
        """Test whether these pairs of rows, each within a group, are alike. The size is their correlation."""
        scores, information = self._derivatives
        mean_information = factor.means(information, self.model.weights)
        # Groups with much information count alike, so that a few cannot decide.
        scale = np.sqrt(mean_information + np.median(mean_information, axis=0) + TINY)[factor.codes[first]]
        earlier, later = scores[first] / scale, scores[second] / scale

        products = earlier * later
        total = products.sum(axis=0)
        squares = np.sum(earlier**2 + later**2, axis=0) / 2
        correlation = float(np.mean(total / (squares + TINY)))
        return Evidence(tail_area(total, np.sum(products**2, axis=0)), correlation)

    # The noise. The size of each test is the sd of the noise's scale, as a share of its mean.

    @property
    def has_free_noise(self) -> bool:
        """Whether the rows' Pearson residuals all have one distribution, of a scale that is fitted."""
        family = self.model.rows.family
        return not (family.is_discrete or family.is_quasi) and family.support[1] == np.inf

    def noise_by_group(self, factor: Factor) -> Evidence:
        """Test whether some groups are noisier than others, as Levene (1960) does."""
        p_value, ratio = self._sizes.share_an_effect(factor.codes)
        # ratio² = 1 + (a row's companions in its group) × (the variance between groups) / (the whole variance).
        counts = np.bincount(factor.codes, self.model.plain().weights)
        companions = counts @ (counts - 1) / counts.sum()
        between = max(ratio**2 - 1, 0) * self._average(self._sizes.values**2).mean() / (companions + TINY)
        return Evidence(p_value, float(np.sqrt(between)))

    def noise_by(self, x: np.ndarray) -> Evidence:
        """Test whether the noise follows x, or its distance from its mean (Glejser 1969)."""
        centred = x - self._average(x)
        limit = 3 * np.sqrt(self._average(centred**2))
        centred = centred.clip(-limit, limit)
        p_value, size = min(self._sizes.follow(centred), self._sizes.follow(np.abs(centred)))
        return Evidence(2 * p_value, abs(size))

    def dispersion(self) -> Evidence | None:
        """Dean's (1992) test of Poisson and binomial counts, with Pearson's dispersion. None for other rows."""
        rows = self.model.rows
        if rows.family.extras or rows.family.is_binary:
            return None
        # A Poisson count is a binomial one of endless trials, each with no chance.
        trials, chance, mean = np.full(len(rows.y), np.inf), 0.0, self._mean
        if rows.trials is not None:
            trials = np.maximum(rows.trials, 1)
            chance, mean = self._mean, self._mean * trials[:, None]
        copies = self.model.weights * (trials > 1)
        if not copies.any():
            return None
        residuals, variance = rows.y[:, None] - mean, mean * (1 - chance) + TINY

        # Each row's score has the mean 0, and these cumulants.
        scores = (residuals**2 - (1 - 2 * chance) * residuals) / variance - 1
        second = 2 * (1 - 1 / trials)[:, None]
        third = second * (4 + 2 * (1 - 2 * chance) ** 2 / variance)

        # Rows of a small variance have wild scores, and count for less.
        weights = variance / (1 + variance)
        total = copies @ (weights * scores)
        p_value = tail_area(total, copies @ (weights**2 * second), copies @ (weights * weights**2 * third))
        return Evidence(p_value, float(1 + np.mean(total / (copies @ weights))))

    # What they are made of.

    @cached_property
    def predictor(self) -> np.ndarray:
        """The linear predictor η, effects included. A row that takes no part has that of one which does."""
        eta = self.model.predictor(self.points.coefficients, self.effects)
        return np.where(self._takes_part, eta, eta[np.argmax(self._takes_part)])

    @property
    def _takes_part(self) -> np.ndarray:
        return self.model.weights[:, None] > 0

    def _average(self, values: np.ndarray) -> np.ndarray:
        return np.average(values, axis=0, weights=self.model.weights)

    @cached_property
    def _mean(self) -> np.ndarray:
        return LINKS[self.model.rows.link].mean(self.predictor)

    @cached_property
    def _derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows' scores in η and their information, in a unit whose sixth power cannot overflow."""
        scores, information = self.model.rows.derivatives(self.predictor, self.points.extras)
        scores = np.where(self._takes_part, scores, 0)
        information = np.where(self._takes_part, information.clip(0), 0)
        unit = information.mean(axis=0) + TINY
        return scores / np.sqrt(unit), information / unit

    @cached_property
    def _scores(self) -> Residuals:
        return Residuals(*self._derivatives, self.model.weights)

    @cached_property
    def _sizes(self) -> Residuals:
        """Each Pearson residual's size over the mean size, less 1. Far ones are pulled in."""
        plain, mean = self.model.plain(), self._mean
        rows, weights = plain.rows, plain.weights
        sd = np.sqrt(rows.family.variance(mean.ravel())).reshape(mean.shape)
        sizes = np.where(weights[:, None] > 0, np.abs(rows.modelled_value[:, None] - mean) / sd, 0)
        sizes = np.minimum(sizes, 5 * np.average(sizes, axis=0, weights=weights))
        return Residuals(
            sizes / np.average(sizes, axis=0, weights=weights) - 1, np.ones(sizes.shape), weights
        )

    def _first_effects(self, position: int) -> Residuals:
        """The first effect of each of a factor's groups, in units of its sd."""
        factor = self.model.factors[position]
        is_usual = np.bincount(factor.codes, self.model.weights, factor.count) > 0
        if factor.extra is not None:
            is_usual &= ~factor.extra.any(axis=(0, 1))
        values = self.effects[position][0].T / self.points.roots[position][0, 0]
        return Residuals(values * is_usual[:, None], np.ones(values.shape), is_usual.astype(float))

    def _within(self, factor: Factor, x: np.ndarray) -> np.ndarray:
        """x less its group's mean, over its range."""
        within = (x - self._group_means(factor, x)[factor.codes]) / (np.ptp(x) + TINY)
        return np.where((np.abs(within) > 1e-9) & (self.model.weights > 0), within, 0)

    def _group_means(self, factor: Factor, x: np.ndarray) -> np.ndarray:
        weights = self.model.weights
        if self.model.rows.trials is not None:
            weights = weights * self.model.rows.trials
        return factor.means(x[:, None], weights)[:, 0]
