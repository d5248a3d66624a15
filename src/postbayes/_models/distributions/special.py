"""Special functions and summation weights, in forms that keep their precision and their derivatives."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.scipy.special import betainc, gammaln
from jax.typing import ArrayLike

LOG_2PI = math.log(2 * math.pi)

STIRLING_FROM = 8
"""From this argument on, `stirling_series` is accurate enough to replace the log-gamma function."""

ArrayT = TypeVar("ArrayT", Array, np.ndarray)


def as_float(value: ArrayLike) -> Array:
    """Convert a value to an array of the widest float type that is enabled."""
    return jnp.asarray(value, dtype=float)


def on_first_axis(vector: ArrayT, ndim: int) -> ArrayT:
    """Lay a vector along a new axis in front of `ndim` batch axes, so that it broadcasts against them."""
    return vector.reshape(-1, *[1] * ndim)


def by_forward_mode(function: Callable[..., Array]) -> Callable[..., Array]:
    """The same elementwise function, whose derivatives are found from its partial ones in the arguments that vary.

    Its loops then carry a tangent for each of those, however many parameters a model has, and are never reversed.
    """

    def jvp(arguments: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Any]:
        varying = [place for place, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def with_partials(*point: Array) -> Array:
            def of_shifts(shifts: Array) -> Array:
                moved = {place: point[place] + shift for place, shift in zip(varying, shifts, strict=True)}
                return function(*(moved.get(place, value) for place, value in enumerate(point)))

            def along(axis: Array) -> tuple[Array, Array]:
                return jax.jvp(of_shifts, (jnp.zeros(len(varying)),), (axis,))

            value, partials = jax.vmap(along, out_axes=(None, 0))(jnp.eye(len(varying)))
            return jnp.concatenate([value[None], partials])

        value, *partials = by_forward_mode(with_partials)(*arguments)
        return value, sum(partial * tangents[place] for place, partial in zip(varying, partials, strict=True))

    differentiable = jax.custom_jvp(function)
    differentiable.defjvp(jvp, symbolic_zeros=True)
    return differentiable


def safe_log(value: Array) -> Array:
    """The logarithm, floored where its second derivative would overflow."""
    return jnp.log(jnp.where(value < 1e-150, 1e-150, value))


def softplus(z: ArrayLike) -> Array:
    """The function log(1 + exp(z)) = max(z, 0) + log(1 + exp(−|z|)), faster than JAX's.

    Both terms take 0 as negative, so the derivatives are right there too.
    """
    z = jnp.asarray(z)
    is_positive = z > 0
    return jnp.where(is_positive, z, 0) + jnp.log1p(jnp.exp(jnp.where(is_positive, -z, z)))


def stirling_series(x: Array) -> Array:
    """The error δ(x) of Stirling's formula, for x ≥ `STIRLING_FROM`, to about 1e-11.

    log Γ(x) = (x − ½) log x − x + ½ log 2π + δ(x),  δ(x) ≈ 1/(12x) − 1/(360x³) + 1/(1260x⁵) − 1/(1680x⁷)
    """
    inverse = 1 / x
    square = inverse * inverse
    return inverse * (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680)))


def stirling_error(x: Array) -> Array:
    """The error δ(x) of Stirling's formula, for any positive x."""
    is_large = x > STIRLING_FROM
    small = jnp.where(is_large, STIRLING_FROM, x)
    large = jnp.where(is_large, x, STIRLING_FROM)
    exact = gammaln(small) - (small - 0.5) * jnp.log(small) + small - LOG_2PI / 2
    return jnp.where(is_large, stirling_series(large), exact)


def log_rising(x: Array, step: Array | float) -> Array:
    """The log of the rising factorial, log Γ(x + step) − log Γ(x).

    It is cheaper than two log-gammas, and free of their cancellation at large x. Both arguments are moved into
    the range of Stirling's series by Γ(x + 8) = x (x + 1) ... (x + 7) Γ(x).
    """
    shifted = x + 8
    stirling = (shifted + step - 0.5) * jnp.log1p(step / shifted) + step * (jnp.log(shifted) - 1)
    log_shift = _log_eight_factors(x + step) - _log_eight_factors(x)
    return stirling + stirling_series(shifted + step) - stirling_series(shifted) - log_shift


def _log_eight_factors(x: Array) -> Array:
    """The log of x (x + 1) ... (x + 7), with the factors paired from the outside in."""
    outer_pair = x * (x + 7)
    return jnp.log(outer_pair * (outer_pair + 6)) + jnp.log((outer_pair + 10) * (outer_pair + 12))


def incomplete_beta_pair(
    first: tuple[ArrayLike, ArrayLike, ArrayLike], second: tuple[ArrayLike, ArrayLike, ArrayLike]
) -> tuple[Array, Array]:
    """The regularised incomplete beta function I_x(a, b) at two triples (a, b, x).

    Both come from one call of `betainc`, since each call is slow to compile.
    """
    arguments = jnp.stack(jnp.broadcast_arrays(*map(as_float, (*first, *second))))
    values = betainc(arguments[0::3], arguments[1::3], arguments[2::3])
    return values[0], values[1]


@cache
def gauss_legendre(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and weights of the Gauss-Legendre rule on (0, 1)."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


def euler_maclaurin_weights(terms: int) -> np.ndarray:
    """The weights on f(0), ..., f(terms + 2) that turn an integral of f into its sum over the counts.

    With m = terms − ½, and Δʲ the j-th central difference at m, the Euler-Maclaurin formula for the midpoint
    rule is

        Σ_{k ≥ 0} f(k) ≈ Σ_{k < terms} f(k) + ∫_m^∞ f + Δf / 24 − 17 Δ³f / 5760 + 367 Δ⁵f / 967680.

    The weights give everything on the right but the integral.
    """
    weights = np.concatenate([np.ones(terms), np.zeros(3)])
    weights[-4:-2] += np.array([-1, 1]) / 24
    weights[-5:-1] -= np.array([-1, 3, -3, 1]) * 17 / 5760
    weights[-6:] += np.array([-1, 5, -10, 10, -5, 1]) * 367 / 967680
    return weights
