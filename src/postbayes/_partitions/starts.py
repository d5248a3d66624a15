"""Spare passes over all the rows, by first climbing on a sample of them."""

import functools
from dataclasses import replace

import numpy as np

from postbayes._engines import modes
from postbayes._models import scales
from postbayes._models.regression.sketch import ROWS_A_LEVEL
from postbayes._partitions.objective import SummedTask, held_rows

_SAMPLE = 7500


def improved(task: SummedTask) -> SummedTask:
    """The task without those other starts that, on the sample, lead to the same mode as the first.

    A bounded loss keeps its robust start, since that decides which mode is described.
    """
    problem, pilot = task.problem, task.pilot
    if not task.loss.smooth:
        return task
    drawn = scales.representatives(problem.frequency, _SAMPLE)
    shown = [first_rows(np.asarray(each.codes), ROWS_A_LEVEL) for each in problem.levels.values()]
    rows = np.unique(np.concatenate([drawn, *shown]))
    copies = np.maximum(np.bincount(np.searchsorted(rows, drawn), minlength=rows.size), 1)
    rough = SummedTask.of(task.plain(), held_rows(problem, rows, copies), rows.size, int(copies.sum()))
    first = rough.climb(rough.objective, pilot.start)
    if not first.is_peak:
        return task

    @functools.cache
    def others(most: int) -> list[np.ndarray]:
        starts = pilot.others(most)
        ends = [modes.climb(rough.objective, start, known=[first]) for start in starts]
        return [start for start, end in zip(starts, ends, strict=True) if end is not first]

    # In its own units a residual loss may be too weak for the prior, which would then have set the start.
    is_likelihood = task.loss.predictive and not task.loss.bounded
    return replace(
        task, pilot=replace(pilot, start=first.theta if is_likelihood else pilot.start, others=others)
    )


def first_rows(codes: np.ndarray, most: int) -> np.ndarray:
    """The first so many rows that have each code."""
    order, counts = np.argsort(codes, kind="stable"), np.bincount(codes)
    return order[np.arange(len(codes)) - np.repeat(np.cumsum(counts) - counts, counts) < most]
