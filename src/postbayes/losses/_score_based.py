"""Losses that need no normalising constant: score matching, the kernel Stein and the discrete Fisher divergence.

They read the score, which here is the gradient of the log density in the observation, or for discrete data its ratios.
"""

import math
from dataclasses import replace
from typing import Any, Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size
from postbayes._errors import ModelError
from postbayes._models.compiled import CompiledModel, State
from postbayes._models.distributions.properties import bounds, innermost
from postbayes._models.model import Capability
from postbayes._models.problem import Problem
from postbayes._validation import call_text, flag, number
from postbayes.losses._base import (
    Loss,
    PooledScorer,
    Scale,
    Scales,
    Scorer,
    SiteScorer,
    coordinate_axes,
    settings_of,
)
from postbayes.losses._sites import (
    ObservedSite,
    RealLine,
    checked_scale,
    first_row,
    fitted_scale,
    observed_sites,
    one_sample,
    per_coordinate,
    unnormalised_log_density,
    with_fields,
)

_PAIRS_AT_ONCE = 2**19


class ScoreLoss(Loss):
    """The base of `Stein` and `ScoreMatching`: standardised coordinates z, and a weight w on each row."""

    centre: Scale | None
    unit: Scale | None
    robust: bool = eqx.field(static=True)
    _line: RealLine
    _is_score_loss = True
    _takes = Capability.LIKELIHOOD | Capability.UNNORMALISED_DENSITY

    def __init__(
        self, *, centre: ArrayLike | None = None, unit: ArrayLike | None = None, robust: bool = True
    ) -> None:
        name = type(self).__name__
        self.centre = checked_scale(name, "centre", centre, positive=False)
        self.unit = checked_scale(name, "unit", unit)
        self.robust, self._line = flag(name, "robust", robust), RealLine()

    def __repr__(self) -> str:
        return call_text(self, robust=True)

    def weights(self, distribution: Distribution, y: Array) -> Array:
        # A typical row has |z|² near its number of coordinates, so w² alone would discount every long row.
        z = self._standardise(y, distribution.event_shape)
        return jnp.minimum(z.shape[-1] * self._weight(z) ** 2, 1)

    def _standardise(self, y: Array, event: tuple[int, ...]) -> Array:
        """The observations as z, each flattened to a vector."""
        z = (self._line.invert(y) - self._centre) / self._unit
        return z.reshape(*y.shape[: y.ndim - len(event)], math.prod(event))

    def _score(self, distribution: Distribution, z: Array) -> Array:
        """The gradient of the log density of z, for each row."""

        def total(z: Array) -> Array:
            x = z.reshape((*z.shape[:-1], *distribution.event_shape)) * self._unit + self._centre
            return self._line.log_density(distribution, x).sum()

        return jax.grad(total)(z)

    def _weight(self, z: Array) -> Array:
        """Each row's w."""
        return jax.lax.rsqrt(1 + jnp.sum(z**2, axis=-1)) if self.robust else jnp.ones(z.shape[:-1])

    def _weighted_score(self, distribution: Distribution, z: Array) -> Array:
        """∇(w p) / p, where ∇w = −w³ z."""
        weight = self._weight(z)[..., None]
        return weight * self._score(distribution, z) - (weight**3 * z if self.robust else 0)

    def _tail_warnings(self, model: CompiledModel, theta: np.ndarray) -> list[str]:
        """A warning if the fitted density falls so fast that the weight cannot hold an outlier down."""
        if not self.robust or not _outgrows_weight(self, model, theta):
            return []
        return [
            "The fitted log density falls faster than a Normal's, and the weight of this loss bounds an outlier's "
            "pull only up to that. A row far out in that tail can move the fit far. Transform the data so that "
            "the tail is heavier."
        ]

    @property
    def _centre(self) -> Scale:
        return 0.0 if self.centre is None else self.centre

    @property
    def _unit(self) -> Scale:
        return 1.0 if self.unit is None else self.unit

    def _fitted_to(self, site: ObservedSite) -> Self:
        """The same loss, with the map to the real line, the centre and the unit taken from these rows."""
        if site.is_discrete:
            raise ModelError(
                f"{self!r} differentiates in the data, which are discrete. Use losses.DiscreteFisher()."
            )
        line, mapped = RealLine.of(site, self)
        event = site.y.shape[1:]
        centre = mapped.medians() if self.centre is None else np.array(self.centre)
        centre = per_coordinate("centre", centre, event)
        unit = fitted_scale(self, "unit", self.unit, mapped.spreads, event)
        return with_fields(self, centre=centre, unit=unit, _line=line)

    def _has_kink(self, site: ObservedSite) -> bool:
        """Whether the score jumps, as Laplace's does. Derivatives would miss the jump without complaint."""
        return any(_score_jumps(self, example) for example in site.examples)


@compiled
def _score_jumps(loss: ScoreLoss, distribution: Distribution) -> Array:
    """Along a line through the centre, whether the score changes by far more than its derivative accounts for."""
    grid = jnp.sinh(jnp.linspace(-12, 12, 1024) + 1e-3)
    ray = 1 + 0.37 * jnp.cos(jnp.arange(math.prod(distribution.event_shape)))

    def score_at(points: Array) -> Array:
        return loss._score(distribution, points[:, None] * ray)

    score, derivative = jax.jvp(score_at, (grid,), (jnp.ones_like(grid),))
    gaps = jnp.diff(grid)[:, None]
    unexplained = jnp.abs(jnp.diff(score, axis=0) - gaps * (derivative[1:] + derivative[:-1]) / 2)
    allowed = gaps * (jnp.abs(derivative[1:]) + jnp.abs(derivative[:-1]))
    allowed += 0.05 * (jnp.abs(score[1:]) + jnp.abs(score[:-1])) + 1e-9

    # A smooth but steep change looks the same on the grid, so close in on the worst place by halving.
    worst = jnp.argmax(jnp.nan_to_num(unexplained / allowed, nan=0, posinf=0).max(axis=1) * 1.0)

    def halve(_: Array, ends: Array) -> Array:
        points = jnp.array([ends[0], ends.mean(), ends[1]])
        changes = jnp.abs(jnp.diff(score_at(points), axis=0)).sum(axis=1)
        return jnp.where(changes[0] > changes[1], points[:2], points[1:])

    ends = jax.lax.fori_loop(0, 24, halve, jnp.array([grid[worst], grid[worst + 1]]))
    jump = jnp.abs(jnp.diff(score_at(ends), axis=0))[0]
    is_jump = (jump > 0.5 * unexplained[worst]) & (jump > allowed[worst])
    return (jnp.abs(grid[worst]) < 1e5) & jnp.any(is_jump)


@compiled
def _outgrows_weight(loss: ScoreLoss, model: CompiledModel, theta: Array) -> Array:
    """Whether the weighted score still grows between 20 and 200 units out, along some axis."""
    distribution = first_row(model(theta).sites[0].distribution)
    axes = jnp.eye(math.prod(distribution.event_shape))[:64]
    z = jnp.array([20.0, 200.0])[:, None, None] * jnp.vstack([axes, -axes])
    near, far = jnp.linalg.norm(loss._weighted_score(distribution, z), axis=-1).max(axis=1)
    return far > 5 * near + 1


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
        z = self._standardise(y, distribution.event_shape)

        def derivative_along(axis: Array) -> tuple[Array, Array]:
            direction = jnp.broadcast_to(axis, z.shape)
            score, tangent = jax.jvp(lambda z: self._score(distribution, z), (z,), (direction,))
            return score, jnp.sum(tangent * axis, axis=-1)

        score, hessian_diagonal = jax.vmap(derivative_along, out_axes=(None, 0))(jnp.eye(z.shape[-1]))
        # div(w² s) = w² div s + s·∇w², where ∇w² = −2 w⁴ z.
        w_squared = self._weight(z) ** 2
        from_weight = -4 * w_squared**2 * jnp.sum(z * score, axis=-1) if self.robust else 0
        return w_squared * (jnp.sum(score**2, axis=-1) + 2 * hessian_diagonal.sum(axis=0)) + from_weight

    def _bind(self, problem: Problem, scales: Scales) -> Scorer:
        self._check_model(problem)
        sites = observed_sites(problem, self)
        bound = tuple(self._fitted_to(site) for site in sites)
        if any(loss._has_kink(site) for loss, site in zip(bound, sites, strict=True)):
            raise ModelError(
                f"{self!r} needs a log density with two derivatives in the data, and this one has a kink. Round it "
                "off: for abs(r), use sqrt(r**2 + small)."
            )
        return _MatchingScorer(bound, 4 * max(site.y[0].size for site in sites))


class _MatchingScorer(SiteScorer):
    def warnings(self, model: CompiledModel, theta: np.ndarray) -> list[str]:
        return cast(ScoreLoss, self.losses[0])._tail_warnings(model, theta.mean(axis=0))


class Stein(ScoreLoss):
    r"""The kernel Stein discrepancy, $L = \frac1n \sum_{ij} U(z_i, z_j)$, which needs no normalising constant.

    $U$ is Stein's operator applied to both arguments of $w(z)\,w(z')\,(1 + |z - z'|^2/h^2)^{-1/2}$, where
    $z = (y - c)/u$ and $w = (1 + |z|^2)^{-1/2}$. Its time grows with the square of the number of rows, and its
    memory in proportion. Data with a bounded support are first mapped to the real line.

    Attributes:
        bandwidth: $h$, in units of $u$. By default it is the root of the number of coordinates.
        centre: $c$; by default the median.
        unit: $u$; by default the MAD. Each is one number, or one for each coordinate.
        robust: False sets $w = 1$, which does not resist outliers.

    References:
        Matsubara, Knoblauch, Briol and Oates (2022).
    """

    bandwidth: float | None
    _is_sum = False
    _is_sealed = True

    def __init__(
        self,
        bandwidth: float | None = None,
        *,
        centre: ArrayLike | None = None,
        unit: ArrayLike | None = None,
        robust: bool = True,
    ) -> None:
        super().__init__(centre=centre, unit=unit, robust=robust)
        self.bandwidth = None if bandwidth is None else number("Stein", "bandwidth", bandwidth, 0)

    def __call__(self, distribution: Distribution, y: Array) -> Array:
        """Each row's share of the loss, which depends on all the rows."""
        rows = jnp.reshape(y, (-1, *distribution.event_shape))
        return self._row_losses(distribution, rows, jnp.ones(len(rows)))

    def _row_losses(self, distribution: Distribution, y: Array, weights: Array) -> Array:
        """The derivative of the total, cᵀUc / Σc, in each row's weight c."""
        z = self._standardise(y, distribution.event_shape)
        bandwidth = math.sqrt(z.shape[1]) if self.bandwidth is None else self.bandwidth
        sums = _stein_sums(z, self._weight(z), self._weighted_score(distribution, z), weights, bandwidth)
        means = sums / weights.sum()
        return 2 * means - weights @ means / weights.sum()

    def _bind(self, problem: Problem, scales: Scales) -> Scorer:
        self._check_model(problem)
        site = one_sample(problem, self, "losses.ScoreMatching()")
        bound = with_fields(self._fitted_to(site), bandwidth=self.bandwidth or math.sqrt(site.y[0].size))
        if bound._has_kink(site):
            raise ModelError(
                f"{self!r} needs a smooth log density, and this one has a kink. Round it off: for abs(r), "
                "use sqrt(r**2 + small)."
            )
        return _SteinScorer(problem.units.loss_weights, bound, site.y)


class _SteinScorer(PooledScorer):
    loss: Stein
    y: np.ndarray

    def row_losses(self, state: State, weights: Array) -> Array:
        return self.loss._row_losses(first_row(state.sites[0].distribution), jnp.asarray(self.y), weights)

    def weights(self, state: State) -> Array:
        return self.loss.weights(state.sites[0].distribution, jnp.asarray(self.y))

    def with_new_rows(self, points: np.ndarray) -> PooledScorer:
        return replace(self, counts=np.pad(self.counts, (0, len(points))), y=np.concatenate([self.y, points]))

    def warnings(self, model: CompiledModel, theta: np.ndarray) -> list[str]:
        return self.loss._tail_warnings(model, theta.mean(axis=0))

    @property
    def effort(self) -> int:
        # Matrix products do the work on a pair far faster than a row's.
        return 4 + math.prod(self.y.shape) // 16

    @property
    def choices(self) -> dict[str, Any]:
        return settings_of([self.loss])


def _stein_sums(z: Array, w: Array, a: Array, weights: Array, bandwidth: float) -> Array:
    """Σⱼ weightsⱼ U(zᵢ, zⱼ) for each i, where U = k aᵢ·aⱼ + ∇k·(wᵢ aⱼ − wⱼ aᵢ) − wᵢ wⱼ Δk and k = k(zᵢ − zⱼ).

    Only the weighted score `a` depends on the parameters. So a batch of them shares each block of the kernel,
    and meets it in matrix products.
    """
    count, size = z.shape
    precision, weighted_a, weighted_w = 1 / bandwidth**2, weights[:, None] * a, weights * w

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def block_sums(block: tuple[Array, ...]) -> Array:
        z_i, w_i, a_i = block
        gaps = z_i.T[:, :, None] - z.T[:, None]
        kernel = jax.lax.rsqrt(1 + precision * (gaps[0] ** 2 if size == 1 else jnp.sum(gaps**2, axis=0)))
        cube = -precision * kernel**3
        gradient, laplacian = cube * gaps, cube * (size - 3 + 3 * kernel**2)
        times_a = kernel @ weighted_a - (gradient @ weighted_w).T
        times_w = jnp.einsum("kij,jk->i", gradient, weighted_a) - laplacian @ weighted_w
        return jnp.sum(a_i * times_a, axis=-1) + w_i * times_w

    length = max(8, block_size(count * size, _PAIRS_AT_ONCE, count))
    if length >= count:
        return block_sums((z, w, a))
    padded = [jnp.concatenate([array, array[: -count % length]]) for array in (z, w, a)]
    blocks = tuple(array.reshape(-1, length, *array.shape[1:]) for array in padded)
    return jax.lax.map(block_sums, blocks).ravel()[:count]


class DiscreteFisher(Loss):
    r"""The discrete Fisher divergence, $\ell = \sum_j (p(y^{j-})/p(y))^2 - 2\,p(y)/p(y^{j+})$.

    $y^{j-}$ and $y^{j+}$ have coordinate $j$ moved to its previous and its next value; a finite set of values
    wraps around. It needs no normalising constant. It does not resist outliers: a count enters by its square.

    References:
        Matsubara, Knoblauch, Briol and Oates (2024).
    """

    _is_binary: bool = eqx.field(static=True, default=False, init=False)
    _takes = Capability.LIKELIHOOD | Capability.UNNORMALISED_DENSITY

    def __call__(self, distribution: Distribution, y: Array) -> Array:
        inner, event = innermost(distribution), distribution.event_shape
        low, high = bounds(inner)
        step = getattr(getattr(inner, "range", None), "step", 1)
        wraps = jnp.isfinite(high - low * 1.0)
        previous = jnp.where(y > low, y - step, jnp.where(wraps, high, y)).astype(y.dtype)
        following = jnp.where(y < high, y + step, jnp.where(wraps, low, y)).astype(y.dtype)
        log_p, axes = unnormalised_log_density(distribution, y), coordinate_axes(distribution)

        def term(coordinate: Array) -> Array:
            moves = (jnp.arange(math.prod(event)) == coordinate).reshape(event)
            down = jnp.exp(unnormalised_log_density(distribution, jnp.where(moves, previous, y)) - log_p)
            if self._is_binary:
                return down**2 - 2 / down
            up = jnp.exp(log_p - unnormalised_log_density(distribution, jnp.where(moves, following, y)))
            # Beyond an end that does not wrap, there is no mass.
            has_down, has_up = jnp.any(moves & (previous != y), axes), jnp.any(moves & (following != y), axes)
            return jnp.where(has_down, down**2, 0) - 2 * jnp.where(has_up, up, 0)

        if not event:
            return term(jnp.array(0))
        add = jax.checkpoint(lambda total, coordinate: (total + term(coordinate), None))  # pyright: ignore
        return jax.lax.scan(add, jnp.zeros_like(log_p), jnp.arange(math.prod(event)))[0]

    def _bind(self, problem: Problem, scales: Scales) -> Scorer:
        self._check_model(problem)
        losses, sites = [], observed_sites(problem, self)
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
            losses.append(with_fields(self, _is_binary=is_binary))
        return SiteScorer(tuple(losses), 4 * max(site.y[0].size for site in sites))
