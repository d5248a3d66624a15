"""The basis of `s(x)`: a thin plate regression spline (Wood 2003), which is mgcv's default.

A curve of least roughness ∫ f″² through any points is f(x) = a + b x + Σ δᵢ |x − xᵢ|³ / 12, with Σ δᵢ = Σ δᵢ xᵢ = 0.
Its roughness is δᵀ E δ, where Eᵢⱼ = |xᵢ − xⱼ|³ / 12. The basis keeps the δ that lie among E's k leading eigenvectors.
Those are found from the distinct values of x shared out among a few knots, so the work does not grow with the rows.

The first column is x less its mean. The other k − 2 are orthogonal to it, to a constant and to each other over the
fitted rows, the smoothest first. They are scaled so that the roughness is the sum of their squared coefficients.
"""

from typing import Any

import numpy as np

_KNOTS_A_COLUMN = 4
"""There are so many knots at even steps, and as many again at quantiles."""

State = dict[str, Any]


def learn_basis(values: np.ndarray, counts: np.ndarray, size: int) -> State:
    """The `knots` and the columns' `heights` there, from the sorted distinct values and how often each occurs."""
    low, width = values[0], values[-1] - values[0]
    x, levels = (values - low) / width, np.linspace(0, 1, _KNOTS_A_COLUMN * size)
    knots = np.unique(np.round(np.append(levels, np.quantile(x, levels)), 6))
    heights = np.column_stack([np.ones(knots.size), knots, _rough_functions(x, knots, size)])

    # Take the straight line out of each function, and rotate them. Neither step changes the roughness.
    columns = _natural_spline(knots, heights, x)
    products = columns.T * counts @ columns
    lines = np.linalg.solve(products[:2, :2], products[:2, 2:])
    rotation = np.linalg.eigh(products[2:, 2:] - products[2:, :2] @ lines)[1][:, ::-1]
    curves = (heights[:, 2:] - heights[:, :2] @ lines) @ rotation
    curves *= np.where(curves[0] < 0, -1, 1)
    line = width * (knots - np.average(x, weights=counts))
    return {
        "boundary": [float(low), float(values[-1])],
        "knots": knots.tolist(),
        "heights": np.column_stack([line, curves]).tolist(),
    }


def apply_basis(x: np.ndarray, state: State, size: int) -> np.ndarray:
    """The columns at x, shaped (size − 1, rows). Beyond the fitted range they continue as straight lines."""
    (low, high), knots = state["boundary"], np.asarray(state["knots"])
    heights = np.reshape(state["heights"], (knots.size, size - 1))
    return _natural_spline(knots, heights, (x - low) / (high - low)).T


def _rough_functions(x: np.ndarray, knots: np.ndarray, size: int) -> np.ndarray:
    """The heights at the knots of size − 2 functions whose second derivatives are orthonormal."""
    # Each value is shared between the two knots beside it.
    position = np.interp(x, knots, np.arange(knots.size))
    left = np.minimum(position.astype(int), knots.size - 2)
    shares = np.bincount(np.append(left, left + 1), np.append(left + 1 - position, position - left))

    kernel, roots = np.abs(knots[:, None] - knots) ** 3 / 12, np.sqrt(shares)[:, None]
    eigenvalues, vectors = np.linalg.eigh(roots * kernel * roots.T)
    deltas = roots * vectors[:, np.argsort(-np.abs(eigenvalues))[:size]]
    moments = deltas.T @ np.column_stack([np.ones(knots.size), knots])
    deltas = deltas @ np.linalg.qr(moments, mode="complete").Q[:, 2:]
    roughness, axes = np.linalg.eigh(deltas.T @ kernel @ deltas)
    return kernel @ deltas @ axes / np.sqrt(np.maximum(roughness, 1e-15 * roughness[-1]))


def _natural_spline(knots: np.ndarray, heights: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The natural cubic splines through the columns of `heights`, shaped (rows, columns)."""
    from scipy.interpolate import CubicSpline

    splines, clipped = CubicSpline(knots, heights, bc_type="natural"), np.clip(x, knots[0], knots[-1])
    columns, is_outside = splines(clipped), x != clipped
    columns[is_outside] += (x - clipped)[is_outside, None] * splines(clipped[is_outside], nu=1)
    return columns
