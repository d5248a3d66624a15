"""What a fitted formula builds for some rows, and the terms that describe it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from postbayes._data.formulas.factors import Factor
from postbayes._data.formulas.known import Known


@dataclass(frozen=True)
class GroupTerm:
    """Coefficients that vary between the levels of one factor.

    Attributes:
        factor: The factor's name, such as `Subject` or `a:b`.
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
        z: The multiplier of each coefficient, with one column for each of the term's names.
        new: The groups that were not fitted.
        are_known: False if the rows lack a column of the factor. All their groups are then `new`.
    """

    codes: np.ndarray
    z: np.ndarray
    new: tuple[str, ...] = ()
    are_known: bool = True


@dataclass(frozen=True)
class AbsorbedTerm:
    """A factor whose fixed effects are absorbed.

    Attributes:
        factor: Its name, such as `state` or `a:b`.
        levels: The fitted levels.
        tags: Their `link_tags`; empty if all the levels are linked.
    """

    factor: str
    levels: tuple[str, ...]
    tags: tuple[int, ...] = ()


@dataclass(frozen=True)
class Matrices:
    """A formula's arrays for n rows.

    Attributes:
        x: The predictors, (n, p) with contiguous columns, without a column for the intercept.
        y: The response, with the table's index: floats, booleans, or a Categorical with the fitted levels.
        known: What else their distribution depends on.
        offset: The sum of the `offset()` terms.
        groups: One for each of the formula's group terms.
        factors: Each categorical or boolean predictor outside the group terms, by name.
        absorbed: For each absorbed factor, each row's position in its levels followed by those in `new_levels`.
        new_levels: For each, the levels that were not fitted.
        strata: Each row's stratum, if the formula has `strata()`. Its codes are in `known` too.
    """

    x: np.ndarray
    y: pd.Series | None
    known: Known
    offset: np.ndarray | None
    groups: tuple[GroupRows, ...]
    factors: dict[str, pd.Categorical]
    absorbed: tuple[np.ndarray, ...] = ()
    new_levels: tuple[tuple[str, ...], ...] = ()
    strata: Factor | None = None
