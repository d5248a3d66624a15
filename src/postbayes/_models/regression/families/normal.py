"""The families whose noise has a scale `sigma`: Gaussian, Student-t and log-normal."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln

from postbayes._data import scales
from postbayes._errors import DataError
from postbayes._models.regression.families.base import (
    ANY_CENSORING,
    Extra,
    Family,
    FlooredLogNormal,
    Response,
    RoughResiduals,
)
from postbayes._models.regression.families.links import LINKS


class InverseGammaVariance(eqx.Module):
    """The prior on a scale whose square is InverseGamma(a, b)."""

    a: float
    b: float
    support = dist.constraints.positive

    def log_prob(self, value: Array) -> Array:
        constant = math.log(2) + self.a * jnp.log(self.b) - gammaln(self.a)
        return constant - (2 * self.a + 1) * jnp.log(value) - self.b / value**2


def sigma_prior(scale: float) -> InverseGammaVariance:
    """The default prior on sigma. It falls off fast enough at 0 to keep every beta and gamma posterior proper."""
    return InverseGammaVariance(0.5, scale**2 / 8)


class _LocationScale(Family):
    """What the three families share."""

    links = ("identity", "log", "inverse")
    extras = ("sigma",)
    has_constant_variance = True
    censorings = ANY_CENSORING
    takes_entry = True

    def defaults(self, sigma: float, levels: tuple[str, ...]) -> dict[str, Extra]:
        # The floor keeps a network that fits its rows exactly from losing its noise.
        return {"sigma": Extra(sigma_prior(sigma), sigma, FlooredLogNormal(sigma, 1.5, sigma / 1000))}

    def variance(self, mean: np.ndarray) -> np.ndarray:
        return np.ones(mean.size)

    def linearise(self, y: np.ndarray, trials: np.ndarray | None, link: str) -> np.ndarray:
        if link == "identity":
            return self.modelled_value(y, trials)
        if not (y > 0).any():
            raise DataError(f'The link "{link}" needs a positive mean, but no response is positive.')
        return LINKS[link].predictor(np.maximum(y, np.quantile(y[y > 0], 0.05)))

    def noise_scale(self, residuals: RoughResiduals) -> float:
        if residuals.link == "identity":
            return residuals.noise
        return residuals.mad or scales.spread(residuals.y, residuals.frequency)


class Gaussian(_LocationScale):
    """y ~ Normal(μ, sigma)."""

    takes_errors = True
    has_normal_noise = True
    models_normal_value = True

    def distribution(self, mean: Array, sigma: Array) -> dist.Distribution:
        return dist.Normal(mean, sigma, validate_args=False)


class Student(_LocationScale):
    """y ~ StudentT(nu, μ, sigma)."""

    extras = ("sigma", "nu")
    takes_errors = True
    has_heavy_tails = True

    def distribution(self, mean: Array, sigma: Array, nu: Array) -> dist.Distribution:
        return dist.StudentT(nu, mean, sigma, validate_args=False)

    def defaults(self, sigma: float, levels: tuple[str, ...]) -> dict[str, Extra]:
        nu = Extra(dist.Gamma(2.0, 0.1), 5.0, FlooredLogNormal(8.0, 1.0, 2.0))
        return super().defaults(sigma, levels) | {"nu": nu}


class LogNormal(_LocationScale):
    """log y ~ Normal(μ, sigma)."""

    links = ("identity",)
    support = (0, np.inf)
    models_normal_value = True
    mean_needs_noise = True

    def distribution(self, mean: Array, sigma: Array) -> dist.Distribution:
        return dist.LogNormal(mean, sigma, validate_args=False)

    def checked_values(self, response: Response) -> np.ndarray:
        values = response.numbers()
        advice = 'For amounts with zeros use family="hurdle_lognormal".' if values.min(initial=0) == 0 else ""
        response.require(values > 0, "positive values", advice)
        return values

    def modelled_value(self, y: np.ndarray, trials: np.ndarray | None) -> np.ndarray:
        return np.log(y)

    def log_jacobian(self, y: np.ndarray) -> np.ndarray:
        return -np.log(y)

    def centre(self, eta: np.ndarray, link: str) -> np.ndarray:
        return np.exp(eta)

    def has_units(self, link: str) -> bool:
        return False
