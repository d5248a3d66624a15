"""The forward pass of one coordinate, many steps at a time.

A step reads the points only through their cdf u, and the new row only through its Normal score w. With w on a
few nodes, a block of steps is the weight that falls on each node, and its effect on a grid of u is one matrix
product. Reading that off linearly in u keeps every draw a distribution, and their mean the predictive.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from postbayes._updates.martingale import gaussian

_BLOCKS = 16
_GRID_PER_WIDTH = 8


@dataclass(frozen=True)
class Blocks:
    """A step's effect for each node (rows) at each u of the grid (columns).

    Attributes:
        chances: The nodes' probabilities.
        grid: From 0 to 1.
        shifts: H − u.
        growths: c − 1.
    """

    chances: np.ndarray
    grid: np.ndarray
    shifts: np.ndarray
    growths: np.ndarray

    @classmethod
    def of(cls, rho: float) -> "Blocks":
        """The tables for a bandwidth."""
        w, chances = gaussian.nodes(rho)
        z = np.linspace(-gaussian.REACH, gaussian.REACH, min(_GRID_PER_WIDTH * len(w), 1024))
        shifts = gaussian.conditional_cdf(z, w[:, None], rho) - ndtr(z)
        copulas = np.exp(gaussian.log_copula(z, w[:, None], rho))
        growths = copulas / (chances @ copulas) - 1
        ends = ((0, 0), (1, 1))
        return cls(chances, np.r_[0, ndtr(z), 1], np.pad(shifts, ends), np.pad(growths, ends, "edge"))

    def of_equal_steps(
        self, rng: np.random.Generator, size: int, weights: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Each block's weight on each node, (draws, nodes), when all the steps weigh the same."""
        for block in np.array_split(weights, min(_BLOCKS, len(weights))):
            yield block[0] * rng.multinomial(len(block), self.chances, size)

    def of_steps(self, weights: np.ndarray, w: np.ndarray) -> Iterator[np.ndarray]:
        """The same for any weights and scores, each (draws, steps). No block weighs over 1 in all."""
        size, steps = weights.shape
        halves, is_heavy = np.floor(2 * weights.cumsum(axis=1)), weights > 0.5
        begins = np.zeros(weights.shape, dtype=bool)
        begins[:, 1:] = (halves[:, 1:] > halves[:, :-1]) | is_heavy[:, :-1]
        begins[:, :: -(-steps // (_BLOCKS // 2))] = True
        block = begins.cumsum(axis=1) - 1
        node = np.searchsorted(self.chances.cumsum()[:-1], ndtr(w))
        shape = (block.max() + 1, size, len(self.chances))
        cells = np.ravel_multi_index((block, np.arange(size)[:, None], node), shape)
        yield from np.bincount(cells.ravel(), weights.ravel(), np.prod(shape)).reshape(shape)

    def advance(self, cdf: np.ndarray, blocks: Iterator[np.ndarray], *, density: bool) -> np.ndarray:
        """Each draw's cdf at points that start with this one, or else the factor by which their density grows."""
        cdf, ratio, places = cdf[None], np.ones(()), np.arange(len(self.grid), dtype=float)
        for masses in blocks:
            share = np.minimum(np.interp(cdf, self.grid, places), places[-1] - 1e-9)
            left = share.astype(np.intp)
            share -= left
            left = left + len(places) * np.arange(len(masses))[:, None]
            if density:
                ratio = ratio * _read(1 + masses @ self.growths, left, share)
            cdf = _read(self.grid + masses @ self.shifts, left, share)
        return np.maximum(ratio, 0) if density else np.clip(cdf, 0, 1)


def _read(tables: np.ndarray, left: np.ndarray, share: np.ndarray) -> np.ndarray:
    flat = tables.ravel()
    low = flat.take(left)
    return low + share * (flat[1:].take(left) - low)
