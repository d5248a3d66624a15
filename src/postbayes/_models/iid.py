"""What `Simulator` and `Unnormalised` share: a prior by name, and rows that all have one distribution."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from numpyro.distributions.transforms import biject_to

from postbayes._engines.runtime.compiling import compiled, on_device
from postbayes._engines.runtime.freezing import Frozen, freeze
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError
from postbayes._models.bare import BareRows, bare_rows, bare_table
from postbayes._models.problem import EXISTS, Blocks, Model, Problem, RowOptions, Site, State, element_names

_PRIOR_DRAWS = 256


def checked_prior(owner: str, prior: Any) -> dict[str, dist.Distribution]:
    """A private copy of a mapping from names to continuous NumPyro distributions."""
    if not (isinstance(prior, Mapping) and prior):
        raise ModelError(
            f'{owner}: prior must map names to NumPyro distributions, as in {{"mu": dist.Normal(0, 10)}}, '
            f"not {prior!r}."
        )
    for name, each in prior.items():
        if not (isinstance(name, str) and isinstance(each, dist.Distribution)):
            raise ModelError(f"{owner}: the prior of {name!r} must be a NumPyro distribution, not {each!r}.")
        if getattr(each.support, "is_discrete", False):
            raise ModelError(
                f'{owner}: the prior of "{name}" is discrete, and parameters must be continuous.'
            )
    return dict(prior)


def private_rows(data: Any) -> pd.DataFrame | dict[str, np.ndarray]:
    """A table for anything that has columns or one number a row, and otherwise `{"y": array}`."""
    if data is None:
        raise DataError("There are no data. Pass an array with one observation a row.")
    is_named = isinstance(data, Mapping) and list(data) == ["y"]
    array: Any = data["y"] if is_named else data
    if hasattr(array, "columns") or not (isinstance(array, list | tuple) or hasattr(array, "__array__")):
        return bare_table(data)
    try:
        return (
            {"y": np.ma.array(array, dtype=float).filled(np.nan).copy()}
            if np.ndim(array) > 1
            else bare_table(array)
        )
    except (TypeError, ValueError) as error:
        if isinstance(error, DataError):
            raise
        raise DataError(
            f"The data must be numbers, with one observation of the same shape a row: {error}"
        ) from None


def sample_rows(data: Any, options: RowOptions, record: Record) -> BareRows:
    """The rows that take part, with each observation in its own shape."""
    options.refuse_factors()
    data = private_rows(data)
    if isinstance(data, pd.DataFrame):
        rows = bare_rows(data, options, record)
        return replace(rows, values=rows.values[:, 0]) if len(rows.names) == 1 else rows
    if not (array := data["y"]).size:
        raise DataError("The data have no rows.")
    rows = bare_rows(bare_table(array.reshape(len(array), -1)), options, record)
    return replace(rows, values=rows.values.reshape(-1, *array.shape[1:]))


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
        prior = {name: _in_64_bits(each) for name, each in given.items()}
        shapes = {
            name: tuple(biject_to(each.support).inverse_shape(each.shape())) for name, each in prior.items()
        }
        improper = tuple(name for name, each in prior.items() if isinstance(each, dist.ImproperUniform))

        def state(blocks: Blocks) -> State:
            maps = {name: biject_to(each.support) for name, each in prior.items()}
            values = {name: maps[name](blocks[name]) for name in prior}
            return State(
                {name: jnp.sum(each.log_prob(values[name])) for name, each in prior.items()},
                {
                    name: jnp.sum(maps[name].log_abs_det_jacobian(blocks[name], values[name]))
                    for name in prior
                },
                values,
                (),
            )

        def draw(seed: Array) -> Blocks:
            keys = dict(zip(prior, jax.random.split(jax.random.key(seed), len(prior)), strict=True))
            return {
                name: jax.random.normal(keys[name], shapes[name])
                if name in improper
                else jnp.nan_to_num(
                    biject_to(each.support).inv(each.sample(keys[name])), posinf=30, neginf=-30
                )
                for name, each in prior.items()
            }

        frozen = freeze(state, {name: np.zeros(shape) for name, shape in shapes.items()})
        blocks, values = _drawn(freeze(draw, np.int64(0)), frozen)
        flat = np.column_stack([blocks[name].reshape(_PRIOR_DRAWS, -1) for name in shapes])
        return cls(frozen, shapes, flat, values, improper)

    def example(self, index: int) -> Blocks:
        """One draw on the user's scale. They are in order of their distance from the middle of the prior."""
        ranks = self.draws.argsort(axis=0).argsort(axis=0)
        at = np.argsort(np.sum((ranks - len(ranks) / 2) ** 2, axis=1), kind="stable")[index]
        return {name: np.array(self.values[name][at], dtype=float) for name in self.shapes}


def assemble(
    prior: Prior, rows: BareRows, distribution: Callable[[Blocks], dist.Distribution], **more: Any
) -> Problem:
    """The problem in which every row has the `distribution` of the parameters, which is a pytree."""
    order = tuple(prior.shapes)
    return Problem(
        model=Model(_Sample(prior.state, distribution, on_device(rows.values)), tuple(prior.shapes.items())),
        index=rows.index,
        y=(rows.values,),
        scale=np.ones(len(rows.index)),
        frequency=rows.frequency,
        cluster=rows.cluster,
        coordinates=[each for name, shape in prior.shapes.items() for each in element_names(name, shape)],
        name=lambda values: {name: values[name] for name in order if name in values},
        labels={},
        data=lambda: {"y": rows.values},
        improper=prior.improper,
        noise_blocks=(),
        may_spike=False,
        prior_draws=prior.draws,
        **more,
    )


def function_name(function: Callable[..., Any]) -> str:
    """What to call the user's function in a message."""
    return getattr(function, "__name__", type(function).__name__)


def shown(values: Blocks) -> str:
    """`mu = 0.31, b = [1.2 -0.5]`."""
    return ", ".join(
        f"{name} = {np.array2string(np.asarray(each), precision=3, threshold=6)}"
        for name, each in values.items()
    )


class _Sample(eqx.Module):
    prior: Frozen
    distribution: Callable[[Blocks], Any]
    y: Any

    def __call__(self, blocks: Blocks) -> State:
        state = self.prior(blocks)
        rows = self.distribution(state.values)
        if (exists := rows.exists()) is not None:
            state.log_priors[EXISTS] = jnp.where(exists, 0.0, -jnp.inf)
        return state._replace(sites=(Site(rows, self.y),))


def _in_64_bits(distribution: dist.Distribution) -> dist.Distribution:
    def widened(leaf: Any) -> Any:
        return np.array(leaf, dtype=float) if getattr(leaf, "dtype", None) in (np.float32, np.int32) else leaf

    is_numpyros = type(distribution).__module__.startswith("numpyro.")
    return jax.tree.map(widened, distribution) if is_numpyros else distribution


@compiled
def _drawn(draw: Frozen, state: Frozen) -> tuple[Blocks, Blocks]:
    blocks = jax.vmap(draw)(jnp.arange(_PRIOR_DRAWS))
    return blocks, jax.vmap(lambda each: state(each).values)(blocks)
