"""What models written as programs (NumPyro, PyMC) have in common: named sites in place of a table."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from postbayes._data.rows import Rows, TableOrArrays, per_row
from postbayes._data.units import Units
from postbayes._engines.runtime.compiling import compiled, traced_once
from postbayes._engines.runtime.freezing import Frozen, check_indexes, freeze, inputs_read
from postbayes._errors import DataError, ModelError, listing, plural, suggestion
from postbayes._models.compiled import Blocks, CompiledModel, Site, State, element_names
from postbayes._models.distributions import integral_effort
from postbayes._models.latents import row_log_densities, with_latents
from postbayes._models.model import Capability, Model
from postbayes._models.noise import predictors
from postbayes._models.prediction import Forecast, Forecaster, MissingForecaster, SpreadVariables
from postbayes._models.problem import Data, Labels, Likelihood, Parameters, Problem, in_order


class ProgramModel(Model):
    """A model that is the user's own code, and whose data are named arrays."""

    _offers: ClassVar[Capability] = Capability.PARAMETERS | Capability.IDENTIFIED | Capability.LIKELIHOOD
    _settings_key: ClassVar[str | None] = None

    def _read(self, rows: Rows) -> Rows:
        _check_labels_agree(rows)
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
        """What predicts these observed sites, after a fit to these rows."""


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

    def spread_variables(self, forecast: Forecast, new: Any) -> SpreadVariables:
        return predictors.of_arrays(copy_arrays(new), len(forecast.outcome_index))

    def fitted_spread_variables(
        self, columns: TableOrArrays, y: np.ndarray, present: np.ndarray
    ) -> SpreadVariables:
        arguments = {str(name): values for name, values in columns.items() if name not in self.reserved}
        variables = predictors.of_arrays(arguments, present.size)
        observed = {name: values[present] for name, values in variables.items()}
        responses = predictors.responses_among(observed, y.ravel()[present])
        if self.may_compute_response and not responses:
            return {}  # The response is computed from the arguments, so any of them may give it away.
        return {name: values for name, values in variables.items() if name not in responses}

    def stored(self) -> dict[str, Any]:
        return {"sites": tuple(self.sites)}


def copy_arrays(data: Any) -> dict[str, Any]:
    """Copies of a program's data, with every array in 64 bits."""
    if isinstance(data, pd.DataFrame):
        data = dict(data.items())
    if not isinstance(data, Mapping | None):
        raise DataError(f"A NumPyro model takes a dict of its keyword arguments, not {type(data).__name__}.")
    return {name: _copy_array(value) for name, value in (data or {}).items()}


def _copy_array(value: Any) -> Any:
    if isinstance(value, Mapping):
        return copy_arrays(value)
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    if isinstance(value, pd.Series) and pd.api.types.is_numeric_dtype(value) and value.hasnans:
        value = value.to_numpy(float, na_value=np.nan)
    is_numbers = isinstance(value, list) and all(
        isinstance(item, int | float | np.number | list) for item in value
    )
    if isinstance(value, pd.DataFrame) or not (is_numbers or hasattr(value, "__array__")):
        return value
    array = np.array(value)
    array = array.astype({"f": np.float64, "i": np.int64, "u": np.int64}.get(array.dtype.kind, array.dtype))
    return jax.device_put(array) if isinstance(value, jax.Array) else array


def _check_labels_agree(rows: Rows) -> None:
    """A program's rows go by position, so a Series beside them must be in the order of any among them."""
    values = [value for _, value in rows.data.items()] if hasattr(rows.data, "items") else []
    for argument, given in rows.side.items():
        if not isinstance(given, pd.Series):
            continue
        alike = [value for value in values if isinstance(value, pd.Series) and len(value) == len(given)]
        if not all(column.index.equals(given.index) for column in alike):
            raise DataError(
                f"The index of {argument} differs from that of the data. Put them in the same order, or "
                f"pass {argument}.to_numpy() to match them by position."
            )


class Counted(NamedTuple):
    """How a site's rows count: each one's factor, and whether it is there at all. Both have the rows' shape."""

    scale: Array
    present: Array


@dataclass(frozen=True)
class Program:
    """A user's model, taken apart.

    Attributes:
        run: Maps the unconstrained blocks to the state and to how each site's rows count. Each site's `y`
            has the full shape of its rows, with some valid value where a row is masked.
        shapes: The shape of each unconstrained block, by parameter name.
        values: The names of the parameters and derived quantities, in the order to show them.
        sites: The names of the observed sites.
        forecaster: How to predict for new data.
        improper: The parameters whose prior has no finite mass.
        unassigned: Factors that were counted as prior without the user's saying so.
        labels: Labels along the axes of array-valued names.
    """

    run: Callable[[Blocks], tuple[State, tuple[Counted, ...]]]
    shapes: Mapping[str, tuple[int, ...]]
    values: Sequence[str]
    sites: Sequence[str]
    forecaster: Forecaster | None
    improper: tuple[str, ...]
    unassigned: tuple[str, ...]
    labels: Labels


class _StateOf(eqx.Module):
    """A program's state. `imputed` gives, for a block, the weights of the rows that are its prior."""

    frozen: Frozen
    imputed: dict[str, np.ndarray] = eqx.field(default_factory=dict)

    def __call__(self, blocks: Blocks) -> State:
        state = self.frozen(blocks)[0]
        for name, weights in self.imputed.items():
            state.log_priors[name] += weights @ jnp.where(weights != 0, row_log_densities(state), 0)
        return state


class _WholeData(eqx.Module):
    """The sites of all the new rows at once, under one draw."""

    frozen: Frozen

    def __call__(self, draw: Blocks, row: Any) -> tuple[Site, ...]:
        return self.frozen(draw)[0]


def forecast(
    names: Sequence[str],
    run: Callable[[Blocks], tuple[tuple[Site, ...], Any]],
    draws: Mapping[str, np.ndarray],
) -> tuple[Forecast, Frozen]:
    """The forecast of a program, which cannot be cut into rows, and its trace.

    `run` maps one draw to the named sites, and to anything else that the caller wants of the trace.
    """
    shapes = {}

    def noting_shapes(draw: Blocks) -> tuple[tuple[Site, ...], Any]:
        sites, other = run(draw)
        shapes.update(rows=[site.shape for site in sites], outcomes=[site.y.shape for site in sites])
        return sites, other

    frozen = freeze(noting_shapes, {name: np.array(values[0]) for name, values in draws.items()})
    index, outcomes = (row_index(names, shapes[key]) for key in ("rows", "outcomes"))
    return Forecast(_WholeData(frozen), dict(draws), np.zeros(1), index, outcomes), frozen


def program_problem(program: Program, rows: Rows) -> Problem:
    """Trace a program once, check its rows, and make it a problem."""
    if rows.dropna:
        raise ModelError(
            "dropna is for tables. In a model of your own, leave the missing rows out or mask them."
        )
    if not program.shapes:
        raise ModelError("The model has no latent parameter, so there is nothing to fit.")
    zeros = {name: np.zeros(shape) for name, shape in program.shapes.items()}
    traced = freeze(program.run, zeros)
    _check_trace(traced, zeros, program.sites, rows.data)
    ys, counted, efforts = _observations(traced, zeros)
    for name, y in zip(program.sites, ys, strict=True):
        check_observed(name, y)

    coordinates = [element for name in program.shapes for element in _coordinate_names(program, name)]
    problem = Problem(
        model=CompiledModel(_StateOf(traced), tuple(program.shapes.items())),
        parameters=Parameters(
            coordinates, partial(in_order, tuple(program.values)), program.labels, program.improper
        ),
        data=Data(tuple(ys), rows.data),
        units=_units(program.sites, counted, rows),
        likelihood=Likelihood(
            unassigned=program.unassigned, integral_effort=max(map(int, efforts), default=1)
        ),
        forecaster=program.forecaster,
    )
    return with_latents(_with_imputed_priors(problem, traced))


def _check_trace(traced: Frozen, zeros: Blocks, sites: Sequence[str], data: Mapping[str, Any]) -> None:
    """Refuse a program that computes with missing values, masks rows by a parameter, or indexes out of range."""
    with_gaps = [name for name, value in data.items() if _has_gaps(value)]
    if with_gaps and traced.computes_with_gaps():
        raise DataError(
            f"The model computes with {listing(with_gaps)}, which has missing or infinite values."
        )
    varying = [sites[position] for position, blocks in _read_by_counts(traced, zeros).items() if blocks]
    if varying:
        raise ModelError(
            f"The mask or scale of {listing(varying)} depends on a parameter, so its rows are not fixed."
        )
    check_indexes(traced, zeros)


def _units(sites: Sequence[str], counted: Sequence[Counted], rows: Rows) -> Units:
    """The design of the rows of all sites in turn, from the program's masks and scales and the side columns."""
    shapes = [site.scale.shape for site in counted]
    index = row_index(sites, shapes)
    present = _concatenate([site.present for site in counted])
    if sites and not present.any():
        raise DataError(f"The observed site {listing(sites)} has no rows.")
    units = Units(index, present, _concatenate([site.scale for site in counted]))
    return units.with_side_columns({name: _side_column(name, rows, shapes, index) for name in rows.side})


def _with_imputed_priors(problem: Problem, traced: Frozen) -> Problem:
    """Count as prior the rows of an observed site whose values are filled in from an array with no prior.

    That is how NumPyro imputes. Were they data, a rate would temper them and a bounded loss would let them go.
    """
    weights, frequency, improper = {}, problem.frequency, problem.parameters.improper
    for name in improper:
        is_imputed = _rows_filled_from(name, problem, traced)
        if is_imputed is not None:
            weights[name] = problem.scale * frequency * is_imputed
            frequency = frequency * (1 - is_imputed)
    if not weights or not frequency.any():
        return problem
    return replace(
        problem.with_frequency(frequency).with_origin(as_written=problem),
        model=CompiledModel(_StateOf(traced, weights), problem.model.layout),
        parameters=replace(
            problem.parameters, improper=tuple(name for name in improper if name not in weights)
        ),
    )


def _rows_filled_from(name: str, problem: Problem, traced: Frozen) -> np.ndarray | None:
    """1 for each row that holds an element of this block; None unless the block just fills gaps in the rows."""
    zeros = problem.model.split(np.zeros(problem.model.size))
    ys, counted, _ = _observations(traced, zeros | {name: np.full(zeros[name].shape, 0.37)})
    changed = [y != before for y, before in zip(ys, problem.y, strict=True)]
    fills_a_whole_site = any(site.size and site.all() for site in changed)
    if not zeros[name].ndim or sum(map(np.sum, changed)) != zeros[name].size or fills_a_whole_site:
        return None
    pairs = zip(changed, counted, strict=True)
    return _concatenate([site.reshape(count.scale.size, -1).any(axis=1) for site, count in pairs])


def roles(factors: Sequence[str], rows: Rows) -> dict[str, str | None]:
    """Whether the user called each factor `prior` or `data`; None if they did not say."""
    given = rows.factors or {}
    if not isinstance(given, Mapping):
        raise ModelError(f'factors must be a dict such as {{"penalty": "prior"}}, not {given!r}.')
    for name, role in given.items():
        if name not in factors:
            raise ModelError(
                f'factors names "{name}", which is not a factor of the model. {suggestion(name, factors)}'
            )
        if role not in ("prior", "data"):
            raise ModelError(f'The factor "{name}" must be "prior" or "data", not {role!r}.')
    return {name: given.get(name) for name in factors}


def check_observed(name: str, y: np.ndarray, support: Any = None, present: Any = True) -> None:
    """Refuse observations that are not finite, or that lie outside the fixed part of a NumPyro support."""
    y = np.asarray(y, dtype=float)
    present = np.reshape(present, np.shape(present) + (1,) * getattr(support, "event_dim", 0))
    support = getattr(support, "base_constraint", support)
    low, high = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
    if type(support).__name__ == "_Boolean":
        low, high = 0, 1
    faults = [("missing or infinite values. Leave them out or mask them", ~np.isfinite(y))]
    if getattr(support, "is_discrete", False):
        faults.append(("values that are not whole numbers", y != np.floor(y)))
    if isinstance(low, int | float):
        faults.append((f"values below {low:g}, which its distribution cannot give", y < low))
    if isinstance(high, int | float):
        faults.append((f"values above {high:g}, which its distribution cannot give", y > high))
    for fault, where in faults:
        where = where & present
        if np.any(where):
            first = tuple(int(position) for position in np.argwhere(where)[0])
            place = f"{plural(int(np.sum(where)), 'place')}, first {name}{list(first) or ''}"
            raise DataError(f'The observed site "{name}" has, in {place}, {fault}.')


def row_index(names: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> pd.Index:
    """Label rows by position, and by site too if there are several."""
    if len(names) == 1 and len(shapes[0]) > 1:
        return pd.MultiIndex.from_product([range(length) for length in shapes[0]])
    sizes = [math.prod(shape) for shape in shapes]
    if len(names) <= 1:
        return pd.RangeIndex(sum(sizes))
    rows = np.concatenate([np.arange(size) for size in sizes])
    return pd.MultiIndex.from_arrays([np.repeat(names, sizes), rows], names=["site", "row"])


def _coordinate_names(program: Program, name: str) -> list[str]:
    """A block's coordinates under the summary's names, unless a constraint has changed its shape."""
    shape, labels = program.shapes[name], program.labels.get(name, ())
    return element_names(name, shape, labels if tuple(map(len, labels)) == shape else None)


@traced_once
def _read_by_counts(frozen: Frozen, blocks: Blocks) -> dict[int, set[str]]:
    """For each site, the blocks on which its mask or scale depends."""
    return inputs_read(lambda point: dict(enumerate(frozen(point)[1])), blocks)


@compiled
def _observations(frozen: Frozen, blocks: Blocks) -> tuple[list[Array], tuple[Counted, ...], list[int]]:
    state, counted = frozen(blocks)
    return (
        [jnp.asarray(site.y) for site in state.sites],
        counted,
        [integral_effort(site.distribution) for site in state.sites],
    )


def _side_column(argument: str, rows: Rows, shapes: list[tuple[int, ...]], index: pd.Index) -> pd.Series:
    """A value for every row, from one for each or from one along the first axis that all sites share."""
    given = rows.side[argument]
    if isinstance(given, str):
        if given not in rows.data:
            raise DataError(
                f'{argument} names "{given}", which is not in the data. {suggestion(given, rows.data)}'
            )
        given = rows.data[given]
    values = np.asarray(given)
    if values.ndim == 1 and shapes and all(shape[:1] == values.shape for shape in shapes):
        values = np.concatenate([np.repeat(values, math.prod(shape[1:])) for shape in shapes])
    elif [values.shape] == shapes:
        values = values.ravel()
    return per_row(argument, values, index)


def _concatenate(parts: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(np.ravel(part) for part in parts)])


def _has_gaps(value: Any) -> bool:
    return getattr(value, "dtype", None) == np.float64 and not np.isfinite(np.asarray(value)).all()
