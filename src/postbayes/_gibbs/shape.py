"""Tell outliers from clean data of the wrong shape, on which a robust fit describes the wrong thing."""

import numpy as np
from scipy.special import bdtrc, ndtri

from postbayes._gibbs.task import Task
from postbayes._gibbs.values import tail_areas
from postbayes._models.problem import Problem

DISCOUNTED = 0.1
"""A row is discounted when its weight is below this."""

LEAST_SKEW = 0.07
"""A smaller `skewness` does no harm, however sure it is."""

_BULK = "Robust() describes the bulk of the rows, which here is not their mean."
_CALIBRATE = "Gibbs(losses.Log()) keeps the mean and calibrates its intervals."


def warn_of_wrong_shape(task: Task, theta: np.ndarray, weights: np.ndarray) -> None:
    """Warn if the bulk is skewed or overdispersed, or if discounting gathers in one level.

    Each test is at about the 0.5% level and has a least size, so that large tables are not nagged.
    """
    problem, record = task.problem, task.run.record
    below, above, discrete = tail_areas(problem.model, theta)
    rows, scores, counts = scores_by_copy(below, above, discrete, problem.frequency)

    if variance := overdispersion(scores, discrete[rows], counts):
        record.warn(
            f"The counts are overdispersed: even their bulk has {variance:.1f} times the variance that the family "
            f'allows. {_BULK} Use a family with more dispersion ("negative_binomial" for "poisson"); or '
            f"{_CALIBRATE}"
        )

    skew, error = skewness(scores, counts)
    if not variance and abs(skew) > max(LEAST_SKEW, 2.8 * error):
        remedy = 'Transform the response, as in log(y), or use another family, such as "lognormal" or "gamma"'
        if discrete.any():
            remedy = "Look for a missing predictor, or for more zeros than the family allows"
        record.warn(
            f"The bulk of the residuals is skewed to the {'right' if skew > 0 else 'left'}. {_BULK} {remedy}; or "
            f"{_CALIBRATE} If instead a fifth of the rows or more may be outliers, use Gibbs(losses.Beta(0.5))."
        )

    if gathered := gathering(problem, weights < DISCOUNTED):
        record.warn(
            f"Discounting gathers in one level: {gathered}. If that level is only noisier than the rest, these "
            f"are not outliers, and its intervals are too narrow. {_CALIBRATE}"
        )


def overdispersion(scores: np.ndarray, discrete: np.ndarray, frequency: np.ndarray) -> float | None:
    """The variance of the bulk of the counts' Normal scores, if it is clearly above 1."""
    bulk = discrete & (np.abs(scores) < 4.5) & (frequency > 0)
    count = frequency[bulk].sum()
    variance = float(np.average(scores[bulk] ** 2, weights=frequency[bulk])) if count else 1.0
    return variance if variance > max(1.25, 1 + 3 * np.sqrt(2 / max(count, 1))) else None


def skewness(scores: np.ndarray, frequency: np.ndarray) -> tuple[float, float]:
    """How far the bulk of the Normal scores leans to the right, and the standard error of that."""
    known = np.isfinite(scores) & (frequency > 0)
    z, frequency = scores[known], frequency[known]
    # An odd function that is blind to small shifts of the centre, and to gross outliers.
    skew = np.average(z * (z**2 - 2) * np.exp(-(z**2) / 4), weights=frequency) if z.size else 0.0
    return float(skew), 0.787 / np.sqrt(max(frequency.sum(), 1))


def scores_by_copy(
    below: np.ndarray, above: np.ndarray, discrete: np.ndarray, frequency: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each copy of each row: the row's position, a Normal score of its own, and its weight.

    A count's score is partly random, so copies that shared one would make its chance look like evidence.
    Beyond about a million copies, those of a row are taken in equal bundles.
    """
    bundles = np.ceil(frequency * min(1.0, 2**20 / frequency.sum())).astype(int)
    rows = np.repeat(np.arange(frequency.size), bundles)
    return rows, normal_scores(below[rows], above[rows], discrete[rows]), frequency[rows] / bundles[rows]


def normal_scores(below: np.ndarray, above: np.ndarray, discrete: np.ndarray) -> np.ndarray:
    """Quantile residuals, which are standard Normal under the model; randomised within a count's own mass."""
    mass = np.where(discrete, np.maximum(below + above - 1, 0), 0)
    share = np.random.default_rng(0).random(mass.size)
    lower, upper = (np.maximum(each, 1e-300) for each in (below - share * mass, above - (1 - share) * mass))
    return np.where(lower < upper, ndtri(lower), -ndtri(upper))


def gathering(problem: Problem, discounted: np.ndarray) -> str | None:
    """The level that holds far more than its share of the discounted rows, in words."""
    frequency, groupings = problem.frequency, problem.levels
    total, tested = int(frequency @ discounted), sum(len(each.categories) for each in groupings.values())
    for name, grouping in groupings.items() if total else ():
        codes = np.asarray(grouping.codes)
        rows, found = np.bincount(codes, frequency), np.bincount(codes, frequency * discounted).astype(int)
        share = rows / frequency.sum()
        elsewhere = (total - found) / np.maximum(frequency.sum() - rows, 1)
        chance = np.where(
            (found > 3 * elsewhere * rows) & (found > 0.05 * rows), bdtrc(found - 1, total, share), 1
        )
        if chance[level := np.argmin(chance)] < 0.01 / tested:
            return (
                f'{found[level]} of the {total} discounted rows have "{name}" equal to '
                f"{grouping.categories[level]}, which holds {share[level]:.0%} of the rows"
            )
    return None
