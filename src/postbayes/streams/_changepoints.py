"""Cut a series into segments within which it behaves alike: a whole series at once, or live rows one at a time.

The recursion and its settings are in `_online_detection`. This module chooses the settings that are left to
the data, and presents the results.
"""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from postbayes._data.tables.spelling import DateOrder
from postbayes._errors import DataError, plural
from postbayes.streams._loop import advance
from postbayes.streams._online_detection import (
    EMPTY_SLOT,
    Candidates,
    Method,
    SearchPlan,
    backtrack,
    checked_settings,
)
from postbayes.streams._saving import Contents, open_state, restore_arrays, write_state
from postbayes.streams._series import (
    LiveRows,
    TimeSeries,
    as_floats,
    as_series,
    is_usable,
    robust_sd,
    usable_or_nan,
)
from postbayes.streams._times import list_events, plain_labels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ALARM_PROBABILITY = 0.99
_SAME_CHANGE_ROWS = 5  # Two starts within this many rows are taken for one change.
_LOG_EVIDENCE_FOR_SLOPES = 5
_MAX_RATE_ROUNDS = 8
_MIN_RATE = 0.2
"""A change that is missed looks like wandering noise, so without a floor the rate could fall until none is found."""


def changepoints(
    series: Any,
    *,
    method: Method = "robust",
    hazard: float = 0.01,
    trend: bool | None = None,
    burst: float | None = None,
    rate: float | None = None,
    power: float | None = None,
    c: float | None = None,
    noise: float | None = None,
    candidates: int = 50,
    centre: Any = None,
    scale: Any = None,
    columns: str | Sequence[str] | None = None,
    time: str | None = None,
    dates: DateOrder | None = None,
) -> "Segmentation":
    """Find where the level, the slope or the noise of a series changes, by Bayesian online detection.

    Args:
        series: Numbers, a pandas object, a table or a file's path. Several columns share their changes.
        method: "beta" scores each row by the beta score and weighs it, so that spikes are no changes.
            "robust" adds slopes, bursts of outliers, and a rate for noise that wanders. "score-matching" is
            diffusion score matching, and "standard" the ordinary method.
        hazard: The prior probability of a change at each row.
        trend: Whether segments have slopes. By default they do if that fits clearly better.
        burst: The mean length of a burst of outliers, 10 by default; 0 for none.
        rate: How much each row counts. Lower gives fewer changes. By default "robust" takes 1 over the
            number of rows that are worth an independent one. For "score-matching" it is the paper's ω.
        power: That of the beta score, 0.2 by default.
        c: A row this many scales from its prediction has weight 1/2; 4 by default.
        noise: For "score-matching", the sd of the noise if it is known. Then only the mean can change.
        candidates: How many possible starts of the current segment are kept.
        centre: What is subtracted from each variable, by default its median or mean.
        scale: What it is then divided by, by default its noise for "robust", and otherwise its spread.
        columns: Those to use, by default all of numbers.
        time: The column of times, if it is not found by itself.
        dates: The order of day, month and year, "dmy", "mdy" or "ymd", if the dates leave it open.

    References:
        Adams and MacKay (2007); Knoblauch, Jewson and Damoulas (2018); Altamirano, Briol and Knoblauch (2023).
    """
    options = {"trend": trend, "burst": burst, "rate": rate, "power": power, "c": c, "noise": noise}
    settings = checked_settings(method, hazard, candidates, options)
    data = as_series(series, columns=columns, time=time, dates=dates)
    for name, usable in zip(data.names, is_usable(data.values).sum(axis=0), strict=True):
        if usable < 2:
            raise DataError(f'Changes cannot be found in "{name}", which has {plural(int(usable), "value")}.')
    plan = SearchPlan.of(settings, data.values, centre, scale)
    result = _tune_and_search(plan, plan.standardise(data.values), data.gaps)

    chosen, notes = result.plan.settings, list(data.info["notes"])
    if trend is None and chosen.get("trend"):
        notes.append("Segments have slopes, as the series fits those better than flat ones.")
    if method == "robust" and rate is None and chosen["rate"] < 1:
        notes.append(
            f"Neighbouring rows are alike, so each counts as {chosen['rate']:.2g} of an independent one. "
            "For more changes, pass rate=1 (--rate 1)."
        )
    info = {
        **data.info,
        **chosen,
        "centre": plan.centre.tolist(),
        "scale": plan.scale.tolist(),
        "notes": notes,
    }
    positions = result.changes
    return Segmentation(
        data.index[positions].tolist(), positions, result.score, info, _series=data, _result=result
    )


@dataclass(frozen=True, eq=False, repr=False)
class Segmentation:
    """What `changepoints` found.

    Attributes:
        changes: The label of the first row of each new segment, in the best segmentation.
        positions: The same rows, counted from 0.
        score: The log of the sum over segmentations, for the scaled series. For "standard" it is the evidence.
        info: Every setting, given or chosen, and notes.
    """

    changes: list[Any]
    positions: list[int]
    score: float
    info: dict[str, Any]
    _series: TimeSeries = field(kw_only=True)
    _result: "_SearchResult" = field(kw_only=True)

    @property
    def segments(self) -> pd.DataFrame:
        """For each segment and variable: its `start`, `end`, `rows`, middle `level`, `slope` in a step and `sd`."""
        data, lines = self._series, self._lines()
        times = np.cumsum(data.gaps)
        residuals = usable_or_nan(data.values) - lines
        records = []
        for first, stop in pairwise([0, *self.positions, len(times)]):
            last = stop - 1
            duration = times[last] - times[first] if last > first else 1
            for j, name in enumerate(data.names):
                records.append(
                    {
                        "start": data.index[first],
                        "end": data.index[last],
                        "rows": stop - first,
                        "variable": name,
                        "level": (lines[first, j] + lines[last, j]) / 2,
                        "slope": (lines[last, j] - lines[first, j]) / duration,
                        "sd": robust_sd(residuals[first:stop, j]),
                    }
                )
        return pd.DataFrame(records)

    def run_lengths(self, position: int = -1) -> pd.Series:
        """After the row at this position, the probability that its segment has had each number of rows.

        Only the rows up to it count. That of 0 rows is the hazard, whatever the data.
        """
        total = len(self._series.values)
        if not isinstance(position, int | np.integer) or not -total <= position < total:
            raise DataError(f"position must be a whole number from 0 to {total - 1}, not {position!r}.")
        stop = position % total + 1
        if stop == total:
            return _run_lengths(self._result.state)
        plan = self._result.plan
        z = plan.standardise(self._series.values[:stop])
        return _run_lengths(_search(plan, z, self._series.gaps[:stop]).state)

    def resume(self) -> "ChangeDetector":
        """A detector whose `step` carries on after the last row, with the same scaling and settings."""
        plan, state, starts, _ = self._result
        paths = {start: backtrack(starts, start) for start in _starts_in_use(state)}
        return ChangeDetector(_plan=plan, _state=state, _paths=paths, _announced=int(starts[-1]))

    def plot(self) -> "Figure":
        """Each variable with its segments, above the length of the current segment as it seemed at each row."""
        from postbayes._report.series import plot_segmentation

        return plot_segmentation(self._series, self.positions, self._lines(), self._result.starts)

    def __repr__(self) -> str:
        return "\n".join([self._series.heading(), list_events("change", self.changes), *self.info["notes"]])

    def _lines(self) -> np.ndarray:
        """The line that is fitted to each segment, at each row: (rows, variables)."""
        values, times = usable_or_nan(self._series.values), np.cumsum(self._series.gaps)
        return _fit_segments(values, times, self.positions, trend=bool(self.info.get("trend")))


# Live rows


@dataclass(frozen=True)
class Detection:
    """What a `ChangeDetector` makes of the rows so far. Positions count rows from 0, with those of the history.

    Attributes:
        position: That of this row.
        start: That of the first row of the current segment, in the best segmentation.
        probability: That there has been a change since the last one that was announced.
        change: `start`, at the one row at which that probability reaches 0.99; otherwise None.
    """

    position: int
    start: int
    probability: float
    change: int | None


class ChangeDetector:
    """A live search for changes, which `changepoints(history).resume()` and `ChangeDetector.load` give.

    It keeps a fixed number of candidates and the changes that lead to each, but none of the rows.
    """

    def __init__(
        self, *, _plan: SearchPlan, _state: Candidates, _paths: dict[int, list[int]], _announced: int
    ) -> None:
        self._plan = _plan
        self._search = _plan.search()
        self._state = _state
        self._paths = _paths  # For each candidate's start, the changes before it in the best segmentation.
        self._announced = _announced  # The position of the last change that was announced.

    def __repr__(self) -> str:
        return (
            f"ChangeDetector({plural(int(self._state.rows), 'row')}, {plural(len(self.changes), 'change')})"
        )

    @property
    def changes(self) -> list[int]:
        """The positions at which segments begin, in the best segmentation so far. Later rows can revise it."""
        return self._plan.changes_to_report(self._paths[int(self._state.rows)])

    def run_lengths(self) -> pd.Series:
        """The probability that the current segment has had each number of rows."""
        return _run_lengths(self._state)

    def step(self, x: Any, *, gap: float = 1.0) -> Detection:
        """Take one row, or None if it is missing. `gap` is the time since the last one, in usual steps."""
        variables = len(self._plan.centre)
        row = np.full(variables, np.nan) if x is None else np.atleast_1d(as_floats(x, "x"))
        if row.shape != (variables,):
            raise DataError(
                f"step takes one row of {plural(variables, 'number')}, not an array of shape {row.shape}."
            )
        if not isinstance(gap, Real) or not 0 < float(gap) < 1e12:
            raise DataError(f"gap must be a number of steps above 0, not {gap!r}.")
        position = int(self._state.rows)
        state, outputs = advance(self._search, self._state, (self._plan.standardise(row), float(gap)))
        best_start = int(outputs["start"])
        self._paths[position + 1] = [*self._paths[best_start], best_start] if best_start else []
        self._paths = {start: self._paths[start] for start in _starts_in_use(state)}
        self._state = state

        last_known = self._announced + _SAME_CHANGE_ROWS
        probability = _probability_of_change_after(state, last_known)
        if probability >= _ALARM_PROBABILITY and best_start > last_known:
            self._announced = best_start
            return Detection(position, best_start, probability, change=best_start)
        return Detection(position, best_start, probability, change=None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings and the state to a JSON file."""
        contents = {
            "recipe": _plan_to_file(self._plan),
            "state": _state_to_file(self._state),
            "paths": self._paths,
            "announced": self._announced,
        }
        write_state(path, "ChangeDetector", contents)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "ChangeDetector":
        """Resume a saved detector."""
        with open_state(path, "ChangeDetector") as saved:
            plan = _plan_from_file(saved["recipe"])
            state = _state_from_file(saved["state"], plan)
            paths = {start: list(map(int, saved["paths"][str(start)])) for start in _starts_in_use(state)}
            return cls(_plan=plan, _state=state, _paths=paths, _announced=int(saved["announced"]))


def follow_changes(history: Segmentation, live_rows: LiveRows) -> Iterator[dict[str, object]]:
    """Search live rows with the settings of their history, and give each `Detection` with labels for positions."""
    plan = history._result.plan
    state = plan.search().initial_state(plan.settings["candidates"], len(plan.centre))
    detector = ChangeDetector(_plan=plan, _state=state, _paths={0: []}, _announced=0)
    labels = {}  # By position, for the rows at which the current segment may have begun.
    for row in live_rows(history._series):
        detection = detector.step(row.values, gap=row.gap)
        label = labels[detection.position] = plain_labels([row.label])[0]
        start = labels[detection.start]
        change = None if detection.change is None else start
        yield {"row": label, "start": start, "probability": detection.probability, "change": change}
        labels = {position: labels[position] for position in detector._paths if position in labels}


def _starts_in_use(state: Candidates) -> list[int]:
    """The starts of the candidates, without those of the slots that are still empty."""
    return [start for start in state.start.tolist() if start >= 0]


def _run_lengths(state: Candidates) -> pd.Series:
    """The candidates' probabilities, by the number of rows that each has had."""
    in_use = state.log_probability > EMPTY_SLOT / 2
    lengths = pd.Index(state.rows - state.start[in_use], name="run_length")
    return pd.Series(np.exp(state.log_probability[in_use]), lengths, name="probability").sort_index()


def _probability_of_change_after(state: Candidates, position: int) -> float:
    """The probability that the segment of the last row began after this position."""
    # The newest candidate is left out. It has seen no row, so its probability is the hazard whatever the data.
    probabilities = np.where(state.start < state.rows, np.exp(state.log_probability), 0)
    return float(probabilities[state.start > position].sum() / max(probabilities.sum(), 1e-300))


def _plan_to_file(plan: SearchPlan) -> Contents:
    """A detector's settings and scaling under the keys of format 1."""
    return {"settings": plan.settings, "centre": plan.centre, "scale": plan.scale, "reach": plan.level_sd}


def _plan_from_file(stored: Contents) -> SearchPlan:
    options = stored.pop("settings")
    settings = checked_settings(
        options.pop("method"), options.pop("hazard"), options.pop("candidates"), options
    )
    template: Contents = dict.fromkeys(("centre", "scale", "reach"), np.zeros(len(stored["centre"])))
    arrays = restore_arrays(template, stored)
    return SearchPlan(settings, arrays["centre"], arrays["scale"], arrays["reach"])


_STATE_FIELD_OF_KEY = {
    "start": "start",
    "log_mass": "log_probability",
    "path": "path_score",
    "burst": "burst_probability",
    "parameters": "parameters",
    "count": "rows",
}
"""For each key of a state in format 1, its field in `Candidates`."""


def _state_to_file(state: Candidates) -> Contents:
    return {key: getattr(state, name) for key, name in _STATE_FIELD_OF_KEY.items()}


def _state_from_file(stored: Contents, plan: SearchPlan) -> Candidates:
    template = plan.search().initial_state(plan.settings["candidates"], len(plan.centre))
    arrays = restore_arrays(_state_to_file(template), stored)
    return Candidates(**{name: arrays[key] for key, name in _STATE_FIELD_OF_KEY.items()})


# Letting the series decide whether its segments have slopes, and how much each row counts


class _SearchResult(NamedTuple):
    """One search of a whole series: its plan, its last state, the best start after each row, and the total score."""

    plan: SearchPlan
    state: Candidates
    starts: np.ndarray
    score: float

    @property
    def changes(self) -> list[int]:
        """The positions of the changes in the best segmentation."""
        return self.plan.changes_to_report(backtrack(self.starts, len(self.starts)))


def _search(plan: SearchPlan, z: np.ndarray, gaps: np.ndarray, **chosen: float | bool) -> _SearchResult:
    """Search a standardised series, (rows, variables), with some of the plan's settings replaced."""
    plan = replace(plan, settings=plan.settings | chosen)
    state, outputs = plan.search().run(z, gaps, plan.settings["candidates"])
    return _SearchResult(plan, state, outputs["start"], float(outputs["score"].sum()))


def _tune_and_search(plan: SearchPlan, z: np.ndarray, gaps: np.ndarray) -> _SearchResult:
    """Search a standardised series. For the method "robust", `trend` and `rate` are chosen where they are None."""
    settings = plan.settings
    if settings["method"] != "robust":
        return _search(plan, z, gaps)

    rate, trend = settings["rate"] or 1.0, bool(settings["trend"])
    result = _search(plan, z, gaps, trend=trend, rate=rate)
    if settings["trend"] is None:
        with_slopes = _search(plan, z, gaps, trend=True, rate=rate)
        if with_slopes.score > result.score + _LOG_EVIDENCE_FOR_SLOPES:
            result, trend = with_slopes, True
    if settings["rate"] is not None:
        return result

    # Segments absorb some of the autocorrelation that sets the rate, so the rate is lowered until it settles.
    for _ in range(_MAX_RATE_ROUNDS):
        residuals = z - _fit_segments(z, np.cumsum(gaps), result.changes, trend=trend)
        ratios = [_long_run_variance_ratio(column, 1 / settings["hazard"]) for column in residuals.T]
        next_rate = max(float(1 / np.mean(ratios)), _MIN_RATE)
        if next_rate > 0.9 * rate:
            break
        rate = next_rate
        result = _search(plan, z, gaps, trend=trend, rate=rate)
    return result


def _fit_segments(values: np.ndarray, times: np.ndarray, changes: list[int], *, trend: bool) -> np.ndarray:
    """Each segment's median, or with `trend` its resistant line, at each row and for each variable."""
    fitted = np.empty(values.shape)
    for start, stop in pairwise([0, *changes, len(values)]):
        elapsed = times[start:stop] - times[start]
        for j in range(values.shape[1]):
            fitted[start:stop, j] = _resistant_line(elapsed, values[start:stop, j], trend=trend)
    return fitted


def _resistant_line(times: np.ndarray, values: np.ndarray, *, trend: bool) -> np.ndarray:
    """A line that outliers cannot move, at each of the times. It is NaN if every value is missing.

    The slope is the median of those that join each point of the first half to its match in the second.
    """
    observed = np.isfinite(values)
    t, y = times[observed], values[observed]
    if not len(y):
        return np.full(len(times), np.nan)
    half = len(y) // 2
    slope = 0.0
    if trend and half > 1:
        slope = np.median((y[-half:] - y[:half]) / (t[-half:] - t[:half]))
    return slope * times + np.median(y - slope * t)


def _long_run_variance_ratio(residuals: np.ndarray, max_block: float) -> float:
    """How many of these rows are worth one independent row: the long-run variance of their ranks over the variance.

    The ratio is estimated by overlapping batch means, for blocks of b ≤ √n rows. For independent rows it is
    about 1 ± √(4b / 3n). The result is the largest ratio that is more than three of those sds above 1.
    """
    ranks = rankdata(np.round(residuals[np.isfinite(residuals)], 6))
    ranks -= (len(ranks) + 1) / 2
    if not ranks.any():
        return 1.0
    cumulative = np.cumsum(ranks)
    largest = 1.0
    length = min(math.sqrt(len(ranks)), max_block)
    while round(length) >= 2:
        block = round(length)
        block_sums = cumulative[block:] - cumulative[:-block]
        ratio = np.mean(block_sums**2) / block / np.mean(ranks**2)
        if ratio > 1 + 3 * math.sqrt(4 * block / 3 / len(ranks)):
            largest = max(largest, float(ratio))
        length /= 2
    return largest
