"""A1 for a network, which cannot be refitted by ordinary Bayes, and so is judged by the fit that was made."""

from dataclasses import replace

import numpy as np

from postbayes._checks import causes, dispersion, predictive
from postbayes._checks.findings import Finding, inapplicable, with_next_step
from postbayes._checks.model import Judgement, row_labels, skipped
from postbayes._checks.ordinary import Ordinary
from postbayes._engines.runtime.record import Record
from postbayes._errors import Error, plural
from postbayes._objective.leave_out import thin_draws
from postbayes._objective.rates.model_rate import rate_at_model
from postbayes._objective.task import prepare
from postbayes._objective.values import tail_areas
from postbayes._updates.base import Fitted, Update
from postbayes._updates.variational.update import Variational
from postbayes.losses._density import Beta

_UNIDENTIFIED = "a network's weights are not identified"
_LENIENT = "A network bends towards its own rows, so this test is lenient."


def examine(fitted: Fitted) -> Judgement:
    """Look for rows that the fit cannot explain, and for residuals of the wrong shape."""
    task, problem = fitted.task, fitted.task.problem
    if not task.loss.predictive or problem.model.fixed:
        return skipped(
            f"{task.loss!r} fits no distribution, and a network has no ordinary fit to judge it by"
        )
    fit = Ordinary(task, fitted.objective, fitted.theta, None, _UNIDENTIFIED)
    areas = np.mean([tail_areas(problem.model, each)[:2] for each in thin_draws(fitted.theta, 64)], axis=0)
    smaller = np.minimum(*areas)
    rows = smaller < causes.cutoff(problem)
    if np.isnan(smaller).all():
        outlying = inapplicable("outlying rows", "the rows' distribution has no tail areas")
    elif count := int(rows.sum()):
        text = f"The network cannot explain {plural(count, 'row')}: {row_labels(problem.index[rows])}."
        outlying = Finding("outlying rows", count, "warn", text)
    else:
        outlying = Finding(
            "outlying rows", 0, "pass", f"No row is further out than the fit allows. {_LENIENT}"
        )
    findings, advice = [outlying, predictive.replicate(fit), dispersion.examine(fit)], None
    if alarms := [each.check for each in findings if each.is_alarm]:
        is_handled, advice, step = _next_step(alarms, fitted)
        findings = with_next_step(findings, step, is_handled=is_handled)
    findings += [inapplicable(name, _UNIDENTIFIED) for name in ("information ratio", "influential rows")]
    return Judgement(findings, problem.index[rows].tolist(), advice)


def _next_step(alarms: list[str], fitted: Fitted) -> tuple[bool, Update | None, str]:
    """Whether the update allows for these alarms; if not, one that does; and the same in words."""
    if "dispersion" in alarms:
        return False, None, 'Use family="negative_binomial".'
    if fitted.task.loss.bounded:
        return True, None, "This fit discounts the rows that lie far out, and predicts an uncontaminated one."
    advice = _robust(fitted)
    step = f"If the far rows are errors, fit {advice!r}, which discounts them. " * (advice is not None)
    step += 'If they are real, use a family with heavier tails, such as "student", or transform the response.'
    return False, advice, step


def _robust(fitted: Fitted) -> Update | None:
    """The beta loss, at the rate under which rows count as much as they did."""
    task = fitted.task
    try:
        robust = prepare(task.problem, Beta(), replace(task.run, record=Record()))
        rate = float(fitted.objective.rate) * rate_at_model(robust, task.pilot.start[None])
    except Error:
        return None
    return Variational(Beta(), rate=float(f"{rate:.2g}"))
