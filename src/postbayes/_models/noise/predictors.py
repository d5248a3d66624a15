"""The predictors on which the spread of the noise may depend, under names that hold from fit to prediction."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

_LAST_BRACKET = re.compile(r"\[[^\]]*\]$")
_MOST_COLUMNS = 200
_WIDEST_TERM = 8


def of_design(names: Sequence[str], x: np.ndarray, groups: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A formula's columns, the level of each factor that its dummies code, and each group term's level."""
    terms: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        terms.setdefault(_LAST_BRACKET.sub("", name), []).append(position)
    narrow = [
        position for positions in terms.values() if len(positions) <= _WIDEST_TERM for position in positions
    ]
    found = {names[position]: x[:, position].astype(float) for position in narrow[:_MOST_COLUMNS]}
    for term, positions in terms.items():
        if len(positions) > 1:
            is_level = x[:, positions] == 1
            found[f"level of {term}"] = np.where(is_level.any(axis=1), is_level.argmax(axis=1), -1)
    return found | {f"group {factor}": codes.astype(int) for factor, codes in groups.items()}


def of_arrays(data: Mapping[str, Any], count: int) -> dict[str, np.ndarray]:
    """The arrays of a user's own model that have a number for each row. Integers may be codes as well."""
    found = {}
    for name, given in data.items():
        array = np.asarray(given if hasattr(given, "shape") else None)
        if array.dtype.kind not in "biuf" or array.ndim not in (1, 2) or len(array) != count:
            continue
        if array.ndim == 2:
            found |= {
                f"{name}[{j}]": array[:, j].astype(float) for j in range(min(array.shape[1], _MOST_COLUMNS))
            }
            continue
        found[name] = array.astype(float)
        if array.dtype.kind in "iu":
            found[f"level of {name}"] = array.astype(int)
    return found


def responses_among(variables: Mapping[str, np.ndarray], y: np.ndarray) -> set[str]:
    """The variables that rise or fall strictly with the response, and so are the response in some form."""
    ranks = pd.Series(y).rank().to_numpy()
    return {
        name
        for name, values in variables.items()
        if any(np.array_equal(ranks, pd.Series(sign * values).rank().to_numpy()) for sign in (1, -1))
    }
