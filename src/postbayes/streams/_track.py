"""Follow the level and the trend of a plain series, and flag what does not belong to it."""

import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from postbayes._data.tables.options import option
from postbayes._data.tables.spelling import DateOrder
from postbayes._engines.runtime.progress import Progress
from postbayes._errors import DataError, FitWarning, listing
from postbayes.streams._input import Rows, as_rows, count, setting
from postbayes.streams._kalman import KalmanFilter
from postbayes.streams._passes import Found, both_ways, forwards
from postbayes.streams._recursions import Filter, State
from postbayes.streams._times import labelled
from postbayes.streams._variances import MOST_ROWS, Tracking

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
    prob = setting("prob", prob, 0, 1)
    rows = as_rows(series, columns=column, time=time, dates=dates)
    if len(rows.names) > 1:
        raise DataError(
            f"track follows one column, but {listing(rows.names)} hold numbers. Choose one, as in "
            f"{option('column', rows.names[-1])}, and name any that is the time, as in {option('time', rows.names[0])}."
        )
    tracking = Tracking.of(rows.values[:, 0], rows.gaps, trend=bool(trend), robust=bool(robust))
    with Progress(None) as progress:
        progress.stage("Estimating the noise")
        variances, jumps = tracking.fit()
    model = tracking.filter(variances)
    if smooth:
        state, found = both_ways(model, rows.values, tracking.gaps, jumps)
    else:
        state, found = forwards(model, model.start, rows.values, tracking.gaps)

    notes = list(rows.info["notes"])
    if np.isfinite(rows.values).sum() > MOST_ROWS:
        notes.append(f"The variances are estimated from the last {MOST_ROWS:,} values.")
    doubts = _doubts(rows.values[:, 0], found)
    for message in doubts:
        warnings.warn(message, FitWarning, stacklevel=2)
    settings = {"trend": tracking.trend, "smooth": bool(smooth), "robust": tracking.robust, "prob": prob}
    table = pd.DataFrame(columns_of(rows.values, found, prob), rows.index)
    named: dict[str, float] = dict(zip(("noise", "level", "trend"), variances.tolist(), strict=True))
    info = rows.info | settings | {"notes": notes, "warnings": doubts}
    return Track(table, named, info, _rows=rows, _model=model, _state=state)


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
    _rows: Rows = field(kw_only=True)
    _model: Filter = field(kw_only=True)
    _state: State = field(kw_only=True)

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
        index, gaps = self._rows.future(count("steps", steps, 1))
        found = forwards(self._model, self._state, np.full((steps, 1), np.nan), gaps)[1]
        mean, sd = found["predicted"][:, 0], found["predicted_sd"][:, 0]
        half = ndtri((1 + self.info["prob"]) / 2) * sd
        return pd.DataFrame({"mean": mean, "sd": sd, "lower": mean - half, "upper": mean + half}, index)

    def resume(self) -> KalmanFilter:
        """A filter of (level, trend) whose `step` carries on after the last row, one step at a time."""
        system, start = self._model.system, self._model.start
        level, slope = self.variances["level"], self.variances["trend"]
        Q = [[level + slope / 3, slope / 2], [slope / 2, slope]]
        weight = "md" if self.info["robust"] else None
        return KalmanFilter(
            [[1, 1], [0, 1]], system.H, Q, system.R, start.mean, start.cov, weight=weight
        )._at(self._state)

    def plot(self, *, steps: int = 0) -> "Figure":
        """The values with the level, outliers and jumps, above the trend. `steps` adds a forecast."""
        from postbayes._report.series import of_track

        return of_track(self, steps)

    def __repr__(self) -> str:
        last, share = self.table.iloc[-1], f"{self.info['prob'] * 100:g}%"
        digits = max(0, 2 - int(np.floor(np.log10(last["upper"] - last["lower"]))))
        lines = [
            self._rows.heading(),
            f"Level at the end: {last['level']:.{digits}f} "
            f"({share} band {last['lower']:.{digits}f} to {last['upper']:.{digits}f})",
        ]
        if self.info["trend"]:
            band = f"{share} band {last['trend_lower']:.3g} to {last['trend_upper']:.3g}"
            lines.append(f"Trend at the end: {last['trend']:.3g} in a step of {self.info['step']} ({band})")
        lines.append(f"Noise sd: {self.variances['noise'] ** 0.5:.3g}")
        lines += [labelled("outlier", self.outliers), labelled("jump", self.jumps), *self.info["notes"]]
        return "\n".join(lines)


def columns_of(y: np.ndarray, found: Found, prob: float) -> dict[str, np.ndarray]:
    """The columns of `Track.table`."""
    level, trend = found["mean"].T
    variances = np.maximum(np.diagonal(found["cov"], axis1=1, axis2=2), 0)
    wide, steep = ndtri((1 + prob) / 2) * np.sqrt(variances).T
    return (
        {"value": y[:, 0], "level": level, "lower": level - wide, "upper": level + wide}
        | {"trend": trend, "trend_lower": trend - steep, "trend_upper": trend + steep}
        | {"weight": found["weights"], "outlier": found["outliers"], "jump": found["restarts"]}
    )


def _doubts(y: np.ndarray, found: Found) -> list[str]:
    """Signs in the errors of prediction that a drifting level with white noise does not describe the series."""
    doubts, seen = [], np.isfinite(y)
    if (share := found["outliers"][seen].mean()) > 0.25:
        doubts.append(
            f"{share:.0%} of the values are flagged as outliers, so the bands describe only the quiet stretches. "
            "If the noise grows with the level, take logarithms; if the series moves in steps, use changepoints."
        )
    errors = (
        np.clip(np.where(seen, y - found["predicted"][:, 0], 0), -1e100, 1e100) / found["predicted_sd"][:, 0]
    )
    errors = np.clip(errors, -3, 3)[-MOST_ROWS:]
    errors -= errors.mean()
    lags = np.arange(2, min(400, len(errors) // 3))
    echoes = np.array([errors[lag:] @ errors[:-lag] for lag in lags]) / max(errors @ errors, 1e-300)
    if len(lags) and echoes.max() > max(0.4, 4.5 / np.sqrt(len(errors))):
        doubts.append(
            f"The errors of prediction repeat after {lags[np.argmax(echoes)]} rows, as in a seasonal series. track "
            "has no season, so its bands and forecasts are unreliable here. Remove the season, or model it in a "
            "KalmanFilter."
        )
    return doubts
