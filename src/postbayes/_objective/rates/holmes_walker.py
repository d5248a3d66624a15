"""The rate that matches the information in a row to that which the model expects."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Unit

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._errors import ModelError
from postbayes._models.compiled import Site
from postbayes._objective.objective import Objective
from postbayes._objective.rates import search
from postbayes._objective.rates.base import Calibration, Rate
from postbayes._objective.rates.coordinates import to_users
from postbayes._objective.rates.curvature import minimiser
from postbayes._objective.rates.refusal import RefusedError
from postbayes._objective.task import Task
from postbayes.losses._base import Loss


@dataclass(frozen=True, repr=False)
class HolmesWalker(Rate):
    r"""Match the information that the prior expects from a real row to that from a simulated one.

    $\lambda^2$ is the mean of $\|\nabla \log p(y \mid \theta)\|^2$ over the prior and over rows simulated at
    the maximum likelihood, divided by its mean over the prior and the real rows. A vague prior forces it
    to 1 whatever the misfit, and it does not calibrate intervals. It is here for comparison.

    References:
        Holmes and Walker (2017).
    """

    def _check_loss(self, loss: Loss) -> None:
        search.require_likelihood(self, loss)

    def _calibrate(self, task: Task) -> Calibration:
        if task.problem.units.is_clustered:
            raise RefusedError(
                self, "it takes the rows to be independent", "rates.Information() uses clusters"
            )
        fit, objective = minimiser(task, self).theta, task.objective
        back, work = np.linalg.inv(to_users(task.problem, fit)), objective.cost * fit.size
        theta = search.prior_draws(task, self, int(np.clip(2**28 // work, 1000, 4000)))
        weights = task.problem.frequency * task.problem.scale**2
        simulated, real = in_blocks(
            lambda block: _squared_slopes(objective.replace(weights=weights), fit, back, *block),
            (theta, task.run.rng.integers(2**32, size=len(theta))),
            block_size(work, 2**20, 256),
            task.run.progress.stage("Simulating rows"),
        )
        if not (np.isfinite(simulated).all() and np.isfinite(real).all() and real.any()):
            raise RefusedError(
                self,
                "the information in a row overflows under this prior",
                "Narrow it, or use rates.Information()",
            )
        simulated, real = simulated / real.max(), real / real.max()
        ratio = simulated.sum() / real.sum()
        if real.sum() < 4 or np.linalg.norm(simulated / ratio - real) / real.sum() > 0.2:
            task.run.record.warn(
                f"A few draws from the tails of the prior decide {self!r}, so the rate says little about the "
                "model. Narrow the prior, or use rates.Information()."
            )
        rate = float(np.sqrt(ratio))
        search.keep_ratio(task, self, rate, "information in a real row over that in a simulated one", 2)
        task.run.record.choose(calibration="Holmes-Walker rate; intervals are not calibrated")
        return Calibration(rate, fit)


@compiled
def _squared_slopes(
    objective: Objective, fit: Array, directions: Array, theta: Array, seeds: Array
) -> tuple[Array, Array]:
    """At each point, the total squared gradient of rows simulated at `fit`, and that of the real rows."""
    fitted = objective.model(fit).sites
    if any(isinstance(site.distribution, Unit) for site in fitted):
        raise ModelError(
            "HolmesWalker simulates rows, but a factor, or a distribution that postbayes cannot take apart, "
            "gives only a log density. Use rates.Information()."
        )

    def total(point: Array, ys: list[Any]) -> Array:
        def losses(at: Array) -> Array:
            state = objective.model(at)
            sites = tuple(Site(site.distribution, y) for site, y in zip(state.sites, ys, strict=True))
            return objective.scorer(state._replace(sites=sites))

        slopes = jax.vmap(lambda direction: jax.jvp(losses, (point,), (direction,))[1])(directions.T)
        return jnp.sum(objective.weights * jnp.where(objective.weights != 0, slopes, 0) ** 2)

    def at(point: Array, seed: Array) -> tuple[Array, Array]:
        keys = jax.random.split(jax.random.key(seed), len(fitted))
        ys = [
            site.distribution.expand(site.shape).sample(key) for site, key in zip(fitted, keys, strict=True)
        ]
        return total(point, ys), total(point, [site.y for site in fitted])

    return jax.vmap(at)(theta, seeds)
