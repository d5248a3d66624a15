"""Cut a model down to a batch of its rows, at a cost that does not depend on how many it has.

Regressions and networks can be cut. A NumPyro or PyMC model is a program in which nothing marks the arrays
that run over rows, so it cannot, and every step reads all its rows.
"""

from dataclasses import dataclass, replace
from typing import Protocol, Self, runtime_checkable

import numpy as np
from jax import Array

from postbayes._models.compiled import Blocks, CompiledModel, State
from postbayes._models.problem import Problem


@runtime_checkable
class _Cuttable(Protocol):
    """The function of a compiled model that knows which of its arrays run over the rows."""

    def __call__(self, blocks: Blocks) -> State: ...

    def on_rows(self, rows: Array) -> Self: ...


def can_cut(model: CompiledModel) -> bool:
    """Whether `cut` works on this model."""
    return isinstance(model.function, _Cuttable)


def cut(model: CompiledModel, rows: Array) -> CompiledModel:
    """The model with the same parameters and prior, on these rows. It is for use inside compiled code."""
    assert isinstance(model.function, _Cuttable)
    return replace(model, function=model.function.on_rows(rows))


@dataclass(frozen=True)
class Minibatches:
    """Draws batches whose weighted loss is an unbiased estimate of the whole.

    A batch takes one row from each of `size` equal stretches of the table, with every copy of a row in its
    place. So frequencies give the very batches that the expanded table would.

    Attributes:
        size: The number of rows in a batch.
        count: The number in the expanded table.
        scale: The factor on each row's loss.
        reached: The running total of the frequencies, or None if they are all 1.
    """

    size: int
    count: int
    scale: np.ndarray
    reached: np.ndarray | None

    @classmethod
    def of(cls, problem: Problem, size: int) -> "Minibatches":
        """Minibatches of this problem's rows."""
        reached = None if (problem.frequency == 1).all() else np.cumsum(problem.frequency)
        return cls(size, problem.count, problem.scale, reached)

    def draw(self, batches: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The rows and their weights, both shaped (batches, size)."""
        stretch = self.count / self.size
        places = (np.arange(self.size) + rng.random((batches, self.size))) * stretch
        copies = np.minimum(places.astype(np.int64), self.count - 1)
        rows = copies if self.reached is None else np.searchsorted(self.reached, copies, side="right")
        return rows, self.scale[rows] * stretch
