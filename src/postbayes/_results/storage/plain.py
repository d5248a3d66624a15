"""Python and pandas values as JSON, with their numeric arrays set aside. Reading runs nothing from the file.

Whatever JSON has no form for becomes an object with one key, which names its type: `{"tuple": [1, 2]}`.
"""

import datetime as dt
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import jax
import numpy as np
import pandas as pd


class UnstorableError(Exception):
    """A value has no stored form."""


class Writer:
    """Turns values into JSON's types, and collects the arrays that they refer to by position."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def __call__(self, value: Any) -> Any:
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            value = value.item()
        if (
            value is None
            or type(value) in (bool, int, str)
            or (type(value) is float and math.isfinite(value))
        ):
            return value
        if isinstance(value, list):
            return [self(item) for item in value]
        tag, content = self._container(value) or _scalar(value)
        return {tag: content}

    def _container(self, value: Any) -> tuple[str, Any] | None:
        if isinstance(value, Mapping):
            return "dict", [[self(key), self(item)] for key, item in value.items()]
        if isinstance(value, tuple):
            return "tuple", self(list(value))
        if isinstance(value, jax.Array):
            return "jax", self(np.asarray(value))
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, pd.DataFrame):
            return "frame", self([value.index, value.columns, [_values(item) for _, item in value.items()]])
        if isinstance(value, pd.Series):
            return "series", self([_values(value), value.index, value.name])
        if isinstance(value, pd.RangeIndex):
            return "range", self([value.start, value.stop, value.step, value.name])
        if isinstance(value, pd.MultiIndex):
            return "multi_index", self([list(value.levels), list(value.codes), list(value.names)])
        if isinstance(value, pd.Index):
            return "index", self([_values(value), value.name, getattr(value, "freqstr", None)])
        if isinstance(value, pd.Categorical):
            return "categorical", self([value.codes, value.categories, bool(value.ordered)])
        if isinstance(value, pd.arrays.DatetimeArray) and value.tz is not None:
            return "zoned", self([np.asarray(value.tz_convert(None)), _zone(value.tz)])  # pyright: ignore
        if isinstance(value, pd.api.extensions.ExtensionArray):
            if not _is_dtype(name := str(value.dtype)):
                raise UnstorableError(f"values of dtype {name}")
            codes, distinct = pd.factorize(value)
            return "coded", self([codes, distinct.tolist(), name])
        return None

    def _array(self, array: np.ndarray) -> tuple[str, Any]:
        if array.dtype.kind in "OU":
            return "objects", [self(array.ravel().tolist()), list(array.shape), array.dtype.kind]
        if array.dtype.kind not in "biufmM" or array.dtype.itemsize > 8:
            raise UnstorableError(f"values of dtype {array.dtype}")
        if array.dtype.kind in "mM":
            flat = array.astype(np.int64)
        else:
            flat = array.astype({"b": np.uint8, "f": np.float64}.get(array.dtype.kind, array.dtype.name))
        self.arrays.append(flat.ravel())
        return "array", [len(self.arrays) - 1, array.dtype.name, list(array.shape)]


def read(stored: Any, arrays: list[np.ndarray]) -> Any:
    """The value that a `Writer` was given."""
    if isinstance(stored, list):
        return [read(item, arrays) for item in stored]
    if not isinstance(stored, dict):
        return stored
    ((tag, content),) = stored.items()
    if tag == "array":
        position, dtype, shape = content
        return arrays[position].astype(dtype).reshape(shape)
    content = read(content, arrays)
    return _WHOLE[tag](content) if tag in _WHOLE else _FROM_PARTS[tag](*content)


def is_storable(value: Any) -> bool:
    """Whether a `Writer` takes this value."""
    try:
        Writer()(value)
    except UnstorableError:
        return False
    return True


def _scalar(value: Any) -> tuple[str, Any]:
    if value is pd.NA or value is pd.NaT:
        return "missing", str(value)
    if isinstance(value, np.datetime64 | dt.datetime):
        stamp: Any = pd.Timestamp(value)
        return "timestamp", [stamp.isoformat(), stamp.tz and _zone(stamp.tz)]
    if isinstance(value, np.timedelta64 | dt.timedelta):
        return "timedelta", pd.Timedelta(value).isoformat()  # pyright: ignore[reportAttributeAccessIssue]
    if isinstance(value, pd.Period):
        return "period", [value.ordinal, value.freqstr]
    if isinstance(value, pd.Interval):
        return "interval", Writer()([value.left, value.right, value.closed])
    for tag, kind in [("float", float), ("decimal", Decimal), ("date", dt.date), ("time", dt.time)]:
        if isinstance(value, kind):
            return tag, str(value)
    raise UnstorableError(f"a {type(value).__name__}")


def _values(column: Any) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _zone(zone: Any) -> str:
    try:
        pd.Timestamp(0, tz=str(zone))
    except (LookupError, ValueError):
        raise UnstorableError(f"times in the zone {zone}") from None
    return str(zone)


def _is_dtype(name: str) -> bool:
    try:
        pd.api.types.pandas_dtype(name)
    except (TypeError, NotImplementedError):
        return False
    return True


def _objects(values: list[Any], shape: list[int], kind: str) -> np.ndarray:
    array = np.fromiter(values, object, len(values)).reshape(shape)
    return array if kind == "O" else array.astype(str)


def _index(values: Any, name: Any, freq: str | None) -> pd.Index:
    index: Any = pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
    try:
        return type(index)(index, freq=freq) if freq and index.freq is None else index
    except ValueError:  # A calendar of the user's own is not stored. The labels are.
        return index


def _frame(index: pd.Index, names: pd.Index, columns: list[Any]) -> pd.DataFrame:
    series = {position: pd.Series(column, dtype=column.dtype) for position, column in enumerate(columns)}
    return pd.DataFrame(series, pd.RangeIndex(len(index))).set_axis(index).set_axis(names, axis=1)


def _coded(codes: np.ndarray, distinct: list[Any], dtype: str) -> Any:
    # Before pandas 3, "str" means NumPy's text, which has no missing value.
    dtype = "string" if isinstance(pd.api.types.pandas_dtype(dtype), np.dtype) else dtype
    return pd.array(distinct, dtype=dtype).take(codes, allow_fill=True)  # pyright: ignore[reportArgumentType]


_WHOLE: dict[str, Callable[[Any], Any]] = {
    "date": dt.date.fromisoformat,
    "decimal": Decimal,
    "dict": dict,
    "float": float,
    "jax": jax.device_put,
    "missing": lambda name: pd.NaT if name == "NaT" else pd.NA,
    "time": dt.time.fromisoformat,
    "timedelta": pd.Timedelta,
    "tuple": tuple,
}
_FROM_PARTS: dict[str, Callable[..., Any]] = {
    "categorical": pd.Categorical.from_codes,
    "coded": _coded,
    "frame": _frame,
    "index": _index,
    "interval": pd.Interval,
    "multi_index": lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    "objects": _objects,
    "period": lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    "range": lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "series": lambda values, index, name: pd.Series(values, index, values.dtype, name),
    "timestamp": lambda text, zone: pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text),
    "zoned": lambda values, zone: pd.DatetimeIndex(values, tz="UTC").tz_convert(zone).array,
}
