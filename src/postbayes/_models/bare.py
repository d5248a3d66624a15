"""Rows that come with no model."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from postbayes._data.rows import Rows, TableOrArrays
from postbayes._data.side_columns import other_values
from postbayes._data.tables import as_table
from postbayes._data.tables.sources import Batches
from postbayes._data.units import Units
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, plural
from postbayes._models.model import Capability, Model
from postbayes._models.prediction import Forecaster
from postbayes._models.problem import Anchors, Data, Problem


@dataclass(frozen=True)
class NoModel(Model):
    """The model behind `fit(None, data, update)`. Its problem has a table and no parameters."""

    _tag: ClassVar[str] = "none"
    _called: ClassVar[str] = "no model"
    _offers: ClassVar[Capability] = Capability.BARE_ROWS | Capability.IDENTIFIED
    _settings_key: ClassVar[str | None] = "regression"

    @classmethod
    def _refusal(cls, asker: str) -> str:
        return (
            'This update needs a model. Give a formula such as "y ~ 1", or with no model use Bootstrap(), '
            "or for independent rows of equal weight Martingale."
        )

    def _copy_data(self, rows: Rows) -> TableOrArrays:
        return bare_table(rows.data)

    def _problem(self, rows: Rows, record: Record, anchors: Anchors | None) -> Problem:
        table, units = usable_bare_rows(rows, record)
        record.choose(model="the data")
        return Problem.without_parameters(Data((), table), units)

    def _bind_columns(self, rows: Rows, record: Record, asker: str) -> Problem:
        return self._bind(rows, record)

    def _stored(self, forecaster: Forecaster | None) -> dict[str, Any]:
        return {}


def bare_table(data: Any) -> pd.DataFrame:
    """A private table from a vector, a matrix with one observation a row, or anything that `as_table` takes.

    A vector's column is named `y`, and a matrix's are `y0`, `y1`, ….
    """
    if data is None:
        raise DataError("There are no data. With no model, the call is fit(None, data, update).")
    if isinstance(data, pd.Series):
        data = data.to_frame("y" if data.name is None else data.name)
    if not (isinstance(data, str | PathLike | Mapping | Batches) or hasattr(data, "columns")):
        data = _named_columns(data)
    return as_table(data).copy()


def usable_bare_rows(rows: Rows, record: Record) -> tuple[pd.DataFrame, Units]:
    """The rows of a bare table that take part, without the side columns. Columns may hold numbers or labels."""
    rows.require_reserved(list(rows.data))
    names = [name for name in rows.data if name not in rows.reserved]
    if not names:
        raise DataError("The data have no column but those that say how the rows were gathered.")
    table, units = rows.usable(names, record)
    table = table.loc[:, names]
    for _, column in table.items():
        _refuse_missing(column)
        if pd.api.types.is_numeric_dtype(column):
            _finite_numbers(column)
    return table, units


def numeric_matrix(table: pd.DataFrame) -> np.ndarray:
    """A table's values as finite floats, shaped (rows, columns). Labels are refused."""
    return np.column_stack([_finite_numbers(column) for _, column in table.items()])


def _named_columns(data: Any) -> dict[str, np.ndarray]:
    try:
        array = np.asanyarray(data)
    except ValueError:
        raise DataError("The rows of the data differ in length.") from None
    if array.ndim not in (1, 2):
        raise DataError(
            f"The data must be a table, a vector, or a matrix with one observation a row, not of shape {array.shape}."
        )
    if array.ndim == 1:
        return {"y": array}
    return {f"y{position}": column for position, column in enumerate(array.T)}


def _refuse_missing(column: pd.Series) -> None:
    is_missing = column.isna().to_numpy()
    if is_missing.any():
        raise DataError(
            f'Column "{column.name}" is missing in {plural(int(is_missing.sum()), "row")} '
            f"(first: row {column.index[int(is_missing.argmax())]}). Pass dropna=True to leave such rows out."
        )


def _finite_numbers(column: pd.Series) -> np.ndarray:
    values = np.full(len(column), np.nan)
    if column.dtype.kind in "biufO" and not isinstance(column.dtype, pd.CategoricalDtype):
        values = np.asarray(pd.to_numeric(column, errors="coerce"), dtype=float)
    is_invalid = ~np.isfinite(values)
    if is_invalid.any():
        raise DataError(
            f'Column "{column.name}" needs finite numbers, but has {other_values(column, is_invalid)}.'
        )
    return values
