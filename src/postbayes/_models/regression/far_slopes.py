"""Group terms whose slopes are on columns far from 0, as in `(year|country)`.

The groups' intercepts are then their values in the year 0. Their sd is vast and their correlation with the slopes all
but −1, which no default prior allows for. So the default priors of such a term are for its effects at the columns'
means. What is reported stays in the user's own columns.
"""

from dataclasses import replace

import numpy as np

from postbayes._data.formulas import FittedFormula, GroupRows, Matrices
from postbayes._models.problem import Anchors
from postbayes._models.regression.rough_fit import RoughGroup

_FAR = 5.0
"""A column is far from 0 if its mean is so many sds."""


def find_centres(
    design: FittedFormula, built: Matrices, frequency: np.ndarray, anchors: Anchors | None
) -> list[np.ndarray]:
    """For each group term, the mean of each far column, and 0 for the others. A saved fit may have had none."""
    if anchors is not None:
        return anchors.get("group_centres") or [np.zeros(len(term.names)) for term in design.groups]
    centres = []
    for term, rows in zip(design.groups, built.groups, strict=True):
        mean = np.average(rows.z, axis=0, weights=frequency)
        sd = np.sqrt(np.average((rows.z - mean) ** 2, axis=0, weights=frequency))
        can_move = term.correlated and term.names[0] == "Intercept"
        centres.append(mean * (can_move & (np.abs(mean) > _FAR * sd) & (np.ptp(rows.z, axis=0) > 0)))
    return centres


def centred(built: Matrices, centres: list[np.ndarray]) -> Matrices:
    """The matrices with each group term's columns less their centres."""
    pairs = zip(built.groups, centres, strict=True)
    return replace(built, groups=tuple(GroupRows(rows.codes, rows.z - centre) for rows, centre in pairs))


def uncentred_quadratic(rough: RoughGroup, centre: np.ndarray) -> dict[str, np.ndarray]:
    """A rough fit's quadratic in the centred columns z, turned into that in the user's, (I + centre e₁ᵀ) z."""
    shear = np.eye(centre.size)
    shear[:, 0] += centre
    return {
        "information": np.einsum("ai,ijg,bj->abg", shear, rough.information, shear),
        "pull": shear @ rough.pull,
        "overlap": shear @ rough.overlap,
    }
