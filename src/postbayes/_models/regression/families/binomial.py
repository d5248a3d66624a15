"""The families that count successes: in several trials, or in one."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from scipy.special import gammaln

from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, listing
from postbayes._models.distributions import SUMMED_EFFORT
from postbayes._models.regression.families.base import Family, Response, as_labels, is_count
from postbayes._models.regression.families.links import LINKS, PROBABILITY_LINKS, CanonicalLink

_NO_YES = {"no": "yes", "n": "y", "false": "true", "f": "t", "failure": "success", "negative": "positive"}
_NUMBERS, _BOOLEANS = ("0", "1"), ("False", "True")


def _logistic_mean(eta: np.ndarray, trials: np.ndarray | float) -> np.ndarray:
    """trials / (1 + exp(−η)), written over η."""
    np.exp(np.negative(eta, out=eta), out=eta)
    eta += 1
    return np.divide(trials, eta, out=eta)


def _logistic_cumulant(eta: np.ndarray, trials: np.ndarray | float) -> np.ndarray:
    """trials × log(1 + exp(η)), written over η."""
    np.exp(eta, out=eta)
    eta += 1
    return np.multiply(trials, np.log(eta, out=eta), out=eta)


class _Successes(Family):
    """What the families share. Their link describes the chance μ of a success."""

    links = PROBABILITY_LINKS
    support = (0, np.inf)
    is_discrete = True
    canonical_link = CanonicalLink(
        "logit",
        _logistic_mean,
        variance=lambda mean, trials: mean * (1 - mean / np.maximum(trials, 1)),
        cumulant=_logistic_cumulant,
        log_base=lambda y, trials: gammaln(trials + 1) - gammaln(y + 1) - gammaln(trials - y + 1),
    )

    def variance(self, mean: np.ndarray) -> np.ndarray:
        mean = np.clip(mean, 1e-12, 1 - 1e-12)
        return mean * (1 - mean)

    def modelled_value(self, y: np.ndarray, trials: np.ndarray | None) -> np.ndarray:
        return y if trials is None else y / np.maximum(trials, 1)

    def linearise(self, y: np.ndarray, trials: np.ndarray | None, link: str) -> np.ndarray:
        count = 1 if trials is None else trials
        return LINKS[link].predictor((y + 0.25) / (count + 0.5))


class SuccessesInTrials(_Successes):
    """A family whose left side gives the number of trials too."""

    has_trials = True
    integral_effort = SUMMED_EFFORT

    def checked_values(self, response: Response) -> np.ndarray:
        values = response.numbers()
        is_valid = is_count(values) & (values <= response.known.trials)
        response.require(is_valid, "whole counts from 0 to the number of trials")
        return values


class Binomial(SuccessesInTrials):
    """y ~ Binomial(trials, μ)."""

    def distribution(self, log_odds: Array, trials: Array) -> dist.Distribution:
        return dist.BinomialLogits(log_odds, trials.astype(int), validate_args=False)


class Bernoulli(_Successes):
    """y ~ Bernoulli(μ), where 1 stands for the second of two levels."""

    support = (0, 1)
    has_levels = True
    is_binary = True

    def distribution(self, log_odds: Array) -> dist.Distribution:
        return dist.BernoulliLogits(log_odds, validate_args=False)

    def learn_levels(self, y: pd.Series, label: str, frequency: np.ndarray | None = None) -> tuple[str, ...]:
        if not isinstance(y.dtype, pd.CategoricalDtype):
            return _BOOLEANS if pd.api.types.is_bool_dtype(y) else _NUMBERS
        labels = as_labels(y)
        if len(labels.categories) != 2:
            labels = labels.remove_unused_categories()
        levels = tuple(labels.categories)
        if len(levels) != 2:
            advice = 'Use family="categorical".' if len(levels) > 2 else "Code it as 0 or 1."
            raise DataError(
                f'Family "{self.name}" needs two labels, but "{label}" has {listing(levels)}. {advice}'
            )
        is_yes_first = _NO_YES.get(levels[1].casefold()) == levels[0].casefold()
        return levels[::-1] if is_yes_first else levels

    def checked_values(self, response: Response) -> np.ndarray:
        is_text = isinstance(response.column.dtype, pd.CategoricalDtype)
        if is_text or response.levels not in (_NUMBERS, _BOOLEANS):
            return response.level_codes().astype(float)
        values = response.numbers()
        response.require((values == 0) | (values == 1), "0 and 1, False and True, or two labels")
        return values

    def explain_coding(self, label: str, levels: tuple[str, ...], record: Record) -> None:
        record.choose(modelled_level=levels[1])
        record.note(f'The model is for the probability that "{label}" is {levels[1]}.')
