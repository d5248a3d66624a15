"""Newton's method for logistic and Poisson regressions, as matrix products over many draws."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from postbayes._engines.runtime.parallel import block_size
from postbayes._models.regression.linear import Canonical
from postbayes._objective.task import Task
from postbayes._updates.bootstrap.climbing import Climber
from postbayes._updates.bootstrap.weighting import Weighting

_STEPS = 8
_MOST_PRODUCTS = 2**24
_STEADY = 0.003
"""Below this variance of the whitened Hessian, each step with the typical one gains about a digit."""


@dataclass(frozen=True)
class Newton(Climber):
    """Full steps, with no line search. The few draws that they do not settle are climbed in the general way.

    Attributes:
        rows: The regression, in the surface's whitened coordinates.
        products: Of each pair of its columns. None where the rows are so many that the weights hardly change
            the Hessian.
    """

    rows: Canonical
    products: np.ndarray | None
    engine: ClassVar[str] = "batched Newton"

    @classmethod
    def if_canonical(cls, task: Task, weighting: Weighting) -> Climber | None:
        """None unless the loss is that of such a regression. It is convex, so it needs no restarts."""
        if (
            not task.loss._is_log_loss
            or task.objective.with_prior
            or not (rows := Canonical.of(task.problem))
        ):
            return None
        general = Climber.of(task, weighting, restarts=0)
        surface = general.surface
        rows = replace(rows, x=rows.x @ surface.root, offset=rows.offset + rows.x @ surface.centre)
        bends = surface.target.gain * weighting.mean * rows.variance(rows.mean(rows.offset.copy()))
        wobble = rows.x.T * (bends**2 * np.sum(rows.x**2, axis=1)) @ rows.x
        if weighting.codes is None and np.linalg.eigvalsh(wobble)[-1] < _STEADY:
            return cls(**vars(general), rows=rows, products=None)
        first, second = np.triu_indices(rows.x.shape[1])
        if len(rows.x) * first.size > _MOST_PRODUCTS:
            return general
        return cls(**vars(general), rows=rows, products=rows.x[:, first] * rows.x[:, second])

    def batch_size(self, rows: int) -> int:
        return max(self.surface.block, block_size(rows + self.surface.centre.size**2, 2**17, 512))

    def __call__(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        rows, going = self.rows, np.arange(len(weights))
        z, own = np.zeros((len(weights), rows.x.shape[1])), weights
        # The error left after a step of Newton's is below its square.
        enough = 0.003 if self.products is None else 0.02
        with np.errstate(all="ignore"):
            for count in range(_STEPS):
                mean = rows.mean(z[going] @ rows.x.T + rows.offset if count else rows.offset.copy())
                z[going] += (step := self._steps(own, mean))
                if not (is_going := ~(np.linalg.norm(step, axis=1) < enough)).all():
                    going, own = going[is_going], own[is_going]
                if not going.size:
                    return self.surface.theta(z)
            theta = self.surface.theta(z)
        theta[going] = super().__call__(own, rng)
        return theta

    def _steps(self, weights: np.ndarray, mean: np.ndarray) -> np.ndarray:
        slopes = weights * (self.rows.y - mean) @ self.rows.x
        if self.products is None:
            return self.surface.target.gain * slopes
        size = slopes.shape[1]
        pairs = np.zeros((size, size), dtype=int)
        pairs[np.triu_indices(size)] = np.arange(self.products.shape[1])
        hessians = (weights * self.rows.variance(mean) @ self.products)[:, np.maximum(pairs, pairs.T)]
        try:
            return np.linalg.solve(hessians, slopes[..., None])[..., 0]
        except np.linalg.LinAlgError:
            return np.full_like(slopes, np.nan)
