"""A1 for a regression with group terms: what is wrong with the model, and which update or term mends it.

Outlying rows and groups are found first, as `Robust()` finds them. All else is tested on the ordinary posterior without
them, so that they set off no other alarm.
"""

import math
from dataclasses import replace

import numpy as np

from postbayes._checks.findings import SERIAL, Finding, Judgement, Verdict, inapplicable
from postbayes._checks.independence import given_design
from postbayes._checks.mixed import misfit
from postbayes._checks.mixed.fit import MixedFit
from postbayes._checks.mixed.score_tests import ScoreTests
from postbayes._checks.mixed.terms import SLOPES, MissingTerms
from postbayes._checks.model import skip_model
from postbayes._checks.ordinary import has_sandwich_width
from postbayes._checks.zeros import check_zeros
from postbayes._data.side_columns import is_nested
from postbayes._engines.run import Run
from postbayes._engines.runtime.record import Record
from postbayes._errors import FitError
from postbayes._models.mixed.model import Mixed
from postbayes._objective.mixed.calibration import Clusters
from postbayes._objective.mixed.screening import Outliers, find_outliers
from postbayes._objective.task import Task, prepare
from postbayes._results.result import Source
from postbayes._updates.base import Fitted
from postbayes._updates.gibbs import Calibrated, Robust
from postbayes.losses._density import Log

_DRAWS = 600

_LEVEL_FACTOR = 0.25
"""`Robust()` loses little by discounting a clean row. A false alarm costs more, so its levels are cut to this share."""

_SIGNS_OF_SLOPES = (SERIAL, "dispersion", "uneven noise", "information ratio")
"""The other checks that missing slopes set off."""


def judge_mixed(task: Task, fit: MixedFit | None, source: Source, *, is_calibrated: bool) -> Judgement:
    """Test the model of a task under the log loss. `fit` has the user's draws, if they follow its likelihood."""
    problem, model = task.problem, Mixed.of(task.problem)
    is_robust = fit is not None and fit.outliers is not None
    try:
        outliers, fit = _without_outliers(model, task, fit)
    except FitError as error:
        reason = str(error).rstrip(".")
        return skip_model(f"the model is judged by its ordinary fit, which failed: {reason}")
    labels = problem.index[outliers.rows]
    outlying = [misfit.check_rows(labels), misfit.check_groups(model, outliers)]
    has_outliers = _has_alarm(outlying)

    tests, clusters = ScoreTests.of(fit), Clusters.of(model, problem.units, Record())
    terms = MissingTerms(problem, source.rows, tests)
    within_clusters = [
        terms.slopes(),
        misfit.check_dispersion(tests),
        misfit.check_noise(tests, terms),
        terms.serial(),
        misfit.check_widths(fit, None if clusters is None else clusters.units),
        misfit.check_shape(fit, tests),
    ]

    # Both updates allow for whatever happens within the clusters.
    update = Robust() if is_robust or has_outliers else Calibrated()
    advice, design = None, None

    if is_robust:
        outlying = _conclude(outlying, "note", "This fit already discounts them.")
    elif has_outliers:
        outlying = _conclude(
            outlying, "warn", "Check them for errors, and fit Robust(), which discounts them."
        )
        advice = update

    unit, column = terms.other_unit()
    across_clusters = [unit]
    if column is not None:
        if clusters is not None and is_nested(column.codes, clusters.units.codes[model.units]):
            within_clusters, across_clusters = [*within_clusters, unit], []
        elif is_nested(model.units, column.codes):
            advice, design = update, given_design(source.rows) | {"cluster": column.argument}
            across_clusters = _conclude(
                [unit], "warn", f"Or fit {update!r} with cluster={column.argument.text}."
            )
        else:
            across_clusters = _conclude([unit], "warn", "No calibration allows for that.")

    within_clusters = _blame_slopes(within_clusters)
    if clusters is None:
        text = "No update allows for that, since no set of rows is independent of the rest."
        within_clusters = _conclude(within_clusters, "warn", text)
    elif is_calibrated:
        within_clusters = _conclude(within_clusters, "note", "This fit is calibrated for that.")
    elif _has_alarm(within_clusters):
        within_clusters = _conclude(within_clusters, "warn", f"The intervals of {update!r} allow for that.")
        advice = update

    influential = inapplicable("influential rows", "it is usual for a row to move its own group's effect far")
    zeros = check_zeros(
        problem, source.rows, misfit.joint_draws(fit, tests), outliers.rows, is_calibrated=is_calibrated
    )
    findings = [*zeros, *outlying, *across_clusters, *within_clusters, terms.group_means(), influential]
    return Judgement(findings, labels.tolist(), advice, design)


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


def _without_outliers(model: Mixed, task: Task, fit: MixedFit | None) -> tuple[Outliers, MixedFit]:
    """The outliers, and draws of the ordinary posterior that discounts them. Those are the user's if they will do."""
    if fit is not None and fit.outliers is not None:
        return fit.outliers, fit
    outliers = find_outliers(model, level_factor=_LEVEL_FACTOR)
    if fit is not None and np.array_equal(fit.model.weights, model.weights) and _is_empty(outliers):
        return outliers, fit
    return outliers, MixedFit.drawn(outliers.applied_to(model), task, _DRAWS)


def _is_empty(outliers: Outliers) -> bool:
    return not outliers.rows.any() and all(np.all(weights == 1) for weights in outliers.groups)


def _has_alarm(findings: list[Finding]) -> bool:
    return any(finding.is_alarm for finding in findings)


def _blame_slopes(findings: list[Finding]) -> list[Finding]:
    """If slopes are missing, say so in the other alarms that they may have set off."""
    if not any(finding.check == SLOPES and finding.is_alarm for finding in findings):
        return findings
    blamed = []
    for finding in findings:
        if finding.is_alarm and finding.check in _SIGNS_OF_SLOPES:
            finding = replace(finding, text=f"{finding.text} Missing slopes can cause that.")
        blamed.append(finding)
    return blamed


def _conclude(findings: list[Finding], verdict: Verdict, text: str) -> list[Finding]:
    """Give each alarm this verdict, and end it with this text."""
    concluded = []
    for finding in findings:
        if finding.is_alarm:
            finding = replace(finding, verdict=verdict, text=f"{finding.text} {text}")
        concluded.append(finding)
    return concluded
