"""Each of the copula's shortcuts against the plain forward simulation at the same horizon, and what draws must obey."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from oracles import quiet_fit
from scipy import stats

import postbayes as pb
from postbayes import losses
from postbayes.predictives import Copula


def both_ways(model, data, rule, horizon, draws):
    """The same seed gives both fits the same predictive."""
    return [
        quiet_fit(model, data, pb.Martingale(rule, horizon=horizon, forward=forward), draws=draws)
        for forward in (False, True)
    ]


def assert_alike(fast, plain, sd_share=0.1):
    fast, plain = (np.asarray(each).reshape(len(each), -1) for each in (fast, plain))
    error = plain.std(axis=0) * (1 / len(fast) + 1 / len(plain)) ** 0.5
    assert (abs(fast.mean(axis=0) - plain.mean(axis=0)) < 4 * error).all()
    np.testing.assert_allclose(fast.std(axis=0), plain.std(axis=0), rtol=sd_share)
    assert stats.ks_2samp(fast, plain).pvalue.min() > 1e-4


@pytest.fixture(scope="module")
def density(galaxies):
    return pb.fit(None, galaxies, pb.Martingale(Copula()), draws=500, seed=1)


@pytest.fixture(scope="module")
def joint(cars):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("postbayes._updates.martingale.copula._MIN_CLOUD_POINTS", 1024)
        return pb.fit(None, cars, pb.Martingale(Copula(0.85)), draws=2000, seed=0)


@pytest.mark.usefixtures("optimised")
def test_blocks(galaxies):
    fast, plain = both_ways(None, galaxies[::3], Copula(0.9), 150, 1500)

    for name in ("mean", "sd"):
        assert_alike(fast.draws[name], plain.draws[name])
    assert_alike(*(each.curve("density", [20, 23]) for each in (fast, plain)))


@pytest.mark.usefixtures("optimised")
def test_regression_and_the_dependence_between_its_rows(cars):
    curves = [
        [each.curve("cdf", [35], given={"speed": speed}).to_numpy() for speed in (12, 17, 8)]
        for each in both_ways("dist ~ speed", cars, Copula(0.8, rho_x=0.9), 150, 1500)
    ]

    assert_alike(*(np.hstack([*each, each[0] - each[1]]) for each in curves))


@pytest.mark.usefixtures("optimised")
def test_regression_at_a_row_that_lies_apart(mtcars, with_draws):
    fits = both_ways("hp ~ wt + am + I(wt^2)", mtcars, Copula(0.8, rho_x=0.95, orders=2), 800, 2)
    fast, plain = (
        with_draws(each, 1500).curve("cdf", 205, given=mtcars[14:15]).std().item() for each in fits
    )

    assert fast == pytest.approx(plain, rel=0.06)


@pytest.mark.usefixtures("optimised")
def test_classification(mtcars):
    fits = both_ways("am ~ wt + hp", mtcars, Copula(0.8, rho_x=0.8), 600, 3000)
    new = pd.DataFrame({"wt": [3.2, 2.8, 3.5], "hp": [146, 110, 260]})
    fast, plain = (each._result.own_predictor.probabilities(new.to_numpy()) for each in fits)

    assert_alike(fast, plain)
    assert (abs(fast.mean(axis=0) - fits[0].predict(new)["mean"]) < 4 * fast.std(axis=0) / 3000**0.5).all()
    assert abs(fits[0].sample_predictive(new).mean(axis=0) - fast.mean(axis=0)).max() < 4 * 0.5 / 3000**0.5


@pytest.mark.usefixtures("optimised")
def test_joint_density_and_its_last_column(cars, monkeypatch):
    monkeypatch.setattr("postbayes._updates.martingale.copula._MIN_CLOUD_POINTS", 128)
    fits = both_ways(None, cars[::2], Copula(0.75), 75, 1500)

    assert_alike(*(each.curve("density", [[15, 40], [10, 25]]) for each in fits))
    assert_alike(*(each.curve("cdf", [30, 50], given={"speed": 15}) for each in fits))
    for name in ("mean", "sd"):  # These are right to first order only.
        fast, plain = (each.draws[name] for each in fits)
        np.testing.assert_allclose(fast.std(axis=0), plain.std(axis=0), rtol=0.12)
    assert abs(np.subtract(*(np.corrcoef(each.draws["mean"].T)[0, 1] for each in fits))) < 0.08


def test_the_first_margin_is_the_posterior_of_that_column_alone(cars, joint):
    alone = pb.fit(None, cars["speed"], pb.Martingale(Copula(0.85)), draws=2000, seed=0)

    np.testing.assert_allclose(joint.draws["mean"][:, 0].std(), alone.draws["mean"].std(), rtol=0.08)
    np.testing.assert_allclose(
        joint.curve("cdf", {"speed": [15]}).std(), alone.curve("cdf", [15]).std(), rtol=0.08
    )
    np.testing.assert_allclose(joint.minimiser(losses.Squared())["mean"], joint.draws["mean"], rtol=1e-5)
    assert list(joint.summary().index) == ["mean[speed]", "mean[dist]", "sd[speed]", "sd[dist]"]


def test_joint_moments_are_those_of_the_predictive_density(joint):
    mesh = np.stack(np.meshgrid(np.linspace(-8, 40, 60), np.linspace(-70, 190, 60)), axis=-1).reshape(-1, 2)
    mass = np.exp(joint.log_score(mesh)).to_numpy() * (48 / 59) * (260 / 59)
    means = joint.draws["mean"]

    assert mass.sum() == pytest.approx(1, abs=1e-3)
    assert (abs(means.mean(axis=0) - mass @ mesh) < 4 * means.std(axis=0) / 2000**0.5).all()


def test_every_question_meets_the_same_draws(density):
    at = np.linspace(-5, 45, 1001)
    pdf, cdf = (density.curve(kind, at).to_numpy() for kind in ("density", "cdf"))
    median = density.curve("quantile", 0.5).to_numpy()[:, 0]

    assert pdf.min() >= 0
    assert np.diff(cdf).min() >= -1e-12
    np.testing.assert_allclose(0.05 * (pdf.cumsum(axis=1) - pdf / 2), cdf, atol=4e-3)
    np.testing.assert_allclose(np.diff(cdf) @ (at[1:] - 0.025), density.draws["mean"], atol=0.02)
    np.testing.assert_allclose(
        [np.interp(m, at, each) for m, each in zip(median, cdf, strict=True)], 0.5, atol=2e-3
    )
    np.testing.assert_array_equal(density.minimiser(losses.Quantile(0.5))["quantile"], median)


def test_the_minimiser_of_a_custom_loss(density):
    linex = losses.Custom(lambda p, data: jnp.exp((data["y"] - p["m"]) / 9) - (data["y"] - p["m"]) / 9)
    at = np.linspace(-5, 45, 501)
    masses = np.diff(density.curve("cdf", at))

    np.testing.assert_allclose(
        density.minimiser(linex)["m"], 9 * np.log(masses @ np.exp((at[1:] - 0.05) / 9)), atol=0.03
    )


def test_predictors_far_from_every_row_draw_a_warning(cars, joint):
    posterior = pb.fit("dist ~ speed", cars, pb.Martingale(Copula(0.8, rho_x=0.95)), draws=50, seed=0)
    with pytest.warns(pb.FitWarning, match="of 1 row lie far from every fitted row"):
        far = posterior.predict({"speed": [20, 60]}).iloc[1]
    np.testing.assert_allclose(
        far[["mean", "sd"]], [cars["dist"].mean(), cars["dist"].std(ddof=0)], rtol=0.01
    )
    for each in (posterior, joint):
        with pytest.warns(pb.FitWarning, match="given values lie far"):
            each.curve("cdf", 50, given={"speed": 60})

    apart = cars.assign(a=[0.0, 1] * 25, b=[1.0, 0] * 25)
    with pytest.warns(pb.FitWarning, match="middle values, which lie far"):
        pb.fit("dist ~ a + b", apart, pb.Martingale(Copula(0.8, rho_x=0.95)), draws=50, seed=0)


def test_many_predictors_get_a_small_bandwidth_and_still_count():
    homes = pb.datasets.load("boston")
    posterior = quiet_fit("medv ~ .", homes[::4], pb.Martingale(Copula(0.8, orders=1)), draws=4)
    blind = stats.norm(homes["medv"].mean(), homes["medv"].std()).logpdf(homes["medv"][1::4])

    assert posterior.info["rho_x"] < 0.3
    assert posterior.log_score(homes[1::4]).mean() > blind.mean() + 0.5
    assert not any("rho_x is" in note for note in posterior.info["notes"])


def test_regression_predicts_a_narrow_bent_response():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 260)
    table = pd.DataFrame({"x": x, "y": 100 * np.sin(2 * x) + 10 * rng.normal(size=260)})
    posterior = pb.fit("y ~ x", table[:200], pb.Martingale(Copula(orders=3)), draws=500, seed=0)
    new = table[200:230]
    predicted, samples = posterior.predict(new), posterior.sample_predictive(new[:2])

    assert np.abs(predicted["mean"] - 100 * np.sin(2 * new["x"])).mean() < 8
    assert new["y"].between(predicted["lower"], predicted["upper"]).mean() >= 0.85
    assert (abs(samples.mean(axis=0) - predicted["mean"][:2]) < 4 * predicted["sd"][:2] / 500**0.5).all()
    assert posterior.log_score(table[200:]).mean() > stats.norm(0, 20).logpdf(20)
