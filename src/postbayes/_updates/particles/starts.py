"""Where particles and members begin: at draws from the prior, near the model's own start, or at random weights."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri

from postbayes._engines.target import log_densities
from postbayes._errors import FitError, ModelError
from postbayes._models.compiled import CompiledModel
from postbayes._objective.objective import Objective
from postbayes._objective.task import Task
from postbayes._updates.particles.sampler import Energy, Metric, Sampler
from postbayes._updates.variational.criterion import latin_hypercube
from postbayes._updates.variational.priors import prior_for
from postbayes.divergences import MMD
from postbayes.divergences._densities import Gaussian, HostOrDevice

_INITIAL_WEIGHT_SD = 0.4
_PRIOR_CHAINS = 64


class PriorSample(eqx.Module):
    """Draws from the prior, with its centre and its sds along its axes.

    Attributes:
        draws: Shaped (draw, coordinate).
        centre: The mean of a Gaussian prior, and otherwise the medians.
        scale: The sds along the axes, or robust ones.
        axes: Orthogonal columns; None if they are the coordinates.
        is_gaussian: Whether these describe the prior exactly.
        warning: Why the draws may not follow the prior.
    """

    draws: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    axes: np.ndarray | None = None
    is_gaussian: bool = False
    warning: str | None = None

    def whiten(self, offsets: HostOrDevice) -> HostOrDevice:
        """Differences between points, in the prior's sds."""
        return (offsets if self.axes is None else offsets @ self.axes) / self.scale


class _PriorEnergy(Energy):
    model: CompiledModel

    def __call__(self, theta: Array) -> Array:
        return -jnp.sum(jax.vmap(self.model.log_prior)(theta))

    def cost(self, particles: int) -> int:
        return particles * self.model.size


def sample_prior(task: Task, count: int, *, rough: bool = False) -> PriorSample:
    """Draw from a proper prior, which is known only by its log density.

    The draws are exact if it is Gaussian or its parameters are independent. Otherwise they come from a flow, which
    is cut short if they may be `rough`.
    """
    rng, progress, size = task.run.rng, task.run.progress, task.problem.model.size
    try:
        prior = prior_for(task, MMD())  # This divergence asks for draws.
    except ModelError:
        prior = None
    if isinstance(prior, Gaussian):
        axes, scale = None, np.asarray(prior.scale)
        if prior.factor is not None:
            axes, scale, _ = np.linalg.svd(prior.factor)
        levels = latin_hypercube(count, size, rng) + rng.uniform(-0.499, 0.499, (count, size)) / count
        return PriorSample(prior.transform_noise(ndtri(levels)), prior.mean, scale, axes, is_gaussian=True)

    warning = None
    if prior is not None and len(prior.draws) >= count:
        population, draws = prior.draws, rng.permutation(prior.draws)[:count]
    else:
        start = np.tile(task.pilot.start, (_PRIOR_CHAINS, 1, 1))
        sampler = Sampler(_PriorEnergy(task.problem.model), start, Metric.identity(size, dense=True), rng)
        modes = sampler.find_modes(progress)
        trace, r_hats = sampler.run_to_equilibrium(modes, 2 * count, progress, rounds=1 if rough else 2)
        population, draws, slow = (
            trace.theta.reshape(-1, size),
            trace.draws(count),
            np.flatnonzero(r_hats > 1.1),
        )
        if slow.size:
            warning = (
                f"The prior is hard to draw from, and the draws of {task.names_of(slow)} may miss its tails."
            )
    low, median, high = np.quantile(population, [0.1587, 0.5, 0.8413], axis=0)
    return PriorSample(draws, median, (high - low) / 2, warning=warning)


def initial_weights(task: Task, count: int) -> np.ndarray:
    """Networks as the usual initialisers make them. The first is the model's own start."""
    # The model's other starts are fixed, and show which coordinates are meant to be scattered.
    is_scattered = np.ptp(task.pilot.other_starts(2), axis=0) > 0
    noise = _INITIAL_WEIGHT_SD * task.run.rng.standard_normal((count - 1, is_scattered.size))
    return np.vstack([task.pilot.start, np.where(is_scattered, noise, task.pilot.start)])


def scatter_around_pilots(task: Task, count: int) -> np.ndarray:
    """Points scattered about the model's own start, and a quarter of them about its other starts."""
    centres, others = np.tile(task.pilot.start, (count, 1)), task.pilot.other_starts(count // 4)
    if others:
        centres[-len(others) :] = others
    return centres + task.run.rng.standard_normal(centres.shape) * (0.05 if task.problem.pilot else 1.0)


def shrink_poor_starts(task: Task, objective: Objective, points: np.ndarray, margin: float) -> np.ndarray:
    """Move each point towards a safe one until its log density is finite, and at most `margin` below that one's."""
    centre, points = safe_point(task, objective), points.copy()
    for _ in range(80):
        values = log_densities(objective, np.vstack([centre, points]))
        is_poor = ~(np.isfinite(values[1:]) & (values[1:] >= values[0] - margin))
        if not is_poor.any():
            return points
        points[is_poor] = (points[is_poor] + centre) / 2
    raise FitError("The loss is not finite anywhere near the model's start.")


def safe_point(task: Task, objective: Objective) -> np.ndarray:
    """The model's start, or the origin where large predictors make even a point beside it far worse.

    A task's start is mended only where it is absurd. One that is merely poor would let poor particles pass.
    """
    start, origin = task.pilot.start, np.zeros_like(task.pilot.start)
    at_start, at_origin = log_densities(objective, np.array([start, origin]))
    return origin if at_origin > at_start + 100 else start
