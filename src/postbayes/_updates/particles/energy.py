"""The energy of N particles whose flow minimises λ L(q) + w MMD²(q, π) + KL(q, π).

With q the particles' empirical distribution, it is N (λ L(q) + w MMD²(q, π)) − Σⱼ log π(θⱼ) (Wild, Ghalebikesabi,
Sejdinovic and Knoblauch 2023). L(q) is the particles' mean loss, or a score of their mixture, which makes the
posterior prediction-centric (Shen, Knoblauch, Power and Oates 2025). Sums over pairs leave out a particle's pair with
itself.
"""

import abc
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import logsumexp
from scipy.spatial.distance import pdist

from postbayes._engines.runtime.compiling import PyTree
from postbayes._errors import ModelError
from postbayes._models.compiled import Site
from postbayes._models.distributions.properties import innermost, unwrap
from postbayes._objective.objective import Objective
from postbayes._objective.task import Task
from postbayes._updates.particles.sampler import Energy
from postbayes._updates.particles.starts import PriorSample
from postbayes.losses._base import by_row
from postbayes.losses._distances import BINARY, CATEGORICAL
from postbayes.losses._simulated import SimulatedScore, simulated_score

_MAX_SIMULATIONS = 128

_Pair = tuple[Array, Array]
"""Two arrays that describe each particle's distribution of the rows, with the particles first."""


class Repulsion(eqx.Module):
    """The term w MMD²(q, π), less a constant, under the kernel exp(−|u|² / 2h²).

    Attributes:
        weight: w.
        bandwidth: h.
        centres: The prior is an equal mixture of Gaussians on these: its mean alone, or its draws.
        variances: Those of the Gaussians, along the axes; 0 for draws.
        axes: None if they are the coordinates.
    """

    weight: float
    bandwidth: float
    centres: np.ndarray
    variances: np.ndarray
    axes: np.ndarray | None

    @classmethod
    def of(cls, prior: PriorSample, weight: float, bandwidth: float | None) -> "Repulsion":
        """The repulsion for a prior. By default the bandwidth is the median distance between its draws."""
        bandwidth = bandwidth or float(np.median(pdist(prior.draws[:400])))
        if prior.is_gaussian:
            return cls(weight, bandwidth, prior.centre[None], prior.scale**2, prior.axes)
        return cls(weight, bandwidth, prior.draws, np.zeros_like(prior.scale), None)

    def __call__(self, theta: Array) -> Array:
        count, scaled, centres = len(theta), theta / self.bandwidth, jnp.asarray(self.centres)
        within = (_kernel_matrix(scaled, scaled).sum() - count) / (count - 1) / count
        if self.axes is not None:
            theta, centres = theta @ self.axes, centres @ self.axes
        # Along an axis, the kernel's mean over N(c, v) is a^(−½) exp(−(θ − c)² / 2ah²), with a = 1 + v / h².
        widening = 1 + self.variances / self.bandwidth**2
        width = self.bandwidth * jnp.sqrt(widening)
        between = _kernel_matrix(theta / width, centres / width).mean() * jnp.exp(
            -jnp.log(widening).sum() / 2
        )
        return self.weight * (within - 2 * between)


def _kernel_matrix(first: Array, second: Array) -> Array:
    """The kernel exp(−|a − b|² / 2) for each pair of rows."""
    middle = jax.lax.stop_gradient(first.mean(axis=0))
    first, second = first - middle, second - middle
    half_squares = jnp.sum(first**2, axis=1)[:, None] / 2 + jnp.sum(second**2, axis=1) / 2
    return jnp.exp(first @ second.T - half_squares)


class MixtureScore(eqx.Module):
    """A loss of the equal mixture of the particles' distributions."""

    @abc.abstractmethod
    def __call__(self, objective: Objective, theta: Array) -> Array:
        """The loss of each row."""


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

    def __call__(self, theta: Array, inputs: None = None) -> Array:
        """The energy. Adam passes `inputs`, of which there are none."""
        objective = self.objective
        if self.mixture is None:
            loss = jax.vmap(objective.total)(theta).mean()
        else:
            loss = jnp.sum(objective.weights * self.mixture(objective, theta))
            loss += objective.mean_roughness(theta)
        repulsion = 0.0 if self.repulsion is None else self.repulsion(theta)
        log_prior = jnp.sum(jax.vmap(objective.model.log_prior)(theta))
        return len(theta) * (objective.rate * loss + repulsion) - log_prior

    def cost(self, particles: int) -> int:
        pairs = 0 if self.repulsion is None else particles + len(self.repulsion.centres)
        return particles * (self.objective.cost * (1 + self.objective.model.size // 32) + pairs)


# Scores of the mixture


def mixture_score_for(task: Task) -> MixtureScore:
    """The score of a mixture that goes with the log loss or the kernel loss."""
    task.problem.refuse_partial("predictive=True")
    if task.loss._is_log_loss:
        return LogMixture()
    if not task.objective.scorer.site_losses:
        raise ModelError(
            "The kernel score of a mixture needs simulations that are smooth in the parameters, and this model's "
            "are not. Use predictive=False or, if the model has a density, the log loss."
        )
    if simulated_score(task.objective.scorer):
        task.run.record.note(
            f"The kernel between two particles is a mean over at most {_MAX_SIMULATIONS} fixed simulations."
        )
    return KernelMixture()


class LogMixture(MixtureScore):
    """The log score, −log (Σⱼ p(y | θⱼ) / N)."""

    def __call__(self, objective: Objective, theta: Array) -> Array:
        return jnp.log(len(theta)) - logsumexp(-jax.vmap(objective.losses)(theta), axis=0)


class KernelMixture(MixtureScore):
    """The kernel score: the particles' mean score, less half the mean squared MMD between two of them."""

    def __call__(self, objective: Objective, theta: Array) -> Array:
        diversities = [
            _diversity(loss, lambda point, i=i: objective.model(point).sites[i], theta)
            for i, loss in enumerate(objective.scorer.site_losses)
        ]
        mean_score = jax.vmap(objective.losses)(theta).mean(axis=0)
        return mean_score - by_row(objective.model(theta[0]).sites, diversities)


def _diversity(loss: PyTree, site_at: Callable[[Array], Site], theta: Array) -> Array:
    """For each row, E k(X, X′) within a particle less E k(X, X′) between two different ones."""

    def of_particles(describe: Callable[[Site], PyTree]) -> PyTree:
        return jax.vmap(lambda point: describe(site_at(point)))(theta)

    example = site_at(theta[0]).distribution
    event, kind = example.event_shape, type(unwrap(example))
    if isinstance(loss, SimulatedScore):
        keys = jnp.asarray(loss.keys).reshape(-1, 2)
        keys = keys[:: math.ceil(len(keys) / _MAX_SIMULATIONS)]
        draws = of_particles(lambda site: loss.distance.in_units(loss.simulate(*site, keys), event))
        # Keys come in sorted strata, so partners are shuffled to stand for independent draws.
        order = np.random.default_rng(0).permutation(len(keys))
        partners = draws[:, np.roll(order, 1)[order.argsort()]]

        def simulated_kernel(one: _Pair, other: _Pair) -> Array:
            return 1 - (loss.distance(one[0], other[1]) + loss.distance(one[1], other[0])).mean(axis=1) / 2

        return _within_less_between(simulated_kernel, (draws, partners))
    if kind in BINARY + CATEGORICAL:
        variance = of_particles(lambda site: unwrap(site.distribution).probs).var(axis=0, ddof=1)  # pyright: ignore
        total = 2 * variance if kind in BINARY else variance.sum(-1)
        return -jnp.expm1(-0.5 / loss.bandwidth**2) * total

    # Between two Gaussians, with u = m − m′ and M = I + Σ + Σ′ in bandwidths, E k = |M|^(−½) exp(−uᵀ M⁻¹ u / 2).
    def diagonal_kernel(one: _Pair, other: _Pair) -> Array:
        u, m = one[0] - other[0], 1 + one[1] + other[1]
        return jnp.exp(-(u**2 / m + jnp.log(m)).sum(tuple(range(-len(event), 0))) / 2)

    def dense_kernel(one: _Pair, other: _Pair) -> Array:
        u, m = one[0] - other[0], jnp.eye(one[0].shape[-1]) + one[1] + other[1]
        mahalanobis = jnp.sum(u[..., None] * jnp.linalg.inv(m) * u[..., None, :], axis=(-2, -1))
        return jnp.exp(-(mahalanobis + jnp.linalg.slogdet(m)[1]) / 2)

    moments = of_particles(lambda site: _gaussian_moments(site, loss.bandwidth))
    return _within_less_between(dense_kernel if kind is dist.MultivariateNormal else diagonal_kernel, moments)


def _gaussian_moments(site: Site, bandwidth: Array | float) -> _Pair:
    """A Gaussian's mean and its variances or covariance, in bandwidths. Rows that are alike are not spelt out."""
    gaussian: PyTree = innermost(site.distribution)
    width = bandwidth * jnp.ones((1,) * len(site.shape) + site.distribution.event_shape)
    mean = gaussian.loc / width
    if type(gaussian) is not dist.Normal:
        root = gaussian.scale_tril / width[..., None]
        return mean, root @ root.mT
    return mean, (jnp.asarray(gaussian.scale) / width) ** 2


def _within_less_between(kernel: Callable[[_Pair, _Pair], Array], particles: _Pair) -> Array:
    """A symmetric kernel's mean on the diagonal less its mean off it, in memory that is linear in the particles."""
    count = len(particles[0])
    within = kernel(particles, particles).mean(axis=0)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def add_diagonal(total: Array, shift: Array) -> tuple[Array, None]:
        others = jax.tree.map(lambda leaf: jnp.roll(leaf, shift, axis=0), particles)
        return total + jnp.where(2 * shift == count, 1, 2) * kernel(particles, others).mean(axis=0), None

    between, _ = jax.lax.scan(add_diagonal, jnp.zeros_like(within), jnp.arange(1, count // 2 + 1))
    return within - between / (count - 1)
