"""The few numbers that a regression's priors and coordinates take from its rows.

Binding again with these anchors gives the same priors and coordinates, even if the rough fit would now come out
differently. Saved fits hold them under their fields' names, so a field with a new meaning needs a new name.
"""

from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np

from postbayes._errors import DataError
from postbayes._models.problem import Anchors
from postbayes._models.regression.design_matrix import Columns, collinearity, gram, standard_matrix
from postbayes._models.regression.rough_fit import RoughFit, RoughGroup

UNWIDENED = {"priors": {"scales": {}, "estimands": []}}
"""Anchors under which the default priors start from the robust scales, and may be widened."""

_Anchored = TypeVar("_Anchored", Columns, RoughFit, RoughGroup)


def anchors_of(columns: Columns, rough: RoughFit) -> dict[str, Any]:
    """The anchors, as floats and arrays by name."""
    groups = [_anchored_fields(group) for group in rough.groups]
    return {"columns": _anchored_fields(columns), "sketch": _anchored_fields(rough), "groups": groups}


def anchors_for_more_rows(anchors: Anchors) -> dict[str, Any]:
    """Only the anchors that set the priors, the unit and the formula's state. Starts are found anew.

    The priors may be widened again, since the new rows may have a longer tail.
    """
    return {
        **{name: held for name, held in anchors.items() if name != "smoothness"},
        "priors": {"scales": anchors.get("priors", {}).get("scales", {}), "estimands": []},
        "without_empty_rows": True,
        "sketch": {name: anchors["sketch"][name] for name in ("level", "reach", "sigma", "residual_scale")},
        "groups": [{name: group[name] for name in ("sd", "column_scale")} for group in anchors["groups"]],
    }


def anchored_columns(anchors: Anchors, columns: Columns, raw: np.ndarray, frequency: np.ndarray) -> Columns:
    """The columns, standardised as the anchors say. Those may know from more rows which are collinear."""
    held = _with_anchors(replace(columns, basis=anchors["columns"].get("basis")), anchors["columns"])
    x, collinear = standard_matrix(raw, held.centre, held.scale, held.basis), columns.collinear
    if held.basis is not None or columns.basis is not None:
        collinear = collinearity(gram(x, frequency), held.basis)[1]
    return replace(held, x=x, collinear=anchors.get("collinear", collinear))


def anchored_fit(anchors: Anchors, rough: RoughFit) -> RoughFit:
    """The rough fit that the anchors came from."""
    groups = [_with_anchors(*pair) for pair in zip(rough.groups, anchors["groups"], strict=True)]
    if "coefficients" in anchors["sketch"]:  # A saved fit that does not say so took no care of rounding.
        rough = replace(rough, is_rounded=False)
    return replace(_with_anchors(rough, anchors["sketch"]), groups=tuple(groups))


def _anchored_fields(part: Columns | RoughFit | RoughGroup) -> dict[str, Any]:
    names = [field.name for field in fields(part) if field.name not in ("x", "collinear", "others", "groups")]
    anchored = {name: getattr(part, name) for name in names}
    return {name: value for name, value in anchored.items() if name != "offsets" or value is not None}


def _with_anchors(part: _Anchored, anchors: Anchors) -> _Anchored:
    held = {name: anchors[name] for name in _anchored_fields(part) if name in anchors}
    if any(np.shape(value) != np.shape(getattr(part, name)) for name, value in held.items()):
        raise DataError("These rows give other coefficients or levels than the fitted ones.")
    return replace(part, **held)
