"""Systems of particles, and two moves that leave their joint law exp(−energy) exactly as it is.

Particles interact only within a system, so independent particles are systems of one. Arrays are shaped
(system, particle, coordinate).
"""

import abc
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._updates.particles.metric import Metric

_ACCEPTANCE = 0.8
_DIVERGENT = 1000.0
_JUMP_DF = 3.0
_JUMP_WIDTH = 0.7


class Energy(eqx.Module):
    """Minus the log of the joint density of one system. Minus its gradient is each particle's drift."""

    @abc.abstractmethod
    def __call__(self, theta: Array) -> Array:
        """The energy of particles shaped (particle, coordinate)."""

    @abc.abstractmethod
    def cost(self, particles: int) -> int:
        """Roughly how many terms that sums."""


@dataclass(frozen=True)
class Landings:
    """Where a jump may land: a heavy-tailed bump on each of some places that particles have visited."""

    centres: np.ndarray
    metric: Metric

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Independent points."""
        width = _JUMP_WIDTH * np.sqrt(_JUMP_DF / rng.chisquare(_JUMP_DF, (count, 1)))
        noise = rng.standard_normal((count, self.centres.shape[1]))
        return self.centres[rng.integers(len(self.centres), size=count)] + self.metric(width * noise)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Up to a constant."""
        here, there = (self.metric.whitened(each - self.centres[-1]) for each in (points, self.centres))
        squares = np.sum(here**2, axis=1)[:, None] + np.sum(there**2, axis=1) - 2 * here @ there.T
        terms = -(_JUMP_DF + here.shape[1]) / 2 * np.log(_JUMP_DF * _JUMP_WIDTH**2 + np.maximum(squares, 0))
        top = terms.max(axis=1)
        return top + np.log(np.exp(terms - top[:, None]).sum(axis=1))


class Swarm:
    """The particles, with each system's energy, drifts and step."""

    def __init__(self, energy: Energy, theta: np.ndarray, metric: Metric, rng: np.random.Generator) -> None:
        self.energy, self.metric, self.rng = energy, metric, rng
        self.step = np.full(len(theta), 0.1)
        # Blocks depend on the problem alone, so the draws do not depend on the number of cores.
        self._block = min(len(theta), block_size(energy.cost(theta.shape[1]), 2**15, 1024))
        self.theta = theta.copy()
        self.level, self.drift = self.evaluate(theta)

    def evaluate(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The energy and the drifts of any systems. The energy is infinite where either is undefined."""
        still = np.zeros_like(theta)
        _, _, level, drift = self._leap(theta, still, still, np.zeros(len(theta)), 1)
        return level, drift

    def glide(self, steps: int, gain: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """Draw fresh velocities, follow the drift for so many steps, and accept or refuse each system's move.

        With one step this is a Metropolis-adjusted Langevin move. A `gain` tunes the step sizes. Gives each
        system's chance of acceptance, and whether its path diverged.
        """
        velocity = self.rng.standard_normal(self.theta.shape)
        step = self.step * self.rng.uniform(0.5, 1.2, self.step.size)
        theta, final, level, drift = self._leap(self.theta, velocity, self.drift, step, steps)
        with np.errstate(all="ignore"):
            error = level - self.level + np.sum(final**2 - velocity**2, axis=(1, 2)) / 2
        error = np.where(np.isnan(error), np.inf, error)
        chance = np.exp(-np.maximum(error, 0))
        self._take(self.rng.random(chance.size) < chance, theta, level, drift)
        self.step = np.clip(self.step * np.exp(gain * (chance - _ACCEPTANCE)), 1e-14, 1e3)
        return chance, error > _DIVERGENT

    def jump(self, landings: Landings) -> None:
        """Offer one particle of each system a new place. This carries mass over ridges that no path crosses."""
        systems, particles, _ = self.theta.shape
        chosen = np.arange(systems), self.rng.integers(particles, size=systems)
        theta = self.theta.copy()
        theta[chosen] = landings.draw(self.rng, systems)
        level, drift = self.evaluate(theta)
        with np.errstate(all="ignore"):
            before, after = np.split(landings.log_density(np.vstack([self.theta[chosen], theta[chosen]])), 2)
            gain = self.level - level + before - after
        self._take(gain + self.rng.standard_exponential(systems) > 0, theta, level, drift)

    def _take(self, taken: np.ndarray, theta: np.ndarray, level: np.ndarray, drift: np.ndarray) -> None:
        self.theta = np.where(taken[:, None, None], theta, self.theta)
        self.drift = np.where(taken[:, None, None], drift, self.drift)
        self.level = np.where(taken, level, self.level)

    def _leap(
        self, theta: np.ndarray, velocity: np.ndarray, drift: np.ndarray, step: np.ndarray, steps: int
    ) -> tuple[np.ndarray, ...]:
        def run(block: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
            return _leapfrog(self.energy, self.metric, *block, np.int64(steps))

        systems = (theta, velocity, drift, step)
        return run(systems) if len(theta) == self._block else in_blocks(run, systems, self._block)


@compiled
def _leapfrog(
    energy: Energy, metric: Metric, theta: Array, velocity: Array, drift: Array, step: Array, steps: Array
) -> tuple[Array, ...]:
    step = step[:, None, None]

    def advance(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        theta, velocity, _level, drift = state
        velocity = velocity + step / 2 * metric.pulled(drift)
        theta = theta + step * metric(velocity)
        level, slope = jax.vmap(jax.value_and_grad(energy))(theta)
        return theta, velocity - step / 2 * metric.pulled(slope), level, -slope

    theta, velocity, level, drift = jax.lax.fori_loop(
        0, steps, advance, (theta, velocity, jnp.zeros(len(theta)), drift)
    )
    return theta, velocity, jnp.where(jnp.isfinite(level + drift.sum(axis=(1, 2))), level, jnp.inf), drift
