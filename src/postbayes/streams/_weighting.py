"""How far to believe an observation, and when to believe a run of surprises after all."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import chdtri

from postbayes.streams._algebra import product, quadratic, solve

WEIGHTS = ("pred", "imq", "md", "tmd")
LARGEST = 1e100
"""A finite value beyond this is a fault of the sensor, whose square could overflow. It gets no weight."""

_MOST_INFLATION = 1e12  # Beyond this, rounding would swamp the small eigenvalues of the covariance.


def limits(sensors: int) -> np.ndarray:
    """For 0, 1, ... sensors, the squared distance that one clean observation in 1000 exceeds."""
    return np.append(np.inf, chdtri(np.arange(1, sensors + 1), 0.001))


class Streak(NamedTuple):
    """The length of the current run of surprises that agree, and the last error."""

    length: Any
    error: Any


class Verdict(NamedTuple):
    """What is made of one observation. What is not observed has no error, no spread and unit noise."""

    error: Array
    noise: Array
    seen: Array
    weights: Array
    is_outlier: Array
    restarts: Array
    inflation: Array
    streak: Streak


class Weighting(eqx.Module):
    """The settings of `KalmanFilter` that make it robust. With `c=None`, tmd goes by `limits`."""

    c: Any
    patience: Any
    kind: str | None = eqx.field(static=True)
    per_sensor: bool = eqx.field(static=True)

    def judge(
        self, y: Array, guess: Array, spread: Array, R: Array, streak: Streak, forced: Array
    ) -> Verdict:
        """Weigh y against its prediction, whose covariance without the noise is `spread`."""
        seen = jnp.isfinite(y)
        absurd = seen & (jnp.abs(y) > LARGEST)
        error = jnp.where(seen & ~absurd, y - guess, 0)
        both = seen[:, None] & seen
        spread, noise = jnp.where(both, spread, 0), jnp.where(both, R, jnp.eye(len(y)))
        total = spread + noise

        def length(covariance: Array, vector: Array = error) -> Array:
            return vector**2 / jnp.diagonal(covariance) if self.per_sensor else quadratic(covariance, vector)

        if self.per_sensor:
            limit = limits(1)[1]
        else:
            limit, absurd = jnp.asarray(limits(len(y)))[seen.sum()], absurd.any()
        distance = length(total)
        is_surprise = (distance > limit) & ~absurd
        covariance = {"imq": jnp.eye(len(y)), "md": noise, "tmd": noise}.get(self.kind or "")
        weights = self._weights(distance if covariance is None else length(covariance), limit)

        counts = 2 * is_surprise.sum() >= jnp.maximum(seen.sum(), 1) if self.per_sensor else is_surprise
        before = jnp.where(seen, streak.error, 0)
        agrees = 4 * length(total, error - before).sum() < jnp.maximum(
            distance.sum(), length(total, before).sum()
        )
        run = jnp.where(counts, jnp.where(agrees, streak.length + 1, 1), 0)
        restarts = counts & ((run >= self.patience) | forced)
        inflation = jax.lax.cond(restarts, lambda: _inflation(spread, error), lambda: jnp.float64(1))
        # A gap in the data neither extends a run nor ends it.
        run = jnp.where(seen.any(), jnp.where(restarts, 0, run), streak.length)
        return Verdict(
            error=error,
            noise=noise,
            seen=seen,
            weights=jnp.where(absurd, 0, jnp.where(restarts, 1, weights)),
            is_outlier=(is_surprise & ~restarts) | absurd,
            restarts=restarts,
            inflation=inflation,
            streak=Streak(run, jnp.where(seen, error, streak.error)),
        )

    def _weights(self, distance: Array, limit: Any) -> Array:
        if self.kind is None:
            return jnp.ones_like(distance)
        if self.kind == "tmd":
            return jnp.where(distance <= (limit if self.c is None else self.c**2), 1.0, 0.0)
        return 1 / (1 + distance / self.c**2)


def _inflation(spread: Array, error: Array) -> Array:
    """eᵀ spread⁺ e: the factor on the state's covariance that makes this error a typical one."""
    diagonal = jnp.diagonal(spread)
    scaled = solve(spread + jnp.diag(jnp.where(diagonal > 0, 1e-6 * diagonal, 1)), error)
    return jnp.clip(jnp.sum(scaled * product(spread, scaled)), 1, _MOST_INFLATION)
