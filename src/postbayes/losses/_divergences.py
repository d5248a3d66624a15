"""Divergences between the model and an estimate of the data's density: alpha, Hellinger and total variation.

The rows and the model are put on the same cells, where a divergence is a sum. Discrete rows are their own cells.
Continuous ones are spread over a lattice by a Gaussian kernel, and the model is smoothed by the same kernel, so that
the bandwidth biases nothing. Only cells near some row are kept, which lets an outlier lie any distance away.
"""

import abc
import itertools
import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution

from postbayes._engines.runtime.compiling import compiled
from postbayes._errors import ModelError
from postbayes._models.compiled import CompiledModel, State
from postbayes._models.distributions import log_density
from postbayes._models.problem import Problem
from postbayes._validation import number
from postbayes.losses._base import Loss, PooledScorer, Scale, Scales, Scorer, settings_of
from postbayes.losses._sites import (
    RealLine,
    checked_scale,
    first_row,
    fitted_scale,
    one_sample,
    to_real_line,
    with_fields,
)

_MAX_COORDINATES = 2
_MAX_ROWS_DELETED = 500
"""With more rows, so few are alone in the tails that derivatives will do, at under half of the work."""

_REACH = 4
"""The kernel is cut off at so many bandwidths, which are also the lattice's spacing."""


class Cells(eqx.Module):
    """The cells of a divergence. Their number is padded to a power of two, so that like data share compiled code.

    Attributes:
        of_row: The cells that each row reaches, shaped (rows, reach).
        shares: The share of the row that each of those gets.
        is_real: False for padding.
        points: Where the model's density is read. For discrete rows, the cells themselves.
        of_cell: The points that each cell reaches, with cells last; None for discrete rows.
        log_shares: What each of those adds to the log of its density.
        line: The map from the real line, where the lattice lies.
    """

    of_row: np.ndarray
    shares: np.ndarray
    is_real: np.ndarray
    points: np.ndarray
    of_cell: np.ndarray | None = None
    log_shares: np.ndarray | None = None
    line: RealLine = RealLine()

    @classmethod
    def of_values(cls, y: np.ndarray) -> Self:
        """A cell for each distinct value."""
        values, codes = np.unique(y, axis=0, return_inverse=True)
        points, is_real = _pad_to_power_of_two(values)
        return cls(codes.reshape(-1, 1), np.ones((len(y), 1)), is_real, points)

    @classmethod
    def around(cls, x: np.ndarray, origin: np.ndarray, bandwidth: Scale, line: RealLine) -> Self:
        """A lattice around rows on the real line."""
        event = x.shape[1:]
        z = np.clip(((x - origin) / bandwidth).reshape(len(x), -1), -1e12, 1e12)
        size = z.shape[1]
        nodes = np.round(z)[:, None] + _offsets(_REACH, size)
        shares = np.exp(-np.sum((nodes - z[:, None]) ** 2, axis=-1) / 2)
        cells, of_row = np.unique(nodes.reshape(-1, size), axis=0, return_inverse=True)
        cells, is_real = _pad_to_power_of_two(cells)

        refinement = 8 if size == 1 else 2
        steps = _offsets(_REACH * refinement, size)
        reached = (refinement * cells[:, None] + steps).reshape(-1, size)
        points, of_cell = np.unique(reached, axis=0, return_inverse=True)
        log_kernel = -np.sum((steps / refinement) ** 2, axis=1) / 2
        log_shares = (
            log_kernel - np.log(np.exp(log_kernel).sum()) + np.log(np.broadcast_to(bandwidth, event)).sum()
        )
        return cls(
            of_row.reshape(shares.shape),
            shares / shares.sum(axis=1, keepdims=True),
            is_real,
            origin + bandwidth * _pad_to_power_of_two(points)[0].reshape(-1, *event) / refinement,
            of_cell.reshape(len(cells), -1).T.copy(),
            log_shares[:, None],
            line,
        )

    def masses(self, weights: Array | np.ndarray) -> Array:
        """The share of the rows in each cell."""
        spread = (weights / weights.sum())[:, None] * self.shares
        return jax.ops.segment_sum(spread.ravel(), self.of_row.ravel(), len(self.is_real))

    def log_probabilities(self, distribution: Distribution, thinning: int = 1) -> Array:
        """The model's log probability of each cell, from every point or from only one in so many."""
        points = jnp.asarray(self.points)
        if self.of_cell is None or self.log_shares is None:
            return jnp.where(self.is_real, log_density(distribution, points), -1e4).clip(-1e4)
        log_densities = self.line.log_density(distribution, points).clip(-1e4)
        terms = log_densities[self.of_cell[::thinning]] + self.log_shares[::thinning] + math.log(thinning)
        log_p = jnp.where(self.is_real, logsumexp(terms, axis=0), -1e4)
        # A density much narrower than the lattice would otherwise count for more than all of its mass.
        return log_p - jnp.maximum(logsumexp(log_p) - 1e-3, 0)

    def to_rows(self, values: Array) -> Array:
        """For each row, the mean of a value over its cells."""
        return jnp.sum(self.shares.T * values[self.of_row.T], axis=0)


def _offsets(reach: int, size: int) -> np.ndarray:
    return np.array(list(itertools.product(range(-reach, reach + 1), repeat=size)), dtype=float)


def _pad_to_power_of_two(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values with the first repeated up to a power of two, and which of them are not repeats."""
    positions = np.arange(max(64, 1 << (len(values) - 1).bit_length()))
    is_real = positions < len(values)
    return values[positions * is_real], is_real


class EstimatedDivergence(Loss):
    """n times a divergence between the model's probabilities p of some cells and the rows' shares g of them."""

    bandwidth: Scale | None
    bounded: ClassVar[bool] = True
    _is_sum = False
    _is_sealed = True

    def __init__(self, *, bandwidth: ArrayLike | None = None) -> None:
        self.bandwidth = checked_scale(type(self).__name__, "bandwidth", bandwidth)

    def __call__(self, distribution: Distribution, y: Array) -> Array:
        raise ModelError(
            f"{self!r} has no value for one row: it compares the model with all the rows at once."
        )

    @abc.abstractmethod
    def _terms(self, log_p: Array, g: Array, rounding: Array) -> Array:
        """What each cell adds to the divergence. A kink may be rounded off over the width `rounding`."""

    def _cell_weights(self, log_ratio: Array) -> Array:
        """How far the rows in each cell are believed, from log(p / g)."""
        return jnp.exp(jnp.minimum(log_ratio, 0))

    def _deletion_correction(self, log_p: Array, g: Array, cells: Cells, weights: Array) -> Array:
        """For each row, how much more the total changes on deleting one copy of it than its derivative says."""
        return jnp.zeros(len(weights))

    def _bind(self, problem: Problem, scales: Scales) -> Scorer:
        self._check_model(problem)
        site = one_sample(problem, self, "losses.Beta() or losses.MMD()")
        size, counts = site.y[0].size, problem.units.loss_weights
        if size > _MAX_COORDINATES:
            raise ModelError(
                f"{self!r} needs an estimate of the data's density, which is poor for rows of {size} numbers. "
                "Use losses.Beta() or losses.MMD()."
            )
        if site.is_discrete:
            if self.bandwidth is not None:
                raise ModelError(
                    f"{self!r}: discrete rows are counted, not smoothed. Leave out the bandwidth."
                )
            return DivergenceScorer(counts, self, Cells.of_values(site.y), site.y, None)
        line, mapped = RealLine.of(site, self)

        def silverman() -> np.ndarray:
            return mapped.spreads() * (4 / (size + 2) / problem.count) ** (1 / (size + 4))

        bandwidth = fitted_scale(self, "bandwidth", self.bandwidth, silverman, site.y.shape[1:])
        cells = Cells.around(mapped.y, mapped.medians(), bandwidth, line)
        bound = with_fields(self, bandwidth=bandwidth)
        return DivergenceScorer(counts, bound, cells, mapped.y, mapped.medians())


class Alpha(EstimatedDivergence):
    r"""The alpha divergence, $L = n\,(1 - \int p^a g^{1-a}) / (a (1 - a))$, where $g$ estimates the data's density.

    It resists outliers, and is as efficient as the likelihood in large samples from the model. It is for rows of
    one or two numbers from one distribution. Discrete rows are counted. For continuous ones $g$ is a Gaussian
    kernel estimate, and $p$ is smoothed by the same kernel.

    Attributes:
        order: $a$, between 0 and 1. Near 0 it is the log loss, and a larger one discounts outliers more.
        bandwidth: The kernel's sd; by default Silverman's rule with the MAD.

    References:
        Beran (1977); Basu and Lindsay (1994); Jewson, Smith and Holmes (2018).
    """

    order: float

    def __init__(self, order: float, *, bandwidth: ArrayLike | None = None) -> None:
        super().__init__(bandwidth=bandwidth)
        self.order = number(type(self).__name__, "order", order, 0, 1)

    def __repr__(self) -> str:
        bandwidth = "" if self.bandwidth is None else f", bandwidth={self.bandwidth!r}"
        return f"Alpha({self.order!r}{bandwidth})"

    def _terms(self, log_p: Array, g: Array, rounding: Array) -> Array:
        return -g * jnp.expm1(self.order * (log_p - jnp.log(g))) / (self.order * (1 - self.order))

    def _cell_weights(self, log_ratio: Array) -> Array:
        return super()._cell_weights(self.order * log_ratio)

    def _deletion_correction(self, log_p: Array, g: Array, cells: Cells, weights: Array) -> Array:
        # A row that is alone in the tail has 1 / (1 − a) times the pull that its derivative shows, and such rows set a
        # scale's error. With r its share of a cell, deleting it takes pᵃ g¹⁻ᵃ down by the factor (1 − r)¹⁻ᵃ.
        a, total = self.order, weights.sum()
        g = jnp.where(g > 0, g, 1)
        r = jnp.minimum(cells.shares.T / total / g[cells.of_row.T], 1 - 1e-12)
        beyond_linear = -jnp.expm1((1 - a) * jnp.log1p(-r)) - (1 - a) * r
        overlaps = jnp.exp(a * log_p + (1 - a) * jnp.log(g))
        return -total * jnp.sum(overlaps[cells.of_row.T] * beyond_linear, axis=0) / (a * (1 - a))


class Hellinger(Alpha):
    r"""`Alpha(0.5)`: $L = 4n\,(1 - \int \sqrt{p g})$, which at rate 1 is calibrated for large samples from the model.

    Attributes:
        bandwidth: As for `Alpha`.
    """

    def __init__(self, *, bandwidth: ArrayLike | None = None) -> None:
        super().__init__(0.5, bandwidth=bandwidth)

    def __repr__(self) -> str:
        return "Hellinger()" if self.bandwidth is None else f"Hellinger(bandwidth={self.bandwidth!r})"


class TotalVariation(EstimatedDivergence):
    r"""The total variation distance, $L = \frac n2 \int |p - g|$, with $p$ and $g$ as for `Alpha`.

    Attributes:
        bandwidth: As for `Alpha`.
    """

    smooth: ClassVar[bool] = False

    def _terms(self, log_p: Array, g: Array, rounding: Array) -> Array:
        excess = g - jnp.exp(log_p)
        return (excess + jnp.sqrt(excess**2 + rounding**2 + 1e-100)) / 2


class DivergenceScorer(PooledScorer):
    """A divergence on fixed cells.

    Attributes:
        x: The rows, on the real line if they are continuous.
        origin: A point of the lattice; None for discrete rows.
        rounding: Over how many of its own standard errors a cell's kink is rounded off.
    """

    loss: EstimatedDivergence
    cells: Cells
    x: np.ndarray
    origin: np.ndarray | None
    rounding: float = 0.0

    def with_rounded_kinks(self) -> Self:
        return replace(self, rounding=1.0)

    def row_losses(self, state: State, weights: Array) -> Array:
        log_p, g = self._log_p(state), self.cells.masses(weights)
        terms, derivatives = jax.jvp(lambda shares: self._terms(log_p, shares), (g,), (jnp.ones_like(g),))
        # With the total n D(g), the derivative in a row's weight is D − g·∇D, plus ∇D over the row's cells.
        losses = terms.sum() - g @ derivatives + self.cells.to_rows(derivatives)
        if len(weights) > _MAX_ROWS_DELETED:
            return losses
        # The correction is centred, so that the rows still add up to the total.
        correction = self.loss._deletion_correction(log_p, g, self.cells, weights)
        return losses + correction - weights @ correction / weights.sum()

    def weights(self, state: State) -> Array:
        g = self.cells.masses(self.counts)
        return self.cells.to_rows(self.loss._cell_weights(self._log_p(state) - jnp.log(g + 1e-300)))

    def with_new_rows(self, points: np.ndarray) -> PooledScorer:
        if self.origin is None or self.loss.bandwidth is None:
            x = np.concatenate([self.x, points.astype(self.x.dtype)])
            cells = Cells.of_values(x)
        else:
            x = np.concatenate([self.x, to_real_line(self.cells.line, points)])
            cells = Cells.around(x, self.origin, self.loss.bandwidth, self.cells.line)
        return replace(self, counts=np.pad(self.counts, (0, len(points))), cells=cells, x=x)

    def new_row_losses(self, state: State, count: int) -> Array:
        """The change that one whole observation makes, since in an empty cell the derivative is infinite."""
        log_p, total = self._log_p(state), self.counts.sum()

        def divergence(weights: Array | np.ndarray) -> Array:
            return self._terms(log_p, self.cells.masses(weights)).sum()

        one_more = jnp.arange(len(self.counts)) == len(self.counts) - count + jnp.arange(count)[:, None]
        after = jax.vmap(divergence)(self.counts * (1 - 1 / total) + one_more)
        return total * after - (total - 1) * divergence(self.counts)

    def warnings(self, model: CompiledModel, theta: np.ndarray) -> list[str]:
        if self.origin is None or _quadrature_error(self.cells, model, theta.mean(axis=0)) < 0.02:
            return []
        return [
            f"The fitted density has features too narrow for the lattice on which {self.loss!r} integrates it, so "
            "the loss is inaccurate. Give a smaller bandwidth.",
        ]

    @property
    def effort(self) -> int:
        stencils = 0 if self.cells.of_cell is None else self.cells.of_cell.size
        return self.cells.shares.shape[1] + stencils // len(self.counts)

    @property
    def choices(self) -> dict[str, Any]:
        return settings_of([self.loss])

    def _log_p(self, state: State) -> Array:
        return self.cells.log_probabilities(first_row(state.sites[0].distribution))

    def _terms(self, log_p: Array, g: Array) -> Array:
        """What each cell adds to the divergence, which is nothing if it holds no row."""
        squares = (self.counts[:, None] * self.cells.shares**2).ravel()
        errors = jnp.sqrt(jax.ops.segment_sum(squares, self.cells.of_row.ravel(), len(g))) / self.counts.sum()
        terms = self.loss._terms(log_p, jnp.where(g > 0, g, 1), self.rounding * errors)
        return jnp.where(g > 0, terms, 0)


@compiled
def _quadrature_error(cells: Cells, model: CompiledModel, theta: Array) -> Array:
    """How much of the model's mass moves when only every other point is used."""
    distribution = first_row(model(theta).sites[0].distribution)
    fine, coarse = (jnp.exp(cells.log_probabilities(distribution, thinning)) for thinning in (1, 2))
    return jnp.abs(fine - coarse).sum()
