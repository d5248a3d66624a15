"""The `Regression` model: its settings, and the steps by which it is bound to a table."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar, Literal

from postbayes._data.formulas import FittedFormula, Formula
from postbayes._data.partitions.rows import PartitionedRows, read_in_partitions
from postbayes._data.rows import Rows
from postbayes._engines.run import Run
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError, listing
from postbayes._models.model import Capability, FormulaModel
from postbayes._models.prediction import Forecaster
from postbayes._models.problem import (
    Anchors,
    Data,
    PlainFormula,
    Problem,
)
from postbayes._models.regression import absorbing, parts
from postbayes._models.regression.anchors import anchors_for_more_rows
from postbayes._models.regression.assembly import (
    assemble,
)
from postbayes._models.regression.coded_table import CodedTable
from postbayes._models.regression.cox import design as cox_design
from postbayes._models.regression.cox.forecaster import HazardForecaster
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.fitted_effects import FittedEffects
from postbayes._models.regression.forecaster import LinearForecaster
from postbayes._models.regression.partitions import bind_partitions
from postbayes._models.regression.priors import NormalInverseGamma
from postbayes._models.regression.profile import Profile
from postbayes._validation import choice

_FAMILIES_IN_R = {
    **dict.fromkeys(("negbinomial", "negbin", "nbinom2"), "negative_binomial"),
    **dict.fromkeys(("cumulative", "ocat"), "ordinal"),
}
"""Names in R's packages whose nearest spelling here is another family, or none."""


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
        if isinstance(self.family, str) and self.family in _FAMILIES_IN_R:
            raise ModelError(
                f'There is no family "{self.family}". Did you mean "{_FAMILIES_IN_R[self.family]}"?'
            )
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
            return assemble(self.priors, self._link, coded, anchors, None, record)

        panel = coded.panel(self._link)
        references = absorbing.reference_columns(coded.design, panel) if anchors is None else []
        if references:
            coded = coded.without_columns(references, record)
            panel = coded.panel(self._link)
        profile = Profile.of(panel, coded.design.response)
        absorbing.report(profile, coded.design, coded.units, record)
        bind_profile = partial(
            assemble, self.priors, self._link, coded.only(profile.is_fitted, record), anchors
        )
        return bind_profile(profile, record).with_origin(bind_profile=bind_profile)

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
        return anchors_for_more_rows(anchors) if anchors else anchors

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


def _spaceless(formulas: Mapping[str, str]) -> dict[str, str]:
    return {name: text.replace(" ", "") for name, text in formulas.items()}
