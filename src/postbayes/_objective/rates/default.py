"""The default calibration: the sandwich or, where that is refused, the rate that is right if the model is."""

from dataclasses import dataclass

import numpy as np

from postbayes._errors import FitError
from postbayes._objective import pilots
from postbayes._objective.rates.base import Calibration, Rate
from postbayes._objective.rates.latent_values import (
    calibrated_beside,
    has_enough_complete_rows,
    noise_blocks_of,
)
from postbayes._objective.rates.model_rate import has_model_rate, rate_at_model
from postbayes._objective.rates.refusal import RefusedError, UndeterminedError
from postbayes._objective.rates.sandwich import Sandwich
from postbayes._objective.task import Task


@dataclass(frozen=True)
class Default(Rate):
    """What `rate=None` means."""

    def _calibrate(self, task: Task) -> Calibration:
        try:
            return _by_sandwich(task)
        except RefusedError as refusal:
            return at_model(task, refusal.reason)


def _by_sandwich(task: Task) -> Calibration:
    """The sandwich, on all of the parameters or else on those that the rows determine."""
    if has_enough_complete_rows(task) and has_model_rate(task):
        return calibrated_beside(task, set(task.problem.latent.blocks), *_model_rate_and_start(task))
    try:
        return Sandwich()._calibrate(task)
    except UndeterminedError as refusal:
        held = noise_blocks_of(task, refusal.coordinates)
        if not (held and has_model_rate(task)):
            raise
        return calibrated_beside(task, held, *_model_rate_and_start(task))


def at_model(task: Task, reason: str) -> Calibration:
    """What the default does where the sandwich is refused for this reason."""
    if not has_model_rate(task):
        raise FitError(f"{task.loss!r} cannot be calibrated, since {reason}. Give a number as the rate.")
    rate, start = _model_rate_and_start(task)

    record = task.run.record
    record.choose(calibration="scalar rate, calibrated at the model")
    message = (
        f"The sandwich does not apply, since {reason}. The rate is {rate:.3g}, which calibrates the intervals "
        "only as far as the model is right"
        + (", and cluster is not used." if task.problem.units.is_clustered else ".")
    )
    is_expected = task.problem.has_latent_values and not task.problem.units.is_clustered
    (record.note if is_expected else record.warn)(message)
    return Calibration(rate, start, is_local=True)


def _model_rate_and_start(task: Task) -> tuple[float, np.ndarray]:
    start = task.pilot.start
    rate = rate_at_model(task, start[None])
    if task.problem.pilot is None and task.loss.bounded:
        # This start may not be robust, and outliers would have inflated its noise.
        theta = pilots.glimpse(task.objective.replace(rate=rate), start)
        start, rate = theta.mean(axis=0), rate_at_model(task, theta)
    return rate, start


def warn_of_shrunk_groups(task: Task, rate: float) -> None:
    """Warn if a rate of the user's is so low that it shrinks the group effects."""
    if task.problem.has_latent_values and task.loss._scores_density:
        natural = rate_at_model(task, task.pilot.start[None])
        if rate < 0.8 * natural:
            task.run.record.warn(
                f"The rate {rate:g} is well below {natural:.3g}, which is right if the model is. With group effects "
                "that does not just widen the intervals: it shrinks the group sds, and the effects with them."
            )
