"""Residuals on a common scale for any family, and the band outside which a row is a gross error."""

import inspect
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy.special import ndtri

from postbayes._data import scales
from postbayes._data.formulas.known import EXACT
from postbayes._engines.runtime.compiling import PyTree, compiled
from postbayes._models.compiled import CompiledModel, Site
from postbayes._models.distributions import centre, log_density
from postbayes._models.distributions.beta_binomial import BetaBinomialLogits
from postbayes._models.distributions.censored import uncensored
from postbayes._models.distributions.cumulative import OrderedCategory
from postbayes._models.distributions.properties import innermost
from postbayes._models.distributions.zeros import PositiveCounts, WithZeros
from postbayes._models.regression.linear import Linear
from postbayes._models.regression.rough_fit import MAX_ROWS
from postbayes._models.regression.smooths import Roughness
from postbayes._objective.values import positive_part, tail_areas
from postbayes.losses._base import by_row

FAR = 3.5
"""A row whose Normal score is larger is far from the fit."""

_NARROWEST_CUT = 2.0
_LARGEST_SCORE = 36
"""Tail areas underflow just beyond this Normal score."""

_HAS_LOGITS = (
    dist.BernoulliLogits,
    dist.BernoulliProbs,
    dist.BinomialLogits,
    dist.BinomialProbs,
    BetaBinomialLogits,
)


def normal_scores(below: np.ndarray, above: np.ndarray, discrete: np.ndarray) -> np.ndarray:
    """Quantile residuals, which are standard Normal under the model. A count's is drawn within its own mass."""
    mass = np.where(discrete, np.maximum(below + above - 1, 0), 0)
    share = np.random.default_rng(0).random(mass.size)
    return _normal_quantiles(below - share * mass, above - (1 - share) * mass)


def _have_mass(discrete: np.ndarray, censoring: np.ndarray | None) -> np.ndarray:
    return discrete if censoring is None else censoring != EXACT


def _expected_scores(below: np.ndarray, above: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The mean (φ(a) − φ(b)) / (Φ(b) − Φ(a)) of a Normal score between a row's two ends, or its one score."""
    mass = below + above - 1
    at_lower, at_upper = (np.exp(-(ndtri(area) ** 2) / 2) / np.sqrt(2 * np.pi) for area in (above, below))
    return np.where(mass > 1e-9, (at_lower - at_upper) / np.maximum(mass, 1e-9), scores)


def scale_about_zero(residuals: np.ndarray, frequency: np.ndarray) -> float:
    """The robust scale of residuals about 0. It is positive."""
    sample = residuals[scales.representatives(frequency, 10 * MAX_ROWS)]
    return max(scales.spread(np.append(sample, -sample)), 1e-150)


def _normal_quantiles(below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """Φ⁻¹(below), computed from the smaller of the two tail areas, which has more digits."""
    quantiles = ndtri(np.maximum(np.minimum(below, above), 1e-300))
    return np.where(below < above, quantiles, -quantiles)


@dataclass(frozen=True)
class Residuals:
    """The rows at one value of the parameters. Values are NaN for a row that is not one number with a mean.

    Attributes:
        theta: The parameters.
        y: The responses.
        below: P(Y ≤ y).
        above: P(Y ≥ y).
        discrete: Whether the row is a count or a class.
        are_proportions: Whether every row is a continuous value between 0 and 1.
        pearson: (y − mean) / sd or, if the response is censored, the expected Normal score.
        sd: The family's sd.
        scores: Normal scores, which are standard Normal under the model. A count's is drawn within its own mass.
        least_scores: The same, but a count's is the nearest to 0 that it could be, so that chance has no part.
        predictor: The linear predictor, as far as the distribution shows it: its log odds, log mean or mean.
        design: The predictor's gradient, shaped (rows, parameters). In a regression it is the design matrix.
        gradients: The mean's gradient, over the sd. Their sum of squares is the Fisher information.
        are_ratings: Whether every row is an ordered category. Its mean is then the linear predictor, and its residual
            and sd are those of Fisher scoring.
        smooths: The penalty of any smooths. Their penalised columns are 0 in `design`, so that x alone places a row.
        censoring: That of `Known`.
    """

    theta: np.ndarray
    y: np.ndarray
    below: np.ndarray
    above: np.ndarray
    discrete: np.ndarray
    are_proportions: bool
    pearson: np.ndarray
    sd: np.ndarray
    scores: np.ndarray
    least_scores: np.ndarray
    predictor: np.ndarray
    design: np.ndarray
    gradients: np.ndarray
    are_ratings: bool = False
    smooths: Roughness | None = None
    censoring: np.ndarray | None = None

    @classmethod
    def at(
        cls, model: CompiledModel, theta: np.ndarray, *, with_gradients: bool = True, past_zeros: bool = True
    ) -> Self:
        """The residuals at `theta`. Without gradients, as suits many effects, the two matrices have no columns.

        If `past_zeros`, zeros that have a parameter of their own lie on the fit and hold no information, and the
        other rows are judged given that they are positive.
        """
        directions = np.eye(theta.size if with_gradients else 0, theta.size)
        (below, above, discrete), rows, design, gradients = _linearise(model, theta, directions, past_zeros)
        is_zero = rows.is_modelled_zero == 1
        below, above = np.where(is_zero, 0.5, below), np.where(is_zero, 0.5, above)
        are_proportions = bool(np.all(rows.is_proportion == 1))
        if are_proportions:  # The precision cancels from the mean a / (a + b), but for rounding.
            moves_mean = (np.abs(design) > 1e-9).any(axis=0)
            design, gradients = design * moves_mean, gradients * moves_mean
        linear = Linear.of(model)
        censoring = (
            None if linear is None or linear.known.censoring is None else np.asarray(linear.known.censoring)
        )
        scores = normal_scores(below, above, _have_mass(discrete, censoring))
        smooths = linear.roughness if linear and with_gradients else None
        if smooths is not None:
            design = design * ~np.isin(np.arange(theta.size), smooths.positions)
        least_scores = _normal_quantiles(np.minimum(below, 0.5), np.minimum(above, 0.5))
        # Where the tail area underflows, z² / 2 is nearly minus the log density, in units of the sd.
        remote = np.sign(rows.pearson) * np.sqrt(np.maximum(-2 * rows.log_density, _LARGEST_SCORE**2))
        is_remote = (np.abs(least_scores) > _LARGEST_SCORE) & np.isfinite(remote)
        return cls(
            theta=theta,
            y=rows.y,
            below=below,
            above=above,
            discrete=discrete,
            are_proportions=are_proportions,
            pearson=rows.pearson if censoring is None else _expected_scores(below, above, scores),
            sd=rows.sd,
            scores=np.where(is_remote, remote, scores),
            least_scores=np.where(is_remote, remote, least_scores),
            predictor=rows.predictor,
            design=_finite_or_zero(design),
            gradients=_finite_or_zero(gradients),
            are_ratings=bool(np.all(rows.is_rating == 1)),
            smooths=smooths,
            censoring=censoring,
        )

    @property
    def have_mass(self) -> np.ndarray:
        """Whether each row has a probability, within which its Normal score is drawn."""
        return _have_mass(self.discrete, self.censoring)

    @classmethod
    def of_studentised(
        cls,
        z: np.ndarray,
        y: np.ndarray,
        *,
        sd: np.ndarray,
        predictor: np.ndarray,
        design: np.ndarray,
        gradients: np.ndarray,
        theta: np.ndarray,
    ) -> Self:
        """The residuals of a fit in NumPy, which serve as their own scores and have no tail areas."""
        unknown, discrete = np.full(z.size, np.nan), np.zeros(z.size, dtype=bool)
        return cls(theta, y, unknown, unknown, discrete, False, z, sd, z, z, predictor, design, gradients)

    @property
    def standardised(self) -> np.ndarray:
        """The residuals whose size and tails are learnt: Pearson's, or for proportions the Normal scores.

        A proportion's skew changes with its mean, so no scale gives the rows' Pearson residuals a common tail. And
        that of 1e-9 is small, though its pull on the log loss, which is linear in log y and log(1 − y), is great.
        """
        return self.scores if self.are_proportions else self.pearson

    @cached_property
    def features(self) -> np.ndarray:
        """The columns that the size of the noise might follow: the fitted value, and each predictor."""
        return np.column_stack([_finite_or_zero(self.predictor), self.design])

    def covariance(self, weights: np.ndarray) -> np.ndarray:
        """The inverse Fisher information of the weighted rows. It is huge in any direction that they miss."""
        information = (self.gradients.T * weights) @ self.gradients
        if self.smooths is not None:
            information += self.smooths.hessian(np.eye(self.theta.size))
        ridge = 1e-10 * np.sum(self.gradients**2, axis=0) + 1e-100
        return np.linalg.inv(information + np.diag(ridge))

    def score(self, weights: np.ndarray) -> np.ndarray:
        """The gradient of the weighted rows' quasi-likelihood, less that of any penalty."""
        score = self.gradients.T @ (weights * self.pearson)
        if self.smooths is None:
            return score
        return score - self.smooths.gradient(self.theta, np.eye(self.theta.size))

    def coefficient_count(self, weights: np.ndarray) -> int:
        """How many parameters move the rows' location. A smooth counts for its effective degrees of freedom."""
        if self.smooths is None:
            return int(self.design.any(axis=0).sum())
        return round(float(weights @ self.leverages(self.covariance(weights))))

    def leverages(self, covariance: np.ndarray) -> np.ndarray:
        """The variance of each row's fitted mean, in units of the family's variance."""
        return np.maximum(np.sum(self.gradients @ covariance * self.gradients, axis=1), 0)


def _finite_or_zero(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0.0)


@dataclass(frozen=True)
class LocalScale:
    """How many times the family's noise a row has: exp(level + terms @ coefficients).

    The terms are t and |t| for each feature x, with t = asinh((x − middle) / spread). So the scale can follow a
    power of a feature, or of its distance from the middle. Beyond `reach`, the range of t in the rows that it was
    learnt from, it stays level.
    """

    middle: np.ndarray
    spread: np.ndarray
    reach: np.ndarray
    level: float
    coefficients: np.ndarray

    def terms(self, features: np.ndarray) -> np.ndarray:
        """A column for each coefficient."""
        t = np.arcsinh((features - self.middle) / self.spread).clip(*self.reach)
        return np.hstack([t, np.abs(t)])

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return np.exp(self.level + self.terms(features) @ self.coefficients)


@dataclass(frozen=True)
class Band:
    """Where the clean rows lie. It holds no row, so it can be saved, or learnt on a sample and applied to all.

    A row is inside if low ≤ z / √(s² + h) ≤ high, with h its leverage. Where the noise is the family's, z is its
    Normal score and s is 1. Otherwise z is its standardised residual and s its local scale.

    Attributes:
        theta: The fit from which the scores are taken.
        covariance: That of `theta`, which gives the leverages. It is empty if they are left out.
        low: The lower cut.
        high: The upper cut.
        scale: None if the noise is the family's own.
        common_value: A response, such as 0 or a cap, that is too common to be an error.
        uses_scores: Whether z is the Normal score even with a local scale. Older saved bands never did so.
    """

    theta: np.ndarray
    covariance: np.ndarray
    low: float
    high: float
    scale: LocalScale | None = None
    common_value: float | None = None
    uses_scores: bool = False

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        """The band that `dataclasses.asdict` took apart."""
        return replace(cls(**stored), scale=LocalScale(**stored["scale"]) if stored["scale"] else None)

    def predictive_sds(self, rows: Residuals) -> np.ndarray:
        """√(s² + h) for each row."""
        scale = 1.0 if self.scale is None else self.scale(rows.features)
        return np.sqrt(scale**2 + rows.leverages(self.covariance))

    def studentise(self, rows: Residuals) -> np.ndarray:
        """z / √(s² + h) for each row."""
        z = rows.least_scores if self.scale is None or self.uses_scores else rows.pearson
        return z / self.predictive_sds(rows)

    def excludes(self, rows: Residuals) -> np.ndarray:
        """Whether each row lies outside, given the residuals at `theta`."""
        studentised = self.studentise(rows)
        is_outside = (studentised < self.low) | (studentised > self.high)
        return is_outside & (rows.y != self.common_value)

    def errors(self, model: CompiledModel) -> np.ndarray:
        """Whether each of a model's rows lies outside."""
        return self.excludes(Residuals.at(model, self.theta, with_gradients=self.covariance.size > 0))

    def narrow_to_exclude(self, rows: Residuals, group: np.ndarray) -> Self:
        """The band, narrowed on one side to leave out a group of rows, unless that would cut into the bulk."""
        studentised = self.studentise(rows)[group]
        cut = float(0.9 * np.abs(studentised).min())
        if cut < _NARROWEST_CUT:
            return self
        if studentised[0] > 0:
            return replace(self, high=min(self.high, cut))
        return replace(self, low=max(self.low, -cut))


class _Moments(NamedTuple):
    """The rows' location and scale, named as in `Residuals`. The log density is in units of the sd."""

    y: Array
    mean: Array
    sd: Array
    pearson: Array
    predictor: Array
    log_density: Array
    is_proportion: Array
    is_rating: Array
    is_modelled_zero: Array | bool = False


@compiled
def _linearise(model: CompiledModel, theta: Array, directions: Array, past_zeros: bool) -> PyTree:
    """The tail areas and moments at `theta`, and the derivatives of the predictor and the mean in each direction."""
    is_regression = Linear.of(model) is not None

    def moments_at(point: Array) -> _Moments:
        sites = model(point).sites
        of_site = _positive_moments if past_zeros else _site_moments
        by_site = [of_site(site, is_regression) for site in sites]
        return _Moments(*(by_row(sites, list(field)) for field in zip(*by_site, strict=True)))

    def derivatives_along(direction: Array) -> tuple[Array, Array]:
        tangent = jax.jvp(moments_at, (theta,), (direction,))[1]
        return tangent.predictor, tangent.mean

    moments = moments_at(theta)
    design, mean_gradients = jax.vmap(derivatives_along)(directions)
    areas = inspect.unwrap(tail_areas)(model, theta, past_zeros)
    return areas, moments, design.T, (mean_gradients / moments.sd).T


def _positive_moments(site: Site, is_regression: bool) -> _Moments:
    """The moments of a site's `positive_part`. No parameter moves the mean of a zero."""
    moments = _site_moments(positive_part(site), is_regression)
    if not isinstance(site.distribution, WithZeros):
        return moments
    is_zero = site.y == 0
    return moments._replace(
        y=site.y,
        mean=jnp.where(is_zero, 0, moments.mean),
        pearson=jnp.where(is_zero, 0, moments.pearson),
        is_modelled_zero=is_zero,
    )


def _site_moments(site: Site, is_regression: bool) -> _Moments:
    distribution: Any = innermost(uncensored(site.distribution))
    y = value = site.y * 1.0
    if isinstance(distribution, OrderedCategory):
        score, information = distribution.score_and_information(y)
        eta, sd = distribution.eta, jnp.maximum(information, 1e-100) ** -0.5
        return _Moments(
            y, eta, sd, score * sd, eta, log_density(distribution, y), jnp.array(False), jnp.array(True)
        )
    if type(distribution) is dist.LogNormal:
        distribution = dist.Normal(distribution.loc, distribution.scale, validate_args=False)
        value = jnp.log(y)
    mean = None if site.distribution.event_shape else centre(distribution)
    if mean is None:
        return _Moments(*[jnp.array(jnp.nan)] * len(_Moments._fields))
    sd = jnp.asarray(getattr(distribution, "scale", 1.0))
    with suppress(NotImplementedError):
        sd = jnp.where(jnp.isfinite(distribution.variance), jnp.sqrt(distribution.variance), sd)
    predictor = _linear_predictor(distribution, mean, is_regression)
    density = log_density(distribution, value) + jnp.log(sd)
    is_proportion = jnp.array(_is_proportion(distribution))
    return _Moments(y, mean, sd, (value - mean) / sd, predictor, density, is_proportion, jnp.array(False))


def _is_proportion(distribution: dist.Distribution) -> bool:
    return isinstance(distribution.support, type(dist.constraints.unit_interval))


def _linear_predictor(distribution: Any, mean: Array, is_regression: bool) -> Array:
    """The mean under the usual link for the distribution's support."""
    if isinstance(distribution, _HAS_LOGITS):
        return jnp.asarray(distribution.logits)
    if isinstance(distribution, PositiveCounts):
        return jnp.log(distribution.base_dist.mean)
    # A user's own model of proportions keeps the log mean, since saved bands hold coefficients of it.
    if is_regression and _is_proportion(distribution):
        return jnp.log(mean) - jnp.log1p(-mean)
    lowest = getattr(distribution.support, "lower_bound", None)
    return jnp.log(mean) if isinstance(lowest, int | float) and lowest == 0 else mean
