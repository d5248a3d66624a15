"""Evaluate a model on a batch of its rows, at a cost that does not depend on how many it has.

Regressions and networks allow this. A NumPyro or PyMC model is a program in which nothing marks the arrays
that run over rows, so it does not, and every step reads all its rows.
"""

from dataclasses import dataclass, replace
from typing import Protocol, Self, runtime_checkable

import numpy as np
from jax import Array

from postbayes._models.compiled import Blocks, CompiledModel, State
from postbayes._models.problem import Problem


@runtime_checkable
class _TakesRows(Protocol):
    """The function of a compiled model that knows which of its arrays run over the rows."""

    def __call__(self, blocks: Blocks) -> State: ...

    def on_rows(self, rows: Array) -> Self: ...


def can_take_rows(model: CompiledModel) -> bool:
    """Whether `take_rows` works on this model."""
    return isinstance(model.function, _TakesRows)


def take_rows(model: CompiledModel, rows: Array) -> CompiledModel:
    """The model with the same parameters and prior, on these rows. It is for use inside compiled code."""
    assert isinstance(model.function, _TakesRows)
    return replace(model, function=model.function.on_rows(rows))


@dataclass(frozen=True)
class Minibatches:
    """A source of batches whose weighted loss is an unbiased estimate of the whole.

    A batch takes one row from each of `size` equal strata of the table, with every copy of a row in its
    place. So frequencies give the very batches that the expanded table would.

    Attributes:
        size: The number of rows in a batch.
        count: The number in the expanded table.
        scale: The factor on each row's loss.
        cumulative_frequency: The running total of the frequencies, or None if they are all 1.
    """

    size: int
    count: int
    scale: np.ndarray
    cumulative_frequency: np.ndarray | None

    @classmethod
    def of(cls, problem: Problem, size: int) -> Self:
        """The minibatches of a problem's rows."""
        cumulative_frequency = None if (problem.frequency == 1).all() else np.cumsum(problem.frequency)
        return cls(size, problem.count, problem.scale, cumulative_frequency)

    def draw(self, batches: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draw the rows and their weights, both shaped (batches, size)."""
        stratum_size = self.count / self.size
        positions = (np.arange(self.size) + rng.random((batches, self.size))) * stratum_size
        rows = np.minimum(positions.astype(np.int64), self.count - 1)
        if self.cumulative_frequency is not None:  # From rows of the expanded table to the table's own.
            rows = np.searchsorted(self.cumulative_frequency, rows, side="right")
        return rows, self.scale[rows] * stratum_size
