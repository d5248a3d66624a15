"""BFGS on many functions at once. It needs only gradients, and copes with kinks (Lewis and Overton 2013)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Evaluate = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Takes the numbers of some functions and a point for each, and gives their heights and slopes."""

_SHORT_STEP = 1e-3
_SLIGHT_GAIN = 1e-9
_FIRST_REACH = 6.0
_MOST_TRIALS = 30


@dataclass(frozen=True)
class Ascents:
    """Where each climb ended, its height there, and whether it ended for having converged."""

    z: np.ndarray
    log_density: np.ndarray
    has_converged: np.ndarray


def ascend(evaluate: Evaluate, starts: np.ndarray, *, smooth: bool) -> Ascents:
    """Maximise each function from its start.

    The coordinates should make the curvature roughly the identity, so that the first step is Newton's.

    Args:
        evaluate: It is asked only about the functions whose climb is still going.
        starts: Shaped (functions, coordinates).
        smooth: If so, a climb ends on a short step. At a kink steps are short anyway, and it ends when
            nothing more can be gained.
    """
    count, size = starts.shape
    height, slope = evaluate(np.arange(count), starts)
    ends = Ascents(starts.copy(), np.where(np.isfinite(height), height, -np.inf), np.zeros(count, dtype=bool))
    climbs = _Climbs.begun(starts, height, slope)
    climbs.keep(np.isfinite(height + slope.sum(axis=1)))
    most = 60 + 4 * size if smooth else 400 + 80 * size
    for taken in range(most):
        if smooth:
            arrived = _dot(climbs.step, climbs.step) < _SHORT_STEP**2
        else:
            # The last digits can take very long where many kinks meet, so patience wanes.
            arrived = _dot(climbs.slope, climbs.step) < _SLIGHT_GAIN * 1e3 ** max(0, 2 * taken / most - 1)
        stalled = climbs.trials >= _MOST_TRIALS
        if (over := arrived | stalled).any():
            climbs.report(ends, over, take_step=smooth)
            ends.has_converged[climbs.number[over]] = (arrived | (climbs.high < np.inf) & (not smooth))[over]
            climbs.keep(~over)
        if not climbs.number.size:
            break
        move = climbs.length[:, None] * climbs.step
        with np.errstate(all="ignore"):
            climbs.advance(move, *evaluate(climbs.number, climbs.z + move))
    climbs.report(ends, np.ones(climbs.number.size, dtype=bool), take_step=False)
    return ends


@dataclass
class _Climbs:
    """The climbs that are still going. Each searches along `step` for a `length` between `low` and `high`."""

    number: np.ndarray
    z: np.ndarray
    log_density: np.ndarray
    slope: np.ndarray
    inverse: np.ndarray
    step: np.ndarray
    length: np.ndarray
    low: np.ndarray
    high: np.ndarray
    trials: np.ndarray

    @classmethod
    def begun(cls, z: np.ndarray, height: np.ndarray, slope: np.ndarray) -> "_Climbs":
        count, size = z.shape
        search = (_first_length(z, slope), np.zeros(count), np.full(count, np.inf), np.zeros(count))
        return cls(np.arange(count), z, height, slope, np.tile(np.eye(size), (count, 1, 1)), slope, *search)

    def keep(self, which: np.ndarray) -> None:
        vars(self).update({name: each[which] for name, each in vars(self).items()})

    def report(self, ends: Ascents, which: np.ndarray, *, take_step: bool) -> None:
        """Write these climbs down, after the last short step if there is one to trust."""
        last = self.step[which] * (take_step & (self.trials[which] == 0))[:, None]
        ends.z[self.number[which]] = self.z[which] + last
        ends.log_density[self.number[which]] = self.log_density[which] + _dot(self.slope[which], last) / 2

    def advance(self, move: np.ndarray, height: np.ndarray, slope: np.ndarray) -> None:
        """Take each move that meets the weak Wolfe conditions, and narrow the search of the rest."""
        promised = _dot(self.slope, move)
        is_higher = height - self.log_density >= 1e-4 * promised - 1e-14 * np.abs(self.log_density)
        is_higher &= np.isfinite(height + slope.sum(axis=1))
        taken = is_higher & (_dot(slope, move) <= 0.9 * promised)

        turn = np.where(taken[:, None], self.slope - slope, 0)
        share = np.where(taken, 1 / _dot(move, turn), 0)[:, None]
        pulled = np.einsum("bij,bj->bi", self.inverse, turn)
        half = share * (move * (1 + share * _dot(turn, pulled)[:, None]) / 2 - pulled)
        change = np.einsum("bi,bj->bij", half, move)
        self.inverse += change + change.mT

        self.z = np.where(taken[:, None], self.z + move, self.z)
        self.log_density = np.where(taken, height, self.log_density)
        self.slope = np.where(taken[:, None], slope, self.slope)
        self.step = np.einsum("bij,bj->bi", self.inverse, self.slope)
        self.low = np.where(taken, 0, np.where(is_higher, self.length, self.low))
        self.high = np.where(taken, np.inf, np.where(is_higher, self.high, self.length))
        searched = np.where(self.high < np.inf, (self.low + self.high) / 2, 2 * self.length)
        self.length = np.where(taken, _first_length(self.z, self.step), searched)
        self.trials = np.where(taken, 0, self.trials + 1)


def _first_length(z: np.ndarray, step: np.ndarray) -> np.ndarray:
    """The whole step, unless it is so long that it might leap out of the basin."""
    with np.errstate(all="ignore"):
        reach = _FIRST_REACH + np.sqrt(_dot(z, z))
        return reach / np.maximum(np.sqrt(_dot(step, step)), reach)


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("bi,bi->b", first, second)
