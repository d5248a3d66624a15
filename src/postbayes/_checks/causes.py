"""Tell gross outliers from clean data of the wrong shape, as `Robust()` does.

Skew, uneven noise and overdispersion all leave rows that the model cannot explain. Those count as outliers only
if the rest of the data do not explain them either.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from postbayes._checks.ordinary import Ordinary
from postbayes._engines.runtime.record import Record
from postbayes._errors import Error
from postbayes._models.problem import Problem
from postbayes._objective.objective import has_useful_mode
from postbayes._objective.robust import leverage
from postbayes._objective.robust.reading import gross_errors, read
from postbayes._objective.robust.residuals import Residuals
from postbayes._objective.values import tail_areas

_FEW_ROWS = 60


@dataclass(frozen=True)
class Cause:
    """Why the model misfits.

    Attributes:
        kind: `shape` if the bulk of the rows does not describe their mean; `spread` if the noise is uneven or too
            large; `other` if no cause was found.
        text: A sentence that says so.
        remedy: A change to the model that would remove it.
        rows: For `outliers`, whether each row is one.
        misses_mean: Whether a loss that describes the bulk would miss the mean, outliers or not.
    """

    kind: Literal["outliers", "shape", "spread", "other"]
    text: str = ""
    remedy: str = "try another family or more terms"
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=bool))
    misses_mean: bool = False


def cutoff(problem: Problem, chance: float = 0.01) -> float:
    """The tail area that any of the rows falls below, on either side, with this chance."""
    return chance / problem.count / 2


def _may_be_noise(problem: Problem, theta: np.ndarray, far: np.ndarray) -> bool:
    """Whether noise that grows with the predictors could explain these rows, in a table too small to rule it out."""
    if problem.count >= _FEW_ROWS or not has_useful_mode(problem):
        return False
    rows = Residuals.at(problem.model, theta)
    if leverage.far_cluster(rows, problem.frequency).any():
        return False
    distance = leverage.outlyingness(rows.design, problem.frequency)[far]
    return bool(
        distance.max() > leverage.OUTER and np.all(np.abs(rows.scores[far]) < 8 * np.maximum(distance, 1))
    )


def diagnose(ordinary: Ordinary, *, has_outlying: bool) -> Cause:
    """Find the cause. Unless the ordinary fit has outlying rows too, only rows very far out are outliers."""
    problem = ordinary.task.problem
    try:
        reading, _ = read(problem, replace(ordinary.task.run, record=Record()), problem.count)
    except Error:  # The beta loss does not apply to this model, so there is no robust update to advise.
        return Cause("other")
    below, above, _ = tail_areas(problem.model, reading.start)
    smaller = np.where(problem.frequency > 0, np.minimum(below, above), np.nan)
    far, fault = smaller < cutoff(problem), reading.cause
    if reading.band is not None:
        errors = gross_errors(problem, reading.band)
        far = errors | far if fault is None else errors
    elif fault is not None:
        far = np.zeros_like(far)

    if far.any() and _may_be_noise(problem, reading.start, far):
        text = (
            "The rows that lie far from the fit are far out in the predictors too, and too few to show whether they "
            "are errors or only noisier. Look at them: if they are errors, fit Robust()."
        )
        return Cause("spread", text, "transform the response or the predictors")
    if fault is not None and fault.kind != "loss":
        text, misses_mean = f"{fault.text[0].upper()}{fault.text[1:]}", fault.kind == "shape"
        if far.any():
            return Cause(
                "outliers", f"{text}, but that does not explain those rows.", fault.remedy, far, misses_mean
            )
        return Cause(fault.kind, f"{text}.", fault.remedy, misses_mean=misses_mean)
    # With few rows a parameter, a robust fit understates the noise, so its tail areas have to be far smaller.
    chance = 1e-6 if problem.count >= 10 * reading.start.size else 1e-20
    is_sure = (smaller < cutoff(problem, chance)).any()
    if far.any() and (has_outlying or is_sure or (reading.rival is not None and far.sum() > 2)):
        return Cause("outliers", "The other rows look as the model says.", rows=far)
    return Cause("other")
