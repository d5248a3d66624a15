"""Keep what is about single rows out of a file: refuse a fit that is made of them, and strip the rest."""

import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from postbayes._errors import DataError, listing, plural
from postbayes._gibbs.objective import Objective
from postbayes._models.problem import Problem
from postbayes._models.regression.predictor import RegressionPredictor
from postbayes._noise.spread import FEWEST_ROWS
from postbayes._posterior.source import table_of
from postbayes._runtime.compiling import compiled
from postbayes._updates.base import Fitted

if TYPE_CHECKING:
    from postbayes._posterior.posterior import Posterior

_LISTING = r'"[^"]*"(?:(?:, | and )"[^"]*")*(?: and [\d,]+ more)?'
_LISTED_ROWS = re.compile(rf"(\brows?(?: with missing values)?)(?:(?::|, first) {_LISTING}| \({_LISTING}\))")
_QUOTED_LINES = ("above_header", "below_table")
"""The keys of `info["file"]` that quote the file."""


def refuse_if_made_of_rows(posterior: "Posterior") -> None:
    """Raise an error if the draws, or what predicts from them, would give single rows away."""
    if reason := _why_made_of_rows(posterior):
        raise DataError(
            f"This fit cannot be saved without its data: {reason}. "
            "Save it with data=True, and keep the file as private as the rows."
        )


def _why_made_of_rows(posterior: "Posterior") -> str | None:
    info, source, standalone = posterior._info, posterior._source, posterior._outcome.standalone
    assert source is not None
    if standalone is not None and standalone.stored():
        return f"{info['update']} on {info['model']} is made of its rows"
    if posterior._alone:
        return _too_few(info["rows"]) or _drawn_values(posterior.draws, source.data)
    if posterior._is_apart:
        return None
    if posterior._has_rows:
        fitted = posterior._fitted("save")
        problem = fitted.task.problem
        is_formula = isinstance(problem.predictor, RegressionPredictor)
        own_parameter = _lone_level(problem) if is_formula else _lone_latent(fitted)
        if not (fitted.is_gibbs or fitted.task.loss.smooth) and fitted.is_calibrated:
            return f"each draw of {info['update']} passes exactly through some of the rows"
        return _too_few(problem.count) or own_parameter
    return _too_few(info["rows"]) or _judged_without_rows(posterior)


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


def _lone_level(problem: Problem) -> str | None:
    """A level, or a cell of an interaction, that has one row, which its coefficient or effect then describes."""
    for name, grouping in problem.levels.items():
        is_lone = np.bincount(grouping.codes, problem.frequency, len(grouping.categories)) == 1
        if is_lone.any():
            return f'there is only one row where "{name}" is {listing(grouping.categories[is_lone], 3)}'
    assert isinstance(problem.predictor, RegressionPredictor)
    x = problem.predictor.design.build(table_of(problem), response=False).x
    is_dummy = np.all((x == 0) | (x == 1), axis=0)
    dummies = np.column_stack([np.ones(len(x)), x[:, is_dummy]])
    # A row has a coefficient to itself if its leverage, h = dᵀ (Dᵀ W D)⁺ d, is 1.
    inverse = np.linalg.pinv(dummies.T * problem.frequency @ dummies, rcond=1e-11, hermitian=True)
    is_alone = np.sum(dummies @ inverse * dummies, axis=1) > 0.999
    if is_alone.any():
        return f"the formula's factors give row {listing(problem.index[is_alone], 3)} a coefficient to itself"
    return None


def _lone_latent(fitted: Fitted) -> str | None:
    """A latent value that only one row reads, such as an imputed predictor or the effect of a group of one.

    With gᵢ the gradient of row i's loss and any distinct uᵢ, (Σ gᵢ)(Σ uᵢ² gᵢ) = (Σ uᵢ gᵢ)² if only one gᵢ is not 0.
    """
    problem = fitted.task.problem
    if all(shape == () for _, shape in problem.model.layout):
        return None
    u = np.random.default_rng(0).uniform(1, 2, len(problem.index))
    weights = np.sign(problem.frequency) * u ** np.arange(3)[:, None]
    m0, m1, m2 = _weighted_gradients(fitted.task.objective, fitted.theta[0], weights)
    is_lone = (m0 != 0) & (np.abs(m0 * m2 - m1**2) <= 1e-13 * m1**2)
    if not is_lone.any():
        return None
    names = [problem.coordinates[position] for position in np.flatnonzero(is_lone).tolist()]
    return f"each of {listing(names, 3)} describes a single row"


@compiled
def _weighted_gradients(objective: Objective, theta: Array, weights: Array) -> Array:
    return jax.jacrev(lambda point: jnp.sum(weights * objective.losses(point), axis=1))(theta)


def _judged_without_rows(posterior: "Posterior") -> str | None:
    """What the shapes alone show, for a fit that was loaded with its weights and without its rows."""
    assert posterior._saved is not None
    count, design = posterior._saved.row_count, posterior._design
    for term in design.groups if design else ():
        if 2 * len(term.levels) > count:
            return f'some levels of "{term.factor}" have only one row'
    if posterior._saved.record["fit"]["theta"].shape[1] >= count and "opaque" not in posterior._info:
        return "it has a parameter for each row"
    if not posterior._saved.record["fit"].get("is_gibbs", True) and "Quantile" in posterior._info["loss"]:
        return f"each draw of {posterior._info['update']} passes exactly through some of the rows"
    return None


def derived_by_row(posterior: "Posterior") -> list[str]:
    """The deterministic sites of a user's own model that have a value for each row."""
    if posterior._alone or posterior._design or posterior._is_apart:
        return []
    if posterior._has_rows:
        problem = posterior._fitted("save").task.problem
        counts = {
            len(problem.index),
            *(y.size for y in problem.y),
            *(len(y) for y in problem.y if y.ndim == 1),
        }
        latent = {name for name, _ in problem.model.layout}
    else:
        assert posterior._saved is not None
        counts, latent = {posterior._saved.row_count}, set()
    return [
        name
        for name, values in posterior.draws.items()
        if values.ndim > 1 and name not in latent and counts & {values[0].size, *values.shape[1:]}
    ]


def anonymous_info(info: Mapping[str, Any], labels: pd.Index, arrays: Collection[str]) -> dict[str, Any]:
    """The record of a fit without these rows' labels, the elements of these arrays, or any line of their file."""
    elements = tuple(f"{name}[" for name in arrays)

    def without_names(listed: re.Match[str]) -> str:
        names = re.findall(r'"([^"]*)"', listed[0])
        are_rows = not known.intersection(names) and set(names) <= set(map(str, labels))
        return "(not saved)" if are_rows or any(name.startswith(elements) for name in names) else listed[0]

    def stripped(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: stripped(each) for key, each in value.items() if not str(key).startswith(elements)}
        if isinstance(value, list):
            return [stripped(each) for each in value]
        if isinstance(value, str):
            return re.sub(_LISTING, without_names, _LISTED_ROWS.sub(r"\1", value))
        return value

    known = set(info.get("priors", ()))
    kept = {key: value for key, value in info.items() if key != "outliers"}
    if "file" in kept:
        kept["file"] = {key: value for key, value in kept["file"].items() if key not in _QUOTED_LINES}
    return {key: value if key in ("model", "update") else stripped(value) for key, value in kept.items()}
