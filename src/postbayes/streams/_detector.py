"""Look for changes one row at a time."""

import os
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from postbayes._errors import DataError, plural
from postbayes.streams import _saving
from postbayes.streams._input import numbers
from postbayes.streams._loop import advance
from postbayes.streams._recipes import Recipe, checked
from postbayes.streams._search import EMPTY, Candidates

ALARM = 0.99
_MARGIN = 5  # rows within which two starts are taken for one change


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
        self, *, _recipe: Recipe, _state: Candidates, _paths: dict[int, list[int]], _announced: int
    ) -> None:
        self._recipe, self._search, self._state = _recipe, _recipe.search(), _state
        self._paths, self._announced = _paths, _announced

    def __repr__(self) -> str:
        return (
            f"ChangeDetector({plural(int(self._state.count), 'row')}, {plural(len(self.changes), 'change')})"
        )

    @property
    def changes(self) -> list[int]:
        """The positions at which segments begin, in the best segmentation so far. Later rows can revise it."""
        return self._recipe.reported(list(self._paths[int(self._state.count)]))

    def run_lengths(self) -> pd.Series:
        """The probability that the current segment has had each number of rows."""
        return run_lengths(self._state)

    def step(self, x: Any, *, gap: float = 1.0) -> Detection:
        """Take one row, or None if it is missing. `gap` is the time since the last one, in usual steps."""
        size = len(self._recipe.centre)
        row = np.full(size, np.nan) if x is None else np.atleast_1d(numbers(x, "x"))
        if row.shape != (size,):
            raise DataError(
                f"step takes one row of {plural(size, 'number')}, not an array of shape {row.shape}."
            )
        if not isinstance(gap, Real) or not 0 < float(gap) < 1e12:
            raise DataError(f"gap must be a number of steps above 0, not {gap!r}.")
        position = int(self._state.count)
        state, found = advance(self._search, self._state, (self._recipe.scaled(row), float(gap)))
        start = int(found["start"])
        self._paths[position + 1] = self._paths[start] + [start] if start else []
        self._state, self._paths = (
            state,
            {each: self._paths[each] for each in state.start.tolist() if each >= 0},
        )

        # The newest candidate has seen no row, so its mass is the hazard whatever the data.
        mass = np.where(state.start <= position, np.exp(state.log_mass), 0)
        probability = float(mass[state.start > self._announced + _MARGIN].sum() / max(mass.sum(), 1e-300))
        is_new = probability >= ALARM and start > self._announced + _MARGIN
        self._announced = start if is_new else self._announced
        return Detection(position, start, probability, start if is_new else None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings and the state to a JSON file."""
        found = {"state": self._state._asdict(), "paths": self._paths, "announced": self._announced}
        _saving.write(path, "ChangeDetector", {"recipe": vars(self._recipe), **found})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "ChangeDetector":
        """Resume a saved detector."""
        with _saving.reading(path, "ChangeDetector") as saved:
            given = saved["recipe"].pop("settings")
            settings = checked(given.pop("method"), given.pop("hazard"), given.pop("candidates"), given)
            like = np.zeros(len(saved["recipe"]["centre"]))
            recipe = Recipe(
                settings, **_saving.shaped_like(dict.fromkeys(saved["recipe"], like), saved["recipe"])
            )
            template = recipe.search().begin(settings["candidates"], len(like))
            state = _saving.shaped_like(template, Candidates(**saved["state"]))
            paths = {
                each: list(map(int, saved["paths"][str(each)])) for each in state.start.tolist() if each >= 0
            }
            return cls(_recipe=recipe, _state=state, _paths=paths, _announced=int(saved["announced"]))


def run_lengths(state: Candidates) -> pd.Series:
    """The candidates' probabilities, by the number of rows that each has had."""
    used = state.log_mass > EMPTY / 2
    lengths = pd.Index(state.count - state.start[used], name="run_length")
    return pd.Series(np.exp(state.log_mass[used]), lengths, name="probability").sort_index()
