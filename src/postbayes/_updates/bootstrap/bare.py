"""The bootstrap of data that come with no model: of the user's weighted statistic, or of a loss's minimiser.

| Loss | Parameters |
|---|---|
| `Log`, `Beta`, `Gamma` and others that fit a distribution | `mean` and `sd`, of a Normal |
| `Squared` | `mean` |
| `Quantile` | `quantile` |
| `Huber` and others that fit one number | `location` |
| `Custom` | the scalars that its function asks for |

Except under `Custom`, each column is fitted by itself, and several give each parameter a further axis.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array

from postbayes._data.rows import Rows, present_rows
from postbayes._data.scales import NORMAL_MAD
from postbayes._data.units import Units
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import TRACING, float64, on_device
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError, listing
from postbayes._models.bare import bare_table, numeric_matrix, usable_bare_rows
from postbayes._models.compiled import Blocks, CompiledModel, Site, State
from postbayes._models.prediction import DrawsOnly
from postbayes._models.problem import Data, Likelihood, Parameters, Pilot, Problem, in_order
from postbayes._objective import propriety
from postbayes._objective.objective import row_weights
from postbayes._objective.task import Task, prepare
from postbayes._objective.values import flatten_values, named_values
from postbayes._updates.base import Outcome
from postbayes._updates.bootstrap.bare_errors import widen_bare_draws, widen_quantiles
from postbayes._updates.bootstrap.dirichlet import Estimator, Scheme, Solver, Weighting, count_units, sample
from postbayes._updates.bootstrap.solvers import solver_for
from postbayes._updates.bootstrap.widening import Widening, check_level
from postbayes.losses._base import Loss
from postbayes.losses._custom import Custom

Statistic = Callable[[Any, np.ndarray], Any]
"""The user's `statistic(data, weights)`."""

Shapes = dict[str, tuple[int, ...]]


def bootstrap(target: Loss | Statistic, problem: Problem, scheme: Scheme, run: Run) -> Outcome:
    """Draw a loss's minimiser or a statistic, on a problem with no parameters."""
    loss = target if isinstance(target, Loss) else None
    rows, units = present_rows(problem.data.table, problem.units)
    failure = "the statistic is not finite"
    if loss is not None:
        rows, failure = _as_floats(rows), f"{loss!r} has no minimum at finite parameters"
        run.record.choose(loss=repr(loss))
    if not scheme.concentration:
        count_units(units)
    latest: tuple[Estimator, Weighting] | None = None

    def set_up(pseudo_rows: Any) -> tuple[Solver, Weighting]:
        nonlocal latest
        table, weighting = rows, Weighting.of(units)
        if pseudo_rows is not None:
            table = pd.concat([rows, _pseudo_table(pseudo_rows, rows, loss is not None)], ignore_index=True)
            is_pseudo = np.arange(len(table)) >= len(rows)
            weighting = weighting.with_pseudo_rows(is_pseudo, np.ones(is_pseudo.sum()), scheme.concentration)
        if isinstance(target, Loss):
            estimator = loss_estimator(target, table.to_numpy(float), list(table), weighting, scheme.restarts)
        else:
            estimator = _statistic_estimator(target, table, weighting.mean)
        latest = estimator, weighting
        return estimator.solver, weighting

    values = sample(set_up, scheme, run, f"Under their weights {failure}.")[0]
    estimator, weighting = cast(tuple[Estimator, Weighting], latest)

    draws = estimator.name(values)
    is_by_column = loss is not None and not loss._reads_parameters and rows.shape[1] > 1
    labels = dict.fromkeys(draws, (tuple(map(str, rows)),)) if is_by_column else {}
    names = flatten_values(draws, labels)[0]
    if not scheme.concentration:
        check_level(loss, units.observations, 1, names, run.record)
    widening = Widening(units, names, run.record, scheme.widen, is_regular=not scheme.concentration)
    level = None if loss is None else loss._quantile_level
    if level is not None and units.arguments and scheme.widen and not scheme.concentration:
        values = widen_quantiles(rows.to_numpy(float), level, values, widening)
    else:
        values = widen_bare_draws(loss, estimator.solver, weighting, values, widening, scheme.concentration)
    check_variation(names, values, run.record)
    believed = np.ones(len(rows)) if estimator.believed is None else estimator.believed[: len(rows)]
    weights = pd.Series(believed, rows.index, name="weight")
    return Outcome(estimator.name(values), weights, predicts="centre", labels=labels, predictor=DrawsOnly())


def check_variation(names: list[str], values: np.ndarray, record: Record) -> None:
    """Warn of each scalar, a column of `values`, that no weights moved, and give it no interval."""
    constant = np.array(names)[np.ptp(values, axis=0) <= 1e-14 * np.abs(values).max(axis=0)]
    if len(values) >= 20 and constant.size:
        record.withhold(constant, "it is the same in every draw")
        record.warn(
            f"{listing(constant)} came out the same in every draw, as it does if a column is constant, if many "
            "values are tied, or if a statistic ignores its weights. A bootstrap knows only the variation that the "
            "rows show."
        )


def _as_floats(table: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(numeric_matrix(table), table.index, table.columns)


def _pseudo_table(pseudo_rows: Any, rows: pd.DataFrame, is_numeric: bool) -> pd.DataFrame:
    """The user's pseudo-rows, checked and with the columns of the rows."""
    try:
        table = bare_table(pseudo_rows)
        if table.shape[1] == rows.shape[1] == 1:
            table = table.set_axis(rows.columns, axis=1)
        absent = [name for name in rows if name not in table]
        if absent:
            raise DataError(f"They lack {listing(absent)}.")
        table = usable_bare_rows(Rows(table.loc[:, list(rows)]), Record())[0]
        return _as_floats(table) if is_numeric else table
    except DataError as error:
        raise DataError(f"The pseudo-rows of base cannot be joined to the data. {error}") from error


def _split_by_name(shapes: Shapes, draws: np.ndarray) -> dict[str, np.ndarray]:
    """Cut draws that are flat rows into parameters of these shapes."""
    parts = np.split(draws, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1], axis=1)
    return {name: part.reshape(-1, *shapes[name]).copy() for name, part in zip(shapes, parts, strict=True)}


# The user's statistic.


def _statistic_estimator(statistic: Statistic, table: pd.DataFrame, typical: np.ndarray) -> Estimator:
    """Try the statistic under typical weights, and learn the names and shapes of what it gives.

    It sees one column as a vector, the columns of a matrix as that matrix, and anything else as the table.
    """
    data = table
    if table.shape[1] == 1 or list(table) == [f"y{column}" for column in range(table.shape[1])]:
        data = np.array(table.iloc[:, 0] if table.shape[1] == 1 else table)
        data.flags.writeable = False
    values = _call_statistic(statistic, data, typical)
    if not values or not all(value.size and np.isfinite(value).all() for value in values.values()):
        raise ModelError(f"The statistic must give finite numbers, but under even weights it gave {values}.")
    shapes = {name: value.shape for name, value in values.items()}
    return Estimator(_StatisticSolver(statistic, data, shapes), partial(_split_by_name, shapes))


@dataclass(frozen=True)
class _StatisticSolver(Solver):
    statistic: Statistic
    data: pd.DataFrame | np.ndarray
    shapes: Shapes
    engine = "the weighted statistic"
    is_thread_safe = False

    def batch_size(self, rows: int) -> int:
        return min(64, super().batch_size(rows))

    def __call__(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        draws = []
        for draw_weights in weights:
            values = _call_statistic(self.statistic, self.data, draw_weights)
            shapes = {name: value.shape for name, value in values.items()}
            if shapes != self.shapes:
                raise ModelError(f"The statistic gave the shapes {self.shapes}, and then {shapes}.")
            draws.append(np.concatenate([values[name].ravel() for name in self.shapes]))
        return np.array(draws)


def _call_statistic(
    statistic: Statistic, data: pd.DataFrame | np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """The statistic's parts by name. It gets its own view of a table, to which it may add columns."""
    view = data.copy(deep=False) if isinstance(data, pd.DataFrame) else data
    try:
        with np.errstate(all="ignore"):
            result = statistic(view, weights / weights.sum())
        if not isinstance(result, Mapping | pd.Series):
            name = getattr(statistic, "__name__", "")
            result = {name if name.isidentifier() else "statistic": result}
        return {str(name): np.array(value, dtype=float) for name, value in result.items()}
    except Exception as error:
        given = f"an array of shape {data.shape}"
        if isinstance(data, pd.DataFrame):
            given = f"a table with the columns {list(data)}"
        raise ModelError(
            f"statistic(data, weights) failed, given {given}. It should return a number, an array or a dict of "
            f"those, and NaN for a draw that fails. {type(error).__name__}: {error}"
        ) from error


# A loss's minimiser.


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
        solver, name, _ = loss_estimator(loss, values, names, typical)
        size, rng = solver.batch_size(len(values)), np.random.default_rng(0)
        batches = [solver(weights[first : first + size], rng) for first in range(0, len(weights), size)]
        return name(np.concatenate(batches))


def loss_estimator(
    loss: Loss, values: np.ndarray, names: Sequence[str], weighting: Weighting, restarts: int | None = None
) -> Estimator:
    """Get ready to minimise the loss on these values, shaped (rows, columns), under weights of this kind."""
    if loss._is_margin_loss or loss._power_rule:
        raise ModelError(f'{loss!r} needs a model. Give a formula such as "y ~ 1" or "y ~ x".')
    shape, believed = () if values.shape[1] == 1 else values.shape[1:], None
    if loss._reads_parameters:
        problem = _free_problem(cast(Custom, loss), values, names)
        solver = _SmallModels.of([problem], loss, weighting, restarts)
        parameters, shape = problem.parameters.coordinates, ()
    elif loss._closed_form == "moments":
        solver, parameters = _Moments(values, with_sd=True), ("mean", "sd")
    elif loss._closed_form == "mean":
        solver, parameters = _Moments(values, with_sd=False), ("mean",)
    elif loss._closed_form == "quantile" and loss._quantile_level is not None:
        solver = _Quantiles(values, np.argsort(values, axis=0), loss._quantile_level)
        parameters = ("quantile",)
    else:
        problems = [_normal_problem(y, name, weighting.mean) for y, name in zip(values.T, names, strict=True)]
        solver = _SmallModels.of(problems, loss, weighting, restarts)
        parameters = ("mean", "sd") if solver.tasks[0].problem.model.size == 2 else ("location",)
        believed = solver.believed(weighting.mean)
    return Estimator(solver, partial(_split_by_name, dict.fromkeys(parameters, shape)), believed)


@dataclass(frozen=True)
class _Moments(Solver):
    values: np.ndarray
    with_sd: bool
    engine = "closed form"

    def __call__(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # Measured from a row in their midst, the moments do not cancel.
        median = np.quantile(self.values, 0.5, axis=0, weights=weights.sum(axis=0), method="inverted_cdf")
        centred, total = self.values - median, weights.sum(axis=1, keepdims=True)
        mean = weights @ centred / total
        if not self.with_sd:
            return median + mean
        variance = np.maximum(weights @ centred**2 / total - mean**2, 0)
        return np.hstack([median + mean, np.sqrt(variance)])


@dataclass(frozen=True)
class _Quantiles(Solver):
    """Takes the first value, in order, at which the cumulative weight reaches the level."""

    values: np.ndarray
    order: np.ndarray
    level: float
    engine = "closed form"

    def __call__(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        quantiles = []
        for column, order in zip(self.values.T, self.order.T, strict=True):
            cumulative = np.cumsum(weights[:, order], axis=1)
            ranks = np.sum(cumulative < (self.level - 1e-13) * cumulative[:, -1:], axis=1)
            quantiles.append(column[order[ranks]])
        return np.column_stack(quantiles)


@dataclass(frozen=True)
class _SmallModels(Solver):
    """Fits a small model with no prior to each column, or one to them all."""

    tasks: list[Task]
    solvers: list[Solver]
    engine: str

    @classmethod
    def of(
        cls, problems: list[Problem], loss: Loss, weighting: Weighting, restarts: int | None
    ) -> "_SmallModels":
        tasks = [prepare(problem, loss, Run.quiet(1)) for problem in problems]
        tasks = [replace(task, objective=task.objective.replace(with_prior=0.0)) for task in tasks]
        for task in tasks:
            propriety.check_start(task, task.pilot.start)
        solvers = [solver_for(task, weighting, restarts) for task in tasks]
        return cls(tasks, solvers, solvers[0].engine)

    def batch_size(self, rows: int) -> int:
        return self.solvers[0].batch_size(rows)

    def __call__(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Each draw holds the first parameter of every column, and then the second."""
        by_column = [
            list(named_values(task.problem, solver(weights, rng)).values())
            for task, solver in zip(self.tasks, self.solvers, strict=True)
        ]
        return np.transpose(by_column).reshape(len(weights), -1)

    def believed(self, typical: np.ndarray) -> np.ndarray:
        """Each row's least weight in any column, at the fit under typical weights."""
        by_column = [
            row_weights(task.objective, solver(typical[None], np.random.default_rng(0)))
            for task, solver in zip(self.tasks, self.solvers, strict=True)
        ]
        return np.min(by_column, axis=0)


def _normal_problem(y: np.ndarray, name: str, weights: np.ndarray) -> Problem:
    """One column as a sample from a Normal, which starts at its weighted median and MAD."""
    quantile = partial(np.quantile, weights=weights, method="inverted_cdf")
    median = float(quantile(y, 0.5))
    mad = NORMAL_MAD * float(quantile(np.abs(y - median), 0.5))
    scale = mad or float(np.average(np.abs(y - median), weights=weights))
    if not scale:
        raise DataError(f'"{name}" is {median:.15g} in every row, so there is no variation to fit.')

    def other_starts(count: int) -> list[np.ndarray]:
        """Means across the quantiles, with every other sd smaller."""
        means = (quantile(y, (np.arange(count) + 0.5) / count) - median) / scale
        return [np.array([mean, -(index % 2)]) for index, mean in enumerate(means)]

    pilot = Pilot(np.zeros(2), (np.array(mad),), other_starts)
    function = on_device(_Normal(y, median, scale))
    return _problem(function, ("mean", "sd"), Data((y,), {name: y}), len(y), pilot)


def _free_problem(loss: Custom, values: np.ndarray, names: Sequence[str]) -> Problem:
    """A problem whose parameters are unconstrained scalars: those that the loss's function asks for."""
    data = {name: np.array(column) for name, column in zip(names, values.T, strict=True)}
    parameters = _ReadRecorder()
    try:
        with TRACING:
            jax.eval_shape(lambda: loss.fn(parameters, data))
    except Exception as error:
        raise ModelError(
            f"{loss!r} failed, given the data {list(data)}. With no model, each parameter is one number and is read "
            f'as params["name"]; for others, give a NumPyro model. {type(error).__name__}: {error}'
        ) from error
    if not parameters.names:
        raise ModelError(f'{loss!r} reads no parameter. Read each as params["name"].')
    return _problem(_Free(), tuple(parameters.names), Data((), data), len(values), None)


def _problem(
    function: Callable[[Blocks], State], names: tuple[str, ...], data: Data, rows: int, pilot: Pilot | None
) -> Problem:
    return Problem(
        model=CompiledModel(function, tuple((name, ()) for name in names)),
        parameters=Parameters(names, partial(in_order, names)),
        data=data,
        units=Units.plain(pd.RangeIndex(rows)),
        likelihood=Likelihood(noise_blocks=("sd",) if data.y else None),
        pilot=pilot,
    )


class _ReadRecorder(dict[str, Array]):
    """Stands in for the parameters, and notes which of them are read."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}

    def __missing__(self, name: str) -> Array:
        self.names[name] = None
        return jnp.zeros(())


class _Normal(eqx.Module):
    y: Any
    median: float
    scale: float

    def __call__(self, blocks: Blocks) -> State:
        values = {"mean": self.median + self.scale * blocks["mean"], "sd": self.scale * jnp.exp(blocks["sd"])}
        site = Site(dist.Normal(values["mean"], values["sd"], validate_args=False), self.y)
        return State(dict.fromkeys(blocks, 0.0), {}, values, (site,))


class _Free(eqx.Module):
    def __call__(self, blocks: Blocks) -> State:
        return State(dict.fromkeys(blocks, 0.0), {}, blocks, ())
