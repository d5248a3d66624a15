"""Draw a mixed model's ordinary posterior by the cheapest route that passes its own checks.

Given the variance parameters ψ, the coefficients of Normal rows are Normal but for their prior, with a spread that
grows with the group sds. That funnel is undone by sampling ζ = Lᵀ (β − mean), where L Lᵀ is their precision given ψ.
Other families do the same with the Normal rows that approximate theirs. It is only a change of variables.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from postbayes._engines import adaptive, differences
from postbayes._engines.importance import normalise_weights
from postbayes._engines.modes import Mode
from postbayes._engines.run import Run
from postbayes._engines.runtime.progress import Tick
from postbayes._engines.target import Sample
from postbayes._errors import FitError
from postbayes._models.mixed import small
from postbayes._models.mixed.coordinates import Effects, Points
from postbayes._models.mixed.elimination import Elimination, Quadratic
from postbayes._models.mixed.laplace import Laplace
from postbayes._models.mixed.marginal import Integral, Marginal, by_blocks
from postbayes._models.mixed.model import Mixed
from postbayes._models.mixed.quadrature import MAX_DISTORTION, Quadrature
from postbayes._models.problem import Problem
from postbayes._objective import sampling
from postbayes._objective.mixed import sweeps
from postbayes._objective.mode_search import PosteriorModes
from postbayes._objective.objective import Objective
from postbayes._objective.sampling import Draws
from postbayes._objective.task import Task
from postbayes._objective.values import model_values

_MAX_VARIANCE_PARAMETERS = 16
_LEAST_EFFICIENCY = 0.04
_PROBES = 48


@dataclass(frozen=True)
class MixedDraws:
    """Draws of a mixed model's ordinary posterior.

    Attributes:
        draws: Those of φ, with their diagnostics.
        marginal: The likelihood of φ. If it is an `Integral`, that gives the effects for any φ.
        sampled_effects: The effects that were sampled along with φ, if they were.
    """

    draws: Draws
    marginal: Marginal
    sampled_effects: Effects | None = None

    def effects(self, phi: np.ndarray, rng: np.random.Generator, tick: Tick | None = None) -> Effects:
        """The effects that go with the first so many draws of φ, which may have been moved since."""
        coordinates = self.marginal.model.coordinates
        points = coordinates.at(phi)
        if isinstance(self.marginal, Integral):
            return self.marginal.draw_effects(points, rng, tick)
        assert isinstance(self.marginal, Laplace)
        assert self.sampled_effects is not None
        effects, sampled = [own[:, : len(phi)] for own in self.sampled_effects], self.draws.theta
        if np.array_equal(phi, sampled[: len(phi)]):
            return effects
        change = points.coefficients - coordinates.at(sampled[: len(phi)]).coefficients
        return self.marginal.move_effects(effects, coordinates.at(np.median(sampled, axis=0)[None]), change)


def draw(model: Mixed, task: Task) -> MixedDraws:
    """Draw φ with the effects integrated out or, where that cannot be done, together with them."""
    run = task.run
    if run.engine == "independence" or (run.engine == "auto" and not Elimination.is_slow(model)):
        drawn = _draw_marginally(model, run)
        if drawn is not None:
            return drawn
    if run.engine in ("independence", "smc"):
        raise FitError(
            f'The engine "{run.engine}" needs a mode, and this posterior has no useful one. Use "nuts".'
        )
    return _draw_jointly(model, task)


def _draw_jointly(model: Mixed, task: Task) -> MixedDraws:
    """Draw φ and the effects by sweeps that use the model's structure or, failing those, by NUTS."""
    swept = None
    if task.run.engine == "auto":
        swept = sweeps.sample(model, task.run)
        if swept is None:
            task.run.record.note("The sampler for group effects did not converge here, so NUTS drew them.")
    draws, effects = swept or _draw_by_nuts(model, task)
    return MixedDraws(draws, Laplace(model, [own.mean(axis=1, keepdims=True) for own in effects]), effects)


def _draw_by_nuts(model: Mixed, task: Task) -> tuple[Draws, Effects]:
    task = replace(task, problem=_with_extra_covariances(task.problem, model))
    objective = Objective.of(task.problem).replace(weights=model.weights)
    joint = sampling.draw(task, objective, PosteriorModes([]), task.pilot.start, task.run.draws)
    sample = replace(joint.sample, theta=joint.sample.theta[..., model.coordinates.positions])
    return replace(joint, sample=sample), model.coordinates.effects_of(
        model_values(task.problem, joint.theta)
    )


def can_integrate(model: Mixed) -> bool:
    """Whether the model has an `Integral`."""
    return Elimination.is_affordable(model) if model.rows.is_normal else Quadrature.applies(model)


def _with_extra_covariances(problem: Problem, model: Mixed) -> Problem:
    """The problem whose group terms have the `extra` covariances of the model's factors."""
    coordinates, groups = model.coordinates, list(model.coordinates.linear.groups)
    for factor, terms in zip(model.factors, coordinates.terms, strict=True):
        if factor.extra is not None:
            for term, columns in zip(terms, coordinates._columns(terms), strict=True):
                groups[term] = replace(groups[term], extra=factor.extra[columns, columns])
    linear = replace(coordinates.linear, groups=tuple(groups))
    return replace(problem, model=replace(problem.model, function=linear))


def _draw_marginally(model: Mixed, run: Run) -> MixedDraws | None:
    """Draw φ alone. None if the effects cannot be integrated out, or no proposal suits the posterior."""
    coordinates = model.coordinates
    flexible = coordinates.size - coordinates.coefficient_count
    is_bounded = coordinates.linear.coefficients.bounded
    if not can_integrate(model) or is_bounded or flexible > _MAX_VARIANCE_PARAMETERS:
        return None
    run.progress.stage("Finding the mode")
    with np.errstate(all="ignore"):
        target, mode = _Target.at_mode(model)
        if not np.isfinite(mode.log_density):
            return None
        run.progress.stage("Fitting a proposal")
        sampler = adaptive.Sampler(target, mode, flexible, run.rng)
        checked = target.checked(sampler)
        if checked is None:
            return None
        sampler.evaluate = checked[0]
        if sampler.adapt() > 1:  # The proposal has moved, to where more nodes may be needed.
            checked = target.checked(sampler)
        insists = run.engine == "independence"
        if checked is None or (sampler.efficiency < _LEAST_EFFICIENCY and not insists):
            return None
        sampler.evaluate, distortion = checked
        wanted = np.clip(1.1 * run.enough, 0.27 * run.draws, 0.5 * run.draws)
        for effort in (1, 2, 4):
            draws = _diagnosed(model, sampler.sample(sampling.chain_length(run.draws), run.progress, effort))
            if draws.mixes_well(1.01) and draws.least_ess >= wanted:
                break
    if not (insists or draws.mixes_well(1.01)):
        return None
    _report(checked[0].integral, distortion, run)
    return MixedDraws(draws, checked[0].integral)


def _diagnosed(model: Mixed, sample: Sample) -> Draws:
    values = model.coordinates.named(sample.theta.reshape(-1, sample.theta.shape[2]))
    return Draws.of_values(sample, values, model.coordinates.parameters.labels)


def _report(integral: Integral, distortion: float, run: Run) -> None:
    if not isinstance(integral, Quadrature):
        run.record.choose(effects="integrated out exactly")
        return
    method = "Laplace's approximation" if integral.order == 1 else f"quadrature of order {integral.order}"
    run.record.choose(effects=f"integrated out by {method}")
    text = (
        f"The effects are integrated out by {method}, whose log likelihood is within {distortion:.2g} (sd) of that "
        f"of finer rules over the posterior, where {MAX_DISTORTION} is allowed."
    )
    run.record.assess("quadrature", distortion, "pass", text)


@dataclass(frozen=True, eq=False)
class _Target:
    """The posterior of (ψ, ζ).

    Attributes:
        normal: The Normal rows, which are the model's or approximate them.
        prior: The form of a `Quadratic` that approximates minus the coefficients' log prior.
    """

    integral: Integral
    normal: Elimination
    prior: np.ndarray

    @classmethod
    def at_mode(cls, model: Mixed) -> tuple[Self, Mode]:
        """The target whose approximations are made at its own mode, and that mode."""
        count, phi = model.coordinates.coefficient_count, np.zeros(model.coordinates.size)
        target, start = cls._around(model, phi, None), np.zeros(phi.size)
        # With no other factor to move them, a few rounds of this are Newton's method for the coefficients.
        for _ in range(1 if model.rows.is_normal else 3):
            phi = target(start[None])[1][0]
            target = cls._around(model, phi, target)
        for _ in range(2):
            mode = target._find_mode(start)
            phi = target(mode.theta[None])[1][0]
            if not (np.isfinite(mode.log_density) and np.isfinite(phi).all()):
                return target, mode
            target = cls._around(model, phi, target)
            if model.rows.is_normal:
                return target, mode
            start = np.append(phi[count:], target._whitened(phi))
        return target, target._find_mode(start)

    def __call__(self, points: np.ndarray, tick: Tick | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The log density at each row, and its φ."""
        coordinates, count = self.integral.model.coordinates, self._count
        psi, zeta = np.split(points, [coordinates.size - count], axis=1)
        variances, is_exact = (
            coordinates.at(np.hstack([np.zeros_like(zeta), psi])),
            self.integral is self.normal,
        )

        def of_block(block: slice) -> tuple[np.ndarray, np.ndarray]:
            quadratic, factor = self._conditional(variances[block])
            coefficients = small.solve_upper(factor, factor[count] + zeta[block].T)
            return coefficients, -small.log_determinant(factor) - (
                quadratic.loss(coefficients) if is_exact else 0
            )

        blocks = by_blocks(of_block, len(points), self.normal.terms, tick if is_exact else None)
        coefficients, log_density = (np.hstack(parts) for parts in zip(*blocks, strict=True))
        phi = np.hstack([coefficients.T, psi])
        whole = coordinates.at(phi)
        if not is_exact:
            log_density -= _total_losses(self.integral, whole, tick)
        return np.nan_to_num(log_density + whole.log_prior, nan=-np.inf, neginf=-np.inf), phi

    def checked(self, sampler: adaptive.Sampler) -> tuple[Self, float] | None:
        """The target with the fewest nodes that suit the sampler's points, and the distortion that they leave."""
        if not isinstance(self.integral, Quadrature):
            return self, 0.0
        log_density, phi = self(sampler.probes(_PROBES))
        # Points that the posterior has next to no mass at count for little.
        weights = normalise_weights(np.minimum(log_density - np.median(log_density) + 3, 0))
        is_kept = weights > 1e-6
        chosen = self.integral.for_points(self.integral.model.coordinates.at(phi[is_kept]), weights[is_kept])
        return chosen and (replace(self, integral=chosen[0]), chosen[1])

    @classmethod
    def _around(cls, model: Mixed, phi: np.ndarray, earlier: Self | None) -> Self:
        """The target whose approximations are made at this φ."""
        coordinates, count = model.coordinates, model.coordinates.coefficient_count
        point = coordinates.at(phi[None])
        if model.rows.is_normal:
            integral = normal = earlier.normal if earlier else Elimination(model)
        else:
            integral = Quadrature.around(model, point, earlier and earlier.normal)
            normal = integral.linearised

        def log_prior(coefficients: np.ndarray) -> np.ndarray:
            return coordinates.at(
                np.hstack([coefficients, np.tile(phi[count:], (len(coefficients), 1))])
            ).log_prior

        steps = 1 / np.sqrt(np.diag(normal.quadratic(point).form[:count, :count, 0]) + 1)
        _, gradient, curvature = differences.derivatives(log_prior, phi[:count], steps)
        precisions, axes = np.linalg.eigh(np.nan_to_num(curvature))
        form = np.zeros((count + 1, count + 1))
        form[:count, :count] = axes * np.maximum(precisions, 0) @ axes.T
        form[count, :count] = form[:count, :count] @ phi[:count] + gradient
        return cls(integral, normal, form)

    @cached_property
    def _count(self) -> int:
        return self.integral.model.coordinates.coefficient_count

    def _conditional(self, variances: Points) -> tuple[Quadratic, np.ndarray]:
        """The Normal rows' loss, and L with a last row that holds Lᵀ mean."""
        quadratic = self.normal.quadratic(variances)
        return quadratic, small.cholesky(quadratic.form + self.prior[..., None], self._count)

    def _whitened(self, phi: np.ndarray) -> np.ndarray:
        """ζ at one φ."""
        factor = self._conditional(self.integral.model.coordinates.at(phi[None]))[1][..., 0]
        return factor[: self._count].T @ phi[: self._count] - factor[self._count]

    def _find_mode(self, start: np.ndarray) -> Mode:
        if self.integral is not self.normal:
            return differences.find_mode(lambda points: self(points)[0], start)
        # Here ζ is a standard Normal, so only ψ is searched.
        size, zeros = start.size - self._count, ((0, 0), (0, self._count))
        mode = differences.find_mode(lambda psi: self(np.pad(psi, zeros))[0], start[:size])
        curvature = np.eye(start.size)
        curvature[:size, :size] = mode.curvature
        return Mode(np.pad(mode.theta, zeros[1]), mode.log_density, curvature)


def _total_losses(marginal: Marginal, points: Points, tick: Tick | None) -> np.ndarray:
    """Each point's loss, from a few points' losses by unit at a time."""
    size, totals = max(16, 2**21 // len(marginal.model.x)), []
    for start in range(0, len(points), size):
        totals.append(marginal.unit_losses(points[start : start + size]).sum(axis=1))
        if tick:
            tick(min(1, (start + size) / len(points)))
    return np.concatenate(totals)
