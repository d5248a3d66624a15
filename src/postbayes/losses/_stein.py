"""The kernel Stein discrepancy, summed over all pairs of rows a block at a time."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution

from postbayes._engines.runtime.parallel import block_size
from postbayes._errors import ModelError
from postbayes._models.compiled import CompiledModel, State
from postbayes._models.problem import Problem
from postbayes._validation import number
from postbayes.losses._base import Scales, Scorer, settings_of
from postbayes.losses._pooled import PooledScorer
from postbayes.losses._scores import ScoreLoss
from postbayes.losses._sites import filled, first_row, one_sample

_PAIRS_AT_ONCE = 2**19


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

    bandwidth: Any
    _is_sum: ClassVar[bool] = False
    _is_sealed: ClassVar[bool] = True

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
        return self._slopes(distribution, rows, jnp.ones(len(rows)))

    def _slopes(self, distribution: Distribution, y: Array, weights: Array) -> Array:
        """The slope of wᵀUw / Σw in each weight."""
        z = self._standardised(y, distribution.event_shape)
        bandwidth = math.sqrt(z.shape[1]) if self.bandwidth is None else self.bandwidth
        sums = _stein_sums(z, self._weight(z), self._weighted_score(distribution, z), weights, bandwidth)
        means = sums / weights.sum()
        return 2 * means - weights @ means / weights.sum()

    def _bind(self, problem: Problem, scales: Scales) -> Scorer:
        self._check_model(problem)
        site = one_sample(problem, self, "losses.ScoreMatching()")
        bound = filled(self._fitted_to(site), bandwidth=self.bandwidth or math.sqrt(site.y[0].size))
        if bound._has_kink(site):
            raise ModelError(
                f"{self!r} needs a smooth log density, and this one has a kink. Round it off: for abs(r), "
                "use sqrt(r**2 + small)."
            )
        return _SteinScorer(problem.units.loss_weights, bound, site.y)


class _SteinScorer(PooledScorer):
    loss: Stein
    y: Any

    def under(self, state: State, weights: Array) -> Array:
        return self.loss._slopes(first_row(state.sites[0].distribution), self.y, weights)

    def weights(self, state: State) -> Array:
        return self.loss.weights(state.sites[0].distribution, self.y)

    def joined_by(self, points: np.ndarray) -> PooledScorer:
        return replace(self, counts=np.pad(self.counts, (0, len(points))), y=np.concatenate([self.y, points]))

    def doubts(self, model: CompiledModel, theta: np.ndarray) -> list[str]:
        return self.loss._tail_doubts(model, theta.mean(axis=0))

    @property
    def effort(self) -> int:
        # Matrix products do the work on a pair far faster than a row's.
        return 4 + math.prod(self.y.shape) // 16

    @property
    def choices(self) -> dict[str, Any]:
        return settings_of([self.loss])


def _stein_sums(z: Array, w: Array, a: Array, weights: Array, bandwidth: Any) -> Array:
    """Σⱼ weightsⱼ U(zᵢ, zⱼ) for each i, where U = k aᵢ·aⱼ + ∇k·(wᵢ aⱼ − wⱼ aᵢ) − wᵢ wⱼ Δk and k = k(zᵢ − zⱼ).

    Only `a` depends on the parameters. So a batch of them shares each block of the kernel, and meets it in
    matrix products.
    """
    count, size = z.shape
    precision, pushes, masses = 1 / bandwidth**2, weights[:, None] * a, weights * w

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def block(rows: tuple[Array, Array, Array]) -> Array:
        mine, own_w, own_a = rows
        gaps = mine.T[:, :, None] - z.T[:, None]
        kernel = jax.lax.rsqrt(1 + precision * (gaps[0] ** 2 if size == 1 else jnp.sum(gaps**2, axis=0)))
        cube = -precision * kernel**3
        gradient, laplacian = cube * gaps, cube * (size - 3 + 3 * kernel**2)
        drift = kernel @ pushes - (gradient @ masses).T
        spread = jnp.einsum("kij,jk->i", gradient, pushes) - laplacian @ masses
        return jnp.sum(own_a * drift, axis=-1) + own_w * spread

    length = max(8, block_size(count * size, _PAIRS_AT_ONCE, count))
    if length >= count:
        return block((z, w, a))
    spare = -count % length
    padded = tuple(
        jnp.concatenate([each, each[:spare]]).reshape(-1, length, *each.shape[1:]) for each in (z, w, a)
    )
    return jax.lax.map(block, padded).ravel()[:count]
