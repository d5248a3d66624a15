"""Parse checked records with pandas' C parser, in pieces and on several threads."""

import io
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd

from postbayes._errors import DataError
from postbayes._tables.records import Records

_PIECE_BYTES = 4 << 20
_MAX_THREADS = 4


def parse_columns(
    records: Records,
    body: np.ndarray,
    width: int,
    positions: list[int],
    numeric: set[int],
    *,
    decimal: str | None,
    marks: list[str],
) -> dict[int, np.ndarray]:
    """Some columns of some records.

    Args:
        records: The file.
        body: The records to read, in order.
        width: The number of cells in the longest of them.
        positions: The columns to read.
        numeric: The columns to read as numbers. The others come as text.
        decimal: The decimal mark, or None to accept whole numbers only.
        marks: The cells that are missing among numbers.

    Returns:
        The columns by position, without those in `numeric` that pandas could not read beyond doubt.
    """

    def parse(piece: np.ndarray) -> dict[int, np.ndarray]:
        table = pd.read_csv(
            io.BytesIO(_text_of(records, piece, width)),
            sep=records.sep.decode(),
            header=None,
            names=list(range(width)),
            usecols=positions,
            dtype={j: object for j in positions if j not in numeric},
            na_values={j: marks for j in positions if j in numeric},
            keep_default_na=False,
            skip_blank_lines=False,
            decimal=decimal or ".",
            low_memory=False,
        )
        if len(table) != len(piece):
            raise DataError(f"The rows from line {records.lines[piece[0]]} on cannot be told apart.")
        columns = {j: table[j].to_numpy() for j in positions}
        return {j: cells for j, cells in columns.items() if j not in numeric or _is_exact(cells, decimal)}

    def join(j: int) -> np.ndarray:
        return np.concatenate([piece.pop(j) for piece in pieces])

    count = min(len(body), 1 + (records.ends[body[-1]] - records.starts[body[0]]) // _PIECE_BYTES)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        pieces = list(pool.map(parse, np.array_split(body, count)))
        complete = [j for j in positions if all(j in piece for piece in pieces)]
        return dict(zip(complete, pool.map(join, complete), strict=True))


def _text_of(records: Records, piece: np.ndarray, width: int) -> bytes:
    """Exactly these records, each filled up to `width` cells."""
    short = width - records.widths[piece]
    lasts = np.flatnonzero(np.append(np.diff(piece) > 1, True) | (short > 0))
    view, parts = memoryview(records.data), []
    for first, last in zip(np.append(0, lasts[:-1] + 1), lasts, strict=True):
        parts.append(view[records.starts[piece[first]] : records.ends[piece[last]]])
        parts.append(records.sep * int(short[last]) + b"\n")
    return b"".join(parts)


def _is_exact(cells: np.ndarray, decimal: str | None) -> bool:
    """Whether these are numbers, for which no decimal mark was guessed and no long integer can be rounded."""
    if not (cells.dtype == np.int64 or (cells.dtype == np.float64 and decimal)):
        return False
    return not ((cells >= 2**53) | (cells <= -(2**53))).any()
