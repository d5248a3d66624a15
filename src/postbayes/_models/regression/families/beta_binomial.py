"""The beta-binomial family, for successes out of trials that vary more than a binomial's would."""

import numpy as np
import numpyro.distributions as dist
from jax import Array

from postbayes._data import scales
from postbayes._models.distributions.beta_binomial import BetaBinomialLogits
from postbayes._models.regression.families.base import Extra, FlooredLogNormal, RoughResiduals
from postbayes._models.regression.families.binomial import SuccessesInTrials


class BetaBinomial(SuccessesInTrials):
    """y ~ Binomial(trials, p), where each row has its own p ~ Beta(μ precision, (1 − μ) precision).

    Two trials of one row have the correlation 1 / (1 + precision).
    """

    extras = ("precision",)
    canonical_link = None

    def distribution(self, log_odds: Array, trials: Array, precision: Array) -> dist.Distribution:
        return BetaBinomialLogits(log_odds, precision, trials.astype(int))

    def defaults(self, sigma: float, levels: tuple[str, ...]) -> dict[str, Extra]:
        # Rare events in millions of trials have a precision of that order, so the prior follows the rows' spread.
        start = 2 / sigma**2
        return {"precision": Extra(dist.LogNormal(np.log(start), 3.0), start, FlooredLogNormal(start, 2.0))}

    def noise_scale(self, residuals: RoughResiduals) -> float:
        """The scale of the shares' Pearson residuals, whose square is about 1 / trials + 1 / (1 + precision)."""
        pearson = (residuals.y - residuals.fitted) / np.sqrt(self.variance(residuals.fitted))
        return float(np.clip(scales.spread(pearson, residuals.frequency), 1e-5, 1.0))
