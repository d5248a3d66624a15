"""Read the files whose cells have types: workbooks (xlsx, xls, xlsb and ods) and Parquet."""

import datetime
import io
import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from postbayes._data.tables.columns import plain_column
from postbayes._data.tables.layout import SAMPLE_ROWS, Grid, Layout, StoredNumber, build_table
from postbayes._data.tables.options import TOO_LARGE_ADVICE, Notes, Options, choose, option, require_columns
from postbayes._data.tables.records import RawColumn
from postbayes._data.tables.spare import FIRST_ROWS, choose_spare
from postbayes._data.tables.spelling import is_number, label_of, tidy
from postbayes._errors import DataError, listing, suggestion

if TYPE_CHECKING:
    from pyarrow import RecordBatch, Table
    from pyarrow.parquet import ParquetFile
    from python_calamine import CalamineSheet, CalamineWorkbook

MAX_SHEET_CELLS = 50_000_000
MAX_WORKBOOK_BYTES = 2 << 30
MAX_PARQUET_CELLS = 500_000_000

_SheetCell = int | float | str | bool | datetime.time | datetime.date | datetime.datetime | datetime.timedelta

_XLSX_FILLED_CELL = re.compile(rb' r="([A-Z]{1,3})(\d+)"[^<>]*+(?<!/)>')
_ODS_ERROR_CELL = re.compile(
    rb"(<table:table-cell\b[^<>]*+)(?<!/)>"
    rb"(?:\s*+<office:annotation\b(?:(?!</office:annotation>).)*+</office:annotation>)?"
    rb"\s*+<text:p>(?:#[^\d#<\s][^<]*+|Err:\d++)</text:p>",
    re.DOTALL,
)
_ODS_VALUE_ATTRIBUTE = re.compile(rb'\s+office:[a-z-]*value(?:-type)?="[^"]*"')


# Workbooks


def read_workbook(data: bytes, options: Options) -> tuple[pd.DataFrame, Notes]:
    """Read the table on one sheet, with the notes on how it was read."""
    from python_calamine import CalamineWorkbook

    options.refuse("a workbook", "sep", "encoding")
    with _report_damaged_workbook():
        if data.startswith(b"PK"):
            _check_archive_size(data)
            data = _empty_ods_errors(data)
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        name, sheet = _pick_sheet(book, options.sheet)
        if sheet.end:
            last_row, last_column = sheet.end
            _check_span(last_row + 1, last_column + 1)
        rows = sheet.to_python(skip_empty_area=False) if sheet.height else []
    table, notes = build_table(_SheetGrid(rows, options), options)
    return table, {"format": "workbook", "sheet": name, **notes}


@contextmanager
def _report_damaged_workbook() -> Iterator[None]:
    try:
        yield
    except (DataError, KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # A panic in calamine's Rust code is not an Exception.
        raise DataError(
            f"This is not a workbook that can be read ({error}). If it is damaged or has a password, save it "
            "again as xlsx or CSV. If it is a zip archive, unpack it first."
        ) from error


def _check_archive_size(data: bytes) -> None:
    """Refuse a workbook that is too large before calamine opens it.

    Calamine allocates a sheet's whole rectangle, so one far cell could exhaust the memory.
    """
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise DataError(
                f"The workbook unpacks to over {MAX_WORKBOOK_BYTES >> 30} GB. Save the sheet as CSV."
            )
        for member in archive.namelist():
            if member.startswith("xl/worksheets/") and member.endswith(".xml"):
                rows = columns = 0
                for cell in _XLSX_FILLED_CELL.finditer(archive.read(member)):
                    rows = max(rows, int(cell[2]))
                    columns = max(columns, _column_number(cell[1]))
                    _check_span(rows, columns)


def _check_span(rows: int, columns: int) -> None:
    if rows * columns > MAX_SHEET_CELLS:
        raise DataError(
            f"A sheet reaches cell {_column_letters(columns)}{rows} and so spans over {MAX_SHEET_CELLS:,} cells. "
            "Delete any stray cells, or save the table as CSV."
        )


@cache
def _column_number(letters: bytes) -> int:
    """The number of a sheet's column: 1 for A, 27 for AA."""
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def _column_letters(number: int) -> str:
    letters = ""
    while number:
        number, letter = divmod(number - 1, 26)
        letters = chr(ord("A") + letter) + letters
    return letters


def _empty_ods_errors(data: bytes) -> bytes:
    """Empty the error cells of an ods file. Some programs store them as the number 0, which calamine believes."""

    def empty(cell: re.Match[bytes]) -> bytes:
        opening_tag = cell[1]
        if b'office:value-type="string"' in opening_tag:
            return cell[0]
        return _ODS_VALUE_ATTRIBUTE.sub(b"", opening_tag) + b">"

    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        content = archive.read("content.xml") if "content.xml" in archive.namelist() else b""
        mended = _ODS_ERROR_CELL.sub(empty, content)
        if mended == content:
            return data
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as copy:
            for member in archive.namelist():
                copy.writestr(member, mended if member == "content.xml" else archive.read(member))
    return file.getvalue()


def _pick_sheet(book: "CalamineWorkbook", wanted: str | int | None) -> tuple[str, "CalamineSheet"]:
    """Pick the sheet that was asked for, or else the only visible one with a table."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    worksheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    visible = [sheet.name for sheet in worksheets if sheet.visible == SheetVisibleEnum.Visible]
    if wanted is not None:
        name = _find_sheet_name(wanted, [sheet.name for sheet in worksheets], visible)
        return name, book.get_sheet_by_name(name)

    sheets = {name: book.get_sheet_by_name(name) for name in visible}
    filled = [name for name, sheet in sheets.items() if sheet.height]
    candidates = [name for name in filled if _has_numbers(sheets[name])] or filled
    if not candidates:
        raise DataError("The workbook has no visible sheet with anything on it.")
    if len(candidates) > 1:
        raise DataError(
            f"The workbook has tables on the sheets {listing(candidates)}. "
            f"Choose one, as in {option('sheet', candidates[0])}."
        )
    return candidates[0], sheets[candidates[0]]


def _find_sheet_name(wanted: str | int, names: list[str], visible: list[str]) -> str:
    """Find a sheet by name, or by its number among the visible ones. Text is tried first as a name."""
    if isinstance(wanted, str) and wanted in names:
        return wanted
    by_number = {str(number): name for number, name in enumerate(visible, 1)}
    name = by_number.get(str(wanted), str(wanted))
    if name not in names:
        raise DataError(f'The workbook has no sheet "{wanted}". {suggestion(wanted, names)}')
    return name


def _has_numbers(sheet: "CalamineSheet") -> bool:
    """Whether some column has several numbers, which sets a table apart from a sheet of notes."""
    columns = zip(*sheet.to_python(nrows=SAMPLE_ROWS), strict=True)
    return any(sum(is_number(_cell_text(cell)) for cell in column) > 1 for column in columns)


def _cell_value(cell: _SheetCell) -> str | float:
    """A number as a float, and anything else as the text that a CSV file would hold."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, int | float):
        return "" if math.isnan(cell) else float(cell)
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return str(cell.date())
    return str(cell)


def _cell_text(cell: _SheetCell) -> str:
    value = _cell_value(cell)
    return tidy(value) if isinstance(value, str) else StoredNumber(label_of(value))


class _SheetGrid(Grid):
    """The rows of a sheet."""

    noun = "row"

    def __init__(self, rows: list[list[_SheetCell]], options: Options) -> None:
        is_blank = np.array([not any(map(_cell_text, row)) for row in rows], dtype=bool)
        super().__init__(np.arange(1, len(rows) + 1), is_blank, options)
        self._rows = rows

    def cells(self, row: int) -> list[str]:
        return [_cell_text(cell) for cell in self._rows[self.kept[row]]]

    def read(
        self, layout: Layout, positions: list[int], numeric: set[int], decimal: str | None
    ) -> dict[int, RawColumn]:
        body = [self._rows[row] for row in self.kept[layout.body.start : layout.body.stop]]
        return {
            position: np.array([_cell_value(row[position]) for row in body], dtype=object)
            for position in positions
        }


# Parquet


def read_parquet(data: bytes, options: Options) -> tuple[pd.DataFrame, Notes]:
    """Read the table in a Parquet file, with the notes on how it was read."""
    file, wanted = open_parquet(data, options)
    if file.metadata.num_rows * len(wanted) > MAX_PARQUET_CELLS:
        raise DataError(f"The table has over {MAX_PARQUET_CELLS:,} cells. {TOO_LARGE_ADVICE}")
    with _report_damaged_parquet():
        # With no column wanted, the first still gives the number of rows.
        rows = file.read(wanted or file.schema_arrow.names[:1], use_pandas_metadata=True)
        table = _to_frame(rows, wanted)
    _check_row_count(file, len(table))
    table = _with_text_columns(table, options)
    return (_with_spare_columns(table, file) if options.spare else table), {"format": "parquet"}


def _with_spare_columns(table: pd.DataFrame, file: "ParquetFile") -> pd.DataFrame:
    def first_rows(name: str) -> pd.Series:
        return next(file.iter_batches(FIRST_ROWS, columns=[name])).column(0).to_pandas()

    with suppress(Exception):  # Damage to a column that is not wanted does not matter.
        taken = [*table, *(level for level in _stored_index(file) if isinstance(level, str))]
        names = choose_spare(file.schema_arrow.names, taken, len(table), first_rows)
        return table.assign(**{name: file.read([name]).column(0).to_pandas().array for name in names})
    return table


def read_parquet_batches(path: Path, options: Options, rows: int) -> Iterator[pd.DataFrame]:
    """Read a Parquet file so many rows at a time."""
    file, wanted = open_parquet(path, options)
    rows_read = 0
    with file, _report_damaged_parquet():
        index = _stored_index(file)
        has_index_column = any(isinstance(level, str) for level in index)
        index_range = next((level for level in index if isinstance(level, dict)), {"start": 0, "step": 1})
        for batch in file.iter_batches(rows, columns=wanted, use_pandas_metadata=True):
            table = _to_frame(batch, wanted)
            if not has_index_column:
                step = index_range["step"]
                start = index_range["start"] + step * rows_read
                table.index = pd.RangeIndex(start, start + step * len(table), step)
            rows_read += len(table)
            yield _with_text_columns(table, options)
        _check_row_count(file, rows_read)


def open_parquet(source: bytes | Path, options: Options) -> tuple["ParquetFile", list[str]]:
    """Open a Parquet file that has rows, and find the names of the wanted columns."""
    options.refuse("a Parquet file", "sep", "decimal", "encoding", "sheet", "header", "skip", "missing")
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise DataError("Reading Parquet needs pyarrow. Install it with: pip install pyarrow") from error

    with _report_damaged_parquet():
        if isinstance(source, bytes):
            file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(source))
        else:
            file = pyarrow.parquet.ParquetFile(source, pre_buffer=False, buffer_size=1 << 20)
        index = _stored_index(file)
        names = [name for name in file.schema_arrow.names if name not in index]
    require_columns(options.text, names)
    wanted = [names[position] for position in choose(names, options.columns)]
    if file.metadata.num_rows == 0:
        raise DataError("The table has no rows.")
    return file, wanted


def _stored_index(file: "ParquetFile") -> list[str | dict[str, int]]:
    """The levels of the index that pandas stored: each is a column's name, or the start and step of a range."""
    return (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])


def _to_frame(rows: "Table | RecordBatch", wanted: list[str]) -> pd.DataFrame:
    import pyarrow

    # Arrow's own pool would keep the memory of frames that are long gone.
    pool = pyarrow.system_memory_pool()
    return rows.to_pandas(pool, integer_object_nulls=True).rename(columns=str)[wanted]


def _with_text_columns(table: pd.DataFrame, options: Options) -> pd.DataFrame:
    """The table with the columns that `text` names as categoricals."""
    labels = {name: plain_column(table.loc[:, name], labels=True) for name in options.text if name in table}
    return table.assign(**labels)


def _check_row_count(file: "ParquetFile", count: int) -> None:
    if count != file.metadata.num_rows:
        raise _damaged_parquet_error(f"it holds {count:,} of its {file.metadata.num_rows:,} rows")


@contextmanager
def _report_damaged_parquet() -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # Bad bytes surface as anything from OSError to KeyError.
        raise _damaged_parquet_error(error) from error


def _damaged_parquet_error(cause: Exception | str) -> DataError:
    return DataError(f"This Parquet file is damaged or cut short ({cause}). Write it again.")
