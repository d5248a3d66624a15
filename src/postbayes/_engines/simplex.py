"""Minimise Σ wᵢ ρ(yᵢ − xᵢβ) exactly for many weight vectors at once, where ρ is the check loss.

It is a linear programme, whose solution fits as many rows exactly as there are coefficients. The simplex
method swaps one of those rows at a time, passing any number of kinks in a step (Barrodale and Roberts 1973).
Rows far from the unweighted fit keep their sign, so they enter as one sum, which is verified afterwards
(Portnoy and Koenker 1997).
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

_JITTER = 1e-9


@dataclass(frozen=True)
class Programme:
    """The rows, and the solution under typical weights from which all others start.

    Attributes:
        x: The design, with orthonormal columns under the typical weights.
        back: Maps its coefficients to those of the original design.
        y: The response.
        shaken: The response with its ties broken, on which the rows to fit exactly are chosen.
        level: The quantile.
        nearest: The rows in order of distance from the typical solution, those that it fits exactly first.
        is_above: Whether each row lies above it.
    """

    x: np.ndarray
    back: np.ndarray
    y: np.ndarray
    shaken: np.ndarray
    level: float
    nearest: np.ndarray
    is_above: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, level: float, typical: np.ndarray) -> "Programme | None":
        """Solve it under the typical weights. None if the columns are collinear or there is no solution."""
        size, gram = x.shape[1], x.T * typical @ x
        norms = np.sqrt(np.diag(gram))
        if not norms.all() or np.linalg.eigvalsh(gram / np.outer(norms, norms))[0] < 1e-12:
            return None
        back = np.linalg.inv(np.linalg.cholesky(gram)).T
        x, sizes = x @ back, np.abs(y)
        usual = np.median(sizes[sizes > 1e-12 * sizes.max()]) if sizes.any() else 1.0
        shaken = y + _JITTER * (usual + sizes) * np.random.default_rng(0).uniform(-1, 1, y.size)

        promising = x.T * ((typical > 0) / (usual + sizes))
        first = scipy.linalg.qr(promising, mode="r", pivoting=True)[-1][:size]
        basis, is_solved = _pivot(x, shaken, level, typical[None], np.zeros((1, size)), first)
        if not is_solved[0]:
            return None
        residuals = shaken - x @ _through(x, shaken, basis)[0]
        distance = np.abs(residuals) / np.maximum(np.linalg.norm(x, axis=1), 1e-300)
        distance[basis[0]] = -1
        return cls(x, back, y, shaken, level, np.argsort(distance, kind="stable"), residuals > 0)

    def solve(self, weights: np.ndarray) -> np.ndarray:
        """The minimiser for each row of weights; NaN where there is none."""
        rows, size = self.x.shape
        found, left = np.full((len(weights), size), np.nan), np.arange(len(weights))
        window = int(8 * np.sqrt(self.level * (1 - self.level) * rows * size)) + 16 * size
        while left.size:
            near, own = self.nearest[:window], weights[left]
            signs = self.level - 1.0 + self.is_above
            signs[near] = 0
            pull = own * signs @ self.x
            basis, is_solved = _pivot(
                self.x[near], self.shaken[near], self.level, own[:, near], pull, np.arange(size)
            )
            if window < rows:
                crossed = (
                    _through(self.x, self.shaken, near[basis]) @ self.x.T < self.shaken
                ) != self.is_above
                crossed[:, near] = False
                is_solved &= ~crossed.any(axis=1)
            found[left[is_solved]] = _through(self.x, self.y, near[basis[is_solved]]) @ self.back.T
            left, window = left[~is_solved & (window < rows)], 4 * window
        return found


def _through(x: np.ndarray, y: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """The coefficients that fit each set of rows exactly."""
    return np.linalg.solve(x[basis], y[basis][..., None])[..., 0]


def _pivot(
    x: np.ndarray, y: np.ndarray, level: float, weights: np.ndarray, pull: np.ndarray, first: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that each solution fits exactly, and whether it was reached.

    `pull` is minus the slope of the loss of any rows that were left out.
    """
    count, size = pull.shape
    found, is_solved = np.tile(first, (count, 1)), np.zeros(count, dtype=bool)
    going, rounding = np.arange(count), 1e-12 * weights.sum(axis=1)
    for _ in range(200 + 100 * size):
        basis, own, each = found[going], weights[going], np.arange(going.size)
        inverse = np.linalg.inv(x[basis])
        residuals = y - np.einsum("bij,bj->bi", inverse, y[basis]) @ x.T
        signed = own * (level - (residuals < 0))
        signed[each[:, None], basis] = residuals[each[:, None], basis] = 0

        # An edge frees one fitted row, which then lies below the fit or above it.
        lift = np.einsum("bi,bij->bj", signed @ x + pull[going], inverse)
        freed = np.take_along_axis(own, basis, axis=1)
        slopes = np.concatenate([(1 - level) * freed - lift, level * freed + lift], axis=1)
        slopes[slopes > -rounding[going, None]] = 0
        edge = np.argmin(slopes / np.tile(np.linalg.norm(inverse, axis=1), 2), axis=1)
        slope, leaving = slopes[each, edge], edge % size
        is_solved[going] = slope == 0

        falls = np.flatnonzero(slope < 0)
        direction = inverse[falls, :, leaving[falls]] * np.where(edge[falls] < size, 1, -1)[:, None]
        needed = -slope[falls] - rounding[going[falls]] / 2
        entering, is_bounded = _turning_rows(residuals[falls], direction @ x.T, own[falls], needed)
        going, leaving = going[falls][is_bounded], leaving[falls][is_bounded]
        found[going, leaving] = entering[is_bounded]
        if not going.size:
            break
    return found, is_solved


def _turning_rows(
    residuals: np.ndarray, speeds: np.ndarray, weights: np.ndarray, needed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The row along each edge at whose kink the slope has risen by what is needed, and whether there is one."""
    with np.errstate(all="ignore"):
        times = residuals / speeds
    is_ahead = (times > 0) & (times < np.inf)
    order = np.argsort(np.abs(times), axis=1)
    rises = np.cumsum(np.take_along_axis(weights * np.abs(speeds) * is_ahead, order, axis=1), axis=1)
    has_turned = rises >= needed[:, None]
    return order[np.arange(len(order)), np.argmax(has_turned, axis=1)], has_turned[:, -1]
