"""What `Simulator` and `Unnormalised` share: a prior by name, and independent rows with one distribution."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import biject_to

from postbayes._data.rows import Rows, TableOrArrays
from postbayes._data.units import Units
from postbayes._engines.runtime.compiling import PyTree, compiled, on_device
from postbayes._engines.runtime.freezing import Frozen, freeze
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError
from postbayes._models.bare import bare_table, numeric_matrix, usable_bare_rows
from postbayes._models.compiled import EXISTS, Blocks, CompiledModel, Site, State, element_names
from postbayes._models.distributions.implicit import Simulated, Unscaled
from postbayes._models.model import Model
from postbayes._models.prediction import Forecaster
from postbayes._models.problem import Data, Likelihood, Parameters, Problem, in_order

_PRIOR_DRAWS = 256


class IidModel(Model):
    """A model of independent rows that all have one distribution, with no predictors."""

    def _copy_data(self, rows: Rows) -> TableOrArrays:
        """Copy the data as a table if they have columns or one number a row, and otherwise as `{"y": array}`."""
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


def usable_observations(rows: Rows, record: Record) -> tuple[np.ndarray, Units]:
    """The observations that take part, shaped (rows, *event), and their design."""
    rows.refuse_factors()
    if rows.is_table:
        table, units = usable_bare_rows(rows, record)
        event = () if table.shape[1] == 1 else table.shape[1:]
    else:
        array = rows.data["y"]
        if not array.size:
            raise DataError("The data have no rows.")
        flat_rows = replace(rows, data=bare_table(array.reshape(len(array), -1)))
        table, units = usable_bare_rows(flat_rows, record)
        event = array.shape[1:]
    return numeric_matrix(table).reshape(len(table), *event), units


def check_prior(owner: str, prior: Any) -> dict[str, dist.Distribution]:
    """Check that a prior maps names to continuous NumPyro distributions, and return a private copy."""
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


@dataclass(frozen=True)
class TracedPrior:
    """A prior on unconstrained blocks, with fixed draws at which to try the user's function.

    Attributes:
        state: Maps the blocks to a `State` with no sites.
        shapes: The shape of each block.
        draws: The draws as flat vectors, shaped (draws, coordinates).
        values: The same draws on the user's scale.
        improper: The parameters whose prior has no finite mass.
    """

    state: Frozen
    shapes: dict[str, tuple[int, ...]]
    draws: np.ndarray
    values: Blocks
    improper: tuple[str, ...]

    @classmethod
    def of(cls, given: Mapping[str, dist.Distribution]) -> Self:
        """Trace the user's distributions, and draw from them."""
        priors = {name: _to_float64(prior) for name, prior in given.items()}
        transforms = {name: biject_to(prior.support) for name, prior in priors.items()}
        shapes = {name: tuple(transforms[name].inverse_shape(priors[name].shape())) for name in priors}
        improper = tuple(name for name, prior in priors.items() if isinstance(prior, dist.ImproperUniform))

        def evaluate(blocks: Blocks) -> State:
            log_priors, log_jacobians, values = {}, {}, {}
            for name, transform in transforms.items():
                values[name] = transform(blocks[name])
                log_priors[name] = jnp.sum(priors[name].log_prob(values[name]))
                log_jacobians[name] = jnp.sum(transform.log_abs_det_jacobian(blocks[name], values[name]))
            return State(log_priors, log_jacobians, values, ())

        def draw_block(name: str, key: Array) -> Array:
            if name in improper:
                return jax.random.normal(key, shapes[name])
            return jnp.nan_to_num(transforms[name].inv(priors[name].sample(key)), posinf=30, neginf=-30)

        def draw(seed: Array) -> Blocks:
            keys = jax.random.split(jax.random.key(seed), len(priors))
            return {name: draw_block(name, key) for name, key in zip(priors, keys, strict=True)}

        state = freeze(evaluate, {name: np.zeros(shape) for name, shape in shapes.items()})
        blocks, values = _draw_from_prior(freeze(draw, np.int64(0)), state)
        draws = np.column_stack([blocks[name].reshape(_PRIOR_DRAWS, -1) for name in shapes])
        return cls(state, shapes, draws, values, improper)

    @cached_property
    def examples(self) -> list[Blocks]:
        """The draws on the user's scale, in order of their distance from the middle of the prior."""
        ranks = self.draws.argsort(axis=0).argsort(axis=0)
        distances = np.sum((ranks - len(ranks) / 2) ** 2, axis=1)
        order = np.argsort(distances, kind="stable")
        return [{name: np.array(self.values[name][draw], float) for name in self.shapes} for draw in order]


def _to_float64(distribution: dist.Distribution) -> dist.Distribution:
    def widen(leaf: PyTree) -> PyTree:
        is_narrow = getattr(leaf, "dtype", None) in (np.float32, np.int32)
        return np.array(leaf, dtype=float) if is_narrow else leaf

    is_numpyro_class = type(distribution).__module__.startswith("numpyro.")
    return jax.tree.map(widen, distribution) if is_numpyro_class else distribution


@compiled
def _draw_from_prior(draw: Frozen, state: Frozen) -> tuple[Blocks, Blocks]:
    blocks = jax.vmap(draw)(jnp.arange(_PRIOR_DRAWS))
    return blocks, jax.vmap(lambda point: state(point).values)(blocks)


def iid_problem(
    prior: TracedPrior,
    y: np.ndarray,
    units: Units,
    family: Callable[[Blocks], Simulated | Unscaled],
    likelihood: Likelihood,
    forecaster: Forecaster,
) -> Problem:
    """The problem in which `family`, a pytree, maps the parameters to the distribution of every row."""
    coordinates = [element for name, shape in prior.shapes.items() for element in element_names(name, shape)]
    name_values = partial(in_order, tuple(prior.shapes))
    return Problem(
        model=CompiledModel(_StateFunction(prior.state, family, on_device(y)), tuple(prior.shapes.items())),
        parameters=Parameters(coordinates, name_values, improper=prior.improper, prior_draws=prior.draws),
        data=Data((y,), {"y": y}),
        units=units,
        likelihood=replace(likelihood, noise_blocks=(), may_spike=False),
        forecaster=forecaster,
    )


class _StateFunction(eqx.Module):
    """The map from blocks to a state. Parameters that give no distribution get no prior mass."""

    prior: Frozen
    family: Callable[[Blocks], Simulated | Unscaled]
    y: PyTree

    def __call__(self, blocks: Blocks) -> State:
        state = self.prior(blocks)
        distribution = self.family(state.values)
        exists = distribution.exists()
        if exists is not None:
            state.log_priors[EXISTS] = jnp.where(exists, 0.0, -jnp.inf)
        return state._replace(sites=(Site(distribution, self.y),))


def format_parameters(params: Blocks) -> str:
    """The parameters as text for a message: `mu = 0.31, b = [1.2 -0.5]`."""
    return ", ".join(
        f"{name} = {np.array2string(np.asarray(value), precision=3, threshold=6)}"
        for name, value in params.items()
    )
