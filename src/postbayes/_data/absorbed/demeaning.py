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

from postbayes._errors import FitError

_TOLERANCE = 1e-10
"""The error allowed, as a share of what the first factor leaves of a column."""

_ROUNDING = 1e-12
"""A further error allowed, as a share of the whole column."""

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
        self._gram = sparse.diags_array(totals[self._rest]).tocsr()
        if len(others) > 1:
            pairs = _cross_tabulate(list(combinations(codes, 2)), weights, self._gram.shape)
            self._gram = self._gram + pairs + pairs.T
        pivots = totals[self._rest] - self._inverse @ self._cross.power(2)
        self._preconditioner = _reciprocal(np.maximum(pivots, _LEAST_PIVOT * totals[self._rest]))

    def effects(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        """The effects that fit each column best, shaped (columns, levels).

        Raises:
            FitError: If the search does not converge.
        """
        effects, squares = np.zeros((len(columns), sum(self._levels.sizes))), np.zeros(len(columns))
        for position, column in enumerate(columns):
            weighted = self._weights * column
            effects[position], squares[position] = self._levels.totals(weighted), weighted @ column
        first_totals = effects[:, self._first].T.copy()
        means = first_totals * self._inverse[:, None]
        if self._rest.size:
            within = np.maximum(squares - np.sum(first_totals * means, axis=0), 0)
            allowed = _TOLERANCE**2 * within + _ROUNDING**2 * squares
            others = self._solve(effects[:, self._rest].T - self._cross.T @ means, allowed)
            effects[:, self._rest] = others.T
            means -= self._inverse[:, None] * (self._cross @ others)
        effects[:, self._first] = means.T
        return effects

    def rank(self) -> int:
        """The number of free effects, from the eigenvalues of S. The other factors must have few levels."""
        schur = (self._gram - self._cross.T @ (self._cross * self._inverse[:, None])).toarray()
        unit = np.sqrt(self._preconditioner)
        eigenvalues = np.linalg.eigvalsh(unit[:, None] * schur * unit)
        return int(np.count_nonzero(self._inverse) + np.count_nonzero(eigenvalues > 1e-9))

    def _solve(self, right_side: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """Solve S γ = each column, by conjugate gradients with S's diagonal as the preconditioner."""
        solution, active = np.zeros(right_side.shape), np.arange(right_side.shape[1])
        residual, direction, last_size = right_side, np.zeros(right_side.shape), np.ones(active.size)
        transposed, max_steps = self._cross.T, 1000 + 10 * self._rest.size
        for _ in range(max_steps):
            preconditioned = self._preconditioner[:, None] * residual
            size = np.sum(residual * preconditioned, axis=0)
            direction = preconditioned + size / last_size * direction
            is_open = size > allowed[active]
            if not is_open.all():
                active, size = active[is_open], size[is_open]
                residual, direction = residual[:, is_open], direction[:, is_open]
            if not active.size:
                return solution
            product = self._gram @ direction - transposed @ (
                self._inverse[:, None] * (self._cross @ direction)
            )
            curvature = np.sum(direction * product, axis=0)
            if not (curvature > 0).all():
                break
            solution[:, active] += size / curvature * direction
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
