"""The pieces of a fitted formula as plain data, and the checks that they pass on reading.

Files keep the saved layout for ever, so a change to one of these entries needs a new version:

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
    absorbed      only if there are any: [{"factor": text, "levels": [...], "tags": [...]}, ...]
    references    only if there are any: the columns that are left out since the absorbed factors span them
    intercept     only if it is false although the formula has one, since a baseline hazard takes its place
    parts         only if there are any: {parameter: the text of its formula}
"""

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from postbayes._data.formulas.evaluation import FormulaState
from postbayes._data.formulas.matrices import AbsorbedTerm, GroupTerm
from postbayes._data.formulas.transforms import State
from postbayes._errors import ModelError

VERSION = 1

Expected = TypeVar("Expected")


def check_version(stored: object) -> None:
    version = expect(expect(stored, dict)["version"], int)
    if version != VERSION:
        raise ModelError(f"its layout is version {version}, and this reads {VERSION}. Upgrade postbayes.")


def state_from_json(stored: dict[str, Any]) -> FormulaState:
    def entries(key: str) -> Iterable[tuple[str, object]]:
        return expect(stored[key], dict).items()

    return FormulaState(
        kinds={name: expect(kind, str) for name, kind in entries("columns")},
        levels={variable: _expect_levels(levels) for variable, levels in entries("levels")},
        group_levels={variable: _expect_levels(levels) for variable, levels in entries("group_levels")},
        states={call: _expect_numbers(state) for call, state in entries("states")},
        empty_cells={
            crossing: tuple(expect(position, int) for position in expect(positions, list))
            for crossing, positions in expect(stored.get("empty_cells", {}), dict).items()
        },
    )


def group_to_json(group: GroupTerm) -> dict[str, object]:
    return {
        "factor": group.factor,
        "names": list(group.names),
        "levels": list(group.levels),
        "correlated": group.correlated,
    }


def group_from_json(stored: dict[str, object]) -> GroupTerm:
    return GroupTerm(
        factor=expect(stored["factor"], str),
        names=expect_names(stored["names"]),
        levels=_expect_levels(stored["levels"]),
        correlated=expect(stored["correlated"], bool),
    )


def absorbed_from_json(stored: dict[str, object]) -> AbsorbedTerm:
    tags = tuple(expect(tag, int) for tag in expect(stored["tags"], list))
    return AbsorbedTerm(expect(stored["factor"], str), _expect_levels(stored["levels"]), tags)


def expect(value: object, expected: type[Expected]) -> Expected:
    """Check the type of a stored value."""
    if not isinstance(value, expected):
        raise TypeError(f"expected {expected.__name__}, found {type(value).__name__}")
    return value


def expect_names(value: object) -> tuple[str, ...]:
    names = tuple(expect(name, str) for name in expect(value, list))
    if len(set(names)) < len(names):
        raise ValueError("a name is listed twice")
    return names


def _expect_levels(value: object) -> tuple[str, ...]:
    if not value:
        raise ValueError("a factor has no levels")
    return expect_names(value)


def _expect_numbers(value: object) -> State:
    arrays = {name: np.array(numbers) for name, numbers in expect(value, dict).items()}
    if not all(array.dtype.kind in "if" and np.isfinite(array).all() for array in arrays.values()):
        raise ValueError("a learnt value is not a finite number")
    return {name: array.astype(float).tolist() for name, array in arrays.items()}
