"""Check the columns that say how the rows were gathered, and turn them into numbers."""

from contextlib import suppress

import numpy as np
import pandas as pd

from postbayes._data.tables.columns import row_finder
from postbayes._data.tables.options import option
from postbayes._data.tables.spelling import is_date, label_of, read_dates
from postbayes._errors import DataError, plural


def checked_frequencies(column: pd.Series) -> np.ndarray:
    """How many copies each row stands for."""
    values = _as_floats(column)
    is_invalid = ~np.isfinite(values) | (values < 0) | (values != np.floor(values))
    if is_invalid.any():
        raise DataError(
            f"{called('frequency', column)} needs whole numbers of 0 or more, but has "
            f"{other_values(column, is_invalid)}. It counts copies of a row; pass survey weights as weights=."
        )
    if not values.any():
        raise DataError(f"{called('frequency', column)} is 0 in every row, which leaves no rows.")
    return values


def checked_weights(column: pd.Series) -> np.ndarray:
    """Each row's sampling weight, as a share of the largest."""
    _refuse_missing("weights", column, "To leave such rows out, give them the weight 0 or pass dropna=True.")
    values = _as_floats(column)
    is_invalid = ~np.isfinite(values) | (values < 0)
    if is_invalid.any():
        raise DataError(
            f"{called('weights', column)} needs finite numbers of 0 or more, but has "
            f"{other_values(column, is_invalid)}."
        )
    if not values.any():
        raise DataError(f"{called('weights', column)} is 0 in every row, which leaves no rows.")
    return values / values.max()


def label_codes(argument: str, column: pd.Series) -> np.ndarray:
    """Number a column's labels from 0, in the order in which they first appear. 7 and "7" are one label."""
    _refuse_missing(argument, column)
    codes, distinct = _factorize(argument, column)
    if column.dtype != object:
        return codes
    return pd.factorize(np.array([label_of(label) for label in distinct], dtype=object))[0][codes]


def pair_codes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Number from 0 the pairs that two arrays of codes form, in the order in which they first appear."""
    return pd.factorize(first.astype(np.int64) * (second.max() + 1) + second)[0]


def is_nested(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Whether each level of `inner` lies within one level of `outer`."""
    last = np.zeros(inner.max() + 1, dtype=outer.dtype)
    last[inner] = outer
    return np.array_equal(last[inner], outer)


def time_ranks(column: pd.Series) -> np.ndarray:
    """Each row's place among the distinct times, counted from 0. They are numbers, dates or ordered categories."""
    _refuse_missing("time", column)
    if isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.ordered:
        return np.unique(column.cat.codes, return_inverse=True)[1]
    codes, distinct = _factorize("time", column)
    times = pd.Index(distinct.tolist()) if column.dtype.kind == "O" else pd.Index(distinct)
    if times.dtype.kind == "O" and not isinstance(times, pd.PeriodIndex):
        times = _read_times(column, codes, [str(time) for time in times])
    if times.dtype.kind == "f":
        numbers = times.to_numpy(float)
        is_invalid = ~np.isfinite(numbers)[codes]
        if is_invalid.any():
            raise DataError(
                f"{called('time', column)} needs finite times, but has {other_values(column, is_invalid)}."
            )
        times = pd.Index(_months_in_order(numbers))
    return pd.factorize(times, sort=True)[0][codes]


def refuse_repeated_times(time: pd.Series, period: np.ndarray, cluster: pd.Series | None) -> None:
    """Refuse a series, or a unit of a panel, that has two rows at one time."""
    visits = period if cluster is None else pair_codes(label_codes("cluster", cluster), period)
    is_repeat = pd.Index(visits).duplicated()
    if not is_repeat.any():
        return
    second = int(np.argmax(is_repeat))
    first = int(np.argmax(visits == visits[second]))
    fault = (
        f"{called('time', time)} has {_shown(time.iloc[second])} in row {time.index[first]} "
        f"and again in row {time.index[second]}"
    )
    if cluster is None:
        raise DataError(
            f"{fault}. A series has one row for each time. For a panel, name its unit with cluster=."
        )
    raise DataError(
        f"{fault}, both for {_shown(cluster.iloc[second])} of {called('cluster', cluster)}. A panel has one row for "
        "each unit and time. If it should have several, leave time= out, or give both columns to cluster=."
    )


def refuse_one_cluster(column: pd.Series, codes: np.ndarray) -> None:
    """Refuse clusters that are all the same one."""
    if not codes.any():
        raise DataError(
            f"{called('cluster', column)} is {_shown(column.iloc[0])} in every row. One cluster cannot show how "
            "clusters vary. Leave cluster= out, or for one series pass time=."
        )


def called(argument: str, column: pd.Series) -> str:
    """What a message calls a side column: `weights column "w"`, or just `weights` if it has no name."""
    return argument if column.name is None else f'{argument} column "{column.name}"'


def other_values(column: pd.Series, is_invalid: np.ndarray) -> str:
    """A phrase for a column's invalid values: `3 other values (first: 2.5 in row 14)`."""
    first = int(np.argmax(is_invalid))
    count = plural(int(is_invalid.sum()), "other value")
    return f"{count} (first: {_shown(column.iloc[first])} in row {column.index[first]})"


def _shown(value: object) -> str:
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _as_floats(column: pd.Series) -> np.ndarray:
    """The column's numbers, with NaN for anything else."""
    if column.dtype.kind in "mM":
        return np.full(len(column), np.nan)
    return pd.Series(pd.to_numeric(column, errors="coerce")).astype("float64").to_numpy()


def _factorize(argument: str, column: pd.Series) -> tuple[np.ndarray, np.ndarray | pd.Index]:
    """Each row's code, and the distinct values."""
    try:
        return pd.factorize(column)
    except TypeError as error:
        raise DataError(f"{called(argument, column)} must hold one value in each row.") from error


def _refuse_missing(
    argument: str, column: pd.Series, advice: str = "In a table, dropna=True leaves such rows out."
) -> None:
    is_missing = np.asarray(column.isna())
    if is_missing.any():
        count, first = plural(int(is_missing.sum()), "row"), column.index[int(is_missing.argmax())]
        raise DataError(f"{called(argument, column)} is missing in {count} (first: row {first}). {advice}")


def _months_in_order(numbers: np.ndarray) -> np.ndarray:
    """The numbers or, if all are months that were written as 03.2024 and read as 3.2024, counts of months."""
    months, years = np.divmod(np.round(numbers.clip(0, 13) * 1e4), 1e4)
    is_month = (months >= 1) & (months <= 12) & (years >= 1800) & (years < 2200)
    if is_month.all() and np.allclose(months + years / 1e4, numbers, rtol=1e-7, atol=0):
        return 12 * years + months
    return numbers


def _read_times(column: pd.Series, codes: np.ndarray, texts: list[str]) -> pd.Index:
    """The numbers or dates that a column's distinct texts spell. Day and month may be in doubt, but not the order."""
    numbers = _as_floats(pd.Series(texts))
    is_number, place = ~np.isnan(numbers), row_finder(column, codes)
    if is_number.all():
        return pd.Index(numbers)
    if is_number.mean() > 0.5:
        raise DataError(
            f"{called('time', column)} looks numeric, but has {other_values(column, ~is_number[codes])}."
        )
    if not any(map(is_date, texts)):
        raise DataError(
            f'{called("time", column)} has "{texts[0]}" in {place(0)}, which is neither a number nor a date. '
            "Number the times in their order, or make them an ordered categorical."
        )

    name, readings = str(column.name or "time"), {}
    try:
        return read_dates(texts, name, None, place)[0]
    except DataError:
        for order in ("dmy", "mdy", "ymd"):
            with suppress(DataError):
                readings[order] = read_dates(texts, name, order, place)[0]
        if len(readings) < 2:
            raise
    (order, dates), *rivals = readings.items()
    for rival_order, rival in rivals:
        if (dates.argsort() != rival.argsort()).any():
            first = int(np.argmax(dates != rival))
            raise DataError(
                f'{called("time", column)} has "{texts[first]}" in {place(first)}, which could be '
                f"{dates[first]:%d %B %Y} or {rival[first]:%d %B %Y}, and the order of the rows depends on which. "
                f"Read the file with {option('dates', order)} for the first, or {option('dates', rival_order)} "
                "for the second. Or write the dates as in 2024-01-31."
            )
    return dates
