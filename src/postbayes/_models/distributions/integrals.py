"""The integral of a power of a density, its peak, and the check of the rules that approximate them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from postbayes._errors import ModelError
from postbayes._models.distributions.closed_forms import FORMS
from postbayes._models.distributions.densities import log_density
from postbayes._models.distributions.quadrature import Rule, quadrature_rule
from postbayes._models.distributions.structure import (
    NEGATIVE_BINOMIALS,
    WRAPPERS,
    ZERO_INFLATED,
    as_float,
    innermost,
    is_discrete,
    safe_log,
)
from postbayes._models.distributions.sums import sum_rule

_TOLERANCE = 1e-5

SUMMED_EFFORT = 128
_SUMMED = (dist.BinomialLogits, dist.BinomialProbs, *NEGATIVE_BINOMIALS)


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
    d: Any = distribution
    b = as_float(b)
    if type(d) in WRAPPERS:
        return _through_wrapper(d, log_power_integral(d.base_dist, b))
    if type(d) in FORMS:
        return FORMS[type(d)].log_integral(d, b)
    if type(d) in ZERO_INFLATED:
        log_kept, zero = safe_log(1 - as_float(d.gate)), jnp.zeros((), int)
        log_base = (1 + b) * log_kept + log_power_integral(d.base_dist, b)
        log_zero = log_kept + log_density(innermost(d.base_dist), zero)
        added = jnp.exp((1 + b) * safe_log(d.gate + jnp.exp(log_zero))) - jnp.exp((1 + b) * log_zero)
        return jnp.log(jnp.exp(log_base) + added)
    return _normalised(_rule(d, b), b)


def log_peak(distribution: Distribution) -> Array:
    """The largest value of the log density, as an array that broadcasts to the batch shape.

    Without a closed form it is the largest value at the nodes of a rule, which may fall short by a few
    hundredths. A density with no largest value, such as a gamma with shape below 1, gives its mean log
    density instead, so that a typical observation still counts as fully believed.
    """
    d: Any = distribution
    if type(d) in WRAPPERS:
        return _through_wrapper(d, log_peak(d.base_dist))
    if type(d) in FORMS:
        return FORMS[type(d)].log_peak(d)
    if type(d) in ZERO_INFLATED:
        return jnp.maximum(log_density(d, 0), jnp.log1p(-d.gate) + log_peak(d.base_dist))
    rule = _rule(d, as_float(1.0))
    peak = rule.log_p.max(0)
    if is_discrete(d):
        return peak
    margin = len(rule.log_p) // 10
    unbounded = peak > rule.log_p[margin:-margin].max(0) + 0.01
    unbounded &= jnp.maximum(rule.log_p[0], rule.log_p[-1]) > peak - 0.01
    return jnp.where(unbounded, rule.mean_log_p(), peak)


def integral_effort(distribution: Distribution) -> int:
    """Roughly how many times a Normal row's time and memory the integral of one row takes."""
    if not has_closed_form(distribution):
        return 2048
    return SUMMED_EFFORT if type(innermost(distribution)) in _SUMMED else 1


def has_closed_form(distribution: Distribution) -> bool:
    """Whether `log_power_integral` is accurate for all parameters, so that it needs no check."""
    return type(_integrated(distribution)) in FORMS


def check_power_integral(distribution: Distribution, b: ArrayLike) -> None:
    """Make sure that `log_power_integral` is accurate to 1e-5 at these parameters, which must be concrete.

    Raises:
        ModelError: If the rule does not find a total probability of 1, or disagrees with a finer rule.
    """
    if has_closed_form(distribution):
        return
    inner = _integrated(distribution)
    try:
        errors = _compiled_errors(inner, as_float(b))
    except (AttributeError, TypeError):  # a user's class that does not declare its fields to JAX
        errors = _errors(inner, as_float(b))
    log_mass, change = (np.asarray(each).ravel() for each in errors)
    if not np.all(np.abs(log_mass) <= _TOLERANCE):
        found = f"its total probability comes out as {np.exp(log_mass[np.abs(log_mass).argmax()]):.6g}, not 1"
    elif not np.all(np.abs(change) <= _TOLERANCE):
        found = f"a finer rule changes the log of the integral by {np.abs(change).max():.2g}"
    else:
        return
    raise ModelError(
        f"The beta and gamma losses need the integral of the {type(inner).__name__} density raised to "
        f"{1 + float(np.asarray(b)):g}, and it cannot be computed accurately: {found}. This happens when a "
        "density is not normalised, is censored, or has a jump, a kink, a pole or narrow modes far apart. "
        "Use a standard family for these observations, or the log loss."
    )


def _integrated(distribution: Distribution) -> Distribution:
    """The distribution that the integral comes down to."""
    inner = innermost(distribution)
    return _integrated(inner.base_dist) if type(inner) in ZERO_INFLATED else inner


def _through_wrapper(wrapper: Any, value: Array) -> Array:
    """Carry a log quantity that adds over independent coordinates from the base to its wrapper."""
    if type(wrapper) is dist.MaskedDistribution:
        return jnp.where(wrapper._mask, value, 0.0)
    if type(wrapper) is dist.Independent:
        count = wrapper.reinterpreted_batch_ndims
        shape = jnp.broadcast_shapes(value.shape, wrapper.event_shape[:count])
        return jnp.broadcast_to(value, shape).sum(tuple(range(-count, 0)))
    return value


def _rule(distribution: Distribution, b: Array, *, fine: bool = False) -> Rule:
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


def _normalised(rule: Rule, b: Array) -> Array:
    """Dividing by the rule's own total probability makes its error vanish with b."""
    return rule.log_integral(1 + b) - (1 + b) * rule.log_integral(1.0)


def _errors(distribution: Distribution, b: Array) -> tuple[Array, Array]:
    rule, finer = _rule(distribution, b), _rule(distribution, b, fine=True)
    return rule.log_integral(1.0), _normalised(rule, b) - finer.log_integral(1 + b)


_compiled_errors = jax.jit(_errors)
