"""Each scalar's estimates and convergence measures, a block at a time, so that the draws are never copied whole."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from postbayes._engines import convergence
from postbayes._engines.runtime.parallel import in_threads
from postbayes._models.compiled import element_names
from postbayes._models.problem import Labels

_WIDTH = 256
_FEWEST_IN_A_CHAIN = 8

Draws = Mapping[str, np.ndarray]


def estimates(draws: Draws, labels: Labels, prob: float) -> pd.DataFrame:
    """Each scalar's mean, sd and central interval."""

    def of_block(values: np.ndarray) -> np.ndarray:
        ordered = np.sort(np.ascontiguousarray(values.T), axis=1)  # Sorting is faster than selecting.
        lower, upper = np.quantile(ordered, [(1 - prob) / 2, (1 + prob) / 2], axis=1)
        # A sum of values such as 1e12 + noise loses the noise.
        origin = np.where(np.isfinite(lower), lower, 0)
        shifted = values - origin
        sd = shifted.std(axis=0, ddof=int(len(values) > 1))
        return np.column_stack([origin + shifted.mean(axis=0), sd, lower, upper])

    return _table(draws, labels, of_block, ("mean", "sd", "lower", "upper"))


def diagnostics(draws: Draws, labels: Labels, chains: int) -> pd.DataFrame:
    """Each scalar's convergence measures, for draws that form so many chains. They are NaN if those are too short."""
    columns = convergence.Convergence._fields

    def of_block(values: np.ndarray) -> np.ndarray:
        if len(values) < _FEWEST_IN_A_CHAIN * chains:
            return np.full((values.shape[1], len(columns)), np.nan)
        return np.column_stack(convergence.diagnose(values.reshape(chains, -1, values.shape[1])))

    return _table(draws, labels, of_block, columns)


def _table(
    draws: Draws, labels: Labels, summarise: Callable[[np.ndarray], np.ndarray], columns: tuple[str, ...]
) -> pd.DataFrame:
    """A line for each scalar, from a function that takes some of them shaped (draws, scalars)."""
    names: list[str] = []
    blocks: list[list[np.ndarray]] = []
    width = _WIDTH
    for name, array in draws.items():
        names += element_names(name, array.shape[1:], labels.get(name))
        matrix = array.reshape(len(array), -1)
        for start in range(0, matrix.shape[1], _WIDTH):
            if width >= _WIDTH:
                blocks.append([])
                width = 0
            blocks[-1].append(matrix[:, start : start + _WIDTH])
            width += blocks[-1][-1].shape[1]
    lines = in_threads(lambda block: summarise(np.hstack(block, dtype=float)), blocks)
    return pd.DataFrame(np.vstack([np.empty((0, len(columns))), *lines]), pd.Index(names), pd.Index(columns))
