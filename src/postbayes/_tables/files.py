"""Read a table from a file, whose kind is told by its contents and not by its name."""

import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import pandas as pd

from postbayes._errors import DataError
from postbayes._tables.delimited import read_delimited
from postbayes._tables.options import Options, Wanted, excerpt
from postbayes._tables.parquet import read_parquet
from postbayes._tables.workbooks import read_workbook

MAX_BYTES = 4 << 30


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
) -> pd.DataFrame:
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

    Returns:
        The table. Its `attrs["postbayes.read"]` records what was decided, and any rows that were left out.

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
    source = "standard input" if path == "-" else os.fspath(path)
    try:
        data = _load(path)
        if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or b"\0" in data[:100]):
            table, notes = read_parquet(data, options)
        elif data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            table, notes = read_workbook(data, options)
        else:
            table, notes = read_delimited(data, options)
    except DataError as error:
        raise DataError(f"{excerpt(source, 200)}: {error}") from error.__cause__
    table.attrs = {"postbayes.read": {"source": source, "rows": len(table), **notes}}
    return table


def _load(path: str | os.PathLike[str]) -> bytes:
    try:
        if path == "-":
            if sys.stdin is None or sys.stdin.isatty():
                raise DataError("Nothing is piped in. Pipe a table in, or name a file.")
            data = _read_limited(sys.stdin.buffer)
        else:
            with Path(path).expanduser().open("rb") as file:
                data = _read_limited(file)
        if data.startswith(b"\x1f\x8b"):
            with gzip.open(io.BytesIO(data)) as unpacked:
                data = _read_limited(unpacked)
    except DataError:
        raise
    except FileNotFoundError:
        hint = " Download it first." if "://" in os.fspath(path) else ""
        raise DataError(f"There is no such file.{hint}") from None
    except (OSError, EOFError, ValueError, RuntimeError, zlib.error) as error:
        raise DataError(f"The file cannot be read ({getattr(error, 'strerror', None) or error}).") from error
    return data


def _read_limited(file: IO[bytes] | gzip.GzipFile) -> bytes:
    size = os.fstat(file.fileno()).st_size if isinstance(file, io.BufferedReader) else 0  # 0 for a pipe
    pieces, total = [], 0
    while max(size, total) <= MAX_BYTES:
        if not (piece := file.read(max(size - total, 1 << 20))):
            return b"".join(pieces)
        pieces.append(piece)
        total += len(piece)
    raise DataError(f"The file holds over {MAX_BYTES >> 30} GB. Save fewer rows or columns to a new file.")
