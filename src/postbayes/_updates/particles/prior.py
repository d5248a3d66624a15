"""Draws from a bound model's prior, which is known only by its log density."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri

from postbayes._errors import ModelError
from postbayes._models.compiled import CompiledModel
from postbayes._objective.task import Task
from postbayes._updates.particles import engine
from postbayes._updates.particles.metric import Metric
from postbayes._updates.particles.swarm import Energy, Swarm
from postbayes._updates.variational.noise import stratified
from postbayes._updates.variational.priors import prior_for
from postbayes.divergences import MMD
from postbayes.divergences._densities import Gaussian

_WALKERS = 64


class _PriorEnergy(Energy):
    model: CompiledModel

    def __call__(self, theta: Array) -> Array:
        return -jnp.sum(jax.vmap(self.model.log_prior)(theta))

    def cost(self, particles: int) -> int:
        return particles * self.model.size


class Prior(eqx.Module):
    """Draws from the prior, with its mean and its sds along its axes.

    Attributes:
        draws: Shaped (draw, coordinate).
        centre: The mean of a Gaussian prior, and otherwise the medians.
        scale: The sds along the axes, or robust ones.
        axes: Orthogonal columns; None if they are the coordinates.
        is_gaussian: Whether these describe the prior exactly.
        doubt: Why the draws may not follow the prior.
    """

    draws: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    axes: np.ndarray | None
    is_gaussian: bool
    doubt: str | None = None

    def whitened(self, offsets: Any) -> Any:
        """Differences between points, in the prior's sds."""
        return (offsets if self.axes is None else offsets @ self.axes) / self.scale


def drawn(task: Task, count: int, *, rough: bool = False) -> Prior:
    """So many draws from a proper prior.

    They are exact if it is Gaussian or its parameters are independent. Otherwise they come from a flow, which
    is cut short if they may be `rough`.
    """
    rng, size = task.run.rng, task.problem.model.size
    try:
        known = prior_for(task, MMD())
    except ModelError:
        known = None
    if isinstance(known, Gaussian):
        axes, scale = (None, known.scale) if known.factor is None else np.linalg.svd(known.factor)[:2]
        levels = stratified(count, size, rng) + rng.uniform(-0.499, 0.499, (count, size)) / count
        return Prior(known.at(ndtri(levels)), known.mean, scale, axes, True)
    if known is not None and len(known.draws) >= count:
        return _described(known.draws, rng.permutation(known.draws)[:count])

    start = np.tile(task.pilot.start, (_WALKERS, 1, 1))
    swarm = Swarm(_PriorEnergy(task.problem.model), start, Metric.plain(size, dense=True), rng)
    scouted = engine.scout(swarm, task.run.progress)
    path, r_hats = engine.equilibrium(swarm, scouted, 2 * count, task.run.progress, rounds=1 if rough else 2)
    slow = np.flatnonzero(r_hats > 1.1)
    doubt = f"The prior is hard to draw from, and the draws of {task.names(slow)} may miss its tails."
    return _described(path.theta.reshape(-1, size), path.draws(count), doubt if slow.size else None)


def _described(many: np.ndarray, draws: np.ndarray, doubt: str | None = None) -> Prior:
    low, centre, high = np.quantile(many, [0.1587, 0.5, 0.8413], axis=0)
    return Prior(draws, centre, (high - low) / 2, None, False, doubt)
