"""The metric and the kernel gradient discrepancy, against known values."""

import jax.numpy as jnp
import numpy as np
import pytest

from postbayes._updates.particles.flow import discrepancy, stein_kernel
from postbayes._updates.particles.sampler import Energy, Metric, Sampler


class Tied(Energy):
    """Standard Normal particles whose mean is held in as well."""

    stiffness: float

    def __call__(self, theta):
        return (jnp.sum(theta**2) + self.stiffness * len(theta) * jnp.sum(theta.mean(axis=0) ** 2)) / 2

    def cost(self, particles):
        return particles


@pytest.mark.quick
def test_discrepancy_has_its_reference_value():
    z = np.array([[-1], [0.2], [1.5]])
    assert stein_kernel(z, -z, 1.0)[0].mean() ** 0.5 == pytest.approx(0.4894014423, abs=1e-9)


def test_stein_terms_have_mean_zero_under_the_target():
    z = np.random.default_rng(0).normal(size=(1500, 3))
    right, wrong = (
        stein_kernel(z, drift, 1.7)[0][np.triu_indices(len(z), 1)].mean() for drift in (-z, 0.5 - z)
    )
    assert abs(right) < 0.005
    assert wrong > 0.3


@pytest.mark.parametrize("stiffness", [0.0, 400.0])
def test_discrepancy_is_at_its_floor_for_exact_draws_and_above_it_for_others(stiffness):
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(32, 2, 16, 2))
    theta -= theta.mean(axis=2, keepdims=True) * (1 - (1 + stiffness) ** -0.5)
    sampler = Sampler(Tied(stiffness), theta[0], Metric.identity(2, dense=False), rng)

    def ratio(snapshots):
        drift = np.array([sampler.evaluate(each)[1] for each in snapshots])
        return np.divide(*discrepancy(sampler, snapshots, drift))

    assert 0.75 < ratio(theta) < 1.3
    assert ratio(theta + 1.5) > 2


@pytest.mark.quick
def test_the_metric_whitens_the_curvature_and_its_maps_agree():
    rng = np.random.default_rng(0)
    root = rng.normal(size=(4, 4)) * [1e-3, 1, 1, 1e3]
    precision, moves = root.T @ root, rng.normal(size=(200, 4)) / [1e-3, 1, 1, 1e3]
    metric = Metric.identity(4, dense=True).learn(moves, -moves @ precision)
    matrix = metric(np.eye(4))
    np.testing.assert_allclose(matrix @ precision @ matrix.T, np.eye(4), atol=0.1)
    np.testing.assert_allclose(metric.whiten(matrix), np.eye(4), atol=1e-9)
    np.testing.assert_allclose(metric.whiten_gradient(moves), moves @ matrix.T, rtol=1e-6)
