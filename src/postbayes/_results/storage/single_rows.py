"""Keep what is about single rows out of a file: refuse a fit that is made of them, and strip the rest."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._errors import DataError, listing, plural
from postbayes._models.compiled import element_names
from postbayes._models.noise.spread import FEWEST_ROWS
from postbayes._models.problem import Problem
from postbayes._objective.objective import Objective
from postbayes._results.result import Result
from postbayes._results.storage.rebuilding import saved_row_count
from postbayes._updates.base import Fitted

_MOST_LEVERAGE = 0.99
_LEAST_WEIGHT = 0.01
"""A row with less weight than this hides no other row."""
_DROPPED = re.compile(r"(\brows? with missing values)(?::|, first) .*", re.DOTALL)
"""The labels of dropped rows are not known, and may be any text. They run to the end of their note."""
_QUOTED_LINES = ("above_header", "below_table")
"""The keys of `info["file"]` that quote the file."""


def refuse_if_made_of_rows(result: Result) -> None:
    """Raise an error if the draws, or what predicts from them, would give single rows away."""
    if reason := _why_made_of_rows(result):
        raise DataError(
            f"This fit cannot be saved without its data: {reason}. "
            "Save it with data=True, and keep the file as private as the rows."
        )


def _why_made_of_rows(result: Result) -> str | None:
    """How the fit would give rows away, as a clause. None if it would not."""
    info = result.info
    if result.predictor.stored():
        return f"{info['update']} on {info['model']} is made of its rows"
    if result.rows.are_partitioned:
        return None
    if not result.has_parameters:
        return _too_few(info["rows"]) or _drawn_values(result.draws, result.source.rows.data)
    if not result.rows.are_available:
        return _too_few(info["rows"]) or _judged_without_rows(result)
    fitted = result.rows.fitted("save")
    if fitted.is_calibrated and not (fitted.is_gibbs or fitted.task.loss.smooth):
        return f"each draw of {info['update']} passes exactly through some of the rows"
    return _too_few(fitted.task.problem.count) or _row_with_own_parameter(fitted, result.rows.weights())


def _row_with_own_parameter(fitted: Fitted, believed: pd.Series) -> str | None:
    """Whether some parameter describes just one of the rows, or one of those that are believed."""
    problem = fitted.task.problem
    weights = np.zeros(len(problem.index))
    weights[problem.units.present] = believed.to_numpy()
    weights[weights < _LEAST_WEIGHT * weights.max()] = 0
    if problem.regression is not None:
        return _lone_level(problem, weights) or _lone_row(problem, weights)
    return _lone_latent(fitted, problem.units.present) or _lone_latent(fitted, weights > 0)


def _too_few(count: int) -> str | None:
    return f"the summaries of {plural(count, 'row')} give them away" if count < FEWEST_ROWS else None


def _drawn_values(draws: Mapping[str, np.ndarray], table: pd.DataFrame | None) -> str | None:
    """Whether the draws of a bootstrap of bare data are the rows' own values, as those of a median are."""
    columns = [] if table is None else [column for _, column in table.select_dtypes("number").items()]
    tallies = [np.unique(column.dropna().to_numpy(float), return_counts=True) for column in columns]
    rare = np.concatenate([[], *(values[counts < FEWEST_ROWS] for values, counts in tallies)])
    for name, values in draws.items():
        flat = np.sort(values.reshape(len(values), -1), axis=0)
        # Without the table, repeats show that the draws come from a short list of values.
        is_own = np.isin(flat[1:], rare) if table is not None else flat[1:] == flat[:-1]
        if is_own.size and is_own.mean(axis=0).max() > 0.05:
            return f'the draws of "{name}" are values of single rows'
    return None


def _lone_level(problem: Problem, weights: np.ndarray) -> str | None:
    """A level that has one row, or one that was not set aside, which its coefficient or effect then describes."""
    for copies, proviso in [
        (problem.frequency, ""),
        (problem.frequency * (weights > 0), ", apart from rows that were set aside"),
    ]:
        for name, grouping in problem.data.groupings.items():
            is_lone = np.bincount(grouping.codes, copies, len(grouping.categories)) == 1
            if is_lone.any():
                levels = listing(grouping.categories[is_lone], 3)
                return f'there is only one row where "{name}" is {levels}{proviso}'
    return None


def _lone_row(problem: Problem, weights: np.ndarray) -> str | None:
    """A row that the fit passes through: alone in its cell of an interaction, or far out in a predictor."""
    assert problem.regression is not None
    counts = weights > 0
    x = problem.regression.design.build(problem.data.table, response=False).x[counts]
    x = np.column_stack([np.ones(len(x)), x - x.mean(axis=0)])
    lengths = np.linalg.norm(x, axis=0)
    x /= np.where(lengths > 0, lengths, 1)
    # The share of a row's fitted value that is its own response is its leverage, h = w xᵀ (Xᵀ W X)⁺ x.
    inverse = np.linalg.pinv(x.T * (weights * problem.frequency)[counts] @ x, rcond=1e-11, hermitian=True)
    has_own_coefficient = weights[counts] * np.sum(x @ inverse * x, axis=1) > _MOST_LEVERAGE
    if not has_own_coefficient.any():
        return None
    rows = listing(problem.index[counts][has_own_coefficient], 3)
    return f"the formula gives row {rows} a coefficient to itself (a leverage above {_MOST_LEVERAGE})"


def _lone_latent(fitted: Fitted, counts: np.ndarray) -> str | None:
    """A latent value that only one of the rows that count reads, such as an imputed predictor or a lone effect.

    With gᵢ the gradient of row i's loss and any distinct uᵢ, (Σ gᵢ)(Σ uᵢ² gᵢ) = (Σ uᵢ gᵢ)² if only one gᵢ is not 0.
    """
    problem = fitted.task.problem
    if all(shape == () for _, shape in problem.model.layout):
        return None
    u = np.random.default_rng(0).uniform(1, 2, len(problem.index))
    weights = counts * u ** np.arange(3)[:, None]
    m0, m1, m2 = _weighted_gradients(fitted.task.objective, fitted.theta[0], weights)
    is_lone = (m0 != 0) & (np.abs(m0 * m2 - m1**2) <= 1e-13 * m1**2)
    if not is_lone.any():
        return None
    names = [problem.parameters.coordinates[position] for position in np.flatnonzero(is_lone).tolist()]
    return f"each of {listing(names, 3)} describes a single row"


@compiled
def _weighted_gradients(objective: Objective, theta: Array, weights: Array) -> Array:
    return jax.jacrev(lambda point: jnp.sum(weights * objective.losses(point), axis=1))(theta)


def _judged_without_rows(result: Result) -> str | None:
    """What the shapes alone show, for a fit that was loaded with its weights and without its rows."""
    record = result.rows.record
    assert record is not None
    count, design = saved_row_count(record), result.predictor.formula
    for term in design.groups if design else ():
        if 2 * len(term.levels) > count:
            return f'some levels of "{term.factor}" have only one row'
    if record["fit"]["theta"].shape[1] >= count and "opaque" not in result.info:
        return "it has a parameter for each row"
    if not record["fit"].get("is_gibbs", True) and "Quantile" in result.info["loss"]:
        return f"each draw of {result.info['update']} passes exactly through some of the rows"
    return None


def anonymous_info(info: Mapping[str, Any], labels: pd.Index, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The record of a fit without these rows' labels, the elements of these arrays, or any line of their file.

    `arrays` gives the labels along each array's axes, or None if it has none.
    """
    elements = tuple(f"{name}[" for name in arrays)
    rows = set(map(str, labels))
    with_quotes = [label for label in rows if '"' in label]
    for array, axes in arrays.items():
        if axes and any('"' in label for axis in axes for label in axis):
            with_quotes += element_names(array, tuple(map(len, axes)), axes)

    def without_labels(text: str) -> str:
        quoted = _quoted_name(name for name in with_quotes if name in text)
        listed = rf"{quoted}(?:(?:, | and ){quoted})*(?: and [\d,]+ more)?"

        def without_names(match: re.Match[str]) -> str:
            names = [name[1:-1] for name in re.findall(quoted, match[0])]
            are_rows = not known.intersection(names) and rows.issuperset(names)
            return "(not saved)" if are_rows or any(name.startswith(elements) for name in names) else match[0]

        text = _DROPPED.sub(r"\1.", text)
        text = re.sub(rf"(\brows?)(?:(?::|, first) {listed}| \({listed}\))", r"\1", text)
        return re.sub(listed, without_names, text)

    def stripped(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: stripped(item) for key, item in value.items() if not str(key).startswith(elements)}
        if isinstance(value, list):
            return [stripped(item) for item in value]
        if isinstance(value, str):
            return without_labels(value)
        return value

    known = set(info.get("priors", ()))
    kept = {key: value for key, value in info.items() if key != "outliers"}
    if "file" in kept:
        kept["file"] = {key: value for key, value in kept["file"].items() if key not in _QUOTED_LINES}
    return {key: value if key in ("model", "update") else stripped(value) for key, value in kept.items()}


def _quoted_name(with_quotes: Iterable[str]) -> str:
    """A pattern for one name of a listing. Names that hold quotes themselves are spelt out, the longest first."""
    spelt = [rf'"{re.escape(name)}"(?![\w"])' for name in sorted(with_quotes, key=len, reverse=True)]
    return "(?:" + "|".join([*spelt, '"[^"]*"']) + ")"
