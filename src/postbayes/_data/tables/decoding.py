"""Get from a file to UTF-8 text with plain line ends: unpack it, tell its format, and work out its encoding."""

import codecs
import gzip
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import numpy as np

from postbayes._data.tables.options import TOO_LARGE_ADVICE, option
from postbayes._data.tables.records import find_bytes
from postbayes._errors import DataError

MAX_BYTES = 4 << 30
"""The most that is read whole, after unpacking."""

ByteStream = BinaryIO | gzip.GzipFile

_GZIP_SIGNATURE = b"\x1f\x8b"
# UTF-32 comes first, as its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROL_CHARACTER = re.compile(rb"[\x01-\x08\x0e-\x19]")
_MAX_PIECE_BYTES = 64 << 20
_MAX_LINES_IN_A_CELL = 200


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """Read a whole file, or standard input for "-", and unpack it if it is gzipped."""
    if path == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise DataError("Nothing is piped in. Pipe a table in, or name a file.")
        data = _read_within_limit(sys.stdin.buffer)
    else:
        with Path(path).expanduser().open("rb") as file:
            data = _read_within_limit(file)
    if data.startswith(_GZIP_SIGNATURE):
        with gzip.open(io.BytesIO(data)) as unpacked:
            return _read_within_limit(unpacked)
    return data


def _read_within_limit(file: ByteStream) -> bytes:
    size = os.fstat(file.fileno()).st_size if isinstance(file, io.BufferedReader) else 0  # 0 for a pipe
    pieces, total = [], 0
    while max(size, total) <= MAX_BYTES:
        piece = file.read(max(size - total, 1 << 20))
        if not piece:
            return b"".join(pieces)
        pieces.append(piece)
        total += len(piece)
    raise DataError(f"The file holds over {MAX_BYTES >> 30} GB. {TOO_LARGE_ADVICE}")


@contextmanager
def open_unpacked(path: Path) -> Iterator[ByteStream]:
    """Open a file as a stream of bytes, which is unpacked on the way if the file is gzipped."""
    with path.open("rb") as file:
        is_packed = file.peek(2).startswith(_GZIP_SIGNATURE)
        yield gzip.GzipFile(fileobj=file) if is_packed else file


def detect_format(first: bytes, last: bytes) -> Literal["parquet", "workbook", "text"]:
    """Tell a file's format from its first hundred bytes and its last four."""
    if first.startswith(b"PAR1") and (last == b"PAR1" or b"\0" in first):
        return "parquet"
    if first.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):  # a zip archive, or the container of an xls
        return "workbook"
    return "text"


def guess_encoding(data: bytes) -> str:
    """Guess by the byte-order mark, then strict UTF-8, then cp1252: statistical guesses garble small files."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # In UTF-16 without a mark, every other byte of Latin text is zero.
    top = data[:4096]
    even_zeros, odd_zeros = top[::2].count(0), top[1::2].count(0)
    if max(even_zeros, odd_zeros) > len(top) / 4 > 4 * min(even_zeros, odd_zeros):
        return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
    if data.isascii():
        return "utf-8"
    try:
        data.decode()
    except UnicodeDecodeError:
        # A file that is partly UTF-8 was pasted together, and cp1252 would garble that part.
        return "cp1252" if data.decode(errors="ignore").isascii() else "utf-8"
    return "utf-8"


def to_utf8(data: bytes, encoding: str | None, first_line: int = 1) -> tuple[bytes, str]:
    """Convert text to UTF-8 in which every line ends with a line feed. Also return the encoding that it had."""
    encoding = encoding or guess_encoding(data)
    if encoding != "utf-8" or not data.isascii():
        # Files that were joined have byte-order marks in the middle too.
        data = _decode(data, encoding, first_line).replace("\ufeff", "").encode(errors="replace")
    if len(_CONTROL_CHARACTER.findall(data[:4096])) > 2:
        raise DataError("This is not a text table, a workbook or a Parquet file. Save it as CSV or xlsx.")
    if _has_lone_carriage_return(data):
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    data = data.replace(b"\r", b"")
    # Fixed-width exports pad cells with NUL, at which pandas would cut the cell short.
    data = data.replace(b"\0", b" ")
    if not data.endswith(b"\n"):
        data += b"\n"
    return data, encoding


def _has_lone_carriage_return(data: bytes) -> bool:
    following = np.frombuffer(data, np.uint8).take(find_bytes(data, b"\r") + 1, mode="clip")
    return bool(following.tobytes().strip(b"\r\n"))


def _decode(data: bytes, encoding: str, first_line: int) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + first_line
        raise DataError(
            f"Line {line} is not {encoding} text. Save the file as UTF-8, or name its encoding, "
            f"as in {option('encoding', 'latin-1')}."
        ) from error
    except (LookupError, TypeError, ValueError) as error:
        raise _unknown_encoding(encoding) from error


def _unknown_encoding(encoding: str) -> DataError:
    return DataError(f'{encoding!r} is not an encoding. Usual ones are "utf-8" and "cp1252".')


class TextPiece(NamedTuple):
    """A part of a file as UTF-8 that ends with a record. `encoding` is the file's, as far as it is known yet."""

    text: bytes
    first_line: int
    is_last: bool
    encoding: str


def read_pieces(file: ByteStream, encoding: str | None, lines: int, least_lines: int) -> Iterator[TextPiece]:
    """Decode a file in pieces of about `lines` lines. None is much shorter than `least_lines`, unless the file is."""
    top = file.read(1 << 20)
    file.seek(0)
    line_bytes = len(top) / max(1, top.count(b"\n"), top.count(b"\r"))
    least_bytes = int(line_bytes * least_lines)
    piece_bytes = max(least_bytes, min(int(line_bytes * lines), _MAX_PIECE_BYTES))

    read, wide_encoding = file.read, None
    likely = encoding or guess_encoding(top)
    if likely.lower().replace("_", "-").startswith(("utf-16", "utf-32", "utf16", "utf32")):
        read, encoding, wide_encoding = _utf8_reader(file, likely), "utf-8", likely

    line, buffer = 1, b""
    proved_encoding = None  # A piece of plain ASCII suits any encoding, and so proves none.
    while True:
        # Reading ahead leaves the last piece enough lines to tell notes and totals from rows.
        wanted = piece_bytes + least_bytes
        buffer = _top_up(buffer, wanted, read)
        cut = len(buffer) if len(buffer) < wanted else _last_record_end(buffer, piece_bytes, line)
        piece, buffer = buffer[:cut], buffer[cut:]
        text, piece_encoding = to_utf8(piece, encoding, line)
        if not piece.isascii():
            if proved_encoding not in (None, piece_encoding):
                raise DataError(f"The encoding changes near line {line}. Save the whole file as UTF-8.")
            proved_encoding = piece_encoding
        yield TextPiece(text, line, not buffer, wide_encoding or proved_encoding or piece_encoding)
        if not buffer:
            return
        line += text.count(b"\n")


def _top_up(buffer: bytes, size: int, read: Callable[[int], bytes]) -> bytes:
    """Read on until a buffer has this size or the file ends."""
    while len(buffer) < size:
        more = read(size - len(buffer))
        if not more:
            break
        buffer += more
    return buffer


def _last_record_end(data: bytes, limit: int, line: int) -> int:
    """Find the offset after the last line break before `limit` that is outside quotes."""
    line_break = b"\n" if b"\n" in data else b"\r"
    last_line_end = data.rfind(line_break, 0, limit) + 1
    if not last_line_end:
        raise DataError(
            f"A line after line {line} is far longer than the first ones. Its line breaks may be lost."
        )
    end = last_line_end
    quotes = data.count(b'"', 0, end) if b'"' in data else 0
    for _ in range(_MAX_LINES_IN_A_CELL):
        if quotes % 2 == 0 and end:
            return end
        start = data.rfind(line_break, 0, max(end - 1, 0)) + 1
        quotes -= data.count(b'"', start, end)
        end = start
    return last_line_end  # The odd quote is a bare one, as in 5" pipe, or else the records will report it.


def _utf8_reader(file: ByteStream, encoding: str) -> Callable[[int], bytes]:
    """A function that reads as UTF-8 a file whose characters take several bytes, and cannot be cut at any byte."""
    try:
        text = io.TextIOWrapper(file, encoding, newline="")
    except LookupError as error:
        raise _unknown_encoding(encoding) from error
    return lambda size: text.read(size).encode()
