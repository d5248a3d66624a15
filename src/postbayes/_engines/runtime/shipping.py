"""Pack a function, with the model and the data that it closes over, for another process."""

import functools
import hashlib
import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from postbayes._engines.runtime.freezing import RECIPES, Trace, fingerprint, freeze
from postbayes._engines.runtime.progress import Progress
from postbayes._errors import ModelError

_Cached = type(functools.cache(print))

_last_unpacked: dict[bytes, Any] = {}


class _Packer(cloudpickle.Pickler):
    """Sends a trace as the function that it was made from, since JAX's programs cannot be pickled."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Progress):
            return Progress, (False,)
        if isinstance(obj, Trace):
            if (recipe := (RECIPES.get() or {}).get(obj)) is None:
                raise pickle.PicklingError("it was traced before this fit")
            function, examples, constants = recipe
            return _traced_again, (function, examples, obj.outline(), list(map(fingerprint, constants)))
        if isinstance(obj, _Cached) and "<locals>" in obj.__wrapped__.__qualname__:
            return functools.cache, (obj.__wrapped__,)
        return super().reducer_override(obj)


def packed(value: Any) -> bytes:
    """The value as bytes. Functions from a script or a notebook go whole, and those of a module by name."""
    try:
        with io.BytesIO() as file:
            _Packer(file).dump(value)
            return file.getvalue()
    except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
        raise ModelError(
            f"The model or the loss cannot be sent to other processes ({error}). Keep open files, locks and "
            "the like out of what it refers to, or use a ThreadPoolExecutor."
        ) from error


def unpacked(parcel: bytes) -> Any:
    """The value again. Call it in `float64()`, or JAX's arrays come back in single precision."""
    try:
        return pickle.loads(parcel)
    except (ImportError, AttributeError) as error:
        raise ModelError(
            f"A worker cannot import what the model or the loss refers to ({error}). Install the same packages "
            "and modules there, or define the function in the script or notebook itself."
        ) from error


def unpacked_once(parcel: bytes) -> Callable[..., Any]:
    """The same, remembered until another comes, since a worker is sent one function many times."""
    key = hashlib.sha256(parcel).digest()
    if (function := _last_unpacked.get(key)) is None:
        _last_unpacked.clear()
        function = _last_unpacked[key] = unpacked(parcel)
    return function


def _traced_again(
    function: Callable[..., Any], examples: tuple[Any, ...], outline: list[str], constants: list[str]
) -> Trace:
    """The trace, taking its constants in the sender's order, since they travel apart from it."""
    frozen = freeze(function, *examples)
    own, jaxpr = list(map(fingerprint, frozen.constants)), frozen.trace.jaxpr
    if frozen.trace.outline() != outline or sorted(own) != sorted(constants):
        raise ModelError(
            "On a worker, the model or the loss computes something other than it does here. It may read a "
            "setting that was changed after its module was imported, or the worker may have other versions "
            "of JAX or NumPyro. Pass such settings in the data, or use a ThreadPoolExecutor."
        )
    order = np.argsort(own, kind="stable")[np.argsort(np.argsort(constants, kind="stable"))]
    inputs = [*(jaxpr.invars[each] for each in order), *jaxpr.invars[len(own) :]]
    return Trace(jaxpr.replace(invars=inputs), frozen.trace.structure)
