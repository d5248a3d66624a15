"""Models, updates, losses and priors as tags and numbers. Reading builds only classes of postbayes and NumPyro."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from postbayes._results.storage import tags


def written(setting: Any) -> dict[str, Any] | None:
    """A setting's stored form, or None if reading would not give it back, as with a user's function."""
    try:
        stored = _write(setting)
        return stored if _has_same_priors(_read(stored), setting) else None
    except Exception:  # Constructors that we do not know can fail in any way.
        return None


def restored(stored: dict[str, Any] | None) -> Any:
    """The setting, or None if it was not stored or this installation cannot build it."""
    try:
        return _read(stored)
    except Exception:  # The fit must still open. What needs the setting asks for it.
        return None


def namespace(kind: str) -> str:
    """How a script refers to the module of this kind of setting."""
    if kind == "distribution":
        return "dist"
    module = tags.SETTINGS[kind].namespace
    return "pb" if module is None else f"pb.{module}"


def _write(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return np.array(value) if value.ndim else value.item()
    if isinstance(value, Mapping):
        return {"items": {key: _write(item) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return type(value)(map(_write, value))
    kind, tag = tags.setting_tag(type(value))
    arguments = {name: _write(argument) for name, argument in _arguments(value).items()}
    return {"kind": kind, "name": tag, "arguments": arguments}


def _read(stored: Any) -> Any:
    if isinstance(stored, list | tuple):
        return type(stored)(map(_read, stored))
    if not isinstance(stored, dict):
        return stored
    if "items" in stored:
        return {key: _read(item) for key, item in stored["items"].items()}
    cls = tags.setting_class(stored["kind"], stored["name"])
    return cls(**{name: _read(argument) for name, argument in stored["arguments"].items()})


def _arguments(value: Any) -> dict[str, Any]:
    """The constructor's arguments, which these classes keep as attributes of the same names."""
    names = list(inspect.signature(type(value).__init__).parameters)[1:]
    return {name: getattr(value, name) for name in names if name != "validate_args"}


def _has_same_priors(first: Any, second: Any) -> bool:
    """Whether the distributions in two settings agree. NumPyro's need not keep their arguments as they got them."""
    if isinstance(first, dist.Distribution):
        pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
        return all(np.allclose(np.asarray(one), np.asarray(other), rtol=1e-6, atol=0) for one, other in pairs)
    if isinstance(first, Mapping):
        return all(_has_same_priors(item, second[key]) for key, item in first.items())
    return not dataclasses.is_dataclass(first) or _has_same_priors(_arguments(first), _arguments(second))
