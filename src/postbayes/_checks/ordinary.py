"""The ordinary log-loss fit, by which the model is judged whatever the update was."""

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
from postbayes._updates.base import Fitted
from postbayes.losses._base import SiteScorer
from postbayes.losses._density import Log

_DRAWS = 1000


@dataclass(frozen=True)
class Ordinary:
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


def fit(fitted: Fitted) -> Ordinary:
    """Find the likelihood's maximum and draw around it, or else fall back on the ordinary posterior.

    Raises:
        FitError: If that cannot be computed.
    """
    start = fitted.theta[0] if fitted.mode is None else fitted.mode
    problem, start = _whole(fitted.task.problem, start)
    objective = Objective.of(problem, SiteScorer((Log(),) * len(problem.y)))
    run = Run.quiet(_DRAWS)
    task = Task(problem, Log(), objective, Pilot(start, (), lambda most: []), run)
    try:
        estimate, refusal = find_minimiser(task, "check"), ""
    except RefusedError as error:
        estimate, refusal = None, error.reason
    if estimate is not None and not estimate.is_maximum:
        estimate, refusal = None, "the likelihood has no clear maximum"

    if estimate is not None and problem.count >= 5 * start.size:
        alone = objective.replace(with_prior=0.0)
        sample = independence.sample(alone, estimate, _DRAWS // CHAINS, run.rng, run.progress, insist=False)
        if sample is not None:
            return Ordinary(task, alone, sample.theta.reshape(-1, start.size), estimate, refusal)
    if is_bayes(fitted):
        return Ordinary(task, objective, fitted.theta, estimate, refusal)
    peaks = (
        [mode] if has_useful_mode(problem) and (mode := task.find_mode(objective, start)).is_maximum else []
    )
    draws = sampling.draw(task, objective, PosteriorModes(peaks), start, _DRAWS)
    if draws.worst_r_hat > 1.1:
        raise FitError("its sampler did not converge.")
    return Ordinary(task, objective, draws.theta, estimate, refusal)


def is_bayes(fitted: Fitted) -> bool:
    """Whether the fit is the ordinary posterior."""
    is_plain = fitted.task.loss._is_log_loss and fitted.objective.rate == 1
    return fitted.is_gibbs and is_plain and not is_sandwiched(fitted)


def is_sandwiched(fitted: Fitted) -> bool:
    """Whether the fit's intervals have the sandwich's width, which holds even if the model does not."""
    if not fitted.is_gibbs:
        return fitted.is_calibrated
    warp = fitted.objective.warp
    return warp is not None and bool(warp.centre.any() or (warp.matrix != np.eye(warp.centre.size)).any())


def _whole(problem: Problem, start: np.ndarray) -> tuple[Problem, np.ndarray]:
    """Put the blocks that were held fixed back at the end of the vector."""
    held = {name: np.asarray(each) for name, each in problem.model.fixed.items()}
    if not held:
        return problem, start
    layout = (*problem.model.layout, *((name, each.shape) for name, each in held.items()))
    added = [each for name, value in held.items() for each in element_names(name, value.shape)]
    parameters = replace(problem.parameters, coordinates=[*problem.parameters.coordinates, *added])
    whole = replace(problem, model=CompiledModel(problem.model.function, layout), parameters=parameters)
    return whole, np.concatenate([start, *(each.ravel() for each in held.values())])
