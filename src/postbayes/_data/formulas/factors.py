"""Categorical values, and how the levels of new rows are matched to the fitted ones.

Levels are text. A number is written in one way only, so 308, 308.0 and "308" are the same level.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.formulas import limits
from postbayes._data.tables.columns import label_of
from postbayes._errors import DataError, listing, suggestion


@dataclass(frozen=True)
class Factor:
    """One level for each row, as a position in `levels`."""

    codes: np.ndarray
    levels: tuple[str, ...]

    @classmethod
    def of(cls, values: Any, name: str) -> "Factor":
        """The distinct values of an array or a Categorical as levels, in their own order."""
        if isinstance(values, pd.Categorical):
            codes, distinct = values.codes, values.categories
        elif values.dtype == bool:
            codes, distinct = values.astype(np.int8), np.array([False, True])
        else:
            codes, distinct = pd.factorize(values, sort=True)
        _check_count(len(distinct), name)
        return cls(codes, tuple(map(label_of, distinct.tolist())))

    def present(self) -> tuple[str, ...]:
        """The levels that some row has."""
        counts = np.bincount(self.codes, minlength=len(self.levels))
        return tuple(self.levels[index] for index in np.flatnonzero(counts).tolist())

    def recoded(self, levels: tuple[str, ...]) -> "Factor":
        """The same values among other levels, which must include all that are present."""
        if levels == self.levels:
            return self
        position = {level: index for index, level in enumerate(levels)}
        lookup = np.array([position.get(level, -1) for level in self.levels], dtype=np.int32)
        return Factor(lookup[self.codes], levels)

    def among(self, levels: Sequence[str]) -> np.ndarray:
        """Whether each row has one of these levels."""
        chosen = set(levels)
        return np.array([level in chosen for level in self.levels], dtype=bool)[self.codes]

    def unseen(self, known: Sequence[str]) -> tuple[str, ...]:
        """The levels that some row has and that are not known."""
        seen = set(known)
        return tuple(level for level in self.present() if level not in seen)

    def categorical(self) -> pd.Categorical:
        """The same values in pandas' form."""
        return pd.Categorical.from_codes(self.codes, categories=pd.Index(self.levels), validate=False)


def cross(factors: Sequence[Factor], name: str) -> Factor:
    """One factor with a level `a:b` for each combination that occurs."""
    if len(factors) == 1:
        return factors[0]
    codes = np.zeros(len(factors[0].codes), dtype=np.int64)
    for factor in factors:
        codes, distinct = pd.factorize(codes * len(factor.levels) + factor.codes, sort=True)
        _check_count(len(distinct), name)
    _, first_rows = np.unique(codes, return_index=True)
    parts = []
    for factor in factors:
        # Quotes keep ("a:b", "c") apart from ("a", "b:c").
        quoted = [
            json.dumps(each, ensure_ascii=False) if ":" in each or '"' in each else each
            for each in factor.levels
        ]
        parts.append([quoted[code] for code in factor.codes[first_rows].tolist()])
    return Factor(codes, tuple(map(":".join, zip(*parts, strict=True))))


def varying_levels(factor: Factor, name: str) -> tuple[str, ...]:
    """The levels that some row has, of which a predictor needs two."""
    present = factor.present()
    if len(present) < 2:
        raise DataError(
            f'"{name}" is {listing(present)} in every row, so it has no effect to estimate. '
            "Leave it out of the formula."
        )
    return present


def arrange(factor: Factor, name: str, *, levels: Sequence[Any] | None = None, ref: Any = None) -> Factor:
    """Put the levels in the order that `levels=` and `ref=` ask for."""
    if levels is not None:
        order = tuple(dict.fromkeys(map(label_of, levels)))
        if unlisted := factor.unseen(order):
            raise DataError(f'In "{name}", the rows also have {listing(unlisted)}. Add that to the levels.')
        factor = factor.recoded(order)
    if ref is not None:
        # R calls the levels of a boolean "TRUE" and "FALSE".
        first = ref.title() if ref in ("TRUE", "FALSE") and ref not in factor.levels else label_of(ref)
        check_present([first], factor, name)
        factor = factor.recoded((first, *(level for level in factor.levels if level != first)))
    return factor


def check_not_a_position(ref: Any, factor: Factor, name: str) -> None:
    """Refuse a number that R's `relevel` would read as the position of another level."""
    present = factor.present()
    if (
        isinstance(ref, float)
        and ref in range(1, len(present) + 1)
        and present[int(ref) - 1] != label_of(ref)
    ):
        raise DataError(
            f'In "{name}", {label_of(ref)} could be a level or a position. Put the level in quotes, as in '
            f'ref="{present[int(ref) - 1]}".'
        )


def check_present(levels: Sequence[str], factor: Factor, name: str) -> None:
    """Refuse levels that a formula names and no row has."""
    present = dict.fromkeys(factor.present())
    for level in levels:
        if level not in present:
            raise DataError(
                f'In "{name}", no row has the level "{level}". {suggestion(level[:200], present)}'
            )


def check_new_groups(new: Sequence[str], known: Sequence[str], name: str, *, kind_changed: bool) -> None:
    """Refuse unseen groups that look like fitted ones in another spelling or another kind of column."""
    by_meaning = {_meaning(level): level for level in known}
    kinds = set(map(type, by_meaning))
    for level in new:
        if _meaning(level) in by_meaning:
            raise DataError(
                f'"{name}" has the new group "{level}", which looks like the fitted group '
                f'"{by_meaning[_meaning(level)]}". Write it as in the fitted rows, or give it another name.'
            )
        if kind_changed and type(_meaning(level)) not in kinds:
            raise DataError(
                f'"{name}" has "{level}", which is not of the same kind as the fitted groups, '
                f"{listing(known, 4)}. Give the column the same type as in the fitted rows."
            )


def _meaning(level: str) -> str | float:
    """What is left of a level when a change of column type may have respelt it."""
    text = level.strip().removesuffix(" 00:00:00")
    text = {"true": "1", "false": "0"}.get(text.lower(), text)
    try:
        number = float(text)
    except ValueError:
        return text
    return number if math.isfinite(number) and abs(number) < 2**53 else text


def _check_count(count: int, name: str) -> None:
    if count > limits.GROUP_LEVELS:
        raise DataError(
            f'"{name}" has {count:,} distinct values, and the limit is {limits.GROUP_LEVELS:,} even for a '
            "group term. Use it as a number, merge its levels or leave it out."
        )
