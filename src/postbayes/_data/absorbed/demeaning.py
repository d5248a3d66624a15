"""Weighted least squares on the dummies of some factors, without forming those dummies.

Let D₁ be the dummies of the factor with the most levels, D₂ those of the others, and H the rows' weights. The first
factor's effects are level means, so they can be eliminated, which leaves for the others' effects γ

    S γ = D₂ᵀ H (v − level means of v),    S = D₂ᵀ H D₂ − Cᵀ W⁻¹ C,    C = D₁ᵀ H D₂,    W = D₁ᵀ H D₁.

That is solved by conjugate gradients. A step costs as much as the sparse cross-tabulation C has entries, and poorly
linked levels need about the square root of the steps that alternating projections would take.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np
from scipy import sparse

from postbayes._engines.runtime.parallel import in_threads
from postbayes._errors import FitError

_TOLERANCE = 1e-10
"""The error allowed, as a share of what the first factor leaves of a column."""

_ROUNDING = 1e-12
"""A further error allowed, as a share of the whole column."""

_FEW_CELLS = 4
_ROWS_FOR_THREADS = 200_000

_LEAST_PIVOT = 1e-4
"""The diagonal of S is 0 for a level in which the first factor is nested, so the preconditioner has this floor."""


@dataclass(frozen=True)
class Levels:
    """Each row's level of each factor. An array of effects has those of all the factors in turn along its last axis.

    Attributes:
        codes: For each factor, each row's level, counted from 0.
        sizes: How many levels each factor has. Some may have no rows.
    """

    codes: tuple[np.ndarray, ...]
    sizes: tuple[int, ...]

    @property
    def spans(self) -> list[slice]:
        """Where each factor's levels lie among all the levels."""
        ends = np.cumsum(self.sizes).tolist()
        return [slice(end - size, end) for end, size in zip(ends, self.sizes, strict=True)]

    def take(self, rows: np.ndarray) -> Self:
        """The levels of some rows."""
        return type(self)(tuple(codes[rows] for codes in self.codes), self.sizes)

    def totals(self, values: np.ndarray) -> np.ndarray:
        """Dᵀ v: each level's total of a value for each row."""
        pairs = zip(self.codes, self.sizes, strict=True)
        return np.concatenate([np.bincount(codes, values, size) for codes, size in pairs])

    def by_factor(self, values: np.ndarray) -> list[np.ndarray]:
        """For each factor, the value of each row's level."""
        return [
            values[..., span].take(codes, axis=-1) for span, codes in zip(self.spans, self.codes, strict=True)
        ]

    def sum_of(self, effects: np.ndarray) -> np.ndarray:
        """D α: the sum of each row's effects."""
        total, *others = self.by_factor(effects)
        for other in others:
            total += other
        return total


class Demeaning:
    """The fit of effects to any values, under one set of the rows' weights."""

    def __init__(self, levels: Levels, weights: np.ndarray) -> None:
        self._levels, self._weights = levels, weights
        first, *others = np.argsort(np.negative(levels.sizes), kind="stable").tolist()
        totals = levels.totals(weights)
        self._first = levels.spans[first]
        self._rest = np.r_[tuple(levels.spans[factor] for factor in others)] if others else np.zeros(0, int)
        self._inverse = _reciprocal(totals[self._first])
        if not others:
            return

        starts = np.cumsum([0, *(levels.sizes[factor] for factor in others)])
        codes = [start + levels.codes[factor] for start, factor in zip(starts, others, strict=False)]
        shape = (levels.sizes[first], self._rest.size)
        self._cross = _cross_tabulate([(levels.codes[first], column) for column in codes], weights, shape)
        gram = sparse.diags_array(totals[self._rest]).tocsr()
        if len(others) > 1:
            pairs = _cross_tabulate(list(combinations(codes, 2)), weights, (shape[1], shape[1]))
            gram = gram + pairs + pairs.T

        # S = near − farᵀ far. Levels that meet few others, as most workers do firms, are multiplied out once.
        counts = np.diff(self._cross.indptr)
        scaled, is_few = self._cross.copy(), counts <= _FEW_CELLS
        scaled.data *= np.repeat(np.sqrt(self._inverse), counts)
        few = scaled[np.flatnonzero(is_few)]
        self._near, self._far = gram - few.T @ few, scaled[np.flatnonzero(~is_few)]
        pivots = self._near.diagonal() - np.bincount(self._far.indices, self._far.data**2, self._rest.size)
        self._preconditioner = _reciprocal(np.maximum(pivots, _LEAST_PIVOT * totals[self._rest]))

    def effects(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        """The effects that fit each column best, shaped (columns, levels).

        Raises:
            FitError: If the search does not converge.
        """
        apply = in_threads if self._weights.size > _ROWS_FOR_THREADS else map
        return np.array(list(apply(self._effects_of, columns)))

    def rank(self) -> int:
        """The number of free effects, from the eigenvalues of S. The other factors must have few levels."""
        schur = (self._near - self._far.T @ self._far).toarray()
        unit = np.sqrt(self._preconditioner)
        eigenvalues = np.linalg.eigvalsh(unit[:, None] * schur * unit)
        return int(np.count_nonzero(self._inverse) + np.count_nonzero(eigenvalues > 1e-9))

    def _effects_of(self, column: np.ndarray) -> np.ndarray:
        weighted = self._weights * column
        effects, square = self._levels.totals(weighted), weighted @ column
        means = effects[self._first] * self._inverse
        if self._rest.size:
            within = max(square - effects[self._first] @ means, 0)
            allowed = _TOLERANCE**2 * within + _ROUNDING**2 * square
            effects[self._rest] = self._solve(effects[self._rest] - self._cross.T @ means, float(allowed))
            means -= self._inverse * (self._cross @ effects[self._rest])
        effects[self._first] = means
        return effects

    def _solve(self, right_side: np.ndarray, allowed: float) -> np.ndarray:
        """Solve S γ = the right side, by conjugate gradients with S's diagonal as the preconditioner."""
        solution, direction = np.zeros((2, right_side.size))
        residual, last_size, transposed = right_side, 1.0, self._far.T
        for _ in range(1000 + 10 * right_side.size):
            preconditioned = self._preconditioner * residual
            size = residual @ preconditioned
            if size <= allowed:
                return solution
            direction = preconditioned + size / last_size * direction
            product = self._near @ direction - transposed @ (self._far @ direction)
            curvature = direction @ product
            if not curvature > 0:
                break
            solution += size / curvature * direction
            residual, last_size = residual - size / curvature * product, size
        raise FitError(
            "The fixed effects did not converge, as can happen if their levels are barely linked and the rows' weights "
            "are very uneven. Absorb fewer factors, or merge their rarest levels."
        )


def _cross_tabulate(
    pairs: Sequence[tuple[np.ndarray, np.ndarray]], weights: np.ndarray, shape: tuple[int, int]
) -> sparse.csr_array:
    """The total weight in each cell, over these pairs of the rows' codes."""
    cells = tuple(
        np.concatenate(side, dtype=np.int32, casting="same_kind") for side in zip(*pairs, strict=True)
    )
    return sparse.csr_array((np.tile(weights, len(pairs)), cells), shape=shape)


def _reciprocal(values: np.ndarray) -> np.ndarray:
    """One over each value, and 0 for a level that has no weight."""
    return np.divide(1, values, out=np.zeros(values.size), where=values > 0)
