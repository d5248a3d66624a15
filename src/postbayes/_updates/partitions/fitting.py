"""Draw from a Gibbs posterior by passes over partitions."""

import copy
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from postbayes._data.formulas import Formula
from postbayes._data.rows import Rows
from postbayes._engines.modes import MOST_COORDINATES
from postbayes._engines.run import Run
from postbayes._engines.runtime.record import Record
from postbayes._errors import FitError, ModelError, plural
from postbayes._models.model import Model
from postbayes._models.problem import Problem
from postbayes._models.regression.linear import Linear
from postbayes._models.regression.model import Regression
from postbayes._objective import propriety
from postbayes._objective.objective import has_useful_mode
from postbayes._objective.robust.reading import robust_task
from postbayes._objective.robust.residuals import Band
from postbayes._objective.task import Task, prepare
from postbayes._updates.base import Fitted, Outcome, Update, believed_weights, predicts
from postbayes._updates.gibbs import Robust, with_gross_errors
from postbayes._updates.partitions import discounted, starts
from postbayes._updates.partitions.binding import bind_apart
from postbayes._updates.partitions.drawing import Drawn, approximated, exact
from postbayes._updates.partitions.objective import SummedTask, held_rows
from postbayes._updates.partitions.routes import routed
from postbayes._updates.partitions.rows import scatter, whole
from postbayes._updates.recipe import Recipe

LEAST_ROWS = 50_000
"""From so many rows in memory, the check costs a small part of what sampling would."""


class Apart(NamedTuple):
    """A fit that never held its rows together. Its problem has only a sample of them."""

    problem: Problem
    outcome: Outcome


def shortcut(update: Update, problem: Problem, run: Run) -> Outcome | None:
    """A large table's fit by the Gaussian approximation. None, with the run as it was, if that does not hold."""
    recipe, linear = Recipe.of(update), Linear.of(problem.model)
    if recipe is None or linear is None or len(problem.index) < LEAST_ROWS:
        return None
    is_plain = recipe.loss._is_log_loss and isinstance(recipe.rate, float)
    is_exact = problem.conjugate or (is_plain and (linear.family, linear.link) == ("gaussian", "identity"))
    if (
        is_exact
        or run.engine != "auto"
        or not (recipe.loss.smooth and has_useful_mode(problem) and len(linear.x))
    ):
        return None

    before = copy.deepcopy(vars(run.record))
    run.progress.stage("Finding a start")
    task, band = _prepared(update, problem, run)
    parts = held_rows(problem, slice(None), task.problem.frequency)
    summed = SummedTask.of(task, parts, len(problem.index), task.problem.count)
    try:
        drawn = approximated(starts.improved(summed), recipe.rate)
    except FitError:  # The ordinary way knows more remedies, and raises whatever has none.
        drawn = None
    if drawn is None or drawn.draws is None:
        vars(run.record).update(before)
        return None
    return with_gross_errors(_outcome(task, drawn), problem.frequency, band)


def fit_apart(stated: Model, given: Rows, update: Update, run: Run) -> Apart | Rows:
    """Fit a large file or a Dask DataFrame. Any other rows, and these if they are few, are returned unfitted."""
    data = routed(stated, given, update, run.engine, run.record)
    if data is None:
        return given
    model, recipe = cast(Regression, stated), Recipe.of(update)
    assert recipe is not None
    with ExitStack() as cleanup:
        run.progress.stage("Reading")
        rows = scatter(data, Formula(model.formula), given, run.record, cleanup)
        if rows is None:
            return replace(given, data=whole(data, Formula(model.formula), given))
        size, count = int(rows.sizes.sum()), int(rows.counts.sum())
        run.progress.stage("Agreeing on levels and scales")
        problem, parts = bind_apart(model, rows, run.record)
        if not has_useful_mode(problem) or not dict(problem.model.layout)["coefficients"][0]:
            raise ModelError(
                f"A fit by partitions takes from 1 to {MOST_COORDINATES} coefficients and other parameters, and "
                f"this model has {problem.model.size}. Use fewer terms or levels, or a table in memory."
            )
        task, band = _prepared(update, problem, run, count)
        if band is not None:
            parts = parts.converted(partial(discounted.without_errors, task.problem.model, band))
        summed = starts.improved(SummedTask.of(task, parts, size, count))
        drawn = approximated(summed, recipe.rate) if run.engine == "auto" else None
        if drawn is None or drawn.draws is None:
            drawn = exact(summed, recipe.rate, drawn)
        sampled = _outcome(replace(task, run=replace(run, record=(seen := Record()))), drawn)
        sampled = with_gross_errors(sampled, problem.frequency, band)
        for doubt in seen.warnings:
            run.record.warn(f"Judged on a sample of {plural(problem.count, 'row')}: {doubt}")
        weights = discounted.rows(summed, drawn, is_screened=band is not None)
    run.record.choose(rows=count, columns=rows.reading.names, passes=summed.passes.count)
    return Apart(problem, replace(sampled, weights=weights, fitted=None, sample=sampled.fitted))


def _prepared(
    update: Update, problem: Problem, run: Run, count: int | None = None
) -> tuple[Task, Band | None]:
    """The task, and the band outside which `Robust()` sets rows aside. With `count`, the problem is a sample."""
    if isinstance(update, Robust):
        return robust_task(problem, run, count)
    recipe = Recipe.of(update)
    assert recipe is not None
    return prepare(problem, recipe.loss, run), None


def _outcome(task: Task, drawn: Drawn) -> Outcome:
    """The result on the rows that the task itself holds."""
    draws, count, objective = drawn.draws, task.run.draws, drawn.objective.plain()
    assert draws is not None
    typical = drawn.typical[None]
    propriety.check_spikes(task, typical[0])
    return Outcome(
        draws={name: each[:count] for name, each in draws.values.items()},
        chains=len(draws.sample.theta) if len(draws.theta) == count else 1,
        diagnostics=draws.diagnostics,
        weights=believed_weights(task, objective, typical),
        rate=float(drawn.rate),
        predicts=predicts(task),
        fitted=Fitted(task, objective, draws.theta[:count], drawn.landscape.peaks[0].theta),
    )
