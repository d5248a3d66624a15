"""Carry observations with a bounded support onto the whole real line, where no edge gets in a loss's way."""

import math
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_sigmoid, sigmoid, softplus
from numpyro.distributions import Distribution, constraints

from postbayes._engines.runtime.compiling import compiled
from postbayes._errors import DataError, ModelError, plural
from postbayes.losses._sites import Observed, fixed_bounds, log_shape


class RealLine(eqx.Module):
    """A smooth map from x on the real line to y in the support, the same for each coordinate.

    Beside one edge, y is `edge + reach × softplus(x)`. Unlike the exponential that leaves the far tail as it is,
    so a weight that tames an outlier in y tames it in x. Between two edges, it is `edge + reach × sigmoid(x)`.
    """

    kind: Literal["whole", "half", "interval"] = eqx.field(static=True, default="whole")
    edge: Any = 0.0
    reach: Any = 1.0

    @classmethod
    def of(cls, site: Observed, loss: object) -> tuple["RealLine", Observed]:
        """The map that suits a site, and its rows on the real line."""
        support: Any = site.examples[0].support
        support = getattr(support, "base_constraint", support)
        low, high = fixed_bounds(site, loss)
        has_edges = math.isfinite(low), math.isfinite(high)
        if support.event_dim or not (any(has_edges) or hasattr(support, "lower_bound") or _is_real(support)):
            raise ModelError(f"{loss!r} needs each coordinate to range over an interval, not over {support}.")
        if not any(has_edges):
            return cls(), site
        if on_edge := int(np.sum((site.y[site.frequency > 0] <= low) | (site.y[site.frequency > 0] >= high))):
            raise DataError(
                f"{loss!r} needs the data inside their support, from {low:g} to {high:g}, but they have "
                f"{plural(on_edge, 'value')} on its edge. If those were rounded, move them in by half a unit."
            )
        edge = low if has_edges[0] else high
        line = (
            cls("interval", low, high - low) if all(has_edges) else cls("half", edge, site.medians() - edge)
        )
        return line, site.with_values(straightened(line, site.y))

    def straighten(self, y: Array) -> Array:
        """x, from y."""
        if self.kind == "whole":
            return jnp.asarray(y, dtype=float)
        share = (y - self.edge) / self.reach
        return share + jnp.log(-jnp.expm1(-share)) if self.kind == "half" else jnp.log(share / (1 - share))

    def log_density(self, distribution: Distribution, x: Array) -> Array:
        """The log density of x, which lacks its constant only if the distribution does."""
        if self.kind == "whole":
            return log_shape(distribution, x)
        share = softplus(x) if self.kind == "half" else sigmoid(x)
        stretch = (
            jnp.log(jnp.abs(self.reach)) + log_sigmoid(x) + (0 if self.kind == "half" else log_sigmoid(-x))
        )
        axes = tuple(range(-len(distribution.event_shape), 0))
        return log_shape(distribution, self.edge + self.reach * share) + stretch.sum(axes)


def _is_real(support: Any) -> bool:
    return isinstance(support, type(constraints.real))


@compiled
def straightened(line: RealLine, y: Array) -> Array:
    """Observations on the real line."""
    return line.straighten(y)
