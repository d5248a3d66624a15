"""A formula with all that it has learnt from the fitted rows. It builds matrices for any rows, and can be saved."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.absorbed.links import link_tags
from postbayes._data.formulas.censoring import coding_note, read_censored
from postbayes._data.formulas.contrasts import Coding, SmoothTerm, Values, check_size, describe_empty_cells
from postbayes._data.formulas.evaluation import Columns, Evaluator, FormulaState
from postbayes._data.formulas.factors import Factor, cross
from postbayes._data.formulas.formula import Expansion, Formula, RightSide, expand_formula, require_variables
from postbayes._data.formulas.functions import BASES, CONSTANTS, FACTORS, bind_arguments, names_read
from postbayes._data.formulas.known import Known
from postbayes._data.formulas.matrices import AbsorbedTerm, GroupRows, GroupTerm, Matrices
from postbayes._data.formulas.stored import (
    VERSION,
    absorbed_from_json,
    check_version,
    expect,
    expect_names,
    group_from_json,
    group_to_json,
    state_from_json,
)
from postbayes._data.formulas.syntax import Node
from postbayes._data.formulas.terms import Terms, term_name
from postbayes._data.formulas.transforms import State, basis_width
from postbayes._data.tables import as_table
from postbayes._errors import DataError, Error, ModelError, listing, plural

_DTYPES = {"number": float, "boolean": bool, "category": "category"}


class FittedFormula:
    """A formula with its levels, centres and knots. Make one with `learn` or `from_json`.

    Attributes:
        formula: The formula's text.
        response: The name of its left side.
        intercept: Whether the model has an intercept.
        columns: The table's columns that the right side reads.
        groups: The group terms.
        absorbed: The factors of the fixed effects, which take the intercept's place.
        references: The columns of interactions that are left out, since those effects span them.
    """

    def __init__(self, expansion: Expansion, state: FormulaState, groups: tuple[GroupTerm, ...] = ()) -> None:
        self._expansion = expansion
        self._state = state
        self._codings: list[Coding] = []  # One for each of `RightSide.sums`, made when rows are first built.
        self.formula = expansion.text
        self.response = expansion.left.name
        self.intercept = expansion.right.fixed.intercept and not expansion.right.absorbed
        self.columns = self._without_constants(expansion.right_names)
        self.groups = groups
        self.absorbed: tuple[AbsorbedTerm, ...] = ()
        self.references: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"FittedFormula({self.formula!r})"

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
        absorbs: Callable[[str, int], bool] | None = None,
    ) -> tuple["FittedFormula", Matrices]:
        """Learn levels, centres and knots from a table, and build its matrices.

        Args:
            formula: The model's formula.
            table: The rows to fit.
            exclude: Columns that "." leaves out.
            frequency: How many times each row counts: whole numbers, at least 1.
            states: What calls such as `scale(x)` have learnt already, from a table of which this is a part.
            must_vary: Whether to refuse a column that is constant in these rows.
            absorbs: Says, from its name and its number of levels, whether to absorb a factor that is a term by itself.

        Raises:
            DataError: If the table does not suit the formula.
        """
        columns = Columns(table)
        expansion = formula.expand(columns.names, exclude=exclude)
        if not columns.rows:
            raise DataError("The table has no rows.")
        check_size(columns.rows, _least_width(expansion.right))
        used = formula.columns(columns.names, exclude=exclude)
        columns.read(used, labels=expansion.label_names, learning=True, open_ends=expansion.open_ends)

        state = FormulaState({name: columns.kind(name) for name in used}, states=dict(states or {}))
        frequency = None if frequency is None else np.asarray(frequency, dtype=float)
        evaluator = Evaluator(columns, state, learning=True, frequency=frequency)
        if absorbs is not None and expansion.right.fixed.intercept and not expansion.right.groups:
            with np.errstate(all="ignore"):
                factors = {
                    node.name: evaluator.observed_factor(node) for node in expansion.right.lone_variables
                }
            expansion = expansion.absorbing(
                [name for name, factor in factors.items() if factor and absorbs(name, len(factor.present()))]
            )
        fitted = cls(expansion, state)
        fitted.absorbed = tuple(AbsorbedTerm(term_name(term), ()) for term in expansion.right.absorbed)
        matrices = fitted._build(evaluator, table.index, response=True, conditions=True, must_vary=must_vary)
        fitted._add_absorbed_levels(matrices)
        return fitted, matrices

    @property
    def is_absorbed_by_default(self) -> bool:
        """Whether there are absorbed factors although the formula has no bar."""
        return bool(self.absorbed) and not Formula(self.formula).has_fixed_effects

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each column of `Matrices.x`."""
        return self._codings[0].names

    @property
    def parsed(self) -> Formula:
        """The formula as it was written, with its parts."""
        return Formula(self.formula, dict(self._expansion.parts))

    @property
    def parts(self) -> dict[str, tuple[str, ...]]:
        """For each parameter that has a formula of its own, the names of its columns in `Known.parts`."""
        return {
            name: ("Intercept", *coding.names) if terms.intercept else coding.names
            for name, terms, coding in self._part_codings()
        }

    def part_has_intercept(self, name: str) -> bool:
        """Whether the first column of this parameter's formula is an intercept."""
        return dict(self._expansion.right.parts)[name].intercept

    @property
    def smooths(self) -> tuple[SmoothTerm, ...]:
        """The penalised curves, whose columns are among `names`."""
        return self._codings[0].smooths

    @property
    def smooth_coefficients(self) -> set[str]:
        """The names of all their columns, whose coefficients mean little one by one."""
        return {name for term in self.smooths for name in term.columns}

    @property
    def interactions(self) -> list[tuple[str, ...]]:
        """The columns of each fixed term that multiplies a factor by something, with any `references` among them."""
        return [names for names in self._codings[0].interactions if len(names) > 1]

    def with_references(self, names: Iterable[str]) -> "FittedFormula":
        """The formula without these columns."""
        fitted = copy.copy(self)
        fitted.references = tuple(names)
        fitted._codings = [self._codings[0].without(fitted.references), *self._codings[1:]]
        return fitted

    def without_intercept(self) -> "FittedFormula":
        """The formula for a model in which a constant cancels. Its factors are still coded as beside an intercept."""
        fitted = copy.copy(self)
        fitted.intercept = False
        return fitted

    @property
    def strata(self) -> str:
        """The name of the strata, such as `site` or `a:b`. It is empty if there are none."""
        return term_name(self._expansion.right.strata)

    def without_group_columns(self, names: Collection[str]) -> "FittedFormula":
        """The formula for rows that lack these columns, of those that serve only to name groups."""
        fitted, optional = copy.copy(self), self._group_columns()
        fitted.columns = tuple(name for name in self.columns if name not in names or name not in optional)
        return fitted

    def without_fitted_groups(self) -> "FittedFormula":
        """The formula to which every group is new."""
        fitted = copy.copy(self)
        fitted._state = replace(self._state, group_levels=dict.fromkeys(self._state.group_levels, ()))
        fitted.groups = tuple(replace(term, levels=()) for term in self.groups)
        return fitted

    def notes(self) -> list[str]:
        """Sentences that tell the user of the coding of events, of empty cells, and of coefficients left out."""
        note = coding_note(self._expansion.left, self._state.states)
        notes = [] if note is None else [note]
        for coding in self._codings:
            if coding.empty_cells:
                cells = describe_empty_cells(coding.empty_cells.values())
                left_out = f" It leaves out {listing(coding.left_out, 4)}." if coding.left_out else ""
                notes.append(f"No row has {cells}, so the fit makes no prediction there.{left_out}")
        if self.references:
            notes.append(
                f"The fixed effects leave no room for {listing(self.references, 4)}. So each is held at 0, as a "
                "reference for the rest of its term."
            )
        return notes

    def read(self, data: Any, *, response: bool) -> pd.DataFrame:
        """Read other rows, in any form, as a table for `build`. Faults in unused columns do not matter."""
        wanted = partial(self._columns_to_read, response=response)
        return as_table(data, columns=wanted, labels=self.labels(response=response))

    def labels(self, *, response: bool) -> dict[str, set[str]]:
        """The known labels of each column of text, which show that a cell such as 1.10 is no number."""
        right = self._expansion.right
        variables = right.fixed.variables
        if response:
            variables += [node.bare() for node in self._expansion.left.expressions]
        for terms in right.sums[1:]:
            variables += terms.variables
        variables += right.grouping_variables

        categorical = self._state.categorical_columns
        labels: dict[str, set[str]] = {}
        for variable in variables:
            for name in names_read(variable):
                if name in categorical:
                    labels.setdefault(name, set()).update(self._labels_shown_by(variable))
        return labels

    def build(self, table: pd.DataFrame, *, response: bool) -> Matrices:
        """Build the matrices of other rows, coded as the fitted ones were.

        Args:
            table: The rows.
            response: Whether to build `y` too. If not, trials and standard errors are still built when their
                columns are there.

        Raises:
            DataError: If a column is absent, has gaps, has changed kind or has a level or cell that was not fitted.
        """
        columns = Columns(table)
        check_size(columns.rows, self._width())
        left_columns = self._left_columns(response=response)
        reads_left = response or all(map(columns.is_filled, left_columns))
        evaluator = self._evaluator(columns, (*left_columns, *self.columns) if reads_left else self.columns)
        return self._build(evaluator, table.index, response=response, conditions=reads_left, must_vary=False)

    def extended(self, table: pd.DataFrame) -> tuple["FittedFormula", Matrices]:
        """Build more rows to fit. The formula that is returned has their new groups after the known ones."""
        matrices = self.build(table, response=True)
        extended = copy.copy(self)
        extended.groups = tuple(
            replace(term, levels=term.levels + rows.new)
            for term, rows in zip(self.groups, matrices.groups, strict=True)
        )
        extended._add_absorbed_levels(matrices)
        return extended, matrices

    def require_fitted_effects(self, built: Matrices, index: pd.Index) -> None:
        """Refuse rows for which the fixed effects are not known. `index` labels them."""
        for term, codes, new in zip(self.absorbed, built.absorbed, built.new_levels, strict=True):
            if new:
                is_new = codes >= len(term.levels)
                raise DataError(
                    f'"{term.factor}" has {listing(new, 4)} in {plural(int(is_new.sum()), "row")} (first: row '
                    f"{index[is_new.argmax()]}), which the fitted rows did not have, so there is no fixed effect for "
                    f"it. Add rows of that level with update, or fit the group term (1|{term.factor}) instead."
                )
        is_unlinked = self._are_unlinked(built.absorbed, len(index))
        if is_unlinked.any():
            raise DataError(
                f"No chain of fitted rows links the levels of {listing(term.factor for term in self.absorbed)} in "
                f"{plural(int(is_unlinked.sum()), 'row')} (first: row {index[is_unlinked.argmax()]}), so the fit says "
                "nothing of the sum of their effects."
            )

    @property
    def plain_columns(self) -> list[str]:
        """The columns of the right side that no group term groups by."""
        factors = [variable for group in self._expansion.right.groups for variable in group.factor]
        grouping = {node.value for variable in factors for node in variable.walk()}
        return [name for name in self.columns if name not in grouping]

    def holds_labels(self, column: str) -> bool:
        """Whether the formula treats a column as labels, and not as numbers."""
        return self._state.kinds[column] != "number" or column in self._expansion.label_names

    def in_empty_cells(self, table: pd.DataFrame) -> np.ndarray:
        """Whether each row has a combination of crossed factors that no fitted row had, and so cannot be built."""
        evaluator = self._evaluator(Columns(table), self.columns)
        crossings = [crossing for coding in self._codings for crossing in coding.empty_cells]
        variables = dict.fromkeys(variable for crossing in crossings for variable in crossing)
        values = {variable: evaluator.predictor(variable) for variable in variables}
        is_empty = np.any([coding.in_empty_cells(values, len(table)) for coding in self._codings], axis=0)
        codes, _ = self._build_absorbed(evaluator)
        return is_empty | self._are_unlinked(codes, len(table))

    def to_json(self) -> dict[str, Any]:
        """The fitted formula as plain lists, dicts, text and numbers, in the layout that `stored` describes."""
        state = self._state
        stored = {
            "version": VERSION,
            "formula": self.formula,
            "dot": list(self._expansion.others),
            "columns": dict(state.kinds),
            "levels": {variable: list(levels) for variable, levels in state.levels.items()},
            "group_levels": {variable: list(levels) for variable, levels in state.group_levels.items()},
            "states": copy.deepcopy(state.states),
            "empty_cells": {crossing: list(positions) for crossing, positions in state.empty_cells.items()},
            "coefficients": list(self.names),
            "groups": [group_to_json(group) for group in self.groups],
        }
        if not state.empty_cells:
            del stored["empty_cells"]
        if self.absorbed:
            stored["absorbed"] = [
                {"factor": term.factor, "levels": list(term.levels), "tags": list(term.tags)}
                for term in self.absorbed
            ]
        if self.references:
            stored["references"] = list(self.references)
        if self._expansion.right.fixed.intercept and not (self.intercept or self.absorbed):
            stored["intercept"] = False
        if self._expansion.parts:
            stored["parts"] = dict(self._expansion.parts)
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "FittedFormula":
        """Restore a fitted formula. Its text is parsed and checked as a typed one is.

        Raises:
            ModelError: If the layout is damaged or newer, or the formula is refused.
        """
        try:
            check_version(stored)
            state = state_from_json(stored)
            groups = tuple(group_from_json(group) for group in expect(stored["groups"], list))
            text, others = expect(stored["formula"], str), expect_names(stored["dot"])
            names = expect_names(stored["coefficients"])
            absorbed = tuple(map(absorbed_from_json, expect(stored.get("absorbed", []), list)))
            factors = [term.factor for term in absorbed]
            parts = tuple(
                (name, expect(part, str)) for name, part in expect(stored.get("parts", {}), dict).items()
            )
            fitted = cls(expand_formula(text, others, parts).absorbing(factors), state, groups)
            if factors != list(map(term_name, fitted._expansion.right.absorbed)):
                raise ValueError("its fixed effects do not match its formula")
            fitted.absorbed = absorbed
            fitted.intercept &= expect(stored.get("intercept", True), bool)
            # Building no rows uses every stored level and number, and so shows up any that are amiss.
            no_rows = {name: pd.Series([], dtype=_DTYPES[kind]) for name, kind in state.kinds.items()}
            fitted.build(pd.DataFrame(no_rows), response=True)
            fitted = fitted.with_references(expect_names(stored.get("references", [])))
            if fitted.names != names or len(groups) != len(fitted._expansion.right.groups):
                raise ValueError("its coefficients do not match its formula")
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            reason = str(error) if isinstance(error, Error) else f"it is damaged ({error!r:.200})."
            raise ModelError(f"The stored formula cannot be used: {reason}") from error
        return fitted

    def _without_constants(self, names: Iterable[str]) -> tuple[str, ...]:
        """Leave out names such as `pi` that turned out to be constants, and not columns."""
        return tuple(name for name in names if name in self._state.kinds or name not in CONSTANTS)

    def _left_columns(self, *, response: bool) -> tuple[str, ...]:
        """The columns that the whole left side reads, or without `response` those of its `conditions`."""
        left = self._expansion.left
        nodes = left.expressions if response else left.conditions
        return self._without_constants(dict.fromkeys(name for node in nodes for name in names_read(node)))

    def _part_codings(self) -> list[tuple[str, Terms, Coding]]:
        right = self._expansion.right
        codings = self._codings[1 + len(right.groups) :]
        return [(name, terms, coding) for (name, terms), coding in zip(right.parts, codings, strict=True)]

    def _columns_to_read(self, available: list[str], *, response: bool) -> list[str]:
        """Pick from a table's columns those that `build` reads."""
        left_columns = self._left_columns(response=response)
        needed = self.without_group_columns(self.columns).columns
        require_variables((*left_columns, *needed) if response else needed, available)
        return [name for name in available if name in self.columns or name in left_columns]

    def _group_columns(self) -> set[str]:
        """The columns that only name the groups of group terms."""
        right = self._expansion.right
        factors = [variable for group in right.groups for variable in group.factor]
        others = [variable for terms in right.sums for variable in terms.variables]
        others += [*right.strata, *(offset.parts[0] for offset in right.offsets)]
        return {name for node in factors for name in names_read(node)}.difference(*map(names_read, others))

    def _labels_shown_by(self, variable: Node) -> list[str]:
        """The labels that a variable shows its columns to have: its levels, and any text it compares them with."""
        levels = self._state.labels(variable)
        if variable.calls("interaction"):
            return [label for level in levels for label in level.split(":")]
        if variable.calls(*FACTORS):
            return list(levels)
        return [*levels, *(node.value for node in variable.walk() if node.kind == "string")]

    def _width(self) -> int:
        """The number of columns in all the matrices."""
        return sum(len(coding.names) for coding in self._codings)

    def _evaluator(self, columns: Columns, needed: tuple[str, ...]) -> Evaluator:
        """Read these columns of other rows as the fitted ones were read, and give an evaluator on them."""
        require_variables(needed, columns.names)
        labels = self._state.categorical_columns | self._expansion.label_names
        columns.read(needed, labels=labels, learning=False, open_ends=self._expansion.open_ends)
        return Evaluator(columns, self._state, learning=False)

    @np.errstate(all="ignore")  # Values that are not finite are found and named afterwards.
    def _build(
        self, evaluator: Evaluator, index: pd.Index, *, response: bool, conditions: bool, must_vary: bool
    ) -> Matrices:
        right = self._expansion.right
        y, known = self._build_response(evaluator, index) if response else (None, Known())
        if conditions:
            known = self._with_conditions(known, evaluator)
        offset = None
        for term in right.offsets:
            offset = evaluator.numbers(term.parts[0]) + (0 if offset is None else offset)

        variables = dict.fromkeys(variable for terms in right.sums for variable in terms.variables)
        values = {variable: evaluator.predictor(variable) for variable in variables}
        if not self._codings:
            for terms in right.sums:
                self._codings.append(
                    Coding(terms, values, self._state.empty_cells, learning=evaluator.learning)
                )
                check_size(len(index), self._width())
        x = self._codings[0].matrix(values, evaluator.columns, must_vary=must_vary)
        groups = tuple(
            self._build_group(position, values, evaluator) for position in range(len(right.groups))
        )
        parts = {
            name: coding.matrix(
                values, evaluator.columns, must_vary=must_vary, with_intercept=terms.intercept
            ).T
            for name, terms, coding in self._part_codings()
        }
        known, strata = known._replace(parts=parts or None), None
        if right.strata:
            strata = cross([evaluator.grouping(variable) for variable in right.strata], self.strata)
            known = known._replace(strata=strata.codes.astype(np.int64))

        factors = {}
        for variable in right.fixed.variables:
            value = values[variable]
            if isinstance(value, Factor):
                factors[variable.name] = value.to_categorical()
        return Matrices(x, y, known, offset, groups, factors, *self._build_absorbed(evaluator), strata=strata)

    def _build_absorbed(
        self, evaluator: Evaluator
    ) -> tuple[tuple[np.ndarray, ...], tuple[tuple[str, ...], ...]]:
        """`Matrices.absorbed` and `Matrices.new_levels`."""
        codes, new_levels = [], []
        for term, variables in zip(self.absorbed, self._expansion.right.absorbed, strict=True):
            factor = cross([evaluator.grouping(variable) for variable in variables], term.factor)
            new_levels.append(factor.levels if evaluator.learning else factor.unseen(term.levels))
            codes.append(factor.with_levels(term.levels + new_levels[-1]).codes.astype(np.int64, copy=False))
        return tuple(codes), tuple(new_levels)

    def _add_absorbed_levels(self, built: Matrices) -> None:
        """Take on the new levels of all the rows to fit, and learn which levels those rows link."""
        terms = zip(self.absorbed, built.new_levels, link_tags(built.absorbed), strict=True)
        self.absorbed = tuple(
            AbsorbedTerm(term.factor, term.levels + new, tuple(tags.tolist()) if tags.any() else ())
            for term, new, tags in terms
        )

    def _are_unlinked(self, absorbed: tuple[np.ndarray, ...], rows: int) -> np.ndarray:
        """Whether each row has absorbed levels that no chain of fitted rows links."""
        total = np.zeros(rows, dtype=np.int64)
        for term, codes in zip(self.absorbed, absorbed, strict=True):
            if term.tags:
                total += np.take(term.tags, codes, mode="clip")
        is_new = [codes >= len(term.levels) for term, codes in zip(self.absorbed, absorbed, strict=True)]
        return np.any([total != 0, *is_new], axis=0)

    def _build_response(self, evaluator: Evaluator, index: pd.Index) -> tuple[pd.Series, Known]:
        """The response, and how it is censored."""
        left, known = self._expansion.left, Known()
        if left.censoring is not None:
            values, known = read_censored(left, evaluator)
        elif left.is_binomial:
            values = evaluator.numbers(left.value)
        else:
            values = evaluator.response(left.value)
        return pd.Series(values, index=index, name=self.response, copy=True), known

    def _with_conditions(self, known: Known, evaluator: Evaluator) -> Known:
        left = self._expansion.left
        if left.failures is not None:
            known = known._replace(trials=evaluator.numbers(left.value) + evaluator.numbers(left.failures))
        if left.trials is not None:
            known = known._replace(trials=evaluator.numbers(left.trials).copy())
        if left.errors is not None:
            known = known._replace(errors=evaluator.numbers(left.errors).copy())
        return known

    def _build_group(self, position: int, values: Values, evaluator: Evaluator) -> GroupRows:
        """Build one group term's rows. When learning, the term is also added to `groups`."""
        group, coding = self._expansion.right.groups[position], self._codings[1 + position]
        has_intercept = group.effects.intercept
        names = ("Intercept", *coding.names) if has_intercept else coding.names
        absent = self._state.kinds.keys() - set(self.columns) - set(self._expansion.left_names)
        given = [evaluator.grouping(node) for node in group.factor if absent.isdisjoint(names_read(node))]
        are_known = len(given) == len(group.factor)
        factor = cross(
            given or [Factor(np.zeros(evaluator.columns.rows, dtype=int), ("",))], group.factor_name
        )
        if evaluator.learning:
            self._add_group(GroupTerm(group.factor_name, names, factor.levels, group.correlated))
            known, new = factor.levels, ()
        else:
            known = self.groups[position].levels
            if self.groups[position] != GroupTerm(group.factor_name, names, known, group.correlated):
                raise ValueError("its group terms do not match its formula")
            new = factor.unseen(known)
        z = coding.matrix(
            values, evaluator.columns, must_vary=evaluator.learning, with_intercept=has_intercept
        )
        if not are_known:
            return GroupRows(len(known) + factor.codes.astype(np.int64), z, factor.levels, are_known=False)
        return GroupRows(factor.with_levels(known + new).codes.astype(np.int64), z, new)

    def _add_group(self, term: GroupTerm) -> None:
        taken = {name for other in self.groups if other.factor == term.factor for name in other.names}
        for name in term.names:
            if name in taken:
                raise ModelError(f'Two group terms let "{name}" vary by "{term.factor}". Keep one.')
        self.groups += (term,)


def without_trials(formula: Formula, table: pd.DataFrame) -> np.ndarray:
    """Whether each row is a binomial response with no successes in no trials, and so holds no information."""
    has_no_trials = np.zeros(len(table), dtype=bool)
    left = formula.left
    if not left.is_binomial:
        return has_no_trials
    names = {name for part in left.expressions for name in names_read(part)}
    counts = table.loc[:, [str(label) in names for label in table.columns]]
    is_complete = counts.notna().all(axis=1).to_numpy()
    if is_complete.any():
        columns = Columns(counts.loc[is_complete])
        columns.read(columns.names, labels=(), learning=True)
        state = FormulaState({name: columns.kind(name) for name in columns.names})
        evaluator = Evaluator(columns, state, learning=True)
        with np.errstate(all="ignore"):
            has_no_trials[is_complete] = np.all(
                [evaluator.numbers(part) == 0 for part in left.expressions], axis=0
            )
    return has_no_trials


def _least_width(right: RightSide) -> int:
    """The fewest columns that a right side can make, whatever the levels of its factors turn out to be."""

    def width(variable: Node) -> int:
        if not variable.calls(*BASES):
            return 1
        _, options = bind_arguments(variable)
        return basis_width(options)

    group_intercepts = sum(group.effects.intercept for group in right.groups)
    return group_intercepts + sum(math.prod(map(width, term)) for terms in right.sums for term in terms.terms)
