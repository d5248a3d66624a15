"""Newton's method with a backtracking line search, for a batch of functions at once.

Functions are maximised, as log densities are, and their *curvature* is minus the Hessian. The step from a point
with gradient g and curvature C is C⁻¹g, and a move is that step times a step size. Every array has the batch
along its first axis, and a single function is a batch of one.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Derivatives = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The values, gradients and curvatures of some functions. A value is -inf if any of the three is not finite."""

Evaluate = Callable[[np.ndarray, np.ndarray], Derivatives]
"""Takes the positions in the batch of the functions that are still being searched, and a point for each."""

StoppingRule = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Takes the points, the moves about to be tried and the gradients, and says which moves are not worth trying."""

SINGULAR = 1e-11
"""An eigenvalue of an equilibrated curvature that is below this counts as 0."""

_FEW_COORDINATES = 32


@dataclass(frozen=True)
class Iterates:
    """Where each search stands. The arrays are updated in place.

    Attributes:
        point: The best point so far. Its `value`, `gradient` and `curvature` follow.
        step: Newton's whole step from there; infinite if the function is not finite at its start.
        has_converged: Whether the stopping rule ended the search, as opposed to a stall or the limit on steps.
    """

    point: np.ndarray
    value: np.ndarray
    gradient: np.ndarray
    curvature: np.ndarray
    step: np.ndarray
    has_converged: np.ndarray


def _within_magnitude(point: np.ndarray, step: np.ndarray) -> np.ndarray:
    """The largest step size that moves no coordinate by much over ten times the point's magnitude."""
    return (10 + np.abs(point).max(axis=1)) * 10 / np.abs(step).max(axis=1)


def maximise(
    evaluate: Evaluate,
    starts: np.ndarray,
    should_stop: StoppingRule,
    *,
    max_steps: int,
    max_step_size: Callable[[np.ndarray, np.ndarray], np.ndarray] = _within_magnitude,
    damped: bool = True,
) -> Iterates:
    """Maximise each function from its start.

    Each round evaluates one trial point for every search that is still going, whether that search is taking a new
    step or shortening its last one. So no search waits for another's line search.

    Args:
        evaluate: Gives the derivatives.
        starts: Shaped (functions, coordinates).
        should_stop: Sets the tolerance. A search also ends once its gains are lost in rounding.
        max_steps: The most moves that one search may make.
        max_step_size: Takes the points and their steps, and limits the first trial of each line search.
        damped: False takes every step whole and unchecked, which suits concave functions that start near their maxima.
            The values then need only be finite, so they need not be computed.
    """
    count = len(starts)
    step_size, steps_taken, is_stalled = np.ones(count), np.zeros(count), np.zeros(count, dtype=bool)
    solve = _safeguarded_steps if damped else _plain_steps
    with np.errstate(all="ignore"):
        value, gradient, curvature = map(np.array, evaluate(np.arange(count), starts))
        point, step = starts.astype(float), np.full(starts.shape, np.inf)
        state = Iterates(point, value, gradient, curvature, step, np.zeros(count, dtype=bool))
        active = moved = np.flatnonzero(value > -np.inf)
        while True:
            if moved.size:
                step[moved] = solve(gradient[moved], curvature[moved])
                step_size[moved] = np.minimum(1.0, max_step_size(point, step))[moved] if damped else 1.0
            move = step_size[:, None] * step
            has_converged = should_stop(point, move, gradient)
            state.has_converged[active] = has_converged[active]
            active = active[~(has_converged | is_stalled | (steps_taken >= max_steps))[active]]
            if not active.size:
                return state
            moved, is_stalled[active] = _try_moves(evaluate, state, active, move, step_size, damped)
            steps_taken[moved] += 1
            step_size *= 0.4  # Those that moved begin a new line search above.


def _try_moves(
    evaluate: Evaluate,
    state: Iterates,
    active: np.ndarray,
    move: np.ndarray,
    step_size: np.ndarray,
    damped: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Make each active search's move if it gains a tenth of what the gradient predicts (Armijo's condition).

    Returns:
        The positions of the searches that moved, and whether each active search has stalled.
    """
    trial = (state.point + move)[active]
    value, gradient, curvature = evaluate(active, trial)
    predicted, before = np.vecdot(state.gradient, move)[active], state.value[active]
    gain, rounding = value - before, 1e-13 * np.abs(before)
    is_accepted = gain >= 0.1 * predicted - rounding if damped else np.isfinite(gain)
    is_futile = is_accepted & (step_size[active] < 1) & (gain <= rounding)

    accepted = slice(None) if is_accepted.all() else is_accepted  # A slice copies nothing.
    moved = active[accepted]
    state.point[moved], state.value[moved] = trial[accepted], value[accepted]
    state.gradient[moved], state.curvature[moved] = gradient[accepted], curvature[accepted]
    return moved, is_futile | ~(predicted > rounding)


def equilibrate(curvature: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The scaling of each curvature to a unit diagonal, and its eigenvalues and vectors, which then have no units."""
    diagonal = np.abs(curvature.diagonal(axis1=-2, axis2=-1))
    scale = 1 / np.sqrt(np.maximum(diagonal, 1e-30 * diagonal.max(axis=-1, keepdims=True) + 1e-290))
    eigenvalues, eigenvectors = np.linalg.eigh(scale[..., None] * curvature * scale[..., None, :])
    return scale, eigenvalues, eigenvectors


def _safeguarded_steps(gradient: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """Newton's steps, with each eigenvalue λ replaced by max(|λ|, floor), so that every step goes uphill.

    The floor is raised where a function is not concave, which keeps its step cautious. Eigenvalues cost ten times
    as much as a factorisation, so a large batch or matrix does without them if it can.
    """
    if gradient.size > _FEW_COORDINATES and _is_clearly_concave(curvature):
        step = _plain_steps(gradient, curvature)
    else:
        scale, eigenvalues, eigenvectors = equilibrate(curvature)
        floor = np.minimum(np.maximum(-eigenvalues[:, :1], SINGULAR), 0.1)
        rotated = eigenvectors.mT @ (scale * gradient)[..., None]
        step = scale * (eigenvectors @ (rotated / np.maximum(np.abs(eigenvalues), floor)[..., None]))[..., 0]
    return np.minimum(np.maximum(step, -1e100), 1e100)


def _plain_steps(gradient: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.solve(curvature, gradient[..., None])[..., 0]
    except np.linalg.LinAlgError:
        return np.full_like(gradient, np.nan)


def _is_clearly_concave(curvature: np.ndarray) -> bool:
    """Whether every curvature has a Cholesky factor with no tiny pivot."""
    try:
        pivots = np.linalg.cholesky(curvature).diagonal(axis1=1, axis2=2) ** 2
    except np.linalg.LinAlgError:
        return False
    return bool((pivots > 1e-6 * curvature.diagonal(axis1=1, axis2=2)).all())
