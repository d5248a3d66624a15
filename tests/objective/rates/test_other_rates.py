"""Coarsened and HolmesWalker against closed forms, and what all the rules share."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from oracles import assert_moments, line, quiet_fit
from scipy import stats

import postbayes as pb
from postbayes import losses, rates

Y = 1 + 2 * stats.norm.ppf((np.arange(200) + 0.5) / 200)


def coin(y):
    numpyro.sample("y", dist.Bernoulli(numpyro.sample("p", dist.Beta(1, 1))), obs=y)


def normal_mean(y, width):
    """The width comes in a list, which makes it data, so that all widths share compiled code."""
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0.5, jnp.squeeze(width))), 1), obs=y)


# Miller and Dunson's example: the probability that a coin is fair, at even odds against a uniform prior.
@pytest.mark.parametrize(
    ("count", "heads", "fair"), [(100, 56, 0.799838), (10000, 5100, 0.955187), (10000, 5600, 0.00874385)]
)
def test_coarsened_coin(count, heads, fair):
    update = pb.Power(rates.Coarsened(1250))
    posterior = pb.fit(coin, {"y": [1, 0]}, update, frequency=[heads, count - heads], seed=0)
    exact = stats.beta(1 + posterior.rate * heads, 1 + posterior.rate * (count - heads))
    assert exact.pdf(0.5) / (1 + exact.pdf(0.5)) == pytest.approx(fair, rel=1e-5)
    assert_moments(posterior, {"p": (exact.mean(), exact.std())})


def test_coarsened_traces_the_mean_log_likelihood_and_takes_its_elbow():
    alpha = np.array([1, 10, 100, 1000.0])
    posterior = pb.fit(normal_mean, {"y": Y, "width": [1.0]}, pb.Power(rates.Coarsened(alpha)), seed=0)
    precision = 1 + 200 * alpha / (alpha + 200)
    fit = -(np.log(2 * np.pi) + Y.var() + (0.5 / precision) ** 2 + 1 / precision) / 2
    assert np.all(np.abs(posterior.info["rate_search"]["y"] - fit) < 0.15 / precision)
    assert (posterior.info["rate_search"]["chosen"], posterior.rate) == (10, 10 / 210)


def test_coarsening_hides_the_lags_that_a_drift_adds_to_an_autoregression():
    rng, y = np.random.default_rng(0), np.zeros(10_020)
    for t in range(4, y.size):
        y[t] = y[t - 4 : t] @ [0.25, -0.25, 0.25, 0.25] + rng.normal() + np.sin(t) / 2
    table = pd.DataFrame({"y": y[20:], **{f"lag{k}": y[20 - k : -k] for k in range(1, 21)}})
    model = pb.Regression("y ~ . - 1", priors=pb.NormalInverseGamma(0, 1, 1e6, 1e6))

    def modal_order(update):
        """By the Savage–Dickey ratio of the later lags, whose posterior is Normal."""
        draws = pb.fit(model, table, update, seed=0).draws
        lags = np.array([draws[f"lag{k}"] for k in range(1, 21)])
        at_zero = [
            stats.multivariate_normal(lags[k:].mean(axis=1), np.cov(lags[k:])).logpdf(np.zeros(20 - k))
            - (20 - k) * stats.norm.logpdf(0)
            for k in range(20)
        ]
        return np.argmax([*at_zero, 0])

    assert modal_order(pb.Power(rates.Coarsened(250))) == 4
    assert modal_order(pb.Bayes()) > 12


@pytest.mark.parametrize("width", [0.3, 1.0, 30.0])
def test_holmes_walker_matches_its_closed_form(width):
    rate = pb.fit(normal_mean, {"y": Y, "width": [width]}, pb.Power(rates.HolmesWalker()), seed=0).rate
    vagueness = width**2 + (Y.mean() - 0.5) ** 2
    assert rate**2 == pytest.approx((1 + vagueness) / (Y.var() + vagueness), rel=0.04)


def test_holmes_walker_measures_slopes_in_the_units_of_the_data():
    table = line()
    table = pd.DataFrame({"x": 3 + 5 * table.x, "y": table.y - 1 - 2 * table.x})
    table["y"] = 1 + table.y * np.abs(table.x) / 6
    priors = {"Intercept": dist.Normal(1, 0.1), "x": dist.Normal(0, 0.01), "sigma": dist.LogNormal(0, 0.01)}
    rate = pb.fit(pb.Regression("y ~ x", priors=priors), table, pb.Power(rates.HolmesWalker()), seed=0).rate

    x, rng = np.column_stack([np.ones(200), table.x]), np.random.default_rng(0)
    fitted = x @ np.linalg.lstsq(x, table.y)[0]
    mean, sigma = rng.normal([1, 0], [0.1, 0.01], (4000, 2)) @ x.T, rng.lognormal(0, 0.01, (4000, 1))

    def information(y):
        z = (y - mean) / sigma
        return np.mean((z / sigma) ** 2 * (1 + x[:, 1] ** 2) + (z**2 - 1) ** 2)

    simulated = rng.normal(fitted, np.std(table.y - fitted), mean.shape)
    assert rate**2 == pytest.approx(information(simulated) / information(table.y.to_numpy()), rel=0.03)


@pytest.mark.parametrize(
    "call",
    [
        "Information()",
        "Information(method='lyddon', correction='HC0')",
        "Coverage(parameter='x', prob=0.9)",
        "SafeBayes(score='I-log', grid=(0.5, 1.0), skip=0)",
        "LeaveOneOut()",
        "HolmesWalker()",
        "Coarsened()",
        "Coarsened(100.0)",
        "Coarsened((1.0, 2.0, 3.0))",
    ],
)
def test_a_rule_shows_the_call_that_makes_it(call):
    assert repr(eval(call, vars(rates))) == call


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rates.SafeBayes(score="r-log"), 'Did you mean "R-log"'),
        (lambda: rates.SafeBayes(grid=0.5), "2 or more"),
        (lambda: rates.LeaveOneOut(grid=[0, 1]), "above 0"),
        (lambda: rates.Coverage(prob=95), "0.95 for 95%"),
        (lambda: rates.Coverage(prob=0.99, resamples=100), "200 or more"),
        (lambda: rates.Information(resamples=500), "no effect"),
        (lambda: rates.Coarsened("many"), "above 0"),
        (lambda: pb.Gibbs(losses.Beta(), rates.SafeBayes()), "LeaveOneOut"),
        (lambda: pb.Gibbs(losses.Squared(), rates.LeaveOneOut()), "SafeBayes"),
        (lambda: pb.Gibbs(losses.Beta(), rates.Coarsened(10)), r"Power\(rates.Coarsened"),
        (lambda: pb.Gibbs(losses.Huber(), rates.HolmesWalker()), "Information"),
        (lambda: pb.Gibbs(losses.Quantile(0.5), rates.Information(method="bootstrap")), "kinks"),
    ],
)
def test_senseless_settings_are_refused_at_once(make, message):
    with pytest.raises(pb.ModelError, match=message):
        make()


@pytest.mark.parametrize("rule", [rates.SafeBayes(), rates.HolmesWalker()])
def test_rules_that_draw_from_the_prior_refuse_a_flat_one(rule):
    with pytest.raises(pb.FitError, match="flat prior"):
        quiet_fit(pb.Regression("y ~ x", priors="flat"), line(), pb.Power(rule))
