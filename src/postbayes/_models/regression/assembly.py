"""Build a regression's problem from its coded table: a rough fit, priors, the compiled model and its coordinates."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from postbayes._data import scales
from postbayes._data.formulas import FittedFormula, Matrices
from postbayes._engines.runtime.compiling import on_device
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError, listing
from postbayes._models.compiled import Blocks, CompiledModel, element_names
from postbayes._models.problem import (
    Anchors,
    ConjugateForm,
    LatentValues,
    Origin,
    Parameters,
    Pilot,
    Problem,
)
from postbayes._models.regression import absorbing, cutpoints, far_slopes, parts, rough_fit
from postbayes._models.regression.anchors import UNWIDENED, anchored_columns, anchored_fit, anchors_of
from postbayes._models.regression.coded_table import CodedTable
from postbayes._models.regression.cox import design as cox_design
from postbayes._models.regression.cox.forecaster import HazardForecaster, reference_row
from postbayes._models.regression.design_matrix import Columns, collinearity, gram, standardise
from postbayes._models.regression.families import part_block
from postbayes._models.regression.families.normal import InverseGammaVariance
from postbayes._models.regression.forecaster import LinearForecaster
from postbayes._models.regression.linear import (
    Linear,
    coefficient_names,
    correlation_names,
    effect_names,
    name_values,
    part_names,
    sd_names,
)
from postbayes._models.regression.priors import Priors, StatedPriors
from postbayes._models.regression.profile import Profile
from postbayes._models.regression.rough_fit import RoughFit


def assemble(
    stated: StatedPriors,
    link: str,
    coded: CodedTable,
    anchors: Anchors | None,
    profile: Profile | None,
    record: Record,
) -> Problem:
    """Make a rough fit and choose the priors, of the table itself or of the regression that its effects leave."""
    data, raw = coded.data(), coded.built.x
    if profile is not None:
        x, offset = profile.columns_and_offset()
        units = coded.units.with_effects(profile.leverage())
        coded = replace(coded, built=replace(coded.built, x=x, offset=offset), units=units)
    design, built, frequency = coded.design, coded.built, coded.units.frequency

    # A saved fit whose anchors lack this entry keeps the priors of its robust scales, and is never widened.
    held_priors = (UNWIDENED if anchors is None else anchors).get("priors")
    priors = Priors(stated, design, coded.family.name, held_priors["scales"] if held_priors else {})
    if coded.family.is_partial:
        built = cox_design.within_strata(built, design.names, frequency)
        columns = cox_design.standardise(built.x, raw, frequency, priors.roles())
    elif profile is None:
        columns = standardise(built.x, design.intercept, frequency, priors.roles())
    else:
        frequency = frequency * ~profile.set_aside
        columns = absorbing.standardise(profile, built.x, raw, frequency, priors.roles())
    if anchors is not None:
        columns = anchored_columns(anchors, columns, built.x, frequency)
    known = None if profile is None else columns.working(profile.coefficients)
    centres = far_slopes.find_centres(design, built, frequency, anchors)
    rough = rough_fit.fit_roughly(
        columns,
        coded.y,
        far_slopes.centred(built, centres),
        frequency,
        coded.family.name,
        link,
        design.intercept,
        known,
        coded.levels,
        has_smooths=bool(design.smooths),
    )
    if profile is not None and profile.residual_scale is not None:
        rough = replace(rough, residual_scale=profile.residual_scale)
    elif coded.units.is_weighted:
        rough = _with_population_scale(rough, coded, columns, link)
    if anchors is not None:
        rough = anchored_fit(anchors, rough)

    by_part = parts.standardise_parts(design, built.known, frequency, anchors)
    linear = _build_linear(coded, link, columns, by_part, rough, centres, priors)
    for note in priors.notes:
        record.note(note)
    record.choose(priors=priors.described)
    if design.intercept and design.names:
        record.choose(medians=dict(zip(design.names, columns.centre[1:].tolist(), strict=True)))
    names = coefficient_names(design, coded.family.name)
    _check_collinearity([names[column] for column in columns.collinear], priors, record)
    for parameter, part in by_part.items():
        _check_collinearity(
            [part_names(design, parameter)[column] for column in part.collinear], priors, record
        )
    _check_positive_rows(coded, columns, names, priors, record)
    _check_groups_of_one(coded, priors, record)

    model, parameters = _lay_out(linear, coded)
    new_anchors = anchors_of(columns, rough) | coded.anchors() | {"group_centres": centres}
    new_anchors |= parts.anchors_of(by_part)
    if anchors is not None and "smoothness" in anchors:
        new_anchors["smoothness"] = anchors["smoothness"]
    if held_priors is not None:
        new_anchors["priors"] = {**held_priors, "scales": priors.scales}
    problem = Problem(
        model=model,
        parameters=replace(parameters, improper=tuple(priors.improper)),
        data=data,
        units=coded.units,
        likelihood=replace(
            coded.likelihood(),
            may_separate=coded.family.may_separate or built.known.censoring is not None,
            noise_is_floored=priors.has_default_extras,
        ),
        latent=LatentValues(tuple(name for name, _ in model.layout if name.endswith(".effects"))),
        origin=Origin(new_anchors),
        forecaster=_forecaster(coded, link),
        pilot=_pilot(model, rough),
        conjugate=_conjugate_form(linear, design, built),
    )
    return problem if profile is None else absorbing.with_effects(problem, profile, anchors)


def _forecaster(coded: CodedTable, link: str) -> LinearForecaster:
    settings = coded.design, coded.family.name, link, coded.levels
    if coded.family.is_partial:
        return HazardForecaster(*settings, reference=reference_row(coded.built.x, coded.units.loss_weights))
    return LinearForecaster(*settings)


def _with_population_scale(rough: RoughFit, coded: CodedTable, columns: Columns, link: str) -> RoughFit:
    """The rough fit with the residual scale that its rows have under their weights, for losses to take as a unit."""
    if not rough.residual_scale:
        return rough
    offset = 0 if coded.built.offset is None else coded.built.offset
    family, y, is_used = coded.family.plain_rows(coded.y)
    residuals = y - family.centre(columns.x @ rough.coefficients + offset, link)
    of_sample = scales.spread(residuals, coded.units.frequency * is_used)
    of_population = scales.spread(residuals, coded.units.population_frequency * is_used)
    return replace(rough, residual_scale=rough.residual_scale * of_population / of_sample)


def _build_linear(
    coded: CodedTable,
    link: str,
    columns: Columns,
    by_part: Mapping[str, Columns],
    rough: RoughFit,
    centres: list[np.ndarray],
    priors: Priors,
) -> Linear:
    standardised = {name: np.ascontiguousarray(part.x.T) for name, part in by_part.items()}
    known = coded.built.known._replace(parts=standardised or None)
    by_row: Blocks = {"y": coded.y, "offset": coded.built.offset, "known": known}
    terms = zip(coded.design.groups, coded.built.groups, rough.groups, centres, strict=True)
    coefficients = priors.coefficients(columns, rough)
    return Linear(
        family=coded.family.name,
        link=link,
        x=jax.device_put(np.ascontiguousarray(columns.x.T)),
        coefficients=coefficients,
        roughness=coefficients.roughness(
            coded.design.smooths, coefficient_names(coded.design, coded.family.name)
        ),
        conjugate=priors.conjugate(),
        extras=priors.extras(rough, coded.levels),
        parts={name: priors.part(name, part, rough.sigma, coded.levels) for name, part in by_part.items()},
        groups=tuple(priors.group(*term, rough.reach) for term in terms),
        is_rounded=rough.is_rounded,
        **by_row,
    )


def _check_collinearity(names: list[str], priors: Priors, record: Record) -> None:
    if not names:
        return
    message = f"{listing(names)} are collinear: the data cannot tell their effects apart"
    if set(names) <= set(priors.improper):
        raise ModelError(f"{message}, and with flat priors there is no posterior. Leave one of them out.")
    record.warn(f"{message}, so the prior decides how they share them. Leave one of them out.")


def _check_positive_rows(
    coded: CodedTable, columns: Columns, names: list[str], priors: Priors, record: Record
) -> None:
    """Warn of coefficients that only zeros could determine, if those have a parameter of their own."""
    if not coded.family.models_zeros or not names:
        return
    products = gram(columns.x, coded.units.frequency * (coded.y > 0))
    is_empty = np.diag(products) == 0
    collinear = collinearity(products + np.diag(1.0 * is_empty), columns.basis)[1]
    unseen = [
        names[column] for column in np.setdiff1d([*collinear, *np.flatnonzero(is_empty)], columns.collinear)
    ]
    if not unseen:
        return
    message = f'The rows in which "{coded.design.response}" is positive do not determine {listing(unseen)}'
    if set(unseen) <= set(priors.improper):
        raise ModelError(f"{message}, and with flat priors there is no posterior.")
    record.warn(f"{message}, as when a level has only zeros. So the prior has a large part there.")


def _check_groups_of_one(coded: CodedTable, priors: Priors, record: Record) -> None:
    """Warn of intercepts for groups that all have one row, where they are only more of the rows' own noise."""
    if coded.family.has_levels:
        fault = "do not determine its sd. The prior decides that, and with it the size of the coefficients"
    elif "sigma" in coded.family.extras and priors.has_default_extras:
        fault = "cannot tell its sd from sigma. The priors decide how the two share the noise"
    else:
        return
    for term, rows in zip(coded.design.groups, coded.built.groups, strict=True):
        if "Intercept" in term.names and np.bincount(rows.codes, coded.units.frequency).max() <= 1:
            record.warn(
                f'Each group of "{term.factor}" has one row, so the data {fault}. Leave the term out.'
            )


def _lay_out(linear: Linear, coded: CodedTable) -> tuple[CompiledModel, Parameters]:
    """Give each parameter its block of the flat vector, and each coordinate a name."""
    design, names = coded.design, coefficient_names(coded.design, linear.family)
    outcomes = (coded.levels[1:],) if coded.family.is_multinomial else ()
    shape = tuple(map(len, outcomes))
    layout = {"coefficients": (len(names), *shape)}
    coordinates = [element for name in names for element in element_names(name, shape, outcomes)]
    labels = dict.fromkeys(names, outcomes) if outcomes else {}
    standardised = ["coefficients", *map(part_block, linear.parts)]
    for name, extra in linear.extras.items():
        layout[name] = np.shape(extra.shift)
        if isinstance(extra, cutpoints.Offsets):
            coordinates[0], others = cutpoints.coordinate_names(extra, coded.levels)
            coordinates += others
            labels[name] = (cutpoints.labels(coded.levels),)
            standardised.append(name)
        else:
            coordinates += element_names(name, layout[name])
    for name in linear.parts:
        layout[part_block(name)] = (len(design.parts[name]),)
        coordinates += part_names(design, name)
    if len(set(coordinates)) < len(coordinates):
        repeated = [name for name, count in Counter(coordinates).items() if count > 1]
        raise ModelError(f"Two parameters would both be called {listing(repeated)}. Rename the column.")
    for index, term in enumerate(design.groups):
        correlations = list(correlation_names(term))
        layout[f"group{index}.sd"] = (len(term.names),)
        if correlations:
            layout[f"group{index}.cor"] = (len(correlations),)
        layout[f"group{index}.effects"] = (len(term.levels), len(term.names))
        effects = effect_names(term)
        coordinates += sd_names(term) + correlations
        coordinates += [f"{name}[{level}]" for level in term.levels for name in effects]
        labels |= dict.fromkeys(effects, (term.levels,))
    parameters = Parameters(
        coordinates,
        partial(name_values, design, linear.family),
        labels,
        standardised=tuple(standardised),
    )
    return CompiledModel(on_device(linear), tuple(layout.items())), parameters


def _pilot(model: CompiledModel, rough: RoughFit) -> Pilot:
    """The rough fit, which lies at 0, and its rivals in the same coordinates."""

    def other_starts(most: int) -> list[np.ndarray]:
        positions, starts = model.split(np.arange(model.size)), []
        for coefficients, relative_noise in rough.others(most):
            start = np.zeros(model.size)
            start[positions["coefficients"]] = (coefficients - rough.coefficients) / rough.noise
            if "sigma" in positions:
                start[positions["sigma"]] = np.log(relative_noise)
            starts.append(start)
        return starts

    scale = None if rough.residual_scale is None else np.array(rough.residual_scale)
    return Pilot(np.zeros(model.size), (scale,), other_starts)


def _conjugate_form(linear: Linear, design: FittedFormula, built: Matrices) -> ConjugateForm | None:
    if linear.conjugate is None or linear.groups or not linear.is_least_squares or not linear.x.size:
        return None
    block, noise = linear.coefficients, linear.extras["sigma"]
    assert isinstance(noise.prior, InverseGammaVariance)

    def to_coordinates(reported: np.ndarray, sigma: np.ndarray) -> np.ndarray:
        centred = np.column_stack([reported[:, 0] + reported @ block.centre, reported[:, 1:]])
        return np.column_stack(
            [(centred * block.scale - block.origin) / block.step, np.log(sigma) - noise.shift]
        )

    x = np.column_stack([np.ones(len(built.x)), built.x]) if design.intercept else built.x
    y = np.asarray(linear.y) - (0 if built.offset is None else built.offset)
    mean, root = np.asarray(linear.conjugate.mean), np.linalg.inv(linear.conjugate.whiten)
    return ConjugateForm(x, y, mean, root, noise.prior.a, noise.prior.b, to_coordinates)
