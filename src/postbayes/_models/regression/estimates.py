"""Rough estimates of a regression's mean or quantile with their covariances, in NumPy.

They only tell how wide the default priors must be, so a standard error that is off by a third does no harm.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from postbayes._engines.modes import MOST_COORDINATES
from postbayes._models.regression.families import FAMILIES, LINKS, PROBABILITIES
from postbayes._models.regression.responses import linearised

_MOST_STEPS = 25
_MOST_LEVERAGE = 0.9


@dataclass(frozen=True)
class Sample:
    """A regression's rows.

    Attributes:
        x: The columns, shaped (columns, rows).
        weights: How much each row counts.
        groupings: The codes of clusters or groups, within which rows may be dependent. Groups come first.
        group_columns: Those of each group term, shaped (columns, rows).
    """

    family: str
    link: str
    x: np.ndarray
    y: np.ndarray
    offset: np.ndarray
    trials: np.ndarray | None
    weights: np.ndarray
    groupings: tuple[np.ndarray, ...]
    group_columns: tuple[np.ndarray, ...]

    def taken(self, rows: np.ndarray) -> "Sample":
        """Only these rows."""
        return replace(
            self,
            x=self.x[:, rows],
            y=self.y[rows],
            offset=self.offset[rows],
            trials=None if self.trials is None else self.trials[rows],
            weights=self.weights[rows],
            groupings=tuple(codes[rows] for codes in self.groupings),
            group_columns=tuple(z[:, rows] for z in self.group_columns),
        )

    def linearised(self) -> np.ndarray:
        """A rough image of the response on the scale of `coefficients @ x`."""
        return linearised(self.y, self.trials, self.family, self.link) - self.offset

    def against_baseline(self) -> Iterator["Sample"]:
        """A categorical response as one logistic regression for each later category (Begg and Gray 1984)."""
        for category in range(1, int(self.y.max()) + 1):
            pair = self.taken(np.flatnonzero((self.y == 0) | (self.y == category)))
            yield replace(pair, family="bernoulli", link="logit", y=(pair.y > 0) * 1.0)


@dataclass(frozen=True)
class Penalty:
    """A very weak Normal prior, which keeps estimates finite under separation and collinearity."""

    centre: np.ndarray
    precision: np.ndarray

    def inverse(self, x: np.ndarray, curvature: np.ndarray) -> np.ndarray:
        """(Σ c x xᵀ + precision)⁻¹, for rows of curvature c."""
        total = x * curvature @ x.T + self.precision
        return np.linalg.inv(total + np.diag(1e-13 * np.diag(total)))

    def gradient(self, coefficients: np.ndarray) -> np.ndarray:
        """That of its log density."""
        return self.precision @ (self.centre - coefficients)


@dataclass(frozen=True)
class Estimate:
    """Coefficients of `Sample.x`.

    Attributes:
        covariances: Theirs if the model is right, and then any that allow for uneven noise or dependent rows.
        residuals: The response less its fitted value; None where that sets no prior.
    """

    coefficients: np.ndarray
    covariances: list[np.ndarray]
    residuals: np.ndarray | None = None


def of_mean(sample: Sample, penalty: Penalty, start: np.ndarray) -> Estimate:
    """The quasi-likelihood fit by Fisher scoring, with its own covariance and the sandwich's."""
    if sample.family == "lognormal":
        sample = replace(sample, family="gaussian", y=np.log(sample.y))
    x, weights = sample.x, sample.weights
    is_linear = sample.link == "identity" and FAMILIES[sample.family].response == "real"
    coefficients = start if is_linear else _first_step(sample, penalty, start)
    rows = _scores(sample, coefficients @ x + sample.offset)
    inverse = penalty.inverse(x, weights * rows.information)
    for _ in range(_MOST_STEPS):
        gradient = x @ (weights * rows.score) + penalty.gradient(coefficients)
        step = inverse @ gradient
        rise = float(gradient @ step)
        if not rise > 1e-3:
            break
        coefficients, rows = _line_search(sample, penalty, coefficients, step, rise, rows)
        inverse = penalty.inverse(x, weights * rows.information)
    sandwiches = _sandwiches(sample, inverse, rows.score, rows.information)
    return Estimate(coefficients, [inverse, *sandwiches], rows.residual)


def of_bulk(sample: Sample, penalty: Penalty, start: np.ndarray, noise: float) -> Estimate:
    """The robust start, with the covariance that the model gives it if residuals have the scale `noise`."""
    information = np.full(sample.y.size, noise**-2)
    if FAMILIES[sample.family].response == "count" and sample.link == "log":
        information = np.exp(np.minimum(start @ sample.x + sample.offset, np.log1p(sample.y)))
    return Estimate(start, [penalty.inverse(sample.x, sample.weights * information)])


def of_quantile(sample: Sample, penalty: Penalty, start: np.ndarray, noise: float, level: float) -> Estimate:
    """A quantile's fit, with densities from the gap between fits on either side (Hendricks and Koenker 1992)."""
    x, y, weights = sample.x, sample.linearised(), sample.weights
    half_width = min(level, 1 - level) / 2
    low, high = (
        _quantile_fit(x, y, weights, penalty, start, noise, level + side * half_width) for side in (-1, 1)
    )
    sparsity = np.abs((high - low) @ x) / (2 * half_width)
    typical = max(float(np.average(sparsity, weights=weights)), 0.1 * noise)

    # V = τ (1 − τ) H⁻¹ (Σ x xᵀ) H⁻¹, with H = Σ f x xᵀ and f one over the sparsity.
    variance = level * (1 - level)
    pooled = penalty.inverse(x, weights / (variance * typical**2))
    inverse = penalty.inverse(x, weights / (variance * typical * np.maximum(sparsity, 0.1 * typical)))
    coefficients = (low + high) / 2
    residuals = y - coefficients @ x
    scores = (level - (residuals < 0)) / (variance * typical)
    sandwich = inverse @ (x * (weights / (variance * typical**2)) @ x.T) @ inverse
    clustered = _sandwiches(sample, inverse, scores, np.zeros(y.size))[1:]
    # Few rows lie beyond an extreme quantile, so the gap there can be far too small.
    covariances = [each / (4 * half_width) for each in (pooled, sandwich, *clustered)]
    return Estimate(coefficients, covariances, None if level == 0.5 else residuals)


@dataclass(frozen=True)
class _Scores:
    """Each row's residual, and the gradient and Fisher information of its quasi-likelihood in η."""

    residual: np.ndarray
    score: np.ndarray
    information: np.ndarray
    dispersion: float


def _scores(sample: Sample, eta: np.ndarray) -> _Scores:
    """With μ′ = dμ/dη and variance φ V(μ): the score (y − μ) μ′ / φV, and the information μ′² / φV."""
    mean, slope = _mean_and_slope(sample.link, eta)
    kind, weights = FAMILIES[sample.family], sample.weights
    if kind.response in ("binary", "successes"):
        trials = 1.0 if sample.trials is None else np.maximum(sample.trials, 1e-9)
        mean = np.clip(mean, 1e-12, 1 - 1e-12)
        residual, variance = sample.y / trials - mean, mean * (1 - mean) / trials
    elif kind.response == "real":
        residual, variance = sample.y - mean, np.ones(mean.size)
    else:
        mean = np.where(mean > 0, mean, np.nan)
        residual, variance = sample.y - mean, mean**2 if sample.family == "gamma" else mean
    if sample.family == "negative_binomial":
        excess = weights @ ((residual**2 - mean) / (1 + mean) ** 2) / (weights @ (mean / (1 + mean)) ** 2)
        variance = variance + np.clip(excess, 0, 10) * mean**2
    dispersion = 1.0
    if not kind.is_discrete:
        dispersion = weights @ (residual**2 / variance) / (weights.sum() - len(sample.x)) + 1e-100
    precision = slope / (dispersion * variance)
    return _Scores(residual, residual * precision, slope * precision, float(dispersion))


def _mean_and_slope(link: str, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and its derivative in the linear predictor."""
    if link == "identity":
        return eta, np.ones(eta.size)
    mean = PROBABILITIES[link](eta) if link in PROBABILITIES else LINKS[link].parameter(eta, np)
    slopes = {
        "log": lambda: mean,
        "inverse": lambda: -(mean**2),
        "sqrt": lambda: 2 * eta,
        "logit": lambda: mean * (1 - mean),
        "probit": lambda: np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi),
        "cloglog": lambda: np.exp(eta - np.exp(eta)),
    }
    return mean, slopes[link]()


def _first_step(sample: Sample, penalty: Penalty, start: np.ndarray) -> np.ndarray:
    """Weighted least squares from means halfway between each response and the average; `start` if that is invalid."""
    share = sample.y if sample.trials is None else sample.y / np.maximum(sample.trials, 1)
    average = np.average(np.maximum(share, 0), weights=sample.weights)
    eta = LINKS[sample.link].predictor((np.maximum(share, 0) + average) / 2)
    rows = _scores(sample, eta)
    moment = sample.x @ (sample.weights * (rows.information * (eta - sample.offset) + rows.score))
    found = penalty.inverse(sample.x, sample.weights * rows.information) @ moment
    return found if np.isfinite(_scores(sample, found @ sample.x + sample.offset).score).all() else start


def _line_search(
    sample: Sample, penalty: Penalty, coefficients: np.ndarray, step: np.ndarray, rise: float, before: _Scores
) -> tuple[np.ndarray, _Scores]:
    """Halve a step until it no longer overshoots the maximum by much. `rise` is the first slope along it."""
    change = step @ sample.x
    for length in 0.5 ** np.arange(20):
        trial = coefficients + length * step
        rows = _scores(sample, trial @ sample.x + sample.offset)
        slope = sample.weights * rows.score @ change * rows.dispersion / before.dispersion
        if slope + penalty.gradient(trial) @ step > -rise / 2:
            return trial, rows
    return coefficients, before


def _sandwiches(
    sample: Sample, inverse: np.ndarray, scores: np.ndarray, information: np.ndarray
) -> list[np.ndarray]:
    """HC3, V = H⁻¹ (Σ s sᵀ / (1 − h)²) H⁻¹, and then the same with the scores summed over each grouping."""
    if not 0 < len(sample.x) <= MOST_COORDINATES:  # No fit of this size is calibrated by a sandwich.
        return []
    influence = inverse @ sample.x
    leverage = information * np.einsum("pn,pn->n", influence, sample.x)
    influence *= scores / (1 - leverage.clip(0, _MOST_LEVERAGE))
    weighted = influence * sample.weights
    totals = [np.array([np.bincount(codes, each) for each in weighted]) for codes in sample.groupings]
    return [weighted @ influence.T, *(each @ each.T for each in totals)]


def _quantile_fit(
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    penalty: Penalty,
    start: np.ndarray,
    noise: float,
    level: float,
) -> np.ndarray:
    """Reweighted least squares, with the check loss's kink rounded less at each step."""
    coefficients, residuals = start, y - start @ x
    widest = np.sqrt(np.average(residuals**2, weights=weights)) + noise
    for rounding in np.geomspace(widest, 0.05 * noise, 20):
        curvature = (
            weights * np.where(residuals > 0, level, 1 - level) / np.maximum(np.abs(residuals), rounding)
        )
        gradient = x @ (curvature * residuals) / noise + penalty.gradient(coefficients)
        coefficients = coefficients + penalty.inverse(x, curvature / noise) @ gradient
        residuals = y - coefficients @ x
    return coefficients
