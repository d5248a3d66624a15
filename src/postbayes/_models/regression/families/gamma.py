"""The gamma family, for positive amounts whose sd is proportional to their mean."""

import numpy as np
import numpyro.distributions as dist
from jax import Array

from postbayes._data import scales
from postbayes._models.regression.families.base import (
    ANY_CENSORING,
    Extra,
    Family,
    FlooredLogNormal,
    Response,
    RoughResiduals,
    positive_or_nan,
)


class Gamma(Family):
    """y ~ Gamma(shape, shape / μ), whose variance is μ² / shape."""

    links = ("log", "inverse", "identity")
    extras = ("shape",)
    support = (0, np.inf)
    may_spike = True
    censorings = ANY_CENSORING
    takes_entry = True

    def distribution(self, mean: Array, shape: Array) -> dist.Distribution:
        return dist.Gamma(shape, shape / positive_or_nan(mean), validate_args=False)

    def defaults(self, sigma: float, levels: tuple[str, ...]) -> dict[str, Extra]:
        # As the noise vanishes, this prior falls off fast enough to keep every beta and gamma posterior proper.
        prior = dist.Exponential(sigma**2 / 10)
        return {"shape": Extra(prior, max(1.0, sigma**-2), FlooredLogNormal(sigma**-2, 2.0))}

    def checked_values(self, response: Response) -> np.ndarray:
        values = response.numbers()
        advice = 'For amounts with zeros use family="hurdle_gamma".' if values.min(initial=0) == 0 else ""
        response.require(values > 0, "positive values", advice)
        return values

    def variance(self, mean: np.ndarray) -> np.ndarray:
        return np.where(mean > 0, mean**2, np.nan)

    def noise_scale(self, residuals: RoughResiduals) -> float:
        """The coefficient of variation, which is 1 / √shape."""
        return scales.spread((residuals.y - residuals.fitted) / residuals.y, residuals.frequency) or 1.0
