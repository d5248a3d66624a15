"""Code terms as columns, with treatment contrasts, and fill the matrix."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from postbayes._errors import DataError
from postbayes._formulas import functions, limits
from postbayes._formulas.columns import Columns
from postbayes._formulas.factors import Factor
from postbayes._formulas.syntax import Node
from postbayes._formulas.terms import Term, Terms
from postbayes._tables.scanning import threaded

Values = Mapping[Node, np.ndarray | Factor]
Block = tuple[tuple[Node, int], ...]
"""Variables whose columns are multiplied out, each with the first level that it codes (0 or 1)."""

_PARAMETER_NAMES = ("Intercept", "sigma", "nu", "shape", "size")
_CELLS_AT_ONCE = 2**19


class Coding:
    """The columns that a sum of terms makes, without the intercept's.

    A factor loses its first level wherever earlier terms already span it, so the columns are independent.

    Attributes:
        names: One for each column.
    """

    def __init__(self, terms: Terms, values: Values) -> None:
        self._terms = terms
        self._blocks: list[Block] = []
        spanned: dict[frozenset[Node], set[frozenset[Node]]] = {}
        if terms.intercept:
            spanned[frozenset()] = {frozenset()}
        columns = 0
        for term in terms.terms:
            factors = _factors(term, values)
            # The term and those before it span all its cells, so this is a lower bound.
            limits.check_size(0, math.prod(_count(values[variable]) for variable in term) - 1)
            for starts in _new_parts(factors, spanned.setdefault(frozenset(term) - set(factors), set())):
                block = tuple(
                    (each, starts.get(each, 0)) for each in term if each in starts or each not in factors
                )
                self._blocks.append(block)
                columns += math.prod(_count(values[variable]) - start for variable, start in block)
            limits.check_size(0, columns)
        self.names = self._names(values)

    def matrix(self, values: Values, columns: Columns, *, learning: bool, ones: bool = False) -> np.ndarray:
        """The matrix for these rows, with contiguous columns, after a column of ones if asked for."""
        rows, width = columns.rows, len(self.names)
        limits.check_size(rows, width)
        if learning:
            self._check_cells(values)
        out = np.empty((ones + width, rows)).T
        out[:, :ones] = 1
        step = max(_CELLS_AT_ONCE // max(width, 1), 512)

        @np.errstate(all="ignore")  # overflow is found and named below
        def fill(first: int) -> tuple[np.ndarray, np.ndarray]:
            chunk, filled = slice(first, first + step), ones
            for block in self._blocks:
                product = _product(block, values, chunk)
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

    def _check_cells(self, values: Values) -> None:
        for crossed in dict.fromkeys(tuple(_factors(term, values)) for term in self._terms.terms):
            if len(crossed) < 2:
                continue
            factors = [value for each in crossed if isinstance(value := values[each], Factor)]
            shape = tuple(len(factor.levels) for factor in factors)
            cells = np.ravel_multi_index([factor.codes for factor in factors], shape)
            empty = np.flatnonzero(np.bincount(cells, minlength=math.prod(shape)) == 0)
            if empty.size:
                cell = zip(crossed, factors, np.unravel_index(empty[0], shape), strict=True)
                example = " and ".join(f'{each.name} = "{factor.levels[at]}"' for each, factor, at in cell)
                texts = [each.text for each in crossed]
                raise DataError(
                    f"No row has {example} ({empty.size:,} of {math.prod(shape):,} combinations are empty), "
                    f'so "{":".join(each.name for each in crossed)}" cannot be estimated. Use '
                    f"interaction({', '.join(texts)}) instead of these factors, to keep the combinations "
                    f"that occur, or the group term (1|{':'.join(texts)})."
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
