"""Searches for single bytes in a large file, at several times the speed of the methods of `bytes`."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import TypeVar

import numpy as np

T = TypeVar("T")
R = TypeVar("R")

_PIECE = 1 << 20  # bytes at a time: few enough to stay in the processor's cache
_SPAN = 8 * _PIECE  # bytes for one thread at a time
_MAX_THREADS = 4


def threaded(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map` on a few threads, for work in NumPy or pandas that lets go of the interpreter."""
    if len(items) <= 1:
        return list(map(function, items))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        return list(pool.map(function, items))


def offsets(data: bytes, wanted: bytes) -> np.ndarray:
    """Where any of these bytes occurs."""
    if not (wanted := bytes(byte for byte in wanted if byte in data)):
        return np.zeros(0, np.intp)

    def within(first: int) -> np.ndarray:
        return np.concatenate(
            [np.flatnonzero(found) + start for start, found in _search(data, wanted, first)]
        )

    return np.concatenate(threaded(within, range(0, len(data), _SPAN)))


def count_before(data: bytes, byte: bytes, places: np.ndarray) -> np.ndarray:
    """How often a byte occurs before each of these offsets, which must be in order."""

    def within(first: int) -> tuple[np.ndarray, int]:
        counts, total = [], 0
        for start, found in _search(data, byte, first):
            # With one bit for each byte, an instruction counts 64 of them.
            packed = np.packbits(found, bitorder="little")
            words = np.append(packed, np.zeros(-len(packed) % 8, np.uint8)).view("<u8")
            running = total + np.cumsum(np.bitwise_count(words), dtype=np.int64)
            low, high = np.searchsorted(places, [start, start + _PIECE])
            word, bit = np.divmod(places[low:high] - start, 64)
            counts.append(running[word] - np.bitwise_count(words[word] >> bit.astype(np.uint64)))
            total = running[-1]
        return np.concatenate(counts), total

    counts, totals = zip(*threaded(within, range(0, len(data), _SPAN)), strict=True)
    return np.concatenate(
        [each + before for each, before in zip(counts, np.cumsum([0, *totals[:-1]]), strict=True)]
    )


def _search(data: bytes, wanted: bytes, first: int) -> Iterator[tuple[int, np.ndarray]]:
    text = np.frombuffer(data, np.uint8)
    for start in range(first, min(first + _SPAN, len(data)), _PIECE):
        yield start, reduce(np.logical_or, (text[start : start + _PIECE] == byte for byte in wanted))
