"""Take a table in any of the forms that users hold it in: a file, a pandas or polars frame, or a dict.

A file's format is told by its contents and not by its name.
"""

import gzip
import os
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from postbayes._data.tables.columns import needs_text, respell_dates
from postbayes._data.tables.decoding import detect_format, open_unpacked, read_bytes
from postbayes._data.tables.delimited import read_delimited, read_delimited_batches
from postbayes._data.tables.options import Notes, Options, WantedColumns, choose, excerpt, is_count
from postbayes._data.tables.spare import FIRST_ROWS, choose_spare
from postbayes._data.tables.spelling import ALWAYS_MISSING, MAYBE_MISSING
from postbayes._data.tables.typed_files import open_parquet, read_parquet, read_parquet_batches, read_workbook
from postbayes._errors import DataError, plural

LARGE_TEXT_BYTES = 400 << 20
LARGE_PARQUET_CELLS = 50_000_000
BATCH_ROWS = 131_072

_GZIP_RATIO = 4
"""About how much gzip shrinks a table."""

_READERS = {"parquet": read_parquet, "workbook": read_workbook, "text": read_delimited}
_FILE_ERRORS = (OSError, EOFError, ValueError, RuntimeError, zlib.error)


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: WantedColumns = None,
    sep: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    header: int | None = None,
    skip: int | Iterable[int] | None = None,
    missing: str | float | Iterable[str | float] | None = None,
    text: str | Iterable[str] | None = None,
    dates: Literal["dmy", "mdy", "ymd"] | None = None,
    batch_rows: int | None = None,
) -> Any:
    """Read a table as a spreadsheet or a program saved it: CSV, TSV, a workbook or Parquet.

    Options are seldom needed. If a file can be read in two ways, the error names the one that settles it.

    Args:
        path: The file, or "-" for standard input.
        columns: The names to keep, or a function that picks them from all the names. Faults in the cells
            of other columns are ignored.
        sep: The character between cells, or "tab" or "space".
        decimal: The decimal mark, "." or ",". The other one is then read as a mark between thousands.
        encoding: The encoding of a text file that is not UTF-8, UTF-16 or cp1252.
        sheet: The name of a workbook's sheet, or its number from 1.
        header: The line that holds the column names, from 1. With 0, the columns are named V1, V2 and so on.
        skip: Lines to leave out, from 1, such as a row of units.
        missing: Further marks for a missing value, such as -999.
        text: Columns to keep as labels, exactly as written. They come as categoricals.
        dates: The order of day, month and year. Each column of dates is then rewritten as in 2024-01-31.
        batch_rows: Read nothing yet, and return an object that `fit` takes in place of the table, and reads
            about so many rows at a time. It is for a CSV or Parquet file that is too large for memory.

    Returns:
        A pandas DataFrame. Its `attrs["postbayes.read"]` records what was decided, and any rows that were left out.

    Raises:
        DataError: If the file cannot be read, is ambiguous, or has a word in a column of numbers.
    """
    options = Options.checked(
        columns=columns,
        sep=sep,
        decimal=decimal,
        encoding=encoding,
        sheet=sheet,
        header=header,
        skip=skip,
        missing=missing,
        text=text,
        dates=dates,
    )
    if not isinstance(path, str | os.PathLike):
        raise DataError(f'path must name a file, or be "-" for standard input, not {type(path).__name__}.')
    if batch_rows is None:
        return _read_whole(path, options)
    if not is_count(batch_rows) or batch_rows < 1000:
        raise DataError(f"batch_rows must be a whole number of 1000 or more, not {batch_rows!r}.")
    if path == "-":
        raise DataError("Standard input cannot be read in batches. Save it to a file first.")
    return Batches(os.fspath(path), options, int(batch_rows))


def _read_whole(path: str | os.PathLike[str], options: Options) -> pd.DataFrame:
    source = "standard input" if path == "-" else os.fspath(path)
    with _name_in_errors(source):
        with _explain_file_errors(source):
            data = read_bytes(path)
        read = _READERS[detect_format(data[:100], data[-4:])]
        table, notes = read(data, options)
        table = respell_dates(table, options)
    table.attrs = {"postbayes.read": {"source": source, "rows": len(table), **notes}}
    return table


@contextmanager
def _name_in_errors(source: str) -> Iterator[None]:
    """Put the file's name before the message of any `DataError`."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{excerpt(source, 200)}: {error}") from error.__cause__


@contextmanager
def _explain_file_errors(path: str) -> Iterator[None]:
    """Turn whatever keeps a file from being read into a `DataError`."""
    try:
        yield
    except DataError:
        raise
    except FileNotFoundError:
        advice = " Download it first." if "://" in path else ""
        raise DataError(f"There is no such file.{advice}") from None
    except _FILE_ERRORS as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"The file cannot be read ({reason}).") from error


@dataclass(frozen=True, eq=False)
class Batches:
    """A CSV or Parquet file with its reading options, which `fit` takes in place of a table."""

    path: str
    options: Options
    rows: int = BATCH_ROWS

    def __repr__(self) -> str:
        return f"<{self.path}, to be read {self.rows:,} rows at a time>"

    def with_columns(self, columns: WantedColumns) -> "Batches":
        """The same file, with only some of its wanted columns."""

        def pick(names: list[str]) -> list[str]:
            if self.options.columns is not None:
                names = [names[position] for position in choose(names, self.options.columns)]
            return [names[position] for position in choose(names, columns)]

        return replace(self, options=replace(self.options, columns=pick))

    def read(self, notes: Notes) -> Iterator[pd.DataFrame]:
        """Read each batch in turn. After the last, `notes` holds what `read_table` would have recorded."""
        notes |= {"source": self.path, "rows": 0}
        with _name_in_errors(self.path), _explain_file_errors(self.path):
            for table in self._read_batches(notes):
                notes["rows"] += len(table)
                yield respell_dates(table, self.options)

    def level_order(self, name: str) -> Callable[[str], Any]:
        """The key by which reading the file whole would sort the levels of a `text` column."""
        if self._last_bytes() != b"PAR1":
            return str
        parquet, _ = open_parquet(self._full_path, self.options)
        with parquet:
            arrow_type = str(parquet.schema_arrow.field(name).type)
        if arrow_type.startswith("dictionary"):
            return lambda _: 0  # Categories keep the order that they have.
        return Decimal if arrow_type.startswith(("int", "uint", "float", "double")) else str

    def is_large(self) -> bool:
        """Whether the file is one that can be read in batches, and should be. Its faults are found later."""
        try:
            if self.path == "-" or not self._full_path.is_file():
                return False
            file_format, is_packed = self._inspect()
            if file_format == "text":
                ratio = _GZIP_RATIO if is_packed else 1
                return self._full_path.stat().st_size * ratio > LARGE_TEXT_BYTES
            if file_format == "workbook" or is_packed:
                return False
            parquet, wanted = open_parquet(self._full_path, self.options)
            with parquet:
                return parquet.metadata.num_rows * len(wanted) > LARGE_PARQUET_CELLS
        except _FILE_ERRORS:
            return False

    @property
    def _full_path(self) -> Path:
        return Path(self.path).expanduser()

    def _read_batches(self, notes: Notes) -> Iterator[pd.DataFrame]:
        file_format, is_packed = self._inspect()
        if file_format == "text":
            with open_unpacked(self._full_path) as file:
                yield from read_delimited_batches(file, self.options, self.rows, notes)
        elif file_format == "parquet" and not is_packed:
            notes["format"] = "parquet"
            yield from read_parquet_batches(self._full_path, self.options, self.rows)
        else:
            raise DataError("Only a text table or a plain Parquet file can be read in batches.")

    def _inspect(self) -> tuple[str, bool]:
        """Find the file's format, and whether it is gzipped."""
        with open_unpacked(self._full_path) as file:
            return detect_format(file.read(100), self._last_bytes()), isinstance(file, gzip.GzipFile)

    def _last_bytes(self) -> bytes:
        with self._full_path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 4))
            return file.read()


def as_table(
    data: Any,
    *,
    columns: WantedColumns = None,
    labels: Mapping[str, Collection[str]] | None = None,
    codes: Iterable[str] = (),
) -> pd.DataFrame:
    """Convert the user's data to a pandas DataFrame with at least one row, whose column names are text.

    Args:
        data: A pandas or polars DataFrame, a dict of columns, or a file's path. It is left as it is, and a
            pandas index is kept.
        columns: The names to keep, or a function that picks them from all the names. Other columns are
            not checked.
        labels: The known labels of some columns. A file's cells are matched to them as they are written.
        codes: Columns whose numbers only name things, so that in a file 01 and 1 must stay apart.
    """
    if isinstance(data, str | os.PathLike):
        return _from_file(data, Options.checked(columns=columns, codes=tuple(codes)), labels or {})
    if isinstance(data, Batches):
        options = replace(data.with_columns(columns).options, codes=tuple(codes))
        return _from_file(data.path, options, labels or {})
    if isinstance(data, pd.DataFrame):
        table = _from_pandas(data, columns)
    elif _is_polars(data, "DataFrame"):
        table = _from_polars(data, columns)
    elif isinstance(data, Mapping):
        table = _from_dict(data, columns)
    else:
        raise _not_a_table_error(data)
    if len(table.index) == 0:
        raise DataError("The table has no rows.")
    return table


def with_spare_columns(
    data: Any,
    *,
    columns: WantedColumns,
    labels: Mapping[str, Collection[str]] | None = None,
    codes: Iterable[str] = (),
) -> tuple[pd.DataFrame, dict[str, pd.Series]]:
    """A private copy of what `as_table` gives, and one of the spare columns. A file is read only once."""
    if isinstance(data, str | os.PathLike):
        data = Batches(os.fspath(data), Options.checked())
    if isinstance(data, Batches):
        # A column that the user's own options leave out must not come back for a dot to find.
        options = replace(data.with_columns(columns).options, spare=data.options.columns is None)
        data = _from_file(data.path, replace(options, codes=tuple(codes)), labels or {})
    table = as_table(data, columns=columns).copy()

    keys = list(data) if isinstance(data, Mapping) else list(data.columns)
    by_name, spare = {str(key): key for key in keys}, {}

    def first_rows(name: str) -> pd.Series:
        values = data[by_name[name]]
        return _as_series(name, values.head(FIRST_ROWS) if hasattr(values, "head") else values[:FIRST_ROWS])

    # Nothing that such a column holds may fail a fit.
    with suppress(Exception):
        for name in choose_spare(list(map(str, keys)), set(table), len(table), first_rows):
            with suppress(DataError):
                values = data[by_name[name]]
                column = _as_series(name, values)
                if column.index.equals(table.index) if values is column else len(column) == len(table):
                    spare[name] = column.copy()
    return table, spare


def is_dask(value: object) -> bool:
    """Whether a value is a Dask DataFrame."""
    return _is_instance_from("dask.dataframe", "DataFrame", value)


def _is_polars(value: object, class_name: str) -> bool:
    return _is_instance_from("polars", class_name, value)


def _is_instance_from(module: str, class_name: str, value: object) -> bool:
    """Test for a class of an optional package without importing it: whoever holds an instance has done so."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _not_a_table_error(data: object) -> DataError:
    if _is_polars(data, "LazyFrame"):
        hint = " Call .collect() on it first."
    elif is_dask(data):
        hint = " Call .compute() on it first."
    elif isinstance(data, pd.Series) or _is_polars(data, "Series"):
        hint = " Call .to_frame() on it first."
    elif hasattr(data, "shape") or isinstance(data, list):
        hint = ' Give each column a name, as in {"x": x, "y": y}.'
    else:
        hint = ""
    given = "None" if data is None else type(data).__name__
    return DataError(
        f"The data must be a pandas or polars DataFrame, a dict of columns or a file's path, not {given}.{hint}"
    )


def _from_file(
    path: str | os.PathLike[str], options: Options, labels: Mapping[str, Collection[str]]
) -> pd.DataFrame:
    """Read a file, keeping as text any column whose known labels would otherwise be misread."""
    as_text = [name for name, known in labels.items() if name not in options.text and needs_text(known)]
    table = _read_whole(path, replace(options, text=(*options.text, *as_text)))
    for name in as_text:
        # A mark such as "NA" is still missing, unless it is one of the known labels.
        marks = (ALWAYS_MISSING | MAYBE_MISSING).intersection(table[name].cat.categories)
        table[name] = table[name].cat.remove_categories(list(marks.difference(labels[name])))
    return table


def _from_pandas(frame: pd.DataFrame, columns: WantedColumns) -> pd.DataFrame:
    if frame.columns.nlevels > 1:
        raise DataError("The table's column names have several levels. Give each column one name.")
    names = [str(name) for name in frame.columns]
    positions = choose(names, columns)
    return frame.take(positions, axis=1).set_axis([names[position] for position in positions], axis=1)


def _from_polars(frame: Any, columns: WantedColumns) -> pd.DataFrame:
    names = [frame.columns[position] for position in choose(frame.columns, columns)]
    return pd.DataFrame(
        {name: _from_polars_series(frame[name]) for name in names}, pd.RangeIndex(frame.height)
    )


def _from_polars_series(column: Any) -> pd.Series:
    """Convert a polars column without `to_pandas`, which needs pyarrow."""
    polars = sys.modules["polars"]
    if column.dtype == polars.Enum:
        return pd.Series(pd.Categorical(column.to_list(), column.dtype.categories.to_list(), ordered=True))
    if column.dtype == polars.Categorical:
        return pd.Series(pd.Categorical(column.to_list()))
    if column.dtype.is_float() or (column.dtype.is_integer() and not column.null_count()):
        return pd.Series(column.to_numpy(), copy=False)
    return pd.Series(column.to_list(), dtype=object)


def _from_dict(data: Mapping[object, object], columns: WantedColumns) -> pd.DataFrame:
    if not data:
        raise DataError("The dict of columns is empty.")
    names, values = [str(name) for name in data], list(data.values())
    wanted = choose(names, columns)
    needed = wanted or [0]  # With no column wanted, the first still gives the number of rows.
    series = {names[position]: _as_series(names[position], values[position]) for position in needed}
    given_as_series = [names[position] for position in needed if isinstance(values[position], pd.Series)]
    index = _common_index(series, given_as_series)
    return pd.DataFrame(
        {name: column.set_axis(index) for name, column in series.items() if wanted}, index=index
    )


def _common_index(series: dict[str, pd.Series], given_as_series: list[str]) -> pd.Index:
    """Check that a dict's columns pair up, and find their index: that of any which came as Series."""
    first = next(iter(series))
    for name, column in series.items():
        if len(column) != len(series[first]):
            raise DataError(
                f'Column "{name}" has {plural(len(column), "value")}, but "{first}" has '
                f"{len(series[first]):,}. All columns must have the same length."
            )
    indexed, *others = given_as_series or [first]
    for name in others:
        if not series[name].index.equals(series[indexed].index):
            raise DataError(
                f'The Series "{indexed}" and "{name}" have different indexes, so it is unclear which '
                "values share a row. Align them in a DataFrame, or pair them by position with .to_numpy()."
            )
    return series[indexed].index


def _as_series(name: str, values: Any) -> pd.Series:
    """Convert one value of a dict of columns."""
    if isinstance(values, pd.Series):
        return values
    if _is_polars(values, "Series"):
        return _from_polars_series(values)
    if isinstance(values, pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(values)
    if hasattr(values, "__array__"):
        array = np.asanyarray(values)
        if array.ndim != 1:
            raise DataError(f'Column "{name}" has shape {array.shape}, but must hold one value for each row.')
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        return pd.Series(array)
    if isinstance(values, Sequence) and not isinstance(values, str | bytes):
        # A list built in a JAX loop holds arrays with no dimensions, not numbers.
        return pd.Series([value.item() if getattr(value, "shape", None) == () else value for value in values])
    raise DataError(
        f'Column "{name}" must be a list or an array with one value a row, not {type(values).__name__}.'
    )
