"""Spare passes over all the rows, by first climbing on a sample of them."""

import functools
from dataclasses import replace

import numpy as np

from postbayes._engines import modes
from postbayes._objective.robust.reading import sampled_rows
from postbayes._updates.partitions.objective import SummedTask, held_rows

_SAMPLE = 7500


def improved(task: SummedTask) -> SummedTask:
    """The task without those other starts that, on the sample, lead to the same mode as the first.

    A bounded loss keeps its robust start, since that decides which mode is described.
    """
    problem, pilot = task.problem, task.pilot
    if not task.loss.smooth:
        return task
    rows, copies = sampled_rows(problem, _SAMPLE)
    rough = SummedTask.of(task.plain(), held_rows(problem, rows, copies), rows.size, int(copies.sum()))
    first = rough.find_mode(rough.objective, pilot.start)
    if not first.is_maximum:
        return task

    @functools.cache
    def others(most: int) -> list[np.ndarray]:
        starts = pilot.others(most)
        ends = [modes.find_mode(rough.objective, start, known=[first]) for start in starts]
        return [start for start, end in zip(starts, ends, strict=True) if end is not first]

    # In its own units a residual loss may be too weak for the prior, which would then have set the start.
    is_likelihood = task.loss.predictive and not task.loss.bounded
    return replace(
        task, pilot=replace(pilot, start=first.theta if is_likelihood else pilot.start, others=others)
    )
