"""Put the rows and the model on the same cells, where their divergence is a sum.

Discrete rows are their own cells. Continuous ones are spread over a lattice by a Gaussian kernel, and the model
is smoothed by the same kernel, so that the bandwidth biases nothing. Only cells near some row are kept, which
lets an outlier lie any distance away.
"""

import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from numpyro.distributions import Distribution

from postbayes._models.distributions import log_density
from postbayes.losses._real_line import RealLine

_REACH = 4
"""The kernel is cut off at so many bandwidths, which are also the lattice's spacing."""


class Cells(eqx.Module):
    """The cells. Their number is padded to a power of two, so that like data share compiled code.

    Attributes:
        of_row: The cells that each row reaches.
        shares: The share of the row that each of those gets.
        is_real: False for padding.
        points: Where the model's density is read. For discrete rows, the cells themselves.
        of_cell: The points that each cell reaches, with cells last; None for discrete rows.
        log_shares: What each of those adds to the log of its density.
        line: The map from the real line, where the lattice lies.
    """

    of_row: Any
    shares: Any
    is_real: Any
    points: Any
    of_cell: Any = None
    log_shares: Any = None
    line: RealLine = RealLine()

    @classmethod
    def of_values(cls, y: np.ndarray) -> "Cells":
        """A cell for each distinct value."""
        values, codes = np.unique(y, axis=0, return_inverse=True)
        points, is_real = _padded(values)
        return cls(codes.reshape(-1, 1), np.ones((len(y), 1)), is_real, points)

    @classmethod
    def around(cls, x: np.ndarray, origin: np.ndarray, bandwidth: np.ndarray, line: RealLine) -> "Cells":
        """A lattice around rows on the real line."""
        event = x.shape[1:]
        z = np.clip(((x - origin) / bandwidth).reshape(len(x), -1), -1e12, 1e12)
        size = z.shape[1]
        nodes = np.round(z)[:, None] + _offsets(_REACH, size)
        shares = np.exp(-np.sum((nodes - z[:, None]) ** 2, axis=-1) / 2)
        cells, of_row = np.unique(nodes.reshape(-1, size), axis=0, return_inverse=True)
        cells, is_real = _padded(cells)

        fine = 8 if size == 1 else 2
        steps = _offsets(_REACH * fine, size)
        points, of_cell = np.unique(
            (fine * cells[:, None] + steps).reshape(-1, size), axis=0, return_inverse=True
        )
        kernel = -np.sum((steps / fine) ** 2, axis=1) / 2
        log_shares = kernel - np.log(np.exp(kernel).sum()) + np.log(np.broadcast_to(bandwidth, event)).sum()
        return cls(
            of_row.reshape(shares.shape),
            shares / shares.sum(axis=1, keepdims=True),
            is_real,
            origin + bandwidth * _padded(points)[0].reshape(-1, *event) / fine,
            of_cell.reshape(len(cells), -1).T.copy(),
            log_shares[:, None],
            line,
        )

    def masses(self, weights: Array) -> Array:
        """The share of the rows in each cell."""
        spread = (weights / weights.sum())[:, None] * self.shares
        return jax.ops.segment_sum(spread.ravel(), self.of_row.ravel(), len(self.is_real))

    def log_probabilities(self, distribution: Distribution, thinning: int = 1) -> Array:
        """The model's log probability of each cell, from every point or from only one in so many."""
        if self.of_cell is None:
            return jnp.where(self.is_real, log_density(distribution, self.points), -1e4).clip(-1e4)
        heights = self.line.log_density(distribution, self.points).clip(-1e4)
        terms = heights[self.of_cell[::thinning]] + self.log_shares[::thinning] + math.log(thinning)
        found = jnp.where(self.is_real, logsumexp(terms, axis=0), -1e4)
        # A density much narrower than the lattice would otherwise count for more than all of its mass.
        return found - jnp.maximum(logsumexp(found) - 1e-3, 0)

    def to_rows(self, values: Array) -> Array:
        """For each row, the mean of a value over its cells."""
        return jnp.sum(self.shares.T * values[self.of_row.T], axis=0)


def _offsets(reach: int, size: int) -> np.ndarray:
    return np.array(list(itertools.product(range(-reach, reach + 1), repeat=size)), dtype=float)


def _padded(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values with the first repeated up to a power of two, and which of them are not repeats."""
    positions = np.arange(max(64, 1 << (len(values) - 1).bit_length()))
    is_real = positions < len(values)
    return values[positions * is_real], is_real
