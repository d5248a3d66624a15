"""Turn a column of cells from a file into numbers, booleans or labels."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.tables import spelling
from postbayes._data.tables.columns import label_of
from postbayes._data.tables.options import Options, excerpt, option
from postbayes._errors import DataError, listing, plural

_BOOLEANS = {"true": True, "false": False}


@dataclass(frozen=True)
class Context:
    """What the rest of the file says about how to read a column.

    Attributes:
        options: The user's options.
        sep: The separator, if there is one.
        decimal: The decimal mark that the file's first rows prove, if they prove one.
        number_marks: The marks for missing values that occur among the numbers in those rows.
        noun: What users call a row of this file.
        lines: The line of each row of data.
        notes: The record of decisions, to which each column adds its own.
    """

    options: Options
    sep: str | None
    decimal: str | None
    number_marks: frozenset[str]
    noun: str
    lines: np.ndarray
    notes: dict[str, Any] = field(default_factory=dict)


def convert(name: str, raw: np.ndarray, context: Context) -> Any:
    """A typed array from a column of text, among which a workbook may have floats."""
    codes, distinct = pd.factorize(raw)  # each different cell is then looked at once
    values = [spelling.tidy(value) if isinstance(value, str) else value for value in distinct]
    declared = {"", *context.options.missing}
    if name in context.options.text:
        labels = [None if label in declared else label for label in map(label_of, values)]
        return pd.Categorical(labels).take(codes)

    def line(i: int) -> int:
        return int(context.lines[np.argmax(codes == i)])

    marks = spelling.NUMBER_MISSING | declared
    filled = [i for i, value in enumerate(values) if value not in marks]
    cells = [values[i] for i in filled]
    if cells and all(isinstance(cell, str) and cell.lower() in _BOOLEANS for cell in cells):
        flags = [None if value in marks else _BOOLEANS[value.lower()] for value in values]
        return pd.array(flags, dtype="boolean")[codes] if None in flags else np.array(flags)[codes]

    numeric = [not isinstance(cell, str) or spelling.is_number(cell) for cell in cells]
    # Marks alone, such as "-" and "?", make a column of labels unless they are the unmistakable ones.
    unmistakable = spelling.ALWAYS_MISSING | spelling.MAYBE_MISSING | declared
    if all(numeric) and (cells or unmistakable.issuperset(values)):
        numbers = _numbers(name, cells, context, lambda i: line(filled[i]))
        if len(filled) < len(values):
            spread = np.full(len(values), np.nan, dtype=object if _too_long(numbers) else float)
            spread[filled] = numbers
            numbers = spread
        return without_declared(numbers, context)[codes]

    counts = np.bincount(codes)[filled]
    stray = spelling.first_stray([label_of(cell) for cell in cells], counts, numeric)
    if stray is not None:
        others = int(counts[~np.array(numeric)].sum()) - 1
        raise _stray_error(name, cells[stray], line(filled[stray]), others, context)
    labels = [label_of(value) for value in values]
    missing = declared | spelling.ALWAYS_MISSING | _doubtful_marks(name, labels, context, line)
    return pd.Series([np.nan if label in missing else label for label in labels]).array.take(codes)


def needs_text(labels: Collection[str]) -> bool:
    """Whether a column with some of these labels could be read from a file as other labels, or be refused."""
    numbers = [label for label in labels if spelling.is_number(label)]
    if len(numbers) == len(labels):
        return any(label != label_of(float(spelling.plain_digits(label, ".") or "nan")) for label in numbers)
    if {"True", "False"}.issuperset(labels):
        return False
    return bool(numbers) or any(
        each in spelling.NUMBER_MISSING or each.lower() in _BOOLEANS for each in labels
    )


def without_declared(numbers: np.ndarray, context: Context) -> np.ndarray:
    """Blank the numbers that the user declared missing, so that -999 also covers -999.0."""
    for mark in context.options.missing:
        # "9,999" is read as the file's cells are, but "9.999" may be a float from Python.
        order = ",." if "," in mark and context.notes["decimal"] == "," else ".,"
        digits = spelling.plain_digits(mark, order[0]) or spelling.plain_digits(mark, order[1])
        if digits and (found := numbers == float(digits)).any():
            numbers = np.where(found, np.nan, numbers)
    return numbers


def bulk_decimal(context: Context) -> str | None:
    """The decimal mark that numbers without thousands marks can be read with unseen, if there is one."""
    if context.options.decimal is None and (context.decimal, context.sep) in ((None, ","), (".", ";")):
        return "."
    return _trusted_decimal(context)


def _trusted_decimal(context: Context) -> str | None:
    """The decimal mark for cells such as "1.234" and "1,234", if the user or the file settles it.

    A mark that sits oddly with the separator, such as decimal commas in a comma-separated file, is not
    trusted beyond the columns that prove it: a mistake would change numbers a thousandfold.
    """
    odd = (context.decimal, context.sep) in ((",", ","), (".", ";"))
    return context.options.decimal or (None if odd else context.decimal)


def _numbers(name: str, cells: list[Any], context: Context, line: Callable[[int], int]) -> np.ndarray:
    """Read cells that are all numbers, under one decimal mark and with at most one unit."""
    written = [i for i, cell in enumerate(cells) if isinstance(cell, str)]
    parts = [spelling.split_unit(cells[i]) for i in written]
    units = sorted({unit for _, unit in parts if unit})
    if len(units) > 1 or (units == ["%"] and (len(parts) < len(cells) or not all(unit for _, unit in parts))):
        found = listing(units) if len(units) > 1 else "percentages and plain numbers"
        raise DataError(f'Column "{name}" mixes {found}. Write all its numbers in one unit.')
    if units:
        context.notes.setdefault("units", {})[name] = units[0]

    def example(k: int) -> str:
        return f'"{excerpt(cells[written[k]])}" on {context.noun} {line(written[k])}'

    digits = _digits(name, [text for text, _ in parts], len(cells), context, example)
    numbers = list(cells)
    for i, text in zip(written, digits, strict=True):
        numbers[i] = int(text) if len(text) < 100 and text.lstrip("+-").isdigit() else float(text)
    if numbers and all(isinstance(number, int) for number in numbers):
        return np.array(numbers, dtype=np.int64 if max(map(abs, numbers)) < 2**63 else object)
    return np.array(numbers, dtype=float)


def _digits(
    name: str, texts: list[str], count: int, context: Context, example: Callable[[int], str]
) -> list[Any]:
    """The numbers that are text, of `count` in all, in Python's spelling under the mark that suits them."""
    given = context.options.decimal
    readings = {mark: [spelling.plain_digits(text, mark) for text in texts] for mark in given or ".,"}
    suitable = [mark for mark, reading in readings.items() if None not in reading]
    if not suitable and given:
        raise DataError(
            f'Column "{name}" has {example(readings[given].index(None))}, which is not a number with '
            f"{option('decimal', given)}. Correct the cell or the option."
        )
    if not suitable:
        raise DataError(
            f'Column "{name}" mixes decimal points and commas: it has {example(readings[","].index(None))} '
            f"and {example(readings['.'].index(None))}. Write them all one way. "
            f"If they are labels, pass {option('text', name)}."
        )
    if len(suitable) == 2 and readings["."] == readings[","]:
        return readings["."]
    mark = suitable[0] if len(suitable) == 1 else _trusted_decimal(context)
    if mark is None and not any("," in text for text in texts):
        # "1.234" is a fraction, unless the file hints at points between thousands.
        bare = context.sep != "," and (len(texts) < count or any("." not in text for text in texts))
        if context.decimal == "." or not (context.decimal or context.sep == ";" or bare):
            mark = "."
    if mark is None:
        k = next(k for k, digits in enumerate(readings["."]) if digits != readings[","][k])
        raise DataError(
            f'Column "{name}" has {example(k)}, which could be {readings["."][k]} or {readings[","][k]}. '
            f"Pass {option('decimal', '.')} for the first, or {option('decimal', ',')} for the second."
        )
    if mark != context.notes["decimal"]:
        context.notes.setdefault("decimal_by_column", {})[name] = mark
    return readings[mark]


def _too_long(numbers: np.ndarray) -> bool:
    """Whether these are whole numbers, such as identifiers, that floats would round."""
    return numbers.dtype.kind != "f" and bool((abs(numbers) > 2**53).any())


def _doubtful_marks(name: str, labels: list[str], context: Context, line: Callable[[int], int]) -> set[str]:
    """Settle whether labels such as "NA" are missing. They are if the file's numbers use the same mark."""
    marks = sorted(spelling.MAYBE_MISSING.intersection(labels).difference(context.options.missing))
    for mark in marks:
        among_codes = mark == "NA" and any(re.fullmatch("(?!NA)[A-Z]{2}", label) for label in labels)
        if among_codes or mark not in context.number_marks:
            raise DataError(
                f'Column "{name}" has "{mark}" on {context.noun} {line(labels.index(mark))}, which could be '
                f"a missing value or a label. Pass {option('missing', mark)} if it is missing, or "
                f"{option('text', name)} if it is a label."
            )
        context.notes.setdefault("labels_read_as_missing", {}).setdefault(name, []).append(mark)
    return set(marks)


def _stray_error(name: str, cell: str, line: int, others: int, context: Context) -> DataError:
    message = f'Column "{name}" looks numeric, but {context.noun} {line} holds "{excerpt(cell)}"'
    message += f", and {plural(others, 'more cell')} cannot be read either. " if others else ". "
    if re.fullmatch(r"\(.*\d.*\)|.*\d-", cell):
        message += "Write negative numbers with a minus sign in front. "
    elif any(character.isdigit() for character in cell):
        message += "Leave only the number in each cell, without units or remarks. "
    else:
        message += f"Correct it, or if it means missing, pass {option('missing', excerpt(cell))}. "
    if line in (context.lines[0], context.lines[-1]):
        message += f"If that {context.noun} holds units or notes, leave it out with {option('skip', line)}. "
    return DataError(message + f"If the column holds labels, pass {option('text', name)}.")
