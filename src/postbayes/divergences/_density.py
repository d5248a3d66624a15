"""A prior that is not Gaussian, as a divergence sees it."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logsumexp

from postbayes._errors import ModelError
from postbayes.divergences._gaussian import Gaussian


class Density(eqx.Module):
    """A log density on the unconstrained vector. The attributes after the first are None unless they were sought.

    Attributes:
        function: A pytree that gives the log density at one point, up to a constant.
        log_mass: That constant.
        draws: Shaped (draws, d).
        moments: The Gaussian with its mean and covariance; None too if those are not finite.
        nearest: The Gaussian that is nearest in Wasserstein distance.
    """

    function: Callable[[Array], Array]
    log_mass: float | None = None
    draws: Any = None
    moments: Gaussian | None = None
    nearest: Gaussian | None = None

    @property
    def mean(self) -> Array:
        """Shaped (d,)."""
        return self._known().mean

    @property
    def variance(self) -> Array:
        """Shaped (d,)."""
        return self._known().variance

    @property
    def covariance_matrix(self) -> Array:
        """Shaped (d, d)."""
        return self._known().covariance_matrix

    def log_prob(self, x: Array) -> Array:
        """The log density at each vector along the last axis."""
        found = jax.vmap(self.function)(x.reshape(-1, x.shape[-1])).reshape(x.shape[:-1])
        return found if self.log_mass is None else found - self.log_mass

    def entropy(self) -> Array | float:
        """Minus the mean log density. No minimiser depends on it, so it is 0 where there are no draws."""
        return 0.0 if self.draws is None else -self.log_prob(self.draws).mean()

    def log_power_integral(self, power: Any) -> Array | float:
        """The log of the integral of the density to this power; likewise 0 where there are no draws."""
        return 0.0 if self.draws is None else _log_mean_exp((power - 1) * self.log_prob(self.draws))

    def log_overlap(self, q: Gaussian, a: Any, b: Any) -> Array:
        """The log of the integral of q^a times this density^b.

        The power of q is a Gaussian, whose noise is shifted along the log density's regression on it. That makes
        the estimate exact where the log density is linear, however far q lies in its tail.
        """
        noise, (count, width) = q.noise, q.noise.shape
        heights = b * self.log_prob(q.at(noise / jnp.sqrt(a)))
        # With too few draws for their correlations to be 0, the regression is noisy, and is shrunk.
        shift = (heights - heights.mean()) @ noise / (count if count >= 4 * width else count + 2 * width)
        terms = b * self.log_prob(q.at((noise + shift) / jnp.sqrt(a))) - (noise + shift / 2) @ shift
        return q.log_power_integral(a) + _log_mean_exp(terms)

    def _known(self) -> Gaussian:
        if self.moments is None:
            raise ModelError(
                "The divergence reads the prior's moments, but they are not finite, or its whole_prior is False."
            )
        return self.moments


Prior = Gaussian | Density


def _log_mean_exp(terms: Array) -> Array:
    return logsumexp(terms) - jnp.log(terms.size)
