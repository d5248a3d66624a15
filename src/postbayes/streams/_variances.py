"""Estimate the noise variances of a level, or of a level and its slope, from the series itself."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize, nnls

from postbayes._errors import DataError
from postbayes._models.distributions.integrals import beta_score
from postbayes.streams._passes import forwards
from postbayes.streams._recursions import FORCED, Filter, initial
from postbayes.streams._scales import spread, usable
from postbayes.streams._systems import LocalTrend
from postbayes.streams._weighting import Weighting

MOST_ROWS = 10_000
"""The variances are estimated from the last rows of a longer series."""

POWER, PATIENCE = 0.3, 5
_LAGS = np.array([1, 2, 4, 8])


@dataclass(frozen=True)
class Tracking:
    """A series to track, and the `unit` of its moves from row to row. Without `trend` the slope stays 0."""

    y: np.ndarray
    gaps: np.ndarray
    trend: bool
    robust: bool
    unit: float

    @classmethod
    def of(cls, y: np.ndarray, gaps: np.ndarray, *, trend: bool, robust: bool) -> "Tracking":
        """Check that the series has enough values, and that they vary."""
        seen = y[np.isfinite(usable(y))]
        if len(seen) < 10:
            raise DataError(
                f"The noise cannot be estimated from fewer than 10 values, and there are {len(seen)}."
            )
        unit = spread(np.diff(seen))
        if unit <= 1e-14 * np.median(np.abs(seen)) or not 1e-100 < unit < 1e100:
            raise DataError(
                "The values lie on a straight line, so there is no noise to estimate or to remove."
            )
        return cls(y, gaps, trend, robust, unit)

    def filter(self, variances: np.ndarray) -> Filter:
        """The filter with these variances of the noise, the level and the slope."""
        rows = np.flatnonzero(np.isfinite(usable(self.y)))[:9]
        first, times = self.y[rows], np.cumsum(self.gaps)[rows]
        slope = np.median(np.diff(first) / np.diff(times)) if self.trend else 0.0
        level = np.median((first - slope * times)[:5])
        # Under a prior that is wider still, an outlier in the first row would be believed.
        cov = (self.unit**2 if self.robust else 1e7 * self.unit**2) * np.diag([4.0, self.trend])
        noise, *rates = variances
        system = LocalTrend(None, np.eye(1, 2), np.diag(rates), np.array([[noise]]))
        # "pred" would follow a spike where the noise is small beside the drift, as it is in prices.
        weighting = Weighting(4.0, float(PATIENCE), "md", False)
        if not self.robust:
            weighting = Weighting(math.inf, math.inf, "md", False)
        return Filter(system, weighting, initial(np.array([level, slope]), cov, 1), for_smoother=True)

    def fit(self) -> tuple[np.ndarray, np.ndarray]:
        """The variances, and marks on the rows that are jumps."""
        marks = np.zeros(len(self.y), np.int8)
        variances = self._variances(marks)
        if self.robust and (marks := self._jumps(variances)).any():
            variances = self._variances(marks)  # Those that are large enough to chase a jump are too large.
            marks = self._jumps(variances)
        return variances, marks

    def _jumps(self, variances: np.ndarray) -> np.ndarray:
        """Marks on the surprises that hindsight shows to be jumps, as the next rows are about as far off."""
        model = self.filter(variances)
        found = forwards(model, model.start, self.y[:, None], self.gaps)[1]
        seen = np.flatnonzero(np.isfinite(usable(self.y)))
        first = np.flatnonzero(found["outliers"][seen][: 1 - PATIENCE])
        runs, times = seen[first[:, None] + np.arange(PATIENCE)], np.cumsum(self.gaps)
        level, slope = found["prior_mean"][runs[:, 0]].T[:, :, None]
        errors = self.y[runs] - level - slope * (times[runs] - times[runs[:, :1]])
        agree = 2 * np.abs(errors - errors[:, :1]) < np.maximum(np.abs(errors), np.abs(errors[:, :1]))
        marks = np.zeros(len(times), np.int8)
        marks[runs[agree.all(axis=1), 0]] = FORCED
        return marks

    def _variances(self, marks: np.ndarray) -> np.ndarray:
        """Those that give the best beta score of the one-step predictions, or without `robust` the likelihood."""
        start = np.flatnonzero(np.isfinite(usable(self.y)))[-MOST_ROWS:][0]
        part = Tracking(self.y[start:], self.gaps[start:], self.trend, self.robust, self.unit)
        size = 2 + self.trend
        low = np.log([max(1e-6, _resolution(part.y) ** 2 / 12 / self.unit**2), 1e-10, 1e-16])[:size]
        guess = np.maximum(np.log(part._from_lags()), low + 1)

        def variances(logs: np.ndarray) -> np.ndarray:
            return self.unit**2 * np.append(np.exp(logs), [0.0] * (3 - size))

        best = minimize(
            lambda logs: -part._score(variances(logs), marks[start:]),
            guess,
            method="Nelder-Mead",
            bounds=[(each, 100) for each in low],
            options={"initial_simplex": guess + np.eye(size + 1, size), "xatol": 1e-2, "fatol": 1e-4},
        )
        if not self.robust:  # The likelihood is smooth, so its peak can be found closely.
            best = minimize(
                lambda logs: -part._score(variances(logs), marks[start:]), best.x, method="Nelder-Mead"
            )
        return variances(best.x)

    def _score(self, variances: np.ndarray, marks: np.ndarray) -> float:
        model = self.filter(variances)
        found = forwards(model, model.start, self.y[:, None], self.gaps, marks)[1]
        rows = np.flatnonzero(np.isfinite(usable(self.y)))[1 + self.trend :]
        sd = found["predicted_sd"][rows, 0]
        log_peak = -np.log(math.sqrt(2 * math.pi) * sd / self.unit)
        log_p = log_peak - np.clip((self.y[rows] - found["predicted"][rows, 0]) / sd, -1e100, 1e100) ** 2 / 2
        if not self.robust:
            return float(log_p.sum())
        scores = beta_score(POWER, log_p, np.exp(POWER * log_peak) / math.sqrt(1 + POWER), slight=False)
        # The peak is often at a variance of 0, which would give a band of no width. This keeps it just away.
        return float(scores.sum() + np.log(variances[: 2 + self.trend]).sum() / 4)

    def _from_lags(self) -> np.ndarray:
        """A start, in the squared unit: the variances that match the spread of differences at a few lags."""
        y, k = self.y[np.isfinite(usable(self.y))] / self.unit, _LAGS
        moves = [y[lag:] - y[:-lag] for lag in k]
        terms = [np.full(4, 2), k]
        if self.trend:
            moves = [move[lag:] - move[:-lag] for move, lag in zip(moves, k, strict=True)]
            terms = [np.full(4, 6), 2 * k, 2 * k**3 / 3]
        seen = np.array([spread(move) ** 2 for move in moves])
        floor = np.array([1e-2, 1e-3, 1e-5])[: len(terms)]
        if not seen.any():
            return floor
        relative = np.column_stack(terms)[seen > 0] / seen[seen > 0, None]
        return np.clip(nnls(relative, np.ones(len(relative)))[0], floor, 1e20)


def _resolution(y: np.ndarray) -> float:
    """The step to which values seem rounded. A noise below that of the rounding would fit only the ties."""
    values, counts = np.unique(y[np.isfinite(usable(y))], return_counts=True)
    return float(np.diff(values).min()) if (counts > 1).any() and len(values) > 2 else 0.0
