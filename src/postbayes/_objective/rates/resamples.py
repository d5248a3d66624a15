"""The loss's minimisers on bootstrap resamples of the independent units."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from postbayes._engines import replicates
from postbayes._engines.modes import Mode
from postbayes._objective import landscape
from postbayes._objective.objective import Objective
from postbayes._objective.rates.search import quietly
from postbayes._objective.task import Task


@dataclass(frozen=True)
class Resamples:
    """A fixed set of resamples, with the rows' weights in each and the minimiser on the original data."""

    task: Task
    count: int
    weights: replicates.Weights
    mode: Mode

    @classmethod
    def of(cls, task: Task, count: int, mode: Mode) -> "Resamples":
        """Draw the resamples."""
        seed = int(task.run.rng.integers(2**32))
        return cls(task, count, partial(task.problem.units.resample, seed), mode)

    def posterior(self, rate: float) -> Objective:
        """The original posterior at this rate, fenced into the minimiser's basin if the loss is bounded."""
        objective = self.task.objective.replace(rate=float(rate))
        if not self.task.loss.bounded:
            return objective
        return landscape.basin(quietly(self.task), objective, self.mode.theta)[0]

    def root(self, rate: float) -> np.ndarray:
        """Whitens the original loss at this rate."""
        return self.mode.root / np.sqrt(rate)

    def modes(self, objective: Objective) -> replicates.ReplicateModes:
        """Each resample's mode, with its curvature whitened by `root(objective.rate)`."""
        return replicates.find_replicate_modes(
            objective,
            self.weights,
            self.count,
            self.mode.theta,
            self.root(objective.rate),
            smooth=self.task.loss.smooth,
            tick=self.task.run.progress.stage("Fitting resamples"),
        )

    def minimisers(self, rate: float) -> replicates.ReplicateModes:
        """The modes of the loss alone. `rate` is roughly the calibrating one, which sizes the basin."""
        objective = self.posterior(rate).replace(with_prior=0.0)
        found = self.modes(objective)
        if objective.fence is None:
            return found
        # Where the fence is all that stopped a climb, the loss has no minimum in the basin.
        fenced = objective.fence.overshoot(found.theta, np).any(axis=1)
        return replace(found, is_maximum=found.is_maximum & ~fenced)
