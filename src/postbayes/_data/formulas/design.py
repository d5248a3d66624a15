"""A formula with all that it has learnt from the fitted rows, which builds matrices for any rows."""

import copy
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.formulas import cells, evaluation, factors, functions, limits, storage
from postbayes._data.formulas.bases import State
from postbayes._data.formulas.columns import Columns
from postbayes._data.formulas.evaluation import Evaluator, Memory
from postbayes._data.formulas.factors import Factor
from postbayes._data.formulas.formula import Expansion, Formula, expand, require
from postbayes._data.formulas.groups import GroupRows, GroupTerm, factor_name
from postbayes._data.formulas.matrix import Coding, Values
from postbayes._data.formulas.terms import Group
from postbayes._data.tables import as_table
from postbayes._errors import DataError, Error, ModelError, listing


@dataclass(frozen=True)
class Matrices:
    """A formula's arrays for n rows.

    Attributes:
        x: The predictors, (n, p) with contiguous columns, without a column for the intercept.
        y: The response, with the table's index: floats, booleans, or a Categorical with the fitted levels.
        trials: A binomial response's number of trials.
        offset: The sum of the `offset()` terms.
        groups: One for each of the design's group terms.
        factors: Each categorical or boolean predictor outside the group terms, by name.
    """

    x: np.ndarray
    y: pd.Series | None
    trials: np.ndarray | None
    offset: np.ndarray | None
    groups: tuple[GroupRows, ...]
    factors: dict[str, pd.Categorical]


class FittedFormula:
    """A formula with its levels, centres and knots. Make one with `learn` or `from_json`.

    Attributes:
        formula: The formula's text.
        response: Its left side.
        intercept: Whether the model has one.
        names: One for each column of `Matrices.x`.
        columns: The table's columns that the right side reads.
        groups: The group terms.
    """

    def __init__(self, expansion: Expansion, memory: Memory, groups: tuple[GroupTerm, ...] = ()) -> None:
        self._expansion = expansion
        self._memory = memory
        # Those of the fixed terms, then of each group term. The first rows fill it.
        self._codings: list[Coding] = []
        self.formula = expansion.text
        self.response = expansion.left.name
        self.intercept = expansion.right.fixed.intercept
        self.columns = self._among_columns(expansion.right_names)
        self.groups = groups

    def __repr__(self) -> str:
        return f"FittedFormula({self.formula!r})"

    @property
    def names(self) -> tuple[str, ...]:
        return self._codings[0].names

    def notes(self) -> list[str]:
        """What the user should be told of the empty cells, and of the coefficients that are left out for them."""
        found = []
        for coding in self._codings:
            if coding.empty:
                empty = cells.listed(coding.empty.values())
                left_out = f" It leaves out {listing(coding.left_out, 4)}." if coding.left_out else ""
                found.append(f"No row has {empty}, so the fit makes no prediction there.{left_out}")
        return found

    def in_empty_cells(self, table: pd.DataFrame) -> np.ndarray:
        """Whether each row has a combination of crossed factors that no fitted row had, and so cannot be built."""
        evaluator = self._evaluator(Columns(table), self.columns)
        variables = {variable for coding in self._codings for crossed in coding.empty for variable in crossed}
        values = {variable: evaluator.predictor(variable) for variable in variables}
        return np.any([coding.in_empty_cells(values, len(table)) for coding in self._codings], axis=0)

    @classmethod
    def learn(
        cls,
        formula: Formula,
        table: pd.DataFrame,
        *,
        exclude: Collection[str] = (),
        frequency: np.ndarray | None = None,
        states: Mapping[str, State] | None = None,
        must_vary: bool = True,
    ) -> tuple["FittedFormula", Matrices]:
        """Learn levels, centres and knots from a table, and build its matrices.

        Args:
            formula: The model's formula.
            table: The rows to fit.
            exclude: Columns that "." leaves out.
            frequency: How many times each row counts: whole numbers, at least 1.
            states: What calls such as `scale(x)` have learnt already, from a table of which this is a part.
            must_vary: Whether to refuse a column that is constant in these rows.

        Raises:
            DataError: If the table does not suit the formula.
        """
        columns = Columns(table)
        expansion = formula.expand(columns.names, exclude=exclude)
        if not columns.rows:
            raise DataError("The table has no rows.")
        _check_least_size(expansion, columns.rows)
        used = formula.columns(columns.names, exclude=exclude)
        columns.read(used, labels=expansion.label_names, learning=True)
        design = cls(
            expansion, Memory({name: columns.kind(name) for name in used}, states=dict(states or {}))
        )
        frequency = None if frequency is None else np.asarray(frequency, dtype=float)
        evaluator = Evaluator(columns, design._memory, learning=True, frequency=frequency)
        return design, design._matrices(
            evaluator, table.index, response=True, trials=True, must_vary=must_vary
        )

    def read(self, data: Any, *, response: bool) -> pd.DataFrame:
        """The table that `build` takes, from other rows in any form. Faults in unused columns do not matter."""
        return as_table(
            data, columns=partial(self._needed, response=response), labels=self.labels(response=response)
        )

    def _needed(self, available: list[str], *, response: bool) -> list[str]:
        """Which of a table's columns `build` reads."""
        left = self._expansion.left
        names = self._among_columns(self._expansion.left_names)
        require((*names, *self.columns) if response else self.columns, available)
        if not response and left.failures is None:
            names = () if left.trials is None else functions.check(left.trials)
        return [name for name in available if name in self.columns or name in names]

    def labels(self, *, response: bool) -> dict[str, set[str]]:
        """The known labels of each column of text, which show that a cell such as 1.10 is no number."""
        right = self._expansion.right
        variables = [*right.fixed.variables, *[self._expansion.left.value.bare()] * response]
        variables += [each for group in right.groups for each in (*group.effects.variables, *group.factor)]
        categories = {name for name, kind in self._memory.kinds.items() if kind == "category"}
        found: dict[str, set[str]] = {}
        for variable in variables:
            if names := [name for name in functions.check(variable) if name in categories]:
                labels = [*self._memory.labels(variable)]
                if variable.calls("interaction"):
                    labels = [part for label in labels for part in label.split(":")]
                elif not variable.calls(*functions.FACTORS):
                    labels += [each.value for each in variable.walk() if each.kind == "string"]
                for name in names:
                    found.setdefault(name, set()).update(labels)
        return found

    def build(self, table: pd.DataFrame, *, response: bool) -> Matrices:
        """The matrices of other rows, coded as the fitted ones were.

        Args:
            table: The rows.
            response: Whether to build `y` too. If not, trials are still built when their columns are there.

        Raises:
            DataError: If a column is absent, has gaps, has changed kind or has a level or cell that was not fitted.
        """
        columns, left = Columns(table), self._expansion.left
        limits.check_size(columns.rows, sum(len(coding.names) for coding in self._codings))
        needed = self._among_columns(self._expansion.left_names)
        trials = response
        if not response:
            needed = needed if left.trials is None else self._among_columns(functions.check(left.trials))
            trials = len(left.parts) > 1 and all(map(columns.is_filled, needed))
        evaluator = self._evaluator(columns, (*needed, *self.columns) if trials else self.columns)
        return self._matrices(evaluator, table.index, response=response, trials=trials)

    def _evaluator(self, columns: Columns, needed: tuple[str, ...]) -> Evaluator:
        """Reads these columns of other rows as the fitted ones were read."""
        require(needed, columns.names)
        categories = {name for name, kind in self._memory.kinds.items() if kind == "category"}
        columns.read(needed, labels=categories | self._expansion.label_names, learning=False)
        return Evaluator(columns, self._memory, learning=False)

    def extended(self, table: pd.DataFrame) -> tuple["FittedFormula", Matrices]:
        """The matrices of more rows to fit, and this design with their new group levels after the known ones."""
        built, design = self.build(table, response=True), copy.copy(self)
        pairs = zip(self.groups, built.groups, strict=True)
        design.groups = tuple(replace(term, levels=term.levels + rows.new) for term, rows in pairs)
        return design, built

    def to_json(self) -> dict[str, Any]:
        """The design as plain lists, dicts, text and numbers, laid out as `storage` describes."""
        return storage.write(self.formula, self._expansion.others, self._memory, self.names, self.groups)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "FittedFormula":
        """Restore a design. Its formula is parsed and checked as a typed one is.

        Raises:
            ModelError: If the layout is damaged or newer, or the formula is refused.
        """
        try:
            text, others, memory, names, groups = storage.read(stored)
            design = cls(expand(text, others), memory, groups)
            # Building no rows uses every stored level and number, and so shows up any that are amiss.
            design.build(storage.empty_table(memory), response=True)
            if design.names != names or len(groups) != len(design._expansion.right.groups):
                raise ValueError("its coefficients do not match its formula")
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            reason = str(error) if isinstance(error, Error) else f"it is damaged ({error!r:.200})."
            raise ModelError(f"The stored formula cannot be used: {reason}") from error
        return design

    def _among_columns(self, names: Iterable[str]) -> tuple[str, ...]:
        """Leave out names such as `pi` that turned out to be constants."""
        return tuple(name for name in names if name in self._memory.kinds or name not in functions.CONSTANTS)

    @np.errstate(all="ignore")  # values that are not finite are found and named afterwards
    def _matrices(
        self, evaluator: Evaluator, index: pd.Index, *, response: bool, trials: bool, must_vary: bool = True
    ) -> Matrices:
        left, right = self._expansion.left, self._expansion.right
        y = count = offset = None
        if response:
            outcome = evaluator.numbers(left.value) if left.parts[1:] else evaluator.response(left.value)
            y = pd.Series(outcome, index=index, name=self.response, copy=True)
        if trials and left.trials is not None:
            count = evaluator.numbers(left.trials).copy()
        if trials and left.failures is not None:
            count = evaluator.numbers(left.value) + evaluator.numbers(left.failures)
        for term in right.offsets:
            offset = evaluator.numbers(term.parts[0]) + (0 if offset is None else offset)

        sums = [right.fixed, *(group.effects for group in right.groups)]
        variables = dict.fromkeys(variable for each in sums for variable in each.variables)
        values = {variable: evaluator.predictor(variable) for variable in variables}
        if not self._codings:
            width = 0
            for each in sums:
                self._codings.append(
                    Coding(each, values, self._memory.empty_cells, learning=evaluator.learning)
                )
                width += len(self._codings[-1].names)
                limits.check_size(len(index), width)
        x = self._codings[0].matrix(values, evaluator.columns, learning=evaluator.learning and must_vary)
        groups = tuple(self._group(at, group, values, evaluator) for at, group in enumerate(right.groups))
        categorical = {
            variable.name: value.categorical()
            for variable in right.fixed.variables
            if isinstance(value := values[variable], Factor)
        }
        return Matrices(x, y, count, offset, groups, categorical)

    def _group(self, position: int, group: Group, values: Values, evaluator: Evaluator) -> GroupRows:
        coding, name, intercept = self._codings[1 + position], factor_name(group), group.effects.intercept
        factor = factors.cross([evaluator.grouping(variable) for variable in group.factor], name)
        levels = factor.levels if evaluator.learning else self.groups[position].levels
        term = GroupTerm(name, ("Intercept",) * intercept + coding.names, levels, group.correlated)
        if evaluator.learning:
            taken = {each for other in self.groups if other.factor == name for each in other.names}
            for each in taken.intersection(term.names):
                raise ModelError(f'Two group terms let "{each}" vary by "{name}". Keep one.')
            self.groups += (term,)
        elif term != self.groups[position]:
            raise ValueError("its group terms do not match its formula")
        new = () if evaluator.learning else factor.unseen(levels)
        z = coding.matrix(values, evaluator.columns, learning=evaluator.learning, ones=intercept)
        return GroupRows(factor.recoded(levels + new).codes.astype(np.int64), z, new)


def without_trials(formula: Formula, table: pd.DataFrame) -> np.ndarray:
    """Whether each row is a binomial response with no successes in no trials, and so holds nothing."""
    found = np.zeros(len(table), dtype=bool)
    left = formula.left
    if len(left.parts) == 1:
        return found
    names = {name for part in left.parts for name in functions.check(part)}
    counts = table.loc[:, [str(label) in names for label in table.columns]]
    is_complete = counts.notna().all(axis=1).to_numpy()
    if is_complete.any():
        columns = Columns(counts.loc[is_complete])
        columns.read(columns.names, labels=(), learning=True)
        evaluator = Evaluator(
            columns, Memory({name: columns.kind(name) for name in columns.names}), learning=True
        )
        with np.errstate(all="ignore"):
            found[is_complete] = np.all([evaluator.numbers(part) == 0 for part in left.parts], axis=0)
    return found


def _check_least_size(expansion: Expansion, rows: int) -> None:
    """Refuse what is too large whatever the levels turn out to be, before any column is read."""
    sums = [expansion.right.fixed, *(group.effects for group in expansion.right.groups)]
    columns = sum(math.prod(map(evaluation.width, term)) for each in sums for term in each.terms)
    limits.check_size(rows, columns + sum(each.intercept for each in sums[1:]))
