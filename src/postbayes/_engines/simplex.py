"""Minimise Σ wᵢ ρ(yᵢ − xᵢβ) exactly for many weight vectors at once, where ρ is the check loss.

It is a linear programme, whose solution fits as many rows exactly as there are coefficients. Those rows are the
*basis*. The simplex method swaps one of them at a time, passing any number of kinks in a step (Barrodale and
Roberts 1973). Rows far from the unweighted fit keep their sign, so they enter as one sum, which is verified
afterwards (Portnoy and Koenker 1997).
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
        root: Maps its coefficients to those of the original design.
        y: The response.
        jittered_y: The response with its ties broken, on which the basis is chosen.
        level: The quantile.
        nearest: The rows in order of distance from the typical solution, with its basis first.
        is_above: Whether each row lies above the typical solution.
    """

    x: np.ndarray
    root: np.ndarray
    y: np.ndarray
    jittered_y: np.ndarray
    level: float
    nearest: np.ndarray
    is_above: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, level: float, typical: np.ndarray) -> "Programme | None":
        """Solve the programme under the typical weights. None if the columns are collinear or it has no solution."""
        size, gram = x.shape[1], x.T * typical @ x
        norms = np.sqrt(np.diag(gram))
        if not norms.all() or np.linalg.eigvalsh(gram / np.outer(norms, norms))[0] < 1e-12:
            return None
        root = np.linalg.inv(np.linalg.cholesky(gram)).T
        x, abs_y = x @ root, np.abs(y)
        usual_y = np.median(abs_y[abs_y > 1e-12 * abs_y.max()]) if abs_y.any() else 1.0
        jittered_y = y + _JITTER * (usual_y + abs_y) * np.random.default_rng(0).uniform(-1, 1, y.size)

        # Pivoting picks a well-conditioned first basis, and prefers rows whose response is not extreme.
        candidates = x.T * ((typical > 0) / (usual_y + abs_y))
        first_basis = scipy.linalg.qr(candidates, mode="r", pivoting=True)[-1][:size]
        basis, is_solved = _simplex(x, jittered_y, level, typical[None], np.zeros((1, size)), first_basis)
        if not is_solved[0]:
            return None
        residuals = jittered_y - x @ _interpolate(x, jittered_y, basis)[0]
        distance = np.abs(residuals) / np.maximum(np.linalg.norm(x, axis=1), 1e-300)
        distance[basis[0]] = -1
        return cls(x, root, y, jittered_y, level, np.argsort(distance, kind="stable"), residuals > 0)

    def solve(self, weights: np.ndarray) -> np.ndarray:
        """The minimiser for each row of weights; NaN where there is none.

        Only a window of the nearest rows may change sign. Where another row does, the window is widened.
        """
        rows, size = self.x.shape
        minimisers, unsolved = np.full((len(weights), size), np.nan), np.arange(len(weights))
        window = int(8 * np.sqrt(self.level * (1 - self.level) * rows * size)) + 16 * size
        while unsolved.size:
            near, row_weights = self.nearest[:window], weights[unsolved]
            far_signs = self.level - 1.0 + self.is_above
            far_signs[near] = 0
            far_score = row_weights * far_signs @ self.x
            basis, is_solved = _simplex(
                self.x[near],
                self.jittered_y[near],
                self.level,
                row_weights[:, near],
                far_score,
                np.arange(size),
            )
            if window < rows:
                fitted = _interpolate(self.x, self.jittered_y, near[basis]) @ self.x.T
                has_crossed = (fitted < self.jittered_y) != self.is_above
                has_crossed[:, near] = False
                is_solved &= ~has_crossed.any(axis=1)
            coefficients = _interpolate(self.x, self.y, near[basis[is_solved]])
            minimisers[unsolved[is_solved]] = coefficients @ self.root.T
            unsolved, window = unsolved[~is_solved & (window < rows)], 4 * window
        return minimisers


def _interpolate(x: np.ndarray, y: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """The coefficients that fit each basis exactly."""
    return np.linalg.solve(x[basis], y[basis][..., None])[..., 0]


def _simplex(
    x: np.ndarray, y: np.ndarray, level: float, weights: np.ndarray, far_score: np.ndarray, start: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The optimal basis under each row of weights, and whether it was reached from the basis `start`.

    `far_score` is minus the gradient of the loss of any rows that were left out.
    """
    count, size = far_score.shape
    bases, is_solved = np.tile(start, (count, 1)), np.zeros(count, dtype=bool)
    active, rounding = np.arange(count), 1e-12 * weights.sum(axis=1)
    for _ in range(200 + 100 * size):
        basis, row_weights, batch = bases[active], weights[active], np.arange(active.size)
        inverse = np.linalg.inv(x[basis])
        residuals = y - np.einsum("bij,bj->bi", inverse, y[basis]) @ x.T
        signed_weights = row_weights * (level - (residuals < 0))
        signed_weights[batch[:, None], basis] = residuals[batch[:, None], basis] = 0

        # An edge frees one row j of the basis B, which then lies below the fit or above it. With the other rows'
        # score s, the loss's slope along those two edges is (1 − level) wⱼ − (s B⁻¹)ⱼ and level wⱼ + (s B⁻¹)ⱼ.
        score = np.einsum("bi,bij->bj", signed_weights @ x + far_score[active], inverse)
        basis_weights = np.take_along_axis(row_weights, basis, axis=1)
        slopes = np.concatenate([(1 - level) * basis_weights - score, level * basis_weights + score], axis=1)
        slopes[slopes > -rounding[active, None]] = 0
        steepest = np.argmin(slopes / np.tile(np.linalg.norm(inverse, axis=1), 2), axis=1)
        slope, leaving = slopes[batch, steepest], steepest % size
        is_solved[active] = slope == 0

        falling = np.flatnonzero(slope < 0)
        active, leaving = active[falling], leaving[falling]
        direction = inverse[falling, :, leaving] * np.where(steepest[falling] < size, 1, -1)[:, None]
        rise = -slope[falling] - rounding[active] / 2
        entering, is_bounded = _entering_rows(residuals[falling], direction @ x.T, row_weights[falling], rise)
        active = active[is_bounded]
        bases[active, leaving[is_bounded]] = entering[is_bounded]
        if not active.size:
            break
    return bases, is_solved


def _entering_rows(
    residuals: np.ndarray, speeds: np.ndarray, weights: np.ndarray, rise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The row along each edge at whose kink the slope has risen by `rise`, and whether there is such a row."""
    with np.errstate(all="ignore"):
        times = residuals / speeds
    is_ahead = (times > 0) & (times < np.inf)
    order = np.argsort(np.abs(times), axis=1)
    rises = np.cumsum(np.take_along_axis(weights * np.abs(speeds) * is_ahead, order, axis=1), axis=1)
    has_risen = rises >= rise[:, None]
    return order[np.arange(len(order)), np.argmax(has_risen, axis=1)], has_risen[:, -1]
