"""The sandwich under a whole design, from `cr2` under each of its groupings.

Clusters and strata are one grouping. A series is one too, and is then corrected for its persistence. Two clusterings,
and a panel, are two groupings whose overlap must not count twice.
"""

import numpy as np

from postbayes._data.groupings import Grouping, combine, frequencies
from postbayes._data.units import Units
from postbayes._objective.cr2 import RowTerms, Spread, spread_by_grouping
from postbayes._objective.small_samples import MAX_LONE_SHARE


def measure_spread(terms: RowTerms, units: Units) -> Spread:
    """The spread under the units' design."""
    first = spread_by_grouping(terms, units, units.groupings[0])
    if len(units.groupings) == 1:
        return _allow_for_persistence(first, units.groupings[0]) if units.groupings[0].is_series else first
    _, crossing, cells = units.groupings
    second, overlap = (
        spread_by_grouping(terms, units, crossing),
        spread_by_grouping(terms, units, cells, needs_df=False),
    )
    if crossing.is_series:
        return _in_panel(first, second, overlap, crossing)
    return _under_two_clusterings(first, second, overlap)


# Time.


def _spectrum_seen(persistence: np.ndarray, periods: Grouping) -> tuple[np.ndarray, np.ndarray]:
    """The shares of the long-run variance, and of the degrees of freedom, that the cosines get from an AR(1).

    That variance is the spectrum at frequency 0. At ω, it has fallen by (1 − ρ)² / (1 + ρ² − 2 ρ cos ω).
    """
    rho, omega = persistence[:, None], frequencies(periods.rank, periods.count)
    heights = (1 - rho) ** 2 / (1 + rho**2 - 2 * rho * np.cos(omega))
    return heights.mean(axis=1), heights.mean(axis=1) ** 2 / np.mean(heights**2, axis=1)


def _allow_for_persistence(spread: Spread, periods: Grouping) -> Spread:
    variance_share, df_share = _spectrum_seen(spread.persistence, periods)
    return spread._replace(
        covariance=spread.covariance / variance_share.max(),
        variances=spread.variances / variance_share,
        df=np.maximum(spread.df * df_share, 1),
    )


# Two groupings.


def _under_two_clusterings(first: Spread, second: Spread, overlap: Spread) -> Spread:
    """Each variance is V₁ + V₂ − V₁₂, or the larger of V₁ and V₂ if that is more."""
    both = first.variances + second.variances - overlap.variances
    variances = np.max([both, first.variances, second.variances], axis=0)
    return first._replace(
        covariance=max(first.covariance, second.covariance, key=np.trace),
        combined=combine(first.covariance, second.covariance, overlap.covariance),
        variances=variances,
        df=_df_of_sum(variances, first, second),
        lone=np.maximum(first.lone, second.lone),
        unseen=first.unseen + second.unseen,
    )


def _in_panel(clusters: Spread, periods: Spread, overlap: Spread, grouping: Grouping) -> Spread:
    """The clusters' variance, plus what the periods show beyond the clusters' own series (Thompson 2011).

    An effect of one period takes in that period's shock, so there is nothing to add for it.
    """
    is_seen = periods.lone <= MAX_LONE_SHARE
    variance_share, df_share = _spectrum_seen(periods.persistence, grouping)
    shared = is_seen * np.maximum(periods.variances - overlap.variances, 0)
    variances = clusters.variances + shared / variance_share
    by_period = periods._replace(
        variances=is_seen * periods.variances, df=np.maximum(periods.df * df_share, 1)
    )
    return clusters._replace(
        combined=combine(clusters.covariance, periods.covariance, overlap.covariance),
        variances=variances,
        df=_df_of_sum(variances, clusters, by_period),
        persistence=periods.persistence * (shared > clusters.variances),
    )


def _df_of_sum(variances: np.ndarray, first: Spread, second: Spread) -> np.ndarray:
    """Satterthwaite's degrees of freedom, for variances that are made of two others."""
    noise = first.variances**2 / first.df + second.variances**2 / second.df
    return np.clip(variances**2 / (noise + 1e-300), np.minimum(first.df, second.df), first.df + second.df)
