"""Read and check the user's data: files, frames and dicts in, plain pandas columns out."""

from postbayes._data.tables.columns import plain_column
from postbayes._data.tables.files import read_table
from postbayes._data.tables.frames import as_table

__all__ = ["as_table", "plain_column", "read_table"]
