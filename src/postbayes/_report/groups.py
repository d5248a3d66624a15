"""Plot the effects of a formula's groups in rank order, with the discounted groups marked."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from postbayes._errors import ModelError
from postbayes._models.regression.linear import effect_names
from postbayes._report import panels
from postbayes._report.panels import BLUE, GREY, Panel, Plot, as_label
from postbayes._results.groups import weights_of_term
from postbayes._results.result import Result
from postbayes.losses._base import DISCOUNTED

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_GROUPS = 300
"""The most believed groups that a panel shows, and the most discounted ones."""

_MAX_NAMED_GROUPS = 30


def plot_groups(result: Result) -> Plot:
    """A panel for each coefficient that varies between groups."""
    terms = result.regression.design.groups if result.regression else ()
    if not terms:
        raise ModelError(
            f'The plot "groups" needs a formula with group terms, such as y ~ x + (1|g), and {result.info["model"]} '
            "has none."
        )
    drawn, is_thinned = [], False
    for term in terms:
        weights = weights_of_term(term, result.info)
        for name in effect_names(term):
            points = _points(result, name, weights)
            is_thinned |= len(points) < len(weights)
            drawn.append(Panel(name, partial(_draw_effects, term.factor, points)))
    caption = "Each group's effect, in rank order, with its 95% interval."
    if any(result.info.get("discounted_groups", {}).values()):
        caption += (
            " Discounted groups are orange, and have no line. One whose rows were all set aside lies near 0."
        )
    if is_thinned:
        caption += f" Of many groups, {_MAX_GROUPS} are drawn at even steps in rank, and up to as many discounted ones."
    return Plot(drawn, caption, (4.6, 3.0), columns=2)


def _points(result: Result, name: str, weights: pd.Series) -> pd.DataFrame:
    """The groups to draw, in rank order. An interval that the fit withholds is missing."""
    draws = result.draws[name]
    points = pd.DataFrame({"label": weights.index, "weight": weights.to_numpy(), "mean": draws.mean(axis=0)})
    points = points.sort_values("mean", kind="stable").assign(rank=np.arange(1, len(points) + 1))
    kinds = [points[points["weight"] >= DISCOUNTED], points[points["weight"] < DISCOUNTED]]
    points = pd.concat([kind.iloc[panels.even_positions(len(kind), _MAX_GROUPS)] for kind in kinds])
    ends = np.quantile(draws[:, points.index], [0.025, 0.975], axis=0)
    withheld = result.info.get("no_interval", {})
    ends[:, [f"{name}[{label}]" in withheld for label in points["label"]]] = np.nan
    return points.assign(lower=ends[0], upper=ends[1]).sort_values("rank")


def _draw_effects(factor: str, points: pd.DataFrame, axes: "Axes") -> None:
    believed = points[points["weight"] >= DISCOUNTED]
    width = 1.3 if len(points) <= 60 else 0.5
    axes.axhline(0, color=GREY, linewidth=0.8, linestyle=":", zorder=0)
    axes.vlines(believed["rank"], believed["lower"], believed["upper"], BLUE, linewidth=width, zorder=1)
    panels.scatter(axes, points["rank"].to_numpy(), points["mean"].to_numpy(), points)
    if len(points) <= _MAX_NAMED_GROUPS:
        labels = [as_label(label, 16) for label in points["label"]]
        axes.set_xticks(points["rank"], labels, rotation=90, fontsize=7)
        axes.set(xlabel=as_label(factor), ylabel="effect")
    else:
        axes.set(xlabel=f"rank of {as_label(factor)}", ylabel="effect")
