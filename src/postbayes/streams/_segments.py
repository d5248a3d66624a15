"""Models of one segment of a scaled series. Variables are independent, and the last axis is the candidates.

Each model has the `prior` of a new segment, can `age` its parameters by a gap in time, and can `read` a row:
that gives the row's score, and a function that updates the parameters with a given trust in the row.
"""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr, logsumexp, ndtri

from postbayes._models.distributions.integrals import SLIGHT_POWER, beta_score

Parameters = dict[str, Any]
Reading = tuple[Array, Callable[[Array], Parameters]]


class Segment(eqx.Module):
    """What the search for changes needs of a segment."""

    def prior(self) -> Parameters:
        """The parameters of a new segment."""
        raise NotImplementedError

    def age(self, now: Parameters, gap: Array) -> Parameters:
        """The parameters after this much time."""
        return now

    def read(self, now: Parameters, x: Array) -> Reading:
        """The score of x, and the update."""
        raise NotImplementedError


class NormalInverseGamma(Segment):
    """A level, perhaps a slope, and a variance. `p11`, `p12` and `p22` are covariances over that variance.

    With a `power` the score is the beta score, and `c` weighs each row. With neither this is plain Bayes.
    If `elastic`, the prior of the level widens to reach a segment's first value, however far away that is,
    and a surprise widens the noise only if the row before was one too: `alarm` is how far it was.
    """

    power: float = eqx.field(static=True)
    c: Any
    level_variance: Any = 1.0
    elastic: bool = eqx.field(static=True, default=False)
    slope_variance: Any = None

    @property
    def trend(self) -> bool:
        return self.slope_variance is not None

    def prior(self) -> Parameters:
        start = {"level": 0.0, "p11": self.level_variance, "a": 1.0, "b": 1.0}
        start |= {"alarm": 0.0} if self.elastic else {}
        return start | {"slope": 0.0, "p12": 0.0, "p22": self.slope_variance} if self.trend else start

    def age(self, now: Parameters, gap: Array) -> Parameters:
        if not self.trend:
            return now
        p12 = now["p12"] + gap * now["p22"]
        level = now["level"] + gap * now["slope"]
        return now | {"level": level, "p11": now["p11"] + gap * (now["p12"] + p12), "p12": p12}

    def read(self, now: Parameters, x: Array) -> Reading:
        a, error = now["a"], x - now["level"]
        width = 2 * now["b"] * (1 + now["p11"])  # the Student t's degrees of freedom times its squared scale
        squared, ratio = error**2 / width, squared_gamma_ratio(a)
        log_peak = jnp.log(ratio / (math.pi * width)) / 2
        score = log_peak - (a + 0.5) * jnp.log(1 + squared)
        if self.power:
            rest = jnp.sqrt(ratio / squared_gamma_ratio(a + self.power * (a + 0.5)))
            integral = jnp.exp(self.power * log_peak) * rest
            score = beta_score(self.power, score, integral, slight=self.power < SLIGHT_POWER)

        def update(trust: Array) -> Parameters:
            belief, p11 = 1 / (1 + 2 * a * squared / self.c**2), now["p11"]
            weight = trust * belief
            if self.elastic:
                weight = jnp.where(a == 1, trust, weight * jnp.clip(2 * belief, now["alarm"], 1))
                p11 = jnp.where(a == 1, jnp.maximum(p11, error**2), p11)
            kept = 1 / (1 + weight * p11)
            pull = weight * kept
            new = {
                "level": now["level"] + pull * p11 * error,
                "p11": kept * p11,
                "a": a + weight / 2,
                "b": now["b"] + pull * error**2 / 2,
            }
            if self.elastic:
                new["alarm"] = jnp.where(trust > 0, (1 - belief) ** 2, now["alarm"])
            if self.trend:
                new["slope"] = now["slope"] + pull * now["p12"] * error
                new["p12"] = kept * now["p12"]
                new["p22"] = now["p22"] - pull * now["p12"] ** 2
            return new

        return score, update


def squared_gamma_ratio(x: Any) -> Any:
    """(Γ(x + ½)/Γ(x))² for x ≥ 1, to ten digits, by Brouncker's continued fraction: it needs no logarithm."""
    n = 4 * (x + 4) - 1
    above, below = 2 * n, 1.0
    for odd in (11, 9, 7, 5, 3):
        above, below = 2 * n * above + odd**2 * below, above
    shift = math.prod(x + k for k in range(4)) / math.prod(x + k + 0.5 for k in range(4))
    return (n + below / above) / 4 * shift**2


class MatchedMean(Segment):
    """Diffusion score matching, with the weight 1/(1 + x²), for the mean of a Normal whose variance is known."""

    rate: Any
    variance: Any
    prior_variance: Any

    def prior(self) -> Parameters:
        return {"precision": 1 / self.prior_variance, "shift": 0.0}

    def read(self, now: Parameters, x: Array) -> Reading:
        def update(trust: Array) -> Parameters:
            weight, slope = _diffusion(x, 2 * self.rate * trust)
            return {
                "precision": now["precision"] + weight / self.variance**2,
                "shift": now["shift"] + weight * x / self.variance**2 - slope / self.variance,
            }

        return _log_normal(x, now["shift"] / now["precision"], self.variance + 1 / now["precision"]), update


class MatchedNormal(Segment):
    """The same for (mean/variance, 1/variance), whose posterior is a Normal cut off at a precision of 0.

    `l11`, `l12` and `l22` are its precision matrix, and `h1` and `h2` that matrix times its mean.
    """

    rate: Any
    prior_mean: tuple[float, float] = (0.0, 10.0)
    prior_variance: tuple[float, float] = (100.0, 100.0)

    def prior(self) -> Parameters:
        (m1, m2), (v1, v2) = self.prior_mean, self.prior_variance
        return {"l11": 1 / v1, "l12": 0.0, "l22": 1 / v2, "h1": m1 / v1, "h2": m2 / v2}

    def read(self, now: Parameters, x: Array) -> Reading:
        l11, l12, l22, h1, h2 = (now[name] for name in ("l11", "l12", "l22", "h1", "h2"))
        variance = 1 / (l22 - l12**2 / l11)
        mean, sd = variance * (h2 - l12 * h1 / l11), jnp.sqrt(variance)
        # Given the precision, x is Normal. The precision is integrated out over its quantiles.
        nodes, masses = (each[:, None, None] / 2 for each in np.polynomial.legendre.leggauss(32))
        standard = jnp.maximum(mean / sd, -30)
        precision = sd * (standard - ndtri((nodes + 0.5) * jnp.exp(log_ndtr(standard))))
        given = _log_normal(
            x, (h1 - l12 * precision) / (l11 * precision), (1 + 1 / (l11 * precision)) / precision
        )

        def update(trust: Array) -> Parameters:
            weight, slope = _diffusion(x, 2 * self.rate * trust)
            matrix = {"l11": l11 + weight, "l12": l12 - weight * x, "l22": l22 + weight * x**2}
            return matrix | {"h1": h1 - slope, "h2": h2 + weight + x * slope}

        return logsumexp(given + np.log(masses), axis=0), update


def _diffusion(x: Array, factor: Array) -> tuple[Array, Array]:
    """The weight 1/(1 + x²) and its derivative, both times a factor."""
    weight = 1 / (1 + x**2)
    return factor * weight, -2 * factor * x * weight**2


def _log_normal(x: Array, mean: Array, variance: Array) -> Array:
    return -(jnp.log(2 * math.pi * variance) + (x - mean) ** 2 / variance) / 2
