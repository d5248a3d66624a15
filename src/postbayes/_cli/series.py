"""The work of `track` and `changepoints`: on a whole table, or on standard input as it comes."""

import csv
import io
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd

from postbayes import streams
from postbayes._cli import files
from postbayes._cli.console import show, show_as_they_come, show_csv, show_json, tell
from postbayes._cli.flags import LiveFlags, ReadFlags, TimeFlags
from postbayes._data.tables import spelling
from postbayes._data.tables.columns import FileContext, convert_cells
from postbayes._data.tables.delimited import read_delimited
from postbayes._data.tables.options import Options, WantedColumns, excerpt
from postbayes._errors import DataError, ModelError, plural
from postbayes._report.panels import HOW_TO_INSTALL, has_matplotlib
from postbayes._results.display import explain_row_labels
from postbayes.streams._changepoints import Segmentation, follow_changes
from postbayes.streams._series import REVERSED, LiveRow, TimeSeries, checked_count
from postbayes.streams._times import Times, as_times, format_label, join_time_columns, plain_labels
from postbayes.streams._track import Track, follow_level

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Analysis = TypeVar("Analysis", Track, Segmentation)

_DEFAULT_WARMUP = 100
_MAY_BE_TIME = re.compile("time|dat|day|month|year|week|period|step|index|when|_at$|^(t|ts|ds)$", re.I)


def check_flags(table: str, live: LiveFlags, plot: Path | None, **whole_table_flags: object) -> None:
    """Refuse flags that do not go with --follow or that need it, and a plot that cannot be written."""
    if live.warmup is not None and not live.follow:
        raise ModelError("--warmup applies only with --follow.")
    if live.follow and table != "-":
        raise ModelError("--follow reads standard input. Give - for the table, and pipe the rows in.")
    for flag, value in {"plot": plot, **whole_table_flags}.items():
        if live.follow and value is not None:
            raise ModelError(f"--{flag} does not apply with --follow, which answers row by row.")
    if plot is not None and plot.suffix.casefold() not in (".png", ".svg", ".pdf"):
        raise ModelError(f"--plot needs a name that ends in .png, .svg or .pdf, not {plot}.")
    if plot is not None and not has_matplotlib():
        raise ModelError(f"--plot needs matplotlib. {HOW_TO_INSTALL}")
    files.check_targets(table, plot=plot)


def columns_to_read(named: list[str] | None, flags: TimeFlags) -> WantedColumns:
    """The columns that the user named, if any, and those that may be the time. Faults in others do not matter."""
    if named is None:
        return None

    def pick(names: list[str]) -> list[str]:
        if flags.time:
            return [*named, flags.time]
        return [*named, *(name for name in names if name == names[0] or _MAY_BE_TIME.search(name))]

    return pick


# A whole table


def run_on_table(
    analyse: Callable[..., Analysis],
    path: str,
    flags: ReadFlags,
    columns: WantedColumns,
    options: Mapping[str, object],
) -> tuple[Analysis, str]:
    """Analyse a table. If its rows have no times, a sentence on how to find them in the file comes back too."""
    table = files.read_table(path, flags, columns)
    with files.explaining_rows(table):
        result = analyse(table, **options)
    if result.info["time"]:
        return result, ""
    if columns is not None:  # The times may be in a column that was not read.
        tell("The rows are taken as evenly spaced, oldest first. If a column holds their times, give --time.")
    return result, explain_row_labels(table.attrs["postbayes.read"])


def show_track(
    track: Track, row_key: str, steps: int | None, plot: Path | None, *, csv: bool, json: bool
) -> None:
    """Print a track, with a forecast of so many steps, and write its plot if one is wanted."""
    forecast = None if steps is None else track.forecast(steps)
    if plot is not None:
        _save_plot(track.plot(steps=steps or 0), plot)
    if json:
        events = {"outliers": plain_labels(track.outliers), "jumps": plain_labels(track.jumps)}
        fields = {**_table_json(track.table), **events, "variances": track.variances, "info": track.info}
        if forecast is not None:
            fields["forecast"] = _table_json(forecast)
        show_json(fields)
    elif csv:
        cells = track.table.astype(object).where(track.table.notna(), "")
        show_csv(cells.set_axis(plain_labels(track.table.index)))
    else:
        show(repr(track), "" if forecast is None else forecast.to_string(), row_key)


def show_segmentation(result: Segmentation, row_key: str, plot: Path | None, *, json: bool) -> None:
    """Print the changes and the segments, and write their plot if one is wanted."""
    if plot is not None:
        _save_plot(result.plot(), plot)
    segments = result.segments
    segments = segments.assign(start=plain_labels(segments["start"]), end=plain_labels(segments["end"]))
    if json:
        changes = {"changes": plain_labels(result.changes), "positions": result.positions}
        show_json({**changes, "segments": segments.to_dict("records"), "info": result.info})
        return
    if len(result.info["columns"]) == 1:
        segments = segments.drop(columns="variable")
    if not result.info.get("trend"):
        segments = segments.drop(columns="slope")
    show(repr(result), segments.to_string(index=False, float_format="{:.6g}".format), row_key)


def _save_plot(figure: "Figure", path: Path) -> None:
    figure.savefig(path.expanduser(), dpi=130)
    tell(f"Wrote the plot to {path}")


def _table_json(table: pd.DataFrame) -> dict[str, object]:
    return {"rows": plain_labels(table.index), "columns": table.to_dict("list")}


# Standard input as it comes


def follow_track(feed: "Feed", options: Mapping[str, Any], *, json: bool) -> None:
    """Print the filtered level and trend after each row."""
    track = streams.track(feed.history, smooth=False, **options)
    show_as_they_come(follow_level(track, feed.rows), as_json=json)


def follow_changepoints(feed: "Feed", options: Mapping[str, Any], *, json: bool) -> None:
    """Print where the current segment began after each row, and announce each change once."""
    if options.get("method", "robust") == "robust":
        options = {"trend": True, **options}  # The first rows cannot show that no trend will come.
    segmentation = streams.changepoints(feed.history, **options)
    show_as_they_come(follow_changes(segmentation, feed.rows), as_json=json)


class Feed:
    """Standard input as a table of `history`, which settles how to read it, and then as one row at a time."""

    def __init__(self, flags: ReadFlags, columns: WantedColumns, live: LiveFlags, timing: TimeFlags) -> None:
        warmup = checked_count("--warmup", _DEFAULT_WARMUP if live.warmup is None else live.warmup, 10)
        self._date_order = timing.dates
        self._lines = enumerate(_standard_input(flags.encoding), 1)
        self._options = Options.checked(**vars(flags) | {"encoding": "utf-8", "columns": columns})
        head = self._take_lines(warmup + (1 if flags.header is None else flags.header))
        while True:  # Titles and skipped lines are not rows, and only reading shows how many there are.
            self.history, notes = read_delimited("".join(head).encode(), self._options)
            more = self._take_lines(warmup - len(self.history))
            if not more:
                break
            head += more

        self._sep = notes.get("sep")
        self._header = self._split(head[notes["header"] - 1]) if "header" in notes else None
        titles = self._header or [""] * len(self._split(next(filter(str.strip, head))))
        self._names = [title or f"V{position}" for position, title in enumerate(titles, 1)]
        # With only whole numbers so far, the decimal mark is still open.
        cells = [cell for line in head for cell in self._split(line)]
        self._decimal = notes["decimal"] if notes["decimal"] in spelling.proved_decimal_marks(cells) else None

    def rows(self, history: TimeSeries) -> Iterator[LiveRow]:
        """The rows of the history, then each later one. A line that cannot be read is told of, and the rest go on."""
        if REVERSED in history.info["notes"]:
            raise DataError("--follow needs the oldest row first, but these rows come newest first.")
        yield from map(LiveRow, history.index, history.values, history.gaps.tolist())

        has_times, last_time, position = bool(history.info["time"]), history.times[-1:], len(history.index)
        for number, line in self._lines:
            cells = self._split(line)
            if cells == self._header or (not any(cells) and len(self._names) > 1):
                continue
            row = LiveRow(position, np.full(len(history.names), np.nan), 1.0)
            try:
                by_name = self._name_cells(cells)
                values = np.array([self._read_number(name, by_name[name], number) for name in history.names])
                row = LiveRow(position, values, 1.0)
                if has_times:
                    time = self._read_time(history, by_name, last_time, number)
                    row = LiveRow(time[0], values, float(history.clock.gaps(last_time.append(time))[0]))
                    last_time = time
            except DataError as error:
                tell(f"Warning: Line {number} is taken as missing. {error}")
                if has_times:  # The next row's gap covers it.
                    continue
            position += 1
            yield row

    def _take_lines(self, count: int) -> list[str]:
        """The next lines, until so many are not blank or the input ends."""
        lines = []
        while count > 0:
            _, line = next(self._lines, (0, ""))
            if not line:
                break
            lines.append(line)
            if line.strip():
                count -= 1
        return lines

    def _split(self, line: str) -> list[str]:
        if self._sep is None:
            return [spelling.tidy(line).strip('"')]
        try:
            reader = csv.reader([line.strip(" \n")], delimiter=self._sep, skipinitialspace=True)
            return [spelling.tidy(cell) for cell in next(reader, [])]
        except csv.Error:
            return [line]

    def _name_cells(self, cells: list[str]) -> dict[str, str]:
        width = len(self._names)
        if len(cells) < width or any(cells[width:]):
            raise DataError(f"It has {plural(len(cells), 'cell')}, but the header has {width}.")
        return dict(zip(self._names, cells, strict=False))

    def _read_number(self, name: str, cell: str, line: int) -> float:
        if cell in spelling.NUMBER_MISSING or cell in self._options.missing:
            return np.nan
        if not spelling.is_number(cell):
            raise DataError(f'Column "{name}" holds "{excerpt(cell)}", which is not a number.')
        context = FileContext(self._options, self._sep, self._decimal, frozenset(), "line", np.array([line]))
        context.notes["decimal"] = self._decimal
        return float(convert_cells(name, np.array([cell], dtype=object), context)[0])

    def _read_time(self, history: TimeSeries, row: Mapping[str, str], last: Times, line: int) -> pd.Index:
        """A row's time as an index of one. It must follow `last`, which is an index of one too."""

        def describe_row(_: int) -> str:
            return f"line {line}"

        cells = {name: row[name] for name in history.info["time"]}
        if last.dtype.kind in "mM":
            labels = join_time_columns(pd.DataFrame([cells], dtype=object), describe_row)
        else:
            numbers = [self._read_number(name, cell, line) for name, cell in cells.items()]
            labels = pd.Index(numbers, name=last.name)
            if numbers[0].is_integer():
                labels = labels.astype(last.dtype)
        time: Times = as_times(labels, self._date_order or history.info["dates"], describe_row)[0]
        try:
            if getattr(last, "tz", None):
                time = time.tz_convert(last.tz)
            is_later = time[0] > last[0]
        except TypeError:
            is_later = False
        if not is_later:
            raise DataError(f"Its time, {format_label(time[0])}, does not follow {format_label(last[0])}.")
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
