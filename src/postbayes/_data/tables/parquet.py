"""Read a Parquet file, whose columns already have types."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from postbayes._data.tables.columns import plain_column
from postbayes._data.tables.options import IN_BATCHES, Options, choose, require
from postbayes._errors import DataError

MAX_CELLS = 500_000_000


def read_parquet(data: bytes, options: Options) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The table in a Parquet file, and the notes on how it was read."""
    file, wanted = open_parquet(data, options)
    if file.metadata.num_rows * len(wanted) > MAX_CELLS:
        raise DataError(f"The table has over {MAX_CELLS:,} cells. {IN_BATCHES}")
    with _damage_reported():
        table = _frame(file.read(wanted or file.schema_arrow.names[:1], use_pandas_metadata=True), wanted)
    _check_count(file, len(table))
    return _with_labels(table, options), {"format": "parquet"}


def parquet_batches(path: Path, options: Options, rows: int) -> Iterator[pd.DataFrame]:
    """The same table, so many rows at a time."""
    (file, wanted), done = open_parquet(path, options), 0
    with file, _damage_reported():
        index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        counted = next((each for each in index if isinstance(each, dict)), {"start": 0, "step": 1})
        for batch in file.iter_batches(rows, columns=wanted, use_pandas_metadata=True):
            table, (start, step) = _frame(batch, wanted), (counted["start"], counted["step"])
            if not any(isinstance(each, str) for each in index):
                table.index = pd.RangeIndex(start + step * done, start + step * (done + len(table)), step)
            done += len(table)
            yield _with_labels(table, options)
        _check_count(file, done)


def open_parquet(source: bytes | Path, options: Options) -> tuple[Any, list[str]]:
    """A file that has rows, and the columns that are wanted of it."""
    options.refuse("a Parquet file", "sep", "decimal", "encoding", "sheet", "header", "skip", "missing")
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise DataError("Reading Parquet needs pyarrow. Install it with: pip install pyarrow") from error

    with _damage_reported():
        if isinstance(source, bytes):
            file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(source))
        else:
            file = pyarrow.parquet.ParquetFile(source, pre_buffer=False, buffer_size=1 << 20)
        index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        names = [name for name in file.schema_arrow.names if name not in index]
    require(options.text, names)
    wanted = [names[i] for i in choose(names, options.columns)]
    if file.metadata.num_rows == 0:
        raise DataError("The table has no rows.")
    return file, wanted


def _with_labels(table: pd.DataFrame, options: Options) -> pd.DataFrame:
    """The table with the columns that are to be text as categoricals."""
    return table.assign(
        **{name: plain_column(table.loc[:, name], labels=True) for name in options.text if name in table}
    )


def _frame(rows: Any, wanted: list[str]) -> pd.DataFrame:
    import pyarrow

    # Arrow's own pool would keep the memory of frames that are long gone.
    pool = pyarrow.system_memory_pool()
    return rows.to_pandas(pool, integer_object_nulls=True).rename(columns=str)[wanted]


def _check_count(file: Any, count: int) -> None:
    if count != file.metadata.num_rows:
        raise _damaged(f"it holds {count:,} of its {file.metadata.num_rows:,} rows")


@contextmanager
def _damage_reported() -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # bad bytes surface as anything from OSError to KeyError
        raise _damaged(error) from error


def _damaged(error: Exception | str) -> DataError:
    return DataError(f"This Parquet file is damaged or cut short ({error}). Write it again.")
