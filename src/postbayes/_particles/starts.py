"""Where particles and members begin."""

import numpy as np

from postbayes._engines.target import log_densities
from postbayes._errors import FitError
from postbayes._gibbs.objective import Objective
from postbayes._gibbs.task import Task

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
    """Move each point towards the model's start until its log density is finite and at most `margin` below."""
    home, points = task.pilot.start, points.copy()
    for _ in range(60):
        heights = log_densities(objective, np.vstack([home, points]))
        if not (far := ~(heights[1:] > heights[0] - margin)).any():
            return points
        points[far] = (points[far] + home) / 2
    raise FitError("The loss is not finite anywhere near the model's start.")
