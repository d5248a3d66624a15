"""Kernel and energy scores, estimated without bias from simulations at fixed keys."""

import math
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from postbayes.losses._base import Loss, Scale, Scorer, SiteScorer
from postbayes.losses._sites import first_row

_FEW_COORDINATES = 8
_MANY_SIMULATIONS = 256

# The grid of `kernel_sums`. Each of these three errs by under 1e-13 a pair.
_STEP = 0.39  # The trapezoid rule's relative error is 2 exp(−π² / 2 step²).
_CELLS = 29  # A bump is cut off at half as many steps.
_WIDEST_GAP = 20 * _STEP  # The kernel vanishes over this distance.


class Distance(eqx.Module):
    r"""The $d$ in a score $2\,E\,d(X, y) - E\,d(X, X')$, as a function of $r = |x - y|$ in units of `scale`.

    Attributes:
        kind: `kernel` is $1 - e^{-r^2/2}$, `energy` is $\sqrt{r^2 + s^2} - s$, and `log` is $\log(1 + r^2)$.
            Each gives a strictly proper score.
        scale: One number, or one for each coordinate.
        softness: $s$, which rounds the kink that would hide the energy score's curvature from derivatives.
        is_normalised: Whether a kernel's score is $2 - 2\,E\,k(X, y) / \sqrt{E\,k(X, X')}$ instead.
    """

    kind: Literal["kernel", "energy", "log"] = eqx.field(static=True)
    scale: Scale
    softness: float = 0.0
    is_normalised: bool = eqx.field(static=True, default=False)

    def score(self, across: Array, within: Array, least: float = 1e-300) -> Array:
        """The score, from the mean distances to a row and between draws. A mean kernel is held above `least`."""
        if self.is_normalised:
            return 2 - 2 * (1 - across) * jax.lax.rsqrt(jnp.maximum(1 - within, least))
        return 2 * across - within

    def __call__(self, x: Array, y: Array) -> Array:
        """The distance between points that are in units already, with coordinates along the last axis."""
        if x.shape[-1] > _FEW_COORDINATES:
            return self.of_squared(jnp.sum((x - y) ** 2, axis=-1))
        return self.of_squared(sum((x[..., k] - y[..., k]) ** 2 for k in range(x.shape[-1])))

    def summed(self, x: Array, weights: Array, y: Array) -> Array:
        """For each row of y, its weighted distances to all rows of x. Summing a leading axis is many times faster."""
        if x.shape[-1] <= _FEW_COORDINATES:
            return (weights[:, None] * self(x[:, None], y)).sum(axis=0)
        middle = jax.lax.stop_gradient(x.mean(axis=0))
        x, y = x - middle, y - middle
        squared = jnp.sum(x**2, axis=1)[:, None] + jnp.sum(y**2, axis=1) - 2 * x @ y.T
        return (weights[:, None] * self.of_squared(jnp.maximum(squared, 0))).sum(axis=0)

    def means(self, x: Array, weights: Array, y: Array) -> tuple[Array, Array]:
        """The mean distance from rows of x, whose weights sum to 1: to each row of y, and to one another."""
        if self.kind != "kernel" or x.shape[-1] > 1 or len(x) < _MANY_SIMULATIONS:
            return self.summed(x, weights, y), weights @ self.summed(x, weights, x)
        pairs, across = kernel_sums(x[:, 0], weights, y[:, 0])
        return 1 - across, 1 - pairs

    def of_squared(self, squared: Array | float) -> Array:
        """The distance, from r²."""
        if self.kind == "kernel":
            return 1 - jnp.exp(-0.5 * squared)
        if self.kind == "log":
            return jnp.log1p(squared)
        return jnp.sqrt(squared + (self.softness**2 + 1e-200)) - self.softness

    def in_units(self, values: Array, event: tuple[int, ...]) -> Array:
        """Values over the scale, with each observation flattened to a vector."""
        return (values / self.scale).reshape(*values.shape[: values.ndim - len(event)], math.prod(event))


class SimulatedScore(Loss):
    """A score whose expectations are averages over one simulation for each key.

    Attributes:
        distance: What is averaged.
        keys: Shaped (strata, keys in each, 2). None if the caller brings the simulations.
        is_shared: Whether all rows have one distribution, and so share their simulations. If not, each key
            simulates every row.
        shares: Each stratum's share of all possible keys; None if they are equal.
    """

    distance: Distance
    keys: np.ndarray | None
    is_shared: bool = eqx.field(static=True)
    shares: np.ndarray | None = None

    def __call__(self, distribution: Distribution, y: Array) -> Array:
        return self.score(self._simulations(distribution, y), y, distribution.event_shape)

    def weights(self, distribution: Distribution, y: Array) -> Array:
        return self.belief(self._simulations(distribution, y), y, distribution.event_shape)

    @property
    def bandwidth(self) -> Scale | None:
        """The scale of a kernel score."""
        return self.distance.scale if self.distance.kind == "kernel" else None

    @property
    def unit(self) -> Scale | None:
        """The scale of an energy score."""
        return self.distance.scale if self.distance.kind == "energy" else None

    def simulate(self, distribution: Distribution, y: Array, keys: Array) -> Array:
        """For each key, one observation if the rows share them, and otherwise one for every row."""
        rows = y.shape[: y.ndim - len(distribution.event_shape)]
        source = first_row(distribution) if self.is_shared else distribution.expand(rows)
        draws = jax.vmap(source.sample)(jax.random.wrap_key_data(keys.reshape(-1, 2), impl="threefry2x32"))
        return jnp.asarray(draws, dtype=float).reshape(*keys.shape[:-1], *jnp.shape(draws)[1:])

    def score(self, simulations: Array, y: Array, event: tuple[int, ...]) -> Array:
        """Each row's loss, given simulations whose first two axes are those of the keys."""
        across, within = self._means(simulations, y, event)
        return self.distance.score(across, within, least=1 / math.prod(simulations.shape[:2]))

    def belief(self, simulations: Array, y: Array, event: tuple[int, ...]) -> Array:
        """A row's kernel with the simulations, as a share of theirs with one another."""
        across, within = self._means(simulations, y, event)
        if self.distance.kind != "kernel":
            return jnp.ones_like(across)
        return jnp.clip((1 - across) / jnp.maximum(1 - within, 1e-300), 0, 1)

    def scorer(self, keys: np.ndarray, rows: int, shares: np.ndarray | None = None) -> SiteScorer:
        """The bound loss at these keys."""
        count = keys.size // 2
        effort = count + count**2 // rows if self.is_shared else 8 * count
        return SiteScorer((SimulatedScore(self.distance, keys, self.is_shared, shares),), effort)

    def _simulations(self, distribution: Distribution, y: Array) -> Array:
        return self.simulate(distribution, y, jnp.asarray(self.keys))

    def _means(self, simulations: Array, y: Array, event: tuple[int, ...]) -> tuple[Array, Array]:
        """The mean distance from the simulations to each row, and between the simulations."""
        strata, y = self.distance.in_units(simulations, event), self.distance.in_units(y, event)
        x = strata.reshape(-1, *strata.shape[2:])
        if not self.is_shared:
            return self.distance(x, y).mean(axis=0), self.distance(x, jnp.roll(x, 1, axis=0)).mean(axis=0)
        count, size = strata.shape[:2]
        shares = jnp.full(count, 1 / count) if self.shares is None else self.shares
        weights = jnp.broadcast_to(shares[:, None] / size, (count, size))
        across, all_pairs = self.distance.means(x, weights.ravel(), y.reshape(-1, y.shape[-1]))
        # A simulation's pair with itself is replaced by its pairs within its stratum.
        stratum_pairs = all_pairs
        if count > 1:
            stratum_pairs = jnp.sum(weights * jax.vmap(self.distance.summed)(strata, weights, strata))
        return across.reshape(y.shape[:-1]), all_pairs + stratum_pairs / (size - 1)


def fresh_keys(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Independent keys, each a pair of 32-bit numbers."""
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)


def simulated_score(scorer: Scorer) -> SimulatedScore | None:
    """The simulated loss inside a scorer, if that is what it holds."""
    loss = scorer.site_losses[0] if scorer.site_losses else None
    return loss if isinstance(loss, SimulatedScore) else None


def kernel_sums(x: Array, weights: Array, y: Array) -> tuple[Array, Array]:
    """Σᵢⱼ wᵢ wⱼ k(xᵢ, xⱼ), and Σᵢ wᵢ k(xᵢ, y) for each y, in linear time. The points lie on a line, in bandwidths.

    The kernel is a convolution of two bumps: exp(−(x − y)² / 2) = √(2/π) ∫ exp(−(x − t)²) exp(−(y − t)²) dt. On a
    grid of t, each point touches only a few cells. Wide gaps between the points are first closed up, so a grid of
    fixed length holds them however far apart they lie.
    """
    points = jnp.concatenate([x, y])
    fixed = jax.lax.stop_gradient(points)
    order = jnp.argsort(fixed, stable=False)
    gaps = jnp.minimum(jnp.diff(fixed[order], prepend=fixed[order[:1]]), _WIDEST_GAP)
    places = jnp.zeros_like(fixed).at[order].set(jnp.cumsum(gaps), unique_indices=True)

    first = jnp.round(places / _STEP)
    offsets = places - _STEP * first + (points - fixed)  # The last term is 0, and carries the derivatives.
    bumps = jnp.exp(-((offsets[:, None] - _STEP * (jnp.arange(_CELLS) - _CELLS // 2)) ** 2))

    first, count = first.astype(int), len(x)
    empty = jnp.zeros(round(_WIDEST_GAP / _STEP) * len(points) + _CELLS)
    windows = jax.lax.ScatterDimensionNumbers((1,), (), (0,))
    weighted_bumps = weights[:, None] * bumps[:count]
    grid = jax.lax.scatter_add(empty, first[:count, None], weighted_bumps, windows, mode="clip")
    around_y = jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(grid, start, _CELLS))(first[count:])
    factor = _STEP * math.sqrt(2 / math.pi)
    return factor * (grid @ grid), factor * jnp.sum(around_y * bumps[count:], axis=1)
