"""The rows that a fit by partitions discounted. A weight for every row would be as large as a column."""

from functools import partial

import numpy as np
import pandas as pd

from postbayes._errors import plural
from postbayes._models.compiled import CompiledModel
from postbayes._objective.robust.reading import with_rows
from postbayes._objective.robust.residuals import Band
from postbayes._updates.partitions import blocks
from postbayes._updates.partitions.blocks import RowLoss
from postbayes._updates.partitions.drawing import Drawn
from postbayes._updates.partitions.objective import Partition, SummedTask
from postbayes.losses._base import DISCOUNTED, Loss

MOST_LISTED = 100_000


def without_errors(model: CompiledModel, band: Band, partition: Partition) -> Partition:
    """The partition, with frequency 0 for the rows outside the band."""
    screened = []
    for block in partition.blocks:
        errors = band.errors(with_rows(model, block.x, block.y, block.offset, block.trials))
        screened.append(block._replace(frequency=block.frequency * ~errors))
    return Partition(screened, partition.labels)


def rows(task: SummedTask, drawn: Drawn, *, is_screened: bool) -> pd.Series:
    """The weights of the first discounted rows. How many there are in all is recorded."""
    passes, record, found = task.passes, task.run.record, [pd.Series([], dtype=float)]
    if is_screened or type(task.loss).weights is not Loss.weights:
        point = drawn.objective.points(drawn.landscape.peaks[0].theta[None])[0][0]
        counts = np.array(passes.map(_count, point))
        allowed = np.diff(np.minimum(np.cumsum(counts), MOST_LISTED), prepend=0)
        listed = passes.parts.map([partial(_first, passes.loss, point, int(each)) for each in allowed])
        found = [each for each in listed if each is not None] or found
        record.choose(discounted={"rows": int(counts.sum()), "of": passes.rows})
        record.note(
            "The rows were never in memory together, so .weights lists only the discounted ones"
            + (
                f", and of those the first {plural(MOST_LISTED, 'row')}."
                if counts.sum() > MOST_LISTED
                else "."
            )
        )
    return pd.concat(found).rename("weight")


def _discounted(loss: RowLoss, point: np.ndarray, partition: Partition) -> pd.Series:
    weights = np.concatenate(
        [
            np.zeros(0),
            *(blocks.row_weights(loss, each, point) * (each.frequency > 0) for each in partition.blocks),
        ]
    )
    low = np.flatnonzero(weights[: len(partition.labels)] < DISCOUNTED)
    return pd.Series(weights[low], partition.labels[low])


def _count(loss: RowLoss, point: np.ndarray, partition: Partition) -> int:
    return len(_discounted(loss, point, partition))


def _first(loss: RowLoss, point: np.ndarray, most: int, partition: Partition) -> pd.Series | None:
    return _discounted(loss, point, partition).iloc[:most] if most else None
