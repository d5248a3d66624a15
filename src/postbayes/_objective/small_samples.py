"""Widen the sandwich for each parameter that few rows inform (Bell and McCaffrey 2002).

Everything is whitened by the loss's Hessian, and each parameter is a unit vector k, its *contrast*. For an
independent row with score z, Hessian L and leverage h:

    a = kᵀ (I − L)^(−½) z    its part of the estimate's error, so that Σ a² is the HC2 variance
    q = kᵀ L k               its share of the information, so that Σ q = 1
    d = kᵀ L (I − L)⁻¹ k     which is q / (1 − h)

These are sums over rows, so partitions can give them. `dependence` does the same for clusters, strata and series.
"""

from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from scipy.special import ndtri, stdtrit

AnyArray: TypeAlias = Any
"""A NumPy array or, in compiled code, a JAX one."""

LONE_LEVERAGE = 0.99
"""Beyond this a unit is fitted exactly, and its residual shows nothing of its noise."""

MAX_LEVERAGE = 0.75
"""A single row's score, and any unit's score of the noise, is inflated for no more leverage than this."""

MAX_LONE_SHARE = 0.25
"""A parameter has no interval if more of its information than this comes from units that are fitted exactly."""

_MIN_TAIL_DF = 12
"""Heavy tails alone widen an interval by at most Student's t on so many degrees of freedom, which is 11%."""

_RIDGE = 1e-5
"""It keeps two nearly equal contrasts from being torn apart for the sake of a slight gap in their variances."""

_FEW_EVENTS = (8, 20)
"""Up to the first, the model's own variance is a floor. From the second on, the sandwich stands alone."""

_RARE_EVENTS = (0.25, 0.4)
"""The same for the squared mean size of a standardised residual, which is 2/π if the noise is Normal."""


class Support(NamedTuple):
    """Sums over the rows, with an element for each parameter. Those of partitions add up.

    Attributes:
        variance: Σ a².
        fourth: Σ a⁴.
        lone: Σ q over the rows that are fitted exactly. The other sums leave those out.
        share: Σ q.
        squares: Σ q².
        inflated: Σ q d.
        overlap: Σ q h / (1 − q).
        own_overlap: Σ q h / (1 − q) × q d.
        absolute: Σ |a|.
        roots: Σ √q.
    """

    variance: np.ndarray
    fourth: np.ndarray
    lone: np.ndarray
    share: np.ndarray
    squares: np.ndarray
    inflated: np.ndarray
    overlap: np.ndarray
    own_overlap: np.ndarray
    absolute: np.ndarray
    roots: np.ndarray

    @classmethod
    def of_rows(cls, scores: AnyArray, second: AnyArray, leverage: AnyArray, copies: AnyArray) -> Self:
        """The sums, from the rows' two derivatives along each contrast, shaped (parameters, rows)."""
        is_lone = leverage > LONE_LEVERAGE
        inflation = 1 / (1 - leverage.clip(0, LONE_LEVERAGE))
        q = second.clip(0, None) * ~is_lone
        a_squared, d, lone = scores**2 * inflation * ~is_lone, q * inflation, second * is_lone
        overlap = q * (1 - q / (d + 1e-300)) / (1 - q.clip(0, LONE_LEVERAGE))
        terms = (
            a_squared,
            a_squared**2,
            lone,
            q,
            q**2,
            q * d,
            overlap,
            overlap * q * d,
            a_squared**0.5,
            q**0.5,
        )
        return cls(*(term @ copies for term in terms))

    @property
    def design_df(self) -> np.ndarray:
        """Satterthwaite's degrees of freedom of the HC2 variance, if the noise were even and Normal.

        They are (Σ q)² / (Σ q² + Σᵢ≠ⱼ dᵢ dⱼ Hᵢⱼ²), for the hat matrix H. The double sum is taken with each dⱼ
        at the q-weighted mean of the other rows' d, which is exact for the mean of a group.
        """
        pairs = np.maximum(self.overlap * self.inflated - self.own_overlap, 0)
        return np.maximum(self.share**2 / (self.squares + pairs + 1e-300), 1)

    @property
    def tail_df(self) -> np.ndarray:
        """The degrees of freedom that the errors' own kurtosis gives, 3 (Σ a²)² / Σ a⁴."""
        return np.maximum(3 * self.variance**2 / (self.fourth + 1e-300), _MIN_TAIL_DF)

    def scarcity(self, rate: float) -> np.ndarray:
        """How far each variance rests on a few rare events: 1 if wholly, and 0 if they are many or common.

        The kurtosis cannot tell, since events that happen to lie together leave no large a. But the rows without
        an event balance those with one, so m events give λ (Σ |a|)² ≈ 4 (2/π) m, at the sandwich's rate λ.
        Over (Σ √q)², that is 4 p (1 − p) for events of probability p, which tells rare events from few rows.
        """
        size = rate * self.absolute**2
        are_few = np.interp(size * np.pi / 8, _FEW_EVENTS, [1, 0])
        are_rare = np.interp(size / (self.roots**2 + 1e-300), _RARE_EVENTS, [1, 0])
        return are_few * are_rare


def student_factor(df: AnyArray) -> AnyArray:
    """The factor on a variance that turns a Normal 95% interval into Student's."""
    return (stdtrit(df, 0.975) / ndtri(0.975)) ** 2


def widen_covariance(covariance: np.ndarray, contrasts: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The nearest covariance that gives each column of `contrasts` at least its `wanted` variance.

    Precision is taken away along one contrast at a time (Hildreth's method). That leaves the other parameters
    as they were given this one, so a thin level does not widen the predictions for the rest.
    """
    shortfall = wanted / np.sum(contrasts * (covariance @ contrasts), axis=0)
    covariance, removed = covariance.copy(), np.zeros(len(wanted))
    short = [index for index in np.argsort(-shortfall, kind="stable").tolist() if shortfall[index] > 1.005]
    sweeps = 3 if len(wanted) <= 100 else 1
    for index in short * sweeps:
        column = covariance @ contrasts[:, index]
        variance = column @ contrasts[:, index]
        precision = max(1 / variance - 1 / wanted[index], -removed[index])
        # Sherman and Morrison's formula for (V⁻¹ − precision k kᵀ)⁻¹.
        covariance += precision / (1 - precision * variance) * np.outer(column, column)
        removed[index] += precision
    return covariance


def top_up_covariance(
    covariance: np.ndarray, shape: np.ndarray, contrasts: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """V + B S Bᵀ, which gives each column of the contrasts K its `wanted` variance, and nothing less than V gives it.

    From few units V has chance correlations, by which `widen_covariance` would carry one parameter's widening to the
    others. Here each gets its own: Kᵀ B = D Kᵀ, where D² has each missing variance over that under the `shape` S.
    """
    present, of_shape = (np.sum(contrasts * (matrix @ contrasts), axis=0) for matrix in (covariance, shape))
    factors = np.sqrt(np.maximum(wanted - present, 0) / of_shape)
    alignments = contrasts.T @ contrasts + _RIDGE * np.eye(wanted.size)
    stretch = contrasts @ np.linalg.solve(alignments, (contrasts * factors).T)
    # The ridge may leave a little undone.
    return widen_covariance(covariance + stretch @ shape @ stretch.T, contrasts, wanted)
