"""Draw rows as points, with the discounted ones marked."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from postbayes._report.panels import ALERT, literal
from postbayes.losses._base import DISCOUNTED

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_BELIEVED = 2500
_MOST_DISCOUNTED = 500
_MOST_NAMED = 12
_FARTHEST = 10
"""In ranges of the believed rows. A discounted row beyond this would squash the plot."""


def thinned(rows: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Few enough rows to draw, the most extreme among them, and a sentence if that is not all."""
    rng, kept = np.random.default_rng(0), []
    is_discounted = rows["weight"].to_numpy() < DISCOUNTED
    distance = np.abs(rows["observed"].to_numpy() - rows["fitted"].to_numpy())
    for among, most in [(~is_discounted, _MOST_BELIEVED), (is_discounted, _MOST_DISCOUNTED)]:
        positions = np.flatnonzero(among)
        farthest = positions[np.argsort(-distance[positions])[:10]]
        kept.append(np.union1d(rng.permutation(positions)[:most], farthest))
    shown = rows.iloc[np.sort(np.concatenate(kept))]
    sentence = (
        f" A random {len(kept[0]):,} of the {(~is_discounted).sum():,} believed rows are drawn, the farthest "
        "among them."
    ) * bool(len(kept[0]) < (~is_discounted).sum())
    sentence += f" {len(kept[1]):,} of the {is_discounted.sum():,} discounted rows are drawn." * bool(
        len(kept[1]) < is_discounted.sum()
    )
    return shown, sentence


def jittered(values: np.ndarray, width: float) -> np.ndarray:
    """Values moved a little, so that equal ones can be told apart."""
    return values + np.random.default_rng(0).uniform(-width, width, len(values))


def scatter(axes: "Axes", x: np.ndarray, y: np.ndarray, rows: pd.DataFrame) -> None:
    """Draw each row at (x, y), and name the discounted ones by their `label` if they are few."""
    out = rows["weight"].to_numpy() < DISCOUNTED
    size, alpha = (14, 0.6) if len(x) <= 200 else (7, 0.4) if len(x) <= 1000 else (4, 0.25)
    axes.scatter(x[~out], y[~out], s=size, color="#374151", alpha=alpha, linewidths=0, zorder=2)
    if not out.any():
        return
    near_x, near_y = (
        _within_reach(x, ~out, axes.get_xlim())[out],
        _within_reach(y, ~out, axes.get_ylim())[out],
    )
    far = (near_x != x[out]) | (near_y != y[out])
    for among, marker, label in [(~far, "x", "discounted"), (far, "D", "off the scale")]:
        if among.any():
            style = {"s": 22 if out.sum() <= 50 else 9, "linewidths": 1.1, "zorder": 4}
            axes.scatter(near_x[among], near_y[among], marker=marker, color=ALERT, label=label, **style)
    if out.sum() <= _MOST_NAMED:
        _name(axes, np.column_stack([near_x, near_y]), rows["label"].to_numpy()[out])


def legend(axes: "Axes") -> None:
    """A key below the axes, where it hides no rows."""
    if axes.get_legend_handles_labels()[0]:
        layout = {"ncols": 4, "handlelength": 1.3, "columnspacing": 0.8, "handletextpad": 0.4}
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), frameon=False, fontsize=8, **layout)


def _within_reach(values: np.ndarray, believed: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    """If some rows would squash the rest flat, bring the far ones in to just beyond the axis' limits."""
    if not believed.any() or not (span := np.ptp(values[believed])):
        return values
    distance = np.maximum(values[believed].min() - values, values - values[believed].max()) / span
    if distance.max() <= _FARTHEST:
        return values
    near = [*limits, *values[distance <= 1]]
    margin = (max(near) - min(near)) / 10
    return np.clip(values, min(near) - margin, max(near) + margin)


def _name(axes: "Axes", points: np.ndarray, labels: np.ndarray) -> None:
    """Label each point on a side where no other lies, if it has one."""
    axes.margins(0.08)
    spans = np.array([np.ptp(axes.get_xlim()), np.ptp(axes.get_ylim())])
    for position, (point, label) in enumerate(zip(points, labels, strict=True)):
        offsets = (np.delete(points, position, axis=0) - point) / spans
        beside, text = offsets[np.abs(offsets[:, 1]) < 0.04, 0], literal(label, 14)
        for side, align in [(1, "left"), (-1, "right")]:
            if not ((side * beside >= 0) & (side * beside < 0.03 + 0.02 * len(text))).any():
                place = {"xytext": (4 * side, 0), "textcoords": "offset points", "ha": align, "va": "center"}
                axes.annotate(text, tuple(point), fontsize=7.5, color=ALERT, **place)
                break
