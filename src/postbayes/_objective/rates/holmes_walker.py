"""The rate that matches the information in a row to that which the model expects."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Unit

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._errors import ModelError
from postbayes._models.compiled import Site
from postbayes._models.distributions.censored import Censored
from postbayes._objective.objective import Objective
from postbayes._objective.rates import search
from postbayes._objective.rates.base import Calibration, Rate
from postbayes._objective.rates.minimiser import RefusedError, find_minimiser
from postbayes._objective.task import Task
from postbayes._objective.values import jacobian_to_user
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

    _takes_design: ClassVar[tuple[str, ...]] = ()

    def _check_loss(self, loss: Loss) -> None:
        search.require_likelihood(self, loss)

    def _calibrate(self, task: Task) -> Calibration:
        problem = task.problem
        estimate = find_minimiser(task, self).theta
        user_axes = np.linalg.inv(jacobian_to_user(problem, estimate))
        objective = task.objective.replace(weights=problem.frequency * problem.scale**2)
        cost = objective.cost * estimate.size
        theta = search.prior_draws(task, self, int(np.clip(2**28 // cost, 1000, 4000)))
        simulated, real = in_blocks(
            lambda block: _squared_gradients(objective, estimate, user_axes, *block),
            (theta, task.run.rng.integers(2**32, size=len(theta))),
            block_size(cost, 2**20, 256),
            task.run.progress.stage("Simulating rows"),
        )
        if not (np.isfinite([simulated, real]).all() and real.any()):
            reason = "the information in a row overflows under this prior"
            raise RefusedError(self, reason, "Narrow it, or use rates.Information()")

        simulated, real = simulated / real.max(), real / real.max()
        ratio = simulated.sum() / real.sum()
        relative_error = np.linalg.norm(simulated / ratio - real) / real.sum()  # By the delta method.
        if real.sum() < 4 or relative_error > 0.2:
            task.run.record.warn(
                f"A few draws from the tails of the prior decide {self!r}, so the rate says little about the "
                "model. Narrow the prior, or use rates.Information()."
            )
        rate = float(np.sqrt(ratio))
        search.record_ratio(task, self, rate, "information in a real row over that in a simulated one", 2)
        task.run.record.choose(calibration="Holmes-Walker rate; intervals are not calibrated")
        return Calibration(rate, estimate)


@compiled
def _squared_gradients(
    objective: Objective, estimate: Array, axes: Array, theta: Array, seeds: Array
) -> tuple[Array, Array]:
    """At each point, the total squared gradient of rows simulated at the estimate, and that of the real rows."""
    fitted = objective.model(estimate).sites
    if any(isinstance(site.distribution, Unit) for site in fitted):
        raise ModelError(
            "HolmesWalker simulates rows, but a factor, or a distribution that postbayes cannot take apart, "
            "gives only a log density. Use rates.Information()."
        )

    if any(isinstance(site.distribution, Censored) for site in fitted):
        raise ModelError(
            "HolmesWalker simulates rows, but not how they are censored. Use rates.Information()."
        )

    def total(point: Array, responses: list[Array]) -> Array:
        def row_losses(parameters: Array) -> Array:
            state = objective.model(parameters)
            sites = tuple(Site(site.distribution, y) for site, y in zip(state.sites, responses, strict=True))
            return objective.scorer(state._replace(sites=sites))

        gradients = jax.vmap(lambda axis: jax.jvp(row_losses, (point,), (axis,))[1])(axes.T)
        return jnp.sum(objective.weights * jnp.where(objective.weights != 0, gradients, 0) ** 2)

    def at_point(point: Array, seed: Array) -> tuple[Array, Array]:
        keyed = zip(fitted, jax.random.split(jax.random.key(seed), len(fitted)), strict=True)
        simulated = [jnp.asarray(site.distribution.expand(site.shape).sample(key)) for site, key in keyed]
        return total(point, simulated), total(point, [site.y for site in fitted])

    return jax.vmap(at_point)(theta, seeds)
