"""A model's objective under many rows of weights, in coordinates in which the bootstrap's draws spread by about 1.

The objective is minus the loss, plus any log prior, so the loss's minimisers are its maxima. `centred_objective`
finds the maximum under the typical weights, around which the draws are sought, or says why there is none.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax import Array

from postbayes._engines import bfgs, modes
from postbayes._engines.modes import Mode
from postbayes._engines.replicates import find_replicate_modes
from postbayes._engines.runtime.compiling import compiled, on_device
from postbayes._engines.runtime.parallel import block_size
from postbayes._engines.target import Target
from postbayes._errors import FitError
from postbayes._objective.objective import Objective
from postbayes._objective.propriety import separated_coordinates
from postbayes._objective.task import Task
from postbayes._updates.bootstrap.dirichlet import Weighting
from postbayes.losses._simulated import simulated_score


class Scaled(Target):
    """An objective under these weights, times a gain that frees tolerances from the loss's units."""

    objective: Objective
    weights: np.ndarray | Array
    gain: float

    def __call__(self, theta: Array) -> Array:
        return self.gain * self.objective.replace(weights=self.weights)(theta)

    @property
    def cost(self) -> int:
        return self.objective.cost


@modes.derivatives.register
def _(target: Scaled, theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The gain is applied outside, so that the compiled derivatives are those that every other update uses."""
    value, gradient, curvature = modes.derivatives(target.objective.replace(weights=target.weights), theta)
    return target.gain * value, target.gain * gradient, target.gain * curvature


@dataclass(frozen=True)
class WeightedObjective:
    """A target that is read at `centre + root @ z`, under any weights.

    Attributes:
        target: Its own weights are the typical ones.
        centre: The maximum under them.
        root: Whitens the target there.
        smooth: Whether the Hessian is to be trusted.
        trusted_radius: How far from the centre a vanishing gradient is proof enough of a maximum.
    """

    target: Scaled
    centre: np.ndarray
    root: np.ndarray
    smooth: bool
    trusted_radius: float = 0.0

    @property
    def block(self) -> int:
        """How many draws one compiled call evaluates: enough for matrix products, and few enough for the cache."""
        return max(block_size(self.target.cost, 2**15, 128), block_size(self.target.cost, 2**21, 16))

    def theta(self, z: np.ndarray) -> np.ndarray:
        """Whitened points in the model's coordinates."""
        return self.centre + z @ self.root.T

    def whiten(self, theta: np.ndarray) -> np.ndarray:
        """The inverse of `theta`."""
        return np.linalg.solve(self.root, (theta - self.centre).T).T

    def typical_weights(self, count: int) -> np.ndarray:
        """The typical weights, repeated in so many rows."""
        weights = np.asarray(self.target.weights)
        return np.broadcast_to(weights, (count, weights.size))

    def evaluate(
        self, z: np.ndarray, weights: np.ndarray | None = None, draws: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The value and the whitened gradient at each point.

        Args:
            z: The points, shaped (points, coordinates).
            weights: Shaped (draws, rows); by default the typical ones.
            draws: Which row of weights each point takes; by default the rows in order.
        """
        weights = self.typical_weights(len(z)) if weights is None else weights
        draws = np.arange(len(z)) if draws is None else draws
        theta, size, blocks = self.theta(z), self.block, []
        for first in range(0, len(z), size):
            points = np.minimum(np.arange(first, first + size), len(z) - 1)
            rows = draws[points]
            if (np.diff(rows) == 1).all() and weights.flags.c_contiguous:
                rows = slice(rows[0], rows[-1] + 1)  # A slice copies nothing.
            blocks.append(_values_and_gradients(self.target, weights[rows], theta[points]))
        value, gradient = (np.concatenate(parts)[: len(z)] for parts in zip(*blocks, strict=True))
        with np.errstate(all="ignore"):
            return value, gradient @ self.root

    def maximise(self, weights: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The whitened maximum reached under each row of weights, and its value, which is -inf if none was found.

        BFGS does nearly all the work. Newton's method, with each draw's own Hessian, finishes or confirms the
        searches that ended where they cannot be trusted.
        """
        # A random penalty can make all of a draw's weights huge, and the first step with them.
        shrink = np.minimum(1, np.sum(np.asarray(self.target.weights)) / weights.sum(axis=1))

        def evaluate(draws: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            value, gradient = self.evaluate(z, weights, draws)
            return value * shrink[draws], gradient * shrink[draws, None]

        if not self.smooth:  # A start that is a maximum lies on kinks, where the gradient may point downhill.
            starts = starts + 0.1 * np.random.default_rng(0).standard_normal(starts.shape[1])
        z, last_value, has_converged = bfgs.maximise(evaluate, starts, smooth=self.smooth)
        value = np.where(has_converged, last_value, -np.inf)

        is_trusted = has_converged & (np.abs(z).max(axis=1) < self.trusted_radius)
        doubtful = np.flatnonzero(~is_trusted & (last_value > -np.inf))
        if self.smooth and doubtful.size:
            weights_of = weights[doubtful].__getitem__
            confirmed = find_replicate_modes(
                self.target, weights_of, doubtful.size, self.centre, self.root, offsets=z[doubtful]
            )
            z[doubtful] = self.whiten(confirmed.theta)
            value[doubtful] = np.where(confirmed.is_maximum, evaluate(doubtful, z[doubtful])[0], -np.inf)
        return z, value


@compiled
def _values_and_gradients(target: Scaled, weights: Array, theta: Array) -> tuple[Array, Array]:
    def of_draw(row_weights: Array, point: Array) -> tuple[Array, Array]:
        return jax.value_and_grad(replace(target, weights=row_weights))(point)

    return jax.vmap(of_draw)(weights, theta)


def probe_weights(weighting: Weighting) -> np.ndarray:
    """A few fixed rows of weights, with which to measure how far weights move the objective."""
    count = int(np.clip(2**22 // weighting.factors.size, 8, 64))
    return replace(weighting, is_penalty_random=False).draw(np.random.default_rng(0), count)


def centred_objective(task: Task, weighting: Weighting, starts: Iterable[np.ndarray]) -> WeightedObjective:
    """The objective, whitened about the first maximum that these starts lead to under the typical weights."""
    target = Scaled(*on_device((task.objective, weighting.mean)), 1.0)
    # A loss that is called smooth has kinks all the same if a program's density or a prior has.
    has_unknown_parts = task.problem.origin.anchors is None or bool(task.objective.with_prior)
    may_be_kinked = not task.loss.smooth or (has_unknown_parts and not task.loss.bounded)
    failures = []
    for start in starts:
        mode = Mode(start, np.nan, np.zeros((start.size, start.size)))
        if task.loss.smooth:
            mode = modes.find_mode(target, start)
            if mode.is_maximum:
                return _about_smooth_mode(target, mode, weighting)
        if may_be_kinked and not failures:
            objective = _about_kinked_mode(target, start, weighting, task.problem.count)
            if objective is not None:
                return objective
        failures.append(mode)
        if not task.loss.smooth:
            break
    raise FitError(_explain_failure(task, failures[0]))


def _about_smooth_mode(target: Scaled, mode: Mode, weighting: Weighting) -> WeightedObjective:
    # A prior may have kinks, as the lasso's has, that only some draws meet.
    objective = WeightedObjective(target, mode.theta, mode.root, smooth=not target.objective.with_prior)
    if simulated_score(target.objective.scorer):
        for _ in range(3):
            objective = _whiten_by_secants(_scale_to_draws(objective, weighting))
    objective = _scale_to_draws(objective, weighting)

    # The gradient is trusted near the centre, unless the loss levels off there as some parameter grows.
    sd = np.linalg.norm(objective.root, axis=1)
    moves = np.vstack([np.diag(sd), -np.diag(sd)])
    gradients = objective.evaluate(objective.whiten(mode.theta + 4 * moves))[1]
    with np.errstate(all="ignore"):
        levels_off = np.sum(gradients * objective.whiten(mode.theta + moves), axis=1) > -0.3
    return replace(objective, trusted_radius=0.0 if levels_off.any() else 8.0)


def _whiten_by_secants(objective: WeightedObjective) -> WeightedObjective:
    """The same objective, whitened by its curvature over one unit either way.

    A loss at fixed simulations has fine ripples, which its Hessian mistakes for the shape of the whole basin.
    After this, a draw's first step is as long as it should be, and does not end in a ripple beside the centre.
    """
    axes = np.eye(objective.centre.size)
    ahead, behind = np.split(objective.evaluate(np.vstack([axes, -axes]))[1], 2)
    secants = (behind - ahead) / 2
    if not np.isfinite(secants).all():
        return objective
    return replace(objective, root=modes.whiten_by_secants(objective.root, secants, 1 / 4, 4)[0])


def _about_kinked_mode(
    target: Scaled, start: np.ndarray, weighting: Weighting, rows: int
) -> WeightedObjective | None:
    """The objective whitened by secants as long as the spread of the draws, or None if it has no maximum.

    The gain sets that length, and takes a few rounds to learn.
    """
    objective = WeightedObjective(target, start, np.eye(start.size), smooth=False)
    gain = np.sqrt(rows) / _gradient_sd(objective, weighting)
    for _ in range(6):
        target = replace(target, gain=float(gain))
        mode = modes.find_kinked_mode(target, objective.centre)
        if not np.isfinite(mode.log_density + mode.curvature.sum()) or mode.flat_coordinates().size:
            return None
        objective = WeightedObjective(target, mode.theta, mode.root, smooth=False)
        sd = _gradient_sd(objective, weighting)
        if 0.5 < sd < 2:
            break
        gain /= sd**2
    return objective if _falls_away(objective, start) else None


def _falls_away(objective: WeightedObjective, start: np.ndarray) -> bool:
    """Whether the centre is a maximum, and not a point on a plateau or deep in a funnel."""
    centre, sd = objective.centre, np.linalg.norm(objective.root, axis=1)
    if (sd < 1e-9 * (1 + np.abs(centre))).any():
        return False
    moves = np.vstack([objective.root.T, np.diag(sd), centre - start])
    z = objective.whiten(centre + moves[moves.any(axis=1)])
    z = z / np.linalg.norm(z, axis=1, keepdims=True)
    values = objective.evaluate(np.vstack([np.zeros(centre.size), z, -z]))[0]
    return not (values[1:] > values[0] - 1e-3).any()


def _gradient_sd(objective: WeightedObjective, weighting: Weighting) -> float:
    """The typical sd of the whitened gradient at the centre, over the weights; 1 if it does not vary."""
    weights = probe_weights(weighting)
    gradients = objective.evaluate(np.zeros((len(weights), objective.centre.size)), weights)[1]
    with np.errstate(all="ignore"):
        sd = float(np.sqrt(gradients.var(axis=0).mean()))
    is_rounding = sd * np.abs(objective.root).max() < 1e-12 * (1 + np.abs(objective.centre).max())
    return sd if np.isfinite(sd) and not is_rounding else 1.0


def _scale_to_draws(objective: WeightedObjective, weighting: Weighting) -> WeightedObjective:
    """Change the gain and the root together, so that the curvature stays as it is and the draws spread by 1."""
    sd = _gradient_sd(objective, weighting)
    target = replace(objective.target, gain=objective.target.gain / sd**2)
    return replace(objective, target=target, root=objective.root * sd)


def _explain_failure(task: Task, end: Mode) -> str:
    cure = "Let the prior decide with Bootstrap(penalty=1), or use Bagged()."
    if task.objective.with_prior:
        cure = "Use Bagged(), or tighter priors."
    if task.problem.likelihood.may_separate:
        running = separated_coordinates(task, end)
        if running.size:
            return f"The data show separation: {task.loss!r} keeps falling as {task.names_of(running)} grows. {cure}"
    if end.drift is not None:
        farthest = task.names_of(np.argsort(-np.abs(end.drift))[:1])
        return (
            f"{task.loss!r} has no minimum to bootstrap: it keeps falling as {farthest} nears a bound or infinity, "
            f"as happens when the rows are separated or fitted exactly. {cure}"
        )
    return (
        f"{task.loss!r} has no single minimum to bootstrap: it does not determine "
        f"{task.names_of(end.flat_coordinates())}, as happens with collinear columns and latent effects. {cure}"
    )
