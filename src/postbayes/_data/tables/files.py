"""Read a table from a file, whose kind is told by its contents and not by its name."""

import gzip
import io
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import pandas as pd

from postbayes._data.tables.batches import Batches, format_of, naming, reading
from postbayes._data.tables.delimited import read_delimited
from postbayes._data.tables.options import IN_BATCHES, Options, Wanted, is_count
from postbayes._data.tables.parquet import read_parquet
from postbayes._data.tables.workbooks import read_workbook
from postbayes._errors import DataError

MAX_BYTES = 4 << 30

_READERS = {"parquet": read_parquet, "workbook": read_workbook, "text": read_delimited}


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: Wanted = None,
    sep: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    header: int | None = None,
    skip: int | Iterable[int] | None = None,
    missing: str | float | Iterable[str | float] | None = None,
    text: str | Iterable[str] | None = None,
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
    )
    if not isinstance(path, str | os.PathLike):
        raise DataError(f'path must name a file, or be "-" for standard input, not {type(path).__name__}.')
    if batch_rows is None:
        return read_whole(path, options)
    if not is_count(batch_rows) or batch_rows < 1000:
        raise DataError(f"batch_rows must be a whole number of 1000 or more, not {batch_rows!r}.")
    if path == "-":
        raise DataError("Standard input cannot be read in batches. Save it to a file first.")
    return Batches(os.fspath(path), options, int(batch_rows))


def read_whole(path: str | os.PathLike[str], options: Options) -> pd.DataFrame:
    """`read_table`, with its options checked."""
    source = "standard input" if path == "-" else os.fspath(path)
    with naming(source):
        with reading(source):
            data = _load(path)
        table, notes = _READERS[format_of(data[:100], data[-4:])](data, options)
    table.attrs = {"postbayes.read": {"source": source, "rows": len(table), **notes}}
    return table


def _load(path: str | os.PathLike[str]) -> bytes:
    if path == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise DataError("Nothing is piped in. Pipe a table in, or name a file.")
        data = _read_limited(sys.stdin.buffer)
    else:
        with Path(path).expanduser().open("rb") as file:
            data = _read_limited(file)
    if data.startswith(b"\x1f\x8b"):
        with gzip.open(io.BytesIO(data)) as unpacked:
            return _read_limited(unpacked)
    return data


def _read_limited(file: IO[bytes] | gzip.GzipFile) -> bytes:
    size = os.fstat(file.fileno()).st_size if isinstance(file, io.BufferedReader) else 0  # 0 for a pipe
    pieces, total = [], 0
    while max(size, total) <= MAX_BYTES:
        if not (piece := file.read(max(size - total, 1 << 20))):
            return b"".join(pieces)
        pieces.append(piece)
        total += len(piece)
    raise DataError(f"The file holds over {MAX_BYTES >> 30} GB. {IN_BATCHES}")
