"""Divergences between the model and an estimate of the data's density: alpha, Hellinger and total variation."""

import abc
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution

from postbayes._engines.runtime.compiling import compiled
from postbayes._errors import ModelError
from postbayes._models.compiled import CompiledModel, State
from postbayes._models.problem import Problem
from postbayes._validation import number
from postbayes.losses._base import Loss, Scales, Scorer, settings_of
from postbayes.losses._lattice import Cells
from postbayes.losses._pooled import PooledScorer
from postbayes.losses._real_line import RealLine, straightened
from postbayes.losses._sites import filled, first_row, fitted_scale, one_sample
from postbayes.losses._units import checked_unit

_MOST_COORDINATES = 2
_MOST_ROWS_DELETED = 500
"""With more rows, so few are alone in the tails that the slopes will do, at under half of the work."""


class EstimatedDivergence(Loss):
    """n times a divergence between the model's probabilities p of some cells and the rows' shares g of them."""

    bandwidth: Any
    bounded: ClassVar[bool] = True
    _is_sum: ClassVar[bool] = False
    _is_sealed: ClassVar[bool] = True

    def __init__(self, *, bandwidth: ArrayLike | None = None) -> None:
        self.bandwidth = checked_unit(type(self).__name__, bandwidth, "bandwidth")

    def __call__(self, distribution: Distribution, y: Array) -> Array:
        raise ModelError(
            f"{self!r} has no value for one row: it compares the model with all the rows at once."
        )

    @abc.abstractmethod
    def _terms(self, log_p: Array, g: Array, rounding: Array) -> Array:
        """What each cell adds to the divergence. A kink may be rounded off over the width `rounding`."""

    def _belief(self, log_ratio: Array) -> Array:
        return jnp.exp(jnp.minimum(log_ratio, 0))

    def _excess(self, log_p: Array, g: Array, cells: Cells, weights: Array) -> Array:
        """For each row, how much more the total changes on deleting one copy of it than its slope there says."""
        return jnp.zeros(len(weights))

    def _bind(self, problem: Problem, scales: Scales) -> Scorer:
        self._check_model(problem)
        site = one_sample(problem, self, "losses.Beta() or losses.MMD()")
        size, counts = site.y[0].size, problem.units.loss_weights
        if size > _MOST_COORDINATES:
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
        line, straight = RealLine.of(site, self)

        def silverman() -> np.ndarray:
            return straight.spreads() * (4 / (size + 2) / problem.count) ** (1 / (size + 4))

        bandwidth = fitted_scale(self, "bandwidth", self.bandwidth, silverman, site.y.shape[1:])
        cells = Cells.around(straight.y, straight.medians(), bandwidth, line)
        bound = filled(self, bandwidth=bandwidth)
        return DivergenceScorer(counts, bound, cells, straight.y, straight.medians())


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
        return f"Alpha({self.order!r}{'' if self.bandwidth is None else f', bandwidth={self.bandwidth!r}'})"

    def _terms(self, log_p: Array, g: Array, rounding: Array) -> Array:
        return -g * jnp.expm1(self.order * (log_p - jnp.log(g))) / (self.order * (1 - self.order))

    def _belief(self, log_ratio: Array) -> Array:
        return super()._belief(self.order * log_ratio)

    def _excess(self, log_p: Array, g: Array, cells: Cells, weights: Array) -> Array:
        # A row that is alone in the tail has 1 / (1 − a) times the pull that its slope shows, and such rows set a
        # scale's error. With r its share of a cell, deleting it takes pᵃ g¹⁻ᵃ down by the factor (1 − r)¹⁻ᵃ.
        a, total = self.order, weights.sum()
        g = jnp.where(g > 0, g, 1)
        r = jnp.minimum(cells.shares.T / total / g[cells.of_row.T], 1 - 1e-12)
        beyond_slope = -jnp.expm1((1 - a) * jnp.log1p(-r)) - (1 - a) * r
        overlaps = jnp.exp(a * log_p + (1 - a) * jnp.log(g))
        return -total * jnp.sum(overlaps[cells.of_row.T] * beyond_slope, axis=0) / (a * (1 - a))


class Hellinger(Alpha):
    r"""`Alpha(0.5)`: $L = 4n\,(1 - \int \sqrt{p g})$, which at rate 1 is calibrated for large samples from the model.

    Attributes:
        bandwidth: As for `Alpha`.
    """

    def __init__(self, *, bandwidth: ArrayLike | None = None) -> None:
        super().__init__(0.5, bandwidth=bandwidth)

    def __repr__(self) -> str:
        return f"Hellinger({'' if self.bandwidth is None else f'bandwidth={self.bandwidth!r}'})"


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
    x: Any
    origin: Any
    rounding: float = 0.0

    def with_rounded_kinks(self) -> Self:
        return replace(self, rounding=1.0)

    def under(self, state: State, weights: Array) -> Array:
        log_p, g = self._log_p(state), self.cells.masses(weights)
        terms, slopes = jax.jvp(lambda shares: self._terms(log_p, shares), (g,), (jnp.ones_like(g),))
        losses = terms.sum() - g @ slopes + self.cells.to_rows(slopes)
        if len(weights) > _MOST_ROWS_DELETED:
            return losses
        excess = self.loss._excess(log_p, g, self.cells, weights)
        return (
            losses + excess - weights @ excess / weights.sum()
        )  # Centred, so the rows still add up to the total.

    def weights(self, state: State) -> Array:
        g = self.cells.masses(self.counts)
        return self.cells.to_rows(self.loss._belief(self._log_p(state) - jnp.log(g + 1e-300)))

    def joined_by(self, points: np.ndarray) -> PooledScorer:
        if self.origin is None:
            x = np.concatenate([self.x, points.astype(self.x.dtype)])
            cells = Cells.of_values(x)
        else:
            x = np.concatenate([self.x, straightened(self.cells.line, points)])
            cells = Cells.around(x, self.origin, self.loss.bandwidth, self.cells.line)
        return replace(self, counts=np.pad(self.counts, (0, len(points))), cells=cells, x=x)

    def newcomers(self, state: State, count: int) -> Array:
        """From the change that one whole observation makes, since in an empty cell the slope is infinite."""
        log_p, total = self._log_p(state), self.counts.sum()

        def divergence(weights: Array) -> Array:
            return self._terms(log_p, self.cells.masses(weights)).sum()

        ones = jnp.arange(len(self.counts)) == len(self.counts) - count + jnp.arange(count)[:, None]
        after = jax.vmap(divergence)(self.counts * (1 - 1 / total) + ones)
        return total * after - (total - 1) * divergence(self.counts)

    def doubts(self, model: CompiledModel, theta: np.ndarray) -> list[str]:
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
        squares = (self.counts[:, None] * self.cells.shares**2).ravel()
        errors = jnp.sqrt(jax.ops.segment_sum(squares, self.cells.of_row.ravel(), len(g))) / self.counts.sum()
        is_held = g > 0
        return jnp.where(
            is_held, self.loss._terms(log_p, jnp.where(is_held, g, 1), self.rounding * errors), 0
        )


@compiled
def _quadrature_error(cells: Cells, model: CompiledModel, theta: Array) -> Array:
    """How much of the model's mass moves when only every other point is used."""
    distribution = first_row(model(theta).sites[0].distribution)
    fine, coarse = (jnp.exp(cells.log_probabilities(distribution, thinning)) for thinning in (1, 2))
    return jnp.abs(fine - coarse).sum()
