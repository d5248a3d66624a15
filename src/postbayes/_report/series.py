"""Plots of series: a filter's estimates, a track, and a segmentation."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from postbayes._errors import ModelError
from postbayes._report.panels import ALERT, COLOURS, GREY, Panel, Plot, literal
from postbayes._report.plots import drawn
from postbayes.streams import Estimates, Segmentation, Track

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PANELS = 6
_MOST_POINTS = 20_000
_EDGE = "Values beyond the frame are drawn on its edge."


def of_estimates(found: Estimates, series: int) -> "Figure":
    """Each sensor, then each state."""
    if found._y is None:
        raise ModelError("One step has no plot. Plot the result of filter, smooth or forecast.")
    total = len(found._y) if found._y.ndim == 3 else 1
    if series not in range(total):
        raise ModelError(f"series must be a whole number from 0 to {total - 1}, not {series!r}.")
    parts = (
        found._y,
        found.mean,
        found.cov,
        found.predicted,
        found.predicted_sd,
        found.outliers,
        found.restarts,
    )
    y, mean, cov, guess, sd, outliers, restarts = (
        np.asarray(each)[series] if found._y.ndim == 3 else np.asarray(each) for each in parts
    )
    index = found.mean.index if isinstance(found.mean, pd.DataFrame) else pd.RangeIndex(len(y))
    times = index if found._rows is None else found._rows.times
    outliers = np.broadcast_to(outliers.reshape(len(y), -1), y.shape)

    def sensor(j: int) -> Panel:
        def draw(axes: "Axes") -> None:
            x = _time_axis(axes, times)
            _band(axes, x, guess[:, j], guess[:, j] - 1.96 * sd[:, j], guess[:, j] + 1.96 * sd[:, j])
            _values(axes, x, y[:, j], outliers[:, j])
            _marks(axes, x[restarts])

        return Panel(f"Sensor {j}" if found._rows is None else found._rows.names[j], draw)

    def state(j: int) -> Panel:
        middle, half = mean[:, j], 1.96 * np.sqrt(np.maximum(cov[:, j, j], 0))
        return Panel(
            f"State {j}",
            lambda axes: _band(axes, _time_axis(axes, times), middle, middle - half, middle + half),
        )

    panels = [
        *map(sensor, range(y.shape[1])[:_MOST_PANELS]),
        *map(state, range(mean.shape[1])[:_MOST_PANELS]),
    ]
    caption = "Sensors with their predictions one step ahead, and states, each with a 95% band. Crosses are outliers"
    caption += f", and dashes restarts. {_EDGE}{_left_out(max(y.shape[1], mean.shape[1]))}"
    return _aligned(Plot(panels, caption, (4.6, 2.2), 2))


def of_track(found: Track, steps: int) -> "Figure":
    """The values with the level, above the trend."""
    table, rows = {name: found.table[name].to_numpy() for name in found.table}, found._rows
    ahead = found.forecast(steps) if steps else None

    def level(axes: "Axes") -> None:
        x = _time_axis(axes, rows.times)
        _band(axes, x, table["level"], table["lower"], table["upper"])
        if ahead is not None:
            future = _time_axis(axes, rows.clock.after(rows.times, steps)[1:])
            _band(axes, future, ahead["mean"], ahead["lower"], ahead["upper"], COLOURS[2])
        _values(axes, x, table["value"], table["outlier"])
        _marks(axes, x[table["jump"]])

    def trend(axes: "Axes") -> None:
        _band(axes, _time_axis(axes, rows.times), table["trend"], table["trend_lower"], table["trend_upper"])
        axes.axhline(0, color=GREY, linewidth=0.6)

    panels = [Panel(rows.names[0], level), Panel(f"Trend: the rise in a step of {found.info['step']}", trend)]
    caption = f"The level with its {found.info['prob'] * 100:g}% band. Crosses are outliers, and dashes jumps. {_EDGE}"
    caption += " Green is the forecast of new values." if steps else ""
    return _aligned(Plot(panels[: 1 + found.info["trend"]], caption, (8.5, 2.6), 1))


def of_segmentation(found: Segmentation) -> "Figure":
    """Each variable with its segments, above the run length."""
    rows, lines = found._rows, found._lines()

    def variable(j: int) -> Panel:
        def draw(axes: "Axes") -> None:
            x = _time_axis(axes, rows.times)
            for start, stop in pairwise([0, *found.positions, len(x)]):
                axes.plot(x[[start, stop - 1]], lines[[start, stop - 1], j], color=COLOURS[0], zorder=3)
            _values(axes, x, rows.values[:, j], np.zeros(len(x), bool))
            _marks(axes, x[found.positions])

        return Panel(rows.names[j], draw)

    def run_length(axes: "Axes") -> None:
        x = _time_axis(axes, rows.times)
        axes.plot(x, np.arange(1, len(x) + 1) - found._pass.starts, color=COLOURS[0], linewidth=1)

    panels = [
        *map(variable, range(len(rows.names))[:_MOST_PANELS]),
        Panel("Rows in the current segment", run_length),
    ]
    caption = (
        "Dashes are the changes of the best segmentation. The last panel uses only the rows up to each time, "
    )
    caption += f"so it shows when a change was noticed or withdrawn. {_EDGE}{_left_out(len(rows.names))}"
    return _aligned(Plot(panels, caption, (8.5, 2.2), 1))


def _aligned(plot: Plot) -> "Figure":
    """The figure, with one time axis for all its panels."""
    figure = drawn(plot)
    ends = np.array([axes.get_xlim() for axes in figure.axes])
    for axes in figure.axes:
        axes.set_xlim(ends.min(), ends.max())
    return figure


def _left_out(count: int) -> str:
    return f" Only the first {_MOST_PANELS} of {count} are drawn." if count > _MOST_PANELS else ""


def _time_axis(axes: "Axes", times: Any) -> np.ndarray:
    """Label the axis for these times, and give their places on it."""
    from matplotlib import dates

    times = times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times
    if times.dtype.kind == "m":
        axes.set_xlabel("hours")
        return np.asarray(times / pd.Timedelta(hours=1))
    if times.dtype.kind != "M":
        axes.set_xlabel(literal(times.name or ""))
        return np.asarray(times)
    locator = dates.AutoDateLocator(minticks=3, maxticks=8)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    return np.asarray(dates.date2num(times.tz_localize(None).to_numpy()))


def _band(axes: "Axes", x: np.ndarray, middle: Any, lower: Any, upper: Any, colour: str = COLOURS[0]) -> None:
    axes.fill_between(x, lower, upper, color=colour, alpha=0.22, linewidth=0, zorder=2)
    axes.plot(x, middle, color=colour, linewidth=1.2, zorder=3)


def _values(axes: "Axes", x: np.ndarray, y: np.ndarray, outliers: np.ndarray) -> None:
    """The observations, in a frame that a wild one cannot stretch."""
    seen = np.isfinite(y)
    if not seen.any():
        return
    low, high = np.quantile(y[seen], [0.1, 0.9], method="nearest")
    low, high = min(low, axes.dataLim.y0), max(high, axes.dataLim.y1)
    y = np.clip(y, 2 * low - high, 2 * high - low) if high > low else np.clip(y, -1e100, 1e100)
    usual = np.flatnonzero(seen & ~outliers)
    style = {"color": GREY, "alpha": 0.6, "markeredgewidth": 0, "rasterized": len(usual) > _MOST_POINTS}
    axes.plot(x[usual], y[usual], ".", markersize=5 if len(usual) < 1000 else 2.5, zorder=1, **style)
    axes.plot(x[outliers], y[outliers], "x", color=ALERT, markersize=4.5, zorder=4)


def _marks(axes: "Axes", x: np.ndarray) -> None:
    for each in x:
        axes.axvline(each, color=ALERT, linestyle="--", linewidth=0.9)
