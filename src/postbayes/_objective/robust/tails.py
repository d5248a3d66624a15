"""Tell gross errors from the long tail of clean rows, when the noise is not of the family's shape.

First the residuals are put on a common scale, by learning how the size of the noise varies between rows. On each
side, those beyond the 60% point are then explained in two ways: as one generalised Pareto tail, or as such a tail
and a separate lump of the k furthest rows. The likelier wins.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import betaln, gammaln, ndtri

from postbayes._data import scales
from postbayes._data.scales import NORMAL_QUARTILE
from postbayes._models.regression.rough_fit import MAX_ROWS
from postbayes._objective.robust.leverage import medians_and_spreads
from postbayes._objective.robust.residuals import FAR, Band, LocalScale, Residuals

_NEAR = 4.0
"""Rows within so many local sds inform the scale."""

_MAX_TERMS = 8
_SCORING_STEPS = 6
_FEWEST_IN_TAIL = 5
_MIN_DISTANCE = 3.0
"""No row within so many robust sds is an error."""

_LOG_ODDS_OF_ERRORS = -1.5
"""The prior odds of a lump. With these, about one clean sample in fifty loses a value."""

_SHAPES = np.arange(-0.35, 0.8, 0.1)[:, None, None]
"""The grid of the tail's shape ξ: about −0.2 for Normal noise, 0 for exponential, and 1 where there is no mean."""

_WIDTHS = np.exp(np.linspace(-0.7, 1.6, 17))[:, None]
"""The grid of the tail's scale σ, in units of the distance from the 60% point to the 75% point."""


def fit_local_scale(
    rows: Residuals, frequency: np.ndarray, first_terms: Sequence[int] = (), *, is_eager: bool = False
) -> LocalScale:
    """Regress the size of the standardised residuals on the terms that it clearly follows, chosen one at a time.

    Unlike `noise.spread.fit_spread`, this ignores far rows and has no prior, since gross errors are still present.

    Args:
        rows: The residuals of a robust fit.
        frequency: How many copies of each row to learn from.
        first_terms: Terms to start with. They are first fitted to all the rows, since the noisiest may all be too
            far out to be seen otherwise.
        is_eager: Take one term on slight evidence, where to miss a real one costs more than to add an idle one.
    """
    sample = scales.representatives(frequency, MAX_ROWS)
    features, sizes = rows.features[sample], np.abs(rows.standardised[sample])
    scale = _even_scale(features)
    terms = np.column_stack([np.ones(sample.size), scale.terms(features)])
    critical_z = -ndtri(0.01 / max(1, np.count_nonzero(np.ptp(terms, axis=0))))

    chosen, coefficients = [0, *(1 + term for term in first_terms)], np.zeros(terms.shape[1])
    coefficients[chosen] = np.linalg.lstsq(terms[:, chosen], np.log(sizes + 0.1))[0]
    coefficients[0] += np.log(np.median(sizes / np.exp(terms @ coefficients)) / NORMAL_QUARTILE + 1e-12)
    while True:
        for _ in range(_SCORING_STEPS):  # Fisher scoring for E|r| = √(2/π) exp(terms @ coefficients).
            is_near, working = _working_residuals(sizes / np.exp(terms @ coefficients))
            coefficients[chosen] += np.linalg.lstsq(terms[:, chosen][is_near], working)[0]
        is_near, working = _working_residuals(sizes / np.exp(terms @ coefficients))
        z = _score_statistics(terms[is_near], chosen, working)
        needed = 1.5 if is_eager and len(chosen) == 1 else critical_z
        if z.max() < needed or len(chosen) > _MAX_TERMS:
            return replace(scale, level=float(coefficients[0]), coefficients=coefficients[1:])
        chosen.append(int(np.argmax(z)))


def scale_beside_suspects(rows: Residuals, frequency: np.ndarray, is_suspect: np.ndarray) -> LocalScale:
    """The local scale of a fit without its suspects. They inform it only if they follow a trend."""
    first_terms = trending_terms(rows, frequency)
    return fit_local_scale(
        rows, frequency if first_terms else frequency * ~is_suspect, first_terms, is_eager=True
    )


def trending_terms(rows: Residuals, frequency: np.ndarray) -> list[int]:
    """The term, if there is one, with which the residuals grow when the far rows count too (Spearman's test).

    In a small table those rows are most of the evidence. Many on one side are none, since errors come so.
    """
    sample = scales.representatives(frequency, MAX_ROWS)
    scores, features = rows.scores[sample], rows.features[sample]
    fewer, more = sorted([np.sum(scores > FAR), np.sum(scores < -FAR)])
    if not 0 < more < 4 * (1 + fewer):
        return []
    terms = _even_scale(features).terms(features)
    varying = np.flatnonzero(np.ptp(terms, axis=0))
    if not varying.size:
        return []
    ranks = pd.DataFrame(np.column_stack([np.abs(scores), terms[:, varying]])).rank().to_numpy()
    correlations = np.abs(np.corrcoef(ranks.T)[0, 1:])
    needed = max(0.3, -ndtri(0.1 / varying.size) / np.sqrt(sample.size))
    return [int(varying[np.argmax(correlations)])] if correlations.max() > needed else []


def _even_scale(features: np.ndarray) -> LocalScale:
    """The scale that is 1 everywhere, with its terms placed on these features."""
    middle, spread = medians_and_spreads(features)
    spread[spread <= 1e-9 * np.abs(middle)] = np.inf
    low, high = np.arcsinh((np.quantile(features, [0.005, 0.995], axis=0) - middle) / spread)
    reach = np.array([np.floor(4 * low), np.ceil(4 * high)]) / 4  # Rounded, so as to tell of no one row.
    return LocalScale(middle, spread, reach, 0.0, np.zeros(2 * middle.size))


def _working_residuals(ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which rows are near, and by what share each of their sizes exceeds what the scale expects."""
    is_near = ratios < _NEAR
    return is_near, np.minimum(ratios[is_near], 3) / np.sqrt(2 / np.pi) - 1


def _score_statistics(terms: np.ndarray, chosen: list[int], working: np.ndarray) -> np.ndarray:
    """The size of each term's z statistic, once the chosen ones are partialled out."""
    basis = np.linalg.qr(terms[:, chosen])[0]
    partialled = terms - basis @ (basis.T @ terms)
    lengths = np.linalg.norm(partialled, axis=0)
    return np.abs(working @ partialled) / np.where(lengths > 1e-6, lengths, np.inf) / (working.std() + 1e-12)


def fit_band(
    rows: Residuals, scale: LocalScale, believed: np.ndarray, judged: np.ndarray, count: int
) -> Band:
    """The band whose cuts follow the tails of the residuals, for a table of `count` rows.

    `believed` is how many copies of each row inform the fit, and `judged` how many make up the tails.
    """
    local = scale(rows.features)
    is_near = np.abs(rows.standardised) < _NEAR * local
    covariance = rows.covariance(believed * is_near / local**2)
    band = Band(rows.theta, covariance, -np.inf, np.inf, scale, uses_scores=rows.are_proportions)
    sample = scales.representatives(judged, MAX_ROWS)
    jitter = np.clip(rounding_noise(rows.y[sample], sample.size) / rows.sd[sample], -1.5, 1.5)
    studentised = (rows.standardised[sample] + jitter) / band.predictive_sds(rows)[sample]
    return replace(band, low=-upper_cut(-studentised, count), high=upper_cut(studentised, count))


def common_value(y: np.ndarray, frequency: np.ndarray) -> float | None:
    """A value that a quarter of the rows take, or a 0 that a tenth do, unless it looks like a code for a gap."""
    sample = y[scales.representatives(frequency, MAX_ROWS)]
    values, counts = np.unique(sample, return_counts=True)
    value, share = values[np.argmax(counts)], counts.max() / sample.size
    if share < 0.25 or counts.max() < 4:
        value, share = 0.0, np.mean(sample == 0)
        if share < 0.1 or share * sample.size < 3 or np.mean(sample < 0) > 0.05:
            return None
    others = sample[sample != value]
    if not others.size:
        return None
    is_isolated = np.quantile(np.abs(others - value), 0.1) > 1.5 * scales.spread(others) > 0
    is_code = is_isolated and share < 0.4 and np.unique(others).size > 10
    return None if is_code else float(value)


def rounding_noise(y: np.ndarray, count: int) -> np.ndarray:
    """So many values of noise that undoes the rounding of these responses, whose ties would look like lumps."""
    step = np.diff(np.unique(y)).min(initial=np.ptp(y))
    return step * np.random.default_rng(0).uniform(-0.5, 0.5, count)


def upper_cut(values: np.ndarray, count: int) -> float:
    """The value above which rows are gross errors, in a table of `count` rows of which these are a sample."""
    values = np.sort(values)
    wild_distance = 15 * scales.spread(values)
    usual = values[np.abs(values - scales.median(values)) <= wild_distance]
    q15, q25, median, threshold, q75, q85 = np.quantile(usual, [0.15, 0.25, 0.5, 0.6, 0.75, 0.85])
    tail = values[values > threshold]
    if tail.size <= _FEWEST_IN_TAIL or not q25 < median < threshold < q75:
        return float(median + wild_distance)
    unit = q75 - threshold

    # Tukey's g is the log sd of a lognormal whose quantiles are as lopsided as these. The quartiles hold it down
    # if a lump reaches the 85% point.
    outer_g = np.log((q85 - median) / (median - q15)) / ndtri(0.85)
    inner_g = np.log((q75 - median) / (median - q25)) / ndtri(0.75)
    log_joint = _pareto_log_joint((tail - threshold) / unit, min(outer_g, inner_g + 0.4))
    least_distance = _MIN_DISTANCE * (q75 - median) / NORMAL_QUARTILE
    errors = _count_errors(log_joint, (tail[::-1] - median) / unit, least_distance / unit)

    # Rows outside the sample meet the point beyond which the fitted tail expects a thousandth of a row.
    best = np.unravel_index(np.argmax(log_joint[..., errors]), log_joint.shape[:2])
    shape, width = max(_SHAPES[best[0]].item(), 0) + 0.05, _WIDTHS[best[1]].item()
    cut = threshold + unit * width * ((400 * count) ** shape - 1) / shape
    last_clean = tail[-errors - 1]
    cut = max(cut, median + 2 ** np.ceil(np.log2(last_clean - median) + 0.5))
    return float(min(cut, (last_clean + tail[-errors]) / 2) if errors else cut)


def _pareto_log_joint(excess: np.ndarray, g: float) -> np.ndarray:
    """The log of prior × likelihood for all but the k largest of these rising values, shaped (ξ, σ, k).

    The density is (1 + ξ x / σ)^−(1/ξ + 1) / σ. The prior on ξ is a t₅ around g / 2.2 − 0.15, a lognormal's value.
    """
    log_prior = -3 * np.log1p(((_SHAPES - (max(g, 0) / 2.2 - 0.15)) / 0.15) ** 2 / 5)
    base = 1 + _SHAPES * excess / _WIDTHS
    log_densities = -np.log(_WIDTHS) - (1 / _SHAPES + 1) * np.log(np.abs(base) + 1e-300)
    return (log_prior + np.cumsum(np.where(base > 0, log_densities, -1e9), axis=-1))[..., ::-1]


def _count_errors(log_joint: np.ndarray, distance: np.ndarray, least_distance: float) -> int:
    """The likeliest size k of a lump, or 0 if one tail is likelier. The distances from the median are falling."""
    peak = log_joint.max(axis=(0, 1))
    as_tail = peak + np.log(np.exp(log_joint - peak).sum(axis=(0, 1)))
    k = np.arange(1, distance.size - _FEWEST_IN_TAIL + 1)
    log_prior = betaln(k + 1, distance.size - k + 1) - betaln(1, distance.size + 1) + _LOG_ODDS_OF_ERRORS
    log_odds = as_tail[k] + _lump_log_evidence(distance[k - 1]) + log_prior - as_tail[0]
    log_odds[distance[k - 1] < least_distance] = -np.inf
    return int(k[np.argmax(log_odds)]) if np.logaddexp.reduce(log_odds) > 0 else 0


def _lump_log_evidence(distance: np.ndarray) -> np.ndarray:
    """The log marginal density of the first k distances, for each k, as a lognormal lump.

    Its log centre is uniform over 4 units, and its log variance is InverseGamma(1, 0.3²). It is never taken to be
    tighter than 3%, so that tied values are not overwhelming evidence.
    """
    logs, k = np.log(distance), np.arange(1, distance.size + 1)
    squares = np.cumsum(logs**2) - np.cumsum(logs) ** 2 / k + (k - 1) * 0.03**2
    shape, rate = 1 + (k - 1) / 2, 0.3**2 + squares / 2
    variance_part = gammaln(shape) + np.log(0.3**2) - shape * np.log(rate)
    centre_part = -(k - 1) / 2 * np.log(2 * np.pi) - np.log(k) / 2 - np.log(4)
    return variance_part + centre_part - np.cumsum(logs)
