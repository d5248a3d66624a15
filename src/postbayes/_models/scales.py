"""Centres and scales that outliers cannot move."""

import numpy as np

_NORMAL_MAD = 1.4826


def median(values: np.ndarray, frequency: np.ndarray | None = None) -> float:
    """The median of the values, each repeated by its frequency."""
    if frequency is None or (frequency == 1).all():
        middle = [(values.size - 1) // 2, values.size // 2]
        return float(np.partition(values, middle)[middle].mean())
    order = np.argsort(values)
    reached = np.cumsum(frequency[order])
    middle = np.searchsorted(reached, [(reached[-1] - 1) // 2, reached[-1] // 2], side="right")
    return float(values[order[middle]].mean())


def mad(values: np.ndarray, frequency: np.ndarray | None = None) -> float:
    """The median absolute deviation, scaled to estimate a Normal sd. It is 0 if most values are equal."""
    return _NORMAL_MAD * median(np.abs(values - median(values, frequency)), frequency)


def spread(values: np.ndarray, frequency: np.ndarray | None = None) -> float:
    """The MAD or, if most values are equal, the typical distance of the rest from them."""
    distance = np.abs(values - median(values, frequency))
    apart = distance > 1e-12 * distance.max()
    typical = _NORMAL_MAD * median(distance, frequency)
    if typical > 1e-12 * distance.max() or not apart.any():
        return typical
    return median(distance[apart], None if frequency is None else frequency[apart])


def representatives(frequency: np.ndarray, most: int) -> np.ndarray:
    """The rows of the expanded table, or a fixed random sample of them if there are more than `most`."""
    reached = np.cumsum(frequency)
    return np.searchsorted(reached, sampled_copies(int(reached[-1]), most), side="right")


def sampled_copies(total: int, most: int) -> np.ndarray:
    """All the positions below `total`, or a fixed random sample of `most` of them, in order."""
    if total <= most:
        return np.arange(total)
    return np.sort(np.random.default_rng(0).choice(total, most, replace=False))
