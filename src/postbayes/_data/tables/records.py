"""Cut UTF-8 text into records, and parse their columns in bulk.

Records are found by searching the bytes with NumPy, at several times the speed of the methods of `bytes`. So the
number of cells in every row is known before pandas' C parser, which would pad a short row silently, sees any.
"""

import io
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, cast

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from postbayes._data.threads import map_in_threads
from postbayes._errors import DataError

QUOTED_CELL = rb'"(?:[^"]++|"")*+"'

RawColumn = np.ndarray | pd.Categorical
"""A column before it is typed: numbers, or text as objects or categories. A sheet may have floats among its text."""

_SCAN_BYTES = 1 << 20  # searched at a time: few enough to stay in the processor's cache
_THREAD_BYTES = 8 * _SCAN_BYTES  # searched by one thread at a time
_PARSE_BYTES = 4 << 20  # parsed by one thread at a time


@dataclass(frozen=True)
class Records:
    """A text table cut into records. A record is one line, unless a quoted cell holds line breaks.

    Attributes:
        data: The text, in which quotes appear only around whole cells, or doubled inside them.
        sep: The separator.
        starts: The offset of each record's first byte.
        ends: The offset of each record's closing line feed.
        lines: The line that each record starts on, from 1.
        widths: The number of cells in each record.
    """

    data: bytes
    sep: bytes
    starts: np.ndarray
    ends: np.ndarray
    lines: np.ndarray
    widths: np.ndarray

    def cells(self, record: int) -> list[str]:
        """The cells of one record, without their quotes."""
        text = self.data[self.starts[record] : self.ends[record] + 1]
        edge = re.escape(self.sep) + b"\n"
        cells = re.findall(b"(" + QUOTED_CELL + b"|[^" + edge + b"]*+)[" + edge + b"]", text)
        return [_unquote(cell).decode() for cell in cells]

    def head(self, count: int) -> "Records":
        """The first `count` records, as a copy that lets the rest be freed."""
        arrays = (array[:count].copy() for array in (self.starts, self.ends, self.lines, self.widths))
        return Records(self.data[: self.ends[count - 1] + 1], self.sep, *arrays)

    def followed_by(self, later: "Records") -> "Records":
        """These records and then some later ones, which keep their line numbers."""
        shift = len(self.data)
        return Records(
            self.data + later.data,
            self.sep,
            np.append(self.starts, later.starts + shift),
            np.append(self.ends, later.ends + shift),
            np.append(self.lines, later.lines),
            np.append(self.widths, later.widths),
        )

    def are_blank(self) -> np.ndarray:
        """Whether each record holds nothing but separators, quotes and spaces."""
        filler = b' \t"\n' + self.sep
        is_filler = np.isin(np.arange(256), list(filler))
        text = np.frombuffer(self.data, np.uint8)
        # The first two bytes rule out nearly every record, quoted or not.
        is_blank = is_filler[text[self.starts]]
        second_bytes = text[np.minimum(self.starts[is_blank] + 1, self.ends[is_blank])]
        is_blank[is_blank] = is_filler[second_bytes]
        for record in np.flatnonzero(is_blank):
            is_blank[record] = not self.data[self.starts[record] : self.ends[record]].strip(filler)
        return is_blank


def _unquote(cell: bytes) -> bytes:
    return cell[1:-1].replace(b'""', b'"') if cell.startswith(b'"') else cell


def split_records(data: bytes, sep: str | None, first_line: int = 1) -> Records:
    """Cut UTF-8 text into records. A space as separator stands for any run of spaces and tabs."""
    if sep == " ":
        data = _collapse_spaces(data)
    separator = (sep or "\x1f").encode()  # A single column still needs a separator: take one that text lacks.
    offsets, is_quote = _find_quotes_and_breaks(data)
    if not _are_regular_quotes(offsets[is_quote], data, separator):
        data = _mend_quotes(data, separator, first_line)
        offsets, is_quote = _find_quotes_and_breaks(data)

    is_in_quotes = np.logical_xor.accumulate(is_quote)  # whether a quoted cell goes on after each offset
    is_record_end = ~(is_in_quotes | is_quote)
    ends = offsets[is_record_end]
    starts = np.append(0, ends[:-1] + 1)
    last_lines = np.flatnonzero(is_record_end[~is_quote]) + first_line
    lines = np.append(first_line, last_lines[:-1] + 1)

    # Count the separators from each offset to the next, other than in quotes, and add them up by record.
    separators = np.diff(_count_before(data, separator, offsets), prepend=0)
    separators[1:] *= ~is_in_quotes[:-1]
    widths = np.diff(np.cumsum(separators, out=separators)[is_record_end], prepend=0) + 1

    records = Records(data, separator, starts, ends, lines, widths)
    for record in np.flatnonzero(last_lines > lines):
        _check_no_swallowed_rows(records, int(record))
    return records


def _collapse_spaces(data: bytes) -> bytes:
    """Strip each line, and turn every run of spaces and tabs outside quotes into one space."""
    data = re.sub(rb"(?m)^[ \t]++|(?<![ \t])[ \t]++$", b"", data)
    return re.sub(rb"((?<![^ \t\n])" + QUOTED_CELL + rb")|[ \t]+", lambda match: match[1] or b" ", data)


def _find_quotes_and_breaks(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Find the offsets of the quotes and the line feeds, and which of them are quotes."""
    offsets = find_bytes(data, b'"\n')
    return offsets, np.frombuffer(data, np.uint8)[offsets] == ord('"')


def _are_regular_quotes(quotes: np.ndarray, data: bytes, sep: bytes) -> bool:
    """Whether the quotes at these offsets only enclose whole cells, or are doubled inside them."""
    # Before the first byte, the index -1 finds the closing line feed, which is an edge as it should be.
    neighbours = np.frombuffer(data, np.uint8)[np.append(quotes[::2] - 1, quotes[1::2] + 1)]
    return len(quotes) % 2 == 0 and not neighbours.tobytes().strip(b'"\n' + sep)


def _mend_quotes(data: bytes, sep: bytes, first_line: int) -> bytes:
    """Remove the padding around quoted cells, and quote the cells that hold a bare quote, as in `5" pipe`."""
    edge = re.escape(sep) + b"\n"
    padding = b"[" + b" \t".replace(sep, b"") + b"]*+"
    padded_quoted_cell = padding + b"(" + QUOTED_CELL + b")" + padding + b"(?=[" + edge + b"])"
    cell_with_bare_quote = b'[^"' + edge + b']*+"[^' + edge + b"]*+"

    def mend(match: re.Match[bytes]) -> bytes:
        cell, quoted = match[0], match[1]
        if quoted:
            return quoted
        if cell.lstrip().startswith(b'"') and cell.count(b'"') % 2:
            raise _open_quote_error(data.count(b"\n", 0, match.start()) + first_line)
        return b'"' + cell.replace(b'"', b'""') + b'"'

    cell_start = b"(?<![^" + edge + b"])"
    return re.sub(cell_start + b"(?:" + padded_quoted_cell + b"|" + cell_with_bare_quote + b")", mend, data)


def _check_no_swallowed_rows(records: Records, record: int) -> None:
    """Refuse two lone quotes, such as ditto marks, that would turn the rows between them into one cell."""
    lines = records.data[records.starts[record] : records.ends[record]].split(b"\n")
    rows = [line.split(records.sep) for line in lines]
    are_whole_rows = all(len(row) == records.widths[record] for row in rows)
    if are_whole_rows and b'"' in rows[0] and b'"' in rows[-1]:
        raise _open_quote_error(int(records.lines[record]))


def _open_quote_error(line: int) -> DataError:
    return DataError(
        f'A cell on line {line} opens with a quote (") that is not closed at its end. Close the quote or '
        'remove it. Inside a quoted cell, a quote is written twice ("").'
    )


def find_bytes(data: bytes, wanted: bytes) -> np.ndarray:
    """Find the offsets at which any of the wanted bytes occurs."""
    present = bytes(byte for byte in wanted if byte in data)
    if not present:
        return np.zeros(0, np.intp)

    def find_in_span(span_start: int) -> np.ndarray:
        blocks = _scan(data, present, span_start)
        return np.concatenate([np.flatnonzero(is_match) + start for start, is_match in blocks])

    return np.concatenate(map_in_threads(find_in_span, range(0, len(data), _THREAD_BYTES)))


def _count_before(data: bytes, byte: bytes, offsets: np.ndarray) -> np.ndarray:
    """Count how often a byte occurs before each of these offsets, which must be in order."""

    def count_in_span(span_start: int) -> tuple[np.ndarray, int]:
        counts, total = [], 0
        for start, is_match in _scan(data, byte, span_start):
            # With one bit for each byte, an instruction counts 64 of them.
            packed = np.packbits(is_match, bitorder="little")
            words = np.append(packed, np.zeros(-len(packed) % 8, np.uint8)).view("<u8")
            up_to_word_end = total + np.cumsum(np.bitwise_count(words), dtype=np.int64)
            low, high = np.searchsorted(offsets, [start, start + _SCAN_BYTES])
            word, bit = np.divmod(offsets[low:high] - start, 64)
            in_rest_of_word = np.bitwise_count(words[word] >> bit.astype(np.uint64))
            counts.append(up_to_word_end[word] - in_rest_of_word)
            total = up_to_word_end[-1]
        return np.concatenate(counts), total

    span_counts, span_totals = zip(
        *map_in_threads(count_in_span, range(0, len(data), _THREAD_BYTES)), strict=True
    )
    before_spans = np.cumsum([0, *span_totals[:-1]])
    return np.concatenate([counts + before for counts, before in zip(span_counts, before_spans, strict=True)])


def _scan(data: bytes, wanted: bytes, span_start: int) -> Iterator[tuple[int, np.ndarray]]:
    """Go through one thread's span, giving each block's offset and whether each of its bytes is wanted."""
    text = np.frombuffer(data, np.uint8)
    for start in range(span_start, min(span_start + _THREAD_BYTES, len(data)), _SCAN_BYTES):
        block = text[start : start + _SCAN_BYTES]
        yield start, reduce(np.logical_or, (block == byte for byte in wanted))


class ParseSettings(NamedTuple):
    """How pandas is to parse the columns. Those that are not `numeric` come as text.

    Attributes:
        numeric: The positions of the columns to read as numbers.
        repetitive: The positions of columns of text with few different values, which come as categoricals.
        decimal: The decimal mark, or None to accept whole numbers only.
        missing_marks: The cells that are missing among numbers.
        likely_marks: The marks to try first, since pandas is slow to take in a long list.
    """

    numeric: set[int]
    repetitive: set[int]
    decimal: str | None
    missing_marks: list[str]
    likely_marks: list[str]


def parse_columns(
    records: Records, body: np.ndarray, width: int, positions: list[int], settings: ParseSettings
) -> dict[int, RawColumn]:
    """Parse some columns of some records with pandas' C parser, in pieces and on several threads.

    Args:
        records: The file.
        body: The records to read, in order.
        width: The number of cells in the longest of these records.
        positions: The columns to read.
        settings: How to read them.

    Returns:
        The columns by position, without any numeric ones that pandas could not read beyond doubt.
    """
    numeric, repetitive = settings.numeric, settings.repetitive
    # Pieces go straight into the whole columns: fresh memory costs as much as parsing does.
    arrays = {
        position: np.empty(len(body), dtype=float if position in numeric else object)
        for position in positions
        if position not in repetitive
    }
    doubtful, not_integer = set(), set()

    def parse_into_arrays(rows: slice) -> dict[int, RawColumn]:
        piece = _parse_piece(records, body[rows], width, positions, settings)
        for position, array in arrays.items():
            cells = np.asarray(piece.pop(position))
            if position in numeric and not _are_exact_numbers(cells, settings.decimal):
                doubtful.add(position)
            else:
                array[rows] = cells
            if cells.dtype != np.int64:
                not_integer.add(position)
        return piece  # Only the categoricals are left.

    body_bytes = records.ends[body[-1]] - records.starts[body[0]]
    piece_count = min(len(body), 1 + body_bytes // _PARSE_BYTES)
    edges = np.linspace(0, len(body), piece_count + 1).astype(int).tolist()
    categoricals = map_in_threads(parse_into_arrays, list(map(slice, edges, edges[1:])))

    columns: dict[int, RawColumn] = {}
    for position in positions:
        if position in repetitive:
            pieces = [cast(pd.Categorical, piece[position]) for piece in categoricals]
            columns[position] = union_categoricals(pieces)
        elif position not in doubtful:
            array = arrays.pop(position)
            columns[position] = array if position in not_integer else array.astype(np.int64)
    return columns


def _parse_piece(
    records: Records, piece: np.ndarray, width: int, positions: list[int], settings: ParseSettings
) -> dict[int, RawColumn]:
    """Parse a few records in one call of pandas, or in two if the likely marks leave words among the numbers."""
    numeric = [position for position in positions if position in settings.numeric]
    dtypes: dict[Hashable, str] = {
        position: "object" for position in positions if position not in settings.numeric
    }
    dtypes |= {position: "category" for position in positions if position in settings.repetitive}
    # pandas 3.1 makes numbers or booleans of categories that all look like them, so each piece starts with a word.
    dummy_row = records.sep.join(
        b"x" if position in settings.repetitive else b"0" for position in range(width)
    )
    text = _join_records(records, piece, width, dummy_row)

    def parse(missing_marks: list[str]) -> pd.DataFrame:
        return pd.read_csv(
            io.BytesIO(text),
            sep=records.sep.decode(),
            header=None,
            names=list(range(width)),
            usecols=positions if len(positions) < width else None,
            dtype=dtypes,
            na_values=dict.fromkeys(numeric, missing_marks),
            keep_default_na=False,
            skip_blank_lines=False,
            decimal=settings.decimal or ".",
            low_memory=False,
        )

    table = parse(settings.likely_marks)
    if any(table[position].dtype.kind not in "if" for position in numeric):
        table = parse(settings.missing_marks)
    if len(table) != 1 + len(piece):
        raise DataError(f"The rows from line {records.lines[piece[0]]} on cannot be told apart.")
    columns = {}
    for position in positions:
        cells = table[position].array if position in settings.repetitive else table[position].to_numpy()
        columns[position] = cells[1:]
    return columns


def _join_records(records: Records, piece: np.ndarray, width: int, first_row: bytes) -> bytes:
    """Join `first_row` and exactly these records into one text, with each filled up to `width` cells."""
    missing_cells = width - records.widths[piece]
    # Consecutive records are copied as one run, which ends at a gap or at a short record.
    is_before_gap = np.append(np.diff(piece) > 1, True)
    run_ends = np.flatnonzero(is_before_gap | (missing_cells > 0))
    run_starts = np.append(0, run_ends[:-1] + 1)
    view = memoryview(records.data)
    parts: list[bytes | memoryview] = [first_row + b"\n"]
    for first, last in zip(run_starts, run_ends, strict=True):
        parts.append(view[records.starts[piece[first]] : records.ends[piece[last]]])
        parts.append(records.sep * int(missing_cells[last]) + b"\n")
    return b"".join(parts)


def _are_exact_numbers(cells: np.ndarray, decimal: str | None) -> bool:
    """Whether the cells are numbers for which no decimal mark was guessed and no long integer can be rounded."""
    is_trusted_float = cells.dtype == np.float64 and decimal is not None
    if not (cells.dtype == np.int64 or is_trusted_float):
        return False
    return not ((cells >= 2**53) | (cells <= -(2**53))).any()
