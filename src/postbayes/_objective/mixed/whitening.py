"""Coordinates for the effects and the group sds in which their posterior is nearly a standard Normal.

Each group's effects are measured from their conditional mean, in their conditional sds, given the variance parameters
and the groups that hold it (after Tan 2021). That removes the funnel, whether an sd is large or near 0. These are only
changes of variables, fitted to earlier draws: a poor fit costs speed, never correctness.
"""

from itertools import pairwise
from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._data.side_columns import is_nested
from postbayes._engines.runtime.compiling import PyTree
from postbayes._models.distributions.special import softplus
from postbayes._models.mixed.coordinates import Coordinates, Effects, Points
from postbayes._models.mixed.model import Mixed, adder
from postbayes._objective.mixed.joint import take

Triangle = list[Array]
"""A factor's rows of [Lᵀ f] from the diagonal on, each shaped (entries, levels)."""


class Expansion(NamedTuple):
    """The rows' log density to second order in η, on average over some draws.

    Attributes:
        curvature: W, which is each row's weight times minus its second derivative, or 0 if that is negative.
        score: Its weight times its first derivative.
        shares: Each factor's part z u of η.
    """

    curvature: np.ndarray
    score: np.ndarray
    shares: list[np.ndarray]

    @classmethod
    def at(cls, model: Mixed, points: Points, effects: Effects) -> Self:
        """The expansion around these draws."""
        shares = [factor.predictor(own) for factor, own in zip(model.factors, effects, strict=True)]
        eta = sum(shares, model.fixed_predictor(points.coefficients))
        score, curvature = (
            np.where(model.weights > 0, model.weights * terms.mean(axis=1), 0)
            for terms in model.rows.derivatives(eta, points.extras)
        )
        return cls(np.maximum(curvature, 0), score, [share.mean(axis=1) for share in shares])


class Hierarchy(eqx.Module):
    """One factor, or several of which each is nested in the next, under an `Expansion`.

    Gaussian elimination of the effects u, from the smallest groups up, gives the Cholesky factor L of their precision
    ZᵀWZ + P, and f = L⁻¹ ZᵀWr, where r is the working response less all else in η. The white effects are Lᵀ u − f.

    Attributes:
        positions: Those of the factors in the model.
        counts: Their numbers of groups.
        parents: For each factor but the last, which group of the next holds each of its own.
        products: zᵀ W [z r] for each of the smallest groups, along the last axis. z has the columns of all the factors.
    """

    positions: tuple[int, ...] = eqx.field(static=True)
    counts: tuple[int, ...] = eqx.field(static=True)
    parents: list[PyTree]
    products: PyTree

    @classmethod
    def all_of(cls, model: Mixed, rows: Expansion) -> list[Self]:
        """A model's hierarchies. From the finest on, a factor joins the first hierarchy that is nested in it."""
        factors, chains = model.factors, []
        for position in sorted(range(len(factors)), key=lambda position: -factors[position].count):
            within = [
                chain for chain in chains if is_nested(factors[chain[-1]].codes, factors[position].codes)
            ]
            if within:
                within[0].append(position)
            else:
                chains.append([position])
        return [cls._of(model, rows, chain) for chain in chains]

    @classmethod
    def _of(cls, model: Mixed, rows: Expansion, positions: list[int]) -> Self:
        factors = [model.factors[position] for position in positions]
        parents = [child.holders(parent.codes).astype(np.uint32) for child, parent in pairwise(factors)]

        z = np.hstack([factor.z for factor in factors])
        weighted_response = rows.score + rows.curvature * sum(rows.shares[position] for position in positions)
        weighted = np.column_stack([rows.curvature[:, None] * z, weighted_response])
        by_group = adder(factors[0].codes, factors[0].count)
        products = np.stack([(by_group @ (column[:, None] * weighted)).T for column in z.T])
        return cls(tuple(positions), tuple(factor.count for factor in factors), parents, products)

    def eliminate(self, precisions: list[Array]) -> list[Triangle]:
        """L and f, given the prior precision of each of the model's factors."""
        products, triangles = self.products, []
        for depth, position in enumerate(self.positions):
            size = len(precisions[position])
            rest = len(products) - size
            products = products + jnp.pad(precisions[position], ((0, rest), (0, rest + 1), (0, 0)))
            triangles.append([])
            for _ in range(size):
                row = products[0] / jnp.sqrt(products[0, 0])
                products = products[1:, 1:] - row[1:-1, None] * row[1:]
                triangles[-1].append(row)
            if rest:
                totals = jnp.zeros((rest, rest + 1, self.counts[depth + 1]))
                products = totals.at[..., self.parents[depth]].add(products, mode="promise_in_bounds")
        return triangles


def unwhiten(
    hierarchies: list[Hierarchy], precisions: list[Array], white: list[Array]
) -> tuple[list[Array], Array]:
    """Each factor's effects u = L⁻ᵀ (white + f), and the log Jacobian −log |L|."""
    effects, log_jacobian = list(white), jnp.zeros(())
    for hierarchy in hierarchies:
        triangles = hierarchy.eliminate(precisions)
        # Back substitution. `solved` has each group's effects so far, above those of the groups that hold it.
        solved = jnp.zeros((0, hierarchy.counts[-1]))
        for depth, position in reversed(list(enumerate(hierarchy.positions))):
            for row, own in zip(triangles[depth][::-1], white[position][::-1], strict=True):
                u = (own + row[-1] - jnp.sum(row[1:-1] * solved, axis=0)) / row[0]
                solved = jnp.vstack([u, solved])
                log_jacobian -= jnp.log(row[0]).sum()
            effects[position] = solved[: len(triangles[depth])]
            if depth:
                solved = take(solved, hierarchy.parents[depth - 1])
    return effects, log_jacobian


def whiten(hierarchies: list[Hierarchy], precisions: list[Array], effects: list[Array]) -> list[Array]:
    """Each factor's white effects Lᵀ u − f."""
    white = list(effects)
    for hierarchy in hierarchies:
        triangles = hierarchy.eliminate(precisions)
        u = jnp.zeros((0, hierarchy.counts[-1]))
        for depth, position in reversed(list(enumerate(hierarchy.positions))):
            u = jnp.vstack([effects[position], u])
            rows = enumerate(triangles[depth])
            white[position] = jnp.stack([jnp.sum(row[:-1] * u[i:], axis=0) - row[-1] for i, row in rows])
            if depth:
                u = take(u, hierarchy.parents[depth - 1])
    return white


class SdTransform(NamedTuple):
    """The map ψ = centre + log sinh(k softplus(t₀ + a t)) for each log sd ψ. Other coordinates of φ are left alone.

    The log of an sd that may be 0 has a long left tail. Under this map the sd itself is nearly linear in t below the
    centre, and exponential above it. At t = 0 the map has the value `centre` and the slope 1.
    """

    is_sd: PyTree
    centre: PyTree
    k: PyTree
    a: PyTree
    t0: PyTree

    @classmethod
    def of(cls, coordinates: Coordinates, phi: np.ndarray, least_spread: float) -> Self:
        """The map for these draws. An sd's spread is its sd over its root mean square; above 1, ψ is nearly t."""
        is_sd = np.zeros(coordinates.size, dtype=bool)
        for name, positions in coordinates.model.split(np.arange(coordinates.size)).items():
            is_sd[positions] = name.endswith(".sd")
        median = np.median(phi, axis=0)
        ratios = np.exp(np.clip(phi - median, -30, 30))
        root_mean_square = np.sqrt(np.mean(ratios**2, axis=0))
        # With this k, softplus bends only where the sd is within about one posterior sd of 0.
        k = 0.7 * np.maximum(ratios.std(axis=0) / root_mean_square, least_spread)
        at_centre = np.arcsinh(1) / k
        a = -1 / (np.sqrt(2) * k * np.expm1(-at_centre))
        return cls(is_sd, median + np.log(root_mean_square), k, a, _inverse_softplus(at_centre))

    def __call__(self, t: Array) -> tuple[Array, Array]:
        """φ, and the log Jacobian up to a constant."""
        inner = self.t0 + self.a * jnp.where(self.is_sd, t, 0)
        outer = self.k * softplus(inner)
        log_jacobian = -jnp.sum(softplus(-inner) + jnp.log(jnp.tanh(outer)))
        return jnp.where(self.is_sd, self.centre + jnp.log(jnp.sinh(outer)), t), log_jacobian

    def inverse(self, phi: np.ndarray) -> np.ndarray:
        """t."""
        inner = _inverse_softplus(np.arcsinh(np.exp(phi - self.centre)) / self.k)
        return np.where(self.is_sd, (inner - self.t0) / self.a, phi)


def _inverse_softplus(value: np.ndarray) -> np.ndarray:
    return value + np.log(-np.expm1(-value))
