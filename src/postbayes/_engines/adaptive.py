"""Independence Metropolis–Hastings from a mixture that adapts to the target, for funnels and bent ridges.

The first few coordinates are *flexible*. Their proposal is a mixture of Student's t, fitted by EM to weighted pilot
draws (Cappé and others 2008). The others must be nearly Normal given those, and each component only shifts and scales
them. The Metropolis step makes the draws exact, and what it costs shows in their effective size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import gammaln, logsumexp, softmax

from postbayes._engines.importance import efficiency, normalise_weights, weighted_moments
from postbayes._engines.independence import run_chain
from postbayes._engines.modes import Mode
from postbayes._engines.runtime.progress import Progress, Tick
from postbayes._engines.target import CHAINS, Sample, Target, log_densities

Evaluate = Callable[[np.ndarray, Tick | None], tuple[np.ndarray, np.ndarray]]
"""Gives the log density at each row of a matrix, and for each a vector that is to stand for it in the sample."""

_MAX_ROUNDS = 10
_MAX_COMPONENTS = 8
_EM_STEPS = 8
_BURN_IN = 16
_MAX_THINNING = 12
_GOOD_AT_ONCE = 0.72
_WIDEST_SD = 2.0
_VAGUE_SD = 0.15
_DEFENSIVE_SHARE = 0.06
_MAX_FLEXIBLE = 8
_LEAST_EFFICIENCY = 0.1
_NEARLY_NORMAL = 0.2


class _Pool(NamedTuple):
    """Whitened pilot points, with importance weights that sum to their effective number."""

    points: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class _Proposal:
    """A mixture, on coordinates that are whitened at the mode. Each array has the components along its first axis.

    Attributes:
        centres: Those of all the coordinates.
        roots: The Cholesky factors of the flexible coordinates' scale matrices.
        df: Their degrees of freedom.
        scales: The common scale of the other coordinates.
    """

    shares: np.ndarray
    centres: np.ndarray
    roots: np.ndarray
    df: np.ndarray
    scales: np.ndarray

    @classmethod
    def at_mode(cls, size: int, flexible: int) -> Self:
        return cls(np.ones(1), np.zeros((1, size)), 1.1 * np.eye(flexible)[None], np.full(1, 5.0), np.ones(1))

    @property
    def _other_df(self) -> float:
        return 20.0 + 4 * (self.centres.shape[1] - self.roots.shape[1])

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        chosen, flexible = rng.choice(self.shares.size, count, p=self.shares), self.roots.shape[1]
        white, df = rng.standard_normal((count, self.centres.shape[1])), self.df[chosen]
        moves = np.einsum("nab,nb->na", self.roots[chosen], white[:, :flexible])
        white[:, :flexible] = moves * np.sqrt(df / rng.chisquare(df))[:, None]
        stretch = self.scales[chosen] * np.sqrt(self._other_df / rng.chisquare(self._other_df, count))
        white[:, flexible:] *= stretch[:, None]
        return self.centres[chosen] + white

    def log_density(self, points: np.ndarray) -> np.ndarray:
        flexible = self.roots.shape[1]
        others, centres = points[:, flexible:], self.centres[:, flexible:]
        squares = np.sum(others**2, axis=1) - 2 * centres @ others.T + np.sum(centres**2, axis=1)[:, None]
        size, scales = others.shape[1], self.scales[:, None]
        of_others = _log_student(squares / scales**2, np.array(self._other_df), size) - size * np.log(scales)
        return np.asarray(logsumexp(self.log_components(points[:, :flexible]) + of_others, axis=0))

    def log_components(self, points: np.ndarray) -> np.ndarray:
        """Each component's share times its density of the flexible coordinates, shaped (components, points)."""
        size = points.shape[1]
        white = np.linalg.inv(self.roots) @ (points.T - self.centres[:, :size, None])
        constants = np.log(self.shares) - np.log(self.roots.diagonal(axis1=1, axis2=2)).sum(axis=1)
        return constants[:, None] + _log_student(
            np.einsum("kan,kan->kn", white, white), self.df[:, None], size
        )


def _log_student(squared_radii: np.ndarray, df: np.ndarray, size: int) -> np.ndarray:
    constant = gammaln((df + size) / 2) - gammaln(df / 2) - size * np.log(df * np.pi) / 2
    return constant - (df + size) / 2 * np.log1p(squared_radii / df)


class Sampler:
    """The sampler of one target.

    Attributes:
        efficiency: The effective share of the last proposals.
    """

    def __init__(self, evaluate: Evaluate, mode: Mode, flexible: int, rng: np.random.Generator) -> None:
        self.evaluate, self.efficiency = evaluate, 0.0
        self._centre, self._flexible, self._rng = mode.theta, flexible, rng
        # A search may end where the density is flat or curves upwards. The pilot draws then find the scale.
        precisions, axes = np.linalg.eigh(mode.curvature)
        self._root = np.linalg.cholesky(axes / np.maximum(np.abs(precisions), _WIDEST_SD**-2) @ axes.T)
        self._proposal, self._pools = _Proposal.at_mode(mode.theta.size, flexible), []

    def probes(self, count: int) -> np.ndarray:
        """Points from the present proposal."""
        return self._unwhiten(self._proposal.draw(self._rng, count))[0]

    def adapt(self) -> int:
        """Fit the proposal by rounds of pilot draws, until it is good or stops improving, and say how many it took."""
        count, best = 400 + 120 * self._flexible, 0.0
        for round_ in range(_MAX_ROUNDS):
            self._propose(count, None)
            self._refit()
            has_stalled = round_ > 1 and 0.2 < self.efficiency < 1.15 * best
            if self.efficiency > (0.65 if round_ else _GOOD_AT_ONCE) or has_stalled:
                break
            best = max(best, self.efficiency)
        return len(self._pools)

    def sample(self, length: int, progress: Progress, effort: int = 1) -> Sample:
        """Take so many draws a chain. With more effort, the proposal is fitted again and more steps lie between."""
        if effort > 1:
            self._refit()
        thin = effort * min(_MAX_THINNING, max(1, 0.95 / max(self.efficiency, 1e-3)))
        steps = _BURN_IN + math.ceil(length * thin)
        log_weights, vectors = self._propose(CHAINS * steps, progress.stage("Sampling"))
        states = np.array([run_chain(chain, self._rng) for chain in log_weights.reshape(CHAINS, steps)])
        kept = (
            states[:, np.linspace(_BURN_IN, steps - 1, length).astype(int)]
            + steps * np.arange(CHAINS)[:, None]
        )
        statistics = {"acceptance": float(np.mean(np.diff(states) != 0)), "proposals": log_weights.size}
        return Sample(vectors[kept], "independence", statistics)

    def _unwhiten(self, white: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The target's points, and the log Jacobian. A sinh makes light the exponential tails that logs have."""
        moves = white @ self._root.T
        flexible = moves[:, : self._flexible]
        log_jacobian = np.logaddexp(flexible, -flexible).sum(axis=1)
        flexible[:] = np.sinh(flexible.clip(-20, 20))
        return self._centre + moves, log_jacobian

    @np.errstate(all="ignore")
    def _propose(self, count: int, tick: Tick | None) -> tuple[np.ndarray, np.ndarray]:
        """The log weights of new proposals, and their vectors. They join the pilot points."""
        white = self._proposal.draw(self._rng, count)
        points, log_jacobian = self._unwhiten(white)
        log_density, vectors = self.evaluate(points, tick)
        log_density = log_density + log_jacobian
        log_weights = np.where(np.isfinite(log_density), log_density, -np.inf) - self._proposal.log_density(
            white
        )
        self.efficiency = efficiency(log_weights)
        # Weights that a few points rule are tempered, which moves the proposal only part of the way.
        power = next(p for p in 0.7 ** np.arange(40) if efficiency(p * log_weights) >= 0.05 or p < 1e-6)
        self._pools.append(_Pool(white, normalise_weights(power * log_weights) * self.efficiency * count))
        return log_weights, vectors

    def _refit(self) -> None:
        points, weights = (np.concatenate(parts) for parts in zip(*self._pools[-4:], strict=True))
        is_simple = len(self._pools) == 1 and self.efficiency > _GOOD_AT_ONCE
        if weights.sum() > 0:
            root = self._root[: self._flexible, : self._flexible]
            self._proposal = _fit_mixture(_Pool(points, weights), root, is_simple, self._rng)


def fit_sampler(target: Target, mode: Mode, rng: np.random.Generator) -> Sampler | None:
    """The adapted sampler of a target that is far from Normal in only a few coordinates. None for any other."""
    departures = _departures(target, mode)
    order, flexible = np.argsort(-departures), int(np.sum(departures > _NEARLY_NORMAL))
    if not 0 < flexible <= _MAX_FLEXIBLE:
        return None

    def evaluate(points: np.ndarray, tick: Tick | None) -> tuple[np.ndarray, np.ndarray]:
        theta = points[:, np.argsort(order)]
        return log_densities(target, theta, tick), theta

    reordered = Mode(mode.theta[order], mode.log_density, mode.curvature[np.ix_(order, order)])
    sampler = Sampler(evaluate, reordered, flexible, rng)
    sampler.adapt()
    return sampler if sampler.efficiency > _LEAST_EFFICIENCY else None


def _departures(target: Target, mode: Mode) -> np.ndarray:
    """How far the log density is from Laplace's, two sds out in each coordinate with the others following."""
    covariance = mode.root @ mode.root.T
    moves = 2 * covariance / np.sqrt(np.diag(covariance))[:, None]
    drops = mode.log_density - log_densities(target, mode.theta + np.vstack([moves, -moves]))
    return np.abs(drops.reshape(2, -1) - 2).max(axis=0)


def _fit_mixture(
    pool: _Pool, whitening_root: np.ndarray, is_simple: bool, rng: np.random.Generator
) -> _Proposal:
    """A mixture for the weighted points, with two wide components that keep the weights bounded.

    The second is wider only in the coordinates that are hardly known, along which a funnel may open.
    """
    points, total, flexible = pool.points, pool.weights.sum(), len(whitening_root)
    mean, covariance = weighted_moments(points[:, :flexible], pool.weights / total)
    covariance += 1e-9 * np.eye(flexible)
    count = 1 if is_simple else int(np.clip(total / (10 * flexible + 10), 1, _MAX_COMPONENTS))
    # The first components are the neighbourhoods of points that are drawn by the roots of their weights.
    seeds = points[rng.choice(len(points), count, p=normalise_weights(np.log(pool.weights + 1e-300) / 2))]
    roots = np.tile(np.linalg.cholesky(covariance), (count, 1, 1))
    proposal = _Proposal(np.full(count, 1 / count), seeds, roots * 0.7, np.full(count, 12.0), np.ones(count))
    for _ in range(_EM_STEPS if count > 1 else 1):
        weights = pool.weights * softmax(proposal.log_components(points[:, :flexible]), axis=0) + 1e-100
        proposal = _components(points, weights, covariance)

    share = proposal.shares
    centre = np.append(mean, share @ proposal.centres[:, flexible:])
    is_vague = np.sum(whitening_root @ covariance * whitening_root, axis=1) > _VAGUE_SD**2
    funnel = np.linalg.solve(whitening_root, np.diag(0.9 * is_vague))
    return _Proposal(
        np.append((1 - 2 * _DEFENSIVE_SHARE) * share, [_DEFENSIVE_SHARE] * 2),
        np.vstack([proposal.centres, centre, centre]),
        np.concatenate(
            [proposal.roots, [1.4 * roots[0], np.linalg.cholesky(covariance + funnel @ funnel.T)]]
        ),
        np.append(proposal.df, [3.0, 6.0]),
        np.append(proposal.scales, [1.1 * share @ proposal.scales] * 2),
    )


def _components(points: np.ndarray, weights: np.ndarray, covariance: np.ndarray) -> _Proposal:
    """EM's M step, from weights shaped (components, points). Each estimate is shrunk for the noise in it."""
    flexible, totals = len(covariance), weights.sum(axis=1)
    shares = weights / totals[:, None]
    centres, noise = shares @ points, np.sum(shares**2, axis=1)
    centred = points[:, :flexible].T - centres[:, :flexible, None]
    own = (centred * shares[:, None]) @ centred.mT
    doubt = np.minimum((flexible + 1) * noise, 1)[:, None, None]
    roots = np.linalg.cholesky((1 - doubt) * own + doubt * covariance)

    others, size = centres[:, flexible:], points.shape[1] - flexible
    lengths = np.sum(others**2, axis=1)
    variances = (shares @ np.sum(points[:, flexible:] ** 2, axis=1) + 1e-100) / max(size, 1)
    shrinkage = np.maximum(1 - size * variances * noise / (lengths + 1e-100), 0)  # James and Stein's.
    others *= shrinkage[:, None]
    variances = np.maximum(variances - shrinkage * lengths / max(size, 1), 0.25)
    scales = np.sqrt(variances + (1 - variances) * np.minimum(10 * noise, 1))
    return _Proposal(totals / totals.sum(), centres, roots, np.full(totals.size, 8.0), scales)
