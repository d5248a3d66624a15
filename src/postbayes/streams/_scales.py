"""Robust scales of a series, which outliers, ties and missing values do not upset."""

import numpy as np

from postbayes.streams._weighting import LARGEST


def usable(values: np.ndarray) -> np.ndarray:
    """The values, with NaN for those that are missing or absurdly large."""
    return np.where(np.abs(values) <= LARGEST, values, np.nan)


def spread(values: np.ndarray) -> float:
    """1.4826 times the median absolute deviation of those that are not NaN; 0 if they are all equal.

    Where over half of them tie, it is the sd that they would have if the others were all of their median size.
    """
    values = values[np.isfinite(values)]
    if not len(values):
        return 0.0
    deviations = np.abs(values - np.median(values))
    moved = deviations[deviations > 1e-12 * np.median(np.abs(values))]
    if 2 * len(moved) > len(values):
        return 1.4826 * float(np.median(deviations))
    return float(np.median(moved) * np.sqrt(len(moved) / len(values))) if len(moved) else 0.0
