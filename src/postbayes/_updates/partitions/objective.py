"""A Gibbs posterior whose loss is summed by passes over partitions, in the form that the engines take."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from postbayes._engines import modes
from postbayes._engines.modes import Mode
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import in_blocks
from postbayes._engines.runtime.progress import Tick
from postbayes._engines.target import log_densities
from postbayes._models.compiled import CompiledModel
from postbayes._models.problem import Problem
from postbayes._models.regression.families import FAMILIES
from postbayes._objective.objective import Objective
from postbayes._objective.task import Task
from postbayes._updates.partitions import blocks
from postbayes._updates.partitions.blocks import POINTS_AT_ONCE, Block, RowLoss
from postbayes._updates.partitions.parts import Held, Parts

_POINTS_A_PASS = 1024


class Partition(NamedTuple):
    """Some rows in blocks, and their labels. A gross error that was set aside has frequency 0."""

    blocks: list[Block]
    labels: pd.Index


@dataclass(eq=False)
class Passes:
    """The rows, and the loss to sum over them.

    Attributes:
        parts: Each is a `Partition`.
        rows: How many they hold, not counting copies.
        copies: How many they stand for.
        count: The number of passes made so far.
    """

    parts: Parts
    loss: RowLoss
    rows: int
    copies: int
    count: int = 0
    _known: dict[bytes, Any] = field(default_factory=dict)

    def map(self, job: Callable[..., Any], *arguments: Any) -> list[Any]:
        """One pass of `job(loss, *arguments, partition)`."""
        self.count += 1
        return self.parts.map(partial(job, self.loss, *arguments))

    def derivatives(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The total loss, its gradient and its Hessian. Climbs share their starts, so they are remembered."""
        if (key := point.round(13).tobytes()) not in self._known:
            if len(self._known) >= 16:
                del self._known[next(iter(self._known))]
            self._known[key] = added(self.map(_derivatives, point))
        return self._known[key]


class Summed(Objective):
    """An objective whose model gives only the prior and the parameters: the rows are those of `passes`."""

    passes: Passes

    def losses(self, theta: Array) -> NoReturn:
        raise TypeError(
            "PartitionedRows in partitions are reached only through `derivatives` and `log_densities`."
        )

    def total(self, theta: Array) -> NoReturn:
        self.losses(theta)

    @property
    def cost(self) -> int:
        return self.passes.rows * self.scorer.effort

    def plain(self) -> Objective:
        """The same posterior on the model's own rows."""
        return Objective(**_settings(self))

    def points(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the loss is read for each row of `theta`, and the rest of the log density there."""
        return in_blocks(partial(_points, self.plain()), theta, 4 * POINTS_AT_ONCE)


class SummedTask(Task):
    """A task whose objective is `Summed`."""

    @classmethod
    def of(cls, task: Task, parts: Parts, rows: int, count: int) -> "SummedTask":
        """The task with these rows, of which there are `count` with their copies, in place of its own."""
        linear: Any = task.problem.model.function
        scorer: Any = task.objective.scorer
        bandwidth = (
            None if task.loss.smooth else float(np.ravel(linear.coefficients.step)[0] * 3 / count ** (1 / 3))
        )
        passes = Passes(parts, RowLoss(linear.family, linear.link, scorer.losses[0], bandwidth), rows, count)
        return cls(
            task.problem, task.loss, Summed(**_settings(task.objective), passes=passes), task.pilot, task.run
        )

    @property
    def passes(self) -> Passes:
        """The rows."""
        assert isinstance(self.objective, Summed)
        return self.objective.passes

    def plain(self) -> Task:
        """The task on the problem's own rows."""
        return Task(self.problem, self.loss, Objective(**_settings(self.objective)), self.pilot, self.run)

    def find_mode(self, objective: Objective, start: np.ndarray, *, steps: int = 100) -> Mode:
        """Among kinks the gradient never vanishes, so a climb ends within a tenth of a standard error."""
        if self.loss.smooth:
            return modes.find_mode(objective, start, steps=steps)
        assert isinstance(objective, Summed)
        theta, (height, slope, curvature) = start, modes.derivatives(objective, start)
        step = np.full_like(start, np.inf)
        for _ in range(steps if np.isfinite(height) else 0):
            step = np.linalg.lstsq(curvature, slope)[0]
            # The mean loss sets the scale: its inverse is about the rate that calibrates the posterior.
            mean = self.passes.derivatives(objective.points(theta[None])[0][0])[0] / self.passes.copies
            if slope @ step < 0.01 * min(1.0, objective.rate * mean):
                return Mode(theta, height, curvature)
            trials = theta + 0.5 ** np.arange(POINTS_AT_ONCE)[:, None] * step
            heights = log_densities(objective, trials)
            if not heights.max() > height:
                return Mode(theta, height, curvature)
            theta = trials[np.argmax(heights)]
            height, slope, curvature = modes.derivatives(objective, theta)
        return Mode(theta, height, curvature, step)


def held_rows(problem: Problem, rows: Any, frequency: np.ndarray) -> Held:
    """These rows of a bound regression, in blocks that stay on the device."""
    linear: Any = problem.model.function
    arrays = [linear.x, linear.y, linear.offset, linear.trials]
    whole = Block._make(
        [*(None if each is None else np.asarray(each)[..., rows] for each in arrays), frequency]
    )
    width, labels = len(linear.x), problem.index[rows]
    size = blocks.rows_at_once(
        width, math.prod(dict(problem.model.layout)["coefficients"][1:]) + len(linear.extras)
    )
    on_device = jax.device_put(list(whole.cut(size)))
    return Held(Partition([block], labels[at * size : (at + 1) * size]) for at, block in enumerate(on_device))


def added(parts: list[Any]) -> Any:
    """The sum of some tuples of arrays, term by term."""
    with np.errstate(invalid="ignore", over="ignore"):
        return tuple(sum(terms) for terms in zip(*parts, strict=True))


def point_of(model: CompiledModel, theta: Array) -> Array:
    """The standardised coefficients, then the logs of the family's other parameters."""
    linear: Any = model.function
    standard, values = linear.coefficients(model.split(theta)["coefficients"])[0], model(theta).values
    return jnp.append(standard, jnp.log(jnp.array([values[name] for name in FAMILIES[linear.family].extras])))


@modes.derivatives.register
def _(target: Summed, theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    sums = target.passes.derivatives(target.points(theta[None])[0][0]) if target.rate else None
    height, slope, curvature = _chained(target.plain(), theta, sums)
    is_finite = all(np.isfinite(each).all() for each in (height, slope, curvature))
    return float(height) if is_finite else -np.inf, slope, curvature


@log_densities.register
def _(target: Summed, theta: np.ndarray, tick: Tick | None = None) -> np.ndarray:
    points, heights = target.points(theta)
    for start in range(0, len(points), _POINTS_A_PASS):
        some = slice(start, start + _POINTS_A_PASS)
        with np.errstate(invalid="ignore", over="ignore"):
            heights[some] -= target.rate * sum(target.passes.map(_totals, points[some]))
        if tick:
            tick(min(1.0, some.stop / len(points)))
    return np.where(np.isnan(heights), -np.inf, heights)


def _derivatives(loss: RowLoss, point: np.ndarray, partition: Partition) -> tuple[Any, ...]:
    found = [blocks.derivatives(loss, block, point) for block in partition.blocks]
    return added([(0.0, 0.0, 0.0), *found])


def _totals(loss: RowLoss, points: np.ndarray, partition: Partition) -> np.ndarray:
    batches = np.resize(points, (-(-len(points) // POINTS_AT_ONCE), POINTS_AT_ONCE, points.shape[1]))
    found = np.zeros(batches.shape[:2])
    with np.errstate(invalid="ignore", over="ignore"):
        for block in partition.blocks:
            found += [blocks.totals(loss, block, batch) for batch in batches]
    return found.ravel()[: len(points)]


def _settings(objective: Objective) -> dict[str, Any]:
    return {each.name: getattr(objective, each.name) for each in fields(Objective)}


def _outside(objective: Objective, theta: Array) -> tuple[Array, Array]:
    prior = jnp.where(objective.with_prior > 0, objective.model.log_prior(theta), 0)
    penalty = 0.0 if objective.fence is None else objective.fence(theta)
    return point_of(objective.model, objective.warped(theta)), prior - penalty


@compiled
def _points(objective: Objective, theta: Array) -> tuple[Array, Array]:
    return jax.vmap(partial(_outside, objective))(theta)


@compiled
def _chained(objective: Objective, theta: Array, sums: Any) -> tuple[Array, Array, Array]:
    """The chain rule: the loss's expansion about this point has the loss's own derivatives there."""
    centre = _outside(objective, theta)[0]

    def height(at: Array) -> Array:
        point, rest = _outside(objective, at)
        if sums is None:
            return rest
        (total, slope, hessian), step = sums, point - centre
        return rest - objective.rate * (total + step @ (slope + hessian @ step / 2))

    def along(direction: Array) -> Any:
        return jax.jvp(jax.value_and_grad(height), (theta,), (direction,))

    (value, slope), (_, hessian) = jax.vmap(along, out_axes=(None, 0))(jnp.eye(theta.size))
    return value, slope, -hessian
