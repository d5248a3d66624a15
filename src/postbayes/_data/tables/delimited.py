"""Read CSV and its kin: check the shape of every row, then let pandas' C parser do the bulk."""

import re
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.tables.assemble import assemble
from postbayes._data.tables.bulk import parse_columns
from postbayes._data.tables.encoding import to_utf8
from postbayes._data.tables.layout import Grid, Layout
from postbayes._data.tables.options import Options, excerpt, option
from postbayes._data.tables.records import Records, guess_separator, split_records
from postbayes._data.tables.spelling import NUMBER_MISSING, is_number, tidy
from postbayes._errors import DataError, plural


def read_delimited(data: bytes, options: Options) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The table in a text file, and the notes on how it was read."""
    options.refuse("a text file", "sheet")
    data, encoding = to_utf8(data, options.encoding)
    records, sep = top_records(data, options)
    table, notes = assemble(TextGrid(records, sep, options), options)
    return table, {"format": "text", "encoding": encoding, "sep": sep, **notes}


def top_records(data: bytes, options: Options) -> tuple[Records, str | None]:
    """The records of UTF-8 text that starts at the top of a file, and their separator."""
    if re.match(rb'\s*(<[?!a-zA-Z][^,;\t\n]*>\s*[<\n]|[\[{]\s*[\[{"])', data[:1000]):
        raise DataError("This looks like HTML, XML or JSON, not a table. Save it as CSV or xlsx.")
    sep = options.sep
    if hint := re.match(rb'"?sep=([,;|\t])"?[,;\t]*(?=\n)', data):  # Excel's way to name the separator
        sep, data = sep or hint[1].decode(), data[hint.end() :]
    sep = sep or guess_separator(data)
    return split_records(_name_row_labels(data, sep), sep), sep


def _name_row_labels(data: bytes, sep: str | None) -> bytes:
    """R's `write.table` starts the rows with "1", "2" and so on, and leaves that column out of the header."""
    mark = (sep or "").encode()
    header, *rows = data[:100_000].split(b"\n")[:3]
    numbered = len(rows) == 2 and all(row.startswith(b'"%d"' % i + mark) for i, row in enumerate(rows, 1))
    if (
        numbered
        and header.startswith(b'"')
        and all(row.count(mark) == header.count(mark) + 1 for row in rows)
    ):
        return b'""' + mark + data
    return data


class TextGrid(Grid):
    """The rows of a text file."""

    noun = "line"

    def __init__(self, records: Records, sep: str | None, options: Options) -> None:
        super().__init__(records.lines, records.blank(), options)
        self.records, self.sep, self.missing = records, sep, options.missing

    def cells(self, row: int) -> list[str]:
        return [tidy(cell) for cell in self.records.cells(self.kept[row])]

    def read(
        self, layout: Layout, positions: list[int], numeric: set[int], decimal: str | None
    ) -> dict[int, Any]:
        width = self._check_widths(layout)
        if not positions:
            return {}
        if decimal is None:
            numeric = {j for j in numeric if not any("." in cell or "," in cell for cell in layout.sample[j])}
        body = self.kept[layout.body.start : layout.body.stop]
        # pandas would match a mark such as "-999" by value and under its own decimal mark, so those wait.
        marks = [*NUMBER_MISSING, *(mark for mark in self.missing if not is_number(mark))]
        likely = list({"", *(cell for j in numeric for cell in layout.sample[j])}.intersection(marks))
        few = {
            j
            for j in positions
            if j not in numeric and len(set(layout.sample[j])) < len(layout.sample[j]) / 2
        }
        settings = {"decimal": decimal, "marks": marks, "likely_marks": likely, "repetitive": few}
        parse = partial(parse_columns, self.records, body, width, **settings)
        columns = parse(positions, numeric)
        if again := [j for j in positions if j not in columns]:
            columns |= parse(again, set())
        return columns

    def _check_widths(self, layout: Layout) -> int:
        """Refuse rows with too few or too many cells, whose values may sit in the wrong columns."""
        widths = self.records.widths[self.kept[layout.body.start : layout.body.stop]]
        named = max((j + 1 for j, name in enumerate(layout.names) if name), default=1)
        width = len(layout.names)
        suspects = (widths < named) | (widths > width)
        if widths.min() == widths.max() > width:  # perhaps every row, but not the header, ends in a separator
            body = self.kept[layout.body.start : layout.body.stop]
            ending = self.records.sep * int(widths[0] - width)
            suspects = [not self.records.data.endswith(ending, 0, end) for end in self.records.ends[body]]
        if np.any(suspects):
            raise self._ragged(layout.body[int(np.argmax(suspects))], width, int(np.sum(suspects)))
        return max(width, int(widths.max()))

    def _ragged(self, row: int, width: int, count: int) -> DataError:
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
