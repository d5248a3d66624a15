"""Run the user's simulator, compiled if that is possible, and refuse what it must not return."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.freezing import Frozen, freeze
from postbayes._errors import ModelError
from postbayes._models.compiled import Blocks
from postbayes._models.distributions.implicit import Simulated
from postbayes._models.iid import Prior, function_name, values_text

_TRIAL_PARAMETERS = 16
_TRIAL_KEYS = 32
_USE_THE_KEY = (
    "Draw all its randomness from the key: with jax.random, or in NumPy with np.random.default_rng(key)."
)


class Family(eqx.Module):
    """The distribution of one observation at any parameters. `function` is None for a NumPy simulator."""

    function: Frozen | None
    event: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, params: Blocks) -> Simulated:
        return Simulated(self.function, params, self.event)


@dataclass(frozen=True)
class Runner:
    """The user's function, and the shape that its observations must have."""

    simulate: Callable[[Any, Any], Any]
    event: tuple[int, ...]

    def __str__(self) -> str:
        return f'The simulator "{function_name(self.simulate)}"'

    def family(self, example: Blocks) -> Family:
        """Trace the function at parameters like these. One that JAX cannot trace is left to `on_host`."""

        def one(key: Array, params: Blocks) -> Array:
            found = self.simulate(jax.random.wrap_key_data(key, impl="threefry2x32"), params)
            return self._shaped(jnp.asarray(found, dtype=float))

        try:
            first, second = (freeze(one, np.zeros(2, np.uint32), example) for _ in range(2))
        except ModelError:
            raise
        except Exception:  # If the fault is not just NumPy's meeting a tracer, `on_host` will meet it too.
            return Family(None, self.event)
        pairs = zip(first.constants, second.constants, strict=False)
        if first.trace != second.trace or not all(np.array_equal(*each, equal_nan=True) for each in pairs):
            raise ModelError(
                f"{self} draws from a global random generator, so once compiled it would give the same value "
                f"whatever the key. {_USE_THE_KEY}"
            )
        return Family(first, self.event)

    def on_host(self, params: Blocks, keys: np.ndarray) -> np.ndarray:
        """One observation for each key, from plain calls."""
        given = {name: np.array(each, dtype=float) for name, each in params.items()}
        for each in given.values():
            each.flags.writeable = False
        given, found = {name: each[()] for name, each in given.items()}, np.empty((len(keys), *self.event))
        try:
            with np.errstate(all="ignore"):
                for at, key in enumerate(keys):
                    found[at] = self._shaped(np.asarray(self.simulate(key, given), dtype=float))
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(
                f"{self} failed at {values_text(given)}. It is called as simulate(key, params), and in NumPy takes its "
                f"randomness from np.random.default_rng(key). {type(error).__name__}: {error}"
            ) from error
        return found

    def check(self, family: Family, prior: Prior) -> None:
        """Try the function across the prior."""
        rng = np.random.default_rng(0)
        keys = rng.integers(2**32, size=(_TRIAL_KEYS, 2), dtype=np.uint32)

        def run(params: Blocks) -> np.ndarray:
            return self.on_host(params, keys) if family.function is None else _simulate(family, params, keys)

        trials = [
            prior.example(at) for at in range(0, len(prior.draws), len(prior.draws) // _TRIAL_PARAMETERS)
        ]
        found = np.array([run(params) for params in trials])
        for at, (params, values) in enumerate(zip(trials, found, strict=True)):
            if np.isnan(values).any() or (at == 0 and np.isinf(values).any()):
                raise undefined(str(self), params)
        if (found == found[:, :1]).all():
            raise ModelError(f"{self} gives the same value whatever the key. {_USE_THE_KEY}")
        if not np.array_equal(run(trials[0]), found[0]):
            raise ModelError(f"{self} gives different values for the same key. {_USE_THE_KEY}")
        if (found == found[:1]).all():
            raise ModelError(
                f"{self} gives the same values whatever the parameters, so they cannot be learnt."
            )

    def _shaped(self, value: Any) -> Any:
        if value.shape == self.event:
            return value
        if value.size == 1 == math.prod(self.event):
            return value.reshape(self.event)
        raise ModelError(
            f"{self} returned an array of shape {value.shape}, but one row of the data has shape {self.event}. "
            "It must return one observation, not a whole data set."
        )


def undefined(simulator: str, params: Blocks) -> ModelError:
    """The error for a simulation that is not a finite number."""
    return ModelError(
        f"{simulator} returned NaN or infinity at {values_text(params)}. It must give finite numbers wherever "
        "the prior has mass: guard the step that fails, or keep the prior to the parameters' range."
    )


@compiled
def _simulate(family: Family, params: Blocks, keys: Array) -> Array:
    assert family.function is not None
    return jax.vmap(family.function, (0, None))(keys, params)
