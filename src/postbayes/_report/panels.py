"""What every plot is made of: small panels, colours, safe labels, bands, and rows as points.

A figure lays the panels in a grid, and the report lets them flow with the page.
"""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from postbayes._data.formulas.known import EXACT, INTERVAL, LEFT, RIGHT
from postbayes.losses._base import DISCOUNTED

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#000000")
BLUE = COLOURS[0]
ALERT = "#d55e00"
GREY = "#6b7280"

HOW_TO_INSTALL = 'Install it with: pip install "postbayes[plot]"'

MAX_DRAWS = 400
"""The most draws that the plot of a fit averages over."""

_CENSORED_MARKS = {RIGHT: ("^", "at least"), LEFT: ("v", "at most"), INTERVAL: ("s", "middle of an interval")}

_MAX_BELIEVED_ROWS = 2500
_MAX_DISCOUNTED_ROWS = 500
_MAX_NAMED_ROWS = 12
_MAX_DISTANCE = 10
"""In ranges of the believed rows. A discounted row beyond this would squash the plot."""


@dataclass(frozen=True)
class Panel:
    """A title, and the function that fills one pair of axes."""

    title: str
    draw: Callable[["Axes"], None]


@dataclass(frozen=True)
class Plot:
    """Panels of one size in inches, and a caption that says how to read them."""

    panels: Sequence[Panel]
    caption: str
    size: tuple[float, float] = (4.6, 3.4)
    columns: int = 3


def has_matplotlib() -> bool:
    """Whether plots can be drawn."""
    return importlib.util.find_spec("matplotlib") is not None


def require_matplotlib() -> None:
    """Say what to install if plots cannot be drawn."""
    if not has_matplotlib():
        raise ImportError(f"Plots need matplotlib. {HOW_TO_INSTALL}", name="matplotlib")


def as_label(name: object, max_length: int = 40) -> str:
    """A user's name as matplotlib should show it: on one short line, and never as mathematics."""
    text = " ".join(str(name).split())
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"
    return text.replace("$", r"\$")


def even_positions(count: int, max_count: int) -> np.ndarray:
    """Up to `max_count` positions, spread evenly over `count`."""
    return np.linspace(0, count - 1, min(count, max_count)).astype(int)


def jitter(values: np.ndarray, width: float) -> np.ndarray:
    """Move values a little, so that equal ones can be told apart."""
    return values + np.random.default_rng(0).uniform(-width, width, len(values))


def shade(
    axes: "Axes", x: np.ndarray, lower: Any, upper: Any, label: str, alpha: float = 0.14, colour: str = BLUE
) -> None:
    """Shade the band between two curves."""
    axes.fill_between(x, lower, upper, color=colour, alpha=alpha, linewidth=0, label=label)


def legend_below(axes: "Axes") -> None:
    """Put a key below the axes, where it hides no rows."""
    if axes.get_legend_handles_labels()[0]:
        layout = {"ncols": 4, "handlelength": 1.3, "columnspacing": 0.8, "handletextpad": 0.4}
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), frameon=False, fontsize=8, **layout)


def thin_points(points: pd.DataFrame, labels: pd.Index) -> tuple[pd.DataFrame, str]:
    """Choose few enough points to draw, the most extreme among them, with a sentence if some are left out.

    A point has the columns `row`, `weight`, `observed` and `fitted`. Those that are chosen gain the `label`
    that `labels` has at the position `row`.
    """
    rng = np.random.default_rng(0)
    distance = np.abs(points["observed"].to_numpy() - points["fitted"].to_numpy())

    def choose(is_candidate: np.ndarray, max_count: int) -> np.ndarray:
        positions = np.flatnonzero(is_candidate)
        farthest = positions[np.argsort(-distance[positions])[:10]]
        return np.union1d(rng.permutation(positions)[:max_count], farthest)

    is_discounted = points["weight"].to_numpy() < DISCOUNTED
    believed = choose(~is_discounted, _MAX_BELIEVED_ROWS)
    discounted = choose(is_discounted, _MAX_DISCOUNTED_ROWS)
    sentences = ""
    if len(believed) < (~is_discounted).sum():
        sentences += (
            f" A random {len(believed):,} of the {(~is_discounted).sum():,} believed rows are drawn, "
            "the farthest among them."
        )
    if len(discounted) < is_discounted.sum():
        sentences += f" {len(discounted):,} of the {is_discounted.sum():,} discounted rows are drawn."
    shown = points.iloc[np.union1d(believed, discounted)]
    return shown.assign(label=list(map(str, labels.take(shown["row"].to_numpy())))), sentences


def scatter(axes: "Axes", x: np.ndarray, y: np.ndarray, points: pd.DataFrame) -> None:
    """Draw thinned points at (x, y). The discounted ones are marked, and named if they are few."""
    is_discounted = points["weight"].to_numpy() < DISCOUNTED
    is_believed, count = ~is_discounted, is_discounted.sum()
    if len(x) <= 200:
        size, alpha = 14, 0.6
    else:
        size, alpha = (7, 0.4) if len(x) <= 1000 else (4, 0.25)
    codes = points["censoring"].to_numpy() if "censoring" in points else np.full(len(x), EXACT)
    dots = {"s": size, "color": "#374151", "alpha": alpha, "zorder": 2}
    is_exact = is_believed & (codes == EXACT)
    axes.scatter(x[is_exact], y[is_exact], linewidths=0, **dots)
    for code, (marker, label) in _CENSORED_MARKS.items():
        is_marked = is_believed & (codes == code)
        if is_marked.any():
            axes.scatter(
                x[is_marked],
                y[is_marked],
                marker=marker,
                label=label,
                facecolors="none",
                linewidths=0.7,
                **dots,
            )
    if not count:
        return
    drawn_x = _pull_in(x, is_believed, axes.get_xlim())[is_discounted]
    drawn_y = _pull_in(y, is_believed, axes.get_ylim())[is_discounted]
    is_moved = (drawn_x != x[is_discounted]) | (drawn_y != y[is_discounted])
    style = {"s": 22 if count <= 50 else 9, "color": ALERT, "linewidths": 1.1, "zorder": 4}
    for mask, marker, label in [(~is_moved, "x", "discounted"), (is_moved, "D", "off the scale")]:
        if mask.any():
            axes.scatter(drawn_x[mask], drawn_y[mask], marker=marker, label=label, **style)
    if count <= _MAX_NAMED_ROWS:
        _annotate(axes, np.column_stack([drawn_x, drawn_y]), points["label"].to_numpy()[is_discounted])


def _pull_in(values: np.ndarray, is_believed: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    """Bring far values in to just beyond the axis' limits, if they would squash the rest flat."""
    believed = values[is_believed]
    if not believed.size or not np.ptp(believed):
        return values
    distance = np.maximum(believed.min() - values, values - believed.max()) / np.ptp(believed)
    if distance.max() <= _MAX_DISTANCE:
        return values
    near = [*limits, *values[distance <= 1]]
    margin = (max(near) - min(near)) / 10
    return np.clip(values, min(near) - margin, max(near) + margin)


def _annotate(axes: "Axes", places: np.ndarray, labels: np.ndarray) -> None:
    """Label each place, of shape (count, 2), on a side where no other lies, if it has one."""
    axes.margins(0.08)
    spans = np.array([np.ptp(axes.get_xlim()), np.ptp(axes.get_ylim())])
    for position, (place, label) in enumerate(zip(places, labels, strict=True)):
        text = as_label(label, 14)
        offsets = (np.delete(places, position, axis=0) - place) / spans
        neighbours = offsets[np.abs(offsets[:, 1]) < 0.04, 0]
        for side, align in [(1, "left"), (-1, "right")]:
            is_in_the_way = (side * neighbours >= 0) & (side * neighbours < 0.03 + 0.02 * len(text))
            if not is_in_the_way.any():
                layout = {"xytext": (4 * side, 0), "textcoords": "offset points", "ha": align, "va": "center"}
                axes.annotate(text, tuple(place), fontsize=7.5, color=ALERT, **layout)
                break
