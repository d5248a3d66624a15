"""What Cox's model asks of a formula and of its columns, in which anything constant within a stratum cancels."""

from dataclasses import replace

import numpy as np

from postbayes._data import scales
from postbayes._data.formulas import FittedFormula, Formula, Matrices
from postbayes._errors import DataError, ModelError, listing
from postbayes._models.regression import design_matrix
from postbayes._models.regression.design_matrix import Columns, Roles

WITHOUT_FRAILTY = (
    'In place of (1|g), pass cluster="g" to fit, which allows for alike rows, or write strata(g), which compares rows '
    "only within their groups."
)


def check_formula(formula: Formula) -> None:
    """Refuse the terms that the model cannot take."""
    if formula.has_fixed_effects:
        raise ModelError(
            'Family "cox" takes no fixed effects after a bar. Write x + strata(g), which gives each level a baseline '
            "hazard of its own."
        )
    if formula.has_groups and formula.has_smooths:
        raise ModelError(f'Family "cox" takes no s() beside group terms. Write ns(x, 4). {WITHOUT_FRAILTY}')


def without_intercept(design: FittedFormula) -> FittedFormula:
    """A formula as it was learnt, with the baseline hazard in its intercept's place."""
    if not design.intercept:
        raise ModelError(
            f'The baseline hazard takes the place of the intercept, so "{design.formula}" cannot leave it out. Remove '
            'its "0 +" or "- 1". The results will show no intercept.'
        )
    if not design.names:
        raise ModelError(f'Family "cox" needs a predictor, and "{design.formula}" has none.')
    return design.without_intercept()


def within_strata(built: Matrices, names: tuple[str, ...], frequency: np.ndarray) -> Matrices:
    """The matrices with each predictor less its mean in the stratum. That changes no coefficient."""
    codes = np.zeros(frequency.size, dtype=int) if built.strata is None else built.strata.codes
    counts, within = np.maximum(np.bincount(codes, frequency), 1), np.empty(built.x.shape[::-1])
    for column, values in zip(within, built.x.T, strict=True):
        column[:] = values - (np.bincount(codes, frequency * values) / counts)[codes]
    is_constant = np.abs(within).max(axis=1) <= 1e-13 * np.abs(built.x).max(axis=0)
    if is_constant.any():
        raise DataError(
            f"{listing(np.array(names)[is_constant])} does not vary within any stratum, so the baseline hazards "
            "leave it no effect to estimate. Keep either the predictor or the strata()."
        )
    return replace(built, x=within.T)


def standardise(within: np.ndarray, raw: np.ndarray, frequency: np.ndarray, roles: Roles | None) -> Columns:
    """Scale the columns that `within_strata` gave, by the robust scales of the `raw` ones unless those are wider."""
    sample = raw[scales.representatives(frequency, design_matrix.PLACING_ROWS)]
    scale = design_matrix.centres_and_scales(sample, raw, True, frequency)[1][1:]
    scale = np.minimum(scale, np.abs(within).max(axis=0))
    return design_matrix.standardise_by(within, np.zeros(scale.size), scale, frequency, roles)
