"""A working model with Normal rows and independent effects, which says what the rest predict for each row and group.

With M the posterior precision of the effects and the coefficients, an effect û of prior variance d and posterior
variance c = (M⁻¹)ⱼⱼ has the free share f = 1 − c / d. Its own rows, beside the fit of all else, put it at û / f with
the variance c / f. Neither depends on d, so they are the same whether or not the group was believed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse, special

from postbayes._models.mixed import small
from postbayes._models.mixed.laplace import factorise
from postbayes._models.mixed.model import Factor, Mixed
from postbayes._models.regression import rough_ratings
from postbayes._models.regression.families.links import LINKS
from postbayes._objective.robust.stepwise import Estimates

_PROBES = 16
"""The diagonal of M⁻¹ is exact if no unit has more groups of a factor. Beyond that, groups hardly covary."""

_LEAST_FREE = 1e-12
_LONGEST_STEP = 3.0
"""The longest step in a log rate or in log odds."""


class WorkingRows(NamedTuple):
    """Normal rows that stand for the model's.

    Attributes:
        response: On the scale of η, less the offset.
        information: The reciprocal of its variance, but for the dispersion.
        variance: That of the value which it stands for, likewise.
    """

    response: np.ndarray
    information: np.ndarray
    variance: np.ndarray


class WorkingFit(NamedTuple):
    """A fit of working rows.

    Attributes:
        eta: Each row's fitted value, less the offset.
        effects: For each factor, û shaped (columns, levels).
        own: For each factor, û / f and c / f, shaped as û.
        residuals: Each row's distance from what the other rows predict.
        uncertainty: The variance of that prediction.
    """

    eta: np.ndarray
    effects: list[np.ndarray]
    own: list[Estimates]
    residuals: np.ndarray
    uncertainty: np.ndarray


@dataclass(frozen=True, eq=False)
class Working:
    """The working model of a mixed one.

    Attributes:
        factors: The model's, with their columns made orthonormal: a level, a slope about the mean, and so on.
        bases: For each factor, the matrix that takes effects of those columns to the model's.
    """

    model: Mixed
    factors: tuple[Factor, ...]
    bases: tuple[np.ndarray, ...]

    @classmethod
    def of(cls, model: Mixed) -> Self:
        """The working model."""
        bases = []
        for factor in model.factors:
            gram = (factor.z.T * model.weights) @ factor.z / model.weights.sum()
            bases.append(np.linalg.inv(np.linalg.cholesky(gram + np.diag(1e-12 * np.diag(gram) + 1e-100))).T)
        factors = [replace(own, z=own.z @ basis) for own, basis in zip(model.factors, bases, strict=True)]
        return cls(model, tuple(factors), tuple(bases))

    @cached_property
    def linearised(self) -> WorkingRows:
        """The responses on the scale of the link, where no huge count can rule a fit."""
        rows = self.model.rows
        if rows.family.is_ordinal:
            return self.rows_at(np.zeros(rows.y.size))
        response = rows.family.linearise(rows.y, rows.trials, rows.link) - self.model.offset
        return WorkingRows(response, np.ones(response.size), np.ones(response.size))

    @property
    def is_linear(self) -> bool:
        """Whether the `linearised` rows serve throughout. A proportion pulls on a fit as its log odds do."""
        family = self.model.rows.family
        is_proportion = family.support == (0, 1) and not family.is_discrete
        return is_proportion or (family.has_constant_variance and self.model.rows.link == "identity")

    def rows_at(self, eta: np.ndarray) -> WorkingRows:
        """The rows of one step of Fisher scoring for the quasi-likelihood."""
        if self.is_linear:
            return self.linearised
        rows, offset, link = self.model.rows, self.model.offset, LINKS[self.model.rows.link]
        if rows.family.is_ordinal:
            score, information = rough_ratings.score_and_information(
                rows.link, rows.y, eta + offset, self.offsets
            )
            return WorkingRows(eta + score / information, information, information)
        if link.has_units:  # A row whose mean would be impossible stays at its own value.
            eta = np.where(rows.family.variance(link.mean(eta + offset)) > 0, eta, self.linearised.response)
        elif rows.link == "log":
            eta = np.clip(eta + offset, -100, 100) - offset
        else:
            eta = np.clip(eta + offset, *link.predictor(np.array([1e-6, 1 - 1e-6]))) - offset
        mean, derivative = link.mean(eta + offset), link.derivative(eta + offset)
        trials = 1.0 if rows.trials is None else np.maximum(rows.trials, 1e-9)
        variance = rows.family.variance(mean)
        response = eta + (rows.modelled_value - mean) / derivative
        return WorkingRows(response, trials * derivative**2 / variance, trials * variance)

    @cached_property
    def offsets(self) -> np.ndarray:
        """The offsets of an ordinal response's cutpoints, which stay at the rough fit's."""
        coordinates = self.model.coordinates
        return coordinates.values(np.zeros((1, coordinates.size)))["cutpoints"][0]

    def deviances(self, rows: np.ndarray, eta: np.ndarray) -> np.ndarray:
        """The Poisson or binomial deviances of these counts, at values of η shaped (rows, points)."""
        own = self.model.rows.take(rows)
        y, mean = own.y[:, None], LINKS[own.link].mean(eta + self.model.offset[rows, None])
        if own.trials is None:
            return 2 * special.kl_div(y, mean)
        trials = own.trials[:, None]
        return 2 * (special.kl_div(y, trials * mean) + special.kl_div(trials - y, trials * (1 - mean)))

    def step(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """The rows' η after a step of Fisher scoring, which is cut short where it could overshoot."""
        if self.is_linear or LINKS[self.model.rows.link].has_units:
            return end
        return start + np.clip(end - start, -_LONGEST_STEP, _LONGEST_STEP / 2)

    def fit(
        self,
        response: np.ndarray,
        precision: np.ndarray,
        variances: Sequence[np.ndarray],
        *,
        holds_coefficients: bool = False,
    ) -> WorkingFit:
        """Fit rows of this precision for each copy, with the effects' variances shaped (columns, levels).

        The coefficients may be held at 0, where the rough fit has them.
        """
        model, weights = self.model, precision * self.model.weights
        x = model.x[:, : 0 if holds_coefficients else None]
        columns = np.column_stack([x, response])
        prior = 1 / np.concatenate([own.T.ravel() for own in variances])
        roots = [self._root(*pair, weights) for pair in zip(self.factors, variances, strict=True)]
        loadings, diagonal = self._solve(roots, weights, prior, self._z.T @ (weights[:, None] * columns))

        # The coefficients are those of least squares on what the effects leave, with their prior as further rows.
        left = columns - self._z @ loadings
        products = (left.T * weights) @ left + (loadings.T * prior) @ loadings
        ridge = 0.05 if model.rows.family.has_fixed_unit(model.rows.link) else 1e-50
        covariance = np.linalg.inv(products[:-1, :-1] + np.diag(1e-10 * np.diag(products)[:-1] + ridge))
        combination = np.append(-covariance @ products[:-1, -1], 1)
        effects, residuals = loadings @ combination, left @ combination

        diagonal = diagonal + np.einsum("ia,ia->i", loadings[:, :-1] @ covariance, loadings[:, :-1])
        free = np.maximum(1 - prior * diagonal, _LEAST_FREE)
        own = zip(self._by_factor(effects / free), self._by_factor(np.abs(diagonal) / free), strict=True)

        variance = self._variance_of_effects(roots, precision)
        variance += np.abs(np.einsum("ia,ia->i", left[:, :-1] @ covariance, left[:, :-1]))
        free = np.maximum(1 - precision * variance, _LEAST_FREE)
        estimates = [Estimates(*pair) for pair in own]
        return WorkingFit(
            response - residuals, self._by_factor(effects), estimates, residuals / free, variance / free
        )

    def predictor(self, effects: Sequence[np.ndarray]) -> np.ndarray:
        """Σ z u, from effects shaped as in `WorkingFit`."""
        return self._z @ np.concatenate([own.T.ravel() for own in effects])

    @cached_property
    def _z(self) -> sparse.csr_array:
        first, *others = (factor.columns for factor in self.factors)
        return sparse.csr_array(sparse.hstack([first, *others])) if others else first

    def _by_factor(self, values: np.ndarray) -> list[np.ndarray]:
        ends = np.cumsum([factor.count * factor.size for factor in self.factors])
        parts = zip(np.split(values, ends[:-1]), self.factors, strict=True)
        return [part.reshape(factor.count, factor.size).T for part, factor in parts]

    @staticmethod
    def _root(factor: Factor, variances: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The Cholesky factor of each group's own block of M."""
        block = np.empty((factor.size, factor.size, factor.count))
        for a in range(factor.size):
            for b in range(a + 1):
                block[a, b] = np.bincount(
                    factor.codes, weights * factor.z[:, a] * factor.z[:, b], factor.count
                )
            block[a, a] = (1 + 1e-13) * block[a, a] + 1 / variances[a]
        return small.cholesky(block)

    def _solve(
        self, roots: list[np.ndarray], weights: np.ndarray, prior: np.ndarray, right: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """M⁻¹ times these columns, and the diagonal of M⁻¹, for the effects alone."""
        if len(roots) == 1:
            inverse = small.inverse_from(roots[0])
            solved = inverse.T @ right.reshape(self.factors[0].count, len(inverse), -1)
            return solved.reshape(right.shape), np.diagonal(inverse).ravel()
        matrix = (self._z.T * weights) @ self._z
        solver = factorise(matrix + sparse.diags_array(prior + 1e-13 * matrix.diagonal()))
        return solver.solve(right), np.einsum("ia,ia->i", self._probes, solver.solve(self._probes))

    @cached_property
    def _probes(self) -> np.ndarray:
        """Columns of ±1 that each pick many effects which hardly covary (Bekas, Kokiopoulou and Saad 2007)."""
        places, signs, taken = [], [], 0
        for factor in self.factors:
            units = self.model.units_of(factor)
            counts = np.bincount(units)
            ranks = np.argsort(np.argsort(units, kind="stable")) - (np.cumsum(counts) - counts)[units]
            places.append((taken + factor.size * (ranks % _PROBES)[:, None] + np.arange(factor.size)).ravel())
            signs.append(np.repeat((-1.0) ** (ranks // _PROBES), factor.size))
            taken = places[-1].max() + 1
        probes = np.zeros((sum(map(len, places)), taken))
        probes[np.arange(len(probes)), np.concatenate(places)] = np.concatenate(signs)
        return probes

    def _variance_of_effects(self, roots: list[np.ndarray], precision: np.ndarray) -> np.ndarray:
        """The posterior variance of each row's Σ z u. Without the row, the factors are taken to be independent."""
        without_row = np.zeros(precision.size)
        for factor, root in zip(self.factors, roots, strict=True):
            white = small.solve_lower(root.take(factor.codes, axis=2), factor.z.T)
            variance = small.dot(white, white)
            without_row += variance / np.maximum(1 - precision * variance, _LEAST_FREE)
        return without_row / (1 + precision * without_row)
