"""The ordinary and the tempered process through the public calls, against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from threadpoolctl import threadpool_limits

import postbayes as pb

GIVEN = {"lengthscale": 1.5, "amplitude": 2.0, "sigma": 0.3}


def peer(correlation, x, y, noise=0.09, level=0.0):
    kernel = 4.0 * correlation + level if level else 4.0 * correlation
    return GaussianProcessRegressor(kernel, alpha=noise, optimizer=None).fit(np.asarray(x), np.asarray(y))


def assert_predicts_as(posterior, new, expected, x, shift=0.0):
    mean, sd = expected.predict(np.asarray(x), return_std=True)
    found = posterior.predict(new, mean=True)
    np.testing.assert_allclose(found[["mean", "sd"]].T, [mean + shift, sd], atol=1e-7)


@pytest.mark.parametrize(
    ("settings", "correlation"),
    [
        ({"kernel": "rbf"}, kernels.RBF(1.5)),
        ({"kernel": "matern12"}, kernels.Matern(1.5, nu=0.5)),
        ({"kernel": "matern32"}, kernels.Matern(1.5, nu=1.5)),
        ({}, kernels.Matern(1.5, nu=2.5)),
        ({"kernel": "rbf", "period": 6}, kernels.ExpSineSquared(1.5 * 2 * np.pi / 6, 6)),
    ],
)
@pytest.mark.quick
def test_each_kernel(wave, grid, settings, correlation):
    table = wave()

    posterior = pb.fit(pb.GaussianProcess("y ~ 0 + x", **GIVEN, **settings), table, seed=1)

    assert_predicts_as(posterior, grid, peer(correlation, table[["x"]], table["y"]), grid)


def test_the_constant_is_unknown_and_an_offset_is_added(wave, grid):
    table = wave().eval("y = y + 50 + 3 * x")
    rest = table["y"] - 3 * table["x"]
    centred = rest - rest.median()

    posterior = pb.fit(pb.GaussianProcess("y ~ x + offset(3 * x)", kernel="rbf", **GIVEN), table, seed=1)

    expected = peer(kernels.RBF(1.5), table[["x"]], centred, level=np.mean(centred**2))
    assert_predicts_as(posterior, grid, expected, grid, rest.median() + 3 * grid["x"])


def test_numbers_and_labels_have_a_lengthscale_each(wave):
    rng = np.random.default_rng(1)
    table = wave().assign(z=rng.uniform(1, 9, 100), g=rng.choice(list("abc"), 100))
    lengths = {"x": 1.5, "log(z)": 0.7, "g": 2.0}
    model = pb.GaussianProcess("y ~ 0 + x + log(z) + g", kernel="rbf", **GIVEN | {"lengthscale": lengths})
    x = np.column_stack([table["x"], np.log(table["z"]), pd.get_dummies(table["g"]) / np.sqrt(2)])

    posterior = pb.fit(model, table[:80], seed=1)

    assert_predicts_as(
        posterior, table[80:], peer(kernels.RBF([1.5, 0.7, 2, 2, 2]), x[:80], table["y"][:80]), x[80:]
    )


def test_a_power_divides_the_noise_of_fitted_rows_but_not_of_new_ones(wave, grid):
    table = wave()

    posterior = pb.fit(pb.GaussianProcess("y ~ 0 + x", kernel="rbf", **GIVEN), table, pb.Power(0.25), seed=1)

    assert_predicts_as(posterior, grid, peer(kernels.RBF(1.5), table[["x"]], table["y"], noise=0.36), grid)
    added = posterior.predict(grid)["sd"] ** 2 - posterior.predict(grid, mean=True)["sd"] ** 2
    np.testing.assert_allclose(added, 0.09)
    assert posterior.rate == 0.25


@pytest.mark.parametrize("rows", [100, 260])
def test_fitted_hyperparameters_maximise_the_evidence_under_their_priors(wave, rows):
    table = wave(rows, height=20).eval("y = y + 100")
    y = table["y"] - table["y"].median()
    unit = np.sqrt(np.mean(y**2))
    kernel = 1.0 * kernels.Matern(nu=2.5) + kernels.WhiteKernel() + kernels.ConstantKernel(unit**2, "fixed")
    evidence = GaussianProcessRegressor(kernel, optimizer=None).fit(table[["x"]], y).log_marginal_likelihood
    typical = np.log([unit, stats.median_abs_deviation(table["x"], scale="normal"), 0.3 * unit])

    def loss(logs):
        value, gradient = evidence(logs * [2, 1, 2], eval_gradient=True)
        return np.sum((logs - typical) ** 2) / 8 - value, (logs - typical) / 4 - gradient * [2, 1, 2]

    found = pb.fit(pb.GaussianProcess("y ~ x"), table, seed=1).summary()["mean"]

    with threadpool_limits(1):
        expected = np.exp(optimize.minimize(loss, np.log([20, 3, 0.3]), jac=True, tol=1e-3).x)
    np.testing.assert_allclose(found[["amplitude", "lengthscale[x]", "sigma"]], expected, rtol=0.03)


@pytest.mark.parametrize("inducing", [None, 40])
def test_joint_draws_scores_and_intervals(wave, inducing):
    table, new = wave(), pd.DataFrame({"x": [10.5, 2.0, 10.5, 10.0], "y": [0, 1, 2, -1]}, list("abcd"))
    model = pb.GaussianProcess("y ~ 0 + x", kernel="rbf", inducing=inducing, **GIVEN)
    mean, cov = peer(kernels.RBF(1.5), table[["x"]], table["y"]).predict(
        new[["x"]].to_numpy(), return_cov=True
    )
    cov += 0.09 * np.eye(4)
    sd = np.sqrt(np.diag(cov))

    posterior = pb.fit(model, table, seed=1, draws=20_000)

    draws = posterior.sample_predictive(new)
    assert (np.abs(draws.mean(axis=0) - mean) < 4 * sd / 20_000**0.5).all()
    assert (np.abs(np.cov(draws.T) - cov) < 4 * np.outer(sd, sd) * (2 / 20_000) ** 0.5).all()
    np.testing.assert_allclose(posterior.log_score(new), stats.norm.logpdf(new["y"], mean, sd), atol=1e-3)
    found = posterior.predict(new, 0.8)
    np.testing.assert_allclose(found[["lower", "upper"]].T, stats.norm.interval(0.8, mean, sd), atol=1e-3)
    assert list(found.index) == list("abcd")


def test_compare_sums_the_scores_of_real_refits(wave):
    table, model = (
        wave(25).eval("y = 7 * y"),
        pb.GaussianProcess("y ~ 0 + x", **GIVEN | {"amplitude": 7, "sigma": 2.1}),
    )
    refits = [
        pb.fit(model, table.drop(i), draws=1, seed=1).log_score(table.loc[[i]]).item() for i in range(25)
    ]

    scores = pb.compare(model, table, seed=1).scores

    assert scores.loc["Bayes", "log_score"] == pytest.approx(sum(refits))


def test_many_rows_get_the_sparse_form_which_agrees_with_the_exact_one(wave, grid):
    table = wave(2100)

    sparse = pb.fit(pb.GaussianProcess("y ~ x"), table, seed=1)

    values = sparse.info["hyperparameters"]
    given = {
        "lengthscale": values["lengthscale[x]"],
        "amplitude": values["amplitude"],
        "sigma": values["sigma"],
    }
    exact = pb.fit(pb.GaussianProcess("y ~ x", inducing="all", **given), table, seed=1)
    found, expected = (each.predict(grid, mean=True) for each in (sparse, exact))
    assert (np.abs(found["mean"] - expected["mean"]) < 0.1 * expected["sd"]).all()
    np.testing.assert_allclose(found["sd"], expected["sd"], rtol=0.05)
    assert abs(values["sigma"] - 0.3) < 4 * 0.3 / (2 * 2100) ** 0.5
    assert exact.info["inducing"] is None
    assert f"{sparse.info['inducing']} inducing points" in repr(sparse)


def test_detail_that_a_random_sample_would_call_noise_is_found():
    x = np.arange(600.0)
    y = np.sin(x / 1.3) + 0.1 * np.random.default_rng(0).normal(size=600)

    posterior = pb.fit(pb.GaussianProcess("y ~ x", kernel="rbf"), {"x": x, "y": y}, seed=1)

    assert posterior.info["hyperparameters"]["sigma"] == pytest.approx(0.1, rel=0.15)
