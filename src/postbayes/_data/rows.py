"""The user's data, with the arguments of `fit` that say how to read them."""

import copy
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from postbayes._data.tables import as_table
from postbayes._data.tables.sources import Batches, is_dask
from postbayes._data.units import Units
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError, listing, plural, suggestion

TableOrArrays = pd.DataFrame | dict[str, Any]
"""Data as a model holds them: a table, or the named arguments of a NumPyro or PyMC model."""

Factors = Mapping[str, Literal["prior", "data"]]
"""Whether each `numpyro.factor` or PyMC `Potential` belongs to the prior or to the data."""

SIDE_COLUMNS = ("frequency", "cluster")
"""The arguments of `fit` that have a value for each row, and say how the rows were gathered."""


@dataclass(frozen=True, eq=False)
class Rows:
    """Data and their side columns.

    Attributes:
        data: At first, whatever the user passed. Once a model has read them, a private `TableOrArrays` that must
            not be changed, and that still has the rows which `dropna` leaves out. None if a file lacks them,
            or if they lie in partitions: see `PartitionedRows`.
        side: Those of `SIDE_COLUMNS` that were given, each as the name of a column or as an array.
        dropna: Whether to leave out the rows with a missing value.
        factors: The role of each factor of a NumPyro or PyMC model.
    """

    data: Any
    side: Mapping[str, Any] = field(default_factory=dict)
    dropna: bool = False
    factors: Factors | None = None

    @classmethod
    def of(cls, data: Any, *, dropna: bool = False, factors: Factors | None = None, **side: Any) -> Self:
        """The rows from arguments as `fit` takes them, where None means that a side column is absent."""
        return cls(data, {name: given for name, given in side.items() if given is not None}, dropna, factors)

    @property
    def reserved(self) -> list[str]:
        """The names of the columns that are side columns, and so are not the model's to use."""
        return [given for given in self.side.values() if isinstance(given, str)]

    @property
    def side_arrays(self) -> dict[str, Any]:
        """The side columns that were given as arrays."""
        return {name: given for name, given in self.side.items() if not isinstance(given, str)}

    @property
    def is_table(self) -> bool:
        """Whether the data are a table in memory."""
        return isinstance(self.data, pd.DataFrame)

    @property
    def are_unread(self) -> bool:
        """Whether the data are still a file or a Dask DataFrame, and so may be too large for memory."""
        return isinstance(self.data, str | os.PathLike | Batches) or is_dask(self.data)

    def obstacle_to_partitions(self) -> str | None:
        """Why a fit by partitions cannot take these arguments, as a clause about that fit."""
        if "cluster" in self.side:
            return "that takes no cluster, whose rows may lie in several partitions"
        if self.factors:
            return "that takes no factors"
        if self.side_arrays:
            return "that needs frequency to be a column's name"
        return None

    def without_partitions(self) -> "Rows":
        """The rows as a result keeps them. Partitions last only as long as the fit."""
        return self

    def with_private_copy(self, data: TableOrArrays) -> Self:
        """The rows with this copy of their data, and with nothing else that the user can still change."""
        side = {name: _shallow_copy(given) for name, given in self.side.items()}
        return replace(self, data=data, side=side, factors=_shallow_copy(self.factors))

    def refuse_factors(self) -> None:
        """Raise an error if `factors` was given to a kind of model that has none."""
        if self.factors:
            raise ModelError("factors is for NumPyro and PyMC models, and this model has none.")

    def require_reserved(self, available: Sequence[Any]) -> None:
        """Refuse a table whose columns lack one that a side column names."""
        for name in self.reserved:
            if name not in available:
                raise DataError(
                    f'frequency or cluster names "{name}", which is not a column. {suggestion(name, available)}'
                )

    def usable(
        self, used: Sequence[str], record: Record, is_empty: np.ndarray | None = None
    ) -> tuple[pd.DataFrame, Units]:
        """The rows of a table that take part in a fit, and their sampling design. None has a frequency of 0.

        Args:
            used: The columns that the model reads, in which `dropna` looks for missing values.
            record: Is told which rows were left out, and how a file was read.
            is_empty: Marks binomial rows with 0 trials, which are left out too.
        """
        table = self.data
        if how_read := table.attrs.get("postbayes.read"):
            record.choose(file=how_read)
        side = {name: self._side_column(name) for name in self.side}

        keep = _complete_rows(table, used, side) if self.dropna else np.ones(len(table), dtype=bool)
        dropped = table.index[~keep]
        record.choose(rows_dropped=len(dropped))
        if len(dropped):
            record.note(f"Dropped {plural(len(dropped), 'row')} with missing values: {listing(dropped)}.")
        if is_empty is not None and (keep & is_empty).any():
            note_empty_rows(int(np.sum(keep & is_empty)), record)
            keep &= ~is_empty
            if not keep.any():
                raise DataError("No rows are left: every row has 0 trials.")
        if not keep.all():
            table, side = table.loc[keep], {name: column.loc[keep] for name, column in side.items()}

        return present_rows(table, Units.plain(table.index).with_side_columns(side))

    def followed_by(self, more: Self, lengths: Collection[int]) -> Self:
        """These rows and then more. Among named arrays, those with one of these `lengths` run over the rows."""
        if self.is_table:
            more = replace(more, data=as_table(more.data, columns=list(self.data)))
            data = _concatenate_tables(self.data, more.data)
        else:
            data = _concatenate_arrays(self.data, more.data, lengths)

        side = dict(self.side)
        for name in SIDE_COLUMNS:
            if (name in more.side) != (name in self.side_arrays):
                raise DataError(
                    f"Give update the new rows' {name} if, and only if, the fit had it as an array."
                )
            if name not in more.side:
                continue
            if self.is_table:
                columns = [per_row(name, rows.side[name], rows.data.index) for rows in (self, more)]
            else:
                columns = [pd.Series(rows.side[name]) for rows in (self, more)]
            side[name] = pd.concat(columns).to_numpy()
        return replace(self, data=data, side=side)

    def _side_column(self, name: str) -> pd.Series:
        given = self.side[name]
        return self.data[given] if isinstance(given, str) else per_row(name, given, self.data.index)


def present_rows(table: pd.DataFrame, units: Units) -> tuple[pd.DataFrame, Units]:
    """A table and its design without the rows of frequency 0."""
    present = units.present
    if present.all():
        return table, units
    return table.loc[present], units.take(present)


def first_rows(codes: np.ndarray, most: int) -> np.ndarray:
    """The positions of the first so many rows that have each code."""
    order, counts = np.argsort(codes, kind="stable"), np.bincount(codes)
    rank_within_code = np.arange(len(codes)) - np.repeat(np.cumsum(counts) - counts, counts)
    return order[rank_within_code < most]


def per_row(argument: str, given: Any, index: pd.Index) -> pd.Series:
    """An array that was given for `argument`, as a Series on the rows. A Series is matched by its labels."""
    if isinstance(given, pd.Series) and not given.index.equals(index):
        if given.index.is_unique and index.is_unique and index.isin(given.index).all():
            return given.reindex(index)
        raise DataError(
            f"The index of {argument} does not match the rows of the data. "
            f"Pass {argument}.to_numpy() to match them by position."
        )
    values = given.array if isinstance(given, pd.Series) else np.asarray(given)
    if values.shape != (len(index),):
        raise DataError(
            f"{argument} must be a column's name or have one value for each of the "
            f"{plural(len(index), 'row')}, but its shape is {values.shape}."
        )
    return pd.Series(values, index=index)


def note_empty_rows(count: int, record: Record) -> None:
    """Say that so many binomial rows are left out."""
    record.note(
        f"Left out {plural(count, 'row')} with 0 trials, which say nothing about the chance of a success."
    )


def _complete_rows(table: pd.DataFrame, used: Sequence[str], side: Mapping[str, pd.Series]) -> np.ndarray:
    """Which rows have a value in each used column and each side column."""
    is_complete = np.ones(len(table), dtype=bool)
    for column in [*(table[name] for name in used), *side.values()]:
        is_complete &= np.asarray(column.notna())
    if not is_complete.any():
        with_gaps = [name for name in used if np.asarray(table[name].isna()).any()]
        raise DataError(
            f"No rows are left: every row has a missing value in one of {listing(with_gaps or side)}."
        )
    return is_complete


def _concatenate_tables(old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """One table after another. Rows keep their labels, unless both tables merely count from 0."""
    count_from_zero = all(table.index.equals(pd.RangeIndex(len(table))) for table in (old, new))
    return pd.concat([old, new], ignore_index=count_from_zero)


def _concatenate_arrays(
    old: Mapping[str, Any], new: Mapping[str, Any], lengths: Collection[int]
) -> dict[str, Any]:
    """Join the arrays that run over the rows. The other entries must stay as they are."""
    by_row = [name for name, value in old.items() if np.ndim(value) and len(value) in lengths]
    if not set(new) & set(by_row):
        raise DataError(
            f"The added rows need new values of the arrays that have one for each row: {listing(by_row)}."
        )
    joined = dict(old)
    for name, value in new.items():
        if name not in old:
            raise DataError(f'The fitted data have no "{name}". {suggestion(name, old)}')
        if name in by_row and np.ndim(value) and np.shape(value)[1:] == np.shape(old[name])[1:]:
            joined[name] = np.concatenate([old[name], value])
        elif isinstance(value, int) and isinstance(old[name], int):
            # A size, such as the number of groups, which holds for all the rows together.
            joined[name] = value
        elif name in by_row or not np.array_equal(value, old[name]):
            raise DataError(
                f'"{name}" cannot be joined to the fitted one, of shape {np.shape(old[name])}. Pass only arrays '
                "with a value for each new row, and any sizes that change, counted over all the rows."
            )
    return joined


def _shallow_copy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.copy() if isinstance(value, pd.Series | pd.Categorical) else copy.copy(value)
