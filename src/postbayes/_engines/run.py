"""The settings and the shared state of one fit."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from postbayes._engines.runtime.progress import Progress
from postbayes._engines.runtime.record import Record


@dataclass(frozen=True)
class Run:
    """How one fit is to be carried out.

    Attributes:
        draws: How many draws to return in all.
        engine: The engine that the user asked for, or `auto`.
        enough: The effective sample size below which to warn.
    """

    draws: int
    engine: str
    rng: np.random.Generator
    progress: Progress
    record: Record
    enough: int = 400

    @classmethod
    def quiet(cls, draws: int, seed: int = 0, engine: str = "auto") -> Self:
        """A run for work behind the scenes, which shows no progress and whose record nobody reads."""
        return cls(draws, engine, np.random.default_rng(seed), Progress(False), Record())
