"""Condition a Gaussian process on weighted rows, in the exact form or the sparse one, ordinarily or robustly.

Rows enter through two sums at each distinct site: the `precision`, Σ w/σ², and the `information`, Σ w y/σ². So a row
of weight 0 is simply absent, however wild its value.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import cholesky, lapack, solve_triangular
from scipy.spatial.distance import cdist

from postbayes._engines.runtime.progress import Tick

AMPLITUDE, SIGMA = -2, -1
"""Their positions in `Kernel.values`, after the lengthscales."""

MIN_NOISE = 1e-6
"""As a share of the prior sd. Below it, rounding errors in the covariance would exceed the noise."""

_WEIGHT_WIDTH = 3.0
"""The c of the robust weights, in sds of a row's prediction by the others."""

_CUTOFF = 4.0
"""Rows beyond this many sds end with weight 0. Left alone each would pull by about c²/r, which on one side of
the curve is a bias that does not shrink with more rows, while the bands do."""

_MAX_SWEEPS = 12
_SWEEP_TOLERANCE = 0.05
_JITTER = 1e-11
_CELLS_AT_ONCE = 2**20
_MAX_CELLS_CACHED = 6 * 10**7
_MATERN_RATES = {"matern12": 1.0, "matern32": 3**0.5, "matern52": 5**0.5}  # √(2ν)


@dataclass(frozen=True)
class Observations:
    """Distinct rows in sorted order, so that neither the table's order nor the way it writes copies matters.

    Attributes:
        sites: The distinct coordinates, (sites, coordinates).
        site: Each row's position among them.
        y: Each row's response.
        count: How many copies each row stands for.
    """

    sites: np.ndarray
    site: np.ndarray
    y: np.ndarray
    count: np.ndarray

    @classmethod
    def merge(cls, x: np.ndarray, y: np.ndarray, frequency: np.ndarray) -> tuple[Self, np.ndarray]:
        """The observations, and the position among them of each row that was given."""
        order = np.lexsort((y, *x.T[::-1]))
        x, y = x[order], y[order]
        opens_site = np.r_[True, (x[1:] != x[:-1]).any(axis=1)]
        opens_row = opens_site | np.r_[True, y[1:] != y[:-1]]
        position = np.empty(len(y), dtype=int)
        position[order] = np.cumsum(opens_row) - 1
        site = np.cumsum(opens_site)[opens_row] - 1
        return cls(x[opens_site], site, y[opens_row], np.bincount(position, frequency)), position

    def sum_by_site(self, values: np.ndarray | float = 1.0) -> np.ndarray:
        """Sums over all the copies at each site. By default, their number."""
        return np.bincount(self.site, self.count * values, len(self.sites))

    def take_sites(self, sites: np.ndarray) -> "Observations":
        """The rows at some of the sites, given by position."""
        sites, rows = np.sort(sites), np.isin(self.site, sites)
        site = np.searchsorted(sites, self.site[rows])
        return Observations(self.sites[sites], site, self.y[rows], self.count[rows])

    def sample(self, max_sites: int) -> "Observations":
        """The rows at a fixed random choice of sites, if there are too many."""
        if len(self.sites) <= max_sites:
            return self
        return self.take_sites(np.random.default_rng(0).choice(len(self.sites), max_sites, replace=False))

    def mask(self, is_kept: np.ndarray) -> Self:
        """The same rows, with no copies of those that are not kept."""
        return replace(self, count=self.count * is_kept)


@dataclass(frozen=True)
class Kernel:
    """The covariance function k = level + amplitude² × correlation(distance in lengthscales), and the noise.

    Attributes:
        shape: The name of the correlation function.
        owner: For each coordinate, the predictor whose lengthscale it has.
        values: A lengthscale for each predictor, the amplitude, and sigma.
        level: The prior variance of the constant.
    """

    shape: str
    owner: np.ndarray
    values: np.ndarray
    level: float

    @property
    def variance(self) -> float:
        """The prior variance of the curve at any point."""
        return self.level + self.values[AMPLITUDE] ** 2

    @property
    def noise(self) -> float:
        """The variance of the noise."""
        return self.values[SIGMA] ** 2 + MIN_NOISE**2 * self.variance

    def with_values(self, values: np.ndarray) -> Self:
        return replace(self, values=values)

    def in_lengthscales(self, x: np.ndarray) -> np.ndarray:
        return x / self.values[self.owner]

    def __call__(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The covariance between two sets of points."""
        matrix = self._correlation(cdist(self.in_lengthscales(first), self.in_lengthscales(second)))
        matrix *= self.values[AMPLITUDE] ** 2
        matrix += self.level
        return matrix

    def gradient(
        self, first: np.ndarray, second: np.ndarray, matrix: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """The gradient of Σ weights × matrix in the logs of `values`, where matrix = self(first, second).

        ∂k/∂log ℓ = (k − level) × decay × (the squared distance along the coordinates that have the lengthscale ℓ).
        """
        first, second = self.in_lengthscales(first), self.in_lengthscales(second)
        varying = (matrix - self.level) * weights
        factors = self._decay(cdist(first, second)) * varying
        by_coordinate = (
            factors.sum(axis=1) @ first**2
            + factors.sum(axis=0) @ second**2
            - 2 * np.sum(first * (factors @ second), axis=0)
        )
        return np.r_[np.bincount(self.owner, by_coordinate), 2 * varying.sum(), 0]

    def _correlation(self, distance: np.ndarray) -> np.ndarray:
        # The caps keep products of small values from becoming subnormal, which is very slow.
        if self.shape == "rbf":
            return np.exp(-0.5 * np.minimum(distance, 14) ** 2)
        s = np.minimum(_MATERN_RATES[self.shape] * distance, 100)
        if self.shape == "matern12":
            return np.exp(-s)
        return (1 + s if self.shape == "matern32" else 1 + s * (1 + s / 3)) * np.exp(-s)

    def _decay(self, distance: np.ndarray) -> np.ndarray:
        """−(d log correlation / d distance) / distance; 0 where the points coincide, as no lengthscale matters."""
        if self.shape == "rbf":
            return distance > 0
        if self.shape == "matern12":
            return np.divide(1, distance, out=np.zeros_like(distance), where=distance > 0)
        s = _MATERN_RATES[self.shape] * distance
        return (distance > 0) * (3 / (1 + s) if self.shape == "matern32" else 5 * (1 + s) / (3 + s * (3 + s)))


class Moments(NamedTuple):
    """The function's posterior at some points. Its variance is `resolved + unresolved`.

    Attributes:
        mean: The posterior mean.
        resolved: The variance that more rows would reduce.
        unresolved: The variance that the inducing points cannot express; 0 in the exact form.
    """

    mean: np.ndarray
    resolved: np.ndarray
    unresolved: np.ndarray

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Curve:
    """The posterior of the unknown function, in either form. It is all that prediction needs.

    With features φ(x) = root⁻¹ (scaling × k(points, x)), the mean is coefficients · φ, and the covariance is
    k − φᵀφ, to which the sparse form adds φᵀ (inner innerᵀ)⁻¹ φ. Both matrices are lower triangular.
    """

    kernel: Kernel
    points: np.ndarray
    scaling: np.ndarray
    root: np.ndarray
    coefficients: np.ndarray
    inner: np.ndarray | None

    def features(self, x: np.ndarray) -> np.ndarray:
        """φ, with a column for each point."""
        return _solve(self.root, self.scaling[:, None] * self.kernel(x, self.points).T)

    def moments(self, x: np.ndarray) -> Moments:
        """The mean and variance at any number of points, in bounded memory."""
        chunks = _chunks(len(x), len(self.points))
        return Moments.concatenate([self.moments_from_features(self.features(x[chunk])) for chunk in chunks])

    def moments_from_features(self, features: np.ndarray) -> Moments:
        mean = self.coefficients @ features
        remaining = np.maximum(self.kernel.variance - _squared_norms(features), 0)
        if self.inner is None:
            return Moments(mean, remaining, np.zeros_like(remaining))
        return Moments(mean, _squared_norms(_solve(self.inner, features)), remaining)

    def sample(self, x: np.ndarray, draws: int, rng: np.random.Generator) -> np.ndarray:
        """Joint draws of the function, (draws, points)."""
        features = self.features(x)
        covariance = self.kernel(x, x) - features.T @ features
        if self.inner is not None:
            resolved = _solve(self.inner, features)
            covariance += resolved.T @ resolved
        # Pivoting copes with a covariance that is singular, as that of a smooth curve is.
        factor, order, rank, _ = lapack.dpstrf(covariance, lower=True, overwrite_a=True)  # pyright: ignore
        factor = np.tril(factor[:, :rank])[np.argsort(order)]
        return self.coefficients @ features + rng.standard_normal((draws, rank)) @ factor.T


class Exact:
    """The exact form, which is O(n³) in the sites. With S² the precisions, it factorises B = I + S K S."""

    def __init__(self, kernel: Kernel, rows: Observations) -> None:
        self.kernel, self.rows = kernel, rows
        self._prior = kernel(rows.sites, rows.sites)

    def condition(self, precision: np.ndarray, information: np.ndarray) -> Curve:
        scaling = np.sqrt(precision)
        root = _cholesky(self._prior * np.outer(scaling, scaling), 1.0)
        targets = np.divide(information, scaling, out=np.zeros_like(information), where=scaling > 0)
        return Curve(self.kernel, self.rows.sites, scaling, root, _solve(root, targets), None)

    def moments_at_sites(self, curve: Curve) -> Moments:
        return curve.moments_from_features(_solve(curve.root, (self._prior * curve.scaling).T))

    def log_evidence(self) -> tuple[float, np.ndarray]:
        """The log marginal likelihood less a constant, and its gradient in the logs of the kernel's values.

        With the posterior mean m = Kα, it is log p(y | m) − αᵀm/2 − log|B|/2, and its derivative in K is
        (ααᵀ − S B⁻¹ S)/2.
        """
        kernel, rows = self.kernel, self.rows
        curve = self.condition(*_unweighted_sums(kernel, rows))
        alpha = curve.scaling * _solve(curve.root, curve.coefficients, transposed=True)
        mean, inverse = self._prior @ alpha, _inverse_from_root(curve.root)
        log_likelihood, gradient = _noise_terms(kernel, rows, mean, len(mean) - np.trace(inverse))
        derivative = np.outer(alpha, alpha) - inverse * np.outer(curve.scaling, curve.scaling)
        gradient += kernel.gradient(rows.sites, rows.sites, self._prior, derivative) / 2
        return log_likelihood - alpha @ mean / 2 - np.log(np.diag(curve.root)).sum(), gradient


class Sparse:
    """The sparse form of Titsias (2009), which is O(n m²) with m inducing points.

    It is linear regression on the features Φ = L⁻¹ k(points, sites), where L Lᵀ = k(points, points). The
    coefficients have the prior N(0, I), and the posterior precision A = I + Φ S² Φᵀ.
    """

    def __init__(self, kernel: Kernel, rows: Observations, points: np.ndarray) -> None:
        self.kernel, self.rows, self.points = kernel, rows, points
        self._root = _cholesky(kernel(points, points), _JITTER * kernel.variance)
        self._cache: dict[int, np.ndarray] = {}

    def condition(self, precision: np.ndarray, information: np.ndarray) -> Curve:
        size = len(self.points)
        gram, projected = np.zeros((size, size)), np.zeros(size)
        for sites, features in self._features():
            scaled = features * np.sqrt(precision[sites])
            gram += scaled @ scaled.T
            projected += features @ information[sites]
        inner = _cholesky(gram, 1.0)
        coefficients = _solve(inner, _solve(inner, projected), transposed=True)
        return Curve(self.kernel, self.points, np.ones(size), self._root, coefficients, inner)

    def moments_at_sites(self, curve: Curve) -> Moments:
        return Moments.concatenate([curve.moments_from_features(chunk) for _, chunk in self._features()])

    def unresolved(self) -> float:
        """The prior variance that the inducing points miss, summed over the rows, in noise variances."""
        resolved = np.concatenate([_squared_norms(features) for _, features in self._features()])
        missed = np.maximum(self.kernel.variance - resolved, 0)
        return float(self.rows.sum_by_site() @ missed / self.kernel.noise)

    def log_evidence(self) -> tuple[float, np.ndarray]:
        """The variational lower bound on `Exact.log_evidence`, and its gradient.

        With the posterior mean m = Φᵀb, it is log p(y | m) − (bᵀb + unresolved)/2 − log|A|/2.
        """
        kernel, rows, points, identity = self.kernel, self.rows, self.points, np.eye(len(self.points))
        precision, information = _unweighted_sums(kernel, rows)
        curve = self.condition(precision, information)
        assert curve.inner is not None
        b, inverse, unresolved = curve.coefficients, _inverse_from_root(curve.inner), self.unresolved()
        mean = np.concatenate([b @ features for _, features in self._features()])
        variance = len(points) - np.trace(inverse) + unresolved
        log_likelihood, gradient = _noise_terms(kernel, rows, mean, variance)

        # The kernel enters by its diagonal at the sites, then by k(points, sites), then by k(points, points).
        gradient[AMPLITUDE] -= precision.sum() * kernel.values[AMPLITUDE] ** 2
        for sites, features in self._features():
            derivative = np.outer(b, information[sites] - precision[sites] * mean[sites])
            derivative += (identity - inverse) @ (features * precision[sites])
            x, derivative = rows.sites[sites], _solve(self._root, derivative, transposed=True)
            gradient += kernel.gradient(points, x, kernel(points, x), derivative)
        derivative = np.outer(b, b) + curve.inner @ curve.inner.T - 2 * identity + inverse
        derivative = _solve(self._root, _solve(self._root, derivative, transposed=True).T, transposed=True)
        gradient -= kernel.gradient(points, points, kernel(points, points), derivative) / 2
        return log_likelihood - (b @ b + unresolved) / 2 - np.log(np.diag(curve.inner)).sum(), gradient

    def _features(self) -> Iterator[tuple[slice, np.ndarray]]:
        """The sites' features in chunks. As many are kept for the next pass as memory allows."""
        for sites in _chunks(len(self.rows.sites), len(self.points)):
            features = self._cache.get(sites.start)
            if features is None:
                features = _solve(self._root, self.kernel(self.rows.sites[sites], self.points).T)
                if sites.start * len(self.points) < _MAX_CELLS_CACHED:
                    self._cache[sites.start] = features
            yield sites, features


Form = Exact | Sparse


def choose_inducing_points(
    kernel: Kernel, rows: Observations, max_points: int, *, stop_early: bool
) -> np.ndarray:
    """Choose sites one by one, each where those before leave the most variance (a pivoted Cholesky factor).

    With `stop_early`, the choice ends once the variance left, summed over the rows, is a tenth of the noise's.
    """
    edges = rows.sites[np.r_[rows.sites.argmin(axis=0), rows.sites.argmax(axis=0)]]
    candidates = np.vstack([edges, rows.sample(max(5000, 3 * max_points)).sites])
    tolerance = 0.1 * kernel.noise / rows.count.sum() if stop_early else 0
    variance = np.full(len(candidates), kernel.variance)
    factor, chosen = np.empty((max_points, len(candidates))), []
    for step in range(max_points):
        pivot = int(variance.argmax())
        chosen.append(pivot)
        column = kernel(candidates[[pivot]], candidates)[0] - factor[:step, pivot] @ factor[:step]
        factor[step] = column / np.sqrt(variance[pivot])
        variance -= factor[step] ** 2
        if variance.mean() < tolerance or variance.max() < 10 * _JITTER * kernel.variance:
            break
    return candidates[chosen]


@dataclass(frozen=True)
class WeightedFit:
    """A posterior, with each row's weight and its prediction by the other rows.

    Attributes:
        curve: The posterior.
        at_sites: Its moments at the sites.
        weights: The factor on each row's precision.
        centre: The mean of the function at each row, with one copy of that row left out.
        variance: Its variance.
        residuals: Each row's distance from its centre, in sds of a new response.
        last_change: The most that the last sweep of a robust fit moved a centre, in sds of the function.
    """

    curve: Curve
    at_sites: Moments
    weights: np.ndarray
    centre: np.ndarray
    variance: np.ndarray
    residuals: np.ndarray
    last_change: float = 0.0

    @property
    def log_scores(self) -> np.ndarray:
        """Each row's leave-one-out log predictive density, at these weights and hyperparameters."""
        return -(self.residuals**2 + np.log(2 * np.pi * (self.variance + self.curve.kernel.noise))) / 2


def fit_ordinary(form: Form, rate: float = 1.0) -> WeightedFit:
    """The posterior that believes every row, with the likelihood raised to the power `rate`."""
    return _fit_weighted(form, np.ones(len(form.rows.y)), form.rows.y, rate)


def fit_robust(form: Form, tick: Tick | None = None) -> WeightedFit:
    """The robust posterior: smooth weights first, under which a misjudged row can win back its place, then the cut."""
    return recentre(form, recentre(form, None, tick=tick), _CUTOFF, tick=tick)


def fit_about_centres(form: Form, centre: np.ndarray, c: np.ndarray, cutoff: float = np.inf) -> WeightedFit:
    """The robust conjugate posterior (Altamirano, Briol and Knoblauch 2024) for given centres.

    A row at r = y − centre has the weight w = 1 / (1 + r²/c²), and the target y + 2σ² w r/c² in place of y. Rows
    beyond `cutoff` times c are left out.
    """
    distance = (form.rows.y - centre) / c
    weights = (np.abs(distance) <= cutoff) / (1 + distance**2)
    fit = _fit_weighted(form, weights, form.rows.y + 2 * form.kernel.noise * weights * distance / c, 1.0)
    changes = np.abs(fit.centre - centre) / np.sqrt(fit.variance + 1e-6 * form.kernel.noise)
    return replace(fit, last_change=float(changes.max()))


def recentre(
    form: Form,
    fit: WeightedFit | None,
    cutoff: float = np.inf,
    sweeps: int = _MAX_SWEEPS,
    tick: Tick | None = None,
) -> WeightedFit:
    """Take each row's centre and c from its prediction by the others, and refit, until nothing moves.

    The sweeps start from an earlier fit, or else from the prior. The paper centres on the prior mean alone, which
    discounts real signal and believes outliers near that mean.
    """
    if fit is None:
        centre, variance = np.zeros(len(form.rows.y)), np.full(len(form.rows.y), form.kernel.variance)
    else:
        centre, variance = fit.centre, fit.variance
    for sweep in range(sweeps):
        c = _WEIGHT_WIDTH * np.sqrt(variance + form.kernel.noise)
        fit = fit_about_centres(form, centre, c, cutoff / _WEIGHT_WIDTH)
        if fit.last_change < _SWEEP_TOLERANCE:
            break
        damping = 1.0 if sweep < 4 else 0.5  # Two rows that contradict each other would otherwise take turns.
        centre = centre + damping * (fit.centre - centre)
        variance = variance + damping * (fit.variance - variance)
        if tick:
            tick((sweep + 1) / sweeps)
    assert fit is not None
    return fit


def _fit_weighted(form: Form, weights: np.ndarray, targets: np.ndarray, rate: float) -> WeightedFit:
    """Condition on the targets t with the precisions τ = rate × w/σ².

    Taking a row's likelihood out of the posterior N(m, v) at its site leaves N((m − vτt) / (1 − vτ), v / (1 − vτ)).
    """
    rows, noise = form.rows, form.kernel.noise
    precision = rate * weights / noise
    curve = form.condition(rows.sum_by_site(precision), rows.sum_by_site(precision * targets))
    at_sites = form.moments_at_sites(curve)
    mean, resolved, unresolved = (moment[rows.site] for moment in at_sites)
    share_of_others = np.maximum(1 - resolved * precision, 1e-12)
    centre = (mean - resolved * precision * targets) / share_of_others
    variance = unresolved + resolved / share_of_others
    residuals = (rows.y - centre) / np.sqrt(variance + noise)
    return WeightedFit(curve, at_sites, weights, centre, variance, residuals)


def _unweighted_sums(kernel: Kernel, rows: Observations) -> tuple[np.ndarray, np.ndarray]:
    return rows.sum_by_site(1 / kernel.noise), rows.sum_by_site(rows.y / kernel.noise)


def _noise_terms(
    kernel: Kernel, rows: Observations, mean: np.ndarray, variance: float
) -> tuple[float, np.ndarray]:
    """The log likelihood at the posterior mean, and the log evidence's gradient through the noise.

    `variance` is the posterior variance summed over the rows, in noise variances.
    """
    misfit, count = rows.count @ (rows.y - mean[rows.site]) ** 2 / kernel.noise, rows.count.sum()
    gradient = np.zeros(len(kernel.values))
    shares_of_noise = (kernel.values[[AMPLITUDE, SIGMA]] * [MIN_NOISE, 1]) ** 2 / kernel.noise
    gradient[[AMPLITUDE, SIGMA]] = (misfit + variance - count) * shares_of_noise
    return -(misfit + count * np.log(kernel.noise)) / 2, gradient


def _chunks(count: int, width: int) -> list[slice]:
    """Slices of `count` points, each small enough for a matrix with `width` entries a point."""
    step = max(256, _CELLS_AT_ONCE // width)
    return [slice(start, start + step) for start in range(0, count, step)]


def _cholesky(matrix: np.ndarray, added: float) -> np.ndarray:
    """The lower Cholesky factor of matrix + added × I, in place."""
    matrix[np.diag_indices(len(matrix))] += added
    return cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)


def _solve(root: np.ndarray, right: np.ndarray, *, transposed: bool = False) -> np.ndarray:
    return solve_triangular(root, right, trans=int(transposed), lower=True, check_finite=False)


def _inverse_from_root(root: np.ndarray) -> np.ndarray:
    lower = lapack.dpotri(root, lower=True)[0]  # pyright: ignore[reportAttributeAccessIssue]
    return lower + np.tril(lower, -1).T


def _squared_norms(columns: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", columns, columns)
