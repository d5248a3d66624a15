"""Whether each resample's credible region holds the original minimiser, at any rate."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, softmax

from postbayes._engines.proposals import Student, efficiency, normalised
from postbayes._engines.replicates import ReplicateModes
from postbayes._engines.runtime.parallel import on_workers
from postbayes._engines.target import log_densities
from postbayes._errors import ModelError, suggestion
from postbayes._objective.objective import Objective
from postbayes._objective.rates.resamples import Resamples
from postbayes._objective.rates.search import prior_and_loss
from postbayes._objective.task import Task
from postbayes._objective.values import scalars_at

_LEAST_EFFECTIVE = 40
_TOLERANCE = 0.1
"""The error in variance allowed to Laplace's approximation. 200 resamples leave more noise than this."""


@dataclass(frozen=True)
class Parameter:
    """One named scalar of the posterior."""

    task: Task
    position: int

    @classmethod
    def named(cls, task: Task, name: str) -> "Parameter":
        """Find it, whatever the spacing of its name."""
        names = scalars_at(task.problem, task.pilot.start[None])[0]
        spaceless = [each.replace(" ", "") for each in names]
        if name not in names and name.replace(" ", "") not in spaceless:
            raise ModelError(f'Coverage: the model has no parameter "{name}". {suggestion(name, names)}')
        return cls(task, names.index(name) if name in names else spaceless.index(name.replace(" ", "")))

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return scalars_at(self.task.problem, points)[1][:, self.position]

    def direction(self, theta: np.ndarray, root: np.ndarray) -> np.ndarray:
        """The whitened unit vector along which it changes; zeros if it does not."""
        above, below = np.split(self(theta + 0.01 * np.vstack([root.T, -root.T])), 2)
        return (above - below) / (np.linalg.norm(above - below) or 1)


def laplace_limits(
    resamples: Resamples, fits: ReplicateModes, rate: float, parameter: Parameter | None, prob: float
) -> np.ndarray:
    """For minimisers found at `rate`, the highest rate at which each one's Normal region still covers."""
    theta, root = resamples.mode.theta, resamples.root(rate)
    z, curvature = (
        np.linalg.solve(root, (fits.theta[fits.is_maximum] - theta).T).T,
        fits.curvature[fits.is_maximum],
    )
    if parameter is None:
        distances, freedom = np.einsum("bi,bij,bj->b", z, curvature, z), theta.size
    else:
        along = parameter.direction(theta, root)
        distances, freedom = (z @ along) ** 2 / (np.linalg.solve(curvature, along) @ along + 1e-300), 1
    return rate * chdtri(freedom, 1 - prob) / np.maximum(distances, 1e-100)


def laplace_holds(resamples: Resamples, rate: float, parameter: Parameter | None) -> bool:
    """Whether the prior is so weak, and the loss so near a quadratic, that the posterior is that Normal."""
    theta, root = resamples.mode.theta, resamples.root(rate)
    z = np.random.default_rng(0).standard_normal((1024, theta.size))
    z = np.vstack([z, -z])
    points = theta + z @ root.T
    log_weights = log_densities(resamples.posterior(rate), points) + np.sum(z**2, axis=1) / 2
    if parameter is not None:
        z = z @ parameter.direction(theta, root)[:, None]
        if np.any(np.diff(parameter(points)[np.argsort(z[:, 0])][::64]) <= 0):
            return False
    weights, unweighted = normalised(log_weights), np.mean(np.sum(z**2, axis=1))
    shift = np.sum((weights @ z) ** 2) / unweighted
    variance = weights @ np.sum(z**2, axis=1) / unweighted - shift
    return efficiency(log_weights) > 0.3 and bool(abs(variance - 1) + shift < _TOLERANCE)


class _Sample(NamedTuple):
    """Draws for a resample's posterior. The last three are measured from those at the original minimiser."""

    log_proposal: np.ndarray
    prior: np.ndarray
    loss: np.ndarray
    value: np.ndarray


class SampledRegions:
    """Samples every resample's posterior once, and reaches nearby rates by reweighting those draws.

    Attributes:
        failed: How many resamples had no usable draws at the rate last asked about.
    """

    def __init__(self, resamples: Resamples, parameter: Parameter | None, prob: float) -> None:
        self._resamples, self._parameter, self._prob = resamples, parameter, prob
        self._draws = 511 if resamples.mode.theta.size <= 20 else 2047
        self._samples: _Sample | None = None
        self._effective = np.zeros(0)
        self.failed = 0

    def coverage(self, rate: float) -> float:
        """The share of the regions that hold the minimiser; NaN if most resamples fail."""
        if self._samples is None or np.median(self._weighed(rate)[2] / self._effective) < 0.5:
            self._sample(rate)
        assert self._samples is not None
        height, weights, effective = self._weighed(rate)
        if self._parameter is None:
            level = np.sum(weights * (height > 0), axis=1)
        else:
            level = np.abs(np.sum(weights * np.sign(self._samples.value), axis=1))
        usable = (self._effective >= _LEAST_EFFECTIVE) & (effective >= _LEAST_EFFECTIVE / 4)
        self.failed = int(np.sum(~usable))
        return float(np.mean(level[usable] <= self._prob)) if usable.mean() > 0.5 else np.nan

    def _weighed(self, rate: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        assert self._samples is not None
        height = self._samples.prior - rate * self._samples.loss
        weights = softmax(np.maximum(height - self._samples.log_proposal, -1e300), axis=1)
        return height, weights, np.where(np.isfinite(height).any(axis=1), 1 / np.sum(weights**2, axis=1), 1)

    def _sample(self, rate: float) -> None:
        resamples, task = self._resamples, self._resamples.task
        objective, seed = resamples.posterior(rate), int(task.run.rng.integers(2**32))
        fits = resamples.modes(objective)

        def one(index: int) -> _Sample:
            values, vectors = np.linalg.eigh(fits.curvature[index])
            root = resamples.root(rate) @ (vectors / np.sqrt(np.maximum(np.abs(values), 1e-9)))
            proposal = Student(fits.theta[index], root, max(5.0, values.size))
            own = objective.replace(weights=resamples.weights(index))
            return self._adapted(own, proposal, np.random.default_rng([seed, index]))

        tick, samples = task.run.progress.stage("Sampling resamples"), []
        for sample in on_workers(one, range(resamples.count)):
            samples.append(sample)
            tick(len(samples) / resamples.count)
        self._samples = _Sample(*map(np.array, zip(*samples, strict=True)))
        self._effective = self._weighed(rate)[2]

    def _adapted(self, objective: Objective, proposal: Student, rng: np.random.Generator) -> _Sample:
        """Importance sampling, with the proposal refitted while it fits badly."""
        rounds = 4
        while True:
            points, log_proposal = proposal.draw(rng, self._draws)
            points = np.vstack([points, self._resamples.mode.theta])
            prior, loss = prior_and_loss(objective, points)
            log_weights = (prior - objective.rate * loss)[:-1] - log_proposal
            if efficiency(log_weights) > 0.3 or not (rounds := rounds - 1):
                break
            proposal = _refitted(proposal, points[:-1], normalised(log_weights))
        value = np.zeros(len(points)) if self._parameter is None else self._parameter(points)
        return _Sample(log_proposal, *(each[:-1] - each[-1] for each in (prior, loss, value)))


def _refitted(proposal: Student, points: np.ndarray, weights: np.ndarray) -> Student:
    """Move towards the weighted moments, as far as there are effective draws to show them."""
    white, size, effective = proposal.whiten(points), points.shape[1], 1 / np.sum(weights**2)
    mean, trust = weights @ white, effective / (effective + size**2 / 2 + 4)
    covariance = trust * (white - mean).T * weights @ (white - mean) + (1 - trust) * np.eye(size)
    centre = proposal.centre + proposal.root @ mean * effective / (effective + size)
    return Student(centre, proposal.root @ np.linalg.cholesky(covariance), proposal.df)
