"""Choose the bandwidths that give the highest prequential score."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import optimize, special

from postbayes._engines.run import Run
from postbayes._errors import ModelError, listing, plural

LOWEST = 0.8
"""On Normal data the score is best at 0, but the sd's own sd is under 2ρ² times its standard error."""

HIGHEST = 0.999
_LOWEST_X = 0.1
_WIDE_X = 0.3
_STARTS_X = (-2.0, -0.75, 0.5, 2.0)
_SEARCH_EFFORT = 2e6

Score = Callable[[np.ndarray, np.ndarray], float]


def choose(
    score: Score, rho: Any, rho_x: Any, names: Sequence[str], predictors: Sequence[str], run: Run
) -> tuple[np.ndarray, np.ndarray]:
    """A bandwidth for each column and each predictor. Where the user gave none, they share the best one."""
    given = [_for_each("rho", rho, names), _for_each("rho_x", rho_x, predictors)]
    free = [at for at, each in enumerate(given) if each is None]

    def filled(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = dict(zip(free, special.expit(logits), strict=True))
        first, second = (
            np.full(len(columns), found[at]) if each is None else each
            for at, (each, columns) in enumerate(zip(given, (names, predictors), strict=True))
        )
        return first, second

    best = np.full(len(free), 2.0)
    if free:
        run.progress.stage("Choosing the bandwidth")
        bounds = special.logit([[LOWEST, HIGHEST], [_LOWEST_X, HIGHEST]])[free]
        if given[1] is None:
            # With many predictors the score has a second peak near rho_x = 1, where no row informs another.
            best = max((np.r_[best[:-1], each] for each in _STARTS_X), key=lambda at: score(*filled(at)))
        options = {"eps": 1e-5, "gtol": 1e-4, "ftol": 1e-7}
        best = optimize.minimize(lambda at: -score(*filled(at)), best, bounds=bounds, options=options).x
    chosen = filled(best)
    shown = {name: each for name, each in zip(("rho", "rho_x"), chosen, strict=True) if each.size}
    run.record.choose(
        **{name: each.tolist() if np.ptp(each) else float(each[0]) for name, each in shown.items()}
    )
    _report(chosen[0], run, was_searched=rho is None)
    # Nearness is a product over the predictors, so many small bandwidths act as one larger.
    if rho_x is None and predictors and np.linalg.norm(chosen[1]) < _WIDE_X:
        run.record.note(
            f"rho_x is {chosen[1][0]:.2f}, so rows count nearly alike wherever their predictors lie. That all but "
            "rules out an effect of the predictors, and the intervals do not allow for one."
        )
    return chosen


def orders_searched(count: int) -> int:
    """How many orders the search averages over at most. With more rows their order matters less."""
    return max(1, round(_SEARCH_EFFORT / count**2))


def without_ties(y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each column with its tied values spread over the usual gap between values, as if they had not been rounded."""
    spread = y.copy()
    for column in spread.T:
        distinct, codes, copies = np.unique(column, return_inverse=True, return_counts=True)
        column += (copies[codes] > 1) * np.median(np.diff(distinct)) * rng.uniform(-0.5, 0.5, len(column))
    return spread


def _for_each(argument: str, given: Any, columns: Sequence[str]) -> np.ndarray | None:
    if given is None:
        return None if columns else np.zeros(0)
    if not columns:
        raise ModelError(
            f"Copula: {argument} is the bandwidth of a formula's predictors, and there are none."
        )
    if np.ndim(given) and len(given) != len(columns):
        raise ModelError(
            f"Copula: {argument} has {plural(len(given), 'number')}. Give one, or one for each of {listing(columns)}."
        )
    return np.full(len(columns), given, dtype=float)


def _report(rho: np.ndarray, run: Run, *, was_searched: bool) -> None:
    record = run.record
    if not was_searched:
        if rho.min() < 0.5:
            record.warn(
                f"With rho={rho.min():g} new rows hardly move the predictive, so the intervals are too narrow: "
                "the mean's sd is about 2 × rho times its standard error. Use 0.7 or more, or leave rho out."
            )
    elif rho[0] < LOWEST + 1e-4:
        record.note(
            f"rho is held at {LOWEST:.2f}. The data would take a smoother predictive, but its intervals would be "
            "narrower than the data justify."
        )
