"""The `Network` model, and how it is bound to a table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import partial
from typing import Any, ClassVar, Literal

import equinox as eqx
import numpy as np

from postbayes._data.formulas import FittedFormula, Matrices
from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import on_device
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError, plural
from postbayes._models.compiled import Blocks, CompiledModel, element_names
from postbayes._models.model import Capability, FormulaModel
from postbayes._models.network.function import Head, Net, Positive
from postbayes._models.network.layers import ACTIVATIONS, Architecture
from postbayes._models.network.predictor import HEAD_UNITS, NetworkForecaster
from postbayes._models.prediction import Forecaster, MissingForecaster
from postbayes._models.problem import Anchors, Origin, Parameters, Pilot, Problem
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.model import Regression
from postbayes._models.regression.sketch import sketch, standardise
from postbayes._models.regression.table import CodedTable
from postbayes._validation import choice, is_whole_number, number

_FURTHEST = 8
"""No fitted row lies more than so many scales from its column's centre, however rare its value."""

_MOST_SKETCHED = 100
_START_SD = 0.4
"""The spread of random starts, in the sds of the default prior. It is that of the usual initialisers."""


@dataclass(frozen=True, eq=False, repr=False)
class Network(FormulaModel):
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
    _tag: ClassVar[str] = "Network"
    _called: ClassVar[str] = "the Network"
    _offers: ClassVar[Capability] = Capability.PARAMETERS | Capability.LIKELIHOOD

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

    def _problem(self, rows: Rows, record: Record, anchors: Anchors | None) -> Problem:
        return _network_problem(self, rows, record, anchors)

    def _assemble(
        self, design: FittedFormula, anchors: Mapping[str, Any]
    ) -> tuple[NetworkForecaster, Architecture]:
        """The network for this design, between the units in `anchors`."""
        levels = tuple(anchors["levels"])
        inputs, outputs = len(design.names), len(levels) if self.family == "categorical" else 1
        if self.module is None:
            architecture = Architecture.dense((inputs, *self.hidden, outputs), self.activation)
        else:
            architecture = Architecture.of_module(self.module, inputs, outputs)
        head = Head(self.family, architecture.layers, *(anchors[name] for name in HEAD_UNITS))
        link = FAMILIES[self.family].links[0]
        forecaster = NetworkForecaster(
            design, self.family, link, levels, head, architecture.shapes, repr(self), self.module is not None
        )
        return forecaster, architecture

    @classmethod
    def _restore_forecaster(cls, stored: Mapping[str, Any], model: Any, rows: Rows) -> Forecaster:
        if model is None:
            return MissingForecaster(cls._called)
        state = stored["state"]
        if repr(model).replace(" ", "") != state["text"].replace(" ", ""):
            raise ModelError(f"This is a fit of {state['text']}, not of {model!r}.")
        forecaster, _ = model._assemble(FittedFormula.from_json(state["design"]), state)
        is_same = forecaster.shapes == state["shapes"]
        if is_same and state["probe"] is not None:
            is_same = np.allclose(forecaster.probe(), state["probe"], equal_nan=True)
        if not is_same:
            raise ModelError(
                "This is not the module that was fitted: at the same weights it computes otherwise."
            )
        return forecaster


def _network_problem(network: Network, rows: Rows, record: Record, held: Anchors | None) -> Problem:
    """Check the table, build the design, standardise it, and set the prior."""
    family, kind = network.family, FAMILIES[network.family]
    record.choose(network=repr(network), model=network.formula, family=family, link=kind.links[0])
    coded = CodedTable.of(network.formula, family, rows, record, held)
    design, built, y = coded.design, coded.built, coded.y
    _check_design(design, built, family)
    if family != "categorical":
        coded.check_response(record)

    anchors = held or coded.anchors() | _units(built, y, coded.units.frequency, family)
    forecaster, architecture = network._assemble(design, anchors)
    priors = {name: architecture.prior(name) for name in architecture.shapes}
    net = Net(
        forecaster.head,
        {name: (mean, sd * network.prior_scale) for name, (mean, sd) in priors.items()},
        {name: _extra(name, anchors["sigma"]) for name in kind.extras},
        {"x": built.x, "y": y, "offset": built.offset, "trials": built.trials},
    )
    _describe(net, architecture, record)
    layout = (*architecture.shapes.items(), *((name, ()) for name in kind.extras))
    coordinates = [element for name, shape in layout for element in element_names(name, shape)]
    return Problem(
        model=CompiledModel(on_device(net), layout),
        parameters=Parameters(
            coordinates, partial(_by_name, architecture.shapes), opaque=tuple(architecture.shapes)
        ),
        data=coded.data(),
        units=coded.units,
        likelihood=replace(coded.likelihood(), noise_is_floored=True),
        origin=Origin(anchors),
        forecaster=forecaster,
        pilot=_pilot(net, architecture, _START_SD / max(network.prior_scale, 1), anchors["residual_scale"]),
    )


def _check_design(design: FittedFormula, built: Matrices, family: str) -> None:
    if design.groups:
        raise ModelError("A Network takes no group terms. Use the group as a predictor, or use a Regression.")
    if not design.names:
        raise ModelError(
            f'"{design.formula}" gives the network no input. Add predictors, or use a Regression.'
        )
    if family == "categorical" and built.offset is not None:
        raise ModelError('Family "categorical" takes no offsets.')


def _units(built: Matrices, y: np.ndarray, frequency: np.ndarray, family: str) -> dict[str, Any]:
    """The columns' centres and scales, and the response's from a robust linear fit, which outliers cannot move."""
    centre = np.average(built.x, axis=0, weights=frequency)
    distance = np.abs(built.x - centre)
    sd = np.sqrt(np.average(distance**2, axis=0, weights=frequency))
    scale = np.maximum(sd, distance.max(axis=0) / _FURTHEST)
    kind = FAMILIES[family]
    is_sketched = not kind.is_discrete and built.x.shape[1] <= _MOST_SKETCHED
    columns = standardise(built.x if is_sketched else built.x[:, :0], True, frequency)
    rough = sketch(columns, y, built, frequency, family, kind.links[0], True)
    return {
        "centre": centre,
        "scale": np.where(scale > 1e-12 * np.abs(centre), scale, np.abs(centre) + 1),
        "level": float(rough.level),
        "reach": float(rough.reach),
        "sigma": float(max(rough.sigma, 0.01 * rough.reach) if "sigma" in kind.extras else rough.sigma),
        "residual_scale": rough.residual_scale,
    }


def _extra(name: str, sigma: float) -> Positive:
    return {
        "sigma": Positive(sigma, 1.5, sigma / 1000),
        "nu": Positive(8.0, 1.0, 2.0),
        "shape": Positive(sigma**-2, 2.0),
        "size": Positive(4.0, 1.5),
    }[name]


def _describe(net: Net, architecture: Architecture, record: Record) -> None:
    priors = {
        name: f"Normal({mean:.4g}, {sd:.4g}), shaped {architecture.shapes[name]}"
        for name, (mean, sd) in net.priors.items()
    }
    for name, each in net.extras.items():
        priors[name] = f"{each.floor:.4g} + " * bool(each.floor)
        priors[name] += f"LogNormal({math.log(each.median):.4g}, {each.log_sd:g})"
    count = sum(map(math.prod, architecture.shapes.values()))
    record.choose(priors=priors, opaque=list(architecture.shapes))
    record.note(
        f"The network has {plural(count, 'weight')}, which act on standardised columns. Singly they mean nothing, "
        "so the summary gives their root mean square; .draws has them all."
    )


def _by_name(shapes: dict[str, tuple[int, ...]], values: Blocks) -> Blocks:
    """The size of each matrix of weights, then the family's parameters, then the weights."""
    present = {name: len(shape) for name, shape in shapes.items() if name in values}
    sizes = {
        f"rms({name})": (values[name] ** 2).mean(axis=tuple(range(-axes, 0))) ** 0.5
        for name, axes in present.items()
        if axes >= min(2, max(present.values()))
    }
    extras = {name: each for name, each in values.items() if name not in shapes}
    return sizes | extras | {name: values[name] for name in present}


def _pilot(net: Net, architecture: Architecture, spread: float, residual_scale: float | None) -> Pilot:
    """The module's own weights or else random ones, and other random ones. The noise starts at its prior's median."""
    count = sum(map(math.prod, architecture.shapes.values()))

    def scattered(most: int, seed: int = 1) -> list[np.ndarray]:
        weights = spread * np.random.default_rng(seed).standard_normal((most, count))
        return list(np.pad(weights, ((0, 0), (0, len(net.extras)))))

    start = scattered(1, seed=0)[0]
    if architecture.given:
        start[:count] = np.concatenate(
            [((architecture.given[name] - mean) / sd).ravel() for name, (mean, sd) in net.priors.items()]
        )
    return Pilot(start, (None if residual_scale is None else np.array(residual_scale),), scattered)
