"""A table that is left in its file, to be read in batches."""

import gzip
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import pandas as pd

from postbayes._data.tables.delimited_batches import text_batches
from postbayes._data.tables.options import Options, Wanted, choose, excerpt
from postbayes._data.tables.parquet import open_parquet, parquet_batches
from postbayes._errors import DataError

LARGE_TEXT_BYTES = 400 << 20
LARGE_PARQUET_CELLS = 50_000_000
ROWS = 131_072

_PACKING = 4
"""About how much gzip shrinks a table."""


@dataclass(frozen=True, eq=False)
class Batches:
    """A CSV or Parquet file with its reading options, which `fit` takes in place of a table."""

    path: str
    options: Options
    rows: int = ROWS

    def __repr__(self) -> str:
        return f"<{self.path}, to be read {self.rows:,} rows at a time>"

    def keeping(self, columns: Wanted) -> "Batches":
        """The same file, with only some of its wanted columns."""

        def chosen(names: list[str]) -> list[str]:
            if self.options.columns is not None:
                names = [names[each] for each in choose(names, self.options.columns)]
            return [names[each] for each in choose(names, columns)]

        return replace(self, options=replace(self.options, columns=chosen))

    def read(self, notes: dict[str, Any]) -> Iterator[pd.DataFrame]:
        """Each batch in turn. After the last, `notes` holds what `read_table` would have recorded."""
        notes |= {"source": self.path, "rows": 0}
        with naming(self.path), reading(self.path), _opened(self.path) as file:
            kind = format_of(file.read(100), self._last_bytes())
            file.seek(0)
            if kind == "workbook" or (kind == "parquet" and isinstance(file, gzip.GzipFile)):
                raise DataError("Only a text table or a plain Parquet file can be read in batches.")
            if kind == "parquet":
                notes["format"], tables = kind, parquet_batches(Path(file.name), self.options, self.rows)
            else:
                tables = text_batches(file, self.options, self.rows, notes)
            for table in tables:
                notes["rows"] += len(table)
                yield table

    def level_order(self, name: str) -> Callable[[str], Any]:
        """The key by which reading the file whole would sort the levels of a `text` column."""
        if self._last_bytes() != b"PAR1":
            return str
        parquet, _ = open_parquet(Path(self.path).expanduser(), self.options)
        with parquet:
            kind = str(parquet.schema_arrow.field(name).type)
        if kind.startswith("dictionary"):
            return lambda _: 0
        return Decimal if kind.startswith(("int", "uint", "float", "double")) else str

    def is_large(self) -> bool:
        """Whether the file is one that can be read in batches, and should be. Its faults are found later."""
        try:
            if self.path == "-" or not Path(self.path).expanduser().is_file():
                return False
            with _opened(self.path) as file:
                kind, is_packed = (
                    format_of(file.read(100), self._last_bytes()),
                    isinstance(file, gzip.GzipFile),
                )
                if kind == "text":
                    return os.fstat(file.fileno()).st_size * _PACKING**is_packed > LARGE_TEXT_BYTES
                if kind == "workbook" or is_packed:
                    return False
                parquet, wanted = open_parquet(Path(file.name), self.options)
            with parquet:
                return parquet.metadata.num_rows * len(wanted) > LARGE_PARQUET_CELLS
        except (OSError, EOFError, ValueError, RuntimeError, zlib.error):
            return False

    def _last_bytes(self) -> bytes:
        with Path(self.path).expanduser().open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 4))
            return file.read()


def format_of(first: bytes, last: bytes) -> str:
    """`parquet`, `workbook` or `text`, from a file's first hundred bytes and its last four."""
    if first.startswith(b"PAR1") and (last == b"PAR1" or b"\0" in first):
        return "parquet"
    return "workbook" if first.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) else "text"


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Put the file's name before any complaint about it."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{excerpt(source, 200)}: {error}") from error.__cause__


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Put into words whatever keeps a file from being read."""
    try:
        yield
    except DataError:
        raise
    except FileNotFoundError:
        raise DataError(f"There is no such file.{' Download it first.' * ('://' in path)}") from None
    except (OSError, EOFError, ValueError, RuntimeError, zlib.error) as error:
        raise DataError(f"The file cannot be read ({getattr(error, 'strerror', None) or error}).") from error


@contextmanager
def _opened(path: str) -> Iterator[IO[bytes]]:
    with Path(path).expanduser().open("rb") as file:
        is_packed = file.peek(2).startswith(b"\x1f\x8b")
        yield gzip.GzipFile(fileobj=file) if is_packed else file  # pyright: ignore[reportReturnType]
