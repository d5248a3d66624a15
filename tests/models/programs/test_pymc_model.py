"""PyMC models, against conjugate closed forms and quadrature."""

import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from oracles import assert_moments, grid_moments, line, quiet_fit
from scipy import stats

import postbayes as pb

Y = np.array([2.1, 3.4, 1.8, 2.9])


def test_a_tempered_rate_is_conjugate_and_data_are_read_at_each_fit():
    """The prior is on a transformed variable, so a lost or tempered Jacobian fails."""
    with pm.Model() as model:
        rate = pm.Gamma("rate", 2.0, 3.0)
        pm.Deterministic("twice", 2 * rate)
        pm.Poisson("y", rate, observed=pm.Data("counts", np.array([0, 2, 1])))
    for counts in ([0, 2, 1], [4, 9, 5]):
        pm.set_data({"counts": np.array(counts)}, model=model)
        posterior = pb.fit(model, None, pb.Power(0.5), seed=0)
        exact = stats.gamma(2 + sum(counts) / 2, scale=1 / 4.5)
        assert_moments(
            posterior, {"rate": (exact.mean(), exact.std()), "twice": (2 * exact.mean(), 2 * exact.std())}
        )

    prior = posterior.to_arviz()["log_prior"]["rate"].to_numpy().ravel()
    # PyMC 5 holds 1/3 in single precision, and a log density passes through 0, so the margin is absolute.
    np.testing.assert_allclose(prior, stats.gamma.logpdf(posterior.draws["rate"], 2, scale=1 / 3), atol=1e-6)


def test_newcomb_under_the_beta_and_gamma_losses():
    """The expected moments are from two-dimensional quadrature."""
    with pm.Model() as model:
        sigma = pm.Deterministic("sigma", pm.math.sqrt(pm.InverseGamma("variance", 3, 50)))
        pm.Normal(
            "y",
            pm.Normal("mu", 0, 50),
            sigma,
            observed=pb.datasets.load("newcomb").iloc[:, -1].to_numpy(float),
        )

    beta = quiet_fit(model, None, pb.Gibbs(pb.losses.Beta(0.25, unit=1), rate=1))
    assert_moments(beta, {"mu": (27.614114, 1.039477), "sigma": (5.036584, 0.780835)})
    gamma = quiet_fit(model, None, pb.Gibbs(pb.losses.Gamma(0.25, unit=4.4478), rate=1))
    assert_moments(gamma, {"mu": (27.620847, 0.821442), "sigma": (5.005223, 0.642181)})
    assert (quiet_fit(model, None, pb.Robust(), draws=400).weights < 0.1).sum() == 2


def test_a_simplex_is_conjugate_and_coordinates_label_it():
    with pm.Model(coords={"colour": ["red", "green", "blue"], "ball": list("vwxyz")}) as model:
        pm.Categorical(
            "y", pm.Dirichlet("p", [1.0, 2.0, 3.0], dims="colour"), observed=[0, 0, 0, 1, 2], dims="ball"
        )
    posterior, exact = pb.fit(model, seed=0), stats.dirichlet([4, 3, 4])

    names = ["p[red]", "p[green]", "p[blue]"]
    assert_moments(
        posterior, dict(zip(names, zip(exact.mean(), exact.var() ** 0.5, strict=True), strict=True))
    )
    assert list(posterior.weights.index) == list("vwxyz")
    np.testing.assert_allclose(posterior.predict(None), np.tile(exact.mean(), (5, 1)), atol=0.015)


@pytest.mark.parametrize(("role", "precision"), [("prior", 2 + 3), ("data", 2 + 1.5)])
def test_a_flat_prior_a_potential_and_an_unknown_distribution(role, precision):
    with pm.Model() as model:
        mu = pm.Flat("mu")
        pm.Potential("penalty", -1.5 * mu**2)
        pm.CustomDist("y", mu, logp=lambda y, mu: -((y - mu) ** 2) / 2, observed=Y)
    posterior = pb.fit(model, None, pb.Power(0.5), seed=0, factors={"penalty": role})

    assert_moments(posterior, {"mu": (Y.sum() / 2 / precision, precision**-0.5)})
    assert posterior._result.rows.fitted("test").task.problem.parameters.improper == ("mu",)
    with pytest.raises(pb.ModelError, match='"penalty"'):
        pb.fit(model, None, pb.Power(0.5))
    with pytest.raises(pb.ModelError, match="only a log density"):
        pb.fit(model, None, pb.Gibbs(pb.losses.Beta(unit=1)), factors={"penalty": role})
    with pytest.raises(pb.ModelError, match='log density of "y"'):
        posterior.predict(None)


def test_a_residual_loss_drops_the_noise_and_still_predicts():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 5), pm.HalfNormal("sigma"), observed=Y)
    posterior = pb.fit(model, None, pb.Gibbs(pb.losses.Quantile(0.25), rate=2), seed=0)

    def log_density(mu):
        return -(mu**2) / 50 - 2 * sum((y - mu) * (0.25 - (y < mu)) for y in Y)

    assert_moments(posterior, grid_moments(log_density, mu=np.linspace(-10, 10, 4001)))
    assert list(posterior.draws) == ["mu"]
    np.testing.assert_allclose(posterior.predict(None)["mean"], posterior.draws["mu"].mean())


def regression(power=1):
    rows = line(30)
    with pm.Model(coords={"row": range(30)}) as model:
        x = pm.Data("x", rows["x"].to_numpy(), dims="row")
        mean = pm.Deterministic("mean", 1 + pm.Normal("slope", 0, 2) * x**power, dims="row")
        pm.Normal("y", mean, 1.0, observed=pm.Data("seen", rows["y"].to_numpy(), dims="row"), dims="row")
    return model


@pytest.fixture(scope="module")
def fitted():
    model = regression()
    return model, pb.fit(model, seed=0)


def test_predictions_are_conjugate_and_leave_the_model_alone(fitted):
    model, posterior = fitted
    rows, x, y = line(30), np.array([-2.0, 3.0]), np.array([-2.5, 6.0])
    variance = 1 / (0.25 + rows["x"] @ rows["x"])
    exact = stats.norm(1 + x * variance * (rows["x"] @ (rows["y"] - 1)), np.sqrt(1 + variance * x**2))

    predicted = posterior.predict({"x": x})
    np.testing.assert_allclose(predicted[["mean", "sd"]].T, [exact.mean(), exact.std()], atol=0.05)
    np.testing.assert_allclose(posterior.log_score({"x": x, "seen": y}), exact.logpdf(y), atol=0.05)
    assert len(posterior.predict({"x": [3.0]})) == 1
    np.testing.assert_array_equal(model["x"].get_value(), rows["x"])
    assert model.dim_lengths["row"].get_value() == 30


@pytest.mark.parametrize(
    ("method", "new", "words"),
    [
        ("predict", {"X": [1.0]}, 'Did you mean "x"'),
        ("predict", {"x": [np.nan]}, '"x" has missing'),
        ("predict", {"x": [[1.0]]}, '"x" has shape'),
        ("log_score", {"x": np.zeros(30)}, 'must hold "seen"'),
        ("log_score", {"x": [1.0], "seen": [1.0, 2.0]}, 'share the dimension "row"'),
    ],
)
def test_bad_new_data_are_named(fitted, method, new, words):
    with pytest.raises(pb.DataError, match=words):
        getattr(fitted[1], method)(new)


def test_a_saved_fit_takes_the_model_again(fitted, tmp_path):
    posterior, path, new = fitted[1], tmp_path / "fit.nc", {"x": [-2.0, 3.0]}
    posterior.save(path)
    with pytest.raises(pb.ModelError, match="not the model"):
        pb.load(path, model=regression(power=2))
    model = regression()
    assert pb.load(path, model=model).to_arviz().equals(posterior.to_arviz())

    pm.set_data({"x": np.zeros(3), "seen": np.zeros(3)}, model=model, coords={"row": range(3)})
    pd.testing.assert_frame_equal(pb.load(path, model=model).predict(new), posterior.predict(new))
    with pytest.raises(pb.DataError, match=r"pm\.Data values"):
        pb.load(path, model=model).to_arviz()
    posterior.save(path, data=True)
    assert pb.load(path, model=model).to_arviz().equals(posterior.to_arviz())


def test_a_side_column_need_not_be_a_pm_data(fitted):
    doubled = pb.fit(fitted[0], {"copies": np.full(30, 2)}, frequency="copies", seed=0)
    rows = line(30)
    variance = 1 / (0.25 + 2 * rows["x"] @ rows["x"])
    assert_moments(doubled, {"slope": (2 * variance * (rows["x"] @ (rows["y"] - 1)), variance**0.5)})


@pytest.mark.parametrize(
    ("add", "words"),
    [
        (lambda mu: pm.Normal("y", mu * pm.Bernoulli("z", 0.5), observed=Y), '"z" is a discrete latent'),
        (lambda mu: pm.Normal("y", mu, observed=[1.0, np.nan]), '"y" has missing values'),
        (
            lambda mu: pm.Normal("y", mu, observed=pm.Minibatch(Y, batch_size=2), total_size=4),
            '"y" uses pm.Minibatch',
        ),
        (lambda mu: pm.Poisson("y", mu**2, observed=[1, -2]), '"y" has, in 1 place'),
        (lambda mu: pm.Poisson("y", mu**2, observed=pm.Data("d", Y)), "not whole"),
    ],
)
@pytest.mark.quick
def test_what_cannot_be_fitted_is_refused_by_name(add, words):
    with pm.Model() as model, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        add(pm.Normal("mu"))
    with pytest.raises(pb.Error, match=words):
        pb.fit(model)
