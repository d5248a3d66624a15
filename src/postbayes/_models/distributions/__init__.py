"""What losses and checks need to know about a NumPyro distribution.

Call everything here inside `jax.enable_x64(True)`. All but `check_power_integral` can be traced.
"""

from postbayes._models.distributions.densities import log_density
from postbayes._models.distributions.integrals import (
    SUMMED_EFFORT,
    check_power_integral,
    has_closed_form,
    integral_effort,
    log_peak,
    log_power_integral,
)
from postbayes._models.distributions.structure import centre, is_discrete, unwrap
from postbayes._models.distributions.tail_areas import tails

__all__ = [
    "SUMMED_EFFORT",
    "centre",
    "check_power_integral",
    "has_closed_form",
    "integral_effort",
    "is_discrete",
    "log_density",
    "log_peak",
    "log_power_integral",
    "tails",
    "unwrap",
]
