"""Fits of simulators against the closed form of the same loss, and the errors for a faulty one."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from oracles import assert_moments, grid_moments, quiet_fit
from scipy.special import ndtri

import postbayes as pb
from postbayes import losses

NEWCOMB = pb.datasets.load("newcomb").iloc[:, -1].to_numpy(float)
LOCATION = {"mu": dist.Normal(0, 50)}
BANDWIDTH = 4.4478


def normal(key, params):
    return params["mu"] + jnp.sqrt(params["variance"]) * jax.random.normal(key)


def in_numpy(key, params):
    """Normal(mu, 5) by inversion, since making a generator for each key would take most of the tests' time."""
    return params["mu"] + 5 * ndtri((int(key[0]) + 0.5) / 2**32)


MODEL = pb.Simulator(LOCATION | {"variance": dist.InverseGamma(3, 50)}, normal)
UPDATE = pb.Gibbs(losses.MMD(BANDWIDTH), 1.0)


def kernel_loss(mu, y):
    """The MMD loss of Normal(mu, 5), without its constant."""
    variance = 25 + BANDWIDTH**2
    return -2 * BANDWIDTH / variance**0.5 * np.exp(-((y - mu[:, None]) ** 2) / (2 * variance))


@pytest.fixture(scope="module")
def smooth():
    return pb.fit(MODEL, NEWCOMB, UPDATE, seed=0)


@pytest.fixture(scope="module")
def plain():
    return pb.fit(pb.Simulator(LOCATION, in_numpy), NEWCOMB, pb.Gibbs(losses.MMD(BANDWIDTH), 3.0), seed=0)


def test_smooth_simulator_gives_the_posterior_of_the_closed_form(smooth):
    # The figures are from quadrature of the Normal model's own kernel score.
    sigma = np.sqrt(smooth.draws["variance"])
    assert_moments(smooth, {"mu": (27.489246, 1.005749)}, mean_in_sds=0.15)
    assert (sigma.mean(), sigma.std()) == pytest.approx((4.864326, 0.881488), abs=0.12)
    assert smooth.info["simulation"]["method"] == "fixed stratified keys"
    assert 0 < smooth.info["simulation"]["noise"] < 0.15
    assert sorted(NEWCOMB[smooth.weights < 0.01]) == [-44, -2]


def test_numpy_simulator_gives_the_posterior_of_the_closed_form(plain):
    expected = grid_moments(
        lambda mu: -3 * kernel_loss(mu, NEWCOMB).sum(axis=1) - mu**2 / 5000, mu=np.linspace(20, 35, 600)
    )
    assert_moments(plain, expected, mean_in_sds=0.1 + 3 * plain.info["simulation"]["noise"])
    assert plain.info["simulation"]["method"].startswith("polynomial")
    assert plain.info["simulation"]["noise"] < 0.15


def test_influence_of_a_simulated_loss_matches_quadrature_and_fades(plain):
    mu, points = np.linspace(20, 35, 600), np.array([20.0, 34.0, 1e4])
    total = kernel_loss(mu, NEWCOMB).sum(axis=1)
    mass = np.exp(-3 * (total - total.min()) - mu**2 / 5000)
    mass /= mass.sum()
    expected = -3 * (mass * (mu - mass @ mu)) @ (kernel_loss(mu, points) - total[:, None] / len(NEWCOMB))
    np.testing.assert_allclose(pb.influence(plain, points)["mu"], expected, atol=0.02)
    assert abs(expected[2]) < 0.02 < expected[1] / 4


def test_a_simulator_predicts_by_simulating(smooth, plain):
    for posterior in (smooth, plain):
        predicted = posterior.predict(2)
        np.testing.assert_allclose(predicted[["mean", "sd"]], [[27.5, 5.05]] * 2, atol=0.4)
    with pytest.raises(pb.ModelError, match="no density"):
        smooth.log_score(NEWCOMB)


def test_a_saved_simulator_finds_its_keys_again(smooth, tmp_path):
    smooth.save(tmp_path / "fit.nc", data=True)
    assert pb.check(pb.load(tmp_path / "fit.nc", model=MODEL)).table.equals(pb.check(smooth).table)
    with pytest.raises(pb.ModelError, match="model="):
        pb.load(tmp_path / "fit.nc").predict(1)


def test_other_rows_compile_nothing(smooth, compilations):
    pb.fit(MODEL, NEWCOMB[::-1] + 0.5, UPDATE, seed=1)
    assert compilations == []


def mixture(key, params):
    choice, noise = jax.random.uniform(key, (2,))
    return jnp.where(choice < params["share"], 10, 0) + noise + 0.1 * params["share"]


MIXTURE = pb.Simulator({"share": dist.Uniform(0, 1)}, mixture)


def test_a_branch_on_a_parameter_is_not_differentiated():
    y = 10 * (np.arange(200) < 60) + np.random.default_rng(0).random(200)
    posterior = pb.fit(MIXTURE, y, pb.Robust(), seed=0)
    assert_moments(posterior, {"share": (0.3, (0.21 / 200) ** 0.5)}, mean_in_sds=0.5, sd_share=0.15)
    notes = " ".join(posterior.info["notes"])
    assert "jump" in notes
    assert "MMD(normalised=True)" in notes


COIN = pb.Simulator(MIXTURE.prior, lambda key, p: jax.random.bernoulli(key, p["share"]))


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(("rows", "is_rough"), [(1000, True), (3000, False)])
def test_the_polynomial_follows_a_skewed_loss_or_warns(rows, is_rough):
    # In the logit of a rare share, the loss is flat on one side and steep on the other.
    posterior = quiet_fit(COIN, [0, 1], pb.Robust(), frequency=[rows - rows // 100, rows // 100])
    assert ("only roughly" in " ".join(posterior.info["warnings"])) == is_rough
    assert_moments(posterior, {"share": (0.01, (0.0099 / rows) ** 0.5)}, mean_in_sds=0.5, sd_share=0.25)


@pytest.mark.parametrize(
    ("simulate", "message"),
    [
        (lambda key, p: jnp.sqrt(p["mu"]) + jax.random.normal(key), "returned NaN or infinity at mu = -"),
        (lambda key, p: np.random.default_rng(key).normal() + np.nan, "returned NaN"),
        (lambda key, p: p["mu"] + jax.random.normal(key, (5,)), r"shape \(5,\), but one row .* shape \(\)"),
        (lambda key, p: np.random.default_rng(key).normal(size=5), r"shape \(5,\)"),
        (lambda key, p: p["mu"] + 1, "same value whatever the key"),
        (lambda key, p: np.random.default_rng(0).normal(p["mu"]), "same value whatever the key"),
        (lambda key, p: p["mu"] + np.random.default_rng().normal(), "same value whatever the key"),
        (lambda key, p: np.random.default_rng().normal(p["mu"]), "different values for the same key"),
        (lambda key, p: np.random.default_rng(key).normal(), "whatever the parameters"),
        (lambda key, p: p["mean"], "KeyError: 'mean'"),
    ],
)
def test_a_faulty_simulator_is_told_its_fault(simulate, message):
    with pytest.raises(pb.ModelError, match=message):
        pb.fit(pb.Simulator(LOCATION, simulate), NEWCOMB, pb.Robust())


@pytest.mark.parametrize(
    "update", [pb.Bayes(), pb.Gibbs(losses.Beta()), pb.Gibbs(losses.Stein()), pb.Bootstrap()]
)
@pytest.mark.quick
def test_what_needs_a_density_is_refused_with_advice(update):
    with pytest.raises(pb.ModelError, match=r"a Simulator has none. Use Robust\(\)"):
        pb.fit(pb.Simulator(LOCATION, in_numpy), NEWCOMB, update)
