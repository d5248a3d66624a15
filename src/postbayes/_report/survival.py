"""Plot a fit's survival curves, with their bands, beside the estimate that needs no model."""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from postbayes._data.formulas import FittedFormula
from postbayes._data.tables import plain_column
from postbayes._engines.runtime.compiling import float64
from postbayes._errors import DataError, suggestion
from postbayes._models.prediction import RegressionForecaster
from postbayes._report import kaplan_meier, panels
from postbayes._report.panels import COLOURS, Panel, Plot, as_label
from postbayes._results.result import Result
from postbayes._results.survival import ObservedTimes, regression_with_curves

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID = 64
_MAX_ROWS = 100
"""A fitted curve is the average over so many of its stratum's rows, spread evenly over their responses."""

_MAX_DRAWS = 256
_MAX_STRATA = len(COLOURS)


class _Stratum(NamedTuple):
    """Some rows: the draws of their mean curve, shaped (draws, times), and the steps of their own estimate."""

    label: str
    fitted: np.ndarray
    times: np.ndarray
    observed: np.ndarray


def has_censoring(result: Result) -> bool:
    """Whether the fit is of a formula whose left side speaks of censoring or of survival."""
    return result.regression is not None and result.regression.design.parsed.left.is_survival


def plot_survival(result: Result, x: str | None = None) -> Plot:
    """A curve for each level of the predictor `x`, or each third of its values; by default for the first factor."""
    regression = regression_with_curves(result, 'The plot "survival"')
    design, rows = regression.design, ObservedTimes.of(result, "A plot of survival")
    x = _default_predictor(design, rows.table) if x is None else x
    if x is not None and x not in design.columns:
        raise DataError(
            f'x must be a column on the formula\'s right side, not "{x}". {suggestion(x, design.columns)}'
        )
    members, left_out = {"all rows": np.arange(rows.y.size)}, ""
    if x is not None:
        members, left_out = _split(rows.table.loc[:, x], design.holds_labels(x))

    grid = np.linspace(*rows.span, _GRID)
    is_right_censored = kaplan_meier.is_right_censored(rows.known)
    estimate = kaplan_meier.kaplan_meier if is_right_censored else kaplan_meier.turnbull
    strata = []
    for label, own in members.items():
        steps = estimate(rows.y[own], rows.known.take(own), rows.weights[own])
        strata.append(_Stratum(label, _mean_curve(result, regression, rows, own, grid), *steps))

    caption = (
        f"The fitted share beyond each value{'' if x is None else f', by {x}'}, averaged over the rows and with its "
        f"95% band. The dashed steps are {'Kaplan and Meier' if is_right_censored else 'Turnbull'}'s estimate, "
        f"which needs no model and believes every row.{left_out}"
    )
    if rows.known.entry is not None:
        caption += f" Both are for those who reach {grid[0]:g}."
    draw = partial(_draw_curves, grid, strata, design.parsed.left.value.name)
    return Plot([Panel(design.response, draw)], caption)


def _default_predictor(design: FittedFormula, table: pd.DataFrame) -> str | None:
    """The first predictor that has few values, or else the first of all."""
    few_valued = [name for name in design.plain_columns if table.loc[:, name].nunique() <= 4]
    return next(iter([*few_valued, *design.plain_columns]), None)


def _split(column: pd.Series, holds_labels: bool) -> tuple[dict[str, np.ndarray], str]:
    """The positions of each stratum's rows by its label, and a sentence if some levels are left out."""
    if not holds_labels and column.nunique() > _MAX_STRATA:
        values = plain_column(column).to_numpy(float)
        codes = np.searchsorted(np.quantile(values, [1 / 3, 2 / 3]), values)
        thirds = [np.flatnonzero(codes == code) for code in np.unique(codes)]
        return {f"{values[own].min():.4g} to {values[own].max():.4g}": own for own in thirds}, ""
    codes, levels = pd.factorize(column, sort=column.dtype != object)
    kept = np.sort(np.argsort(-np.bincount(codes), kind="stable")[:_MAX_STRATA])
    labels = [f"{level:.15g}" if isinstance(level, float) else str(level) for level in levels]
    members = {labels[code]: np.flatnonzero(codes == code) for code in kept}
    if len(kept) == len(levels):
        return members, ""
    return members, f" These are the {len(kept)} commonest of {len(levels):,} levels."


def _mean_curve(
    result: Result, regression: RegressionForecaster, rows: ObservedTimes, own: np.ndarray, grid: np.ndarray
) -> np.ndarray:
    """Draws of the mean of some rows' curves, among those who reach the first time of the grid."""
    own = own[np.argsort(rows.y[own], kind="stable")]
    cumulative = np.cumsum(rows.weights[own]) / rows.weights[own].sum()
    weights = rows.weights[own]
    if own.size > _MAX_ROWS:
        own = own[np.searchsorted(cumulative, (np.arange(_MAX_ROWS) + 0.5) / _MAX_ROWS)]
        weights = np.ones(_MAX_ROWS)
    kept = panels.even_positions(len(next(iter(result.draws.values()))), _MAX_DRAWS)
    draws = {name: values[kept] for name, values in result.draws.items()}
    with float64():
        curves = regression.survival(draws, rows.table.iloc[own], grid, seed=result.info["seed"])
        total = np.zeros((kept.size, grid.size))
        for weight, curve in zip(weights, curves.by_row, strict=True):
            total += weight * curve
    return total / (weights.sum() if rows.known.entry is None else total[:, :1])


def _draw_curves(grid: np.ndarray, strata: list[_Stratum], name: str, axes: "Axes") -> None:
    for stratum, colour in zip(strata, COLOURS, strict=False):
        lower, upper = np.quantile(stratum.fitted, [0.025, 0.975], axis=0)
        panels.shade(axes, grid, lower, upper, "", colour=colour)
        # The space keeps a name that starts with "_" in the legend.
        axes.plot(grid, stratum.fitted.mean(axis=0), color=colour, label=f" {as_label(stratum.label, 22)}")
        steps = np.append(grid[0], stratum.times), np.append(1, stratum.observed)
        axes.step(*steps, where="post", color=colour, linewidth=0.9, linestyle="--")
    axes.set(xlabel=as_label(name), ylabel="share beyond", ylim=(-0.02, 1.02))
    panels.legend_below(axes)
