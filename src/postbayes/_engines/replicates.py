"""Climb many versions of one log density at once, which differ only in the weights of their rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, on_workers
from postbayes._engines.runtime.progress import Tick
from postbayes._engines.target import Target

Weights = Callable[[int], np.ndarray]
"""Gives the rows' weights in the replicate of this number, so that they are never all held at once."""

_SINGULAR = 1e-9
_CONVERGED = 1e-4
_LONGEST_STEP = 10.0


@dataclass(frozen=True)
class Climbs:
    """Where each climb ended, replicates first.

    Attributes:
        theta: The points.
        curvature: Minus the Hessian at each, in the coordinates that the given root whitens.
        is_maximum: Whether the climb converged, and the density falls away in every direction.
    """

    theta: np.ndarray
    curvature: np.ndarray
    is_maximum: np.ndarray


def climb(
    target: Target,
    weights: Weights,
    count: int,
    start: np.ndarray,
    root: np.ndarray,
    *,
    smooth: bool = True,
    steps: int = 50,
    offsets: np.ndarray | None = None,
    tick: Tick | None = None,
) -> Climbs:
    """Newton's method with a line search, for a block of replicates at a time.

    Every step goes uphill and has a limited length, so a climb keeps to the basin in which it starts.

    Args:
        target: A log density with a field `weights`, which each replicate replaces.
        weights: Each replicate's weights.
        count: The number of replicates.
        start: Where they all begin, best the mode under the original weights.
        root: Whitens the target there, as `Mode.root` does.
        smooth: False if the Hessian says nothing. The curvature is then taken to be that of `root`.
        steps: The most evaluations for one replicate.
        offsets: For each replicate, a whitened move from `start` to a start of its own.
        tick: Told the share that is done.
    """
    size = block_size(target.cost * start.size, 2**18, 32)
    begin = np.zeros((count, start.size)) if offsets is None else offsets

    def block(first: int) -> tuple[np.ndarray, ...]:
        numbers = np.minimum(np.arange(first, first + size), count - 1)
        stacked = np.stack([weights(index) for index in numbers.tolist()])
        return _climb_block(
            lambda z: _derivatives(target, stacked, z, start, root), begin[numbers], smooth, steps
        )

    blocks = []
    for each in on_workers(block, range(0, count, size)):
        blocks.append(each)
        if tick:
            tick(min(1.0, len(blocks) * size / count))
    z, curvature, is_maximum = (np.concatenate(parts)[:count] for parts in zip(*blocks, strict=True))
    return Climbs(start + z @ root.T, curvature, is_maximum)


def _climb_block(
    derivatives: Callable[[np.ndarray], Any], z: np.ndarray, smooth: bool, steps: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    count, size = z.shape
    step, slope = np.zeros((2, count, size))
    height, length, curvature = np.full(count, -np.inf), np.ones(count), np.tile(np.eye(size), (count, 1, 1))
    active, is_maximum = np.ones(count, dtype=bool), np.zeros(count, dtype=bool)
    for _ in range(steps):
        move = length[:, None] * step
        new_height, new_slope, new_curvature = derivatives(z + move)
        with np.errstate(invalid="ignore", over="ignore"):
            finite = np.isfinite(new_height + new_slope.sum(axis=1) + new_curvature.sum(axis=(1, 2)))
            wanted = 0.1 * np.sum(slope * move, axis=1) - 1e-13 * np.abs(new_height)
            taken = active & finite & (new_height - height >= wanted)
        z[taken], height[taken], slope[taken] = (z + move)[taken], new_height[taken], new_slope[taken]
        if smooth:
            curvature[taken] = new_curvature[taken]
        step[taken], is_maximum[taken] = _newton_steps(slope[taken], curvature[taken])
        distance = np.linalg.norm(step, axis=1)
        length = np.where(taken, _LONGEST_STEP / np.maximum(distance, _LONGEST_STEP), 0.4 * length)

        # At a kink the slope does not vanish, and a climb ends where no step along it is worth taking.
        arrived = distance < _CONVERGED if smooth else length * distance < 0.03
        is_maximum &= arrived | (length > 1e-8)
        active &= ~arrived & (length > 1e-8)
        if not active.any():
            break
    return z, curvature, is_maximum & ~active


def _newton_steps(slope: np.ndarray, curvature: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each step, cautious where the density is not concave, and whether it is concave."""
    try:
        np.linalg.cholesky(curvature - _SINGULAR * np.eye(slope.shape[1]))
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(curvature)
        is_concave = values[:, 0] > _SINGULAR
        values = np.where(is_concave[:, None], values, np.maximum(np.abs(values), 0.1))
        return np.einsum("bij,bj->bi", vectors, np.einsum("bji,bj->bi", vectors, slope) / values), is_concave
    return np.linalg.solve(curvature, slope[..., None])[..., 0], np.ones(len(slope), dtype=bool)


@compiled
def _derivatives(target: Target, weights: Array, z: Array, start: Array, root: Array) -> tuple[Array, ...]:
    def one(own: Array, point: Array) -> tuple[Array, ...]:
        replicate = replace(target, weights=own)
        value_and_slope = jax.value_and_grad(lambda at: replicate(start + root @ at))
        (height, slope), (_, hessian) = jax.vmap(
            lambda direction: jax.jvp(value_and_slope, (point,), (direction,)), out_axes=(None, 0)
        )(jnp.eye(point.size))
        return height, slope, -hessian

    return jax.vmap(one)(weights, z)
