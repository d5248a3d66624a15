"""Find the top of a noisy function without derivatives, by evolving a Gaussian cloud of points."""

from collections.abc import Callable

import numpy as np

_MOST_GENERATIONS = 80
_PATIENCE = 4


def search(
    heights: Callable[[np.ndarray], np.ndarray], scattered: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The cloud's centre and a root of its covariance, once noise keeps it from shrinking further.

    Each generation is refitted to its best quarter. Their scatter is taken about the old centre, so the cloud
    stretches along a slope and does not collapse on it: the rank-μ update of Hansen's CMA-ES.

    Args:
        heights: Scores a generation, and need only rank its points.
        scattered: The first generation, which should cover the region to be searched.
        rng: Draws the later ones.
    """
    size = scattered.shape[1]
    count = 32 * -(-size // 3)
    weights = np.log(count // 4 + 0.5) - np.log(np.arange(1, count // 4 + 1))
    weights /= weights.sum()

    def best(points: np.ndarray) -> np.ndarray:
        return points[np.argsort(-np.nan_to_num(heights(points), nan=-np.inf), kind="stable")[: len(weights)]]

    elite = best(scattered)
    centre = elite[0]
    covariance = np.diag(weights @ (elite - centre) ** 2 + 1e-4 * scattered.var(axis=0))
    smallest, waited = np.inf, 0
    for generation in range(_MOST_GENERATIONS):
        elite = best(centre + rng.standard_normal((count, size)) @ _root(covariance).T)
        covariance = 0.4 * covariance + 0.6 * (elite - centre).T * weights @ (elite - centre)
        centre, volume = weights @ elite, np.linalg.slogdet(covariance)[1] / size
        smallest, waited = (volume, 0) if volume < smallest - 0.05 else (smallest, waited + 1)
        if waited >= _PATIENCE and generation >= 8 + 2 * size:
            break
    return centre, _root(covariance)


def _root(covariance: np.ndarray) -> np.ndarray:
    return np.linalg.cholesky(covariance + np.diag(1e-10 * np.diag(covariance) + 1e-300))
