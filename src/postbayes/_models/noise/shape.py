"""The distribution of standardised residuals, kept as a few averages that give away no single row."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit, logit

from postbayes._models.noise.spread import FEWEST_ROWS

_TAIL_ROWS = 10
_MOST_KNOTS = 31


@dataclass(frozen=True)
class Shape:
    """A quantile function: straight between its knots, with an exponential tail beyond each end.

    Attributes:
        levels: The knots' probabilities, in rising order.
        knots: Each is the mean of a run of at least five residuals.
        tail_scales: The mean distance beyond the first knot, and beyond the last.
        tail_rows: How many rows each of those means rests on.
    """

    levels: tuple[float, ...]
    knots: tuple[float, ...]
    tail_scales: tuple[float, float]
    tail_rows: float

    @classmethod
    def of(cls, z: np.ndarray, copies: np.ndarray, at_floor: np.ndarray, at_ceiling: np.ndarray) -> Self:
        """Summarise residuals. One at the response's floor or ceiling is censored: it might have gone further."""
        order, count = np.argsort(z), copies.sum()
        z, masses = z[order], copies[order] / count
        masses = _passed_on(masses, at_ceiling[order])
        masses = _passed_on(masses[::-1], at_floor[order][::-1])[::-1]
        cumulative, integral = np.append(0, np.cumsum(masses)), np.append(0, np.cumsum(masses * z))

        def mean_between(low: np.ndarray, high: np.ndarray) -> np.ndarray:
            return (np.interp(high, cumulative, integral) - np.interp(low, cumulative, integral)) / (
                high - low
            )

        tail_rows = max(float(np.clip(count / 5, FEWEST_ROWS, _TAIL_ROWS)), count / 2000)
        edges = _edges(tail_rows, count) / count
        knots = mean_between(edges[:-1], edges[1:])
        # The mean of k order statistics from the j-th on has the expected level (j + (k − 1) / 2) / (n + 1).
        levels = (count * (edges[:-1] + edges[1:]) + 1) / 2 / (count + 1)

        # Beyond an end knot, the outermost row counts as the next one does, and so as a censored exponential.
        one, inner = 1 / count, (edges[0] + edges[1]) / 2
        beyond = mean_between(np.array([one, 1 - inner]), np.array([inner, 1 - one]))
        next_ones = mean_between(np.array([one, 1 - 2 * one]), np.array([2 * one, 1 - one]))
        rows = count * inner - 1
        scales = np.abs(beyond - knots[[0, -1]]) + np.abs(next_ones - knots[[0, -1]]) / rows
        return cls(
            tuple(levels.tolist()),
            tuple(knots.round(2).tolist()),
            tuple(scales.round(2).tolist()),
            float(rows),
        )

    def quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        """The residual below which each of these shares lies.

        A tail's scale β is known from m rows only, so its predictive quantile is β m ((p₀ / p)^(1/m) − 1).
        """
        inside = np.interp(logit(probabilities), logit(self.levels), self.knots)
        rarity = np.maximum([self.levels[0] / probabilities, (1 - self.levels[-1]) / (1 - probabilities)], 1)
        below, above = self.tail_rows * (rarity ** (1 / self.tail_rows) - 1)
        return inside - self.tail_scales[0] * below + self.tail_scales[1] * above


def _passed_on(masses: np.ndarray, is_censored: np.ndarray) -> np.ndarray:
    """Kaplan and Meier's masses: each censored row shares its own among the later rows. The last keeps its own."""
    remaining = np.cumsum(masses[::-1])[::-1]
    hazards = np.where(is_censored, 0, masses / np.maximum(remaining, 1e-300))
    hazards[-1] = 1
    return masses.sum() * hazards * np.append(1, np.cumprod(1 - hazards)[:-1])


def _edges(tail_rows: float, count: float) -> np.ndarray:
    """The ranks that cut the rows between the two tails into runs, which are shortest near the tails."""
    wanted = count * expit(np.linspace(logit(tail_rows / count), 0, _MOST_KNOTS // 2 + 1))
    lower = [tail_rows]
    for rank in wanted[1:-1]:
        if lower[-1] + FEWEST_ROWS <= rank <= (count - FEWEST_ROWS) / 2:
            lower.append(rank)
    return np.array([*lower, *(count - rank for rank in reversed(lower))])


def within_tails(z: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Which residuals the tails of the others can explain.

    Each side gets an exponential tail beyond its 70% point, first from two quantiles that gross errors cannot
    move and then from the rows inside the cut. The cut lies where one row in 500 is expected beyond.
    """
    inside = np.ones(len(z), dtype=bool)
    for side in (z, -z):
        order = np.argsort(side)
        shares = np.cumsum(copies[order]) / copies.sum()
        low, start, high = np.interp([0.6, 0.7, 0.85], shares, side[order])
        scale, reach = (high - low) / np.log(0.4 / 0.15), np.log(0.3 / 0.002)
        for _ in range(3):
            tail = (side > start) & (side <= start + reach * scale)
            if tail.any():
                scale = np.average(side[tail] - start, weights=copies[tail])
        inside &= side <= start + reach * scale
    return inside
