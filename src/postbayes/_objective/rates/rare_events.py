"""Keep the sandwich from narrowing an interval on the word of a few events."""

import jax
import numpy as np

from postbayes._engines.runtime.compiling import traced_once
from postbayes._models.compiled import CompiledModel
from postbayes._models.distributions import is_discrete
from postbayes._objective.objective import Objective
from postbayes._objective.rates.model_rate import has_model_rate, rate_at_model
from postbayes._objective.rates.small_samples import widened
from postbayes._objective.rates.spread import Spread
from postbayes._objective.task import Task


def for_rare_events(task: Task, spread: Spread, covariance: np.ndarray) -> np.ndarray:
    """Widen the covariance towards the model's own, for each coefficient that rests on a few rare events."""
    if spread.filling is None or not (task.loss.smooth and has_model_rate(task)):
        return covariance
    axes, problem = spread.axes, task.problem
    scarcity = axes.moves * spread.filling.support.scarcity(len(covariance) / np.trace(spread.covariance))
    if not (scarcity.any() and _has_discrete_rows(problem.model)):
        return covariance

    # The model's rate is simulated on the rows in memory, even if the loss is summed over partitions.
    held = Task(problem, task.loss, Objective.of(problem, task.objective.scorer), task.pilot, task.run)
    at_model = 1 / rate_at_model(held, spread.mode.theta[None])
    variances = np.sum(axes.contrasts * (covariance @ axes.contrasts), axis=0)
    return widened(covariance, axes.contrasts, variances + scarcity * np.maximum(at_model - variances, 0))


@traced_once
def _has_discrete_rows(model: CompiledModel) -> bool:
    found: list[bool] = []

    def look(theta: jax.Array) -> None:
        found.extend(is_discrete(site.distribution) for site in model(theta).sites)

    jax.eval_shape(look, np.zeros(model.size))
    return any(found)
