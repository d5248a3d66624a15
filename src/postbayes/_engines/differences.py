"""Derivatives by central differences, for functions that are cheap on many points at once."""

from collections.abc import Callable

import numpy as np

from postbayes._engines import newton
from postbayes._engines.modes import Mode

Batched = Callable[[np.ndarray], np.ndarray]
"""Takes points as the rows of a matrix, and gives results with the points along the first axis."""


def jacobian(function: Batched, point: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The derivatives along the first axis, for a unit of each row of `steps`."""
    ahead, behind = np.split(function(np.vstack([point + steps, point - steps])), 2)
    return (ahead - behind) / 2


def derivatives(
    function: Batched, point: np.ndarray, steps: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """A function's value, its gradient and minus its Hessian, from a step of this length along each coordinate."""
    size, moves = point.size, np.diag(steps)
    i, j = np.tril_indices(size, -1)
    values = function(
        point + np.vstack([np.zeros(size), moves, -moves, moves[i] + moves[j], -moves[i] - moves[j]])
    )
    ahead, behind, both_ahead, both_behind = np.split(
        values[1:] - values[0], [size, 2 * size, 2 * size + i.size]
    )
    # The second derivative along a + b is fₐₐ + 2 fₐᵦ + fᵦᵦ.
    second = np.diag(ahead + behind)
    second[i, j] = second[j, i] = (both_ahead + both_behind - second[i, i] - second[j, j]) / 2
    return float(values[0]), (ahead - behind) / (2 * steps), -second / np.outer(steps, steps)


def find_mode(function: Batched, start: np.ndarray, step: float = 0.01) -> Mode:
    """The mode of a log density, to about a tenth of an sd. It must be smooth over moves of 1 in any coordinate."""

    def evaluate(_: np.ndarray, points: np.ndarray) -> newton.Derivatives:
        value, gradient, curvature = derivatives(function, points[0], np.full(start.size, step))
        is_finite = np.isfinite(value + curvature.sum())
        return np.array([value if is_finite else -np.inf]), gradient[None], curvature[None]

    end = newton.maximise(
        evaluate,
        start[None],
        lambda _, moves, gradients: np.vecdot(moves, gradients) < 0.01,
        max_steps=60,
        max_step_size=lambda points, steps: (2 + np.abs(points).max(axis=1)) / np.abs(steps).max(axis=1),
    )
    return Mode(end.point[0], float(end.value[0]), end.curvature[0])
