"""Plot a martingale posterior's distribution, or its regression curve, with bands."""

import math
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import numpy as np
import pandas as pd

from postbayes._engines.runtime.compiling import float64
from postbayes._errors import DataError, Error, ModelError, suggestion
from postbayes._models.prediction import Predictor
from postbayes._report.panels import BLUE, COLOURS, GREY, Panel, Plot, as_label, jitter, legend_below, shade
from postbayes._results.result import Result
from postbayes._updates.martingale.copula_draws import CopulaJoint
from postbayes._updates.martingale.distributions import MartingalePredictor

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_DRAWS = 1000
_MAX_PANELS = 3
_MAX_ROWS = 2000
_MESH_SIZE = 50
_PANEL_SIZE = (3.6, 2.8)
_QUANTILE_LEVELS = np.array([0.1, 0.5, 0.9])
_BANDS = "The line is the posterior mean, and the bands hold 50% and 95% of the draws at each point."


class _Observed(NamedTuple):
    table: pd.DataFrame
    y: np.ndarray


def draws_distributions(predictor: Predictor) -> TypeGuard[MartingalePredictor]:
    """Whether a fit's draws are of the data's distribution."""
    return predictor.plot in ("distribution", "joint density", "quantile regression")


def _has_joint_density(predictor: Predictor) -> TypeGuard[CopulaJoint]:
    return predictor.plot == "joint density"


def plot_distribution(result: Result, predictor: MartingalePredictor, x: str | None) -> Plot:
    """The density, the cdf and the quantile function; or for a regression, the response against predictors."""
    predictor = predictor.first(_MAX_DRAWS)
    with float64():
        if predictor.columns.spans:
            return _plot_regression(predictor, x, _observations(result, predictor))
        if x is not None:
            raise ModelError("x names a formula's predictor, and this fit has none.")
        name, *others = predictor.columns.names
        if others:
            return _plot_columns(predictor)
        kinds = ["density", "cdf", "quantile"] if predictor.has_density else ["cdf", "quantile"]
        observed = _observations(result, predictor)
        curves = {kind: predictor.curve(kind, None, None) for kind in kinds}
    panels = [Panel(kind, partial(_draw_curve, curves[kind], kind, name, observed)) for kind in kinds]
    return Plot(panels, _BANDS, _PANEL_SIZE)


def _observations(result: Result, predictor: MartingalePredictor) -> _Observed | None:
    """Some of the fitted rows and their responses, if they are at hand."""
    data = result.source.rows.data
    if data is None:
        return None
    table = data.loc[data.index.isin(result.rows.weights().index)].dropna()
    table = table.iloc[:: math.ceil(len(table) / _MAX_ROWS) or 1]
    try:
        return _Observed(table, predictor.columns.read(table, response=True)[0][:, 0])
    except Error:  # Labels that repeat can bring in rows that took no part.
        return None


def _plot_columns(predictor: MartingalePredictor) -> Plot:
    """The cdfs of the first few columns, after the joint density of the first two if there is one."""
    names = predictor.columns.names

    def cdf_panels(margins: MartingalePredictor, count: int) -> list[Panel]:
        cdfs = {name: margins.curve("cdf", {name: None}, None) for name in names[:count]}
        return [Panel(name, partial(_draw_curve, draws, "cdf", name, None)) for name, draws in cdfs.items()]

    if not _has_joint_density(predictor):
        return Plot(cdf_panels(predictor, _MAX_PANELS), _BANDS, _PANEL_SIZE)
    mesh = predictor.mesh(_MESH_SIZE, leading=True)
    density = np.exp(predictor.evaluate(mesh)[1])

    def draw_contours(axes: "Axes") -> None:
        x, y, z = (values.reshape(_MESH_SIZE, _MESH_SIZE) for values in (*mesh.T, density))
        axes.contourf(x, y, z, levels=8, cmap="Blues")
        axes.set(xlabel=as_label(names[0]), ylabel=as_label(names[1]))

    panels = [Panel("mean density", draw_contours), *cdf_panels(predictor.cloud.first(_MAX_DRAWS), 2)]
    caption = f"The posterior mean of the first two columns' joint density, and their cdfs. {_BANDS}"
    return Plot(panels, caption, _PANEL_SIZE)


def _plot_regression(predictor: MartingalePredictor, x: str | None, observed: _Observed | None) -> Plot:
    spans, typical, response = predictor.columns.spans, predictor.columns.typical, predictor.columns.names[0]
    assert spans is not None
    assert typical is not None
    if x is not None and x not in spans:
        raise DataError(f'x must name a predictor, not "{x}". {suggestion(x, spans)}')
    panels = []
    for name in list(spans)[:_MAX_PANELS] if x is None else [x]:
        new = typical.iloc[[0] * len(spans[name])].reset_index(drop=True).assign(**{name: spans[name]})
        bands = _regression_bands(predictor, new)
        panels.append(Panel(name, partial(_draw_regression, spans[name], bands, observed, name, response)))
    caption = "Each line has a band that holds 95% of its draws at each point."
    if len(spans) > 1:
        caption += " The other predictors are at their middle values, which the rows are not."
    return Plot(panels, caption)


def _regression_bands(predictor: MartingalePredictor, new: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """By label, the `lower` and `upper` ends of a band at new rows. All but that of new responses have a `mean`."""
    if predictor.plot == "quantile regression":
        x = predictor.columns.read(new, response=False)[1]
        draws = np.array([predictor.read(row, lambda laws, _: laws.quantile(_QUANTILE_LEVELS)) for row in x])
        bands = {}
        for j, level in enumerate(_QUANTILE_LEVELS):
            mean, (lower, upper) = draws[..., j].mean(axis=1), np.quantile(draws[..., j], [0.025, 0.975], 1)
            bands[f"{level:g} quantile"] = pd.DataFrame({"mean": mean, "lower": lower, "upper": upper})
        return bands
    means = predictor.predict(new, 0.95, mean=True, seed=0)
    if predictor.columns.levels:
        return {f"probability of {as_label(predictor.columns.levels[1], 20)}": means}
    responses = predictor.predict(new, 0.95, mean=False, seed=0)
    return {"95% prediction": responses.drop(columns="mean"), "mean": means}


def _draw_curve(draws: pd.DataFrame, kind: str, name: str, observed: _Observed | None, axes: "Axes") -> None:
    grid = draws.columns.to_numpy()
    for prob, alpha in [(0.95, 0.14), (0.5, 0.22)]:
        lower, upper = np.quantile(draws, [0.5 - prob / 2, 0.5 + prob / 2], axis=0)
        shade(axes, grid, lower, upper, f"{prob:.0%}", alpha)
    axes.plot(grid, draws.mean(), color=BLUE, linewidth=1.3)
    if kind == "quantile":
        axes.set(xlabel="level", ylabel=as_label(name))
        return
    if observed is not None:
        rug = observed.y[(grid[0] <= observed.y) & (observed.y <= grid[-1])]
        heights = np.full(len(rug), 0.02)
        axes.plot(rug, heights, "|", color=GREY, alpha=0.6, transform=axes.get_xaxis_transform())
    axes.set(xlabel=as_label(name))


def _draw_regression(
    span: pd.Series,
    bands: dict[str, pd.DataFrame],
    observed: _Observed | None,
    name: str,
    response: str,
    axes: "Axes",
) -> None:
    is_number = span.dtype.kind in "iuf"
    grid, marks = (span.to_numpy(float), "-") if is_number else (np.arange(len(span)), "_")
    colours = iter(COLOURS)
    for label, band in bands.items():
        colour, alpha, band_label = (next(colours), 0.25, "") if "mean" in band else (BLUE, 0.1, label)
        lower, upper = band["lower"], band["upper"]
        if is_number:
            shade(axes, grid, lower, upper, band_label, alpha, colour)
        else:
            axes.vlines(grid, lower, upper, color=colour, alpha=alpha, linewidth=12, label=band_label)
        if "mean" in band:
            axes.plot(grid, band["mean"], marks, color=colour, label=label, markersize=12, zorder=3)
    if observed is not None:
        if is_number:
            x, y = observed.table[name].to_numpy(float), observed.y
        else:
            codes = pd.Index(span).get_indexer(observed.table.loc[:, name])
            x, y = jitter(codes, 0.2)[codes >= 0], observed.y[codes >= 0]
        axes.plot(x, y, ".", color=GREY, alpha=0.5, markersize=4)
    if not is_number:
        axes.set_xticks(grid, [as_label(level, 12) for level in span])
    axes.set(xlabel=as_label(name), ylabel=as_label(response))
    legend_below(axes)
