"""Find a program's latent values: effects, imputed values and states, which a few rows and their prior decide.

Their joint mode with the other parameters lies far from the posterior's mass, and they have no sampling
distribution to calibrate. They are told by what informs them, and never by their names:

1. The rows reach some hyperparameter only through them, whether the hierarchy is centred or not.
2. Or each of them is read by one row at most.
3. Or there are many, each is read by a small part of the rows, and the prior has a real share of its curvature.
"""

from dataclasses import dataclass, replace
from functools import cached_property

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

_LEAST_PRIOR_SHARE = 0.05
_FEWEST_EFFECTS = 8
_MOST_ROW_SHARE = 0.25
_MOST_JACOBIAN = 2**23
_POINTS_AT_ONCE = 8


def with_latents(problem: Problem) -> Problem:
    """The problem with its `latent` filled in."""
    if not problem.y:
        return problem
    read_by_rows, read_by_prior = _dependencies(problem.model)
    read_by_priors = set().union(*read_by_prior.values())
    hyperparameters = read_by_priors - read_by_rows
    # A centred hierarchy; and values such as forecasts, which have a prior that reads others and no rows.
    effects = {name for name, read in read_by_prior.items() if read - read_by_rows}
    effects |= {
        name for name, read in read_by_prior.items() if read and name not in read_by_rows | read_by_priors
    }
    arrays = [name for name, shape in problem.model.layout if shape and name in read_by_rows - effects]
    probe = _Probe.of(problem) if effects or arrays else None
    if probe is not None:
        scaled = _scaled(probe, arrays, read_by_prior)
        hyperparameters, effects = hyperparameters.union(scaled), effects.union(*scaled.values())
        effects |= _local(probe, [name for name in arrays if name not in effects], read_by_prior)
    if not effects:
        return problem
    names = tuple(name for name, _ in problem.model.layout if name in effects)
    complete_rows = None if probe is None else probe.rows_without(names)
    return replace(
        problem, latent=LatentValues(names, tuple(sorted(hyperparameters - effects)), complete_rows)
    )


@dataclass(frozen=True)
class _Probe:
    """The rows' log densities near a point at which no two parameters cancel by chance."""

    problem: Problem
    point: np.ndarray

    @classmethod
    def of(cls, problem: Problem) -> "_Probe | None":
        """None if the model is undefined at every point tried. Columns in large units need a small point."""
        rng, size = np.random.default_rng(0), problem.model.size
        direction = rng.uniform(0.2, 0.6, size) * rng.choice([-1, 1], size)
        for radius in (1, 1e-2, 1e-4, 1e-6):
            probe = cls(problem, radius * direction)
            densities = probe.densities([probe.point])[0]
            # A row with a probability of 1, to the last digit, would seem to read nothing.
            if np.isfinite(densities).all() and np.mean(np.abs(densities) < 1e-8) < 0.1:
                return probe
        return None

    @cached_property
    def positions(self) -> Blocks:
        """Each block's positions in the vector."""
        return {
            name: block.ravel()
            for name, block in self.problem.model.split(np.arange(self.point.size)).items()
        }

    def densities(self, points: list[np.ndarray] | np.ndarray) -> np.ndarray:
        """The log density of each row that is present, at each point."""
        # Binding may hold the lock on tracing, so no other thread can do this work.
        batches = np.resize(points, (-(-len(points) // _POINTS_AT_ONCE), _POINTS_AT_ONCE, self.point.size))
        values = np.vstack([_log_densities(self.problem.model, batch) for batch in batches])
        return values[: len(points), self.problem.frequency > 0]

    def moved(self, point: np.ndarray, coordinates: np.ndarray, share: float = 0.5) -> np.ndarray:
        """A copy of the point, with these coordinates moved by a share of the probe's own."""
        point = point.copy()
        point[coordinates] += share * self.point[coordinates]
        return point

    def readers(self, point: np.ndarray, moves: list[np.ndarray]) -> np.ndarray:
        """For each set of coordinates, which of the present rows change when those move from this point."""
        densities = self.densities([point, *(self.moved(point, coordinates) for coordinates in moves)])
        return ~np.isclose(densities[1:], densities[0], rtol=1e-13, atol=0, equal_nan=True)

    def rows_without(self, names: tuple[str, ...]) -> np.ndarray:
        """Which rows are present and read none of these blocks."""
        rows = self.problem.frequency > 0
        rows[rows] = ~self.readers(self.point, [np.concatenate([self.positions[name] for name in names])])[0]
        return rows

    def is_silenced(self, name: str, by: list[str]) -> bool:
        """Whether the rows cease to read a block when some others are 0."""
        point = self.point.copy()
        for other in by:
            point[self.positions[other]] = 0
        return not self.readers(point, [self.positions[name]]).any()

    def is_absorbed(self, name: str, by: list[str]) -> bool:
        """Whether a change in some other blocks can undo, in every row, a small change in this one."""
        others = np.concatenate([self.positions[other] for other in by])
        if others.size > modes.MOST_COORDINATES or others.size * len(self.problem.index) > _MOST_JACOBIAN:
            return True  # So many are effects in any case.
        moves = [self.positions[name], *others[:, None]]
        above, below = (
            self.densities([self.moved(self.point, coordinates, step) for coordinates in moves])
            for step in (3e-3, -3e-3)
        )
        slopes = np.nan_to_num(above - below).T
        slopes /= np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-300
        slopes /= np.linalg.norm(slopes, axis=0) + 1e-300
        undoing = np.linalg.lstsq(slopes[:, 1:], slopes[:, 0])[0]
        return bool(np.linalg.norm(slopes[:, 0] - slopes[:, 1:] @ undoing) < 3e-3)


def _scaled(probe: _Probe, arrays: list[str], read_by_prior: dict[str, set[str]]) -> dict[str, list[str]]:
    """For each block that the rows cannot tell from larger arrays, which it scales or whose prior reads it: those."""
    sizes, effects = {name: block.size for name, block in probe.positions.items()}, {}
    for scale in sizes:
        larger = [name for name in arrays if sizes[name] > sizes[scale]]
        scaled = [name for name in larger if scale in read_by_prior[name]]
        if larger and not scaled and probe.is_silenced(scale, larger):
            scaled = _fewest_that_silence(probe, scale, larger)
            # Two layers of a network silence each other. A scale is positive, and silences nothing.
            scaled = [name for name in scaled if not probe.is_silenced(name, [scale])]
        if scaled and probe.is_absorbed(scale, scaled):
            effects[scale] = scaled
    return effects


def _fewest_that_silence(probe: _Probe, scale: str, arrays: list[str]) -> list[str]:
    for name in sorted(arrays, key=lambda name: probe.positions[name].size):
        rest = [other for other in arrays if other != name]
        if probe.is_silenced(scale, rest):
            arrays = rest
    return arrays


def _local(probe: _Probe, arrays: list[str], read_by_prior: dict[str, set[str]]) -> set[str]:
    """The arrays whose typical element belongs to one row, or to a few rows and its prior."""
    problem, effects, undecided = probe.problem, set(), []
    copies = problem.frequency[problem.frequency > 0]
    for name in arrays:
        positions = probe.positions[name]
        sample = positions[np.unique(np.linspace(0, positions.size - 1, 7).astype(int))]
        rows = np.median(probe.readers(probe.point, list(sample[:, None])) @ copies)
        if not 0 < rows <= _MOST_ROW_SHARE * problem.count:
            continue
        if rows <= 1 or read_by_prior[name]:
            effects.add(name)
        elif positions.size >= _FEWEST_EFFECTS:
            undecided.append(name)
    if undecided and problem.model.size <= modes.MOST_COORDINATES:
        shares = _prior_shares(problem, probe.point)
        effects |= {
            name for name in undecided if np.median(shares[probe.positions[name]]) > _LEAST_PRIOR_SHARE
        }
    return effects


class _Posterior(Target):
    """The log prior, plus the rows' log densities under some weights."""

    model: CompiledModel
    weights: np.ndarray

    def __call__(self, theta: Array) -> Array:
        densities = row_log_densities(self.model(theta))
        return self.model.log_prior(theta) + jnp.dot(self.weights, jnp.where(self.weights != 0, densities, 0))

    @property
    def cost(self) -> int:
        return self.weights.size


def _prior_shares(problem: Problem, start: np.ndarray) -> np.ndarray:
    """The prior's share of each coordinate's curvature, at the ordinary posterior's mode."""
    weights = problem.units.loss_weights
    mode = modes.find_mode(_Posterior(problem.model, weights), start, steps=40)
    prior = modes.derivatives(_Posterior(problem.model, 0 * weights), mode.theta)[2]
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.diag(prior) / np.diag(mode.curvature))


def row_log_densities(state: State) -> Array:
    """The log density of each row, the sites in turn."""
    return jnp.concatenate([jnp.broadcast_to(log_density(*site), site.shape).ravel() for site in state.sites])


@compiled
def _log_densities(model: CompiledModel, theta: Array) -> Array:
    return jax.vmap(lambda point: row_log_densities(model(point)))(theta)


@traced_once
def _dependencies(model: CompiledModel) -> tuple[set[str], dict[str, set[str]]]:
    """The blocks that the rows read, and for each block the others that its prior reads."""

    def parts(blocks: Blocks) -> dict[tuple[str, str], Array]:
        state = model.function(blocks)
        priors = {("prior", name): state.log_priors[name] for name in blocks}
        return {("rows", ""): row_log_densities(state), **priors}

    read = inputs_read(parts, model.split(np.zeros(model.size)))
    return read["rows", ""], {name: read["prior", name] - {name} for name, _ in model.layout}
