"""Starts for models that are only programs, found by fitting their likelihood to chosen rows."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._data import scales
from postbayes._engines import modes, nuts
from postbayes._engines.modes import Mode
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import in_blocks
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.target import CHAINS, log_densities
from postbayes._models.compiled import CompiledModel
from postbayes._models.distributions import centre, is_discrete
from postbayes._models.problem import Pilot, Problem
from postbayes._objective.objective import Objective, has_useful_mode
from postbayes.losses._base import SiteScorer
from postbayes.losses._density import Log

_SUBSETS = 30


def plain(problem: Problem) -> Pilot:
    """A point beside the origin, which is a saddle of any symmetric model, and other starts scattered around it."""
    size = problem.model.size
    near = np.random.default_rng(1).uniform(-0.1, 0.1, size)
    return Pilot(near, (), lambda most: list(np.random.default_rng(0).uniform(-2, 2, (most, size))))


def from_prior(problem: Problem) -> Pilot:
    """For a model with no likelihood: draws from its prior as the starts, and the rows' own spread as the scale."""
    draws, y = problem.parameters.prior_draws, problem.y[0]
    assert draws is not None
    spreads = [scales.spread(column, problem.frequency) for column in y.reshape(len(y), -1).T * 1.0]
    return Pilot(draws[0], (np.reshape(spreads, y.shape[1:]),), lambda most: list(draws[1 : 1 + most]))


def best_first(objective: Objective, pilot: Pilot) -> Pilot:
    """The same starts, as many as are cheap to score, in order of their height."""
    starts = np.array([pilot.start, *pilot.others(int(np.clip(2**21 // objective.cost, 8, 256)) - 1)])
    heights = in_blocks(lambda block: _heights(objective, block), starts, 8)
    starts = starts[np.argsort(-np.nan_to_num(heights, nan=-np.inf), kind="stable")]
    return Pilot(starts[0], pilot.scales, lambda most: list(starts[1 : 1 + most]))


def highest_peak(objective: Objective, pilot: Pilot) -> Mode:
    """The highest peak reached from a few starts or, if there is none, where the first climb ended."""
    first = modes.find_mode(objective, pilot.start)
    count = int(np.clip(3e7 // (objective.cost * pilot.start.size**2), 1, 6))
    found = modes.find_modes(objective, pilot.others(count), known=[first] * first.is_maximum)
    return max(found, key=lambda peak: peak.log_density, default=first)


def robust(problem: Problem) -> Pilot:
    """The best trimmed-likelihood fit, which does for any model what least trimmed squares does for a line.

    Trimming could lose all the rows of a latent effect. So where the rows alone do not determine the
    parameters, this is the mean of a short run of ordinary Bayes.
    """
    objective = Objective.of(problem, SiteScorer((Log(),) * len(problem.y)))
    scattered = plain(problem)
    start = finite_start(objective, scattered)
    found = [start]
    if np.isfinite(row_losses(objective, start)[1]):
        mode = highest_peak(objective, replace(scattered, start=start)) if has_useful_mode(problem) else None
        if (
            mode
            and mode.is_maximum
            and modes.find_mode(objective.replace(with_prior=0.0), mode.theta, steps=30).is_maximum
        ):
            trimmed = _trimmed_fits(problem, objective, mode) if problem.count > 2 * start.size else []
            found = [*trimmed[:1], mode.theta, *trimmed[1:]]
        else:
            found = [glimpse(objective, start).mean(axis=0)]

    def others(most: int) -> list[np.ndarray]:
        return [*found[1:], *scattered.others(most)][:most]

    return Pilot(found[0], _residual_scales(problem, found[0]), others)


def glimpse(objective: Objective, start: np.ndarray) -> np.ndarray:
    """A few rough draws, which do not depend on the fit's seed."""
    starts, rng = np.tile(start, (CHAINS, 1)), np.random.default_rng(0)
    return nuts.sample(objective, starts, None, 20, rng, Progress(False)).theta.reshape(-1, start.size)


def finite_start(objective: Objective, pilot: Pilot) -> np.ndarray:
    """The pilot's start or, if the posterior is undefined there, the best of its others."""
    if np.isfinite(height := row_losses(objective, pilot.start)[1]):
        # Beside the origin is far out if a coefficient multiplies a column such as a year.
        is_far = height < -1e12 and row_losses(objective, pilot.start / 1e4)[1] > height / 1e6
        return pilot.start / 1e4 if is_far else pilot.start
    starts = np.array([pilot.start, *pilot.others(64)])
    starts = np.vstack([starts, 5 * starts])
    return starts[np.argmax(log_densities(objective, starts))]


@compiled
def row_losses(objective: Objective, theta: Array) -> tuple[Array, Array]:
    """Each row's loss at one point, and the log density there."""
    return objective.losses(theta), objective(theta)


@compiled
def _heights(objective: Objective, theta: Array) -> Array:
    return jax.vmap(objective)(theta)


def _trimmed_fits(problem: Problem, objective: Objective, mode: Mode) -> list[np.ndarray]:
    """Fit small random subsets, and refit each on the rows that it explains best. The best comes first."""
    rng, size = np.random.default_rng(0), mode.theta.size
    rows = scales.representatives(problem.frequency, 100_000)
    sites = np.repeat(
        np.arange(len(problem.y)), [each.size for each in residuals(problem.model, mode.theta)[1]]
    )
    share = 0.85 if all(each is None for each in _residual_scales(problem, mode.theta)) else 0.5

    def concentrated(theta: np.ndarray, rounds: int) -> tuple[float, np.ndarray]:
        height = -np.inf
        for _ in range(rounds):
            losses, kept = row_losses(objective, theta)[0], []
            for mine in (rows[sites[rows] == site] for site in range(len(problem.y))):
                kept.append(mine[np.argsort(losses[mine])[: int(share * mine.size + size / 2 + 1)]])
            refit = fit_to(np.concatenate(kept), theta)
            height, theta = refit.log_density, refit.theta
        return height, theta

    def fit_to(chosen: np.ndarray, theta: np.ndarray) -> Mode:
        weights = problem.scale * np.bincount(chosen, minlength=problem.scale.size)
        return modes.find_mode(objective.replace(weights=weights), theta, steps=15)

    count = int(np.clip(3e7 // (objective.cost * size**2), 3, _SUBSETS))
    subsets = [fit_to(rng.choice(rows, size + 1, replace=False), mode.theta).theta for _ in range(count)]
    rough = sorted((concentrated(theta, 2) for theta in [mode.theta, *subsets]), key=lambda fit: -fit[0])
    best = max((concentrated(theta, 5) for _, theta in rough[:3]), key=lambda fit: fit[0])[1]

    # A fit to half of the rows is too narrow, so let back in every row that is not far out.
    for _ in range(3):
        losses = row_losses(objective, best)[0][rows]
        typical = np.array([np.median(losses[sites[rows] == site]) for site in range(len(problem.y))])
        best = fit_to(rows[losses < typical[sites[rows]] + 6], best).theta
    return [best, *(theta for _, theta in rough[::-1][::2]), *subsets]


def _residual_scales(problem: Problem, theta: np.ndarray) -> tuple[np.ndarray | None, ...]:
    found, start = [], 0
    for left, rows in zip(*residuals(problem.model, theta), strict=True):
        frequency = problem.frequency[start : start + rows.size]
        start += rows.size
        if left is None or not frequency.any():
            found.append(None)
            continue
        columns = left.reshape(rows.size, -1)[frequency > 0].T
        mads = [scales.mad(column, frequency[frequency > 0]) for column in columns]
        found.append(np.reshape(mads, left.shape[rows.ndim :]))
    return tuple(found)


@compiled
def residuals(model: CompiledModel, theta: Array) -> tuple[list[Array | None], list[Array]]:
    """Each site's residuals, or None if it is discrete; and an array with the shape of its rows."""
    found, sites = [], model(theta).sites
    for distribution, y in sites:
        middle = None if y.size == 0 else centre(distribution)
        middle = 0 if middle is None else jnp.where(jnp.isfinite(middle), middle, 0)
        found.append(None if y.size == 0 or is_discrete(distribution) else y - middle)
    return found, [jnp.zeros(site.shape, bool) for site in sites]
