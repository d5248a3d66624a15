r"""Sums of a Gaussian kernel over all pairs of points on a line, in time proportional to the points.

The kernel is a convolution of two bumps: $e^{-(x-y)^2/2} = \sqrt{2/\pi} \int e^{-(x-t)^2} e^{-(y-t)^2} dt$. On a
grid of t, each point touches only a few cells. Wide gaps between the points are first closed up, so a grid of
fixed length holds them however far apart they lie. Each of the three constants errs by under 1e-13 a pair.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

_STEP = 0.39
"""The trapezoid rule's relative error is 2 exp(−π² / 2 step²)."""
_CELLS = 29
"""A bump is cut off at half as many steps."""
_WIDEST_GAP = 20 * _STEP
"""The kernel vanishes over this distance."""


def kernel_sums(x: Array, weights: Array, y: Array) -> tuple[Array, Array]:
    """Σᵢⱼ wᵢ wⱼ k(xᵢ, xⱼ), and Σᵢ wᵢ k(xᵢ, y) for each y. The points are vectors, in bandwidths."""
    points = jnp.concatenate([x, y])
    fixed = jax.lax.stop_gradient(points)
    order = jnp.argsort(fixed, stable=False)
    gaps = jnp.minimum(jnp.diff(fixed[order], prepend=fixed[order[:1]]), _WIDEST_GAP)
    places = jnp.zeros_like(fixed).at[order].set(jnp.cumsum(gaps), unique_indices=True)

    first = jnp.round(places / _STEP)
    offsets = places - _STEP * first + (points - fixed)  # The last term is 0, and carries the derivatives.
    bumps = jnp.exp(-((offsets[:, None] - _STEP * (jnp.arange(_CELLS) - _CELLS // 2)) ** 2))

    first, count = first.astype(int), len(x)
    empty = jnp.zeros(round(_WIDEST_GAP / _STEP) * len(points) + _CELLS)
    windows = jax.lax.ScatterDimensionNumbers((1,), (), (0,))
    grid = jax.lax.scatter_add(
        empty, first[:count, None], weights[:, None] * bumps[:count], windows, mode="clip"
    )
    seen = jax.vmap(lambda at: jax.lax.dynamic_slice_in_dim(grid, at, _CELLS))(first[count:])
    factor = _STEP * math.sqrt(2 / math.pi)
    return factor * (grid @ grid), factor * jnp.sum(seen * bumps[count:], axis=1)
