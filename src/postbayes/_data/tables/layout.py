"""Find the table among a file's rows: its header, and the titles above and the notes and totals below it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

import numpy as np

from postbayes._data.tables.options import Options, excerpt, option
from postbayes._data.tables.spelling import NUMBER_MISSING, is_number
from postbayes._errors import DataError

SAMPLE_ROWS = 200
MAX_COLUMNS = 20_000
_MAX_MARGIN = 50  # the rows searched for a header, and for notes below the table
_NOTE = re.compile(r"(sources?|notes?|quelle)\b ?\d*[:.]", re.IGNORECASE)
_LONE_NOTE = re.compile(_NOTE.pattern + r"|[*©]|# |```|\(\d+ rows?\b", re.IGNORECASE)
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|(sum|summe|gesamt|insgesamt|totale|totaal):?", re.IGNORECASE)
_AVERAGE = re.compile(r"(mean|average|median|mittelwert|moyenne):?", re.IGNORECASE)


class StoredNumber(str):
    """Our own spelling of a number that a workbook stores as one. It says nothing of the author's habits."""


class Grid(ABC):
    """The rows of a text file or a sheet, without those that are blank or that the user skips.

    Attributes:
        noun: What users call a row of this file: "line" or "row".
        sep: The separator, if there is one.
        kept: The position of each row among all the file's rows.
        lines: The number that users know each row by.
        blank_rows: How many rows were left out as blank.
        continues: Whether this is a batch that more rows follow, so that its last is no note or total.
        sums_above: For a later batch, the sum of each column of numbers over the rows that it lacks.
    """

    noun: str
    sep: str | None = None
    continues: bool = False
    sums_above: dict[str, float] | None = None

    def __init__(self, lines: np.ndarray, blank: np.ndarray, options: Options) -> None:
        if absent := set(options.skip).difference(lines.tolist() if options.skip else ()):
            raise DataError(f"skip has {min(absent)}, but no row starts on that {self.noun}.")
        self._all_lines, self._blank, self._skipped = lines, blank, np.isin(lines, options.skip)
        self._keep(~blank)

    def restore_blank_rows(self, start: int) -> None:
        """Take back the blank rows that lie between this row and the last."""
        keep = ~self._blank
        keep[self.kept[start] : None if self.continues else self.kept[-1]] = True
        self._keep(keep)

    def _keep(self, keep: np.ndarray) -> None:
        self.kept = np.flatnonzero(keep & ~self._skipped)
        self.lines = self._all_lines[self.kept]
        self.blank_rows = int((~keep).sum())

    @abstractmethod
    def cells(self, row: int) -> list[str]:
        """One row as tidy text."""

    @abstractmethod
    def read(
        self, layout: "Layout", positions: list[int], numeric: set[int], decimal: str | None
    ) -> dict[int, Any]:
        """The body of the columns at these positions, each as an array or a categorical of text and perhaps floats.

        Those in `numeric` may come as numbers instead, if `decimal` reads all their cells or none needs it.
        """


@dataclass(frozen=True)
class Layout:
    """Where the table lies in a grid.

    Attributes:
        header: The row of names, or None if there is none.
        names: Its cells.
        body: The rows of data.
        sample: The cells of the body's first rows, column by column.
        totals: A row below the body that is labelled as its totals, if there is one.
    """

    header: int | None
    names: list[str]
    body: range
    sample: list[list[str]]
    totals: int | None


def find_layout(grid: Grid, options: Options) -> Layout:
    """Locate the table, or raise if it is unclear which rows are data."""
    if len(grid.lines) == 0:
        raise DataError("The file is empty.")
    rows = []
    for row in range(min(len(grid.lines), SAMPLE_ROWS)):
        rows.append(grid.cells(row))
        if len(rows[-1]) > MAX_COLUMNS:
            raise DataError(f"The table has over {MAX_COLUMNS:,} columns. Save those you need to a new file.")
    if options.header is None:
        header = _guess_header(grid, rows)
    elif options.header == 0:
        header = None
    elif options.header in grid.lines:
        header = int(np.searchsorted(grid.lines, options.header))
    else:
        raise DataError(
            f"header is {options.header}, but that {grid.noun} is blank, skipped or past the end."
        )
    names = [f"V{j + 1}" for j in range(len(rows[0]))] if header is None else grid.cells(header)
    names = [" ".join(filter(None, map(str.strip, name.split("\n")))) for name in names]

    start = 0 if header is None else header + 1
    rows = [grid.cells(row) for row in range(start, min(len(grid.lines), start + SAMPLE_ROWS))]
    stop, totals = _find_end(grid, start, names, rows, options)
    if stop <= start:
        raise DataError("The table has a header but no rows.")
    return Layout(header, names, range(start, stop), _transpose(rows[: stop - start], len(names)), totals)


def _holds_numbers(cells: Sequence[str]) -> bool:
    """Whether at least half of the cells that are not missing are numbers."""
    numeric = [is_number(cell) for cell in cells if cell not in NUMBER_MISSING]
    return 0 < len(numeric) <= 2 * sum(numeric)


def _transpose(rows: list[list[str]], width: int) -> list[list[str]]:
    return [[row[j] if j < len(row) else "" for row in rows] for j in range(width)]


def _guess_header(grid: Grid, rows: list[list[str]]) -> int:
    """The header is the fullest row of words above the first row of numbers."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = median_low([count for count in filled[len(rows) // 3 :] if count > 1] or [1])
    usual = usual if max(filled[1:], default=1) > 1 else filled[0]
    body = [row for row, count in zip(rows[1:], filled[1:], strict=True) if 2 * count > usual]
    columns = _transpose(body, max(map(len, rows)))
    used = [j for j, cells in enumerate(columns) if any(cells)]
    numeric = [j for j in used if _holds_numbers(columns[j])]
    if not numeric:
        return next((i for i, count in enumerate(filled) if 2 * count > usual), 0)

    best, best_rank = None, (0, False, 0)
    for i, row in enumerate(rows[:_MAX_MARGIN]):
        row = row + [""] * (len(columns) - len(row))
        named = sum(bool(row[j]) for j in used[1:]) + 1  # a first column of row labels often has no name
        cells = [row[j] for j in numeric if row[j]]
        words = sum(not is_number(cell) and (i == 0 or cell not in NUMBER_MISSING) for cell in cells)
        if 2 * words > len(cells) or not cells:
            # Among equals the first wins, as units follow names, unless a blank line marks it as a title.
            rank = (named, not row[0].startswith("#"), int(grid.lines[i]) - i)
            if rank > best_rank and (words or best is None):
                best, best_rank = i, rank
        elif filled[i] >= usual or best_rank[0] == len(used):
            break
    if best is not None and 2 * best_rank[0] > len(used):
        return best
    line = int(grid.lines[next(i for i, count in enumerate(filled) if count >= usual)])
    raise DataError(
        f"Found no column names: {grid.noun} {line} looks like data. If it does hold the names, pass "
        f"{option('header', line)}. If there are none, pass {option('header', 0)}."
    )


def _find_end(
    grid: Grid, start: int, names: list[str], rows: list[list[str]], options: Options
) -> tuple[int, int | None]:
    """The row at which the data stop, and the row of totals if there is one."""
    stop = len(grid.lines)
    if grid.continues or sum(map(bool, names)) < 2:
        return stop, None
    sample = _transpose(rows, len(names))
    numeric = {j for j, cells in enumerate(sample) if _holds_numbers(cells)}
    for row in reversed(range(max(start + 1, stop - _MAX_MARGIN), stop)):
        cells = {j: cell for j, cell in enumerate(grid.cells(row)) if cell}
        first = min(cells, default=0)
        marked = numeric and (_NOTE if len(cells) > 1 else _LONE_NOTE).match(cells.get(first, ""))
        if any(is_number(cell) or cell in NUMBER_MISSING for cell in cells.values()):
            break
        if len(cells) > 1 and not marked:
            break
        if marked or (numeric and grid.lines[row] > grid.lines[row - 1] + 1):
            stop = row

    last = stop - 1
    if last <= start:
        return stop, None
    cells = grid.cells(last)[: len(names)]
    j, label = next(((j, cell) for j, cell in enumerate(cells) if cell), (0, ""))
    if not numeric or names[j] in options.text:
        return stop, None
    if _TOTAL.fullmatch(label):
        return last, last
    if _AVERAGE.fullmatch(label) and label not in sample[j][: last - start]:
        raise summary_row(grid, last, names)
    return stop, None


def summary_row(grid: Grid, row: int, names: list[str]) -> DataError:
    """The error for a last row that is labelled as a summary, but cannot be proved to be one."""
    name, label = next((name, cell) for name, cell in zip(names, grid.cells(row), strict=False) if cell)
    line = int(grid.lines[row])
    return DataError(
        f'The last row, on {grid.noun} {line}, starts with "{excerpt(label)}". If it summarises other rows, '
        f"leave it out with {option('skip', line)}, and any subtotals too. "
        f"If it is data, pass {option('text', name)}."
    )
