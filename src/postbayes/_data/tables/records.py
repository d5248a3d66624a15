"""Find the separator of a text table, and where its rows begin and end, without parsing its cells."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from postbayes._data.tables.scanning import count_before, offsets
from postbayes._data.tables.spelling import NUMBER_MISSING, is_number
from postbayes._errors import DataError

_QUOTED = rb'"(?:[^"]++|"")*+"'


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
        text, sep = self.data[self.starts[record] : self.ends[record] + 1], re.escape(self.sep)
        cells = re.findall(b"(" + _QUOTED + b"|[^" + sep + b"\n]*+)[" + sep + b"\n]", text)
        return [(cell[1:-1].replace(b'""', b'"') if cell[:1] == b'"' else cell).decode() for cell in cells]

    def first(self, count: int) -> "Records":
        """So many records from the top."""
        arrays = (each[:count].copy() for each in (self.starts, self.ends, self.lines, self.widths))
        return Records(self.data[: self.ends[count - 1] + 1], self.sep, *arrays)

    def followed_by(self, more: "Records") -> "Records":
        """These records and then others, each with the line that it has."""
        shift = len(self.data)
        return Records(
            self.data + more.data,
            self.sep,
            np.append(self.starts, more.starts + shift),
            np.append(self.ends, more.ends + shift),
            np.append(self.lines, more.lines),
            np.append(self.widths, more.widths),
        )

    def blank(self) -> np.ndarray:
        """Which records hold nothing but separators, quotes and spaces."""
        filler = b' \t"\n' + self.sep
        text, is_filler = np.frombuffer(self.data, np.uint8), np.isin(np.arange(256), list(filler))
        blank = is_filler[text[self.starts]]  # two bytes rule out nearly every record, quoted or not
        blank[blank] = is_filler[text[np.minimum(self.starts[blank] + 1, self.ends[blank])]]
        for record in np.flatnonzero(blank):
            blank[record] = not self.data[self.starts[record] : self.ends[record]].strip(filler)
        return blank


def guess_separator(data: bytes) -> str | None:
    """The separator that gives most of the first lines one number of cells, or None for a single column."""
    sample = re.sub(rb"(?<![^\n,;\t| ])" + _QUOTED, b"q", data[: data.find(b"\n", 1 << 18) + 1 or None])
    lines = [line for line in sample.decode().split("\n", 300)[:300] if line.strip()]
    if _is_one_column_of_numbers(lines):
        return None
    best, best_count = None, 0
    for sep in "\t;|, ":  # on a tie the rarer mark wins, as commas and spaces also occur inside cells
        rows = [line.split(None if sep == " " else sep) for line in lines]
        if sep == " " and not _spaces_separate(rows):
            continue
        width, count = max(Counter(map(len, rows)).items(), key=lambda item: item[::-1], default=(1, 0))
        if width > 1 and count > best_count:
            best, best_count = sep, count
    if best is None:  # a short table under a long title, or over notes
        for sep in "\t;|,":
            widths = Counter(line.count(sep) for line in lines if any(map(is_number, line.split(sep))))
            if (
                widths
                and 0 not in widths
                and sum(line.count(sep) in widths for line in lines) > widths.total()
            ):
                return sep
    return best


def _is_one_column_of_numbers(lines: list[str]) -> bool:
    """Whether one name stands above numbers such as "1,5" or "1 500", whose marks are not separators."""
    if len(lines) < 2 or set(lines[0]) & set(",;\t|"):
        return False
    spaced = all(len(line.split()) == len(lines[0].split()) > 1 for line in lines)
    return not spaced and all(is_number(cell) or cell in NUMBER_MISSING for cell in map(str.strip, lines[1:]))


def _spaces_separate(rows: list[list[str]]) -> bool:
    beside_other_mark = any(cell[-1] in ",;|" or cell[0] in ";|" for row in rows[-20:] for cell in row)
    return not beside_other_mark and 2 * sum(any(map(is_number, row)) for row in rows) >= len(rows)


def split_records(data: bytes, sep: str | None, first_line: int = 1) -> Records:
    """Cut UTF-8 text into records. A space as separator stands for any run of spaces and tabs."""
    if sep == " ":
        data = re.sub(rb"(?m)^[ \t]++|(?<![ \t])[ \t]++$", b"", data)
        data = re.sub(rb"((?<![^ \t\n])" + _QUOTED + rb")|[ \t]+", lambda match: match[1] or b" ", data)
    mark = (sep or "\x1f").encode()  # a single column still needs a separator, so take one that text lacks
    places, is_quote = _quotes_and_breaks(data)
    if not _are_regular(places[is_quote], data, mark):
        data = _mend_quotes(data, mark, first_line)
        places, is_quote = _quotes_and_breaks(data)

    is_open = np.logical_xor.accumulate(is_quote)  # whether a quoted cell goes on after each place
    last_lines = np.flatnonzero(~is_open[~is_quote])
    is_end = ~(is_open | is_quote)
    ends = places[is_end]
    separators = np.diff(count_before(data, mark, places), prepend=0)
    separators[1:] *= ~is_open[:-1]
    widths = np.diff(np.cumsum(separators, out=separators)[is_end], prepend=0) + 1
    lines = np.append(0, last_lines[:-1] + 1) + first_line
    records = Records(data, mark, np.append(0, ends[:-1] + 1), ends, lines, widths)
    for record in np.flatnonzero(last_lines + first_line > lines):
        _check_no_swallowed_rows(records, int(record))
    return records


def _quotes_and_breaks(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of the quotes and the line feeds, and which of them are quotes."""
    places = offsets(data, b'"\n')
    return places, np.frombuffer(data, np.uint8)[places] == ord('"')


def _are_regular(quotes: np.ndarray, data: bytes, sep: bytes) -> bool:
    """Whether these quotes only enclose whole cells, or are doubled inside them."""
    # Before the first byte, the index -1 finds the closing line feed, which is an edge as it should be.
    neighbours = np.frombuffer(data, np.uint8)[np.append(quotes[::2] - 1, quotes[1::2] + 1)]
    return len(quotes) % 2 == 0 and not neighbours.tobytes().strip(b'"\n' + sep)


def _mend_quotes(data: bytes, sep: bytes, first_line: int) -> bytes:
    """Remove the padding around quoted cells, and quote the cells that hold a bare quote, as in `5" pipe`."""
    edge, pad = re.escape(sep) + b"\n", b"[" + b" \t".replace(sep, b"") + b"]*+"
    quoted = pad + b"(" + _QUOTED + b")" + pad + b"(?=[" + edge + b"])"
    bare = b'[^"' + edge + b']*+"[^' + edge + b"]*+"

    def mend(match: re.Match[bytes]) -> bytes:
        if match[1]:
            return match[1]
        if match[0].lstrip().startswith(b'"') and match[0].count(b'"') % 2:
            raise _open_quote(data.count(b"\n", 0, match.start()) + first_line)
        return b'"' + match[0].replace(b'"', b'""') + b'"'

    return re.sub(b"(?<![^" + edge + b"])(?:" + quoted + b"|" + bare + b")", mend, data)


def _check_no_swallowed_rows(records: Records, record: int) -> None:
    """Two lone quotes, such as ditto marks, would otherwise turn the rows between them into one cell."""
    lines = records.data[records.starts[record] : records.ends[record]].split(b"\n")
    rows = [line.split(records.sep) for line in lines]
    if all(len(row) == records.widths[record] for row in rows) and b'"' in rows[0] and b'"' in rows[-1]:
        raise _open_quote(int(records.lines[record]))


def _open_quote(line: int) -> DataError:
    return DataError(
        f'A cell on line {line} opens with a quote (") that is not closed at its end. Close the quote or '
        'remove it. Inside a quoted cell, a quote is written twice ("").'
    )
