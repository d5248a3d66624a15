"""Cut a model down to a batch of its rows, at a cost that does not depend on how many it has.

Regressions and networks can be cut. A NumPyro or PyMC model is a program in which nothing marks the arrays
that run over rows, so it cannot, and every step reads all its rows.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array

from postbayes._models.network.function import Net
from postbayes._models.problem import Model, Problem
from postbayes._models.regression.linear import Linear


def can_cut(model: Model) -> bool:
    """Whether `cut` works on this model."""
    return isinstance(model.function, Net | Linear)


def cut(model: Model, rows: Array) -> Model:
    """The model with the same parameters and prior, on these rows. It is for use inside compiled code."""
    whole = model.function

    def taken(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[rows], tree)

    if isinstance(whole, Net):
        return replace(model, function=replace(whole, rows=taken(whole.rows)))
    assert isinstance(whole, Linear)
    by_row = taken({"y": whole.y, "offset": whole.offset, "trials": whole.trials})
    groups = tuple(replace(each, codes=each.codes[rows], z=each.z[:, rows]) for each in whole.groups)
    return replace(model, function=replace(whole, x=whole.x[:, rows], groups=groups, **by_row))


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
