"""Independence Metropolis–Hastings from a proposal fitted at the mode.

Proposals do not depend on the chain, so all of them are scored at once by matrix products, with no
gradient. The Metropolis step makes the draws exact, and what it costs shows in their effective size.

Each proposal is a pair of mirror images about the centre. The posterior's skew cancels from a pair's weight,
so pairs are accepted more often than points; and a chain that stays on a pair crosses it, and does not repeat.
"""

import math
from dataclasses import replace

import numpy as np

from postbayes._engines.modes import Mode
from postbayes._engines.proposals import Student, efficiency, normalised
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.target import CHAINS, Sample, Target, log_densities

_BURN_IN = 16
_CHEAP = 5000
"""Up to this many terms, more proposals cost little beside the rest of a fit."""


def sample(
    target: Target, mode: Mode, draws: int, rng: np.random.Generator, progress: Progress, *, insist: bool
) -> Sample | None:
    """Take `draws` draws a chain. Unless told to insist, give up (None) when the proposal fits badly."""
    progress.stage("Fitting a proposal")
    proposal, share = _fit_proposal(target, mode, rng)
    if share < 0.15 and not insist:
        return None

    # Where points are cheap, take enough steps between draws that few stay on the same pair.
    stays = float(np.clip(0.45 * math.sqrt(1 - share) + 0.3 * (1 - share) ** 2, 0.05, 0.9))
    thin = math.ceil(math.log(0.4) / math.log(stays))
    each = 1 if target.cost <= _CHEAP or thin > 1 else 2
    steps = _BURN_IN + -(-draws // each) * thin
    points, log_proposal = proposal.draw(rng, CHAINS * steps)
    points = np.stack([points, 2 * proposal.centre - points], axis=1).reshape(-1, points.shape[1])
    heights = log_densities(target, points, progress.stage("Sampling")).reshape(CHAINS, steps, 2)
    log_weights = np.logaddexp(heights[..., 0], heights[..., 1]) - log_proposal.reshape(CHAINS, steps)

    pairs = np.array([_walk(chain, rng) for chain in log_weights]) + steps * np.arange(CHAINS)[:, None]
    kept = np.repeat(pairs[:, _BURN_IN + thin - 1 :: thin], each, axis=1)[:, :draws]
    sides = _sides(kept.ravel(), heights.reshape(-1, 2), rng).reshape(kept.shape)
    statistics = {"acceptance": float(np.mean(np.diff(pairs) != 0)), "proposals": len(points)}
    return Sample(points[2 * kept + sides], "independence", statistics)


def _walk(log_weights: np.ndarray, rng: np.random.Generator) -> list[int]:
    """The pair that the chain holds after each Metropolis step."""
    bids = (log_weights + rng.standard_exponential(log_weights.size)).tolist()
    states, state, held = [], 0, -math.inf
    for index, (bid, log_weight) in enumerate(zip(bids, log_weights.tolist(), strict=True)):
        if bid > held:
            state, held = index, log_weight
        states.append(state)
    return states


def _sides(pairs: np.ndarray, heights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Which point of its pair each draw is: by their densities in a new pair, and then by Metropolis flips."""
    with np.errstate(invalid="ignore"):
        odds = np.nan_to_num(heights[pairs, 1] - heights[pairs, 0])
    sides = (odds > rng.logistic(size=odds.size)).tolist()
    slack, lean = rng.standard_exponential(odds.size).tolist(), odds.tolist()
    for at in (1 + np.flatnonzero(np.diff(pairs) == 0)).tolist():
        was = sides[at - 1]
        sides[at] = was != ((-lean[at] if was else lean[at]) + slack[at] > 0)
    return np.array(sides, dtype=int)


def _fit_proposal(target: Target, mode: Mode, rng: np.random.Generator) -> tuple[Student, float]:
    """Refine Laplace's approximation by importance sampling. Also gives its efficiency."""
    proposal = Student(mode.theta, mode.root, df=max(5.0, 2.0 * mode.theta.size))
    count = 2048 if target.cost <= _CHEAP else 256
    share = 0.0
    for _ in range(4):
        points, log_proposal = proposal.draw(rng, count)
        log_weights = log_densities(target, points) - log_proposal
        before = efficiency(log_weights)
        if before * count < 8:
            return proposal, before
        proposal, share = _refitted(proposal, points, log_weights, log_proposal)
        if before > 0.3:
            return proposal, share
        share, count = min(share, before), max(count, 1024)
    return proposal, share


def _refitted(
    proposal: Student, points: np.ndarray, log_weights: np.ndarray, log_proposal: np.ndarray
) -> tuple[Student, float]:
    """Match the weighted moments as far as they stand out from their noise, then choose the tails."""
    weights, size = normalised(log_weights), proposal.centre.size
    noise = np.sum(weights**2)
    white = proposal.whiten(points)
    mean = weights @ white
    covariance = (white - mean).T * weights @ (white - mean)
    variance = np.trace(covariance) / size
    excess = covariance / variance - np.eye(size)
    mean = mean * max(0.0, 1 - size * noise / (mean @ mean + 1e-300))
    excess = excess * max(0.0, 1 - size * (size + 1) * noise / (np.sum(excess**2) + 1e-300))
    root = proposal.root @ np.linalg.cholesky(variance * (np.eye(size) + 0.99 * excess))
    matched = Student(proposal.centre + proposal.root @ mean, root, proposal.df)

    # E[(p/q)²] under q is E[p/q] under p, which the same weighted points estimate for any q.
    radii = np.sum(matched.whiten(points) ** 2, axis=1)
    log_target = np.log(weights * weights.size + 1e-300) + log_proposal
    options = []
    for df in (4.0, 8.0, 16.0, 32.0, 64.0, 128.0):
        if df <= max(8, 4 * size):  # Tails stay heavier than a small pilot can see a need for.
            shrink = (df - 1) / df
            option = replace(matched, root=root * math.sqrt(shrink), df=df)
            ratios = np.exp(np.minimum(log_target - option.log_density_at(radii / shrink), 50))
            options.append((option, min(1.0, float(1 / (weights @ ratios)))))
    return max(options, key=lambda option: option[1])
