"""Leave-one-out log scores of several fits to the same rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from postbayes._engines.runtime.compiling import float64
from postbayes._errors import ModelError, plural
from postbayes._models.problem import Problem
from postbayes._objective.leave_out import LeftOut
from postbayes._results.left_out import left_out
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

    order = sorted(rows, key=lambda name: -np.nan_to_num(units[0] @ rows[name], nan=-np.inf))
    with np.errstate(invalid="ignore"):
        table = [
            [*_total(rows[name], *units), *_total(rows[name] - rows[order[0]], *units)] for name in order
        ]
    return Scores(pd.DataFrame(table, pd.Index(order), pd.Index(_COLUMNS)), remarks)


def _row_scores(posterior: Posterior) -> tuple[np.ndarray, list[str]]:
    """The score of each row that is not masked, and doubts. A ModelError says, as a clause, why there is none."""
    if alone := posterior._alone:
        with float64():
            found = alone.left_out_scores()
        if found is None:
            raise ModelError("it cannot leave a row out without a new fit")
        return found.to_numpy(), []
    if posterior._is_apart:
        raise ModelError("its rows were never in memory together")
    if posterior._outcome.predicts != "response":
        raise ModelError(f"{posterior._info['loss']} fits no distribution")
    if not posterior._has_densities:
        raise ModelError("the model has no likelihood")
    if "kind" in posterior._info:
        raise ModelError("its draws cannot be reweighted to leave a row out")
    fitted = posterior._fitted("A leave-one-out score")
    with float64():
        left = left_out(fitted, tails=False, centre=False)
    problem = fitted.task.problem
    doubts = ["the score follows each row's effect on the fit to first order only."] * (not fitted.is_gibbs)
    return left.log_score[problem.frequency > 0], doubts + _doubts(left, problem)


def _units(posterior: Posterior) -> tuple[np.ndarray, np.ndarray | None]:
    """The frequency and the cluster of each row that is not masked."""
    if posterior._alone:
        assert posterior._source is not None
        return posterior._source.rows()[1:]
    problem = posterior._fitted("A leave-one-out score").task.problem
    present = problem.frequency > 0
    return problem.frequency[present], None if problem.cluster is None else problem.cluster[present]


def _total(values: np.ndarray, frequency: np.ndarray, cluster: np.ndarray | None) -> tuple[float, float]:
    """The sum over all copies of the rows, and its standard error over independent units."""
    total = frequency @ values
    deviations = values - total / frequency.sum()
    if cluster is None:
        units, squares = frequency.sum(), frequency @ deviations**2
    else:
        units = int(cluster.max()) + 1
        squares = np.sum(np.bincount(cluster, frequency * deviations) ** 2)
    return float(total), float(np.sqrt(squares * units / (units - 1))) if units > 1 else np.nan


def _doubts(left: LeftOut, problem: Problem) -> list[str]:
    found, unit = [], "it" if problem.cluster is None else "its cluster"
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
