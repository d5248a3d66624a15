"""Choose the plot that `plot` is asked for, and make those of the draws, the searches and a row's influence."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from postbayes._checks.influence import influence
from postbayes._errors import ModelError, listing, suggestion
from postbayes._models.regression.families import FAMILIES
from postbayes._objective.values import flatten_values
from postbayes._report.fits import fitted_points, plot_fit, row_values
from postbayes._report.groups import plot_groups
from postbayes._report.panels import ALERT, BLUE, COLOURS, GREY, Panel, Plot, as_label, require_matplotlib
from postbayes._report.rootogram import plot_rootogram
from postbayes._report.survival import plot_survival
from postbayes._results.display import in_reading_order
from postbayes._results.posterior import Posterior
from postbayes._results.result import Result
from postbayes._validation import choice

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Names = str | Iterable[str] | None

SEARCH_KEYS = ("power_search", "rate_search")
"""The entries of `info` that record a search."""

_DEFAULT_PARAMETERS = 12
_MAX_PARAMETERS = 48
_MAX_TRACE_POINTS = 500
_INFLUENCE_POINTS = 48


def of_posterior(posterior: Posterior, kind: str, **options: object) -> "Figure":
    """Carry out `Posterior.plot`. Options that are None were not given."""
    kinds = {
        "marginals": (plot_marginals, {"names"}),
        "fit": (plot_fit, {"x"}),
        "survival": (plot_survival, {"x"}),
        "rootogram": (plot_rootogram, set()),
        "groups": (plot_groups, set()),
        "rate": (plot_searches, set()),
        "influence": (lambda result, **given: plot_influence({"": result}, **given), {"names", "values"}),
        "traces": (plot_traces, {"names"}),
    }
    require_matplotlib()
    from postbayes._report.figures import draw

    make_plot, accepted = kinds[choice("plot", kind, kinds)]
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - accepted:
        takers = [other for other, (_, names) in kinds.items() if name in names]
        raise ModelError(f'{name} does not apply to the plot "{kind}", only to {listing(takers)}.')
    return draw(make_plot(posterior._result, **given))


def of_comparison(posteriors: Mapping[str, Posterior], names: Names) -> "Figure":
    """Carry out `Comparison.plot`."""
    require_matplotlib()
    from postbayes._report.figures import draw

    return draw(plot_forest({label: posterior._result for label, posterior in posteriors.items()}, names))


# The draws


def scalar_draws(result: Result) -> dict[str, np.ndarray]:
    """Each scalar's draws. Those of long arrays and factors, such as group effects and unit dummies, come last."""
    names, values = flatten_values(result.readable_draws, result.labels)
    draws = dict(zip(names, values.T, strict=True))
    return {name: draws[name] for name in in_reading_order(names, result.info)}


def has_interval(result: Result, name: str) -> bool:
    """Whether a fit gives this scalar an interval."""
    return name not in result.info.get("no_interval", {})


def plot_marginals(result: Result, names: Names = None) -> Plot:
    """A histogram of each parameter's draws."""
    draws = scalar_draws(result)
    shown, left_out = _choose_parameters(list(draws), names)
    panels = [Panel(name, partial(_draw_histogram, result, name, draws[name])) for name in shown]
    caption = "The draws of each parameter, above their mean and their 50% and 95% intervals."
    return Plot(panels, caption + left_out + _explain_lone_means(shown, [result]), (3.2, 1.7))


def plot_traces(result: Result, names: Names = None) -> Plot:
    """Each parameter's draws in the order in which they came, with a colour for each chain."""
    draws = scalar_draws(result)
    shown, left_out = _choose_parameters(list(draws), names)
    panels = [Panel(name, partial(_draw_trace, draws[name].reshape(result.chains, -1))) for name in shown]
    caption = "The draws in order, a colour for each chain. They should overlap, with no drift."
    return Plot(panels, caption + left_out, (3.2, 1.7))


def plot_forest(results: Mapping[str, Result], names: Names = None) -> Plot:
    """Each fit's intervals, on a scale of its own for each parameter."""
    draws = [scalar_draws(result) for result in results.values()]
    shown, left_out = _choose_parameters(list(dict.fromkeys(itertools.chain(*draws))), names)

    def draw(name: str, axes: "Axes") -> None:
        for line, (result, colour) in enumerate(zip(results.values(), itertools.cycle(COLOURS))):
            if name in draws[line]:
                _draw_interval(axes, draws[line][name], has_interval(result, name), line, colour)
        axes.set_yticks(range(len(results)), [as_label(label, 18) for label in results])
        axes.set_ylim(len(results) - 0.35, -0.65)
        axes.tick_params(axis="y", length=0)
        _replace_y_axis_by_zero(axes)

    panels = [Panel(name, partial(draw, name)) for name in shown]
    caption = "Means with 50% and 95% intervals. Each parameter has its own scale."
    caption += left_out + _explain_lone_means(shown, results.values())
    return Plot(panels, caption, (3.8, 0.45 + 0.22 * len(results)), columns=1 if len(shown) <= 8 else 2)


def _choose_parameters(known: list[str], names: Names) -> tuple[list[str], str]:
    """The scalars to show, and a sentence on those left out. An array's name stands for its elements."""
    matches, limit = known, _DEFAULT_PARAMETERS
    if names is not None:
        matches, limit = [], _MAX_PARAMETERS
        for name in [names] if isinstance(names, str) or not isinstance(names, Iterable) else names:
            scalars = [name] if name in known else [other for other in known if other.startswith(f"{name}[")]
            if not scalars:
                raise ModelError(f'There is no parameter "{name}". {suggestion(name, known)}')
            matches += [scalar for scalar in scalars if scalar not in matches]
        if not matches:
            raise ModelError("names is empty, so there is nothing to plot.")
    if len(matches) <= limit:
        return matches, ""
    left_out = f" These are the first {limit} of {len(matches):,} parameters; plot(names=...) shows others."
    return matches[:limit], left_out


def _explain_lone_means(names: list[str], results: Collection[Result]) -> str:
    if all(has_interval(result, name) for result in results for name in names):
        return ""
    return " A mean that stands alone has no interval, since none would be right."


def _draw_histogram(result: Result, name: str, draws: np.ndarray, axes: "Axes") -> None:
    draws, with_interval = draws[np.isfinite(draws)], has_interval(result, name)
    if not draws.size:
        return
    if with_interval:
        low, high = np.quantile(draws, [0.002, 0.998])
        if high - low <= 1e-12 * abs(high):  # A constant, up to rounding, has no spread to cut into bins.
            padding = 0.05 * abs(high) or 1.0
            low, high = low - padding, high + padding
        counts, edges = np.histogram(draws, int(np.clip(math.sqrt(draws.size) / 1.6, 5, 40)), (low, high))
        axes.stairs(counts / counts.max(), edges, fill=True, color=BLUE, alpha=0.35, linewidth=0)
    else:
        axes.text(0.5, 0.5, "no interval", color=GREY, ha="center", transform=axes.transAxes)
    _draw_interval(axes, draws, with_interval, -0.1, BLUE)
    axes.set(ylim=(-0.2, 1.03), yticks=[])
    _replace_y_axis_by_zero(axes)


def _draw_trace(chains: np.ndarray, axes: "Axes") -> None:
    steps = np.arange(0, chains.shape[1], math.ceil(chains.shape[1] / _MAX_TRACE_POINTS))
    for chain, colour in zip(chains, itertools.cycle(COLOURS)):
        axes.plot(steps, chain[steps], color=colour, linewidth=0.5, alpha=0.7)
    axes.margins(x=0)


def _draw_interval(axes: "Axes", draws: np.ndarray, with_interval: bool, y: float, colour: str) -> None:
    if with_interval:
        for levels, width in [([0.025, 0.975], 1.3), ([0.25, 0.75], 3.6)]:
            ends = np.quantile(draws, levels)
            axes.plot(ends, [y, y], color=colour, linewidth=width, solid_capstyle="butt")
    axes.plot([draws.mean()], [y], "o", color=colour, markerfacecolor="white", markersize=5)


def _replace_y_axis_by_zero(axes: "Axes") -> None:
    axes.spines["left"].set_visible(False)
    low, high = axes.get_xlim()
    if low < 0 < high:
        axes.axvline(0, color=GREY, linewidth=0.8, linestyle=":", zorder=0)


# The search for a rate or a power


def plot_searches(result: Result) -> Plot:
    """The curve of each search that a fit made."""
    searches = [result.info[key] for key in SEARCH_KEYS if key in result.info]
    if not searches:
        raise ModelError(
            f"{result.info['update']} searched for no rate or power, so there is no curve to plot. "
            'A rule such as Power(rates.SafeBayes()) or Gibbs(losses.Beta("efficiency")) leaves one.'
        )
    panels = [Panel(search["rule"], partial(_draw_search, search)) for search in searches]
    caption = "What the rule measured at each value that it tried, and the value chosen."
    return Plot(panels, caption, (4.2, 2.8))


def _draw_search(search: Mapping[str, Any], axes: "Axes") -> None:
    from matplotlib.ticker import NullFormatter

    x, y = np.array(search["x"], dtype=float), np.array(search["y"], dtype=float)
    order = np.argsort(x)
    axes.plot(x[order], y[order], "o-", color=BLUE, markersize=3)
    axes.axvline(search["chosen"], color=ALERT, linewidth=1.2, label=f"chosen: {search['chosen']:.3g}")
    if x.size and x.min() > 0 and x.max() > 30 * x.min():
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel=as_label(search["x_label"], 56), ylabel=as_label(search["y_label"], 44))
    axes.legend(frameon=False, fontsize=8)


# The influence of one row


def plot_influence(results: Mapping[str, Result], names: Names = None, values: Any = None) -> Plot:
    """How each mean moves with the response of one row: the one that is typical for the first fit."""
    first, *others = results.values()
    shown, left_out = _choose_parameters(list(scalar_draws(first)), names)
    table = influence(Posterior(first), _plausible_responses(first) if values is None else values)
    if table.index.nlevels > 1:
        raise ModelError("A row of this model holds several numbers, so it has no curve. Use pb.influence.")
    row = table.attrs["row"]
    tables = [table, *(influence(Posterior(other), table.index, row=row) for other in others)]
    shifts = {label: table.sort_index() for label, table in zip(results, tables, strict=True)}
    caption = (
        f"How far each mean moves, to first order, if one observation is replaced by one like row {row} with "
        f"each value. A curve that keeps rising lets one bad row move the answer without limit.{left_out}"
    )
    return Plot([Panel(name, partial(_draw_shifts, shifts, name)) for name in shown], caption, (3.2, 2.1))


def _plausible_responses(result: Result) -> np.ndarray:
    """Values of a typical row's response that reach well beyond its noise, within the family's range."""
    regression = result.regression
    if regression is None:
        raise ModelError(
            'Say which values the row takes, as in plot("influence", values=np.linspace(-9, 9)).'
        )
    family = FAMILIES[regression.family]
    if family.has_levels:
        return np.arange(len(regression.levels))
    _, points = fitted_points(result)
    any_response = 0 if family.has_trials else points["observed"].to_numpy()[0]
    label = influence(Posterior(result), [any_response]).attrs["row"]
    position = result.rows.weights().index.tolist().index(label)
    if family.has_trials:
        trials = regression.design.build(row_values(result).iloc[[position]], response=True).known.trials
        return np.unique(np.linspace(0, np.sum(trials or 0), _INFLUENCE_POINTS).astype(int))

    row = points.iloc[position]
    if "upper" in row:
        reach = 2 * (row["upper"] - row["lower"])
    else:
        reach = 12 * (points["observed"] - points["fitted"]).abs().median()
    if result.info.get("reading") == "mean":
        reach *= 3  # The cuts of that reading lie beyond the data's own tails.
    low, high = row["fitted"] - reach, row["fitted"] + reach
    if family.is_discrete:
        return np.unique(np.linspace(max(low, 0), max(high, 5), _INFLUENCE_POINTS).round())
    least, greatest = family.support  # A continuous response must stay a little inside its bounds.
    margin = (min(high, greatest) - least) / 200 if np.isfinite(least) else 0.0
    return np.linspace(max(low, least + margin), min(high, greatest - margin), _INFLUENCE_POINTS)


def _draw_shifts(shifts: Mapping[str, pd.DataFrame], name: str, axes: "Axes") -> None:
    axes.axhline(0, color=GREY, linewidth=0.8, linestyle=":")
    for (label, table), colour in zip(shifts.items(), itertools.cycle(COLOURS)):
        if name in table:
            marks = "o-" if len(table) < 16 else "-"
            # The space keeps a name that starts with "_" in the legend.
            axes.plot(table.index, table[name], marks, color=colour, label=f" {as_label(label, 18)}")
            if len(table) < 7:
                axes.set_xticks(table.index)
    axes.set(xlabel="the row's response", ylabel="change in the mean")
    if len(shifts) > 1:
        axes.legend(frameon=False, fontsize=8, handlelength=1.2)
