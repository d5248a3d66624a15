"""Independent draws from a tempered posterior that is known in closed form."""

import numpy as np

from postbayes._engines.target import CHAINS, Sample
from postbayes._objective.objective import Objective
from postbayes._objective.task import Task


def sample(task: Task, objective: Objective, draws: int) -> Sample | None:
    """Take `draws` draws a chain, or give None unless this is the prior times a power of the likelihood."""
    form, rng = task.problem.conjugate, task.run.rng
    if form is None or not task.loss._is_log_loss or not objective.with_prior or objective.is_warped:
        return None

    # Least squares on the rows and the prior's pseudo-rows, whose last pivot is the residual's length.
    weights, size = objective.rate * np.asarray(objective.weights), form.mean.size
    rows = np.sqrt(weights)[:, None] * np.column_stack([form.x @ form.root, form.y - form.x @ form.mean])
    factor = np.asarray(np.linalg.qr(np.vstack([rows, np.eye(size, size + 1)]), mode="r"))
    a, b = form.a + weights.sum() / 2, form.b + factor[size, size] ** 2 / 2
    sigma = np.sqrt(b / np.maximum(rng.standard_gamma(a, CHAINS * draws), 1e-200))
    white = factor[:size, size] + sigma[:, None] * rng.standard_normal((sigma.size, size))
    coefficients = form.mean + white @ (form.root @ np.linalg.inv(factor[:size, :size])).T
    return Sample(form.unconstrained(coefficients, sigma).reshape(CHAINS, draws, -1), "exact")
