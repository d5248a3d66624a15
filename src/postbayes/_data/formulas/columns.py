"""Read the columns that a formula uses, and refuse gaps in them."""

from collections.abc import Collection, Iterable
from typing import Any, cast

import numpy as np
import pandas as pd

from postbayes._data.tables import plain_column
from postbayes._data.tables.scanning import threaded
from postbayes._errors import DataError, plural

Column = np.ndarray | pd.Categorical
KINDS = {"number": "numbers", "boolean": "True and False", "category": "text or categories"}
_MANY_ROWS = 200_000


class Columns:
    """A table's columns by name, each as floats, booleans or a Categorical."""

    def __init__(self, table: pd.DataFrame) -> None:
        self._table = table
        self._labels: dict[str, list[Any]] = {}
        for label in table.columns.tolist():
            self._labels.setdefault(str(label), []).append(label)
        self._plain: dict[str, Column] = {}
        self.names = list(self._labels)
        self.rows = len(table)

    def __getitem__(self, name: str) -> Column:
        return self._plain[name]

    def kind(self, name: str) -> str:
        """One of `KINDS`."""
        if isinstance(self[name], pd.Categorical):
            return "category"
        return "boolean" if self[name].dtype == bool else "number"

    def _original(self, name: str) -> pd.Series:
        """The column as the user has it."""
        label, *twins = self._labels[name]
        if twins:
            raise DataError(f'The table has {len(twins) + 1} columns called "{name}". Rename all but one.')
        return cast(pd.Series, self._table[label])

    def is_filled(self, name: str) -> bool:
        """Whether the table has this column with something in it."""
        return name in self._labels and (self.rows == 0 or bool(self._original(name).notna().any()))

    def where(self, faulty: np.ndarray) -> str:
        """How many rows are marked and which is the first, for a message."""
        return f"{plural(int(faulty.sum()), 'row')} (first: row {self._table.index[int(faulty.argmax())]})"

    def read(self, names: Iterable[str], *, labels: Collection[str], learning: bool) -> None:
        """Make these columns available, or name all those with missing or infinite values.

        Args:
            names: The columns.
            labels: Those whose values are known to be labels, however much they look like numbers or dates.
            learning: Whether these are the rows to fit, which `dropna` applies to.
        """

        def plain(column: tuple[str, pd.Series]) -> pd.Series:
            return _plain(column[1], labels=column[0] in labels)

        missing, infinite, originals = [], [], {name: self._original(name) for name in names}
        plains = (threaded if self.rows > _MANY_ROWS else map)(plain, list(originals.items()))
        for name, series in zip(originals, plains, strict=True):
            if isinstance(series.array, pd.Categorical):
                values, gaps = series.array, series.array.codes < 0
            elif series.dtype.kind == "b":
                values, gaps = series.to_numpy(dtype=bool, na_value=False), np.asarray(series.isna())
            else:
                values = series.to_numpy()
                gaps = np.isnan(values)
                if np.isinf(values).any():
                    infinite.append(f'"{name}" is infinite in {self.where(np.isinf(values))}')
            if gaps.any():
                missing.append(f'"{name}" is missing in {self.where(gaps)}')
            self._plain[name] = values
        if faults := missing + infinite:
            more = f"; and {len(faults) - 20} more" if faults[20:] else ""
            advice = "Correct or remove those rows."
            if missing and learning:
                advice = "Correct those rows, or pass dropna=True to leave out rows with missing values."
            raise DataError(f"Column {'; '.join(faults[:20])}{more}. {advice}")


def _plain(series: pd.Series, *, labels: bool) -> pd.Series:
    if series.dtype == np.float64:
        return series  # already plain, and not worth a copy
    if labels and series.dtype.kind in "iufb":
        # Numbers stay numbers, so that a change of kind shows, unless floats would merge long identifiers.
        labels = series.dtype.kind in "iu" and bool((series.astype("Float64").abs() >= 2**53).any())
    return plain_column(series, labels=labels)
