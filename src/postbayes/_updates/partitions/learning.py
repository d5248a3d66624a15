"""What a formula learns from all the partitions: means, scales and knots, and rows that show every level."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from postbayes._data.formulas import factors, functions, transforms
from postbayes._data.formulas.evaluation import Evaluator, FormulaState
from postbayes._data.formulas.factors import Factor
from postbayes._data.formulas.formula import Expansion
from postbayes._data.formulas.syntax import Node
from postbayes._data.formulas.transforms import Sample, Statistic
from postbayes._errors import DataError
from postbayes._models.regression.rough_fit import ROWS_A_LEVEL
from postbayes._objective.robust.reading import first_rows
from postbayes._updates.partitions.parts import Parts
from postbayes._updates.partitions.rows import PartitionedRows, Piece, Reading

_SIGN = np.uint64(1 << 63)


class PooledSample(Sample):
    """A sample whose pieces are partitions of `(values, frequencies)`."""

    def __init__(self, name: str, parts: Parts) -> None:
        self.name, self._parts = name, parts

    def ask(self, question: Statistic) -> list[Any]:
        return [each for each in self._parts.map(partial(_answer, question)) if each is not None]

    def ranked(self, ranks: np.ndarray) -> np.ndarray:
        """Exact, by counting: each pass settles one more byte of every value that is wanted."""
        keys, digits = np.zeros(ranks.shape, np.uint64), np.arange(256, dtype=np.uint64)
        for shift in np.arange(56, -1, -8).astype(np.uint64):
            below = sum(self._sorted.map(partial(_count_below, keys[..., None] + (digits << shift))))
            keys += (np.sum(below <= ranks[..., None], axis=-1) - 1).astype(np.uint64) << shift
        return np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(float)

    @cached_property
    def _sorted(self) -> Parts:
        return self._parts.converted(_in_order, keep=True)


def learn_states(rows: PartitionedRows) -> FormulaState:
    """What each call such as `scale(x)` or `bs(x, 5)` takes from the whole table, the inner calls first."""
    memory = FormulaState(rows.kinds)
    for root in _expressions(_expansion(rows.reading)):
        for node in reversed(list(root.walk())):
            if node.calls(*transforms.TRANSFORMS) and node.text not in memory.states:
                (argument,), options = functions.bind_arguments(node)
                known = FormulaState(rows.kinds, states=dict(memory.states))
                parts = rows.parts.converted(partial(_values, rows.reading, known, argument), keep=True)
                memory.states[node.text] = transforms.learn_state(
                    node.value, PooledSample(node.text, parts), options
                )
    return memory


def witnesses(reading: Reading, memory: FormulaState, is_categorical: bool, piece: Piece) -> np.ndarray:
    """The first rows of every level and of every cell of crossed factors.

    A formula that learns from such rows of all partitions finds the levels and the faults of the whole table.
    `is_categorical` says that a numeric response holds labels.
    """
    evaluator, expansion = _evaluator(reading, memory, piece), _expansion(reading)
    with np.errstate(all="ignore"):
        levels = {each: evaluator.own_levels(each) for each in expansion.right.fixed.variables}
        found = [evaluator.own_levels(expansion.left.value, of_numbers=is_categorical)]
    for node, factor in [*levels.items(), (expansion.left.value, found[0])]:
        if factor is not None and len(factor.present()) > factors.MAX_LEVELS:
            raise DataError(
                f'"{node.name}" has over {factors.MAX_LEVELS:,} levels, which is the limit. Merge them or leave it out.'
            )
    for term in expansion.right.fixed.terms:
        crossed = [factor for each in term if (factor := levels[each]) is not None]
        found.append(factors.cross(crossed, "") if crossed else None)
    # Labels that are only compared, as in I(g == "a"), must be seen too, but one row of each will do.
    compared = [
        Factor.of(evaluator.columns[name], name)
        for name, kind in memory.kinds.items()
        if kind == "category" and not any(each.kind == "name" and each.value == name for each in levels)
    ]
    firsts = [first_rows(each.codes, ROWS_A_LEVEL) for each in found if each is not None]
    return np.unique(np.concatenate([[0], *firsts, *(first_rows(each.codes, 1) for each in compared)]))


def _expansion(reading: Reading) -> Expansion:
    return reading.formula.expand(reading.names, exclude=reading.reserved)


def _expressions(expansion: Expansion) -> Iterator[Node]:
    yield from expansion.left.parts
    yield from (offset.parts[0] for offset in expansion.right.offsets)
    yield from expansion.right.fixed.variables


def _evaluator(reading: Reading, memory: FormulaState, piece: Piece) -> Evaluator:
    return Evaluator(reading.columns(piece.table), memory, learning=False)


def _values(reading: Reading, memory: FormulaState, node: Node, piece: Piece) -> tuple[np.ndarray, Any]:
    if not len(piece.table):
        return np.zeros(0), None
    with np.errstate(all="ignore"):
        return np.array(_evaluator(reading, memory, piece).numbers(node)), piece.frequency


def _answer(question: Statistic, part: tuple[np.ndarray, Any]) -> Any:
    with np.errstate(all="ignore"):
        return question(*part) if len(part[0]) else None


def _in_order(part: tuple[np.ndarray, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers that sort as the values do, and how many copies lie before each."""
    bits = part[0].view(np.uint64)
    keys = np.where(bits & _SIGN, ~bits, bits | _SIGN)
    order = np.argsort(keys)
    return keys[order], np.append(0, np.cumsum(np.ones(len(keys)) if part[1] is None else part[1][order]))


def _count_below(probes: np.ndarray, part: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    return part[1][np.searchsorted(part[0], probes)]
