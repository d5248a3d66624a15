"""The closed forms of NumPyro's continuous distributions, family by family.

Throughout, p is the density, the integral is ∫ p^(1+b), and k is the number of coordinates in one observation.
"""

# NumPyro's parameters are arrays, but its annotations say that they may be tuples or complex numbers.
# pyright: reportArgumentType=false, reportOperatorIssue=false

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax
from jax.nn import sigmoid
from jax.scipy.special import betainc, gammainc, gammaincc, gammaln, ndtr, polygamma, xlogy
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from postbayes._models.distributions.properties import (
    ClosedForms,
    TailAreas,
    fisher_feature,
    fisher_feature_pair,
    register,
)
from postbayes._models.distributions.special import (
    LOG_2PI,
    STIRLING_FROM,
    as_float,
    incomplete_beta_pair,
    log_rising,
    stirling_series,
)

Formula = Callable[[Any], Array]
"""A function of the parameters of one class of distributions."""


def _log(value: ArrayLike) -> Array:
    """The logarithm, in the widest float type."""
    return jnp.log(as_float(value))


def _trigamma(value: ArrayLike) -> Array:
    """The trigamma function ψ′, held constant under differentiation."""
    return polygamma(1, lax.stop_gradient(as_float(value)))


def _dimension(distribution: Distribution) -> int:
    """The number k of coordinates in one observation."""
    return math.prod(distribution.event_shape)


def _log_scale(distribution: Any) -> Array:
    """The log of the parameter `scale`."""
    return _log(distribution.scale)


def _log_half_scale(distribution: Any) -> Array:
    """The log of half the scale: folding a density at 0 has the same effect on its integral and its peak."""
    return _log(distribution.scale / 2)


def _log_cholesky_determinant(distribution: Any) -> Array:
    """The log determinant of `scale_tril`, which takes the place of the log scale in several dimensions."""
    return _log(jnp.diagonal(distribution.scale_tril, axis1=-2, axis2=-1)).sum(-1)


def _from_peak(log_peak: Formula, log_factor: Callable[[Any, Array], Array | float]) -> ClosedForms:
    """The peak and the integral of a family in which ∫ p^(1+b) = peak^b × factor, whatever the scale."""

    def log_integral(distribution: Distribution, b: Array) -> Array:
        return b * log_peak(distribution) + log_factor(distribution, b)

    return ClosedForms(log_peak=log_peak, log_power_integral=log_integral)


def _symmetric_tails(survival: Callable[[Any, Array], Array]) -> Callable[[Any, Array], TailAreas]:
    """The formula for both tails, from the probability of lying more than z ≥ 0 scales above `loc`."""

    def tails(distribution: Any, y: Array) -> TailAreas:
        z = (y - distribution.loc) / distribution.scale
        smaller = survival(distribution, jnp.abs(z))
        return jnp.where(z < 0, smaller, 1 - smaller), jnp.where(z < 0, 1 - smaller, smaller)

    return tails


# The Normal and its relatives


def _gaussian(log_scale: Formula) -> ClosedForms:
    """The peak 1 / (scale (2π)^(k/2)) of a Gaussian, and its integral peak^b (1 + b)^(−k/2)."""
    return _from_peak(
        lambda normal: -log_scale(normal) - _dimension(normal) / 2 * LOG_2PI,
        lambda normal, b: -_dimension(normal) / 2 * jnp.log1p(b),
    )


def _low_rank_log_scale(normal: dist.LowRankMultivariateNormal) -> Array:
    """Half the log determinant of the covariance Σ, from the entropy ½ log |Σ| + k/2 (1 + log 2π)."""
    return as_float(normal.entropy()) - _dimension(normal) / 2 * (1 + LOG_2PI)


def _normal_log_density(normal: dist.Normal, y: Array) -> Array:
    """The Normal log density. Each operation on the rows is a pass over them, so constants go with the scale."""
    return -(jnp.log(normal.scale) + 0.5 * LOG_2PI) - ((y - normal.loc) * (0.5**0.5 / normal.scale)) ** 2


def _normal_fisher_features(normal: dist.Normal | dist.LogNormal) -> list[Array]:
    """The features for the information 1/σ² about the location, and 2 about log σ."""
    return [
        fisher_feature(normal.loc / lax.stop_gradient(normal.scale)),
        fisher_feature(jnp.log(normal.scale), 2.0),
    ]


def _log_normal_log_peak(log_normal: dist.LogNormal) -> Array:
    """The log density at the mode exp(μ − σ²)."""
    return log_normal.scale**2 / 2 - log_normal.loc - _log(log_normal.scale) - LOG_2PI / 2


def _log_normal_log_factor(log_normal: dist.LogNormal, b: Array) -> Array:
    """The log of ∫ p^(1+b) / peak^b = (1 + b)^(−½) exp(−b σ² / (2 (1 + b)))."""
    return -jnp.log1p(b) / 2 - b * log_normal.scale**2 / (2 * (1 + b))


_normal_tails = _symmetric_tails(lambda _, z: ndtr(-z))

register([dist.Normal], _gaussian(_log_scale))
register([dist.Normal], ClosedForms(log_density=_normal_log_density, tails=_normal_tails))
register([dist.HalfNormal], _gaussian(_log_half_scale))
register([dist.MultivariateNormal], _gaussian(_log_cholesky_determinant))
register([dist.LowRankMultivariateNormal], _gaussian(_low_rank_log_scale))
register([dist.LogNormal], _from_peak(_log_normal_log_peak, _log_normal_log_factor))
register([dist.LogNormal], ClosedForms(tails=lambda log_normal, y: _normal_tails(log_normal, jnp.log(y))))
register([dist.Normal, dist.LogNormal], ClosedForms(fisher_features=_normal_fisher_features))


# Student's t and the Cauchy


def _student(log_scale: Formula, df: Callable[[Any], ArrayLike]) -> ClosedForms:
    """The peak and the integral of a t distribution with ν degrees of freedom.

    A power of its density is another t density, with ν′ = ν + b (ν + k). With R(ν) = Γ((ν + k)/2) / Γ(ν/2),

        peak = R(ν) / ((πν)^(k/2) scale),    ∫ p^(1+b) = peak^b R(ν) / R(ν′).
    """

    def log_peak_and_factor(student: Distribution, b: Array | float) -> tuple[Array, Array]:
        half_k, nu = _dimension(student) / 2, as_float(df(student))
        half_dfs = jnp.stack([nu / 2, nu / 2 + b * (nu / 2 + half_k)])
        log_ratio, log_ratio_of_power = log_rising(half_dfs, half_k)
        log_peak = log_ratio - half_k * jnp.log(math.pi * nu) - log_scale(student)
        return log_peak, log_ratio - log_ratio_of_power

    def log_integral(student: Distribution, b: Array) -> Array:
        log_peak, log_factor = log_peak_and_factor(student, b)
        return b * log_peak + log_factor

    return ClosedForms(
        log_peak=lambda student: log_peak_and_factor(student, 0.0)[0], log_power_integral=log_integral
    )


def _student_survival(student: dist.StudentT, z: Array) -> Array:
    """The probability P(T > z) = ½ I_x(ν/2, ½) at x = ν / (ν + z²), where I is the incomplete beta function."""
    return betainc(as_float(student.df) / 2, 0.5, student.df / (student.df + z**2)) / 2


def _student_fisher_features(student: dist.StudentT) -> list[Array]:
    """The features of the location, which is orthogonal to the rest, and of the pair (log σ, ν)."""
    nu = jnp.asarray(student.df)
    about_location = (nu + 1) / (nu + 3) / student.scale**2
    about_log_scale = 2 * nu / (nu + 3)
    about_both = -2 / ((nu + 1) * (nu + 3))
    about_df = (_trigamma(nu / 2) - _trigamma((nu + 1) / 2)) / 4 - (nu + 5) / (2 * nu * (nu + 1) * (nu + 3))
    information = (about_log_scale, about_both, jnp.maximum(about_df, 0))
    return [
        fisher_feature(student.loc, about_location),
        *fisher_feature_pair(jnp.log(student.scale), nu, information),
    ]


register([dist.StudentT], _student(_log_scale, lambda student: student.df))
register(
    [dist.StudentT],
    ClosedForms(
        log_density=dist.StudentT.log_prob,  # Registering it saves the check of the support.
        tails=_symmetric_tails(_student_survival),
        has_slow_tails=True,
        fisher_features=_student_fisher_features,
    ),
)
register([dist.MultivariateStudentT], _student(_log_cholesky_determinant, lambda student: student.df))
register([dist.Cauchy], _student(_log_scale, lambda _: 1.0))
register([dist.Cauchy], ClosedForms(tails=_symmetric_tails(lambda _, z: jnp.arctan2(1.0, z) / jnp.pi)))
register([dist.HalfCauchy], _student(_log_half_scale, lambda _: 1.0))
register([dist.HalfCauchy, dist.Levy], ClosedForms(has_mean=False))


# The exponential, the Laplace and the Weibull


def _exponential_decay(log_peak: Formula) -> ClosedForms:
    """The formulas of a density that falls exponentially from its peak, so that ∫ p^(1+b) = peak^b / (1 + b)."""
    return _from_peak(log_peak, lambda _, b: -jnp.log1p(b))


def _asymmetric_laplace_log_peak(laplace: dist.AsymmetricLaplace) -> Array:
    """The log of 1 / (scale (κ + 1/κ)), where κ is the asymmetry."""
    return -_log(laplace.scale * (laplace.asymmetry + 1 / laplace.asymmetry))


def _quantile_laplace_log_peak(laplace: dist.AsymmetricLaplaceQuantile) -> Array:
    """The log of τ (1 − τ) / scale, where τ is the quantile."""
    return _log(laplace.quantile * (1 - laplace.quantile) / laplace.scale)


def _tails_from_hazard(cumulative_hazard: Array) -> TailAreas:
    """The tail areas 1 − exp(−H) and exp(−H)."""
    return -jnp.expm1(-cumulative_hazard), jnp.exp(-cumulative_hazard)


def _weibull_tails(weibull: dist.Weibull, y: Array) -> TailAreas:
    """The tail areas for the cumulative hazard (y / scale)^shape."""
    return _tails_from_hazard((y / weibull.scale) ** weibull.concentration)


def _weibull_log_density(weibull: dist.Weibull, y: Array) -> Array:
    """The log density log(shape / y) + w − exp(w), with w = shape × log(y / scale)."""
    w = weibull.concentration * (jnp.log(y) - jnp.log(weibull.scale))
    return jnp.log(weibull.concentration) - jnp.log(y) + w - jnp.exp(w)


def _weibull_log_peak(weibull: dist.Weibull) -> Array:
    """The log density at the mode, or the mean log density if a shape below 1 gives it a pole.

    With m = 1 − 1/shape they are log(shape / scale) plus m log m − m, or plus −γ m − 1 for Euler's constant γ.
    """
    m = 1 - 1 / as_float(weibull.concentration)
    positive = jnp.maximum(m, 1e-300)
    at_unit_scale = jnp.where(m < 0, -jnp.euler_gamma * m - 1, positive * jnp.log(positive) - positive)
    return _log(weibull.concentration / weibull.scale) + at_unit_scale


def _weibull_log_integral(weibull: dist.Weibull, b: Array) -> Array:
    """The log of ∫ p^(1+b) = (shape / scale)^b Γ(a) / (1 + b)^a, with a = 1 + b (1 − 1/shape) if that is positive."""
    a = 1 + b * (1 - 1 / as_float(weibull.concentration))
    diverges = a <= 0
    a = jnp.where(diverges, 1.0, a)
    value = b * _log(weibull.concentration / weibull.scale) + gammaln(a) - a * jnp.log1p(b)
    return jnp.where(diverges, jnp.inf, value)


def _weibull_fisher_features(weibull: dist.Weibull) -> list[Array]:
    """The features of the pair (log scale, log shape)."""
    shape, c = weibull.concentration, 1 - jnp.euler_gamma
    information = (shape**2, -shape * c, c**2 + math.pi**2 / 6)
    return fisher_feature_pair(jnp.log(weibull.scale), jnp.log(shape), information)


register([dist.Exponential], _exponential_decay(lambda exponential: _log(exponential.rate)))
register(
    [dist.Exponential],
    ClosedForms(
        tails=lambda exponential, y: _tails_from_hazard(exponential.rate * y),
        fisher_features=lambda exponential: [fisher_feature(jnp.log(exponential.rate))],
    ),
)
register([dist.Laplace], _exponential_decay(lambda laplace: -_log(2 * laplace.scale)))
register([dist.Laplace], ClosedForms(tails=_symmetric_tails(lambda _, z: jnp.exp(-z) / 2)))
register([dist.AsymmetricLaplace], _exponential_decay(_asymmetric_laplace_log_peak))
register([dist.AsymmetricLaplaceQuantile], _exponential_decay(_quantile_laplace_log_peak))
register(
    [dist.Weibull],
    ClosedForms(
        log_density=_weibull_log_density,
        log_peak=_weibull_log_peak,
        log_power_integral=_weibull_log_integral,
        tails=_weibull_tails,
        fisher_features=_weibull_fisher_features,
    ),
)


# The logistic and the uniform


def _logistic_log_factor(_: dist.Logistic, b: Array) -> Array:
    """The log of ∫ p^(1+b) / peak^b = 4^b B(1 + b, 1 + b), where B is the beta function."""
    return b * math.log(4) + 2 * gammaln(1 + b) - gammaln(2 + 2 * b)


register([dist.Logistic], _from_peak(lambda logistic: -_log(4 * logistic.scale), _logistic_log_factor))
register([dist.Logistic], ClosedForms(tails=_symmetric_tails(lambda _, z: sigmoid(-z))))
register([dist.Uniform], _from_peak(lambda uniform: -_log(uniform.high - uniform.low), lambda _, b: 0.0))


# The gamma, whose density has a pole at 0 if its shape α is below 1


def _shape_of_power(shape: Array, b: Array) -> tuple[Array, Array]:
    """The shape α′ = α + b (α − 1) for which (y^(α−1))^(1+b) = y^(α′−1), and whether its integral diverges.

    It diverges if α′ ≤ 0, that is if α ≤ b / (1 + b). The shape is then given as 1, to keep derivatives finite.
    """
    new_shape = shape + b * (shape - 1)
    diverges = new_shape <= 0
    return jnp.where(diverges, 1.0, new_shape), diverges


def _unit_gamma_log_peak(mode: Array) -> Array:
    """The log peak m log m − m − log Γ(m + 1) of the gamma density with rate 1 and mode m = α − 1 ≥ 0.

    For a large mode those terms cancel, and Stirling's formula gives their sum as −½ log(2πm) − δ(m).
    """
    is_large = mode > STIRLING_FROM
    small, large = jnp.where(is_large, 1.0, mode), jnp.where(is_large, mode, STIRLING_FROM)
    direct = xlogy(small, small) - small - gammaln(small + 1)
    return jnp.where(is_large, -(LOG_2PI + jnp.log(large)) / 2 - stirling_series(large), direct)


def _gamma_log_peak(gamma: dist.Gamma) -> Array:
    """The log density at the mode, or the mean log density if there is a pole."""
    shape = as_float(gamma.concentration)
    has_pole = shape < 1
    at_mode = _log(gamma.rate) + _unit_gamma_log_peak(jnp.where(has_pole, 1.0, shape - 1))
    return jnp.where(has_pole, -as_float(gamma.entropy()), at_mode)


def _gamma_log_integral(gamma: dist.Gamma, b: Array) -> Array:
    """The log of ∫ p^(1+b) = rate^b Γ(α′) / (Γ(α)^(1+b) (1 + b)^α′)."""
    shape = as_float(gamma.concentration)
    new_shape, diverges = _shape_of_power(shape, b)
    value = b * _log(gamma.rate) + gammaln(new_shape) - (1 + b) * gammaln(shape) - new_shape * jnp.log1p(b)
    return jnp.where(diverges, jnp.inf, value)


def _gamma_tails(gamma: dist.Gamma, y: Array) -> TailAreas:
    """The tail areas, which are the two incomplete gamma functions."""
    shape = as_float(gamma.concentration)
    return gammainc(shape, gamma.rate * y), gammaincc(shape, gamma.rate * y)


def _gamma_fisher_features(gamma: dist.Gamma) -> list[Array]:
    """The features for the information α about the log mean, and ψ′(α) − 1/α about α."""
    shape = gamma.concentration
    return [
        fisher_feature(jnp.log(shape / gamma.rate), shape),
        fisher_feature(shape, _trigamma(shape) - 1 / shape),
    ]


register(
    [dist.Gamma, dist.Chi2],
    ClosedForms(log_peak=_gamma_log_peak, log_power_integral=_gamma_log_integral, tails=_gamma_tails),
)
register([dist.Gamma], ClosedForms(has_slow_tails=True, fisher_features=_gamma_fisher_features))


# The Dirichlet and the beta, whose densities have a pole for each shape below 1


def _log_beta_function(shapes: Array) -> Array:
    """The log of the multivariate beta function, B(α) = Π Γ(αᵢ) / Γ(Σ αᵢ), along the last axis."""
    return gammaln(shapes).sum(-1) - gammaln(shapes.sum(-1))


def _dirichlet_log_peak(shapes: Array) -> Array:
    """The log density at the mode, or the mean log density if there is a pole.

    With mᵢ = αᵢ − 1 and M = Σ mᵢ the mode is m / M. Writing g for `_unit_gamma_log_peak`, the log density there
    is Σ g(mᵢ) − g(M) + log Γ(M + k) − log Γ(M + 1), in which nothing cancels however large the shapes are.
    """
    has_pole = shapes < 1
    modes = jnp.where(has_pole, 1.0, shapes - 1)
    total = modes.sum(-1)
    at_mode = _unit_gamma_log_peak(modes).sum(-1) - _unit_gamma_log_peak(total)
    at_mode += log_rising(total + 1, shapes.shape[-1] - 1)
    entropy = as_float(dist.Dirichlet(shapes, validate_args=False).entropy())
    return jnp.where(has_pole.any(-1), -entropy, at_mode)


def _dirichlet_log_integral(shapes: Array, b: Array) -> Array:
    """The log of ∫ p^(1+b) = B(α′) / B(α)^(1+b)."""
    new_shapes, diverges = _shape_of_power(shapes, b)
    value = _log_beta_function(new_shapes) - (1 + b) * _log_beta_function(shapes)
    return jnp.where(diverges.any(-1), jnp.inf, value)


def _beta_shapes(beta: dist.Beta) -> Array:
    """The shapes α₁ and α₀ of a beta distribution along a last axis, as a Dirichlet has them."""
    return as_float(jnp.stack(jnp.broadcast_arrays(beta.concentration1, beta.concentration0), -1))


def _beta_log_density(beta: dist.Beta, y: Array) -> Array:
    """The log density (α₁ − 1) log y + (α₀ − 1) log(1 − y) − log B(α), which NumPyro computes twice over."""
    shape1, shape0 = as_float(beta.concentration1), as_float(beta.concentration0)
    log_constant = gammaln(shape1) + gammaln(shape0) - gammaln(shape1 + shape0)
    return _log_power(y, shape1 - 1) + _log_power(1 - y, shape0 - 1) - log_constant


def _log_power(base: Array, exponent: Array) -> Array:
    """The log of base^exponent. At a base of 0 it is -inf, 0 or +inf, and its derivatives are 0 and not NaN."""
    at_zero = jnp.where(exponent > 0, -jnp.inf, jnp.where(exponent < 0, jnp.inf, 0.0))
    return jnp.where(base == 0, at_zero, exponent * jnp.log(jnp.where(base == 0, 1.0, base)))


def _beta_tails(beta: dist.Beta, y: Array) -> TailAreas:
    """The tail areas I_y(α₁, α₀) and I_(1−y)(α₀, α₁)."""
    shape1, shape0 = beta.concentration1, beta.concentration0
    return incomplete_beta_pair((shape1, shape0, y), (shape0, shape1, 1 - y))


def _beta_fisher_features(beta: dist.Beta) -> list[Array]:
    """The features for the information diag(ψ′(α)) − ψ′(α₁ + α₀) about the two shapes."""
    shape1, shape0 = beta.concentration1, beta.concentration0
    of_total = _trigamma(shape1 + shape0)
    information = (_trigamma(shape1) - of_total, -of_total, _trigamma(shape0) - of_total)
    return fisher_feature_pair(shape1, shape0, information)


register(
    [dist.Dirichlet],
    ClosedForms(
        log_peak=lambda dirichlet: _dirichlet_log_peak(as_float(dirichlet.concentration)),
        log_power_integral=lambda dirichlet, b: _dirichlet_log_integral(as_float(dirichlet.concentration), b),
    ),
)
register(
    [dist.Beta, dist.BetaProportion],
    ClosedForms(
        log_density=_beta_log_density,
        log_peak=lambda beta: _dirichlet_log_peak(_beta_shapes(beta)),
        log_power_integral=lambda beta, b: _dirichlet_log_integral(_beta_shapes(beta), b),
        tails=_beta_tails,
        has_slow_tails=True,
        fisher_features=_beta_fisher_features,
    ),
)


# The symmetric families, whose centre is `loc` even where they have no mean

register(
    [
        dist.Cauchy,
        dist.Laplace,
        dist.Logistic,
        dist.LowRankMultivariateNormal,
        dist.MultivariateNormal,
        dist.MultivariateStudentT,
        dist.Normal,
        dist.SoftLaplace,
        dist.StudentT,
    ],
    ClosedForms(location=lambda symmetric: symmetric.loc),
)
