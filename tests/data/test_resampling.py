"""The random weights of each design give a total the variance that the textbook does."""

import numpy as np
import pandas as pd
import pytest

from postbayes._data.units import Units

pytestmark = pytest.mark.quick


def design(**side):
    columns = {name: pd.Series(values) for name, values in side.items()}
    return Units.plain(pd.RangeIndex(len(next(iter(side.values()))))).with_side_columns(columns)


def drawn(units, kind):
    """The weights of 8,000 draws. Chance moves the covariance of two of them by about 0.03, or 0.1 for products."""
    rng = np.random.default_rng(0)
    if kind == "weights":
        return units.resampler.weights(rng, 8000)[:, units.present]
    return np.array(list(units.balanced_resamples(8000, None, rng)))[:, units.present]


@pytest.mark.parametrize("kind", ["weights", "counts"])
def test_strata_have_binders_covariance_with_pairs_a_lonely_cluster_and_a_subpopulation(kind):
    strata = np.array(list("abcbbdddad"))
    is_kept = ~np.isin(np.arange(10), [5, 9])
    sizes = pd.Series(strata).map(pd.Series(strata).value_counts()).to_numpy()
    expected = (sizes * np.eye(10) - (strata[:, None] == strata)) / np.maximum(sizes - 1, 1)
    expected[2, 2] = 1

    weights = drawn(design(strata=strata, weights=1.0 * is_kept), kind)

    np.testing.assert_allclose(weights.mean(axis=0), 1, atol=0.05)
    np.testing.assert_allclose(np.cov(weights.T), expected[np.ix_(is_kept, is_kept)], atol=0.07)


def test_a_series_in_any_order_has_bartletts_covariance():
    time = np.random.default_rng(0).permutation(100)

    weights = drawn(design(time=time), "weights")

    bartlett = np.maximum(1 - np.abs(time[:, None] - time) / 12.5, 0)  # 8 blocks.
    np.testing.assert_allclose(np.cov(weights.T), bartlett, atol=0.13)


@pytest.mark.parametrize(("kind", "own"), [("weights", 0), ("counts", 1)])
def test_crossed_clusters_multiply_their_weights(kind, own):
    a, b = np.divmod(np.arange(20), 4)

    weights = drawn(design(cluster=a, second_cluster=b), kind)

    # Multinomial counts of G clusters have the covariance I − 1/G.
    products = (1 + (a[:, None] == a) - own / 5) * (1 + (b[:, None] == b) - own / 4)
    np.testing.assert_allclose(weights.T @ weights / len(weights), products, rtol=0.2)


def test_merged_cells_keep_together_the_rows_that_may_be_correlated():
    a, b = np.divmod(np.arange(3000), 30)

    merged = design(cluster=a, time=b).with_fewer_cells(200)

    assert 150 < np.unique(merged.cells).size <= 200
    assert (pd.Series(merged.cluster).groupby(a).nunique() == 1).all()
    assert (np.diff(merged.period[:30]) >= 0).all()
