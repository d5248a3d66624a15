"""Find the predictors with which the noise varies, and spell the `parts` that would let it."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from postbayes._data.formulas.formula import RightSide
from postbayes._data.formulas.functions import bind_arguments
from postbayes._data.formulas.smooths import SMOOTH
from postbayes._data.rows import Rows
from postbayes._models.problem import Problem
from postbayes._models.regression.families import FAMILIES
from postbayes._objective.robust.residuals import normal_scores
from postbayes._objective.values import tail_areas
from postbayes._results.display import as_python

_LEVEL = 0.01
_MAX_TERMS = 4
_MAX_LEVELS = 30
_MAX_ROWS = 20_000

_LEAST_CHANGE = 0.12
"""A term is worth adding if it moves the noise's scale by this share, as an sd over the rows."""


def parts_for_uneven_noise(
    problem: Problem, rows: Rows, theta: np.ndarray, outliers: np.ndarray | None
) -> str | None:
    """The argument that would let the noise vary as it does at `theta`. None if it does not, or if no formula can."""
    if problem.regression is None or _noise_parameter(problem) is None:
        return None
    below, above, is_discrete = tail_areas(problem.model, theta)
    sizes = np.abs(normal_scores(below, above, is_discrete | problem.likelihood.is_censored))
    is_judged = problem.units.present & np.isfinite(sizes) & (True if outliers is None else ~outliers)
    judged = np.random.default_rng(0).permutation(np.flatnonzero(is_judged))[:_MAX_ROWS]
    if not judged.size:
        return None
    candidates = _candidates(problem, right_side(problem, rows), judged)
    return spell_parts(problem, _select(sizes[judged].clip(0, 3), problem.frequency[judged], candidates))


def spell_parts(problem: Problem, terms: Iterable[str]) -> str | None:
    """The model's `parts` with these terms added for the noise, as Python. None if there are none, or it takes none."""
    parameter, terms = _noise_parameter(problem), list(dict.fromkeys(terms))
    if parameter is None or not terms:
        return None
    assert problem.regression is not None
    parts = dict(problem.regression.design.parsed.parts)
    parts[parameter] = f"{parts[parameter]} + " if parameter in parts else "~ "
    parts[parameter] += " + ".join(terms)
    return f"parts={as_python(parts)}"


def right_side(problem: Problem, rows: Rows) -> RightSide:
    """The terms of a regression's formula."""
    assert problem.regression is not None
    return problem.regression.design.parsed.expand(list(problem.data.table), exclude=rows.reserved).right


def variable_of(column: str, right: RightSide) -> str | None:
    """The predictor that makes this column of the design by itself, as the formula of a part may write it."""
    names = (column, re.sub(r"\[[^\[]*\]$", "", column))
    for variable in right.fixed.variables:
        if variable.calls(
            SMOOTH
        ):  # A part takes no penalty. A mixed model's tests name the smooth's argument.
            argument = bind_arguments(variable)[0][0]
            if variable.name in names or argument.name == column:
                return f"ns({argument.text}, 4)"
        elif variable.name in names:
            return variable.text
    return None


def _noise_parameter(problem: Problem) -> str | None:
    """The parameter that sets the size of the noise, if it may be given a formula."""
    if problem.regression is None or problem.parameters.opaque or problem.profile is not None:
        return None
    family = FAMILIES[problem.regression.family]
    return next(
        (name for name in family.parts if name not in family.location_extras + family.probabilities), None
    )


def _candidates(problem: Problem, right: RightSide, rows: np.ndarray) -> dict[str, np.ndarray]:
    """The columns that each predictor makes in these rows, by its text."""
    assert problem.regression is not None
    design = problem.regression.design
    built = design.build(problem.data.table.take(rows), response=False)
    by_variable: dict[str, list[np.ndarray]] = {}
    for name, column in zip(design.names, built.x.T, strict=True):
        if variable := variable_of(name, right):
            by_variable.setdefault(variable, []).append(column)
    candidates = {variable: np.column_stack(columns) for variable, columns in by_variable.items()}
    for variable in right.fixed.variables:  # A factor may enter the formula only in interactions.
        if variable.name in built.factors:
            candidates[variable.text] = pd.get_dummies(
                built.factors[variable.name], drop_first=True
            ).to_numpy(float)
    return {
        variable: columns for variable, columns in candidates.items() if 0 < columns.shape[1] < _MAX_LEVELS
    }


def _select(sizes: np.ndarray, copies: np.ndarray, candidates: dict[str, np.ndarray]) -> list[str]:
    """Choose terms one at a time, by the score test of Glejser (1969): n R² from the regression of the sizes."""
    root, level = np.sqrt(copies)[:, None], _LEVEL / max(len(candidates), 1)
    target = root[:, 0] * sizes / np.average(sizes, weights=copies)
    chosen, columns, left = [], root, dict(candidates)

    def squares(matrix: np.ndarray) -> float:
        return float(np.sum((target - matrix @ np.linalg.lstsq(matrix, target)[0]) ** 2))

    while left and len(chosen) < _MAX_TERMS:
        before = squares(columns)
        gains = {name: before - squares(np.hstack([columns, root * own])) for name, own in left.items()}
        p_values = {
            name: chdtrc(left[name].shape[1], copies.sum() * gain / before) for name, gain in gains.items()
        }
        best = min(left, key=lambda name: (p_values[name], -gains[name]))
        if not (p_values[best] <= level and gains[best] / copies.sum() >= _LEAST_CHANGE**2):
            break
        chosen.append(best)
        columns = np.hstack([columns, root * left.pop(best)])
    return chosen
