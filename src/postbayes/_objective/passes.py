"""The objective of a large regression, whose loss is summed by passes over partitions.

A table in memory, a file's batches and a Dask DataFrame all become `Partitions` of blocks. Losses, derivatives and the
sandwich's meat are summed where those lie, and only the sums move. The prior, the curvature adjustment and the fence
are added here, so the rules for the rate and the searches for modes see an `Objective` like any other.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import ClassVar, NoReturn, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from postbayes._engines import modes
from postbayes._engines.modes import Mode
from postbayes._engines.runtime.compiling import PyTree, compiled
from postbayes._engines.runtime.parallel import in_blocks
from postbayes._engines.runtime.progress import Tick
from postbayes._engines.target import log_densities
from postbayes._errors import plural
from postbayes._models.compiled import CompiledModel
from postbayes._models.problem import Partitions, Pilot
from postbayes._models.regression.linear import Linear
from postbayes._models.regression.partitions import Partition, partitions_in_memory
from postbayes._models.regression.stand_ins import condense, sampled_rows, with_rows
from postbayes._objective import blocks
from postbayes._objective.blocks import BlockLoss, point_of
from postbayes._objective.curvature import Axes, Meat, QuantileScore
from postbayes._objective.objective import Objective, RowDerivatives
from postbayes._objective.robust.residuals import Band
from postbayes._objective.task import Task
from postbayes.losses._base import DISCOUNTED, Loss

Answer = TypeVar("Answer")

_POINTS_AT_ONCE = 32
_POINTS_A_PASS = 1024
_ROWS_FOR_STARTS = 7500
_MAX_REMEMBERED = 16
_MAX_LISTED = 100_000


@dataclass(eq=False)
class Passes:
    """The rows and the loss to sum over them, with the number of passes made and the latest derivatives.

    Attributes:
        condensed: A few rows that have the same total loss, if there are such.
    """

    rows: Partitions
    loss: BlockLoss
    condensed: Partitions | None = None
    count: int = 0
    derivatives: dict[bytes, PyTree] = field(default_factory=dict)

    def map(self, job: Callable[..., Answer], *arguments: PyTree) -> list[Answer]:
        """Make one pass of `job(loss, *arguments, partition)`."""
        self.count += 1
        return self.rows.parts.map(partial(job, self.loss, *arguments))

    def map_totals(self, job: Callable[..., Answer], *arguments: PyTree) -> list[Answer]:
        """As `map`, for a job that needs only the total loss."""
        if self.condensed is None:
            return self.map(job, *arguments)
        return self.condensed.parts.map(partial(job, self.loss, *arguments))


class SummedObjective(Objective):
    """An objective whose model gives only the prior and the parameters. The rows are those of `passes`."""

    passes: Passes

    is_summed: ClassVar[bool] = True

    @classmethod
    def over(cls, objective: Objective, rows: Partitions, condensed: Partitions | None = None) -> Self:
        """A regression's objective on these rows in place of its own."""
        linear, (loss,) = Linear.of(objective.model), objective.scorer.site_losses
        assert linear is not None
        extras = jax.device_get(linear.extras)  # A worker would unpickle JAX arrays in single precision.
        noise_scale = float(np.ravel(linear.coefficients.step)[0])
        bandwidth = None if loss.smooth else 3 / rows.count ** (1 / 3)
        block_loss = BlockLoss(linear.family, linear.link, extras, loss, noise_scale, bandwidth)
        return cls(**_plain_fields(objective), passes=Passes(rows, block_loss, condensed))

    def losses(self, theta: Array) -> NoReturn:
        raise TypeError("Rows in partitions are reached only through `derivatives` and `log_densities`.")

    @property
    def cost(self) -> int:
        return self.passes.rows.size * self.scorer.effort

    def in_memory(self) -> Objective:
        return Objective(**_plain_fields(self))

    def points(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The point at which the loss is read for each row of `theta`, and the rest of the log density there."""
        return in_blocks(partial(_points, self.in_memory()), theta, 4 * _POINTS_AT_ONCE)

    def loss_derivatives(self, theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The total loss, with its gradient and Hessian in the point. Searches share starts, so these are kept."""
        known, key = self.passes.derivatives, self.adjust(theta).round(13).tobytes()
        if key not in known:
            if len(known) >= _MAX_REMEMBERED:
                del known[next(iter(known))]
            known[key] = _add(self.passes.map_totals(_partition_derivatives, self.points(theta[None])[0][0]))
        return known[key]

    def find_kinked_mode(self, start: np.ndarray) -> Mode:
        """Among kinks the gradient never vanishes, so Newton's method ends within a tenth of a standard error."""
        # One over the mean loss is about the rate that calibrates the posterior.
        mean_loss = self.loss_derivatives(start)[0] / self.passes.rows.count
        return modes.find_mode(self, start, min_gain=0.01 * min(1.0, self.rate * abs(mean_loss)))

    def _meat(self, rows: RowDerivatives, corrected: bool) -> Meat:
        # A pass takes each row's weight for so many copies. That suits the fixed effects of Normal rows, and is near
        # enough for those of dependent rows, whose own sandwich comes later.
        units, effects = rows.units, rows.units.effects
        if units.is_weighted or (
            effects and units.are_independent and (effects.factor != effects.free).any()
        ):
            return rows.meat(corrected)
        point, jacobian = _point_and_jacobian(self.model, rows.theta)
        return _add(
            self.passes.map(_partition_meat, point, jacobian @ rows.directions, rows.axes, float(corrected))
        )

    def _row_derivatives(self, theta: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Only a table in memory has weights or a design, and so is asked for its rows one by one."""
        point, jacobian = _point_and_jacobian(self.model, theta)
        by_partition = self.passes.map(_partition_along, point, jacobian @ directions)
        first, second = np.concatenate(by_partition, axis=-1)[..., : self.passes.rows.size]
        return first.T, second.T


def _plain_fields(objective: Objective) -> dict[str, PyTree]:
    return {setting.name: getattr(objective, setting.name) for setting in fields(Objective)}


@modes.derivatives.register
def _(target: SummedObjective, theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    sums = target.loss_derivatives(theta) if target.rate else None
    log_density, gradient, curvature = _chain_rule(target.in_memory(), theta, sums)
    is_finite = all(np.isfinite(values).all() for values in (log_density, gradient, curvature))
    return float(log_density) if is_finite else -np.inf, gradient, curvature


@log_densities.register
def _(target: SummedObjective, theta: np.ndarray, tick: Tick | None = None) -> np.ndarray:
    points, log_density = target.points(theta)
    for start in range(0, len(points), _POINTS_A_PASS):
        batch = slice(start, start + _POINTS_A_PASS)
        with np.errstate(invalid="ignore", over="ignore"):
            log_density[batch] -= target.rate * sum(
                target.passes.map_totals(_partition_totals, points[batch])
            )
        if tick:
            tick(min(1.0, batch.stop / len(points)))
    return np.where(np.isnan(log_density), -np.inf, log_density)


# From the model's vector to the point.


def _point_and_rest(objective: Objective, theta: Array) -> tuple[Array, Array]:
    log_prior = jnp.where(objective.with_prior > 0, objective.model.log_prior(theta), 0)
    penalty = 0.0 if objective.fence is None else objective.fence(theta)
    penalty += objective.rate * objective.roughness(theta)
    return point_of(objective.model, objective.adjust(theta)), log_prior - penalty


@compiled
def _points(objective: Objective, theta: Array) -> tuple[Array, Array]:
    return jax.vmap(partial(_point_and_rest, objective))(theta)


@compiled
def _point_and_jacobian(model: CompiledModel, theta: Array) -> tuple[Array, Array]:
    return point_of(model, theta), jax.jacfwd(lambda vector: point_of(model, vector))(theta)


@compiled
def _chain_rule(objective: Objective, theta: Array, sums: PyTree) -> tuple[Array, Array, Array]:
    """Differentiate the log density, with the loss replaced by its second-order expansion about this point."""
    centre = _point_and_rest(objective, theta)[0]

    def log_density(vector: Array) -> Array:
        point, rest = _point_and_rest(objective, vector)
        if sums is None:
            return rest
        (total, gradient, hessian), step = sums, point - centre
        return rest - objective.rate * (total + step @ (gradient + hessian @ step / 2))

    return modes.differentiate_twice(log_density, theta)


# The jobs that go to each partition.


def _add(trees: list[PyTree]) -> PyTree:
    """The sum of some pytrees, leaf by leaf. None stands for an empty partition's sum, and is the sum of none."""
    trees = [tree for tree in trees if tree is not None]
    with np.errstate(invalid="ignore", over="ignore"):
        return jax.tree.map(lambda *terms: sum(terms), *trees) if trees else None


def _partition_derivatives(loss: BlockLoss, point: np.ndarray, partition: Partition) -> PyTree:
    return _add([blocks.derivatives(loss, block, point) for block in partition.blocks])


def _partition_totals(loss: BlockLoss, points: np.ndarray, partition: Partition) -> np.ndarray:
    batches = np.resize(points, (-(-len(points) // _POINTS_AT_ONCE), _POINTS_AT_ONCE, points.shape[1]))
    totals = np.zeros(batches.shape[:2])
    with np.errstate(invalid="ignore", over="ignore"):
        for block in partition.blocks:
            totals += [blocks.totals(loss, block, batch) for batch in batches]
    return totals.ravel()[: len(points)]


def _partition_meat(
    loss: BlockLoss,
    point: np.ndarray,
    directions: np.ndarray,
    axes: Axes,
    corrected: float,
    partition: Partition,
) -> Meat | None:
    if loss.loss._quantile_level is not None:
        loss = replace(loss, loss=QuantileScore(loss.loss._quantile_level), bandwidth=None)
    return _add([blocks.meat(loss, block, point, directions, axes, corrected) for block in partition.blocks])


def _partition_along(
    loss: BlockLoss, point: np.ndarray, directions: np.ndarray, partition: Partition
) -> np.ndarray:
    (block,) = partition.blocks
    return blocks.row_derivatives(loss, block, point, directions)


def _set_aside(model: CompiledModel, band: Band, partition: Partition) -> Partition:
    """The partition, with frequency 0 for the rows outside the band."""
    screened = []
    for block in partition.blocks:
        is_error = band.errors(with_rows(model, block.x, block.y, block.offset, block.known))
        screened.append(block._replace(frequency=block.frequency * ~is_error))
    return Partition(screened, partition.labels)


def _first_discounted(
    loss: BlockLoss, point: np.ndarray, most: int | None, partition: Partition
) -> pd.Series:
    if most == 0 or not partition.blocks:
        return pd.Series([], dtype=float)
    by_block = [
        blocks.believed_weights(loss, block, point) * (block.frequency > 0) for block in partition.blocks
    ]
    weights = np.concatenate(by_block)[: len(partition.labels)]
    rows = np.flatnonzero(weights < DISCOUNTED)[:most]
    return pd.Series(weights[rows], partition.labels[rows])


def _count_discounted(loss: BlockLoss, point: np.ndarray, partition: Partition) -> int:
    return len(_first_discounted(loss, point, None, partition))


# The first and the last step of a fit by passes.


def sum_by_passes(task: Task, band: Band | None = None) -> Task:
    """The task with its loss summed over all of its problem's rows, less any partitions' rows outside the band."""
    problem = task.problem
    rows = problem.partitions or partitions_in_memory(problem, slice(None), problem.units.loss_weights)
    if band is not None:
        rows = replace(rows, parts=rows.parts.convert(partial(_set_aside, problem.model, band)))
    few = condense(problem) if task.loss._is_log_loss and problem.partitions is None else None
    condensed = few and partitions_in_memory(few, slice(None), few.units.loss_weights)
    pilot = _refine_pilot(task) if task.loss.smooth and not condensed else task.pilot
    return replace(task, objective=SummedObjective.over(task.objective, rows, condensed), pilot=pilot)


def _refine_pilot(task: Task) -> Pilot:
    """Spare passes by first finding the mode on a sample, and dropping the other starts that lead to it there."""
    pilot, (rows, copies) = task.pilot, sampled_rows(task.problem, _ROWS_FOR_STARTS)
    weights = copies * task.problem.scale[rows]
    on_sample = SummedObjective.over(task.objective, partitions_in_memory(task.problem, rows, weights))
    mode = modes.find_mode(on_sample, pilot.start)
    if not mode.is_maximum:
        return pilot

    @functools.cache
    def others(most: int) -> list[np.ndarray]:
        starts = pilot.other_starts(most)
        return [start for start in starts if modes.find_mode(on_sample, start, known=[mode]) is not mode]

    # A bounded loss keeps its robust start, since that decides which mode is described. And in its own units a
    # residual loss may be too weak for the prior, which would then have set the start.
    is_likelihood = task.loss.predictive and not task.loss.bounded
    return replace(pilot, start=mode.theta if is_likelihood else pilot.start, other_starts=others)


def discounted_rows(task: Task, theta: np.ndarray, *, is_screened: bool) -> pd.Series:
    """The weights at `theta` of the first discounted rows. A weight for every row would be as large as a column.

    This is the fit's last pass, so it records their number, as well as that of the discounted rows.
    """
    objective, record, listed = task.objective, task.run.record, []
    assert isinstance(objective, SummedObjective)
    passes = objective.passes
    if is_screened or type(task.loss).weights is not Loss.weights:
        point = objective.points(theta[None])[0][0]
        counts = passes.map(_count_discounted, point)
        quotas = np.diff(np.minimum(np.cumsum(counts), _MAX_LISTED), prepend=0).tolist()
        jobs = [partial(_first_discounted, passes.loss, point, quota) for quota in quotas]
        listed = [weights for weights in passes.rows.parts.map(jobs) if len(weights)]
        record.choose(discounted={"rows": sum(counts), "of": passes.rows.size})
        limit = f", and of those the first {plural(_MAX_LISTED, 'row')}" if sum(counts) > _MAX_LISTED else ""
        record.note(
            f"The rows were never in memory together, so .weights lists only the discounted ones{limit}."
        )
    record.choose(passes=passes.count)
    return pd.concat(listed or [pd.Series([], dtype=float)]).rename("weight")
