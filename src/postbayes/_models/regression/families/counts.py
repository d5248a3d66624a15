"""The families for counts that have no upper limit: Poisson and negative binomial."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from scipy.special import gammaln

from postbayes._engines.runtime.record import Record
from postbayes._models.distributions import SUMMED_EFFORT
from postbayes._models.regression.families.base import (
    Extra,
    Family,
    FlooredLogNormal,
    Response,
    is_count,
    positive_or_nan,
)
from postbayes._models.regression.families.binomial import Bernoulli
from postbayes._models.regression.families.links import LINKS, CanonicalLink

_TYPICAL_SIZE = 4.0


class _Counts(Family):
    """What the two families share."""

    links = ("log", "identity", "sqrt")
    support = (0, np.inf)
    is_discrete = True

    def checked_values(self, response: Response) -> np.ndarray:
        values = response.numbers()
        advice = "If these are rates, model the count and add offset(log(exposure))."
        if (values >= 0).all():
            advice += ' For amounts such as costs, use family="quasi_poisson" with Calibrated().'
        response.require(is_count(values), "whole counts of 0 or more", advice)
        return values

    def variance(self, mean: np.ndarray) -> np.ndarray:
        return np.where(mean > 0, mean, np.nan)

    def linearise(self, y: np.ndarray, trials: np.ndarray | None, link: str) -> np.ndarray:
        return LINKS[link].predictor(y + 0.5)


class Poisson(_Counts):
    """y ~ Poisson(μ)."""

    canonical_link = CanonicalLink(
        "log",
        mean=lambda eta, trials: np.exp(eta, out=eta),
        variance=lambda mean, trials: mean,
        cumulant=lambda eta, trials: np.exp(eta, out=eta),
        log_base=lambda y, trials: -gammaln(y + 1),
    )

    def distribution(self, mean: Array) -> dist.Distribution:
        return dist.Poisson(positive_or_nan(mean), validate_args=False)

    def for_response(self, y: pd.Series) -> str:
        """Amounts that are not whole have the same loss, but it is no likelihood."""
        if isinstance(y.dtype, pd.CategoricalDtype):
            return self.name
        values = y.to_numpy(dtype=float)
        return "quasi_poisson" if (values >= 0).all() and not is_count(values).all() else self.name

    def learn_levels(self, y: pd.Series, label: str, frequency: np.ndarray | None = None) -> tuple[str, ...]:
        """A binary response is counted as 0 and 1, and the coefficients are then log risk ratios."""
        if isinstance(y.dtype, pd.CategoricalDtype):
            is_binary = y.nunique() == 2
        else:
            # Poisson counts of mean m have about n m² / 2 values above 1. Rare counts may well have none.
            copies = np.ones(len(y)) if frequency is None else frequency
            expected_above_one = copies.sum() * np.average(y.to_numpy(dtype=float), weights=copies) ** 2 / 2
            is_binary = bool(y.isin([0, 1]).all()) and (
                expected_above_one > 5 or pd.api.types.is_bool_dtype(y)
            )
        return Bernoulli(self.name).learn_levels(y, label) if is_binary else ()

    def checked_values(self, response: Response) -> np.ndarray:
        if response.levels:
            return Bernoulli(self.name).checked_values(response)
        return super().checked_values(response)

    def predicted(self, fitted: dist.Distribution, levels: tuple[str, ...]) -> dist.Distribution:
        """A binary response has the fitted mean as its risk, or 1 if that is more."""
        return dist.BernoulliProbs(jnp.minimum(fitted.mean, 1), validate_args=False) if levels else fitted

    def explain_coding(self, label: str, levels: tuple[str, ...], record: Record) -> None:
        if levels:
            Bernoulli(self.name).explain_coding(label, levels, record)


class NegativeBinomial(_Counts):
    """A gamma mixture of Poisson counts, whose variance is μ + μ² / size."""

    extras = ("size",)
    integral_effort = SUMMED_EFFORT

    def distribution(self, mean: Array, size: Array) -> dist.Distribution:
        return dist.NegativeBinomial2(positive_or_nan(mean), size, validate_args=False)

    def defaults(self, sigma: float, levels: tuple[str, ...]) -> dict[str, Extra]:
        return {"size": Extra(dist.LogNormal(1.5, 1.5), _TYPICAL_SIZE, FlooredLogNormal(_TYPICAL_SIZE, 1.5))}

    def variance(self, mean: np.ndarray) -> np.ndarray:
        return super().variance(mean) + mean**2 / _TYPICAL_SIZE

    def fitted_variance(self, mean: np.ndarray, residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
        # A moment estimate of 1 / size, from E[(y − μ)² − μ] = μ² / size with the weights 1 / (1 + μ)².
        mean = super().variance(mean)
        excess = weights @ ((residuals**2 - mean) / (1 + mean) ** 2) / (weights @ (mean / (1 + mean)) ** 2)
        return mean + np.clip(excess, 0, 10) * mean**2
