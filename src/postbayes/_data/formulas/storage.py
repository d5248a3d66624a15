"""The layout in which a design is saved. Files keep it for ever, so a change to an entry needs a new version.

version       1
formula       the text, which is parsed and checked again on reading
dot           the columns that "." stands for
columns       {name: "number", "boolean" or "category"}, for each column that is read
levels        {variable: [level, ...]}, the reference first; a bare column is written in backticks
group_levels  the same, for each variable to the right of a bar
states        {call: {name: number, or nested lists of them}}, as in {"scale(x)": {"center": 3, ...}}
empty_cells   only if there are any: {"a:b": [position among all the cells, with b changing fastest, ...]}
coefficients  the names of the matrix's columns, which reading must arrive at again
groups        [{"factor": text, "names": [...], "levels": [...], "correlated": true or false}, ...]
"""

import copy
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from postbayes._data.formulas.evaluation import Memory
from postbayes._data.formulas.groups import GroupTerm
from postbayes._errors import ModelError

VERSION = 1
_DTYPES = {"number": float, "boolean": bool, "category": "category"}
T = TypeVar("T")


def write(
    formula: str, dot: tuple[str, ...], memory: Memory, names: tuple[str, ...], groups: tuple[GroupTerm, ...]
) -> dict[str, Any]:
    """The parts of a design in the stored layout."""
    empty_cells = {crossing: list(positions) for crossing, positions in memory.empty_cells.items()}
    return {
        "version": VERSION,
        "formula": formula,
        "dot": list(dot),
        "columns": dict(memory.kinds),
        "levels": {variable: list(levels) for variable, levels in memory.levels.items()},
        "group_levels": {variable: list(levels) for variable, levels in memory.group_levels.items()},
        "states": copy.deepcopy(memory.states),
        **({"empty_cells": empty_cells} if empty_cells else {}),
        "coefficients": list(names),
        "groups": [
            {
                "factor": group.factor,
                "names": list(group.names),
                "levels": list(group.levels),
                "correlated": group.correlated,
            }
            for group in groups
        ],
    }


def read(stored: Any) -> tuple[str, tuple[str, ...], Memory, tuple[str, ...], tuple[GroupTerm, ...]]:
    """The arguments of `write` again, with every type checked."""
    version = _typed(_typed(stored, dict)["version"], int)
    if version != VERSION:
        raise ModelError(f"its layout is version {version}, and this reads {VERSION}. Upgrade postbayes.")
    memory = Memory(
        kinds={name: _typed(kind, str) for name, kind in _typed(stored["columns"], dict).items()},
        levels={name: _levels(levels) for name, levels in _typed(stored["levels"], dict).items()},
        group_levels={name: _levels(levels) for name, levels in _typed(stored["group_levels"], dict).items()},
        states={call: _state(state) for call, state in _typed(stored["states"], dict).items()},
        empty_cells={
            crossing: tuple(_typed(each, int) for each in _typed(positions, list))
            for crossing, positions in _typed(stored.get("empty_cells", {}), dict).items()
        },
    )
    groups = tuple(
        GroupTerm(
            _typed(group["factor"], str),
            _texts(group["names"]),
            _levels(group["levels"]),
            _typed(group["correlated"], bool),
        )
        for group in _typed(stored["groups"], list)
    )
    return (
        _typed(stored["formula"], str),
        _texts(stored["dot"]),
        memory,
        _texts(stored["coefficients"]),
        groups,
    )


def empty_table(memory: Memory) -> pd.DataFrame:
    """A table with the fitted columns and no rows."""
    return pd.DataFrame({name: pd.Series([], dtype=_DTYPES[kind]) for name, kind in memory.kinds.items()})


def _typed(value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _texts(value: Any) -> tuple[str, ...]:
    texts = tuple(_typed(each, str) for each in _typed(value, list))
    if len(set(texts)) < len(texts):
        raise ValueError("a name is listed twice")
    return texts


def _levels(value: Any) -> tuple[str, ...]:
    if not value:
        raise ValueError("a factor has no levels")
    return _texts(value)


def _state(value: Any) -> dict[str, Any]:
    arrays = {name: np.array(numbers) for name, numbers in _typed(value, dict).items()}
    if not all(each.dtype.kind in "if" and np.isfinite(each).all() for each in arrays.values()):
        raise ValueError("a learnt value is not a finite number")
    return {name: each.astype(float).tolist() for name, each in arrays.items()}
