"""The forward pass one step at a time, compiled."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._updates.martingale.copula.recursion import Coordinate, step

_WORK_AT_ONCE = 2**23


def advance(
    start: Sequence[Coordinate], weights: np.ndarray, w: np.ndarray, rho: np.ndarray
) -> list[Coordinate]:
    """Each draw's state at the points, with `ratio` the factor by which the density grew.

    Args:
        start: The predictive at the points.
        weights: They broadcast to (draws, steps).
        w: The new rows' Normal scores, (draws, steps, coordinates).
        rho: The bandwidths.
    """
    size, steps, _ = w.shape
    state = _for_draws(start, size)
    calls = -(-w.size * len(start[0].below) // _WORK_AT_ONCE)
    each = -(-steps // calls)
    padding = ((0, 0), (0, -steps % each))  # A step of weight 0 changes nothing.
    weights, w = np.pad(np.broadcast_to(weights, (size, steps)), padding), np.pad(w, (*padding, (0, 0)))
    for first in range(0, steps, each):
        state, _ = _steps(state, weights[:, first : first + each], w[:, first : first + each], rho)
    return state


def last_weights(
    start: Sequence[Coordinate], weights: np.ndarray, w: np.ndarray, rho: np.ndarray
) -> np.ndarray:
    """The weight of each step, (draws, steps), on a coordinate that follows these ones of a single point."""
    return _steps(_for_draws(start, len(w)), np.broadcast_to(weights, w.shape[:2]), w, rho)[1].T


def _for_draws(start: Sequence[Coordinate], size: int) -> list[Coordinate]:
    ones = np.ones((size, len(start[0].below)))
    return [Coordinate(ones * each.below, ones * each.above, ones) for each in start]


@compiled
def _steps(
    state: list[Coordinate], weights: Array, w: Array, rho: Array
) -> tuple[list[Coordinate], Array | None]:
    def one(state: list[Coordinate], row: tuple[Array, Array]) -> tuple[list[Coordinate], Array | None]:
        state, further = step(state, row[1].T[..., None], row[0][:, None], rho, jnp, jax.scipy.special)
        return state, further[:, 0] if len(state) < len(rho) else None

    return jax.lax.scan(one, state, (weights.T, w.swapaxes(0, 1)))
