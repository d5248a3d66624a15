"""The few numbers that a regression's default priors, unit and coordinates take from its rows.

Binding again with them gives the same priors and coordinates, even if the rough fit would now come out
differently. Saved fits hold them under their fields' names, so a field with a new meaning needs a new name.
"""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from postbayes._errors import DataError
from postbayes._models.regression.sketch import Columns, Sketch

_NOT_HELD = ("x", "collinear", "others", "groups")


def taken_from(columns: Columns, rough: Sketch) -> dict[str, Any]:
    """The anchors, as floats and arrays by name."""
    return {
        "columns": _taken(columns),
        "sketch": _taken(rough),
        "groups": [_taken(each) for each in rough.groups],
    }


def for_more_rows(anchors: Mapping[str, Any]) -> dict[str, Any]:
    """Only the anchors that set the priors, the unit and the formula's state. Starts are found anew."""
    return {
        **anchors,
        "sketch": {name: anchors["sketch"][name] for name in ("level", "reach", "sigma", "residual_scale")},
        "groups": [{name: each[name] for name in ("sd", "column_scale")} for each in anchors["groups"]],
    }


def columns_at(anchors: Mapping[str, Any] | None, columns: Columns) -> Columns:
    """The columns, standardised as the anchors say. These may know from more rows which are collinear."""
    if anchors is None:
        return columns
    held = _held(anchors["columns"], columns)
    x = columns.x * (columns.scale / held.scale) + (columns.centre - held.centre) / held.scale
    return replace(held, x=x, collinear=anchors.get("collinear", columns.collinear))


def sketch_at(anchors: Mapping[str, Any] | None, rough: Sketch) -> Sketch:
    """The rough fit that the anchors came from."""
    if anchors is None:
        return rough
    groups = [_held(*pair) for pair in zip(anchors["groups"], rough.groups, strict=True)]
    return replace(_held(anchors["sketch"], rough), groups=tuple(groups))


def _taken(part: Any) -> dict[str, Any]:
    return {each.name: getattr(part, each.name) for each in fields(part) if each.name not in _NOT_HELD}


def _held(anchors: Mapping[str, Any], fresh: Any) -> Any:
    shared = {name: anchors[name] for name in _taken(fresh) if name in anchors}
    if any(np.shape(each) != np.shape(getattr(fresh, name)) for name, each in shared.items()):
        raise DataError("These rows give other coefficients or levels than the fitted ones.")
    return replace(fresh, **shared)
