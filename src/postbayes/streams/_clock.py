"""Measure the time between rows in steps, where a step is the usual time between them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from postbayes._errors import plural

_SECONDS_A_MONTH = 365.25 / 12 * 86_400


@dataclass(frozen=True)
class Clock:
    """How the times of a series pass.

    Attributes:
        step: The median time between rows: in months, in seconds for other dates, or else in the index's unit.
        in_months: Whether the dates fall on one day of the month, so that all months count as equal.
        frequency: The rule by which pandas continues the dates, if they follow one.
    """

    step: float
    in_months: bool
    frequency: Any

    @classmethod
    def of(cls, times: pd.Index) -> "Clock":
        """The clock of these increasing numbers or dates."""
        in_months, frequency = False, None
        if isinstance(times, pd.DatetimeIndex) and len(times) > 1:
            dates: Any = times
            same_day = (dates.day == dates.day[0]).all() or dates.is_month_end.all()
            in_months = bool(same_day and (np.diff(_numbers(times, True)) > 0).all())
            frequency = times.freq or (None if in_months else _daily_rule(dates))
        gaps = np.diff(_numbers(times, in_months))
        return cls(float(np.quantile(gaps, 0.5, method="lower")) if len(gaps) else 1.0, in_months, frequency)

    def gaps(self, times: pd.Index) -> np.ndarray:
        """The steps from each time to the next."""
        gaps = np.diff(_numbers(times, self.in_months))
        if (
            self.in_months and not gaps.all()
        ):  # Live rows may leave the day of the month that the first kept to.
            gaps = np.diff(_numbers(times, False)) / _SECONDS_A_MONTH
        return gaps / self.step

    def after(self, times: pd.Index, count: int) -> pd.Index:
        """The last of the times, and the next `count`."""
        last: Any = times[-1]
        ahead = self.step * np.arange(count + 1)
        by_calendar = not isinstance(self.frequency, pd.offsets.Tick) if self.frequency else self.in_months
        if by_calendar and getattr(last, "tz", None):
            # A time that a change of the clocks skips is moved on, and one that it repeats is the first.
            local: Any = self.after(pd.DatetimeIndex(times).tz_localize(None), count)[1:]
            found = local.tz_localize(last.tz, ambiguous=np.ones(count, bool), nonexistent="shift_forward")
            found = found.insert(0, last)
        elif self.frequency:
            found = pd.date_range(last, periods=count + 1, freq=self.frequency)
        elif self.in_months:
            at_end = all(each.is_month_end for each in times[-3:])
            found = [
                last + (pd.offsets.MonthEnd(k) if at_end else pd.DateOffset(months=k))
                for k in map(int, ahead)
            ]
        elif times.dtype.kind in "mM":
            found = last + pd.to_timedelta(ahead, unit="s")
        else:
            found = last + ahead.astype(times.dtype.type)
        return pd.Index(found, name=times.name)

    def describe(self, times: pd.Index) -> str:
        """The length of a step, in words."""
        if self.in_months:
            years, months = divmod(int(self.step), 12)
            return plural(int(self.step), "month") if months else plural(years, "year")
        if times.dtype.kind not in "mM":
            return f"{self.step:g}"
        for unit, seconds in (("day", 86_400), ("hour", 3600), ("minute", 60), ("second", 1)):
            if self.step % seconds == 0:
                return plural(int(self.step // seconds), unit)
        return f"{self.step:g} seconds"


def _daily_rule(dates: Any) -> Any:
    """Working days, or a number of calendar days, which a change of the clocks does not upset."""
    days = np.diff(_numbers(dates.tz_localize(None), False)) / 86_400
    usual = np.quantile(days, 0.5, method="lower")
    if usual < 1 or usual % 1:
        return None
    skips_weekends = usual == 1 and days.sum() >= 7 and (dates.day_of_week < 5).all()
    return pd.offsets.BusinessDay() if skips_weekends else pd.DateOffset(days=int(usual))


def _numbers(times: Any, in_months: bool) -> np.ndarray:
    if in_months:
        return np.asarray(12 * times.year + times.month, dtype=float)
    if times.dtype.kind in "mM":
        return np.asarray((times - times[0]) / pd.Timedelta(seconds=1))
    return np.asarray(times - times[0], dtype=float)
