"""Run the simulations behind a loss, compiled or on the host, and measure what their noise does."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._errors import ModelError
from postbayes._models.compiled import CompiledModel
from postbayes._models.intractable.simulator import non_finite_error
from postbayes._models.problem import Pilot, Problem
from postbayes._objective.values import named_values
from postbayes.losses._base import Scorer
from postbayes.losses._simulated import SimulatedScore
from postbayes.losses._sites import row_at


@dataclass(frozen=True)
class Settled:
    """A simulated loss that no longer changes.

    Attributes:
        scorer: The loss.
        pilot: A start at its mode.
        noise: The covariance of its gradient there, over other choices of the keys.
        share: How far that noise moves the centre, in posterior sds, for the parameter that it moves most.
        method: In words.
        count: How many observations are simulated: for each evaluation at fixed keys, and otherwise in all.
    """

    scorer: Scorer
    pilot: Pilot
    noise: np.ndarray
    share: float
    method: str
    count: int


@dataclass(frozen=True)
class Simulations:
    """A problem, and the loss to estimate on it."""

    problem: Problem
    score: SimulatedScore

    @property
    def counts(self) -> np.ndarray:
        """Each row's weight."""
        return self.problem.units.loss_weights

    def losses(
        self,
        theta: np.ndarray,
        keys: np.ndarray,
        *,
        y: np.ndarray | None = None,
        position: int = 0,
        beliefs: bool = False,
    ) -> np.ndarray:
        """The rows' losses, or their weights, at each point and from that point's keys. Points come first.

        With `y`, the rows are those values, each with the distribution of the row at `position`.
        """
        problem, count = self.problem, keys[0].size // 2
        rows = len(problem.index) if y is None else len(y)
        cost = count * (rows + count if self.score.is_shared or y is not None else 8 * rows)
        made = None
        if (simulate := problem.likelihood.simulate_on_host) is not None:
            values = named_values(problem, theta)
            made = np.array([
                simulate({name: each[at] for name, each in values.items()}, mine.reshape(-1, 2))
                for at, mine in enumerate(keys)
            ])  # fmt: skip
            made = made.reshape(*keys.shape[:-1], *made.shape[2:])

        def block(points: tuple[np.ndarray, ...]) -> np.ndarray:
            return _losses(problem.model, self.score, *points, y, np.int64(position), beliefs)

        return in_blocks(block, (theta, keys, made), block_size(cost, 2**21, min(32, len(theta))))

    def failure(self, theta: np.ndarray) -> ModelError:
        """The error for a simulation at this point that was not finite."""
        values = named_values(self.problem, theta[None])
        return non_finite_error("The simulator", {name: each[0] for name, each in values.items()})


def noise_share(
    noise: np.ndarray, precision: np.ndarray, prior: np.ndarray, spread: np.ndarray, rate: float | None
) -> float:
    """The largest ratio, over the parameters, of the sd that noise gives the mode to the posterior's own.

    Args:
        noise: The covariance of the loss's gradient over keys.
        precision: The posterior's curvature, at the fixed rate or else at 1.
        prior: The prior's share of it.
        spread: The covariance of the loss's gradient over data sets.
        rate: None if the posterior will be calibrated.
    """
    inverse = np.linalg.inv(precision)
    variance = np.diag(
        inverse @ (spread + positive_part(prior)) @ inverse if rate is None else inverse / rate**2
    )
    return float(np.sqrt(np.max(np.diag(inverse @ noise @ inverse) / variance)))


def positive_part(matrix: np.ndarray) -> np.ndarray:
    """A symmetric matrix without its negative eigenvalues."""
    values, vectors = np.linalg.eigh(np.nan_to_num(matrix))
    return vectors * values.clip(0) @ vectors.T


def gradient_spread(slopes: np.ndarray, problem: Problem) -> np.ndarray:
    """The covariance of the total gradient over data sets, from the rows' gradients."""
    slopes = np.where(problem.frequency[:, None] > 0, slopes, 0) * problem.scale[:, None]
    slopes = slopes - np.average(slopes, axis=0, weights=problem.frequency)
    return problem.units.score_covariance(slopes)


def power_of_two(value: float, low: int, high: int) -> int:
    """The next power of two, within bounds. Few sizes mean few compiled programs."""
    return max(low, min(1 << (max(int(value), 1) - 1).bit_length(), 1 << max(high, 1).bit_length() - 1))


@compiled
def _losses(
    model: CompiledModel,
    score: SimulatedScore,
    theta: Array,
    keys: Array,
    made: Any,
    y: Any,
    position: Array,
    beliefs: bool,
) -> Array:
    def one(point: Array, own_keys: Array, simulations: Any) -> Array:
        site, loss = model(point).sites[0], score
        distribution, rows = site
        if y is not None:
            distribution, rows, loss = row_at(site, position), y, SimulatedScore(score.distance, None, True)
        if simulations is None:
            simulations = loss.simulate(distribution, rows, own_keys)
        found = (loss.belief if beliefs else loss.score)(simulations, rows, distribution.event_shape)
        return found.ravel() + 0 * simulations.sum()  # A kernel would hide an infinite simulation.

    return jax.vmap(one)(theta, keys, made)
