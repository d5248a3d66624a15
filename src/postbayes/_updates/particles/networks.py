"""Ensembles of networks. Left to converge, a member would learn the noise, so each stops by rows that it holds out."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import has_executor, in_threads, on_workers
from postbayes._errors import DataError, FitError
from postbayes._models.minibatches import Minibatches, take_rows
from postbayes._models.problem import Problem
from postbayes._objective.objective import Objective
from postbayes._objective.task import Task
from postbayes._updates.particles import starts, verdicts
from postbayes._updates.particles.descent import STRETCH, descend

_HELD_SHARE = 0.15
_MOST_HELD = 2048
_BATCH = 64
_STEP = 0.02
_MOST_STEPS = 20_000
_PATIENCE = 12
"""A member stops after so many stretches with no gain, or after a third as many as it took to reach its best."""


class _Training(eqx.Module):
    """The loss on some rows with their weights, and the pull of an anchor. A network's prior is standard Normal."""

    objective: Objective
    anchor: Any

    def __call__(self, theta: Array, inputs: tuple[Array | None, Array]) -> Array:
        rows, weights = inputs
        model = self.objective.model if rows is None else take_rows(self.objective.model, rows)
        loss = self.objective.rate * self.objective.replace(model=model, weights=weights).total(theta)
        return loss if self.anchor is None else loss + jnp.sum((theta - self.anchor) ** 2) / 2


@dataclass(frozen=True)
class _Best:
    theta: np.ndarray
    loss: float
    steps: int


def ensemble(task: Task, objective: Objective, count: int, anchored: bool) -> np.ndarray:
    """The members, unconstrained."""
    problem, rng = task.problem, task.run.rng
    independent = problem.units.count
    if independent < 10:
        raise DataError(
            f"Each network of an ensemble holds out some rows to know when to stop, which takes 10 or more "
            f"independent rows or clusters, and there are {independent}. Use Flow() or Variational()."
        )
    theta = starts.initial_weights(task, count)
    anchors = rng.standard_normal(theta.shape) if anchored else [None] * count

    def train(job: tuple[int, np.random.Generator]) -> Iterator[_Best]:
        return _train(task, _Training(objective, anchors[job[0]]), theta[job[0]], job[1])

    jobs = list(enumerate(rng.spawn(count)))
    running = {job[0]: train(job) for job in jobs}
    tick, best, steps = task.run.progress.stage("Training"), {}, 0
    if has_executor():  # Each member is trained to its end in one task.
        ends = list(on_workers(lambda job: deque(enumerate(train(job), 1), maxlen=1)[0], jobs))
        best, steps = {index: end[1] for index, end in enumerate(ends)}, _MOST_STEPS
        running = {index: running[index] for index, end in enumerate(ends) if end[0] * STRETCH >= steps}
    while running and steps < _MOST_STEPS:
        found = dict(zip(running, in_threads(lambda each: next(each, None), running.values()), strict=True))
        best |= {index: each for index, each in found.items() if each is not None}
        running = {index: each for index, each in running.items() if found[index] is not None}
        steps += STRETCH
        tick(max(steps / _MOST_STEPS, 1 - len(running) / count))
    if not all(np.isfinite(each.loss) for each in best.values()):
        raise FitError(
            "A member's loss was never finite on the rows that it held out. Look for extreme values."
        )

    task.run.record.choose(
        engine="Adam, stopped early", members=count, steps=[each.steps for each in best.values()]
    )
    text = f"{len(running)} of {count} members were still improving after {steps:,} steps."
    text = text if running else "Each member stopped where its loss on the rows that it held out was lowest."
    verdicts.report(task, "members stopped", 1 - len(running) / count, "note" if running else "pass", text)
    return np.array([each.theta for each in best.values()])


def _train(task: Task, training: _Training, start: np.ndarray, rng: np.random.Generator) -> Iterator[_Best]:
    """One member's best state after each stretch, until it stops gaining."""
    problem = task.problem
    count = min(_MOST_HELD, round(_HELD_SHARE * problem.units.count))
    held = problem.units.hold_out(count, rng)
    kept = problem.frequency - held
    if training.objective.scorer.site_losses and task.loss._is_sum:
        batches = Minibatches.of(problem.with_frequency(kept), _BATCH)
        judged = Minibatches.of(problem.with_frequency(held), _judged_rows(problem, held)).draw(1, rng)
        judged = (judged[0][0], judged[1][0])

        def feed(steps: int) -> Any:
            return batches.draw(steps, rng)
    else:
        judged = (None, problem.scale * held)

        def feed(steps: int) -> Any:
            return None, np.tile(problem.scale * kept, (steps, 1))

    best, average = _Best(start, np.inf, 0), start
    for done, theta in enumerate(descend(training, start, np.full(_MOST_STEPS, _STEP), feed), 1):
        # A running mean of the weights takes out the noise of the batches.
        average = average + (theta - average) * min(1.0, 5 / done)
        if (loss := float(_loss(replace(training, anchor=None), average, judged))) < best.loss:
            best = _Best(average, loss, done * STRETCH)
        yield best
        if done - best.steps // STRETCH >= max(_PATIENCE, best.steps // STRETCH // 3):
            return


def _judged_rows(problem: Problem, held: np.ndarray) -> int:
    """The same for all members, so that they share compiled code."""
    return int(held.sum()) if not problem.units.is_clustered else min(_MOST_HELD, problem.count)


@compiled
def _loss(training: _Training, theta: Array, inputs: Any) -> Array:
    return training(theta, inputs)
