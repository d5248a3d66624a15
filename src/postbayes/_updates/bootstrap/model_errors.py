"""The sampling errors of a model's parameters, and resampled draws widened to them."""

from dataclasses import replace

import numpy as np

from postbayes._engines.modes import Mode
from postbayes._objective.cr2 import RowTerms
from postbayes._objective.curvature import Curvature, QuantileScore
from postbayes._objective.dependence import measure_spread
from postbayes._objective.objective import row_derivatives
from postbayes._objective.rates.noise_bias import find_noise_bias
from postbayes._objective.small_samples import MAX_LONE_SHARE, student_factor
from postbayes._objective.student_tails import growth_rates, within_support
from postbayes._objective.task import Task
from postbayes._objective.values import jacobian_to_user
from postbayes._updates.bootstrap.widening import (
    FEWEST_DRAWS,
    Errors,
    Widening,
    half_width,
    scaled_to_draws,
    stretch_together,
)
from postbayes.losses._base import SiteScorer

_FEWEST_UNITS = 1.5


def widen_model_draws(
    task: Task,
    theta: np.ndarray,
    centre: np.ndarray,
    hessian: np.ndarray | None,
    widening: Widening,
    *,
    concentration: float = 0.0,
    moves_noise: bool = True,
) -> np.ndarray:
    """Widen the draws where they need it.

    Args:
        task: The loss on the data's own rows.
        theta: The unconstrained draws.
        centre: The minimiser of the loss and any penalty.
        hessian: Theirs there, at the rate 1. None if there are kinks.
        widening: What may be done to the draws.
        concentration: That of the pseudo-rows that the draws have seen too.
        moves_noise: Whether to centre the noise on its unbiased estimate.
    """
    units = task.problem.units
    if len(theta) < FEWEST_DRAWS or (concentration and not units.arguments):
        return theta
    contrasts = jacobian_to_user(task.problem, centre)
    draws = theta @ contrasts.T
    if concentration:
        errors = Errors.of_draws(draws, units, concentration)
    elif hessian is not None:
        errors = _smooth_errors(task, Mode(centre, 0.0, hessian), contrasts)
    elif units.are_independent:
        errors = _kinked_errors(task, centre, contrasts, draws)
    else:
        errors = _dependent_kinked_errors(task, centre, contrasts, draws)
    if not moves_noise:
        errors = replace(errors, unbiased=np.median(draws, axis=0))
    is_changed = widening.choose(errors, draws)

    theta, has_interval = theta.copy(), ~errors.is_lone & (half_width(draws) > 0)
    for block in (errors.is_noise, ~errors.is_noise):
        if is_changed[block].any():
            matched = block & has_interval
            wanted = (widening.factors(draws, errors.variance) * half_width(draws))[matched]
            stretched = stretch_together(theta[:, block], contrasts[np.ix_(matched, block)], wanted)
            theta[:, block] = stretched - errors.bias(draws)[block]

    location, changed = ~errors.is_noise, np.flatnonzero(is_changed & ~errors.is_noise)
    if widening.narrows:  # Weights that vary too much also move the mean of a nonlinear estimate too far.
        theta[:, location] += (centre - theta.mean(axis=0))[location]
    growth = growth_rates(task.problem, theta, contrasts[changed], errors.df[changed])
    theta[:, location] = widening.with_tails(
        theta[:, location], contrasts[changed][:, location], errors, changed, growth
    )
    return within_support(task.objective, theta) if is_changed.any() else theta


def _smooth_errors(task: Task, minimiser: Mode, contrasts: np.ndarray) -> Errors:
    """The errors by the sandwich."""
    curvature = task.objective.curvature(task.problem, minimiser, corrected=True)
    axes, spread = curvature.axes, curvature.spread
    assert curvature.meat is not None
    if spread is None:
        variance, df, shrinkage, is_lone = _by_independent_rows(curvature)
    else:
        variance, df, is_lone = spread.variances * student_factor(spread.df), spread.df, curvature.is_lone
        shrinkage = df / (df + 2)

    bias = find_noise_bias(task, curvature, curvature.meat.products)
    in_model_order = np.argsort(axes.coordinates)
    return Errors(
        unbiased=contrasts @ (minimiser.theta + (bias.correction() if bias else 0)),
        variance=variance[in_model_order] * np.sum((contrasts @ minimiser.root) ** 2, axis=1),
        df=df[in_model_order],
        shrinkage=shrinkage[in_model_order],
        is_noise=~axes.is_location[in_model_order],
        is_lone=is_lone[in_model_order],
        persistence=None if spread is None else (spread.persistence * axes.is_location)[in_model_order],
    )


def _by_independent_rows(curvature: Curvature) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The `variance`, `df`, `shrinkage` and `is_lone` of `Errors`, whitened and in the order of the axes.

    Row i has the share qᵢ of the information, and (Σ q)² / Σ q² rows count.
    """
    axes, meat = curvature.axes, curvature.meat
    assert meat is not None
    support, count, residual_df = meat.support, meat.unit_count, meat.unit_count - axes.is_location.sum()

    hc2, hc3 = support.variance, axes.variances(meat.products)
    effective = support.share**2 / (support.squares + 1e-300)
    location = np.maximum(hc3 * student_factor(effective.clip(1)), hc2 * student_factor(support.design_df))
    # A variance's estimate has kurtosis 15 where a Normal mean's has 3, so far fewer rows count for the noise.
    noise_df = np.minimum(support.tail_df, max(residual_df / 3, 2))
    noise = hc3 * student_factor(noise_df) * count / max(residual_df, 1)
    return (
        np.where(axes.is_location, location, noise),
        np.where(axes.is_location, support.design_df, noise_df),
        np.minimum(hc2 / (hc3 + 1e-300), 1) * count / (count + 1),
        axes.is_location & (curvature.is_lone | (effective < _FEWEST_UNITS)),
    )


def _kinked_errors(task: Task, centre: np.ndarray, contrasts: np.ndarray, draws: np.ndarray) -> Errors:
    """The errors of a kinked loss on independent rows. It has no jackknife, so the variance is the draws' own.

    Each row's share of the information comes from its score, with Σ s sᵀ in place of the Hessian.
    """
    units = task.problem.units
    scores = task.objective.scores(units, centre, np.eye(centre.size))
    shares = (scores @ np.linalg.pinv(units.score_covariance(scores), hermitian=True) @ contrasts.T) ** 2
    effective = (units.frequency @ shares) ** 2 / (units.frequency @ shares**2 + 1e-300)
    df = np.maximum(effective - 1, 1)
    return Errors(
        unbiased=contrasts @ centre,
        variance=draws.var(axis=0) * student_factor(df),
        df=df,
        shrinkage=np.full(centre.size, units.count / (units.count + 1)),
        is_noise=np.zeros(centre.size, dtype=bool),
        is_lone=effective < _FEWEST_UNITS,
    )


def _dependent_kinked_errors(
    task: Task, centre: np.ndarray, contrasts: np.ndarray, draws: np.ndarray
) -> Errors:
    """The errors of a kinked loss under a design. The rows' scores give their pattern, and the draws their scale."""
    units, objective, level = task.problem.units, task.objective, task.loss._quantile_level
    identity = np.eye(centre.size)
    scores = moves = row_derivatives(objective, centre, identity)[0]
    # The leverages are those of the design's rows, on whichever side of the fit they lie.
    if level is not None:
        expected = objective.replace(scorer=SiteScorer((QuantileScore(level),) * len(task.problem.y)))
        moves = row_derivatives(expected, centre, identity)[0]

    # Whiten by Σ m mᵀ, in place of the Hessian. At a kink the scores do not add up to 0, so they are made to.
    information = moves.T * units.loss_weights @ moves
    root = Mode(centre, 0.0, information + np.diag(1e-9 * np.diag(information) + 1e-100)).root
    scores, moves, directions = scores @ root, moves @ root, (contrasts @ root).T
    scores = units.scale[:, None] * (scores - moves * (moves @ (units.loss_weights @ scores))[:, None])
    terms = RowTerms.of_index(scores, moves, units.scale, directions / np.linalg.norm(directions, axis=0))

    spread = measure_spread(terms, units)
    variances = scaled_to_draws(spread.variances, units, scores @ terms.contrasts, terms.shares, draws)
    return Errors(
        unbiased=contrasts @ centre,
        variance=variances * student_factor(spread.df),
        df=spread.df,
        shrinkage=spread.df / (spread.df + 2),
        is_noise=np.zeros(centre.size, dtype=bool),
        is_lone=spread.lone > MAX_LONE_SHARE,
        persistence=spread.persistence,
    )
