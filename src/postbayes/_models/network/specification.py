"""What a user says about a neural network, before it meets any data."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, Literal

import equinox as eqx
import numpy as np
import pandas as pd

from postbayes._data.formulas import FittedFormula
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError
from postbayes._models.network.binding import bind_network
from postbayes._models.network.function import Head
from postbayes._models.network.layers import ACTIVATIONS, Architecture
from postbayes._models.network.predictor import NetworkPredictor
from postbayes._models.problem import Predictor, Problem, RowOptions
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.specification import Regression
from postbayes._models.regression.table import used_columns
from postbayes._models.specification import Specification
from postbayes._validation import choice, is_whole_number, number

_UNITS = ("centre", "scale", "level", "reach")


@dataclass(frozen=True, eq=False, repr=False)
class Network(Specification):
    """A neural network from a formula's right side to its left. Fit it by `Variational`, `Flow` or `Ensemble`.

    It standardises the predictors and the response for itself, and predicts in the user's units.

    Attributes:
        formula: As for `Regression`, without group terms.
        hidden: The width of each hidden layer. With none, the model is linear.
        family: As for `Regression`, with its usual link.
        activation: `relu`, `tanh` or `silu`.
        prior_scale: Each weight is Normal, with this times sqrt(2 / inputs) as its sd; a bias has this sd.
        module: An Equinox module to use in place of `hidden` and `activation`. It maps one standardised row
            to one number or, for a categorical response, to one for each level. All its floating-point
            arrays are fitted, starting from their values.

    Examples:
        >>> Network("species ~ .", hidden=(32, 32), family="categorical")
        Network('species ~ .', hidden=(32, 32), family='categorical')
    """

    formula: str
    _: KW_ONLY
    hidden: Sequence[int] = (50,)
    family: str = "gaussian"
    activation: Literal["relu", "tanh", "silu"] = "relu"
    prior_scale: float = 1.0
    module: Any = None
    _has_formula: ClassVar[bool] = True

    def __post_init__(self) -> None:
        Regression(self.formula, family=self.family)
        widths: tuple[Any, ...] = (
            tuple(self.hidden) if isinstance(self.hidden, tuple | list) else (self.hidden,)
        )
        if not all(is_whole_number(width, 1) for width in widths):
            raise ModelError(f"Network: hidden must be the layers' widths, as in (50,), not {self.hidden!r}.")
        object.__setattr__(self, "hidden", tuple(map(int, widths)))
        choice("activation", self.activation, ACTIVATIONS)
        object.__setattr__(self, "prior_scale", number("Network", "prior_scale", self.prior_scale, 0))
        if self.module is None:
            return
        if not (isinstance(self.module, eqx.Module) and callable(self.module)):
            raise ModelError(
                f"Network: module must be an Equinox module that can be called, not {type(self.module).__name__}."
            )
        if (self.hidden, self.activation) != (Network.hidden, Network.activation):
            raise ModelError("Network: hidden and activation have no effect beside a module. Leave them out.")

    def __repr__(self) -> str:
        shown = [
            f"{each.name}={getattr(self, each.name)!r}"
            for each in fields(self)[1:-1]
            if getattr(self, each.name) != each.default
        ]
        shown += [f"module={type(self.module).__name__}(...)"] * (self.module is not None)
        return f"Network({', '.join([repr(self.formula), *shown])})"

    def _private_data(self, data: Any, options: RowOptions) -> pd.DataFrame:
        return used_columns(self.formula, data, options).copy()

    def _bind(
        self, data: Any, options: RowOptions, record: Record, anchors: Mapping[str, Any] | None
    ) -> Problem:
        return bind_network(self, data, options, record, anchors)

    def _assembled(
        self, design: FittedFormula, anchors: Mapping[str, Any]
    ) -> tuple[NetworkPredictor, Architecture]:
        """The network for this design, between the units in `anchors`."""
        levels = tuple(anchors["levels"])
        inputs, outputs = len(design.names), len(levels) if self.family == "categorical" else 1
        if self.module is None:
            architecture = Architecture.dense((inputs, *self.hidden, outputs), self.activation)
        else:
            architecture = Architecture.of_module(self.module, inputs, outputs)
        head = Head(self.family, architecture.layers, *(anchors[name] for name in _UNITS))
        link = FAMILIES[self.family].links[0]
        return NetworkPredictor(design, self.family, link, levels, head, architecture.shapes), architecture

    def _stored(self, predictor: Predictor | None) -> dict[str, Any]:
        assert isinstance(predictor, NetworkPredictor)
        return {
            "design": predictor.design.to_json(),
            "levels": predictor.levels,
            **{name: getattr(predictor.head, name) for name in _UNITS},
            "text": repr(self),
            "shapes": predictor.shapes,
            "probe": None if self.module is None else predictor.probe(),
        }

    @classmethod
    def _predictor(cls, stored: Mapping[str, Any], model: Specification | None) -> Predictor | None:
        if not isinstance(model, Network):
            return None
        if repr(model).replace(" ", "") != stored["text"].replace(" ", ""):
            raise ModelError(f"This is a fit of {stored['text']}, not of {model!r}.")
        predictor, _ = model._assembled(FittedFormula.from_json(stored["design"]), stored)
        if predictor.shapes != stored["shapes"] or not (
            stored["probe"] is None or np.allclose(predictor.probe(), stored["probe"], equal_nan=True)
        ):
            raise ModelError(
                "This is not the module that was fitted: at the same weights it computes otherwise."
            )
        return predictor
