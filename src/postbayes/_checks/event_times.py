"""Do right-censored rows have their events when the family expects them?

Time is cut into spans with equally many events. Under the model, a row's events in a span less its cumulative hazard
there have the mean 0 (Akritas 1988). The estimates were fitted to the same rows, which only makes the test cautious.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from postbayes._checks.findings import Finding
from postbayes._data.formulas.known import EXACT, RIGHT
from postbayes._models.compiled import CompiledModel
from postbayes._models.problem import Problem
from postbayes._models.regression.linear import Linear
from postbayes._objective.values import tail_areas

HAZARD = "events over time"

_SPANS = 5
_FEWEST_EVENTS = 25
_LEVEL = 0.01
_TOLERANCE = 1.2
"""Events that are too many or too few by less than this factor do not matter."""


def check_hazard(problem: Problem, theta: np.ndarray) -> list[Finding]:
    """The finding at these parameters, if the rows are right-censored and have enough events."""
    linear, units = Linear.of(problem.model), problem.units
    if linear is None or linear.known.censoring is None:
        return []
    codes, y = np.asarray(linear.known.censoring), problem.y[0]
    is_event = (codes == EXACT) & units.present
    if not np.isin(codes, (EXACT, RIGHT)).all() or units.frequency @ is_event < _FEWEST_EVENTS:
        return []

    levels = np.arange(1, _SPANS) / _SPANS
    ends = np.quantile(y[is_event], levels, weights=units.frequency[is_event], method="inverted_cdf")
    ends = np.unique([*ends, y[units.present].max()])
    events = np.diff(is_event[:, None] & (y[:, None] <= ends), axis=1, prepend=False) * 1.0
    cumulative = [_cumulative_hazards(problem.model, linear, theta, np.minimum(y, end)) for end in ends]
    hazards = np.diff(np.column_stack(cumulative), axis=1, prepend=0)

    weights, scale = units.loss_weights, units.scale[:, None]
    observed, expected = weights @ events, weights @ hazards + 1e-100
    under_design = np.diag(units.score_covariance(scale * (events - hazards)))
    variances = np.maximum(under_design, units.frequency @ (scale**2 * hazards))
    is_clear = np.abs(observed - expected) > -ndtri(_LEVEL / 2 / ends.size) * np.sqrt(variances)
    log_factors = np.abs(np.log(np.maximum(observed, 0.5) / expected))
    is_wrong = is_clear & (log_factors > np.log(_TOLERANCE))
    worst = int(np.argmax(log_factors * (is_wrong if is_wrong.any() else 1)))
    ratio = float(observed[worst] / expected[worst])
    if not is_wrong.any():
        return [Finding(HAZARD, ratio, "pass", "The events come about when the model expects them.", "A1")]
    span = f"Between {ends[worst - 1]:.4g} and {ends[worst]:.4g}" if worst else f"Up to {ends[0]:.4g}"
    text = f"{span} there are {ratio:.2g} times as many uncensored rows as the model expects."
    return [Finding(HAZARD, ratio, "warn", text, "A1")]


def _cumulative_hazards(
    model: CompiledModel, linear: Linear, theta: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """−log P(T > t) for each row at a time of its own, given that it reached its time of entry."""
    _, above, _ = tail_areas(replace(model, function=replace(linear, y=times)), theta)
    return -np.log(np.maximum(above, 1e-300))
