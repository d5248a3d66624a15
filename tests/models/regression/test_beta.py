"""The beta family against statsmodels' BetaModel, whose last parameter is the log of the precision."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from robust_fits import discounted, robust
from scipy import special, stats
from statsmodels.othermod.betareg import BetaModel

import postbayes as pb

MODEL = pb.Regression("y ~ x", family="beta")


def shares(precision, intercept=-0.4):
    rng = np.random.default_rng(0)
    x = rng.normal(size=500)
    mu = special.expit(0.5 * x + intercept)
    return pd.DataFrame({"x": x, "y": rng.beta(mu * precision, (1 - mu) * precision).clip(max=1 - 1e-16)})


def likelihood_fit(table):
    """The estimates, their standard errors, and the sandwich's."""
    model = BetaModel(table.y.to_numpy(), sm.add_constant(table.x.to_numpy()))
    fit = model.fit(disp=0)
    influence = np.linalg.solve(model.hessian(fit.params), model.score_obs(fit.params).T)
    return fit.params, fit.bse, np.linalg.norm(influence, axis=1)


def comparable(posterior):
    draws = posterior.draws
    return np.array([draws["Intercept"], draws["x"], np.log(draws["precision"])])


def assert_agrees(posterior, estimates, errors):
    np.testing.assert_array_less(np.abs(comparable(posterior).mean(axis=1) - estimates), 0.2 * errors)
    np.testing.assert_allclose(comparable(posterior).std(axis=1), errors, rtol=0.1)


@pytest.fixture(scope="module")
def fitted():
    return pb.fit(MODEL, shares(30), seed=0)


def test_bayes_agrees_with_the_likelihood(fitted):
    assert_agrees(fitted, *likelihood_fit(shares(30))[:2])


def test_a_u_shaped_response_whose_shapes_are_below_1():
    assert_agrees(pb.fit(MODEL, shares(0.8), seed=0), *likelihood_fit(shares(0.8))[:2])


def test_calibrated_errors_are_the_sandwichs_when_the_precision_varies():
    table = shares(60).where(lambda t: t.x.abs() < 1, shares(6))
    estimates, errors, sandwich = likelihood_fit(table)
    assert sandwich[1] > 1.3 * errors[1]
    assert_agrees(pb.fit(MODEL, table, pb.Gibbs(pb.losses.Log()), seed=0), estimates, sandwich)


def test_robust_discounts_gross_errors():
    table = shares(30)
    estimates, errors, _ = likelihood_fit(table[25:])
    table.loc[:24, "y"] = 0.999

    posterior = pb.fit(MODEL, table, pb.Robust(), seed=0)

    np.testing.assert_array_less(np.abs(comparable(posterior).mean(axis=1) - estimates), errors)
    assert posterior.weights[:25].max() < 0.1


@pytest.mark.parametrize("errors", [0, 25])
def test_robust_keeps_the_clean_rows_of_a_spike(errors):
    table = shares(10, intercept=-4)
    estimates, _, sandwich = likelihood_fit(table[errors:])
    table.iloc[:errors, 1] = 0.9

    posterior = robust(MODEL, table)

    assert "spike" in posterior.info["notes"][0]
    assert discounted(posterior) == list(range(errors))
    assert_agrees(posterior, estimates, sandwich)


def test_robust_finds_errors_near_0_though_their_pearson_residuals_are_small():
    table = shares(30)
    table["y"] = special.expit(0.5 * table.x - 1.5 + np.random.default_rng(1).normal(0, 0.8, 500))
    estimates, _, sandwich = likelihood_fit(table[25:])
    table.loc[:24, "y"] = 1e-9

    posterior = robust(MODEL, table)

    assert posterior.info["reading"] == "mean"
    assert discounted(posterior) == list(range(25))
    assert_agrees(posterior, estimates, sandwich)


def test_robust_sets_aside_a_cluster_of_bad_leverage_points():
    table = shares(30)
    estimates, errors, _ = likelihood_fit(table[50:])
    table.iloc[:50] = np.random.default_rng(1).normal([8, 0.2], [0.2, 0.01], (50, 2))

    posterior = robust(MODEL, table)

    assert posterior.weights[:50].max() < 0.1
    assert posterior.info["reading"] == "bulk"
    np.testing.assert_array_less(np.abs(comparable(posterior).mean(axis=1) - estimates), errors)


def test_a_saved_fit_scores_as_scipy_does(fitted, tmp_path):
    fitted.save(tmp_path / "fit.nc")
    new, draws = shares(30)[:3], fitted.draws
    mu = special.expit(draws["Intercept"] + np.outer(new.x, draws["x"]))
    density = stats.beta.pdf(
        new.y.to_numpy()[:, None], mu * draws["precision"], (1 - mu) * draws["precision"]
    )

    np.testing.assert_allclose(pb.load(tmp_path / "fit.nc").log_score(new), np.log(density.mean(axis=1)))


def test_a_predictor_may_be_called_precision(fitted):
    table = shares(30).rename(columns={"x": "precision"})
    draws = pb.fit(pb.Regression("y ~ precision", family="beta"), table, seed=0).draws
    np.testing.assert_array_equal(draws["`precision`"], fitted.draws["x"])
    np.testing.assert_array_equal(draws["precision"], fitted.draws["precision"])


@pytest.mark.quick
@pytest.mark.parametrize(("value", "advice"), [(0, "inwards"), (1, "binomial"), (35, "percentages")])
def test_a_value_outside_the_open_interval_is_refused_with_advice(value, advice):
    with pytest.raises(pb.DataError, match=f'above 0 and below 1, but "y".* in row 1.*{advice}'):
        pb.fit(MODEL, {"x": [1, 2, 3], "y": [0.2, value, 0.7]})
