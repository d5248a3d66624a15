"""Compile functions of pytrees in float64, once for each structure and shape.

Every setting here lasts only as long as a `with` block, so the user's own JAX and NumPy code is not affected.
"""

import functools
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax._src import api as jax_api
from jax._src import dtypes as jax_dtypes
from threadpoolctl import ThreadpoolController

T = TypeVar("T")

PyTree: TypeAlias = Any
"""Arrays, nested in tuples, lists, dicts and Equinox modules."""

PyTreeDef: TypeAlias = Any
"""The structure of a pytree. JAX exports the class in a way that type checkers do not accept."""

XlaOptions: TypeAlias = dict[str, str | bool]

_CACHE_SIZE = 48

_DEFAULT_OPTIONS: XlaOptions = {}
if jax.__version_info__[:2] == (0, 10):
    # The older CPU code generator compiles in under half the time. Later versions do not have it.
    _DEFAULT_OPTIONS["xla_cpu_use_fusion_emitters"] = False

WITHOUT_YNN: XlaOptions = {}
"""Options for loops over one point, which XLA's YNN kernels slow sixfold at 100,000 rows."""
if jax.__version_info__[:2] <= (0, 12):  # The option is experimental, and a later version may refuse it.
    WITHOUT_YNN["xla_cpu_experimental_ynn_fusion_type"] = ""


class _SingleBlasThread:
    """A context that holds NumPy's BLAS to one thread. It may be nested, and shared by threads.

    Idle BLAS threads spin, and take the cores from the compiled code that runs between our small matrix
    products. The last holder to leave restores the user's setting.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._controller: ThreadpoolController | None = None
        self._restore: Callable[[], None] = lambda: None

    def __enter__(self) -> None:
        with self._lock:
            if self._holders == 0:
                self._controller = self._controller or ThreadpoolController()
                self._restore = self._controller.limit(limits=1, user_api="blas").restore_original_limits
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders == 0:
                self._restore()


_SINGLE_BLAS_THREAD = _SingleBlasThread()


@contextmanager
def float64() -> Iterator[None]:
    """Apply the numerical settings of all our work, until the block ends: double precision, and one BLAS thread."""
    with jax.enable_x64(True), _SINGLE_BLAS_THREAD:
        yield


@contextmanager
def _hide_numpy_identities() -> Iterator[None]:
    """Show JAX a new view in place of each NumPy array that it meets on this thread.

    JAX remembers its conversion of a NumPy array by the array's identity, whatever the precision, for as long
    as any trace holds it. So an array that the user's float32 code has traced would reach our float64 trace
    rounded, and one that we traced first would break their code. A view has the same numbers and an identity of
    its own.

    The arrays that a function closes over can be reached only where JAX converts them, which is a private
    function. The one public cure, `jax.clear_caches()`, would throw away all of the user's compiled code.
    """
    convert = getattr(jax_dtypes, "canonicalize_value", None)
    if convert is None:
        yield
        return
    thread = threading.get_ident()
    # An array keeps one view, and so becomes one constant. It is held too, so that its id is not used again.
    views: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def convert_view(value: object) -> object:
        # JAX's own subclass of ndarray, which has an `aval`, has been converted already.
        if isinstance(value, np.ndarray) and not hasattr(value, "aval") and threading.get_ident() == thread:
            _, value = views.setdefault(id(value), (value, value.view()))
        return convert(value)

    # `jax.grad` and its kin have imported the function by name.
    modules = [module for module in (jax_dtypes, jax_api) if hasattr(module, "canonicalize_value")]
    for module in modules:
        vars(module)["canonicalize_value"] = convert_view
    try:
        yield
    finally:
        for module in modules:
            vars(module)["canonicalize_value"] = convert


class _Tracing:
    """The context in which anything is traced. It may be nested.

    It admits one thread at a time, since NumPyro keeps one stack of handlers for all threads. It also keeps
    our traces and the user's from sharing a NumPy array: see `_hide_numpy_identities`.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._depth = 0
        self._outermost = ExitStack()

    def __enter__(self) -> None:
        self.lock.acquire()
        if self._depth == 0:
            self._outermost.enter_context(_hide_numpy_identities())
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        try:
            self._depth -= 1
            if self._depth == 0:
                self._outermost.close()
        finally:
            self.lock.release()


TRACING = _Tracing()


def is_number(leaf: object) -> bool:
    """Whether a pytree's leaf is passed to compiled code as data, and so can change without a new compilation."""
    return _is_number_type(type(leaf))


@functools.cache
def _is_number_type(kind: type) -> bool:
    return issubclass(kind, jax.Array | np.ndarray | np.generic | float)


def on_device(tree: T) -> T:
    """Copy a pytree's numbers to the device, so that calls do not copy them again.

    JAX remembers the precision in which it first met a NumPy array, so it is never shown the original.
    """
    leaves, structure = jax.tree.flatten(tree)
    on_host = [i for i, leaf in enumerate(leaves) if is_number(leaf) and not isinstance(leaf, jax.Array)]
    with float64():
        copies = jax.device_put([np.array(leaves[i]) for i in on_host])
    for i, copy in zip(on_host, copies, strict=True):
        leaves[i] = copy
    return structure.unflatten(leaves)


def aligned_empty(shape: tuple[int, ...]) -> np.ndarray:
    """An empty array aligned to 64 bytes, so that `jax.device_put` can use its memory on a CPU without a copy."""
    size = math.prod(shape)
    memory = np.empty(size + 8)
    bytes_to_skip = -memory.ctypes.data % 64
    start = bytes_to_skip // memory.itemsize
    return memory[start : start + size].reshape(shape)


def compiled(function: Callable[..., PyTree], *, options: XlaOptions | None = None) -> Callable[..., PyTree]:
    """Compile a function as `jax.jit` does, but always in float64, safely in threads, and to return NumPy arrays.

    Floats and arrays are data; every other leaf of the arguments is part of the program. The programs are held
    here, so they outlive a user's `jax.clear_caches()`.
    """
    programs = TraceCache()

    def build(structure: PyTreeDef, leaves: list[PyTree]) -> jax.stages.Compiled:
        static_leaves = [None if is_number(leaf) else leaf for leaf in leaves]

        def of_numbers(*numbers: jax.Array) -> PyTree:
            remaining = iter(numbers)
            all_leaves = [next(remaining) if leaf is None else leaf for leaf in static_leaves]
            args, kwargs = structure.unflatten(all_leaves)
            return function(*args, **kwargs)

        of_numbers.__name__ = function.__name__
        shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves if is_number(leaf)]
        lowered = jax.jit(of_numbers).lower(*shapes)
        return _run_interruptibly(lambda: lowered.compile(_DEFAULT_OPTIONS | (options or {})))

    @functools.wraps(function)
    def call(*args: PyTree, **kwargs: PyTree) -> PyTree:
        leaves, structure = _flatten((args, kwargs))
        numbers = [leaf for leaf in leaves if is_number(leaf)]
        with float64():
            program = programs.get(structure, leaves, lambda: build(structure, leaves))
            return jax.tree.map(np.asarray, program(*numbers))

    return call


def traced_once(function: Callable[..., T]) -> Callable[..., T]:
    """Remember what a function learns by tracing, which can take longer than a whole small fit.

    The function's result must depend on no number in its arguments, and no caller may change that result.
    """
    results = TraceCache()

    @functools.wraps(function)
    def call(*args: PyTree) -> T:
        leaves, structure = _flatten(args)
        return results.get(structure, leaves, lambda: function(*args))

    return call


class TraceCache:
    """The latest results of tracing, keyed by all that a trace can see of a pytree: everything but its numbers."""

    def __init__(self) -> None:
        self._results: OrderedDict[Hashable, Any] = OrderedDict()

    def get(self, structure: Hashable, leaves: list[PyTree], trace: Callable[[], T]) -> T:
        """The result for a pytree of this structure and these leaves. `trace` makes it if it is not kept."""
        key = (structure, *((leaf.shape, leaf.dtype) if is_number(leaf) else leaf for leaf in leaves))
        with TRACING.lock:
            result = self._results.pop(key, None)
            if result is None:
                with TRACING:
                    result = trace()
            self._results[key] = result
            if len(self._results) > _CACHE_SIZE:
                self._results.popitem(last=False)
            return result


def _flatten(tree: PyTree) -> tuple[list[PyTree], PyTreeDef]:
    """A pytree's leaves and structure. Python's floats become NumPy's, which have a shape and a dtype."""
    leaves, structure = jax.tree.flatten(tree)
    return [np.float64(leaf) if type(leaf) is float else leaf for leaf in leaves], structure


def _run_interruptibly(work: Callable[[], T]) -> T:
    """Do blocking work on another thread, so that this one still hears Ctrl-C."""

    def work_in_float64() -> T:
        with float64():
            return work()

    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(work_in_float64).result()
    finally:
        pool.shutdown(wait=False)
