"""Information, Coverage and a user's own rule, against closed forms and refits in NumPy."""

import json

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from oracles import line, quiet_fit
from scipy import stats

import postbayes as pb
from postbayes import losses, rates

BOSTON = pb.Regression("log(medv) ~ nox + rm + lstat + crim", priors="flat")
BREAKS = pb.Regression('breaks ~ wool + C(tension, ref="L")', family="poisson", priors="flat")
LINE = pb.Regression("y ~ x", priors="flat")
Y = 3 + 2 * stats.norm.ppf((np.arange(200) + 0.5) / 200)
WIDE = np.array([100.0])


def normal_mean(y, width=WIDE, present=True):
    """The width comes in a list, which makes it data, so that all widths share compiled code."""
    mu = numpyro.sample("mu", dist.Normal(0, jnp.squeeze(width)))
    numpyro.sample("y", dist.Normal(mu, 1).mask(present), obs=y)


def squared(model, data, rule, **options):
    return quiet_fit(model, data, pb.Gibbs(losses.Squared(), rule), **options)


# The formulas at statsmodels' minimiser, for the predictors in their own units.
@pytest.mark.parametrize(
    ("options", "on_boston", "on_breaks", "tolerance"),
    [
        ({}, 11.366407, 0.20997287, 1e-5),
        ({"correction": "HC0"}, 12.439377, 0.24628708, 1e-5),
        ({"method": "lyddon", "correction": "HC0"}, 17.107351, 0.30512254, 1e-5),
        ({"method": "bootstrap", "resamples": 1000}, 12.418438, 0.26686845, 0.15),
    ],
)
def test_information_matches_reference_rates(rate_of, boston, options, on_boston, on_breaks, tolerance):
    rule = rates.Information(**options)
    assert rate_of(BOSTON, boston, losses.Squared(), rule) == pytest.approx(on_boston, rel=tolerance)
    rate = rate_of(BREAKS, pb.datasets.load("warpbreaks"), losses.Log(), rule)
    assert rate == pytest.approx(on_breaks, rel=tolerance)


def test_bootstrap_rate_counts_the_prior_and_refuses_a_conflict():
    # For the mean of n rows it tends to (1 - s²/(n v)) / s² under a N(mean of y, v) prior.
    rule = pb.Power(rates.Information(method="bootstrap", resamples=1000))
    rate = pb.fit(normal_mean, {"y": Y - 3, "width": [0.2]}, rule, seed=0).rate
    assert rate == pytest.approx(1 / Y.var() - 1 / (200 * 0.04), abs=0.035)
    with pytest.raises(pb.FitError, match="negative"):
        pb.fit(normal_mean, {"y": Y - 3, "width": [0.05]}, rule, seed=0)


class Trace(rates.Rate):
    def choose(self, gradients, hessian):
        self.seen = gradients, hessian
        return len(hessian) / np.trace(np.linalg.solve(hessian, gradients.T @ gradients))


def test_a_users_rule_sees_copies_and_clusters_in_the_units_of_the_data(rate_of):
    table, rule = line().assign(x=lambda t: 50 + 10 * t.x), Trace()
    copies, cluster = 1 + np.arange(200) % 3, np.arange(200) // 4
    x, y = np.column_stack([np.ones(200), table.x]).repeat(copies, 0), table.y.to_numpy().repeat(copies)
    gradients = x * (x @ np.linalg.lstsq(x, y)[0] - y)[:, None]

    posterior = squared(LINE, table, rule, frequency=copies)
    np.testing.assert_allclose(rule.seen[0], gradients, atol=1e-6)
    np.testing.assert_allclose(rule.seen[1], x.T @ x, rtol=1e-8)
    assert "Trace()" in posterior.info["update"]
    built_in = rates.Information(correction="HC0")
    assert rate_of(LINE, table, losses.Squared(), built_in, frequency=copies) == pytest.approx(posterior.rate)

    design = {"frequency": copies, "cluster": cluster}
    rate = rate_of(LINE, table, losses.Squared(), rule, **design)
    totals = pd.DataFrame(gradients).groupby(cluster.repeat(copies)).sum()
    np.testing.assert_allclose(rule.seen[0], totals, atol=1e-6)
    assert rate_of(LINE, table, losses.Squared(), built_in, **design) == pytest.approx(rate)


def test_a_users_rule_must_give_a_positive_number():
    class Negative(rates.Rate):
        def choose(self, gradients, hessian):
            return -1.0

    with pytest.raises(pb.ModelError, match=r"Negative\(\).*above 0"):
        squared(LINE, line(), Negative())
    with pytest.raises(pb.ModelError, match="does not define choose"):
        squared(LINE, line(), rates.Rate())


def test_coverage_of_a_mean_finds_one_over_the_variance():
    posterior = pb.fit(normal_mean, {"y": Y}, pb.Power(rates.Coverage(resamples=2000)), seed=0)
    assert posterior.rate * Y.var() == pytest.approx(1, abs=0.15)  # The noise is 4%.
    assert (posterior.info["resample_engine"], posterior.info["resamples_failed"]) == ("Laplace", 0)
    curve = json.loads(json.dumps(posterior.info["rate_search"], allow_nan=False))
    assert np.interp(curve["chosen"], curve["x"], curve["y"]) == pytest.approx(0.95, abs=0.002)


def test_coverage_resamples_copies_and_clusters_and_not_masked_rows():
    rule = pb.Power(rates.Coverage(resamples=2000))
    for copies in (2, 9):
        rate = pb.fit(normal_mean, {"y": Y}, rule, frequency=np.full(200, copies), seed=0).rate
        assert rate * Y.var() == pytest.approx(1, abs=0.15)
    fours = Y[2::4].repeat(4)
    rate = pb.fit(normal_mean, {"y": fours}, rule, cluster=np.arange(200) // 4, seed=0).rate
    assert 4 * rate * fours.var() == pytest.approx(1, abs=0.15)
    present = np.arange(200) % 2 == 0
    rate = pb.fit(normal_mean, {"y": np.where(present, Y, 1e3), "present": present}, rule, seed=0).rate
    assert rate * Y[present].var() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("parameter", [None, "mu"])
def test_coverage_under_a_strong_prior_matches_the_conjugate_answer(parameter):
    y, precision = Y - 3, 1 / 0.1**2

    def excess(rate):
        total = precision + 200 * rate
        miss = stats.norm(-precision / total * y.mean(), 200 * rate / total * np.sqrt(y.var() / 200))
        reach = stats.norm.ppf(0.975) / total**0.5
        return miss.cdf(reach) - miss.cdf(-reach) - 0.95

    rule = rates.Coverage(parameter=parameter, resamples=1000)
    posterior = pb.fit(normal_mean, {"y": y, "width": [0.1]}, pb.Power(rule), seed=0)
    assert posterior.info["resample_engine"] == "importance sampling"
    assert abs(excess(posterior.rate)) < 0.025  # The noise is 0.007.
    assert excess(1 / y.var()) > 0.045, "Laplace's answer would have passed"


def test_coverage_of_one_parameter_gives_it_the_sandwich_sd():
    table = line().assign(y=lambda t: 1 + 2 * t.x + (t.y - 1 - 2 * t.x) * (0.2 + 0.8 * t.x**2) ** 0.5)
    x = np.column_stack([np.ones(200), table.x])
    shifts = x @ np.linalg.inv(x.T @ x) * (table.y - x @ np.linalg.lstsq(x, table.y)[0]).to_numpy()[:, None]
    for name, sd in zip(["Intercept", "x"], np.linalg.norm(shifts, axis=0), strict=True):
        posterior = squared(LINE, table, rates.Coverage(parameter=name, resamples=2000))
        assert posterior.draws[name].std() == pytest.approx(sd, rel=0.1)
    with pytest.raises(pb.ModelError, match='Did you mean "Intercept"'):
        squared(LINE, table, rates.Coverage(parameter="intercep"))


@pytest.mark.parametrize("rule", [rates.Information(), rates.Coverage(resamples=400)])
def test_a_median_gets_the_rate_of_its_density(rate_of, rule):
    # H/K is the density at the median over 1/4.
    rate = rate_of(normal_mean, {"y": Y}, losses.Quantile(0.5), rule)
    assert rate == pytest.approx(4 * stats.norm.pdf(0, scale=2), rel=0.3)


def test_a_bounded_loss_keeps_its_resamples_to_the_robust_fit():
    y = np.concatenate([(Y[::5] - 3) / 2 + 8, stats.norm.ppf((np.arange(160) + 0.5) / 160)])
    posterior = quiet_fit(normal_mean, {"y": y}, pb.Gibbs(losses.Beta(0.5), rates.Coverage(resamples=2000)))
    # A Normal mean's variance is (1 + b²/(1 + 2b))^(3/2) / n under the beta loss.
    assert posterior.draws["mu"].std() == pytest.approx((1.125**1.5 / 160) ** 0.5, rel=0.1)
    assert abs(posterior.draws["mu"].mean()) < 0.02


def test_resamples_without_a_minimiser_are_counted():
    table = line().assign(x=1.0 * (np.arange(200) < 2))
    posterior = squared(LINE, table, rates.Information(method="bootstrap", resamples=1000))
    # Both rows of the rare level are missed with probability 0.99²⁰⁰.
    assert posterior.info["resamples_failed"] == pytest.approx(1000 * 0.99**200, abs=40)
    assert any("could not fit" in each for each in posterior.info["warnings"])
