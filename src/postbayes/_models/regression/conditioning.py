"""Tell collinear columns from ill-conditioned ones, and give the second kind a basis in which they can be fitted.

Raw powers of a year are so alike that their sums of products are singular in double precision, though the rows
determine every coefficient. So such a column is replaced by what the others leave of it, found by QR. That is
only a change of coordinates: the priors and the results are for the user's own columns.
"""

from dataclasses import dataclass

import numpy as np

_SINGULAR = 1e-12
_ILL_CONDITIONED = 1e-7
"""Both are eigenvalues of the columns' sums of products, scaled to a unit diagonal."""

_SMALL_PIVOT = 0.03
_ROUNDING = 100 * np.finfo(float).eps
_STORED_ROUNDING = 1e-6
_ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class Roles:
    """What is known of each column besides its values.

    Attributes:
        is_free: Whether its coefficient has a default or a flat prior. A prior of the user's may be far tighter
            than the rows, so that coefficient keeps a coordinate of its own.
        is_stored: Whether it is a column of the table as it stands, which may have been rounded.
    """

    is_free: np.ndarray
    is_stored: np.ndarray


def orthogonalising(
    x: np.ndarray, gram: np.ndarray, shift: np.ndarray, frequency: np.ndarray, roles: Roles | None
) -> np.ndarray | None:
    """A matrix B such that the columns of `x @ B` are well conditioned, or else collinear; None if `x` will do.

    Args:
        x: The standardised columns.
        gram: Their sums of products.
        shift: What was taken from each column to centre it, in its own scales. Rounding is relative to that too.
        frequency: How many copies each row stands for.
        roles: Those of the columns; None if they must stay as they are.
    """
    size, count, norms = x.shape[1], frequency.sum(), np.sqrt(np.diag(gram))
    if roles is None or not size or np.linalg.eigvalsh(gram / np.outer(norms, norms))[0] > _ILL_CONDITIONED:
        return None
    root = _triangular_root(x, frequency)
    rounding = _ROUNDING * np.hypot(norms, np.sqrt(count) * shift)

    # Gram–Schmidt on R, whose columns have the inner products of those of x. axes = R @ recipes is orthonormal.
    basis, axes, recipes = np.eye(size), np.zeros((len(root), size)), np.zeros((size, size))
    least_pivot = 1.0
    for column in np.argsort(~roles.is_free, kind="stable"):
        left, recipe = root[:, column], basis[:, column]
        for _ in range(2):  # The second pass restores the orthogonality that rounding loses.
            shares = axes.T @ left
            left, recipe = left - axes @ shares, recipe - recipes @ shares
        length = np.linalg.norm(left)
        pivot = length / norms[column]
        # Powers grow alike step by step. A stored column that matches others all at once is a rounded copy.
        is_copy = roles.is_stored[column] and pivot < _STORED_ROUNDING * least_pivot
        if is_copy or length <= np.linalg.norm(rounding * recipe):
            continue
        if pivot < _SMALL_PIVOT:
            basis[:, column] = recipe * np.sqrt(count) / length
        if roles.is_free[column]:
            axes[:, column], recipes[:, column] = left / length, recipe / length
        least_pivot = min(least_pivot, pivot)
    return None if np.array_equal(basis, np.eye(size)) else basis


def collinearity(gram: np.ndarray, basis: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The root of each column's variance inflation factor, and the columns that are combinations of each other.

    `gram` holds the sums of products of `x @ basis`. The results are for the columns of `x` itself.
    """
    norms = np.sqrt(np.diag(gram))
    values, vectors = np.linalg.eigh(gram / np.outer(norms, norms))
    is_null = values < _SINGULAR
    null = vectors[:, is_null]
    if basis is not None:
        back = np.linalg.inv(basis)
        own_norms = np.sqrt(np.sum(back * (gram @ back), axis=0))
        vectors = own_norms[:, None] * (basis / norms) @ vectors
        null = np.linalg.qr(vectors[:, is_null])[0]
    inflation = np.sqrt(np.maximum(vectors[:, ~is_null] ** 2 @ (1 / values[~is_null]), 1))
    return inflation, np.flatnonzero((null**2).sum(axis=1) > 1e-6)


def _triangular_root(x: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    """R of the QR decomposition of the rows, each repeated by its frequency."""
    root, step = np.zeros((0, x.shape[1])), max(_ROWS_AT_ONCE, 4 * x.shape[1])
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        block = x[rows] * np.sqrt(frequency[rows])[:, None]
        root = np.asarray(np.linalg.qr(np.vstack([root, block]), mode="r"))
    return root
