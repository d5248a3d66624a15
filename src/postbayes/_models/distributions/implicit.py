"""Distributions with no density to evaluate: one that can only be simulated, and one that lacks its constant."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from postbayes._errors import ModelError

Params = Any
"""A pytree of parameters, which is only passed on to the model's function."""

_MAX_GROWTH = 1e3
"""A log density that gains more nats than this between two probes is taken to grow without limit."""


class Simulated(Distribution):
    """The distribution of one observation of a simulator.

    Attributes:
        function: A pytree that simulates one observation as `function(key, params)`, and takes the key as two
            32-bit numbers. It is None if the simulator cannot be compiled.
        params: The simulator's parameters.
    """

    pytree_data_fields = ("function", "params")
    support = constraints.real  # pyright: ignore[reportAssignmentType, reportIncompatibleMethodOverride]

    def __init__(
        self, function: Callable[[Array, Params], Array] | None, params: Params, event: tuple[int, ...]
    ) -> None:
        self.function, self.params = function, params
        super().__init__(event_shape=event, validate_args=False)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        if self.function is None:
            raise ModelError(
                "This needs a simulator that is written in jax.numpy, and this one runs in NumPy."
            )
        assert key is not None
        keys = jax.random.split(key, math.prod(sample_shape)) if sample_shape else key[None]
        observations = jax.vmap(self.function, (0, None))(jax.random.key_data(keys), self.params)
        return observations.reshape((*sample_shape, *self.event_shape))

    def log_prob(self, value: ArrayLike, intermediates: object = None) -> Array:
        raise ModelError("This needs a density, and a Simulator has none.")

    def exists(self) -> None:
        """Whether the parameters give a distribution. None means that there is nothing to check."""


@dataclass(frozen=True)
class Range:
    """The values that each coordinate can take: those between two bounds, in steps if `step` is not 0."""

    low: float = -math.inf
    high: float = math.inf
    step: int = 0


class Unscaled(Distribution):
    """The distribution of one observation, given by a density that lacks its normalising constant.

    Attributes:
        function: A pytree that gives the log of that density as `function(params, y)`.
        params: The density's parameters.
        probes: Pairs of points, far and very far from the data, shaped (pairs, 2, *event).
        range: The values that each coordinate can take.
    """

    pytree_data_fields = ("function", "params", "probes")
    pytree_aux_fields = ("range",)

    def __init__(
        self,
        function: Callable[[Params, Array], Array],
        params: Params,
        probes: Array | np.ndarray,
        range: Range,
        event: tuple[int, ...],
    ) -> None:
        self.function, self.params, self.probes, self.range = function, params, probes, range
        super().__init__(event_shape=event, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:  # pyright: ignore[reportIncompatibleVariableOverride]
        interval = constraints.integer_interval if self.range.step else constraints.interval
        return interval(self.range.low, self.range.high)

    def log_unscaled(self, y: Array | np.ndarray) -> Array:
        """The log density of each observation, up to a term that depends on the parameters alone."""
        dtype = int if self.range.step else float
        rows = jnp.asarray(y, dtype=dtype).reshape(-1, *self.event_shape)
        log_p = jax.vmap(self.function, (None, 0))(self.params, rows)
        if math.isfinite(self.range.low) or math.isfinite(self.range.high):
            is_outside = (rows < self.range.low) | (rows > self.range.high)
            log_p = log_p + jnp.where(is_outside.reshape(len(rows), -1).any(axis=1), -jnp.inf, 0)
        return log_p.reshape(y.shape[: y.ndim - len(self.event_shape)])

    def log_prob(self, value: ArrayLike, intermediates: object = None) -> Array:
        raise ModelError("This needs the normalising constant, which an Unnormalised model lacks.")

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        raise ModelError("An Unnormalised model cannot simulate new rows.")

    def exists(self) -> Array | None:
        """Whether the parameters give a distribution, or None if there are no probes to check it with.

        They do not if the density is seen to grow without limit, as a Normal one does at a negative precision.
        """
        if not len(self.probes):
            return None
        far, very_far = self.log_unscaled(self.probes).T
        return ~jnp.any(very_far - far > _MAX_GROWTH)
