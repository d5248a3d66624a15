"""Plot a regression or a Gaussian process against one predictor, with the others held at typical values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from postbayes._data.formulas import FittedFormula
from postbayes._data.tables import plain_column
from postbayes._engines.runtime.compiling import float64
from postbayes._errors import DataError, suggestion
from postbayes._models.prediction import RegressionForecaster
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.linear import effect_names
from postbayes._report import panels, ratings
from postbayes._report.panels import BLUE, COLOURS, Panel, Plot, as_label, jitter, scatter, shade
from postbayes._results import prediction
from postbayes._results.posterior import Posterior
from postbayes._results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_REGRESSION_GRID = 120
_PROCESS_GRID = 500
_MAX_LEVELS = 30
_MAX_PANELS = 6
_OTHERS_ARE_TYPICAL = " Other predictors are at their medians or commonest levels"
_ROWS_ARE_MOVED = " Each row is moved to those values, and keeps its residual."


def plot_regression(
    result: Result, regression: RegressionForecaster, x: str, table: pd.DataFrame, points: pd.DataFrame
) -> Plot:
    """The curve and its bands, and the rows moved to where they would lie with typical other predictors.

    `table` holds the fitted rows, and `points` what the fit expects of each.
    """
    design, family = regression.design, FAMILIES[regression.family]
    _require_predictor(design, x)
    axis, curve = _Axis.of(design, table, x), _RegressionCurve(result, regression, table, x)
    shown, left_out = panels.thin_points(points, result.rows.weights().index)
    shown = axis.keep_placed(shown)
    shown_rows, y = table.iloc[shown["row"]], shown["observed"].to_numpy()
    is_measured = not (family.has_levels or family.has_trials)

    caption = f"The fit against {x}."
    if len(design.columns) > 1:
        caption += _OTHERS_ARE_TYPICAL + (", and group effects are 0." if curve.is_pooled else ".")
    if len(design.columns) > 1 and is_measured:
        typical = curve.predict(shown_rows[x], "centre")["mean"].to_numpy()
        y = _move(y, shown["fitted"].to_numpy(), typical, family.support)
        caption += _ROWS_ARE_MOVED
    trials = design.build(shown_rows, response=True).known.trials if family.has_trials else None
    if trials is not None:
        y, y_label = y / np.maximum(trials, 1), "share of successes"
    elif family.is_binary and result.predicts != "decision":
        y_label = f"P({as_label(design.response, 20)} = {as_label(regression.levels[1], 14)})"
    else:
        y_label = as_label(design.response)
    if family.is_binary:
        y = jitter(y, 0.03)

    predicts_response = result.predicts == "response"
    centre = curve.predict(axis.values, "centre" if predicts_response else result.predicts)
    if family.is_ordinal:
        # The rows' own shares are comparable only if nothing else sets their probabilities.
        observed = axis.keep_placed(points) if len(design.columns) == 1 else None
        caption += f" The levels are stacked, the lowest at the bottom.{'' if observed is None else ratings.OF_SHARES}"
        draw, left_out = partial(_draw_ratings, axis, centre, observed, shown, design.response), ""
    elif family.has_levels and not family.is_binary:
        draw = partial(_draw_probabilities, axis, centre, shown, design.response)
    else:
        new_responses = curve.predict(axis.values, "response") if predicts_response and is_measured else None
        draw = partial(_draw_effect, axis, centre, new_responses, shown, y, y_label)
    return Plot([Panel(design.response, draw)], caption + left_out + axis.left_out)


def plot_process(result: Result, x: str | None) -> Plot:
    """A Gaussian process along the predictor `x`; by default along each of the first few."""
    posterior, design, table = Posterior(result), result.predictor.formula, _process_rows(result)
    assert design is not None
    if x is not None:
        _require_predictor(design, x)
    points = {
        "row": np.arange(len(table)),
        "observed": np.asarray(design.build(table, response=True).y, dtype=float),
        "fitted": posterior.predict(table, mean=True)["mean"].to_numpy(),
        "weight": result.rows.weights().to_numpy(),
    }
    thinned, left_out = panels.thin_points(pd.DataFrame(points), table.index)
    typical = _typical_row(design, table)

    def draw(name: str, axes: "Axes") -> None:
        axis = _Axis.of(design, table, name, grid_size=_PROCESS_GRID)
        grid, shown = _vary(typical, name, axis.values), axis.keep_placed(thinned)
        moved = posterior.predict(_vary(typical, name, table[name].iloc[shown["row"]]), mean=True)
        y = shown["observed"].to_numpy() + (moved["mean"].to_numpy() - shown["fitted"].to_numpy())
        centre, new_responses = posterior.predict(grid, mean=True), posterior.predict(grid)
        _draw_effect(axis, centre, new_responses, shown, y, as_label(design.response), axes)

    names = design.columns[:_MAX_PANELS] if x is None else (x,)
    curves = [Panel(design.response if len(names) == 1 else name, partial(draw, name)) for name in names]
    caption = f"The fit against {names[0] if len(names) == 1 else 'each predictor'}."
    if len(design.columns) > 1:
        caption += f"{_OTHERS_ARE_TYPICAL}.{_ROWS_ARE_MOVED}"
    if x is None and len(design.columns) > _MAX_PANELS:
        caption += f" These are the first {_MAX_PANELS} predictors."
    return Plot(curves, caption + left_out)


def _move(y: np.ndarray, fitted: np.ndarray, target: np.ndarray, support: tuple[float, float]) -> np.ndarray:
    """Move responses from their fitted values to a target. Each keeps its difference, ratio or odds ratio."""
    low, high = support
    if np.isinf(low):
        return y + target - fitted
    above = (y - low) * (target - low) / (fitted - low)
    if np.isinf(high):
        return low + above
    below = (high - y) * (high - target) / (high - fitted)
    return low + (high - low) * above / (above + below)


def _require_predictor(design: FittedFormula, x: str) -> None:
    if x not in design.columns:
        advice = suggestion(x, design.columns)
        raise DataError(f'x must be a column on the formula\'s right side, not "{x}". {advice}')


def _process_rows(result: Result) -> pd.DataFrame:
    if result.source.rows.data is None:
        raise DataError(
            "A plot of the fit needs the fitted rows, and this fit was loaded without them. "
            "Use load(path, data=rows), or save it with data=True."
        )
    table, _ = result.source.usable_rows()
    count = len(result.rows.weights())
    if len(table) != count:
        raise DataError(f"A plot of the fit needs the {count:,} rows that were fitted, not {len(table):,}.")
    return table


# Predictions for a typical row


class _RegressionCurve:
    """A regression's predictions for a typical row, as the predictor `x` varies.

    Attributes:
        is_pooled: Whether the group effects are set to 0, as they are unless `x` names the groups.
    """

    def __init__(self, result: Result, regression: RegressionForecaster, table: pd.DataFrame, x: str) -> None:
        self._result, self._regression, self._x = result, regression, x
        design, self._family = regression.design, FAMILIES[regression.family]
        kept = panels.even_positions(len(next(iter(result.draws.values()))), panels.MAX_DRAWS)
        self._draws = {name: draws[kept] for name, draws in result.draws.items()}
        self.is_pooled = bool(design.groups) and x in design.plain_columns
        if self.is_pooled:
            for term in design.groups:
                self._draws |= {name: np.zeros_like(self._draws[name]) for name in effect_names(term)}

        trials = design.build(table, response=True).known.trials if self._family.has_trials else None
        self._row = _typical_row(design, table, rest_from=0 if trials is None else int(trials.argmax()))
        if design.in_empty_cells(self._row).any():
            # The commonest levels never meet, so take the commonest that do.
            factors = [name for name in design.columns if design.holds_labels(name)] or list(design.columns)
            position = _commonest(table.groupby(factors, observed=True).ngroup())
            for name in factors:
                self._row[name] = table[name].iloc[[position]].array

    def predict(self, values: pd.Series, quantity: str) -> pd.DataFrame:
        """The mean and 95% interval at each value, or each category's probability; NaN in an empty cell."""
        new = _vary(self._row, self._x, values)
        is_known = ~self._regression.design.in_empty_cells(new)
        known = pd.concat([new.loc[is_known], self._row], ignore_index=True)  # So that there is always a row.
        table = self._predict_rows(known, quantity).iloc[:-1]
        return table.set_axis(new.index[is_known]).reindex(new.index)

    def _predict_rows(self, new: pd.DataFrame, quantity: str) -> pd.DataFrame:
        seed = self._result.info["seed"]
        with float64():
            forecast = self._regression.forecast(self._draws, new, response=False, seed=seed)
        if self._family.has_levels and not self._family.is_binary:
            return prediction.probability_table(forecast)
        if quantity == "response":
            table = self._result.draws_predictor.response_table(forecast, new, 0.95, seed)
        else:
            table = prediction.interval_table(forecast, quantity, 0.95, seed)
        trials = forecast.rows["known"].trials
        return table if trials is None else table.div(trials, axis=0)


def _typical_row(design: FittedFormula, table: pd.DataFrame, rest_from: int = 0) -> pd.DataFrame:
    """One row with each predictor at its median or commonest level, and other columns from the row `rest_from`."""
    row = table.iloc[[rest_from]].reset_index(drop=True)
    for name in design.columns:
        column = table.loc[:, name]
        if design.holds_labels(name):
            position = _commonest(column)
        else:
            position = np.argsort(plain_column(column).to_numpy(float))[len(column) // 2]
        row[name] = column.iloc[[position]].array
    return row


def _commonest(labels: pd.Series) -> int:
    """The first position of the commonest label."""
    codes, _ = pd.factorize(labels)
    return int(np.argmax(codes == np.bincount(codes).argmax()))


def _vary(row: pd.DataFrame, name: str, values: pd.Series) -> pd.DataFrame:
    """Copies of one row, with each of these values in one column."""
    rows = row.iloc[[0] * len(values)].reset_index(drop=True)
    rows[name] = values.array
    return rows


# Drawing


@dataclass(frozen=True)
class _Axis:
    """The horizontal axis of one predictor.

    Attributes:
        values: The predictor's values at which the curve is drawn.
        grid: Where those values lie on the axis.
        row_places: Where each fitted row lies; NaN if its level is left out.
        levels: The names of the levels, if the predictor holds labels.
        left_out: A sentence on the levels that are left out, if any are.
    """

    name: str
    values: pd.Series
    grid: np.ndarray
    row_places: np.ndarray
    levels: Sequence[str] = ()
    left_out: str = ""

    @classmethod
    def of(cls, design: FittedFormula, table: pd.DataFrame, name: str, grid_size: int | None = None) -> Self:
        """The axis that spans a column. Without a `grid_size`, a few distinct numbers are their own grid."""
        column = table.loc[:, name]
        if not design.holds_labels(name):
            numbers = plain_column(column).to_numpy(float)
            grid = np.unique(numbers)
            if grid_size or len(grid) > _MAX_LEVELS:
                grid = np.linspace(grid[0], grid[-1], grid_size or _REGRESSION_GRID)
            return cls(name, pd.Series(grid), grid, numbers)
        codes, levels = pd.factorize(column, sort=column.dtype != object)
        kept = np.sort(np.argsort(-np.bincount(codes), kind="stable")[:_MAX_LEVELS])
        places = np.full(len(levels), np.nan)
        places[kept] = np.arange(len(kept))
        names = [f"{level:.15g}" if isinstance(level, float) else str(level) for level in levels[kept]]
        left_out = ""
        if len(kept) < len(levels):
            left_out = f" These are the {len(kept)} commonest of {len(levels):,} levels."
        return cls(name, pd.Series(levels[kept]), places[kept], places[codes], names, left_out)

    def keep_placed(self, points: pd.DataFrame) -> pd.DataFrame:
        """The points that have a place on the axis."""
        return points.loc[~np.isnan(self.row_places[points["row"]])]

    def place(self, points: pd.DataFrame) -> np.ndarray:
        """Where to draw each point. Those of one level are spread a little."""
        places = self.row_places[points["row"]]
        return jitter(places, 0.18) if self.levels else places

    def label(self, axes: "Axes") -> None:
        """Name the axis, and its levels if it has any."""
        if self.levels:
            is_crowded = len(self.levels) * (max(map(len, self.levels)) + 1) > 40
            max_length, rotation = (14, 90) if is_crowded else (40, 0)
            labels = [as_label(level, max_length) for level in self.levels]
            axes.set_xticks(self.grid, labels, rotation=rotation)
        axes.set_xlabel(as_label(self.name))


def _draw_effect(
    axis: _Axis,
    centre: pd.DataFrame,
    new_responses: pd.DataFrame | None,
    points: pd.DataFrame,
    y: np.ndarray,
    y_label: str,
    axes: "Axes",
) -> None:
    """Draw the fit with its band, the band of new responses if there is one, and the points at heights `y`."""
    for band, label, alpha in [(new_responses, "95% prediction", 0.14), (centre, "95% for the fit", 0.35)]:
        if band is not None and axis.levels:
            heights = band["upper"] - band["lower"]
            axes.bar(axis.grid, heights, 0.6, band["lower"], color=BLUE, alpha=alpha, label=label)
            axes.use_sticky_edges = False
        elif band is not None:
            shade(axes, axis.grid, band["lower"], band["upper"], label, alpha)
    if axis.levels:
        axes.hlines(centre["mean"], axis.grid - 0.3, axis.grid + 0.3, color=BLUE, zorder=3)
    else:
        axes.plot(axis.grid, centre["mean"], color=BLUE, zorder=3)
    scatter(axes, axis.place(points), y, points)
    axes.set_ylabel(y_label)
    axis.label(axes)
    panels.legend_below(axes)


def _draw_probabilities(
    axis: _Axis, table: pd.DataFrame, points: pd.DataFrame, response: str, axes: "Axes"
) -> None:
    """Draw each category's probability, the likeliest in colour, above the discounted points."""
    likeliest = set(table.max().nlargest(len(COLOURS)).index)
    colours = iter(COLOURS)
    for level, probabilities in table.items():
        style: dict[str, Any] = {"color": "#d1d5db", "zorder": 1}
        if level in likeliest:  # The space keeps a name that starts with "_" in the legend.
            style = {"color": next(colours), "label": f" {as_label(level, 16)}"}
        axes.plot(axis.grid, probabilities, "o" if axis.levels else "-", **style)
    axes.set(ylim=(-0.08, 1.03), ylabel=f"probability of {as_label(response, 24)}")
    ratings.draw_discounted(axes, axis.place(points), points)
    axis.label(axes)
    panels.legend_below(axes)


def _draw_ratings(
    axis: _Axis,
    table: pd.DataFrame,
    observed: pd.DataFrame | None,
    shown: pd.DataFrame,
    response: str,
    axes: "Axes",
) -> None:
    """Stack an ordinal response's probabilities, with the shares among any `observed` points."""
    ratings.draw_stack(axes, axis.grid, table.to_numpy(), tuple(table), response, as_bars=bool(axis.levels))
    if observed is not None:
        x = axis.row_places[observed["row"]]
        bins = x.astype(int) if axis.levels else ratings.bin_rows(x, observed["copies"].to_numpy())
        ratings.draw_shares(axes, x, bins, observed, table.shape[1])
    ratings.draw_discounted(axes, axis.place(shown), shown)
    axis.label(axes)
    panels.legend_below(axes)
