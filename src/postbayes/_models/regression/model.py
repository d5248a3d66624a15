"""The `Regression` model, and how it is bound to a table."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar, Literal

import jax
import numpy as np

from postbayes._data.formulas import FittedFormula, Formula, Matrices
from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import on_device
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError, listing
from postbayes._models.compiled import CompiledModel, element_names
from postbayes._models.model import Capability, FormulaModel
from postbayes._models.prediction import Forecaster
from postbayes._models.problem import (
    Anchors,
    ConjugateForm,
    Data,
    LatentValues,
    Origin,
    Parameters,
    Pilot,
    PlainFormula,
    Problem,
)
from postbayes._models.regression import anchors, naming
from postbayes._models.regression.anchors import for_more_rows
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.linear import Coefficients, Linear
from postbayes._models.regression.predictor import LinearForecaster
from postbayes._models.regression.priors import NormalInverseGamma, Priors
from postbayes._models.regression.sketch import Sketch, sketch, standardise
from postbayes._models.regression.table import CodedTable
from postbayes._validation import choice


@dataclass(frozen=True, eq=False)
class Regression(FormulaModel):
    """A regression written as an R formula.

    Attributes:
        formula: Such as `"log(price) ~ size + (1|town)"`.
        family: The distribution of the response: `gaussian`, `student`, `lognormal`, `gamma`, `bernoulli`,
            `binomial`, `categorical`, `poisson` or `negative_binomial`.
        link: By default the family's usual one.
        priors: Maps parameter names to NumPyro distributions on the user's scale, or to `"flat"`; the rest
            get defaults that are weak beside the data. `"flat"` alone applies to the coefficients and `sigma`.

    Examples:
        >>> model = Regression("breaks ~ wool + tension", family="poisson")
    """

    formula: str
    _: KW_ONLY
    family: str = "gaussian"
    link: str | None = None
    priors: Mapping[str, Any] | Literal["flat"] | NormalInverseGamma | None = None

    _tag: ClassVar[str] = "regression"
    _called: ClassVar[str] = "a formula"
    _offers: ClassVar[Capability] = (
        Capability.PARAMETERS | Capability.IDENTIFIED | Capability.LIKELIHOOD | Capability.PLAIN_FORMULA
    )
    _settings_key: ClassVar[str | None] = "regression"

    def __post_init__(self) -> None:
        Formula(self.formula)
        choice("family", self.family, FAMILIES)
        links = FAMILIES[self.family].links
        if self.link is not None and self.link not in links:
            raise ModelError(f'Family "{self.family}" has no link "{self.link}". It has {listing(links)}.')
        if isinstance(self.priors, Mapping):
            object.__setattr__(self, "priors", MappingProxyType(dict(self.priors)))
        elif isinstance(self.priors, NormalInverseGamma):
            if self.family != "gaussian":
                raise ModelError(f'NormalInverseGamma is a prior for family "gaussian", not "{self.family}".')
        elif self.priors is not None and not (isinstance(self.priors, str) and self.priors == "flat"):
            raise ModelError(
                'priors must be a dict from parameter names to NumPyro distributions, "flat" or a '
                f"NormalInverseGamma, not {self.priors!r}."
            )

    def _problem(self, rows: Rows, record: Record, anchors: Anchors | None) -> Problem:
        return _regression_problem(self, rows, record, anchors)

    def _bind_columns(self, rows: Rows, record: Record, asker: str) -> Problem:
        if self.family not in ("gaussian", "bernoulli") or self.link is not None or self.priors is not None:
            raise ModelError(
                f"{asker} has no family, link or priors, and reads only the formula. Give that alone, with a "
                "continuous or binary response; or use predictives.Parametric() on this model."
            )
        table, units = rows.usable(self._used_columns(rows), record)
        plain = PlainFormula(Formula(self.formula), rows.reserved, is_binary=self.family == "bernoulli")
        record.choose(model=plain.formula.text)
        return Problem.without_parameters(Data((), table, formula=plain), units)

    def _anchors_for_more_rows(self, anchors: Anchors | None) -> Anchors | None:
        return for_more_rows(anchors) if anchors else anchors

    def _stored(self, forecaster: Forecaster | None) -> dict[str, Any]:
        return {} if forecaster is None else forecaster.stored()

    @classmethod
    def _restore_forecaster(cls, stored: Mapping[str, Any], model: Any, rows: Rows) -> Forecaster | None:
        if "design" not in stored:
            return None
        design = FittedFormula.from_json(stored["design"])
        return LinearForecaster(design, stored["family"], stored["link"], stored["levels"])

    def _check_is_saved_model(self, stored: Mapping[str, Any]) -> None:
        if "design" not in stored:
            return
        formula, family, link = stored["design"]["formula"], stored["family"], stored["link"]
        is_same_formula = Formula(self.formula).text.replace(" ", "") == formula.replace(" ", "")
        if not is_same_formula or self.family != family or self.link not in (None, link):
            raise ModelError(f'This is a fit of "{formula}" ({family}, {link} link), which model is not.')


def _regression_problem(regression: Regression, rows: Rows, record: Record, held: Anchors | None) -> Problem:
    """Check the table, build the design, choose the priors, and find a robust start."""
    family, kind = regression.family, FAMILIES[regression.family]
    link = regression.link or kind.links[0]
    record.choose(model=regression.formula, family=family, link=link)
    coded = CodedTable.of(regression.formula, family, rows, record, held)
    coded.check_response(record)
    design, built, y, frequency = coded.design, coded.built, coded.y, coded.units.frequency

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
    model = CompiledModel(on_device(linear), layout)
    labels = dict.fromkeys(names if outcomes else (), outcomes)
    labels |= {name: (term.levels,) for term in design.groups for name in naming.effects(term)}
    new_anchors = (
        anchors.taken_from(columns, rough) | coded.anchors() | anchors.of_priors(held, priors.scales)
    )
    return Problem(
        model=model,
        parameters=Parameters(
            coordinates,
            partial(naming.by_name, design, family),
            labels,
            improper=tuple(priors.improper),
            standardised=("coefficients",),
        ),
        data=coded.data(),
        units=coded.units,
        likelihood=replace(
            coded.likelihood(),
            may_separate=kind.is_discrete,
            noise_is_floored=not priors.chosen_by_user(kind.extras),
        ),
        latent=LatentValues(tuple(name for name, _ in layout if name.endswith(".effects"))),
        origin=Origin(new_anchors),
        forecaster=LinearForecaster(design, family, link, coded.levels),
        pilot=_pilot(model, rough, kind.extras),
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


def _pilot(model: CompiledModel, rough: Sketch, extras: tuple[str, ...]) -> Pilot:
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
