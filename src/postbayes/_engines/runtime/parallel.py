"""Spread independent pieces of a fit over this machine's cores, or over the workers of the user's executor.

`in_threads` and `in_blocks` use our own threads, for short pieces of compiled work. `on_workers` uses the
executor that the fit was given: threads, processes or a Dask cluster. For the last two, `pack` turns a function
into bytes, with the model and the data that it closes over.
"""

import functools
import hashlib
import io
import math
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import cloudpickle
import jax
import numpy as np

from postbayes._engines.runtime.compiling import PyTree, float64
from postbayes._engines.runtime.freezing import TRACE_SOURCES, Trace, fingerprint, freeze
from postbayes._engines.runtime.progress import Progress, Tick
from postbayes._engines.runtime.record import Record
from postbayes._errors import FitError, ModelError

T = TypeVar("T")
R = TypeVar("R")

DaskClient: TypeAlias = Any
"""A `distributed.Client`. Dask is optional, and slow to import."""

_TASKS_PER_WORKER = 4


# Our own threads


def cores() -> int:
    """The number of cores that this process may use."""
    affinity = getattr(os, "sched_getaffinity", None)
    if affinity:
        return len(affinity(0))
    return os.cpu_count() or 1


def in_threads(function: Callable[[T], R], items: Iterable[T], *, most: int | None = None) -> Iterator[R]:
    """Map a function over items on threads. A lone item runs on this thread; Ctrl-C cancels those not begun.

    `most` limits the number of threads, for items that need much memory.
    """
    items = list(items)
    if len(items) == 1:
        yield function(items[0])
        return
    threads = min(cores(), most or cores())
    # Work that starts more work needs threads of its own, or it would wait for itself.
    is_shared = threads == cores() and threading.current_thread() is threading.main_thread()
    pool = _shared_pool(threads, os.getpid()) if is_shared else ThreadPoolExecutor(threads)
    pending = [pool.submit(function, item) for item in items]
    pending.reverse()  # Each future is popped, so that its result can be freed once the caller is done with it.
    try:
        while pending:
            yield pending.pop().result()
    finally:
        for future in pending:
            future.cancel()
        if not is_shared:
            pool.shutdown(wait=False)


@functools.cache
def _shared_pool(threads: int, process_id: int) -> ThreadPoolExecutor:
    """A pool that lasts, since starting threads anew takes a twentieth of a small fit.

    A forked process inherits no threads, so each process has its own.
    """
    return ThreadPoolExecutor(threads, thread_name_prefix="postbayes")


def in_blocks(
    function: Callable[[PyTree], PyTree], rows: PyTree, size: int, tick: Tick | None = None
) -> PyTree:
    """Apply a function to a pytree of rows in blocks of exactly `size`, so that the function compiles once.

    The last block is filled up with repeats of the last row, whose results are cut off.
    """
    count = len(jax.tree.leaves(rows)[0])

    def run_block(start: int) -> PyTree:
        index = np.minimum(np.arange(start, start + size), count - 1)
        return function(jax.tree.map(lambda leaf: leaf[index], rows))

    results = []
    for result in in_threads(run_block, range(0, count, size)):
        results.append(result)
        if tick:
            tick(min(1.0, len(results) * size / count))
    return jax.tree.map(lambda *blocks: np.concatenate(blocks)[:count], *results)


def block_size(cost: int, budget: int, most: int) -> int:
    """The largest power of two, up to `most`, of items of this cost that fit the budget; at least 1."""
    affordable = max(1, budget // max(cost, 1))
    return min(most, 2 ** (affordable.bit_length() - 1))


# The user's executor


@dataclass
class _ExecutorInUse:
    """The executor of the fit that is running, and whether any work has gone to it."""

    executor: Executor | DaskClient
    was_used: bool = False


_IN_USE: ContextVar[_ExecutorInUse | None] = ContextVar("executor", default=None)
"""Other threads and processes do not see this variable, so work that was sent out spreads no further."""

_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def use_executor(executor: Executor | DaskClient | None, record: Record) -> Iterator[None]:
    """Make `on_workers` use this executor, and record whether anything did. None changes nothing."""
    if executor is None:
        yield
        return
    _check_executor(executor)
    in_use = _ExecutorInUse(executor)
    executor_token = _IN_USE.set(in_use)
    sources_token = TRACE_SOURCES.set({})
    try:
        yield
    finally:
        _IN_USE.reset(executor_token)
        TRACE_SOURCES.reset(sources_token)
    if in_use.was_used:
        record.choose(executor=type(executor).__name__)
    else:
        record.note("The executor was not used, since this fit has no work that is worth sending to it.")


def has_executor() -> bool:
    """Whether the fit was given an executor. Each call of `on_workers` then costs more, so should do more work."""
    return _IN_USE.get() is not None


def on_workers(
    function: Callable[[T], R],
    items: Iterable[T],
    *,
    otherwise: Callable[..., Iterable[R]] = in_threads,
    is_thread_safe: bool = True,
) -> Iterator[R]:
    """Map a function over items on the fit's executor or, if the fit has none, with `otherwise`.

    The function may be a closure. It may run on copies in another process, so whatever it changes or records
    is lost, and it must take its randomness from its item.
    """
    in_use = _IN_USE.get()
    if in_use is None:
        map_locally = otherwise if is_thread_safe else map
        yield from map_locally(function, items)
        return
    in_use.was_used = True
    if not is_thread_safe:
        function = functools.partial(_call_with_lock, function)
    if isinstance(in_use.executor, ThreadPoolExecutor):
        futures = [in_use.executor.submit(_map_in_float64, function, [item]) for item in items]
    else:
        futures = _submit_packed(in_use.executor, function, list(items))
    try:
        with report_lost_workers():
            for future in futures:
                yield from future.result()
    finally:
        for future in futures:
            future.cancel()


def dask_client() -> DaskClient:
    """The Dask client that the fit was given or, if it has no executor, the one that is open. Otherwise None."""
    in_use = _IN_USE.get()
    if in_use is None:
        try:
            return sys.modules["distributed"].default_client()
        except (KeyError, ValueError):
            return None
    if not _is_dask_client(in_use.executor):
        return None
    in_use.was_used = True
    return in_use.executor


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[DaskClient]:
    """Open a client of the Dask scheduler at this address."""
    try:
        from distributed import Client
        from distributed.comm.addressing import resolve_address
    except ImportError as error:
        raise ModelError('A scheduler needs Dask. Install it with: pip install "postbayes[dask]"') from error
    try:
        client = Client(resolve_address(address), timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ModelError(f"No Dask scheduler answers at {address} ({error}).") from error
    with client:
        yield client


@contextmanager
def report_lost_workers() -> Iterator[None]:
    """Turn the death of workers into an error that says what to do."""
    killed_worker = getattr(sys.modules.get("distributed"), "KilledWorker", BrokenExecutor)
    try:
        yield
    except (BrokenExecutor, killed_worker) as error:
        raise FitError(
            f"Workers died during the fit ({error}). They may have run out of memory. A script that starts "
            'processes must also keep its work under if __name__ == "__main__".'
        ) from error


def _check_executor(executor: object) -> None:
    """Refuse what is no executor, and a pool of forked processes."""
    if not (isinstance(executor, Executor) or _is_dask_client(executor)):
        raise ModelError(
            f"executor must be a concurrent.futures.Executor or a Dask Client, not {type(executor).__name__}."
        )
    # A pool has no public way to tell how it starts processes.
    context = getattr(executor, "_mp_context", None)
    if isinstance(executor, ProcessPoolExecutor) and context and context.get_start_method() == "fork":
        raise ModelError(
            "A forked process hangs once JAX has run. Make the pool with "
            'ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")).'
        )


def _is_dask_client(executor: object) -> bool:
    """Whether this is a Dask client, which it cannot be unless the user has imported Dask."""
    return isinstance(executor, getattr(sys.modules.get("distributed"), "Client", ()))


def _submit_packed(executor: DaskClient, function: Callable[[T], R], items: list[T]) -> list[Future[list[R]]]:
    """Send batches of the items to other processes, a few batches to each worker."""
    if _is_dask_client(executor):
        workers = sum(executor.nthreads().values())
        submit = functools.partial(executor.submit, pure=False)
        # Dask is handed the function once, in a task that it can repeat if a worker is lost.
        packed_function = submit(bytes, pack(function))
    else:
        workers = getattr(executor, "_max_workers", cores())  # A pool has no public way to tell its size.
        submit = executor.submit
        packed_function = pack(function)
    size = max(1, math.ceil(len(items) / (_TASKS_PER_WORKER * max(workers, 1))))
    batches = [pack(items[start : start + size]) for start in range(0, len(items), size)]
    return [submit(_unpack_and_map, packed_function, batch) for batch in batches]


def _unpack_and_map(packed_function: bytes, packed_items: bytes) -> list[object]:
    """The task that another process runs."""
    with float64():
        return _map_in_float64(_unpack_function(packed_function), unpack(packed_items))


def _map_in_float64(function: Callable[[T], R], items: list[T]) -> list[R]:
    with float64():
        return [function(item) for item in items]


def _call_with_lock(function: Callable[[T], R], item: T) -> R:
    with _ONE_AT_A_TIME:
        return function(item)


# Packing for other processes

_CachedFunction = type(functools.cache(print))

_last_function: dict[bytes, Callable[..., object]] = {}
"""In a worker, the function that was unpacked last, under the hash of its bytes."""


class _Pickler(cloudpickle.Pickler):
    """A pickler that sends a trace as the function that it was made from, since a jaxpr cannot be pickled."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Progress):
            return Progress, (False,)
        if isinstance(obj, Trace):
            source = (TRACE_SOURCES.get() or {}).get(obj)
            if source is None:
                raise pickle.PicklingError("it was traced before this fit")
            fingerprints = list(map(fingerprint, source.constants))
            return _trace_again, (source.function, source.examples, obj.signature(), fingerprints)
        if isinstance(obj, _CachedFunction) and "<locals>" in obj.__wrapped__.__qualname__:
            return functools.cache, (obj.__wrapped__,)
        return super().reducer_override(obj)


def pack(value: object) -> bytes:
    """Turn a value into bytes. Functions from a script or a notebook go whole, and those of a module by name."""
    try:
        with io.BytesIO() as file:
            _Pickler(file).dump(value)
            return file.getvalue()
    except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
        raise ModelError(
            f"The model or the loss cannot be sent to other processes ({error}). Keep open files, locks and "
            "the like out of what it refers to, or use a ThreadPoolExecutor."
        ) from error


def unpack(content: bytes) -> Any:
    """Restore a packed value. Call this in `float64()`, or JAX's arrays come back in single precision."""
    try:
        return pickle.loads(content)
    except (ImportError, AttributeError) as error:
        raise ModelError(
            f"A worker cannot import what the model or the loss refers to ({error}). Install the same packages "
            "and modules there, or define the function in the script or notebook itself."
        ) from error


def _unpack_function(content: bytes) -> Callable[..., object]:
    """Restore a packed function, and remember it until another comes: a worker is sent one function many times."""
    key = hashlib.sha256(content).digest()
    function = _last_function.get(key)
    if function is None:
        _last_function.clear()
        function = _last_function[key] = unpack(content)
    return function


def _trace_again(
    function: Callable[..., PyTree], examples: tuple[PyTree, ...], signature: list[str], sent: list[str]
) -> Trace:
    """Make a worker's copy of a trace, given the sender's signature and the fingerprints of its constants.

    The constants travel apart from the trace, so the copy must take them in the sender's order.
    """
    frozen = freeze(function, *examples)
    local = list(map(fingerprint, frozen.constants))
    if frozen.trace.signature() != signature or sorted(local) != sorted(sent):
        raise ModelError(
            "On a worker, the model or the loss computes something other than it does here. It may read a "
            "setting that was changed after its module was imported, or the worker may have other versions "
            "of JAX or NumPyro. Pass such settings in the data, or use a ThreadPoolExecutor."
        )
    rank_of_sent = np.argsort(np.argsort(sent, kind="stable"))
    local_position_of_sent = np.argsort(local, kind="stable")[rank_of_sent]
    jaxpr = frozen.trace.jaxpr
    inputs = [*(jaxpr.invars[i] for i in local_position_of_sent), *jaxpr.invars[len(local) :]]
    return Trace(jaxpr.replace(invars=inputs), frozen.trace.structure)
