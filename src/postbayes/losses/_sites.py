"""What a loss may need to know about the observed sites before anything is fitted."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, ExpandedDistribution, Unit

from postbayes._data import scales
from postbayes._engines.runtime.compiling import compiled
from postbayes._errors import DataError, ModelError
from postbayes._models.compiled import CompiledModel, Site
from postbayes._models.distributions import is_discrete, log_density, unwrap
from postbayes._models.distributions.implicit import Unscaled
from postbayes._models.distributions.properties import innermost
from postbayes._models.problem import Problem

T = TypeVar("T")


@dataclass(frozen=True)
class Observed:
    """One site.

    Attributes:
        y: Its observations, with the rows along one axis.
        frequency: How many copies each row stands for.
        examples: One row's distribution at each of two arbitrary values of the parameters.
        is_alike: Whether all rows have the same distribution.
    """

    y: np.ndarray
    frequency: np.ndarray
    examples: tuple[Distribution, Distribution]
    is_alike: bool

    @property
    def is_discrete(self) -> bool:
        """Whether the rows take separate values."""
        return is_discrete(self.examples[0])

    def medians(self) -> np.ndarray:
        """The median of each coordinate."""
        return self._by_coordinate(scales.median)

    def spreads(self) -> np.ndarray:
        """The MAD of each coordinate or, where most values are equal, the typical distance of the rest."""
        return self._by_coordinate(scales.spread)

    def with_values(self, y: np.ndarray) -> "Observed":
        """The same rows, on another scale."""
        return replace(self, y=y)

    def _by_coordinate(self, measure: Any) -> np.ndarray:
        present = self.frequency > 0
        columns = self.y[present].reshape(present.sum(), -1).T * 1.0
        found = [measure(each, self.frequency[present]) if present.any() else 1.0 for each in columns]
        return np.reshape(found, self.y.shape[1:])


def observed(problem: Problem, loss: object) -> list[Observed]:
    """Describe each site, and refuse one that is only a log density."""
    points = np.random.default_rng(0).uniform(-1, 1, (2, problem.model.size))
    looks = [_first_rows(problem.model, each, problem.has_density) for each in points]
    found, start = [], 0
    for y, (first, agrees), (second, agrees_again) in zip(problem.y, *looks, strict=True):
        if isinstance(first, Unit):
            raise ModelError(
                f"{loss!r} needs each row's whole distribution, but a factor, or a distribution that postbayes "
                "cannot take apart, gives only a log density. Use Gibbs(losses.Log()), or an Unnormalised model."
            )
        rows = np.asarray(y).reshape(-1, *first.event_shape)
        frequency = problem.frequency[start : start + len(rows)]
        found.append(Observed(rows, frequency, (first, second), bool(agrees & agrees_again)))
        start += len(rows)
    return found


def one_sample(problem: Problem, loss: object, instead: str) -> Observed:
    """The only site, whose rows must share one distribution."""
    sites = observed(problem, loss)
    if len(sites) > 1 or not sites[0].is_alike:
        raise ModelError(
            f"{loss!r} compares the rows with one another, so they must all come from one distribution. With "
            f"predictors or several observed sites, use {instead}."
        )
    return sites[0]


def fitted_scale(loss: object, name: str, given: Any, default: Any, event: tuple[int, ...]) -> np.ndarray:
    """A unit or a bandwidth: the user's if there is one, and otherwise the `default()` from the data."""
    value = np.array(default() if given is None else given, dtype=float)
    if not np.all(value > 0):
        raise DataError(
            f"{loss!r} takes its {name} from the spread of the rows, but that is 0. Leave out any column that is "
            f"constant, or give one, as in losses.{type(loss).__name__}({name}=1)."
        )
    return per_coordinate(name, value, event)


def per_coordinate(name: str, value: np.ndarray, event: tuple[int, ...]) -> np.ndarray:
    """Refuse a setting that is neither one number nor one for each coordinate."""
    if value.ndim and value.shape != event:
        raise ModelError(f"{name} must be one number or one for each coordinate of a row, not {value.size}.")
    return value


def fixed_bounds(site: Observed, loss: object) -> tuple[float, float]:
    """The ends of the support, which must be the same for every coordinate and at any parameters."""
    supports = [innermost(each).support for each in site.examples]
    supports = [getattr(each, "base_constraint", each) for each in supports]
    low = np.unique([getattr(each, "lower_bound", -math.inf) for each in supports])
    high = np.unique([getattr(each, "upper_bound", math.inf) for each in supports])
    if low.size > 1 or high.size > 1:
        raise ModelError(
            f"{loss!r} needs one fixed support, and this one depends on the parameters or differs between "
            "coordinates. Use losses.MMD() or losses.Beta()."
        )
    return float(low[0]), float(high[0])


def log_shape(distribution: Distribution, y: Array) -> Array:
    """The log density, which lacks its constant if the distribution does."""
    return (
        distribution.log_unscaled(y) if isinstance(distribution, Unscaled) else log_density(distribution, y)
    )


def filled(loss: T, **values: Any) -> T:
    """A copy of a loss with these fields set."""
    clone = copy.copy(loss)
    for name, value in values.items():
        object.__setattr__(clone, name, value)
    return clone


def first_row(distribution: Distribution) -> Distribution:
    """The distribution of the first row. `Observed.is_alike` vouches for it."""
    inner = unwrap(distribution)
    return _picked(inner, inner.batch_shape, (0,) * len(inner.batch_shape)) if inner.batch_shape else inner


def row_at(site: Site, position: Array) -> Distribution:
    """The distribution of one of a site's rows."""
    inner = unwrap(site.distribution)
    if not (rows := inner.batch_shape):
        return inner
    return _picked(inner, rows, jnp.unravel_index(position, site.shape)[-len(rows) :])


def _picked(value: Any, rows: tuple[int, ...], at: tuple[Any, ...]) -> Any:
    """A distribution, or any part of one, at this index of its leading axes."""
    if isinstance(value, ExpandedDistribution):
        inner = value.base_dist
        has_rows = len(inner.batch_shape) == len(value.batch_shape)
        return (_picked(inner, rows, at) if has_rows else inner).expand(value.batch_shape[len(rows) :])
    if isinstance(value, Distribution):
        clone = copy.copy(value)
        for name in set(value.gather_pytree_data_fields()) & set(vars(value)):
            parts = vars(value)[name]
            vars(clone)[name] = jax.tree.map(
                lambda part: _picked(part, rows, at), parts, is_leaf=_is_distribution
            )
        if _spans(value.batch_shape, rows):
            vars(clone)["_batch_shape"] = value.batch_shape[len(rows) :]
        return clone
    if not _spans(shape := getattr(value, "shape", ()), rows):
        return value
    return value[tuple(0 if length == 1 else index for length, index in zip(shape, at, strict=False))]


def _spans(shape: tuple[int, ...], rows: tuple[int, ...]) -> bool:
    return len(shape) >= len(rows) and all(mine in (1, all_) for mine, all_ in zip(shape, rows, strict=False))


def _is_distribution(value: Any) -> bool:
    return isinstance(value, Distribution)


@compiled
def _first_rows(model: CompiledModel, theta: Array, has_density: bool) -> list[tuple[Distribution, Array]]:
    def agrees(site: Site) -> Array:
        if not has_density or math.prod(unwrap(site.distribution).batch_shape) == 1:
            return jnp.array(True)
        own, shared = (
            log_density(each, site.y) for each in (site.distribution, first_row(site.distribution))
        )
        return jnp.allclose(own, shared, rtol=1e-12, atol=1e-12) & jnp.isfinite(own).any()

    return [(first_row(site.distribution), agrees(site)) for site in model(theta).sites]
