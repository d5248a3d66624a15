"""Plot any fit with its band and its discounted rows. A model with parameters is drawn from its fitted values."""

from functools import partial
from typing import TYPE_CHECKING

import equinox as eqx
import numpy as np
import pandas as pd

from postbayes._engines.runtime.compiling import TRACING, float64
from postbayes._errors import DataError, ModelError, suggestion
from postbayes._models.prediction import Forecast
from postbayes._models.problem import Problem
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.linear import Linear
from postbayes._report import effects, panels, predictives, ratings
from postbayes._report.panels import BLUE, Panel, Plot, as_label, jitter, legend_below, scatter, shade
from postbayes._results import noise, prediction
from postbayes._results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_SITES = 6
_MAX_SMOOTHS = 8
_MAX_CATEGORIES = 20
_CAPTIONS = {
    "number": "Each row's observed value against the value that the model fits to it.",
    "binary": "Each row's outcome against its fitted value, and the observed share among rows fitted alike.",
    "category": "The probability that the model gives to each row's own category.",
    "data": "Each row's observed value, and the value that the model fits to it.",
}


def plot_fit(result: Result, x: str | None = None) -> Plot:
    """The rows against the predictor `x`; by default against the only one, or else against the fitted values."""
    predictor, regression = result.predictor, result.regression
    if predictor.plot is None:
        raise ModelError("This fit has only the draws of its statistics, so there is no fit to plot.")
    if predictor.plot == "process":
        return effects.plot_process(result, x)
    if predictives.draws_distributions(predictor):
        return predictives.plot_distribution(result, predictor, x)

    kind, points = fitted_points(result)
    if regression and x is None and len(regression.design.plain_columns) == 1:
        (x,) = regression.design.plain_columns
    if regression and x is not None:
        return effects.plot_regression(result, regression, x, row_values(result), points)
    if regression and _is_ordinal(result):
        shown, name = panels.thin_points(points, result.rows.weights().index)[0], regression.design.response
        draw = partial(ratings.draw_by_fitted, points, shown, regression.levels, name)
        return Plot([Panel(name, draw)], ratings.CAPTION + ratings.OF_SHARES)
    return _plot_sites(result, kind, points, x)


def smoothed_columns(result: Result) -> list[str]:
    """The first few columns that a formula smooths, unless the default plot of its fit is against its only one."""
    if result.regression is None or len(result.regression.design.plain_columns) == 1:
        return []
    design = result.regression.design
    read = [node.value for term in design.smooths for node in term.argument.walk() if node.kind == "name"]
    return [name for name in dict.fromkeys(read) if name in design.columns][:_MAX_SMOOTHS]


def fitted_points(result: Result) -> tuple[str, pd.DataFrame]:
    """Whether the response is a `number`, `binary` or a `category`, and a point for each observed number.

    The columns are `site`, `row` (a position in `.weights`), `weight`, `observed` and `fitted`, which for a
    category is the probability of the one observed. `lower` and `upper` hold 95% prediction intervals, where
    there are any. A censored response also has the `censoring` of `Known`.
    An ordinal response also has each level's probability, under its number, and the rows' `copies`.
    """
    fitted = result.rows.fitted("A plot of the fit")
    problem = fitted.task.problem
    observed = np.concatenate([np.zeros(0), *map(np.ravel, problem.y)])
    if problem.is_partial:
        raise ModelError('Family "cox" gives no fitted time for each row to plot. Use plot("survival").')
    if not problem.has_density:
        raise ModelError("The model has no likelihood, so there is no fitted value for each row to plot.")
    if not observed.size or len(observed) < len(problem.index):
        raise ModelError("The model gives no distribution for its rows, so there is no fit to plot.")
    max_draws = int(np.clip(4e6 // len(observed), 40, panels.MAX_DRAWS))
    theta = fitted.reported[panels.even_positions(len(fitted.theta), max_draws)]
    with float64(), TRACING:
        sites = eqx.filter_eval_shape(problem.model, theta[0]).sites
        rows_by_site = [int(np.prod(site.shape)) for site in sites]
    if sum(rows_by_site) != len(problem.index):
        raise ModelError("The loss does not score the model's own rows, so there is no fit to plot.")

    all_rows = prediction.AllRows(problem.model)
    forecast = Forecast(all_rows, theta, np.zeros(1), problem.index, pd.RangeIndex(len(observed)))
    kind = prediction.response_kind(forecast)
    if kind == "category":
        probabilities = prediction.probability_table(forecast).to_numpy()
        points = pd.DataFrame({"fitted": probabilities[np.arange(len(observed)), observed.astype(int)]})
        if _is_ordinal(result):
            points = points.join(pd.DataFrame(probabilities)).assign(copies=problem.units.loss_weights)
    else:
        points = _fitted_intervals(result, problem, forecast, kind)

    # A row holds several numbers if its site is a vector. Masked rows have no place in `.weights`.
    numbers_in_row = [np.size(y) // count for y, count in zip(problem.y, rows_by_site, strict=True)]
    site_of_row = np.repeat(np.arange(len(rows_by_site)), rows_by_site)
    row = np.repeat(np.arange(len(site_of_row)), np.repeat(numbers_in_row, rows_by_site))
    is_present = problem.frequency > 0
    points = points.assign(observed=observed, site=site_of_row[row], row=np.cumsum(is_present)[row] - 1)
    linear = Linear.of(problem.model)
    if linear is not None and linear.known.censoring is not None:
        points["censoring"] = np.asarray(linear.known.censoring)
    points["weight"] = result.rows.weights().to_numpy()[points["row"]]
    return kind, points.loc[is_present[row]].reset_index(drop=True)


def _is_ordinal(result: Result) -> bool:
    return result.regression is not None and FAMILIES[result.regression.family].is_ordinal


def row_values(result: Result) -> pd.DataFrame:
    """The data that the model read, with a line for each entry of `.weights`."""
    problem = result.rows.fitted("Showing the rows").task.problem
    if problem.regression is not None:
        return problem.data.table.set_axis(problem.index)
    columns = {
        str(name): np.asarray(array)
        for name, array in problem.data.arrays().items()
        if getattr(array, "shape", None) == (len(problem.index),)
    }
    return pd.DataFrame(columns, problem.index).loc[problem.frequency > 0]


def _fitted_intervals(result: Result, problem: Problem, forecast: Forecast, kind: str) -> pd.DataFrame:
    """The `fitted` values, with the `lower` and `upper` ends for a new response if the fit predicts one."""
    quantity = "centre" if kind == "binary" and result.predicts == "response" else result.predicts
    seed, learnt = result.info["seed"], result.rows.learnt_noise()
    if learnt is None:
        table = prediction.interval_table(forecast, quantity, 0.95, seed)
    else:
        table = noise.interval_table(learnt, noise.fitted_spread_variables(problem), forecast, 0.95, seed)
    table = table.rename(columns={"mean": "fitted"})
    return table.drop(columns=["sd"] if quantity == "response" else ["sd", "lower", "upper"])


def _plot_sites(result: Result, kind: str, points: pd.DataFrame, x: str | None) -> Plot:
    """A panel for each observed site, against the data named `x` or else against the fitted values."""
    regression = result.regression
    names = [regression.design.response] if regression else list(result.info.get("observed_sites", ["y"]))
    site_panels, caption = [], _CAPTIONS[kind if x is None else "data"]
    for site, name in enumerate(names[:_MAX_SITES]):
        site_points = points.loc[points["site"] == site]
        shown, left_out = panels.thin_points(site_points, result.rows.weights().index)
        caption += left_out
        if x is not None:
            draw = partial(_draw_against_data, shown, _numeric_column(result, x)[shown["row"]], x, name)
        elif kind == "category":
            draw = partial(_draw_categories, shown, regression.levels if regression else (), name)
        elif kind == "binary":
            outcome = f"{name} is {regression.levels[1]}" if regression else name
            draw = partial(_draw_binary, shown, site_points, outcome, result.predicts == "decision")
        else:
            draw = partial(_draw_against_fitted, shown, name)
        site_panels.append(Panel(name, draw))
    if len(names) > _MAX_SITES:
        caption += f" These are the first {_MAX_SITES} sites."
    return Plot(site_panels, caption)


def _numeric_column(result: Result, x: str) -> np.ndarray:
    numbers = row_values(result).select_dtypes(["number", "bool"])
    if x not in numbers:
        raise DataError(f'x must name data with one number a row, not "{x}". {suggestion(x, numbers)}')
    return numbers[x].to_numpy(float)


def _draw_against_fitted(shown: pd.DataFrame, name: str, axes: "Axes") -> None:
    believed = shown.loc[shown["weight"] >= shown["weight"].median() / 5].sort_values("fitted")
    line = believed["fitted"].to_numpy()
    if np.ptp(line) <= 1e-9 * np.abs(line).max():  # With no predictor, every row has the same fit.
        _draw_against_data(shown, shown["row"].to_numpy(float), "position of the row", name, axes)
        return
    if "lower" in shown:
        margins = believed[["lower", "upper"]].sub(line, axis=0)
        window = max(1, len(line) // 40)
        below, above = margins.rolling(window, center=True, min_periods=1).median().to_numpy().T
        shade(axes, line, np.maximum(line + below, believed["lower"].min()), line + above, "95% prediction")
    axes.plot(line[[0, -1]], line[[0, -1]], color=BLUE, label="fit", zorder=3)
    scatter(axes, shown["fitted"].to_numpy(), shown["observed"].to_numpy(), shown)
    axes.set(xlabel=f"fitted {as_label(name)}", ylabel=f"observed {as_label(name, 30)}")
    legend_below(axes)


def _draw_against_data(shown: pd.DataFrame, x: np.ndarray, x_name: str, name: str, axes: "Axes") -> None:
    ordered, ordered_x = shown.iloc[np.argsort(x)], np.sort(x)
    fitted = ordered["fitted"].to_numpy()
    # If the fit depends on more than x it jumps about, and joining the rows would draw a scribble.
    steps = np.diff(fitted)
    is_curve = np.abs(steps).sum() <= 6 * np.ptp(fitted) and not steps[np.diff(ordered_x) == 0].any()
    if "lower" in shown and is_curve:
        shade(axes, ordered_x, ordered["lower"], ordered["upper"], "95% prediction")
    elif "lower" in shown:
        style = {"color": BLUE, "alpha": 0.2, "linewidth": 1.5, "label": "95% prediction"}
        axes.vlines(x, shown["lower"], shown["upper"], **style)
    axes.plot(ordered_x, fitted, "-" if is_curve else "_", color=BLUE, label="fit", zorder=3)
    scatter(axes, x, shown["observed"].to_numpy(), shown)
    axes.set(xlabel=as_label(x_name), ylabel=as_label(name))
    legend_below(axes)


def _draw_binary(shown: pd.DataFrame, points: pd.DataFrame, name: str, is_score: bool, axes: "Axes") -> None:
    """Draw a calibration plot: among all the points that are fitted alike, the share that are 1."""
    ordered = points.sort_values("fitted")[["fitted", "observed"]].to_numpy()
    bins = np.array_split(ordered, int(np.clip(len(ordered) // 20, 1, 12)))
    fitted, share = np.array([rows.mean(axis=0) for rows in bins]).T
    if not is_score:
        axes.plot([0, 1], [0, 1], color=BLUE, label="fit", zorder=3)
    axes.plot(fitted, share, "o", color=panels.COLOURS[1], label="observed share")
    scatter(axes, shown["fitted"].to_numpy(), jitter(shown["observed"].to_numpy(), 0.03), shown)
    axes.set(xlabel="fitted score" if is_score else "fitted probability", ylabel=as_label(name))
    legend_below(axes)


def _draw_categories(shown: pd.DataFrame, levels: tuple[str, ...], name: str, axes: "Axes") -> None:
    codes = shown["observed"].to_numpy()
    scatter(axes, shown["fitted"].to_numpy(), jitter(codes, 0.25), shown)
    ticks = panels.even_positions(len(levels) or int(codes.max()) + 1, _MAX_CATEGORIES)
    axes.set_yticks(ticks, [as_label(levels[tick] if levels else tick, 16) for tick in ticks])
    axes.set(xlim=(-0.03, 1.03), xlabel="fitted probability", ylabel=f"observed {as_label(name, 30)}")
    legend_below(axes)
