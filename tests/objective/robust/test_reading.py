"""Robust() on ties, small and large tables and each kind of model, with its invariances and warnings."""

import dask.dataframe as dd
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from oracles import line, quiet_fit
from robust_fits import assert_least_squares, discounted, robust, table_with, warned

import postbayes as pb
from postbayes import losses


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


def test_amounts_that_are_mostly_zero_give_their_mean():
    table = line()
    table["y"] = (np.arange(200) % 3 == 0) * np.random.default_rng(0).gamma(2, 50, 200)
    table.loc[0, "y"] = 1e5

    posterior = pb.fit("y ~ x", table, pb.Robust(), seed=0)

    assert discounted(posterior) == [0]
    assert_least_squares(posterior, "y ~ x", table.iloc[1:], sd_share=0.15)


@pytest.mark.parametrize("errors", [0, 10])
@pytest.mark.parametrize("kind", ["scores", "capped", "yes or no"])
def test_a_response_with_many_ties_gives_its_mean(kind, errors):
    rng, table = np.random.default_rng(0), line()
    table["y"] = {
        "scores": rng.choice([1.0, 2, 3, 4, 5], 200, p=[0.03, 0.04, 0.08, 0.2, 0.65]),
        "capped": np.minimum(rng.uniform(4, 15, 200), 10),
        "yes or no": 1.0 + (rng.random(200) < 0.8),
    }[kind]
    table.loc[: errors - 1, "y"] = 99

    posterior = pb.fit("y ~ x", table, pb.Robust(), seed=0)

    assert discounted(posterior) == list(range(errors))
    assert_least_squares(posterior, "y ~ x", table.iloc[errors:], sd_share=0.15)
    assert (pb.check(quiet_fit("y ~ x", table)).advice == pb.Robust()) == bool(errors)


def test_mostly_tied_responses_give_their_mean_but_leave_the_beta_loss_without_a_unit():
    data = {"y": [3.0] * 20 + [1, 2, 5, 8]}
    assert robust("y ~ 1", data).draws["Intercept"].mean() == pytest.approx(np.mean(data["y"]), abs=0.03)
    with pytest.raises(pb.DataError, match="Give a unit"):
        pb.fit("y ~ 1", data, pb.Gibbs(losses.Beta()))


@pytest.mark.quick
def test_zeros_that_stand_for_missing_values_are_discounted():
    table = line().assign(y=lambda rows: (rows["y"] + 100) * (rows.index >= 30))
    assert discounted(quiet_fit("y ~ x", table, pb.Robust())) == list(range(30))


@pytest.mark.parametrize("errors", [0, 3])
def test_few_rows_for_each_coefficient(errors):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(50, 15))).add_prefix("x")
    formula = f"y ~ {' + '.join(table)}"
    table["y"] = table.sum(axis=1) + rng.normal(size=50) + 12 * (np.arange(50) < errors)
    peer = smf.ols(formula, table.iloc[errors:]).fit()

    posterior = pb.fit(formula, table, pb.Robust(), seed=0)

    summary = posterior.summary()
    assert discounted(posterior) == list(range(errors))
    assert (
        summary.loc["sigma", "lower"]
        < peer.scale**0.5
        < summary.loc["sigma", "upper"]
        < 1.6 * peer.scale**0.5
    )
    assert (summary["sd"] / peer.bse).mean() < 1.3


def test_a_small_level_far_from_the_rest_is_fitted_and_not_discounted():
    table = line(500).assign(lab=["rare"] * 12 + ["usual"] * 488)
    table.loc[:11, "y"] += 1000
    for update in (pb.Bayes(), pb.Robust()):
        posterior = quiet_fit("y ~ x + lab", table, update)
        assert abs(posterior.draws["lab[T.usual]"].mean() + 1000) < 1
        assert not discounted(posterior)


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


@pytest.mark.parametrize("in_partitions", [False, True])
def test_a_large_table_is_read_on_a_sample_and_screened_whole(in_partitions):
    table, wrong = table_with("exponential", 120_000), [5, 31_000, 119_999]
    table.loc[wrong, "y"] += 1e4

    posterior = pb.fit("y ~ x", dd.from_pandas(table, 3) if in_partitions else table, pb.Robust(), seed=0)

    assert ("partitions" in posterior.info) == in_partitions
    assert discounted(posterior) == wrong
    assert_least_squares(posterior, "y ~ x", table.drop(wrong))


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

    table = pd.DataFrame({"x": x, "y": y, "lab": np.tile(["north", "south"], 250)})
    model = pb.Regression("y ~ x + lab", family=family)
    ours, plain = (quiet_fit(model, table, update) for update in (pb.Robust(), pb.Bayes()))

    assert abs(ours.draws[name].mean() - truth) < 3 * ours.draws[name].std()
    assert abs(plain.draws[name].mean() - truth) > 5 * plain.draws[name].std()
    assert set(range(10)) <= set(discounted(ours))


@pytest.mark.parametrize(("shape", "is_spiked"), [(0.2, True), (0.3, True), (2, False)])
def test_a_gamma_with_a_small_shape_is_not_left_to_the_beta_loss(shape, is_spiked):
    table = line().assign(y=np.random.default_rng(0).gamma(shape, size=200))
    model = pb.Regression("y ~ x", family="gamma")

    posterior = pb.fit(model, table, pb.Robust(), seed=0)

    assert ("spike" in posterior.info["notes"][0]) == is_spiked
    assert abs(posterior.draws["Intercept"].mean() - np.log(shape)) < 3 / np.sqrt(200 * shape)
    assert warned(quiet_fit(model, table, pb.Gibbs(losses.Beta())), "spike") == is_spiked


def test_sleepstudy_with_five_slipped_decimal_points():
    unit = 1e-3  # In seconds, so that a default which suits only large numbers would show.
    table, slipped = pb.datasets.load("sleepstudy"), [9, 48, 87, 129, 168]
    table["Reaction"] *= unit * np.where(table.index.isin(slipped), 10, 1)

    posterior = pb.fit("Reaction ~ Days + (Days|Subject)", table, pb.Robust(), seed=0, draws=2000)

    slope = posterior.draws["Days"] / unit
    assert abs(slope.mean() - 10.4) < 1
    assert slope.std() < 3
    # Rows 7, 56 and 59 are over four sds out in the clean data too.
    assert set(slipped) <= set(discounted(posterior)) <= {*slipped, 7, 56, 59}
    assert posterior.info["calibration"] == 'sandwich (CR2, by "Subject")'

    draws, new = posterior.draws, {"Days": [5], "Subject": table["Subject"].head(1)}
    of_first = (
        draws["Intercept"]
        + draws["Intercept|Subject"][:, 0]
        + 5 * (draws["Days"] + draws["Days|Subject"][:, 0])
    )
    assert posterior.predict(new, mean=True)["mean"].iloc[0] == pytest.approx(of_first.mean())


def test_outliers_in_a_hierarchical_numpyro_model():
    def model(group, y):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 20)), numpyro.sample("tau", dist.HalfNormal(10))
        effects = numpyro.sample("effects", dist.Normal(mu, tau).expand([10]))
        numpyro.sample("y", dist.Normal(effects[group], numpyro.sample("s", dist.InverseGamma(1, 1))), obs=y)

    rng, group = np.random.default_rng(0), np.repeat(np.arange(10), 12)
    y = rng.normal(0, 4, 10)[group] + rng.normal(size=120)
    y[[3, 40, 77]] += 60

    posterior = robust(model, {"group": group, "y": y}, draws=1000)

    assert discounted(posterior) == [3, 40, 77]
    assert abs(posterior.draws["s"].mean() - 1) < 0.2
    # H/J for a Normal location is 1.654 (s/u)^(1/4).
    assert posterior.rate == pytest.approx(1.654 * posterior.info["unit"] ** -0.25, rel=0.1)
    assert "sandwich does not apply" in " ".join(posterior.info["notes"])


def test_multivariate_rows_and_a_second_site():
    def model(pairs, counts):
        mu = numpyro.sample("mu", dist.Normal(0, 10).expand([2]))
        numpyro.sample("pairs", dist.MultivariateNormal(mu, jnp.array([[1, 0.9], [0.9, 1]])), obs=pairs)
        numpyro.sample("counts", dist.Poisson(jnp.exp(mu[0])), obs=counts)

    rng = np.random.default_rng(0)
    pairs, counts = rng.multivariate_normal([1, 3], [[1, 0.9], [0.9, 1]], 80), rng.poisson(np.e, 40)
    pairs[5], counts[7] = [3, 1], 40  # The pair is odd only jointly.

    posterior = robust(model, {"pairs": pairs, "counts": counts}, draws=1000)

    assert discounted(posterior) == [("pairs", 5), ("counts", 7)]
    assert np.all(np.abs(posterior.draws["mu"].mean(axis=0) - [1, 3]) < 3 * posterior.draws["mu"].std(axis=0))


def test_a_distribution_without_a_closed_form_integral():
    class OwnWeibull(dist.Weibull):
        """A subclass does not inherit the closed forms."""

    def model(y):
        scale, shape = (numpyro.sample(name, dist.Uniform(0.5, 10)) for name in ("scale", "shape"))
        numpyro.sample("y", OwnWeibull(scale, shape), obs=y)

    y = 3 * np.random.default_rng(0).weibull(2, 60)
    y[:3] = 40
    posterior = robust(model, {"y": y}, draws=1000)
    assert discounted(posterior) == [0, 1, 2]
    assert abs(posterior.draws["shape"].mean() - 2) < 3 * posterior.draws["shape"].std() < 1.2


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
    posterior = quiet_fit(collapsible(prior), data, pb.Gibbs(loss, rate=1), draws=1000)
    assert warned(posterior, "improper") == is_improper
    assert abs(posterior.draws["mu"].mean() - 27.6) < 0.3


@pytest.mark.parametrize(
    ("priors", "is_improper"), [("flat", True), ({"sigma": dist.HalfNormal(5.0)}, True), (None, False)]
)
def test_improper_regressions_are_named(priors, is_improper):
    posterior = quiet_fit(pb.Regression("y ~ x", priors=priors), line(), pb.Gibbs(losses.Gamma(), rate=1))
    assert warned(posterior, "improper") == is_improper
    assert abs(posterior.draws["x"].mean() - 2) < 0.3
