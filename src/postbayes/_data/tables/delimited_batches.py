"""Read a text table in batches, by the rules for a whole one.

Those rules learn a file's habits from its header and first rows. So every later batch is read with that head
put back on top of it, and the head's rows are then taken off again.
"""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pandas as pd

from postbayes._data.tables.assemble import assemble
from postbayes._data.tables.delimited import TextGrid, top_records
from postbayes._data.tables.encoding import guess_encoding, to_utf8
from postbayes._data.tables.layout import SAMPLE_ROWS
from postbayes._data.tables.options import Options, option
from postbayes._data.tables.records import Records, split_records
from postbayes._errors import DataError, listing

_LEAST_LINES = 5 * SAMPLE_ROWS
_MOST_BYTES = 64 << 20
_PROBE = 1 << 20


def text_batches(
    file: IO[bytes], options: Options, rows: int, notes: dict[str, Any]
) -> Iterator[pd.DataFrame]:
    """Tables of about so many rows. The notes on how they were read are complete after the last."""
    options.refuse("a text file", "sheet")
    head: Records | None = None
    sep, head_rows, head_blanks, done, sums = None, 0, 0, 0, None
    for text, line, is_last in _texts(file, options, rows, notes):
        if head is None:
            records, sep = top_records(text, options)
        else:
            records = head.followed_by(split_records(text, sep, line))
        own = _skipping(options, records, line, None if is_last else line + text.count(b"\n"))
        grid = TextGrid(records, sep, own)
        grid.continues, grid.sums_above = not is_last, sums
        table, found = assemble(grid, own)
        blanks = notes.get("blank_rows", 0) + found.pop("blank_rows", 0) - head_blanks
        if head is not None:
            _check_alike(notes, found, line)
        notes |= {"format": "text", "sep": sep, **_merged(notes, found)}
        notes |= {
            name: each for name, each in [("blank_rows", blanks), ("skipped", sorted(options.skip))] if each
        }

        table = table.iloc[head_rows:]
        if not found.get("row_labels"):
            table.index = pd.RangeIndex(done, done + len(table))
        if head is None:
            head_rows = min(SAMPLE_ROWS, len(table))
            above = int(np.searchsorted(grid.lines, found.get("header", 0), side="right"))
            head = records.first(grid.kept[above + head_rows - 1] + 1)
            head_blanks = int(head.blank().sum()) - int(records.blank()[grid.kept[: above + head_rows]].sum())
        fresh = table.iloc[head_rows * (not done) :].select_dtypes("number")
        sums = {name: (sums or {}).get(name, 0) + float(each.sum()) for name, each in fresh.items()}  # pyright: ignore
        done += len(table)
        yield table


def _skipping(options: Options, records: Records, first: int, stop: int | None) -> Options:
    """The options with only the lines to skip that lie in this batch or its head."""
    head_end = records.lines[records.lines < first].max(initial=0)
    kept = [each for each in options.skip if each <= head_end or first <= each < (stop or np.inf)]
    return replace(options, skip=tuple(kept))


def _merged(notes: dict[str, Any], found: dict[str, Any]) -> dict[str, Any]:
    return {
        name: notes.get(name, {}) | each if isinstance(each, dict) else each for name, each in found.items()
    }


def _check_alike(notes: dict[str, Any], found: dict[str, Any], line: int) -> None:
    """Refuse a batch that is read otherwise than those before it."""
    for name, unit in found.get("units", {}).items():
        if (before := notes.get("units", {}).get(name, unit)) != unit:
            raise DataError(
                f'Column "{name}" mixes {listing([before, unit])}. Write all its numbers in one unit.'
            )
    marks = [each.get("decimal_by_column", {}) for each in (notes, found)]
    for name, _ in sorted(marks[0].items() ^ marks[1].items()):
        raise DataError(
            f'The decimal mark of column "{name}" seems to change near line {line}. Write its numbers all one '
            f"way, and pass {option('decimal', '.')} or {option('decimal', ',')}."
        )


def _texts(
    file: IO[bytes], options: Options, rows: int, notes: dict[str, Any]
) -> Iterator[tuple[bytes, int, bool]]:
    """Pieces of UTF-8 text that end with a record, each with its first line and whether it is the last."""
    top = file.read(_PROBE)
    file.seek(0)
    encoding, read = options.encoding, file.read
    likely = encoding or guess_encoding(top)
    if likely.lower().replace("_", "-").startswith(("utf-16", "utf-32", "utf16", "utf32")):
        read, encoding, notes["encoding"] = _transcoding(file, likely), "utf-8", likely
    width = len(top) / max(1, top.count(b"\n"), top.count(b"\r"))
    least = int(width * (_LEAST_LINES + (options.header or 0)))
    size = max(least, min(int(width * rows), _MOST_BYTES))

    line, rest, proved = 1, b"", set()
    while True:
        # Reading ahead leaves the last piece enough lines to tell notes and totals from rows.
        wanted = size + least
        while len(rest) < wanted and (more := read(wanted - len(rest))):
            rest += more
        cut = len(rest) if len(rest) < wanted else _last_record_end(rest, size, line)
        piece, rest = rest[:cut], rest[cut:]
        text, used = to_utf8(piece, encoding, line)
        proved |= set() if piece.isascii() else {used}
        if len(proved) > 1:
            raise DataError(f"The encoding changes near line {line}. Save the whole file as UTF-8.")
        if encoding is None or "encoding" not in notes:
            notes["encoding"] = next(iter(proved), used)
        yield text, line, not rest
        if not rest:
            return
        line += text.count(b"\n")


def _last_record_end(data: bytes, limit: int, line: int) -> int:
    """The place after the last line break before `limit` that is outside quotes."""
    mark = b"\n" if b"\n" in data else b"\r"
    end = last = data.rfind(mark, 0, limit) + 1
    if not last:
        raise DataError(
            f"A line after line {line} is far longer than the first ones. Its line breaks may be lost."
        )
    quotes = data.count(b'"', 0, end) if b'"' in data else 0
    for _ in range(SAMPLE_ROWS):
        if quotes % 2 == 0 and end:
            return end
        start = data.rfind(mark, 0, max(end - 1, 0)) + 1
        end, quotes = start, quotes - data.count(b'"', start, end)
    return last  # The odd quote is a bare one, as in 5" pipe, or else the records will report it.


def _transcoding(file: IO[bytes], encoding: str) -> Any:
    """Reads as UTF-8 a file whose characters take several bytes, and so cannot be cut at a byte."""
    try:
        text = io.TextIOWrapper(file, encoding, newline="")  # pyright: ignore[reportArgumentType]
    except LookupError as error:
        raise DataError(f'{encoding!r} is not an encoding. Usual ones are "utf-8" and "cp1252".') from error
    return lambda size: text.read(size).encode()
