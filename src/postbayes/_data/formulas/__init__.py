"""Formulas as R users write them, turned into matrices.

Text becomes a tree (`syntax`), which is checked against the listed functions (`functions`) and expanded
into terms (`terms`, `formula`). A `FittedFormula` evaluates the terms on a table (`evaluation`), codes them as
columns (`matrix`) and keeps what it learnt. No part of a formula is ever run as Python.
"""

from postbayes._data.formulas.design import FittedFormula, Matrices, without_trials
from postbayes._data.formulas.formula import Formula
from postbayes._data.formulas.groups import GroupRows, GroupTerm

__all__ = ["FittedFormula", "Formula", "GroupRows", "GroupTerm", "Matrices", "without_trials"]
