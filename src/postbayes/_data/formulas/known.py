"""What a formula says of each row besides its response and its linear predictor."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

RowArray = Any
"""An array of NumPy's or JAX's, with the rows along its last axis."""

LEFT, EXACT, RIGHT, INTERVAL = -1, 0, 1, 2
"""The codes of `Known.censoring`, which are those of brms."""


class Known(NamedTuple):
    """The known quantities on which each row's distribution depends. It is a pytree, and follows the rows everywhere.

    Attributes:
        trials: A binomial response's number of trials.
        errors: The standard error with which the response was measured.
        censoring: Whether the response is y (`EXACT`), below it (`LEFT`), above it (`RIGHT`) or in an `INTERVAL`,
            as floats. Like the next three, it is read with the response, so a prediction has none.
        lower: If the left side allows intervals, their lower ends, and y in the other rows.
        upper: The same for their upper ends. In a row that is an interval, y is the middle of it.
        entry: The time from which the row was watched. It would not be in the table had its event come earlier.
        strata: The code of the row's stratum in the formula's `strata()`.
        parts: For each of the family's parameters that has a formula of its own, the columns of that formula with
            any intercept first, shaped (columns, rows).
    """

    trials: RowArray | None = None
    errors: RowArray | None = None
    censoring: RowArray | None = None
    lower: RowArray | None = None
    upper: RowArray | None = None
    entry: RowArray | None = None
    strata: RowArray | None = None
    parts: Mapping[str, RowArray] | None = None

    def take(self, rows: RowArray) -> Self:
        """Some of the rows."""
        return self.map(lambda values: values[..., rows])

    def map(self, function: Callable[[RowArray], RowArray]) -> Self:
        """The result of a function on each array."""
        arrays = {name: function(values) for name, values in self._arrays().items()}
        parts = self.parts and {name: function(columns) for name, columns in self.parts.items()}
        return type(self)(**arrays, parts=parts)

    def on_host(self) -> Self:
        """The same with NumPy's arrays."""
        return self.map(np.asarray)

    @property
    def is_empty(self) -> bool:
        """Whether nothing is known."""
        return self.trials is None and self.has_only_trials

    @property
    def has_only_trials(self) -> bool:
        """Whether the rows differ in nothing but their trials, so that the shortcuts of an ordinary GLM hold."""
        return not self.parts and self._arrays().keys() <= {"trials"}

    def noise_columns(self) -> list[np.ndarray]:
        """The columns with which the size of the noise is known, or modelled, to vary."""
        errors = [] if self.errors is None else [self.errors]
        return [*errors, *(column for columns in (self.parts or {}).values() for column in columns)]

    def _arrays(self) -> Mapping[str, RowArray]:
        return {
            name: values for name, values in self._asdict().items() if name != "parts" and values is not None
        }
