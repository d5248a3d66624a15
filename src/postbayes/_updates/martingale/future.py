"""Which unseen rows are simulated, and how the draws are shared among threads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from postbayes._engines.runtime.parallel import in_threads
from postbayes._engines.runtime.progress import Progress, Tick
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError, plural

SIMULATED_PER_ROW = 50
"""The default horizon of a step-by-step simulation, for each observed row. It gives 98% of the variance."""

_MOST_STEPS = 10**6
_ENOUGH = 0.95


@dataclass(frozen=True)
class Future:
    """The rows after the observed ones.

    Attributes:
        count: How many were observed.
        horizon: How many follow; None for infinitely many.
        forward: Whether to simulate them one by one. The horizon is then finite.
    """

    count: int
    horizon: int | None
    forward: bool

    @classmethod
    def of(cls, count: int, horizon: int | None, *, forward: bool) -> "Future":
        """The future that the user asked for."""
        if forward and (horizon := horizon or SIMULATED_PER_ROW * count) > _MOST_STEPS:
            raise ModelError(
                f"A forward simulation takes at most {_MOST_STEPS:,} steps, and this one would take {horizon:,}. "
                "Give a shorter horizon, or use a built-in rule without forward=True."
            )
        return cls(count, horizon, forward)

    @property
    def end(self) -> float:
        """The number of the last row."""
        return np.inf if self.horizon is None else self.count + self.horizon

    @property
    def numbers(self) -> np.ndarray:
        """The number of each future row, counting the observed ones from 1."""
        return np.arange(self.count + 1.0, self.end + 1)

    def report(self, record: Record, shortcut: str) -> None:
        """Name the engine, and say how much of the variance a finite horizon leaves out."""
        record.choose(engine="forward simulation" if self.forward else shortcut, horizon=self.horizon)
        if self.horizon is None:
            record.assess("horizon", 1, "pass", "The horizon is infinite, so no variance is left out.")
            return
        share = self.horizon / self.end
        text = (
            f"A horizon of {plural(self.horizon, 'row')} after {self.count:,} gives about {share:.0%} of the "
            "variance of an infinite one."
        )
        if share >= _ENOUGH:
            record.assess("horizon", share, "pass", text)
            return
        text += f" Unless the population has just {self.end:,} rows, these intervals are too narrow."
        record.assess("horizon", share, "warn" if self.forward else "note", text)
        (record.warn if self.forward else record.note)(text)


def over_draws(
    simulate: Callable[[np.random.Generator, np.ndarray], Any],
    seed: int,
    draws: int,
    size: int,
    tick: Tick | None = None,
) -> Any:
    """Join `simulate(rng, batch)` over batches of `size` draws' numbers, the last filled up with repeats.

    Each has its own stream, so a later call meets the same draws.
    """
    if tick is None:
        with Progress(None) as progress:
            return over_draws(simulate, seed, draws, size, progress.stage("Simulating"))

    def run(start: int) -> Any:
        return simulate(np.random.default_rng([seed, start]), np.minimum(start + np.arange(size), draws - 1))

    starts, batches = range(0, draws, size), []
    for batch in in_threads(run, starts):
        batches.append(batch)
        tick(len(batches) / len(starts))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:draws], *batches)


def batch_size(draws: int, numbers_each: float, most: int = 250) -> int:
    """How many draws to simulate at once, if each takes so many numbers."""
    return int(np.clip(2**21 // numbers_each, 1, min(most, draws)))


def new_seed(rng: np.random.Generator) -> int:
    """A seed to keep with the fit, from which its draws can be made again."""
    return int(rng.integers(2**63))


def future_rows(rng: np.random.Generator, count: int, size: int, steps: int) -> np.ndarray:
    """For each draw, the observed rows that lend their predictors to the future ones: a Pólya urn."""
    copies = rng.multinomial(steps, rng.dirichlet(np.ones(count), size))
    rows = np.repeat(np.tile(np.arange(count), size), copies.ravel())
    return rng.permuted(rows.reshape(size, steps), axis=1)
