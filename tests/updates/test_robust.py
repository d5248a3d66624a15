"""Robust() on the classic hard cases, its invariances and its warnings."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from oracles import assert_moments, line, quiet_fit
from scipy import stats

import postbayes as pb
from postbayes import losses


def robust(model, data, **options):
    return quiet_fit(model, data, pb.Robust(), **options)


def discounted(posterior):
    return list(posterior.weights.index[posterior.weights < 0.1])


def warned(posterior, words):
    return any(words in each for each in posterior.info["warnings"])


def test_phones():
    assert 1.0 < robust("calls ~ year", pb.datasets.load("phones")).draws["year"].mean() < 1.2


def test_stars_keeps_to_the_main_sequence_and_reports_the_rival():
    posterior = robust("log.light ~ log.Te", pb.datasets.load("stars"))

    assert posterior.draws["log.Te"].mean() > 2
    assert discounted(posterior) == [10, 19, 29, 33]  # the four red giants
    assert posterior.info["rival_modes"][0]["parameters"]["log.Te"] < 0
    assert warned(posterior, "rival mode")


def test_hbk_discounts_exactly_the_bad_leverage_points():
    assert discounted(robust("Y ~ .", pb.datasets.load("hbk"))) == list(range(10))


def test_hbk_as_a_numpyro_model():
    def model(x, y):
        b = numpyro.sample("b", dist.Normal(0, 10).expand([4]))
        numpyro.sample(
            "y", dist.Normal(b[0] + x @ b[1:], numpyro.sample("s", dist.InverseGamma(1, 1))), obs=y
        )

    table = pb.datasets.load("hbk").to_numpy()
    assert discounted(robust(model, {"x": table[:, :3], "y": table[:, 3]})) == list(range(10))


@pytest.mark.parametrize(
    "update",
    [pb.Bayes(), pb.Robust(), pb.Gibbs(losses.Gamma(), rate=1), pb.Gibbs(losses.Squared())],
    ids=repr,
)
@pytest.mark.parametrize(("y_unit", "x_unit"), [(1e6, 1e-3), (1e-5, 7e8)])
def test_changing_units_changes_only_the_units(update, y_unit, x_unit):
    table = line()
    table.loc[:9, "y"] += 12
    before = quiet_fit("y ~ x", table, update)
    after = quiet_fit("y ~ x", table.assign(y=(table.y + 5) * y_unit, x=table.x * x_unit), update)

    np.testing.assert_allclose(after.draws["x"], before.draws["x"] * y_unit / x_unit, rtol=1e-5)
    np.testing.assert_allclose(after.draws["Intercept"], (before.draws["Intercept"] + 5) * y_unit, rtol=1e-5)
    np.testing.assert_allclose(after.weights, before.weights, atol=1e-6)


@pytest.mark.parametrize("unit", [1, 1e-3])
def test_sleepstudy_with_five_slipped_decimal_points(unit):
    table, slipped = pb.datasets.load("sleepstudy"), [9, 48, 87, 129, 168]
    table["Reaction"] *= unit * np.where(table.index.isin(slipped), 10, 1)

    posterior = pb.fit("Reaction ~ Days + (Days|Subject)", table, pb.Robust(), seed=0)

    slope = posterior.draws["Days"] / unit
    assert abs(slope.mean() - 10.4) < 1
    assert slope.std() < 3
    # Rows 7, 56 and 59 are over four sds out in the clean data too.
    assert set(slipped) <= set(discounted(posterior)) <= {*slipped, 7, 56, 59}
    assert "at the model" in posterior.info["calibration"]


def test_outliers_in_a_hierarchical_numpyro_model():
    def model(group, y):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 20)), numpyro.sample("tau", dist.HalfNormal(10))
        effects = numpyro.sample("effects", dist.Normal(mu, tau).expand([10]))
        numpyro.sample("y", dist.Normal(effects[group], numpyro.sample("s", dist.InverseGamma(1, 1))), obs=y)

    rng, group = np.random.default_rng(0), np.repeat(np.arange(10), 12)
    y = rng.normal(0, 4, 10)[group] + rng.normal(size=120)
    y[[3, 40, 77]] += 60

    posterior = robust(model, {"group": group, "y": y})

    assert discounted(posterior) == [3, 40, 77]
    assert abs(posterior.draws["s"].mean() - 1) < 0.2
    # H/J for a Normal location is 1.654 (s/u)^(1/4).
    assert posterior.rate == pytest.approx(1.654 * posterior.info["unit"] ** -0.25, rel=0.1)
    assert "sandwich does not apply" in " ".join(posterior.info["notes"])


def test_a_small_level_far_from_the_rest_is_fitted_and_not_discounted():
    table = line().assign(kind=["rare"] * 12 + ["usual"] * 188)
    table.loc[:11, "y"] += 1000
    for update in (pb.Bayes(), pb.Robust()):
        posterior = quiet_fit("y ~ x + kind", table, update)
        assert abs(posterior.draws["kind[T.usual]"].mean() + 1000) < 1
        assert not discounted(posterior)


@pytest.mark.parametrize("family", ["poisson", "bernoulli"])
def test_discrete_families_resist_planted_rows(family):
    rng = np.random.default_rng(1)
    x = rng.normal(size=500)
    y = (
        rng.poisson(np.exp(1 + 0.5 * x))
        if family == "poisson"
        else rng.random(500) < 1 / (1 + np.exp(-1 - 2 * x))
    )
    x[:10], y[:10] = (x[:10], 60) if family == "poisson" else (9, 0)
    name, truth = ("Intercept", 1) if family == "poisson" else ("x", 2)

    model = pb.Regression("y ~ x", family=family)
    ours, plain = (quiet_fit(model, {"x": x, "y": y}, update) for update in (pb.Robust(), pb.Bayes()))

    assert abs(ours.draws[name].mean() - truth) < 3 * ours.draws[name].std()
    assert abs(plain.draws[name].mean() - truth) > 5 * plain.draws[name].std()
    assert set(range(10)) <= set(discounted(ours))


def test_multivariate_rows_and_a_second_site():
    def model(pairs, counts):
        mu = numpyro.sample("mu", dist.Normal(0, 10).expand([2]))
        numpyro.sample("pairs", dist.MultivariateNormal(mu, jnp.array([[1, 0.9], [0.9, 1]])), obs=pairs)
        numpyro.sample("counts", dist.Poisson(jnp.exp(mu[0])), obs=counts)

    rng = np.random.default_rng(0)
    pairs, counts = rng.multivariate_normal([1, 3], [[1, 0.9], [0.9, 1]], 80), rng.poisson(np.e, 40)
    pairs[5], counts[7] = [3, 1], 40  # The pair is odd only jointly.

    posterior = robust(model, {"pairs": pairs, "counts": counts})

    assert discounted(posterior) == [("pairs", 5), ("counts", 7)]
    assert np.all(np.abs(posterior.draws["mu"].mean(axis=0) - [1, 3]) < 3 * posterior.draws["mu"].std(axis=0))


def test_a_distribution_without_a_closed_form_integral():
    def model(y):
        scale, shape = (numpyro.sample(name, dist.Uniform(0.5, 10)) for name in ("scale", "shape"))
        numpyro.sample("y", dist.Weibull(scale, shape), obs=y)

    y = 3 * np.random.default_rng(0).weibull(2, 60)
    y[:3] = 40
    posterior = robust(model, {"y": y}, draws=1000)
    assert discounted(posterior) == [0, 1, 2]
    assert abs(posterior.draws["shape"].mean() - 2) < 3 * posterior.draws["shape"].std() < 1.2


def shaped(kind, seed):
    rng = np.random.default_rng(seed)
    x, noise, wide = rng.normal(size=500), rng.normal(size=500), np.arange(500) < 100
    y = {
        "skewed": 1 + x + np.exp(noise),
        "overdispersed": rng.negative_binomial(2, 2 / (2 + np.exp(1 + 0.5 * x))),
        "gathers": 1 + x + noise * np.where(wide, 5, 1),
        "outliers": 1 + x + noise + 10 * (rng.random(500) < 0.03),
    }[kind]
    return pd.DataFrame({"x": x, "y": y, "lab": np.where(wide, "north", "south")})


@pytest.mark.parametrize(
    ("kind", "words"),
    [("skewed", "skewed"), ("overdispersed", "overdispersed"), ("gathers", '"lab" equal to north')],
)
def test_clean_data_of_the_wrong_shape_give_the_coefficients_of_the_mean(kind, words):
    table, is_count = shaped(kind, 0), kind == "overdispersed"
    peer = smf.glm("y ~ x + lab", table, family=sm.families.Poisson() if is_count else None).fit(
        cov_type="HC0"
    )
    model = pb.Regression("y ~ x + lab", family="poisson" if is_count else "gaussian")

    posterior = pb.fit(model, table, pb.Robust(), seed=0)

    assert_moments(posterior, {name: (peer.params[name], peer.bse[name]) for name in peer.params.index})
    assert posterior.info["reading"] == "mean"
    assert words in posterior.info["notes"][0]
    assert not discounted(posterior)


@pytest.mark.parametrize("mean", [0.3, 0.5, 1.0])
def test_a_table_of_poisson_frequencies_draws_no_warning(mean):
    table = shaped("overdispersed", 0).assign(y=np.arange(500) % 10, x=np.arange(500) // 10 % 2)
    frequency = np.ceil(2000 * stats.poisson.pmf(table["y"], mean))
    model = pb.Regression("y ~ x + lab", family="poisson")
    assert not pb.fit(model, table, pb.Robust(), frequency=frequency, seed=0).info["warnings"]


def test_a_few_gross_outliers_rarely_draw_a_warning():
    assert (
        sum(bool(robust("y ~ x + lab", shaped("outliers", seed)).info["warnings"]) for seed in range(40)) <= 2
    )


def collapsible(prior):
    def model(y):
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 50)), numpyro.sample("s", prior)), obs=y
        )

    return model


@pytest.mark.parametrize(
    ("loss", "prior", "is_improper"),
    [  # Seven of Newcomb's 66 values are tied, which the beta loss can collapse onto below a power of 0.127.
        (losses.Gamma(0.25), dist.HalfNormal(20.0), True),
        (losses.Gamma(0.25), dist.LogNormal(1.0, 1.0), True),
        (losses.Gamma(0.25), dist.InverseGamma(2.0, 5.0), False),
        (losses.Gamma(0.25), dist.Uniform(1.0, 30.0), False),
        (losses.Beta(0.1), dist.HalfNormal(20.0), True),
        (losses.Beta(0.25), dist.HalfNormal(20.0), False),
    ],
)
def test_priors_that_let_the_noise_collapse(loss, prior, is_improper):
    data = {"y": pb.datasets.load("newcomb").iloc[:, 0]}
    posterior = quiet_fit(collapsible(prior), data, pb.Gibbs(loss, rate=1))
    assert warned(posterior, "improper") == is_improper
    assert abs(posterior.draws["mu"].mean() - 27.6) < 0.3


@pytest.mark.parametrize(
    ("priors", "is_improper"), [("flat", True), ({"sigma": dist.HalfNormal(5.0)}, True), (None, False)]
)
def test_improper_regressions_are_named(priors, is_improper):
    posterior = quiet_fit(pb.Regression("y ~ x", priors=priors), line(), pb.Gibbs(losses.Gamma(), rate=1))
    assert warned(posterior, "improper") == is_improper
    assert abs(posterior.draws["x"].mean() - 2) < 0.3


def test_mostly_tied_responses_give_their_mean_but_leave_the_beta_loss_without_a_unit():
    data = {"y": [3.0] * 20 + [1, 2, 5, 8]}
    assert robust("y ~ 1", data).draws["Intercept"].mean() == pytest.approx(np.mean(data["y"]), abs=0.03)
    with pytest.raises(pb.DataError, match="Give a unit"):
        pb.fit("y ~ 1", data, pb.Gibbs(losses.Beta()))


@pytest.mark.parametrize("rare", ["a label", "a baseline", "a number"])
def test_a_rare_level_in_a_large_table_is_not_lost_by_the_sampled_start(rare):
    table = line(30_000)
    is_rare = table.index.isin([7, 12_345, 20_001, 25_000, 29_998])
    kind = {
        "a label": np.where(is_rare, "z", "b"),
        "a baseline": np.where(is_rare, "a", "b"),
        "a number": is_rare * 1,
    }[rare]
    posterior = robust("y ~ x + kind", table.assign(kind=kind, y=table.y + 500 * is_rare), draws=400)
    assert posterior.weights[is_rare].min() > 0.3


@pytest.mark.parametrize(("shape", "is_spiked"), [(0.2, True), (0.3, True), (2, False)])
def test_a_gamma_with_a_small_shape_is_not_left_to_the_beta_loss(shape, is_spiked):
    table = line().assign(y=np.random.default_rng(0).gamma(shape, size=200))
    model = pb.Regression("y ~ x", family="gamma")

    posterior = pb.fit(model, table, pb.Robust(), seed=0)

    assert ("spike" in posterior.info["notes"][0]) == is_spiked
    assert abs(posterior.draws["Intercept"].mean() - np.log(shape)) < 3 / np.sqrt(200 * shape)
    assert warned(quiet_fit(model, table, pb.Gibbs(losses.Beta())), "spike") == is_spiked
