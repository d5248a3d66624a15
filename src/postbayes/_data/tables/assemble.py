"""Build a DataFrame from the rows of a text file or a sheet, and record what was decided on the way."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.tables import spelling
from postbayes._data.tables.cells import Context, bulk_decimal, convert, without_declared
from postbayes._data.tables.columns import label_of
from postbayes._data.tables.layout import Grid, Layout, StoredNumber, find_layout, summary_row
from postbayes._data.tables.options import Options, choose, excerpt, option, require
from postbayes._errors import DataError


def assemble(grid: Grid, options: Options) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The table in a grid, and the notes on how it was read."""
    layout = find_layout(grid, options)
    if len(layout.names) == 1:  # here a blank row is a missing value, and leaving it out would shift a series
        grid.restore_blank_rows(layout.body.start)
        layout = replace(layout, body=range(layout.body.start, len(grid.lines)))
    names, label_column = _name_columns(layout)
    require(options.text, list(names.values()))
    chosen = set(choose(list(names.values()), options.columns))
    wanted = {j: name for k, (j, name) in enumerate(names.items()) if k in chosen}

    context, numeric = _study_sample(grid, layout, names, options)
    # A last row that may hold totals is checked against every column of numbers, wanted or not.
    checked = numeric if _may_end_in_totals(grid, layout) else set()
    positions = sorted({*wanted, *checked, *label_column})
    raw = grid.read(layout, positions, numeric, bulk_decimal(context))

    columns = {
        name: convert(name, raw[j], context)
        if raw[j].dtype.kind == "O"
        else without_declared(raw[j], context)
        for j, name in wanted.items()
    }
    index = _row_labels(raw[label_column[0]]) if label_column else pd.RangeIndex(len(layout.body))
    if _may_end_in_totals(grid, layout):
        summed = {j: np.asarray(raw[j]) for j in checked}
        if (above := grid.sums_above) is not None:
            summed = {j: np.append(above[names[j]], raw[j]) for j in checked if names[j] in above}
        _check_totals(grid, layout, summed, context)
    unnamed = [j + 1 for j in range(len(layout.names)) if j not in names and j not in label_column]
    notes = {
        "blank_rows": grid.blank_rows,
        "header": None if layout.header is None else int(grid.lines[layout.header]),
        "above_header": _quote_rows(grid, range(layout.header or 0)),
        "below_table": _quote_rows(grid, range(layout.body.stop, len(grid.lines))),
        "skipped": sorted(map(int, options.skip)),
        "row_labels": bool(label_column),
        "unnamed_columns_left_out": unnamed,
        **context.notes,
    }
    table = pd.DataFrame(columns, index=pd.RangeIndex(len(index)), copy=False)
    table.index = index
    return table, {key: value for key, value in notes.items() if value}


def _name_columns(layout: Layout) -> tuple[dict[int, str], list[int]]:
    """The names by position, and the position of the row labels, if R or pandas wrote some."""
    names = {j: name or f"V{j + 1}" for j, name in enumerate(layout.names) if name or any(layout.sample[j])}
    first = min(names, default=0)
    cells = layout.sample[first]
    if len(names) > 1 and not layout.names[first] and all(cells) and len(set(cells)) == len(cells):
        del names[first]
        return names, [first]
    return names, []


def _row_labels(raw: np.ndarray) -> pd.Index:
    labels = [spelling.tidy(label_of(value)) for value in raw]
    whole = all(label.isascii() and label.isdigit() and len(label) < 19 for label in labels)
    return pd.Index(list(map(int, labels)) if whole else labels)


def _study_sample(
    grid: Grid, layout: Layout, names: dict[int, str], options: Options
) -> tuple[Context, set[int]]:
    """Learn the file's habits from its first rows, and which columns hold only numbers there.

    All columns count, so that asking for fewer never changes how the others are read.
    """
    numeric, proved, marks = set(), set(), set()
    for j, name in names.items():
        cells = set(layout.sample[j]).difference(options.missing)
        filled = cells - spelling.NUMBER_MISSING
        if filled and name not in options.text and all(map(spelling.is_number, filled)):
            numeric.add(j)
            proved |= spelling.marks_proved(cell for cell in filled if not isinstance(cell, StoredNumber))
            marks |= cells - filled
    decimal = proved.pop() if len(proved) == 1 else None
    lines = grid.lines[layout.body.start : layout.body.stop]
    context = Context(options, grid.sep, decimal, frozenset(marks), grid.noun, lines)
    context.notes["decimal"] = options.decimal or decimal or "."
    return context, numeric


def _may_end_in_totals(grid: Grid, layout: Layout) -> bool:
    """Whether the last row is labelled as totals, or else lacks the label that all other rows start with."""
    if grid.continues or layout.totals is not None:
        return not grid.continues
    first = next((j for j, cells in enumerate(layout.sample) if any(cells)), 0)
    others = layout.sample[first][: len(layout.body) - 1]
    return len(others) > 2 and all(others) and not any(grid.cells(layout.body[-1])[: first + 1])


def _check_totals(grid: Grid, layout: Layout, columns: dict[int, np.ndarray], context: Context) -> None:
    """A row is dropped as totals only if it says so and adds up. If just one holds, the user must choose."""
    row = layout.body[-1] if layout.totals is None else layout.totals
    cells = grid.cells(row)
    adds_up = []
    for j, column in columns.items():
        if j < len(cells) and spelling.is_number(cells[j]):
            above = column[:-1] if layout.totals is None else column
            adds_up.append(any(_adds_up(above, cells[j], mark) for mark in ".,"))
    if layout.totals is not None and not any(adds_up):
        raise summary_row(grid, row, layout.names)
    if layout.totals is None and adds_up and all(adds_up):
        line = int(grid.lines[row])
        raise DataError(
            f"The last row, on {context.noun} {line}, has no label and equals the sum of the rows above it. "
            f"If it holds totals, leave it out with {option('skip', line)}. Otherwise fill its first cell."
        )


def _adds_up(column: np.ndarray, total: str, decimal: str) -> bool:
    def read(cell: Any) -> float:
        if isinstance(cell, str):
            return float(spelling.plain_digits(spelling.split_unit(spelling.tidy(cell))[0], decimal) or "nan")
        return cell

    values = np.array([read(cell) for cell in column], dtype=float) if column.dtype == object else column
    with np.errstate(all="ignore"):  # the tolerance allows for cells that were rounded for display
        return bool(
            read(total) != 0 and np.isclose(np.nansum(values, dtype=float), read(total), rtol=1e-3, atol=0)
        )


def _quote_rows(grid: Grid, rows: range) -> list[dict[str, Any]]:
    """The rows that were left out, for the record. Those under a header given by number can be many."""
    return [
        {"line": int(grid.lines[row]), "text": excerpt(" | ".join(filter(None, grid.cells(row))), 100)}
        for row in rows[:100]
    ]
