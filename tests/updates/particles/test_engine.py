"""The parts of the particle engine, against formulas written out by hand."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import postbayes as pb
from postbayes._data.rows import Rows
from postbayes._data.units import Units
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import compiled, float64
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind
from postbayes._objective.objective import Objective
from postbayes._objective.task import prepare
from postbayes._updates.particles import prior
from postbayes._updates.particles.descent import descend, fading
from postbayes._updates.particles.discrepancy import discrepancy, stein_kernel
from postbayes._updates.particles.energy import Repulsion
from postbayes._updates.particles.metric import Metric
from postbayes._updates.particles.mixtures import KernelMixture
from postbayes._updates.particles.swarm import Energy, Swarm
from postbayes.losses._base import SiteScorer


def task_of(model, data, loss):
    run = Run(1, "auto", np.random.default_rng(0), Progress(False), Record())
    with float64():
        return prepare(bind(model, Rows(data), run.record), loss, run)


@compiled
def call(function, *arguments):
    return function(*arguments)


class Tied(Energy):
    """Standard Normal particles whose mean is held in as well."""

    stiffness: float

    def __call__(self, theta):
        return (jnp.sum(theta**2) + self.stiffness * len(theta) * jnp.sum(theta.mean(axis=0) ** 2)) / 2

    def cost(self, particles):
        return particles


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
    swarm = Swarm(Tied(stiffness), theta[0], Metric.plain(2, dense=False), rng)

    def ratio(snapshots):
        drift = np.array([swarm.evaluate(each)[1] for each in snapshots])
        return np.divide(*discrepancy(swarm, snapshots, drift))

    assert 0.75 < ratio(theta) < 1.3
    assert ratio(theta + 1.5) > 2


def test_the_metric_whitens_the_curvature_and_its_maps_agree():
    rng = np.random.default_rng(0)
    root = rng.normal(size=(4, 4)) * [1e-3, 1, 1, 1e3]
    precision, moves = root.T @ root, rng.normal(size=(200, 4)) / [1e-3, 1, 1, 1e3]
    metric = Metric.plain(4, dense=True).learnt(moves, -moves @ precision)
    matrix = metric(np.eye(4))
    np.testing.assert_allclose(matrix @ precision @ matrix.T, np.eye(4), atol=0.1)
    np.testing.assert_allclose(metric.whitened(matrix), np.eye(4), atol=1e-9)
    np.testing.assert_allclose(metric.pulled(moves), moves @ matrix.T, rtol=1e-6)


def test_repulsion_is_the_mmd_to_a_correlated_prior():
    mean, cov = np.array([1.0, -2.0]), np.array([[2.0, 0.9], [0.9, 1.0]])

    def model():
        numpyro.sample("t", dist.MultivariateNormal(mean, cov))

    task = task_of(model, {}, pb.losses.Custom(lambda params, data: params["t"].sum(), per_row=False))
    with float64():
        found = prior.drawn(task, 2000)
    np.testing.assert_allclose(np.cov(found.draws.T), cov, atol=0.1)

    theta = np.random.default_rng(1).normal(size=(5, 2))
    kernel = np.exp(-np.sum((theta[:, None] - theta) ** 2, axis=2) / (2 * 1.3**2))
    smoothed = 2 * np.pi * 1.3**2 * stats.multivariate_normal(mean, cov + 1.3**2 * np.eye(2)).pdf(theta)
    expected = 3 * ((kernel.sum() - 5) / 20 - 2 * smoothed.mean())
    assert call(Repulsion.to(found, 3.0, 1.3), theta) == pytest.approx(expected)
    by_draws = prior.Prior(found.draws, mean, found.scale, None, False)
    assert call(Repulsion.to(by_draws, 3.0, 1.3), theta) == pytest.approx(expected, abs=0.04)


X, Y = np.array([-1.0, 0.3, 2.0]), np.array([0.0, 1.0, 1.0])
COV = np.array([[1.0, 0.6], [0.6, 1.0]])


@pytest.mark.parametrize(
    ("family", "y", "count"),
    [
        (lambda t: dist.Normal(t[0] * X, jnp.exp(t[1])), Y, 4),
        (lambda t: dist.Bernoulli(logits=t[0] * X + t[1]), Y, 3),
        (lambda t: dist.MultivariateNormal(t * X[:, None], jnp.exp(t[1]) * COV), np.c_[Y, X], 3),
    ],
    ids=["normal", "bernoulli", "correlated"],
)
def test_the_kernel_score_of_a_mixture_matches_simulation(family, y, count):
    def model(y):
        numpyro.sample("y", family(numpyro.sample("t", dist.Normal(0, 1).expand([2]))), obs=y)

    rng = np.random.default_rng(0)
    theta = rng.normal(size=(count, 2))
    with float64():
        problem = bind(model, Rows({"y": y}), Record())
    found = call(KernelMixture(), Objective.of(problem, SiteScorer((pb.losses.MMD(0.8),))), theta)

    def simulated(a, b):
        if count == 4:
            return a * X[:, None] + np.exp(b) * rng.normal(size=(40_000, 3, 1))
        if y.ndim == 1:
            return 1.0 * (rng.logistic(size=(40_000, 3, 1)) < a * X[:, None] + b)
        return [a, b] * X[:, None] + rng.multivariate_normal([0, 0], np.exp(b) * COV, (40_000, 3))

    def kernel(first, second):
        return np.exp(-np.sum((first - second) ** 2, axis=-1) / (2 * 0.8**2)).mean(axis=0)

    draws = [simulated(*each) for each in theta]
    between = np.mean([kernel(draws[j], draws[k]) for j in range(count) for k in range(j)], axis=0)
    expected = 1 + between - 2 * np.mean([kernel(each, y.reshape(3, -1)) for each in draws], axis=0)
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_descent_is_free_of_units():
    class Bowl(eqx.Module):
        unit: float

        def __call__(self, point, inputs):
            return self.unit * jnp.sum((point - 1) ** 2)

    with float64():
        for unit in (1.0, 1e-14):
            *_, end = descend(Bowl(unit), np.zeros(2), fading(0.05, 200))
            np.testing.assert_allclose(end, 1, atol=1e-3)


def test_rows_are_held_out_as_those_of_the_expanded_table_are():
    frequency = np.array([3.0, 1, 5, 2])
    whole = Units.of(np.ones(11)).hold_out(6, np.random.default_rng(0))
    assert (
        Units.of(frequency).hold_out(6, np.random.default_rng(0)).tolist()
        == np.add.reduceat(whole, [0, 3, 4, 9]).tolist()
    )
    by_cluster = Units.of(frequency, np.array([0, 1, 0, 1])).hold_out(1, np.random.default_rng(0))
    assert by_cluster.tolist() in ([3, 0, 5, 0], [0, 1, 0, 2])
