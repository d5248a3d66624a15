"""Leave-one-out predictions of a fit, whatever update made it."""

from typing import Any

import numpy as np

from postbayes._errors import ModelError
from postbayes._objective.leave_out import LeftOut, leave_one_out
from postbayes._objective.objective import CurvatureAdjustment, has_useful_mode
from postbayes._updates.base import Fitted

_DRAWS_A_PARAMETER = 10


def left_out(fitted: Fitted, **wanted: Any) -> LeftOut:
    """Each row as the others predict it. `wanted` are the switches of `leave_one_out`.

    Leaving a row out moves the loss's minimiser by C g, with C the inverse curvature and g the row's gradient.
    Reweighting draws of covariance Σ by the row's loss moves them by Σ g. So for draws that do not follow the
    objective, the loss is read through the map C Σ⁻¹, which is right to first order.

    Raises:
        ModelError: If even that cannot be done. The message is a clause that says why.
    """
    task, theta = fitted.task, fitted.theta
    if not task.loss._is_sum or task.noise is not None:
        raise ModelError(f"{task.loss!r} has no exact term for each row to leave out")
    if fitted.is_gibbs:
        return leave_one_out(task, fitted.objective, theta, **wanted)
    objective, centre = task.objective.replace(rate=fitted.objective.rate), theta.mean(axis=0)
    spread = np.atleast_2d(np.cov(theta.T)) if len(theta) > 1 and has_useful_mode(task.problem) else None
    is_regular = (
        spread is not None
        and task.loss.smooth
        and len(np.unique(theta[:, 0])) >= _DRAWS_A_PARAMETER * centre.size
        and np.linalg.matrix_rank(np.atleast_2d(np.corrcoef(theta.T))) == centre.size
    )
    if (
        not is_regular
        or not (mode := task.find_mode(objective, centre)).is_maximum
        or mode.distance(centre) > _reach(centre)
    ):
        raise ModelError("its draws cannot be reweighted to leave a row out")
    assert spread is not None
    warp = CurvatureAdjustment(centre, np.linalg.solve(spread, mode.root @ mode.root.T).T)
    return leave_one_out(task, objective.replace(warp=warp), theta, refit=False, **wanted)


def _reach(centre: np.ndarray) -> float:
    """How many standard deviations from the draws' mean their mode may lie."""
    return 2 + np.sqrt(centre.size)
