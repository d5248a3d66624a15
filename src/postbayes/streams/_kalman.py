"""The Kalman filter that weighs each observation by how plausible it is."""

import copy
import os
import secrets
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from postbayes._errors import DataError, ModelError, plural
from postbayes.streams import _saving
from postbayes.streams._building import build
from postbayes.streams._input import Rows, as_rows, count, is_table, numbers
from postbayes.streams._loop import advance
from postbayes.streams._passes import Found, both_ways, forwards, require_finite
from postbayes.streams._recursions import FIRST, State
from postbayes.streams._weighting import Streak

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
        seed = secrets.randbelow(2**31) if members is not None and seed is None else seed
        options = {"weight": weight, "c": c, "patience": patience, "per_sensor": per_sensor}
        self._options = options | {"members": members, "seed": seed}
        self._model = build(F, H, Q, R, m0, P0, self._options)
        if self._model.weighting.kind is None:
            self._options |= {"weight": None, "c": None}
        self._start = {"m0": numbers(m0, "m0"), "P0": numbers(P0, "P0")}
        self._state = self._model.start

    def __repr__(self) -> str:
        sizes = f"{plural(self._state.mean.shape[-1], 'state')}, {plural(self._sensors, 'sensor')}"
        shown = [f"{name}={value!r}" for name, value in self._options.items() if value or name == "weight"]
        return f"KalmanFilter({sizes}, {', '.join(shown)})"

    def filter(self, y: Any) -> "Estimates":
        """Estimate each state from the rows up to it. This starts from m0, and leaves `step`'s state alone.

        Args:
            y: One row a step, as an array or a pandas object; or an array (series, steps, sensors) of many
                series. NaN and infinity are missing values.
        """
        return self._whole(y, smooth=False)

    def smooth(self, y: Any) -> "Estimates":
        """Estimate each state from all the rows, with the weights that `filter` gives them."""
        return self._whole(y, smooth=True)

    def step(self, y: Any) -> "Estimates":
        """Take one live observation, or None if it is missing, and give the estimate after it."""
        row = np.full(self._sensors, np.nan) if y is None else np.atleast_1d(numbers(y, "y"))
        if row.shape != (self._sensors,):
            raise DataError(
                f"step takes one observation of {plural(self._sensors, 'number')}, not an array of shape "
                f"{row.shape}. For many rows, use filter(y).resume()."
            )
        state, found = advance(self._model, self._state, (row, 1.0, np.int8(0)))
        require_finite(found["mean"][None], found["cov"][None], int(self._state.count))
        self._state = state
        alone: dict[str, Any] = {name: each[()] for name, each in found.items()}
        return Estimates(**alone, _filter=self._at(state))

    def forecast(self, steps: int) -> "Estimates":
        """The next states, from where `step` has reached. `predicted` holds the observations to expect."""
        y = np.full((count("steps", steps, 1), self._sensors), np.nan)
        state, found = forwards(self._model, self._state, y)
        return Estimates(**found, _filter=self._at(state), _y=y, _rows=None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model and the state that `step` has reached to a JSON file."""
        system = self._model.system
        model = {name: None if callable(each := getattr(system, name)) else each for name in "FHQR"}
        state = self._state._asdict() | {"streak": self._state.streak._asdict()}
        _saving.write(
            path, "KalmanFilter", {"model": model | self._start, "options": self._options, "state": state}
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, F: Any = None, H: Any = None) -> "KalmanFilter":
        """Resume a saved filter. A file holds no code, so give F and H again if they were functions."""
        with _saving.reading(path, "KalmanFilter") as saved:
            model, state = saved["model"], saved["state"]
            for name, given in {"F": F, "H": H}.items():
                if model[name] is None and given is None:
                    raise ModelError(f"{name} was a function, which a file cannot hold. Pass it: {name}=...")
                if model[name] is not None and given is not None:
                    raise ModelError(f"The file holds the matrix {name}, so leave {name} out.")
                model[name] = model[name] if given is None else given
            live = cls(**model, **saved["options"])
            return live._at(
                _saving.shaped_like(live._state, State(**state | {"streak": Streak(**state["streak"])}))
            )

    @property
    def _sensors(self) -> int:
        return len(self._model.system.R)

    def _at(self, state: State) -> "KalmanFilter":
        moved = copy.copy(self)
        moved._state = state
        return moved

    def _whole(self, y: Any, *, smooth: bool) -> "Estimates":
        rows = as_rows(y) if is_table(y) else None
        y = numbers(y, "y") if rows is None else rows.values
        given = f"its shape is {y.shape}" if rows is None else f"its columns of numbers are {rows.names}"
        y = y[:, None] if y.ndim == 1 and self._sensors == 1 else y
        if y.ndim not in (2, 3) or y.shape[-1] != self._sensors or not y.size:
            raise DataError(
                f"y must have the shape (steps, {self._sensors}), or (series, steps, {self._sensors}) for many "
                f"series, but {given}."
            )
        marks = np.zeros(y.shape[:-1], np.int8)
        marks[..., 0] = FIRST
        flat, model = y.reshape(-1, self._sensors), self._model
        if smooth:
            state, found = both_ways(model, flat, marks=marks.ravel())
        else:
            state, found = forwards(model, model.start, flat, marks=marks.ravel())
        found = {name: each.reshape(*marks.shape, *each.shape[1:]) for name, each in found.items()}
        labelled = found if rows is None else _labelled(found, rows.index, rows.names)
        return Estimates(**labelled, _filter=self._at(state), _y=y, _rows=rows)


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

    mean: Any
    cov: np.ndarray
    weights: Any
    outliers: Any
    restarts: Any
    predicted: Any
    predicted_sd: Any
    _filter: KalmanFilter = field(kw_only=True)
    _y: np.ndarray | None = field(kw_only=True, default=None)
    _rows: Rows | None = field(kw_only=True, default=None)

    def __repr__(self) -> str:
        if self._y is None:
            return f"Estimates(mean={self.mean}, weights={self.weights})"
        outliers, restarts = (int(np.asarray(each).sum()) for each in (self.outliers, self.restarts))
        counts = f"{plural(outliers, 'outlier')}, {plural(restarts, 'restart')}"
        return f"Estimates(mean of shape {self.mean.shape}, {counts})"

    def resume(self) -> KalmanFilter:
        """A filter whose `step` carries on after the last row."""
        if self.cov.ndim == 4:
            raise ModelError("These are many series. Filter one alone to resume it.")
        return copy.copy(self._filter)

    def forecast(self, steps: int) -> "Estimates":
        """The states after the last row. `predicted` holds the observations to expect."""
        if self.cov.ndim == 4:
            raise ModelError(
                "These are many series. To forecast them, filter them with rows of NaN at the end."
            )
        ahead = self._filter.forecast(steps)
        if self._rows is None:
            return ahead
        found = {name: each for name, each in vars(ahead).items() if not name.startswith("_")}
        labelled = _labelled(found, self._rows.future(steps)[0], self._rows.names)
        return Estimates(**labelled, _filter=ahead._filter, _y=ahead._y)

    def plot(self, *, series: int = 0) -> "Figure":
        """Each sensor with its predictions and outliers, and each state with its band. `series` picks among many."""
        from postbayes._report.series import of_estimates

        return of_estimates(self, series)


def _labelled(found: Found, index: pd.Index, sensors: list[str]) -> dict[str, Any]:
    def label(name: str, each: np.ndarray) -> Any:
        if each.ndim == 1:
            return pd.Series(each, index, name=name)
        return (
            each
            if name == "cov"
            else pd.DataFrame(each, index, None if name == "mean" else pd.Index(sensors))
        )

    return {name: label(name, each) for name, each in found.items()}
