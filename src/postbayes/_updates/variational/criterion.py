"""The problem that variational inference solves: minimise λ E_q[Σᵢ ℓᵢ(θ)] + D(q, π) over a family of Gaussians q.

This is the "rule of three" of Knoblauch, Jewson and Damoulas (2022), multiplied by the rate λ. The expectation is a
mean over reparametrised draws θ = mean + R z, so gradients pass through it.
"""

import math
from dataclasses import replace
from types import ModuleType
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from scipy.special import ndtri

from postbayes._engines.modes import Mode
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size
from postbayes._models.minibatches import take_rows
from postbayes._objective.objective import Objective
from postbayes.divergences._base import Divergence
from postbayes.divergences._densities import Gaussian, HostOrDevice, Prior

FAMILIES = ("mean-field", "low-rank", "full-rank")

_DIVERGENCE_DRAWS = 512

Batch = tuple[HostOrDevice, HostOrDevice]
"""The positions of some rows, and their weights."""


class Guide(eqx.Module):
    """A family of Gaussians, in coordinates that are all of order 1, so that one step size suits every parameter.

    A point holds the shift of the mean, then the changes in the log sds, then those in the factor if there is one.

    Attributes:
        start: The Gaussian at the origin, whose form decides the family.
        preconditioner: Turns coordinates into a shift of the mean: a matrix, or its diagonal.
        factor_gain: How far a coordinate moves the terms that make correlations.
        log_sd_gain: How far a coordinate moves a log sd.
    """

    start: Gaussian
    preconditioner: np.ndarray
    factor_gain: float = 1.0
    log_sd_gain: float = 1.0

    @classmethod
    def at_mode(cls, family: str, rank: int, mode: Mode) -> "Guide":
        """Start from the member of the family that suits the curvature at a mode, and whiten the mean by it."""
        if family == "full-rank":
            lower = np.asarray(np.linalg.qr(mode.root.T, mode="r")).T
            return cls(Gaussian(mode.theta, None, lower * np.sign(np.diag(lower))), mode.root)
        scale = np.diag(mode.curvature) ** -0.5
        if family == "mean-field":
            return cls(Gaussian(mode.theta, scale), mode.root)
        # The factor holds the directions in which the covariance most exceeds the conditional variances.
        directions, sds, _ = np.linalg.svd(mode.root / scale[:, None])
        factor = scale[:, None] * directions[:, :rank] * np.sqrt(np.maximum(sds[:rank] ** 2 - 1, 0.01))
        return cls(Gaussian(mode.theta, scale, factor), mode.root)

    @classmethod
    def at_point(
        cls, family: str, rank: int, mean: np.ndarray, sd: float, step: float, rng: np.random.Generator
    ) -> "Guide":
        """Start narrow, where no curvature is known. A low-rank factor is random, since one of 0 would never move."""
        scale, preconditioner = np.full(mean.size, sd), np.full(mean.size, step)
        if family == "full-rank":
            return cls(Gaussian(mean, None, np.diag(scale)), preconditioner)
        factor = None if family == "mean-field" else 0.1 * sd * rng.standard_normal((mean.size, rank))
        return cls(Gaussian(mean, scale, factor), preconditioner)

    @property
    def origin(self) -> np.ndarray:
        """The point that stands for `start`."""
        factor_size = 0 if self.start.factor is None else self.start.factor.size
        return np.zeros(2 * self.start.mean.size + factor_size)

    def gaussian(self, point: HostOrDevice, xp: ModuleType = np) -> Gaussian:
        """The Gaussian at a point. Compiled code passes `jax.numpy` as `xp`."""
        start, size = self.start, self.start.mean.size
        mean = start.mean + self._precondition(point[:size])
        growth = xp.exp(self.log_sd_gain * point[size : 2 * size])
        scale = None if start.scale is None else start.scale * growth
        if start.factor is None:
            return Gaussian(mean, scale)
        change = self.factor_gain * point[2 * size :].reshape(start.factor.shape)
        if scale is None:  # A product of lower triangular matrices is a Cholesky factor again.
            unit_lower = xp.eye(size) + xp.tril(change, -1)
            return Gaussian(mean, None, start.factor @ (growth[:, None] * unit_lower))
        return Gaussian(mean, scale, start.factor + self._precondition(change))

    def recentre(self, q: Gaussian) -> "Guide":
        """The guide that starts at `q`, with steps that have grown as its sds have."""
        growth = np.sqrt(q.variance / self.start.variance)
        return replace(self, start=q, preconditioner=(self.preconditioner.T * growth).T)

    def _precondition(self, change: HostOrDevice) -> HostOrDevice:
        matrix = self.preconditioner
        return matrix @ change if matrix.ndim == 2 else (change.T * matrix).T


class Randomness(NamedTuple):
    """The random numbers of one evaluation of the criterion.

    Attributes:
        noise: The z of the draws at which the loss is read, shaped (draws, noise size).
        divergence_noise: The z of the divergence's draws, if it needs more.
        batch: The rows to read, or None for all.
    """

    noise: HostOrDevice
    divergence_noise: np.ndarray | None = None
    batch: Batch | None = None


class ControlVariate(NamedTuple):
    """The loss of all rows and its gradient, at a point near the mean. A batch then estimates only the remainder."""

    theta: np.ndarray
    total: np.ndarray
    gradient: np.ndarray


class Criterion(eqx.Module):
    """The quantity λ loss(q) + D(q, π), which is λ times the objective that is reported.

    Attributes:
        objective: Holds the loss and the rate λ.
        predictive: Whether rows are scored under the mixture over q, and not under each draw.
    """

    objective: Objective
    divergence: Divergence
    prior: Prior
    predictive: bool = eqx.field(static=True)
    control: ControlVariate | None = None

    def __call__(self, q: Gaussian, randomness: Randomness) -> tuple[Array, Array]:
        """Estimates of the criterion, and of the divergence alone."""
        noise, divergence_noise, batch = randomness
        objective, correction = self.objective, 0.0
        if batch is not None:
            rows, weights = batch
            objective = objective.replace(model=take_rows(objective.model, rows), weights=weights)
            if self.control is not None:  # Take out the batch's error in the loss's linear expansion.
                theta, total, gradient = self.control
                batch_total, batch_gradient = jax.value_and_grad(objective.total)(theta)
                correction = total - batch_total + (gradient - batch_gradient) @ (q.mean - theta)
        draws = q.transform_noise(noise)
        loss = _mixture_loss(objective, draws) if self.predictive else _mean_loss(objective, draws)
        q = replace(q, noise=noise if divergence_noise is None else divergence_noise)
        divergence = jnp.asarray(self.divergence(q, self.prior), float).reshape(())
        return objective.rate * (loss + correction) + divergence, divergence

    @property
    def targets_gibbs(self) -> bool:
        """Whether the minimiser over all distributions would be the Gibbs posterior."""
        return self.divergence._targets_gibbs and not self.predictive

    def with_control_variate(self, theta: np.ndarray) -> "Criterion":
        """The criterion with most of a batch's noise taken out near this point."""
        return replace(self, control=ControlVariate(theta, *_total_and_gradient(self.objective, theta)))

    def draw_divergence_noise(self, q: Gaussian, rng: np.random.Generator) -> np.ndarray | None:
        """New noise for the divergence, if it needs more draws than the loss."""
        is_needed = self.divergence._needs_many_draws(self.prior)
        return balanced_noise(_DIVERGENCE_DRAWS, q.noise_size, rng) if is_needed else None


def _mean_loss(objective: Objective, draws: Array) -> Array:
    """The mean over the draws of Σᵢ wᵢ ℓᵢ(θ)."""
    block = block_size(objective.cost, 2**18, len(draws))
    if block >= len(draws):
        return jax.vmap(objective.total)(draws).mean()
    # Gradients are taken block by block and chained by hand, so that memory does not grow with the draws.
    fixed = jax.lax.stop_gradient(draws)
    blocks = fixed.reshape(-1, math.gcd(block, len(draws)), draws.shape[1])
    totals, gradients = jax.lax.map(jax.vmap(jax.value_and_grad(objective.total)), blocks)
    return totals.mean() + jnp.sum(gradients.reshape(draws.shape) * (draws - fixed)) / len(draws)


def _mixture_loss(objective: Objective, draws: Array) -> Array:
    """The log loss of the mixture, −Σᵢ wᵢ log E_q[p(yᵢ | θ)] (Jankowiak, Pleiss and Gardner 2020)."""
    log_mixture = logsumexp(-jax.vmap(objective.losses)(draws), axis=0) - jnp.log(len(draws))
    return objective.mean_roughness(draws) - jnp.sum(objective.weights * log_mixture)


@compiled
def _total_and_gradient(objective: Objective, theta: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(objective.total)(theta)


def latin_hypercube(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Levels between 0 and 1, with one at the middle of each of `count` equal parts in every column."""
    midpoints = (np.arange(count)[:, None] + 0.5) / count
    return rng.permuted(np.tile(midpoints, (1, size)), axis=0)


def balanced_noise(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Standard Normal numbers in antithetic pairs, with unit variance and, if there are enough, no correlation.

    The mean of any cubic over them is then exact.
    """
    pairs = count // 2
    levels = latin_hypercube(pairs, size, rng) + (rng.random((pairs, size)) - 0.5) / pairs
    half = ndtri(0.5 + levels / 2) * rng.choice([-1.0, 1.0], levels.shape)
    if pairs >= 2 * size:
        variances, axes = np.linalg.eigh(half.T @ half / pairs)
        half = half @ (axes / np.sqrt(variances)) @ axes.T
    else:
        half = half / np.sqrt(np.mean(half**2, axis=0))
    return np.vstack([half, -half])
