"""The rate that calibrates a loss if the model is right."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri

from postbayes._engines.runtime.compiling import compiled
from postbayes._errors import FitError
from postbayes._models.compiled import Site
from postbayes._objective.objective import Objective
from postbayes._objective.task import Task
from postbayes._objective.values import location_coordinates, site_residuals
from postbayes.losses._base import SiteScorer
from postbayes.losses._density import Log


def has_model_rate(task: Task) -> bool:
    """Whether `rate_at_model` applies to this model and loss."""
    if task.loss._is_likelihood:
        return True
    is_exact = task.problem.has_density and task.gradient_noise is None
    return bool(task.objective.scorer.site_losses) and is_exact and not task.loss._is_margin_loss


def rate_at_model(task: Task, theta: np.ndarray) -> float:
    """The rate H/J for rows simulated at these parameters, along random directions.

    For a loss whose gradient has mean 0 under the model, H is the covariance of that gradient with the
    log loss's, so no second derivative is needed.
    """
    if task.loss._is_likelihood:
        return 1.0
    if task.loss._quantile_level is not None:
        return _quantile_rate(task, theta[0], task.loss._quantile_level)
    # The noise has a rate of its own, whose weight in the mean would depend on how the effects are written.
    is_moved = np.ones(theta.shape[1], dtype=bool)
    if task.problem.has_latent_values:
        is_moved = location_coordinates(task.problem, theta[0])
    sums = model_moments(task, theta, is_moved)
    if not (sums > 0).all():
        raise FitError(f"No rate calibrates {task.loss!r} under this model. Give a number as the rate.")
    return float(sums[0] / sums[1])


def model_moments(task: Task, theta: np.ndarray, is_moved: np.ndarray) -> np.ndarray:
    """Sums of gs, g² and s² over simulated rows, where g and s are derivatives of the loss and of the log loss.

    The derivatives are along random directions in the coordinates that `is_moved` marks. The seed is fixed.
    """
    rng, sums = np.random.default_rng(0), np.zeros(3)
    batch = int(np.clip(20_000 // len(task.problem.index), 1, 512))
    for seed in range(8):
        points = theta[rng.integers(len(theta), size=batch)]
        directions = is_moved * rng.choice([-1.0, 1.0], points.shape)
        sums += _moments(task.objective.in_memory(), points, directions, np.int64(seed))
    return sums


def _quantile_rate(task: Task, theta: np.ndarray, level: float) -> float:
    """The residuals' density at the quantile over τ(1 − τ), with Hall and Sheather's bandwidth."""
    sites = site_residuals(task.problem.model, theta)[0]
    if any(site is None for site in sites) or sum(site.size for site in sites) != len(task.problem.index):
        raise FitError("Quantile cannot be calibrated for this model. Give a number as the rate.")
    q = ndtri(level)
    shape = 1.5 * np.exp(-(q**2)) / (2 * np.pi) / (2 * q**2 + 1)
    width = min((1.96**2 * shape / task.problem.count) ** (1 / 3), 0.9 * level, 0.9 * (1 - level))
    residuals = np.concatenate([site.ravel() for site in sites])
    low, high = np.quantile(
        residuals,
        [level - width, level + width],
        weights=task.problem.units.loss_weights,
        method="inverted_cdf",
    )
    if high == low:
        raise FitError(
            "Quantile cannot be calibrated, since so many residuals are equal. Give a number as the rate."
        )
    return float(2 * width / (high - low) / (level * (1 - level)))


@compiled
def _moments(objective: Objective, theta: Array, directions: Array, seed: Array) -> Array:
    def at_point(point: Array, direction: Array, key: Array) -> Array:
        sites = objective.model(point).sites
        simulated = [
            jnp.asarray(site.distribution.expand(site.shape).sample(site_key))
            for site, site_key in zip(sites, jax.random.split(key, len(sites)), strict=True)
        ]

        def both_losses(moved: Array) -> tuple[Array, Array]:
            state = objective.model(moved)
            pairs = zip(state.sites, simulated, strict=True)
            state = state._replace(sites=tuple(Site(site.distribution, y) for site, y in pairs))
            return objective.scorer(state), SiteScorer((Log(),) * len(sites))(state)

        g, s = jax.jvp(both_losses, (point,), (direction,))[1]
        return jnp.array([g * s, g**2, s**2]) @ objective.weights

    keys = jax.random.split(jax.random.key(seed), len(theta))
    return jax.vmap(at_point)(theta, directions, keys).sum(axis=0)
