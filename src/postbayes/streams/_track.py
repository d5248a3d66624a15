"""Follow the level and the trend of a plain series, and flag what does not belong to it.

The model is a local linear trend with three variances: of the noise, of the level's drift and of the slope's.
They are estimated from the series, and the weighted filter and smoother do the rest.
"""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import minimize, nnls
from scipy.special import ndtri

from postbayes._data.tables.options import option
from postbayes._data.tables.spelling import DateOrder
from postbayes._engines.runtime.progress import Progress
from postbayes._errors import DataError, FitWarning, listing
from postbayes._models.distributions.integrals import beta_score
from postbayes._validation import number
from postbayes.streams._filtering import (
    KNOWN_JUMP,
    FilterState,
    GaussianFilter,
    LocalTrend,
    Weighting,
    filter_rows,
    initial_state,
    smooth_rows,
)
from postbayes.streams._kalman import KalmanFilter
from postbayes.streams._loop import Outputs, advance
from postbayes.streams._series import LiveRows, TimeSeries, as_series, checked_count, is_usable, robust_sd
from postbayes.streams._times import list_events, plain_labels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_ROWS_FOR_VARIANCES = 10_000
"""The variances of a longer series are estimated from its last rows."""

_BETA_POWER = 0.3
_PATIENCE = 5
_LAGS = np.array([1, 2, 4, 8])


def track(
    series: Any,
    *,
    trend: bool = True,
    smooth: bool = True,
    robust: bool = True,
    prob: float = 0.95,
    column: str | None = None,
    time: str | None = None,
    dates: DateOrder | None = None,
) -> "Track":
    """The level and the trend of a series, with bands, outliers and jumps. The variances are estimated.

    Args:
        series: Numbers, a pandas Series, a table or a file's path. Uneven times and missing values are fine.
        trend: Give the level a slope, which drifts too.
        smooth: Use all the rows for each estimate, and not only those up to it.
        robust: With False this is the ordinary filter, with variances by maximum likelihood.
        prob: The probability of the bands.
        column: The column to follow, if a table has several of numbers.
        time: The column of times, if it is not found by itself.
        dates: The order of day, month and year, "dmy", "mdy" or "ymd", if the dates leave it open.
    """
    prob = number("", "prob", prob, 0, 1)
    data = as_series(series, columns=column, time=time, dates=dates)
    if len(data.names) > 1:
        raise DataError(
            f"track follows one column, but {listing(data.names)} hold numbers. Choose one, as in "
            f"{option('column', data.names[-1])}, and name any that is the time, as in {option('time', data.names[0])}."
        )
    y = data.values[:, 0]
    problem = _TrendProblem(y, data.gaps, trend=bool(trend), robust=bool(robust), scale=_scale_of_moves(y))
    with Progress(None) as progress:
        progress.stage("Estimating the noise")
        variances, jump_marks = problem.estimate()
    model = problem.build_filter(variances)
    if smooth:
        state, outputs = smooth_rows(model, data.values, problem.gaps, jump_marks)
    else:
        state, outputs = filter_rows(model, model.start, data.values, problem.gaps)

    notes = list(data.info["notes"])
    if np.isfinite(y).sum() > _MAX_ROWS_FOR_VARIANCES:
        notes.append(f"The variances are estimated from the last {_MAX_ROWS_FOR_VARIANCES:,} values.")
    messages = _misfit_warnings(y, outputs)
    for message in messages:
        warnings.warn(message, FitWarning, stacklevel=2)
    settings = {"trend": problem.trend, "smooth": bool(smooth), "robust": problem.robust, "prob": prob}
    info = {**data.info, **settings, "notes": notes, "warnings": messages}
    table = pd.DataFrame(_track_columns(data.values, outputs, prob), data.index)
    return Track(table, variances._asdict(), info, _series=data, _model=model, _state=state)


@dataclass(frozen=True, eq=False, repr=False)
class Track:
    """What `track` found.

    Attributes:
        table: By row: the `value`; the `level` and its band, `lower` and `upper`; the `trend`, which is the
            level's rise in one step, with `trend_lower` and `trend_upper`; the `weight`; `outlier`; `jump`.
        variances: Of the `noise`, and of the drift of the `level` and of the `trend` in one step.
        info: The settings, the length of a `step`, notes and warnings.
    """

    table: pd.DataFrame
    variances: dict[str, float]
    info: dict[str, Any]
    _series: TimeSeries = field(kw_only=True)
    _model: GaussianFilter = field(kw_only=True)
    _state: FilterState = field(kw_only=True)

    @property
    def level(self) -> pd.Series:
        """The series without its noise."""
        return self.table.loc[:, "level"]

    @property
    def trend(self) -> pd.Series:
        """The level's rise in one step."""
        return self.table.loc[:, "trend"]

    @property
    def weights(self) -> pd.Series:
        """1 is believed in full, near 0 is ignored, and NaN is missing."""
        return self.table.loc[:, "weight"]

    @property
    def outliers(self) -> list[Any]:
        """The labels of the rows that were further from their prediction than one clean row in 1000."""
        return self.table.index[self.table["outlier"].to_numpy()].tolist()

    @property
    def jumps(self) -> list[Any]:
        """The labels of the rows at which the level jumped, or without `smooth`, at which that was accepted."""
        return self.table.index[self.table["jump"].to_numpy()].tolist()

    def forecast(self, steps: int) -> pd.DataFrame:
        """The `mean`, `sd`, `lower` and `upper` of the next values, barring outliers and jumps."""
        index, gaps = self._series.future(checked_count("steps", steps, 1))
        _, outputs = filter_rows(self._model, self._state, np.full((steps, 1), np.nan), gaps)
        mean, sd = outputs["predicted"][:, 0], outputs["predicted_sd"][:, 0]
        margin = ndtri((1 + self.info["prob"]) / 2) * sd
        return pd.DataFrame({"mean": mean, "sd": sd, "lower": mean - margin, "upper": mean + margin}, index)

    def resume(self) -> KalmanFilter:
        """A filter of (level, trend) whose `step` carries on after the last row, one step at a time."""
        system, start = self._model.system, self._model.start
        level, slope = self.variances["level"], self.variances["trend"]
        Q = [[level + slope / 3, slope / 2], [slope / 2, slope]]  # That of `LocalTrend`, for a gap of 1.
        weight = "md" if self.info["robust"] else None
        live = KalmanFilter(system.F, system.H, Q, system.R, start.mean, start.cov, weight=weight)
        return live._with_state(self._state)

    def plot(self, *, steps: int = 0) -> "Figure":
        """The values with the level, outliers and jumps, above the trend. `steps` adds a forecast."""
        from postbayes._report.series import plot_track

        return plot_track(self, self._series, steps)

    def __repr__(self) -> str:
        last = self.table.iloc[-1]
        band = f"{self.info['prob'] * 100:g}% band"
        decimals = max(0, 2 - int(np.floor(np.log10(last["upper"] - last["lower"]))))
        level, lower, upper = (f"{last[name]:.{decimals}f}" for name in ("level", "lower", "upper"))
        lines = [self._series.heading(), f"Level at the end: {level} ({band} {lower} to {upper})"]
        if self.info["trend"]:
            trend, lower, upper = (f"{last[name]:.3g}" for name in ("trend", "trend_lower", "trend_upper"))
            lines.append(
                f"Trend at the end: {trend} in a step of {self.info['step']} ({band} {lower} to {upper})"
            )
        lines.append(f"Noise sd: {self.variances['noise'] ** 0.5:.3g}")
        lines += [list_events("outlier", self.outliers), list_events("jump", self.jumps), *self.info["notes"]]
        return "\n".join(lines)


def follow_level(history: Track, live_rows: LiveRows) -> Iterator[dict[str, object]]:
    """Filter live rows with the variances of their history, and give each one's label and line of `Track.table`."""
    state = history._model.start
    for label, values, gap in live_rows(history._series):
        state, step = advance(history._model, state, (values, gap, np.int8(0)))
        outputs = {name: output[None] for name, output in step.items()}
        columns = _track_columns(values[None], outputs, history.info["prob"])
        yield {"row": plain_labels([label])[0], **{name: column.item() for name, column in columns.items()}}


def _track_columns(y: np.ndarray, outputs: Outputs, prob: float) -> dict[str, np.ndarray]:
    """The columns of `Track.table`, from the values, (rows, 1), and the outputs of the filter or the smoother."""
    level, trend = outputs["mean"].T
    variances = np.maximum(np.diagonal(outputs["cov"], axis1=1, axis2=2), 0)
    level_margin, trend_margin = ndtri((1 + prob) / 2) * np.sqrt(variances).T
    return {
        "value": y[:, 0],
        "level": level,
        "lower": level - level_margin,
        "upper": level + level_margin,
        "trend": trend,
        "trend_lower": trend - trend_margin,
        "trend_upper": trend + trend_margin,
        "weight": outputs["weights"],
        "outlier": outputs["outliers"],
        "jump": outputs["restarts"],
    }


def _misfit_warnings(y: np.ndarray, outputs: Outputs) -> list[str]:
    """Warnings, where the errors of prediction show that a drifting level with white noise is the wrong model."""
    messages = []
    observed = np.isfinite(y)
    share = outputs["outliers"][observed].mean()
    if share > 0.25:
        messages.append(
            f"{share:.0%} of the values are flagged as outliers, so the bands describe only the quiet stretches. "
            "If the noise grows with the level, take logarithms; if the series moves in steps, use changepoints."
        )
    errors = np.clip(np.where(observed, y - outputs["predicted"][:, 0], 0), -1e100, 1e100)
    period = _seasonal_period(errors / outputs["predicted_sd"][:, 0])
    if period is not None:
        messages.append(
            f"The errors of prediction repeat after {period} rows, as in a seasonal series. track "
            "has no season, so its bands and forecasts are unreliable here. Remove the season, or model it in a "
            "KalmanFilter."
        )
    return messages


def _seasonal_period(standardised_errors: np.ndarray) -> int | None:
    """The lag at which the errors' autocorrelation peaks, if the peak is large and beyond chance."""
    errors = np.clip(standardised_errors, -3, 3)[-_MAX_ROWS_FOR_VARIANCES:]
    errors -= errors.mean()
    lags = np.arange(2, min(400, len(errors) // 3))
    if not len(lags):
        return None
    autocorrelations = np.array([errors[lag:] @ errors[:-lag] for lag in lags]) / max(errors @ errors, 1e-300)
    if autocorrelations.max() > max(0.4, 4.5 / np.sqrt(len(errors))):
        return int(lags[np.argmax(autocorrelations)])
    return None


# Estimating the variances


class _Variances(NamedTuple):
    """The variance of the noise, and those of the drift of the level and of the trend in one step."""

    noise: float
    level: float
    trend: float = 0.0


def _scale_of_moves(y: np.ndarray) -> float:
    """The robust sd of a series' moves from row to row. A series with few values, or with no noise, is refused."""
    values = y[is_usable(y)]
    if len(values) < 10:
        raise DataError(
            f"The noise cannot be estimated from fewer than 10 values, and there are {len(values)}."
        )
    scale = robust_sd(np.diff(values))
    if scale <= 1e-14 * np.median(np.abs(values)) or not 1e-100 < scale < 1e100:
        raise DataError("The values lie on a straight line, so there is no noise to estimate or to remove.")
    return scale


@dataclass(frozen=True)
class _TrendProblem:
    """A series whose variances are to be estimated.

    Attributes:
        y: The values, (rows,).
        gaps: The steps since the row before, (rows,).
        trend: Whether the level has a slope. If not, the slope stays at 0.
        robust: Whether rows are weighted, and the variances chosen by the beta score instead of the likelihood.
        scale: The size of a move from one row to the next. The search measures variances in its square.
    """

    y: np.ndarray
    gaps: np.ndarray
    trend: bool
    robust: bool
    scale: float

    def estimate(self) -> tuple[_Variances, np.ndarray]:
        """The variances, and the filter's marks on the rows that are jumps."""
        marks = np.zeros(len(self.y), np.int8)
        variances = self._best_variances(marks)
        if self.robust:
            marks = self._mark_jumps(variances)
        if marks.any():
            # Variances that are large enough to chase a jump are too large, so they are estimated again.
            variances = self._best_variances(marks)
            marks = self._mark_jumps(variances)
        return variances, marks

    def build_filter(self, variances: _Variances) -> GaussianFilter:
        """The filter with these variances, which starts from a resistant line through the first rows."""
        first_rows = self._usable_rows()[:9]
        values, times = self.y[first_rows], np.cumsum(self.gaps)[first_rows]
        slope = np.median(np.diff(values) / np.diff(times)) if self.trend else 0.0
        level = np.median((values - slope * times)[:5])
        if self.robust:
            # Under a wider prior, an outlier in the first row would be believed.
            prior_variance = self.scale**2
            # "pred" would follow a spike where the noise is small beside the drift, as it is in prices.
            weighting = Weighting(4.0, float(_PATIENCE), "md", False)
        else:
            prior_variance = 1e7 * self.scale**2
            weighting = Weighting(math.inf, math.inf, "md", False)
        prior_cov = prior_variance * np.diag([4.0, 1.0 if self.trend else 0.0])
        system = LocalTrend(
            F=np.array([[1.0, 1.0], [0.0, 1.0]]),
            H=np.eye(1, 2),
            Q=np.diag([variances.level, variances.trend]),
            R=np.array([[variances.noise]]),
        )
        start = initial_state(np.array([level, slope]), prior_cov, sensors=1)
        return GaussianFilter(system, weighting, start, for_smoother=True)

    @property
    def _states(self) -> int:
        """The number of states that drift. There is one more variance than that."""
        return 2 if self.trend else 1

    def _usable_rows(self) -> np.ndarray:
        return np.flatnonzero(is_usable(self.y))

    def _run_filter(self, variances: _Variances, marks: np.ndarray | None = None) -> Outputs:
        model = self.build_filter(variances)
        _, outputs = filter_rows(model, model.start, self.y[:, None], self.gaps, marks)
        return outputs

    def _mark_jumps(self, variances: _Variances) -> np.ndarray:
        """Mark the surprises that hindsight shows to be jumps, because the next rows are about as far off."""
        outputs = self._run_filter(variances)
        usable = self._usable_rows()
        surprises = np.flatnonzero(outputs["outliers"][usable][: 1 - _PATIENCE])
        windows = usable[surprises[:, None] + np.arange(_PATIENCE)]  # (surprises, _PATIENCE) positions
        starts = windows[:, 0]

        # Each window is compared with the line that the filter expected before the window's first row.
        times = np.cumsum(self.gaps)
        level, slope = outputs["prior_mean"][starts].T[:, :, None]
        errors = self.y[windows] - level - slope * (times[windows] - times[starts, None])
        first_error = errors[:, :1]
        agrees = 2 * np.abs(errors - first_error) < np.maximum(np.abs(errors), np.abs(first_error))
        marks = np.zeros(len(self.y), np.int8)
        marks[starts[agrees.all(axis=1)]] = KNOWN_JUMP
        return marks

    def _best_variances(self, marks: np.ndarray) -> _Variances:
        """The variances with the best `_score` on the last rows, by Nelder-Mead on their logarithms."""
        first = self._usable_rows()[-_MAX_ROWS_FOR_VARIANCES:][0]
        recent = replace(self, y=self.y[first:], gaps=self.gaps[first:])
        size = self._states + 1
        # A noise below that of the rounding would fit only the ties.
        rounding_variance = _rounding_step(recent.y) ** 2 / 12 / self.scale**2
        lower_bounds = np.log([max(1e-6, rounding_variance), 1e-10, 1e-16])[:size]
        initial_point = np.maximum(np.log(recent._moment_estimates()), lower_bounds + 1)

        def to_variances(logs: np.ndarray) -> _Variances:
            return _Variances(*(self.scale**2 * np.exp(logs)).tolist())

        def loss(logs: np.ndarray) -> float:
            return -recent._score(to_variances(logs), marks[first:])

        best = minimize(
            loss,
            initial_point,
            method="Nelder-Mead",
            bounds=[(low, 100) for low in lower_bounds],
            options={"initial_simplex": initial_point + np.eye(size + 1, size), "xatol": 1e-2, "fatol": 1e-4},
        )
        if not self.robust:  # The likelihood is smooth, so its peak can be found closely.
            best = minimize(loss, best.x, method="Nelder-Mead")
        return to_variances(best.x)

    def _score(self, variances: _Variances, marks: np.ndarray) -> float:
        """The beta score of the one-step predictions or, without `robust`, their log likelihood."""
        outputs = self._run_filter(variances, marks)
        rows = self._usable_rows()[self._states :]  # The first rows only settle the state.
        sd = outputs["predicted_sd"][rows, 0]
        z = np.clip((self.y[rows] - outputs["predicted"][rows, 0]) / sd, -1e100, 1e100)
        log_peak = -np.log(math.sqrt(2 * math.pi) * sd / self.scale)
        log_density = log_peak - z**2 / 2
        if not self.robust:
            return float(log_density.sum())
        # For a Normal density p, ∫ p^(1 + β) = peak^β / √(1 + β).
        integral = np.exp(_BETA_POWER * log_peak) / math.sqrt(1 + _BETA_POWER)
        scores = beta_score(_BETA_POWER, log_density, integral, slight=False)
        # The best score is often at a variance of 0, which would give a band of no width. This keeps it just away.
        log_prior = np.log(variances[: self._states + 1]).sum() / 4
        return float(scores.sum() + log_prior)

    def _moment_estimates(self) -> np.ndarray:
        """The variances, over the squared scale, that match the spread of the series' differences at a few lags.

        At lag k, a first difference has the variance 2 noise + k level. With a trend, a second difference has
        6 noise + 2k level + (2k³/3) trend. The fit is by non-negative least squares on the relative errors.
        """
        y = self.y[is_usable(self.y)] / self.scale
        differences = [y[lag:] - y[:-lag] for lag in _LAGS]
        if self.trend:
            differences = [first[lag:] - first[:-lag] for first, lag in zip(differences, _LAGS, strict=True)]
            design = np.column_stack([np.full(len(_LAGS), 6), 2 * _LAGS, 2 * _LAGS**3 / 3])
        else:
            design = np.column_stack([np.full(len(_LAGS), 2), _LAGS])
        observed = np.array([robust_sd(difference) ** 2 for difference in differences])
        floor = np.array([1e-2, 1e-3, 1e-5])[: design.shape[1]]
        if not observed.any():
            return floor
        relative_design = design[observed > 0] / observed[observed > 0, None]
        estimates, _ = nnls(relative_design, np.ones(len(relative_design)))
        return np.clip(estimates, floor, 1e20)


def _rounding_step(y: np.ndarray) -> float:
    """The step to which the values seem to be rounded, or 0 if none of them tie."""
    values, counts = np.unique(y[is_usable(y)], return_counts=True)
    if len(values) > 2 and (counts > 1).any():
        return float(np.diff(values).min())
    return 0.0
