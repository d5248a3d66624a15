"""Formulas for the family's own parameters, such as `sigma ~ g`: checking them, and standardising their columns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from postbayes._data.formulas import FittedFormula, Known
from postbayes._errors import ModelError, listing
from postbayes._models.problem import Anchors
from postbayes._models.regression.design_matrix import Columns, standard_matrix, standardise
from postbayes._models.regression.families.base import Family

_ANCHORED = ("centre", "scale", "inflation")


def check_parts(parts: object, family: Family) -> None:
    """Refuse anything but formulas for parameters that the family has."""
    if not isinstance(parts, Mapping) or not all(isinstance(text, str) for text in parts.values()):
        raise ModelError(
            f'parts must be a dict from parameters to formulas, as in {{"sigma": "~ g"}}, not {parts!r}.'
        )
    for name in parts:
        if name not in family.parts:
            others = f"It takes one for {listing(family.parts)}." if family.parts else "It takes none."
            raise ModelError(f'parts: family "{family.name}" has no formula for "{name}". {others}')


def standardise_parts(
    design: FittedFormula, known: Known, frequency: np.ndarray, anchors: Anchors | None
) -> dict[str, Columns]:
    """Each part's columns, centred and scaled by the rows or else as the anchors say."""
    by_part = {}
    for name, matrix in (known.parts or {}).items():
        intercept = design.part_has_intercept(name)
        raw = matrix[int(intercept) :].T
        columns = standardise(raw, intercept, frequency)
        if anchors is not None:
            columns = replace(
                columns, **{field: np.asarray(anchors["parts"][name][field]) for field in _ANCHORED}
            )
            columns = replace(columns, x=standard_matrix(raw, columns.centre, columns.scale, None))
        by_part[name] = columns
    return by_part


def anchors_of(by_part: Mapping[str, Columns]) -> dict[str, Any]:
    """The anchors that `standardise_parts` reads."""
    if not by_part:
        return {}
    return {
        "parts": {
            name: {field: getattr(part, field) for field in _ANCHORED} for name, part in by_part.items()
        }
    }
