"""Find the modes of many replicates of one log density, which differ only in the weights of their rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax import Array

from postbayes._engines import newton
from postbayes._engines.modes import differentiate_twice
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, on_workers
from postbayes._engines.runtime.progress import Tick
from postbayes._engines.target import Target

Weights = Callable[[int], np.ndarray]
"""Gives the rows' weights in the replicate of this number, so that they are never all held at once."""

_SINGULAR = 1e-9
_LONGEST_MOVE = 10.0


@dataclass(frozen=True)
class ReplicateModes:
    """Where each replicate's search ended.

    Attributes:
        theta: The points, shaped (replicates, coordinates).
        curvature: Minus the Hessian at each, in the coordinates that the given root whitens.
        is_maximum: Whether the search converged, and the density falls away in every direction.
    """

    theta: np.ndarray
    curvature: np.ndarray
    is_maximum: np.ndarray


def find_replicate_modes(
    target: Target,
    weights: Weights,
    count: int,
    start: np.ndarray,
    root: np.ndarray,
    *,
    smooth: bool = True,
    offsets: np.ndarray | None = None,
    tick: Tick | None = None,
) -> ReplicateModes:
    """Run Newton's method on a block of replicates at a time.

    Every move goes uphill and has a limited length, so a search keeps to the basin in which it starts.

    Args:
        target: A log density with a field `weights`, which each replicate replaces.
        weights: Each replicate's weights.
        count: The number of replicates.
        start: Where they all begin, best the mode under the original weights.
        root: Whitens the target there, as `Mode.root` does.
        smooth: False if the Hessian says nothing. The curvature is then taken to be that of `root`.
        offsets: For each replicate, a whitened move from `start` to a start of its own.
        tick: Told the share that is done.
    """
    size = block_size(target.cost * start.size, 2**18, 32)
    starts = np.zeros((count, start.size)) if offsets is None else offsets
    # At a kink the gradient does not vanish, and a search ends where no move along it is worth making.
    tolerance = 1e-4 if smooth else 0.03

    def solve_block(first: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        numbers = np.minimum(np.arange(first, first + size), count - 1)
        block_weights = np.stack([weights(number) for number in numbers.tolist()])

        def evaluate(active: np.ndarray, points: np.ndarray) -> newton.Derivatives:
            z = np.zeros((size, start.size))  # The compiled code always takes a whole block.
            z[active] = points
            whole_block = _derivatives(target, block_weights, z, start, root)
            value, gradient, curvature = (array[active] for array in whole_block)
            value[~np.isfinite(value + gradient.sum(axis=1) + curvature.sum(axis=(1, 2)))] = -np.inf
            curvature[(value == -np.inf) | (not smooth)] = np.eye(start.size)
            return value, gradient, curvature

        end = newton.maximise(
            evaluate,
            starts[first : first + size],
            lambda _, move, __: np.linalg.norm(move, axis=1) < tolerance,
            max_steps=50,
            max_step_size=lambda _, step: _LONGEST_MOVE / np.linalg.norm(step, axis=1),
        )
        if not smooth:
            return end.point, end.curvature, end.has_converged
        is_stationary = np.linalg.norm(end.step, axis=1) < tolerance
        return end.point, end.curvature, is_stationary & (np.linalg.eigvalsh(end.curvature)[:, 0] > _SINGULAR)

    blocks = []
    for block in on_workers(solve_block, range(0, count, size)):
        blocks.append(block)
        if tick:
            tick(min(1.0, len(blocks) * size / count))
    z, curvature, is_maximum = (np.concatenate(parts) for parts in zip(*blocks, strict=True))
    return ReplicateModes(start + z @ root.T, curvature, is_maximum)


@compiled
def _derivatives(target: Target, weights: Array, z: Array, start: Array, root: Array) -> tuple[Array, ...]:
    def of_replicate(row_weights: Array, point: Array) -> tuple[Array, ...]:
        replicate = replace(target, weights=row_weights)
        return differentiate_twice(lambda whitened: replicate(start + root @ whitened), point)

    return jax.vmap(of_replicate)(weights, z)
