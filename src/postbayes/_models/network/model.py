"""The `Network` model: how it is bound to a table, and how it predicts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal

import equinox as eqx
import numpy as np
from jax import Array

from postbayes._data.formulas import FittedFormula
from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import compiled, on_device
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError, plural
from postbayes._models.compiled import Blocks, CompiledModel, element_names
from postbayes._models.model import Capability, FormulaModel
from postbayes._models.network.layers import ACTIVATIONS, Architecture, Head, Layers, Net, NewRow
from postbayes._models.prediction import Forecast, Forecaster, MissingForecaster
from postbayes._models.problem import Anchors, Origin, Parameters, Pilot, Problem
from postbayes._models.regression.coded_table import CodedTable
from postbayes._models.regression.design_matrix import standardise
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.families.base import FlooredLogNormal
from postbayes._models.regression.forecaster import LinearForecaster
from postbayes._models.regression.model import Regression
from postbayes._models.regression.rough_fit import fit_roughly
from postbayes._validation import choice, is_whole_number, number

_FURTHEST = 8
"""No fitted row lies more than so many scales from its column's centre, however rare its value."""

_MAX_LINEAR_COLUMNS = 100
"""With more predictors, the response's scales come from a fit without any."""

_START_SD = 0.4
"""The spread of random starts, in the sds of the default prior. It is that of the usual initialisers."""

_HEAD_UNITS = ("centre", "scale", "level", "reach")
"""The fields of `Head` that come from the rows, under the names that anchors and files give them."""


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
        if FAMILIES[self.family].is_partial:
            raise ModelError(
                f'A Network cannot have the family "{self.family}". Use a Regression, with s(x) for a curve.'
            )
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
        arguments = [repr(self.formula)]
        for name in ("hidden", "family", "activation", "prior_scale"):
            if getattr(self, name) != getattr(Network, name):
                arguments.append(f"{name}={getattr(self, name)!r}")
        if self.module is not None:
            arguments.append(f"module={type(self.module).__name__}(...)")
        return f"Network({', '.join(arguments)})"

    def _problem(self, rows: Rows, record: Record, anchors: Anchors | None) -> Problem:
        """Check the table, build the design, standardise it, and set the prior."""
        link = FAMILIES[self.family].links[0]
        record.choose(network=repr(self), model=self.formula, family=self.family, link=link)
        coded = CodedTable.of(self._parsed, self.family, rows, record, anchors)
        _check_table(coded, record)

        anchors = anchors or coded.anchors() | _learn_units(coded)
        forecaster, architecture = self._assemble(coded.design, anchors)
        by_row = {
            "x": coded.built.x,
            "y": coded.y,
            "offset": coded.built.offset,
            "known": coded.built.known,
        }
        extras = _extra_priors(coded, anchors["sigma"])
        net = Net(forecaster.head, architecture.priors(self.prior_scale), extras, by_row)
        _record_priors(net, architecture, record)
        shapes = architecture.shapes
        layout = (*shapes.items(), *((name, ()) for name in extras))
        coordinates = [element for name, shape in layout for element in element_names(name, shape)]
        return Problem(
            model=CompiledModel(on_device(net), layout),
            parameters=Parameters(coordinates, partial(_name_values, shapes), opaque=tuple(shapes)),
            data=coded.data(),
            units=coded.units,
            likelihood=replace(coded.likelihood(), noise_is_floored=True),
            origin=Origin(anchors),
            forecaster=forecaster,
            pilot=_pilot(net, architecture, _START_SD / max(self.prior_scale, 1), anchors["residual_scale"]),
        )

    def _assemble(self, design: FittedFormula, anchors: Anchors) -> tuple["NetworkForecaster", Architecture]:
        """The network for this design, between the units in `anchors`."""
        family, levels = FAMILIES[self.family], tuple(anchors["levels"])
        inputs = len(design.names)
        outputs = len(levels) if family.is_multinomial else 1
        has_module = self.module is not None
        if has_module:
            architecture = Architecture.of_module(self.module, inputs, outputs)
        else:
            architecture = Architecture.dense((inputs, *self.hidden, outputs), self.activation)
        head = Head(self.family, architecture.layers, *(anchors[name] for name in _HEAD_UNITS))
        forecaster = NetworkForecaster(
            design, self.family, family.links[0], levels, head, architecture.shapes, repr(self), has_module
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

    def forecast(self, draws: Mapping[str, np.ndarray], new: Any, *, response: bool, seed: int) -> Forecast:
        design, table = self._read_table(new, response)
        index, (_, rows) = table.index, self._build_rows(design, table, response)
        weights = {name: draws[name] for name in self.shapes}
        return Forecast(NewRow(self.head), (weights, self._extras(draws)), rows, index, index, self.levels)

    def stored(self) -> dict[str, Any]:
        return {
            "design": self.design.to_json(),
            "levels": self.levels,
            **{name: getattr(self.head, name) for name in _HEAD_UNITS},
            "text": self.text,
            "shapes": self.shapes,
            "probe": self.probe() if self.has_module else None,
        }

    def probe(self) -> np.ndarray:
        """The outputs at fixed weights and rows, by which a module is known again."""
        weights = {
            name: np.sin(np.arange(np.prod(shape)) ** 1.5 + position).reshape(shape) / 2
            for position, (name, shape) in enumerate(self.shapes.items())
        }
        row = np.cos(np.arange(len(self.design.names)) ** 1.5)
        return np.concatenate([_outputs(self.head.layers, weights, factor * row) for factor in (1.0, -3.0)])


@compiled
def _outputs(layers: Layers, weights: Blocks, x: Array) -> Array:
    return layers(weights, x)


def _check_table(coded: CodedTable, record: Record) -> None:
    if coded.design.groups:
        raise ModelError("A Network takes no group terms. Use the group as a predictor, or use a Regression.")
    if coded.built.known.censoring is not None:
        raise ModelError("A Network takes no censoring. Use a Regression, with splines for any curves.")
    if coded.family.is_quasi:
        raise DataError(
            f"A Network needs a likelihood, and the Poisson family has one only for whole counts, which "
            f'"{coded.design.response}" does not hold. Use family="gaussian", or a Regression with Calibrated().'
        )
    if not coded.design.names:
        raise ModelError(
            f'"{coded.design.formula}" gives the network no input. Add predictors, or use a Regression.'
        )
    if not coded.family.is_multinomial:
        coded.check_response(record)
    elif coded.built.offset is not None:
        raise ModelError(f'Family "{coded.family.name}" takes no offsets.')


def _learn_units(coded: CodedTable) -> dict[str, Any]:
    """The columns' centres and scales, and the response's from a robust linear fit, which outliers cannot move."""
    x, family, frequency = coded.built.x, coded.family, coded.units.frequency
    centre = np.average(x, axis=0, weights=frequency)
    distance = np.abs(x - centre)
    sd = np.sqrt(np.average(distance**2, axis=0, weights=frequency))
    scale = np.maximum(sd, distance.max(axis=0) / _FURTHEST)
    uses_predictors = not family.is_discrete and x.shape[1] <= _MAX_LINEAR_COLUMNS
    columns = standardise(x if uses_predictors else x[:, :0], True, frequency)
    rough = fit_roughly(columns, coded.y, coded.built, frequency, family.name, family.links[0], True)
    return {
        "centre": centre,
        "scale": np.where(scale > 1e-12 * np.abs(centre), scale, np.abs(centre) + 1),
        "level": float(rough.level),
        "reach": float(rough.reach),
        "sigma": float(max(rough.sigma, 0.01 * rough.reach) if "sigma" in family.extras else rough.sigma),
        "residual_scale": rough.residual_scale,
    }


def _extra_priors(coded: CodedTable, sigma: float) -> dict[str, FlooredLogNormal]:
    priors = {}
    for name, extra in coded.family.defaults(sigma, coded.levels).items():
        if extra.network_prior is None:
            raise ModelError(f'A Network cannot have the family "{coded.family.name}". Use a Regression.')
        priors[name] = extra.network_prior
    return priors


def _record_priors(net: Net, architecture: Architecture, record: Record) -> None:
    words = {
        name: f"Normal({mean:.4g}, {sd:.4g}), shaped {architecture.shapes[name]}"
        for name, (mean, sd) in net.priors.items()
    }
    for name, extra in net.extras.items():
        floor = f"{extra.floor:.4g} + " if extra.floor else ""
        words[name] = f"{floor}LogNormal({math.log(extra.median):.4g}, {extra.log_sd:g})"
    record.choose(priors=words, opaque=list(architecture.shapes))
    record.note(
        f"The network has {plural(architecture.size, 'weight')}, which act on standardised columns. Singly they "
        "mean nothing, so the summary gives their root mean square; .draws has them all."
    )


def _name_values(shapes: dict[str, tuple[int, ...]], values: Blocks) -> Blocks:
    """The root mean square of each matrix of weights, then the family's parameters, then the weights."""
    ranks = {name: len(shape) for name, shape in shapes.items() if name in values}
    least_rank = min(2, max(ranks.values(), default=0))  # Without matrices, the vectors are summarised.
    sizes = {
        f"rms({name})": (values[name] ** 2).mean(axis=tuple(range(-rank, 0))) ** 0.5
        for name, rank in ranks.items()
        if rank >= least_rank
    }
    extras = {name: value for name, value in values.items() if name not in shapes}
    return sizes | extras | {name: values[name] for name in ranks}


def _pilot(net: Net, architecture: Architecture, spread: float, residual_scale: float | None) -> Pilot:
    """The module's own weights or else random ones, and other random ones. The noise starts at its prior's median."""

    def random_starts(count: int, seed: int = 1) -> list[np.ndarray]:
        weights = spread * np.random.default_rng(seed).standard_normal((count, architecture.size))
        return list(np.pad(weights, ((0, 0), (0, len(net.extras)))))

    start, initial = random_starts(1, seed=0)[0], architecture.initial_weights
    if initial:
        blocks = [((initial[name] - mean) / sd).ravel() for name, (mean, sd) in net.priors.items()]
        start[: architecture.size] = np.concatenate(blocks)
    return Pilot(start, (None if residual_scale is None else np.array(residual_scale),), random_starts)
