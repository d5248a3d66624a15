"""The data as a predictive rule takes them: one row for each copy, in an order that the table's does not affect."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.formulas import FittedFormula
from postbayes._data.rows import Rows, present_rows
from postbayes._data.tables import as_table
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError, listing, plural
from postbayes._models.bare import bare_table, numeric_matrix, usable_bare_rows
from postbayes._models.problem import Problem
from postbayes._models.regression import families

FEWEST_ROWS = 5
_SHOWN_VALUES = 17


@dataclass(frozen=True)
class Columns:
    """How to read new rows.

    Attributes:
        names: The modelled columns.
        design: The stored form of the formula's design, if there is a formula.
        levels: The two labels of a binary response, the modelled one last.
        typical: A row with the middle value of each predictor, or its commonest label.
        spans: For each predictor, a few of its values that cover its range.
    """

    names: tuple[str, ...]
    design: dict[str, Any] | None = None
    levels: tuple[str, ...] = ()
    typical: pd.DataFrame | None = None
    spans: dict[str, pd.Series] | None = None

    def read(self, new: Any, *, response: bool) -> tuple[np.ndarray, np.ndarray, pd.Index]:
        """The modelled columns (none unless `response`), the predictors and the labels of new rows."""
        if self.design is None:
            table = bare_table(new)
            y = bare_columns(table, self.names) if response else np.zeros((len(table), 0))
            return y, np.zeros((len(table), 0)), table.index
        design = FittedFormula.from_json(self.design)
        table = design.read(new, response=response)
        built = design.build(table, response=response)
        y = np.zeros((len(table), 0)) if built.y is None else _coded(built.y, self.names[0], self.levels)
        return y, built.x, table.index

    def predictors(self, given: Any) -> np.ndarray:
        """The predictors of the one row that is given, by default the typical one."""
        if self.typical is None:
            if given is not None:
                raise ModelError("given is a row of a formula's predictors, and this fit has none.")
            return np.zeros(0)
        return self.read(self.typical if given is None else one_row(given), response=False)[1][0]


@dataclass(frozen=True)
class ExpandedRows:
    """The modelled columns `y` and the `x` of the `predictors`, with frequencies written out as copies."""

    columns: Columns
    y: np.ndarray
    x: np.ndarray
    predictors: tuple[str, ...]

    def require_variation(self, rule: object) -> None:
        """Refuse too few rows, and a column that cannot be standardised."""
        if len(self.y) < FEWEST_ROWS:
            raise DataError(
                f"{rule!r} needs at least {FEWEST_ROWS} rows, not {len(self.y)}. Use predictives.Urn()."
            )
        for name, column in zip([*self.columns.names, *self.predictors], [*self.y.T, *self.x.T], strict=True):
            if column.min() == column.max():
                raise DataError(
                    f'"{name}" is constant, so {rule!r} has no scale to measure it by. Leave that column out.'
                )

    def orders(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Random orders of the rows, one a line."""
        return rng.permuted(np.tile(np.arange(len(self.y)), (count, 1)), axis=1)


def read_rows(rule: object, problem: Problem, most: int) -> ExpandedRows:
    """Check a bare table, or a formula's. Over `most` rows, copies included, are refused before they are made."""
    if problem.units.is_clustered:
        raise ModelError(
            f"{rule!r} takes the rows as exchangeable, so it cannot honour cluster. Use predictives.Urn()."
        )
    table, units = present_rows(problem.data.table, problem.units)
    frequency, plain = units.frequency, problem.data.formula
    if plain is None:
        columns, predictors = Columns(tuple(table)), ()
        y, x = numeric_matrix(table), np.zeros((len(table), 0))
    else:
        design, built = FittedFormula.learn(plain.formula, table, exclude=plain.reserved, frequency=frequency)
        if design.groups or built.offset is not None or built.trials is not None or not design.intercept:
            raise ModelError(
                f"{rule!r} takes a response and plain predictors: no group terms, offsets or trials, and no "
                "leaving out of the intercept. Use a group as a predictor."
            )
        assert built.y is not None
        columns, predictors = _columns(design, built.y, plain.is_binary, table, frequency), design.names
        y, x = _coded(built.y, design.response, columns.levels), built.x
    check_size(rule, int(frequency.sum()), most)
    order = np.lexsort([*x.T, *y.T])
    copies = np.repeat(order, frequency[order].astype(int))
    return ExpandedRows(columns, y[copies], x[copies], predictors)


def check_size(rule: object, count: int, most: int, purpose: str = "") -> None:
    """Refuse more rows than a rule can work through in a minute or two."""
    if count > most:
        raise DataError(
            f"{rule!r} takes at most {most:,} rows{purpose}, and there are {count:,}, which would take too long. "
            "Fit a random sample of them, or use predictives.Urn(), which takes any number."
        )


def bare_columns(table: pd.DataFrame, names: Sequence[str]) -> np.ndarray:
    """These columns of a table. An array's columns have no names of their own, and go by position."""
    if list(table) not in (["y"] * len(names), [f"y{at}" for at in range(len(names))]):
        if not set(names) <= set(table):
            raise DataError(f"The columns {listing(names)} are needed, but there are {listing(table)}.")
        table = table.loc[:, list(names)]
    return numeric_matrix(usable_bare_rows(Rows(table), Record())[0])


def one_row(given: Any) -> pd.DataFrame:
    """A table of one row, from one or from a dict or Series of single values."""
    if isinstance(given, dict | pd.Series):
        given = {name: each if np.ndim(each) else [each] for name, each in given.items()}
    if len(table := as_table(given)) != 1:
        raise DataError(f"given must be one row, not {plural(len(table), 'row')}.")
    return table


def _columns(
    design: FittedFormula, y: pd.Series, is_binary: bool, table: pd.DataFrame, frequency: np.ndarray
) -> Columns:
    is_binary = is_binary or y.dtype.kind != "f" or set(y.unique()) == {0, 1}
    if is_binary and y.nunique() > 2:
        raise DataError(
            f'"{design.response}" has {y.nunique()} labels, and this rule classifies only two. Use '
            'Regression(formula, family="categorical") with predictives.Parametric() or predictives.Urn().'
        )
    levels = families.learn_levels(y, "bernoulli", design.response) if is_binary else ()
    if not design.names:
        return Columns((design.response,), design.to_json(), levels)
    described = {name: _middle_and_span(table[name], frequency) for name in design.columns}  # pyright: ignore
    typical = pd.DataFrame({name: middle for name, (middle, _) in described.items()})
    spans = {name: span for name, (_, span) in described.items()}
    return Columns((design.response,), design.to_json(), levels, typical, spans)


def _middle_and_span(column: pd.Series, frequency: np.ndarray) -> tuple[pd.Series, pd.Series]:
    """Only values that occur are used, since the formula may treat numbers as labels."""
    codes, distinct = pd.factorize(column, sort=True)
    copies, values = np.bincount(codes, frequency), pd.Series(distinct)
    if column.dtype.kind not in "iuf":
        return values.iloc[[copies.argmax()]].reset_index(drop=True), values.head(_SHOWN_VALUES)
    middle = np.searchsorted(copies.cumsum(), copies.sum() / 2)
    even = np.searchsorted(values, np.linspace(values.iloc[0], values.iloc[-1], _SHOWN_VALUES)[:-1])
    shown = np.unique([*even, len(values) - 1])
    return values.iloc[[middle]].reset_index(drop=True), values.iloc[shown].reset_index(drop=True)


def _coded(y: pd.Series, name: str, levels: tuple[str, ...]) -> np.ndarray:
    return families.code(y, None, "bernoulli" if levels else "gaussian", name, levels)[:, None]
