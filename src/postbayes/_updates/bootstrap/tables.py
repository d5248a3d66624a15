"""The bootstrap of data that come with no model: of a plain loss, or of the user's statistic."""

from typing import Any, cast

import numpy as np
import pandas as pd

from postbayes._data.rows import Rows, present_rows
from postbayes._engines.run import Run
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, listing
from postbayes._models.bare import bare_table, numeric_matrix, usable_bare_rows
from postbayes._models.prediction import DrawsOnly
from postbayes._models.problem import Problem
from postbayes._objective.values import flattened
from postbayes._updates.base import Outcome
from postbayes._updates.bootstrap import bare, doubts, jackknife, statistics
from postbayes._updates.bootstrap.batches import Solver
from postbayes._updates.bootstrap.sampling import Scheme, sample
from postbayes._updates.bootstrap.weighting import Weighting
from postbayes.losses._base import Loss


def bootstrap(target: Loss | statistics.Function, problem: Problem, scheme: Scheme, run: Run) -> Outcome:
    """Draws of a loss's minimiser or of a statistic, on a problem with no parameters."""
    loss = target if isinstance(target, Loss) else None
    rows, units = present_rows(problem.data.table, problem.units)
    if loss is not None:
        rows = _as_floats(rows)
        run.record.choose(loss=repr(loss))
    if not scheme.concentration:
        doubts.count_units(units)
    estimators: list[bare.Estimator] = []

    def plan(pseudo_rows: Any) -> tuple[Solver, Weighting]:
        table, weighting = rows, Weighting.of(units)
        if pseudo_rows is not None:
            table = pd.concat([rows, _pseudo_table(pseudo_rows, rows, loss is not None)], ignore_index=True)
            is_pseudo = np.arange(len(table)) >= len(rows)
            weighting = weighting.with_pseudo_rows(is_pseudo, np.ones(is_pseudo.sum()), scheme.concentration)
        if loss is None:
            estimators[:] = [statistics.estimator(cast(statistics.Function, target), table, weighting.mean)]
        else:
            estimators[:] = [
                bare.estimator(loss, table.to_numpy(float), list(table), weighting, scheme.restarts)
            ]
        return estimators[0].solver, weighting

    failure = (
        "the statistic is not finite" if loss is None else f"{loss!r} has no minimum at finite parameters"
    )
    values = sample(plan, scheme, run, f"Under their weights {failure}.")[0]
    estimator = estimators[0]

    draws = estimator.name(values)
    is_by_column = loss is not None and not loss._reads_parameters and rows.shape[1] > 1
    labels = dict.fromkeys(draws, (tuple(map(str, rows)),)) if is_by_column else {}
    names = flattened(draws, labels)[0]
    check_variation(names, values, run.record)
    if not scheme.concentration:
        doubts.check_level(loss, units.observations, 1, names, run.record)
        values = jackknife.widened(
            loss, estimator, Weighting.of(units), values, names, run.record, widen=scheme.widen
        )
    believed = np.ones(len(rows)) if estimator.believed is None else estimator.believed[: len(rows)]
    weights = pd.Series(believed, rows.index, name="weight")
    return Outcome(estimator.name(values), weights, predicts="centre", labels=labels, predictor=DrawsOnly())


def _as_floats(table: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(numeric_matrix(table), table.index, table.columns)


def _pseudo_table(pseudo_rows: Any, rows: pd.DataFrame, is_numeric: bool) -> pd.DataFrame:
    """The pseudo-rows, checked and with the columns of the rows."""
    try:
        table = bare_table(pseudo_rows)
        if table.shape[1] == rows.shape[1] == 1:
            table = table.set_axis(rows.columns, axis=1)
        if absent := [name for name in rows if name not in table]:
            raise DataError(f"They lack {listing(absent)}.")
        table = usable_bare_rows(Rows(table.loc[:, list(rows)]), Record())[0]
        return _as_floats(table) if is_numeric else table
    except DataError as error:
        raise DataError(f"The pseudo-rows of base cannot be joined to the data. {error}") from error


def check_variation(names: list[str], values: np.ndarray, record: Record) -> None:
    """Warn of each scalar, a column of `values`, that no weights moved, and give it no interval."""
    is_still = np.ptp(values, axis=0) <= 1e-14 * np.abs(values).max(axis=0)
    if len(values) >= 20 and is_still.any():
        record.withhold(np.array(names)[is_still], "it is the same in every draw")
        record.warn(
            f"{listing(np.array(names)[is_still])} came out the same in every draw, as it does if a column is "
            "constant, if many values are tied, or if a statistic ignores its weights. A bootstrap knows only "
            "the variation that the rows show."
        )
