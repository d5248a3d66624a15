"""The Gaussian-copula recursion of Fong, Holmes and Walker (2023), on standardised columns.

A predictive with the cdf P and the density p takes in row i by

    P(y) ← (1 − αᵢ) P(y) + αᵢ H(z, wᵢ),    p(y) ← p(y) [1 − αᵢ + αᵢ c(z, wᵢ)],    αᵢ = (2 − 1/i) / (i + 1).

Here z = Φ⁻¹(P(y)) and wᵢ = Φ⁻¹(P(yᵢ)) are Normal scores, c is the copula's density and H its conditional cdf, both
with the correlation ρ. A future row's score w is standard Normal, so its value is never needed. Arrays of points
have an axis for the orders of the rows or for the draws, and then one for the points.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special
from scipy.special import ndtr, ndtri, polygamma

from postbayes._engines.runtime.compiling import PyTree, compiled
from postbayes._engines.runtime.progress import Tick
from postbayes._updates.martingale.rows import Future

_MAX_SCORE = 30.0
"""Beyond this many sds, the Normal's tail area is too small for double precision to update."""

_TINY = 1e-300
_MAX_NODE = 6.0
_MIN_PROBABILITY = 1e-12
_MAX_WEIGHT = 0.95
_MAX_FINENESS = 6
_FINE_ROWS = 1800
_WORK_PER_CALL = 2**23
_BLOCKS = 16
_GRID_PER_NODE = 8
_INVERSION_TOLERANCE = 1e-4
_MAX_INVERSION_STEPS = 60

# The Gaussian copula.


def conditional_cdf(z: np.ndarray, w: np.ndarray, rho: float | np.ndarray) -> np.ndarray:
    """H(z, w): the cdf at z of one Normal given that another, correlated with it by rho, is w."""
    return ndtr((z - rho * w) / np.sqrt(1 - rho**2))


def _log_copula(z: np.ndarray, w: np.ndarray, rho: float | np.ndarray) -> np.ndarray:
    """log c(z, w), the log of that conditional density over the standard Normal one."""
    return (z**2 - (z - rho * w) ** 2 / (1 - rho**2) - np.log(1 - rho**2)) / 2


def normal_nodes(rho: float) -> tuple[np.ndarray, np.ndarray]:
    """Points and probabilities that stand for a standard Normal w, close enough to average the copula exactly."""
    spacing = min(np.sqrt(1 - rho**2), 0.5)
    w = np.linspace(-_MAX_NODE, _MAX_NODE, 1 + 2 * math.ceil(_MAX_NODE / spacing))
    mass = np.exp(-(w**2) / 2)
    return w, mass / mass.sum()


def log_kernel(x: np.ndarray, others: np.ndarray, rho_x: np.ndarray) -> np.ndarray:
    """log K = Σ log c over the predictors, between each of `x` (a, p) and each of `others` (b, p) or (a, b, p)."""
    precision = rho_x / (1 - rho_x**2)
    x_term, others_term = (points**2 @ (rho_x * precision) / 2 for points in (x, others))
    scaled = x * precision
    cross = scaled @ others.T if others.ndim == 2 else (others @ scaled[:, :, None])[..., 0]
    return cross - x_term[:, None] - others_term - np.log(1 - rho_x**2).sum() / 2


def step_size(i: np.ndarray | int) -> np.ndarray:
    """αᵢ, the weight of row i, counting from 1."""
    return np.asarray((2 - 1 / i) / (i + 1))


def local_weight(alpha: np.ndarray, log_k: np.ndarray) -> np.ndarray:
    """A row's weight at other predictors than its own, α K / (1 − α + α K)."""
    return special.expit(special.logit(alpha) + log_k)


def row_weight(i: int, row_x: np.ndarray, x: np.ndarray, rho_x: np.ndarray) -> np.ndarray:
    """The weight at `x` of row i, whose predictors in each order are `row_x`."""
    return local_weight(step_size(i), log_kernel(row_x, x, rho_x)) if len(rho_x) else step_size(i)


# One step. With `xp` and `sp`, the same code runs on NumPy and SciPy, or on their counterparts in JAX.


class Conditional(NamedTuple):
    """One column's predictive given the earlier columns, at some points.

    Attributes:
        cdf: P.
        survival: 1 − P, kept apart so that both tails stay precise.
        ratio: Its density over the one that it started with.
    """

    cdf: np.ndarray
    survival: np.ndarray
    ratio: np.ndarray

    @classmethod
    def normal(cls, y: np.ndarray) -> Self:
        """The predictive before any row, a standard Normal."""
        y = np.clip(y, -_MAX_SCORE, _MAX_SCORE)
        return cls(ndtr(y), ndtr(-y), np.ones(y.shape))

    def score(self, xp: ModuleType = np, sp: ModuleType = special) -> np.ndarray:
        """The Normal score, Φ⁻¹(P)."""
        z = sp.ndtri(xp.maximum(xp.minimum(self.cdf, self.survival), _TINY))
        return xp.where(self.cdf < self.survival, z, -z)

    def select(self, points: int | slice) -> "Conditional":
        """The predictive at some of the points."""
        return Conditional(*(values[:, points] for values in self))


def _update(
    state: Sequence[Conditional],
    w: np.ndarray,
    weight: np.ndarray,
    rho: np.ndarray,
    xp: ModuleType = np,
    sp: ModuleType = special,
) -> tuple[list[Conditional], np.ndarray]:
    """Take in one row, whose columns have the Normal scores `w`.

    Each column passes the weight α c / (1 − α + α c) to the next, and the last one's is returned too.
    """
    rest, updated = 1 - weight, []
    for k, column in enumerate(state):
        sd, z = xp.sqrt(1 - rho[k] ** 2), column.score(xp, sp)
        residual = (z - rho[k] * w[k]) / sd
        tail = sp.erfc(xp.abs(residual) * 0.5**0.5) / 2  # The lesser of H and 1 − H.
        weighted_copula = weight * xp.exp((z - residual) * (z + residual) / 2) / sd
        cdf = rest * column.cdf + weight * xp.where(residual < 0, tail, 1 - tail)
        survival = rest * column.survival + weight * xp.where(residual < 0, 1 - tail, tail)
        factor = rest + weighted_copula + _TINY
        updated.append(Conditional(cdf, survival, column.ratio * factor))
        rest, weight = rest / factor, weighted_copula / factor
    return updated, weight


def update_probability(
    q: np.ndarray, r: np.ndarray, y: np.ndarray, weight: np.ndarray | Array, xp: ModuleType = np
) -> np.ndarray:
    """Move the probabilities `q` of a binary response towards the label `y` of a row whose probability was `r`.

    The target is P(1 | y) when the two labels agree as often as they can, with P(1, 1) = min(q, r).
    """
    both = xp.minimum(q, r)
    target = both * (y / r) + (q - both) * ((1 - y) / (1 - r))
    return xp.clip(q + weight * (target - q), _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)


# Passes over the observed rows. y is (orders, n, columns) and x is (orders, n, predictors), with a rho for each.


def learn_density(
    y: np.ndarray, x: np.ndarray, rho: np.ndarray, rho_x: np.ndarray, tick: Tick | None = None
) -> tuple[np.ndarray, float]:
    """Each row's Normal scores under the rows before it, and the mean prequential log density."""
    state, count = [Conditional.normal(column) for column in np.moveaxis(y, -1, 0)], y.shape[1]
    scores, ratios = np.empty(y.shape), np.empty(y.shape)
    for i in range(count):
        for k, column in enumerate(state):
            scores[:, i, k], ratios[:, i, k] = column.select(0).score(), column.ratio[:, 0]
        at_later_rows = [column.select(slice(1, None)) for column in state]
        weight = row_weight(i + 1, x[:, i], x[:, i + 1 :], rho_x)
        state, _ = _update(at_later_rows, scores[:, i].T[..., None], weight, rho)
        if tick:
            tick(1 - (1 - (i + 1) / count) ** 2)
    return scores, float(log_density(y, ratios).sum(axis=-1).mean())


def learn_classifier(
    y: np.ndarray, x: np.ndarray, rho: np.ndarray, rho_x: np.ndarray, tick: Tick | None = None
) -> tuple[np.ndarray, float]:
    """Each row's probability under the rows before it, and the mean prequential log score."""
    q, probabilities = np.full(y.shape[:2], 0.5), np.empty(y.shape)
    for i in range(y.shape[1]):
        probabilities[:, i] = q[:, :1]
        weight = rho * row_weight(i + 1, x[:, i], x[:, i + 1 :], rho_x)
        q = update_probability(q[:, 1:], q[:, :1], y[:, i], weight)
    return probabilities, float(np.log(np.where(y > 0, probabilities, 1 - probabilities)).mean())


def evaluate(
    y: np.ndarray, x: np.ndarray, scores: np.ndarray, fitted_x: np.ndarray, rho: np.ndarray, rho_x: np.ndarray
) -> list[Conditional]:
    """The predictive after all the rows, averaged over the orders, at the points y (m, d) given x (m, p)."""
    state = [Conditional.normal(np.tile(column, (len(scores), 1))) for column in y.T]
    for i in range(scores.shape[1]):
        state, _ = _update(state, scores[:, i].T[..., None], row_weight(i + 1, fitted_x[:, i], x, rho_x), rho)
    # In a mixture of the orders, each counts by the density that it gives to the earlier columns.
    log_shares, mixture = np.zeros((len(scores), len(y))), []
    for column in state:
        shares = special.softmax(log_shares, axis=0)
        mixture.append(Conditional(*((shares * values).sum(axis=0) for values in column)))
        log_shares += np.log(column.ratio + _TINY)
    return mixture


def log_density(y: np.ndarray, ratio: np.ndarray) -> np.ndarray:
    """A column's log density on the standardised scale, from its ratio to the standard Normal's."""
    return np.log(ratio + _TINY) - (y**2 + np.log(2 * np.pi)) / 2


def invert(z: np.ndarray, scores: np.ndarray, rho: np.ndarray, tick: Tick) -> np.ndarray:
    """Run the fit backwards, to the points that have the Normal scores `z` (m, d), each under one of the orders."""
    z, count, sd = z.copy(), scores.shape[1], np.sqrt(1 - rho**2)
    order = np.arange(len(z)) * len(scores) // len(z)
    for i in reversed(range(count)):
        w, weight = scores[order, i], np.full(len(z), step_size(i + 1))
        rest = 1 - weight
        for k in range(len(rho)):
            z[:, k] = _mixture_quantile(z[:, k], rest, weight, rho[k] * w[:, k], sd[k])
            residual = (z[:, k] - rho[k] * w[:, k]) / sd[k]
            weighted_copula = weight * np.exp((z[:, k] ** 2 - residual**2) / 2) / sd[k]
            factor = rest + weighted_copula + _TINY
            rest, weight = rest / factor, weighted_copula / factor
        tick(1 - i / count)
    return z


def _mixture_quantile(
    score: np.ndarray, rest: np.ndarray, weight: np.ndarray, mean: np.ndarray, sd: float
) -> np.ndarray:
    """The quantile at the level Φ(score) of rest × N(0, 1) + weight × N(mean, sd²), by Newton's method."""
    sign = np.where(score > 0, -1, 1)  # The lower tail is the precise one.
    target, mean = sign * score, sign * mean
    low, high = np.minimum(target, mean + sd * target), np.maximum(target, mean + sd * target)
    solution, active = target.copy(), np.arange(len(score))
    for iteration in range(_MAX_INVERSION_STEPS):
        z, first, second = solution[active], rest[active], weight[active]
        residual = (z - mean[active]) / sd
        reached = ndtri(np.clip(first * ndtr(z) + second * ndtr(residual), _TINY, 1 - 1e-16))
        error = reached - target[active]
        derivative = (
            first * np.exp((reached**2 - z**2) / 2) + second * np.exp((reached**2 - residual**2) / 2) / sd
        )
        low[active] = np.where(error < 0, z, low[active])
        high[active] = np.where(error > 0, z, high[active])
        newton = z - error / np.maximum(derivative, _TINY)
        is_solved = np.abs(error) < _INVERSION_TOLERANCE
        # Newton's method can circle on a staircase, so now and then the bracket is halved regardless.
        is_safe = (low[active] <= newton) & (newton <= high[active]) & (is_solved | (iteration % 5 != 4))
        fallback = np.where(is_solved, z, (low[active] + high[active]) / 2)
        solution[active] = np.where(is_safe, newton, fallback)
        active = active[~is_solved]
        if not active.size:
            break
    return sign * solution


# The weights of the future rows.


def future_weights(future: Future, fineness: int = 1) -> np.ndarray:
    """The weight of each future step: the true αᵢ in a forward simulation, or else a few equal ones.

    The draws feel the weights mainly through the sums of their squares and cubes, which set their variance and
    skewness. About 4n equal steps have the sums of infinitely many shrinking ones.
    """
    if future.forward:
        return step_size(future.row_numbers)
    first, last = _squares_after(future.count), _squares_after(future.end)
    count = int(np.clip(round(16 * fineness * (first - last) / (first + last) ** 2), 1, future.horizon))
    return np.full(count, np.sqrt((first - last) / count))


def equal_local_weight(future: Future, fineness: int, log_k: np.ndarray) -> np.ndarray:
    """The `local_weight` of an equal step. It keeps the sum of squares even where a weight is far from linear in K."""
    kernel = np.exp(np.minimum(log_k, 100))
    first, last = (1 + _squares_after(i) / 2 * (kernel - 1) for i in (future.count, future.end))
    return np.minimum(future_weights(future, fineness)[0] * kernel / np.sqrt(first * last), _MAX_WEIGHT)


def required_fineness(x: np.ndarray, rho_x: np.ndarray) -> int:
    """How many times more equal steps to take for these predictors.

    Where rows lie apart, the response at one of them is decided by the future rows that copy it. 4n steps miss a
    row one time in five, which would leave out a fifth of the variance there.
    """
    is_isolated = _log_copula(x, x, rho_x).sum(axis=1) > np.log(2 * len(x))
    return int(np.clip(_FINE_ROWS // len(x), 1, _MAX_FINENESS)) if is_isolated.mean() > 0.05 else 1


def _squares_after(i: float) -> float:
    """Σ αⱼ² over j > i."""
    return float(polygamma(1, i + 1) + 9 * polygamma(1, i + 2) - 6 / (i + 1)) if i < np.inf else 0


# The future, one step at a time. The weights broadcast to (draws, steps), and w is (draws, steps, columns).


def simulate_forward(
    start: Sequence[Conditional], weights: np.ndarray, w: np.ndarray, rho: np.ndarray
) -> list[Conditional]:
    """Each draw's last predictive at the points of `start`, with `ratio` the factor by which the density grew."""
    draws, steps, _ = w.shape
    state = _repeat_for_draws(start, draws)
    per_call = math.ceil(steps / math.ceil(w.size * len(start[0].cdf) / _WORK_PER_CALL))
    padding = ((0, 0), (0, -steps % per_call))  # A step of weight 0 changes nothing.
    weights, w = np.pad(np.broadcast_to(weights, (draws, steps)), padding), np.pad(w, (*padding, (0, 0)))
    for first in range(0, steps, per_call):
        part = slice(first, first + per_call)
        state, _ = _scan_updates(state, weights[:, part], w[:, part], rho)
    return state


def weights_on_next_column(
    start: Sequence[Conditional], weights: np.ndarray, w: np.ndarray, rho: np.ndarray
) -> np.ndarray:
    """The weight of each step, (draws, steps), on a column that follows these ones of a single point."""
    state = _repeat_for_draws(start, len(w))
    _, passed_on = _scan_updates(state, np.broadcast_to(weights, w.shape[:2]), w, rho)
    return passed_on.T


def _repeat_for_draws(start: Sequence[Conditional], draws: int) -> list[Conditional]:
    ones = np.ones((draws, len(start[0].cdf)))
    return [Conditional(ones * column.cdf, ones * column.survival, ones) for column in start]


@compiled
def _scan_updates(state: list[Conditional], weights: np.ndarray, w: np.ndarray, rho: np.ndarray) -> PyTree:
    def step(state: list[Conditional], inputs: tuple[np.ndarray, np.ndarray]) -> PyTree:
        weight, scores = inputs
        state, passed_on = _update(state, scores.T[..., None], weight[:, None], rho, jnp, jax.scipy.special)
        return state, passed_on[:, 0] if len(state) < len(rho) else None

    return jax.lax.scan(step, state, (weights.T, w.swapaxes(0, 1)))


# The future of one column, many steps at a time.


@dataclass(frozen=True)
class BlockSteps:
    """Tables of a step's effect, (nodes, grid), by which a block of steps is one matrix product.

    A step reads the points only through their cdf u, and the new row only through its score w. With w on a few
    nodes, a block of steps is the weight that falls on each node. Reading its effect off a grid of u, linearly, keeps
    every draw a distribution, and their mean the predictive.

    Attributes:
        probabilities: The nodes' probabilities.
        grid: Values of u from 0 to 1.
        cdf_changes: H − u.
        density_changes: c − 1.
    """

    probabilities: np.ndarray
    grid: np.ndarray
    cdf_changes: np.ndarray
    density_changes: np.ndarray

    @classmethod
    def for_bandwidth(cls, rho: float) -> Self:
        w, probabilities = normal_nodes(rho)
        z = np.linspace(-_MAX_NODE, _MAX_NODE, min(_GRID_PER_NODE * len(w), 1024))
        copulas = np.exp(_log_copula(z, w[:, None], rho))
        ends = ((0, 0), (1, 1))
        cdf_changes = np.pad(conditional_cdf(z, w[:, None], rho) - ndtr(z), ends)
        density_changes = np.pad(copulas / (probabilities @ copulas) - 1, ends, "edge")
        return cls(probabilities, np.r_[0, ndtr(z), 1], cdf_changes, density_changes)

    def draw_equal_blocks(
        self, rng: np.random.Generator, draws: int, weights: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Each block's weight on each node, (draws, nodes), when all the steps weigh the same."""
        for block in np.array_split(weights, min(_BLOCKS, len(weights))):
            yield block[0] * rng.multinomial(len(block), self.probabilities, draws)

    def group_into_blocks(self, weights: np.ndarray, w: np.ndarray) -> Iterator[np.ndarray]:
        """Each block's weight on each node, from weights and scores (draws, steps). No block weighs over 1 in all."""
        draws, steps = weights.shape
        halves, is_heavy = np.floor(2 * weights.cumsum(axis=1)), weights > 0.5
        opens_block = np.zeros(weights.shape, dtype=bool)
        opens_block[:, 1:] = (halves[:, 1:] > halves[:, :-1]) | is_heavy[:, :-1]
        opens_block[:, :: math.ceil(steps / (_BLOCKS // 2))] = True
        block = opens_block.cumsum(axis=1) - 1
        node = np.searchsorted(self.probabilities.cumsum()[:-1], ndtr(w))
        shape = (block.max() + 1, draws, len(self.probabilities))
        cells = np.ravel_multi_index((block, np.arange(draws)[:, None], node), shape)
        yield from np.bincount(cells.ravel(), weights.ravel(), np.prod(shape)).reshape(shape)

    def advance(self, cdf: np.ndarray, blocks: Iterator[np.ndarray], *, density: bool) -> np.ndarray:
        """Each draw's cdf at points that start with this one, or else the factor by which their density grows."""
        cdf, ratio, positions = cdf[None], np.ones(()), np.arange(len(self.grid), dtype=float)
        for masses in blocks:
            fraction = np.minimum(np.interp(cdf, self.grid, positions), positions[-1] - 1e-9)
            left = fraction.astype(np.intp)
            fraction -= left
            left = left + len(positions) * np.arange(len(masses))[:, None]
            if density:
                ratio = ratio * _interpolate(1 + masses @ self.density_changes, left, fraction)
            cdf = _interpolate(self.grid + masses @ self.cdf_changes, left, fraction)
        return np.maximum(ratio, 0) if density else np.clip(cdf, 0, 1)


def _interpolate(tables: np.ndarray, left: np.ndarray, fraction: np.ndarray) -> np.ndarray:
    """Values a fraction of the way from the flat positions `left` to the next."""
    flat = tables.ravel()
    low = flat.take(left)
    return low + fraction * (flat[1:].take(left) - low)
