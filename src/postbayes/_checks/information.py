"""The information ratio: by what factor each ordinary interval is too narrow, and whether that is chance."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import stdtr

from postbayes._checks import simulation
from postbayes._checks.parameters import gradients
from postbayes._engines.modes import Mode
from postbayes._engines.runtime.compiling import compiled, on_device
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._models.compiled import CompiledModel
from postbayes._models.distributions import log_density
from postbayes._models.problem import Problem
from postbayes.losses._base import by_row

TOLERANCE = 1.15
"""An interval that is too narrow or too wide by less than this factor is good enough."""

_REFITS = 199
_FEW_REFITS = 24


@dataclass(frozen=True)
class Ratios:
    """Each parameter's sandwich (HC0) standard error over the one that the model claims.

    Attributes:
        names: The parameters.
        values: Their ratios.
        flagged: Whether each lies beyond `TOLERANCE` and beyond chance; None if chance cannot be simulated.
    """

    names: list[str]
    values: np.ndarray
    flagged: np.ndarray | None


class _Rows(NamedTuple):
    """A model in coordinates that are white at its estimate, and how its rows count."""

    model: CompiledModel
    centre: Any
    root: Any
    scale: Any
    copies: Any
    cluster: Any


def ratios(problem: Problem, estimate: Mode) -> Ratios:
    """Measure the ratios, and compare them with those of data sets that are simulated at the estimate."""
    names, slopes = gradients(problem, estimate.theta, estimate.root)
    arrays = (estimate.theta, estimate.root, problem.scale, simulation.copies(problem), problem.units.cluster)
    rows = _Rows(problem.model, *on_device(arrays))
    size, layers = estimate.theta.size, len(rows.copies)
    block = block_size(rows.copies.size * size, 2**16, 32)

    real = [np.broadcast_to(y, (block, layers, *y.shape)) for y in problem.y]
    _, _, curvature, spread = _information(rows, np.zeros((block, size)), real, np.int64(0))
    values = _ratios(slopes, curvature[:1], spread[:1])[0]
    beyond = np.abs(np.log(values)) > np.log(TOLERANCE)
    if not beyond.any():
        return Ratios(names, values, beyond)
    if not simulation.can_simulate(problem):
        return Ratios(names, values, None)

    count = _REFITS if rows.copies.size * size**2 < 2e6 else _FEW_REFITS
    null = in_blocks(lambda seeds: _refitted(rows, slopes, seeds), np.arange(count), block)
    null = np.log(null[np.isfinite(null).all(axis=1)])
    if len(null) < count / 2:
        return Ratios(names, values, None)
    return Ratios(names, values, beyond & (_chances(np.log(values), null) <= 0.01))


def _chances(observed: np.ndarray, null: np.ndarray) -> np.ndarray:
    """The chance that any parameter's standardised log ratio is as large as each one's."""
    if len(null) < 99:  # Too few to rank. Large tables come here, and their log ratios are close to Normal.
        scores = (observed - null.mean(axis=0)) / (
            null.std(axis=0, ddof=1) * np.sqrt(1 + 1 / len(null)) + 1e-9
        )
        return 2 * observed.size * stdtr(len(null) - 1, -np.abs(scores))
    pooled = np.vstack([observed, null])
    scores = np.abs(pooled - pooled.mean(axis=0)) / (pooled.std(axis=0) + 1e-9)
    return np.mean(scores.max(axis=1)[:, None] >= scores[0], axis=0)


def _ratios(slopes: np.ndarray, curvature: np.ndarray, spread: np.ndarray) -> np.ndarray:
    solved = np.linalg.solve(curvature, slopes.T[None])
    variances = np.sum(solved * (spread @ solved), axis=1) / np.sum(slopes.T * solved, axis=1)
    return np.sqrt(np.maximum(variances, 1e-12))


def _refitted(rows: _Rows, slopes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """The ratios of a block of simulated data sets, each at its own estimate; NaN where it has none.

    Cheap steps under the real data's curvature bring most of them there, and Newton's method does the rest.
    """
    ys, size = _simulated(rows, seeds), slopes.shape[1]
    white, warm_up = np.zeros((len(seeds), size)), np.int64(4)
    for _ in range(8):
        white, slope, curvature, spread = _information(rows, white, ys, warm_up)
        fine = np.isfinite(curvature + spread).all(axis=(1, 2))
        fine &= np.linalg.eigvalsh(np.where(fine[:, None, None], curvature, 0))[:, 0] > 1e-3
        curvature = np.where(fine[:, None, None], curvature, np.eye(size))
        step = -np.linalg.solve(curvature, slope[..., None])[..., 0]
        length = np.linalg.norm(step, axis=1, keepdims=True)
        settled = fine & (length[:, 0] < 0.2)
        if (settled | ~fine).all():
            break
        white, warm_up = white + step / np.maximum(1, length / 3), np.int64(0)
    return np.where(settled[:, None], _ratios(slopes, curvature, spread), np.nan)  # pyright: ignore


@compiled
def _simulated(rows: _Rows, seeds: Array) -> list[Array]:
    sites = rows.model(rows.centre).sites
    return jax.vmap(lambda seed: simulation.simulated(sites, jax.random.key(seed), len(rows.copies)))(seeds)


@compiled
def _information(rows: _Rows, white: Array, ys: list[Array], warm_up: Array) -> tuple[Array, ...]:
    """For each data set: the point after `warm_up` gradient steps, and there the loss's slope, H and K."""

    def one(start: Array, y: list[Array]) -> tuple[Array, ...]:
        def losses(point: Array) -> Array:
            sites = rows.model(rows.centre + rows.root @ point).sites

            def layer(values: list[Array]) -> Array:
                return by_row(
                    sites, [log_density(s.distribution, v) for s, v in zip(sites, values, strict=True)]
                )

            return -rows.scale * jnp.where(rows.copies > 0, jax.vmap(layer)(y), 0)

        def total(point: Array) -> Array:
            return jnp.sum(rows.copies * losses(point))

        def descend(_: Any, point: Array) -> Array:
            slope = jax.grad(total)(point)
            return point - 0.9 * jnp.nan_to_num(slope / jnp.maximum(1, jnp.abs(slope).max() / 3))

        def along(direction: Array) -> Any:
            return jax.jvp(lambda at: (jax.grad(total)(at), losses(at)), (point,), (direction,))

        point = jax.lax.fori_loop(0, warm_up, descend, start)
        (slope, _), (curvature, slopes) = jax.vmap(along, out_axes=(None, 0))(jnp.eye(point.size))
        if rows.cluster is None:
            units = (slopes * jnp.sqrt(rows.copies)).reshape(point.size, -1)
        else:
            units = jax.ops.segment_sum(
                jnp.sum(slopes * rows.copies, axis=1).T, rows.cluster, rows.scale.size
            ).T
        return point, slope, curvature, units @ units.T

    return jax.vmap(one)(white, ys)
