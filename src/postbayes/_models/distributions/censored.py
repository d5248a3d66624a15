"""The distribution of rows of which some are known only to lie beyond a bound, or between two."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri
from numpyro.distributions import Distribution

from postbayes._data.formulas import Known
from postbayes._data.formulas.known import EXACT, INTERVAL, LEFT, RIGHT
from postbayes._models.distributions.properties import (
    ClosedForms,
    TailAreas,
    bounds,
    centre,
    closed_forms,
    log_density,
    register,
)


class Censored(Distribution):
    """Censored rows. Its `log_prob` is the density of an exact row, and the probability of any other.

    It cannot simulate, since it does not know when an exact row would have been censored. `latent` can.

    Attributes:
        latent: The continuous distribution of the values themselves, whose class has a registered `log_tail`.
        known: How each row is censored, and any time of entry, on which all is then conditional.
    """

    pytree_data_fields = ("latent", "known")

    def __init__(self, latent: Distribution, known: Known) -> None:
        self.latent, self.known = latent, known
        shape = jnp.broadcast_shapes(latent.batch_shape, jnp.shape(known.censoring == EXACT))
        super().__init__(shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.latent.support

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        codes, entry = self.known.censoring, self.known.entry
        if self.known.upper is None:
            log_probability = self._log_tail(value, codes != LEFT)
        else:
            log_probability = self._log_probability_with_intervals(value)
        log_p = jnp.where(codes == EXACT, log_density(self.latent, value), log_probability)
        return log_p if entry is None else log_p - self._log_tail_anywhere(entry, value, True)

    def tails(self, y: Array) -> TailAreas:
        """P(Y ≤ the row's upper end) and P(Y ≥ its lower end). They overlap by the row's probability."""
        codes = self.known.censoring
        lower, upper = self._ends(y)
        log_above = self._log_tail_anywhere(lower, y, True)
        if self.known.entry is None:
            below = jnp.exp(self._log_tail_anywhere(upper, y, False))
        else:  # Such rows are exact or right-censored.
            log_above -= self._log_tail_anywhere(self.known.entry, y, True)
            below = -jnp.expm1(log_above)
        return jnp.where(codes == RIGHT, 1.0, below), jnp.where(codes == LEFT, 1.0, jnp.exp(log_above))

    def normal_scores(self, y: Array, shares: Array) -> Array:
        """Φ⁻¹(F(Y)), with a censored Y put at this share of the way through its probability.

        With uniform shares these are independent standard Normals under the model (Dunn and Smyth 1996).
        """
        below, above = self.tails(y)
        mass = jnp.where(self.known.censoring == EXACT, 0, jnp.maximum(below + above - 1, 0))
        below, above = below - shares * mass, above - (1 - shares) * mass
        quantiles = ndtri(jnp.maximum(jnp.minimum(below, above), 1e-300))
        return jnp.where(below < above, quantiles, -quantiles)

    def _ends(self, y: Array) -> tuple[Array, Array]:
        """The ends of each interval, and y for the other rows."""
        if self.known.lower is None or self.known.upper is None:
            return y, y
        is_interval = self.known.censoring == INTERVAL
        return jnp.where(is_interval, self.known.lower, y), jnp.where(is_interval, self.known.upper, y)

    def _log_probability_with_intervals(self, y: Array) -> Array:
        """An interval's probability is a difference of two tails, on the side where those are small."""
        codes, (lower, upper) = self.known.censoring, self._ends(y)
        is_interval = codes == INTERVAL
        is_upper = jnp.where(is_interval, y > _location(self), codes != LEFT)
        ends = jnp.stack(jnp.broadcast_arrays(lower, upper, is_upper)[:2])
        at_lower, at_upper = self._log_tail_anywhere(ends, y, is_upper)
        larger = jnp.where(is_upper, at_lower, at_upper)
        log_ratio = jnp.where(is_interval, jnp.where(is_upper, at_upper, at_lower) - larger, -jnp.inf)
        return larger + jnp.log(-jnp.expm1(log_ratio))

    def _log_tail(self, y: Array, is_upper: Array | bool) -> Array:
        formula = closed_forms(self.latent).log_tail
        assert formula is not None
        return formula(self.latent, y, jnp.asarray(is_upper))

    def _log_tail_anywhere(self, end: Array, y: Array, is_upper: Array | bool) -> Array:
        """The log tail at an end that may lie outside the support, as 0 does. There y keeps the derivatives finite."""
        low, high = bounds(self.latent)
        is_inside = (low < end) & (end < high)
        outside = jnp.where((end <= low) == is_upper, 0.0, -jnp.inf)
        return jnp.where(is_inside, self._log_tail(jnp.where(is_inside, end, y), is_upper), outside)


def uncensored(distribution: Distribution) -> Distribution:
    """The distribution of the values themselves."""
    return distribution.latent if isinstance(distribution, Censored) else distribution


def _location(censored: Censored) -> Array:
    location = centre(censored.latent)
    assert location is not None
    return location


register([Censored], ClosedForms(tails=Censored.tails, location=_location))
