"""The loss's minimiser, and the curvature and gradients there, from which calibrated rates are made."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.modes import MOST_COORDINATES, Mode
from postbayes._engines.runtime.compiling import compiled
from postbayes._errors import plural
from postbayes._objective.objective import Objective
from postbayes._objective.pilots import highest_peak
from postbayes._objective.propriety import separated
from postbayes._objective.rates.refusal import RefusedError, UndeterminedError
from postbayes._objective.task import Task


def minimiser(task: Task, rule: object, rate: float = 1.0) -> Mode:
    """The mode of minus the loss alone, reached from the robust start; refused unless it is a proper peak."""
    problem, size = task.problem, task.problem.model.size
    if problem.has_latent_values:
        raise RefusedError(rule, "the prior has a part in the group effects or other latent values")
    if size > MOST_COORDINATES:
        raise RefusedError(rule, f"there are {size} parameters, and it takes at most {MOST_COORDINATES}")
    units = problem.units
    if units.count <= size:
        raise RefusedError(
            rule, f"{plural(units.count, units.noun)} cannot show the spread of {plural(size, 'parameter')}"
        )
    alone = task.objective.replace(with_prior=0.0, rate=rate)
    if problem.pilot is None and task.loss.smooth and not task.loss.bounded:
        mode = highest_peak(alone, task.pilot)  # The start is arbitrary, so it has no claim to its basin.
    else:
        mode = task.find_mode(alone, task.pilot.start)
    if problem.likelihood.may_separate and (running := separated(task, mode)).size:
        raise RefusedError(
            rule, f"the data show separation, and the loss keeps falling as {task.names(running)} grows"
        )
    if np.isfinite(mode.log_density) and (flat := mode.flat_coordinates()).size:
        raise UndeterminedError(rule, f"the loss has no curvature that determines {task.names(flat)}", flat)
    # The check loss always has a minimum, but between tied values it may be flat, which looks like a drift.
    if mode.drift is not None and not (
        task.loss._quantile_level is not None and np.isfinite(mode.log_density)
    ):
        farthest = np.argsort(-np.abs(mode.drift))[:1]
        raise UndeterminedError(
            rule, f"the loss has no minimum at finite values of {task.names(farthest)}", farthest
        )
    return mode


@compiled
def row_derivatives(objective: Objective, theta: Array, directions: Array) -> tuple[Array, Array]:
    """Each row's slope along each column of `directions`, and its second derivative along each."""

    def along(direction: Array) -> tuple[Array, Array]:
        def slopes(point: Array) -> Array:
            return jax.jvp(objective.losses, (point,), (direction,))[1]

        return jax.jvp(slopes, (theta,), (direction,))

    slopes, bends = jax.vmap(along)(directions.T)
    present = objective.weights != 0
    return jnp.where(present, slopes, 0).T, jnp.where(present, bends, 0).T


@compiled
def cluster_curvatures(
    objective: Objective, theta: Array, directions: Array, row: Array, cluster: Array, count: int
) -> Array:
    """One row of every cluster's Hessian, in the coordinates that `directions` span."""

    def totals(point: Array) -> Array:
        losses = jnp.where(objective.weights != 0, objective.losses(point), 0)
        return jax.ops.segment_sum(objective.weights * losses, cluster, count)

    def slopes(point: Array) -> Array:
        return jax.jvp(totals, (point,), (directions[:, row],))[1]

    return jax.vmap(lambda direction: jax.jvp(slopes, (theta,), (direction,))[1])(directions.T).T
