"""Run a recursion over the rows of a series quickly: the compiled loop, and linear algebra that it can inline.

The loop takes the rows in blocks of a fixed size, so a series of a new length compiles nothing.
"""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_factor, cho_solve
from jaxlib.version import __version__ as jaxlib_version

from postbayes._engines.runtime.compiling import WITHOUT_YNN, PyTree, compiled, on_device
from postbayes._engines.runtime.parallel import block_size
from postbayes._engines.runtime.progress import Progress

State = TypeVar("State")

AnyArray: TypeAlias = Array | np.ndarray
"""An array that is NumPy's outside compiled code, and JAX's inside."""

Scalar: TypeAlias = float | np.number | AnyArray
"""One number, inside or outside compiled code."""

Step: TypeAlias = Callable[[PyTree, PyTree], tuple[PyTree, dict[str, Array]]]
"""A callable pytree that takes a state and a row, and gives the next state and its outputs by name."""

Outputs: TypeAlias = dict[str, np.ndarray]
"""The outputs of the steps by name, each with the row as its first axis."""

MAX_INLINE_SIZE = 6
"""Up to this size of matrix, a call to a library costs more than the arithmetic written out."""

_MAX_BLOCK_ROWS = 4096
_NUMBERS_PER_BLOCK = 1 << 21
_MAX_FUSED_COST = 1600  # Separate kernels are as fast for costlier steps.
_MUST_ASK_FOR_FUSION = jaxlib_version == "0.10.2"
"""The last version for Python 3.11 runs a loop as dozens of kernels a step, unless asked. Later ones need no asking."""


def scan_rows(
    step: Step, state: State, rows: PyTree, *, cost: int, is_fusible: bool, label: str
) -> tuple[State, Outputs]:
    """Apply a step to each row in turn, and return the last state and the outputs of all the steps.

    Args:
        step: The recursion.
        state: The state before the first row.
        rows: Arrays whose first axis is the row.
        cost: Roughly how many numbers one step handles.
        is_fusible: Whether the step is arithmetic alone, with no library call, sort, scatter or user's code.
        label: What the line of progress says.
    """
    count = len(jax.tree.leaves(rows)[0])
    size = block_size(cost, _NUMBERS_PER_BLOCK, _MAX_BLOCK_ROWS)
    has_many_blocks = count > size
    if has_many_blocks:
        step = on_device(step)
    should_fuse = _MUST_ASK_FOR_FUSION and is_fusible and cost <= _MAX_FUSED_COST
    scan_block = _compiled_fused_scan if should_fuse else _compiled_scan

    outputs: Outputs = {}
    with Progress(None if has_many_blocks else False) as progress:
        tick = progress.stage(label)
        for start in range(0, count, size):
            stop = min(start + size, count)
            state, block_outputs = scan_block(
                step, state, _padded_block(rows, start, size), np.int64(stop - start)
            )
            for name, values in block_outputs.items():
                if name not in outputs:
                    outputs[name] = np.empty((count, *values.shape[1:]), values.dtype)
                outputs[name][start:stop] = values[: stop - start]
            tick(stop / count)
    return state, outputs


@compiled
def advance(step: Step, state: PyTree, row: PyTree) -> tuple[PyTree, dict[str, Array]]:
    """Apply a step to one live row."""
    return step(state, row)


def _padded_block(rows: PyTree, start: int, size: int) -> PyTree:
    """The `size` rows from `start` on, with zeros past the end of the series."""

    def pad(leaf: np.ndarray) -> np.ndarray:
        part = leaf[start : start + size]
        block = np.zeros((size, *leaf.shape[1:]), leaf.dtype)
        block[: len(part)] = part
        return block

    return jax.tree.map(pad, rows)


def _scan(step: Step, state: PyTree, block: PyTree, count: Array) -> tuple[PyTree, dict[str, Array]]:
    """Apply a step to the first `count` rows of a block.

    A step's outputs are written as one row of a table, which is faster than writing to an array for each.
    """
    size = len(jax.tree.leaves(block)[0])
    step_at = jax.jit(lambda state, t: step(state, jax.tree.map(lambda leaf: leaf[t], block)))
    _, shapes = step_at.eval_shape(state, count)

    def body(t: Array, carry: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        state, table = carry
        state, outputs = step_at(state, t)
        row = jnp.concatenate([outputs[name].ravel() for name in shapes], dtype=float)
        return state, jax.lax.dynamic_update_index_in_dim(table, row, t, 0)

    ends = np.cumsum([output.size for output in shapes.values()])
    state, table = jax.lax.fori_loop(0, count, body, (state, jnp.zeros((size, ends[-1]))))
    outputs = {}
    for name, columns in zip(shapes, jnp.split(table, ends[:-1], axis=1), strict=True):
        outputs[name] = columns.reshape(size, *shapes[name].shape).astype(shapes[name].dtype)
    return state, outputs


def _fused_scan(*arguments: PyTree) -> PyTree:
    """Run `_scan` as one kernel.

    XLA aborts the process if the step is not fusible. It also aborts if an argument of the kernel goes unused,
    so the arguments are packed into one.
    """
    packed, unpack = ravel_pytree(arguments)
    results = jax.jit(lambda packed: _scan(*unpack(packed)))(packed)
    return set_xla_metadata(results, xla_cpu_small_call=True, inlineable=False)


_compiled_scan = compiled(_scan)
_compiled_fused_scan = compiled(_fused_scan, options=WITHOUT_YNN)


# Linear algebra for the inside of a step


def matmul(left: AnyArray, right: AnyArray) -> Array:
    """Multiply a matrix by a matrix or a vector."""
    if max(*left.shape, *right.shape) > MAX_INLINE_SIZE:
        return jnp.matmul(left, right)
    if right.ndim == 1:
        return jnp.sum(left * right, axis=1)
    return jnp.sum(left[:, :, None] * right[None], axis=1)


def symmetrise(matrix: Array) -> Array:
    """Remove the asymmetry that rounding leaves in a covariance."""
    return (matrix + matrix.T) / 2


def solve(matrix: Array, right: Array, *, singular: bool = False) -> Array:
    """Solve a positive definite system. If the matrix may be `singular`, a generalised inverse is used."""
    if right.ndim == 1:
        return solve(matrix, right[:, None], singular=singular)[:, 0]
    if len(matrix) <= MAX_INLINE_SIZE:
        return _gauss_jordan(matrix, right, singular=singular)
    if not singular:
        return cho_solve(cho_factor(matrix), right)
    # The rank is judged on the correlations, so that the units of the coordinates do not matter.
    variances = jnp.diagonal(matrix)
    sd = jnp.sqrt(jnp.where(variances > 0, variances, 1))[:, None]
    return jnp.linalg.pinv(matrix / sd / sd.T, rtol=1e-14, hermitian=True) @ (right / sd) / sd


def _gauss_jordan(matrix: Array, right: Array, *, singular: bool) -> Array:
    """Solve by Gauss-Jordan elimination, which a positive semidefinite matrix allows without pivoting."""
    size, diagonal = len(matrix), jnp.diagonal(matrix)
    augmented = jnp.concatenate([matrix, right], axis=1)
    for j in range(size):
        pivot = augmented[j, j]
        pivot_row = augmented[j] / pivot
        if singular:
            pivot_row = jnp.where(pivot > 1e-14 * diagonal[j], pivot_row, 0)
        eliminated = augmented - augmented[:, j, None] * pivot_row
        augmented = jnp.where(jnp.arange(size)[:, None] == j, pivot_row, eliminated)
    return augmented[:, size:]


def squared_mahalanobis(covariance: Array, vector: Array) -> Array:
    """The squared Mahalanobis length of a vector, vᵀ C⁻¹ v."""
    return jnp.sum(vector * solve(covariance, vector))
