"""A few sums of log densities, by which a model and its rows are known again without being stored."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._errors import Error
from postbayes._models.distributions import log_density
from postbayes._models.prediction import Forecaster
from postbayes._results import terms
from postbayes._updates.base import Fitted
from postbayes.losses._base import by_row

_GOLDEN = 0.6180339887498949
_ORDER = " order"


def of_fit(fitted: Fitted, *, densities: bool) -> dict[str, np.ndarray]:
    """Sums that change with the rows, their frequencies and clusters, the loss or the priors."""
    problem, theta = fitted.task.problem, _few(fitted.theta)
    present = problem.frequency > 0
    cluster = problem.units.codes + 1.0 if problem.units.is_clustered else np.zeros(present.size)
    priors = sum(terms.top_log_priors(problem, theta).values(), np.zeros(len(theta)))
    sums = {
        "counts": _sums(np.stack([problem.frequency, problem.scale, cluster])),
        "losses": _sums(terms.losses(fitted.objective, theta)[:, present]),
        "priors": priors - priors[0],
    }
    if densities:
        sums["densities"] = _sums(terms.log_densities(problem.model, theta)[:, present])
    return sums


def blurred(sums: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The sums that ignore the rows' order, and two digits of those that do not.

    A sum that is weighted by position could be solved for rows that take few values. Two digits cannot.
    """
    kept = {}
    for part, values in sums.items():
        if np.ndim(values) == 2 and len(values) == 3:
            kept[part], kept[part + _ORDER] = values[:2], np.array(round(10 * values[2].sum() % 1, 2))
        else:
            kept[part] = values
    return kept


def agree_in(part: str, stored: Mapping[str, np.ndarray], recomputed: Mapping[str, np.ndarray]) -> bool:
    """Whether one part of `of_fit` is as it was stored, whole or blurred."""
    if part + _ORDER not in stored:
        # A prior may have been built in single precision.
        return agree(stored[part], recomputed[part], 1e-5 if part == "priors" else 1e-9)
    recomputed = blurred(recomputed)
    gap = abs((recomputed[part + _ORDER] - stored[part + _ORDER] + 0.5) % 1 - 0.5)
    return agree(stored[part], recomputed[part]) and bool(gap < 0.015 + 1e-9 * np.abs(stored[part]).max())


def agree(first: np.ndarray, second: np.ndarray, tolerance: float = 1e-9) -> bool:
    """Whether two sets of sums differ by no more than rounding."""
    margin = tolerance * max(1.0, np.abs(first).max(initial=0))
    return first.shape == second.shape and bool(np.all(np.abs(first - second) <= margin))


def of_program(forecaster: Forecaster, draws: Mapping[str, np.ndarray], data: Any) -> dict[str, Any] | None:
    """A model's log densities on made-up data shaped like the user's. None if it cannot run on those."""
    for response in (True, False):
        try:
            probe = {"outline": _outline(data), "response": response}
            return probe | {"sums": _on_made_up_data(forecaster, draws, probe)}
        except Exception:  # Made-up data can break a model in any way, and that must not stop a save.
            continue
    return None


def is_program(forecaster: Forecaster, draws: Mapping[str, np.ndarray], probe: dict[str, Any]) -> bool:
    """Whether this model gives what `of_program` found."""
    try:
        return agree(probe["sums"], _on_made_up_data(forecaster, draws, probe), 1e-7)
    except (Error, TypeError):
        return False


def _on_made_up_data(
    forecaster: Forecaster, draws: Mapping[str, np.ndarray], probe: dict[str, Any]
) -> np.ndarray:
    few = {name: _few(array) for name, array in draws.items()}
    forecast = forecaster.forecast(few, _made_up(probe["outline"], 1), response=probe["response"], seed=0)
    values = _log_densities(forecast.sites, forecast.draws)
    if not np.isfinite(values).any():
        raise TypeError("the model is undefined on the made-up data")
    return _sums(values)


def _outline(value: Any) -> Any:
    """Single values as they are; of an array its shape, and a rough range if it holds whole numbers."""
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


def has_ranges(outline: Any) -> bool:
    """Whether an outline holds the range of any array but one of 0s and 1s."""
    if isinstance(outline, dict):
        return any(map(has_ranges, outline.values()))
    return isinstance(outline, tuple) and outline[2] is not None and not set(outline[2]) <= {0, 1}


def _made_up(outline: Any, salt: int) -> Any:
    if isinstance(outline, dict):
        return {
            name: _made_up(item, salt + 7 * position) for position, (name, item) in enumerate(outline.items())
        }
    if not isinstance(outline, tuple):
        return outline
    shape, dtype, ends, is_jax = outline
    steps = np.arange(salt, salt + np.prod(shape, dtype=int)).reshape(shape)
    values = 0.1 + 0.8 * (steps * _GOLDEN % 1) if ends is None else ends[0] + steps % (ends[1] - ends[0] + 1)
    return jax.device_put(values.astype(dtype)) if is_jax else values.astype(dtype)


@compiled
def _log_densities(sites: Any, draws: Any) -> Array:
    def of_draw(draw: Any) -> Array:
        observed = sites(draw, None)
        return by_row(observed, [log_density(*site) for site in observed])

    return jax.vmap(of_draw)(draws)


def _few(draws: np.ndarray) -> np.ndarray:
    return draws[[0, len(draws) // 3, 2 * len(draws) // 3, -1]]


def _sums(values: np.ndarray) -> np.ndarray:
    """Each line's sum, plain and weighted by position, compressed so that a gross outlier hides nothing."""
    tamed = np.where(np.isfinite(values), np.arcsinh(values), -1.0)
    place = np.arange(1, values.shape[1] + 1) * _GOLDEN % 1
    return np.stack([np.abs(tamed).sum(axis=1), tamed.sum(axis=1), tamed @ place])
