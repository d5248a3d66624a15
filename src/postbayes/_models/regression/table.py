"""A table as a formula and a family read it, which is the same for a regression and a network."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.formulas import FittedFormula, Formula, Matrices, without_trials
from postbayes._data.rows import Rows
from postbayes._data.units import Units
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError
from postbayes._models.distributions import SUMMED_EFFORT
from postbayes._models.problem import Anchors, Data, Likelihood
from postbayes._models.regression import responses
from postbayes._models.regression.families import FAMILIES


@dataclass(frozen=True)
class CodedTable:
    """The rows that take part, with their design and their response.

    Attributes:
        levels: The response's categories, if it has any.
        y: The response, as the numbers that its distribution scores.
    """

    family: str
    table: pd.DataFrame
    units: Units
    design: FittedFormula
    built: Matrices
    levels: tuple[str, ...]
    y: np.ndarray

    @classmethod
    def of(cls, formula: str, family: str, rows: Rows, record: Record, held: Anchors | None) -> "CodedTable":
        """Check and code the rows. The design and the levels are learnt from them, unless `held` has them."""
        rows.refuse_factors()
        parsed, whole, held = Formula(formula), rows.data, held or {}
        # A saved fit whose anchors lack this entry was made with its empty rows.
        is_empty = without_trials(parsed, whole) if not held or "without_empty_rows" in held else None
        used = parsed.columns(list(whole), exclude=rows.reserved)
        table, units = rows.usable(used, record, is_empty)
        if "design" in held:
            design, built = FittedFormula.from_json(held["design"]).extended(table)
        else:
            copies = units.frequency if "frequency" in rows.side else None
            design, built = FittedFormula.learn(parsed, table, exclude=rows.reserved, frequency=copies)
        for note in design.notes():
            record.note(note)
        assert built.y is not None
        levels = tuple(held.get("levels") or responses.learn_levels(built.y, family, design.response))
        y = responses.code(built.y, built.trials, family, design.response, levels)
        return cls(family, table, units, design, built, levels, y)

    def check_response(self, record: Record) -> None:
        """Say which level is modelled, and refuse a response that leaves nothing to fit."""
        kind, design, levels, y = FAMILIES[self.family], self.design, self.levels, self.y
        if kind.response == "binary":
            record.choose(modelled_level=levels[1])
            record.note(f'The model is for the probability that "{design.response}" is {levels[1]}.')
        elif kind.response == "category":
            record.note(f'Coefficients are log odds against "{design.response}" being {levels[0]}.')
            if design.groups or self.built.offset is not None:
                raise ModelError(
                    'Family "categorical" takes no group terms or offsets. Use the group as a predictor.'
                )
        if not (design.intercept or design.names or design.groups or kind.extras):
            raise ModelError(f'The formula "{design.formula}" leaves no parameter to fit.')
        if y.min() == y.max():
            same = f'"{design.response}" is {levels[int(y[0])] if levels else f"{y[0]:.15g}"} in every row'
            if not kind.is_discrete:
                raise DataError(f"{same}, so there is no variation to fit.")
            record.warn(f"{same}, so the data say little about the coefficients and the prior decides them.")

    def anchors(self) -> dict[str, Any]:
        """What `of` takes as `held`."""
        return {"design": self.design.to_json(), "levels": list(self.levels), "without_empty_rows": True}

    def data(self) -> Data:
        """What a problem on these rows has observed."""
        return Data((self.y,), self.table, _groupings(self.design, self.built))

    def likelihood(self) -> Likelihood:
        """What the family alone says of the rows' distribution."""
        return Likelihood(
            noise_blocks=FAMILIES[self.family].extras,
            mean_needs_noise=self.family == "lognormal",
            may_spike=self.family == "gamma",
            integral_effort=SUMMED_EFFORT if self.family in ("binomial", "negative_binomial") else 1,
        )


def _groupings(design: FittedFormula, built: Matrices) -> dict[str, pd.Categorical]:
    """The categorical predictors and group terms, and numeric predictors that take only two values."""
    found = dict(built.factors)
    for term, rows in zip(design.groups, built.groups, strict=True):
        found[term.factor] = pd.Categorical.from_codes(rows.codes, pd.Index(term.levels))
    for name, column in zip(design.names, built.x.T, strict=True):
        if name in design.columns and np.unique(column[:64]).size <= 2 and np.unique(column).size == 2:
            levels = [f"{value:.15g}" for value in (column.min(), column.max())]
            found[name] = pd.Categorical.from_codes((column > column.min()).astype(int), pd.Index(levels))
    return found
