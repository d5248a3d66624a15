"""The quantile and hinge losses of a model that is linear in its parameters, which are minimised exactly."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.simplex import Programme
from postbayes._errors import FitError
from postbayes._models.compiled import CompiledModel
from postbayes._objective.task import Task
from postbayes._updates.bootstrap.batches import Solver
from postbayes.losses._base import by_row
from postbayes.losses._residual import decision_value, fitted_value


@dataclass(frozen=True)
class Simplex(Solver):
    """The linear programme in the move from `start`."""

    programme: Programme
    start: np.ndarray
    engine: ClassVar[str] = "exact linear programming"

    @classmethod
    def of(cls, task: Task, typical: np.ndarray) -> "Simplex | None":
        """None unless the loss is such a programme and has one solution."""
        loss, problem, start = task.loss, task.problem, task.pilot.start
        has_scalar_rows = sum(y.size for y in problem.y) == len(problem.index)
        is_hinge, level = loss._is_margin_loss, loss._quantile_level
        is_piecewise_linear = loss._is_built_in and (is_hinge or level is not None)
        if not is_piecewise_linear or task.objective.with_prior or not has_scalar_rows:
            return None
        y, x = _residuals(problem.model, start, is_hinge)
        for move in np.random.default_rng(0).normal(size=(3, start.size)) * [[1], [-5], [30]]:
            with np.errstate(all="ignore"):
                gap = np.abs(_residuals(problem.model, start + move, is_hinge)[1] - x)
            if not (gap <= 1e-9 * np.abs(x).max(axis=0)).all():
                return None
        programme = Programme.of(x, y, level or 1.0, typical)
        if programme is None:
            return None
        if is_hinge and (y - x @ programme.solve(typical[None])[0])[typical > 0].max() < 1e-7:
            raise FitError(
                "The data show separation, so Hinge() is 0 over a whole region and has no single minimum. "
                "Let the prior decide with Bootstrap(penalty=1), which is the support vector machine."
            )
        return cls(programme, start)

    def __call__(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.start + self.programme.solve(weights)


@compiled
def _residuals(model: CompiledModel, theta: Array, is_hinge: bool) -> tuple[Array, Array]:
    """What the check loss is taken of in each row, and minus its derivatives."""

    def residuals(point: Array) -> Array:
        sites = model(point).sites
        if is_hinge:
            return by_row(sites, [1 - jnp.where(y > 0, 1, -1) * decision_value(each) for each, y in sites])
        return by_row(sites, [y - fitted_value(each) for each, y in sites])

    return residuals(theta), -jax.jacfwd(residuals)(theta)
