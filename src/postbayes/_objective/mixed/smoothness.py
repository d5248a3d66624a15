"""Choose how smooth each `s(x)` is beside group terms, from the likelihood with their effects integrated out."""

from dataclasses import replace

import numpy as np

from postbayes._engines.run import Run
from postbayes._engines.runtime.record import Record
from postbayes._models.mixed.model import Mixed, has_group_terms
from postbayes._models.problem import Problem
from postbayes._objective.mixed.calibration import Clusters, Derivatives, sandwich
from postbayes._objective.mixed.sampling import MixedDraws, draw
from postbayes._objective.mixed.screening import Outliers
from postbayes._objective.rates.sandwich import Sandwich
from postbayes._objective.smoothness import Expansion, Smoothness
from postbayes._objective.task import prepare
from postbayes.losses._density import Log

_PILOT_DRAWS = 800

_RIDGE = 1e-8

_ROUNDS = 2
"""The first starts with no penalty. The second has the variance parameters and the scores of the first one's fit."""


def with_mixed_smoothness(
    problem: Problem, run: Run, rate: float | None, outliers: Outliers | None = None
) -> Problem:
    """The problem with the smoothness of any smooths beside group terms. `rate` is None if groups are to calibrate it.

    Short pilot runs give the variance parameters, at which the marginal likelihood is expanded in the coefficients.
    """
    if not (problem.smooths and has_group_terms(problem)) or Smoothness.held_by(problem):
        return problem
    run.progress.stage("Choosing the smoothness")
    ones, power = np.ones(len(problem.smooths)), rate or 1.0
    chosen = Smoothness(repr(Log()), 0 * ones, ones / power, ones)
    for _ in range(_ROUNDS):
        task = prepare(chosen.applied_to(problem), Log(), replace(Run.quiet(_PILOT_DRAWS), enough=100))
        model = Mixed.of(task.problem)
        model = replace(model, weights=power * model.weights)
        ordinary = draw(model if outliers is None else outliers.applied_to(model), task)
        clusters = Clusters.of(model, problem.units, Record()) if rate is None else None
        precisions, edf = _choose(ordinary, clusters)
        chosen = chosen._replace(precisions=precisions, edf=edf)
    return chosen.applied_to(problem)


def _choose(ordinary: MixedDraws, clusters: Clusters | None) -> tuple[np.ndarray, np.ndarray]:
    """Each smooth's precision and effective degrees of freedom. Groups may show more noise than the model, not less."""
    model, derivatives = ordinary.marginal.model, Derivatives.of(ordinary.marginal, ordinary.draws.theta)
    smooths, here = model.coordinates.linear.roughness, derivatives.coefficients(model)
    assert smooths is not None
    hessian, axes = derivatives.hessians.sum(axis=0), np.eye(here.size)
    hessian = hessian + _RIDGE * np.diag(np.diag(hessian) + _RIDGE)
    penalties = smooths.light_penalties(np.diag(hessian))
    penalty = smooths.at(penalties)
    hessian, gradient = hessian + penalty.hessian(axes), derivatives.scores.sum(axis=0)
    minimiser = here - np.linalg.solve(hessian, gradient + penalty.gradient(here, axes))

    expansion, dispersions = Expansion.at_mode(penalty, minimiser, hessian), np.ones(penalties.size)
    if clusters is not None and np.any(smooths.precisions):
        dispersions = np.maximum(_dispersions(model, derivatives, clusters, expansion), 1)
    precisions = expansion.best_penalties(penalties, dispersions) / dispersions
    return precisions, expansion.edf(precisions)


def _dispersions(
    model: Mixed, derivatives: Derivatives, clusters: Clusters, expansion: Expansion
) -> np.ndarray:
    """Each smooth's dispersion by CR2, at the model's own penalty."""
    smooths, here = model.coordinates.linear.roughness, derivatives.coefficients(model)
    assert smooths is not None
    parameters = np.eye(here.size)
    parameters[smooths.positions] = smooths.moves(parameters)
    curvature, _ = sandwich(model, derivatives, here, parameters, clusters.units, Sandwich(), of_rows=True)
    assert curvature.spread is not None
    return expansion.dispersions(
        np.asarray(smooths.precisions), curvature.spread.variances[smooths.positions]
    )
