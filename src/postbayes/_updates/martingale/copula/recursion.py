"""The copula update, and the passes over the observed rows that are made of it.

Arrays of points have an axis for the orders of the rows, then one for the points.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from postbayes._engines.runtime.progress import Tick

FARTHEST = 30.0
"""In standard deviations. Beyond it the Normal's tail area is too small for double precision to update."""

_TINY = 1e-300


class Coordinate(NamedTuple):
    """One coordinate's distribution given the earlier ones, at some points.

    Attributes:
        below: Its cdf.
        above: 1 less that, kept apart so that both tails stay precise.
        ratio: Its density over the one that it started with.
    """

    below: Any
    above: Any
    ratio: Any

    @classmethod
    def normal(cls, z: np.ndarray) -> "Coordinate":
        """The start: a standard Normal."""
        z = np.clip(z, -FARTHEST, FARTHEST)
        return cls(special.ndtr(z), special.ndtr(-z), np.ones(z.shape))

    def score(self, xp: Any = np, sp: Any = special) -> Any:
        """Φ⁻¹ of the cdf."""
        z = sp.ndtri(xp.maximum(xp.minimum(self.below, self.above), _TINY))
        return xp.where(self.below < self.above, z, -z)

    def at(self, index: Any) -> "Coordinate":
        """Some of the points."""
        return Coordinate(*(each[index] for each in self))


def step_size(number: Any) -> Any:
    """The weight of the row with this number, counting from 1."""
    return (2 - 1 / number) / (number + 1)


def step(
    state: Sequence[Coordinate], w: Any, weight: Any, rho: Any, xp: Any = np, sp: Any = special
) -> tuple[list[Coordinate], Any]:
    """Take in one row, whose coordinates have the Normal scores `w`. `xp` and `sp` are NumPy's or JAX's.

    Also gives the weight that a further coordinate would get: the more, the more the row resembles the point.
    """
    keep, move, result = 1 - weight, weight, []
    for k, each in enumerate(state):
        s, z = xp.sqrt(1 - rho[k] ** 2), each.score(xp, sp)
        e = (z - rho[k] * w[k]) / s
        tail = sp.erfc(xp.abs(e) * 0.5**0.5) / 2
        pull = move * xp.exp((z - e) * (z + e) / 2) / s
        below = keep * each.below + move * xp.where(e < 0, tail, 1 - tail)
        above = keep * each.above + move * xp.where(e < 0, 1 - tail, tail)
        factor = keep + pull + _TINY
        result.append(Coordinate(below, above, each.ratio * factor))
        keep, move = keep / factor, pull / factor
    return result, move


def log_nearness(x: np.ndarray, others: np.ndarray, rho_x: np.ndarray) -> np.ndarray:
    """log K between each of `x` (a, p) and each of `others` (b, p) or (a, b, p): the product of copula densities."""
    precision = rho_x / (1 - rho_x**2)
    own, theirs = (each**2 @ (rho_x * precision) / 2 for each in (x, others))
    cross = (x * precision) @ others.T if others.ndim == 2 else (others @ (x * precision)[:, :, None])[..., 0]
    return cross - own[:, None] - theirs - np.log(1 - rho_x**2).sum() / 2


def local_weight(alpha: Any, log_near: np.ndarray) -> np.ndarray:
    """A row's weight at predictors that are so near to its own."""
    return special.expit(special.logit(alpha) + log_near)


def learn(
    y: np.ndarray, x: np.ndarray, rho: np.ndarray, rho_x: np.ndarray, tick: Tick | None = None
) -> tuple[np.ndarray, float]:
    """Each row's Normal scores under the rows before it, and the mean prequential log density.

    Args:
        y: The modelled columns, (orders, n, d).
        x: The predictors, (orders, n, p). With none, y is modelled alone.
        rho: A bandwidth for each column of y.
        rho_x: Likewise for x.
        tick: Takes the progress.
    """
    state, count = [Coordinate.normal(each) for each in np.moveaxis(y, -1, 0)], y.shape[1]
    scores, ratios = np.empty(y.shape), np.empty(y.shape)
    for i in range(count):
        for k, each in enumerate(state):
            scores[:, i, k], ratios[:, i, k] = each.at(np.s_[:, 0]).score(), each.ratio[:, 0]
        weight = _weight(i, x[:, i], x[:, i + 1 :], rho_x)
        state, _ = step([each.at(np.s_[:, 1:]) for each in state], scores[:, i].T[..., None], weight, rho)
        if tick:
            tick(1 - (1 - (i + 1) / count) ** 2)
    return scores, float(log_density(y, ratios).sum(axis=-1).mean())


def evaluate(
    y: np.ndarray, x: np.ndarray, scores: np.ndarray, fitted_x: np.ndarray, rho: np.ndarray, rho_x: np.ndarray
) -> list[Coordinate]:
    """The predictive after all the rows, averaged over the orders, at the points y (m, d) given x (m, p)."""
    state = [Coordinate.normal(np.tile(each, (len(scores), 1))) for each in y.T]
    for i in range(scores.shape[1]):
        state, _ = step(state, scores[:, i].T[..., None], _weight(i, fitted_x[:, i], x, rho_x), rho)
    # In a mixture of the orders, each counts by the density that it gives to the earlier coordinates.
    log_shares, result = np.zeros((len(scores), len(y))), []
    for each in state:
        shares = special.softmax(log_shares, axis=0)
        result.append(Coordinate(*((shares * part).sum(axis=0) for part in each)))
        log_shares += np.log(each.ratio + _TINY)
    return result


def log_density(y: np.ndarray, ratio: np.ndarray) -> np.ndarray:
    """A coordinate's log density on the standardised scale."""
    return np.log(ratio + _TINY) - (y**2 + np.log(2 * np.pi)) / 2


def _weight(position: int, x: np.ndarray, others: np.ndarray, rho_x: np.ndarray) -> Any:
    alpha = step_size(position + 1)
    return local_weight(alpha, log_nearness(x, others, rho_x)) if len(rho_x) else alpha
