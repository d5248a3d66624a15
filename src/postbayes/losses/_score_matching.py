"""Match the slope of the log density, or for discrete data its ratios, which no constant affects."""

import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution

from postbayes._errors import ModelError
from postbayes._models.compiled import CompiledModel
from postbayes._models.distributions.properties import bounds, innermost
from postbayes._models.model import Capability
from postbayes._models.problem import Problem
from postbayes.losses._base import Loss, Scales, Scorer, SiteScorer
from postbayes.losses._scores import ScoreLoss
from postbayes.losses._sites import filled, log_shape, observed


class ScoreMatching(ScoreLoss):
    r"""Weighted score matching, $\ell = w^2 |s|^2 + 2\,\mathrm{div}(w^2 s)$, with $s = \nabla_z \log p$.

    Here $z = (y - c)/u$ and $w = (1 + |z|^2)^{-1/2}$. It needs no normalising constant, and its cost grows only
    in proportion to the rows. Data with a bounded support are first mapped to the real line.

    Attributes:
        centre: $c$; by default the median.
        unit: $u$; by default the MAD. Each is one number, or one for each coordinate.
        robust: False sets $w = 1$, which is Hyvärinen's loss and does not resist outliers.

    References:
        Hyvärinen (2005); Altamirano, Briol and Knoblauch (2023).
    """

    # Without this, type checkers would make up a signature from the fields.
    def __init__(
        self, *, centre: ArrayLike | None = None, unit: ArrayLike | None = None, robust: bool = True
    ) -> None:
        super().__init__(centre=centre, unit=unit, robust=robust)

    def __call__(self, distribution: Distribution, y: Array) -> Array:
        z = self._standardised(y, distribution.event_shape)

        def along(axis: Array) -> tuple[Array, Array]:
            direction = jnp.broadcast_to(axis, z.shape)
            score, bend = jax.jvp(lambda at: self._score(distribution, at), (z,), (direction,))
            return score, jnp.sum(bend * axis, axis=-1)

        score, bends = jax.vmap(along, out_axes=(None, 0))(jnp.eye(z.shape[-1]))
        squared = self._weight(z) ** 2
        from_weight = -4 * squared**2 * jnp.sum(z * score, axis=-1) if self.robust else 0
        return squared * (jnp.sum(score**2, axis=-1) + 2 * bends.sum(axis=0)) + from_weight

    def _bind(self, problem: Problem, scales: Scales) -> Scorer:
        self._check_model(problem)
        sites = observed(problem, self)
        bound = tuple(self._fitted_to(site) for site in sites)
        if any(loss._has_kink(site) for loss, site in zip(bound, sites, strict=True)):
            raise ModelError(
                f"{self!r} needs a log density with two derivatives in the data, and this one has a kink. Round it "
                "off: for abs(r), use sqrt(r**2 + small)."
            )
        return _Matched(bound, 4 * max(site.y[0].size for site in sites))


class _Matched(SiteScorer):
    def doubts(self, model: CompiledModel, theta: np.ndarray) -> list[str]:
        first: Any = self.losses[0]
        return first._tail_doubts(model, theta.mean(axis=0))


class DiscreteFisher(Loss):
    r"""The discrete Fisher divergence, $\ell = \sum_j (p(y^{j-})/p(y))^2 - 2\,p(y)/p(y^{j+})$.

    $y^{j-}$ and $y^{j+}$ have coordinate $j$ moved to its previous and its next value; a finite set of values
    wraps around. It needs no normalising constant. It does not resist outliers: a count enters by its square.

    References:
        Matsubara, Knoblauch, Briol and Oates (2024).
    """

    _is_binary: bool = eqx.field(static=True, default=False, init=False)
    _takes: ClassVar[Capability] = Capability.LIKELIHOOD | Capability.UNNORMALISED_DENSITY

    def __call__(self, distribution: Distribution, y: Array) -> Array:
        inner, event = innermost(distribution), distribution.event_shape
        (low, high), step = bounds(inner), getattr(getattr(inner, "range", None), "step", 1)
        wraps = jnp.isfinite(high - low * 1.0)
        previous = jnp.where(y > low, y - step, jnp.where(wraps, high, y)).astype(y.dtype)
        following = jnp.where(y < high, y + step, jnp.where(wraps, low, y)).astype(y.dtype)
        here, axes = log_shape(distribution, y), tuple(range(-len(event), 0))

        def term(coordinate: Array) -> Array:
            mine = (jnp.arange(math.prod(event)) == coordinate).reshape(event)
            back = jnp.exp(log_shape(distribution, jnp.where(mine, previous, y)) - here)
            if self._is_binary:
                return back**2 - 2 / back
            forth = jnp.exp(here - log_shape(distribution, jnp.where(mine, following, y)))
            # Beyond an end that does not wrap, there is no mass.
            has_back, has_forth = (jnp.any(mine & (each != y), axes) for each in (previous, following))
            return jnp.where(has_back, back**2, 0) - 2 * jnp.where(has_forth, forth, 0)

        if not event:
            return term(jnp.array(0))
        add = jax.checkpoint(lambda total, coordinate: (total + term(coordinate), None))  # pyright: ignore
        return jax.lax.scan(add, jnp.zeros_like(here), jnp.arange(math.prod(event)))[0]

    def _bind(self, problem: Problem, scales: Scales) -> Scorer:
        self._check_model(problem)
        losses, sites = [], observed(problem, self)
        for site in sites:
            inner = innermost(site.examples[0])
            if not site.is_discrete:
                raise ModelError(
                    f"{self!r} is for discrete data. Use losses.ScoreMatching() or losses.Stein()."
                )
            if inner.support.event_dim:
                raise ModelError(
                    f"{self!r} moves one coordinate at a time, which {type(inner).__name__} does not allow."
                )
            allowed = getattr(inner, "range", None)
            is_binary = allowed is not None and allowed.high - allowed.low == allowed.step
            losses.append(filled(self, _is_binary=is_binary))
        return SiteScorer(tuple(losses), 4 * max(site.y[0].size for site in sites))
