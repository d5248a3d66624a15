"""The Gaussian families, in coordinates where one step size suits every parameter."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from postbayes._engines.modes import Mode
from postbayes.divergences._densities import Gaussian

GUIDES = ("mean-field", "low-rank", "full-rank")


class Frame(eqx.Module):
    """Maps a flat vector of changes, each of order 1, to a Gaussian of the same family as `start`.

    Attributes:
        start: The Gaussian at 0.
        root: Turns a change into a move of the mean: a matrix, or one number a coordinate.
        gain: How far a change moves the terms that make correlations.
        pace: How far it moves the log sds.
    """

    start: Gaussian
    root: Any
    gain: float = 1.0
    pace: float = 1.0

    @property
    def size(self) -> int:
        """The length of the vector of changes."""
        return 2 * self.start.mean.size + (0 if self.start.factor is None else self.start.factor.size)

    def moved(self, change: Any, xp: Any = jnp) -> Gaussian:
        """The Gaussian after this change."""
        start, size = self.start, self.start.mean.size
        mean, growth = (
            start.mean + self._through_root(change[:size]),
            xp.exp(self.pace * change[size : 2 * size]),
        )
        if start.factor is None:
            return Gaussian(mean, start.scale * growth)
        rest = self.gain * change[2 * size :].reshape(start.factor.shape)
        if start.scale is None:
            return Gaussian(mean, None, start.factor @ (growth[:, None] * (xp.eye(size) + xp.tril(rest, -1))))
        return Gaussian(mean, start.scale * growth, start.factor + self._through_root(rest))

    def around(self, q: Gaussian) -> "Frame":
        """A frame at `q`, whose steps have grown as its sds have."""
        growth = np.sqrt(q.variance / self.start.variance)
        return replace(self, start=q, root=(self.root.T * growth).T)

    def _through_root(self, change: Any) -> Any:
        return self.root @ change if self.root.ndim == 2 else (change.T * self.root).T


def at_peak(guide: str, rank: int, peak: Mode) -> Frame:
    """Start from the member of the family that suits the peak's curvature, and whiten the mean by it."""
    if guide == "full-rank":
        lower = np.asarray(np.linalg.qr(peak.root.T, mode="r")).T
        return Frame(Gaussian(peak.theta, None, lower * np.sign(np.diag(lower))), peak.root)
    scale = np.diag(peak.curvature) ** -0.5
    if guide == "mean-field":
        return Frame(Gaussian(peak.theta, scale), peak.root)
    directions, lengths, _ = np.linalg.svd(peak.root / scale[:, None])
    factor = scale[:, None] * directions[:, :rank] * np.sqrt(np.maximum(lengths[:rank] ** 2 - 1, 0.01))
    return Frame(Gaussian(peak.theta, scale, factor), peak.root)


def at_point(
    guide: str, rank: int, mean: np.ndarray, sd: float, step: float, rng: np.random.Generator
) -> Frame:
    """Start narrow, where no curvature is known. A low-rank factor of 0 would never move."""
    scale, root = np.full(mean.size, sd), np.full(mean.size, step)
    if guide == "full-rank":
        return Frame(Gaussian(mean, None, np.diag(scale)), root)
    factor = None if guide == "mean-field" else 0.1 * sd * rng.standard_normal((mean.size, rank))
    return Frame(Gaussian(mean, scale, factor), root)


def gap(first: Gaussian, second: Gaussian) -> float:
    """The largest difference between their means, in sds, or between the logs of their sds."""
    shift = np.abs(first.mean - second.mean) / np.sqrt((first.variance + second.variance) / 2)
    return float(max(shift.max(), np.abs(np.log(first.variance / second.variance)).max() / 2))
