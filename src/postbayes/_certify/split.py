"""Split the rows into those that choose the prior and those that carry the bound."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from postbayes._certify.predictors import RandomisedPredictor
from postbayes._data.rows import Rows, present_rows
from postbayes._data.units import Units
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, plural
from postbayes._models.kinds import bind
from postbayes._models.model import Model
from postbayes._models.problem import Anchors, Problem
from postbayes._objective.values import named_values

_MIN_UNITS = 10
_MAX_FAULTS = 2000
_MIN_ROWS_OF_ATOM = 5


class Part(NamedTuple):
    """Some rows of the table, and their design."""

    table: pd.DataFrame
    units: Units

    def with_frequency(self, frequency: np.ndarray) -> "Part":
        """So many copies of each row. Rows with none are dropped."""
        return Part(*present_rows(self.table, self.units.with_frequency(frequency)))


@dataclass(frozen=True)
class Split:
    """The rows as the user gave them, those that fit the prior, and those that carry the bound."""

    given: Rows
    prior: Part
    bound: Part

    @classmethod
    def at_random(cls, given: Rows, rows: Part, prior_share: float, rng: np.random.Generator) -> Self:
        """Split the usable rows without a look at their values. Clusters go whole."""
        total, noun = rows.units.count, rows.units.noun
        count = round(prior_share * total)
        if min(count, total - count) < _MIN_UNITS:
            raise DataError(
                f"The prior and the bound need {_MIN_UNITS} {noun}s each, but prior_share={prior_share:g} splits "
                f"{plural(total, noun)} into {count} and {total - count}."
            )
        copies = rows.units.hold_out(count, rng)
        table, units = rows.with_frequency(copies)
        # A list of levels may have been read off all the rows, and the prior must not know even that.
        factors = table.select_dtypes("category").items()
        table = table.assign(**{str(name): factor.cat.remove_unused_categories() for name, factor in factors})
        return cls(given, Part(table, units), rows.with_frequency(rows.units.frequency - copies))

    def bind_prior_rows(self, model: Model, record: Record) -> Problem:
        """The model on the prior's rows."""
        try:
            return self._bind(model, self.prior, record)
        except DataError as fault:
            count = plural(len(self.prior.table), "row")
            raise DataError(f"Among the {count} that fit the prior: {fault}") from None

    def bind_for_training(self, model: Model, prior: Problem, rows: Part) -> Problem:
        """The model on some of the bound's rows, in the prior's coordinates, and scaled so that the loss is a mean.

        The prior's rows are there too, with no weight, so that no column is constant.
        """
        table = pd.concat([self.prior.table, rows.table], ignore_index=True)
        both = self._bind(model, Part(table, Units.plain(table.index)), Record(), prior.origin.anchors)
        padding = (len(self.prior.table), 0)
        frequency = np.pad(rows.units.frequency, padding)
        scale = np.pad(rows.units.shares / rows.units.frequency, padding)
        return replace(both, units=replace(both.units, frequency=frequency, scale=scale))

    def _bind(self, model: Model, rows: Part, record: Record, anchors: Anchors | None = None) -> Problem:
        """Bind a model to a part. Side columns that were given by name keep it, and so stay out of a formula's dot."""
        table, units = rows
        named = {side: column for side, column in self.given.side.items() if isinstance(column, str)}
        if "frequency" in named:
            table = table.assign(**{named["frequency"]: units.frequency})
        side = {"frequency": units.frequency, "cluster": units.cluster} | named
        return bind(model, Rows.of(table, dropna=False, factors=None, **side), record, anchors)

    def classes(self, prior: Problem) -> pd.Index:
        """The response's own value for each class, in the order of their codes."""
        assert prior.regression is not None
        design, table = prior.regression.design, self.prior.table
        y = table[design.response] if design.response in table else design.build(table, response=True).y
        codes, examples = np.unique(prior.y[0], return_index=True)
        if codes.size < 2:
            raise DataError(f'The rows that fit the prior hold only one class of "{design.response}".')
        return pd.Index(np.asarray(y)[examples])

    def readable_rows(self, predictor: RandomisedPredictor) -> np.ndarray:
        """Which of the bound's rows a formula that has seen only the prior's rows can code, found by bisection."""
        table, regression, faults = self.bound.table, predictor.regression, []
        draws = named_values(predictor.problem, predictor.mean[None])
        is_readable = np.zeros(len(table), dtype=bool)

        def search(positions: np.ndarray) -> None:
            try:
                regression.forecast(draws, table.iloc[positions], response=True, seed=0)
                is_readable[positions] = True
            except DataError as fault:
                faults.append(fault)
                if positions.size < 2 or len(faults) > _MAX_FAULTS:
                    return
                if len(faults) == 1:  # New labels are the usual fault, and need no search.
                    positions = np.flatnonzero(self._has_known_labels(regression.design.columns))
                for half in filter(len, np.array_split(positions, 2)):
                    search(half)

        search(np.arange(len(table)))
        if self.bound.units.shares[is_readable].sum() < 0.5:
            raise DataError(
                "Most of the bound's rows have a value that the prior's rows lack, as in a column of names. Leave it "
                f"out, or raise prior_share. {faults[0]}"
            )
        return is_readable

    def _has_known_labels(self, columns: Sequence[str]) -> np.ndarray:
        """Whether each of the bound's rows has only the prior's labels in these columns. A cluster's name is new."""
        is_known = np.ones(len(self.bound.table), dtype=bool)
        for name, factor in self.bound.table.filter(columns).select_dtypes("category").items():
            is_known &= factor.isin(self.prior.table[name]).to_numpy()
        return is_known


def check_distinct(rows: Part, used: list[str]) -> None:
    """Refuse many repeats of rows that hold measurements, which independent rows would not have.

    A row whose every measurement is an atom of its column, as in a row of zeros, can repeat honestly.
    """
    if rows.units.is_clustered:
        return
    table, frequency, total = rows.table.loc[:, used], rows.units.frequency, rows.units.count
    distinct = table.drop_duplicates()
    if total - len(distinct) <= 0.1 * total or len(distinct) < 2 * _MIN_UNITS:
        return
    has_measurement = np.zeros(len(table), dtype=bool)
    for name, column in distinct.select_dtypes("number").items():
        if column.nunique() > len(distinct) / 2:
            values = table.loc[:, name].to_numpy(float)
            has_measurement |= ~np.isin(values, _atoms(column.to_numpy(float), values, frequency))
    count, distinct = int(frequency[has_measurement].sum()), table.loc[has_measurement].drop_duplicates()
    repeats = count - len(distinct)
    # The chance that two rows would match if their columns were unrelated. Related columns match more often.
    chance = np.prod([np.sum(column.value_counts(normalize=True) ** 2) for _, column in distinct.items()])
    if repeats > 0.1 * total and repeats > 10 * chance * count**2 / 2:
        raise DataError(
            f"{repeats:,} of the {total:,} rows repeat another exactly, which independent rows would hardly "
            "do. Copies made by oversampling or by a join would make the certificate false. Drop them, or name "
            "the independent unit with cluster=. If they are separate cases, give each row a cluster of its own."
        )


def _atoms(distinct: np.ndarray, column: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    """The values that separate cases may share: 0, a floor, a cap or a default, and any that unlike rows have.

    `distinct` is the column without the rows that repeat.
    """
    values, unlike_rows = np.unique(distinct, return_counts=True)
    copies = np.bincount(np.searchsorted(values, column), frequency)
    is_end_or_mode = np.isin(np.arange(values.size), [0, values.size - 1, int(copies.argmax())])
    is_limit_or_default = is_end_or_mode & (copies >= _MIN_ROWS_OF_ATOM)
    return values[(values == 0) | is_limit_or_default | (unlike_rows >= _MIN_ROWS_OF_ATOM)]
