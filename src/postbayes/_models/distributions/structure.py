"""Wrappers, supports and locations of distributions.

Families are recognised by their exact type throughout this package, since a subclass may change the density.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution
from numpyro.distributions.discrete import ZeroInflatedLogits, ZeroInflatedProbs

WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)
NEGATIVE_BINOMIALS = (
    dist.GammaPoisson,
    dist.NegativeBinomial2,
    dist.NegativeBinomialLogits,
    dist.NegativeBinomialProbs,
)
ZERO_INFLATED = (ZeroInflatedProbs, ZeroInflatedLogits, dist.ZeroInflatedPoisson)
CATEGORICALS = (dist.CategoricalLogits, dist.CategoricalProbs, dist.OrderedLogistic)
_SYMMETRIC = (
    dist.Cauchy,
    dist.Laplace,
    dist.Logistic,
    dist.LowRankMultivariateNormal,
    dist.MultivariateNormal,
    dist.MultivariateStudentT,
    dist.Normal,
    dist.SoftLaplace,
    dist.StudentT,
)


def unwrap(distribution: Distribution) -> Distribution:
    """The distribution before it was expanded to a larger batch shape."""
    while type(distribution) is dist.ExpandedDistribution:
        distribution = distribution.base_dist
    return distribution


def innermost(distribution: Any) -> Any:
    """The distribution inside every `expand`, `to_event` and `mask`."""
    while type(distribution) in WRAPPERS:
        distribution = distribution.base_dist
    return distribution


def is_discrete(distribution: Distribution) -> bool:
    """Whether the distribution has a probability mass function."""
    try:
        return bool(getattr(innermost(distribution).support, "is_discrete", False))
    except NotImplementedError:  # a dependent support that does not say
        return False


def bounds(distribution: Distribution) -> tuple[Any, Any]:
    """The ends of a scalar distribution's support, which may be infinite."""
    support = distribution.support
    if support is dist.constraints.boolean:
        return 0, 1
    return getattr(support, "lower_bound", -jnp.inf), getattr(support, "upper_bound", jnp.inf)


def describes_density(distribution: Distribution, member: str) -> bool:
    """False if a user's subclass replaced `log_prob` and inherited `member` from the old density."""
    for cls in type(distribution).__mro__:
        if member in vars(cls) or cls.__module__.startswith("numpyro."):
            return True
        if "log_prob" in vars(cls):
            break
    return False


def centre(distribution: Distribution) -> Array | None:
    """A location to take residuals from, or None if there is none.

    It is `loc` for a symmetric family, whose other parameters are not read, and the mean for the rest. It
    broadcasts to `batch_shape + event_shape`.
    """
    inner = innermost(distribution)
    if type(inner) in _SYMMETRIC:
        return jnp.asarray(inner.loc)
    if isinstance(inner, (*CATEGORICALS, dist.HalfCauchy, dist.Levy)) or not describes_density(inner, "mean"):
        return None
    try:
        return jnp.asarray(inner.mean)
    except NotImplementedError:
        return None


def as_float(value: Any) -> Array:
    """An array of the widest float type that is enabled."""
    return jnp.asarray(value, dtype=float)


def binomial_logs(distribution: Any) -> tuple[Array, Array]:
    """The log probabilities of success and of failure, both finite, for a family with `probs` or `logits`."""
    if "logits" in distribution.arg_constraints:
        logits = jnp.clip(as_float(distribution.logits), -700, 700)
        log_success = -jax.nn.softplus(-logits)
        return log_success, log_success - logits
    probs = as_float(distribution.probs)
    return safe_log(probs), safe_log(1 - probs)


def safe_log(value: Array) -> Array:
    """The logarithm, floored where its second derivative would overflow."""
    return jnp.log(jnp.where(value < 1e-150, 1e-150, value))


def leading(nodes: Any, ndim: int) -> Any:
    """Lay a vector along a new axis in front of `ndim` batch axes."""
    return nodes.reshape(-1, *[1] * ndim)
