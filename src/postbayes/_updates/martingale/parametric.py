"""The parametric martingale posterior of Fong and Yiu: natural-gradient steps on rows simulated by the model."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import polygamma

from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import TRACING, compiled
from postbayes._engines.runtime.parallel import block_size
from postbayes._errors import FitError, ModelError
from postbayes._models.compiled import CompiledModel
from postbayes._models.distributions import log_density
from postbayes._objective.rates.minimiser import RefusedError, find_minimiser, measure_curvature
from postbayes._objective.rates.noise_bias import find_noise_bias
from postbayes._objective.task import Task
from postbayes._objective.values import location_coordinates
from postbayes._updates.martingale import information
from postbayes._updates.martingale.future import Future, new_seed, over_draws

_MOST_STEPS = 100
_ROW_STEPS = 10_000
_CORRECTIONS = 12
_MOST_BIAS = 0.35


def sample(task: Task, future: Future, steps: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The unconstrained draws, and the maximum likelihood estimate from which they start."""
    problem, run, model = task.problem, task.run, task.problem.model
    efforts: list[int] = []
    with TRACING:
        jax.eval_shape(lambda at: efforts.extend(map(information.effort, model(at).sites)), task.pilot.start)
    try:
        start = find_minimiser(task, "Parametric()").theta
    except RefusedError as error:
        raise ModelError(
            f"Parametric() starts at the maximum likelihood estimate and uses no prior, but {error.reason}. "
            "Use Bayes()."
        ) from None
    correction = _noise_correction(task)
    start = start + correction

    if future.forward:
        steps = future.horizon
    elif steps is None:
        # A step costs a pass over the rows, and the more rows, the nearer to Normal is the tail.
        steps = min(_MOST_STEPS, _ROW_STEPS // (future.count * max(efforts)))
        steps *= steps >= 5
    count = int(min(steps or 0, future.end - future.count))
    left = polygamma(1, future.count + count + 1) - (
        0 if future.horizon is None else polygamma(1, future.end + 1)
    )
    gains, shares = 1 / (future.count + 1.0 + np.arange(count)), problem.frequency / problem.count
    size = block_size(len(shares) * model.size if count else model.size**2, 2**17, 256)
    common = None if count else _roots(model, shares, start[None])
    each = -(-count // max(1, -(-count * len(shares) * max(efforts) // _ROW_STEPS)))

    def simulate(rng: np.random.Generator, _: np.ndarray) -> np.ndarray:
        theta = np.tile(start, (size, 1))
        for some in np.pad(gains, (0, -count % each)).reshape(-1, each) if count else ():
            rows, keys = (
                rng.choice(len(shares), (size, each), p=shares),
                rng.integers(2**32, size=(size, each)),
            )
            theta = _steps(model, shares, theta, some, rows, keys.astype(np.uint32))
        if not left:
            return theta
        roots = _roots(model, shares, theta) if common is None else common
        return _moves(model, theta, np.sqrt(left) * (roots @ rng.standard_normal((*theta.shape, 1)))[..., 0])

    run.record.choose(steps=count)
    future.report(run.record, f"{count:,} steps and a Normal tail" if count else "a Normal tail")
    theta = _enough(simulate, size, run)
    if correction.any():  # The noise is then estimated from n − p rows, and not from n.
        is_noise = ~location_coordinates(problem, start)
        stretch = np.sqrt(problem.count / (problem.count - np.sum(~is_noise)))
        theta = np.where(is_noise, start + stretch * (theta - start), theta)
    return theta, start


def _noise_correction(task: Task) -> np.ndarray:
    """The move from the maximum likelihood estimate to unbiased noise, where the parameters are many for the rows."""
    problem = task.problem
    # The noise is too small by about p / √(2n) standard errors.
    if problem.model.size - 1 < _MOST_BIAS * np.sqrt(2 * problem.count):
        return np.zeros(problem.model.size)
    spread = measure_curvature(task, "Parametric()", corrected=True)
    bias = find_noise_bias(task, spread, spread.covariance)
    if bias is None:
        return np.zeros(problem.model.size)
    task.run.record.note(
        "The noise starts from its unbiased estimate, since the rows are few for the parameters."
    )
    return bias.correction()


def _enough(simulate: Any, size: int, run: Run) -> np.ndarray:
    """As many draws as were asked for. Those that left the parameters' range are counted and replaced."""
    kept, done, failed = [], 0, 0
    while done < run.draws:
        theta = over_draws(
            simulate, new_seed(run.rng), run.draws - done, size, run.progress.stage("Simulating")
        )
        kept.append(theta[np.isfinite(theta).all(axis=1)])
        done, failed = done + len(kept[-1]), failed + len(theta) - len(kept[-1])
        text = f"In {failed:,} of {failed + done:,} draws a step took the parameters out of their range"
        if failed > max(done, 20):
            raise FitError(
                f"{text}. The rows are too few for Parametric(). Use Bayes() or predictives.Urn()."
            )
    run.record.choose(failed_draws=failed)
    if not failed:
        run.record.assess("failed draws", 0, "pass", "No draw left the parameters' range.")
        return kept[0]
    text = f"In {failed:,} of {failed + done:,} draws a step took the parameters out of their range. They were replaced"
    if failed <= 0.002 * done:
        run.record.note(text := f"{text}, and are too few to matter.")
    else:
        run.record.warn(text := f"{text}, which shifts the posterior. Use Bayes(), or predictives.Urn().")
    run.record.assess("failed draws", failed, "note" if failed <= 0.002 * done else "warn", text)
    return np.concatenate(kept)


def fisher(model: CompiledModel, shares: Array, theta: Array) -> Array:
    """The information in one row, averaged over the observed rows by their shares."""
    total, first = jnp.zeros((model.size, model.size)), 0
    for site in jax.jacfwd(lambda at: [information.features(each) for each in model(at).sites])(theta):
        root = jnp.sqrt(shares[first : first + len(site[0])])[:, None, None]
        for slopes in site:
            flat = jnp.where(root > 0, root * slopes, 0).reshape(-1, model.size)
            total += flat.T @ flat
        first += len(site[0])
    return total


@compiled
def _steps(
    model: CompiledModel, shares: Array, theta: Array, gains: Array, rows: Array, keys: Array
) -> Array:
    def one(theta: Array, new: tuple[Array, Array, Array]) -> tuple[Array, None]:
        gain, row, key = new
        safe = jnp.nan_to_num(theta)  # A sampler that rejects may never return from NaN.
        move = jnp.linalg.solve(
            fisher(model, shares, theta), jax.grad(_log_density_of_new)(safe, model, row, key)
        )
        return _moved(model, theta, gain * move), None

    return jax.vmap(lambda start, rows, keys: jax.lax.scan(one, start, (gains, rows, keys))[0])(
        theta, rows, keys
    )


def _log_density_of_new(theta: Array, model: CompiledModel, row: Array, key: Array) -> Array:
    """The log density of a response that is simulated for this row, and then held."""
    total, first = jnp.zeros(()), 0
    for site in model(theta).sites:
        count = math.prod(site.shape)
        distribution = information.one_row(site, jnp.clip(row - first, 0, count - 1))
        y = jax.lax.stop_gradient(jax.lax.stop_gradient(distribution).sample(jax.random.key(key)))
        total += jnp.where((first <= row) & (row < first + count), log_density(distribution, y).sum(), 0)
        first += count
    return total


@compiled
def _roots(model: CompiledModel, shares: Array, theta: Array) -> Array:
    """A root of the inverse information at each row of `theta`."""
    return jax.vmap(lambda at: jnp.linalg.inv(jnp.linalg.cholesky(fisher(model, shares, at))).T)(theta)


@compiled
def _moves(model: CompiledModel, theta: Array, moves: Array) -> Array:
    return jax.vmap(lambda at, move: _moved(model, at, move))(theta, moves)


def _moved(model: CompiledModel, theta: Array, move: Array) -> Array:
    """Take a step along a straight line in the user's own parameters. NaN if it ends outside their range.

    So it is those that are martingales, not their logarithms. One with fewer free coordinates than values,
    such as a simplex, steps in the free ones.
    """

    def users(point: Array) -> Array:
        values = model(point).values
        own = {
            name: values[name] if jnp.shape(values.get(name, ())) == free.shape else free
            for name, free in model.split(point).items()
        }
        return jnp.concatenate([each.ravel() for each in own.values()])

    def correction(point: Array) -> Array:
        return (users(point) - target) / jnp.diagonal(jax.jacfwd(users)(point))

    target = sum(jax.jvp(users, (theta,), (move,)))
    point = jax.lax.fori_loop(
        0, _CORRECTIONS, lambda _, at: at - jnp.clip(correction(at), -2, 2), theta + move
    )
    return jnp.where((jnp.abs(correction(point)) < 1e-5).all(), point, jnp.nan)
