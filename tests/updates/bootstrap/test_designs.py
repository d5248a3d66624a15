"""Under weights, strata, time and crossed clusters, resampled intervals are those of the design."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from oracles import line, quiet_fit
from scipy import stats
from scipy.fft import dct

import postbayes as pb
from postbayes import losses

LINE = line()
CLUSTER = np.arange(200) // 20
Y = LINE["y"].to_numpy() + np.random.default_rng(1).normal(size=10)[CLUSTER] + 3 * (CLUSTER // 2)
PAIRS = {"cluster": CLUSTER, "strata": CLUSTER // 2}
CROSSED = {"cluster": [np.arange(200) // 10, np.arange(200) % 10]}
MEAN = pb.Bootstrap(losses.Squared())


def width(posterior, name, level=0.95):
    return np.ptp(np.quantile(posterior.draws[name], [0.5 - level / 2, 0.5 + level / 2]))


def paired_error(values):
    """The standard error of a mean over five strata, each with two equal clusters."""
    return np.linalg.norm(np.diff(values.reshape(5, 2, 20).mean(axis=2))) / 10


@pytest.mark.quick
def test_a_mean_over_pairs_of_clusters_has_students_intervals():
    posterior = pb.fit(None, Y, MEAN, seed=0, **PAIRS)

    assert posterior.info["df"] == {"mean": 5}
    for level, tolerance in [(0.5, 0.01), (0.95, 0.01), (0.99, 0.02)]:
        expected = 2 * stats.t.ppf(0.5 + level / 2, 5) * paired_error(Y)
        assert width(posterior, "mean", level) == pytest.approx(expected, rel=tolerance)


def test_a_median_has_woodruffs_interval():
    reach = stats.t.ppf(0.975, 5) * paired_error(np.median(Y) > Y)

    posterior = pb.fit(None, Y, pb.Bootstrap(losses.Quantile(0.5)), seed=0, **PAIRS)

    expected = np.quantile(Y, [0.5 - reach, 0.5 + reach], method="inverted_cdf")
    np.testing.assert_allclose(posterior.summary().loc["quantile", ["lower", "upper"]], expected, atol=0.01)


def test_a_series_has_the_interval_of_its_cosines_and_a_random_walk_a_warning():
    y, order = LINE["y"].to_numpy(), np.random.default_rng(0).permutation(200)
    y = y + 0.5 * np.roll(y, 1)
    error = np.sqrt(np.mean(dct(y, norm="ortho")[1:14] ** 2) / 200)

    posterior = pb.fit(None, y[order], MEAN, time=order, seed=0)

    assert width(posterior, "mean") == pytest.approx(2 * stats.t.ppf(0.975, 13) * error, rel=0.03)
    with pytest.warns(pb.FitWarning, match="random walk"):
        pb.fit(None, np.cumsum(y - 1.5), MEAN, time=np.arange(200), seed=0)


def test_a_statistic_that_jumps_is_widened_as_a_smooth_one_is():
    def median(data, weights):
        return np.quantile(data, 0.5, weights=weights, method="inverted_cdf")

    widened, plain = (
        quiet_fit(None, Y, pb.Bootstrap(statistic=median, widen=widen), time=np.arange(200), draws=500)
        for widen in (True, False)
    )

    assert width(widened, "median") > 1.2 * width(plain, "median")
    assert "median" in plain.info["no_interval"]


def test_weights_give_the_weighted_fit_and_its_sandwich():
    weights = np.where(LINE["y"] > 1 + 2 * LINE["x"], 1.0, 3.0)
    wls = sm.WLS(LINE["y"], sm.add_constant(LINE["x"]), weights).fit(cov_type="HC3", use_t=True)

    posterior = pb.fit("y ~ x", LINE, pb.Bootstrap(), weights=weights, seed=0)

    assert posterior.draws["Intercept"].mean() == pytest.approx(wls.params["const"], abs=0.01)
    assert width(posterior, "Intercept") == pytest.approx(np.ptp(wls.conf_int().loc["const"]), rel=0.06)


def test_products_of_weights_are_narrowed_to_the_two_way_sandwich():
    ols, (a, b) = sm.OLS(LINE["y"], sm.add_constant(LINE["x"])), CROSSED["cluster"]
    groupings = [a, b, np.column_stack([a, b])]
    error = max(ols.fit(cov_type="cluster", cov_kwds={"groups": groups}).bse["x"] for groups in groupings)

    narrowed = pb.fit("y ~ x", LINE, pb.Bootstrap(), seed=0, **CROSSED)
    plain = pb.fit("y ~ x", LINE, pb.Bootstrap(widen=False), seed=0, **CROSSED)

    df = narrowed.info["df"]["x"]
    assert 5 < df < 28
    assert width(narrowed, "x") == pytest.approx(2 * stats.t.ppf(0.975, df) * error, rel=0.06)
    assert width(narrowed, "x") < 0.95 * width(plain, "x")


def test_a_kinked_loss_learns_nothing_from_a_copy_of_each_row_in_its_cluster():
    update, half = pb.Bootstrap(losses.Quantile(0.5)), LINE.iloc[:100]
    doubled = pd.concat([half, half], ignore_index=True)

    by_cluster = pb.fit("y ~ x", doubled, update, cluster=np.arange(200) % 100, draws=2000, seed=0)
    by_row = pb.fit("y ~ x", doubled, update, frequency=np.arange(200) // 100, draws=2000, seed=0)

    assert width(by_cluster, "x") == pytest.approx(width(by_row, "x"), rel=0.12)


def test_a_slight_prior_on_the_rows_does_not_switch_the_widening_off():
    update = pb.Bootstrap(losses.Squared(), concentration=0.01, base=[Y.mean()])

    posterior = pb.fit(None, Y, update, seed=0, **PAIRS)

    assert width(posterior, "mean") == pytest.approx(2 * stats.t.ppf(0.975, 5) * paired_error(Y), rel=0.2)


def test_bags_of_a_few_clusters_with_no_model_give_no_interval():
    posterior = quiet_fit(None, Y, pb.Bagged(MEAN, bags=40), cluster=CLUSTER // 2, draws=400)

    assert "mean" in posterior.info["no_interval"]
