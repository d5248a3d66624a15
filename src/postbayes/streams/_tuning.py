"""Let the series decide whether its segments have slopes, and how much each row should count."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from postbayes.streams._recipes import Recipe
from postbayes.streams._search import Candidates, backtrack

_EVIDENCE_FOR_SLOPES = 5
_MOST_ROUNDS = 8
LEAST_RATE = 0.2
"""A change that is missed looks like wander, so without a floor the rate could fall until none is found."""


class Pass(NamedTuple):
    """One search of the whole series: its last state, the best start after each row, and the total score."""

    recipe: Recipe
    state: Candidates
    starts: np.ndarray
    score: float

    @property
    def changes(self) -> list[int]:
        """The positions of the changes in the best segmentation."""
        return self.recipe.reported(backtrack(self.starts, len(self.starts)))


def tuned(recipe: Recipe, z: np.ndarray, gaps: np.ndarray) -> Pass:
    """The search under the settings given, with `trend` and `rate` chosen where they are None."""
    given = recipe.settings

    def search(**chosen: Any) -> Pass:
        tried = replace(recipe, settings=given | chosen)
        state, found = tried.search().over(z, gaps, given["candidates"])
        return Pass(tried, state, found["start"], float(found["score"].sum()))

    if given["method"] != "robust":
        return search()
    rate, trend = given["rate"] or 1.0, bool(given["trend"])
    best = search(trend=trend, rate=rate)
    if given["trend"] is None:
        sloped = search(trend=True, rate=rate)
        if sloped.score > best.score + _EVIDENCE_FOR_SLOPES:
            best, trend = sloped, True
    # Segments soak up some of the wander that they are judged by, so the rate is lowered until it settles.
    for _ in range(_MOST_ROUNDS if given["rate"] is None else 0):
        residuals = z - fitted_lines(z, np.cumsum(gaps), best.changes, trend=trend)
        needed = 1 / np.mean([_redundancy(each, 1 / given["hazard"]) for each in residuals.T])
        if (needed := max(needed, LEAST_RATE)) > 0.9 * rate:
            break
        best = search(trend=trend, rate=(rate := float(needed)))
    return best


def fitted_lines(values: np.ndarray, times: np.ndarray, changes: list[int], *, trend: bool) -> np.ndarray:
    """Each segment's median, or with `trend` its resistant line, at each row. NaN where it has no values."""
    lines = np.full(values.shape, np.nan)
    for start, stop in pairwise([0, *changes, len(values)]):
        for column, line in zip(values[start:stop].T, lines[start:stop].T, strict=True):
            seen, t = np.isfinite(column), times[start:stop] - times[start]
            y, at, half = column[seen], t[seen], seen.sum() // 2
            slope = (
                np.median((y[-half:] - y[:half]) / (at[-half:] - at[:half])) if trend and half > 1 else 0.0
            )
            line[:] = slope * t + np.median(y - slope * at) if len(y) else np.nan
    return lines


def _redundancy(residuals: np.ndarray, longest: float) -> float:
    """How many of these rows are worth one independent row: their long-run variance over their variance.

    It is the largest ratio over blocks of up to √n rows, among those that chance does not explain.
    """
    ranks = rankdata(np.round(residuals[np.isfinite(residuals)], 6))
    ranks -= (len(ranks) + 1) / 2
    if not ranks.any():
        return 1.0
    sums, most, size = np.cumsum(ranks), 1.0, min(math.sqrt(len(ranks)), longest)
    while (block := round(size)) >= 2:
        ratio = np.mean((sums[block:] - sums[:-block]) ** 2) / block / np.mean(ranks**2)
        if ratio > 1 + 3 * math.sqrt(4 * block / 3 / len(ranks)):
            most = max(most, float(ratio))
        size /= 2
    return most
