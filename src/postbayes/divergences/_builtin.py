"""The built-in divergences from a Gaussian q to the prior π."""

import abc
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._errors import ModelError
from postbayes._validation import flag, number
from postbayes.divergences._base import Divergence
from postbayes.divergences._densities import Gaussian, HostOrDevice, Prior, Scalar, cross_entropy, factorise

# The Kullback–Leibler divergence, in both directions


class KL(Divergence):
    r"""The Kullback–Leibler divergence, $\int q \log(q / \pi)$.

    Over all distributions it would give the Gibbs posterior.
    """

    whole_prior: ClassVar[bool] = False
    _is_sealed: ClassVar[bool] = True
    _targets_gibbs: ClassVar[bool] = True

    def __call__(self, q: Gaussian, prior: Prior) -> Array:
        if isinstance(prior, Gaussian):
            return cross_entropy(q, prior) - q.entropy()
        return -prior.log_prob(q.draws).mean() - q.entropy()

    def _needs_many_draws(self, prior: Prior) -> bool:
        return False


class ReverseKL(Divergence):
    r"""The Kullback–Leibler divergence in the other direction, $\int \pi \log(\pi / q)$.

    It makes $q$ reach towards all of the prior, which needs a finite variance.
    """

    def __call__(self, q: Gaussian, prior: Prior) -> Array:
        # log q is quadratic, so its mean under the prior depends on the first two moments alone.
        moments = prior if isinstance(prior, Gaussian) else prior.require_moments()
        return cross_entropy(moments, q) - prior.entropy()

    def _bind(self, prior: Prior, q: Gaussian) -> Divergence:
        _require_variance(self, prior)
        return self

    def _needs_many_draws(self, prior: Prior) -> bool:
        return False


def _require_variance(divergence: Divergence, prior: Prior) -> None:
    """Refuse a prior from which every Gaussian is infinitely far."""
    if not isinstance(prior, Gaussian) and prior.moments is None:
        raise ModelError(
            f"{divergence!r} is infinite for a prior with no finite variance. Use lighter tails, or KL() or Renyi(0.5)."
        )


# Divergences made of integrals of powers of the two densities


class PowerDivergence(Divergence):
    """The base of the four families that have a positive order. At order 1 each is KL, and its formula is 0/0."""

    order: float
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
    def _value(self, q: Gaussian, prior: Prior, order: Scalar) -> Array:
        """The divergence at an order other than 1."""

    def _simplify(self) -> Divergence:
        return KL() if self._is_kl else self

    def _needs_many_draws(self, prior: Prior) -> bool:
        return not isinstance(prior, Gaussian)


class Renyi(PowerDivergence):
    r"""Rényi's divergence, $\log \int q^a \pi^{1-a} / (a (a - 1))$. The textbook's is $a$ times this.

    Attributes:
        order: $a$. Below 1 the posterior is wider than under KL, and above 1 narrower.

    References:
        Knoblauch, Jewson and Damoulas (2022).
    """

    whole_prior: ClassVar[bool] = False

    def _value(self, q: Gaussian, prior: Prior, order: Scalar) -> Array:
        return prior.log_overlap(q, order, 1 - order) / (order * (order - 1))


class Alpha(PowerDivergence):
    r"""The alpha divergence, $(\int q^a \pi^{1-a} - 1) / (a (a - 1))$.

    Attributes:
        order: $a$. Below 1 the divergence is bounded, so a distant prior lets $q$ collapse to a point.
    """

    def _value(self, q: Gaussian, prior: Prior, order: Scalar) -> Array:
        return jnp.expm1(prior.log_overlap(q, order, 1 - order)) / (order * (order - 1))


class Beta(PowerDivergence):
    r"""The beta divergence, $\int q^b / (b (b - 1)) + \int \pi^b / b - \int q \pi^{b-1} / (b - 1)$.

    Its size depends on the parameters' units, and it vanishes or explodes as they grow in number.

    Attributes:
        order: $b$. It is 1 more than the power of the loss `losses.Beta`.
    """

    def _value(self, q: Gaussian, prior: Prior, order: Scalar) -> Array:
        # The three weights sum to 0, so 1 may be taken from each integral. That keeps precision near order 1.
        integrals_less_one = map(jnp.expm1, _log_integrals(q, prior, order))
        return _weigh_integrals(order, *integrals_less_one)


class Gamma(PowerDivergence):
    """The gamma divergence: the formula of `Beta` with the log of each integral.

    That frees it of the parameters' units.

    Attributes:
        order: It is 1 more than the power of the loss `losses.Gamma`.
    """

    whole_prior: ClassVar[bool] = False

    def _value(self, q: Gaussian, prior: Prior, order: Scalar) -> Array:
        return _weigh_integrals(order, *_log_integrals(q, prior, order))


def _log_integrals(q: Gaussian, prior: Prior, order: Scalar) -> tuple[Array, Scalar, Array]:
    """The logs of ∫ q^b, ∫ π^b and ∫ q π^(b−1), where b is the order."""
    return q.log_power_integral(order), prior.log_power_integral(order), prior.log_overlap(q, 1.0, order - 1)


def _weigh_integrals(order: Scalar, of_q: Array, of_prior: Scalar, of_both: Array) -> Array:
    """Add three terms with the weights that the beta divergence gives to its integrals."""
    return of_q / (order * (order - 1)) + of_prior / order - of_both / (order - 1)


# Squared distances, which depend on the parameters' units


class MMD(Divergence):
    r"""KL plus `weight` times the squared maximum mean discrepancy, with the kernel $\exp(-|u|^2 / 2h^2)$.

    Attributes:
        bandwidth: $h$, by default the median distance between two draws from the prior.
        weight: The factor on the squared discrepancy.
        kl: False leaves KL out. The discrepancy is bounded, so $q$ then tends to collapse to a point.

    References:
        Wild, Ghalebikesabi, Sejdinovic and Knoblauch (2023).
    """

    bandwidth: float | None
    weight: float
    kl: bool = eqx.field(static=True)
    _is_sealed: ClassVar[bool] = True

    def __init__(self, bandwidth: float | None = None, *, weight: float = 1.0, kl: bool = True) -> None:
        self.bandwidth = None if bandwidth is None else number("MMD", "bandwidth", bandwidth, 0)
        self.weight = number("MMD", "weight", weight, 0)
        self.kl = flag("MMD", "kl", kl)

    def __call__(self, q: Gaussian, prior: Prior) -> Array:
        # MMD² = E k(x − x′) + E k(y − y′) − 2 E k(x − y), for independent x, x′ ~ q and y, y′ ~ π.
        bandwidth = self.bandwidth
        assert bandwidth is not None, "A fit takes the default bandwidth from the prior."
        origin = jnp.zeros_like(q.mean)
        within_q = _mean_kernel(bandwidth, origin, (2.0, q))
        if isinstance(prior, Gaussian):
            within_prior = _mean_kernel(bandwidth, origin, (2.0, prior))
            between = _mean_kernel(bandwidth, q.mean - prior.mean, (1.0, q), (1.0, prior))
        else:
            squared_distances = jnp.sum(jnp.diff(prior.draws, axis=0) ** 2, axis=1)
            within_prior = jnp.exp(-squared_distances / (2 * bandwidth**2)).mean()
            between = _mean_kernel(bandwidth, q.mean - prior.draws, (1.0, q)).mean()

        discrepancy = self.weight * (within_q + within_prior - 2 * between)
        return discrepancy + KL()(q, prior) if self.kl else discrepancy

    def _bind(self, prior: Prior, q: Gaussian) -> Divergence:
        if self.bandwidth is not None:
            return self
        distances = np.linalg.norm(np.diff(prior.draws, axis=0), axis=1)
        return MMD(float(np.median(distances)), weight=self.weight, kl=self.kl)

    def _needs_many_draws(self, prior: Prior) -> bool:
        return False


def _mean_kernel(bandwidth: Scalar, mean: HostOrDevice, *covariances: tuple[float, Gaussian]) -> Array:
    """The kernel's mean at u ~ N(m, Σ), where Σ is a weighted sum of Gaussians' covariances.

    With M = Σ + h² I in d dimensions, E exp(−|u|² / 2h²) = h^d |M|^(−½) exp(−mᵀ M⁻¹ m / 2).
    """
    log_det, mahalanobis = factorise(*covariances, ridge=bandwidth**2)
    return jnp.exp(mean.shape[-1] * jnp.log(bandwidth) - (log_det + mahalanobis(mean)) / 2)


class Wasserstein(Divergence):
    """The squared 2-Wasserstein distance. It shrinks the sd as 1/n, far faster than Bayes' rule does."""

    def __call__(self, q: Gaussian, prior: Prior) -> Array:
        # W² = |m_q − m_π|² + tr Σ_q + tr Σ_π − 2 tr Cov(x, y) under the best coupling of x ~ q and y ~ π. Between
        # Gaussians with Σ = R Rᵀ, the last trace is the sum of the singular values of R_πᵀ R_q. Under a product
        # of marginals, a mean-field q is coupled as it would be to the nearest Gaussian.
        nearest = prior if isinstance(prior, Gaussian) else prior.nearest_gaussian
        assert nearest is not None
        if q.factor is None and nearest.factor is None:
            cross_trace = jnp.vdot(jnp.asarray(q.scale), jnp.asarray(nearest.scale))
        else:
            cross_trace = jnp.linalg.svd(
                nearest.covariance_root.T @ q.covariance_root, compute_uv=False
            ).sum()
        return jnp.sum((q.mean - prior.mean) ** 2 + q.variance + prior.variance) - 2 * cross_trace

    def _bind(self, prior: Prior, q: Gaussian) -> Divergence:
        _require_variance(self, prior)
        if q.factor is not None and not self._takes_correlations(prior):
            raise ModelError(
                'Wasserstein() from a prior that is not Gaussian can be computed only for guide="mean-field".'
            )
        return self

    def _takes_correlations(self, prior: Prior) -> bool:
        return isinstance(prior, Gaussian)

    def _needs_many_draws(self, prior: Prior) -> bool:
        return False
