"""The sampling errors of a model's parameters, and the draws widened to them."""

import numpy as np

from postbayes._engines.modes import Mode
from postbayes._objective.rates.coordinates import jacobian_to_user
from postbayes._objective.rates.curvature import row_derivatives
from postbayes._objective.rates.sandwich import noise_bias
from postbayes._objective.rates.small_samples import student_factor
from postbayes._objective.rates.spread import smooth_spread
from postbayes._objective.task import Task
from postbayes._updates.bootstrap import widening
from postbayes._updates.bootstrap.weighted_objective import WeightedObjective
from postbayes._updates.bootstrap.widening import Errors

_FEWEST_UNITS = 1.5
_MOST_LONE_SHARE = 0.25


def widened(
    task: Task, theta: np.ndarray, centre: np.ndarray, surface: WeightedObjective | None, *, widen: bool
) -> np.ndarray:
    """The draws, widened if need be. `surface` is that around the minimiser `centre`, if the loss is smooth."""
    if len(theta) < widening.FEWEST_DRAWS:
        return theta
    contrasts = jacobian_to_user(task.problem, centre)
    draws = theta @ contrasts.T
    if surface is None:
        errors = _kinked_errors(task, centre, contrasts, draws)
    else:
        errors = _smooth_errors(task, surface, contrasts)
    is_short = widening.choose_what_to_widen(
        errors, draws, task.problem.parameters.coordinates, task.run.record, widen=widen
    )

    theta, is_seen = theta.copy(), ~errors.is_lone & (widening.half_width(draws) > 0)
    for block in (errors.is_noise, ~errors.is_noise):
        if is_short[block].any():
            seen = block & is_seen
            stretched = widening.stretch_together(
                theta[:, block], contrasts[np.ix_(seen, block)], errors.variance[seen]
            )
            theta[:, block] = stretched - errors.bias(draws)[block]
    return theta


def _smooth_errors(task: Task, surface: WeightedObjective, contrasts: np.ndarray) -> Errors:
    """From the sandwich's leverages. Unit i has the share qᵢ of the information, and (Σ q)² / Σ q² units count."""
    whiten = np.linalg.inv(surface.root)
    mode = Mode(surface.centre, 0.0, whiten.T @ whiten / (surface.target.gain * task.objective.rate))
    spread = smooth_spread(task, mode, corrected=True)
    assert spread.filling is not None
    axes, support, count = spread.axes, spread.filling.support, spread.filling.count

    hc2 = support.variance
    hc3 = np.sum(axes.contrasts * (spread.filling.products @ axes.contrasts), axis=0)
    if task.problem.units.is_clustered:
        hc3 = hc3 / student_factor(count - 1)  # The sandwich has that factor already.
    effective = support.share**2 / (support.squares + 1e-300)
    # A variance's estimate has kurtosis 15 where a Normal mean's has 3, so far fewer units count for the noise.
    noise_df = np.minimum(support.tail_df, max((count - axes.moves.sum()) / 3, 2))
    df = np.where(axes.moves, np.maximum(effective, 1), noise_df)
    location = np.maximum(hc3 * student_factor(df), hc2 * student_factor(support.design_df))
    noise = hc3 * student_factor(df) * count / max(count - axes.moves.sum(), 1)
    variance = np.where(axes.moves, location, noise)
    is_lone = axes.moves & ((support.lone > _MOST_LONE_SHARE) | (effective < _FEWEST_UNITS))

    bias = noise_bias(task, spread, spread.filling.products)
    correction = bias.correction() if bias else 0

    back = np.argsort(axes.coordinates)
    return Errors(
        unbiased=contrasts @ (mode.theta + correction),
        variance=variance[back] * np.sum((contrasts @ mode.root) ** 2, axis=1),
        df=df[back],
        shrinkage=np.minimum(hc2 / (hc3 + 1e-300), 1)[back] * count / (count + 1),
        is_noise=~axes.moves[back],
        is_lone=is_lone[back],
    )


def _kinked_errors(task: Task, centre: np.ndarray, contrasts: np.ndarray, draws: np.ndarray) -> Errors:
    """A kinked loss has no jackknife, so the variance is the draws' own. Its rows' gradients give the shares."""
    problem = task.problem
    gradients = row_derivatives(task.objective, centre, np.eye(centre.size))[0] * problem.scale[:, None]
    information = gradients.T * problem.frequency @ gradients
    shares, copies = (
        (gradients @ np.linalg.pinv(information, hermitian=True) @ contrasts.T) ** 2,
        problem.frequency,
    )
    if problem.units.is_clustered:
        shares = problem.units.scores_by_unit(shares)
        copies = np.ones(len(shares))
    effective = (copies @ shares) ** 2 / (copies @ shares**2 + 1e-300)
    df, count = np.maximum(effective - 1, 1), problem.units.count
    return Errors(
        unbiased=contrasts @ centre,
        variance=draws.var(axis=0) * student_factor(df),
        df=df,
        shrinkage=np.full(centre.size, count / (count + 1)),
        is_noise=np.zeros(centre.size, dtype=bool),
        is_lone=effective < _FEWEST_UNITS,
    )
