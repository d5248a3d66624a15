"""Check the settings that users pass, and show them again as text.

A check returns the setting in a plain form, or raises `ModelError`. `owner` is the function or class that was given
the setting, and opens the message. It may be empty.
"""

import dataclasses
import itertools
import math
import numbers
import secrets
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from postbayes._errors import ModelError, listing, suggestion


def number(
    owner: str, name: str, value: Any, low: float, high: float = math.inf, *, closed: bool = False
) -> float:
    """A float strictly between two bounds, or equal to the lower one if that is `closed`."""
    is_scalar = issubclass(type(value), numbers.Real) or getattr(value, "shape", None) == ()
    if is_scalar and not isinstance(value, bool) and (low < value < high or (closed and value == low)):
        return float(value)
    wanted = f"a number of {low:g} or more" if closed else f"a number above {low:g}"
    if high < math.inf:
        wanted += f" and below {high:g}"
    raise _invalid(owner, name, wanted, value)


def is_whole_number(value: Any, least: int) -> bool:
    """Whether a value is an integer of at least this size. True and False do not count."""
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= least)


def whole_number(owner: str, name: str, value: Any, least: int) -> int:
    """A setting that counts something."""
    if not is_whole_number(value, least):
        raise _invalid(owner, name, f"a whole number of {least} or more", value)
    return int(value)


def flag(owner: str, name: str, value: Any) -> bool:
    """A setting that is on or off. Anything else is refused, since "no" would count as on."""
    if not isinstance(value, bool | np.bool_):
        raise _invalid(owner, name, "True or False", value)
    return bool(value)


def choice(noun: str, value: Any, known: Collection[str]) -> str:
    """One of the known names of a family, an engine or the like. A near miss gets a suggestion."""
    if not isinstance(value, str) or value not in known:
        raise ModelError(f'There is no {noun} "{value}". {suggestion(value, known)}')
    return value


def checked_seed(seed: Any) -> int:
    """A seed as a plain whole number that fits in 64 bits."""
    if not is_whole_number(seed, 0) or seed >= 2**63:
        raise _invalid("", "seed", "a whole number of 0 or more", seed)
    return int(seed)


def seed_or_new(seed: Any) -> int:
    """The user's seed or, for None, a fresh one that is short enough to type."""
    return secrets.randbelow(2**31) if seed is None else checked_seed(seed)


def _invalid(owner: str, name: str, wanted: str, value: Any) -> ModelError:
    subject = f"{owner}: {name}" if owner else name
    return ModelError(f"{subject} must be {wanted}, not {value!r}.")


def refuse_overrides(cls: type, methods: Sequence[str], base: str) -> None:
    """Refuse a user's subclass of a built-in class that redefines methods which a fit would not call."""
    users_classes = itertools.takewhile(
        lambda owner: not owner.__module__.startswith("postbayes."), cls.__mro__
    )
    names = [name for owner in users_classes for name in methods if name in vars(owner)]
    if names:
        raise ModelError(
            f"{cls.__name__} redefines {listing(names)}, which the built-in class that it extends does not go "
            f"through, so the change would be ignored. Subclass {base} instead."
        )


def call_text(settings: Any, **usual: bool) -> str:
    """The call that makes an object of settings, such as `Beta(power=0.25)`, without those that are None or `usual`."""
    shown = []
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if value is not None and value is not usual.get(field.name) and not field.name.startswith("_"):
            shown.append(f"{field.name}={value.tolist() if isinstance(value, np.ndarray) else value!r}")
    return f"{type(settings).__name__}({', '.join(shown)})"
