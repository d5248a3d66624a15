"""The closed forms of NumPyro's discrete distributions, family by family.

Throughout, p is the mass function, k is a count, and δ is the error of Stirling's formula. The sums Σ p^(1+b)
over unbounded counts have a fixed cost for any mean. The Poisson's is a polynomial for small means and an
asymptotic series for large ones. The negative binomial's and the binomial's add their first terms and integrate
the rest, with the mass function extended to real counts.

Several log densities replace NumPyro's, which are slow over many rows and draws, or have a wrong derivative at a
logit of exactly 0, where an optimiser may well start.
"""

# NumPyro's parameters are arrays, but its annotations say that they may be tuples or complex numbers.
# pyright: reportArgumentType=false, reportOperatorIssue=false

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import gammainc, gammaincc, gammaln, logsumexp, xlogy
from numpyro.distributions.discrete import ZeroInflatedLogits, ZeroInflatedProbs

from postbayes._models.distributions.integrals import SUMMED_EFFORT, log_peak, log_power_integral
from postbayes._models.distributions.properties import (
    ClosedForms,
    TailAreas,
    fisher_feature,
    innermost,
    log_density,
    register,
    tails,
)
from postbayes._models.distributions.special import (
    LOG_2PI,
    as_float,
    euler_maclaurin_weights,
    gauss_legendre,
    incomplete_beta_pair,
    log_rising,
    on_first_axis,
    safe_log,
    softplus,
    stirling_error,
    stirling_series,
)

Bernoulli = dist.BernoulliLogits | dist.BernoulliProbs
Binomial = dist.BinomialLogits | dist.BinomialProbs
Categorical = dist.CategoricalLogits | dist.CategoricalProbs
Geometric = dist.GeometricLogits | dist.GeometricProbs

NEGATIVE_BINOMIALS = (
    dist.NegativeBinomial2,
    dist.GammaPoisson,
    dist.NegativeBinomialLogits,
    dist.NegativeBinomialProbs,
)

_POISSON_SWITCH = 16.0
"""The mean at which the Poisson's sum passes from a polynomial to an asymptotic series."""

_POISSON_TERMS = 48
_HEAD_TERMS = 32
_TAIL_NODES = 40
_TAIL_DEPTH = 21.0
"""The integral over the tail ends where the terms have fallen by about this many nats."""


# The Poisson


def _poisson_log_peak(poisson: dist.Poisson) -> Array:
    """The log mass at the mode, which is the mean rounded down."""
    mean = as_float(poisson.rate)
    mode = jnp.floor(mean)
    return xlogy(mode, mean) - mean - gammaln(mode + 1)


def _poisson_log_sum(poisson: dist.Poisson, b: Array) -> Array:
    """The log of Σ p^ν = exp(−νμ) Σ (μ^k / k!)^ν, with ν = 1 + b and the mean μ.

    The second sum is the normalising constant of the Conway-Maxwell-Poisson distribution.
    """
    mean, power = as_float(poisson.rate), 1 + b
    log_mean = safe_log(mean)
    is_small = mean < _POISSON_SWITCH

    # A small mean: a polynomial in (μ / switch)^ν. The scaling keeps the coefficients, which rows share, in range.
    log_switch = math.log(_POISSON_SWITCH)
    log_terms = np.array([k * log_switch - math.lgamma(k + 1) for k in range(_POISSON_TERMS)])
    coefficients = jnp.exp(power * log_terms)
    x = jnp.exp(power * jnp.where(is_small, log_mean - log_switch, 0.0))
    polynomial = jnp.polyval(coefficients[::-1], x, unroll=_POISSON_TERMS)

    # A large mean: Σ p^ν ≈ (2πμ)^(−b/2) ν^(−½) (1 + (ν² − 1)(z/24 + c₂z² + c₃z³ + c₄z⁴)), with z = 1/(νμ).
    # This is Gaunt, Iyengar, Olde Daalhuis and Simsek's expansion of that constant.
    z = 1 / (power * jnp.where(is_small, _POISSON_SWITCH, mean))
    square = power**2
    c2 = (square + 23) / 1152
    c3 = (11237 + square * (5 * square - 298)) / 414720
    c4 = (2482411 + square * (square * (5 * square - 1887) - 241041)) / 39813120
    series = 1 + (square - 1) * z * (1 / 24 + z * (c2 + z * (c3 + z * c4)))

    log_factor = jnp.where(is_small, -power * mean, -b / 2 * (LOG_2PI + log_mean) - jnp.log1p(b) / 2)
    return log_factor + jnp.log(jnp.where(is_small, polynomial, series))


def _poisson_tails(poisson: dist.Poisson, y: Array) -> TailAreas:
    """The tail areas, which are incomplete gamma functions of the mean."""
    mean = as_float(poisson.rate)
    return gammaincc(jnp.floor(y) + 1, mean), gammainc(jnp.ceil(y), mean)


register(
    [dist.Poisson],
    ClosedForms(
        log_peak=_poisson_log_peak,
        log_power_integral=_poisson_log_sum,
        tails=_poisson_tails,
        has_slow_tails=True,
        fisher_features=lambda poisson: [fisher_feature(2 * jnp.sqrt(poisson.rate))],
    ),
)


# The sum that the negative binomial and the binomial share


class _Tail(NamedTuple):
    """A mass function at real counts k beyond the head: log p(k) = constant + varying(k) − ½ log k.

    Attributes:
        constant: The part that is free of k.
        varying: The rest.
        mean: The mean of the whole distribution.
        variance: The variance of the whole distribution.
        last: The count at which the integral must stop.
    """

    constant: Array
    varying: Callable[[Array], Array]
    mean: Array
    variance: Array
    last: Array | float


def _head_counts(ndim: int) -> np.ndarray:
    """The first counts, whose terms are added one by one, in front of `ndim` batch axes."""
    return on_first_axis(np.arange(_HEAD_TERMS + 3.0), ndim)


def _log_head_and_tail(log_head: Array, tail: _Tail, b: Array) -> Array:
    """The log of Σ p^(1+b), from the log mass at `_head_counts` and an integral over the log count beyond."""
    power = 1 + b
    head_weights = on_first_axis(euler_maclaurin_weights(_HEAD_TERMS), log_head.ndim - 1)
    head = (head_weights * jnp.exp(power * log_head)).sum(0)
    start, width = lax.stop_gradient(_tail_window(tail, power))

    def add_node(total: Array, weight_and_node: tuple[Any, Any]) -> tuple[Array, None]:
        weight, node = weight_and_node
        log_count = start + width * node
        log_mass = tail.varying(jnp.exp(log_count)) - log_count / 2
        return total + weight * jnp.exp(power * log_mass + log_count), None

    # One node at a time, so that no array holds every node of every row and draw.
    nodes, weights = gauss_legendre(_TAIL_NODES)
    mean_term, _ = lax.scan(add_node, jnp.zeros_like(width), (weights, nodes))
    return jnp.log(head + jnp.exp(power * tail.constant) * width * mean_term)


def _tail_window(tail: _Tail, power: Array) -> tuple[Array, Array]:
    """The start and the width of the integral, on the scale of the log count.

    They are those of a gamma density with the same moments. At u = log(k / mean), its power has fallen by about
    c (eᵘ − 1 − u) nats, with c near power × shape. That exceeds c d below u = −d − √(2d), and above
    eᵘ = 1 + d + √(2d).
    """
    shape = tail.mean / tail.variance * tail.mean
    below = _TAIL_DEPTH / jnp.maximum(power * (shape - 1) + 1, 1e-3)
    above = _TAIL_DEPTH / (power * shape)
    start = jnp.maximum(jnp.log(tail.mean) - below - jnp.sqrt(2 * below), math.log(_HEAD_TERMS - 0.5))
    stop = jnp.log(jnp.minimum(tail.mean * (1 + above + jnp.sqrt(2 * above)), tail.last))
    return start, jnp.maximum(stop - start, 0.0)


# The negative binomial, with size r and mean μ: p(k) = Γ(r + k) / (Γ(r) k!) (1 + μ/r)^(−r) (1 + r/μ)^(−k)


def _size_and_mean(distribution: dist.GammaPoisson) -> tuple[Array, Array]:
    """The size and the mean, which is kept above 0."""
    size = as_float(distribution.concentration)
    return size, size / jnp.minimum(as_float(distribution.rate), 1e100)


def _negative_binomial_log_mass(distribution: dist.GammaPoisson, y: Array) -> Array:
    """The log mass, in terms of NumPyro's rate r/μ."""
    size, rate = as_float(distribution.concentration), as_float(distribution.rate)
    count_term = y * jnp.log1p(jnp.where(y == 0, 0.0, rate))
    return log_rising(size, y) - gammaln(y + 1) - size * jnp.log1p(1 / rate) - count_term


def _negative_binomial_log_peak(distribution: dist.GammaPoisson) -> Array:
    """The log mass at the mode, which is μ (r − 1) / r rounded down, or 0."""
    size, mean = _size_and_mean(distribution)
    mode = jnp.floor(jnp.maximum(mean * (size - 1) / size, 0))
    log_choose = log_rising(size, mode) - gammaln(mode + 1)
    return log_choose - size * jnp.log1p(mean / size) - mode * jnp.log1p(size / mean)


def _negative_binomial_log_sum(distribution: dist.GammaPoisson, b: Array) -> Array:
    """The log of Σ p^(1+b).

    In the tail, Stirling's formula gives

        log p(k) = (r − ½) log((r + k)/(r + μ)) + k log(μ (r + k) / (k (r + μ))) + δ(r + k) − δ(k)
                   − ½ log(2π (1 + μ/r)) − δ(r) − ½ log k.
    """
    size, mean = _size_and_mean(distribution)
    counts = _head_counts(mean.ndim)
    log_dispersion = jnp.log1p(mean / size)
    ratios = jnp.where(counts == 0, 1, (size + (counts - 1)) / counts.clip(1))
    log_choose = jnp.cumsum(jnp.log(ratios), 0)
    log_head = log_choose - size * log_dispersion - counts * jnp.log1p(size / mean)

    def varying(k: Array) -> Array:
        # Both logs are written with log1p so that nothing cancels, however large the size or the mean.
        sign = jnp.where(k > mean, 1.0, -1.0)
        first_log = sign * jnp.log1p(sign * (k - mean) / (size + jnp.where(k > mean, mean, k)))
        second_log = jnp.log1p(jnp.maximum((mean - k) / k * (size / (size + mean)), 1e-15 - 1))
        return (size - 0.5) * first_log + k * second_log + stirling_series(size + k) - stirling_series(k)

    constant = -(LOG_2PI + log_dispersion) / 2 - stirling_error(size)
    variance = mean * (1 + mean / size)
    return _log_head_and_tail(log_head, _Tail(constant, varying, mean, variance, last=jnp.inf), b)


def _negative_binomial_tails(distribution: dist.GammaPoisson, y: Array) -> TailAreas:
    """The tail areas I_x(r, y + 1) and I_(1−x)(y, r) at x = r / (r + μ); I is the incomplete beta function."""
    size, rate = distribution.concentration, as_float(distribution.rate)
    return incomplete_beta_pair(
        (size, jnp.floor(y) + 1, 1 / (1 + 1 / rate)), (jnp.ceil(y), size, 1 / (1 + rate))
    )


def _negative_binomial_fisher_features(distribution: dist.GammaPoisson) -> list[Array]:
    """The features of the mean, whose information is 1 / variance, and of the size, which is orthogonal to it.

    The size's information is E[ψ′(r) − ψ′(r + y)] − μ / (r (μ + r)). With G(t) = E exp(−ty), that is

        ∫ t exp(−rt) (t (1 − G(t)) / (1 − exp(−t)) + exp(−μt) − 1) d log t,

    which the trapezoid rule takes in steps of ½ in log(rt).
    """
    size = jnp.asarray(distribution.concentration)
    mean = size / distribution.rate
    mu, r = lax.stop_gradient(mean), lax.stop_gradient(size)
    rt = on_first_axis(np.exp(np.arange(-14, 3.8, 0.5)), mu.ndim)
    t = rt / r
    decay = -jnp.expm1(-t)
    bracket = -t * jnp.expm1(-r * jnp.log1p(mu * decay / r)) / decay + jnp.expm1(-mu * t)
    about_size = 0.5 * jnp.sum(t * jnp.exp(-rt) * bracket, axis=0)
    return [fisher_feature(mean, 1 / (mu + mu**2 / r)), fisher_feature(size, jnp.maximum(about_size, 0))]


register(
    NEGATIVE_BINOMIALS,
    ClosedForms(
        log_density=_negative_binomial_log_mass,
        log_peak=_negative_binomial_log_peak,
        log_power_integral=_negative_binomial_log_sum,
        integral_effort=SUMMED_EFFORT,
        tails=_negative_binomial_tails,
        has_slow_tails=True,
    ),
)
register(
    [dist.NegativeBinomial2, dist.GammaPoisson],
    ClosedForms(fisher_features=_negative_binomial_fisher_features, fisher_effort=20),
)


# The Bernoulli, and the binomial with n trials


def _log_success_and_failure(distribution: Any) -> tuple[Array, Array]:
    """The log probabilities of success and of failure, both finite, for any class with `probs` or `logits`."""
    if "logits" in distribution.arg_constraints:
        logits = jnp.clip(as_float(distribution.logits), -700, 700)
        log_success = -jax.nn.softplus(-logits)
        return log_success, log_success - logits
    probs = as_float(distribution.probs)
    return safe_log(probs), safe_log(1 - probs)


def _bernoulli_log_mass(bernoulli: dist.BernoulliLogits, y: Array) -> Array:
    """The log mass, which is log sigmoid(logit) at 1 and log sigmoid(−logit) at 0."""
    return -softplus((1 - 2 * y) * bernoulli.logits)


def _bernoulli_log_sum(bernoulli: Bernoulli, b: Array) -> Array:
    """The log of Σ p^(1+b), which has two terms."""
    log_success, log_failure = _log_success_and_failure(bernoulli)
    return jnp.logaddexp((1 + b) * log_success, (1 + b) * log_failure)


def _bernoulli_tails(bernoulli: Bernoulli, y: Array) -> TailAreas:
    """The areas P(Y ≤ 0) and P(Y ≥ 1). The ends of the support decide all others."""
    log_success, log_failure = _log_success_and_failure(bernoulli)
    return jnp.exp(log_failure), jnp.exp(log_success)


def _log_choose(trials: Array, y: Array) -> Array:
    """The log of the binomial coefficient."""
    return gammaln(trials + 1) - gammaln(y + 1) - gammaln(trials - y + 1)


def _binomial_log_mass(binomial: dist.BinomialLogits, y: Array) -> Array:
    """The log mass, log C(n, y) + y logit − n log(1 + exp(logit))."""
    trials = as_float(binomial.total_count)
    return _log_choose(trials, y) + y * binomial.logits - trials * softplus(binomial.logits)


def _count_rarer_outcome(binomial: Binomial) -> tuple[Array, Array, Array]:
    """The trials, and the log probabilities of the rarer and of the commoner outcome.

    Counting the rarer outcome changes neither the peak nor the sum, and keeps the mass away from k = n.
    """
    log_success, log_failure = _log_success_and_failure(binomial)
    log_rare = jnp.where(log_success < log_failure, log_success, log_failure)
    return lax.stop_gradient(as_float(binomial.total_count)), log_rare, jnp.log1p(-jnp.exp(log_rare))


def _binomial_log_peak(binomial: Binomial) -> Array:
    """The log mass at the mode, which is (n + 1) times the probability, rounded down."""
    trials, log_rare, log_common = _count_rarer_outcome(binomial)
    mode = jnp.floor((trials + 1) * jnp.exp(log_rare))
    log_choose = log_rising(trials - mode + 1, mode) - gammaln(mode + 1)
    return log_choose + mode * log_rare + (trials - mode) * log_common


def _binomial_log_sum(binomial: Binomial, b: Array) -> Array:
    """The log of Σ p^(1+b).

    In the tail, with the mean μ, Stirling's formula gives

        log p(k) = k log(μ/k) − (n − k + ½) log((n − k)/(n − μ)) − δ(k) − δ(n − k)
                   + δ(n) − ½ log(2π (1 − μ/n)) − ½ log k.
    """
    trials, log_rare, log_common = _count_rarer_outcome(binomial)
    counts = _head_counts(len(binomial.batch_shape))
    ratios = jnp.where(counts == 0, 1, jnp.maximum(trials - counts + 1, 1) / counts.clip(1))
    log_head = jnp.cumsum(jnp.log(ratios), 0) + counts * log_rare + (trials - counts) * log_common
    log_head = jnp.where(counts > trials, -1e3, log_head)

    # Where the trials are too few to leave a tail, its window is empty and these floors only keep it finite.
    n = jnp.maximum(trials, _HEAD_TERMS + 1)
    mean = n * jnp.exp(jnp.maximum(log_rare, -100))

    def varying(k: Array) -> Array:
        log_ratio = k * jnp.log(mean / k) - (n - k + 0.5) * jnp.log1p((mean - k) / (n - mean))
        return log_ratio - stirling_series(k) - stirling_series(n - k)

    constant = stirling_series(n) - (LOG_2PI + log_common) / 2
    variance = mean * (1 - mean / n)
    tail = _Tail(constant, varying, mean, variance, last=jnp.maximum(trials - 1, 1))
    return _log_head_and_tail(log_head, tail, b)


def _binomial_tails(binomial: Binomial, y: Array) -> TailAreas:
    """The tail areas I_failure(n − y, y + 1) and I_success(y, n − y + 1)."""
    success, failure = map(jnp.exp, _log_success_and_failure(binomial))
    trials, below, above = binomial.total_count, jnp.floor(y), jnp.ceil(y)
    return incomplete_beta_pair((trials - below, below + 1, failure), (above, trials - above + 1, success))


def _binomial_fisher_features(distribution: Bernoulli | Binomial) -> list[Array]:
    """The feature for the information n π (1 − π) about the logit, or n / (π (1 − π)) about the probability π."""
    trials, probs = getattr(distribution, "total_count", 1), jnp.asarray(distribution.probs)
    if "logits" in distribution.arg_constraints:
        return [fisher_feature(distribution.logits, trials * probs * (1 - probs))]
    return [fisher_feature(probs, trials / jnp.maximum(probs * (1 - probs), 1e-300))]


register(
    [dist.BernoulliLogits, dist.BernoulliProbs],
    ClosedForms(
        log_peak=lambda bernoulli: jnp.maximum(*_log_success_and_failure(bernoulli)),
        log_power_integral=_bernoulli_log_sum,
        tails=_bernoulli_tails,
        fisher_features=_binomial_fisher_features,
    ),
)
register(
    [dist.BinomialLogits, dist.BinomialProbs],
    ClosedForms(
        log_peak=_binomial_log_peak,
        log_power_integral=_binomial_log_sum,
        integral_effort=SUMMED_EFFORT,
        tails=_binomial_tails,
        has_slow_tails=True,
        fisher_features=_binomial_fisher_features,
    ),
)
register([dist.BernoulliLogits], ClosedForms(log_density=_bernoulli_log_mass))
register([dist.BinomialLogits], ClosedForms(log_density=_binomial_log_mass))


# The categorical and the discrete uniform


def _category_log_probs(categorical: Categorical) -> Array:
    """The log probability of each category, kept finite so that derivatives are."""
    if type(categorical) is dist.CategoricalLogits:
        return jnp.maximum(jax.nn.log_softmax(as_float(categorical.logits)), -700)
    return safe_log(as_float(categorical.probs))


def _categorical_fisher_features(categorical: Categorical) -> list[Array]:
    """The features 2√p of all the categories, since the information is Σ dp² / p."""
    return [2 * jnp.sqrt(categorical.probs + 1e-300)]


def _uniform_log_mass(uniform: dist.DiscreteUniform) -> Array:
    """The log mass that all the counts share."""
    return -jnp.log(as_float(uniform.high - uniform.low + 1))


register(
    [dist.CategoricalLogits, dist.CategoricalProbs, dist.OrderedLogistic],
    ClosedForms(
        log_peak=lambda categorical: _category_log_probs(categorical).max(-1),
        log_power_integral=lambda categorical, b: logsumexp((1 + b) * _category_log_probs(categorical), -1),
        has_mean=False,
    ),
)
register(
    [dist.CategoricalLogits, dist.CategoricalProbs], ClosedForms(fisher_features=_categorical_fisher_features)
)
register(
    [dist.DiscreteUniform],
    ClosedForms(
        log_peak=_uniform_log_mass, log_power_integral=lambda uniform, b: b * _uniform_log_mass(uniform)
    ),
)


# The geometric, which counts the failures before a success: p(k) = success × failure^k


def _geometric_log_sum(geometric: Geometric, b: Array) -> Array:
    """The log of Σ p^(1+b) = success^(1+b) / (1 − failure^(1+b)).

    The divisor needs a log of failure that keeps its relative precision when success is rare.
    """
    if type(geometric) is dist.GeometricLogits:
        logits = as_float(geometric.logits)
        log_success, log_failure = -jax.nn.softplus(-logits), -jax.nn.softplus(logits)
    else:
        probs = as_float(geometric.probs)
        log_success, log_failure = jnp.log(probs), jnp.log1p(-jnp.minimum(probs, 1 - 1e-16))
    return (1 + b) * log_success - jnp.log(-jnp.expm1((1 + b) * log_failure))


def _geometric_tails(geometric: Geometric, y: Array) -> TailAreas:
    """The tail areas 1 − failure^(y+1) and failure^y."""
    log_failure = jnp.log1p(-as_float(geometric.probs))
    return -jnp.expm1((jnp.floor(y) + 1) * log_failure), jnp.exp(jnp.ceil(y) * log_failure)


register(
    [dist.GeometricLogits, dist.GeometricProbs],
    ClosedForms(
        log_peak=lambda geometric: _log_success_and_failure(geometric)[0],
        log_power_integral=_geometric_log_sum,
        tails=_geometric_tails,
    ),
)


# Zero inflation of a base q with the gate g: p(k) = g [k = 0] + (1 − g) q(k)


def _zero_inflated_log_peak(inflated: ZeroInflatedProbs) -> Array:
    """The log mass at 0 or at the base's mode, whichever is larger."""
    at_base_mode = jnp.log1p(-as_float(inflated.gate)) + log_peak(inflated.base_dist)
    return jnp.maximum(log_density(inflated, 0), at_base_mode)


def _zero_inflated_log_sum(inflated: ZeroInflatedProbs, b: Array) -> Array:
    """The log of Σ p^(1+b) = (1 − g)^(1+b) Σ q^(1+b) + p(0)^(1+b) − ((1 − g) q(0))^(1+b)."""
    gate, power = as_float(inflated.gate), 1 + b
    log_base_share = safe_log(1 - gate)
    log_base_sum = power * log_base_share + log_power_integral(inflated.base_dist, b)
    log_base_zero = log_base_share + log_density(innermost(inflated.base_dist), jnp.zeros((), int))
    log_zero = safe_log(gate + jnp.exp(log_base_zero))
    gain_at_zero = jnp.exp(power * log_zero) - jnp.exp(power * log_base_zero)
    return jnp.log(jnp.exp(log_base_sum) + gain_at_zero)


def _zero_inflated_tails(inflated: ZeroInflatedProbs, y: Array) -> TailAreas | None:
    """The tail areas, or None if the base has none."""
    base_areas = tails(inflated.base_dist, y)
    if base_areas is None:
        return None
    (lower, upper), gate = base_areas, as_float(inflated.gate)
    return gate * (y >= 0) + (1 - gate) * lower, gate * (y <= 0) + (1 - gate) * upper


ZERO_INFLATED = ClosedForms(
    log_peak=_zero_inflated_log_peak,
    log_power_integral=_zero_inflated_log_sum,
    integrates=lambda inflated: inflated.base_dist,
    tails=_zero_inflated_tails,
)
"""The formulas of any class that has a `gate` and a `base_dist`."""

register([ZeroInflatedProbs, ZeroInflatedLogits, dist.ZeroInflatedPoisson], ZERO_INFLATED)
