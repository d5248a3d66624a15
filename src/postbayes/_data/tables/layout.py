"""Find the table among the rows of a text file or a sheet, and build it.

Above the header there may be titles, and below the data a row of totals and notes. What is left out is recorded,
and what could be either data or not is refused.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median_low

import numpy as np
import pandas as pd

from postbayes._data.tables.columns import FileContext, convert_cells
from postbayes._data.tables.options import Notes, Options, choose, excerpt, option, require_columns
from postbayes._data.tables.records import RawColumn
from postbayes._data.tables.spare import choose_spare
from postbayes._data.tables.spelling import (
    NUMBER_MISSING,
    is_number,
    label_of,
    plain_digits,
    proved_decimal_marks,
    split_unit,
    tidy,
)
from postbayes._errors import DataError

SAMPLE_ROWS = 200
"""The number of rows, from the top, that a file's habits are learnt from."""

MAX_COLUMNS = 20_000

_MAX_MARGIN = 50  # the rows searched for a header, and for notes below the table
_NOTE = re.compile(r"(sources?|notes?|quelle)\b ?\d*[:.]", re.IGNORECASE)
_LONE_NOTE = re.compile(_NOTE.pattern + r"|[*©]|# |```|\(\d+ rows?\b", re.IGNORECASE)
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|(sum|summe|gesamt|insgesamt|totale|totaal):?", re.IGNORECASE)
_AVERAGE = re.compile(r"(mean|average|median|mittelwert|moyenne):?", re.IGNORECASE)


class StoredNumber(str):
    """Our own spelling of a number that a workbook stores as one. It says nothing of the author's habits."""


@dataclass(frozen=True)
class Layout:
    """Where the table lies in a grid.

    Attributes:
        header: The row of names, or None if there is none.
        names: The header's cells.
        body: The rows of data.
        sample: The cells of the body's first rows, column by column.
        totals: A row below the body that is labelled as its totals, if there is one.
    """

    header: int | None
    names: list[str]
    body: range
    sample: list[list[str]]
    totals: int | None


class Grid(ABC):
    """The rows of a text file or a sheet, without those that are blank or that the user skips.

    Attributes:
        noun: What users call a row of this file: "line" or "row".
        sep: The separator, if there is one.
        kept: The position of each row among all the file's rows.
        lines: The number that users know each row by.
        blank_rows: How many rows were left out as blank.
        continues: Whether this is a batch that more rows follow, so that its last is no note or total.
        sums_above: For a later batch, the sum of each column of numbers over the rows that the batch lacks.
    """

    noun: str
    sep: str | None = None
    continues: bool = False
    sums_above: dict[str, float] | None = None

    def __init__(self, lines: np.ndarray, is_blank: np.ndarray, options: Options) -> None:
        absent = set(options.skip).difference(lines.tolist()) if options.skip else set()
        if absent:
            raise DataError(f"skip has {min(absent)}, but no row starts on that {self.noun}.")
        self._all_lines = lines
        self._is_blank = is_blank
        self._is_skipped = np.isin(lines, options.skip)
        self._leave_out(is_blank)

    def __len__(self) -> int:
        return len(self.kept)

    def restore_blank_rows(self, start: int) -> None:
        """Take back the blank rows that lie between the row `start` and the table's last."""
        stop = None if self.continues else self.kept[-1]
        is_left_out = self._is_blank.copy()
        is_left_out[self.kept[start] : stop] = False
        self._leave_out(is_left_out)

    def _leave_out(self, is_blank: np.ndarray) -> None:
        self.kept = np.flatnonzero(~(is_blank | self._is_skipped))
        self.lines = self._all_lines[self.kept]
        self.blank_rows = int(is_blank.sum())

    @abstractmethod
    def cells(self, row: int) -> list[str]:
        """The cells of one row, as tidy text."""

    @abstractmethod
    def read(
        self, layout: Layout, positions: list[int], numeric: set[int], decimal: str | None
    ) -> dict[int, RawColumn]:
        """Read the body of the columns at these positions, as text and perhaps floats.

        Those in `numeric` may come as numbers instead, if `decimal` reads all their cells or none needs it.
        """


def build_table(grid: Grid, options: Options) -> tuple[pd.DataFrame, Notes]:
    """Build the table in a grid, and the notes on how it was read."""
    layout = _find_layout(grid, options)
    # Here a blank row is a missing value, and leaving it out would shift a series.
    if len(layout.names) == 1:
        grid.restore_blank_rows(layout.body.start)
        layout = replace(layout, body=range(layout.body.start, len(grid)))
    names, label_position = _name_columns(layout)
    require_columns(options.text, list(names.values()))
    named_positions = list(names)
    wanted = [named_positions[index] for index in choose(list(names.values()), options.columns)]

    context, numeric = _study_sample(grid, layout, names, options)
    may_end_in_totals = _may_end_in_totals(grid, layout)
    spare = _spare_positions(layout, names, wanted, numeric) if options.spare else []
    needed = {*wanted, *spare}
    if may_end_in_totals:
        needed |= numeric  # Totals are checked against every column of numbers, wanted or not.
    if label_position is not None:
        needed.add(label_position)
    codes = {position for position, name in names.items() if name in options.codes}
    raw = grid.read(layout, sorted(needed), numeric - codes, context.bulk_decimal)

    columns = {names[position]: convert_cells(names[position], raw[position], context) for position in wanted}
    columns |= {names[position]: raw[position] for position in spare}
    if may_end_in_totals:
        _check_totals(grid, layout, names, {position: raw[position] for position in numeric})
    table = pd.DataFrame(columns, index=pd.RangeIndex(len(layout.body)), copy=False)
    if label_position is not None:
        table.index = _row_labels(raw[label_position])

    unnamed = set(range(len(layout.names))) - {*names, label_position}
    notes = {
        "blank_rows": grid.blank_rows,
        "header": None if layout.header is None else int(grid.lines[layout.header]),
        "above_header": _quote_rows(grid, range(layout.header or 0)),
        "below_table": _quote_rows(grid, range(layout.body.stop, len(grid))),
        "skipped": sorted(map(int, options.skip)),
        "row_labels": label_position is not None,
        "unnamed_columns_left_out": sorted(position + 1 for position in unnamed),
        **context.notes,
    }
    return table, {key: value for key, value in notes.items() if value}


def _spare_positions(
    layout: Layout, names: dict[int, str], wanted: list[int], numeric: set[int]
) -> list[int]:
    positions = {name: position for position, name in names.items()}

    def first_rows(name: str) -> pd.Series:
        cells = pd.Series(layout.sample[positions[name]])
        return pd.Series(pd.to_numeric(cells, errors="coerce")) if positions[name] in numeric else cells

    taken = {names[position] for position in wanted}
    return [
        positions[name] for name in choose_spare(list(names.values()), taken, len(layout.body), first_rows)
    ]


def _quote_rows(grid: Grid, rows: range) -> list[dict[str, int | str]]:
    """Quote rows that were left out, for the record. Those above a header given by number can be many."""
    return [
        {"line": int(grid.lines[row]), "text": excerpt(" | ".join(filter(None, grid.cells(row))), 100)}
        for row in rows[:100]
    ]


def _find_layout(grid: Grid, options: Options) -> Layout:
    """Locate the table, or raise if it is unclear which rows are data."""
    if len(grid) == 0:
        raise DataError("The file is empty.")
    top_rows = []
    for row in range(min(len(grid), SAMPLE_ROWS)):
        top_rows.append(grid.cells(row))
        if len(top_rows[-1]) > MAX_COLUMNS:
            raise DataError(f"The table has over {MAX_COLUMNS:,} columns. Save those you need to a new file.")

    header = _find_header(grid, top_rows, options)
    if header is None:
        start, names = 0, [_default_name(position) for position in range(len(top_rows[0]))]
    else:
        start, names = header + 1, [_on_one_line(name) for name in grid.cells(header)]
    first_rows = [grid.cells(row) for row in range(start, min(len(grid), start + SAMPLE_ROWS))]
    stop, totals = _find_end(grid, start, names, _transpose(first_rows, len(names)), options)
    if stop <= start:
        raise DataError("The table has a header but no rows.")
    return Layout(
        header, names, range(start, stop), _transpose(first_rows[: stop - start], len(names)), totals
    )


def _default_name(position: int) -> str:
    return f"V{position + 1}"


def _on_one_line(name: str) -> str:
    return " ".join(filter(None, map(str.strip, name.split("\n"))))


def _transpose(rows: list[list[str]], width: int) -> list[list[str]]:
    """Turn rows into `width` columns, with empty cells where a row is short."""
    return [[row[position] if position < len(row) else "" for row in rows] for position in range(width)]


def _holds_numbers(cells: Sequence[str]) -> bool:
    """Whether at least half of the cells that are not missing are numbers."""
    is_numeric = [is_number(cell) for cell in cells if cell not in NUMBER_MISSING]
    return 0 < len(is_numeric) <= 2 * sum(is_numeric)


def _find_header(grid: Grid, top_rows: list[list[str]], options: Options) -> int | None:
    """Find the row of names, which is None if the user says that there is none."""
    if options.header is None:
        return _guess_header(grid, top_rows)
    if options.header == 0:
        return None
    if options.header not in grid.lines:
        raise DataError(
            f"header is {options.header}, but that {grid.noun} is blank, skipped or past the end."
        )
    return int(np.searchsorted(grid.lines, options.header))


def _guess_header(grid: Grid, rows: list[list[str]]) -> int:
    """Guess the header: the fullest row of words above the first row of numbers."""
    filled_counts = [sum(map(bool, cells)) for cells in rows]
    usual_count = _usual_filled_count(filled_counts)
    full_rows = [row for row, count in enumerate(filled_counts) if 2 * count > usual_count]
    columns = _transpose([rows[row] for row in full_rows if row > 0], max(map(len, rows)))
    used = [position for position, cells in enumerate(columns) if any(cells)]
    numeric = [position for position in used if _holds_numbers(columns[position])]
    if not numeric:
        return full_rows[0] if full_rows else 0

    best_row, best_rank = None, (0, False, 0)
    for row, cells in enumerate(rows[:_MAX_MARGIN]):
        cells = cells + [""] * (len(columns) - len(cells))
        above_numbers = [cells[position] for position in numeric if cells[position]]
        words = sum(
            not is_number(cell) and (row == 0 or cell not in NUMBER_MISSING) for cell in above_numbers
        )
        looks_like_data = bool(above_numbers) and 2 * words <= len(above_numbers)
        if looks_like_data:
            if filled_counts[row] >= usual_count or best_rank[0] == len(used):
                break
            continue
        # A first column of row labels often has no name, so it counts as named.
        named = 1 + sum(bool(cells[position]) for position in used[1:])
        is_comment = cells[0].startswith("#")
        # Among equals the first wins, as units follow names, unless a blank line marks it as a title.
        blank_lines_above = int(grid.lines[row]) - row
        rank = (named, not is_comment, blank_lines_above)
        if rank > best_rank and (words or best_row is None):
            best_row, best_rank = row, rank
    if best_row is not None and 2 * best_rank[0] > len(used):
        return best_row

    first_data_row = next(row for row, count in enumerate(filled_counts) if count >= usual_count)
    line = int(grid.lines[first_data_row])
    raise DataError(
        f"Found no column names: {grid.noun} {line} looks like data. If it does hold the names, pass "
        f"{option('header', line)}. If there are none, pass {option('header', 0)}."
    )


def _usual_filled_count(filled_counts: list[int]) -> int:
    """How many cells a row of data usually fills. The first third of the rows, and lone cells, may be titles."""
    if max(filled_counts[1:], default=1) <= 1:
        return filled_counts[0]
    later_counts = [count for count in filled_counts[len(filled_counts) // 3 :] if count > 1]
    return median_low(later_counts) if later_counts else 1


def _find_end(
    grid: Grid, start: int, names: list[str], sample: list[list[str]], options: Options
) -> tuple[int, int | None]:
    """Find the row at which the data stop, and the row of totals if there is one."""
    # Without numbers in the table, or with a single column, nothing sets a note apart from the data.
    if grid.continues or sum(map(bool, names)) < 2 or not any(map(_holds_numbers, sample)):
        return len(grid), None
    stop = _find_notes(grid, start)
    last = stop - 1
    if last <= start:
        return stop, None
    position, label = _first_filled(grid.cells(last)[: len(names)])
    if names[position] in options.text:
        return stop, None
    if _TOTAL.fullmatch(label):
        return last, last
    if _AVERAGE.fullmatch(label) and label not in sample[position][: last - start]:
        raise _summary_row_error(grid, last, names)
    return stop, None


def _find_notes(grid: Grid, start: int) -> int:
    """Find where the notes below a table begin: rows of words that are marked as notes or follow a blank line."""
    stop = len(grid)
    for row in reversed(range(max(start + 1, len(grid) - _MAX_MARGIN), len(grid))):
        cells = [cell for cell in grid.cells(row) if cell]
        if any(is_number(cell) or cell in NUMBER_MISSING for cell in cells):
            break
        pattern = _NOTE if len(cells) > 1 else _LONE_NOTE
        is_marked = bool(cells and pattern.match(cells[0]))
        if len(cells) > 1 and not is_marked:
            break
        follows_gap = grid.lines[row] > grid.lines[row - 1] + 1
        if is_marked or follows_gap:
            stop = row
    return stop


def _first_filled(cells: list[str]) -> tuple[int, str]:
    """The position and text of a row's first cell that is not empty, or else of its first."""
    return next(((position, cell) for position, cell in enumerate(cells) if cell), (0, ""))


def _name_columns(layout: Layout) -> tuple[dict[int, str], int | None]:
    """Name the columns by position, and find the position of the row labels, if R or pandas wrote some."""
    names = {
        position: name or _default_name(position)
        for position, name in enumerate(layout.names)
        if name or any(layout.sample[position])
    }
    first = min(names, default=0)
    cells = layout.sample[first]
    are_labels = all(cells) and len(set(cells)) == len(cells)
    if len(names) > 1 and not layout.names[first] and are_labels:
        del names[first]
        return names, first
    return names, None


def _row_labels(raw: RawColumn) -> pd.Index:
    labels = [tidy(label_of(cell)) for cell in raw]
    are_integers = all(label.isascii() and label.isdigit() and len(label) < 19 for label in labels)
    return pd.Index(list(map(int, labels)) if are_integers else labels)


def _study_sample(
    grid: Grid, layout: Layout, names: dict[int, str], options: Options
) -> tuple[FileContext, set[int]]:
    """Learn the file's habits from its first rows, and the positions of the columns with only numbers there.

    All columns count, so that asking for fewer never changes how the others are read.
    """
    numeric, decimal_marks, missing_marks = set(), set(), set()
    for position, name in names.items():
        cells = set(layout.sample[position]).difference(options.missing)
        filled = cells - NUMBER_MISSING
        if filled and name not in options.text and all(map(is_number, filled)):
            numeric.add(position)
            decimal_marks |= proved_decimal_marks(
                cell for cell in filled if not isinstance(cell, StoredNumber)
            )
            missing_marks |= cells - filled
    decimal = decimal_marks.pop() if len(decimal_marks) == 1 else None
    lines = grid.lines[layout.body.start : layout.body.stop]
    context = FileContext(options, grid.sep, decimal, frozenset(missing_marks), grid.noun, lines)
    context.notes["decimal"] = options.decimal or decimal or "."
    return context, numeric


def _may_end_in_totals(grid: Grid, layout: Layout) -> bool:
    """Whether the last row is labelled as totals, or else lacks the label that all other rows start with."""
    if grid.continues:
        return False
    if layout.totals is not None:
        return True
    first = next((position for position, cells in enumerate(layout.sample) if any(cells)), 0)
    other_labels = layout.sample[first][: len(layout.body) - 1]
    if len(other_labels) <= 2 or not all(other_labels):
        return False
    return not any(grid.cells(layout.body[-1])[: first + 1])


def _check_totals(grid: Grid, layout: Layout, names: dict[int, str], numeric: dict[int, RawColumn]) -> None:
    """Check a last row that may hold totals. It is dropped only if it says so and adds up.

    If just one of the two holds, the user must choose.
    """
    is_labelled = layout.totals is not None
    row = layout.body[-1] if layout.totals is None else layout.totals
    cells = grid.cells(row)
    adds_up = []
    for position, raw in numeric.items():
        if position >= len(cells) or not is_number(cells[position]):
            continue
        above = np.asarray(raw) if is_labelled else np.asarray(raw)[:-1]
        if grid.sums_above is not None:
            if names[position] not in grid.sums_above:
                continue
            above = np.append(grid.sums_above[names[position]], above)
        adds_up.append(any(_adds_up(above, cells[position], decimal) for decimal in ".,"))

    if is_labelled and not any(adds_up):
        raise _summary_row_error(grid, row, layout.names)
    if not is_labelled and adds_up and all(adds_up):
        line = int(grid.lines[row])
        raise DataError(
            f"The last row, on {grid.noun} {line}, has no label and equals the sum of the rows above it. "
            f"If it holds totals, leave it out with {option('skip', line)}. Otherwise fill its first cell."
        )


def _adds_up(column: np.ndarray, total_cell: str, decimal: str) -> bool:
    """Whether a column sums to the number in a cell, other than 0, under this decimal mark."""

    def to_float(cell: str | float) -> float:
        if not isinstance(cell, str):
            return cell
        digits, _ = split_unit(tidy(cell))
        return float(plain_digits(digits, decimal) or "nan")

    total = to_float(total_cell)
    if column.dtype == object:
        column = np.array([to_float(cell) for cell in column], dtype=float)
    with np.errstate(all="ignore"):
        # The tolerance allows for cells that were rounded for display.
        return total != 0 and bool(np.isclose(np.nansum(column, dtype=float), total, rtol=1e-3, atol=0))


def _summary_row_error(grid: Grid, row: int, names: list[str]) -> DataError:
    """The error for a last row that is labelled as a summary, but cannot be proved to be one."""
    position, label = _first_filled(grid.cells(row))
    line = int(grid.lines[row])
    return DataError(
        f'The last row, on {grid.noun} {line}, starts with "{excerpt(label)}". If it summarises other rows, '
        f"leave it out with {option('skip', line)}, and any subtotals too. "
        f"If it is data, pass {option('text', names[position])}."
    )
