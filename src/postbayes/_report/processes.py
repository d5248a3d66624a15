"""A Gaussian process against each of its predictors, with its bands and its discounted rows."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from postbayes._errors import DataError
from postbayes._report import effects, points
from postbayes._report.panels import Panel, Plot, literal
from postbayes._results.posterior import Posterior

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID = 500
_MOST_PANELS = 6


def fit(posterior: Posterior, x: str | None = None) -> Plot:
    """The curve along the predictor `x`; by default along each of the first few."""
    design, table = posterior._result.predictor.formula, _fitted_rows(posterior)
    assert design is not None
    if x is not None:
        effects.require_predictor(design, x)
    rows = {
        "observed": np.asarray(design.build(table, response=True).y, dtype=float),
        "fitted": posterior.predict(table, mean=True)["mean"].to_numpy(),
        "weight": posterior.weights.to_numpy(),
    }
    shown, thinning = points.thinned(pd.DataFrame(rows))
    shown = shown.assign(label=[str(each) for each in table.index.take(shown.index.to_numpy())])
    is_label = {name: effects.holds_labels(design, name) for name in design.columns}
    typical = {
        name: table[name].iloc[[effects.typical_row(table.loc[:, name], is_label[name])]].array
        for name in design.columns
    }

    names = design.columns[:_MOST_PANELS] if x is None else (x,)
    panels = [
        Panel(
            design.response if len(names) == 1 else name,
            partial(
                _draw,
                posterior,
                design.response,
                pd.DataFrame(typical),
                table.loc[:, name],
                is_label[name],
                shown,
            ),
        )
        for name in names
    ]
    caption = f"The fit against {names[0] if len(names) == 1 else 'each predictor'}."
    if len(design.columns) > 1:
        caption += " Other predictors are at their medians or commonest levels."
        caption += " Each row is moved to those values, and keeps its residual."
    caption += f" These are the first {_MOST_PANELS} predictors." * (
        x is None and len(names) < len(design.columns)
    )
    return Plot(panels, caption + thinning)


def _fitted_rows(posterior: Posterior) -> pd.DataFrame:
    source = posterior._result.source
    if source.rows.data is None:
        raise DataError(
            "A plot of the fit needs the fitted rows, and this fit was loaded without them. "
            "Use load(path, data=rows), or save it with data=True."
        )
    table = source.usable_rows()[0]
    if len(table) != len(posterior.weights):
        raise DataError(
            f"A plot of the fit needs the {len(posterior.weights):,} rows that were fitted, not {len(table):,}."
        )
    return table


def _draw(
    posterior: Posterior,
    response: str,
    typical: pd.DataFrame,
    column: pd.Series,
    is_label: bool,
    shown: pd.DataFrame,
    axes: "Axes",
) -> None:
    def predicted(values: pd.Series, *, mean: bool) -> pd.DataFrame:
        new = typical.iloc[[0] * len(values)].reset_index(drop=True)
        new[column.name] = values.array
        return posterior.predict(new, mean=mean)

    axis = effects.Axis.of(column, is_label)
    if not is_label:
        grid = np.linspace(axis.grid[0], axis.grid[-1], _GRID)
        axis = effects.Axis(pd.Series(grid), grid, axis.places)
    effects.draw_curve(axes, axis, predicted(axis.values, mean=True), predicted(axis.values, mean=False))
    shown = shown.loc[~np.isnan(axis.places[shown.index])]
    moved = predicted(column.iloc[shown.index], mean=True)["mean"].to_numpy() - shown["fitted"].to_numpy()
    at = axis.places[shown.index]
    points.scatter(
        axes, points.jittered(at, 0.18) if is_label else at, shown["observed"].to_numpy() + moved, shown
    )
    axes.set_ylabel(literal(response))
    axis.label(axes, str(column.name))
    points.legend(axes)
