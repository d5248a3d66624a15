"""Give a column its type: numbers, booleans or labels.

`convert_cells` types the cells of a file, and `plain_column` brings a column of any dtype to the form that models
take. Both refuse a column that was meant as numbers and has a stray word, which would otherwise become a factor.
"""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types
from pandas.api.extensions import ExtensionArray

from postbayes._data.tables.options import Notes, Options, choose, excerpt, option
from postbayes._data.tables.records import RawColumn
from postbayes._data.tables.spelling import (
    ALWAYS_MISSING,
    EXACT_INTEGERS,
    MAYBE_MISSING,
    NUMBER_MISSING,
    is_date,
    is_decorated_number,
    is_number,
    label_of,
    plain_digits,
    read_dates,
    split_unit,
    tidy,
)
from postbayes._errors import DataError, listing, plural

_FEW_LABELS = 12
"""Up to this many different values that resemble numbers, such as "5 mg", pass for labels."""

_BOOLEANS = {"true": True, "false": False}
DATE = re.compile(r"(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4})([ T]\d\d?:.*)?")


def _find_stray_cell(cells: Sequence[str], counts: np.ndarray, is_numeric: Sequence[bool]) -> int | None:
    """Find the first cell that spoils what was meant as a column of numbers.

    Args:
        cells: The column's different values in order of appearance, without the missing ones.
        counts: How often each appears.
        is_numeric: Whether each is a number.

    Returns:
        The cell's position in `cells`, or None if the column holds only numbers, or holds labels.
    """
    strays = [position for position, numeric in enumerate(is_numeric) if not numeric]
    if not strays:
        return None
    rows = int(counts.sum())
    words = sum(not is_decorated_number(cells[position]) for position in strays)
    if words > max(20, rows / 10):  # These are codes, such as ticket numbers, of which some have no letters.
        return None
    is_mostly_numbers = 2 * counts[strays].sum() <= rows
    like_numbers = len(cells) - words
    is_too_varied = like_numbers > 2 * words and _too_many_for_labels(like_numbers, rows)
    return strays[0] if is_mostly_numbers or is_too_varied else None


def _too_many_for_labels(distinct: int, rows: int) -> bool:
    """Whether so many different values that resemble numbers are measurements, and not labels."""
    return distinct > min(_FEW_LABELS, max(3, rows / 2))


# The cells of a file


@dataclass(frozen=True)
class FileContext:
    """What the rest of a file says about how to read one of its columns.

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
    notes: Notes = field(default_factory=dict)

    @property
    def trusted_decimal(self) -> str | None:
        """The decimal mark for cells such as "1.234" and "1,234", if the user or the file settles it.

        A mark that sits oddly with the separator, such as decimal commas in a comma-separated file, is not
        trusted beyond the columns that prove it: a mistake would change numbers a thousandfold.
        """
        if self.options.decimal:
            return self.options.decimal
        is_odd = (self.decimal, self.sep) in ((",", ","), (".", ";"))
        return None if is_odd else self.decimal

    @property
    def bulk_decimal(self) -> str | None:
        """The decimal mark with which pandas may parse whole columns, without a look at each cell."""
        if self.options.decimal is None and (self.decimal, self.sep) in ((None, ","), (".", ";")):
            return "."
        return self.trusted_decimal


def convert_cells(name: str, raw: RawColumn, context: FileContext) -> np.ndarray | ExtensionArray:
    """Turn a column of a file into numbers, booleans or labels."""
    if isinstance(raw, np.ndarray) and raw.dtype != object:
        return _blank_declared_numbers(raw, context)
    return _FileColumn(name, raw, context).convert()


def needs_text(labels: Collection[str]) -> bool:
    """Whether a column with some of these labels could be read from a file as other labels, or be refused."""
    numbers = [label for label in labels if is_number(label)]
    if len(numbers) == len(labels):
        return any(label != label_of(float(plain_digits(label, ".") or "nan")) for label in numbers)
    if {"True", "False"}.issuperset(labels):
        return False
    return bool(numbers) or any(label in NUMBER_MISSING or label.lower() in _BOOLEANS for label in labels)


class _FileColumn:
    """A column of text from a file, among which a workbook may have floats.

    Each different cell is looked at once: `cells` lists them, a position is an index into that list, and `codes`
    has the position of each row's cell.
    """

    def __init__(self, name: str, raw: RawColumn, context: FileContext) -> None:
        self.name = name
        self.context = context
        self.codes, distinct = pd.factorize(raw)
        self.cells: list[str | float] = [tidy(cell) if isinstance(cell, str) else cell for cell in distinct]
        self.declared_missing = {"", *context.options.missing}

    def convert(self) -> np.ndarray | ExtensionArray:
        if self.name in self.context.options.text:
            labels = [
                None if label in self.declared_missing else label for label in map(label_of, self.cells)
            ]
            return pd.Categorical(labels).take(self.codes)

        marks = NUMBER_MISSING | self.declared_missing
        filled = [position for position, cell in enumerate(self.cells) if cell not in marks]
        values = [self.cells[position] for position in filled]
        if values and all(isinstance(value, str) and value.lower() in _BOOLEANS for value in values):
            flags = [None if cell in marks else _BOOLEANS[str(cell).lower()] for cell in self.cells]
            array = pd.array(flags, dtype="boolean") if None in flags else np.array(flags)
            return array.take(self.codes)

        is_numeric = [not isinstance(value, str) or is_number(value) for value in values]
        # Marks alone, such as "-" and "?", make a column of labels unless they are the unmistakable ones.
        unmistakable = ALWAYS_MISSING | MAYBE_MISSING | self.declared_missing
        if all(is_numeric) and (values or unmistakable.issuperset(self.cells)):
            numbers = self._as_numbers(filled)
            return self._keep_codes_apart(numbers) if self.name in self.context.options.codes else numbers

        counts = np.bincount(self.codes)[filled]
        stray = _find_stray_cell([label_of(value) for value in values], counts, is_numeric)
        if stray is not None:
            raise self._stray_error(filled[stray], others=int(counts[~np.array(is_numeric)].sum()) - 1)
        return self._as_labels()

    def _line(self, position: int) -> int:
        """The line on which a cell first appears."""
        return int(self.context.lines[np.argmax(self.codes == position)])

    def _quote(self, position: int) -> str:
        """A cell and its line, for a message."""
        return f'"{excerpt(self.cells[position])}" on {self.context.noun} {self._line(position)}'

    def _as_numbers(self, filled: list[int]) -> np.ndarray:
        """Read the filled cells as numbers, under one decimal mark and with at most one unit."""
        written = [position for position in filled if isinstance(self.cells[position], str)]
        has_stored_numbers = len(written) < len(filled)
        texts = self._strip_unit(written, has_stored_numbers)
        digits = self._to_plain_digits(texts, written, has_stored_numbers)
        values: list[Any] = list(self.cells)
        for position, text in zip(written, digits, strict=True):
            is_integer = len(text) < 100 and text.lstrip("+-").isdigit()
            values[position] = int(text) if is_integer else float(text)
        numbers = _number_array([values[position] for position in filled])

        if len(filled) < len(self.cells):
            floats_would_round = numbers.dtype.kind != "f" and (abs(numbers) > EXACT_INTEGERS).any()
            with_gaps = np.full(len(self.cells), np.nan, dtype=object if floats_would_round else float)
            with_gaps[filled] = numbers
            numbers = with_gaps
        return _blank_declared_numbers(numbers, self.context)[self.codes]

    def _keep_codes_apart(self, numbers: np.ndarray) -> np.ndarray | ExtensionArray:
        """The numbers or, if they would merge two codes such as 01 and 1, or 1.1 and 1.10, the codes as labels."""
        spellings = np.array([label_of(cell).removesuffix(".0") for cell in self.cells], dtype=object)
        labels = pd.Categorical(pd.Series(spellings[self.codes]).mask(pd.isna(numbers)))
        if len(labels.categories) == pd.Series(numbers).nunique():
            return numbers
        self.context.notes.setdefault("codes_read_as_labels", []).append(self.name)
        return labels

    def _strip_unit(self, written: list[int], has_stored_numbers: bool) -> list[str]:
        """Take the currency or percent sign off these cells, and refuse a mixture."""
        parts = [split_unit(str(self.cells[position])) for position in written]
        units = sorted({unit for _, unit in parts if unit})
        if len(units) > 1:
            raise mixed_units_error(self.name, listing(units))
        if units == ["%"] and (has_stored_numbers or not all(unit for _, unit in parts)):
            raise mixed_units_error(self.name, "percentages and plain numbers")
        if units:
            self.context.notes.setdefault("units", {})[self.name] = units[0]
        return [text for text, _ in parts]

    def _to_plain_digits(self, texts: list[str], written: list[int], has_stored_numbers: bool) -> list[str]:
        """Respell the numbers `texts`, of the cells `written`, as Python does, under the mark that suits them."""
        given = self.context.options.decimal
        readings = {mark: [plain_digits(text, mark) or "" for text in texts] for mark in given or ".,"}
        suitable = [mark for mark, reading in readings.items() if all(reading)]

        def first_failure(mark: str) -> str:
            return self._quote(written[readings[mark].index("")])

        if not suitable and given:
            raise DataError(
                f'Column "{self.name}" has {first_failure(given)}, which is not a number with '
                f"{option('decimal', given)}. Correct the cell or the option."
            )
        if not suitable:
            raise DataError(
                f'Column "{self.name}" mixes decimal points and commas: it has {first_failure(",")} and '
                f"{first_failure('.')}. Write them all one way. If they are labels, pass {option('text', self.name)}."
            )
        if len(suitable) == 2 and readings["."] == readings[","]:
            return readings["."]

        mark = suitable[0] if len(suitable) == 1 else self._settle_decimal(texts, has_stored_numbers)
        if mark is None:
            both = zip(written, readings["."], readings[","], strict=True)
            position, with_point, with_comma = next(cell for cell in both if cell[1] != cell[2])
            raise DataError(
                f'Column "{self.name}" has {self._quote(position)}, which could be {with_point} or {with_comma}. '
                f"Pass {option('decimal', '.')} for the first, or {option('decimal', ',')} for the second."
            )
        if mark != self.context.notes["decimal"]:
            self.context.notes.setdefault("decimal_by_column", {})[self.name] = mark
        return readings[mark]

    def _settle_decimal(self, texts: list[str], has_stored_numbers: bool) -> str | None:
        """Choose the decimal mark of numbers that can be read with either, or None if the user must."""
        context = self.context
        if context.trusted_decimal:
            return context.trusted_decimal
        if any("," in text for text in texts):
            return None
        if context.decimal == ".":
            return "."
        # "1.234" is a fraction, unless the file hints at points between thousands.
        if context.decimal == "," or context.sep == ";":
            return None
        some_lack_a_point = has_stored_numbers or any("." not in text for text in texts)
        if some_lack_a_point and context.sep != ",":
            return None
        return "."

    def _as_labels(self) -> ExtensionArray:
        labels = [label_of(cell) for cell in self.cells]
        missing = self.declared_missing | ALWAYS_MISSING | self._settle_doubtful_marks(labels)
        return pd.Series([np.nan if label in missing else label for label in labels]).array.take(self.codes)

    def _settle_doubtful_marks(self, labels: list[str]) -> set[str]:
        """Find the labels such as "NA", which are missing if the file's numbers use them too, or else refused."""
        context = self.context
        marks = MAYBE_MISSING.intersection(labels).difference(context.options.missing)
        for mark in sorted(marks):
            is_among_codes = mark == "NA" and any(re.fullmatch("(?!NA)[A-Z]{2}", label) for label in labels)
            if is_among_codes or mark not in context.number_marks:
                raise DataError(
                    f'Column "{self.name}" has {self._quote(labels.index(mark))}, which could be '
                    f"a missing value or a label. Pass {option('missing', mark)} if it is missing, or "
                    f"{option('text', self.name)} if it is a label."
                )
            context.notes.setdefault("labels_read_as_missing", {}).setdefault(self.name, []).append(mark)
        return set(marks)

    def _stray_error(self, position: int, others: int) -> DataError:
        cell, line, noun = str(self.cells[position]), self._line(position), self.context.noun
        message = f'Column "{self.name}" looks numeric, but {noun} {line} holds "{excerpt(cell)}"'
        message += f", and {plural(others, 'more cell')} cannot be read either. " if others else ". "
        if re.fullmatch(r"\(.*\d.*\)|.*\d-", cell):
            message += "Write negative numbers with a minus sign in front. "
        elif any(character.isdigit() for character in cell):
            message += "Leave only the number in each cell, without units or remarks. "
        else:
            message += f"Correct it, or if it means missing, pass {option('missing', excerpt(cell))}. "
        if line in (self.context.lines[0], self.context.lines[-1]):
            message += f"If that {noun} holds units or notes, leave it out with {option('skip', line)}. "
        return DataError(message + f"If the column holds labels, pass {option('text', self.name)}.")


def respell_dates(table: pd.DataFrame, options: Options) -> pd.DataFrame:
    """The table with each column of dates written as in 2024-01-31, if the user has given the order of their parts."""
    if options.dates is None:
        return table
    respelled = {}
    wanted = table.iloc[:, choose(list(table), options.columns)] if options.spare else table
    for name, column in wanted.items():
        if name in options.text or column.dtype.kind != "O":
            continue
        codes, distinct = pd.factorize(column)
        if len(distinct) and all(isinstance(cell, str) and is_date(cell) for cell in distinct):
            dates, _ = read_dates(distinct.tolist(), str(name), options.dates, row_finder(column, codes))
            if isinstance(dates, pd.DatetimeIndex):
                respelled[name] = np.append(dates.astype(str).to_numpy(object), np.nan)[codes]
    return table.assign(**respelled) if respelled else table


def row_finder(column: pd.Series, codes: np.ndarray) -> Callable[[int], str]:
    """A function that names the first row which has a given one of a column's distinct values."""
    return lambda code: f"row {column.index[int(np.argmax(codes == code))]}"


def mixed_units_error(name: str, units: str) -> DataError:
    return DataError(f'Column "{name}" mixes {units}. Write all its numbers in one unit.')


def _number_array(numbers: list[int | float]) -> np.ndarray:
    """Make an array in which whole numbers stay exact, however long they are."""
    if numbers and all(isinstance(number, int) for number in numbers):
        return np.array(numbers, dtype=np.int64 if max(map(abs, numbers)) < 2**63 else object)
    return np.array(numbers, dtype=float)


def _blank_declared_numbers(numbers: np.ndarray, context: FileContext) -> np.ndarray:
    """Blank the numbers that the user declared missing, so that -999 also covers -999.0."""
    for mark in context.options.missing:
        # "9,999" is read as the file's cells are, but "9.999" may be a float from Python.
        first, second = ",." if "," in mark and context.notes["decimal"] == "," else ".,"
        digits = plain_digits(mark, first) or plain_digits(mark, second)
        if digits is None:
            continue
        is_missing = numbers == float(digits)
        if is_missing.any():
            numbers = np.where(is_missing, np.nan, numbers)
    return numbers


# The columns of a DataFrame


def plain_column(series: pd.Series, *, labels: bool = False, any_spelling: bool = False) -> pd.Series:
    """Convert a column to float64, to booleans or to a categorical, with the same name and index.

    Numbers become float64, with NaN for missing. Booleans become `bool`, or `boolean` if any is missing.
    Text becomes a categorical with sorted levels, and a categorical keeps its order. Levels are always text.

    Args:
        series: The column, which is left as it is.
        labels: Take the values as labels, whatever they are, as for a grouping variable.
        any_spelling: Let one label have two spellings, where the labels will not be used.

    Raises:
        DataError: If the column holds dates or nested values, or text that does not look like labels:
            numbers with stray words, or one label in two spellings.
    """
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        plain = _to_categorical(series, series.cat.codes.to_numpy(), list(dtype.categories), sort=False)
        return plain.cat.as_ordered() if dtype.ordered else plain
    if not labels and types.is_bool_dtype(dtype):
        return _to_booleans(series)
    if not labels and dtype.kind in "iuf":
        return _to_floats(series)

    try:
        codes, distinct = pd.factorize(series.to_numpy() if types.is_object_dtype(dtype) else series)
    except (TypeError, NotImplementedError) as error:
        raise DataError(f'Column "{series.name}" must hold one number or label in each cell.') from error
    values = distinct.tolist()
    if labels:
        return _to_categorical(series, codes, values, sort=True)
    if values and all(isinstance(value, bool | np.bool_) for value in values):
        return _to_booleans(series)
    _check_numbers_or_text(series, values)
    if not any(isinstance(value, str) for value in values):
        return _to_floats(series)
    _check_text_is_labels(series, codes, values)
    if not any_spelling:
        _check_spellings(series, values)
    return _to_categorical(series, codes, values, sort=True)


def _to_booleans(series: pd.Series) -> pd.Series:
    if not series.hasnans:
        return series.astype(bool)
    return series.astype(object).where(series.notna(), None).astype("boolean")


def _to_floats(series: pd.Series) -> pd.Series:
    try:
        values = series.to_numpy(dtype=np.float64, na_value=np.nan)
    except OverflowError as error:
        raise DataError(f'Column "{series.name}" holds a number too large to compute with.') from error
    floats = pd.Series(values, index=series.index, name=series.name, copy=True)
    if series.dtype.kind != "f" and (np.abs(values) >= EXACT_INTEGERS).any():
        are_integers = all(isinstance(value, Integral) for value in series.dropna())
        if are_integers and floats.nunique() < series.nunique():
            raise DataError(
                f'Column "{series.name}" holds whole numbers so long that different ones would round to the '
                f"same value. Subtract a constant from them. {_label_advice(series)}"
            )
    return floats


def _to_categorical(series: pd.Series, codes: np.ndarray, values: list[Any], *, sort: bool) -> pd.Series:
    """Make a categorical with text for levels, from a column's distinct `values` and each row's code among them."""
    if not sort:
        ordered = values
    elif all(isinstance(value, Real) for value in values):
        ordered = sorted(values)
    else:
        ordered = sorted(values, key=label_of)
    levels = pd.Index(list(dict.fromkeys(map(label_of, ordered))))
    level_codes = levels.get_indexer(pd.Index([label_of(value) for value in values]))
    new_codes = np.append(level_codes, -1)[codes]  # A missing value has the code -1, and keeps it.
    return pd.Series(
        pd.Categorical.from_codes(new_codes, categories=levels), index=series.index, name=series.name
    )


def _check_numbers_or_text(series: pd.Series, values: list[object]) -> None:
    """Refuse dates, and any other objects that are neither numbers nor text."""
    is_time = series.dtype.kind in "mM"
    if is_time or not all(isinstance(value, str | Real | Decimal | np.bool_) for value in values):
        example = next(
            (value for value in values if not isinstance(value, str | Real | Decimal)), series.dtype
        )
        raise DataError(
            f'Column "{series.name}" holds {type(example).__name__} values such as {excerpt(example)}, which are '
            "neither numbers nor labels. Turn them into numbers (for dates, the days since a start), or into "
            'labels with .astype("category").'
        )


def _check_text_is_labels(series: pd.Series, codes: np.ndarray, values: list[object]) -> None:
    """Refuse text that is really numbers or dates, which would give a level for every value."""
    cells = [tidy(label_of(value)) for value in values]
    filled = [position for position, cell in enumerate(cells) if cell not in NUMBER_MISSING]
    filled_cells = [cells[position] for position in filled]
    is_numeric = [is_number(cell) for cell in filled_cells]
    counts = np.bincount(codes[codes >= 0])[filled]

    def stray_error(position: int) -> DataError:
        row = series.index[int(np.argmax(codes == position))]
        return DataError(
            f'Column "{series.name}" looks numeric, but row {row} holds "{excerpt(values[position])}". Correct '
            "that cell, or make it NaN if it is missing, and convert the column with pandas.to_numeric. "
            f"{_label_advice(series)}"
        )

    stray = _find_stray_cell(filled_cells, counts, is_numeric)
    if stray is not None:
        raise stray_error(filled[stray])
    if filled and all(is_numeric):
        for position, cell in enumerate(cells):
            if cell in NUMBER_MISSING:
                raise stray_error(position)
        # Codes such as "308" are often kept as text on purpose; measurements such as "3.08" seldom are.
        are_measurements = _too_many_for_labels(len(cells), len(codes)) and not all(map(str.isdigit, cells))
        texts = [value for value in values if isinstance(value, str)]
        if are_measurements or len(texts) < len(values):
            raise DataError(
                f'Column "{series.name}" holds numbers stored as text, such as "{excerpt(texts[0])}". '
                f"Convert them with pandas.to_numeric. {_label_advice(series)}"
            )
    elif len(filled) > _FEW_LABELS and all(map(DATE.fullmatch, filled_cells)):
        raise DataError(
            f'Column "{series.name}" holds {len(filled):,} different dates, such as "{filled_cells[0]}". '
            f"For a trend, turn them into numbers, such as the days since a start. {_label_advice(series)}"
        )


def _check_spellings(series: pd.Series, values: list[object]) -> None:
    """Refuse labels that differ only by a slip of typing, and would split one level in two."""
    first_spellings: dict[str, str] = {}
    for label in map(label_of, values):
        key = tidy(unicodedata.normalize("NFKC", label))
        if len(key) > 2:  # In short codes, such as the genotypes "AA" and "Aa", case has a meaning.
            key = key.casefold().removesuffix(".")
        first = first_spellings.setdefault(key, label)
        if first != label:
            raise DataError(
                f'Column "{series.name}" has both "{excerpt(first)}" and "{excerpt(label)}". Spell them '
                f"alike if they are one label. {_label_advice(series, 'they are different labels')}"
            )


def _label_advice(series: pd.Series, condition: str = "its values are labels") -> str:
    text = option("text", str(series.name))
    return f'If {condition}, use .astype("category") on the column, or read its file with {text}.'
