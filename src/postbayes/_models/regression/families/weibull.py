"""The Weibull family, for times to an event, as an accelerated failure time model."""

import numpy as np
import numpyro.distributions as dist
from jax import Array

from postbayes._models.regression.families.base import (
    ANY_CENSORING,
    Extra,
    Family,
    FlooredLogNormal,
    Response,
)

_SD_OF_W = np.pi / np.sqrt(6)


class Weibull(Family):
    """log y = η + W / shape, where exp(W) is a standard exponential. The coefficients are log ratios of times.

    The link is on the scale, as in R's `survreg`. The mean is exp(η) Γ(1 + 1 / shape).
    """

    links = ("log",)
    extras = ("shape",)
    support = (0, np.inf)
    mean_needs_noise = True
    may_spike = True
    censorings = ANY_CENSORING
    takes_entry = True

    def distribution(self, scale: Array, shape: Array) -> dist.Distribution:
        return dist.Weibull(scale, shape, validate_args=False)

    def defaults(self, sigma: float, levels: tuple[str, ...]) -> dict[str, Extra]:
        # As the noise vanishes, this prior falls off fast enough to keep every beta and gamma posterior proper.
        shape = _SD_OF_W / sigma
        return {"shape": Extra(dist.Exponential(0.1 / shape), shape, FlooredLogNormal(shape, 1.0))}

    def checked_values(self, response: Response) -> np.ndarray:
        values = response.numbers()
        advice = "If a time was rounded down to 0, give it half of the smallest unit that was recorded."
        response.require(values > 0, "times above 0", advice if values.min() == 0 else "")
        return values

    def variance(self, mean: np.ndarray) -> np.ndarray:
        return np.where(mean > 0, mean**2, np.nan)
