"""Bind a regression to a table in partitions.

The ordinary binding takes its scales and its robust start from a fixed random sample of a large table, and
from the first rows of whatever is rare. The same rows are fetched here, so scales, unit and start are the same.
The table's most extreme responses are fetched too, since they can decide how wide the priors for a mean must be.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data import scales
from postbayes._data.formulas import FittedFormula, Matrices
from postbayes._data.formulas.evaluation import FormulaState
from postbayes._data.rows import Rows
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind
from postbayes._models.problem import Problem
from postbayes._models.regression import design_matrix, families, rough_fit, widening
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.model import Regression
from postbayes._models.regression.priors import Priors
from postbayes._updates.partitions import learning
from postbayes._updates.partitions.blocks import Block, rows_at_once
from postbayes._updates.partitions.objective import Partition
from postbayes._updates.partitions.parts import Parts
from postbayes._updates.partitions.rows import PartitionedRows, Piece

_ROWS_BUILT_AT_ONCE = 16
"""In blocks. It bounds the memory that a large partition takes on top of its result."""


@dataclass(frozen=True)
class _Coder:
    """Turns any partition's rows into numbers, as all the others do."""

    design: FittedFormula
    family: str
    levels: tuple[str, ...]

    @classmethod
    def of(cls, design: FittedFormula, built: Matrices, family: str) -> "_Coder":
        assert built.y is not None
        return cls(design, family, families.learn_levels(built.y, family, design.response))

    def __call__(self, table: pd.DataFrame) -> tuple[Matrices, np.ndarray]:
        built = self.design.build(table, response=True)
        assert built.y is not None
        return built, families.code(built.y, built.trials, self.family, self.design.response, self.levels)

    def columns(self, table: pd.DataFrame) -> np.ndarray:
        built, y = self(table)
        return np.column_stack([built.x, y])


def bind_apart(model: Regression, rows: PartitionedRows, record: Record) -> tuple[Problem, Parts]:
    """The problem on a sample of the rows, with the priors of them all; and all of them as `Partition`s."""
    memory = learning.learn_states(rows)
    draws = [_sampled(rows, most) for most in (rough_fit.MOST_ROWS, design_matrix.PLACING_ROWS)]
    table, positions = _sample(model, rows, memory, draws)
    copies, placing = (np.bincount(np.searchsorted(positions, each), minlength=len(table)) for each in draws)

    reading, at_least_once = rows.reading, np.maximum(copies, 1) * 1.0
    design, built = FittedFormula.learn(
        reading.formula, table, exclude=reading.reserved, states=memory.states
    )
    coder, kind = _Coder.of(design, built, model.family), FAMILIES[model.family]
    centre, scale = design_matrix.centres_and_scales(
        built.x.repeat(placing, axis=0), built.x, design.intercept, at_least_once
    )
    roles = Priors(model.priors, design, model.family, {}).roles()
    x = design_matrix.standard_matrix(built.x, centre, scale, None)
    basis = design_matrix.orthogonal_basis(
        x, design_matrix.gram(x, at_least_once), centre / scale, at_least_once, roles
    )
    predictors = max(1, len(coder.levels) - 1) + len(kind.extras)
    parts = rows.parts.converted(
        partial(_in_blocks, coder, (centre, scale, basis), rows_at_once(centre.size, predictors))
    )

    grams, extremes = zip(*parts.map(_gram_and_extremes), strict=True)
    gram = np.asarray(sum(grams))
    x = design_matrix.standard_matrix(built.x, centre, scale, basis)
    columns = design_matrix.Columns(x, centre, scale, basis, *design_matrix.collinearity(gram, basis))
    link = model.link or kind.links[0]
    rough = rough_fit.fit_roughly(
        columns, coder(table)[1], built, copies * 1.0, model.family, link, design.intercept
    )
    held = rough_fit.anchors_of(columns, rough) | rough_fit.UNWIDENED
    held |= {"design": design.to_json(), "levels": list(coder.levels), "collinear": columns.collinear}
    dropped = record.choices["rows_dropped"]
    problem = bind(model, Rows.of(table, frequency=at_least_once), record, anchors=held)
    record.choose(rows_dropped=dropped)
    far = _extremes([block for blocks in extremes for block in blocks])
    problem = widening.allow_for_extremes(problem, far.x, far.y, far.offset, far.trials)
    return replace(problem, conjugate=None), parts


def _sampled(rows: PartitionedRows, most: int) -> np.ndarray:
    """The positions of `scales.representatives` in the whole table."""
    copies = scales.sampled_copies(int(rows.counts.sum()), most)
    if np.array_equal(rows.counts, rows.sizes):
        return copies
    found = rows.parts.map([partial(_rows_of, each) for each in _by_partition(copies, rows.counts)])
    return np.concatenate(
        [each + start for each, start in zip(found, np.cumsum(rows.sizes) - rows.sizes, strict=True)]
    )


def _sample(
    model: Regression, rows: PartitionedRows, memory: FormulaState, draws: list[np.ndarray]
) -> tuple[pd.DataFrame, np.ndarray]:
    """The drawn rows, those that show each level, and those that show each nearly constant column vary."""
    reading, drawn = rows.reading, np.unique(np.concatenate(draws))
    shown = partial(learning.witnesses, reading, memory, FAMILIES[model.family].response == "category")
    table, positions = rows.gathered(
        [partial(_besides, each, shown) for each in _by_partition(drawn, rows.sizes)]
    )
    # Every partition has sent the first rows of its own levels, and only the first of all are needed.
    kept = np.union1d(np.searchsorted(positions, drawn), shown(Piece(table, None, table.index[:0])))
    table, positions = table.iloc[kept], positions[kept]

    learnt = FittedFormula.learn(
        reading.formula, table, exclude=reading.reserved, states=memory.states, must_vary=False
    )
    coder = _Coder.of(*learnt, model.family)
    values = coder.columns(table)[np.searchsorted(positions, np.unique(draws[0]))]
    usual = np.median(values[:101], axis=0)
    rare = np.flatnonzero(np.count_nonzero(values != usual, axis=0) < rough_fit.ROWS_A_LEVEL)
    if not rare.size:
        return table, positions
    unusual = partial(_unusual, coder, rare, usual[rare])
    more, places = rows.gathered([unusual] * len(rows.parts))
    kept = unusual(Piece(more, None, more.index[:0]))
    positions, order = np.unique(np.append(positions, places[kept]), return_index=True)
    return rows.joined([table, more.iloc[kept]]).iloc[order], positions


def _by_partition(positions: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    """Sorted positions in the whole, as positions in each partition."""
    ends = np.cumsum(sizes)
    pieces = np.split(positions, np.searchsorted(positions, ends[:-1]))
    return [each - start for each, start in zip(pieces, ends - sizes, strict=True)]


def _rows_of(copies: np.ndarray, piece: Piece) -> np.ndarray:
    return np.searchsorted(np.cumsum(piece.copies()), copies, side="right")


def _besides(drawn: np.ndarray, choose: Any, piece: Piece) -> np.ndarray:
    return np.union1d(drawn, choose(piece))


def _unusual(coder: _Coder, columns: np.ndarray, usual: np.ndarray, piece: Piece) -> np.ndarray:
    """The first rows in which each of these columns departs from its usual value."""
    found, step = [np.zeros(0, int)], _ROWS_BUILT_AT_ONCE * rows_at_once(len(coder.design.names), 1)
    for start in range(0, len(piece.table), step):
        departs = coder.columns(piece.table.iloc[start : start + step])[:, columns] != usual
        found += [start + np.flatnonzero(each)[: rough_fit.ROWS_A_LEVEL] for each in departs.T]
    return np.unique(np.concatenate(found))


def _in_blocks(
    coder: _Coder, placing: tuple[np.ndarray, np.ndarray, np.ndarray | None], size: int, piece: Piece
) -> Partition:
    """A partition's rows in blocks, standardised by the centres, scales and basis in `placing`."""
    blocks, copies = [], piece.copies()
    for start in range(0, len(piece.table), _ROWS_BUILT_AT_ONCE * size):
        some = slice(start, start + _ROWS_BUILT_AT_ONCE * size)
        built, y = coder(piece.table.iloc[some])
        x = design_matrix.standard_matrix(built.x, *placing).T
        blocks += Block(x, y, built.offset, built.trials, copies[some]).cut(size)
    return Partition(blocks, piece.table.index)


def _gram_and_extremes(partition: Partition) -> tuple[Any, list[Block]]:
    gram = sum(block.x * block.frequency @ block.x.T for block in partition.blocks)
    return gram, [_extremes(partition.blocks)] if partition.blocks else []


def _extremes(blocks: list[Block]) -> Block:
    """The rows of these blocks with the least and the greatest responses."""

    def chosen(block: Block) -> Block:
        present = np.flatnonzero(block.frequency)
        rows = present[widening.extreme_rows(block.y[present])]
        return Block._make(None if each is None else each[..., rows] for each in block)

    fields = zip(*map(chosen, blocks), strict=True)
    return chosen(Block._make(None if each[0] is None else np.concatenate(each, axis=-1) for each in fields))
