"""Given the weights, every draw is a weighted fit that other software can make."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from oracles import quiet_fit
from scipy import optimize

import postbayes as pb
from postbayes import losses
from postbayes._engines.simplex import Programme
from postbayes._updates.bootstrap import dirichlet
from postbayes._updates.bootstrap.dirichlet import Weighting

RNG = np.random.default_rng(0)
ROWS = 60
X = np.column_stack([np.ones(ROWS), RNG.normal(size=(ROWS, 2))])
TABLE = pd.DataFrame({"a": X[:, 1], "b": X[:, 2], "y": X @ [1, 2, 0.1] + RNG.standard_t(4, ROWS)})
Y = TABLE["y"].to_numpy()
NAMES = ["Intercept", "a", "b"]


@pytest.fixture
def fit_and_weights(monkeypatch):
    """Gives a fit's coefficients, with the weights that each draw had."""
    seen, draw = [], Weighting.draw
    monkeypatch.setattr(Weighting, "draw", lambda *args: seen.append(draw(*args)) or seen[-1])
    monkeypatch.setattr(dirichlet, "_shuffle", lambda draws, rng: draws)

    def fit(model, table, update):
        posterior = quiet_fit(model, table, update, draws=20)
        assert posterior.info["failed_draws"] == 0
        return np.column_stack([posterior.draws[name] for name in NAMES]), seen[-1]

    return fit


def check_loss(x, y, weights, level, coefficients):
    residuals = y - x @ coefficients
    return weights @ (residuals * (level - (residuals < 0)))


def linear_programme(x, y, weights, level):
    """The minimiser by HiGHS, from the dual programme."""
    bounds = np.column_stack([(level - 1) * weights, level * weights])
    return -optimize.linprog(-y, A_eq=x.T, b_eq=np.zeros(x.shape[1]), bounds=bounds).eqlin.marginals


@pytest.mark.parametrize("unit", [1e-7, 1, 1e7])
def test_squared_loss_is_weighted_least_squares_in_any_units(fit_and_weights, unit):
    draws, weights = fit_and_weights("y ~ a + b", TABLE.assign(y=Y * unit), pb.Bootstrap(losses.Squared()))
    expected = [sm.WLS(Y, X, row).fit().params for row in weights]
    np.testing.assert_allclose(draws / unit, expected, atol=5e-4)


@pytest.mark.parametrize("penalty", [3, "random"])
def test_a_normal_prior_as_penalty_is_ridge(fit_and_weights, penalty):
    model = pb.Regression("y ~ a + b", priors=dict.fromkeys(NAMES, dist.Normal(0, 0.5)))
    draws, weights = fit_and_weights(model, TABLE, pb.Bootstrap(losses.Squared(), penalty=penalty))
    ridge = 4 * np.eye(3) * (1 if penalty == "random" else penalty)
    expected = [np.linalg.solve(X.T * row @ X + ridge, X.T * row @ Y) for row in weights]
    np.testing.assert_allclose(draws, expected, atol=1e-4)
    assert (np.std(np.log(weights.sum(axis=1))) > 0.5) == (penalty == "random")


def test_a_laplace_prior_as_penalty_is_the_lasso(fit_and_weights):
    model = pb.Regression("y ~ a + b", priors=dict.fromkeys(NAMES, dist.Laplace(0, 0.1)))
    draws, weights = fit_and_weights(model, TABLE, pb.Bootstrap(losses.Squared(), penalty=1))
    expected = np.zeros_like(draws)
    for column in list(range(3)) * 200:  # Coordinate descent.
        expected[:, column] = 0
        pull = weights * (Y - expected @ X.T) @ X[:, column]
        expected[:, column] = np.sign(pull) * np.maximum(np.abs(pull) - 10, 0) / (weights @ X[:, column] ** 2)
    assert 0 < np.mean(expected[:, 2] == 0) < 1
    np.testing.assert_allclose(draws, expected, atol=2e-4)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_generalised_linear_models_match_statsmodels(fit_and_weights, family):
    trials = np.arange(ROWS) % 4 + 1
    y = np.random.default_rng(1).binomial(trials, 1 / (1 + np.exp(-2 * X[:, 1])))
    table = TABLE.assign(y=y, no=trials - y, o=0.1 * X[:, 2] ** 2)
    left, kind, response = {
        "binomial": ("cbind(y, no)", sm.families.Binomial(), table[["y", "no"]]),
        "poisson": ("y", sm.families.Poisson(), y),
    }[family]
    model = pb.Regression(f"{left} ~ a + b + offset(o)", family=family)
    draws, weights = fit_and_weights(model, table, pb.Bootstrap())
    expected = [
        sm.GLM(response, X, kind, offset=table["o"], freq_weights=row).fit().params for row in weights
    ]
    assert np.abs((draws - expected) / draws.std(axis=0)).max() < 3e-3


def test_newton_is_right_with_many_rows_and_with_a_rare_level(fit_and_weights):
    rng = np.random.default_rng(2)
    x = np.column_stack([np.ones(4000), rng.normal(size=(4000, 2))])
    y = 1.0 * (rng.logistic(size=4000) < x[:, 1])
    for is_rare in (False, True):
        if is_rare:  # Each draw's coefficient is the log ratio of two weights, which is far from Normal.
            x[:, 2], y[:2] = np.arange(4000) < 2, [0, 1]
        table = {"a": x[:, 1], "b": x[:, 2], "y": y}
        draws, weights = fit_and_weights(
            pb.Regression("y ~ a + b", family="bernoulli"), table, pb.Bootstrap()
        )
        expected = [
            sm.GLM(y, x, sm.families.Binomial(), freq_weights=row).fit(tol=1e-11).params for row in weights
        ]
        assert np.abs((draws - expected) / draws.std(axis=0)).max() < 3e-3


@pytest.mark.quick
def test_quantile_regression_is_exact(fit_and_weights):
    draws, weights = fit_and_weights("y ~ a + b", TABLE, pb.Bootstrap(losses.Quantile(0.8)))
    np.testing.assert_allclose(draws, [linear_programme(X, Y, row, 0.8) for row in weights], atol=1e-10)


def test_a_quantile_with_few_rows_beyond_it_is_doubted():
    with pytest.warns(pb.FitWarning, match=r"3 of 60 rows lie beyond the 0\.95 quantile, for 3 parameters"):
        pb.fit("y ~ a + b", TABLE, pb.Bootstrap(losses.Quantile(0.95)), draws=200, seed=0)


def test_ties_that_pin_a_quantile_are_named():
    tied = TABLE.assign(y=1.0 * (np.arange(ROWS) < 1))
    with pytest.warns(pb.FitWarning, match="tied"):
        pb.fit("y ~ a + b", tied, pb.Bootstrap(losses.Quantile(0.8)), draws=200, seed=0)


def test_other_kinked_losses_reach_the_same_minimum(fit_and_weights):
    unit = 1e5

    def absolute(params, data):
        return abs(data["y"] - params["Intercept"] - params["a"] * data["a"] - params["b"] * data["b"])

    update = pb.Bootstrap(losses.Custom(absolute, smooth=False))
    draws, weights = fit_and_weights("y ~ a + b", TABLE.assign(y=Y * unit), update)
    np.testing.assert_allclose(draws / unit, [linear_programme(X, Y, row, 0.5) for row in weights], atol=1e-3)


def test_hinge_loss_is_exact_and_refuses_separated_classes(fit_and_weights):
    model, signs = pb.Regression("y ~ a + b", family="bernoulli"), np.where(Y > 1, 1, -1)
    draws, weights = fit_and_weights(model, TABLE.assign(y=Y > 1), pb.Bootstrap(losses.Hinge()))
    expected = [linear_programme(signs[:, None] * X, np.ones(ROWS), row, 1.0) for row in weights]
    np.testing.assert_allclose(draws, expected, atol=1e-9)
    with pytest.raises(pb.FitError, match="separation"):
        pb.fit(model, TABLE.assign(y=X[:, 1] > 0), pb.Bootstrap(losses.Hinge()))


@pytest.mark.parametrize("seed", range(12))
def test_the_simplex_survives_ties_repeats_and_wild_weights(seed):
    rng = np.random.default_rng(seed)
    rows, size, level = rng.choice([15, 80, 900]), rng.integers(1, 6), rng.choice([0.05, 0.5, 0.9])
    x = np.column_stack([np.ones(rows), rng.normal(size=(rows, size - 1))])
    y = x.sum(axis=1) + rng.standard_cauchy(rows)
    x, y = (x.round(), y.round()) if seed % 2 else (x, y)
    weights = rng.gamma([1, 0.02][seed % 3 == 0], size=(5, rows)) + 1e-4
    for row, minimiser in zip(weights, Programme.of(x, y, level, np.ones(rows)).solve(weights), strict=True):
        best = check_loss(x, y, row, level, linear_programme(x, y, row, level))
        assert check_loss(x, y, row, level, minimiser) <= best * (1 + 1e-9) + 1e-12
