"""Tell gross outliers from clean data of the wrong shape, by looking at both from a robust fit.

Skew, uneven noise and overdispersion all leave rows that the model cannot explain. But a robust update would
then describe the wrong thing, so rows count as outliers only if the rest of the data look right.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import jax
import numpy as np
from jax import Array
from scipy.special import ndtri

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

_MOST_PREDICTORS = 64
_JOINED = 1.6
"""Far rows that begin within this many times the largest other score continue the bulk's tail."""

_ABSURD = 25
"""So many local standard deviations are more than uneven noise explains."""


@dataclass(frozen=True)
class Cause:
    """Why the model misfits.

    Attributes:
        kind: `shape` if the bulk of the rows does not describe their mean; `spread` if the noise is uneven
            or too large;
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

    copies, by_copy, weights = shape.scores_by_copy(below, above, discrete, frequency)
    if shape.overdispersion(by_copy, discrete[copies], weights):
        return Cause(
            "shape", "The counts are overdispersed, even in their bulk.", "use a negative or beta binomial"
        )
    used = np.isfinite(scores) & ~discrete
    if sd := _excess_noise(scores[used & ~far], frequency[used & ~far]):
        text = f"Even the bulk of the rows has at least {sd:.1f} times the noise that the model allows."
        return Cause("spread", text, "let the model estimate its noise")
    if side := _skewed_side(by_copy, far[copies], weights):
        remedy = 'transform the response, as in log(y), or use a family such as "lognormal" or "gamma"'
        if discrete.any():
            remedy = "look for a missing predictor, or for more zeros than the family allows"
        return Cause("shape", f"The residuals are skewed to the {side}, even in their bulk.", remedy)
    if gathered := shape.gathering(problem, np.abs(scores) > 4.3):
        text = f"One level is noisier than the rest: {gathered.replace('discounted', 'far')}."
        return Cause("shape", text, "let the noise differ by level")
    features = list(_features(problem, theta, used)) if used.any() else []
    if (feature := _noise_follows(features, scores[used], far[used], frequency[used])) is not None:
        absurd = np.zeros_like(far)
        absurd[used] = np.abs(_locally_scaled(scores[used], feature)) > _ABSURD
        if absurd.any():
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
        objective = ordinary.objective.but(
            scorer=Beta(power=0.25, unit=None)._bind(problem, lambda: pilot.scales)
        )
        if not has_useful_mode(problem):
            return pilots.glimpse(objective.but(rate=1.5), pilot.start).mean(axis=0)
        mode = modes.climb(objective, pilot.start, steps=40)
        if not mode.is_peak:
            mode = modes.climb(objective.but(with_prior=1.0), pilot.start, steps=40)
    except Error:  # The beta loss does not apply to this model, so there is no robust update to advise.
        return None
    return mode.theta if mode.is_peak else None


def _excess_noise(scores: np.ndarray, frequency: np.ndarray) -> float | None:
    """The robust sd of the scores, if it is clearly above 1, as it can be when the model fixes the noise."""
    if not scores.size:
        return None
    sd = np.quantile(np.abs(scores), 0.5, weights=frequency, method="inverted_cdf") / 0.6745
    return float(sd) if sd > max(1.2, 1 + 3.5 / np.sqrt(frequency.sum())) else None


def _skewed_side(scores: np.ndarray, far: np.ndarray, frequency: np.ndarray) -> str | None:
    """The side to which the bulk leans.

    A slight lean counts if the far rows continue its tail on that side, and only a plain one if a gap cuts
    them off.
    """
    skew, error = shape.skewness(scores, frequency)
    along, against = (frequency @ (far & (sign * skew * scores > 0)) for sign in (1, -1))
    is_cut_off = far.any() and _gap(scores, far) > _JOINED
    if abs(skew) > max(
        shape.LEAST_SKEW, (3.5 if is_cut_off else 0.8 if along > 3 * against else 2.8) * error
    ):
        return "right" if skew > 0 else "left"
    return None


def _gap(scores: np.ndarray, far: np.ndarray) -> float:
    """How many times further out the nearest far row lies than any other row."""
    sizes = np.nan_to_num(np.abs(scores))
    return sizes[far].min(initial=np.inf) / sizes[~far].max(initial=1e-9)


def _features(problem: Problem, theta: np.ndarray, used: np.ndarray) -> Iterator[np.ndarray]:
    """What the noise of these rows might follow: the fitted value, each predictor, and their extremes."""
    for direction in np.eye(theta.size + 1, theta.size, -1)[: _MOST_PREDICTORS + 1]:
        column = _centres(problem.model, theta, direction)[int(direction.any())][used]
        if np.isfinite(column).all() and np.ptp(column) > 1e-9 * np.abs(column).max():
            column = ((column - np.median(column)) / column.std()).clip(-3, 3)
            yield from (column, np.abs(column))


def _noise_follows(
    features: list[np.ndarray], scores: np.ndarray, far: np.ndarray, weights: np.ndarray
) -> np.ndarray | None:
    """The feature that the size of the scores clearly follows, if there is one.

    Far rows at extreme predictors may be bad leverage points. So they count as evidence only if no gap cuts
    them off from the others, and those lean the same way.
    """

    def strengths(rows: np.ndarray) -> np.ndarray:
        sizes = _standardised(np.minimum(np.abs(scores[rows]), 4), weights[rows])
        products = [weights[rows] @ (sizes * _standardised(each[rows], weights[rows])) for each in features]
        return np.array(products) / np.sqrt(weights[rows].sum())

    if not features or weights[~far].sum() < 20:
        return None
    near = strengths(~far)
    evidence = np.abs(near)
    if (gap := _gap(scores, far)) < 2.2:
        every = strengths(np.ones_like(far))
        evidence = np.maximum(evidence, np.abs(every) * (near * np.sign(every) > 1))
    level = 0.05 if gap < _JOINED else 0.005
    needed = max(0.1 * np.sqrt(weights.sum()), -ndtri(level / 2 / len(features)))
    return features[np.argmax(evidence)] if evidence.max() > needed else None


def _locally_scaled(scores: np.ndarray, feature: np.ndarray) -> np.ndarray:
    """The scores over their robust spread in each sixth of the feature's values."""
    bins, local = np.searchsorted(np.quantile(feature, np.linspace(0, 1, 7)[1:-1]), feature), scores.copy()
    for each in np.unique(bins):
        local[bins == each] /= max(1, np.median(np.abs(scores[bins == each])) / 0.6745)
    return local


def _standardised(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    values = values - np.average(values, weights=weights)
    return values / np.sqrt(np.average(values**2, weights=weights) + 1e-18)


@compiled
def _centres(model: Model, theta: Array, direction: Array) -> tuple[Array, Array]:
    """Each row's centre and its slope along a direction, which in a regression is a predictor."""
    return jax.jvp(lambda point: centres(model(point).sites), (theta,), (direction,))
