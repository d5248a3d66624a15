"""The Poisson loss on amounts that are no counts, such as costs with zeros (Wedderburn 1974).

Its minimiser is right for the mean whatever the amounts' distribution. It is no likelihood, so only a calibrated
posterior has a meaning.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import xlogy
from scipy.special import kl_div

from postbayes._data import scales
from postbayes._errors import DataError
from postbayes._models.distributions import ClosedForms, register, tails
from postbayes._models.regression.families.base import (
    Extra,
    Family,
    Response,
    RoughResiduals,
    positive_or_nan,
)
from postbayes._models.regression.families.links import LINKS


class Amounts(dist.Distribution):
    """Amounts with a mean μ and the variance φ μ, scored by −d(y, μ) / 2φ − ½ log φ, where d is Poisson's deviance.

    That is the extended quasi-likelihood of Nelder and Pregibon (1987), less its term in y alone. Where a whole
    distribution is needed, it is the gamma with these moments.
    """

    arg_constraints = {"rate": dist.constraints.positive, "dispersion": dist.constraints.positive}  # noqa: RUF012
    support = dist.constraints.nonnegative  # pyright: ignore[reportIncompatibleMethodOverride, reportAssignmentType]

    def __init__(self, rate: Array, dispersion: Array) -> None:
        self.rate, self.dispersion = rate, dispersion
        super().__init__(jnp.broadcast_shapes(jnp.shape(rate), jnp.shape(dispersion)), validate_args=False)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        half_deviance = xlogy(value, value) - value * jnp.log(self.rate) - value + self.rate
        return -half_deviance / self.dispersion - jnp.log(self.dispersion) / 2

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.dispersion * jax.random.gamma(
            key, self.rate / self.dispersion, sample_shape + self.batch_shape
        )

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self.rate, self.batch_shape)

    @property
    def variance(self) -> Array:
        return self.dispersion * self.rate

    def as_gamma(self) -> dist.Gamma:
        """The gamma distribution with the same mean and variance."""
        return dist.Gamma(self.rate / self.dispersion, 1 / self.dispersion, validate_args=False)


register([Amounts], ClosedForms(tails=lambda amounts, y: tails(amounts.as_gamma(), y), has_slow_tails=True))


class QuasiPoisson(Family):
    """E y = μ, for any amounts of 0 or more. `dispersion` is their mean deviance, which carries their unit."""

    links = ("log", "identity", "sqrt")
    extras = ("dispersion",)
    support = (0, np.inf)
    is_quasi = True

    def distribution(self, mean: Array, dispersion: Array) -> dist.Distribution:
        return Amounts(positive_or_nan(mean), dispersion)

    def defaults(self, sigma: float, levels: tuple[str, ...]) -> dict[str, Extra]:
        return {"dispersion": Extra(dist.LogNormal(float(np.log(sigma)), 5.0), sigma)}

    def checked_values(self, response: Response) -> np.ndarray:
        values = response.numbers()
        response.require(
            values >= 0, "amounts of 0 or more", 'For any numbers, use family="gaussian" with link="log".'
        )
        return values

    def variance(self, mean: np.ndarray) -> np.ndarray:
        return np.where(mean > 0, mean, np.nan)

    def linearise(self, y: np.ndarray, trials: np.ndarray | None, link: str) -> np.ndarray:
        if not (y > 0).any():
            raise DataError(f'Family "{self.name}" needs a positive mean, but no response is positive.')
        return LINKS[link].predictor(y + scales.median(y[y > 0]) / 4)

    def noise_scale(self, residuals: RoughResiduals) -> float:
        """The mean deviance."""
        deviances = 2 * kl_div(residuals.y, residuals.fitted)
        return float(np.average(deviances, weights=residuals.frequency)) or 1.0
