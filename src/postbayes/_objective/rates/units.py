"""The independent units of the data: copies of rows, or else clusters."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from postbayes._models.problem import Problem


@dataclass(frozen=True)
class Units:
    """The distinct units, in the order in which they first appear.

    Attributes:
        noun: `row` or `cluster`.
        codes: The unit of each row.
        copies: How many of each unit there are; 0 for a masked row.
        row_weights: Each row's weight in one copy of its unit.
    """

    noun: str
    codes: np.ndarray
    copies: np.ndarray
    row_weights: np.ndarray

    @classmethod
    def of(cls, problem: Problem) -> "Units":
        """A problem's units."""
        frequency, cluster = problem.frequency, problem.cluster
        if cluster is None:
            return cls(
                "row", np.arange(frequency.size), frequency.astype(int), problem.scale * (frequency > 0)
            )
        return cls("cluster", cluster, (np.bincount(cluster, frequency) > 0) * 1, problem.scale * frequency)

    @property
    def count(self) -> int:
        """The number of units, copies included."""
        return int(self.copies.sum())

    def weights(self, copies: np.ndarray) -> np.ndarray:
        """The rows' weights in data that hold so many copies of each unit."""
        return self.row_weights * copies[self.codes]

    def resample(self, seed: int, index: int) -> np.ndarray:
        """The rows' weights in one bootstrap resample, which the same seed and index give again."""
        rng = np.random.default_rng([seed, index])
        if self.count > 4 * self.copies.size:
            return self.weights(rng.multinomial(self.count, self.copies / self.count))
        return self.weights(np.bincount(rng.choice(self.sequence, self.count), minlength=self.copies.size))

    @cached_property
    def sequence(self) -> np.ndarray:
        """The units in order, with copies side by side."""
        return np.repeat(np.arange(self.copies.size), self.copies)

    def totals(self, values: np.ndarray) -> np.ndarray:
        """From a value for each row along the last axis, the total over one copy of each unit."""
        weighted = np.where(self.row_weights != 0, values, 0) * self.row_weights
        if self.noun == "row":
            return weighted
        order = np.argsort(self.codes, kind="stable")
        starts = np.searchsorted(self.codes[order], np.arange(self.copies.size))
        return np.add.reduceat(weighted[..., order], starts, axis=-1)
