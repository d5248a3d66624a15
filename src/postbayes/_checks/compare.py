"""Fit one model by several updates, and lay the results side by side."""

import inspect
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from postbayes import losses
from postbayes._checks.scores import Scores, scores
from postbayes._data.rows import SIDE_COLUMNS, Rows
from postbayes._errors import FitWarning, ModelError, plural, suggestion
from postbayes._fit import check_update, fit, fit_quietly
from postbayes._models.kinds import as_model
from postbayes._models.model import Capability, Model
from postbayes._results import display
from postbayes._results.posterior import Posterior
from postbayes._updates.base import Update
from postbayes._updates.gibbs import Bayes, Gibbs, Robust
from postbayes._validation import seed_or_new

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = ["mean", "sd", "lower", "upper"]
SCORES = "Leave-one-out log scores (higher is better; differences are from the best)"


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Posteriors of one model under several updates. It is made by `compare`."""

    _posteriors: Mapping[str, Posterior]

    @property
    def posteriors(self) -> dict[str, Posterior]:
        """Each posterior, by the name of its update."""
        return dict(self._posteriors)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each parameter, and for each update its `mean`, `sd` and 95% `lower` and `upper`."""
        return pd.concat(
            {name: each.summary().loc[:, _COLUMNS] for name, each in self._posteriors.items()},
            axis=1,
            sort=False,
        )

    @property
    def scores(self) -> pd.DataFrame:
        """How well each update predicts rows that it has not seen, the best first. Higher is better.

        `log_score` is the sum of the leave-one-out log predictive densities, and `se` its standard error.
        `difference` is from the best, with the paired `difference_se`. With clusters, whole clusters are left
        out. A loss that fits no distribution has no row. A robust fit predicts an uncontaminated row, so
        outliers count heavily against it: this measures prediction, and not the quality of the estimates.
        """
        return self._scores.table.copy()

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
        table = self._rounded().to_string(max_rows=40)
        scored = [SCORES, self._rounded_scores().to_string()] * (not self._scores.table.empty)
        return "\n\n".join([self._heading(), table, *scored, *map(display.wrapped, self._remarks())])

    def _repr_html_(self) -> str:
        remarks = "".join(map(display.paragraphs, self._remarks()))
        tables = self._rounded().to_html(max_rows=40)
        if not self._scores.table.empty:
            tables += display.paragraphs([SCORES]) + self._rounded_scores().to_html()
        return f"<div>{display.paragraphs([self._heading()])}{tables}{remarks}</div>"

    @cached_property
    def _scores(self) -> Scores:
        return scores(self._posteriors)

    def _rounded_scores(self) -> pd.DataFrame:
        return self._scores.table.map("{:.1f}".format)

    def _heading(self) -> str:
        info = next(iter(self._posteriors.values()))._result.info
        return f"{info['model']}\n{plural(info['rows'], 'row')}; 95% intervals; seed {info['seed']}"

    def _rounded(self) -> pd.DataFrame:
        tables = {
            name: display.rounded(each.summary().loc[:, _COLUMNS]) for name, each in self._posteriors.items()
        }
        return pd.concat(tables, axis=1, sort=False).fillna("")

    def _remarks(self) -> list[list[str]]:
        found = {
            name: display.remarks(each._result.rows.discounted(), each._result.info)
            for name, each in self._posteriors.items()
        }
        remarks = [[f"{name}: {line}" for line in lines] for name, lines in found.items()]
        return [lines for lines in [self._scores.remarks, *remarks] if lines]


def _usual_updates(model: Model) -> dict[str, Update]:
    """The updates to compare if the user names none."""
    if Capability.BARE_ROWS in model._offers:
        raise ModelError("With no model there is no Bayes() to compare with. Name the updates.")
    if Capability.SIMULATIONS in model._offers:
        return {"MMD": Gibbs(losses.MMD()), "Energy": Gibbs(losses.Energy())}
    if Capability.UNNORMALISED_DENSITY in model._offers:
        return {"Stein": Gibbs(losses.Stein()), "ScoreMatching": Gibbs(losses.ScoreMatching())}
    return {"Bayes": Bayes(), "Robust": Robust()}


def compare(
    model: Any, data: Any = None, updates: Mapping[str, Update] | None = None, **fit_options: Any
) -> Comparison:
    """Fit a model by each of several updates.

    Args:
        model: As for `fit`.
        data: As for `fit`.
        updates: Maps names to updates; by default `{"Bayes": Bayes(), "Robust": Robust()}`. A model with
            no likelihood gets the two usual losses for its kind.
        **fit_options: Any keyword arguments of `fit`. All the fits share one seed.
    """
    if updates is None:
        updates = _usual_updates(as_model(model))
    if not isinstance(updates, Mapping) or not updates:
        raise ModelError(f'updates must be a dict such as {{"robust": Robust()}}, not {updates!r}.')
    for update in updates.values():
        check_update(update)
    known = [
        name for name, each in inspect.signature(fit).parameters.items() if each.kind is each.KEYWORD_ONLY
    ]
    for name in set(fit_options).difference(known):
        raise ModelError(f'compare has no option "{name}". {suggestion(name, ["updates", *known])}')
    fit_options["seed"] = seed_or_new(fit_options.get("seed"))

    rows = Rows.of(
        data,
        **{
            name: fit_options.pop(name)
            for name in (*SIDE_COLUMNS, "dropna", "factors")
            if name in fit_options
        },
    )
    posteriors = {
        name: Posterior(fit_quietly(model, rows, update, **fit_options)) for name, update in updates.items()
    }
    for name, posterior in posteriors.items():
        for message in posterior._result.info["warnings"]:
            warnings.warn(f"{name}: {message}", FitWarning, stacklevel=2)
    return Comparison(posteriors)
