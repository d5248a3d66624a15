"""The scalars that checks speak of: the parameters under the user's names, without derived quantities."""

from collections.abc import Mapping

import numpy as np

from postbayes._models.problem import Problem
from postbayes._objective.values import flatten_values, named_values


def parameters(problem: Problem, values: Mapping[str, np.ndarray]) -> tuple[list[str], np.ndarray]:
    """The name of each scalar parameter among these values, and a matrix with a column for each."""
    known = {
        *problem.parameters.coordinates,
        *(each.rpartition("[")[0] for each in problem.parameters.coordinates),
    }
    return flatten_values(
        {name: each for name, each in values.items() if name in known} or values, problem.parameters.labels
    )


def gradients(problem: Problem, theta: np.ndarray, directions: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Each parameter that varies, and a row for it of its slopes along the columns of `directions`."""
    steps = 1e-3 * directions.T
    names, values = parameters(problem, named_values(problem, np.vstack([theta + steps, theta - steps])))
    slopes = np.subtract(*np.split(values, 2)).T / 2e-3
    varies = np.abs(slopes).max(axis=1) > 1e-12 * np.abs(values[0])
    return [name for name, keep in zip(names, varies, strict=True) if keep], slopes[varies]
