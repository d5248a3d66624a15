"""The part of a bound model that JAX compiles: a map from a flat vector to priors, values and rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, Unit

Blocks = dict[str, Any]
"""Arrays by name."""

EXISTS = "the density exists"
"""The key of a log prior that is −∞ where the rows have no distribution, and 0 elsewhere."""


class Site(NamedTuple):
    """Observed rows, and their distribution, whose parameters broadcast against them."""

    distribution: Distribution
    y: Array

    @classmethod
    def of_log_density(cls, log_density: Array) -> Self:
        """The site of rows of which only the log density is known."""
        log_density = jnp.asarray(log_density, dtype=float)
        return cls(Unit(log_density), jnp.zeros((*log_density.shape, 0)))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the rows, without that of one observation."""
        return self.y.shape[: self.y.ndim - len(self.distribution.event_shape)]


class State(NamedTuple):
    """A model at one value of its parameters.

    Attributes:
        log_priors: Each block's log prior, as the user wrote it. Other keys belong to no block.
        log_jacobians: What the change to unconstrained coordinates adds, for each block.
        values: The parameters and derived quantities, on the user's scale.
        sites: The observations.
        theta: The vector itself, once the state has come through a `CompiledModel`.
    """

    log_priors: Blocks
    log_jacobians: Blocks
    values: Blocks
    sites: tuple[Site, ...]
    theta: Any = None


class CompiledModel(eqx.Module):
    """A map from a flat unconstrained vector to a `State`.

    Attributes:
        function: A pytree that maps the unconstrained blocks to a `State`.
        layout: The name and shape of each block in the vector.
        fixed: Blocks that are held at a value and have no prior.
    """

    function: Callable[[Blocks], State]
    layout: tuple[tuple[str, tuple[int, ...]], ...] = eqx.field(static=True)
    fixed: Blocks = eqx.field(default_factory=dict)

    def __call__(self, theta: Array) -> State:
        return self.function(self.split(theta) | self.fixed)._replace(theta=theta)

    def log_prior(self, theta: Array) -> Array | float:
        """The log prior density of the vector, Jacobian included."""
        state = self(theta)
        terms = [*state.log_priors.items(), *state.log_jacobians.items()]
        return sum(term for name, term in terms if name not in self.fixed)

    @property
    def size(self) -> int:
        """The length of the vector."""
        return sum(math.prod(shape) for _, shape in self.layout)

    def split(self, theta: Any) -> Blocks:
        """Cut a vector into its blocks."""
        blocks, start = {}, 0
        for name, shape in self.layout:
            end = start + math.prod(shape)
            blocks[name] = theta[start:end].reshape(shape)
            start = end
        return blocks


def in_user_units(block: str) -> str:
    """Where `State.values` has a block in the user's units, if under its own name it has something else."""
    return f"{block}:reported"


def element_names(
    name: str, shape: tuple[int, ...], labels: Sequence[Sequence[str]] | None = None
) -> list[str]:
    """A name for each element of an array, as in `b[0]`, `b[1]`, …, and the bare name for a scalar."""
    if not shape:
        return [name]
    axes = labels or [[str(position) for position in range(length)] for length in shape]
    names = []
    for element in np.ndindex(shape):
        subscripts = [axis[int(position)] for axis, position in zip(axes, element, strict=False)]
        names.append(f"{name}[{', '.join(subscripts)}]")
    return names
