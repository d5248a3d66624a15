"""Find the deterministic sites of a user's own model that could tell of single rows."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from postbayes._engines.runtime import freezing
from postbayes._models.problem import Problem
from postbayes._results.result import Result
from postbayes._results.storage.rebuilding import saved_row_count


def by_row(result: Result) -> list[str]:
    """The derived arrays that read data, or that are longer than both the parameters and half the rows.

    A fit that was loaded without its model or its rows is judged by the lengths alone.
    """
    if not result.has_parameters or result.regression or result.rows.are_partitioned:
        return []
    sizes = {name: values[0].size for name, values in result.draws.items() if values.ndim > 1}
    if result.rows.are_available:
        problem = result.rows.fitted("save").task.problem
        latent = dict(problem.model.layout)
        sizes = {name: size for name, size in sizes.items() if name not in latent}
        longest = max(problem.model.size, len(problem.index) / 2)
        readers = _reading_data(problem, sizes) if sizes and not problem.parameters.opaque else set()
    else:
        record = result.rows.record
        assert record is not None
        longest = max(record["fit"]["theta"].shape[1], saved_row_count(record) / 2)
        readers = set()
    return [name for name, size in sizes.items() if size > longest or name in readers]


def _reading_data(problem: Problem, names: Collection[str]) -> set[str]:
    """Which of these values are computed from a fixed array, or from a number picked out of the data.

    Any array may have been made from the rows before the model was traced, so all count, except those that
    the parameters' own constraints read.
    """
    frozen = freezing.freeze(lambda theta: problem.model(theta).values, np.zeros(problem.model.size))
    latent = dict(problem.model.layout)
    constraints = set(map(freezing.fingerprint, _constants_read(frozen, latent)))
    fractions = _fractions([problem.y, problem.data.arrays()])

    def is_data(constant: np.ndarray) -> bool:
        if freezing.fingerprint(constant) in constraints:
            return False
        return constant.size > 1 or bool(np.isin(constant, fractions).any())

    return {name for name in names if any(map(is_data, _constants_read(frozen, [name])))}


def _constants_read(frozen: freezing.Frozen, names: Collection[str]) -> list[np.ndarray]:
    """The fixed arrays and numbers from which these entries of a traced function's result are computed."""
    structure = frozen.trace.structure
    positions = structure.unflatten(range(structure.num_leaves))
    wanted = jax.tree.leaves([positions.get(name) for name in names])
    steps, used = dce_jaxpr(
        frozen.trace.jaxpr, [position in wanted for position in range(structure.num_leaves)]
    )
    outer = [constant for constant, is_used in zip(frozen.constants, used, strict=False) if is_used]
    return [np.asarray(constant) for constant in [*outer, *freezing.embedded_values(steps)]]


def _fractions(data: Any) -> np.ndarray:
    """The values in the data's arrays, less the whole numbers and halves that any formula may hold."""
    if isinstance(data, Mapping):
        data = list(data.values())
    if isinstance(data, list | tuple):
        return np.concatenate([np.zeros(0), *map(_fractions, data)])
    if not isinstance(data, np.ndarray | jax.Array) or data.dtype.kind != "f" or not data.ndim:
        return np.zeros(0)
    values = np.ravel(np.asarray(data))
    return values[2 * values != np.round(2 * values)]
