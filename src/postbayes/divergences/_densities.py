"""The two arguments of a divergence: a Gaussian, and a prior that is a Gaussian or any other density.

Both are over a flat vector of d unconstrained parameters, and both offer the integrals that divergences are made of.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import logsumexp

from postbayes._errors import ModelError

LOG_2PI = math.log(2 * math.pi)

Scalar = Array | float
"""One number, which may be traced."""

HostOrDevice: TypeAlias = Any
"""A NumPy array while NumPy steers and a JAX array while compiled code runs, so that no one type describes it."""


class Gaussian(eqx.Module):
    """The Gaussian N(mean, Σ), whose covariance Σ = diag(scale²) + factor factorᵀ is diagonal, low-rank or full.

    Inside compiled code the arrays are JAX's. The methods that solve no linear system work on NumPy's too.

    Attributes:
        mean: Shaped (d,).
        scale: Shaped (d,), or None if `factor` is a Cholesky factor.
        factor: Shaped (d, rank), or None if the covariance is diagonal.
        noise: The standard Normal numbers behind `draws`, shaped (draws, noise_size), or None.
    """

    mean: np.ndarray
    scale: np.ndarray | None
    factor: np.ndarray | None = None
    noise: HostOrDevice = None

    @property
    def noise_size(self) -> int:
        """How many standard Normal numbers one draw takes."""
        return sum(part.shape[-1] for part in (self.scale, self.factor) if part is not None)

    @property
    def scale_squared(self) -> np.ndarray:
        """The diagonal term of the covariance, shaped (d,)."""
        return np.zeros(self.mean.size) if self.scale is None else self.scale**2

    @property
    def variance(self) -> np.ndarray:
        """The diagonal of the covariance, shaped (d,)."""
        if self.factor is None:
            return self.scale_squared
        return self.scale_squared + (self.factor**2).sum(axis=1)

    @property
    def covariance_root(self) -> Array:
        """A matrix R for which Σ = R Rᵀ, shaped (d, noise_size)."""
        blocks = None if self.scale is None else jnp.diag(self.scale), self.factor
        return jnp.hstack([block for block in blocks if block is not None])

    @property
    def covariance_matrix(self) -> Array:
        """The covariance, shaped (d, d)."""
        diagonal = jnp.diag(self.scale_squared)
        return diagonal if self.factor is None else diagonal + self.factor @ self.factor.T

    @property
    def draws(self) -> HostOrDevice:
        """The reparametrised draws, shaped (draws, d)."""
        return self.transform_noise(self.noise)

    def transform_noise(self, noise: HostOrDevice) -> HostOrDevice:
        """The draws mean + R z that the standard Normal numbers z give, from (..., noise_size) to (..., d)."""
        draws = self.mean
        if self.scale is not None:
            draws = draws + self.scale * noise[..., : self.scale.size]
        if self.factor is not None:
            draws = draws + noise[..., -self.factor.shape[1] :] @ self.factor.T
        return draws

    def covariance_times(self, vector: np.ndarray) -> np.ndarray:
        """The covariance times a vector."""
        if self.factor is None:
            return self.scale_squared * vector
        return self.scale_squared * vector + self.factor @ (vector @ self.factor)

    def scale_by(self, multiplier: float) -> "Gaussian":
        """The Gaussian with the same mean and correlations, and every sd multiplied by a number."""
        scale = None if self.scale is None else multiplier * self.scale
        factor = None if self.factor is None else multiplier * self.factor
        return Gaussian(self.mean, scale, factor)

    def log_det(self) -> Array:
        """The log determinant of the covariance."""
        return factorise((1.0, self)).log_det

    def log_prob(self, x: Array) -> Array:
        """The log density at each vector along the last axis."""
        log_det, mahalanobis = factorise((1.0, self))
        return -(self.mean.size * LOG_2PI + log_det + mahalanobis(x - self.mean)) / 2

    def entropy(self) -> Array:
        """The entropy, ½ log |2πeΣ|."""
        return (self.mean.size * (LOG_2PI + 1) + self.log_det()) / 2

    def log_power_integral(self, power: Scalar) -> Array:
        """The log of ∫ p^power = |2πΣ|^((1 − power)/2) power^(−d/2), where p is this density."""
        d = self.mean.size
        return ((1 - power) * (d * LOG_2PI + self.log_det()) - d * jnp.log(power)) / 2

    def log_overlap(self, q: "Gaussian", a: Scalar, b: Scalar) -> Array:
        """The log of ∫ q^a p^b, where p is this density. It is NaN where the integral is infinite.

        With M = a Σ_p + b Σ_q and u the difference of the means, twice the log is

            (1 − a − b) d log 2π + (1 − a) log |Σ_q| + (1 − b) log |Σ_p| − log |M| − a b uᵀ M⁻¹ u.
        """
        log_det, mahalanobis = factorise((a, self), (b, q))
        constants = (1 - a - b) * q.mean.size * LOG_2PI + (1 - a) * q.log_det() + (1 - b) * self.log_det()
        return (constants - log_det - a * b * mahalanobis(q.mean - self.mean)) / 2


def cross_entropy(p: Gaussian, q: Gaussian) -> Array:
    """The cross entropy −∫ p log q = ½ (log |2πΣ_q| + tr(Σ_q⁻¹ Σ_p) + uᵀ Σ_q⁻¹ u), with u the means' difference."""
    log_det, mahalanobis = factorise((1.0, q))
    trace_terms = p.variance / q.variance if q.factor is None else mahalanobis(p.covariance_root.T)
    return (q.mean.size * LOG_2PI + log_det + jnp.sum(trace_terms) + mahalanobis(p.mean - q.mean)) / 2


class Density(eqx.Module):
    """A prior that is not Gaussian. The attributes after the first are None unless a divergence needs them.

    Attributes:
        function: A pytree that gives the log density at one point, up to a constant.
        log_mass: That constant, the log of the integral of exp(function).
        draws: Draws from the prior, shaped (draws, d).
        moments: The Gaussian with the prior's mean and covariance. It is None too if those are not finite.
        nearest_gaussian: The Gaussian that is nearest to the prior in Wasserstein distance.
    """

    function: Callable[[Array], Array]
    log_mass: float | None = None
    draws: HostOrDevice = None
    moments: Gaussian | None = None
    nearest_gaussian: Gaussian | None = None

    @property
    def mean(self) -> np.ndarray:
        """The mean, shaped (d,)."""
        return self.require_moments().mean

    @property
    def variance(self) -> np.ndarray:
        """The variances, shaped (d,)."""
        return self.require_moments().variance

    @property
    def covariance_matrix(self) -> Array:
        """The covariance, shaped (d, d)."""
        return self.require_moments().covariance_matrix

    def require_moments(self) -> Gaussian:
        """The Gaussian with the prior's mean and covariance, or an error if they are not known."""
        if self.moments is None:
            raise ModelError(
                "The divergence reads the prior's moments, but they are not finite, or its whole_prior is False."
            )
        return self.moments

    def log_prob(self, x: Array) -> Array:
        """The log density at each vector along the last axis. It is normalised if `log_mass` is known."""
        log_p = jax.vmap(self.function)(x.reshape(-1, x.shape[-1])).reshape(x.shape[:-1])
        return log_p if self.log_mass is None else log_p - self.log_mass

    def entropy(self) -> Scalar:
        """The entropy, estimated from the draws. No minimiser depends on it, so it is 0 if there are none."""
        if self.draws is None:
            return 0.0
        return -self.log_prob(self.draws).mean()

    def log_power_integral(self, power: Scalar) -> Scalar:
        """The log of ∫ p^power = E p^(power − 1), estimated from the draws, and likewise 0 if there are none."""
        if self.draws is None:
            return 0.0
        return _log_mean_exp((power - 1) * self.log_prob(self.draws))

    def log_overlap(self, q: Gaussian, a: Scalar, b: Scalar) -> Array:
        """The log of ∫ q^a p^b, where p is this density, estimated by importance sampling.

        Normalised, q^a is the Gaussian with the draws x(z) = mean + R z / √a. For any shift s of the noise z,

            ∫ q^a p^b = ∫ q^a × E[p(x(z + s))^b exp(−zᵀs − sᵀs/2)].

        The shift is the regression of b log p on z. That makes the estimate exact where the log density is
        linear, however far q lies in its tail.
        """
        noise = q.noise
        count, size = noise.shape
        log_powers = b * self.log_prob(q.transform_noise(noise / jnp.sqrt(a)))
        # With too few draws for their correlations to be 0, the regression is noisy, and is shrunk.
        divisor = count if count >= 4 * size else count + 2 * size
        shift = (log_powers - log_powers.mean()) @ noise / divisor
        log_terms = (
            b * self.log_prob(q.transform_noise((noise + shift) / jnp.sqrt(a))) - (noise + shift / 2) @ shift
        )
        return q.log_power_integral(a) + _log_mean_exp(log_terms)


Prior = Gaussian | Density


def _log_mean_exp(log_terms: Array) -> Array:
    """The log of the mean of terms that are given by their logs."""
    return logsumexp(log_terms) - jnp.log(log_terms.size)


# Sums of covariances


class Factorisation(NamedTuple):
    """What divergences need of a symmetric matrix M.

    Attributes:
        log_det: log |M|. It is NaN unless M is positive definite.
        mahalanobis: The function u ↦ uᵀ M⁻¹ u, for each vector along the last axis.
    """

    log_det: Array
    mahalanobis: Callable[[HostOrDevice], Array]


def factorise(*terms: tuple[Scalar, Gaussian], ridge: Scalar | None = None) -> Factorisation:
    """Factorise M = ridge I + Σ weight × covariance, for terms that each hold a weight and a Gaussian.

    No dense matrix is formed unless a covariance is full, or more than one is not diagonal.
    """
    correlated = [(weight, gaussian) for weight, gaussian in terms if gaussian.factor is not None]
    if len(correlated) > 1 or any(gaussian.scale is None for _, gaussian in correlated):
        return _factorise_dense(terms, ridge)

    diagonal = jnp.asarray(sum(weight * gaussian.scale_squared for weight, gaussian in terms))
    if ridge is not None:
        diagonal = ridge + diagonal
    if not correlated:
        return Factorisation(jnp.log(diagonal).sum(), lambda u: jnp.sum(u**2 / diagonal, axis=-1))
    [(weight, gaussian)] = correlated
    return _factorise_low_rank(diagonal, weight, jnp.asarray(gaussian.factor))


def _factorise_dense(terms: tuple[tuple[Scalar, Gaussian], ...], ridge: Scalar | None) -> Factorisation:
    """Factorise the sum as M = L Lᵀ, by Cholesky's method unless a lone term holds L already."""
    first_weight, first = terms[0]
    if len(terms) == 1 and ridge is None:
        lower = jnp.sqrt(first_weight) * jnp.asarray(first.factor)
    else:
        total = sum(weight * gaussian.covariance_matrix for weight, gaussian in terms)
        if ridge is not None:
            total = total + ridge * jnp.eye(first.mean.size)
        lower = jnp.linalg.cholesky(total)
    return Factorisation(2 * jnp.log(jnp.diag(lower)).sum(), lambda u: _whitened_square(lower, u))


def _factorise_low_rank(diagonal: Array, weight: Scalar, factor: Array) -> Factorisation:
    """Factorise M = D + w F Fᵀ, with D diagonal, through the small matrix C = I + w Fᵀ D⁻¹ F.

    By the determinant lemma and Woodbury's identity, |M| = |D| |C| and M⁻¹ = D⁻¹ − w D⁻¹ F C⁻¹ Fᵀ D⁻¹.
    """
    scaled_factor = factor / diagonal[:, None]
    lower = jnp.linalg.cholesky(jnp.eye(factor.shape[1]) + weight * factor.T @ scaled_factor)

    def mahalanobis(u: Array) -> Array:
        return jnp.sum(u**2 / diagonal, axis=-1) - weight * _whitened_square(lower, u @ scaled_factor)

    return Factorisation(jnp.log(diagonal).sum() + 2 * jnp.log(jnp.diag(lower)).sum(), mahalanobis)


def _whitened_square(lower: Array, u: Array) -> Array:
    """The squared length of L⁻¹ u for each vector along the last axis, where L is lower triangular."""
    whitened = solve_triangular(lower, u.reshape(-1, len(lower)).T, lower=True)
    return jnp.sum(whitened**2, axis=0).reshape(u.shape[:-1])
