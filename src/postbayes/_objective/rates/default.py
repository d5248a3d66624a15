"""The default calibration: the sandwich or, where that is refused, the rate that is right if the model is.

Between the two lie models in which only some parameters rest on their prior: latent values, or a family's shape where
the rows look like its limit, as Poisson counts do under a negative binomial. With those held fixed, the rows that
read no latent value show how far the model's own intervals are off, and the other parameters are adjusted by that
much. The held ones are not adjusted, and the rate stays the model's, so their distribution stays the model's own.
The same goes for the combinations of a regression's coefficients that separation or collinearity leave to the prior.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from postbayes._engines import modes
from postbayes._engines.modes import Mode
from postbayes._errors import FitError, listing
from postbayes._models.problem import Pilot
from postbayes._objective import pilots, sampling
from postbayes._objective.mode_search import PosteriorModes
from postbayes._objective.objective import CurvatureAdjustment, Objective, has_useful_mode
from postbayes._objective.rates.base import Calibration, Rate
from postbayes._objective.rates.minimiser import RefusedError, UndeterminedError, measure_curvature
from postbayes._objective.rates.model_rate import has_model_rate, rate_at_model
from postbayes._objective.rates.sandwich import Sandwich, adjustment_matrix
from postbayes._objective.task import Task
from postbayes._objective.values import location_coordinates

_MIN_COMPLETE_SHARE = 0.25
_MAX_COORDINATES = 2000
_PILOT_DRAWS = 1000

_FLAT = 1e-4
"""The loss leaves a direction to the prior if it has less than this share of the posterior's curvature there."""

_MAX_FLAT_SHARE = 0.01
"""A parameter is the prior's if more of its variance than this lies along such directions."""


@dataclass(frozen=True)
class Default(Rate):
    """The rule that `rate=None` stands for."""

    _needs_only_sums: ClassVar[bool] = True

    def _calibrate(self, task: Task) -> Calibration:
        try:
            return _by_sandwich(task)
        except RefusedError as refusal:
            return _at_model(task, refusal.reason)


def _by_sandwich(task: Task) -> Calibration:
    """Calibrate by the sandwich all of the parameters, or else those that the rows determine."""
    if has_enough_complete_rows(task) and has_model_rate(task):
        return _calibrate_all_but(task, set(task.problem.latent.blocks))
    try:
        return Sandwich()._calibrate(task)
    except UndeterminedError as refusal:
        if not (task.loss.smooth and has_model_rate(task)):
            raise
        if held := _noise_blocks_of(task, refusal.coordinates):
            return _calibrate_all_but(task, held)
        if held := _limit_blocks_of(task, refusal.coordinates):
            return _calibrate_beside_limits(task, held, refusal)
        return _calibrate_determined_directions(task, refusal)


def _at_model(task: Task, reason: str) -> Calibration:
    """Calibrate at the model, and tell the user for what reason the sandwich was refused."""
    if not has_model_rate(task):
        raise FitError(f"{task.loss!r} cannot be calibrated, since {reason}. Give a number as the rate.")
    rate, start = _model_rate_and_start(task)

    record, design = task.run.record, task.problem.units.arguments
    record.choose(calibration="scalar rate, calibrated at the model")
    message = (
        f"The sandwich does not apply, since {reason}. The rate is {rate:.3g}, which calibrates the intervals "
        "only as far as the model is right."
    )
    if design:
        message += f" They do not allow for {' or '.join(design)}."
    if task.problem.regression is not None and task.problem.regression.design.groups:
        message += (
            " They do not allow for slopes that vary without a term in the formula, or for outlying groups. "
            "Calibrated() allows for the first, and Robust() for both."
        )
    if task.problem.has_latent_values and not design:
        record.note(message)
    else:
        record.warn(message)
    return Calibration(rate, start, is_local=True)


def _model_rate_and_start(task: Task) -> tuple[float, np.ndarray]:
    start = task.pilot.start
    rate = rate_at_model(task, start[None])
    if task.problem.pilot is None and task.loss.bounded:
        # This start may not be robust, and outliers would have inflated its noise.
        theta = pilots.rough_draws(task.objective.in_memory().replace(rate=rate), start)
        start, rate = theta.mean(axis=0), rate_at_model(task, theta)
    return rate, start


def warn_of_shrunk_groups(task: Task, rate: float) -> None:
    """Warn if a rate of the user's is so low that it shrinks the group effects."""
    if task.problem.has_latent_values and task.loss._scores_density:
        model_rate = rate_at_model(task, task.pilot.start[None])
        if rate < 0.8 * model_rate:
            task.run.record.warn(
                f"The rate {rate:g} is well below {model_rate:.3g}, which is right if the model is. With group "
                "effects that does not just widen the intervals: it shrinks the group sds, and the effects with them."
            )


def has_enough_complete_rows(task: Task) -> bool:
    """Whether the rows without latent values are enough to speak for all."""
    problem = task.problem
    return bool(
        problem.latent.complete_rows is not None
        and problem.frequency @ problem.latent.complete_rows >= _MIN_COMPLETE_SHARE * problem.count
        and len(problem.latent.blocks) < len(problem.model.layout)
        and problem.model.size <= _MAX_COORDINATES
        and task.loss.smooth
    )


def _noise_blocks_of(task: Task, coordinates: set[int]) -> set[str]:
    """The blocks that hold these coordinates; none, unless all of the coordinates set only the noise."""
    if location_coordinates(task.problem, task.pilot.start)[list(coordinates)].any():
        return set()
    return _blocks_of(task, coordinates)


def _limit_blocks_of(task: Task, coordinates: set[int]) -> set[str]:
    """The blocks that hold any of these coordinates, and may run to a limit of the family."""
    return _blocks_of(task, coordinates) & set(task.problem.likelihood.limit_blocks)


def _blocks_of(task: Task, coordinates: set[int]) -> set[str]:
    positions = task.problem.model.split(np.arange(task.problem.model.size))
    return {name for name, block in positions.items() if coordinates.intersection(block.ravel().tolist())}


def _calibrate_beside_limits(task: Task, held: set[str], refusal: UndeterminedError) -> Calibration:
    """Calibrate all but the blocks that are near a limit. Holding one may show that another is."""
    try:
        return _calibrate_all_but(task, held)
    except UndeterminedError:
        others = set(task.problem.likelihood.limit_blocks) - held
    if others:
        return _calibrate_beside_limits(task, held | others, refusal)
    return _calibrate_determined_directions(task, refusal)


def _calibrate_all_but(task: Task, held: set[str]) -> Calibration:
    """Calibrate all but the `held` blocks, at the rate that is right if the model is.

    Raises:
        RefusedError: If the complete rows do not determine the other parameters.
    """
    rate, start = _model_rate_and_start(task)
    typical = _typical_point(task, rate, start)
    complete, kept = _on_complete_rows(task, held, typical)
    rule = Sandwich()
    curvature = measure_curvature(complete, rule, corrected=True)
    covariance = rule._covariance(complete, curvature, rate)

    # The adjustment is centred on the loss's minimiser, one Newton step back from where the prior pulled it.
    prior_gradient = modes.derivatives(complete.objective.replace(rate=0.0), typical[kept])[1]
    centre, matrix = typical.copy(), np.eye(typical.size)
    centre[kept] -= np.linalg.solve(rate * curvature.mode.curvature, prior_gradient)
    matrix[np.ix_(kept, kept)] = adjustment_matrix(curvature, covariance, rate)

    tails = rule._report(complete, curvature, covariance)
    if tails is not None:
        tails = replace(tails, parameters=tails.parameters @ np.eye(typical.size)[kept])
    names = listing(sorted(name.removesuffix(":") for name in held))
    message = f"The prior has a large part in {names}, so there the intervals are the model's own"
    design = task.problem.units.arguments
    if design and held.intersection(task.problem.likelihood.limit_blocks):
        task.run.record.warn(
            f"{message}, and do not allow for {' or '.join(design)}. The others are calibrated."
        )
    else:
        task.run.record.note(f"{message}. The others are calibrated.")
    return Calibration(rate, typical, CurvatureAdjustment(centre, matrix), is_local=True, tails=tails)


def _calibrate_determined_directions(task: Task, refusal: UndeterminedError) -> Calibration:
    """Calibrate a regression in all but the directions along which its loss has no minimum, or raise the refusal."""
    problem, end = task.problem, refusal.end
    if problem.regression is None or problem.parameters.improper or not np.isfinite(end.log_density):
        raise refusal
    rate, start = _model_rate_and_start(task)
    typical = task.find_mode(task.objective.replace(rate=rate), start)
    if not typical.is_maximum:
        raise refusal

    # Where the loss's search ended, it is at its minimum in some directions and flat in the others. Those others
    # are given the posterior's curvature, and are brought back to the posterior's mode.
    root = typical.root * np.sqrt(rate)
    shares, vectors = np.linalg.eigh(root.T @ end.curvature @ root)
    flat = vectors[:, shares < _FLAT]
    along_flat = flat.T @ np.linalg.inv(root)
    minimiser = Mode(end.theta, end.log_density, end.curvature + along_flat.T @ along_flat)
    if not (0 < len(along_flat) < location_coordinates(problem, start).sum() and minimiser.is_maximum):
        raise refusal
    centre = end.theta + root @ flat @ along_flat @ (typical.theta - end.theta)

    rule, curvature = Sandwich(), task.objective.curvature(problem, minimiser, corrected=True)
    on_axes = np.linalg.qr(np.linalg.solve(curvature.directions, root @ flat))[0]
    to_flat = on_axes @ on_axes.T
    to_rest = np.eye(start.size) - to_flat
    covariance = to_rest @ rule._covariance(task, curvature, rate) @ to_rest + to_flat / rate

    is_left = curvature.axes.variances(to_flat) > _MAX_FLAT_SHARE
    tails = rule._report(task, curvature, covariance, is_left)
    task.run.record.warn(
        f"The prior decides {task.names_of(curvature.axes.coordinates[is_left])}, since {refusal.reason}. "
        "The other intervals are calibrated."
    )
    adjustment = CurvatureAdjustment(centre, adjustment_matrix(curvature, covariance, rate))
    return Calibration(rate, centre, adjustment, is_local=True, tails=tails)


def _typical_point(task: Task, rate: float, start: np.ndarray) -> np.ndarray:
    """The uncalibrated posterior's mode, or with latent values its mean."""
    objective = task.objective.replace(rate=rate)
    if has_useful_mode(task.problem):
        return task.find_mode(objective, start).theta
    draws = sampling.draw(task.for_pilot_run(), objective, PosteriorModes([]), start, _PILOT_DRAWS)
    return draws.theta.mean(axis=0)


def _on_complete_rows(task: Task, held: set[str], theta: np.ndarray) -> tuple[Task, np.ndarray]:
    """The task on the complete rows with these blocks fixed, and the positions of the coordinates that remain."""
    problem, kept = task.problem.hold_fixed(held, set(), theta)
    is_complete = True if problem.latent.complete_rows is None else problem.latent.complete_rows
    pilot = Pilot(theta[kept], task.pilot.scales, lambda most: [])
    problem = replace(problem.with_frequency(problem.frequency * is_complete), pilot=pilot)
    weights, idle = np.asarray(task.objective.weights) * is_complete, Objective.of(problem)
    objective = task.objective.replace(
        model=problem.model, weights=weights, adjustment=idle.adjustment, fence=idle.fence
    )
    return replace(task, problem=problem, objective=objective, pilot=pilot), kept
