"""Bayes', power, calibrated and robust posteriors of a regression with group terms.

The effects are integrated out, so that a group is a row of an ordinary loss with few parameters. Those are drawn and
calibrated, and the effects are then drawn from their conditional.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import on_device
from postbayes._engines.runtime.record import Record
from postbayes._engines.target import CHAINS
from postbayes._errors import plural
from postbayes._models.mixed.coordinates import Effects
from postbayes._models.mixed.model import Mixed
from postbayes._models.problem import Problem
from postbayes._objective import sampling
from postbayes._objective.mixed import calibration
from postbayes._objective.mixed.sampling import MixedDraws, draw
from postbayes._objective.mixed.screening import FEWEST_GROUPS, Outliers, find_outliers, has_two_values
from postbayes._objective.mixed.smoothness import with_mixed_smoothness
from postbayes._objective.objective import Objective
from postbayes._objective.rates.base import warn_of_unused_design
from postbayes._objective.rates.default import warn_of_shrunk_groups
from postbayes._objective.rates.sandwich import Sandwich
from postbayes._objective.task import Task, prepare
from postbayes._updates.base import Fitted, Outcome, WithoutEffects
from postbayes.losses._density import Log


def mixed_posterior(problem: Problem, rate: float | Sandwich, run: Run) -> Outcome:
    """The posterior under a power of the rows' likelihood, or calibrated by the sandwich of the groups."""
    problem = with_mixed_smoothness(problem, run, None if isinstance(rate, Sandwich) else rate)
    task = prepare(problem, Log(), run)
    if not isinstance(rate, Sandwich):
        warn_of_unused_design(problem, run.record, "Calibrated() and Robust() allow for that.")
        warn_of_shrunk_groups(task, rate)
    return _posterior(task, rate, None)


def robust_posterior(problem: Problem, run: Run) -> Outcome:
    """The calibrated posterior, with gross errors set aside and outlying groups left to their own rows."""
    run.progress.stage("Looking for outliers")
    model = Mixed.of(problem)
    outliers = find_outliers(model)
    _report(model, outliers, run.record)
    problem = with_mixed_smoothness(problem, run, None, outliers)

    # The default priors are suited to the rows and the groups that are believed.
    pairs = zip(model.factors, outliers.groups, strict=True)
    is_believed = ~outliers.rows & np.all([weights[factor.codes] == 1 for factor, weights in pairs], axis=0)
    task = prepare(problem.with_frequency(problem.frequency * is_believed), Log(), run)
    on_all_rows = replace(task.problem, units=problem.units)
    return _posterior(
        replace(task, problem=on_all_rows, objective=Objective.of(on_all_rows)), Sandwich(), outliers
    )


def _report(model: Mixed, outliers: Outliers, record: Record) -> None:
    """Record the discounted groups by factor and label, and say what was looked for."""
    discounted = {
        factor.name: {factor.levels[group]: float(weights[group]) for group in np.flatnonzero(weights < 1)}
        for factor, weights in zip(model.factors, outliers.groups, strict=True)
    }
    record.choose(reading="mean", discounted_groups=discounted)
    if has_two_values(model):
        record.note(
            "The response has two values, so Robust() can tell no row for an error. It discounts a group only if it "
            "has rows enough to stand out, which a small group of all 0s or all 1s seldom does."
        )
    elif not outliers.rows.any():
        record.note("Robust() found no gross error, so it fitted the log loss to all the rows.")
    else:
        errors = plural(int(outliers.rows.sum()), "gross error")
        record.note(f"Robust() fitted the log loss to all but {errors}.")
    if any(own.extra is not None for own in outliers.factors):
        record.note(
            "An outlying group's effects are fitted by its own rows. Those still inform the coefficients of what "
            "varies within the group, but not the others or the group sds."
        )
    if any((own.powers < 1).any() for own in outliers.factors):
        record.note(
            "The large counts of an outlying group are given less weight, so that they do not rule the fit."
        )
    if any((weights == 0).any() for weights in outliers.groups):
        record.note(
            "A group of weight 0 had all its rows set aside, so its effects are those of a new group."
        )
    for factor in model.factors:
        if factor.count < FEWEST_GROUPS:
            record.note(f'"{factor.name}" has too few groups for any to be told as outlying.')


def _posterior(task: Task, rate: float | Sandwich, outliers: Outliers | None) -> Outcome:
    """Draw φ, calibrate it if the rate is a rule, and draw the effects."""
    problem, run, power = task.problem, task.run, 1.0 if isinstance(rate, Sandwich) else rate
    model = Mixed.of(problem)
    model, is_kept = replace(model, weights=power * model.weights), np.ones(len(model.x))
    objective = task.objective.replace(rate=power)
    if outliers is not None:
        model, is_kept = outliers.applied_to(model), 1.0 * ~outliers.rows
        objective = objective.replace(weights=on_device(model.weights))

    ordinary = draw(model, task)
    sampling.report(task, ordinary.draws)
    phi = ordinary.draws.theta
    if isinstance(rate, Sandwich):
        phi = calibration.calibrate(ordinary.marginal, phi, problem.units, rate, run)
    is_calibrated, chains = not np.array_equal(phi, ordinary.draws.theta), CHAINS
    if len(phi) != run.draws:
        phi, chains = phi[: run.draws], 1
    effects = ordinary.effects(phi, run.rng, run.progress.stage("Drawing the effects"))

    fitted = Fitted(task, objective, phi, None, outliers=outliers)
    seed = int(run.rng.integers(2**63))
    return Outcome(
        draws=model.coordinates.named(phi, effects),
        chains=chains,
        diagnostics=ordinary.draws.diagnostics,
        weights=pd.Series(is_kept, problem.index, name="weight").loc[problem.units.present],
        rate=power,
        without_effects=WithoutEffects(phi, ordinary),
        deferred=partial(
            _with_effects,
            fitted,
            ordinary,
            phi,
            effects,
            seed if is_calibrated else None,
        ),
    )


def _with_effects(
    fitted: Fitted, ordinary: MixedDraws, phi: np.ndarray, effects: Effects, seed: int | None, kept: slice
) -> Fitted:
    """The fit on the regression's whole vector. If it was calibrated, a seed gives the ordinary draws' effects."""
    coordinates = ordinary.marginal.model.coordinates
    reported = coordinates.joint(phi[kept], [own[:, kept] for own in effects])
    if seed is None:
        return replace(fitted, theta=reported)
    sampled = ordinary.draws.theta[: len(reported)]
    theta = coordinates.joint(sampled, ordinary.effects(sampled, np.random.default_rng(seed)))
    return replace(fitted, theta=theta, is_calibrated=True, with_tails=reported)
