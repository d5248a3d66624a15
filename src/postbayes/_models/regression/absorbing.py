"""The steps of binding a regression that only fixed effects need, and the choice to absorb a factor unasked."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress

import numpy as np
import pandas as pd

from postbayes._data import scales
from postbayes._data.absorbed.demeaning import Demeaning
from postbayes._data.formulas import FittedFormula
from postbayes._data.formulas.contrasts import are_independent
from postbayes._data.formulas.factors import MAX_LEVELS
from postbayes._data.rows import Rows
from postbayes._data.units import Units
from postbayes._engines.modes import MAX_COORDINATES
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, listing
from postbayes._models.problem import Anchors, Problem
from postbayes._models.regression import design_matrix, dummies
from postbayes._models.regression.design_matrix import Columns, Roles
from postbayes._models.regression.families.base import Family
from postbayes._models.regression.forecaster import LinearForecaster
from postbayes._models.regression.panel import Core, Panel
from postbayes._models.regression.priors import StatedPriors
from postbayes._models.regression.profile import Profile

MANY_LEVELS = 100
"""A calibrated fit absorbs a factor with more levels than this, since their dummies would be slow."""

_MOST_DUMMIES = MAX_COORDINATES - 100
"""With more, the sandwich may have no room for the other parameters."""


@dataclass
class Choice:
    """The rule by which a calibrated fit absorbs a factor that was written as a predictor.

    Attributes:
        levels: The number of levels of each factor that it has chosen.
    """

    family: Family
    priors: StatedPriors
    levels: list[int] = field(default_factory=list)

    def __call__(self, name: str, levels: int) -> bool:
        # Only a Normal noise is corrected for the effects, so other families keep their dummies as long as they can.
        has_other_noise = self.family.extras not in ((), ("sigma",)) and not self.family.is_quasi
        if levels <= (_MOST_DUMMIES if has_other_noise else MANY_LEVELS) or self._has_own_prior(name):
            return False
        self.levels.append(levels)
        return True

    def may_be_undone(self, rows: Rows) -> bool:
        """Whether dummies can do what the absorbed effects could not, and still allow for the rows' design."""
        if not self.levels or max(self.levels) > MAX_LEVELS:
            return False
        return not rows.has_design or sum(self.levels) <= _MOST_DUMMIES

    def _has_own_prior(self, name: str) -> bool:
        if not isinstance(self.priors, Mapping):
            return not (self.priors is None or isinstance(self.priors, str))
        keys = [str(key).replace(" ", "") for key in self.priors]
        return any(key == "Intercept" or key.startswith(f"{name.replace(' ', '')}[") for key in keys)


def refuse_biased(profile: Profile, *, by_likelihood: bool) -> None:
    """Refuse levels with too few rows for the family, under its likelihood or else under another loss."""
    panel = profile.panel
    if panel.is_least_squares or (panel.is_unbiased and by_likelihood):
        return
    if panel.is_unbiased:
        profile.refuse_few_rows("this loss", "Use Calibrated() or Robust(), which have no such bias.")
        return
    if panel.family.has_trials and panel.family.extras:
        advice = 'Use family="binomial" with Calibrated(), which allows for overdispersion'
    elif panel.family.counts_successes:
        advice = 'Fit the probability itself, by family="gaussian" on a response of 0 and 1'
    elif panel.family.is_discrete:
        advice = 'Use family="poisson" with Calibrated(), which allows for overdispersion'
    else:
        advice = 'Use family="gaussian" or "lognormal" with Calibrated() or Robust()'
    profile.refuse_few_rows(f'family "{panel.family.name}"', f"{advice}, or use a group term such as (1|g).")


def report(profile: Profile, design: FittedFormula, units: Units, record: Record) -> None:
    """Say what was absorbed, and what became of any dummies."""
    profile.report(record)
    if not design.is_absorbed_by_default:
        return
    factors = listing(term.factor for term in design.absorbed)
    if not dummies.has_dummies(design):
        record.note(
            f"There are too many levels in {factors} for the intercept and the dummies to have draws."
        )
        return
    record.note(
        f"With over {MANY_LEVELS} levels, dummies for {factors} would be slow. So their draws, and the "
        "intercept's, are derived from those effects."
    )
    dummies.withhold_intervals(design, profile, units, record)


def reference_columns(design: FittedFormula, panel: Panel) -> list[str]:
    """The first columns of each interaction with a factor, as far as the effects and its later columns span them.

    Beside the effects of units, `treated:factor(year)` has one column too many, and no formula could leave it out.
    """
    if design.is_absorbed_by_default or not design.interactions:
        return []
    core, references = Core.of(panel).panel, []
    demeaning = Demeaning(core.levels, np.ones(core.y.size))
    for names in design.interactions:
        x = core.x[[design.names.index(name) for name in reversed(names)]]
        within = x - core.levels.sum_of(demeaning.effects(list(x)))
        root = np.linalg.qr(within.T, mode="r") / (np.linalg.norm(x, axis=1) + 1e-150)
        is_kept = are_independent(root.T)[::-1]
        if is_kept.any():  # A term of which nothing is left is refused later.
            references += compress(names, ~is_kept)
    return references


def remaining_units(units: Units, rows: np.ndarray, record: Record) -> Units:
    """The design of the rows that are not counted out, with their clusters numbered afresh."""
    units = units.take(rows)
    for name in ("cluster", "second_cluster"):
        if getattr(units, name) is not None:
            codes = pd.factorize(getattr(units, name))[0]
            if not codes.any():
                raise DataError(
                    "Once the rows that their fixed effects fit exactly are counted out, only one cluster is left, "
                    "which cannot show how clusters vary."
                )
            units = replace(units, **{name: codes})
    if units.arguments:
        record.choose(design=units.describe())
    return units


def standardise(
    profile: Profile, within: np.ndarray, raw: np.ndarray, frequency: np.ndarray, roles: Roles | None
) -> Columns:
    """Scale the demeaned columns. Most of a column may be near 0, so its robust scale is that of the `raw` one."""
    sample = raw[scales.representatives(frequency, design_matrix.PLACING_ROWS)]
    robust = design_matrix.centres_and_scales(sample, raw, True, frequency)[1][1:]
    scale = np.minimum(profile.column_scales(), robust)
    return design_matrix.standardise_by(within, np.zeros(scale.size), scale, frequency, roles)


def with_effects(problem: Problem, profile: Profile, anchors: Anchors | None) -> Problem:
    """The problem of the regression that a profile leaves, with the effects for its predictions and its dummies."""
    forecaster, effects, parameters = problem.forecaster, profile.fitted_effects(), problem.parameters
    assert isinstance(forecaster, LinearForecaster)
    if dummies.has_dummies(forecaster.design):
        derived = dummies.Dummies.of(forecaster.design, profile, effects, problem.units)
        parameters = replace(parameters, name=partial(derived.added_to, parameters.name))
    held = (anchors or {}).get("effects", {})
    about_effects = {
        "are_robust": profile.is_error is not None or held.get("are_robust", False),
        "residual_scale": held.get("residual_scale", profile.residual_scale),
    }
    problem = problem.with_origin(anchors={**(problem.origin.anchors or {}), "effects": about_effects})
    return replace(
        problem, parameters=parameters, forecaster=replace(forecaster, effects=effects), profile=profile
    )
