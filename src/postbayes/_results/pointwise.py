"""A fit, term by term: each prior and each row at each draw, and each row as the other rows predict it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._errors import ModelError
from postbayes._models.compiled import Blocks, CompiledModel
from postbayes._models.problem import Problem
from postbayes._objective.leave_out import LeftOut, leave_one_out
from postbayes._objective.objective import CurvatureAdjustment, Objective, has_useful_mode
from postbayes._updates.base import Fitted
from postbayes.losses._base import SiteScorer
from postbayes.losses._density import Log

_MIN_DRAWS_PER_PARAMETER = 10


def log_priors(problem: Problem, theta: np.ndarray) -> dict[str, np.ndarray]:
    """Each term of the log prior at each draw, without Jacobians."""
    size = block_size(len(problem.index) + problem.model.size, 2**23, 2048)
    return in_blocks(lambda block: _log_priors(problem.model, block), theta, size)


def top_log_priors(problem: Problem, theta: np.ndarray) -> dict[str, np.ndarray]:
    """The `log_priors` less a formula's group effects. Power-scaling those would change the model, not its prior."""
    terms = log_priors(problem, theta)
    if problem.regression is None:
        return terms
    return {name: term for name, term in terms.items() if not name.endswith(".effects")}


@compiled
def _log_priors(model: CompiledModel, theta: Array) -> Blocks:
    terms = jax.vmap(lambda draw: model(draw).log_priors)(theta)
    return {name: jnp.asarray(term, float) for name, term in terms.items() if name not in model.fixed}


@compiled
def log_densities(model: CompiledModel, theta: ArrayLike) -> Array:
    """The plain log density of each row, shaped (draws, rows)."""

    def of_draw(draw: Array) -> Array:
        state = model(draw)
        return -SiteScorer((Log(),) * len(state.sites))(state)

    return jax.vmap(of_draw)(jnp.asarray(theta))


@compiled
def losses(objective: Objective, theta: ArrayLike) -> Array:
    """The loss of each row as the posterior reads it, shaped (draws, rows)."""
    return jax.vmap(objective.losses)(jnp.asarray(theta))


def predict_left_out(fitted: Fitted, **switches: bool) -> LeftOut:
    """Predict each row from the others, whatever update made the draws. `switches` go to `leave_one_out`.

    Raises:
        ModelError: If that cannot be done. The message is a clause that says why.
    """
    task, theta = fitted.task, fitted.theta
    if not task.loss._is_sum or task.gradient_noise is not None:
        raise ModelError(f"{task.loss!r} has no exact term for each row to leave out")
    if fitted.is_gibbs:
        return leave_one_out(task, fitted.objective, theta, **switches)
    objective = _objective_for_reweighting(fitted)
    if objective is None:
        raise ModelError("its draws cannot be reweighted to leave a row out")
    return leave_one_out(task, objective, theta, refit=False, **switches)


def _objective_for_reweighting(fitted: Fitted) -> Objective | None:
    """The objective by which to reweight draws that do not follow it. None if they are too few or far from its mode.

    Leaving a row out moves the loss's minimiser by C g, with C the inverse Hessian and g the row's gradient.
    Reweighting draws of covariance Σ by the row's loss moves them by Σ g. So the loss is read through the map
    C Σ⁻¹, which is right to first order.
    """
    task, theta = fitted.task, fitted.theta
    size = theta.shape[1]
    if len(theta) < 2 or not has_useful_mode(task.problem) or not task.loss.smooth:
        return None
    if len(np.unique(theta[:, 0])) < _MIN_DRAWS_PER_PARAMETER * size:
        return None
    if np.linalg.matrix_rank(np.atleast_2d(np.corrcoef(theta.T))) < size:
        return None

    objective, mean = task.objective.replace(rate=fitted.objective.rate), theta.mean(axis=0)
    mode = task.find_mode(objective, mean)
    if not mode.is_maximum or mode.distance(mean) > 2 + np.sqrt(size):  # In standard deviations.
        return None
    matrix = np.linalg.solve(np.atleast_2d(np.cov(theta.T)), mode.root @ mode.root.T).T
    return objective.replace(adjustment=CurvatureAdjustment(mean, matrix))
