"""The posterior of the unknown function, which is all that prediction needs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from postbayes._models.process.kernel import Kernel

_CELLS_AT_ONCE = 2**20


class Moments(NamedTuple):
    """The function's posterior at some points. Its variance is `resolved + unresolved`.

    Attributes:
        mean: The posterior mean.
        resolved: The variance that more rows would reduce.
        unresolved: The variance that the inducing points cannot express; 0 in the exact form.
    """

    mean: np.ndarray
    resolved: np.ndarray
    unresolved: np.ndarray

    @classmethod
    def joined(cls, parts: list["Moments"]) -> "Moments":
        """Those of several sets of points, in turn."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Curve:
    """A Gaussian process given weighted rows, in the exact form or the sparse one.

    With features φ(x) = root⁻¹ (scaling × k(points, x)), the mean is coefficients · φ, and the covariance is
    k − φᵀφ, to which the sparse form adds φᵀ (inner innerᵀ)⁻¹ φ. Both matrices are lower triangular.
    """

    kernel: Kernel
    points: np.ndarray
    scaling: np.ndarray
    root: np.ndarray
    coefficients: np.ndarray
    inner: np.ndarray | None

    def features(self, x: np.ndarray) -> np.ndarray:
        """φ, with a column for each point."""
        return solved(self.root, self.scaling[:, None] * self.kernel(x, self.points).T)

    def moments(self, x: np.ndarray) -> Moments:
        """The mean and variance at any number of points, in bounded memory."""
        return Moments.joined(
            [self.moments_of(self.features(x[rows])) for rows in chunks(len(x), len(self.points))]
        )

    def moments_of(self, features: np.ndarray) -> Moments:
        """The same from the points' features."""
        mean, rest = self.coefficients @ features, np.maximum(self.kernel.variance - squares(features), 0)
        if self.inner is None:
            return Moments(mean, rest, np.zeros_like(rest))
        return Moments(mean, squares(solved(self.inner, features)), rest)

    def draws(self, x: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Joint draws of the function, shaped (count, points)."""
        features = self.features(x)
        covariance = self.kernel(x, x) - features.T @ features
        if self.inner is not None:
            resolved = solved(self.inner, features)
            covariance += resolved.T @ resolved
        # Pivoting copes with a covariance that is singular, as that of a smooth curve is.
        factor, order, rank, _ = lapack.dpstrf(covariance, lower=True, overwrite_a=True)  # pyright: ignore
        factor = np.tril(factor[:, :rank])[np.argsort(order)]
        return self.coefficients @ features + rng.standard_normal((count, rank)) @ factor.T


def chunks(count: int, width: int) -> list[slice]:
    """Slices of `count` points, each small enough for a matrix with `width` entries a point."""
    step = max(256, _CELLS_AT_ONCE // width)
    return [slice(start, start + step) for start in range(0, count, step)]


def solved(root: np.ndarray, right: np.ndarray, *, transposed: bool = False) -> np.ndarray:
    """root⁻¹ right, for a lower triangle."""
    return solve_triangular(root, right, trans=int(transposed), lower=True, check_finite=False)


def squares(matrix: np.ndarray) -> np.ndarray:
    """The sum of squares of each column."""
    return np.einsum("ij,ij->j", matrix, matrix)
