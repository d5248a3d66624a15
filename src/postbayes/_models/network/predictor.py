"""Predict from a network's draws, without the rows that it was fitted to."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._models.compiled import Blocks, Site
from postbayes._models.network.function import Head
from postbayes._models.network.layers import Layers
from postbayes._models.prediction import Forecast
from postbayes._models.regression import naming
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.predictor import LinearForecaster

HEAD_UNITS = ("centre", "scale", "level", "reach")
"""The fields of `Head` that come from the rows, under the names that anchors and files give them."""


class _Row(eqx.Module):
    """One new row's distribution under one draw."""

    head: Head

    def __call__(self, draw: tuple[Blocks, Blocks], row: dict[str, Any]) -> tuple[Site, ...]:
        weights, extras = draw
        return (self.head.site(self.head.predictor(weights, row["x"]), extras, row),)


@dataclass(frozen=True)
class NetworkForecaster(LinearForecaster):
    """A formula that builds rows as a regression's does, and the network that reads them.

    Attributes:
        text: The call that made the network, by which `load` knows it again.
        has_module: Whether its layers are the user's own code.
    """

    head: Head
    shapes: dict[str, tuple[int, ...]]
    text: str
    has_module: bool

    def stored(self) -> dict[str, Any]:
        return {
            "design": self.design.to_json(),
            "levels": self.levels,
            **{name: getattr(self.head, name) for name in HEAD_UNITS},
            "text": self.text,
            "shapes": self.shapes,
            "probe": self.probe() if self.has_module else None,
        }

    def forecast(self, draws: Mapping[str, np.ndarray], new: Any, *, response: bool, seed: int) -> Forecast:
        no_coefficients = dict.fromkeys(naming.coefficients(self.design), np.zeros(1))
        built = super().forecast(no_coefficients, new, response=response, seed=seed)
        count = len(next(iter(draws.values())))
        weights = {name: draws[name] for name in self.shapes}
        extras = {name: draws.get(name, np.ones(count)) for name in FAMILIES[self.family].extras}
        rows = built.rows | {"x": built.rows["x"][:, int(self.design.intercept) :]}
        return replace(built, sites=_Row(self.head), draws=(weights, extras), rows=rows)

    def probe(self) -> np.ndarray:
        """The outputs at fixed weights and rows, by which a module is known again."""
        weights = {
            name: np.sin(np.arange(np.prod(shape)) ** 1.5 + at).reshape(shape) / 2
            for at, (name, shape) in enumerate(self.shapes.items())
        }
        row = np.cos(np.arange(len(self.design.names)) ** 1.5)
        return np.concatenate([_outputs(self.head.layers, weights, sign * row) for sign in (1.0, -3.0)])


@compiled
def _outputs(layers: Layers, weights: Blocks, x: Array) -> Array:
    return layers(weights, x)
