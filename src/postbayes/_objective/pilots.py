"""Starting points for the models that have no robust start of their own."""

from dataclasses import dataclass, replace

import jax
import numpy as np
from jax import Array

from postbayes._data import scales
from postbayes._engines import modes, nuts
from postbayes._engines.modes import Mode
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import in_blocks
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.target import CHAINS, log_densities
from postbayes._models.problem import Pilot, Problem, ResidualScales
from postbayes._objective.objective import Objective, has_useful_mode, row_losses
from postbayes._objective.values import site_residuals

_MAX_SUBSETS = 30


def scattered_pilot(problem: Problem) -> Pilot:
    """A start beside the origin, which is a saddle of any symmetric model, and others scattered around it."""
    size = problem.model.size
    start = np.random.default_rng(1).uniform(-0.1, 0.1, size)
    return Pilot(start, (), lambda most: list(np.random.default_rng(0).uniform(-2, 2, (most, size))))


def prior_pilot(problem: Problem) -> Pilot:
    """The pilot of a model with no likelihood: draws from its prior, and the rows' own spread as the scale."""
    draws, y = problem.parameters.prior_draws, problem.y[0]
    assert draws is not None
    copies = problem.units.population_frequency
    spreads = [scales.spread(column, copies) for column in y.reshape(len(y), -1).T * 1.0]
    return Pilot(draws[0], (np.reshape(spreads, y.shape[1:]),), lambda most: list(draws[1 : 1 + most]))


def robust_pilot(problem: Problem) -> Pilot:
    """The best trimmed-likelihood fit, which does for any model what least trimmed squares does for a line.

    Trimming could lose all the rows of a latent effect. So where the rows alone do not determine the
    parameters, the start is the mean of a short run of ordinary Bayes.
    """
    objective, scattered = Objective.of(problem), scattered_pilot(problem)
    starts = _robust_starts(problem, objective, replace(scattered, start=finite_start(objective, scattered)))

    def others(most: int) -> list[np.ndarray]:
        return [*starts[1:], *scattered.other_starts(most)][:most]

    return Pilot(starts[0], _residual_scales(problem, starts[0]), others)


def _robust_starts(problem: Problem, objective: Objective, pilot: Pilot) -> list[np.ndarray]:
    if not np.isfinite(row_losses(objective, pilot.start)[1]):
        return [pilot.start]
    if has_useful_mode(problem):
        mode, likelihood = highest_mode(objective, pilot), objective.replace(with_prior=0.0)
        if mode.is_maximum and modes.find_mode(likelihood, mode.theta, steps=30).is_maximum:
            if problem.count <= 2 * mode.theta.size:
                return [mode.theta]
            best, *others = _TrimmedLikelihood.of(problem, objective, mode.theta).search(mode.theta)
            return [best, mode.theta, *others]
    return [rough_draws(objective, pilot.start).mean(axis=0)]


def sort_starts(objective: Objective, pilot: Pilot) -> Pilot:
    """The pilot with as many of its starts as are cheap to score, in order of their log density."""
    count = int(np.clip(2**21 // objective.cost, 8, 256))
    starts = np.array([pilot.start, *pilot.other_starts(count - 1)])
    log_density = in_blocks(lambda block: _few_log_densities(objective, block), starts, 8)
    starts = starts[np.argsort(-np.nan_to_num(log_density, nan=-np.inf), kind="stable")]
    return Pilot(starts[0], pilot.scales, lambda most: list(starts[1 : 1 + most]))


@compiled
def _few_log_densities(objective: Objective, theta: Array) -> Array:
    return jax.vmap(objective)(theta)


def highest_mode(objective: Objective, pilot: Pilot) -> Mode:
    """The highest mode reached from a few starts or, if there is none, where the first search ended."""
    first = modes.find_mode(objective, pilot.start)
    count = int(np.clip(3e7 // (objective.cost * pilot.start.size**2), 1, 6))
    maxima = modes.find_modes(objective, pilot.other_starts(count), known=[first] if first.is_maximum else [])
    return max(maxima, key=lambda mode: mode.log_density, default=first)


def rough_draws(objective: Objective, start: np.ndarray) -> np.ndarray:
    """A few draws from short chains, which do not depend on the fit's seed."""
    starts, rng = np.tile(start, (CHAINS, 1)), np.random.default_rng(0)
    return nuts.sample(objective, starts, None, 20, rng, Progress(False)).theta.reshape(-1, start.size)


def finite_start(objective: Objective, pilot: Pilot) -> np.ndarray:
    """The pilot's start or, if the posterior is undefined there, the best of its others."""
    log_density = row_losses(objective, pilot.start)[1]
    if np.isfinite(log_density):
        # Beside the origin is far out if a coefficient multiplies a column such as a year.
        is_far = log_density < -1e12 and row_losses(objective, pilot.start / 1e4)[1] > log_density / 1e6
        return pilot.start / 1e4 if is_far else pilot.start
    starts = np.array([pilot.start, *pilot.other_starts(64)])
    starts = np.vstack([starts, 5 * starts])
    return starts[np.argmax(log_densities(objective, starts))]


@dataclass(frozen=True)
class _TrimmedLikelihood:
    """The search for the fit to the share of the rows that it explains best, by concentration steps.

    Attributes:
        rows: The positions of the rows that take part, with one entry for each copy.
        sites: The site of each of those rows.
        share: The share of each site's rows that is kept.
    """

    problem: Problem
    objective: Objective
    rows: np.ndarray
    sites: np.ndarray
    share: float

    @classmethod
    def of(cls, problem: Problem, objective: Objective, theta: np.ndarray) -> "_TrimmedLikelihood":
        rows = scales.representatives(problem.frequency, 100_000)
        sites = np.repeat(
            np.arange(len(problem.y)), [mask.size for mask in site_residuals(problem.model, theta)[1]]
        )
        is_discrete = all(scale is None for scale in _residual_scales(problem, theta))
        return cls(problem, objective, rows, sites[rows], 0.85 if is_discrete else 0.5)

    def search(self, start: np.ndarray) -> list[np.ndarray]:
        """Fit small random subsets, and concentrate each fit. The best comes first."""
        rng, size = np.random.default_rng(0), start.size
        count = int(np.clip(3e7 // (self.objective.cost * size**2), 3, _MAX_SUBSETS))
        subsets = [
            self._fit(rng.choice(self.rows, size + 1, replace=False), start).theta for _ in range(count)
        ]
        rough = [self._concentrate(theta, 2) for theta in [start, *subsets]]
        rough.sort(key=lambda fit: -fit.log_density)
        best = max(
            (self._concentrate(fit.theta, 5) for fit in rough[:3]), key=lambda fit: fit.log_density
        ).theta

        # A fit to half of the rows is too narrow, so let back in every row that is not far out.
        for _ in range(3):
            losses = row_losses(self.objective, best)[0][self.rows]
            medians = np.array([np.median(losses[self.sites == site]) for site in range(len(self.problem.y))])
            best = self._fit(self.rows[losses < medians[self.sites] + 6], best).theta
        return [best, *(fit.theta for fit in rough[::-2]), *subsets]

    def _concentrate(self, theta: np.ndarray, steps: int) -> Mode:
        """Refit so many times, each time to the rows that the last fit explained best."""
        losses, kept = row_losses(self.objective, theta)[0], []
        for site in range(len(self.problem.y)):
            rows = self.rows[self.sites == site]
            kept.append(rows[np.argsort(losses[rows])[: int(self.share * rows.size + theta.size / 2 + 1)]])
        fit = self._fit(np.concatenate(kept), theta)
        return fit if steps == 1 else self._concentrate(fit.theta, steps - 1)

    def _fit(self, rows: np.ndarray, start: np.ndarray) -> Mode:
        weights = self.problem.scale * np.bincount(rows, minlength=self.problem.scale.size)
        return modes.find_mode(self.objective.replace(weights=weights), start, steps=15)


def _residual_scales(problem: Problem, theta: np.ndarray) -> ResidualScales:
    by_site, start, copies = [], 0, problem.units.population_frequency
    for residuals, mask in zip(*site_residuals(problem.model, theta), strict=True):
        frequency = copies[start : start + mask.size]
        start += mask.size
        if residuals is None or not frequency.any():
            by_site.append(None)
            continue
        columns = residuals.reshape(mask.size, -1)[frequency > 0].T
        mads = [scales.mad(column, frequency[frequency > 0]) for column in columns]
        by_site.append(np.reshape(mads, residuals.shape[mask.ndim :]))
    return tuple(by_site)
