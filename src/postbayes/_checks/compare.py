"""Fit a model by several updates, or several models, score their predictions, and lay the results side by side."""

import inspect
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import pandas as pd

from postbayes import losses
from postbayes._checks.scores import LeftGroups, score_fits
from postbayes._data.rows import SIDE_COLUMNS, Rows
from postbayes._errors import FitWarning, ModelError, suggestion
from postbayes._fit import fit, fit_quietly
from postbayes._models.kinds import as_model
from postbayes._models.model import Capability, FormulaModel, Model
from postbayes._results import display
from postbayes._results.posterior import Posterior
from postbayes._updates.base import Update, check_update, refusal
from postbayes._updates.gibbs import Bayes, Calibrated, Gibbs, Robust
from postbayes._validation import seed_or_new

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def compare(
    model: Any,
    data: Any = None,
    updates: Mapping[str, Update] | None = None,
    *,
    leave_out: str | None = None,
    **fit_options: Any,
) -> "Comparison":
    """Fit a model by each of several updates, or several models of one response.

    Args:
        model: As for `fit`. Or several formulas or `Regression`s, as a list or as a dict by name.
        data: As for `fit`.
        updates: Maps names to updates; by default `{"Bayes": Bayes(), "Robust": Robust()}`, with `Calibrated()` in
            place of `Bayes()` if `cluster`, `time`, `weights` or `strata` is given. A model with no likelihood gets
            the two usual losses for its kind. Several models get only the first of the two.
        leave_out: A column such as `"school"`, or a factor such as `"school:class"`. The scores are then for a new
            group of it. By default single rows are left out, or whole clusters.
        **fit_options: Any keyword arguments of `fit`. All the fits share one seed.
    """
    known = inspect.getfullargspec(fit).kwonlyargs
    for name in fit_options:
        if name not in known:
            raise ModelError(
                f'compare has no option "{name}". {suggestion(name, ["updates", "leave_out", *known])}'
            )
    about_rows = [name for name in (*SIDE_COLUMNS, "dropna", "factors") if name in fit_options]
    rows = Rows.of(data, **{name: fit_options.pop(name) for name in about_rows})
    models = _named_models(model)
    if updates is None:
        updates = _usual_updates(next(iter(models.values())), rows)
        if len(models) > 1:
            updates = dict([next(iter(updates.items()))])
    if not isinstance(updates, Mapping) or not updates:
        raise ModelError(f'updates must be a dict such as {{"robust": Robust()}}, not {updates!r}.')
    for update in updates.values():
        check_update(update)
    fit_options["seed"] = seed_or_new(fit_options.get("seed"))

    fits = _pairs(models, updates)
    for pair in fits.values():
        if reason := refusal(*pair, rows=rows):
            raise ModelError(reason)
    groups = None if leave_out is None else LeftGroups.named(leave_out, rows)
    results = {
        name: fit_quietly(model, rows, update, **fit_options) for name, (model, update) in fits.items()
    }
    for name, result in results.items():
        for message in result.info["warnings"]:
            warnings.warn(f"{name}: {message}", FitWarning, stacklevel=2)
    posteriors = {name: Posterior(result) for name, result in results.items()}
    return Comparison(posteriors, groups or LeftGroups.by_default(results), tuple(models), tuple(updates))


def _named_models(given: Any) -> dict[str, Model]:
    """One model or several, by name. Those of a list are named by their formulas."""
    if not isinstance(given, Mapping | list | tuple):
        return {"": as_model(given)}
    models = [as_model(model) for model in (given.values() if isinstance(given, Mapping) else given)]
    formulas = [model.formula for model in models if isinstance(model, FormulaModel)]
    if not models or len(formulas) < len(models):
        raise ModelError("Several models must each have a formula. Compare any others one at a time.")
    names = list(given) if isinstance(given, Mapping) else formulas
    if len(set(names)) < len(names):
        raise ModelError(
            'Two models have one formula, so name them in a dict, as in {"Poisson": ..., "NB": ...}.'
        )
    return dict(zip(names, models, strict=True))


def _pairs(models: Mapping[str, Model], updates: Mapping[str, Update]) -> dict[str, tuple[Model, Update]]:
    """Each model with each update, named by what differs between them."""
    pairs = {}
    for model_name, model in models.items():
        for update_name, update in updates.items():
            if len(models) == 1:
                name = update_name
            elif len(updates) == 1:
                name = model_name
            else:
                name = f"{model_name}, {update_name}"
            pairs[name] = (model, update)
    return pairs


def _usual_updates(model: Model, rows: Rows) -> dict[str, Update]:
    """The updates to compare if the user names none."""
    if Capability.BARE_ROWS in model._offers:
        raise ModelError("With no model there is no Bayes() to compare with. Name the updates.")
    if Capability.SIMULATIONS in model._offers:
        return {"MMD": Gibbs(losses.MMD()), "Energy": Gibbs(losses.Energy())}
    if Capability.UNNORMALISED_DENSITY in model._offers:
        return {"Stein": Gibbs(losses.Stein()), "ScoreMatching": Gibbs(losses.ScoreMatching())}
    if rows.has_design and Capability.PARAMETERS in model._offers:
        return {"Calibrated": Calibrated(), "Robust": Robust()}
    return {"Bayes": Bayes(), "Robust": Robust()}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Posteriors under several updates, or of several models. It is made by `compare`."""

    _posteriors: Mapping[str, Posterior]
    _groups: LeftGroups | None = None
    _model_names: tuple[str, ...] = ("",)
    _update_names: tuple[str, ...] = ()

    @property
    def posteriors(self) -> dict[str, Posterior]:
        """Each posterior, by the name of its update, of its model, or of both."""
        return dict(self._posteriors)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each parameter, and for each update its `mean`, `sd` and 95% `lower` and `upper`.

        An update with few degrees of freedom for some parameter has a column `df` too.
        """
        tables = {
            name: display.with_few_df(_estimates(posterior), posterior._result.info)
            for name, posterior in self._posteriors.items()
        }
        return pd.concat(tables, axis=1, sort=False)

    @property
    def scores(self) -> pd.DataFrame:
        """How well each update predicts rows that it has not seen, the best first. Higher is better.

        `log_score` is the sum of the leave-one-out log predictive densities, and `se` its standard error.
        `difference` is from the best, with the paired `difference_se`. With clusters, whole clusters are left
        out. With `leave_out`, or with clusters and group terms, each group's rows are scored by their joint density,
        with its effects integrated out. The sums use any sampling weights, scaled to a mean of 1, and the standard
        errors follow the design.

        A loss that fits no distribution has no row. A robust fit predicts an uncontaminated row, so
        outliers count heavily against it: this measures prediction, and not the quality of the estimates.
        """
        table, _ = self._scores
        return table.copy()

    def plot(self, *, names: str | Sequence[str] | None = None) -> "Figure":
        """A forest plot as a matplotlib figure, with a scale for each parameter. It needs the extra `plot`.

        Args:
            names: The parameters to show, by default the first twelve. An array's name gives its elements.
        """
        from postbayes._report import plots

        return plots.of_comparison(self._posteriors, names)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML file with the posteriors side by side, as `Posterior.report` does."""
        from postbayes._report import page

        page.write(self, path)

    def __repr__(self) -> str:
        return Layout.of(self).text()

    def _repr_html_(self) -> str:
        return Layout.of(self).html()

    @cached_property
    def _scores(self) -> tuple[pd.DataFrame, list[str]]:
        return score_fits(
            {name: posterior._result for name, posterior in self._posteriors.items()}, self._groups
        )


def _estimates(posterior: Posterior, *, effects: bool = True) -> pd.DataFrame:
    return posterior._result.summary(effects=effects).loc[:, ["mean", "sd", "lower", "upper"]]


class Layout(NamedTuple):
    """A comparison in words and rounded tables, as Python, a notebook, the command line and the report show it."""

    heading: str
    estimates: pd.DataFrame
    scores_name: str
    scores: pd.DataFrame
    score_remarks: list[str]
    fit_remarks: list[list[str]]

    @classmethod
    def of(cls, comparison: Comparison, *, with_warnings: bool = True) -> Self:
        """Round the tables of a comparison, and gather the remarks on each fit."""
        tables, remarks = {}, []
        for name, posterior in comparison.posteriors.items():
            result = posterior._result
            shown = result.info if with_warnings else {**result.info, "warnings": []}
            tables[name] = display.table_of(_estimates(posterior, effects=False), result.info)
            lines = [*display.explain_icc(shown), *display.remarks(result.rows.discounted(), shown)]
            remarks.append([f"{name}: {line}" for line in lines])
        info = next(iter(comparison.posteriors.values()))._result.info
        models = dict.fromkeys(
            posterior._result.info["model"] for posterior in comparison.posteriors.values()
        )
        heading = "\n".join(models) + f"\n{display.describe_rows(info)}; 95% intervals; seed {info['seed']}"
        estimates = pd.concat(tables, axis=1, sort=False).fillna("")
        scores, score_remarks = comparison._scores
        name = "Leave-one-out log scores"
        if comparison._groups is not None:
            name = f"Log scores of each whole {comparison._groups.noun}, left out"
        return cls(heading, estimates, name, scores.map("{:.1f}".format), score_remarks, remarks)

    @property
    def _scores_title(self) -> str:
        return f"{self.scores_name} (higher is better; differences are from the best)"

    def text(self) -> str:
        """The text for Python, with the tables first."""
        estimates, left_out = display.shortened(self.estimates, {})
        parts = [self.heading, "\n".join([estimates.to_string(), *left_out])]
        if not self.scores.empty:
            parts += [self._scores_title, self.scores.to_string()]
        parts += [display.wrapped(lines) for lines in [self.score_remarks, *self.fit_remarks] if lines]
        return "\n\n".join(parts)

    def html(self) -> str:
        """The same parts as `text`, for a notebook."""
        estimates, left_out = display.shortened(self.estimates, {})
        parts = [
            display.paragraphs([self.heading]),
            display.Html(estimates.to_html()),
            display.paragraphs(left_out),
        ]
        if not self.scores.empty:
            parts += [display.paragraphs([self._scores_title]), display.Html(self.scores.to_html())]
        parts += [display.paragraphs(lines) for lines in [self.score_remarks, *self.fit_remarks]]
        return str(display.tag("div", *parts))

    def command_text(self, footnotes: Sequence[str]) -> list[str]:
        """The paragraphs for the command line, with every parameter, and each table followed by its remarks."""
        return [
            self.heading,
            display.shortened(self.estimates, {}, None)[0].to_string(),
            display.wrapped(line for lines in [*self.fit_remarks, footnotes] for line in lines),
            "" if self.scores.empty else f"{self._scores_title}\n{self.scores.to_string()}",
            display.wrapped(self.score_remarks),
        ]
