"""The cumulative link model in NumPy, for the rough fits of an ordinal response.

A row of category y has the log likelihood ℓ = log(F(h) − F(l)), with h = c_y − η and l = c_(y−1) − η. It is concave in
the coefficients and the offsets c, which `cutpoints` describes.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from postbayes._models.regression.families.links import LINKS
from postbayes._models.regression.least_squares import Penalty

_BEYOND = 40.0
_MAX_STEPS = 40

_GAP_ROWS, _GAP_RATE = 0.1, 0.02
"""Each gap has the penalty rows × log(gap) − rate × gap, which keeps an empty category's positive and finite."""


class RatingsFit(NamedTuple):
    """The coefficients with the intercept first, the offsets, and the covariance of the coefficients."""

    coefficients: np.ndarray
    offsets: np.ndarray
    covariance: np.ndarray


class _Terms(NamedTuple):
    """Each row's ℓ, and its derivatives in h and in l."""

    value: np.ndarray
    by_high: np.ndarray
    by_low: np.ndarray
    by_high_twice: np.ndarray
    by_low_twice: np.ndarray


def _terms(link: str, y: np.ndarray, eta: np.ndarray, offsets: np.ndarray) -> _Terms:
    low, high = offsets.take(y - 1, mode="clip") - eta, offsets.take(y, mode="clip") - eta
    low, high = (
        np.where(y > 0, low, np.minimum(high, 0) - _BEYOND),
        np.where(y < offsets.size, high, np.maximum(low, 0) + _BEYOND),
    )
    ends = np.stack([high, low])
    log_cdf = special.log_expit if link == "logit" else special.log_ndtr
    log_inner, log_outer = log_cdf(np.where(low + high > 0, -ends[::-1], ends))
    value = log_inner + np.log(-np.expm1(log_outer - log_inner))

    # With the density f and its slope ψ f, each derivative is d = ± f / p, and its own derivative is d (ψ − d).
    if link == "logit":
        log_density, psi = special.log_expit(ends) + special.log_expit(-ends), -np.tanh(ends / 2)
    else:
        log_density, psi = -(ends**2 + np.log(2 * np.pi)) / 2, -ends
    first = np.exp(log_density - value) * [[1], [-1]]
    return _Terms(value, *first, *(first * (psi - first)))


def score_and_information(
    link: str, y: np.ndarray, eta: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's derivative of ℓ in η, and its Fisher information Σ (f_k − f_(k−1))² / p_k."""
    own = _terms(link, y, eta, offsets)
    # Both links are symmetric, so each cutpoint is taken where F is small.
    z = np.concatenate([[-np.inf], offsets, [np.inf]])[:, None] - eta
    tail = LINKS[link].mean(-np.abs(z))
    mass = np.where((z[:-1] < 0) & (z[1:] >= 0), 1 - tail[:-1] - tail[1:], np.abs(np.diff(tail, axis=0)))
    information = np.sum(np.diff(LINKS[link].derivative(z), axis=0) ** 2 / (mass + 1e-300), axis=0)
    return -(own.by_high + own.by_low), np.maximum(information, 1e-8)


def scores_of_offsets(link: str, y: np.ndarray, eta: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Each row's derivative of ℓ in each offset, shaped (rows, offsets). Their sum is minus that in η."""
    own, positions = _terms(link, y, eta, offsets), np.arange(offsets.size)
    return own.by_high[:, None] * (y[:, None] == positions) + own.by_low[:, None] * (
        y[:, None] == positions + 1
    )


def tail_areas(link: str, y: np.ndarray, eta: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The smaller of P(Y ≤ y) and P(Y ≥ y) for each row."""
    ends = np.concatenate([[-np.inf], offsets, [np.inf]])
    return LINKS[link].mean(np.minimum(ends[y + 1] - eta, eta - ends[y]))


def marginal_cutpoints(link: str, y: np.ndarray, weights: np.ndarray, level_count: int) -> np.ndarray:
    """The cutpoints of a model without predictors."""
    totals = np.cumsum(np.bincount(y, weights, level_count) + 0.1 * weights.sum() / weights.size)
    return LINKS[link].predictor(totals[:-1] / totals[-1])


def fit_ratings(
    link: str,
    x: np.ndarray,
    y: np.ndarray,
    offset: np.ndarray,
    weights: np.ndarray,
    penalty: Penalty,
    coefficients: np.ndarray,
    offsets: np.ndarray,
) -> RatingsFit:
    """The penalised maximum likelihood fit, by Newton's method from this start. The offset that is 0 stays so."""
    size, count = x.shape[1], offsets.size
    is_free = np.append(np.ones(size, dtype=bool), offsets != 0)
    above, below = (_indicators(positions, count) for positions in (y, y - 1))
    to_gaps = np.diff(np.eye(count), axis=0)

    def evaluate(point: np.ndarray) -> tuple[float, _Terms]:
        terms, gaps = _terms(link, y, x @ point[:size] + offset, point[size:]), to_gaps @ point[size:]
        log_prior = penalty.gradient(point[:size]) @ (point[:size] - penalty.centre) / 2
        log_prior += np.sum(_GAP_ROWS * np.log(gaps) - _GAP_RATE * gaps)
        return float(weights @ terms.value + log_prior), terms

    def derivatives(point: np.ndarray, terms: _Terms) -> tuple[np.ndarray, np.ndarray]:
        """The gradient, and minus the Hessian."""
        _, h, l, hh, ll = (weights * term for term in terms)  # noqa: E741
        hl, gaps = -h * terms.by_low, to_gaps @ point[size:]
        of_coefficients = penalty.gradient(point[:size]) - x.T @ (h + l)
        of_offsets = above @ h + below @ l + (_GAP_ROWS / gaps - _GAP_RATE) @ to_gaps
        mixed = above @ ((hh + hl)[:, None] * x) + below @ ((ll + hl)[:, None] * x)
        neighbours = np.diag((below @ hl)[:-1], 1)
        among_offsets = to_gaps.T * (_GAP_ROWS / gaps**2) @ to_gaps
        among_offsets -= np.diag(above @ hh + below @ ll) + neighbours + neighbours.T
        among_coefficients = penalty.precision - x.T * (hh + 2 * hl + ll) @ x
        curvature = np.block([[among_coefficients, mixed.T], [mixed, among_offsets]])
        return np.append(of_coefficients, of_offsets)[is_free], curvature[np.ix_(is_free, is_free)]

    point, covariance = np.append(coefficients, offsets), np.zeros((size, size))
    with np.errstate(all="ignore"):
        value, terms = evaluate(point)
        for _ in range(_MAX_STEPS):
            gradient, curvature = derivatives(point, terms)
            covariance = np.linalg.inv(curvature + np.diag(1e-12 * np.diag(curvature)))
            step = np.zeros(point.size)
            step[is_free] = covariance @ gradient
            if not gradient @ step[is_free] > 1e-3:
                break
            for length in 0.5 ** np.arange(30):
                trial_value, trial_terms = evaluate(point + length * step)
                if trial_value > value:
                    point, value, terms = point + length * step, trial_value, trial_terms
                    break
    return RatingsFit(point[:size], point[size:], covariance[:size, :size])


def _indicators(positions: np.ndarray, count: int) -> sparse.csr_array:
    """The matrix that adds up the rows by the position of one of their cutpoints. An end category lacks one."""
    rows = np.flatnonzero((positions >= 0) & (positions < count))
    return sparse.csr_array((np.ones(rows.size), (positions[rows], rows)), shape=(count, positions.size))
