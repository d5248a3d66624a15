"""Combinations of crossed factors that no fitted row has, and the columns that they leave without an estimate."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from postbayes._data.formulas.factors import Factor


@dataclass(frozen=True)
class EmptyCells:
    """The empty cells of one crossing of factors.

    Attributes:
        names: The factors'.
        levels: Each factor's.
        positions: Those of the empty cells among all the cells, with the last factor changing fastest.
    """

    names: tuple[str, ...]
    levels: tuple[tuple[str, ...], ...]
    positions: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """How many levels each factor has."""
        return tuple(map(len, self.levels))

    def holds(self, factors: Sequence[Factor]) -> np.ndarray:
        """Whether each row lies in an empty cell."""
        return np.isin(_cell_positions(factors), self.positions)

    def filled(self) -> list[Factor]:
        """The factors, with one row for each cell that is not empty."""
        positions = np.setdiff1d(np.arange(math.prod(self.shape)), self.positions)
        return [
            Factor(*each) for each in zip(np.unravel_index(positions, self.shape), self.levels, strict=True)
        ]

    def cell(self, codes: Iterable[int]) -> dict[str, str]:
        """The level of each factor that has these codes."""
        return {name: levels[code] for name, levels, code in zip(self.names, self.levels, codes, strict=True)}

    def cells(self) -> list[dict[str, str]]:
        """Each empty cell's level of each factor."""
        codes = np.transpose(np.unravel_index(self.positions, self.shape)).tolist()
        return [self.cell(each) for each in codes]


def in_words(cell: Mapping[str, str]) -> str:
    """`site = "north" and arm = "drug"`."""
    return " and ".join(f'{name} = "{level}"' for name, level in cell.items())


def listed(crossings: Iterable[EmptyCells], most: int = 4) -> str:
    """The first few empty cells in words, without those that lie within an empty cell of fewer factors."""
    found: list[dict[str, str]] = []
    for crossing in sorted(crossings, key=lambda each: len(each.names)):
        for cell in crossing.cells():
            if not any(wider.items() <= cell.items() for wider in found):
                found.append(cell)
            if len(found) > most:
                return ", or ".join([*map(in_words, found[:most]), "certain other combinations"])
    return ", or ".join(map(in_words, found))


def empty_positions(factors: Sequence[Factor]) -> tuple[int, ...]:
    """`EmptyCells.positions` for these rows."""
    counts = np.bincount(_cell_positions(factors), minlength=math.prod(len(each.levels) for each in factors))
    return tuple(np.flatnonzero(counts == 0).tolist())


def are_independent(columns: np.ndarray) -> np.ndarray:
    """Whether each column adds to the span of those before it, by Gram–Schmidt. They are shaped (columns, cells)."""
    axes, rank = np.zeros((min(columns.shape), columns.shape[1])), 0
    found = np.zeros(len(columns), dtype=bool)
    for position in np.flatnonzero(columns.any(axis=1)):
        left = columns[position] * 1.0
        for _ in range(2):  # The second pass restores the orthogonality that rounding loses.
            left -= axes[:rank] @ left @ axes[:rank]
        length = np.linalg.norm(left)
        if length > 1e-7:
            axes[rank], found[position] = left / length, True
            rank += 1
    return found


def _cell_positions(factors: Sequence[Factor]) -> np.ndarray:
    return np.ravel_multi_index([each.codes for each in factors], [len(each.levels) for each in factors])
