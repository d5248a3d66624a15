"""Read CSV and its kin, whole or in batches: find the separator, check the shape of every row, and parse the bulk."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from postbayes._data.tables.columns import mixed_units_error
from postbayes._data.tables.decoding import ByteStream, TextPiece, read_pieces, to_utf8
from postbayes._data.tables.layout import SAMPLE_ROWS, Grid, Layout, build_table
from postbayes._data.tables.options import Notes, Options, excerpt, option
from postbayes._data.tables.records import (
    QUOTED_CELL,
    ParseSettings,
    RawColumn,
    Records,
    parse_columns,
    split_records,
)
from postbayes._data.tables.spelling import NUMBER_MISSING, is_number, tidy
from postbayes._errors import DataError, listing, plural

_MARKUP = re.compile(rb'\s*(<[?!a-zA-Z][^,;\t\n]*>\s*[<\n]|[\[{]\s*[\[{"])')
_EXCEL_SEPARATOR_LINE = re.compile(rb'"?sep=([,;|\t])"?[,;\t]*(?=\n)')
_MIN_BATCH_LINES = 5 * SAMPLE_ROWS


def read_delimited(data: bytes, options: Options) -> tuple[pd.DataFrame, Notes]:
    """Read the table in a text file, with the notes on how it was read."""
    options.refuse("a text file", "sheet")
    data, encoding = to_utf8(data, options.encoding)
    records, sep = _split_from_top(data, options)
    table, notes = build_table(_TextGrid(records, sep, options), options)
    return table, {"format": "text", "encoding": encoding, "sep": sep, **notes}


def _split_from_top(data: bytes, options: Options) -> tuple[Records, str | None]:
    """Find the separator of UTF-8 text that starts at the top of a file, and cut the text into records."""
    if _MARKUP.match(data[:1000]):
        raise DataError("This looks like HTML, XML or JSON, not a table. Save it as CSV or xlsx.")
    sep = options.sep
    separator_line = _EXCEL_SEPARATOR_LINE.match(data)
    if separator_line:
        sep = sep or separator_line[1].decode()
        data = data[separator_line.end() :]
    sep = sep or _guess_separator(data)
    return split_records(_name_row_labels(data, sep), sep), sep


def _guess_separator(data: bytes) -> str | None:
    """Guess the separator that gives most of the first lines one number of cells, or None for a single column."""
    lines = _first_lines(data)
    if _is_one_column_of_numbers(lines):
        return None
    best_sep, best_count = None, 0
    for sep in "\t;|, ":  # On a tie the rarer mark wins, as commas and spaces also occur inside cells.
        rows = [line.split(None if sep == " " else sep) for line in lines]
        if sep == " " and not _spaces_separate(rows):
            continue
        width_counts = Counter(map(len, rows))
        count, width = max(((count, width) for width, count in width_counts.items()), default=(0, 1))
        if width > 1 and count > best_count:
            best_sep, best_count = sep, count
    return best_sep or _guess_separator_of_short_table(lines)


def _first_lines(data: bytes) -> list[str]:
    """The first lines that are not blank, with a letter in place of each quoted cell."""
    top = data[: data.find(b"\n", 1 << 18) + 1 or None]
    top = re.sub(rb"(?<![^\n,;\t| ])" + QUOTED_CELL, b"q", top)
    return [line for line in top.decode().split("\n", 300)[:300] if line.strip()]


def _guess_separator_of_short_table(lines: list[str]) -> str | None:
    """Guess the separator where titles or notes outnumber the rows.

    Every line with a number must have it, and some other line, the header, must have as many.
    """
    for sep in "\t;|,":
        numeric_lines = [line for line in lines if any(map(is_number, line.split(sep)))]
        counts = {line.count(sep) for line in numeric_lines}
        matching_lines = sum(line.count(sep) in counts for line in lines)
        if 0 not in counts and matching_lines > len(numeric_lines):
            return sep
    return None


def _is_one_column_of_numbers(lines: list[str]) -> bool:
    """Whether one name stands above numbers such as "1,5" or "1 500", whose marks are not separators."""
    if len(lines) < 2 or set(lines[0]) & set(",;\t|"):
        return False
    header_words = len(lines[0].split())
    if header_words > 1 and all(len(line.split()) == header_words for line in lines):
        return False
    return all(is_number(cell) or cell in NUMBER_MISSING for cell in map(str.strip, lines[1:]))


def _spaces_separate(rows: list[list[str]]) -> bool:
    """Whether lines split at spaces are rows of a table: half hold a number, and no other mark parts the cells."""
    if any(cell[-1] in ",;|" or cell[0] in ";|" for row in rows[-20:] for cell in row):
        return False
    return 2 * sum(any(map(is_number, row)) for row in rows) >= len(rows)


def _name_row_labels(data: bytes, sep: str | None) -> bytes:
    """Add an empty name to the header if R's `write.table` left out that of its row labels "1", "2" and so on."""
    separator = (sep or "").encode()
    header, *rows = data[:100_000].split(b"\n")[:3]
    if len(rows) < 2 or not header.startswith(b'"'):
        return data
    are_numbered = all(row.startswith(b'"%d"' % number + separator) for number, row in enumerate(rows, 1))
    have_extra_cell = all(row.count(separator) == header.count(separator) + 1 for row in rows)
    return b'""' + separator + data if are_numbered and have_extra_cell else data


class _TextGrid(Grid):
    """The rows of a text file."""

    noun = "line"

    def __init__(self, records: Records, sep: str | None, options: Options) -> None:
        super().__init__(records.lines, records.are_blank(), options)
        self.records = records
        self.sep = sep
        self._declared_missing = options.missing

    def cells(self, row: int) -> list[str]:
        return [tidy(cell) for cell in self.records.cells(self.kept[row])]

    def read(
        self, layout: Layout, positions: list[int], numeric: set[int], decimal: str | None
    ) -> dict[int, RawColumn]:
        body = self.kept[layout.body.start : layout.body.stop]
        width = self._check_widths(layout, body)
        if not positions:
            return {}
        settings = self._parse_settings(layout.sample, positions, numeric, decimal)
        columns = parse_columns(self.records, body, width, positions, settings)
        doubtful = [position for position in positions if position not in columns]
        if doubtful:
            columns |= parse_columns(self.records, body, width, doubtful, settings._replace(numeric=set()))
        return columns

    def _parse_settings(
        self, sample: list[list[str]], positions: list[int], numeric: set[int], decimal: str | None
    ) -> ParseSettings:
        if decimal is None:
            numeric = {position for position in numeric if set("".join(sample[position])).isdisjoint(".,")}
        repetitive = {
            position
            for position in positions
            if position not in numeric and len(set(sample[position])) < len(sample[position]) / 2
        }
        # pandas would match a mark such as "-999" by value and under its own decimal mark, so those wait.
        missing_marks = [*NUMBER_MISSING, *(mark for mark in self._declared_missing if not is_number(mark))]
        sampled_cells = {"", *(cell for position in numeric for cell in sample[position])}
        likely_marks = list(sampled_cells.intersection(missing_marks))
        return ParseSettings(numeric, repetitive, decimal, missing_marks, likely_marks)

    def _check_widths(self, layout: Layout, body: np.ndarray) -> int:
        """Refuse rows with too few or too many cells, whose values may sit in the wrong columns.

        Returns:
            The number of cells in the longest row, or in the header.
        """
        widths = self.records.widths[body]
        header_width = len(layout.names)
        if widths.min() == widths.max() > header_width:
            # Every row, but not the header, may end in a separator.
            ending = self.records.sep * int(widths[0] - header_width)
            is_ragged = np.array(
                [not self.records.data.endswith(ending, 0, end) for end in self.records.ends[body]]
            )
        else:
            named_width = max((position + 1 for position, name in enumerate(layout.names) if name), default=1)
            is_ragged = (widths < named_width) | (widths > header_width)
        if is_ragged.any():
            raise self._ragged_error(layout.body[int(is_ragged.argmax())], header_width, int(is_ragged.sum()))
        return max(header_width, int(widths.max()))

    def _ragged_error(self, row: int, width: int, count: int) -> DataError:
        line, cells = int(self.lines[row]), self.cells(row)
        text = excerpt((self.sep or "").join(cells))
        message = f'Line {line} has {plural(len(cells), "cell")}, but the header has {width}: "{text}". '
        if count > 1:
            message += f"In all, {count:,} lines do not match the header. "
        if len(cells) > width:
            message += f"A cell that holds the separator {self.sep!r} must be in quotes. "
        return DataError(
            f"{message}Correct the line, or leave it out with {option('skip', line)}. If the separator or "
            f"the header's line was misjudged, give it as in {option('sep', ';')} or {option('header', 1)}."
        )


class _Head(NamedTuple):
    """The top of a file, down to the last of the rows that its habits are learnt from.

    Attributes:
        rows: How many of its records are rows of the table.
        blank_rows: How many are left out as blank.
    """

    records: Records
    sep: str | None
    rows: int
    blank_rows: int


def read_delimited_batches(
    file: ByteStream, options: Options, rows: int, notes: Notes
) -> Iterator[pd.DataFrame]:
    """Read a text file in tables of about so many rows. The `notes` are complete after the last.

    The rules for a whole file learn its habits from its header and first rows. So every later batch is read
    with that head put back on top of it, and the head's rows are then taken off again.
    """
    options.refuse("a text file", "sheet")
    head = None
    rows_read = 0
    sums: dict[str, float] = {}  # of each column of numbers, over the rows so far that are not in the head
    for piece in read_pieces(file, options.encoding, rows, _MIN_BATCH_LINES + (options.header or 0)):
        if head is None:
            records, sep = _split_from_top(piece.text, options)
        else:
            sep = head.sep
            records = head.records.followed_by(split_records(piece.text, sep, piece.first_line))
        batch_options = _with_skips_of_batch(options, records, piece)
        grid = _TextGrid(records, sep, batch_options)
        grid.continues = not piece.is_last
        grid.sums_above = None if head is None else sums
        table, batch_notes = build_table(grid, batch_options)

        blank_rows = batch_notes.pop("blank_rows", 0)
        if head is None:
            head = _take_head(grid, batch_notes.get("header", 0), min(SAMPLE_ROWS, len(table)))
            sums = _add_sums(sums, table.iloc[head.rows :])
        else:
            _check_same_habits(notes, batch_notes, piece.first_line)
            table = table.iloc[head.rows :]
            sums = _add_sums(sums, table)
            blank_rows += notes.get("blank_rows", 0) - head.blank_rows

        _merge_notes(notes, {"encoding": piece.encoding, "format": "text", "sep": sep, **batch_notes})
        if blank_rows:
            notes["blank_rows"] = blank_rows
        if options.skip:
            notes["skipped"] = sorted(options.skip)
        if not batch_notes.get("row_labels"):
            table.index = pd.RangeIndex(rows_read, rows_read + len(table))
        rows_read += len(table)
        yield table


def _take_head(grid: _TextGrid, header_line: int, rows: int) -> _Head:
    """Cut the head from the first batch, with so many rows of the table."""
    rows_above = int(np.searchsorted(grid.lines, header_line, side="right"))
    kept = grid.kept[: rows_above + rows]
    records = grid.records.head(kept[-1] + 1)
    is_blank = records.are_blank()
    # A table of one column keeps its blank rows, as missing values.
    return _Head(records, grid.sep, rows, blank_rows=int(is_blank.sum() - is_blank[kept].sum()))


def _with_skips_of_batch(options: Options, records: Records, piece: TextPiece) -> Options:
    """The options with only the lines to skip that lie in this batch or its head."""
    head_end = records.lines[records.lines < piece.first_line].max(initial=0)
    stop = np.inf if piece.is_last else piece.first_line + piece.text.count(b"\n")
    skip = [line for line in options.skip if line <= head_end or piece.first_line <= line < stop]
    return replace(options, skip=tuple(skip))


def _add_sums(sums: dict[str, float], table: pd.DataFrame) -> dict[str, float]:
    numeric = table.select_dtypes("number")
    return {name: sums.get(name, 0) + float(np.nansum(numeric[name])) for name in numeric.columns}


def _merge_notes(notes: Notes, batch_notes: Notes) -> None:
    """Add a batch's notes to those so far. The notes that are kept by column accumulate."""
    for key, value in batch_notes.items():
        notes[key] = notes.get(key, {}) | value if isinstance(value, dict) else value


def _check_same_habits(notes: Notes, batch_notes: Notes, line: int) -> None:
    """Refuse a batch whose numbers are read otherwise than those before it."""
    for name, unit in batch_notes.get("units", {}).items():
        earlier_unit = notes.get("units", {}).get(name, unit)
        if earlier_unit != unit:
            raise mixed_units_error(name, listing([earlier_unit, unit]))
    changes = notes.get("decimal_by_column", {}).items() ^ batch_notes.get("decimal_by_column", {}).items()
    if changes:
        name, _ = min(changes)
        raise DataError(
            f'The decimal mark of column "{name}" seems to change near line {line}. Write its numbers all one '
            f"way, and pass {option('decimal', '.')} or {option('decimal', ',')}."
        )
