"""Sample systems of particles from exp(−energy), by Hamiltonian moves and independence jumps.

Both moves are corrected by Metropolis' rule, so they leave the joint law exactly as it is: the law at which the
Langevin flow comes to rest. Particles interact only within a system, so independent particles are systems of one.
Arrays are shaped (system, particle, coordinate), and a particle's *drift* is minus the gradient of the energy.
"""

import abc
import math
from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines import convergence
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._engines.runtime.progress import Progress, Tick
from postbayes._engines.whitening import Whitening
from postbayes.divergences._densities import HostOrDevice

_TARGET_ACCEPTANCE = 0.8
_DIVERGENT_ERROR = 1000.0
_JUMP_DF = 3.0
_JUMP_SCALE = 0.7
_JUMP_CENTRES = 192
_MAX_SECANTS = 2000
_MIN_MOVES = 64
_MAX_STEPS = 64
_NETWORK_STEPS = 48
_MAX_NUMBERS_KEPT = 2**24


class Energy(eqx.Module):
    """Minus the log of the joint density of one system."""

    @abc.abstractmethod
    def __call__(self, theta: Array) -> Array:
        """The energy of particles shaped (particle, coordinate)."""

    @abc.abstractmethod
    def cost(self, particles: int) -> int:
        """Roughly how many terms the energy sums."""


class Metric(Whitening):
    """The linear map θ = A z from the coordinates in which particles move. It acts on the last axis of any array."""

    @classmethod
    def identity(cls, size: int, *, dense: bool) -> "Metric":
        """The identity. Unless it is `dense`, it will only ever learn a scale for each coordinate."""
        rank = Whitening.diagonal(np.ones(size)).stretch.size if dense else 0
        return cls(np.ones(size), np.zeros((size, rank)), np.zeros(rank))

    def __call__(self, z: HostOrDevice) -> HostOrDevice:
        return self.scale * self._stretch_by(self.stretch, z)

    def whiten(self, theta: HostOrDevice) -> HostOrDevice:
        """The inverse map, A⁻¹ θ."""
        return self._stretch_by(1 / (1 + self.stretch) - 1, theta / self.scale)

    def whiten_gradient(self, gradient: HostOrDevice) -> HostOrDevice:
        """A gradient with respect to z, Aᵀ g."""
        return self._stretch_by(self.stretch, gradient * self.scale)

    def _stretch_by(self, stretch: np.ndarray, z: HostOrDevice) -> HostOrDevice:
        return z + (stretch * (z @ self.directions)) @ self.directions.T

    def learn(self, moves: np.ndarray, drift_changes: np.ndarray) -> "Metric":
        """The metric that whitens the curvature, given particles' moves and the changes in drift across them.

        Such secants see the curvature within a mode, where the particles' covariance would see the gaps between
        modes. Each counts equally, so that a particle far out in a steep tail cannot rule.
        """
        with np.errstate(all="ignore"):
            lengths = np.linalg.norm(self.whiten(moves), axis=1)
            lengths *= np.linalg.norm(self.whiten_gradient(drift_changes), axis=1)
        usable = np.flatnonzero(np.isfinite(lengths) & (lengths > 0))[-_MAX_SECANTS:]
        if usable.size < 10:
            return self
        norms = np.sqrt(lengths[usable, None])
        moves, changes = moves[usable] / norms, drift_changes[usable] / norms
        # A coordinate along which the density is flat may stretch, but not without limit.
        is_flat = changes.std(axis=0) == 0
        changes = np.where(is_flat, changes + 1e-4 * np.roll(moves, 1, axis=0) / self.scale**2, changes)
        if not self.stretch.size:
            return Metric(np.sqrt(moves.std(axis=0) / changes.std(axis=0)), self.directions, self.stretch)
        whitening = Whitening.of_draws(moves, changes)
        return Metric(whitening.scale, whitening.directions, whitening.stretch)


@dataclass(frozen=True)
class _JumpProposal:
    """An equal mixture of Student's t distributions, centred on some places that particles have visited."""

    centres: np.ndarray
    metric: Metric

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        scale = _JUMP_SCALE * np.sqrt(_JUMP_DF / rng.chisquare(_JUMP_DF, (count, 1)))
        noise = rng.standard_normal((count, self.centres.shape[1]))
        return self.centres[rng.integers(len(self.centres), size=count)] + self.metric(scale * noise)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Up to a constant, log Σ_c (ν s² + |z − c|²)^(−(ν + d)/2) in whitened coordinates."""
        origin = self.centres[-1]
        z, centres = self.metric.whiten(points - origin), self.metric.whiten(self.centres - origin)
        squares = np.sum(z**2, axis=1)[:, None] + np.sum(centres**2, axis=1) - 2 * z @ centres.T
        terms = -(_JUMP_DF + z.shape[1]) / 2 * np.log(_JUMP_DF * _JUMP_SCALE**2 + np.maximum(squares, 0))
        largest = terms.max(axis=1)
        return largest + np.log(np.exp(terms - largest[:, None]).sum(axis=1))


class Trace(NamedTuple):
    """A stretch of the particles' history. Arrays have time as their first axis.

    Attributes:
        theta: The particles.
        drift: Their drifts.
        energies: Each system's energy.
        acceptance: The mean probability that a Hamiltonian move was accepted.
        divergent: The share of those moves whose energy error exploded.
        steps: How many gradients each particle took.
    """

    theta: np.ndarray
    drift: np.ndarray
    energies: np.ndarray
    acceptance: float
    divergent: float
    steps: int

    def draws(self, count: int) -> np.ndarray:
        """So many particles, from whole snapshots evenly spread in time. They repeat if there are too few."""
        times, systems, particles, size = self.theta.shape
        chosen = np.linspace(times - 1, 0, math.ceil(count / (systems * particles))).round().astype(int)
        return self.theta[chosen].reshape(-1, size)[:count]

    def r_hats(self) -> np.ndarray:
        """For each coordinate, how far the systems, and the halves of their histories, disagree."""
        _, systems, _, size = self.theta.shape
        r_hats = convergence.diagnose(self.theta.swapaxes(0, 1).reshape(systems, -1, size)).r_hat
        return np.nan_to_num(r_hats, nan=np.inf, posinf=np.inf)

    @property
    def r_hat_limit(self) -> float:
        """The R-hat at which so many systems are worth about 400 independent draws."""
        return float(np.clip(math.sqrt(1 + self.theta.shape[1] / 200), 1.01, 1.05))


class Sampler:
    """The particles, with each system's energy, drifts and step size."""

    def __init__(self, energy: Energy, theta: np.ndarray, metric: Metric, rng: np.random.Generator) -> None:
        self.energy, self.metric, self.rng = energy, metric, rng
        self.step_size = np.full(len(theta), 0.1)
        # A block fits the cache, or is larger if the cost of over 8 calls a move would outweigh their work.
        # Blocks depend on the problem alone, so the draws do not depend on the number of cores.
        systems, cost = len(theta), energy.cost(theta.shape[1])
        self._block = max(block_size(cost, 2**15, min(systems, 1024)), block_size(cost, 2**18, systems // 8))
        self.theta = theta.copy()
        self.energies, self.drift = self.evaluate(theta)

    # Whole runs

    def find_modes(self, progress: Progress) -> np.ndarray:
        """Let the particles fall into the nearest modes while the metric is learnt. Gives the points reached."""
        tick = progress.stage("Finding the step")
        for window, (moves, max_steps) in enumerate([(12, 8), (12, 16), (20, 32)], 1):
            self._adapt(moves, max_steps=max_steps)
            tick(window / 3)
        return self.theta.reshape(-1, self.theta.shape[2])

    def run_to_equilibrium(
        self, modes: np.ndarray, draws: int, progress: Progress, *, rounds: int
    ) -> tuple[Trace, np.ndarray]:
        """Run for ever longer until the systems agree, with jumps to `modes`. Gives the last trace, and its R-hats."""
        systems, particles, size = self.theta.shape
        modes = self.rng.permutation(modes)[: _JUMP_CENTRES // 3]

        def jumps_to(visited: np.ndarray) -> _JumpProposal:
            recent = self.rng.permutation(visited.reshape(-1, size))[:_JUMP_CENTRES]
            return _JumpProposal(np.vstack([modes, recent]), self.metric)

        tick, visited = progress.stage("Settling"), self.theta
        for window in range(1, 4):
            visited = self._adapt(20, jumps_to(visited), max_steps=32).theta[10:]
            tick(window / 3)

        is_cheap = systems * self.energy.cost(particles) <= 2**13
        snapshots = max(2 * _MIN_MOVES if is_cheap else _MIN_MOVES, math.ceil(draws / (systems * particles)))
        attempt = 0
        while True:
            tick = progress.stage("Flowing for longer" if attempt else "Flowing")
            visited = self._run(16, jumps_to(visited), adaptation=0.5).theta
            # Particles trade places, so a step size that suited where one was means nothing later.
            self.step_size = np.full(systems, np.quantile(self.step_size, 0.4))
            trace = self._run(snapshots * 2**attempt, jumps_to(visited), tick=tick, min_snapshots=snapshots)
            r_hats, attempt = trace.r_hats(), attempt + 1
            if r_hats.max() <= trace.r_hat_limit or attempt == rounds:
                return trace, r_hats
            visited = np.concatenate([trace.theta, self._adapt(20, jumps_to(trace.theta)).theta])

    def run_locally(self, moves: int, progress: Progress) -> Trace:
        """Make a run of fixed length with no jumps, for a posterior with too many modes ever to be mixed."""
        tick, steps = progress.stage("Finding the step"), _NETWORK_STEPS
        for window, (count, max_steps) in enumerate([(12, 4), (12, 16), (moves // 3, steps)], 1):
            self._adapt(count, max_steps=max_steps, take_all=True)
            tick(window / 4)
        self._run(moves // 4, adaptation=0.5, max_steps=steps, take_all=True)
        # The curvature goes on changing as a network learns, so the step size goes on following it, slowly.
        return self._run(
            moves, adaptation=0.1, max_steps=steps, take_all=True, tick=progress.stage("Flowing")
        )

    def _adapt(
        self,
        moves: int,
        jumps: _JumpProposal | None = None,
        *,
        max_steps: int = _MAX_STEPS,
        take_all: bool = False,
    ) -> Trace:
        """Run while the step sizes adapt, then learn a new metric from the later moves."""
        trace = self._run(moves, jumps, adaptation=1.5, max_steps=max_steps, take_all=take_all)
        size, old_metric = self.theta.shape[2], self.metric
        shifts = np.diff(trace.theta[moves // 3 :], axis=0).reshape(-1, size)
        drift_changes = np.diff(trace.drift[moves // 3 :], axis=0).reshape(-1, size)
        self.metric = old_metric.learn(shifts, drift_changes)
        # Keep the change in velocity that a step gives, which is what limits it.
        with np.errstate(all="ignore"):
            before = np.linalg.norm(old_metric.whiten_gradient(drift_changes), axis=1)
            after = np.linalg.norm(self.metric.whiten_gradient(drift_changes), axis=1)
            stiffening = (after / before) ** 2
        stiffening = stiffening[np.isfinite(stiffening)]
        if stiffening.size:
            self.step_size = np.minimum(self.step_size / np.median(stiffening) ** 0.5, 1.0)
        return trace

    def _run(
        self,
        moves: int,
        jumps: _JumpProposal | None = None,
        *,
        adaptation: float = 0.0,
        max_steps: int = _MAX_STEPS,
        take_all: bool = False,
        tick: Tick | None = None,
        min_snapshots: int = _MIN_MOVES,
    ) -> Trace:
        """Alternate the two moves. A trajectory crosses the particles' spread, or with `take_all` has `max_steps`."""
        spread = self.metric.whiten(self.theta).std(axis=(0, 1)).max()
        duration = math.inf if take_all else 1.6 * float(np.clip(spread, 1, 2.5))
        thinning = max(1, moves // max(min_snapshots, _MAX_NUMBERS_KEPT // self.theta.size))
        snapshots, statistics, total_steps = [], [], 0
        for move in range(1, moves + 1):
            steps = math.ceil(
                min(max_steps, duration / np.median(self.step_size)) * self.rng.uniform(0.6, 1.4)
            )
            statistics.append(self._hamiltonian_move(steps, adaptation))
            total_steps += steps
            if jumps is not None:
                for _ in range(min(4, self.theta.shape[1])):
                    self._jump(jumps)
            if move % thinning == 0:
                snapshots.append((self.theta, self.drift, self.energies))
            if tick:
                tick(move / moves)
        theta, drift, energies = map(np.array, zip(*snapshots, strict=True))
        acceptance, divergent = np.mean(statistics, axis=(0, 2))
        return Trace(theta, drift, energies, float(acceptance), float(divergent), total_steps)

    # Single moves

    def evaluate(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The energies and the drifts of any systems. An energy is infinite where either is undefined."""
        zeros = np.zeros_like(theta)
        _, _, energies, drift = self._integrate((theta, zeros, zeros, np.zeros(len(theta))), 1)
        return energies, drift

    def _hamiltonian_move(self, steps: int, adaptation: float) -> tuple[np.ndarray, np.ndarray]:
        """Draw velocities v, take leapfrog steps, and accept with probability min(1, exp(−Δ(energy + |v|²/2))).

        With one step this is a Metropolis-adjusted Langevin move. `adaptation` is how fast the step sizes are tuned.
        Gives each system's probability of acceptance, and whether its trajectory diverged.
        """
        velocity = self.rng.standard_normal(self.theta.shape)
        step_size = self.step_size * self.rng.uniform(0.5, 1.2, self.step_size.size)
        theta, final_velocity, energies, drift = self._integrate(
            (self.theta, velocity, self.drift, step_size), steps
        )
        with np.errstate(all="ignore"):
            error = energies - self.energies + np.sum(final_velocity**2 - velocity**2, axis=(1, 2)) / 2
        error = np.where(np.isnan(error), np.inf, error)
        probability = np.exp(-np.maximum(error, 0))
        self._accept(self.rng.random(probability.size) < probability, theta, energies, drift)
        growth = np.exp(adaptation * (probability - _TARGET_ACCEPTANCE))
        self.step_size = np.clip(self.step_size * growth, 1e-14, 1e3)
        return probability, error > _DIVERGENT_ERROR

    def _jump(self, proposal: _JumpProposal) -> None:
        """Offer one particle of each system a new place. This carries mass over ridges that no trajectory crosses."""
        systems, particles, _ = self.theta.shape
        chosen = np.arange(systems), self.rng.integers(particles, size=systems)
        theta = self.theta.copy()
        theta[chosen] = proposal.draw(self.rng, systems)
        energies, drift = self.evaluate(theta)
        with np.errstate(all="ignore"):
            before, after = np.split(proposal.log_density(np.vstack([self.theta[chosen], theta[chosen]])), 2)
            log_ratio = self.energies - energies + before - after
        self._accept(log_ratio + self.rng.standard_exponential(systems) > 0, theta, energies, drift)

    def _accept(
        self, accepted: np.ndarray, theta: np.ndarray, energies: np.ndarray, drift: np.ndarray
    ) -> None:
        self.theta = np.where(accepted[:, None, None], theta, self.theta)
        self.drift = np.where(accepted[:, None, None], drift, self.drift)
        self.energies = np.where(accepted, energies, self.energies)

    def _integrate(self, systems: tuple[np.ndarray, ...], steps: int) -> tuple[np.ndarray, ...]:
        """Run `_leapfrog` in blocks, on the systems' positions, velocities, drifts and step sizes."""

        def run(block: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
            return _leapfrog(self.energy, self.metric, *block, np.int64(steps))

        return run(systems) if len(systems[0]) == self._block else in_blocks(run, systems, self._block)


@compiled
def _leapfrog(
    energy: Energy,
    metric: Metric,
    theta: Array,
    velocity: Array,
    drift: Array,
    step_size: Array,
    steps: Array,
) -> tuple[Array, ...]:
    """The positions, velocities, energies and drifts after so many leapfrog steps."""
    step_size = step_size[:, None, None]

    def step(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        theta, velocity, _energies, drift = state
        velocity = velocity + step_size / 2 * metric.whiten_gradient(drift)
        theta = theta + step_size * metric(velocity)
        energies, gradient = jax.vmap(jax.value_and_grad(energy))(theta)
        return theta, velocity - step_size / 2 * metric.whiten_gradient(gradient), energies, -gradient

    start = (theta, velocity, jnp.zeros(len(theta)), drift)
    theta, velocity, energies, drift = jax.lax.fori_loop(0, steps, step, start)
    is_defined = jnp.isfinite(energies + drift.sum(axis=(1, 2)))
    return theta, velocity, jnp.where(is_defined, energies, jnp.inf), drift
