"""Points that follow the predictive of several columns, found by running the fit backwards."""

import numpy as np
from scipy.special import ndtr, ndtri

from postbayes._engines.runtime.progress import Tick
from postbayes._updates.martingale.copula.recursion import step_size

_NEAR = 1e-4
_MOST_ITERATIONS = 60


def normal_points(count: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """Quasi-random standard Normal points. Their number is a power of 2."""
    from scipy.stats import qmc

    return ndtri(np.clip(qmc.Sobol(width, seed=rng).random(count), 1e-9, 1 - 1e-9))  # pyright: ignore


def with_scores(z: np.ndarray, scores: np.ndarray, rho: np.ndarray, tick: Tick) -> np.ndarray:
    """The standardised points that have the Normal scores `z` (m, d), each under one of the orders."""
    z, order, count = z.copy(), np.arange(len(z)) * len(scores) // len(z), scores.shape[1]
    s = np.sqrt(1 - rho**2)
    for i in reversed(range(count)):
        w, move = scores[order, i], np.full(len(z), step_size(i + 1))
        keep = 1 - move
        for k in range(len(rho)):
            z[:, k] = _before(z[:, k], keep, move, rho[k] * w[:, k], s[k])
            e = (z[:, k] - rho[k] * w[:, k]) / s[k]
            pull = move * np.exp((z[:, k] ** 2 - e**2) / 2) / s[k]
            keep, move = keep / (keep + pull + 1e-300), pull / (keep + pull + 1e-300)
        tick(1 - i / count)
    return z


def _before(
    after: np.ndarray, keep: np.ndarray, move: np.ndarray, centre: np.ndarray, s: float
) -> np.ndarray:
    """The quantile, at the level Φ(after), of N(0, 1) and N(centre, s²) mixed with the weights `keep` and `move`."""
    sign = np.where(after > 0, -1, 1)  # The lower tail is the precise one.
    target, centre = sign * after, sign * centre
    low, high = np.minimum(target, centre + s * target), np.maximum(target, centre + s * target)
    z, active = target.copy(), np.arange(len(after))
    for iteration in range(_MOST_ITERATIONS):
        at, rest, share = z[active], keep[active], move[active]
        e = (at - centre[active]) / s
        reached = ndtri(np.clip(rest * ndtr(at) + share * ndtr(e), 1e-300, 1 - 1e-16))
        gap = reached - target[active]
        slope = rest * np.exp((reached**2 - at**2) / 2) + share * np.exp((reached**2 - e**2) / 2) / s
        low[active], high[active] = np.where(gap < 0, at, low[active]), np.where(gap > 0, at, high[active])
        newton = at - gap / np.maximum(slope, 1e-300)
        is_near = np.abs(gap) < _NEAR
        # Newton's method can circle on a staircase, so now and then the bracket is halved regardless.
        is_safe = (low[active] <= newton) & (newton <= high[active]) & (is_near | (iteration % 5 != 4))
        z[active] = np.where(is_safe, newton, np.where(is_near, at, (low[active] + high[active]) / 2))
        active = active[~is_near]
        if not active.size:
            break
    return sign * z
