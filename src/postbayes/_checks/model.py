"""A1: is the model right, and if not, does the update that was fitted allow for it?

The tests are made on the ordinary fit. Their alarms are then traced to one cause, which decides the advice.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from postbayes._checks.event_times import check_hazard
from postbayes._checks.findings import (
    ASSUMPTIONS,
    SERIAL,
    WITHIN_UNITS,
    Finding,
    Judgement,
    inapplicable,
    list_rows,
)
from postbayes._checks.independence import Dependence, check_independence
from postbayes._checks.information import TOLERANCE, Ratios, measure_ratios
from postbayes._checks.noise_formula import parts_for_uneven_noise
from postbayes._checks.ordinary import fit_ordinary, has_sandwich_width, is_bayes
from postbayes._checks.predictive import MEAN_ALONE, can_simulate, check_dispersion, check_residuals
from postbayes._checks.slopes_by_level import check_slopes
from postbayes._checks.zeros import check_zeros
from postbayes._engines.importance import k_limit
from postbayes._engines.runtime.record import Record
from postbayes._errors import Error, FitError, plural
from postbayes._models.problem import Problem
from postbayes._models.regression.families import FAMILIES
from postbayes._objective.leave_out import LeftOut, leave_one_out, thin_draws
from postbayes._objective.objective import has_useful_mode, row_weights
from postbayes._objective.rates.default import has_enough_complete_rows
from postbayes._objective.rates.model_rate import rate_at_model
from postbayes._objective.robust import leverage
from postbayes._objective.robust.censored import ANOTHER_FAMILY
from postbayes._objective.robust.reading import gross_errors, read
from postbayes._objective.robust.residuals import Residuals
from postbayes._objective.task import Task, prepare
from postbayes._objective.values import tail_areas
from postbayes._results.result import Source
from postbayes._updates.base import Fitted, Update
from postbayes._updates.gibbs import Calibrated, Gibbs, Robust
from postbayes._updates.variational.update import Variational
from postbayes.losses._base import Loss
from postbayes.losses._density import Beta

_FEW_ROWS = 60
_NO_TAIL_AREAS = inapplicable("outlying rows", "the rows' distribution has no tail areas")


@dataclass(frozen=True)
class Diagnosis:
    """Why the model misfits. By default no cause was found.

    Attributes:
        text: A sentence that gives the cause.
        remedy: A change to the model that would remove it.
        outliers: Whether each row is a gross outlier; None if no row is.
        misses_mean: Whether a loss that describes the bulk would miss the mean, outliers or not.
        robust_fit: Parameters that the outliers have not moved, if there are outliers.
    """

    text: str = ""
    remedy: str = "try another family or more terms"
    outliers: np.ndarray | None = None
    misses_mean: bool = False
    robust_fit: np.ndarray | None = None


class _NextStep(NamedTuple):
    """What to do about the alarms, in words and as an update, and whether the fit allows for them already."""

    text: str
    advice: Update | None = None
    is_handled: bool = False


def judge_model(fitted: Fitted, source: Source) -> Judgement:
    """Test the model on its ordinary fit, and find the one cause behind the alarms."""
    if not fitted.task.problem.y:
        return skip_model("the model is only a prior, so it says nothing about the data")
    if not fitted.task.loss._has_rows:
        return skip_model("the loss is one total, which has no rows")
    try:
        ordinary = fit_ordinary(fitted)
    except FitError as error:
        return skip_model(f"the model is judged by its ordinary fit, which failed: {str(error).rstrip('.')}")
    problem, theta, estimate = ordinary.task.problem, ordinary.theta, ordinary.estimate
    if problem.likelihood.is_quasi:
        return _judge_mean_alone(fitted, ordinary.task, theta.mean(axis=0), source)

    ratios = None if estimate is None or problem.units.is_weighted else measure_ratios(problem, estimate)
    no_ratios = ordinary.refusal or "with weights, the model has no intervals of its own to compare"
    widths = _check_widths(ratios, fitted) if ratios else inapplicable("information ratio", no_ratios)
    widths = replace(widths, sees_rows=can_simulate(problem))
    dispersion = check_dispersion(problem, theta, estimate)
    typical = theta.mean(axis=0) if estimate is None else estimate.theta
    hazard = check_hazard(problem, typical)
    slopes = check_slopes(problem, typical)
    noise = [*hazard, *slopes, check_residuals(problem, theta), dispersion]

    # Rows are judged one by one: a whole cluster is too much to leave out by reweighting.
    by_row = replace(ordinary.task, problem=problem.with_independent_rows())
    left_out = leave_one_out(by_row, ordinary.objective, theta, score=False, centre=False)
    tail_area = np.minimum(left_out.below, left_out.above)
    is_outlying = tail_area < _tail_cutoff(problem)

    diagnosis, outlying = Diagnosis(), _NO_TAIL_AREAS
    if not np.isnan(tail_area).all():
        has_alarm = is_outlying.any() or any(finding.is_alarm for finding in [widths, *noise])
        # Outliers can hide each other from every test. Where there is a mode, they are cheap to look for anyway.
        if has_alarm or has_useful_mode(problem):
            diagnosis = diagnose(ordinary.task, has_outlying=bool(is_outlying.any()))
        outlying = _check_outlying(problem.index, is_outlying, diagnosis.outliers)

    if dispersion.is_alarm and problem.regression is not None:
        diagnosis = replace(diagnosis, remedy=f'use family="{_overdispersed_family(problem)}"')
        if diagnosis.outliers is not None and diagnosis.misses_mean:  # The advice is then about those rows.
            diagnosis = replace(diagnosis, text=f"{diagnosis.text} For the others, {diagnosis.remedy}.")

    if diagnosis.outliers is None and any(finding.is_alarm for finding in hazard):
        diagnosis = Diagnosis("The hazard is not of the family's shape.", ANOTHER_FAMILY, misses_mean=True)

    if diagnosis.outliers is None and any(finding.is_alarm for finding in slopes):
        text = "A coefficient is then an average of its predictor's slopes."
        diagnosis = Diagnosis(text, 'use family="categorical", which gives each level slopes of its own')

    # The first alarm carries the advice, so gross outliers lead.
    leading = [widths, outlying] if diagnosis.outliers is None else [outlying, widths]
    findings = [*leading, *noise, _check_influential(problem.index, left_out, len(theta))]
    outliers = problem.index[is_outlying if diagnosis.outliers is None else diagnosis.outliers].tolist()
    point = typical if diagnosis.robust_fit is None else diagnosis.robust_fit
    can_calibrate, advice = estimate is not None or has_enough_complete_rows(fitted.task), None
    if any(finding.is_alarm for finding in findings):
        diagnosis = _with_noise_formula(
            diagnosis, parts_for_uneven_noise(problem, source.rows, point, diagnosis.outliers)
        )
        step = _next_step(diagnosis, fitted, ratios, can_calibrate)
        step = step._replace(text=f"{diagnosis.text} {step.text}".strip())
        findings, advice = _with_next_step(findings, step), step.advice

    dependence = check_independence(problem, source.rows, point, diagnosis.outliers)
    zeros = check_zeros(
        problem, source.rows, theta, diagnosis.outliers, is_calibrated=has_sandwich_width(fitted)
    )
    judgement = Judgement([*zeros, *findings], outliers, advice)
    # Under separation or collinearity there is no estimate, but what the rows determine is still calibrated.
    can_calibrate |= has_useful_mode(problem) and problem.count > problem.model.size
    return with_dependence(judgement, dependence, fitted, source.update, can_calibrate)


def _judge_mean_alone(fitted: Fitted, ordinary: Task, typical: np.ndarray, source: Source) -> Judgement:
    """Judge a quasi-likelihood, which says nothing of the noise but that rows are independent and free of errors."""
    problem = ordinary.problem
    reading, _ = read(problem, replace(ordinary.run, record=Record()), problem.count)
    is_error = (
        np.zeros(len(problem.index), dtype=bool)
        if reading.band is None
        else gross_errors(problem, reading.band)
    )
    findings, advice = [_check_outlying(problem.index, is_error, is_error)], None
    if is_error.any():
        step = _next_step(Diagnosis(outliers=is_error), fitted, None, can_calibrate=True)
        findings, advice, typical = _with_next_step(findings, step), step.advice, reading.start
    for name in ("information ratio", "predictive checks", "dispersion", "influential rows"):
        findings.append(inapplicable(name, MEAN_ALONE))
    dependence = check_independence(problem, source.rows, typical, is_error if is_error.any() else None)
    judgement = Judgement(findings, problem.index[is_error].tolist(), advice)
    return with_dependence(judgement, dependence, fitted, source.update, can_calibrate=True)


def skip_model(reason: str) -> Judgement:
    """The judgement where no check of the model can be made."""
    return Judgement([inapplicable(name, reason) for name in ASSUMPTIONS if ASSUMPTIONS[name] == "A1"])


# The findings.


def _tail_cutoff(problem: Problem, chance: float = 0.01) -> np.ndarray | float:
    """The tail area that any of the rows falls below, on either side, with this chance (Bonferroni).

    A row of small weight is of a kind that was oversampled, perhaps for being extreme, so it must lie further out.
    """
    units = problem.units
    return chance / problem.count / 2 * (np.minimum(units.design_scale, 1) if units.is_weighted else 1)


def _check_widths(ratios: Ratios, fitted: Fitted) -> Finding:
    name, log_factors = "information ratio", ratios.log_factors
    is_wrong = log_factors > np.log(TOLERANCE) if ratios.flagged is None else ratios.flagged
    if not is_wrong.any():
        worst = float(ratios.values[np.argmax(log_factors)])
        return Finding(name, worst, "pass", "No interval is clearly of the wrong width.")
    wrong, parts = [index for index in np.argsort(-log_factors) if is_wrong[index]], []
    for index in wrong[:4]:
        fault = "narrow" if ratios.values[index] > 1 else "wide"
        parts.append(f'{np.exp(log_factors[index]):.1f} times too {fault} for "{ratios.names[index]}"')
    if len(wrong) > 4:
        parts.append(f"wrong for {len(wrong) - 4} more")
    text = f"{'Your' if is_bayes(fitted) else 'Ordinary Bayes'} intervals are {', '.join(parts)}."
    if ratios.flagged is None:
        text += " That may be chance, which could not be measured by simulating and refitting this model."
    return Finding(name, float(ratios.values[wrong[0]]), "note" if ratios.flagged is None else "warn", text)


def _check_outlying(index: pd.Index, is_outlying: np.ndarray, is_gross: np.ndarray | None) -> Finding:
    """Report the gross outliers if there are any, and else the rows that lie far from the ordinary fit."""
    rows, noun = (is_outlying, "row") if is_gross is None else (is_gross, "gross outlier")
    count, masked = int(rows.sum()), int(np.sum(rows & ~is_outlying))
    if not count:
        return Finding("outlying rows", 0, "pass", "No row is further out than the model allows.")
    text = f"The model cannot explain {plural(count, noun)}: {list_rows(index[rows])}."
    if masked:
        text += f" They pull the ordinary fit so far that it hides {masked} of them; a robust fit shows all."
    return Finding("outlying rows", count, "warn", text)


def _check_influential(index: pd.Index, left_out: LeftOut, draws: int) -> Finding:
    name, rows = "influential rows", left_out.pareto_k > k_limit(draws)
    if not rows.any():
        return Finding(name, 0, "pass", "No single row moves the fit far.", sees_rows=False)
    text = f"Leaving out one of these rows would move the ordinary fit far: {list_rows(index[rows])}."
    if left_out.unreliable.any():
        text += f" For {left_out.unreliable.sum()} of them the test for outlying rows is rough."
    return Finding(name, int(rows.sum()), "note", text, sees_rows=False)


# The cause.


def diagnose(task: Task, *, has_outlying: bool) -> Diagnosis:
    """Tell gross outliers from clean data of the wrong shape, as `Robust()` does.

    Skew, uneven noise and overdispersion all leave rows that the model cannot explain. Those count as outliers only
    if the rest of the data do not explain them either. Unless the ordinary fit `has_outlying` rows too, they must
    lie very far out.
    """
    problem = task.problem
    try:
        reading, _ = read(problem, replace(task.run, record=Record()), problem.count)
    except Error:  # The beta loss does not apply to this model, so there is no robust update to advise.
        return Diagnosis()
    below, above, _ = tail_areas(problem.model, reading.start)
    tail_area = np.where(problem.units.present, np.minimum(below, above), np.nan)
    cause = reading.cause
    # Where the family's tails are in doubt, only the band of the data's own tails counts.
    is_far = (tail_area < _tail_cutoff(problem)) & (cause is None)
    if reading.band is not None:
        is_far |= gross_errors(problem, reading.band)

    if is_far.any() and _may_be_noise(problem, reading.start, is_far):
        text = (
            "The rows that lie far from the fit are far out in the predictors too, and too few to show whether they "
            "are errors or only noisier. Look at them: if they are errors, fit Robust()."
        )
        return Diagnosis(text, "transform the response or the predictors")
    if cause is not None and cause.kind != "loss":
        text, misses_mean = f"{cause.text[0].upper()}{cause.text[1:]}", cause.kind == "shape"
        if is_far.any():
            text += ", but that does not explain those rows."
            return Diagnosis(text, cause.remedy, is_far, misses_mean, reading.start)
        return Diagnosis(f"{text}.", cause.remedy, misses_mean=misses_mean)
    # With few rows a parameter, a robust fit understates the noise, so its tail areas have to be far smaller.
    chance = 1e-6 if problem.count >= 10 * reading.start.size else 1e-20
    is_extreme = (tail_area < _tail_cutoff(problem, chance)).any()
    has_rival_fit = reading.rival is not None and is_far.sum() > 2
    if is_far.any() and (has_outlying or is_extreme or has_rival_fit):
        return Diagnosis("The other rows look as the model says.", outliers=is_far, robust_fit=reading.start)
    return Diagnosis()


def _with_noise_formula(diagnosis: Diagnosis, parts: str | None) -> Diagnosis:
    """The diagnosis with these `parts` as its remedy. If the noise has the wrong shape, they are a second one."""
    if parts is None:
        return diagnosis
    remedy = f"give the Regression {parts}"
    return replace(diagnosis, remedy=f"{diagnosis.remedy}; or {remedy}" if diagnosis.misses_mean else remedy)


def _overdispersed_family(problem: Problem) -> str:
    """The family that lets a formula's Poisson or binomial counts vary more."""
    assert problem.regression is not None
    return "beta_binomial" if FAMILIES[problem.regression.family].has_trials else "negative_binomial"


def _may_be_noise(problem: Problem, theta: np.ndarray, is_far: np.ndarray) -> bool:
    """Whether noise that grows with the predictors could explain the far rows, in a table too small to rule it out."""
    if problem.count >= _FEW_ROWS or not has_useful_mode(problem):
        return False
    rows = Residuals.at(problem.model, theta)
    distance = leverage.outlyingness(rows.design, problem.frequency)
    if leverage.far_cluster(rows, problem.frequency, distance).any():
        return False
    is_in_proportion = np.abs(rows.scores) < 8 * np.maximum(distance, 1)
    return bool(distance[is_far].max() > leverage.OUTER and is_in_proportion[is_far].all())


# The advice.


def _next_step(diagnosis: Diagnosis, fitted: Fitted, ratios: Ratios | None, can_calibrate: bool) -> _NextStep:
    loss, rate = fitted.task.loss, fitted.objective.rate
    misses_mean = loss.bounded and diagnosis.misses_mean
    bulk = f"{loss!r} describes the bulk of the rows, which here is not their mean. " if misses_mean else ""
    if diagnosis.outliers is not None:
        if not (loss.bounded or loss._fits_mean):
            text = f"This fit uses {loss!r} and not the likelihood, so check how far they pull on that."
            return _NextStep(text, is_handled=True)
        if _discounts(fitted, diagnosis.outliers) and not misses_mean:
            return _NextStep("This fit already discounts them.", is_handled=True)
        text = f"{bulk}Check those rows for errors, and fit Robust(), which discounts them."
        return _NextStep(text, Robust())

    if fitted.task.problem.likelihood.is_censored and diagnosis.misses_mean:
        text = f"Under censoring that biases the estimates, which no update mends: {diagnosis.remedy}."
        return _NextStep(text, None if has_sandwich_width(fitted) or not can_calibrate else Calibrated())

    remedy = f"To model the noise itself, {diagnosis.remedy}."
    is_dependent = not fitted.task.problem.units.are_independent
    if is_dependent and not diagnosis.text:  # The dependence may be the whole cause.
        remedy = ""
    if not misses_mean and has_sandwich_width(fitted):
        return _NextStep(f"This fit's intervals are already calibrated for that. {remedy}", is_handled=True)
    if (
        loss._is_log_loss
        and not is_dependent
        and ratios
        and rate < 1
        and ratios.values.max() * np.sqrt(rate) <= TOLERANCE
    ):
        text = f"The rate of {rate:.3g} already widens the intervals enough. {remedy}"
        return _NextStep(text, is_handled=True)
    if not can_calibrate:
        return _NextStep(f"{bulk}This model's intervals cannot be calibrated, so {diagnosis.remedy}.")
    advice = Calibrated() if loss.bounded else calibrated(loss)
    return _NextStep(f"{bulk}Fit {advice!r}, which calibrates the intervals. {remedy}", advice)


def calibrated(loss: Loss) -> Update:
    """The update that calibrates a loss, by its usual name."""
    return Calibrated() if loss._is_log_loss else Gibbs(loss)


def with_dependence(
    judgement: Judgement, dependence: Dependence, fitted: Fitted, update: Update | None, can_calibrate: bool
) -> Judgement:
    """Add the findings on independence. An alarm among them names the update that will use the new arguments."""
    findings, advice, design = dependence.findings, judgement.advice, None
    alarms = [finding for finding in findings if finding.is_alarm]
    if alarms and can_calibrate:
        keeps_update = fitted.is_gibbs and has_sandwich_width(fitted)
        advice = advice or (update if keeps_update else None) or calibrated(fitted.task.loss)
        design, ending = dependence.design, f"{advice!r} will use that."
    elif fitted.task.problem.has_latent_values:
        ending = (
            "Calibrated() will use that only in a model without latent values, or in a formula with group terms. "
            "Leave them out, or model the dependence too."
        )
    else:
        ending = "This model's intervals cannot be calibrated as it stands, so no update will use that yet."
    findings = [
        replace(finding, text=f"{finding.text} {ending}") if alarms and finding is alarms[-1] else finding
        for finding in findings
    ]
    # Dependence can set off the other alarms, so it leads.
    return Judgement([*findings, *judgement.findings], judgement.outliers, advice, design)


def _discounts(fitted: Fitted, rows: np.ndarray) -> bool:
    """Whether the fit believes these rows less than half, on average."""
    weights = np.asarray(fitted.objective.weights) != 0
    if fitted.task.loss.bounded:
        typical = fitted.objective.adjust(thin_draws(fitted.theta, 16))
        weights = weights * row_weights(fitted.objective, typical)
    return bool(weights[rows].mean() < 0.5)


def _with_next_step(findings: list[Finding], step: _NextStep) -> list[Finding]:
    """End the first alarm with the step, and point the others to it. Alarms that are handled become notes."""
    first = next(finding for finding in findings if finding.is_alarm)

    def complete(alarm: Finding) -> Finding:
        ending = step.text if alarm is first else f"See {first.check}."
        return replace(alarm, verdict="note" if step.is_handled else "warn", text=f"{alarm.text} {ending}")

    return [complete(finding) if finding.is_alarm else finding for finding in findings]


# Networks.


def judge_network(fitted: Fitted) -> Judgement:
    """Judge a network by the fit that was made, since ordinary Bayes cannot fit it again."""
    loss, problem, theta = fitted.task.loss, fitted.task.problem, fitted.theta
    if not loss.predictive or problem.model.fixed:
        return skip_model(f"{loss!r} fits no distribution, and a network has no ordinary fit to judge it by")
    below, above = np.mean([tail_areas(problem.model, point)[:2] for point in thin_draws(theta, 64)], axis=0)
    tail_area = np.minimum(below, above)
    outliers = problem.index[tail_area < _tail_cutoff(problem)]
    if np.isnan(tail_area).all():
        outlying = _NO_TAIL_AREAS
    elif len(outliers):
        text = f"The network cannot explain {plural(len(outliers), 'row')}: {list_rows(outliers)}."
        outlying = Finding("outlying rows", len(outliers), "warn", text)
    else:
        caveat = "A network bends towards its own rows, so this test is lenient."
        outlying = Finding("outlying rows", 0, "pass", f"No row is further out than the fit allows. {caveat}")

    dispersion = check_dispersion(problem, theta, None)
    findings = [outlying, check_residuals(problem, theta), dispersion]
    for name in ("information ratio", "influential rows", SERIAL, WITHIN_UNITS):
        findings.append(inapplicable(name, "a network's weights are not identified"))
    if not any(finding.is_alarm for finding in findings):
        return Judgement(findings, outliers.tolist())
    if dispersion.is_alarm:
        step = _NextStep(f'Use family="{_overdispersed_family(problem)}".')
    else:
        step = _step_for_far_rows(fitted)
    return Judgement(_with_next_step(findings, step), outliers.tolist(), step.advice)


def _step_for_far_rows(network: Fitted) -> _NextStep:
    """Advise the beta loss, at the rate under which rows count as much as they did."""
    task = network.task
    if task.loss.bounded:
        text = "This fit discounts the rows that lie far out, and predicts an uncontaminated one."
        return _NextStep(text, is_handled=True)
    if_real = (
        'If they are real, use a family with heavier tails, such as "student", or transform the response.'
    )
    try:
        robust = prepare(task.problem, Beta(), replace(task.run, record=Record()))
        rate = float(network.objective.rate) * rate_at_model(robust, task.pilot.start[None])
    except Error:
        return _NextStep(if_real)
    advice = Variational(Beta(), rate=float(f"{rate:.2g}"))
    return _NextStep(f"If the far rows are errors, fit {advice!r}, which discounts them. {if_real}", advice)
