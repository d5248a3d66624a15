"""Leave-one-out log scores of several fits to the same rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from postbayes._data.units import Units
from postbayes._engines.runtime.compiling import float64
from postbayes._errors import ModelError, plural
from postbayes._models.problem import Problem
from postbayes._objective.leave_out import LeftOut
from postbayes._results.pointwise import predict_left_out
from postbayes._results.posterior import Posterior

_COLUMNS = ["log_score", "se", "difference", "difference_se"]


@dataclass(frozen=True)
class Scores:
    """A row for each fit that has a score, the best first, and sentences about the rest and about doubts."""

    table: pd.DataFrame
    remarks: list[str]


def scores(posteriors: Mapping[str, Posterior]) -> Scores:
    """Sum each fit's scores, and pair them row by row, or cluster by cluster, with those of the best."""
    rows, remarks, units = {}, [], None
    for name, posterior in posteriors.items():
        try:
            rows[name], doubts = _row_scores(posterior)
        except ModelError as error:
            remarks.append(f"{name} has no score, since {error}.")
            continue
        remarks += [f"{name}: {each}" for each in doubts]
        units = _units(posterior)
    if units is None:
        return Scores(pd.DataFrame(columns=pd.Index(_COLUMNS), dtype=float), remarks)

    order = sorted(rows, key=lambda name: -np.nan_to_num(units.frequency @ rows[name], nan=-np.inf))
    with np.errstate(invalid="ignore"):
        table = [[*_total(rows[name], units), *_total(rows[name] - rows[order[0]], units)] for name in order]
    return Scores(pd.DataFrame(table, pd.Index(order), pd.Index(_COLUMNS)), remarks)


def _row_scores(posterior: Posterior) -> tuple[np.ndarray, list[str]]:
    """The score of each row that is not masked, and doubts. A ModelError says, as a clause, why there is none."""
    if not posterior._result.has_parameters:
        with float64():
            found = posterior._result.predictor.left_out_scores()
        if found is None:
            raise ModelError("it cannot leave a row out without a new fit")
        return found.to_numpy(), []
    if posterior._result.rows.are_partitioned:
        raise ModelError("its rows were never in memory together")
    if posterior._result.predicts != "response":
        raise ModelError(f"{posterior._result.info['loss']} fits no distribution")
    if not posterior._result.has_densities:
        raise ModelError("the model has no likelihood")
    if "kind" in posterior._result.info:
        raise ModelError("its draws cannot be reweighted to leave a row out")
    fitted = posterior._result.rows.fitted("A leave-one-out score")
    with float64():
        left = predict_left_out(fitted, tails=False, centre=False)
    problem = fitted.task.problem
    doubts = ["the score follows each row's effect on the fit to first order only."] * (not fitted.is_gibbs)
    return left.log_score[problem.frequency > 0], doubts + _doubts(left, problem)


def _units(posterior: Posterior) -> Units:
    """The design of the rows that are not masked."""
    result = posterior._result
    if not result.has_parameters:
        return result.source.usable_rows()[1]
    units = result.rows.fitted("A leave-one-out score").task.problem.units
    return units.take(units.present)


def _total(values: np.ndarray, units: Units) -> tuple[float, float]:
    """The sum over all copies of the rows, and its standard error over independent units."""
    total, count = float(units.frequency @ values), units.count
    if count < 2:
        return total, np.nan
    deviations = values - total / units.observations
    return total, float(np.sqrt(units.score_covariance(deviations[:, None])[0, 0] * count / (count - 1)))


def _doubts(left: LeftOut, problem: Problem) -> list[str]:
    found, unit = [], "its cluster" if problem.units.is_clustered else "it"
    if count := int(left.unreliable.sum()):
        found.append(
            f"the score of {plural(count, 'row')} is likely too high, since leaving {unit} out moves the fit "
            "too far to follow by reweighting."
        )
    if count := int((left.remote & ~left.unreliable).sum()):
        found.append(
            f"the score of {plural(count, 'row')} far from the fit rests on few draws, and may be too low."
        )
    return found
