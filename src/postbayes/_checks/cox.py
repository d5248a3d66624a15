"""A1 for Cox's model: proportional hazards, the widths of the intervals, gross errors and independence."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc, ndtri

from postbayes._checks.findings import ASSUMPTIONS, Finding, Judgement, inapplicable, list_rows
from postbayes._checks.independence import check_linear_fit
from postbayes._checks.information import TOLERANCE
from postbayes._checks.linearised import LinearFit, of_interest
from postbayes._checks.model import with_dependence
from postbayes._checks.ordinary import has_sandwich_width
from postbayes._data.units import Units
from postbayes._errors import listing, plural
from postbayes._models.problem import Problem
from postbayes._models.regression.cox.design import WITHOUT_FRAILTY
from postbayes._models.regression.cox.partial import Partial, weak_penalty
from postbayes._models.regression.cox.risk_sets import RiskSets
from postbayes._models.regression.cox.rows import as_written, errors_of, rows_of
from postbayes._models.regression.linear import effect_names
from postbayes._objective.values import jacobian_to_user
from postbayes._results.result import Source
from postbayes._updates.base import Fitted
from postbayes._updates.gibbs import Calibrated, Robust

PROPORTIONAL = "proportional hazards"

_LEVEL = 0.02
"""The chance of a false alarm, which the terms share."""

_LEAST_DRIFT = 0.1
"""A term's part of the log hazard must change by so much over the follow-up, in root mean square, to matter."""

_LEVEL_OF_WIDTHS = 0.005


class Drift(NamedTuple):
    """The test of whether a term's coefficients change with time, and the size of that change."""

    term: str
    statistic: float
    p_value: float
    size: float


def judge_hazards(fitted: Fitted, source: Source, believed: pd.Series) -> Judgement:
    """Test the model on the maximum of its partial likelihood, without any rows that the fit set aside."""
    problem, penalty = fitted.task.problem, weak_penalty(fitted.task.problem.model.size)
    is_error = errors_of(problem, rows_of(problem))
    is_kept = np.zeros(is_error.size, dtype=bool)
    is_kept[problem.units.present] = believed.to_numpy() > 0
    kept = problem.with_frequency(problem.frequency * is_kept)
    rows = rows_of(kept).maximised(penalty)
    linear_fit = _linearised(kept, rows, is_error)

    outlying = _check_errors(problem.index[is_error], is_handled=not (is_error & is_kept).any())
    is_calibrated = has_sandwich_width(fitted)
    drift = _check_drift(kept, measure_drift(kept, rows), is_calibrated)
    widths = _check_widths(kept, rows, linear_fit, is_calibrated)
    advice = None
    if outlying.is_alarm:
        advice = Robust()
    elif not is_calibrated and (drift.is_alarm or widths.is_alarm):
        advice = Calibrated()
    reason = "the Cox model leaves the distribution of the times free"
    skipped = [inapplicable(name, reason) for name in ("predictive checks", "dispersion")]
    judgement = Judgement([outlying, drift, widths, *skipped], problem.index[is_error].tolist(), advice)
    dependence = check_linear_fit(problem, source.rows, linear_fit)
    return with_dependence(judgement, dependence, fitted, source.update, can_calibrate=True)


def judge_frailty(fitted: Fitted, draws: Mapping[str, np.ndarray]) -> Judgement:
    """Test a model with group terms, whose effects are held at their posterior means."""
    problem = fitted.task.problem
    assert problem.regression is not None
    rows = rows_of(problem)
    for term, members in zip(problem.regression.design.groups, as_written(problem).groups, strict=True):
        effects = np.column_stack([draws[name].mean(axis=0) for name in effect_names(term)])
        rows = replace(rows, offset=rows.offset + np.vecdot(members.z, effects[members.codes]))
    rows = rows.maximised(weak_penalty(len(rows.x)))
    errors = problem.index[errors_of(problem, rows)]
    findings = [
        _check_errors(errors, is_handled=False),
        _check_drift(problem, measure_drift(problem, rows), is_calibrated=False),
    ]
    for position, finding in enumerate(findings):
        if finding.is_alarm:
            findings[position] = replace(
                finding,
                text=f"{finding.text} Calibrated() and Robust() take no group terms here. {WITHOUT_FRAILTY}",
            )
    others = [name for name, about in ASSUMPTIONS.items() if about == "A1" and name != "outlying rows"]
    skipped = [inapplicable(name, "it is not made for the Cox model with group terms") for name in others]
    return Judgement([*findings, *skipped], errors.tolist())


def _check_errors(labels: pd.Index, *, is_handled: bool) -> Finding:
    name = "outlying rows"
    if not len(labels):
        return Finding(
            name, 0, "pass", "No row survives or fails against all odds, or rules the fit from afar."
        )
    text = (
        f"The model cannot explain {plural(len(labels), 'row')}: {list_rows(labels)}. Each survives or fails against "
        "the odds, or is among far values of a predictor that disagree with the rest."
    )
    if is_handled:
        return Finding(name, len(labels), "note", f"{text} This fit already sets them aside.")
    advice = "Check them for errors, and fit Robust(). If a predictor is skewed, try its log first."
    return Finding(name, len(labels), "warn", f"{text} {advice}")


# Proportional hazards.


def measure_drift(problem: Problem, rows: Partial) -> list[Drift]:
    """For each term, the score test of β(t) = β + γ g(t), as `cox.zph` makes it (Grambsch and Therneau 1994).

    Its score is the total of the Schoenfeld residuals times g. Under a design, its variance is the design's.
    """
    g, units = _share_failed(problem, rows), problem.units
    g = g - np.average(g, weights=rows.events)
    cross = rows.information(g)
    slopes = np.linalg.pinv(rows.information(), hermitian=True) @ cross
    score = rows.score(g) - rows.score() @ slopes
    covariance = information = rows.information(g**2) - cross @ slopes
    if units.arguments:
        residuals = rows.score_residuals(g) - rows.score_residuals() @ slopes
        covariance = units.score_covariance(residuals * units.scale[:, None])

    terms = np.array([re.sub(r"\[.*?\]", "", name) for name in problem.parameters.coordinates[: len(rows.x)]])
    of_columns, drifts = rows.information() / rows.events.sum(), []
    for term in dict.fromkeys(terms.tolist()):
        own = np.flatnonzero(terms == term)
        block = np.ix_(own, own)
        variances, vectors = np.linalg.eigh(covariance[block])
        is_seen = variances > 1e-6
        statistic = float(np.sum((score[own] @ vectors[:, is_seen]) ** 2 / variances[is_seen]))
        change = np.linalg.pinv(information[block], hermitian=True) @ score[own] * np.ptp(g)
        size = float(np.sqrt(max(change @ of_columns[block] @ change, 0)))
        drifts.append(Drift(term, statistic, float(chdtrc(max(is_seen.sum(), 1), statistic)), size))
    return drifts


def _share_failed(problem: Problem, rows: Partial) -> np.ndarray:
    """g at each term: one less Kaplan and Meier's estimate just before it, over all strata."""
    time, known = problem.y[0], as_written(problem).known._replace(strata=None)
    pooled = replace(rows, sets=RiskSets.of(time, known, problem.frequency), offset=0.0)
    pooled = replace(pooled, coefficients=0 * rows.coefficients)
    survival = np.cumprod(np.append(1, 1 - pooled.steps[::-1].clip(max=1)))
    return 1 - survival[np.searchsorted(time[pooled.sets.rows[::-1]], time[rows.sets.rows])]


def _check_drift(problem: Problem, drifts: list[Drift], is_calibrated: bool) -> Finding:
    drifts = sorted(drifts, key=lambda drift: drift.p_value)
    least = drifts[0].p_value
    shown = [drift for drift in drifts if drift.p_value < 0.05]
    if not shown:
        return Finding(PROPORTIONAL, least, "pass", "No hazard ratio clearly changes with time.", "A1")
    named = ", ".join(f'"{drift.term}" (p = {drift.p_value:.2g})' for drift in shown[:4])
    clear = [drift for drift in shown if drift.p_value < _LEVEL / len(drifts)]
    if not clear:
        text = f"The Schoenfeld residuals hint at a change with time for {named}, which may be chance."
        return Finding(PROPORTIONAL, least, "note", text, "A1")
    text = f"The Schoenfeld residuals show that the hazard ratio changes with time for {named}"
    clear = [drift for drift in clear if drift.size > _LEAST_DRIFT]
    if not clear:
        return Finding(PROPORTIONAL, least, "note", f"{text}, but only slightly.", "A1")

    term, splitting = clear[0].term, "split the follow-up into rows of Surv(start, stop, event)"
    remedy = f"To let the effect change, {splitting} and give each period its own coefficient."
    if term in problem.data.groupings:
        remedy = f"If its own effect is not wanted, write strata({term}) in its place. {remedy}"
    elif term in problem.data.table:
        median = f"{np.median(problem.data.table[term]):.6g}"
        remedy = f"If its own effect is not wanted, add strata({term} > {median}). {remedy}"
    intervals = "This fit's intervals hold" if is_calibrated else "Calibrated() gives intervals that hold"
    text += f". A coefficient is then an average over the follow-up. {intervals} for that average"
    text += ", but the survival curves will be off."
    return Finding(PROPORTIONAL, least, "warn", f"{text} {remedy}", "A1")


# Widths and independence.


def _check_widths(problem: Problem, rows: Partial, fit: LinearFit, is_calibrated: bool) -> Finding:
    """Test whether any coefficient's sandwich exceeds the model's own variance by more than chance would."""
    name, units = "information ratio", problem.units
    if units.is_weighted:
        return inapplicable(name, "with weights, the model has no intervals of its own to compare")
    inverse = np.linalg.inv(rows.information() + weak_penalty(len(rows.x)).precision)
    influences = rows.score_residuals() @ inverse @ fit.jacobian.T
    ratios = np.diag(units.score_covariance(influences)) / np.diag(fit.jacobian @ inverse @ fit.jacobian.T)
    log_ratios = np.log(np.maximum(ratios, 1e-12))
    limits = np.maximum(
        2 * np.log(TOLERANCE), -ndtri(_LEVEL_OF_WIDTHS / ratios.size) * _sds_of_logs(influences, units)
    )
    is_narrow = log_ratios > limits
    worst = float(np.sqrt(ratios[is_narrow].max() if is_narrow.any() else ratios.max()))
    if not is_narrow.any():
        return Finding(name, worst, "pass", "No interval is clearly too narrow.", sees_rows=False)
    names = listing(np.array(fit.names)[is_narrow], 4)
    text = f"The model's own intervals are up to {worst:.1f} times too narrow, for {names}."
    if is_calibrated:
        return Finding(name, worst, "note", f"{text} This fit's are already calibrated for that.")
    return Finding(name, worst, "warn", f"{text} Fit Calibrated(), which mends them.")


def _sds_of_logs(influences: np.ndarray, units: Units) -> np.ndarray:
    """The standard error of the log of each sum of squares over the units."""
    squares = units.scores_by_unit(influences) ** 2
    relative = (units.copies @ squares**2) / (units.copies @ squares + 1e-150) ** 2
    return np.sqrt(np.maximum(relative - 1 / units.count, 0))


def _linearised(problem: Problem, rows: Partial, is_error: np.ndarray) -> LinearFit:
    """The fit as a Poisson regression of the events, whose Pearson residuals are the martingale ones over √H."""
    roots = np.sqrt(rows.weights * ~is_error)
    sds = np.sqrt(np.maximum(rows.expected, 1e-12))
    shift = roots * sds
    strata = np.empty(roots.size, dtype=int)
    strata[rows.sets.order] = np.cumsum(rows.sets.is_first) - 1
    names = problem.parameters.coordinates
    chosen = of_interest(names) or list(range(len(names)))
    jacobian = jacobian_to_user(problem, np.zeros(len(names)))[chosen]
    residuals = roots * (rows.sets.is_event - rows.expected) / sds
    return LinearFit(residuals, shift, (shift * rows.x).T, [names[i] for i in chosen], jacobian, [strata])
