"""A weighted statistic of the user's, as a solver."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from postbayes._errors import ModelError
from postbayes._updates.bootstrap.bare import Estimator
from postbayes._updates.bootstrap.batches import Solver

Function = Callable[[Any, np.ndarray], Any]


def estimator(function: Function, table: pd.DataFrame, typical: np.ndarray) -> Estimator:
    """Try the statistic under typical weights, and learn the names and shapes of what it gives."""
    data = _as_given(table)
    first = _values(function, data, typical)
    if not first or not all(each.size and np.isfinite(each).all() for each in first.values()):
        raise ModelError(f"The statistic must give finite numbers, but under even weights it gave {first}.")
    solver = _Statistic(function, data, {name: each.shape for name, each in first.items()})
    return Estimator(solver, solver.by_name)


@dataclass(frozen=True)
class _Statistic(Solver):
    function: Function
    data: Any
    shapes: dict[str, tuple[int, ...]]
    engine: ClassVar[str] = "the weighted statistic"
    is_thread_safe: ClassVar[bool] = False

    def batch_size(self, rows: int) -> int:
        return min(64, super().batch_size(rows))

    def __call__(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        draws = []
        for own in weights:
            values = _values(self.function, self.data, own)
            if (shapes := {name: each.shape for name, each in values.items()}) != self.shapes:
                raise ModelError(f"The statistic gave the shapes {self.shapes}, and then {shapes}.")
            draws.append(np.concatenate([values[name].ravel() for name in self.shapes]))
        return np.array(draws)

    def by_name(self, draws: np.ndarray) -> dict[str, np.ndarray]:
        """Cut the draws into the statistic's parts."""
        parts = np.split(draws, np.cumsum([math.prod(shape) for shape in self.shapes.values()])[:-1], axis=1)
        return {
            name: np.array(each.reshape(len(draws), *shape))
            for (name, shape), each in zip(self.shapes.items(), parts, strict=True)
        }


def _as_given(table: pd.DataFrame) -> Any:
    """One column as a vector, the columns of a matrix as that matrix, and anything else as the table."""
    if table.shape[1] == 1:
        data = np.array(table.iloc[:, 0])
    elif list(table) == [f"y{at}" for at in range(table.shape[1])]:
        data = np.array(table)
    else:
        return table
    data.flags.writeable = False
    return data


def _values(function: Function, data: Any, weights: np.ndarray) -> dict[str, np.ndarray]:
    """The statistic's parts by name. It gets its own view of a table, to which it may add columns."""
    name = getattr(function, "__name__", "")
    try:
        with np.errstate(all="ignore"):
            found = function(
                data.copy(deep=False) if isinstance(data, pd.DataFrame) else data, weights / weights.sum()
            )
        if not isinstance(found, Mapping | pd.Series):
            found = {name if name.isidentifier() else "statistic": found}
        return {str(key): np.array(each, dtype=float) for key, each in found.items()}
    except Exception as error:
        kind = (
            f"a table with the columns {list(data)}"
            if hasattr(data, "columns")
            else f"an array of shape {data.shape}"
        )
        raise ModelError(
            f"statistic(data, weights) failed, given {kind}. It should return a number, an array or a dict of "
            f"those, and NaN for a draw that fails. {type(error).__name__}: {error}"
        ) from error
