"""Divergences made of integrals of powers of the two densities. Each is KL at order 1."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from postbayes._validation import number
from postbayes.divergences._base import Divergence
from postbayes.divergences._density import Prior
from postbayes.divergences._gaussian import Gaussian
from postbayes.divergences._kl import KL


class PowerDivergence(Divergence):
    """What the four families share: a positive order, at 1 of which their formulas are 0/0."""

    order: Any
    _is_kl: bool = eqx.field(static=True, init=False)
    _is_sealed: ClassVar[bool] = True

    def __init__(self, order: float) -> None:
        self.order = number(type(self).__name__, "order", order, 0)
        self._is_kl = abs(self.order - 1) < 1e-6

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.order!r})"

    def __call__(self, q: Gaussian, prior: Prior) -> Array:
        return KL()(q, prior) if self._is_kl else self._value(q, prior, self.order)

    @abc.abstractmethod
    def _value(self, q: Gaussian, prior: Prior, order: Any) -> Array:
        """The divergence at an order other than 1."""

    def _simplest(self) -> Divergence:
        return KL() if self._is_kl else self

    def _needs_many_draws(self, prior: Prior) -> bool:
        return not isinstance(prior, Gaussian)


class Renyi(PowerDivergence):
    r"""$\log \int q^a \pi^{1-a} / (a (a - 1))$. The textbook's is $a$ times this.

    Attributes:
        order: $a$. Below 1 the posterior is wider than under KL, and above 1 narrower.

    References:
        Knoblauch, Jewson and Damoulas (2022).
    """

    whole_prior: ClassVar[bool] = False

    def _value(self, q: Gaussian, prior: Prior, order: Any) -> Array:
        return prior.log_overlap(q, order, 1 - order) / (order * (order - 1))


class Alpha(PowerDivergence):
    r"""$(\int q^a \pi^{1-a} - 1) / (a (a - 1))$.

    Attributes:
        order: $a$. Below 1 the divergence is bounded, so a distant prior lets $q$ collapse to a point.
    """

    def _value(self, q: Gaussian, prior: Prior, order: Any) -> Array:
        return jnp.expm1(prior.log_overlap(q, order, 1 - order)) / (order * (order - 1))


class Beta(PowerDivergence):
    r"""$\int q^b / (b (b - 1)) + \int \pi^b / b - \int q \pi^{b-1} / (b - 1)$.

    Its size depends on the parameters' units, and it vanishes or explodes as they grow in number.

    Attributes:
        order: $b$. It is 1 more than the power of the loss `losses.Beta`.
    """

    def _value(self, q: Gaussian, prior: Prior, order: Any) -> Array:
        return _combined(order, *map(jnp.expm1, _log_integrals(q, prior, order)))


class Gamma(PowerDivergence):
    """The formula of `Beta` with the log of each integral, which frees it of the parameters' units.

    Attributes:
        order: It is 1 more than the power of the loss `losses.Gamma`.
    """

    whole_prior: ClassVar[bool] = False

    def _value(self, q: Gaussian, prior: Prior, order: Any) -> Array:
        return _combined(order, *_log_integrals(q, prior, order))


def _log_integrals(q: Gaussian, prior: Prior, order: Any) -> tuple[Any, Any, Any]:
    return q.log_power_integral(order), prior.log_power_integral(order), prior.log_overlap(q, 1.0, order - 1)


def _combined(order: Any, of_q: Array, of_prior: Array, of_both: Array) -> Array:
    """The three weights sum to 0, so a constant may be taken from each term."""
    return of_q / (order * (order - 1)) + of_prior / order - of_both / (order - 1)
