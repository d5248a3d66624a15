"""The weights of the future rows: their own, or a few equal ones with the same effect.

The forward pass feels the weights mainly through the sums of their squares and cubes, which set its variance
and skewness. About 4n equal steps have the sums of infinitely many shrinking ones.
"""

import numpy as np
from scipy.special import polygamma

from postbayes._updates.martingale.copula.recursion import local_weight, step_size
from postbayes._updates.martingale.future import Future
from postbayes._updates.martingale.gaussian import log_copula

_HEAVIEST = 0.95
_FINEST = 6
_FINE_ROWS = 1800


def squares_after(number: float) -> float:
    """The sum of the squared weights of all the rows after this one."""
    return (
        float(polygamma(1, number + 1) + 9 * polygamma(1, number + 2) - 6 / (number + 1))
        if number < np.inf
        else 0
    )


def fineness(x: np.ndarray, rho_x: np.ndarray) -> int:
    """How many times more equal steps to take for these predictors.

    Where rows lie apart, the response at one of them is decided by the future rows that copy it. 4n steps miss a
    row one time in five, which would leave out a fifth of the variance there.
    """
    own = log_copula(x, x, rho_x).sum(axis=1)
    return int(np.clip(_FINE_ROWS // len(x), 1, _FINEST)) if np.mean(own > np.log(2 * len(x))) > 0.05 else 1


def weights(future: Future, fineness: int = 1) -> np.ndarray:
    """The weight of each step."""
    if future.forward:
        return step_size(future.numbers)
    first, last = squares_after(future.count), squares_after(future.end)
    count = int(np.clip(round(16 * fineness * (first - last) / (first + last) ** 2), 1, future.horizon))
    return np.full(count, np.sqrt((first - last) / count))


def local_weights(future: Future, fineness: int, log_near: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The weight of each step at some predictors, from each observed row's nearness and each step's row."""
    if future.forward:
        return local_weight(weights(future), log_near[rows])
    return equal_local_weight(future, fineness, log_near)[rows]


def equal_local_weight(future: Future, fineness: int, log_near: np.ndarray) -> np.ndarray:
    """The same for equal steps. It keeps the sum of squares even where a weight is far from linear in nearness."""
    near = np.exp(np.minimum(log_near, 100))
    first, last = (1 + squares_after(each) / 2 * (near - 1) for each in (future.count, future.end))
    return np.minimum(weights(future, fineness)[0] * near / np.sqrt(first * last), _HEAVIEST)
