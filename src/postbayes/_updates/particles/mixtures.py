"""Scores of the particles' mixture, which make a posterior prediction-centric."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import logsumexp

from postbayes._engines.runtime.compiling import compiled
from postbayes._errors import ModelError
from postbayes._models.compiled import Site
from postbayes._models.distributions import unwrap
from postbayes._models.distributions.properties import innermost
from postbayes._objective.objective import Objective
from postbayes._objective.task import Task
from postbayes.losses._base import by_row
from postbayes.losses._distances import BINARY, CATEGORICAL
from postbayes.losses._simulated import SimulatedScore, simulated_score

_MOST_KEYS = 128


class MixtureScore(eqx.Module):
    """A loss of the equal mixture of the particles' distributions."""

    @abc.abstractmethod
    def __call__(self, objective: Objective, theta: Array) -> Array:
        """The loss of each row."""


class LogMixture(MixtureScore):
    """Minus the log of the mean density."""

    def __call__(self, objective: Objective, theta: Array) -> Array:
        return jnp.log(len(theta)) - logsumexp(-jax.vmap(objective.losses)(theta), axis=0)


@compiled
def sharing(objective: Objective, theta: Array) -> Array:
    """For each row, the effective number of particles that give it its density under the mixture."""
    return 1 / jnp.sum(jax.nn.softmax(-jax.vmap(objective.losses)(theta), axis=0) ** 2, axis=0)


class KernelMixture(MixtureScore):
    """The kernel score: the particles' mean score, less half the mean squared MMD between two of them."""

    def __call__(self, objective: Objective, theta: Array) -> Array:
        sites = objective.model(theta[0]).sites
        credits = [
            _diversity(loss, lambda point, at=at: objective.model(point).sites[at], theta)
            for at, loss in enumerate(objective.scorer.site_losses)
        ]
        return jax.vmap(objective.losses)(theta).mean(axis=0) - by_row(sites, credits)


def mixture_for(task: Task) -> MixtureScore:
    """The score of a mixture that goes with the log loss or the kernel loss."""
    if task.loss._is_log_loss:
        return LogMixture()
    if not task.objective.scorer.site_losses:
        raise ModelError(
            "The kernel score of a mixture needs simulations that are smooth in the parameters, and this model's "
            "are not. Use predictive=False or, if the model has a density, the log loss."
        )
    if simulated_score(task.objective.scorer):
        task.run.record.note(
            f"The kernel between two particles is a mean over at most {_MOST_KEYS} fixed simulations."
        )
    return KernelMixture()


def _diversity(loss: Any, site_at: Callable[[Array], Site], theta: Array) -> Array:
    """For each row, E k(X, X′) within a particle less E k(X, X′) between two different ones."""

    def stacked(describe: Callable[[Site], Any]) -> Any:
        return jax.vmap(lambda point: describe(site_at(point)))(theta)

    example = site_at(theta[0]).distribution
    event, kind = example.event_shape, type(unwrap(example))
    if isinstance(loss, SimulatedScore):
        keys = loss.keys.reshape(-1, 2)
        keys = keys[:: -(-len(keys) // _MOST_KEYS)]
        x = stacked(lambda site: loss.distance.in_units(loss.simulate(*site, keys), event))
        # Keys come in sorted strata, so partners are shuffled to stand for independent draws.
        partners = x[:, np.roll(order := np.random.default_rng(0).permutation(len(keys)), 1)[order.argsort()]]

        def simulated(one: Any, other: Any) -> Array:
            return 1 - (loss.distance(one[0], other[1]) + loss.distance(one[1], other[0])).mean(axis=1) / 2

        return _within_less_between(simulated, (x, partners))
    if kind in BINARY + CATEGORICAL:
        variance = stacked(lambda site: unwrap(site.distribution).probs).var(axis=0, ddof=1)  # pyright: ignore
        total = 2 * variance if kind in BINARY else variance.sum(-1)
        return -jnp.expm1(-0.5 / loss.bandwidth**2) * total
    if kind is dist.MultivariateNormal:
        return _within_less_between(_correlated, stacked(lambda site: _moments(site, loss.bandwidth)))

    def independent(one: Any, other: Any) -> Array:
        widening, axes = 1 + one[1] + other[1], tuple(range(-len(event), 0))
        return jnp.exp(-((one[0] - other[0]) ** 2 / widening + jnp.log(widening)).sum(axes) / 2)

    return _within_less_between(independent, stacked(lambda site: _moments(site, loss.bandwidth)))


def _moments(site: Site, bandwidth: Any) -> tuple[Array, Array]:
    """A Gaussian's mean and its variances or covariance, in bandwidths. Rows that are alike are not spelt out."""
    inner, ones = (
        innermost(site.distribution),
        jnp.ones((1,) * len(site.shape) + site.distribution.event_shape),
    )
    width = bandwidth * ones
    if type(inner) is dist.Normal:
        return inner.loc / width, (inner.scale / width) ** 2
    root = inner.scale_tril / width[..., None]
    return inner.loc / width, root @ root.mT


def _correlated(one: Any, other: Any) -> Array:
    gap, widening = one[0] - other[0], jnp.eye(one[0].shape[-1]) + one[1] + other[1]
    squared = jnp.sum(gap[..., None] * jnp.linalg.inv(widening) * gap[..., None, :], axis=(-2, -1))
    return jnp.exp(-(squared + jnp.linalg.slogdet(widening)[1]) / 2)


def _within_less_between(kernel: Callable[[Any, Any], Array], particles: Any) -> Array:
    """A symmetric kernel's mean on the diagonal less its mean off it, in memory that is linear in the particles."""
    count = len(jax.tree.leaves(particles)[0])
    own = kernel(particles, particles).mean(axis=0)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def add(total: Array, shift: Array) -> tuple[Array, None]:
        others = jax.tree.map(lambda leaf: jnp.roll(leaf, shift, axis=0), particles)
        return total + jnp.where(2 * shift == count, 1, 2) * kernel(particles, others).mean(axis=0), None

    return own - jax.lax.scan(add, jnp.zeros_like(own), jnp.arange(1, count // 2 + 1))[0] / (count - 1)
