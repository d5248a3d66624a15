"""A2 against ArviZ and published cases."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from oracles import line, quiet_fit
from scipy import stats
from unsampled_fits import unsampled_fit

import postbayes as pb
from postbayes._checks.prior import check_prior, sensitivity
from postbayes._engines.runtime.compiling import float64
from postbayes._objective.values import named_values

GROUPS = np.arange(60) // 5


def line_with_priors(x, sigma):
    """One family of priors for all the fits, so that they share their compiled programs."""
    priors = {"Intercept": dist.Normal(0, 5), "x": dist.Normal(*x), "sigma": dist.LogNormal(*sigma)}
    return quiet_fit(pb.Regression("y ~ x", priors=priors), line())


def check_unsampled(model, data):
    with float64():
        fitted = unsampled_fit(model, data)
        draws = named_values(fitted.task.problem, fitted.theta)
        return check_prior(fitted, draws), draws


# Prior N(0, v0) and one y ~ N(theta, 1). The values are those of ArviZ's psens and psense.
@pytest.mark.quick
@pytest.mark.parametrize(
    ("v0", "y", "by_prior", "by_data"),
    [(100, 1, 0.002, 0.0807), (1, 0, 0.0403, 0.0403), (1, 4, 0.2334, 0.2334), (0.01, 0, 0.0798, 0.0008)],
)
def test_power_scaling_gives_the_known_values(v0, y, by_prior, by_data):
    variance = v0 / (1 + v0)
    theta = stats.norm.ppf(np.arange(0.5, 4000) / 4000, variance * y, variance**0.5)[:, None]

    assert sensitivity(theta, -(theta[:, 0] ** 2) / v0 / 2) == pytest.approx(by_prior, abs=0.001)
    assert sensitivity(theta, -((theta[:, 0] - y) ** 2) / 2) == pytest.approx(by_data, abs=0.001)


def test_the_prior_is_scaled_as_written_and_agrees_with_arviz():
    from arviz_base import from_dict
    from arviz_stats import psense

    posterior = line_with_priors(x=(1.8, 0.2), sigma=(0.3, 0.1))
    draws = {name: values.reshape(4, -1) for name, values in posterior.draws.items()}
    log_prior = {
        "Intercept": stats.norm.logpdf(draws["Intercept"], 0, 5),
        "x": stats.norm.logpdf(draws["x"], 1.8, 0.2),
        "sigma": stats.lognorm.logpdf(draws["sigma"], 0.1, scale=np.exp(0.3)),
    }

    expected = psense(from_dict({"posterior": draws, "log_prior": log_prior}), group="prior")

    row = pb.check(posterior).table.set_index("check").loc["prior sensitivity"]
    assert row["value"] == pytest.approx(max(map(float, expected.data_vars.values())), abs=0.002)


@pytest.mark.parametrize(
    ("centre", "sd", "verdict", "words"),
    [
        (0.0, 10.0, "pass", "hardly"),
        (1.0, 0.1, "warn", 'conflicts with the data for "x"'),
        (2.0, 0.01, "warn", 'decides "x"'),
    ],
)
def test_a_prior_is_blamed_and_the_model_is_not(centre, sd, verdict, words):
    result = pb.check(line_with_priors(x=(centre, sd), sigma=(0.0, 1.0)))
    row = result.table.set_index("check").loc["prior sensitivity"]

    assert row["verdict"] == verdict
    assert words in row["advice"]
    assert result.table.query("verdict == 'warn' and assumption != 'A2'").empty
    assert result.advice is None


def test_flat_priors_leave_nothing_to_scale():
    finding, _ = check_unsampled(pb.Regression("y ~ x", priors="flat"), line())

    assert finding.verdict == "not applicable"
    assert "flat" in finding.text


def centred(y):
    tau = numpyro.sample("tau", dist.HalfNormal(3))
    effects = numpyro.sample("effects", dist.Normal(0, tau).expand([12]))
    numpyro.sample("y", dist.Normal(effects[GROUPS], 1), obs=y)


def non_centred(y):
    tau = numpyro.sample("tau", dist.HalfNormal(3))
    effects = numpyro.sample("effects", dist.Normal(0, 1).expand([12]))
    numpyro.sample("y", dist.Normal(tau * effects[GROUPS], 1), obs=y)


def grouped():
    rng = np.random.default_rng(0)
    return 2 * rng.normal(size=12)[GROUPS] + rng.normal(size=60)


@pytest.mark.parametrize("model", [centred, non_centred])
def test_only_the_top_of_a_hierarchy_is_scaled(model):
    finding, draws = check_unsampled(model, {"y": grouped()})

    assert finding.value == pytest.approx(sensitivity(draws["tau"][:, None], -(draws["tau"] ** 2) / 18)[0])


def test_the_default_priors_of_group_terms_hardly_count():
    table = pd.DataFrame({"y": grouped(), "g": GROUPS})
    table.loc[7, "y"] += 12

    result = pb.check(quiet_fit("y ~ (1|g)", table, draws=2000))
    rows = result.table.set_index("check")

    assert (result.outliers, result.advice) == ([7], pb.Robust())
    assert rows.loc["prior sensitivity", "value"] < 0.08
