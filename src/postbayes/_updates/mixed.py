"""Bayes', power and calibrated posteriors of a regression with group terms.

The effects are integrated out, so that a group is a row of an ordinary loss with few parameters. Those are drawn and
calibrated, and the effects are then drawn from their conditional.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from postbayes._engines.run import Run
from postbayes._engines.target import CHAINS
from postbayes._models.mixed.coordinates import Effects
from postbayes._models.mixed.model import Mixed
from postbayes._models.problem import Problem
from postbayes._objective import sampling
from postbayes._objective.mixed import calibration
from postbayes._objective.mixed.sampling import MixedDraws, draw
from postbayes._objective.rates.base import warn_of_unused_design
from postbayes._objective.rates.default import warn_of_shrunk_groups
from postbayes._objective.rates.sandwich import Sandwich
from postbayes._objective.task import Task, prepare
from postbayes._updates.base import Fitted, Outcome, WithoutEffects
from postbayes.losses._density import Log


def mixed_posterior(problem: Problem, rate: float | Sandwich, run: Run) -> Outcome:
    """The posterior under a power of the rows' likelihood, or calibrated by the sandwich of the groups."""
    task, power = prepare(problem, Log(), run), 1.0 if isinstance(rate, Sandwich) else rate
    if not isinstance(rate, Sandwich):
        warn_of_unused_design(problem, run.record, "Calibrated() and Robust() allow for that.")
        warn_of_shrunk_groups(task, rate)
    model = Mixed.of(task.problem)
    model = replace(model, weights=power * model.weights)

    ordinary = draw(model, task)
    sampling.report(task, ordinary.draws)
    phi = ordinary.draws.theta
    if isinstance(rate, Sandwich):
        phi = calibration.calibrate(ordinary.marginal, phi, problem.units, rate, run)
    is_calibrated, chains = not np.array_equal(phi, ordinary.draws.theta), CHAINS
    if len(phi) != run.draws:
        phi, chains = phi[: run.draws], 1
    effects = ordinary.effects(phi, run.rng, run.progress.stage("Drawing the effects"))

    seed = int(run.rng.integers(2**63))
    return Outcome(
        draws=model.coordinates.named(phi, effects),
        chains=chains,
        diagnostics=ordinary.draws.diagnostics,
        weights=pd.Series(1.0, problem.index[problem.units.present], name="weight"),
        rate=power,
        without_effects=WithoutEffects(phi, ordinary),
        deferred=partial(_with_effects, task, power, ordinary, phi, effects, seed if is_calibrated else None),
    )


def _with_effects(
    task: Task, rate: float, ordinary: MixedDraws, phi: np.ndarray, effects: Effects, seed: int | None
) -> Fitted:
    """The fit on the regression's whole vector. If it was calibrated, a seed gives the ordinary draws' effects."""
    coordinates, objective = ordinary.marginal.model.coordinates, task.objective.replace(rate=rate)
    reported = coordinates.joint(phi, effects)
    if seed is None:
        return Fitted(task, objective, reported, None)
    sampled = ordinary.draws.theta[: len(phi)]
    theta = coordinates.joint(sampled, ordinary.effects(sampled, np.random.default_rng(seed)))
    return Fitted(task, objective, theta, None, is_calibrated=True, with_tails=reported)
