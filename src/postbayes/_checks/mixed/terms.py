"""The findings on what a mixed model's formula lacks: varying slopes, other units, an order in time, or group means."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from postbayes._checks import columns as clues
from postbayes._checks.columns import FEWEST_UNITS, Column
from postbayes._checks.findings import SERIAL, WITHIN_UNITS, Finding, inapplicable
from postbayes._checks.information import TOLERANCE
from postbayes._checks.linearised import of_interest
from postbayes._checks.mixed.score_statistics import Evidence
from postbayes._checks.mixed.score_tests import LEVEL, ScoreTests
from postbayes._checks.noise_formula import right_side
from postbayes._data.formulas import FittedFormula
from postbayes._data.formulas.formula import RightSide
from postbayes._data.formulas.terms import Group, Term, term_name
from postbayes._data.rows import Rows
from postbayes._data.side_columns import is_nested
from postbayes._errors import listing
from postbayes._models.mixed.model import Factor
from postbayes._models.problem import Problem

SLOPES, GROUP_MEANS = "missing slopes", "group means"

_MAX_PREDICTORS = 16
_FEWEST_PAIRS = 12
_LEAST_CORRELATION = 0.15


class _Slope(NamedTuple):
    """The test of whether one predictor's slope varies by one factor."""

    factor: Factor
    name: str
    p_value: float
    narrowing: float


class _Order(NamedTuple):
    """An order of the rows that may be that of time within each group.

    Attributes:
        along: What gives the order, for a message.
        rows: The rows' positions, in that order.
        follows: Whether each row but the first may follow the one before in time.
    """

    along: str
    rows: np.ndarray
    follows: np.ndarray


@dataclass(frozen=True, eq=False)
class MissingTerms:
    """The search of one fit's table."""

    problem: Problem
    rows: Rows
    tests: ScoreTests

    @cached_property
    def predictors(self) -> dict[str, np.ndarray]:
        """The first few fixed columns by name, apart from the dummies of wide factors. A smooth gives its variable."""
        design = self._design
        x = design.build(self.problem.data.table, response=False).x
        lines = {term.columns[0]: term.argument.name for term in design.smooths if ":" not in term.name}
        names = {
            column: lines.get(design.names[column], design.names[column])
            for column in of_interest(design.names)
        }
        kept = [column for column, name in names.items() if name not in design.smooth_coefficients]
        return {names[column]: x[:, column] for column in kept[:_MAX_PREDICTORS]}

    def slopes(self) -> Finding:
        """Test each predictor that varies within a factor's groups, and has no slope of its own there."""
        tested = []
        for factor in self.tests.model.factors:
            for name, x in self.predictors.items():
                if name not in self._varying(factor) and self.tests.varies_within(factor, x):
                    tested.append(_Slope(factor, name, *self.tests.slope(factor, x)))
        if not tested:
            return inapplicable(
                SLOPES, "each predictor has a varying slope already, or is constant within the groups"
            )
        varying = [slope for slope in tested if slope.p_value * len(tested) <= LEVEL]
        if not varying:
            text = "No slope clearly varies more between the groups than the model allows."
            return Finding(SLOPES, min(tested, key=lambda slope: slope.p_value).narrowing, "pass", text)

        varying.sort(key=lambda slope: -slope.narrowing)
        worst = varying[0]
        if worst.narrowing <= TOLERANCE:
            text = (
                f"{self._ask_for([worst])} It varies too little to make the model's interval much too narrow."
            )
            return Finding(SLOPES, worst.narrowing, "note", text)
        text = self._ask_for([slope for slope in varying if slope.narrowing > TOLERANCE])
        link = self.tests.model.rows.link
        if link != "identity":
            text += f" Under a {link} link, only that gives the mean of the groups' slopes, and no calibration does."
        text += f' As it is, the model\'s interval of "{worst.name}" is about {worst.narrowing:.1f} times too narrow.'
        return Finding(SLOPES, worst.narrowing, "warn", text)

    def group_means(self) -> Finding:
        """Test whether the effects follow the groups' means of a predictor that varies within groups too."""
        tested = []
        for position, factor in enumerate(self.tests.model.factors):
            for name, x in self.predictors.items():
                if self._varying(factor)[0] == "Intercept" and self.tests.varies_within(factor, x):
                    tested.append((self.tests.group_means(position, x), factor.name, name))
        if not tested:
            return inapplicable(GROUP_MEANS, "no predictor varies within groups that have an intercept")
        (p_value, correlation), factor, name = min(tested)
        if p_value * len(tested) > LEVEL:
            text = "The effects do not clearly follow the groups' means of any predictor."
            return Finding(GROUP_MEANS, correlation, "pass", text, sees_rows=False)
        text = (
            f'The effects of "{factor}" follow the groups\' means of "{name}", so its coefficient blends a slope '
            "within groups with another between them, and no calibration mends that. To part them, add each group's "
            f'mean of "{name}" as a predictor (Mundlak).'
        )
        return Finding(GROUP_MEANS, correlation, "note", text, sees_rows=False)

    def serial(self) -> Finding:
        """Test the successive rows within the smallest groups that have an order."""
        weights = self.tests.model.weights
        if not np.isin(weights, (0, 1)).all():
            return inapplicable(SERIAL, "rows with frequencies have no order in time")
        for factor in sorted(self.tests.model.factors, key=lambda factor: -factor.count):
            order = self._order_within(factor)
            earlier, later = order.rows[:-1], order.rows[1:]
            is_pair = order.follows & (factor.codes[earlier] == factor.codes[later])
            is_pair &= (weights[earlier] > 0) & (weights[later] > 0)
            if is_pair.sum() < _FEWEST_PAIRS:
                continue
            p_value, correlation = self.tests.neighbours(factor, earlier[is_pair], later[is_pair])
            subject = f'Within each "{factor.name}", successive residuals along {order.along}'
            if p_value > LEVEL:
                return Finding(
                    SERIAL, correlation, "pass", f"{subject} are not clearly alike.", sees_rows=False
                )
            verdict = "warn" if correlation > _LEAST_CORRELATION else "note"
            text = f"{subject} have a correlation of {correlation:.2f}."
            return Finding(SERIAL, correlation, verdict, text, sees_rows=False)
        return inapplicable(SERIAL, "too few rows within the groups have an order that may be that of time")

    def other_unit(self) -> tuple[Finding, Column | None]:
        """Test the columns that look like units or periods and have no group term. Any that warns comes back too."""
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
        remedy = f"add (1|{name})"
        if column.is_about_time:
            remedy += f", or a curve in that time such as s({name})"
        text = f'Rows that share a level of "{column.name}" are more alike than the model allows: {remedy}.'
        if size <= TOLERANCE:
            return Finding(WITHIN_UNITS, size, "note", text, sees_rows=False), None
        return Finding(WITHIN_UNITS, size, "warn", text, sees_rows=False), column

    # The formula.

    @property
    def _design(self) -> FittedFormula:
        assert self.problem.regression is not None
        return self.problem.regression.design

    @cached_property
    def _right(self) -> RightSide:
        return right_side(self.problem, self.rows)

    def _varying(self, factor: Factor) -> list[str]:
        """The columns whose coefficients vary by a factor."""
        return [name for term in self._design.groups if term.factor == factor.name for name in term.names]

    def _ask_for(self, slopes: list[_Slope]) -> str:
        """A sentence for each factor, with the group term that would let these slopes vary."""
        sentences = []
        for factor in dict.fromkeys(slope.factor for slope in slopes):
            names = [slope.name for slope in slopes if slope.factor is factor]
            subject = f"slopes of {listing(names)} vary"
            if len(names) == 1:
                subject = f"slope of {listing(names)} varies"
            sentences.append(f'The {subject} by "{factor.name}": use {self._with_slopes(factor, names)}.')
        return " ".join(sentences)

    def _with_slopes(self, factor: Factor, names: list[str]) -> str:
        """The factor's first group term with the terms of these columns added, and the one that it replaces."""
        group = next(group for group in self._right.groups if group.factor_name == factor.name)
        without_levels = [re.sub(r"\[.*?\](?=:|$)", "", name) for name in names]
        wanted = {*names, *without_levels}
        lines = [(smooth.argument,) for smooth in self._design.smooths]
        added = [term for term in [*self._right.fixed.terms, *lines] if term_name(term) in wanted]
        terms = list(dict.fromkeys([*group.effects.terms, *added]))
        return f"{_spell_group(group, terms)} in place of {_spell_group(group, list(group.effects.terms))}"

    # The other columns.

    @cached_property
    def _columns(self) -> list[Column]:
        return clues.gather_columns(self.problem, self.rows)

    def _order_within(self, factor: Factor) -> _Order:
        """The order of the first time that has no ties within a group, or else that of the table."""
        codes, period = factor.codes, self.problem.units.period
        by_group = np.argsort(codes, kind="stable")
        is_within = np.diff(codes[by_group]) == 0

        def rises(values: np.ndarray) -> bool:
            return bool(np.all(np.diff(values[by_group])[is_within] > 0))

        times = [] if period is None else [("the time", period)]
        times += [(f'"{time.name}"', time.codes) for time in clues.likely_times(self._columns)]
        # A predictor that rises through every group, as an age does, is a time by another name.
        times += [(f'"{name}"', x) for name, x in self.predictors.items() if rises(x)]
        for along, time in times:
            rows = np.lexsort([time, codes])
            if np.all(np.diff(time[rows])[is_within] > 0):
                return _Order(along, rows, is_within)

        is_sorted, _ = clues.find_sorting(self._columns, self.problem.y[0])
        # Rows are sorted too if they list another factor's levels in the same order for every group.
        if any(rises(pd.factorize(other.codes)[0]) for other in self.tests.model.factors):
            is_sorted = np.ones_like(is_sorted)
        return _Order("the rows", np.arange(codes.size), ~is_sorted)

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

    def spell(term: Term) -> str:
        return ":".join(variable.text for variable in term)

    effects = [spell(term) for term in terms]
    if not group.effects.intercept:
        effects.insert(0, "0")
    bar = "|" if group.correlated else "||"
    return f"({' + '.join(effects) or '1'}{bar}{spell(group.factor)})"
