"""Group effects, in coordinates where their posterior is nearly a standard Normal.

Sampled as themselves, effects form a funnel with their sd when the data are weak; sampled in units of the
sd, they do when the data are strong. So each level's effects are measured from their conditional mean, in
their conditional sds, under a fixed quadratic sketch of the rows (after Tan 2021). This is only a change
of variables: a poor sketch costs speed, never correctness.
"""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._models.compiled import Blocks, State
from postbayes._models.regression.scalars import Scalar


class Group(eqx.Module):
    """One group term: Normal effects by level, with an sd for each column and perhaps correlations.

    Arrays by level have that axis last.

    Attributes:
        codes: Each row's level.
        z: Each column's value in each row.
        sds: One for each column.
        concentration: That of the LKJ prior, or None for independent columns.
        information: Z'WZ: how firmly each level's rows hold its effects.
        pull: Z'Wr: where they pull them, at the sketch's coefficients.
        overlap: Z'WX: how that pull weakens as the coefficients move.
    """

    codes: Array
    z: Array
    sds: tuple[Scalar, ...]
    concentration: float | None
    information: Array
    pull: Array
    overlap: Array

    def __call__(self, key: str, blocks: Blocks, state: State, moved: Array, noise: Array | float) -> Array:
        """Add this term's parts to the state, and return its share of the linear predictor.

        `moved` is how far the coefficients are from the sketch's, and `noise` the ratio of sigma to its.
        """
        free, size = blocks[f"{key}.sd"], len(self.sds)
        sd, change = map(jnp.stack, zip(*(each(free[i]) for i, each in enumerate(self.sds)), strict=True))
        state.log_priors[f"{key}.sd"] = sum(each.prior.log_prob(sd[i]) for i, each in enumerate(self.sds))
        state.log_jacobians[f"{key}.sd"] = change.sum()
        state.values[f"{key}.sd"] = sd
        factor = np.eye(size)
        if self.concentration is not None:
            factor, *densities = _correlation_factor(blocks[f"{key}.cor"], size, self.concentration)
            state.log_priors[f"{key}.cor"], state.log_jacobians[f"{key}.cor"] = densities
            state.values[f"{key}.cor"] = factor @ factor.T

        # The effects are root @ white, with white a standard Normal under the prior.
        root = sd[:, None] * factor
        scaled = root / noise
        precision = np.eye(size)[..., None] + _times(
            scaled.T, _times(scaled.T, self.information).swapaxes(0, 1)
        )
        pull = _times(scaled.T, self.pull - jnp.sum(moved[:, None, None] * self.overlap, axis=0)) / noise
        white, log_jacobian = _conditional(precision, pull, blocks[f"{key}.effects"].T)
        state.log_priors[f"{key}.effects"] = -jnp.sum(white**2) / 2
        state.log_jacobians[f"{key}.effects"] = log_jacobian
        effects = _times(root, white)
        state.values[f"{key}.effects"] = effects.T
        return sum((self.z[column] * effects[column][self.codes] for column in range(size)), jnp.zeros(()))


def _times(matrix: Array, by_level: Array) -> Array:
    """A small matrix times an array's first axis, written out so that it fuses with its neighbours."""
    columns = (
        matrix[:, i].reshape(-1, *[1] * (by_level.ndim - 1)) * by_level[i] for i in range(len(by_level))
    )
    return sum(columns, jnp.zeros(()))


def _conditional(precision: Any, pull: Array, free: Array) -> tuple[Array, Array]:
    """P⁻¹ pull + L⁻ᵀ free for each level, where P = L Lᵀ, and the log Jacobian of that map."""
    columns, forward = [], []
    for i in range(len(free)):
        column = precision[:, i] / jnp.sqrt(precision[i, i])
        forward.append(pull[i] / column[i])
        precision, pull = precision - column[:, None] * column, pull - column * forward[i]
        columns.append(column)
    solved: dict[int, Array] = {}
    for i in reversed(range(len(free))):
        solved[i] = (
            forward[i] + free[i] - sum(columns[i][j] * each for j, each in solved.items())
        ) / columns[i][i]
    diagonal = jnp.stack([column[i] for i, column in enumerate(columns)])
    return jnp.stack([solved[i] for i in range(len(free))]), -jnp.log(diagonal).sum()


def _correlation_factor(free: Array, size: int, concentration: float) -> tuple[Array, Array, Array]:
    """A correlation matrix's Cholesky factor from its partial correlations, which LKJ makes independent Betas."""
    rows, log_prior, log_jacobian, position = [], jnp.zeros(()), jnp.zeros(()), 0
    for row in range(size):
        entries, left = [], jnp.ones(())
        for column in range(row):
            log_rest = 2 * (math.log(2) - jnp.logaddexp(free[position], -free[position]))
            log_prior += (concentration - 1) * log_rest
            log_jacobian += (size - column) / 2 * log_rest
            entries.append(left * jnp.tanh(free[position]))
            left, position = left * jnp.exp(log_rest / 2), position + 1
        rows.append(jnp.stack([*entries, left, *[jnp.zeros(())] * (size - row - 1)]))
    return jnp.stack(rows), log_prior, log_jacobian
