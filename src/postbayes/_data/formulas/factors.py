"""Categorical values, and how the levels of new rows are matched to the fitted ones.

Levels are text. A number is written in one way only, so 308, 308.0 and "308" are the same level.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from postbayes._data.formulas.functions import CallOptions, Scalar
from postbayes._data.tables.spelling import EXACT_INTEGERS, label_of
from postbayes._errors import DataError, listing, suggestion

MAX_LEVELS = 2_000
MAX_GROUP_LEVELS = 2_000_000


@dataclass(frozen=True)
class Factor:
    """A categorical variable. `codes` holds each row's position in `levels`, whose order the user may have given."""

    codes: np.ndarray
    levels: tuple[str, ...]
    is_ordered: bool = False

    @classmethod
    def of(cls, values: np.ndarray | pd.Categorical, name: str) -> "Factor":
        """Make a factor whose levels are an array's sorted values, or a Categorical's categories."""
        if isinstance(values, pd.Categorical):
            codes, distinct = values.codes, values.categories
        elif values.dtype == bool:
            codes, distinct = values.astype(np.int8), np.array([False, True])
        else:
            codes, distinct = _sorted_codes(values)
        _check_level_count(len(distinct), name)
        label = str if distinct.dtype.kind == "i" else label_of
        return cls(codes, tuple(map(label, distinct.tolist())), bool(getattr(values, "ordered", False)))

    def present(self) -> tuple[str, ...]:
        """The levels that some row has."""
        counts = np.bincount(self.codes, minlength=len(self.levels))
        return tuple(self.levels[code] for code in np.flatnonzero(counts).tolist())

    def unseen(self, known: Sequence[str]) -> tuple[str, ...]:
        """The levels that some row has and that are not among the known ones."""
        known_levels = set(known)
        return tuple(level for level in self.present() if level not in known_levels)

    def isin(self, levels: Sequence[str]) -> np.ndarray:
        """Whether each row has one of these levels."""
        chosen = set(levels)
        return np.array([level in chosen for level in self.levels], dtype=bool)[self.codes]

    def with_levels(self, levels: tuple[str, ...]) -> "Factor":
        """The same values, coded by other levels, which must include all that are present."""
        if levels == self.levels:
            return self
        code_of = {level: code for code, level in enumerate(levels)}
        new_codes = np.array([code_of.get(level, -1) for level in self.levels], dtype=np.int32)
        return Factor(new_codes[self.codes], levels)

    def to_categorical(self) -> pd.Categorical:
        return pd.Categorical.from_codes(self.codes, pd.Index(self.levels), self.is_ordered, validate=False)


def _sorted_codes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's position among the sorted distinct ones, and those. Small whole numbers need no hashing."""
    if values.size and values.min() >= 0 and values.max() <= 4 * values.size:
        whole = values.astype(np.int64)
        if np.array_equal(whole, values):
            is_present = np.bincount(whole) > 0
            return (np.cumsum(is_present) - 1)[whole], np.flatnonzero(is_present)
    codes, distinct = pd.factorize(values, sort=True)
    return codes, np.asarray(distinct)


def cross(factors: Sequence[Factor], name: str) -> Factor:
    """Join factors into one, with a level `a:b` for each combination that occurs."""
    if len(factors) == 1:
        return factors[0]
    codes = np.zeros(len(factors[0].codes), dtype=np.int64)
    for factor in factors:
        codes, distinct = pd.factorize(codes * len(factor.levels) + factor.codes, sort=True)
        _check_level_count(len(distinct), name)
    _, first_rows = np.unique(codes, return_index=True)
    labels_by_factor = []
    for factor in factors:
        labels = [_quote_if_needed(level) for level in factor.levels]
        labels_by_factor.append([labels[code] for code in factor.codes[first_rows].tolist()])
    return Factor(codes, tuple(map(":".join, zip(*labels_by_factor, strict=True))))


def _quote_if_needed(level: str) -> str:
    """Quote a level that holds a colon or a quote, to keep ("a:b", "c") distinct from ("a", "b:c")."""
    return json.dumps(level, ensure_ascii=False) if ":" in level or '"' in level else level


def varying_levels(factor: Factor, name: str) -> tuple[str, ...]:
    """The levels that some row has, of which a predictor needs two."""
    present = factor.present()
    if len(present) < 2:
        raise DataError(
            f'"{name}" is {listing(present)} in every row, so it has no effect to estimate. '
            "Leave it out of the formula."
        )
    return present


def order_levels(factor: Factor, name: str, options: CallOptions) -> Factor:
    """Put the levels in the order that `levels=` and `ref=` ask for."""
    if options.levels is not None:
        order = tuple(dict.fromkeys(map(label_of, options.levels)))
        unlisted = factor.unseen(order)
        if unlisted:
            raise DataError(f'In "{name}", the rows also have {listing(unlisted)}. Add that to the levels.')
        factor = replace(factor.with_levels(order), is_ordered=True)
    if options.ref is not None:
        reference = label_of(options.ref)
        if reference in ("TRUE", "FALSE") and reference not in factor.levels:
            reference = reference.title()  # R calls the levels of a boolean "TRUE" and "FALSE".
        check_levels_present([reference], factor, name)
        others = [level for level in factor.levels if level != reference]
        factor = factor.with_levels((reference, *others))
    return factor


def check_not_a_position(ref: Scalar | None, factor: Factor, name: str) -> None:
    """Refuse a number that R's `relevel` would read as the position of another level."""
    present = factor.present()
    if not isinstance(ref, float) or ref not in range(1, len(present) + 1):
        return
    level_at_position = present[int(ref) - 1]
    if level_at_position != label_of(ref):
        raise DataError(
            f'In "{name}", {label_of(ref)} could be a level or a position. Put the level in quotes, as in '
            f'ref="{level_at_position}".'
        )


def check_levels_present(levels: Sequence[str], factor: Factor, name: str) -> None:
    """Refuse levels that a formula names and no row has."""
    present = dict.fromkeys(factor.present())
    for level in levels:
        if level not in present:
            nearest = suggestion(level[:200], present)
            raise DataError(f'In "{name}", no row has the level "{level}". {nearest}')


def check_new_groups(new: Sequence[str], known: Sequence[str], name: str, *, kind_changed: bool) -> None:
    """Refuse unseen groups that look like fitted ones in another spelling or another kind of column."""
    known_by_value = {_underlying_value(level): level for level in known}
    known_types = set(map(type, known_by_value))
    for level in new:
        value = _underlying_value(level)
        if value in known_by_value:
            raise DataError(
                f'"{name}" has the new group "{level}", which looks like the fitted group '
                f'"{known_by_value[value]}". Write it as in the fitted rows, or give it another name.'
            )
        if kind_changed and type(value) not in known_types:
            raise DataError(
                f'"{name}" has "{level}", which is not of the same kind as the fitted groups, '
                f"{listing(known, 4)}. Give the column the same type as in the fitted rows."
            )


def _underlying_value(level: str) -> str | float:
    """A level without the differences of spelling that a change of column type can make: "007" gives 7.0."""
    text = level.strip().removesuffix(" 00:00:00")
    text = {"true": "1", "false": "0"}.get(text.lower(), text)
    try:
        number = float(text)
    except ValueError:
        return text
    return number if math.isfinite(number) and abs(number) < EXACT_INTEGERS else text


def _check_level_count(count: int, name: str) -> None:
    if count > MAX_GROUP_LEVELS:
        raise DataError(
            f'"{name}" has {count:,} distinct values, and the limit is {MAX_GROUP_LEVELS:,} even for a '
            "group term. Use it as a number, merge its levels or leave it out."
        )
