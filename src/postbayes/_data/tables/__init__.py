"""Read and check the user's data: files, frames and dicts in, plain pandas columns out.

The way in:
    sources      `read_table`, `as_table`, and `Batches` for a file that is too large for memory
    options      the reader's options
    delimited    CSV and its kin, whole or in batches
    typed_files  workbooks and Parquet
The rules that find and type the table:
    layout       which rows are the header, the data, notes and totals
    columns      which type each column has
    spare        which of the columns that no model reads are kept for `check`
    spelling     how people write numbers, missing values and dates
The plumbing, which knows nothing of what cells mean:
    decoding     from a file to UTF-8 text
    records      from text to records and columns, quickly
"""

from postbayes._data.tables.columns import plain_column
from postbayes._data.tables.sources import as_table, read_table

__all__ = ["as_table", "plain_column", "read_table"]
