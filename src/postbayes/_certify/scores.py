"""The loss that is certified, scaled to [0, 1], and the smooth stand-ins on which it is trained."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from postbayes._engines.runtime.freezing import Frozen, freeze
from postbayes._errors import ModelError, suggestion
from postbayes._models.compiled import Site
from postbayes._models.distributions import log_density
from postbayes._validation import number
from postbayes.losses._residual import fitted_value

_NAMED = {
    "absolute": lambda prediction, y: jnp.abs(prediction - y),
    "squared": lambda prediction, y: (prediction - y) ** 2,
}


class Score(eqx.Module):
    """How a row's distribution becomes a prediction, and what that prediction costs."""

    @abc.abstractmethod
    def outputs(self, site: Site) -> Array:
        """The numbers from which predictions are made."""

    @abc.abstractmethod
    def predicted(self, site: Site) -> Array:
        """A class's code, or a number."""

    @abc.abstractmethod
    def raw(self, site: Site) -> Array:
        """The loss over its cap, before it is clipped."""

    @abc.abstractmethod
    def fitting(self, site: Site, typical: Any) -> Array:
        """A loss on about the scale of a log likelihood, given the `typical` value of this score."""

    def smooth(self, site: Site, softness: Any) -> Array:
        """A stand-in with a useful gradient, which may blur the outputs by `softness`."""
        return self(site)

    def __call__(self, site: Site) -> Array:
        raw = self.raw(site)
        return jnp.where(raw < 1, jnp.maximum(raw, 0), 1.0)


class Error(Score):
    """1 if the likeliest class is not the true one."""

    def outputs(self, site: Site) -> Array:
        logits = site.distribution.logits  # pyright: ignore[reportAttributeAccessIssue]
        is_binary = isinstance(site.distribution, dist.BernoulliLogits)
        return jnp.stack([jnp.zeros_like(logits), logits], axis=-1) if is_binary else logits

    def predicted(self, site: Site) -> Array:
        return jnp.argmax(self.outputs(site), axis=-1)

    def raw(self, site: Site) -> Array:
        return (self.predicted(site) != site.y) * 1.0

    def fitting(self, site: Site, typical: Any) -> Array:
        return -log_density(*site)

    def smooth(self, site: Site, softness: Any) -> Array:
        logits = self.outputs(site)
        is_true = site.y[..., None] == jnp.arange(logits.shape[-1])
        margin = jnp.sum(logits, axis=-1, where=is_true) - jnp.max(
            jnp.where(is_true, -jnp.inf, logits), axis=-1
        )
        return jax.nn.sigmoid(-margin / softness)


class Capped(Score):
    """The user's loss of the predicted mean, cut off at the user's cap."""

    function: Frozen
    cap: float

    def outputs(self, site: Site) -> Array:
        return self.predicted(site)[..., None]

    def predicted(self, site: Site) -> Array:
        return jnp.broadcast_to(fitted_value(site.distribution), site.y.shape)

    def raw(self, site: Site) -> Array:
        losses = jax.vmap(self.function)(self.predicted(site).ravel(), site.y.ravel() * 1.0)
        return losses.reshape(site.y.shape) / self.cap

    def fitting(self, site: Site, typical: Any) -> Array:
        # The logarithm levels off as the cap does, but still pulls on a row beyond it.
        return jnp.log1p(jnp.maximum(self.raw(site), 0)) / typical


def capped(loss: Any, cap: Any) -> tuple[Capped, str]:
    """The score for the user's `loss` and `cap`, and its name."""
    if loss is None or cap is None:
        raise ModelError(
            'A regression is certified for a loss that you bound, as in loss="absolute", cap=10. Choose the cap '
            'from what an error costs, not from the data. For classes use family="bernoulli" or "categorical".'
        )
    cap = number("certify", "cap", cap, 0)
    if isinstance(loss, str) and loss not in _NAMED:
        raise ModelError(f'certify has no loss "{loss}". {suggestion(loss, _NAMED)}')
    if isinstance(loss, eqx.Module | type) or not (isinstance(loss, str) or callable(loss)):
        raise ModelError(
            f'loss must be "absolute", "squared" or a function of (prediction, y), not {loss!r}.'
        )
    function: Callable[..., Any] = _NAMED[loss] if isinstance(loss, str) else loss
    try:
        frozen = freeze(
            lambda *pair: jnp.asarray(function(*pair), float).reshape(()), np.zeros(()), np.zeros(())
        )
    except Exception as error:
        raise ModelError(
            "The loss must take one prediction and one response, give one number, and be written in jax.numpy. "
            f"{type(error).__name__}: {error}"
        ) from error
    name = f"{loss} error" if isinstance(loss, str) else f'loss "{getattr(loss, "__name__", "function")}"'
    return Capped(frozen, cap), f"mean {name} capped at {cap:g}"
