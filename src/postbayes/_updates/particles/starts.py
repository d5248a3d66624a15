"""Where particles and members begin."""

import numpy as np

from postbayes._engines.target import log_densities
from postbayes._errors import FitError
from postbayes._objective.objective import Objective
from postbayes._objective.task import Task

_INITIAL_SD = 0.4


def initial_weights(task: Task, count: int) -> np.ndarray:
    """Networks as the usual initialisers make them. The first is the model's own start."""
    # The model's other starts are fixed, and show which coordinates are meant to be scattered.
    scattered = np.ptp(task.pilot.others(2), axis=0) > 0
    noise = _INITIAL_SD * task.run.rng.standard_normal((count - 1, scattered.size))
    return np.vstack([task.pilot.start, np.where(scattered, noise, task.pilot.start)])


def around_pilots(task: Task, count: int) -> np.ndarray:
    """Points scattered about the model's own start, and a quarter of them about its rivals."""
    centres = np.tile(task.pilot.start, (count, 1))
    if others := task.pilot.others(count // 4):
        centres[-len(others) :] = others
    return centres + task.run.rng.standard_normal(centres.shape) * (0.05 if task.problem.pilot else 1.0)


def drawn_in(task: Task, objective: Objective, points: np.ndarray, margin: float = np.inf) -> np.ndarray:
    """Move each point towards home until its log density is finite, and at most `margin` below that of home."""
    centre, points = home(task, objective), points.copy()
    for _ in range(80):
        heights = log_densities(objective, np.vstack([centre, points]))
        if not (far := ~(np.isfinite(heights) & (heights >= heights[0] - margin))[1:]).any():
            return points
        points[far] = (points[far] + centre) / 2
    raise FitError("The loss is not finite anywhere near the model's start.")


def home(task: Task, objective: Objective) -> np.ndarray:
    """The model's start, or the origin where large predictors make even a point beside it far worse.

    A task's start is mended only where it is absurd. One that is merely poor would let poor particles pass.
    """
    start, origin = task.pilot.start, np.zeros_like(task.pilot.start)
    here, there = log_densities(objective, np.array([start, origin]))
    return origin if there > here + 100 else start
