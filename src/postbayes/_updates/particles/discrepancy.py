"""The kernel gradient discrepancy: how far particles are from resting under their own drift.

It is the kernel Stein discrepancy with the drift in place of the score, so it needs no density (Chazal,
Kanagawa, Shen, Korba and Oates 2025). It cannot see the weights of separated modes.
"""

import numpy as np

from postbayes._updates.particles.swarm import Swarm

_MOST_PARTICLES = 256
_MOST_SNAPSHOTS = 32


def stein_kernel(z: np.ndarray, drift: np.ndarray, width: float) -> tuple[np.ndarray, np.ndarray]:
    """For each pair, the term whose mean is the squared discrepancy, and the kernel (1 + |u|²/width²)^(−1/2)."""
    z = z - z.mean(axis=0)
    lengths, pulls = np.sum(z**2, axis=1), drift @ z.T
    squares = np.maximum(lengths[:, None] + lengths - 2 * z @ z.T, 0)
    along = np.diag(pulls)[:, None] + np.diag(pulls) - pulls - pulls.T
    base = width**2 + squares
    kernel = width / np.sqrt(base)
    return kernel * (drift @ drift.T + (along + z.shape[1]) / base - 3 * squares / base**2), kernel


@np.errstate(all="ignore")
def discrepancy(swarm: Swarm, theta: np.ndarray, drift: np.ndarray) -> tuple[float, float]:
    """The discrepancy over snapshots of a swarm, in its whitened coordinates, and what exact draws would leave."""
    size, every, found = theta.shape[-1], -(-len(theta) // _MOST_SNAPSHOTS), []
    for points, pulls in zip(theta[::every], drift[::every], strict=True):
        z, s = (each.reshape(-1, size)[:_MOST_PARTICLES] for each in (points, pulls))
        terms, kernel = stein_kernel(swarm.metric.whitened(z), swarm.metric.pulled(s), size**0.5)
        shared = _shared_curvature(swarm, points, kernel) if points.shape[1] > 1 else 0.0
        found.append([terms.mean(), np.trace(terms) / terms.size, shared / terms.size])
    value, own, shared = np.mean(found, axis=0)
    return float(np.sqrt(value)), float(np.sqrt(np.fmax(own, shared)))


def _shared_curvature(swarm: Swarm, theta: np.ndarray, kernel: np.ndarray) -> float:
    """An estimate of Σ kernel[i, j] × trace(∂²energy/∂i∂j), from nudges that are correlated as the kernel says.

    Interacting particles waver together, so their drifts are correlated even at rest. By Stein's identity that
    adds this much to the sum of the terms.
    """
    values, vectors = np.linalg.eigh(np.nan_to_num(kernel))
    nudge, length = np.zeros(theta.shape).reshape(-1, theta.shape[2]), np.median(swarm.step) / 10
    noise = swarm.rng.standard_normal((len(kernel), theta.shape[2]))
    nudge[: len(kernel)] = swarm.metric((vectors * np.sqrt(values.clip(0))) @ noise)
    nudge = nudge.reshape(theta.shape)
    behind, ahead = (swarm.evaluate(theta + sign * length * nudge)[1] for sign in (-1, 1))
    return float(np.sum(nudge * (behind - ahead)) / (2 * length))
