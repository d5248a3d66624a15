"""Flows and ensembles against quadrature, closed forms and fixed points on a grid."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from oracles import assert_moments, line, quiet_fit
from scipy import stats
from scipy.special import softmax

import postbayes as pb
from postbayes._data.units import Units


def standard_prior(centre):
    numpyro.sample("t", dist.Normal(centre, 1))


def double_well(params, data):
    t = params["t"]
    return 1.5 * (t**4 / 4 + t**3 / 3 - t**2) - 3 / 8


WELL = pb.losses.Custom(double_well, per_row=False)


def in_the_well(update, centre=0.0, seed=0):
    return pb.fit(standard_prior, {"centre": np.array(centre)}, update, seed=seed)


def normal_mean(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("t", dist.Normal(0, 3)), 1), obs=y)


def clusters(left, right, gap):
    parts = [(left, -gap), (right, gap)]
    return np.concatenate([at + stats.norm.ppf((np.arange(size) + 0.5) / size) for size, at in parts])


# The references are fixed points of q ∝ prior × exp(−loss − 2w(k∗q − k∗prior)) on a grid, for the loss of
# Wild et al. (2023). The Monte Carlo error of a mass is below 0.01.
@pytest.mark.parametrize(
    ("update", "mass", "mean", "sd"),
    [
        (pb.Flow(WELL, rate=1), 0.8696, -1.2404, 0.9062),
        (pb.Flow(WELL, rate=1, repulsion=1), 0.7347, -0.8359, 1.0714),
        (pb.Flow(WELL, rate=1, repulsion=3, bandwidth=1), 0.6202, -0.5064, 1.0882),
    ],
    ids=repr,
)
def test_flows_weigh_the_double_well(update, mass, mean, sd):
    posterior = in_the_well(update)
    assert np.mean(posterior.draws["t"] < 0) == pytest.approx(mass, abs=0.03)
    assert_moments(posterior, {"t": (mean, sd)})
    assert {each["verdict"] for each in posterior.info["quality"].values()} == {"pass"}


def test_a_high_ridge_does_not_leave_mass_in_the_shallow_well():
    assert (in_the_well(pb.Flow(WELL, rate=20)).draws["t"] < 0).all()


@pytest.mark.parametrize(("centre", "mass"), [(0.0, 0.5), (1.0, stats.norm.cdf(-1))])
def test_a_deep_ensemble_weighs_basins_and_not_depths(centre, mass):
    posterior = in_the_well(pb.Ensemble(WELL), centre)
    assert np.mean(posterior.draws["t"] < 0) == pytest.approx(mass, abs=0.01)
    assert set(posterior.draws["t"].round(5)) == {-2, 1}
    assert "deep ensemble of" in repr(posterior)
    assert "not credible intervals" in " ".join(posterior.info["notes"])


def test_the_same_seed_gives_the_same_draws():
    first, second, other = (in_the_well(pb.Flow(WELL, rate=1), seed=seed).draws["t"] for seed in (1, 1, 2))
    assert np.array_equal(first, second)
    assert not np.array_equal(first, other)


def test_the_prediction_centric_posterior_predicts_two_clusters():
    data = {"y": clusters(50, 50, 2)}
    mixture, bayes = (pb.fit(normal_mean, data, pb.Flow(predictive=each), seed=0) for each in (True, False))
    assert mixture.log_score(data).mean() == pytest.approx(-2.0506, abs=0.01)
    assert bayes.log_score(data).mean() == pytest.approx(-3.3868, abs=0.01)
    assert_moments(mixture, {"t": (0, 2.0165)}, sd_share=0.02)
    assert_moments(bayes, {"t": (0, 0.0999)})
    assert "prediction-centric" in repr(mixture).splitlines()[0]
    assert "not credible intervals" in " ".join(mixture.info["notes"])
    assert "kind" not in bayes.info


def test_unequal_clusters_get_their_own_shares_of_the_particles():
    y, grid = clusters(80, 20, 3), np.linspace(-8, 8, 321)
    density, log_q = stats.norm.pdf(y[:, None] - grid), -(grid**2) / 18
    for _ in range(4000):
        log_q += 0.004 * (-(grid**2) / 18 + (1 / (density @ softmax(log_q))) @ density - log_q)
    draws = pb.fit(normal_mean, {"y": y}, pb.Flow(predictive=True), seed=0).draws["t"]
    assert np.mean(draws < 0) == pytest.approx(softmax(log_q)[grid < 0].sum(), abs=0.02)


def test_the_kernel_score_gives_its_fixed_point():
    update = pb.Flow(pb.losses.MMD(1.0), rate=1, predictive=True, particles=16)
    t = pb.fit(normal_mean, {"y": clusters(50, 50, 2)}, update, seed=0, draws=2000).draws["t"]
    assert (t.std(), np.abs(t).mean()) == pytest.approx((2.1715, 2.0329), abs=0.1)


def test_anchored_members_have_the_posterior_mean_and_too_small_a_spread():
    y = np.array([2.1, 3.4, 1.8, 2.9])
    precision = 1 / 9 + 0.5 * y.size
    posterior = pb.fit(normal_mean, {"y": y}, pb.Ensemble(anchored=True, rate=0.5, members=50), seed=0)
    members, sd = posterior.draws["t"], 1 / (3 * precision)
    assert members.mean() == pytest.approx(0.5 * y.sum() / precision, abs=0.05 * sd)
    assert members.std(ddof=1) == pytest.approx(sd, rel=0.05)
    assert "t" in posterior.info["no_interval"]


def test_a_flow_needs_no_tuning_on_unscaled_counts():
    def counts(x, y):
        a, b = (numpyro.sample(name, dist.Normal(0, 1000)) for name in "ab")
        numpyro.sample("y", dist.Poisson(jnp.exp(a + b * x)), obs=y)

    import statsmodels.api as sm

    rng = np.random.default_rng(0)
    x = rng.normal(2000, 10, 200)
    y = rng.poisson(np.exp(1 + (x - 2000) / 20))
    best = sm.GLM(y, sm.add_constant(x), sm.families.Poisson()).fit()
    posterior = pb.fit(counts, {"x": x, "y": y}, pb.Flow(), seed=0)
    assert_moments(posterior, dict(zip("ab", zip(best.params, best.bse, strict=True), strict=True)))


@pytest.fixture(scope="module")
def weighted():
    table = line(40).assign(copies=np.tile([1, 4], 20))
    return table, pb.fit(pb.Regression("y ~ x", priors="flat"), table, pb.Flow(), frequency="copies", seed=0)


def test_a_flow_with_frequencies_is_the_posterior_of_the_expanded_table(weighted):
    table, posterior = weighted
    rows = table.loc[table.index.repeat(table["copies"])]
    best = stats.linregress(rows["x"], rows["y"])
    assert_moments(
        posterior, {"x": (best.slope, best.stderr), "Intercept": (best.intercept, best.intercept_stderr)}
    )


def test_a_saved_flow_keeps_its_update_and_its_measures(weighted, tmp_path):
    posterior = weighted[1]
    posterior.save(tmp_path / "flow.nc")
    loaded = pb.load(tmp_path / "flow.nc")
    assert loaded.info["update"] == "Flow()"
    assert (
        loaded.info["quality"]["kernel gradient discrepancy"]
        == posterior.info["quality"]["kernel gradient discrepancy"]
    )
    pd.testing.assert_frame_equal(loaded.summary(), posterior.summary())


def test_an_ensemble_with_one_minimum_says_that_it_has_no_spread():
    table = line(64)  # As in tests/combinations.py, whose compiled programs then serve.
    with pytest.warns(pb.FitWarning, match="one point estimate"):
        posterior = pb.fit("y ~ x", table, pb.Ensemble(members=4), seed=0)
    np.testing.assert_allclose(posterior.draws["x"], np.polyfit(table["x"], table["y"], 1)[0], atol=1e-6)


def test_a_loss_with_no_minimum_is_reported():
    falling = pb.losses.Custom(lambda params, data: jnp.exp(params["t"]), per_row=False)
    posterior = quiet_fit(standard_prior, {"centre": np.array(0.0)}, pb.Ensemble(falling, members=3))
    assert "3 of 3 members found no minimum" in posterior.info["warnings"][0]


@pytest.mark.parametrize("update", [pb.Ensemble(members=4), pb.Flow(particles=4)], ids=repr)
def test_networks_learn_a_curve_and_its_noise(update):
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 700)
    table = pd.DataFrame({"x": 100 + 10 * x, "y": 50 * np.sin(x) + rng.normal(0, 5, x.size)})
    posterior = pb.fit(
        pb.Network("y ~ x", hidden=(8,), activation="tanh"), table[:200], update, seed=0, draws=1000
    )
    assert posterior.log_score(table[200:]).mean() > -stats.norm(0, 5).entropy() - 0.15
    assert "ensemble of" in repr(posterior).splitlines()[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pb.Flow(pb.losses.Log), "brackets"),
        (lambda: pb.Flow(repulsion=-1), "0 or more"),
        (lambda: pb.Flow(bandwidth=1), "repulsion, which is 0"),
        (lambda: pb.Flow(particles=1), "2 or more"),
        (lambda: pb.Flow(pb.losses.Beta(), predictive=True), "scores a mixture"),
        (lambda: pb.Flow(WELL), "Give a number"),
        (lambda: pb.Ensemble(members=2.5), "whole number"),
        (lambda: pb.Ensemble(anchored="yes"), "True or False"),
        (lambda: pb.Ensemble(rate=2), "anchored=True"),
    ],
)
@pytest.mark.quick
def test_settings_that_make_no_sense_are_refused(make, message):
    with pytest.raises(pb.ModelError, match=message):
        make()


@pytest.mark.parametrize(
    ("model", "update", "options", "message"),
    [
        (pb.Regression("y ~ x", priors="flat"), pb.Flow(repulsion=1), {}, "proper prior"),
        (pb.Regression("y ~ x", priors="flat"), pb.Flow(predictive=True), {}, "proper prior"),
        (pb.Regression("y ~ x", priors="flat"), pb.Ensemble(anchored=True), {}, "proper one"),
        ("y ~ x + (1|g)", pb.Ensemble(), {}, "Use Flow"),
        ("y ~ x", pb.Ensemble(members=20), {"draws": 10}, "more draws"),
        ("y ~ x", pb.Flow(), {"engine": "nuts"}, "Flow takes none"),
    ],
)
def test_combinations_are_refused_before_anything_compiles(model, update, options, message, compilations):
    with pytest.raises(pb.ModelError, match=message):
        pb.fit(model, line(40).assign(g=list("abcd") * 10), update, **options)
    assert not compilations


def test_rows_are_held_out_as_those_of_the_expanded_table_are():
    frequency = np.array([3.0, 1, 5, 2])
    whole = Units.of(np.ones(11)).hold_out(6, np.random.default_rng(0))
    assert (
        Units.of(frequency).hold_out(6, np.random.default_rng(0)).tolist()
        == np.add.reduceat(whole, [0, 3, 4, 9]).tolist()
    )
    by_cluster = Units.of(frequency, np.array([0, 1, 0, 1])).hold_out(1, np.random.default_rng(0))
    assert by_cluster.tolist() in ([3, 0, 5, 0], [0, 1, 0, 2])
