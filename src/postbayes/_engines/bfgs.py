"""BFGS, for a batch of functions at once. It needs only gradients.

The line search asks only for the weak Wolfe conditions, so it goes on across kinks, where SciPy's strong ones
stall (Lewis and Overton 2013). As in `newton`, functions are maximised and every array has the batch first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Evaluate = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Takes the positions of the functions that are still being searched and their points; gives values and gradients."""

_LONGEST_FIRST_MOVE = 6.0
_MAX_TRIALS = 30


class Maxima(NamedTuple):
    """Where each search ended, and its value there, which is -inf if it was not finite at the start."""

    point: np.ndarray
    value: np.ndarray
    has_converged: np.ndarray


def maximise(
    evaluate: Evaluate,
    starts: np.ndarray,
    *,
    smooth: bool,
    last_step: float = 1e-3,
    atol: float = 1e-9,
    rtol: float = 0.0,
) -> Maxima:
    """Maximise each function from its start. The first step is the gradient, so it is best to whiten the functions.

    Args:
        evaluate: Gives the values and gradients.
        starts: Shaped (functions, coordinates).
        smooth: If so, a search ends on a short step. At a kink steps are short anyway, so otherwise it ends once
            a step promises no more than `atol + rtol * abs(value)`.
        last_step: The length below which a step is short.
        atol: The absolute tolerance on that gain.
        rtol: The relative one.
    """
    count, size = starts.shape
    value, gradient = evaluate(np.arange(count), starts)
    maxima = Maxima(starts.copy(), np.where(np.isfinite(value), value, -np.inf), np.zeros(count, dtype=bool))
    max_rounds = 60 + 4 * size if smooth else 400 + 80 * size
    with np.errstate(all="ignore"):
        searches = _Searches.start(starts, value, gradient).take(np.isfinite(value + gradient.sum(axis=1)))
        for rounds in range(max_rounds):
            if smooth:
                has_converged = np.vecdot(searches.step, searches.step) < last_step**2
            else:
                # The last digits can take very long where many kinks meet, so the tolerance grows in the end.
                slack = 1e3 ** max(0, 2 * rounds / max_rounds - 1)
                tolerance = slack * (atol + rtol * np.abs(searches.value))
                has_converged = np.vecdot(searches.gradient, searches.step) <= tolerance
            is_over = has_converged | (searches.trials >= _MAX_TRIALS)
            if is_over.any():
                if not smooth:  # A line search that has bracketed no better point is at a kink.
                    has_converged |= searches.too_long < np.inf
                maxima.has_converged[searches.position[is_over]] = has_converged[is_over]
                searches.write(maxima, is_over, take_last_step=smooth)
                searches = searches.take(~is_over)
            if not searches.position.size:
                return maxima
            searches.try_moves(evaluate)
    searches.write(maxima, slice(None), take_last_step=False)
    return maxima


@dataclass
class _Searches:
    """The searches that are still going. Each seeks a `step_size` between `too_short` and `too_long`."""

    position: np.ndarray
    point: np.ndarray
    value: np.ndarray
    gradient: np.ndarray
    inverse_curvature: np.ndarray
    step: np.ndarray
    step_size: np.ndarray
    too_short: np.ndarray
    too_long: np.ndarray
    trials: np.ndarray

    @classmethod
    def start(cls, point: np.ndarray, value: np.ndarray, gradient: np.ndarray) -> "_Searches":
        count, size = point.shape
        identity = np.tile(np.eye(size), (count, 1, 1))
        too_short, too_long, trials = np.zeros(count), np.full(count, np.inf), np.zeros(count)
        line_search = _first_step_size(point, gradient), too_short, too_long, trials
        return cls(np.arange(count), point, value, gradient, identity, gradient, *line_search)

    def take(self, which: np.ndarray) -> "_Searches":
        return _Searches(*(array[which] for array in vars(self).values()))

    def write(self, maxima: Maxima, which: np.ndarray | slice, *, take_last_step: bool) -> None:
        """Record where these searches ended. The last short step is trusted only if no trial of it has failed."""
        last_step = np.where(take_last_step & (self.trials[which, None] == 0), self.step[which], 0)
        maxima.point[self.position[which]] = self.point[which] + last_step
        last_gain = np.vecdot(self.gradient[which], last_step) / 2
        maxima.value[self.position[which]] = self.value[which] + last_gain

    def try_moves(self, evaluate: Evaluate) -> None:
        """Make each move that meets the weak Wolfe conditions, and bisect or double the other step sizes."""
        move = self.step_size[:, None] * self.step
        trial = self.point + move
        value, gradient = evaluate(self.position, trial)
        predicted = np.vecdot(self.gradient, move)
        has_gained = value - self.value >= 1e-4 * predicted - 1e-14 * np.abs(self.value)
        has_gained &= np.isfinite(value + gradient.sum(axis=1))
        is_accepted = has_gained & (np.vecdot(gradient, move) <= 0.9 * predicted)

        accepted = slice(None)  # A slice copies nothing.
        if not is_accepted.all():
            accepted = np.flatnonzero(is_accepted)
            self.too_short = np.where(has_gained, self.step_size, self.too_short)
            self.too_long = np.where(has_gained, self.too_long, self.step_size)
            midpoint = (self.too_short + self.too_long) / 2
            self.step_size = np.where(self.too_long < np.inf, midpoint, 2 * self.step_size)
            self.trials += 1
            if not accepted.size:
                return

        trial, gradient = trial[accepted], gradient[accepted]
        fall = self.gradient[accepted] - gradient
        inverse = _bfgs_update(self.inverse_curvature[accepted], move[accepted], fall)
        step = np.einsum("bij,bj->bi", inverse, gradient)
        self.point[accepted], self.value[accepted], self.gradient[accepted] = trial, value[accepted], gradient
        self.inverse_curvature[accepted], self.step[accepted] = inverse, step
        self.step_size[accepted] = _first_step_size(trial, step)
        self.too_short[accepted], self.too_long[accepted], self.trials[accepted] = 0, np.inf, 0


def _bfgs_update(inverse: np.ndarray, s: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The inverse curvatures H after the moves s, over which the gradients fell by y.

    With ρ = 1 / sᵀy, it is (I − ρ s yᵀ) H (I − ρ y sᵀ) + ρ s sᵀ = H + u sᵀ + s uᵀ,
    where u = ρ (s (1 + ρ yᵀHy) / 2 − Hy).
    """
    rho = 1 / np.vecdot(s, y)[:, None]
    h_y = np.einsum("bij,bj->bi", inverse, y)
    u = rho * (s * (1 + rho * np.vecdot(y, h_y)[:, None]) / 2 - h_y)
    outer = np.einsum("bi,bj->bij", u, s)
    return inverse + (outer + outer.mT)


def _first_step_size(point: np.ndarray, step: np.ndarray) -> np.ndarray:
    """1, unless the whole step is so long that it might leap out of the basin."""
    longest = _LONGEST_FIRST_MOVE + np.sqrt(np.vecdot(point, point))
    return longest / np.maximum(np.sqrt(np.vecdot(step, step)), longest)
