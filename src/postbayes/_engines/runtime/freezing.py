"""Freeze a user's function: trace it once, and use the trace from then on.

A trace is recognised by what it computes. So an edited global never meets stale compiled code, a redefined
function compiles nothing anew, and the arrays that the function closes over become plain data.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr
from jax.typing import ArrayLike

from postbayes._engines.runtime.compiling import TRACING, PyTree, PyTreeDef, compiled, float64, on_device
from postbayes._errors import DataError

Key = TypeVar("Key")

Jaxpr: TypeAlias = Any
"""An open or a closed jaxpr. They are two classes in JAX 0.10, and one in 0.12."""

_ClosedJaxpr: Any = core.ClosedJaxpr  # pyright: ignore[reportPrivateImportUsage]

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_ARITHMETIC = ("add", "sub", "mul", "div", "dot_general")
_REARRANGEMENTS = ("broadcast_in_dim", "convert_element_type", "reshape", "transpose")


class Trace:
    """A jaxpr and the structure of its output. It equals any other trace that computes the same."""

    def __init__(self, jaxpr: Jaxpr, structure: PyTreeDef) -> None:
        self.jaxpr = jaxpr
        self.structure = structure

    @cached_property
    def digest(self) -> bytes:
        """A hash of the jaxpr's text and of the values inside it."""
        digest = hashlib.sha256(str(self.jaxpr).encode())
        for value in embedded_values(self.jaxpr):
            digest.update(np.asarray(value).tobytes())
        return digest.digest()

    def signature(self) -> list[str]:
        """The operations and the values, sorted, since NumPyro orders a distribution's parts anew in each process."""
        operations = [
            f"{equation.primitive.name}{[variable.aval for variable in equation.outvars]}"
            for equation in _all_equations(self.jaxpr)
        ]
        literal_outputs = [atom.val for atom in self.jaxpr.outvars if isinstance(atom, core.Literal)]
        values = [*embedded_values(self.jaxpr), *literal_outputs]
        return sorted([*operations, *map(fingerprint, values)])

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and (self.digest, self.structure) == (other.digest, other.structure)


class Frozen(eqx.Module):
    """A traced function, as a pytree whose leaves are the arrays that the function closed over."""

    trace: Trace = eqx.field(static=True)
    constants: list[jax.Array]

    def __call__(self, *args: PyTree) -> PyTree:
        outputs = _as_function(self.trace.jaxpr)(*self.constants, *jax.tree.leaves(args))
        return self.trace.structure.unflatten(map(jnp.asarray, outputs))

    def computes_with_gaps(self) -> bool:
        """Whether a constant that holds NaN or infinity goes straight into arithmetic."""
        jaxpr = self.trace.jaxpr
        non_finite = {
            id(variable)
            for variable, constant in zip(jaxpr.invars, self.constants, strict=False)
            if constant.dtype == np.float64 and not np.isfinite(np.asarray(constant)).all()
        }
        for equation in jaxpr.eqns:
            if non_finite.isdisjoint(map(id, equation.invars)):
                continue
            if equation.primitive.name in _ARITHMETIC:
                return True
            if equation.primitive.name in _REARRANGEMENTS:
                non_finite.update(map(id, equation.outvars))
        return False


class TraceSource(NamedTuple):
    """What a trace was made from. A jaxpr cannot be pickled, so another process makes its own from this."""

    function: Callable[..., PyTree]
    examples: tuple[PyTree, ...]
    constants: list[jax.Array]


TRACE_SOURCES: ContextVar[dict[Trace, TraceSource] | None] = ContextVar("trace_sources", default=None)
"""The source of each trace made during a fit that has an executor. None at other times."""


def freeze(function: Callable[..., PyTree], *examples: PyTree) -> Frozen:
    """Trace `function` in float64, at arguments shaped like `examples`."""
    with TRACING, float64():
        # The lambda is new each time, which keeps JAX from answering with a trace that it remembers.
        closed, output = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)
        if _may_be_stale(closed):
            # Under an unused axis with a new name every part is traced afresh, and JAX's caches are left as they are.
            closed, output = jax.make_jaxpr(function, axis_env=[(object(), 1)], return_shape=True)(*examples)
        jaxpr, constants = _lift_constants(closed)
        trace = Trace(_copy_nested_constants(jaxpr), jax.tree.structure(output))
        frozen = Frozen(trace, on_device(constants))
    sources = TRACE_SOURCES.get()
    if sources is not None:
        sources[trace] = TraceSource(function, examples, frozen.constants)
    return frozen


def inputs_read(
    function: Callable[[dict[str, PyTree]], dict[Key, PyTree]], example: dict[str, PyTree]
) -> dict[Key, set[str]]:
    """For each entry of a function's result, the entries of its argument from which that one is computed."""
    with TRACING, float64():
        closed, output = jax.make_jaxpr(function, return_shape=True)(example)
    jaxpr, constants = _lift_constants(closed)
    # JAX flattens a dict in the order of its sorted keys.
    key_of_leaf = [key for key in sorted(output) for _ in jax.tree.leaves(output[key])]
    inputs = {}
    for key in output:
        _, is_used = dce_jaxpr(jaxpr, [owner == key for owner in key_of_leaf])
        by_name = zip(sorted(example), is_used[len(constants) :], strict=True)
        inputs[key] = {name for name, is_read in by_name if is_read}
    return inputs


def check_indexes(frozen: Frozen, *args: PyTree) -> None:
    """Refuse data with which the function indexes past the end of an array, where JAX would take the last entry."""
    operations = {equation.primitive.name for equation in _all_equations(frozen.trace.jaxpr)}
    if not any("gather" in name or "dynamic_slice" in name for name in operations):
        return
    message = _index_errors(frozen, args).get()
    if message:
        raise DataError(
            f"The model indexes outside an array with these data ({message.strip().rstrip('.')}). "
            "Indexes count from 0, and must be below the number of groups that the model has."
        )


@compiled
def _index_errors(frozen: Frozen, args: tuple[PyTree, ...]) -> checkify.Error:
    """Run the function with its indexing checked.

    Equations that read neither data nor parameters run unchecked, as `jnp.tril_indices` overruns an array on
    purpose.
    """
    jaxpr = frozen.trace.jaxpr
    fixed, varying = _split_by_dependence(jaxpr)
    read_by_varying = {id(atom) for equation in varying for atom in equation.invars}
    passed_on = [
        variable for equation in fixed for variable in equation.outvars if id(variable) in read_by_varying
    ]

    debug_info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    fixed_part = core.Jaxpr((), (), passed_on, fixed, debug_info=debug_info)
    varying_part = core.Jaxpr((), [*passed_on, *jaxpr.invars], (), varying, jaxpr.effects, debug_info)
    run_checked = checkify.checkify(_as_function(varying_part), errors=checkify.index_checks)
    errors, _ = run_checked(*_as_function(fixed_part)(), *frozen.constants, *jax.tree.leaves(args))
    return errors


def _split_by_dependence(jaxpr: Jaxpr) -> tuple[list[core.JaxprEqn], list[core.JaxprEqn]]:
    """The equations that depend on no input, and those that depend on one or have an effect."""
    fixed, varying = [], []
    depends_on_input = set(map(id, jaxpr.invars))
    for equation in jaxpr.eqns:
        if equation.effects or depends_on_input.intersection(map(id, equation.invars)):
            depends_on_input.update(map(id, equation.outvars))
            varying.append(equation)
        else:
            fixed.append(equation)
    return fixed, varying


def fingerprint(value: ArrayLike) -> str:
    """A short text that stands for an array's contents."""
    array = np.asarray(value)
    return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"


def embedded_values(jaxpr: Jaxpr) -> Iterator[ArrayLike]:
    """The constants and literals inside a jaxpr, which its text may abbreviate or leave out."""
    yield from _nested_constants(jaxpr)
    for equation in _all_equations(jaxpr):
        yield from (atom.val for atom in equation.invars if isinstance(atom, core.Literal))


def _as_function(jaxpr: Jaxpr) -> Callable[..., Sequence[jax.Array]]:
    """An open jaxpr as a function of its flat inputs."""
    return core.jaxpr_as_fun(_ClosedJaxpr(jaxpr, ()))


def _lift_constants(closed: Jaxpr) -> tuple[Jaxpr, list[PyTree]]:
    """A closed jaxpr as an open one that takes the constants before its arguments, and those constants."""
    jaxpr = closed.jaxpr
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    debug_info = jaxpr.debug_info._replace(arg_names=None)
    return core.Jaxpr((), inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, debug_info), list(closed.consts)


def _copy_nested_constants(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr with copies of the arrays that the user's jitted helpers close over, which the user may edit."""

    def copy(parameter: Jaxpr) -> Jaxpr:
        if not isinstance(parameter, _ClosedJaxpr):
            return parameter
        if not parameter.consts and not _has_nested_constants(parameter.jaxpr):
            return parameter
        constants = [np.array(constant) for constant in parameter.consts]
        return _ClosedJaxpr(_copy_nested_constants(parameter.jaxpr), constants)

    equations = [
        equation.replace(params={name: copy(parameter) for name, parameter in equation.params.items()})
        for equation in jaxpr.eqns
    ]
    return jaxpr.replace(eqns=equations)


def _nested_jaxprs(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """The jaxprs of the calls, loops and branches inside this one, at any depth."""
    for equation in jaxpr.eqns:
        for parameter in equation.params.values():
            parts = parameter if isinstance(parameter, tuple | list) else [parameter]
            for part in parts:
                if isinstance(part, core.Jaxpr | _ClosedJaxpr):
                    yield part
                    yield from _nested_jaxprs(part)


def _nested_constants(jaxpr: Jaxpr) -> Iterator[ArrayLike]:
    for nested in _nested_jaxprs(jaxpr):
        yield from getattr(nested, "consts", ())


def _has_nested_constants(jaxpr: Jaxpr) -> bool:
    return any(True for _ in _nested_constants(jaxpr))


def _may_be_stale(jaxpr: Jaxpr) -> bool:
    """Whether JAX may have answered with an earlier trace of the user's code, whose globals could have changed.

    It remembers the traces of jitted helpers, and of the bodies of loops and branches. Those of its own functions
    read no globals.
    """
    files = [nested.debug_info.func_filename or "" for nested in map(_open, _nested_jaxprs(jaxpr))]
    return _has_nested_constants(jaxpr) or not all(file.startswith(_JAX_FOLDER) for file in files)


def _open(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _all_equations(jaxpr: Jaxpr) -> Iterator[core.JaxprEqn]:
    for part in [jaxpr, *_nested_jaxprs(jaxpr)]:
        yield from part.eqns
