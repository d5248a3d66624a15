"""Leave-one-out log scores of several fits to the same rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from postbayes._errors import plural
from postbayes._gibbs.leave_out import LeftOut, leave_one_out
from postbayes._models.problem import Problem
from postbayes._posterior.posterior import Posterior
from postbayes._runtime.compiling import float64

_COLUMNS = ["log_score", "se", "difference", "difference_se"]


@dataclass(frozen=True)
class Scores:
    """A row for each fit that has a score, the best first, and sentences about the rest and about doubts."""

    table: pd.DataFrame
    remarks: list[str]


def scores(posteriors: Mapping[str, Posterior]) -> Scores:
    """Sum each fit's scores, and pair them row by row, or cluster by cluster, with those of the best."""
    rows, remarks, problem = {}, [], None
    for name, posterior in posteriors.items():
        if posterior._outcome.predicts != "response":
            remarks.append(f"{name} has no score, since {posterior._info['loss']} fits no distribution.")
            continue
        fitted = posterior._fitted("A leave-one-out score")
        problem = fitted.task.problem
        with float64():
            left_out = leave_one_out(fitted.task, fitted.objective, fitted.theta, tails=False, centre=False)
        rows[name] = np.where(problem.frequency > 0, left_out.log_score, 0)
        remarks += [f"{name}: {each}" for each in _doubts(left_out, problem)]
    if problem is None:
        return Scores(pd.DataFrame(columns=pd.Index(_COLUMNS), dtype=float), remarks)

    order = sorted(rows, key=lambda name: -np.nan_to_num(problem.frequency @ rows[name], nan=-np.inf))
    with np.errstate(invalid="ignore"):
        table = [
            [*_total(problem, rows[name]), *_total(problem, rows[name] - rows[order[0]])] for name in order
        ]
    return Scores(pd.DataFrame(table, pd.Index(order), pd.Index(_COLUMNS)), remarks)


def _total(problem: Problem, values: np.ndarray) -> tuple[float, float]:
    """The sum over all copies of the rows, and its standard error over independent units."""
    total = problem.frequency @ values
    deviations = values - total / problem.count
    if problem.cluster is None:
        units, squares = problem.count, problem.frequency @ deviations**2
    else:
        units = int(problem.cluster.max()) + 1
        squares = np.sum(np.bincount(problem.cluster, problem.frequency * deviations) ** 2)
    return float(total), float(np.sqrt(squares * units / (units - 1))) if units > 1 else np.nan


def _doubts(left_out: LeftOut, problem: Problem) -> list[str]:
    found, unit = [], "it" if problem.cluster is None else "its cluster"
    if count := int(left_out.unreliable.sum()):
        found.append(
            f"the score of {plural(count, 'row')} is likely too high, since leaving {unit} out moves the fit "
            "too far to follow by reweighting."
        )
    if count := int((left_out.remote & ~left_out.unreliable).sum()):
        found.append(
            f"the score of {plural(count, 'row')} far from the fit rests on few draws, and may be too low."
        )
    return found
