import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from oracles import line, quiet_fit
from scipy import stats

import postbayes as pb
from postbayes import losses
from postbayes._updates.martingale.quantile import SHOWN_LEVELS, Steps
from postbayes._updates.martingale.rows import Future
from postbayes.predictives import Quantile


@pytest.fixture(scope="module")
def correlated():
    rng = np.random.default_rng(0)
    x = rng.multivariate_normal([5, -2], [[4, 1.8], [1.8, 1]], 300)
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": 1 + x @ [0.5, -1] + rng.normal(size=300)})


def test_galaxies_against_an_independent_implementation(galaxies, fixed_orders):
    """Its figures agree with edfong/qmp. The sds are the exact sums of the steps' variances."""
    fixed_orders([31], galaxies)
    posterior = quiet_fit(
        None, galaxies, pb.Martingale(Quantile(smoothing=0.5, initial="uniform")), draws=10000
    )
    unsorted, sds = (
        posterior._result.own_predictor.beta[:, 0, [19, 99, 179]],
        np.array([0.4597, 0.7836, 0.4597]),
    )

    assert posterior.info["step"] == pytest.approx(15.71263, rel=1e-6)
    assert posterior.info["prequential_score"] == pytest.approx(-3.005979, abs=1e-3)
    assert (abs(unsorted.mean(axis=0) - [9.158903, 21.37967, 27.63384]) < 4 * sds / 100).all()
    np.testing.assert_allclose(unsorted.std(axis=0), sds, rtol=0.03)
    assert (np.diff(posterior.curve("quantile")) >= 0).all()


@pytest.mark.parametrize(("count", "horizon", "k"), [(82, None, 0.5), (10, 300, 0.2), (500, 7, 0.8)])
@pytest.mark.quick
def test_the_variance_at_the_median_is_a_sum_of_arcsines(count, horizon, k):
    i = count + np.arange(1, (horizon or 10**6) + 1)
    exact = np.sum(np.arcsin(1 - 0.6 / i**k) / (2 * np.pi) * (3 / (i + 1)) ** 2)

    root = Steps(3, 0.6, k).covariance_root(Future(count, horizon, forward=False))
    assert np.sum(root[:, 99] ** 2) == pytest.approx(exact, rel=2e-3)


@pytest.mark.usefixtures("optimised")
def test_the_gaussian_process_against_the_forward_simulation(correlated):
    fast, plain = (
        quiet_fit(
            "y ~ a + b",
            correlated[:60],
            pb.Martingale(Quantile(smoothing=0.5), horizon=500, forward=f),
            draws=1000,
        )
        for f in (False, True)
    )
    fast, plain = (np.hstack([each.draws[name][:, [0, 2]] for name in each.draws]) for each in (fast, plain))

    np.testing.assert_allclose(fast.std(axis=0), plain.std(axis=0), rtol=0.13)
    np.testing.assert_allclose(np.corrcoef(fast.T), np.corrcoef(plain.T), atol=0.16)
    assert stats.ks_2samp(fast, plain).pvalue.min() > 1e-4


def test_correlated_predictors_have_the_covariance_of_least_squares(correlated):
    posterior = quiet_fit("y ~ a + b", correlated, pb.Martingale(Quantile(), losses.Quantile(0.5)))
    x = np.column_stack([np.ones(300), correlated[["a", "b"]]])
    # Under Normal noise the median's variance is π/2 times that of least squares. 300 rows show it to about 25%.
    shape, draws = np.linalg.inv(x.T @ x), np.column_stack(list(posterior.draws.values()))
    ratios = np.cov(draws.T) / shape

    assert list(posterior.draws) == ["Intercept", "a", "b"]
    np.testing.assert_allclose(ratios, ratios.mean(), rtol=0.12)
    assert ratios.mean() == pytest.approx(np.pi / 2, rel=0.4)
    assert (abs(draws.mean(axis=0) - [1, 0.5, -1]) < 3 * draws.std(axis=0)).all()


@pytest.mark.filterwarnings("ignore:.*of the sampling error")
def test_it_warns_when_it_ends_far_from_the_data(galaxies):
    with pytest.warns(pb.FitWarning, match=r"but the data put it at (16|24)\.\d.*Leave out step"):
        posterior = pb.fit(None, galaxies, pb.Martingale(Quantile(initial="uniform")), draws=100, seed=0)
    assert not pb.check(posterior).ok


def test_the_slopes_are_those_of_quantile_regression_when_the_noise_grows():
    engel = pb.datasets.load("engel")
    slopes = pb.fit("foodexp ~ income", engel, pb.Martingale(Quantile()), draws=500, seed=0).draws["income"]
    expected = [
        smf.quantreg("foodexp ~ income", engel).fit(q=level).params["income"] for level in SHOWN_LEVELS
    ]

    assert (abs(slopes.mean(axis=0) - expected) < 0.2 * slopes.std(axis=0)).all()


def test_the_spread_is_the_sampling_error_at_every_level():
    rows, levels = 1000, np.array([0.05, 0.5, 0.9])
    y = stats.expon.ppf((np.arange(rows) + 0.5) / rows)
    posterior = pb.fit(None, y, pb.Martingale(Quantile(smoothing=0.5, orders=1)), draws=2000, seed=0)

    errors = np.sqrt(levels * (1 - levels) / rows) / (1 - levels)
    np.testing.assert_allclose(posterior.curve("quantile", levels).std(), errors, rtol=0.2)
    # The grid of levels alone would give an sd of 0.95.
    assert posterior.draws["sd"].mean() == pytest.approx(y.std(), abs=0.005)
    assert posterior.draws["sd"].std() == pytest.approx(np.sqrt(2 / rows), rel=0.25)
    with pytest.warns(pb.FitWarning, match="rows lie beyond the 0.995 quantile"):
        pb.fit(None, y[::10], pb.Martingale(Quantile(smoothing=0.5)), draws=50).curve("quantile", 0.995)


def test_a_rare_level_has_no_interval_in_the_tails():
    table = line(120).assign(rare=lambda rows: 1.0 * (rows.index < 8))
    posterior = pb.fit("y ~ x + rare", table, pb.Martingale(Quantile(smoothing=0.5)), draws=100, seed=0)

    assert set(posterior.info["no_interval"]) == {"rare[0.1]", "rare[0.9]"}


def test_an_unknown_start_is_refused():
    with pytest.raises(pb.ModelError, match='"rows" or "uniform"'):
        Quantile(initial="paper")


def test_skewed_values_keep_their_mean_and_their_tails():
    income = pb.datasets.load("engel")["income"]
    posterior = quiet_fit(None, income, pb.Martingale(Quantile(smoothing=0.5)), draws=200)

    assert posterior.draws["mean"].mean() == pytest.approx(income.mean(), abs=income.sem())
    np.testing.assert_allclose(
        posterior.curve("quantile", [0.1, 0.9]).mean(), income.quantile([0.1, 0.9]), rtol=0.05
    )


def test_on_plain_data_it_predicts_with_no_warning():
    posterior = quiet_fit("y ~ x", line(300), pb.Martingale(Quantile()), draws=500)
    predicted = posterior.predict({"x": [1.0]}, 0.8).iloc[0]

    assert not posterior.info["warnings"]
    assert "x[0.9]" in posterior.summary().index
    np.testing.assert_allclose(predicted[["mean", "lower", "upper"]], [3, 3 - 1.28, 3 + 1.28], atol=0.4)
    assert posterior.curve("cdf", predicted["upper"], given={"x": 1}).mean().item() == pytest.approx(
        0.9, abs=0.01
    )
    with pytest.raises(pb.ModelError, match=r"levels from 0\.005 to 0\.995"):
        posterior.curve("quantile", 0.999, given={"x": 1})
    with pytest.raises(pb.ModelError, match="no density"):
        posterior.curve("density", given={"x": 1})
