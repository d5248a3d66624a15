"""Fit one model by several updates, score their predictions, and lay the results side by side."""

import inspect
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from postbayes import losses
from postbayes._data.rows import SIDE_COLUMNS, Rows
from postbayes._data.units import Units
from postbayes._engines.runtime.compiling import float64
from postbayes._errors import FitWarning, ModelError, plural, suggestion
from postbayes._fit import fit, fit_quietly
from postbayes._models.kinds import as_model
from postbayes._models.model import Capability, Model
from postbayes._objective.leave_out import has_cluster_effects
from postbayes._objective.student_tails import FEW_DF
from postbayes._results import display
from postbayes._results.pointwise import predict_left_out
from postbayes._results.posterior import Posterior
from postbayes._results.result import Result
from postbayes._updates.base import Update, check_update, refusal
from postbayes._updates.gibbs import Bayes, Calibrated, Gibbs, Robust
from postbayes._validation import seed_or_new

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SCORE_COLUMNS = ["log_score", "se", "difference", "difference_se"]
_SCORES_TITLE = "Leave-one-out log scores (higher is better; differences are from the best)"


def compare(
    model: Any, data: Any = None, updates: Mapping[str, Update] | None = None, **fit_options: Any
) -> "Comparison":
    """Fit a model by each of several updates.

    Args:
        model: As for `fit`.
        data: As for `fit`.
        updates: Maps names to updates; by default `{"Bayes": Bayes(), "Robust": Robust()}`, with `Calibrated()` in
            place of `Bayes()` if `cluster`, `time`, `weights` or `strata` is given. A model with no likelihood gets
            the two usual losses for its kind.
        **fit_options: Any keyword arguments of `fit`. All the fits share one seed.
    """
    known = inspect.getfullargspec(fit).kwonlyargs
    for name in fit_options:
        if name not in known:
            raise ModelError(f'compare has no option "{name}". {suggestion(name, ["updates", *known])}')
    about_rows = [name for name in (*SIDE_COLUMNS, "dropna", "factors") if name in fit_options]
    rows = Rows.of(data, **{name: fit_options.pop(name) for name in about_rows})
    if updates is None:
        updates = _usual_updates(as_model(model), rows)
    if not isinstance(updates, Mapping) or not updates:
        raise ModelError(f'updates must be a dict such as {{"robust": Robust()}}, not {updates!r}.')
    for update in updates.values():
        check_update(update)
    fit_options["seed"] = seed_or_new(fit_options.get("seed"))

    for update in updates.values():
        if reason := refusal(as_model(model), update, rows=rows):
            raise ModelError(reason)
    results = {name: fit_quietly(model, rows, update, **fit_options) for name, update in updates.items()}
    for name, result in results.items():
        for message in result.info["warnings"]:
            warnings.warn(f"{name}: {message}", FitWarning, stacklevel=2)
    return Comparison({name: Posterior(result) for name, result in results.items()})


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
    """Posteriors of one model under several updates. It is made by `compare`."""

    _posteriors: Mapping[str, Posterior]

    @property
    def posteriors(self) -> dict[str, Posterior]:
        """Each posterior, by the name of its update."""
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
        out. The sums use any sampling weights, scaled to a mean of 1, and the standard errors follow the design.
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
        return _score_fits({name: posterior._result for name, posterior in self._posteriors.items()})


def _estimates(posterior: Posterior, *, effects: bool = True) -> pd.DataFrame:
    return posterior._result.summary(effects=effects).loc[:, ["mean", "sd", "lower", "upper"]]


class Layout(NamedTuple):
    """A comparison in words and rounded tables, as Python, a notebook, the command line and the report show it."""

    heading: str
    estimates: pd.DataFrame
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
        heading = f"{info['model']}\n{display.describe_rows(info)}; 95% intervals; seed {info['seed']}"
        estimates = pd.concat(tables, axis=1, sort=False).fillna("")
        scores, score_remarks = comparison._scores
        return cls(heading, estimates, scores.map("{:.1f}".format), score_remarks, remarks)

    def text(self) -> str:
        """The text for Python, with the tables first."""
        estimates, left_out = display.shortened(self.estimates, {})
        parts = [self.heading, "\n".join([estimates.to_string(), *left_out])]
        if not self.scores.empty:
            parts += [_SCORES_TITLE, self.scores.to_string()]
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
            parts += [display.paragraphs([_SCORES_TITLE]), display.Html(self.scores.to_html())]
        parts += [display.paragraphs(lines) for lines in [self.score_remarks, *self.fit_remarks]]
        return str(display.tag("div", *parts))

    def command_text(self, footnotes: Sequence[str]) -> list[str]:
        """The paragraphs for the command line, with every parameter, and each table followed by its remarks."""
        return [
            self.heading,
            display.shortened(self.estimates, {}, None)[0].to_string(),
            display.wrapped(line for lines in [*self.fit_remarks, footnotes] for line in lines),
            "" if self.scores.empty else f"{_SCORES_TITLE}\n{self.scores.to_string()}",
            display.wrapped(self.score_remarks),
        ]


# Leave-one-out log scores.


def _score_fits(results: Mapping[str, Result]) -> tuple[pd.DataFrame, list[str]]:
    """A row for each fit that has a score, the best first, and remarks on the other fits and on doubtful scores.

    Each fit's scores are paired with those of the best, row by row or cluster by cluster.
    """
    scores, remarks, designs = {}, [], {}
    for name, result in results.items():
        try:
            with float64():
                scores[name], designs[name], caveats = _score_rows(result)
        except ModelError as error:
            remarks.append(f"{name} has no score, since {error}.")
        else:
            remarks += [f"{name}: {caveat}" for caveat in caveats]
    if not scores:
        return pd.DataFrame(columns=pd.Index(_SCORE_COLUMNS), dtype=float), remarks

    shortest = min(scores, key=lambda name: scores[name].size)
    units, count = designs[shortest], scores[shortest].size
    # Only some of the fits may have absorbed a factor.
    if any(values.size > count for values in scores.values()):
        profile = results[shortest].rows.fitted("A score").task.problem.profile
        assert profile is not None
        scores = {
            name: profile.fitted(values) if values.size > count else values for name, values in scores.items()
        }
        remarks.append(f"The scores are without the rows that {shortest} counted out.")

    with np.errstate(invalid="ignore"):
        totals = {name: _total(values, units) for name, values in scores.items()}
        order = sorted(scores, key=lambda name: -np.nan_to_num(totals[name][0], nan=-np.inf))
        table = [[*totals[name], *_total(scores[name] - scores[order[0]], units)] for name in order]
    remarks += _remarks_on_design(results[order[0]], units)
    return pd.DataFrame(table, pd.Index(order), pd.Index(_SCORE_COLUMNS)), remarks


def _remarks_on_design(result: Result, units: Units) -> list[str]:
    """What the scores do not show under this design."""
    remarks = []
    if result.has_parameters and has_cluster_effects(result.rows.fitted("A score").task.problem):
        remarks.append(
            "The clusters have effects of their own, which the others cannot predict. So single rows are left out, "
            "and the scores are for new rows of the fitted clusters."
        )
    if units.period is not None or units.second_cluster is not None:
        kept = "share its second cluster" if units.period is None else "lie near it in time"
        remarks.append(
            f"A row is predicted with the help of rows that {kept}, which flatters the scores a little."
        )
    df = min((grouping.rank for grouping in units.groupings), default=FEW_DF)
    if df < FEW_DF:
        remarks.append(
            f"The standard errors have at most {plural(df, 'degree')} of freedom, so a difference needs "
            f"{stdtrit(df, 0.975):.1f} of them to be clear."
        )
    return remarks


def _score_rows(result: Result) -> tuple[np.ndarray, Units, list[str]]:
    """The scores and the design of the rows that are not masked, and any caveats.

    Raises:
        ModelError: If the fit has no scores. The message is a clause that says why.
    """
    if not result.has_parameters:
        exact = result.predictor.left_out_scores()
        if exact is None:
            raise ModelError("it cannot leave a row out without a new fit")
        return exact.to_numpy(), result.source.usable_rows()[1], []
    if result.rows.are_partitioned:
        raise ModelError("its rows were never in memory together")
    if result.predicts != "response":
        raise ModelError(f"{result.info['loss']} fits no distribution")
    if not result.has_densities:
        raise ModelError("the model has no likelihood")
    if "kind" in result.info:  # It is a prediction-centric mixture, and no posterior.
        raise ModelError("its draws cannot be reweighted to leave a row out")
    fitted = result.rows.fitted("A leave-one-out score")
    profile = fitted.task.problem.profile
    if profile is not None and not profile.rows.is_least_squares:
        raise ModelError("its absorbed fixed effects cannot be fitted without a row. Dummies for them can")
    rows, units = predict_left_out(fitted, tails=False, centre=False), fitted.task.problem.units

    caveats = []
    if not fitted.is_gibbs:
        caveats.append("the score follows each row's effect on the fit to first order only.")
    unreliable, remote = int(rows.unreliable.sum()), int((rows.remote & ~rows.unreliable).sum())
    if unreliable:
        unit = "its cluster" if units.is_clustered and not has_cluster_effects(fitted.task.problem) else "it"
        caveats.append(
            f"the score of {plural(unreliable, 'row')} is likely too high, since leaving {unit} out moves the fit "
            "too far to follow by reweighting."
        )
    if remote:
        caveats.append(
            f"the score of {plural(remote, 'row')} far from the fit rests on few draws, and may be too low."
        )
    # Without the row, its fixed effects miss it by 1 / √free times as much, and that has a wider distribution too.
    scores = rows.log_score if units.effects is None else rows.log_score + np.log(units.effects.free) / 2
    return scores[units.present], units.take(units.present), caveats


def _total(values: np.ndarray, units: Units) -> tuple[float, float]:
    """The weighted sum over all copies of the rows, and its standard error under the design."""
    weights = units.design_scale if units.is_weighted else np.ones(values.size)
    total = float(units.frequency @ (weights * values))
    if units.count < 2 or not np.isfinite(total):
        return total, np.nan
    deviations = weights * (values - total / (units.frequency @ weights))
    if not deviations.any():
        return total, 0.0
    # Centring costs one of the clusters or rows. The sums of strata and of a series allow for that already.
    counts = [grouping.count for grouping in units.groupings if not grouping.sums.nnz]
    count = units.count if units.are_independent else min(counts, default=np.inf)
    return total, float(np.sqrt(units.score_covariance(deviations[:, None])[0, 0] / (1 - 1 / count)))
