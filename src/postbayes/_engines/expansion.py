"""A log density's third-order expansion about its mode, which costs nothing to evaluate however many rows there are.

On n rows it is wrong by O(1/n), where Laplace's approximation is by O(1/√n). It stands in for the true density only if
it passes a check against it.
"""

from typing import NoReturn, Self

import numpy as np
from jax import Array
from scipy.special import ndtri

from postbayes._engines.modes import Mode, derivatives
from postbayes._engines.runtime.progress import Tick
from postbayes._engines.target import Target, log_densities

MAX_DISTORTION = 0.02
"""To first order no posterior mean is then off by more sds than this, which is about the error of 4,000 draws."""

MAX_COORDINATES = 30
"""The third derivatives take a Hessian for each coordinate. With more, the true density costs no more."""

PROBE_WIDENING = 1.1
"""A few points miss the tails, where most distortion lies. Spread this much wider, they make up for it."""

_STEP = 1e-3


class Expansion(Target):
    """log p(θ̂ + R z) ≈ −½ |z|² + Σ T_ijk z_i z_j z_k / 6, up to a constant.

    Attributes:
        centre: θ̂.
        whiten: R⁻¹.
        third: T.
        distortion: The sd of the true log density less this one, over `probe_count` points.
        true_cost: That of the true density. A sampler then takes the same steps on both.
    """

    centre: np.ndarray
    whiten: np.ndarray
    third: np.ndarray
    distortion: float
    probe_count: int
    true_cost: int

    @classmethod
    def checked(cls, target: Target, mode: Mode) -> Self | None:
        """The expansion of a target; None if its distortion is too large."""
        z, even, odd = remainders(target, mode)
        if not even.std() <= MAX_DISTORTION:  # No third derivatives could mend this, so they are spared.
            return None
        # T is the change in the whitened Hessian along each axis.
        changes = [mode.curvature - derivatives(target, mode.theta + _STEP * axis)[2] for axis in mode.root.T]
        third = mode.root.T @ np.array(changes) @ mode.root / _STEP
        distortion = float(np.sqrt(even.var() + np.mean((odd - _cubic(third, z)) ** 2)))
        if not distortion <= MAX_DISTORTION:
            return None
        return cls(mode.theta, np.linalg.inv(mode.root), third, distortion, 2 * len(z), target.cost)

    def __call__(self, theta: Array) -> NoReturn:
        raise TypeError("An expansion is reached only through `log_densities`.")

    @property
    def cost(self) -> int:
        return self.true_cost


@log_densities.register
def _(target: Expansion, theta: np.ndarray, tick: Tick | None = None) -> np.ndarray:
    z = (theta - target.centre) @ target.whiten.T
    return _cubic(target.third, z) - np.vecdot(z, z) / 2


def _cubic(third: np.ndarray, z: np.ndarray) -> np.ndarray:
    """The third-order term at each row of z. Far in the tails it is held to |z|² / 4, or the mass would be infinite."""
    terms = [z[:, i] * np.vecdot(z @ matrix, z) for i, matrix in enumerate(third)]
    limit = np.vecdot(z, z) / 4
    return np.clip(np.sum(terms, axis=0) / 6, -limit, limit)


def remainders(target: Target, mode: Mode) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fixed points z, and there the even and odd parts of r(z) = log p(θ̂ + R z) − log p(θ̂) + ½ |z|².

    Along every axis the points lie at even steps of Normal probability. The parts are NaN where p is 0.
    """
    size, rng = mode.theta.size, np.random.default_rng(0)
    pairs = max(64, 2 * size + 16)
    lengths = ndtri(0.5 + (np.arange(pairs) + 0.5) / (2 * pairs))
    shuffled = rng.permuted(np.tile(lengths, (size, 1)), axis=1).T
    z = PROBE_WIDENING * shuffled * rng.choice([-1.0, 1.0], shuffled.shape)

    log_density = log_densities(target, mode.theta + np.vstack([z, -z]) @ mode.root.T)
    log_density = np.where(np.isfinite(log_density), log_density, np.nan)
    ahead, behind = log_density.reshape(2, pairs) - mode.log_density + np.sum(z**2, axis=1) / 2
    return z, (ahead + behind) / 2, (ahead - behind) / 2
