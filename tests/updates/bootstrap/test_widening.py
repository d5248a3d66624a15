"""With few rows or clusters, or high leverage, the bootstrap's intervals are Student's."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from oracles import line, quiet_fit
from scipy import stats

import postbayes as pb
from postbayes import losses, predictives

Y = np.random.default_rng(0).normal(size=8)


def width(posterior, name):
    return np.ptp(posterior.summary().loc[name, ["lower", "upper"]].to_numpy(float))


@pytest.mark.quick
@pytest.mark.parametrize("is_clustered", [False, True])
def test_a_mean_has_the_interval_of_students_test(is_clustered):
    table = pd.DataFrame({"y": np.r_[Y - 1, Y + 1], "unit": np.tile(np.arange(8), 2)})
    data, cluster = (table, "unit") if is_clustered else (Y, None)

    posterior = pb.fit(None, data, pb.Bootstrap(), cluster=cluster, seed=0)

    assert width(posterior, "mean") == pytest.approx(
        np.ptp(stats.ttest_1samp(Y, 0).confidence_interval()), rel=1e-3
    )


def test_an_sd_reaches_as_high_as_the_chi_squared_interval():
    y = stats.norm.ppf((np.arange(20) + 0.5) / 20)
    upper = y.std(ddof=1) * np.sqrt(19 / stats.chi2.ppf(0.025, 19))

    assert 0.95 * upper < pb.fit(None, y, pb.Bootstrap(), seed=0).summary().loc["sd", "upper"] < 1.2 * upper


def test_one_outlier_does_not_blow_up_the_sd():
    y = np.r_[Y, Y, 1e6]

    assert 1 < np.median(pb.fit(None, y, pb.Bootstrap(), seed=0).draws["sd"]) / y.std(ddof=1) < 1.5


def test_exact_draws_that_are_too_narrow_have_no_interval():
    for update in (pb.Bootstrap(widen=False), pb.Martingale(predictives.Urn())):
        posterior = pb.fit(None, Y, update, seed=0)

        assert posterior.draws["mean"].std() == pytest.approx(np.sqrt(Y.var() / 9), rel=0.05)
        assert set(posterior.info["no_interval"]) == {"mean", "sd"}


def test_a_statistic_is_widened_within_its_range():
    def correlation(data, weights):
        covariance = np.cov(data.T, aweights=weights)
        return covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])

    data = np.column_stack([Y, Y + 0.3 * np.cos(np.arange(8))])
    widened, plain = (
        pb.fit(None, data, pb.Bootstrap(statistic=correlation, widen=widen), draws=400, seed=0).draws[
            "correlation"
        ]
        for widen in (True, False)
    )

    assert widened.std() > 1.4 * plain.std()
    assert widened.max() <= 1


def test_a_level_with_three_rows_has_students_interval_and_the_rest_keep_theirs():
    table = line().assign(x=lambda rows: 1.0 * (rows.index < 3))
    table.loc[:2, "y"] = [-4, 1, 6]
    welch = stats.ttest_ind(table["y"][:3], table["y"][3:], equal_var=False).confidence_interval()

    posterior = pb.fit("y ~ x", table, pb.Bootstrap(), seed=0)

    assert width(posterior, "x") == pytest.approx(np.ptp(welch), rel=0.05)
    assert posterior.summary().loc["Intercept", "sd"] == pytest.approx(table["y"][3:].sem(), rel=0.05)


def test_high_leverage_gets_at_least_the_jackknifes_interval():
    rng = np.random.default_rng(3)
    x = rng.lognormal(size=200)
    y = x + x * rng.normal(size=200)
    error = sm.OLS(y, sm.add_constant(x)).fit(cov_type="HC3").bse[1]
    squares = (x - x.mean()) ** 2

    posterior = pb.fit("y ~ x", {"x": x, "y": y}, pb.Bootstrap(), seed=0)

    student = stats.t.ppf(0.975, squares.sum() ** 2 / np.sum(squares**2))
    assert width(posterior, "x") == pytest.approx(2 * student * error, rel=0.03)


def test_dummies_for_the_clusters_leave_the_slope_its_interval():
    table = line().assign(unit=np.arange(200) // 25)

    posterior = quiet_fit(
        "y ~ x + factor(unit)", table, pb.Bootstrap(losses.Squared()), cluster="unit", draws=500
    )

    assert posterior.summary()["sd"].dropna().index.tolist() == ["x"]
