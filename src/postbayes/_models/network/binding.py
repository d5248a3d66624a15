"""Bind a network to a table."""

import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from postbayes._data.formulas import FittedFormula, Matrices
from postbayes._engines.runtime.compiling import on_device
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError, plural
from postbayes._models.network.function import Net, Positive
from postbayes._models.network.layers import Architecture
from postbayes._models.problem import Blocks, Model, Pilot, Problem, RowOptions, element_names
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.sketch import sketch, standardise
from postbayes._models.regression.table import CodedTable

if TYPE_CHECKING:
    from postbayes._models.network.specification import Network

_FURTHEST = 8
"""No fitted row lies more than so many scales from its column's centre, however rare its value."""

_MOST_SKETCHED = 100
_START_SD = 0.4
"""The spread of random starts, in the sds of the default prior. It is that of the usual initialisers."""


def bind_network(
    network: "Network", data: Any, options: RowOptions, record: Record, held: Mapping[str, Any] | None
) -> Problem:
    """Check the table, build the design, standardise it, and set the prior."""
    family, kind = network.family, FAMILIES[network.family]
    record.choose(network=repr(network), model=network.formula, family=family, link=kind.links[0])
    coded = CodedTable.of(network.formula, family, data, options, record, held)
    design, built, y = coded.design, coded.built, coded.y
    _check_design(design, built, family)
    if family != "categorical":
        coded.check_response(record)

    anchors = held or coded.anchors() | _units(built, y, coded.frequency, family)
    predictor, architecture = network._assembled(design, anchors)
    priors = {name: architecture.prior(name) for name in architecture.shapes}
    net = Net(
        predictor.head,
        {name: (mean, sd * network.prior_scale) for name, (mean, sd) in priors.items()},
        {name: _extra(name, anchors["sigma"]) for name in kind.extras},
        {"x": built.x, "y": y, "offset": built.offset, "trials": built.trials},
    )
    _describe(net, architecture, record)
    layout = (*architecture.shapes.items(), *((name, ()) for name in kind.extras))
    return coded.problem(
        model=Model(on_device(net), layout),
        coordinates=[each for name, shape in layout for each in element_names(name, shape)],
        name=partial(_by_name, architecture.shapes),
        labels={},
        predictor=predictor,
        pilot=_pilot(net, architecture, _START_SD / max(network.prior_scale, 1), anchors["residual_scale"]),
        noise_is_floored=True,
        anchors=anchors,
        opaque=tuple(architecture.shapes),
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
