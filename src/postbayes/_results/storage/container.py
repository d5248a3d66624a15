"""The netCDF file around a fit: ArviZ's groups, checksums, and a record of everything else as JSON and arrays.

In the record, whatever JSON has no form for becomes an object with one key, which names its type: `{"tuple": [1, 2]}`.
Reading runs nothing from the file.
"""

import datetime as dt
import hashlib
import io
import json
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import jax
import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from postbayes._errors import DataError
from postbayes._results.storage import files

if TYPE_CHECKING:
    import h5netcdf
    import xarray as xr

FORMAT = 2
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SEAL = b"postbayes sha256"
"""A file ends with these bytes, and then the SHA-256 of all that came before them."""
_DIGEST_SIZE = hashlib.sha256().digest_size
_PIECE = 2**22

Contents = dict[str, Any]
"""A file's record, or a part of it. Its values are whatever `is_storable`."""
Json = bool | int | float | str | list["Json"] | dict[str, "Json"] | None


def saved_row_count(record: Mapping[str, Any]) -> int:
    """How many rows had a weight in the fit that a record describes."""
    return record["row_count"] if record["weights"] is None else len(record["weights"])


# The file


def write(
    target: Path, groups: Mapping[str, "xr.Dataset"], attrs: Mapping[str, object], record: Contents
) -> None:
    """Store ArviZ's groups, which must include `posterior`, and the record."""
    import xarray as xr

    encoder, posterior = _Encoder(), groups["posterior"]
    variables = {array.attrs["name"]: variable for variable, array in posterior.data_vars.items()}
    text = json.dumps(encoder.encode(record | {"variables": variables}), allow_nan=False)
    draws = [posterior[variable].to_numpy() for variable in variables.values()]
    record_group = xr.Dataset(
        {f"array{position}": (f"length{position}", array) for position, array in enumerate(encoder.arrays)},
        attrs={"record": text, "sha256": _checksum(text, [*encoder.arrays, *draws])},
    )
    root = xr.Dataset(attrs={**attrs, "postbayes_format": FORMAT})
    tree, buffer = xr.DataTree.from_dict({"/": root, **groups, "postbayes": record_group}), io.BytesIO()
    tree.to_netcdf(buffer, engine="h5netcdf")  # pyright: ignore
    content = buffer.getbuffer()
    files.replace(target, [content, _SEAL, hashlib.sha256(content).digest()])


def read(path: files.FilePath) -> tuple[dict[str, np.ndarray], Contents]:
    """The draws by the user's names, and the record."""
    import h5netcdf

    sealed = _open_sealed(path)
    try:
        with sealed, h5netcdf.File(sealed, "r") as file:
            version = file.attrs.get("postbayes_format")
            if version in range(1, FORMAT + 1):
                return _read_groups(file)
    except Exception as error:  # HDF5 and JSON report damage under many types.
        raise damage_error(path) from error
    if version is None:
        raise DataError(
            f'"{path}" is a netCDF or HDF5 file, but not a fit that Posterior.save wrote. '
            "If it is ArviZ's, open it with arviz.from_netcdf."
        )
    raise DataError(
        f'"{path}" is a saved fit of format {version}, and this release reads formats up to {FORMAT}. '
        "Upgrade postbayes."
    )


def damage_error(path: files.FilePath) -> DataError:
    """The error for a file that is not as it was written."""
    return DataError(
        f'"{path}" is damaged: it was cut short or changed after it was saved. '
        "Copy it again, or repeat the fit."
    )


def _open_sealed(path: files.FilePath) -> BinaryIO:
    """The open file. Its checksum is tested first, since HDF5 itself can hang on a damaged file."""
    try:
        with ExitStack() as cleanup:
            file = cleanup.enter_context(files.checked_path(path).open("rb"))
            start = file.read(len(_HDF5_SIGNATURE))
            if not _HDF5_SIGNATURE.startswith(start):
                raise DataError(f'"{path}" is not a saved fit. load opens files that Posterior.save wrote.')
            seekable = file if file.seekable() else io.BytesIO(start + file.read())
            if start != _HDF5_SIGNATURE or _has_broken_seal(seekable):
                raise damage_error(path)
            if seekable is file:
                cleanup.pop_all()
            return seekable
    except OSError as error:
        raise DataError(f'Cannot open "{path}": {error.strerror or error}.') from error


def _has_broken_seal(file: BinaryIO) -> bool:
    """Whether a file has a seal that its contents do not match. It is read a piece at a time."""
    end = file.seek(max(0, file.seek(0, io.SEEK_END) - len(_SEAL) - _DIGEST_SIZE))
    # Tools that copy or add to a netCDF file drop the seal. The inner checksum covers those files.
    if file.read(len(_SEAL)) != _SEAL:
        return False
    expected, digest = file.read(), hashlib.sha256()
    file.seek(0)
    for start in range(0, end, _PIECE):
        digest.update(file.read(min(_PIECE, end - start)))
    return digest.digest() != expected


def _read_groups(file: "h5netcdf.File") -> tuple[dict[str, np.ndarray], Contents]:
    record_group, posterior = file.groups["postbayes"], file.groups["posterior"]
    text = record_group.attrs["record"]
    arrays = [record_group[f"array{position}"][...] for position in range(len(record_group.variables))]
    record = _decode(json.loads(text), arrays)
    draws = {}
    for name, variable in record.pop("variables").items():
        array = posterior[variable][...]
        if posterior[variable].attrs.get("dtype") == "bool":
            array = array.astype(bool)
        chains, length, *shape = array.shape
        draws[name] = array.reshape(chains * length, *shape)
    if _checksum(text, [*arrays, *draws.values()]) != record_group.attrs["sha256"]:
        raise ValueError("the checksum does not match")
    return draws, record


def _checksum(text: str, arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).ravel().view(np.uint8).data)
    return digest.hexdigest()


# From Python and pandas values to JSON


class _UnstorableError(Exception):
    """A value has no stored form."""


def is_storable(value: object) -> bool:
    """Whether a record can hold this value."""
    try:
        _Encoder().encode(value)
    except _UnstorableError:
        return False
    return True


class _Encoder:
    """Turns values into JSON's types, and collects the numeric arrays, to which the JSON refers by position."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def encode(self, value: Any) -> Json:
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            value = value.item()
        is_finite_float = type(value) is float and math.isfinite(value)
        if value is None or type(value) in (bool, int, str) or is_finite_float:
            return cast(Json, value)
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        tag, parts = self._array_parts(value) if isinstance(value, np.ndarray) else _parts(value)
        return {tag: self.encode(parts)}

    def _array_parts(self, array: np.ndarray) -> tuple[str, object]:
        kind = array.dtype.kind
        if kind in "OU":
            return "objects", [array.ravel().tolist(), list(array.shape), kind]
        if kind not in "biufmM" or array.dtype.itemsize > 8:
            raise _UnstorableError
        stored_as = {"b": np.uint8, "f": np.float64, "m": np.int64, "M": np.int64}.get(kind, array.dtype.name)
        self.arrays.append(array.astype(stored_as, copy=False).ravel())
        return "array", [len(self.arrays) - 1, array.dtype.name, list(array.shape)]


def _parts(value: object) -> tuple[str, object]:
    """The tag of a value's type, and the simpler values from which `_decode` builds it again."""
    if isinstance(value, Mapping):
        return "dict", [[key, item] for key, item in value.items()]
    if isinstance(value, tuple):
        return "tuple", list(value)
    if isinstance(value, jax.Array):
        return "jax", np.asarray(value)
    if isinstance(value, pd.DataFrame):
        return "frame", [value.index, value.columns, [_values(column) for _, column in value.items()]]
    if isinstance(value, pd.Series):
        return "series", [_values(value), value.index, value.name]
    if isinstance(value, pd.RangeIndex):
        return "range", [value.start, value.stop, value.step, value.name]
    if isinstance(value, pd.MultiIndex):
        return "multi_index", [list(value.levels), list(value.codes), list(value.names)]
    if isinstance(value, pd.Index):
        return "index", [_values(value), value.name, getattr(value, "freqstr", None)]
    if isinstance(value, ExtensionArray):
        return _extension_parts(value)
    return _scalar_parts(value)


def _extension_parts(array: ExtensionArray) -> tuple[str, object]:
    if isinstance(array, pd.Categorical):
        return "categorical", [array.codes, array.categories, bool(array.ordered)]
    if isinstance(array, pd.arrays.DatetimeArray) and array.tz is not None:
        return "zoned", [np.asarray(array.tz_convert(None)), _zone_name(array.tz)]  # pyright: ignore
    try:
        pd.api.types.pandas_dtype(str(array.dtype))
    except (TypeError, NotImplementedError):  # The dtype's name would not give it back.
        raise _UnstorableError from None
    codes, distinct = pd.factorize(array)
    return "coded", [codes, distinct.tolist(), str(array.dtype)]


def _scalar_parts(value: object) -> tuple[str, object]:
    if value is pd.NA or value is pd.NaT:
        return "missing", str(value)
    if isinstance(value, np.datetime64 | dt.datetime):
        stamp = pd.Timestamp(value)
        return "timestamp", [stamp.isoformat(), None if stamp.tzinfo is None else _zone_name(stamp.tzinfo)]
    if isinstance(value, np.timedelta64 | dt.timedelta):
        return "timedelta", pd.Timedelta(value).isoformat()  # pyright: ignore[reportAttributeAccessIssue]
    if isinstance(value, pd.Period):
        return "period", [value.ordinal, value.freqstr]
    if isinstance(value, pd.Interval):
        return "interval", [value.left, value.right, value.closed]
    for tag, cls in [("float", float), ("decimal", Decimal), ("date", dt.date), ("time", dt.time)]:
        if isinstance(value, cls):
            return tag, str(value)
    raise _UnstorableError


def _values(column: pd.Series | pd.Index) -> object:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _zone_name(zone: object) -> str:
    try:
        pd.Timestamp(0, tz=str(zone))
    except (LookupError, ValueError):  # The zone's name would not give it back.
        raise _UnstorableError from None
    return str(zone)


# From JSON to values


def _decode(stored: Any, arrays: list[np.ndarray]) -> Any:
    if isinstance(stored, list):
        return [_decode(item, arrays) for item in stored]
    if not isinstance(stored, dict):
        return stored
    ((tag, parts),) = stored.items()
    parts = _decode(parts, arrays)
    if tag == "array":
        position, dtype, shape = parts
        return arrays[position].astype(dtype, copy=False).reshape(shape)
    return _FROM_ONE_PART[tag](parts) if tag in _FROM_ONE_PART else _FROM_PARTS[tag](*parts)


def _object_array(values: list[object], shape: list[int], kind: str) -> np.ndarray:
    array = np.fromiter(values, object, len(values)).reshape(shape)
    return array if kind == "O" else array.astype(str)


def _index(values: np.ndarray, name: object, freq: str | None) -> pd.Index:
    index: Any = pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
    try:
        return type(index)(index, freq=freq) if freq and index.freq is None else index
    except ValueError:  # A calendar of the user's own is not stored. The labels are.
        return index


def _frame(index: pd.Index, names: pd.Index, columns: list[np.ndarray]) -> pd.DataFrame:
    series = {position: pd.Series(column, dtype=column.dtype) for position, column in enumerate(columns)}
    return pd.DataFrame(series, pd.RangeIndex(len(index))).set_axis(index).set_axis(names, axis=1)


def _extension_array(codes: np.ndarray, distinct: list[object], dtype: str) -> ExtensionArray:
    if isinstance(pd.api.types.pandas_dtype(dtype), np.dtype):
        dtype = "string"  # Before pandas 3, "str" means NumPy's text, which has no missing value.
    return pd.array(distinct, dtype=dtype).take(codes, allow_fill=True)  # pyright: ignore[reportArgumentType]


_FROM_ONE_PART: dict[str, Callable[[Any], object]] = {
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
_FROM_PARTS: dict[str, Callable[..., object]] = {
    "categorical": pd.Categorical.from_codes,
    "coded": _extension_array,
    "frame": _frame,
    "index": _index,
    "interval": pd.Interval,
    "multi_index": lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    "objects": _object_array,
    "period": lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    "range": lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "series": lambda values, index, name: pd.Series(values, index, values.dtype, name),
    "timestamp": lambda text, zone: pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text),
    "zoned": lambda values, zone: pd.DatetimeIndex(values, tz="UTC").tz_convert(zone).array,
}
