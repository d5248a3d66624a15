"""Give Student's tails to the draws of each parameter whose variance has few degrees of freedom.

A calibrated posterior is sampled at the width of a Normal that has Student's 95% interval. That is too wide at 50% and
too narrow at 99%. So each such parameter's draws are then moved to Student's quantiles, which leaves their order, their
mean and that interval as they were. The other parameters follow by their regression on it.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr, ndtri, stdtrit

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.target import log_densities
from postbayes._models.compiled import CompiledModel
from postbayes._models.distributions import centre
from postbayes._models.problem import Problem
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.linear import Linear
from postbayes._objective.objective import Objective
from postbayes._objective.small_samples import student_factor
from postbayes._objective.values import location_coordinates

FEW_DF = 50
"""With more, a Normal's 50% and 99% intervals are within 2% of Student's."""

_LAST_EXACT = 2.6
"""This Normal score lies just past the 99% interval."""

_MAX_MOVE = 3.0
"""Further out, no draw is moved by more than so many sds, or than at that score. So means and sds stay finite."""

_MAX_LOG_FACTOR = 2.3
"""No tail is drawn out to where a scale or a row's mean has grown tenfold. Under Student's t, eˣ has no mean."""

_HEAVY_DF = 6
"""With more, the tails are too light for a row's mean to need that limit."""

_SWEEPS = 3
_MAX_HALVINGS = 10


@dataclass(frozen=True)
class StudentTails:
    """The parameters that are to have Student's tails.

    Attributes:
        parameters: A row for each, which gives it as a linear function of the model's vector.
        variances: What the posterior variance of each would be under a flat prior.
        df: The degrees of freedom of each.
    """

    parameters: np.ndarray
    variances: np.ndarray
    df: np.ndarray

    def apply(
        self, theta: np.ndarray, growth: np.ndarray | None = None, *, keeps_shape: bool = True
    ) -> np.ndarray:
        """The draws with those tails, which `growth_rates` limit.

        Unless they keep their own shape, they get Student's throughout.
        """
        mean = theta.mean(axis=0)
        centred = theta - mean
        values = centred @ self.parameters.T
        sds = np.ptp(np.quantile(values, [0.025, 0.975], axis=0), axis=0) / (2 * ndtri(0.975))
        if not sds.all():
            return theta

        # The rows give only a share of a posterior's precision, and the prior's share is known exactly.
        share = np.minimum(sds**2 / (0.9 * self.variances), 1)
        normal = np.outer(sds, ndtri((np.arange(len(theta)) + 0.5) / len(theta)))
        reaches = np.full(sds.size, np.inf) if growth is None else _MAX_LOG_FACTOR / (growth * sds + 1e-100)
        moves = _moves(self.df / share**2, reaches, len(theta))
        targets = (np.sort(values, axis=0).T if keeps_shape else normal) + sds[:, None] * moves
        regressions = values.T @ centred / np.sum(values**2, axis=0)[:, None]

        # Each move upsets the others a little, so they are repeated. The fewest degrees of freedom come last.
        sweeps = _SWEEPS if 1 < self.df.size <= 50 else 1
        for index in np.tile(np.argsort(-self.df), sweeps):
            current = centred @ self.parameters[index]
            order = np.argsort(current)
            current[order] = targets[index] - current[order]
            centred += np.outer(current, regressions[index])
        return mean + centred


def growth_rates(problem: Problem, theta: np.ndarray, parameters: np.ndarray, df: np.ndarray) -> np.ndarray:
    """How fast the model grows exponentially with each of these parameters, around the mean of the draws.

    The rate is 1 for the log of a scale and for a dummy under a log link, and 0 where the rows' means are linear.
    """
    mean, linear = theta.mean(axis=0), Linear.of(problem.model)
    is_noise = ~(parameters != 0)[:, location_coordinates(problem, mean)].any(axis=1)
    rates = 1.0 * is_noise
    if linear is None or not linear.is_least_squares:
        centred = theta - mean
        for index in np.flatnonzero(~is_noise & (df < _HEAVY_DF)):
            values = centred @ parameters[index]
            rates[index] = _growth_of_means(
                problem.model, mean, values @ centred / (values @ values + 1e-300)
            )
    return np.nan_to_num(rates)


@compiled
def _growth_of_means(model: CompiledModel, theta: Array, direction: Array) -> Array:
    """|m″| / |m′| along a direction, for the vector m of the rows' means."""

    def means(point: Array) -> Array:
        centres = [centre(site.distribution) for site in model(point).sites]
        return jnp.concatenate([jnp.zeros(1), *(own.ravel() for own in centres if own is not None)])

    first, second = jax.jvp(lambda point: jax.jvp(means, (point,), (direction,))[1], (theta,), (direction,))
    return jnp.sqrt(jnp.nansum(second**2) / jnp.nansum(first**2))


def within_support(objective: Objective, theta: np.ndarray) -> np.ndarray:
    """The draws, with any that give a fitted row an impossible mean brought halfway to the centre until they do not.

    That can happen only under a link such as the identity or the inverse, for a response that must be positive.
    """
    linear = Linear.of(objective.model)
    if (
        linear is None
        or FAMILIES[linear.family].is_unbounded
        or not FAMILIES[linear.family].has_units(linear.link)
    ):
        return theta
    theta, middle, doubtful = theta.copy(), np.median(theta, axis=0), np.arange(len(theta))
    for _ in range(_MAX_HALVINGS):
        doubtful = doubtful[~np.isfinite(log_densities(objective, theta[doubtful]))]
        if not doubtful.size:
            break
        theta[doubtful] = (theta[doubtful] + middle) / 2
    return theta


def _moves(df: np.ndarray, reaches: np.ndarray, count: int) -> np.ndarray:
    """How many sds take each of `count` ordered Normal draws to Student's quantile, for each of these df.

    None is moved outwards past its parameter's reach, which is in sds too.
    """
    z = ndtri((np.arange(count) + 0.5) / count)
    grid = np.append(np.linspace(0, _LAST_EXACT, 53), np.linspace(2.7, 5, 24))
    moves = stdtrit(df[:, None], ndtr(grid)) / np.sqrt(student_factor(df))[:, None] - grid
    limits = np.maximum(moves[:, grid <= _LAST_EXACT][:, -1:], _MAX_MOVE)
    limits = np.minimum(limits, np.maximum(reaches[:, None] - grid, 0))
    return np.array([np.sign(z) * np.interp(np.abs(z), grid, row) for row in np.minimum(moves, limits)])
