"""Updates, losses and priors as names and numbers. Reading builds only classes of postbayes and NumPyro."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from postbayes import losses, rates
from postbayes._models.regression import specification
from postbayes._updates import gibbs
from postbayes._updates.base import Update
from postbayes.rates._base import Rate

_HOMES: dict[str, tuple[Any, type]] = {
    "update": (gibbs, Update),
    "loss": (losses, losses.Loss),
    "rate": (rates, Rate),
    "regression": (specification, specification.Regression),
    "conjugate": (specification, specification.NormalInverseGamma),
    "distribution": (dist, dist.Distribution),
}
"""For each kind of setting, the module in which its classes are looked up, and their base."""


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
    name = type(value).__name__
    kind = next(kind for kind, (_, base) in _HOMES.items() if isinstance(value, base))
    if getattr(_HOMES[kind][0], name) is not type(value):
        raise TypeError(f"{name} is the user's own class")
    return {
        "kind": kind,
        "name": name,
        "arguments": {key: _write(each) for key, each in _arguments(value).items()},
    }


def _read(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    if "items" in stored:
        return {key: _read(each) for key, each in stored["items"].items()}
    home, base = _HOMES[stored["kind"]]
    if not issubclass(cls := getattr(home, stored["name"]), base):
        raise TypeError(stored["name"])
    return cls(**{key: _read(each) for key, each in stored["arguments"].items()})


def _arguments(value: Any) -> dict[str, Any]:
    """The constructor's arguments, which these classes keep as attributes of the same names."""
    names = list(inspect.signature(type(value).__init__).parameters)[1:]
    return {name: getattr(value, name) for name in names if name != "validate_args"}


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, specification.Regression) and isinstance(first.priors, Mapping):
        return all(_is_same(each, second.priors[name]) for name, each in first.priors.items())
    if not isinstance(first, dist.Distribution):
        return True
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(np.allclose(np.asarray(one), np.asarray(other), rtol=1e-6, atol=0) for one, other in pairs)
