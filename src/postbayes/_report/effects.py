"""A regression's fit against one predictor, with the others held at typical values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from postbayes._data.formulas import FittedFormula
from postbayes._data.tables import plain_column
from postbayes._engines.runtime.compiling import float64
from postbayes._errors import DataError, suggestion
from postbayes._models.prediction import RegressionForecaster
from postbayes._models.regression import linear
from postbayes._models.regression.families import FAMILIES
from postbayes._report import points, rows
from postbayes._report.panels import COLOURS, Panel, Plot, literal
from postbayes._results import prediction
from postbayes._results.posterior import Posterior
from postbayes.losses._base import DISCOUNTED

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID = 120
_MOST_LEVELS = 30


def chosen(regression: RegressionForecaster, x: str | None) -> str | None:
    """The predictor that was asked for, or else the only one that is not a grouping."""
    if x is None:
        plain = _ungrouped(regression)
        return plain[0] if len(plain) == 1 else None
    require_predictor(regression.design, x)
    return x


def require_predictor(design: FittedFormula, x: str) -> None:
    """Refuse a name that is not on the formula's right side."""
    if x not in design.columns:
        raise DataError(
            f'x must be a column on the formula\'s right side, not "{x}". {suggestion(x, design.columns)}'
        )


def effect(
    posterior: Posterior, regression: RegressionForecaster, x: str, shown: pd.DataFrame, thinning: str
) -> Plot:
    """The curve and its bands, and the rows moved to where they would lie with typical other predictors."""
    design, response = regression.design, FAMILIES[regression.family].response
    table = rows.values(posterior)
    axis = Axis.of(table.loc[:, x], holds_labels(design, x))
    shown = shown.loc[~np.isnan(axis.places[shown["row"]])]
    mine = table.iloc[shown["row"]]
    curves = _Curves(posterior, regression, table, x)

    y, caption = shown["observed"].to_numpy(), f"The fit against {x}."
    if len(design.columns) > 1:
        caption += " Other predictors are at their medians or commonest levels"
        caption += ", and group effects are 0." if curves.is_pooled else "."
        if response in ("real", "positive", "count"):
            typical, own = curves.at(mine[x], "centre")["mean"].to_numpy(), shown["fitted"].to_numpy()
            y = y + typical - own if response == "real" else y * typical / own
            caption += " Each row is moved to those values, and keeps its residual."
    if response == "successes":
        y = y / np.maximum(design.build(mine, response=True).trials, 1)  # pyright: ignore
    elif response == "binary":
        y = points.jittered(y, 0.03)

    predicts = posterior._result.predicts
    has_noise = predicts == "response" and response in ("real", "positive", "count")
    fitted = curves.at(axis.values, "centre" if predicts == "response" else predicts)
    noisy = curves.at(axis.values, "response") if has_noise else None
    at = axis.places[shown["row"]]
    at = points.jittered(at, 0.18) if axis.labels else at

    def draw(axes: "Axes") -> None:
        if response == "category":
            _probabilities(axes, axis, fitted, design.response)
            out = shown["weight"].to_numpy() < DISCOUNTED
            points.scatter(axes, at[out], np.full(out.sum(), -0.04), shown.loc[out])
        else:
            draw_curve(axes, axis, fitted, noisy)
            points.scatter(axes, at, y, shown)
            axes.set_ylabel(_y_label(regression, predicts))
        axis.label(axes, x)
        points.legend(axes)

    return Plot([Panel(design.response, draw)], caption + thinning + axis.left_out)


def band(axes: "Axes", x: np.ndarray, lower: object, upper: object, label: str, alpha: float = 0.14) -> None:
    """Shade between two curves."""
    lower, upper = np.asarray(lower), np.asarray(upper)
    axes.fill_between(x, lower, upper, color=COLOURS[0], alpha=alpha, linewidth=0, label=label)


@dataclass(frozen=True)
class Axis:
    """The values of a predictor at which the curve is drawn, where they lie, and where each row lies."""

    values: pd.Series
    grid: np.ndarray
    places: np.ndarray
    labels: Sequence[str] = ()
    left_out: str = ""

    @classmethod
    def of(cls, column: pd.Series, is_label: bool) -> "Axis":
        """The axis that spans this column."""
        if not is_label:
            numbers = plain_column(column).to_numpy(float)
            grid = np.unique(numbers)
            grid = grid if len(grid) <= _MOST_LEVELS else np.linspace(grid[0], grid[-1], _GRID)
            return cls(pd.Series(grid), grid, numbers)
        codes, levels = pd.factorize(column, sort=column.dtype != object)
        kept = np.sort(np.argsort(-np.bincount(codes), kind="stable")[:_MOST_LEVELS])
        places = np.full(len(levels), np.nan)
        places[kept] = np.arange(len(kept))
        labels = [f"{each:.15g}" if isinstance(each, float) else str(each) for each in levels[kept]]
        left_out = f" These are the {len(kept)} commonest of {len(levels):,} levels." * (
            len(kept) < len(levels)
        )
        return cls(pd.Series(levels[kept]), places[kept], places[codes], labels, left_out)

    def label(self, axes: "Axes", name: str) -> None:
        """Name the axis, and its levels if it has any."""
        if self.labels:
            is_crowded = len(self.labels) * (max(map(len, self.labels)) + 1) > 40
            labels = [literal(each, 14 if is_crowded else 40) for each in self.labels]
            axes.set_xticks(self.grid, labels, rotation=90 * is_crowded)
        axes.set_xlabel(literal(name))


class _Curves:
    """Predictions for a typical row, as one predictor varies."""

    def __init__(
        self, posterior: Posterior, regression: RegressionForecaster, table: pd.DataFrame, x: str
    ) -> None:
        self._regression, self._x, self._seed = regression, x, posterior._result.info["seed"]
        self._posterior, design = posterior, regression.design
        self._draws = {
            name: each[rows.evenly(len(each), rows.DRAWS)] for name, each in posterior.draws.items()
        }
        self.is_pooled = bool(design.groups) and x in _ungrouped(regression)
        for term in design.groups if self.is_pooled else ():
            self._draws |= {name: np.zeros_like(self._draws[name]) for name in linear.effect_names(term)}
        trials = design.build(table, response=True).trials if regression.family == "binomial" else None
        self._row = table.iloc[[0 if trials is None else int(trials.argmax())]].reset_index(drop=True)
        for name in design.columns:
            self._row[name] = (
                table[name].iloc[[typical_row(table.loc[:, name], holds_labels(design, name))]].array
            )
        if design.in_empty_cells(self._row).any():
            # The commonest levels never meet, so take the commonest that do.
            labels = [name for name in design.columns if holds_labels(design, name)] or list(design.columns)
            combinations = table.groupby(labels, observed=True).ngroup()
            for name in labels:
                self._row[name] = table[name].iloc[[typical_row(combinations, True)]].array

    def at(self, values: pd.Series, quantity: str) -> pd.DataFrame:
        """The mean and 95% interval at each value, or each category's probability; NaN in an empty cell."""
        new = self._row.iloc[[0] * len(values)].reset_index(drop=True)
        new[self._x] = values.array
        is_known = ~self._regression.design.in_empty_cells(new)
        known = pd.concat([new.loc[is_known], self._row], ignore_index=True)  # So that there is always a row.
        table = self._predicted(known, quantity).iloc[:-1]
        return table.set_axis(new.index[is_known]).reindex(new.index)

    def _predicted(self, new: pd.DataFrame, quantity: str) -> pd.DataFrame:
        with float64():
            forecast = self._regression.forecast(self._draws, new, response=False, seed=self._seed)
        if self._regression.family == "categorical":
            return prediction.probability_table(forecast)
        if quantity == "response":
            table = self._posterior._result.draws_predictor.response_table(forecast, new, 0.95, self._seed)
        else:
            table = prediction.interval_table(forecast, quantity, 0.95, self._seed)
        return table if forecast.rows["trials"] is None else table.div(forecast.rows["trials"], axis=0)


def typical_row(column: pd.Series, is_label: bool) -> int:
    """The position of the commonest label, or of the median."""
    if is_label:
        codes = pd.factorize(column)[0]
        return int(np.argmax(codes == np.bincount(codes).argmax()))
    return int(np.argsort(plain_column(column).to_numpy(float))[len(column) // 2])


def holds_labels(design: FittedFormula, name: str) -> bool:
    """Whether the formula treats this column as labels."""
    return design._memory.kinds[name] != "number" or name in design._expansion.label_names


def _ungrouped(regression: RegressionForecaster) -> list[str]:
    groups = regression.design._expansion.right.groups
    grouping = {node.value for group in groups for part in group.factor for node in part.walk()}
    return [name for name in regression.design.columns if name not in grouping]


def _y_label(regression: RegressionForecaster, predicts: str) -> str:
    response = regression.design.response
    if regression.family == "bernoulli" and predicts != "decision":
        return f"P({literal(response, 20)} = {literal(regression.levels[1], 14)})"
    return "share of successes" if regression.family == "binomial" else literal(response)


def draw_curve(axes: "Axes", axis: Axis, fitted: pd.DataFrame, noisy: pd.DataFrame | None) -> None:
    """The fit with its band, and the band of new responses if there is one."""
    for table, label, alpha in [(noisy, "95% prediction", 0.14), (fitted, "95% for the fit", 0.35)]:
        if table is not None and axis.labels:
            style = {"color": COLOURS[0], "alpha": alpha, "label": label}
            axes.bar(axis.grid, table["upper"] - table["lower"], 0.6, table["lower"], **style)
            axes.use_sticky_edges = False
        elif table is not None:
            band(axes, axis.grid, table["lower"], table["upper"], label, alpha)
    if axis.labels:
        axes.hlines(fitted["mean"], axis.grid - 0.3, axis.grid + 0.3, color=COLOURS[0], zorder=3)
    else:
        axes.plot(axis.grid, fitted["mean"], color=COLOURS[0], zorder=3)


def _probabilities(axes: "Axes", axis: Axis, table: pd.DataFrame, response: str) -> None:
    likeliest = set(table.max().nlargest(len(COLOURS)).index)
    colours = iter(COLOURS)
    for level, chances in table.items():
        style: dict[str, Any] = {"color": "#d1d5db", "zorder": 1}
        if level in likeliest:  # The space keeps a name that starts with "_" in the legend.
            style = {"color": next(colours), "label": f" {literal(level, 16)}"}
        axes.plot(axis.grid, chances, "o" if axis.labels else "-", **style)
    axes.set(ylim=(-0.08, 1.03), ylabel=f"probability of {literal(response, 24)}")
