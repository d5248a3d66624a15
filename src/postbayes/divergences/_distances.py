"""Squared distances between distributions, which depend on the parameters' units."""

from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._errors import ModelError
from postbayes._validation import flag, number
from postbayes.divergences._base import Divergence
from postbayes.divergences._density import Prior
from postbayes.divergences._gaussian import Gaussian, factorised
from postbayes.divergences._kl import KL, require_variance


class MMD(Divergence):
    r"""KL plus `weight` times the squared maximum mean discrepancy, with the kernel $\exp(-|u|^2 / 2h^2)$.

    Attributes:
        bandwidth: $h$, by default the median distance between two draws from the prior.
        weight: The factor on the squared discrepancy.
        kl: False leaves KL out. The discrepancy is bounded, so $q$ then tends to collapse to a point.

    References:
        Wild, Ghalebikesabi, Sejdinovic and Knoblauch (2023).
    """

    bandwidth: Any
    weight: Any
    kl: bool = eqx.field(static=True)
    _is_sealed: ClassVar[bool] = True

    def __init__(self, bandwidth: float | None = None, *, weight: float = 1.0, kl: bool = True) -> None:
        self.bandwidth = None if bandwidth is None else number("MMD", "bandwidth", bandwidth, 0)
        self.weight = number("MMD", "weight", weight, 0)
        self.kl = flag("MMD", "kl", kl)

    def __call__(self, q: Gaussian, prior: Prior) -> Array:
        if isinstance(prior, Gaussian):
            across = self._mean_kernel(q.mean - prior.mean, (1.0, q), (1.0, prior))
            within = self._mean_kernel(0 * q.mean, (2.0, prior))
        else:
            across = self._mean_kernel(q.mean - prior.draws, (1.0, q)).mean()
            within = jnp.exp(
                -jnp.sum(jnp.diff(prior.draws, axis=0) ** 2, axis=1) / (2 * self.bandwidth**2)
            ).mean()
        squared = self._mean_kernel(0 * q.mean, (2.0, q)) + within - 2 * across
        return self.weight * squared + (KL()(q, prior) if self.kl else 0)

    def _mean_kernel(self, mean: Array, *covariance: tuple[float, Gaussian]) -> Array:
        """The kernel's mean when u is Gaussian."""
        log_det, distance = factorised(*covariance, ridge=self.bandwidth**2)
        return jnp.exp(mean.shape[-1] * jnp.log(self.bandwidth) - (log_det + distance(mean)) / 2)

    def _bind(self, prior: Prior, q: Gaussian) -> Divergence:
        if self.bandwidth is not None:
            return self
        distances = np.linalg.norm(np.diff(prior.draws, axis=0), axis=1)
        return MMD(float(np.median(distances)), weight=self.weight, kl=self.kl)

    def _needs_many_draws(self, prior: Prior) -> bool:
        return False


class Wasserstein(Divergence):
    """The squared 2-Wasserstein distance. It shrinks the sd as 1/n, far faster than Bayes' rule does."""

    def __call__(self, q: Gaussian, prior: Prior) -> Array:
        # Under a product of marginals, a mean-field q is coupled as it would be to the nearest Gaussian.
        nearest = prior if isinstance(prior, Gaussian) else prior.nearest
        assert nearest is not None
        if q.factor is None and nearest.factor is None:
            shared = jnp.sum(q.scale * nearest.scale)
        else:
            shared = jnp.linalg.svd(nearest.root.T @ q.root, compute_uv=False).sum()
        return jnp.sum((q.mean - prior.mean) ** 2 + q.variance + prior.variance) - 2 * shared

    def _bind(self, prior: Prior, q: Gaussian) -> Divergence:
        require_variance(self, prior)
        if q.factor is not None and not self._takes_correlations(prior):
            raise ModelError(
                'Wasserstein() from a prior that is not Gaussian can be computed only for guide="mean-field".'
            )
        return self

    def _takes_correlations(self, prior: Prior) -> bool:
        return isinstance(prior, Gaussian)

    def _needs_many_draws(self, prior: Prior) -> bool:
        return False
