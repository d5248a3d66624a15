"""Tempered sequential Monte Carlo, which weighs several modes against each other.

Particles start from a mixture with a component on each known mode, and are tempered towards the target.
Four populations run apart, so that their agreement can be checked as that of chains is.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from postbayes._engines.proposals import Student, efficiency, normalised
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.target import CHAINS, Sample, Target, log_densities
from postbayes._errors import FitError

_PARTICLES_PER_DRAW = 3
_MOST_STAGES = 200
_MOST_SWEEPS = 40


@dataclass(frozen=True)
class Mixture:
    """A mixture of Student-t components."""

    components: Sequence[Student]
    shares: np.ndarray

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Independent points."""
        counts = rng.multinomial(count, self.shares)
        parts = [each.draw(rng, many)[0] for each, many in zip(self.components, counts, strict=True)]
        return rng.permutation(np.concatenate(parts))

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """The log density of each point."""
        each = np.array([component.log_density(points) for component in self.components])
        return np.asarray(logsumexp(each, b=self.shares[:, None], axis=0))


class _Population:
    """Particles, with the log density of the start and the log ratio of the target to it at each."""

    def __init__(self, target: Target, start: Mixture, count: int, rng: np.random.Generator) -> None:
        self.target, self.start, self.rng = target, start, rng
        self.points = start.draw(rng, count)
        self.base, self.ratio = self._score(self.points)
        self.reach = 2.4 / np.sqrt(self.points.shape[1])

    def temper(self) -> tuple[int, float]:
        """Carry the particles to the target. Gives the number of stages, and the share that last moved."""
        heat = 0.0
        for stage in range(1, _MOST_STAGES + 1):
            rise = _largest_rise(self.ratio, 1 - heat)
            self._resample(normalised(rise * self.ratio))
            heat = 1.0 if rise == 1 - heat else heat + rise
            moved = self._move(heat)
            if heat == 1:
                return stage, moved
        raise FitError("Tempering did not reach the posterior, which may be improper. Check the priors.")

    def _score(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        base = self.start.log_density(points)
        return base, log_densities(self.target, points) - base

    def _resample(self, weights: np.ndarray) -> None:
        # Systematic resampling keeps relatives side by side, where autocorrelation can see them.
        grid = (self.rng.random() + np.arange(weights.size)) / weights.size
        index = np.minimum(np.searchsorted(np.cumsum(weights), grid), weights.size - 1)
        self.points, self.base, self.ratio = self.points[index], self.base[index], self.ratio[index]

    def _move(self, heat: float) -> float:
        """Alternate jumps between modes with random walks, until nearly every particle has been renewed."""
        count, size = self.points.shape
        travelled = np.zeros(count)
        for _ in range(_MOST_SWEEPS):
            travelled += self._offer(self.start.draw(self.rng, count), heat, symmetric=False)
            steps = np.concatenate([
                self.rng.standard_normal((count // len(self.start.components) + 1, size)) @ each.root.T
                for each in self.start.components
            ])  # fmt: skip
            walked = self._offer(
                self.points + self.reach * self.rng.permutation(steps)[:count], heat, symmetric=True
            )
            travelled += walked * min(1.0, self.reach**2 / 2)
            self.reach *= np.exp(walked.mean() - 0.25)
            if np.mean(travelled >= 1) > (0.97 if heat == 1 else 0.7):
                break
        return float(np.mean(travelled >= 1))

    def _offer(self, points: np.ndarray, heat: float, *, symmetric: bool) -> np.ndarray:
        base, ratio = self._score(points)
        gain = heat * (ratio - self.ratio) + (base - self.base if symmetric else 0)
        taken = gain + self.rng.standard_exponential(gain.size) > 0
        self.points[taken], self.base[taken], self.ratio[taken] = points[taken], base[taken], ratio[taken]
        return taken


def sample(
    target: Target, start: Mixture, draws: int, rng: np.random.Generator, progress: Progress
) -> Sample:
    """Take `draws` draws from each of four independent populations."""
    tick = progress.stage("Weighing the modes")
    spare = max(_PARTICLES_PER_DRAW, -(-1000 // draws))
    chains, reports = [], []
    for index in range(CHAINS):
        population = _Population(target, start, draws * spare, rng)
        reports.append(population.temper())
        chains.append(population.points[::spare])
        tick((index + 1) / CHAINS)
    stages, moved = zip(*reports, strict=True)
    return Sample(np.stack(chains), "smc", {"stages": max(stages), "share_renewed": min(moved)})


def _largest_rise(ratio: np.ndarray, room: float) -> float:
    """The largest rise in heat that leaves half of the possible particles effective."""
    possible = ratio[np.isfinite(ratio)]
    if not possible.size:
        raise FitError("The posterior is zero or undefined at every starting particle.")
    rise = room
    while efficiency(rise * possible) < 0.5:
        rise *= 0.8
    return rise
