"""What a loss takes from the observed sites before any fit: their rows, their unit and their support."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_sigmoid, sigmoid, softplus
from numpyro.distributions import Distribution, ExpandedDistribution, Unit, constraints

from postbayes._data import scales
from postbayes._engines.runtime.compiling import PyTree, compiled
from postbayes._errors import DataError, ModelError, plural
from postbayes._models.compiled import CompiledModel, Site
from postbayes._models.distributions import is_discrete, log_density, unwrap
from postbayes._models.distributions.implicit import Unscaled
from postbayes._models.distributions.properties import closed_forms, innermost
from postbayes._models.problem import Problem
from postbayes.losses._base import Loss, Scale, SiteScale, coordinate_axes

T = TypeVar("T")


@dataclass(frozen=True)
class ObservedSite:
    """The rows of one observed site.

    Attributes:
        y: Its observations, with the rows along one axis.
        frequency: How many copies each row stands for or, with weights, a number in proportion to that.
        examples: One row's distribution at each of two arbitrary values of the parameters.
        is_iid: Whether all rows have the same distribution.
    """

    y: np.ndarray
    frequency: np.ndarray
    examples: tuple[Distribution, Distribution]
    is_iid: bool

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

    def _by_coordinate(self, statistic: Callable[[np.ndarray, np.ndarray], float]) -> np.ndarray:
        is_present = self.frequency > 0
        if not is_present.any():
            return np.ones(self.y.shape[1:])
        columns = self.y[is_present].reshape(is_present.sum(), -1).T * 1.0
        values = [statistic(column, self.frequency[is_present]) for column in columns]
        return np.reshape(values, self.y.shape[1:])


def observed_sites(problem: Problem, loss: Loss) -> list[ObservedSite]:
    """Describe each site, and refuse one that is only a log density."""
    points = np.random.default_rng(0).uniform(-1, 1, (2, problem.model.size))
    probes = [_first_rows(problem.model, theta, problem.has_density) for theta in points]
    sites, start, copies = [], 0, problem.units.population_frequency
    for y, (first, is_iid), (second, is_iid_again) in zip(problem.y, *probes, strict=True):
        if isinstance(first, Unit):
            raise ModelError(
                f"{loss!r} needs each row's whole distribution, but a factor, or a distribution that postbayes "
                "cannot take apart, gives only a log density. Use Calibrated(), or an Unnormalised model."
            )
        if closed_forms(innermost(first)).has_mass is not None:
            raise ModelError(
                f"{loss!r} does not suit a response that is partly continuous and partly discrete. Use Robust() "
                "or losses.Beta()."
            )
        rows = np.asarray(y).reshape(-1, *first.event_shape)
        frequency = copies[start : start + len(rows)]
        sites.append(ObservedSite(rows, frequency, (first, second), bool(is_iid & is_iid_again)))
        start += len(rows)
    return sites


@compiled
def _first_rows(model: CompiledModel, theta: Array, has_density: bool) -> list[tuple[Distribution, Array]]:
    """For each site, the first row's distribution, and whether it gives every row the right density."""

    def is_iid(site: Site) -> Array:
        if not has_density or math.prod(unwrap(site.distribution).batch_shape) == 1:
            return jnp.array(True)
        true, shared = log_density(*site), log_density(first_row(site.distribution), site.y)
        return jnp.allclose(true, shared, rtol=1e-12, atol=1e-12) & jnp.isfinite(true).any()

    return [(first_row(site.distribution), is_iid(site)) for site in model(theta).sites]


def one_sample(problem: Problem, loss: Loss, instead: str) -> ObservedSite:
    """The only site, whose rows must share one distribution."""
    sites = observed_sites(problem, loss)
    if len(sites) > 1 or not sites[0].is_iid:
        raise ModelError(
            f"{loss!r} compares the rows with one another, so they must all come from one distribution. With "
            f"predictors or several observed sites, use {instead}."
        )
    return sites[0]


def unnormalised_log_density(distribution: Distribution, y: Array) -> Array:
    """The log density, which lacks its constant if the distribution does."""
    if isinstance(distribution, Unscaled):
        return distribution.log_unscaled(y)
    return log_density(distribution, y)


def first_row(distribution: Distribution) -> Distribution:
    """The distribution of the first row, which serves for all if `ObservedSite.is_iid`."""
    inner = unwrap(distribution)
    rows = inner.batch_shape
    return _take_row(inner, rows, (0,) * len(rows)) if rows else inner


def row_at(site: Site, position: Array) -> Distribution:
    """The distribution of one of a site's rows."""
    inner = unwrap(site.distribution)
    rows = inner.batch_shape
    return _take_row(inner, rows, jnp.unravel_index(position, site.shape)[-len(rows) :]) if rows else inner


def _take_row(value: PyTree, rows: tuple[int, ...], index: tuple[int | Array, ...]) -> PyTree:
    """A distribution, or any part of one, at this index of its leading axes, whose shape is `rows`."""
    if isinstance(value, ExpandedDistribution):
        inner = value.base_dist
        if len(inner.batch_shape) == len(value.batch_shape):
            inner = _take_row(inner, rows, index)
        return inner.expand(value.batch_shape[len(rows) :])
    if isinstance(value, Distribution):
        clone = copy.copy(value)
        for name in set(value.gather_pytree_data_fields()) & set(vars(value)):
            vars(clone)[name] = jax.tree.map(
                lambda part: _take_row(part, rows, index),
                vars(value)[name],
                is_leaf=lambda part: isinstance(part, Distribution),
            )
        if _has_row_axes(value.batch_shape, rows):
            vars(clone)["_batch_shape"] = value.batch_shape[len(rows) :]
        return clone
    shape = getattr(value, "shape", ())
    if not _has_row_axes(shape, rows):
        return value
    return value[tuple(0 if length == 1 else place for length, place in zip(shape, index, strict=False))]


def _has_row_axes(shape: tuple[int, ...], rows: tuple[int, ...]) -> bool:
    return len(shape) >= len(rows) and all(
        length in (1, full) for length, full in zip(shape, rows, strict=False)
    )


# Units, bandwidths and centres


class LossWithUnit(Loss):
    """A loss whose value would depend on the response's units, were it not given one of its own."""

    unit: Scale | None = eqx.field(default=None, kw_only=True)

    def _for_site(self, y: np.ndarray, scale: SiteScale) -> Loss:
        unit = scale() if self.unit is None else self.unit
        unit = 1.0 if unit is None else unit  # Discrete rows have no unit.
        if not np.all(unit > 0):
            raise DataError(
                f"{self!r} measures residuals against their median size, but that is 0: half of the rows or "
                f"more are fitted exactly, or there are too few. Give a unit on the scale of the response, as "
                f"in Gibbs(losses.{type(self).__name__}(unit=1)), or use a family for counts or categories."
            )
        unit = np.array(unit, dtype=float)
        return with_fields(self, unit=per_coordinate("unit", unit, y.shape[-unit.ndim :]))


def checked_scale(owner: str, name: str, given: Any, *, positive: bool = True) -> Scale | None:
    """A user's unit, bandwidth or centre as a float, or as an array with one for each coordinate."""
    if given is None:
        return None
    try:
        array = np.array(given, dtype=float)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if not array.size or not np.isfinite(array).all() or (positive and array.min() <= 0):
        wanted = (
            "positive number on the scale of the response" if positive else "number on the scale of the data"
        )
        raise ModelError(f"{owner}: {name} must be a {wanted}, not {given!r}.")
    return array if array.ndim else float(array)


def fitted_scale(
    loss: Loss, name: str, given: Scale | None, default: Callable[[], Scale], event: tuple[int, ...]
) -> np.ndarray:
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


def with_fields(loss: T, **values: object) -> T:
    """A copy of a loss with these fields set. Its constructor would refuse traced and private ones."""
    clone = copy.copy(loss)
    for name, value in values.items():
        object.__setattr__(clone, name, value)
    return clone


# Bounded supports


class RealLine(eqx.Module):
    """A smooth map from x on the real line, where no edge gets in a loss's way, to y in the support.

    Beside one edge, y is `edge + reach × softplus(x)`. Unlike the exponential that leaves the far tail as it is,
    so a weight that tames an outlier in y tames it in x. Between two edges, it is `edge + reach × sigmoid(x)`.
    """

    kind: Literal["whole", "half", "interval"] = eqx.field(static=True, default="whole")
    edge: float = 0.0
    reach: Scale = 1.0

    @classmethod
    def of(cls, site: ObservedSite, loss: Loss) -> tuple[Self, ObservedSite]:
        """The map that suits a site, and the site with its rows on the real line."""
        low, high = _fixed_bounds(site, loss)
        if math.isinf(low) and math.isinf(high):
            return cls(), site
        y = site.y[site.frequency > 0]
        on_edge = int(np.sum((y <= low) | (y >= high)))
        if on_edge:
            raise DataError(
                f"{loss!r} needs the data inside their support, from {low:g} to {high:g}, but they have "
                f"{plural(on_edge, 'value')} on its edge. If those were rounded, move them in by half a unit."
            )
        if math.isfinite(high - low):
            line = cls("interval", low, high - low)
        else:
            edge = low if math.isfinite(low) else high
            line = cls("half", edge, site.medians() - edge)
        return line, replace(site, y=to_real_line(line, site.y))

    def invert(self, y: Array) -> Array:
        """The x that maps to y."""
        if self.kind == "whole":
            return jnp.asarray(y, dtype=float)
        share = (y - self.edge) / self.reach
        return share + jnp.log(-jnp.expm1(-share)) if self.kind == "half" else jnp.log(share / (1 - share))

    def log_density(self, distribution: Distribution, x: Array) -> Array:
        """The log density of x, which lacks its constant only if the distribution does."""
        if self.kind == "whole":
            return unnormalised_log_density(distribution, x)
        share, log_jacobian = softplus(x), jnp.log(jnp.abs(self.reach)) + log_sigmoid(x)
        if self.kind == "interval":
            share, log_jacobian = sigmoid(x), log_jacobian + log_sigmoid(-x)
        y = share * self.reach + self.edge
        return unnormalised_log_density(distribution, y) + log_jacobian.sum(coordinate_axes(distribution))


to_real_line = compiled(RealLine.invert)


def _fixed_bounds(site: ObservedSite, loss: Loss) -> tuple[float, float]:
    """The ends of the support, which must be one interval for every coordinate and at any parameters."""
    supports = [_coordinate_support(innermost(example)) for example in site.examples]
    low = np.unique([getattr(support, "lower_bound", -math.inf) for support in supports])
    high = np.unique([getattr(support, "upper_bound", math.inf) for support in supports])
    if low.size > 1 or high.size > 1:
        raise ModelError(
            f"{loss!r} needs one fixed support, and this one depends on the parameters or differs between "
            "coordinates. Use losses.MMD() or losses.Beta()."
        )
    support = _coordinate_support(site.examples[0])
    has_bound = np.isfinite([low, high]).any() or hasattr(support, "lower_bound")
    if support.event_dim or not (has_bound or isinstance(support, type(constraints.real))):
        raise ModelError(f"{loss!r} needs each coordinate to range over an interval, not over {support}.")
    return float(low[0]), float(high[0])


def _coordinate_support(distribution: Any) -> constraints.Constraint:
    return getattr(distribution.support, "base_constraint", distribution.support)
