"""What a table's columns suggest of how its rows were gathered: a time, a unit, or an order that sorting made.

Only names and patterns count here. Whether the rows really are dependent is for `independence` to test.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from postbayes._checks.findings import Argument
from postbayes._data.rows import Rows
from postbayes._data.side_columns import is_nested, pair_codes, time_ranks
from postbayes._data.tables.spare import holds_dates, sounds_like_time, sounds_like_unit
from postbayes._data.tables.spelling import ALWAYS_MISSING, EXACT_INTEGERS, MAYBE_MISSING
from postbayes._errors import DataError
from postbayes._models.problem import Problem

FEWEST_UNITS = 5
_FEWEST_UNNAMED_UNITS = 15

_Role = Literal["spare", "predictor", "response", "side"]

_BIRTH = re.compile(r"birth|born|dob", re.IGNORECASE)
_ORDINARY_FACTOR = re.compile(
    r"species|breed|variety|occup|job|educ|degree|industry|sector|religion|ethnic|race|language|type|kind|categ"
    r"|genre|colou?r|treat|dose|grade|level|size|income|(?<![a-z])age",
    re.IGNORECASE,
)


@dataclass(frozen=True, eq=False)
class Column:
    """A column or a level of the index, on the fitted rows.

    Attributes:
        name: What the table calls it.
        values: Its cells.
        argument: How to pass it to `fit`.
        role: Which side of the formula reads it, if either does, or whether it is a side column.
    """

    name: str
    values: pd.Series
    argument: Argument
    role: _Role = "spare"

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """The cells as numbers that keep their order, with NaN for the missing. None for mere labels."""
        values = self.values
        if values.dtype.kind in "iu" and (values > EXACT_INTEGERS).any():
            return None
        if values.dtype.kind in "biuf":
            return values.to_numpy(float, na_value=np.nan)
        if isinstance(values.dtype, pd.CategoricalDtype) and values.dtype.ordered:
            return np.where(values.isna(), np.nan, values.cat.codes)
        if holds_dates(self.values) or values.dtype.kind == "m":
            with suppress(DataError):
                return time_ranks(values).astype(float)
        codes, labels = self._factorised
        with suppress(TypeError, ValueError, OverflowError):
            return np.append(np.array(labels, dtype=float), np.nan)[codes]
        return None

    @cached_property
    def codes(self) -> np.ndarray:
        """Each row's level, counted from 0 in the order of the `numbers`. A missing cell is a level of its own."""
        codes = self._factorised[0] if self.numbers is None else pd.factorize(self.numbers, sort=True)[0]
        is_missing = codes < 0
        return np.where(is_missing, codes.max() + np.cumsum(is_missing), codes)

    @cached_property
    def sizes(self) -> np.ndarray:
        """How many rows each level has."""
        return np.bincount(self.codes)

    @property
    def count(self) -> int:
        """The number of levels."""
        return self.sizes.size

    @cached_property
    def is_ordered(self) -> bool:
        """Whether every row has a place in the column's order."""
        return self.numbers is not None and bool(np.isfinite(self.numbers).all())

    @cached_property
    def is_date(self) -> bool:
        """Whether it holds dates that may be those of the observations."""
        return holds_dates(self.values) and self.numbers is not None and not _BIRTH.search(self.name)

    @cached_property
    def is_about_time(self) -> bool:
        """Whether its type or its name is that of a time."""
        is_named = sounds_like_time(self.name) and not _BIRTH.search(self.name)
        return self.role != "side" and (self.is_date or is_named)

    @cached_property
    def is_plainly_time(self) -> bool:
        """Whether it holds dates or evenly spaced times. Other columns named `time` are often durations."""
        if self.is_date or self.numbers is None:
            return self.is_date
        gaps = np.diff(np.unique(self.numbers))
        return bool(gaps.size and np.mean(np.abs(gaps / np.median(gaps) - 1) < 0.15) > 0.75)

    @cached_property
    def is_named_unit(self) -> bool:
        """Whether its name is that of a unit."""
        return sounds_like_unit(self.name)

    @cached_property
    def may_be_label(self) -> bool:
        """Whether it holds labels or whole numbers."""
        return self.numbers is None or not (np.nan_to_num(self.numbers, posinf=0.5, neginf=0.5) % 1).any()

    @cached_property
    def changes(self) -> np.ndarray:
        """Whether each row but the first differs from the one before."""
        return self._comparable[1:] != self._comparable[:-1]

    @cached_property
    def comes_in_runs(self) -> bool:
        """Whether equal cells lie side by side far more often than they would by chance."""
        return bool(self.changes.mean() < 0.7 * self.chance_of_change)

    @cached_property
    def chance_of_change(self) -> float:
        """The chance that two rows differ, if they are picked at random."""
        pairs = self._comparable[np.random.default_rng(0).integers(len(self.values), size=(2, 2000))]
        return float(np.mean(pairs[0] != pairs[1]))

    @cached_property
    def _comparable(self) -> np.ndarray:
        return self._factorised[0] if self.numbers is None else np.nan_to_num(self.numbers, nan=np.inf)

    @cached_property
    def _factorised(self) -> tuple[np.ndarray, list[Any]]:
        """Codes, with −1 for a missing cell or a file's mark for one, and the distinct labels."""
        codes, distinct = pd.factorize(self.values)
        is_mark = pd.Index(np.asarray(distinct, dtype=object)).isin([*ALWAYS_MISSING, *MAYBE_MISSING])
        renumbered = np.append(np.where(is_mark, -1, np.cumsum(~is_mark) - 1), -1)
        return renumbered[codes], distinct[~is_mark].tolist()


# Gathering the columns.


def gather_columns(problem: Problem, rows: Rows) -> list[Column]:
    """Every column but the response that varies over the fitted rows: the model's own, the spare ones and the index."""
    columns = _table_columns(problem, rows) if rows.is_table else _array_columns(problem, rows)
    usable = []
    for column in columns:
        with suppress(TypeError, ValueError):  # Its cells are lists or the like.
            if column.role != "response" and column.changes.any():
                usable.append(column)
    return usable


def _table_columns(problem: Problem, rows: Rows) -> list[Column]:
    assert problem.regression is not None
    table, whole = problem.data.table, rows.data
    terms = problem.regression.design.parsed.expand(list(table), exclude=rows.reserved)
    by_role: dict[_Role, Sequence[str]] = {
        "predictor": terms.right_names,
        "side": rows.reserved,
        "response": terms.left_names,
    }
    roles: dict[str, _Role] = {name: role for role, names in by_role.items() for name in names}
    columns = [
        Column(str(name), values, Argument.of(name), roles.get(str(name), "spare"))
        for name, values in table.items()
    ]
    if rows.spare:
        positions = positions_in(table, whole)
        columns += [
            Column(name, values.iloc[positions], Argument.of(name)) for name, values in rows.spare.items()
        ]

    for level, name in enumerate(whole.index.names):
        labels = whole.index.get_level_values(level)
        only_counts = name is None and labels.dtype.kind in "iu" and labels.is_unique
        if name in table or only_counts:
            continue
        text = "data.index" if whole.index.nlevels == 1 else f"data.index.get_level_values({level})"
        values = pd.Series(table.index.get_level_values(level))
        columns.append(Column("the index" if name is None else str(name), values, Argument(labels, text)))
    return columns


def positions_in(part: pd.DataFrame, whole: pd.DataFrame) -> np.ndarray | slice:
    """Where some rows lie in the table that they were taken from, whose labels may repeat."""
    if len(part) == len(whole):
        return slice(None)
    if whole.index.is_unique:
        return whole.index.get_indexer(part.index)

    def keys(table: pd.DataFrame) -> pd.MultiIndex:
        hashes = pd.Series(pd.util.hash_pandas_object(table).to_numpy())  # pyright: ignore[reportAttributeAccessIssue]
        return pd.MultiIndex.from_arrays([hashes, hashes.groupby(hashes).cumcount()])

    return keys(whole).get_indexer(keys(part))


def _array_columns(problem: Problem, rows: Rows) -> list[Column]:
    (y,) = problem.y
    return [
        Column(
            name,
            pd.Series(np.asarray(array)),
            Argument.of(name),
            "side" if name in rows.reserved else "spare",
        )
        for name, array in rows.data.items()
        if getattr(array, "shape", None) == y.shape and not (np.asarray(array) == y).all()
    ]


# Times and units.


def likely_times(columns: Sequence[Column]) -> list[Column]:
    """The columns that could be passed as `time`, the likeliest first."""
    times = [column for column in columns if column.is_about_time and column.is_ordered]
    return sorted(times, key=lambda time: (not time.is_date, not time.is_plainly_time, -time.count))


def ranks_of(dates: Column, rows: Rows) -> Argument:
    """The argument that puts all of a table's rows in the order of these dates, and breaks their ties."""
    given, text = dates.argument
    if isinstance(given, str):
        given = {**rows.data, **(rows.spare or {})}[given]
        text = f'pd.to_datetime(data[{text}]).rank(method="first")'
    else:
        text += ".argsort().argsort()"
    codes = replace(dates, values=pd.Series(given)).codes
    return Argument(np.argsort(np.argsort(codes, kind="stable")), text)


def find_panel(columns: Sequence[Column], times: Sequence[Column]) -> tuple[Column, Column] | None:
    """A unit and a time such that no unit has two rows at one time, if there are any."""
    labels = [column for column in columns if not column.is_about_time and column.may_be_label]
    for unit in sorted(labels, key=lambda column: not column.is_named_unit):
        for time in times:
            rows, cells = unit.codes.size, unit.count * time.count
            is_dense = cells <= 2 * rows or unit.is_named_unit
            if unit.role == "side" or max(unit.count, time.count) > rows / 1.5 or cells < rows:
                continue
            if is_dense and is_unique(unit.codes, time.codes):
                return unit, time
    return None


def likely_units(columns: Sequence[Column], problem: Problem, panel_unit: Column | None) -> list[Column]:
    """The columns whose levels may be subjects, firms or the like, and not the values of an ordinary variable."""
    factors = [np.asarray(grouping.codes) for grouping in problem.data.groupings.values()]
    if problem.profile is not None:
        factors += problem.profile.rows.levels.codes
    y, strata, units = problem.y[0], problem.units.stratum, []
    for column in columns:
        if column.role == "side" or not column.may_be_label:
            continue
        is_known = column.is_named_unit or column is panel_unit
        if strata is not None and is_known:  # Surveys often number the clusters afresh in each stratum.
            column = replace(column, values=pd.Series(pair_codes(strata, column.codes)))
        if column.count < FEWEST_UNITS or y.size - column.count < FEWEST_UNITS:
            continue
        if column.role == "predictor" and not column.is_about_time:
            is_likely = is_known and any(is_same(column.codes, factor) for factor in factors)
        else:
            is_likely = is_known or _is_patterned_as_unit(column)
        if is_likely and not _follows_response(column, y):
            units.append(column)
    return units


def _is_patterned_as_unit(column: Column) -> bool:
    """Whether a column with no telling name has many labels, or many numbers that are used as labels are."""
    if column.count < _FEWEST_UNNAMED_UNITS or _ORDINARY_FACTOR.search(column.name):
        return False
    if column.is_about_time:
        return column.is_date
    if column.numbers is None:
        return True
    is_dense = np.nanmax(column.numbers) - np.nanmin(column.numbers) < 2 * column.count
    if _has_even_sizes(column):
        return is_dense or column.comes_in_runs
    return is_dense and (column.comes_in_runs or column.count >= 100)


def may_be_measurement(column: Column) -> bool:
    """Whether a likely unit's numbers might be amounts after all, as `school` may be years of schooling."""
    if column.numbers is None or column.is_date:
        return False
    return not column.is_named_unit or (column.count <= 25 and not _has_even_sizes(column))


def _has_even_sizes(column: Column) -> bool:
    return bool(column.sizes.std() < 0.55 * column.sizes.mean())


def _follows_response(column: Column, y: np.ndarray) -> bool:
    """Whether the levels are ranges of the response. A named unit may have one response in all its rows."""
    low, high = pd.Series(y).groupby(column.codes).agg(["min", "max"]).to_numpy(float).T
    order = np.lexsort([high, low])
    low, high = low[order], high[order]
    if column.is_named_unit and np.array_equal(low, high):
        return False
    return bool(np.all(low[1:] >= high[:-1]) and np.mean(low[1:] > low[:-1]) > 0.5)


def repeats_across(unit: Column, columns: Sequence[Column]) -> Column | None:
    """The column within whose levels a unit's labels seem to start afresh, as patients' numbers do in each centre."""
    if not unit.comes_in_runs or not unit.count < (runs := unit.changes.sum() + 1):
        return None
    for column in columns:
        is_coarser = column.changes.sum() < runs / 4 and not column.is_about_time
        if is_coarser and pair_codes(column.codes, unit.codes).max() + 1 == runs:
            return column
    return None


def is_unique(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether no two rows share both of these codes."""
    return pair_codes(first, second).max() + 1 == first.size


def is_same(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two arrays of codes divide the rows alike."""
    return is_nested(first, second) and is_nested(second, first)


# The order of the rows.


def find_sorting(columns: Sequence[Column], y: np.ndarray) -> tuple[np.ndarray, str | None]:
    """Where sorting explains why one row follows another, and the name of the last key, if there is any.

    A row follows the one before by sorting if they differ in a column that comes in runs, or in one that mostly
    moves one way. Only the order of the other rows can be that of time.
    """
    columns = [column for column in columns if not column.is_about_time]
    is_sorted, key = np.zeros(y.size - 1, dtype=bool), None
    for column in columns:
        if column.comes_in_runs:
            is_sorted, key = is_sorted | column.changes, f'"{column.name}"'
    for column in columns:
        if not _counts_rows(column) and _moves_one_way(column, is_sorted):
            is_sorted, key = is_sorted | column.changes, f'"{column.name}"'
    response = Column("", pd.Series(y), Argument.of(None))
    if is_sorted.all():
        return is_sorted, key
    # Sorted within the levels of a factor that is not at hand, a binary response shows only long runs.
    has_long_runs = response.changes[~is_sorted].mean() < 0.3 * response.chance_of_change
    if has_long_runs or _moves_one_way(response, is_sorted):
        return np.ones_like(is_sorted), key if is_sorted.mean() > 2 / 3 else "the response"
    return is_sorted, key


def _moves_one_way(column: Column, is_skipped: np.ndarray) -> bool:
    if column.numbers is None:
        return False
    with np.errstate(invalid="ignore"):
        steps = np.diff(column.numbers)[~is_skipped]
    fewer, more = sorted([int(np.sum(steps > 0)), int(np.sum(steps < 0))])
    if column.comes_in_runs and not fewer:
        return bool(more)
    return bool(3 * fewer <= more and more - fewer > 2.5 * np.sqrt(more + fewer))


def _counts_rows(column: Column) -> bool:
    """Whether a spare column only numbers the rows."""
    if column.role != "spare" or column.numbers is None or not column.may_be_label:
        return False
    steps = np.diff(column.numbers)
    return bool((steps > 0).all() and (column.is_named_unit or np.median(steps) == 1))
