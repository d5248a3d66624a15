"""The Fisher information of a row's distribution, in closed form.

Each family gives a few features of its parameters. The squared change in them, summed, is the information in
that direction. So the information about any model's parameters is J'J, with J the features' Jacobian.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import polygamma

from postbayes._errors import ModelError, listing
from postbayes._models.compiled import Site
from postbayes._models.distributions import unwrap
from postbayes._models.distributions.properties import innermost
from postbayes._models.distributions.special import on_first_axis

_LOG_TIMES = np.arange(-14, 3.8, 0.5)


def features(site: Site) -> list[Array]:
    """The features of every row, each shaped (rows, any)."""
    inner = _family(site)
    shape = site.y.shape + ((inner.probs.shape[-1],) if type(inner) in _CATEGORICAL else ())
    return [
        jnp.broadcast_to(each, shape).reshape(math.prod(site.shape), -1)
        for each in _FEATURES[type(inner)](inner)
    ]


def one_row(site: Site, row: Array) -> dist.Distribution:
    """The distribution of the coordinates of one row."""
    inner = _family(site)

    def pick(name: str, constraint: Any) -> Array:
        value = jnp.asarray(getattr(inner, name))
        own = value.shape[value.ndim - constraint.event_dim :]
        return jnp.broadcast_to(value, site.y.shape + own).reshape(math.prod(site.shape), -1, *own)[row]

    return type(inner)(
        **{name: pick(name, each) for name, each in inner.arg_constraints.items()}, validate_args=False
    )


def effort(site: Site) -> int:
    """How many Normal rows' work a row's information takes."""
    return 20 if isinstance(_family(site), dist.GammaPoisson) else 1


def _family(site: Site) -> Any:
    whole = site.distribution
    while type(whole) in (dist.ExpandedDistribution, dist.MaskedDistribution):
        whole = whole.base_dist  # pyright: ignore[reportAttributeAccessIssue]
    # A mask on whole rows is in their frequencies. One within a row is refused with the unknown families.
    inner = unwrap(whole.base_dist) if type(whole) is dist.Independent else whole  # pyright: ignore
    if type(inner) not in _FEATURES:
        known = dict.fromkeys(
            each.__name__.removesuffix("Logits").removesuffix("Probs") for each in _FEATURES
        )
        raise ModelError(
            f"Parametric() needs the Fisher information, which it has for {listing(known, 20)}, but not for this "
            f"{type(innermost(whole)).__name__}. Use predictives.Urn()."
        )
    return inner


def _scaled(value: Array, information: Array) -> Array:
    return value * stop_gradient(jnp.sqrt(information))


def _pair(first: Array, second: Array, own: Array, shared: Array, other: Array) -> list[Array]:
    """Two parameters with the information [[own, shared], [shared, other]]."""
    return [
        _scaled(first + stop_gradient(shared / own) * second, own),
        _scaled(second, other - shared**2 / own),
    ]


def _trigamma(value: Array) -> Array:
    return polygamma(1, stop_gradient(jnp.asarray(value, float)))


def _normal(d: Any) -> list[Array]:
    return [d.loc / stop_gradient(d.scale), math.sqrt(2) * jnp.log(d.scale)]


def _student(d: Any) -> list[Array]:
    nu = d.df
    of_nu = (_trigamma(nu / 2) - _trigamma((nu + 1) / 2)) / 4 - (nu + 5) / (2 * nu * (nu + 1) * (nu + 3))
    spread = _pair(jnp.log(d.scale), nu, 2 * nu / (nu + 3), -2 / ((nu + 1) * (nu + 3)), jnp.maximum(of_nu, 0))
    return [_scaled(d.loc, (nu + 1) / (nu + 3) / d.scale**2), *spread]


def _gamma(d: Any) -> list[Array]:
    shape = d.concentration
    return [_scaled(jnp.log(shape / d.rate), shape), _scaled(shape, _trigamma(shape) - 1 / shape)]


def _beta(d: Any) -> list[Array]:
    a, b = d.concentration1, d.concentration0
    both = _trigamma(a + b)
    return _pair(a, b, _trigamma(a) - both, -both, _trigamma(b) - both)


def _binary(d: Any) -> list[Array]:
    trials, p = getattr(d, "total_count", 1), d.probs
    if "logits" in d.arg_constraints:
        return [_scaled(d.logits, trials * p * (1 - p))]
    return [_scaled(p, trials / jnp.maximum(p * (1 - p), 1e-300))]


def _negative_binomial(d: Any) -> list[Array]:
    """The size's information is E[ψ′(r) − ψ′(r + y)] − μ/(r(μ + r)), an integral of the generating function."""
    mean, size = d.concentration / d.rate, d.concentration
    mu, r = stop_gradient(mean), stop_gradient(size)
    scaled = on_first_axis(np.exp(_LOG_TIMES), jnp.ndim(mu))
    t = scaled / r
    lost = -jnp.expm1(-t)
    terms = -t * jnp.expm1(-r * jnp.log1p(mu * lost / r)) / lost + jnp.expm1(-mu * t)
    of_size = 0.5 * jnp.sum(t * jnp.exp(-scaled) * terms, axis=0)
    return [_scaled(mean, 1 / (mu + mu**2 / r)), _scaled(size, jnp.maximum(of_size, 0))]


_CATEGORICAL = (dist.CategoricalLogits, dist.CategoricalProbs)
_FEATURES: dict[type, Callable[[Any], list[Array]]] = {
    dist.Normal: _normal,
    dist.LogNormal: _normal,
    dist.StudentT: _student,
    dist.Exponential: lambda d: [jnp.log(d.rate)],
    dist.Gamma: _gamma,
    dist.Beta: _beta,
    dist.Poisson: lambda d: [2 * jnp.sqrt(d.rate)],
    dist.NegativeBinomial2: _negative_binomial,
    dist.GammaPoisson: _negative_binomial,
    **dict.fromkeys(
        (dist.BernoulliLogits, dist.BernoulliProbs, dist.BinomialLogits, dist.BinomialProbs), _binary
    ),
    **dict.fromkeys(_CATEGORICAL, lambda d: [2 * jnp.sqrt(d.probs + 1e-300)]),
}
