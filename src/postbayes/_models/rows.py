"""Check the per-row arguments of `fit`: frequencies and clusters."""

from typing import Any

import numpy as np
import pandas as pd

from postbayes._errors import DataError, plural


def per_row(argument: str, given: Any, index: pd.Index) -> pd.Series:
    """An array given for `argument` as a Series on the rows. A Series is matched by its labels."""
    if isinstance(given, pd.Series) and not given.index.equals(index):
        if given.index.is_unique and index.is_unique and index.isin(given.index).all():
            return given.reindex(index)
        raise DataError(
            f"The index of {argument} does not match the rows of the data. "
            f"Pass {argument}.to_numpy() to match them by position."
        )
    values = given.array if isinstance(given, pd.Series) else np.asarray(given)
    if values.shape != (len(index),):
        raise DataError(
            f"{argument} must be a column's name or have one value for each of the "
            f"{plural(len(index), 'row')}, but its shape is {values.shape}."
        )
    return pd.Series(values, index=index)


def frequencies(column: pd.Series) -> np.ndarray:
    """How many copies each row stands for."""
    values = np.asarray(pd.to_numeric(column, errors="coerce").astype("float64"))  # pyright: ignore
    wrong = ~np.isfinite(values) | (values < 0) | (values != np.floor(values))
    if wrong.any():
        raise DataError(
            f"frequency{_called(column)} needs whole numbers of 0 or more, but has {describe(column, wrong)}. "
            "It counts copies of a row; survey weights are not supported."
        )
    if not values.any():
        raise DataError(f"frequency{_called(column)} is 0 in every row, which leaves no rows.")
    return values


def clusters(column: pd.Series) -> np.ndarray:
    """Number the independent units from 0."""
    codes = pd.factorize(column)[0]
    if (codes < 0).any():
        first = column.index[int(np.argmax(codes < 0))]
        raise DataError(
            f"cluster{_called(column)} is missing in {plural(int((codes < 0).sum()), 'row')} (first: row {first})."
        )
    return codes


def describe(column: pd.Series, wrong: np.ndarray) -> str:
    """`3 other values (first: 2.5 in row 14)`."""
    first = int(np.argmax(wrong))
    value = column.iloc[first]
    shown = f"{value:.15g}" if isinstance(value, float) else value
    return f"{plural(int(wrong.sum()), 'other value')} (first: {shown} in row {column.index[first]})"


def _called(column: pd.Series) -> str:
    return "" if column.name is None else f' column "{column.name}"'
