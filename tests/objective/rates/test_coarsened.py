"""The coarsened posterior, against closed forms and Miller and Dunson's examples."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from oracles import assert_moments
from scipy import stats

import postbayes as pb
from postbayes import rates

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
