"""The findings on what a mixed model's formula lacks: varying slopes, other units, an order in time, or group means."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from postbayes._checks import columns as clues
from postbayes._checks.columns import FEWEST_UNITS, Column
from postbayes._checks.findings import SERIAL, WITHIN_UNITS, Finding, inapplicable
from postbayes._checks.information import TOLERANCE
from postbayes._checks.linearised import of_interest
from postbayes._checks.mixed.score_tests import LEVEL, Evidence, ScoreTests
from postbayes._data.formulas import FittedFormula, Formula
from postbayes._data.formulas.formula import Group, RightSide, Term, term_name
from postbayes._data.rows import Rows
from postbayes._data.side_columns import is_nested
from postbayes._errors import listing
from postbayes._models.mixed.model import Factor
from postbayes._models.problem import Problem

SLOPES, GROUP_MEANS = "missing slopes", "group means"

_MAX_PREDICTORS = 16
_FEWEST_PAIRS = 12
_LEAST_CORRELATION = 0.15


class Predictor(NamedTuple):
    """A fixed column of the formula."""

    name: str
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class MissingTerms:
    """The search of one fit's table."""

    problem: Problem
    rows: Rows
    tests: ScoreTests

    @cached_property
    def predictors(self) -> list[Predictor]:
        """The first few columns, apart from the dummies of wide factors."""
        design = self._design
        x = design.build(self.problem.data.table, response=False).x
        return [Predictor(design.names[i], x[:, i]) for i in of_interest(design.names)[:_MAX_PREDICTORS]]

    def slopes(self) -> Finding:
        """Test each predictor that varies within a factor's groups, and has no slope of its own there."""
        tested = [
            (factor, name, evidence)
            for factor in self.tests.model.factors
            for name, x in self.predictors
            if name not in self._varying(factor) and (evidence := self.tests.slope(factor, x))
        ]
        if not tested:
            reason = "every predictor has a varying slope already, or is constant within the groups"
            return inapplicable(SLOPES, reason, "A1")
        found = [test for test in tested if test[2].p_value * len(tested) <= LEVEL]
        if not found:
            text = "No slope clearly varies more between the groups than the model allows."
            return Finding(SLOPES, min(evidence for *_, evidence in tested).size, "pass", text, "A1")

        found.sort(key=lambda test: -test[2].size)
        worst = found[0][2].size
        found = [test for test in found if test[2].size > TOLERANCE] or found[:1]
        sentences = []
        for factor in dict.fromkeys(factor for factor, *_ in found):
            names = [name for own, name, _ in found if own is factor]
            subject = (
                f"slope of {listing(names)} varies" if len(names) == 1 else f"slopes of {listing(names)} vary"
            )
            sentences.append(f'The {subject} by "{factor.name}": use {self._with_slopes(factor, names)}.')
        harm = (
            f'Without that, the model\'s interval of "{found[0][1]}" is about {worst:.1f} times too narrow.'
        )
        if worst <= TOLERANCE:
            harm = "It varies too little to make the model's interval much too narrow."
        return Finding(
            SLOPES, worst, "warn" if worst > TOLERANCE else "note", " ".join([*sentences, harm]), "A1"
        )

    def group_means(self) -> Finding:
        """Test whether the effects follow the groups' means of a predictor that varies within groups too."""
        tested = [
            (self.tests.group_means(position, x), factor.name, name)
            for position, factor in enumerate(self.tests.model.factors)
            for name, x in self.predictors
            if self._varying(factor)[0] == "Intercept" and self.tests.varies_within(factor, x)
        ]
        if not tested:
            return inapplicable(GROUP_MEANS, "no predictor varies within the groups", "A1")
        (p_value, correlation), factor, name = min(tested)
        if p_value * len(tested) > LEVEL:
            text = "The effects do not clearly follow the groups' means of any predictor."
            return Finding(GROUP_MEANS, correlation, "pass", text, "A1", sees_rows=False)
        text = (
            f'The effects of "{factor}" follow the groups\' means of "{name}", so its coefficient blends a slope '
            "within groups with another between them, and no calibration mends that. To part them, add each group's "
            f'mean of "{name}" as a predictor (Mundlak).'
        )
        return Finding(GROUP_MEANS, correlation, "note", text, "A1", sees_rows=False)

    def serial(self) -> Finding:
        """Test the successive rows within the smallest groups that have an order."""
        weights = self.tests.model.weights
        if not np.isin(weights, (0, 1)).all():
            return inapplicable(SERIAL, "rows with frequencies have no order in time")
        for factor in sorted(self.tests.model.factors, key=lambda factor: -factor.count):
            where, order, follows = self._order_within(factor)
            follows &= (np.diff(factor.codes[order]) == 0) & (weights[order[:-1]] * weights[order[1:]] > 0)
            if follows.sum() < _FEWEST_PAIRS:
                continue
            p_value, rho = self.tests.neighbours(factor, order[:-1][follows], order[1:][follows])
            subject = f'Within each "{factor.name}", successive residuals along {where}'
            if p_value > LEVEL:
                return Finding(SERIAL, rho, "pass", f"{subject} are not clearly alike.", sees_rows=False)
            verdict = "warn" if rho > _LEAST_CORRELATION else "note"
            return Finding(
                SERIAL, rho, verdict, f"{subject} have a correlation of {rho:.2f}.", sees_rows=False
            )
        return inapplicable(SERIAL, "too few rows within the groups have an order that may be that of time")

    def other_unit(self) -> tuple[Finding, Column | None]:
        """Test the columns that look like units or periods and have no group term, and give any that was found."""
        if self.rows.spare is None:
            reason = "a file holds only the model's columns. To search the others, use load(path, data=rows)"
            return inapplicable(WITHIN_UNITS, reason), None
        tested = [(self._test_unit(column), column) for column in self._likely_units()]
        if not tested:
            text = "The group terms have the units, and no other column looks like one."
            return Finding(WITHIN_UNITS, math.nan, "pass", text, sees_rows=False), None
        (p_value, size), column = min(tested, key=lambda test: test[0])
        if p_value * len(tested) > LEVEL:
            names = listing(column.name for _, column in tested)
            text = f"Nothing else clearly ties together the rows of a level of {names}. No other column was tested."
            return Finding(WITHIN_UNITS, size, "pass", text, sees_rows=False), None
        name = column.name if column.name.isidentifier() else f"`{column.name}`"
        text = (
            f'Rows that share a level of "{column.name}" are more alike than the model allows: add (1|{name})'
        )
        text += ", or a curve in that time." if column.is_about_time else "."
        return Finding(
            WITHIN_UNITS, size, "warn" if size > TOLERANCE else "note", text, sees_rows=False
        ), column

    # The formula.

    @property
    def _design(self) -> FittedFormula:
        assert self.problem.regression is not None
        return self.problem.regression.design

    @cached_property
    def _right(self) -> RightSide:
        return (
            Formula(self._design.formula)
            .expand(list(self.problem.data.table), exclude=self.rows.reserved)
            .right
        )

    def _varying(self, factor: Factor) -> list[str]:
        """The columns whose coefficients vary by a factor."""
        return [name for term in self._design.groups if term.factor == factor.name for name in term.names]

    def _with_slopes(self, factor: Factor, names: list[str]) -> str:
        """The factor's first group term with the terms of these columns added, and the one that it replaces."""
        group = next(group for group in self._right.groups if group.factor_name == factor.name)
        wanted = {*names, *(re.sub(r"\[.*?\](?=:|$)", "", name) for name in names)}
        added = [term for term in self._right.fixed.terms if term_name(term) in wanted]
        terms = list(dict.fromkeys([*group.effects.terms, *added]))
        return f"{_spell_group(group, terms)} in place of {_spell_group(group, list(group.effects.terms))}"

    # The other columns.

    @cached_property
    def _columns(self) -> list[Column]:
        return clues.gather_columns(self.problem, self.rows)

    def _order_within(self, factor: Factor) -> tuple[str, np.ndarray, np.ndarray]:
        """What may put a group's rows in the order of time, that order, and whether each row follows the one before."""
        codes, period = factor.codes, self.problem.units.period
        times = [] if period is None else [("the time", period)]
        times += [(f'"{time.name}"', time.codes) for time in clues.likely_times(self._columns)]
        # A predictor that rises through every group, as an age does, is a time by another name.
        by_group = np.argsort(codes, kind="stable")
        is_within = np.diff(codes[by_group]) == 0
        times += [
            (f'"{name}"', x) for name, x in self.predictors if (np.diff(x[by_group])[is_within] > 0).all()
        ]
        for where, time in times:
            order = np.lexsort([time, codes])
            if not np.any((np.diff(time[order]) == 0) & is_within):
                return where, order, is_within
        return "the rows", np.arange(codes.size), ~clues.find_sorting(self._columns, self.problem.y[0])[0]

    def _likely_units(self) -> Iterator[Column]:
        units = clues.likely_units(self._columns, self.problem, None)
        periods = clues.likely_times(self._columns)[:1]
        for column in dict.fromkeys([*units, *periods]):
            is_unit = column.is_named_unit or column.is_about_time or not clues.may_be_measurement(column)
            is_new = not any(clues.is_same(column.codes, factor.codes) for factor in self.tests.model.factors)
            if is_unit and is_new and FEWEST_UNITS <= column.count <= column.codes.size / 1.5:
                yield column

    def _test_unit(self, column: Column) -> Evidence:
        factors = self.tests.model.factors
        held = [position for position, factor in enumerate(factors) if is_nested(factor.codes, column.codes)]
        if not held:
            return self.tests.unit(column.codes)
        return self.tests.coarser_unit(min(held, key=lambda position: factors[position].count), column.codes)


def _spell_group(group: Group, terms: list[Term]) -> str:
    """A group term with these terms, as a formula has it."""
    *spelt, factor = (":".join(variable.text for variable in term) for term in [*terms, group.factor])
    effects = " + ".join(spelt if group.effects.intercept else ["0", *spelt]) or "1"
    return f"({effects}{'|' if group.correlated else '||'}{factor})"
