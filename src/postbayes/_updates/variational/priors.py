"""Learn from its slopes what kind of prior a model has, and give it the form that divergences take.

A prior is Gaussian where its slope is affine. If every other coordinate is independent of the rest, each is
tabulated, and the whole prior is known: its mass, its moments and draws from it.
"""

from dataclasses import dataclass, replace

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
from postbayes._updates.variational.marginals import Marginals
from postbayes._updates.variational.noise import stratified
from postbayes.divergences._base import Divergence
from postbayes.divergences._densities import LOG_2PI, Density, Gaussian, Prior

_MOST_COUPLED = 2000
_BLOCK = 64
_INSTEAD = "KL(), Renyi(order) and Gamma(order) work with any prior"


class _LogPrior(eqx.Module):
    model: CompiledModel

    def __call__(self, theta: Array) -> Array:
        return self.model.log_prior(theta) + 0.0 * theta[0]


@dataclass(frozen=True)
class _Survey:
    """Which coordinates are tied to others, and which are Gaussian.

    Attributes:
        is_coupled: Whether its slope depends on another coordinate.
        is_gaussian: Whether its slope is affine.
        fit: The Gaussian whose slopes those are. It means nothing in the other coordinates.
    """

    is_coupled: np.ndarray
    is_gaussian: np.ndarray
    fit: Gaussian


def density(task: Task) -> Density:
    """The task's prior, as a log density alone."""
    return Density(_LogPrior(task.problem.model))


def prior_for(task: Task, divergence: Divergence) -> Prior:
    """The task's prior, with as much known of it as the divergence reads."""
    function, start = _LogPrior(task.problem.model), task.pilot.start
    survey = _surveyed(function, start)
    if not divergence.whole_prior:
        return survey.fit if survey.is_gaussian.all() else Density(function)
    count = int(np.clip(2**20 // start.size, 256, 2048))
    levels = stratified(count, start.size, np.random.default_rng(0))
    if survey.is_gaussian.all():
        return replace(survey.fit, noise=ndtri(levels))
    if (tied := np.flatnonzero(survey.is_coupled & ~survey.is_gaussian)).size:
        raise ModelError(
            f"{divergence!r} needs a prior that is Gaussian or whose parameters are independent, and here "
            f"{task.names(tied)} are neither. {_INSTEAD}."
        )
    return _tabulated(task, divergence, function, survey, levels)


def _surveyed(function: _LogPrior, start: np.ndarray) -> _Survey:
    size, rng = start.size, np.random.default_rng(0)
    # Any two coordinates differ in some bit, so one of these masks moves the first and not the second.
    bits = (np.arange(size) >> np.arange(size.bit_length())[:, None]) % 2 == 1
    masks, base = np.vstack([bits, ~bits]), start + rng.normal(0, 0.1, size)
    moves = masks * rng.uniform(0.5, 1.5, masks.shape)
    here, beyond, *moved = _slopes(function, base + np.vstack([np.zeros(size), np.ones(size), moves]))
    is_coupled = np.asarray((~masks & ~np.isclose(moved, here, rtol=1e-9, atol=1e-14)).any(axis=0))
    coupled, unknown = np.flatnonzero(is_coupled), Gaussian(base, np.ones(size))

    own = np.where(is_coupled, 1.0, here - beyond)
    is_concave = np.isfinite(own) & (own > 0)
    scale = np.where(is_concave, own, 1.0) ** -0.5
    fit = Gaussian(base, scale)
    block = np.zeros((0, 0))
    if coupled.size:
        if coupled.size > _MOST_COUPLED:
            return _Survey(is_coupled, np.zeros(size, bool), unknown)
        block = (here - _slopes(function, base + (np.arange(size) == coupled[:, None])))[:, coupled]
        factor = np.diag(scale)
        try:
            factor[np.ix_(coupled, coupled)] = _inverse_root(block)
        except np.linalg.LinAlgError:
            return _Survey(is_coupled, np.zeros(size, bool), unknown)
        fit = Gaussian(base, None, factor)
    fit = replace(fit, mean=base + fit.times(np.nan_to_num(here)))

    offsets = fit.at(np.geomspace(0.3, 100, 12)[:, None] * rng.standard_normal((12, size))) - fit.mean
    expected = -own * offsets
    expected[:, coupled] = -offsets[:, coupled] @ block
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(_slopes(function, fit.mean + offsets) - expected).max(axis=0)
        return _Survey(is_coupled, is_concave & (errors < 1e-6 * np.abs(expected).max(axis=0)), fit)


def _inverse_root(precision: np.ndarray) -> np.ndarray:
    """The lower Cholesky factor of the inverse."""
    if not np.isfinite(precision).all():
        raise np.linalg.LinAlgError
    return np.tril(np.linalg.inv(np.linalg.cholesky(precision[::-1, ::-1])[::-1, ::-1]).T)


def _tabulated(
    task: Task, divergence: Divergence, function: _LogPrior, survey: _Survey, levels: np.ndarray
) -> Density:
    """A Gaussian block beside independent coordinates of any shape."""
    fit, others = survey.fit, np.flatnonzero(~survey.is_gaussian)

    def with_others(vector: np.ndarray, values: np.ndarray) -> np.ndarray:
        filled = np.array(np.broadcast_to(vector, (*values.shape[:-1], fit.mean.size)))
        filled[..., others] = values
        return filled

    def gaussian(mean: np.ndarray, sd: np.ndarray) -> Gaussian:
        if fit.factor is None:
            return Gaussian(with_others(fit.mean, mean), with_others(fit.scale, sd))
        factor = fit.factor.copy()
        factor[others, others] = sd
        return Gaussian(with_others(fit.mean, mean), None, factor)

    table = Marginals.of(
        lambda x: _slopes(function, with_others(fit.mean, x))[:, others], task.pilot.start[others]
    )
    if not (is_proper := table.has_moment(0)).all():
        raise ModelError(
            f"{divergence!r} needs a proper prior, and that of {task.names(others[~is_proper])} is flat, or "
            f"too vague to integrate. {_INSTEAD}."
        )
    height = _evaluated(function, with_others(fit.mean, table.centre)[None])[0][0]
    roots = (fit.scale if fit.factor is None else np.diag(fit.factor))[survey.is_gaussian]
    log_mass = height + np.log(table.mass.sum(axis=0)).sum() + np.sum(np.log(roots) + LOG_2PI / 2)
    draws = with_others(fit.at(ndtri(levels)), table.quantiles(levels[:, others]))
    if not table.has_moment(2).all():
        return Density(function, float(log_mass), draws)
    mean = table.mean_of(table.x)
    moments = gaussian(mean, np.sqrt(table.mean_of((table.x - mean) ** 2)))
    return Density(function, float(log_mass), draws, moments, gaussian(mean, table.nearest_sd()))


def _slopes(function: _LogPrior, points: np.ndarray) -> np.ndarray:
    return _evaluated(function, points)[1]


def _evaluated(function: _LogPrior, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return in_blocks(lambda block: _log_priors(function, block), points, _BLOCK)


@compiled
def _log_priors(function: _LogPrior, points: Array) -> tuple[Array, Array]:
    return jax.vmap(jax.value_and_grad(function))(points)
