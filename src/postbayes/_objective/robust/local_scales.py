"""Learn how the size of the noise varies between rows, so that gross errors are judged against their own noise."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtri

from postbayes._data import scales
from postbayes._data.scales import NORMAL_QUARTILE
from postbayes._models.regression.sketch import MOST_ROWS
from postbayes._objective.robust.residuals import FAR, LocalScale, Residuals

_NEAR = 4.0
"""Rows within so many local sds inform the scale."""

_MOST_TERMS = 8


def fit(
    rows: Residuals, frequency: np.ndarray, first_terms: Sequence[int] = (), *, is_eager: bool = False
) -> LocalScale:
    """Regress the size of the Pearson residuals on the terms that it clearly follows, chosen one at a time.

    Args:
        rows: The residuals of a robust fit.
        frequency: How many copies of each row to learn from.
        first_terms: Terms to start with. They are first fitted to all the rows, since the noisiest may all be too
            far out to be seen otherwise.
        is_eager: Take one term on slight evidence, where to miss a real one costs more than to add an idle one.
    """
    sample = scales.representatives(frequency, MOST_ROWS)
    features, sizes = rows.features[sample], np.abs(rows.pearson[sample])
    scale = _even(features)
    terms = np.column_stack([np.ones(sample.size), scale.terms(features)])
    needed = -ndtri(0.01 / max(1, np.count_nonzero(np.ptp(terms, axis=0))))

    chosen, coefficients = [0, *(1 + each for each in first_terms)], np.zeros(terms.shape[1])
    coefficients[chosen] = np.linalg.lstsq(terms[:, chosen], np.log(sizes + 0.1))[0]
    coefficients[0] += np.log(np.median(sizes / np.exp(terms @ coefficients)) / NORMAL_QUARTILE + 1e-12)
    while True:
        for _ in range(6):  # Fisher scoring for E|r| = √(2/π) exp(terms @ coefficients).
            near, working = _working_residuals(sizes / np.exp(terms @ coefficients))
            coefficients[chosen] += np.linalg.lstsq(terms[near][:, chosen], working)[0]
        near, working = _working_residuals(sizes / np.exp(terms @ coefficients))
        evidence = _score_statistics(terms[near], chosen, working)
        if evidence.max() < (1.5 if is_eager and len(chosen) == 1 else needed) or len(chosen) > _MOST_TERMS:
            return replace(scale, level=float(coefficients[0]), coefficients=coefficients[1:])
        chosen.append(int(np.argmax(evidence)))


def trend(rows: Residuals, frequency: np.ndarray) -> list[int]:
    """The term, if there is one, with which the residuals grow when the far rows count too (Spearman's test).

    In a small table those rows are most of the evidence. Many on one side are none, since errors come so.
    """
    sample = scales.representatives(frequency, MOST_ROWS)
    scores, features = rows.scores[sample], rows.features[sample]
    high, low = np.sum(scores > FAR), np.sum(scores < -FAR)
    if not high + low or max(high, low) >= 4 * (1 + min(high, low)):
        return []
    terms = _even(features).terms(features)
    varying = np.flatnonzero(np.ptp(terms, axis=0))
    if not varying.size:
        return []
    ranks = pd.DataFrame(np.column_stack([np.abs(scores), terms[:, varying]])).rank().to_numpy()
    correlations = np.abs(np.corrcoef(ranks.T)[0, 1:])
    needed = max(0.3, -ndtri(0.1 / varying.size) / np.sqrt(sample.size))
    return [int(varying[np.argmax(correlations)])] if correlations.max() > needed else []


def levels(rows: Residuals) -> list[int]:
    """The terms of the features that take only two values."""
    return [at for at, column in enumerate(rows.features.T) if np.unique(column).size == 2]


def covariance(rows: Residuals, frequency: np.ndarray, scale: LocalScale) -> np.ndarray:
    """How uncertain the fit is, if the noise has this scale and the far rows tell nothing."""
    local = scale(rows.features)
    return rows.covariance(frequency * (np.abs(rows.pearson) < _NEAR * local) / local**2)


def _even(features: np.ndarray) -> LocalScale:
    """The scale that is 1 everywhere, with its terms placed on these features."""
    middle = np.median(features, axis=0)
    spread = np.array([scales.spread(column) for column in features.T])
    spread[spread <= 1e-9 * np.abs(middle)] = np.inf
    ends = np.arcsinh((np.quantile(features, [0.005, 0.995], axis=0) - middle) / spread)
    reach = (
        np.array([np.floor(4 * ends[0]), np.ceil(4 * ends[1])]) / 4
    )  # Rounded, so as to tell of no one row.
    return LocalScale(middle, spread, reach, 0.0, np.zeros(2 * middle.size))


def _working_residuals(ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which rows are near, and by what share each of their sizes exceeds what the scale expects."""
    near = ratios < _NEAR
    return near, np.minimum(ratios[near], 3) / np.sqrt(2 / np.pi) - 1


def _score_statistics(terms: np.ndarray, chosen: list[int], working: np.ndarray) -> np.ndarray:
    """The size of each term's z statistic, once the chosen ones are partialled out."""
    basis = np.linalg.qr(terms[:, chosen])[0]
    left = terms - basis @ (basis.T @ terms)
    lengths = np.linalg.norm(left, axis=0)
    return np.abs(working @ left) / np.where(lengths > 1e-6, lengths, np.inf) / (working.std() + 1e-12)
