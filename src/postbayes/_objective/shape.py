"""Tell outliers from clean data of the wrong shape, on which a robust fit describes the wrong thing."""

import numpy as np
from scipy.special import bdtrc, ndtri

from postbayes._data.scales import NORMAL_QUARTILE
from postbayes._models.problem import Problem

DISCOUNTED = 0.1
"""A row is discounted when its weight is below this."""

_JOINED = 1.6
"""Far rows that begin within this many times the largest other score continue the bulk's tail."""


def has_near_lump(scores: np.ndarray, frequency: np.ndarray) -> bool:
    """Whether many rows gather a few sds from the core, with fewer between. A long tail thins out instead."""
    sizes = np.abs(_by_core(scores, frequency))
    within = [np.average(sizes < each, weights=frequency) for each in (2.2, 3.5, 8)]
    between, lump = np.diff(within)
    return bool(lump >= max(0.05, 1.2 * between))


def _by_core(scores: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    """The scores less the mean of those within 2.5, and over their sd."""
    weights = frequency * (np.abs(scores) < 2.5)
    if not weights.any():
        return scores
    centred = np.nan_to_num(scores) - np.average(np.nan_to_num(scores), weights=weights)
    return centred / np.sqrt(np.average(centred**2, weights=weights) + 1e-12)


def skewed_side(scores: np.ndarray, frequency: np.ndarray) -> str | None:
    """The side to which the bulk of the Normal scores leans, if it does.

    A slighter lean counts if the far rows continue its tail on that side. But a lump of errors a few sds out would
    pass for a lean by itself, so then the core has to lean too.
    """
    skew, error = skewness(scores, frequency)
    sizes = np.abs(scores)
    far = sizes > -ndtri(0.005 / frequency.sum())
    along, against = (frequency @ (far & (sign * skew * scores > 0)) for sign in (1, -1))
    is_joined = sizes[far].min(initial=np.inf) < _JOINED * sizes[~far].max(initial=0)
    needed = 1.8 if is_joined and along > 3 * against else 2.4
    if abs(skew) <= needed * error:
        return None
    if has_near_lump(scores, frequency):
        # The same kind of odd function as in `skewness`, but blind beyond 3. Its sd is 0.42 to that one's 0.787.
        z = _by_core(scores, frequency)
        lean = np.average(z * (z**2 - 1.5) * np.exp(-(z**2) / 2), weights=frequency)
        if np.sign(skew) * lean < 1.6 * error * 0.42 / 0.787:
            return None
    return "right" if skew > 0 else "left"


def overdispersion(scores: np.ndarray, discrete: np.ndarray, frequency: np.ndarray) -> float | None:
    """The variance of the bulk of the counts' Normal scores, if it is clearly above 1."""
    bulk = discrete & (np.abs(scores) < 4.5) & (frequency > 0)
    count = frequency[bulk].sum()
    variance = float(np.average(scores[bulk] ** 2, weights=frequency[bulk])) if count else 1.0
    return variance if variance > max(1.25, 1 + 3 * np.sqrt(2 / max(count, 1))) else None


def excess_noise(scores: np.ndarray, frequency: np.ndarray) -> float | None:
    """The robust sd of the scores' bulk, if it is clearly above 1, as it can be when the model fixes the noise."""
    bulk = np.abs(scores) < 4.5
    if not bulk.any():
        return None
    sd = (
        np.quantile(np.abs(scores[bulk]), 0.5, weights=frequency[bulk], method="inverted_cdf")
        / NORMAL_QUARTILE
    )
    return float(sd) if sd > max(1.2, 1 + 3.5 / np.sqrt(frequency[bulk].sum())) else None


def skewness(scores: np.ndarray, frequency: np.ndarray) -> tuple[float, float]:
    """How far the bulk of the Normal scores leans to the right, and the standard error of that."""
    known = np.isfinite(scores) & (frequency > 0)
    z, frequency = scores[known], frequency[known]
    # An odd function that is blind to small shifts of the centre, and to gross outliers.
    skew = np.average(z * (z**2 - 2) * np.exp(-(z**2) / 4), weights=frequency) if z.size else 0.0
    independent = frequency.sum() ** 2 / np.sum(frequency**2) if z.size else 1.0  # A bundle has one score.
    return float(skew), 0.787 / np.sqrt(independent)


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


def gathering(problem: Problem, far: np.ndarray) -> str | None:
    """The level that holds far more than its share of the far rows, in words."""
    frequency, groupings = problem.frequency, problem.data.groupings
    total, tested = int(frequency @ far), sum(len(each.categories) for each in groupings.values())
    for name, grouping in groupings.items() if total else ():
        codes = np.asarray(grouping.codes)
        rows, found = np.bincount(codes, frequency), np.bincount(codes, frequency * far).astype(int)
        share = rows / frequency.sum()
        elsewhere = (total - found) / np.maximum(frequency.sum() - rows, 1)
        chance = np.where(
            (found > 3 * elsewhere * rows) & (found > 0.05 * rows), bdtrc(found - 1, total, share), 1
        )
        if chance[level := np.argmin(chance)] < 0.01 / tested:
            return (
                f'{found[level]} of the {total} far rows have "{name}" equal to '
                f"{grouping.categories[level]}, which holds {share[level]:.0%} of the rows"
            )
    return None
