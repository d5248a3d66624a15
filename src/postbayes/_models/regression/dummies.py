"""Draws of the intercept and the dummies of factors that a calibrated fit has absorbed unasked.

They are derived from the effects. An effect is a weighted mean of its level's rows, so it has the sandwich variance of
such a mean, by HC2 or CR2. A contrast of two is as wide as Student's 95% interval on Welch's degrees of freedom.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse
from scipy.special import ndtri, stdtrit

from postbayes._data.absorbed.demeaning import Demeaning
from postbayes._data.formulas import FittedFormula
from postbayes._data.formulas.factors import MAX_LEVELS
from postbayes._data.units import Units
from postbayes._engines.runtime.record import Record
from postbayes._models.compiled import Blocks
from postbayes._models.regression.families.links import LINKS
from postbayes._models.regression.fitted_effects import FittedEffects
from postbayes._models.regression.profile import Profile


def has_dummies(design: FittedFormula) -> bool:
    """Whether the user wrote the absorbed factors as predictors, and their levels are few enough to have draws."""
    return design.is_absorbed_by_default and all(len(term.levels) <= MAX_LEVELS for term in design.absorbed)


def _names(design: FittedFormula) -> list[str]:
    """The names of the intercept, and of each contrast with a first level."""
    return [
        "Intercept",
        *(f"{term.factor}[T.{level}]" for term in design.absorbed for level in term.levels[1:]),
    ]


def _coding(design: FittedFormula) -> sparse.csr_array:
    """The matrix that takes the effects to those parameters."""
    sizes = [len(term.levels) for term in design.absorbed]
    by_factor = [sparse.csr_array(sparse.eye_array(size)) for size in sizes]
    intercept = sparse.hstack([own[[0]] for own in by_factor])
    contrasts = [own[1:] - own[[0] * (size - 1)] for own, size in zip(by_factor, sizes, strict=True)]
    return sparse.csr_array(sparse.vstack([intercept, sparse.block_diag(contrasts)]))


@dataclass(frozen=True, eq=False)
class Dummies:
    """The source of those draws.

    Attributes:
        effects: With the sandwich's sds in place of the model's.
        model_variances: Each effect's variance if the model were right, by which the degrees of freedom are pooled.
        df: The degrees of freedom of each sd.
    """

    design: FittedFormula
    effects: FittedEffects
    model_variances: np.ndarray
    df: np.ndarray

    @classmethod
    def of(cls, design: FittedFormula, profile: Profile, effects: FittedEffects, units: Units) -> Self:
        """The dummies of a profile, whose rows these units describe."""
        by_clustering = [_variances(profile, clusters) for clusters in _clusterings(units) or [None]]
        variances = np.max([own for own, _ in by_clustering], axis=0)
        df = np.min([own for _, own in by_clustering], axis=0)
        # Where a level shows no noise, the model's stands in.
        is_shown = variances > 1e-10 * effects.sd**2
        calibrated = replace(effects, sd=np.where(is_shown, np.sqrt(variances), effects.sd))
        return cls(design, calibrated, effects.sd**2, np.where(is_shown, df, 1e9))

    def added_to(self, name: Callable[[Blocks], Blocks], values: Blocks) -> Blocks:
        """Name draws of the values, and add those of the intercept and of each contrast with a first level."""
        named = name(values)
        if "coefficients" not in values:
            return named
        coefficients = np.asarray(values["coefficients"])
        pool, sd = self.effects.noise(len(coefficients), 0)
        noise = sliding_window_view(pool, len(coefficients))[: sd.size] * sd[:, None]
        means = self.effects.at_zero[:, None] - self.effects.loadings.T @ coefficients.T

        # Welch's degrees of freedom for a signed sum of effects are (Σ v)² / Σ (v² / df).
        coding, variances = _coding(self.design), self.model_variances / self.model_variances.mean() + 1e-100
        df = (abs(coding) @ variances) ** 2 / (abs(coding) @ (variances**2 / self.df))
        draws = coding @ means + (stdtrit(df, 0.975) / ndtri(0.975))[:, None] * (coding @ noise)
        derived = dict(zip(_names(self.design), draws, strict=True))
        return {"Intercept": derived["Intercept"], **named, **derived}


def _clusterings(units: Units) -> list[np.ndarray]:
    return [codes for codes in (units.cluster, units.second_cluster) if codes is not None]


def _variances(profile: Profile, clusters: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Each effect's variance given the coefficients, and its degrees of freedom.

    A unit with the score s has the share q of its level's information W. The variance is Σ s² / (1 − q) / W², on
    about 1 / Σ q² − 1 degrees of freedom.
    """
    rows, information = profile.rows, profile.information
    copies = rows.frequency * profile.fitted(profile.core.is_kept)
    gradient = rows.weights * rows.quasi_derivatives(profile.fitted(profile.estimate.eta))[0]
    variances, df = [], []
    for codes, size in zip(rows.levels.codes, rows.levels.sizes, strict=True):
        totals = np.bincount(codes, copies * information, size) + 1e-100
        level, unit_copies, shares = codes, copies, (copies > 0) * information / totals[codes]
        # The other factors' effects take some of the noise too.
        scores = gradient * np.sqrt(np.maximum(1 - shares, 0) / profile.free)
        if clusters is not None:
            cells, distinct = pd.factorize(clusters * size + codes)
            level, unit_copies = distinct % size, 1.0
            scores, shares = np.bincount(cells, copies * scores), np.bincount(cells, copies * shares)
        squares = np.divide(scores**2, 1 - shares, out=np.zeros(shares.size), where=shares < 1 - 1e-9)
        variance = np.bincount(level, unit_copies * squares, size) / totals**2
        if rows.family.is_discrete:  # A few events can agree by chance.
            variance = np.maximum(variance, (variance > 0) / totals)
        variances.append(variance)
        df.append(1 / (np.bincount(level, unit_copies * shares**2, size) + 1e-9) - 1)
    return np.concatenate(variances), np.maximum(np.concatenate(df), 1)


def withhold_intervals(design: FittedFormula, profile: Profile, units: Units, record: Record) -> None:
    """Give no interval for those that one row or cluster alone identifies, nor for any in a series."""
    if units.period is not None and not units.is_clustered:
        record.withhold(_names(design), "an absorbed effect's error does not allow for correlation in time")
        return
    levels = profile.panel.levels
    is_lone = levels.totals(profile.is_fitted) == 0
    for term, codes, span in zip(design.absorbed, levels.codes, levels.spans, strict=True):
        if term.tags:  # No chain of rows links these to the first level.
            is_lone[span] |= np.not_equal(term.tags, term.tags[0])
        for clusters in _clusterings(units):
            is_lone[span] |= pd.Series(clusters).groupby(codes).nunique().to_numpy() == 1
    reason = f"the estimate rests on a single {units.noun}, or on rows that are fitted exactly"
    record.withhold(np.array(_names(design))[abs(_coding(design)) @ is_lone > 0], reason)


def influence(
    design: FittedFormula,
    profile: Profile,
    row: int,
    responses: np.ndarray,
    is_kept: np.ndarray,
    shifts: np.ndarray,
) -> pd.DataFrame:
    """How each of these responses for one row moves the intercept and the dummies, to first order.

    `is_kept` marks the responses that would be no gross error, and `shifts` has the moves of the coefficients, shaped
    (responses, coefficients). The result is NaN but for the log loss of a Normal or Poisson row.
    """
    rows = profile.rows
    mean = LINKS[rows.link].mean(profile.fitted(profile.estimate.eta)[row])
    is_believed = ~profile.set_aside
    is_believed[row] = True
    weights = rows.frequency * profile.information * is_believed
    impulse = (np.arange(weights.size) == row) * rows.weights[row] / weights[row]
    residuals = np.full(len(responses), np.nan)
    if rows.is_unbiased and profile.loss == "Log()":
        residuals = (rows.family.modelled_value(responses, None) - mean) * is_kept
    effects = Demeaning(rows.levels, weights).effects([impulse]).T * residuals
    effects -= profile.fitted_effects().loadings.T @ shifts.T
    return pd.DataFrame((_coding(design) @ effects).T, columns=pd.Index(_names(design)))
