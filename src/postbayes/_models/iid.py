"""What `Simulator` and `Unnormalised` share: a prior by name, and rows that all have one distribution."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import biject_to

from postbayes._data.rows import Rows, TableOrArrays
from postbayes._data.units import Units
from postbayes._engines.runtime.compiling import compiled, on_device
from postbayes._engines.runtime.freezing import Frozen, freeze
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError
from postbayes._models.bare import bare_table, numeric_matrix, usable_bare_rows
from postbayes._models.compiled import EXISTS, Blocks, CompiledModel, Site, State, element_names
from postbayes._models.model import Model
from postbayes._models.prediction import Forecaster
from postbayes._models.problem import Data, Likelihood, Parameters, Problem, in_order

_PRIOR_DRAWS = 256


class IidModel(Model):
    """A model of independent rows that all have one distribution, with no predictors."""

    def _copy_data(self, rows: Rows) -> TableOrArrays:
        """A table for anything that has columns or one number a row, and otherwise `{"y": array}`."""
        data = rows.data
        if data is None:
            raise DataError("There are no data. Pass an array with one observation a row.")
        is_named = isinstance(data, Mapping) and list(data) == ["y"]
        array: Any = data["y"] if is_named else data
        is_array = isinstance(array, list | tuple) or hasattr(array, "__array__")
        if hasattr(array, "columns") or not is_array:
            return bare_table(data)
        try:
            if np.ndim(array) > 1:
                return {"y": np.ma.array(array, dtype=float).filled(np.nan).copy()}
            return bare_table(array)
        except DataError:
            raise
        except (TypeError, ValueError) as error:
            raise DataError(
                f"The data must be numbers, with one observation of the same shape a row: {error}"
            ) from None


def checked_prior(owner: str, prior: Any) -> dict[str, dist.Distribution]:
    """A private copy of a mapping from names to continuous NumPyro distributions."""
    if not (isinstance(prior, Mapping) and prior):
        raise ModelError(
            f'{owner}: prior must map names to NumPyro distributions, as in {{"mu": dist.Normal(0, 10)}}, '
            f"not {prior!r}."
        )
    for name, distribution in prior.items():
        if not (isinstance(name, str) and isinstance(distribution, dist.Distribution)):
            raise ModelError(
                f"{owner}: the prior of {name!r} must be a NumPyro distribution, not {distribution!r}."
            )
        if getattr(distribution.support, "is_discrete", False):
            raise ModelError(
                f'{owner}: the prior of "{name}" is discrete, and parameters must be continuous.'
            )
    return dict(prior)


def observations(rows: Rows, record: Record) -> tuple[np.ndarray, Units]:
    """The observations that take part, each in its own shape along the first axis, and their design."""
    rows.refuse_factors()
    if rows.is_table:
        table, units = usable_bare_rows(rows, record)
        y = numeric_matrix(table)
        return (y[:, 0] if y.shape[1] == 1 else y), units
    array = rows.data["y"]
    if not array.size:
        raise DataError("The data have no rows.")
    flat = replace(rows, data=bare_table(array.reshape(len(array), -1)))
    table, units = usable_bare_rows(flat, record)
    return numeric_matrix(table).reshape(-1, *array.shape[1:]), units


@dataclass(frozen=True)
class Prior:
    """A prior on unconstrained blocks.

    Attributes:
        state: Maps the blocks to a `State` with no sites.
        shapes: The shape of each block.
        draws: Fixed draws of the flat vector.
        values: The same draws on the user's scale.
        improper: The parameters whose prior has no finite mass.
    """

    state: Frozen
    shapes: dict[str, tuple[int, ...]]
    draws: np.ndarray
    values: Blocks
    improper: tuple[str, ...]

    @classmethod
    def of(cls, given: Mapping[str, dist.Distribution]) -> "Prior":
        """Trace the user's distributions."""
        priors = {name: _in_64_bits(prior) for name, prior in given.items()}
        shapes = {
            name: tuple(biject_to(prior.support).inverse_shape(prior.shape()))
            for name, prior in priors.items()
        }
        improper = tuple(name for name, prior in priors.items() if isinstance(prior, dist.ImproperUniform))

        def state(blocks: Blocks) -> State:
            log_priors, log_jacobians, values = {}, {}, {}
            for name, prior in priors.items():
                transform = biject_to(prior.support)
                values[name] = transform(blocks[name])
                log_priors[name] = jnp.sum(prior.log_prob(values[name]))
                log_jacobians[name] = jnp.sum(transform.log_abs_det_jacobian(blocks[name], values[name]))
            return State(log_priors, log_jacobians, values, ())

        def draw_block(name: str, key: Array) -> Array:
            if name in improper:
                return jax.random.normal(key, shapes[name])
            unconstrained = biject_to(priors[name].support).inv(priors[name].sample(key))
            return jnp.nan_to_num(unconstrained, posinf=30, neginf=-30)

        def draw(seed: Array) -> Blocks:
            keys = jax.random.split(jax.random.key(seed), len(priors))
            return {name: draw_block(name, key) for name, key in zip(priors, keys, strict=True)}

        traced_state = freeze(state, {name: np.zeros(shape) for name, shape in shapes.items()})
        blocks, values = _draw_prior(freeze(draw, np.int64(0)), traced_state)
        flat = np.column_stack([blocks[name].reshape(_PRIOR_DRAWS, -1) for name in shapes])
        return cls(traced_state, shapes, flat, values, improper)

    def example(self, index: int) -> Blocks:
        """One draw on the user's scale. They are in order of their distance from the middle of the prior."""
        ranks = self.draws.argsort(axis=0).argsort(axis=0)
        position = np.argsort(np.sum((ranks - len(ranks) / 2) ** 2, axis=1), kind="stable")[index]
        return {name: np.array(self.values[name][position], dtype=float) for name in self.shapes}


def iid_problem(
    prior: Prior,
    y: np.ndarray,
    units: Units,
    distribution: Callable[[Blocks], dist.Distribution],
    likelihood: Likelihood,
    forecaster: Forecaster,
) -> Problem:
    """The problem in which every row has the `distribution` of the parameters, which is a pytree."""
    coordinates = [element for name, shape in prior.shapes.items() for element in element_names(name, shape)]
    return Problem(
        model=CompiledModel(_Sample(prior.state, distribution, on_device(y)), tuple(prior.shapes.items())),
        parameters=Parameters(
            coordinates,
            partial(in_order, tuple(prior.shapes)),
            improper=prior.improper,
            prior_draws=prior.draws,
        ),
        data=Data((y,), {"y": y}),
        units=units,
        likelihood=replace(likelihood, noise_blocks=(), may_spike=False),
        forecaster=forecaster,
    )


def function_name(function: Callable[..., Any]) -> str:
    """What to call the user's function in a message."""
    return getattr(function, "__name__", type(function).__name__)


def values_text(values: Blocks) -> str:
    """Parameters for a message: `mu = 0.31, b = [1.2 -0.5]`."""
    return ", ".join(
        f"{name} = {np.array2string(np.asarray(value), precision=3, threshold=6)}"
        for name, value in values.items()
    )


class _Sample(eqx.Module):
    """A prior, and observations that share one distribution."""

    prior: Frozen
    distribution: Callable[[Blocks], Any]
    y: Any

    def __call__(self, blocks: Blocks) -> State:
        state = self.prior(blocks)
        rows = self.distribution(state.values)
        exists = rows.exists()
        if exists is not None:
            state.log_priors[EXISTS] = jnp.where(exists, 0.0, -jnp.inf)
        return state._replace(sites=(Site(rows, self.y),))


def _in_64_bits(distribution: dist.Distribution) -> dist.Distribution:
    def widened(leaf: Any) -> Any:
        return np.array(leaf, dtype=float) if getattr(leaf, "dtype", None) in (np.float32, np.int32) else leaf

    is_numpyros = type(distribution).__module__.startswith("numpyro.")
    return jax.tree.map(widened, distribution) if is_numpyros else distribution


@compiled
def _draw_prior(draw: Frozen, state: Frozen) -> tuple[Blocks, Blocks]:
    blocks = jax.vmap(draw)(jnp.arange(_PRIOR_DRAWS))
    return blocks, jax.vmap(lambda point: state(point).values)(blocks)
