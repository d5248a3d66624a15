"""Adam (Kingma and Ba 2015), in short compiled stretches between which the caller may look, report or stop.

A loss is a pytree that is called as `loss(point, inputs)`, where the inputs are one step's random numbers or rows.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import PyTree, compiled
from postbayes._engines.runtime.parallel import in_threads
from postbayes._engines.runtime.progress import Tick

STRETCH = 25
"""The number of steps that `descend` takes at a time."""

Feed = Callable[[int], PyTree]
"""Gives the inputs of so many steps, with the steps along the first axis."""


class State(NamedTuple):
    """The iterate, the one before it, and Optax's running means of the gradient and its square."""

    point: PyTree
    previous: PyTree
    moments: PyTree


def initial_state(point: np.ndarray) -> State:
    """The state before any step."""
    import optax

    count: PyTree = np.int32(0)
    return State(point, point, optax.ScaleByAdamState(count, np.zeros_like(point), np.zeros_like(point)))


@compiled
def take_steps(
    loss: PyTree, state: State, step_sizes: Array, inputs: PyTree, *, guarded: bool = False
) -> tuple[State, Array, PyTree]:
    """Take one step for each step size. Gives the new state, the mean iterate and, if `guarded`, the losses.

    Ordinarily a coordinate whose gradient is not finite is left to its momentum, so that one of several problems
    side by side cannot stop the others. A `guarded` loss returns its value, in nats, and any other figure. A step
    that led out of its domain is taken back, and the value there is reported as NaN.
    """
    import optax

    def step(carry: tuple[State, Array], given: tuple[Array, PyTree]) -> tuple[tuple[State, Array], PyTree]:
        (point, previous, moments), total = carry
        step_size, step_inputs = given
        if guarded:
            (value, other), gradient = jax.value_and_grad(loss, has_aux=True)(point, step_inputs)
            is_finite = jnp.isfinite(value + jnp.vdot(gradient, gradient))
            point = jnp.where(is_finite, point, previous)
            gradient, step_size = jnp.where(is_finite, gradient, 0), jnp.where(is_finite, step_size, 0)
            report, epsilon = (jnp.where(is_finite, value, jnp.nan), other), 1e-8
        else:
            gradient, report = jax.grad(loss)(point, step_inputs), None
            gradient = jnp.where(jnp.abs(gradient) < 1e150, gradient, 0)
            # A fixed ε would stall a loss in small units.
            epsilon = 1e-8 * jnp.clip(jnp.maximum(jnp.abs(gradient), jnp.sqrt(moments.nu)).max(), 1e-140, 1)
        # The direction is m / (√v + ε). A short memory lets it recover from the huge gradients of a poor start.
        adam: PyTree = optax.scale_by_adam(b2=0.99, eps=epsilon)
        direction, moments = adam.update(gradient, moments)
        return (State(point - step_size * direction, point, moments), total + point), report

    (state, total), reports = jax.lax.scan(step, (state, jnp.zeros_like(state.point)), (step_sizes, inputs))
    return state, total / len(step_sizes), reports


def descend(
    loss: PyTree, start: np.ndarray, step_sizes: np.ndarray, feed: Feed = lambda steps: None
) -> Iterator[np.ndarray]:
    """Minimise a loss, and yield the point after each stretch. The step sizes must fill whole stretches."""
    state = initial_state(start)
    for sizes in step_sizes.reshape(-1, STRETCH):
        state, _, _ = take_steps(loss, state, sizes, feed(STRETCH))
        yield state.point


def finish_together(descents: list[Iterator[np.ndarray]], steps: int, tick: Tick) -> list[np.ndarray]:
    """The last points of several descents. Taking a stretch of each in turn lets progress show and Ctrl-C be heard."""
    points = []
    for taken in range(STRETCH, steps + 1, STRETCH):
        points = list(in_threads(next, descents))
        tick(taken / steps)
    return points


def cosine_decay(step_size: float, steps: int) -> np.ndarray:
    """Step sizes that fall from this one to nearly nothing along a cosine."""
    return step_size * (1.02 + np.cos(np.linspace(0, np.pi, steps))) / 2.02
