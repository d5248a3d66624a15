"""Find the modes of a log density, and measure their curvature."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, singledispatch

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines import bfgs, newton
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.target import Target

MAX_COORDINATES = 600
"""Beyond this, Hessians cost more than they save, and no mode is sought."""

_SAME_MODE = 1.5
"""Within so many standard deviations of a mode, no point is worth calling another."""


@dataclass(frozen=True)
class Mode:
    """Where a search for a mode ended.

    Attributes:
        theta: The point.
        log_density: The log density there.
        curvature: Minus the Hessian there.
        drift: The step still asked for, or None if the search converged. It points to infinity when the
            supremum is not attained.
    """

    theta: np.ndarray
    log_density: float
    curvature: np.ndarray
    drift: np.ndarray | None = None

    @cached_property
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return newton.equilibrate(self.curvature)

    @property
    def is_maximum(self) -> bool:
        """Whether the search converged, and the density falls away in every direction."""
        return self.drift is None and not self.flat_coordinates().size

    def flat_coordinates(self) -> np.ndarray:
        """The coordinates that take part in a direction along which the density does not fall."""
        _, eigenvalues, eigenvectors = self._spectrum
        return np.flatnonzero((eigenvectors[:, eigenvalues < newton.SINGULAR] ** 2).sum(axis=1) > 1e-3)

    @cached_property
    def root(self) -> np.ndarray:
        """A matrix R with R Rᵀ the inverse curvature, so that `theta + R z` whitens the density about the mode."""
        scale, eigenvalues, eigenvectors = self._spectrum
        # The symmetric root is unique, so rounding cannot turn it and change seeded draws.
        return scale[:, None] * (eigenvectors / np.sqrt(eigenvalues)) @ eigenvectors.T

    @property
    def log_mass(self) -> float:
        """Laplace's estimate of the log mass about the mode."""
        return self.log_density + np.linalg.slogdet(self.root)[1] + self.theta.size * np.log(2 * np.pi) / 2

    def distance(self, theta: np.ndarray) -> np.ndarray:
        """How many standard deviations from the mode these points lie."""
        offset = theta - self.theta
        return np.sqrt(np.abs(np.sum(offset @ self.curvature * offset, axis=-1)))


@singledispatch
def derivatives(target: Target, theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The log density, its gradient and minus its Hessian; the first is -inf if any is not finite."""
    log_density, gradient, curvature = _derivatives(target, theta)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(log_density + gradient.sum() + curvature.sum())
    return float(log_density) if is_finite else -np.inf, gradient, curvature


def differentiate_twice(function: Callable[[Array], Array], point: Array) -> tuple[Array, Array, Array]:
    """A function's value, its gradient and minus its Hessian, for use in compiled code. It is traced only once."""

    def along(direction: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        return jax.jvp(jax.value_and_grad(function), (point,), (direction,))

    (value, gradient), (_, hessian) = jax.vmap(along, out_axes=(None, 0))(jnp.eye(point.size))
    return value, gradient, -hessian


@compiled
def _derivatives(target: Target, theta: Array) -> tuple[Array, Array, Array]:
    return differentiate_twice(target, theta)


def find_mode(
    target: Target, start: np.ndarray, *, steps: int = 100, known: Sequence[Mode] = (), min_gain: float = 0.0
) -> Mode:
    """Search for a mode by Newton's method.

    Args:
        target: The log density. It is reached only through `derivatives`.
        start: Where the search begins.
        steps: The most moves that it may make.
        known: Modes found before. A search that comes near one of them returns that mode.
        min_gain: If positive, the search has converged once a move promises to add less to the log density.
            That suits a sum of many kinked terms, whose gradient never vanishes.
    """

    def evaluate(_: np.ndarray, points: np.ndarray) -> newton.Derivatives:
        log_density, gradient, curvature = derivatives(target, points[0])
        return np.array([log_density]), gradient[None], curvature[None]

    def should_stop(points: np.ndarray, moves: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        point, move = points[0], moves[0]
        is_negligible = gradients[0] @ move < min_gain if min_gain else _is_small(move, point, 1e-7)
        return np.array([is_negligible or _mode_near(point, known) is not None])

    end = newton.maximise(evaluate, start[None], should_stop, max_steps=steps)
    theta, log_density, curvature, step = end.point[0], float(end.value[0]), end.curvature[0], end.step[0]
    if log_density == -np.inf:
        return Mode(theta, log_density, np.eye(theta.size), step)
    known_mode = _mode_near(theta, known)
    if known_mode is not None:
        return known_mode
    if min_gain:
        has_converged = end.has_converged[0]
    else:
        has_converged = _is_small(step, theta, 1e-4) or _is_lost_in_rounding(target, theta, step, curvature)
    return Mode(theta, log_density, curvature, None if has_converged else step)


def find_modes(target: Target, starts: Iterable[np.ndarray], *, known: Iterable[Mode] = ()) -> list[Mode]:
    """The `known` modes, followed by the other distinct maxima that are reached from these starts."""
    modes = list(known)
    for start in starts:
        mode = find_mode(target, start, known=modes)
        if mode.is_maximum and _mode_near(mode.theta, modes) is None:
            modes.append(mode)
    return modes


def find_kinked_mode(target: Target, start: np.ndarray) -> Mode:
    """Search by BFGS for the mode of a piecewise-smooth density, whose Hessian says nothing.

    The curvature is that of secants about one standard deviation long, whose length takes a few rounds to learn.
    """

    def gradient_at(theta: np.ndarray) -> np.ndarray:
        return derivatives(target, theta)[1]

    def evaluate(_: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_density, gradient, _curvature = derivatives(target, points[0])
        return np.array([log_density / unit]), gradient[None] / unit

    unit = np.linalg.norm(gradient_at(start)) or 1.0  # In this unit, the first step has length 1.
    theta = bfgs.maximise(evaluate, start[None], smooth=False, atol=0.0, rtol=1e-11).point[0]

    root, least_eigenvalue = 0.1 * np.eye(start.size), 0.0
    for _ in range(8):
        falls = np.array([gradient_at(theta - axis) - gradient_at(theta + axis) for axis in root.T])
        root, least_eigenvalue = whiten_by_secants(root, falls @ root / 2, 1 / 25, 1e4)
    whiten = np.linalg.inv(root)
    drift = root[:, 0] if least_eigenvalue < 1e-3 else None
    return Mode(theta, derivatives(target, theta)[0], whiten.T @ whiten, drift)


def whiten_by_secants(
    root: np.ndarray, secants: np.ndarray, low: float, high: float
) -> tuple[np.ndarray, float]:
    """Correct a root by the curvature that secants along its columns show, with eigenvalues kept within limits.

    Returns:
        The new root, and the least eigenvalue before it was limited.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(secants + secants.T) / 2)
    return root @ (eigenvectors / np.sqrt(eigenvalues.clip(low, high))) @ eigenvectors.T, eigenvalues[0]


def _mode_near(theta: np.ndarray, modes: Sequence[Mode]) -> Mode | None:
    return next((mode for mode in modes if mode.distance(theta) < _SAME_MODE), None)


def _is_lost_in_rounding(target: Target, theta: np.ndarray, step: np.ndarray, curvature: np.ndarray) -> bool:
    """Whether a search stalled at a mode, because the density cannot resolve the short step that is left.

    Beyond a mode the gradient turns back as the curvature says. On the way to infinity it never does.
    """
    if not _is_small(step, theta, 0.03):
        return False
    probe = step * 0.3 / np.abs(step / (1 + np.abs(theta))).max()
    log_density, gradient, _ = derivatives(target, theta + probe)
    return bool(log_density > -np.inf and -(gradient @ probe) > probe @ curvature @ probe / 4 > 0)


def _is_small(step: np.ndarray, theta: np.ndarray, tolerance: float) -> bool:
    return bool((np.abs(step) <= tolerance * (1 + np.abs(theta))).all())
