"""The `Simulator` model: run the user's function, compiled if possible, check what it returns, and predict."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array

from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.freezing import Frozen, freeze
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError
from postbayes._models.compiled import Blocks, Site
from postbayes._models.distributions.implicit import Simulated
from postbayes._models.intractable import base
from postbayes._models.model import Capability
from postbayes._models.prediction import Forecast, Forecaster
from postbayes._models.problem import Anchors, Likelihood, Problem
from postbayes._models.programs.program import first_draw, function_name
from postbayes._validation import is_whole_number

_Observation = TypeVar("_Observation", Array, np.ndarray)

_TRIAL_PARAMETERS = 16
_TRIAL_KEYS = 32
_USE_THE_KEY = (
    "Draw all its randomness from the key: with jax.random, or in NumPy with np.random.default_rng(key)."
)


@dataclass(frozen=True, eq=False, repr=False)
class Simulator(base.IidModel):
    """Independent rows from a distribution that can be simulated, but has no density to write down.

    Fit it with `Robust()`, or with the `MMD` or `Energy` loss.

    Attributes:
        prior: A NumPyro distribution for each parameter, by name.
        simulate: `simulate(key, params)` gives one observation, and takes all its randomness from the key.
            Written in JAX it is compiled, and differentiated if it is smooth in the parameters. In plain NumPy
            it begins with `rng = np.random.default_rng(key)`.

    Examples:
        >>> import jax, numpyro.distributions as dist
        >>> model = Simulator({"mu": dist.Normal(0, 10)}, lambda key, p: p["mu"] + jax.random.normal(key))
    """

    prior: Mapping[str, dist.Distribution]
    simulate: Callable[[Any, Mapping[str, Any]], Any]

    _tag: ClassVar[str] = "Simulator"
    _called: ClassVar[str] = "the Simulator"
    _offers: ClassVar[Capability] = Capability.PARAMETERS | Capability.IDENTIFIED | Capability.SIMULATIONS

    def __post_init__(self) -> None:
        object.__setattr__(self, "prior", base.check_prior("Simulator", self.prior))
        if not callable(self.simulate):
            raise ModelError(f"Simulator needs a function simulate(key, params), not {self.simulate!r}.")

    def __repr__(self) -> str:
        return f"Simulator({function_name(self.simulate)})"

    @classmethod
    def _refusal(cls, asker: str) -> str:
        return (
            f"{asker} needs a density, and a Simulator has none. Use Robust(), Gibbs(losses.MMD()) or "
            "Gibbs(losses.Energy())."
        )

    def _problem(self, rows: Rows, record: Record, anchors: Anchors | None) -> Problem:
        y, units = base.usable_observations(rows, record)
        prior = base.TracedPrior.of(self.prior)
        runner = _Runner(self.simulate, y.shape[1:])
        traced = runner.trace(prior.examples[0])
        runner.check(traced, prior.examples[:: len(prior.examples) // _TRIAL_PARAMETERS])
        record.choose(model=repr(self))
        likelihood = Likelihood("simulations", simulate_on_host=runner.on_host if traced is None else None)
        forecaster = SimulatorForecaster(self.simulate, runner.event)
        return base.iid_problem(prior, y, units, _Family(traced, runner.event), likelihood, forecaster)

    @classmethod
    def _restore_forecaster(cls, stored: Mapping[str, Any], model: Any, rows: Rows) -> Forecaster:
        simulate = None if model is None else model.simulate
        return SimulatorForecaster(simulate, tuple(stored["state"]["event"]))


class _Family(eqx.Module):
    """The map from parameters to the distribution of one observation. `traced` is None for a NumPy simulator."""

    traced: Frozen | None
    event: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, params: Blocks) -> Simulated:
        return Simulated(self.traced, params, self.event)


@dataclass(frozen=True)
class _Runner:
    """The user's function, and the shape that its observations must have."""

    simulate: Callable[[Any, Blocks], Any]
    event: tuple[int, ...]

    def __str__(self) -> str:
        return f'The simulator "{function_name(self.simulate)}"'

    def trace(self, params: Blocks) -> Frozen | None:
        """Trace the function at parameters shaped like these. None if JAX cannot, and it must run `on_host`."""

        def simulate_one(key_data: Array, params: Blocks) -> Array:
            key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
            return self._check_shape(jnp.asarray(self.simulate(key, params), dtype=float))

        try:
            first, second = (freeze(simulate_one, np.zeros(2, np.uint32), params) for _ in range(2))
        except ModelError:
            raise
        except Exception:  # If the fault is not just NumPy's meeting a tracer, `on_host` will meet it too.
            return None
        same_constants = map(partial(np.array_equal, equal_nan=True), first.constants, second.constants)
        if first.trace != second.trace or not all(same_constants):
            raise ModelError(
                f"{self} draws from a global random generator, so once compiled it would give the same value "
                f"whatever the key. {_USE_THE_KEY}"
            )
        return first

    def on_host(self, params: Blocks, keys: np.ndarray) -> np.ndarray:
        """Simulate by plain calls, one for each key. The keys are shaped (count, 2), and the result (count, *event)."""
        params = {name: _read_only(value) for name, value in params.items()}
        observations = np.empty((len(keys), *self.event))
        try:
            with np.errstate(all="ignore"):
                for row, key in enumerate(keys):
                    observations[row] = self._check_shape(np.asarray(self.simulate(key, params), dtype=float))
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(
                f"{self} failed at {base.format_parameters(params)}. It is called as simulate(key, params), and in "
                f"NumPy takes its randomness from np.random.default_rng(key). {type(error).__name__}: {error}"
            ) from error
        return observations

    def check(self, traced: Frozen | None, trials: list[Blocks]) -> None:
        """Try the function at parameters from across the prior, of which the first are the most central."""
        keys = np.random.default_rng(0).integers(2**32, size=(_TRIAL_KEYS, 2), dtype=np.uint32)
        simulate = self.on_host if traced is None else partial(_simulate_compiled, traced)
        results = np.array([simulate(params, keys) for params in trials])  # (trials, keys, *event)
        if np.isinf(results[0]).any():  # Far out in the prior, an overflow is no fault.
            raise non_finite_error(str(self), trials[0])
        for params, observations in zip(trials, results, strict=True):
            if np.isnan(observations).any():
                raise non_finite_error(str(self), params)
        if (results == results[:, :1]).all():
            raise ModelError(f"{self} gives the same value whatever the key. {_USE_THE_KEY}")
        if not np.array_equal(simulate(trials[0], keys), results[0]):
            raise ModelError(f"{self} gives different values for the same key. {_USE_THE_KEY}")
        if (results == results[:1]).all():
            raise ModelError(
                f"{self} gives the same values whatever the parameters, so they cannot be learnt."
            )

    def _check_shape(self, value: _Observation) -> _Observation:
        if value.shape == self.event:
            return value
        if value.size == 1 == math.prod(self.event):
            return value.reshape(self.event)
        raise ModelError(
            f"{self} returned an array of shape {value.shape}, but one row of the data has shape {self.event}. "
            "It must return one observation, not a whole data set."
        )


def _read_only(value: np.ndarray) -> np.ndarray:
    """A copy that the user's function cannot change. A single number becomes a NumPy scalar."""
    array = np.array(value, dtype=float)
    array.flags.writeable = False
    return array[()]


@compiled
def _simulate_compiled(traced: Frozen, params: Blocks, keys: Array) -> Array:
    return jax.vmap(traced, (0, None))(keys, params)


def non_finite_error(simulator: str, params: Blocks) -> ModelError:
    """The error for a simulation that is not a finite number."""
    return ModelError(
        f"{simulator} returned NaN or infinity at {base.format_parameters(params)}. It must give finite numbers "
        "wherever the prior has mass: guard the step that fails, or keep the prior to the parameters' range."
    )


# Prediction


@dataclass(frozen=True)
class SimulatorForecaster(Forecaster):
    """A forecaster that simulates rows of shape `event`. `simulate` is None in a fit that was loaded without it."""

    simulate: Callable[[Any, Blocks], Any] | None
    event: tuple[int, ...]

    only_simulates: ClassVar[bool] = True

    def stored(self) -> dict[str, Any]:
        return {"event": list(self.event)}

    def forecast(self, draws: Mapping[str, np.ndarray], new: Any, *, response: bool, seed: int) -> Forecast:
        if response:
            raise ModelError("A Simulator has no density with which to score rows. Use sample_predictive.")
        if self.simulate is None:
            raise ModelError("A file cannot hold the simulator. To predict, use load(path, model=...).")
        index = _new_row_index(new)
        outcome_index = pd.MultiIndex.from_product([index, *map(range, self.event)]) if self.event else index
        rows = np.arange(len(index))
        runner = _Runner(self.simulate, self.event)
        traced = runner.trace(first_draw(draws))
        if traced is not None:
            return Forecast(_NewRow(_Family(traced, self.event)), dict(draws), rows, index, outcome_index)

        params = [dict(zip(draws, values, strict=True)) for values in zip(*draws.values(), strict=True)]
        keys = np.random.default_rng(seed).integers(2**32, size=(len(params), len(rows), 2), dtype=np.uint32)
        simulations = np.array(list(map(runner.on_host, params, keys)))
        return Forecast(_RecordedRow(), simulations, rows, index, outcome_index)


class _NewRow(eqx.Module):
    """The site of a new row under one draw of the parameters."""

    family: _Family

    def __call__(self, draw: Blocks, row: Array) -> tuple[Site, ...]:
        return (Site(self.family(draw), jnp.zeros(self.family.event)),)


class _RecordedRow(eqx.Module):
    """The site of a new row that was simulated beforehand. Each "draw" holds a simulation of every row."""

    def __call__(self, simulations: Array, row: Array) -> tuple[Site, ...]:
        event = simulations.shape[1:]
        return (Site(Simulated(_Replay(), simulations[row], event), jnp.zeros(event)),)


class _Replay(eqx.Module):
    def __call__(self, key: Array, value: Array) -> Array:
        return value


def _new_row_index(new: Any) -> pd.Index:
    """Labels for the new rows, which need only be counted, since a simulator has no predictors."""
    if isinstance(new, pd.DataFrame | pd.Series) and len(new):
        return new.index
    count: Any = len(new) if isinstance(new, list | tuple) or np.ndim(new) else new
    if not is_whole_number(count, 1):
        raise DataError(f"A Simulator predicts for a number of new rows, as in predict(1), not for {new!r}.")
    return pd.RangeIndex(int(count))
