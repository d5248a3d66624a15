"""Plots of the draws: marginals, traces, and a forest of several posteriors."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from postbayes._errors import ModelError, suggestion
from postbayes._objective.values import flatten_values
from postbayes._report.panels import COLOURS, GREY, Panel, Plot, literal
from postbayes._results.posterior import Posterior

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Names = str | Iterable[str] | None

_BY_DEFAULT = 12
_MOST = 48
_TRACE_POINTS = 500


def marginals(posterior: Posterior, names: Names = None) -> Plot:
    """A histogram of each parameter's draws."""
    draws = scalars(posterior)
    chosen, rest = choose(list(draws), names)
    panels = [
        Panel(name, partial(_histogram, draws[name], name not in withheld(posterior))) for name in chosen
    ]
    caption = f"The draws of each parameter, above their mean and their 50% and 95% intervals.{rest}"
    caption += _without_intervals(chosen, [posterior])
    return Plot(panels, caption, (3.2, 1.7))


def traces(posterior: Posterior, names: Names = None) -> Plot:
    """Each parameter's draws in the order in which they came, a colour for each chain."""
    draws = scalars(posterior)
    chosen, rest = choose(list(draws), names)
    chains = posterior._result.chains
    panels = [Panel(name, partial(_trace, draws[name].reshape(chains, -1))) for name in chosen]
    caption = f"The draws in order, a colour for each chain. They should overlap, with no drift.{rest}"
    return Plot(panels, caption, (3.2, 1.7))


def forest(posteriors: Mapping[str, Posterior], names: Names = None) -> Plot:
    """Each posterior's intervals, on a scale of its own for each parameter."""
    draws = {label: scalars(each) for label, each in posteriors.items()}
    chosen, rest = choose(list(dict.fromkeys(name for each in draws.values() for name in each)), names)
    panels = []
    for name in chosen:
        trusted = {label for label, each in posteriors.items() if name not in withheld(each)}
        panels.append(
            Panel(
                name, partial(_intervals, {label: each.get(name) for label, each in draws.items()}, trusted)
            )
        )
    caption = f"Means with 50% and 95% intervals. Each parameter has its own scale.{rest}"
    caption += _without_intervals(chosen, posteriors.values())
    return Plot(panels, caption, (3.8, 0.45 + 0.22 * len(draws)), columns=1 if len(chosen) <= 8 else 2)


def withheld(posterior: Posterior) -> Mapping[str, str]:
    """The scalars for which the fit gives no interval."""
    return posterior._result.info.get("no_interval", {})


def _without_intervals(shown: list[str], posteriors: Iterable[Posterior]) -> str:
    is_any = any(name in withheld(posterior) for posterior in posteriors for name in shown)
    return " A mean that stands alone has no interval, since none would be right." if is_any else ""


def scalars(posterior: Posterior) -> dict[str, np.ndarray]:
    """Each scalar's draws. The elements of long arrays, such as group effects, come last."""
    ordered = dict(
        sorted(posterior._result.readable_draws.items(), key=lambda item: item[1][0].size > _BY_DEFAULT // 2)
    )
    names, values = flatten_values(ordered, posterior._result.labels)
    return dict(zip(names, values.T, strict=True))


def choose(known: list[str], names: Names) -> tuple[list[str], str]:
    """The parameters to show, and a sentence on those left out. An array's name stands for its elements."""
    matched, most = known, _BY_DEFAULT
    if names is not None:
        matched, most = [], _MOST
        for name in [names] if isinstance(names, str) or not isinstance(names, Iterable) else names:
            found = [name] if name in known else [each for each in known if each.startswith(f"{name}[")]
            if not found:
                raise ModelError(f'There is no parameter "{name}". {suggestion(name, known)}')
            matched += [each for each in found if each not in matched]
        if not matched:
            raise ModelError("names is empty, so there is nothing to plot.")
    rest = f" These are the first {most} of {len(matched):,} parameters; plot(names=...) shows others."
    return matched[:most], rest * (len(matched) > most)


def _histogram(values: np.ndarray, has_interval: bool, axes: "Axes") -> None:
    values = values[np.isfinite(values)]
    if not values.size:
        return
    low, high = np.quantile(values, [0.002, 0.998])
    # A quantity that is constant, up to rounding, has no spread to cut into bins.
    pad = 0.0 if high - low > 1e-12 * abs(high) else 0.05 * abs(high) or 1.0
    bins = int(np.clip(math.sqrt(values.size) / 1.6, 5, 40))
    counts, edges = np.histogram(values, bins, (low - pad, high + pad))
    if has_interval:
        axes.stairs(counts / counts.max(), edges, fill=True, color=COLOURS[0], alpha=0.35, linewidth=0)
    else:
        axes.text(0.5, 0.5, "no interval", color=GREY, ha="center", transform=axes.transAxes)
    _interval(values, has_interval, -0.1, COLOURS[0], axes)
    axes.set(ylim=(-0.2, 1.03), yticks=[])
    axes.spines["left"].set_visible(False)
    _mark_zero(axes)


def _trace(chains: np.ndarray, axes: "Axes") -> None:
    steps = np.arange(0, chains.shape[1], math.ceil(chains.shape[1] / _TRACE_POINTS))
    for position, chain in enumerate(chains):
        axes.plot(steps, chain[steps], color=COLOURS[position % len(COLOURS)], linewidth=0.5, alpha=0.7)
    axes.margins(x=0)


def _intervals(draws: Mapping[str, np.ndarray | None], trusted: set[str], axes: "Axes") -> None:
    for position, (label, values) in enumerate(draws.items()):
        if values is not None:
            _interval(values, label in trusted, position, COLOURS[position % len(COLOURS)], axes)
    axes.set_yticks(range(len(draws)), [literal(label, 18) for label in draws])
    axes.set_ylim(len(draws) - 0.35, -0.65)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    _mark_zero(axes)


def _interval(values: np.ndarray, has_interval: bool, height: float, colour: str, axes: "Axes") -> None:
    for levels, width in [([0.025, 0.975], 1.3), ([0.25, 0.75], 3.6)] if has_interval else []:
        ends = np.quantile(values, levels)
        axes.plot(ends, [height] * 2, color=colour, linewidth=width, solid_capstyle="butt")
    axes.plot([values.mean()], [height], "o", color=colour, markerfacecolor="white", markersize=5)


def _mark_zero(axes: "Axes") -> None:
    low, high = axes.get_xlim()
    if low < 0 < high:
        axes.axvline(0, color=GREY, linewidth=0.8, linestyle=":", zorder=0)
