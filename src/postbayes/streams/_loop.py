"""Run a recursion over rows in compiled pieces of fixed size, so that a new length compiles nothing."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.flatten_util import ravel_pytree
from jaxlib.version import __version__ as jaxlib_version

from postbayes._engines.runtime.compiling import WITHOUT_YNN, compiled, on_device
from postbayes._engines.runtime.parallel import block_size
from postbayes._engines.runtime.progress import Progress

Step = Callable[[Any, Any], tuple[Any, dict[str, Any]]]
"""A pytree that takes a state and a row, and gives the next state and what was found."""

_MOST_ROWS = 4096
_NUMBERS_A_PIECE = 1 << 21
_MOST_COST_OF_A_KERNEL = 1600  # Separate kernels are as fast for wider steps.
_ASKS_FOR_KERNELS = jaxlib_version == "0.10.2"
"""The last version for Python 3.11 runs a loop as dozens of kernels a step, unless asked. Later ones need no asking."""


def run(
    step: Step, state: Any, rows: Any, *, cost: int, is_plain: bool, label: str
) -> tuple[Any, dict[str, np.ndarray]]:
    """The last state, and what each row gave. `cost` is roughly how many numbers a step handles.

    A step `is_plain` if it is arithmetic alone, with no library call, sort, scatter or code of the user's.
    """
    count = len(jax.tree.leaves(rows)[0])
    size = block_size(cost, _NUMBERS_A_PIECE, _MOST_ROWS)
    step = on_device(step) if count > size else step
    is_kernel = _ASKS_FOR_KERNELS and is_plain and cost <= _MOST_COST_OF_A_KERNEL
    loop = _piece_as_kernel if is_kernel else _piece
    found: dict[str, np.ndarray] = {}
    with Progress(None if count > size else False) as progress:
        tick = progress.stage(label)
        for start in range(0, count, size):
            taken = min(size, count - start)
            piece = jax.tree.map(lambda leaf, start=start: _filled(leaf[start : start + size], size), rows)
            state, outputs = loop(step, state, piece, np.int64(taken))
            for name, each in outputs.items():
                if name not in found:
                    found[name] = np.empty((count, *each.shape[1:]), each.dtype)
                found[name][start : start + taken] = each[:taken]
            tick((start + taken) / count)
    return state, found


@compiled
def advance(step: Step, state: Any, row: Any) -> tuple[Any, dict[str, Any]]:
    """One step alone, for live data."""
    return step(state, row)


def _filled(rows: np.ndarray, size: int) -> np.ndarray:
    piece = np.zeros((size, *rows.shape[1:]), rows.dtype)
    piece[: len(rows)] = rows
    return piece


def _loop(step: Step, state: Any, rows: Any, count: Any) -> tuple[Any, dict[str, Any]]:
    size = len(jax.tree.leaves(rows)[0])
    at = jax.jit(lambda state, t: step(state, jax.tree.map(lambda leaf: leaf[t], rows)))
    shapes = at.eval_shape(state, count)[1]

    # Writing one row of numbers a step is faster than writing to an array for each output.
    def body(t: Any, carried: Any) -> Any:
        state, found = at(carried[0], t)
        row = jnp.concatenate([found[name].ravel() for name in shapes], dtype=float)
        return state, jax.lax.dynamic_update_index_in_dim(carried[1], row, t, 0)

    edges = np.cumsum([each.size for each in shapes.values()])
    state, packed = jax.lax.fori_loop(0, count, body, (state, jnp.zeros((size, edges[-1]))))
    parts = zip(shapes.items(), jnp.split(packed, edges[:-1], axis=1), strict=True)
    return state, {name: part.reshape(size, *like.shape).astype(like.dtype) for (name, like), part in parts}


def _loop_as_kernel(*arguments: Any) -> tuple[Any, dict[str, Any]]:
    """The same in one kernel. XLA aborts the process if the step is not plain, or if an argument goes unused.

    So the arguments are packed into one.
    """
    packed, unpack = ravel_pytree(arguments)
    results = jax.jit(lambda packed: _loop(*unpack(packed)))(packed)
    marked: Any = set_xla_metadata(results, xla_cpu_small_call=True, inlineable=False)
    return marked


_piece, _piece_as_kernel = compiled(_loop), compiled(_loop_as_kernel, options=WITHOUT_YNN)
