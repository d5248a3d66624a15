"""A posterior as the groups of an ArviZ DataTree."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr

from postbayes._engines.runtime.compiling import TRACING, float64
from postbayes._engines.runtime.parallel import block_size, in_threads
from postbayes._errors import FitWarning
from postbayes._models.problem import Problem
from postbayes._objective.objective import Objective
from postbayes._results import terms
from postbayes._results.result import Result
from postbayes._updates.base import Fitted

_MOST_BYTES = 500e6
_SAMPLES = ("chain", "draw")
_CAVEAT = (
    "This posterior is not ordinary Bayes with each row counted once. ArviZ's loo and its power-scaling of "
    "the likelihood assume that it is, so here they give wrong numbers. log_likelihood, if present, holds "
    "the model's plain log densities, not what was fitted."
)


class Names:
    """Hands out names that a DataTree can hold, each of them once."""

    def __init__(self) -> None:
        self._taken = {*_SAMPLES, "", ".", ".."}

    def new(self, wanted: str) -> str:
        """The nearest free name."""
        name = wanted.replace("/", "÷").replace("\0", "")
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def all(self, wanted: Iterable[str]) -> dict[str, str]:
        """A name for each. Those that need no change come first, so that none of them is displaced."""
        wanted = list(wanted)
        given = {name: self.new(name) for name in sorted(wanted, key=lambda n: "/" in n or n in self._taken)}
        return {name: given[name] for name in wanted}


def tree(result: Result, matrices: bool | None) -> xr.DataTree:
    """All the groups that this posterior can give."""
    chains, attrs = result.chains, attributes(result)
    groups = {"posterior": by_draw(result.draws, chains, result.labels)}
    if not result.has_parameters or (result.rows.are_partitioned and not matrices):
        return _assembled(groups, attrs)
    if not matrices and result.source.rows.data is None:
        attrs["left_out"] = "Only the draws are here. The other groups need load(path, data=rows)."
        return _assembled(groups, attrs)

    fitted = result.rows.fitted("to_arviz")
    problem, objective = fitted.task.problem, fitted.objective
    sites = observed_sites(result, problem)
    groups |= {
        "observed_data": observed_data(sites),
        "log_prior": by_draw(terms.top_log_priors(problem, fitted.theta), chains, {}),
        "constant_data": _constants(result, problem),
    }
    is_plain = _is_log_loss(objective) and not objective.is_warped
    is_counted_once = objective.rate == 1 and np.isin(np.asarray(objective.weights), (0, 1)).all()
    if not (fitted.is_gibbs and is_plain and is_counted_once):
        attrs["caveat"] = _CAVEAT

    wanted = {"log_likelihood": (terms.log_densities, problem.model)} if result.has_densities else {}
    wanted |= {} if is_plain else {"loss": (terms.losses, objective)}
    size = 8 * len(wanted) * len(fitted.theta) * np.count_nonzero(problem.frequency)
    if matrices is None and size > _MOST_BYTES:
        attrs["left_out"] = (
            f"{' and '.join(wanted)} would take {size / 1e9:.1f} GB, with a value for each draw and row. "
            "Pass log_likelihood=True to compute that, or False to leave it out without this warning."
        )
        warnings.warn(attrs["left_out"], FitWarning, stacklevel=3)
    elif matrices is None or matrices:
        for group, (function, owner) in wanted.items():
            groups[group] = _by_draw_and_row(_matrix(function, owner, fitted), chains, sites)
            groups[group].attrs |= {"caveat": _CAVEAT} if "caveat" in attrs else {}
    return _assembled(groups, attrs)


def attributes(result: Result) -> dict[str, Any]:
    """What was fitted, in the few types that netCDF attributes can have."""
    info = result.info
    described = {name: str(info[name]) for name in ("model", "update", "loss", "calibration") if name in info}
    return {"inference_library": "postbayes", **described, "rate": result.rate}


def by_draw(values: Mapping[str, np.ndarray], chains: int, labels: Mapping[str, Any]) -> xr.Dataset:
    """Arrays with draws first as variables by chain and draw, each with its own name in `attrs`."""
    names, variables, coords = Names(), {}, {}
    for name, variable in names.all(values).items():
        count, *shape = values[name].shape
        dims = [names.new(f"{variable}_dim_{axis}") for axis in range(len(shape))]
        axes = labels.get(name) or map(range, shape)
        coords |= {"chain": np.arange(chains), "draw": np.arange(count // chains)}
        coords |= {dim: np.array(axis) for dim, axis in zip(dims, axes, strict=True)}
        array = values[name].reshape(chains, count // chains, *shape)
        variables[variable] = ((*_SAMPLES, *dims), array, {"name": name})
    return xr.Dataset(variables, coords)


@dataclass(frozen=True)
class Observed:
    """The rows of one site that are not masked.

    Attributes:
        name: The user's name for the site.
        variable: Its name in the tree.
        dims: That of the rows' dimension, then one for each axis of an observation.
        coords: The rows' labels.
        count: How many rows there are.
        y: None if the rows have a loss or a log density but no values.
    """

    name: str
    variable: str
    dims: tuple[str, ...]
    coords: dict[str, Any]
    count: int
    y: np.ndarray | None


def observed_sites(result: Result, problem: Problem) -> list[Observed]:
    """The problem's rows, site by site."""
    with TRACING, float64():
        shapes = jax.eval_shape(
            lambda theta: [jax.numpy.zeros(site.shape) for site in problem.model(theta).sites],
            np.zeros(problem.model.size),
        )
    if sum(each.size for each in shapes) != len(problem.index):  # A custom loss has its own rows.
        return [
            Observed("loss", "loss", ("row",), _coordinates("row", problem.index), len(problem.index), None)
        ]

    names, found, start = Names(), [], 0
    design = problem.regression.design if problem.regression else None
    variables = names.all([design.response] if design else result.info.get("observed_sites", ["y"]))
    for (name, variable), rows, y in zip(variables.items(), shapes, problem.y, strict=True):
        present = np.flatnonzero(problem.frequency[start : start + rows.size])
        labels = problem.index[present] if len(shapes) == 1 else pd.Index(present)
        event = y.shape[rows.ndim :]
        dim = names.new("row" if len(shapes) == 1 else f"{variable}_row")
        dims = (dim, *(names.new(f"{variable}_dim_{axis}") for axis in range(len(event))))
        values = y.reshape(rows.size, *event)[present] if math.prod(event) else None
        found.append(Observed(name, variable, dims, _coordinates(dim, labels), len(present), values))
        start += rows.size
    return found


def observed_data(sites: list[Observed]) -> xr.Dataset:
    """The responses, coded as their distribution scores them."""
    return xr.Dataset(
        {
            site.variable: xr.DataArray(site.y, site.coords, site.dims, attrs={"name": site.name})
            for site in sites
            if site.y is not None
        }
    )


def _matrix(function: Any, owner: Any, fitted: Fitted) -> np.ndarray:
    """Fill one draws-by-rows matrix a block of draws at a time, so that no second copy of it is held."""
    theta, present = fitted.theta, fitted.task.problem.frequency > 0
    matrix, size = np.empty((len(theta), present.sum())), block_size(present.size, 2**21, 256)

    def fill(start: int) -> None:
        block = function(owner, theta[np.minimum(np.arange(start, start + size), len(theta) - 1)])
        matrix[start : start + size] = block[: len(theta) - start, present]

    list(in_threads(fill, range(0, len(theta), size)))
    return matrix


def _by_draw_and_row(matrix: np.ndarray, chains: int, sites: list[Observed]) -> xr.Dataset:
    matrix = matrix.reshape(chains, len(matrix) // chains, -1)
    parts = np.split(matrix, np.cumsum([site.count for site in sites])[:-1], axis=2)
    coords = {"chain": np.arange(chains), "draw": np.arange(matrix.shape[1])}
    return xr.Dataset(
        {
            site.variable: ((*_SAMPLES, site.dims[0]), part, {"name": site.name})
            for site, part in zip(sites, parts, strict=True)
        },
        coords | {name: each for site in sites for name, each in site.coords.items()},
    )


def _constants(result: Result, problem: Problem) -> xr.Dataset:
    present = problem.frequency > 0
    columns = {
        "weight": result.rows.weights().to_numpy(copy=True),
        "scale": problem.scale[present],
        "frequency": problem.frequency[present],
    }
    variables = {name: ("row", each) for name, each in columns.items()}
    return xr.Dataset({**variables, "rate": result.rate}, _coordinates("row", problem.index[present]))


def _coordinates(dim: str, index: Any) -> dict[str, Any]:
    """Row labels that netCDF can hold. ArviZ selects rows by label, so repeated ones go beside positions."""
    is_simple = isinstance(index.dtype, np.dtype) and index.dtype.kind in "iufM"
    labels = index.to_numpy() if is_simple else np.array([str(each) for each in index.tolist()], dtype=object)
    if pd.Index(labels).is_unique:
        return {dim: labels}
    return {dim: np.arange(len(labels)), f"{dim}_label": (dim, labels)}


def _is_log_loss(objective: Objective) -> bool:
    losses = objective.scorer.site_losses
    return bool(losses) and all(loss._is_log_loss for loss in losses)


def _assembled(groups: dict[str, xr.Dataset], attrs: dict[str, Any]) -> xr.DataTree:
    filled = {name: group for name, group in groups.items() if group.data_vars}
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **filled})
