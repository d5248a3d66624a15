"""Curves behind a fit: the search that chose its rate or power, and one row's influence on it."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from postbayes._errors import ModelError
from postbayes._posterior.posterior import Posterior
from postbayes._report.panels import ALERT, COLOURS, Panel, Plot, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SEARCHES = ("power_search", "rate_search")


def search(posterior: Posterior) -> Plot:
    """The curve of each search that the fit made."""
    found = [posterior._info[key] for key in SEARCHES if key in posterior._info]
    if not found:
        raise ModelError(
            f"{posterior._info['update']} searched for no rate or power, so there is no curve to plot. "
            'A rule such as Power(rates.SafeBayes()) or Gibbs(losses.Beta("efficiency")) leaves one.'
        )
    panels = [Panel(each["rule"], partial(_search, each)) for each in found]
    return Plot(
        panels, "What the rule measured at each value that it tried, and the value chosen.", (4.2, 2.8)
    )


def _search(found: Mapping[str, Any], axes: "Axes") -> None:
    from matplotlib.ticker import NullFormatter, StrMethodFormatter

    x, y = (np.array(found[key], dtype=float) for key in "xy")
    order = np.argsort(x)
    axes.plot(x[order], y[order], "o-", color=COLOURS[0], markersize=3)
    axes.axvline(found["chosen"], color=ALERT, linewidth=1.2, label=f"chosen: {found['chosen']:.3g}")
    if x.size and x.min() > 0 and x.max() > 30 * x.min():
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel=literal(found["x_label"], 56), ylabel=literal(found["y_label"], 44))
    axes.legend(frameon=False, fontsize=8)
