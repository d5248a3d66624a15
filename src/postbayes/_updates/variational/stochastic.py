"""Minimise by Adam, with new draws and perhaps a new batch of rows at every step.

The step size holds until the criterion stops falling, and is then cut. After the last cut, the answer is the
mean of the latest iterates.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size
from postbayes._errors import FitError
from postbayes._models.minibatches import Minibatches
from postbayes._updates.variational import guides
from postbayes._updates.variational.criterion import Chance, Criterion, Solution
from postbayes._updates.variational.guides import Frame
from postbayes.divergences._densities import Gaussian

STEP_SIZES = (0.03, 0.01, 0.003)

_LEAST_STEPS = 512
"""At each step size."""


class _State(NamedTuple):
    """The iterate, the last one at which the criterion was finite, and Adam's memory."""

    change: Any
    safe: Any
    moments: Any


@dataclass(frozen=True)
class Stepper:
    """Takes steps in compiled chunks.

    Attributes:
        pairs: How many mirrored pairs of draws a step takes.
        batches: None if every step reads all the rows.
        most_steps: The budget of the whole search.
    """

    criterion: Criterion
    frame: Frame
    pairs: int
    batches: Minibatches | None
    most_steps: int

    @property
    def length(self) -> int:
        """The number of steps in a chunk."""
        rows = self.criterion.objective.weights.size if self.batches is None else self.batches.size
        cost = self.pairs * (rows + 4 * self.frame.start.width) + self.frame.size
        return block_size(cost, 2**22, block_size(16, self.most_steps, 128))

    def at_rest(self) -> _State:
        """The state before any step."""
        import optax

        zeros = np.zeros(self.frame.size)
        return _State(zeros, zeros, optax.ScaleByAdamState(np.zeros((), np.int32), zeros, zeros))  # pyright: ignore

    def chunk(self, state: _State, size: float, rng: np.random.Generator) -> tuple[_State, Any, Any, Any]:
        """The state after a chunk of steps, the mean iterate, and the criterion and the divergence at each."""
        chance = Chance(
            rng.standard_normal((self.length, self.pairs, self.frame.start.width)),
            self.criterion.own_noise(self.frame.start, rng),
            self.batches and self.batches.draw(self.length, rng),
        )
        return _chunk(self.criterion, self.frame, state, size, chance)

    def estimate(self, q: Gaussian, seed: int) -> tuple[float, float]:
        """The criterion and the divergence, as means over a chunk of steps of no length."""
        still = replace(self, frame=replace(self.frame, start=q))
        _, _, values, divergences = still.chunk(self.at_rest(), 0.0, np.random.default_rng(seed))
        return float(values.mean()), float(divergences.mean())


def minimise(stepper: Stepper, run: Run, tolerance: float) -> Solution:
    """Search from the frame's start. A fall of less than `tolerance` in a thousand steps does not count."""
    frame, tick = stepper.frame, run.progress.stage("Optimising")
    state, taken, has_settled, means, values = stepper.at_rest(), 0, True, [], np.zeros(0)
    for stage, size in enumerate(STEP_SIZES):
        # Each later stage is owed an eighth of the steps, so that a search that is cut short still ends calmly.
        limit = stepper.most_steps * (1 - (len(STEP_SIZES) - 1 - stage) / 8) - stepper.length
        means, values = [], np.zeros(0)
        while not (is_level := _is_level(values, tolerance)) and (taken <= limit or len(means) < 2):
            state, mean, latest, _ = stepper.chunk(state, size, run.rng)
            _check_defined(latest)
            means, values = [*means[len(means) > 64 :], mean], np.append(values, latest[np.isfinite(latest)])
            taken += len(latest)
            tick((stage + len(values) / (len(values) + 4 * _LEAST_STEPS)) / len(STEP_SIZES))
        has_settled &= is_level
    half = len(means) // 2
    early, late = (frame.moved(np.mean(each, axis=0), np) for each in (means[:half], means[half:]))
    q = frame.moved(np.mean(means[half // 2 :], axis=0), np)
    details = {"optimiser": "Adam", "steps": taken, "draws_per_step": 2 * stepper.pairs}
    details |= {"batch": stepper.batches.size} if stepper.batches else {}
    value = float(values[len(values) // 4 :].mean())
    return Solution(q, value, stepper.estimate, guides.gap(early, late) / 2, has_settled, details)


def _is_level(values: np.ndarray, tolerance: float) -> bool:
    """Whether the last third is no better than the one before. The thirds grow, so a slow fall is seen in time."""
    if len(values) < _LEAST_STEPS:
        return False
    third = len(values) // 3
    before, last = values[-2 * third : -third], values[-third:]
    error = np.sqrt(np.mean(np.diff(last) ** 2) / third)
    return bool(before.mean() - last.mean() < max(tolerance * max(third / 1000, 1) - error, 0))


def _check_defined(values: np.ndarray) -> None:
    if np.mean(np.isfinite(values)) < 0.4:
        raise FitError(
            "The loss or the divergence is not finite at most steps. A mean may be leaving its range, or an "
            "order above 1 may make the divergence overflow: Renyi grows far more slowly than Alpha."
        )


@compiled
def _chunk(criterion: Criterion, frame: Frame, state: _State, size: Array, chance: Chance) -> Any:
    import optax

    adam = optax.scale_by_adam(b2=0.99)

    def step(carry: tuple[_State, Array], mine: tuple[Array, Any]) -> Any:
        (change, safe, moments), total = carry
        now = Chance(jnp.vstack([mine[0], -mine[0]]), chance.own_noise, mine[1])
        found, slope = jax.value_and_grad(lambda at: criterion(frame.moved(at), now), has_aux=True)(change)
        is_finite = jnp.isfinite(found[0] + slope @ slope)
        direction, moments = adam.update(jnp.where(is_finite, slope, 0), moments)
        safe = jnp.where(is_finite, change, safe)  # A step out of the divergence's domain is taken back.
        moved = _State(safe - jnp.where(is_finite, size, 0) * direction, safe, moments)  # pyright: ignore
        return (moved, total + safe), (jnp.where(is_finite, found[0], jnp.nan), found[1])

    start = (state, jnp.zeros(frame.size))
    (state, total), (values, divergences) = jax.lax.scan(step, start, (chance.noise, chance.batch))
    return state, total / len(values), values, divergences
