"""The bootstrap of a model's loss."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError
from postbayes._objective import pilots, propriety
from postbayes._objective.task import Task, prepare
from postbayes._updates.bootstrap import doubts, model_errors
from postbayes._updates.bootstrap.batches import Solver
from postbayes._updates.bootstrap.climbing import Climber
from postbayes._updates.bootstrap.linear import Simplex
from postbayes._updates.bootstrap.sampling import Scheme, sample
from postbayes._updates.bootstrap.solvers import solver_for
from postbayes._updates.bootstrap.weighting import Weighting


def minimisers(task: Task, scheme: Scheme) -> tuple[np.ndarray, np.ndarray | None]:
    """The unconstrained draws, and the one minimum around which they lie, if there is one."""
    problem, record = task.problem, task.run.record
    rows = Weighting.of(problem.units)
    rows = replace(rows, is_penalty_random=scheme.penalty == "random")
    if not scheme.concentration:
        doubts.count_units(problem.units)
        doubts.check_level(
            task.loss, problem.count, problem.model.size, problem.parameters.coordinates, record
        )
    task = _penalised(task, scheme)

    def plan(pseudo_rows: Any) -> tuple[Solver, Weighting]:
        own, weighting = task, rows
        if pseudo_rows is not None:
            own = _penalised(_with_pseudo_rows(task, pseudo_rows), scheme)
            is_pseudo = _are_added(problem.index, own.problem.index)
            factors = (own.problem.units.loss_weights)[is_pseudo]
            weighting = rows.with_pseudo_rows(is_pseudo, factors, scheme.concentration)
        propriety.check_start(own, own.pilot.start)
        return solver_for(own, weighting, scheme.restarts), weighting

    advice = (
        f"Under their weights no minimum of {task.loss!r} was found: it may lie at infinity or on a bound, "
        "or the rows may be fitted exactly. "
    ) + ("Use tighter priors, or Bagged()." if scheme.penalty else "Add the prior with Bootstrap(penalty=1).")
    theta, solver = sample(plan, scheme, task.run, advice)
    if isinstance(solver, Simplex):
        centre, surface, mode = np.median(theta, axis=0), None, None
        doubts.check_variation(task, theta, solver.programme.root)
    else:
        assert isinstance(solver, Climber)
        if scheme.penalty:
            doubts.check_prior(task, solver)
        has_rivals = 0.005 < doubts.check_rivals(task, solver, theta) < 0.995
        doubts.check_variation(task, theta, solver.surface.root)
        centre = solver.surface.centre
        is_smooth = task.loss.smooth and (solver.surface.smooth or bool(scheme.penalty))
        surface = solver.surface if is_smooth else None
        mode = None if has_rivals or scheme.concentration else centre
    if not scheme.concentration:
        theta = model_errors.widened(task, theta, centre, surface, widen=scheme.widen)
    return theta, mode


def _penalised(task: Task, scheme: Scheme) -> Task:
    return replace(
        task, objective=task.objective.replace(with_prior=1.0 * bool(scheme.penalty), rate=scheme.rate)
    )


def _with_pseudo_rows(task: Task, pseudo_rows: Any) -> Task:
    """The task on the longer table, with the unit and the starts that the real rows gave."""
    try:
        problem = task.problem.with_more_rows(pseudo_rows)
    except DataError as error:
        raise DataError(f"The pseudo-rows of base cannot be joined to the data. {error}") from error
    pilot = problem.pilot or replace(pilots.plain(problem), scales=task.pilot.scales)
    longer = prepare(replace(problem, pilot=pilot), task.loss, replace(task.run, record=Record()))
    if longer.problem.model.layout != task.problem.model.layout:
        raise DataError("The pseudo-rows of base give the model parameters that the data do not.")
    return replace(longer, pilot=task.pilot)


def _are_added(before: pd.Index, after: pd.Index) -> np.ndarray:
    """Which rows of the longer table are pseudo-rows. They come last within each site."""
    if before.names[0] != "site" or before.nlevels != 2:
        is_added = np.arange(len(after)) >= len(before)
    else:
        is_added = ~after.isin(before)
    if not is_added.any():
        raise DataError("base has no rows.")
    return is_added
