"""What a loss may need to know about the observed sites before anything is fitted."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, Unit

from postbayes._distributions import is_discrete, log_density, unwrap
from postbayes._errors import DataError, ModelError
from postbayes._models import scales
from postbayes._models.problem import Model, Problem, Site
from postbayes._runtime.compiling import compiled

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


def filled(loss: T, **values: Any) -> T:
    """A copy of a loss with these fields set."""
    clone = copy.copy(loss)
    for name, value in values.items():
        object.__setattr__(clone, name, value)
    return clone


def first_row(distribution: Distribution) -> Distribution:
    """The distribution of the first row. `Observed.is_alike` vouches for it."""
    inner = unwrap(distribution)
    return _without_rows(inner, inner.batch_shape) if inner.batch_shape else inner


def _without_rows(value: Any, rows: tuple[int, ...]) -> Any:
    if not isinstance(value, Distribution):
        return jax.tree.map(lambda leaf: _first(leaf, rows), value, is_leaf=_is_distribution)
    clone = copy.copy(value)
    for name in set(value.gather_pytree_data_fields()) & set(vars(value)):
        vars(clone)[name] = _without_rows(vars(value)[name], rows)
    if _spans(value.batch_shape, rows):
        vars(clone)["_batch_shape"] = value.batch_shape[len(rows) :]
    return clone


def _first(leaf: Any, rows: tuple[int, ...]) -> Any:
    if isinstance(leaf, Distribution):
        return _without_rows(leaf, rows)
    return leaf[(0,) * len(rows)] if _spans(getattr(leaf, "shape", ()), rows) else leaf


def _spans(shape: tuple[int, ...], rows: tuple[int, ...]) -> bool:
    return len(shape) >= len(rows) and all(mine in (1, all_) for mine, all_ in zip(shape, rows, strict=False))


def _is_distribution(value: Any) -> bool:
    return isinstance(value, Distribution)


@compiled
def _first_rows(model: Model, theta: Array, has_density: bool) -> list[tuple[Distribution, Array]]:
    def agrees(site: Site) -> Array:
        if not has_density or math.prod(unwrap(site.distribution).batch_shape) == 1:
            return jnp.array(True)
        own, shared = (
            log_density(each, site.y) for each in (site.distribution, first_row(site.distribution))
        )
        return jnp.allclose(own, shared, rtol=1e-12, atol=1e-12) & jnp.isfinite(own).any()

    return [(first_row(site.distribution), agrees(site)) for site in model(theta).sites]
