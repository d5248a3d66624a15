"""How people write numbers and missing values, and how to tell spoilt numbers from labels."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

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

FEW_LABELS = 12
"""Up to this many different values that resemble numbers, such as "5 mg", pass for labels."""

_PADDING = " \t\n\r\v\f\0\u00a0\u2007\u2009\u202f\u3000\u200b\ufeff"
_UNITS = "$€£¥₹%"
_TO_ASCII = str.maketrans("０１２３４５６７８９．，－＋−–’\u00a0\u2009\u202f", "0123456789.,-+--'   ")


def _number_pattern(decimal: str, group: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<mark>[{group} '])(?:\d{{3}}(?P=mark))*\d{{3}}"
    if group == ",":
        grouped += r"|[1-9]\d?(?:,\d\d)+,\d{3}"  # lakhs and crores
    digits = rf"(?:\d++|{grouped})(?:[{decimal}]\d*+)?|[{decimal}]\d++"
    return re.compile(rf"[+-]?(?:(?:{digits})(?:e[+-]?\d++)?|inf|infinity)", re.ASCII | re.IGNORECASE)


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_TO_PYTHON = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
_WITH_UNIT = re.compile(rf"([+-]?)([{_UNITS}]) ?(.+)|(.+?) ?([{_UNITS}])")
# A number with something stuck to it: "<0.5", "(20)", "20-", "3.1*", "12 kg".
_DECORATED = re.compile(
    rf"[<>≤≥~≈(]?=? ?[+-]?[{_UNITS}]? ?([.,]?\d[\d.,]*+)"
    rf"(?:[)*+?-]{{1,3}}| ?[{_UNITS}℃]| ?[a-zµμ°/][a-zA-Z²³/]{{0,5}}| [A-Z]{{1,3}})?"
)


def tidy(text: str) -> str:
    """A cell without its padding, and with its accents in one form."""
    text = text.strip(_PADDING)
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def split_unit(cell: str) -> tuple[str, str]:
    """Part a cell from its currency or percent sign, and write its digits and signs in ASCII."""
    if not cell.isascii():
        cell = cell.translate(_TO_ASCII)
    elif "$" not in cell and "%" not in cell:
        return cell, ""
    if match := _WITH_UNIT.fullmatch(cell):
        return (match[1] + match[3], match[2]) if match[2] else (match[4], match[5])
    return cell, ""


def plain_digits(cell: str, decimal: str) -> str | None:
    """The number in a cell as Python spells it, or None if it is no number under this decimal mark."""
    return cell.translate(_TO_PYTHON[decimal]) if _NUMBER[decimal].fullmatch(cell) else None


def is_number(cell: str) -> bool:
    """Whether a cell is a number under either decimal mark."""
    cell = split_unit(cell)[0]
    return bool(_NUMBER["."].fullmatch(cell) or _NUMBER[","].fullmatch(cell))


def marks_proved(cells: Iterable[str]) -> set[str]:
    """The decimal marks that some cell can only be read with: "1,5" proves the comma, "1,500" nothing."""
    proved = set()
    for cell in cells:
        cell = split_unit(cell)[0]
        point, comma = _NUMBER["."].fullmatch(cell), _NUMBER[","].fullmatch(cell)
        if bool(point) != bool(comma):
            proved.add("." if point else ",")
    return proved


def first_stray(cells: Sequence[str], counts: Iterable[int], numeric: Sequence[bool]) -> int | None:
    """Find the first cell that spoils what was meant as a column of numbers.

    Args:
        cells: The column's different values in order of appearance, without the missing ones.
        counts: How often each appears.
        numeric: Whether each is a number.

    Returns:
        Its position in `cells`, or None if the column holds only numbers, or holds labels.
    """
    others = [i for i, number in enumerate(numeric) if not number]
    if not others:
        return None
    counts = list(counts)
    rows = sum(counts)
    words = [i for i in others if not _is_decorated(cells[i])]
    if len(words) > max(20, rows / 10):  # codes such as ticket numbers, of which some have no letters
        return None
    mostly_numbers = 2 * sum(counts[i] for i in others) <= rows
    like_numbers = len(cells) - len(words)
    too_varied = like_numbers > 2 * len(words) and like_numbers > min(FEW_LABELS, max(3, rows / 2))
    return others[0] if mostly_numbers or too_varied else None


def _is_decorated(cell: str) -> bool:
    match = _DECORATED.fullmatch(cell.translate(_TO_ASCII))
    return match is not None and is_number(match[1])
