"""From unconstrained vectors to what users see: named values, and the rows' weights and tail areas."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._models.compiled import Blocks, CompiledModel, element_names
from postbayes._models.distributions import centre, is_discrete, tails
from postbayes._models.problem import Problem
from postbayes._objective.objective import Objective
from postbayes.losses._base import by_row


def named_values(problem: Problem, theta: np.ndarray) -> dict[str, np.ndarray]:
    """The parameters at each row of `theta`, under the user's names."""
    size = block_size(len(problem.index) + problem.model.size, 2**23, 4096)
    values = in_blocks(lambda block: _values(problem.model, block), theta, size)
    return {name: np.ascontiguousarray(each) for name, each in problem.parameters.name(values).items()}


def flattened(values: Mapping[str, np.ndarray], labels: Mapping) -> tuple[list[str], np.ndarray]:
    """A name for each scalar among the values, and a matrix with a column for each."""
    names = [
        each
        for name, array in values.items()
        for each in element_names(name, array.shape[1:], labels.get(name))
    ]
    return names, np.column_stack([array.reshape(len(array), -1) for array in values.values()]).astype(float)


def scalars_at(problem: Problem, theta: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Each scalar's name, and its value at each row of `theta`."""
    return flattened(named_values(problem, theta), problem.parameters.labels)


def locating(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """Which coordinates move the rows' location, as opposed to only their noise. All do, if that is unclear."""
    if problem.likelihood.noise_blocks is None:
        pull = np.abs(np.nan_to_num(_centre_slopes(problem.model, theta)))
        moves = pull > 1e-9 * pull.max()
    else:
        blocks = problem.model.split(theta).items()
        moves = np.concatenate(
            [np.full(each.size, name not in problem.likelihood.noise_blocks) for name, each in blocks]
        )
    return moves | ~moves.any()


def row_weights(objective: Objective, theta: np.ndarray) -> np.ndarray:
    """How far the loss believes each row, averaged over the rows of `theta`."""
    return sum(_weights(objective, each) for each in theta) / len(theta)  # pyright: ignore[reportReturnType]


@compiled
def tail_areas(model: CompiledModel, theta: Array) -> tuple[Array, Array, Array]:
    """P(Y ≤ y) and P(Y ≥ y) for each row, NaN where there are none, and whether the row is discrete."""
    sites = model(theta).sites
    areas = [tails(*site) or (jnp.nan, jnp.nan) for site in sites]
    below, above = (by_row(sites, list(each)) for each in zip(*areas, strict=True))
    return below, above, by_row(sites, [jnp.array(is_discrete(site.distribution)) for site in sites])


@compiled
def _values(model: CompiledModel, theta: Array) -> Blocks:
    return jax.vmap(lambda each: model(each).values)(theta)


@compiled
def _weights(objective: Objective, theta: Array) -> Array:
    return objective.scorer.weights(objective.model(theta))


@compiled
def log_priors(model: CompiledModel, theta: Array) -> Array:
    """The log prior at each row of `theta`."""
    return jax.vmap(model.log_prior)(theta)  # pyright: ignore[reportReturnType]


@compiled
def _centre_slopes(model: CompiledModel, theta: Array) -> Array:
    """A gradient that is 0 in just the coordinates that do not move the rows' location."""

    def mixed(point: Array) -> Array:
        found = [getattr(site.distribution, "loc", centre(site.distribution)) for site in model(point).sites]
        rows = [jnp.ravel(each) for each in found if each is not None]
        return sum((each @ jnp.cos(jnp.arange(each.size) ** 1.5) for each in rows), jnp.zeros(()))

    return jax.grad(mixed)(theta)
