"""The energy of N particles whose flow minimises rate × loss(q) + repulsion × MMD²(q, prior) + KL(q, prior).

It is N times the first two terms, less each particle's log prior. Sums over pairs leave out a particle's pair
with itself.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial.distance import pdist

from postbayes._objective.objective import Objective
from postbayes._updates.particles.mixtures import MixtureScore
from postbayes._updates.particles.prior import Prior
from postbayes._updates.particles.swarm import Energy


class Repulsion(eqx.Module):
    """The weight times the squared MMD to the prior, less a constant, under a Gaussian kernel.

    Attributes:
        weight: What multiplies it.
        bandwidth: The kernel's.
        centres: The prior is an equal mixture of Gaussians on these: its mean alone, or its draws.
        variances: Theirs, along the axes; 0 for draws.
        axes: None if they are the coordinates.
    """

    weight: float
    bandwidth: float
    centres: Any
    variances: Any
    axes: Any

    @classmethod
    def to(cls, prior: Prior, weight: float, bandwidth: float | None) -> "Repulsion":
        """By default the bandwidth is the median distance between draws from the prior."""
        bandwidth = bandwidth or float(np.median(pdist(prior.draws[:400])))
        if prior.is_gaussian:
            return cls(weight, bandwidth, prior.centre[None], prior.scale**2, prior.axes)
        return cls(weight, bandwidth, prior.draws, np.zeros_like(prior.scale), None)

    def __call__(self, theta: Array) -> Array:
        count, widening = len(theta), 1 + self.variances / self.bandwidth**2
        among = (_kernels(theta / self.bandwidth, theta / self.bandwidth).sum() - count) / (count - 1)
        ours, priors = (each if self.axes is None else each @ self.axes for each in (theta, self.centres))
        width = self.bandwidth * jnp.sqrt(widening)
        across = _kernels(ours / width, priors / width).mean() * jnp.exp(-jnp.log(widening).sum() / 2)
        return self.weight * (among / count - 2 * across)


class FlowEnergy(Energy):
    """The energy of a flow. With neither a mixture nor a repulsion, its particles are independent.

    Attributes:
        objective: The prior, the loss and the rate.
        mixture: Scores the particles' mixture, in place of their mean loss.
        repulsion: None if its weight is 0.
    """

    objective: Objective
    mixture: MixtureScore | None = None
    repulsion: Repulsion | None = None

    def __call__(self, theta: Array) -> Array:
        objective, count = self.objective, len(theta)
        if self.mixture is None:
            loss = jax.vmap(objective.total)(theta).mean()
        else:
            loss = jnp.sum(objective.weights * self.mixture(objective, theta))
        spread = 0.0 if self.repulsion is None else self.repulsion(theta)
        return count * (objective.rate * loss + spread) - jnp.sum(jax.vmap(objective.model.log_prior)(theta))

    def cost(self, particles: int) -> int:
        pairs = 0 if self.repulsion is None else particles + len(self.repulsion.centres)
        return particles * (self.objective.cost * (1 + self.objective.model.size // 32) + pairs)


def _kernels(first: Array, second: Array) -> Array:
    """exp(−|a − b|²/2) for each pair of rows."""
    middle = jax.lax.stop_gradient(first.mean(axis=0))
    first, second = first - middle, second - middle
    halves = jnp.sum(first**2, axis=1)[:, None] / 2 + jnp.sum(second**2, axis=1) / 2
    return jnp.exp(first @ second.T - halves)
