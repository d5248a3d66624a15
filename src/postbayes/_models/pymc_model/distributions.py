"""PyMC's observed distributions as NumPyro's, for the losses that need more than a log density."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
import pymc as pm
from jax import Array
from pytensor.scalar import Sigmoid
from pytensor.tensor.elemwise import DimShuffle

Maker = Callable[..., dist.Distribution]

_TRUSTED: dict[str, Any] = {"validate_args": False}


def _positive(value: Array) -> Array:
    """NaN where PyMC would refuse the parameter, so that no formula gives a density there by accident."""
    return jnp.where(value > 0, value, jnp.nan)


def _not_negative(value: Array) -> Array:
    return jnp.where(value >= 0, value, jnp.nan)


def _share(value: Array) -> Array:
    return jnp.where((value >= 0) & (value <= 1), value, jnp.nan)


def _shares(value: Array) -> Array:
    return jnp.where(jnp.isclose(value.sum(axis=-1, keepdims=True), 1), _share(value), jnp.nan)


def _located(family: Maker) -> Maker:
    return lambda loc, scale: family(loc, _positive(scale), **_TRUSTED)


def _all_positive(family: Maker) -> Maker:
    return lambda *parameters: family(*map(_positive, parameters), **_TRUSTED)


# Each takes the parameters of PyTensor's operation, which are not always those that the user wrote.
_MAKERS: dict[Any, Maker] = {
    pm.Normal: _located(dist.Normal),
    pm.Laplace: _located(dist.Laplace),
    pm.Cauchy: _located(dist.Cauchy),
    pm.Logistic: _located(dist.Logistic),
    pm.Gumbel: _located(dist.Gumbel),
    pm.LogNormal: _located(dist.LogNormal),
    pm.StudentT: lambda nu, loc, scale: dist.StudentT(_positive(nu), loc, _positive(scale), **_TRUSTED),
    pm.Gamma: lambda shape, scale: dist.Gamma(_positive(shape), 1 / _positive(scale), **_TRUSTED),
    pm.InverseGamma: _all_positive(dist.InverseGamma),
    pm.Exponential: lambda scale: dist.Exponential(1 / _positive(scale), **_TRUSTED),
    pm.HalfNormal: lambda _, scale: dist.HalfNormal(_positive(scale), **_TRUSTED),
    pm.HalfCauchy: _all_positive(dist.HalfCauchy),
    pm.Beta: _all_positive(dist.Beta),
    pm.Weibull: lambda shape, scale: dist.Weibull(_positive(scale), _positive(shape), **_TRUSTED),
    pm.MvNormal: lambda loc, cov: dist.MultivariateNormal(loc, cov, **_TRUSTED),
    pm.Bernoulli: lambda p: dist.BernoulliProbs(_share(p), **_TRUSTED),
    pm.Binomial: lambda n, p: dist.BinomialProbs(_share(p), n.astype(int), **_TRUSTED),
    pm.BetaBinomial: lambda n, a, b: dist.BetaBinomial(_positive(a), _positive(b), n.astype(int), **_TRUSTED),
    pm.Categorical: lambda p: dist.CategoricalProbs(_shares(p), **_TRUSTED),
    pm.Poisson: lambda mean: dist.Poisson(_not_negative(mean), **_TRUSTED),
    pm.NegativeBinomial: lambda n, p: dist.GammaPoisson(_positive(n), _share(p) / (1 - p), **_TRUSTED),
}
# A probability rounds to 1 at a logit of 37, so the logit is used where the user gave one.
_FROM_LOGITS: dict[Any, Maker] = {
    pm.Bernoulli: lambda logits: dist.BernoulliLogits(logits, **_TRUSTED),
    pm.Binomial: lambda n, logits: dist.BinomialLogits(logits, n.astype(int), **_TRUSTED),
    pm.NegativeBinomial: lambda n, logits: dist.GammaPoisson(_positive(n), jnp.exp(logits), **_TRUSTED),
}
_FAMILIES = {family.rv_type: family for family in _MAKERS}


def translated(variable: Any) -> tuple[Maker, list[Any]] | None:
    """How to make a variable's distribution, and the graphs of its parameters; None if it is unknown."""
    node = variable.owner
    if (family := _FAMILIES.get(type(node.op))) is None:
        return None
    parameters = list(node.op.dist_params(node))
    if family in _FROM_LOGITS and (logits := _logits(parameters[-1])) is not None:
        return _FROM_LOGITS[family], [*parameters[:-1], logits]
    return _MAKERS[family], parameters


def _logits(probability: Any) -> Any:
    op = probability.owner and probability.owner.op
    if isinstance(op, DimShuffle) and (inner := _logits(probability.owner.inputs[0])) is not None:
        return op(inner)
    return probability.owner.inputs[0] if isinstance(getattr(op, "scalar_op", None), Sigmoid) else None
