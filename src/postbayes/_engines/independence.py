"""Independence Metropolis–Hastings from a proposal fitted at the mode.

Proposals do not depend on the chain, so all of them are scored at once by matrix products, with no
gradient. The Metropolis step makes the draws exact, and what it costs shows in their effective size.

Each proposal is a pair of mirror images about the centre. The posterior's skew cancels from a pair's weight,
so pairs are accepted more often than points; and a chain that stays on a pair crosses it, and does not repeat.
"""

import math

import numpy as np

from postbayes._engines.importance import Student, efficiency, normalise_weights, weighted_moments
from postbayes._engines.modes import Mode
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.target import CHAINS, Sample, Target, log_densities

_BURN_IN = 16
_CHEAP_COST = 5000
"""Up to this many terms, more proposals cost little beside the rest of a fit."""


def sample(
    target: Target, mode: Mode, draws: int, rng: np.random.Generator, progress: Progress, *, insist: bool
) -> Sample | None:
    """Take `draws` draws a chain. Unless told to insist, give up (None) when the proposal fits badly."""
    progress.stage("Fitting a proposal")
    proposal, ess_share = _fit_proposal(target, mode, rng)
    if ess_share < 0.15 and not insist:
        return None

    # Where points are cheap, take enough steps between draws that few stay on the same pair.
    rejection_rate = float(np.clip(0.45 * math.sqrt(1 - ess_share) + 0.3 * (1 - ess_share) ** 2, 0.05, 0.9))
    thin = math.ceil(math.log(0.4) / math.log(rejection_rate))
    draws_per_pair = 1 if target.cost <= _CHEAP_COST or thin > 1 else 2
    steps = _BURN_IN + math.ceil(draws / draws_per_pair) * thin
    points, log_proposal = proposal.draw(rng, CHAINS * steps)
    points = np.stack([points, 2 * proposal.centre - points], axis=1).reshape(-1, points.shape[1])
    log_target = log_densities(target, points, progress.stage("Sampling")).reshape(-1, 2)
    log_weights = np.logaddexp(log_target[:, 0], log_target[:, 1]) - log_proposal

    pairs = np.array([run_chain(chain, rng) for chain in log_weights.reshape(CHAINS, steps)])
    pairs += steps * np.arange(CHAINS)[:, None]
    kept = np.repeat(pairs[:, _BURN_IN + thin - 1 :: thin], draws_per_pair, axis=1)[:, :draws]
    sides = _choose_sides(kept.ravel(), log_target, rng).reshape(kept.shape)
    statistics = {"acceptance": float(np.mean(np.diff(pairs) != 0)), "proposals": len(points)}
    return Sample(points[2 * kept + sides], "independence", statistics)


def run_chain(log_weights: np.ndarray, rng: np.random.Generator) -> list[int]:
    """The proposal that the chain holds after each Metropolis step, which accepts if w' / u > w."""
    thresholds = (log_weights + rng.standard_exponential(log_weights.size)).tolist()
    states, state, current_log_weight = [], 0, -math.inf
    for index, (threshold, log_weight) in enumerate(zip(thresholds, log_weights.tolist(), strict=True)):
        if threshold > current_log_weight:
            state, current_log_weight = index, log_weight
        states.append(state)
    return states


def _choose_sides(pairs: np.ndarray, log_target: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Which point of its pair each draw is: by their densities in a new pair, and then by Metropolis flips."""
    with np.errstate(invalid="ignore"):
        log_odds = np.nan_to_num(log_target[pairs, 1] - log_target[pairs, 0])
    sides = (log_odds > rng.logistic(size=log_odds.size)).tolist()
    log_uniform = -rng.standard_exponential(log_odds.size)
    leaves_first, leaves_second = (log_odds > log_uniform).tolist(), (-log_odds > log_uniform).tolist()
    for repeat in (1 + np.flatnonzero(np.diff(pairs) == 0)).tolist():
        sides[repeat] = not leaves_second[repeat] if sides[repeat - 1] else leaves_first[repeat]
    return np.array(sides, dtype=int)


def _fit_proposal(target: Target, mode: Mode, rng: np.random.Generator) -> tuple[Student, float]:
    """Refine Laplace's approximation by importance sampling, and return it with its efficiency."""
    proposal = Student(mode.theta, mode.root, df=max(5.0, 2.0 * mode.theta.size))
    count = 2048 if target.cost <= _CHEAP_COST else 256
    ess_share = 0.0
    for _ in range(4):
        points, log_proposal = proposal.draw(rng, count)
        log_weights = log_densities(target, points) - log_proposal
        measured = efficiency(log_weights)
        if measured * count < 8:
            return proposal, measured
        weights = normalise_weights(log_weights)
        matched = _match_moments(proposal, points, weights)
        proposal, ess_share = _choose_tails(matched, points, weights, log_proposal)
        if measured > 0.3:
            break
        ess_share, count = min(ess_share, measured), max(count, 1024)
    return proposal, ess_share


def _match_moments(proposal: Student, points: np.ndarray, weights: np.ndarray) -> Student:
    """Move a proposal to the weighted moments, shrunk by James and Stein's rule for the noise in them."""
    size, noise = proposal.centre.size, np.sum(weights**2)
    mean, covariance = weighted_moments(proposal.whiten(points), weights)
    variance = np.trace(covariance) / size
    anisotropy = covariance / variance - np.eye(size)
    mean *= max(0.0, 1 - size * noise / (mean @ mean + 1e-300))
    anisotropy *= max(0.0, 1 - size * (size + 1) * noise / (np.sum(anisotropy**2) + 1e-300))
    root = proposal.root @ np.linalg.cholesky(variance * (np.eye(size) + 0.99 * anisotropy))
    return Student(proposal.centre + proposal.root @ mean, root, proposal.df)


def _choose_tails(
    matched: Student, points: np.ndarray, weights: np.ndarray, log_proposal: np.ndarray
) -> tuple[Student, float]:
    """The t with the most efficient degrees of freedom, and that efficiency.

    It is 1 / E[(p/q)²] under q, or 1 / E[p/q] under p, which the same weighted points estimate for any q.
    """
    radii = matched.squared_radii(points)
    log_target = np.log(weights * weights.size + 1e-300) + log_proposal
    candidates = []
    for df in (4.0, 8.0, 16.0, 32.0, 64.0, 128.0):
        if df <= max(8, 4 * matched.centre.size):  # Tails stay heavier than a small pilot can see a need for.
            shrink = (df - 1) / df
            student = Student(matched.centre, matched.root * math.sqrt(shrink), df)
            ratios = np.exp(np.minimum(log_target - student.log_density_at(radii / shrink), 50))
            candidates.append((student, min(1.0, float(1 / (weights @ ratios)))))
    return max(candidates, key=lambda candidate: candidate[1])
