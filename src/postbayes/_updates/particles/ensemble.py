"""Ensembles: each member minimises the loss from a start of its own, and never meets the others."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.modes import Mode
from postbayes._engines.runtime.parallel import block_size, has_executor, in_threads, on_workers
from postbayes._engines.target import Target, log_densities
from postbayes._errors import FitError, plural
from postbayes._objective.objective import Objective
from postbayes._objective.task import Task
from postbayes._updates.particles import networks, prior, starts, verdicts
from postbayes._updates.particles.descent import STRETCH, descend, fading
from postbayes._updates.particles.prior import Prior

_DESCENT_STEPS = 200
_LONG_DESCENT_STEPS = 3000
_MOST_POLISHED = 300
_RESTARTS = (0.25, 0.02)
_ABSURD = 1e10
"""A start whose loss is this far above that of the model's own is drawn in."""


class Member(Target):
    """Minus what one member minimises: the loss and, if it is anchored, its squared distance from its anchor.

    Attributes:
        objective: The loss and its rate.
        metric: The prior, whose sds measure that distance.
        anchor: None for a deep ensemble.
    """

    objective: Objective
    metric: Prior
    anchor: Any

    def __call__(self, theta: Array) -> Array:
        pull = 0.0 if self.anchor is None else jnp.sum(self.metric.whitened(theta - self.anchor) ** 2) / 2
        return -self.objective.rate * self.objective.total(theta) - pull

    @property
    def cost(self) -> int:
        return self.objective.cost


class _Batch(eqx.Module):
    """Members side by side, in units of the prior's spread, so that one step size suits every coordinate."""

    members: Member
    spread: np.ndarray

    def __call__(self, scaled: Array, inputs: None) -> Array:
        heights = jax.vmap(lambda theta, anchor: replace(self.members, anchor=anchor)(theta))
        return -jnp.sum(heights(scaled * self.spread, self.members.anchor))


def ensemble(task: Task, objective: Objective, members: int | None, anchored: bool) -> np.ndarray:
    """The members, unconstrained."""
    problem, record = task.problem, task.run.record
    if problem.parameters.opaque:
        return networks.ensemble(task, objective, members or 8, anchored)
    work = objective.cost * problem.model.size**2
    count = members or (200 if work <= 200_000 else 40 if work <= 20_000_000 else 10)
    if problem.parameters.improper:
        record.note("A flat prior has no draws, so the members start scattered about a rough fit.")
        scattered = starts.around_pilots(task, count)
        origin = Prior(scattered, task.pilot.start, np.ones(problem.model.size), None, False)
    else:
        origin = prior.drawn(task, count, rough=not anchored)
    if anchored and origin.doubt:
        record.warn(origin.doubt)
    if anchored and not origin.is_gaussian:
        record.note(
            "The prior is not Gaussian, so each member is pulled to its draw by a Gaussian of like spread."
        )

    common = Member(objective, replace(origin, draws=None, doubt=None), origin.draws if anchored else None)
    theta = _descended(task, common, starts.drawn_in(task, objective, origin.draws, _ABSURD), origin)
    is_polished = problem.model.size <= _MOST_POLISHED
    record.choose(engine="Adam, then Newton's method" if is_polished else "Adam", members=count)
    if is_polished:
        theta = _polished(task, common, theta)
    else:
        text = f"There are too many parameters to verify minima, so the members took {_LONG_DESCENT_STEPS} steps."
        record.assess("members at a minimum", np.nan, "note", text)
    if not np.isfinite(log_densities(objective.replace(with_prior=0.0), theta)).all():
        raise FitError(
            "Some members ran to where the loss is not finite. It may have no minimum: use Flow()."
        )
    if not anchored and count > 1 and np.ptp(origin.whitened(theta), axis=0).max() < 1e-4:
        record.warn(
            "Every member reached the same minimum, so this is one point estimate, with no spread. For a "
            "posterior use Flow() or Bayes(); for the spread over data sets, Bootstrap()."
        )
    return theta


def _descended(task: Task, common: Member, theta: np.ndarray, origin: Prior) -> np.ndarray:
    """Small steps downhill, which keep each member in the basin where it starts."""
    count, size = theta.shape
    spread = origin.scale if origin.axes is None else np.linalg.norm(origin.axes * origin.scale, axis=1)
    sizes = fading(0.03, _DESCENT_STEPS if size <= _MOST_POLISHED else _LONG_DESCENT_STEPS)
    block = min(count, block_size(common.cost, 2**16, 256))
    batches = np.minimum(np.arange(-(-count // block) * block), count - 1).reshape(-1, block)

    def descent(batch: np.ndarray) -> Iterator[np.ndarray]:
        return descend(_Batch(_of(common, batch), spread), theta[batch] / spread, sizes)

    tick, ends = task.run.progress.stage("Descending"), []
    if has_executor():
        ends = list(on_workers(lambda batch: deque(descent(batch), maxlen=1)[0], batches))
    else:  # Taking a stretch of each in turn lets progress show and Ctrl-C be heard.
        descents = list(map(descent, batches))
        for done in np.linspace(0, 1, sizes.size // STRETCH + 1)[1:]:
            ends = list(in_threads(next, descents))
            tick(done)
    reached = np.vstack(ends)[:count] * spread
    # Under a vague prior even these steps can be far too long.
    before, after = (log_densities(common.objective, each) for each in (theta, reached))
    return np.where((after > before - 100)[:, None], reached, theta)


def _polished(task: Task, common: Member, theta: np.ndarray) -> np.ndarray:
    """Take each member to the bottom. One that is lost on a plateau starts again, nearer the model's start."""
    tick, home = task.run.progress.stage("Polishing"), starts.home(task, common.objective)

    def polish(index: int) -> tuple[Mode, bool]:
        member: Any = _of(common, index)
        first = task.find_mode(member, theta[index])
        for share in () if _has_settled(task, first) else _RESTARTS:
            if _has_settled(task, mode := task.find_mode(member, home + share * (theta[index] - home))):
                return mode, True
        return first, False

    found, restarted = [], 0
    for mode, is_restarted in on_workers(polish, range(len(theta)), otherwise=map):
        found.append(mode)
        restarted += is_restarted
        tick(len(found) / len(theta))
    if restarted:
        task.run.record.note(
            f"{plural(restarted, 'member')} found no minimum at first, and started again nearer the data."
        )
    lost = [mode for mode in found if mode.drift is not None]
    if lost:
        running = np.argsort(-np.abs(np.asarray(lost[0].drift)))[:1]
        text = (
            f"{len(lost)} of {len(found)} members found no minimum of the loss, and were still moving along "
            f"{task.names(running)}. Where they stopped is arbitrary. Use Ensemble(anchored=True) or Flow()."
        )
    else:
        text = "Every member reached a minimum."
    verdicts.report(
        task, "members at a minimum", 1 - len(lost) / len(found), "warn" if lost else "pass", text
    )
    return np.array([mode.theta for mode in found])


def _has_settled(task: Task, mode: Mode) -> bool:
    """A bounded loss is flat far from the data, where a member stops without being at any minimum."""
    return mode.is_maximum if task.loss.bounded else mode.drift is None


def _of(common: Member, chosen: Any) -> Member:
    return common if common.anchor is None else replace(common, anchor=common.anchor[chosen])
