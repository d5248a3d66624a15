"""The sandwich's two matrices, from passes over partitions."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from postbayes._engines.modes import Mode
from postbayes._models.problem import Model
from postbayes._partitions import blocks
from postbayes._partitions.blocks import RowLoss
from postbayes._partitions.objective import Partition, SummedTask, point_of
from postbayes._runtime.compiling import compiled
from postbayes.losses._residual import Quantile
from postbayes.rates._curvature import minimiser
from postbayes.rates._refusal import RefusedError
from postbayes.rates._sandwich import Sandwich
from postbayes.rates._spread import (
    MOST_LEVERAGE,
    QuantileScore,
    location_first,
    warn_of_leverage,
    warn_of_thin_levels,
)


def measure(task: SummedTask, rule: Sandwich) -> tuple[Mode, np.ndarray, float | None]:
    """As `rates._spread.measure`, for a `Summed` objective on independent rows."""
    warn_of_thin_levels(task)
    mode, rate = minimiser(task, rule), None
    if not task.loss.smooth:
        if not mode.height < 0:
            raise RefusedError(rule, "the loss is 0 or less at its minimum, as on separable data")
        rate = -task.passes.copies / mode.height
    return mode, spread_at(task, mode, corrected=task.loss.smooth and rule.correction == "HC3"), rate


def spread_at(task: SummedTask, mode: Mode, *, corrected: bool) -> np.ndarray:
    """The sampling covariance of the loss's minimiser, whitened by the curvature."""
    axes, moves = location_first(task, mode)
    point, jacobian = _linearised(task.problem.model, mode.theta)
    arguments = (point, jacobian @ mode.root @ axes, moves * 1.0, float(corrected))
    fillings, leaned_on = zip(*task.passes.map(_filling, arguments), strict=True)
    warn_of_leverage(task, [label for each in leaned_on for label in each], "row")
    return axes @ sum(fillings) @ axes.T


def _filling(loss: RowLoss, arguments: tuple[Any, ...], partition: Partition) -> tuple[Any, list[Any]]:
    if isinstance(loss.loss, Quantile):
        loss = replace(loss, loss=QuantileScore(loss.loss.level), bandwidth=None)
    found = [blocks.squared_slopes(loss, block, *arguments) for block in partition.blocks]
    leverage = np.concatenate([np.zeros(0), *(each[1] for each in found)])[: len(partition.labels)]
    return sum(each[0] for each in found), partition.labels[leverage > MOST_LEVERAGE].tolist()


@compiled
def _linearised(model: Model, theta: Array) -> tuple[Array, Array]:
    return point_of(model, theta), jax.jacfwd(lambda at: point_of(model, at))(theta)
