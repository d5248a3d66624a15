"""A bound Cox regression's rows, in NumPy."""

import numpy as np

from postbayes._data.formulas import Matrices
from postbayes._models.problem import Problem
from postbayes._models.regression.cox.partial import Partial
from postbayes._models.regression.cox.risk_sets import RiskSets
from postbayes._models.regression.cox.screening import gross_errors
from postbayes._models.regression.linear import Linear


def rows_of(problem: Problem) -> Partial:
    """The rows on the standardised columns, at the rough fit."""
    linear = Linear.of(problem.model)
    assert linear is not None
    sets = RiskSets.of(problem.y[0], linear.known.on_host(), problem.frequency)
    offset = 0.0 if linear.offset is None else np.asarray(linear.offset)
    origin = np.asarray(linear.coefficients.origin)
    return Partial(sets, np.asarray(linear.x), offset, problem.units.loss_weights, origin)


def errors_of(problem: Problem, rows: Partial) -> np.ndarray:
    """Whether each of these rows of the problem is a gross error."""
    # Most of a spline's or an interaction's column is near 0, so its far values mean nothing.
    is_own_term = [
        not {"[", ":"}.intersection(name) for name in problem.parameters.coordinates[: len(rows.x)]
    ]
    return gross_errors(rows, problem.y[0], as_written(problem).x * is_own_term, problem.units)


def as_written(problem: Problem) -> Matrices:
    """The rows' matrices, with the predictors in the user's units."""
    assert problem.regression is not None
    return problem.regression.design.build(problem.data.table, response=True)
