"""Distributions with a mass of their own at 0, and the positive counts that a hurdle model puts beside it.

With the gate g and the base q, p(y) = g [y = 0] + (1 − g) q(y). If q has no mass at 0 that is a hurdle model, and
otherwise it is zero inflation.
"""

# NumPyro's parameters are arrays, but its annotations say that they may be tuples or complex numbers.
# pyright: reportArgumentType=false, reportOperatorIssue=false, reportIncompatibleMethodOverride=false

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from postbayes._models.distributions.discrete import ZERO_INFLATED
from postbayes._models.distributions.integrals import log_peak, log_power_integral
from postbayes._models.distributions.properties import ClosedForms, TailAreas, log_density, register, tails
from postbayes._models.distributions.special import as_float, safe_log

# Counts above 0


class PositiveCounts(Distribution):
    """The counts of `base_dist` given that they are above 0: p(k) = q(k) / (1 − q(0))."""

    pytree_data_fields = ("base_dist",)
    support = constraints.positive_integer  # pyright: ignore[reportAssignmentType]

    def __init__(self, base_dist: Any) -> None:
        self.base_dist = base_dist
        super().__init__(base_dist.batch_shape, validate_args=False)

    @property
    def log_base_zero(self) -> Array:
        """log q(0), with all its digits when that is near 0."""
        raise NotImplementedError

    @property
    def base_positive(self) -> Array:
        """1 − q(0)."""
        return -jnp.expm1(self.log_base_zero)

    @property
    def mean(self) -> Array:
        return self.base_dist.mean / self.base_positive

    @property
    def variance(self) -> Array:
        # E y² = mean × (μ + σ² / μ), where μ and σ² are the base's. The floor holds where μ is lost beside 1.
        base_mean = self.base_dist.mean
        return self.mean * jnp.maximum(base_mean + self.base_dist.variance / base_mean - self.mean, 1e-15)

    def log_prob(self, value: ArrayLike, intermediates: object = None) -> Array:
        return log_density(self, value)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Take the count for the events of a process in (0, 1). Draw the time of the first, and count the rest."""
        time_key, rate_key, count_key = jax.random.split(key, 3)
        level = jax.random.uniform(time_key, sample_shape + self.batch_shape)
        cumulative_hazard = -jnp.log1p(-level * self.base_positive)
        return 1 + jax.random.poisson(
            count_key, jnp.maximum(self._later_mean(rate_key, cumulative_hazard), 0)
        )

    def _later_mean(self, key: Array, cumulative_hazard: Array) -> Array:
        """The Poisson mean of the later events, if the first came at this cumulative hazard."""
        raise NotImplementedError


class PositivePoisson(PositiveCounts):
    """Poisson counts above 0."""

    @property
    def log_base_zero(self) -> Array:
        return -as_float(self.base_dist.rate)

    def _later_mean(self, key: Array, cumulative_hazard: Array) -> Array:
        return self.base_dist.rate - cumulative_hazard


class PositiveNegativeBinomial(PositiveCounts):
    """Negative binomial counts above 0. The base is Poisson, with a mean that is Gamma(size, rate)."""

    @property
    def log_base_zero(self) -> Array:
        return -self.base_dist.concentration * jnp.log1p(1 / as_float(self.base_dist.rate))

    def _later_mean(self, key: Array, cumulative_hazard: Array) -> Array:
        # The hazard is size × log(1 + t / rate). After one event at t the mean is Gamma(size + 1, rate + t).
        size, rate = self.base_dist.concentration, self.base_dist.rate
        time = rate * jnp.expm1(cumulative_hazard / size)
        return jax.random.gamma(key, size + 1, time.shape) / (rate + time) * (1 - time)


def _positive_log_mass(counts: PositiveCounts, y: Array) -> Array:
    return log_density(counts.base_dist, y) - jnp.log(counts.base_positive)


def _positive_log_peak(counts: PositiveCounts) -> Array:
    """The log mass at the base's mode, or at 1 if that mode is 0."""
    at_one = log_density(counts.base_dist, 1.0)
    at_mode = jnp.where(at_one > counts.log_base_zero, log_peak(counts.base_dist), at_one)
    return at_mode - jnp.log(counts.base_positive)


def _positive_log_sum(counts: PositiveCounts, b: Array) -> Array:
    """The log of Σ p^(1+b) = (Σ q^(1+b) − q(0)^(1+b)) / (1 − q(0))^(1+b).

    The difference cancels at a tiny mean. There the sum is held by its bounds, p(1)^(1+b) and 1, which close in.
    """
    power, log_base_sum = 1 + b, log_power_integral(counts.base_dist, b)
    log_rest = log_base_sum + safe_log(-jnp.expm1(power * counts.log_base_zero - log_base_sum))
    log_rest = jnp.maximum(log_rest, power * log_density(counts.base_dist, 1.0))
    return jnp.minimum(log_rest - power * jnp.log(counts.base_positive), 0)


def _positive_tails(counts: PositiveCounts, y: Array) -> TailAreas:
    lower, upper = tails(counts.base_dist, y)  # pyright: ignore[reportGeneralTypeIssues]
    return (lower - jnp.exp(counts.log_base_zero)) / counts.base_positive, upper / counts.base_positive


register(
    [PositivePoisson, PositiveNegativeBinomial],
    ClosedForms(
        log_density=_positive_log_mass,
        log_peak=_positive_log_peak,
        log_power_integral=_positive_log_sum,
        integrates=lambda counts: counts.base_dist,
        tails=_positive_tails,
        has_slow_tails=True,
    ),
)


def positive_counts(counts: Distribution) -> PositiveCounts:
    """Poisson or negative binomial counts, given that they are above 0."""
    return PositivePoisson(counts) if isinstance(counts, dist.Poisson) else PositiveNegativeBinomial(counts)


# A mass at 0


class WithZeros(Distribution):
    """A 0 with the probability `gate`, and otherwise a value of `base_dist`."""

    pytree_data_fields = ("base_dist", "gate")

    def __init__(self, base_dist: Any, gate: Array) -> None:
        self.base_dist, self.gate = base_dist, gate
        super().__init__(jnp.broadcast_shapes(base_dist.batch_shape, jnp.shape(gate)), validate_args=False)

    @property
    def zero_mass(self) -> Array:
        """P(y = 0)."""
        return self.gate

    @property
    def positive(self) -> Distribution:
        """The distribution of y, given that it is above 0."""
        return self.base_dist

    @property
    def mean(self) -> Array:
        return (1 - self.gate) * self.base_dist.mean

    @property
    def variance(self) -> Array:
        return (1 - self.gate) * (self.base_dist.variance + self.gate * self.base_dist.mean**2)

    def log_prob(self, value: ArrayLike, intermediates: object = None) -> Array:
        return log_density(self, value)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        gate_key, base_key = jax.random.split(key)
        is_zero = jax.random.uniform(gate_key, sample_shape + self.batch_shape) < self.gate
        return jnp.where(is_zero, 0, self.base_dist.expand(self.batch_shape).sample(base_key, sample_shape))


class HurdleAmounts(WithZeros):
    """Zeros beside positive amounts. Its log density is a log probability at 0."""

    support = constraints.nonnegative  # pyright: ignore[reportAssignmentType]


class HurdleCounts(WithZeros):
    """Zeros beside `PositiveCounts`."""

    support = constraints.nonnegative_integer  # pyright: ignore[reportAssignmentType]


class InflatedCounts(WithZeros):
    """Extra zeros beside Poisson or negative binomial counts."""

    support = constraints.nonnegative_integer  # pyright: ignore[reportAssignmentType]

    @property
    def zero_mass(self) -> Array:
        return self.gate + (1 - self.gate) * jnp.exp(self.positive.log_base_zero)

    @property
    def positive(self) -> PositiveCounts:
        return positive_counts(self.base_dist)


def _hurdle_log_density(hurdle: WithZeros, y: Array) -> Array:
    is_zero = y == 0
    of_positive = log_density(hurdle.base_dist, jnp.where(is_zero, 1.0, y))
    if jnp.ndim(hurdle.gate):
        return safe_log(jnp.where(is_zero, hurdle.gate, 1 - hurdle.gate)) + jnp.where(is_zero, 0, of_positive)
    return jnp.where(is_zero, safe_log(hurdle.gate), safe_log(1 - hurdle.gate) + of_positive)


def _inflated_log_mass(inflated: InflatedCounts, y: Array) -> Array:
    is_zero, gate, log_base = y == 0, inflated.gate, log_density(inflated.base_dist, y)
    factor = jnp.where(is_zero, gate + (1 - gate) * jnp.exp(log_base), 1 - gate)
    return safe_log(factor) + jnp.where(is_zero, 0, log_base)


def _amounts_log_integral(hurdle: HurdleAmounts, b: Array) -> Array:
    """The log of the density's part, (1 − g)^(1+b) ∫ q^(1+b)."""
    return (1 + b) * safe_log(1 - hurdle.gate) + log_power_integral(hurdle.base_dist, b)


register([HurdleCounts], replace(ZERO_INFLATED, log_density=_hurdle_log_density, has_slow_tails=True))
register([InflatedCounts], replace(ZERO_INFLATED, log_density=_inflated_log_mass, has_slow_tails=True))
register(
    [HurdleAmounts],
    replace(
        ZERO_INFLATED,
        log_density=_hurdle_log_density,
        log_peak=lambda hurdle: safe_log(1 - hurdle.gate) + log_peak(hurdle.base_dist),
        log_power_integral=_amounts_log_integral,
        has_mass=lambda hurdle, y: y == 0,
        log_mass_sum=lambda hurdle, b: (1 + b) * safe_log(hurdle.gate),
        has_slow_tails=True,
    ),
)
