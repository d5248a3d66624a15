"""Choosing the power of a beta or gamma loss."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from oracles import line, quiet_fit

import postbayes as pb
from postbayes import losses


@pytest.mark.parametrize("loss", [losses.Beta, losses.Gamma])
def test_efficiency_for_a_normal_regression(loss):
    posterior = pb.fit("y ~ x", line(), pb.Gibbs(loss("efficiency")), seed=0)

    search = posterior.info["power_search"]
    power = np.array(search["x"])
    np.testing.assert_allclose(search["y"], ((1 + 2 * power) / (1 + power) ** 2) ** 1.5, atol=0.005)
    assert search["chosen"] == pytest.approx(0.2245, abs=0.005)
    fixed = pb.fit("y ~ x", line(), pb.Gibbs(loss(search["chosen"])), seed=0)
    np.testing.assert_allclose(posterior.draws["x"], fixed.draws["x"], rtol=1e-12)  # Only one is padded.


def test_efficiency_falls_faster_in_five_dimensions():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal().expand([5]))).to_event(1), obs=y)

    data = {"y": np.random.default_rng(0).normal(size=(100, 5))}
    posterior = pb.fit(model, data, pb.Gibbs(losses.Beta("efficiency")), seed=0)
    assert posterior.info["power_search"]["chosen"] == pytest.approx(0.137, abs=0.005)


def test_hyvarinen_scores_on_newcomb():
    def model(y):
        mu, variance = numpyro.sample("mu", dist.Normal(0, 50)), numpyro.sample("v", dist.InverseGamma(3, 50))
        numpyro.sample("y", dist.Normal(mu, jnp.sqrt(variance)), obs=y)

    update = pb.Gibbs(losses.Beta("hyvarinen", unit=4.4478), rate=1)
    search = quiet_fit(model, {"y": pb.datasets.load("newcomb").time}, update).info["power_search"]

    by_quadrature = {0.05: -1.872602, 0.1: -2.085365, 0.15: -2.074759, 0.25: -1.901486, 0.5: -1.349984}
    found = dict(zip(search["x"], search["y"], strict=True))
    np.testing.assert_allclose(
        [found[power] for power in by_quadrature], list(by_quadrature.values()), atol=0.04
    )
    assert search["chosen"] in (0.1, 0.15)


def test_the_hyvarinen_score_is_refused_for_counts():
    model = pb.Regression("breaks ~ wool", family="poisson")
    with pytest.raises(pb.ModelError, match="continuous"):
        pb.fit(model, pb.datasets.load("warpbreaks"), pb.Gibbs(losses.Beta("hyvarinen")))
