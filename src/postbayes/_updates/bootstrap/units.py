"""Count a table's independent units, its clusters or else its rows' copies, and set some aside at random."""

import numpy as np


def held_out(
    frequency: np.ndarray, cluster: np.ndarray | None, count: int, rng: np.random.Generator
) -> np.ndarray:
    """How many copies of each row lie among `count` random copies or, if there are clusters, whole clusters.

    Frequencies give the very choice that the expanded table would.
    """
    if cluster is not None:
        return frequency * np.isin(cluster, rng.choice(np.unique(cluster), count, replace=False))
    if count > 10**7:
        return rng.multivariate_hypergeometric(frequency.astype(np.int64), count).astype(float)
    copies = rng.choice(int(frequency.sum()), count, replace=False)
    rows = np.searchsorted(np.cumsum(frequency), copies, side="right")
    return np.bincount(rows, minlength=frequency.size).astype(float)


def units(frequency: np.ndarray, cluster: np.ndarray | None) -> int:
    """How many independent things the rows are."""
    return int(frequency.sum()) if cluster is None else np.unique(cluster[frequency > 0]).size
