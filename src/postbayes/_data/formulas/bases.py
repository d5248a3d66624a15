"""Functions that learn from the fitted rows: summaries, `scale`, `poly` and splines, with R's values.

Each is a pair: `learn` gives plain numbers that can be stored, and `apply` needs only those, so a row gets
the same value alone as among others. Frequencies count as copies of a row.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from postbayes._data.formulas.samples import Sample
from postbayes._errors import DataError, FitWarning, plural

State = dict[str, Any]


class Transform(NamedTuple):
    """`learn(sample, options)` gives a state, `apply(x, state, options)` the values."""

    learn: Callable[[Sample, dict[str, Any]], State]
    apply: Callable[[np.ndarray, State, dict[str, Any]], Any]


def width(function: str, options: dict[str, Any]) -> int:
    """How many columns a call makes."""
    degree = options.get("degree", 1)
    return degree if function == "poly" else options.get("df") or degree + len(options.get("knots") or ())


def learnt(function: str, sample: Sample, options: dict[str, Any]) -> State:
    """What a call takes from the fitted rows."""
    with np.errstate(all="ignore"):
        state = TRANSFORMS[function].learn(sample, options)
    if not all(np.isfinite(each).all() for each in state.values()):
        raise DataError(f'"{sample.name}" cannot be computed: too few rows, or numbers too large.')
    return state


def warn_outside(name: str, x: np.ndarray, state: State) -> None:
    """Say when a B-spline is continued beyond its boundary, where nothing holds it."""
    low, high = state["boundary"]
    outside = x[(x < low) | (x > high)]
    if outside.size:
        warnings.warn(
            f'"{name}" covers {low:g} to {high:g}, and is continued as a polynomial for '
            f"{plural(outside.size, 'row')} outside that (first: {outside[0]:g}), which can be far off. "
            "ns() continues as a straight line.",
            FitWarning,
            stacklevel=2,
        )


def _summary(compute: Callable[[Sample], Any]) -> Transform:
    return Transform(
        lambda sample, _: {"value": float(compute(sample))},
        lambda x, state, _: np.float64(float(state["value"])),
    )


def _learn_scale(sample: Sample, options: dict[str, Any]) -> State:
    center, scale = options.get("center", True), options.get("scale", False)
    centre = sample.mean() if center is True else float(center)
    unit = sample.spread(centre) if scale is True else 1.0 if scale is False else scale
    if not abs(unit) > 0:
        raise DataError(f'"{sample.name}" divides by zero: a constant cannot be scaled. Leave it out.')
    return {"center": float(centre), "scale": float(unit)}


def _apply_scale(x: np.ndarray, state: State, _: dict[str, Any]) -> np.ndarray:
    return (x - float(state["center"])) / float(state["scale"])


def _learn_poly(sample: Sample, options: dict[str, Any]) -> State:
    """The three-term recurrence of the polynomials that are orthonormal over the rows."""
    sample.require_distinct(options["degree"])
    if options["raw"]:
        return {}
    state = {"center": float(sample.mean()), "shifts": [], "norms": [float(np.sqrt(sample.size))]}
    for _ in range(options["degree"]):
        state["shifts"].append(float(sample.total(partial(_next_shift, state))))
        state["norms"].append(float(np.sqrt(sample.total(partial(_next_square, state)))))
    return state


def _polynomials(state: State, x: np.ndarray) -> Iterator[Any]:
    """The constant, then each degree that has a shift. The last is left unscaled if it has no norm yet."""
    x, norms = x - float(state["center"]), [*state["norms"], 1.0]
    previous, current = 0.0, 1 / norms[0]
    yield current
    for k, shift in enumerate(state["shifts"]):
        previous, current = current, ((x - shift) * current - norms[k] * previous) / norms[k + 1]
        yield current


def _next_square(state: State, x: np.ndarray) -> np.ndarray:
    return deque(_polynomials(state, x), maxlen=1)[0] ** 2


def _next_shift(state: State, x: np.ndarray) -> np.ndarray:
    return (x - state["center"]) * _next_square(state, x)


def _apply_poly(x: np.ndarray, state: State, options: dict[str, Any]) -> np.ndarray:
    degree = options["degree"]
    if options["raw"]:
        return x ** np.arange(1, degree + 1)[:, None]
    if np.shape(state["shifts"]) != (degree,) or np.shape(state["norms"]) != (degree + 1,):
        raise ValueError("the polynomials do not match the formula")
    return np.array(list(_polynomials(state, x))[1:])


def _learn_knots(sample: Sample, options: dict[str, Any]) -> State:
    columns = width("spline", options)
    sample.require_distinct(columns)
    low, high = options["Boundary.knots"] or sample.ends
    knots, advice = options["knots"], "Choose knots inside that range."
    if knots is None:
        if not sample.total(lambda x: (x >= low) & (x <= high)):
            raise DataError(f'No row lies within the Boundary.knots of "{sample.name}". Widen them.')
        levels = np.linspace(0, 1, columns - options.get("degree", 1) + 2)[1:-1]
        knots = sample.quantiles(levels, low, high).tolist()
        advice = "Many rows share a value: lower df, or give knots=c(...)."
    if not np.all(np.diff([low, *knots, high]) > 0):
        raise DataError(
            f'The knots of "{sample.name}" ({", ".join(f"{knot:g}" for knot in knots)}) must be distinct '
            f"and lie strictly between {low:g} and {high:g}. {advice}"
        )
    return {"knots": knots, "boundary": [low, high]}


def _b_splines(state: State, degree: int, weights: Any = None) -> Any:
    """All the B-splines but the first, which the intercept stands for; or weighted sums of them."""
    from scipy.interpolate import BSpline

    low, high = state["boundary"]
    knots = np.r_[[low] * (degree + 1), state["knots"], [high] * (degree + 1)]
    weights = np.eye(len(state["knots"]) + degree) if weights is None else np.array(weights, dtype=float)
    return BSpline(knots, np.vstack([np.zeros(weights.shape[1]), weights]), degree)


def _check_knots(state: State, options: dict[str, Any]) -> None:
    if len(state["knots"]) + options.get("degree", 1) != width("spline", options):
        raise ValueError("the knots do not match the formula")


def _apply_bs(x: np.ndarray, state: State, options: dict[str, Any]) -> np.ndarray:
    _check_knots(state, options)
    return _b_splines(state, options["degree"])(x).T


def _learn_ns(sample: Sample, options: dict[str, Any]) -> State:
    """Find the sums of cubic B-splines that have no curvature at either boundary."""
    state = _learn_knots(sample, options)
    curvature = _b_splines(state, 3)(state["boundary"], nu=2)
    rotation = np.linalg.qr(curvature.T, mode="complete").Q
    return state | {"weights": rotation[:, 2:].tolist()}


def _apply_ns(x: np.ndarray, state: State, options: dict[str, Any]) -> np.ndarray:
    _check_knots(state, options)
    columns = width("spline", options)
    splines = _b_splines(state, 3, np.reshape(state["weights"], (columns + 2, columns)))
    nearest = np.clip(x, *state["boundary"])
    basis, outside = splines(nearest), x != nearest
    basis[outside] += (x - nearest)[outside, None] * splines(nearest[outside], nu=1)
    return basis.T


TRANSFORMS = {
    "mean": _summary(Sample.mean),
    "median": _summary(lambda sample: sample.quantiles(0.5)),
    "sd": _summary(lambda sample: sample.spread(sample.mean())),
    "var": _summary(lambda sample: sample.spread(sample.mean()) ** 2),
    "min": _summary(lambda sample: sample.ends[0]),
    "max": _summary(lambda sample: sample.ends[1]),
    **dict.fromkeys(("scale", "center"), Transform(_learn_scale, _apply_scale)),
    "poly": Transform(_learn_poly, _apply_poly),
    "bs": Transform(_learn_knots, _apply_bs),
    **dict.fromkeys(("ns", "cr"), Transform(_learn_ns, _apply_ns)),
}
