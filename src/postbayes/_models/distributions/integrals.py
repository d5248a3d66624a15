"""The integral of a power of a density, and the density's peak: what the beta and gamma losses need.

Throughout, p is the density or mass function, and the power is 1 + b.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from postbayes._engines.runtime.compiling import compiled
from postbayes._errors import ModelError
from postbayes._models.distributions.properties import closed_forms, innermost, is_discrete, mask_of
from postbayes._models.distributions.quadrature import Rule, quadrature_rule, sum_rule
from postbayes._models.distributions.special import ArrayT, as_float

SUMMED_EFFORT = 128
"""The `integral_effort` of the binomial and negative binomial families, whose formulas add some 75 terms."""

SLIGHT_POWER = 0.01
"""`expm1` is twice as slow as `exp`, so it is kept for powers below this, at which `exp` would cancel."""

_NUMERICAL_EFFORT = 2048
_TOLERANCE = 1e-5


def log_power_integral(distribution: Distribution, b: ArrayLike) -> Array:
    """The log of the integral, or sum, of p^(1+b).

    Args:
        distribution: Any scalar distribution, or a multivariate one that has a closed form. Unless
            `has_closed_form`, trust the result only after `check_power_integral`.
        b: A positive scalar, which may be traced.

    Returns:
        An array that broadcasts to the batch shape. It is +inf where a closed form diverges, and 0 for a
        masked row.

    Raises:
        ModelError: For any other multivariate distribution.
    """
    b = as_float(b)
    inner = innermost(distribution)
    formula = closed_forms(inner).log_power_integral
    if formula is None:
        return _through_wrappers(distribution, _numerical_rule(inner, b).log_normalised_integral(1 + b))
    return _through_wrappers(distribution, formula(inner, b))


def log_mass_sum(distribution: Distribution, b: ArrayLike) -> Array | None:
    """The log of Σ p^(1+b) over the point masses beside a density, which `log_power_integral` leaves out."""
    inner = innermost(distribution)
    formula = closed_forms(inner).log_mass_sum
    return None if formula is None else formula(inner, as_float(b))


def log_peak(distribution: Distribution) -> Array:
    """The largest value of the log density, as an array that broadcasts to the batch shape.

    Without a closed form it is the largest value at the nodes of a rule, which may fall short by a few
    hundredths. A density with no largest value, such as a gamma with shape below 1, gives its mean log
    density instead, so that a typical observation still counts as fully believed.
    """
    inner = innermost(distribution)
    formula = closed_forms(inner).log_peak or _numerical_log_peak
    return _through_wrappers(distribution, formula(inner))


def has_closed_form(distribution: Distribution) -> bool:
    """Whether `log_power_integral` is accurate for all parameters, so that it needs no check."""
    return closed_forms(_integrand(distribution)).log_power_integral is not None


def integral_effort(distribution: Distribution) -> int:
    """Roughly how many times a Normal row's time and memory the integral of one row takes."""
    if not has_closed_form(distribution):
        return _NUMERICAL_EFFORT
    return closed_forms(_integrand(distribution)).integral_effort


def check_power_integral(distribution: Distribution, b: ArrayLike) -> None:
    """Make sure that `log_power_integral` is accurate to 1e-5 at these parameters, which must be concrete.

    Raises:
        ModelError: If the rule does not find a total probability of 1, or disagrees with a finer rule.
    """
    if has_closed_form(distribution):
        return
    integrand = _integrand(distribution)
    try:
        errors = _compiled_rule_errors(integrand, as_float(b))
    except (AttributeError, TypeError):
        # A user's class need not declare its fields to JAX, and must then be a constant of the program.
        errors = compiled(lambda b: _rule_errors(integrand, b))(as_float(b))
    log_total, change = (np.asarray(error).ravel() for error in errors)

    if not np.all(np.abs(log_total) <= _TOLERANCE):
        worst_total = np.exp(log_total[np.abs(log_total).argmax()])
        fault = f"its total probability comes out as {worst_total:.6g}, not 1"
    elif not np.all(np.abs(change) <= _TOLERANCE):
        fault = f"a finer rule changes the log of the integral by {np.abs(change).max():.2g}"
    else:
        return
    raise ModelError(
        f"The beta and gamma losses need the integral of the {type(integrand).__name__} density raised to "
        f"{1 + float(np.asarray(b)):g}, and it cannot be computed accurately: {fault}. This happens when a "
        "density is not normalised, is censored, or has a jump, a kink, a pole or narrow modes far apart. "
        "Use a standard family for these observations, or the log loss."
    )


def _integrand(distribution: Distribution) -> Distribution:
    """The distribution that the integral comes down to, inside any wrappers and zero inflation."""
    inner = innermost(distribution)
    integrates = closed_forms(inner).integrates
    return inner if integrates is None else _integrand(integrates(inner))


def _through_wrappers(distribution: Distribution, log_value: Array) -> Array:
    """Carry a log quantity that adds over independent coordinates from the innermost distribution outwards."""
    if type(distribution) is dist.ExpandedDistribution:
        return _through_wrappers(distribution.base_dist, log_value)
    if type(distribution) is dist.MaskedDistribution:
        log_value = _through_wrappers(distribution.base_dist, log_value)
        return jnp.where(mask_of(distribution), log_value, 0.0)
    if type(distribution) is dist.Independent:
        log_value = _through_wrappers(distribution.base_dist, log_value)
        axes = distribution.reinterpreted_batch_ndims
        shape = jnp.broadcast_shapes(log_value.shape, distribution.event_shape[:axes])
        return jnp.broadcast_to(log_value, shape).sum(tuple(range(-axes, 0)))
    return log_value


def _numerical_rule(distribution: Distribution, b: Array, *, fine: bool = False) -> Rule:
    """The rule that sums or integrates over a distribution with no closed form."""
    if distribution.event_shape:
        raise ModelError(
            "The beta and gamma losses need the integral of a power of the density, which is not known for "
            f"the multivariate {type(distribution).__name__} distribution. They work with "
            "MultivariateNormal, LowRankMultivariateNormal, MultivariateStudentT, Dirichlet, and any scalar "
            "distribution, also under .to_event(). Use one of these, or the log loss."
        )
    if is_discrete(distribution):
        return sum_rule(distribution, fine=fine)
    return quadrature_rule(distribution, b, fine=fine)


def _numerical_log_peak(distribution: Distribution) -> Array:
    """The largest log density at the nodes of a rule, or the mean log density if it has a pole."""
    rule = _numerical_rule(distribution, as_float(1.0))
    peak = rule.log_p.max(0)
    if is_discrete(distribution):
        return peak

    # At a pole the density is highest at an outermost node, and still grows over the outer tenth of the nodes.
    margin = len(rule.log_p) // 10
    grows_outwards = peak > rule.log_p[margin:-margin].max(0) + 0.01
    is_highest_at_an_end = jnp.maximum(rule.log_p[0], rule.log_p[-1]) > peak - 0.01
    return jnp.where(grows_outwards & is_highest_at_an_end, rule.mean_log_p(), peak)


def _rule_errors(distribution: Distribution, b: Array) -> tuple[Array, Array]:
    """The log of the total probability that the rule finds, and its difference from a finer rule."""
    rule = _numerical_rule(distribution, b)
    finer = _numerical_rule(distribution, b, fine=True)
    return rule.log_integral(1.0), rule.log_normalised_integral(1 + b) - finer.log_integral(1 + b)


_compiled_rule_errors = compiled(_rule_errors)


# The beta score, which the beta loss negates, and which the methods for series use in place of a log density


def soft_log(b: ArrayLike, log_p: ArrayT, *, slight: bool) -> ArrayT:
    """The Box-Cox transform (p^b − 1)/b of a density, which tends to log p as b tends to 0.

    Args:
        b: The power.
        log_p: The log density, as a NumPy or a JAX array.
        slight: Whether b is below `SLIGHT_POWER`. It is an argument because b may be traced.
    """
    xp: Any = log_p.__array_namespace__()
    if slight:
        return xp.expm1(b * log_p) * (1 / b)
    return (xp.exp(b * log_p) - 1) * (1 / b)


def beta_score(b: ArrayLike, log_p: ArrayT, integral: ArrayLike, *, slight: bool) -> ArrayT:
    """The score (p^b − 1)/b − (∫p^(1+b) − 1)/(1 + b) of Basu, Harris, Hjort and Jones (1998).

    Larger is better, and it tends to log p as b tends to 0. The other arguments are those of `soft_log`.
    """
    xp: Any = log_p.__array_namespace__()
    penalty: Any = (integral - 1) / (1 + b)
    if slight:
        return soft_log(b, log_p, slight=True) - penalty
    # This is the same sum, in fewer passes over the rows.
    return xp.exp(b * log_p) * (1 / b) - (1 / b + penalty)
