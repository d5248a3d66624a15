"""Data sets simulated from the model, with the covariates and the frequencies of the real one."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._models.compiled import CompiledModel, Site
from postbayes._models.distributions.properties import innermost
from postbayes._models.problem import Problem


def copies(problem: Problem) -> np.ndarray:
    """Spread each row's frequency over layers, each of which gets a simulated value of its own.

    The result is shaped (layers, rows). With too few layers for every copy, the simulated data vary more than
    real ones would, so that a test can only lose power.
    """
    frequency = problem.frequency
    layers = int(min(frequency.max(), max(1, 2**14 // frequency.size)))
    return frequency // layers + (np.arange(layers)[:, None] < frequency % layers)


def simulated(sites: tuple[Site, ...], key: Array, layers: int) -> list[Array]:
    """New values for each site, with layers first."""
    return [
        jnp.asarray(site.distribution.expand(site.shape).sample(each, (layers,)), site.y.dtype)
        for site, each in zip(sites, jax.random.split(key, len(sites)), strict=True)
    ]


def can_simulate(problem: Problem) -> bool:
    """Whether every site has a sampler, and not just a density."""
    return bool(_can_simulate(problem.model, np.zeros(problem.model.size)))


@compiled
def _can_simulate(model: CompiledModel, theta: Array) -> bool:
    sites = model(theta).sites
    if any(isinstance(innermost(site.distribution), dist.Unit) for site in sites):
        return False
    try:
        simulated(sites, jax.random.key(0), 1)
    except NotImplementedError:
        return False
    return True
