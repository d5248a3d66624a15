"""The rows that a predictive rule meets: the observed ones, numbered 1 to n, and the future ones, n + 1 to N.

Saved fits hold `Columns` and `Future` under the names of their fields, which therefore must not change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from postbayes._data.formulas import FittedFormula, Known
from postbayes._data.rows import Rows, present_rows
from postbayes._data.tables import as_table
from postbayes._engines.runtime.compiling import PyTree
from postbayes._engines.runtime.parallel import in_threads
from postbayes._engines.runtime.progress import Progress, Tick
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError, listing, plural
from postbayes._models.bare import bare_table, numeric_matrix, usable_bare_rows
from postbayes._models.problem import Problem
from postbayes._models.regression.families import FAMILIES

_MIN_ROWS = 5
_SPAN_LENGTH = 17
_MAX_FORWARD_STEPS = 10**6
_ENOUGH_VARIANCE = 0.95

_STEPS_PER_ROW = 50
"""The default horizon of a step-by-step simulation, for each observed row. It gives 98% of the variance."""


@dataclass(frozen=True)
class Columns:
    """What a fit knows of its columns, in order to read new rows.

    Attributes:
        names: The modelled columns.
        design: The stored form of the fitted formula, if there is one.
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
            empty = np.zeros((len(table), 0))
            y = select_columns(table, self.names) if response else empty
            return y, empty, table.index
        formula = FittedFormula.from_json(self.design)
        table = formula.read(new, response=response)
        matrices = formula.build(table, response=response)
        y = np.zeros((len(table), 0)) if matrices.y is None else self.code_response(matrices.y)
        return y, matrices.x, table.index

    def code_response(self, y: pd.Series) -> np.ndarray:
        """A formula's response as one column of numbers, with 0 and 1 for the labels of a binary one."""
        family = FAMILIES["bernoulli" if self.levels else "gaussian"]
        return family.code(y, Known(), self.names[0], self.levels)[:, None]

    def predictors(self, given: Any = None) -> np.ndarray:
        """The predictors of the one row that is given, by default the typical one."""
        if self.typical is None:
            if given is not None:
                raise ModelError("given is a row of a formula's predictors, and this fit has none.")
            return np.zeros(0)
        _, x, _ = self.read(self.typical if given is None else one_row(given), response=False)
        return x[0]


@dataclass(frozen=True)
class ExpandedRows:
    """The observed rows, with frequencies written out as copies, in an order that the table's does not affect.

    Attributes:
        y: The modelled columns, (rows, columns).
        x: The predictors, (rows, predictors).
        predictors: The predictors' names.
    """

    columns: Columns
    y: np.ndarray
    x: np.ndarray
    predictors: tuple[str, ...]

    def require_variation(self, rule: object) -> None:
        """Refuse too few rows, and a column that cannot be standardised."""
        if len(self.y) < _MIN_ROWS:
            raise DataError(
                f"{rule!r} needs at least {_MIN_ROWS} rows, not {len(self.y)}. Use predictives.Urn()."
            )
        for name, column in zip([*self.columns.names, *self.predictors], [*self.y.T, *self.x.T], strict=True):
            if column.min() == column.max():
                raise DataError(
                    f'"{name}" is constant, so {rule!r} has no scale to measure it by. Leave that column out.'
                )

    def random_orders(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Permutations of the rows, (count, rows)."""
        return rng.permuted(np.tile(np.arange(len(self.y)), (count, 1)), axis=1)


def read_rows(rule: object, problem: Problem, max_rows: int) -> ExpandedRows:
    """Read a bare table, or a formula's. Too many rows, copies included, are refused before the copies are made."""
    table, units = present_rows(problem.data.table, problem.units)
    frequency, plain = units.frequency, problem.data.formula
    if plain is None:
        columns, predictors = Columns(tuple(table)), ()
        y, x = numeric_matrix(table), np.zeros((len(table), 0))
    else:
        formula, matrices = FittedFormula.learn(
            plain.formula, table, exclude=plain.reserved, frequency=frequency
        )
        has_side_terms = matrices.offset is not None or not matrices.known.is_empty
        if formula.groups or has_side_terms or not formula.intercept:
            raise ModelError(
                f"{rule!r} takes a response and plain predictors: no group terms, offsets or bar on the left, and no "
                "leaving out of the intercept. Use a group as a predictor."
            )
        assert matrices.y is not None
        levels = _binary_levels(matrices.y, formula.response, plain.is_binary)
        columns, predictors = _describe_columns(formula, levels, table, frequency), formula.names
        y, x = columns.code_response(matrices.y), matrices.x
    check_row_count(rule, int(frequency.sum()), max_rows)
    order = np.lexsort([*x.T, *y.T])
    copies = np.repeat(order, frequency[order].astype(int))
    return ExpandedRows(columns, y[copies], x[copies], predictors)


def check_row_count(rule: object, count: int, max_rows: int, purpose: str = "") -> None:
    """Refuse more rows than a rule can work through in a minute or two."""
    if count > max_rows:
        raise DataError(
            f"{rule!r} takes at most {max_rows:,} rows{purpose}, and there are {count:,}, which would take too long. "
            "Fit a random sample of them, or use predictives.Urn(), which takes any number."
        )


def select_columns(table: pd.DataFrame, names: Sequence[str]) -> np.ndarray:
    """The named columns of a table. An array's columns have no names of their own, and go by position."""
    was_array = list(table) in (["y"] * len(names), [f"y{position}" for position in range(len(names))])
    if not was_array:
        if not set(names) <= set(table):
            raise DataError(f"The columns {listing(names)} are needed, but there are {listing(table)}.")
        table = table.loc[:, list(names)]
    return numeric_matrix(usable_bare_rows(Rows(table), Record())[0])


def one_row(given: Any) -> pd.DataFrame:
    """A table of one row, from such a table or from a dict or Series of single values."""
    if isinstance(given, dict | pd.Series):
        given = {name: value if np.ndim(value) else [value] for name, value in given.items()}
    table = as_table(given)
    if len(table) != 1:
        raise DataError(f"given must be one row, not {plural(len(table), 'row')}.")
    return table


def _binary_levels(y: pd.Series, name: str, is_declared_binary: bool) -> tuple[str, ...]:
    """The two labels of a binary response, or none for a continuous one."""
    if not (is_declared_binary or y.dtype.kind != "f" or set(y.unique()) == {0, 1}):
        return ()
    if y.nunique() > 2:
        raise DataError(
            f'"{name}" has {y.nunique()} labels, and this rule classifies only two. Use '
            'Regression(formula, family="categorical") with predictives.Parametric() or predictives.Urn().'
        )
    return FAMILIES["bernoulli"].learn_levels(y, name)


def _describe_columns(
    formula: FittedFormula, levels: tuple[str, ...], table: pd.DataFrame, frequency: np.ndarray
) -> Columns:
    """The `Columns` of a formula. Only values that occur are used, since it may treat numbers as labels."""
    if not formula.names:
        return Columns((formula.response,), formula.to_json(), levels)
    typical, spans = {}, {}
    for name in formula.columns:
        codes, distinct = pd.factorize(table[name], sort=True)
        copies, values = np.bincount(codes, frequency), pd.Series(distinct)
        if table[name].dtype.kind in "iuf":
            middle = np.searchsorted(copies.cumsum(), copies.sum() / 2)
            even = np.searchsorted(values, np.linspace(values.iloc[0], values.iloc[-1], _SPAN_LENGTH)[:-1])
            spans[name] = values.iloc[np.unique([*even, len(values) - 1])].reset_index(drop=True)
        else:
            middle = copies.argmax()
            spans[name] = values.head(_SPAN_LENGTH)
        typical[name] = values.iloc[[middle]].reset_index(drop=True)
    return Columns((formula.response,), formula.to_json(), levels, pd.DataFrame(typical), spans)


@dataclass(frozen=True)
class Future:
    """The rows after the observed ones.

    Attributes:
        count: How many were observed, n.
        horizon: How many follow; None for infinitely many.
        forward: Whether to simulate them one by one. The horizon is then finite.
    """

    count: int
    horizon: int | None
    forward: bool

    @property
    def end(self) -> float:
        """The number of the last row, N."""
        return np.inf if self.horizon is None else self.count + self.horizon

    @property
    def row_numbers(self) -> np.ndarray:
        """The numbers n + 1, ..., N."""
        return np.arange(self.count + 1.0, self.end + 1)

    def report(self, record: Record, shortcut: str = "") -> None:
        """Name the engine, and say how much of the variance a finite horizon leaves out."""
        record.choose(engine="forward simulation" if self.forward else shortcut, horizon=self.horizon)
        if self.horizon is None:
            record.assess("horizon", 1, "pass", "The horizon is infinite, so no variance is left out.")
            return
        share = self.horizon / self.end  # Steps of size 1/i leave a variance of about 1/n − 1/N.
        text = (
            f"A horizon of {plural(self.horizon, 'row')} after {self.count:,} gives about {share:.0%} of the "
            "variance of an infinite one."
        )
        if share >= _ENOUGH_VARIANCE:
            record.assess("horizon", share, "pass", text)
            return
        text += f" Unless the population has just {self.end:,} rows, these intervals are too narrow."
        record.assess("horizon", share, "warn" if self.forward else "note", text)
        if self.forward:
            record.warn(text)
        else:
            record.note(text)


class Horizon(NamedTuple):
    """The future that the user asked for, before the observed rows are counted."""

    rows: int | None
    forward: bool

    def after(self, count: int) -> Future:
        """The future that follows so many observed rows."""
        if not self.forward:
            return Future(count, self.rows, forward=False)
        steps = self.rows or _STEPS_PER_ROW * count
        if steps > _MAX_FORWARD_STEPS:
            raise ModelError(
                f"A forward simulation takes at most {_MAX_FORWARD_STEPS:,} steps, and this one would take {steps:,}. "
                "Give a shorter horizon, or use a built-in rule without forward=True."
            )
        return Future(count, steps, forward=True)


def resample_predictors(rng: np.random.Generator, count: int, draws: int, steps: int) -> np.ndarray:
    """The observed row that lends its predictors to each future one, (draws, steps), by a Pólya urn."""
    copies = rng.multinomial(steps, rng.dirichlet(np.ones(count), draws))
    rows = np.repeat(np.tile(np.arange(count), draws), copies.ravel())
    return rng.permuted(rows.reshape(draws, steps), axis=1)


SimulateBatch = Callable[[np.random.Generator, np.ndarray], PyTree]
"""A function from a random stream and the numbers of a batch of draws to arrays with a row for each of them."""


def simulate_in_batches(
    simulate: SimulateBatch, seed: int, draws: int, size: int, tick: Tick | None
) -> PyTree:
    """Simulate batches of `size` draws in threads, and join them. The last batch is filled up with repeats.

    Each batch has its own stream, so a later call with the same seed and size meets the same draws.
    """
    if tick is None:
        with Progress(None) as progress:
            return simulate_in_batches(simulate, seed, draws, size, progress.stage("Simulating"))

    def run_batch(start: int) -> PyTree:
        return simulate(np.random.default_rng([seed, start]), np.minimum(start + np.arange(size), draws - 1))

    starts, batches = range(0, draws, size), []
    for batch in in_threads(run_batch, starts):
        batches.append(batch)
        tick(len(batches) / len(starts))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:draws], *batches)


def batch_size(draws: int, numbers_per_draw: float, max_size: int = 250) -> int:
    """How many draws to simulate at once, so that a batch holds about two million numbers at most."""
    return int(np.clip(2**21 // numbers_per_draw, 1, min(max_size, draws)))


def new_seed(rng: np.random.Generator) -> int:
    """A seed to keep with the fit, from which its draws can be made again."""
    return int(rng.integers(2**63))
