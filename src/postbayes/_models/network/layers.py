"""The compiled part of a network: its layers, the prior on their weights, and the way to the user's units.

Every coordinate is measured from its prior's mean in its prior's sds, so the prior is a standard Normal.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.freezing import freeze
from postbayes._errors import ModelError, plural
from postbayes._models.compiled import Blocks, Site, State
from postbayes._models.regression.families import FAMILIES, distribution
from postbayes._models.regression.families.base import FlooredLogNormal

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "silu": jax.nn.silu,
}

Layers = Callable[[Blocks, Array], Array]
"""A pytree that maps the weights and one standardised row to a vector of outputs."""


class Perceptron(eqx.Module):
    """Dense layers, with an activation between each and the next."""

    activation: str = eqx.field(static=True)

    def __call__(self, weights: Blocks, x: Array) -> Array:
        for layer in range(1, len(weights) // 2 + 1):
            if layer > 1:
                x = ACTIVATIONS[self.activation](x)
            x = weights[f"layer{layer}.weight"] @ x + weights[f"layer{layer}.bias"]
        return x


@dataclass(frozen=True)
class Architecture:
    """A network's layers and its arrays of weights.

    Attributes:
        layers: What is compiled.
        shapes: The shape of each array, by name.
        initial_weights: The values that the user's module came with; none for our own layers.
    """

    layers: Layers
    shapes: dict[str, tuple[int, ...]]
    initial_weights: dict[str, np.ndarray]

    @classmethod
    def dense(cls, widths: tuple[int, ...], activation: str) -> Self:
        """A perceptron whose `widths` run from the inputs to the outputs."""
        shapes = {}
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(widths), 1):
            shapes |= {f"layer{layer}.weight": (outputs, inputs), f"layer{layer}.bias": (outputs,)}
        return cls(Perceptron(activation), shapes, {})

    @classmethod
    def of_module(cls, module: eqx.Module, inputs: int, outputs: int) -> Self:
        """The user's module, traced once. Each of its floating-point arrays is a parameter."""
        paths_and_leaves, structure = jax.tree.flatten_with_path(module)
        leaves = [(jax.tree_util.keystr(path).lstrip("."), leaf) for path, leaf in paths_and_leaves]
        initial = {name: np.array(leaf, dtype=float) for name, leaf in leaves if eqx.is_inexact_array(leaf)}
        if not initial:
            raise ModelError("Network: the module holds no floating-point array, so it has nothing to fit.")

        def apply(weights: Blocks, x: Array) -> Array:
            return jnp.ravel(structure.unflatten([weights.get(name, leaf) for name, leaf in leaves])(x))

        try:
            layers = freeze(apply, initial, np.zeros(inputs))
        except Exception as error:
            raise ModelError(
                f"Network: the module must take one row, a vector of {plural(inputs, 'number')}, and nothing "
                f"else. Called so, it raised {type(error).__name__}: {error}"
            ) from error
        given = jax.eval_shape(layers.__call__, initial, np.zeros(inputs)).size
        if given != outputs:
            raise ModelError(
                f"Network: this response needs {plural(outputs, 'output')} for a row, and the module gives {given}."
            )
        return cls(layers, {name: array.shape for name, array in initial.items()}, initial)

    @property
    def size(self) -> int:
        """The number of weights."""
        return sum(map(math.prod, self.shapes.values()))

    def priors(self, scale: float) -> dict[str, tuple[float, float]]:
        """The mean and sd of the weights in each array, where `scale` multiplies the sds.

        A matrix's variance falls with its number of inputs, so that the outputs' does not grow with the width.
        An array that came filled with one value, as a normalisation layer's gains do, is centred there.
        """
        priors = {}
        for name, shape in self.shapes.items():
            initial = self.initial_weights.get(name, np.zeros(0))
            is_constant = initial.size > 1 and np.ptp(initial) == 0
            sd = math.sqrt(2 / math.prod(shape[1:])) if len(shape) > 1 else 1.0
            priors[name] = (float(initial.flat[0]) if is_constant else 0.0, sd * scale)
        return priors


class Head(eqx.Module):
    """A network between the user's units: predictors in, and the response's distribution out.

    Attributes:
        layers: The network proper.
        centre: Each column's centre.
        scale: Each column's scale.
        level: The linear predictor where the output is 0.
        reach: How far a unit of output moves it.
    """

    family: str = eqx.field(static=True)
    layers: Layers
    centre: Array
    scale: Array
    level: float
    reach: float

    def predictor(self, weights: Blocks, x: Array) -> Array:
        """One row's linear predictor; for a multinomial response, its log odds against the first level."""
        outputs = self.layers(weights, (x - self.centre) / self.scale)
        if FAMILIES[self.family].is_multinomial:
            return outputs[1:] - outputs[0]
        return self.level + self.reach * outputs[0]

    def site(self, eta: Array, extras: Blocks, rows: Blocks) -> Site:
        """The rows with their distribution."""
        if rows["offset"] is not None:
            eta = eta + rows["offset"]
        link = FAMILIES[self.family].links[0]
        return Site(distribution(self.family, link, eta, extras, rows["known"]), rows["y"])


class Net(eqx.Module):
    """A network on its rows: the map from unconstrained blocks to priors, values and rows.

    Attributes:
        head: The network.
        priors: The mean and sd of each array of weights.
        extras: The family's own parameters.
        rows: `x`, `y`, `offset` and `known`, each with rows first, or None.
    """

    head: Head
    priors: dict[str, tuple[float, float]]
    extras: dict[str, FlooredLogNormal]
    rows: Blocks

    def on_rows(self, rows: Array) -> Self:
        """The same network on some of its rows."""
        return replace(self, rows=jax.tree.map(lambda leaf: leaf[rows], self.rows))

    def __call__(self, blocks: Blocks) -> State:
        weights = {name: mean + sd * blocks[name] for name, (mean, sd) in self.priors.items()}
        extras = {name: extra(blocks[name]) for name, extra in self.extras.items()}
        log_priors = {name: -jnp.sum(z**2 + math.log(2 * math.pi)) / 2 for name, z in blocks.items()}
        eta = jax.vmap(lambda x: self.head.predictor(weights, x))(self.rows["x"])
        return State(log_priors, {}, weights | extras, (self.head.site(eta, extras, self.rows),))


class NewRow(eqx.Module):
    """One new row's distribution under one draw of the weights and the extras."""

    head: Head

    def __call__(self, draw: tuple[Blocks, Blocks], row: Blocks) -> tuple[Site, ...]:
        weights, extras = draw
        return (self.head.site(self.head.predictor(weights, row["x"]), extras, row),)
