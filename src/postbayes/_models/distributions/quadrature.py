"""A quadrature rule of fixed size for any scalar continuous distribution, found from `log_prob` alone.

The support is mapped to the real line. There a search finds the mode, its width and how far the tails reach,
and each side of the mode gets Gauss-Legendre nodes on a sinh scale. A mixture gets such nodes for each of its
components. No derivative passes through the search, but the nodes move with the ends of the support.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import logsumexp

from postbayes._models.distributions.counts import gauss_legendre
from postbayes._models.distributions.structure import as_float, bounds, leading, unwrap

# From points on the real line to the log density and the log of dy/dt.
Chart = Callable[[Array], tuple[Array, Array]]


class Rule(NamedTuple):
    """Nodes along the first axis: the integral of f(p) is the sum of `weight * exp(log_step) * f(p)`."""

    log_p: Array
    log_step: Array
    weight: Array

    def log_integral(self, power: Array | float) -> Array:
        """The log of the integral of p^power."""
        log_p = jnp.where(jnp.isneginf(self.log_p), -1e30, self.log_p)
        terms = power * log_p + self.log_step
        top = lax.stop_gradient(terms.max(0))
        return top + jnp.log((self.weight * jnp.exp(terms - top)).sum(0))

    def mean_log_p(self) -> Array:
        """The mean of the log density, which is minus the entropy."""
        mass = self.weight * jnp.exp(self.log_p + self.log_step)
        return jnp.where(mass > 0, mass * self.log_p, 0).sum(0) / mass.sum(0)


def quadrature_rule(distribution: Any, b: Array, *, fine: bool = False) -> Rule:
    """Nodes that integrate both p and p^(1+b). The first and the last are the outermost.

    Args:
        distribution: A scalar continuous distribution.
        b: The power, less 1.
        fine: Use more nodes, further into the tails, in order to check the usual rule.
    """
    base, transforms = _untransformed(distribution)
    batch = distribution.batch_shape
    parts = base.mixture_size if type(base) in (dist.MixtureSameFamily, dist.MixtureGeneral) else 1
    low, high = (as_float(each) for each in bounds(base))
    place = _placement(base, low, high)

    def chart(t: Array, log_prob: Callable[[Array], Array]) -> tuple[Array, Array]:
        x, log_step = place(t)
        log_p = as_float(log_prob(x))
        for transform in transforms:
            x, before = transform(x), x
            stretch = transform.log_abs_det_jacobian(before, x)
            log_p, log_step = log_p - stretch, log_step + stretch
        return log_p, log_step

    def each_part(x: Array) -> Array:
        if parts == 1:
            return base.log_prob(x)
        return jnp.moveaxis(jnp.diagonal(base.component_log_probs(x), axis1=1, axis2=-1), -1, 1)

    reach = jnp.where(jnp.isfinite(low) | jnp.isfinite(high), 230.0, 1e30) * (1.3 if fine else 1.0)
    mode, width, start, stop = _search(
        lambda t: lax.stop_gradient(chart(t, each_part)),
        (parts, *batch),
        lax.stop_gradient(reach),
        lax.stop_gradient(b),
        depth=60.0 if fine else 40.0,
    )
    if fine:
        # Nodes that meet at a kink integrate it well, but miss its part of the second derivative unless
        # they move with it, as they do at t = 0. Meeting elsewhere exposes such a kink to the check.
        mode = jnp.where(mode == 0, mode, mode + 0.4 * width)
    count = (40 if parts == 1 else 64) * (5 if fine else 2) // 2
    t, weight = _spread(mode, width, start.min(0), stop.max(0), count)
    return Rule(*chart(t, base.log_prob), weight)


def _untransformed(distribution: Any) -> tuple[Any, list[Any]]:
    """A base and the transforms of it that give the distribution, whose own `support` may be too wide."""
    if type(distribution).log_prob is dist.TransformedDistribution.log_prob:
        return unwrap(distribution.base_dist), distribution.transforms
    return distribution, []


def _placement(base: Any, low: Array, high: Array) -> Chart:
    """The map from the real line onto the support, with the log of its slope."""
    has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
    both, either = has_low & has_high, has_low | has_high
    low, high = jnp.where(has_low, low, 0.0), jnp.where(has_high, high, 0.0)
    length = jnp.where(both, high - low, 1.0)
    loc = vars(base).get("loc")
    origin = loc if isinstance(loc, (Array, np.ndarray, float, int)) else 0.0
    if jnp.ndim(origin) > len(base.batch_shape):
        origin = 0.0

    def place(t: Array) -> tuple[Array, Array]:
        s = jnp.where(either, jnp.where(has_low, t, -t), 0.0)
        log_gap = jnp.where(both, jnp.log(length) - jax.nn.softplus(-s), s)
        gap = jnp.exp(log_gap)
        x = jnp.where(has_low, low + gap, jnp.where(has_high, high - gap, origin + t))
        return x, jnp.where(both, 2 * log_gap - s - jnp.log(length), s)

    return place


def _search(
    chart: Chart, shape: tuple[int, ...], reach: Array, b: Array, depth: float
) -> tuple[Array, Array, Array, Array]:
    """The mode of the mass, its width, and the points beyond which p and p^(1+b) are `depth` nats down."""

    def heights(t: Array) -> Array:
        log_p, log_step = chart(t)
        both = jnp.stack([log_p + log_step, (1 + b) * log_p + log_step])
        return jnp.where(jnp.isfinite(both) & (jnp.abs(t) <= reach), both, -jnp.inf)

    offsets = leading(np.array([0, -1, 1, -2, 2, -3, 3]) / 3, len(shape))  # a tie stays in the middle

    def zoom(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        grid = state[0] + offsets * (0.999 * jnp.arcsinh(reach) / 3.0**step)
        values = heights(jnp.sinh(grid))
        best = values[0].argmax(0, keepdims=True)
        return jnp.take_along_axis(grid, best, 0)[0], jnp.take_along_axis(values, best[None], 1)

    position, top = lax.fori_loop(0, 22, zoom, (jnp.zeros(shape), jnp.zeros((2, 1, *shape))))
    mode = jnp.sinh(position)

    sides = leading(np.array([-1.0, 1.0, -1.0, 1.0]), len(shape))
    drops = leading(np.array([0.5, 0.5, depth, depth]), len(shape))

    def bisect(step: Array, log_distance: Array) -> Array:
        trial = log_distance + 72.0 / 2.0**step
        inside = (heights(mode + sides * jnp.exp(trial)) > top - drops).any(0)
        return jnp.where(inside, trial, log_distance)

    distance = jnp.exp(lax.fori_loop(0, 15, bisect, jnp.full((4, *shape), -72.0)))
    width = jnp.minimum(distance[0], distance[1])
    return mode, width, mode - distance[2], mode + distance[3]


def _spread(mode: Array, width: Array, start: Array, stop: Array, count: int) -> tuple[Array, Array]:
    """Nodes from `start` to `stop` and their weights: `count` on each side of the mode of each part."""
    nodes, weights = (leading(each, mode.ndim) for each in gauss_legendre(count))
    left, right = jnp.arcsinh((start - mode) / width), jnp.arcsinh((stop - mode) / width)
    u = jnp.concatenate([left * nodes[::-1], right * nodes])
    t = mode + width * jnp.sinh(u)
    weight = jnp.concatenate([-left * weights, right * weights]) * width * jnp.cosh(u)
    if len(mode) > 1:
        # The parts share each point smoothly, and most goes to the one whose nodes are densest there.
        claims = -3 * jnp.log(width**2 + (t[:, :, None] - mode) ** 2)
        weight = weight * jnp.exp(-3 * jnp.log(width**2 + (t - mode) ** 2) - logsumexp(claims, 2))
    flat = (math.prod(t.shape[:2]), *t.shape[2:])
    return t.reshape(flat), weight.reshape(flat)
