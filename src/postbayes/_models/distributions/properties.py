"""The log density, tail areas, centre and support of any distribution, and the registry of closed forms."""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from postbayes._models.distributions.special import as_float

TailAreas = tuple[Array, Array]
"""P(Y ≤ y) and P(Y ≥ y)."""

WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)
"""What `expand`, `to_event` and `mask` return. Each holds the distribution that it wraps as `base_dist`."""


# The registry


@dataclass(frozen=True)
class ClosedForms:
    """What is known in closed form about one class of distributions. Whatever is left out has a fallback.

    Each formula takes an instance of the class first, never a wrapper round one. Its result need only broadcast
    to the batch shape, so it should read no more parameters than it needs.

    Attributes:
        log_density: Takes y, as floats within the support, which must have `feasible_like`. It is worth
            giving where `log_prob`, the fallback, is slow or has wrong derivatives. A mass function must take
            counts that are not whole.
        log_peak: The largest log density, or the mean log density if there is no largest. The fallback is the
            largest value at the nodes of a numerical rule.
        log_power_integral: Takes b, and gives log ∫ p^(1+b), or +inf where that diverges. The fallback is a
            numerical rule, which a fit then checks.
        integral_effort: Roughly how many times a Normal row's time and memory that formula takes.
        integrates: The distribution on which that formula calls `log_power_integral`, if it does. Accuracy and
            effort are then those of that distribution.
        has_mass: For a density with point masses beside it. Takes y, and says which values are such points.
            `log_peak` and `log_power_integral` are then those of the density's part.
        log_mass_sum: Takes b, and gives the log of the sum of those masses to the power 1 + b.
        tails: Takes y, and gives P(Y ≤ y) and P(Y ≥ y), or None. The values outside the support are not used.
            The fallback is `cdf`.
        has_slow_tails: Whether that formula iterates, as the incomplete beta and gamma functions do.
        log_tail: Takes y within the support and a mask, and gives log P(Y > y) where that is true and log P(Y < y)
            elsewhere, with two derivatives. Only a class that has it can be censored.
        location: The point from which residuals are taken. The fallback is `mean`.
        has_mean: False if `mean` is infinite or has no meaning. This alone holds for subclasses too.
        fisher_features: Functions f of the parameters whose Jacobian J gives the Fisher information, JᵀJ.
            Build each with `fisher_feature`. There is no fallback.
        fisher_effort: Roughly how many times a Normal row's work those features take.

    Examples:
        >>> class Rayleigh(dist.Weibull):
        ...     def __init__(self, scale):
        ...         super().__init__(scale, 2.0)
        >>> register([Rayleigh], ClosedForms(location=lambda rayleigh: rayleigh.scale / 2**0.5))
        >>> round(float(centre(Rayleigh(2.0))), 3)
        1.414
    """

    log_density: Callable[[Any, Array], Array] | None = None
    log_peak: Callable[[Any], Array] | None = None
    log_power_integral: Callable[[Any, Array], Array] | None = None
    integral_effort: int = 1
    integrates: Callable[[Any], Distribution] | None = None
    has_mass: Callable[[Any, Array], Array] | None = None
    log_mass_sum: Callable[[Any, Array], Array] | None = None
    tails: Callable[[Any, Array], TailAreas | None] | None = None
    has_slow_tails: bool = False
    log_tail: Callable[[Any, Array, Array], Array] | None = None
    location: Callable[[Any], ArrayLike] | None = None
    has_mean: bool = True
    fisher_features: Callable[[Any], list[Array]] | None = None
    fisher_effort: int = 1


_REGISTRY: dict[type, ClosedForms] = {}
_NOTHING_KNOWN = ClosedForms()


def register(classes: Iterable[type[Distribution]], forms: ClosedForms) -> None:
    """Add formulas to those that are already known for some classes. Call it on import, before any tracing.

    The formulas serve these exact classes. A subclass may change the density, so it does not inherit them.
    """
    given = {
        field.name: getattr(forms, field.name)
        for field in fields(forms)
        if getattr(forms, field.name) != field.default
    }
    for cls in classes:
        _REGISTRY[cls] = replace(_REGISTRY.get(cls, _NOTHING_KNOWN), **given)


def closed_forms(distribution: Distribution) -> ClosedForms:
    """The formulas that are registered for a distribution's exact class."""
    return _REGISTRY.get(type(distribution), _NOTHING_KNOWN)


# Wrappers and supports


def unwrap(distribution: Distribution) -> Distribution:
    """The distribution before it was expanded to a larger batch shape."""
    while type(distribution) is dist.ExpandedDistribution:
        distribution = distribution.base_dist
    return distribution


def innermost(distribution: Any) -> Any:
    """The distribution inside every `expand`, `to_event` and `mask`. Callers read its own parameters."""
    while type(distribution) in WRAPPERS:
        distribution = distribution.base_dist
    return distribution


def mask_of(masked: dist.MaskedDistribution) -> Array | bool:
    """Which elements of a masked distribution count. NumPyro has no public way to read this."""
    return masked._mask


def is_discrete(distribution: Distribution) -> bool:
    """Whether a distribution has a probability mass function."""
    try:
        return bool(getattr(innermost(distribution).support, "is_discrete", False))
    except NotImplementedError:  # A dependent support need not say.
        return False


def has_mass(distribution: Distribution, y: ArrayLike) -> Array | None:
    """Which values are point masses beside a density; None if the distribution has no such points."""
    inner = innermost(distribution)
    formula = closed_forms(inner).has_mass
    return None if formula is None else formula(inner, as_float(y))


def bounds(distribution: Distribution) -> tuple[Array | float, Array | float]:
    """The ends of a scalar distribution's support, which may be infinite."""
    support = distribution.support
    if support is constraints.boolean:
        return 0, 1
    return getattr(support, "lower_bound", -jnp.inf), getattr(support, "upper_bound", jnp.inf)


def _matches_density(distribution: Distribution, member: str) -> bool:
    """Whether a member such as `cdf` belongs to the density.

    It does not if a user's subclass replaced `log_prob`, and inherited the member from the old density.
    """
    for cls in type(distribution).__mro__:
        if member in vars(cls) or cls.__module__.startswith("numpyro."):
            return True
        if "log_prob" in vars(cls):
            return False
    return False


# Log densities


def log_density(distribution: Distribution, y: ArrayLike) -> Array:
    """The log density `distribution.log_prob(y)`, but -inf outside the support even if NumPyro does not validate."""
    y = jnp.asarray(y)
    if type(distribution) is dist.Unit:
        return jnp.asarray(distribution.log_factor)
    if type(distribution) is dist.ExpandedDistribution:
        log_p = log_density(distribution.base_dist, y)
        return jnp.broadcast_to(log_p, jnp.broadcast_shapes(log_p.shape, distribution.batch_shape))
    if type(distribution) is dist.Independent:
        event_axes = tuple(range(-distribution.reinterpreted_batch_ndims, 0))
        return log_density(distribution.base_dist, y).sum(event_axes)
    if type(distribution) is dist.MaskedDistribution:
        return _masked_log_density(distribution, y)
    return _unwrapped_log_density(distribution, y)


def _masked_log_density(masked: dist.MaskedDistribution, y: Array) -> Array:
    """The log density where the mask is true, and 0 elsewhere."""
    mask = jnp.asarray(mask_of(masked))
    with suppress(NotImplementedError):  # Masked values may be anything, and must not spoil derivatives.
        y = _feasible_unless(mask, y, masked.support, masked.event_dim)
    return jnp.where(mask, log_density(masked.base_dist, y), 0.0)


def _unwrapped_log_density(distribution: Distribution, y: Array) -> Array:
    """The log density of a distribution that is no wrapper, by its registered formula if it has one."""
    support = distribution.support
    if support is None or constraints.is_dependent(support) or support.event_dim != distribution.event_dim:
        # The support cannot judge a whole observation, such as the two ends of a censored interval.
        return jnp.asarray(distribution.log_prob(y))

    formula = closed_forms(distribution).log_density
    distribution = _without_validation(distribution)
    if formula is None:
        return jnp.where(support(y), distribution.log_prob(y), -jnp.inf)
    if support is constraints.real:
        return formula(distribution, as_float(y))

    # A term that depends on y alone is shared by all draws, whereas selecting among the results is not.
    is_inside = support(y)
    feasible = _feasible_unless(is_inside, y, support, distribution.event_dim)
    return formula(distribution, as_float(feasible)) + jnp.where(is_inside, 0.0, -jnp.inf)


def _feasible_unless(keep: ArrayLike, y: Array, support: constraints.Constraint, event_dim: int) -> Array:
    """Replace the observations that are not kept by a point of the support."""
    keep = jnp.reshape(keep, jnp.shape(keep) + (1,) * event_dim)
    return jnp.where(keep, y, support.feasible_like(y))


def smooth_log_mass(distribution: Distribution, counts: Array) -> Array:
    """The log mass within the support, extended by its own formula to counts that are not whole."""
    formula = closed_forms(distribution).log_density
    if formula is not None:
        return formula(distribution, counts)
    return as_float(_without_any_validation(distribution).log_prob(counts))


def _without_validation(distribution: Distribution) -> Distribution:
    """A copy of a distribution whose `log_prob` does not check its argument.

    NumPyro's public switch is global, and does not reach an instance that was built with `validate_args`.
    """
    clone = copy.copy(distribution)
    clone._validate_args = False
    return clone


def _without_any_validation(part: Any) -> Any:
    """A copy of a distribution, or of any of its attributes, in which no distribution checks its argument."""
    if type(part) in (list, tuple):
        return type(part)(map(_without_any_validation, part))
    if not isinstance(part, Distribution):
        return part
    clone = _without_validation(part)
    vars(clone).update({name: _without_any_validation(value) for name, value in vars(clone).items()})
    return clone


# Tail areas and centres


def tails(distribution: Distribution, y: ArrayLike) -> TailAreas | None:
    """The tail areas P(Y ≤ y) and P(Y ≥ y), each with the shape of `log_prob(y)`.

    A registered formula is accurate far into each tail. The others come from `cdf`, so the upper one is lost
    below about 1e-16.

    Returns:
        The pair, or None for a distribution that is multivariate, is unordered or has no `cdf`.
    """
    if distribution.event_shape:
        return None
    inner, y = innermost(distribution), as_float(y)
    formula = closed_forms(inner).tails or _tails_from_cdf
    areas = formula(inner, y)
    if areas is None:
        return None

    lower, upper = areas
    low, high = bounds(inner)
    lower = jnp.where(y < low, 0.0, jnp.where(y >= high, 1.0, lower))
    upper = jnp.where(y > high, 0.0, jnp.where(y <= low, 1.0, upper))
    shape = jnp.broadcast_shapes(y.shape, distribution.batch_shape)
    return jnp.broadcast_to(lower.clip(0, 1), shape), jnp.broadcast_to(upper.clip(0, 1), shape)


def _tails_from_cdf(distribution: Distribution, y: Array) -> TailAreas | None:
    """The tail areas from the distribution function, or None if there is none."""
    if not _matches_density(distribution, "cdf"):
        return None
    try:
        if is_discrete(distribution):
            at_most = jnp.asarray(distribution.cdf(jnp.floor(y)))
            below = jnp.asarray(distribution.cdf(jnp.ceil(y) - 1))
        else:
            at_most = below = jnp.asarray(distribution.cdf(y))
    except NotImplementedError:
        return None
    return at_most, 1 - below


def centre(distribution: Distribution) -> Array | None:
    """A location to take residuals from, or None if there is none.

    It is `loc` for a symmetric family, whose other parameters are not read, and the mean for the rest. It
    broadcasts to `batch_shape + event_shape`.
    """
    inner = innermost(distribution)
    location = closed_forms(inner).location
    if location is not None:
        return jnp.asarray(location(inner))

    has_mean = all(_REGISTRY.get(cls, _NOTHING_KNOWN).has_mean for cls in type(inner).__mro__)
    if not (has_mean and _matches_density(inner, "mean")):
        return None
    try:
        return jnp.asarray(inner.mean)
    except NotImplementedError:
        return None


# Fisher information


def fisher_feature(value: ArrayLike, information: ArrayLike = 1.0) -> Array:
    """The feature √I θ of a quantity θ that has the information I, and is orthogonal to the other features.

    The factor √I is held constant under differentiation. The result has a last axis of length 1, along which a
    class with many features may lay them all.
    """
    return jnp.expand_dims(value * lax.stop_gradient(jnp.sqrt(information)), -1)


def fisher_feature_pair(
    first: ArrayLike, second: ArrayLike, information: tuple[ArrayLike, ArrayLike, ArrayLike]
) -> list[Array]:
    """The features of two quantities whose information matrix has the entries (I₁₁, I₁₂, I₂₂).

    Completing the square: dθᵀ I dθ = I₁₁ (dθ₁ + I₁₂/I₁₁ dθ₂)² + (I₂₂ − I₁₂²/I₁₁) dθ₂².
    """
    i11, i12, i22 = map(jnp.asarray, information)
    return [
        fisher_feature(first + lax.stop_gradient(i12 / i11) * second, i11),
        fisher_feature(second, i22 - i12**2 / i11),
    ]


def classes_with_fisher_information() -> list[type]:
    """The classes that have `fisher_features`, for a message to list."""
    return [cls for cls, forms in _REGISTRY.items() if forms.fisher_features is not None]
