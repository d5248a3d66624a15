"""The map from named weights and one standardised row to a network's outputs, and the prior on the weights."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.freezing import freeze
from postbayes._errors import ModelError, plural
from postbayes._models.compiled import Blocks

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "silu": jax.nn.silu,
}

Layers = Callable[[Blocks, Array], Array]
"""A pytree that maps the weights and one row to a vector of outputs."""


class Perceptron(eqx.Module):
    """Dense layers, with an activation between each and the next."""

    activation: str = eqx.field(static=True)

    def __call__(self, weights: Blocks, x: Array) -> Array:
        for layer in range(1, len(weights) // 2 + 1):
            x = x if layer == 1 else ACTIVATIONS[self.activation](x)
            x = weights[f"layer{layer}.weight"] @ x + weights[f"layer{layer}.bias"]
        return x


@dataclass(frozen=True)
class Architecture:
    """A network's layers, with the shape of each array of weights.

    Attributes:
        layers: What is compiled.
        shapes: By name.
        given: The values that the user's module came with; none for our own layers.
    """

    layers: Layers
    shapes: dict[str, tuple[int, ...]]
    given: dict[str, np.ndarray]

    @classmethod
    def dense(cls, widths: tuple[int, ...], activation: str) -> "Architecture":
        """A perceptron whose `widths` run from the inputs to the outputs."""
        shapes = {}
        for layer, (before, after) in enumerate(itertools.pairwise(widths), 1):
            shapes |= {f"layer{layer}.weight": (after, before), f"layer{layer}.bias": (after,)}
        return cls(Perceptron(activation), shapes, {})

    @classmethod
    def of_module(cls, module: Any, inputs: int, outputs: int) -> "Architecture":
        """The user's module, traced once. Each of its floating-point arrays is a parameter."""
        leaves, structure = jax.tree.flatten_with_path(module)
        names = [jax.tree_util.keystr(path).lstrip(".") for path, _ in leaves]
        given = {
            name: np.array(leaf, dtype=float)
            for name, (_, leaf) in zip(names, leaves, strict=True)
            if eqx.is_inexact_array(leaf)
        }
        if not given:
            raise ModelError("Network: the module holds no floating-point array, so it has nothing to fit.")

        def apply(weights: Blocks, x: Array) -> Array:
            filled = [weights.get(name, leaf) for name, (_, leaf) in zip(names, leaves, strict=True)]
            return jnp.ravel(structure.unflatten(filled)(x))

        try:
            layers = freeze(apply, given, np.zeros(inputs))
        except Exception as error:
            raise ModelError(
                f"Network: the module must take one row, a vector of {plural(inputs, 'number')}, and nothing "
                f"else. Called so, it raised {type(error).__name__}: {error}"
            ) from error
        if (found := math.prod(layers.trace.jaxpr.outvars[0].aval.shape)) != outputs:
            raise ModelError(
                f"Network: this response needs {plural(outputs, 'output')} for a row, and the module gives {found}."
            )
        return cls(layers, {name: each.shape for name, each in given.items()}, given)

    def prior(self, name: str) -> tuple[float, float]:
        """The mean and sd of each weight in this array, before `prior_scale`.

        A matrix's variance falls with its number of inputs, so that the outputs' does not grow with the width.
        An array that came filled with one value, as a normalisation layer's gains do, is centred there.
        """
        shape, given = self.shapes[name], self.given.get(name, np.zeros(0))
        mean = float(given.flat[0]) if given.size > 1 and np.ptp(given) == 0 else 0.0
        return mean, math.sqrt(2 / math.prod(shape[1:])) if len(shape) > 1 else 1.0
