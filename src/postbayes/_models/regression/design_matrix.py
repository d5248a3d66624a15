"""Centre and scale a design matrix, and tell its collinear columns from those that are only ill-conditioned.

Raw powers of a year are so alike that their sums of products are singular in double precision, though the rows
determine every coefficient. So such a column is replaced by what the others leave of it, found by QR. That is
only a change of coordinates: the priors and the results are for the user's own columns.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from postbayes._data import scales
from postbayes._engines.runtime.compiling import aligned_empty
from postbayes._engines.runtime.parallel import in_threads

PLACING_ROWS = 4000
"""The columns' centres and scales come from a sample of so many rows."""

# These two are eigenvalues of the columns' sums of products, scaled to a unit diagonal.
_SINGULAR = 1e-12
_ILL_CONDITIONED = 1e-7

_SMALL_PIVOT = 0.03
_ROUNDING = 100 * np.finfo(float).eps
_STORED_ROUNDING = 1e-6
_ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class Columns:
    """The design matrix, intercept included, less `centre` and divided by `scale`.

    Attributes:
        x: That matrix, shaped (rows, columns), times `basis` if there is one.
        centre: Each column's median; 0 for the intercept, and for every column if there is none.
        scale: Each column's robust spread about its centre.
        basis: None unless the columns are ill-conditioned. It maps coefficients of `x` to those of that matrix.
        inflation: How much collinearity widens each coefficient: the root of its variance inflation factor.
        collinear: The columns that are exact combinations of each other.
    """

    x: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    basis: np.ndarray | None
    inflation: np.ndarray
    collinear: np.ndarray

    def working(self, coefficients: np.ndarray) -> np.ndarray:
        """The coefficients of `x`, from those of the user's columns. There must be no intercept."""
        standard = coefficients * self.scale
        return standard if self.basis is None else np.linalg.solve(self.basis, standard)


class Roles(NamedTuple):
    """What is known of each column besides its values.

    Attributes:
        is_free: Whether its coefficient has a default or a flat prior. A prior of the user's may be far tighter
            than the rows, so that coefficient keeps a coordinate of its own.
        is_stored: Whether it is a column of the table as it stands, which may have been rounded.
    """

    is_free: np.ndarray
    is_stored: np.ndarray


def standardise(
    raw: np.ndarray, intercept: bool, frequency: np.ndarray, roles: Roles | None = None
) -> Columns:
    """Centre and scale the columns, and find those that repeat each other. Given `roles`, mend ill-conditioning."""
    sample = raw[scales.representatives(frequency, PLACING_ROWS)]
    return standardise_by(raw, *centres_and_scales(sample, raw, intercept, frequency), frequency, roles)


def standardise_by(
    raw: np.ndarray, centre: np.ndarray, scale: np.ndarray, frequency: np.ndarray, roles: Roles | None
) -> Columns:
    """As `standardise`, with these centres and scales."""
    x = standard_matrix(raw, centre, scale, None)
    products = gram(x, frequency)
    basis = orthogonal_basis(x, products, centre / scale, frequency, roles)
    if basis is not None:
        x = standard_matrix(raw, centre, scale, basis)
        products = gram(x, frequency)
    return Columns(x, centre, scale, basis, *collinearity(products, basis))


def centres_and_scales(
    sample: np.ndarray, raw: np.ndarray, intercept: bool, frequency: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`Columns.centre` and `.scale`, from a sample of the rows or, for a column that is constant there, from all."""
    ordered = np.sort(sample.T, axis=1)
    middle = [(len(sample) - 1) // 2, len(sample) // 2]
    centre = ordered[:, middle].mean(axis=1)
    distance = np.sort(np.abs(ordered - centre[:, None]), axis=1)
    scale = scales.NORMAL_MAD * distance[:, middle].mean(axis=1)
    negligible = 1e-12 * distance[:, -1]
    for column in np.flatnonzero(scale <= negligible):
        nonzero = distance[column][distance[column] > negligible[column]]
        scale[column] = scales.median(nonzero) if nonzero.size else scales.spread(raw[:, column], frequency)
    if intercept:
        return np.append(0.0, centre), np.append(1.0, scale)
    return np.zeros_like(centre), np.hypot(centre, scale)


def standard_matrix(
    raw: np.ndarray, centre: np.ndarray, scale: np.ndarray, basis: np.ndarray | None
) -> np.ndarray:
    """`Columns.x`, which has an intercept if `centre` is longer than a raw row."""
    x = aligned_empty((centre.size, len(raw))).T
    first = centre.size - raw.shape[1]
    x[:, :first] = 1

    def fill(rows: slice) -> None:
        block = np.subtract(raw[rows], centre[first:], out=x[rows, first:])
        block *= 1 / scale[first:]
        if basis is not None:
            x[rows] = x[rows] @ basis

    list(in_threads(fill, _row_blocks(x)))
    return x


def gram(x: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    """The columns' sums of products."""
    weighted = x if (frequency == 1).all() else x * frequency[:, None]
    return np.asarray(sum(in_threads(lambda rows: weighted[rows].T @ x[rows], _row_blocks(x))))


def orthogonal_basis(
    x: np.ndarray, gram: np.ndarray, shift: np.ndarray, frequency: np.ndarray, roles: Roles | None
) -> np.ndarray | None:
    """A matrix B such that the columns of `x @ B` are well conditioned, or else collinear; None if `x` will do.

    Args:
        x: The standardised columns.
        gram: Their sums of products.
        shift: What was taken from each column to centre it, in its own scales. Rounding is relative to that too.
        frequency: How many copies each row stands for.
        roles: The columns' roles; None if they must stay as they are.
    """
    size, count, norms = x.shape[1], frequency.sum(), np.sqrt(np.diag(gram))
    if roles is None or not size or np.linalg.eigvalsh(gram / np.outer(norms, norms))[0] > _ILL_CONDITIONED:
        return None
    root = _triangular_root(x, frequency)
    rounding = _ROUNDING * np.hypot(norms, np.sqrt(count) * shift)

    # Gram–Schmidt on R, whose columns have the inner products of those of x. axes = R @ combinations is orthonormal.
    basis, axes, combinations = np.eye(size), np.zeros((len(root), size)), np.zeros((size, size))
    least_pivot = 1.0
    for column in np.argsort(~roles.is_free, kind="stable"):
        residual, combination = root[:, column], basis[:, column]
        for _ in range(2):  # The second pass restores the orthogonality that rounding loses.
            projections = axes.T @ residual
            residual = residual - axes @ projections
            combination = combination - combinations @ projections
        length = np.linalg.norm(residual)
        pivot = length / norms[column]
        # Powers grow alike step by step. A stored column that matches others all at once is a rounded copy.
        is_copy = roles.is_stored[column] and pivot < _STORED_ROUNDING * least_pivot
        if is_copy or length <= np.linalg.norm(rounding * combination):
            continue
        if pivot < _SMALL_PIVOT:
            basis[:, column] = combination * np.sqrt(count) / length
        if roles.is_free[column]:
            axes[:, column], combinations[:, column] = residual / length, combination / length
        least_pivot = min(least_pivot, pivot)
    return None if np.array_equal(basis, np.eye(size)) else basis


def collinearity(gram: np.ndarray, basis: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The root of each column's variance inflation factor, and the columns that are combinations of each other.

    `gram` holds the sums of products of `x @ basis`. The results are for the columns of `x` itself.
    """
    norms = np.sqrt(np.diag(gram))
    values, vectors = np.linalg.eigh(gram / np.outer(norms, norms))
    is_null = values < _SINGULAR
    null_space = vectors[:, is_null]
    if basis is not None:
        inverse = np.linalg.inv(basis)
        original_norms = np.sqrt(np.sum(inverse * (gram @ inverse), axis=0))
        vectors = original_norms[:, None] * (basis / norms) @ vectors
        null_space = np.linalg.qr(vectors[:, is_null])[0]
    # VIF_j = Σ_k v_jk² / λ_k, the diagonal of the scaled matrix's pseudo-inverse.
    inflation = np.sqrt(np.maximum(vectors[:, ~is_null] ** 2 @ (1 / values[~is_null]), 1))
    return inflation, np.flatnonzero((null_space**2).sum(axis=1) > 1e-6)


def _triangular_root(x: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    """R of the QR decomposition of the rows, each repeated by its frequency."""
    root, step = np.zeros((0, x.shape[1])), max(_ROWS_AT_ONCE, 4 * x.shape[1])
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        block = x[rows] * np.sqrt(frequency[rows])[:, None]
        root = np.asarray(np.linalg.qr(np.vstack([root, block]), mode="r"))
    return root


def _row_blocks(x: np.ndarray) -> list[slice]:
    """Runs of rows that stay in the processor's cache."""
    step = max(1024, 2**19 // max(x.shape[1], 1))
    return [slice(start, start + step) for start in range(0, len(x), step)]
