"""A linear change of coordinates that makes a density round: a scale each, and a few directions."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_MOST_DIRECTIONS = 128
_BLOCK = 8


class Whitening(eqx.Module):
    """Maps z to `scale * (z + U diag(stretch) Uᵀ z)`. With enough directions U it is any dense map."""

    scale: np.ndarray
    directions: np.ndarray
    stretch: np.ndarray

    def __call__(self, z: Any) -> Any:
        return self.scale * (z + self.directions @ (self.stretch * (z @ self.directions)))

    def thrifty(self) -> Callable[[Array], Array]:
        """The same map for compiled code, whose cost and whose gradient's follow the directions that are in use."""
        if self.stretch.size <= 2 * _BLOCK:
            return self
        spare = -self.stretch.size % _BLOCK
        rows = jnp.pad(self.directions.T, ((0, spare), (0, 0))).reshape(-1, _BLOCK, self.scale.size)
        stretch = jnp.pad(self.stretch, (0, spare)).reshape(-1, _BLOCK)
        used = jnp.max(jnp.arange(1, len(stretch) + 1) * stretch.any(axis=1))

        @jax.custom_vjp
        def stretched(z: Array) -> Array:
            return jax.lax.fori_loop(
                0, used, lambda at, rest: rest + (stretch[at] * (rows[at] @ z)) @ rows[at], z
            )

        # The map is symmetric, so it is its own transpose.
        stretched.defvjp(lambda z: (stretched(z), None), lambda _, slope: (stretched(slope),))
        return lambda z: self.scale * stretched(z)

    @classmethod
    def diagonal(cls, scale: np.ndarray) -> "Whitening":
        """Only a scale for each coordinate."""
        return cls._keeping(scale, np.empty(0), np.empty((scale.size, 0)))

    @classmethod
    def of_covariance(cls, covariance: np.ndarray) -> "Whitening":
        """The map that whitens a known covariance."""
        scale = np.sqrt(np.diag(covariance))
        return cls._keeping(scale, *np.linalg.eigh(covariance / np.outer(scale, scale)))

    @classmethod
    def of_draws(cls, theta: np.ndarray, slopes: np.ndarray) -> "Whitening":
        """Learn the map from draws and the gradients at them.

        The geometric mean of the draws' covariance and the inverse of the gradients' is exact for a
        Gaussian from any few points, long before a chain has crossed it (the idea behind nutpie).
        """
        theta, slopes = theta - theta.mean(axis=0), slopes - slopes.mean(axis=0)
        scale = np.sqrt((theta.std(axis=0) + 1e-150) / (slopes.std(axis=0) + 1e-150)).clip(1e-20, 1e20)
        count, size = theta.shape
        theta, slopes = theta / scale / np.sqrt(count), slopes * scale / np.sqrt(count)
        basis = np.eye(size) if size <= 2 * count else np.linalg.qr(np.vstack([theta, slopes]).T)[0]
        ridge = 1e-8 * np.eye(basis.shape[1])
        spread, pull = ((each @ basis).T @ (each @ basis) + ridge for each in (theta, slopes))
        half, inverse_half = _power(pull, 0.5), _power(pull, -0.5)
        values, vectors = np.linalg.eigh(inverse_half @ _power(half @ spread @ half, 0.5) @ inverse_half)
        # With few points for each coordinate, moderate eigenvalues are noise.
        clear = np.abs(np.log(values.clip(1e-300))) > min(np.log(3), 2 * size / count)
        if count < 2 * size:
            clear &= (values > 1e-3) & (values < 1e3)
        return cls._keeping(scale, values[clear], basis @ vectors[:, clear])

    @classmethod
    def _keeping(cls, scale: np.ndarray, variances: np.ndarray, directions: np.ndarray) -> "Whitening":
        """Keep the directions that matter most, padded to a number that depends on the size alone."""
        rank = scale.size if scale.size <= 2 * _MOST_DIRECTIONS else _MOST_DIRECTIONS // 2
        variances = variances.clip(1e-16)
        order = np.argsort(-np.abs(np.log(variances)))[:rank]
        spare = (0, rank - order.size)
        stretch = np.sqrt(variances[order]) - 1
        return cls(scale, np.pad(directions[:, order], ((0, 0), spare)), np.pad(stretch, spare))


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values.clip(1e-16 * values.max()) ** exponent @ vectors.T
