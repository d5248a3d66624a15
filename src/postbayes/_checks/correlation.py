"""Tests of correlation among a fit's residuals, between neighbours and within groups, and what it does to intervals.

Each test measures its statistic's variance from the residuals' own squares, so that uneven noise, skew and rare
events do not set it off.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import chdtrc, stdtr

from postbayes._checks.linearised import Projection, inflate
from postbayes._data.side_columns import pair_codes
from postbayes._data.units import Units
from postbayes._objective.cr2 import RowTerms
from postbayes._objective.dependence import measure_spread
from postbayes._objective.small_samples import MAX_LONE_SHARE

# Neighbours.


class Serial(NamedTuple):
    """The correlation of neighbouring residuals, and the chance of one so high among independent rows."""

    correlation: float
    p_value: float


def correlate_neighbours(projection: Projection, first: np.ndarray, second: np.ndarray) -> Serial:
    """Test the sum of rᵢ rₖ over these pairs of rows, as Durbin and Watson do. Fitting has lowered each by Hᵢₖ σ²."""
    residuals, variances = projection.residuals, projection.variances
    noise = (variances[first] + variances[second]) / 2
    products = residuals[first] * residuals[second] + projection.between(first, second) * noise
    if not products.std() > 1e-8 * noise.mean():
        return Serial(0.0, 1.0)
    # Each fitted direction makes the products more alike, so fewer of them count.
    count = products.size * max(1 - projection.leverage[first].mean(), 0)
    t = products.mean() / products.std() * np.sqrt(max(count - 1, 0))
    return Serial(min(products.sum() / noise.sum(), 0.99), float(stdtr(max(count - 1, 1), -t)))


def serial_widening(
    correlation: float, influences: np.ndarray, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """The factor on each standard error under AR(1) noise: √((1 + ρ φ) / (1 − ρ φ)).

    φ is the correlation between neighbours of their influences on that parameter, which are a column each.
    """
    phi = np.einsum("ra,ra->a", influences[first], influences[second]) / np.sum(influences**2, axis=0)
    return np.sqrt((1 + correlation * phi) / (1 - correlation * phi))


# Groups.


def chance_of_groups(
    projection: Projection, weights: np.ndarray, codes: np.ndarray, clusters: np.ndarray | None, level: float
) -> float:
    """The chance that the groups' totals of weights × residuals vary so much, if the rows or clusters are independent.

    A cell is a row or, with `clusters`, the rows that a group and a cluster share. With w its total's square, and v
    the sum of w over a group, Q = Σ (group's total)² has these cumulants over random signs of the cells:

        κ₁ = Σ v,    κ₂ = 2 Σ (v² − Σ w²),    κ₃ = 8 Σ (v³ − 3 v Σ w² + 2 Σ w³)

    Each group's terms are scaled by the share that fitting has left it, and the tail is that of a χ² with the same
    three (Pearson 1959). A chance above `level` is only a lower bound.
    """
    terms, kept = weights * projection.residuals, projection.kept_shares(weights, codes)
    tail = partial(_tail_of_squares, np.bincount(codes, terms), kept)
    if clusters is None:
        return tail(weights**2 * projection.variances, codes)
    cells = pair_codes(clusters, codes)
    totals, (group, cluster) = np.bincount(cells, terms), np.zeros((2, cells.max() + 1), dtype=int)
    group[cells], cluster[cells] = codes, clusters
    squares = inflate(totals**2, projection.kept_shares(weights, cells))
    p_value = tail(squares, group)
    if p_value > level:
        return p_value
    return tail(squares, group, _excess_of_crossing(sparse.csr_array((totals, (cluster, group)))))


def _tail_of_squares(
    totals: np.ndarray, kept: np.ndarray, w: np.ndarray, group: np.ndarray, excess: float = 1.0
) -> float:
    v, squares, cubes = (np.bincount(group, power) for power in (w, w * w, w * w * w))
    shares = kept * (np.bincount(group, w > 0) > 1)
    mean, variance = shares @ v, 2 * excess * shares @ (v**2 - squares)
    if not (shares.sum() > 1 and variance > 1e-12 * mean**2):
        return 1.0
    third = 8 * excess**2 * shares @ (v**3 - 3 * v * squares + 2 * cubes)
    df = 8 * variance**3 / max(third, 1e-3 * variance**1.5) ** 2
    z = (totals**2 @ (shares > 0) - mean) / np.sqrt(variance)
    return float(chdtrc(df, max(df + z * np.sqrt(2 * df), 0)))


def _excess_of_crossing(cells: sparse.csr_array) -> float:
    """The factor on κ₂ where two clusters meet in several groups, from the cells' totals C, shaped (clusters, groups).

    A cluster's cells change sign together, so κ₂ is twice the sum of squares of C Cᵀ off its diagonal.
    """
    squares = cells.power(2)
    as_if_apart = np.sum(squares.sum(axis=0) ** 2) - squares.power(2).sum()
    by_cluster, by_group = (np.diff(side.indptr) for side in (cells, cells.T.tocsr()))
    # CᵀC has the same sum of squares as C Cᵀ, and may cost far less.
    tall = cells if np.sum(by_cluster**2.0) <= np.sum(by_group**2.0) else cells.T
    if by_cluster.size * by_group.size <= 8 * cells.nnz:
        tall = tall.toarray()
    together = ((tall.T @ tall) ** 2).sum() - np.sum(squares.sum(axis=1) ** 2)
    return max(float(together / as_if_apart), 1.0)


def follows_order(projection: Projection, codes: np.ndarray) -> bool:
    """Whether the mean residuals of successive levels are alike (von Neumann 1941), as those of an amount would be."""
    information = np.bincount(codes, projection.shift**2) + 1e-300
    means = (np.bincount(codes, projection.shift * projection.residuals) / np.sqrt(information))[
        information > 1e-200
    ]
    return bool(means[1:] @ means[:-1] > 0.3 * (means @ means))


# Intervals.


def design_widening(
    projection: Projection, contrasts: np.ndarray, before: Units, after: Units
) -> tuple[np.ndarray, np.ndarray]:
    """The factor on each standard error from one design to another, and the degrees of freedom under the second.

    The parameters are the columns of `contrasts`, on the basis. One that a single unit identifies gets the factor 1.
    """
    axes, triangle = np.linalg.qr(contrasts)
    moves, unit_vectors = projection.basis @ axes, triangle / np.linalg.norm(triangle, axis=0)
    terms = RowTerms.of_index(moves * projection.residuals[:, None], moves, np.ones(len(moves)), unit_vectors)
    if before.are_independent:
        variances = projection.variances @ (moves @ unit_vectors) ** 2
    else:
        variances = measure_spread(terms, before).variances
    spread = measure_spread(terms, after)
    factors = np.sqrt(spread.variances / (variances + 1e-300))
    return np.where(spread.lone > MAX_LONE_SHARE, 1, factors), spread.df
