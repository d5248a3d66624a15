"""Residuals on a common scale for any family, and the band outside which a row is a gross error."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._models.compiled import CompiledModel, Site
from postbayes._models.distributions import centre, log_density
from postbayes._models.distributions.properties import innermost
from postbayes._objective.shape import normal_scores
from postbayes._objective.values import tail_areas
from postbayes.losses._base import by_row

FAR = 3.5
"""A row whose Normal score is larger is far from the fit."""

_NARROWEST = 2.0
_LARGEST_SCORE = 36
"""Tail areas underflow just beyond this Normal score."""


@dataclass(frozen=True)
class Residuals:
    """The rows at one value of the parameters. Values are NaN for a row that is not one number with a mean.

    Attributes:
        theta: The parameters.
        y: The responses.
        below: P(Y ≤ y).
        above: P(Y ≥ y).
        discrete: Whether the row is a count or a class.
        pearson: (y − mean) / sd.
        sd: The family's sd.
        scores: Normal scores, which are standard Normal under the model. A count's is drawn within its own mass.
        least_scores: The same, but a count's is the nearest to 0 that it could be, so that chance has no part.
        predictor: The linear predictor, as far as the distribution shows it: its log odds, log mean or mean.
        design: The predictor's gradient in the parameters, which in a regression is the design matrix.
        gradients: The mean's gradient, over the sd. Their sum of squares is the Fisher information.
    """

    theta: np.ndarray
    y: np.ndarray
    below: np.ndarray
    above: np.ndarray
    discrete: np.ndarray
    pearson: np.ndarray
    sd: np.ndarray
    scores: np.ndarray
    least_scores: np.ndarray
    predictor: np.ndarray
    design: np.ndarray
    gradients: np.ndarray

    @classmethod
    def at(cls, model: CompiledModel, theta: np.ndarray, *, with_gradients: bool = True) -> "Residuals":
        """Without gradients, as suits a model with many effects, `design` and `gradients` have no columns."""
        directions = np.eye(theta.size, theta.size * with_gradients).T
        areas, rows, design, gradients = _expanded(model, theta, directions)
        below, above, discrete = areas
        # Far out, z² / 2 is nearly minus the log density, in units of the sd.
        remote = np.sign(rows.pearson) * np.sqrt(np.maximum(-2 * rows.log_density, _LARGEST_SCORE**2))
        scores = normal_scores(below, above, discrete)
        least = normal_scores(np.minimum(below, 0.5), np.minimum(above, 0.5), np.zeros_like(discrete))
        is_remote = (np.abs(least) > _LARGEST_SCORE) & np.isfinite(remote)
        scores, least = (np.where(is_remote, remote, each) for each in (scores, least))
        design, gradients = (np.nan_to_num(each, posinf=0, neginf=0) for each in (design, gradients))
        return cls(
            theta=theta,
            y=rows.y,
            below=below,
            above=above,
            discrete=discrete,
            pearson=rows.pearson,
            sd=rows.sd,
            scores=scores,
            least_scores=least,
            predictor=rows.predictor,
            design=design,
            gradients=gradients,
        )

    @property
    def features(self) -> np.ndarray:
        """What the size of the noise might follow: the fitted value, and each predictor."""
        return np.column_stack([np.nan_to_num(self.predictor, posinf=0, neginf=0), self.design])

    def covariance(self, weights: np.ndarray) -> np.ndarray:
        """The inverse Fisher information of the weighted rows. It is huge in any direction that they miss."""
        information = (self.gradients.T * weights) @ self.gradients
        ridge = 1e-10 * np.sum(self.gradients**2, axis=0) + 1e-100
        return np.linalg.inv(information + np.diag(ridge))

    def leverages(self, covariance: np.ndarray) -> np.ndarray:
        """The variance of each row's fitted mean, in units of the family's variance."""
        return np.maximum(np.sum(self.gradients @ covariance * self.gradients, axis=1), 0)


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
        tamed = np.arcsinh((features - self.middle) / self.spread).clip(*self.reach)
        return np.hstack([tamed, np.abs(tamed)])

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return np.exp(self.level + self.terms(features) @ self.coefficients)


@dataclass(frozen=True)
class Band:
    """Where the clean rows lie. It holds no row, so it can be saved, or learnt on a sample and applied to all.

    A row is inside if low ≤ z / √(s² + h) ≤ high, with h its leverage. Where the noise is the family's, z is its
    Normal score and s is 1. Otherwise z is its Pearson residual and s its local scale.

    Attributes:
        theta: The fit from which the scores are taken.
        covariance: That of `theta`, which gives the leverages. It is empty if they are left out.
        low: The lower cut.
        high: The upper cut.
        scale: None if the noise is the family's own.
        common_value: A response, such as 0 or a cap, that is too common to be an error.
    """

    theta: np.ndarray
    covariance: np.ndarray
    low: float
    high: float
    scale: LocalScale | None = None
    common_value: float | None = None

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Band":
        """The band that `dataclasses.asdict` took apart."""
        return replace(cls(**stored), scale=stored["scale"] and LocalScale(**stored["scale"]))

    def predictive_sds(self, rows: Residuals) -> np.ndarray:
        """√(s² + h) for each row."""
        scale = 1.0 if self.scale is None else self.scale(rows.features)
        return np.sqrt(scale**2 + rows.leverages(self.covariance))

    def studentised(self, rows: Residuals) -> np.ndarray:
        """z / √(s² + h) for each row."""
        return (rows.least_scores if self.scale is None else rows.pearson) / self.predictive_sds(rows)

    def excludes(self, rows: Residuals) -> np.ndarray:
        """Whether each row lies outside, given the residuals at `theta`."""
        studentised = self.studentised(rows)
        outside = (studentised < self.low) | (studentised > self.high)
        return outside & (rows.y != self.common_value)

    def without(self, rows: Residuals, group: np.ndarray) -> "Band":
        """The band, narrowed on one side to leave out a group of rows, unless that would cut into the bulk."""
        studentised = self.studentised(rows)[group]
        cut = 0.9 * np.abs(studentised).min()
        if cut < _NARROWEST:
            return self
        if studentised[0] > 0:
            return replace(self, high=min(self.high, float(cut)))
        return replace(self, low=max(self.low, -float(cut)))

    def errors(self, model: CompiledModel) -> np.ndarray:
        """Whether each of a model's rows lies outside."""
        return self.excludes(Residuals.at(model, self.theta, with_gradients=self.covariance.size > 0))


class _Rows(NamedTuple):
    y: Any
    mean: Any
    sd: Any
    pearson: Any
    predictor: Any
    log_density: Any


@compiled
def _expanded(model: CompiledModel, theta: Array, directions: Array) -> tuple[Any, _Rows, Array, Array]:
    def rows_at(point: Array) -> _Rows:
        sites = model(point).sites
        return _Rows(*(by_row(sites, list(each)) for each in zip(*map(_site_rows, sites), strict=True)))

    def along(direction: Array) -> tuple[Array, Array]:
        change = jax.jvp(rows_at, (theta,), (direction,))[1]
        return change.predictor, change.mean

    rows, (design, mean_gradients) = rows_at(theta), jax.vmap(along)(directions)
    return tail_areas.__wrapped__(model, theta), rows, design.T, (mean_gradients / rows.sd).T  # pyright: ignore


def _site_rows(site: Site) -> _Rows:
    family: Any = innermost(site.distribution)
    if site.distribution.event_shape or centre(family) is None:
        return _Rows(*[jnp.array(jnp.nan)] * len(_Rows._fields))
    y = value = site.y * 1.0
    if type(family) is dist.LogNormal:
        family, value = dist.Normal(family.loc, family.scale, validate_args=False), jnp.log(y)
    mean: Any = centre(family)
    sd = jnp.asarray(getattr(family, "scale", 1.0))
    with suppress(NotImplementedError):
        sd = jnp.where(jnp.isfinite(family.variance), jnp.sqrt(family.variance), sd)
    return _Rows(
        y, mean, sd, (value - mean) / sd, _predictor(family, mean), log_density(family, value) + jnp.log(sd)
    )


def _predictor(family: Any, mean: Array) -> Array:
    if isinstance(
        family, dist.BernoulliLogits | dist.BernoulliProbs | dist.BinomialLogits | dist.BinomialProbs
    ):
        return jnp.asarray(family.logits)
    lowest = getattr(family.support, "lower_bound", None)
    return jnp.log(mean) if isinstance(lowest, int | float) and lowest == 0 else mean
