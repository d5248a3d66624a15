"""The log density that an engine is given, and the sample that it gives back."""

import abc
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._engines.runtime.progress import Tick

CHAINS = 4


class Target(eqx.Module):
    """An unnormalised log density on a flat vector. Its leaves are data, so new values compile nothing."""

    @abc.abstractmethod
    def __call__(self, theta: Array) -> Array:
        """The log density at one point."""

    @property
    @abc.abstractmethod
    def cost(self) -> int:
        """Roughly how many terms one evaluation sums; it sizes the batches."""


@dataclass(frozen=True)
class Sample:
    """An engine's draws, shaped (chain, draw, coordinate), with its name, its diagnostics and its warnings."""

    theta: np.ndarray
    engine: str
    statistics: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


@singledispatch
def log_densities(target: Target, points: np.ndarray, tick: Tick | None = None) -> np.ndarray:
    """The log density at many points, in blocks that fit the cache; -inf where it is undefined."""
    at_once = max(block_size(target.cost, 2**16, 256), block_size(target.cost, 2**22, 32))
    per_call = max(at_once, block_size(target.cost, 2**23, 2048))

    def of_block(block: tuple[np.ndarray, np.ndarray]) -> Array:
        block_points, positions = block
        return _log_densities(target, block_points, np.array(1 + np.ptp(positions) // at_once), at_once)

    values = in_blocks(of_block, (points, np.arange(len(points))), per_call, tick)
    return np.where(np.isnan(values), -np.inf, values)


@compiled
def _log_densities(target: Target, points: Array, needed: Array, at_once: int) -> Array:
    """The log densities of the first `needed` batches of points. The rest only fill the block up."""
    batches = points.reshape(-1, at_once, points.shape[1])

    def fill(batch: Array, values: Array) -> Array:
        return values.at[batch].set(jax.vmap(target)(batches[batch]))

    return jax.lax.fori_loop(0, needed, fill, jnp.zeros(batches.shape[:2])).ravel()
