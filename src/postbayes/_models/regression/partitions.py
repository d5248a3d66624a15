"""Bind a regression to a table in partitions, and cut its rows into blocks of numbers.

The ordinary binding takes its scales and its robust start from a fixed random sample of a large table, and
from the first rows of whatever is rare. The same rows are fetched here, so scales, unit and start are the same.
The table's most extreme responses are fetched too, since they can decide how wide the priors for a mean must be.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import jax
import numpy as np
import pandas as pd

from postbayes._data import scales
from postbayes._data.formulas import FittedFormula, Known, Matrices
from postbayes._data.formulas.evaluation import FormulaState
from postbayes._data.partitions import pooling
from postbayes._data.partitions.parts import LocalParts
from postbayes._data.partitions.rows import PartitionedRows, Piece, RowChoice
from postbayes._data.rows import Rows
from postbayes._engines.modes import MAX_COORDINATES
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import aligned_empty
from postbayes._engines.runtime.parallel import block_size
from postbayes._errors import ModelError
from postbayes._models.problem import Anchors, Partitions, Problem
from postbayes._models.regression import design_matrix, rough_fit, widening
from postbayes._models.regression.anchors import UNWIDENED, anchors_of
from postbayes._models.regression.families.base import Family
from postbayes._models.regression.linear import Linear
from postbayes._models.regression.priors import Priors, StatedPriors

_BLOCKS_BUILT_AT_ONCE = 16
"""This bounds the memory that a large partition takes on top of its result."""


class Block(NamedTuple):
    """Some rows of a regression, along the last axis. Those that only fill the block up have frequency 0."""

    x: np.ndarray
    y: np.ndarray
    offset: np.ndarray | None
    known: Known
    frequency: np.ndarray

    def cut(self, size: int) -> Iterator["Block"]:
        """These rows in blocks of exactly this size, which share compiled code."""
        for start in range(0, len(self.y), size):
            block = jax.tree.map(partial(_filled_slice, start, size), self)
            block.frequency[len(self.y) - start :] = 0
            yield block


def _filled_slice(start: int, size: int, values: np.ndarray) -> np.ndarray:
    piece = values[..., start : start + size]
    filled = aligned_empty((*values.shape[:-1], size)).view(np.int64 if values.dtype.kind == "i" else float)
    filled[..., : piece.shape[-1]], filled[..., piece.shape[-1] :] = piece, piece[..., -1:]
    return filled


class Partition(NamedTuple):
    """One partition's rows in blocks, and their labels. A gross error that was set aside has frequency 0."""

    blocks: list[Block]
    labels: pd.Index


def _block_length(columns: int, predictors: int) -> int:
    """The number of rows whose derivatives stay in the processor's cache."""
    return max(64, block_size(columns * predictors**2, 2**19, 8192))


def partitions_in_memory(problem: Problem, rows: np.ndarray | slice, frequency: np.ndarray) -> Partitions:
    """Some rows of a bound regression, in blocks that stay on the device. Each block is a partition."""
    linear, labels = Linear.of(problem.model), problem.index[rows]
    assert linear is not None
    arrays = (linear.x, linear.y, linear.offset, linear.known)
    whole = Block._make([*jax.tree.map(lambda values: np.asarray(values)[..., rows], arrays), frequency])
    shapes = dict(problem.model.layout)
    predictors = math.prod(shapes.pop("coefficients")[1:]) + sum(map(math.prod, shapes.values()))
    size = _block_length(len(linear.x), predictors)
    blocks = jax.device_put(list(whole.cut(size)))
    parts = LocalParts(
        Partition([block], labels[i * size : (i + 1) * size]) for i, block in enumerate(blocks)
    )
    return Partitions(parts, len(frequency), round(frequency.sum()))


class _Coder(NamedTuple):
    """The means to turn any partition's rows into numbers, in the same way as all the others."""

    design: FittedFormula
    family: Family
    levels: tuple[str, ...]

    @classmethod
    def learn(
        cls, family: Family, rows: PartitionedRows, state: FormulaState, sample: pd.DataFrame, must_vary: bool
    ) -> Self:
        design, built = FittedFormula.learn(
            rows.reader.formula, sample, exclude=rows.reserved, states=state.states, must_vary=must_vary
        )
        assert built.y is not None
        return cls(design, family, family.learn_levels(built.y, design.response))

    def code(self, table: pd.DataFrame) -> tuple[Matrices, np.ndarray]:
        built = self.design.build(table, response=True)
        assert built.y is not None
        return built, self.family.code(built.y, built.known, self.design.response, self.levels)

    def matrix(self, table: pd.DataFrame) -> np.ndarray:
        """The predictors, with the response beside them."""
        built, y = self.code(table)
        return np.column_stack([built.x, y])


def bind_partitions(
    rows: PartitionedRows,
    family: Family,
    link: str | None,
    priors: StatedPriors,
    bind_sample: Callable[[Rows, Anchors], Problem],
    run: Run,
) -> Problem:
    """The problem on a sample of the rows, with the priors of them all, and with all of them as its partitions."""
    run.progress.stage("Agreeing on levels and scales")
    state = pooling.learn_states(rows)
    for_start = _representatives(rows, rough_fit.MAX_ROWS)
    for_scales = _representatives(rows, design_matrix.PLACING_ROWS)
    sample, positions = _fetch_sample(family, rows, state, for_start, for_scales)
    start_copies, scale_copies = (
        np.bincount(np.searchsorted(positions, drawn), minlength=len(sample))
        for drawn in (for_start, for_scales)
    )
    frequency = np.maximum(start_copies, 1) * 1.0

    # The standardisation comes from the sample, and the collinearity from all the rows.
    coder = _Coder.learn(family, rows, state, sample, must_vary=True)
    design, (built, y) = coder.design, coder.code(sample)
    scaling_rows = built.x.repeat(scale_copies, axis=0)
    centre, scale = design_matrix.centres_and_scales(scaling_rows, built.x, design.intercept, frequency)
    x = design_matrix.standard_matrix(built.x, centre, scale, None)
    roles = Priors(priors, design, family.name, {}).roles()
    basis = design_matrix.orthogonal_basis(
        x, design_matrix.gram(x, frequency), centre / scale, frequency, roles
    )
    size = _block_length(centre.size, max(1, len(coder.levels) - 1) + len(family.extras))
    parts = rows.parts.convert(partial(_to_blocks, coder, centre, scale, basis, size))
    grams, extremes = zip(*parts.map(_gram_and_extremes), strict=True)
    x = design_matrix.standard_matrix(built.x, centre, scale, basis)
    collinearity = design_matrix.collinearity(np.asarray(sum(grams)), basis)
    columns = design_matrix.Columns(x, centre, scale, basis, *collinearity)

    link = link or family.links[0]
    rough = rough_fit.fit_roughly(
        columns, y, built, start_copies * 1.0, family.name, link, design.intercept, None, coder.levels
    )
    anchors = anchors_of(columns, rough) | UNWIDENED
    anchors |= {"design": design.to_json(), "levels": list(coder.levels), "collinear": columns.collinear}
    dropped = run.record.choices["rows_dropped"]
    problem = bind_sample(Rows.of(sample, frequency=frequency), anchors)
    run.record.choose(rows_dropped=dropped)
    if problem.model.size > MAX_COORDINATES or not centre.size:
        raise ModelError(
            f"A fit by partitions takes from 1 to {MAX_COORDINATES} coefficients and other parameters, and "
            f"this model has {problem.model.size}. Use fewer terms or levels, or a table in memory."
        )

    extreme = _extreme_rows([block for blocks in extremes for block in blocks])
    problem = widening.allow_for_extremes(problem, extreme.x, extreme.y, extreme.offset, extreme.known)
    partitions = Partitions(parts, int(rows.sizes.sum()), int(rows.counts.sum()))
    return replace(problem, conjugate=None, partitions=partitions)


def _representatives(rows: PartitionedRows, most: int) -> np.ndarray:
    """The positions that `scales.representatives` would give in the whole table."""
    copies = scales.sampled_copies(int(rows.counts.sum()), most)
    if np.array_equal(rows.counts, rows.sizes):
        return copies
    jobs = [partial(_rows_of_copies, local) for local in _split_positions(copies, rows.counts)]
    return rows.positions(rows.parts.map(jobs))


def _split_positions(positions: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    """Turn sorted positions in the whole table into positions within each partition."""
    ends = np.cumsum(sizes)
    pieces = np.split(positions, np.searchsorted(positions, ends[:-1]))
    return [piece - start for piece, start in zip(pieces, ends - sizes, strict=True)]


def _rows_of_copies(copies: np.ndarray, piece: Piece) -> np.ndarray:
    return np.searchsorted(np.cumsum(piece.copies()), copies, side="right")


def _fetch_sample(
    family: Family, rows: PartitionedRows, state: FormulaState, for_start: np.ndarray, for_scales: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray]:
    """The drawn rows, those that show each level, and those that show each nearly constant column vary.

    Also gives their positions in the whole table. Every partition sends its own first rows of each level or rare
    value, and the same choice among those keeps only the first of all.
    """
    drawn, count = np.union1d(for_start, for_scales), rough_fit.ROWS_A_LEVEL
    of_levels = partial(
        pooling.rows_showing_levels,
        rows.reader,
        state,
        count=count,
        is_categorical=family.has_levels and not family.is_binary,
    )
    choices = [partial(_add_chosen_rows, local, of_levels) for local in _split_positions(drawn, rows.sizes)]
    sample, positions = rows.gather(choices)
    kept = _add_chosen_rows(np.searchsorted(positions, drawn), of_levels, Piece(sample))
    sample, positions = sample.iloc[kept], positions[kept]

    coder = _Coder.learn(family, rows, state, sample, must_vary=False)
    values = coder.matrix(sample)[np.searchsorted(positions, np.unique(for_start))]
    usual = np.median(values[:101], axis=0)
    rarely_vary = np.flatnonzero(np.count_nonzero(values != usual, axis=0) < count)
    if not rarely_vary.size:
        return sample, positions
    unusual = partial(_unusual_rows, coder, rarely_vary, usual[rarely_vary])
    more, more_positions = rows.gather([unusual] * len(rows.parts))
    kept = unusual(Piece(more))
    positions, order = np.unique(np.append(positions, more_positions[kept]), return_index=True)
    return rows.concatenate([sample, more.iloc[kept]]).iloc[order], positions


def _add_chosen_rows(rows: np.ndarray, choice: RowChoice, piece: Piece) -> np.ndarray:
    return np.union1d(rows, choice(piece))


def _unusual_rows(coder: _Coder, columns: np.ndarray, usual: np.ndarray, piece: Piece) -> np.ndarray:
    """The first rows in which each of these columns departs from its usual value."""
    rows, step = [np.zeros(0, int)], _BLOCKS_BUILT_AT_ONCE * _block_length(len(coder.design.names), 1)
    for start in range(0, len(piece.table), step):
        departs = coder.matrix(piece.table.iloc[start : start + step])[:, columns] != usual
        rows += [start + np.flatnonzero(column)[: rough_fit.ROWS_A_LEVEL] for column in departs.T]
    return np.unique(np.concatenate(rows))


def _to_blocks(
    coder: _Coder, centre: np.ndarray, scale: np.ndarray, basis: np.ndarray | None, size: int, piece: Piece
) -> Partition:
    """Code and standardise a partition's rows, in blocks of this size."""
    blocks, copies, step = [], piece.copies(), _BLOCKS_BUILT_AT_ONCE * size
    for start in range(0, len(piece.table), step):
        built, y = coder.code(piece.table.iloc[start : start + step])
        x = design_matrix.standard_matrix(built.x, centre, scale, basis).T
        blocks += Block(x, y, built.offset, built.known, copies[start : start + step]).cut(size)
    return Partition(blocks, piece.table.index)


def _gram_and_extremes(partition: Partition) -> tuple[np.ndarray | int, list[Block]]:
    gram = sum(block.x * block.frequency @ block.x.T for block in partition.blocks)
    return gram, [_extreme_rows(partition.blocks)] if partition.blocks else []


def _extreme_rows(blocks: list[Block]) -> Block:
    """The rows of these blocks with the least and the greatest responses."""

    def extremes_of(block: Block) -> Block:
        present = np.flatnonzero(block.frequency)
        rows = present[widening.extreme_rows(block.y[present])]
        return jax.tree.map(lambda values: values[..., rows], block)

    return extremes_of(
        jax.tree.map(lambda *values: np.concatenate(values, axis=-1), *map(extremes_of, blocks))
    )
