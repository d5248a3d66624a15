"""Send independent pieces of a fit to the user's executor: threads, processes or a Dask cluster."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.freezing import RECIPES
from postbayes._engines.runtime.parallel import cores, in_threads
from postbayes._engines.runtime.record import Record
from postbayes._errors import FitError, ModelError

T = TypeVar("T")
R = TypeVar("R")

_TASKS_A_WORKER = 4


@dataclass
class _Chosen:
    executor: Any
    was_used: bool = False


_CHOSEN: ContextVar[_Chosen | None] = ContextVar("executor", default=None)
"""Other threads and processes do not see it, so work that was sent out spreads no further."""

_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def using(executor: Any, record: Record) -> Iterator[None]:
    """Make `on_workers` use this executor, and record whether anything did. None changes nothing."""
    if executor is None:
        yield
        return
    _check(executor)
    chosen = _Chosen(executor)
    tokens = _CHOSEN.set(chosen), RECIPES.set({})
    try:
        yield
    finally:
        _CHOSEN.reset(tokens[0])
        RECIPES.reset(tokens[1])
    if chosen.was_used:
        record.choose(executor=type(executor).__name__)
    else:
        record.note("The executor was not used, since this fit has no work that is worth sending to it.")


def on_workers(
    function: Callable[[T], R],
    items: Iterable[T],
    *,
    otherwise: Callable[..., Iterable[R]] = in_threads,
    is_thread_safe: bool = True,
) -> Iterator[R]:
    """`map` on the fit's executor or, if it has none, by `otherwise`.

    The function may be a closure. It may run on copies in another process, so whatever it changes or records
    is lost, and it must take its randomness from its item.
    """
    if (chosen := _CHOSEN.get()) is None:
        yield from (otherwise if is_thread_safe else map)(function, items)
        return
    chosen.was_used, executor = True, chosen.executor
    function = function if is_thread_safe else partial(_in_turn, function)
    if isinstance(executor, ThreadPoolExecutor):
        futures = [executor.submit(_apply, function, [item]) for item in items]
    else:
        futures = _sent(executor, function, list(items))
    try:
        with losses_reported():
            for future in futures:
                yield from future.result()
    finally:
        for future in futures:
            future.cancel()


def has_executor() -> bool:
    """Whether the fit was given one. Each call of `on_workers` then costs more, and should carry more work."""
    return _CHOSEN.get() is not None


def dask_client() -> Any:
    """The Dask client that the fit was given or, without an executor, the one that is open; else None."""
    if (chosen := _CHOSEN.get()) is not None:
        chosen.was_used |= _is_client(chosen.executor)
        return chosen.executor if _is_client(chosen.executor) else None
    try:
        return sys.modules["distributed"].default_client()
    except (KeyError, ValueError):
        return None


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """A client of the Dask scheduler at this address."""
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
def losses_reported() -> Iterator[None]:
    """Turn the loss of workers into an error that says what to do."""
    killed = getattr(sys.modules.get("distributed"), "KilledWorker", BrokenExecutor)
    try:
        yield
    except (BrokenExecutor, killed) as error:
        raise FitError(
            f"Workers died during the fit ({error}). They may have run out of memory. A script that starts "
            'processes must also keep its work under if __name__ == "__main__".'
        ) from error


def _check(executor: Any) -> None:
    if not (isinstance(executor, Executor) or _is_client(executor)):
        raise ModelError(
            f"executor must be a concurrent.futures.Executor or a Dask Client, not {type(executor).__name__}."
        )
    context = getattr(executor, "_mp_context", None)
    if isinstance(executor, ProcessPoolExecutor) and context and context.get_start_method() == "fork":
        raise ModelError(
            "A forked process hangs once JAX has run. Make the pool with "
            'ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")).'
        )


def _is_client(executor: Any) -> bool:
    return isinstance(executor, getattr(sys.modules.get("distributed"), "Client", ()))


def _sent(executor: Any, function: Callable[[T], R], items: list[T]) -> list[Any]:
    """Futures for runs of items. Dask is handed the function once, in a task that it can repeat."""
    from postbayes._engines.runtime.shipping import packed

    is_dask = _is_client(executor)
    workers = sum(executor.nthreads().values()) if is_dask else getattr(executor, "_max_workers", cores())
    size = max(1, -(-len(items) // (_TASKS_A_WORKER * max(workers, 1))))
    options = {"pure": False} if is_dask else {}
    parcel = executor.submit(bytes, packed(function), **options) if is_dask else packed(function)
    runs = [packed(items[start : start + size]) for start in range(0, len(items), size)]
    return [executor.submit(_unpack_and_apply, parcel, each, **options) for each in runs]


def _unpack_and_apply(parcel: bytes, items: bytes) -> list[Any]:
    from postbayes._engines.runtime.shipping import unpacked, unpacked_once

    with float64():
        return _apply(unpacked_once(parcel), unpacked(items))


def _apply(function: Callable[[T], R], items: list[T]) -> list[R]:
    with float64():
        return [function(item) for item in items]


def _in_turn(function: Callable[[T], R], item: T) -> R:
    with _ONE_AT_A_TIME:
        return function(item)
