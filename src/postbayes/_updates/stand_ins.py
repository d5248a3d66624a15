"""Run an update on a cheaper stand-in for its problem, where that changes nothing but the time."""

from dataclasses import replace

import numpy as np
import pandas as pd

from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import on_device
from postbayes._models.problem import Problem
from postbayes._models.regression import stand_ins
from postbayes._updates.base import Outcome, Update
from postbayes._updates.recipe import Recipe


def run_cheaply(update: Update, problem: Problem, run: Run) -> Outcome:
    """The update's outcome, on the problem's own rows whatever stood in for them."""
    stand_in = _stand_in(update, problem)
    if stand_in is None:
        return update._run(problem, run)
    outcome = update._run(stand_in, run)
    assert outcome.fitted is not None
    task = outcome.fitted.task
    linear = stand_ins.on_own_rows(task.problem.model.function, problem.model.function)
    model = replace(task.problem.model, function=linear)
    own = {"model": model, "weights": on_device(problem.units.loss_weights)}
    task = replace(
        task,
        problem=replace(task.problem, model=model, data=problem.data, units=problem.units),
        objective=task.objective.replace(**own),
    )
    weights = (
        outcome.weights.to_numpy()
        if len(stand_in.index) > len(problem.index)
        else np.ones(len(problem.index))
    )
    sampled = outcome.fitted.objective
    if outcome.fitted.band is not None:  # The rows that were set aside stay so.
        own["weights"] = on_device(np.asarray(sampled.weights)[: len(problem.index)])
    return replace(
        outcome,
        weights=pd.Series(weights, problem.index, name="weight"),
        fitted=replace(outcome.fitted, task=task, objective=sampled.replace(**own)),
    )


def _stand_in(update: Update, problem: Problem) -> Problem | None:
    recipe = Recipe.of(update)
    if recipe is None or not recipe.loss._reads_rows_singly:
        return None
    is_tempered = recipe.loss._is_log_loss and isinstance(recipe.rate, float)
    return (stand_ins.condensed(problem) if is_tempered else None) or stand_ins.padded(problem)
