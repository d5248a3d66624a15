"""Rows of numbers that come with no model."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.tables import as_table
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, plural
from postbayes._models.problem import RowOptions
from postbayes._models.rows import describe, require_reserved, usable_rows


@dataclass(frozen=True)
class BareRows:
    """The rows that take part. None has a frequency of 0.

    Attributes:
        values: Finite floats, shaped (rows, columns).
        names: The columns' names: `y` for a vector, and `y0`, `y1`, … for a matrix.
        index: The rows' labels.
        frequency: How many copies each stands for.
        cluster: The code of each row's independent unit, if rows are not independent.
    """

    values: np.ndarray
    names: tuple[str, ...]
    index: pd.Index
    frequency: np.ndarray
    cluster: np.ndarray | None


def bare_table(data: Any) -> pd.DataFrame:
    """A private table from a vector, a matrix with one observation a row, or anything that `as_table` takes."""
    if data is None:
        raise DataError("There are no data. With no model, the call is fit(None, data, update).")
    if isinstance(data, pd.Series):
        data = data.to_frame("y" if data.name is None else data.name)
    if not (isinstance(data, str | PathLike | Mapping) or hasattr(data, "columns")):
        data = _named_columns(data)
    return as_table(data).copy()


def bare_rows(table: pd.DataFrame, options: RowOptions, record: Record) -> BareRows:
    """Check that every column but those of `frequency` and `cluster` holds finite numbers."""
    require_reserved(options, list(table))
    names = [name for name in table if name not in options.reserved]
    if not names:
        raise DataError("The data have no column but the frequencies and clusters.")
    table, frequency, cluster = usable_rows(table, names, options, record)
    values = np.column_stack([_numbers(table[name]) for name in names])  # pyright: ignore[reportArgumentType]
    return BareRows(values, tuple(names), table.index, frequency, cluster)


def _named_columns(data: Any) -> dict[str, np.ndarray]:
    try:
        array = np.asanyarray(data)
    except ValueError:
        raise DataError("The rows of the data differ in length.") from None
    if array.ndim not in (1, 2):
        raise DataError(
            f"The data must be a table, a vector, or a matrix with one observation a row, not of shape {array.shape}."
        )
    return {"y": array} if array.ndim == 1 else {f"y{at}": each for at, each in enumerate(array.T)}


def _numbers(column: pd.Series) -> np.ndarray:
    if (missing := column.isna().to_numpy()).any():
        raise DataError(
            f'Column "{column.name}" is missing in {plural(int(missing.sum()), "row")} '
            f"(first: row {column.index[int(missing.argmax())]}). Pass dropna=True to leave such rows out."
        )
    values = np.full(len(column), np.nan)
    if column.dtype.kind in "biufO" and not isinstance(column.dtype, pd.CategoricalDtype):
        values = np.asarray(pd.to_numeric(column, errors="coerce"), dtype=float)
    if (wrong := ~np.isfinite(values)).any():
        raise DataError(f'Column "{column.name}" needs finite numbers, but has {describe(column, wrong)}.')
    return values
