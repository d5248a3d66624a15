"""Maximise a noisy function without derivatives, by an evolution strategy."""

import math
from collections.abc import Callable

import numpy as np

_MAX_GENERATIONS = 80
_PATIENCE = 4


def maximise(
    fitness: Callable[[np.ndarray], np.ndarray], population: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The mean of a Gaussian population and a root of its covariance, once noise keeps it from shrinking further.

    Each generation is refitted to its best quarter. Their scatter is taken about the old mean, so the population
    stretches along a slope and does not collapse on it: the rank-μ update of Hansen's CMA-ES.

    Args:
        fitness: Scores a generation, and need only rank its points.
        population: The first generation, which should cover the region to be searched.
        rng: Draws the later ones.
    """
    size = population.shape[1]
    count = 32 * math.ceil(size / 3)
    weights = np.log(count // 4 + 0.5) - np.log(np.arange(1, count // 4 + 1))
    weights /= weights.sum()

    def fittest(points: np.ndarray) -> np.ndarray:
        return points[np.argsort(-np.nan_to_num(fitness(points), nan=-np.inf), kind="stable")[: len(weights)]]

    elite = fittest(population)
    mean = elite[0]
    covariance = np.diag(weights @ (elite - mean) ** 2 + 1e-4 * population.var(axis=0))
    least_log_variance, last_shrunk = np.inf, 0
    for generation in range(_MAX_GENERATIONS):
        elite = fittest(mean + rng.standard_normal((count, size)) @ _root(covariance).T)
        covariance = 0.4 * covariance + 0.6 * (elite - mean).T * weights @ (elite - mean)
        mean, log_variance = weights @ elite, np.linalg.slogdet(covariance)[1] / size
        if log_variance < least_log_variance - 0.05:
            least_log_variance, last_shrunk = log_variance, generation
        if generation >= max(last_shrunk + _PATIENCE, 8 + 2 * size):
            break
    return mean, _root(covariance)


def _root(covariance: np.ndarray) -> np.ndarray:
    return np.linalg.cholesky(covariance + np.diag(1e-10 * np.diag(covariance) + 1e-300))
