"""Ways in which the clean rows can depart from the family, so that the beta loss would miss their mean."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from postbayes._data import scales
from postbayes._models.problem import Problem
from postbayes._models.regression.sketch import MOST_ROWS
from postbayes._objective import shape
from postbayes._objective.robust import local_scales
from postbayes._objective.robust.residuals import FAR, Residuals


@dataclass(frozen=True)
class Cause:
    """Why the beta loss would not describe the mean.

    Attributes:
        kind: `shape` or `spread` if the noise is not the family's, and `loss` if the fault is the loss's own.
        text: A clause that says what was found.
        remedy: A change to the model that would remove it.
    """

    kind: Literal["shape", "spread", "loss"]
    text: str
    remedy: str = "try another family or more terms"


def wrong_shape(rows: Residuals, frequency: np.ndarray) -> Cause | None:
    """Overdispersion or skew in the bulk of the rows."""
    copies, scores, weights = shape.scores_by_copy(rows.below, rows.above, rows.discrete, frequency)
    if variance := shape.overdispersion(scores, rows.discrete[copies], weights):
        text = f"the counts are overdispersed: even their bulk has {variance:.1f} times the variance allowed"
        return Cause("shape", text, "use a negative or beta binomial")
    continuous, is_noise_fixed = ~rows.discrete[copies], rows.design.size and rows.design.any(axis=0).all()
    if is_noise_fixed and (sd := shape.excess_noise(scores[continuous], weights[continuous])):
        text = f"even the bulk of the rows has at least {sd:.1f} times the noise that the model allows"
        return Cause("spread", text, "let the model estimate its noise")
    if side := shape.skewed_side(scores, weights):
        remedy = 'transform the response, as in log(y), or use a family such as "lognormal" or "gamma"'
        if rows.discrete.any():
            remedy = "look for a missing predictor, or for more zeros than the family allows"
        return Cause("shape", f"the residuals are skewed to the {side}, even in their bulk", remedy)
    return None


def uneven_noise(problem: Problem, rows: Residuals, frequency: np.ndarray) -> Cause | None:
    """Noise that is somewhere so much larger than the fit allows that clean rows would be discounted."""
    if level := noisy_level(problem, rows):
        return Cause(
            "spread", f"one level is noisier than the rest: {level}", "let the noise differ by level"
        )
    scale, sample = local_scales.fit(rows, frequency), scales.representatives(frequency, MOST_ROWS)
    is_uneven = scale.coefficients.any() and np.quantile(scale(rows.features)[sample], 0.97) > 1.5
    if is_uneven or local_scales.trend(rows, problem.frequency):
        text = "the noise is larger in some parts of the data than in others (heteroskedasticity)"
        return Cause("spread", text, "transform the response or model the noise")
    return None


def noisy_level(problem: Problem, rows: Residuals) -> str | None:
    """A level that holds more than its share of the far rows on both sides, which errors seldom do."""
    sides = [shape.gathering(problem, sign * rows.least_scores > FAR) for sign in (1, -1)]
    return shape.gathering(problem, np.abs(rows.least_scores) > FAR) if all(sides) else None


def missed_mean(rows: Residuals, frequency: np.ndarray) -> Cause | None:
    """A mean that the beta loss misses although the bulk looks right, as when the predictors' form is wrong."""
    if shape.has_near_lump(rows.least_scores, frequency):
        return None  # Those rows would explain the gap, and the beta loss is right to discount them.
    # One step of Fisher scoring leads to the log loss's fit of the rows that are not far out.
    weights = frequency * (np.abs(rows.least_scores) < FAR)
    covariance = rows.covariance(weights)
    step = covariance @ (rows.gradients.T @ (weights * rows.pearson))
    if np.max(np.abs(step) / np.sqrt(np.diag(covariance))) > 1.2:
        return Cause("loss", "the beta loss weighs the clean rows so unevenly that it misses their mean")
    return None
