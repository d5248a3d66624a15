"""From unconstrained vectors to what users see: named values, and the rows' tail areas and residuals."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._models.compiled import Blocks, CompiledModel, Site, element_names, in_user_units
from postbayes._models.distributions import centre, is_discrete, tails
from postbayes._models.distributions.zeros import WithZeros
from postbayes._models.problem import Labels, Problem
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.linear import Linear
from postbayes.losses._base import by_row


def named_values(problem: Problem, theta: np.ndarray) -> dict[str, np.ndarray]:
    """The parameters at each row of `theta`, under the user's names."""
    named = problem.parameters.name(model_values(problem, theta))
    return {name: np.ascontiguousarray(array) for name, array in named.items()}


def model_values(problem: Problem, theta: np.ndarray) -> Blocks:
    """`State.values` at each row of `theta`."""
    rows_read = 0 if Linear.of(problem.model) else len(problem.index)  # A regression's values read no row.
    size = block_size(rows_read + problem.model.size, 2**23, 4096)
    return in_blocks(lambda block: _values(problem.model, block), theta, size)


@compiled
def _values(model: CompiledModel, theta: Array) -> Blocks:
    return jax.vmap(lambda point: model(point).values)(theta)


def flatten_values(values: Mapping[str, np.ndarray], labels: Labels) -> tuple[list[str], np.ndarray]:
    """A name for each scalar among the values, and a matrix with a column for each."""
    names = []
    for name, array in values.items():
        names += element_names(name, array.shape[1:], labels.get(name))
    return names, np.column_stack([array.reshape(len(array), -1) for array in values.values()]).astype(float)


def scalars_at(problem: Problem, theta: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Each scalar's name, and its value at each row of `theta`."""
    return flatten_values(named_values(problem, theta), problem.parameters.labels)


@compiled
def log_priors(model: CompiledModel, theta: Array) -> Array:
    """The log prior at each row of `theta`."""
    return jnp.asarray(jax.vmap(model.log_prior)(theta))


def location_coordinates(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """Which coordinates move the rows' location, as opposed to only their noise. All do, if that is unclear."""
    noise_blocks = problem.likelihood.noise_blocks
    if noise_blocks is None:
        gradient = np.abs(np.nan_to_num(_location_gradient(problem.model, theta)))
        is_location = gradient > 1e-9 * gradient.max()
    else:
        blocks = problem.model.split(theta).items()
        is_location = np.concatenate(
            [np.full(block.size, name not in noise_blocks) for name, block in blocks]
        )
    return is_location | ~is_location.any()


@compiled
def _location_gradient(model: CompiledModel, theta: Array) -> Array:
    """The gradient of an irregular sum of the rows' locations, which is 0 only in coordinates that move none."""

    def irregular_sum(point: Array) -> Array:
        total = jnp.zeros(())
        for site in model(point).sites:
            location = getattr(site.distribution, "loc", centre(site.distribution))
            if location is not None:
                total += jnp.ravel(location) @ jnp.cos(jnp.arange(jnp.size(location)) ** 1.5)
        return total

    return jax.grad(irregular_sum)(theta)


def positive_part(site: Site) -> Site:
    """The site given that y is positive, if its zeros have a parameter of their own. A 1 stands in for each zero."""
    if not isinstance(site.distribution, WithZeros):
        return site
    return Site(site.distribution.positive, jnp.where(site.y == 0, 1.0, site.y))


def modelled_zeros(problem: Problem) -> np.ndarray:
    """Which rows are zeros that have a parameter of their own, and so show nothing of the noise."""
    if problem.regression is None or not FAMILIES[problem.regression.family].models_zeros:
        return np.zeros(len(problem.index), dtype=bool)
    return problem.y[0] == 0


@compiled
def tail_areas(model: CompiledModel, theta: Array, past_zeros: bool = False) -> tuple[Array, Array, Array]:
    """P(Y ≤ y) and P(Y ≥ y) for each row, NaN where there are none, and whether the row is discrete.

    If `past_zeros`, they are those of each site's `positive_part`.
    """
    sites = model(theta).sites
    if past_zeros:
        sites = tuple(map(positive_part, sites))
    areas = [tails(*site) or (jnp.nan, jnp.nan) for site in sites]
    below, above = (by_row(sites, list(side)) for side in zip(*areas, strict=True))
    return below, above, by_row(sites, [jnp.array(is_discrete(site.distribution)) for site in sites])


@compiled
def site_residuals(model: CompiledModel, theta: Array) -> tuple[list[Array | None], list[Array]]:
    """Each site's residuals, or None if it is discrete or empty; and an array with the shape of its rows."""
    residuals, sites = [], model(theta).sites
    for distribution, y in sites:
        if y.size == 0 or is_discrete(distribution):
            residuals.append(None)
            continue
        middle = centre(distribution)
        residuals.append(y if middle is None else y - jnp.where(jnp.isfinite(middle), middle, 0))
    return residuals, [jnp.zeros(site.shape, bool) for site in sites]


def jacobian_to_user(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """The Jacobian of the map from our vector to the user's parameters, constrained ones on the real line."""
    if not problem.parameters.standardised:
        return np.eye(theta.size)
    return _jacobian(problem.model, theta, problem.parameters.standardised)


@compiled
def _jacobian(model: CompiledModel, theta: Array, standardised: tuple[str, ...]) -> Array:
    def user_parameters(point: Array) -> Array:
        values, blocks = model(point).values, model.split(point)
        blocks |= {
            name: values.get(in_user_units(name), values[name]) for name in blocks if name in standardised
        }
        return jnp.concatenate([block.ravel() for block in blocks.values()])

    return jax.jacfwd(user_parameters)(theta)
