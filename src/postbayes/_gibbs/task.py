"""Join a loss to a problem: freeze its unit, drop what it never reads, and find where to start."""

import functools
from dataclasses import dataclass, replace

import jax
import numpy as np
import pandas as pd

from postbayes._engines import modes
from postbayes._engines.modes import Mode
from postbayes._errors import ModelError, listing
from postbayes._gibbs import pilots
from postbayes._gibbs.objective import Objective
from postbayes._models.problem import Pilot, Problem
from postbayes._runtime.compiling import TRACING
from postbayes._runtime.freezing import inputs_read
from postbayes._runtime.progress import Progress
from postbayes._runtime.record import Record
from postbayes.losses._base import Loss, Scorer, SiteScorer
from postbayes.losses._density import Log, PowerLoss
from postbayes.losses._residual import Hinge, Huber, Quantile, Squared


@dataclass(frozen=True)
class Run:
    """How one fit is to be carried out.

    Attributes:
        draws: How many draws to return in all.
        engine: The engine that the user asked for, or `auto`.
    """

    draws: int
    engine: str
    rng: np.random.Generator
    progress: Progress
    record: Record


@dataclass(frozen=True)
class Task:
    """A loss bound to a problem, with the posterior at rate 1 and a start."""

    problem: Problem
    loss: Loss
    objective: Objective
    pilot: Pilot
    run: Run

    def climb(self, objective: Objective, start: np.ndarray, *, steps: int = 100) -> Mode:
        """The mode reached from a start, by a method that suits the loss."""
        if self.loss.smooth:
            return modes.climb(objective, start, steps=steps)
        return modes.climb_kinked(objective, start)

    def names(self, coordinates: np.ndarray) -> str:
        """These coordinates' names, for a message."""
        return listing(self.problem.coordinates[each] for each in coordinates)


def prepare(problem: Problem, loss: Loss, run: Run) -> Task:
    """Bind the loss, and take out of the problem the parameters that it leaves to their prior."""

    @functools.cache
    def robust() -> Pilot:
        pilot = problem.pilot or pilots.robust(problem)
        return replace(pilot, scales=problem.held_scales or pilot.scales)

    scorer = loss._bind(problem, lambda: robust().scales)
    run.record.choose(loss=repr(loss), **scorer.choices)
    if isinstance(scorer, SiteScorer):
        pilot = problem.pilot or (pilots.plain(problem) if isinstance(loss, Log) else robust())
    else:
        problem = _with_rows_of(scorer, problem)
        pilot = problem.pilot or pilots.plain(problem)

    if not isinstance(loss, Log | PowerLoss):
        blocks, values = _unread(problem, scorer)
        if isinstance(loss, Squared | Huber | Quantile | Hinge):
            if problem.mean_needs_noise:
                raise ModelError(
                    f"{loss!r} fits one number a row, which this family's mean would split between the intercept "
                    'and sigma. Use log(y) as the response, or family="gaussian" with link="log".'
                )
            noise = set(problem.noise_blocks or ())  # A mean can read these only for them to cancel.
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


def _with_rows_of(scorer: Scorer, problem: Problem) -> Problem:
    """A custom loss decides what the rows are, when the model is only a prior or the loss is one total."""
    with TRACING:
        count = jax.eval_shape(lambda theta: scorer(problem.model(theta)), np.zeros(problem.model.size)).size
    if count == len(problem.index):
        return problem
    if problem.cluster is not None or (problem.frequency != 1).any():
        raise ModelError("Frequencies, clusters and masks need a loss with one value for each row.")
    return replace(problem, index=pd.RangeIndex(count), scale=np.ones(count), frequency=np.ones(count))


def _unread(problem: Problem, scorer: Scorer) -> tuple[set[str], set[str]]:
    """The blocks that neither the loss nor the prior of anything that it reads depends on, and their values."""
    model = problem.model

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
