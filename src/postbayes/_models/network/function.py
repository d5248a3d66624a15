"""The compiled part of a network: from unconstrained blocks to priors, values and rows.

Every coordinate is measured from its prior's mean in its prior's sds, so the prior is a standard Normal.
"""

import math
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from postbayes._models.compiled import Blocks, Site, State
from postbayes._models.network.layers import Layers
from postbayes._models.regression import families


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
        """One row's linear predictor; for a categorical response, its log odds against the first level."""
        outputs = self.layers(weights, (x - self.centre) / self.scale)
        return (
            outputs[1:] - outputs[0] if self.family == "categorical" else self.level + self.reach * outputs[0]
        )

    def site(self, eta: Array, extras: Blocks, rows: dict[str, Any]) -> Site:
        """The rows with their distribution."""
        eta = eta if rows["offset"] is None else eta + rows["offset"]
        link = families.FAMILIES[self.family].links[0]
        return Site(families.distribution(self.family, link, eta, extras, rows["trials"]), rows["y"])


class Positive(eqx.Module):
    """A log-normal parameter above a floor. The floor keeps a network that fits rows exactly from losing its noise."""

    median: float
    log_sd: float
    floor: float = 0.0

    def __call__(self, free: Array) -> Array:
        return self.floor + self.median * jnp.exp(self.log_sd * free)


class Net(eqx.Module):
    """A network on its rows.

    Attributes:
        head: The network.
        priors: The mean and sd of each array of weights.
        extras: The family's own parameters.
        rows: `x`, `y`, `offset` and `trials`, each with rows first, or None.
    """

    head: Head
    priors: dict[str, tuple[float, float]]
    extras: dict[str, Positive]
    rows: dict[str, Any]

    def on_rows(self, rows: Array) -> Self:
        """The same network on some of its rows."""
        return replace(self, rows=jax.tree.map(lambda leaf: leaf[rows], self.rows))

    def __call__(self, blocks: Blocks) -> State:
        weights = {name: mean + sd * blocks[name] for name, (mean, sd) in self.priors.items()}
        extras = {name: each(blocks[name]) for name, each in self.extras.items()}
        log_priors = {name: -jnp.sum(z**2 + math.log(2 * math.pi)) / 2 for name, z in blocks.items()}
        eta = jax.vmap(lambda x: self.head.predictor(weights, x))(self.rows["x"])
        return State(log_priors, {}, weights | extras, (self.head.site(eta, extras, self.rows),))
