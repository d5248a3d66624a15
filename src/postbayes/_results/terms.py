"""The terms of a fit's log density at each draw: those of the prior, and one for each row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._models.compiled import Blocks, CompiledModel
from postbayes._models.problem import Problem
from postbayes._objective.objective import Objective
from postbayes.losses._base import SiteScorer
from postbayes.losses._density import Log


def log_priors(problem: Problem, theta: np.ndarray) -> dict[str, np.ndarray]:
    """Each term of the prior, without Jacobians."""
    size = block_size(len(problem.index) + problem.model.size, 2**23, 2048)
    return in_blocks(lambda block: _log_priors(problem.model, block), theta, size)


def top_log_priors(problem: Problem, theta: np.ndarray) -> dict[str, np.ndarray]:
    """The same without a formula's group effects: power-scaling them would change the model, not its prior."""
    is_formula = problem.regression is not None
    terms = log_priors(problem, theta)
    return {name: each for name, each in terms.items() if not (is_formula and name.endswith(".effects"))}


@compiled
def log_densities(model: CompiledModel, theta: Any) -> Array:
    """The plain log density of each row."""

    def at(each: Array) -> Array:
        state = model(each)
        return -SiteScorer((Log(),) * len(state.sites))(state)

    return jax.vmap(at)(theta)


@compiled
def losses(objective: Objective, theta: Any) -> Array:
    """The loss of each row, as the posterior reads it."""
    return jax.vmap(objective.losses)(theta)


@compiled
def _log_priors(model: CompiledModel, theta: Array) -> Blocks:
    found = jax.vmap(lambda each: model(each).log_priors)(theta)
    return {name: jnp.asarray(each, float) for name, each in found.items() if name not in model.fixed}
