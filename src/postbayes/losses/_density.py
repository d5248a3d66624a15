"""Losses that score the model's density: the log loss and its two robust relatives."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution, Unit

from postbayes._errors import ModelError
from postbayes._models.distributions import has_mass, log_density, log_mass_sum, log_peak, log_power_integral
from postbayes._models.distributions.integrals import SLIGHT_POWER, beta_score, soft_log
from postbayes._models.problem import Problem
from postbayes._validation import number
from postbayes.losses._base import Loss, Scales, Scorer
from postbayes.losses._partial import PartialLikelihood
from postbayes.losses._sites import LossWithUnit, checked_scale


class Log(Loss):
    r"""The negative log density, $\ell = -\log p(y)$. At rate 1 it gives ordinary Bayes."""

    _is_sealed = True
    _is_log_loss = True
    _scores_density = True
    _fits_mean = True
    _scores_mixtures = True
    _minimiser = "moments"

    def __call__(self, distribution: Distribution, y: Array) -> Array:
        return -log_density(distribution, y)

    def _for_problem(self, problem: Problem) -> Loss:
        return PartialLikelihood() if problem.is_partial else self


class PowerLoss(LossWithUnit):
    """The base of the beta and gamma losses, under which a row counts by its density raised to a power.

    A slight power takes formulas that keep their digits as it nears 0.
    """

    power: Any = 0.25  # The name of a rule, until a fit has chosen a number.
    _is_slight: bool = eqx.field(static=True, init=False)
    bounded: ClassVar[bool] = True
    _scores_density = True

    def __init__(
        self, power: float | Literal["efficiency", "hyvarinen"] = 0.25, *, unit: ArrayLike | None = None
    ) -> None:
        name = type(self).__name__
        if isinstance(power, str) and power not in ("efficiency", "hyvarinen"):
            raise ModelError(f'{name}: power must be a number, "efficiency" or "hyvarinen", not {power!r}.')
        self.power = power if isinstance(power, str) else number(name, "power", power, 0, 2, closed=True)
        self.unit = checked_scale(name, "unit", unit)
        self._is_slight = not isinstance(self.power, str) and self.power < SLIGHT_POWER

    def __repr__(self) -> str:
        unit = "" if self.unit is None else f", unit={self.unit!r}"
        return f"{type(self).__name__}({self.power!r}{unit})"

    def weights(self, distribution: Distribution, y: Array) -> Array:
        log_most = _unless_mass(distribution, y, log_peak(distribution))
        return jnp.minimum(1, jnp.exp(self.power * (log_density(distribution, y) - log_most)))

    @property
    def _density_power(self) -> float | None:
        return None if isinstance(self.power, str) else self.power

    @property
    def _power_rule(self) -> str | None:
        return self.power if isinstance(self.power, str) else None

    def _at_default_power(self) -> Loss:
        return type(self)(unit=self.unit)

    def _in_unit(self, distribution: Distribution, y: Array) -> tuple[Array, Array, Array]:
        """The power b, log p(y) and log ∫ p¹⁺ᵇ, with the response measured in the unit."""
        if isinstance(distribution, Unit):
            raise ModelError(
                f"{type(self).__name__} needs each row's whole distribution, but a factor, or a distribution "
                "that postbayes cannot take apart, gives only a log density. Use Calibrated()."
            )
        # At a power this small both losses equal their limit, the log loss, to rounding.
        power = jnp.maximum(self.power, 1e-20)
        unit = 1.0 if self.unit is None else self.unit
        log_unit = jnp.sum(jnp.broadcast_to(jnp.log(unit), distribution.event_shape))
        log_integral = log_power_integral(distribution, power) + power * log_unit
        of_masses = log_mass_sum(distribution, power)
        if of_masses is not None:
            log_integral = jnp.logaddexp(log_integral, of_masses)
        log_p = log_density(distribution, y) + _unless_mass(distribution, y, log_unit)
        return power, log_p, jnp.where(self.power > 0, log_integral, 0)

    def _bind(self, problem: Problem, scales: Scales) -> Scorer:
        if self.power == 0:
            return Log()._bind(problem, scales)
        return replace(super()._bind(problem, scales), _effort=problem.likelihood.integral_effort)


def _unless_mass(distribution: Distribution, y: Array, log_value: Array) -> Array:
    """The log value, but 0 at a point mass, whose probability has no unit and is at most 1."""
    is_mass = has_mass(distribution, y)
    return log_value if is_mass is None else jnp.where(is_mass, 0, log_value)


class Beta(PowerLoss):
    r"""The density power loss, $\ell = -(p^b - 1)/b + (\int p^{1+b} - 1)/(1+b)$.

    A row pulls on the fit in proportion to $p^b$, so one that the model finds implausible is ignored.

    Attributes:
        power: $b$. 0 is the log loss; 0.25 keeps 94% efficiency for a Normal mean; 0.5 resists heavier
            contamination. Some papers write $1 + b$. `"efficiency"` takes the largest power that keeps
            95% efficiency for this model's location. `"hyvarinen"` takes the one with the best Hyvärinen
            score (Yonekura and Sugasawa 2023), at the cost of a fit for each power tried.
        unit: The density is taken in this unit of the response. By default it is the MAD of a robust
            fit's residuals, so that the posterior does not depend on the data's units. Papers use 1.

    References:
        Basu, Harris, Hjort and Jones (1998); Ghosh and Basu (2016).
    """

    _collapses_only_on_ties = True

    def __call__(self, distribution: Distribution, y: Array) -> Array:
        power, log_p, log_integral = self._in_unit(distribution, y)
        return -beta_score(power, log_p, jnp.exp(log_integral), slight=self._is_slight)


class Gamma(PowerLoss):
    r"""The gamma loss, $\ell = -(p^b / (\int p^{1+b})^{b/(1+b)} - 1)/b$.

    It resists outliers as `Beta` does, and leaves the scale unbiased when many of them lie far away.

    Attributes:
        power: $b$, as for `Beta`.
        unit: As for `Beta`.

    References:
        Fujisawa and Eguchi (2008).
    """

    def __call__(self, distribution: Distribution, y: Array) -> Array:
        power, log_p, log_integral = self._in_unit(distribution, y)
        return -soft_log(power, log_p - log_integral / (1 + power), slight=self._is_slight)
