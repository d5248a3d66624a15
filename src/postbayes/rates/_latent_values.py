"""Calibrate the parameters that all rows inform, in a model that also has latent values for some of its rows.

The rows that read no latent value show how far the model's own intervals are off. The other parameters are
warped by that much, about the centre of their posterior. The latent values are not warped, and the rate stays
the one that is right if the model is, so their distribution stays the model's own.
"""

from dataclasses import replace

import numpy as np

from postbayes._engines import modes
from postbayes._gibbs import sampling
from postbayes._gibbs.landscape import Landscape
from postbayes._gibbs.objective import Objective, Warp
from postbayes._gibbs.task import Task
from postbayes._models.problem import Pilot
from postbayes.rates._base import Calibration
from postbayes.rates._sandwich import Sandwich, measure, warp_matrix

_LEAST_COMPLETE_SHARE = 0.25
_MOST_COORDINATES = 2000
_PILOT_DRAWS = 1000


def has_enough_complete_rows(task: Task) -> bool:
    """Whether the rows without latent values are enough to speak for all."""
    problem = task.problem
    return bool(
        problem.complete_rows is not None
        and problem.frequency @ problem.complete_rows >= _LEAST_COMPLETE_SHARE * problem.count
        and len(problem.effects) < len(problem.model.layout)
        and problem.model.size <= _MOST_COORDINATES
        and task.loss.smooth
    )


def beside_latent_values(task: Task, rate: float, start: np.ndarray) -> Calibration:
    """The calibration at this rate, which is the one that is right if the model is.

    Raises:
        RefusedError: If the complete rows do not determine the other parameters.
    """
    seeded = replace(task, run=replace(task.run, engine="auto", rng=np.random.default_rng(0)))
    mean = sampling.draw(
        seeded, task.objective.but(rate=rate), Landscape([]), start, _PILOT_DRAWS
    ).theta.mean(axis=0)
    complete, kept = _on_complete_rows(task, mean)
    spread = measure(complete, Sandwich(), corrected=True)
    covariance = Sandwich()._covariance(complete, spread, rate)

    # The warp turns about the loss's own centre, which is one Newton step back from where the prior pulled it.
    pull = modes.derivatives(complete.objective.but(rate=0.0), mean[kept])[1]
    centre, matrix = mean.copy(), np.eye(mean.size)
    centre[kept] -= np.linalg.solve(rate * spread.mode.curvature, pull)
    matrix[np.ix_(kept, kept)] = warp_matrix(spread, covariance, rate)

    by_cluster = ", by cluster" if task.problem.cluster is not None else ""
    task.run.record.choose(calibration=f"sandwich (HC3{by_cluster}), on the rows without latent values")
    return Calibration(rate, mean, Warp(centre, matrix), is_local=True)


def _on_complete_rows(task: Task, theta: np.ndarray) -> tuple[Task, np.ndarray]:
    """The task without the latent values and their rows, and the positions of the coordinates that remain."""
    problem, kept = task.problem.holding(set(task.problem.effects), set(), theta)
    pilot = Pilot(theta[kept], task.pilot.scales, lambda most: [])
    frequency = problem.frequency * problem.complete_rows
    problem = replace(problem, frequency=frequency, pilot=pilot)
    return replace(
        task, problem=problem, objective=Objective.of(problem, task.objective.scorer), pilot=pilot
    ), kept
