"""Curves behind a fit: the search that chose its rate or power, and one row's influence on it."""

import itertools
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from postbayes._checks.influence import influence as influence_of
from postbayes._errors import ModelError
from postbayes._models.regression.families import FAMILIES
from postbayes._report import parameters, rows
from postbayes._report.panels import ALERT, COLOURS, GREY, Panel, Plot, literal
from postbayes._results.posterior import Posterior

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SEARCHES = ("power_search", "rate_search")
_VALUES = 48


def search(posterior: Posterior) -> Plot:
    """The curve of each search that the fit made."""
    found = [posterior._result.info[key] for key in SEARCHES if key in posterior._result.info]
    if not found:
        raise ModelError(
            f"{posterior._result.info['update']} searched for no rate or power, so there is no curve to plot. "
            'A rule such as Power(rates.SafeBayes()) or Gibbs(losses.Beta("efficiency")) leaves one.'
        )
    panels = [Panel(each["rule"], partial(_search, each)) for each in found]
    return Plot(
        panels, "What the rule measured at each value that it tried, and the value chosen.", (4.2, 2.8)
    )


def influence(
    posteriors: Mapping[str, Posterior], names: parameters.Names = None, values: Any = None
) -> Plot:
    """How each mean moves with the response of one row: the one that is typical for the first posterior."""
    first, *others = posteriors.values()
    chosen, rest = parameters.choose(list(parameters.scalars(first)), names)
    tables = [influence_of(first, _plausible_values(first) if values is None else values)]
    if tables[0].index.nlevels > 1:
        raise ModelError("A row of this model holds several numbers, so it has no curve. Use pb.influence.")
    row = tables[0].attrs["row"]
    tables += [influence_of(each, tables[0].index, row=row) for each in others]
    by_name = {name: table.sort_index() for name, table in zip(posteriors, tables, strict=True)}
    panels = [Panel(name, partial(_shifts, by_name, name)) for name in chosen]
    caption = (
        f"How far each mean moves, to first order, if one observation is replaced by one like row {row} with "
        f"each value. A curve that keeps rising lets one bad row move the answer without limit.{rest}"
    )
    return Plot(panels, caption, (3.2, 2.1))


def _plausible_values(posterior: Posterior) -> np.ndarray:
    """Values of a typical row's response that reach well beyond its noise, within the family's range."""
    regression = posterior._result.regression
    if regression is None:
        raise ModelError(
            'Say which values the row takes, as in plot("influence", values=np.linspace(-9, 9)).'
        )
    response = FAMILIES[regression.family].response
    if response in ("binary", "category"):
        return np.arange(len(regression.levels))
    table = rows.expected(posterior)[1]
    label = influence_of(
        posterior, [0 if response == "successes" else table["observed"].to_numpy()[0]]
    ).attrs["row"]
    position = posterior.weights.index.tolist().index(label)
    if response == "successes":
        trials = regression.design.build(rows.values(posterior).iloc[[position]], response=True).trials
        return rows.evenly(int(np.sum(trials or 0)) + 1, _VALUES)
    row = table.iloc[position]
    typical_residual = (table["observed"] - table["fitted"]).abs().median()
    reach = 2 * (row["upper"] - row["lower"]) if "upper" in row else 12 * typical_residual
    if posterior._result.info.get("reading") == "mean":
        reach *= 3  # Its cuts lie beyond the data's own tails.
    low, high = row["fitted"] - reach, row["fitted"] + reach
    if response == "count":
        return np.unique(np.linspace(max(low, 0), max(high, 5), _VALUES).round())
    return np.linspace(max(low, high / 200) if response == "positive" else low, high, _VALUES)


def _shifts(tables: Mapping[str, pd.DataFrame], name: str, axes: "Axes") -> None:
    axes.axhline(0, color=GREY, linewidth=0.8, linestyle=":")
    for (label, table), colour in zip(tables.items(), itertools.cycle(COLOURS)):
        if name in table:
            marks = "o-" if len(table) < 16 else "-"
            axes.plot(table.index, table[name], marks, color=colour, label=f" {literal(label, 18)}")
            if len(table) < 7:
                axes.set_xticks(table.index)
    axes.set(xlabel="the row's response", ylabel="change in the mean")
    if len(tables) > 1:
        axes.legend(frameon=False, fontsize=8, handlelength=1.2)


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
