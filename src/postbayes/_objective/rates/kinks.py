"""How the minimiser of a kinked loss varies. Such a loss has no Hessian, so a pilot posterior gives its curvature."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from postbayes._engines import modes
from postbayes._engines.modes import Mode
from postbayes._objective import sampling
from postbayes._objective.landscape import Landscape
from postbayes._objective.pilots import row_losses
from postbayes._objective.rates.curvature import minimiser, row_derivatives
from postbayes._objective.rates.refusal import RefusedError
from postbayes._objective.rates.small_samples import LONE_LEVERAGE, Support, student_factor
from postbayes._objective.rates.spread import Axes, Filling, Spread
from postbayes._objective.rates.ties import Ties, has_ties
from postbayes._objective.task import Task
from postbayes.losses._base import Loss, SiteScorer
from postbayes.losses._residual import fitted_value

_PILOT_DRAWS = 8000
_ROWS_A_PARAMETER = 12
"""Ties make the posterior a spike. At the rate of so few rows, it spreads over several values and is smooth."""


class QuantileScore(Loss):
    """Has as its gradient the root of the check loss's expected squared gradient, which is known."""

    level: float
    predictive: ClassVar[bool] = False

    def __call__(self, distribution: Distribution, y: Array) -> Array:
        return (self.level * (1 - self.level)) ** 0.5 * fitted_value(distribution)


def kinked_spread(task: Task, rule: object, corrected: bool) -> Spread:
    """The minimiser and how it varies, with the rate of the pilot posterior."""
    problem, loss = task.problem, task.loss
    mode, rate = _minimiser_and_rate(task, rule)
    if loss._quantile_level is not None and sum(y.size for y in problem.y) == len(problem.index):
        return _quantile_spread(task, rule, mode, rate, loss._quantile_level, corrected)
    mode = _pilot(task, rule, mode, rate)[0]
    return Spread(mode, _squared_gradients(task, mode, corrected), Axes.at(task, mode), rate=rate)


def _quantile_spread(
    task: Task, rule: object, mode: Mode, rate: float, level: float, corrected: bool
) -> Spread:
    problem, unit = task.problem, np.sqrt(level * (1 - level))
    score = task.objective.replace(scorer=SiteScorer((QuantileScore(level),) * len(problem.y)))
    y = np.concatenate([each.ravel() for each in problem.y])
    residuals = y - row_losses(score, mode.theta)[0] / unit
    is_tied = has_ties(y, residuals, problem.frequency, level, mode.theta.size)
    gain = min(1.0, _ROWS_A_PARAMETER * mode.theta.size / problem.count) if is_tied else 1.0
    mode, draws = _pilot(task, rule, mode, gain * rate)

    axes = Axes.at(task, mode)
    directions = mode.root @ axes.basis
    gradients = row_derivatives(score, mode.theta, directions)[0]
    ties = None
    if is_tied:
        pilot = np.linalg.solve(directions, (draws - mode.theta).T).T * np.sqrt(gain * rate)
        ties = Ties(problem, level, gradients / unit, residuals, gain, pilot)
    if problem.units.is_clustered:
        return Spread(mode, _squared_gradients(task, mode, corrected), axes, rate=rate, ties=ties)
    filling = _quantile_filling(gradients.T * problem.scale, problem.frequency, axes)
    return replace(Spread.of(mode, axes, filling), rate=rate, ties=ties)


def _quantile_filling(gradients: np.ndarray, copies: np.ndarray, axes: Axes) -> Filling:
    """These gradients are the design's rows, so they give the leverages too. No residual shrinks them."""
    products = gradients * copies @ gradients.T
    leverage = np.sum(gradients * (np.linalg.pinv(products) @ gradients), axis=0)
    errors = axes.contrasts.T @ gradients
    shares = errors**2 / (errors**2 @ copies)[:, None]
    support = Support.of_rows(errors * np.sqrt(1 - leverage.clip(0, LONE_LEVERAGE)), shares, leverage, copies)
    return Filling(copies.sum(), products, products, support)


def _squared_gradients(task: Task, mode: Mode, corrected: bool) -> np.ndarray:
    problem = task.problem
    gradients = row_derivatives(task.objective, mode.theta, mode.root)[0] * problem.scale[:, None]
    covariance, count = problem.units.score_covariance(gradients), problem.units.count
    if corrected and problem.units.is_clustered:
        return covariance * (student_factor(count - 1) * count / (count - 1))
    return covariance


def _minimiser_and_rate(task: Task, rule: object) -> tuple[Mode, float]:
    """The loss's minimiser, and one over the mean loss there, which is about the rate that calibrates it."""
    weights = task.problem.units.loss_weights

    def mean_loss(theta: np.ndarray, least: float) -> float:
        losses = np.where(weights > 0, row_losses(task.objective, theta)[0], 0)
        mean = float(np.average(losses, weights=weights))
        if not mean > least:
            raise RefusedError(rule, "the loss is 0 or less at its minimum, as on separable data")
        return mean

    at_start = mean_loss(task.pilot.start, 0)
    mode = minimiser(task, rule, 1 / at_start)
    return mode, 1 / mean_loss(mode.theta, 1e-9 * at_start)


def _pilot(task: Task, rule: object, mode: Mode, rate: float) -> tuple[Mode, np.ndarray]:
    """The minimiser with the curvature that draws at this rate show, and those draws."""
    pilot = task.objective.replace(rate=rate, with_prior=0.0)
    seeded = replace(task, run=replace(task.run, engine="auto", rng=np.random.default_rng(0)))
    peak = modes.find_kinked_mode(pilot, mode.theta)
    draws = sampling.draw(seeded, pilot, Landscape([peak]), mode.theta, _PILOT_DRAWS)
    if draws.least_ess < 400:
        raise RefusedError(rule, "the pilot run that measures the loss's curvature did not converge")
    curvature = np.linalg.inv(np.atleast_2d(np.cov(draws.theta.T))) / rate
    return Mode(mode.theta, mode.log_density, curvature), draws.theta
