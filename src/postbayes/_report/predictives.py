"""A martingale posterior's distribution, or its regression curve, with bands."""

from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from postbayes._engines.runtime.compiling import float64
from postbayes._errors import DataError, Error, ModelError, suggestion
from postbayes._report import effects, points
from postbayes._report.panels import COLOURS, GREY, Panel, Plot, literal
from postbayes._results.posterior import Posterior
from postbayes._updates.martingale.answers import Answers
from postbayes._updates.martingale.copula.joint import CopulaJoint

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DRAWS = 1000
_MOST_PANELS = 3
_MOST_ROWS = 2000
_MESH = 50
_LEVELS = np.array([0.1, 0.5, 0.9])
_BANDS = "The line is the posterior mean, and the bands hold 50% and 95% of the draws at each point."


def fit(posterior: Posterior, x: str | None = None) -> Plot:
    """The density, the cdf and the quantile function; or for a regression, the response against predictors."""
    answers = cast(Answers, posterior._result.predictor)
    answers, columns = answers.first(_DRAWS), answers.columns
    with float64():
        if columns.spans:
            return _regression(answers, x, _fitted_rows(posterior, answers))
        if x is not None:
            raise ModelError("x names a formula's predictor, and this fit has none.")
        name, *others = columns.names
        if others:
            return _several(answers)
        kinds = ("density",) * answers.has_density + ("cdf", "quantile")
        rows = _fitted_rows(posterior, answers)
        observed = None if rows is None else rows[1]
        panels = [
            Panel(kind, partial(_curve, answers.curve(kind, None, None), kind, name, observed))
            for kind in kinds
        ]
    return Plot(panels, _BANDS, (3.6, 2.8))


def _fitted_rows(posterior: Posterior, answers: Answers) -> tuple[pd.DataFrame, np.ndarray] | None:
    """Some of the rows and their responses, if they are at hand."""
    data, columns = posterior._result.source.rows.data, answers.columns
    if data is None:
        return None
    table = data.loc[data.index.isin(posterior.weights.index)].dropna()
    table = table.iloc[:: -(-len(table) // _MOST_ROWS) or 1]
    try:
        return table, columns.read(table, response=True)[0][:, 0]
    except Error:  # Labels that repeat can bring in rows that took no part.
        return None


def _several(answers: Answers) -> Plot:
    names = answers.columns.names
    joint = cast(CopulaJoint, answers) if answers.plot == "joint density" else None
    margins = answers if joint is None else joint.cloud.first(_DRAWS)
    panels = [
        Panel(name, partial(_curve, margins.curve("cdf", {name: None}, None), "cdf", name, None))
        for name in names[:_MOST_PANELS]
    ]
    if joint is None:
        return Plot(panels, _BANDS, (3.6, 2.8))
    mesh = joint.mesh(_MESH, leading=True)
    contours = Panel("mean density", partial(_contours, mesh, np.exp(joint.evaluate(mesh)[1]), names))
    caption = f"The posterior mean of the first two columns' joint density, and their cdfs. {_BANDS}"
    return Plot([contours, *panels[:2]], caption, (3.6, 2.8))


def _regression(answers: Answers, x: str | None, rows: tuple[pd.DataFrame, np.ndarray] | None) -> Plot:
    columns = answers.columns
    assert columns.spans is not None
    assert columns.typical is not None
    if x is not None and x not in columns.spans:
        raise DataError(f'x must name a predictor, not "{x}". {suggestion(x, columns.spans)}')
    panels = []
    for name in [x] if x is not None else list(columns.spans)[:_MOST_PANELS]:
        span = columns.spans[name]
        new = columns.typical.iloc[[0] * len(span)].reset_index(drop=True).assign(**{name: span})
        observed = None if rows is None else (rows[0][name], rows[1])
        panels.append(
            Panel(name, partial(_against, span, _lines(answers, new), observed, name, columns.names[0]))
        )
    others = " The other predictors are at their middle values, which the rows are not." * (
        len(columns.spans) > 1
    )
    return Plot(panels, f"Each line has a band that holds 95% of its draws at each point.{others}")


def _lines(answers: Answers, new: pd.DataFrame) -> dict[str, np.ndarray]:
    """For each label, the line and the two ends of its band. Without the line, it is a band of new responses."""
    if answers.plot == "quantile regression":
        x = answers.columns.read(new, response=False)[1]
        draws = np.array([answers.read(each, lambda laws, _: laws.quantile(_LEVELS)) for each in x])
        lines = np.stack([draws.mean(axis=1), *np.quantile(draws, [0.025, 0.975], axis=1)])
        return {f"{level:g} quantile": lines[..., at] for at, level in enumerate(_LEVELS)}
    means = answers.predict(new, 0.95, mean=True, seed=0)[["mean", "lower", "upper"]].to_numpy().T
    if answers.columns.levels:
        return {f"probability of {literal(answers.columns.levels[1], 20)}": means}
    responses = answers.predict(new, 0.95, mean=False, seed=0)[["lower", "upper"]].to_numpy().T
    return {"95% prediction": responses, "mean": means}


def _curve(draws: pd.DataFrame, kind: str, name: str, observed: np.ndarray | None, axes: "Axes") -> None:
    at = draws.columns.to_numpy()
    for prob, alpha in [(0.95, 0.14), (0.5, 0.22)]:
        lower, upper = np.quantile(draws, [0.5 - prob / 2, 0.5 + prob / 2], axis=0)
        effects.band(axes, at, lower, upper, f"{prob:.0%}", alpha)
    axes.plot(at, draws.mean(), color=COLOURS[0], linewidth=1.3)
    if kind == "quantile":
        axes.set(xlabel="level", ylabel=literal(name))
        return
    if observed is not None:
        shown = observed[(at[0] <= observed) & (observed <= at[-1])]
        axes.plot(
            shown, np.full(len(shown), 0.02), "|", color=GREY, alpha=0.6, transform=axes.get_xaxis_transform()
        )
    axes.set(xlabel=literal(name))


def _contours(mesh: np.ndarray, density: np.ndarray, names: tuple[str, ...], axes: "Axes") -> None:
    axes.contourf(*(each.reshape(_MESH, _MESH) for each in (*mesh.T, density)), levels=8, cmap="Blues")
    axes.set(xlabel=literal(names[0]), ylabel=literal(names[1]))


def _against(
    span: pd.Series, lines: dict[str, np.ndarray], observed: Any, name: str, response: str, axes: "Axes"
) -> None:
    is_number = span.dtype.kind in "iuf"
    at = span.to_numpy(float) if is_number else np.arange(len(span))
    colours = iter(COLOURS)
    for label, (*line, lower, upper) in lines.items():
        colour, alpha, named = (next(colours), 0.25, "") if line else (COLOURS[0], 0.1, label)
        if is_number:
            axes.fill_between(at, lower, upper, color=colour, alpha=alpha, linewidth=0, label=named)
        else:
            axes.vlines(at, lower, upper, color=colour, alpha=alpha, linewidth=12, label=named)
        if line:
            axes.plot(
                at, line[0], "-" if is_number else "_", color=colour, label=label, markersize=12, zorder=3
            )
    if observed is not None:
        column, y = observed
        places = column.to_numpy(float) if is_number else pd.Index(span).get_indexer(column)
        known = is_number | (places >= 0)
        places = places if is_number else points.jittered(places, 0.2)
        axes.plot(places[known], y[known], ".", color=GREY, alpha=0.5, markersize=4)
    if not is_number:
        axes.set_xticks(at, [literal(each, 12) for each in span])
    axes.set(xlabel=literal(name), ylabel=literal(response))
    points.legend(axes)
