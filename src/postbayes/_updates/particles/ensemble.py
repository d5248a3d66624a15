"""Ensembles: each member minimises the loss from a start of its own, and never meets the others.

A member of a deep ensemble minimises Σᵢ ℓᵢ(θ) (Lakshminarayanan, Pritzel and Blundell 2017). An anchored member
minimises λ Σᵢ ℓᵢ(θ) + ½ (θ − a)ᵀ Σ⁻¹ (θ − a), where a is its own draw from the prior, whose covariance is Σ (Pearce,
Leibfried and Brintrup 2020).
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines import adam
from postbayes._engines.modes import Mode
from postbayes._engines.runtime.compiling import PyTree, compiled
from postbayes._engines.runtime.parallel import block_size, has_executor, in_threads, on_workers
from postbayes._engines.target import Target, log_densities
from postbayes._errors import DataError, FitError, plural
from postbayes._models.minibatches import Minibatches, take_rows
from postbayes._objective.objective import Objective
from postbayes._objective.task import Task
from postbayes._updates.particles import starts
from postbayes._updates.particles.starts import PriorSample
from postbayes._updates.variational.diagnostics import report

_MAX_NEWTON_COORDINATES = 300
_STEPS_BEFORE_NEWTON = 200
_STEPS_WITHOUT_NEWTON = 3000

_HELD_OUT_SHARE = 0.15
_MAX_HELD_OUT = 2048
_NETWORK_BATCH = 64
_NETWORK_STEP_SIZE = 0.02
_MAX_NETWORK_STEPS = 20_000
_PATIENCE = 12
"""A network stops after so many stretches with no gain, or after a third as many as it took to reach its best."""


class _Member(Target):
    """Minus what one member minimises.

    Attributes:
        objective: The loss and its rate.
        prior: Measures the distance from the anchor.
        anchor: None for a deep ensemble. Several members side by side have a row each.
    """

    objective: Objective
    prior: PriorSample
    anchor: np.ndarray | None

    def __call__(self, theta: Array) -> Array:
        penalty = 0.0 if self.anchor is None else jnp.sum(self.prior.whiten(theta - self.anchor) ** 2) / 2
        return -self.objective.rate * self.objective.total(theta) - penalty

    @property
    def cost(self) -> int:
        return self.objective.cost

    def take(self, index: int | np.ndarray) -> "_Member":
        """One or some of the members that stand side by side."""
        return self if self.anchor is None else replace(self, anchor=self.anchor[index])


class _JointLoss(eqx.Module):
    """The summed loss of several members, in units of the prior's sds, so that one step size suits all coordinates."""

    members: _Member
    sds: np.ndarray

    def __call__(self, scaled: Array, inputs: None) -> Array:
        values = jax.vmap(lambda theta, anchor: replace(self.members, anchor=anchor)(theta))
        return -jnp.sum(values(scaled * self.sds, self.members.anchor))


def fit_members(task: Task, objective: Objective, count: int | None, anchored: bool) -> np.ndarray:
    """The unconstrained members of an ensemble of any model but a network."""
    problem, record, size = task.problem, task.run.record, task.problem.model.size
    if count is None:
        cost = objective.cost * size**2
        count = next(members for members, limit in [(200, 2e5), (40, 2e7), (10, math.inf)] if cost <= limit)
    if problem.parameters.improper:
        record.note("A flat prior has no draws, so the members start scattered about a rough fit.")
        prior = PriorSample(starts.scatter_around_pilots(task, count), task.pilot.start, np.ones(size))
    else:
        prior = starts.sample_prior(task, count, rough=not anchored)
    if anchored and prior.warning:
        record.warn(prior.warning)
    if anchored and not prior.is_gaussian:
        record.note(
            "The prior is not Gaussian, so each member is pulled to its draw by a Gaussian of like spread."
        )

    # The draws and the warning are left out, so that they do not decide which compiled code is used.
    members = _Member(objective, replace(prior, draws=None, warning=None), prior.draws if anchored else None)
    theta = starts.shrink_poor_starts(task, objective, prior.draws, margin=1e10)
    if size <= _MAX_NEWTON_COORDINATES:
        record.choose(engine="Adam, then Newton's method", members=count)
        theta = _polish(task, members, _descend(task, members, theta, _STEPS_BEFORE_NEWTON))
    else:
        record.choose(engine="Adam", members=count)
        theta = _descend(task, members, theta, _STEPS_WITHOUT_NEWTON)
        text = f"There are too many parameters to verify minima, so the members took {_STEPS_WITHOUT_NEWTON} steps."
        report(task, "members at a minimum", np.nan, "note", text)
    if not np.isfinite(log_densities(objective.replace(with_prior=0.0), theta)).all():
        raise FitError(
            "Some members ran to where the loss is not finite. It may have no minimum: use Flow()."
        )
    if not anchored and count > 1 and np.ptp(prior.whiten(theta), axis=0).max() < 1e-4:
        record.warn(
            "Every member reached the same minimum, so this is one point estimate, with no spread. For a "
            "posterior use Flow() or Bayes(); for the spread over data sets, Bootstrap()."
        )
    return theta


def _descend(task: Task, members: _Member, theta: np.ndarray, steps: int) -> np.ndarray:
    """Take small steps of Adam, which keep each member in the basin where it starts."""
    count, prior, step_sizes = len(theta), members.prior, adam.cosine_decay(0.03, steps)
    sds = prior.scale if prior.axes is None else np.linalg.norm(prior.axes * prior.scale, axis=1)
    size = min(count, block_size(members.cost, 2**16, 256))
    blocks = np.minimum(np.arange(math.ceil(count / size) * size), count - 1).reshape(-1, size)

    def descent(block: np.ndarray) -> Iterator[np.ndarray]:
        return adam.descend(_JointLoss(members.take(block), sds), theta[block] / sds, step_sizes)

    tick = task.run.progress.stage("Descending")
    if has_executor():
        ends = list(on_workers(lambda block: deque(descent(block), maxlen=1)[0], blocks))
    else:
        ends = adam.finish_together(list(map(descent, blocks)), steps, tick)
    reached = np.vstack(ends)[:count] * sds
    # Under a vague prior even these steps can be far too long.
    is_sound = log_densities(members.objective, reached) > log_densities(members.objective, theta) - 100
    return np.where(is_sound[:, None], reached, theta)


def _polish(task: Task, members: _Member, theta: np.ndarray) -> np.ndarray:
    """Take each member to its minimum. One that is lost on a plateau starts again, nearer the model's start."""
    tick, centre = task.run.progress.stage("Polishing"), starts.safe_point(task, members.objective)

    def is_minimum(mode: Mode) -> bool:
        # A bounded loss is flat far from the data, where a member stops without being at any minimum.
        return mode.is_maximum if task.loss.bounded else mode.drift is None

    def polish(index: int) -> tuple[Mode, bool]:
        member: PyTree = members.take(index)
        first = task.find_mode(member, theta[index])
        if not is_minimum(first):
            for shrinkage in (0.25, 0.02):
                mode = task.find_mode(member, centre + shrinkage * (theta[index] - centre))
                if is_minimum(mode):
                    return mode, True
        return first, False

    modes, restarts = [], 0
    for mode, was_restarted in on_workers(polish, range(len(theta)), otherwise=map):
        modes.append(mode)
        restarts += was_restarted
        tick(len(modes) / len(theta))
    if restarts:
        task.run.record.note(
            f"{plural(restarts, 'member')} found no minimum at first, and started again nearer the data."
        )
    drifts = [mode.drift for mode in modes if mode.drift is not None]
    verdict, text = "pass", "Every member reached a minimum."
    if drifts:
        verdict, fastest = "warn", np.argsort(-np.abs(drifts[0]))[:1]
        text = (
            f"{len(drifts)} of {len(modes)} members found no minimum of the loss, and were still moving along "
            f"{task.names_of(fastest)}. Where they stopped is arbitrary. Use Ensemble(anchored=True) or Flow()."
        )
    report(task, "members at a minimum", 1 - len(drifts) / len(modes), verdict, text)
    return np.array([mode.theta for mode in modes])


# Networks. Left to converge, a network would learn the noise, so each stops early by rows that it holds out.


class _NetworkLoss(eqx.Module):
    """The loss on a batch of rows, or on all if they are None, with the pull of a standard Normal prior's anchor."""

    objective: Objective
    anchor: np.ndarray | None

    def __call__(self, theta: Array, inputs: tuple[Array | None, Array]) -> Array:
        rows, weights = inputs
        model = self.objective.model if rows is None else take_rows(self.objective.model, rows)
        loss = self.objective.rate * self.objective.replace(model=model, weights=weights).total(theta)
        return loss if self.anchor is None else loss + jnp.sum((theta - self.anchor) ** 2) / 2


class _Checkpoint(NamedTuple):
    """A network's best weights so far, their held-out loss and their step, and whether its training is over."""

    theta: np.ndarray
    loss: float
    steps: int
    has_stopped: bool = False


def fit_networks(task: Task, objective: Objective, count: int, anchored: bool) -> np.ndarray:
    """The unconstrained members of an ensemble of networks."""
    units, rng = task.problem.units.count, task.run.rng
    if units < 10:
        raise DataError(
            f"Each network of an ensemble holds out some rows to know when to stop, which takes 10 or more "
            f"independent rows or clusters, and there are {units}. Use Flow() or Variational()."
        )
    theta = starts.initial_weights(task, count)
    anchors = rng.standard_normal(theta.shape) if anchored else [None] * count
    jobs = list(zip(anchors, theta, rng.spawn(count), strict=True))

    tick = task.run.progress.stage("Training")
    if has_executor():  # Each member is trained to its end in one task.
        best = list(on_workers(lambda job: deque(_train(task, objective, *job), maxlen=1)[0], jobs))
    else:
        trainings = [_train(task, objective, *job) for job in jobs]
        best = [_Checkpoint(start, np.inf, 0) for start in theta]
        for steps in range(0, _MAX_NETWORK_STEPS, adam.STRETCH):
            running = [i for i in range(count) if not best[i].has_stopped]
            tick(max(steps / _MAX_NETWORK_STEPS, 1 - len(running) / count))
            if not running:
                break
            for i, checkpoint in zip(running, in_threads(lambda i: next(trainings[i]), running), strict=True):
                best[i] = checkpoint
    weights, losses, steps, has_stopped = zip(*best, strict=True)
    if not np.isfinite(losses).all():
        raise FitError(
            "A member's loss was never finite on the rows that it held out. Look for extreme values."
        )

    task.run.record.choose(engine="Adam, stopped early", members=count, steps=list(steps))
    improving = has_stopped.count(False)
    verdict, text = "pass", "Each member stopped where its loss on the rows that it held out was lowest."
    if improving:
        verdict = "note"
        text = f"{improving} of {count} members were still improving after {_MAX_NETWORK_STEPS:,} steps."
    report(task, "members stopped", 1 - improving / count, verdict, text)
    return np.array(weights)


def _train(
    task: Task, objective: Objective, anchor: np.ndarray | None, start: np.ndarray, rng: np.random.Generator
) -> Iterator[_Checkpoint]:
    """Train one network, and yield its checkpoint after each stretch until it stops gaining."""
    feed, held_out = _split_rows(task, rng)
    step_sizes = np.full(_MAX_NETWORK_STEPS, _NETWORK_STEP_SIZE)
    best, average = _Checkpoint(start, np.inf, 0), start
    for stretch, theta in enumerate(
        adam.descend(_NetworkLoss(objective, anchor), start, step_sizes, feed), 1
    ):
        # A running mean of the weights takes out the noise of the batches.
        average = average + (theta - average) * min(1.0, 5 / stretch)
        loss = float(_held_out_loss(objective, average, held_out))
        if loss < best.loss:
            best = _Checkpoint(average, loss, stretch * adam.STRETCH)
        best_stretch = best.steps // adam.STRETCH
        if stretch - best_stretch >= max(_PATIENCE, best_stretch // 3):
            yield best._replace(has_stopped=True)
            return
        yield best


def _split_rows(
    task: Task, rng: np.random.Generator
) -> tuple[adam.Feed, tuple[np.ndarray | None, np.ndarray]]:
    """Hold out some rows. Gives the source of the batches to train on, and the one batch to judge by."""
    problem = task.problem
    held = problem.units.hold_out(min(_MAX_HELD_OUT, round(_HELD_OUT_SHARE * problem.units.count)), rng)
    kept = problem.frequency - held
    if not (task.objective.scorer.site_losses and task.loss._is_sum):
        return lambda steps: (None, np.tile(problem.scale * kept, (steps, 1))), (None, problem.scale * held)
    # The held-out batch has one size for all members, so that they share compiled code.
    size = min(_MAX_HELD_OUT, problem.count) if problem.units.is_clustered else int(held.sum())
    (rows,), (weights,) = Minibatches.of(problem.with_frequency(held), size).draw(1, rng)
    batches = Minibatches.of(problem.with_frequency(kept), _NETWORK_BATCH)
    return lambda steps: batches.draw(steps, rng), (rows, weights)


@compiled
def _held_out_loss(objective: Objective, theta: Array, batch: tuple[Array | None, Array]) -> Array:
    return _NetworkLoss(objective, None)(theta, batch)
