"""The links that join a family's mean, or one of its own parameters, to a linear predictor η."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr
from scipy import special


class Link(NamedTuple):
    """A link function g, for which g(μ) = η.

    Attributes:
        parameter: From η to what a family's distribution takes, in JAX: the mean or, for a probability, log odds.
        predictor: g itself. It and the next two are in NumPy.
        mean: Its inverse.
        derivative: dμ/dη.
        has_units: Whether η changes its scale with the units of the response.
    """

    parameter: Callable[[Array], Array]
    predictor: Callable[[np.ndarray], np.ndarray]
    mean: Callable[[np.ndarray], np.ndarray]
    derivative: Callable[[np.ndarray], np.ndarray]
    has_units: bool = False


LINKS = {
    "identity": Link(lambda eta: eta, np.asarray, np.asarray, np.ones_like, has_units=True),
    "log": Link(jnp.exp, np.log, np.exp, np.exp),
    "inverse": Link(
        lambda eta: 1 / eta, np.reciprocal, np.reciprocal, lambda eta: -(eta**-2), has_units=True
    ),
    "sqrt": Link(
        parameter=lambda eta: jnp.where(eta > 0, eta**2, jnp.nan),
        predictor=np.sqrt,
        mean=lambda eta: np.where(eta > 0, eta**2, np.nan),
        derivative=lambda eta: 2 * eta,
        has_units=True,
    ),
    "logit": Link(
        parameter=lambda eta: eta,
        predictor=special.logit,
        mean=special.expit,
        derivative=lambda eta: special.expit(eta) * special.expit(-eta),
    ),
    "probit": Link(
        parameter=lambda eta: log_ndtr(eta) - log_ndtr(-eta),
        predictor=special.ndtri,
        mean=special.ndtr,
        derivative=lambda eta: np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi),
    ),
    "cloglog": Link(
        parameter=lambda eta: jnp.exp(eta) + jnp.log(-jnp.expm1(-jnp.exp(eta))),
        predictor=lambda mean: np.log(-np.log1p(-mean)),
        mean=lambda eta: -np.expm1(-np.exp(eta)),
        derivative=lambda eta: np.exp(eta - np.exp(eta)),
    ),
}

# Each later level has its log odds against the first, whose own are 0.
LINKS["softmax"] = LINKS["logit"]._replace(
    parameter=lambda eta: jnp.concatenate([jnp.zeros_like(eta[..., :1]), eta], axis=-1)
)

LINKS["log hazard"] = LINKS["log"]._replace(parameter=lambda eta: eta)

PROBABILITY_LINKS = ("logit", "probit", "cloglog")


class PartLink(NamedTuple):
    """The link of a family's own parameter, for when it has a formula. `mean` is its inverse, in JAX."""

    name: str
    predictor: Callable[[float], float]
    mean: Callable[[Array], Array]


LOG_PART = PartLink("log", math.log, jnp.exp)

LOGIT_PART = PartLink("logit", special.logit, jax.nn.sigmoid)


class CanonicalLink(NamedTuple):
    """The link under which a log likelihood has the derivatives y − mean and −variance in η.

    That log likelihood is y η − cumulant + log_base. `mean` and `cumulant` take η and the trials, and write over η
    for speed. `variance` takes the mean and the trials, and `log_base` the response and the trials.
    """

    name: str
    mean: Callable[[np.ndarray, np.ndarray | float], np.ndarray]
    variance: Callable[[np.ndarray, np.ndarray | float], np.ndarray]
    cumulant: Callable[[np.ndarray, np.ndarray | float], np.ndarray]
    log_base: Callable[[np.ndarray, np.ndarray | float], np.ndarray]
