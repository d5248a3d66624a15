"""Cut a series into segments within which it behaves alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from postbayes._data.tables.spelling import DateOrder
from postbayes._errors import DataError, plural
from postbayes.streams._detector import ChangeDetector, run_lengths
from postbayes.streams._input import Rows, as_rows
from postbayes.streams._recipes import Method, Recipe, checked
from postbayes.streams._scales import spread, usable
from postbayes.streams._search import backtrack
from postbayes.streams._times import labelled
from postbayes.streams._tuning import Pass, fitted_lines, tuned

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
    given = {"trend": trend, "burst": burst, "rate": rate, "power": power, "c": c, "noise": noise}
    settings = checked(method, hazard, candidates, given)
    rows = as_rows(series, columns=columns, time=time, dates=dates)
    for name, seen in zip(rows.names, np.isfinite(usable(rows.values)).sum(axis=0), strict=True):
        if seen < 2:
            raise DataError(f'Changes cannot be found in "{name}", which has {plural(int(seen), "value")}.')
    recipe = Recipe.of(settings, rows.values, centre, scale)
    found = tuned(recipe, recipe.scaled(rows.values), rows.gaps)

    chosen, notes = found.recipe.settings, list(rows.info["notes"])
    if trend is None and chosen.get("trend"):
        notes.append("Segments have slopes, as the series fits those better than flat ones.")
    if method == "robust" and rate is None and chosen["rate"] < 1:
        notes.append(
            f"Neighbouring rows are alike, so each counts as {chosen['rate']:.2g} of an independent one. "
            "For more changes, pass rate=1 (--rate 1)."
        )
    info = (
        rows.info
        | chosen
        | {"centre": recipe.centre.tolist(), "scale": recipe.scale.tolist(), "notes": notes}
    )
    positions = found.changes
    return Segmentation(rows.index[positions].tolist(), positions, found.score, info, _rows=rows, _pass=found)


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
    _rows: Rows = field(kw_only=True)
    _pass: Pass = field(kw_only=True)

    @property
    def segments(self) -> pd.DataFrame:
        """For each segment and variable: its `start`, `end`, `rows`, middle `level`, `slope` in a step and `sd`."""
        rows, times, lines = self._rows, np.cumsum(self._rows.gaps), self._lines()
        residuals, found = usable(rows.values) - lines, []
        for first, stop in zip([0, *self.positions], [*self.positions, len(times)], strict=True):
            span = {"start": rows.index[first], "end": rows.index[stop - 1], "rows": stop - first}
            for j, name in enumerate(rows.names):
                begins, ends = lines[first, j], lines[stop - 1, j]
                slope = (ends - begins) / ((times[stop - 1] - times[first]) or 1)
                shape = {"level": (begins + ends) / 2, "slope": slope, "sd": spread(residuals[first:stop, j])}
                found.append(span | {"variable": name} | shape)
        return pd.DataFrame(found)

    def run_lengths(self, position: int = -1) -> pd.Series:
        """After the row at this position, the probability that its segment has had each number of rows.

        Only the rows up to it count. That of 0 rows is the hazard, whatever the data.
        """
        total = len(self._rows.values)
        if not isinstance(position, int | np.integer) or not -total <= position < total:
            raise DataError(f"position must be a whole number from 0 to {total - 1}, not {position!r}.")
        stop, recipe = position % total + 1, self._pass.recipe
        if stop == total:
            return run_lengths(self._pass.state)
        z = recipe.scaled(self._rows.values[:stop])
        return run_lengths(recipe.search().over(z, self._rows.gaps[:stop], self.info["candidates"])[0])

    def resume(self) -> ChangeDetector:
        """A detector whose `step` carries on after the last row, with the same scaling and settings."""
        recipe, state, starts, _ = self._pass
        paths = {each: backtrack(starts, each) for each in state.start.tolist() if each >= 0}
        return ChangeDetector(_recipe=recipe, _state=state, _paths=paths, _announced=int(starts[-1]))

    def plot(self) -> "Figure":
        """Each variable with its segments, above the length of the current segment as it seemed at each row."""
        from postbayes._report.series import of_segmentation

        return of_segmentation(self)

    def __repr__(self) -> str:
        return "\n".join([self._rows.heading(), labelled("change", self.changes), *self.info["notes"]])

    def _lines(self) -> np.ndarray:
        values, times = usable(self._rows.values), np.cumsum(self._rows.gaps)
        return fitted_lines(values, times, self.positions, trend=bool(self.info.get("trend")))
