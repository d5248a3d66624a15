"""What models written as programs (NumPyro, PyMC) have in common: named sites in place of a table."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from postbayes._engines.runtime.compiling import compiled, traced_once
from postbayes._engines.runtime.freezing import Frozen, check_indexes, freeze, inputs_read
from postbayes._errors import DataError, ModelError, listing, plural, suggestion
from postbayes._models import rows as row_checks
from postbayes._models.distributions import integral_effort
from postbayes._models.latents import row_log_densities, with_latents
from postbayes._models.problem import (
    Blocks,
    Forecast,
    Model,
    Predictor,
    Problem,
    RowOptions,
    Site,
    State,
    element_names,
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
        data: The user's named arrays.
        predictor: How to predict for new data.
        improper: The parameters whose prior has no finite mass.
        unassigned: Factors that were counted as prior without the user's saying so.
        labels: Labels along the axes of array-valued names.
    """

    run: Callable[[Blocks], tuple[State, tuple[Counted, ...]]]
    shapes: Mapping[str, tuple[int, ...]]
    values: Sequence[str]
    sites: Sequence[str]
    data: Mapping[str, Any]
    predictor: Predictor | None
    improper: tuple[str, ...]
    unassigned: tuple[str, ...]
    labels: Mapping[str, tuple[tuple[str, ...], ...]]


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

    frozen = freeze(noting_shapes, {name: np.array(each[0]) for name, each in draws.items()})
    index, outcomes = (row_index(names, shapes[key]) for key in ("rows", "outcomes"))
    return Forecast(_WholeData(frozen), dict(draws), np.zeros(1), index, outcomes), frozen


def assemble(program: Program, options: RowOptions) -> Problem:
    """Trace a program once, check its rows, and make it a problem."""
    if options.dropna:
        raise ModelError(
            "dropna is for tables. In a model of your own, leave the missing rows out or mask them."
        )
    if not program.shapes:
        raise ModelError("The model has no latent parameter, so there is nothing to fit.")
    zeros = {name: np.zeros(shape) for name, shape in program.shapes.items()}
    frozen = freeze(program.run, zeros)
    gaps = [name for name, each in program.data.items() if _has_gaps(each)]
    if gaps and frozen.computes_with_gaps():
        raise DataError(f"The model computes with {listing(gaps)}, which has missing or infinite values.")
    if moving := [program.sites[at] for at, read in _read_by_counts(frozen, zeros).items() if read]:
        raise ModelError(
            f"The mask or scale of {listing(moving)} depends on a parameter, so its rows are not fixed."
        )

    check_indexes(frozen, zeros)
    ys, counted, efforts = _observations(frozen, zeros)
    for name, y in zip(program.sites, ys, strict=True):
        check_observed(name, y)
    shapes = [each.scale.shape for each in counted]
    index = row_index(program.sites, shapes)
    frequency = _joined([each.present for each in counted])
    if program.sites and not frequency.any():
        raise DataError(f"The observed site {listing(program.sites)} has no rows.")
    if options.frequency is not None:
        frequency *= row_checks.frequencies(_beside("frequency", options.frequency, program, shapes, index))
    cluster = None
    if options.cluster is not None:
        cluster, present = np.zeros(len(index), dtype=int), frequency > 0
        cluster[present] = row_checks.clusters(
            _beside("cluster", options.cluster, program, shapes, index).loc[present]
        )
    order = tuple(program.values)
    problem = Problem(
        model=Model(_StateOf(frozen), tuple(program.shapes.items())),
        index=index,
        y=tuple(ys),
        scale=_joined([each.scale for each in counted]),
        frequency=frequency,
        cluster=cluster,
        coordinates=[each for name in program.shapes for each in _coordinate_names(program, name)],
        name=lambda values: {name: values[name] for name in order if name in values},
        labels=program.labels,
        data=lambda: program.data,
        predictor=program.predictor,
        improper=program.improper,
        unassigned=program.unassigned,
        integral_effort=max(map(int, efforts), default=1),
    )
    return with_latents(_with_imputed_priors(problem, frozen))


def _with_imputed_priors(problem: Problem, frozen: Frozen) -> Problem:
    """Count as prior the rows of an observed site whose values are filled in from an array with no prior.

    That is how NumPyro imputes. Were they data, a rate would temper them and a bounded loss would let them go.
    """
    zeros = problem.model.split(np.zeros(problem.model.size))
    weights, frequency = {}, problem.frequency
    for name in problem.improper:
        ys, counted, _ = _observations(frozen, zeros | {name: np.full(zeros[name].shape, 0.37)})
        filled = [y != before for y, before in zip(ys, problem.y, strict=True)]
        if (
            not zeros[name].ndim
            or sum(map(np.sum, filled)) != zeros[name].size
            or any(each.size and each.all() for each in filled)
        ):
            continue
        rows = _joined(
            [
                each.reshape(site.scale.size, -1).any(axis=1)
                for each, site in zip(filled, counted, strict=True)
            ]
        )
        weights[name], frequency = problem.scale * frequency * rows, frequency * (1 - rows)
    if not weights or not frequency.any():
        return problem
    return replace(
        problem,
        model=Model(_StateOf(frozen, weights), problem.model.layout),
        frequency=frequency,
        improper=tuple(name for name in problem.improper if name not in weights),
        as_written=problem,
    )


def roles(factors: Sequence[str], options: RowOptions) -> dict[str, str | None]:
    """Whether the user called each factor `prior` or `data`; None if they did not say."""
    given = options.factors or {}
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
        if np.any(where := where & present):
            first = tuple(int(each) for each in np.argwhere(where)[0])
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
    return inputs_read(lambda each: dict(enumerate(frozen(each)[1])), blocks)


@compiled
def _observations(frozen: Frozen, blocks: Blocks) -> tuple[list[Array], tuple[Counted, ...], list[int]]:
    state, counted = frozen(blocks)
    return (
        [jnp.asarray(site.y) for site in state.sites],
        counted,
        [integral_effort(site.distribution) for site in state.sites],
    )


def _beside(
    argument: str, given: Any, program: Program, shapes: list[tuple[int, ...]], index: pd.Index
) -> pd.Series:
    """A value for every row, from one for each or from one along the first axis that all sites share."""
    if isinstance(given, str):
        if given not in program.data:
            raise DataError(
                f'{argument} names "{given}", which is not in the data. {suggestion(given, program.data)}'
            )
        given = program.data[given]
    values = np.asarray(given)
    if values.ndim == 1 and shapes and all(shape[:1] == values.shape for shape in shapes):
        values = np.concatenate([np.repeat(values, math.prod(shape[1:])) for shape in shapes])
    elif [values.shape] == shapes:
        values = values.ravel()
    return row_checks.per_row(argument, values, index)


def _joined(parts: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(np.ravel(part) for part in parts)])


def _has_gaps(value: Any) -> bool:
    return getattr(value, "dtype", None) == np.float64 and not np.isfinite(np.asarray(value)).all()
