"""A table as a formula and a family read it: the rows that take part, their matrices and their coded response."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from postbayes._data.formulas import FittedFormula, Formula, Matrices, without_trials
from postbayes._data.rows import Rows
from postbayes._data.units import Units
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError
from postbayes._models.problem import (
    Anchors,
    Data,
    Likelihood,
)
from postbayes._models.regression import absorbing, cutpoints
from postbayes._models.regression.cox import design as cox_design
from postbayes._models.regression.families import FAMILIES, part_block
from postbayes._models.regression.families.base import Family, require_events
from postbayes._models.regression.panel import Panel


@dataclass(frozen=True)
class CodedTable:
    """The rows that take part, as a formula and a family read them. A network reads its table in the same way.

    Attributes:
        levels: The response's categories, if it has any.
        y: The response, as the numbers that its distribution scores.
    """

    family: Family
    table: pd.DataFrame
    units: Units
    design: FittedFormula
    built: Matrices
    levels: tuple[str, ...]
    y: np.ndarray

    @classmethod
    def of(
        cls,
        parsed: Formula,
        family_name: str,
        rows: Rows,
        record: Record,
        anchors: Anchors | None,
        absorbs: Callable[[str, int], bool] | None = None,
    ) -> Self:
        """Check and code the rows. The design and the levels are learnt from them, unless the anchors hold them."""
        rows.refuse_factors()
        family, anchors = FAMILIES[family_name], anchors or {}
        is_empty = None
        if not anchors or "without_empty_rows" in anchors:  # A saved fit that lacks this kept its empty rows.
            is_empty = without_trials(parsed, rows.data)
        table, units = rows.usable(parsed.needs(list(rows.data), exclude=rows.reserved), record, is_empty)
        if "design" in anchors:
            design, built = FittedFormula.from_json(anchors["design"]).extended(table)
        else:
            copies = units.frequency if "frequency" in rows.side else None
            design, built = FittedFormula.learn(
                parsed, table, exclude=rows.reserved, frequency=copies, absorbs=absorbs
            )
            if family.is_partial:
                design = cox_design.without_intercept(design)
        for note in design.notes():
            record.note(note)
        assert built.y is not None
        family = FAMILIES[anchors.get("family", family_name) if anchors else family.for_response(built.y)]
        levels = tuple(
            anchors.get("levels") or family.learn_levels(built.y, design.response, units.frequency)
        )
        y = family.code(built.y, built.known, design.response, levels)
        return cls(family, table, units, design, built, levels, y)

    def panel(self, link: str) -> Panel:
        """The rows with their absorbed levels."""
        return Panel.of(self.design, self.built, self.y, self.units, self.family, link)

    def without_columns(self, references: list[str], record: Record) -> Self:
        """The table without these columns, which its fixed effects span."""
        design = self.design.with_references(references)
        record.note(design.notes()[-1])
        x = self.built.x.T[np.isin(self.design.names, design.names)].T
        return replace(self, design=design, built=replace(self.built, x=x))

    def only(self, is_kept: np.ndarray, record: Record) -> Self:
        """The table without the rows that its fixed effects count out."""
        if is_kept.all():
            return self
        built, rows = self.built, np.flatnonzero(is_kept)
        factors = {name: factor.take(rows) for name, factor in built.factors.items()}
        built = Matrices(built.x.T.take(rows, axis=1).T, None, built.known.take(rows), None, (), factors)
        units = absorbing.remaining_units(self.units, rows, record)
        return replace(self, table=self.table.take(rows), units=units, built=built, y=self.y[rows])

    def check_response(self, record: Record) -> None:
        """Say which level is modelled, and refuse a response that leaves nothing to fit."""
        family, design, y = self.family, self.design, self.y
        family.explain_coding(design.response, self.levels, record)
        if family.is_multinomial and (design.groups or self.built.offset is not None):
            raise ModelError(
                f'Family "{family.name}" takes no group terms or offsets. Use the group as a predictor.'
            )
        if family.is_ordinal:
            assert self.built.y is not None
            cutpoints.check_design(design, self.built.y, self.levels, record)
        if not (design.intercept or design.names or design.groups or family.extras):
            advice = " For draws of the effects themselves, write y ~ factor(g)." if design.absorbed else ""
            raise ModelError(f'The formula "{design.formula}" leaves no parameter to fit.{advice}')
        require_events(self.built.known, design.response)
        family.check_variation(y[self.units.present], design.response, record)
        trials = self.built.known.trials
        if trials is not None and family.extras and trials.max() <= 1:
            raise DataError(
                f'Every row of "{design.response}" has one trial, which cannot show overdispersion. Use '
                'family="binomial".'
            )
        if y.min() == y.max() and not (family.is_partial and self.built.known.censoring is not None):
            value = self.levels[int(y[0])] if self.levels else f"{y[0]:.15g}"
            fault = f'"{design.response}" is {value} in every row'
            if not family.is_discrete:
                raise DataError(f"{fault}, so there is no variation to fit.")
            record.warn(f"{fault}, so the data say little about the coefficients and the prior decides them.")

    def anchors(self) -> dict[str, Any]:
        """The anchors that `of` reads."""
        design, levels = self.design.to_json(), list(self.levels)
        return {"design": design, "family": self.family.name, "levels": levels, "without_empty_rows": True}

    def data(self) -> Data:
        """What was observed. Factors, group terms and numeric predictors with only two values group the rows."""
        groupings = dict(self.built.factors)
        for term, rows in zip(self.design.groups, self.built.groups, strict=True):
            groupings[term.factor] = pd.Categorical.from_codes(rows.codes, pd.Index(term.levels))
        for name, column in zip(self.design.names, self.built.x.T, strict=True):
            # The first rows rule out most columns cheaply.
            if (
                name in self.design.columns
                and np.unique(column[:64]).size <= 2
                and np.unique(column).size == 2
            ):
                levels = pd.Index([f"{column.min():.15g}", f"{column.max():.15g}"])
                groupings[name] = pd.Categorical.from_codes((column > column.min()).astype(int), levels)
        return Data((self.y,), self.table, groupings)

    def likelihood(self) -> Likelihood:
        """What the family alone says of the rows' distribution."""
        noise = [name for name in self.family.extras if name not in self.family.location_extras]
        is_censored = self.built.known.censoring is not None
        # The scale or shape then moves the coefficients, and so is calibrated jointly with them.
        if is_censored:
            noise = noise[1:]
        separable = set(self.family.separable_parts).intersection(self.design.parts)
        limited = [name for name in self.family.limit_extras if name not in separable]

        def blocks(names: list[str]) -> tuple[str, ...]:
            return tuple(part_block(name) if name in self.design.parts else name for name in names)

        return Likelihood(
            form="partial" if self.family.is_partial else "density",
            is_censored=is_censored,
            noise_blocks=blocks(noise),
            limit_blocks=blocks(limited),
            mean_needs_noise=self.family.mean_needs_noise,
            spacing_blocks=self.family.extras if self.family.is_ordinal else (),
            may_spike=self.family.may_spike,
            is_quasi=self.family.is_quasi,
            integral_effort=self.family.integral_effort,
        )
