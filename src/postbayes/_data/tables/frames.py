"""Take a table in any of the forms that users hold it in."""

import os
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.tables.batches import Batches
from postbayes._data.tables.cells import needs_text
from postbayes._data.tables.files import read_whole
from postbayes._data.tables.options import Options, Wanted, choose
from postbayes._data.tables.spelling import ALWAYS_MISSING, MAYBE_MISSING
from postbayes._errors import DataError, plural


def as_table(
    data: Any, *, columns: Wanted = None, labels: Mapping[str, Collection[str]] | None = None
) -> pd.DataFrame:
    """The user's data as a pandas DataFrame with at least one row, whose column names are text.

    Args:
        data: A pandas or polars DataFrame, a dict of columns, or a file's path. It is left as it is, and a
            pandas index is kept.
        columns: The names to keep, or a function that picks them from all the names. Other columns are
            not checked.
        labels: The known labels of some columns. A file's cells are matched to them as they are written.
    """
    if isinstance(data, str | os.PathLike):
        return _from_file(data, Options.checked(columns=columns), labels or {})
    if isinstance(data, Batches):
        return _from_file(data.path, data.keeping(columns).options, labels or {})
    if isinstance(data, pd.DataFrame):
        table = _from_pandas(data, columns)
    elif _is_polars(data, "DataFrame"):
        names = [data.columns[i] for i in choose(data.columns, columns)]
        table = pd.DataFrame({name: _from_polars(data[name]) for name in names}, pd.RangeIndex(data.height))
    elif isinstance(data, Mapping):
        table = _from_dict(data, columns)
    else:
        hint = ""
        if _is_polars(data, "LazyFrame"):
            hint = " Call .collect() on it first."
        elif is_dask(data):
            hint = " Call .compute() on it first."
        elif isinstance(data, pd.Series) or _is_polars(data, "Series"):
            hint = " Call .to_frame() on it first."
        elif hasattr(data, "shape") or isinstance(data, list):
            hint = ' Give each column a name, as in {"x": x, "y": y}.'
        raise DataError(
            "The data must be a pandas or polars DataFrame, a dict of columns or a file's path, "
            f"not {'None' if data is None else type(data).__name__}.{hint}"
        )
    if len(table.index) == 0:
        raise DataError("The table has no rows.")
    return table


def is_dask(value: Any) -> bool:
    """Whether it is a Dask DataFrame."""
    return isinstance(value, getattr(sys.modules.get("dask.dataframe"), "DataFrame", ()))


def _is_polars(value: Any, kind: str) -> bool:
    polars = sys.modules.get("polars")  # whoever holds a polars object has imported it already
    return polars is not None and isinstance(value, getattr(polars, kind))


def _from_file(
    path: str | os.PathLike[str], options: Options, labels: Mapping[str, Collection[str]]
) -> pd.DataFrame:
    text = [name for name, known in labels.items() if name not in options.text and needs_text(known)]
    table = read_whole(path, replace(options, text=(*options.text, *text)))
    for name in text:
        marks = (ALWAYS_MISSING | MAYBE_MISSING).intersection(table[name].cat.categories)
        table[name] = table[name].cat.remove_categories(list(marks.difference(labels[name])))
    return table


def _from_pandas(frame: pd.DataFrame, columns: Wanted) -> pd.DataFrame:
    if frame.columns.nlevels > 1:
        raise DataError("The table's column names have several levels. Give each column one name.")
    names = [str(name) for name in frame.columns]
    kept = choose(names, columns)
    return frame.take(kept, axis=1).set_axis([names[i] for i in kept], axis=1)


def _from_polars(column: Any) -> Any:
    """A polars column as an array for pandas, without `to_pandas`, which needs pyarrow."""
    polars = sys.modules["polars"]
    if column.dtype == polars.Enum:
        return pd.Categorical(column.to_list(), categories=column.dtype.categories.to_list())
    if column.dtype == polars.Categorical:
        return pd.Categorical(column.to_list())
    if column.dtype.is_float() or (column.dtype.is_integer() and not column.null_count()):
        return column.to_numpy()
    return pd.Series(column.to_list(), dtype=object)


def _from_dict(data: Mapping[Any, Any], columns: Wanted) -> pd.DataFrame:
    names, values = [str(name) for name in data], list(data.values())
    if not names:
        raise DataError("The dict of columns is empty.")
    kept = choose(names, columns)
    read = kept or [0]  # with no column wanted, the first still gives the number of rows
    series = {names[i]: _as_series(names[i], values[i]) for i in read}

    first = names[read[0]]
    for name, column in series.items():
        if len(column) != len(series[first]):
            raise DataError(
                f'Column "{name}" has {plural(len(column), "value")}, but "{first}" has '
                f"{len(series[first]):,}. All columns must have the same length."
            )
    indexed = [names[i] for i in read if isinstance(values[i], pd.Series)] or [first]
    index = series[indexed[0]].index
    for name in indexed:
        if not series[name].index.equals(index):
            raise DataError(
                f'The Series "{indexed[0]}" and "{name}" have different indexes, so it is unclear which '
                "values share a row. Align them in a DataFrame, or pair them by position with .to_numpy()."
            )
    return pd.DataFrame({names[i]: series[names[i]].set_axis(index) for i in kept}, index=index)


def _as_series(name: str, values: Any) -> pd.Series:
    if isinstance(values, pd.Series):
        return values
    if _is_polars(values, "Series"):
        return pd.Series(_from_polars(values))
    if isinstance(values, pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(values)
    if hasattr(values, "__array__"):
        array = np.asanyarray(values)
        if array.ndim != 1:
            raise DataError(f'Column "{name}" has shape {array.shape}, but must hold one value for each row.')
        return pd.Series(array.astype(array.dtype.newbyteorder("=")) if not array.dtype.isnative else array)
    if isinstance(values, Sequence) and not isinstance(values, str | bytes):
        # A list built in a JAX loop holds arrays with no dimensions, not numbers.
        return pd.Series([value.item() if getattr(value, "shape", None) == () else value for value in values])
    raise DataError(
        f'Column "{name}" must be a list or an array with one value a row, not {type(values).__name__}.'
    )
