"""Read dates and times as people type them. One order of day, month and year must suit the whole column."""

import datetime
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import pandas as pd

from postbayes._data.tables.options import excerpt, option
from postbayes._data.tables.spelling import tidy
from postbayes._errors import DataError

Order = Literal["dmy", "mdy", "ymd"]
ORDERS = ("dmy", "mdy", "ymd")

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:k]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for k in (3, 4, 9)}
_CLOCK = r"(\d\d?)(?::(\d\d)(?::(\d\d(?:[.,]\d+)?))?|(?= ?[ap]\.?m))(?: ?([ap])\.?m\.?)?"
_TIME = re.compile(rf"(?:^|,? (?:at )?|(?<=\d)[t_]){_CLOCK} ?(z|(?:utc|gmt)?(?:[+-]\d\d?(?::?\d\d)?)?)$")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_DAY = re.compile(r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?(?:[-/.,' 年月日]+|$)")
_COMPACT = re.compile(r"((?:1[6-9]|2[01])\d\d)m?(\d\d)(\d\d)?")
_QUARTER = re.compile(r"(?P<year>\d{4})[- ]?q(?P<quarter>[1-4])|q(?P<first>[1-4])[-/ ]?(?P<last>\d{4})")
_WEEK = re.compile(r"(\d{4})-?w(\d\d)")
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?")


def is_date(cell: str) -> bool:
    """Whether a cell is a date or a time of day in some order."""
    return any(_moment(cell, order) is not None for order in ORDERS)


def is_time_of_day(cell: str) -> bool:
    """Whether a cell is a time without a date."""
    return isinstance(_moment(cell, "ymd"), datetime.timedelta)


def read_dates(
    cells: Sequence[str], name: str, order: str | None, place: Callable[[int], str]
) -> tuple[pd.Index, str | None]:
    """The dates, or the times of day, and the order in which they were read if it mattered.

    Args:
        cells: The column as text.
        name: Its name, for messages.
        order: The user's order of day, month and year, or None to find it.
        place: Names the row at a position, as in "row 3".
    """
    if order is not None and order not in ORDERS:
        raise DataError(f'dates must be "dmy", "mdy" or "ymd", not {order!r}.')
    if all(map(_ISO.fullmatch, cells)):
        quick = pd.DatetimeIndex(pd.to_datetime(list(cells), format="ISO8601", errors="coerce"))
        if not quick.hasnans:
            return quick, None

    def fault(row: int) -> str:
        return f'Column "{name}" has "{excerpt(cells[row])}" in {place(row)}'

    readings = {each: _until_fault(cells, each) for each in ([order] if order else ORDERS)}
    whole = {each: found for each, found in readings.items() if len(found) == len(cells)}
    if not whole:
        row = max(map(len, readings.values()))
        why = "is not a date in the order of the others" if is_date(cells[row]) else "is not a date"
        why = f"is not a date with {option('dates', order)}" if order else why
        raise DataError(f"{fault(row)}, which {why}. Write it as in 2024-01-31 or 2024-01-31 14:30.")
    (chosen, moments), *others = _plausible(whole, cells[0]).items()
    for other, rival in others:
        if rival != moments:
            row = next(row for row, moment in enumerate(moments) if moment != rival[row])
            raise DataError(
                f"{fault(row)}, which could be {moments[row]:%d %B %Y} or {rival[row]:%d %B %Y}. Pass "
                f"{option('dates', chosen)} for the first, or {option('dates', other)} for the second."
            )
    kinds = [(type(moment), getattr(moment, "tzinfo", None) is None) for moment in moments]
    if len(set(kinds)) > 1:
        row = next(row for row, kind in enumerate(kinds) if kind != kinds[0])
        raise DataError(
            f'{fault(row)} but "{cells[0]}" first. Give all of them a date, and all or none a zone.'
        )
    if isinstance(moments[0], datetime.timedelta):
        return pd.TimedeltaIndex(moments), None
    in_several_zones = len({moment.utcoffset() for moment in moments}) > 1
    return pd.DatetimeIndex(pd.to_datetime(moments, utc=in_several_zones)), None if others else chosen


def _plausible(readings: dict[str, list[Any]], first: str) -> dict[str, list[Any]]:
    """Settle at which end a year of two digits stands: last as in "31-Jan-24", or where the rows are in order."""
    year_first = {order: each for order, each in readings.items() if order == "ymd"}
    year_last = {order: each for order, each in readings.items() if order != "ymd"}
    if not year_first or not year_last or year_first["ymd"] in year_last.values():
        return readings
    if re.match(r"\s*\d\d[-/. ][a-z]{3}", first, re.IGNORECASE):
        return year_last

    def has_one_in_order(group: dict[str, list[Any]]) -> bool:
        days = [[moment.toordinal() for moment in each] for each in group.values()]
        return any(sorted(each) in (each, each[::-1]) for each in days)

    in_order = [group for group in (year_first, year_last) if has_one_in_order(group)]
    return in_order[0] if len(in_order) == 1 else readings


def _until_fault(cells: Sequence[str], order: str) -> list[Any]:
    found = []
    for cell in cells:
        if (moment := _moment(cell, order)) is None:
            break
        found.append(moment)
    return found


def _moment(cell: str, order: str) -> datetime.datetime | datetime.timedelta | None:
    text = _WEEKDAY.sub("", " ".join(tidy(cell).lstrip("'").casefold().split()))
    time, zone = datetime.timedelta(), None
    try:
        if clock := _TIME.search(text):
            text, time, zone = text[: clock.start()], _time(*clock.groups()[:4]), _zone(clock[5])
            if not text:
                return None if zone else time
            if time > datetime.timedelta(days=1):
                return None
        return datetime.datetime(*_day(text, order), tzinfo=zone) + time
    except (ValueError, OverflowError):
        return None


def _time(hour: str, minute: str | None, second: str | None, half: str | None) -> datetime.timedelta:
    hours, minutes, seconds = int(hour), int(minute or 0), float((second or "0").replace(",", "."))
    if minutes > 59 or seconds >= 61 or (half and hours > 12):
        raise ValueError
    hours = hours % 12 + 12 * (half == "p") if half else hours
    return datetime.timedelta(hours=hours, minutes=minutes, seconds=seconds)


def _zone(text: str) -> datetime.timezone | None:
    if offset := re.search(r"([+-])(\d\d?):?(\d\d)?$", text):
        ahead = datetime.timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return datetime.timezone(ahead if offset[1] == "+" else -ahead)
    return datetime.UTC if text else None


def _day(text: str, order: str) -> tuple[int, int, int]:
    """The year, month and day. The order settles only what the spelling leaves open."""
    if found := _COMPACT.fullmatch(text):
        return int(found[1]), int(found[2]), int(found[3] or 1)
    if found := _QUARTER.fullmatch(text):
        return int(found["year"] or found["last"]), 3 * int(found["quarter"] or found["first"]) - 2, 1
    if found := _WEEK.fullmatch(text):
        return datetime.date.fromisocalendar(int(found[1]), int(found[2]), 1).timetuple()[:3]
    parts = _DAY.findall(text)
    if _DAY.sub("", text) or len(parts) not in (2, 3):
        raise ValueError
    named = [part.isalpha() for part in parts]
    if len(parts) == 2:  # "2024-01", "1/2024", "Jan 2024", or a spreadsheet's "Jan-24"
        year, month = parts if len(parts[0]) == 4 and not named[0] else parts[::-1]
        if len(year) < 4 and not (named[0] and re.search("[-']", text)):
            raise ValueError
        return _year(year), _month(month), 1
    if named[0]:
        order = "mdy"
    elif len(parts[0]) == 4:
        order = "ymd"
    elif named[1] and (order != "ymd" or len(parts[2]) == 4):
        order = "dmy"
    fields = dict(zip(order, parts, strict=True))
    if len(fields["d"]) > 2:
        raise ValueError
    return _year(fields["y"]), _month(fields["m"]), int(fields["d"])


def _year(text: str) -> int:
    """Two digits stand for the latest such year that is at most ten years ahead."""
    if len(text) == 4:
        return int(text)
    if len(text) != 2:
        raise ValueError
    latest = datetime.date.today().year + 10
    return latest - (latest - int(text)) % 100


def _month(text: str) -> int:
    return _MONTHS.get(text) or int(text)
