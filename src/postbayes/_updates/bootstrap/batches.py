"""Make draws in independent batches. Each has its own seed, so the draws do not depend on who runs it."""

import abc
from functools import partial
from typing import ClassVar

import numpy as np

from postbayes._engines.runtime.parallel import block_size, in_threads, on_workers
from postbayes._engines.runtime.progress import Tick
from postbayes._errors import FitError
from postbayes._updates.bootstrap.weighting import Weighting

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


def draw(
    solver: Solver, weighting: Weighting, count: int, rng: np.random.Generator, tick: Tick, advice: str
) -> tuple[np.ndarray, int]:
    """Exactly `count` draws, and the number of others that failed and were replaced.

    Raises:
        FitError: With the `advice`, if most draws fail.
    """
    seed, size = int(rng.integers(2**63)), solver.batch_size(weighting.factors.size)

    def solve(batch: tuple[int, int]) -> np.ndarray:
        """Takes only its number and its size, so that the solver and the rows travel to a worker once."""
        own = np.random.default_rng((seed, batch[0]))
        return solver(weighting.draw(own, batch[1]), own)

    kept: list[np.ndarray] = []
    done = failed = 0
    while done < count:
        counts = [min(size, count - first) for first in range(done, count, size)]
        threads = partial(in_threads, most=max(2, _MOST_WEIGHTS // (counts[0] * weighting.factors.size)))
        batches = list(enumerate(counts, len(kept)))
        for found in on_workers(solve, batches, otherwise=threads, is_thread_safe=solver.is_thread_safe):
            kept.append(found[np.isfinite(found).all(axis=1)])
            done, failed = done + len(kept[-1]), failed + len(found) - len(kept[-1])
            if failed > done and failed + done >= _LEAST_TRIED:
                raise FitError(f"{failed:,} of the first {failed + done:,} bootstrap draws failed. {advice}")
            tick(done / count)
    return np.concatenate(kept), failed
