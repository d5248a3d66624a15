"""Logistic and Poisson regressions as plain arrays. Their log loss is convex, with derivatives in closed form."""

from dataclasses import dataclass

import numpy as np

from postbayes._models.problem import Problem
from postbayes._models.regression.linear import Linear

_CANONICAL = {("bernoulli", "logit"), ("binomial", "logit"), ("poisson", "log")}


@dataclass(frozen=True)
class Canonical:
    """A regression whose linear predictor is `offset + x @ theta`, with `theta` the unconstrained vector."""

    x: np.ndarray
    offset: np.ndarray
    y: np.ndarray
    trials: np.ndarray | float
    is_poisson: bool

    @classmethod
    def of(cls, problem: Problem) -> "Canonical | None":
        """None if the problem is of any other kind."""
        linear = Linear.of(problem.model)
        if linear is None or (linear.family, linear.link) not in _CANONICAL:
            return None
        if linear.groups or linear.coefficients.bounded:
            return None
        x = np.asarray(linear.x).T
        offset = x @ np.asarray(linear.coefficients.origin)
        return cls(
            x * np.asarray(linear.coefficients.step),
            offset if linear.offset is None else offset + np.asarray(linear.offset),
            np.asarray(linear.y),
            1.0 if linear.trials is None else np.asarray(linear.trials),
            linear.family == "poisson",
        )

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """The rows' means, written over `eta`. The log likelihood's slope in a row's `eta` is `y` less its mean."""
        if self.is_poisson:
            return np.exp(eta, out=eta)
        np.exp(np.negative(eta, out=eta), out=eta)
        eta += 1
        return np.divide(self.trials, eta, out=eta)

    def variance(self, mean: np.ndarray) -> np.ndarray:
        """The rows' variances, which are minus the log likelihood's second derivatives in `eta`."""
        return mean if self.is_poisson else mean * (1 - mean / np.maximum(self.trials, 1))
