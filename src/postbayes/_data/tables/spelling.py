"""How people write missing values, numbers and dates in a cell."""

import datetime
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import numpy as np
import pandas as pd

from postbayes._data.tables.options import excerpt, option
from postbayes._errors import DataError

ALWAYS_MISSING = frozenset(
    {"", "NaN", "nan", "<NA>", "\\N", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
    | {"#SPILL!", "#CALC!", "#ERROR!", "#NV", "#WERT!", "#BEZUG!", "#ZAHL!", "#N/D", "#VALEUR!", "#¡DIV/0!"}
)
"""Cells that are missing in any column: no one uses them as labels."""

MAYBE_MISSING = frozenset({"NA", "N/A", "n/a", "NULL", "null"})
"""Cells that are missing among numbers, but may be labels in text: NA is also Namibia."""

NUMBER_MISSING = (
    ALWAYS_MISSING
    | MAYBE_MISSING
    | {"na", "N.A.", "n.a.", "NAN", "-nan", "Null", "None", "none", "missing", "Missing", "MISSING"}
    | {"-", "--", "–", "—", ".", "..", "?"}
)
"""Cells that are missing in a column of numbers or of booleans."""

EXACT_INTEGERS = 2**53
"""A float holds every whole number up to this size. Longer identifiers would be rounded."""

_PADDING = " \t\n\r\v\f\0\u00a0\u2007\u2009\u202f\u3000\u200b\ufeff"


def tidy(text: str) -> str:
    """Remove a cell's padding, and bring its accents to one form."""
    text = text.strip(_PADDING)
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def label_of(value: object) -> str:
    """A value as a label. Whole numbers lose their point, so that 308.0 and 308 are one label."""
    if isinstance(value, float | np.floating) and float(value).is_integer() and abs(value) < 1e16:
        return str(int(value))
    return str(value)


# Numbers


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    """The pattern of a number with this decimal mark. Spaces or apostrophes may part the thousands too."""
    grouped = rf"[1-9]\d{{0,2}}(?P<mark>[{thousands} '])(?:\d{{3}}(?P=mark))*\d{{3}}"
    if thousands == ",":
        grouped += r"|[1-9]\d?(?:,\d\d)+,\d{3}"  # lakhs and crores
    digits = rf"(?:\d++|{grouped})(?:[{decimal}]\d*+)?|[{decimal}]\d++"
    return re.compile(rf"[+-]?(?:(?:{digits})(?:e[+-]?\d++)?|inf|infinity)", re.ASCII | re.IGNORECASE)


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_TO_PYTHON = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
_TO_ASCII = str.maketrans("０１２３４５６７８９．，－＋−–’\u00a0\u2009\u202f", "0123456789.,-+--'   ")
_UNITS = "$€£¥₹%"
_WITH_UNIT = re.compile(rf"([+-]?)([{_UNITS}]) ?(.+)|(.+?) ?([{_UNITS}])")
_DECORATED_NUMBER = re.compile(
    rf"[<>≤≥~≈(]?=? ?[+-]?[{_UNITS}]? ?([.,]?\d[\d.,]*+)"
    rf"(?:[)*+?-]{{1,3}}| ?[{_UNITS}℃]| ?[a-zµμ°/][a-zA-Z²³/]{{0,5}}| [A-Z]{{1,3}})?"
)


def split_unit(cell: str) -> tuple[str, str]:
    """Part a cell from its currency or percent sign, and write its digits and signs in ASCII."""
    if not cell.isascii():
        cell = cell.translate(_TO_ASCII)
    elif "$" not in cell and "%" not in cell:
        return cell, ""
    match = _WITH_UNIT.fullmatch(cell)
    if match is None:
        return cell, ""
    sign, unit_before, digits_after, digits_before, unit_after = match.groups()
    if unit_before:
        return sign + digits_after, unit_before
    return digits_before, unit_after


def plain_digits(cell: str, decimal: str) -> str | None:
    """The number in a cell as Python spells it, or None if it is no number under this decimal mark."""
    return cell.translate(_TO_PYTHON[decimal]) if _NUMBER[decimal].fullmatch(cell) else None


def is_number(cell: str) -> bool:
    """Whether a cell is a number under either decimal mark."""
    digits, _ = split_unit(cell)
    return bool(_NUMBER["."].fullmatch(digits) or _NUMBER[","].fullmatch(digits))


def is_decorated_number(cell: str) -> bool:
    """Whether a cell is a number with something stuck to it: "<0.5", "(20)", "20-", "3.1*", "12 kg"."""
    match = _DECORATED_NUMBER.fullmatch(cell.translate(_TO_ASCII))
    return match is not None and is_number(match[1])


def proved_decimal_marks(cells: Iterable[str]) -> set[str]:
    """The decimal marks that some cell can only be read with: "1,5" proves the comma, "1,500" nothing."""
    proved = set()
    for cell in cells:
        digits, _ = split_unit(cell)
        suitable = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(digits)]
        if len(suitable) == 1:
            proved.update(suitable)
    return proved


# Dates and times

DateOrder = Literal["dmy", "mdy", "ymd"]
_DATE_ORDERS = ("dmy", "mdy", "ymd")

_Moment = datetime.datetime | datetime.timedelta
"""A date with its time, or a time of day alone."""

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    name[:length]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, 9)
}
_CLOCK = r"(\d\d?)(?::(\d\d)(?::(\d\d(?:[.,]\d+)?))?|(?= ?[ap]\.?m))(?: ?([ap])\.?m\.?)?"
_TIME = re.compile(rf"(?:^|,? (?:at )?|(?<=\d)[t_]){_CLOCK} ?(z|(?:utc|gmt)?(?:[+-]\d\d?(?::?\d\d)?)?)$")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_DATE_PART = re.compile(r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?(?:[-/.,' 年月日]+|$)")
_COMPACT_DATE = re.compile(r"((?:1[6-9]|2[01])\d\d)m?(\d\d)(\d\d)?")
_QUARTER = re.compile(r"(?P<year>\d{4})[- ]?q(?P<quarter>[1-4])|q(?P<first>[1-4])[-/ ]?(?P<last>\d{4})")
_WEEK = re.compile(r"(\d{4})-?w(\d\d)")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?")


def is_date(cell: str) -> bool:
    """Whether a cell is a time of day, or a date in some order of day, month and year."""
    return any(_parse_moment(cell, order) is not None for order in _DATE_ORDERS)


def is_time_of_day(cell: str) -> bool:
    """Whether a cell is a time without a date."""
    return isinstance(_parse_moment(cell, "ymd"), datetime.timedelta)


def read_dates(
    cells: Sequence[str], name: str, order: str | None, place: Callable[[int], str]
) -> tuple[pd.Index, str | None]:
    """Read a column of dates, or of times of day. One order of day, month and year must suit all its cells.

    Args:
        cells: The column as text.
        name: The column's name, for messages.
        order: The user's order of day, month and year, or None to find it.
        place: Names the row at a position, as in "row 3".

    Returns:
        The dates or times, and the order in which they were read if it mattered.
    """
    if order is not None and order not in _DATE_ORDERS:
        raise DataError(f'dates must be "dmy", "mdy" or "ymd", not {order!r}.')
    if all(map(_ISO_DATE.fullmatch, cells)):
        index = pd.DatetimeIndex(pd.to_datetime(list(cells), format="ISO8601", errors="coerce"))
        if not index.hasnans:
            return index, None

    def quote(row: int) -> str:
        return f'Column "{name}" has "{excerpt(cells[row])}" in {place(row)}'

    readings = _drop_implausible_years(_complete_readings(cells, order, quote), cells[0])
    (chosen, moments), *rivals = readings.items()
    for rival_order, rival_moments in rivals:
        for row, (moment, rival) in enumerate(zip(moments, rival_moments, strict=True)):
            if moment != rival:
                raise DataError(
                    f"{quote(row)}, which could be {moment:%d %B %Y} or {rival:%d %B %Y}. Pass "
                    f"{option('dates', chosen)} for the first, or {option('dates', rival_order)} for the second."
                )

    kinds = [(type(moment), getattr(moment, "tzinfo", None) is None) for moment in moments]
    for row, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise DataError(
                f'{quote(row)} but "{cells[0]}" first. Give all of them a date, and all or none a zone.'
            )
    dates = _only_dates(moments)
    if not dates:
        return pd.TimedeltaIndex(moments), None
    in_several_zones = len({date.utcoffset() for date in dates}) > 1
    return pd.DatetimeIndex(pd.to_datetime(dates, utc=in_several_zones)), None if rivals else chosen


def _complete_readings(
    cells: Sequence[str], order: str | None, quote: Callable[[int], str]
) -> dict[str, list[_Moment]]:
    """Read the cells in each order that suits them all. If none does, name the cell that the best order fails at."""
    candidates = [order] if order else _DATE_ORDERS
    readings = {candidate: _parse_until_failure(cells, candidate) for candidate in candidates}
    complete = {candidate: moments for candidate, moments in readings.items() if len(moments) == len(cells)}
    if complete:
        return complete
    row = max(map(len, readings.values()))
    if order:
        problem = f"is not a date with {option('dates', order)}"
    elif is_date(cells[row]):
        problem = "is not a date in the order of the others"
    else:
        problem = "is not a date"
    raise DataError(f"{quote(row)}, which {problem}. Write it as in 2024-01-31 or 2024-01-31 14:30.")


def _drop_implausible_years(readings: dict[str, list[_Moment]], first_cell: str) -> dict[str, list[_Moment]]:
    """Settle at which end a year of two digits stands: last as in "31-Jan-24", or where the rows are in order."""
    year_first = {order: moments for order, moments in readings.items() if order == "ymd"}
    year_last = {order: moments for order, moments in readings.items() if order != "ymd"}
    if not year_first or not year_last or year_first["ymd"] in year_last.values():
        return readings
    if re.match(r"\s*\d\d[-/. ][a-z]{3}", first_cell, re.IGNORECASE):
        return year_last
    in_order = [group for group in (year_first, year_last) if any(map(_are_in_order, group.values()))]
    return in_order[0] if len(in_order) == 1 else readings


def _are_in_order(moments: list[_Moment]) -> bool:
    """Whether the days never fall, or never rise."""
    days = [date.toordinal() for date in _only_dates(moments)]
    return sorted(days) in (days, days[::-1])


def _only_dates(moments: list[_Moment]) -> list[datetime.datetime]:
    return [moment for moment in moments if isinstance(moment, datetime.datetime)]


def _parse_until_failure(cells: Sequence[str], order: str) -> list[_Moment]:
    moments = []
    for cell in cells:
        moment = _parse_moment(cell, order)
        if moment is None:
            break
        moments.append(moment)
    return moments


def _parse_moment(cell: str, order: str) -> _Moment | None:
    """Parse a date, a time of day or both. The parsers below raise `ValueError` for what is neither."""
    text = " ".join(tidy(cell).lstrip("'").casefold().split())
    text = _WEEKDAY.sub("", text)
    time, zone = datetime.timedelta(), None
    clock = _TIME.search(text)
    try:
        if clock:
            hour, minute, second, half_of_day, zone_text = clock.groups()
            time, zone = _parse_time(hour, minute, second, half_of_day), _parse_zone(zone_text)
            text = text[: clock.start()]
            if not text:
                return None if zone else time
            if time > datetime.timedelta(days=1):
                return None
        return datetime.datetime(*_parse_date(text, order), tzinfo=zone) + time
    except (ValueError, OverflowError):
        return None


def _parse_time(
    hour: str, minute: str | None, second: str | None, half_of_day: str | None
) -> datetime.timedelta:
    hours, minutes = int(hour), int(minute or 0)
    seconds = float((second or "0").replace(",", "."))
    if minutes > 59 or seconds >= 61 or (half_of_day and hours > 12):
        raise ValueError
    if half_of_day == "a":
        hours = hours % 12
    elif half_of_day == "p":
        hours = hours % 12 + 12
    return datetime.timedelta(hours=hours, minutes=minutes, seconds=seconds)


def _parse_zone(text: str) -> datetime.timezone | None:
    offset = re.search(r"([+-])(\d\d?):?(\d\d)?$", text)
    if offset is None:
        return datetime.UTC if text else None
    sign, hours, minutes = offset.groups()
    size = datetime.timedelta(hours=int(hours), minutes=int(minutes or 0))
    return datetime.timezone(size if sign == "+" else -size)


def _parse_date(text: str, order: str) -> tuple[int, int, int]:
    """Parse a date into its year, month and day. The order settles only what the spelling leaves open."""
    compact = _COMPACT_DATE.fullmatch(text)
    if compact:
        return int(compact[1]), int(compact[2]), int(compact[3] or 1)
    quarter = _QUARTER.fullmatch(text)
    if quarter:
        first_month = 3 * int(quarter["quarter"] or quarter["first"]) - 2
        return int(quarter["year"] or quarter["last"]), first_month, 1
    week = _WEEK.fullmatch(text)
    if week:
        monday = datetime.date.fromisocalendar(int(week[1]), int(week[2]), 1)
        return monday.year, monday.month, monday.day

    parts = _DATE_PART.findall(text)
    if _DATE_PART.sub("", text) or len(parts) not in (2, 3):
        raise ValueError
    if len(parts) == 2:
        return *_parse_year_and_month(text, parts[0], parts[1]), 1
    if parts[0].isalpha():
        order = "mdy"
    elif len(parts[0]) == 4:
        order = "ymd"
    elif parts[1].isalpha() and (order != "ymd" or len(parts[2]) == 4):
        order = "dmy"
    fields = dict(zip(order, parts, strict=True))
    if len(fields["d"]) > 2:
        raise ValueError
    return _parse_year(fields["y"]), _parse_month(fields["m"]), int(fields["d"])


def _parse_year_and_month(text: str, first: str, second: str) -> tuple[int, int]:
    """Parse a date of two parts: "2024-01", "1/2024", "Jan 2024", or a spreadsheet's "Jan-24"."""
    starts_with_year = len(first) == 4 and not first.isalpha()
    year, month = (first, second) if starts_with_year else (second, first)
    allows_short_year = first.isalpha() and ("-" in text or "'" in text)
    if len(year) < 4 and not allows_short_year:
        raise ValueError
    return _parse_year(year), _parse_month(month)


def _parse_year(text: str) -> int:
    """Parse a year. Two digits stand for the latest such year that is at most ten years ahead."""
    if len(text) == 4:
        return int(text)
    if len(text) != 2:
        raise ValueError
    latest = datetime.date.today().year + 10
    return latest - (latest - int(text)) % 100


def _parse_month(text: str) -> int:
    return _MONTHS.get(text) or int(text)
