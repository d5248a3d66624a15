"""A table in partitions: the rows of each that take part, and what they come to in all."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from postbayes._data.formulas import Formula, without_trials
from postbayes._data.formulas.evaluation import KINDS, Columns
from postbayes._data.rows import Rows, note_empty_rows
from postbayes._data.tables.options import WantedColumns, choose, option
from postbayes._data.tables.sources import Batches
from postbayes._data.units import checked_frequencies
from postbayes._engines.runtime.parallel import dask_client
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, listing, plural
from postbayes._updates.partitions.cluster import OnCluster
from postbayes._updates.partitions.parts import Held, Parts, Shelf

MOST_ROWS_GATHERED = 20_000
"""A table in partitions that turns out to be this small is fitted as any other."""

_NOT_TEXT = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")


class Piece(NamedTuple):
    """One partition's rows that take part, with their frequencies, and the labels of those dropped.

    `empty` counts the binomial rows with 0 trials, which are left out too.
    """

    table: pd.DataFrame
    frequency: np.ndarray | None
    dropped: pd.Index
    empty: int = 0

    def copies(self) -> np.ndarray:
        """The frequencies, given or not."""
        return np.ones(len(self.table)) if self.frequency is None else self.frequency


@dataclass(frozen=True)
class Reading:
    """How every partition is to read the formula's columns."""

    formula: Formula
    names: list[str]
    reserved: list[str]

    def columns(self, table: pd.DataFrame) -> Columns:
        """The columns, with gaps refused. Whether text looks like labels is judged later, from all partitions."""
        used = self.formula.columns(self.names, exclude=self.reserved)
        text = {name for name in used if types.infer_dtype(table[name]) not in _NOT_TEXT}
        columns, labels = Columns(table), self.formula.expand(self.names, exclude=self.reserved).label_names
        columns.read(used, labels=text | labels, learning=True)
        return columns


@dataclass(frozen=True)
class PartitionedRows:
    """A table in partitions.

    Attributes:
        parts: Each is a `Piece`.
        sizes: The number of rows in each.
        counts: The same with their copies.
        kinds: The kind of each column that the formula reads.
        resorted: For a column whose levels each partition sorted for itself, how to sort them all.
    """

    parts: Parts
    reading: Reading
    sizes: np.ndarray
    counts: np.ndarray
    kinds: dict[str, str]
    resorted: dict[str, Callable[[str], Any]]

    def joined(self, tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
        """Rows of several partitions as one table, with levels in the order that the whole table has."""
        tables = [each for each in tables if len(each)] or tables[:1]
        whole = pd.concat(tables)
        for name in whole:
            if all(isinstance(each[name].dtype, pd.CategoricalDtype) for each in tables):
                levels = list(dict.fromkeys(itertools.chain(*(each[name].cat.categories for each in tables))))
                levels = sorted(levels, key=self.resorted[name]) if name in self.resorted else levels
                whole[name] = pd.Categorical(whole[name].astype(object), levels)
        return whole

    def gathered(self, choices: Sequence[Callable[[Piece], np.ndarray]]) -> tuple[pd.DataFrame, np.ndarray]:
        """The rows that each partition's function picks, and their positions in the whole table."""
        tables, picked = zip(*self.parts.map([partial(_picked, each) for each in choices]), strict=True)
        starts = np.cumsum(self.sizes) - self.sizes
        return self.joined(tables), np.concatenate([a + b for a, b in zip(starts, picked, strict=True)])


def scatter(
    data: Any, formula: Formula, rows: Rows, record: Record, cleanup: ExitStack
) -> PartitionedRows | None:
    """Read a file or a Dask DataFrame once, keeping the columns and rows that take part. None if it is small."""
    reserved, wanted = rows.reserved, wanted_columns(formula, rows)
    clean, notes, resorted = partial(_cleaned, formula, rows), {}, {}
    if isinstance(data, Batches):
        parts = Held(data.keeping(wanted).read(notes), Shelf(cleanup))
        resorted = {name: data.level_order(name) for name in data.options.text}
    else:
        parts = _dask_parts(_narrowed(data, wanted), cleanup)
    if sum(parts.map(len)) <= MOST_ROWS_GATHERED:
        return None
    parts = parts.converted(clean)
    names, sizes, counts, kinds, dropped, labels, empty = zip(
        *parts.map(partial(_survey, formula, reserved)), strict=True
    )

    record.choose(**({"file": notes} if notes else {}), rows_dropped=sum(dropped), partitions=len(parts))
    if not sum(sizes):
        raise DataError("No rows are left: each has a missing value, 0 trials or a frequency of 0.")
    if sum(dropped):
        shown = list(itertools.chain(*labels))[:8]
        record.note(f"Dropped {plural(sum(dropped), 'row')} with missing values, first {listing(shown)}.")
    if sum(empty):
        note_empty_rows(sum(empty), record)
    reading = Reading(formula, names[0], reserved)
    return PartitionedRows(
        parts, reading, np.array(sizes), np.array(counts), _agreed(kinds, parts.noun), resorted
    )


def whole(data: Any, formula: Formula, rows: Rows) -> Any:
    """The same data in a form that any fit takes."""
    if isinstance(data, Batches):
        return data
    return _narrowed(data, wanted_columns(formula, rows)).compute(scheduler=dask_client())


def _narrowed(frame: Any, wanted: WantedColumns) -> Any:
    return frame[[frame.columns[each] for each in choose([str(name) for name in frame.columns], wanted)]]


def _dask_parts(frame: Any, cleanup: ExitStack) -> Parts:
    """On a cluster the partitions stay there. Without one, they are computed in turn, as a file's batches are."""
    if (client := dask_client()) is not None:
        return OnCluster(client, client.compute(frame.to_delayed()))
    return Held((each.compute() for each in frame.to_delayed()), Shelf(cleanup))


def wanted_columns(formula: Formula, rows: Rows) -> WantedColumns:
    """Picks from a table's names those that the fit reads."""
    return lambda names: formula.to_keep(names, exclude=rows.reserved)


def _cleaned(formula: Formula, rows: Rows, table: pd.DataFrame) -> Piece:
    table, reserved = table.rename(columns=str), rows.reserved
    dropped, frequency = table.index[:0], None
    if rows.dropna:
        gaps = np.asarray(table[[*formula.columns(list(table), exclude=reserved), *reserved]].isna()).any(
            axis=1
        )
        table, dropped = table.loc[~gaps] if gaps.any() else table, table.index[np.asarray(gaps)]
    is_empty = without_trials(formula, table)
    if is_empty.any():
        table = table.loc[~is_empty]
    if reserved:
        table = table.loc[(table[rows.side["frequency"]] != 0).to_numpy(bool, na_value=True)]
        frequency = checked_frequencies(table.loc[:, rows.side["frequency"]]) if len(table) else np.zeros(0)
        table, frequency = table.loc[frequency > 0], frequency[frequency > 0]
    return Piece(table, frequency, dropped, int(is_empty.sum()))


def _survey(formula: Formula, reserved: list[str], piece: Piece) -> tuple[Any, ...]:
    names, kinds = list(piece.table), {}
    if len(piece.table):
        columns = Reading(formula, names, reserved).columns(piece.table)
        kinds = {name: columns.kind(name) for name in formula.columns(names, exclude=reserved)}
    count = int(piece.copies().sum())
    return names, len(piece.table), count, kinds, len(piece.dropped), piece.dropped[:8].tolist(), piece.empty


def _agreed(kinds: Iterable[dict[str, str]], noun: str) -> dict[str, str]:
    first: dict[str, tuple[int, str]] = {}
    for number, found in enumerate(kinds, 1):
        for name, kind in found.items():
            if (before := first.setdefault(name, (number, kind)))[1] != kind:
                raise DataError(
                    f'Column "{name}" holds {KINDS[before[1]]} in {noun} {before[0]}, but {KINDS[kind]} in '
                    f"{noun} {number}. Give it one type; a file's column is read as labels with "
                    f"{option('text', name)}."
                )
    return {name: kind for name, (_, kind) in first.items()}


def _picked(choose: Callable[[Piece], np.ndarray], piece: Piece) -> tuple[pd.DataFrame, np.ndarray]:
    rows = choose(piece) if len(piece.table) else np.zeros(0, int)
    return piece.table.iloc[rows], rows
