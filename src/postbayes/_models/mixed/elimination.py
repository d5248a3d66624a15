"""Integrate the effects out of Normal rows exactly, at a cost that does not grow with the rows.

The largest factor goes first. For each of its groups, Gram–Schmidt splits the other columns C = [other z, x, y] into
their part T along the group's own z = Q R, and a rest that no effect of the group can move. Then

    Cᵀ V⁻¹ C = restᵀ rest + Tᵀ N⁻¹ T,    |V| = |N|,    N = I + R Σ Rᵀ / σ²

in which nothing cancels, however large the effects are beside the noise. The effects of any other factors go next, by
a Cholesky factor for each unit. What is left is a quadratic form in the coefficients.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from postbayes._engines.runtime.progress import Tick
from postbayes._models.mixed import small
from postbayes._models.mixed.coordinates import Effects, Points
from postbayes._models.mixed.marginal import Integral, by_blocks, fill_effects
from postbayes._models.mixed.model import Factor, Mixed, adder

_MAX_PRODUCTS = 2**25
_MAX_STEPS = 2**21
"""The most numbers to keep, and the most arithmetic for one point, beyond that for the largest factor."""

_MAX_QUICK_WIDTH = 150

_NULL = 1e-10
"""A column of z that has less than this share of its length left in a group repeats the others there."""


class Quadratic(NamedTuple):
    """Minus the log likelihood as a function of the coefficients: constant + ½ cᵀ form c, with c = (−β, 1).

    The form is shaped (columns + 1, columns + 1, ...), and the constant as its last axes are.
    """

    form: np.ndarray
    constant: np.ndarray

    def loss(self, coefficients: np.ndarray) -> np.ndarray:
        """The value at these coefficients, shaped (columns, ...)."""
        c = np.concatenate([-coefficients, np.ones((1, *coefficients.shape[1:]))])
        return self.constant + small.dot(c, small.times(self.form, c)) / 2


@dataclass(frozen=True, eq=False)
class _Layout:
    """Where the effects of all but the largest factor lie, among the `width` places that each unit has for them.

    Attributes:
        leaf: The position of the largest factor.
        starts: For each of the others, by position, the place of each group's first effect.
    """

    leaf: int
    starts: dict[int, np.ndarray]
    width: int

    @classmethod
    def of(cls, model: Mixed) -> Self:
        leaf = int(np.argmax([factor.count * factor.size for factor in model.factors]))
        taken, starts = np.zeros(model.unit_count, dtype=np.intp), {}
        for position, factor in enumerate(model.factors):
            if position != leaf:
                units = model.units_of(factor)
                order, counts = np.argsort(units, kind="stable"), np.bincount(units, minlength=taken.size)
                rank = np.argsort(order) - (np.cumsum(counts) - counts)[units]
                starts[position] = taken[units] + factor.size * rank
                taken += factor.size * counts
        return cls(leaf, starts, int(taken.max()))


class _Sums(NamedTuple):
    """The rows' sums of products within blocks, each of which is a unit or the whole table.

    Groups of the largest factor that have the same block and the same N form one class. Only the lower triangles of
    C's products are kept.

    Attributes:
        within: restᵀ rest, shaped (products, blocks).
        between: For each entry of N⁻¹'s lower triangle, what it multiplies, shaped (products × blocks, classes).
        members: The number of groups, shaped (blocks, classes).
        r: R, shaped (columns, columns, classes).
        extra: R E Rᵀ for the factor's extra covariance E, shaped as `r`.
        rows: The weight of each block's rows.
        constant: Their weighted `log_constant`.
    """

    within: np.ndarray
    between: list[np.ndarray | sparse.csr_array]
    members: sparse.csr_array
    r: np.ndarray
    extra: np.ndarray | None
    rows: np.ndarray
    constant: np.ndarray


class Elimination(Integral):
    """The marginal likelihood of a model whose rows are Normal.

    Given `working` responses and weights, it is that of the Normal rows of variance 1 / weight which approximate
    another family's.
    """

    def __init__(self, model: Mixed, working: tuple[np.ndarray, np.ndarray] | None = None) -> None:
        self.model, self._layout, self._has_sigma = model, _Layout.of(model), working is None
        y, self._weights = (model.rows.modelled_value, model.weights) if working is None else working
        self._leaf = model.factors[self._layout.leaf]
        others = np.zeros((y.size, self._layout.width))
        for position, starts in self._layout.starts.items():
            factor = model.factors[position]
            np.put_along_axis(others, starts[factor.codes, None] + np.arange(factor.size), factor.z, axis=1)
        columns = np.column_stack([self._leaf.z, others, model.x, y - model.offset])
        self._r, self._t, self._rest = _gram_schmidt(self._leaf, self._weights, columns)

    @staticmethod
    def is_affordable(model: Mixed) -> bool:
        """Whether the factors leave few enough effects in each unit, as nested ones do and small crossed ones."""
        layout = _Layout.of(model)
        leaf, size = model.factors[layout.leaf], layout.width + model.x.shape[1] + 1
        products = leaf.count * leaf.size * (leaf.size + 1) * size**2 / 4
        steps = size**3 / 6 * (model.unit_count if layout.width else 1)
        return max(products, layout.width * len(model.x)) <= _MAX_PRODUCTS and steps <= _MAX_STEPS

    @staticmethod
    def is_slow(model: Mixed) -> bool:
        """Whether a unit has so many effects that thousands of Cholesky factors take longer than sampling them."""
        return _Layout.of(model).width > _MAX_QUICK_WIDTH

    @property
    def terms(self) -> int:
        """The size of the largest arrays that `quadratic` takes for a point."""
        return self._terms(self._pooled)

    def weighted_quadratic(self, points: Points, weights: np.ndarray) -> Quadratic:
        """The weighted total of the units' losses at each point, whose weights are a row of `weights`."""
        sums = self._by_unit

        def of_block(block: slice) -> list[np.ndarray]:
            parts = self._eliminate(sums, points[block])[0]
            return [np.einsum("...un,nu->...n", part, weights[block]) for part in parts]

        blocks = by_blocks(of_block, len(points), self._terms(sums))
        return Quadratic(*(np.concatenate(parts, axis=-1) for parts in zip(*blocks, strict=True)))

    def quadratic(self, points: Points) -> Quadratic:
        """The loss of the whole table at each point's variance parameters."""
        form, constant = self._eliminate(self._pooled, points)[0]
        return Quadratic(form.sum(axis=2), constant.sum(axis=0))

    def unit_losses(self, points: Points) -> np.ndarray:
        sums = self._by_unit

        def of_block(block: slice) -> np.ndarray:
            return self._eliminate(sums, points[block])[0].loss(points.coefficients[:, None, block]).T

        return np.vstack(list(by_blocks(of_block, len(points), self._terms(sums))))

    def unit_hessians(self, point: Points) -> np.ndarray:
        return np.moveaxis(self._eliminate(self._by_unit, point)[0].form[:-1, :-1, :, 0], 2, 0)

    def draw_effects(self, points: Points, rng: np.random.Generator, tick: Tick | None = None) -> Effects:
        terms = max(self._leaf.count * self._leaf.size, self.terms if self._layout.width else 0)
        return fill_effects(self.model, self._conditional, points, terms, rng, tick)

    def mean_effects(self, points: Points) -> Effects:
        """The mean of p(u | y, φ) at each point."""
        return self._conditional(points, None)

    # The sums of products.

    @cached_property
    def _by_unit(self) -> _Sums:
        return self._sums(self.model.units)

    @cached_property
    def _pooled(self) -> _Sums:
        return self._by_unit if self._layout.width else self._sums(np.zeros_like(self.model.units))

    def _sums(self, blocks: np.ndarray) -> _Sums:
        """The sums within these blocks of the rows."""
        leaf, rest, t, count = self._leaf, self._rest, self._t, int(blocks.max()) + 1
        size, by_block = rest.shape[1], adder(blocks, count, self._weights)
        i, j = np.tril_indices(size)
        if count == 1:
            within = (rest.T * self._weights @ rest)[i, j, None]
        else:
            within = np.hstack([by_block @ (rest[:, : a + 1] * rest[:, a, None]) for a in range(size)]).T

        block_of = np.zeros(leaf.count, dtype=np.intp)
        block_of[leaf.codes] = blocks
        extra = None if leaf.extra is None else np.einsum("aig,ijg,bjg->abg", self._r, leaf.extra, self._r)
        keys = [block_of, *(row for matrix in (self._r, extra) if matrix is not None for row in matrix)]
        _, first, classes = np.unique(np.vstack(keys).T, axis=0, return_index=True, return_inverse=True)
        by_class, between = adder(classes.ravel(), first.size), []
        for a, b in zip(*np.tril_indices(leaf.size), strict=True):
            products = t[a][:, i] * t[b][:, j]
            products = by_class @ (products if a == b else products + t[b][:, i] * t[a][:, j])
            between.append(_spread_over_blocks(products, block_of[first], count))

        members = adder(block_of[first], count, np.bincount(classes.ravel()).astype(float))
        constant = by_block @ self.model.rows.log_constant if self._has_sigma else np.zeros(count)
        rows = np.bincount(blocks, self._weights)
        extra = None if extra is None else extra[..., first]
        return _Sums(within, between, members, self._r[..., first], extra, rows, constant)

    def _terms(self, sums: _Sums) -> int:
        return max(sums.r.shape[2] * self._leaf.size, sums.within.size // 4)

    # The integrals.

    def _variance(self, points: Points) -> np.ndarray:
        return points.extras["sigma"] ** 2 if self._has_sigma else np.ones(len(points))

    def _eliminate(self, sums: _Sums, points: Points) -> tuple[Quadratic, np.ndarray]:
        """Each block's loss, on the axes (blocks, points), and the Cholesky columns of the other factors' effects."""
        size, width, variance = self._rest.shape[1], self._layout.width, self._variance(points)
        root, q = points.roots[self._layout.leaf], self._leaf.size
        relative = np.einsum("akn,bkn->abn", root, root).reshape(q * q, -1) / variance
        n = np.empty((q, q, sums.r.shape[2], len(points)))
        for a, b in zip(*np.tril_indices(q), strict=True):
            np.matmul((sums.r[a, :, None] * sums.r[b]).reshape(q * q, -1).T, relative, out=n[a, b])
            if sums.extra is not None:
                n[a, b] += sums.extra[a, b, :, None] / variance
            if a == b:
                n[a, a] += 1
        factor = small.cholesky(n)
        constant = sums.members @ small.log_determinant(factor)
        constant += sums.rows[:, None] * np.log(variance) / 2 - sums.constant[:, None]

        entries = zip(sums.between, small.inverse_from(factor)[np.tril_indices(q)], strict=True)
        lower = sum((products @ entry for products, entry in entries), sums.within.reshape(-1, 1))
        i, j = np.tril_indices(size)
        form = np.empty((size, size, *constant.shape))
        form[i, j] = form[j, i] = lower.reshape(i.size, *constant.shape) / variance
        if not width:
            return Quadratic(form, constant), form[:, :0]

        constant += self._add_other_priors(form, points)
        factor = small.cholesky(form, width)
        form = form[width:, width:] - np.einsum("ak...,bk...->ab...", factor[width:], factor[width:])
        return Quadratic(form, constant + small.log_determinant(factor)), factor

    def _add_other_priors(self, form: np.ndarray, points: Points) -> np.ndarray:
        """Add the other factors' precisions to the form, and give half their covariances' log determinant by unit."""
        model, width = self.model, self._layout.width
        is_spare, total = np.ones((width, model.unit_count)), np.zeros(form.shape[2:])
        for position, starts in self._layout.starts.items():
            factor = model.factors[position]
            precision, log_determinant = factor.prior(points.roots[position])
            units = model.units_of(factor)
            for a, b in np.ndindex(factor.size, factor.size):
                form[starts + a, starts + b, units] += precision[a, b].T
                is_spare[starts + a, units] = 0
            by_group = np.broadcast_to(log_determinant.T, (factor.count, len(points)))
            total += adder(units, model.unit_count) @ by_group
        form[np.arange(width), np.arange(width)] += is_spare[..., None]
        return total

    def _conditional(self, points: Points, rng: np.random.Generator | None) -> Effects:
        """Draws of the effects, those of the largest factor last. Without a generator, their means."""

        def noise(shape: tuple[int, ...]) -> np.ndarray | float:
            return 0.0 if rng is None else rng.standard_normal(shape)

        model, leaf, width = self.model, self._leaf, self._layout.width
        c = np.vstack([-points.coefficients, np.ones(len(points))])
        pull, effects = c.T @ self._pull[..., width:].mT, {}
        if width:
            factor = self._eliminate(self._by_unit, points)[1]
            forward = np.einsum("ak...,a...->k...", factor[width:], c[:, None])
            others = small.solve_upper(factor, forward + noise(forward.shape))
            for position, starts in self._layout.starts.items():
                places = starts + np.arange(model.factors[position].size)[:, None]
                effects[position] = others[places, model.units_of(model.factors[position])].mT
            pull -= np.einsum("agk,kgn->ang", self._pull[..., :width], others[:, model.units_of(leaf)])

        variance = self._variance(points)[:, None]
        precision = leaf.prior(points.roots[self._layout.leaf])[0] + self._information[:, :, None] / variance
        factor = small.cholesky(precision)
        forward = small.solve_lower(factor, pull / variance)
        effects[self._layout.leaf] = small.solve_upper(factor, forward + noise(forward.shape))
        return [effects[position] for position in range(len(model.factors))]

    @cached_property
    def _information(self) -> np.ndarray:
        """ZᵀWZ = RᵀR for each group of the largest factor."""
        return np.einsum("kag,kbg->abg", self._r, self._r)

    @cached_property
    def _pull(self) -> np.ndarray:
        """ZᵀWC = RᵀT, shaped as T."""
        return np.einsum("kag,kgc->agc", self._r, self._t)


def _gram_schmidt(
    factor: Factor, weights: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """R, T and the rest, from the columns [z, C]. T is shaped (z's columns, groups, C's columns)."""
    size, codes, by_group = factor.size, factor.codes, factor.adder(weights)
    lengths = np.sqrt(by_group @ factor.z**2)
    projections = np.zeros((size, factor.count, columns.shape[1]))
    for j in range(size):
        length = np.sqrt(by_group @ columns[:, j] ** 2)
        length[length <= _NULL * lengths[:, j]] = 0
        axis = (columns[:, j] / np.where(length > 0, length, np.inf)[codes])[:, None]
        projections[j, :, j] = length
        projections[j, :, j + 1 :] = by_group @ (axis * columns[:, j + 1 :])
        columns[:, j + 1 :] -= axis * projections[j, codes, j + 1 :]
    return projections[..., :size].mT, projections[..., size:], columns[:, size:]


def _spread_over_blocks(
    products: np.ndarray, blocks: np.ndarray, count: int
) -> np.ndarray | sparse.csr_array:
    """The matrix that takes a number for each class to each block's total of that number times the products."""
    if count == 1:
        return np.ascontiguousarray(products.T)
    classes, size = products.shape
    positions = np.arange(size) * count + blocks[:, None]
    parts = products.ravel(), positions.ravel(), size * np.arange(classes + 1)
    return sparse.csr_array(parts, shape=(classes, size * count)).T.tocsr()
