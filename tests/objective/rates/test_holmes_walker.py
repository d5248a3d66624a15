"""The Holmes-Walker rate, against its closed form and a plain simulation."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from oracles import line
from scipy import stats

import postbayes as pb
from postbayes import rates

Y = 1 + 2 * stats.norm.ppf((np.arange(200) + 0.5) / 200)


def normal_mean(y, width):
    """The width comes in a list, which makes it data, so that all widths share compiled code."""
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0.5, jnp.squeeze(width))), 1), obs=y)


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
