"""Find the times of a table's rows, in a column or in the index, and check that they run one way."""

import datetime
import re
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.tables.columns import label_of
from postbayes._data.tables.options import option, require_columns
from postbayes._data.tables.spelling import is_date, is_number, is_time_of_day, read_dates
from postbayes._errors import DataError, listing, plural

TIME_NAME = re.compile(
    r"(t|ds|ts|time|date|datum|date[ _]?time|time[ _]?stamp|year|month|day|week|period|step|index)([ _]?\(.*\))?",
    re.IGNORECASE,
)
Place = Callable[[int], str]


def time_columns(table: pd.DataFrame, time: str | None, taken: list[str]) -> list[str]:
    """The columns that tell the time: one, a date and a time of day, a year and a month, or none."""
    if time is not None:
        require_columns([time], list(table))
        return [time]
    free = [name for name in table if name not in taken]
    dated = [name for name in free if holds_dates(table.loc[:, name])]
    clocks = [name for name in dated if is_time_of_day(str(table[name].iloc[0]))]
    if len(dated) == 2 and len(clocks) == 1:
        return sorted(dated, key=clocks.__contains__)
    by_name = {name.casefold(): name for name in free}
    if not dated and {"year", "month"} <= by_name.keys():
        return [by_name[name] for name in ("year", "month", "day") if name in by_name]
    has_own_index = table.index.dtype.kind in "mM" or isinstance(table.index, pd.PeriodIndex)
    if has_own_index or (len(free) == 1 and not taken):
        return []
    found = dated or [name for name in free if TIME_NAME.fullmatch(name) and table[name].dtype.kind in "iuf"]
    if len(found) > 1:
        raise DataError(f"{listing(found)} could each be the time. Choose, as in {option('time', found[0])}.")
    return found


def holds_dates(column: "pd.Series | pd.Index") -> bool:
    """Whether most of the first cells are dates or times."""
    if column.dtype.kind in "mM" or isinstance(column.dtype, pd.PeriodDtype):
        return True
    if column.dtype.kind in "iufb":
        return False
    cells = [str(cell) for cell in pd.Series(column).iloc[:50].dropna()]
    return 2 * sum(is_date(cell) and not is_number(cell) for cell in cells) > len(cells)


def counts_time(index: pd.Index) -> bool:
    """Whether an index holds times as numbers: they rise, or its name says so. Others may be mere row numbers."""
    is_named = bool(TIME_NAME.fullmatch(str(index.name))) and index.name != "index"
    return index.dtype.kind in "iuf" and index.is_unique and (is_named or index.is_monotonic_increasing)


def joined(table: pd.DataFrame, place: Place) -> pd.Index:
    """The columns that tell the time, as one."""
    for name in table:
        _require_all(pd.Index(table[name], name=name), place)
    first, *rest = (table[name] for name in table)
    if not rest:
        return pd.Index(
            np.asarray(first) if isinstance(first.dtype, pd.CategoricalDtype) else first, name=first.name
        )
    mark = " " if is_time_of_day(str(rest[0].iloc[0])) else "-"
    parts = [[_text(cell) for cell in column] for column in (first, *rest)]
    return pd.Index([mark.join(cells) for cells in zip(*parts, strict=True)], name=" ".join(table))


def as_times(labels: pd.Index, order: str | None, place: Place) -> tuple[pd.Index, str | None]:
    """Labels as dates, durations or numbers, and the order of day and month if it mattered."""
    _require_all(labels, place)
    if isinstance(labels, pd.PeriodIndex):
        return labels.to_timestamp(), None
    if labels.dtype.kind in "mM":
        return labels, None
    if labels.dtype.kind in "iuf" and not _are_compact_dates(labels):
        values = labels.to_numpy()
        is_narrow = values.dtype.kind in "iu" and values.itemsize < 8  # Its differences would wrap round.
        return pd.Index(values.astype(np.int64) if is_narrow else values, name=labels.name), None
    times, order = read_dates([_text(cell) for cell in labels], str(labels.name or "index"), order, place)
    return times.rename(labels.name), order


def are_serial_dates(times: Any) -> bool:
    """Whether these could count days. Programs count them from different years, so no date is guessed."""
    is_named = re.search("date|datum", str(times.name), re.IGNORECASE)
    return bool(is_named and times.dtype.kind in "iuf" and times.min() > 10_000 and times.max() < 80_000)


def runs_backwards(times: pd.Index, place: Place) -> bool:
    """Whether the newest row comes first. Any other disorder is refused: it is often a slip in one date."""
    forwards, backwards = np.asarray(times[1:] > times[:-1]), np.asarray(times[1:] < times[:-1])
    is_reversed = backwards.sum() > forwards.sum()
    fine = backwards if is_reversed else forwards
    if fine.all():
        return bool(is_reversed)
    row = int(np.argmin(fine)) + 1
    if times.has_duplicates:
        row = int(np.argmax(times.duplicated()))
        raise DataError(
            f"The time {shown(times[row])} comes again in {place(row)}. A series has one row for each time: "
            "remove the repeats, or if the table holds several series, take one at a time."
        )
    raise DataError(
        f"The times are out of order: {shown(times[row])} in {place(row)} follows {shown(times[row - 1])}. "
        "Correct the one that is wrong, or sort the rows by time."
    )


def shown(label: Any) -> str:
    """A row's label as people write it: a date without its midnight, a duration without its 0 days."""
    if isinstance(label, datetime.datetime) and label.tzinfo is None:
        return str(label).removesuffix(" 00:00:00")
    return str(label).removeprefix("0 days ") if isinstance(label, pd.Timedelta) else label_of(label)


def labelled(noun: str, labels: list[Any], most: int = 12) -> str:
    """`2 jumps: 1899, 1913`."""
    more = f" and {len(labels) - most:,} more" if len(labels) > most else ""
    return (
        f"{plural(len(labels), noun)}: {', '.join(map(shown, labels[:most]))}{more}"
        if labels
        else f"No {noun}s"
    )


def plain_labels(labels: Iterable[Any]) -> list[Any]:
    """Labels as plain data: numbers stay numbers, and the rest become text."""
    return [np.array(each).item() if isinstance(each, Real) else shown(each) for each in labels]


def _text(cell: Any) -> str:
    return cell if isinstance(cell, str) else shown(cell)


def _require_all(labels: pd.Index, place: Place) -> None:
    absent = np.asarray(labels.isna())
    if labels.dtype.kind == "f":
        absent = absent | np.isinf(labels.to_numpy(float, na_value=np.nan))
    if absent.any():
        where = place(int(np.argmax(absent)))
        raise DataError(f'"{labels.name or "index"}" has no time in {where}. Fill it in, or remove the row.')


def _are_compact_dates(labels: Any) -> bool:
    """Whether these numbers are dates such as 20240131 or 202401, in a column whose name allows it."""
    named = re.search("date|datum|day|month|period|^time$", str(labels.name), re.IGNORECASE)
    in_range = named and labels.min() >= 160_001 and labels.max() < 22_000_000
    return bool(in_range) and all(is_date(label_of(cell)) for cell in labels)
