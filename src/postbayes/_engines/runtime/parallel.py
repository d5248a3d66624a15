"""Spread short pieces of compiled work over the cores."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

from postbayes._engines.runtime.progress import Tick

T = TypeVar("T")
R = TypeVar("R")


def cores() -> int:
    """The number of cores that this process may use."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def in_threads(function: Callable[[T], R], items: Iterable[T], *, most: int | None = None) -> Iterator[R]:
    """`map`, on threads. The first item runs here if it is alone; Ctrl-C cancels those not begun.

    `most` limits the threads, where each needs much memory.
    """
    items = list(items)
    if len(items) == 1:
        yield function(items[0])
        return
    threads = min(cores(), most or cores())
    # Work that starts more work needs threads of its own, or it would wait for itself.
    is_shared = threads == cores() and threading.current_thread() is threading.main_thread()
    pool = _kept_pool(threads, os.getpid()) if is_shared else ThreadPoolExecutor(threads)
    futures = [pool.submit(function, item) for item in items][::-1]
    try:
        while futures:
            yield futures.pop().result()
    finally:
        for future in futures:
            future.cancel()
        if not is_shared:
            pool.shutdown(wait=False)


@functools.cache
def _kept_pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Starting threads anew takes a twentieth of a small fit. A forked process inherits none, so gets its own."""
    return ThreadPoolExecutor(threads, thread_name_prefix="postbayes")


def in_blocks(function: Callable[[Any], Any], rows: Any, size: int, tick: Tick | None = None) -> Any:
    """Apply `function` to a pytree of rows in blocks of exactly `size`, so that it compiles once.

    The last block is filled up with repeats, whose results are cut off.
    """
    count = len(jax.tree.leaves(rows)[0])

    def run(start: int) -> Any:
        index = np.minimum(np.arange(start, start + size), count - 1)
        return function(jax.tree.map(lambda leaf: leaf[index], rows))

    results = []
    for result in in_threads(run, range(0, count, size)):
        results.append(result)
        if tick:
            tick(min(1.0, len(results) * size / count))
    return jax.tree.map(lambda *blocks: np.concatenate(blocks)[:count], *results)


def block_size(cost: int, budget: int, most: int) -> int:
    """The largest power of two, up to `most`, of items of this cost that fit the budget; at least 1."""
    return min(most, 1 << max(0, (budget // max(cost, 1)).bit_length() - 1))
