"""The log of a tail area, in forms that keep their digits and their second derivatives far into the tail.

JAX cannot differentiate the incomplete beta and gamma functions twice in their shapes, so those are integrated here.
"""

# NumPyro's parameters are arrays, but its annotations say that they may be tuples or complex numbers.
# pyright: reportArgumentType=false, reportOperatorIssue=false

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import erfc

from postbayes._models.distributions.properties import ClosedForms, log_density, register
from postbayes._models.distributions.special import LOG_2PI, as_float, gauss_legendre, on_first_axis

_NODES = 18
_DEPTH = 30.0
"""A tail is integrated until its log density has fallen by this much."""

_FAR_NORMAL = 30.0
"""Beyond so many sds an asymptotic series takes over from `erfc`, which underflows at 38."""


def _standard_normal(z: Array) -> Array:
    """log P(Z > z). Far out, P(Z > z) = φ(z) / z × (1 − z⁻² + 3 z⁻⁴ − 15 z⁻⁶ + 105 z⁻⁸)."""
    is_far, is_positive = z > _FAR_NORMAL, z > 0
    near, far = jnp.where(is_far, _FAR_NORMAL, z), jnp.where(is_far, z, _FAR_NORMAL)
    smaller = erfc(jnp.where(is_positive, near, -near) * 0.5**0.5) / 2
    u = far**-2
    series = (1 - u * (1 - u * (3 - u * (15 - 105 * u)))) / far
    above_centre = jnp.log(jnp.where(is_far, series, jnp.where(is_positive, smaller, 1.0)))
    above_centre -= jnp.where(is_far, (far**2 + LOG_2PI) / 2, 0.0)
    return jnp.where(is_positive, above_centre, jnp.log1p(-smaller))


def _normal(normal: dist.Normal | dist.LogNormal, y: Array, is_upper: Array) -> Array:
    return _standard_normal(jnp.where(is_upper, 1.0, -1.0) * (y - normal.loc) / normal.scale)


def _weibull(weibull: dist.Weibull, y: Array, is_upper: Array) -> Array:
    """−H above and log(1 − exp(−H)) below, with the cumulative hazard H = exp(w) and w = shape × log(y / scale)."""
    w = weibull.concentration * (jnp.log(y) - jnp.log(weibull.scale))
    hazard = jnp.exp(w)
    is_tiny = w < -36
    lower = jnp.where(is_tiny, w, jnp.log(-jnp.expm1(-jnp.where(is_tiny, 1.0, hazard))))
    return jnp.where(is_upper, -hazard, lower)


def _log_area(drop: Callable[[Array], Array], slope: Array, curvature: Array) -> Array:
    """The log of ∫ exp(−drop(d)) dd over d > 0, for a convex function that rises from drop(0) = 0.

    `slope` and `curvature` are its derivatives at 0. The Gauss-Legendre rule is taken in log(1 + d / width), which
    serves a tail that falls slowly after a quick start as well as one that falls ever faster.
    """
    slope, curvature = lax.stop_gradient((slope, curvature))

    length = jnp.minimum(2 * _DEPTH / (slope + jnp.sqrt(slope**2 + 2 * _DEPTH * curvature)), _DEPTH)
    for _ in range(3):  # Newton's method for drop(length) = depth, in the logs of both.
        value, derivative = lax.stop_gradient(jax.jvp(drop, (length,), (length,)))
        length = length * jnp.exp(jnp.log(_DEPTH / value) * value / derivative)
    width = jnp.minimum(length / 4, 2.0)
    span = jnp.log1p(length / width)

    nodes, weights = (on_first_axis(values, span.ndim) for values in gauss_legendre(_NODES))
    growth = jnp.exp(span * nodes)
    return jnp.log(width * span * jnp.sum(weights * growth * jnp.exp(-drop(width * (growth - 1))), axis=0))


def _from_outer_tail(log_outer: Array, is_outer: Array) -> Array:
    """The log area of the tail that leads away from the mode if `is_outer`, and else of the other."""
    return jnp.where(is_outer, log_outer, jnp.log1p(-jnp.exp(log_outer)))


def _gamma(gamma: dist.Gamma, y: Array, is_upper: Array) -> Array:
    """In u = log x, with x = rate × y, the log density is a u − exp(u), whose mode is at x = a."""
    a, x = jnp.broadcast_arrays(as_float(gamma.concentration), gamma.rate * y)
    is_above = x > a
    sign = jnp.where(is_above, 1.0, -1.0)
    log_area = _log_area(lambda d: x * jnp.expm1(sign * d) - a * sign * d, sign * (x - a), x)
    return _from_outer_tail(log_density(gamma, y) + jnp.log(y) + log_area, is_above == is_upper)


def _beta(beta: dist.Beta, y: Array, is_upper: Array) -> Array:
    """In u = logit y the log density is a u − (a + b) log(1 + exp(u)). An upper tail is the lower one of 1 − y."""
    total = as_float(beta.concentration1 + beta.concentration0)
    is_above = y * total > beta.concentration1
    a, x = jnp.where(is_above, beta.concentration0, beta.concentration1), jnp.where(is_above, 1 - y, y)
    log_area = _log_area(
        lambda d: a * d + total * jnp.log1p(x * jnp.expm1(-d)), a - total * x, total * x * (1 - x)
    )
    return _from_outer_tail(log_density(beta, y) + jnp.log(y * (1 - y)) + log_area, is_above == is_upper)


def _student(student: dist.StudentT, y: Array, is_upper: Array) -> Array:
    """In u = asinh(t / √ν) the log density is −ν log cosh u, and dt/du = √(ν + t²)."""
    nu, t = jnp.broadcast_arrays(as_float(student.df), (y - student.loc) / student.scale)
    is_above, stretch = t > 0, jnp.sqrt(nu + t**2)
    tanh = jnp.where(is_above, t, -t) / stretch
    log_area = _log_area(
        lambda d: nu * (d + jnp.log1p((1 - tanh) / 2 * jnp.expm1(-2 * d))), nu * tanh, (nu / stretch) ** 2
    )
    log_outer = log_density(student, y) + jnp.log(student.scale * stretch) + log_area
    return _from_outer_tail(log_outer, is_above == is_upper)


register([dist.Normal], ClosedForms(log_tail=_normal))
register(
    [dist.LogNormal], ClosedForms(log_tail=lambda normal, y, is_upper: _normal(normal, jnp.log(y), is_upper))
)
register([dist.Weibull], ClosedForms(log_tail=_weibull))
register([dist.Gamma], ClosedForms(log_tail=_gamma))
register([dist.Beta], ClosedForms(log_tail=_beta))
register([dist.StudentT], ClosedForms(log_tail=_student))
