"""Turn PyTensor graphs into JAX functions, leaving the user's model and the process as they were."""

# Older PyTensor does not declare what `pytensor.tensor` exports.
# pyright: reportPrivateImportUsage=false

import importlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeAlias

import jax
import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pymc.pytensorf import constant_fold
from pytensor.compile import mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.configdefaults import config
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors

from postbayes._engines.runtime.compiling import TRACING, float64
from postbayes._errors import DataError, Error, ModelError, listing, suggestion

_DISPATCH = "pytensor.link.jax.dispatch"

Values: TypeAlias = dict[Any, np.ndarray]
"""A value for each shared variable."""


def data_values(model: Any, given: Any) -> dict[str, np.ndarray]:
    """A copy of each `pm.Data`'s value: the one given, or else the one that it holds now."""
    held = {
        str(each.name): np.array(each.get_value())
        for each in model.data_vars
        if isinstance(each, SharedVariable)
    }
    return held | checked_data(held, given)


def checked_data(held: Mapping[str, np.ndarray], given: Any) -> dict[str, np.ndarray]:
    """The user's values for some of the model's `pm.Data`, as arrays that can take their place."""
    if isinstance(given, pd.DataFrame):
        given = {name: column for name, column in given.items() if name in held} or dict(given.items())
    if not isinstance(given, Mapping | None):
        raise DataError(
            f"A PyMC model holds its data, so it takes None, or a dict of values for its pm.Data, not "
            f"{type(given).__name__}. The order is fit(model, None, update)."
        )
    found = {}
    for name, value in (given or {}).items():
        if name not in held:
            raise DataError(f'"{name}" is not a pm.Data of the model. {suggestion(name, held)}')
        try:
            array = np.ma.filled(np.ma.array(value, dtype=float), np.nan)
        except (TypeError, ValueError):
            raise DataError(f'"{name}" must hold numbers.') from None
        if not np.isfinite(array).all() and not np.array_equal(array, held[name], equal_nan=True):
            raise DataError(f'"{name}" has missing or infinite values.')
        if array.ndim != held[name].ndim:
            raise DataError(
                f'"{name}" has shape {array.shape}, but its pm.Data has shape {held[name].shape}.'
            )
        found[name] = array.astype(held[name].dtype)
        if held[name].dtype.kind != "f" and (found[name] != array).any():
            raise DataError(
                f'"{name}" is a pm.Data of dtype {held[name].dtype}, which cannot hold these values.'
            )
    return found


def shared_values(model: Any, data: Mapping[str, np.ndarray]) -> Values:
    """The model's `pm.Data` at these values, and the lengths that they give to its dimensions."""
    values, sizes = {}, {}
    for variable in model.data_vars:
        if variable.name in data:
            value = values[variable] = data[variable.name]
            for dim, size in zip(model.named_vars_to_dims.get(variable.name, ()), value.shape, strict=False):
                sizes.setdefault(dim, {})[variable.name] = size
    for dim, by_name in sizes.items():
        if isinstance(length := model.dim_lengths.get(dim), SharedVariable):
            if len(set(by_name.values())) > 1:
                raise DataError(
                    f'{listing(by_name)} share the dimension "{dim}", but have lengths '
                    f"{list(by_name.values())}. Give new values for all of them."
                )
            values[length] = np.array(max(by_name.values()), dtype=length.type.dtype)
    return values


def shapes(graphs: Sequence[Any], values: Values) -> list[tuple[int, ...]]:
    """The shape of each variable, found without drawing from it."""
    found = constant_fold(_with_constants([each.shape for each in graphs], values))
    return [tuple(int(length) for length in np.asarray(each)) for each in found]


def function(inputs: Sequence[Any], outputs: Any, values: Values) -> Callable[..., Any]:
    """A JAX function from the inputs to a pytree of outputs. Call it inside `converting`."""
    leaves, structure = jax.tree.flatten(outputs)
    graph = FunctionGraph(list(inputs), _with_constants(leaves, values), clone=True)
    # As in PyMC's own samplers, parameters outside their range give a log density of minus infinity.
    mode.JAX.including("local_check_parameter_to_ninf_switch").optimizer.rewrite(graph)  # pyright: ignore
    converted = sys.modules[_DISPATCH].jax_funcify(graph)
    return lambda *given: structure.unflatten(converted(*given))


def reads(graphs: Sequence[Any], blockers: Sequence[Any] = ()) -> set[Any]:
    """Every variable that these are computed from, looking no further back than the blockers."""
    return set(ancestors(graphs, blockers))


@contextmanager
def converting() -> Iterator[None]:
    """Make PyTensor's JAX backend available, and report its faults as the model's."""
    with TRACING, _backend(), float64(), warnings.catch_warnings(), config.change_flags(cxx=""):
        warnings.filterwarnings("ignore", message="Skipping .* Op")
        try:
            yield
        except Error:
            raise
        except Exception as error:
            raise ModelError(
                f"The PyMC model cannot be run in JAX on these data. {type(error).__name__}: {error}"
            ) from error


@contextmanager
def _backend() -> Iterator[None]:
    """Borrow the backend, whose import sets JAX's precision for the whole process.

    The precision is put back. The modules are forgotten too, since PyMC's own JAX samplers count on that
    import to turn on float64, and would otherwise run in float32 after a fit.
    """
    if _DISPATCH in sys.modules:
        yield
        return
    with ThreadPoolExecutor(1) as pool:  # A new thread sees the global setting, not this one's.
        precision = pool.submit(jax.config.read, "jax_enable_x64").result()
    try:
        importlib.import_module(_DISPATCH)
        jax.config.update("jax_enable_x64", precision)
        yield
    finally:
        jax.config.update("jax_enable_x64", precision)
        for name in [name for name in sys.modules if name.startswith(_DISPATCH)]:
            del sys.modules[name]
        vars(sys.modules["pytensor.link.jax"]).pop("dispatch", None)


def _with_constants(graphs: Sequence[Any], values: Values) -> list[Any]:
    constants: dict[Any, Any] = {
        each: pt.constant(
            np.array(values[each] if each in values else each.get_value()), dtype=each.type.dtype
        )
        for each in ancestors(graphs)
        if isinstance(each, SharedVariable) and isinstance(each.type, pt.TensorType)
    }
    return clone_replace(list(graphs), constants)
