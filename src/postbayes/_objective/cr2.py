"""The sandwich under one grouping of the rows: CR2, with Satterthwaite's degrees of freedom for each parameter.

The method is Bell and McCaffrey's (2002), written with matrices no larger than the parameters'. Everything is whitened
by the loss's Hessian, so the units' own Hessians L add up to the identity, and a parameter is a unit vector k. A unit
with score z has the part

    e = aᵀ z,    a = (I − L)^(−½) k

of that parameter's error, and the variance is estimated by eᵀ Q e, with the Q of the units' `Grouping`.

Suppose that the rows were independent, and the model right. A unit's score at the truth would have a covariance Φ,
which is L unless the rows are weighted, and the parts e would have the covariance

    P = diag(aᵀ Φ a) − M Nᵀ − N Mᵀ + M (Σ Φ) Mᵀ,    with rows L a in M, and Φ a in N.

So the estimate would have the mean tr(Q P), by which it is corrected, and tr(Q P)² / tr(Q P Q P) degrees of freedom.
Absorbed fixed effects that cross the units take a further Λ from P, which `absorbed.leverage` gives.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from postbayes._data.absorbed.leverage import Crossing, Lost
from postbayes._data.groupings import Grouping
from postbayes._data.units import Units
from postbayes._objective.small_samples import (
    LONE_LEVERAGE,
    MAX_LEVERAGE,
    MAX_LONE_SHARE,
    student_factor,
    top_up_covariance,
)

_FEW_UNITS = 2048
_FEW_ENTRIES = 2**22
_SLIGHT_LEVERAGE = 0.01
"""Where the units or their Hessians' entries are many, L is taken as 0 in a unit whose trace is below this."""

_FEW_UNITS_FOR_MATRIX = 128
"""Up to so many units, what fixed effects take from P is held as a whole matrix."""

_LEAST_BIAS = 0.05
"""An estimate that would see less than this share of a variance says nothing of it."""

_LEAST_VARIANCE = 0.002
"""Few units leave directions in which V is 0. A posterior needs V⁻¹, so they get this share of the usual variance."""


@dataclass(frozen=True)
class RowTerms:
    """The derivatives of each row's loss along some whitened axes. Arrays are shaped (rows, axes).

    Attributes:
        scores: The first derivatives.
        leverage: The trace of each row's Hessian, shaped (rows,).
        contrasts: A unit vector for each parameter, as the columns of a square matrix.
        shares: The second derivatives along those.
        hessians: Maps weights shaped (totals, rows) to those totals of the rows' Hessians.
        is_location: Whether the axes move the rows' location. No unit can fit the noise exactly.
    """

    scores: np.ndarray
    leverage: np.ndarray
    contrasts: np.ndarray
    shares: np.ndarray
    hessians: Callable[[sparse.csr_array], np.ndarray]
    is_location: bool = True

    @classmethod
    def of_index(
        cls, scores: np.ndarray, moves: np.ndarray, second: np.ndarray, contrasts: np.ndarray
    ) -> Self:
        """The terms of rows that each read one linear predictor, so that a row's Hessian is second × move moveᵀ."""

        def hessians(weights: sparse.csr_array) -> np.ndarray:
            totals = np.empty((weights.indptr.size - 1, len(contrasts), len(contrasts)))
            for unit, (start, stop) in enumerate(zip(weights.indptr, weights.indptr[1:], strict=False)):
                rows = weights.indices[start:stop]
                own = moves.take(rows, axis=0)
                totals[unit] = own.T * (second.take(rows) * weights.data[start:stop]) @ own
            return totals

        leverage = second * np.einsum("ra,ra->r", moves, moves)
        return cls(scores, leverage, contrasts, second[:, None] * (moves @ contrasts) ** 2, hessians)


class Spread(NamedTuple):
    """How the minimiser varies over data sets, along some whitened axes and for each of their parameters.

    Attributes:
        covariance: An unbiased V, as far as the units show it. Of two groupings, that under the main one alone.
        combined: V under both. It is raised wherever it would be negative, so with many parameters it is too large.
        variances: Each parameter's, unbiased too.
        df: Their degrees of freedom.
        lone: The share of each parameter's information whose noise no unit shows.
        unseen: The projection on the directions that one unit alone identifies.
        persistence: For a series, the lag-one correlation of each parameter's errors. Otherwise 0.
    """

    covariance: np.ndarray
    combined: np.ndarray
    variances: np.ndarray
    df: np.ndarray
    lone: np.ndarray
    unseen: np.ndarray
    persistence: np.ndarray

    def completed(self, covariance: np.ndarray, row_variance: float) -> np.ndarray:
        """A covariance made invertible. What no unit shows is given the variance that independent rows would have."""
        variances, vectors = np.linalg.eigh(covariance + row_variance * self.unseen)
        usual = min(row_variance, variances.mean()) if variances[-1] > 1e-10 * row_variance else row_variance
        return vectors * np.maximum(variances, _LEAST_VARIANCE * usual) @ vectors.T

    def at_student_width(self, contrasts: np.ndarray, row_variance: float) -> np.ndarray:
        """The covariance of a Normal that has Student's 95% interval for each parameter."""
        is_known = (self.lone <= MAX_LONE_SHARE) & (self.variances > 1e-10 * row_variance)
        least_factor = student_factor(self.df[is_known].max(initial=1)) if is_known.any() else 1.0
        covariance = self.completed(least_factor * self.covariance, row_variance)
        wanted = self.variances[is_known] * student_factor(self.df[is_known])
        shape = self.completed(self.combined, row_variance)
        return top_up_covariance(covariance, shape, contrasts[:, is_known], wanted)


class _Leverages(NamedTuple):
    """The units whose own Hessians matter. Each array has a matrix for each of them.

    Attributes:
        units: Their positions among all the units.
        hessians: L.
        score_covariances: Φ.
        adjustments: (I − L)^(−½), less the directions that the unit alone identifies.
        lone_directions: Those directions, as the rows of one matrix.
        owners: The position, among these units, of the one that identifies each.
        added: What making the Hessians positive has added to Σ Φ.
    """

    units: np.ndarray
    hessians: np.ndarray
    score_covariances: np.ndarray
    adjustments: np.ndarray
    lone_directions: np.ndarray
    owners: np.ndarray
    added: np.ndarray

    @classmethod
    def of(cls, terms: RowTerms, adder: sparse.csr_array, scale: np.ndarray) -> Self:
        count, size = adder.indptr.size - 1, len(terms.contrasts)
        units = np.arange(count)
        if count > _FEW_UNITS or count * size**2 > _FEW_ENTRIES:
            units = np.flatnonzero(adder @ terms.leverage > _SLIGHT_LEVERAGE)
        if not units.size:
            hessians = score_covariances = np.zeros((0, size, size))
        elif (scale == 1).all():
            hessians = score_covariances = terms.hessians(adder[units])
        else:
            both = sparse.csr_array(sparse.vstack([adder[units], adder[units] * scale]))
            hessians, score_covariances = np.split(terms.hessians(both), 2)

        leverages, vectors = np.linalg.eigh(hessians)
        added = np.zeros((size, size))
        if leverages.min(initial=0) < -_SLIGHT_LEVERAGE:
            added -= score_covariances.sum(axis=0)
            hessians, score_covariances = _made_positive(hessians, score_covariances)
            added += score_covariances.sum(axis=0)
            leverages, vectors = np.linalg.eigh(hessians)

        is_lone = (leverages > LONE_LEVERAGE) & terms.is_location
        limit = LONE_LEVERAGE if terms.is_location else MAX_LEVERAGE
        factors = ~is_lone / np.sqrt(1 - leverages.clip(0, limit))
        adjustments = vectors * factors[:, None] @ vectors.mT
        return cls(
            units, hessians, score_covariances, adjustments, vectors.mT[is_lone], is_lone.nonzero()[0], added
        )

    def lone_shares(self, contrasts: np.ndarray, shares: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The share of each parameter's variance that lies along the lone directions, given each unit's kᵀ Φ k.

        A large cluster has a small share if its rows are independent, and as much as any other if they are alike.
        The larger of the two counts.
        """
        directions, owners = self.lone_directions, self.owners
        variances = np.array(
            [v @ self.score_covariances[g] @ v for v, g in zip(directions, owners, strict=True)]
        )
        parts = (directions @ contrasts) ** 2
        if_alike = (sizes[self.units[owners]] * variances) @ parts / np.maximum(sizes @ shares, 1e-300)
        return np.maximum(parts.sum(axis=0), if_alike)


def _made_positive(hessians: np.ndarray, score_covariances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """L and Φ with their eigenvalues' signs dropped, and whitened again.

    A loss that is not convex can curve downwards in some units. Another's leverage may then pass 1, although it
    identifies nothing alone.
    """
    sizes, vectors = np.linalg.eigh(np.stack([hessians, score_covariances]))
    positive = vectors * np.abs(sizes)[..., None, :] @ vectors.mT
    totals, axes = np.linalg.eigh(np.eye(hessians.shape[1]) + np.sum(positive[0] - hessians, axis=0))
    whiten = axes / np.sqrt(totals) @ axes.T
    return whiten @ positive[0] @ whiten, whiten @ positive[1] @ whiten


def spread_by_grouping(terms: RowTerms, units: Units, grouping: Grouping, *, needs_df: bool = True) -> Spread:
    """The spread that one grouping shows."""
    contrasts, adder = terms.contrasts, grouping.adder(units.frequency)
    weights = units.design_scale
    heavy = _Leverages.of(terms, adder, weights)
    scores = adder @ terms.scores
    scores[heavy.units] = np.einsum("gab,gb->ga", heavy.adjustments, scores[heavy.units])
    covariance, errors = grouping.covariance(scores), scores @ contrasts

    # Σ Φ is needed only beside the heavy units, and is the identity without weights.
    total = np.eye(len(contrasts))
    if heavy.units.size and (weights != 1).any():
        total = terms.hessians(sparse.csr_array((units.frequency * weights)[None]))[0]
    shares = adder @ (weights[:, None] * terms.shares)
    if heavy.added.any():
        total = total + heavy.added
        shares[heavy.units] = np.sum(contrasts * (heavy.score_covariances @ contrasts), axis=1)
    moments = [
        _working_moments(grouping, heavy, total, contrast, own_shares, needs_df)
        for contrast, own_shares in zip(contrasts.T, shares.T, strict=True)
    ]
    sizes = np.bincount(grouping.codes, units.frequency, grouping.count)
    alone, inflation = np.zeros(len(contrasts)), np.ones(errors.shape)
    if crossing := units.crossings[grouping]:
        absorbed = _Absorbed.of(crossing, grouping, heavy, terms)
        alone, inflation = absorbed.lone_shares(moments, sizes[:, None] * shares), absorbed.inflation(moments)
        moments = absorbed.taken_from(moments, inflation)
    mean, mean_square = np.transpose([moment[:2] for moment in moments])
    bias = mean / np.maximum(shares.sum(axis=0), 1e-300)
    variances = np.diag(grouping.covariance(inflation * errors)) / np.maximum(bias, _LEAST_BIAS)

    is_uneven = np.ptp(sizes[sizes > 0]) > 0 and sizes.max() > _SLIGHT_LEVERAGE * sizes.sum()
    if is_uneven and needs_df and heavy.units.size and not grouping.is_series:
        if_independent = units.frequency @ (terms.scores @ contrasts) ** 2
        from_dependence = np.maximum(1 - if_independent / (variances * bias + 1e-300), 0)
        further = _bias_by_size(terms, units, grouping, heavy, sizes, shares, inflation) / np.maximum(
            bias, _LEAST_BIAS
        )
        variances /= 1 - from_dependence * (1 - further.clip(_LEAST_BIAS, 1))

    # No unit informs a direction that separation or collinearity leaves to the prior.
    uninformed = 1 - units.frequency @ terms.shares
    lone = heavy.lone_shares(contrasts, shares, sizes) + uninformed + alone
    return Spread(
        covariance=covariance,
        combined=covariance,
        variances=variances,
        df=np.clip(mean**2 / np.maximum(mean_square, 1e-300), 1, grouping.rank),
        lone=np.where(bias < _LEAST_BIAS, 1.0, lone) * terms.is_location,
        unseen=heavy.lone_directions.T @ heavy.lone_directions,
        persistence=_lag_one_correlations(errors) if grouping.is_series else np.zeros(len(contrasts)),
    )


class _Moments(NamedTuple):
    """tr(Q P) and tr(Q P Q P) for one parameter, with P = diag(d) − U Wᵀ, where W is U with its halves swapped."""

    mean: float
    mean_square: float
    d: np.ndarray
    u: np.ndarray

    @property
    def w(self) -> np.ndarray:
        return np.roll(self.u, self.u.shape[1] // 2, axis=1)

    @property
    def variances(self) -> np.ndarray:
        """The diagonal of P."""
        return self.d - np.sum(self.u * self.w, axis=1)


def _working_moments(
    grouping: Grouping,
    heavy: _Leverages,
    total: np.ndarray,
    contrast: np.ndarray,
    shares: np.ndarray,
    needs_square: bool,
) -> _Moments:
    """The moments for one parameter. `total` is Σ Φ, and `shares` has each unit's kᵀ Φ k."""
    a = heavy.adjustments @ contrast
    m, n = (np.einsum("gab,gb->ga", matrices, a) for matrices in (heavy.hessians, heavy.score_covariances))
    diagonal = shares.copy()
    diagonal[heavy.units] = np.sum(a * n, axis=1)
    mean = grouping.trace(diagonal)
    mean_square = grouping.trace_of_square(diagonal) if needs_square else 0.0
    if not heavy.units.size:
        return _Moments(mean, mean_square, diagonal, np.zeros((grouping.count, 0)))

    # P = D − U Wᵀ, where U = [M, N − ½ M Σ Φ], and W has the same two halves in the other order.
    u = np.zeros((grouping.count, 2 * contrast.size))
    u[heavy.units] = np.hstack([m, n - m @ total / 2])
    qu = grouping.apply(u)
    qw = np.roll(qu, contrast.size, axis=1)
    inner = qw[heavy.units].T @ u[heavy.units]  # Wᵀ Q U
    mean_square += np.sum(inner * inner.T) - 2 * diagonal @ np.sum(qu * qw, axis=1)
    return _Moments(mean - np.trace(inner), mean_square, diagonal, u)


def _bias_by_size(
    terms: RowTerms,
    units: Units,
    grouping: Grouping,
    heavy: _Leverages,
    sizes: np.ndarray,
    shares: np.ndarray,
    inflation: np.ndarray,
) -> np.ndarray:
    """The share of each variance that CR2 would see under a second working model, whose Φ is times the cluster's size.

    Where a cluster's rows are alike, a large one has more of the variance than of the information. The fit then hides
    more of its noise than CR2 allows for (Imbens and Kolesár 2016). So this model corrects the part of a variance that
    independent rows would not have.
    """
    shares = sizes[:, None] * shares
    heavy = heavy._replace(score_covariances=sizes[heavy.units, None, None] * heavy.score_covariances)
    of_others = np.delete(shares, heavy.units, axis=0).sum(axis=0).mean()
    total = heavy.score_covariances.sum(axis=0) + of_others * np.eye(len(terms.contrasts))
    moments = [
        _working_moments(grouping, heavy, total, contrast, own_shares, needs_square=False)
        for contrast, own_shares in zip(terms.contrasts.T, shares.T, strict=True)
    ]
    if units.effects is not None and units.crossings[grouping]:
        crossing = units.effects.crossing(
            grouping, units.frequency, units.design_scale * sizes[grouping.codes]
        )
        assert crossing is not None
        moments = _Absorbed.of(crossing, grouping, heavy, terms).taken_from(moments, inflation)
    return np.array([own.mean for own in moments]) / np.maximum(shares.sum(axis=0), 1e-300)


class _Absorbed(NamedTuple):
    """What fixed effects that cross the units take from P.

    Attributes:
        lost: Λ for each parameter. Empty for the noise, which loses the share `noise` in every unit.
    """

    grouping: Grouping
    heavy: _Leverages
    contrasts: np.ndarray
    lost: list[Lost]
    noise: float

    @classmethod
    def of(cls, crossing: Crossing, grouping: Grouping, heavy: _Leverages, terms: RowTerms) -> Self:
        lost = []
        # With no coefficient, the noise passes for the location.
        if terms.is_location and crossing.cells[0].b.size:
            # A unit's a, as a mixture of the contrasts.
            mixtures = np.linalg.solve(terms.contrasts, heavy.adjustments @ terms.contrasts)
            lost = [
                crossing.lost(grouping, j, heavy.units, mixtures[..., j]) for j in range(len(terms.contrasts))
            ]
        return cls(grouping, heavy, terms.contrasts, lost, float(crossing.noise))

    def inflation(self, moments: list[_Moments]) -> np.ndarray:
        """The factor that gives back to each unit's part of each error what the effects took of it, as CR2 would.

        Many units get none, and the bias of their sum is corrected as a whole.
        """
        factors = np.ones((self.grouping.count, len(moments)))
        if self.grouping.count <= _FEW_UNITS_FOR_MATRIX:
            for position, (lost, own) in enumerate(zip(self.lost, moments, strict=False)):
                leverage = lost.diagonal / np.maximum(own.variances, 1e-300)
                factors[:, position] = (leverage < LONE_LEVERAGE) / np.sqrt(
                    1 - leverage.clip(0, LONE_LEVERAGE)
                )
        return factors

    def taken_from(self, moments: list[_Moments], inflation: np.ndarray) -> list[_Moments]:
        """The moments of P − Λ, for parts that have this inflation."""
        if not self.lost:
            seen = 1 - self.noise
            return [
                own._replace(mean=own.mean * seen, mean_square=own.mean_square * seen**2) for own in moments
            ]
        corrected = []
        for lost, own, factors in zip(self.lost, moments, inflation.T, strict=True):
            if self.grouping.count <= _FEW_UNITS_FOR_MATRIX:
                covariance = np.diag(own.d) - own.u @ own.w.T - lost.matrix()
                qp = self.grouping.apply(np.outer(factors, factors) * covariance)
                corrected.append(own._replace(mean=np.trace(qp), mean_square=np.sum(qp * qp.T)))
            else:  # The degrees of freedom fall by about the same share as the mean.
                seen = max(1 - lost.trace(self.grouping) / max(own.mean, 1e-300), 0)
                corrected.append(own._replace(mean=own.mean * seen, mean_square=own.mean_square * seen))
        return corrected

    def lone_shares(self, moments: list[_Moments], sized_shares: np.ndarray) -> np.ndarray:
        """Each parameter's share of units that the effects fit exactly.

        `sized_shares` are the units' shares of each variance if their rows are alike, as in `_Leverages.lone_shares`.
        """
        alone, units = np.zeros(len(moments)), self.heavy.units
        for position, (lost, own) in enumerate(zip(self.lost, moments, strict=False)):
            contrast = self.contrasts[:, position]
            shares = self.heavy.hessians @ contrast @ contrast
            taken, left = lost.diagonal[units], own.variances[units]
            if_alike = sized_shares[units, position] / max(sized_shares[:, position].sum(), 1e-300)
            shares = np.maximum(shares * (taken > 2 / 3 * left), if_alike * (taken > LONE_LEVERAGE * left))
            alone[position] = np.sum(shares[shares > MAX_LONE_SHARE])
        return alone


def _lag_one_correlations(errors: np.ndarray) -> np.ndarray:
    """Each column's correlation with its last value, less Kendall's bias, and kept short of a random walk."""
    length = len(errors)
    plain = np.sum(errors[1:] * errors[:-1], axis=0) / (np.sum(errors**2, axis=0) + 1e-300)
    return np.clip(plain + (1 + 3 * plain) / length, 0, max(1 - 4 / length, 0))
