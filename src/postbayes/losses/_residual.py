"""Losses that fit one number a row and assume no distribution around it."""

from typing import ClassVar, Literal

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpy.typing import ArrayLike

from postbayes._errors import DataError, ModelError, listing
from postbayes._models.distributions import centre, unwrap
from postbayes._validation import number
from postbayes.losses._base import Loss, SiteScale, coordinate_axes
from postbayes.losses._sites import LossWithUnit, checked_scale


class Squared(Loss):
    r"""Half the squared residual, $\ell = (y - \mu)^2 / 2$. It fits the mean, in the units of the data."""

    predictive: ClassVar[bool] = False
    _fits_one_number = True
    _fits_mean = True
    _minimiser = "mean"

    def __call__(self, distribution: dist.Distribution, y: Array) -> Array:
        return _sum_coordinates(distribution, (y - fitted_value(distribution)) ** 2 / 2)


class Huber(LossWithUnit):
    r"""Quadratic up to `threshold` units from the fit and linear beyond, so one row's pull is bounded.

    It does not resist outliers in the predictors; `Beta` does.

    Attributes:
        threshold: The default keeps 95% efficiency under Normal noise.
        unit: By default the MAD of a robust fit's residuals.
    """

    threshold: float
    predictive: ClassVar[bool] = False
    _fits_one_number = True

    def __init__(self, threshold: float = 1.345, *, unit: ArrayLike | None = None) -> None:
        self.threshold = number("Huber", "threshold", threshold, 0)
        self.unit = checked_scale("Huber", "unit", unit)

    def __call__(self, distribution: dist.Distribution, y: Array) -> Array:
        z = self._standardise(distribution, y)
        is_near = jnp.abs(z) <= self.threshold
        values = jnp.where(is_near, z**2 / 2, self.threshold * (jnp.abs(z) - self.threshold / 2))
        return _sum_coordinates(distribution, values)

    def weights(self, distribution: dist.Distribution, y: Array) -> Array:
        weights = self.threshold / jnp.maximum(jnp.abs(self._standardise(distribution, y)), self.threshold)
        return weights.min(axis=coordinate_axes(distribution))

    @property
    def _estimand(self) -> Literal["bulk"] | float:
        return "bulk" if self.bounded else 0.5

    def _standardise(self, distribution: dist.Distribution, y: Array) -> Array:
        return (y - fitted_value(distribution)) / (1.0 if self.unit is None else self.unit)


class Quantile(Loss):
    r"""The check loss, $\ell = r\,(\tau - 1[r < 0])$ with $r = y - \mu$, which fits a quantile.

    Attributes:
        level: $\tau$; 0.5 fits the median.
    """

    level: float
    smooth: ClassVar[bool] = False
    predictive: ClassVar[bool] = False
    _fits_one_number = True
    _minimiser = "quantile"

    def __init__(self, level: float) -> None:
        self.level = number("Quantile", "level (0.9 for 90%)", level, 0, 1)

    def __call__(self, distribution: dist.Distribution, y: Array) -> Array:
        residual = y - fitted_value(distribution)
        return _sum_coordinates(distribution, residual * (self.level - (residual < 0)))

    @property
    def _quantile_level(self) -> float:
        return self.level

    @property
    def _estimand(self) -> Literal["bulk"] | float:
        return "bulk" if self.bounded else self.level


class Hinge(Loss):
    r"""The support vector machine's loss, $\ell = \max(0, 1 - y f)$, with $y = \pm 1$ and $f$ the linear predictor."""

    smooth: ClassVar[bool] = False
    predictive: ClassVar[bool] = False
    _fits_one_number = True
    _is_margin_loss = True

    def __call__(self, distribution: dist.Distribution, y: Array) -> Array:
        return jnp.maximum(0, 1 - jnp.where(y > 0, 1, -1) * decision_value(distribution))

    def _for_site(self, y: np.ndarray, scale: SiteScale) -> Loss:
        labels = set(np.unique(y).tolist())
        if not (labels <= {0, 1} or labels <= {-1, 1}):
            raise DataError(
                f"Hinge needs a response of 0 and 1, or -1 and 1, but it holds {listing(sorted(labels))}."
            )
        return self


def fitted_value(distribution: dist.Distribution) -> Array:
    """The number that a residual is measured from."""
    value = centre(distribution)
    if value is None:
        raise ModelError(
            f"This loss needs a mean, which {type(unwrap(distribution)).__name__} does not have."
        )
    return jnp.asarray(value)


def decision_value(distribution: dist.Distribution) -> Array:
    """A classifier's score, positive for the class coded 1."""
    inner = unwrap(distribution)
    if isinstance(inner, dist.BernoulliLogits | dist.BernoulliProbs):
        return jnp.asarray(inner.logits)
    return fitted_value(inner)


def _sum_coordinates(distribution: dist.Distribution, values: Array) -> Array:
    return values.sum(axis=coordinate_axes(distribution))
