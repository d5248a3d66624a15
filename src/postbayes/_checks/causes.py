"""Tell gross outliers from clean data of the wrong shape, by looking at both from a robust fit.

Skew, uneven noise and overdispersion all leave rows that the model cannot explain. But a robust update would
then describe the wrong thing, so rows count as outliers only if the rest of the data look right.
"""

from dataclasses import dataclass, field
from typing import Literal

import jax
import numpy as np
from jax import Array
from scipy.special import bdtrc, ndtr, ndtri

from postbayes._checks.ordinary import Ordinary
from postbayes._engines import modes
from postbayes._errors import Error
from postbayes._gibbs import pilots, shape
from postbayes._gibbs.leave_out import centres
from postbayes._gibbs.objective import has_useful_mode
from postbayes._gibbs.values import tail_areas
from postbayes._models.problem import Model, Problem
from postbayes._runtime.compiling import compiled
from postbayes.losses._density import Beta

_SHOULDER = 2.3
_ABSURD = 25
"""So many local standard deviations are more than uneven noise explains."""


@dataclass(frozen=True)
class Cause:
    """Why the model misfits.

    Attributes:
        kind: `shape` if the bulk of the rows does not describe their mean; `spread` if the noise is uneven;
            `other` if no cause was found.
        text: A sentence that says so.
        remedy: A change to the model that would remove it.
        rows: For `outliers`, whether each row is one.
    """

    kind: Literal["outliers", "shape", "spread", "other"]
    text: str = ""
    remedy: str = "try another family or more terms"
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=bool))


def cutoff(problem: Problem, chance: float = 0.01) -> float:
    """The tail area that any of the rows falls below, on either side, with this chance."""
    return chance / problem.count / 2


def diagnose(ordinary: Ordinary, *, has_outlying: bool) -> Cause:
    """Find the cause. Unless the ordinary fit has outlying rows too, only rows very far out are outliers."""
    problem, frequency = ordinary.task.problem, ordinary.task.problem.frequency
    if (theta := _robust_fit(ordinary)) is None:
        return Cause("other")
    below, above, discrete = tail_areas(problem.model, theta)
    scores = np.where(frequency > 0, shape.normal_scores(below, above, discrete), np.nan)
    smaller = np.where(frequency > 0, np.minimum(below, above), np.nan)
    far = smaller < cutoff(problem)

    if shape.overdispersion(scores, discrete, frequency):
        return Cause(
            "shape", "The counts are overdispersed, even in their bulk.", "use a negative or beta binomial"
        )
    if side := _skewed_side(scores, far, frequency):
        remedy = 'transform the response, as in log(y), or use a family such as "lognormal" or "gamma"'
        return Cause("shape", f"The residuals are skewed to the {side}, even in their bulk.", remedy)
    if gathered := shape.gathering(problem, np.abs(scores) > 4.3):
        text = f"One level is noisier than the rest: {gathered.replace('discounted', 'far')}."
        return Cause("shape", text, "let the noise differ by level")
    if (local := _locally_scaled(problem, theta, scores, far | discrete)) is not None:
        if (absurd := np.abs(local) > _ABSURD).any():
            return Cause(
                "outliers", "The noise is uneven, but not enough to explain those rows.", rows=absurd
            )
        text = "The noise is larger in some parts of the data than in others (heteroskedasticity)."
        return Cause("spread", text, "transform the response or model the noise")
    is_sure = problem.count >= 10 * theta.size and (smaller < cutoff(problem, 1e-6)).any()
    if far.any() and (has_outlying or is_sure):
        return Cause("outliers", "The other rows look as the model says.", rows=far)
    return Cause("other")


def _robust_fit(ordinary: Ordinary) -> np.ndarray | None:
    """The mode that `Robust()` describes, or a rough posterior mean where no mode is sought."""
    problem = ordinary.task.problem
    try:
        pilot = problem.pilot or pilots.robust(problem)
        objective = ordinary.objective.but(scorer=Beta(0.25)._bind(problem, lambda: pilot.scales))
        if not has_useful_mode(problem):
            return pilots.glimpse(objective.but(rate=1.5), pilot.start).mean(axis=0)
        mode = modes.climb(objective, pilot.start, steps=40)
        if not mode.is_peak:
            mode = modes.climb(objective.but(with_prior=1.0), pilot.start, steps=40)
    except Error:  # The beta loss does not apply to this model, so there is no robust update to advise.
        return None
    return mode.theta if mode.is_peak else None


def _skewed_side(scores: np.ndarray, far: np.ndarray, frequency: np.ndarray) -> str | None:
    """A slight lean counts too, if the far rows lie on its side and are joined to the bulk by many others."""
    skew, error = shape.skewness(scores, frequency)
    leaning = np.sign(skew) * scores
    shoulder = int(frequency @ ((leaning > _SHOULDER) & ~far))
    is_joined = bdtrc(shoulder - 1, int(frequency @ np.isfinite(scores)), ndtr(-_SHOULDER)) < 0.1
    is_tail = is_joined and frequency @ (far & (leaning > 0)) > 3 * frequency @ (far & (leaning < 0))
    if abs(skew) > max(shape.LEAST_SKEW, (1.3 if is_tail else 2.8) * error):
        return "right" if skew > 0 else "left"
    return None


def _locally_scaled(
    problem: Problem, theta: np.ndarray, scores: np.ndarray, skip: np.ndarray
) -> np.ndarray | None:
    """The scores over their local spread, if that follows the fitted value, a predictor, or its extremes."""
    used = np.isfinite(scores) & ~skip
    weights = problem.frequency[used]
    if weights.sum() < 20:
        return None
    sizes = _standardised(-np.exp(-(scores[used] ** 2) / 2), weights)
    best, feature, tried = 0.0, scores, 0
    for direction in np.eye(theta.size + 1, theta.size, -1)[:65]:
        column = _centres(problem.model, theta, direction)[int(direction.any())]
        if not np.isfinite(column[used]).all() or np.ptp(column[used]) <= 1e-9 * np.abs(column[used]).max():
            continue
        column = (column - np.median(column[used])) / column[used].std()
        for each in (column.clip(-3, 3), np.abs(column).clip(0, 3)):
            strength, tried = (
                abs(np.average(sizes * _standardised(each[used], weights), weights=weights)),
                tried + 1,
            )
            if strength > best:
                best, feature = strength, each
    if best < max(0.1, -ndtri(0.0025 / max(tried, 1)) / np.sqrt(weights.sum())):
        return None
    bins = np.searchsorted(np.quantile(feature[used], np.linspace(0, 1, 7)[1:-1]), feature)
    local = scores.copy()
    for each in np.unique(bins[used]):
        local[bins == each] /= max(1, np.nanmedian(np.abs(scores[bins == each])) / 0.6745)
    return local


def _standardised(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    values = values - np.average(values, weights=weights)
    return values / np.sqrt(np.average(values**2, weights=weights) + 1e-18)


@compiled
def _centres(model: Model, theta: Array, direction: Array) -> tuple[Array, Array]:
    """Each row's centre and its slope along a direction, which in a regression is a predictor."""
    return jax.jvp(lambda point: centres(model(point).sites), (theta,), (direction,))
