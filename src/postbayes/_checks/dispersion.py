"""Do Poisson or binomial counts vary more than their means allow?"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from postbayes._checks.findings import Finding, inapplicable
from postbayes._checks.ordinary import Ordinary
from postbayes._engines.runtime.compiling import compiled
from postbayes._models.compiled import CompiledModel, Site
from postbayes._objective.leave_out import thin_draws
from postbayes.losses._base import by_row


def examine(ordinary: Ordinary) -> Finding:
    """Pearson's dispersion, with the score tests of Dean (1992) against a negative or a beta binomial."""
    name, problem = "dispersion", ordinary.task.problem
    # Under a posterior draw, unlike at the estimate, the residuals have lost no degrees of freedom.
    theta = thin_draws(ordinary.theta, 32) if ordinary.estimate is None else ordinary.estimate.theta[None]
    sums = [_sums(problem.model, problem.frequency, each) for each in theta]
    count, pearson, score, information = np.mean(sums, axis=0)
    leverage = 0 if ordinary.estimate is None else theta.shape[1] / problem.count
    if not count or leverage >= 1:
        return inapplicable(name, "it is for Poisson counts, and binomial ones of several trials")
    value = pearson / (count * (1 - leverage))
    if value > 1.2 and (score + leverage * information) / np.sqrt(2 * information) > 2.58:
        return Finding(name, value, "warn", f"The counts vary {value:.1f} times as much as the model allows.")
    return Finding(name, value, "pass", "The counts do not clearly vary more than the model allows.")


@compiled
def _sums(model: CompiledModel, frequency: Array, theta: Array) -> Array:
    """Over the counts: their number, Pearson's statistic, the score, and half of the score's variance."""
    sites = model(theta).sites
    y, mean, trials = (by_row(sites, list(each)) for each in zip(*map(_counts, sites), strict=True))
    chance = mean / trials
    variance = mean * (1 - chance)
    pearson = (y - mean) ** 2 / variance
    score = pearson - 1 - (1 - 2 * chance) * (y - mean) / variance
    terms = jnp.stack([jnp.ones_like(mean), pearson, score, 1 - 1 / trials])
    return jnp.where((frequency > 0) & (variance > 0) & (trials > 1), terms, 0) @ frequency


def _counts(site: Site) -> tuple[Any, Any, Any]:
    """The values, their means and their numbers of trials, which for Poisson counts are infinite."""
    family: Any = site.distribution
    if type(family) is dist.Poisson:
        return site.y, family.mean, jnp.inf
    if type(family) in (dist.BinomialLogits, dist.BinomialProbs):
        return site.y, family.mean, family.total_count
    return 0.0, jnp.nan, 0.0
