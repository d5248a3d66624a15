"""Minimise any differentiable loss under each row of weights, from every start that might win."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from postbayes._engines.runtime.parallel import block_size
from postbayes._objective.task import Task
from postbayes._updates.bootstrap import centring
from postbayes._updates.bootstrap.batches import Solver
from postbayes._updates.bootstrap.surface import Surface
from postbayes._updates.bootstrap.weighting import Weighting
from postbayes.losses._simulated import simulated_score

_MOST_PEAKS = 8
_SAME_PEAK = 1.0
_TIE = 1e-4
"""A later start must beat an earlier one by this much, so that mirror images of one fit never alternate."""


@dataclass(frozen=True)
class Climber(Solver):
    """Each draw is the best of the climbs from some starts.

    Attributes:
        surface: The loss around its lowest minimum under typical weights.
        peaks: That minimum and those that some weights may make lower, whitened. Every draw starts from each.
        scattered: Other starts, whitened.
        restarts: How many of those each draw tries too.
        first: The minimum that the model's own start led to.
    """

    surface: Surface
    peaks: np.ndarray
    scattered: np.ndarray
    restarts: int
    first: np.ndarray
    engine: ClassVar[str] = "batched quasi-Newton"

    @classmethod
    def of(cls, task: Task, weighting: Weighting, restarts: int | None) -> "Climber":
        """Survey the loss. With `restarts=0`, stay with the minimum that the model's own start leads to."""
        surface = centring.surface_from(task, weighting, _starts(task))
        first, origin = surface.centre, np.zeros((1, surface.centre.size))
        if restarts == 0:
            return cls(surface, origin, origin[:0], 0, first)
        is_nearly_convex = (
            task.problem.origin.anchors is not None
            and bool(task.objective.scorer.site_losses)
            and not task.loss.bounded
        )
        wanted = max(64, 4 * restarts) if restarts else 3 if is_nearly_convex else 32
        scattered = np.reshape(task.pilot.others(wanted), (-1, first.size))
        peaks = _peaks(surface, np.vstack([first, scattered]))
        if np.linalg.norm(surface.whitened(peaks[0])) > _SAME_PEAK:
            surface = centring.surface_from(task, weighting, [peaks[0], first])
        rivals = _within_reach(surface, weighting, surface.whitened(peaks[1:]))
        peaks = np.vstack([origin, rivals])[:_MOST_PEAKS]
        return cls(surface, peaks, surface.whitened(scattered), (restarts or 0) * bool(len(scattered)), first)

    def batch_size(self, rows: int) -> int:
        size = self.surface.centre.size
        least = 16 if simulated_score(self.surface.target.objective.scorer) else self.surface.block
        return max(least, self.surface.block, block_size(self.surface.target.cost + size**2, 2**19, 1024))

    def __call__(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        count = len(weights)
        fixed = (np.tile(peak, (count, 1)) for peak in self.peaks)
        chance = (rng.choice(self.scattered, count) for _ in range(self.restarts))
        best, top = np.full((count, self.peaks.shape[1]), np.nan), np.full(count, -np.inf)
        for starts in itertools.chain(fixed, chance):
            z, height = self.surface.climb(weights, starts)
            is_better = height > top + _TIE
            best[is_better], top[is_better] = z[is_better], height[is_better]
        return self.surface.theta(best)

    def share_elsewhere(self, theta: np.ndarray) -> float:
        """The share of these draws that are nearer to another minimum than to the one first reached."""
        known = np.vstack([self.surface.whitened(self.first), self.peaks])
        known = known[(np.arange(len(known)) == 0) | (np.linalg.norm(known - known[0], axis=1) > _SAME_PEAK)]
        z = self.surface.whitened(theta)
        return float(np.mean(np.argmin([np.linalg.norm(z - each, axis=1) for each in known], axis=0) > 0))


def _starts(task: Task) -> Iterator[np.ndarray]:
    yield task.pilot.start
    yield from task.pilot.others(4)


def _peaks(surface: Surface, starts: np.ndarray) -> np.ndarray:
    """The distinct minima that these starts lead to under typical weights, the lowest first."""
    z, height = surface.climb(surface.typical(len(starts)), surface.whitened(starts))
    z[0], height[0] = 0, surface.evaluate(surface.typical(1), np.arange(1), 0 * z[:1])[0][0] + _TIE
    found: list[np.ndarray] = []
    for at in np.argsort(-height, kind="stable"):
        if height[at] > -np.inf and all(np.linalg.norm(z[at] - each) > _SAME_PEAK for each in found):
            found.append(z[at])
    return surface.theta(np.array(found))


def _within_reach(surface: Surface, weighting: Weighting, rivals: np.ndarray) -> np.ndarray:
    """The rivals that chance in the weights could bring below the lowest minimum."""
    if not len(rivals):
        return rivals
    weights = centring.probes(weighting)
    own, *others = (
        surface.evaluate(weights, np.arange(len(weights)), np.tile(each, (len(weights), 1)))[0]
        for each in [0 * rivals[0], *rivals]
    )
    gaps = own - np.array(others)
    return rivals[weighting.is_penalty_random | (gaps.mean(axis=1) < 6 * gaps.std(axis=1) + rivals.shape[1])]
