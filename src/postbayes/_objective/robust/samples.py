"""Read a large regression on a sample of its rows, and apply what was learnt a block at a time."""

from dataclasses import replace
from typing import Any

import numpy as np

from postbayes._data import scales
from postbayes._engines.runtime.compiling import on_device
from postbayes._models.compiled import CompiledModel
from postbayes._models.problem import Problem
from postbayes._models.regression.linear import Linear
from postbayes._models.regression.sketch import MOST_ROWS, ROWS_A_LEVEL
from postbayes._objective.robust.residuals import Band


def sample_of(problem: Problem) -> Problem:
    """The problem itself, unless it is a large regression."""
    if not _is_large(problem):
        return problem
    rows, copies = sampled_rows(problem, MOST_ROWS)
    return replace(
        problem,
        model=on_device(_on_rows(problem.model, rows)),
        data=problem.data.take(rows),
        units=problem.units.independent().take(rows).with_frequency(copies * 1.0),
    )


def sampled_rows(problem: Problem, most: int) -> tuple[np.ndarray, np.ndarray]:
    """A fixed random sample and the first rows of each level, with how many copies of each row to take."""
    drawn, present = scales.representatives(problem.frequency, most), np.flatnonzero(problem.frequency)
    shown = [
        present[first_rows(np.asarray(each.codes)[present], ROWS_A_LEVEL)]
        for each in problem.data.groupings.values()
    ]
    rows = np.unique(np.concatenate([drawn, *shown]))
    return rows, np.maximum(np.bincount(np.searchsorted(rows, drawn), minlength=rows.size), 1)


def first_rows(codes: np.ndarray, most: int) -> np.ndarray:
    """The first so many rows that have each code."""
    order, counts = np.argsort(codes, kind="stable"), np.bincount(codes)
    return order[np.arange(len(codes)) - np.repeat(np.cumsum(counts) - counts, counts) < most]


def gross_errors(problem: Problem, band: Band) -> np.ndarray:
    """Whether each row is present and lies outside the band."""
    count, present = len(problem.index), problem.frequency > 0
    if not _is_large(problem):
        return band.errors(problem.model) & present
    blocks = (np.arange(start, start + MOST_ROWS) % count for start in range(0, count, MOST_ROWS))
    return np.concatenate([band.errors(_on_rows(problem.model, rows)) for rows in blocks])[:count] & present


def with_rows(model: CompiledModel, x: Any, y: Any, offset: Any, trials: Any) -> CompiledModel:
    """A regression without group terms, on other rows."""
    linear: Any = model.function
    return replace(model, function=replace(linear, x=x, y=y, offset=offset, trials=trials))


def _on_rows(model: CompiledModel, rows: np.ndarray) -> CompiledModel:
    linear: Any = model.function
    arrays = (linear.x, linear.y, linear.offset, linear.trials)
    return with_rows(model, *(None if each is None else np.asarray(each)[..., rows] for each in arrays))


def _is_large(problem: Problem) -> bool:
    linear = Linear.of(problem.model)
    return linear is not None and not linear.groups and len(problem.index) > 1.5 * MOST_ROWS
