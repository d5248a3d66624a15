"""The survival curve that censored rows give by themselves, with no model."""

import numpy as np

from postbayes._data.formulas import Known
from postbayes._data.formulas.known import EXACT, LEFT, RIGHT

_MAX_STEPS = 2000


def is_right_censored(known: Known) -> bool:
    """Whether every row is exact or right-censored, so that `kaplan_meier` applies."""
    return known.censoring is None or bool(np.isin(known.censoring, (EXACT, RIGHT)).all())


def kaplan_meier(y: np.ndarray, known: Known, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct times, and S(t) = Π (1 − events / rows at risk) just after each (Kaplan and Meier 1958)."""
    times, codes = np.unique(y, return_inverse=True)
    is_event = True if known.censoring is None else known.censoring == EXACT
    at_risk = np.cumsum(np.bincount(codes, weights)[::-1])[::-1]
    if known.entry is not None:  # A row is at risk only after its entry.
        unwatched = np.bincount(np.searchsorted(times, known.entry, side="right"), weights, times.size + 1)
        at_risk = at_risk - np.cumsum(unwatched[::-1])[::-1][1:]
    hazards = np.bincount(codes, weights * is_event) / at_risk
    return times, np.cumprod(1 - hazards.clip(0, 1))


def turnbull(y: np.ndarray, known: Known, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same for any censoring: the nonparametric maximum likelihood estimate, by EM (Turnbull 1976).

    A censored row lies in (lower, upper]. The mass of each stretch between two ends is put at its right.
    """
    lower = np.where(known.censoring == LEFT, -np.inf, y if known.lower is None else known.lower)
    upper = np.where(known.censoring == RIGHT, np.inf, y if known.upper is None else known.upper)
    times = np.unique(np.concatenate([lower[np.isfinite(lower)], upper]))
    last = np.searchsorted(times, upper) + 1
    first = np.where(lower == upper, last - 1, np.searchsorted(times, lower, side="right"))

    masses = np.full(times.size, 1 / times.size)
    for _ in range(_MAX_STEPS):
        # Each row shares its weight among the times that it allows, in proportion to their masses.
        cumulative = np.append(0, np.cumsum(masses))
        shares = weights / (cumulative[last] - cumulative[first]) / weights.sum()
        changes = np.bincount(first, shares, times.size + 1) - np.bincount(last, shares, times.size + 1)
        factors = np.cumsum(changes)[:-1].clip(0)
        masses = masses * factors
        if factors.max() < 1 + 1e-4:
            break
    is_finite = np.isfinite(times)
    return times[is_finite], (1 - np.cumsum(masses))[is_finite].clip(0, 1)
