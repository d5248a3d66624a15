"""Beyond a few dozen coordinates the engines take shortcuts, which must change nothing but the time."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

import postbayes as pb
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.whitening import Whitening

SIZE = 43


@compiled
def value_and_slope(whitening, z, direction):
    return jax.value_and_grad(lambda at: whitening.skipping_padding()(at) @ direction)(z)


@pytest.mark.parametrize("used", [0, 1, 8, 9, SIZE])
def test_skipping_unused_directions_keeps_the_map_and_its_gradient(used):
    rng = np.random.default_rng(used)
    scale, z, direction = rng.uniform(0.5, 2, (3, SIZE))
    directions = np.linalg.qr(rng.normal(size=(SIZE, SIZE)))[0]
    stretch = rng.uniform(-0.9, 3, SIZE) * (np.arange(SIZE) < used)
    matrix = np.diag(scale) @ (np.eye(SIZE) + directions @ np.diag(stretch) @ directions.T)

    value, slope = value_and_slope(Whitening(scale, directions, stretch), z, direction)
    assert_allclose(value, direction @ matrix @ z, rtol=1e-12)
    assert_allclose(slope, direction @ matrix, atol=1e-12)


@pytest.mark.parametrize("engine", ["independence", "nuts"])
def test_a_wide_regression_has_its_conjugate_posterior(engine):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, SIZE)) + rng.normal(size=(200, 1))
    y = rng.normal(x @ rng.normal(size=SIZE))

    def model(x, y):
        slopes = numpyro.sample("slopes", dist.Normal().expand([SIZE]))
        numpyro.sample("y", dist.Normal(x @ slopes), obs=y)

    posterior = pb.fit(model, {"x": x, "y": y}, seed=0, engine=engine)
    covariance = np.linalg.inv(x.T @ x + np.eye(SIZE))
    sd, draws = np.sqrt(np.diag(covariance)), posterior.draws["slopes"]
    # Five Monte Carlo errors, at an effective sample size of 2,000.
    assert_allclose(draws.mean(axis=0) / sd, covariance @ x.T @ y / sd, atol=0.11)
    assert_allclose(draws.std(axis=0), sd, rtol=0.08)
