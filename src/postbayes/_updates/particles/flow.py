"""Run a flow on a bound model, and say how well it converged."""

from dataclasses import dataclass

import equinox as eqx
import numpy as np
from jax import Array

from postbayes._engines.runtime.parallel import in_threads
from postbayes._objective.objective import Objective
from postbayes._objective.task import Task
from postbayes._updates.particles import engine, prior, starts, verdicts
from postbayes._updates.particles.descent import STRETCH, descend, fading
from postbayes._updates.particles.energy import FlowEnergy, Repulsion
from postbayes._updates.particles.metric import Metric
from postbayes._updates.particles.mixtures import LogMixture, MixtureScore
from postbayes._updates.particles.swarm import Swarm

_PRIOR_DRAWS = 1024
_NETWORK_MOVES = 16
_DRAWS_A_MOVE = 64
_WARM_STEPS = 300


@dataclass(frozen=True)
class Coupling:
    """How the particles act on each other."""

    mixture: MixtureScore | None
    repulsion: float
    bandwidth: float | None

    def __bool__(self) -> bool:
        return self.mixture is not None or self.repulsion > 0


def flow(task: Task, objective: Objective, coupling: Coupling, particles: int | None) -> np.ndarray:
    """The unconstrained draws. Interacting particles are run twice over, so that the runs can be compared."""
    problem, run = task.problem, task.run
    size, is_network = problem.model.size, bool(problem.parameters.opaque)
    is_small = objective.cost * size <= 200_000
    particles = particles or (8 if is_network else 32 if coupling else 64 if is_small else 16)
    runs = 2 if coupling and not is_network else 1
    count, repulsion = runs * particles, None
    if coupling.repulsion:
        reference = prior.drawn(task, _PRIOR_DRAWS)
        repulsion = Repulsion.to(reference, coupling.repulsion, coupling.bandwidth)
        run.record.choose(repulsion_bandwidth=repulsion.bandwidth)
        if reference.doubt:
            run.record.warn(reference.doubt)
    energy = FlowEnergy(objective, coupling.mixture, repulsion)
    shape = (runs, particles, size) if coupling else (count, 1, size)

    if is_network:
        theta = _trained(task, FlowEnergy(objective), starts.initial_weights(task, count))
        swarm = Swarm(energy, theta.reshape(shape), Metric.plain(size, dense=False), run.rng)
        swarm.step /= 30
        moves = max(_NETWORK_MOVES, run.draws // _DRAWS_A_MOVE)
        path, r_hats = engine.wander(swarm, moves, run.progress), None
    else:
        # Alone, each particle has its own step, so a poor start holds no other back.
        theta = starts.drawn_in(task, objective, _scattered(task, count), 50 + 5 * size)
        swarm = Swarm(FlowEnergy(objective), theta[:, None], Metric.plain(size, dense=True), run.rng)
        scouted = engine.scout(swarm, run.progress)
        if coupling:
            swarm = Swarm(energy, run.rng.permutation(scouted).reshape(shape), swarm.metric, run.rng)
        path, r_hats = engine.equilibrium(
            swarm, scouted, run.draws, run.progress, rounds=3 if coupling else 4
        )

    run.record.choose(
        engine="Langevin flow",
        particles=particles,
        flow={
            "runs": runs,
            "step": float(np.median(swarm.step)),
            "steps": path.steps,
            "acceptance": path.acceptance,
        },
    )
    verdicts.rest(task, path, swarm)
    verdicts.moves(task, path)
    if isinstance(coupling.mixture, LogMixture):
        verdicts.memory(task, objective, path)
    if r_hats is None:
        verdicts.trend(task, path)
    else:
        verdicts.agreement(task, path, r_hats)
    return path.draws(run.draws)


def _scattered(task: Task, count: int) -> np.ndarray:
    """Draws from the prior, unless the model has a robust start or the prior cannot be drawn from."""
    if task.problem.pilot or task.problem.parameters.improper:
        return starts.around_pilots(task, count)
    return prior.drawn(task, count, rough=True).draws


def _trained(task: Task, energy: FlowEnergy, theta: np.ndarray) -> np.ndarray:
    """Networks after a few steps of Adam, which leaves the initial weights much faster than the flow would."""
    tick, sizes = task.run.progress.stage("Finding a start"), fading(0.03, _WARM_STEPS)
    descents = [descend(_Alone(energy), each[None], sizes) for each in theta]
    for done in np.linspace(0, 1, _WARM_STEPS // STRETCH + 1)[1:]:
        theta = np.vstack(list(in_threads(next, descents)))
        tick(done)
    return theta


class _Alone(eqx.Module):
    energy: FlowEnergy

    def __call__(self, theta: Array, inputs: None) -> Array:
        return self.energy(theta)
