"""Centres and scales that outliers cannot move, and fixed samples of rows to estimate them on.

A `frequency` says how many times each value is repeated.
"""

import numpy as np

NORMAL_QUARTILE = 0.6745
"""The upper quartile of a standard Normal, which is also the median of its absolute value."""

NORMAL_MAD = 1.4826
"""The reciprocal of that quartile. It turns a median absolute deviation into an estimate of a Normal sd."""


def median(values: np.ndarray, frequency: np.ndarray | None = None) -> float:
    """The median of the values."""
    if frequency is None or (frequency == 1).all():
        half = values.size // 2
        parted = np.partition(values, half)  # About one rank it takes a fifth of the time that two take.
        return float(parted[half] if values.size % 2 else np.mean([parted[:half].max(), parted[half]]))
    order = np.argsort(values)
    cumulative = np.cumsum(frequency[order])
    total = cumulative[-1]
    middle = np.searchsorted(cumulative, [(total - 1) // 2, total // 2], side="right")
    return float(values[order[middle]].mean())


def medians_by(codes: np.ndarray, values: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    """The lower median of the values that have each code. It means nothing for a code without copies."""
    copies, order = np.bincount(codes, frequency), np.lexsort((values, codes))
    return values[order[np.searchsorted(np.cumsum(frequency[order]), np.cumsum(copies) - copies / 2)]]


def mad(values: np.ndarray, frequency: np.ndarray | None = None) -> float:
    """The median absolute deviation, scaled to estimate a Normal sd. It is 0 if most values are equal."""
    return NORMAL_MAD * median(np.abs(values - median(values, frequency)), frequency)


def spread(values: np.ndarray, frequency: np.ndarray | None = None) -> float:
    """The MAD or, if most values are equal, the typical distance of the rest from them."""
    distance = np.abs(values - median(values, frequency))
    negligible = 1e-12 * distance.max()
    differs = distance > negligible
    deviation = NORMAL_MAD * median(distance, frequency)
    if deviation > negligible or not differs.any():
        return deviation
    return median(distance[differs], None if frequency is None else frequency[differs])


def representatives(frequency: np.ndarray, most: int) -> np.ndarray:
    """The rows of the expanded table, or a fixed random sample of them if there are more than `most`."""
    cumulative = np.cumsum(frequency)
    return np.searchsorted(cumulative, sampled_copies(int(cumulative[-1]), most), side="right")


def sampled_copies(total: int, most: int) -> np.ndarray:
    """All the positions below `total`, or a fixed random sample of `most` of them, in order."""
    if total <= most:
        return np.arange(total)
    return np.sort(np.random.default_rng(0).choice(total, most, replace=False))
