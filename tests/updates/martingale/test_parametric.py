import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from oracles import assert_moments, quiet_fit
from scipy import stats
from scipy.special import polygamma

import postbayes as pb
from postbayes._engines.runtime.compiling import compiled
from postbayes._models.compiled import Site
from postbayes._updates.martingale.parametric import fisher_features
from postbayes.predictives import Parametric

Y = np.array([0.1, 0.2, 0.3, 0.5, 0.6, 0.8, 1.1, 1.4, 2.0, 3.0])
LATER = np.arange(11.0, 10**6)


def exponential(y):
    numpyro.sample("y", dist.Exponential(1 / numpyro.sample("mean", dist.LogNormal(3, 0.1))), obs=y)


def two_sites(y, z):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(9, 0.1)), 2), obs=y)
    numpyro.sample("z", dist.Normal(0, jnp.sqrt(numpyro.sample("variance", dist.HalfNormal(1)))), obs=z)


def test_the_exponential_mean_has_its_closed_form_and_the_law_of_the_plain_simulation():
    draws = pb.fit(exponential, {"y": Y}, pb.Martingale(), draws=10000, seed=0).draws["mean"]
    rng, plain = np.random.default_rng(0), np.ones(10000)
    for i in LATER[:1500]:
        plain += (rng.exponential(plain) - plain) / i

    assert draws.mean() == pytest.approx(1, abs=4 * 0.32 / 100)
    assert draws.std() == pytest.approx((np.prod(1 + LATER**-2) - 1) ** 0.5, rel=0.04)
    assert stats.ks_2samp(draws, plain).pvalue > 1e-3


@pytest.mark.parametrize("forward", [False, True])
def test_a_finite_horizon_with_and_without_the_tail(forward):
    update = pb.Martingale(Parametric(steps=5), horizon=20, forward=forward)
    posterior = quiet_fit(exponential, {"y": Y}, update, draws=10000)

    assert_moments(
        posterior, {"mean": (1, (np.prod(1 + LATER[:20] ** -2) - 1) ** 0.5)}, mean_in_sds=0.04, sd_share=0.04
    )
    assert any("67% of the variance" in each for each in posterior.info["warnings" if forward else "notes"])


def test_draws_that_leave_the_range_are_counted():
    with pytest.warns(pb.FitWarning, match="out of their range"):
        posterior = pb.fit(
            exponential, {"y": Y}, pb.Martingale(Parametric(steps=0)), frequency=1 * (Y < 0.4), seed=0
        )

    share = posterior.info["failed_draws"] / (4000 + posterior.info["failed_draws"])
    assert share == pytest.approx(stats.norm.cdf(-(polygamma(1, 4) ** -0.5)), abs=0.011)
    assert posterior.draws["mean"].shape == (4000,)


def test_two_sites_share_the_future_rows():
    posterior = pb.fit(two_sites, {"y": Y, "z": Y}, pb.Martingale(), draws=2500, seed=0)
    variance, later = np.mean(Y**2), LATER[10:]

    expected = {
        "mu": (1, (2 * 4 * polygamma(1, 21)) ** 0.5),
        "variance": (variance, variance * (np.prod(1 + 4 / later**2) - 1) ** 0.5),
    }
    assert_moments(posterior, expected, mean_in_sds=0.08, sd_share=0.08)


@pytest.mark.parametrize("copies", [5, 20])
def test_a_regression_has_the_estimates_and_errors_of_maximum_likelihood(copies):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(5, 2, 200), "copies": copies})
    table["y"] = rng.poisson(np.exp(0.3 * table["x"]))
    posterior = pb.fit(
        pb.Regression("y ~ x", family="poisson"),
        table,
        pb.Martingale(),
        frequency="copies",
        draws=2000,
        seed=0,
    )
    peer = smf.poisson("y ~ x", table.loc[table.index.repeat(copies)]).fit(disp=0)

    assert_moments(
        posterior, {name: (peer.params[name], peer.bse[name]) for name in peer.params.index}, sd_share=0.06
    )
    assert posterior.info["steps"] == (10 if copies == 5 else 0)


FAMILIES = {
    "student": (lambda a, b: dist.StudentT(a, b, a * b), lambda a, b: stats.t(a, b, a * b)),
    "gamma": (dist.Gamma, lambda a, b: stats.gamma(a, scale=1 / b)),
    "weibull": (dist.Weibull, lambda a, b: stats.weibull_min(b, scale=a)),
    "beta": (dist.Beta, stats.beta),
    "lognormal": (dist.LogNormal, lambda a, b: stats.lognorm(b, scale=np.exp(a))),
    "negative binomial": (dist.NegativeBinomial2, lambda a, b: stats.nbinom(b, b / (a + b))),
    "binomial": (
        lambda a, b: dist.BinomialLogits(a - b, 7),
        lambda a, b: stats.binom(7, 1 / (1 + np.exp(b - a))),
    ),
    "bernoulli": (lambda a, b: dist.BernoulliProbs(b / a), lambda a, b: stats.bernoulli(b / a)),
    "categorical": (
        lambda a, b: dist.CategoricalProbs(jnp.array([1, a, b]) / (1 + a + b)),
        lambda a, b: stats.rv_discrete(values=([0, 1, 2], np.array([1, a, b]) / (1 + a + b))),
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_information_is_the_variance_of_scipys_score(name):
    ours, theirs = FAMILIES[name]
    at = np.array([3.0, 1.7])
    if hasattr(theirs(*at), "pmf"):
        y = np.flatnonzero(theirs(*at).pmf(np.arange(200)))
        mass, log = theirs(*at).pmf(y), lambda point: theirs(*point).logpmf(y)
    else:
        y = theirs(*at).ppf((np.arange(20000) + 0.5) / 20000)
        mass, log = 1 / len(y), lambda point: theirs(*point).logpdf(y)
    scores = np.array([log(at + h) - log(at - h) for h in 1e-5 * np.eye(2)]) / 2e-5

    @compiled
    def jacobian(point):
        return jax.jacfwd(lambda p: jnp.hstack(fisher_features(Site(ours(*p), jnp.zeros(1))))[0])(point)

    np.testing.assert_allclose(jacobian(at).T @ jacobian(at), scores * mass @ scores.T, rtol=5e-3, atol=1e-5)


def test_refusals():
    def laplace(y):
        numpyro.sample("y", dist.Laplace(numpyro.sample("mu", dist.Normal())), obs=y)

    with pytest.raises(pb.ModelError, match="not for this Laplace"):
        pb.fit(laplace, {"y": Y}, pb.Martingale())
    with pytest.raises(pb.ModelError, match="group effects"):
        pb.fit("Reaction ~ Days + (1|Subject)", pb.datasets.load("sleepstudy"), pb.Martingale())
    with pytest.raises(pb.ModelError, match="cannot honour cluster"):
        pb.fit(exponential, {"y": Y}, pb.Martingale(), cluster=np.arange(10) // 2)
    with pytest.raises(pb.ModelError, match="needs a model"):
        pb.fit(None, Y, pb.Martingale(Parametric()))


def test_few_rows_start_from_the_unbiased_noise():
    x = np.tile([-1.0, 1.0], 5)
    y = x + np.random.default_rng(0).normal(size=10)
    squares = np.linalg.lstsq(np.column_stack([np.ones(10), x]), y)[1].item()

    update = pb.Martingale(pb.predictives.Parametric(steps=0))
    sigma = quiet_fit("y ~ x", {"x": x, "y": y}, update).draws["sigma"]

    assert np.median(sigma) == pytest.approx(np.sqrt(squares / 8), rel=0.025)  # Not squares / 10.
