"""What a formula learns from all the partitions: means, scales and knots, and rows that show every level."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from postbayes._data.formulas import factors, functions, transforms
from postbayes._data.formulas.evaluation import Evaluator, FormulaState
from postbayes._data.formulas.factors import Factor
from postbayes._data.formulas.syntax import Node
from postbayes._data.formulas.transforms import Sample, Statistic
from postbayes._data.partitions.parts import Parts
from postbayes._data.partitions.rows import ColumnReader, PartitionedRows, Piece
from postbayes._data.rows import first_rows
from postbayes._errors import DataError

_SIGN_BIT = np.uint64(1 << 63)

_Values = tuple[np.ndarray, np.ndarray | None]
"""One partition's values of an expression, and their frequencies if there are any."""

_SortedKeys = tuple[np.ndarray, np.ndarray]
"""Sorted whole numbers that are in the order of some values, and how many copies lie before each."""


class PooledSample(Sample):
    """A sample whose pieces are partitions."""

    def __init__(self, name: str, parts: Parts[_Values]) -> None:
        self.name, self._parts = name, parts

    def map_pieces(self, question: Statistic) -> list[Any]:
        return [answer for answer in self._parts.map(partial(_statistic_of, question)) if answer is not None]

    def order_statistics(self, ranks: np.ndarray) -> np.ndarray:
        """The exact order statistics, by radix selection: each pass settles one more byte of every value."""
        keys, digits = np.zeros(ranks.shape, np.uint64), np.arange(256, dtype=np.uint64)
        for shift in np.arange(56, -1, -8).astype(np.uint64):
            below = sum(self._sorted_keys.map(partial(_count_below, keys[..., None] + (digits << shift))))
            keys += (np.sum(below <= ranks[..., None], axis=-1) - 1).astype(np.uint64) << shift
        return np.where(keys & _SIGN_BIT, keys ^ _SIGN_BIT, ~keys).view(float)

    @cached_property
    def _sorted_keys(self) -> Parts[_SortedKeys]:
        return self._parts.convert(_sort_keys, keep=True)


def _statistic_of(statistic: Statistic, part: _Values) -> object:
    with np.errstate(all="ignore"):
        return statistic(*part) if len(part[0]) else None


def _sort_keys(part: _Values) -> _SortedKeys:
    values, frequency = part
    bits = values.view(np.uint64)
    keys = np.where(bits & _SIGN_BIT, ~bits, bits | _SIGN_BIT)
    order = np.argsort(keys)
    copies = np.ones(len(keys)) if frequency is None else frequency[order]
    return keys[order], np.append(0, np.cumsum(copies))


def _count_below(probes: np.ndarray, part: _SortedKeys) -> np.ndarray:
    keys, copies_before = part
    return copies_before[np.searchsorted(keys, probes)]


def learn_states(rows: PartitionedRows) -> FormulaState:
    """Learn what each call such as `scale(x)` or `bs(x, 5)` takes from the whole table, the inner calls first."""
    state, expansion = FormulaState(rows.kinds), rows.reader.expansion
    offsets = [offset.parts[0] for offset in expansion.right.offsets]
    for root in [*expansion.left.expressions, *offsets, *expansion.right.fixed.variables]:
        for node in reversed(list(root.walk())):
            if node.calls(*transforms.TRANSFORMS) and node.text not in state.states:
                (argument,), options = functions.bind_arguments(node)
                so_far = FormulaState(rows.kinds, states=dict(state.states))
                values = rows.parts.convert(partial(_evaluate, rows.reader, so_far, argument), keep=True)
                sample = PooledSample(node.text, values)
                state.states[node.text] = transforms.learn_state(node.value, sample, options)
    return state


def _evaluate(reader: ColumnReader, state: FormulaState, node: Node, piece: Piece) -> _Values:
    if not len(piece.table):
        return np.zeros(0), None
    with np.errstate(all="ignore"):
        evaluator = Evaluator(reader.read(piece.table), state, learning=False)
        return np.array(evaluator.numbers(node)), piece.frequency


def rows_showing_levels(
    reader: ColumnReader, state: FormulaState, piece: Piece, *, count: int, is_categorical: bool
) -> np.ndarray:
    """The first `count` rows of every level, and of every cell of crossed factors.

    A formula that learns from such rows of all partitions finds the levels and the faults of the whole table.
    `is_categorical` says that a numeric response holds labels.
    """
    evaluator, expansion = Evaluator(reader.read(piece.table), state, learning=False), reader.expansion
    with np.errstate(all="ignore"):
        predictors = {node: evaluator.observed_factor(node) for node in expansion.right.fixed.variables}
        response = evaluator.observed_factor(expansion.left.value, of_numbers=is_categorical)
    for node, factor in [*predictors.items(), (expansion.left.value, response)]:
        if factor is not None and len(factor.present()) > factors.MAX_LEVELS:
            raise DataError(
                f'"{node.name}" has over {factors.MAX_LEVELS:,} levels, which is the limit. Merge them or leave it out.'
            )

    rows = [np.zeros(1, int)] if response is None else [first_rows(response.codes, count)]
    censoring = expansion.left.censoring
    if censoring is not None and censoring.status is not None:  # Its values decide the coding of events.
        status = evaluator.observed_factor(censoring.status, of_numbers=True)
        rows += [] if status is None else [first_rows(status.codes, count)]
    for term in expansion.right.fixed.terms:
        crossed = [factor for factor in map(predictors.get, term) if factor is not None]
        if crossed:
            rows.append(first_rows(factors.cross(crossed, "").codes, count))

    # Labels that are only compared, as in I(g == "a"), must be seen too, but one row of each will do.
    plain_names = {node.value for node in predictors if node.kind == "name"}
    for name, kind in state.kinds.items():
        if kind == "category" and name not in plain_names:
            rows.append(first_rows(Factor.of(evaluator.columns[name], name).codes, 1))
    return np.unique(np.concatenate(rows))
