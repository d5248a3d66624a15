"""Predict new rows by simulating them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from postbayes._errors import DataError, ModelError
from postbayes._models.compiled import Blocks, Site
from postbayes._models.distributions.implicit import Simulated
from postbayes._models.prediction import Forecast, Forecaster
from postbayes._models.simulator.running import Family, Runner
from postbayes._validation import is_whole_number


@dataclass(frozen=True)
class SimulatorForecaster(Forecaster):
    """The simulator, which is None in a fit that was loaded without it, and the shape of an observation."""

    simulate: Callable[[Any, Any], Any] | None
    event: tuple[int, ...]

    only_simulates: ClassVar[bool] = True

    def stored(self) -> dict[str, Any]:
        return {"event": list(self.event)}

    def forecast(self, draws: Mapping[str, np.ndarray], new: Any, *, response: bool, seed: int) -> Forecast:
        if response:
            raise ModelError("A Simulator has no density with which to score rows. Use sample_predictive.")
        if self.simulate is None:
            raise ModelError("A file cannot hold the simulator. To predict, use load(path, model=...).")
        index, runner = _labels(new), Runner(self.simulate, self.event)
        outcomes = pd.MultiIndex.from_product([index, *map(range, self.event)]) if self.event else index
        family = runner.family({name: np.array(each[0]) for name, each in draws.items()})
        if family.function is not None:
            return Forecast(_Compiled(family), dict(draws), np.arange(len(index)), index, outcomes)

        rng, count = np.random.default_rng(seed), len(next(iter(draws.values())))
        keys = rng.integers(2**32, size=(count, len(index), 2), dtype=np.uint32)
        values = [
            runner.on_host({name: each[at] for name, each in draws.items()}, keys[at]) for at in range(count)
        ]
        return Forecast(_Recorded(), np.array(values), np.arange(len(index)), index, outcomes)


class _Compiled(eqx.Module):
    family: Family

    def __call__(self, draw: Blocks, row: Array) -> tuple[Site, ...]:
        return (Site(self.family(draw), jnp.zeros(self.family.event)),)


class _Recorded(eqx.Module):
    """Rows that were simulated beforehand, which each "draw" holds."""

    def __call__(self, values: Array, row: Array) -> tuple[Site, ...]:
        return (Site(Simulated(_Replay(), values[row], values.shape[1:]), jnp.zeros(values.shape[1:])),)


class _Replay(eqx.Module):
    def __call__(self, key: Array, value: Array) -> Array:
        return value


def _labels(new: Any) -> pd.Index:
    """A simulator has no predictors, so new rows are only counted."""
    if isinstance(new, pd.DataFrame | pd.Series) and len(new):
        return new.index
    count: Any = len(new) if isinstance(new, list | tuple) or np.ndim(new) else new
    if not is_whole_number(count, 1):
        raise DataError(f"A Simulator predicts for a number of new rows, as in predict(1), not for {new!r}.")
    return pd.RangeIndex(int(count))
