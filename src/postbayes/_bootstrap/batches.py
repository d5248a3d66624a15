"""Make draws in independent batches. Each has its own seed, so the draws do not depend on who runs it."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from postbayes._bootstrap.weighting import Weighting
from postbayes._errors import FitError
from postbayes._runtime.executors import on_workers
from postbayes._runtime.parallel import block_size, in_threads
from postbayes._runtime.progress import Tick

_LEAST_TRIED = 64
_MOST_WEIGHTS = 2**24
"""No more are held at once, however many cores there are."""


class Solver(abc.ABC):
    """Turns each row of weights into one draw.

    Attributes:
        engine: Its name in the result.
        is_thread_safe: False if it calls a function of the user's.
    """

    engine: ClassVar[str]
    is_thread_safe: ClassVar[bool] = True

    @abc.abstractmethod
    def __call__(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A row of numbers for each row of weights, with NaN where it failed."""

    def batch_size(self, rows: int) -> int:
        """How many draws to take at once."""
        return block_size(rows, 2**21, 512)


@dataclass(frozen=True)
class Batch:
    """All that is needed to make some draws."""

    solver: Solver
    weighting: Weighting
    seed: tuple[int, int]
    count: int


def solve(batch: Batch) -> np.ndarray:
    """The batch's draws, with NaN in those that failed."""
    rng = np.random.default_rng(batch.seed)
    return batch.solver(batch.weighting.draw(rng, batch.count), rng)


def draw(
    solver: Solver, weighting: Weighting, count: int, rng: np.random.Generator, tick: Tick, advice: str
) -> tuple[np.ndarray, int]:
    """Exactly `count` draws, and the number of others that failed and were replaced.

    Raises:
        FitError: With the `advice`, if most draws fail.
    """
    seed, size = int(rng.integers(2**63)), solver.batch_size(weighting.factors.size)
    kept: list[np.ndarray] = []
    done = failed = 0
    while done < count:
        counts = [min(size, count - first) for first in range(done, count, size)]
        batches = [Batch(solver, weighting, (seed, len(kept) + at), each) for at, each in enumerate(counts)]
        for found in _solved(batches):
            kept.append(found[np.isfinite(found).all(axis=1)])
            done, failed = done + len(kept[-1]), failed + len(found) - len(kept[-1])
            if failed > done and failed + done >= _LEAST_TRIED:
                raise FitError(f"{failed:,} of the first {failed + done:,} bootstrap draws failed. {advice}")
            tick(done / count)
    return np.concatenate(kept), failed


def _solved(batches: list[Batch]) -> Iterator[np.ndarray]:
    first = batches[0]
    threads = max(2, _MOST_WEIGHTS // (first.count * first.weighting.factors.size))
    return on_workers(  # The solver and its rows travel once, and not with every batch.
        lambda own: solve(replace(first, seed=own[0], count=own[1])),
        [(each.seed, each.count) for each in batches],
        otherwise=partial(in_threads, most=threads),
        is_thread_safe=first.solver.is_thread_safe,
    )
