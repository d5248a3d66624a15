"""A1: are the rows independent, as far as the fit's design takes them to be? If not, which argument says so?

`columns` finds the likely times and units, and `correlation` has the tests. A test raises an alarm only if it is
significant and some interval would be too narrow by more than `TOLERANCE`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import starmap
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import chdtri, ndtri

from postbayes._checks import columns as clues
from postbayes._checks import correlation
from postbayes._checks.columns import FEWEST_UNITS, Column
from postbayes._checks.findings import SERIAL, WITHIN_UNITS, Argument, Finding, inapplicable, spell
from postbayes._checks.information import TOLERANCE
from postbayes._checks.linearised import LinearFit, Projection
from postbayes._data.rows import Rows
from postbayes._data.side_columns import is_nested, pair_codes
from postbayes._data.units import Units
from postbayes._errors import listing
from postbayes._models.problem import Problem
from postbayes._objective.objective import has_useful_mode

_LEVEL = 0.005
"""The chance of a false alarm from each of the two checks, however many columns it tries."""

_FEWEST_PAIRS = 12
_MAX_SLOPES = 4
_THE_ROWS = "the rows"
_IF_IN_TIME = "If they are in the order of time, pass time"


class Dependence(NamedTuple):
    """The two findings, and the design that the fit should have, as arguments of `fit`."""

    findings: list[Finding]
    design: Mapping[str, Argument]


def given_design(rows: Rows) -> dict[str, Argument]:
    """The design that a fit was given."""
    design = {name: Argument.of(given) for name, given in rows.side.items() if name != "frequency"}
    if "second_cluster" in design:
        design["cluster"] = Argument.pair(design["cluster"], design.pop("second_cluster"))
    return design


def check_independence(
    problem: Problem, rows: Rows, theta: np.ndarray, is_gross: np.ndarray | None
) -> Dependence:
    """Test the residuals at `theta`, less any gross outliers, for what the fit's design does not allow for."""
    if rows.data is None:
        reason = "it needs all the rows in their order, and this fit read them in partitions"
        return Dependence([inapplicable(name, reason) for name in (SERIAL, WITHIN_UNITS)], {})
    is_one_vector = len(problem.y) == 1 and problem.y[0].shape == problem.frequency.shape
    fit = LinearFit.at(problem, theta, is_gross) if is_one_vector else None
    if fit is None:
        reason = "the rows are not one vector of numbers with a mean, so they have no residuals"
        return Dependence([inapplicable(name, reason) for name in (SERIAL, WITHIN_UNITS)], given_design(rows))
    return check_linear_fit(problem, rows, fit)


def check_linear_fit(problem: Problem, rows: Rows, fit: LinearFit) -> Dependence:
    """Make the two tests on a fit's residuals."""
    ones = np.ones(problem.y[0].size)
    labels = replace(problem.units, frequency=ones, scale=ones, effects=None)
    given = _Design(labels, given_design(rows), takes_time="frequency" not in rows.side)
    search = _Search(problem, rows, fit, clues.gather_columns(problem, rows))
    serial, design = search.serial(given)
    within_units, design = search.within_units(given, design)
    findings = [replace(finding, sees_rows=False) for finding in (serial, within_units)]
    return Dependence(findings, design.arguments)


class _Widening(NamedTuple):
    """The parameter whose standard error grows most, and by what factor."""

    factor: float
    name: str

    @classmethod
    def worst(cls, names: Sequence[str], factors: np.ndarray) -> Self:
        return cls(float(factors.max()), names[int(factors.argmax())]) if len(names) else cls(1.0, "")

    @property
    def matters(self) -> bool:
        return self.factor > TOLERANCE

    def __str__(self) -> str:
        if not self.matters:
            return "but by too little to make any interval too narrow"
        return f'which makes the interval of "{self.name}" about {self.factor:.1f} times too narrow'


@dataclass(frozen=True)
class _Design:
    """A design as labels of the rows, and as arguments of `fit`.

    Attributes:
        takes_time: False beside frequencies.
        unit: The column that these tests have added as the cluster, if any.
    """

    units: Units
    arguments: Mapping[str, Argument]
    takes_time: bool
    unit: Column | None = None

    def with_time(self, ranks: np.ndarray, argument: Argument) -> Self:
        """The design with the rows in this order of time."""
        arguments = {**self.arguments, "time": argument}
        return replace(self, units=replace(self.units, period=ranks), arguments=arguments)

    def with_cluster(self, column: Column) -> Self | None:
        """The design that allows for correlation within a column's levels too. None if `fit` takes no such design."""
        units, codes = self.units, column.codes
        if units.cluster is None:
            return self._with_first_cluster(column)
        if units.stratum is not None or is_nested(codes, units.cluster):
            return None
        if is_nested(units.cluster, codes):
            return self._with_coarser_cluster(column)
        if units.period is not None or units.second_cluster is not None:
            return None
        is_time = self.takes_time and column.is_about_time and column.is_ordered
        if is_time and clues.is_unique(units.cluster, codes):
            return self.with_time(codes, column.argument)
        arguments = {**self.arguments, "cluster": Argument.pair(self.arguments["cluster"], column.argument)}
        return replace(self, units=replace(units, second_cluster=codes), arguments=arguments)

    def _with_first_cluster(self, column: Column) -> Self:
        units = replace(self.units, cluster=column.codes)
        if units.stratum is not None:
            codes = pair_codes(units.stratum, column.codes)
            sizes = pd.Series(codes).groupby(units.stratum).transform("nunique").to_numpy()
            units = replace(units, cluster=codes, stratum_size=sizes)
        return replace(
            self, units=units, arguments={**self.arguments, "cluster": column.argument}, unit=column
        )

    def _with_coarser_cluster(self, column: Column) -> Self:
        """A coarser unit has several rows at one time, so a panel's time becomes the second cluster."""
        units, arguments = self.units, {**self.arguments, "cluster": column.argument}
        crossing = units.period if units.second_cluster is None else units.second_cluster
        if crossing is not None:
            second = arguments.pop("time", None) or Argument.of(self.arguments["cluster"].value[1])
            arguments["cluster"] = Argument.pair(column.argument, second)
        units = replace(units, cluster=column.codes, second_cluster=crossing, period=None)
        return replace(self, units=units, arguments=arguments, unit=column)

    def changes_from(self, other: "_Design") -> str:
        """The arguments in which it differs from another design."""
        old = other.arguments
        changed = {name: given for name, given in self.arguments.items() if given is not old.get(name)}
        return spell(changed) + (" in place of time" if old.keys() - self.arguments.keys() else "")


class _Correlated(NamedTuple):
    """A column within whose levels the rows are correlated, and the design that allows for that."""

    column: Column
    p_value: float
    widening: _Widening
    design: _Design


# The search.


@dataclass(frozen=True)
class _Search:
    """The tests of one fit."""

    problem: Problem
    rows: Rows
    fit: LinearFit
    columns: list[Column]

    @cached_property
    def times(self) -> list[Column]:
        return clues.likely_times(self.columns)

    @cached_property
    def panel(self) -> tuple[Column, Column] | None:
        cluster = self.problem.units.cluster
        if cluster is None:
            return clues.find_panel(self.columns, self.times)
        return clues.find_panel([Column("cluster", pd.Series(cluster), Argument.of(None))], self.times)

    @cached_property
    def units(self) -> list[Column]:
        """The likely units, and a panel's periods, whose rows may share a shock."""
        unit, time = self.panel or (None, None)
        units = clues.likely_units(self.columns, self.problem, unit)
        has_periods = time is not None and time.count >= FEWEST_UNITS and time not in units
        return [*units, time] if time is not None and has_periods else units

    # Serial correlation.

    def serial(self, design: _Design) -> tuple[Finding, _Design]:
        """Test along the time if a column gives one, and else along the rows."""
        units, count = design.units, self.problem.y[0].size
        if units.period is not None:
            return Finding(SERIAL, math.nan, "pass", "The design has the rows' times."), design
        if units.is_clustered:
            return Finding(SERIAL, math.nan, "pass", "The design allows for any within a cluster."), design
        if units.stratum is not None or not design.takes_time:
            return inapplicable(SERIAL, "rows with strata or frequencies have no order in time"), design

        series = next((time for time in self.times if time.count == count), None)
        if self.panel and not (series and series.is_plainly_time):
            return self._along_panel(design, *self.panel)
        if series:
            added = design.with_time(series.codes, series.argument)
            order, where = np.argsort(series.codes), f'"{series.name}"'
            if series.is_plainly_time:
                return self._judge_pairs(self.fit.projection, order, design, added, where)
            return self._along(order, design, added, where)
        dates = next((time for time in self.times if time.is_date and time.count >= 2 * _FEWEST_PAIRS), None)
        if dates is None:
            return self._along_rows(design)
        # `time` takes no ties. They are broken at random here, since sorting may have ordered them.
        order = np.lexsort([np.random.default_rng(0).random(count), dates.codes])
        added = design.with_time(np.argsort(order), clues.ranks_of(dates, self.rows))
        return self._along(order, design, added, f'"{dates.name}"')

    def _along_panel(self, design: _Design, unit: Column, time: Column) -> tuple[Finding, _Design]:
        order = np.lexsort([time.codes, unit.codes])
        is_break = np.diff(unit.codes[order]) != 0
        # Shifts of whole units and of whole periods are for the other check to find.
        shifts = [unit.codes, time.codes] if unit.count >= FEWEST_UNITS else [unit.codes]
        added = design.with_cluster(unit)
        assert added is not None
        if unit.count < FEWEST_UNITS:
            added = added.with_time(time.codes, time.argument)
        where = f'"{time.name}" within each "{unit.name}"'
        return self._judge_pairs(self._without(shifts), order, design, added, where, is_break)

    def _along_rows(self, design: _Design) -> tuple[Finding, _Design]:
        y = self.problem.y[0]
        is_sorted, key = clues.find_sorting(self.columns, y)
        if np.sum(~is_sorted) < max(_FEWEST_PAIRS, y.size / 3) and key:
            reason = f"no column looks like a time, and the rows seem sorted by {key}. {_IF_IN_TIME}"
            return inapplicable(SERIAL, reason), design
        unit = next((unit for unit in self.units if unit.comes_in_runs and not unit.is_about_time), None)
        order, added = np.arange(y.size), design.with_cluster(unit) if unit else None
        if unit and added:
            return self._along(order, design, added, f'the rows of each "{unit.name}"', is_sorted)
        length = len(self.rows.data) if self.rows.is_table else y.size
        added = design.with_time(order, Argument(range(length), f"range({length})"))
        return self._along(order, design, added, _THE_ROWS, is_sorted)

    def _along(
        self,
        order: np.ndarray,
        design: _Design,
        added: _Design,
        where: str,
        is_break: np.ndarray | None = None,
    ) -> tuple[Finding, _Design]:
        """Test along an order that may be that of time, or else that of some amount which the mean follows.

        So a smooth trend is fitted out first, as are the levels of the runs between the breaks.
        """
        is_break = np.zeros(order.size - 1, dtype=bool) if is_break is None else is_break
        runs = np.append(0, np.cumsum(is_break))
        level = self._without([runs] if is_break.any() else [])
        detrended = level.without(_trends(runs)[np.argsort(order)])
        share = 1 - np.sum(detrended.residuals**2) / (np.sum(level.residuals**2) + 1e-300)
        finding, needed = self._judge_pairs(detrended, order, design, added, where, is_break)
        if share > 0.95 or (finding.verdict == "pass" and share > 0.1 + 25 / order.size):
            reason = f"the residuals drift along {where}, as if sorted by something like the response"
            return inapplicable(SERIAL, f"{reason}. {_IF_IN_TIME}"), design
        return finding, needed

    def _judge_pairs(
        self,
        tested: Projection,
        order: np.ndarray,
        design: _Design,
        added: _Design,
        where: str,
        is_break: np.ndarray | None = None,
    ) -> tuple[Finding, _Design]:
        """Test the neighbours in an order, but for those across a break. Only a plain series has None for those."""
        is_pair = slice(None) if is_break is None else ~is_break
        first, second = order[:-1][is_pair], order[1:][is_pair]
        if first.size < _FEWEST_PAIRS:
            return inapplicable(SERIAL, f"too few rows follow one another along {where}"), design
        rho, p_value = correlation.correlate_neighbours(tested, first, second)
        subject = f"Successive residuals along {where}"
        if p_value > _LEVEL:
            return Finding(SERIAL, rho, "pass", f"{subject} are not clearly alike."), design

        projection = self.fit.projection
        names, contrasts = self.fit.contrasts(projection)
        influences = projection.basis @ contrasts if names else projection.shift[:, None]
        factors = correlation.serial_widening(rho, influences, first, second)
        # A slow drift beneath much noise does more harm than its lag-one correlation shows.
        if is_break is None and names:
            measured, df = correlation.design_widening(projection, contrasts, design.units, added.units)
            factors = np.maximum(factors, measured * np.sqrt(df / chdtri(df, 0.05)))
        widening = _Widening.worst(names or ["the mean"], factors)
        text = f"{subject} have a correlation of {rho:.2f}, {widening}."
        if not widening.matters:
            return Finding(SERIAL, rho, "note", text), design
        condition = "If that is their order in time, add" if where == _THE_ROWS else "Add"
        return Finding(SERIAL, rho, "warn", f"{text} {condition} {added.changes_from(design)}."), added

    def _without(self, factors: Sequence[np.ndarray]) -> Projection:
        """The residuals within the levels of these factors too."""
        projection = self.fit.projection
        # A factor that the fit has already would count twice in the leverages.
        new = [codes for codes in factors if projection.kept_shares(projection.shift, codes).mean() > 0.01]
        finer = [old for old in projection.factors if not any(is_nested(codes, old) for codes in new)]
        return self.fit.with_effects([*finer, *new]) if new else projection

    # Correlation within units.

    def within_units(self, given: _Design, design: _Design) -> tuple[Finding, _Design]:
        """Find the unit, and then whatever a design with that unit still leaves out."""
        start, candidates = design, self.units
        if design.unit is not None:  # Serial correlation has named the unit already.
            start, candidates = given, [unit for unit in candidates if unit is design.unit]
        first = self._strongest(candidates, start)
        if first and first.widening.matters and design.unit is None:
            design = first.design
        found = [(first, start)] if first else []
        further = None if design.unit is None else self._strongest(self.units, design)
        if further and further.widening.matters:
            found, design = [*found, (further, design)], further.design
        if not found:
            return self._nothing_found(start), design
        worst, text = max(result.widening for result, _ in found), " ".join(starmap(self._describe, found))
        return Finding(WITHIN_UNITS, worst.factor, "warn" if worst.matters else "note", text), design

    def _nothing_found(self, design: _Design) -> Finding:
        if self.rows.is_table and self.rows.spare is None:
            reason = "a file holds only the model's columns. To search the others, use load(path, data=rows)"
            return inapplicable(WITHIN_UNITS, reason)
        tested = [column.name for column in self.units if self._extend(design, column)]
        if tested:
            text = f"Nothing clearly ties together the rows of a level of {listing(tested)}."
            return Finding(WITHIN_UNITS, math.nan, "pass", f"{text} No other column was tested.")
        if design.units.is_clustered:
            text = "The design has the unit, and no column could be added to it."
            return Finding(WITHIN_UNITS, math.nan, "pass", text)
        reason = "no column looks like a unit, such as a subject. If rows share one, pass it as cluster"
        return inapplicable(WITHIN_UNITS, reason)

    def _strongest(self, candidates: Sequence[Column], design: _Design) -> _Correlated | None:
        """The column that most clearly ties rows together beyond this design, if any does."""
        extended = [(column, added) for column in candidates if (added := self._extend(design, column))]
        found = [self._test(column, design, added, _LEVEL / len(extended)) for column, added in extended]

        def rank(result: _Correlated) -> tuple[bool, bool, bool, float]:
            column = result.column
            return result.widening.matters, not column.is_about_time, column.is_named_unit, -result.p_value

        return max(filter(None, found), key=rank, default=None)

    def _extend(self, design: _Design, column: Column) -> _Design | None:
        if self.panel and column is self.panel[1]:
            if self.panel[0].count < FEWEST_UNITS:
                return None
            if design.units.are_independent and design.takes_time:
                design = design.with_cluster(self.panel[0]) or design
        return design.with_cluster(column)

    def _test(self, column: Column, design: _Design, added: _Design, level: float) -> _Correlated | None:
        """Test a column's levels, and if they are significant, measure what they do to the intervals."""
        codes, before, projection = column.codes, design.units, self.fit.projection
        names, contrasts = self.fit.contrasts(projection)
        if not names:
            return None

        clusters, shifts = _null_hypothesis(before, codes)
        tested = self._without(shifts) if shifts else projection
        is_in_panel = column in (self.panel or ())
        may_be_amount = not is_in_panel and clues.may_be_measurement(column)
        # What a smooth function of the numbers explains is the effect of a missing predictor.
        if may_be_amount:
            degree = min(column.count // 5, 3)
            tested = tested.without(np.vander(codes / column.count - 0.5, degree + 1))

        slopes = []
        if (is_in_panel or column.is_named_unit) and has_useful_mode(self.problem):
            slopes = [index for index, name in enumerate(names) if name != "Intercept"][:_MAX_SLOPES]
        chance = partial(correlation.chance_of_groups, tested, codes=codes, clusters=clusters, level=level)
        # The residuals' level has half of the chance, and the slopes share the rest.
        p_value = chance(tested.shift) * (2 if slopes else 1)
        for index in slopes if p_value > level else []:
            p_value = min(p_value, 2 * len(slopes) * chance(projection.basis @ contrasts[:, index]))
        if p_value > level or (may_be_amount and correlation.follows_order(tested, codes)):
            return None
        factors, _ = correlation.design_widening(projection, contrasts, before, added.units)
        return _Correlated(column, p_value, _Widening.worst(names, factors), added)

    def _describe(self, result: _Correlated, design: _Design) -> str:
        column, further = result.column, " too" if design.units.is_clustered else ""
        text = (
            f'Rows that share a level of "{column.name}" have correlated errors{further}, {result.widening}.'
        )
        if not result.widening.matters:
            return text
        arguments = result.design.changes_from(design)
        if column.is_about_time:
            return f"{text} Add {arguments}, or give each period an effect in the model."
        text += f" Are those levels the units that were sampled or treated? Then add {arguments}."
        if not column.is_named_unit and column.role == "spare":
            text += " If it is an ordinary predictor, add it to the model."
        if outer := clues.repeats_across(column, self.columns):
            text += (
                f' Its labels repeat across "{outer.name}". If they mean other units there, it is better to give each '
                "unit a label of its own."
            )
        return text


def _null_hypothesis(units: Units, codes: np.ndarray) -> tuple[np.ndarray | None, list[np.ndarray]]:
    """The clusters that a design takes as independent, and the factors whose shifts would blur a test of `codes`."""
    clusters, shifts = units.cluster, [units.stratum]
    if clusters is not None:
        is_coarser = is_nested(clusters, codes)
        shifts = [units.second_cluster, units.period] if is_coarser else [clusters]
    elif units.period is not None:  # Long stretches of a series are nearly independent.
        clusters = units.period * units.groupings[0].rank // (units.period.max() + 1)
    return clusters, [shift for shift in shifts if shift is not None]


def _trends(runs: np.ndarray) -> np.ndarray:
    """Smooth functions of the rows' places, in all and within their runs: powers of the places' Normal scores."""
    sizes, places = np.bincount(runs), np.arange(runs.size)
    shares = [(places + 0.5) / runs.size]
    if sizes.size > 1:
        shares.append((places - (np.cumsum(sizes) - sizes)[runs] + 0.5) / sizes[runs])
    degree = int(np.clip(runs.size // 15, 2, 5))
    return np.hstack([np.vander(ndtri(share), degree + 1) for share in shares])
