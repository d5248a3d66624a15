"""The calls that learn from the fitted rows: summaries, `scale`, `poly` and splines, with R's values.

Each is a pair: `learn` gives plain numbers that can be stored, and `apply` needs only those, so a row gets
the same value alone as among others. Frequencies count as copies of a row.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from postbayes._data.formulas import thin_plate
from postbayes._data.formulas.functions import CallOptions
from postbayes._data.formulas.smooths import SMOOTH
from postbayes._errors import DataError, FitWarning, plural

if TYPE_CHECKING:
    from scipy.interpolate import BSpline

Result = TypeVar("Result")

State = dict[str, Any]
"""What one call has learnt, as it is saved: numbers and nested lists of numbers, by name."""

Statistic = Callable[[np.ndarray, np.ndarray | None], Result]
"""A function of one piece's values and their frequencies, if it has any. It may run in another process."""


class Sample:
    """The fitted values of the argument of the call `name`, and how often each occurs.

    Transforms see the values only through sums and ranks. So a sample that lies in pieces, in a file or on a
    cluster, needs to override only `ask` and `ranked`.
    """

    def __init__(self, name: str, x: np.ndarray, frequency: np.ndarray | None) -> None:
        self.name = name
        self._x = x
        self._frequency = frequency

    def map_pieces(self, question: Statistic[Result]) -> list[Result]:
        """Compute a statistic on each piece that has values."""
        return [question(self._x, self._frequency)]

    def order_statistics(self, ranks: np.ndarray) -> np.ndarray:
        """The order statistics with these ranks, counted from 0 and with copies included."""
        if self._frequency is None:
            return np.sort(self._x)[ranks.astype(int)]
        order = np.argsort(self._x)
        cumulative_counts = np.cumsum(self._frequency[order])
        return self._x[order[np.searchsorted(cumulative_counts, ranks, side="right")]]

    @cached_property
    def size(self) -> float:
        """The number of values, with copies included."""
        return sum(
            self.map_pieces(lambda x, frequency: len(x) if frequency is None else float(frequency.sum()))
        )

    @cached_property
    def extremes(self) -> tuple[float, float]:
        """The smallest and the largest value."""
        lows, highs = zip(*self.map_pieces(lambda x, _: (x.min(), x.max())), strict=True)
        return float(min(lows)), float(max(highs))

    def total(self, function: Callable[[np.ndarray], np.ndarray]) -> np.float64:
        """The sum of a function of the values, with copies included."""

        def total_of_piece(x: np.ndarray, frequency: np.ndarray | None) -> np.float64:
            return np.sum(function(x) if frequency is None else function(x) * frequency)

        return np.float64(sum(self.map_pieces(total_of_piece)))

    def mean(self) -> float:
        """The mean, summed about the first value so that a large offset costs no digits."""
        first = self.map_pieces(lambda x, _: x[0])[0]
        return first + self.total(lambda x: x - first) / self.size

    def spread(self, centre: float) -> float:
        """The spread √(Σ (x − centre)² / (n − 1)), in units that keep the squares from overflowing."""
        unit = np.abs(np.subtract(self.extremes, centre)).max() or 1.0
        return unit * np.sqrt(self.total(lambda x: ((x - centre) / unit) ** 2) / (self.size - 1))

    def count_between(self, low: float, high: float) -> np.float64:
        """The number of values from `low` to `high`."""
        return self.total(lambda x: (x >= low) & (x <= high))

    def quantiles(self, probabilities: ArrayLike, low: float = -np.inf, high: float = np.inf) -> np.ndarray:
        """R's default quantiles (type 7), of the values from `low` to `high`."""
        count_below = self.total(lambda x: x < low)
        rank = np.asarray(probabilities) * (self.count_between(low, high) - 1)
        lower, upper = self.order_statistics(count_below + np.array([np.floor(rank), np.ceil(rank)]))
        return lower + (rank - np.floor(rank)) * (upper - lower)

    def distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct values in order, and how often each occurs."""

        def of_piece(x: np.ndarray, frequency: np.ndarray | None) -> np.ndarray:
            values, positions = np.unique(x, return_inverse=True)
            return np.array([values, np.bincount(positions, frequency)])

        values, counts = of_piece(*np.hstack(self.map_pieces(of_piece)))
        return values, counts

    def require_distinct(self, columns: int) -> None:
        """Refuse too few distinct values, with which a basis would be collinear with the intercept."""
        smallest = self.map_pieces(lambda x, _: np.unique(x)[: columns + 1])
        distinct = len(np.unique(np.concatenate(smallest)))
        if distinct <= columns:
            raise DataError(
                f'"{self.name}" needs at least {columns + 1} distinct values, but the rows have {distinct}. '
                "Lower its degree or df, or use the column as a factor."
            )


class Transform(NamedTuple):
    """A call that learns. `apply` gives one number, one for each row, or a basis of shape (columns, rows)."""

    learn: Callable[[Sample, CallOptions], State]
    apply: Callable[[np.ndarray, State, CallOptions], np.ndarray]


def learn_state(function: str, sample: Sample, options: CallOptions) -> State:
    """Learn what a call takes from the fitted rows."""
    with np.errstate(all="ignore"):
        state = TRANSFORMS[function].learn(sample, options)
    if not all(np.isfinite(numbers).all() for numbers in state.values()):
        raise DataError(f'"{sample.name}" cannot be computed: too few rows, or numbers too large.')
    return state


def basis_width(options: CallOptions) -> int:
    """The number of columns that a polynomial or a spline makes."""
    if options.k is not None:
        return options.k - 1
    return options.df or options.degree + len(options.knots or ())


def warn_outside_boundary(name: str, x: np.ndarray, state: State) -> None:
    """Warn when a B-spline is continued beyond its boundary knots, where no data constrain it."""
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


def _summary(compute: Callable[[Sample], float | np.ndarray]) -> Transform:
    """The transform that keeps one number of the fitted rows, such as their mean."""
    return Transform(
        learn=lambda sample, _: {"value": float(compute(sample))},
        apply=lambda x, state, _: np.asarray(float(state["value"])),
    )


def _learn_scale(sample: Sample, options: CallOptions) -> State:
    centre = sample.mean() if options.center is True else float(options.center)
    if options.scale is True:
        scale = sample.spread(centre)
    elif options.scale is False:
        scale = 1.0
    else:
        scale = options.scale
    if not abs(scale) > 0:
        raise DataError(f'"{sample.name}" divides by zero: a constant cannot be scaled. Leave it out.')
    return {"center": float(centre), "scale": float(scale)}


def _apply_scale(x: np.ndarray, state: State, _: CallOptions) -> np.ndarray:
    return (x - float(state["center"])) / float(state["scale"])


def _learn_poly(sample: Sample, options: CallOptions) -> State:
    """Learn the recurrence of the polynomials that are orthonormal over the rows (Stieltjes' procedure).

    With u = x − center, p₋₁ = 0 and p₀ = 1 / b₀, the shifts aₖ and the norms bₖ give

        bₖ₊₁ pₖ₊₁(u) = (u − aₖ) pₖ(u) − bₖ pₖ₋₁(u),

    where b₀ = √n, aₖ = Σ u pₖ(u)², and bₖ₊₁ makes Σ pₖ₊₁(u)² = 1.
    """
    sample.require_distinct(options.degree)
    if options.raw:
        return {}
    state: State = {"center": float(sample.mean()), "shifts": [], "norms": [float(np.sqrt(sample.size))]}
    for _ in range(options.degree):
        state["shifts"].append(float(sample.total(partial(_shift_summand, state))))
        state["norms"].append(float(np.sqrt(sample.total(partial(_last_polynomial_squared, state)))))
    return state


def _polynomials(state: State, x: np.ndarray) -> Iterator[np.ndarray]:
    """Run the recurrence: p₀, then a polynomial for each shift. The last is unscaled if it has no norm yet."""
    centred = x - float(state["center"])
    norms = [*state["norms"], 1.0]
    previous, current = 0.0, np.asarray(1 / norms[0])
    yield current
    for k, shift in enumerate(state["shifts"]):
        previous, current = current, ((centred - shift) * current - norms[k] * previous) / norms[k + 1]
        yield current


def _last_polynomial_squared(state: State, x: np.ndarray) -> np.ndarray:
    (last,) = deque(_polynomials(state, x), maxlen=1)
    return last**2


def _shift_summand(state: State, x: np.ndarray) -> np.ndarray:
    return (x - state["center"]) * _last_polynomial_squared(state, x)


def _apply_poly(x: np.ndarray, state: State, options: CallOptions) -> np.ndarray:
    degree = options.degree
    if options.raw:
        return x ** np.arange(1, degree + 1)[:, None]
    if np.shape(state["shifts"]) != (degree,) or np.shape(state["norms"]) != (degree + 1,):
        raise ValueError("the polynomials do not match the formula")
    _, *polynomials = _polynomials(state, x)
    return np.array(polynomials)


def _learn_knots(sample: Sample, options: CallOptions) -> State:
    """Learn a spline's knots. Unless the call gives them, they are evenly spaced quantiles."""
    columns = basis_width(options)
    sample.require_distinct(columns)
    low, high = options.boundary_knots or sample.extremes
    if options.knots is not None:
        knots, advice = options.knots, "Choose knots inside that range."
    else:
        if not sample.count_between(low, high):
            raise DataError(f'No row lies within the Boundary.knots of "{sample.name}". Widen them.')
        probabilities = np.linspace(0, 1, columns - options.degree + 2)[1:-1]
        knots = sample.quantiles(probabilities, low, high).tolist()
        advice = "Many rows share a value: lower df, or give knots=c(...)."
    if not np.all(np.diff([low, *knots, high]) > 0):
        listed = ", ".join(f"{knot:g}" for knot in knots)
        raise DataError(
            f'The knots of "{sample.name}" ({listed}) must be distinct '
            f"and lie strictly between {low:g} and {high:g}. {advice}"
        )
    return {"knots": knots, "boundary": [low, high]}


def _b_splines(state: State, degree: int, weights: np.ndarray | None = None) -> "BSpline":
    """All the B-splines but the first, which the intercept stands for.

    With `weights`, of shape (splines, columns), the result is their weighted sums.
    """
    from scipy.interpolate import BSpline

    low, high = state["boundary"]
    knots = np.r_[[low] * (degree + 1), state["knots"], [high] * (degree + 1)]
    if weights is None:
        weights = np.eye(len(state["knots"]) + degree)
    return BSpline(knots, np.vstack([np.zeros(weights.shape[1]), weights]), degree)


def _check_stored_knots(state: State, options: CallOptions) -> None:
    if len(state["knots"]) + options.degree != basis_width(options):
        raise ValueError("the knots do not match the formula")


def _apply_b_spline(x: np.ndarray, state: State, options: CallOptions) -> np.ndarray:
    _check_stored_knots(state, options)
    return _b_splines(state, options.degree)(x).T


def _learn_natural_spline(sample: Sample, options: CallOptions) -> State:
    """Find the sums of cubic B-splines that have no curvature at either boundary.

    If C holds the second derivatives at the two boundaries, the weights W solve C W = 0. As in R's `ns`, they
    are all but the first two columns of Q in Cᵀ = Q R.
    """
    state = _learn_knots(sample, options)
    curvature = _b_splines(state, 3)(state["boundary"], nu=2)
    rotation = np.linalg.qr(curvature.T, mode="complete").Q
    return state | {"weights": rotation[:, 2:].tolist()}


def _apply_natural_spline(x: np.ndarray, state: State, options: CallOptions) -> np.ndarray:
    """Compute a natural spline's basis, which continues along its tangent beyond each boundary."""
    _check_stored_knots(state, options)
    columns = basis_width(options)
    splines = _b_splines(state, 3, np.reshape(state["weights"], (columns + 2, columns)))
    low, high = state["boundary"]
    clipped = np.clip(x, low, high)
    basis = splines(clipped)
    is_outside = x != clipped
    basis[is_outside] += (x - clipped)[is_outside, None] * splines(clipped[is_outside], nu=1)
    return basis.T


def _learn_smooth(sample: Sample, options: CallOptions) -> State:
    (values, counts), size = sample.distinct(), basis_width(options) + 1
    if values.size < size:
        advice = f"Give it k={values.size} or less, or use the column as a factor."
        if values.size < 3:
            advice = "Use the column as it is, without s()."
        raise DataError(
            f'"{sample.name}" needs {size} distinct values, but the rows have {values.size}. {advice}'
        )
    return thin_plate.learn_basis(values, counts, size)


def _apply_smooth(x: np.ndarray, state: State, options: CallOptions) -> np.ndarray:
    return thin_plate.apply_basis(x, state, basis_width(options) + 1)


TRANSFORMS = {
    "mean": _summary(Sample.mean),
    "median": _summary(lambda sample: sample.quantiles(0.5)),
    "sd": _summary(lambda sample: sample.spread(sample.mean())),
    "var": _summary(lambda sample: sample.spread(sample.mean()) ** 2),
    "min": _summary(lambda sample: sample.extremes[0]),
    "max": _summary(lambda sample: sample.extremes[1]),
    **dict.fromkeys(("scale", "center"), Transform(_learn_scale, _apply_scale)),
    "poly": Transform(_learn_poly, _apply_poly),
    "bs": Transform(_learn_knots, _apply_b_spline),
    **dict.fromkeys(("ns", "cr"), Transform(_learn_natural_spline, _apply_natural_spline)),
    SMOOTH: Transform(_learn_smooth, _apply_smooth),
}
