"""A few sums of log densities, by which a model and its rows are known again without being stored."""

import zlib
from collections.abc import Callable, Mapping

import jax
import numpy as np
import pandas as pd
from jax import Array

from postbayes._data.units import Units
from postbayes._engines.runtime.compiling import PyTree, compiled
from postbayes._errors import Error
from postbayes._models.distributions import log_density
from postbayes._models.prediction import Forecaster
from postbayes._results import pointwise
from postbayes._results.prediction import Sites
from postbayes._results.storage.container import Contents
from postbayes._updates.base import Fitted
from postbayes.losses._base import by_row

_GOLDEN_RATIO = 0.6180339887498949
"""The fractional parts of its multiples spread evenly over (0, 1), and need no random generator."""
_ORDER_SUFFIX = " order"

Arrays = Mapping[str, np.ndarray]


# The fingerprint of a fit on its rows


def sums_of_fit(fitted: Fitted, *, densities: bool) -> dict[str, np.ndarray]:
    """Sums that change with the rows, their frequencies and design, the loss or the priors."""
    problem, theta = fitted.task.problem, _four_draws(fitted.theta)
    present = problem.frequency > 0
    cluster = problem.units.codes + 1.0 if problem.units.is_clustered else np.zeros(present.size)
    log_prior = sum(pointwise.top_log_priors(problem, theta).values(), np.zeros(len(theta)))
    sums = {
        "counts": _three_sums(np.stack([problem.frequency, problem.scale, cluster])),
        "losses": _three_sums(pointwise.losses(fitted.objective, theta)[:, present]),
        "priors": log_prior - log_prior[0],
    }
    if problem.units.arguments:
        sums["design"] = _design_checksum(problem.units)
    if densities:
        sums["densities"] = _three_sums(pointwise.log_densities(problem.model, theta)[:, present])
    return sums


def _design_checksum(units: Units) -> np.ndarray:
    """Sixteen bits of a checksum of each row's clusters, stratum, place in time and weight.

    Sums would not notice that two rows have changed places in time. More bits could be solved for the design.
    """
    present = units.present
    labels = [units.cluster, units.second_cluster, units.stratum]
    columns = [pd.factorize(codes[present])[0] for codes in labels if codes is not None]
    columns += [counts[present] for counts in (units.period, units.stratum_size) if counts is not None]
    # Coarse, since a file may round weights.
    columns.append(np.round(100 * np.arcsinh(units.design_scale[present])))
    return np.array(zlib.crc32(np.concatenate(columns).astype("<i8").tobytes()) % 2**16)


def blur(sums: Arrays) -> dict[str, np.ndarray]:
    """Keep the sums that ignore the rows' order, and two digits of those that do not.

    A sum that is weighted by position could be solved for rows that take few values. Two digits cannot.
    """
    blurred = dict(sums)
    for part, values in sums.items():
        if np.ndim(values) == 2 and len(values) == 3:
            blurred[part] = values[:2]
            blurred[part + _ORDER_SUFFIX] = np.array(round(10 * values[2].sum() % 1, 2))
    return blurred


def part_agrees(part: str, stored: Arrays, recomputed: Arrays) -> bool:
    """Whether one part of `sums_of_fit` is as it was stored, whole or blurred."""
    order = part + _ORDER_SUFFIX
    if order not in stored:
        # A prior may have been built in single precision.
        return _are_close(stored[part], recomputed[part], 1e-5 if part == "priors" else 1e-9)
    recomputed = blur(recomputed)
    gap = abs((recomputed[order] - stored[order] + 0.5) % 1 - 0.5)  # Round the circle: 0.99 is near 0.
    is_same_order = bool(gap < 0.015 + 1e-9 * np.abs(stored[part]).max())
    return is_same_order and _are_close(stored[part], recomputed[part], 1e-9)


def _are_close(stored: np.ndarray, recomputed: np.ndarray, tolerance: float) -> bool:
    margin = tolerance * max(1.0, np.abs(stored).max(initial=0))
    return stored.shape == recomputed.shape and bool(np.all(np.abs(stored - recomputed) <= margin))


def _four_draws(draws: np.ndarray) -> np.ndarray:
    return draws[[0, len(draws) // 3, 2 * len(draws) // 3, -1]]


def _three_sums(values: np.ndarray) -> np.ndarray:
    """Σ |v|, Σ v and Σ wᵢ vᵢ of each line, with wᵢ set by position. v = asinh(value), so outliers hide nothing."""
    compressed = np.where(np.isfinite(values), np.arcsinh(values), -1.0)
    weights = np.arange(1, values.shape[1] + 1) * _GOLDEN_RATIO % 1
    return np.stack([np.abs(compressed).sum(axis=1), compressed.sum(axis=1), compressed @ weights])


# The fingerprint of a user's program, without its rows


def probe_program(forecaster: Forecaster, draws: Arrays, data: object) -> Contents | None:
    """Sum a model's log densities on made-up data shaped like the user's. None if it cannot run on those."""
    for response in (True, False):
        try:
            probe = {"outline": _outline(forecaster.arguments(data)), "response": response}
            return probe | {"sums": _run_probe(forecaster, draws, probe)}
        except Exception:  # Made-up data can break a model in any way, and that must not stop a save.
            continue
    return None


def matches_probe(forecaster: Forecaster, draws: Arrays, probe: Contents) -> bool:
    """Whether this model gives the sums that `probe_program` stored."""
    try:
        return _are_close(probe["sums"], _run_probe(forecaster, draws, probe), 1e-7)
    except (Error, TypeError):
        return False


def has_ranges(outline: PyTree) -> bool:
    """Whether an outline holds the range of any array but one of 0s and 1s."""
    if isinstance(outline, dict):
        return any(map(has_ranges, outline.values()))
    if not isinstance(outline, tuple):
        return False
    _, _, ends, _ = outline
    return ends is not None and not set(ends) <= {0, 1}


def _run_probe(forecaster: Forecaster, draws: Arrays, probe: Contents) -> np.ndarray:
    few_draws = {name: _four_draws(array) for name, array in draws.items()}
    data = _make_up_data(probe["outline"], start=1)
    forecast = forecaster.forecast(few_draws, data, response=probe["response"], seed=0)
    values = _log_densities(forecast.sites, forecast.draws)
    if not np.isfinite(values).any():
        raise TypeError("the model is undefined on the made-up data")
    return _three_sums(values)


def _outline(value: object) -> PyTree:
    """The data with each array replaced by (shape, dtype, a rough range if it holds whole numbers, whether JAX's)."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: _outline(item) for name, item in value.items()}
    if not isinstance(value, np.ndarray | jax.Array) or value.dtype.kind not in "biuf":
        raise TypeError(f"no stand-in for {type(value).__name__}")
    array = np.array(value)
    if not array.ndim:
        return array
    finite = array[np.isfinite(array)].astype(float)
    is_whole = finite.size and (finite == np.floor(finite)).all() and np.abs(finite).max() < 2**53
    ends = _rough_range(finite) if is_whole else None
    return (list(array.shape), array.dtype.name, ends, isinstance(value, jax.Array))


def _rough_range(values: np.ndarray) -> list[int]:
    """The range of codes that count from 0 or 1; for other whole numbers, their quartiles to one digit."""
    distinct = np.unique(values)
    if distinct[0] in (0, 1) and np.all(np.diff(distinct) == 1):
        return [int(distinct[0]), int(distinct[-1])]
    return [int(float(f"{quartile:.1g}")) for quartile in np.quantile(values, [0.25, 0.75])]


def _make_up_data(outline: PyTree, start: int) -> PyTree:
    """Data that fit an outline. Each array takes its values from another `start` in one fixed sequence."""
    if isinstance(outline, dict):
        return {
            name: _make_up_data(outline[name], start + 7 * position) for position, name in enumerate(outline)
        }
    if not isinstance(outline, tuple):
        return outline
    shape, dtype, ends, is_jax = outline
    steps = np.arange(start, start + np.prod(shape, dtype=int)).reshape(shape)
    if ends is None:
        values = 0.1 + 0.8 * (steps * _GOLDEN_RATIO % 1)
    else:
        low, high = ends
        values = low + steps % (high - low + 1)
    return jax.device_put(values.astype(dtype)) if is_jax else values.astype(dtype)


@compiled
def _log_densities(sites: Callable[..., Sites], draws: PyTree) -> Array:
    def of_draw(draw: PyTree) -> Array:
        observed = sites(draw, None)
        return by_row(observed, [log_density(*site) for site in observed])

    return jax.vmap(of_draw)(draws)
