"""Minimise a loss on bare values, with no model, under each row of weights.

| Loss | Parameters |
|---|---|
| `Log`, `Beta`, `Gamma` and others that fit a distribution | `mean` and `sd`, of a Normal |
| `Squared` | `mean` |
| `Quantile` | `quantile` |
| `Huber` and others that fit one number | `location` |
| `Custom` | the scalars that its function asks for |

Except under `Custom`, each column is fitted by itself, and several give each parameter a further axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, cast

import numpy as np

from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import float64
from postbayes._errors import ModelError
from postbayes._models.problem import Problem
from postbayes._objective import propriety
from postbayes._objective.task import Task, prepare
from postbayes._objective.values import named_values, row_weights
from postbayes._updates.bootstrap import bare_problems
from postbayes._updates.bootstrap.batches import Solver
from postbayes._updates.bootstrap.solvers import solver_for
from postbayes._updates.bootstrap.weighting import Weighting
from postbayes.losses._base import Loss
from postbayes.losses._custom import Custom


@dataclass(frozen=True)
class Estimator:
    """A solver whose draws are rows of numbers, and the way to give those their names.

    `believed` is how far the loss believes each row, if it may discount any.
    """

    solver: Solver
    name: Callable[[np.ndarray], dict[str, np.ndarray]]
    believed: np.ndarray | None = None


def minimise(
    loss: Loss, values: np.ndarray, weights: np.ndarray, names: Sequence[str]
) -> dict[str, np.ndarray]:
    """Each parameter's minimiser under each row of weights, with NaN in the draws that failed.

    Args:
        loss: Any but `Hinge`.
        values: Shaped (rows,) or (rows, columns).
        weights: Shaped (draws, rows). They may be 0, and their sums do not matter.
        names: The columns' names, for `Custom`.
    """
    values = np.asarray(values, dtype=float).reshape(len(values), -1)
    weights = weights / weights.mean(axis=1, keepdims=True)
    typical = Weighting(np.ones(len(values)), None, weights.mean(axis=0))
    with float64():
        found = estimator(loss, values, names, typical)
        size, rng = found.solver.batch_size(len(values)), np.random.default_rng(0)
        parts = [found.solver(weights[first : first + size], rng) for first in range(0, len(weights), size)]
        return found.name(np.concatenate(parts))


def estimator(
    loss: Loss, values: np.ndarray, names: Sequence[str], weighting: Weighting, restarts: int | None = None
) -> Estimator:
    """Get ready to minimise the loss on these values, shaped (rows, columns), under weights of this kind."""
    if loss._is_margin_loss or loss._power_rule:
        raise ModelError(f'{loss!r} needs a model. Give a formula such as "y ~ 1" or "y ~ x".')
    if loss._reads_parameters:
        task = _task(bare_problems.free(cast(Custom, loss), values, names), loss)
        fits = _Fits((task,), (solver_for(task, weighting, restarts),))
        return Estimator(fits, partial(_by_name, tuple(task.problem.parameters.coordinates), 1))
    believed = None
    if loss._closed_form == "moments":
        solver, parameters = _Moments(values, with_sd=True), ("mean", "sd")
    elif loss._closed_form == "mean":
        solver, parameters = _Moments(values, with_sd=False), ("mean",)
    elif loss._closed_form == "quantile" and loss._quantile_level is not None:
        solver, parameters = (
            _Quantiles(values, np.argsort(values, axis=0), loss._quantile_level),
            ("quantile",),
        )
    else:
        columns = zip(values.T, names, strict=True)
        tasks = tuple(_task(bare_problems.normal(*each, weighting.mean), loss) for each in columns)
        solver = _Fits(tasks, tuple(solver_for(task, weighting, restarts) for task in tasks))
        parameters = ("mean", "sd") if tasks[0].problem.model.size == 2 else ("location",)
        believed = solver.believed(weighting.mean)
    return Estimator(solver, partial(_by_name, parameters, values.shape[1]), believed)


@dataclass(frozen=True)
class _Moments(Solver):
    values: np.ndarray
    with_sd: bool
    engine: ClassVar[str] = "closed form"

    def __call__(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # Measured from a row in their midst, the moments do not cancel.
        middle = np.quantile(self.values, 0.5, axis=0, weights=weights.sum(axis=0), method="inverted_cdf")
        centred, total = self.values - middle, weights.sum(axis=1, keepdims=True)
        mean = weights @ centred / total
        if not self.with_sd:
            return middle + mean
        return np.hstack([middle + mean, np.sqrt(np.maximum(weights @ centred**2 / total - mean**2, 0))])


@dataclass(frozen=True)
class _Quantiles(Solver):
    """The first value, in order, at which the cumulative weight reaches the level."""

    values: np.ndarray
    order: np.ndarray
    level: float
    engine: ClassVar[str] = "closed form"

    def __call__(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        found = []
        for column, order in zip(self.values.T, self.order.T, strict=True):
            reached = np.cumsum(weights[:, order], axis=1)
            found.append(column[order[np.sum(reached < (self.level - 1e-13) * reached[:, -1:], axis=1)]])
        return np.column_stack(found)


@dataclass(frozen=True)
class _Fits(Solver):
    """One small model for each column, or one for them all."""

    tasks: tuple[Task, ...]
    solvers: tuple[Solver, ...]

    @property
    def engine(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.solvers[0].engine

    def batch_size(self, rows: int) -> int:
        return self.solvers[0].batch_size(rows)

    def __call__(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        found = [
            list(named_values(task.problem, solver(weights, rng)).values())
            for task, solver in zip(self.tasks, self.solvers, strict=True)
        ]
        return np.transpose(found).reshape(len(weights), -1)

    def believed(self, typical: np.ndarray) -> np.ndarray:
        """Each row's least weight in any column, at the fit under typical weights."""
        fits = [solver(typical[None], np.random.default_rng(0)) for solver in self.solvers]
        pairs = zip(self.tasks, fits, strict=True)
        return np.min([row_weights(task.objective, fit) for task, fit in pairs], axis=0)


def _task(problem: Problem, loss: Loss) -> Task:
    task = prepare(problem, loss, Run.quiet(1))
    task = replace(task, objective=task.objective.replace(with_prior=0.0))
    propriety.check_start(task, task.pilot.start)
    return task


def _by_name(parameters: tuple[str, ...], columns: int, draws: np.ndarray) -> dict[str, np.ndarray]:
    """Cut up draws that hold the first parameter of every column, then the second."""
    parts = np.split(draws, len(parameters), axis=1)
    return {
        name: np.array(each[:, 0] if columns == 1 else each)
        for name, each in zip(parameters, parts, strict=True)
    }
