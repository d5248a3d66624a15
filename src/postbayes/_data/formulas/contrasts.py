"""Code terms as columns, with treatment contrasts, and fill the design matrix.

A factor loses its first level wherever earlier terms already span it, so the columns are independent. If crossed
factors have empty cells, then as in R each column that those before it span on the other cells is left out.
"""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from postbayes._data.formulas.evaluation import Columns, Variable
from postbayes._data.formulas.factors import Factor
from postbayes._data.formulas.functions import BASES, bind_arguments
from postbayes._data.formulas.smooths import SMOOTH
from postbayes._data.formulas.syntax import Node
from postbayes._data.formulas.terms import Term, Terms
from postbayes._data.threads import map_in_threads
from postbayes._errors import DataError, plural

MAX_COLUMNS = 10_000
MAX_CELLS = 500_000_000

_PARAMETER_NAMES = ("Intercept", "sigma", "nu", "shape", "size")
_CELLS_IN_A_CHUNK = 2**19

Values = Mapping[Node, Variable]
"""The value of each variable: a factor, or numbers of shape (columns, rows)."""


class _Coded(NamedTuple):
    """A variable as it enters a product. A factor that drops its first level gives contrasts."""

    variable: Node
    drops_first: bool

    def width(self, values: Values) -> int:
        """The number of columns that the variable contributes."""
        value = values[self.variable]
        return len(value.levels) - int(self.drops_first) if isinstance(value, Factor) else len(value)


_Block = tuple[_Coded, ...]
"""Variables whose columns are multiplied out, with the first variable changing fastest."""


class SmoothTerm(NamedTuple):
    """One curve with a penalty of its own.

    Attributes:
        name: Such as `s(x)` or `s(x):g[a]`.
        columns: The names of its columns.
        argument: What it is a function of.
    """

    name: str
    columns: tuple[str, ...]
    argument: Node

    @property
    def penalised(self) -> tuple[str, ...]:
        """All the columns but the first, which is the straight line."""
        return self.columns[1:]


def check_size(rows: int, columns: int) -> None:
    """Refuse a design matrix that is too large, before it is allocated."""
    if columns > MAX_COLUMNS:
        raise DataError(
            f"The formula makes at least {columns:,} columns, and the limit is {MAX_COLUMNS:,}. Use fewer "
            "interactions, or a group term such as (1|g) for a factor with many levels."
        )
    if rows * columns > MAX_CELLS:
        raise DataError(
            f"The design matrix would have {plural(rows, 'row')} and at least {plural(columns, 'column')}, "
            f"and the limit is {MAX_CELLS:,} cells. Use fewer terms or rows, a group term such as (1|g) for a "
            "factor with many levels, or frequency= for rows that repeat."
        )


@dataclass(frozen=True)
class EmptyCells:
    """The combinations of some crossed factors that no fitted row has.

    Attributes:
        variables: The factors.
        levels: The levels of each factor.
        positions: The positions of the empty cells among all the cells, with the last factor changing fastest.
    """

    variables: tuple[Node, ...]
    levels: tuple[tuple[str, ...], ...]
    positions: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of levels of each factor."""
        return tuple(map(len, self.levels))

    def contains(self, values: Values) -> np.ndarray:
        """Whether each row lies in an empty cell."""
        factors = _factors_among(self.variables, values)
        return np.isin(_cell_of_each_row(factors.values()), self.positions)

    def filled_cells(self) -> dict[Node, Factor]:
        """The factors on a table that has one row for each cell that is not empty."""
        filled = np.setdiff1d(np.arange(math.prod(self.shape)), self.positions)
        factors = map(Factor, np.unravel_index(filled, self.shape), self.levels)
        return dict(zip(self.variables, factors, strict=True))

    def cell(self, codes: Iterable[int]) -> dict[str, str]:
        """The level of each factor, by its name, in the cell with these codes."""
        return {
            variable.name: levels[code]
            for variable, levels, code in zip(self.variables, self.levels, codes, strict=True)
        }

    def cells(self) -> list[dict[str, str]]:
        """The levels of each empty cell."""
        codes_by_cell = np.transpose(np.unravel_index(self.positions, self.shape)).tolist()
        return [self.cell(codes) for codes in codes_by_cell]


def describe_empty_cells(crossings: Iterable[EmptyCells], most: int = 4) -> str:
    """Put the first few empty cells into words, without any that lie within an empty cell of fewer factors."""
    listed: list[dict[str, str]] = []
    for crossing in sorted(crossings, key=lambda crossing: len(crossing.variables)):
        for cell in crossing.cells():
            if not any(wider.items() <= cell.items() for wider in listed):
                listed.append(cell)
            if len(listed) > most:
                return ", or ".join([*map(_describe_cell, listed[:most]), "certain other combinations"])
    return ", or ".join(map(_describe_cell, listed))


def _describe_cell(cell: Mapping[str, str]) -> str:
    """Put a cell into words, as in `site = "north" and arm = "drug"`."""
    return " and ".join(f'{name} = "{level}"' for name, level in cell.items())


class Coding:
    """The columns that a sum of terms makes, without the intercept's.

    Args:
        terms: The sum.
        values: Its variables on some rows.
        empty_positions: `FormulaState.empty_cells`, which is filled when learning and otherwise followed.
        learning: Whether these are the fitted rows.

    Attributes:
        names: The name of each column.
        left_out: The names of the columns that empty cells leave without an estimate.
        empty_cells: The empty cells of each crossing of factors that has any.
        interactions: The names of the columns of each term that multiplies a factor by something.
        smooths: The penalised curves.
    """

    def __init__(
        self, terms: Terms, values: Values, empty_positions: dict[str, tuple[int, ...]], *, learning: bool
    ) -> None:
        self._terms = terms
        self._blocks: list[_Block] = []
        self.empty_cells: dict[tuple[Node, ...], EmptyCells] = {}

        # For each set of numeric variables, the sets of factors whose contrasts they have been multiplied by.
        spanned: dict[frozenset[Node], set[frozenset[Node]]] = {}
        if terms.intercept:
            spanned[frozenset()] = {frozenset()}
        is_kept: list[bool] = []
        interactions: list[slice] = []
        for term in terms.terms:
            # The term and those before it span all its cells, so this is a lower bound.
            check_size(0, _block_width(tuple(_Coded(variable, False) for variable in term), values) - 1)
            factors = _factors_among(term, values)
            spanned_subsets = spanned.setdefault(frozenset(term).difference(factors), set())
            earlier = [subset for subset in spanned_subsets if subset.issubset(factors)]
            blocks = _code_term(term, list(factors), spanned_subsets)
            width = sum(_block_width(block, values) for block in blocks)
            check_size(0, len(is_kept) + width)
            self._blocks += blocks
            if factors and len(term) > 1:
                interactions.append(slice(len(is_kept), len(is_kept) + width))

            empty = _find_empty_cells(factors, empty_positions, learning=learning)
            if empty is None:
                is_kept += [True] * width
            else:
                self.empty_cells[empty.variables] = empty
                is_kept += _are_estimable(blocks, earlier, empty.filled_cells(), values)

        self._is_kept = np.array(is_kept, dtype=bool)
        names = self._name_columns(values)
        self.names = tuple(itertools.compress(names, self._is_kept))
        self.left_out = tuple(itertools.compress(names, ~self._is_kept))
        self.interactions = [tuple(itertools.compress(names[span], is_kept[span])) for span in interactions]
        self.smooths = tuple(term for term in self._find_smooths(values) if term.columns[0] in self.names)

    def without(self, names: Sequence[str]) -> Self:
        """The coding without these columns."""
        coding = copy.copy(self)
        coding.names = tuple(name for name in self.names if name not in names)
        coding._is_kept = self._is_kept.copy()
        coding._is_kept[self._is_kept] = [name not in names for name in self.names]
        return coding

    def matrix(
        self, values: Values, columns: Columns, *, must_vary: bool, with_intercept: bool = False
    ) -> np.ndarray:
        """Build the matrix of these rows, of shape (rows, columns) and with contiguous columns.

        Args:
            values: The variables on these rows.
            columns: The table that they come from.
            must_vary: Whether to refuse a column that is constant.
            with_intercept: Whether to put a column of ones first.
        """
        check_size(columns.rows, len(self.names))
        self._check_no_empty_cells(values, columns)
        first = int(with_intercept)
        transposed = np.empty((first + len(self.names), columns.rows))
        transposed[:first] = 1
        if columns.rows:
            low, high = self._fill(transposed[first:], values)
            overflowing = np.flatnonzero(~(np.isfinite(low) & np.isfinite(high)))
            if overflowing.size:
                where = columns.describe_rows(~np.isfinite(transposed[first + overflowing[0]]))
                raise DataError(f'"{self.names[overflowing[0]]}" overflows in {where}. Rescale its columns.')
            if must_vary:
                self._check_variation(low, high)
        return transposed.T

    def in_empty_cells(self, values: Values, rows: int) -> np.ndarray:
        """Whether each row has a combination of levels that no fitted row had."""
        is_in_empty_cell = np.zeros(rows, dtype=bool)
        for empty in self.empty_cells.values():
            is_in_empty_cell |= empty.contains(values)
        return is_in_empty_cell

    def _fill(self, out: np.ndarray, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """Fill `out`, of shape (columns, rows), and return the smallest and largest value of each column.

        The rows are taken in chunks, so that each is still in the processor's cache for its minimum and maximum.
        """
        width, rows = out.shape
        chunk_rows = max(_CELLS_IN_A_CHUNK // max(width, 1), 512)

        @np.errstate(all="ignore")  # The caller finds overflow, and names it.
        def fill_chunk(first_row: int) -> tuple[np.ndarray, np.ndarray]:
            chunk = slice(first_row, first_row + chunk_rows)
            made = written = 0
            for block in self._blocks:
                product = _block_columns(block, values, chunk)
                is_kept = self._is_kept[made : made + len(product)]
                made += len(product)
                if not is_kept.all():
                    product = product[is_kept]
                out[written : written + len(product), chunk] = product
                written += len(product)
            return out[:, chunk].min(axis=1), out[:, chunk].max(axis=1)

        lows, highs = zip(*map_in_threads(fill_chunk, range(0, rows, chunk_rows)), strict=True)
        return np.min(lows, axis=0), np.max(highs, axis=0)

    def _name_columns(self, values: Values) -> list[str]:
        """Name every column. A table's column keeps its backticks where its bare name would be ambiguous."""
        first_spelling = {variable: variable for variable in self._terms.variables}
        names: list[str] = []
        bare_columns = []
        for block in self._blocks:
            variable = block[0].variable
            if len(block) == 1 and variable.kind == "name" and not isinstance(values[variable], Factor):
                bare_columns.append(len(names))
            labels = [
                _column_labels(first_spelling[variable], values[variable], drops_first)
                for variable, drops_first in block
            ]
            names += [":".join(reversed(parts)) for parts in itertools.product(*reversed(labels))]

        uses = Counter([*names, *_PARAMETER_NAMES])
        for position in bare_columns:
            name = names[position]
            if uses[name] > 1 or "|" in name:
                names[position] = f"`{name}`"
        for name, count in Counter(names).items():
            if count > 1:
                raise DataError(
                    f'Two coefficients would both be called "{name}". Rename a column or a level.'
                )
        return names

    def _find_smooths(self, values: Values) -> list[SmoothTerm]:
        """A curve for each column of whatever multiplies a smooth."""
        first_spelling = {variable: variable for variable in self._terms.variables}
        smooths = []
        for block in self._blocks:
            position = next((i for i, coded in enumerate(block) if coded.variable.calls(SMOOTH)), None)
            if position is None:
                continue
            labels = [_column_labels(first_spelling[node], values[node], drops) for node, drops in block]
            call = first_spelling[block[position].variable]
            own, labels[position] = labels[position], [call.name]
            for parts in itertools.product(*labels):
                columns = (":".join([*parts[:position], label, *parts[position + 1 :]]) for label in own)
                smooths.append(SmoothTerm(":".join(parts), tuple(columns), bind_arguments(call)[0][0]))
        return smooths

    def _check_no_empty_cells(self, values: Values, columns: Columns) -> None:
        for empty in self.empty_cells.values():
            is_faulty = empty.contains(values)
            if is_faulty.any():
                factors = _factors_among(empty.variables, values).values()
                cell = empty.cell(factor.codes[is_faulty.argmax()] for factor in factors)
                raise DataError(
                    f"No fitted row has {_describe_cell(cell)}, so the fit says nothing of that combination. "
                    f"Empty combinations are in {columns.describe_rows(is_faulty)}. To reach them, fit these "
                    f"factors without their interaction, or with the group term (1|{_crossing_text(empty.variables)})."
                )

    def _check_variation(self, low: np.ndarray, high: np.ndarray) -> None:
        """Refuse a constant column beside an intercept, and a column of zeros in any case."""
        is_redundant = high - low <= 4 * np.finfo(float).eps * np.abs(high)
        if not self._terms.intercept:
            is_redundant &= high == 0
        if is_redundant.any():
            column = int(is_redundant.argmax())
            raise DataError(
                f'"{self.names[column]}" is {high[column]:g} in every row, so its effect cannot be estimated. '
                "Leave it out of the formula."
            )


def _code_term(term: Term, factors: list[Node], spanned: set[frozenset[Node]]) -> list[_Block]:
    """Code the part of a term that is not yet spanned, and add that part to `spanned`.

    The cells of `a:b` are the sum of four parts, one for each subset of the factors: a constant, the contrasts
    of a, those of b, and their products. Two parts that differ in one factor join into one that codes all of
    that factor's levels.
    """
    parts: set[frozenset[_Coded]] = set()
    stack = [frozenset(factors)]
    while stack:
        subset = stack.pop()
        if subset not in spanned:
            spanned.add(subset)
            parts.add(frozenset(_Coded(factor, drops_first=True) for factor in subset))
            stack += [subset - {factor} for factor in subset]

    for factor in reversed(factors):
        contrasts, all_levels = _Coded(factor, drops_first=True), _Coded(factor, drops_first=False)
        for part in [part for part in parts if contrasts in part]:
            without = part - {contrasts}
            if without in parts:
                parts -= {part, without}
                parts.add(without | {all_levels})

    # Parts of fewer factors come first, and among equals those with the earlier factors.
    codings = [{coded.variable: coded.drops_first for coded in part} for part in parts]
    codings.sort(key=lambda coding: (len(coding), [factor not in coding for factor in factors]))
    blocks = []
    for coding in codings:
        variables = [variable for variable in term if variable in coding or variable not in factors]
        blocks.append(tuple(_Coded(variable, coding.get(variable, False)) for variable in variables))
    return blocks


def _block_width(block: _Block, values: Values) -> int:
    return math.prod(coded.width(values) for coded in block)


def _block_columns(block: _Block, values: Values, rows: slice) -> np.ndarray:
    """Multiply out a block on some rows, to the shape (columns, rows)."""
    product = np.empty(0)
    for variable, drops_first in block:
        value = values[variable]
        if isinstance(value, Factor):
            coded_levels = np.arange(int(drops_first), len(value.levels), dtype=np.int16)
            columns = value.codes[rows] == coded_levels[:, None]
        else:
            columns = value[:, rows]
        product = (columns[:, None] * product).reshape(-1, columns.shape[1]) if product.size else columns
    return product


def _column_labels(variable: Node, value: Variable, drops_first: bool) -> list[str]:
    """The names of one variable's columns."""
    if isinstance(value, Factor) and drops_first:
        return [f"{variable.name}[T.{level}]" for level in value.levels[1:]]
    if isinstance(value, Factor):
        return [f"{variable.name}[{level}]" for level in value.levels]
    if variable.calls(*BASES):
        return [f"{variable.name}[{number}]" for number in range(1, len(value) + 1)]
    return [variable.name]


def _factors_among(variables: Sequence[Node], values: Values) -> dict[Node, Factor]:
    """The variables that are factors, with their values."""
    pairs = [(variable, values[variable]) for variable in variables]
    return {variable: value for variable, value in pairs if isinstance(value, Factor)}


def _crossing_text(variables: Iterable[Node]) -> str:
    return ":".join(variable.text for variable in variables)


def _cell_of_each_row(factors: Iterable[Factor]) -> np.ndarray:
    """The position of each row's cell among all the cells, with the last factor changing fastest."""
    factors = list(factors)
    shape = [len(factor.levels) for factor in factors]
    return np.ravel_multi_index([factor.codes for factor in factors], shape)


def _find_empty_cells(
    factors: dict[Node, Factor], empty_positions: dict[str, tuple[int, ...]], *, learning: bool
) -> EmptyCells | None:
    """The empty cells of a term's factors, if there are any. When learning, they are added to the positions."""
    key = _crossing_text(factors)
    levels = tuple(factor.levels for factor in factors.values())
    if learning and len(factors) > 1:
        counts = np.bincount(_cell_of_each_row(factors.values()), minlength=math.prod(map(len, levels)))
        if not counts.all():
            empty_positions[key] = tuple(np.flatnonzero(counts == 0).tolist())
    if key not in empty_positions:
        return None
    return EmptyCells(tuple(factors), levels, empty_positions[key])


def _are_estimable(
    blocks: list[_Block], earlier: list[frozenset[Node]], filled_cells: dict[Node, Factor], values: Values
) -> list[bool]:
    """Whether each of a term's columns adds to the span of those before it, on the cells that have rows.

    Args:
        blocks: The term's blocks.
        earlier: The subsets of the term's factors whose contrasts other terms span.
        filled_cells: The term's factors, with one row for each cell that is not empty.
        values: All the variables.
    """
    if not blocks:
        return []
    cell_count = len(next(iter(filled_cells.values())).codes)

    def columns_on_cells(block: _Block) -> np.ndarray:
        factors = tuple(coded for coded in block if coded.variable in filled_cells)
        if not factors:
            return np.ones((1, cell_count), dtype=bool)
        return _block_columns(factors, filled_cells, slice(None))

    earlier_blocks = [tuple(_Coded(factor, drops_first=True) for factor in subset) for subset in earlier]
    columns_by_block = [columns_on_cells(block) for block in [*earlier_blocks, *blocks]]
    block_ends = np.cumsum([len(columns) for columns in columns_by_block])
    verdicts_by_block = np.split(are_independent(np.vstack(columns_by_block)), block_ends[:-1])

    # A numeric variable repeats the verdict for each of its columns. The first variable changes fastest.
    is_estimable = []
    for block, verdicts in zip(blocks, verdicts_by_block[len(earlier) :], strict=True):
        shape = [coded.width(values) for coded in reversed(block)]
        factor_shape = [
            coded.width(values) if coded.variable in filled_cells else 1 for coded in reversed(block)
        ]
        is_estimable += np.broadcast_to(verdicts.reshape(factor_shape), shape).ravel().tolist()
    return is_estimable


def are_independent(columns: np.ndarray) -> np.ndarray:
    """Whether each column adds to the span of those before it, by Gram–Schmidt. The shape is (columns, cells)."""
    basis = np.zeros((min(columns.shape), columns.shape[1]))
    rank = 0
    is_independent = np.zeros(len(columns), dtype=bool)
    for position in np.flatnonzero(columns.any(axis=1)):
        residual = columns[position].astype(float)
        for _ in range(2):  # The second pass restores the orthogonality that rounding loses.
            residual -= basis[:rank] @ residual @ basis[:rank]
        norm = np.linalg.norm(residual)
        if norm > 1e-7:
            basis[rank] = residual / norm
            is_independent[position] = True
            rank += 1
    return is_independent
