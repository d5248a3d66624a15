"""The things that NumPyro models do beyond plain sample statements."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from oracles import assert_moments, quiet_fit
from scipy import stats

import postbayes as pb
from postbayes import losses
from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import compiled, float64
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind

Y = np.array([2.1, 3.4, 1.8, 2.9])


def conjugate(weight, y=Y, precision=1.0):
    total = precision + weight * len(y)
    return {"mu": (weight * np.sum(y) / total, total**-0.5)}


def prior():
    return numpyro.sample("mu", dist.Normal(0, 1))


def problem_of(model, **data):
    with float64():
        return bind(model, Rows(data), Record())


@compiled
def log_priors_and_values(model, points):
    return jax.vmap(lambda theta: (model.log_prior(theta), model(theta).values))(points)


def by_handler(y, present):
    mu = prior()
    with numpyro.plate("row", len(y)), numpyro.handlers.mask(mask=present):
        numpyro.sample("y", dist.Normal(mu, jnp.exp(mu / 4)), obs=y)


def by_method(y, present):
    mu = prior()
    numpyro.sample("y", dist.Normal(mu, jnp.exp(mu / 4)).mask(jnp.asarray(present)), obs=y)


@pytest.mark.parametrize("model", [by_handler, by_method])
@pytest.mark.parametrize("update", [pb.Bayes(), pb.Gibbs(losses.Beta(), rate=1)])
@pytest.mark.parametrize("hidden", [999.0, np.nan])
def test_masked_rows_are_absent_under_every_loss(model, update, hidden):
    without = quiet_fit(by_handler, {"y": [1.0, 3.0], "present": True}, update)
    masked = quiet_fit(model, {"y": [1, hidden, 3], "present": [True, False, True]}, update)

    assert_moments(masked, {"mu": (without.draws["mu"].mean(), without.draws["mu"].std())})
    assert (masked.info["rows"], list(masked.weights.index)) == (2, [0, 2])
    assert list(masked.log_score({"y": [hidden, 2], "present": [False, True]}).index) == [1]
    assert masked.info.get("unit") == pytest.approx(without.info.get("unit"))


def test_a_scaled_site_multiplies_the_rate_and_not_the_score():
    def model(y):
        mu = prior()
        with numpyro.handlers.scale(scale=3.0):
            numpyro.sample("y", dist.Normal(mu, 1), obs=y)

    posterior = pb.fit(model, {"y": Y}, pb.Power(0.5), seed=0)

    mean, sd = conjugate(1.5)["mu"]
    assert_moments(posterior, {"mu": (mean, sd)})
    np.testing.assert_allclose(
        posterior.log_score({"y": Y}), stats.norm.logpdf(Y, mean, np.hypot(1, sd)), atol=0.04
    )


def penalised(y):
    mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
    numpyro.factor("penalty", -2 * mu**2)
    numpyro.sample("y", dist.Normal(mu, 1), obs=y)


def test_a_factor_is_never_tempered_or_spared_silently():
    assert_moments(pb.fit(penalised, {"y": Y}, seed=0), conjugate(1, precision=4))
    with pytest.raises(pb.ModelError, match='factor "penalty"'):
        pb.fit(penalised, {"y": Y}, pb.Power(0.5))
    for role, precision in [("prior", 4), ("data", 2)]:
        posterior = pb.fit(penalised, {"y": Y}, pb.Power(0.5), factors={"penalty": role}, seed=0)
        assert_moments(posterior, conjugate(0.5, precision=precision))
    with pytest.raises(pb.ModelError, match="only a log density"):
        pb.fit(penalised, {"y": Y}, pb.Robust(), factors={"penalty": "data"})


@pytest.mark.quick
def test_a_support_that_depends_on_another_parameter():
    def model():
        top = numpyro.sample("top", dist.Gamma(5, 1))
        numpyro.sample("below", dist.Uniform(0, top))
        numpyro.sample("shares", dist.Dirichlet(jnp.array([2.0, 3.0, 5.0])))
        numpyro.sample("y", dist.Normal(0, 1), obs=0.0)

    # The prior's moments, by importance sampling of the unconstrained vector.
    points = np.random.default_rng(0).logistic(size=(100_000, 4))
    log_priors, values = log_priors_and_values(problem_of(model).model, points)
    weights = np.exp(log_priors - stats.logistic.logpdf(points).sum(axis=1))

    assert weights.mean() == pytest.approx(1, rel=0.05)
    for draws, mean, sd in [
        (values["below"], 2.5, np.sqrt(10 - 6.25)),
        (values["shares"][:, 2], 0.5, stats.beta.std(5, 5)),
    ]:
        assert np.average(draws, weights=weights) == pytest.approx(mean, abs=0.1 * sd)
        assert np.cov(draws, aweights=weights) ** 0.5 == pytest.approx(sd, rel=0.1)


def test_a_users_distribution_class_that_hides_its_parameters():
    class Shifted(dist.Distribution):
        support = dist.constraints.real

        def __init__(self, centre):
            self.centre = centre
            super().__init__()

        def log_prob(self, value):
            return -((value - self.centre) ** 2) / 2

    def model(y):
        numpyro.sample("y", Shifted(prior()), obs=y)

    assert_moments(pb.fit(model, {"y": Y}, pb.Power(0.5), seed=0), conjugate(0.5))


SETTINGS = {"sd": 1.0, "shift": np.zeros(4)}


def test_an_edited_global_is_never_met_by_stale_compiled_code(monkeypatch):
    def model(y):
        numpyro.sample("y", dist.Normal(prior() + SETTINGS["shift"], SETTINGS["sd"]), obs=y)

    assert_moments(pb.fit(model, {"y": Y}, seed=0), conjugate(1))
    monkeypatch.setitem(SETTINGS, "sd", 2.0)
    assert_moments(pb.fit(model, {"y": Y}, seed=0), conjugate(0.25))
    monkeypatch.setitem(SETTINGS, "shift", np.ones(4))
    assert_moments(pb.fit(model, {"y": Y}, seed=0), conjugate(0.25, Y - 1))


def test_the_model_may_use_numpy_on_its_data_and_frequencies_count_copies():
    def model(label, y):
        names, codes = np.unique(label, return_inverse=True)
        means = numpyro.sample("mu", dist.Normal(0, 1).expand([len(names)]))
        numpyro.sample("y", dist.Normal(means[codes], 1), obs=y)

    data = {"label": np.array(list("abab")), "y": Y, "copies": [3, 1, 0, 2]}
    posterior = pb.fit(model, data, frequency="copies", seed=0)
    assert_moments(
        posterior, {"mu[0]": conjugate(1, Y[[0, 0, 0]])["mu"], "mu[1]": conjugate(1, Y[[1, 3, 3]])["mu"]}
    )


def test_predictions_for_new_arguments():
    def line(x, y=None):
        mu = prior()
        with numpyro.plate("row", len(x)):
            numpyro.sample("y", dist.Normal(mu * x, 1), obs=y)

    posterior, new = pb.fit(line, {"x": np.ones(4), "y": Y}, seed=0), np.array([0.0, 1.0, 5.0])
    mean, sd = conjugate(1)["mu"]
    exact = stats.norm(mean * new, np.hypot(1, sd * new))

    predicted = posterior.predict({"x": new}, prob=0.9)

    expected = np.column_stack([exact.mean(), exact.std(), *exact.interval(0.9)])
    assert np.all(np.abs(predicted - expected) < 0.12 * exact.std()[:, None])
    assert posterior.sample_predictive({"x": new}).shape == (4000, 3)
    with pytest.raises(pb.DataError, match='observed values of "y"'):
        posterior.log_score({"x": new})


@pytest.mark.quick
def test_per_row_latents_do_not_predict_another_number_of_rows():
    def model(x, y=None):
        with numpyro.plate("row", len(x)):
            numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal(x, 1)), 1), obs=y)

    forecaster = problem_of(model, x=Y, y=Y).forecaster
    with pytest.raises(pb.DataError, match='"z" was fitted with shape'):
        forecaster.forecast({"z": np.zeros((1, 4))}, {"x": Y[:3]}, response=False, seed=0)


def test_a_centred_funnel_is_reported():
    def funnel():
        numpyro.sample("x", dist.Normal(0, jnp.exp(numpyro.sample("v", dist.Normal(0, 5)))).expand([9]))
        numpyro.sample("y", dist.Normal(0, 1), obs=0.0)

    with pytest.warns(pb.FitWarning, match="diverged|did not converge|mixed slowly|never moved"):
        pb.fit(funnel, seed=0, draws=400)


def grouped(g, groups, y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal(0, 1).expand([groups]))[g], 1), obs=y)


def test_an_index_past_the_end_is_never_clamped():
    with pytest.raises(pb.DataError, match="Indexes count from 0"):
        pb.fit(grouped, {"g": [1, 1, 2, 2], "groups": 2, "y": Y})
    posterior = pb.fit(grouped, {"g": [0, 0, 1, 1], "groups": 2, "y": Y}, seed=0)
    with pytest.raises(pb.DataError, match="indexes outside"):
        posterior.predict({"g": [2], "groups": 2})
    with pytest.raises(pb.DataError, match="indexes outside"):
        posterior.update({"g": [2], "y": [3.0]})
    assert_moments(posterior.update({"g": [2], "y": [3.0], "groups": 3}), {"a[2]": (1.5, 0.5**0.5)})


def test_latents_inside_a_scan():
    def walk(y):
        def step(level, seen):
            level = numpyro.sample("z", dist.Normal(level, 1))
            numpyro.sample("y", dist.Normal(level, 1), obs=seen)
            return level, None

        scan(step, 0.0, y)

    before = np.minimum.outer(np.arange(1, 5), np.arange(1, 5))
    after = np.linalg.inv(np.linalg.inv(before) + np.eye(4))
    expected = {f"z[{t}]": ((after @ Y)[t], after[t, t] ** 0.5) for t in range(4)}
    assert_moments(pb.fit(walk, {"y": Y}, seed=0), expected)


def test_a_symmetric_mixture_is_calibrated_at_a_mode_and_weighed_by_bayes():
    def mixture(y):
        parts = dist.Normal(numpyro.sample("m", dist.Normal(0, 10).expand([2])), 1)
        numpyro.sample("y", dist.MixtureSameFamily(dist.Categorical(jnp.array([0.5, 0.5])), parts), obs=y)

    y = np.random.default_rng(0).normal(size=100) + np.repeat([-3, 4], 50)
    calibrated = pb.fit(mixture, {"y": y}, pb.Gibbs(losses.Log()), seed=0).draws["m"]
    np.testing.assert_allclose(np.sort(calibrated.mean(axis=0)), [y[:50].mean(), y[50:].mean()], atol=0.03)
    assert np.mean(pb.fit(mixture, {"y": y}, seed=0).draws["m"][:, 0] > 0) == pytest.approx(0.5, abs=0.04)


@pytest.mark.quick
def test_a_series_of_frequencies_in_another_order_is_refused():
    y = pd.Series(Y)
    with pytest.raises(pb.DataError, match="index of frequency"):
        pb.fit(penalised, {"y": y.sort_values()}, frequency=(y > 2) * 1)
