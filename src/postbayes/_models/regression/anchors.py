"""The few numbers that a regression's default priors, unit and coordinates take from its rows.

Binding again with them gives the same priors and coordinates, even if the rough fit would now come out
differently. Saved fits hold them under their fields' names, so a field with a new meaning needs a new name.
"""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from postbayes._errors import DataError
from postbayes._models.regression.conditioning import collinearity
from postbayes._models.regression.sketch import Columns, Sketch, gram, standardised

UNWIDENED = {"priors": {"scales": {}, "estimands": []}}
"""Anchors under which the default priors start from the robust scales, and may be widened."""

_NOT_HELD = ("x", "collinear", "others", "groups")


def taken_from(columns: Columns, rough: Sketch) -> dict[str, Any]:
    """The anchors, as floats and arrays by name."""
    return {
        "columns": _taken(columns),
        "sketch": _taken(rough),
        "groups": [_taken(each) for each in rough.groups],
    }


def prior_scales(anchors: Mapping[str, Any] | None) -> Mapping[str, float]:
    """The scales that the default priors had, by name."""
    return (anchors or {}).get("priors", {}).get("scales", {})


def of_priors(anchors: Mapping[str, Any] | None, scales: dict[str, float]) -> dict[str, Any]:
    """The anchor that `widening` reads. A saved fit that lacks it keeps the priors of its robust scales."""
    held = (UNWIDENED if anchors is None else anchors).get("priors")
    return {} if held is None else {"priors": {**held, "scales": scales}}


def for_more_rows(anchors: Mapping[str, Any]) -> dict[str, Any]:
    """Only the anchors that set the priors, the unit and the formula's state. Starts are found anew.

    The priors may be widened again, since the new rows may have a longer tail.
    """
    return {
        **anchors,
        "priors": {"scales": prior_scales(anchors), "estimands": []},
        "without_empty_rows": True,
        "sketch": {name: anchors["sketch"][name] for name in ("level", "reach", "sigma", "residual_scale")},
        "groups": [{name: each[name] for name in ("sd", "column_scale")} for each in anchors["groups"]],
    }


def columns_at(
    anchors: Mapping[str, Any] | None, columns: Columns, raw: np.ndarray, frequency: np.ndarray
) -> Columns:
    """The columns, standardised as the anchors say. These may know from more rows which are collinear."""
    if anchors is None:
        return columns
    held = _held(anchors["columns"], replace(columns, basis=anchors["columns"].get("basis")))
    x, collinear = standardised(raw, held.centre, held.scale, held.basis), columns.collinear
    if held.basis is not None or columns.basis is not None:
        collinear = collinearity(gram(x, frequency), held.basis)[1]
    return replace(held, x=x, collinear=anchors.get("collinear", collinear))


def sketch_at(anchors: Mapping[str, Any] | None, rough: Sketch) -> Sketch:
    """The rough fit that the anchors came from."""
    if anchors is None:
        return rough
    groups = [_held(*pair) for pair in zip(anchors["groups"], rough.groups, strict=True)]
    if "coefficients" in anchors["sketch"]:  # A saved fit that does not say so took no care of rounding.
        rough = replace(rough, is_rounded=False)
    return replace(_held(anchors["sketch"], rough), groups=tuple(groups))


def _taken(part: Any) -> dict[str, Any]:
    return {each.name: getattr(part, each.name) for each in fields(part) if each.name not in _NOT_HELD}


def _held(anchors: Mapping[str, Any], fresh: Any) -> Any:
    shared = {name: anchors[name] for name in _taken(fresh) if name in anchors}
    if any(np.shape(each) != np.shape(getattr(fresh, name)) for name, each in shared.items()):
        raise DataError("These rows give other coefficients or levels than the fitted ones.")
    return replace(fresh, **shared)
