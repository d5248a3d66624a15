"""What losses and checks need to know about a NumPyro distribution.

`properties` and `integrals` answer for any distribution. They use the formulas that are registered for its
class, and otherwise NumPyro's own methods or the numerical rules of `quadrature`. The formulas for NumPyro's
classes are in `continuous`, `discrete` and `beta_binomial`, those with a mass at 0 in `zeros`, and any module may
`register` more.

Call everything here inside `jax.enable_x64(True)`. All but `check_power_integral` can be traced.
"""

from postbayes._models.distributions import beta_binomial, continuous, discrete, log_tails  # noqa: F401 (they register)
from postbayes._models.distributions.integrals import (
    SUMMED_EFFORT,
    check_power_integral,
    has_closed_form,
    integral_effort,
    log_mass_sum,
    log_peak,
    log_power_integral,
)
from postbayes._models.distributions.properties import (
    ClosedForms,
    centre,
    has_mass,
    is_discrete,
    log_density,
    register,
    tails,
    unwrap,
)

__all__ = [
    "SUMMED_EFFORT",
    "ClosedForms",
    "centre",
    "check_power_integral",
    "has_closed_form",
    "has_mass",
    "integral_effort",
    "is_discrete",
    "log_density",
    "log_mass_sum",
    "log_peak",
    "log_power_integral",
    "register",
    "tails",
    "unwrap",
]
