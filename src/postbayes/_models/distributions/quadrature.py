"""Numerical rules of fixed size that integrate or sum over any scalar distribution, from `log_prob` alone.

For a continuous distribution, the support is mapped to the real line, whose coordinate is called t. There a
search finds the mode, its width and how far the tails reach, and each side of the mode gets Gauss-Legendre nodes
on a sinh scale. A mixture gets such nodes for each of its components. No derivative passes through the search,
but the nodes move with the ends of the support.

For a discrete distribution, the counts at both ends are added, and those between are replaced by an integral.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import logsumexp
from jax.typing import ArrayLike
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import Transform

from postbayes._models.distributions.properties import bounds, log_density, smooth_log_mass, unwrap
from postbayes._models.distributions.special import (
    as_float,
    euler_maclaurin_weights,
    gauss_legendre,
    on_first_axis,
)

_GRID_REFINEMENTS = 22
_BISECTIONS = 15
_LOG_DISTANCE_RANGE = 72.0
"""The distances from a mode are sought between exp(−72) and exp(72)."""

_MAX_LISTED = 256
"""A fixed support with up to this many counts is simply listed."""

_RADIUS_WITHOUT_MOMENTS = 1e5
"""How many counts to look over when the distribution has no finite mean and variance."""


class Rule(NamedTuple):
    """A numerical rule: ∫ f(p(y)) dy ≈ Σ weight × exp(log_jacobian) × f(p), summed over the first axis.

    Attributes:
        log_p: The log density at the nodes, shaped (nodes, *batch).
        log_jacobian: The log of dy/dt there. It broadcasts to that shape.
        weight: The nodes' weights on the scale of t. It broadcasts likewise.
    """

    log_p: Array
    log_jacobian: Array
    weight: Array

    def log_integral(self, power: Array | float) -> Array:
        """The log of the integral of p^power."""
        log_p = jnp.where(jnp.isneginf(self.log_p), -1e30, self.log_p)
        log_terms = power * log_p + self.log_jacobian
        largest = lax.stop_gradient(log_terms.max(0))
        return largest + jnp.log((self.weight * jnp.exp(log_terms - largest)).sum(0))

    def log_normalised_integral(self, power: Array) -> Array:
        """The log of ∫ p^power / (∫ p)^power, in which the rule's error vanishes as the power tends to 1."""
        return self.log_integral(power) - power * self.log_integral(1.0)

    def mean_log_p(self) -> Array:
        """The mean of the log density, which is minus the entropy."""
        mass = self.weight * jnp.exp(self.log_p + self.log_jacobian)
        return jnp.where(mass > 0, mass * self.log_p, 0).sum(0) / mass.sum(0)


# Continuous distributions


class _Extent(NamedTuple):
    """Where the mass lies on the scale of t. Each field is shaped (components, *batch)."""

    mode: Array
    width: Array
    start: Array
    stop: Array


class _RealLine:
    """A distribution as a function of t, which is mapped to the support of its base and then transformed.

    With L and H the ends of that support, x = L + (H − L) sigmoid(t), L + exp(t), H − exp(−t) or loc + t,
    according to which of them are finite. That may differ between rows.
    """

    def __init__(self, distribution: Distribution) -> None:
        self.base, self.transforms = _base_and_transforms(distribution)
        self.mixture = _as_mixture(self.base)
        self.components = 1 if self.mixture is None else self.mixture.mixture_size

        low, high = map(as_float, bounds(self.base))
        self.has_low, self.has_high = jnp.isfinite(low), jnp.isfinite(high)
        self.has_both = self.has_low & self.has_high
        self.has_either = self.has_low | self.has_high
        self.low, self.high = jnp.where(self.has_low, low, 0.0), jnp.where(self.has_high, high, 0.0)
        self.length = jnp.where(self.has_both, self.high - self.low, 1.0)
        self.origin = _origin(self.base)

    def evaluate(self, t: Array) -> tuple[Array, Array]:
        """The log density and the log of dy/dt."""
        x, log_jacobian = self._to_support(t)
        return self._transform(x, as_float(self.base.log_prob(x)), log_jacobian)

    def evaluate_components(self, t: Array) -> tuple[Array, Array]:
        """Like `evaluate`, with each component at its own points: t is shaped (points, components, *batch)."""
        if self.mixture is None or self.components == 1:
            return self.evaluate(t)
        x, log_jacobian = self._to_support(t)
        every_pair = self.mixture.component_log_probs(x)
        log_p = jnp.moveaxis(jnp.diagonal(every_pair, axis1=1, axis2=-1), -1, 1)
        return self._transform(x, as_float(log_p), log_jacobian)

    def _to_support(self, t: Array) -> tuple[Array, Array]:
        """The point x of the base's support, and the log of dx/dt."""
        inwards = jnp.where(self.has_either, jnp.where(self.has_low, t, -t), 0.0)
        log_gap = jnp.where(self.has_both, jnp.log(self.length) - jax.nn.softplus(-inwards), inwards)
        gap = jnp.exp(log_gap)  # The distance from the finite end, or from the lower of two.
        x = jnp.where(self.has_high, self.high - gap, self.origin + t)
        x = jnp.where(self.has_low, self.low + gap, x)
        return x, jnp.where(self.has_both, 2 * log_gap - inwards - jnp.log(self.length), inwards)

    def _transform(self, x: Array, log_p: Array, log_jacobian: Array) -> tuple[Array, Array]:
        """Change the variable of the log density and of the log Jacobian from x to y."""
        for transform in self.transforms:
            transformed = jnp.asarray(transform(x))
            log_stretch = transform.log_abs_det_jacobian(x, transformed)
            x, log_p, log_jacobian = transformed, log_p - log_stretch, log_jacobian + log_stretch
        return log_p, log_jacobian


def _base_and_transforms(distribution: Distribution) -> tuple[Distribution, list[Transform]]:
    """A base and the transforms of it that give the distribution, whose own `support` may be too wide."""
    inherits_density = type(distribution).log_prob is dist.TransformedDistribution.log_prob
    if isinstance(distribution, dist.TransformedDistribution) and inherits_density:
        return unwrap(distribution.base_dist), distribution.transforms
    return distribution, []


def _as_mixture(distribution: Distribution) -> dist.MixtureSameFamily | dist.MixtureGeneral | None:
    """The distribution if it is one of NumPyro's mixtures, and otherwise None."""
    if type(distribution) is dist.MixtureSameFamily or type(distribution) is dist.MixtureGeneral:
        return distribution
    return None


def _origin(distribution: Distribution) -> ArrayLike:
    """The point that t = 0 stands for on an unbounded support: `loc` if there is one for each row, else 0."""
    loc = vars(distribution).get("loc")
    if isinstance(loc, Array | np.ndarray | float | int) and jnp.ndim(loc) <= len(distribution.batch_shape):
        return loc
    return 0.0


def quadrature_rule(distribution: Distribution, b: Array, *, fine: bool = False) -> Rule:
    """A rule that integrates both p and p^(1+b). Its first and last nodes are the outermost.

    Args:
        distribution: A scalar continuous distribution.
        b: The power, less 1.
        fine: Use more nodes, further into the tails, in order to check the usual rule.
    """
    line = _RealLine(distribution)
    limit = jnp.where(line.has_either, 230.0, 1e30)  # Beside an end of the support, t is a logarithm.
    depth = 40.0
    nodes_a_side = 40 if line.components == 1 else 64
    if fine:
        limit, depth, nodes_a_side = 1.3 * limit, 60.0, nodes_a_side * 5 // 2

    def log_integrands(t: Array) -> Array:
        """The logs of p dy/dt and of p^(1+b) dy/dt, stacked; -inf where they cannot be used."""
        log_p, log_jacobian = line.evaluate_components(t)
        values = jnp.stack([log_p + log_jacobian, (1 + b) * log_p + log_jacobian])
        is_usable = jnp.isfinite(values) & (jnp.abs(t) <= limit)
        return lax.stop_gradient(jnp.where(is_usable, values, -jnp.inf))

    shape = (line.components, *distribution.batch_shape)
    mode, at_mode = _find_mode(log_integrands, shape, limit)
    extent = _find_extent(log_integrands, mode, at_mode, depth)
    if fine:
        # Nodes that meet at a kink integrate it well, but miss its part of the second derivative unless
        # they move with it, as they do at t = 0. Meeting elsewhere exposes such a kink to the check.
        extent = extent._replace(mode=jnp.where(mode == 0, mode, mode + 0.4 * extent.width))
    t, weight = _place_nodes(extent, nodes_a_side)
    return Rule(*line.evaluate(t), weight)


def _find_mode(
    log_integrands: Callable[[Array], Array], shape: tuple[int, ...], limit: Array
) -> tuple[Array, Array]:
    """The mode of the first integrand within ±limit, and the value of both integrands there.

    A grid of seven points on the scale of arcsinh(t) is centred on the best point so far, and shrinks threefold.
    """
    offsets = on_first_axis(np.array([0, -1, 1, -2, 2, -3, 3]) / 3, len(shape))  # A tie stays in the middle.

    def refine(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        middle, _ = state
        grid = middle + offsets * (0.999 * jnp.arcsinh(limit) / 3.0**step)
        values = log_integrands(jnp.sinh(grid))
        best = values[0].argmax(0, keepdims=True)
        return jnp.take_along_axis(grid, best, 0)[0], jnp.take_along_axis(values, best[None], 1)

    initial = (jnp.zeros(shape), jnp.zeros((2, 1, *shape)))
    position, at_mode = lax.fori_loop(0, _GRID_REFINEMENTS, refine, initial)
    return jnp.sinh(position), at_mode


def _find_extent(
    log_integrands: Callable[[Array], Array], mode: Array, at_mode: Array, depth: float
) -> _Extent:
    """The mode's width, and the points beyond which both integrands are `depth` nats below their values there.

    The width is the distance to the nearer point at which they are half a nat down, so a Normal's is its sd. All
    four distances are found together, by bisection of their logs.
    """
    sides = on_first_axis(np.array([-1.0, 1.0, -1.0, 1.0]), mode.ndim)
    drops = on_first_axis(np.array([0.5, 0.5, depth, depth]), mode.ndim)

    def bisect(step: Array, log_distance: Array) -> Array:
        trial = log_distance + _LOG_DISTANCE_RANGE / 2.0**step
        is_inside = (log_integrands(mode + sides * jnp.exp(trial)) > at_mode - drops).any(0)
        return jnp.where(is_inside, trial, log_distance)

    initial = jnp.full((4, *mode.shape), -_LOG_DISTANCE_RANGE)
    distances = jnp.exp(lax.fori_loop(0, _BISECTIONS, bisect, initial))
    left_width, right_width, to_start, to_stop = distances
    return _Extent(mode, jnp.minimum(left_width, right_width), mode - to_start, mode + to_stop)


def _place_nodes(extent: _Extent, nodes_a_side: int) -> tuple[Array, Array]:
    """The nodes t = mode + width sinh(u) and their weights, with Gauss-Legendre nodes u on each side of 0.

    The nodes of every component span the mass of all. Both results are shaped (nodes, *batch).
    """
    mode, width = extent.mode, extent.width
    nodes, weights = (on_first_axis(vector, mode.ndim) for vector in gauss_legendre(nodes_a_side))
    left = jnp.arcsinh((extent.start.min(0) - mode) / width)
    right = jnp.arcsinh((extent.stop.max(0) - mode) / width)
    u = jnp.concatenate([left * nodes[::-1], right * nodes])
    t = mode + width * jnp.sinh(u)
    weight = jnp.concatenate([-left * weights, right * weights]) * width * jnp.cosh(u)

    if len(mode) > 1:
        # The components share each point smoothly, in proportion to (width² + (t − mode)²)⁻³, so that most of
        # it goes to the one whose nodes are densest there.
        log_claim = -3 * jnp.log(width**2 + (t - mode) ** 2)
        log_all_claims = -3 * jnp.log(width**2 + (t[:, :, None] - mode) ** 2)
        weight = weight * jnp.exp(log_claim - logsumexp(log_all_claims, 2))
    flat_shape = (math.prod(t.shape[:2]), *t.shape[2:])
    return t.reshape(flat_shape), weight.reshape(flat_shape)


# Discrete distributions


def sum_rule(distribution: Distribution, *, fine: bool = False) -> Rule:
    """A rule that takes every count if there are few, and else those at both ends and an integral between.

    Args:
        distribution: A scalar discrete distribution.
        fine: Use more terms and a wider window, in order to check the usual rule.
    """
    ndim = len(distribution.batch_shape)
    low, high = bounds(distribution)
    if isinstance(low, int) and isinstance(high, int) and high - low < _MAX_LISTED:
        log_p = log_density(distribution, on_first_axis(jnp.arange(low, high + 1), ndim))
        return Rule(as_float(log_p), jnp.zeros(()), jnp.ones(()))

    terms, nodes, widening = (128, 320, 4.0) if fine else (64, 128, 1.0)
    first, last = lax.stop_gradient(_count_window(distribution, widening))
    counts, weights = _ends_and_integral(first, last, terms, nodes)

    # A row whose window holds fewer counts than the rule has nodes lists them instead.
    span = last - first
    steps = on_first_axis(np.arange(float(len(counts))), ndim)
    is_short = span < len(counts)
    counts = jnp.where(is_short, first + jnp.minimum(steps, span), counts)
    weights = jnp.where(is_short, steps <= span, weights)
    return Rule(smooth_log_mass(distribution, counts), jnp.zeros(()), weights)


def _ends_and_integral(first: Array, last: Array, terms: int, nodes: int) -> tuple[Array, Array]:
    """Real counts and weights that sum from `first` to `last`: `terms` at each end, and `nodes` between.

    The integral's nodes crowd towards both ends, where the mass may change fastest. They are
    k = first − ½ + length × sigmoid(s), with s at Gauss-Legendre nodes between ±logit(terms / length).
    """
    span, ndim = last - first, first.ndim
    steps = on_first_axis(np.arange(terms + 3.0), ndim)
    end_weights = on_first_axis(euler_maclaurin_weights(terms), ndim)
    end_weights = jnp.broadcast_to(end_weights, (len(steps), *span.shape))

    unit_nodes, unit_weights = (on_first_axis(vector, ndim) for vector in gauss_legendre(nodes))
    length = jnp.maximum(span, 2 * len(steps) + nodes) + 1
    largest_logit = jnp.log(length / terms - 1)
    fraction = jax.nn.sigmoid(largest_logit * (2 * unit_nodes - 1))
    middle = first - 0.5 + length * fraction
    middle_weights = 2 * largest_logit * unit_weights * length * fraction * (1 - fraction)

    counts = jnp.concatenate([first + steps, middle, last - steps])
    return counts, jnp.concatenate([end_weights, middle_weights, end_weights])


def _count_window(distribution: Distribution, widening: float) -> tuple[Array, Array]:
    """The first and last counts that matter, each with the batch shape."""
    low, high = map(as_float, bounds(distribution))
    try:
        mean, variance = as_float(distribution.mean), as_float(distribution.variance)
    except NotImplementedError:
        mean = variance = as_float(jnp.nan)
    has_moments = jnp.isfinite(mean + variance)

    # The sd covers a tail like a Normal's. Variance / mean is the scale of a tail like a gamma's.
    sd = jnp.sqrt(jnp.maximum(variance, 0))
    origin = jnp.where(jnp.isfinite(low), low, mean - sd)
    dispersion = variance / jnp.maximum(mean - origin, 1e-100)
    radius = widening * jnp.where(has_moments, 12 * sd + 40 * dispersion + 40, _RADIUS_WITHOUT_MOMENTS)

    middle = jnp.where(has_moments, mean, jnp.clip(0.0, low, high))
    first = jnp.maximum(jnp.floor(middle - radius), low)
    last = jnp.minimum(jnp.ceil(middle + radius), high)
    return jnp.broadcast_to(first, distribution.batch_shape), jnp.broadcast_to(last, distribution.batch_shape)
