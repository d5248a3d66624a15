"""Updates, losses and priors as names and numbers. Reading builds only classes of postbayes and NumPyro."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from postbayes._models.regression.specification import NormalInverseGamma, Regression
from postbayes._models.specification import Specification
from postbayes._names import public
from postbayes._updates.base import Update

_NAMESPACES = {
    "loss": "losses",
    "rate": "rates",
    "divergence": "divergences",
    "predictive": "predictives",
}
"""The kinds of setting whose classes lie in a namespace. Other kinds are top-level names, or NumPyro's."""

_BASES = {
    "update": Update,
    "regression": Regression,
    "conjugate": NormalInverseGamma,
    "model": Specification,
    "distribution": dist.Distribution,
}


def written(setting: Any) -> dict[str, Any] | None:
    """A setting's stored form, or None if reading would not give it back, as with a user's function."""
    try:
        stored = _write(setting)
        return stored if _is_same(_read(stored), setting) else None
    except Exception:  # Constructors that we do not know can fail in any way.
        return None


def restored(stored: dict[str, Any] | None) -> Any:
    """The setting, or None if it was not stored or this installation cannot build it."""
    try:
        return _read(stored)
    except Exception:  # The fit must still open. What needs the setting asks for it.
        return None


def _write(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return np.array(value) if value.ndim else value.item()
    if isinstance(value, Mapping):
        return {"items": {key: _write(each) for key, each in value.items()}}
    if isinstance(value, list | tuple):
        return type(value)(map(_write, value))
    name, kind = type(value).__name__, _kind(type(value))
    if class_named(kind, name) is not type(value):
        raise TypeError(f"{name} is the user's own class")
    return {
        "kind": kind,
        "name": name,
        "arguments": {key: _write(each) for key, each in _arguments(value).items()},
    }


def _read(stored: Any) -> Any:
    if isinstance(stored, list | tuple):
        return type(stored)(map(_read, stored))
    if not isinstance(stored, dict):
        return stored
    if "items" in stored:
        return {key: _read(each) for key, each in stored["items"].items()}
    cls = class_named(stored["kind"], stored["name"])
    return cls(**{key: _read(each) for key, each in stored["arguments"].items()})


def class_named(kind: str, name: str) -> type:
    """The class that a stored setting names, provided that it is of that kind."""
    if kind in _NAMESPACES:
        found = getattr(public(_NAMESPACES[kind]), name)
    else:
        found = getattr(dist, name) if kind == "distribution" else public(name)
    if _kind(found) != kind:
        raise TypeError(name)
    return found


def namespace(kind: str) -> str:
    """How a script refers to the module of this kind of setting."""
    return "dist" if kind == "distribution" else ".".join(["pb", *filter(None, [_NAMESPACES.get(kind)])])


def _kind(cls: type) -> str:
    for kind, package in _NAMESPACES.items():
        if getattr(public(package), cls.__name__, None) is cls:
            return kind
    return next(kind for kind, base in _BASES.items() if issubclass(cls, base))


def _arguments(value: Any) -> dict[str, Any]:
    """The constructor's arguments, which these classes keep as attributes of the same names."""
    names = list(inspect.signature(type(value).__init__).parameters)[1:]
    return {name: getattr(value, name) for name in names if name != "validate_args"}


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Regression) and isinstance(first.priors, Mapping):
        return all(_is_same(each, second.priors[name]) for name, each in first.priors.items())
    if not isinstance(first, dist.Distribution):
        return True
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(np.allclose(np.asarray(one), np.asarray(other), rtol=1e-6, atol=0) for one, other in pairs)
