"""The loss's minimisers on bootstrap resamples of the independent units."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from postbayes._engines import replicates
from postbayes._engines.modes import Mode
from postbayes._gibbs import landscape
from postbayes._gibbs.objective import Objective
from postbayes._gibbs.task import Task
from postbayes.rates._search import quietly
from postbayes.rates._units import Units


@dataclass(frozen=True)
class Resamples:
    """A fixed set of resamples, with what is known of the fit to the original data.

    Attributes:
        weights: The rows' weights in each.
        mode: The original minimiser.
        objective: The posterior, fenced into that minimiser's basin if the loss is bounded.
    """

    task: Task
    count: int
    weights: replicates.Weights
    mode: Mode
    objective: Objective

    @classmethod
    def of(cls, task: Task, count: int, mode: Mode, rate: float) -> "Resamples":
        """Draw the resamples. `rate` is roughly the calibrating one, which sizes the basin."""
        weights = partial(Units.of(task.problem).resample, int(task.run.rng.integers(2**32)))
        objective = task.objective.but(rate=rate)
        if task.loss.bounded:
            objective = landscape.basin(quietly(task), objective, mode.theta)[0]
        return cls(task, count, weights, mode, objective)

    def root(self, rate: float) -> np.ndarray:
        """Whitens the original loss at this rate."""
        return self.mode.root / np.sqrt(rate)

    def climb(self, rate: float, *, with_prior: bool) -> replicates.Climbs:
        """Each resample's mode, with its curvature whitened by `root(rate)`."""
        objective = self.objective.but(rate=float(rate), with_prior=float(with_prior))
        found = replicates.climb(
            objective,
            self.weights,
            self.count,
            self.mode.theta,
            self.root(rate),
            smooth=self.task.loss.smooth,
            tick=self.task.run.progress.stage("Fitting resamples"),
        )
        if objective.fence is None or with_prior:
            return found
        # Where the fence is all that stopped a climb, the loss has no minimum in the basin.
        return replace(found, is_peak=found.is_peak & ~objective.fence.overshoot(found.theta, np).any(axis=1))
