"""Give Student's tails to the draws of each parameter whose variance has few degrees of freedom.

A calibrated posterior is sampled at the width of a Normal that has Student's 95% interval. That is too wide at 50% and
too narrow at 99%. So each such parameter's draws are then moved to Student's quantiles, which leaves their order, their
mean and that interval as they were. The other parameters follow by their regression on it.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from postbayes._objective.small_samples import student_factor

FEW_DF = 50
"""With more, a Normal's 50% and 99% intervals are within 2% of Student's."""

_LAST_EXACT = 2.6
"""This Normal score lies just past the 99% interval."""

_MAX_MOVE = 3.0
"""Further out, no draw is moved by more than so many sds, or than at that score. So means and sds stay finite."""

_SWEEPS = 3


@dataclass(frozen=True)
class StudentTails:
    """The parameters that are to have Student's tails.

    Attributes:
        parameters: A row for each, which gives it as a linear function of the model's vector.
        variances: What the posterior variance of each would be under a flat prior.
        df: The degrees of freedom of each.
    """

    parameters: np.ndarray
    variances: np.ndarray
    df: np.ndarray

    def apply(self, theta: np.ndarray, *, keeps_shape: bool = True) -> np.ndarray:
        """The draws with those tails. Unless they keep their own shape, they get Student's throughout."""
        mean = theta.mean(axis=0)
        centred = theta - mean
        values = centred @ self.parameters.T
        sds = np.ptp(np.quantile(values, [0.025, 0.975], axis=0), axis=0) / (2 * ndtri(0.975))
        if not sds.all():
            return theta

        # The rows give only a share of a posterior's precision, and the prior's share is known exactly.
        share = np.minimum(sds**2 / (0.9 * self.variances), 1)
        normal = np.outer(sds, ndtri((np.arange(len(theta)) + 0.5) / len(theta)))
        targets = (np.sort(values, axis=0).T if keeps_shape else normal) + sds[:, None] * _moves(
            self.df / share**2, len(theta)
        )
        regressions = values.T @ centred / np.sum(values**2, axis=0)[:, None]

        # Each move upsets the others a little, so they are repeated. The fewest degrees of freedom come last.
        sweeps = _SWEEPS if 1 < self.df.size <= 50 else 1
        for index in np.tile(np.argsort(-self.df), sweeps):
            current = centred @ self.parameters[index]
            order = np.argsort(current)
            current[order] = targets[index] - current[order]
            centred += np.outer(current, regressions[index])
        return mean + centred


def _moves(df: np.ndarray, count: int) -> np.ndarray:
    """How many sds take each of `count` ordered Normal draws to Student's quantile, for each of these df."""
    z = ndtri((np.arange(count) + 0.5) / count)
    grid = np.append(np.linspace(0, _LAST_EXACT, 53), np.linspace(2.7, 5, 24))
    moves = stdtrit(df[:, None], ndtr(grid)) / np.sqrt(student_factor(df))[:, None] - grid
    limits = np.maximum(moves[:, grid <= _LAST_EXACT][:, -1:], _MAX_MOVE)
    return np.array([np.sign(z) * np.interp(np.abs(z), grid, row) for row in np.minimum(moves, limits)])
