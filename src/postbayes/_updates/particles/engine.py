"""Carry a swarm to equilibrium: tune its metric and step, then follow it until its systems agree."""

import math
from dataclasses import dataclass

import numpy as np

from postbayes._engines import convergence
from postbayes._engines.runtime.progress import Progress, Tick
from postbayes._updates.particles.swarm import Landings, Swarm

_SCOUTING = (12, 12, 20)
_LEAST_MOVES = 64
_MOST_STEPS = 64
_MOST_KEPT = 2**24
_NETWORK_STEPS = 48
_LANDINGS = 192


@dataclass(frozen=True)
class Path:
    """A stretch of a swarm's history. Arrays are shaped (time, system, particle, coordinate).

    Attributes:
        theta: The particles.
        drift: Their drifts.
        level: Each system's energy.
        acceptance: The mean chance that a glide was accepted.
        divergent: The share of glides whose energy error exploded.
        steps: How many gradients each particle took.
    """

    theta: np.ndarray
    drift: np.ndarray
    level: np.ndarray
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
        by_system = self.theta.swapaxes(0, 1)
        found = convergence.diagnose(by_system.reshape(len(by_system), -1, by_system.shape[3])).r_hat
        return np.nan_to_num(found, nan=np.inf, posinf=np.inf)

    @property
    def r_hat_limit(self) -> float:
        """The R-hat at which so many systems are worth about 400 independent draws."""
        return float(np.clip(math.sqrt(1 + self.theta.shape[1] / 200), 1.01, 1.05))


def scout(swarm: Swarm, progress: Progress) -> np.ndarray:
    """Let the particles fall into the nearest modes, learning the metric. Gives the places that they reached."""
    tick = progress.stage("Finding the step")
    for done, moves in enumerate(_SCOUTING, 1):
        _tune(swarm, moves, None, most=4 * 2**done)
        tick(done / len(_SCOUTING))
    return swarm.theta.reshape(-1, swarm.theta.shape[2])


def equilibrium(
    swarm: Swarm, scouted: np.ndarray, draws: int, progress: Progress, *, rounds: int
) -> tuple[Path, np.ndarray]:
    """Follow the swarm for ever longer until its systems agree. Gives the last stretch, and its R-hats."""
    systems, particles, size = swarm.theta.shape
    scouted = swarm.rng.permutation(scouted)[: _LANDINGS // 3]

    def landings(visited: np.ndarray) -> Landings:
        recent = swarm.rng.permutation(visited.reshape(-1, size))[:_LANDINGS]
        return Landings(np.vstack([scouted, recent]), swarm.metric)

    tick, visited = progress.stage("Settling"), swarm.theta
    for done in range(1, 4):
        visited = _tune(swarm, 20, landings(visited), most=32).theta[10:]
        tick(done / 3)
    is_cheap = systems * swarm.energy.cost(particles) <= 2**13
    least = max(_LEAST_MOVES * (1 + is_cheap), math.ceil(draws / (systems * particles)))
    for attempt in range(rounds):
        tick = progress.stage("Flowing" + " for longer" * (attempt > 0))
        visited = _follow(swarm, 16, landings(visited), gain=0.5).theta
        # Particles trade places, so a step that suited where one was means nothing later.
        swarm.step = np.full(systems, np.quantile(swarm.step, 0.4))
        path = _follow(swarm, least * 2**attempt, landings(visited), tick=tick, least_kept=least)
        if (r_hats := path.r_hats()).max() <= path.r_hat_limit or attempt == rounds - 1:
            return path, r_hats
        visited = np.concatenate([path.theta, _tune(swarm, 20, landings(path.theta)).theta])
    raise AssertionError("rounds must be at least 1")


def wander(swarm: Swarm, moves: int, progress: Progress) -> Path:
    """A run of fixed length with no jumps, for a posterior with too many modes ever to be mixed."""
    tick, windows = progress.stage("Finding the step"), ((12, 4), (12, 16), (moves // 3, _NETWORK_STEPS))
    for done, (count, most) in enumerate(windows, 1):
        _tune(swarm, count, None, most=most, at_most=True)
        tick(done / 4)
    _follow(swarm, moves // 4, None, gain=0.5, most=_NETWORK_STEPS, at_most=True)
    tick = progress.stage("Flowing")
    # The curvature goes on changing as a network learns, so the step goes on following it, slowly.
    return _follow(swarm, moves, None, gain=0.1, most=_NETWORK_STEPS, at_most=True, tick=tick)


def _tune(
    swarm: Swarm, moves: int, landings: Landings | None, *, most: int = _MOST_STEPS, at_most: bool = False
) -> Path:
    """Follow the swarm while its steps adapt, then learn a new metric from the later moves."""
    path = _follow(swarm, moves, landings, gain=1.5, most=most, at_most=at_most)
    size, old = swarm.theta.shape[2], swarm.metric
    shifts, turns = (
        np.diff(each[moves // 3 :], axis=0).reshape(-1, size) for each in (path.theta, path.drift)
    )
    swarm.metric = old.learnt(shifts, turns)
    with np.errstate(all="ignore"):
        # Keep the kick that a step gives, which is what limits it.
        before, after = (np.linalg.norm(each.pulled(turns), axis=1) for each in (old, swarm.metric))
        stiffening = (after / before) ** 2
    if np.isfinite(stiffening).any():
        swarm.step = np.minimum(swarm.step / np.median(stiffening[np.isfinite(stiffening)]) ** 0.5, 1.0)
    return path


def _follow(
    swarm: Swarm,
    moves: int,
    landings: Landings | None,
    *,
    gain: float = 0.0,
    most: int = _MOST_STEPS,
    at_most: bool = False,
    tick: Tick | None = None,
    least_kept: int = _LEAST_MOVES,
) -> Path:
    """Alternate glides and jumps. A glide takes up to `most` steps, or just that many if `at_most`."""
    spread = swarm.metric.whitened(swarm.theta).std(axis=(0, 1)).max()
    duration = math.inf if at_most else 1.6 * float(np.clip(spread, 1, 2.5))
    every = max(1, moves // max(least_kept, _MOST_KEPT // swarm.theta.size))
    kept, glides, total = [], [], 0
    for move in range(1, moves + 1):
        steps = math.ceil(min(most, duration / np.median(swarm.step)) * swarm.rng.uniform(0.6, 1.4))
        glides.append(swarm.glide(steps, gain))
        for _ in range(0 if landings is None else min(4, swarm.theta.shape[1])):
            swarm.jump(landings)  # pyright: ignore[reportArgumentType]
        total += steps
        if move % every == 0:
            kept.append((swarm.theta, swarm.drift, swarm.level))
        if tick:
            tick(move / moves)
    theta, drift, level = map(np.array, zip(*kept, strict=True))
    acceptance, divergent = np.mean(glides, axis=(0, 2))
    return Path(theta, drift, level, float(acceptance), float(divergent), total)
