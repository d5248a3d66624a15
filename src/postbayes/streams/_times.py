"""The times of a series: find them in a table, check their order, measure their steps, and continue them."""

import datetime
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from postbayes._data.tables.columns import label_of
from postbayes._data.tables.options import option, require_columns
from postbayes._data.tables.spelling import is_date, is_number, is_time_of_day, read_dates
from postbayes._errors import DataError, listing, plural

Label: TypeAlias = Any
"""A row's label in a pandas index: a number, a date, a duration or text."""

Times: TypeAlias = Any
"""A pandas index of numbers, dates or durations. Which methods it has depends on its dtype."""

DescribeRow: TypeAlias = Callable[[int], str]
"""A function that says where a position is, for a message: "row 3" or "line 5"."""

_TIME_NAME = re.compile(
    r"(t|ds|ts|time|date|datum|date[ _]?time|time[ _]?stamp|year|month|day|week|period|step|index)([ _]?\(.*\))?",
    re.IGNORECASE,
)
_SECONDS_PER_DAY = 86_400
_SECONDS_PER_MONTH = 365.25 / 12 * _SECONDS_PER_DAY


# Finding and reading the times


def find_time_columns(table: pd.DataFrame, time: str | None, variables: list[str]) -> list[str]:
    """The columns that tell the time: one, a date and a time of day, a year and a month, or none.

    `time` is the user's choice, if there is one, and `variables` are the columns that the user wants followed.
    """
    if time is not None:
        require_columns([time], list(table))
        return [time]
    free = [name for name in table if name not in variables]
    dated = [name for name in free if holds_dates(table.loc[:, name])]
    times_of_day = [name for name in dated if is_time_of_day(str(table[name].iloc[0]))]
    if len(dated) == 2 and len(times_of_day) == 1:
        return sorted(dated, key=lambda name: name in times_of_day)
    by_folded_name = {name.casefold(): name for name in free}
    if not dated and {"year", "month"} <= by_folded_name.keys():
        return [by_folded_name[part] for part in ("year", "month", "day") if part in by_folded_name]

    is_only_column = len(free) == 1 and not variables
    if _has_time_dtype(table.index) or is_only_column:
        return []
    named_as_time = [name for name in free if _TIME_NAME.fullmatch(name) and table[name].dtype.kind in "iuf"]
    candidates = dated or named_as_time
    if len(candidates) > 1:
        raise DataError(
            f"{listing(candidates)} could each be the time. Choose, as in {option('time', candidates[0])}."
        )
    return candidates


def holds_dates(column: "pd.Series | pd.Index") -> bool:
    """Whether most of a column's first cells are dates or times."""
    if _has_time_dtype(column):
        return True
    if column.dtype.kind in "iufb":
        return False
    cells = [str(cell) for cell in pd.Series(column).iloc[:50].dropna()]
    dates = sum(is_date(cell) and not is_number(cell) for cell in cells)
    return 2 * dates > len(cells)


def holds_numeric_times(index: pd.Index) -> bool:
    """Whether an index holds times as numbers: they rise, or its name says so. Others may be mere row numbers."""
    is_named = bool(_TIME_NAME.fullmatch(str(index.name))) and index.name != "index"
    return index.dtype.kind in "iuf" and index.is_unique and (is_named or index.is_monotonic_increasing)


def join_time_columns(table: pd.DataFrame, describe_row: DescribeRow) -> pd.Index:
    """Join the columns that tell the time into one index of labels."""
    for name in table:
        _require_every_time(pd.Index(table[name], name=name), describe_row)
    columns = [table[name] for name in table]
    if len(columns) == 1:
        column = columns[0]
        is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
        return pd.Index(np.asarray(column) if is_categorical else column, name=column.name)
    separator = " " if is_time_of_day(str(columns[1].iloc[0])) else "-"
    texts = [[_as_text(cell) for cell in column] for column in columns]
    return pd.Index([separator.join(cells) for cells in zip(*texts, strict=True)], name=" ".join(table))


def as_times(labels: pd.Index, order: str | None, describe_row: DescribeRow) -> tuple[pd.Index, str | None]:
    """Read labels as dates, durations or numbers. The order of day and month comes back too, if it mattered."""
    _require_every_time(labels, describe_row)
    if isinstance(labels, pd.PeriodIndex):
        return labels.to_timestamp(), None
    if labels.dtype.kind in "mM":
        return labels, None
    if labels.dtype.kind in "iuf" and not _are_compact_dates(labels):
        values = labels.to_numpy()
        # Differences of narrow integers would wrap round.
        if values.dtype.kind in "iu" and values.itemsize < 8:
            values = values.astype(np.int64)
        return pd.Index(values, name=labels.name), None
    texts = [_as_text(label) for label in labels]
    times, order = read_dates(texts, str(labels.name or "index"), order, describe_row)
    return times.rename(labels.name), order


def could_be_serial_dates(times: Times) -> bool:
    """Whether these numbers could count days. Programs count from different years, so no date is guessed."""
    is_named = re.search("date|datum", str(times.name), re.IGNORECASE)
    return bool(is_named and times.dtype.kind in "iuf" and times.min() > 10_000 and times.max() < 80_000)


def is_newest_first(times: pd.Index, describe_row: DescribeRow) -> bool:
    """Whether the times fall throughout. Any other disorder is refused, as it is often a slip in one date."""
    rises = np.asarray(times[1:] > times[:-1])
    falls = np.asarray(times[1:] < times[:-1])
    is_reversed = bool(falls.sum() > rises.sum())
    is_in_order = falls if is_reversed else rises
    if is_in_order.all():
        return is_reversed
    if times.has_duplicates:
        row = int(np.argmax(times.duplicated()))
        raise DataError(
            f"The time {format_label(times[row])} comes again in {describe_row(row)}. A series has one row for "
            "each time: remove the repeats, or if the table holds several series, take one at a time."
        )
    row = int(np.argmin(is_in_order)) + 1
    raise DataError(
        f"The times are out of order: {format_label(times[row])} in {describe_row(row)} follows "
        f"{format_label(times[row - 1])}. Correct the one that is wrong, or sort the rows by time."
    )


def _has_time_dtype(column: "pd.Series | pd.Index") -> bool:
    return column.dtype.kind in "mM" or isinstance(column.dtype, pd.PeriodDtype)


def _require_every_time(labels: pd.Index, describe_row: DescribeRow) -> None:
    """Refuse a missing or an infinite time."""
    is_missing = np.asarray(labels.isna())
    if labels.dtype.kind == "f":
        is_missing = is_missing | np.isinf(labels.to_numpy(float, na_value=np.nan))
    if is_missing.any():
        where = describe_row(int(np.argmax(is_missing)))
        raise DataError(f'"{labels.name or "index"}" has no time in {where}. Fill it in, or remove the row.')


def _are_compact_dates(labels: Times) -> bool:
    """Whether these numbers are dates such as 20240131 or 202401, in a column whose name allows it."""
    if not re.search("date|datum|day|month|period|^time$", str(labels.name), re.IGNORECASE):
        return False
    is_in_range = labels.min() >= 160_001 and labels.max() < 22_000_000
    return bool(is_in_range) and all(is_date(label_of(label)) for label in labels)


# Writing labels


def format_label(label: Label) -> str:
    """A row's label as people write it: a date without its midnight, a duration without its 0 days."""
    if isinstance(label, datetime.datetime) and label.tzinfo is None:
        return str(label).removesuffix(" 00:00:00")
    if isinstance(label, pd.Timedelta):
        return str(label).removeprefix("0 days ")
    return label_of(label)


def list_events(noun: str, labels: list[Label], most: int = 12) -> str:
    """A line that counts some events and gives the labels of the first: `2 jumps: 1899, 1913`."""
    if not labels:
        return f"No {noun}s"
    line = f"{plural(len(labels), noun)}: {', '.join(map(format_label, labels[:most]))}"
    if len(labels) > most:
        line += f" and {len(labels) - most:,} more"
    return line


def plain_labels(labels: Iterable[Label]) -> list[float | str]:
    """Labels as data for JSON: numbers stay numbers, and the rest become text."""
    return [np.array(label).item() if isinstance(label, Real) else format_label(label) for label in labels]


def _as_text(cell: Label) -> str:
    return cell if isinstance(cell, str) else format_label(cell)


# Measuring and continuing the times


@dataclass(frozen=True)
class Clock:
    """How the times of a series pass. Time is measured in steps, and a step is the usual time between rows.

    Attributes:
        step: The median time between rows: in months, in seconds for other dates, or else in the index's unit.
        in_months: Whether the dates fall on one day of the month, so that all months count as equal.
        frequency: The rule by which pandas continues the dates, if they follow one.
    """

    step: float
    in_months: bool
    frequency: pd.offsets.BaseOffset | None

    @classmethod
    def of(cls, times: Times) -> "Clock":
        """The clock of these increasing numbers or dates."""
        if len(times) < 2:
            return cls(1.0, False, None)
        in_months, frequency = False, None
        if isinstance(times, pd.DatetimeIndex):
            in_months = _is_monthly(times)
            frequency = times.freq
            if not frequency and not in_months:
                frequency = _daily_frequency(times)
        intervals = _months_between(times) if in_months else _time_between(times)
        return cls(_lower_median(intervals), in_months, frequency)

    def gaps(self, times: Times) -> np.ndarray:
        """The number of steps from each time to the next."""
        if not self.in_months:
            return _time_between(times) / self.step
        months = _months_between(times)
        if not months.all():  # Live rows may leave the day of the month that the first rows kept to.
            months = _time_between(times) / _SECONDS_PER_MONTH
        return months / self.step

    def after(self, times: Times, count: int) -> pd.Index:
        """The last of the times, followed by the next `count`."""
        last = times[-1]
        offsets = self.step * np.arange(count + 1)
        if self._follows_calendar() and getattr(last, "tz", None):
            future = self._after_in_local_time(times, count)
        elif self.frequency:
            future = pd.date_range(last, periods=count + 1, freq=self.frequency)
        elif self.in_months and all(time.is_month_end for time in times[-3:]):
            future = [last + pd.offsets.MonthEnd(int(months)) for months in offsets]
        elif self.in_months:
            future = [last + pd.DateOffset(months=int(months)) for months in offsets]
        elif times.dtype.kind in "mM":
            future = last + pd.to_timedelta(offsets, unit="s")
        else:
            future = last + offsets.astype(times.dtype.type)
        return pd.Index(future, name=times.name)

    def describe(self, times: Times) -> str:
        """The length of a step, in words."""
        if self.in_months:
            years, months = divmod(int(self.step), 12)
            return plural(int(self.step), "month") if months else plural(years, "year")
        if times.dtype.kind not in "mM":
            return f"{self.step:g}"
        for unit, seconds in (("day", _SECONDS_PER_DAY), ("hour", 3600), ("minute", 60), ("second", 1)):
            if self.step % seconds == 0:
                return plural(int(self.step // seconds), unit)
        return f"{self.step:g} seconds"

    def _follows_calendar(self) -> bool:
        """Whether a step is so many days or months, rather than a fixed duration."""
        if self.frequency:
            return not isinstance(self.frequency, pd.offsets.Tick)
        return self.in_months

    def _after_in_local_time(self, times: Times, count: int) -> pd.Index:
        """Continue dates that have a time zone, at the same time of day.

        A time that a change of the clocks skips is moved on, and one that it repeats is taken as the first.
        """
        last = times[-1]
        naive: Times = self.after(pd.DatetimeIndex(times).tz_localize(None), count)[1:]
        future = naive.tz_localize(last.tz, ambiguous=np.ones(count, bool), nonexistent="shift_forward")
        return future.insert(0, last)


def _is_monthly(dates: Times) -> bool:
    """Whether the dates are in different months, and all on one day of the month or all on its last."""
    is_same_day = (dates.day == dates.day[0]).all() or dates.is_month_end.all()
    return bool(is_same_day and (_months_between(dates) > 0).all())


def _daily_frequency(dates: Times) -> pd.offsets.BaseOffset | None:
    """Working days, or a number of calendar days, which a change of the clocks does not upset. Otherwise None."""
    days = _time_between(dates.tz_localize(None)) / _SECONDS_PER_DAY
    usual = _lower_median(days)
    if usual < 1 or not usual.is_integer():
        return None
    skips_weekends = usual == 1 and days.sum() >= 7 and (dates.day_of_week < 5).all()
    return pd.offsets.BusinessDay() if skips_weekends else pd.DateOffset(days=int(usual))


def _months_between(dates: Times) -> np.ndarray:
    return np.diff(np.asarray(12 * dates.year + dates.month, dtype=float))


def _time_between(times: Times) -> np.ndarray:
    """The time from each row to the next: in seconds for dates and durations, or else in the index's unit."""
    elapsed = times - times[0]
    if times.dtype.kind in "mM":
        return np.diff(np.asarray(elapsed / pd.Timedelta(seconds=1)))
    return np.diff(np.asarray(elapsed, dtype=float))


def _lower_median(intervals: np.ndarray) -> float:
    """A median that is one of the intervals, and never the mean of two."""
    return float(np.quantile(intervals, 0.5, method="lower"))
