"""Standard Normal numbers that are more even than chance would make them."""

import numpy as np
from scipy.special import ndtri


def stratified(count: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """Levels between 0 and 1, with one at the middle of each of `count` equal parts in every column."""
    return rng.permuted(np.tile((np.arange(count)[:, None] + 0.5) / count, (1, width)), axis=0)


def balanced(count: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """Mirrored pairs with unit variance and, if there are enough of them, no correlation.

    The mean of any cubic over them is then exact.
    """
    pairs = count // 2
    levels = stratified(pairs, width, rng) + (rng.random((pairs, width)) - 0.5) / pairs
    half = ndtri(0.5 + levels / 2) * rng.choice([-1.0, 1.0], levels.shape)
    if pairs >= 2 * width:
        values, vectors = np.linalg.eigh(half.T @ half / pairs)
        half = half @ (vectors / np.sqrt(values)) @ vectors.T
    else:
        half = half / np.sqrt(np.mean(half**2, axis=0))
    return np.vstack([half, -half])
