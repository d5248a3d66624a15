"""Minimise a model's loss under each row of weights: by the simplex method, by Newton's, or in general by BFGS."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines import newton
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size
from postbayes._engines.simplex import Programme
from postbayes._errors import FitError
from postbayes._models.compiled import CompiledModel
from postbayes._models.regression.linear import Canonical
from postbayes._objective.task import Task
from postbayes._updates.bootstrap.dirichlet import Solver, Weighting
from postbayes._updates.bootstrap.weighted_objective import (
    WeightedObjective,
    centred_objective,
    probe_weights,
)
from postbayes.losses._base import by_row
from postbayes.losses._residual import decision_value, fitted_value
from postbayes.losses._simulated import simulated_score

_MAX_MINIMA = 8
_SAME_MINIMUM = 1.0
_TIE = 1e-4
"""A later start must beat an earlier one by this much, so that mirror images of one fit never alternate."""

_MAX_PRODUCTS = 2**24
_STEADY_HESSIAN = 0.003
"""Below this variance of the whitened Hessian, each step with the typical one gains about a digit."""


def solver_for(task: Task, weighting: Weighting, restarts: int | None) -> Solver:
    """A solver for the loss's special form, or else the general one."""
    special = Simplex.of(task, weighting.mean) or CanonicalNewton.if_canonical(task, weighting)
    return special or QuasiNewton.of(task, weighting, restarts)


@dataclass(frozen=True)
class Simplex(Solver):
    """For the quantile or hinge loss of a model that is linear in its parameters.

    That is a linear programme in the move from `start`, and is solved exactly.
    """

    programme: Programme
    start: np.ndarray
    engine = "exact linear programming"

    @classmethod
    def of(cls, task: Task, typical: np.ndarray) -> "Simplex | None":
        """None unless the loss is such a programme and has one solution."""
        loss, problem, start = task.loss, task.problem, task.pilot.start
        has_scalar_rows = sum(y.size for y in problem.y) == len(problem.index)
        is_hinge, level = loss._is_margin_loss, loss._quantile_level
        is_piecewise_linear = loss._is_built_in and (is_hinge or level is not None)
        if not is_piecewise_linear or task.objective.with_prior or not has_scalar_rows:
            return None
        y, x = _linearise(problem.model, start, is_hinge)
        # The model is linear if its design is the same near and far.
        for move in np.random.default_rng(0).normal(size=(3, start.size)) * [[1], [-5], [30]]:
            with np.errstate(all="ignore"):
                change = np.abs(_linearise(problem.model, start + move, is_hinge)[1] - x)
            if not (change <= 1e-9 * np.abs(x).max(axis=0)).all():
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
def _linearise(model: CompiledModel, theta: Array, is_hinge: bool) -> tuple[Array, Array]:
    """Each row's residual, of which the check loss is taken, and minus its gradient."""

    def residuals(point: Array) -> Array:
        sites = model(point).sites
        if is_hinge:
            return by_row(sites, [1 - jnp.where(y > 0, 1, -1) * decision_value(law) for law, y in sites])
        return by_row(sites, [y - fitted_value(law) for law, y in sites])

    return residuals(theta), -jax.jacfwd(residuals)(theta)


@dataclass(frozen=True)
class QuasiNewton(Solver):
    """For any differentiable loss. Each draw is the best of the searches from every start that might win.

    Attributes:
        objective: Centred on the loss's lowest minimum under typical weights.
        minima: That minimum and those that some weights may make lower, whitened. Every draw starts from each.
        other_starts: Scattered points, whitened.
        restarts: How many of the other starts each draw tries too.
        first_minimum: The minimum that the model's own start led to.
    """

    objective: WeightedObjective
    minima: np.ndarray
    other_starts: np.ndarray
    restarts: int
    first_minimum: np.ndarray
    engine = "batched quasi-Newton"

    @classmethod
    def of(cls, task: Task, weighting: Weighting, restarts: int | None) -> "QuasiNewton":
        """Survey the loss's minima. With `restarts=0`, stay with the one that the model's own start leads to."""
        objective = centred_objective(task, weighting, _pilot_starts(task))
        first, origin = objective.centre, np.zeros((1, objective.centre.size))
        if restarts == 0:
            return cls(objective, origin, origin[:0], 0, first)

        is_regression = task.problem.origin.anchors is not None
        is_nearly_convex = is_regression and bool(task.objective.scorer.site_losses) and not task.loss.bounded
        count = 3 if is_nearly_convex else 32
        if restarts:
            count = max(64, 4 * restarts)
        others = np.reshape(task.pilot.other_starts(count), (-1, first.size))
        minima = _distinct_minima(objective, np.vstack([first, others]))
        if np.linalg.norm(objective.whiten(minima[0])) > _SAME_MINIMUM:
            objective = centred_objective(task, weighting, [minima[0], first])
        rivals = _within_reach(objective, weighting, objective.whiten(minima[1:]))
        if restarts is None or not len(others):
            restarts = 0
        minima = np.vstack([origin, rivals])[:_MAX_MINIMA]
        return cls(objective, minima, objective.whiten(others), restarts, first)

    def batch_size(self, rows: int) -> int:
        target = self.objective.target
        least = 16 if simulated_score(target.objective.scorer) else 1
        affordable = block_size(target.cost + self.first_minimum.size**2, 2**19, 1024)
        return max(least, self.objective.block, affordable)

    def __call__(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        count = len(weights)
        fixed_starts = (np.tile(minimum, (count, 1)) for minimum in self.minima)
        random_starts = (rng.choice(self.other_starts, count) for _ in range(self.restarts))
        best, best_value = np.full((count, self.first_minimum.size), np.nan), np.full(count, -np.inf)
        for starts in itertools.chain(fixed_starts, random_starts):
            z, value = self.objective.maximise(weights, starts)
            is_better = value > best_value + _TIE
            best[is_better], best_value[is_better] = z[is_better], value[is_better]
        return self.objective.theta(best)

    def share_at_other_minima(self, theta: np.ndarray) -> float:
        """The share of these draws that are nearer to another minimum than to the one first reached."""
        first, z = self.objective.whiten(self.first_minimum), self.objective.whiten(theta)
        others = self.minima[np.linalg.norm(self.minima - first, axis=1) > _SAME_MINIMUM]
        distances = [np.linalg.norm(z - minimum, axis=1) for minimum in [first, *others]]
        return float(np.mean(np.argmin(distances, axis=0) > 0))


def _pilot_starts(task: Task) -> Iterator[np.ndarray]:
    """The model's own start, and then a few others, which are made only if they are needed."""
    yield task.pilot.start
    yield from task.pilot.other_starts(4)


def _distinct_minima(objective: WeightedObjective, starts: np.ndarray) -> np.ndarray:
    """The minima that these starts lead to under typical weights, the lowest first. The first start is the centre."""
    z, value = objective.maximise(objective.typical_weights(len(starts)), objective.whiten(starts))
    z[0] = 0
    value[0] = objective.evaluate(z[:1])[0][0] + _TIE
    minima: list[np.ndarray] = []
    for index in np.argsort(-value, kind="stable"):
        is_new = all(np.linalg.norm(z[index] - known) > _SAME_MINIMUM for known in minima)
        if is_new and value[index] > -np.inf:
            minima.append(z[index])
    return objective.theta(np.array(minima))


def _within_reach(objective: WeightedObjective, weighting: Weighting, rivals: np.ndarray) -> np.ndarray:
    """The rival minima that chance in the weights could bring below the lowest."""
    if not len(rivals) or weighting.is_penalty_random:
        return rivals
    weights, size = probe_weights(weighting), rivals.shape[1]
    points = [np.zeros(size), *rivals]
    values = [objective.evaluate(np.tile(z, (len(weights), 1)), weights)[0] for z in points]
    gaps = values[0] - np.array(values[1:])
    return rivals[gaps.mean(axis=1) < 6 * gaps.std(axis=1) + size]


@dataclass(frozen=True)
class CanonicalNewton(QuasiNewton):
    """For logistic and Poisson regressions, whose derivatives are matrix products over many draws.

    It takes whole steps, since the value that a line search needs costs more than the derivatives. The few draws
    that those steps do not settle are solved in the general way.

    Attributes:
        rows: The regression, in the objective's whitened coordinates.
        products: The product of each pair of its columns. None where the rows are so many that the weights hardly
            change the Hessian, and the typical one serves.
    """

    rows: Canonical
    products: np.ndarray | None
    engine = "batched Newton"

    @classmethod
    def if_canonical(cls, task: Task, weighting: Weighting) -> QuasiNewton | None:
        """None unless the loss is that of such a regression. That loss is convex, so it needs no restarts."""
        is_likelihood = task.loss._is_log_loss and not task.objective.with_prior
        rows = Canonical.of(task.problem) if is_likelihood else None
        if rows is None:
            return None
        general = QuasiNewton.of(task, weighting, restarts=0)
        objective = general.objective
        rows = replace(rows, x=rows.x @ objective.root, offset=rows.offset + rows.x @ objective.centre)

        # The curvature is Σ wᵢ hᵢ xᵢxᵢᵀ. Over independent weights of variance 1, its variance is Σ hᵢ² |xᵢ|² xᵢxᵢᵀ.
        h = objective.target.gain * weighting.mean * rows.variance(rows.mean(rows.offset.copy()))
        variance = rows.x.T * (h**2 * np.sum(rows.x**2, axis=1)) @ rows.x
        if weighting.is_by_row and np.linalg.eigvalsh(variance)[-1] < _STEADY_HESSIAN:
            return cls(**vars(general), rows=rows, products=None)
        first, second = np.triu_indices(rows.x.shape[1])
        if len(rows.x) * first.size > _MAX_PRODUCTS:
            return general
        return cls(**vars(general), rows=rows, products=rows.x[:, first] * rows.x[:, second])

    def batch_size(self, rows: int) -> int:
        return max(self.objective.block, block_size(rows + self.first_minimum.size**2, 2**17, 512))

    def __call__(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        rows, size = self.rows, self.first_minimum.size
        pairs = np.zeros((size, size), dtype=int)
        pairs[np.triu_indices(size)] = np.arange(size * (size + 1) // 2)
        pairs = np.maximum(pairs, pairs.T)

        def evaluate(draws: np.ndarray, z: np.ndarray) -> newton.Derivatives:
            row_weights = weights if draws.size == len(weights) else weights[draws]
            # At the centre, where all the draws start, they share one mean.
            mean = rows.mean(z @ rows.x.T + rows.offset if z.any() else rows.offset.copy())
            gradient = row_weights * (rows.y - mean) @ rows.x
            if self.products is None:
                curvature = np.tile(np.eye(size) / self.objective.target.gain, (draws.size, 1, 1))
            else:
                curvature = (row_weights * rows.variance(mean) @ self.products)[:, pairs]
            return np.zeros(draws.size), gradient, curvature

        # The last step is taken too, and with a draw's own Hessian it leaves an error below its square.
        tolerance = 0.003 if self.products is None else 0.02
        end = newton.maximise(
            evaluate,
            np.zeros((len(weights), size)),
            lambda _, move, __: np.vecdot(move, move) < tolerance**2,
            max_steps=7,
            damped=False,
        )
        with np.errstate(all="ignore"):
            theta = self.objective.theta(end.point + end.step)
        if not end.has_converged.all():
            theta[~end.has_converged] = super().__call__(weights[~end.has_converged], rng)
        return theta
