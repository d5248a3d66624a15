"""The exact and the sparse form: each conditions a kernel on weighted rows, and gives the evidence for it.

Rows enter through two sums at each site: `precision`, of 1 / noise variance, and `pull`, of target / noise
variance. So a row of weight 0 is simply absent, however wild its value.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import cholesky, lapack

from postbayes._models.process.curve import Curve, Moments, chunks, solved, squares
from postbayes._models.process.kernel import AMPLITUDE, LEAST_NOISE, SIGMA, Kernel
from postbayes._models.process.observations import Observations

_JITTER = 1e-11
_MOST_CELLS_KEPT = 6 * 10**7


class Exact:
    """O(n³) in the number of sites."""

    def __init__(self, kernel: Kernel, rows: Observations) -> None:
        self.kernel, self.rows = kernel, rows
        self._prior = kernel(rows.sites, rows.sites)

    def given(self, precision: np.ndarray, pull: np.ndarray) -> Curve:
        """The posterior."""
        scaling = np.sqrt(precision)
        root = _root(self._prior * np.outer(scaling, scaling), 1.0)
        targets = np.divide(pull, scaling, out=np.zeros_like(pull), where=scaling > 0)
        return Curve(self.kernel, self.rows.sites, scaling, root, solved(root, targets), None)

    def at_sites(self, curve: Curve) -> Moments:
        """The moments of a curve that `given` made."""
        return curve.moments_of(solved(curve.root, (self._prior * curve.scaling).T))

    def evidence(self) -> tuple[float, np.ndarray]:
        """The log marginal likelihood less a constant, and its gradient in the logs of the kernel's values."""
        kernel, rows = self.kernel, self.rows
        curve = self.given(*_plain_sums(kernel, rows))
        alpha = curve.scaling * solved(curve.root, curve.coefficients, transposed=True)
        mean, inverse = self._prior @ alpha, _inverse(curve.root)
        value, gradient = _noise_terms(kernel, rows, mean, len(mean) - np.trace(inverse))
        slope = np.outer(alpha, alpha) - inverse * np.outer(curve.scaling, curve.scaling)
        gradient += kernel.pull_back(rows.sites, rows.sites, self._prior, slope) / 2
        return value - alpha @ mean / 2 - np.log(np.diag(curve.root)).sum(), gradient


class Sparse:
    """O(n m²) with m inducing points, as in Titsias (2009)."""

    def __init__(self, kernel: Kernel, rows: Observations, points: np.ndarray) -> None:
        self.kernel, self.rows, self.points = kernel, rows, points
        self._root = _root(kernel(points, points), _JITTER * kernel.variance)
        self._kept: dict[int, np.ndarray] = {}

    def given(self, precision: np.ndarray, pull: np.ndarray) -> Curve:
        """The posterior."""
        size = len(self.points)
        information, total = np.zeros((size, size)), np.zeros(size)
        for sites, features in self._features():
            scaled = features * np.sqrt(precision[sites])
            information += scaled @ scaled.T
            total += features @ pull[sites]
        inner = _root(information, 1.0)
        coefficients = solved(inner, solved(inner, total), transposed=True)
        return Curve(self.kernel, self.points, np.ones(size), self._root, coefficients, inner)

    def at_sites(self, curve: Curve) -> Moments:
        """The moments of a curve that `given` made."""
        return Moments.joined([curve.moments_of(features) for _, features in self._features()])

    def unresolved(self) -> float:
        """The prior variance that the inducing points miss, summed over the rows, in noise variances."""
        missed = np.concatenate([self.kernel.variance - squares(each) for _, each in self._features()])
        return float(self.rows.by_site(1.0) @ np.maximum(missed, 0) / self.kernel.noise)

    def evidence(self) -> tuple[float, np.ndarray]:
        """The variational lower bound on `Exact.evidence`, and its gradient."""
        kernel, rows, points, identity = self.kernel, self.rows, self.points, np.eye(len(self.points))
        precision, pull = _plain_sums(kernel, rows)
        curve = self.given(precision, pull)
        assert curve.inner is not None
        weights, inverse, missed = curve.coefficients, _inverse(curve.inner), self.unresolved()
        mean = np.concatenate([weights @ features for _, features in self._features()])
        value, gradient = _noise_terms(kernel, rows, mean, len(points) - np.trace(inverse) + missed)

        gradient[AMPLITUDE] -= precision.sum() * kernel.values[AMPLITUDE] ** 2
        for sites, features in self._features():
            slope = np.outer(weights, pull[sites] - precision[sites] * mean[sites])
            slope += (identity - inverse) @ (features * precision[sites])
            x = rows.sites[sites]
            gradient += kernel.pull_back(
                points, x, kernel(points, x), solved(self._root, slope, transposed=True)
            )
        slope = np.outer(weights, weights) + curve.inner @ curve.inner.T - 2 * identity + inverse
        slope = solved(self._root, solved(self._root, slope, transposed=True).T, transposed=True)
        gradient -= kernel.pull_back(points, points, kernel(points, points), slope) / 2
        return value - (weights @ weights + missed) / 2 - np.log(np.diag(curve.inner)).sum(), gradient

    def _features(self) -> Iterator[tuple[slice, np.ndarray]]:
        """The sites' features in chunks. As many are kept for the next pass as memory allows."""
        for sites in chunks(len(self.rows.sites), len(self.points)):
            features = self._kept.get(sites.start)
            if features is None:
                features = solved(self._root, self.kernel(self.rows.sites[sites], self.points).T)
                if sites.start * len(self.points) < _MOST_CELLS_KEPT:
                    self._kept[sites.start] = features
            yield sites, features


Form = Exact | Sparse


def inducing_points(kernel: Kernel, rows: Observations, most: int, *, stop_early: bool) -> np.ndarray:
    """Choose sites one by one, each where those before leave the most variance (a pivoted Cholesky factor).

    With `stop_early`, it ends once the variance left, summed over the rows, is a tenth of the noise variance.
    """
    edges = rows.sites[np.r_[rows.sites.argmin(axis=0), rows.sites.argmax(axis=0)]]
    candidates = np.vstack([edges, rows.sample(max(5000, 3 * most)).sites])
    enough = 0.1 * kernel.noise / rows.count.sum() * stop_early
    left = np.full(len(candidates), kernel.variance)
    factor, chosen = np.empty((most, len(candidates))), []
    for step in range(most):
        chosen.append(best := int(left.argmax()))
        column = kernel(candidates[[best]], candidates)[0] - factor[:step, best] @ factor[:step]
        factor[step] = column / np.sqrt(left[best])
        left -= factor[step] ** 2
        if left.mean() < enough or left.max() < 10 * _JITTER * kernel.variance:
            break
    return candidates[chosen]


def _plain_sums(kernel: Kernel, rows: Observations) -> tuple[np.ndarray, np.ndarray]:
    return rows.by_site(1 / kernel.noise), rows.by_site(rows.y / kernel.noise)


def _noise_terms(
    kernel: Kernel, rows: Observations, mean: np.ndarray, spent: float
) -> tuple[float, np.ndarray]:
    """The log likelihood at the posterior mean, and the evidence's gradient through the noise.

    `spent` is the posterior variance summed over the rows, in noise variances.
    """
    misfit, count = rows.count @ (rows.y - mean[rows.site]) ** 2 / kernel.noise, rows.count.sum()
    gradient = np.zeros(len(kernel.values))
    shares = (kernel.values[[AMPLITUDE, SIGMA]] * [LEAST_NOISE, 1]) ** 2 / kernel.noise
    gradient[[AMPLITUDE, SIGMA]] = (misfit + spent - count) * shares
    return -(misfit + count * np.log(kernel.noise)) / 2, gradient


def _root(matrix: np.ndarray, added: float) -> np.ndarray:
    """The Cholesky factor of matrix + added × I, in place."""
    matrix[np.diag_indices(len(matrix))] += added
    return cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)


def _inverse(root: np.ndarray) -> np.ndarray:
    lower = lapack.dpotri(root, lower=True)[0]  # pyright: ignore[reportAttributeAccessIssue]
    return lower + np.tril(lower, -1).T
