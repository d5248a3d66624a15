"""Has each predictor of an ordinal response one slope at all the cutpoints, as proportional odds require?

The alternative lets one predictor's slope change along the scale: P(y ≤ k) = F(c_k − η − γ x c_k). With three levels
that is Brant's (1990). It is tested by the score of γ, less its regression on the scores of the fitted parameters.
"""

import numpy as np
from jax import Array
from scipy.special import ndtri

from postbayes._checks.findings import Finding
from postbayes._data.units import Units
from postbayes._engines.runtime.compiling import PyTree, compiled
from postbayes._errors import listing
from postbayes._models.compiled import CompiledModel
from postbayes._models.distributions.cumulative import OrderedCategory
from postbayes._models.problem import Problem
from postbayes._models.regression import rough_ratings
from postbayes._models.regression.linear import Linear, coefficient_names

_NAME = "parallel slopes"
_LEVEL = 0.01

_LEAST_CHANGE = 0.1
"""A slope may change by so much between the outer cutpoints, for one sd of its predictor, and do no harm."""

_ROWS_A_PARAMETER = 5


def check_slopes(problem: Problem, theta: np.ndarray) -> list[Finding]:
    """The finding for an ordinal response of three or more levels, with predictors and enough rows; otherwise none."""
    linear, regression = Linear.of(problem.model), problem.regression
    if linear is None or regression is None or not problem.likelihood.spacing_blocks:
        return []
    if len(regression.levels) < 3 or len(linear.x) < 2 or problem.count < _ROWS_A_PARAMETER * theta.size:
        return []
    eta, offsets = _predictor_and_offsets(problem.model, theta)
    z, changes = changes_of_slopes(
        linear.link, np.asarray(linear.x).T, problem.y[0], eta, offsets, problem.units
    )

    is_wrong = (np.abs(z) > -ndtri(_LEVEL / 2 / z.size)) & (np.abs(changes) > _LEAST_CHANGE)
    if not is_wrong.any():
        text = "No predictor's slope clearly differs between the cutpoints."
        return [Finding(_NAME, float(np.abs(z).max()), "pass", text, "A1", sees_rows=False)]
    names = np.array(coefficient_names(regression.design, linear.family)[1:])
    worst_first = [index for index in np.argsort(-np.abs(z)) if is_wrong[index]]
    text = f"The slope differs between the low and the high cutpoints for {listing(names[worst_first], 4)}."
    return [Finding(_NAME, float(np.abs(z).max()), "warn", text, "A1")]


@compiled
def _predictor_and_offsets(model: CompiledModel, theta: Array) -> PyTree:
    (site,) = model(theta).sites
    assert isinstance(site.distribution, OrderedCategory)
    return site.distribution.eta, site.distribution.cutpoints


def changes_of_slopes(
    link: str, x: np.ndarray, y: np.ndarray, eta: np.ndarray, offsets: np.ndarray, units: Units
) -> tuple[np.ndarray, np.ndarray]:
    """For each column of x after the intercept: the score's z, and about how far its slope changes for one sd."""
    by_offset, weights = rough_ratings.scores_of_offsets(link, y, eta, offsets), units.loss_weights
    fitted = np.column_stack([x[:, 1:] * by_offset.sum(axis=1, keepdims=True), by_offset])
    centred = x[:, 1:] - np.average(x[:, 1:], axis=0, weights=weights)
    added = (
        -(by_offset @ offsets)[:, None] * centred / np.sqrt(np.average(centred**2, axis=0, weights=weights))
    )
    root = np.sqrt(weights)[:, None]
    efficient = added - fitted @ np.linalg.lstsq(root * fitted, root * added)[0]

    totals, free_share = weights @ efficient, 1 - fitted.shape[1] / units.frequency.sum()
    variances = np.diag(units.score_covariance(units.scale[:, None] * efficient)) / free_share
    return totals / np.sqrt(variances + 1e-12), np.ptp(offsets) * totals / (weights @ efficient**2 + 1e-12)
