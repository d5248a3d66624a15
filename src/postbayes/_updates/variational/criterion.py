"""What is minimised: the rate times the expected loss, plus the divergence from the prior."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size
from postbayes._models import minibatches
from postbayes._objective.objective import Objective
from postbayes._updates.variational.noise import balanced
from postbayes.divergences._base import Divergence
from postbayes.divergences._densities import Gaussian, Prior

_DIVERGENCE_DRAWS = 512


class Chance(NamedTuple):
    """The random numbers of one evaluation.

    Attributes:
        noise: Makes the draws at which the loss is read.
        own_noise: Makes the divergence's draws, if it needs more.
        batch: Some rows and their weights, or None for all.
    """

    noise: Any
    own_noise: Any = None
    batch: tuple[Any, Any] | None = None


class Anchor(NamedTuple):
    """A point near the mean, with the whole loss and its slope there. A batch then estimates only the rest."""

    theta: Any
    total: Any
    slope: Any


class Criterion(eqx.Module):
    """rate × loss(q) + D(q, prior), which is the rate times the objective that is reported.

    Attributes:
        objective: Holds the loss and the rate.
        predictive: Whether rows are scored under the mixture over q, and not under each draw.
    """

    objective: Objective
    divergence: Divergence
    prior: Prior
    predictive: bool = eqx.field(static=True)
    anchor: Anchor | None = None

    def __call__(self, q: Gaussian, chance: Chance) -> tuple[Array, Array]:
        """Its estimate, and that of the divergence alone."""
        objective, correction = self.objective, 0.0
        if chance.batch is not None:
            rows, weights = chance.batch
            objective = objective.replace(model=minibatches.take_rows(objective.model, rows), weights=weights)
            if self.anchor is not None:
                total, slope = jax.value_and_grad(objective.total)(self.anchor.theta)
                correction = (
                    self.anchor.total - total + (self.anchor.slope - slope) @ (q.mean - self.anchor.theta)
                )
        loss = (_mixture_loss if self.predictive else _mean_loss)(objective, q.at(chance.noise))
        noise = chance.noise if chance.own_noise is None else chance.own_noise
        divergence = jnp.asarray(self.divergence(replace(q, noise=noise), self.prior), float).reshape(())
        return objective.rate * (loss + correction) + divergence, divergence

    def anchored(self, theta: np.ndarray) -> "Criterion":
        """The same, with most of a batch's noise taken out near this point."""
        return replace(self, anchor=Anchor(theta, *_total_and_slope(self.objective, theta)))

    def own_noise(self, q: Gaussian, rng: np.random.Generator) -> np.ndarray | None:
        """New numbers for the divergence, if it needs its own."""
        is_needed = self.divergence._needs_many_draws(self.prior)
        return balanced(_DIVERGENCE_DRAWS, q.width, rng) if is_needed else None


@dataclass(frozen=True)
class Solution:
    """Where a search ended.

    Attributes:
        q: The minimiser.
        value: The criterion there.
        estimate: Gives the criterion and the divergence at any q, with the random numbers of a seed.
        error: How far the means, in sds, or the log sds may still be from the minimiser's.
        has_settled: Whether the stopping rule was met.
        details: The method, for the record.
    """

    q: Gaussian
    value: float
    estimate: Callable[[Gaussian, int], tuple[float, float]]
    error: float
    has_settled: bool
    details: dict[str, Any]


def _mean_loss(objective: Objective, points: Array) -> Array:
    block = block_size(objective.cost, 2**18, len(points))
    if block >= len(points):
        return jax.vmap(objective.total)(points).mean()
    # Slopes are taken block by block and chained by hand, so that memory does not grow with the draws.
    fixed = jax.lax.stop_gradient(points)
    blocks = fixed.reshape(-1, math.gcd(block, len(points)), points.shape[1])
    totals, slopes = jax.lax.map(jax.vmap(jax.value_and_grad(objective.total)), blocks)
    return totals.mean() + jnp.sum(slopes.reshape(points.shape) * (points - fixed)) / len(points)


def _mixture_loss(objective: Objective, points: Array) -> Array:
    log_mixture = logsumexp(-jax.vmap(objective.losses)(points), axis=0) - jnp.log(len(points))
    return -jnp.sum(objective.weights * log_mixture)


@compiled
def _total_and_slope(objective: Objective, theta: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(objective.total)(theta)
