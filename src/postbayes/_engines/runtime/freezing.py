"""Trace a user's function once, and use the trace from then on.

A trace is recognised by what it computes. So an edited global never meets stale compiled code, a
redefined function compiles nothing anew, and the arrays that it closes over become plain data.
"""

import gc
import hashlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from postbayes._engines.runtime.compiling import TRACING, compiled, float64, on_device
from postbayes._errors import DataError

_Closed: Any = core.ClosedJaxpr  # pyright: ignore[reportPrivateImportUsage]


class Trace:
    """A jaxpr and its output structure, equal to any other that computes the same."""

    def __init__(self, jaxpr: Any, structure: Any) -> None:
        self.jaxpr = jaxpr
        self.structure = structure

    @cached_property
    def digest(self) -> bytes:
        """Stands for all that it computes."""
        digest = hashlib.sha256(str(self.jaxpr).encode())
        for constant in _embedded(self.jaxpr):
            digest.update(np.asarray(constant).tobytes())
        return digest.digest()

    def outline(self) -> list[str]:
        """Its operations and literals in no order, since NumPyro orders a distribution's parts anew in each process."""
        steps = [
            f"{each.primitive.name}{[var.aval for var in each.outvars]}" for each in _equations(self.jaxpr)
        ]
        given = [atom.val for atom in self.jaxpr.outvars if isinstance(atom, core.Literal)]
        return sorted([*steps, *map(fingerprint, [*_embedded(self.jaxpr), *given])])

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and (self.digest, self.structure) == (other.digest, other.structure)


RECIPES: ContextVar[dict[Trace, Any] | None] = ContextVar("recipes", default=None)
"""While a fit has an executor, the function, examples and constants behind each trace, for workers to trace again."""


class Frozen(eqx.Module):
    """A traced function, as a pytree whose leaves are the arrays that it closed over."""

    trace: Trace = eqx.field(static=True)
    constants: list[Any]

    def __call__(self, *args: Any) -> Any:
        run = core.jaxpr_as_fun(_Closed(self.trace.jaxpr, ()))
        return self.trace.structure.unflatten(map(jnp.asarray, run(*self.constants, *jax.tree.leaves(args))))

    def computes_with_gaps(self) -> bool:
        """Whether a constant that holds NaN or infinity goes straight into arithmetic."""
        pairs = zip(self.trace.jaxpr.invars, self.constants, strict=False)
        tainted = {
            id(var)
            for var, each in pairs
            if each.dtype == np.float64 and not np.isfinite(np.asarray(each)).all()
        }
        for equation in self.trace.jaxpr.eqns:
            if tainted.intersection(map(id, equation.invars)):
                if equation.primitive.name in ("add", "sub", "mul", "div", "dot_general"):
                    return True
                if equation.primitive.name in (
                    "broadcast_in_dim",
                    "convert_element_type",
                    "reshape",
                    "transpose",
                ):
                    tainted.update(map(id, equation.outvars))
        return False


def fingerprint(value: Any) -> str:
    """A short text that stands for an array's contents."""
    array = np.asarray(value)
    return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"


def check_indexes(frozen: Frozen, *args: Any) -> None:
    """Refuse data with which the function indexes past the end of an array, where JAX would take the last entry."""
    if any(
        "gather" in each.primitive.name or "dynamic_slice" in each.primitive.name
        for each in _equations(frozen.trace.jaxpr)
    ) and (fault := _index_faults(frozen, args).get()):
        raise DataError(
            f"The model indexes outside an array with these data ({fault.strip().rstrip('.')}). "
            "Indexes count from 0, and must be below the number of groups that the model has."
        )


@compiled
def _index_faults(frozen: Frozen, args: tuple[Any, ...]) -> Any:
    """What reads neither data nor parameters is not checked: `jnp.tril_indices` overruns an array on purpose."""
    jaxpr, fixed, varying = frozen.trace.jaxpr, [], []
    from_inputs = set(map(id, jaxpr.invars))
    for equation in jaxpr.eqns:
        if equation.effects or from_inputs.intersection(map(id, equation.invars)):
            from_inputs.update(map(id, equation.outvars))
            varying.append(equation)
        else:
            fixed.append(equation)
    read = {id(atom) for equation in varying for atom in equation.invars}
    shared = [variable for equation in fixed for variable in equation.outvars if id(variable) in read]
    info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    values = core.jaxpr_as_fun(_Closed(core.Jaxpr((), (), shared, fixed, debug_info=info), ()))()
    rest = core.Jaxpr((), [*shared, *jaxpr.invars], (), varying, jaxpr.effects, info)
    checked = checkify.checkify(core.jaxpr_as_fun(_Closed(rest, ())), errors=checkify.index_checks)
    return checked(*values, *frozen.constants, *jax.tree.leaves(args))[0]


def freeze(function: Callable[..., Any], *examples: Any) -> Frozen:
    """Trace `function` in float64 at arguments shaped like `examples`."""
    with TRACING, float64():
        try:
            frozen = _freeze(function, examples)
            if not any(
                _is_32_bit(each) for each in [*frozen.constants, *_inner_constants(frozen.trace.jaxpr)]
            ):
                return frozen
            del frozen
        except Exception:  # A true fault in the function is raised again below.
            pass
        # JAX keeps handing out a NumPy array in the precision of the first live trace that captured it.
        _forget_traces()
        return _freeze(function, examples)


def inputs_read(
    function: Callable[[dict[str, Any]], dict[Any, Any]], example: dict[str, Any]
) -> dict[Any, set[str]]:
    """For each entry of a function's result, the entries of its argument that it is computed from."""
    with TRACING, float64():
        traced, result = jax.make_jaxpr(function, return_shape=True)(example)
    jaxpr, constants = _opened(traced)
    owners = [name for name in sorted(result) for _ in jax.tree.leaves(result[name])]
    read = {}
    for name in result:
        used = dce_jaxpr(jaxpr, [owner == name for owner in owners])[1][len(constants) :]
        read[name] = {key for key, is_used in zip(sorted(example), used, strict=True) if is_used}
    return read


def _freeze(function: Callable[..., Any], examples: tuple[Any, ...]) -> Frozen:
    # The lambda is new each time, which keeps JAX from answering with a trace that it remembers.
    traced, result = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)
    jaxpr, constants = _opened(traced)
    frozen = Frozen(Trace(_detached(jaxpr), jax.tree.structure(result)), on_device(constants))
    if (recipes := RECIPES.get()) is not None:
        recipes[frozen.trace] = (function, examples, frozen.constants)
    if any(True for _ in _inner_constants(jaxpr)):
        del traced, jaxpr, constants
        _forget_traces()
    return frozen


def _opened(traced: Any) -> tuple[Any, list[Any]]:
    """A closed jaxpr as one that takes its constants first among its arguments, and those constants."""
    inner = traced.jaxpr
    arguments = [*inner.constvars, *inner.invars]
    info = inner.debug_info._replace(arg_names=None)
    return core.Jaxpr((), arguments, inner.outvars, inner.eqns, inner.effects, info), list(traced.consts)


def _detached(jaxpr: Any) -> Any:
    """The jaxpr with copies of the arrays that the user's own jitted helpers closed over."""

    def copied(value: Any) -> Any:
        if not isinstance(value, _Closed):
            return value
        if not value.consts and not any(True for _ in _inner_constants(value.jaxpr)):
            return value
        return _Closed(_detached(value.jaxpr), [np.array(each) for each in value.consts])

    equations = [each.replace(params={k: copied(v) for k, v in each.params.items()}) for each in jaxpr.eqns]
    return jaxpr.replace(eqns=equations)


def _inner(jaxpr: Any) -> Iterator[Any]:
    """The jaxprs, open or closed, nested at any depth."""
    for equation in jaxpr.eqns:
        for value in equation.params.values():
            for each in value if isinstance(value, tuple | list) else [value]:
                if isinstance(each, core.Jaxpr | _Closed):
                    yield each
                    yield from _inner(each)


def _inner_constants(jaxpr: Any) -> Iterator[Any]:
    for each in _inner(jaxpr):
        yield from getattr(each, "consts", ())


def _embedded(jaxpr: Any) -> Iterator[Any]:
    """The values inside a jaxpr, which its text may abbreviate or leave out."""
    yield from _inner_constants(jaxpr)
    for equation in _equations(jaxpr):
        yield from (atom.val for atom in equation.invars if isinstance(atom, core.Literal))


def _equations(jaxpr: Any) -> Iterator[Any]:
    for each in [jaxpr, *_inner(jaxpr)]:
        yield from each.eqns


def _is_32_bit(array: Any) -> bool:
    return getattr(array, "dtype", None) in (np.float32, np.int32)


def _forget_traces() -> None:
    jax.clear_caches()
    gc.collect()
