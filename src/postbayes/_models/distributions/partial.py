"""Distributions that are known only in part: one that can only be simulated, and one without its constant."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution, constraints

from postbayes._errors import ModelError


class Simulated(Distribution):
    """One observation of a simulator.

    `function(key, params)` takes the key as two 32-bit numbers. It is None if it cannot be compiled.
    """

    pytree_data_fields = ("function", "params")
    support = constraints.real  # pyright: ignore[reportAssignmentType, reportIncompatibleMethodOverride]

    def __init__(self, function: Any, params: Any, event: tuple[int, ...]) -> None:
        self.function, self.params = function, params
        super().__init__(event_shape=event, validate_args=False)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        if self.function is None:
            raise ModelError(
                "This needs a simulator that is written in jax.numpy, and this one runs in NumPy."
            )
        keys = jax.random.split(key, math.prod(sample_shape)) if sample_shape else key[None]
        found = jax.vmap(self.function, (0, None))(jax.random.key_data(keys), self.params)
        return found.reshape((*sample_shape, *self.event_shape))

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        raise ModelError("This needs a density, and a Simulator has none.")

    def exists(self) -> None:
        """A simulator is a distribution at any parameters."""


@dataclass(frozen=True)
class Range:
    """The values that each coordinate can take: those between two bounds, in steps if `step` is not 0."""

    low: float = -math.inf
    high: float = math.inf
    step: int = 0


class Unscaled(Distribution):
    """One observation of a density that lacks its normalising constant.

    `function(params, y)` is its logarithm. `probes` holds pairs of points, far and very far from the data.
    """

    pytree_data_fields = ("function", "params", "probes")
    pytree_aux_fields = ("range",)

    def __init__(self, function: Any, params: Any, probes: Any, range: Range, event: tuple[int, ...]) -> None:
        self.function, self.params, self.probes, self.range = function, params, probes, range
        super().__init__(event_shape=event, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:  # pyright: ignore[reportIncompatibleVariableOverride]
        kind = constraints.integer_interval if self.range.step else constraints.interval
        return kind(self.range.low, self.range.high)

    def log_unscaled(self, y: Array) -> Array:
        """The log density of each observation, up to a term that depends on the parameters alone."""
        rows = jnp.asarray(y, dtype=int if self.range.step else float).reshape(-1, *self.event_shape)
        found = jax.vmap(self.function, (None, 0))(self.params, rows)
        if math.isfinite(self.range.low) or math.isfinite(self.range.high):
            outside = (rows < self.range.low) | (rows > self.range.high)
            found = found + jnp.where(outside.reshape(len(rows), -1).any(axis=1), -jnp.inf, 0)
        return found.reshape(y.shape[: y.ndim - len(self.event_shape)])

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        raise ModelError("This needs the normalising constant, which an Unnormalised model lacks.")

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        raise ModelError("An Unnormalised model cannot simulate new rows.")

    def exists(self) -> Array | None:
        """False if the density is seen to grow without limit, as a Normal one does at a negative precision."""
        if not len(self.probes):
            return None
        far, farther = self.log_unscaled(self.probes).T
        return ~jnp.any(farther - far > 1e3)
