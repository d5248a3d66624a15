"""Gaussians with a diagonal, low-rank or full covariance, and the linear algebra that divergences share."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

LOG_2PI = math.log(2 * math.pi)


class Gaussian(eqx.Module):
    """N(mean, diag(scale²) + factor factorᵀ). What needs no solving works on NumPy arrays too.

    Attributes:
        mean: Shaped (d,).
        scale: Shaped (d,), or None if `factor` is a Cholesky factor.
        factor: Shaped (d, rank), or None if the covariance is diagonal.
        noise: The standard Normal numbers behind `draws`, shaped (draws, width).
    """

    mean: Any
    scale: Any
    factor: Any = None
    noise: Any = None

    @property
    def width(self) -> int:
        """How many standard Normal numbers one draw takes."""
        return sum(each.shape[-1] for each in (self.scale, self.factor) if each is not None)

    @property
    def variance(self) -> Any:
        """The covariance's diagonal."""
        own = 0 if self.scale is None else self.scale**2
        return own if self.factor is None else own + (self.factor**2).sum(axis=1)

    @property
    def root(self) -> Array:
        """A matrix R with R Rᵀ the covariance."""
        own = [] if self.scale is None else [jnp.diag(self.scale)]
        return jnp.hstack(own if self.factor is None else [*own, self.factor])

    @property
    def covariance_matrix(self) -> Array:
        """The covariance, dense."""
        own: Any = 0 if self.scale is None else jnp.diag(self.scale**2)
        return own if self.factor is None else own + self.factor @ self.factor.T

    @property
    def draws(self) -> Any:
        """Reparametrised draws, shaped (draws, d)."""
        return self.at(self.noise)

    def at(self, noise: Any) -> Any:
        """The draws that these standard Normal numbers give."""
        own = self.mean if self.scale is None else self.mean + self.scale * noise[..., : self.scale.size]
        return own if self.factor is None else own + noise[..., -self.factor.shape[1] :] @ self.factor.T

    def times(self, vector: Any) -> Any:
        """The covariance times a vector."""
        own = 0 if self.scale is None else self.scale**2 * vector
        return own if self.factor is None else own + self.factor @ (vector @ self.factor)

    def stretched(self, by: float) -> "Gaussian":
        """The same with every sd multiplied."""
        return Gaussian(
            self.mean, *(None if each is None else by * each for each in (self.scale, self.factor))
        )

    def log_prob(self, x: Array) -> Array:
        """The log density at each vector along the last axis."""
        log_det, distance = factorised((1.0, self))
        return -(self.mean.size * LOG_2PI + log_det + distance(x - self.mean)) / 2

    def entropy(self) -> Array:
        """Minus the mean log density."""
        return (self.mean.size * (LOG_2PI + 1) + self.log_det()) / 2

    def log_det(self) -> Array:
        """The log determinant of the covariance."""
        return factorised((1.0, self))[0]

    def log_power_integral(self, power: Any) -> Array:
        """The log of the integral of the density to this power."""
        size = self.mean.size
        return ((1 - power) * (size * LOG_2PI + self.log_det()) - size * jnp.log(power)) / 2

    def log_overlap(self, q: "Gaussian", a: Any, b: Any) -> Array:
        """The log of the integral of q^a times this density^b; NaN where that is infinite."""
        log_det, distance = factorised((a, self), (b, q))
        own = (1 - a - b) * q.mean.size * LOG_2PI + (1 - a) * q.log_det() + (1 - b) * self.log_det()
        return (own - log_det - a * b * distance(q.mean - self.mean)) / 2


def factorised(*terms: tuple[Any, Gaussian], ridge: Any = None) -> tuple[Array, Callable[[Array], Array]]:
    """For M = ridge + the sum of each number times its Gaussian's covariance: log |M|, and u ↦ uᵀM⁻¹u.

    The first is NaN unless M is positive definite. No dense matrix is formed unless a term has one.
    """
    wide = [(weight, each) for weight, each in terms if each.factor is not None]
    extra = 0.0 if ridge is None else ridge
    if len(wide) > 1 or any(each.scale is None for _, each in wide):
        weight, first = terms[0]
        if len(terms) == 1 and ridge is None:
            lower = jnp.sqrt(weight) * first.factor
        else:
            total = sum(weight * each.covariance_matrix for weight, each in terms)
            lower = jnp.linalg.cholesky(total + extra * jnp.eye(first.mean.size))
        return 2 * jnp.log(jnp.diag(lower)).sum(), lambda u: _whitened_square(lower, u)

    diagonal: Any = extra + sum(weight * each.scale**2 for weight, each in terms)
    if not wide:
        return jnp.log(diagonal).sum(), lambda u: jnp.sum(u**2 / diagonal, axis=-1)
    weight, factor = wide[0][0], wide[0][1].factor
    scaled = factor / diagonal[:, None]
    inner = jnp.linalg.cholesky(jnp.eye(factor.shape[1]) + weight * factor.T @ scaled)
    return (
        jnp.log(diagonal).sum() + 2 * jnp.log(jnp.diag(inner)).sum(),
        lambda u: jnp.sum(u**2 / diagonal, axis=-1) - weight * _whitened_square(inner, u @ scaled),
    )


def cross_entropy(p: Gaussian, q: Gaussian) -> Array:
    """Minus the mean under p of q's log density."""
    log_det, distance = factorised((1.0, q))
    trace = jnp.sum(p.variance / q.variance if q.factor is None else distance(p.root.T))
    return (q.mean.size * LOG_2PI + log_det + trace + distance(p.mean - q.mean)) / 2


def _whitened_square(lower: Array, u: Array) -> Array:
    white = solve_triangular(lower, u.reshape(-1, len(lower)).T, lower=True)
    return jnp.sum(white**2, axis=0).reshape(u.shape[:-1])
