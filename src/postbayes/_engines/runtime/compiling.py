"""Compile functions of pytrees in float64, once for each structure and shape."""

import functools
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np

from postbayes._engines.runtime.blas import SINGLE_BLAS_THREAD

T = TypeVar("T")

TRACING = threading.RLock()
"""Held while anything is traced, since NumPyro keeps one handler stack for all threads."""

_TRACES_KEPT = 48

_OPTIONS: dict[str, Any] = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__[:2] == (0, 10) else {}
)
"""In JAX 0.10 the older CPU code generator compiles in under half the time. Later versions do not have it."""

WITHOUT_YNN: dict[str, Any] = (
    {"xla_cpu_experimental_ynn_fusion_type": ""} if jax.__version_info__[:2] <= (0, 12) else {}
)
"""For loops over one point, which XLA's YNN kernels slow sixfold at 100,000 rows. The option is experimental."""


@contextmanager
def float64() -> Iterator[None]:
    """The numerical settings of all our work, undone on leaving: double precision, and one BLAS thread."""
    with jax.enable_x64(True), SINGLE_BLAS_THREAD:
        yield


def is_number(leaf: object) -> bool:
    """Whether a pytree's leaf is passed to compiled code as data, and so can change for free."""
    return _is_number_type(type(leaf))


@functools.cache
def _is_number_type(kind: type) -> bool:
    return issubclass(kind, jax.Array | np.ndarray | np.generic | float)


def on_device(tree: T) -> T:
    """Copy a pytree's numbers to the device, so that calls do not copy them again.

    JAX remembers the precision in which it first met a NumPy array, so it is never shown the original.
    """
    leaves, structure = jax.tree.flatten(tree)
    on_host = [at for at, leaf in enumerate(leaves) if is_number(leaf) and not isinstance(leaf, jax.Array)]
    with float64():
        for at, copy in zip(on_host, jax.device_put([np.array(leaves[at]) for at in on_host]), strict=True):
            leaves[at] = copy
    return structure.unflatten(leaves)


def shareable(shape: tuple[int, ...]) -> np.ndarray:
    """An empty array, aligned so that `jax.device_put` can use its memory on a CPU without a copy."""
    memory = np.empty(math.prod(shape) + 8)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + math.prod(shape)].reshape(shape)


def compiled(function: Callable[..., Any], *, options: dict[str, Any] | None = None) -> Callable[..., Any]:
    """Like `jax.jit`, but always in float64, safe in threads, and returning NumPy arrays.

    Floats and arrays are data; every other leaf is part of the program. The programs are held here, so
    they outlive `jax.clear_caches()`. The options are XLA's.
    """
    programs = _ByOutline()

    def build(structure: Any, leaves: list[Any], numbers: list[Any]) -> Any:
        constants = [None if is_number(leaf) else leaf for leaf in leaves]

        def flat(*given: Any) -> Any:
            supply = iter(given)
            args, kwargs = structure.unflatten([next(supply) if c is None else c for c in constants])
            return function(*args, **kwargs)

        flat.__name__ = function.__name__
        shapes = [jax.ShapeDtypeStruct(number.shape, number.dtype) for number in numbers]
        lowered = jax.jit(flat).lower(*shapes)
        return _interruptibly(lambda: lowered.compile(_OPTIONS | (options or {})))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = _flattened((args, kwargs))
        numbers = [leaf for leaf in leaves if is_number(leaf)]
        with float64():
            program = programs.get(structure, leaves, lambda: build(structure, leaves, numbers))
            return jax.tree.map(np.asarray, program(*numbers))

    return call


def traced_once(function: Callable[..., T]) -> Callable[..., T]:
    """Remember what a function learns by tracing, which can take longer than a whole small fit.

    Its result must depend on no number in its arguments, and nobody may change it.
    """
    results = _ByOutline()

    @functools.wraps(function)
    def call(*args: Any) -> T:
        leaves, structure = _flattened(args)
        return results.get(structure, leaves, lambda: function(*args))

    return call


class _ByOutline:
    """The latest results of tracing, by all that a trace can see of a pytree: everything but its numbers."""

    def __init__(self) -> None:
        self.kept: OrderedDict[Any, Any] = OrderedDict()

    def get(self, structure: Any, leaves: list[Any], make: Callable[[], T]) -> T:
        key = (structure, *((leaf.shape, leaf.dtype) if is_number(leaf) else leaf for leaf in leaves))
        with TRACING:
            result = self.kept.pop(key, None)
            self.kept[key] = result = make() if result is None else result
            if len(self.kept) > _TRACES_KEPT:
                self.kept.popitem(last=False)
            return result


def _flattened(tree: Any) -> tuple[list[Any], Any]:
    leaves, structure = jax.tree.flatten(tree)
    return [np.float64(leaf) if type(leaf) is float else leaf for leaf in leaves], structure


def _interruptibly(work: Callable[[], T]) -> T:
    """Do blocking work on another thread, so that this one still hears Ctrl-C."""

    def in_float64() -> T:
        with float64():
            return work()

    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(in_float64).result()
    finally:
        pool.shutdown(wait=False)
