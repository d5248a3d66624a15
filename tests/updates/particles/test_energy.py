"""The terms of a flow's energy, against formulas written out by hand and against simulation."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import postbayes as pb
from postbayes._data.rows import Rows
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import compiled, float64
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind
from postbayes._objective.objective import Objective
from postbayes._objective.task import prepare
from postbayes._updates.particles.energy import KernelMixture, Repulsion
from postbayes._updates.particles.starts import PriorSample, sample_prior
from postbayes.losses._base import SiteScorer


def task_of(model, data, loss):
    run = Run(1, "auto", np.random.default_rng(0), Progress(False), Record())
    with float64():
        return prepare(bind(model, Rows(data), run.record), loss, run)


@compiled
def call(function, *arguments):
    return function(*arguments)


def correlated_normal(mean, covariance, scale=1.0):
    """NumPyro's factorisation and validation would compile dozens of small programs."""
    return dist.MultivariateNormal(
        mean, scale_tril=scale * np.linalg.cholesky(covariance), validate_args=False
    )


def test_repulsion_is_the_mmd_to_a_correlated_prior():
    mean, cov = np.array([1.0, -2.0]), np.array([[2.0, 0.9], [0.9, 1.0]])

    def model():
        numpyro.sample("t", correlated_normal(mean, cov))

    task = task_of(model, {}, pb.losses.Custom(lambda params, data: params["t"].sum(), per_row=False))
    with float64():
        prior = sample_prior(task, 2000)
    np.testing.assert_allclose(np.cov(prior.draws.T), cov, atol=0.1)

    theta = np.random.default_rng(1).normal(size=(5, 2))
    kernel = np.exp(-np.sum((theta[:, None] - theta) ** 2, axis=2) / (2 * 1.3**2))
    smoothed = 2 * np.pi * 1.3**2 * stats.multivariate_normal(mean, cov + 1.3**2 * np.eye(2)).pdf(theta)
    expected = 3 * ((kernel.sum() - 5) / 20 - 2 * smoothed.mean())
    assert call(Repulsion.of(prior, 3.0, 1.3), theta) == pytest.approx(expected)
    by_draws = PriorSample(prior.draws, mean, prior.scale)
    assert call(Repulsion.of(by_draws, 3.0, 1.3), theta) == pytest.approx(expected, abs=0.04)


X, Y = np.array([-1.0, 0.3, 2.0]), np.array([0.0, 1.0, 1.0])
COV = np.array([[1.0, 0.6], [0.6, 1.0]])


@pytest.mark.parametrize(
    ("family", "y", "count"),
    [
        (lambda t: dist.Normal(t[0] * X, jnp.exp(t[1])), Y, 4),
        (lambda t: dist.Bernoulli(logits=t[0] * X + t[1]), Y, 3),
        (lambda t: correlated_normal(t * X[:, None], COV, jnp.exp(t[1] / 2)), np.c_[Y, X], 3),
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
    scores = call(KernelMixture(), Objective.of(problem, SiteScorer((pb.losses.MMD(0.8),))), theta)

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
    np.testing.assert_allclose(scores, expected, atol=0.01)
