"""Sequential Monte Carlo: a population of particles that is tempered from one distribution to the next.

`Particles` reweights, resamples and moves, and a `Kernel` proposes the moves. The engine `sample` tempers from
a mixture over the known modes to the posterior, and so weighs the modes. SafeBayes tempers from each posterior
to that of a few more rows.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from scipy.special import logsumexp

from postbayes._engines.importance import Student, efficiency, normalise_weights, weighted_moments
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.target import CHAINS, Sample, Target, log_densities
from postbayes._errors import FitError

Path = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Gives `log_base` and `log_ratio` at each point. At temperature t, the log density is log_base + t × log_ratio."""

_PARTICLES_PER_DRAW = 3
_MAX_STAGES = 300


class Kernel(Protocol):
    """A way to move particles by Metropolis steps. Each stage leaves the share `min_efficiency` effective."""

    min_efficiency: float

    def move(self, particles: "Particles") -> None:
        """Take steps until the copies that resampling made have spread out."""


class Particles:
    """Equally weighted points on a path of distributions. They begin as draws at temperature 0."""

    def __init__(self, points: np.ndarray, path: Path, rng: np.random.Generator) -> None:
        self.points, self.path, self.rng = points, path, rng
        self.log_base, self.log_ratio = path(points)
        self.temperature = 0.0

    def temper(self, kernel: Kernel) -> int:
        """Carry the particles to temperature 1, and return the number of stages that it took."""
        for stage in range(1, _MAX_STAGES + 1):
            self._resample(self._raise_temperature(kernel.min_efficiency))
            kernel.move(self)
            if self.temperature == 1:
                return stage
        raise FitError("Tempering did not reach the posterior, which may be improper. Check the priors.")

    def metropolis_step(
        self, proposals: np.ndarray, log_hastings: np.ndarray | float = 0.0, *, from_base: bool = False
    ) -> np.ndarray:
        """Offer each particle a new point, and return which of them accepted.

        `log_hastings` is log q(old | new) − log q(new | old). For proposals drawn `from_base` it is not needed,
        since it cancels the base's density.
        """
        log_base, log_ratio = self.path(proposals)
        log_acceptance = self.temperature * (log_ratio - self.log_ratio)
        if not from_base:
            log_acceptance += log_base - self.log_base + log_hastings
        accepted = log_acceptance + self.rng.standard_exponential(len(proposals)) > 0
        self.points[accepted] = proposals[accepted]
        self.log_base[accepted], self.log_ratio[accepted] = log_base[accepted], log_ratio[accepted]
        return accepted

    def _raise_temperature(self, min_efficiency: float) -> np.ndarray:
        """Go as far as leaves this share of the possible particles effective, and return their weights there."""
        is_possible = np.isfinite(self.log_base + self.log_ratio)
        if not is_possible.any():
            raise FitError("The posterior is zero or undefined at every starting particle.")
        rise = remaining = 1 - self.temperature
        while efficiency(rise * self.log_ratio[is_possible]) < min_efficiency:
            rise *= 0.8
        self.temperature = 1.0 if rise == remaining else self.temperature + rise
        return normalise_weights(np.where(is_possible, rise * self.log_ratio, -np.inf))

    def _resample(self, weights: np.ndarray) -> None:
        """Systematic resampling keeps relatives side by side: in one half, and where autocorrelation sees them."""
        grid = (self.rng.random() + np.arange(weights.size)) / weights.size
        parents = np.minimum(np.searchsorted(np.cumsum(weights), grid), weights.size - 1)
        self.points = self.points[parents]
        self.log_base, self.log_ratio = self.log_base[parents], self.log_ratio[parents]


# The engine for several modes


@dataclass(frozen=True)
class Mixture:
    """A mixture of Student-t components."""

    components: Sequence[Student]
    shares: np.ndarray

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Independent points."""
        counts = rng.multinomial(count, self.shares)
        parts = [student.draw(rng, size)[0] for student, size in zip(self.components, counts, strict=True)]
        return rng.permutation(np.concatenate(parts))

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """The log density of each point."""
        by_component = np.array([student.log_density(points) for student in self.components])
        return np.asarray(logsumexp(by_component, b=self.shares[:, None], axis=0))


class _JumpsAndWalks:
    """A kernel that alternates jumps between modes, drawn from the base mixture, with random walks."""

    min_efficiency = 0.5
    max_sweeps = 40

    def __init__(self, base: Mixture) -> None:
        self.base = base
        self.step_size = 2.4 / np.sqrt(base.components[0].centre.size)
        self.share_renewed = 0.0

    def move(self, particles: Particles) -> None:
        rng, components = particles.rng, self.base.components
        count, size = particles.points.shape
        renewal = np.zeros(count)  # A jump renews a particle at once, and short steps add up to it.
        for _ in range(self.max_sweeps):
            renewal += particles.metropolis_step(self.base.draw(rng, count), from_base=True)
            noise = rng.standard_normal((len(components), count // len(components) + 1, size))
            steps = np.concatenate(noise @ np.array([student.root.T for student in components]))
            steps = rng.permutation(steps)[:count]
            walked = particles.metropolis_step(particles.points + self.step_size * steps)
            renewal += walked * min(1.0, self.step_size**2 / 2)
            self.step_size *= np.exp(walked.mean() - 0.25)
            self.share_renewed = float(np.mean(renewal >= 1))
            if self.share_renewed > (0.97 if particles.temperature == 1 else 0.7):
                break


def sample(
    target: Target, start: Mixture, draws: int, rng: np.random.Generator, progress: Progress
) -> Sample:
    """Take `draws` draws from each of four independent populations, whose agreement is checked as chains' is."""

    def path(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_base = start.log_density(points)
        return log_base, log_densities(target, points) - log_base

    tick = progress.stage("Weighing the modes")
    thin = max(_PARTICLES_PER_DRAW, math.ceil(1000 / draws))
    chains, stages, share_renewed = [], 0, 1.0
    for _ in range(CHAINS):
        particles, kernel = Particles(start.draw(rng, draws * thin), path, rng), _JumpsAndWalks(start)
        stages = max(stages, particles.temper(kernel))
        share_renewed = min(share_renewed, kernel.share_renewed)
        chains.append(particles.points[::thin])
        tick(len(chains) / CHAINS)
    return Sample(np.stack(chains), "smc", {"stages": stages, "share_renewed": share_renewed})


# A kernel for a posterior of which only the particles are known


class CrankNicolson:
    """Crank–Nicolson steps about a Student-t, which range from random walks to independent proposals.

    In the t's own coordinates the proposal is z' = √(1 − s²) z + s √v ε, where s is the step size, ε is standard
    Normal and v = (df + |z|²) / χ²(df + size). That leaves the t invariant.

    Attributes:
        autocorrelations: For each stage so far, roughly the correlation of the points before and after their moves.
    """

    min_efficiency = 0.35
    max_sweeps = 30

    def __init__(self) -> None:
        self.step_size = 1.0
        self.autocorrelations: list[float] = []

    def move(self, particles: Particles) -> None:
        """Move each half by the t that fits the other, since one fitted to the points themselves shrinks them."""
        rng, (count, size) = particles.rng, particles.points.shape
        first_half, second_half = np.split(particles.points, 2)
        students = _fit_student(second_half), _fit_student(first_half)
        z = np.vstack([students[0].whiten(first_half), students[1].whiten(second_half)])
        df = np.repeat([student.df for student in students], count // 2)
        autocorrelation = 1.0
        for _ in range(self.max_sweeps):
            persistence = np.sqrt(1 - self.step_size**2)
            spread = df + np.sum(z**2, axis=1)
            noise = np.sqrt(spread / rng.chisquare(df + size))[:, None] * rng.standard_normal(z.shape)
            new_z = persistence * z + self.step_size * noise
            halves = zip(students, np.split(new_z, 2), strict=True)
            proposals = np.vstack([student.centre + half @ student.root.T for student, half in halves])
            log_hastings = (df + size) / 2 * np.log((df + np.sum(new_z**2, axis=1)) / spread)
            accepted = particles.metropolis_step(proposals, log_hastings)
            z[accepted] = new_z[accepted]
            self.step_size = min(1.0, self.step_size * np.exp(2 * (accepted.mean() - 0.2)))
            autocorrelation *= 1 - accepted.mean() * (1 - persistence)
            if autocorrelation < 0.2:
                break
        self.autocorrelations.append(autocorrelation)


def _fit_student(points: np.ndarray) -> Student:
    """A t fitted by a few rounds of reweighting, with the tails that suit the points best."""
    count, size = points.shape

    def fit_moments(weights: np.ndarray) -> Student:
        centre, scatter = weighted_moments(points, weights / weights.sum())
        return Student(centre, np.linalg.cholesky(scatter + np.diag(1e-9 * np.diag(scatter) + 1e-24)), 5.0)

    fit = fit_moments(np.ones(count))
    for _ in range(2):
        fit = fit_moments(1 / (fit.df + fit.squared_radii(points)))
    radii = fit.squared_radii(points)
    scale = np.median(radii) / (size - 0.6) + 1e-12  # The median of χ²(size) is about size − 0.6.
    df = max((3.0, 8.0, 20.0, 50.0), key=lambda df: replace(fit, df=df).log_density_at(radii / scale).sum())
    # Points that a fit has not seen lie a little farther out than its own.
    return Student(fit.centre, np.sqrt(scale * (1 + 2 * size / count)) * fit.root, df)
