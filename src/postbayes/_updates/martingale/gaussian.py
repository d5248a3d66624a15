"""The Gaussian copula, which both the copula and the quantile rules step by."""

import numpy as np
from scipy.special import ndtr

REACH = 6.0


def nodes(rho: float) -> tuple[np.ndarray, np.ndarray]:
    """Points and probabilities that stand for a standard Normal w, close enough to average the copula exactly."""
    w = np.linspace(-REACH, REACH, 1 + 2 * int(np.ceil(REACH / min(np.sqrt(1 - rho**2), 0.5))))
    mass = np.exp(-(w**2) / 2)
    return w, mass / mass.sum()


def conditional_cdf(z: np.ndarray, w: np.ndarray, rho: float | np.ndarray) -> np.ndarray:
    """H(Φ(z), Φ(w)): the cdf at z of one Normal given that another, correlated with it by rho, is w."""
    return ndtr((z - rho * w) / np.sqrt(1 - rho**2))


def log_copula(z: np.ndarray, w: np.ndarray, rho: float | np.ndarray) -> np.ndarray:
    """log c(Φ(z), Φ(w))."""
    return (z**2 - (z - rho * w) ** 2 / (1 - rho**2) - np.log(1 - rho**2)) / 2
