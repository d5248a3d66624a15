"""Two ways to minimise the criterion: L-BFGS on fixed draws, and Adam on new draws at every step.

For a model of modest size, L-BFGS takes tens of evaluations where Adam takes thousands. Adam suits many parameters,
and batches of rows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines import adam
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size
from postbayes._errors import FitError
from postbayes._models.minibatches import Minibatches
from postbayes._updates.variational.criterion import Batch, Criterion, Guide, Randomness, balanced_noise
from postbayes.divergences._densities import Gaussian

_TARGET_ERROR = 0.02
_MAX_SETS_OF_DRAWS = 16
_HUGE_DIVERGENCE = 1e6
_SMALL_GRADIENT = 0.05
"""The largest gradient, in the guide's coordinates, at which an L-BFGS that can go no further counts as converged."""

_ADAM_STEP_SIZES = (0.03, 0.01, 0.003)
_MIN_STEPS_AT_EACH_SIZE = 512


@dataclass(frozen=True)
class Solution:
    """Where a search ended.

    Attributes:
        q: The minimiser.
        value: The criterion there.
        estimate: Gives the criterion and the divergence at any q, with the random numbers of a seed.
        error: How far the means, in sds, or the log sds may still be from the minimiser's.
        has_converged: Whether the stopping rule was met.
        details: The method, for the record.
    """

    q: Gaussian
    value: float
    estimate: Callable[[Gaussian, int], tuple[float, float]]
    error: float
    has_converged: bool
    details: dict[str, str | int]


def _distance(first: Gaussian, second: Gaussian) -> float:
    """The largest difference between two Gaussians' means, in sds, or between the logs of their sds."""
    shift = np.abs(first.mean - second.mean) / np.sqrt((first.variance + second.variance) / 2)
    return float(max(shift.max(), np.abs(np.log(first.variance / second.variance)).max() / 2))


# L-BFGS on fixed draws


def minimise_by_lbfgs(criterion: Criterion, guide: Guide, run: Run, rows: int, max_steps: int) -> Solution:
    """Minimise with the draws held fixed, and again with new draws until the mean of the answers is precise.

    `rows` counts the rows' copies too.
    """
    noise_size, tick = guide.start.noise_size, run.progress.stage("Optimising")
    cost = rows * criterion.objective.scorer.effort + guide.start.mean.size
    needed = max(4 * noise_size, 256 if criterion.predictive else 32)
    affordable = 2 ** math.ceil(math.log2(np.clip(2**16 // cost, 1, 1024)))
    draws = max(affordable, 16 * math.ceil(needed / 16))

    def draw(rng: np.random.Generator) -> Randomness:
        noise = balanced_noise(draws, noise_size, rng)
        return Randomness(noise, criterion.draw_divergence_noise(guide.start, rng))

    def estimate(q: Gaussian, seed: int) -> tuple[float, float]:
        randomness = draw(np.random.default_rng(seed))
        value, divergence, _ = _evaluate(criterion, replace(guide, start=q), guide.origin, randomness)
        return float(value), float(divergence)

    search, first_draws = _LBFGS(criterion, max_steps), draw(run.rng)
    guide = search.find_feasible_start(guide, first_draws)
    while True:  # The coordinates suit only sds near the start's, so move the start until they are.
        minima = [search.minimise(guide, guide.origin, first_draws)]
        point, q = minima[0].point, guide.gaussian(minima[0].point)
        if not search.steps_left or np.abs(np.log(q.variance / guide.start.variance)).max() < np.log(4):
            break
        guide = guide.recentre(q)

    error = np.inf
    while search.steps_left and len(minima) < _MAX_SETS_OF_DRAWS and error > _TARGET_ERROR:
        tick(len(minima) / _MAX_SETS_OF_DRAWS)
        minima.append(search.minimise(guide, point, draw(run.rng)))
        point = np.mean([minimum.point for minimum in minima], axis=0)
        q = guide.gaussian(point)
        distances = np.array([_distance(q, guide.gaussian(minimum.point)) for minimum in minima])
        error = float(np.sqrt(np.sum(distances**2) / len(minima) / (len(minima) - 1)))
    _, values, gradient_norms = zip(*minima, strict=True)
    has_converged = len(minima) > 1 and max(gradient_norms) < _SMALL_GRADIENT
    details = {"optimiser": "L-BFGS", "steps": search.steps, "draws_per_step": draws}
    return Solution(q, float(np.mean(values)), estimate, error, has_converged, details)


class _Minimum(NamedTuple):
    point: np.ndarray
    value: float
    gradient_norm: float


_Evaluation = tuple[np.ndarray, np.ndarray, np.ndarray]


@compiled
def _evaluate(criterion: Criterion, guide: Guide, point: Array, randomness: Randomness) -> tuple[Array, ...]:
    """The criterion, the divergence and the criterion's gradient."""
    differentiate = jax.value_and_grad(lambda x: criterion(guide.gaussian(x, jnp), randomness), has_aux=True)
    (value, divergence), gradient = differentiate(point)
    return value, divergence, gradient


class _LBFGS:
    """SciPy's L-BFGS, with a budget of evaluations that all its runs share."""

    def __init__(self, criterion: Criterion, max_steps: int) -> None:
        self.criterion, self.max_steps, self.steps = criterion, max_steps, 0
        self._latest: tuple[Guide, np.ndarray, Randomness, _Evaluation] | None = None

    @property
    def steps_left(self) -> int:
        return max(self.max_steps - self.steps, 0)

    def evaluate(self, guide: Guide, point: np.ndarray, randomness: Randomness) -> _Evaluation:
        """Evaluate the criterion. The latest result is kept, since a run starts by asking for it again."""
        if self._latest is not None:
            last_guide, last_point, last_randomness, evaluation = self._latest
            if guide is last_guide and randomness is last_randomness and np.array_equal(point, last_point):
                return evaluation
        evaluation = _evaluate(self.criterion, guide, point, randomness)
        self._latest = guide, point.copy(), randomness, evaluation
        return evaluation

    def find_feasible_start(self, guide: Guide, randomness: Randomness) -> Guide:
        """Narrow the start until the criterion is finite. If the divergence is huge there, start nearer the prior."""

        def at_start(trial: Guide) -> np.ndarray:
            value, divergence, _ = self.evaluate(trial, trial.origin, randomness)
            return np.nan_to_num([value, divergence], nan=np.inf, posinf=np.inf)

        prior = self.criterion.prior
        moments = prior if isinstance(prior, Gaussian) else prior.moments
        if moments is not None and at_start(guide)[1] > _HUGE_DIVERGENCE:
            means = np.linspace(guide.start.mean, moments.mean, 33)
            trials = [replace(guide, start=replace(guide.start, mean=mean)) for mean in means]
            guide = min(trials, key=lambda trial: at_start(trial)[0])
        for _ in range(10):
            if np.isfinite(at_start(guide)[0]):
                break
            guide = guide.recentre(guide.start.scale_by(0.25))
        return guide

    def minimise(self, guide: Guide, start: np.ndarray, randomness: Randomness) -> _Minimum:
        """The best point found for these draws."""
        from scipy.optimize import minimize

        best = _Minimum(start, np.inf, np.inf)

        def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal best
            value, _, gradient = self.evaluate(guide, point, randomness)
            self.steps += 1
            if randomness.divergence_noise is not None and self.steps % 50 == 0:
                self._check_not_overfitted(guide, best.point, randomness)
            if not (np.isfinite(value) and np.isfinite(gradient).all()):
                # A finite wall, from which the line search backs off as it would from a steep rise.
                rise = best.gradient_norm * np.abs(point - best.point).sum()
                return min(best.value, 1e300) + 1 + rise, np.zeros(point.size)
            if value < best.value:
                best = _Minimum(point.copy(), float(value), float(np.abs(gradient).max()))
            return float(value), gradient

        options = {"gtol": 1e-3 if guide.preconditioner.ndim == 2 else 1e-4, "ftol": 1e-15, "maxcor": 20}
        for _ in range(5):  # A line search that has failed may succeed once the memory is cleared.
            before, budget = best.value, {"maxfun": self.steps_left, "maxiter": self.steps_left}
            minimize(value_and_gradient, best.point, jac=True, method="L-BFGS-B", options=options | budget)
            has_gained = best.value < before - 1e-6
            if best.gradient_norm < _SMALL_GRADIENT / 10 or not self.steps_left or not has_gained:
                break
        if not np.isfinite(best.value):
            raise FitError(
                "The loss or the divergence is undefined for some draws from the guide, as when a mean can leave "
                "its range. Use a link or a parametrisation that keeps it inside, or use Gibbs."
            )
        return best

    def _check_not_overfitted(self, guide: Guide, point: np.ndarray, randomness: Randomness) -> None:
        """Refuse a divergence that is the log of a mean which rests on a few draws: a search fits just those."""
        new_noise = self.criterion.draw_divergence_noise(guide.start, np.random.default_rng(0))
        _, fitted, _ = _evaluate(self.criterion, guide, point, randomness)
        _, fresh, _ = _evaluate(self.criterion, guide, point, randomness._replace(divergence_noise=new_noise))
        if fresh - fitted > 5 + 0.01 * abs(fitted):
            raise FitError(
                f"{self.criterion.divergence!r} cannot be estimated for this prior: other draws change it by "
                f"{fresh - fitted:.3g}. That is usual with group effects. Use KL(), or an order nearer to 1."
            )


# Adam on new draws


class StepLoss(eqx.Module):
    """The criterion as Adam sees it. A step's inputs are half of its antithetic noise, and its batch."""

    criterion: Criterion
    guide: Guide
    divergence_noise: np.ndarray | None

    def __call__(self, point: Array, inputs: tuple[Array, Batch | None]) -> tuple[Array, Array]:
        half, batch = inputs
        randomness = Randomness(jnp.vstack([half, -half]), self.divergence_noise, batch)
        return self.criterion(self.guide.gaussian(point, jnp), randomness)


@dataclass(frozen=True)
class StochasticSearch:
    """A search by Adam, whose step size holds until the criterion stops falling, and is then cut.

    Attributes:
        pairs: How many antithetic pairs of draws a step takes.
        batches: None if every step reads all the rows.
        max_steps: The budget of the whole search.
    """

    criterion: Criterion
    guide: Guide
    pairs: int
    batches: Minibatches | None
    max_steps: int

    @property
    def stretch(self) -> int:
        """The number of steps in one compiled call."""
        rows = self.criterion.objective.weights.size if self.batches is None else self.batches.size
        cost = self.pairs * (rows + 4 * self.guide.start.noise_size) + self.guide.origin.size
        return block_size(cost, 2**22, block_size(16, self.max_steps, 128))

    def minimise(self, run: Run, tolerance: float) -> Solution:
        """Return the mean of the latest iterates. A fall of less than `tolerance` in 1,000 steps does not count."""
        tick, stages = run.progress.stage("Optimising"), len(_ADAM_STEP_SIZES)
        state, steps, has_converged = adam.initial_state(self.guide.origin), 0, True
        means, values = [], np.zeros(0)
        for stage, step_size in enumerate(_ADAM_STEP_SIZES):
            # Each later stage is owed an eighth of the steps, so that a search that is cut short still ends calmly.
            limit = self.max_steps * (1 - (stages - 1 - stage) / 8) - self.stretch
            means, values, has_levelled = [], np.zeros(0), False
            while not has_levelled and (steps <= limit or len(means) < 2):
                state, mean, (latest, _) = self.take_steps(state, step_size, run.rng)
                _check_mostly_finite(latest)
                means, values = [*means[-64:], mean], np.append(values, latest[np.isfinite(latest)])
                steps += len(latest)
                has_levelled = _has_levelled_off(values, tolerance)
                tick((stage + len(values) / (len(values) + 4 * _MIN_STEPS_AT_EACH_SIZE)) / stages)
            has_converged &= has_levelled

        def average(points: list[np.ndarray]) -> Gaussian:
            return self.guide.gaussian(np.mean(points, axis=0))

        half = len(means) // 2
        error = _distance(average(means[:half]), average(means[half:])) / 2
        details: dict[str, str | int] = {
            "optimiser": "Adam",
            "steps": steps,
            "draws_per_step": 2 * self.pairs,
        }
        if self.batches is not None:
            details["batch"] = self.batches.size
        value = float(values[len(values) // 4 :].mean())
        return Solution(average(means[half // 2 :]), value, self.estimate, error, has_converged, details)

    def take_steps(
        self, state: adam.State, step_size: float, rng: np.random.Generator
    ) -> tuple[adam.State, np.ndarray, tuple[np.ndarray, np.ndarray]]:
        """The state after a stretch, the mean iterate, and the criterion and the divergence at each step."""
        steps, q = self.stretch, self.guide.start
        noise = rng.standard_normal((steps, self.pairs, q.noise_size))
        loss = StepLoss(self.criterion, self.guide, self.criterion.draw_divergence_noise(q, rng))
        batches = None if self.batches is None else self.batches.draw(steps, rng)
        return adam.take_steps(loss, state, np.full(steps, step_size), (noise, batches), guarded=True)

    def estimate(self, q: Gaussian, seed: int) -> tuple[float, float]:
        """The criterion and the divergence at `q`, as means over a stretch of steps of size 0."""
        search, state = (
            replace(self, guide=replace(self.guide, start=q)),
            adam.initial_state(self.guide.origin),
        )
        _, _, (values, divergences) = search.take_steps(state, 0.0, np.random.default_rng(seed))
        return float(values.mean()), float(divergences.mean())


def _has_levelled_off(values: np.ndarray, tolerance: float) -> bool:
    """Whether the last third is no better than the one before. The thirds grow, so a slow fall is seen in time."""
    if len(values) < _MIN_STEPS_AT_EACH_SIZE:
        return False
    third = len(values) // 3
    before, last = values[-2 * third : -third], values[-third:]
    standard_error = np.sqrt(np.mean(np.diff(last) ** 2) / third)
    allowed_fall = max(tolerance * max(third / 1000, 1) - standard_error, 0)
    return bool(before.mean() - last.mean() < allowed_fall)


def _check_mostly_finite(values: np.ndarray) -> None:
    if np.mean(np.isfinite(values)) < 0.4:
        raise FitError(
            "The loss or the divergence is not finite at most steps. A mean may be leaving its range, or an "
            "order above 1 may make the divergence overflow: Renyi grows far more slowly than Alpha."
        )
