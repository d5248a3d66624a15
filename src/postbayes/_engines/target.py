"""What an engine is given, and what it gives back."""

import abc
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any

import equinox as eqx
import jax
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
    """An engine's draws, shaped (chain, draw, coordinate), with what it saw and what it doubts."""

    theta: np.ndarray
    engine: str
    statistics: dict[str, Any] = field(default_factory=dict)
    doubts: tuple[str, ...] = ()


@singledispatch
def log_densities(target: Target, points: np.ndarray, tick: Tick | None = None) -> np.ndarray:
    """The log density at many points, in blocks that fit the cache; -inf where it is undefined."""
    inner = max(block_size(target.cost, 2**16, 256), block_size(target.cost, 2**22, 32))
    outer = max(inner, block_size(target.cost, 2**23, 2048))
    values = in_blocks(lambda block: _log_densities(target, block, inner), points, outer, tick)
    return np.where(np.isnan(values), -np.inf, values)


@compiled
def _log_densities(target: Target, points: Array, batch: int) -> Array:
    return jax.lax.map(jax.vmap(target), points.reshape(-1, batch, points.shape[1])).ravel()
