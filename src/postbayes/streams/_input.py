"""Take a series in any form that users hold it in: an array, a pandas object, a table or a file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.tables import as_table, plain_column
from postbayes._data.tables.options import require_columns
from postbayes._errors import DataError, ModelError, listing, plural
from postbayes.streams import _times
from postbayes.streams._clock import Clock

REVERSED = "The rows came newest first, and were reversed."


@dataclass(frozen=True)
class Rows:
    """A series, oldest row first.

    Attributes:
        values: One column for each variable.
        names: Their names.
        index: The labels of the rows.
        times: The same as increasing numbers or dates, or else their positions.
        clock: How those times pass.
        info: What was decided in reading them.
    """

    values: np.ndarray
    names: list[str]
    index: pd.Index
    times: pd.Index
    clock: Clock
    info: dict[str, Any] = field(default_factory=dict)

    @property
    def gaps(self) -> np.ndarray:
        """The steps since the row before."""
        return np.append(1.0, self.clock.gaps(self.times))

    def heading(self) -> str:
        """`flow: 100 rows from 1871 to 1970`."""
        span = f"from {_times.shown(self.index[0])} to {_times.shown(self.index[-1])}"
        return f"{', '.join(self.names)}: {plural(len(self.index), 'row')} {span}"

    def future(self, count: int) -> tuple[pd.Index, np.ndarray]:
        """The labels of the next rows, and their gaps."""
        try:
            times = self.clock.after(self.times, count)
        except (OverflowError, pd.errors.OutOfBoundsDatetime, pd.errors.OutOfBoundsTimedelta):
            raise ModelError(
                f"{plural(count, 'step')} would pass the last time that the index can hold. Forecast fewer."
            ) from None
        labels: Any = times[1:]
        if isinstance(self.index, pd.PeriodIndex):
            labels = labels.to_period(self.index.freq)
        return labels, self.clock.gaps(times)


def is_table(data: Any) -> bool:
    """Whether this has named columns or an index, rather than only numbers."""
    return isinstance(data, pd.Series | Mapping | str | os.PathLike) or hasattr(data, "columns")


def numbers(data: Any, name: str, error: type[Exception] = DataError) -> np.ndarray:
    """A private array of floats, with NaN for None and for what is masked."""
    try:
        if np.iscomplexobj(data) or np.asarray(data).dtype.kind in "mMSU":
            raise TypeError
        if np.asarray(data).dtype == object:
            data = np.where(pd.isna(np.asarray(data)), np.nan, np.asarray(data))
        return (
            np.ma.filled(data.astype(float), np.nan) if np.ma.isMaskedArray(data) else np.array(data, float)
        )
    except (TypeError, ValueError, OverflowError):
        raise error(f"{name} must hold real numbers, in rows of equal length, not {data!r:.80}.") from None


def setting(name: str, value: Any, low: float, high: float = np.inf) -> float:
    """A setting that must be a number strictly between two limits."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low < float(value) < high:
        limits = f"above {low:g}" if high == np.inf else f"between {low:g} and {high:g}"
        raise ModelError(f"{name} must be a number {limits}, not {value!r}.")
    return float(value)


def count(name: str, value: Any, least: int) -> int:
    """A setting that must be a whole number."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ModelError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def as_rows(
    data: Any,
    *,
    columns: str | Sequence[str] | None = None,
    time: str | None = None,
    dates: str | None = None,
) -> Rows:
    """The user's series. By default its variables are all the numeric columns but those of the time."""
    if not is_table(data):
        values = numbers(data, "The series")
        if values.ndim not in (1, 2) or not values.size:
            raise DataError(f"The series must have one row for each time, but its shape is {values.shape}.")
        data = pd.Series(values) if values.ndim == 1 else pd.DataFrame(values)
    if isinstance(data, pd.Series):
        data = data.to_frame("value" if data.name is None else str(data.name))
    table = as_table(data)
    wanted = [] if columns is None else [str(each) for each in np.atleast_1d(np.array(columns, dtype=object))]
    require_columns(wanted, list(table))
    timing = _times.time_columns(table, None if time is None else str(time), wanted)
    others = [name for name in table if name not in timing]
    names = wanted or [name for name in others if _is_numeric(table.loc[:, name])]
    names = wanted or [name for name in names if table.loc[:, name].count()] or names
    if not names:
        raise DataError(f"The table has no column of numbers to follow, only {listing(table.columns)}.")
    for name in wanted:
        if not _is_numeric(table.loc[:, name]):
            raise DataError(f'Column "{name}" must hold numbers.')
    values = np.column_stack(
        [plain_column(table.loc[:, name]).to_numpy(float, na_value=np.nan) for name in names]
    )

    def place(row: int) -> str:
        return f"row {table.index[row]}"

    index, times, order = table.index, pd.RangeIndex(len(table)), None
    if timing:
        index, order = _times.as_times(_times.joined(table.loc[:, timing], place), dates, place)
        times = index
    elif index.nlevels == 1 and _times.holds_dates(index):
        times, order = _times.as_times(index, dates, lambda row: f"position {row}")
    elif _times.counts_time(index):
        times = _times.as_times(index, dates, place)[0]
    if dates is not None and times.dtype.kind != "M":
        raise DataError("dates (--dates) gives the order of day and month, but the series has no dates.")

    notes = []
    if _times.runs_backwards(times, place):
        values, index, times = values[::-1], index[::-1], times[::-1]
        notes.append(REVERSED)
    if not wanted and (unused := [name for name in others if name not in names]):
        notes.append(f"Left out, as they hold no numbers: {listing(unused)}.")
    if _times.are_serial_dates(times):
        notes.append(
            f'"{times.name}" is kept as numbers. If they are a spreadsheet\'s dates, format them as dates.'
        )
    clock = Clock.of(times)
    info = {"columns": names, "time": timing, "dates": order, "step": clock.describe(times), "notes": notes}
    return Rows(values, names, index, times, clock, info)


def _is_numeric(column: pd.Series) -> bool:
    """Numbers with a stray word in them are refused, rather than passed over as labels."""
    if _times.holds_dates(column):
        return False
    return not isinstance(plain_column(column, any_spelling=True).dtype, pd.CategoricalDtype)
