"""The sandwich's two matrices, from passes over partitions."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.modes import Mode
from postbayes._engines.runtime.compiling import compiled
from postbayes._models.compiled import CompiledModel
from postbayes._objective.rates.curvature import minimiser
from postbayes._objective.rates.kinks import QuantileScore
from postbayes._objective.rates.refusal import RefusedError
from postbayes._objective.rates.sandwich import Sandwich
from postbayes._objective.rates.spread import Axes, Filling, Spread
from postbayes._updates.partitions.blocks import Block, RowLoss
from postbayes._updates.partitions.objective import Partition, SummedTask, point_of


def measure(task: SummedTask, rule: Sandwich) -> Spread:
    """As `rates._spread.measure`, for a `Summed` objective on independent rows."""
    mode = minimiser(task, rule)
    if task.loss.smooth:
        return spread_at(task, mode, corrected=rule.correction == "HC3")
    if not mode.log_density < 0:
        raise RefusedError(rule, "the loss is 0 or less at its minimum, as on separable data")
    spread = spread_at(task, mode, corrected=False)
    return replace(spread, filling=None, rate=-task.passes.copies / mode.log_density)


def spread_at(task: SummedTask, mode: Mode, *, corrected: bool) -> Spread:
    """How the loss's minimiser varies, from one pass."""
    axes = Axes.at(task, mode)
    point, jacobian = _linearised(task.problem.model, mode.theta)
    arguments = (point, jacobian @ mode.root @ axes.basis, axes, float(corrected))
    fillings = [each for each in task.passes.map(_partition_filling, arguments) if each is not None]
    return Spread.of(mode, axes, _total(fillings))


def _partition_filling(loss: RowLoss, arguments: tuple[Any, ...], partition: Partition) -> Filling | None:
    if loss.loss._quantile_level is not None:
        loss = replace(loss, loss=QuantileScore(loss.loss._quantile_level), bandwidth=None)
    fillings = [_block_filling(loss, block, *arguments) for block in partition.blocks]
    return _total(fillings) if fillings else None


def _total(fillings: list[Filling]) -> Filling:
    return jax.tree.map(lambda *terms: np.sum(terms, axis=0), *fillings)


@compiled
def _block_filling(
    loss: RowLoss, block: Block, point: Array, directions: Array, axes: Axes, corrected: Array
) -> Filling:
    """A block's sums. The columns of `directions` are the axes, as moves of the point."""
    _, gradient, hessian = loss.expanded(block, point)

    def derivatives(columns: Array) -> tuple[Array, Array]:
        # How each column moves each row's linear predictors and other parameters: (columns, those, rows).
        eta, extras = jax.vmap(lambda column: loss.split(block, column))(columns.T)
        extras = jnp.broadcast_to(extras[..., None], (*extras.shape, eta.shape[2]))
        moves = jnp.concatenate([eta, extras], axis=1)
        second = jnp.sum(moves[:, :, None] * hessian * moves[:, None], axis=(1, 2))
        return jnp.sum(moves * gradient, axis=1), second

    along = derivatives(directions @ axes.contrasts)[1]
    return Filling.of_rows(*derivatives(directions), along, block.frequency, axes, corrected)


@compiled
def _linearised(model: CompiledModel, theta: Array) -> tuple[Array, Array]:
    return point_of(model, theta), jax.jacfwd(lambda at: point_of(model, at))(theta)
