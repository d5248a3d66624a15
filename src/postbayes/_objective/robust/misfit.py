"""Tests for the ways in which clean rows can depart from the family, so that the beta loss would miss their mean."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import bdtrc, ndtri

from postbayes._data import scales
from postbayes._data.scales import NORMAL_QUARTILE
from postbayes._models.problem import Problem
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.rough_fit import MAX_ROWS
from postbayes._objective.robust import tails
from postbayes._objective.robust.residuals import FAR, Residuals, normal_scores

_BULK = 4.5
"""Normal scores within this make up the bulk."""

_LONE_LEVERAGE = 0.7

_FEWEST_AMOUNTS = 10
"""Fewer distinct values beside the zeros may be codes for gaps."""

_JOINED = 1.6
"""Far rows that begin within this many times the largest other score continue the bulk's tail."""


@dataclass(frozen=True)
class Cause:
    """Why the beta loss would not describe the mean.

    Attributes:
        kind: `shape` or `spread` if the noise is not the family's, and `loss` if the fault is the loss's own.
        text: A clause that says what was found.
        remedy: A change to the model that would remove it.
    """

    kind: Literal["shape", "spread", "loss"]
    text: str
    remedy: str = "try another family or more terms"


def wrong_shape(rows: Residuals, frequency: np.ndarray) -> Cause | None:
    """Test the bulk of the rows for overdispersion, for more noise than a model fixes, and for skew."""
    scores, is_discrete, weights = _scores_by_copy(rows, frequency)
    is_bulk = np.abs(scores) < _BULK
    counts, continuous = is_bulk & is_discrete, is_bulk & ~is_discrete
    if variance := _overdispersion(scores[counts], weights[counts]):
        text = f"the counts are overdispersed: even their bulk has {variance:.1f} times the variance allowed"
        return Cause("shape", text, "use a negative or beta binomial")
    is_noise_fixed = rows.design.size and rows.design.any(axis=0).all()  # Every parameter moves the mean.
    if is_noise_fixed and (sd := _excess_noise(scores[continuous], weights[continuous])):
        text = f"even the bulk of the rows has at least {sd:.1f} times the noise that the model allows"
        return Cause("spread", text, "let the model estimate its noise")
    if side := _skewed_side(scores, weights):
        text = f"the residuals are skewed to the {side}, even in their bulk"
        return Cause("shape", text, _remedy_for_skew(side, rows))
    return None


def _remedy_for_skew(side: str, rows: Residuals) -> str:
    """A logarithm suits only a positive response whose long tail is on the right."""
    if rows.discrete.any():
        return "look for a missing predictor, or for more zeros than the family allows"
    if side == "left":
        return (
            "look for a missing predictor, for a ceiling on the response, or for too strong a transform of it"
        )
    if rows.y.min() <= 0 or rows.are_proportions:
        return "look for a missing predictor or for a floor on the response, or transform it"
    return 'transform the response, as in log(y), or use a family such as "lognormal" or "gamma"'


def uneven_noise(problem: Problem, rows: Residuals, frequency: np.ndarray) -> Cause | None:
    """Test for noise that is somewhere so much larger than the fit allows that clean rows would be discounted."""
    if level := noisy_level(problem, rows):
        text = f"one level is noisier than the rest: {level}"
        return Cause("spread", text, "let the noise differ by level")
    scale, sample = tails.fit_local_scale(rows, frequency), scales.representatives(frequency, MAX_ROWS)
    is_uneven = scale.coefficients.any() and np.quantile(scale(rows.features)[sample], 0.97) > 1.5
    if is_uneven or tails.trending_terms(rows, problem.frequency):
        text = "the noise is larger in some parts of the data than in others (heteroskedasticity)"
        return Cause("spread", text, "transform the response or model the noise")
    return None


def fits_only_zeros(problem: Problem, rows: Residuals) -> Cause | None:
    """Test whether the beta loss fits the zeros and misses the other counts, as when those are whole amounts of money.

    Rare counts beside gross errors differ, in that many of their positive rows are 1.
    """
    family = problem.regression and FAMILIES[problem.regression.family]
    if family is None or not family.is_discrete or family.has_levels or family.has_trials:
        return None
    zeros, positive = np.average(rows.y == 0, weights=problem.frequency), problem.frequency * (rows.y > 0)
    if zeros < 0.1 or np.unique(rows.y[positive > 0]).size < _FEWEST_AMOUNTS:
        return None
    far, ones = np.average([np.abs(rows.least_scores) > FAR, rows.y == 1], axis=1, weights=positive)
    most_errors = 0.25 if zeros > 0.45 else 0.5  # As a share of the positive rows.
    if far < max(most_errors, 2 * ones):
        return None
    text = f"{zeros:.0%} of the counts are 0, and the others are overdispersed far beyond the family"
    return Cause("shape", text, "use a negative binomial or a hurdle family")


def lone_row_of_smooth(rows: Residuals, frequency: np.ndarray) -> Cause | None:
    """Test for a row that all but decides a stretch of a smooth. The beta loss has modes with it and without it."""
    if rows.smooths is None or rows.leverages(rows.covariance(frequency)).max() < _LONE_LEVERAGE:
        return None
    return Cause(
        "loss", "a stretch of a smooth rests on so few rows that the beta loss could follow or drop them"
    )


def missed_mean(rows: Residuals, frequency: np.ndarray) -> Cause | None:
    """Test whether the beta loss misses the mean of a bulk that looks right, as under predictors of a wrong form."""
    if _has_near_lump(rows.least_scores, frequency):
        return None  # Those rows would explain the gap, and the beta loss is right to discount them.
    # One step of Fisher scoring leads to the log loss's fit of the rows that are not far out.
    weights = frequency * (np.abs(rows.least_scores) < FAR)
    covariance = rows.covariance(weights)
    step = covariance @ rows.score(weights)
    if np.max(np.abs(step) / np.sqrt(np.diag(covariance))) > 1.2:
        return Cause("loss", "the beta loss weighs the clean rows so unevenly that it misses their mean")
    return None


def noisy_level(problem: Problem, rows: Residuals) -> str | None:
    """Describe a level that holds more than its share of the far rows on both sides, which errors seldom do."""
    is_high, is_low = rows.least_scores > FAR, rows.least_scores < -FAR
    if _crowded_level(problem, is_high) and _crowded_level(problem, is_low):
        return _crowded_level(problem, is_high | is_low)
    return None


def _crowded_level(problem: Problem, is_far: np.ndarray) -> str | None:
    """Describe the level that holds far more than its share of these rows, by a binomial test of each level."""
    frequency, groupings = problem.frequency, problem.data.groupings
    total_far = int(frequency @ is_far)
    if not total_far:
        return None
    tests = sum(len(grouping.categories) for grouping in groupings.values())
    for name, grouping in groupings.items():
        codes = np.asarray(grouping.codes)
        sizes, far = np.bincount(codes, frequency), np.bincount(codes, frequency * is_far).astype(int)
        shares = sizes / frequency.sum()
        rate_elsewhere = (total_far - far) / np.maximum(frequency.sum() - sizes, 1)
        is_crowded = (far > 3 * rate_elsewhere * sizes) & (far > 0.05 * sizes)
        p_values = np.where(is_crowded, bdtrc(far - 1, total_far, shares), 1)
        level = np.argmin(p_values)
        if p_values[level] < 0.01 / tests:
            return (
                f'{far[level]} of the {total_far} far rows have "{name}" equal to '
                f"{grouping.categories[level]}, which holds {shares[level]:.0%} of the rows"
            )
    return None


def _scores_by_copy(rows: Residuals, frequency: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each copy of each row: a Normal score of its own, whether it is discrete, and its weight.

    A count's score is partly random, so copies that shared one would make its chance look like evidence.
    Beyond about a million copies, those of a row are taken in equal bundles.
    """
    bundles = np.ceil(frequency * min(1.0, 2**20 / frequency.sum())).astype(int)
    bundles[np.isnan(rows.scores)] = 0
    row = np.repeat(np.arange(frequency.size), bundles)
    scores = normal_scores(rows.below[row], rows.above[row], rows.have_mass[row])
    return scores, rows.discrete[row], frequency[row] / bundles[row]


def _overdispersion(scores: np.ndarray, weights: np.ndarray) -> float | None:
    """The variance of the Normal scores, if it is clearly above 1."""
    if not scores.size:
        return None
    variance = float(np.average(scores**2, weights=weights))
    return variance if variance > max(1.25, 1 + 3 * np.sqrt(2 / max(weights.sum(), 1))) else None


def _excess_noise(scores: np.ndarray, weights: np.ndarray) -> float | None:
    """The robust sd of the Normal scores, if it is clearly above 1."""
    if not scores.size:
        return None
    sd = np.quantile(np.abs(scores), 0.5, weights=weights, method="inverted_cdf") / NORMAL_QUARTILE
    return float(sd) if sd > max(1.2, 1 + 3.5 / np.sqrt(weights.sum())) else None


def _skewed_side(scores: np.ndarray, weights: np.ndarray) -> str | None:
    """The side to which the bulk of the Normal scores leans, if it does.

    A slighter lean counts if the far rows continue its tail on that side. But a lump of errors a few sds out would
    pass for a lean by itself, so then the core has to lean too.
    """
    # This odd function is blind to small shifts of the centre and to gross outliers. Its sd is 0.787.
    skew = np.average(scores * (scores**2 - 2) * np.exp(-(scores**2) / 4), weights=weights)
    effective_size = weights.sum() ** 2 / np.sum(weights**2)  # A bundle has one score.
    sizes = np.abs(scores)
    is_far = sizes > -ndtri(0.005 / weights.sum())
    along, against = weights @ (is_far & (skew * scores > 0)), weights @ (is_far & (skew * scores < 0))
    is_joined = sizes[is_far].min(initial=np.inf) < _JOINED * sizes[~is_far].max(initial=0)
    critical_z = 1.8 if is_joined and along > 3 * against else 2.4
    if abs(skew) <= critical_z * 0.787 / np.sqrt(effective_size):
        return None
    if _has_near_lump(scores, weights):
        z = _standardise_by_core(scores, weights)
        # This one is blind beyond 3, and its sd is 0.42.
        core_skew = np.average(z * (z**2 - 1.5) * np.exp(-(z**2) / 2), weights=weights)
        if np.sign(skew) * core_skew < 1.6 * 0.42 / np.sqrt(effective_size):
            return None
    return "right" if skew > 0 else "left"


def _has_near_lump(scores: np.ndarray, weights: np.ndarray) -> bool:
    """Whether many rows gather a few sds from the core, with fewer between. A long tail thins out instead."""
    sizes = np.abs(_standardise_by_core(scores, weights))
    between, lump = np.diff([np.average(sizes < edge, weights=weights) for edge in (2.2, 3.5, 8)])
    return bool(lump >= max(0.05, 1.2 * between))


def _standardise_by_core(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The scores less the mean of those within 2.5, and over their sd."""
    weights = weights * (np.abs(scores) < 2.5)
    if not weights.any():
        return scores
    scores = np.nan_to_num(scores)
    centred = scores - np.average(scores, weights=weights)
    return centred / np.sqrt(np.average(centred**2, weights=weights) + 1e-12)
