"""Keep single rows out of a file that is saved without its data.

A fit that is made of its rows is refused. Any other loses the deterministic sites that tell of single rows, and the
labels that its notes and warnings name.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from postbayes._engines.runtime import freezing
from postbayes._engines.runtime.compiling import PyTree, compiled
from postbayes._errors import DataError, listing, plural
from postbayes._models.compiled import element_names
from postbayes._models.noise.spread import FEWEST_ROWS
from postbayes._models.problem import Problem
from postbayes._objective.objective import Objective
from postbayes._results.fitted_rows import Info
from postbayes._results.result import Result
from postbayes._results.storage.container import Contents, saved_row_count
from postbayes._updates.base import Fitted

_MAX_LEVERAGE = 0.99
_MIN_WEIGHT = 0.01
"""A row with less weight than this hides no other row."""
_DROPPED_ROWS = re.compile(r"(\brows? with missing values)(?::|, first) .*", re.DOTALL)
"""The labels of dropped rows are not known, and may be any text. They run to the end of their note."""
_LONELY_STRATA = re.compile(r"(was sampled in )stratum .*(\. It is compared with )", re.DOTALL)
"""Nor are those of strata. One that has a single row or cluster says where that lies."""
_QUOTED_LINES = ("above_header", "below_table")
"""The keys of `info["file"]` that quote the file."""


# Fits that are made of their rows. Each test gives its reason as a clause, or None if the fit passes.


def refuse_if_made_of_rows(result: Result) -> None:
    """Raise an error if the draws, or what predicts from them, would give single rows away."""
    reason = _why_made_of_rows(result)
    if reason is not None:
        raise DataError(
            f"This fit cannot be saved without its data: {reason}. "
            "Save it with data=True, and keep the file as private as the rows."
        )


def _why_made_of_rows(result: Result) -> str | None:
    info = result.info
    if result.predictor.stored():
        return f"{info['update']} on {info['model']} is made of its rows"
    if result.rows.are_partitioned:
        return None
    if not result.has_parameters:
        return _too_few_rows(info["rows"]) or _draws_are_row_values(result.draws, result.source.rows.data)
    if not result.rows.are_available:
        return _too_few_rows(info["rows"]) or _judge_by_shapes(result)
    fitted = result.rows.fitted("save")
    if fitted.is_calibrated and not (fitted.is_gibbs or fitted.task.loss.smooth):
        return f"each draw of {info['update']} passes exactly through some of the rows"
    return _too_few_rows(fitted.task.problem.count) or _row_with_own_parameter(fitted, result.rows.weights())


def _too_few_rows(count: int) -> str | None:
    return f"the summaries of {plural(count, 'row')} give them away" if count < FEWEST_ROWS else None


def _draws_are_row_values(draws: Mapping[str, np.ndarray], table: pd.DataFrame | None) -> str | None:
    """Test whether the draws of a bootstrap of bare data are the rows' own values, as those of a median are."""
    rare_values = []
    if table is not None:
        for _, column in table.select_dtypes("number").items():
            values, counts = np.unique(column.dropna().to_numpy(float), return_counts=True)
            rare_values.extend(values[counts < FEWEST_ROWS])
    for name, values in draws.items():
        ordered = np.sort(values.reshape(len(values), -1), axis=0)
        # Without the table, repeats show that the draws come from a short list of values.
        is_row_value = ordered[1:] == ordered[:-1] if table is None else np.isin(ordered[1:], rare_values)
        if is_row_value.size and is_row_value.mean(axis=0).max() > 0.05:
            return f'the draws of "{name}" are values of single rows'
    return None


def _judge_by_shapes(result: Result) -> str | None:
    """Test a fit that was loaded with its weights and without its rows, as far as its shapes allow."""
    record = result.rows.record
    assert record is not None
    count, formula = saved_row_count(record), result.predictor.formula
    if formula and formula.absorbed:
        return "only the rows could show whether one of its fixed effects describes a single row"
    for term in formula.groups if formula else ():
        if 2 * len(term.levels) > count:
            return f'some levels of "{term.factor}" have only one row'
    if record["fit"]["theta"].shape[1] >= count and "opaque" not in result.info:
        return "it has a parameter for each row"
    if not record["fit"].get("is_gibbs", True) and "Quantile" in result.info["loss"]:
        return f"each draw of {result.info['update']} passes exactly through some of the rows"
    return None


def _row_with_own_parameter(fitted: Fitted, row_weights: pd.Series) -> str | None:
    """Test whether some parameter describes just one of the rows, or just one of those that are believed."""
    problem = fitted.task.problem
    weights = np.zeros(len(problem.index))
    weights[problem.units.present] = row_weights.to_numpy()
    weights[weights < _MIN_WEIGHT * weights.max()] = 0
    if problem.profile is not None and (reason := problem.profile.why_rows_show()):
        return reason
    if problem.regression is not None:
        return _level_of_one_row(problem, weights) or _row_of_full_leverage(problem, weights * problem.scale)
    return _latent_of_one_row(fitted, problem.units.present) or _latent_of_one_row(fitted, weights > 0)


def _level_of_one_row(problem: Problem, weights: np.ndarray) -> str | None:
    """Test for a level with one row, or with one that was not set aside. Its coefficient describes that row."""
    for copies, proviso in [
        (problem.frequency, ""),
        (problem.frequency * (weights > 0), ", apart from rows that were set aside"),
    ]:
        for name, grouping in problem.data.groupings.items():
            has_one_row = np.bincount(grouping.codes, copies, len(grouping.categories)) == 1
            if has_one_row.any():
                levels = listing(grouping.categories[has_one_row], 3)
                return f'there is only one row where "{name}" is {levels}{proviso}'
    return None


def _row_of_full_leverage(problem: Problem, weights: np.ndarray) -> str | None:
    """Test for a row that the fit passes through: alone in its cell, far out in a predictor, or of great weight.

    The formula of each of the `parts` is tested too.
    """
    assert problem.regression is not None
    is_believed = weights > 0
    built = problem.regression.design.build(problem.data.table, response=False)
    matrices = [built.x, *(columns.T for columns in (built.known.parts or {}).values())]
    weights, frequency = weights[is_believed], problem.frequency[is_believed]
    leverage = np.max([_leverage(x[is_believed], weights, frequency) for x in matrices], axis=0)
    labels = problem.index[is_believed][leverage > _MAX_LEVERAGE]
    if len(labels) == 0:
        return None
    return f"the formula gives row {listing(labels, 3)} a coefficient to itself (a leverage above {_MAX_LEVERAGE})"


def _leverage(x: np.ndarray, weights: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    """The share of each row's fitted value that is its own response, h = w xᵀ (Xᵀ W X)⁺ x."""
    x = np.column_stack([np.ones(len(x)), x - x.mean(axis=0)])
    lengths = np.linalg.norm(x, axis=0)
    x /= np.where(lengths > 0, lengths, 1)
    inverse = np.linalg.pinv((x.T * weights * frequency) @ x, rcond=1e-11, hermitian=True)
    return weights * np.sum((x @ inverse) * x, axis=1)


def _latent_of_one_row(fitted: Fitted, is_counted: np.ndarray) -> str | None:
    """Test for a latent value that only one of the counted rows reads, such as an imputed predictor.

    Let gᵢ be the derivative of row i's loss, uᵢ any distinct numbers, and mₖ = Σ uᵢᵏ gᵢ. If only one gᵢ is not 0,
    then m₀ m₂ = m₁².
    """
    problem = fitted.task.problem
    if all(shape == () for _, shape in problem.model.layout):
        return None
    u = np.random.default_rng(0).uniform(1, 2, len(problem.index))
    powers = is_counted * u ** np.arange(3)[:, None]
    m0, m1, m2 = _weighted_gradients(fitted.task.objective, fitted.theta[0], powers)
    has_one_row = (m0 != 0) & (np.abs(m0 * m2 - m1**2) <= 1e-13 * m1**2)
    names = [problem.parameters.coordinates[position] for position in np.flatnonzero(has_one_row).tolist()]
    return f"each of {listing(names, 3)} describes a single row" if names else None


@compiled
def _weighted_gradients(objective: Objective, theta: Array, weights: Array) -> Array:
    return jax.jacrev(lambda point: jnp.sum(weights * objective.losses(point), axis=1))(theta)


# Deterministic sites of a user's own model


def sites_about_rows(result: Result) -> list[str]:
    """The deterministic arrays that read data, or that are longer than both the parameters and half the rows.

    A fit that was loaded without its model or its rows is judged by the lengths alone.
    """
    if not result.has_parameters or result.regression or result.rows.are_partitioned:
        return []
    sizes = {name: values[0].size for name, values in result.draws.items() if values.ndim > 1}
    reading_data = set()
    if result.rows.are_available:
        problem = result.rows.fitted("save").task.problem
        latent = dict(problem.model.layout)
        sizes = {name: size for name, size in sizes.items() if name not in latent}
        max_size = max(problem.model.size, len(problem.index) / 2)
        if sizes and not problem.parameters.opaque:
            reading_data = _sites_reading_data(problem, sizes)
    else:
        record = result.rows.record
        assert record is not None
        max_size = max(record["fit"]["theta"].shape[1], saved_row_count(record) / 2)
    return [name for name, size in sizes.items() if size > max_size or name in reading_data]


def _sites_reading_data(problem: Problem, names: Collection[str]) -> set[str]:
    """Which of these sites are computed from a fixed array, or from a number picked out of the data.

    Any array may have been made from the rows before the model was traced, so all count, except those that
    the parameters' own constraints read.
    """
    frozen = freezing.freeze(lambda theta: problem.model(theta).values, np.zeros(problem.model.size))
    of_constraints = set(map(freezing.fingerprint, _constants_read(frozen, dict(problem.model.layout))))
    data_values = _distinctive_values([problem.y, problem.data.arrays()])

    def is_data(constant: np.ndarray) -> bool:
        if freezing.fingerprint(constant) in of_constraints:
            return False
        return constant.size > 1 or bool(np.isin(constant, data_values).any())

    return {name for name in names if any(map(is_data, _constants_read(frozen, [name])))}


def _constants_read(frozen: freezing.Frozen, names: Collection[str]) -> list[np.ndarray]:
    """The fixed arrays and numbers from which these entries of a traced function's result are computed."""
    structure = frozen.trace.structure
    positions = structure.unflatten(range(structure.num_leaves))
    wanted = jax.tree.leaves([positions.get(name) for name in names])
    is_wanted = [position in wanted for position in range(structure.num_leaves)]
    pruned, are_used = dce_jaxpr(frozen.trace.jaxpr, is_wanted)
    inputs = [constant for constant, is_used in zip(frozen.constants, are_used, strict=False) if is_used]
    return [np.asarray(constant) for constant in [*inputs, *freezing.embedded_values(pruned)]]


def _distinctive_values(data: PyTree) -> np.ndarray:
    """The values in the data's arrays, less the whole numbers and halves that any formula may hold."""
    if isinstance(data, Mapping):
        data = list(data.values())
    if isinstance(data, list | tuple):
        return np.concatenate([np.zeros(0), *map(_distinctive_values, data)])
    if not isinstance(data, np.ndarray | jax.Array) or data.dtype.kind != "f" or not data.ndim:
        return np.zeros(0)
    values = np.ravel(np.asarray(data))
    return values[2 * values != np.round(2 * values)]


# Labels in notes and warnings


def anonymous_info(
    info: Info, row_labels: pd.Index, sites: Mapping[str, Sequence[Sequence[str]] | None]
) -> Contents:
    """A fit's `info` without the labels of rows or strata, the elements of these sites, or any line of the data's file.

    `sites` gives the labels along each site's axes, or None if it has none.
    """
    rows, parameters = set(map(str, row_labels)), set(info.get("priors", ()))
    element_prefixes = tuple(f"{site}[" for site in sites)
    with_quotes = [label for label in rows if '"' in label]
    for site, axes in sites.items():
        if axes and any('"' in label for axis in axes for label in axis):
            with_quotes += element_names(site, tuple(map(len, axes)), axes)

    def is_private(names: list[str]) -> bool:
        are_rows = rows.issuperset(names) and parameters.isdisjoint(names)
        return are_rows or any(name.startswith(element_prefixes) for name in names)

    def redact_text(text: str) -> str:
        one_name = _quoted_name_pattern(name for name in with_quotes if name in text)
        many_names = (
            rf"{one_name}(?:(?:, | and ){one_name})*(?: and [\d,]+ more)?"  # As `listing` writes them.
        )

        def redact_listing(match: re.Match[str]) -> str:
            names = [quoted[1:-1] for quoted in re.findall(one_name, match[0])]
            return "(not saved)" if is_private(names) else match[0]

        text = _LONELY_STRATA.sub(r"\1a stratum\2", _DROPPED_ROWS.sub(r"\1.", text))
        text = re.sub(rf"(\brows?)(?:(?::|, first) {many_names}| \({many_names}\))", r"\1", text)
        return re.sub(many_names, redact_listing, text)

    def redact(value: object) -> object:
        if isinstance(value, Mapping):
            return {
                key: redact(item) for key, item in value.items() if not str(key).startswith(element_prefixes)
            }
        if isinstance(value, list):
            return [redact(item) for item in value]
        return redact_text(value) if isinstance(value, str) else value

    kept = {key: value for key, value in info.items() if key != "outliers"}
    if "file" in kept:
        kept["file"] = {key: value for key, value in kept["file"].items() if key not in _QUOTED_LINES}
    return {key: value if key in ("model", "update") else redact(value) for key, value in kept.items()}


def _quoted_name_pattern(with_quotes: Iterable[str]) -> str:
    """A pattern for one name of a listing. Names that hold quotes themselves are spelt out, the longest first."""
    spelt_out = [rf'"{re.escape(name)}"(?![\w"])' for name in sorted(with_quotes, key=len, reverse=True)]
    return "(?:" + "|".join([*spelt_out, '"[^"]*"']) + ")"
