"""Take a series in any form that users hold it in, and measure its scale in spite of outliers, ties and gaps."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pandas as pd

from postbayes._data.scales import NORMAL_MAD
from postbayes._data.tables import as_table, plain_column
from postbayes._data.tables.options import require_columns
from postbayes._errors import DataError, ModelError, listing, plural
from postbayes._validation import whole_number
from postbayes.streams import _times
from postbayes.streams._times import Clock, Label, Times

REVERSED = "The rows came newest first, and were reversed."

LARGEST_USABLE = 1e100
"""A finite value beyond this is a fault of the sensor, whose square could overflow. It gets no weight."""


class ReadingInfo(TypedDict):
    """What was decided in reading a series. These entries open the `info` of a result."""

    columns: list[str]
    time: list[str]
    dates: str | None
    step: str
    notes: list[str]


@dataclass(frozen=True)
class TimeSeries:
    """A series, oldest row first.

    Attributes:
        values: The numbers, with shape (rows, variables).
        names: The names of the variables.
        index: The labels of the rows.
        times: The labels as increasing numbers or dates or, if they are neither, the positions of the rows.
        clock: How those times pass.
        info: What was decided in reading the series.
    """

    values: np.ndarray
    names: list[str]
    index: pd.Index
    times: pd.Index
    clock: Clock
    info: ReadingInfo

    @property
    def gaps(self) -> np.ndarray:
        """For each row, the number of steps since the row before; 1 for the first."""
        return np.append(1.0, self.clock.gaps(self.times))

    def heading(self) -> str:
        """The first line of a printed result: `flow: 100 rows from 1871 to 1970`."""
        first, last = _times.format_label(self.index[0]), _times.format_label(self.index[-1])
        return f"{', '.join(self.names)}: {plural(len(self.index), 'row')} from {first} to {last}"

    def future(self, count: int) -> tuple[pd.Index, np.ndarray]:
        """The labels of the next rows, and their gaps."""
        try:
            times = self.clock.after(self.times, count)
        except (OverflowError, pd.errors.OutOfBoundsDatetime, pd.errors.OutOfBoundsTimedelta):
            raise ModelError(
                f"{plural(count, 'step')} would pass the last time that the index can hold. Forecast fewer."
            ) from None
        labels: Times = times[1:]
        if isinstance(self.index, pd.PeriodIndex):
            labels = labels.to_period(self.index.freq)
        return labels, self.clock.gaps(times)


class LiveRow(NamedTuple):
    """One row as it arrives: its label, its values, and the number of steps since the row before."""

    label: Label
    values: np.ndarray
    gap: float


LiveRows = Callable[[TimeSeries], Iterable[LiveRow]]
"""Gives every row of a live series from the first, once it is told how the history was read."""


def is_table(data: Any) -> bool:
    """Whether the user's data have named columns or an index, rather than only numbers."""
    return isinstance(data, pd.Series | Mapping | str | os.PathLike) or hasattr(data, "columns")


def as_floats(data: Any, name: str, error: type[Exception] = DataError) -> np.ndarray:
    """Copy the user's numbers into an array of floats, with NaN for None and for what is masked."""
    try:
        array = np.asarray(data)
        if array.dtype.kind in "cmMSU":  # NumPy would turn complex numbers, times and text into floats.
            raise TypeError
        if array.dtype == object:
            return np.where(pd.isna(array), np.nan, array).astype(float)
        if np.ma.isMaskedArray(data):
            return np.ma.filled(data.astype(float), np.nan)
        return np.array(data, float)
    except (TypeError, ValueError, OverflowError):
        raise error(f"{name} must hold real numbers, in rows of equal length, not {data!r:.80}.") from None


def checked_count(name: str, value: Any, least: int) -> int:
    """A setting that must be a whole number, such as the number of steps to forecast."""
    return whole_number("", name, value, least)


def as_series(
    data: Any,
    *,
    columns: str | Sequence[str] | None = None,
    time: str | None = None,
    dates: str | None = None,
) -> TimeSeries:
    """Read an array, a pandas object, a table or a file as a series.

    By default its variables are all the columns of numbers, other than those that tell the time.
    """
    table = as_table(_with_named_columns(data))
    wanted = []
    if columns is not None:
        wanted = [str(name) for name in np.atleast_1d(np.array(columns, dtype=object))]
    require_columns(wanted, list(table))
    time_columns = _times.find_time_columns(table, None if time is None else str(time), wanted)
    others = [name for name in table if name not in time_columns]
    for name in wanted:
        if not _is_numeric(table.loc[:, name]):
            raise DataError(f'Column "{name}" must hold numbers.')
    names = wanted or _numeric_columns(table, others)
    values = np.column_stack(
        [plain_column(table.loc[:, name]).to_numpy(float, na_value=np.nan) for name in names]
    )

    def describe_row(position: int) -> str:
        return f"row {table.index[position]}"

    index, times, date_order = _read_times(table, time_columns, dates, describe_row)
    notes = []
    if _times.is_newest_first(times, describe_row):
        values, index, times = values[::-1], index[::-1], times[::-1]
        notes.append(REVERSED)
    left_out = [name for name in others if name not in names]
    if left_out and not wanted:
        notes.append(f"Left out, as they hold no numbers: {listing(left_out)}.")
    if _times.could_be_serial_dates(times):
        notes.append(
            f'"{times.name}" is kept as numbers. If they are a spreadsheet\'s dates, format them as dates.'
        )

    clock = Clock.of(times)
    info = ReadingInfo(
        columns=names, time=time_columns, dates=date_order, step=clock.describe(times), notes=notes
    )
    return TimeSeries(values, names, index, times, clock, info)


def _with_named_columns(data: Any) -> Any:
    """The user's data in a form that `as_table` takes. Bare numbers and a pandas Series become a DataFrame."""
    if not is_table(data):
        values = as_floats(data, "The series")
        if values.ndim not in (1, 2) or not values.size:
            raise DataError(f"The series must have one row for each time, but its shape is {values.shape}.")
        data = pd.Series(values) if values.ndim == 1 else pd.DataFrame(values)
    if isinstance(data, pd.Series):
        return data.to_frame("value" if data.name is None else str(data.name))
    return data


def _numeric_columns(table: pd.DataFrame, candidates: list[str]) -> list[str]:
    """The candidates that hold numbers. Empty columns are left out, unless there are no others."""
    numeric = [name for name in candidates if _is_numeric(table.loc[:, name])]
    if not numeric:
        raise DataError(f"The table has no column of numbers to follow, only {listing(table.columns)}.")
    not_empty = [name for name in numeric if table.loc[:, name].count()]
    return not_empty or numeric


def _is_numeric(column: pd.Series) -> bool:
    """Whether a column holds numbers. One with a stray word among them is refused, not passed over as labels."""
    if _times.holds_dates(column):
        return False
    return not isinstance(plain_column(column, any_spelling=True).dtype, pd.CategoricalDtype)


def _read_times(
    table: pd.DataFrame, time_columns: list[str], dates: str | None, describe_row: _times.DescribeRow
) -> tuple[pd.Index, pd.Index, str | None]:
    """The labels of a table's rows, their times, and the order of day and month if that mattered."""
    index, date_order = table.index, None
    if time_columns:
        labels = _times.join_time_columns(table.loc[:, time_columns], describe_row)
        times, date_order = _times.as_times(labels, dates, describe_row)
        index = times
    elif index.nlevels == 1 and _times.holds_dates(index):
        times, date_order = _times.as_times(index, dates, lambda position: f"position {position}")
    elif _times.holds_numeric_times(index):
        times, _ = _times.as_times(index, dates, describe_row)
    else:
        times = pd.RangeIndex(len(table))
    if dates is not None and times.dtype.kind != "M":
        raise DataError("dates (--dates) gives the order of day and month, but the series has no dates.")
    return index, times, date_order


def is_usable(values: np.ndarray) -> np.ndarray:
    """Whether each value is neither missing nor absurdly large."""
    return np.abs(values) <= LARGEST_USABLE


def usable_or_nan(values: np.ndarray) -> np.ndarray:
    """The values, with NaN for those that are missing or absurdly large."""
    return np.where(is_usable(values), values, np.nan)


def robust_sd(values: np.ndarray) -> float:
    """The median absolute deviation of the finite values, scaled to estimate a Normal sd; 0 if all are equal.

    Where over half of the values tie, the result is the sd that they would have if all the other deviations
    were of their median size.
    """
    values = values[np.isfinite(values)]
    if not len(values):
        return 0.0
    deviations = np.abs(values - np.median(values))
    nonzero = deviations[deviations > 1e-12 * np.median(np.abs(values))]
    if not len(nonzero):
        return 0.0
    if 2 * len(nonzero) > len(values):
        return NORMAL_MAD * float(np.median(deviations))
    return float(np.median(nonzero) * np.sqrt(len(nonzero) / len(values)))
