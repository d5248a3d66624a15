"""Bind a regression to a table."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from postbayes._data.formulas import FittedFormula, Matrices
from postbayes._engines.runtime.compiling import on_device
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError, listing
from postbayes._models.problem import ConjugateForm, Model, Pilot, Problem, RowOptions, element_names
from postbayes._models.regression import anchors, naming
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.linear import Coefficients, Linear
from postbayes._models.regression.predictor import RegressionPredictor
from postbayes._models.regression.priors import Priors
from postbayes._models.regression.sketch import Sketch, sketch, standardise
from postbayes._models.regression.specification import Regression
from postbayes._models.regression.table import CodedTable


def bind_regression(
    regression: Regression, data: Any, options: RowOptions, record: Record, held: Mapping[str, Any] | None
) -> Problem:
    """Check the table, build the design, choose the priors, and find a robust start."""
    family, kind = regression.family, FAMILIES[regression.family]
    link = regression.link or kind.links[0]
    record.choose(model=regression.formula, family=family, link=link)
    coded = CodedTable.of(regression.formula, family, data, options, record, held)
    coded.check_response(record)
    design, built, y, frequency = coded.design, coded.built, coded.y, coded.frequency

    names = naming.coefficients(design)
    priors = Priors(regression.priors, design, family, anchors.prior_scales(held))
    columns = standardise(built.x, design.intercept, frequency, priors.roles())
    columns = anchors.columns_at(held, columns, built.x, frequency)
    rough = anchors.sketch_at(held, sketch(columns, y, built, frequency, family, link, design.intercept))
    outcomes = (coded.levels[1:],) if kind.response == "category" else ()
    linear = Linear(
        family,
        link,
        jax.device_put(np.ascontiguousarray(columns.x.T)),
        y,  # pyright: ignore[reportArgumentType]
        built.offset,  # pyright: ignore[reportArgumentType]
        built.trials,  # pyright: ignore[reportArgumentType]
        priors.coefficients(columns, rough, tuple(map(len, outcomes))),
        priors.conjugate(names),
        {name: priors.extra(name, rough.sigma) for name in kind.extras},
        tuple(
            priors.group(*each, rough.reach)
            for each in zip(design.groups, built.groups, rough.groups, strict=True)
        ),
        rough.is_rounded,
    )
    record.choose(priors=priors.described)
    if design.intercept and design.names:
        record.choose(medians=dict(zip(design.names, columns.centre[1:].tolist(), strict=True)))
    _check_collinearity([names[column] for column in columns.collinear], priors, record)

    layout, coordinates = _layout(design, family, outcomes)
    model = Model(on_device(linear), layout)
    labels = dict.fromkeys(names if outcomes else (), outcomes)
    labels |= {name: (term.levels,) for term in design.groups for name in naming.effects(term)}
    return coded.problem(
        model=model,
        coordinates=coordinates,
        name=partial(naming.by_name, design, family),
        labels=labels,
        predictor=RegressionPredictor(design, family, link, coded.levels),
        pilot=_pilot(model, rough, kind.extras),
        improper=tuple(priors.improper),
        effects=tuple(name for name, _ in layout if name.endswith(".effects")),
        may_separate=kind.is_discrete,
        noise_is_floored=not priors.chosen_by_user(kind.extras),
        anchors=anchors.taken_from(columns, rough) | coded.anchors() | anchors.of_priors(held, priors.scales),
        standardised=("coefficients",),
        conjugate=_conjugate_form(linear, design, built),
    )


def _conjugate_form(linear: Linear, design: FittedFormula, built: Matrices) -> ConjugateForm | None:
    if linear.conjugate is None or linear.groups or linear.link != "identity" or not linear.x.size:
        return None
    x = np.column_stack([np.ones(len(built.x)), built.x]) if design.intercept else built.x
    y = np.asarray(linear.y) - (0 if built.offset is None else built.offset)
    noise, root = linear.extras["sigma"].prior, np.linalg.inv(linear.conjugate.whiten)
    back = partial(_unconstrained, linear.coefficients, linear.extras["sigma"].shift)
    return ConjugateForm(x, y, np.asarray(linear.conjugate.mean), root, noise.a, noise.b, back)


def _unconstrained(block: Coefficients, shift: float, users: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    centred = np.column_stack([users[:, 0] + users @ block.centre, users[:, 1:]])
    return np.column_stack([(centred * block.scale - block.origin) / block.step, np.log(sigma) - shift])


def _check_collinearity(names: list[str], priors: Priors, record: Record) -> None:
    if not names:
        return
    message = f"{listing(names)} are collinear: the data cannot tell their effects apart"
    if set(names) <= set(priors.improper):
        raise ModelError(f"{message}, and with flat priors there is no posterior. Leave one of them out.")
    record.warn(f"{message}, so the prior decides how they share them. Leave one of them out.")


def _layout(
    design: FittedFormula, family: str, outcomes: tuple[tuple[str, ...], ...]
) -> tuple[Any, list[str]]:
    """The blocks of the flat vector, and a name for each coordinate."""
    names, shape = naming.coefficients(design), tuple(map(len, outcomes))
    layout = [("coefficients", (len(names), *shape)), *((name, ()) for name in FAMILIES[family].extras)]
    coordinates = [each for name in names for each in element_names(name, shape, outcomes)]
    coordinates += FAMILIES[family].extras
    for index, term in enumerate(design.groups):
        correlations = list(naming.correlations(term))
        layout.append((f"group{index}.sd", (len(term.names),)))
        layout += [(f"group{index}.cor", (len(correlations),))] * bool(correlations)
        layout.append((f"group{index}.effects", (len(term.levels), len(term.names))))
        coordinates += naming.sds(term) + correlations
        coordinates += [f"{name}[{level}]" for level in term.levels for name in naming.effects(term)]
    return tuple(layout), coordinates


def _pilot(model: Model, rough: Sketch, extras: tuple[str, ...]) -> Pilot:
    def others(most: int) -> list[np.ndarray]:
        starts = []
        for coefficients, noise in rough.others(most):
            start = np.zeros(model.size)
            start[: coefficients.size] = (coefficients - rough.coefficients) / rough.noise
            if "sigma" in extras:
                start[coefficients.size] = np.log(noise)
            starts.append(start)
        return starts

    scale = None if rough.residual_scale is None else np.array(rough.residual_scale)
    return Pilot(np.zeros(model.size), (scale,), others)
