"""`Bootstrap` on a regression with group terms.

With the effects integrated out, a unit g (a top-level group) has an ordinary loss l_g(φ). Each draw is

    argmin Σ w_g l_g(φ) − log prior(ψ)

for Dirichlet weights of mean 1, and its effects then come from their conditional. The variance parameters ψ keep their
prior and its Jacobian, since the likelihood alone often peaks at an sd of 0 or a correlation of ±1.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pandas as pd

from postbayes._engines import bfgs, differences
from postbayes._engines.run import Run
from postbayes._engines.runtime.parallel import block_size
from postbayes._errors import FitError, ModelError, listing
from postbayes._models.mixed import small
from postbayes._models.mixed.coordinates import Coordinates, Effects, Points
from postbayes._models.mixed.elimination import Elimination
from postbayes._models.mixed.marginal import Integral
from postbayes._models.mixed.model import Mixed
from postbayes._models.mixed.quadrature import Quadrature
from postbayes._models.problem import Problem
from postbayes._models.regression.linear import Linear
from postbayes._objective import sampling
from postbayes._objective.mixed.calibration import Clusters
from postbayes._objective.mixed.sampling import MixedDraws, can_integrate, draw
from postbayes._objective.task import Task, prepare
from postbayes._updates.base import Fitted, Outcome, WithoutEffects
from postbayes._updates.bootstrap.dirichlet import Scheme, Solver, Weighting, sample
from postbayes._updates.bootstrap.mixed_errors import MixedErrors
from postbayes._updates.bootstrap.widening import FEWEST_DRAWS, Widening
from postbayes.losses._base import Loss

_POSTERIOR_DRAWS = 2000

_EXPANSION_STEP, _GRADIENT_STEP, _LAST_STEP = 0.1, 0.005, 0.03
"""The lengths, in sds, of the differences for the units' Hessians and for a gradient, and of a search's last step."""

_LEAST_CURVATURE = 0.25
"""A draw's expansion may be flat or curve upwards, so it is given at least this share of the usual curvature."""

_NO_INTEGRAL = (
    "Bootstrap integrates the group effects out. It can do that for nested factors of Normal rows, and for one factor "
    "of other rows, but not for this model. Use Calibrated(), or keep one group term and pass the outermost factor as "
    "cluster=."
)


def bootstrap(loss: Loss, problem: Problem, scheme: Scheme, run: Run) -> Outcome:
    """The posterior of the marginal likelihood's maximiser, under weights on the independent groups."""
    clusters, record = _clusters_or_refuse(loss, problem, scheme, run), run.record
    task = prepare(problem, loss, run)
    ordinary = _weak_posterior(task)
    coordinates = ordinary.marginal.model.coordinates
    names, count = coordinates.names.tolist(), coordinates.coefficient_count
    errors = MixedErrors.of(ordinary, problem.units, run)
    if errors.is_undetermined.any():
        raise FitError(
            f"The rows do not determine {listing(np.array(names[:count])[errors.is_undetermined])}, as happens with "
            "separated or collinear data, and Bootstrap gives the coefficients no prior. Use Calibrated() or Bagged()."
        )

    solver, weighting = _Minimiser.of(ordinary), Weighting.of(clusters.units)
    advice = "Under their weights no minimum was found. Use Calibrated() or Bagged()."
    phi = sample(lambda _: (solver, weighting), scheme, run, advice)[0]
    record.choose(
        priors={name: text for name, text in record.choices["priors"].items() if name not in names[:count]}
    )
    record.note(
        f"Each draw weighs whole groups, by {clusters.name}. The coefficients' prior is not used. The other parameters "
        "keep theirs, since the likelihood alone often peaks at an sd of 0 or a correlation of ±1."
    )
    if len(phi) >= FEWEST_DRAWS:
        widening = Widening(clusters.units, names, record, scheme.widen, is_regular=True)
        phi = errors.widen_variances(errors.widen_coefficients(phi, widening), widening)

    effects = ordinary.effects(phi, run.rng, run.progress.stage("Drawing the effects"))
    return Outcome(
        draws=coordinates.named(phi, effects),
        weights=pd.Series(1.0, problem.index[problem.units.present], name="weight"),
        deferred=partial(_with_effects, task, coordinates, phi, effects),
        without_effects=WithoutEffects(phi, ordinary),
    )


def _clusters_or_refuse(loss: Loss, problem: Problem, scheme: Scheme, run: Run) -> Clusters:
    """The sets of groups that get one weight each, unless a setting or the model cannot be honoured."""
    if not loss._is_log_loss:
        raise ModelError(
            f"With group terms Bootstrap takes only the log loss, since {loss!r} has no likelihood from which to "
            "integrate the effects. Leave the group term out and pass the group as cluster=, or use Robust()."
        )
    for setting in ("penalty", "concentration", "restarts"):
        if getattr(scheme, setting):
            raise ModelError(
                f"With group terms Bootstrap takes no {setting}. Calibrated() and Bagged() keep the model's whole "
                "prior. Or leave the group term out, and pass the group as cluster=."
            )
    model = Mixed.of(problem)
    if model.coordinates.linear.coefficients.bounded:
        raise ModelError(
            "With group terms Bootstrap cannot keep to a prior's bounds on a coefficient. Use Calibrated() or Bagged()."
        )
    clusters = Clusters.of(model, problem.units, run.record)
    if clusters is None:
        factors = listing([factor.name for factor in model.factors])
        raise ModelError(
            f"Bootstrap weighs independent sets of groups against each other, but the groups of {factors} link most "
            "of the rows, as crossed factors do. Use Bayes() or Bagged(). Or leave the group terms out, and pass two "
            "crossed factors as cluster=[first, second]."
        )
    if not can_integrate(model):
        raise ModelError(_NO_INTEGRAL)
    return clusters


def _weak_posterior(task: Task) -> MixedDraws:
    """The posterior under the default priors of the coefficients. It checks the integral, and gives the errors."""
    problem, linear = task.problem, Linear.of(task.problem.model)
    assert linear is not None
    block = linear.coefficients
    block = replace(block, is_default=np.ones(block.is_default.shape), normal=None, unbounded={})
    linear = replace(linear, coefficients=block, conjugate=None)
    problem = replace(problem, model=replace(problem.model, function=linear))
    task = replace(task, problem=problem, run=replace(task.run, draws=_POSTERIOR_DRAWS, enough=100))

    model = Mixed.of(problem)
    ordinary = draw(model, task)
    sampling.report(task, ordinary.draws)
    for name in ("chains", "sampler"):
        del task.run.record.choices[name]
    if isinstance(ordinary.marginal, Integral):
        return ordinary
    if not model.rows.is_normal:
        raise FitError(_NO_INTEGRAL)
    return MixedDraws(ordinary.draws, Elimination(model))


def _with_effects(
    task: Task, coordinates: Coordinates, phi: np.ndarray, effects: Effects, kept: slice
) -> Fitted:
    """The fit on the regression's whole vector."""
    theta = coordinates.joint(phi[kept], [own[:, kept] for own in effects])
    return Fitted(task, task.objective, theta, None, is_gibbs=False, is_calibrated=True)


@dataclass(frozen=True, eq=False)
class _Minimiser(Solver):
    """BFGS on many draws at once, with gradients by differences.

    Each unit's loss is expanded to second order at the unweighted minimum. A draw starts at the minimum of its own
    weighted expansion, and is whitened by that, so it takes few steps. Of Normal rows only ψ is searched.

    Attributes:
        centre: The unweighted minimum.
        root: Whitens φ there.
        scores: The whitened gradient of each unit's loss, and last that of minus the log prior.
        hessians: Their Hessians.
    """

    integral: Integral
    centre: np.ndarray
    root: np.ndarray
    scores: np.ndarray
    hessians: np.ndarray

    engine = "batched quasi-Newton"

    @classmethod
    def of(cls, ordinary: MixedDraws) -> Self:
        integral, draws = ordinary.marginal, ordinary.draws.theta
        assert isinstance(integral, Integral)
        if isinstance(integral, Quadrature):
            integral = integral.smooth()
        middle, spread = np.median(draws, axis=0), np.linalg.cholesky(np.atleast_2d(np.cov(draws.T)))
        mode = differences.find_mode(
            lambda z: -_losses(integral, middle + z @ spread.T).sum(axis=1), 0 * middle, _EXPANSION_STEP
        )
        if not (np.isfinite(mode.log_density) and mode.is_maximum):
            raise FitError("The marginal likelihood has no clear maximum. Use Calibrated() or Bagged().")
        centre, root = middle + spread @ mode.theta, spread @ mode.root
        steps = _EXPANSION_STEP * root.T

        def scores_at(points: np.ndarray) -> np.ndarray:
            by_point = [differences.jacobian(partial(_losses, integral), point, steps) for point in points]
            return np.array(by_point) / _EXPANSION_STEP

        hessians = differences.jacobian(scores_at, centre, steps) / _EXPANSION_STEP
        return cls(integral, centre, root, scores_at(centre[None])[0].T, hessians.T)

    def batch_size(self, rows: int) -> int:
        return block_size(rows * self.centre.size, 2**21, 512)

    def __call__(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        weights = weights / np.mean(weights, axis=1, keepdims=True, where=weights > 0)
        starts, roots = self._expansions(weights)
        size = starts.shape[1]
        probes = np.eye(size + 1, size, -1) * _GRADIENT_STEP

        def evaluate(active: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            points = starts[active, None] + (z[:, None] + probes) @ roots[active].mT
            values = self._log_density(points.reshape(-1, size), weights[active].repeat(size + 1, axis=0))[0]
            values = values.reshape(-1, size + 1)
            # At a curvature of 1, a forward difference is too low by half its step.
            return values[:, 0], (values[:, 1:] - values[:, :1]) / _GRADIENT_STEP + _GRADIENT_STEP / 2

        with np.errstate(all="ignore"):
            ends = bfgs.maximise(evaluate, np.zeros(starts.shape), smooth=True, last_step=_LAST_STEP)
            phi = starts + np.einsum("nab,nb->na", roots, ends.point)
            if self._solved:
                phi = self._log_density(phi, weights)[1]
        return np.where(ends.has_converged[:, None], phi, np.nan)

    @property
    def _solved(self) -> int:
        """How many coordinates are in closed form given the others."""
        return self.integral.model.coordinates.coefficient_count * isinstance(self.integral, Elimination)

    def _expansions(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The minimum of each draw's expansion in the searched coordinates, and the matrix that whitens them."""
        weights, searched = np.pad(weights, ((0, 0), (0, 1)), constant_values=1), slice(self._solved, None)
        curvatures, axes = np.linalg.eigh(np.tensordot(weights, self.hessians, 1))
        inverses = axes / np.maximum(curvatures, _LEAST_CURVATURE)[:, None] @ axes.mT
        starts = self.centre - np.einsum("nab,nb->na", inverses, weights @ self.scores) @ self.root.T
        root = self.root[searched]
        return starts[:, searched], np.linalg.cholesky(root @ inverses @ root.T)

    def _log_density(self, searched: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Minus the objective at each row of the searched coordinates, under its own row of weights, and its φ."""
        count = self._solved
        phi = np.pad(searched, ((0, 0), (count, 0)))
        points = _points(self.integral.model.coordinates, phi)
        if not isinstance(self.integral, Elimination):
            return points.log_prior - np.vecdot(self.integral.unit_losses(points), weights), phi
        quadratic = self.integral.weighted_quadratic(points, weights)
        factor = small.cholesky(quadratic.form, count)
        phi[:, :count] = small.solve_upper(factor, factor[count]).T
        return points.log_prior - quadratic.loss(phi[:, :count].T), phi


def _points(coordinates: Coordinates, phi: np.ndarray) -> Points:
    """The points of these rows of φ, with a prior that is constant in the coefficients."""
    count = coordinates.coefficient_count
    points = coordinates.at(np.pad(phi[:, count:], ((0, 0), (count, 0))))
    return replace(points, coefficients=np.ascontiguousarray(phi[:, :count].T))


def _losses(integral: Integral, phi: np.ndarray) -> np.ndarray:
    """The units' losses and then minus the log prior, shaped (points, units + 1)."""
    points = _points(integral.model.coordinates, phi)
    return np.column_stack([integral.unit_losses(points), -points.log_prior])
