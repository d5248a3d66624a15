"""Sums of p^(1+b) for the Poisson, negative binomial and binomial families, at a fixed cost for any mean.

The Poisson sum is a polynomial for small means and an asymptotic series for large ones. The other two add
their first terms and integrate the rest, with the mass function extended to real counts.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln, xlogy

from postbayes._models.distributions.structure import as_float, binomial_logs, leading, safe_log

_LOG_2PI = math.log(2 * math.pi)
_POISSON_SWITCH = 16.0
_POISSON_TERMS = 48
_TERMS = 32
_NODES = 40
_DEPTH = 21.0  # the integral ends where the terms have fallen by about this many nats


@cache
def gauss_legendre(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on (0, 1)."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


def head_weights(terms: int) -> np.ndarray:
    """Weights on f(0), ..., f(terms + 2) that, with the integral from `terms - 1/2`, give the sum of f.

    They hold the Euler-Maclaurin correction of the midpoint rule, written in central differences.
    """
    weights = np.concatenate([np.ones(terms), np.zeros(3)])
    weights[-4:-2] += np.array([-1, 1]) / 24
    weights[-5:-1] -= np.array([-1, 3, -3, 1]) * 17 / 5760
    weights[-6:] += np.array([-1, 5, -10, 10, -5, 1]) * 367 / 967680
    return weights


def _stirling_series(x: Array) -> Array:
    """What Stirling's formula misses of log x!, to 1e-11 from x = 8."""
    inverse = 1 / x
    square = inverse * inverse
    return inverse * (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680)))


def _stirling_error(x: Array) -> Array:
    """The same for any positive x."""
    small = jnp.where(x > 8, 8, x)
    exact = gammaln(small) - (small - 0.5) * jnp.log(small) + small - _LOG_2PI / 2
    return jnp.where(x > 8, _stirling_series(jnp.where(x > 8, x, 8)), exact)


def _log_eight_factors(x: Array) -> Array:
    """The log of x (x+1) ... (x+7), with the factors paired from the outside in."""
    pair = x * (x + 7)
    return jnp.log(pair * (pair + 6)) + jnp.log((pair + 10) * (pair + 12))


def log_rising(x: Array, step: Any) -> Array:
    """log Γ(x + step) − log Γ(x), cheaper than two log-gammas and free of their cancellation at large x."""
    shifted = x + 8
    stirling = (shifted + step - 0.5) * jnp.log1p(step / shifted) + step * (jnp.log(shifted) - 1)
    log_shift = _log_eight_factors(x + step) - _log_eight_factors(x)
    return stirling + _stirling_series(shifted + step) - _stirling_series(shifted) - log_shift


def poisson_integral(d: Any, b: Array) -> Array:
    """The log of the sum, which is exp(-(1+b) mean) times the Conway-Maxwell-Poisson normalising constant."""
    mean, power = as_float(d.rate), 1 + b
    log_mean = safe_log(mean)
    small = mean < _POISSON_SWITCH

    # The coefficients are shared by all rows. Scaling the mean by the switch keeps them in range.
    log_switch = math.log(_POISSON_SWITCH)
    log_terms = np.array([k * log_switch - math.lgamma(k + 1) for k in range(_POISSON_TERMS)])
    coefficients = jnp.exp(power * log_terms)
    x = jnp.exp(power * jnp.where(small, log_mean - log_switch, 0.0))
    polynomial = jnp.polyval(coefficients[::-1], x, unroll=_POISSON_TERMS)

    # Gaunt, Iyengar, Olde Daalhuis and Simsek's expansion of that constant.
    z, s = 1 / (power * jnp.where(small, _POISSON_SWITCH, mean)), power**2
    third = (11237 + s * (5 * s - 298)) / 414720
    fourth = (2482411 + s * (s * (5 * s - 1887) - 241041)) / 39813120
    series = 1 + (s - 1) * z * (1 / 24 + z * ((s + 23) / 1152 + z * (third + z * fourth)))

    leading_term = jnp.where(small, -power * mean, -b / 2 * (_LOG_2PI + log_mean) - jnp.log1p(b) / 2)
    return leading_term + jnp.log(jnp.where(small, polynomial, series))


def poisson_peak(d: Any) -> Array:
    mean = as_float(d.rate)
    mode = jnp.floor(mean)
    return xlogy(mode, mean) - mean - gammaln(mode + 1)


def _sum_and_integrate(
    log_head: Array,
    log_mass: Callable[[Array], Array],
    constant: Array,
    mean: Array,
    variance: Array,
    last: Any,
    b: Array,
) -> Array:
    """The log of the sum of p^(1+b) up to the count `last`.

    Args:
        log_head: The log mass of the first `_TERMS + 3` counts, along the first axis.
        log_mass: The log of sqrt(k) times the mass, at real counts k beyond `_TERMS - 1/2`.
        constant: The part of that which is free of k, and which `log_mass` leaves out.
        mean: The mean count.
        variance: Its variance.
        last: Where the integral must stop.
        b: The power, less 1.
    """
    power, ndim = 1 + b, log_head.ndim - 1
    head = (leading(head_weights(_TERMS), ndim) * jnp.exp(power * log_head)).sum(0)

    # The window is that of a gamma density with the same moments, on the scale of the log count.
    shape = mean / variance * mean
    below, above = _DEPTH / jnp.maximum(power * (shape - 1) + 1, 1e-3), _DEPTH / (power * shape)
    start = jnp.maximum(jnp.log(mean) - below - jnp.sqrt(2 * below), math.log(_TERMS - 0.5))
    stop = jnp.log(jnp.minimum(mean * (1 + above + jnp.sqrt(2 * above)), last))
    start, width = lax.stop_gradient((start, jnp.maximum(stop - start, 0.0)))

    def term(node: Array) -> Array:
        log_count = start + width * node
        return jnp.exp(power * (log_mass(jnp.exp(log_count)) - log_count / 2) + log_count)

    nodes, weights = gauss_legendre(_NODES)
    tail = _weighted_sum(term, weights, nodes, like=width)
    return jnp.log(head + jnp.exp(power * constant) * width * tail)


def _weighted_sum(term: Callable[[Any], Array], weights: np.ndarray, nodes: Any, like: Array) -> Array:
    """Add one node at a time, so that no array holds every node of every row and draw."""
    return lax.scan(
        lambda total, each: (total + each[0] * term(each[1]), None), jnp.zeros_like(like), (weights, nodes)
    )[0]


def _size_and_mean(d: Any) -> tuple[Array, Array]:
    size = as_float(d.concentration)
    return size, size / jnp.minimum(as_float(d.rate), 1e100)


def negative_binomial_integral(d: Any, b: Array) -> Array:
    size, mean = _size_and_mean(d)
    counts = leading(np.arange(_TERMS + 3.0), mean.ndim)
    log_excess = jnp.log1p(mean / size)
    log_choose = jnp.cumsum(jnp.log(jnp.where(counts == 0, 1, (size + (counts - 1)) / counts.clip(1))), 0)
    log_head = log_choose - size * log_excess - counts * jnp.log1p(size / mean)
    constant = -(_LOG_2PI + log_excess) / 2 - _stirling_error(size)

    def log_mass(k: Array) -> Array:
        # Written so that nothing cancels, however large the size or the mean.
        sign = jnp.where(k > mean, 1.0, -1.0)
        growth = sign * jnp.log1p(sign * (k - mean) / (size + jnp.where(k > mean, mean, k)))
        shortfall = jnp.maximum((mean - k) / k * (size / (size + mean)), 1e-15 - 1)
        deviance = (size - 0.5) * growth + k * jnp.log1p(shortfall)
        return deviance + _stirling_series(size + k) - _stirling_series(k)

    return _sum_and_integrate(log_head, log_mass, constant, mean, mean * (1 + mean / size), jnp.inf, b)


def negative_binomial_peak(d: Any) -> Array:
    size, mean = _size_and_mean(d)
    mode = jnp.floor(jnp.maximum(mean * (size - 1) / size, 0))
    log_choose = log_rising(size, mode) - gammaln(mode + 1)
    return log_choose - size * jnp.log1p(mean / size) - mode * jnp.log1p(size / mean)


def _trials_and_logs(d: Any) -> tuple[Array, Array, Array]:
    """The trials, and the log probabilities of the rarer and of the commoner outcome."""
    success, failure = binomial_logs(d)
    rare = jnp.where(success < failure, success, failure)
    return lax.stop_gradient(as_float(d.total_count)), rare, jnp.log1p(-jnp.exp(rare))


def binomial_integral(d: Any, b: Array) -> Array:
    trials, log_rare, log_common = _trials_and_logs(d)
    counts = leading(np.arange(_TERMS + 3.0), len(d.batch_shape))
    ratios = jnp.where(counts == 0, 1, jnp.maximum(trials - counts + 1, 1) / counts.clip(1))
    log_head = jnp.cumsum(jnp.log(ratios), 0) + counts * log_rare + (trials - counts) * log_common
    log_head = jnp.where(counts > trials, -1e3, log_head)

    # Where the trials are too few to leave an integral, its window is empty and these only keep it finite.
    n = jnp.maximum(trials, _TERMS + 1)
    mean = n * jnp.exp(jnp.maximum(log_rare, -100))
    constant = _stirling_series(n) - (_LOG_2PI + log_common) / 2

    def log_mass(k: Array) -> Array:
        deviance = k * jnp.log(mean / k) - (n - k + 0.5) * jnp.log1p((mean - k) / (n - mean))
        return deviance - _stirling_series(k) - _stirling_series(n - k)

    last = jnp.maximum(trials - 1, 1)
    return _sum_and_integrate(log_head, log_mass, constant, mean, mean * (1 - mean / n), last, b)


def binomial_peak(d: Any) -> Array:
    trials, log_rare, log_common = _trials_and_logs(d)
    mode = jnp.floor((trials + 1) * jnp.exp(log_rare))
    log_choose = log_rising(trials - mode + 1, mode) - gammaln(mode + 1)
    return log_choose + mode * log_rare + (trials - mode) * log_common
