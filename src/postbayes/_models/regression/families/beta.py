"""The beta family, for proportions that are not counts of successes (Ferrari and Cribari-Neto 2004)."""

import jax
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
)
from postbayes._models.regression.families.links import PROBABILITY_LINKS


class Beta(Family):
    """y ~ Beta(μ precision, (1 − μ) precision), whose variance is μ (1 − μ) / (1 + precision)."""

    links = PROBABILITY_LINKS
    extras = ("precision",)
    support = (0, 1)
    may_spike = True
    censorings = ANY_CENSORING
    takes_entry = True

    def distribution(self, log_odds: Array, precision: Array) -> dist.Distribution:
        # 1 − μ has a sigmoid of its own, which keeps its digits where μ is near 1.
        mean, complement = jax.nn.sigmoid(log_odds), jax.nn.sigmoid(-log_odds)
        return dist.Beta(mean * precision, complement * precision, validate_args=False)

    def defaults(self, sigma: float, levels: tuple[str, ...]) -> dict[str, Extra]:
        # As the noise vanishes, this prior falls off fast enough to keep every beta and gamma posterior proper.
        prior, start = dist.Exponential(sigma**2 / 10), max(1.0, sigma**-2 - 1)
        return {"precision": Extra(prior, start, FlooredLogNormal(start, 2.0))}

    def checked_values(self, response: Response) -> np.ndarray:
        values = response.numbers()
        if ((values < 0) | (values > 1)).any():
            advice = "If these are percentages, divide them by 100."
        else:
            advice = (
                'For successes out of trials use family="binomial", and for only 0 and 1 "bernoulli". If a few '
                "values were rounded to 0 or 1, move them all inwards: (y * (n - 1) + 0.5) / n, for n rows."
            )
        response.require((values > 0) & (values < 1), "values above 0 and below 1", advice)
        return values

    def variance(self, mean: np.ndarray) -> np.ndarray:
        mean = np.clip(mean, 1e-12, 1 - 1e-12)
        return mean * (1 - mean)

    def noise_scale(self, residuals: RoughResiduals) -> float:
        """The scale of Pearson's residuals, which is 1 / √(1 + precision) and so at most 1."""
        pearson = (residuals.y - residuals.fitted) / np.sqrt(self.variance(residuals.fitted))
        return min(scales.spread(pearson, residuals.frequency), 1.0) or 1.0
