"""Find a program's latent values: effects, imputed values and states, which a few rows and their prior decide.

Their joint mode with the other parameters lies far from the posterior's mass, and they have no sampling
distribution to calibrate. They are recognised by what informs them, and never by their names:

1. The rows reach some hyperparameter only through them, whether the hierarchy is centred or not.
2. Or each of them is read by one row at most.
3. Or there are many, each is read by a small part of the rows, and the prior has a real share of its curvature.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines import modes
from postbayes._engines.runtime.compiling import compiled, traced_once
from postbayes._engines.runtime.freezing import inputs_read
from postbayes._engines.target import Target
from postbayes._models.compiled import Blocks, CompiledModel, State
from postbayes._models.distributions import log_density
from postbayes._models.problem import LatentValues, Problem

Parents: TypeAlias = dict[str, set[str]]
"""For each block, the other blocks that its prior reads."""

_MIN_EFFECTS = 8
_MAX_ROW_SHARE = 0.25
_MIN_PRIOR_SHARE = 0.05
_MAX_JACOBIAN_SIZE = 2**23
_BATCH_SIZE = 8


def find_latent_values(problem: Problem) -> LatentValues:
    """The latent values among a program's parameters, by the three rules above."""
    if not problem.y:
        return LatentValues()
    read_by_rows, parents = _find_dependencies(problem.model)
    read_by_priors = set().union(*parents.values())
    hyperparameters = read_by_priors - read_by_rows
    centred = {name for name in parents if parents[name] & hyperparameters}
    forecasts = {name for name in parents if parents[name] and name not in read_by_rows | read_by_priors}
    latent = centred | forecasts

    arrays = [name for name, shape in problem.model.layout if shape and name in read_by_rows - latent]
    probe = _Probe.of(problem) if latent or arrays else None
    if probe is not None:
        for hyperparameter, effects in _find_non_centred(probe, arrays, parents).items():
            hyperparameters.add(hyperparameter)
            latent.update(effects)
        latent |= _find_local(probe, [name for name in arrays if name not in latent], parents)
    if not latent:
        return LatentValues()
    names = [name for name, _ in problem.model.layout if name in latent]
    complete_rows = None if probe is None else probe.rows_without(names)
    return LatentValues(tuple(names), tuple(sorted(hyperparameters - latent)), complete_rows)


def row_log_densities(state: State) -> Array:
    """The log density of each row, the sites in turn."""
    return jnp.concatenate([jnp.broadcast_to(log_density(*site), site.shape).ravel() for site in state.sites])


@traced_once
def _find_dependencies(model: CompiledModel) -> tuple[set[str], Parents]:
    """The blocks that the rows read, and each block's parents, from the model's trace."""

    def log_density_terms(blocks: Blocks) -> dict[tuple[str, str], Array]:
        state = model.function(blocks)
        priors = {("prior", name): state.log_priors[name] for name in blocks}
        return {("rows", ""): row_log_densities(state), **priors}

    inputs = inputs_read(log_density_terms, model.split(np.zeros(model.size)))
    return inputs["rows", ""], {name: inputs["prior", name] - {name} for name, _ in model.layout}


@dataclass(frozen=True)
class _Probe:
    """Numerical tests of what the rows read, near a point at which no two parameters cancel by chance."""

    problem: Problem
    point: np.ndarray

    @classmethod
    def of(cls, problem: Problem) -> Self | None:
        """A probe, or None if the model is undefined at every point tried."""
        rng, size = np.random.default_rng(0), problem.model.size
        direction = rng.uniform(0.2, 0.6, size) * rng.choice([-1, 1], size)
        for radius in (1, 1e-2, 1e-4, 1e-6):  # Columns in large units need a small point.
            probe = cls(problem, radius * direction)
            log_p = probe.log_densities([probe.point])[0]
            # A row with a probability of 1, to the last digit, would seem to read nothing.
            if np.isfinite(log_p).all() and np.mean(np.abs(log_p) < 1e-8) < 0.1:
                return probe
        return None

    @cached_property
    def positions(self) -> dict[str, np.ndarray]:
        """Each block's positions in the vector."""
        blocks = self.problem.model.split(np.arange(self.point.size))
        return {name: block.ravel() for name, block in blocks.items()}

    def positions_of(self, names: list[str]) -> np.ndarray:
        return np.array([position for name in names for position in self.positions[name]], dtype=int)

    def log_densities(self, points: list[np.ndarray]) -> np.ndarray:
        """The log densities of the rows that are present, shaped (points, rows)."""
        # Binding may hold the lock on tracing, so no other thread can do this work.
        batches = np.resize(points, (math.ceil(len(points) / _BATCH_SIZE), _BATCH_SIZE, self.point.size))
        log_p = np.vstack([_batch_log_densities(self.problem.model, batch) for batch in batches])
        return log_p[: len(points), self.problem.frequency > 0]

    def perturb(self, point: np.ndarray, moves: list[np.ndarray], step_size: float) -> list[np.ndarray]:
        """For each set of positions, a copy of `point` with those moved by a share of the probe's own point."""
        points = [point.copy() for _ in moves]
        for moved, positions in zip(points, moves, strict=True):
            moved[positions] += step_size * self.point[positions]
        return points

    def rows_reading(self, point: np.ndarray, moves: list[np.ndarray]) -> np.ndarray:
        """Which present rows change when each set of positions moves from `point`, shaped (moves, rows)."""
        log_p = self.log_densities([point, *self.perturb(point, moves, 0.5)])
        return ~np.isclose(log_p[1:], log_p[0], rtol=1e-13, atol=0, equal_nan=True)

    def rows_without(self, names: list[str]) -> np.ndarray:
        """Which rows are present and read none of these blocks."""
        rows = self.problem.frequency > 0
        rows[rows] = ~self.rows_reading(self.point, [self.positions_of(names)])[0]
        return rows

    def multiplies(self, name: str, others: list[str]) -> bool:
        """Whether a block only multiplies some others, so that the rows cease to read it when those are 0."""
        point = self.point.copy()
        point[self.positions_of(others)] = 0
        return not self.rows_reading(point, [self.positions[name]]).any()

    def is_confounded(self, name: str, others: list[str]) -> bool:
        """Whether a change in some other blocks can undo, in every row, a small change in this one."""
        positions = self.positions_of(others)
        jacobian_size = positions.size * len(self.problem.index)
        if positions.size > modes.MAX_COORDINATES or jacobian_size > _MAX_JACOBIAN_SIZE:
            return True  # So many are effects in any case.
        # The rows' Jacobian by central differences: one column for the block, then one for each other coordinate.
        moves = [self.positions[name], *positions[:, None]]
        above = self.log_densities(self.perturb(self.point, moves, 3e-3))
        below = self.log_densities(self.perturb(self.point, moves, -3e-3))
        jacobian = np.nan_to_num(above - below).T
        jacobian /= np.linalg.norm(jacobian, axis=1, keepdims=True) + 1e-300
        jacobian /= np.linalg.norm(jacobian, axis=0) + 1e-300
        # The block is confounded if its column lies in the span of the rest.
        column, rest = jacobian[:, 0], jacobian[:, 1:]
        residual = column - rest @ np.linalg.lstsq(rest, column)[0]
        return bool(np.linalg.norm(residual) < 3e-3)


@compiled
def _batch_log_densities(model: CompiledModel, points: Array) -> Array:
    return jax.vmap(lambda point: row_log_densities(model(point)))(points)


def _find_non_centred(probe: _Probe, arrays: list[str], parents: Parents) -> dict[str, list[str]]:
    """The effects of each hyperparameter that the rows read, yet cannot tell from the larger arrays it governs."""
    hierarchies = {}
    for name, positions in probe.positions.items():
        larger = [array for array in arrays if probe.positions[array].size > positions.size]
        effects = [array for array in larger if name in parents[array]]
        if larger and not effects:
            effects = _arrays_scaled_by(probe, name, larger)
        if effects and probe.is_confounded(name, effects):
            hierarchies[name] = effects
    return hierarchies


def _arrays_scaled_by(probe: _Probe, scale: str, arrays: list[str]) -> list[str]:
    """The fewest of these arrays that account for every use of a scale, as z does for τ in τ z; or none."""
    if not probe.multiplies(scale, arrays):
        return []
    for name in sorted(arrays, key=lambda name: probe.positions[name].size):
        rest = [other for other in arrays if other != name]
        if probe.multiplies(scale, rest):
            arrays = rest
    # Two layers of a network each vanish with the other. A true scale is positive even where its block is 0.
    return [name for name in arrays if not probe.multiplies(name, [scale])]


def _find_local(probe: _Probe, arrays: list[str], parents: Parents) -> set[str]:
    """The arrays whose typical element belongs to one row, or to a few rows and its prior."""
    problem = probe.problem
    copies = problem.frequency[problem.frequency > 0]
    local, undecided = set(), []
    for name in arrays:
        positions = probe.positions[name]
        sample = positions[np.unique(np.linspace(0, positions.size - 1, 7).astype(int))]
        rows_per_element = np.median(probe.rows_reading(probe.point, list(sample[:, None])) @ copies)
        if not 0 < rows_per_element <= _MAX_ROW_SHARE * problem.count:
            continue
        if rows_per_element <= 1 or parents[name]:
            local.add(name)
        elif positions.size >= _MIN_EFFECTS:
            undecided.append(name)
    if undecided and problem.model.size <= modes.MAX_COORDINATES:
        shares = _prior_shares(problem, probe.point)
        local |= {name for name in undecided if np.median(shares[probe.positions[name]]) > _MIN_PRIOR_SHARE}
    return local


def _prior_shares(problem: Problem, initial_point: np.ndarray) -> np.ndarray:
    """The prior's share of each coordinate's curvature, at the ordinary posterior's mode."""
    weights = problem.units.loss_weights
    mode = modes.find_mode(_LogPosterior(problem.model, weights), initial_point, steps=40)
    _, _, prior_curvature = modes.derivatives(_LogPosterior(problem.model, 0 * weights), mode.theta)
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.diag(prior_curvature) / np.diag(mode.curvature))


class _LogPosterior(Target):
    """The log prior, plus the rows' log densities under some weights."""

    model: CompiledModel
    weights: np.ndarray

    def __call__(self, theta: Array) -> Array:
        log_p = row_log_densities(self.model(theta))
        return self.model.log_prior(theta) + jnp.dot(self.weights, jnp.where(self.weights != 0, log_p, 0))

    @property
    def cost(self) -> int:
        return self.weights.size
