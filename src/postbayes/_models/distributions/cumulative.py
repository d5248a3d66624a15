"""The distribution of an ordered category: P(y ≤ k) = F(c_k − η), for the logistic or the Normal F (McCullagh 1980)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import log_ndtr, logsumexp, ndtr

from postbayes._models.distributions.properties import ClosedForms, TailAreas, register
from postbayes._models.distributions.special import on_first_axis

_BEYOND = 40.0
"""An end category reaches so far into the tail of F, which leaves out less than rounding does."""

TYPICAL_EFFORT = 8
"""The `integral_effort` of a few categories."""


class OrderedCategory(dist.Distribution):
    """The number of cutpoints that lie below η plus standard logistic or Normal noise.

    Attributes:
        eta: The linear predictor, which has the batch shape.
        cutpoints: One rising vector, which all the rows share.
        link: `logit` or `probit`.
    """

    pytree_data_fields = ("eta", "cutpoints")
    pytree_aux_fields = ("link",)

    def __init__(self, eta: Array, cutpoints: Array, link: str) -> None:
        self.eta, self.cutpoints, self.link = eta, cutpoints, link
        super().__init__(jnp.shape(eta), validate_args=False)

    @property
    def support(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return dist.constraints.integer_interval(0, len(self.cutpoints))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        draw_noise = jax.random.logistic if self.link == "logit" else jax.random.normal
        latent = self.eta + draw_noise(key, sample_shape + self.batch_shape)
        return jnp.sum(latent[..., None] > self.cutpoints, axis=-1)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        low, high = self.noise_range(value)
        return _log_logistic_area(low, high) if self.link == "logit" else _log_normal_area(low, high)

    def noise_range(self, category: Array) -> tuple[Array, Array]:
        """The finite ends of the range of the noise that gives each row this category."""
        category, cutpoints = jnp.asarray(category).astype(int), jnp.asarray(self.cutpoints)
        low = cutpoints.take(category - 1, mode="clip") - self.eta
        high = cutpoints.take(category, mode="clip") - self.eta
        below_all = jax.lax.stop_gradient(jnp.minimum(high, 0)) - _BEYOND
        above_all = jax.lax.stop_gradient(jnp.maximum(low, 0)) + _BEYOND
        return jnp.where(category > 0, low, below_all), jnp.where(category < len(cutpoints), high, above_all)

    @property
    def log_probs(self) -> Array:
        """The log probability of each category, along a new first axis."""
        return self.log_prob(on_first_axis(jnp.arange(len(self.cutpoints) + 1), jnp.ndim(self.eta)))

    @property
    def probs(self) -> Array:
        """The probability of each category, along a new last axis, as NumPyro's categorical distributions have it."""
        return jnp.moveaxis(jnp.exp(self.log_probs), 0, -1)

    def score_and_information(self, y: Array) -> tuple[Array, Array]:
        """The derivative in η of each row's log probability, and that derivative's variance."""

        def at(eta: Array) -> tuple[Array, Array]:
            moved = OrderedCategory(eta, self.cutpoints, self.link)
            return moved.log_prob(y), moved.log_probs

        (_, log_probs), (score, scores) = jax.jvp(at, (self.eta,), (jnp.ones_like(self.eta),))
        return score, jnp.sum(jnp.exp(log_probs) * scores**2, axis=0)


def _log_logistic_area(low: Array, high: Array) -> Array:
    """The log of F(high) − F(low) = F(high) F(−low) (1 − exp(low − high)), in which nothing cancels.

    Each factor is F(z) = exp(min(z, 0)) / (1 + exp(−|z|)). Both parts take 0 as negative, so its derivatives are right.
    """
    exponent, divisor = jnp.zeros(()), jnp.ones(())
    for z in (high, -low):
        exponent += jnp.where(z > 0, 0, z)
        divisor *= 1 + jnp.exp(jnp.where(z > 0, -z, z))
    return exponent + jnp.log(-jnp.expm1(low - high) / divisor)


def _log_normal_area(low: Array, high: Array) -> Array:
    """The log of Φ(high) − Φ(low). A range on the right is mirrored to the left, where Φ keeps its digits."""
    ends = jnp.where(low + high > 0, jnp.stack([-low, -high]), jnp.stack([high, low]))
    log_inner, log_outer = log_ndtr(ends)
    return log_inner + jnp.log(-jnp.expm1(log_outer - log_inner))


def _tails(rows: OrderedCategory, y: Array) -> TailAreas:
    low, high = rows.noise_range(y)
    cdf = jax.nn.sigmoid if rows.link == "logit" else ndtr
    return cdf(high), cdf(-low)


register(
    [OrderedCategory],
    ClosedForms(
        log_peak=lambda rows: rows.log_probs.max(axis=0),
        log_power_integral=lambda rows, b: logsumexp((1 + b) * rows.log_probs, axis=0),
        integral_effort=TYPICAL_EFFORT,
        tails=_tails,
        has_mean=False,
        fisher_features=lambda rows: [jnp.moveaxis(2 * jnp.exp(rows.log_probs / 2), 0, -1)],
    ),
)
