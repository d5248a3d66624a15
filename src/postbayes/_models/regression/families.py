"""The distributions that a response can have, and the links to them from a linear predictor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import log_ndtr
from scipy import special


@dataclass(frozen=True)
class Link:
    """Joins the linear predictor to a family's parameter: a mean, or log odds for the binary links.

    Attributes:
        parameter: The parameter from the predictor; it takes the array module to use.
        predictor: The predictor from a mean or a probability, in NumPy.
    """

    parameter: Callable[[Any, Any], Any]
    predictor: Callable[[np.ndarray], np.ndarray]


LINKS = {
    "identity": Link(lambda eta, xp: eta, lambda mean: mean),
    "log": Link(lambda eta, xp: xp.exp(eta), np.log),
    "inverse": Link(lambda eta, xp: 1 / eta, np.reciprocal),
    "sqrt": Link(lambda eta, xp: xp.where(eta > 0, eta**2, xp.nan), np.sqrt),
    "logit": Link(lambda eta, xp: eta, special.logit),
    "probit": Link(lambda eta, xp: log_ndtr(eta) - log_ndtr(-eta), special.ndtri),
    "cloglog": Link(
        lambda eta, xp: xp.exp(eta) + xp.log(-xp.expm1(-xp.exp(eta))), lambda p: np.log(-np.log1p(-p))
    ),
    "softmax": Link(
        lambda eta, xp: xp.concatenate([xp.zeros_like(eta[..., :1]), eta], axis=-1), special.logit
    ),
}
PROBABILITIES = {
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
}
"""The probability from the linear predictor, in NumPy."""
_BINARY_LINKS = tuple(PROBABILITIES)


@dataclass(frozen=True)
class Family:
    """One kind of response.

    Attributes:
        response: What it must hold: `real`, `positive`, `count`, `binary`, `successes` or `category`.
        links: Those that it allows, the usual one first.
        extras: The names of its positive parameters other than the linked one.
        make: Its distribution, from the linked parameter, then the extras and `trials` by name.
    """

    response: str
    links: tuple[str, ...]
    extras: tuple[str, ...]
    make: Callable[..., dist.Distribution]

    @property
    def is_discrete(self) -> bool:
        """Whether the response takes separate values."""
        return self.response not in ("real", "positive")


def _positive(mean: Array) -> Array:
    """Some links can propose a negative mean, where the likelihood must be undefined."""
    return jnp.where(mean > 0, mean, jnp.nan)


_TRUSTED: dict[str, Any] = {"validate_args": False}

FAMILIES = {
    "gaussian": Family(
        "real",
        ("identity", "log", "inverse"),
        ("sigma",),
        lambda mean, sigma: dist.Normal(mean, sigma, **_TRUSTED),
    ),
    "student": Family(
        "real",
        ("identity", "log", "inverse"),
        ("sigma", "nu"),
        lambda mean, sigma, nu: dist.StudentT(nu, mean, sigma, **_TRUSTED),
    ),
    "lognormal": Family(
        "positive", ("identity",), ("sigma",), lambda centre, sigma: dist.LogNormal(centre, sigma, **_TRUSTED)
    ),
    "gamma": Family(
        "positive",
        ("log", "inverse", "identity"),
        ("shape",),
        lambda mean, shape: dist.Gamma(shape, shape / _positive(mean), **_TRUSTED),
    ),
    "bernoulli": Family("binary", _BINARY_LINKS, (), lambda odds: dist.BernoulliLogits(odds, **_TRUSTED)),
    "binomial": Family(
        "successes",
        _BINARY_LINKS,
        (),
        lambda odds, trials: dist.BinomialLogits(odds, trials.astype(int), **_TRUSTED),
    ),
    "categorical": Family(
        "category", ("softmax",), (), lambda odds: dist.CategoricalLogits(odds, **_TRUSTED)
    ),
    "poisson": Family(
        "count", ("log", "identity", "sqrt"), (), lambda mean: dist.Poisson(_positive(mean), **_TRUSTED)
    ),
    "negative_binomial": Family(
        "count",
        ("log", "identity", "sqrt"),
        ("size",),
        lambda mean, size: dist.NegativeBinomial2(_positive(mean), size, **_TRUSTED),
    ),
}


def distribution(
    family: str, link: str, eta: Array, values: dict[str, Any], trials: Array | None
) -> dist.Distribution:
    """The rows' distribution, from the linear predictor and the parameters' values."""
    kind = FAMILIES[family]
    given = {name: values[name] for name in kind.extras} | ({} if trials is None else {"trials": trials})
    return kind.make(LINKS[link].parameter(eta, jnp), **given)
