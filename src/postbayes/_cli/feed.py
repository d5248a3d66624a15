"""Read standard input as it comes. The first rows settle how the table is read."""

import csv
import io
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from postbayes._cli.console import tell
from postbayes._cli.flags import Reading
from postbayes._data.tables import spelling
from postbayes._data.tables.columns import FileContext, convert_cells
from postbayes._data.tables.delimited import read_delimited
from postbayes._data.tables.options import Options, WantedColumns, excerpt
from postbayes._errors import DataError, plural
from postbayes.streams import _times
from postbayes.streams._series import TimeSeries, checked_count

WARMUP = 100


class Feed:
    """A table of `history`, and then one row at a time."""

    def __init__(self, reading: Reading, wanted: WantedColumns, warmup: int | None) -> None:
        warmup = checked_count("--warmup", WARMUP if warmup is None else warmup, 10)
        self._lines = enumerate(_standard_input(reading.encoding), 1)
        self._options = Options.checked(**vars(reading) | {"encoding": "utf-8", "columns": wanted})
        head = self._take(warmup + (1 if reading.header is None else reading.header))
        while True:  # Titles and skipped lines are not rows, and only reading shows how many there are.
            self.history, notes = read_delimited("".join(head).encode(), self._options)
            if not (more := self._take(warmup - len(self.history))):
                break
            head += more
        self._sep = notes.get("sep")
        self._header = self._cells(head[notes["header"] - 1]) if "header" in notes else None
        self._width = len(self._header or self._cells(next(filter(str.strip, head))))
        # With only whole numbers so far, the decimal mark is still open.
        cells = [cell for line in head for cell in self._cells(line)]
        self._decimal = notes["decimal"] if notes["decimal"] in spelling.proved_decimal_marks(cells) else None

    def later(self, rows: TimeSeries, dates: str | None) -> Iterator[tuple[Any, np.ndarray, float]]:
        """The label, values and gap of each later row. One that cannot be read is told of, and the rest go on."""
        names = [name or f"V{j + 1}" for j, name in enumerate(self._header or [""] * self._width)]
        timing, last, position = rows.info["time"], rows.times[-1:], len(rows.index)
        for number, line in self._lines:
            cells = self._cells(line)
            if cells == self._header or (not any(cells) and self._width > 1):
                continue
            values, label, gap = np.full(len(rows.names), np.nan), position, 1.0
            try:
                if len(cells) < len(names) or any(cells[len(names) :]):
                    raise DataError(f"It has {plural(len(cells), 'cell')}, but the header has {len(names)}.")
                row = dict(zip(names, cells, strict=False))
                values = np.array([self._number(name, row[name], number) for name in rows.names])
                if timing:
                    time = self._time(rows, {name: row[name] for name in timing}, dates, last, number)
                    label, gap, last = time[0], float(rows.clock.gaps(last.append(time))[0]), time
            except DataError as error:
                tell(f"Warning: Line {number} is taken as missing. {error}")
                if timing:
                    continue
            position += 1
            yield label, values, gap

    def _take(self, filled: int) -> list[str]:
        """The next lines, until so many are not blank or the input ends."""
        lines = []
        while filled > 0 and (line := next(self._lines, (0, ""))[1]):
            lines.append(line)
            filled -= bool(line.strip())
        return lines

    def _cells(self, line: str) -> list[str]:
        try:
            if self._sep is None:
                return [spelling.tidy(line).strip('"')]
            rows = csv.reader([line.strip(" \n")], delimiter=self._sep, skipinitialspace=True)
            return [spelling.tidy(cell) for cell in next(rows, [])]
        except csv.Error:
            return [line]

    def _number(self, name: str, cell: str, line: int) -> float:
        if cell in spelling.NUMBER_MISSING or cell in self._options.missing:
            return np.nan
        if not spelling.is_number(cell):
            raise DataError(f'Column "{name}" holds "{excerpt(cell)}", which is not a number.')
        context = FileContext(self._options, self._sep, self._decimal, frozenset(), "line", np.array([line]))
        context.notes["decimal"] = self._decimal
        return float(convert_cells(name, np.array([cell], dtype=object), context)[0])

    def _time(
        self, rows: TimeSeries, cells: dict[str, str], dates: str | None, last: Any, line: int
    ) -> pd.Index:
        def place(_: int) -> str:
            return f"line {line}"

        if last.dtype.kind in "mM":
            labels = _times.join_time_columns(pd.DataFrame([cells], dtype=object), place)
        else:
            labels = pd.Index(
                [self._number(name, cell, line) for name, cell in cells.items()], name=last.name
            )
            labels = labels.astype(last.dtype) if float(labels[0]).is_integer() else labels
        time: Any = _times.as_times(labels, dates or rows.info["dates"], place)[0]
        try:
            time = time.tz_convert(last.tz) if getattr(last, "tz", None) else time
            is_later = time[0] > last[0]
        except TypeError:
            is_later = False
        if not is_later:
            raise DataError(
                f"Its time, {_times.format_label(time[0])}, does not follow {_times.format_label(last[0])}."
            )
        return time


def _standard_input(encoding: str | None) -> Iterator[str]:
    if sys.stdin is None or sys.stdin.isatty():
        raise DataError("Nothing is piped in. Pipe the rows in, with their header first.")
    raw: Any = sys.stdin.buffer
    is_utf16 = hasattr(raw, "peek") and raw.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
    try:
        return io.TextIOWrapper(raw, encoding or ("utf-16" if is_utf16 else "utf-8-sig"), errors="replace")
    except LookupError:
        raise DataError(f'"{encoding}" is not an encoding. Usual ones are "utf-8" and "cp1252".') from None
