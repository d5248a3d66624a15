"""Read a large file or a Dask DataFrame into partitions that hold only the columns and rows which take part."""

import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from postbayes._data.formulas import Formula, without_trials
from postbayes._data.formulas.evaluation import KINDS, Columns
from postbayes._data.formulas.formula import Expansion
from postbayes._data.partitions.parts import DaskParts, LocalParts, Parts, SpillStore
from postbayes._data.rows import Rows, has_values, note_empty_rows
from postbayes._data.side_columns import checked_frequencies
from postbayes._data.tables.options import Options, choose, option
from postbayes._data.tables.sources import Batches
from postbayes._engines.run import Run
from postbayes._engines.runtime.parallel import dask_client
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, listing, plural

MAX_ROWS_GATHERED = 20_000
"""A table in partitions that turns out to be this small is fitted as any other."""

_NOT_TEXT = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")


class Piece(NamedTuple):
    """The rows of one partition that take part.

    Attributes:
        frequency: None if the user gave none.
        dropped: The labels of the rows that were dropped for their missing values.
        empty_count: How many binomial rows were left out for having 0 trials.
    """

    table: pd.DataFrame
    frequency: np.ndarray | None = None
    dropped: pd.Index = pd.RangeIndex(0)
    empty_count: int = 0

    def copies(self) -> np.ndarray:
        """The frequencies, given or not."""
        return np.ones(len(self.table)) if self.frequency is None else self.frequency


RowChoice = Callable[[Piece], np.ndarray]
"""A function that picks some rows of a partition, by position."""


class ColumnReader(NamedTuple):
    """The way in which every partition reads a formula's columns, from a table with these column `names`."""

    formula: Formula
    names: list[str]
    reserved: list[str]

    @property
    def used(self) -> list[str]:
        """The columns that the formula reads."""
        return self.formula.columns(self.names, exclude=self.reserved)

    @property
    def expansion(self) -> Expansion:
        """The formula's terms."""
        return self.formula.expand(self.names, exclude=self.reserved)

    def read(self, table: pd.DataFrame) -> Columns:
        """Read the columns, refusing gaps. Whether text looks like labels is judged later, from all partitions."""
        text = {name for name in self.used if types.infer_dtype(table[name]) not in _NOT_TEXT}
        columns = Columns(table)
        expansion = self.expansion
        columns.read(
            self.used, labels=text | expansion.label_names, learning=True, open_ends=expansion.open_ends
        )
        return columns


@dataclass(frozen=True, eq=False, kw_only=True)
class PartitionedRows(Rows):
    """Rows that lie in partitions. Their `data` is None.

    Attributes:
        sizes: The number of rows in each partition.
        counts: The same with their copies.
        kinds: The kind of each column that the formula reads.
        level_orders: For a column whose levels each partition sorted for itself, the key that sorts them all.
    """

    parts: Parts[Piece]
    reader: ColumnReader
    sizes: np.ndarray
    counts: np.ndarray
    kinds: dict[str, str]
    level_orders: dict[str, Callable[[str], Any]]

    def without_partitions(self) -> Rows:
        return Rows(None, self.side, self.dropna, self.factors)

    def concatenate(self, tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
        """Join rows of several partitions into one table, with levels in the order that the whole table has."""
        tables = [table for table in tables if len(table)] or tables[:1]
        whole = pd.concat(tables)
        for name in whole:
            if all(isinstance(table[name].dtype, pd.CategoricalDtype) for table in tables):
                levels = list(
                    dict.fromkeys(level for table in tables for level in table[name].cat.categories)
                )
                if name in self.level_orders:
                    levels.sort(key=self.level_orders[name])
                is_ordered = bool(getattr(whole[name].dtype, "ordered", False))  # So all have the same order.
                whole[name] = pd.Categorical(whole[name].astype(object), levels, ordered=is_ordered)
        return whole

    def gather(self, choices: Sequence[RowChoice]) -> tuple[pd.DataFrame, np.ndarray]:
        """Fetch the rows that each partition's function picks, with their positions in the whole table."""
        tables, picked = zip(*self.parts.map([partial(_pick, choice) for choice in choices]), strict=True)
        return self.concatenate(tables), self.positions(picked)

    def positions(self, by_partition: Sequence[np.ndarray]) -> np.ndarray:
        """Turn positions within each partition into positions in the whole table."""
        starts = np.cumsum(self.sizes) - self.sizes
        return np.concatenate([start + rows for start, rows in zip(starts, by_partition, strict=True)])


def _pick(choice: RowChoice, piece: Piece) -> tuple[pd.DataFrame, np.ndarray]:
    rows = choice(piece) if len(piece.table) else np.zeros(0, int)
    return piece.table.iloc[rows], rows


def read_in_partitions(rows: Rows, formula: Formula, run: Run, cleanup: ExitStack) -> Rows:
    """Read a file or a Dask DataFrame once, into `PartitionedRows` that last until `cleanup` closes.

    A small table comes back as ordinary rows that have still to be read.
    """
    data, wanted = rows.data, partial(formula.to_keep, exclude=rows.reserved)
    if isinstance(data, str | os.PathLike):
        data = Batches(os.fspath(data), Options.checked())
        if not data.with_columns(wanted).is_large():
            return rows

    run.progress.stage("Reading")
    how_read, level_orders = {}, {}
    if isinstance(data, Batches):
        tables = LocalParts(data.with_columns(wanted).read(how_read), SpillStore(cleanup))
        level_orders = {name: data.level_order(name) for name in data.options.text}
    else:
        positions = choose([str(name) for name in data.columns], wanted)
        data = data[[data.columns[position] for position in positions]]
        tables = _dask_parts(data, cleanup)
    if sum(tables.map(len)) <= MAX_ROWS_GATHERED:
        return replace(
            rows, data=data if isinstance(data, Batches) else data.compute(scheduler=dask_client())
        )

    parts = tables.convert(partial(_usable_rows, formula, replace(rows, data=None)))
    summaries = parts.map(partial(_summarise, formula, rows.reserved))
    if how_read:
        run.record.choose(file=how_read)
    _report(summaries, run.record)
    return PartitionedRows(
        None,
        rows.side,
        rows.dropna,
        rows.factors,
        parts=parts,
        reader=summaries[0].reader,
        sizes=np.array([summary.size for summary in summaries]),
        counts=np.array([summary.observations for summary in summaries]),
        kinds=_common_kinds(summaries, parts.noun),
        level_orders=level_orders,
    )


def _dask_parts(frame: Any, cleanup: ExitStack) -> Parts[pd.DataFrame]:
    """Leave a Dask DataFrame's partitions on the cluster. Without one, compute them in turn, like batches."""
    client = dask_client()
    if client is not None:
        return DaskParts(client, client.compute(frame.to_delayed()))
    return LocalParts((partition.compute() for partition in frame.to_delayed()), SpillStore(cleanup))


def _usable_rows(formula: Formula, rows: Rows, table: pd.DataFrame) -> Piece:
    """Leave out of one partition the rows that `Rows.usable` leaves out of a whole table."""
    table, reserved = table.rename(columns=str), rows.reserved
    dropped, frequency = table.index[:0], None
    if rows.dropna:
        has_gap = ~has_values(table, [*formula.needs(list(table), exclude=reserved), *reserved])
        if has_gap.any():
            table, dropped = table.loc[~has_gap], table.index[has_gap]
    is_empty = without_trials(formula, table)
    if is_empty.any():
        table = table.loc[~is_empty]
    if "frequency" in rows.side:
        name = rows.side["frequency"]
        table = table.loc[(table[name] != 0).to_numpy(bool, na_value=True)]
        frequency = checked_frequencies(table.loc[:, name]) if len(table) else np.zeros(0)
        table, frequency = table.loc[frequency > 0], frequency[frequency > 0]
    return Piece(table, frequency, pd.Index(dropped), int(is_empty.sum()))


class _Summary(NamedTuple):
    """What one partition holds, and what it left out."""

    reader: ColumnReader
    size: int
    observations: int
    kinds: dict[str, str]
    dropped_count: int
    first_dropped: list[object]
    empty_count: int


def _summarise(formula: Formula, reserved: list[str], piece: Piece) -> _Summary:
    reader, kinds = ColumnReader(formula, list(piece.table), reserved), {}
    if len(piece.table):
        columns = reader.read(piece.table)
        kinds = {name: columns.kind(name) for name in reader.used}
    size, observations, first_dropped = len(piece.table), int(piece.copies().sum()), list(piece.dropped[:8])
    return _Summary(reader, size, observations, kinds, len(piece.dropped), first_dropped, piece.empty_count)


def _report(summaries: list[_Summary], record: Record) -> None:
    """Say which rows were left out, and refuse a table that has none left."""
    dropped_count = sum(summary.dropped_count for summary in summaries)
    empty_count = sum(summary.empty_count for summary in summaries)
    record.choose(rows_dropped=dropped_count, partitions=len(summaries), columns=summaries[0].reader.names)
    if not any(summary.size for summary in summaries):
        raise DataError("No rows are left: each has a missing value, 0 trials or a frequency of 0.")
    if dropped_count:
        shown = list(itertools.chain(*(summary.first_dropped for summary in summaries)))[:8]
        record.note(f"Dropped {plural(dropped_count, 'row')} with missing values, first {listing(shown)}.")
    if empty_count:
        note_empty_rows(empty_count, record)


def _common_kinds(summaries: list[_Summary], noun: str) -> dict[str, str]:
    """The kind of each column, on which the partitions must agree."""
    first_seen: dict[str, tuple[int, str]] = {}
    for number, summary in enumerate(summaries, 1):
        for name, kind in summary.kinds.items():
            first_number, first_kind = first_seen.setdefault(name, (number, kind))
            if kind != first_kind:
                raise DataError(
                    f'Column "{name}" holds {KINDS[first_kind]} in {noun} {first_number}, but {KINDS[kind]} in '
                    f"{noun} {number}. Give it one type; a file's column is read as labels with "
                    f"{option('text', name)}."
                )
    return {name: kind for name, (_, kind) in first_seen.items()}
