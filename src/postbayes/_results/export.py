"""A posterior as the groups of an ArviZ DataTree."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr

from postbayes._engines.runtime.compiling import TRACING, float64
from postbayes._engines.runtime.parallel import block_size, in_threads
from postbayes._errors import FitWarning
from postbayes._models.problem import Labels, Problem
from postbayes._models.regression.linear import Linear
from postbayes._objective.objective import Objective
from postbayes._results import display, pointwise
from postbayes._results.result import Result
from postbayes._updates.base import Fitted

_MAX_BYTES = 500e6
_SAMPLE_DIMS = ("chain", "draw")
_CAVEAT = (
    "This posterior is not ordinary Bayes on independent rows that each count once. ArviZ's loo and its "
    "power-scaling of the likelihood assume that it is, so here they give wrong numbers. log_likelihood, if "
    "present, holds the model's plain log densities, not what was fitted."
)
_ABSORBED = (
    "The fixed effects were absorbed, so log_likelihood is that of the demeaned rows, with the effects fitted to all "
    "of them. ArviZ's loo and its power-scaling of the likelihood give wrong numbers here."
)

Attributes = dict[str, str | float]
Coordinates = dict[str, np.ndarray | tuple[str, np.ndarray]]
RowTerms = Callable[[np.ndarray], np.ndarray]
"""A function from draws to a value for each draw and row."""


def to_datatree(result: Result, log_likelihood: bool | None) -> xr.DataTree:
    """All the groups that a fit can give. `Posterior.to_arviz` describes them, and the switch."""
    attrs = root_attributes(result)
    if withheld := display.explain_missing_intervals(result.info):
        attrs["no_interval"] = " ".join(withheld)
    groups = {"posterior": draws_dataset(result.draws, result.chains, result.labels)}
    if not result.has_parameters or (result.rows.are_partitioned and not log_likelihood):
        return _assemble(groups, attrs)
    if result.source.rows.data is None and not log_likelihood:
        attrs["left_out"] = "Only the draws are here. The other groups need load(path, data=rows)."
        return _assemble(groups, attrs)

    fitted = result.rows.fitted("to_arviz")
    problem = fitted.task.problem
    sites = observed_sites(result, problem)
    groups["observed_data"] = observed_data(sites)
    groups["log_prior"] = draws_dataset(pointwise.top_log_priors(problem, fitted.reported), result.chains, {})
    groups["constant_data"] = _constant_data(result, problem)
    caveat = (
        {} if _is_ordinary_bayes(fitted) else {"caveat": _CAVEAT if problem.profile is None else _ABSORBED}
    )
    attrs |= caveat

    row_terms = _row_terms(result, fitted)
    size = 8 * len(row_terms) * len(fitted.theta) * np.count_nonzero(problem.frequency)
    if log_likelihood is None and size > _MAX_BYTES:
        attrs["left_out"] = message = (
            f"{' and '.join(row_terms)} would take {size / 1e9:.1f} GB, with a value for each draw and row. "
            "Pass log_likelihood=True to compute that, or False to leave it out without this warning."
        )
        warnings.warn(message, FitWarning, stacklevel=3)
    elif log_likelihood is None or log_likelihood:
        for group, terms in row_terms.items():
            groups[group] = _pointwise_dataset(terms, fitted, result.chains, sites).assign_attrs(caveat)
    return _assemble(groups, attrs)


def root_attributes(result: Result) -> Attributes:
    """What was fitted, in the few types that netCDF attributes can have."""
    info = result.info
    names = ("model", "update", "loss", "calibration", "design")
    described = {name: str(info[name]) for name in names if name in info}
    return {"inference_library": "postbayes", **described, "rate": result.rate}


def _assemble(groups: dict[str, xr.Dataset], attrs: Attributes) -> xr.DataTree:
    filled = {name: group for name, group in groups.items() if group.data_vars}
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **filled})


class _UniqueNames:
    """A source of names that a DataTree can hold, which gives none of them twice."""

    def __init__(self) -> None:
        self._taken = {*_SAMPLE_DIMS, "", ".", ".."}

    def take(self, wanted: str) -> str:
        """The nearest free name."""
        name = wanted.replace("/", "÷").replace("\0", "")
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def take_all(self, wanted: Iterable[str]) -> dict[str, str]:
        """A free name for each wanted one. Names that need no change choose first, so that none is displaced."""
        wanted = list(wanted)
        in_turn = sorted(wanted, key=lambda name: "/" in name or name in self._taken)
        given = {name: self.take(name) for name in in_turn}
        return {name: given[name] for name in wanted}


def draws_dataset(draws: Mapping[str, np.ndarray], chains: int, labels: Labels) -> xr.Dataset:
    """Arrays with draws first as variables by chain and draw, each with the user's name for it in `attrs`."""
    names, variables, coords = _UniqueNames(), {}, {}
    for name, variable in names.take_all(draws).items():
        count, *shape = draws[name].shape
        dims = [names.take(f"{variable}_dim_{axis}") for axis in range(len(shape))]
        axis_labels = labels.get(name) or map(range, shape)
        coords |= {"chain": np.arange(chains), "draw": np.arange(count // chains)}
        coords |= {dim: np.array(axis) for dim, axis in zip(dims, axis_labels, strict=True)}
        array = draws[name].reshape(chains, count // chains, *shape)
        variables[variable] = ((*_SAMPLE_DIMS, *dims), array, {"name": name})
    return xr.Dataset(variables, coords)


# Groups with a value for each row


@dataclass(frozen=True)
class ObservedSite:
    """The rows of one site that are not masked.

    Attributes:
        name: The user's name for the site.
        variable: Its name in the tree.
        dims: The name of the rows' dimension, then one for each axis of an observation.
        coords: The rows' labels.
        count: How many rows there are.
        y: None if the rows have a loss or a log density but no values.
    """

    name: str
    variable: str
    dims: tuple[str, ...]
    coords: Coordinates
    count: int
    y: np.ndarray | None


def observed_sites(result: Result, problem: Problem) -> list[ObservedSite]:
    """The problem's rows, site by site."""
    with TRACING, float64():
        rows_by_site = jax.eval_shape(
            lambda theta: [jnp.zeros(site.shape) for site in problem.model(theta).sites],
            np.zeros(problem.model.size),
        )
    if sum(rows.size for rows in rows_by_site) != len(problem.index):  # A custom loss has its own rows.
        coords = _row_coordinates("row", problem.index)
        return [ObservedSite("loss", "loss", ("row",), coords, len(problem.index), None)]

    regression, is_only_site = problem.regression, len(rows_by_site) == 1
    site_names = [regression.design.response] if regression else result.info.get("observed_sites", ["y"])
    names, sites, start = _UniqueNames(), [], 0
    for (name, variable), rows, y in zip(
        names.take_all(site_names).items(), rows_by_site, problem.y, strict=True
    ):
        present = np.flatnonzero(problem.frequency[start : start + rows.size])
        event_shape = y.shape[rows.ndim :]
        row_dim = names.take("row" if is_only_site else f"{variable}_row")
        event_dims = [names.take(f"{variable}_dim_{axis}") for axis in range(len(event_shape))]
        coords = _row_coordinates(row_dim, problem.index[present] if is_only_site else pd.Index(present))
        values = y.reshape(rows.size, *event_shape)[present] if math.prod(event_shape) else None
        sites.append(ObservedSite(name, variable, (row_dim, *event_dims), coords, len(present), values))
        start += rows.size
    return sites


def observed_data(sites: list[ObservedSite]) -> xr.Dataset:
    """The responses, coded as their distribution scores them."""
    variables = {
        site.variable: xr.DataArray(site.y, site.coords, site.dims, attrs={"name": site.name})
        for site in sites
        if site.y is not None
    }
    return xr.Dataset(variables)


def _constant_data(result: Result, problem: Problem) -> xr.Dataset:
    present = problem.frequency > 0
    variables = {
        "weight": ("row", result.rows.weights().to_numpy(copy=True)),
        "scale": ("row", problem.scale[present]),
        "frequency": ("row", problem.frequency[present]),
        "rate": result.rate,
    }
    for name in ("cluster", "second_cluster", "period", "stratum"):
        codes = getattr(problem.units, name)
        if codes is not None:
            variables[name] = ("row", codes[present])
    linear = Linear.of(problem.model)
    for name in ("censoring", "lower", "upper", "entry"):
        values = linear and getattr(linear.known, name)
        if values is not None:
            variables[name] = ("row", np.asarray(values)[present])
    return xr.Dataset(variables, _row_coordinates("row", problem.index[present]))


def _row_terms(result: Result, fitted: Fitted) -> dict[str, RowTerms]:
    """Those of the groups `log_likelihood` and `loss` that the fit has, with the function that fills each."""
    terms: dict[str, RowTerms] = {}
    if result.has_densities:
        terms["log_likelihood"] = partial(pointwise.log_densities, fitted.task.problem.model)
    if not _is_plain_log_loss(fitted.objective):
        terms["loss"] = partial(pointwise.losses, fitted.objective)
    return terms


def _pointwise_dataset(terms: RowTerms, fitted: Fitted, chains: int, sites: list[ObservedSite]) -> xr.Dataset:
    """A value for each draw and row. One matrix is filled a block of draws at a time, so no second copy is held."""
    theta, present = fitted.reported, fitted.task.problem.frequency > 0
    matrix, size = np.empty((len(theta), present.sum())), block_size(present.size, 2**21, 256)

    def fill(start: int) -> None:
        padded = np.minimum(np.arange(start, start + size), len(theta) - 1)
        matrix[start : start + size] = terms(theta[padded])[: len(theta) - start, present]

    list(in_threads(fill, range(0, len(theta), size)))

    by_chain = matrix.reshape(chains, len(theta) // chains, -1)
    by_site = np.split(by_chain, np.cumsum([site.count for site in sites])[:-1], axis=2)
    coords: Coordinates = {"chain": np.arange(chains), "draw": np.arange(by_chain.shape[1])}
    variables = {}
    for site, values in zip(sites, by_site, strict=True):
        variables[site.variable] = ((*_SAMPLE_DIMS, site.dims[0]), values, {"name": site.name})
        coords |= site.coords
    return xr.Dataset(variables, coords)


def _row_coordinates(dim: str, index: pd.Index) -> Coordinates:
    """Row labels that netCDF can hold. ArviZ selects rows by label, so repeated ones go beside positions."""
    if isinstance(index.dtype, np.dtype) and index.dtype.kind in "iufM":
        labels = index.to_numpy()
    else:
        labels = np.array([str(label) for label in index.tolist()], dtype=object)
    if pd.Index(labels).is_unique:
        return {dim: labels}
    return {dim: np.arange(len(labels)), f"{dim}_label": (dim, labels)}


def _is_plain_log_loss(objective: Objective) -> bool:
    losses = objective.scorer.site_losses
    return bool(losses) and all(loss._is_log_loss for loss in losses) and not objective.is_adjusted


def _is_ordinary_bayes(fitted: Fitted) -> bool:
    objective = fitted.objective
    is_counted_once = objective.rate == 1 and np.isin(np.asarray(objective.weights), (0, 1)).all()
    is_plain = fitted.is_gibbs and _is_plain_log_loss(objective) and bool(is_counted_once)
    is_plain &= not fitted.is_calibrated
    return is_plain and fitted.task.problem.units.are_independent and fitted.task.problem.profile is None
