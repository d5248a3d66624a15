"""The bootstrap of data that come with no model: of a plain loss, or of the user's statistic."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, listing
from postbayes._models.bare import bare_rows, bare_table
from postbayes._models.problem import RowOptions
from postbayes._models.standalone import Standalone
from postbayes._objective.task import Run
from postbayes._objective.values import flattened
from postbayes._updates.bootstrap import bare, doubts, jackknife, statistics
from postbayes._updates.bootstrap.batches import Solver
from postbayes._updates.bootstrap.sampling import Scheme, sample
from postbayes._updates.bootstrap.weighting import Weighting
from postbayes.losses._base import Loss
from postbayes.losses._custom import Custom


@dataclass(frozen=True, eq=False)
class Resampled(Standalone):
    """A fit that consists of its draws, and predicts nothing."""


def estimates(
    target: Loss | statistics.Function, table: pd.DataFrame, options: RowOptions, scheme: Scheme, run: Run
) -> tuple[dict[str, np.ndarray], pd.Series]:
    """The draws by name, and how far each row was believed."""
    rows, frequency, cluster = usable(table, options, run.record, numeric=isinstance(target, Loss))
    if not scheme.concentration:
        doubts.count_units(frequency, cluster)
    made: list[bare.Estimator] = []

    def plan(pseudo_rows: Any) -> tuple[Solver, Weighting]:
        own, weighting = rows, Weighting.of(frequency, cluster)
        if pseudo_rows is not None:
            own = pd.concat(
                [rows, _pseudo_table(pseudo_rows, rows, isinstance(target, Loss))], ignore_index=True
            )
            is_pseudo = np.arange(len(own)) >= len(rows)
            weighting = weighting.with_pseudo_rows(is_pseudo, np.ones(is_pseudo.sum()), scheme.concentration)
        if isinstance(target, Loss):
            made[:] = [bare.estimator(target, own.to_numpy(float), list(own), weighting, scheme.restarts)]
        else:
            made[:] = [statistics.estimator(target, own, weighting.mean)]
        return made[0].solver, weighting

    advice = "Under their weights " + (
        f"{target!r} has no minimum at finite parameters."
        if isinstance(target, Loss)
        else "the statistic is not finite."
    )
    found = sample(plan, scheme, run, advice)[0]
    draws = made[0].name(found)
    is_by_column = isinstance(target, Loss) and not isinstance(target, Custom) and rows.shape[1] > 1
    labels = dict.fromkeys(draws, (tuple(map(str, rows)),)) if is_by_column else {}
    run.record.choose(rows=int(frequency.sum()), labels=labels)
    names = flattened(draws, labels)[0]
    check_variation(names, found, run.record)
    if not scheme.concentration:
        doubts.check_level(target, frequency.sum(), 1, names, run.record)
        weighting = Weighting.of(frequency, cluster)
        found = jackknife.widened(target, made[0], weighting, found, names, run.record, widen=scheme.widen)
        draws = made[0].name(found)
    believed = np.ones(len(rows)) if made[0].believed is None else made[0].believed[: len(rows)]
    return draws, pd.Series(believed, rows.index, name="weight")


def usable(
    table: pd.DataFrame, options: RowOptions, record: Record, *, numeric: bool
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray | None]:
    """The rows that take part, with their frequencies and clusters. Unless `numeric`, columns may hold labels."""
    reserved = options.reserved
    text = [
        name
        for name, column in table.items()
        if not (numeric or name in reserved or pd.api.types.is_numeric_dtype(column))
    ]
    coded = table.copy()
    kinds = {name: pd.factorize(table[name]) for name in text}
    for name, (codes, _) in kinds.items():
        coded[name] = np.where(codes < 0, np.nan, codes)
    checked = bare_rows(coded, options, record)
    rows = pd.DataFrame(checked.values, checked.index, pd.Index(checked.names))
    for name in rows if not numeric else ():
        column: Any = kinds[name][1].take(rows[name].to_numpy(int)) if name in kinds else rows[name]
        rows[name] = column.astype(table[name].dtype)
    return rows, checked.frequency, checked.cluster


def _pseudo_table(pseudo_rows: Any, rows: pd.DataFrame, numeric: bool) -> pd.DataFrame:
    try:
        table = bare_table(pseudo_rows)
        if table.shape[1] == rows.shape[1] == 1:
            table = table.set_axis(rows.columns, axis=1)
        if absent := [name for name in rows if name not in table]:
            raise DataError(f"They lack {listing(absent)}.")
        return usable(table.loc[:, list(rows)], RowOptions(), Record(), numeric=numeric)[0]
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
