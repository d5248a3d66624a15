"""Widen a regression's default priors where they would hold back what a loss estimates.

They start from robust scales, which suit the bulk of the rows. A mean or a high quantile of skewed data has
effects and errors on a far larger scale, and so has the coefficient of a rare level. So the priors are checked
against a rough estimate and its covariance V. A prior whose log density has the gradient g there moves the
estimate by V g, and that is kept to a tenth of a standard error.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from postbayes._data import scales
from postbayes._engines.runtime.compiling import on_device
from postbayes._models.problem import Problem
from postbayes._models.regression import estimates, priors
from postbayes._models.regression.estimates import Estimate, Penalty, Sample
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.linear import DEFAULT_DF, Linear
from postbayes._models.regression.sketch import MOST_ROWS

Estimand = Literal["mean", "bulk"] | float
"""What a loss estimates: the mean, the centre of the rows that are no outliers, or the quantile of this level."""

_LEAST_ERRORS = 5.0
"""A scale of so many standard errors narrows an interval by under 3%."""

_MOST_SHIFT = 0.1
_EXTREMES = 50


def widened(problem: Problem, estimand: Estimand) -> Problem:
    """The problem with default priors that are weak beside this estimand's errors, given the rows' frequencies.

    The anchors keep the scales, and the estimands that they serve, so that binding with them repeats the priors.
    """
    linear, anchors, regression = Linear.of(problem.model), problem.origin.anchors or {}, problem.regression
    held = anchors.get("priors")
    if linear is None or held is None or estimand in held["estimands"]:
        return problem
    assert regression is not None
    names = priors.scaled_names(regression.design, linear.family)
    current = np.array([held["scales"].get(name, np.nan) for name in names])

    if estimand == "mean" and "least_for_mean" in held:
        current[: len(linear.x)] = np.maximum(current[: len(linear.x)], held["least_for_mean"])

    needed = current
    if held["scales"] and problem.count > len(linear.x) + 1:
        with np.errstate(all="ignore"):
            needed = _needed_on_enough_rows(
                _Defaults(linear, anchors, current), _sample_of(problem, linear), estimand
            )
    found = {name: float(scale) for name, scale in zip(names, needed, strict=True) if name in held["scales"]}
    anchors = {**anchors, "priors": {**held, "scales": found, "estimands": [*held["estimands"], estimand]}}
    if found == held["scales"]:
        return problem.with_origin(anchors=anchors)
    linear = on_device(priors.rescaled(linear, regression.design, found))
    return replace(problem, model=replace(problem.model, function=linear)).with_origin(anchors=anchors)


def knowing_extremes(
    problem: Problem, x: np.ndarray, y: np.ndarray, offset: np.ndarray | None, trials: np.ndarray | None
) -> Problem:
    """A problem on a sample of a table, whose priors for a mean will allow for these `extremes` of the whole."""
    linear, anchors, regression = Linear.of(problem.model), problem.origin.anchors or {}, problem.regression
    assert linear is not None
    assert regression is not None
    sample, held = _sample_of(problem, linear), anchors["priors"]
    joined = replace(
        sample,
        x=np.hstack([sample.x, x]),
        y=np.append(sample.y, y),
        offset=np.append(sample.offset, np.zeros(y.size) if offset is None else offset),
        trials=None if trials is None else np.append(np.asarray(sample.trials), trials),
        weights=np.append(sample.weights, np.ones(y.size)),
    )
    names = priors.scaled_names(regression.design, linear.family)
    defaults = _Defaults(linear, anchors, np.array([held["scales"].get(name, np.nan) for name in names]))
    with np.errstate(all="ignore"):
        least = _needed(defaults, joined, "mean")[0][: len(x)]
    return problem.with_origin(anchors={**anchors, "priors": {**held, "least_for_mean": least}})


def extremes(y: np.ndarray) -> np.ndarray:
    """The positions of the least and the greatest responses, which can rule the error of a mean."""
    if y.size <= 2 * _EXTREMES:
        return np.arange(y.size)
    order = np.argpartition(y, [_EXTREMES, -_EXTREMES])
    return np.append(order[:_EXTREMES], order[-_EXTREMES:])


def described(problem: Problem) -> dict[str, str]:
    """In words, each default prior that `widened` may have changed."""
    linear, held = Linear.of(problem.model), (problem.origin.anchors or {}).get("priors")
    if linear is None or held is None:
        return {}
    assert problem.regression is not None
    return priors.described_defaults(linear, problem.regression.design, held["scales"])


@dataclass(frozen=True)
class _Defaults:
    """A regression's priors as they stand.

    Attributes:
        scales: In the order of `priors.scaled_names`; NaN where the prior is the user's.
    """

    linear: Linear
    anchors: Mapping[str, Any]
    scales: np.ndarray

    def standardised(self, estimate: Estimate) -> Estimate:
        """An estimate for the columns of `Linear.x`, as one for the columns that the priors are for."""
        if self.linear.coefficients.basis is None:
            return estimate
        basis = np.asarray(self.linear.coefficients.basis)
        covariances = [basis @ each @ basis.T for each in estimate.covariances]
        return replace(estimate, coefficients=basis @ estimate.coefficients, covariances=covariances)

    def penalty(self, sd: np.ndarray) -> Penalty:
        """Normal priors of these sds at the defaults' centres, for the columns of `Linear.x`."""
        if self.linear.coefficients.basis is None:
            return Penalty(self.location, np.diag(sd**-2))
        basis = np.asarray(self.linear.coefficients.basis)
        return Penalty(np.linalg.solve(basis, self.location), basis.T / sd**2 @ basis)

    @property
    def location(self) -> np.ndarray:
        """The centre of each coefficient's prior."""
        return np.asarray(self.linear.coefficients.location).ravel()

    @property
    def has_fixed_unit(self) -> bool:
        """Whether coefficients are log odds or log rates, which separation can send to infinity."""
        return FAMILIES[self.linear.family].is_discrete and self.linear.link not in ("identity", "sqrt")


def _sample_of(problem: Problem, linear: Linear) -> Sample:
    """The rows that count."""
    weights, cluster = problem.units.loss_weights, problem.units.cluster
    groupings = [np.asarray(group.codes) for group in linear.groups]
    whole = Sample(
        linear.family,
        linear.link,
        np.asarray(linear.x),
        np.asarray(linear.y),
        np.zeros(weights.size) if linear.offset is None else np.asarray(linear.offset),
        None if linear.trials is None else np.asarray(linear.trials),
        weights,
        tuple(groupings if cluster is None else [*groupings, cluster]),
        tuple(np.asarray(group.z) for group in linear.groups),
    )
    return whole if weights.all() else whole.taken(np.flatnonzero(weights))


def _needed_on_enough_rows(defaults: _Defaults, whole: Sample, estimand: Estimand) -> np.ndarray:
    """A large table's extremes with a sample of the rest have larger errors than the whole, so they go first."""
    if whole.y.size > 2 * MOST_ROWS:
        rows = np.union1d(scales.sampled_copies(whole.y.size, MOST_ROWS), extremes(whole.y))
        needed, all_identified = _needed(defaults, whole.taken(rows), estimand)
        if all_identified and np.array_equal(needed, defaults.scales, equal_nan=True):
            return needed
    return _needed(defaults, whole, estimand)[0]


def _needed(defaults: _Defaults, sample: Sample, estimand: Estimand) -> tuple[np.ndarray, bool]:
    """The scales that these rows call for, and whether the rows identify every coefficient."""
    size, sketch = len(sample.x), defaults.anchors["sketch"]
    reach = sketch["reach"]
    if estimand != "bulk" and not defaults.has_fixed_unit:
        squares = (sample.linearised() - sketch["level"]) ** 2
        reach = max(reach, np.sqrt(np.average(squares, weights=sample.weights)))
    plausible = priors.WIDTH * reach * np.asarray(defaults.anchors["columns"]["inflation"])

    found = _estimates(defaults, sample, defaults.penalty(100 * plausible), estimand)
    widths, others, all_identified = defaults.scales[:size], defaults.scales[size:], True
    for estimate in map(defaults.standardised, found):
        if not all(np.isfinite(each).all() for each in [estimate.coefficients, *estimate.covariances]):
            continue
        # Under separation or collinearity only the penalty bounds an error, and the prior has to decide.
        limit = 0.5 if defaults.has_fixed_unit else 5.0
        is_identified = np.diag(estimate.covariances[0]) < (limit * plausible) ** 2
        widths = np.where(is_identified, widths, np.maximum(widths, plausible))
        distance = estimate.coefficients - defaults.location
        widths = _wide_enough(widths, distance, estimate.covariances, is_identified, _MOST_SHIFT / len(found))
        all_identified &= bool(is_identified.all())
        if estimate.residuals is not None:
            others = _other_scales(defaults, sample, estimate.residuals, estimand)
    return np.concatenate([widths, others]), all_identified


def _estimates(defaults: _Defaults, sample: Sample, penalty: Penalty, estimand: Estimand) -> list[Estimate]:
    """One rough estimate, or one for each later category of a categorical response."""
    response, noise = FAMILIES[sample.family].response, defaults.anchors["sketch"]["noise"]
    start = np.asarray(defaults.linear.coefficients.origin).ravel()
    if response == "category":
        return [estimates.of_mean(each, penalty, start) for each in sample.against_baseline() if each.y.size]
    if estimand == "mean" or response in ("binary", "successes"):  # A share has no gross errors.
        return [estimates.of_mean(sample, penalty, start)]
    if estimand == "bulk":
        return [estimates.of_bulk(sample, penalty, start, noise)]
    return [estimates.of_quantile(sample, penalty, start, noise, estimand)]


def _wide_enough(
    widths: np.ndarray,
    distance: np.ndarray,
    covariances: list[np.ndarray],
    is_identified: np.ndarray,
    most_shift: float,
) -> np.ndarray:
    """Raise the widths to the least multiple of the standard errors at which no coefficient is moved much.

    `distance` is how far each estimate lies from its prior's centre. A width of NaN is the user's, and stays.
    """
    errors = np.sqrt(np.abs([np.diag(each) for each in covariances]))
    largest = errors.max(axis=0) * is_identified
    # A shift under any one covariance is judged by the least of the errors, unless that is next to nothing.
    allowed = most_shift * np.maximum(errors.min(axis=0), errors / 4)
    multiple = _LEAST_ERRORS
    while True:
        wider = np.maximum(widths, multiple * largest)
        gradient = np.nan_to_num((DEFAULT_DF + 1) * distance / (DEFAULT_DF * wider**2 + distance**2))
        shifts = np.abs(np.array(covariances) @ (gradient * is_identified))
        # The gradient is at most 1.25 / width, which bounds the multiple that can be needed.
        if (shifts <= allowed)[:, is_identified].all() or multiple > 5 * widths.size / most_shift:
            return wider
        multiple *= 2**0.25


def _other_scales(
    defaults: _Defaults, sample: Sample, residuals: np.ndarray, estimand: Estimand
) -> np.ndarray:
    """The scales of the priors on sigma and on the group sds, which are in the units of the residuals."""
    linear, weights = defaults.linear, sample.weights
    found = defaults.scales[len(sample.x) :].copy()
    has_sigma = "sigma" in linear.extras
    if has_sigma and estimand == "mean" and weights.sum() > len(sample.x) + 10:
        # The robust scale is far below the sd under a long tail, and far above it if nearly all responses are equal.
        sd = np.sqrt(np.average(residuals**2, weights=weights))
        is_exact_fit = sd < 1e-4 * found[0]
        if not is_exact_fit and abs(np.log2(sd / found[0])) > 1:
            found[0] = sd
    if linear.link == "identity":
        position = int(has_sigma)
        for codes, columns in zip(sample.groupings, sample.group_columns, strict=False):
            for z in columns:
                # The root mean square of the levels' own least-squares effects, weighted by their precision.
                precision, moment = (
                    np.bincount(codes, weights * z**2),
                    np.bincount(codes, weights * z * residuals),
                )
                sd = np.sqrt(np.sum(moment**2 / np.maximum(precision, 1e-300)) / precision.sum())
                found[position] = np.maximum(found[position], priors.WIDTH * np.nan_to_num(sd))
                position += 1
    return found
