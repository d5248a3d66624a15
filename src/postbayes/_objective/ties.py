"""Calibrate a quantile of a tied response, whose estimate jumps from one of the response's values to another.

No Normal distribution describes such an estimate, and the loss's curvature says nothing of the next value. So the
fit is repeated under random weights, and the posterior is moved and widened until it spans those estimates.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from postbayes._data.units import Units
from postbayes._engines.simplex import Programme
from postbayes._objective.small_samples import widen_covariance

_REFITS_AT_ONCE = 50
_MARGIN = 1.1
"""The estimates lie at the very ends of their range, which chance in the draws must not cut off."""


@dataclass(frozen=True)
class Ties:
    """A quantile's fit to tied rows, in coordinates that are 0 at the fit and whitened by the loss's Hessian.

    Attributes:
        units: The rows' design.
        level: The quantile.
        design: How each coordinate moves each row's fitted value.
        residuals: Those of the fit.
        gain: The factor on the rate at which the posterior is smooth.
        pilot: Draws of that posterior, scaled to a unit covariance.
    """

    units: Units
    level: float
    design: np.ndarray
    residuals: np.ndarray
    gain: float
    pilot: np.ndarray

    def span_bootstrap(self, covariance: np.ndarray, contrasts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A wider covariance and a shift, with which each contrast's 95% interval holds the bootstrap's."""
        estimates, pilot_mean = self._bootstrap(), self.pilot.mean(axis=0)
        mean = estimates.mean(axis=0)
        ends = np.quantile((estimates - mean) @ contrasts, [0.02, 0.98], axis=0)

        # Along each common axis of the two covariances, take the larger.
        ratios, vectors = scipy.linalg.eigh(np.atleast_2d(np.cov(estimates.T, ddof=0)), covariance)
        covariance = covariance @ (vectors * np.maximum(ratios, 1)) @ vectors.T @ covariance
        for _ in range(3):
            draws = (self.pilot - pilot_mean) @ _symmetric_root(covariance) @ contrasts
            shortfall = _MARGIN * np.max(ends / np.quantile(draws, [0.025, 0.975], axis=0), axis=0)
            covariance = widen_covariance(
                covariance, contrasts, draws.var(axis=0) * np.maximum(shortfall, 1) ** 2
            )
        return covariance, mean - pilot_mean @ _symmetric_root(covariance)

    def _bootstrap(self) -> np.ndarray:
        """The fit itself, and then the minimiser under each set of the bootstrap's weights."""
        units, present = self.units, self.units.present
        design, estimates = self.design[present], [np.zeros(self.design.shape[1])]
        programme = Programme.of(design, self.residuals[present], self.level, units.loss_weights[present])
        if programme is None:
            return np.array(estimates)
        rng = np.random.default_rng(0)
        for _ in range(int(np.clip(100_000 // design.size, 3, 12))):
            weights = [units.random_weights(rng)[present] for _ in range(_REFITS_AT_ONCE)]
            estimates.extend(fit for fit in programme.solve(np.array(weights)) if np.isfinite(fit).all())
        return np.array(estimates)


def has_ties(y: np.ndarray, residuals: np.ndarray, copies: np.ndarray, level: float, size: int) -> bool:
    """Whether the rows that share a value beside the fit are many, next to the √(n τ (1 − τ)) that chance moves."""
    y, residuals, copies = y[copies > 0], residuals[copies > 0], copies[copies > 0]
    order = np.argsort(residuals, kind="stable")
    count, ranks = copies.sum(), np.cumsum(copies[order])
    chance = np.sqrt(count * level * (1 - level))
    first, last = np.searchsorted(ranks, level * count + np.array([-2, 2]) * chance)
    near = order[first : last + 1]
    # The fit passes through `size` rows in any case, and is known only to about a millionth.
    starts_run = np.diff(residuals[near]) > 1e-4 * np.average(np.abs(residuals), weights=copies)
    run_lengths = np.bincount(np.append(0, np.cumsum(starts_run)), copies[near])
    value_codes = np.unique(y[near], return_inverse=True)[1]
    tied = min(run_lengths.max() - size, np.bincount(value_codes, copies[near]).max())
    return bool(tied > max(0.75 * chance, 2))


def _symmetric_root(matrix: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(values) @ vectors.T
