"""`KalmanFilter` and its `Estimates`: the checks of a user's model, and the shapes and labels of the results.

The recursions themselves are in `_filtering`.
"""

import copy
import math
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, get_args

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from postbayes._engines.runtime.compiling import TRACING, float64
from postbayes._engines.runtime.freezing import freeze
from postbayes._errors import DataError, ModelError, plural, suggestion
from postbayes._validation import number, seed_or_new
from postbayes.streams._filtering import (
    NEW_SERIES,
    EnsembleFilter,
    FilterState,
    GaussianFilter,
    StateMap,
    StateSpace,
    Streak,
    Weighting,
    WeightKind,
    filter_rows,
    initial_state,
    observable_basis,
    require_finite,
    smooth_rows,
)
from postbayes.streams._loop import Outputs, advance
from postbayes.streams._saving import Contents, open_state, restore_arrays, write_state
from postbayes.streams._series import TimeSeries, as_floats, as_series, checked_count, is_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ArrayOrPandas: TypeAlias = Any
"""An array or, if the user gave a pandas object, a Series or a DataFrame with its index."""


class _Options(TypedDict):
    """The keyword arguments of `KalmanFilter`, which a saved file holds under the same names."""

    weight: WeightKind | None
    c: float | None
    patience: int | None
    per_sensor: bool
    members: int | None
    seed: int | None


class KalmanFilter:
    r"""A filter for $x_t = F x_{t-1} + N(0, Q)$, $y_t = H x_t + N(0, R)$ that discounts outliers.

    Each term of the log likelihood is multiplied by a weight, which falls as the error $e$ of the
    prediction grows. That is a Kalman step with $R$ divided by the weight, so it costs the same.

    Args:
        F: The transition: a matrix, or a function of the state in `jax.numpy` for the extended filter.
        H: What is observed of the state, likewise.
        Q: The covariance of a step's noise. This, R and P0 may also be a diagonal or one variance.
        R: The covariance of an observation's noise.
        m0: The mean of the state one step before the first observation.
        P0: Its covariance.
        weight: "pred" is $1/(1 + e^T S^{-1} e/c^2)$, where $S$ is the covariance of $e$. "md" has $R$ for
            $S$, and "imq" the identity. "tmd" is 1 if $e^T R^{-1} e \le c^2$, and otherwise 0. None gives
            the ordinary filter.
        c: By default 4, or $\sqrt{8d}$ for $d > 2$ sensors. For "tmd" it is the distance that one clean
            error in 1000 exceeds, and "imq" has no default.
        patience: This many outliers in a row that agree with each other are believed, and the filter
            restarts from them. With None it never does, and can stay lost after a true jump.
        per_sensor: Weigh each entry of y alone, so that one faulty sensor does not discount the others.
        members: Use an ensemble of this size, which needs no derivatives of F and H.
        seed: For the ensemble. Without one, a seed is drawn.

    References:
        Duran-Martin et al. (2024), whose squared weight is our weight.
    """

    def __init__(
        self,
        F: Any,
        H: Any,
        Q: Any,
        R: Any,
        m0: Any,
        P0: Any,
        *,
        weight: Literal["pred", "imq", "md", "tmd"] | None = "pred",
        c: float | None = None,
        patience: int | None = 5,
        per_sensor: bool = False,
        members: int | None = None,
        seed: int | None = None,
    ) -> None:
        if members is not None and seed is None:
            seed = seed_or_new(None)
        self._options = _Options(
            weight=weight, c=c, patience=patience, per_sensor=per_sensor, members=members, seed=seed
        )
        self._model = _build_filter(F, H, Q, R, m0, P0, self._options)
        if self._model.weighting.kind is None:  # An infinite c, which JSON cannot hold, also means no weight.
            self._options.update(weight=None, c=None)
        self._prior = {"m0": as_floats(m0, "m0"), "P0": as_floats(P0, "P0")}
        self._state = self._model.start

    def __repr__(self) -> str:
        sizes = f"{plural(self._state.mean.shape[-1], 'state')}, {plural(self._sensors, 'sensor')}"
        options = [f"{name}={value!r}" for name, value in self._options.items() if value or name == "weight"]
        return f"KalmanFilter({sizes}, {', '.join(options)})"

    def filter(self, y: Any) -> "Estimates":
        """Estimate each state from the rows up to it. This starts from m0, and leaves `step`'s state alone.

        Args:
            y: One row a step, as an array or a pandas object; or an array (series, steps, sensors) of many
                series. NaN and infinity are missing values.
        """
        return self._run(y, smooth=False)

    def smooth(self, y: Any) -> "Estimates":
        """Estimate each state from all the rows, with the weights that `filter` gives them."""
        return self._run(y, smooth=True)

    def step(self, y: Any) -> "Estimates":
        """Take one live observation, or None if it is missing, and give the estimate after it."""
        row = np.full(self._sensors, np.nan) if y is None else np.atleast_1d(as_floats(y, "y"))
        if row.shape != (self._sensors,):
            raise DataError(
                f"step takes one observation of {plural(self._sensors, 'number')}, not an array of shape "
                f"{row.shape}. For many rows, use filter(y).resume()."
            )
        gap, mark = 1.0, np.int8(0)
        state, outputs = advance(self._model, self._state, (row, gap, mark))
        require_finite(outputs["mean"][None], outputs["cov"][None], int(self._state.rows))
        self._state = state
        fields = {
            name: value[()] for name, value in outputs.items()
        }  # An array with no axes becomes a scalar.
        return Estimates(**fields, _filter=self._with_state(state))

    def forecast(self, steps: int) -> "Estimates":
        """The next states, from where `step` has reached. `predicted` holds the observations to expect."""
        y = np.full((checked_count("steps", steps, 1), self._sensors), np.nan)
        state, outputs = filter_rows(self._model, self._state, y)
        return Estimates(**outputs, _filter=self._with_state(state), _y=y, _series=None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model and the state that `step` has reached to a JSON file."""
        system = self._model.system
        model = {
            "F": None if callable(system.F) else system.F,
            "H": None if callable(system.H) else system.H,
            "Q": system.Q,
            "R": system.R,
            **self._prior,
        }
        contents = {"model": model, "options": self._options, "state": _state_to_file(self._state)}
        write_state(path, "KalmanFilter", contents)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, F: Any = None, H: Any = None) -> "KalmanFilter":
        """Resume a saved filter. A file holds no code, so give F and H again if they were functions."""
        with open_state(path, "KalmanFilter") as saved:
            model = saved["model"]
            for name, function in {"F": F, "H": H}.items():
                if model[name] is None and function is None:
                    raise ModelError(f"{name} was a function, which a file cannot hold. Pass it: {name}=...")
                if model[name] is not None and function is not None:
                    raise ModelError(f"The file holds the matrix {name}, so leave {name} out.")
                if function is not None:
                    model[name] = function
            fresh = cls(**model, **saved["options"])
            return fresh._with_state(_state_from_file(saved["state"], like=fresh._state))

    @property
    def _sensors(self) -> int:
        return len(self._model.system.R)

    def _with_state(self, state: FilterState) -> "KalmanFilter":
        """A copy of this filter, whose `step` carries on from another state."""
        other = copy.copy(self)
        other._state = state
        return other

    def _run(self, y: Any, *, smooth: bool) -> "Estimates":
        """Filter or smooth from m0. Many series are run as one, with a mark on the first row of each."""
        y, series = self._read_observations(y)
        leading_shape = y.shape[:-1]
        marks = np.zeros(leading_shape, np.int8)
        marks[..., 0] = NEW_SERIES
        all_rows = y.reshape(-1, self._sensors)
        if smooth:
            state, outputs = smooth_rows(self._model, all_rows, marks=marks.ravel())
        else:
            state, outputs = filter_rows(self._model, self._model.start, all_rows, marks=marks.ravel())
        outputs = {name: values.reshape(leading_shape + values.shape[1:]) for name, values in outputs.items()}
        fields = outputs if series is None else _with_labels(outputs, series.index, series.names)
        return Estimates(**fields, _filter=self._with_state(state), _y=y, _series=series)

    def _read_observations(self, given: Any) -> tuple[np.ndarray, TimeSeries | None]:
        """The user's y as an array whose last axis is the sensor, and as a series if it has labels."""
        if is_table(given):
            series = as_series(given)
            y, description = series.values, f"its columns of numbers are {series.names}"
        else:
            series, y = None, as_floats(given, "y")
            description = f"its shape is {y.shape}"
        if y.ndim == 1 and self._sensors == 1:
            y = y[:, None]
        if y.ndim not in (2, 3) or y.shape[-1] != self._sensors or not y.size:
            raise DataError(
                f"y must have the shape (steps, {self._sensors}), or (series, steps, {self._sensors}) for many "
                f"series, but {description}."
            )
        return y, series


@dataclass(frozen=True, eq=False, repr=False)
class Estimates:
    """What a `KalmanFilter` found. The first axis is the step, after the series if there are many.

    After `step` there is no such axis. With pandas input, all but `cov` are pandas objects with its index.

    Attributes:
        mean: The state's mean.
        cov: Its covariance.
        weights: 1 is believed in full, near 0 is ignored, and NaN is missing.
        outliers: Whether the error was one that a clean observation exceeds once in 1000 steps.
        restarts: Whether the filter gave way to a run of outliers at this step.
        predicted: The observation that was expected, given the rows before it.
        predicted_sd: The sd of each of its entries, with the noise.
    """

    mean: ArrayOrPandas
    cov: np.ndarray
    weights: ArrayOrPandas
    outliers: ArrayOrPandas
    restarts: ArrayOrPandas
    predicted: ArrayOrPandas
    predicted_sd: ArrayOrPandas
    _filter: KalmanFilter = field(kw_only=True)
    _y: np.ndarray | None = field(kw_only=True, default=None)
    _series: TimeSeries | None = field(kw_only=True, default=None)

    def __repr__(self) -> str:
        if self._y is None:
            return f"Estimates(mean={self.mean}, weights={self.weights})"
        outliers = plural(int(np.asarray(self.outliers).sum()), "outlier")
        restarts = plural(int(np.asarray(self.restarts).sum()), "restart")
        return f"Estimates(mean of shape {self.mean.shape}, {outliers}, {restarts})"

    def resume(self) -> KalmanFilter:
        """A filter whose `step` carries on after the last row."""
        if self._has_many_series:
            raise ModelError("These are many series. Filter one alone to resume it.")
        return copy.copy(self._filter)

    def forecast(self, steps: int) -> "Estimates":
        """The states after the last row. `predicted` holds the observations to expect."""
        if self._has_many_series:
            raise ModelError(
                "These are many series. To forecast them, filter them with rows of NaN at the end."
            )
        future = self._filter.forecast(steps)
        if self._series is None:
            return future
        index, _ = self._series.future(steps)
        outputs = {name: values for name, values in vars(future).items() if not name.startswith("_")}
        return Estimates(
            **_with_labels(outputs, index, self._series.names), _filter=future._filter, _y=future._y
        )

    def plot(self, *, series: int = 0) -> "Figure":
        """Each sensor with its predictions and outliers, and each state with its band. `series` picks among many."""
        from postbayes._report.series import plot_estimates

        return plot_estimates(self, self._y, self._series, series)

    @property
    def _has_many_series(self) -> bool:
        return self.cov.ndim == 4


def _with_labels(outputs: Outputs, index: pd.Index, sensors: list[str]) -> dict[str, ArrayOrPandas]:
    """The outputs as pandas objects with this index, except for the covariances."""

    def label(name: str, values: np.ndarray) -> ArrayOrPandas:
        if name == "cov":
            return values
        if name == "mean":
            return pd.DataFrame(values, index)
        if values.ndim == 1:
            return pd.Series(values, index, name=name)
        return pd.DataFrame(values, index, pd.Index(sensors))

    return {name: label(name, values) for name, values in outputs.items()}


def _state_to_file(state: FilterState) -> Contents:
    """A filter's state under the keys of format 1."""
    streak = {"length": state.streak.length, "error": state.streak.error}
    return {"mean": state.mean, "cov": state.cov, "streak": streak, "count": state.rows}


def _state_from_file(stored: Contents, like: FilterState) -> FilterState:
    """A filter's state from a file, checked against the shapes of another state of the same model."""
    arrays = restore_arrays(_state_to_file(like), stored)
    streak = Streak(arrays["streak"]["length"], arrays["streak"]["error"])
    return FilterState(arrays["mean"], arrays["cov"], streak, arrays["count"])


# Checking the user's model


def _build_filter(F: Any, H: Any, Q: Any, R: Any, m0: Any, P0: Any, options: _Options) -> GaussianFilter:
    """Check the arguments of `KalmanFilter`, and build the recursion that they describe."""
    mean = np.atleast_1d(_finite_array("m0", m0))
    if mean.ndim != 1 or not mean.size:
        raise ModelError(
            f"m0 must be a vector with one number for each state, but its shape is {mean.shape}."
        )
    states = len(mean)
    F, next_states = _state_map("F", F, states)
    if next_states != states:
        raise ModelError(f"F must give as many numbers as m0 has, {states}, but it gives {next_states}.")
    H, sensors = _state_map("H", H, states)
    Q = _covariance("Q", Q, states)
    R = _covariance("R", R, sensors)
    P0 = _covariance("P0", P0, states)
    if _least_correlation_eigenvalue(R) < 1e-14:
        raise ModelError("R must be positive definite. Give a sensor without noise a very small variance.")
    system = StateSpace(F, H, Q, R, observable_basis(F, H))
    weighting = _weighting(R, options)

    if options["members"] is None:
        if options["seed"] is not None:
            raise ModelError("seed applies only with members: without an ensemble nothing is random.")
        return GaussianFilter(system, weighting, initial_state(mean, P0, sensors))

    seed = checked_count("seed", options["seed"], 0)
    size = checked_count("members", options["members"], 2)
    shocks = np.random.default_rng(seed).normal(size=(size, states))
    members = mean + (shocks - shocks.mean(axis=0)) @ _square_root(P0).T
    return EnsembleFilter(
        system,
        weighting,
        initial_state(members, np.zeros(0), sensors),
        seed=np.int64(seed % 2**63),
        Q_root=_square_root(Q),
        R_root=_square_root(R),
    )


def _weighting(R: np.ndarray, options: _Options) -> Weighting:
    """Check the options that make the filter robust, and fill in the default of c."""
    kind, c, per_sensor = options["weight"], options["c"], bool(options["per_sensor"])
    kinds = get_args(WeightKind)
    if kind is not None and kind not in kinds:
        raise ModelError(
            f'There is no weight "{kind}". {suggestion(kind, kinds)} None gives the ordinary filter.'
        )
    if kind is None and c is not None:
        raise ModelError("c applies only with a weight.")
    if kind == "imq" and c is None:
        raise ModelError(
            'The weight "imq" needs c: the size of error, in the units of y, that gets weight 1/2.'
        )
    if per_sensor and np.count_nonzero(R) > len(R):
        raise ModelError("per_sensor needs sensors with independent noise, that is a diagonal R.")
    patience = math.inf
    if options["patience"] is not None:
        patience = float(checked_count("patience", options["patience"], 2))

    if kind is None or (isinstance(c, float) and c == math.inf):
        return Weighting(None, math.inf, None, per_sensor)
    if c is not None:
        c = number("", "c", c, 0)
    elif kind != "tmd":
        c = 4.0 if per_sensor else max(4.0, math.sqrt(8 * len(R)))
    return Weighting(c, patience, kind, per_sensor)


def _finite_array(name: str, value: Any) -> np.ndarray:
    array = as_floats(value, name, ModelError)
    if not np.isfinite(array).all():
        raise ModelError(f"{name} must hold finite numbers, but it has None, NaN or infinity.")
    return array


def _state_map(name: str, value: Any, states: int) -> tuple[StateMap, int]:
    """F or H as a matrix or a traced function of the state, and how many numbers it gives."""
    if callable(value):
        return _trace_state_map(name, value, states)
    matrix = _finite_array(name, value)
    matrix = matrix * np.eye(states) if matrix.ndim == 0 else np.atleast_2d(matrix)
    if matrix.ndim != 2 or matrix.shape[1] != states or not matrix.size:
        raise ModelError(
            f"{name} must be a matrix with one column for each of the {states} numbers in m0, "
            f"but its shape is {matrix.shape}."
        )
    return matrix, len(matrix)


def _trace_state_map(name: str, function: Any, states: int) -> tuple[StateMap, int]:
    example = np.zeros(states)
    try:
        frozen = freeze(lambda state: jnp.atleast_1d(jnp.asarray(function(state), dtype=float)), example)
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise ModelError(
            f"{name} must be a function of the state alone, written with jax.numpy and without an if on its "
            f"values, but it raised {type(error).__name__}: {first_line}"
        ) from error
    with TRACING, float64():
        shape = jax.eval_shape(lambda state: frozen(state), example).shape
    if len(shape) != 1:
        raise ModelError(f"{name} must give a vector, but it gives an array of shape {shape}.")
    return frozen, shape[0]


def _covariance(name: str, value: Any, size: int) -> np.ndarray:
    """A full covariance, from the user's matrix, its diagonal, or one variance for all."""
    matrix = _finite_array(name, value)
    if matrix.shape in ((), (size,)):
        matrix = matrix * np.eye(size)
    if matrix.shape != (size, size):
        raise ModelError(
            f"{name} must be a {size} × {size} covariance, its diagonal or one variance, "
            f"but its shape is {matrix.shape}."
        )
    sd = np.sqrt(np.abs(np.diagonal(matrix)))
    if (np.abs(matrix - matrix.T) > 1e-8 * np.outer(sd, sd)).any():
        raise ModelError(f"{name} must be a covariance, but it is not symmetric.")
    if _least_correlation_eigenvalue(matrix) < -1e-8:
        raise ModelError(f"{name} must be a covariance, but it gives some direction a negative variance.")
    return (matrix + matrix.T) / 2


def _least_correlation_eigenvalue(covariance: np.ndarray) -> float:
    """The least eigenvalue of the correlations, which does not depend on the units of the coordinates."""
    sd = np.sqrt(np.abs(np.diagonal(covariance)))
    sd[sd == 0] = 1
    return float(np.linalg.eigvalsh(covariance / np.outer(sd, sd))[0])


def _square_root(covariance: np.ndarray) -> np.ndarray:
    """A matrix L such that L Lᵀ is the covariance, which may be singular."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
