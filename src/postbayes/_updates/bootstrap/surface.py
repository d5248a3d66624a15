"""The loss under many rows of weights, in coordinates in which the draws spread by about 1."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array

from postbayes._engines import bfgs, replicates
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size
from postbayes._engines.target import Target
from postbayes._objective.objective import Objective


class Scaled(Target):
    """An objective under these weights, times a gain that frees tolerances from the loss's units."""

    objective: Objective
    weights: Any
    gain: float

    def __call__(self, theta: Array) -> Array:
        return self.gain * self.objective.replace(weights=self.weights)(theta)

    @property
    def cost(self) -> int:
        return self.objective.cost


@dataclass(frozen=True)
class Surface:
    """A target read at `centre + root @ z`.

    Attributes:
        target: Its own weights are the typical ones.
        centre: The minimiser under them.
        root: Whitens the target there.
        smooth: Whether the Hessian is to be trusted.
        trusted: How far from the centre a vanishing slope is proof enough of a minimum.
    """

    target: Scaled
    centre: np.ndarray
    root: np.ndarray
    smooth: bool
    trusted: float = 0.0

    @property
    def block(self) -> int:
        """How many draws one compiled call evaluates: enough for matrix products, and few enough for the cache."""
        return max(block_size(self.target.cost, 2**15, 128), block_size(self.target.cost, 2**21, 16))

    def theta(self, z: np.ndarray) -> np.ndarray:
        """Points in the model's coordinates."""
        return self.centre + z @ self.root.T

    def whitened(self, theta: np.ndarray) -> np.ndarray:
        """The reverse of `theta`."""
        return np.linalg.solve(self.root, (theta - self.centre).T).T

    def typical(self, count: int) -> np.ndarray:
        """The typical weights, so many times."""
        weights = np.asarray(self.target.weights)
        return np.broadcast_to(weights, (count, weights.size))

    def evaluate(
        self, weights: np.ndarray, numbers: np.ndarray, z: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The height and the slope at each point, under the row of weights with its number."""
        theta, size, parts = self.theta(z), self.block, []
        for first in range(0, len(z), size):
            at = np.minimum(np.arange(first, first + size), len(z) - 1)
            is_run = (np.diff(numbers[at]) == 1).all() and weights.flags.c_contiguous
            own = weights[numbers[first] : numbers[first] + size] if is_run else weights[numbers[at]]
            parts.append(_heights_and_slopes(self.target, own, theta[at]))
        height, slope = (np.concatenate(each)[: len(z)] for each in zip(*parts, strict=True))
        with np.errstate(all="ignore"):
            return height, slope @ self.root

    def climb(self, weights: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The peak reached under each row of weights, and its height: -inf if the climb found none.

        Quasi-Newton steps do nearly all the work. Newton's method, with each draw's own Hessian, finishes
        or confirms the climbs that ended where they cannot be trusted.
        """
        # A random penalty can make all of a draw's weights huge, and the first step with them.
        shrink = np.minimum(1, np.sum(np.asarray(self.target.weights)) / weights.sum(axis=1))

        def evaluate(numbers: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            height, slope = self.evaluate(weights, numbers, z)
            return height * shrink[numbers], slope * shrink[numbers, None]

        if not self.smooth:  # A start that is a minimum lies on kinks, where the slope may point downhill.
            starts = starts + 0.1 * np.random.default_rng(0).standard_normal(starts.shape[1])
        ends = bfgs.maximise(evaluate, starts, smooth=self.smooth)
        z, height = ends.point, np.where(ends.has_converged, ends.value, -np.inf)
        is_doubtful = ~ends.has_converged | (np.abs(z).max(axis=1) >= self.trusted)
        if self.smooth and (doubtful := np.flatnonzero(is_doubtful & (ends.value > -np.inf))).size:
            own = weights[doubtful].__getitem__
            found = replicates.find_replicate_modes(
                self.target, own, doubtful.size, self.centre, self.root, offsets=z[doubtful]
            )
            z[doubtful] = self.whitened(found.theta)
            height[doubtful] = np.where(found.is_maximum, evaluate(doubtful, z[doubtful])[0], -np.inf)
        return z, height

    def with_trust(self) -> "Surface":
        """Trust the slope near the centre, unless the loss levels off there as some parameter grows."""
        sd = np.linalg.norm(self.root, axis=1)
        moves = np.vstack([np.diag(sd), -np.diag(sd)])
        slopes = self.evaluate(
            self.typical(len(moves)), np.arange(len(moves)), self.whitened(self.centre + 4 * moves)
        )[1]
        with np.errstate(all="ignore"):
            levels_off = np.sum(slopes * self.whitened(self.centre + moves), axis=1) > -0.3
        return replace(self, trusted=0.0 if levels_off.any() else 8.0)


@compiled
def _heights_and_slopes(target: Scaled, weights: Array, theta: Array) -> tuple[Array, Array]:
    return jax.vmap(lambda own, point: jax.value_and_grad(replace(target, weights=own))(point))(
        weights, theta
    )
