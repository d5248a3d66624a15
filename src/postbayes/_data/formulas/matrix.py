"""Code terms as columns, with treatment contrasts, and fill the matrix."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from postbayes._data.formulas import cells, functions, limits
from postbayes._data.formulas.cells import EmptyCells
from postbayes._data.formulas.columns import Columns
from postbayes._data.formulas.factors import Factor
from postbayes._data.formulas.syntax import Node
from postbayes._data.formulas.terms import Term, Terms
from postbayes._data.tables.scanning import threaded
from postbayes._errors import DataError

Values = Mapping[Node, np.ndarray | Factor]
Block = tuple[tuple[Node, int], ...]
"""Variables whose columns are multiplied out, each with the first level that it codes (0 or 1)."""

_PARAMETER_NAMES = ("Intercept", "sigma", "nu", "shape", "size")
_CELLS_AT_ONCE = 2**19


class Coding:
    """The columns that a sum of terms makes, without the intercept's.

    A factor loses its first level wherever earlier terms already span it, so the columns are independent. If
    crossed factors have empty cells, then as in R each column that those before it span on the other cells is left out.

    Attributes:
        names: One for each column.
        left_out: The names of those that empty cells leave without an estimate.
        empty: The empty cells of each crossing that has any.
    """

    def __init__(
        self, terms: Terms, values: Values, empty: dict[str, tuple[int, ...]], *, learning: bool
    ) -> None:
        """`empty` is `Memory.empty_cells`, which is filled when learning and otherwise followed."""
        self._terms = terms
        self._blocks: list[Block] = []
        self.empty: dict[tuple[Node, ...], EmptyCells] = {}
        spanned: dict[frozenset[Node], set[frozenset[Node]]] = {}
        if terms.intercept:
            spanned[frozenset()] = {frozenset()}
        columns, is_kept = 0, [np.zeros(0, dtype=bool)]
        for term in terms.terms:
            factors = _factors(term, values)
            # The term and those before it span all its cells, so this is a lower bound.
            limits.check_size(0, math.prod(_count(values[variable]) for variable in term) - 1)
            parts = spanned.setdefault(frozenset(term) - set(factors), set())
            earlier = [part for part in parts if part <= set(factors)]
            blocks = [
                tuple((each, starts.get(each, 0)) for each in term if each in starts or each not in factors)
                for starts in _new_parts(factors, parts)
            ]
            width = sum(math.prod(_count(values[each]) - start for each, start in block) for block in blocks)
            columns += width
            limits.check_size(0, columns)
            self._blocks += blocks
            found = _empty_cells(factors, values, empty, learning)
            if found is not None:
                self.empty[tuple(factors)] = found
            if found is None or not blocks:
                is_kept.append(np.ones(width, dtype=bool))
            else:
                is_kept.append(
                    _are_estimable(blocks, earlier, dict(zip(factors, found.filled(), strict=True)), values)
                )
        self._is_kept = np.concatenate(is_kept)
        names = self._names(values)
        self.names = tuple(itertools.compress(names, self._is_kept))
        self.left_out = tuple(itertools.compress(names, ~self._is_kept))

    def matrix(self, values: Values, columns: Columns, *, learning: bool, ones: bool = False) -> np.ndarray:
        """The matrix for these rows, with contiguous columns, after a column of ones if asked for."""
        rows, width = columns.rows, len(self.names)
        limits.check_size(rows, width)
        self._check_cells(values, columns)
        out = np.empty((ones + width, rows)).T
        out[:, :ones] = 1
        step = max(_CELLS_AT_ONCE // max(width, 1), 512)

        @np.errstate(all="ignore")  # overflow is found and named below
        def fill(first: int) -> tuple[np.ndarray, np.ndarray]:
            chunk, filled, made = slice(first, first + step), ones, 0
            for block in self._blocks:
                product = _product(block, values, chunk)
                is_kept = self._is_kept[made : made + len(product)]
                made += len(product)
                if self.left_out:
                    product = product[is_kept]
                out.T[filled : filled + len(product), chunk] = product
                filled += len(product)
            return out.T[ones:, chunk].min(axis=1), out.T[ones:, chunk].max(axis=1)

        ends = np.reshape(threaded(fill, range(0, rows, step)), (-(-rows // step), 2, width))
        low, high = ends[:, 0].min(axis=0, initial=np.inf), ends[:, 1].max(axis=0, initial=-np.inf)
        for index in np.flatnonzero(~(np.isfinite(low) & np.isfinite(high)))[: min(rows, 1)]:
            where = columns.where(~np.isfinite(out[:, ones + index]))
            raise DataError(f'"{self.names[index]}" overflows in {where}. Rescale its columns.')
        if learning:
            self._check_variation(low, high)
        return out

    def _names(self, values: Values) -> tuple[str, ...]:
        spelling = {variable: variable for variable in self._terms.variables}
        names, is_column = [], []
        for block in self._blocks:
            labels = [_labels(spelling[variable], values[variable], start) for variable, start in block]
            names += [":".join(reversed(each)) for each in itertools.product(*reversed(labels))]
            (variable, _), *others = block
            plain = not others and variable.kind == "name" and not isinstance(values[variable], Factor)
            is_column += [plain] * (len(names) - len(is_column))
        taken = Counter([*names, *_PARAMETER_NAMES])
        names = [
            f"`{name}`" if plain and (taken[name] > 1 or "|" in name) else name
            for name, plain in zip(names, is_column, strict=True)
        ]
        for name, count in Counter(names).items():
            if count > 1:
                raise DataError(
                    f'Two coefficients would both be called "{name}". Rename a column or a level.'
                )
        return tuple(names)

    def in_empty_cells(self, values: Values, rows: int) -> np.ndarray:
        """Whether each row has a combination of levels that no fitted row had."""
        found = np.zeros(rows, dtype=bool)
        for crossed, empty in self.empty.items():
            found |= empty.holds(_as_factors(crossed, values))
        return found

    def _check_cells(self, values: Values, columns: Columns) -> None:
        for crossed, empty in self.empty.items():
            factors = _as_factors(crossed, values)
            is_faulty = empty.holds(factors)
            if is_faulty.any():
                cell = cells.in_words(empty.cell(factor.codes[is_faulty.argmax()] for factor in factors))
                raise DataError(
                    f"No fitted row has {cell}, so the fit says nothing of that combination. Empty combinations "
                    f"are in {columns.where(is_faulty)}. To reach them, fit these factors without their "
                    f"interaction, or with the group term (1|{':'.join(each.text for each in crossed)})."
                )

    def _check_variation(self, low: np.ndarray, high: np.ndarray) -> None:
        constant = high - low <= 4 * np.finfo(float).eps * np.abs(high)
        for index in np.flatnonzero(constant if self._terms.intercept else constant & (high == 0))[:1]:
            raise DataError(
                f'"{self.names[index]}" is {high[index]:g} in every row, so its effect cannot be estimated. '
                "Leave it out of the formula."
            )


def _factors(term: Term, values: Values) -> list[Node]:
    return [variable for variable in term if isinstance(values[variable], Factor)]


def _as_factors(variables: Sequence[Node], values: Values) -> list[Factor]:
    return [value for each in variables if isinstance(value := values[each], Factor)]


def _empty_cells(
    crossed: list[Node], values: Values, known: dict[str, tuple[int, ...]], learning: bool
) -> EmptyCells | None:
    """The empty cells of a term's factors, if it has any. When learning, they are added to those `known`."""
    factors, key = _as_factors(crossed, values), ":".join(each.text for each in crossed)
    if learning and len(crossed) > 1:
        positions = cells.empty_positions(factors)
        known |= {key: positions} if positions else {}
    if key not in known:
        return None
    return EmptyCells(
        tuple(each.name for each in crossed), tuple(each.levels for each in factors), known[key]
    )


def _are_estimable(
    blocks: list[Block], earlier: list[frozenset[Node]], filled: dict[Node, Factor], values: Values
) -> np.ndarray:
    """Which of a term's columns add to the span of those before them, on the cells that have rows.

    `earlier` has the sets of its factors whose contrasts other terms span. `filled` has one row for each cell.
    """
    count = len(next(iter(filled.values())).codes)

    def on_cells(block: Block) -> np.ndarray:
        factors = tuple((each, start) for each, start in block if each in filled)
        return _product(factors, filled, slice(None)) if factors else np.ones((1, count), dtype=bool)

    before = [on_cells(tuple((each, 1) for each in part)) for part in earlier]
    own = [on_cells(block) for block in blocks]
    is_new = cells.are_independent(np.vstack([*before, *own]))[sum(map(len, before)) :]

    # A numeric variable repeats the verdict for each of its columns. The first variable changes fastest.
    found = []
    for block, verdicts in zip(
        blocks, np.split(is_new, np.cumsum([len(each) for each in own])[:-1]), strict=True
    ):
        sizes = [_count(values[each]) - start for each, start in block]
        shape = [size if each in filled else 1 for size, (each, _) in zip(sizes, block, strict=True)]
        found.append(np.broadcast_to(verdicts.reshape(shape[::-1]), sizes[::-1]).ravel())
    return np.concatenate(found)


def _count(value: np.ndarray | Factor) -> int:
    return len(value.levels if isinstance(value, Factor) else value)


def _new_parts(factors: list[Node], spanned: set[frozenset[Node]]) -> Iterator[dict[Node, int]]:
    """Code the part of a term that is not yet spanned, and mark it as spanned.

    The cells of `a:b` are the sum of four parts: a constant, the contrasts of a, those of b, and their
    products. Two parts that differ in one factor join into one that codes all of that factor's levels.
    """
    parts: set[frozenset[tuple[Node, int]]] = set()
    waiting = [frozenset(factors)]
    while waiting:
        if (subset := waiting.pop()) not in spanned:
            spanned.add(subset)
            parts.add(frozenset((factor, 1) for factor in subset))
            waiting += [subset - {factor} for factor in subset]
    for factor in reversed(factors):
        for part in [part for part in parts if (factor, 1) in part]:
            if (without := part - {(factor, 1)}) in parts:
                parts -= {part, without}
                parts.add(without | {(factor, 0)})
    yield from sorted(map(dict, parts), key=lambda part: (len(part), [each not in part for each in factors]))


def _labels(variable: Node, value: np.ndarray | Factor, start: int) -> list[str]:
    if isinstance(value, Factor):
        return [f"{variable.name}[{'T.' * start}{level}]" for level in value.levels[start:]]
    if variable.calls(*functions.BASES):
        return [f"{variable.name}[{index + 1}]" for index in range(len(value))]
    return [variable.name]


def _product(block: Block, values: Values, rows: slice) -> np.ndarray:
    """A block's columns for some rows, shaped (columns, rows). The first variable changes fastest."""
    product = np.empty(0)
    for variable, start in block:
        value = values[variable]
        if isinstance(value, Factor):
            part = value.codes[rows] == np.arange(start, len(value.levels), dtype=np.int16)[:, None]
        else:
            part = value[:, rows]
        product = (part[:, None] * product).reshape(-1, part.shape[1]) if product.size else part
    return product
