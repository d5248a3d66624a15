"""The learning rate of `Variational`, `Flow` and `Ensemble`, which must be one number."""

from postbayes._errors import FitError, ModelError
from postbayes._objective.rates.base import Rate, warn_of_unused_design
from postbayes._objective.rates.default import warn_of_shrunk_groups
from postbayes._objective.rates.information import Information
from postbayes._objective.rates.minimiser import RefusedError
from postbayes._objective.rates.model_rate import rate_at_model
from postbayes._objective.rates.sandwich import Sandwich
from postbayes._objective.task import Task
from postbayes._validation import number
from postbayes.losses._base import Loss, check_loss


def check_rate(owner: str, loss: Loss, rate: object) -> float | Rate | None:
    """Return an update's `rate` argument, or refuse it if no data could make sense of it."""
    check_loss(owner, loss)
    if loss._power_rule:
        raise ModelError(f"{owner} needs a number as the loss's power. Gibbs({loss!r}) can choose one.")
    if rate is not None and not isinstance(rate, Rate):
        return number(owner, "rate", rate, 0)
    if not loss._has_rows:
        raise ModelError("A loss that is one total cannot be calibrated. Give a number as the rate.")
    if isinstance(rate, Sandwich):
        raise ModelError(
            f"{owner} takes one number as its rate, and Sandwich() gives a matrix. Use rates.Information(), or Gibbs."
        )
    if rate is not None:
        rate._check_loss(loss)
    return rate


def resolve_rate(task: Task, rate: float | Rate | None) -> float:
    """The given number, or a rule's choice. The default is 1 for the log loss, and the trace rate for others."""
    is_network = bool(task.problem.parameters.opaque)
    if rate is None and task.loss._is_likelihood:
        rate = 1.0
    if isinstance(rate, int | float):
        advice = (
            ""
            if is_network
            else "Calibrated() allows for that, and so on average does rate=rates.Information()."
        )
        warn_of_unused_design(task.problem, task.run.record, advice)
        warn_of_shrunk_groups(task, rate)
        return float(rate)
    rule = Information() if rate is None else rate
    try:
        if is_network:
            raise RefusedError(rule, "a network's weights are not identified", "Give a number as the rate")
        rule._check_loss(task.loss)
        return float(rule._calibrate(task).rate)
    except RefusedError as refusal:
        if rate is not None:
            raise
        raise ModelError(
            f"{task.loss!r} has no natural rate, and the trace rate does not apply, since {refusal.reason}. "
            f"Give a number as the rate{_suggest_rate(task)}."
        ) from None


def _suggest_rate(task: Task) -> str:
    if task.loss._density_power is None or not task.objective.scorer.site_losses:
        return ""
    try:
        rate = rate_at_model(task, task.pilot.start[None])
    except FitError:
        return ""
    return f": about {rate:.2g} lets the rows count as they do under Bayes' rule"
