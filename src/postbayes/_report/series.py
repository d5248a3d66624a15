"""Plots of series: a filter's estimates, a track, and a segmentation."""

from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from postbayes._errors import ModelError
from postbayes._report.panels import ALERT, BLUE, COLOURS, GREY, Panel, Plot, as_label, require_matplotlib
from postbayes.streams import Estimates, Track
from postbayes.streams._series import TimeSeries
from postbayes.streams._times import Times

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_PANELS = 6
_MAX_VECTOR_POINTS = 20_000
_EDGE = "Values beyond the frame are drawn on its edge."


def plot_estimates(
    estimates: Estimates, y: np.ndarray | None, series: TimeSeries | None, which: int
) -> "Figure":
    """Each sensor, then each state. `y` holds the observations, and `which` picks one among many series."""
    if y is None:
        raise ModelError("One step has no plot. Plot the result of filter, smooth or forecast.")
    has_many = y.ndim == 3
    count = len(y) if has_many else 1
    if which not in range(count):
        raise ModelError(f"series must be a whole number from 0 to {count - 1}, not {which!r}.")

    def pick(output: object) -> np.ndarray:
        return np.asarray(output)[which] if has_many else np.asarray(output)

    values, mean, cov = pick(y), pick(estimates.mean), pick(estimates.cov)
    outliers = np.broadcast_to(pick(estimates.outliers).reshape(len(values), -1), values.shape)
    index = estimates.mean.index if isinstance(estimates.mean, pd.DataFrame) else pd.RangeIndex(len(values))
    times = index if series is None else series.times

    def draw_sensor(j: int, axes: "Axes") -> None:
        x = _time_axis(axes, times)
        predicted, margin = pick(estimates.predicted)[:, j], 1.96 * pick(estimates.predicted_sd)[:, j]
        _draw_band(axes, x, predicted, predicted - margin, predicted + margin)
        _draw_values(axes, x, values[:, j], outliers[:, j])
        _draw_events(axes, x[pick(estimates.restarts)])

    def draw_state(j: int, axes: "Axes") -> None:
        margin = 1.96 * np.sqrt(np.maximum(cov[:, j, j], 0))
        _draw_band(axes, _time_axis(axes, times), mean[:, j], mean[:, j] - margin, mean[:, j] + margin)

    sensors = [f"Sensor {j}" for j in range(values.shape[1])] if series is None else series.names
    panels = [Panel(name, partial(draw_sensor, j)) for j, name in enumerate(sensors[:_MAX_PANELS])]
    panels += [Panel(f"State {j}", partial(draw_state, j)) for j in range(min(mean.shape[1], _MAX_PANELS))]
    caption = (
        "Sensors with their predictions one step ahead, and states, each with a 95% band. Crosses are outliers, "
        f"and dashes restarts. {_EDGE}{_left_out(max(len(sensors), mean.shape[1]))}"
    )
    return _draw_on_one_time_axis(Plot(panels, caption, (4.6, 2.2), 2))


def plot_track(track: Track, series: TimeSeries, steps: int) -> "Figure":
    """The values with the level and a forecast of so many steps, above the trend."""
    table = {name: track.table[name].to_numpy() for name in track.table}
    forecast = track.forecast(steps) if steps else None

    def draw_level(axes: "Axes") -> None:
        x = _time_axis(axes, series.times)
        _draw_band(axes, x, table["level"], table["lower"], table["upper"])
        if forecast is not None:
            future = _time_axis(axes, series.clock.after(series.times, steps)[1:])
            mean, lower, upper = forecast[["mean", "lower", "upper"]].to_numpy().T
            _draw_band(axes, future, mean, lower, upper, COLOURS[2])
        _draw_values(axes, x, table["value"], table["outlier"])
        _draw_events(axes, x[table["jump"]])

    def draw_trend(axes: "Axes") -> None:
        x = _time_axis(axes, series.times)
        _draw_band(axes, x, table["trend"], table["trend_lower"], table["trend_upper"])
        axes.axhline(0, color=GREY, linewidth=0.6)

    panels = [Panel(series.names[0], draw_level)]
    if track.info["trend"]:
        panels.append(Panel(f"Trend: the rise in a step of {track.info['step']}", draw_trend))
    caption = f"The level with its {track.info['prob'] * 100:g}% band. Crosses are outliers, and dashes jumps. {_EDGE}"
    if steps:
        caption += " Green is the forecast of new values."
    return _draw_on_one_time_axis(Plot(panels, caption, (8.5, 2.6), 1))


def plot_segmentation(
    series: TimeSeries, changes: list[int], lines: np.ndarray, starts: np.ndarray
) -> "Figure":
    """Each variable with its segments' `lines`, above the run length from the best start after each row."""

    def draw_variable(j: int, axes: "Axes") -> None:
        x = _time_axis(axes, series.times)
        for start, stop in pairwise([0, *changes, len(x)]):
            axes.plot(x[[start, stop - 1]], lines[[start, stop - 1], j], color=BLUE, zorder=3)
        _draw_values(axes, x, series.values[:, j], np.zeros(len(x), bool))
        _draw_events(axes, x[changes])

    def draw_run_length(axes: "Axes") -> None:
        x = _time_axis(axes, series.times)
        axes.plot(x, np.arange(1, len(x) + 1) - starts, color=BLUE, linewidth=1)

    panels = [Panel(name, partial(draw_variable, j)) for j, name in enumerate(series.names[:_MAX_PANELS])]
    panels.append(Panel("Rows in the current segment", draw_run_length))
    caption = (
        "Dashes are the changes of the best segmentation. The last panel uses only the rows up to each time, "
        f"so it shows when a change was noticed or withdrawn. {_EDGE}{_left_out(len(series.names))}"
    )
    return _draw_on_one_time_axis(Plot(panels, caption, (8.5, 2.2), 1))


def _draw_on_one_time_axis(plot: Plot) -> "Figure":
    require_matplotlib()
    from postbayes._report.figures import draw

    figure = draw(plot)
    limits = np.array([axes.get_xlim() for axes in figure.axes])
    for axes in figure.axes:
        axes.set_xlim(limits.min(), limits.max())
    return figure


def _left_out(count: int) -> str:
    return f" Only the first {_MAX_PANELS} of {count} are drawn." if count > _MAX_PANELS else ""


def _time_axis(axes: "Axes", times: Times) -> np.ndarray:
    """Label the axis for these times, and give their places on it."""
    from matplotlib import dates

    if isinstance(times, pd.PeriodIndex):
        times = times.to_timestamp()
    if times.dtype.kind == "m":
        axes.set_xlabel("hours")
        return np.asarray(times / pd.Timedelta(hours=1))
    if times.dtype.kind != "M":
        axes.set_xlabel(as_label(times.name or ""))
        return np.asarray(times)
    locator = dates.AutoDateLocator(minticks=3, maxticks=8)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    return np.asarray(dates.date2num(times.tz_localize(None).to_numpy()))


def _draw_band(
    axes: "Axes", x: np.ndarray, middle: np.ndarray, lower: np.ndarray, upper: np.ndarray, colour: str = BLUE
) -> None:
    axes.fill_between(x, lower, upper, color=colour, alpha=0.22, linewidth=0, zorder=2)
    axes.plot(x, middle, color=colour, linewidth=1.2, zorder=3)


def _draw_values(axes: "Axes", x: np.ndarray, y: np.ndarray, is_outlier: np.ndarray) -> None:
    """Draw the observations, in a frame that a wild one cannot stretch."""
    is_observed = np.isfinite(y)
    if not is_observed.any():
        return
    low, high = np.quantile(y[is_observed], [0.1, 0.9], method="nearest")
    low, high = min(low, axes.dataLim.y0), max(high, axes.dataLim.y1)
    y = np.clip(y, 2 * low - high, 2 * high - low) if high > low else np.clip(y, -1e100, 1e100)
    usual = np.flatnonzero(is_observed & ~is_outlier)
    style = {"color": GREY, "alpha": 0.6, "markeredgewidth": 0, "rasterized": len(usual) > _MAX_VECTOR_POINTS}
    axes.plot(x[usual], y[usual], ".", markersize=5 if len(usual) < 1000 else 2.5, zorder=1, **style)
    axes.plot(x[is_outlier], y[is_outlier], "x", color=ALERT, markersize=4.5, zorder=4)


def _draw_events(axes: "Axes", places: np.ndarray) -> None:
    for x in places:
        axes.axvline(x, color=ALERT, linestyle="--", linewidth=0.9)
