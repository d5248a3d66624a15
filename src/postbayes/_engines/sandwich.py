"""The sandwich estimate of how the minimiser of a sum of losses varies over data sets (Huber 1967, White 1982)."""

import numpy as np


def influences(scores: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """How far leaving out each independent unit moves the minimiser, to first order: H⁻¹ s.

    `Units.score_covariance` of these is the minimiser's sampling covariance, V = H⁻¹ (Σ s sᵀ) H⁻¹.

    Args:
        scores: The gradient s of each unit's loss at the minimiser, shaped (..., units, parameters).
        hessian: The Hessian H of the total loss there, shaped (..., parameters, parameters).

    Returns:
        An array shaped as `scores`.
    """
    return np.linalg.solve(hessian, scores.mT).mT
