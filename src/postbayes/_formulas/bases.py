"""Functions that learn from the fitted rows: summaries, `scale`, `poly` and splines, with R's values.

Each is a pair: `learn` gives plain numbers that can be stored, and `apply` needs only those, so a row gets
the same value alone as among others. Frequencies count as copies of a row.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from postbayes._errors import DataError, FitWarning, plural

State = dict[str, Any]


class Sample(NamedTuple):
    """The fitted values of the argument of the call `name`, and how often each occurs."""

    name: str
    x: np.ndarray
    frequency: np.ndarray | None

    @property
    def size(self) -> float:
        return len(self.x) if self.frequency is None else float(self.frequency.sum())

    def total(self, values: np.ndarray) -> float:
        return np.sum(values if self.frequency is None else values * self.frequency)

    def mean(self) -> float:
        return self.x[0] + self.total(self.x - self.x[0]) / self.size

    def spread(self, centre: float) -> float:
        """The root mean square about a centre, with n − 1 as the divisor."""
        largest = np.abs(self.x - centre).max() or 1.0
        return largest * np.sqrt(self.total(((self.x - centre) / largest) ** 2) / (self.size - 1))

    def quantiles(self, levels: Any) -> np.ndarray:
        """R's default quantiles (type 7)."""
        order = np.argsort(self.x)
        ends = np.arange(1, len(order) + 1) if self.frequency is None else np.cumsum(self.frequency[order])
        position = np.asarray(levels) * (self.size - 1)
        below, above = (
            self.x[order[np.searchsorted(ends, rank, side="right")]]
            for rank in (np.floor(position), np.ceil(position))
        )
        return below + (position - np.floor(position)) * (above - below)

    def require_distinct(self, columns: int) -> None:
        """With no more distinct values than columns, a basis would be collinear with the intercept."""
        distinct = len(np.unique(self.x))
        if distinct <= columns:
            raise DataError(
                f'"{self.name}" needs at least {columns + 1} distinct values, but the rows have {distinct}. '
                "Lower its degree or df, or use the column as a factor."
            )


class Transform(NamedTuple):
    """`learn(sample, options)` gives a state, `apply(x, state, options)` the values."""

    learn: Callable[[Sample, dict[str, Any]], State]
    apply: Callable[[np.ndarray, State, dict[str, Any]], Any]


def width(function: str, options: dict[str, Any]) -> int:
    """How many columns a call makes."""
    degree = options.get("degree", 1)
    return degree if function == "poly" else options.get("df") or degree + len(options.get("knots") or ())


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
    centre = float(sample.mean())
    x = sample.x - centre
    shifts, norms = [], [float(np.sqrt(sample.size))]
    previous, current = 0.0, np.full_like(x, 1 / norms[0])
    for _ in range(options["degree"]):
        shifts.append(float(sample.total(x * current**2)))
        following = (x - shifts[-1]) * current - norms[-1] * previous
        norms.append(float(np.sqrt(sample.total(following**2))))
        previous, current = current, following / norms[-1]
    return {"center": centre, "shifts": shifts, "norms": norms}


def _apply_poly(x: np.ndarray, state: State, options: dict[str, Any]) -> np.ndarray:
    degree = options["degree"]
    if options["raw"]:
        return x ** np.arange(1, degree + 1)[:, None]
    x = x - float(state["center"])
    shifts, norms = np.reshape(state["shifts"], degree), np.reshape(state["norms"], degree + 1)
    basis = np.empty((degree, len(x)))
    previous, current = 0.0, 1 / norms[0]
    for k in range(degree):
        basis[k] = ((x - shifts[k]) * current - norms[k] * previous) / norms[k + 1]
        previous, current = current, basis[k]
    return basis


def _learn_knots(sample: Sample, options: dict[str, Any]) -> State:
    columns = width("spline", options)
    sample.require_distinct(columns)
    low, high = options["Boundary.knots"] or (float(sample.x.min()), float(sample.x.max()))
    knots, advice = options["knots"], "Choose knots inside that range."
    if knots is None:
        inside = (sample.x >= low) & (sample.x <= high)
        if not inside.any():
            raise DataError(f'No row lies within the Boundary.knots of "{sample.name}". Widen them.')
        frequency = None if sample.frequency is None else sample.frequency[inside]
        levels = np.linspace(0, 1, columns - options.get("degree", 1) + 2)[1:-1]
        knots = Sample(sample.name, sample.x[inside], frequency).quantiles(levels).tolist()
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
    "min": _summary(lambda sample: sample.x.min()),
    "max": _summary(lambda sample: sample.x.max()),
    **dict.fromkeys(("scale", "center"), Transform(_learn_scale, _apply_scale)),
    "poly": Transform(_learn_poly, _apply_poly),
    "bs": Transform(_learn_knots, _apply_bs),
    **dict.fromkeys(("ns", "cr"), Transform(_learn_ns, _apply_ns)),
}
