"""Climb to the modes of a log density, and measure their curvature."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, singledispatch

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import lapack

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.target import Target

MOST_COORDINATES = 600
"""Beyond this, Hessians cost more than they save, and no mode is sought."""

_FEW_COORDINATES = 32
_SINGULAR = 1e-11
_SAME_PEAK = 1.5
"""Within so many standard deviations of a peak, nothing is worth calling another."""


@dataclass(frozen=True)
class Mode:
    """Where a climb ended.

    Attributes:
        theta: The point.
        log_density: The log density there.
        curvature: Minus the Hessian there.
        drift: The step still asked for, or None if the climb converged. It points to infinity when the
            supremum is not attained.
    """

    theta: np.ndarray
    log_density: float
    curvature: np.ndarray
    drift: np.ndarray | None = None

    @cached_property
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return _equilibrated(self.curvature)

    @property
    def is_maximum(self) -> bool:
        """Whether the climb converged, and the density falls away in every direction."""
        return self.drift is None and not self.flat_coordinates().size

    def flat_coordinates(self) -> np.ndarray:
        """The coordinates that take part in a direction along which the density does not fall."""
        _, values, vectors = self._spectrum
        return np.flatnonzero((vectors[:, values < _SINGULAR] ** 2).sum(axis=1) > 1e-3)

    @cached_property
    def root(self) -> np.ndarray:
        """A matrix R with R Rᵀ the inverse curvature: `theta + R z` whitens a peak."""
        scale, values, vectors = self._spectrum
        # The symmetric root is unique, so rounding cannot turn it and change seeded draws.
        return scale[:, None] * (vectors / np.sqrt(values)) @ vectors.T

    @property
    def log_mass(self) -> float:
        """Laplace's estimate of the log mass under a peak."""
        return self.log_density + np.linalg.slogdet(self.root)[1] + self.theta.size * np.log(2 * np.pi) / 2

    def distance(self, theta: np.ndarray) -> np.ndarray:
        """How many standard deviations away points lie."""
        offset = theta - self.theta
        return np.sqrt(np.abs(np.sum(offset @ self.curvature * offset, axis=-1)))


@singledispatch
def derivatives(target: Target, theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The log density, its gradient and minus its Hessian; the first is -inf if any is not finite."""
    height, slope, curvature = _derivatives(target, theta)
    with np.errstate(all="ignore"):
        finite = np.isfinite(height + slope.sum() + curvature.sum())
    return float(height) if finite else -np.inf, slope, curvature


def find_mode(target: Target, start: np.ndarray, *, steps: int = 100, known: Iterable[Mode] = ()) -> Mode:
    """Newton's method with a line search, kept to cautious steps where the density is not concave.

    It stops early on entering the top of a `known` peak, and returns that peak.
    """
    theta, step = start, np.full_like(start, np.inf)
    height, slope, curvature = derivatives(target, theta)
    if height == -np.inf:
        return Mode(theta, height, np.eye(theta.size), step)
    for _ in range(steps):
        for peak in known:
            if peak.distance(theta) < _SAME_PEAK:
                return peak
        step = _newton_step(slope, curvature)
        if _is_small(step, theta, 1e-7):
            break
        gain = slope @ step
        rounding = 1e-13 * abs(height)
        length = min(1.0, (10 + np.abs(theta).max()) * 10 / np.abs(step).max())
        for _ in range(40):
            trial = derivatives(target, theta + length * step)
            if trial[0] - height >= 0.1 * length * gain - rounding:
                break
            length *= 0.4
        else:
            break
        theta = theta + length * step
        has_stalled = length < 1 and trial[0] - height <= rounding
        height, slope, curvature = trial
        if has_stalled or length * gain <= rounding:
            break
    has_converged = _is_small(step, theta, 1e-4) or _is_lost_in_rounding(target, theta, step, curvature)
    return Mode(theta, height, curvature, None if has_converged else step)


def find_kinked_mode(target: Target, start: np.ndarray) -> Mode:
    """Climb a piecewise-smooth density, whose Hessian says nothing.

    BFGS copes with kinks. The curvature is then that of secants about one standard deviation long.
    """

    def descent(theta: np.ndarray) -> tuple[float, np.ndarray]:
        height, slope, _ = derivatives(target, theta)
        return -height, -slope

    theta, root = _bfgs(descent, start), 0.1 * np.eye(start.size)
    for _ in range(8):
        secants = np.array([descent(theta + arm)[1] - descent(theta - arm)[1] for arm in root.T]) @ root / 2
        values, vectors = np.linalg.eigh(np.nan_to_num(secants + secants.T) / 2)
        root = root @ (vectors / np.sqrt(np.clip(values, 1 / 25, 1e4))) @ vectors.T
    inverse = np.linalg.inv(root)
    unbounded = values.min() < 1e-3  # pyright: ignore[reportPossiblyUnboundVariable]
    return Mode(theta, -descent(theta)[0], inverse.T @ inverse, root[:, 0] if unbounded else None)


def peaks(target: Target, starts: Iterable[np.ndarray], *, known: Iterable[Mode] = ()) -> list[Mode]:
    """The `known` peaks, followed by the other distinct ones reached from these starts."""
    found = list(known)
    for start in starts:
        mode = find_mode(target, start, known=found)
        if mode.is_maximum and all(peak.distance(mode.theta) >= _SAME_PEAK for peak in found):
            found.append(mode)
    return found


@compiled
def _derivatives(target: Target, theta: Array) -> tuple[Array, Array, Array]:
    def along(direction: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        return jax.jvp(jax.value_and_grad(target), (theta,), (direction,))

    (height, slope), (_, hessian) = jax.vmap(along, out_axes=(None, 0))(jnp.eye(theta.size))
    return height, slope, -hessian


def _bfgs(descent: Callable[[np.ndarray], tuple[float, np.ndarray]], theta: np.ndarray) -> np.ndarray:
    """Minimise with weak Wolfe steps, which go on where SciPy's strong ones stall (Lewis and Overton 2013)."""
    value, slope = descent(theta)
    inverse = np.eye(theta.size) / (np.linalg.norm(slope) + 1e-300)
    for _ in range(100 + 20 * theta.size):
        step, low, high, length = -inverse @ slope, 0.0, np.inf, 1.0
        if not -(slope @ step) > 1e-11 * abs(value):
            break
        for _ in range(30):
            trial, trial_slope = descent(theta + length * step)
            if not trial < value + 1e-4 * length * (slope @ step):
                high = length
            elif trial_slope @ step < 0.9 * (slope @ step):
                low = length
            else:
                break
            length = 2 * length if high == np.inf else (low + high) / 2
        else:
            break
        moved, turned = length * step, trial_slope - slope
        left = np.eye(theta.size) - np.outer(moved, turned) / (moved @ turned)
        inverse = left @ inverse @ left.T + np.outer(moved, moved) / (moved @ turned)
        theta, value, slope = theta + moved, trial, trial_slope
    return theta


def _equilibrated(curvature: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The scaling to a unit diagonal, and the eigenvalues and vectors after it, which have no units."""
    diagonal = np.abs(np.diag(curvature))
    scale = 1 / np.sqrt(np.maximum(diagonal, 1e-30 * diagonal.max() + 1e-290))
    values, vectors = np.linalg.eigh(scale[:, None] * curvature * scale)
    return scale, values, vectors


def _newton_step(slope: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    if slope.size > _FEW_COORDINATES and (step := _firm_step(slope, curvature)) is not None:
        return step
    scale, values, vectors = _equilibrated(curvature)
    floor = _SINGULAR if values[0] > -_SINGULAR else min(0.1, -values[0])
    with np.errstate(over="ignore"):
        step = scale * (vectors @ (vectors.T @ (scale * slope) / np.maximum(np.abs(values), floor)))
    return np.clip(step, -1e100, 1e100)


def _firm_step(slope: np.ndarray, curvature: np.ndarray) -> np.ndarray | None:
    """Newton's step by Cholesky's method, at a tenth of the cost of eigenvalues; None unless clearly concave."""
    factor, step, fault = lapack.dposv(curvature, slope)  # pyright: ignore[reportAttributeAccessIssue]
    is_firm = not fault and (np.diag(factor) ** 2 > 1e-6 * np.diag(curvature)).all()
    return step if is_firm and np.abs(step).max() < 1e100 else None


def _is_lost_in_rounding(target: Target, theta: np.ndarray, step: np.ndarray, curvature: np.ndarray) -> bool:
    """Whether a climb stalled at a peak, because the density cannot resolve the short step that is left.

    Beyond a peak the gradient turns back as the curvature says. On the way to infinity it never does.
    """
    if not _is_small(step, theta, 0.03):
        return False
    probe = step * 0.3 / np.abs(step / (1 + np.abs(theta))).max()
    height, gradient, _ = derivatives(target, theta + probe)
    return bool(height > -np.inf and -(gradient @ probe) > probe @ curvature @ probe / 4 > 0)


def _is_small(step: np.ndarray, theta: np.ndarray, tolerance: float) -> bool:
    return bool(np.all(np.abs(step) <= tolerance * (1 + np.abs(theta))))
