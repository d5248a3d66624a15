"""A1 for a regression with group terms: what is wrong with the model, and which update or term mends it.

Outlying rows and groups are found first, as `Robust()` finds them. All else is tested on the ordinary posterior without
them, so that they set off no other alarm.
"""

import math
from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from postbayes._checks.findings import Finding, Judgement, inapplicable, list_rows
from postbayes._checks.independence import given_design
from postbayes._checks.information import TOLERANCE
from postbayes._checks.mixed.fit import MixedFit
from postbayes._checks.mixed.score_tests import LEVEL, ScoreTests
from postbayes._checks.mixed.terms import SLOPES, MissingTerms, Predictor
from postbayes._checks.model import skip_model
from postbayes._checks.ordinary import has_sandwich_width
from postbayes._checks.predictive import check_residuals
from postbayes._data.side_columns import is_nested
from postbayes._engines.run import Run
from postbayes._engines.runtime.record import Record
from postbayes._errors import FitError, listing, plural
from postbayes._models.mixed.model import Mixed
from postbayes._objective.leave_out import thin_draws
from postbayes._objective.mixed.calibration import Clusters, error_ratios
from postbayes._objective.mixed.screening import Outliers, find_outliers
from postbayes._objective.task import Task, prepare
from postbayes._results.result import Source
from postbayes._updates.base import Fitted, Update
from postbayes._updates.gibbs import Calibrated, Robust
from postbayes.losses._base import DISCOUNTED
from postbayes.losses._density import Log

_DRAWS = 600
_RATIO, _UNEVEN = "information ratio", "uneven noise"

_LEAST_UNEVENNESS = 0.12
"""Noise whose scale has a smaller sd than this, as a share of its mean, does little harm."""

_LEAST_DISPERSION = 1.2


def judge_mixed(task: Task, fit: MixedFit | None, source: Source, *, is_calibrated: bool) -> Judgement:
    """Test the model of a task under the log loss. `fit` has the user's draws, if they follow its likelihood."""
    problem, model = task.problem, Mixed.of(task.problem)
    screening = fit and fit.outliers
    outliers = screening or find_outliers(model)
    outlying = [_check_rows(task, outliers), _check_groups(model, outliers)]
    has_outliers = any(finding.is_alarm for finding in outlying)
    is_ordinary = fit is not None and not has_outliers and np.array_equal(fit.model.weights, model.weights)
    if fit is None or not (screening or is_ordinary):
        try:
            fit = MixedFit.drawn(outliers.applied_to(model), task, _DRAWS)
        except FitError as error:
            return skip_model(
                f"the model is judged by its ordinary fit, which failed: {str(error).rstrip('.')}"
            )

    tests, clusters = ScoreTests.of(fit), Clusters.of(model, problem.units, Record())
    terms = MissingTerms(problem, source.rows, tests)
    misfits = [
        terms.slopes(),
        _check_dispersion(tests),
        _check_noise(tests, terms.predictors),
        terms.serial(),
    ]
    misfits += [_check_widths(fit, clusters), _check_shape(fit, tests)]
    unit, column = terms.other_unit()

    # Calibration covers what happens within its clusters. A unit that holds them can take their place.
    sets = None if clusters is None else clusters.units.codes[model.units]
    design, advice = None, None
    if unit.is_alarm and column is not None and sets is not None and is_nested(column.codes, sets):
        misfits.append(unit)
        beyond = []
    elif unit.is_alarm and column is not None and is_nested(model.units, column.codes):
        design = given_design(source.rows) | {"cluster": column.argument}
        advice = Robust() if screening or has_outliers else Calibrated()
        beyond = [_ending_with(unit, f"Or fit {advice!r} with cluster={column.argument.text}.")]
    else:
        beyond = [_ending_with(unit, "No calibration allows for that.") if unit.is_alarm else unit]

    if has_outliers and screening:
        outlying = _conclude(outlying, "This fit already discounts them.", is_handled=True)
    elif has_outliers:
        outlying, advice = (
            _conclude(outlying, "Check them for errors, and fit Robust(), which discounts them."),
            Robust(),
        )
    if any(finding.is_alarm for finding in misfits):
        text, advice = _step_for_misfit(
            advice, can_calibrate=clusters is not None, is_calibrated=is_calibrated
        )
        misfits = _conclude(misfits, text, is_handled=is_calibrated and clusters is not None)
    influential = inapplicable("influential rows", "it is usual for a row to move its own group's effect far")
    findings = [*outlying, *beyond, *misfits, terms.group_means(), influential]
    return Judgement(findings, problem.index[outliers.rows].tolist(), advice, design)


def judge_other_update(fitted: Fitted, source: Source) -> Judgement:
    """Judge the model of a fit whose draws do not follow its likelihood, as those of another loss do not."""
    problem, loss = fitted.task.problem, fitted.task.loss
    if problem.model.fixed:  # The loss has dropped the noise's parameters.
        assert source.model is not None
        problem = source.model._bind(source.rows, Record(), problem.origin.anchors)
    task = prepare(problem, Log(), Run.quiet(_DRAWS))
    judgement = judge_mixed(task, None, source, is_calibrated=has_sandwich_width(fitted))
    if judgement.advice is None or loss._scores_density or loss._fits_mean:
        return judgement
    text = f"The advice is for the model's mean, which {loss!r} does not fit."
    note = Finding("loss", math.nan, "note", text, "A1", sees_rows=False)
    return judgement._replace(findings=[*judgement.findings, note])


def _step_for_misfit(
    advice: Update | None, *, can_calibrate: bool, is_calibrated: bool
) -> tuple[str, Update | None]:
    """What to do about faults that lie within the groups, in words and as an update, given any advice so far."""
    if not can_calibrate:
        text = "No set of these rows is independent of the rest, so no update can allow for that: change the model."
        return text, advice
    if is_calibrated:
        return "This fit's intervals are already calibrated for that.", advice
    advice = advice or Calibrated()
    return f"{advice!r} gives the coefficients the right intervals, even with the model as it is.", advice


def _conclude(findings: list[Finding], text: str, *, is_handled: bool = False) -> list[Finding]:
    """End the first alarm with the text, and point the others to it. Alarms that are handled become notes."""
    first = next(finding for finding in findings if finding.is_alarm)
    pointer = "Missing slopes can cause that." if first.check == SLOPES else f"See {first.check}."
    verdict = "note" if is_handled else "warn"
    return [
        replace(_ending_with(finding, text if finding is first else pointer), verdict=verdict)
        if finding.is_alarm
        else finding
        for finding in findings
    ]


def _ending_with(finding: Finding, text: str) -> Finding:
    return replace(finding, text=f"{finding.text} {text}")


# The findings.


def _check_rows(task: Task, outliers: Outliers) -> Finding:
    name, labels = "outlying rows", task.problem.index[outliers.rows]
    if labels.empty:
        return Finding(name, 0, "pass", "No row is a gross outlier.")
    text = f"The model cannot explain {plural(len(labels), 'gross outlier')}: {list_rows(labels)}."
    return Finding(name, len(labels), "warn", text)


def _check_groups(model: Mixed, outliers: Outliers) -> Finding:
    name, parts, count = "outlying groups", [], 0
    for factor, weights in zip(model.factors, outliers.groups, strict=True):
        labels = [factor.levels[group] for group in np.flatnonzero(weights < DISCOUNTED)]
        if labels:
            parts.append(f'{plural(len(labels), "group")} of "{factor.name}": {listing(labels, 12)}')
            count += len(labels)
    if not count:
        return Finding(name, 0, "pass", "No group's effects lie far from those of the rest.", "A1")
    return Finding(
        name, count, "warn", f"The model cannot explain the effects of {'; and '.join(parts)}.", "A1"
    )


def _check_dispersion(tests: ScoreTests) -> Finding:
    name, evidence = "dispersion", tests.dispersion()
    if evidence is None:
        return inapplicable(name, "it is for Poisson counts, and binomial ones of several trials")
    p_value, dispersion = evidence
    if p_value > LEVEL:
        return Finding(name, dispersion, "pass", "The counts do not clearly vary more than the model allows.")
    remedy = 'use family="negative_binomial"'
    if tests.model.rows.family.has_trials:
        remedy = "add a term (1|row), for a column that numbers the rows"
    text = f"Given the effects, the counts vary {dispersion:.1f} times as much as the model allows: {remedy}."
    return Finding(name, dispersion, "warn" if dispersion > _LEAST_DISPERSION else "note", text)


def _check_noise(tests: ScoreTests, predictors: list[Predictor]) -> Finding:
    if not tests.has_free_noise:
        return inapplicable(_UNEVEN, "the family ties the shape of the noise to the mean", "A1")
    by_group = {
        f'between the groups of "{own.name}"': tests.noise_by_group(own) for own in tests.model.factors
    }
    by_column = {f'with "{name}"': tests.noise_by(x) for name, x in predictors}
    by_column["with the fitted mean"] = tests.noise_by(None)
    found = {
        where: size
        for tested in (by_column, by_group)
        for where, (p_value, size) in tested.items()
        if p_value * len(tested) <= LEVEL
    }
    if not found:
        text = "The noise does not clearly vary by group, with a predictor or with the mean."
        return Finding(_UNEVEN, min([*by_column.values(), *by_group.values()]).size, "pass", text, "A1")
    worst = sorted(found, key=lambda where: -found[where])[:3]
    text = f"The sd of the noise varies {', and '.join(f'by about {found[where]:.0%} {where}' for where in worst)}."
    if found[worst[0]] <= _LEAST_UNEVENNESS:
        return Finding(_UNEVEN, found[worst[0]], "note", f"{text} That is too little to matter.", "A1")
    remedy = "A transform of the response may even it out." if "with the fitted mean" in found else ""
    return Finding(_UNEVEN, found[worst[0]], "warn", f"{text} {remedy}".strip(), "A1")


def _check_widths(fit: MixedFit, clusters: Clusters | None) -> Finding:
    """Compare each coefficient's CR2 variance with the model's. If that is right, their ratio is χ² over its df."""
    coordinates = fit.model.coordinates
    if clusters is None or not coordinates.coefficient_count:
        return inapplicable(_RATIO, "it needs coefficients, and groups that are independent of each other")
    ratios, df = error_ratios(fit.marginal, thin_draws(fit.phi, 1000), clusters.units)
    is_wrong = (ratios > TOLERANCE) & (chdtrc(df, df * ratios**2) * ratios.size <= LEVEL)
    if not is_wrong.any():
        return Finding(_RATIO, ratios.max(), "pass", "No interval is clearly too narrow.")
    wrong = [index for index in np.argsort(-ratios) if is_wrong[index]]
    parts = [f'{ratios[index]:.1f} times too narrow for "{coordinates.names[index]}"' for index in wrong[:4]]
    parts += [f"too narrow for {len(wrong) - 4} more"] if len(wrong) > 4 else []
    return Finding(
        _RATIO, float(ratios[wrong[0]]), "warn", f"The model's own intervals are {', '.join(parts)}."
    )


def _check_shape(fit: MixedFit, tests: ScoreTests) -> Finding:
    """The predictive checks of the residuals, given the effects."""
    theta = fit.model.coordinates.joint(thin_draws(fit.phi, len(tests.points)), tests.effects)
    return check_residuals(fit.task.problem.with_frequency(tests.model.weights), theta)
