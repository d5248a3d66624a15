"""Group terms such as `(x | g)`: what was fitted, and what a set of rows contributes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from postbayes._data.formulas import terms
from postbayes._errors import ModelError


@dataclass(frozen=True)
class GroupTerm:
    """Coefficients that vary between the levels of one factor.

    Attributes:
        factor: Its name, such as `Subject` or `a:b`.
        names: The coefficients that vary, such as `("Intercept", "Days")`.
        levels: The fitted groups; those of `a:b` read `north:1`.
        correlated: False for `(x || g)`.
    """

    factor: str
    names: tuple[str, ...]
    levels: tuple[str, ...]
    correlated: bool


@dataclass(frozen=True)
class GroupRows:
    """One group term on some rows.

    Attributes:
        codes: Each row's position in the term's levels followed by `new`.
        z: What multiplies each coefficient, one column for each of the term's names.
        new: The groups that were not fitted.
    """

    codes: np.ndarray
    z: np.ndarray
    new: tuple[str, ...] = ()


def factor_name(group: terms.Group) -> str:
    """What output calls the right of the bar."""
    return ":".join(variable.name for variable in group.factor)


def check_distinct(groups: Sequence[terms.Group]) -> None:
    """Refuse group terms that let the same term vary over the same factor twice."""
    seen = set()
    for group in groups:
        for term in [()] * group.effects.intercept + list(group.effects.terms):
            # A column called "a:b" and the interaction a:b differ, but their parameters would not.
            keys = {(frozenset(term), each) for each in (frozenset(group.factor), factor_name(group))}
            if keys & seen:
                name, factor = ":".join(each.name for each in term) or "Intercept", factor_name(group)
                raise ModelError(
                    f'Two group terms let "{name}" vary by "{factor}". Keep one: (x|g) already has an '
                    "intercept, and (0 + x|g) leaves it out."
                )
            seen |= keys
