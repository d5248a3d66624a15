"""Zero-inflated families (Lambert 1992): a row is an extra 0 with the probability `zero`, and is otherwise a count."""

from jax import Array

from postbayes._engines.runtime.record import Record
from postbayes._models.distributions import SUMMED_EFFORT
from postbayes._models.distributions.zeros import InflatedCounts
from postbayes._models.regression.families.counts import NegativeBinomial, Poisson
from postbayes._models.regression.families.zeros import CountsWithZeros


class _Inflated(CountsWithZeros):
    """The count is one of the base family, and so may be 0 too."""

    def distribution(self, mean: Array, zero: Array, **extras: Array) -> InflatedCounts:
        return InflatedCounts(self.base.distribution(mean, **extras), zero)

    def explain_coding(self, label: str, levels: tuple[str, ...], record: Record) -> None:
        record.note(
            f'"zero" is the probability that "{label}" is an extra 0. The formula is for the other rows, whose '
            "counts may be 0 too."
        )


class ZeroInflatedPoisson(_Inflated):
    """Extra zeros, and Poisson counts."""

    base = Poisson("poisson")
    extras = limit_extras = ("zero",)


class ZeroInflatedNegativeBinomial(_Inflated):
    """Extra zeros, and negative binomial counts."""

    base = NegativeBinomial("negative_binomial")
    extras = limit_extras = ("size", "zero")
    integral_effort = SUMMED_EFFORT
