"""Turn a loss that is estimated by simulation into a smooth function with little noise.

A simulator that is smooth in its parameters is run at fixed keys and differentiated. Any other is left to
`emulator`, which fits a polynomial to its losses. Either way the noise that is left is measured. None of it
depends on the fit's seed, so a saved fit finds the same loss again.

Random keys would move the fit by as much as data of the same size do. So a large pool is simulated once, at the
mode, and sorted into strata of like values; two keys from each then stand for all of it. The loss stays
unbiased at any parameters, and a hundred such keys do the work of many thousands.
"""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._data import scales
from postbayes._engines import evolution, modes
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import in_blocks
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.runtime.record import Record
from postbayes._errors import FitError
from postbayes._models.compiled import CompiledModel
from postbayes._models.distributions import is_discrete
from postbayes._models.problem import Pilot
from postbayes._objective.objective import Objective
from postbayes._objective.simulation import runs
from postbayes._objective.simulation.emulator import emulate
from postbayes._objective.simulation.runs import Simulations, SmoothLoss
from postbayes._objective.values import log_priors
from postbayes.losses._base import SiteScorer
from postbayes.losses._density import Log
from postbayes.losses._simulated import Distance, SimulatedScore, fresh_keys

_TARGET_SHIFT, _MAX_SHIFT = 0.15, 0.35
"""Noise in posterior sds: the aim, which adds 2% to the variance, and the most without a warning."""
_SOFTNESS = 0.05
_NOISE_REPLICATES = 16
_SEARCH_ROWS, _SEARCH_SIMULATIONS = 256, 64
_OTHER_STARTS = 12


class _NoGradientsError(Exception):
    """The loss's derivatives cannot be used. The message is the reason."""


def smooth_loss(
    simulations: Simulations, pilot: Pilot, rate: float | None, progress: Progress, record: Record
) -> SmoothLoss:
    """Find the data, choose the method and the number of simulations, and report what noise is left.

    Args:
        simulations: The problem and its simulated loss.
        pilot: A robust start, unless the problem has only its prior to start from.
        rate: The learning rate if it is fixed, which decides the width that the noise is compared with.
        progress: Shows the stages.
        record: Takes the choices and the warnings.
    """
    progress.stage("Searching by simulation")
    pilot, root = _find_start(simulations, pilot)
    try:
        loss = _differentiate(simulations, pilot, root, rate)
    except _NoGradientsError as reason:
        record.note(f"No gradients are used, since {reason}. The loss is a polynomial fitted to simulations.")
        loss = None
    loss = loss or emulate(simulations, pilot, root, rate, progress, record)

    record.choose(simulation={"method": loss.method, "simulations": loss.simulations, "noise": loss.shift})
    text = f"Simulation noise moves the posterior's centre by about {loss.shift:.2g} of its sd."
    is_small = loss.shift <= _MAX_SHIFT
    record.assess("simulation noise", loss.shift, "pass" if is_small else "warn", text)
    if is_small:
        record.note(text)
    else:
        allowance = "Intervals do not allow for it"
        if rate is None:
            allowance = "The sandwich allows for it, by wider intervals"
        record.warn(f"{text} {allowance}. Fewer numbers a row, or a wider bandwidth, would lessen it.")
    return replace(loss, noise=np.nan_to_num(loss.noise))


def _find_start(simulations: Simulations, pilot: Pilot) -> tuple[Pilot, np.ndarray]:
    """A start where the model meets the data, and a matrix whose columns are steps of a posterior sd or a few."""
    problem, prior_draws = simulations.problem, simulations.problem.parameters.prior_draws
    if prior_draws is None:
        likelihood = Objective.of(problem, SiteScorer((Log(),)))
        curvatures = np.abs(np.diag(modes.derivatives(likelihood, pilot.start)[2]))
        return pilot, np.diag(np.nan_to_num(curvatures, nan=100, posinf=100).clip(1e-12) ** -0.5)

    # The logarithm of the distance leads towards the data from anywhere, and outliers barely move it.
    residual_scale = np.asarray(pilot.scales[0])
    unit = np.where(residual_scale > 0, residual_scale, simulations.score.distance.scale)
    log_distance = replace(simulations, score=SimulatedScore(Distance("log", unit), None, True))
    y = problem.y[0][scales.representatives(problem.frequency, _SEARCH_ROWS)]
    # Rows that are far out would lead the search to a model with very heavy tails.
    remoteness = np.abs((y - np.median(y, axis=0)) / unit).reshape(len(y), -1).max(axis=1)
    y = np.resize(y[remoteness <= max(10, np.quantile(remoteness, 0.7))], y.shape)
    rng, history = np.random.default_rng(0), []

    def log_density(points: np.ndarray) -> np.ndarray:
        keys = np.tile(fresh_keys(rng, 1, 1, _SEARCH_SIMULATIONS), (len(points), 1, 1, 1))
        log_prior = in_blocks(partial(log_priors, problem.model), points, 32)
        loss = problem.count * log_distance.losses(points, keys, y=y).mean(axis=1)
        history.append(np.nan_to_num(log_prior - loss, nan=-np.inf))
        return history[-1]

    start, root = evolution.maximise(log_density, prior_draws, rng)
    if not history[-1].max() > -1e300:
        raise FitError("The simulations were not finite at any parameters that were tried. Narrow the prior.")
    others = list(prior_draws[np.argsort(-history[0])[:_OTHER_STARTS]])
    return Pilot(start, pilot.scales, lambda limit: others[:limit]), root


def _differentiate(
    simulations: Simulations, pilot: Pilot, root: np.ndarray, rate: float | None
) -> SmoothLoss:
    """The loss at fixed keys, if its derivatives can be used."""
    problem, score = simulations.problem, simulations.score
    if problem.likelihood.simulate_on_host is not None:
        raise _NoGradientsError("the simulator is not written in JAX")
    rows = 1 if score.is_shared else len(problem.index)
    keys = fresh_keys(np.random.default_rng(0), 1, max(2, 4096 // rows))
    score = replace(score, distance=replace(score.distance, softness=_SOFTNESS))
    try:
        if _has_jumps(problem.model, score, pilot.start, root / 4, keys):
            raise _NoGradientsError("the simulations jump as the parameters move")
        return _fix_keys(replace(simulations, score=score), pilot, rate)
    except (NotImplementedError, TypeError, ValueError) as error:
        if type(error).__module__.startswith(("postbayes", "numpy")):
            raise
        raise _NoGradientsError("JAX cannot differentiate the simulator twice") from error


def _fix_keys(simulations: Simulations, pilot: Pilot, rate: float | None) -> SmoothLoss:
    """Take more keys until their noise is small, or the budget is spent. Shared simulations are stratified."""
    problem, score, rng = simulations.problem, simulations.score, np.random.default_rng(1)
    rows, numbers, weights = len(problem.index), problem.y[0].size, problem.units.loss_weights
    pool_size = runs.power_of_two(256 * problem.count, 2**14, min(2**20, 2**23 * rows // numbers))
    if score.is_shared:
        count, max_count = 128, runs.power_of_two(2**24 // numbers, 128, 1024)
        pool = KeyPool.simulate(simulations, pilot.start, 4096, rng)
    else:
        max_count = runs.power_of_two(2**21 // numbers, 8, 512)
        count, pool = min(32, max_count), None

    def with_new_keys() -> Objective:
        keys, shares = pool.two_from_each(count // 2, rng) if pool else (fresh_keys(rng, 1, count), None)
        return Objective.of(problem, score.scorer(keys, rows, shares)).replace(rate=rate or 1.0)

    theta = modes.find_mode(with_new_keys(), pilot.start).theta
    if pool:
        pool = KeyPool.simulate(simulations, theta, pool_size, rng)
    while True:
        objective = with_new_keys()
        mode = modes.find_mode(objective, theta)
        if not mode.is_maximum:
            raise _NoGradientsError("Newton's method finds no smooth minimum of the loss")
        theta = mode.theta
        gradients = _row_gradients(objective, theta)
        totals = [weights @ _row_gradients(with_new_keys(), theta) for _ in range(_NOISE_REPLICATES)]
        noise = np.atleast_2d(np.cov(totals, rowvar=False))
        if not np.isfinite(noise).all():
            raise simulations.failure(theta)
        prior = modes.derivatives(objective.replace(rate=0.0), theta)[2]
        sampling = runs.gradient_covariance(gradients, problem)
        shift = runs.noise_shift(noise, mode.curvature, prior, sampling, rate)
        if shift <= _TARGET_SHIFT or count >= max_count:
            break
        count = min(max_count, count * (4 if shift > 2 * _TARGET_SHIFT else 2))

    pilot = replace(pilot, start=theta)
    if pool is None:
        return SmoothLoss(objective.scorer, pilot, noise, shift, "fixed keys", count * rows)
    # The pool is itself a sample, whose error is that of so many rows.
    noise += runs.gradient_covariance(gradients, problem.with_independent_rows()) * problem.count / pool_size
    shift = runs.noise_shift(noise, mode.curvature, prior, sampling, rate)
    return SmoothLoss(objective.scorer, pilot, noise, shift, "fixed stratified keys", count)


@dataclass(frozen=True)
class KeyPool:
    """Equally likely keys, in an order in which neighbours give like values.

    Attributes:
        widths: Every stratum gets an equal sum of these. For single numbers they are the roots of the gaps, which
            makes strata in the tails light. A heavy one there would put a false minimum in the loss wherever
            its simulation met an outlier.
    """

    keys: np.ndarray
    widths: np.ndarray

    @classmethod
    def simulate(
        cls, simulations: Simulations, theta: np.ndarray, count: int, rng: np.random.Generator
    ) -> "KeyPool":
        """Sort fresh keys by their values. For vectors, any aligned run of a power of two is a leaf of a k-d tree."""
        keys, model = fresh_keys(rng, count), simulations.problem.model
        values = in_blocks(partial(_simulate, model, simulations.score, theta), keys, 4096)
        if not np.isfinite(values).all():
            raise simulations.failure(theta)
        if values.shape[1] == 1:
            order = np.argsort(values[:, 0], kind="stable")
            roots = np.sqrt(np.gradient(values[order, 0]))
            return cls(keys[order], np.minimum(roots, roots.sum() / 256) + (0.1 * roots.mean() or 1.0))
        values, leaves = np.arcsinh(values - np.median(values, axis=0)), np.arange(count)[None]
        while len(leaves) < 512:
            widest_axis = values[leaves].var(axis=1).argmax(axis=1)
            order = np.argsort(values[leaves, widest_axis[:, None]], axis=1, kind="stable")
            leaves = np.take_along_axis(leaves, order, axis=1).reshape(2 * len(leaves), -1)
        return cls(keys[leaves.ravel()], np.ones(count))

    def two_from_each(self, strata: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Two keys from each of so many strata, and the strata's shares of the pool."""
        cumulative, steps = np.append(0, np.cumsum(self.widths)), np.arange(strata + 1)
        edges = np.searchsorted(cumulative, cumulative[-1] * (steps / strata))
        # Each edge lies at least one key after the last, so that no stratum is empty.
        edges = steps + np.maximum.accumulate(edges - steps).clip(max=len(self.keys) - strata)
        chosen = rng.integers(edges[:-1, None], edges[1:, None], (strata, 2))
        return self.keys[chosen], np.diff(edges) / len(self.keys)


@compiled
def _simulate(model: CompiledModel, score: SimulatedScore, theta: Array, keys: Array) -> Array:
    distribution, y = model(theta).sites[0]
    return score.distance.in_units(score.simulate(distribution, y, keys), distribution.event_shape)


@compiled
def _row_gradients(objective: Objective, theta: Array) -> Array:
    return jnp.where(objective.weights[:, None] != 0, jax.jacfwd(objective.losses)(theta), 0)


@compiled
def _has_jumps(model: CompiledModel, score: SimulatedScore, theta: Array, steps: Array, keys: Array) -> Array:
    """Whether any simulation changes over a step by more than its derivatives at the two ends account for.

    A branch on a parameter, as in a mixture's weight, has a derivative of 0 and would be missed silently.
    """
    if is_discrete(model(theta).sites[0].distribution):
        return jnp.array(True)

    def simulate(point: Array) -> Array:
        distribution, y = model(point).sites[0]
        return score.simulate(distribution, y, keys) / score.distance.scale

    def jumps_along(step: Array) -> Array:
        ends = jnp.stack([theta - step, theta + step])
        values, derivatives = jax.vmap(lambda end: jax.jvp(simulate, (end,), (step,)))(ends)
        unexplained = jnp.abs(values[1] - values[0] - derivatives.sum(axis=0))
        return jnp.any(~(unexplained <= jnp.abs(derivatives).sum(axis=0) + 1e-3))

    return jax.lax.map(jumps_along, steps.T).any()
