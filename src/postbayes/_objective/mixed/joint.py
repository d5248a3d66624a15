"""The joint density of φ, the effects and the rows, for compiled code.

Here a factor's effects are shaped (columns, levels), and their prior precision (columns, columns, levels or 1).
"""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from postbayes._data.formulas import Known
from postbayes._engines.runtime.compiling import PyTree
from postbayes._models.compiled import Blocks, CompiledModel
from postbayes._models.distributions import log_density
from postbayes._models.mixed.model import Mixed
from postbayes._models.regression.families import distribution

_FEW_COLUMNS = 8


class JointDensity(eqx.Module):
    """A `Mixed` model, with its rows shuffled.

    Attributes:
        terms: As in `Coordinates`.
        prior: That of φ.
        extras: Each factor's extra covariance, or None.
        codes: For each factor, each row's group.
        z: Each factor's columns, shaped (columns, rows).
        x: The fixed columns, shaped (columns, rows); or only their distinct rows, if there are `patterns`.
        patterns: Which of those each row has.
    """

    family: str = eqx.field(static=True)
    link: str = eqx.field(static=True)
    terms: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    prior: CompiledModel
    extras: list[PyTree]
    codes: list[PyTree]
    z: list[PyTree]
    x: PyTree
    patterns: PyTree
    offset: PyTree
    y: PyTree
    known: Known
    weights: PyTree

    @classmethod
    def of(cls, model: Mixed) -> Self:
        """The density of a model."""
        # Sums by group are faster if neighbouring rows lie in different groups.
        order = np.random.default_rng(0).permutation(len(model.x))
        weights = model.weights[order]
        # A row of weight 0 may have no finite density, so a copy of another takes its place.
        order[weights == 0] = order[weights.argmax()]

        rows, family, y, offset = model.rows, model.rows.family.name, model.rows.y, model.offset
        if rows.is_normal:  # The offset may be so large that adding the effects to it would round them.
            family, y, offset = "gaussian", rows.modelled_value - offset, np.zeros_like(offset)
        x, patterns = _distinct_rows(model.x[order])
        return cls(
            family=family,
            link=rows.link,
            terms=model.coordinates.terms,
            prior=model.coordinates.model,
            extras=[factor.extra for factor in model.factors],
            codes=[factor.codes[order].astype(np.uint32) for factor in model.factors],
            z=[np.ascontiguousarray(factor.z[order].T) for factor in model.factors],
            x=np.ascontiguousarray(x.T),
            patterns=patterns,
            offset=offset[order],
            y=y[order],
            known=rows.known.take(order),
            weights=weights,
        )

    def precisions(self, values: Blocks, *, with_extras: bool = True) -> list[tuple[Array, Array]]:
        """Each factor's prior precision and the log determinant of its covariance, at the prior's `values`."""
        inverses = []
        for terms, extra in zip(self.terms, self.extras, strict=True):
            root = block_diag(*(values[f"group{term}.root"] for term in terms))
            covariance = jnp.sum(root[:, None] * root, axis=2)[..., None]
            if with_extras and extra is not None:
                covariance += extra
            inverses.append(_invert(covariance))
        return inverses

    def log_density(self, values: Blocks, effects: list[Array]) -> Array:
        """log p(u | φ) + log p(y | u, φ), up to a constant, at the prior's `values`."""
        rows = distribution(self.family, self.link, self._predictor(values, effects), values, self.known)
        total = jnp.sum(self.weights * log_density(rows, self.y))
        for u, (precision, log_determinant) in zip(effects, self.precisions(values), strict=True):
            total -= jnp.sum(log_determinant + jnp.sum(u[:, None] * precision * u, axis=(0, 1))) / 2
        return total

    def _predictor(self, values: Blocks, effects: list[Array]) -> Array:
        """η = offset + x β + Σ z u."""
        eta = values["change"] @ self.x
        if self.patterns is not None:
            eta = take(eta, self.patterns)
        for codes, z, u in zip(self.codes, self.z, effects, strict=True):
            for column in range(len(z)):
                eta += z[column] * take(u[column], codes)
        return self.offset + eta


def take(values: Array, codes: Array) -> Array:
    """`values[..., codes]`, without the cost of checking the codes."""
    return values.at[..., codes].get(mode="promise_in_bounds")


def _distinct_rows(x: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The distinct rows of x and which of them each row is, if they are few, as with dummies. Otherwise x and None."""
    if x.shape[1] <= _FEW_COLUMNS:
        return x, None
    # Sorting one number for each row is far faster than sorting the rows, and the result is checked.
    keys = x @ np.random.default_rng(0).random(x.shape[1])
    _, first, patterns = np.unique(keys, return_index=True, return_inverse=True)
    if first.size > len(x) / 8 or not np.array_equal(x[first[patterns]], x):
        return x, None
    return x[first], patterns.astype(np.uint32)


def _invert(matrix: Array) -> tuple[Array, Array]:
    """The inverses and log determinants of positive definite matrices along the last axis, by the sweep operator."""
    log_determinant = jnp.zeros(())
    for i, is_pivot in enumerate(np.eye(len(matrix), dtype=bool)[..., None]):
        pivot, row = matrix[i, i], jnp.where(is_pivot, -1, matrix[i])
        matrix = jnp.where(is_pivot | is_pivot[:, None], 0, matrix) - row[:, None] * (row / pivot)
        log_determinant += jnp.log(pivot)
    return -matrix, log_determinant
