"""Plot an ordinal response's probabilities, stacked from the lowest level up, beside the observed shares."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from postbayes._report import panels
from postbayes._report.panels import as_label, scatter
from postbayes.losses._base import DISCOUNTED

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CAPTION = (
    "The rows are binned by their fitted rating. Each bar stacks the probabilities of the levels, the lowest at the "
    "bottom."
)
OF_SHARES = (
    " A dot is the observed share at or below a level, and should lie near the top of that level's colour."
)

_MAX_BINS = 12
_ROWS_A_BIN = 20
_MAX_NAMED_LEVELS = 12
_MAX_DOTTED_LEVELS = 10


def draw_by_fitted(
    points: pd.DataFrame, shown: pd.DataFrame, levels: tuple[str, ...], name: str, axes: "Axes"
) -> None:
    """Draw a bar for each bin of rows that are fitted alike. `shown` are the points that may be drawn singly."""
    probabilities, copies = points[list(range(len(levels)))].to_numpy(), points["copies"].to_numpy()
    bins = bin_rows((probabilities @ np.arange(len(levels))).round(9), copies)
    totals = np.bincount(bins, copies)
    fitted = np.column_stack([np.bincount(bins, copies * column) / totals for column in probabilities.T])
    places = np.arange(1.0, len(totals) + 1)
    draw_stack(axes, places, fitted, levels, name, as_bars=True)
    draw_shares(axes, places[bins], bins, points, len(levels))
    draw_discounted(axes, panels.jitter(places[bins][shown["row"]], 0.3), shown)
    axes.set(xticks=places, xlabel="rows, from the lowest fitted rating to the highest")
    panels.legend_below(axes)


def bin_rows(values: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Each row's bin, counted from 0. The bins are of about one size, and equal values share one."""
    distinct, codes = np.unique(values, return_inverse=True)
    if distinct.size <= _MAX_BINS:
        return codes
    sizes, count = np.bincount(codes, copies), np.clip(copies.sum() // _ROWS_A_BIN, 2, _MAX_BINS)
    middles = (np.cumsum(sizes) - sizes / 2) / sizes.sum()
    return np.unique(np.floor(count * middles), return_inverse=True)[1][codes]


def draw_stack(
    axes: "Axes",
    x: np.ndarray,
    probabilities: np.ndarray,
    levels: tuple[str, ...],
    name: str,
    *,
    as_bars: bool,
) -> None:
    """Stack probabilities shaped (places, levels), in colours that darken with the level."""
    from matplotlib import colormaps

    colours = colormaps["YlGnBu"](np.linspace(0.08, 0.8, len(levels)))
    named = panels.even_positions(len(levels), _MAX_NAMED_LEVELS)
    bottoms = np.cumsum(probabilities, axis=1) - probabilities
    for position, (bottom, height) in enumerate(zip(bottoms.T, probabilities.T, strict=True)):
        # The space keeps a name that starts with "_" in the legend.
        label = f" {as_label(levels[position], 16)}" if position in named else None
        if as_bars:
            axes.bar(x, height, 0.8, bottom, color=colours[position], label=label)
        else:
            axes.fill_between(x, bottom, bottom + height, color=colours[position], linewidth=0, label=label)
    axes.set(ylim=(-0.08, 1.03), ylabel=f"probability of {as_label(name, 24)}")


def draw_shares(
    axes: "Axes", x: np.ndarray, bins: np.ndarray, points: pd.DataFrame, level_count: int
) -> None:
    """Draw each bin's share of rows at or below some of the levels, at the mean of its rows' places `x`."""
    copies, observed = points["copies"].to_numpy(), points["observed"].to_numpy()
    totals = np.bincount(bins, copies)
    levels = panels.even_positions(level_count - 1, _MAX_DOTTED_LEVELS)
    shares = np.array([np.bincount(bins, copies * (observed <= level)) / totals for level in levels])
    places = np.tile(np.bincount(bins, copies * x) / totals, len(levels))
    style = {"markersize": 4, "color": "black", "markerfacecolor": "white"}
    axes.plot(places, shares.ravel(), "o", label="observed", **style)


def draw_discounted(axes: "Axes", x: np.ndarray, points: pd.DataFrame) -> None:
    """Mark the places of the discounted rows, below the probabilities."""
    is_discounted = points["weight"].to_numpy() < DISCOUNTED
    scatter(axes, x[is_discounted], np.full(is_discounted.sum(), -0.04), points.loc[is_discounted])
