"""A linear change of coordinates that makes a density round: a scale for each, and a few stretched directions."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_MAX_DENSE_SIZE = 256
_LOW_RANK = 64
_BLOCK = 8


class Whitening(eqx.Module):
    """Maps z to `scale * (z + U diag(stretch) Uᵀ z)`. With enough orthonormal directions U it is any dense map."""

    scale: np.ndarray
    directions: np.ndarray
    stretch: np.ndarray

    def __call__(self, z: Array) -> Array:
        return (z + self.directions @ (self.stretch * (z @ self.directions))) * self.scale

    def gradient_in_theta(self, gradients: Array) -> Array:
        """Turn rows of gradients in z into gradients in the original coordinates."""
        inverse_stretch = 1 / (1 + self.stretch) - 1
        return (gradients + (gradients @ self.directions * inverse_stretch) @ self.directions.T) / self.scale

    def skipping_padding(self) -> Callable[[Array], Array]:
        """The same map for compiled code, which skips the directions that are only padding, also in its gradient."""
        if self.stretch.size <= 2 * _BLOCK:
            return self
        padding = -self.stretch.size % _BLOCK
        blocks = jnp.pad(self.directions.T, ((0, padding), (0, 0))).reshape(-1, _BLOCK, self.scale.size)
        stretch = jnp.pad(self.stretch, (0, padding)).reshape(-1, _BLOCK)
        blocks_used = jnp.max(jnp.arange(1, len(stretch) + 1) * stretch.any(axis=1))

        @jax.custom_vjp
        def apply_stretch(z: Array) -> Array:
            return jax.lax.fori_loop(
                0, blocks_used, lambda i, total: total + (stretch[i] * (blocks[i] @ z)) @ blocks[i], z
            )

        # The map is symmetric, so it is its own transpose.
        apply_stretch.defvjp(lambda z: (apply_stretch(z), None), lambda _, dz: (apply_stretch(dz),))
        return lambda z: self.scale * apply_stretch(z)

    @classmethod
    def diagonal(cls, scale: np.ndarray) -> "Whitening":
        """The map with only a scale for each coordinate."""
        return cls._of_eigenpairs(scale, np.empty(0), np.empty((scale.size, 0)))

    @classmethod
    def of_covariance(cls, covariance: np.ndarray) -> "Whitening":
        """The map that whitens a known covariance."""
        scale = np.sqrt(np.diag(covariance))
        return cls._of_eigenpairs(scale, *np.linalg.eigh(covariance / np.outer(scale, scale)))

    @classmethod
    def of_draws(cls, theta: np.ndarray, gradients: np.ndarray) -> "Whitening":
        """Learn the map from draws and the gradients at them, both shaped (draws, coordinates).

        With C the draws' covariance and G the gradients', the geometric mean of C and G⁻¹ is
        G^-½ (G^½ C G^½)^½ G^-½. It is exact for a Gaussian from any few points, long before a chain has crossed
        it (the idea behind nutpie).
        """
        count, size = theta.shape
        theta, gradients = theta - theta.mean(axis=0), gradients - gradients.mean(axis=0)
        scale = np.sqrt((theta.std(axis=0) + 1e-150) / (gradients.std(axis=0) + 1e-150)).clip(1e-20, 1e20)
        theta, gradients = theta / scale / np.sqrt(count), gradients * scale / np.sqrt(count)
        basis = np.eye(size) if size <= 2 * count else np.linalg.qr(np.vstack([theta, gradients]).T)[0]
        ridge = 1e-8 * np.eye(basis.shape[1])
        c, g = ((rows @ basis).T @ (rows @ basis) + ridge for rows in (theta, gradients))
        root, inverse_root = _matrix_power(g, 0.5), _matrix_power(g, -0.5)
        values, vectors = np.linalg.eigh(inverse_root @ _matrix_power(root @ c @ root, 0.5) @ inverse_root)
        # With few points for each coordinate, moderate eigenvalues are noise.
        is_clear = np.abs(np.log(values.clip(1e-300))) > min(np.log(3), 2 * size / count)
        if count < 2 * size:
            is_clear &= (values > 1e-3) & (values < 1e3)
        return cls._of_eigenpairs(scale, values[is_clear], basis @ vectors[:, is_clear])

    @classmethod
    def _of_eigenpairs(cls, scale: np.ndarray, variances: np.ndarray, directions: np.ndarray) -> "Whitening":
        """Keep the directions that matter most, padded to a number that depends on the size alone."""
        rank = scale.size if scale.size <= _MAX_DENSE_SIZE else _LOW_RANK
        variances = variances.clip(1e-16)
        kept = np.argsort(-np.abs(np.log(variances)))[:rank]
        padding = (0, rank - kept.size)
        stretch = np.sqrt(variances[kept]) - 1
        return cls(scale, np.pad(directions[:, kept], ((0, 0), padding)), np.pad(stretch, padding))


def _matrix_power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values.clip(1e-16 * values.max()) ** exponent @ vectors.T
