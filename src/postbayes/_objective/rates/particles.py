"""A population of particles that can be carried from one distribution to the next."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from postbayes._engines.proposals import Student, efficiency, normalised
from postbayes._errors import FitError

Path = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Gives, for each point, the log density that the particles have now and what the next one adds to it."""

_MOST_STAGES = 300
_MOST_SWEEPS = 30
_FORGOTTEN = 0.2


class Particles:
    """Equally weighted points.

    Attributes:
        memory: For each stage so far, roughly the correlation of the points before and after their moves.
    """

    def __init__(self, points: np.ndarray, rng: np.random.Generator) -> None:
        self.points, self.memory = points, []
        self._rng, self._stride = rng, 1.0

    def carry(self, path: Path) -> None:
        """Temper along a path, by resampling and moving at each stage."""
        heat, (base, change) = 0.0, path(self.points)
        for _ in range(_MOST_STAGES):
            if not (possible := np.isfinite(base)).any():
                break
            rise = 1 - heat
            while efficiency(rise * change[possible]) < 0.35:
                rise *= 0.7
            # Systematic resampling keeps relatives side by side, and so in the same half.
            grid = (self._rng.random() + np.arange(base.size)) / base.size
            weights = normalised(np.where(possible, rise * change, -np.inf))
            index = np.minimum(np.searchsorted(np.cumsum(weights), grid), base.size - 1)
            self.points, base, change = self.points[index], base[index], change[index]
            heat = 1.0 if rise == 1 - heat else heat + rise
            self._move(path, heat, base, change)
            if heat == 1:
                return
        raise FitError(
            "The particles could not follow the posterior from one row to the next. Narrow the prior."
        )

    def _move(self, path: Path, heat: float, base: np.ndarray, change: np.ndarray) -> None:
        """Crank–Nicolson steps about a Student-t, which range from random walks to independent proposals.

        Each half moves by the t that fits the other, since one fitted to the points themselves shrinks them.
        """
        rng, (count, size), memory = self._rng, self.points.shape, 1.0
        fits = [_student(half) for half in np.split(self.points, 2)[::-1]]
        white = np.vstack(
            [fit.whiten(half) for fit, half in zip(fits, np.split(self.points, 2), strict=True)]
        )
        df = np.repeat([fit.df for fit in fits], count // 2)
        for _ in range(_MOST_SWEEPS):
            keep, before = np.sqrt(1 - self._stride**2), df + np.sum(white**2, axis=1)
            noise = np.sqrt(before / rng.chisquare(df + size))[:, None] * rng.standard_normal(white.shape)
            offered = keep * white + self._stride * noise
            halves = zip(fits, np.split(offered, 2), strict=True)
            points = np.vstack([fit.centre + half @ fit.root.T for fit, half in halves])
            new_base, new_change = path(points)
            gain = new_base - base + heat * (new_change - change)
            gain += (df + size) / 2 * np.log((df + np.sum(offered**2, axis=1)) / before)
            taken = gain + rng.standard_exponential(count) > 0
            self.points[taken], white[taken] = points[taken], offered[taken]
            base[taken], change[taken] = new_base[taken], new_change[taken]
            self._stride = min(1.0, self._stride * np.exp(2 * (taken.mean() - 0.2)))
            if (memory := memory * (1 - taken.mean() * (1 - keep))) < _FORGOTTEN:
                break
        self.memory.append(memory)


def _student(points: np.ndarray) -> Student:
    """A t fitted by a few rounds of reweighting, with the tails that suit the points best."""
    count, size = points.shape
    fit, radii = _weighted_fit(points, np.ones(count))
    for _ in range(2):
        fit, radii = _weighted_fit(points, 1 / (fit.df + radii))
    scale = np.median(radii) / (size - 0.6) + 1e-12
    df = max((3.0, 8.0, 20.0, 50.0), key=lambda df: replace(fit, df=df).log_density_at(radii / scale).sum())
    # Points that a fit has not seen lie a little farther out than its own.
    return Student(fit.centre, np.sqrt(scale * (1 + 2 * size / count)) * fit.root, df)


def _weighted_fit(points: np.ndarray, weights: np.ndarray) -> tuple[Student, np.ndarray]:
    """A t with these weighted moments, and each point's squared distance under it."""
    centre = weights @ points / weights.sum()
    scatter = (points - centre).T * weights @ (points - centre) / weights.sum()
    fit = Student(centre, np.linalg.cholesky(scatter + np.diag(1e-9 * np.diag(scatter) + 1e-24)), 5.0)
    return fit, np.sum(fit.whiten(points) ** 2, axis=1)
