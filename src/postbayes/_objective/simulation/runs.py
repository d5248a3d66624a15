"""Run the simulations behind a loss, compiled or on the host, and measure what their noise does."""

from dataclasses import dataclass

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
class SmoothLoss:
    """A simulated loss that has been made a smooth, fixed function of the parameters.

    Attributes:
        scorer: The loss.
        pilot: A start at its mode.
        noise: The covariance of its gradient there, over other choices of the keys.
        shift: How far that noise moves the centre, in posterior sds, for the parameter that it moves most.
        method: How it was made, in words.
        simulations: How many observations are simulated: for each evaluation at fixed keys, and otherwise in all.
    """

    scorer: Scorer
    pilot: Pilot
    noise: np.ndarray
    shift: float
    method: str
    simulations: int


@dataclass(frozen=True)
class Simulations:
    """A problem, and the loss to estimate on it."""

    problem: Problem
    score: SimulatedScore

    def losses(
        self,
        theta: np.ndarray,
        keys: np.ndarray,
        *,
        y: np.ndarray | None = None,
        position: int = 0,
        as_weights: bool = False,
    ) -> np.ndarray:
        """The rows' losses, or their weights, shaped (points, rows). Each point is simulated from its own keys.

        With `y`, the rows are those values, each with the distribution of the row at `position`.
        """
        problem, count = self.problem, keys[0].size // 2
        rows = len(problem.index) if y is None else len(y)
        cost = count * (rows + count if self.score.is_shared or y is not None else 8 * rows)
        simulate, simulated = problem.likelihood.simulate_on_host, None
        if simulate is not None:
            values = named_values(problem, theta)
            points = [{name: draws[index] for name, draws in values.items()} for index in range(len(keys))]
            simulated = np.array(list(map(simulate, points, keys.reshape(len(keys), -1, 2))))
            simulated = simulated.reshape(*keys.shape[:-1], *simulated.shape[2:])

        def score_block(block: tuple[np.ndarray, ...]) -> np.ndarray:
            return _losses(problem.model, self.score, *block, y, np.int64(position), as_weights)

        return in_blocks(score_block, (theta, keys, simulated), block_size(cost, 2**21, min(32, len(theta))))

    def failure(self, theta: np.ndarray) -> ModelError:
        """The error for a simulation at this point that was not finite."""
        values = named_values(self.problem, theta[None])
        return non_finite_error("The simulator", {name: draws[0] for name, draws in values.items()})


@compiled
def _losses(
    model: CompiledModel,
    score: SimulatedScore,
    theta: Array,
    keys: Array,
    simulated: Array | None,
    y: Array | None,
    position: Array,
    as_weights: bool,
) -> Array:
    def at_point(point: Array, keys: Array, simulated: Array | None) -> Array:
        site, loss = model(point).sites[0], score
        distribution, rows = site
        if y is not None:
            distribution, rows, loss = row_at(site, position), y, SimulatedScore(score.distance, None, True)
        if simulated is None:
            simulated = loss.simulate(distribution, rows, keys)
        measure = loss.belief if as_weights else loss.score
        # The added 0 is NaN after an infinite simulation, which a kernel would hide.
        return measure(simulated, rows, distribution.event_shape).ravel() + 0 * simulated.sum()

    return jax.vmap(at_point)(theta, keys, simulated)


def noise_shift(
    noise: np.ndarray, precision: np.ndarray, prior: np.ndarray, sampling: np.ndarray, rate: float | None
) -> float:
    """The largest ratio, over the parameters, of the sd that noise gives the mode to the posterior's own.

    Args:
        noise: The covariance of the loss's gradient over keys.
        precision: The posterior's curvature H, at the fixed rate or else at 1. The mode varies by H⁻¹ noise H⁻¹.
        prior: The prior's part of H.
        sampling: The covariance of the loss's gradient over data sets.
        rate: None if the posterior will be calibrated.
    """
    inverse = np.linalg.inv(precision)
    posterior = inverse @ (sampling + positive_part(prior)) @ inverse if rate is None else inverse / rate**2
    return float(np.sqrt(np.max(np.diag(inverse @ noise @ inverse) / np.diag(posterior))))


def positive_part(matrix: np.ndarray) -> np.ndarray:
    """A symmetric matrix without its negative eigenvalues."""
    values, vectors = np.linalg.eigh(np.nan_to_num(matrix))
    return vectors * values.clip(0) @ vectors.T


def gradient_covariance(gradients: np.ndarray, problem: Problem) -> np.ndarray:
    """The covariance of the total gradient over data sets, from the rows' gradients."""
    scores = np.where(problem.frequency[:, None] > 0, gradients, 0)
    centred = scores - np.average(scores, axis=0, weights=problem.units.loss_weights)
    return problem.units.score_covariance(centred * problem.scale[:, None])


def power_of_two(value: float, low: int, high: int) -> int:
    """The next power of two, within bounds. Few sizes mean few compiled programs."""
    next_power = 1 << (max(int(value), 1) - 1).bit_length()
    largest_allowed = 1 << (max(high, 1).bit_length() - 1)
    return max(low, min(next_power, largest_allowed))
