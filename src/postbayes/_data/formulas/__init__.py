"""Formulas as R users write them, turned into matrices. No part of a formula is ever run as Python.

Without data:
    syntax      parses the text into a tree
    functions   lists what a formula may call, and checks the arguments
    smooths     checks how `s(x)` is written
    response    reads the left side
    terms       multiplies out sums and products of terms
    formula     expands and checks the whole, giving a `Formula`
With a table:
    factors     categorical values and their levels
    transforms  the calls that learn from the fitted rows: `scale`, `poly` and splines
    thin_plate  the basis of `s(x)`
    evaluation  computes each variable
    censoring   reads the events, bounds and times of entry of a censored response
    contrasts   codes the terms as columns
    known       holds what the rows' distribution needs besides the linear predictor
    fitted      a `FittedFormula` keeps all that was learnt, and builds `matrices` for any rows
    stored      the layout in which it is saved

The constants named `MAX_...` are checked before the work is done, so that no formula can exhaust time or memory.
"""

from postbayes._data.formulas.contrasts import SmoothTerm
from postbayes._data.formulas.fitted import FittedFormula, without_trials
from postbayes._data.formulas.formula import Formula
from postbayes._data.formulas.known import Known
from postbayes._data.formulas.matrices import GroupRows, GroupTerm, Matrices

__all__ = [
    "FittedFormula",
    "Formula",
    "GroupRows",
    "GroupTerm",
    "Known",
    "Matrices",
    "SmoothTerm",
    "without_trials",
]
