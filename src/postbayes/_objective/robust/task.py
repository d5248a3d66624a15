"""Turn a reading of the rows into the task that `Robust()` samples, and tell the user which it was."""

from dataclasses import replace

import numpy as np

from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import on_device
from postbayes._errors import plural
from postbayes._models.problem import Problem
from postbayes._objective import landscape
from postbayes._objective.objective import has_useful_mode
from postbayes._objective.robust import reading
from postbayes._objective.robust.reading import Reading
from postbayes._objective.robust.residuals import Band
from postbayes._objective.robust.samples import gross_errors, sample_of
from postbayes._objective.task import Task, prepare
from postbayes.losses._density import Beta, Log


def robust_task(problem: Problem, run: Run, count: int | None = None) -> tuple[Task, Band | None]:
    """The task, whose gross errors have frequency 0, and the band that found them.

    If the problem holds only a sample of a table, `count` is the size of the whole.
    """
    found, task = read(problem, run, count or problem.count)
    errors = (
        np.zeros(len(problem.index), dtype=bool) if found.band is None else gross_errors(problem, found.band)
    )
    frequency = problem.frequency * ~errors
    if task is not None and found.rival is not None:
        landscape.report_rivals(task, task.objective, found.start, [found.rival.theta])
    _tell(found, problem, run, int(errors.sum()) if count is None else None)

    if found.cause is not None:
        run.record.choices.pop("unit", None)
        task = prepare(problem.with_frequency(frequency), Log(), run)
    elif found.band is not None and task is not None:
        task = replace(
            task,
            problem=task.problem.with_frequency(frequency),
            objective=task.objective.replace(weights=on_device(problem.scale * frequency)),
            pilot=replace(task.pilot, start=found.start),
        )
    assert task is not None
    return task, found.band


def read(problem: Problem, run: Run, count: int) -> tuple[Reading, Task | None]:
    """The reading, and the beta loss's task on all the rows if it was needed."""
    if found := reading.many_ties(sample_of(problem), count):
        return found, None
    task = prepare(problem, Beta(0.25), run)
    sample = sample_of(task.problem)
    on_sample = task.objective.replace(model=sample.model, weights=on_device(sample.scale * sample.frequency))
    return reading.read(replace(task, problem=sample, objective=on_sample), count), task


def _tell(found: Reading, problem: Problem, run: Run, errors: int | None) -> None:
    record = run.record
    record.choose(reading="bulk" if found.cause is None else "mean")
    if found.cause is None:
        record.note("Robust() read the bulk of the rows as the model says, and fitted it by the beta loss.")
        if found.band is not None:
            record.note(
                "It first set aside the rows that are far out in the predictors and disagree with the rest."
            )
        return
    rest = "the rows that are not gross errors"
    if errors is not None:
        rest = (
            f"all but {plural(errors, 'gross error')}"
            if errors
            else "all the rows, none of which is a gross error"
        )
    record.note(
        f"Robust() found that {found.cause.text}. So it read the mean, and fitted the log loss to {rest}."
    )
    if problem.likelihood.may_separate and not has_useful_mode(problem):
        record.warn(
            f"With group effects, the intervals do not allow for this: {found.cause.text}. They may be too narrow, "
            f"so {found.cause.remedy}."
        )
