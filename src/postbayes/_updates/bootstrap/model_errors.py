"""The sampling errors of a model's parameters, and a bootstrap's draws widened to them."""

import numpy as np

from postbayes._engines.modes import Mode
from postbayes._objective.rates.noise_bias import find_noise_bias
from postbayes._objective.small_samples import MAX_LONE_SHARE, student_factor
from postbayes._objective.task import Task
from postbayes._objective.values import jacobian_to_user
from postbayes._updates.bootstrap import widening
from postbayes._updates.bootstrap.weighted_objective import WeightedObjective
from postbayes._updates.bootstrap.widening import Errors

_FEWEST_UNITS = 1.5


def widen_model_draws(
    task: Task, theta: np.ndarray, centre: np.ndarray, smooth_loss: WeightedObjective | None, *, widen: bool
) -> np.ndarray:
    """Widen the draws where they need it. `smooth_loss` is the loss around its minimiser `centre`, if it is smooth."""
    if len(theta) < widening.FEWEST_DRAWS:
        return theta
    contrasts = jacobian_to_user(task.problem, centre)
    draws = theta @ contrasts.T
    if smooth_loss is None:
        errors = _kinked_errors(task, centre, contrasts, draws)
    else:
        whiten = np.linalg.inv(smooth_loss.root)
        hessian = whiten.T @ whiten / (smooth_loss.target.gain * task.objective.rate)
        errors = _smooth_errors(task, Mode(smooth_loss.centre, 0.0, hessian), contrasts)
    names = task.problem.parameters.coordinates
    is_narrow = widening.choose_what_to_widen(errors, draws, names, task.run.record, widen=widen)

    theta, has_interval = theta.copy(), ~errors.is_lone & (widening.half_width(draws) > 0)
    for block in (errors.is_noise, ~errors.is_noise):
        if is_narrow[block].any():
            matched = block & has_interval
            stretched = widening.stretch_together(
                theta[:, block], contrasts[np.ix_(matched, block)], errors.variance[matched]
            )
            theta[:, block] = stretched - errors.bias(draws)[block]
    return theta


def _smooth_errors(task: Task, minimiser: Mode, contrasts: np.ndarray) -> Errors:
    """The errors by the sandwich. Unit i has the share qᵢ of the information, and (Σ q)² / Σ q² units count."""
    curvature = task.objective.curvature(task.problem, minimiser, corrected=True)
    axes, meat = curvature.axes, curvature.meat
    assert meat is not None
    support, count, residual_df = meat.support, meat.unit_count, meat.unit_count - axes.is_location.sum()

    hc2, hc3 = support.variance, axes.variances(meat.products)
    effective = support.share**2 / (support.squares + 1e-300)
    # A variance's estimate has kurtosis 15 where a Normal mean's has 3, so far fewer units count for the noise.
    noise_df = np.minimum(support.tail_df, max(residual_df / 3, 2))
    df = np.where(axes.is_location, np.maximum(effective, 1), noise_df)
    location = np.maximum(hc3 * student_factor(df), hc2 * student_factor(support.design_df))
    noise = hc3 * student_factor(df) * count / max(residual_df, 1)
    variance = np.where(axes.is_location, location, noise)
    if curvature.spread is not None:
        hc2 = hc3 = curvature.spread.variances
        df, count = curvature.df, task.problem.units.count
        variance, effective = hc2 * student_factor(df), np.where(curvature.is_lone, 0, np.inf)
    is_lone = axes.is_location & ((support.lone > MAX_LONE_SHARE) | (effective < _FEWEST_UNITS))

    bias = find_noise_bias(task, curvature, meat.products)
    in_model_order = np.argsort(axes.coordinates)
    return Errors(
        unbiased=contrasts @ (minimiser.theta + (bias.correction() if bias else 0)),
        variance=variance[in_model_order] * np.sum((contrasts @ minimiser.root) ** 2, axis=1),
        df=df[in_model_order],
        shrinkage=np.minimum(hc2 / (hc3 + 1e-300), 1)[in_model_order] * count / (count + 1),
        is_noise=~axes.is_location[in_model_order],
        is_lone=is_lone[in_model_order],
    )


def _kinked_errors(task: Task, centre: np.ndarray, contrasts: np.ndarray, draws: np.ndarray) -> Errors:
    """The errors of a kinked loss. It has no jackknife, so the variance is the draws' own.

    Each unit's share of the information comes from its rows' scores, with Σ s sᵀ in place of the Hessian.
    """
    units = task.problem.units
    scores = task.objective.scores(units, centre, np.eye(centre.size))
    information = units.independent().score_covariance(scores)
    shares = units.scores_by_unit((scores @ np.linalg.pinv(information, hermitian=True) @ contrasts.T) ** 2)
    effective = (units.copies @ shares) ** 2 / (units.copies @ shares**2 + 1e-300)
    df = np.maximum(effective - 1, 1)
    return Errors(
        unbiased=contrasts @ centre,
        variance=draws.var(axis=0) * student_factor(df),
        df=df,
        shrinkage=np.full(centre.size, units.count / (units.count + 1)),
        is_noise=np.zeros(centre.size, dtype=bool),
        is_lone=effective < _FEWEST_UNITS,
    )
