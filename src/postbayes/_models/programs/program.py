"""What NumPyro and PyMC models share: named arrays as data, and the route from a `Program` to a `Problem`."""

import abc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from postbayes._data.rows import (
    Rows,
    SideValues,
    TableOrArrays,
    argument_of,
    note_design,
    per_row,
    side_values,
)
from postbayes._data.units import Units
from postbayes._engines.runtime.compiling import PyTree, compiled, traced_once
from postbayes._engines.runtime.freezing import Frozen, check_indexes, freeze, inputs_read
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, Error, ModelError, listing, plural, suggestion
from postbayes._models.compiled import Blocks, CompiledModel, Site, State, element_names
from postbayes._models.distributions import integral_effort
from postbayes._models.model import Capability, Model
from postbayes._models.noise import spread
from postbayes._models.prediction import Forecast, Forecaster, MissingForecaster, SpreadVariables
from postbayes._models.problem import Data, Labels, Likelihood, Parameters, Problem, in_order
from postbayes._models.programs.latent_values import find_latent_values, row_log_densities


class ProgramModel(Model):
    """A model that is the user's own code, and whose data are named arrays."""

    _offers: ClassVar[Capability] = Capability.PARAMETERS | Capability.IDENTIFIED | Capability.LIKELIHOOD
    _settings_key: ClassVar[str | None] = None

    def _read(self, rows: Rows) -> Rows:
        _check_series_order(rows)
        return super()._read(rows)

    def _copy_more_data(self, data: Any, rows: Rows, problem: Problem) -> TableOrArrays:
        return copy_arrays(data)

    def _stored(self, forecaster: Forecaster | None) -> dict[str, Any]:
        return {"sites": ()} if forecaster is None else forecaster.stored()

    @classmethod
    def _restore_forecaster(cls, stored: Mapping[str, Any], model: Any, rows: Rows) -> Forecaster | None:
        if not stored["sites"]:
            return None
        return MissingForecaster(cls._called) if model is None else model._forecaster(stored["sites"], rows)

    @abc.abstractmethod
    def _forecaster(self, sites: tuple[str, ...], rows: Rows) -> Forecaster:
        """The forecaster of these observed sites, after a fit to these rows."""


def function_name(function: Callable[..., object]) -> str:
    """The name of a user's function, for a message."""
    return getattr(function, "__name__", type(function).__name__)


@contextmanager
def report_failures(message: str) -> Iterator[None]:
    """Turn any exception from the user's code into a `ModelError` that opens with this message."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise ModelError(f"{message} {type(error).__name__}: {error}") from error


# Reading the data


def copy_arrays(data: Any) -> dict[str, Any]:
    """Copy a program's data, with every array in 64 bits."""
    if isinstance(data, pd.DataFrame):
        data = dict(data.items())
    if not isinstance(data, Mapping | None):
        raise DataError(f"A NumPyro model takes a dict of its keyword arguments, not {type(data).__name__}.")
    return {name: _copy_array(value) for name, value in (data or {}).items()}


def _copy_array(value: Any) -> Any:
    if isinstance(value, Mapping):
        return copy_arrays(value)
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered and dtype.categories.dtype.kind == "O":
        return pd.Categorical(value).copy()  # As times, these labels need their order.
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    if isinstance(value, pd.Series) and pd.api.types.is_numeric_dtype(value) and value.hasnans:
        value = value.to_numpy(float, na_value=np.nan)
    if isinstance(value, list):
        is_array = all(isinstance(item, int | float | np.number | list) for item in value)
    else:
        is_array = hasattr(value, "__array__") and not isinstance(value, pd.DataFrame)
    if not is_array:
        return value
    array = np.array(value)
    wide_types = {"f": np.float64, "i": np.int64, "u": np.int64}
    array = array.astype(wide_types.get(array.dtype.kind, array.dtype))
    return jax.device_put(array) if isinstance(value, jax.Array) else array


def _check_series_order(rows: Rows) -> None:
    """Refuse a side column that is ordered unlike a Series among the data, since a program's rows go by position."""
    values = [value for _, value in rows.data.items()] if hasattr(rows.data, "items") else []
    for name, given in rows.side.items():
        if not isinstance(given, pd.Series):
            continue
        argument = argument_of(name)
        columns = [value for value in values if isinstance(value, pd.Series) and len(value) == len(given)]
        if not all(column.index.equals(given.index) for column in columns):
            raise DataError(
                f"The index of {argument} differs from that of the data. Put them in the same order, or "
                f"pass {argument}.to_numpy() to match them by position."
            )


def assign_factors(factors: Sequence[str], rows: Rows) -> tuple[list[str], tuple[str, ...]]:
    """The factors that the user has called data, and those that the user has called neither prior nor data."""
    roles = rows.factors or {}
    if not isinstance(roles, Mapping):
        raise ModelError(f'factors must be a dict such as {{"penalty": "prior"}}, not {roles!r}.')
    for name, role in roles.items():
        if name not in factors:
            raise ModelError(
                f'factors names "{name}", which is not a factor of the model. {suggestion(name, factors)}'
            )
        if role not in ("prior", "data"):
            raise ModelError(f'The factor "{name}" must be "prior" or "data", not {role!r}.')
    data_factors = [name for name in factors if roles.get(name) == "data"]
    return data_factors, tuple(name for name in factors if name not in roles)


def check_observed(
    name: str, y: ArrayLike, support: constraints.Constraint | None = None, present: ArrayLike = True
) -> None:
    """Refuse observations that are not finite, or that lie outside the fixed part of a NumPyro support."""
    y, present = np.asarray(y, dtype=float), np.asarray(present)
    present = present.reshape(present.shape + (1,) * getattr(support, "event_dim", 0))
    support = getattr(support, "base_constraint", support)
    low, high = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
    if isinstance(support, type(constraints.boolean)):
        low, high = 0, 1
    faults = {"missing or infinite values. Leave them out or mask them": ~np.isfinite(y)}
    if getattr(support, "is_discrete", False):
        faults["values that are not whole numbers"] = y != np.floor(y)
    if isinstance(low, int | float):
        faults[f"values below {low:g}, which its distribution cannot give"] = y < low
    if isinstance(high, int | float):
        faults[f"values above {high:g}, which its distribution cannot give"] = y > high
    for fault, is_faulty in faults.items():
        positions = np.argwhere(is_faulty & present).tolist()
        if positions:
            place = f"{plural(len(positions), 'place')}, first {name}{positions[0] or ''}"
            raise DataError(f'The observed site "{name}" has, in {place}, {fault}.')


# From a program to a problem


class RowWeights(NamedTuple):
    """The factor on each row of a site, and whether the row is unmasked. Both have the rows' shape."""

    scale: Array
    present: Array


@dataclass(frozen=True)
class Program:
    """A user's model, described in terms that do not depend on its library.

    Attributes:
        run: Maps the unconstrained blocks to the state and to each site's weights. Each site's `y` has the
            full shape of its rows, with some valid value where a row is masked.
        shapes: The shape of each unconstrained block, by parameter name.
        values: The names of the parameters and derived quantities, in the order to show them.
        sites: The names of the observed sites.
        forecaster: How to predict for new data.
        improper: The parameters whose prior has no finite mass.
        unassigned: Factors that were counted as prior without the user's saying so.
        labels: Labels along the axes of array-valued names.
    """

    run: Callable[[Blocks], tuple[State, tuple[RowWeights, ...]]]
    shapes: Mapping[str, tuple[int, ...]]
    values: Sequence[str]
    sites: Sequence[str]
    forecaster: Forecaster | None
    improper: tuple[str, ...]
    unassigned: tuple[str, ...]
    labels: Labels

    def bind(self, rows: Rows, record: Record) -> Problem:
        """Trace the program once, check its rows, and make their problem."""
        if rows.dropna:
            raise ModelError(
                "dropna is for tables. In a model of your own, leave the missing rows out or mask them."
            )
        if not self.shapes:
            raise ModelError("The model has no latent parameter, so there is nothing to fit.")
        zeros = {name: np.zeros(shape) for name, shape in self.shapes.items()}
        traced = freeze(self.run, zeros)
        _check_trace(traced, zeros, self.sites, rows.data)
        observed, weights, efforts = _evaluate_sites(traced, zeros)
        for name, y in zip(self.sites, observed, strict=True):
            check_observed(name, y)

        name_values = partial(in_order, tuple(self.values))
        effort = max(map(int, efforts), default=1)
        problem = Problem(
            model=CompiledModel(_StateFunction(traced), tuple(self.shapes.items())),
            parameters=Parameters(self._coordinate_names(), name_values, self.labels, self.improper),
            data=Data(tuple(observed), rows.data),
            units=_make_units(self.sites, weights, rows, record),
            likelihood=Likelihood(unassigned=self.unassigned, integral_effort=effort),
            forecaster=self.forecaster,
        )
        problem = _count_imputed_rows_as_prior(problem, traced)
        return replace(problem, latent=find_latent_values(problem))

    def _coordinate_names(self) -> list[str]:
        """The summary's name for each coordinate, or its position if a constraint has changed the block's shape."""
        names = []
        for name, shape in self.shapes.items():
            labels = self.labels.get(name, ())
            names += element_names(name, shape, labels if tuple(map(len, labels)) == shape else None)
        return names


class _StateFunction(eqx.Module):
    """The map from blocks to a state. `imputed` gives, for a block, the weights of the rows that are its prior."""

    traced: Frozen
    imputed: dict[str, np.ndarray] = eqx.field(default_factory=dict)

    def __call__(self, blocks: Blocks) -> State:
        state, _ = self.traced(blocks)
        for name, weights in self.imputed.items():
            state.log_priors[name] += weights @ jnp.where(weights != 0, row_log_densities(state), 0)
        return state


def _check_trace(traced: Frozen, zeros: Blocks, sites: Sequence[str], data: Mapping[str, Any]) -> None:
    """Refuse a program that computes with missing values, masks rows by a parameter, or indexes out of range."""
    floats = [name for name, value in data.items() if getattr(value, "dtype", None) == np.float64]
    non_finite = [name for name in floats if not np.isfinite(np.asarray(data[name])).all()]
    if non_finite and traced.computes_with_gaps():
        raise DataError(
            f"The model computes with {listing(non_finite)}, which has missing or infinite values."
        )
    varying = [sites[site] for site, blocks in _blocks_read_by_weights(traced, zeros).items() if blocks]
    if varying:
        raise ModelError(
            f"The mask or scale of {listing(varying)} depends on a parameter, so its rows are not fixed."
        )
    check_indexes(traced, zeros)


@traced_once
def _blocks_read_by_weights(traced: Frozen, blocks: Blocks) -> dict[int, set[str]]:
    return inputs_read(lambda point: dict(enumerate(traced(point)[1])), blocks)


@compiled
def _evaluate_sites(traced: Frozen, blocks: Blocks) -> tuple[list[Array], tuple[RowWeights, ...], list[int]]:
    """Each site's observations, its weights, and the effort of its power integral."""
    state, weights = traced(blocks)
    efforts = [integral_effort(site.distribution) for site in state.sites]
    return [jnp.asarray(site.y) for site in state.sites], weights, efforts


def _make_units(sites: Sequence[str], weights: Sequence[RowWeights], rows: Rows, record: Record) -> Units:
    """The design of the rows of all sites in turn, from the program's masks and scales and the side columns."""
    shapes = [site.scale.shape for site in weights]
    index = _row_index(sites, shapes)
    present = _concatenate([site.present for site in weights])
    if sites and not present.any():
        raise DataError(f"The observed site {listing(sites)} has no rows.")
    scale = _concatenate([site.scale for site in weights])
    values = {name: _side_array(name, rows, shapes) for name in rows.side}
    along_first_axis = {name for name in values if {values[name].shape} == {shape[:1] for shape in shapes}}
    if not along_first_axis or not shapes[0]:
        return _with_design(Units(index, present, scale), values, rows, record)

    # A position along the first axis is one of the user's rows, and may hold several rows of the sites.
    count = shapes[0][0]
    positions = np.concatenate([np.repeat(np.arange(count), math.prod(shape[1:])) for shape in shapes])
    if len(index) > count and values.keys() <= {"weights", "strata"}:
        record.note(
            "Rows that share a position on the first axis were sampled together, so they form a cluster."
        )
        values["cluster"] = np.arange(count)
        along_first_axis.add("cluster")
    if len(along_first_axis) < len(values):
        values |= {name: values[name][positions] for name in along_first_axis}
        return _with_design(Units(index, present, scale), values, rows, record)
    is_present = np.bincount(positions, present) > 0
    units = _with_design(Units.of(1.0 * is_present), values, rows, record).take(positions)
    return replace(units, index=index, frequency=units.frequency * present, scale=units.scale * scale)


def _with_design(units: Units, values: Mapping[str, SideValues], rows: Rows, record: Record) -> Units:
    """The units with side columns that have these values, one for each of their rows."""
    side = {}
    for name in values:
        title = rows.side_names.get(name, getattr(rows.side.get(name), "name", None))
        side[name] = per_row(name, values[name], units.index).rename(title)
    if "weights" in side:  # A masked row needs none.
        side["weights"] = side["weights"].where(units.present | side["weights"].notna(), 0)
    units = units.with_side_columns(side)
    if side and not units.present.any():
        raise DataError("No rows are left: each is masked, or has a weight or a frequency of 0.")
    note_design(units, side, record)
    return units


def _row_index(sites: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> pd.Index:
    """Label rows by position, and by site too if there are several."""
    if len(sites) == 1 and len(shapes[0]) > 1:
        return pd.MultiIndex.from_product([range(length) for length in shapes[0]])
    sizes = [math.prod(shape) for shape in shapes]
    if len(sites) <= 1:
        return pd.RangeIndex(sum(sizes))
    positions = np.concatenate([np.arange(size) for size in sizes])
    return pd.MultiIndex.from_arrays([np.repeat(sites, sizes), positions], names=["site", "row"])


def _side_array(name: str, rows: Rows, shapes: list[tuple[int, ...]]) -> SideValues:
    """A side column's values. They are flattened if they have the shape of the only site's rows."""
    given = rows.side[name]
    if isinstance(given, str):
        if given not in rows.data:
            raise DataError(
                f'{argument_of(name)} names "{given}", which is not in the data. {suggestion(given, rows.data)}'
            )
        given = rows.data[given]
    values = side_values(given)
    return values.ravel() if [values.shape] == shapes else values


def _count_imputed_rows_as_prior(problem: Problem, traced: Frozen) -> Problem:
    """Count as prior the rows of an observed site whose values are filled in from an array with no prior.

    That is how NumPyro imputes. Were they data, a rate would temper them and a bounded loss would let them go.
    """
    weights, frequency = {}, problem.frequency
    for name in problem.parameters.improper:
        is_imputed = _rows_imputed_by(name, problem, traced)
        if is_imputed is not None:
            weights[name] = problem.scale * frequency * is_imputed
            frequency = frequency * (1 - is_imputed)
    if not weights or not frequency.any():
        return problem
    still_improper = tuple(name for name in problem.parameters.improper if name not in weights)
    return replace(
        problem.with_frequency(frequency).with_origin(as_written=problem),
        model=CompiledModel(_StateFunction(traced, weights), problem.model.layout),
        parameters=replace(problem.parameters, improper=still_improper),
    )


def _rows_imputed_by(name: str, problem: Problem, traced: Frozen) -> np.ndarray | None:
    """A 1 for each row that holds an element of this block; None unless the block just fills gaps in the rows."""
    zeros = problem.model.split(np.zeros(problem.model.size))
    block = np.full(zeros[name].shape, 0.37)
    observed, weights, _ = _evaluate_sites(traced, zeros | {name: block})
    changes = [after != before for after, before in zip(observed, problem.y, strict=True)]
    fills_a_whole_site = any(changed.size and changed.all() for changed in changes)
    if not block.ndim or sum(map(np.sum, changes)) != block.size or fills_a_whole_site:
        return None
    by_site = zip(changes, weights, strict=True)
    return _concatenate([changed.reshape(site.scale.size, -1).any(axis=1) for changed, site in by_site])


def _concatenate(parts: Sequence[Array | np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *map(np.ravel, parts)])


# Prediction


@dataclass(frozen=True)
class ProgramForecaster(Forecaster):
    """What the forecasters of NumPyro and PyMC models share.

    Attributes:
        sites: The names of the sites that were observed.
        reserved: The names of the side columns among the fitted data.
    """

    sites: tuple[str, ...]
    reserved: Sequence[str]

    may_compute_response: ClassVar[bool] = False
    """Whether the observed values may be computed from the data, and so be none of the arrays."""

    @abc.abstractmethod
    def _reads(self, name: str) -> bool:
        """Whether the model itself takes data of this name."""

    def arguments(self, data: Any) -> Any:
        if not isinstance(data, Mapping | pd.DataFrame):
            return data
        unread = [name for name in self.reserved if name in data and not self._reads(name)]
        if isinstance(data, pd.DataFrame):
            return data.drop(columns=unread)
        return {name: value for name, value in data.items() if name not in unread}

    def spread_variables(self, forecast: Forecast, new: Any) -> SpreadVariables:
        return spread.array_variables(copy_arrays(new), len(forecast.outcome_index))

    def fitted_spread_variables(
        self, columns: TableOrArrays, y: np.ndarray, present: np.ndarray
    ) -> SpreadVariables:
        arguments = {str(name): values for name, values in columns.items() if name not in self.reserved}
        variables = spread.array_variables(arguments, present.size)
        unmasked = {name: values[present] for name, values in variables.items()}
        responses = spread.responses_among(unmasked, y.ravel()[present])
        if self.may_compute_response and not responses:
            return {}  # The response is computed from the arguments, so any of them may give it away.
        return {name: values for name, values in variables.items() if name not in responses}

    def stored(self) -> dict[str, Any]:
        return {"sites": tuple(self.sites)}

    def _trace_forecast(
        self, run: Callable[[Blocks], tuple[tuple[Site, ...], PyTree]], draws: Mapping[str, np.ndarray]
    ) -> tuple[Forecast, Frozen]:
        """The forecast and the trace of `run`, which maps a draw to the sites and to whatever else is wanted."""
        shapes = {}

        def run_and_note_shapes(draw: Blocks) -> tuple[tuple[Site, ...], PyTree]:
            sites, extra = run(draw)
            shapes.update(rows=[site.shape for site in sites], outcomes=[site.y.shape for site in sites])
            return sites, extra

        traced = freeze(run_and_note_shapes, first_draw(draws))
        index = _row_index(self.sites, shapes["rows"])
        outcome_index = _row_index(self.sites, shapes["outcomes"])
        return Forecast(_AllNewRows(traced), dict(draws), np.zeros(1), index, outcome_index), traced


class _AllNewRows(eqx.Module):
    """The sites of all the new rows under one draw. A program cannot be cut into rows, so `row` is ignored."""

    traced: Frozen

    def __call__(self, draw: Blocks, row: PyTree) -> tuple[Site, ...]:
        return self.traced(draw)[0]


def first_draw(draws: Mapping[str, np.ndarray]) -> Blocks:
    """A copy of the first draw, at which to trace the user's code."""
    return {name: np.array(values[0]) for name, values in draws.items()}
