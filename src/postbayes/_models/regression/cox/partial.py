"""The log partial likelihood in NumPy, with its derivatives and its residuals (Therneau and Grambsch 2000).

With r = exp(η) and the rows' weights w, each term has the weight d of its events, the total S = Σ w r over its risk
set, the mean x̄ = Σ w r x / S, and the step dΛ = d / S in the cumulative baseline hazard.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from postbayes._engines import newton
from postbayes._models.regression.cox.risk_sets import RiskSets
from postbayes._models.regression.least_squares import Penalty

_LEAST_GAIN = 1e-5


def weak_penalty(size: int) -> Penalty:
    """A penalty on standardised coefficients that keeps them finite where the likelihood is monotone."""
    return Penalty(np.zeros(size), np.eye(size) / 25)


@dataclass(frozen=True)
class Partial:
    """The rows at some coefficients.

    Attributes:
        x: The predictors, shaped (columns, rows).
        weights: How much each row counts. A row of weight 0 still has its residuals.
    """

    sets: RiskSets
    x: np.ndarray
    offset: np.ndarray | float
    weights: np.ndarray
    coefficients: np.ndarray

    def maximised(self, penalty: Penalty, steps: int = 40) -> Self:
        """The rows at the maximum of the penalised log partial likelihood, which is sought from these coefficients."""
        best, best_value = self, -np.inf

        def evaluate(_: np.ndarray, points: np.ndarray) -> newton.Derivatives:
            nonlocal best, best_value
            rows = type(self)(self.sets, self.x, self.offset, self.weights, points[0].copy())
            prior_gradient = penalty.gradient(points[0])
            value = rows.log_likelihood + prior_gradient @ (points[0] - penalty.centre) / 2
            gradient, curvature = rows.score() + prior_gradient, rows.information() + penalty.precision
            if not np.isfinite(value + curvature.sum()):
                value = -np.inf
            if value > best_value:
                best, best_value = rows, value
            return np.array([value]), gradient[None], curvature[None]

        def should_stop(points: np.ndarray, moves: np.ndarray, gradients: np.ndarray) -> np.ndarray:
            return np.vecdot(moves, gradients) < _LEAST_GAIN

        with np.errstate(all="ignore"):
            newton.maximise(evaluate, self.coefficients[None].copy(), should_stop, max_steps=steps)
        return best

    # By row.

    @cached_property
    def eta(self) -> np.ndarray:
        """The linear predictor."""
        return self.coefficients @ self.x + self.offset

    @cached_property
    def level(self) -> float:
        """The η at which the baseline hazard is taken. It is the largest, so that no total overflows."""
        return float(self.eta[self.weights > 0].max())

    @cached_property
    def risk(self) -> np.ndarray:
        """r, relative to the `level`."""
        return np.exp(np.minimum(self.eta - self.level, 300))

    @cached_property
    def exposure(self) -> np.ndarray:
        """The baseline hazard that each row met while it was at risk."""
        return self.sets.sums_by_row(self.steps)

    @cached_property
    def expected(self) -> np.ndarray:
        """Each row's cumulative hazard. Under the model these are censored draws of a standard exponential."""
        return self.risk * self.exposure

    # By term.

    @cached_property
    def events(self) -> np.ndarray:
        """d."""
        return self.sets.event_sums(self.weights)

    @cached_property
    def totals(self) -> np.ndarray:
        """S, or 1 where no row that counts is at risk."""
        totals = self.sets.sums(self.weights * self.risk)
        return np.where((self.events > 0) | (totals > 0), totals, 1)

    @cached_property
    def means(self) -> np.ndarray:
        """x̄, shaped (columns, terms)."""
        return self.sets.sums(self.weights * self.risk * self.x) / self.totals

    @cached_property
    def steps(self) -> np.ndarray:
        """dΛ."""
        return self.events / self.totals

    # The likelihood. With a value g for each term, the derivatives are those in the coefficients of g x.

    @property
    def log_likelihood(self) -> float:
        """Σ w δ η − Σ d log S."""
        return (self.weights * self.sets.is_event) @ (self.eta - self.level) - self.events @ np.log(
            self.totals
        )

    def score(self, g: np.ndarray | None = None) -> np.ndarray:
        """The total of the Schoenfeld residuals x − x̄, each times its g."""
        if g is None:
            return self.x @ (self.weights * (self.sets.is_event - self.expected))
        return self.x @ (self.weights * self.sets.means_by_event(g)) - self.means @ (g * self.events)

    def information(self, g: np.ndarray | None = None) -> np.ndarray:
        """Σ g d V, where V is the covariance of x in the risk set."""
        expected, events = self.expected, self.events
        if g is not None:
            expected, events = self.risk * self.sets.sums_by_row(g * self.steps), g * events
        return self.x * (self.weights * expected) @ self.x.T - self.means * events @ self.means.T

    def score_residuals(self, g: np.ndarray | None = None) -> np.ndarray:
        """The score's derivative in each row's weight, ∫ g (x − x̄) dM, shaped (rows, columns)."""
        factors = np.ones(self.steps.size) if g is None else g

        def against_martingale(values: np.ndarray) -> np.ndarray:
            return self.sets.means_by_event(values) - self.risk * self.sets.sums_by_row(values * self.steps)

        of_means = np.reshape([against_martingale(factors * mean) for mean in self.means], self.x.shape)
        return (self.x * against_martingale(factors) - of_means).T
