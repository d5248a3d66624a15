"""Check the per-row arguments of `fit`: frequencies, clusters and `dropna`."""

from typing import Any

import numpy as np
import pandas as pd

from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, listing, plural, suggestion
from postbayes._models.problem import RowOptions


def require_reserved(options: RowOptions, available: list[Any]) -> None:
    """Refuse a table that lacks a column which `frequency` or `cluster` names."""
    for name in options.reserved:
        if name not in available:
            raise DataError(
                f'frequency or cluster names "{name}", which is not a column. {suggestion(name, available)}'
            )


def usable_rows(
    table: pd.DataFrame,
    used: list[str],
    options: RowOptions,
    record: Record,
    is_empty: np.ndarray | None = None,
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray | None]:
    """The rows that take part, with their frequencies and clusters. `is_empty` marks those with 0 trials."""
    if how := table.attrs.get("postbayes.read"):
        record.choose(file=how)
    beside = {
        argument: table[given] if isinstance(given, str) else per_row(argument, given, table.index)
        for argument, given in [("frequency", options.frequency), ("cluster", options.cluster)]
        if given is not None
    }
    keep = np.ones(len(table), dtype=bool)
    if options.dropna:
        for column in [*(table[name] for name in used), *beside.values()]:
            keep &= np.asarray(column.notna())
        if not keep.any():
            empty = [name for name in used if np.asarray(table[name].isna()).any()]
            raise DataError(
                f"No rows are left: every row has a missing value in one of {listing(empty or beside)}."
            )
    dropped = table.index[~keep]
    record.choose(rows_dropped=len(dropped))
    if len(dropped):
        record.note(f"Dropped {plural(len(dropped), 'row')} with missing values: {listing(dropped)}.")

    if is_empty is not None and (keep & is_empty).any():
        note_empty_rows(int(np.sum(keep & is_empty)), record)
        keep &= ~is_empty
        if not keep.any():
            raise DataError("No rows are left: every row has 0 trials.")

    frequency = np.ones(len(table))
    if "frequency" in beside:
        frequency[keep] = frequencies(beside["frequency"].loc[keep])
        keep &= frequency > 0
    cluster = clusters(beside["cluster"].loc[keep]) if "cluster" in beside else None
    return table if keep.all() else table.loc[keep], frequency[keep], cluster


def note_empty_rows(count: int, record: Record) -> None:
    """Say that so many binomial rows are left out."""
    record.note(
        f"Left out {plural(count, 'row')} with 0 trials, which say nothing about the chance of a success."
    )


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
