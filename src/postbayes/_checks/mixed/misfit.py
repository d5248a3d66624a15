"""The findings on a mixed model's outliers, its noise and the widths of its intervals."""

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from postbayes._checks.findings import Finding, inapplicable, list_rows
from postbayes._checks.information import TOLERANCE
from postbayes._checks.mixed.fit import MixedFit
from postbayes._checks.mixed.score_tests import LEVEL, ScoreTests
from postbayes._checks.mixed.terms import MissingTerms
from postbayes._checks.noise_formula import right_side, spell_parts, variable_of
from postbayes._checks.predictive import check_residuals
from postbayes._data.units import Units
from postbayes._errors import listing, plural
from postbayes._models.mixed.model import Mixed
from postbayes._objective.leave_out import thin_draws
from postbayes._objective.mixed.calibration import error_ratios
from postbayes._objective.mixed.screening import Outliers
from postbayes.losses._base import DISCOUNTED

_LEAST_UNEVENNESS = 0.12
"""Noise whose scale has a smaller sd than this, as a share of its mean, does little harm."""

_LEAST_DISPERSION = 1.2
_WITH_THE_MEAN = "with the fitted mean"


def check_rows(labels: pd.Index) -> Finding:
    """Report the rows that are gross errors."""
    name = "outlying rows"
    if labels.empty:
        return Finding(name, 0, "pass", "No row is a gross outlier.")
    text = f"The model cannot explain {plural(len(labels), 'gross outlier')}: {list_rows(labels)}."
    return Finding(name, len(labels), "warn", text)


def check_groups(model: Mixed, outliers: Outliers) -> Finding:
    """Report the groups that `Robust()` would discount."""
    name, parts, count = "outlying groups", [], 0
    for factor, weights in zip(model.factors, outliers.groups, strict=True):
        labels = [factor.levels[group] for group in np.flatnonzero(weights < DISCOUNTED)]
        if labels:
            parts.append(f'{plural(len(labels), "group")} of "{factor.name}": {listing(labels, 12)}')
            count += len(labels)
    if not count:
        return Finding(name, 0, "pass", "No group's effects lie far from those of the rest.")
    return Finding(name, count, "warn", f"The model cannot explain the effects of {'; and '.join(parts)}.")


def check_dispersion(tests: ScoreTests) -> Finding:
    """Test whether counts vary more than their means allow, given the effects."""
    name, evidence = "dispersion", tests.dispersion()
    if evidence is None:
        return inapplicable(name, "it is for Poisson counts, and binomial ones of several trials")
    p_value, dispersion = evidence
    if p_value > LEVEL:
        return Finding(name, dispersion, "pass", "The counts do not clearly vary more than the model allows.")
    text = f"Given the effects, the counts vary {dispersion:.1f} times as much as the model allows"
    if dispersion <= _LEAST_DISPERSION:
        return Finding(name, dispersion, "note", f"{text}. That is too little to matter.")
    remedy = 'use family="negative_binomial"'
    if tests.model.rows.family.has_trials:
        remedy = 'use family="beta_binomial"'
    return Finding(name, dispersion, "warn", f"{text}: {remedy}.")


def check_noise(tests: ScoreTests, terms: MissingTerms) -> Finding:
    """Test whether the noise varies by group, with a predictor or with the mean."""
    name = "uneven noise"
    if tests.model.rows.known.censoring is not None:
        return inapplicable(name, "a censored row does not show the size of its residual")
    if not tests.has_free_noise:
        return inapplicable(name, "the family ties the shape of the noise to the mean")
    by_group = {
        f'between the groups of "{factor.name}"': tests.noise_by_group(factor)
        for factor in tests.model.factors
    }
    columns = {f'with "{column}"': column for column in terms.predictors}
    by_column = {where: tests.noise_by(terms.predictors[column]) for where, column in columns.items()}
    by_column[_WITH_THE_MEAN] = tests.noise_by(tests.predictor)

    sizes = {}
    for tested in (by_column, by_group):
        sizes |= {where: size for where, (p_value, size) in tested.items() if p_value * len(tested) <= LEVEL}
    if not sizes:
        text = "The noise does not clearly vary by group, with a predictor or with the mean."
        return Finding(name, min((by_column | by_group).values()).size, "pass", text)

    worst = sorted(sizes, key=lambda where: -sizes[where])[:3]
    clauses = [f"by about {sizes[where]:.0%} {where}" for where in worst]
    text, largest = f"The sd of the noise varies {', and '.join(clauses)}.", sizes[worst[0]]
    if largest <= _LEAST_UNEVENNESS:
        return Finding(name, largest, "note", f"{text} That is too little to matter.")
    right = right_side(terms.problem, terms.rows)
    variables = [variable_of(columns[where], right) for where in worst if where in columns]
    parts = spell_parts(terms.problem, filter(None, variables))
    if parts is not None:
        text += f" To model that, give the Regression {parts}."
    if _WITH_THE_MEAN in worst:
        text += " A transform of the response may even it out."
    return Finding(name, largest, "warn", text)


def check_widths(fit: MixedFit, clusters: Units | None) -> Finding:
    """Compare each coefficient's CR2 variance with the model's. If that is right, their ratio is χ² over its df."""
    name, coordinates = "information ratio", fit.model.coordinates
    if clusters is None or not coordinates.coefficient_count:
        return inapplicable(name, "it needs coefficients, and groups that are independent of each other")
    ratios, df = error_ratios(fit.marginal, thin_draws(fit.phi, 1000), clusters)
    p_values = chdtrc(df, df * ratios**2)
    is_narrow = (ratios > TOLERANCE) & (p_values * ratios.size <= LEVEL)
    if not is_narrow.any():
        return Finding(name, ratios.max(), "pass", "No interval is clearly too narrow.")

    narrow = [index for index in np.argsort(-ratios) if is_narrow[index]]
    parts = [f'{ratios[index]:.1f} times too narrow for "{coordinates.names[index]}"' for index in narrow[:4]]
    if len(narrow) > 4:
        parts.append(f"too narrow for {len(narrow) - 4} more")
    text = f"The model's own intervals are {', '.join(parts)}."
    return Finding(name, ratios[is_narrow].max(), "warn", text)


def check_shape(fit: MixedFit, tests: ScoreTests) -> Finding:
    """The predictive checks of the residuals, given the effects."""
    return check_residuals(fit.task.problem.with_frequency(tests.model.weights), joint_draws(fit, tests))


def joint_draws(fit: MixedFit, tests: ScoreTests) -> np.ndarray:
    """The draws on which the tests are made, as the regression's whole vector."""
    return fit.model.coordinates.joint(thin_draws(fit.phi, len(tests.points)), tests.effects)
