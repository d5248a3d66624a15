"""The few directions in which the coefficients and the effects of different factors offset each other.

One such move raises the intercept and lowers all of a factor's effects. No row notices it, so the posterior has a long
ridge there, which whitening group by group does not shorten. There is another for each column that a factor's effects
can imitate. Along all of these the posterior is nearly Normal, given the variance parameters.

Factors that cross only within sets of rows, such as sites, have a ridge in every set. Each such pair has a `Transfer`.
"""

from itertools import combinations, product
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag
from scipy import linalg, sparse

from postbayes._engines import differences, newton
from postbayes._engines.runtime.compiling import PyTree
from postbayes._models.mixed import small
from postbayes._models.mixed.coordinates import Points
from postbayes._models.mixed.model import Factor, Mixed, linked_sets
from postbayes._objective.mixed.joint import take
from postbayes._objective.mixed.whitening import Expansion, Hierarchy

_LEAST_OVERLAP = 1e-3
"""A factor's effects do not offset a column with which their squared correlation is below this."""


class Ridges(eqx.Module):
    """A space of moves, with the posterior's curvature in it.

    It has a move for each coefficient, and then for each factor the effects that best imitate the columns of x and of
    every z. A move that is not needed is 0, so that the shapes, and the compiled code, stay the same.

    Attributes:
        bases: Each factor's moves, shaped (moves, columns, levels).
        grams: For each factor, the sums of their products over its groups, shaped (columns, columns, moves, moves).
        curvature: That of the rows and of the coefficients' prior. The effects' prior is added at each use.
    """

    bases: list[PyTree]
    grams: list[PyTree]
    curvature: PyTree

    @classmethod
    def of(cls, model: Mixed, rows: Expansion, phi: np.ndarray, points: Points) -> Self:
        """The ridges around some draws `phi`, which are the `points`."""
        x, prior_curvature = _linearised_coefficients(model, phi)
        columns = np.hstack([x, *(factor.z for factor in model.factors)])
        weighted = rows.curvature[:, None] * columns
        weighted_white = weighted @ _inverse_root(columns.T @ weighted)

        bases, grams = [], []
        for factor, roots in zip(model.factors, points.roots, strict=True):
            covariance = np.einsum("akn,bkn->ab", roots, roots) / len(points)
            precision = factor.prior(np.linalg.cholesky(covariance)[..., None])[0][:, :, 0]
            basis = _imitations(factor, precision, rows.curvature, weighted_white)
            # A group with an extra covariance has only this share of the others' prior precision.
            share = np.einsum("abg,ab->g", precision, covariance) / factor.size
            bases.append(basis)
            grams.append(np.einsum("iag,jbg->abij", basis * share, basis, optimize=True))

        # With B the moves and A = [x Z], the rows' curvature is Bᵀ (AᵀWA) B.
        design = sparse.csr_array(
            sparse.hstack([sparse.csr_array(x), *(own.columns for own in model.factors)])
        )
        moves = linalg.block_diag(np.eye(x.shape[1]), *(basis.T.reshape(-1, len(basis)) for basis in bases))
        curvature = moves.T @ ((design.T * rows.curvature) @ design @ moves)
        curvature[: x.shape[1], : x.shape[1]] += prior_curvature
        is_unused = ~np.asarray(moves).any(axis=0)
        return cls(bases, grams, curvature + np.diag(is_unused + 1e-12 * np.diag(curvature)))

    @property
    def coefficient_count(self) -> int:
        """How many coefficients there are."""
        return len(self.curvature) - sum(map(len, self.bases))

    def cholesky(self, precisions: list[Array]) -> Array:
        """The Cholesky factor of the whole curvature, given each factor's prior precision without its `extra`."""
        pairs = zip(precisions, self.grams, strict=True)
        of_effects = [jnp.sum(precision[..., None] * gram, axis=(0, 1)) for precision, gram in pairs]
        of_coefficients = jnp.zeros((self.coefficient_count,) * 2)
        curvature = self.curvature + block_diag(of_coefficients, *of_effects)
        return jnp.linalg.cholesky(curvature, symmetrize_input=False)

    def gradient(self, in_phi: Array, in_effects: list[Array]) -> Array:
        """The gradient along the moves."""
        along = [jnp.tensordot(basis, own, 2) for basis, own in zip(self.bases, in_effects, strict=True)]
        return jnp.concatenate([in_phi[: self.coefficient_count], *along])

    def move(self, phi: Array, effects: list[Array], step: Array) -> tuple[Array, list[Array]]:
        """φ and the effects after this step."""
        ends = np.cumsum([self.coefficient_count, *map(len, self.bases)])
        of_coefficients, *of_factors = jnp.split(step, ends[:-1])
        triples = zip(effects, of_factors, self.bases, strict=True)
        moved = [own + jnp.tensordot(part, basis, 1) for own, part, basis in triples]
        return phi + jnp.pad(of_coefficients, (0, phi.size - of_coefficients.size)), moved


class Transfer(eqx.Module):
    """A Gibbs step that, in each set of rows, adds some δ to one factor's effects and takes it from another's.

    The two effects multiply the same column, so η stays as it is, and δ is Normal by the effects' prior alone.

    Attributes:
        effects: The position of each of the two factors, and that of the column among its own.
        count: The number of sets, which are the least that hold whole groups of both factors.
        sets: For each of the two factors, the set of each group.
    """

    effects: tuple[tuple[int, int], ...] = eqx.field(static=True)
    count: int = eqx.field(static=True)
    sets: list[PyTree]

    @classmethod
    def all_of(cls, model: Mixed, hierarchies: list[Hierarchy]) -> list[Self]:
        """The transfers between factors of different hierarchies. One set alone is left to the `Ridges`."""
        transfers = []
        for one, other in combinations(hierarchies, 2):
            for positions in product(one.positions, other.positions):
                first, second = factors = [model.factors[position] for position in positions]
                by_row = linked_sets([first.codes, second.codes])
                sets = [factor.holders(by_row).astype(np.uint32) for factor in factors]
                for i, j in np.ndindex(first.size, second.size):
                    if by_row.any() and np.array_equal(first.z[:, i], second.z[:, j]):
                        effects = (positions[0], i), (positions[1], j)
                        transfers.append(cls(effects, int(by_row.max()) + 1, sets))
        return transfers

    def apply(self, effects: list[Array], precisions: list[Array], noise: Array) -> list[Array]:
        """The effects after the step, given each factor's prior precision and a standard Normal for each set."""
        sides = list(zip((1, -1), self.effects, self.sets, strict=True))
        gradient = curvature = jnp.zeros(self.count)
        for sign, (position, column), sets in sides:
            row = precisions[position][column]
            gradient = gradient.at[sets].add(-sign * jnp.sum(row * effects[position], axis=0))
            curvature = curvature.at[sets].add(row[column])
        delta, moved = gradient / curvature + noise / jnp.sqrt(curvature), list(effects)
        for sign, (position, column), sets in sides:
            moved[position] = effects[position].at[column].add(sign * take(delta, sets))
        return moved


def _imitations(
    factor: Factor, precision: np.ndarray, curvature: np.ndarray, weighted: np.ndarray
) -> np.ndarray:
    """A basis of (ZᵀWZ + P)⁻¹ ZᵀWC, shaped (moves, columns, levels). `weighted` is WC, where CᵀWC = I."""

    def by_group(values: np.ndarray) -> np.ndarray:
        """Zᵀ values, shaped (z's columns, the values' columns, levels)."""
        return (factor.columns.T @ values).reshape(factor.count, factor.size, -1).transpose(1, 2, 0)

    lower = small.cholesky(by_group(curvature[:, None] * factor.z) + precision)[:, :, None]
    forward = small.solve_lower(lower, by_group(weighted))
    # These are the canonical correlations between C and the factor's effects, in ascending order.
    squared_correlations, axes = np.linalg.eigh(np.tensordot(forward, forward, ((0, 2), (0, 2))))
    axes /= np.sqrt(np.where(squared_correlations > _LEAST_OVERLAP, squared_correlations, np.inf))
    moves = small.solve_upper(lower, axes[:, -factor.count * factor.size :].T @ forward)
    return np.ascontiguousarray(moves.swapaxes(0, 1))


def _linearised_coefficients(model: Mixed, phi: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The derivatives of η in the coefficients' coordinates, and their prior's curvature, among these draws."""
    coordinates, count, centre = model.coordinates, model.x.shape[1], phi.mean(axis=0)
    if not count:
        return model.x, np.zeros((0, 0))

    def at(coefficients: np.ndarray) -> Points:
        return coordinates.at(np.hstack([coefficients, np.tile(centre[count:], (len(coefficients), 1))]))

    steps = phi[:, :count].std(axis=0) + 1e-3
    curvature = differences.derivatives(lambda own: at(own).log_prior, centre[:count], steps)[2]
    precisions, axes = np.linalg.eigh(np.nan_to_num(curvature, posinf=0, neginf=0))
    curvature = axes * np.abs(precisions) @ axes.T
    bounded = list(coordinates.linear.coefficients.bounded)
    if not bounded:
        return model.x, curvature
    # Where the rows press a coefficient to its bound, the log of its distance from that has a curvature of about 1.
    curvature[bounded, bounded] += 1
    changes = differences.jacobian(lambda own: at(own).coefficients.T, centre[:count], np.diag(steps))
    return model.x @ changes.T / steps, curvature


def _inverse_root(products: np.ndarray) -> np.ndarray:
    """R such that Rᵀ products R is the identity, but for columns of 0 where the products are singular."""
    scale, eigenvalues, axes = newton.equilibrate(products)
    return scale[:, None] * axes / np.sqrt(np.where(eigenvalues > newton.SINGULAR, eigenvalues, np.inf))
