"""Learn from its gradients what kind of prior a model has, and give it the form that divergences take.

A prior is Gaussian where the gradient of its log density is affine. If every other coordinate is independent of the
rest, each is tabulated on a grid, and the whole prior is known: its mass, its moments and draws from it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array
from scipy.special import ndtri

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import in_blocks
from postbayes._errors import ModelError
from postbayes._models.compiled import CompiledModel
from postbayes._objective.task import Task
from postbayes._updates.variational.criterion import latin_hypercube
from postbayes.divergences._base import Divergence
from postbayes.divergences._densities import LOG_2PI, Density, Gaussian, Prior

_MAX_COUPLED = 2000
_ADVICE = "KL(), Renyi(order) and Gamma(order) work with any prior"

_HALF_GRID = 1024
"""The number of grid points on each side of the centre."""

_Gradients = Callable[[np.ndarray], np.ndarray]
"""Gives the gradients of a log density at many points."""


class LogPrior(eqx.Module):
    """A model's log prior density. It depends on θ even where it is flat, so that it can be differentiated."""

    model: CompiledModel

    def __call__(self, theta: Array) -> Array:
        return self.model.log_prior(theta) + 0.0 * theta[0]

    def evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log densities and their gradients at many points."""
        return in_blocks(lambda block: _log_priors(self, block), points, 64)

    def gradients(self, points: np.ndarray) -> np.ndarray:
        """The gradients alone."""
        return self.evaluate(points)[1]


@compiled
def _log_priors(log_prior: LogPrior, points: Array) -> tuple[Array, Array]:
    return jax.vmap(jax.value_and_grad(log_prior))(points)


def prior_for(task: Task, divergence: Divergence) -> Prior:
    """The task's prior, with as much known of it as the divergence reads."""
    log_prior, start = LogPrior(task.problem.model), task.pilot.start
    structure = _find_structure(log_prior, start)
    if not divergence.whole_prior:
        return structure.gaussian if structure.is_gaussian.all() else Density(log_prior)
    count = int(np.clip(2**20 // start.size, 256, 2048))
    levels = latin_hypercube(count, start.size, np.random.default_rng(0))
    if structure.is_gaussian.all():
        return replace(structure.gaussian, noise=ndtri(levels))
    intractable = np.flatnonzero(structure.is_coupled & ~structure.is_gaussian)
    if intractable.size:
        raise ModelError(
            f"{divergence!r} needs a prior that is Gaussian or whose parameters are independent, and here "
            f"{task.names_of(intractable)} are neither. {_ADVICE}."
        )
    return _tabulate_prior(task, divergence, structure, levels)


class _Structure(NamedTuple):
    """Which of a prior's coordinates are tied to others, and which are Gaussian.

    Attributes:
        is_coupled: Whether a coordinate's gradient depends on another coordinate.
        is_gaussian: Whether its gradient is affine.
        gaussian: The Gaussian that has those gradients. It means nothing in the other coordinates.
    """

    is_coupled: np.ndarray
    is_gaussian: np.ndarray
    gaussian: Gaussian


def _find_structure(log_prior: LogPrior, start: np.ndarray) -> _Structure:
    """Fit the gradient of a Gaussian, g(θ) = −P (θ − m), by differences, and test the fit far into the tails."""
    size, rng = start.size, np.random.default_rng(0)
    # Any two coordinates differ in some bit, so one of these masks moves the first and not the second.
    bits = (np.arange(size) >> np.arange(size.bit_length())[:, None]) % 2 == 1
    masks, base = np.vstack([bits, ~bits]), start + rng.normal(0, 0.1, size)
    moves = np.vstack([np.zeros(size), np.ones(size), masks * rng.uniform(0.5, 1.5, masks.shape)])
    gradient, after_unit_move, *after_masked_moves = log_prior.gradients(base + moves)
    has_changed = ~np.isclose(after_masked_moves, gradient, rtol=1e-9, atol=1e-14)
    is_coupled = np.asarray((has_changed & ~masks).any(axis=0))
    coupled = np.flatnonzero(is_coupled)
    not_gaussian = _Structure(is_coupled, np.zeros(size, bool), Gaussian(base, np.ones(size)))
    if coupled.size > _MAX_COUPLED:
        return not_gaussian

    # P is diagonal, but for one block of the coupled coordinates.
    diagonal, block = np.where(is_coupled, 1.0, gradient - after_unit_move), np.zeros((0, 0))
    is_concave = np.isfinite(diagonal) & (diagonal > 0)
    scale = np.where(is_concave, diagonal, 1.0) ** -0.5
    gaussian = Gaussian(base, scale)
    if coupled.size:
        block = (gradient - log_prior.gradients(base + (np.arange(size) == coupled[:, None])))[:, coupled]
        factor = np.diag(scale)
        try:
            factor[np.ix_(coupled, coupled)] = _cholesky_of_inverse(block)
        except np.linalg.LinAlgError:
            return not_gaussian
        gaussian = Gaussian(base, None, factor)
    gaussian = replace(gaussian, mean=base + gaussian.covariance_times(np.nan_to_num(gradient)))

    noise = np.geomspace(0.3, 100, 12)[:, None] * rng.standard_normal((12, size))
    offsets = gaussian.transform_noise(noise) - gaussian.mean
    expected = -diagonal * offsets
    expected[:, coupled] = -offsets[:, coupled] @ block
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(log_prior.gradients(gaussian.mean + offsets) - expected).max(axis=0)
        return _Structure(is_coupled, is_concave & (errors < 1e-6 * np.abs(expected).max(axis=0)), gaussian)


def _cholesky_of_inverse(precision: np.ndarray) -> np.ndarray:
    if not np.isfinite(precision).all():
        raise np.linalg.LinAlgError
    return np.tril(np.linalg.inv(np.linalg.cholesky(precision[::-1, ::-1])[::-1, ::-1]).T)


def _tabulate_prior(task: Task, divergence: Divergence, structure: _Structure, levels: np.ndarray) -> Density:
    """Describe a prior that is a Gaussian block beside independent coordinates of any shape."""
    log_prior, gaussian = LogPrior(task.problem.model), structure.gaussian
    others = np.flatnonzero(~structure.is_gaussian)
    scale = np.diag(gaussian.factor) if gaussian.factor is not None else np.asarray(gaussian.scale)

    def with_others(vector: np.ndarray, values: np.ndarray) -> np.ndarray:
        filled = np.array(np.broadcast_to(vector, (*values.shape[:-1], gaussian.mean.size)))
        filled[..., others] = values
        return filled

    def gaussian_with_others(mean: np.ndarray, sd: np.ndarray) -> Gaussian:
        if gaussian.factor is None:
            return Gaussian(with_others(gaussian.mean, mean), with_others(scale, sd))
        factor = gaussian.factor.copy()
        factor[others, others] = sd
        return Gaussian(with_others(gaussian.mean, mean), None, factor)

    marginals = _Marginals.of(
        lambda x: log_prior.gradients(with_others(gaussian.mean, x))[:, others], task.pilot.start[others]
    )
    improper = others[~marginals.has_moment(0)]
    if improper.size:
        raise ModelError(
            f"{divergence!r} needs a proper prior, and that of {task.names_of(improper)} is flat, or "
            f"too vague to integrate. {_ADVICE}."
        )
    # The mass is the density at the centre, times the integral of each factor relative to its value there.
    (at_centre,), _ = log_prior.evaluate(with_others(gaussian.mean, marginals.centre)[None])
    log_gaussian_mass = np.sum(np.log(scale[structure.is_gaussian]) + LOG_2PI / 2)
    log_mass = float(at_centre + np.log(marginals.mass.sum(axis=0)).sum() + log_gaussian_mass)
    draws = with_others(gaussian.transform_noise(ndtri(levels)), marginals.quantiles(levels[:, others]))
    if not marginals.has_moment(2).all():
        return Density(log_prior, log_mass, draws)
    mean = marginals.expect(marginals.x)
    moments = gaussian_with_others(mean, np.sqrt(marginals.expect((marginals.x - mean) ** 2)))
    return Density(log_prior, log_mass, draws, moments, gaussian_with_others(mean, marginals.nearest_sd()))


@dataclass(frozen=True)
class _Marginals:
    """Independent densities on grids that are even in asinh, and so reach far tails.

    Attributes:
        x: The grids, shaped (points, densities).
        mass: Each point's part of the integral, where the density is 1 at the grid's centre.
    """

    x: np.ndarray
    mass: np.ndarray

    @classmethod
    def of(cls, gradients: _Gradients, centre: np.ndarray) -> "_Marginals":
        """Find each density's mode and width, whatever its units, and lay a grid around it."""
        width = tiny = np.full(centre.size, 1e-9)
        with np.errstate(all="ignore"):
            for _ in range(3):
                x, log_density, spacing = _integrate_gradients(gradients, centre, tiny, 50.0)
                centre = x[log_density.argmax(axis=0), np.arange(centre.size)]
                width = np.sum(spacing * (log_density >= log_density.max(axis=0) - 1), axis=0) / 4
            x, log_density, spacing = _integrate_gradients(gradients, centre, width, 30.0)
            return cls(x, np.exp(log_density) * spacing)

    @property
    def centre(self) -> np.ndarray:
        return self.x[_HALF_GRID]

    @np.errstate(all="ignore")
    def has_moment(self, power: int) -> np.ndarray:
        """Whether each integral of |x| to this power has died away at both ends of where it can be computed."""
        terms, columns = self.mass * np.abs(self.x - self.centre) ** power, np.arange(self.x.shape[1])
        first, last = np.argmax(self.mass > 0, axis=0), -1 - np.argmax(self.mass[::-1] > 0, axis=0)
        total = terms.sum(axis=0)
        return np.isfinite(total) & (terms[first, columns] + terms[last, columns] < 1e-5 * total)

    def expect(self, values: np.ndarray) -> np.ndarray:
        """The means of a function that is given on the grids."""
        return np.sum(self.mass * values, axis=0) / self.mass.sum(axis=0)

    def cdf(self) -> np.ndarray:
        return (np.cumsum(self.mass, axis=0) - self.mass / 2) / self.mass.sum(axis=0)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """The quantiles at these levels, which have a column for each density."""
        return np.column_stack(list(map(np.interp, levels.T, self.cdf().T, self.x.T)))

    def nearest_sd(self) -> np.ndarray:
        """The sd of the nearest Gaussian in Wasserstein distance, which is E[x Φ⁻¹(F(x))]."""
        return self.expect((self.x - self.centre) * ndtri(self.cdf().clip(1e-15, 1 - 1e-15)))


def _integrate_gradients(
    gradients: _Gradients, centre: np.ndarray, width: np.ndarray, reach: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Grids x = centre + width sinh t for |t| ≤ reach, the log densities less those at the centre, and the spacings."""
    t, step = np.linspace(-reach, reach, 2 * _HALF_GRID + 1)[:, None], reach / _HALF_GRID
    # The two-point Gauss rule reads inside each step and never at its ends, where a mode may be a kink.
    nodes = t[:-1, None] + step / 2 * (1 + np.array([[-1.0], [1.0]]) / np.sqrt(3))
    at_nodes = gradients((centre + width * np.sinh(nodes)).reshape(-1, centre.size))
    rises = step * np.mean(at_nodes.reshape(2 * _HALF_GRID, 2, -1) * width * np.cosh(nodes), axis=1)
    below, above = -np.cumsum(rises[:_HALF_GRID][::-1], axis=0)[::-1], np.cumsum(rises[_HALF_GRID:], axis=0)
    log_density = np.vstack([below, np.zeros(centre.size), above])
    log_density[~np.isfinite(log_density)] = -np.inf
    return centre + width * np.sinh(t), log_density, step * (width * np.cosh(t))
