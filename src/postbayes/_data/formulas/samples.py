"""The fitted values of a call's argument, seen only through sums and ranks, so that they may lie in pieces."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from postbayes._errors import DataError

Question = Callable[[np.ndarray, Any], Any]
"""Takes a piece's values and their frequencies, which may be None. It may run in another process."""


class Sample:
    """The fitted values of the argument of the call `name`, and how often each occurs."""

    def __init__(self, name: str, x: np.ndarray, frequency: np.ndarray | None) -> None:
        self.name, self._x, self._frequency = name, x, frequency

    def ask(self, question: Question) -> list[Any]:
        """The answer of each piece that has values."""
        return [question(self._x, self._frequency)]

    def ranked(self, ranks: np.ndarray) -> np.ndarray:
        """The values at these places, from 0, in the sorted and expanded table."""
        if self._frequency is None:
            return np.sort(self._x)[ranks.astype(int)]
        order = np.argsort(self._x)
        return self._x[order[np.searchsorted(np.cumsum(self._frequency[order]), ranks, side="right")]]

    @cached_property
    def size(self) -> float:
        return sum(self.ask(lambda x, frequency: len(x) if frequency is None else float(frequency.sum())))

    @cached_property
    def ends(self) -> tuple[float, float]:
        lows, highs = zip(*self.ask(lambda x, _: (x.min(), x.max())), strict=True)
        return float(min(lows)), float(max(highs))

    def total(self, term: Callable[[np.ndarray], np.ndarray]) -> Any:
        return sum(self.ask(lambda x, frequency: np.sum(term(x) * (1 if frequency is None else frequency))))

    def mean(self) -> float:
        first = self.ask(lambda x, _: x[0])[0]
        return first + self.total(lambda x: x - first) / self.size

    def spread(self, centre: float) -> float:
        """The root mean square about a centre, with n − 1 as the divisor."""
        largest = np.abs(np.subtract(self.ends, centre)).max() or 1.0
        return largest * np.sqrt(self.total(lambda x: ((x - centre) / largest) ** 2) / (self.size - 1))

    def quantiles(self, levels: Any, low: float = -np.inf, high: float = np.inf) -> np.ndarray:
        """R's default quantiles (type 7), of the values from `low` to `high`."""
        before, inside = self.total(lambda x: x < low), self.total(lambda x: (x >= low) & (x <= high))
        position = np.asarray(levels) * (inside - 1)
        below, above = self.ranked(before + np.array([np.floor(position), np.ceil(position)]))
        return below + (position - np.floor(position)) * (above - below)

    def require_distinct(self, columns: int) -> None:
        """With no more distinct values than columns, a basis would be collinear with the intercept."""
        distinct = len(np.unique(np.concatenate(self.ask(lambda x, _: np.unique(x)[: columns + 1]))))
        if distinct <= columns:
            raise DataError(
                f'"{self.name}" needs at least {columns + 1} distinct values, but the rows have {distinct}. '
                "Lower its degree or df, or use the column as a factor."
            )
