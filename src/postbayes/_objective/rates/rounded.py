"""Calibrate total variation, whose kinks hide both its curvature and its rows' gradients."""

from dataclasses import replace

import numpy as np

from postbayes._engines.importance import Student, normalise_weights
from postbayes._engines.modes import Mode
from postbayes._engines.target import log_densities
from postbayes._objective.task import Task
from postbayes.losses._divergences import Alpha


def rounded(task: Task) -> Task | None:
    """For a kinked divergence, the task with each kink rounded off over its cell's own standard error.

    A posterior of the right width averages over about that much, so its mean varies as this minimiser does.
    """
    scorer = None if task.loss.smooth else task.objective.scorer.with_rounded_kinks()
    if scorer is None:
        return None
    objective = task.objective.replace(scorer=scorer)
    return replace(task, loss=Alpha(0.5), objective=objective)  # That loss only lends its flags.


def matched(task: Task, mode: Mode, spread: np.ndarray) -> tuple[Mode, np.ndarray, float]:
    """The rate at which the true loss gives a posterior as wide as the rounded one's minimiser varies.

    Also gives that posterior's curvature as a mode, and the sampling covariance whitened by it.
    """
    size, covariance = mode.theta.size, mode.root @ spread @ mode.root.T
    proposal = Student(mode.theta, 1.3 * np.linalg.cholesky(covariance), 4.0)
    points, log_proposal = proposal.draw(np.random.default_rng(0), 4096)
    white = 1.3 * proposal.whiten(points)
    heights = log_densities(task.objective.replace(with_prior=0.0), points)
    heights[np.linalg.norm(white, axis=1) > np.sqrt(size) + 6] = -np.inf  # The draws will be fenced in there.

    def moments(rate: float, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = normalise_weights(rate * heights - log_proposal)
        mean = weights @ values
        return mean, (values - mean).T * weights @ (values - mean)

    low, high = 1e-6, 1e6
    for _ in range(40):
        rate = float(np.sqrt(low * high))
        low, high = (rate, high) if np.trace(moments(rate, white)[1]) > size else (low, rate)
    mean, posterior = moments(high, points)
    found = Mode(mean, mode.log_density, np.linalg.inv(posterior) / high)
    whiten = np.linalg.inv(found.root)
    return found, whiten @ covariance @ whiten.T, high
