"""The linear change of coordinates in which particles move, learnt from how their drift changes."""

from typing import Any

import numpy as np

from postbayes._engines.whitening import Whitening

_MOST_PAIRS = 2000


class Metric(Whitening):
    """A whitening that acts on the last axis of any array."""

    def __call__(self, z: Any) -> Any:
        return self.scale * self._stretched(z, self.stretch)

    def whitened(self, theta: Any) -> Any:
        """The inverse map."""
        return self._stretched(theta / self.scale, 1 / (1 + self.stretch) - 1)

    def pulled(self, drift: Any) -> Any:
        """A gradient, in the whitened coordinates."""
        return self._stretched(drift * self.scale, self.stretch)

    def _stretched(self, z: Any, stretch: Any) -> Any:
        return z + (stretch * (z @ self.directions)) @ self.directions.T

    @classmethod
    def plain(cls, size: int, *, dense: bool) -> "Metric":
        """The identity. Unless it is `dense`, it will only ever learn a scale for each coordinate."""
        if dense:
            return cls._of(Whitening.diagonal(np.ones(size)))
        return cls(np.ones(size), np.zeros((size, 0)), np.zeros(0))

    def learnt(self, moves: np.ndarray, turns: np.ndarray) -> "Metric":
        """The metric that whitens the curvature, given particles' moves and the changes in drift across them.

        Differences see the curvature within a mode, where the particles' covariance would see the gaps between
        modes. Each pair counts equally, so that a particle far out in a steep tail cannot rule.
        """
        with np.errstate(all="ignore"):
            lengths = np.linalg.norm(self.whitened(moves), axis=1) * np.linalg.norm(
                self.pulled(turns), axis=1
            )
        usable = np.flatnonzero(np.isfinite(lengths) & (lengths > 0))[-_MOST_PAIRS:]
        if usable.size < 10:
            return self
        moves, turns = (each[usable] / np.sqrt(lengths[usable, None]) for each in (moves, turns))
        # A coordinate along which the density is flat may stretch, but not without limit.
        turns = turns + 1e-4 * np.roll(moves, 1, axis=0) / self.scale**2 * (turns.std(axis=0) == 0)
        if not self.stretch.size:
            return Metric(np.sqrt(moves.std(axis=0) / turns.std(axis=0)), self.directions, self.stretch)
        return self._of(Whitening.of_draws(moves, turns))

    @classmethod
    def _of(cls, found: Whitening) -> "Metric":
        return cls(found.scale, found.directions, found.stretch)
