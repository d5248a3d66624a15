"""What a fit was called with."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.formulas import Formula
from postbayes._engines.runtime.record import Record
from postbayes._models.problem import Problem, RowOptions
from postbayes._models.regression.table import without_trials
from postbayes._models.rows import usable_rows
from postbayes._updates.base import Update


@dataclass(frozen=True, eq=False)
class Source:
    """The arguments that bind and fit a model again. The seed and the number of draws are in `info`.

    In a loaded fit, each of the first three is None if the file lacks it and `load` was not given it.

    Attributes:
        model: A `Regression` (never a bare formula), a NumPyro function or a PyMC model.
        data: A private copy, which must not be changed. For a regression, a DataFrame of the columns that
            were read, before `dropna`. For NumPyro, the keyword arguments. For PyMC, each `pm.Data` value.
        update: The rule that was applied.
        options: Its `frequency` and `cluster` are names in `data`, or private copies of arrays.
        engine: The one that was asked for, which may be `auto`.
    """

    model: Any
    data: Any
    update: Update | None
    options: RowOptions
    engine: str

    def rows(self) -> tuple[pd.DataFrame, np.ndarray, np.ndarray | None]:
        """The rows of a table that took part, with their frequencies and clusters."""
        reserved = self.options.reserved
        used = [name for name in self.data if name not in reserved]
        if formula := getattr(self.model, "formula", None):
            used = Formula(formula).columns(list(self.data), exclude=reserved)
        return usable_rows(self.data, used, self.options, Record())


def table_of(problem: Problem) -> pd.DataFrame:
    """The table that a formula's problem was bound to, a line for each of its rows."""
    assert problem.bound_from is not None
    model, data, options = problem.bound_from
    table = Source(model, data, None, options, "auto").rows()[0]
    if len(table) > len(problem.index):
        table = table.loc[~np.asarray(without_trials(Formula(model.formula), table))]
    return table.set_axis(problem.index)
