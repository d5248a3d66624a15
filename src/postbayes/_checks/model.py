"""A1: is the model right, and if not, does the update that was fitted allow for it?"""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from postbayes._checks import causes, dispersion, information, ordinary, predictive, simulation
from postbayes._checks.causes import Cause
from postbayes._checks.findings import ASSUMPTIONS, Finding, inapplicable, with_next_step
from postbayes._checks.information import TOLERANCE, Ratios
from postbayes._checks.ordinary import Ordinary
from postbayes._engines.importance import k_limit
from postbayes._errors import FitError, plural
from postbayes._models.problem import Problem
from postbayes._objective.leave_out import LeftOut, leave_one_out, thin_draws
from postbayes._objective.objective import has_useful_mode, row_weights
from postbayes._objective.rates.default import has_enough_complete_rows
from postbayes._updates.base import Fitted, Update
from postbayes._updates.gibbs import Gibbs, Robust
from postbayes.losses._density import Log


@dataclass(frozen=True)
class Judgement:
    """The findings about the model, the labels of its outlying rows, and the update to fit instead."""

    findings: list[Finding]
    outliers: list[Hashable]
    advice: Update | None


def examine(fitted: Fitted) -> Judgement:
    """Run the checks of the model on its ordinary fit, and find the one cause behind their alarms."""
    if not fitted.task.problem.y:
        return skipped("the model is only a prior, so it says nothing about the data")
    if not fitted.task.loss._has_rows:
        return skipped("the loss is one total, which has no rows")
    try:
        fit = ordinary.fit(fitted)
    except FitError as error:
        return skipped(f"the model is judged by its ordinary fit, which failed: {str(error).rstrip('.')}")
    problem = fit.task.problem
    ratios = None if fit.estimate is None else information.ratios(problem, fit.estimate)
    # Rows are judged one by one: a whole cluster is too much to leave out by reweighting.
    left_out = leave_one_out(
        replace(fit.task, problem=problem.with_independent_rows()),
        fit.objective,
        fit.theta,
        score=False,
        centre=False,
    )
    smaller = np.minimum(left_out.below, left_out.above)
    outlying = smaller < causes.cutoff(problem)
    ratio = inapplicable("information ratio", fit.refusal) if ratios is None else _ratio(ratios, fitted)
    ratio = replace(ratio, sees_rows=simulation.can_simulate(problem))
    others = [ratio, predictive.replicate(fit), dispersion.examine(fit)]

    cause = Cause("other")
    has_alarm = outlying.any() or any(each.is_alarm for each in others)
    # Outliers can hide each other from every check. Where there is a mode, they are cheap to look for anyway.
    if not np.isnan(smaller).all() and (has_alarm or has_useful_mode(problem)):
        cause = causes.diagnose(fit, has_outlying=bool(outlying.any()))
    rows = cause.rows if cause.kind == "outliers" else outlying
    influential = replace(_influential(problem, left_out, fit), sees_rows=False)
    findings = [_outlying(problem, smaller, rows, cause), *others, influential]
    if cause.kind != "outliers":
        findings[:2] = findings[1::-1]
    advice = None
    if any(each.is_alarm for each in findings):
        is_handled, advice, step = _next_step(cause, fitted, ratios)
        findings = with_next_step(findings, f"{cause.text} {step}".strip(), is_handled=is_handled)
    return Judgement(findings, problem.index[rows].tolist(), advice)


def skipped(reason: str) -> Judgement:
    """The answer where no check of the model can be made."""
    return Judgement(
        [inapplicable(name, reason) for name, each in ASSUMPTIONS.items() if each == "A1"], [], None
    )


def _ratio(ratios: Ratios, fitted: Fitted) -> Finding:
    name, sizes = "information ratio", np.abs(np.log(ratios.values))
    marked = sizes > np.log(TOLERANCE) if ratios.flagged is None else ratios.flagged
    if not marked.any():
        return Finding(
            name, float(ratios.values[np.argmax(sizes)]), "pass", "No interval is clearly of the wrong width."
        )
    worst = [at for at in np.argsort(-sizes) if marked[at]]
    parts = [
        f"{np.exp(sizes[at]):.1f} times too {'narrow' if ratios.values[at] > 1 else 'wide'} "
        f'for "{ratios.names[at]}"'
        for at in worst[:4]
    ]
    parts += [f"wrong for {len(worst) - 4} more"] * (len(worst) > 4)
    text = f"{'Your' if ordinary.is_bayes(fitted) else 'Ordinary Bayes'} intervals are {', '.join(parts)}."
    if ratios.flagged is None:
        text += " That may be chance, which could not be measured by simulating and refitting this model."
    return Finding(name, float(ratios.values[worst[0]]), "note" if ratios.flagged is None else "warn", text)


def _outlying(problem: Problem, smaller: np.ndarray, rows: np.ndarray, cause: Cause) -> Finding:
    name = "outlying rows"
    if np.isnan(smaller).all():
        return inapplicable(name, "the rows' distribution has no tail areas")
    if not rows.any():
        return Finding(name, 0, "pass", "No row is further out than the model allows.")
    count = int(rows.sum())
    kind = plural(count, "gross outlier") if cause.kind == "outliers" else plural(count, "row")
    text = f"The model cannot explain {kind}: {row_labels(problem.index[rows])}."
    if cause.kind == "outliers" and (masked := int(np.sum(rows & ~(smaller < causes.cutoff(problem))))):
        text += f" They pull the ordinary fit so far that it hides {masked} of them; a robust fit shows all."
    return Finding(name, count, "warn", text)


def _influential(problem: Problem, left_out: LeftOut, fit: Ordinary) -> Finding:
    name, rows = "influential rows", left_out.pareto_k > k_limit(len(fit.theta))
    if not rows.any():
        return Finding(name, 0, "pass", "No single row moves the fit far.")
    text = (
        f"Leaving out one of these rows would move the ordinary fit far: {row_labels(problem.index[rows])}."
    )
    if count := int(left_out.unreliable.sum()):
        text += f" For {count} of them the test for outlying rows is rough."
    return Finding(name, int(rows.sum()), "note", text)


def row_labels(index: pd.Index) -> str:
    """The first few labels, for a message."""
    return ", ".join(map(str, index[:12])) + f" and {len(index) - 12:,} more" * (len(index) > 12)


def _next_step(cause: Cause, fitted: Fitted, ratios: Ratios | None) -> tuple[bool, Update | None, str]:
    """Whether the update allows for this cause; if not, one that does; and the same in words."""
    loss = fitted.task.loss
    misses_mean = loss.bounded and cause.misses_mean
    bulk = f"{loss!r} describes the bulk of the rows, which here is not their mean. " * misses_mean
    if cause.kind == "outliers":
        if not (loss.bounded or loss._fits_mean):
            return (
                True,
                None,
                f"This fit uses {loss!r} and not the likelihood, so check how far they pull on that.",
            )
        if _discounts(fitted, cause.rows) and not misses_mean:
            return True, None, "This fit already discounts them."
        return False, Robust(), f"{bulk}Check those rows for errors, and fit Robust(), which discounts them."

    model = f"To model the noise itself, {cause.remedy}."
    if not misses_mean and ordinary.is_sandwiched(fitted):
        return True, None, f"This fit's intervals are already calibrated for that. {model}"
    rate = fitted.objective.rate
    if loss._is_log_loss and ratios and rate < 1 and ratios.values.max() * np.sqrt(rate) <= TOLERANCE:
        return True, None, f"The rate of {rate:.3g} already widens the intervals enough. {model}"
    if ratios is None and not has_enough_complete_rows(fitted.task):
        return False, None, f"{bulk}This model's intervals cannot be calibrated, so {cause.remedy}."
    advice = Gibbs(Log() if loss.bounded else loss)
    return False, advice, f"{bulk}Fit {advice!r}, which calibrates the intervals. {model}"


def _discounts(fitted: Fitted, rows: np.ndarray) -> bool:
    """Whether the fit believes these rows less than half, on average."""
    weights = np.asarray(fitted.objective.weights) != 0
    if fitted.task.loss.bounded:
        typical = fitted.objective.warped(thin_draws(fitted.theta, 16))
        weights = weights * row_weights(fitted.objective, typical)
    return bool(weights[rows].mean() < 0.5)
