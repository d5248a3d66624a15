"""A regression with group terms in NumPy: η = offset + x β + Σ z u, with Normal effects u for each factor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from postbayes._models.mixed import small
from postbayes._models.mixed.coordinates import Coordinates, Effects
from postbayes._models.mixed.rows import RowLikelihood
from postbayes._models.problem import Problem
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.linear import Linear


@dataclass(frozen=True, eq=False)
class Factor:
    """All the group terms of one factor, such as `(1|g) + (0 + x|g)`, side by side.

    Attributes:
        levels: The groups' labels.
        codes: Each row's group.
        z: The columns whose coefficients vary, shaped (rows, columns).
        extra: A known covariance that is added to each group's, shaped (columns, columns, levels). A group with a
            large one is fitted by its own rows, and says nothing of the others. Like the covariance itself, it links
            no two terms. None if no group has any.
    """

    name: str
    levels: tuple[str, ...]
    codes: np.ndarray
    z: np.ndarray
    extra: np.ndarray | None = None

    @property
    def count(self) -> int:
        """The number of groups."""
        return len(self.levels)

    @property
    def size(self) -> int:
        """The number of effects that each group has."""
        return self.z.shape[1]

    def adder(self, weights: np.ndarray) -> sparse.csr_array:
        """The matrix that adds up values of the rows by group, under these weights."""
        return adder(self.codes, self.count, weights)

    def means(self, columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each group's weighted means of some columns, shaped (levels, columns). They are 0 if it has no weight."""
        totals = np.bincount(self.codes, weights, self.count)
        return self.adder(weights) @ columns / (totals[:, None] + 1e-300)

    def holders(self, codes: np.ndarray) -> np.ndarray:
        """The code that each group has, given the rows' codes in a grouping that holds whole groups."""
        by_group = np.zeros(self.count, dtype=np.intp)
        by_group[self.codes] = codes
        return by_group

    def prior(self, root: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each group's prior precision, and half the log determinant of its covariance.

        `root` is as in `Points.roots`. The results end in the axes (points, levels), with 1 for levels that are alike.
        """
        root = root[..., None]
        if self.extra is not None:
            root = small.cholesky(np.einsum("ak...,bk...->ab...", root, root) + self.extra[:, :, None])
        return small.inverse_from(root), small.log_determinant(root)

    def predictor(self, effects: np.ndarray) -> np.ndarray:
        """z u, shaped (rows, points), from effects shaped (columns, points, levels)."""
        return self.columns @ effects.transpose(2, 0, 1).reshape(self.count * self.size, -1)

    @cached_property
    def columns(self) -> sparse.csr_array:
        """Z, with a row for each row and a column for each effect of each group in turn."""
        positions = self.codes[:, None] * self.size + np.arange(self.size)
        parts = self.z.ravel(), positions.ravel(), self.size * np.arange(self.codes.size + 1)
        return sparse.csr_array(parts, shape=(self.codes.size, self.count * self.size))


@dataclass(frozen=True, eq=False)
class Mixed:
    """A mixed model on its rows.

    Attributes:
        x: The fixed columns, shaped (rows, columns). A coefficient of 0 is the rough fit's, and 1 is a typical move.
        offset: The formula's, plus the rough fit's fixed part.
        weights: The power of each row's density: its copies, times any rate. 0 leaves it out.
        factors: In the order of the formula.
    """

    x: np.ndarray
    offset: np.ndarray
    weights: np.ndarray
    rows: RowLikelihood
    factors: tuple[Factor, ...]
    coordinates: Coordinates

    @classmethod
    def of(cls, problem: Problem) -> Self:
        """The model of a problem that `has_group_terms`."""
        linear = Linear.of(problem.model)
        assert linear is not None
        assert problem.regression is not None
        designed, by_name = problem.regression.design.groups, {}
        for position, term in enumerate(designed):
            by_name.setdefault(term.factor, []).append(position)
        factors = tuple(
            Factor(
                name,
                designed[terms[0]].levels,
                np.asarray(linear.groups[terms[0]].codes).astype(np.intp),
                np.ascontiguousarray(np.vstack([linear.groups[term].z for term in terms]).T),
            )
            for name, terms in by_name.items()
        )
        x, block = np.asarray(linear.x).T, linear.coefficients
        offset = x @ np.asarray(block.origin) + (0 if linear.offset is None else np.asarray(linear.offset))
        rows = RowLikelihood(
            FAMILIES[linear.family], linear.link, np.asarray(linear.y), linear.known.on_host()
        )
        coordinates = Coordinates.of(problem, linear, list(by_name.values()))
        x = np.ascontiguousarray(x * np.asarray(block.step))
        return cls(x, offset, problem.units.loss_weights, rows, factors, coordinates)

    @cached_property
    def units(self) -> np.ndarray:
        """Each row's unit: the smallest sets of rows that share no group, and so are independent.

        With one factor they are its groups, in order. With nested factors they are the top-level groups.
        """
        return linked_sets([factor.codes for factor in self.factors])

    @property
    def unit_count(self) -> int:
        """The number of units."""
        return int(self.units.max()) + 1

    def plain(self) -> Self:
        """The model on its `Family.plain_rows`, for methods that need only a mean and a variance function."""
        family, y, is_used = self.rows.family.plain_rows(self.rows.y)
        return replace(self, weights=self.weights * is_used, rows=replace(self.rows, family=family, y=y))

    def units_of(self, factor: Factor) -> np.ndarray:
        """The unit of each of a factor's groups."""
        return factor.holders(self.units)

    def fixed_predictor(self, coefficients: np.ndarray) -> np.ndarray:
        """offset + x β, shaped (rows, points), from coefficients shaped (columns, points)."""
        return self.offset[:, None] + self.x @ coefficients

    def predictor(self, coefficients: np.ndarray, effects: Effects) -> np.ndarray:
        """η with the effects, shaped (rows, points)."""
        eta = self.fixed_predictor(coefficients)
        for factor, own in zip(self.factors, effects, strict=True):
            eta += factor.predictor(own)
        return eta


def has_group_terms(problem: Problem) -> bool:
    """Whether the problem is a regression with group terms and a likelihood, and all its parameters."""
    linear = Linear.of(problem.model)
    return linear is not None and bool(linear.groups) and not (problem.model.fixed or problem.is_partial)


def adder(codes: np.ndarray, count: int, weights: np.ndarray | None = None) -> sparse.csr_array:
    """The matrix that adds up values by their codes."""
    weights = np.ones(codes.size) if weights is None else weights
    return sparse.csr_array((weights, (codes, np.arange(codes.size))), shape=(count, codes.size))


def linked_sets(groupings: Sequence[np.ndarray]) -> np.ndarray:
    """Each row's set, where rows that share a code in any of the groupings are in one set."""
    first, *others = groupings
    if not others:
        return first
    starts = np.cumsum([codes.max() + 1 for codes in groupings])
    ends = np.concatenate([codes + start for codes, start in zip(others, starts, strict=False)])
    links = np.ones(ends.size, dtype=bool), (np.tile(first, len(others)), ends)
    labels = connected_components(sparse.csr_array(links, shape=(starts[-1],) * 2), directed=False)[1]
    return np.unique(labels[: starts[0]], return_inverse=True)[1][first]
