"""Laplace's approximation for factors of any structure, by sparse matrices and one point at a time.

With Z the columns of all the effects and P their prior precision, the effects' mode û has the curvature
M = ZᵀWZ + P, and p(y) ≈ p(y | û) p(û) (2π)^(d/2) |M|^(−½). That is exact for Normal rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

from postbayes._models.mixed.coordinates import Effects, Points
from postbayes._models.mixed.marginal import Marginal
from postbayes._models.mixed.model import Mixed, adder

_MAX_STEPS = 100


class EffectsMode(NamedTuple):
    """The effects' mode at one point.

    Attributes:
        effects: û, in the order of Z's columns.
        eta: Each row's linear predictor there.
        curvature: W, which is each row's weight times minus its second derivative in η, or 0 if that is negative.
        precision: P.
        solver: The factors of M.
    """

    effects: np.ndarray
    eta: np.ndarray
    curvature: np.ndarray
    precision: sparse.csr_array
    solver: SuperLU


@dataclass(frozen=True, eq=False)
class Laplace(Marginal):
    """The marginal likelihood of any mixed model.

    Attributes:
        start: Effects at which every row has a density, for one point.
    """

    model: Mixed
    start: Effects

    def unit_losses(self, points: Points) -> np.ndarray:
        model, losses, effects = self.model, [], None
        by_row, by_effect = adder(model.units, model.unit_count, model.weights), self._by_effect
        by_row.eliminate_zeros()
        for index in range(len(points)):
            point = points[index : index + 1]
            mode = self.mode(point, effects)
            effects, pivots = mode.effects, mode.solver.U.diagonal()[mode.solver.perm_c]
            of_effects = effects * (mode.precision @ effects) + np.log(np.abs(pivots))
            of_prior = np.concatenate(
                [
                    np.repeat(
                        np.broadcast_to(factor.prior(root)[1][0], factor.count) / factor.size, factor.size
                    )
                    for factor, root in zip(model.factors, point.roots, strict=True)
                ]
            )
            log_densities = model.rows.log_density(mode.eta[:, None], point.extras)[:, 0]
            losses.append(by_effect @ (of_effects / 2 + of_prior) - by_row @ log_densities)
        return np.array(losses)

    def unit_hessians(self, point: Points) -> np.ndarray:
        """(X − Z A)ᵀ W (X − Z A) + Aᵀ P A, where A is `_loadings`. It ignores how W changes."""
        mode, model = self.mode(point), self.model
        loadings = self._loadings(mode)
        left, pulled = model.x - self._z @ loadings, mode.precision @ loadings
        by_row = adder(model.units, model.unit_count, mode.curvature)
        pairs = zip(left.T, loadings.T, strict=True)
        return np.stack(
            [by_row @ (a[:, None] * left) + self._by_effect @ (b[:, None] * pulled) for a, b in pairs], axis=1
        )

    def move_effects(self, effects: Effects, point: Points, change: np.ndarray) -> Effects:
        """Let draws of the effects follow a change in their coefficients, shaped (columns, draws), to first order."""
        loadings = self._by_factor(self._loadings(self.mode(point)))
        return [own - change.T @ loading.mT for own, loading in zip(effects, loadings, strict=True)]

    def mode(self, point: Points, start: np.ndarray | None = None) -> EffectsMode:
        """The effects' mode, by Newton's method with halved steps."""
        model, z, precision = self.model, self._z, self._precision(point)
        fixed, is_present = model.fixed_predictor(point.coefficients)[:, 0], model.weights > 0
        effects = np.concatenate([own[:, 0].T.ravel() for own in self.start]) if start is None else start

        def log_joint(trial: np.ndarray) -> float:
            log_densities = model.rows.log_density((fixed + z @ trial)[:, None], point.extras)[:, 0]
            return float(
                model.weights[is_present] @ log_densities[is_present] - trial @ (precision @ trial) / 2
            )

        value, steps = log_joint(effects), 0
        while True:
            eta = fixed + z @ effects
            derivatives = model.rows.derivatives(eta[:, None], point.extras)
            first, second = (np.where(is_present, model.weights * terms[:, 0], 0) for terms in derivatives)
            curvature = np.maximum(second, 0)
            solver = factorise((z.T * curvature) @ z + precision)
            gradient = z.T @ first - precision @ effects
            step = solver.solve(gradient)
            if model.rows.is_normal:
                return EffectsMode(effects + step, eta + z @ step, curvature, precision, solver)
            if gradient @ step < 1e-12 or steps == _MAX_STEPS:
                return EffectsMode(effects, eta, curvature, precision, solver)
            for length in 0.5 ** np.arange(30):
                if (gained := log_joint(effects + length * step)) >= value - 1e-12 * abs(value):
                    effects, value = effects + length * step, gained
                    break
            steps += 1

    @cached_property
    def _z(self) -> sparse.csr_array:
        return sparse.csr_array(sparse.hstack([factor.columns for factor in self.model.factors]))

    @cached_property
    def _by_effect(self) -> sparse.csr_array:
        """The matrix that adds up values of the effects by unit."""
        units = [np.repeat(self.model.units_of(factor), factor.size) for factor in self.model.factors]
        return adder(np.concatenate(units), self.model.unit_count)

    def _by_factor(self, values: np.ndarray) -> list[np.ndarray]:
        """Values with a row for each effect, as an array shaped (columns, levels, ...) for each factor."""
        factors = self.model.factors
        parts = np.split(values, np.cumsum([factor.count * factor.size for factor in factors])[:-1])
        pairs = zip(parts, factors, strict=True)
        return [part.reshape(own.count, own.size, *values.shape[1:]).swapaxes(0, 1) for part, own in pairs]

    def _precision(self, point: Points) -> sparse.csr_array:
        blocks = []
        for factor, root in zip(self.model.factors, point.roots, strict=True):
            by_group = np.broadcast_to(
                factor.prior(root)[0][:, :, 0].T, (factor.count, factor.size, factor.size)
            )
            groups = np.arange(factor.count + 1)
            blocks.append(sparse.bsr_array((np.ascontiguousarray(by_group), groups[:-1], groups)))
        return sparse.csr_array(sparse.block_diag(blocks))

    def _loadings(self, mode: EffectsMode) -> np.ndarray:
        """A = M⁻¹ ZᵀWX: how far the effects fall as each coefficient rises."""
        return mode.solver.solve(self._z.T @ (mode.curvature[:, None] * self.model.x))


def factorise(matrix: sparse.csr_array) -> SuperLU:
    """The sparse factors of a positive definite matrix, with the pivots on its diagonal."""
    return splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
