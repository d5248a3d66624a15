"""Join a loss to a problem: freeze its unit, drop what it never reads, and find where to start."""

import functools
from dataclasses import dataclass, replace

import jax
import numpy as np
import pandas as pd

from postbayes._data.units import Units
from postbayes._engines import modes
from postbayes._engines.modes import Mode
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import TRACING, traced_once
from postbayes._engines.runtime.freezing import inputs_read
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError, listing
from postbayes._models.compiled import CompiledModel
from postbayes._models.problem import Pilot, Problem
from postbayes._models.regression import widening
from postbayes._objective import digits, pilots
from postbayes._objective.objective import Objective
from postbayes._objective.simulation import smoothing
from postbayes._objective.simulation.runs import Simulations
from postbayes.losses._base import Loss, Scorer
from postbayes.losses._simulated import simulated_score


@dataclass(frozen=True)
class Task:
    """A loss bound to a problem, with the posterior at rate 1 and a start.

    A simulated loss also has `noise`: the covariance of its gradient over other choices of the simulations.
    """

    problem: Problem
    loss: Loss
    objective: Objective
    pilot: Pilot
    run: Run
    noise: np.ndarray | None = None

    def find_mode(self, objective: Objective, start: np.ndarray, *, steps: int = 100) -> Mode:
        """The mode reached from a start, by a method that suits the loss."""
        if self.loss.smooth:
            return modes.find_mode(objective, start, steps=steps)
        return modes.find_kinked_mode(objective, start)

    def names(self, coordinates: np.ndarray) -> str:
        """These coordinates' names, for a message."""
        return listing(self.problem.parameters.coordinates[each] for each in coordinates)


def refuse_unassigned(problem: Problem) -> None:
    """Refuse a model with a factor that the user has called neither prior nor data."""
    if unassigned := problem.likelihood.unassigned:
        raise ModelError(
            f"Is the factor {listing(unassigned)} part of the prior, or data that the rate and the loss "
            f'act on? Say so with fit(..., factors={{"{unassigned[0]}": "prior"}}) or "data".'
        )


def prepare(problem: Problem, loss: Loss, run: Run, *, rate: float | None = None) -> Task:
    """Bind the loss, suit the default priors to it, and take out the parameters that it leaves to their prior.

    A fixed `rate` tells a simulated loss how wide the posterior is. The task itself is at rate 1.
    """
    problem = _with_weak_priors(problem, loss, run.record)

    @functools.cache
    def searched() -> Pilot:
        return pilots.robust(problem) if problem.has_density else pilots.from_prior(problem)

    def robust() -> Pilot:
        pilot = problem.pilot or searched()
        return replace(pilot, scales=problem.origin.held_scales or pilot.scales)

    scorer = digits.with_all_digits(loss._bind(problem, lambda: robust().scales), loss, problem)
    run.record.choose(loss=repr(loss), **scorer.choices)
    if score := simulated_score(scorer):
        # A saved fit must find the same keys again, so it cannot borrow its start from the file.
        start = problem.pilot if problem.pilot and problem.parameters.standardised else searched()
        start = replace(start, scales=robust().scales)
        found = smoothing.smooth_loss(Simulations(problem, score), start, rate, run.progress, run.record)
        return Task(problem, loss, Objective.of(problem, found.scorer), found.pilot, run, found.noise)
    if not problem.has_density:
        problem = _with_rows_of(scorer, problem) if loss._reads_parameters else problem
        pilot = pilots.best_first(Objective.of(problem, scorer), searched())
    elif scorer.site_losses or scorer.is_pooled:
        pilot = problem.pilot or (pilots.plain(problem) if loss._is_log_loss else robust())
    else:
        problem = _with_rows_of(scorer, problem)
        pilot = problem.pilot or pilots.plain(problem)

    if not loss._scores_density:
        blocks, values = _unread(problem.model, scorer)
        if loss._fits_one_number:
            if problem.likelihood.mean_needs_noise:
                raise ModelError(
                    f"{loss!r} fits one number a row, which this family's mean would split between the intercept "
                    'and sigma. Use log(y) as the response, or family="gaussian" with link="log".'
                )
            noise = set(
                problem.likelihood.noise_blocks or ()
            )  # A mean can read these only for them to cancel.
            blocks, values = blocks | noise, values | noise
        if blocks:
            dropped = sorted(blocks & values)
            priors = {
                name: each
                for name, each in run.record.choices.get("priors", {}).items()
                if name not in dropped
            }
            run.record.choose(parameters_dropped=dropped, **({"priors": priors} if priors else {}))
            problem, kept = problem.holding(blocks, values, pilot.start)
            whole = pilot
            pilot = Pilot(
                whole.start[kept], whole.scales, lambda most: [each[kept] for each in whole.others(most)]
            )
    objective = Objective.of(problem, scorer)
    return Task(problem, loss, objective, replace(pilot, start=pilots.finite_start(objective, pilot)), run)


def _with_weak_priors(problem: Problem, loss: Loss, record: Record) -> Problem:
    """Widen a regression's default priors for what this loss estimates, and record them."""
    if loss._is_margin_loss:  # It has no scale of its own: the prior is the penalty that defines its fit.
        return problem
    estimand = loss._estimand
    is_student = problem.regression is not None and problem.regression.family == "student"
    if estimand == "mean" and is_student and loss.predictive:
        estimand = 0.5
    problem = widening.widen_priors(problem, estimand)
    if described := widening.describe_priors(problem):
        record.choose(priors=record.choices.get("priors", {}) | described)
    return problem


def _with_rows_of(scorer: Scorer, problem: Problem) -> Problem:
    """A custom loss decides what the rows are, when the model is only a prior or the loss is one total."""
    with TRACING:
        count = jax.eval_shape(lambda theta: scorer(problem.model(theta)), np.zeros(problem.model.size)).size
    if count == len(problem.index):
        return problem
    if problem.units.is_clustered or (problem.frequency != 1).any():
        raise ModelError("Frequencies, clusters and masks need a loss with one value for each row.")
    return replace(problem, units=Units.plain(pd.RangeIndex(count)))


@traced_once
def _unread(model: CompiledModel, scorer: Scorer) -> tuple[set[str], set[str]]:
    """The blocks that neither the loss nor the prior of anything that it reads depends on, and their values."""

    def parts(blocks: dict) -> dict:
        state = model.function(blocks)
        priors = {
            ("prior", name): (term, state.log_jacobians.get(name)) for name, term in state.log_priors.items()
        }
        return {
            ("loss", ""): scorer(state),
            **priors,
            **{("value", name): each for name, each in state.values.items()},
        }

    blocks = model.split(np.zeros(model.size))
    read = inputs_read(parts, blocks)
    if not read["loss", ""]:
        raise ModelError("The loss does not depend on any parameter of the model.")
    needed = read["loss", ""].union(
        *(used for (kind, name), used in read.items() if kind == "prior" and name not in blocks)
    )
    while (wider := needed.union(*(read["prior", name] for name in needed))) != needed:
        needed = wider
    unread = set(blocks) - needed
    return unread, {name for (kind, name), used in read.items() if kind == "value" and used & unread}
