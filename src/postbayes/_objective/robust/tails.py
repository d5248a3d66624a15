"""Tell gross errors from the long tail of clean rows, when the noise is not of the family's shape.

The residuals are put on a common scale. On each side, those beyond the 60% point are then explained in two ways:
as one generalised Pareto tail, or as such a tail and a separate lump of the k furthest rows. The likelier wins.
"""

from dataclasses import replace

import numpy as np
from scipy.special import betaln, gammaln, logsumexp, ndtri

from postbayes._data import scales
from postbayes._data.scales import NORMAL_QUARTILE
from postbayes._models.regression.sketch import MOST_ROWS
from postbayes._objective.robust.residuals import Band, Residuals

_FEWEST_IN_TAIL = 5
_LEAST_DISTANCE = 3.0
"""No row within so many robust sds is an error."""

_LOG_ODDS_OF_ERRORS = -1.5
"""The prior odds of a lump. With these, about one clean sample in fifty loses a value."""

_SHAPES = np.arange(-0.35, 0.8, 0.1)[:, None, None]
"""The tail's shape ξ: about −0.2 for Normal noise, 0 for exponential, and 1 where there is no mean."""


def with_cuts(band: Band, rows: Residuals, frequency: np.ndarray, count: int) -> Band:
    """The band, with cuts that follow the tails of these rows. It is to serve a table of `count` rows."""
    sample = scales.representatives(frequency, MOST_ROWS)
    jitter = np.clip(rounding(rows.y[sample], sample.size) / rows.sd[sample], -1.5, 1.5)
    studentised = (rows.pearson[sample] + jitter) / band.predictive_sds(rows)[sample]
    return replace(band, low=-upper_cut(-studentised, count), high=upper_cut(studentised, count))


def upper_cut(values: np.ndarray, count: int) -> float:
    """The value above which rows are gross errors, in a table of `count` rows of which these are a sample."""
    values = np.sort(values)
    usual = values[np.abs(values - np.median(values)) <= 15 * scales.spread(values)]
    median, threshold, quartile = np.quantile(usual, [0.5, 0.6, 0.75])
    tail = values[values > threshold]
    if tail.size <= _FEWEST_IN_TAIL or not np.quantile(usual, 0.25) < median < threshold < quartile:
        return float(median + 15 * scales.spread(values))
    unit = quartile - threshold
    excess, distance = (tail - threshold) / unit, (tail[::-1] - median) / unit

    # A lognormal's ξ is near g / 2.2 − 0.15. The quartiles hold g down if a lump reaches the 85% point.
    g = min(_tukeys_g(usual, 0.85), _tukeys_g(usual, 0.75) + 0.4)
    log_prior = -3 * np.log1p(((_SHAPES - (max(g, 0) / 2.2 - 0.15)) / 0.15) ** 2 / 5)
    widths = np.exp(np.linspace(-0.7, 1.6, 17))[:, None]
    base = 1 + _SHAPES * excess / widths
    log_densities = np.where(
        base > 0, -np.log(widths) - (1 / _SHAPES + 1) * np.log(np.abs(base) + 1e-300), -1e9
    )
    joint = (log_prior + np.cumsum(log_densities, axis=-1))[..., ::-1]  # The last axis is now k.
    as_tail = np.asarray(logsumexp(joint, axis=(0, 1)))

    k = np.arange(1, tail.size - _FEWEST_IN_TAIL + 1)
    shares = betaln(k + 1, tail.size - k + 1) - betaln(1, tail.size + 1)
    log_odds = as_tail[k] + _as_lump(distance[k - 1]) + shares + _LOG_ODDS_OF_ERRORS - as_tail[0]
    log_odds[distance[k - 1] * unit < _LEAST_DISTANCE * (quartile - median) / NORMAL_QUARTILE] = -np.inf
    errors = int(k[np.argmax(log_odds)]) if np.asarray(logsumexp(log_odds)) > 0 else 0

    # Rows outside the sample meet the point beyond which the fitted tail expects a thousandth of a row.
    best = np.unravel_index(np.argmax(joint[..., errors]), joint.shape[:2])
    shape, width = max(_SHAPES[best[0]].item(), 0) + 0.05, widths[best[1]].item()
    cut = threshold + unit * width * ((400 * count) ** shape - 1) / shape
    last_clean = tail[-errors - 1]
    cut = max(cut, median + 2 ** np.ceil(np.log2(last_clean - median) + 0.5))
    return float(min(cut, (last_clean + tail[-errors]) / 2) if errors else cut)


def _tukeys_g(values: np.ndarray, level: float) -> float:
    """The log sd of the lognormal whose quantiles at this level and its opposite are as lopsided as these."""
    lower, median, upper = np.quantile(values, [1 - level, 0.5, level])
    return float(np.log((upper - median) / (median - lower)) / ndtri(level))


def _as_lump(distance: np.ndarray) -> np.ndarray:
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


def rounding(y: np.ndarray, count: int) -> np.ndarray:
    """So many values of noise that undoes the rounding of these responses, whose ties would look like lumps."""
    step = np.diff(np.unique(y)).min(initial=np.ptp(y))
    return step * np.random.default_rng(0).uniform(-0.5, 0.5, count)
