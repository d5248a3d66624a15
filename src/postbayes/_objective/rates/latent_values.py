"""Calibrate the parameters that the rows determine, beside some that rest on their prior.

Those are latent values, or a family's shape where the rows look like its limit, as Poisson counts do under a
negative binomial. With them held fixed, the rows that read no latent value show how far the model's own intervals
are off. The other parameters are warped by that much. The held ones are not warped, and the rate stays the one that
is right if the model is, so their distribution stays the model's own.
"""

from dataclasses import replace

import numpy as np

from postbayes._engines import modes
from postbayes._errors import listing
from postbayes._models.problem import Pilot
from postbayes._objective import sampling
from postbayes._objective.landscape import Landscape
from postbayes._objective.objective import Objective, Warp, has_useful_mode
from postbayes._objective.rates.base import Calibration
from postbayes._objective.rates.sandwich import Sandwich, measure, warp_matrix
from postbayes._objective.task import Task
from postbayes._objective.values import locating

_LEAST_COMPLETE_SHARE = 0.25
_MOST_COORDINATES = 2000
_PILOT_DRAWS = 1000


def has_enough_complete_rows(task: Task) -> bool:
    """Whether the rows without latent values are enough to speak for all."""
    problem = task.problem
    return bool(
        problem.latent.complete_rows is not None
        and problem.frequency @ problem.latent.complete_rows >= _LEAST_COMPLETE_SHARE * problem.count
        and len(problem.latent.blocks) < len(problem.model.layout)
        and problem.model.size <= _MOST_COORDINATES
        and task.loss.smooth
    )


def noise_blocks_of(task: Task, coordinates: set[int]) -> set[str]:
    """The blocks that hold these coordinates; none, unless all of them set only the noise."""
    if not task.loss.smooth or locating(task.problem, task.pilot.start)[list(coordinates)].any():
        return set()
    positions = task.problem.model.split(np.arange(task.problem.model.size))
    return {name for name, at in positions.items() if coordinates.intersection(at.ravel().tolist())}


def calibrated_beside(task: Task, held: set[str], rate: float, start: np.ndarray) -> Calibration:
    """Calibrate all but the `held` blocks, at the rate that is right if the model is.

    Raises:
        RefusedError: If the complete rows do not determine the other parameters.
    """
    typical = _typical_point(task, rate, start)
    complete, kept = _holding(task, held, typical)
    spread = measure(complete, Sandwich(), corrected=True)
    covariance = Sandwich()._covariance(complete, spread, rate)

    # The warp turns about the loss's own centre, which is one Newton step back from where the prior pulled it.
    pull = modes.derivatives(complete.objective.replace(rate=0.0), typical[kept])[1]
    centre, matrix = typical.copy(), np.eye(typical.size)
    centre[kept] -= np.linalg.solve(rate * spread.mode.curvature, pull)
    matrix[np.ix_(kept, kept)] = warp_matrix(spread, covariance, rate)

    by_cluster = ", by cluster" if task.problem.units.is_clustered else ""
    task.run.record.choose(calibration=f"sandwich (HC3{by_cluster})")
    task.run.record.note(
        f"The prior has a large part in {listing(sorted(held))}, so there the intervals are the model's own. "
        "The others are calibrated."
    )
    return Calibration(rate, typical, Warp(centre, matrix), is_local=True)


def _typical_point(task: Task, rate: float, start: np.ndarray) -> np.ndarray:
    """The uncalibrated posterior's mode, or with latent values its mean."""
    objective = task.objective.replace(rate=rate)
    if has_useful_mode(task.problem):
        return task.find_mode(objective, start).theta
    seeded = replace(task, run=replace(task.run, engine="auto", rng=np.random.default_rng(0)))
    return sampling.draw(seeded, objective, Landscape([]), start, _PILOT_DRAWS).theta.mean(axis=0)


def _holding(task: Task, held: set[str], theta: np.ndarray) -> tuple[Task, np.ndarray]:
    """The task on the complete rows with these blocks fixed, and the positions of the coordinates that remain."""
    problem, kept = task.problem.holding(held, set(), theta)
    is_complete = True if problem.latent.complete_rows is None else problem.latent.complete_rows
    pilot = Pilot(theta[kept], task.pilot.scales, lambda most: [])
    problem = replace(problem.with_frequency(problem.frequency * is_complete), pilot=pilot)
    weights = np.asarray(task.objective.weights) * is_complete
    objective = Objective.of(problem, task.objective.scorer).replace(weights=weights)
    return replace(task, problem=problem, objective=objective, pilot=pilot), kept
