"""The weights of the future rows: their own, or a few equal ones with the same effect.

The forward pass feels the weights mainly through the sums of their squares and cubes, which set its variance
and skewness. About 4n equal steps have the sums of infinitely many shrinking ones.
"""

import numpy as np
from scipy.special import polygamma

from postbayes._martingale.copula.recursion import local_weight, step_size
from postbayes._martingale.future import Future

_HEAVIEST = 0.95


def squares_after(number: float) -> float:
    """The sum of the squared weights of all the rows after this one."""
    return (
        float(polygamma(1, number + 1) + 9 * polygamma(1, number + 2) - 6 / (number + 1))
        if number < np.inf
        else 0
    )


def weights(future: Future) -> np.ndarray:
    """The weight of each step."""
    if future.forward:
        return step_size(future.numbers)
    first, last = squares_after(future.count), squares_after(future.end)
    count = max(1, round(16 * (first - last) / (first + last) ** 2))
    return np.full(count, np.sqrt((first - last) / count))


def local_weights(future: Future, log_near: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The weight of each step at some predictors, from each observed row's nearness and each step's row."""
    if future.forward:
        return local_weight(weights(future), log_near[rows])
    return equal_local_weight(future, log_near)[rows]


def equal_local_weight(future: Future, log_near: np.ndarray) -> np.ndarray:
    """The same for equal steps. It keeps the sum of squares even where a weight is far from linear in nearness."""
    near = np.exp(np.minimum(log_near, 100))
    first, last = (1 + squares_after(each) / 2 * (near - 1) for each in (future.count, future.end))
    return np.minimum(weights(future)[0] * near / np.sqrt(first * last), _HEAVIEST)
