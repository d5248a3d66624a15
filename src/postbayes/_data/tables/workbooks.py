"""Read a sheet of a workbook: xlsx, xls, xlsb or ods."""

import datetime
import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.tables.assemble import assemble
from postbayes._data.tables.columns import label_of
from postbayes._data.tables.layout import SAMPLE_ROWS, Grid, Layout, StoredNumber
from postbayes._data.tables.options import Options, option
from postbayes._data.tables.spelling import is_number, tidy
from postbayes._errors import DataError, listing, suggestion

MAX_CELLS = 50_000_000
MAX_UNPACKED_BYTES = 2 << 30

_ODS_ERROR = re.compile(
    rb"(<table:table-cell\b[^<>]*+)(?<!/)>"
    rb"(?:\s*+<office:annotation\b(?:(?!</office:annotation>).)*+</office:annotation>)?"
    rb"\s*+<text:p>(?:#[^\d#<\s][^<]*+|Err:\d++)</text:p>",
    re.DOTALL,
)
_ODS_VALUE = re.compile(rb'\s+office:[a-z-]*value(?:-type)?="[^"]*"')


def read_workbook(data: bytes, options: Options) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The table on one sheet, and the notes on how it was read."""
    from python_calamine import CalamineWorkbook

    options.refuse("a workbook", "sep", "encoding")
    with _damage_reported():
        if data.startswith(b"PK"):
            _check_size(data)
            data = _without_ods_errors(data)
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        name, sheet = _pick_sheet(book, options.sheet)
        if sheet.end:
            _check_span(sheet.end[0] + 1, sheet.end[1] + 1)
        rows = sheet.to_python(skip_empty_area=False) if sheet.height else []
    grid = _SheetGrid(rows, options)
    table, notes = assemble(grid, options)
    return table, {"format": "workbook", "sheet": name, **notes}


@contextmanager
def _damage_reported() -> Iterator[None]:
    try:
        yield
    except (DataError, KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # a panic in calamine's Rust code is not an Exception
        raise DataError(
            f"This is not a workbook that can be read ({error}). If it is damaged or has a password, save it "
            "again as xlsx or CSV. If it is a zip archive, unpack it first."
        ) from error


def _check_size(data: bytes) -> None:
    """Calamine allocates a sheet's whole rectangle, so one far cell could exhaust the memory."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise DataError(
                f"The workbook unpacks to over {MAX_UNPACKED_BYTES >> 30} GB. Save the sheet as CSV."
            )
        for member in archive.namelist():
            if member.startswith("xl/worksheets/") and member.endswith(".xml"):
                rows = columns = 0
                for cell in re.finditer(rb' r="([A-Z]{1,3})(\d+)"[^<>]*+(?<!/)>', archive.read(member)):
                    rows, columns = max(rows, int(cell[2])), max(columns, _column_number(cell[1]))
                    _check_span(rows, columns)


def _check_span(rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS:
        letters = ""
        while columns:
            columns, place = divmod(columns - 1, 26)
            letters = chr(ord("A") + place) + letters
        raise DataError(
            f"A sheet reaches cell {letters}{rows} and so spans over {MAX_CELLS:,} cells. "
            "Delete any stray cells, or save the table as CSV."
        )


def _without_ods_errors(data: bytes) -> bytes:
    """Empty the error cells of an ods file. Some programs store them as the number 0, which calamine believes."""

    def emptied(cell: re.Match[bytes]) -> bytes:
        return cell[0] if b'office:value-type="string"' in cell[1] else _ODS_VALUE.sub(b"", cell[1]) + b">"

    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        content = archive.read("content.xml") if "content.xml" in archive.namelist() else b""
        if (mended := _ODS_ERROR.sub(emptied, content)) == content:
            return data
        with zipfile.ZipFile(file := io.BytesIO(), "w") as copy:
            for member in archive.namelist():
                copy.writestr(member, mended if member == "content.xml" else archive.read(member))
    return file.getvalue()


@cache
def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def _pick_sheet(book: Any, wanted: str | int | None) -> tuple[str, Any]:
    """The sheet that was asked for, or else the only visible one with a table."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    worksheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    names = [sheet.name for sheet in worksheets]
    visible = [sheet.name for sheet in worksheets if sheet.visible == SheetVisibleEnum.Visible]
    if wanted is not None:
        name = {str(number): name for number, name in enumerate(visible, 1)}.get(str(wanted))
        if str(wanted) in names and (isinstance(wanted, str) or name is None):
            name = str(wanted)
        if name is None:
            raise DataError(f'The workbook has no sheet "{wanted}". {suggestion(wanted, names)}')
        return name, book.get_sheet_by_name(name)

    sheets = {name: sheet for name in visible if (sheet := book.get_sheet_by_name(name)).height}
    tables = [name for name, sheet in sheets.items() if _has_numbers(sheet)] or list(sheets)
    if not tables:
        raise DataError("The workbook has no visible sheet with anything on it.")
    if len(tables) > 1:
        raise DataError(
            f"The workbook has tables on the sheets {listing(tables)}. "
            f"Choose one, as in {option('sheet', tables[0])}."
        )
    return tables[0], sheets[tables[0]]


def _has_numbers(sheet: Any) -> bool:
    """Whether some column has several numbers, which sets a table apart from a sheet of notes."""
    columns = zip(*sheet.to_python(nrows=SAMPLE_ROWS), strict=True)
    return any(sum(is_number(_text(cell)) for cell in column) > 1 for column in columns)


def _value(cell: Any) -> str | float:
    """A number as a float, and anything else as the text that a CSV file would hold."""
    if isinstance(cell, int | float) and not isinstance(cell, bool):
        return float(cell) if cell == cell else ""
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        cell = cell.date()
    return str(cell).upper() if isinstance(cell, bool) else str(cell)


def _text(cell: Any) -> str:
    value = _value(cell)
    return tidy(value) if isinstance(value, str) else StoredNumber(label_of(value))


class _SheetGrid(Grid):
    """The rows of a sheet."""

    noun = "row"

    def __init__(self, rows: list[list[Any]], options: Options) -> None:
        blank = np.array([not any(map(_text, row)) for row in rows], dtype=bool)
        super().__init__(np.arange(1, len(rows) + 1), blank, options)
        self.rows = rows

    def cells(self, row: int) -> list[str]:
        return [_text(cell) for cell in self.rows[self.kept[row]]]

    def read(
        self, layout: Layout, positions: list[int], numeric: set[int], decimal: str | None
    ) -> dict[int, Any]:
        body = [self.rows[row] for row in self.kept[layout.body.start : layout.body.stop]]
        return {j: np.array([_value(row[j]) for row in body], dtype=object) for j in positions}
