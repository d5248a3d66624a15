"""The ordinary log-loss fit, by which the model is judged whatever the update was, and its named parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from postbayes._engines import independence
from postbayes._engines.modes import Mode
from postbayes._engines.run import Run
from postbayes._engines.target import CHAINS
from postbayes._errors import FitError
from postbayes._models.compiled import CompiledModel, element_names
from postbayes._models.problem import Pilot, Problem
from postbayes._objective import sampling
from postbayes._objective.mode_search import PosteriorModes
from postbayes._objective.objective import Objective, has_useful_mode
from postbayes._objective.rates.minimiser import RefusedError, find_minimiser
from postbayes._objective.task import Task
from postbayes._objective.values import flatten_values, named_values
from postbayes._updates.base import Fitted
from postbayes.losses._density import Log

_DRAWS = 1000


@dataclass(frozen=True)
class OrdinaryFit:
    """The model under the log loss at rate 1.

    Attributes:
        task: The problem, with any parameters that the fitted loss dropped put back.
        objective: What `theta` was drawn from. It leaves out the prior if the rows can do without it, so that
            a bad prior is not blamed on the model.
        theta: Unconstrained draws.
        estimate: The maximum of the likelihood, if it has one.
        refusal: Otherwise, why it has none.
    """

    task: Task
    objective: Objective
    theta: np.ndarray
    estimate: Mode | None
    refusal: str


def fit_ordinary(fitted: Fitted) -> OrdinaryFit:
    """Find the likelihood's maximum and draw around it, or else fall back on the ordinary posterior.

    Raises:
        FitError: If the sampler of that posterior fails.
    """
    start = fitted.theta[0] if fitted.mode is None else fitted.mode
    problem, start = _release_fixed_blocks(fitted.task.problem, start)
    objective, run = Objective.of(problem), Run.quiet(_DRAWS)
    task = Task(problem, Log(), objective, Pilot(start, (), lambda most: []), run)
    estimate, refusal = _maximise_likelihood(task)

    if estimate is not None and problem.count >= 5 * start.size:
        likelihood = objective.replace(with_prior=0.0)
        sample = independence.sample(
            likelihood, estimate, _DRAWS // CHAINS, run.rng, run.progress, insist=False
        )
        if sample is not None:
            return OrdinaryFit(task, likelihood, sample.theta.reshape(-1, start.size), estimate, refusal)
    if is_bayes(fitted):
        return OrdinaryFit(task, objective, fitted.theta, estimate, refusal)
    mode = task.find_mode(objective, start) if has_useful_mode(problem) else None
    modes = [mode] if mode is not None and mode.is_maximum else []
    draws = sampling.draw(task, objective, PosteriorModes(modes), start, _DRAWS)
    if draws.worst_r_hat > 1.1:
        raise FitError("its sampler did not converge.")
    return OrdinaryFit(task, objective, draws.theta, estimate, refusal)


def _maximise_likelihood(task: Task) -> tuple[Mode | None, str]:
    """The maximum, or None and the reason."""
    try:
        estimate = find_minimiser(task, "check")
    except RefusedError as error:
        return None, error.reason
    return (estimate, "") if estimate.is_maximum else (None, "the likelihood has no clear maximum")


def _release_fixed_blocks(problem: Problem, start: np.ndarray) -> tuple[Problem, np.ndarray]:
    """Put the blocks that were held fixed back at the end of the vector."""
    fixed = {name: np.asarray(block) for name, block in problem.model.fixed.items()}
    if not fixed:
        return problem, start
    layout, coordinates = list(problem.model.layout), list(problem.parameters.coordinates)
    for name, block in fixed.items():
        layout.append((name, block.shape))
        coordinates += element_names(name, block.shape)
        start = np.append(start, block)
    model = CompiledModel(problem.model.function, tuple(layout))
    parameters = replace(problem.parameters, coordinates=coordinates)
    return replace(problem, model=model, parameters=parameters), start


def is_bayes(fitted: Fitted) -> bool:
    """Whether the fit is the ordinary posterior."""
    is_plain = fitted.task.loss._is_log_loss and fitted.objective.rate == 1
    return fitted.is_gibbs and is_plain and not has_sandwich_width(fitted)


def has_sandwich_width(fitted: Fitted) -> bool:
    """Whether the fit's intervals have the sandwich's width, which holds even if the model does not."""
    if fitted.is_calibrated or not fitted.is_gibbs:
        return fitted.is_calibrated
    adjustment = fitted.objective.adjustment
    if adjustment is None:
        return False
    return bool(adjustment.centre.any() or (adjustment.matrix != np.eye(adjustment.centre.size)).any())


def draws_of_objective(fitted: Fitted, reported: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """The named draws that reweighting can use: the user's, or else those from before Student's tails were added."""
    return reported if fitted.with_tails is None else named_values(fitted.task.problem, fitted.theta)


def scalar_parameters(problem: Problem, values: Mapping[str, np.ndarray]) -> tuple[list[str], np.ndarray]:
    """The name of each scalar parameter, and a matrix with a column for each. Derived quantities are left out."""
    coordinates = problem.parameters.coordinates
    known = {*coordinates, *(coordinate.rpartition("[")[0] for coordinate in coordinates)}
    parameters = {name: array for name, array in values.items() if name in known}
    return flatten_values(parameters or values, problem.parameters.labels)


def parameter_jacobian(problem: Problem, theta: np.ndarray, axes: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The scalar parameters that vary, and their derivatives along each column of `axes`, by central differences."""
    steps = 1e-3 * axes.T
    points = np.vstack([theta + steps, theta - steps])
    names, values = scalar_parameters(problem, named_values(problem, points))
    forward, backward = np.split(values, 2)
    jacobian = (forward - backward).T / 2e-3
    varies = np.abs(jacobian).max(axis=1) > 1e-12 * np.abs(values[0])
    return [names[index] for index in np.flatnonzero(varies)], jacobian[varies]
