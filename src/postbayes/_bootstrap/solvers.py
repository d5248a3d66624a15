"""Choose how to minimise a model's loss under each row of weights."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from postbayes._bootstrap.batches import Solver
from postbayes._bootstrap.climbing import Climber
from postbayes._bootstrap.linear import Simplex
from postbayes._bootstrap.newton import Newton
from postbayes._bootstrap.weighting import Weighting
from postbayes._gibbs.task import Task


def solver_for(task: Task, weighting: Weighting, restarts: int | None) -> Solver:
    """The loss's own solver if it has one, one for its special form, or else the general one."""
    if hasattr(task.loss, "_minimisers"):
        return _LossOwn(task)
    special = Simplex.of(task, weighting.mean) or Newton.if_canonical(task, weighting)
    return special or Climber.of(task, weighting, restarts)


@dataclass(frozen=True)
class _LossOwn(Solver):
    task: Task
    engine: ClassVar[str] = "the loss's own solver"

    def batch_size(self, rows: int) -> int:
        return min(128, super().batch_size(rows))

    def __call__(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        loss: Any = self.task.loss
        return loss._minimisers(replace(self.task, run=replace(self.task.run, rng=rng)), weights)
