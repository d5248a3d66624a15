"""The fit with its band and its discounted rows, for any model."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from postbayes._errors import DataError, ModelError, suggestion
from postbayes._report import effects, points, predictives, processes, rows
from postbayes._report.panels import COLOURS, Panel, Plot, literal
from postbayes._results.posterior import Posterior

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_SITES = 6
_MOST_CATEGORIES = 20


def fit(posterior: Posterior, x: str | None = None) -> Plot:
    """The rows against the predictor `x`; by default the only one, or else the fitted values."""
    plot = posterior._result.predictor.plot
    if plot is None:
        raise ModelError("This fit has only the draws of its statistics, so there is no fit to plot.")
    if plot == "process":
        return processes.fit(posterior, x)
    if plot != "rows":
        return predictives.fit(posterior, x)
    kind, table = rows.expected(posterior)
    regression = posterior._result.regression
    if regression and (x := effects.chosen(regression, x)) is not None:
        return effects.effect(posterior, regression, x, *_labelled(posterior, table))

    names = (
        [regression.design.response] if regression else posterior._result.info.get("observed_sites", ["y"])
    )
    panels, thinning = [], ""
    for site, name in enumerate(list(names)[:_MOST_SITES]):
        whole = table.loc[table["site"] == site]
        shown, sentence = _labelled(posterior, whole)
        thinning += sentence
        if x is not None:
            draw = partial(_against_data, shown, _column(posterior, x)[shown["row"]], x, name)
        elif kind == "category":
            draw = partial(_categories, shown, regression.levels if regression else (), name)
        elif kind == "binary":
            outcome = f"{name} is {regression.levels[1]}" if regression else name
            draw = partial(_binary, shown, whole, outcome, posterior._result.predicts == "decision")
        else:
            draw = partial(_against_fitted, shown, name)
        panels.append(Panel(name, draw))
    caption = _CAPTIONS["data" if x is not None else kind]
    return Plot(
        panels, caption + thinning + f" These are the first {_MOST_SITES} sites." * (len(names) > _MOST_SITES)
    )


_CAPTIONS = {
    "number": "Each row's observed value against the value that the model fits to it.",
    "binary": "Each row's outcome against its fitted value, and the observed share among rows fitted alike.",
    "category": "The probability that the model gives to each row's own category.",
    "data": "Each row's observed value, and the value that the model fits to it.",
}


def _labelled(posterior: Posterior, table: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    shown, sentence = points.thinned(table)
    return shown.assign(
        label=[str(each) for each in posterior.weights.index.take(shown["row"].to_numpy())]
    ), sentence


def _column(posterior: Posterior, x: str) -> np.ndarray:
    numbers = rows.values(posterior).select_dtypes(["number", "bool"])
    if x not in numbers:
        raise DataError(
            f'x must name data with one number a row, not "{x}". {suggestion(x, numbers.columns)}'
        )
    return numbers[x].to_numpy(float)


def _against_fitted(shown: pd.DataFrame, name: str, axes: "Axes") -> None:
    fitted = shown["fitted"].to_numpy()
    believed = shown.loc[shown["weight"] >= shown["weight"].median() / 5].sort_values("fitted")
    line = believed["fitted"].to_numpy()
    if np.ptp(line) <= 1e-9 * np.abs(line).max():  # With no predictor, every row has the same fit.
        return _against_data(shown, shown["row"].to_numpy(float), "position of the row", name, axes)
    if "lower" in shown:
        margins = believed[["lower", "upper"]].sub(line, axis=0)
        smooth = margins.rolling(max(1, len(line) // 40), center=True, min_periods=1).median().to_numpy()
        lower = np.maximum(line + smooth[:, 0], believed["lower"].min())
        effects.band(axes, line, lower, line + smooth[:, 1], "95% prediction")
    axes.plot(line[[0, -1]], line[[0, -1]], color=COLOURS[0], label="fit", zorder=3)
    points.scatter(axes, fitted, shown["observed"].to_numpy(), shown)
    axes.set(xlabel=f"fitted {literal(name)}", ylabel=f"observed {literal(name, 30)}")
    return points.legend(axes)


def _against_data(shown: pd.DataFrame, x: np.ndarray, x_name: str, name: str, axes: "Axes") -> None:
    ordered = shown.iloc[np.argsort(x)]
    fitted, steps = ordered["fitted"].to_numpy(), np.diff(ordered["fitted"])
    # If the fit depends on more than x it jumps about, and joining the rows would draw a scribble.
    is_curve = np.abs(steps).sum() <= 6 * np.ptp(fitted) and not steps[np.diff(np.sort(x)) == 0].any()
    if "lower" in shown and is_curve:
        effects.band(axes, np.sort(x), ordered["lower"], ordered["upper"], "95% prediction")
    elif "lower" in shown:
        style = {"color": COLOURS[0], "alpha": 0.2, "linewidth": 1.5, "label": "95% prediction"}
        axes.vlines(x, shown["lower"], shown["upper"], **style)
    axes.plot(np.sort(x), fitted, "-" if is_curve else "_", color=COLOURS[0], label="fit", zorder=3)
    points.scatter(axes, x, shown["observed"].to_numpy(), shown)
    axes.set(xlabel=literal(x_name), ylabel=literal(name))
    points.legend(axes)


def _binary(shown: pd.DataFrame, whole: pd.DataFrame, name: str, is_score: bool, axes: "Axes") -> None:
    ordered = whole.sort_values("fitted")[["fitted", "observed"]].to_numpy()
    groups = np.array_split(ordered, int(np.clip(len(ordered) // 20, 1, 12)))
    if not is_score:
        axes.plot([0, 1], [0, 1], color=COLOURS[0], label="fit", zorder=3)
    axes.plot(
        *np.array([each.mean(axis=0) for each in groups]).T, "o", color=COLOURS[1], label="observed share"
    )
    outcomes = points.jittered(shown["observed"].to_numpy(), 0.03)
    points.scatter(axes, shown["fitted"].to_numpy(), outcomes, shown)
    axes.set(xlabel="fitted score" if is_score else "fitted probability", ylabel=literal(name))
    points.legend(axes)


def _categories(shown: pd.DataFrame, levels: tuple[str, ...], name: str, axes: "Axes") -> None:
    codes = shown["observed"].to_numpy()
    points.scatter(axes, shown["fitted"].to_numpy(), points.jittered(codes, 0.25), shown)
    ticks = rows.evenly(len(levels) or int(codes.max()) + 1, _MOST_CATEGORIES)
    axes.set_yticks(ticks, [literal(levels[tick] if levels else tick, 16) for tick in ticks])
    axes.set(xlim=(-0.03, 1.03), xlabel="fitted probability", ylabel=f"observed {literal(name, 30)}")
    points.legend(axes)
