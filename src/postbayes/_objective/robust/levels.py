"""Find gross errors beside fixed effects.

Least squares smears an error over the rows of its level, and a loss that levels off can shrink the noise around one
row of each small level. So reweighting only names suspects. The effects are fitted again without those, which gives
each row a residual that no error has moved, and the data's own tails then say which suspects are errors.
"""

from dataclasses import replace
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np

from postbayes._data import scales
from postbayes._data.absorbed.demeaning import Demeaning
from postbayes._data.absorbed.leverage import free_shares
from postbayes._errors import DataError
from postbayes._models.regression.families.links import LINKS
from postbayes._models.regression.panel import Derivatives, Estimate, Panel
from postbayes._models.regression.profile import Profile
from postbayes._objective.robust import tails
from postbayes._objective.robust.leverage import trust_at, trust_within_levels
from postbayes._objective.robust.residuals import Residuals, scale_about_zero

_CAUCHY = 2.5
"""A row so many scales from the fit has half the weight."""

_SUSPECT = 3.0
_FEWEST_ERRORS = 3
_MAX_STEPS = 30

_SMALL_LEVEL = 5
"""In a level of no more rows, the errors may by chance be as many as the clean rows."""

_screened: WeakKeyDictionary[Profile, Profile] = WeakKeyDictionary()


def without_errors(profile: Profile) -> Profile:
    """The profile of the rows that are no gross errors. The answer is kept for as long as the question is."""
    if profile.is_error is not None:
        return profile
    if profile not in _screened:
        _screened[profile] = _screen(profile)
    return _screened[profile]


def _screen(profile: Profile) -> Profile:
    rows = profile.rows
    common_value = tails.common_value(rows.y, rows.frequency)
    is_judged = rows.y != common_value
    if np.isin(rows.y, (rows.y.min(), rows.y.max())).all():
        return _without(profile, np.zeros(rows.y.size, dtype=bool))  # A response of two values has no tail.

    sizes = np.abs(RobustFit.of(profile, is_judged).z)
    is_suspect = is_judged & (sizes > _SUSPECT * _noise_of_levels(rows, sizes))
    trial = _without(profile, is_suspect)
    residuals = _residuals(trial, is_judged)

    judged = rows.frequency * is_judged * (trial.set_aside | trial.fitted(trial.core.is_kept))
    believed = rows.frequency * ~is_suspect
    local = tails.scale_beside_suspects(residuals, judged, is_suspect)
    band = tails.fit_band(residuals, local, believed, judged, int(rows.frequency.sum()))
    is_error = is_suspect & band.excludes(residuals)
    if rows.link == "log" and rows.family.may_separate:
        is_error |= _resemble_errors(trial, is_error)
    return replace(_without(profile, is_error), cuts=(band.low, band.high))


def _noise_of_levels(rows: Panel, sizes: np.ndarray) -> np.ndarray:
    """The robust scale of each row's level, from the residuals' sizes. It is at least 1, and 1 in a small level."""
    codes = rows.levels.codes[int(np.argmax(rows.levels.sizes))]
    own = scales.NORMAL_MAD * scales.medians_by(codes, sizes, rows.frequency)
    return np.where(np.bincount(codes, rows.frequency) > _SMALL_LEVEL, np.maximum(own, 1), 1)[codes]


def _resemble_errors(trial: Profile, is_error: np.ndarray) -> np.ndarray:
    """Which counts lie as far above the other levels as these errors do, and are suspects or fill a small level.

    Errors that agree leave no residual, and their size would give them most of the information.
    """
    rows, estimate = trial.rows, trial.estimate
    linearised = rows.family.linearise(rows.y, rows.trials, rows.link)
    on_rows = estimate._replace(eta=trial.fitted(estimate.eta))
    codes, distances = _distances_from_other_levels(rows, on_rows, linearised)
    copies = rows.frequency * (is_error & (distances > _SUSPECT))
    if copies.sum() < _FEWEST_ERRORS:
        return np.zeros(codes.size, dtype=bool)
    is_far = distances > max(2 / 3 * scales.median(distances[copies > 0], copies[copies > 0]), _SUSPECT)
    is_small = np.bincount(codes, rows.frequency) <= _SMALL_LEVEL
    has_no_other_rows = np.bincount(codes, ~is_far) == 0
    return is_far & (trial.set_aside | (is_small & has_no_other_rows)[codes])


def _without(profile: Profile, is_left_out: np.ndarray) -> Profile:
    is_error = np.zeros(profile.is_fitted.size, dtype=bool)
    is_error[profile.is_fitted] = is_left_out
    if not is_error.any():
        return replace(profile, is_error=is_error)
    try:
        return Profile.without(profile.panel, is_error, profile.is_fitted)
    except DataError as error:
        raise DataError(
            f"The rows that lie far from a robust fit cannot be spared, so use Calibrated(). Without them: {error}"
        ) from None


class RobustFit(NamedTuple):
    """A fit of a profile's core under Cauchy's weights, with the scale of its Pearson residuals, and those over it."""

    estimate: Estimate
    scale: float
    z: np.ndarray

    @classmethod
    def of(cls, profile: Profile, is_judged: np.ndarray | slice = slice(None)) -> Self:
        """The fit, whose scale is that of the judged rows."""
        panel, estimate = profile.core.panel, profile.core_estimate
        ones, linearised = np.ones(panel.y.size), panel.values
        if panel.link != "identity":
            # Huge counts rule a likelihood, whose fit may pass through them. On the scale of the link they cannot.
            linearised = panel.family.linearise(panel.y, panel.trials, panel.link)
            estimate = estimate.regress(panel, linearised, ones)
        trust = _trust_by_predictors(panel) * _trust_by_other_levels(panel, estimate, linearised)
        # A level of amounts has no least noise, so its fit could collapse onto its zeros.
        if panel.family.is_quasi:
            trust = np.where(panel.y > 0, trust, 1e-6 * trust)
        root_free = np.sqrt(free_shares(panel.partitions, ones, panel.frequency, None))

        def reweight(estimate: Estimate, derivatives: Derivatives, least_scale: float, reach: float) -> Self:
            steps_left = _MAX_STEPS
            while True:
                gradient, information = derivatives(estimate.eta)
                z = -gradient / np.sqrt(information) / root_free
                scale = max(scale_about_zero(z[is_judged], panel.frequency[is_judged]), least_scale)
                weights = information * trust / (1 + (z / (_CAUCHY * scale)) ** 2)
                target = estimate.eta - (gradient / information).clip(-reach, reach)
                last, estimate = estimate, estimate.regress(panel, target, weights)
                has_moved = np.abs(estimate.eta - last.eta) * np.sqrt(information) > 0.1 * scale
                if has_moved.mean() < 1e-4 or not steps_left:
                    return cls(estimate, scale, z / scale)
                steps_left -= 1

        start = reweight(estimate, lambda eta: (eta - linearised, ones), 0.0, np.inf)
        if panel.link == "identity":
            return start
        return reweight(start.estimate, panel.quasi_derivatives, float(panel.family.is_discrete), 3.0)


def _trust_by_predictors(panel: Panel) -> np.ndarray:
    def level_means(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return panel.levels.sum_of(Demeaning(panel.levels, panel.counts * weights).effects(list(x)))

    return trust_within_levels(panel.x, panel.frequency, level_means)


def _trust_by_other_levels(panel: Panel, estimate: Estimate, linearised: np.ndarray) -> np.ndarray:
    """Weights that settle a dispute in a small level, for the rows whose effect would be most like the other levels'.

    Two rows have no majority, and among a hundred levels of three rows one may well hold two errors that agree.
    """
    codes, distances = _distances_from_other_levels(panel, estimate, linearised)
    copies = np.bincount(codes, panel.frequency)[codes]
    trust = np.where(copies <= _SMALL_LEVEL, trust_at(np.abs(distances)), 1)
    return trust * copies / np.bincount(codes, panel.frequency * trust)[codes]


def _distances_from_other_levels(
    panel: Panel, estimate: Estimate, linearised: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The codes of the factor with the most levels, and how far out the effect lies that each row alone would give.

    That distance is from the median of all such effects, in their robust sds.
    """
    factor = int(np.argmax(panel.levels.sizes))
    own_effects = linearised - estimate.eta + panel.levels.by_factor(estimate.effects)[factor]
    distances = own_effects - scales.median(own_effects, panel.frequency)
    return panel.levels.codes[factor], distances / scale_about_zero(distances, panel.frequency)


def _residuals(profile: Profile, is_judged: np.ndarray) -> Residuals:
    """The studentised residuals, which hardly depend on whether a row was left out of the fit."""
    rows, free, is_out = profile.rows, profile.free, profile.set_aside
    link = LINKS[rows.link]
    mean = link.mean(profile.fitted(profile.estimate.eta))
    with_row = np.where(is_out, mean + (1 - free) * (rows.values - mean), mean)
    with np.errstate(divide="ignore"):
        gradient, information = rows.quasi_derivatives(link.predictor(with_row))
    is_informative = is_out | profile.fitted(profile.core.is_kept)
    z = is_informative * -gradient / np.sqrt(information * free)
    variance = rows.family.variance(with_row)
    if rows.link == "log":
        # A huge response raises its own fitted variance, and would hide behind it.
        without_row = np.where(
            is_out, mean, np.maximum(mean - (1 - free) * (rows.values - mean) / free, mean / 4)
        )
        z *= np.sqrt(np.maximum(variance / rows.family.variance(without_row), 1))
    scale = max(
        scale_about_zero(z, rows.frequency * is_informative * is_judged), float(rows.family.is_discrete)
    )
    return Residuals.of_studentised(
        z / scale,
        rows.y,
        sd=scale * np.sqrt(variance * (1 if rows.trials is None else rows.trials)),
        predictor=profile.fitted(profile.estimate.eta),
        design=rows.x.T,
        gradients=(profile.fitted(profile.estimate.within) * np.sqrt(information * free) / scale).T,
        theta=profile.coefficients,
    )
