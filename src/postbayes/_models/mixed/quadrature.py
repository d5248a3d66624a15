"""Integrate one factor's effects out of rows of any family, by adaptive Gauss–Hermite quadrature.

For each group let h(u) = log p(y | u) + log p(u), with its mode at û and −h″(û) = L Lᵀ. With nodes x and weights w for
a standard Normal (Liu and Pierce 1994),

    p(y) ≈ (2π)^(q/2) |L|⁻¹ Σ w exp(h(û + L⁻ᵀx) + |x|² / 2).

One node is Laplace's approximation. `for_points` takes the fewest nodes that agree with more.
"""

import itertools
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import roots_hermitenorm, softmax

from postbayes._engines.runtime.progress import Tick
from postbayes._models.mixed import small
from postbayes._models.mixed.coordinates import Effects, Points
from postbayes._models.mixed.elimination import Elimination
from postbayes._models.mixed.marginal import Integral, by_blocks, fill_effects
from postbayes._models.mixed.model import Factor, Mixed

MAX_DISTORTION = 0.05
"""The sd of the log likelihood's error over the posterior. To first order, no mean is off by more sds than this."""

_MAX_ROUNDING = 0.005
_ORDERS = (1, 3, 5, 7, 10, 15, 22, 32, 48, 72)
_MAX_NODES = 125

_FINE, _FAIR, _COARSE = 1e-5, 0.02, 0.2
"""Searches for û end with a step of so many sds: for derivatives, for one node, and for more."""

_MAX_NEWTON_STEPS = 60
_PROPOSAL_DF = 7
_UNMOVED = 0.003
"""Metropolis steps for the effects go on until about this share of them would still be at their first proposal."""


class _Conditional(NamedTuple):
    """Each group's h at some points. Arrays end in the axes (points, levels), unless they are by row.

    Attributes:
        fixed: The rows' η without the effects.
        precision: That of the effects' prior.
        mode: û.
        factor: L.
        log_volume: −log |L|, less half the log determinant of the prior's covariance.
    """

    points: Points
    fixed: np.ndarray
    precision: np.ndarray
    mode: np.ndarray
    factor: np.ndarray
    log_volume: np.ndarray


@dataclass(frozen=True, eq=False)
class Quadrature(Integral):
    """The marginal likelihood of a model with one factor.

    Attributes:
        linearised: Normal rows that are like the model's near its posterior. Searches for û start from their answer.
        order: The number of nodes along each of a group's effects.
        is_smooth: Whether to find û so exactly that differences of the loss give its derivatives.
        precision: That in which the rows' terms are taken. NumPy's exp and log are four times as fast in single.
    """

    model: Mixed
    linearised: Elimination
    order: int
    is_smooth: bool = True
    precision: type[np.floating] = np.float64

    @staticmethod
    def applies(model: Mixed) -> bool:
        """Whether there is one factor with few effects, and the rows have a density at every η."""
        rows, (factor, *others) = model.rows, model.factors
        has_density = not rows.family.has_units(rows.link) or (
            rows.link == "identity" and rows.family.is_unbounded
        )
        return (
            not others and has_density and 3**factor.size <= _MAX_NODES and Elimination.is_affordable(model)
        )

    @classmethod
    def around(cls, model: Mixed, point: Points, start: Elimination | None = None) -> Self:
        """A rule of moderate order, whose rows are linearised at the effects' mode under this point."""
        (factor,) = model.factors
        at_zero = model.fixed_predictor(point.coefficients)
        rule = cls(model, start or _linearise(model, at_zero, point), _moderate_order(factor))
        with np.errstate(all="ignore"):
            effects = rule._conditional(point).mode if start else rule._find_modes(point, at_zero, None)[0]
        return replace(rule, linearised=_linearise(model, at_zero + factor.predictor(effects), point))

    def for_points(self, points: Points, weights: np.ndarray) -> tuple[Self, float] | None:
        """The lowest order whose error hardly varies over these weighted points, and the sd of that error.

        The error is judged by the next two orders. None if no order that can be afforded will do.
        """
        size, quick = self._factor.size, replace(self, is_smooth=False, order=1)

        def error_sd(first: np.ndarray, second: np.ndarray) -> float:
            return float(np.sqrt(np.cov(first - second, aweights=weights, ddof=0)))

        @cache
        def losses(order: int, precision: type[np.floating]) -> np.ndarray:
            return replace(quick, order=order, precision=precision).unit_losses(points).sum(axis=1)

        precision = np.float64
        if (
            self.model.rows.canonical
            and error_sd(losses(1, np.float32), losses(1, np.float64)) < _MAX_ROUNDING
        ):
            precision = np.float32

        for order, *finer in zip(_ORDERS, _ORDERS[1:], _ORDERS[2:], strict=False):
            if order**size > _MAX_NODES:
                break
            affordable = [other for other in finer if other**size <= 5 * _MAX_NODES]
            distortion = max(
                error_sd(losses(order, precision), losses(other, precision)) for other in affordable
            )
            if distortion <= MAX_DISTORTION:
                return replace(quick, order=order, precision=precision), distortion
        return None

    def smooth(self) -> Self:
        """The same rule, so exact that differences of the loss give its derivatives."""
        return replace(self, is_smooth=True, precision=np.float64)

    def unit_losses(self, points: Points, offsets: np.ndarray | None = None) -> np.ndarray:
        """Any `offsets`, shaped (rows, points), are added to η."""

        def of_block(block: slice) -> np.ndarray:
            conditional = self._conditional(points[block], None if offsets is None else offsets[:, block])
            terms = self._log_terms(conditional)
            largest = terms.max(axis=0)
            return -(largest + np.log(np.exp(terms - largest).sum(axis=0)) + conditional.log_volume)

        return np.vstack(list(by_blocks(of_block, len(points), len(self.model.x))))

    def unit_hessians(self, point: Points) -> np.ndarray:
        """By Louis's (1982) identity: the mean Hessian given the effects, less the variance of the score."""
        # A variance needs more nodes than a total does.
        least = {1: 22, 2: 10, 3: 5}.get(self._factor.size, 3)
        if self.order < least or not self.is_smooth:
            return replace(self.smooth(), order=max(self.order, least)).unit_hessians(point)
        x, conditional, by_group = self.model.x, self._conditional(point), self._by_group
        shares = softmax(self._log_terms(conditional)[:, 0], axis=0)
        mean_second, scores = np.zeros(len(x)), []
        for node, share in zip(self._rule[0], shares, strict=True):
            eta = self._predictor(conditional.fixed, _at_node(conditional, node[:, None, None]))
            first, second = self.model.rows.derivatives(eta, point.extras)
            mean_second += share[self._factor.codes] * second[:, 0]
            scores.append(by_group @ (first * x))
        scores = np.sqrt(shares)[..., None] * (scores - np.einsum("kg,kga->ga", shares, scores))
        hessians = np.stack([by_group @ ((mean_second * column)[:, None] * x) for column in x.T], axis=1)
        return hessians - np.einsum("kga,kgb->gab", scores, scores)

    def draw_effects(self, points: Points, rng: np.random.Generator, tick: Tick | None = None) -> Effects:
        coarse = replace(self, order=_moderate_order(self._factor), is_smooth=False)
        return fill_effects(self.model, coarse._metropolis, points, len(self.model.x), rng, tick)

    @property
    def _factor(self) -> Factor:
        return self.model.factors[0]

    @property
    def _rule(self) -> tuple[np.ndarray, np.ndarray]:
        return _gauss_hermite(self.order, self._factor.size)

    @cached_property
    def _by_group(self) -> sparse.csr_array:
        return self._adder(np.ones(len(self.model.x)))

    @cached_property
    def _by_effect(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        """The matrices that take the rows' derivatives in η to the groups' gradients, and to their Hessians."""
        z = self._factor.z.T
        return (
            sparse.csr_array(sparse.vstack([self._adder(column) for column in z])),
            sparse.csr_array(sparse.vstack([self._adder(first * second) for first in z for second in z])),
        )

    def _adder(self, multipliers: np.ndarray) -> sparse.csr_array:
        matrix = self._factor.adder(self.model.weights * multipliers)
        matrix.eliminate_zeros()  # A row that is left out may have no finite density.
        return sparse.csr_array(matrix, dtype=self.precision)

    @cached_property
    def _columns(self) -> sparse.csr_array:
        return sparse.csr_array(self._factor.columns, dtype=self.precision)

    def _predictor(self, fixed: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """η, shaped (rows, points)."""
        by_effect = np.ascontiguousarray(effects.transpose(2, 0, 1), self.precision)
        eta = self._columns @ by_effect.reshape(-1, fixed.shape[1])
        eta += fixed
        return eta

    def _conditional(self, points: Points, offsets: np.ndarray | None = None) -> _Conditional:
        fixed = self.model.fixed_predictor(points.coefficients)
        if offsets is not None:
            fixed += offsets
        fixed = fixed.astype(self.precision, copy=False)
        mode, factor = self._find_modes(points, fixed, self.linearised.mean_effects(points)[0])
        precision, log_determinant = self._factor.prior(points.roots[0])
        return _Conditional(
            points, fixed, precision, mode, factor, -small.log_determinant(factor) - log_determinant
        )

    def _find_modes(
        self, points: Points, fixed: np.ndarray, start: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """û and L, by Newton's method for all groups at once. A step that overshoots is halved."""
        group, tolerance = self._factor, _FAIR if self.order == 1 else _COARSE
        if self.is_smooth:
            tolerance = _FINE
        size, shape = group.size, (group.count, len(points))
        effects = np.zeros((size, len(points), group.count)) if start is None else start
        precision = group.prior(points.roots[0])[0]
        step, decrement, factor = np.zeros(effects.shape), np.full(effects.shape[1:], np.inf), np.zeros(0)
        for _ in range(_MAX_NEWTON_STEPS):
            first, second = self.model.rows.derivatives(self._predictor(fixed, effects), points.extras)
            gradient = (self._by_effect[0] @ first).reshape(size, *shape).mT - small.times(precision, effects)
            curvature = (self._by_effect[1] @ np.maximum(second, 0)).reshape(size, size, *shape).mT
            factor = small.cholesky(curvature + precision)
            forward = small.solve_lower(factor, gradient)
            has_overshot = ~(small.dot(gradient, step) >= -0.8 * decrement - tolerance**2) & (
                decrement < np.inf
            )
            step = np.where(has_overshot, step / 2, small.solve_upper(factor, forward))
            decrement = np.where(has_overshot, decrement / 2, small.dot(forward, forward))
            effects = effects + np.where(has_overshot, -step, step)
            if not (has_overshot | (decrement > tolerance**2)).any():
                break
        return effects, factor

    def _log_joint(self, conditional: _Conditional, effects: np.ndarray) -> np.ndarray:
        """h, without the prior's constant."""
        eta = self._predictor(conditional.fixed, effects)
        of_rows = self._by_group @ self.model.rows.log_density(eta, conditional.points.extras)
        log_joint = of_rows.T - small.dot(effects, small.times(conditional.precision, effects)) / 2
        return np.fmax(log_joint, -np.inf)

    def _log_terms(self, conditional: _Conditional) -> np.ndarray:
        """The log of each node's term in the sum, shaped (nodes, points, levels)."""
        return np.array(
            [
                self._log_joint(conditional, _at_node(conditional, node[:, None, None])) + log_weight
                for node, log_weight in zip(*self._rule, strict=True)
            ]
        )

    def _metropolis(self, points: Points, rng: np.random.Generator) -> Effects:
        """Draws of the effects, by a short independence chain for each group from a Student's t at its mode."""
        conditional, size = self._conditional(points), self._factor.size

        def propose() -> tuple[np.ndarray, np.ndarray]:
            white = rng.standard_normal(conditional.mode.shape)
            white *= np.sqrt(_PROPOSAL_DF / rng.chisquare(_PROPOSAL_DF, white.shape[1:]))
            log_proposal = -(_PROPOSAL_DF + size) / 2 * np.log1p(small.dot(white, white) / _PROPOSAL_DF)
            proposed = _at_node(conditional, white)
            return proposed, self._log_joint(conditional, proposed) - log_proposal

        effects, log_weight = propose()
        rejected = 0.0
        for steps in range(1, 50):
            proposed, new_log_weight = propose()
            is_accepted = new_log_weight + rng.standard_exponential(log_weight.shape) > log_weight
            effects = np.where(is_accepted, proposed, effects)
            log_weight = np.where(is_accepted, new_log_weight, log_weight)
            rejected += 1 - is_accepted.mean()
            # The groups that their proposals suit worst reject about three times as often as the average.
            if min(3 * rejected / steps, 0.8) ** (steps + 1) < _UNMOVED:
                break
        return [effects]


def _moderate_order(factor: Factor) -> int:
    return {1: 7, 2: 5}.get(factor.size, 3)


def _at_node(conditional: _Conditional, white: np.ndarray) -> np.ndarray:
    """û + L⁻ᵀx."""
    return conditional.mode + small.solve_upper(conditional.factor, white)


def _linearise(model: Mixed, eta: np.ndarray, point: Points) -> Elimination:
    """The Normal rows whose log densities have the derivatives of the model's at this η."""
    first, second = (values[:, 0] for values in model.rows.derivatives(eta, point.extras))
    # A row's curvature may be negative, or next to nothing.
    second = np.maximum(second, 1e-6 * np.median(np.abs(second)) + 1e-100)
    return Elimination(model, (eta[:, 0] + first / second, model.weights * second))


@cache
def _gauss_hermite(order: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes x of the product rule, and log w + |x|² / 2. Nodes of negligible weight are left out."""
    points, weights = roots_hermitenorm(order)
    choices = np.array(list(itertools.product(range(order), repeat=size)))
    nodes, log_weights = points[choices], np.log(weights / weights.sum())[choices].sum(axis=1)
    is_kept = log_weights > -40
    return nodes[is_kept], (log_weights + np.sum(nodes**2, axis=1) / 2)[is_kept]
