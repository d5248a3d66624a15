"""Adam, in short compiled stretches between which the caller may look, report or stop."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import compiled

STRETCH = 25

Feed = Callable[[int], Any]
"""Gives the random inputs of so many steps, as a pytree with the steps first."""


def descend(
    loss: Callable[[Array, Any], Array], start: np.ndarray, sizes: np.ndarray, feed: Feed = lambda steps: None
) -> Iterator[np.ndarray]:
    """Minimise `loss(point, inputs)`, a pytree, and give the point after each `STRETCH` of steps.

    There is one step for each of the `sizes`, whose number is a multiple of `STRETCH`.
    """
    import optax

    point, zeros = start, np.zeros_like(start)
    state = optax.ScaleByAdamState(np.int32(0), zeros, zeros)  # pyright: ignore[reportArgumentType]
    for stretch in sizes.reshape(-1, STRETCH):
        point, state = _stretch(loss, point, state, stretch, feed(STRETCH))
        yield point


def fading(size: float, steps: int) -> np.ndarray:
    """Step sizes that fall from this one to nearly nothing along a cosine."""
    return size * (1.02 + np.cos(np.linspace(0, np.pi, steps))) / 2.02


@compiled
def _stretch(loss: Any, point: Array, state: Any, sizes: Array, inputs: Any) -> tuple[Array, Any]:
    import optax

    def step(carried: tuple[Array, Any], given: tuple[Array, Any]) -> tuple[tuple[Array, Any], None]:
        point, state = carried
        slope = jax.grad(loss)(point, given[1])
        slope = jnp.where(jnp.abs(slope) < 1e150, slope, 0)
        # A fixed epsilon would stall a loss in small units.
        size = jnp.clip(jnp.maximum(jnp.abs(slope), jnp.sqrt(state.nu)).max(), 1e-140, 1)
        # A short memory lets the steps recover from the huge gradients of a poor start.
        direction, state = optax.scale_by_adam(b2=0.99, eps=1e-8 * size).update(slope, state)
        return (point - given[0] * direction, state), None  # pyright: ignore[reportOperatorIssue]

    return jax.lax.scan(step, (point, state), (sizes, inputs))[0]
