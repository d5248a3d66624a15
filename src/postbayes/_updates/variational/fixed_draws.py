"""Minimise by L-BFGS with the draws held fixed, and again with new draws until the answers agree.

For a model of modest size this takes tens of evaluations where stochastic steps take thousands.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import compiled
from postbayes._errors import FitError
from postbayes._updates.variational import guides
from postbayes._updates.variational.criterion import Chance, Criterion, Solution
from postbayes._updates.variational.guides import Frame
from postbayes._updates.variational.noise import balanced
from postbayes.divergences._densities import Gaussian

MOST_COORDINATES = 200

_PRECISION = 0.02
_MOST_SETS = 16
_EXPLODED = 1e6
_LEVEL = 0.05
"""The steepest slope, in the frame's units, at which a search that can go no further counts as settled."""


def minimise(criterion: Criterion, frame: Frame, run: Run, rows: int, most_steps: int) -> Solution:
    """Search from the frame's start. `rows` counts their copies too."""
    width, tick = frame.start.width, run.progress.stage("Optimising")
    work = rows * criterion.objective.scorer.effort + frame.start.mean.size
    least = max(4 * width, 256 if criterion.predictive else 32)
    affordable = 2 ** math.ceil(math.log2(np.clip(2**16 // work, 1, 1024)))
    count = max(affordable, 16 * math.ceil(least / 16))
    search = _Search(criterion, most_steps)

    def chance(rng: np.random.Generator) -> Chance:
        return Chance(balanced(count, width, rng), criterion.own_noise(frame.start, rng))

    def estimate(q: Gaussian, seed: int) -> tuple[float, float]:
        at = replace(frame, start=q)
        (value, divergence), _ = _slope(criterion, at, np.zeros(at.size), chance(np.random.default_rng(seed)))
        return float(value), float(divergence)

    first = chance(run.rng)
    frame = _feasible(search, frame, first)
    while True:
        found = [search.descend(frame, np.zeros(frame.size), first)]
        q = frame.moved(found[0][0], np)
        if not search.left or np.abs(np.log(q.variance / frame.start.variance)).max() < np.log(4):
            break
        frame = frame.around(q)

    error = np.inf
    while search.left and len(found) < _MOST_SETS and error > _PRECISION:
        tick(len(found) / _MOST_SETS)
        mean = np.mean([change for change, *_ in found], axis=0)
        found.append(search.descend(frame, mean, chance(run.rng)))
        q = frame.moved(np.mean([change for change, *_ in found], axis=0), np)
        gaps = np.array([guides.gap(q, frame.moved(change, np)) for change, *_ in found])
        error = float(np.sqrt(np.sum(gaps**2) / len(gaps) / (len(gaps) - 1)))
    _, values, slopes = zip(*found, strict=True)
    details = {"optimiser": "L-BFGS", "steps": search.taken, "draws_per_step": count}
    has_settled = len(found) > 1 and max(slopes) < _LEVEL
    return Solution(q, float(np.mean(values)), estimate, error, has_settled, details)


class _Search:
    """L-BFGS, with a budget of evaluations that all its runs share."""

    def __init__(self, criterion: Criterion, budget: int) -> None:
        self.criterion = criterion
        self.left = budget
        self.taken = 0
        self._latest: tuple[Any, ...] = (None, None, None, None)

    def slope(self, frame: Frame, change: np.ndarray, chance: Chance) -> Any:
        """The criterion, the divergence and the slope. The latest are kept, since a run starts by asking again."""
        last_frame, last_change, last_chance, found = self._latest
        if not (frame is last_frame and chance is last_chance and np.array_equal(change, last_change)):
            found = _slope(self.criterion, frame, change, chance)
            self._latest = frame, change.copy(), chance, found
        return found

    def descend(self, frame: Frame, change: np.ndarray, chance: Chance) -> tuple[np.ndarray, float, float]:
        """The best change found, the criterion there, and its steepest slope."""
        from scipy.optimize import minimize

        tolerance = 1e-3 if frame.root.ndim == 2 else 1e-4
        best: list[Any] = [change, np.inf, np.inf]

        def value_and_slope(point: np.ndarray) -> tuple[float, np.ndarray]:
            (value, _), slope = self.slope(frame, point, chance)
            self.left, self.taken = max(self.left - 1, 0), self.taken + 1
            if chance.own_noise is not None and self.taken % 50 == 0:
                self._check_not_misled(frame, best[0], chance)
            if not (np.isfinite(value) and np.isfinite(slope).all()):
                # A finite wall, from which the line search backs off as it would from a steep rise.
                return min(best[1], 1e300) + 1 + best[2] * np.abs(point - best[0]).sum(), np.zeros(point.size)
            if value < best[1]:
                best[:] = point.copy(), float(value), float(np.abs(slope).max())
            return float(value), slope

        for _ in range(5):  # A line search that has failed may succeed once the memory is cleared.
            before = best[1]
            options = {
                "gtol": tolerance,
                "ftol": 1e-15,
                "maxfun": self.left,
                "maxiter": self.left,
                "maxcor": 20,
            }
            minimize(value_and_slope, best[0], jac=True, method="L-BFGS-B", options=options)
            if best[2] < _LEVEL / 10 or not self.left or not best[1] < before - 1e-6:
                break
        if not np.isfinite(best[1]):
            raise FitError(
                "The loss or the divergence is undefined for some draws from the guide, as when a mean can leave "
                "its range. Use a link or a parametrisation that keeps it inside, or use Gibbs."
            )
        return best[0], best[1], best[2]

    def _check_not_misled(self, frame: Frame, change: np.ndarray, chance: Chance) -> None:
        """Where the log of a mean rests on a few draws, a search can lower it by courting just those."""
        other = chance._replace(own_noise=self.criterion.own_noise(frame.start, np.random.default_rng(0)))
        fitted, fresh = (_slope(self.criterion, frame, change, each)[0][1] for each in (chance, other))
        if fresh - fitted > 5 + 0.01 * abs(fitted):
            raise FitError(
                f"{self.criterion.divergence!r} cannot be estimated for this prior: other draws change it by "
                f"{fresh - fitted:.3g}. That is usual with group effects. Use KL(), or an order nearer to 1."
            )


def _feasible(search: _Search, frame: Frame, chance: Chance) -> Frame:
    """Narrow the start until the criterion is finite. If the divergence explodes there, start nearer the prior."""

    def measured(at: Frame) -> np.ndarray:
        return np.nan_to_num(search.slope(at, np.zeros(at.size), chance)[0], nan=np.inf, posinf=np.inf)

    prior = search.criterion.prior
    prior = prior if isinstance(prior, Gaussian) else prior.moments
    if prior is not None and measured(frame)[1] > _EXPLODED:
        means = np.linspace(frame.start.mean, prior.mean, 33)
        starts = [replace(frame, start=replace(frame.start, mean=mean)) for mean in means]
        frame = min(starts, key=lambda at: measured(at)[0])
    for _ in range(10):
        if np.isfinite(measured(frame)[0]):
            break
        frame = frame.around(frame.start.stretched(0.25))
    return frame


@compiled
def _slope(criterion: Criterion, frame: Frame, change: Array, chance: Chance) -> Any:
    return jax.value_and_grad(lambda point: criterion(frame.moved(point), chance), has_aux=True)(change)
