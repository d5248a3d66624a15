"""Split the rows into those that choose the prior and those that carry the bound."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.rows import Rows, present_rows
from postbayes._data.units import Units
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, plural
from postbayes._models.kinds import bind
from postbayes._models.model import Model
from postbayes._models.problem import Anchors, Problem

_LEAST_UNITS = 10
_MOST_SEARCHES = 2000
_SHARED_BY = 5


@dataclass(frozen=True)
class Part:
    """Some rows of the table, and their design."""

    table: pd.DataFrame
    units: Units

    def keeping(self, frequency: np.ndarray) -> "Part":
        """So many copies of each row."""
        return Part(*present_rows(self.table, self.units.with_frequency(frequency)))

    def bound_to(self, model: Model, whole: Rows, record: Record, anchors: Anchors | None = None) -> Problem:
        """The model on these rows. The side columns that the `whole` table names stay out of a formula's dot."""
        named = {name: column for name, column in whole.side.items() if isinstance(column, str)}
        table = self.table
        if "frequency" in named:
            table = table.assign(**{named["frequency"]: self.units.frequency})
        side: dict[str, Any] = {"frequency": self.units.frequency, "cluster": self.units.cluster} | named
        return bind(model, Rows.of(table, **side), record, anchors)


def split(rows: Part, share: float, rng: np.random.Generator) -> tuple[Part, Part]:
    """The prior's rows and the bound's, at random and without a look at their values. Clusters go whole."""
    count = round(share * rows.units.count)
    if min(count, rows.units.count - count) < _LEAST_UNITS:
        noun = rows.units.noun
        raise DataError(
            f"The prior and the bound need {_LEAST_UNITS} {noun}s each, but prior_share={share:g} splits "
            f"{plural(rows.units.count, noun)} into {count} and {rows.units.count - count}."
        )
    chosen = rows.units.hold_out(count, rng)
    first = rows.keeping(chosen)
    # A list of levels may have been read off all the rows, and the prior must not know even that.
    levels = {
        str(name): each.cat.remove_unused_categories() for name, each in _categorical(first.table).items()
    }
    return replace(first, table=first.table.assign(**levels)), rows.keeping(rows.units.frequency - chosen)


def for_training(problem: Problem, prior: Part, rows: Part, model: Model, whole: Rows) -> Problem:
    """The bound's rows in the coordinates of the prior's problem, scaled so that their loss is a mean.

    The prior's rows are there too, with no weight, so that no column is constant.
    """
    table = pd.concat([prior.table, rows.table], ignore_index=True)
    both = Part(table, Units.plain(table.index)).bound_to(model, whole, Record(), problem.origin.anchors)
    before = (len(prior.table), 0)
    frequency = np.pad(rows.units.frequency, before)
    scale = np.pad(rows.units.shares / rows.units.frequency, before)
    return replace(both, units=replace(both.units, frequency=frequency, scale=scale))


def check_distinct(rows: Part, used: list[str]) -> None:
    """Refuse many repeats of rows that hold measurements, which independent rows would not have.

    A row whose every measurement is an atom of its column, as in a row of zeros, can repeat honestly.
    """
    if rows.units.is_clustered:
        return
    table = rows.table.loc[:, used]
    distinct = table.drop_duplicates()
    if rows.units.count - len(distinct) <= 0.1 * rows.units.count or len(distinct) < 2 * _LEAST_UNITS:
        return
    is_particular = np.zeros(len(table), dtype=bool)
    for name, column in distinct.select_dtypes("number").items():
        if column.nunique() > len(distinct) / 2:
            values = table.loc[:, name].to_numpy(float)
            is_particular |= ~np.isin(values, _atoms(column.to_numpy(float), values, rows.units.frequency))
    count = int(rows.units.frequency[is_particular].sum())
    distinct = table.loc[is_particular].drop_duplicates()
    repeats = count - len(distinct)
    # The chance that two rows would match if their columns were unrelated. Related columns match more often.
    chance = np.prod([np.sum(each.value_counts(normalize=True) ** 2) for _, each in distinct.items()])
    if repeats > 0.1 * rows.units.count and repeats > 10 * chance * count**2 / 2:
        raise DataError(
            f"{repeats:,} of the {rows.units.count:,} rows repeat another exactly, which independent rows would hardly "
            "do. Copies made by oversampling or by a join would make the certificate false. Drop them, or name "
            "the independent unit with cluster=. If they are separate cases, give each row a cluster of its own."
        )


def _atoms(distinct: np.ndarray, column: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    """The values that separate cases may share: 0, a floor, a cap or a default, and any that unlike rows have.

    `distinct` is the column without the rows that repeat.
    """
    values, unlike_rows = np.unique(distinct, return_counts=True)
    copies = np.bincount(np.searchsorted(values, column), frequency)
    is_special = np.isin(np.arange(values.size), [0, values.size - 1, int(copies.argmax())])
    return values[(values == 0) | (is_special & (copies >= _SHARED_BY)) | (unlike_rows >= _SHARED_BY)]


def readable(problem: Problem, prior: Part, rows: Part, draws: dict[str, np.ndarray]) -> np.ndarray:
    """Which rows a formula that has seen only the prior's rows can code: those without a new level."""
    assert problem.regression is not None
    forecast, faults = problem.regression.forecast, []
    read = rows.table.filter(
        problem.regression.design.columns
    )  # Every cluster's name is new, but none is read.

    def search(positions: np.ndarray) -> np.ndarray:
        try:
            forecast(draws, rows.table.iloc[positions], response=True, seed=0)
        except DataError as fault:
            faults.append(fault)
            if positions.size < 2 or len(faults) > _MOST_SEARCHES:
                return positions[:0]
            if len(faults) == 1:
                positions = np.flatnonzero(_has_known_labels(prior.table, read))
            return np.concatenate(
                [search(half) for half in np.array_split(positions, 2) if half.size] or [[]]
            )
        return positions

    found = np.isin(np.arange(len(rows.table)), search(np.arange(len(rows.table))))
    if rows.units.shares[found].sum() < 0.5:
        raise DataError(
            f"Most of the bound's rows have a value that the prior's rows lack, as in a column of names. Leave it "
            f"out, or raise prior_share. {faults[0]}"
        )
    return found


def _has_known_labels(known: pd.DataFrame, table: pd.DataFrame) -> np.ndarray:
    found = [each.isin(known[name]).to_numpy() for name, each in _categorical(table).items()]
    return np.all([np.ones(len(table), bool), *found], axis=0)


def _categorical(table: pd.DataFrame) -> pd.DataFrame:
    return table.select_dtypes("category")
