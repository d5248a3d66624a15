"""Find the loss's minimiser, and measure how it varies over data sets, for the rules that calibrate a posterior.

A smooth loss has its sandwich from `Objective.curvature`. A loss with kinks has no Hessian, so a pilot posterior or
a rounded copy of the loss gives the bread.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from postbayes._data.units import Units
from postbayes._engines.importance import Student, normalise_weights
from postbayes._engines.modes import MAX_COORDINATES, Mode
from postbayes._engines.target import log_densities
from postbayes._errors import FitError, plural
from postbayes._objective import sampling
from postbayes._objective.cr2 import RowTerms
from postbayes._objective.curvature import Axes, Curvature, Meat, QuantileScore
from postbayes._objective.mode_search import PosteriorModes
from postbayes._objective.objective import row_derivatives, row_losses
from postbayes._objective.pilots import highest_mode
from postbayes._objective.propriety import separated_coordinates
from postbayes._objective.small_samples import LONE_LEVERAGE, Support
from postbayes._objective.task import Task
from postbayes._objective.ties import Ties, has_ties
from postbayes.losses._base import Scorer, SiteScorer
from postbayes.losses._divergences import Alpha

_PILOT_DRAWS = 8000
_ROWS_A_PARAMETER = 12
"""Ties make the posterior a spike. At the rate of so few rows, it spreads over several values and is smooth."""

_NO_LOSS = "the loss is 0 or less at its minimum, as on separable data"


class RefusedError(FitError):
    """A rule's conditions do not hold for this model and these data."""

    def __init__(
        self, rule: object, reason: str, advice: str = "Give a number as the rate, or leave it to the default"
    ) -> None:
        super().__init__(f"{rule!r} does not apply: {reason}. {advice}.")
        self.reason = reason


class UndeterminedError(RefusedError):
    """The loss alone does not determine some coordinates of the parameters. `end` is where its search ended."""

    def __init__(self, rule: object, reason: str, coordinates: Iterable[int], end: Mode) -> None:
        super().__init__(rule, reason)
        self.coordinates, self.end = set(map(int, coordinates)), end


def find_minimiser(task: Task, rule: object, rate: float = 1.0) -> Mode:
    """The mode of minus the loss alone, reached from the robust start. The rule is refused if there is none."""
    problem, units, size = task.problem, task.problem.units, task.problem.model.size
    if problem.has_latent_values:
        raise RefusedError(rule, "the prior has a part in the group effects or other latent values")
    if size > MAX_COORDINATES:
        raise RefusedError(rule, f"there are {size} parameters, and it takes at most {MAX_COORDINATES}")
    if units.observations <= size:
        raise RefusedError(
            rule, f"{plural(units.observations, 'row')} cannot show the spread of {plural(size, 'parameter')}"
        )

    loss_alone = task.objective.replace(with_prior=0.0, rate=rate)
    if problem.pilot is None and task.loss.smooth and not task.loss.bounded:
        # The start is arbitrary, so it has no claim to its basin.
        mode = highest_mode(loss_alone, task.pilot)
    else:
        mode = task.find_mode(loss_alone, task.pilot.start)

    separated, is_finite = separated_coordinates(task, mode), np.isfinite(mode.log_density)
    if problem.likelihood.may_separate and separated.size:
        reason = f"the data show separation, and the loss keeps falling as {task.names_of(separated)} grows"
        raise UndeterminedError(rule, reason, separated, mode)
    if is_finite and (flat := mode.flat_coordinates()).size:
        raise UndeterminedError(
            rule, f"the loss has no curvature that determines {task.names_of(flat)}", flat, mode
        )
    # The check loss always has a minimum, but between tied values it may be flat, which looks like a drift.
    if mode.drift is not None and not (task.loss._quantile_level is not None and is_finite):
        farthest = np.argsort(-np.abs(mode.drift))[:1]
        raise UndeterminedError(
            rule, f"the loss has no minimum at finite values of {task.names_of(farthest)}", farthest, mode
        )
    return mode


def measure_curvature(task: Task, rule: object, *, corrected: bool) -> Curvature:
    """The sandwich at the loss's minimiser, for any loss. `corrected` asks for HC3, and not HC0."""
    if task.loss.smooth:
        mode = find_minimiser(task, rule)
        curvature = task.objective.curvature(task.problem, mode, corrected=corrected)
        if task.gradient_noise is None:
            return curvature
        return replace(
            curvature, covariance=curvature.covariance + mode.root.T @ task.gradient_noise @ mode.root
        )
    if task.objective.is_summed:
        return _from_kernel_estimate(task, rule)
    rounded = task.objective.scorer.with_rounded_kinks()
    if rounded is not None:
        return _from_rounded_loss(task, rule, rounded, corrected)
    return _from_pilot_posterior(task, rule, corrected)


def _from_kernel_estimate(task: Task, rule: object) -> Curvature:
    """The sandwich of a kinked loss on partitions, whose passes give Powell's estimate of the Hessian."""
    assert task.problem.partitions is not None
    mode = find_minimiser(task, rule)
    if not mode.log_density < 0:
        raise RefusedError(rule, _NO_LOSS)
    curvature = task.objective.curvature(task.problem, mode, corrected=False)
    return replace(curvature, meat=None, rate=-task.problem.partitions.count / mode.log_density)


def _from_pilot_posterior(task: Task, rule: object, corrected: bool) -> Curvature:
    """The sandwich of a kinked loss, whose bread is the precision of a pilot posterior over its rate."""
    problem, level = task.problem, task.loss._quantile_level
    mode, rate = _kinked_minimiser(task, rule)
    if level is not None and sum(y.size for y in problem.y) == len(problem.index):
        return _quantile_curvature(task, rule, mode, rate, level, corrected)
    mode = _run_pilot(task, rule, mode, rate)[0]
    units, axes = problem.units, Axes.at(problem, mode)
    if units.are_independent or not corrected:
        meat = units.score_covariance(task.objective.scores(units, mode.theta, mode.root))
        return Curvature(mode, meat, axes, rate=rate)

    # The rows' own scores show which clusters inform each parameter.
    gradients = row_derivatives(task.objective, mode.theta, mode.root @ axes.basis)[0]
    scores = gradients * units.scale[:, None]
    curvature = Curvature.of(mode, axes, _quantile_meat(scores.T, problem.frequency, axes))
    terms = _kinked_terms(scores, gradients, units, axes)
    return replace(curvature.with_dependence(units, terms, corrected=True), meat=None, rate=rate)


def _kinked_minimiser(task: Task, rule: object) -> tuple[Mode, float]:
    """A kinked loss's minimiser, and one over the mean loss there, which is about the rate that calibrates it."""
    weights = task.problem.units.loss_weights

    def mean_loss(theta: np.ndarray, least: float) -> float:
        losses = np.where(weights > 0, row_losses(task.objective, theta)[0], 0)
        mean = float(np.average(losses, weights=weights))
        if not mean > least:
            raise RefusedError(rule, _NO_LOSS)
        return mean

    at_start = mean_loss(task.pilot.start, 0)
    mode = find_minimiser(task, rule, 1 / at_start)
    return mode, 1 / mean_loss(mode.theta, 1e-9 * at_start)


def _run_pilot(task: Task, rule: object, mode: Mode, rate: float) -> tuple[Mode, np.ndarray]:
    """The minimiser with the Hessian that draws at this rate show, and those draws."""
    pilot = task.objective.replace(rate=rate, with_prior=0.0)
    regions = PosteriorModes([pilot.find_kinked_mode(mode.theta)])
    draws = sampling.draw(task.for_pilot_run(), pilot, regions, mode.theta, _PILOT_DRAWS)
    if draws.least_ess < 400:
        raise RefusedError(rule, "the pilot run that measures the loss's curvature did not converge")
    hessian = np.linalg.inv(np.atleast_2d(np.cov(draws.theta.T))) / rate
    return Mode(mode.theta, mode.log_density, hessian), draws.theta


def _quantile_curvature(
    task: Task, rule: object, mode: Mode, rate: float, level: float, corrected: bool
) -> Curvature:
    """The sandwich of a quantile. For independent rows its meat is known: τ(1 − τ) Σ x xᵀ."""
    problem, score_sd = task.problem, np.sqrt(level * (1 - level))
    expected = task.objective.replace(scorer=SiteScorer((QuantileScore(level),) * len(problem.y)))
    y = np.concatenate([values.ravel() for values in problem.y])
    residuals = y - row_losses(expected, mode.theta)[0] / score_sd
    is_tied = has_ties(y, residuals, problem.frequency, level, mode.theta.size)
    gain = min(1.0, _ROWS_A_PARAMETER * mode.theta.size / problem.count) if is_tied else 1.0
    mode, draws = _run_pilot(task, rule, mode, gain * rate)

    axes, ties = Axes.at(problem, mode), None
    directions = mode.root @ axes.basis
    scores = row_derivatives(expected, mode.theta, directions)[0]
    if is_tied:
        white_draws = np.linalg.solve(directions, (draws - mode.theta).T).T * np.sqrt(gain * rate)
        ties = Ties(problem.units, level, scores / score_sd, residuals, gain, white_draws)
    units, observed = problem.units, None
    if units.arguments:
        observed = task.objective.scores(units, mode.theta, directions)
    # Weights may depend on the response, so the scores' expected square does not hold beside them.
    row_scores = observed if observed is not None and units.is_weighted else scores * problem.scale[:, None]
    curvature = Curvature.of(mode, axes, _quantile_meat(row_scores.T, problem.frequency, axes))
    if observed is not None and not units.are_independent:
        terms = _kinked_terms(observed, scores, units, axes)
        curvature = curvature.with_dependence(units, terms, corrected=corrected)
    return replace(curvature, rate=rate, ties=ties)


def _kinked_terms(scores: np.ndarray, design: np.ndarray, units: Units, axes: Axes) -> list[RowTerms]:
    """The rows' scores on each of the axes' blocks, with the leverages of least squares on the rows of `design`."""
    terms = []
    for block in axes.blocks:
        columns = design[:, block]
        variances, vectors = np.linalg.eigh(columns.T * units.loss_weights @ columns)
        roots = np.sqrt(variances.clip(0) + 1e-12 * variances[-1] + 1e-300)
        moves, contrasts = columns @ (vectors / roots @ vectors.T), axes.contrasts[np.ix_(block, block)]
        own = RowTerms.of_index(scores[:, block], moves, units.scale, contrasts)
        terms.append(replace(own, is_location=bool(axes.is_location[block][0])))
    return terms


def _quantile_meat(scores: np.ndarray, copies: np.ndarray, axes: Axes) -> Meat:
    """The meat of expected scores. They are the design's rows, so they give the leverages, and need no inflating."""
    products = scores * copies @ scores.T
    leverage = np.sum(scores * (np.linalg.pinv(products) @ scores), axis=0)
    errors = axes.contrasts.T @ scores
    shares = errors**2 / (errors**2 @ copies + 1e-300)[:, None]
    support = Support.of_rows(errors * np.sqrt(1 - leverage.clip(0, LONE_LEVERAGE)), shares, leverage, copies)
    return Meat(copies.sum(), products, products, support)


def _from_rounded_loss(task: Task, rule: object, rounded: Scorer, corrected: bool) -> Curvature:
    """The sandwich of total variation, whose kinks hide both its Hessian and its rows' scores.

    Each kink is rounded off over its cell's own standard error. A posterior of the right width averages over about
    that much, so its mean varies as the rounded loss's minimiser does.
    """
    objective = task.objective.replace(scorer=rounded)
    # Alpha only lends its flags.
    mode = find_minimiser(replace(task, loss=Alpha(0.5), objective=objective), rule)
    covariance = (
        mode.root @ objective.curvature(task.problem, mode, corrected=corrected).covariance @ mode.root.T
    )
    mode, rate = _match_posterior(task, mode, covariance)
    whiten = np.linalg.inv(mode.root)
    return Curvature(mode, whiten @ covariance @ whiten.T, Axes.at(task.problem, mode), rate=rate)


def _match_posterior(task: Task, mode: Mode, covariance: np.ndarray) -> tuple[Mode, float]:
    """Find the rate at which the loss's posterior is as wide as this covariance, by bisection on importance draws.

    Also gives that posterior's mean, and its precision over the rate, in the form of a mode.
    """
    size = mode.theta.size
    proposal = Student(mode.theta, 1.3 * np.linalg.cholesky(covariance), 4.0)
    points, log_proposal = proposal.draw(np.random.default_rng(0), 4096)
    white = 1.3 * proposal.whiten(points)
    log_density = log_densities(task.objective.replace(with_prior=0.0), points)
    # The draws will be fenced in there.
    log_density[np.linalg.norm(white, axis=1) > np.sqrt(size) + 6] = -np.inf

    def moments(rate: float, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = normalise_weights(rate * log_density - log_proposal)
        mean = weights @ values
        return mean, (values - mean).T * weights @ (values - mean)

    low, high = 1e-6, 1e6
    for _ in range(40):
        rate = float(np.sqrt(low * high))
        is_too_wide = np.trace(moments(rate, white)[1]) > size
        low, high = (rate, high) if is_too_wide else (low, rate)
    mean, posterior_covariance = moments(high, points)
    return Mode(mean, mode.log_density, np.linalg.inv(posterior_covariance) / high), high
