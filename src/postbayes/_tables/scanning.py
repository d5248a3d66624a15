"""Searches for one byte in a large file, at several times the speed of the methods of `bytes`."""

from collections.abc import Iterator

import numpy as np

_PIECE = 1 << 18  # bytes at a time: few enough to stay in the processor's cache


def offsets(data: bytes, byte: bytes) -> np.ndarray:
    """Where a byte occurs."""
    if byte not in data:
        return np.zeros(0, np.intp)
    return np.concatenate([np.flatnonzero(found) + start for start, found in _search(data, byte)])


def count_before(data: bytes, byte: bytes, places: np.ndarray) -> np.ndarray:
    """How often a byte occurs before each of these offsets, which must be in order."""
    counts, total = [], 0
    for start, found in _search(data, byte):
        # With one bit for each byte, an instruction counts 64 of them.
        packed = np.packbits(found, bitorder="little")
        words = np.append(packed, np.zeros(-len(packed) % 8, np.uint8)).view("<u8")
        running = total + np.cumsum(np.bitwise_count(words), dtype=np.int64)
        first, last = np.searchsorted(places, [start, start + _PIECE])
        word, bit = np.divmod(places[first:last] - start, 64)
        counts.append(running[word] - np.bitwise_count(words[word] >> bit.astype(np.uint64)))
        total = running[-1]
    return np.concatenate(counts)


def _search(data: bytes, byte: bytes) -> Iterator[tuple[int, np.ndarray]]:
    text = np.frombuffer(data, np.uint8)
    return ((start, text[start : start + _PIECE] == ord(byte)) for start in range(0, len(text), _PIECE))
