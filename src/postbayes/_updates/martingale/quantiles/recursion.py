"""The quantile rule's pass over the observed rows, and its future.

Q(u | x) = x'β(u) on a grid of levels, with a first column of ones in x. The step of row i is
a/(i + 1) × (u − H(u, vᵢ; ρᵢ)) × xᵢ, where ρᵢ² = 1 − c/iᵏ.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri, polygamma

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.progress import Tick
from postbayes._updates.martingale import gaussian
from postbayes._updates.martingale.future import Future, future_rows

SPACING = 0.005
GRID = np.arange(1, 200) * SPACING
SHOWN = np.array([0.1, 0.25, 0.5, 0.75, 0.9])
"""The levels at which a regression's coefficients are reported, and at which the fit is checked."""

_SCORES = ndtri(GRID)
_CUTS = (1, 1.5, 2.5, 5, 20, 200)
_STEPS_AT_ONCE = 512


def correlation(number: np.ndarray | float, c: np.ndarray | float, k: float) -> np.ndarray:
    """ρ at the row with this number."""
    return np.sqrt(1 - c / np.power(number, k))


def learn(
    y: np.ndarray, x: np.ndarray, start: np.ndarray, a: float, c: np.ndarray, k: float, tick: Tick
) -> tuple[np.ndarray, np.ndarray]:
    """For each value of `c`, β averaged over the orders, and the mean prequential log density.

    Args:
        y: The response, (orders, n).
        x: The design, (orders, n, columns).
        start: The intercept's quantile function before any row.
        a: The scale of the steps.
        c: The values to try.
        k: How fast ρ nears 1.
        tick: Takes the progress.
    """
    (orders, count, width), least_slope = x.shape, 1e-6 * a
    beta, score = np.zeros((len(c), orders, width, len(GRID))), np.zeros((len(c), orders))
    beta[:, :, 0] = start
    for i in range(count):
        quantiles = np.sort((x[:, i, None] @ beta)[:, :, 0])
        if width == 1:  # With predictors only Q can be put in order, not β.
            beta[:, :, 0] = quantiles
        below = np.sum(quantiles <= y[:, i, None], axis=-1, keepdims=True)
        v = below / len(GRID)
        score -= np.log(np.maximum(_slope(quantiles, v), least_slope))
        w, rho = ndtri(np.clip(v, 1e-6, 1 - 1e-6)), correlation(i + 1, c, k)[:, None, None]
        beta += (
            x[:, i, :, None] * (a / (i + 2) * (GRID - gaussian.conditional_cdf(_SCORES, w, rho)))[:, :, None]
        )
        tick((i + 1) / count)
    return (np.sort(beta) if width == 1 else beta).mean(axis=1), score.mean(axis=1) / count


def covariance_root(future: Future, a: float, c: float, k: float) -> np.ndarray:
    """R, such that R'R is the covariance of the sum of the future steps over the levels, for x = 1.

    The steps do not depend on Q, so they are independent. Those of a stretch of rows share one mean ρ².
    """
    cuts = np.unique(np.minimum([*np.round(future.count * np.array(_CUTS)), np.inf], future.end))
    covariance = np.zeros((len(GRID), len(GRID)))
    for first, last in itertools.pairwise(cuts):
        squares = polygamma(1, first + 2) - (polygamma(1, last + 2) if last < np.inf else 0)
        # 1/i is evenly spread under the weights 1/i², so this is the mean of i⁻ᵏ.
        high, low = 1 / (first + 0.5), 1 / (last + 0.5)
        rho = np.sqrt(1 - c * (high ** (k + 1) - low ** (k + 1)) / ((k + 1) * (high - low)))
        w, chances = gaussian.nodes(min(rho, 0.99999))
        steps = gaussian.conditional_cdf(_SCORES, w[:, None], rho) - GRID
        covariance += a**2 * squares * (steps.T * chances) @ steps
    variances, axes = np.linalg.eigh(covariance)
    kept = variances > 1e-10 * variances[-1]
    return (axes[:, kept] * np.sqrt(variances[kept])).T


def gaussian_future(root: np.ndarray, x: np.ndarray, rng: np.random.Generator, size: int) -> np.ndarray:
    """Draws of the change in β, (draws, columns, levels), as a Gaussian process given the future rows' shares."""
    noise = rng.standard_normal((size, x.shape[1], len(root))) @ root
    if x.shape[1] == 1:
        return noise
    grams = np.array([x.T * shares @ x for shares in rng.dirichlet(np.ones(len(x)), size)])
    return np.linalg.cholesky(grams + 1e-12 * np.eye(x.shape[1])) @ noise


def plain_future(
    future: Future, a: float, c: float, k: float, x: np.ndarray, rng: np.random.Generator, size: int
) -> np.ndarray:
    """The same, one step at a time."""
    padding = -len(future.numbers) % _STEPS_AT_ONCE
    alphas, rhos = (
        np.pad(a / (future.numbers + 1), (0, padding)),
        np.pad(correlation(future.numbers, c, k), (0, padding)),
    )
    rows, change = future_rows(rng, len(x), size, len(alphas)), np.zeros((size, x.shape[1], len(GRID)))
    for first in range(0, len(alphas), _STEPS_AT_ONCE):
        some, w = slice(first, first + _STEPS_AT_ONCE), rng.standard_normal((_STEPS_AT_ONCE, size))
        change = _steps(change, alphas[some], rhos[some], w, x[rows[:, some].T])
    return change


@compiled
def _steps(change: Array, alphas: Array, rhos: Array, w: Array, x: Array) -> Array:
    def one(change: Array, row: tuple[Array, ...]) -> tuple[Array, None]:
        alpha, rho, w, x = row
        h = jax.scipy.special.erfc((rho * w[:, None] - _SCORES) / jnp.sqrt(2 - 2 * rho**2)) / 2
        return change + alpha * x[:, :, None] * (GRID - h)[:, None], None

    return jax.lax.scan(one, change, (alphas, rhos, w, x))[0]


def _slope(quantiles: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Q′(v), interpolated between backward differences."""
    place = np.clip(v / SPACING - 2, 0, len(GRID) - 2 - 1e-9)
    left = place.astype(int)
    low, high = np.moveaxis(np.diff(np.take_along_axis(quantiles, left + np.arange(3), -1)), -1, 0)
    return (low + (place - left)[..., 0] * (high - low)) / SPACING
