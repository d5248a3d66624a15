"""Read a Parquet file, whose columns already have types."""

from typing import Any

import pandas as pd

from postbayes._errors import DataError
from postbayes._tables.columns import plain_column
from postbayes._tables.options import Options, choose, require

MAX_CELLS = 500_000_000


def read_parquet(data: bytes, options: Options) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The table in a Parquet file, and the notes on how it was read."""
    options.refuse("a Parquet file", "sep", "decimal", "encoding", "sheet", "header", "skip", "missing")
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise DataError("Reading Parquet needs pyarrow. Install it with: pip install pyarrow") from error

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        names = [name for name in file.schema_arrow.names if name not in index]
    except Exception as error:
        raise _damaged(error) from error
    require(options.text, names)
    wanted = [names[i] for i in choose(names, options.columns)]
    if file.metadata.num_rows == 0:
        raise DataError("The table has no rows.")
    if file.metadata.num_rows * len(wanted) > MAX_CELLS:
        raise DataError(f"The table has over {MAX_CELLS:,} cells. Save fewer rows or columns to a new file.")
    try:
        table = file.read(wanted or names[:1], use_pandas_metadata=True).to_pandas(integer_object_nulls=True)
        table = table.rename(columns=str)[wanted]
    except Exception as error:  # bad bytes surface as anything from OSError to KeyError
        raise _damaged(error) from error
    if len(table) != file.metadata.num_rows:
        raise _damaged(f"it holds {len(table):,} of its {file.metadata.num_rows:,} rows")
    labels = {name: plain_column(table[name], labels=True) for name in options.text if name in wanted}
    return table.assign(**labels), {"format": "parquet"}


def _damaged(error: Exception | str) -> DataError:
    return DataError(f"This Parquet file is damaged or cut short ({error}). Write it again.")
