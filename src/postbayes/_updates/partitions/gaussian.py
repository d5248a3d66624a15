"""A Gaussian approximation at the mode, and its check against the true posterior."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from postbayes._engines.modes import Mode
from postbayes._engines.target import CHAINS, Sample, log_densities
from postbayes._objective.objective import Fence, Objective

ENGINE = "gaussian approximation"

MOST_DISTORTION = 0.05
"""To first order, no posterior mean of anything is then off by more than this many of its sds."""

_MOST_SHIFT = 0.5
_CLEAR_OF_WALLS = 5.0
_WIDENING = 1.1
"""A few points miss the tails, where most distortion lies. Spread this much wider, they make up for it."""


@dataclass(frozen=True)
class Gaussian:
    """The law of `centre + root @ z`, with z standard Normal.

    Attributes:
        distortion: An estimate of the sd, over its draws, of the true log density less its own.
        points: At how many points that was measured.
    """

    centre: np.ndarray
    root: np.ndarray
    distortion: float
    points: int

    @classmethod
    def at(cls, objective: Objective, mode: Mode) -> "Gaussian":
        """Laplace's approximation, moved by the skew that mirrored pairs of points show.

        The points are fixed, so whether it passes does not depend on the seed of the fit.
        """
        size = mode.theta.size
        pairs = max(64, 2 * size + 16)
        white = _probes(pairs, size)
        heights = log_densities(objective, mode.theta + np.vstack([white, -white]) @ mode.root.T)
        if not np.isfinite(heights).all():
            return cls(mode.theta, mode.root, np.inf, 2 * pairs)
        ahead, behind = heights.reshape(2, pairs) - mode.log_density + np.sum(white**2, axis=1) / 2
        even, odd = (ahead + behind) / 2, (ahead - behind) / 2

        # Adding a linear term to a Gaussian's log density only moves it, so that part is no error.
        shift = np.linalg.lstsq(white, odd)[0]
        if np.linalg.norm(shift) > _MOST_SHIFT:
            shift = np.zeros(size)
        variance = even.var(ddof=1) + np.sum((odd - white @ shift) ** 2) / (pairs - size * shift.any())
        return cls(
            mode.theta + mode.root @ shift / _WIDENING**2, mode.root, float(np.sqrt(variance)), 2 * pairs
        )

    def holds_within(self, fence: Fence | None) -> bool:
        """Whether it may stand for the posterior. The check's points are too few to meet a wall in the tail."""
        if fence is not None:
            across = fence.normals @ fence.whiten @ self.root
            if (fence.reaches < _CLEAR_OF_WALLS * np.linalg.norm(across, axis=1)).any():
                return False
        return self.distortion <= MOST_DISTORTION

    def sample(self, draws: int, rng: np.random.Generator) -> Sample:
        """Take `draws` independent draws a chain."""
        white = rng.standard_normal((CHAINS, draws, self.centre.size))
        return Sample(self.centre + white @ self.root.T, ENGINE, {"distortion": self.distortion})


def _probes(pairs: int, size: int) -> np.ndarray:
    """One of each pair of points. Along every axis they lie at even steps of Normal probability."""
    rng, lengths = np.random.default_rng(0), ndtri(0.5 + (np.arange(pairs) + 0.5) / (2 * pairs))
    shuffled = rng.permuted(np.tile(lengths, (size, 1)), axis=1).T
    return _WIDENING * shuffled * rng.choice([-1.0, 1.0], shuffled.shape)
