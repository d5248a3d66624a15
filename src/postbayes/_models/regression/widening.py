"""Widen a regression's default priors where they would hold back what a loss estimates.

They start from robust scales, which suit the bulk of the rows. A mean or a high quantile of skewed data has
effects and errors on a far larger scale, and so has the coefficient of a rare level. So the priors are checked
against a rough estimate and its covariance V. A prior whose log density has the gradient g there moves the
estimate by V g, and that is kept to a tenth of a standard error. An error that is off by a third does no harm.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import jax
import numpy as np
import numpyro.distributions as dist
from scipy.special import stdtrit

from postbayes._data import scales
from postbayes._data.formulas import FittedFormula, GroupRows, Known
from postbayes._data.units import Units
from postbayes._engines.modes import MAX_COORDINATES
from postbayes._engines.runtime.compiling import on_device
from postbayes._models.problem import Anchors, Problem
from postbayes._models.regression import rough_ratings
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.families.links import LINKS
from postbayes._models.regression.least_squares import Penalty, least_squares, reweighted_least_squares
from postbayes._models.regression.linear import DEFAULT_DF, Linear, coefficient_names, sd_names
from postbayes._models.regression.priors import WIDTH, default_sigma_prior, describe, describe_default
from postbayes._models.regression.rough_fit import MAX_ROWS, Sample, completed

Estimand = Literal["mean", "bulk"] | float
"""What a loss estimates: the mean, the centre of the rows that are no outliers, or the quantile of this level."""

_MIN_ERRORS = 5.0
"""A scale of so many standard errors narrows an interval by under 3%."""

_MAX_NARROWING = 0.08
"""Priors on correlated coefficients add up. Together they may take this share of a variance."""

_MAX_SHIFT = 0.1
_EXTREMES = 50
_MAX_STEPS = 25
_MAX_LEVERAGE = 0.9


def widen_priors(problem: Problem, estimand: Estimand) -> Problem:
    """The problem with default priors that are weak beside this estimand's errors, given the rows' frequencies.

    The anchors keep the scales, and the estimands that they serve, so that binding with them repeats the priors.
    """
    defaults = _Defaults.of(problem)
    if defaults is None or estimand in defaults.anchors["priors"]["estimands"]:
        return problem
    held, size = defaults.anchors["priors"], len(defaults.linear.x)
    if estimand == "mean" and "least_for_mean" in held:
        defaults.scales[:size] = np.maximum(defaults.scales[:size], held["least_for_mean"])

    needed = defaults.scales
    if held["scales"] and problem.count > size + 1:
        with np.errstate(all="ignore"):
            needed = _scales_for_table(defaults, _sample_of(problem, defaults.linear), estimand)
    by_name = zip(defaults.names, needed.tolist(), strict=True)
    widened = {name: scale for name, scale in by_name if name in held["scales"]}
    if widened != held["scales"]:
        linear = on_device(defaults.with_scales(widened))
        problem = replace(problem, model=replace(problem.model, function=linear))
    priors = {**held, "scales": widened, "estimands": [*held["estimands"], estimand]}
    return problem.with_origin(anchors={**defaults.anchors, "priors": priors})


def allow_for_extremes(
    problem: Problem, x: np.ndarray, y: np.ndarray, offset: np.ndarray | None, known: Known
) -> Problem:
    """A problem on a sample of a table, whose priors for a mean will allow for these `extreme_rows` of the whole.

    `x` is shaped (columns, rows), as `Linear.x` is.
    """
    defaults = _Defaults.of(problem)
    assert defaults is not None
    sample = _sample_of(problem, defaults.linear)
    joined = replace(
        sample,
        x=np.hstack([sample.x.T, x]).T,
        y=np.append(sample.y, y),
        offset=np.append(sample.offset, np.zeros(y.size) if offset is None else offset),
        known=jax.tree.map(lambda *values: np.concatenate(values, axis=-1), sample.known, known),
        weights=np.append(sample.weights, np.ones(y.size)),
    )
    with np.errstate(all="ignore"):
        least = _scales_for_rows(defaults, joined, "mean")[0][: len(x)]
    priors = {**defaults.anchors["priors"], "least_for_mean": least}
    return problem.with_origin(anchors={**defaults.anchors, "priors": priors})


def extreme_rows(y: np.ndarray) -> np.ndarray:
    """The positions of the least and the greatest responses, which can rule the error of a mean."""
    if y.size <= 2 * _EXTREMES:
        return np.arange(y.size)
    order = np.argpartition(y, [_EXTREMES, -_EXTREMES])
    return np.append(order[:_EXTREMES], order[-_EXTREMES:])


def describe_priors(problem: Problem) -> dict[str, str]:
    """In words, each default prior that `widen_priors` may have changed."""
    defaults = _Defaults.of(problem)
    if defaults is None:
        return {}
    column_scale = np.asarray(defaults.linear.coefficients.scale).ravel()
    words = {}
    for row, (name, scale) in enumerate(zip(defaults.names, defaults.scales.tolist(), strict=True)):
        if np.isnan(scale):
            continue
        if row < column_scale.size:
            is_centred = defaults.design.intercept and row == 0 and column_scale.size > 1
            words[name] = describe_default(defaults.location[row], scale / column_scale[row], is_centred)
        else:
            words[name] = describe(
                default_sigma_prior(defaults.design, scale) if name == "sigma" else dist.HalfNormal(scale)
            )
    return words


class _Estimate(NamedTuple):
    """A rough estimate.

    Attributes:
        coefficients: The coefficients of `Sample.x`.
        covariances: Theirs if the model is right, and then any that allow for uneven noise or dependent rows.
        residuals: The response less its fitted value; None where that sets no prior.
    """

    coefficients: np.ndarray
    covariances: list[np.ndarray]
    residuals: np.ndarray | None = None


@dataclass(frozen=True)
class _Defaults:
    """A regression's priors as they stand.

    Attributes:
        names: The parameters whose default priors have a scale: the coefficients, sigma, and then the group sds.
        scales: Their scales; NaN where the prior is the user's.
    """

    linear: Linear
    design: FittedFormula
    anchors: Anchors
    names: list[str]
    scales: np.ndarray

    @classmethod
    def of(cls, problem: Problem) -> Self | None:
        """The problem's priors; None unless it is a regression whose priors may be widened."""
        linear, anchors = Linear.of(problem.model), problem.origin.anchors or {}
        if linear is None or problem.regression is None or anchors.get("priors") is None:
            return None
        design = problem.regression.design
        names = coefficient_names(design, linear.family)
        names += [name for name in linear.extras if name == "sigma"]
        names += [name for term in design.groups for name in sd_names(term)]
        held = anchors["priors"]["scales"]
        return cls(linear, design, anchors, names, np.array([held.get(name, np.nan) for name in names]))

    @property
    def location(self) -> np.ndarray:
        """The centre of each coefficient's prior."""
        return np.asarray(self.linear.coefficients.location).ravel()

    def penalty(self, sd: np.ndarray) -> Penalty:
        """Normal priors of these sds at the defaults' centres, for the columns of `Linear.x`."""
        if self.linear.coefficients.basis is None:
            return Penalty(self.location, np.diag(sd**-2))
        basis = np.asarray(self.linear.coefficients.basis)
        return Penalty(np.linalg.solve(basis, self.location), basis.T / sd**2 @ basis)

    def standardise(self, estimate: _Estimate) -> _Estimate:
        """Turn an estimate for the columns of `Linear.x` into one for the columns that the priors are for."""
        if self.linear.coefficients.basis is None:
            return estimate
        basis = np.asarray(self.linear.coefficients.basis)
        covariances = [basis @ covariance @ basis.T for covariance in estimate.covariances]
        return _Estimate(basis @ estimate.coefficients, covariances, estimate.residuals)

    def with_scales(self, new_scales: Mapping[str, float]) -> Linear:
        """The regression with its default priors at these scales. Its coordinates stay as they are."""
        linear = self.linear
        width = np.array(linear.coefficients.width)
        for row in range(len(width)):
            width[row] = new_scales.get(self.names[row], width[row])
        extras = dict(linear.extras)
        if "sigma" in new_scales:
            extras["sigma"] = replace(
                extras["sigma"], prior=default_sigma_prior(self.design, new_scales["sigma"])
            )
        groups = []
        for term, group in zip(self.design.groups, linear.groups, strict=True):
            sds = [
                replace(sd, prior=dist.HalfNormal(new_scales[name])) if name in new_scales else sd
                for name, sd in zip(sd_names(term), group.sds, strict=True)
            ]
            groups.append(replace(group, sds=tuple(sds)))
        coefficients = replace(linear.coefficients, width=width)
        return replace(linear, coefficients=coefficients, extras=extras, groups=tuple(groups))


def _sample_of(problem: Problem, linear: Linear) -> Sample:
    """The problem's rows that have any weight."""
    weights = problem.units.loss_weights
    whole = Sample(
        family=FAMILIES[linear.family],
        link=linear.link,
        x=np.asarray(linear.x).T,
        y=np.asarray(linear.y),
        offset=np.zeros(weights.size) if linear.offset is None else np.asarray(linear.offset),
        known=linear.known.on_host(),
        weights=weights,
        groups=tuple(GroupRows(np.asarray(group.codes), np.asarray(group.z).T) for group in linear.groups),
        units=problem.units if problem.units.arguments else None,
    )
    return whole if weights.all() else whole.take(np.flatnonzero(weights))


# The scales that are needed.


def _scales_for_table(defaults: _Defaults, whole: Sample, estimand: Estimand) -> np.ndarray:
    """The scales that a table calls for.

    A large table's extremes with a sample of the rest have larger errors than the whole, so they are tried first.
    """
    if whole.y.size > 2 * MAX_ROWS:
        rows = np.union1d(scales.sampled_copies(whole.y.size, MAX_ROWS), extreme_rows(whole.y))
        needed, all_identified = _scales_for_rows(defaults, whole.take(rows), estimand)
        if all_identified and np.array_equal(needed, defaults.scales, equal_nan=True):
            return needed
    return _scales_for_rows(defaults, whole, estimand)[0]


def _scales_for_rows(defaults: _Defaults, sample: Sample, estimand: Estimand) -> tuple[np.ndarray, bool]:
    """The scales that these rows call for, and whether the rows identify every coefficient."""
    size, rough = sample.x.shape[1], defaults.anchors["sketch"]
    sample = sample.plain()
    if not sample.weights.all():
        sample = sample.take(np.flatnonzero(sample.weights))
    if sample.weights.sum() <= size + 1:
        return defaults.scales, False
    has_fixed_unit = sample.family.has_fixed_unit(sample.link)
    reach, shares = rough["reach"], None
    if sample.known.censoring is not None and not sample.family.is_partial:
        sample, shares = completed(sample)
    if estimand != "bulk" and not has_fixed_unit:
        squares = (sample.linearised() - rough["level"]) ** 2
        reach = max(reach, np.sqrt(np.average(squares, weights=sample.weights)))
    plausible = WIDTH * reach * np.asarray(defaults.anchors["columns"]["inflation"])
    # Under separation or collinearity only the penalty bounds an error, and the prior has to decide.
    largest_error = (0.5 if has_fixed_unit else 5.0) * plausible

    penalty = defaults.penalty(100 * plausible)
    estimates = _rough_estimates(defaults, sample, penalty, estimand)
    # The stand-ins would pass for observed values, and the errors for smaller than they are.
    if shares is not None:
        covariance = penalty.covariance(sample.x, sample.weights * shares / rough["noise"] ** 2)
        estimates = [own._replace(covariances=[covariance, *own.covariances]) for own in estimates]
    widths, noise_scales, all_identified = defaults.scales[:size], defaults.scales[size:], True
    for coefficients, covariances, residuals in map(defaults.standardise, estimates):
        if not (np.isfinite(coefficients).all() and np.isfinite(covariances).all()):
            continue
        is_identified = np.diag(covariances[0]) < largest_error**2
        widths = np.where(is_identified, widths, np.maximum(widths, plausible))
        distance = coefficients - defaults.location
        widths = _weak_widths(widths, distance, covariances, is_identified, _MAX_SHIFT / len(estimates))
        all_identified &= bool(is_identified.all())
        if residuals is not None:
            noise_scales = _noise_scales(defaults, sample, residuals, estimand)
    return np.concatenate([widths, noise_scales]), all_identified


def _weak_widths(
    widths: np.ndarray,
    distance: np.ndarray,
    covariances: list[np.ndarray],
    is_identified: np.ndarray,
    most_shift: float,
) -> np.ndarray:
    """Raise the widths to the least multiple of the standard errors at which no coefficient is moved much.

    `distance` is how far each estimate lies from its prior's centre. A width of NaN is the user's, and stays.
    """
    errors = np.sqrt(np.abs([np.diag(covariance) for covariance in covariances]))
    largest = errors.max(axis=0) * is_identified
    # A shift under any one covariance is judged by the least of the errors, unless that is next to nothing.
    allowed = most_shift * np.maximum(errors.min(axis=0), errors / 4)
    multiple = _MIN_ERRORS
    while True:
        wider = np.maximum(widths, multiple * largest)
        # A Student-t log density of scale w has the gradient (ν + 1) d / (ν w² + d²) at a distance d.
        gradient = np.nan_to_num((DEFAULT_DF + 1) * distance / (DEFAULT_DF * wider**2 + distance**2))
        shifts = np.abs(np.array(covariances) @ (gradient * is_identified))
        # Its curvature at the centre is 1.25 / w², and takes V P V from the covariance.
        curvature = np.nan_to_num((DEFAULT_DF + 1) / (DEFAULT_DF * wider**2)) * is_identified
        is_weak = (shifts <= allowed) & (np.square(covariances) @ curvature <= _MAX_NARROWING * errors**2)
        # The gradient is at most 1.25 / w, which bounds the multiple that can be needed.
        if is_weak[:, is_identified].all() or multiple > 5 * widths.size / most_shift:
            return wider
        multiple *= 2**0.25


def _noise_scales(
    defaults: _Defaults, sample: Sample, residuals: np.ndarray, estimand: Estimand
) -> np.ndarray:
    """The scales of the priors on sigma and on the group sds, which are in the units of the residuals."""
    size, weights = sample.x.shape[1], sample.weights
    needed = defaults.scales[size:].copy()
    has_sigma = "sigma" in defaults.linear.extras
    if has_sigma and estimand == "mean" and weights.sum() > size + 10:
        # The robust scale is far below the sd under a long tail, and far above it if nearly all responses are equal.
        sd = np.sqrt(np.average(residuals**2, weights=weights))
        is_exact_fit = sd < 1e-4 * needed[0]
        holds_effects = bool(sample.groups) and sd > needed[0]
        if not (is_exact_fit or holds_effects) and abs(np.log2(sd / needed[0])) > 1:
            needed[0] = sd
    if sample.link == "identity":
        columns = [(term.codes, z) for term in sample.groups for z in term.z.T]
        for position, (codes, z) in enumerate(columns, start=int(has_sigma)):
            # The root mean square of the levels' own least-squares effects, weighted by their precision.
            precision = np.bincount(codes, weights * z**2)
            moment = np.bincount(codes, weights * z * residuals)
            sd = np.sqrt(np.sum(moment**2 / np.maximum(precision, 1e-300)) / precision.sum())
            needed[position] = np.maximum(needed[position], WIDTH * np.nan_to_num(sd))
    return needed


# Rough estimates, with their covariances.


def _rough_estimates(
    defaults: _Defaults, sample: Sample, penalty: Penalty, estimand: Estimand
) -> list[_Estimate]:
    """One rough estimate, or one for each later level of a multinomial response."""
    start, noise = (
        np.asarray(defaults.linear.coefficients.origin).ravel(),
        defaults.anchors["sketch"]["noise"],
    )
    if sample.family.is_multinomial:
        return [_estimate_mean(pair, penalty, start) for pair in _against_baseline(sample) if pair.y.size]
    if sample.family.is_ordinal:
        return [_estimate_ratings(sample, penalty, start, defaults.anchors["sketch"]["offsets"])]
    if sample.family.is_partial:
        return [_estimate_hazards(sample, penalty, start)]
    if estimand == "mean" or sample.family.counts_successes:
        return [_estimate_mean(sample, penalty, start)]
    if estimand == "bulk":
        return [_estimate_bulk(sample, penalty, start, noise)]
    return [_estimate_quantile(sample, penalty, start, noise, estimand)]


def _against_baseline(sample: Sample) -> Iterator[Sample]:
    """A multinomial response as one logistic regression for each later level (Begg and Gray 1984)."""
    for level in range(1, int(sample.y.max()) + 1):
        pair = sample.take(np.flatnonzero((sample.y == 0) | (sample.y == level)))
        yield replace(pair, family=FAMILIES["bernoulli"], link="logit", y=1.0 * (pair.y > 0))


def _estimate_ratings(sample: Sample, penalty: Penalty, start: np.ndarray, offsets: np.ndarray) -> _Estimate:
    """The maximum likelihood fit of an ordinal response. The sandwiches leave out the scores of its cutpoints."""
    x, y, link = sample.x, sample.y, sample.link
    fit = rough_ratings.fit_ratings(link, x, y, sample.offset, sample.weights, penalty, start, offsets)
    rows = rough_ratings.score_and_information(link, y, x @ fit.coefficients + sample.offset, fit.offsets)
    inverse = penalty.covariance(x, sample.weights * rows[1])
    return _Estimate(fit.coefficients, [fit.covariance, *_sandwiches(sample, inverse, *rows)])


def _estimate_hazards(sample: Sample, penalty: Penalty, start: np.ndarray) -> _Estimate:
    """The maximum of Cox's partial likelihood. In the sandwiches, the score residuals stand for the predictors."""
    fit, ones = sample.as_partial(start).maximised(penalty), np.ones(sample.y.size)
    inverse = np.linalg.inv(fit.information() + penalty.precision)
    sandwiches = _sandwiches(replace(sample, x=fit.score_residuals()), inverse, ones, 0 * ones)
    return _Estimate(fit.coefficients, [inverse, *sandwiches])


def _estimate_bulk(sample: Sample, penalty: Penalty, start: np.ndarray, noise: float) -> _Estimate:
    """The robust start, with the covariance that the model gives it if residuals have the scale `noise`."""
    information = np.full(sample.y.size, noise**-2)
    if sample.family.is_discrete and sample.link == "log":
        information = np.exp(np.minimum(sample.x @ start + sample.offset, np.log1p(sample.y)))
    return _Estimate(start, [penalty.covariance(sample.x, sample.weights * information)])


def _estimate_quantile(
    sample: Sample, penalty: Penalty, start: np.ndarray, noise: float, level: float
) -> _Estimate:
    """A quantile's fit, with densities from the gap between fits on either side (Hendricks and Koenker 1992)."""
    x, y, weights = sample.x, sample.linearised(), sample.weights
    # The check loss's kink is rounded less at each step.
    roundings = np.geomspace(
        np.sqrt(np.average((y - x @ start) ** 2, weights=weights)) + noise, 0.05 * noise, 20
    )

    def fit_quantile(tau: float) -> np.ndarray:
        def weigh(residuals: np.ndarray, step: int) -> np.ndarray:
            side_weights = np.where(residuals > 0, tau, 1 - tau)
            return weights * side_weights / np.maximum(np.abs(residuals), roundings[step]) / noise

        return reweighted_least_squares(x, y, start, weigh, roundings.size, penalty=penalty)

    half_width = min(level, 1 - level) / 2
    low, high = fit_quantile(level - half_width), fit_quantile(level + half_width)
    coefficients = (low + high) / 2
    residuals = y - x @ coefficients
    sparsity = np.abs(x @ (high - low)) / (2 * half_width)
    typical = max(float(np.average(sparsity, weights=weights)), 0.1 * noise)

    # V = τ (1 − τ) H⁻¹ (Σ x xᵀ) H⁻¹, with H = Σ f x xᵀ and f one over the sparsity.
    variance = level * (1 - level)
    pooled = penalty.covariance(x, weights / (variance * typical**2))
    inverse = penalty.covariance(x, weights / (variance * typical * np.maximum(sparsity, 0.1 * typical)))
    uneven = inverse @ (x.T * (weights / (variance * typical**2)) @ x) @ inverse
    scores = (level - (residuals < 0)) / (variance * typical)
    clustered = _sandwiches(sample, inverse, scores, np.zeros(y.size))[1:]
    # Few rows lie beyond an extreme quantile, so the gap there can be far too small.
    covariances = [covariance / (4 * half_width) for covariance in (pooled, uneven, *clustered)]
    return _Estimate(coefficients, covariances, None if level == 0.5 else residuals)


class _QuasiLikelihood(NamedTuple):
    """Each row's residual y − μ, score (y − μ) μ′ / φV and Fisher information μ′² / φV in η.

    Here μ′ = dμ/dη, V is the variance function and φ the dispersion.
    """

    residual: np.ndarray
    score: np.ndarray
    information: np.ndarray
    dispersion: float

    @classmethod
    def at(cls, sample: Sample, eta: np.ndarray) -> Self:
        link, weights = LINKS[sample.link], sample.weights
        mean, derivative = link.mean(eta), link.derivative(eta)
        residual = sample.modelled_value - mean
        variance = sample.family.fitted_variance(mean, residual, weights) / sample.trials_or_one
        dispersion = 1.0
        if not sample.family.is_discrete:
            dispersion = weights @ (residual**2 / variance) / (weights.sum() - sample.x.shape[1]) + 1e-100
        factor = derivative / (dispersion * variance)
        return cls(residual, residual * factor, derivative * factor, float(dispersion))


def _estimate_mean(sample: Sample, penalty: Penalty, start: np.ndarray) -> _Estimate:
    """The quasi-likelihood fit by Fisher scoring, with its own covariance and the sandwich's."""
    x, weights = sample.x, sample.weights
    is_linear = sample.link == "identity" and sample.family.has_constant_variance
    coefficients = start if is_linear else _scoring_start(sample, penalty, start)
    rows = _QuasiLikelihood.at(sample, x @ coefficients + sample.offset)
    inverse = penalty.covariance(x, weights * rows.information)
    for _ in range(_MAX_STEPS):
        gradient = x.T @ (weights * rows.score) + penalty.gradient(coefficients)
        step = inverse @ gradient
        decrement = float(gradient @ step)
        if not decrement > 1e-3:
            break
        # Halve the step until it no longer overshoots the maximum by much.
        for length in 0.5 ** np.arange(20):
            trial = coefficients + length * step
            trial_rows = _QuasiLikelihood.at(sample, x @ trial + sample.offset)
            slope = weights * trial_rows.score @ (x @ step) * trial_rows.dispersion / rows.dispersion
            if slope + penalty.gradient(trial) @ step > -decrement / 2:
                coefficients, rows = trial, trial_rows
                break
        inverse = penalty.covariance(x, weights * rows.information)
    sandwiches = _sandwiches(sample, inverse, rows.score, rows.information)
    return _Estimate(coefficients, [inverse, *sandwiches], rows.residual)


def _scoring_start(sample: Sample, penalty: Penalty, fallback: np.ndarray) -> np.ndarray:
    """One step of Fisher scoring from means halfway between each response and the average, if that is valid."""
    link, y = LINKS[sample.link], np.maximum(sample.modelled_value, 0)
    eta = link.predictor((y + np.average(y, weights=sample.weights)) / 2)
    rows = _QuasiLikelihood.at(sample, eta)
    working = eta - sample.offset + rows.residual / link.derivative(eta)
    start = least_squares(sample.x, working, sample.weights * rows.information, penalty)
    is_valid = np.isfinite(_QuasiLikelihood.at(sample, sample.x @ start + sample.offset).score).all()
    return start if is_valid else fallback


def _sandwiches(
    sample: Sample, inverse: np.ndarray, scores: np.ndarray, information: np.ndarray
) -> list[np.ndarray]:
    """HC3, V = H⁻¹ (Σ s sᵀ / (1 − h)²) H⁻¹, and then the same with the scores summed by group and by the design."""
    if not 0 < sample.x.shape[1] <= MAX_COORDINATES:  # No fit of this size is calibrated by a sandwich.
        return []
    influence = inverse @ sample.x.T
    leverage = information * np.einsum("pn,pn->n", influence, sample.x.T)
    influence *= scores / (1 - leverage.clip(0, _MAX_LEVERAGE))
    groupings = [None, *(term.codes for term in sample.groups)]
    covariances = [Units.of(sample.weights, codes).score_covariance(influence.T) for codes in groupings]
    if sample.units is not None:
        covariances.append(_under_design(sample.units, influence.T, sample.x @ inverse))
    return covariances


def _under_design(units: Units, influence: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """The covariance of the total of the rows' influences, about as wide as the design's Student intervals.

    `reach` is how far a score of 1 in each row would move each coefficient. Its squares tell how many units count.
    """
    covariance = units.score_covariance(influence * units.scale[:, None])
    shares = units.scores_by_unit((reach * units.scale[:, None]) ** 2)
    effective = (units.copies @ shares) ** 2 / (units.copies @ shares**2 + 1e-300)
    df = np.clip(effective - 1, 1, min((grouping.rank for grouping in units.groupings), default=np.inf))
    widening = stdtrit(df, 0.975) / 1.96 * np.sqrt((df + 1) / df)
    return covariance * np.outer(widening, widening)
