"""Choose how to minimise a model's loss under each row of weights."""

from postbayes._objective.task import Task
from postbayes._updates.bootstrap.batches import Solver
from postbayes._updates.bootstrap.climbing import Climber
from postbayes._updates.bootstrap.linear import Simplex
from postbayes._updates.bootstrap.newton import Newton
from postbayes._updates.bootstrap.weighting import Weighting


def solver_for(task: Task, weighting: Weighting, restarts: int | None) -> Solver:
    """A solver for the loss's special form, or else the general one."""
    special = Simplex.of(task, weighting.mean) or Newton.if_canonical(task, weighting)
    return special or Climber.of(task, weighting, restarts)
