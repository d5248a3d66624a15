"""The sums that a fit needs from a block of a regression's rows.

A row's loss depends on the parameters only through its linear predictors and the family's few others. So
each row is differentiated in those alone, and matrix products do the rest. A *point* here holds the
standardised coefficients, and then the logs of the family's other parameters.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import aligned_empty, compiled
from postbayes._engines.runtime.parallel import block_size
from postbayes._models.regression import families
from postbayes.losses._base import Loss

POINTS_AT_ONCE = 32


class Block(NamedTuple):
    """PartitionedRows along the last axis. Those that only fill the block up have frequency 0."""

    x: Any
    y: Any
    offset: Any
    trials: Any
    frequency: Any

    def cut(self, size: int) -> Iterator["Block"]:
        """These rows in blocks of exactly this size."""
        for start in range(0, len(self.y), size):
            block = Block(*(None if each is None else _filled(each, start, size) for each in self))
            block.frequency[len(self.y) - start :] = 0
            yield block


def rows_at_once(columns: int, predictors: int) -> int:
    """The size of block whose derivatives stay in the processor's cache."""
    return max(64, block_size(columns * predictors**2, 2**19, 8192))


class RowLoss(eqx.Module):
    """A loss on a family's rows.

    Attributes:
        bandwidth: For a loss with kinks, how far to move the linear predictor to see it bend; otherwise None.
    """

    family: str = eqx.field(static=True)
    link: str = eqx.field(static=True)
    loss: Loss
    bandwidth: float | None

    def split(self, block: Block, point: Array) -> tuple[Array, Array]:
        """The linear predictors, shaped (predictors, rows), and the other parameters."""
        count = len(point) - len(families.FAMILIES[self.family].extras)
        return point[:count].reshape(len(block.x), -1).T @ block.x, point[count:]

    def __call__(self, block: Block, eta: Array, extras: Array, method: Any = None) -> Array:
        kind = families.FAMILIES[self.family]
        eta = eta.T if kind.response == "category" else eta[0]
        eta = eta if block.offset is None else eta + block.offset
        values = dict(zip(kind.extras, jnp.exp(extras), strict=True))
        rows = families.distribution(self.family, self.link, eta, values, block.trials)
        return jnp.broadcast_to((method or self.loss)(rows, block.y), block.y.shape)

    def expanded(self, block: Block, point: Array) -> tuple[Array, Array, Array]:
        """Each row's loss, slopes and bends in its linear predictors and the other parameters. Rows are last."""
        eta, extras = self.split(block, point)
        count, axes = len(eta), jnp.eye(len(eta) + len(extras))

        def losses(shift: Array) -> Array:
            return self(block, eta + shift[:count, None], extras + shift[count:])

        def with_slopes(shift: Array) -> tuple[Array, Array]:
            return _along(losses, shift, axes)

        (values, slopes), (_, bends) = _along(with_slopes, 0 * axes[0], axes)
        if self.bandwidth is not None:  # Powell's estimate: the change in slope across a narrow band.
            above, below = (jax.vmap(with_slopes)(side * self.bandwidth * axes)[1] for side in (1, -1))
            bends = (above - below) / (2 * self.bandwidth)
        return values, slopes, bends


@compiled
def derivatives(loss: RowLoss, block: Block, point: Array) -> tuple[Array, Array, Array]:
    """The total loss, its gradient and its Hessian."""
    x, (values, slopes, bends) = block.x, (each * block.frequency for each in loss.expanded(block, point))
    count = len(loss.split(block, point)[0])
    weighted = (x[:, None, None] * bends[:count, :count]).reshape(-1, x.shape[1])
    inner = jax.lax.optimization_barrier(weighted) @ x.T  # Fused into the product, it is twice as slow.
    inner = inner.reshape(len(x), count, count, len(x)).transpose(0, 1, 3, 2).reshape(len(x) * count, -1)
    mixed = jnp.einsum("pn,ken->pke", x, bends[:count, count:]).reshape(len(inner), len(slopes) - count)
    hessian = jnp.block([[inner, mixed], [mixed.T, bends[count:, count:].sum(axis=-1)]])
    return values.sum(), jnp.append(x @ slopes[:count].T, slopes[count:].sum(axis=-1)), hessian


@compiled
def totals(loss: RowLoss, block: Block, points: Array) -> Array:
    """The total loss at each point."""
    return jax.vmap(lambda point: loss(block, *loss.split(block, point)))(points) @ block.frequency


@compiled
def row_weights(loss: RowLoss, block: Block, point: Array) -> Array:
    """How far the loss believes each row."""
    return loss(block, *loss.split(block, point), loss.loss.weights)


def _along(function: Callable[[Array], Any], at: Array, axes: Array) -> tuple[Any, Any]:
    return jax.vmap(lambda axis: jax.jvp(function, (at,), (axis,)), out_axes=(None, 0))(axes)


def _filled(values: np.ndarray, start: int, size: int) -> np.ndarray:
    piece = values[..., start : start + size]
    out = aligned_empty((*values.shape[:-1], size)).view(np.int64 if values.dtype.kind == "i" else float)
    out[..., : piece.shape[-1]], out[..., piece.shape[-1] :] = piece, piece[..., -1:]
    return out
