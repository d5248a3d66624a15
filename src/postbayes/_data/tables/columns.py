"""Bring a column of any dtype to one of three: float64, boolean or categorical."""

import re
import unicodedata
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from postbayes._data.tables.options import excerpt, option
from postbayes._data.tables.spelling import FEW_LABELS, NUMBER_MISSING, first_stray, is_number, tidy
from postbayes._errors import DataError

_DATE = re.compile(r"(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4})([ T]\d\d?:.*)?")


def plain_column(series: pd.Series, *, labels: bool = False, any_spelling: bool = False) -> pd.Series:
    """A column as float64, as booleans or as a categorical, with the same name and index.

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
        return _categorical(series, series.cat.codes.to_numpy(), list(dtype.categories), sort=False)
    if not labels and (dtype.kind in "iuf" or types.is_bool_dtype(dtype)):
        return _booleans(series) if types.is_bool_dtype(dtype) else _floats(series)

    try:
        codes, distinct = pd.factorize(series.to_numpy() if types.is_object_dtype(dtype) else series)
    except (TypeError, NotImplementedError) as error:
        raise DataError(f'Column "{series.name}" must hold one number or label in each cell.') from error
    values = distinct.tolist()
    if labels:
        return _categorical(series, codes, values, sort=True)
    if values and all(isinstance(value, bool | np.bool_) for value in values):
        return _booleans(series)
    if dtype.kind in "mM" or not all(isinstance(value, str | Real | Decimal | np.bool_) for value in values):
        found = next((value for value in values if not isinstance(value, str | Real | Decimal)), dtype)
        raise DataError(
            f'Column "{series.name}" holds {type(found).__name__} values such as {excerpt(found)}, which are '
            "neither numbers nor labels. Turn them into numbers (for dates, the days since a start), or into "
            'labels with .astype("category").'
        )
    if not any(isinstance(value, str) for value in values):
        return _floats(series)
    _check_not_numbers(series, codes, values)
    if not any_spelling:
        _check_spellings(series, values)
    return _categorical(series, codes, values, sort=True)


def label_of(value: Any) -> str:
    """A value as a label. Whole numbers lose their point, so that 308.0 and 308 are one label."""
    whole = isinstance(value, float | np.floating) and float(value).is_integer() and abs(value) < 1e16
    return str(int(value) if whole else value)


def _booleans(series: pd.Series) -> pd.Series:
    if not series.hasnans:
        return series.astype(bool)
    return series.astype(object).where(series.notna(), None).astype("boolean")


def _floats(series: pd.Series) -> pd.Series:
    try:
        values = series.to_numpy(dtype=np.float64, na_value=np.nan)
    except OverflowError as error:
        raise DataError(f'Column "{series.name}" holds a number too large to compute with.') from error
    floats = pd.Series(values, index=series.index, name=series.name, copy=True)
    if series.dtype.kind != "f" and (np.abs(values) >= 2**53).any():
        whole = all(isinstance(value, Integral) for value in series.dropna())
        if whole and floats.nunique() < series.nunique():
            raise DataError(
                f'Column "{series.name}" holds whole numbers so long that different ones would round to the '
                f"same value. Subtract a constant from them. {_if_labels(series)}"
            )
    return floats


def _categorical(series: pd.Series, codes: np.ndarray, values: list[Any], *, sort: bool) -> pd.Series:
    order = values
    if sort:
        order = sorted(values, key=None if all(isinstance(value, Real) for value in values) else label_of)
    levels = pd.Index(list(dict.fromkeys(map(label_of, order))))
    recoded = np.append(levels.get_indexer(pd.Index([label_of(value) for value in values])), -1)[codes]
    categorical = pd.Categorical.from_codes(recoded, categories=levels)
    return pd.Series(categorical, index=series.index, name=series.name)


def _check_not_numbers(series: pd.Series, codes: np.ndarray, values: list[Any]) -> None:
    """Refuse text that is really numbers or dates, which would give a level for every value."""
    cells = [tidy(label_of(value)) for value in values]
    counts = np.bincount(codes[codes >= 0])
    filled = [i for i, cell in enumerate(cells) if cell not in NUMBER_MISSING]
    numeric = [is_number(cells[i]) for i in filled]
    stray = first_stray([cells[i] for i in filled], counts[filled], numeric)
    if stray is not None:
        stray = filled[stray]
    elif filled and all(numeric) and len(filled) < len(cells):
        stray = next(i for i, cell in enumerate(cells) if cell in NUMBER_MISSING)
    if stray is not None:
        raise DataError(
            f'Column "{series.name}" looks numeric, but row {series.index[int(np.argmax(codes == stray))]} '
            f'holds "{excerpt(values[stray])}". Correct that cell, or make it NaN if it is missing, and '
            f"convert the column with pandas.to_numeric. {_if_labels(series)}"
        )
    if filled and all(numeric):
        # Codes such as "308" are often kept as text on purpose; measurements such as "3.08" seldom are.
        varied = len(cells) > min(FEW_LABELS, max(3, len(codes) / 2))
        mixed = not all(isinstance(value, str) for value in values)
        if mixed or (varied and not all(cell.isdigit() for cell in cells)):
            example = next(value for value in values if isinstance(value, str))
            raise DataError(
                f'Column "{series.name}" holds numbers stored as text, such as "{excerpt(example)}". '
                f"Convert them with pandas.to_numeric. {_if_labels(series)}"
            )
    elif len(filled) > FEW_LABELS and all(_DATE.fullmatch(cells[i]) for i in filled):
        raise DataError(
            f'Column "{series.name}" holds {len(filled):,} different dates, such as "{cells[filled[0]]}". '
            f"For a trend, turn them into numbers, such as the days since a start. {_if_labels(series)}"
        )


def _check_spellings(series: pd.Series, values: list[Any]) -> None:
    """Refuse labels that differ only by a slip of typing, and would split one level in two."""
    seen: dict[str, str] = {}
    for label in map(label_of, values):
        key = tidy(unicodedata.normalize("NFKC", label))
        if len(key) > 2:  # in short codes, such as the genotypes "AA" and "Aa", case has a meaning
            key = key.casefold().removesuffix(".")
        if seen.setdefault(key, label) != label:
            raise DataError(
                f'Column "{series.name}" has both "{excerpt(seen[key])}" and "{excerpt(label)}". Spell them '
                f"alike if they are one label. {_if_labels(series, 'they are different labels')}"
            )


def _if_labels(series: pd.Series, condition: str = "its values are labels") -> str:
    text = option("text", str(series.name))
    return f'If {condition}, use .astype("category") on the column, or read its file with {text}.'
