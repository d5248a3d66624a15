"""Predict a mixed model's rows, or whole sets of them, from all its other rows.

The draws are reweighted, with Pareto smoothing (Vehtari, Gelman and Gabry 2017). A set whose weights cannot be trusted
gets a new fit, where that is cheap.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, logsumexp, softmax

from postbayes._checks.mixed.fit import MixedFit
from postbayes._checks.mixed.left_out_terms import LeftOutTerms
from postbayes._data.side_columns import is_nested
from postbayes._engines.importance import k_limit, pareto_smooth
from postbayes._errors import FitError
from postbayes._models.mixed.laplace import Laplace
from postbayes._models.mixed.model import Mixed
from postbayes._objective.mixed.sampling import can_integrate

_WEIGHTS_AT_ONCE = 2**22
_MAX_REFITS = 20
_MAX_ROWS_REFITTED = 50_000
_REFIT_DRAWS = 1000
_BRIDGE_ITERATIONS = 50

_FEWEST_EFFECTIVE_DRAWS = 5
"""A score that rests on fewer is remote."""


class Scores(NamedTuple):
    """For each set or row, its log predictive density, and the flags of `LeftOut`."""

    log_score: np.ndarray
    unreliable: np.ndarray
    remote: np.ndarray


def leave_out(fit: MixedFit, sets: np.ndarray | None) -> Scores:
    """Score each set by the joint density of its rows. Without `sets`, score one copy of each row.

    Raises:
        ModelError: If that cannot be done. The message is a clause that says why.
    """
    terms = LeftOutTerms(fit, Mixed.of(fit.task.problem), sets, source=fit)
    count, draws = int(terms.codes.max()) + 1, len(terms.points)
    batches = 1 if terms.holds_units else math.ceil(count * draws / _WEIGHTS_AT_ONCE)

    log_score, effective_draws, pareto_k = np.empty((3, count))
    for chosen in np.array_split(np.arange(count), batches):
        log_weight, log_density = terms.of(chosen)
        weights, pareto_k[chosen] = pareto_smooth(log_weight)
        with np.errstate(divide="ignore"):
            log_score[chosen], effective_draws[chosen] = _log_mean(log_density, np.log(weights))

    is_unreliable = pareto_k > k_limit(draws)
    if can_integrate(fit.model):
        refits = min(_MAX_REFITS, _MAX_ROWS_REFITTED // len(fit.model.x), is_unreliable.sum())
        for code in np.argsort(-pareto_k)[:refits]:
            with suppress(FitError):
                log_score[code], effective_draws[code] = _refit(terms, code)
                is_unreliable[code] = False
    return Scores(log_score, is_unreliable, effective_draws < _FEWEST_EFFECTIVE_DRAWS)


def is_approximate(fit: MixedFit, sets: np.ndarray | None) -> bool:
    """Whether the scores of these sets rest on Laplace's approximation."""
    holds_units = sets is not None and is_nested(fit.model.units, sets)
    return holds_units and isinstance(fit.marginal, Laplace) and not fit.model.rows.is_normal


def _log_mean(log_values: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log of each weighted mean along the last axis, and the effective number of draws that it rests on."""
    log_terms = log_values + log_weights
    return np.asarray(logsumexp(log_terms, axis=-1)), 1 / np.sum(softmax(log_terms, axis=-1) ** 2, axis=-1)


def _refit(terms: LeftOutTerms, code: int) -> tuple[np.ndarray, np.ndarray]:
    """The `_log_mean` of one set's density under a posterior without it, whose draws are pooled with the fit's.

    An outlying set's density is decided where the fit's draws lie, and the new ones seldom go there.
    """
    fit, chosen = terms.fit, np.array([code])
    weights = fit.model.weights - terms.removed * (terms.codes == code)
    without = MixedFit.drawn(replace(fit.model, weights=weights), fit.task, _REFIT_DRAWS, "independence")
    new, old = replace(terms, source=without).of(chosen), terms.of(chosen)

    log_likelihood = -np.append(new.log_weight, old.log_weight)
    log_weights = _bridge_weights(log_likelihood, old.log_weight.size / new.log_weight.size)
    return _log_mean(np.append(new.log_density, old.log_density), log_weights)


def _bridge_weights(log_likelihood: np.ndarray, old_per_new: float) -> np.ndarray:
    """The log weights that turn the pooled draws into draws of the posterior without a set (Meng and Wong 1996).

    With L the set's likelihood and c its mean under that posterior, a draw's weight is 1 / (1 + old_per_new × L / c).
    """

    def log_weights(log_c: np.ndarray) -> np.ndarray:
        return log_softmax(-np.logaddexp(0, np.log(old_per_new) + log_likelihood - log_c))

    log_c = np.median(log_likelihood, keepdims=True)
    for _ in range(_BRIDGE_ITERATIONS):
        log_c = np.asarray(logsumexp(log_likelihood + log_weights(log_c)))
    return log_weights(log_c)
