"""Bind a regression to a table."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd

from postbayes._distributions import SUMMED_EFFORT
from postbayes._errors import DataError, ModelError, listing, suggestion
from postbayes._formulas import Design, Formula, Matrices
from postbayes._models.problem import ConjugateForm, Model, Pilot, Problem, RowOptions, element_names
from postbayes._models.regression import anchors, naming, responses
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.linear import Coefficients, Linear
from postbayes._models.regression.predictor import RegressionPredictor
from postbayes._models.regression.priors import Priors
from postbayes._models.regression.sketch import Sketch, sketch, standardise
from postbayes._models.regression.specification import Regression
from postbayes._models.rows import usable_rows
from postbayes._runtime.compiling import on_device
from postbayes._runtime.record import Record
from postbayes._tables import as_table


def bind_regression(
    regression: Regression, data: Any, options: RowOptions, record: Record, held: Mapping[str, Any] | None
) -> Problem:
    """Check the table, build the design, choose the priors, and find a robust start."""
    if options.factors:
        raise ModelError("factors is for NumPyro and PyMC models; a formula has none.")
    formula, family = Formula(regression.formula), regression.family
    kind = FAMILIES[family]
    link = regression.link or kind.links[0]
    record.choose(model=formula.text, family=family, link=link)

    reserved = [each for each in (options.frequency, options.cluster) if isinstance(each, str)]
    whole = used_columns(regression, data, options)
    table, frequency, cluster = usable_rows(
        whole, formula.columns(list(whole), exclude=reserved), options, record
    )
    copies = None if options.frequency is None else frequency
    if held and "design" in held:
        design, built = Design.from_json(held["design"]).extended(table)
    else:
        design, built = Design.learn(formula, table, exclude=reserved, frequency=copies)
    assert built.y is not None
    levels = tuple((held or {}).get("levels") or responses.learn_levels(built.y, family, design.response))
    y = responses.code(built.y, built.trials, family, design.response, levels)
    check_response(y, design, built, family, levels, record)

    names = naming.coefficients(design)
    columns = anchors.columns_at(held, standardise(built.x, design.intercept, frequency))
    rough = anchors.sketch_at(held, sketch(columns, y, built, frequency, family, link, design.intercept))
    outcomes = (levels[1:],) if kind.response == "category" else ()
    others = [name for term in design.groups for name in [*naming.sds(term), *naming.correlations(term)]]
    priors = Priors(regression.priors, names, [*kind.extras, *others])
    linear = Linear(
        family,
        link,
        jax.device_put(np.ascontiguousarray(columns.x.T)),
        y,  # pyright: ignore[reportArgumentType]
        built.offset,  # pyright: ignore[reportArgumentType]
        built.trials,  # pyright: ignore[reportArgumentType]
        priors.coefficients(names, columns, rough, design.intercept, tuple(map(len, outcomes))),
        priors.conjugate(names),
        {name: priors.extra(name, rough.sigma) for name in kind.extras},
        tuple(
            priors.group(*each, rough.reach)
            for each in zip(design.groups, built.groups, rough.groups, strict=True)
        ),
    )
    record.choose(priors=priors.described)
    if design.intercept and design.names:
        record.choose(medians=dict(zip(design.names, columns.centre[1:].tolist(), strict=True)))
    _check_collinearity([names[column] for column in columns.collinear], priors, record)

    layout, coordinates = _layout(design, family, outcomes)
    model = Model(on_device(linear), layout)
    labels = dict.fromkeys(names if outcomes else (), outcomes)
    labels |= {name: (term.levels,) for term in design.groups for name in naming.effects(term)}
    return Problem(
        model=model,
        index=table.index,
        y=(y,),
        scale=np.ones(len(table)),
        frequency=frequency,
        cluster=cluster,
        coordinates=coordinates,
        name=partial(naming.by_name, design, family),
        labels=labels,
        data=partial(numeric_columns, table),
        predictor=RegressionPredictor(design, family, link, levels),
        pilot=_pilot(model, rough, kind.extras),
        improper=tuple(priors.improper),
        levels=groupings(design, built),
        has_group_effects=bool(design.groups),
        integral_effort=SUMMED_EFFORT if family in ("binomial", "negative_binomial") else 1,
        may_separate=kind.is_discrete,
        noise_blocks=kind.extras,
        mean_needs_noise=family == "lognormal",
        may_spike=family == "gamma",
        noise_is_floored=not priors.chosen_by_user(kind.extras),
        anchors=anchors.taken_from(columns, rough) | {"design": design.to_json(), "levels": list(levels)},
        standardised=("coefficients",),
        conjugate=_conjugate_form(linear, design, built),
    )


def _conjugate_form(linear: Linear, design: Design, built: Matrices) -> ConjugateForm | None:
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


def used_columns(regression: Regression, data: Any, options: RowOptions) -> pd.DataFrame:
    """A copy of the columns that the formula, `frequency` and `cluster` read."""
    reserved = [each for each in (options.frequency, options.cluster) if isinstance(each, str)]
    return as_table(data, columns=partial(_wanted, Formula(regression.formula), reserved))


def _wanted(formula: Formula, reserved: list[str], available: list[str]) -> list[str]:
    for name in reserved:
        if name not in available:
            raise DataError(
                f'frequency or cluster names "{name}", which is not a column. {suggestion(name, available)}'
            )
    return formula.to_keep(available, exclude=reserved)


def check_response(
    y: np.ndarray, design: Design, built: Matrices, family: str, levels: tuple[str, ...], record: Record
) -> None:
    kind = FAMILIES[family]
    if kind.response == "binary":
        record.choose(modelled_level=levels[1])
        record.note(f'The model is for the probability that "{design.response}" is {levels[1]}.')
    elif kind.response == "category":
        record.note(f'Coefficients are log odds against "{design.response}" being {levels[0]}.')
        if design.groups or built.offset is not None:
            raise ModelError(
                'Family "categorical" takes no group terms or offsets. Use the group as a predictor.'
            )
    if not (design.intercept or design.names or design.groups or kind.extras):
        raise ModelError(f'The formula "{design.formula}" leaves no parameter to fit.')
    if y.min() == y.max():
        same = f'"{design.response}" is {levels[int(y[0])] if levels else f"{y[0]:.15g}"} in every row'
        if not kind.is_discrete:
            raise DataError(f"{same}, so there is no variation to fit.")
        record.warn(f"{same}, so the data say little about the coefficients and the prior decides them.")


def _check_collinearity(names: list[str], priors: Priors, record: Record) -> None:
    if not names:
        return
    message = f"{listing(names)} are collinear: the data cannot tell their effects apart"
    if set(names) <= set(priors.improper):
        raise ModelError(f"{message}, and with flat priors there is no posterior. Leave one of them out.")
    record.warn(f"{message}, so the prior decides how they share them. Leave one of them out.")


def _layout(design: Design, family: str, outcomes: tuple[tuple[str, ...], ...]) -> tuple[Any, list[str]]:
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


def groupings(design: Design, built: Matrices) -> dict[str, pd.Categorical]:
    """The categorical predictors and group terms, and numeric predictors that take only two values."""
    found = dict(built.factors)
    for term, rows in zip(design.groups, built.groups, strict=True):
        found[term.factor] = pd.Categorical.from_codes(rows.codes, pd.Index(term.levels))
    for name, column in zip(design.names, built.x.T, strict=True):
        if name in design.columns and np.unique(column[:64]).size <= 2 and np.unique(column).size == 2:
            levels = [f"{value:.15g}" for value in (column.min(), column.max())]
            found[name] = pd.Categorical.from_codes((column > column.min()).astype(int), pd.Index(levels))
    return found


def numeric_columns(table: pd.DataFrame) -> dict[str, np.ndarray]:
    return {
        str(name): column.to_numpy(float, copy=True)
        for name, column in table.select_dtypes(["number", "bool"]).items()
    }
