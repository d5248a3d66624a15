"""The user's data, with the arguments of `fit` that say how to read them."""

import copy
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from postbayes._data.formulas import Formula
from postbayes._data.tables import as_table
from postbayes._data.tables.sources import Batches, is_dask
from postbayes._data.units import FEWEST_PANEL_PERIODS, SideColumns, Units
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError, listing, plural, suggestion

TableOrArrays = pd.DataFrame | dict[str, Any]
"""Data as a model holds them: a table, or the named arguments of a NumPyro or PyMC model."""

SideValues = np.ndarray | ExtensionArray

Factors = Mapping[str, Literal["prior", "data"]]
"""Whether each `numpyro.factor` or PyMC `Potential` belongs to the prior or to the data."""

SIDE_COLUMNS = ("frequency", "cluster", "second_cluster", "time", "weights", "strata")
"""The columns that say how the rows were gathered. Each is an argument of `fit`, but `cluster` may give two."""

_LABEL_COLUMNS = ("cluster", "second_cluster", "strata")
"""The side columns whose values only name things."""

_CONFLICTS = {
    ("frequency", "time"): "frequency makes copies of a row, and with time= each row needs its own time.",
    ("frequency", "strata"): "strata does not go with frequency=. Give each sampled unit a row of its own.",
    ("strata", "time"): "strata does not go with time=. For a survey in waves, give its strata and clusters.",
    ("strata", "second_cluster"): "With strata=, give cluster= one column: the unit that was sampled first.",
    ("time", "second_cluster"): "With time=, give cluster= one column: the unit of the panel.",
}

_NEVER_ONE_COLUMN = {
    ("cluster", "second_cluster"): "Give it once, or give two different columns.",
    ("cluster", "time"): "For a panel, give its unit as cluster=. To cluster by period, leave time= out.",
    ("cluster", "strata"): "A stratum holds several clusters. Leave one of the two out.",
    ("frequency", "weights"): "Keep frequency= if it counts copies of a row, and weights= if not.",
}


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
        spare: Columns of the table that the model does not read, in which `check` looks for a unit or a time. They
            are never saved. None until a formula has read the table, and in a loaded fit that has lost them.
    """

    data: Any
    side: Mapping[str, Any] = field(default_factory=dict)
    dropna: bool = False
    factors: Factors | None = None
    spare: Mapping[str, pd.Series] | None = None

    @classmethod
    def of(cls, data: Any, *, dropna: bool = False, factors: Factors | None = None, **side: Any) -> Self:
        """The rows from arguments as `fit` takes them, where None means that a side column is absent."""
        side = {name: given for name, given in side.items() if given is not None}
        if "cluster" in side:
            side |= zip(("cluster", "second_cluster"), _cluster_columns(side["cluster"]), strict=False)
        for pair, message in _CONFLICTS.items():
            if side.keys() >= set(pair):
                raise ModelError(message)
        rows = cls(data, side, dropna, factors)
        for (first, second), advice in _NEVER_ONE_COLUMN.items():
            column = rows.side_names.get(first)
            if column is not None and column == rows.side_names.get(second):
                fault = "twice" if first == argument_of(second) else f"and so does {second}="
                raise ModelError(f'{first} names "{column}" {fault}. {advice}')
        return rows

    @property
    def has_design(self) -> bool:
        """Whether the user has said that the rows are anything but an independent sample with equal weights."""
        return bool(self.side.keys() - {"frequency"})

    @property
    def reserved(self) -> list[str]:
        """The names of the columns that are side columns, and so are not the model's to use."""
        return list(self.side_names.values())

    @property
    def side_names(self) -> dict[str, str]:
        """The side columns that were given by name."""
        return {name: given for name, given in self.side.items() if isinstance(given, str)}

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
        if self.has_design:
            return "that takes no time, weights or strata"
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
        in_index = self.data.index.names if self.is_table else ()
        for name, column in self.side_names.items():
            if column not in available:
                advice = suggestion(column, available)
                if column in in_index:
                    advice = "It is in the index, so call .reset_index() on the table."
                raise DataError(f'{argument_of(name)} names "{column}", which is not a column. {advice}')

    def columns_for(self, formula: Formula, available: Sequence[str]) -> list[str]:
        """Those of a table's columns that a formula and the side columns need."""
        self.require_reserved(available)
        for name in ("cluster", "second_cluster", "time", "weights"):  # A case-control study's strata may be.
            if self.side_names.get(name) == formula.left.name:
                raise ModelError(
                    f'{argument_of(name)} names "{formula.left.name}", which is the response. If you mean '
                    "that, copy the column under another name."
                )
        return formula.to_keep(available, exclude=self.reserved)

    def codes_for(self, formula: Formula) -> list[str]:
        """The columns that name clusters or strata, less any that a formula reads as numbers."""
        return [column for column in self._label_columns if not formula.may_read_numbers(column)]

    def known_labels(self) -> dict[str, set[str]]:
        """The labels of a table's clusters and strata, where they are text. A file of more rows must match them."""
        columns = {name: self.data[name].dropna().unique().tolist() for name in self._label_columns}
        return {
            name: set(labels)
            for name, labels in columns.items()
            if all(isinstance(label, str) for label in labels)
        }

    def usable(
        self, used: Sequence[str | tuple[str, ...]], record: Record, is_empty: np.ndarray | None = None
    ) -> tuple[pd.DataFrame, Units]:
        """The rows of a table that take part in a fit, and their sampling design. None has a frequency of 0.

        Args:
            used: The columns that the model reads, in which `dropna` looks for missing values. Of those in a tuple,
                a row needs only one.
            record: Is told which rows were left out, and how a file was read.
            is_empty: Marks binomial rows with 0 trials, which are left out too.
        """
        table = self.data
        if how_read := table.attrs.get("postbayes.read"):
            record.choose(file=how_read)
        sampled = side = {name: self._side_column(name) for name in self.side}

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

        units = Units.plain(table.index).with_side_columns(side, sampled)
        note_design(units, side, record)
        return present_rows(table, units)

    def followed_by(self, more: Self, lengths: Collection[int]) -> Self:
        """These rows and then more. Among named arrays, those with one of these `lengths` run over the rows."""
        if self.is_table:
            more = replace(more, data=as_table(more.data, columns=list(self.data)))
            data = _concatenate_tables(self.data, more.data)
        else:
            data = _concatenate_arrays(self.data, more.data, lengths)
            if absent := [column for column in self.reserved if column not in more.data]:
                raise DataError(f"The new data lack {listing(absent)}, from which the fit took its design.")

        self._require_same_arguments(more)
        side = dict(self.side)
        for name, given in self.side_arrays.items():
            if self.is_table:
                parts = [per_row(name, rows.side[name], rows.data.index) for rows in (self, more)]
            elif len(given) in lengths:
                parts = [given, more.side[name]]
            else:
                raise DataError(
                    f"{argument_of(name)} runs over several sites in turn, so update cannot add to it. "
                    "Fit all the rows at once instead."
                )
            side[name] = _concatenate_values(*parts)
        old, new = self.spare or {}, more.spare or {}
        spare = {name: pd.concat([old[name], new[name]]) for name in old if name in new}
        return replace(self, data=data, side=side, spare=self.spare and spare)

    def _require_same_arguments(self, more: Self) -> None:
        """Refuse more rows that lack a side array, or that come with a side column which these rows do not have."""
        for name in SIDE_COLUMNS:
            argument = "a second cluster" if name == "second_cluster" else name
            if name in self.side_arrays:
                if name not in more.side_arrays:
                    raise DataError(
                        f"The fit took {argument} as an array, so give update one for the new rows."
                    )
            elif name in more.side and name not in self.side:
                raise DataError(
                    f"The fit did not take {argument}, so update cannot. Fit all the rows at once."
                )
            elif name in more.side and more.side_names.get(name) != self.side[name]:
                raise DataError(
                    f'The fit took {argument} from "{self.side[name]}". Put the new rows\' values there too, '
                    "and leave the argument out."
                )

    @property
    def _label_columns(self) -> list[str]:
        return [column for name, column in self.side_names.items() if name in _LABEL_COLUMNS]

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
    argument = argument_of(argument)
    if isinstance(given, pd.Series) and not given.index.equals(index):
        if given.index.is_unique and index.is_unique and index.isin(given.index).all():
            return given.reindex(index)
        raise DataError(
            f"The index of {argument} does not match the rows of the data. "
            f"Pass {argument}.to_numpy() to match them by position."
        )
    values = side_values(given)
    if values.shape != (len(index),):
        may_be_columns = argument == "cluster" and (values.ndim == 2 or 2 < values.size < 6)
        limit = " It may be a list of two columns, but no more." if may_be_columns else ""
        raise DataError(
            f"{argument} must be a column's name or have one value for each of the "
            f"{plural(len(index), 'row')}, but its shape is {values.shape}.{limit}"
        )
    return pd.Series(values, index=index, name=getattr(given, "name", None))


def side_values(given: Any) -> SideValues:
    """The values of a side array by position, with their missing values, time zone or order of categories."""
    dimensions = np.array(given, dtype=object).ndim if isinstance(given, list | tuple) else np.ndim(given)
    if dimensions != 1 or not len(given) or isinstance(given, pd.MultiIndex):
        return np.asarray(given)
    column = as_table({"values": given})["values"]
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def argument_of(side_column: str) -> str:
    """The argument of `fit` that gives one of the `SIDE_COLUMNS`."""
    return side_column.removeprefix("second_")


def note_design(units: Units, side: SideColumns, record: Record) -> None:
    """Record the design, with whatever was decided about it."""
    if not units.arguments or not units.present.any():
        return
    record.choose(design=units.describe())
    left_out = np.count_nonzero(units.scale == 0) if units.is_weighted else 0
    if left_out:
        in_strata = "" if units.stratum is None else " They still count in the sizes of their strata."
        record.note(f"Left out {plural(int(left_out), 'row')} of weight 0.{in_strata}")
    if units.arguments == ["weights"] and _may_be_counts(side["weights"].to_numpy(float)):
        record.note(
            "The weights are whole numbers, and are read as sampling weights. If they count copies of each row, as "
            "in a table of frequencies, pass them as frequency instead."
        )
    if units.stratum_size is not None:
        lonely = side["strata"].loc[units.present & (units.stratum_size == 1)].unique()
        if len(lonely):
            record.note(
                f"Only one {units.noun} was sampled in stratum {listing(lonely)}. It is compared with the mean of "
                "all, which errs on the wide side."
            )
        if "cluster" in side and side["cluster"].loc[units.present].nunique() < units.count:
            record.note("The clusters' labels repeat across strata, so they are read within each stratum.")
    if units.is_clustered and units.period is not None and len(units.groupings) == 1:
        record.note(
            f"With fewer than {FEWEST_PANEL_PERIODS} periods, shocks that the clusters share cannot be measured, "
            "so the intervals are by cluster alone. An effect for each period takes such shocks out."
        )


def _may_be_counts(weights: np.ndarray) -> bool:
    """Whether weights are whole, differ, and begin low. A survey's are seldom whole unless all are large."""
    return bool((weights % 1 == 0).all() and weights.min() < 10 and np.unique(weights).size > 3)


def note_empty_rows(count: int, record: Record) -> None:
    """Say that so many binomial rows are left out."""
    record.note(
        f"Left out {plural(count, 'row')} with 0 trials, which say nothing about the chance of a success."
    )


def _cluster_columns(cluster: Any) -> list[Any]:
    """The one or two columns that the argument `cluster` gives, each as a name or an array."""
    if isinstance(cluster, pd.DataFrame):
        cluster = [column for _, column in cluster.items()]
    if not isinstance(cluster, list | tuple):
        return [cluster]
    first = next(iter(cluster), None)
    lists_arrays = isinstance(first, list) or bool(getattr(first, "shape", ()))
    lists_names = len(cluster) <= 2 and isinstance(first, str)
    if not (lists_arrays or lists_names):
        return [cluster]
    if len(cluster) > 2:
        raise ModelError(f"cluster may list two columns, but no more, and it has {len(cluster)}.")
    return list(cluster)


def has_values(table: pd.DataFrame, needed: Sequence[str | tuple[str, ...]]) -> np.ndarray:
    """Which rows have a value in each of these columns, and in at least one column of each tuple."""
    is_complete = np.ones(len(table), dtype=bool)
    for need in needed:
        names = need if isinstance(need, tuple) else (need,)
        is_complete &= np.any([np.asarray(table[name].notna()) for name in names], axis=0)
    return is_complete


def _complete_rows(
    table: pd.DataFrame, used: Sequence[str | tuple[str, ...]], side: Mapping[str, pd.Series]
) -> np.ndarray:
    """Which rows have the values that the model needs, and one in each side column."""
    is_complete = has_values(table, used)
    for column in side.values():
        is_complete &= np.asarray(column.notna())
    if not is_complete.any():
        with_gaps = [need for need in used if not has_values(table, [need]).all()]
        raise DataError(
            f"No rows are left: every row has a missing value in one of {listing(with_gaps or side)}."
        )
    return is_complete


def _concatenate_tables(old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """One table after another. Rows keep their labels, unless both tables merely count from 0."""
    count_from_zero = all(table.index.equals(pd.RangeIndex(len(table))) for table in (old, new))
    return pd.concat([old, new], ignore_index=count_from_zero)


def _concatenate_values(old: Any, new: Any) -> SideValues:
    """One side array after another."""
    first, second = side_values(old), side_values(new)
    if first.ndim > 1:
        return np.concatenate([old, new])
    return side_values(pd.concat([pd.Series(first), pd.Series(second)]))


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
            is_labels = isinstance(old[name], pd.Categorical)
            joined[name] = (
                _concatenate_values(old[name], value) if is_labels else np.concatenate([old[name], value])
            )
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
