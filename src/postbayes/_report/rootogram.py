"""The hanging rootogram of a fit to counts (Tukey 1977; Kleiber and Zeileis 2016)."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from postbayes._engines.runtime.compiling import float64
from postbayes._errors import ModelError
from postbayes._models.prediction import Forecast
from postbayes._models.regression.families import FAMILIES
from postbayes._report import panels
from postbayes._report.panels import ALERT, BLUE, GREY, Panel, Plot, as_label, legend_below
from postbayes._results import prediction
from postbayes._results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_BARS = 40
_SHOWN_SHARE = 0.99


def has_counts(result: Result) -> bool:
    """Whether the fit is of a formula, and gives the distribution of a count."""
    regression = result.regression
    if regression is None or regression.levels or result.predicts != "response":
        return False
    return FAMILIES[regression.family].is_discrete


def plot_rootogram(result: Result) -> Plot:
    """How often each count was observed, hanging from how often the fitted family gives it."""
    if not has_counts(result):
        raise ModelError(
            'The plot "rootogram" is for a formula with a family of counts, such as "poisson", fitted by a loss that '
            'describes their distribution. Use plot("fit").'
        )
    fitted = result.rows.fitted("A rootogram")
    problem = fitted.task.problem
    assert problem.regression is not None
    y, weights = problem.y[0], problem.units.frequency * problem.units.design_scale
    draw_count = int(np.clip(4e6 // y.size, 40, panels.MAX_DRAWS))
    theta = fitted.reported[panels.even_positions(len(fitted.theta), draw_count)]
    forecast = Forecast(prediction.AllRows(problem.model), theta, np.zeros(1), problem.index, problem.index)
    layers = int(min(problem.frequency.max(), max(1, 2**14 // y.size)))
    starts = _bin_starts(y, weights)

    def frequencies(values: np.ndarray, copies: np.ndarray) -> np.ndarray:
        return np.bincount(np.searchsorted(starts[1:], values, side="right"), copies, starts.size)

    # The copies of a row are simulated apart, as far as that is affordable.
    simulated = np.zeros((len(theta), starts.size))
    for layer in range(layers):
        copies = problem.frequency // layers + (layer < problem.frequency % layers)
        with float64():
            responses = prediction.sample_responses(forecast, layer)
        simulated += [frequencies(values, copies * problem.units.design_scale) for values in responses]

    name = problem.regression.design.response
    caption = (
        "Each bar is the root of how often a count was observed, and hangs from the root of how often the fitted "
        "family gives it. If the model is right, 95% of the bars end within the band about 0. A bar that ends below "
        "it is a count that the model gives too seldom."
    )
    return Plot([Panel(name, partial(_draw, starts, frequencies(y, weights), simulated, name))], caption)


def _bin_starts(y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The least count of each bar. A 0 has a bar to itself, and the last bar holds all that lies beyond."""
    low, high = np.quantile(y, [1 - _SHOWN_SHARE, _SHOWN_SHARE], weights=weights, method="inverted_cdf")
    first = low if low > max(high / 2, _MAX_BARS) else 1
    width = max(1, np.ceil((high - first) / _MAX_BARS))
    return np.append(0, np.arange(first, max(high, 3) + width + 1, width))


def _draw(starts: np.ndarray, observed: np.ndarray, simulated: np.ndarray, name: str, axes: "Axes") -> None:
    axes.use_sticky_edges = False
    places, expected = np.arange(starts.size), np.sqrt(simulated.mean(axis=0))
    lower, upper = expected - np.sqrt(np.quantile(simulated, [0.975, 0.025], axis=0))
    ends = expected - np.sqrt(observed)
    axes.bar(places, expected - ends, 0.8, ends, color=GREY, alpha=0.45, linewidth=0, label="observed")
    axes.bar(places, upper - lower, 1.0, lower, color=BLUE, alpha=0.18, linewidth=0, label="95% band")
    axes.plot(places, expected, "o-", color=ALERT, markersize=3, linewidth=1.2, label="expected")
    axes.axhline(0, color=GREY, linewidth=0.8)

    labels = [f"{start:.15g}" for start in starts]
    labels[-1] += "+"
    if starts[1] > 1:
        labels[0] = f"<{labels[1]}"
    step = int(np.ceil(starts.size * len(labels[-1]) / 32))
    ticks = [*places[: -max(step, 2) : step], places[-1]] if step > 1 else places
    axes.set_xticks(ticks, [labels[tick] for tick in ticks])
    width = starts[-1] - starts[-2]
    in_bins = f", in bins of {width:.15g}" if width > 1 else ""
    axes.set(xlabel=f"{as_label(name)}{in_bins}", ylabel="root of the frequency")
    legend_below(axes)
