"""Fix the keys of a smooth simulator, which makes its loss a function with derivatives.

Random keys would move the fit by as much as data of the same size do. So a large pool is simulated once, at the
mode, and sorted into strata of like values; two keys from each then stand for all of it. The loss stays
unbiased at any parameters, and a hundred such keys do the work of many thousands.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines import modes
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import in_blocks
from postbayes._models.compiled import CompiledModel
from postbayes._models.distributions import is_discrete
from postbayes._models.problem import Pilot
from postbayes._objective.objective import Objective
from postbayes._objective.simulation.runs import (
    Settled,
    Simulations,
    gradient_spread,
    noise_share,
    power_of_two,
)
from postbayes.losses._simulated import SimulatedScore, fresh_keys

_ENOUGH = 0.15
"""Noise of this many posterior sds adds 2% to the variance."""
_SOFTNESS = 0.05
_REPLICATES = 16


@dataclass(frozen=True)
class _Pool:
    """Keys in an order in which neighbours give like values.

    Attributes:
        keys: Equally likely.
        claims: Every stratum gets an equal sum of these. For single numbers they are the roots of the gaps, which
            makes strata in the tails light. A heavy one there would put a false minimum in the loss wherever
            its simulation met an outlier.
    """

    keys: np.ndarray
    claims: np.ndarray

    def two_from_each(self, strata: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Two keys from each of so many strata, and the strata's shares of the pool."""
        reached, steps = np.append(0, np.cumsum(self.claims)), np.arange(strata + 1)
        edges = np.searchsorted(reached, reached[-1] * (steps / strata))
        edges = steps + np.maximum.accumulate(edges - steps).clip(
            max=len(self.keys) - strata
        )  # None is empty.
        chosen = rng.integers(edges[:-1, None], edges[1:, None], (strata, 2))
        return self.keys[chosen], np.diff(edges) / len(self.keys)


def attempt(simulations: Simulations, pilot: Pilot, root: np.ndarray, rate: float | None) -> Settled | str:
    """The loss at fixed keys, or else the reason why its derivatives cannot be used."""
    problem, score = simulations.problem, simulations.score
    if problem.likelihood.simulate_on_host is not None:
        return "the simulator is not written in JAX"
    rows = 1 if score.is_shared else len(problem.index)
    keys = fresh_keys(np.random.default_rng(0), 1, max(2, 4096 // rows))
    score = replace(score, distance=replace(score.distance, softness=_SOFTNESS))
    try:
        if _jumps(problem.model, score, pilot.start, root / 4, keys):
            return "the simulations jump as the parameters move"
        return _settled(replace(simulations, score=score), pilot, rate)
    except (NotImplementedError, TypeError, ValueError) as error:
        if type(error).__module__.startswith(("postbayes", "numpy")):
            raise
        return "JAX cannot differentiate the simulator twice"


def _settled(simulations: Simulations, pilot: Pilot, rate: float | None) -> Settled | str:
    problem, score, rng = simulations.problem, simulations.score, np.random.default_rng(1)
    rows, theta = len(problem.index), pilot.start
    size = problem.y[0].size
    if score.is_shared:
        count, most = 128, power_of_two(2**24 // size, 128, 1024)
        pooled = power_of_two(256 * problem.count, 2**14, min(2**20, 2**23 * rows // size))
    else:
        most, pooled = power_of_two(2**21 // size, 8, 512), 0
        count = min(32, most)

    def objective(pool: _Pool | None) -> Objective:
        keys, shares = (
            (fresh_keys(rng, 1, count), None) if pool is None else pool.two_from_each(count // 2, rng)
        )
        return Objective.of(problem, score.scorer(keys, rows, shares)).replace(rate=rate or 1.0)

    theta = modes.find_mode(objective(_pool(simulations, theta, 4096, rng) if pooled else None), theta).theta
    pool = _pool(simulations, theta, pooled, rng) if pooled else None
    while True:
        chosen = objective(pool)
        if not (mode := modes.find_mode(chosen, theta)).is_maximum:
            return "Newton's method finds no smooth minimum of the loss"
        theta, counts = mode.theta, simulations.counts
        spread = gradient_spread(_row_slopes(chosen, theta), problem)
        noise = np.atleast_2d(
            np.cov([counts @ _row_slopes(objective(pool), theta) for _ in range(_REPLICATES)], rowvar=False)
        )
        if not np.isfinite(noise).all():
            raise simulations.failure(theta)
        scales = (mode.curvature, modes.derivatives(chosen.replace(rate=0.0), theta)[2], spread, rate)
        if (share := noise_share(noise, *scales)) <= _ENOUGH or count >= most:
            break
        count = min(most, count * (4 if share > 2 * _ENOUGH else 2))

    if pooled:  # The pool is itself a sample, whose error is that of so many rows.
        noise = (
            noise
            + gradient_spread(_row_slopes(chosen, theta), problem.with_independent_rows())
            * problem.count
            / pooled
        )
    method, total = ("fixed stratified keys", count) if pooled else ("fixed keys", count * rows)
    return Settled(
        chosen.scorer, replace(pilot, start=theta), noise, noise_share(noise, *scales), method, total
    )


def _pool(simulations: Simulations, theta: np.ndarray, count: int, rng: np.random.Generator) -> _Pool:
    """Sort fresh keys by their values. For vectors, any aligned run of a power of two is a leaf of a k-d tree."""
    keys, model = fresh_keys(rng, count), simulations.problem.model
    values = in_blocks(lambda block: _simulate(model, simulations.score, theta, block), keys, 4096)
    if not np.isfinite(values).all():
        raise simulations.failure(theta)
    if values.shape[1] == 1:
        order = np.argsort(values[:, 0], kind="stable")
        roots = np.sqrt(np.gradient(values[order, 0]))
        return _Pool(keys[order], np.minimum(roots, roots.sum() / 256) + (0.1 * roots.mean() or 1.0))
    values, order = np.arcsinh(values - np.median(values, axis=0)), np.arange(count)[None]
    while len(order) < 512:
        groups = values[order]
        widest = groups.var(axis=1).argmax(axis=1)
        along = np.take_along_axis(groups, widest[:, None, None], axis=2)[..., 0]
        order = np.take_along_axis(order, np.argsort(along, axis=1, kind="stable"), axis=1).reshape(
            2 * len(order), -1
        )
    return _Pool(keys[order.ravel()], np.ones(count))


@compiled
def _simulate(model: CompiledModel, score: SimulatedScore, theta: Array, keys: Array) -> Array:
    distribution, y = model(theta).sites[0]
    return score.distance.in_units(score.simulate(distribution, y, keys), distribution.event_shape)


@compiled
def _row_slopes(objective: Objective, theta: Array) -> Array:
    return jnp.where(objective.weights[:, None] != 0, jax.jacfwd(objective.losses)(theta), 0)


@compiled
def _jumps(model: CompiledModel, score: SimulatedScore, theta: Array, steps: Array, keys: Array) -> Array:
    """Whether any simulation changes over a step by more than its derivatives at the two ends account for.

    A branch on a parameter, as in a mixture's weight, has a derivative of 0 and would be missed silently.
    """
    if is_discrete(model(theta).sites[0].distribution):
        return jnp.array(True)

    def simulate(point: Array) -> Array:
        distribution, y = model(point).sites[0]
        return score.simulate(distribution, y, keys) / score.distance.scale

    def along(step: Array) -> Array:
        values, slopes = jax.vmap(lambda side: jax.jvp(simulate, (theta + side * step,), (step,)))(
            jnp.array([-1.0, 1.0])
        )
        unexplained = jnp.abs(values[1] - values[0] - slopes.sum(axis=0))
        return jnp.any(~(unexplained <= jnp.abs(slopes).sum(axis=0) + 1e-3))

    return jax.lax.map(along, steps.T).any()
