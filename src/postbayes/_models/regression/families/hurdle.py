"""Hurdle families (Cragg 1971; Mullahy 1986): a row is 0 with the probability `zero`, and is otherwise positive."""

from jax import Array

from postbayes._engines.runtime.record import Record
from postbayes._models.distributions import SUMMED_EFFORT
from postbayes._models.distributions.zeros import HurdleAmounts, HurdleCounts, positive_counts
from postbayes._models.regression.families.counts import NegativeBinomial, Poisson
from postbayes._models.regression.families.gamma import Gamma
from postbayes._models.regression.families.normal import LogNormal
from postbayes._models.regression.families.zeros import CountsWithZeros, ZerosFamily


class _Hurdle(ZerosFamily):
    """The zeros are a logistic regression of their own, and the base family has the other rows."""

    separable_parts = ("zero",)

    def explain_coding(self, label: str, levels: tuple[str, ...], record: Record) -> None:
        record.note(f'"zero" is the probability that "{label}" is 0. The formula is for its positive values.')


class _Counts(_Hurdle, CountsWithZeros):
    """A positive count is one of the base family, given that it is not 0. The link is on the mean before that cut."""

    mean_follows_link = False

    def distribution(self, mean: Array, zero: Array, **extras: Array) -> HurdleCounts:
        return HurdleCounts(positive_counts(self.base.distribution(mean, **extras)), zero)


class HurdlePoisson(_Counts):
    """Zeros, and positive Poisson counts."""

    base = Poisson("poisson")
    extras = limit_extras = ("zero",)


class HurdleNegativeBinomial(_Counts):
    """Zeros, and positive negative binomial counts."""

    base = NegativeBinomial("negative_binomial")
    extras = limit_extras = ("size", "zero")
    integral_effort = SUMMED_EFFORT


class _Amounts(_Hurdle):
    """A positive amount is one of the base family."""

    location_extras = limit_extras = ("zero",)

    def distribution(self, parameter: Array, zero: Array, **extras: Array) -> HurdleAmounts:
        return HurdleAmounts(self.base.distribution(parameter, **extras), zero)


class HurdleGamma(_Amounts):
    """Zeros, and gamma amounts."""

    base = Gamma("gamma")
    extras = ("shape", "zero")
    may_spike = True


class HurdleLogNormal(_Amounts):
    """Zeros, and log-normal amounts."""

    base = LogNormal("lognormal")
    links = ("identity",)
    extras = ("sigma", "zero")
