"""The beta-binomial distribution with n trials and the shapes α and β, and its closed forms.

The sum of powers and the tail areas are both sums over a range of counts. Its terms near both ends are added one by
one and the rest are integrated, so a row costs the same however many trials it has.
"""

# NumPyro's parameters are arrays, but its annotations say that they may be tuples or complex numbers.
# pyright: reportArgumentType=false, reportOperatorIssue=false

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import gammaln
from numpyro.distributions import constraints

from postbayes._models.distributions.integrals import SUMMED_EFFORT
from postbayes._models.distributions.properties import ClosedForms, TailAreas, register
from postbayes._models.distributions.special import (
    as_float,
    by_forward_mode,
    euler_maclaurin_weights,
    gauss_legendre,
    log_rising,
    stirling_series,
)

_END_TERMS = 13
"""The integral leaves out so many counts at each end. Three more are listed for its correction."""

_LISTED = _END_TERMS + 3
_NODES = 40
_DEPTH = 21.0
"""The integral ends where the terms have fallen by about this many nats."""


class BetaBinomialLogits(dist.Distribution):
    """A beta-binomial by the log odds of its mean share and by its precision α + β, which has no part in the mean."""

    arg_constraints = {  # noqa: RUF012
        "logits": constraints.real,
        "precision": constraints.positive,
        "total_count": constraints.nonnegative_integer,
    }

    def __init__(
        self, logits: Array, precision: Array, total_count: Array, *, validate_args: bool = False
    ) -> None:
        self.logits, self.precision, self.total_count = logits, precision, total_count
        shape = jnp.broadcast_shapes(*map(jnp.shape, (logits, precision, total_count)))
        super().__init__(shape, validate_args=validate_args)

    @property
    def support(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return constraints.integer_interval(0, self.total_count)

    @property
    def concentration1(self) -> Array:
        return jax.nn.sigmoid(self.logits) * self.precision

    @property
    def concentration0(self) -> Array:
        return jax.nn.sigmoid(-self.logits) * self.precision

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self.total_count * jax.nn.sigmoid(self.logits), self.batch_shape)

    @property
    def variance(self) -> Array:
        inflation = (self.total_count + self.precision) / (1 + self.precision)
        return self.mean * jax.nn.sigmoid(-self.logits) * inflation

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        beta_key, binomial_key = jax.random.split(key)
        shape = sample_shape + self.batch_shape
        # One gamma sampler for both shapes, and JAX's binomial one, are the quickest to compile.
        shapes = jnp.stack(
            [jnp.broadcast_to(own, shape) for own in (self.concentration1, self.concentration0)]
        )
        log_successes, log_failures = jax.random.loggamma(beta_key, shapes)
        chance = jax.nn.sigmoid(log_successes - log_failures)
        return jax.random.binomial(binomial_key, self.total_count, chance, shape).astype(int)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return _log_mass(self, as_float(value))


class _Shapes(NamedTuple):
    """The parameters, as floats."""

    n: Array
    alpha: Array
    beta: Array

    @classmethod
    def of(cls, distribution: Any) -> Self:
        trials = lax.stop_gradient(as_float(distribution.total_count))
        return cls(trials, as_float(distribution.concentration1), as_float(distribution.concentration0))

    def log_mass(self, k: Array) -> Array:
        """The log of C(n, k) B(α + k, β + n − k) / B(α, β), as rising factorials."""
        n, alpha, beta = self
        log_choose = gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
        # One call for all three compiles in a third of the time.
        pairs = jnp.stack(jnp.broadcast_arrays(alpha, beta, alpha + beta, k, n - k, n))
        successes, failures, trials = log_rising(pairs[:3], pairs[3:])
        return log_choose + successes + failures - trials


def _log_mass(distribution: Any, y: Array) -> Array:
    return _Shapes.of(distribution).log_mass(y)


def _log_peak(distribution: Any) -> Array:
    """The largest log mass. It is at an end, or at (n + 1) (α − 1) / (α + β − 2) rounded down."""
    n, alpha, beta = shapes = _Shapes(*jnp.broadcast_arrays(*_Shapes.of(distribution)))
    inner = jnp.floor((n + 1) * (alpha - 1) / jnp.maximum(alpha + beta - 2, 1e-9)).clip(0, n)
    return shapes.log_mass(jnp.stack([0 * n, inner, n])).max(axis=0)


def _log_power_sum(distribution: Any, b: Array) -> Array:
    """The log of Σ p^(1+b)."""

    def of_shapes(n: Array, alpha: Array, beta: Array, power: Array) -> Array:
        return jnp.log(_sum_up_to(_Shapes(n, alpha, beta), n, power))

    return by_forward_mode(of_shapes)(*_Shapes.of(distribution), 1 + b)


def _tails(distribution: Any, y: Array) -> TailAreas:
    """The tail areas. That on the far side from the mean is summed, by counting failures if it is the upper one."""
    n, alpha, beta = shapes = _Shapes.of(distribution)
    count = jnp.floor(y).clip(0, n)
    is_low = count * (alpha + beta) < n * alpha
    mirrored = _Shapes(n, jnp.where(is_low, alpha, beta), jnp.where(is_low, beta, alpha))
    outer = _sum_up_to(mirrored, jnp.where(is_low, count, n - count), 1.0)
    mass = jnp.exp(shapes.log_mass(count))
    inner = 1 - outer + mass
    return jnp.where(is_low, outer, inner), jnp.where(is_low, inner, outer) - mass * (y > count)


def _sum_up_to(shapes: _Shapes, last: Array, power: Array | float) -> Array:
    """Σ p(k)^power over k from 0 to `last`."""
    has_long_range = jnp.any(shapes.n >= 2 * _LISTED)
    last, *parameters = jnp.broadcast_arrays(last, *shapes)
    shapes = _Shapes(*parameters)
    total, log_mass_reached = _sum_of_ends(shapes, last, power)
    return total + lax.cond(
        has_long_range,
        lambda: _integral_between_ends(shapes, last, power, log_mass_reached),
        lambda: jnp.zeros_like(total),
    )


def _sum_of_ends(shapes: _Shapes, last: Array, power: Array | float) -> tuple[Array, Array]:
    """The terms near both ends, which in a short range are all; and log p(`_LISTED`) if the range is long.

    p(k + 1) / p(k) = (n − k) (α + k) / ((k + 1) (β + n − k − 1)). Downwards, k counts failures and the shapes swap.
    """
    n, alpha, beta = shapes
    first, own, other = jnp.stack([0 * n, n - last]), jnp.stack([alpha, beta]), jnp.stack([beta, alpha])
    is_short = last < 2 * _LISTED
    lengths = jnp.stack([jnp.floor(last / 2) + 1, jnp.ceil(last / 2)])

    def add_term(
        carry: tuple[Array, Array], step_and_weight: tuple[Any, Any]
    ) -> tuple[tuple[Array, Array], None]:
        (total, log_mass), (step, weight) = carry, step_and_weight
        total += jnp.where(is_short, step < lengths, weight) * jnp.exp(power * log_mass)
        has_next = step + 1 < lengths
        k = first + step
        left = jnp.maximum(n - k, 1)
        ratio = left * (own + k) / ((k + 1) * (other + (left - 1)))
        return (total, log_mass + jnp.log(jnp.where(has_next, ratio, 1))), None

    at_ends = shapes.log_mass(jnp.stack([0 * n, last]))
    terms = np.arange(float(_LISTED)), euler_maclaurin_weights(_END_TERMS)
    (totals, log_masses), _ = lax.scan(add_term, (jnp.zeros_like(at_ends), at_ends), terms)
    return totals.sum(axis=0), log_masses[0]


def _integral_between_ends(
    shapes: _Shapes, last: Array, power: Array | float, log_mass_reached: Array
) -> Array:
    """∫ p(k)^power dk over the counts that `_sum_of_ends` leaves, on the scale u = logit((k + ½) / (last + 1))."""
    is_long = last >= 2 * _LISTED
    # A short range has no integral, and these floors only keep its terms finite.
    last, shapes = jnp.maximum(last, 2 * _LISTED), shapes._replace(n=jnp.maximum(shapes.n, 2 * _LISTED))
    start, width = lax.stop_gradient(_window(shapes, last, power))
    constant = jnp.where(
        is_long, log_mass_reached - _stirling_log_mass(shapes, jnp.asarray(_LISTED * 1.0)), -jnp.inf
    )

    def add_node(total: Array, node_and_weight: tuple[Any, Any]) -> tuple[Array, None]:
        node, weight = node_and_weight
        share = jax.nn.sigmoid(start + width * node)
        log_mass = constant + _stirling_log_mass(shapes, (last + 1) * share - 0.5)
        return total + weight * share * (1 - share) * jnp.exp(power * jnp.maximum(log_mass, -1e4)), None

    mean_term, _ = lax.scan(add_node, jnp.zeros_like(constant), gauss_legendre(_NODES))
    return (last + 1) * width * mean_term


def _stirling_log_mass(shapes: _Shapes, k: Array) -> Array:
    """The log mass but for a constant, at a real count that is 8 or more from both 0 and n.

    It is the sum of log Γ(j + a) − log Γ(j + 1) over the successes and the failures, each with its count j and its
    shape a. The logs are taken relative to a + 1, so that nothing cancels under a huge precision.
    """
    n, alpha, beta = shapes
    j, a = jnp.stack(jnp.broadcast_arrays(k, n - k)), jnp.stack([alpha, beta])
    log_rise = (j + a - 0.5) * jnp.log1p((j - 1) / (a + 1)) + j * jnp.log1p(a) + stirling_series(j + a)
    return jnp.sum(log_rise - (j + 0.5) * jnp.log1p(j) - stirling_series(j + 1), axis=0)


def _window(shapes: _Shapes, last: Array, power: Array | float) -> tuple[Array, Array]:
    """The start and the width of the integral in u.

    The successes and the failures are each bounded as a gamma variable of shape c is: its power has fallen by c d nats
    at exp(−d − √(2d)) and at 1 + d + √(2d) times its mean. A range that ends below the mean is measured from its end.
    """
    n, alpha, beta = shapes
    precision = alpha + beta
    successes = jnp.minimum(n * alpha / precision, last)
    anchors = jnp.stack([successes, n - successes])
    gamma_shapes = jnp.stack([alpha, beta]) * (n - 1) / (n + precision)
    below = _DEPTH / jnp.maximum(power * (gamma_shapes - 1) + 1, 1e-3)
    above = _DEPTH / (power * gamma_shapes)
    least, most = anchors * jnp.exp(-below - jnp.sqrt(2 * below)), anchors * (1 + above + jnp.sqrt(2 * above))
    ends = jnp.stack([jnp.maximum(least[0], n - most[1]), jnp.minimum(most[0], n - least[1])])
    ends = ends.clip(_END_TERMS - 0.5, last - _END_TERMS + 0.5)
    start, stop = jnp.log((ends + 0.5) / (last + 0.5 - ends))
    return start, jnp.maximum(stop - start, 0)


register(
    [dist.BetaBinomial, BetaBinomialLogits],
    ClosedForms(
        log_density=_log_mass,
        log_peak=_log_peak,
        log_power_integral=_log_power_sum,
        integral_effort=SUMMED_EFFORT,
        tails=_tails,
        has_slow_tails=True,
    ),
)
