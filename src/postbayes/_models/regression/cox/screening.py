"""Find the gross errors in a Cox regression, for `Robust()` and `check`.

A gross error has a hazard that is κ times what its predictors say, with κ far from 1. So the rows are fitted by EM as a
mixture over a few values of κ. If that is clearly likelier than the plain model, the rows that it takes for errors are
set aside. On clean data it nearly never is, and every row is kept.

Wrong predictors can flatten the fit and so hide from that test. The rows that are far out in a predictor are therefore
left out at first, and join only if they agree with the others.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from postbayes._data import scales
from postbayes._data.units import Units
from postbayes._models.regression.cox.partial import Partial, weak_penalty

_FACTORS = np.array([1, 1 / 200, 1 / 20, 20, 200])
"""The values of κ."""

_MAX_SHARE = 0.1
"""No more of the rows than this are taken for errors, which keeps the mixture from becoming a model of frailty."""

_BAND = 0.04
"""The rows of the highest and the lowest risks have shares of their own. Each band is this share of the rows."""

_LEAST_GAIN = 8.0
"""The mixture must raise the log likelihood by so much. The mild misfit of a real table often gives 5."""

_SMALL_HAZARD, _LARGE_HAZARD = 0.02, 4.0
"""A row whose cumulative hazard H lies between these is plausible by itself, and is kept whatever the mixture says."""

_MAX_STEPS = 60

_GAP = 2.0
"""Times lie apart from the others if the shortest of them is so many times the longest of those."""

_FAR = 3.0
"""A row is far if it lies beyond a quartile by so many times that quartile's distance from the median."""

_LEVEL = 0.01
"""The chance that far rows which follow the model are found to disagree."""

_MAX_PRECISION_GAIN = 2.5
"""Far rows that would multiply a coefficient's precision by more cannot be checked against the others."""


def gross_errors(rows: Partial, time: np.ndarray, raw: np.ndarray, units: Units) -> np.ndarray:
    """Whether each row is a gross error. `raw` has the predictors as they were written, shaped (rows, columns)."""
    rows = replace(rows, weights=units.effective_frequency)
    is_late = _beyond_gap(rows, time) & (rows.sets.entry_order is None)
    rows = replace(rows, weights=rows.weights * ~is_late)
    is_far = _far_by_column(raw, units.frequency)
    is_left_out = is_far.any(axis=0)
    is_error = _errors_of_mixture(replace(rows, weights=rows.weights * ~is_left_out))
    is_bad = _bad_leverage(replace(rows, weights=rows.weights * ~is_error), is_far)
    if not np.array_equal(is_bad, is_left_out):
        is_error = _errors_of_mixture(replace(rows, weights=rows.weights * ~is_bad))
    return is_error | is_bad | is_late


def _fit(rows: Partial, factors: np.ndarray | float = 1.0) -> Partial:
    """The fit under the rows' weights times these."""
    return replace(rows, weights=rows.weights * factors).maximised(weak_penalty(len(rows.x)))


def _errors_of_mixture(rows: Partial) -> np.ndarray:
    """The rows whose κ is unlikely to be 1, or none if the mixture is not needed."""
    weights, is_event, penalty = rows.weights, rows.sets.is_event, weak_penalty(len(rows.x))
    plain = _fit(rows)
    fit = _trimmed_fit(plain)
    bands = _bands_of_risk(fit)
    band_weights = weights * (bands == np.arange(3)[:, None])

    shares = np.append(1 - _MAX_SHARE, np.full(_FACTORS.size - 1, _MAX_SHARE / (_FACTORS.size - 1)))
    chances, _ = _expectation(shares[:, None], fit.expected, is_event)
    gain, hazard = -np.inf, fit.expected
    for _ in range(_MAX_STEPS):
        # M step: given each row's mean κ as an offset, the rest is Cox's model. One step of Newton's is enough.
        shares, mean_factors = _shares(chances @ band_weights.T)[:, bands], _FACTORS @ chances
        fit = replace(fit, weights=weights, offset=rows.offset + np.log(mean_factors)).maximised(
            penalty, steps=1
        )

        hazard = fit.expected / mean_factors
        chances, log_terms = _expectation(shares, hazard, is_event)
        log_likelihood = fit.log_likelihood + weights @ (log_terms + is_event * (1 - np.log(mean_factors)))
        previous, gain = gain, log_likelihood - plain.log_likelihood
        if gain - previous < 0.01 or gain + _MAX_STEPS * (gain - previous) < _LEAST_GAIN:
            break
    # Losing a clean long survivor steepens the fit by much, so it takes more evidence.
    is_survivor = (hazard > _LARGE_HAZARD) & (chances[0] < 0.05)
    is_early = is_event & (hazard < _SMALL_HAZARD) & (chances[0] < 0.5)
    return (is_survivor | is_early) & (weights > 0) & (gain > _LEAST_GAIN)


def _trimmed_fit(plain: Partial) -> Partial:
    """A start that long survivors cannot hold: a fit without the longest times, then without the largest hazards."""
    fit, weights, penalty = plain, plain.weights, weak_penalty(len(plain.x))
    sample, size = scales.representatives(np.ceil(weights), 10_000), plain.exposure
    for _ in range(4):
        is_kept = size <= np.quantile(size[sample], 1 - _MAX_SHARE)
        fit = replace(fit, weights=weights * is_kept).maximised(penalty, steps=2)
        size = fit.expected
    return fit


def _bands_of_risk(fit: Partial) -> np.ndarray:
    """0 for the rows of lowest risk, 2 for those of highest, and 1 for the rest. Wrong predictors reach the ends."""
    sample = scales.representatives(np.ceil(fit.weights), 10_000)
    low, high = np.quantile(fit.eta[sample], [_BAND, 1 - _BAND])
    return 1 + (fit.eta > high) - (fit.eta < low)


def _shares(counts: np.ndarray) -> np.ndarray:
    """The share of each κ in each band, from their expected counts, with the errors held to `_MAX_SHARE` in all."""
    counts = counts + 1e-12
    errors = counts[1:] / counts.sum(axis=0) * min(1, _MAX_SHARE * counts.sum() / counts[1:].sum())
    return np.vstack([np.maximum(1 - errors.sum(axis=0), 1e-12), errors])


def _expectation(
    shares: np.ndarray, hazard: np.ndarray, is_event: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The E step: the probability of each κ in each row, and the log of Σ share κ^δ exp(−κ H)."""
    log_terms = np.log(shares) + np.outer(np.log(_FACTORS), is_event) - np.outer(_FACTORS, hazard)
    largest = log_terms.max(axis=0)
    terms = np.exp(log_terms - largest)
    totals = terms.sum(axis=0)
    return terms / totals, largest + np.log(totals)


def _beyond_gap(rows: Partial, time: np.ndarray) -> np.ndarray:
    """The few rows whose times are far longer than all the others', as in another unit. Ranks alone hardly show them.

    They are no errors if their strata or their predictors explain them, or if they are all but free of events.
    """
    sets, weights = rows.sets, rows.weights
    longest = np.flatnonzero(weights)[np.argsort(-time[weights > 0])]
    shares = np.cumsum(weights[longest]) / weights.sum()
    gaps = np.flatnonzero((time[longest[:-1]] > _GAP * time[longest[1:]]) & (shares[:-1] < _MAX_SHARE))
    is_late = time >= (time[longest[gaps[-1]]] if gaps.size else np.inf)
    if weights @ (is_late & sets.is_event) < 3:
        return np.zeros(time.size, dtype=bool)
    starts = np.flatnonzero(sets.is_first)
    late, whole = (np.add.reduceat(values[sets.order], starts) for values in (weights * is_late, weights))
    is_explained = np.median(rows.eta[is_late]) < np.quantile(rows.eta, 0.15) or (late > whole / 2).any()
    return is_late & (not is_explained)


def _far_by_column(raw: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    """Whether each row is far out in each predictor, shaped (columns, rows). No row is far in a dummy."""
    sample = raw[scales.representatives(frequency, 10_000)]
    low, median, high = np.quantile(sample, [0.25, 0.5, 0.75], axis=0, method="nearest")
    is_above = raw > high + _reach(high - median, median - low)
    is_below = raw < low - _reach(median - low, high - median)
    return (is_above | is_below).T & (frequency > 0)


def _reach(gap: np.ndarray, other_gap: np.ndarray) -> np.ndarray:
    """How far beyond a quartile the rows may lie. The long tail of a clearly skewed column gets up to 5 times more."""
    skew = gap / np.maximum(1.3 * other_gap, 1e-9 * gap + 1e-300)
    return np.where(gap > 0, _FAR * gap * np.clip(skew**1.5, 1, 5), np.inf)


def _bad_leverage(rows: Partial, is_far: np.ndarray) -> np.ndarray:
    """The far rows of each predictor whose coefficient they move beyond chance (Hausman 1978), or all but decide."""
    is_bad, is_open = np.zeros(rows.weights.size, dtype=bool), is_far.any(axis=1)
    if not is_open.any():
        return is_bad
    inner, precision = _fit(rows, 1.0 * ~is_far.any(axis=0)), weak_penalty(len(rows.x)).precision
    inner_variances = np.diag(np.linalg.inv(inner.information() + precision))
    limit = -ndtri(_LEVEL / 2 / is_open.sum())
    while is_open.any():
        joint = _fit(rows, 1.0 * ~is_bad)
        variances = np.diag(np.linalg.inv(joint.information() + precision))
        # The floor keeps a shift that is slight beside the standard error from counting.
        sds = np.sqrt(np.maximum(inner_variances - variances, inner_variances / 25))
        conflict = np.abs(joint.coefficients - inner.coefficients) / sds / limit
        conflict = is_open * np.maximum(conflict, inner_variances / variances / _MAX_PRECISION_GAIN)
        if conflict.max() < 1:
            break
        is_bad |= is_far[conflict.argmax()]
        is_open &= (is_far & ~is_bad).any(axis=1)
    return is_bad
