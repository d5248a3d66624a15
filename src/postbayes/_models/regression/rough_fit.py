"""A rough robust fit of a regression, which sets its default priors, its coordinates and its start."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from postbayes._data import scales
from postbayes._data.formulas import GroupRows, Known, Matrices
from postbayes._data.units import Units
from postbayes._errors import DataError
from postbayes._models.regression import imputation, rough_ratings
from postbayes._models.regression.cox.partial import Partial, weak_penalty
from postbayes._models.regression.cox.risk_sets import RiskSets
from postbayes._models.regression.design_matrix import Columns
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.families.base import Family, RoughResiduals
from postbayes._models.regression.families.links import LINKS
from postbayes._models.regression.least_squares import (
    Penalty,
    elemental_fits,
    least_squares,
    median_fits,
    mm_estimate,
    trimmed_fits,
)

MAX_ROWS = 10_000
"""A larger table is sampled, with at least `ROWS_A_LEVEL` rows of whatever is rare."""

ROWS_A_LEVEL = 50
_EPSILON = np.finfo(float).eps
_SWEEPS = 16
_MAX_PIECES = 16


@dataclass(frozen=True)
class Sample:
    """A regression's rows in NumPy.

    `x` is shaped (rows, columns), `weights` says how much each row counts, and `units` is the design, if there is one.
    `offsets` are the rough ones of an ordinal response's cutpoints.
    """

    family: Family
    link: str
    x: np.ndarray
    y: np.ndarray
    offset: np.ndarray
    known: Known
    weights: np.ndarray
    groups: tuple[GroupRows, ...]
    units: Units | None = None
    offsets: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> Self:
        """Only these rows."""
        taken = {name: getattr(self, name)[rows] for name in ("x", "y", "offset", "weights")}
        groups = tuple(GroupRows(term.codes[rows], term.z[rows]) for term in self.groups)
        return replace(
            self,
            known=self.known.take(rows),
            groups=groups,
            units=self.units and self.units.take(rows),
            **taken,
        )

    def with_copies_apart(self) -> Self:
        """The sample with each row of many copies split into several, which can be given different stand-ins."""
        pieces = np.ceil(self.weights).clip(1, _MAX_PIECES).astype(int)
        return replace(self, weights=self.weights / pieces).take(np.repeat(np.arange(pieces.size), pieces))

    def plain(self) -> Self:
        """The `Family.plain_rows`. Those that are not used have no weight."""
        family, y, is_used = self.family.plain_rows(self.y)
        return replace(self, family=family, y=y, weights=self.weights * is_used)

    def as_partial(self, coefficients: np.ndarray) -> Partial:
        """The rows of Cox's model at these coefficients."""
        copies = self.weights if self.units is None else self.units.frequency
        sets = RiskSets.of(self.y, self.known, copies)
        return Partial(sets, np.ascontiguousarray(self.x.T), self.offset, self.weights, coefficients)

    def linearised(self) -> np.ndarray:
        """A rough image of the response on the scale of `x @ coefficients`."""
        return self.family.linearise(self.y, self.known.trials, self.link) - self.offset

    @property
    def modelled_value(self) -> np.ndarray:
        """The quantity whose mean the link describes."""
        return self.family.modelled_value(self.y, self.known.trials)

    @property
    def trials_or_one(self) -> np.ndarray | float:
        """What divides each row's variance function."""
        return 1.0 if self.known.trials is None else np.maximum(self.known.trials, 1e-9)


@dataclass(frozen=True)
class RoughGroup:
    """One group term's sds, the typical size of its columns, and the quadratic that `linear.Group` describes."""

    sd: np.ndarray
    column_scale: np.ndarray
    information: np.ndarray
    pull: np.ndarray
    overlap: np.ndarray


@dataclass(frozen=True)
class RoughFit:
    """The rough fit.

    Attributes:
        coefficients: The robust coefficients of `Columns.x`.
        others: Gives up to so many other fits, each with its noise relative to this one's; least squares is first.
        level: The typical value of the linear predictor.
        reach: The scale on which the linear predictor can plausibly vary.
        noise: The scale of the residuals on the scale of the linear predictor; always positive.
        residual_scale: The MAD of the response's own residuals, which may be 0; None if it is discrete.
        sigma: The family's `noise_scale`; for an ordinal response, the typical gap between its cutpoints.
        groups: One for each group term.
        is_rounded: Whether the fitted values are so large beside the noise that their rounding matters.
        offsets: An ordinal response's cutpoints, less the middle one.
    """

    coefficients: np.ndarray
    others: Callable[[int], list[tuple[np.ndarray, float]]]
    level: float
    reach: float
    noise: float
    residual_scale: float | None
    sigma: float
    groups: tuple[RoughGroup, ...]
    is_rounded: bool = False
    offsets: np.ndarray | None = None


class _Linearised(NamedTuple):
    """The linearised response, with a robust centre (0 if there is no intercept) and a spread about that."""

    values: np.ndarray
    level: float
    spread: float

    @classmethod
    def of(cls, sample: Sample, intercept: bool) -> Self:
        values = sample.linearised()
        level, spread = scales.median(values, sample.weights), scales.spread(values, sample.weights)
        if not intercept:
            level, spread = 0.0, float(np.hypot(level, spread))
        return cls(values, level, spread or 1.0)

    @property
    def standardised(self) -> np.ndarray:
        return (self.values - self.level) / self.spread

    def coefficients(self, standardised_fit: np.ndarray) -> np.ndarray:
        """The coefficients for `values`, from those for the standardised values."""
        coefficients = self.spread * standardised_fit
        coefficients[:1] += self.level
        return coefficients


class _Fit(NamedTuple):
    """A fit of the linearised response.

    Attributes:
        unit: Noise that is a ten-millionth of this is taken for an exact fit.
        effect_variance: The typical variance of the fitted group effects, which the residuals lack.
    """

    coefficients: np.ndarray
    residuals: np.ndarray
    unit: float
    groups: tuple[RoughGroup, ...] = ()
    effect_variance: float = 0.0


def fit_roughly(
    columns: Columns,
    y: np.ndarray,
    built: Matrices,
    frequency: np.ndarray,
    family_name: str,
    link: str,
    intercept: bool,
    known: np.ndarray | None = None,
    levels: tuple[str, ...] = (),
    *,
    has_smooths: bool = False,
) -> RoughFit:
    """Fit the linearised response by least trimmed squares, then the group effects on what is left.

    Rows of frequency 0 stand for a larger table's rows outside its sample, and serve only if they are rare. The
    coefficients are not sought if they are `known`.
    """
    family, size = FAMILIES[family_name], columns.x.shape[1]
    if family.is_multinomial:
        return RoughFit(np.zeros(size), lambda most: [], 0.0, 1.0, 1.0, None, 1.0, ())
    offset = np.zeros(len(y)) if built.offset is None else built.offset
    sample = Sample(family, link, columns.x, y, offset, built.known, frequency, built.groups)
    if family.is_partial:
        return _fit_hazards(sample)
    sample, is_used = sample.plain(), family.plain_rows(y).is_used
    if not sample.weights.any():
        raise DataError(f'Family "{family.name}" needs positive values, but found none among the rows.')
    if (len(y) > MAX_ROWS or not sample.weights.all()) and not built.groups:
        sample = _stratified_sample(sample, built, is_used)
    family = sample.family
    if family.is_ordinal:
        return _fit_ratings(sample, max(len(levels), int(y.max()) + 1))

    is_censored = built.known.censoring is not None
    if is_censored:
        sample, _ = completed(sample.with_copies_apart())

    response = _Linearised.of(sample, intercept)
    if known is None:
        fit, candidates = _fit_coefficients(sample, response, intercept, has_smooths)
    else:
        fit = _Fit(known, response.values - sample.x @ known, response.spread)
        candidates = known[None] / response.spread
    if sample.groups:
        fit = _refit_within_groups(sample, response, _fit_groups(sample, response, fit))

    count = sample.weights.sum()
    lost_degrees_factor = np.sqrt(max(count - 1, 1) / max(count - size, 1))
    noise = response.spread
    if count > size + 1:
        residual_sd = lost_degrees_factor * scales.spread(fit.residuals, sample.weights)
        noise = max(float(np.hypot(residual_sd, np.sqrt(fit.effect_variance))), 1e-7 * fit.unit)

    residual_scale, sigma = None, noise
    if not family.is_discrete:
        fitted = family.centre(response.values + sample.offset - fit.residuals, link)
        residual_scale = float(lost_degrees_factor * scales.mad(sample.y - fitted, sample.weights))
        if residual_scale < 1e-9 * scales.spread(sample.y, sample.weights) * fit.unit / response.spread:
            residual_scale = 0.0
        sigma = family.noise_scale(
            RoughResiduals(link, sample.y, fitted, sample.weights, residual_scale, noise)
        )
    elif family.has_trials and family.extras:
        fitted = family.centre(response.values + sample.offset - fit.residuals, link)
        sigma = family.noise_scale(
            RoughResiduals(link, sample.modelled_value, fitted, sample.weights, 0.0, noise)
        )

    has_fixed_unit = family.has_fixed_unit(link)
    reach = response.spread if family.has_units(link) else max(response.spread, 1.0)
    magnitude = np.abs(fit.coefficients).sum() + np.abs(sample.offset).max()
    has_exact_residuals = family.is_unbounded and link == "identity" and not is_censored
    return RoughFit(
        coefficients=fit.coefficients,
        others=partial(_other_fits, sample, response, candidates, noise),
        level=0.0 if family.counts_successes else response.level,
        reach=1.0 if has_fixed_unit else reach,
        noise=1.0 if has_fixed_unit else noise,
        residual_scale=residual_scale,
        sigma=sigma,
        groups=fit.groups,
        is_rounded=has_exact_residuals and bool(_EPSILON * magnitude > 3e-8 * noise),
    )


def _fit_hazards(sample: Sample) -> RoughFit:
    """The rough fit of Cox's model, which is its partial likelihood's under a weak penalty."""
    origin = np.zeros(sample.x.shape[1])
    fit = sample.as_partial(origin).maximised(weak_penalty(origin.size))
    rough = _Fit(fit.coefficients, np.zeros(sample.y.size), 1.0)
    if sample.groups:  # Given the baseline hazard, the events are a Poisson regression.
        offset = sample.offset + np.log(np.maximum(fit.exposure, 1e-300)) - fit.level
        events = replace(
            sample, family=FAMILIES["poisson"], link="log", y=1.0 * fit.sets.is_event, offset=offset
        )
        rough = _fit_groups(events, _Linearised(rough.residuals, 0.0, 1.0), rough)
    return RoughFit(rough.coefficients, lambda most: [], 0.0, 1.0, 1.0, None, 1.0, rough.groups)


def _stratified_sample(whole: Sample, built: Matrices, is_used: np.ndarray) -> Sample:
    """A sample of a large table, weighted by the copies drawn of each row. Rare levels and dummies get extra rows."""
    drawn, copies = np.unique(scales.representatives(whole.weights, MAX_ROWS), return_counts=True)
    rare = []
    for factor in built.factors.values():
        codes = np.asarray(factor.codes)
        is_rare = np.bincount(codes[drawn], minlength=len(factor.categories)) < ROWS_A_LEVEL
        rare += [np.flatnonzero((codes == level) & is_used) for level in np.flatnonzero(is_rare)]
    for column in whole.x.T:
        usual = scales.median(column[drawn[:101]])
        if np.count_nonzero(column[drawn] != usual) < ROWS_A_LEVEL:
            rare.append(np.flatnonzero((column != usual) & is_used))
    if whole.known.censoring is not None:
        for code in np.unique(whole.known.censoring):
            if np.count_nonzero(whole.known.censoring[drawn] == code) < ROWS_A_LEVEL:
                rare.append(np.flatnonzero(whole.known.censoring == code))
    extra = np.setdiff1d(np.concatenate([drawn, *(rows[:ROWS_A_LEVEL] for rows in rare)]), drawn)
    return replace(whole.take(np.append(drawn, extra)), weights=np.append(copies, np.ones(extra.size)))


def _fit_coefficients(
    sample: Sample, response: _Linearised, intercept: bool, has_smooths: bool
) -> tuple[_Fit, np.ndarray]:
    """The robust fit without group effects, and the candidate fits of the standardised response that led to it."""
    x, family, target, size = sample.x, sample.family, response.standardised, sample.x.shape[1]
    can_trim = size > 0 and sample.weights.sum() > size + 1
    if can_trim and not family.counts_successes:
        # A flexible curve could fit half of the rows closely, and leave out whole stretches of the others.
        candidates = (median_fits if has_smooths else trimmed_fits)(x, target, sample.weights)
        best = mm_estimate(x, target, sample.weights, candidates[0])
    else:
        # Trimming half of a binary response would separate it. Only far-out predictors are held back.
        best = least_squares(x, target, _without_far_predictors(sample))
        candidates = best[None]

    needs_positive_predictor = intercept and family.has_units(sample.link) and not family.is_unbounded
    while needs_positive_predictor and np.abs(best).max() > 1e-6:
        if (x @ response.coefficients(best) + sample.offset).min() > 0:
            break
        best = best / 2

    fit = _Fit(response.coefficients(best), response.spread * (target - x @ best), response.spread)
    if can_trim and family.is_unbounded:
        fit = _refit_tiny_residuals(sample, response, fit)
    return fit, candidates


def _without_far_predictors(sample: Sample) -> np.ndarray:
    """The rows' weights, lowered for those whose standardised columns are far larger than Normal ones would be."""
    size = sample.x.shape[1]
    distance = np.sum(sample.x**2, axis=1) / (size + 3 * np.sqrt(2 * size) + 1)
    return sample.weights / np.maximum(distance, 1) ** 2


def _fit_ratings(sample: Sample, level_count: int) -> RoughFit:
    """The rough fit of an ordinal response: its likelihood's, with far-out predictors held back.

    Any group effects are fitted in turn with the rest, which they then serve as an offset.
    """
    x, y, link, weights = sample.x, sample.y, sample.link, _without_far_predictors(sample)
    marginal = rough_ratings.marginal_cutpoints(link, y, sample.weights, level_count)
    middle = marginal[np.abs(marginal).argmin()]
    coefficients, offsets = np.zeros(x.shape[1]), marginal - middle
    coefficients[:1] = -middle - scales.median(sample.offset, sample.weights)
    ridge = Penalty(coefficients, 0.05 * np.eye(x.shape[1]))
    no_response, effects, groups = _Linearised(np.zeros(y.size), 0.0, 1.0), 0.0, ()
    for _ in range(3 if sample.groups else 1):
        coefficients, offsets, _ = rough_ratings.fit_ratings(
            link, x, y, sample.offset + effects, weights, ridge, coefficients, offsets
        )
        if sample.groups:
            start = _Fit(coefficients, no_response.values, 1.0)
            fit = _fit_groups(replace(sample, offsets=offsets, weights=weights), no_response, start)
            coefficients, groups, effects = (
                fit.coefficients,
                fit.groups,
                -fit.residuals - x @ fit.coefficients,
            )
    gap = float(np.exp(np.log(np.diff(offsets)).mean())) if offsets.size > 1 else 1.0
    return RoughFit(coefficients, lambda most: [], 0.0, 1.0, 1.0, None, gap, groups, offsets=offsets)


def _refit_tiny_residuals(sample: Sample, response: _Linearised, fit: _Fit) -> _Fit:
    """Fit the residuals again if they are lost beside the response's spread, as those of 1e12 + noise can be.

    The fit stays as it is if they are only rounding.
    """
    x, frequency = sample.x, sample.weights
    if scales.mad(fit.residuals, frequency) > 1e-6 * response.spread:
        return fit
    residuals = response.values - x @ fit.coefficients
    size = scales.median(np.abs(residuals), frequency)
    rounding = 16 * _EPSILON * scales.median(np.abs(x) @ np.abs(fit.coefficients), frequency)
    if size <= rounding:
        return fit
    target = residuals / size
    change = size * mm_estimate(x, target, frequency, trimmed_fits(x, target, frequency)[0])
    residuals = residuals - x @ change
    scale = scales.mad(residuals, frequency)
    if scale <= max(rounding, 1e-6 * size):
        return fit
    return _Fit(fit.coefficients + change, residuals, scale)


def _other_fits(
    sample: Sample, response: _Linearised, candidates: np.ndarray, noise: float, most: int
) -> list[tuple[np.ndarray, float]]:
    """`RoughFit.others`: least squares, the best and the worst of the candidates, and then elemental fits."""
    x, target = sample.x, response.standardised
    ordinary = least_squares(x, target, sample.weights)
    ordinary_sd = response.spread * np.sqrt(np.average((target - x @ ordinary) ** 2, weights=sample.weights))
    fits = [(ordinary, max(ordinary_sd / noise, 1e-3))]
    fits += [(fit, 1.0) for fit in candidates[:: max(1, len(candidates) - 1)]]
    if most > len(fits):
        fits += [(fit, 1.0) for fit in elemental_fits(x, target, sample.weights, most - len(fits))]
    return [(response.coefficients(fit), relative_noise) for fit, relative_noise in fits[:most]]


# Censored rows.


def completed(sample: Sample) -> tuple[Sample, np.ndarray]:
    """A censored sample with stand-ins for its censored values, and the share of a row's information that each has."""
    family = sample.family
    offset = sample.offset * (sample.link == family.links[0])
    bounds = imputation.Bounds.of(family, sample.y, sample.known, offset)
    fitted, scale = imputation.fit_logistic(sample.x, bounds, sample.weights)
    values, fixed = imputation.impute(family, bounds, fitted, scale), fitted

    # The stand-ins follow the group effects, and the effects the stand-ins, until the noise stops shrinking.
    for _ in range(_SWEEPS if sample.groups else 0):
        response, unit = _Linearised(values - fixed, 0.0, scale), imputation.LOGISTIC_MAD * scale
        fit = _fit_groups(
            replace(sample, x=sample.x[:, :0]), response, _Fit(np.zeros(0), response.values, unit)
        )
        noise = np.hypot(scales.spread(fit.residuals, sample.weights), np.sqrt(fit.effect_variance))
        fitted, scale = values - fit.residuals, noise / imputation.LOGISTIC_MAD or scale
        values = imputation.impute(family, bounds, fitted, scale)
        if noise > 0.95 * unit:
            break
    y, known = imputation.with_values(family, sample.y, sample.known, values + offset)
    return replace(sample, y=y, known=known), imputation.information_shares(bounds, fitted, scale)


# Group effects.


def _fit_groups(sample: Sample, response: _Linearised, fit: _Fit) -> _Fit:
    """Add independent group effects by EM, under a penalised quasi-likelihood with weights against outliers."""
    x, terms, coefficients = sample.x, sample.groups, fit.coefficients
    uses_scoring = sample.family.has_fixed_unit(sample.link)
    columns = [np.ascontiguousarray(term.z.T) for term in terms]
    column_scales = [np.sqrt(np.average(z**2, axis=1, weights=sample.weights)) for z in columns]
    sds = [(1.0 if uses_scoring else fit.unit) / scale for scale in column_scales]
    fitted, variances = np.zeros((len(terms), len(x))), np.zeros(len(terms))
    groups = []

    def working_rows(sweep: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's residual on the scale of the linear predictor, and its weight."""
        eta = x @ coefficients + fitted.sum(axis=0)
        if uses_scoring:
            residuals, precision = _fisher_scoring_rows(sample, eta + sample.offset)
        else:
            residuals = response.values - eta
            variance = scales.spread(residuals, sample.weights) ** 2 + variances.sum()
            precision = 1 / max(variance, 1e-14 * fit.unit**2)
        if not sample.family.is_binary:
            # Huber's weights at first, and Cauchy's once the effects are near.
            power = 1 if sweep < 10 else 2
            precision = precision / np.maximum(np.abs(residuals) * np.sqrt(precision) / 2, 1) ** power
        return residuals, precision * sample.weights

    for sweep in range(_SWEEPS):
        is_last = sweep == _SWEEPS - 1
        for index, (term, z) in enumerate(zip(terms, columns, strict=True)):
            # E step: each level's effects are Normal, with covariance (ZᵀWZ + D⁻¹)⁻¹ and mean covariance · ZᵀWr.
            residuals, weights = working_rows(sweep)
            weighted_z = weights * z
            information = np.array([_sum_by_level(term.codes, weighted_z * column) for column in z])
            pull = _sum_by_level(term.codes, weighted_z * (residuals + fitted[index]))
            covariance = _inverses(information + np.diag(sds[index] ** -2.0)[..., None])
            effects = np.einsum("ijg,jg->ig", covariance, pull)
            fitted[index] = np.einsum("in,in->n", z, effects.take(term.codes, axis=1))
            level_weights = np.bincount(term.codes, weights) + 1e-300
            variances[index] = scales.median(np.einsum("ijg,jig->g", covariance, information) / level_weights)

            # M step: the diagonal D holds the effects' mean squares.
            mean_squares = np.mean(effects**2 + np.einsum("iig->ig", covariance), axis=1)
            floor = 0.05 / np.sqrt(np.mean(weights) + 1e-300) / column_scales[index]
            sds[index] = np.maximum(np.sqrt(mean_squares), floor)
            if is_last:
                # Each term answers for its share of a move in the coefficients.
                overlap = [_sum_by_level(term.codes, weighted_z * column) for column in x.T]
                overlap = np.reshape(overlap, (x.shape[1], *pull.shape)) / len(terms)
                groups.append(RoughGroup(sds[index], column_scales[index], information, pull, overlap))
        if uses_scoring and not is_last:
            ridge = Penalty(np.zeros(x.shape[1]), 0.2 * np.eye(x.shape[1]))
            step = least_squares(x, *working_rows(sweep), ridge)
            coefficients = coefficients + step / max(1, np.abs(x @ step).max() / 2)
    residuals = response.values - x @ coefficients - fitted.sum(axis=0)
    return _Fit(coefficients, residuals, fit.unit, tuple(groups), float(variances.sum()))


def _refit_within_groups(sample: Sample, response: _Linearised, fit: _Fit) -> _Fit:
    """Fit the coefficients again to what the effects leave, for as long as that shrinks the residuals by much.

    Effects that are far larger than the noise spoil the first coefficients, whose errors would then pass for noise.
    """
    x, weights = sample.x, sample.weights
    if sample.family.has_fixed_unit(sample.link) or not x.size:
        return fit
    for _ in range(_SWEEPS):
        scale, within = scales.spread(fit.residuals, weights), x.copy()
        if not 1e-7 * fit.unit < scale < 0.5 * response.spread:
            break
        for term, group in zip(sample.groups, fit.groups, strict=True):
            covariance = np.linalg.inv(group.information.T + np.diag(group.sd**-2.0))
            within -= np.einsum("ni,nip->np", term.z, (covariance @ group.overlap.T)[term.codes])
        cauchy = weights / (1 + (fit.residuals / (2.4 * scale)) ** 2)
        # The ridge holds the coefficients that do not vary within the groups.
        ridge = Penalty(np.zeros(x.shape[1]), 1e-3 * x.T * cauchy @ x)
        step = least_squares(within, fit.residuals, cauchy, ridge)
        if scales.spread(fit.residuals - within @ step, weights) > 0.8 * scale:
            break
        fit = _fit_groups(sample, response, fit._replace(coefficients=fit.coefficients + step))
    return fit


def _fisher_scoring_rows(sample: Sample, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each discrete row's working residual (y − μ) / μ′ and its weight μ′² / V(μ), where μ′ = dμ/dη."""
    if sample.offsets is not None:
        score, information = rough_ratings.score_and_information(sample.link, sample.y, eta, sample.offsets)
        return score / information, information
    link, is_log, y = LINKS[sample.link], sample.link == "log", sample.modelled_value
    lowest, highest = (-20, 40) if is_log else link.predictor(np.array([1e-4, 1 - 1e-4]))
    eta = np.clip(eta, lowest, highest)
    mean, derivative = link.mean(eta), link.derivative(eta)
    residuals = (y - mean) / derivative
    if is_log:  # Where a count is far above its mean the linear step would overshoot, and the log does not.
        residuals = np.where(y > mean + 3, np.log1p(y) - np.log1p(mean), residuals)
    return residuals, sample.trials_or_one * derivative**2 / sample.family.variance(mean)


def _sum_by_level(codes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Values shaped (columns, rows), summed to (columns, levels)."""
    return np.array([np.bincount(codes, column) for column in values])


def _inverses(matrices: np.ndarray) -> np.ndarray:
    """The inverse of each level's matrix, with the levels last."""
    return 1 / matrices if len(matrices) == 1 else np.linalg.inv(matrices.T).T
