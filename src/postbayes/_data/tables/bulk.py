"""Parse checked records with pandas' C parser, in pieces and on several threads."""

import io
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from postbayes._data.tables.records import Records
from postbayes._data.tables.scanning import threaded
from postbayes._errors import DataError

_PIECE_BYTES = 4 << 20


def parse_columns(
    records: Records,
    body: np.ndarray,
    width: int,
    positions: list[int],
    numeric: set[int],
    *,
    decimal: str | None,
    marks: list[str],
    likely_marks: list[str],
    repetitive: set[int],
) -> dict[int, Any]:
    """Some columns of some records.

    Args:
        records: The file.
        body: The records to read, in order.
        width: The number of cells in the longest of them.
        positions: The columns to read.
        numeric: The columns to read as numbers. The others come as text.
        decimal: The decimal mark, or None to accept whole numbers only.
        marks: The cells that are missing among numbers.
        likely_marks: Those of them to try first.
        repetitive: Columns of text with few different values, which come as categoricals.

    Returns:
        The columns by position, without those in `numeric` that pandas could not read beyond doubt.
    """

    # pandas 3.1 makes numbers or booleans of categories that all look like them, so each piece starts with a word.
    lead = records.sep.join(b"x" if j in repetitive else b"0" for j in range(width)) + b"\n"

    def parse(text: bytes, marks: list[str]) -> dict[int, Any]:
        table = pd.read_csv(
            io.BytesIO(text),
            sep=records.sep.decode(),
            header=None,
            names=list(range(width)),
            usecols=positions if len(positions) < width else None,
            dtype={j: "category" if j in repetitive else object for j in positions if j not in numeric},
            na_values={j: marks for j in positions if j in numeric},
            keep_default_na=False,
            skip_blank_lines=False,
            decimal=decimal or ".",
            low_memory=False,
        )
        return {j: (table[j].array if j in repetitive else table[j].to_numpy())[1:] for j in positions}

    # Pieces go straight into the whole columns: fresh memory costs as much as parsing does.
    columns = {
        j: np.empty(len(body), dtype=float if j in numeric else object)
        for j in positions
        if j not in repetitive
    }
    doubtful, fractional = set(), set()

    def fill(rows: slice) -> dict[int, Any]:
        text = _text_of(records, body[rows], width, lead)
        piece = parse(text, likely_marks)  # pandas is slow to take in a long list of marks
        if any(j in numeric and cells.dtype.kind not in "if" for j, cells in piece.items()):
            piece = parse(text, marks)
        for j, cells in piece.items():
            if len(cells) != rows.stop - rows.start:
                raise DataError(
                    f"The rows from line {records.lines[body[rows.start]]} on cannot be told apart."
                )
            if j in numeric and not _is_exact(cells, decimal):
                doubtful.add(j)
            elif j in columns:
                columns[j][rows] = cells
            if cells.dtype != np.int64:
                fractional.add(j)
        return {j: cells for j, cells in piece.items() if j in repetitive}

    count = min(len(body), 1 + (records.ends[body[-1]] - records.starts[body[0]]) // _PIECE_BYTES)
    edges = np.linspace(0, len(body), count + 1).astype(int).tolist()
    labels = threaded(fill, list(map(slice, edges, edges[1:])))
    columns |= {j: union_categoricals([each[j] for each in labels]) for j in labels[0]}
    return {
        j: columns.pop(j).astype(np.int64) if j not in fractional else columns.pop(j)
        for j in positions
        if j not in doubtful
    }


def _text_of(records: Records, piece: np.ndarray, width: int, lead: bytes) -> bytes:
    """The line `lead` and then exactly these records, each filled up to `width` cells."""
    short = width - records.widths[piece]
    lasts = np.flatnonzero(np.append(np.diff(piece) > 1, True) | (short > 0))
    view = memoryview(records.data)
    parts: list[Any] = [lead]
    for first, last in zip(np.append(0, lasts[:-1] + 1), lasts, strict=True):
        parts.append(view[records.starts[piece[first]] : records.ends[piece[last]]])
        parts.append(records.sep * int(short[last]) + b"\n")
    return b"".join(parts)


def _is_exact(cells: np.ndarray, decimal: str | None) -> bool:
    """Whether these are numbers, for which no decimal mark was guessed and no long integer can be rounded."""
    if not (cells.dtype == np.int64 or (cells.dtype == np.float64 and decimal)):
        return False
    return not ((cells >= 2**53) | (cells <= -(2**53))).any()
