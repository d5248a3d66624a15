"""The information ratio: by what factor each ordinary interval is too narrow, and whether that is chance."""

from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri, stdtr

from postbayes._checks.curves import with_curves
from postbayes._checks.ordinary import parameter_jacobian
from postbayes._checks.predictive import can_simulate, copies_by_layer, simulate_sites
from postbayes._data.units import Units
from postbayes._engines.modes import Mode
from postbayes._engines.runtime.compiling import PyTree, compiled, on_device
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._models.compiled import CompiledModel
from postbayes._models.distributions import log_density
from postbayes._models.problem import Problem
from postbayes._models.regression.smooths import Roughness
from postbayes._objective.curvature import influences
from postbayes._objective.objective import Objective
from postbayes.losses._base import by_row

TOLERANCE = 1.15
"""An interval that is too narrow or too wide by less than this factor is good enough."""

_REFITS = 199
_FEW_REFITS = 24
_MAX_NEWTON_STEPS = 7


@dataclass(frozen=True)
class Ratios:
    """Each parameter's sandwich (HC0) standard error over the one that the model claims.

    Attributes:
        names: The parameters.
        values: Their ratios.
        log_factors: The log of the factor by which each interval is wrong.
        flagged: Whether each lies beyond `TOLERANCE` and beyond chance; None if chance cannot be simulated.
    """

    names: list[str]
    values: np.ndarray
    log_factors: np.ndarray
    flagged: np.ndarray | None


class _Simulation(NamedTuple):
    """A model in coordinates that are white at its estimate, and how its simulated rows count.

    `copies` is shaped (layers, rows), as `copies_by_layer` gives it.
    """

    model: CompiledModel
    centre: Array
    root: Array
    scale: Array
    copies: Array
    penalty: Roughness | None


def measure_ratios(problem: Problem, estimate: Mode) -> Ratios:
    """Measure the ratios, and compare them with those of data sets that are simulated at the estimate."""
    units, size = problem.units, estimate.theta.size
    names, jacobian = with_curves(problem, *parameter_jacobian(problem, estimate.theta, estimate.root))
    objective = Objective.of(problem)
    scores, penalty = objective.scores(units, estimate.theta, estimate.root), objective.penalty
    of_smooths = np.zeros((0, size)) if penalty is None else penalty.score_root(estimate.root)
    values = _error_ratios(units, jacobian, scores, np.eye(size), of_smooths)
    # Few clusters, strata and fixed effects all make this sandwich small, with no fault of the model.
    is_two_sided = units.are_independent and units.effects is None
    log_factors = np.abs(np.log(values)) if is_two_sided else np.log(values)
    if log_factors.max() > np.log(TOLERANCE):
        is_kept = ~np.isin(names, _lone_parameters(problem, estimate))
        if is_kept.any():
            names, jacobian = list(compress(names, is_kept)), jacobian[is_kept]
            values, log_factors = values[is_kept], log_factors[is_kept]
    is_beyond = log_factors > np.log(TOLERANCE)
    if not is_beyond.any():
        return Ratios(names, values, log_factors, is_beyond)
    if problem.likelihood.is_censored:
        return Ratios(
            names, values, log_factors, is_beyond & _are_clearly_narrow(units, jacobian, scores, values)
        )
    if not can_simulate(problem):
        return Ratios(names, values, log_factors, None)

    copies = copies_by_layer(problem)
    arrays: PyTree = on_device((estimate.theta, estimate.root, problem.scale, copies))
    simulation = _Simulation(problem.model, *arrays, penalty=penalty)
    layers = units.take(np.tile(np.arange(len(units.index)), len(copies))).with_frequency(copies.ravel())
    count = _REFITS if copies.size * size**2 < 2e6 else _FEW_REFITS
    block = block_size(copies.size * size, 2**16, 32)
    null = in_blocks(
        lambda seeds: _simulated_ratios(simulation, layers, jacobian, of_smooths, seeds),
        np.arange(count),
        block,
    )
    null = np.log(null[np.isfinite(null).all(axis=1)])
    if len(null) < count / 2:
        return Ratios(names, values, log_factors, None)
    return Ratios(names, values, log_factors, is_beyond & (_p_values(np.log(values), null) <= 0.01))


def _lone_parameters(problem: Problem, estimate: Mode) -> list[str]:
    """The parameters that rest on one row or cluster, of whose errors the sandwich sees nothing."""
    curvature = Objective.of(problem).curvature(problem, estimate, corrected=False)
    return np.array(problem.parameters.coordinates)[curvature.axes.coordinates[curvature.is_lone]].tolist()


def _error_ratios(
    units: Units, jacobian: np.ndarray, scores: np.ndarray, hessian: np.ndarray, of_smooths: np.ndarray
) -> np.ndarray:
    """The ratio √(kᵀ V k / kᵀ H⁻¹ k) for each row k of the parameters' Jacobian, with V the sandwich.

    `of_smooths` is the `score_root` of any penalty.
    """
    biases = influences(of_smooths, hessian)
    sandwich = units.score_covariance(influences(scores, hessian)) + biases.T @ biases
    robust = np.sum(jacobian @ sandwich * jacobian, axis=1)
    claimed = np.sum(influences(jacobian, hessian) * jacobian, axis=1)
    return np.sqrt(np.maximum(robust / claimed, 1e-12))


def _are_clearly_narrow(
    units: Units, jacobian: np.ndarray, scores: np.ndarray, ratios: np.ndarray
) -> np.ndarray:
    """Which ratios exceed 1 by more than chance, at 1%, for rows that cannot be simulated.

    A squared ratio is the sum of the units' squared influences, and those show its own standard error.
    """
    squares = units.scores_by_unit(scores @ jacobian.T) ** 2
    total, count = units.copies @ squares, units.copies.sum()
    errors = np.sqrt(units.copies @ (squares - total / count) ** 2) / (2 * total)
    return np.log(ratios) > -ndtri(0.01 / ratios.size) * errors


def _p_values(observed: np.ndarray, null: np.ndarray) -> np.ndarray:
    """The chance that any parameter's standardised log ratio is as large as each one's."""
    if len(null) < 99:  # Too few to rank. Large tables come here, and their log ratios are close to Normal.
        error = null.std(axis=0, ddof=1) * np.sqrt(1 + 1 / len(null)) + 1e-9
        return 2 * observed.size * stdtr(len(null) - 1, -np.abs(observed - null.mean(axis=0)) / error)
    pooled = np.vstack([observed, null])
    sizes = np.abs(pooled - pooled.mean(axis=0)) / (pooled.std(axis=0) + 1e-9)
    return np.mean(sizes.max(axis=1)[:, None] >= sizes[0], axis=0)


def _simulated_ratios(
    simulation: _Simulation, units: Units, jacobian: np.ndarray, of_smooths: np.ndarray, seeds: np.ndarray
) -> np.ndarray:
    """The ratios of a block of simulated data sets, each at its own estimate; NaN where it has none.

    Cheap steps under the real data's Hessian bring most of them there, and Newton's method does the rest.
    """
    ys, size = _simulate(simulation, seeds), jacobian.shape[1]
    points, cheap_steps = np.zeros((len(seeds), size)), np.int64(4)
    steps_left = _MAX_NEWTON_STEPS
    while True:
        points, gradient, hessian, scores = _descend_and_expand(simulation, points, ys, cheap_steps)
        is_convex = np.isfinite(hessian).all(axis=(1, 2)) & np.isfinite(scores).all(axis=(1, 2))
        is_convex &= np.linalg.eigvalsh(np.where(is_convex[:, None, None], hessian, 0))[:, 0] > 1e-3
        hessian = np.where(is_convex[:, None, None], hessian, np.eye(size))
        step = -np.linalg.solve(hessian, gradient[..., None])[..., 0]
        length = np.linalg.norm(step, axis=1, keepdims=True)
        has_converged = is_convex & (length[:, 0] < 0.2)
        if (has_converged | ~is_convex).all() or not steps_left:
            break
        points, cheap_steps = points + step / np.maximum(1, length / 3), np.int64(0)
        steps_left -= 1

    values = np.full((len(seeds), len(jacobian)), np.nan)
    for index in np.flatnonzero(has_converged):
        values[index] = _error_ratios(units, jacobian, scores[index], hessian[index], of_smooths)
    return values


@compiled
def _simulate(simulation: _Simulation, seeds: Array) -> list[Array]:
    sites, layers = simulation.model(simulation.centre).sites, len(simulation.copies)
    return jax.vmap(lambda seed: simulate_sites(sites, jax.random.key(seed), layers))(seeds)


@compiled
def _descend_and_expand(
    simulation: _Simulation, starts: Array, ys: list[Array], steps: Array
) -> tuple[Array, ...]:
    """For each data set, the point after so many gradient steps, and the gradient, Hessian and scores there."""
    model, centre, root, scale, copies, penalty = simulation

    def for_data_set(start: Array, y: list[Array]) -> tuple[Array, ...]:
        def losses(point: Array) -> Array:
            sites = model(centre + root @ point).sites

            def layer(values: list[Array]) -> Array:
                pairs = zip(sites, values, strict=True)
                return by_row(sites, [log_density(site.distribution, value) for site, value in pairs])

            return -scale * jnp.where(copies > 0, jax.vmap(layer)(y), 0)

        @jax.grad
        def total_gradient(point: Array) -> Array:
            return jnp.sum(copies * losses(point)) + (
                0 if penalty is None else penalty(centre + root @ point)
            )

        def descend(_: Array, point: Array) -> Array:
            gradient = total_gradient(point)
            return point - 0.9 * jnp.nan_to_num(gradient / jnp.maximum(1, jnp.abs(gradient).max() / 3))

        def along(direction: Array) -> PyTree:
            return jax.jvp(lambda point: (total_gradient(point), losses(point)), (end,), (direction,))

        end = jax.lax.fori_loop(0, steps, descend, start)
        (gradient, _), (hessian, scores) = jax.vmap(along, out_axes=(None, 0))(jnp.eye(end.size))
        return end, gradient, hessian, scores.reshape(end.size, -1).T

    return jax.vmap(for_data_set)(starts, ys)
