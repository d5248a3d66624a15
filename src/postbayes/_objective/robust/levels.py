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
from postbayes._models.regression.families.base import LINKS
from postbayes._models.regression.panel import Derivatives, Estimate, Panel
from postbayes._models.regression.profile import Profile
from postbayes._models.regression.rough_fit import MAX_ROWS
from postbayes._objective.robust import tails
from postbayes._objective.robust.residuals import Residuals

_CAUCHY = 2.5
"""A row so many scales from the fit has half the weight."""

_SUSPECT = 3.0
_MAX_STEPS = 30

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

    is_suspect = is_judged & (np.abs(RobustFit.of(profile, is_judged).z) > _SUSPECT)
    trial = _without(profile, is_suspect)
    residuals = _residuals(trial, is_judged)

    judged = rows.frequency * is_judged * (trial.set_aside | trial.fitted(trial.core.is_kept))
    believed = rows.frequency * ~is_suspect
    first_terms = tails.trending_terms(residuals, judged)
    local = tails.fit_local_scale(
        residuals, judged if first_terms else judged * ~is_suspect, first_terms, is_eager=True
    )
    band = tails.fit_band(residuals, local, believed, judged, int(rows.frequency.sum()))
    return replace(_without(profile, is_suspect & band.excludes(residuals)), cuts=(band.low, band.high))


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
        ones, trust = np.ones(panel.y.size), _inner_weights(panel)
        root_free = np.sqrt(free_shares(panel.partitions, ones, panel.frequency, None))

        def reweight(estimate: Estimate, derivatives: Derivatives, least_scale: float, reach: float) -> Self:
            steps_left = _MAX_STEPS
            while True:
                gradient, information = derivatives(estimate.eta)
                z = -gradient / np.sqrt(information) / root_free
                scale = max(_scale_of(z[is_judged], panel.frequency[is_judged]), least_scale)
                weights = information * trust / (1 + (z / (_CAUCHY * scale)) ** 2)
                target = estimate.eta - (gradient / information).clip(-reach, reach)
                last, estimate = estimate, estimate.regress(panel, target, weights)
                has_moved = np.abs(estimate.eta - last.eta) * np.sqrt(information) > 0.1 * scale
                if has_moved.mean() < 1e-4 or not steps_left:
                    return cls(estimate, scale, z / scale)
                steps_left -= 1

        if panel.link == "identity":
            return reweight(estimate, panel.quasi_derivatives, 0.0, np.inf)
        # Huge counts rule a likelihood, whose fit may pass through them. On the scale of the link they cannot.
        linearised = panel.family.linearise(panel.y, panel.trials, panel.link)
        start = reweight(
            estimate.regress(panel, linearised, ones), lambda eta: (eta - linearised, ones), 0.0, np.inf
        )
        return reweight(start.estimate, panel.quasi_derivatives, float(panel.family.is_discrete), 3.0)


def _scale_of(residuals: np.ndarray, frequency: np.ndarray) -> float:
    """The robust scale of residuals about 0."""
    sample = residuals[scales.representatives(frequency, 10 * MAX_ROWS)]
    return max(scales.spread(np.append(sample, -sample)), 1e-150)


def _inner_weights(panel: Panel) -> np.ndarray:
    """Weights that all but leave out the rows which lie far from the rest of their levels in a continuous predictor."""
    sample = scales.representatives(panel.frequency, MAX_ROWS)
    x = panel.x[[np.unique(column[sample]).size > 2 for column in panel.x]]
    weights = np.ones(panel.y.size)
    for _ in range(3 if len(x) else 0):
        x = x - panel.levels.sum_of(Demeaning(panel.levels, panel.counts * weights).effects(list(x)))
        sizes = np.abs(x)
        typical = np.quantile(sizes[:, sample], 0.8, axis=1, keepdims=True)
        varies = typical[:, 0] > 1e-8 * sizes.max(axis=1)
        weights = 1 / (
            1 + np.max(sizes[varies] / (2.5 * typical[varies]), axis=0, initial=0).clip(0, 1e3) ** 4
        )
    return weights


def _residuals(profile: Profile, is_judged: np.ndarray) -> Residuals:
    """The studentised residuals. That of a row which is left out is taken from the fit that has it back."""
    rows, link, free = profile.rows, LINKS[profile.rows.link], profile.free
    eta = profile.fitted(profile.estimate.eta)
    mean = link.mean(eta)
    with np.errstate(divide="ignore"):
        eta = np.where(profile.set_aside, link.predictor(mean + (1 - free) * (rows.values - mean)), eta)
    is_informative = profile.set_aside | profile.fitted(profile.core.is_kept)
    gradient, information = rows.quasi_derivatives(eta)
    z = is_informative * -gradient / np.sqrt(information * free)
    scale = max(_scale_of(z, rows.frequency * is_informative * is_judged), float(rows.family.is_discrete))
    z, unknown = z / scale, np.full(z.size, np.nan)
    return Residuals(
        theta=profile.coefficients,
        y=rows.y,
        below=unknown,
        above=unknown,
        discrete=np.full(z.size, rows.family.is_discrete),
        are_proportions=False,
        pearson=z,
        sd=scale
        * np.sqrt(rows.family.variance(link.mean(eta)) * (1 if rows.trials is None else rows.trials)),
        scores=z,
        least_scores=z,
        predictor=profile.fitted(profile.estimate.eta),
        design=rows.x.T,
        gradients=(profile.fitted(profile.estimate.within) * np.sqrt(information * free) / scale).T,
    )
