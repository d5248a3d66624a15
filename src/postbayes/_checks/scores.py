"""Score several fits by how they predict rows, or whole groups of rows, that are left out."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from postbayes._checks.columns import positions_in
from postbayes._checks.mixed import leave_out as mixed
from postbayes._checks.mixed.fit import MixedFit
from postbayes._data.formulas import Formula
from postbayes._data.rows import Rows
from postbayes._data.side_columns import is_nested, label_codes, pair_codes
from postbayes._data.tables import as_table
from postbayes._data.units import Units
from postbayes._engines.runtime.compiling import float64
from postbayes._errors import DataError, ModelError, plural, suggestion
from postbayes._models.model import FormulaModel
from postbayes._models.problem import Problem
from postbayes._models.regression.families import FAMILIES
from postbayes._objective.leave_out import has_cluster_effects
from postbayes._objective.student_tails import FEW_DF
from postbayes._results.pointwise import predict_left_out
from postbayes._results.result import Result
from postbayes._updates.base import Fitted

_FIRST_ORDER = "the score follows each row's effect on the fit to first order only."
_SCORE_COLUMNS = ["log_score", "se", "difference", "difference_se"]

_Scored = tuple[np.ndarray, Units, list[str]]
"""A score for each unmasked row, the design of those rows, and any caveats. A group's rows share its score."""


@dataclass(frozen=True, eq=False)
class LeftGroups:
    """Groups of rows that are each left out whole, and scored by their joint density.

    Attributes:
        name: The factor that the user named. None if the groups are the fits' clusters.
        labels: The factor's columns, for all the rows of the user's table.
    """

    name: str | None = None
    labels: pd.DataFrame | None = None

    @classmethod
    def named(cls, name: Any, rows: Rows) -> Self:
        """The groups of a column, or of several that are joined by colons."""
        if not isinstance(name, str):
            raise ModelError(f'leave_out must name a column, as in leave_out="school", not {name!r}.')
        if "weights" in rows.side:
            raise ModelError(
                "leave_out does not go with weights. Pass the column as cluster, which is then left out."
            )
        parts = name.split(":")

        def wanted(available: list[str]) -> list[str]:
            if name not in available and not set(parts) <= set(available):
                raise DataError(
                    f'leave_out names "{name}", which is not a column. {suggestion(name, available)}'
                )
            return [name] if name in available else parts

        return cls(name, as_table(rows.data, columns=wanted, codes=[name, *parts]))

    @classmethod
    def by_default(cls, results: Mapping[str, Result]) -> Self | None:
        """The clusters, if there are any and some model has group terms. Their rows are then far from independent."""
        has_clusters = "cluster" in next(iter(results.values())).source.rows.side
        return cls() if has_clusters and _has_group_terms(results) else None

    @property
    def noun(self) -> str:
        """What a message calls one of them."""
        return "cluster" if self.name is None else f'group of "{self.name}"'

    def design(self, problem: Problem, rows: Rows) -> Units:
        """The design of a fit's rows, with these groups as its clusters."""
        if self.labels is None:
            return problem.units
        labels = self.labels
        if rows.is_table:
            labels = labels.iloc[positions_in(problem.data.table, rows.data)]
        if len(labels) != len(problem.index):
            raise ModelError(f'"{self.name}" does not have one label for each of its rows')
        try:
            codes = reduce(pair_codes, (label_codes("leave_out", column) for _, column in labels.items()))
        except DataError:
            raise ModelError(f'some of its rows have no "{self.name}"') from None
        if not codes.any():
            raise ModelError(f'"{self.name}" has only one group')
        return replace(problem.units.independent(), cluster=codes)


def score_fits(results: Mapping[str, Result], groups: LeftGroups | None) -> tuple[pd.DataFrame, list[str]]:
    """A row for each fit that has a score, the best first, and remarks on the other fits and on doubtful scores.

    Each fit's scores are paired with those of the best, row by row or cluster by cluster.
    """
    scores, remarks, designs = {}, [], {}
    difference = _why_not_comparable(list(results.values()))
    if difference is not None:
        results, remarks = {}, [f"There are no scores, since {difference}."]
    for name, result in results.items():
        try:
            with float64():
                scores[name], designs[name], caveats = _score(result, groups)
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
    remarks += _remarks_on_design(results, units, groups)
    return pd.DataFrame(table, pd.Index(order), pd.Index(_SCORE_COLUMNS)), remarks


def _why_not_comparable(results: list[Result]) -> str | None:
    """Why the densities of these fits are not all of the same observations, as a clause. None if they are."""
    models = [result.source.model for result in results]
    if all(model is models[0] for model in models):
        return None
    sides = [Formula(model.formula).left for model in models if isinstance(model, FormulaModel)]
    responses = {(*left.expressions, left.censoring) for left in sides}
    if len(responses) > 1:
        return 'the left sides differ. To compare y with log(y), keep y there and use family="lognormal"'
    families = [result.regression and FAMILIES[result.regression.family] for result in results]
    if len({bool(family and family.is_discrete) for family in families}) > 1:
        return "some models give the response a probability, and others a density"
    if len({bool(family and family.models_zeros and not family.is_discrete) for family in families}) > 1:
        return "some models give a 0 a probability, and others a density, whose size depends on the units"
    if any(family and family.has_levels for family in families) and any(map(_is_of_risk_ratios, results)):
        return "the Poisson loss on a binary response is no likelihood. Use log_score on other rows"
    if results[0].source.rows.dropna and not any(result.rows.are_partitioned for result in results):
        first, *others = (result.source.usable_rows()[0].index for result in results)
        if not all(first.equals(other) for other in others):
            return "dropna has left the models different rows. Drop the incomplete rows first"
    return None


def _is_of_risk_ratios(result: Result) -> bool:
    return result.regression is not None and result.regression.is_of_risk_ratios


def _remarks_on_design(results: Mapping[str, Result], units: Units, groups: LeftGroups | None) -> list[str]:
    """What the scores do not show under this design."""
    remarks, result = [], next(iter(results.values()))
    if groups is None and _has_group_terms(results):
        remarks.append(
            "Single rows are left out, so the scores are for new rows of the fitted groups. For new groups, name "
            "their factor as leave_out."
        )
    elif groups is None and units.is_clustered and _has_cluster_effects(result):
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


def _has_group_terms(results: Mapping[str, Result]) -> bool:
    return any(result.regression and result.regression.design.groups for result in results.values())


def _has_cluster_effects(result: Result) -> bool:
    return result.has_parameters and has_cluster_effects(result.rows.fitted("A score").task.problem)


def _score(result: Result, groups: LeftGroups | None) -> _Scored:
    """Score one fit.

    Raises:
        ModelError: If the fit has no scores. The message is a clause that says why.
    """
    if not result.has_parameters:
        exact = result.predictor.left_out_scores() if groups is None else None
        if exact is None:
            raise ModelError(
                f"it cannot leave a {'row' if groups is None else groups.noun} out without a new fit"
            )
        return exact.to_numpy(), result.source.usable_rows()[1], []
    if result.rows.are_partitioned:
        raise ModelError("its rows were never in memory together")
    if result.predicts != "response":
        raise ModelError(f"{result.info['loss']} fits no distribution")
    mixed_fit = MixedFit.of(result)
    if mixed_fit is None and not result.has_densities:
        raise ModelError("the model has no likelihood")
    if "kind" in result.info:  # It is a prediction-centric mixture, and no posterior.
        raise ModelError("its draws cannot be reweighted to leave a row out")
    if groups is not None:
        return _score_groups(result, mixed_fit, groups)
    if mixed_fit is not None:
        scores, units = mixed.leave_out(mixed_fit, None), mixed_fit.task.problem.units
        caveats = _mixed_caveats(mixed_fit, None) + _caveats(scores.unreliable, scores.remote, "row", "it")
        return scores.log_score[units.present], units.take(units.present), caveats
    return _score_rows(result.rows.fitted("A leave-one-out score"))


def _score_rows(fitted: Fitted) -> _Scored:
    """Score each row by itself, without it or without its cluster."""
    profile = fitted.task.problem.profile
    if profile is not None and not profile.rows.is_least_squares:
        raise ModelError("its absorbed fixed effects cannot be fitted without a row. Dummies for them can")
    rows, units = predict_left_out(fitted, tails=False, centre=False), fitted.task.problem.units

    unit = "its cluster" if units.is_clustered and not has_cluster_effects(fitted.task.problem) else "it"
    caveats = [] if fitted.is_gibbs else [_FIRST_ORDER]
    caveats += _caveats(rows.unreliable, rows.remote, "row", unit)
    # Without the row, its fixed effects miss it by 1 / √free times as much, and that has a wider distribution too.
    scores = rows.log_score if units.effects is None else rows.log_score + np.log(units.effects.free) / 2
    return scores[units.present], units.take(units.present), caveats


def _score_groups(result: Result, mixed_fit: MixedFit | None, groups: LeftGroups) -> _Scored:
    """Score each group by the joint density of its rows, with any effects of its own integrated out."""
    given = (mixed_fit or result.rows.fitted("A score")).task.problem
    problem = replace(given, units=groups.design(given, result.source.rows))
    units, codes = problem.units, problem.units.codes
    if not units.present.all():
        raise ModelError("some of its rows are masked")
    if problem.profile is not None or has_cluster_effects(problem):
        raise ModelError(f"its fixed effects cannot be fitted without a whole {groups.noun}")
    if mixed_fit is not None:
        scores, caveats = mixed.leave_out(mixed_fit, codes), _mixed_caveats(mixed_fit, codes)
    elif problem.has_latent_values:
        raise ModelError(
            "its latent values would have to be integrated out, which is done only for a formula's group terms under "
            "Bayes, Calibrated, Power and Robust"
        )
    else:
        fitted = result.rows.fitted("A score")
        fitted = replace(fitted, task=replace(fitted.task, problem=problem))
        rows = predict_left_out(fitted, tails=False, centre=False, jointly=True)
        first = np.unique(codes, return_index=True)[1]
        scores = mixed.Scores(rows.log_score[first], rows.unreliable[first], rows.remote[first])
        caveats = [] if fitted.is_gibbs else [_FIRST_ORDER]
    caveats += _caveats(scores.unreliable, scores.remote, "group" if groups.name else "cluster", "it")

    shares = scores.log_score[codes] / np.bincount(codes, units.frequency)[codes]
    if given.units.cluster is not None and is_nested(codes, given.units.cluster):
        units = given.units  # The standard errors follow clusters that hold whole groups.
    return shares, units, caveats


def _mixed_caveats(fit: MixedFit, sets: np.ndarray | None) -> list[str]:
    caveats = []
    if not np.array_equal(fit.phi, fit.reported):
        caveats.append("the score is that of the posterior before it was calibrated.")
    if mixed.is_approximate(fit, sets):
        caveats.append(
            "the score rests on Laplace's approximation, which is rough where groups have few events."
        )
    return caveats


def _caveats(is_unreliable: np.ndarray, is_remote: np.ndarray, noun: str, left_out: str) -> list[str]:
    """Count the scores that are in doubt."""
    caveats, unreliable, remote = [], int(is_unreliable.sum()), int(np.sum(is_remote & ~is_unreliable))
    if unreliable:
        caveats.append(
            f"the score of {plural(unreliable, noun)} is likely too high, since leaving {left_out} out moves the fit "
            "too far to follow by reweighting."
        )
    if remote:
        caveats.append(
            f"the score of {plural(remote, noun)} far from the fit rests on few draws, and may be too low."
        )
    return caveats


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
