"""The least that a loss needs by way of a model, when the user gave none. These problems have no prior."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array

from postbayes._data.scales import NORMAL_MAD
from postbayes._data.units import Units
from postbayes._engines.runtime.compiling import TRACING, on_device
from postbayes._errors import DataError, ModelError
from postbayes._models.compiled import Blocks, CompiledModel, Site, State
from postbayes._models.problem import Data, Likelihood, Parameters, Pilot, Problem, in_order
from postbayes.losses._custom import Custom


def normal(y: np.ndarray, name: str, weights: np.ndarray) -> Problem:
    """One column as a sample from a Normal, starting at its weighted median and MAD."""

    def quantiles(values: np.ndarray, levels: Any) -> Any:
        return np.quantile(values, levels, weights=weights, method="inverted_cdf")

    middle = float(quantiles(y, 0.5))
    mad = NORMAL_MAD * float(quantiles(np.abs(y - middle), 0.5))
    scale = mad or float(np.average(np.abs(y - middle), weights=weights))
    if not scale:
        raise DataError(f'"{name}" is {middle:.15g} in every row, so there is no variation to fit.')

    def others(most: int) -> list[np.ndarray]:
        centres = (quantiles(y, (np.arange(most) + 0.5) / most) - middle) / scale
        return [np.array([centre, -(at % 2)]) for at, centre in enumerate(centres)]

    pilot = Pilot(np.zeros(2), (np.array(mad),), others)
    return _problem(on_device(_Normal(y, middle, scale)), ("mean", "sd"), (y,), {name: y}, pilot)  # pyright: ignore


def free(loss: Custom, values: np.ndarray, names: Sequence[str]) -> Problem:
    """Unconstrained scalars: those that the loss's function asks for."""
    data, asked = {name: np.array(each) for name, each in zip(names, values.T, strict=True)}, _Asked()
    try:
        with TRACING:
            jax.eval_shape(lambda: loss.fn(asked, data))
    except Exception as error:
        raise ModelError(
            f"{loss!r} failed, given the data {list(data)}. With no model, each parameter is one number and is read "
            f'as params["name"]; for others, give a NumPyro model. {type(error).__name__}: {error}'
        ) from error
    if not asked.names:
        raise ModelError(f'{loss!r} reads no parameter. Read each as params["name"].')
    return _problem(_Free(), tuple(asked.names), (), data, None)


class _Asked(dict[str, Array]):
    """Parameters that note which of them are read."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}

    def __missing__(self, name: str) -> Array:
        self.names[name] = None
        return jnp.zeros(())


class _Normal(eqx.Module):
    y: Array
    middle: float
    scale: float

    def __call__(self, blocks: Blocks) -> State:
        values = {"mean": self.middle + self.scale * blocks["mean"], "sd": self.scale * jnp.exp(blocks["sd"])}
        site = Site(dist.Normal(values["mean"], values["sd"], validate_args=False), self.y)
        return State(dict.fromkeys(blocks, 0.0), {}, values, (site,))


class _Free(eqx.Module):
    def __call__(self, blocks: Blocks) -> State:
        return State(dict.fromkeys(blocks, 0.0), {}, blocks, ())


def _problem(
    function: Any, names: tuple[str, ...], y: tuple[np.ndarray, ...], data: Blocks, pilot: Pilot | None
) -> Problem:
    rows = len(next(iter(data.values())))
    return Problem(
        model=CompiledModel(function, tuple((name, ()) for name in names)),
        parameters=Parameters(names, partial(in_order, names)),
        data=Data(y, data),
        units=Units.plain(pd.RangeIndex(rows)),
        likelihood=Likelihood(noise_blocks=("sd",) if y else None),
        pilot=pilot,
    )
