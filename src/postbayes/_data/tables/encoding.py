"""Work out a text file's encoding, and bring it to UTF-8 with plain line ends."""

import codecs
import re

import numpy as np

from postbayes._data.tables.options import option
from postbayes._data.tables.scanning import offsets
from postbayes._errors import DataError

# UTF-32 comes first, as its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x19]")


def to_utf8(data: bytes, encoding: str | None, first_line: int = 1) -> tuple[bytes, str]:
    """The text as UTF-8 in which every line ends with a line feed, and the encoding that it had."""
    encoding = encoding or guess_encoding(data)
    if encoding != "utf-8" or not data.isascii():
        # Files that were joined have byte-order marks in the middle too.
        data = _decode(data, encoding, first_line).replace("\ufeff", "").encode(errors="replace")
    if len(_CONTROL.findall(data[:4096])) > 2:
        raise DataError("This is not a text table, a workbook or a Parquet file. Save it as CSV or xlsx.")
    after_returns = np.frombuffer(data, np.uint8).take(offsets(data, b"\r") + 1, mode="clip")
    if after_returns.tobytes().strip(b"\r\n"):  # some line ends with a lone carriage return
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    data = data.replace(b"\r", b"")
    # Fixed-width exports pad cells with NUL, at which pandas would cut the cell short.
    data = data.replace(b"\0", b" ")
    return (data if data.endswith(b"\n") else data + b"\n"), encoding


def guess_encoding(data: bytes) -> str:
    """Go by the byte-order mark, then strict UTF-8, then cp1252: statistical guesses garble small files."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[:4096:2].count(0), data[1:4096:2].count(0)
    if max(even, odd) > min(len(data), 4096) / 4 > 4 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    if data.isascii():
        return "utf-8"
    try:
        data.decode()
    except UnicodeDecodeError:
        # A file that is partly UTF-8 was pasted together, and cp1252 would garble that part.
        return "cp1252" if data.decode(errors="ignore").isascii() else "utf-8"
    return "utf-8"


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
        raise DataError(f'{encoding!r} is not an encoding. Usual ones are "utf-8" and "cp1252".') from error
