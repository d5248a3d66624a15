"""The `Regression` model, and how it is bound to a table."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar, Literal, Self

import jax
import numpy as np
import pandas as pd

from postbayes._data import scales
from postbayes._data.formulas import FittedFormula, Formula, Matrices, without_trials
from postbayes._data.partitions.rows import PartitionedRows, read_in_partitions
from postbayes._data.rows import Rows
from postbayes._data.units import Units
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import on_device
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError, listing
from postbayes._models.compiled import Blocks, CompiledModel, element_names
from postbayes._models.model import Capability, FormulaModel
from postbayes._models.prediction import Forecaster
from postbayes._models.problem import (
    Anchors,
    ConjugateForm,
    Data,
    LatentValues,
    Likelihood,
    Origin,
    Parameters,
    Pilot,
    PlainFormula,
    Problem,
)
from postbayes._models.regression import absorbing, cutpoints, far_slopes, parts, rough_fit
from postbayes._models.regression.cox import design as cox_design
from postbayes._models.regression.cox.forecaster import HazardForecaster, reference_row
from postbayes._models.regression.design_matrix import Columns, collinearity, gram, standardise
from postbayes._models.regression.families import FAMILIES, part_block
from postbayes._models.regression.families.base import Family, require_events
from postbayes._models.regression.families.normal import InverseGammaVariance
from postbayes._models.regression.fitted_effects import FittedEffects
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
from postbayes._models.regression.panel import Panel
from postbayes._models.regression.partitions import bind_partitions
from postbayes._models.regression.priors import NormalInverseGamma, Priors
from postbayes._models.regression.profile import Profile
from postbayes._models.regression.rough_fit import RoughFit
from postbayes._validation import choice


@dataclass(frozen=True, eq=False)
class Regression(FormulaModel):
    """A regression written as an R formula.

    Attributes:
        formula: Such as `"log(price) ~ size + (1|town)"`, or with fixed effects `"y ~ treated | state + year"`.
        family: The distribution of the response, such as `gaussian`, `student`, `gamma`, `bernoulli`, `binomial`,
            `categorical`, `poisson` or `negative_binomial`. The manual's page on models lists them all.
        link: By default the family's usual one.
        parts: Formulas for other parameters of the family, as in `{"sigma": "~ g"}`. They model its log, or the log
            odds of `zero`, and have coefficients such as `sigma:g[T.b]`.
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
    parts: Mapping[str, str] | None = None

    _tag: ClassVar[str] = "regression"
    _called: ClassVar[str] = "a formula"
    _offers: ClassVar[Capability] = (
        Capability.PARAMETERS | Capability.IDENTIFIED | Capability.LIKELIHOOD | Capability.PLAIN_FORMULA
    )
    _settings_key: ClassVar[str | None] = "regression"
    _absorbs: ClassVar[bool] = True

    def __post_init__(self) -> None:
        Formula(self.formula)
        choice("family", self.family, FAMILIES)
        family = FAMILIES[self.family]
        if self.link is not None and self.link not in family.links:
            raise ModelError(
                f'Family "{self.family}" has no link "{self.link}". It has {listing(family.links)}.'
            )
        if family.is_partial:
            cox_design.check_formula(Formula(self.formula))
        if self.parts is not None:
            parts.check_parts(self.parts, family)
            object.__setattr__(self, "parts", MappingProxyType(dict(self.parts)) or None)
            Formula(self.formula, self.parts)
        if family.is_multinomial:
            self._parsed.refuse_smooths(f'Family "{self.family}"')
        if isinstance(self.priors, Mapping):
            object.__setattr__(self, "priors", MappingProxyType(dict(self.priors)))
        elif isinstance(self.priors, NormalInverseGamma):
            if not family.has_normal_noise:
                raise ModelError(f'NormalInverseGamma is a prior for family "gaussian", not "{self.family}".')
            self._parsed.refuse_smooths("A model with the prior NormalInverseGamma")
            if not self._parsed.is_plain:
                raise ModelError(
                    "NormalInverseGamma is a prior for noise that is the same in every row, and uncensored."
                )
        elif self.priors is not None and not (isinstance(self.priors, str) and self.priors == "flat"):
            raise ModelError(
                'priors must be a dict from parameter names to NumPyro distributions, "flat" or a '
                f"NormalInverseGamma, not {self.priors!r}."
            )

    @property
    def _parsed(self) -> Formula:
        return Formula(self.formula, self.parts)

    @property
    def _link(self) -> str:
        return self.link or FAMILIES[self.family].links[0]

    def _bind_absorbing(self, rows: Rows, record: Record, *, by_likelihood: bool) -> Problem:
        if not self._parsed.is_plain or FAMILIES[self.family].is_partial:
            return self._bind(rows, record)
        absorbs, before = absorbing.Choice(FAMILIES[self.family], self.priors), copy.deepcopy(vars(record))
        try:
            problem = self._problem(rows, record, None, absorbs)
            if problem.profile is not None and absorbs.levels:
                absorbing.refuse_biased(problem.profile, by_likelihood=by_likelihood)
        except (DataError, ModelError):
            if not absorbs.may_be_undone(rows):
                raise
            vars(record).update(before)
            return self._bind(rows, record)
        return problem.with_origin(bind_with_more=partial(self._bind_with_more, rows))

    def _problem(
        self,
        rows: Rows,
        record: Record,
        anchors: Anchors | None,
        absorbs: Callable[[str, int], bool] | None = None,
    ) -> Problem:
        """Check the table, build the design, and absorb any fixed effects."""
        record.choose(model=self.formula, family=self.family, link=self._link)
        if self.parts:
            record.choose(parts=dict(self.parts))
        coded = CodedTable.of(self._parsed, self.family, rows, record, anchors, absorbs)
        record.choose(family=coded.family.name)
        coded.check_response(record)
        if not coded.design.absorbed:
            return self._assemble(coded, anchors, None, record)

        panel = coded.panel(self._link)
        references = absorbing.reference_columns(coded.design, panel) if anchors is None else []
        if references:
            coded = coded.without_columns(references, record)
            panel = coded.panel(self._link)
        profile = Profile.of(panel, coded.design.response)
        absorbing.report(profile, coded.design, coded.units, record)
        bind_profile = partial(self._assemble, coded.only(profile.is_fitted, record), anchors)
        return bind_profile(profile, record).with_origin(bind_profile=bind_profile)

    def _assemble(
        self, coded: "CodedTable", anchors: Anchors | None, profile: Profile | None, record: Record
    ) -> Problem:
        """Make a rough fit and choose the priors, of the table itself or of the regression that its effects leave."""
        link, data, raw = self._link, coded.data(), coded.built.x
        if profile is not None:
            x, offset = profile.columns_and_offset()
            units = coded.units.with_effects(profile.leverage())
            coded = replace(coded, built=replace(coded.built, x=x, offset=offset), units=units)
        design, built, frequency = coded.design, coded.built, coded.units.frequency

        # A saved fit whose anchors lack this entry keeps the priors of its robust scales, and is never widened.
        held_priors = (rough_fit.UNWIDENED if anchors is None else anchors).get("priors")
        priors = Priors(self.priors, design, coded.family.name, held_priors["scales"] if held_priors else {})
        if coded.family.is_partial:
            built = cox_design.within_strata(built, design.names, frequency)
            columns = cox_design.standardise(built.x, raw, frequency, priors.roles())
        elif profile is None:
            columns = standardise(built.x, design.intercept, frequency, priors.roles())
        else:
            frequency = frequency * ~profile.set_aside
            columns = absorbing.standardise(profile, built.x, raw, frequency, priors.roles())
        if anchors is not None:
            columns = rough_fit.anchored_columns(anchors, columns, built.x, frequency)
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
            rough = rough_fit.anchored_fit(anchors, rough)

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
        new_anchors = rough_fit.anchors_of(columns, rough) | coded.anchors() | {"group_centres": centres}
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

    def _bind_columns(self, rows: Rows, record: Record, asker: str) -> Problem:
        family = FAMILIES[self.family]
        Formula(self.formula).refuse_fixed_effects(asker)
        Formula(self.formula).refuse_smooths(asker)
        has_settings = not (self.link is None and self.priors is None and self.parts is None)
        if has_settings or not (family.has_normal_noise or family.is_binary):
            raise ModelError(
                f"{asker} has no family, link or priors, and reads only the formula. Give that alone, with a "
                "continuous or binary response; or use predictives.Parametric() on this model."
            )
        table, units = rows.usable(self._used_columns(rows), record)
        plain = PlainFormula(Formula(self.formula), rows.reserved, family.is_binary)
        record.choose(model=plain.formula.text)
        return Problem.without_parameters(Data((), table, formula=plain), units)

    def _obstacle_to_partitions(self) -> str | None:
        formula = self._parsed
        if FAMILIES[self.family].is_partial:
            return 'that cannot form the risk sets of family "cox"'
        if formula.has_fixed_effects:
            return "that takes no fixed effects"
        if formula.has_smooths:
            return "that takes no smooths"
        if formula.parts:
            return "that takes no parts"
        return "that takes no group terms" if formula.has_groups else None

    def _read_in_partitions(self, rows: Rows, run: Run, cleanup: ExitStack) -> Rows:
        rows = read_in_partitions(rows, Formula(self.formula), run, cleanup)
        return rows if isinstance(rows, PartitionedRows) else self._read(rows)

    def _bind_partitions(self, rows: PartitionedRows, run: Run) -> Problem:
        def bind_sample(sample: Rows, anchors: Anchors) -> Problem:
            return self._bind(self._read(sample), run.record, anchors)

        return bind_partitions(rows, FAMILIES[self.family], self.link, self.priors, bind_sample, run)

    def _anchors_for_more_rows(self, anchors: Anchors | None) -> Anchors | None:
        return rough_fit.anchors_for_more_rows(anchors) if anchors else anchors

    def _stored(self, forecaster: Forecaster | None) -> dict[str, Any]:
        return {} if forecaster is None else forecaster.stored()

    @classmethod
    def _restore_forecaster(cls, stored: Mapping[str, Any], model: Any, rows: Rows) -> Forecaster | None:
        if "design" not in stored:
            return None
        design = FittedFormula.from_json(stored["design"])
        if "reference" in stored:
            return HazardForecaster(
                design, stored["family"], stored["link"], (), reference=stored["reference"]
            )
        effects = FittedEffects(**stored["effects"]) if design.absorbed else None
        return LinearForecaster(design, stored["family"], stored["link"], stored["levels"], effects=effects)

    def _check_is_saved_model(self, stored: Mapping[str, Any]) -> None:
        if "design" not in stored:
            return
        formula, family, link = stored["design"]["formula"], stored["family"], stored["link"]
        is_same_formula = Formula(self.formula).text.replace(" ", "") == formula.replace(" ", "")
        is_same_formula &= _spaceless(self.parts or {}) == _spaceless(stored["design"].get("parts", {}))
        is_same_family = self.family == family or (self.family, family) == ("poisson", "quasi_poisson")
        if not is_same_formula or not is_same_family or self.link not in (None, link):
            raise ModelError(f'This is a fit of "{formula}" ({family}, {link} link), which model is not.')


@dataclass(frozen=True)
class CodedTable:
    """The rows that take part, as a formula and a family read them. A network reads its table in the same way.

    Attributes:
        levels: The response's categories, if it has any.
        y: The response, as the numbers that its distribution scores.
    """

    family: Family
    table: pd.DataFrame
    units: Units
    design: FittedFormula
    built: Matrices
    levels: tuple[str, ...]
    y: np.ndarray

    @classmethod
    def of(
        cls,
        parsed: Formula,
        family_name: str,
        rows: Rows,
        record: Record,
        anchors: Anchors | None,
        absorbs: Callable[[str, int], bool] | None = None,
    ) -> Self:
        """Check and code the rows. The design and the levels are learnt from them, unless the anchors hold them."""
        rows.refuse_factors()
        family, anchors = FAMILIES[family_name], anchors or {}
        is_empty = None
        if not anchors or "without_empty_rows" in anchors:  # A saved fit that lacks this kept its empty rows.
            is_empty = without_trials(parsed, rows.data)
        table, units = rows.usable(parsed.needs(list(rows.data), exclude=rows.reserved), record, is_empty)
        if "design" in anchors:
            design, built = FittedFormula.from_json(anchors["design"]).extended(table)
        else:
            copies = units.frequency if "frequency" in rows.side else None
            design, built = FittedFormula.learn(
                parsed, table, exclude=rows.reserved, frequency=copies, absorbs=absorbs
            )
            if family.is_partial:
                design = cox_design.without_intercept(design)
        for note in design.notes():
            record.note(note)
        assert built.y is not None
        family = FAMILIES[anchors.get("family", family_name) if anchors else family.for_response(built.y)]
        levels = tuple(anchors.get("levels") or family.learn_levels(built.y, design.response))
        y = family.code(built.y, built.known, design.response, levels)
        return cls(family, table, units, design, built, levels, y)

    def panel(self, link: str) -> Panel:
        """The rows with their absorbed levels."""
        return Panel.of(self.design, self.built, self.y, self.units, self.family, link)

    def without_columns(self, references: list[str], record: Record) -> Self:
        """The table without these columns, which its fixed effects span."""
        design = self.design.with_references(references)
        record.note(design.notes()[-1])
        x = self.built.x.T[np.isin(self.design.names, design.names)].T
        return replace(self, design=design, built=replace(self.built, x=x))

    def only(self, is_kept: np.ndarray, record: Record) -> Self:
        """The table without the rows that its fixed effects count out."""
        if is_kept.all():
            return self
        built, rows = self.built, np.flatnonzero(is_kept)
        factors = {name: factor.take(rows) for name, factor in built.factors.items()}
        built = Matrices(built.x.T.take(rows, axis=1).T, None, built.known.take(rows), None, (), factors)
        units = absorbing.remaining_units(self.units, rows, record)
        return replace(self, table=self.table.take(rows), units=units, built=built, y=self.y[rows])

    def check_response(self, record: Record) -> None:
        """Say which level is modelled, and refuse a response that leaves nothing to fit."""
        family, design, y = self.family, self.design, self.y
        family.explain_coding(design.response, self.levels, record)
        if family.is_multinomial and (design.groups or self.built.offset is not None):
            raise ModelError(
                f'Family "{family.name}" takes no group terms or offsets. Use the group as a predictor.'
            )
        if family.is_ordinal:
            assert self.built.y is not None
            cutpoints.check_design(design, self.built.y, self.levels, record)
        if not (design.intercept or design.names or design.groups or family.extras):
            advice = " For draws of the effects themselves, write y ~ factor(g)." if design.absorbed else ""
            raise ModelError(f'The formula "{design.formula}" leaves no parameter to fit.{advice}')
        require_events(self.built.known, design.response)
        family.check_variation(y[self.units.present], design.response, record)
        trials = self.built.known.trials
        if trials is not None and family.extras and trials.max() <= 1:
            raise DataError(
                f'Every row of "{design.response}" has one trial, which cannot show overdispersion. Use '
                'family="binomial".'
            )
        if y.min() == y.max() and not (family.is_partial and self.built.known.censoring is not None):
            value = self.levels[int(y[0])] if self.levels else f"{y[0]:.15g}"
            fault = f'"{design.response}" is {value} in every row'
            if not family.is_discrete:
                raise DataError(f"{fault}, so there is no variation to fit.")
            record.warn(f"{fault}, so the data say little about the coefficients and the prior decides them.")

    def anchors(self) -> dict[str, Any]:
        """The anchors that `of` reads."""
        design, levels = self.design.to_json(), list(self.levels)
        return {"design": design, "family": self.family.name, "levels": levels, "without_empty_rows": True}

    def data(self) -> Data:
        """What was observed. Factors, group terms and numeric predictors with only two values group the rows."""
        groupings = dict(self.built.factors)
        for term, rows in zip(self.design.groups, self.built.groups, strict=True):
            groupings[term.factor] = pd.Categorical.from_codes(rows.codes, pd.Index(term.levels))
        for name, column in zip(self.design.names, self.built.x.T, strict=True):
            # The first rows rule out most columns cheaply.
            if (
                name in self.design.columns
                and np.unique(column[:64]).size <= 2
                and np.unique(column).size == 2
            ):
                levels = pd.Index([f"{column.min():.15g}", f"{column.max():.15g}"])
                groupings[name] = pd.Categorical.from_codes((column > column.min()).astype(int), levels)
        return Data((self.y,), self.table, groupings)

    def likelihood(self) -> Likelihood:
        """What the family alone says of the rows' distribution."""
        noise = [name for name in self.family.extras if name not in self.family.location_extras]
        is_censored = self.built.known.censoring is not None
        if (
            is_censored
        ):  # The scale or shape then moves the coefficients, and so is calibrated jointly with them.
            noise = noise[1:]
        separable = set(self.family.separable_parts).intersection(self.design.parts)
        limited = [name for name in self.family.limit_extras if name not in separable]

        def blocks(names: list[str]) -> tuple[str, ...]:
            return tuple(part_block(name) if name in self.design.parts else name for name in names)

        return Likelihood(
            form="partial" if self.family.is_partial else "density",
            is_censored=is_censored,
            noise_blocks=blocks(noise),
            limit_blocks=blocks(limited),
            mean_needs_noise=self.family.mean_needs_noise,
            spacing_blocks=self.family.extras if self.family.is_ordinal else (),
            may_spike=self.family.may_spike,
            is_quasi=self.family.is_quasi,
            integral_effort=self.family.integral_effort,
        )


def _forecaster(coded: CodedTable, link: str) -> LinearForecaster:
    settings = coded.design, coded.family.name, link, coded.levels
    if coded.family.is_partial:
        return HazardForecaster(*settings, reference=reference_row(coded.built.x, coded.units.loss_weights))
    return LinearForecaster(*settings)


def _spaceless(formulas: Mapping[str, str]) -> dict[str, str]:
    return {name: text.replace(" ", "") for name, text in formulas.items()}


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
