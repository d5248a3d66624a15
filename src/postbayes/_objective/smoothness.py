"""Choose how smooth each `s(x)` is, by restricted maximum likelihood on the loss's quadratic expansion.

The loss is taken for minus a log likelihood times a dispersion φ. At a fixed rate φ is one over that rate. Otherwise it
is the sandwich's variance of the smooth's coefficients over the one that the Hessian implies. So overdispersion and
clusters are not mistaken for wiggles. The fit, φ and the penalties λ = φ P are found in turn until they settle.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array

from postbayes._engines import modes
from postbayes._engines.modes import MAX_COORDINATES, Mode
from postbayes._engines.runtime.compiling import compiled, on_device
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, FitError, ModelError, plural
from postbayes._models.problem import Problem
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.linear import Linear
from postbayes._models.regression.smooths import Roughness
from postbayes._objective.objective import Objective, row_derivatives
from postbayes.losses._base import Loss

_MAX_ROUNDS = 25
_MAX_SWEEPS = 20

_SETTLED = 0.02
"""The search ends when a round changes no effective degrees of freedom, and no log dispersion, by more."""

_STEP = 0.1
_PENALTIES = np.exp(np.arange(9.0, -35, -_STEP))
"""The penalties that are tried, as multiples of the information on a smooth's first curve. The largest gives a line."""

_LEAST_DISPERSION = 0.1
"""Clusters or times lower a dispersion to no less than this share of independent rows'. A few may show no noise."""


class Smoothness(NamedTuple):
    """What was chosen for each smooth. A fit's anchors hold it.

    Attributes:
        loss: The text of the loss that the dispersions are for.
        edf: The effective degrees of freedom, which are 1 for a straight line.
    """

    loss: str
    precisions: np.ndarray
    dispersions: np.ndarray
    edf: np.ndarray

    @classmethod
    def held_by(cls, problem: Problem) -> Self | None:
        """The choice that has been made for a problem, if any has."""
        held = (problem.origin.anchors or {}).get("smoothness")
        return None if held is None else cls(**held)

    def applied_to(self, problem: Problem) -> Problem:
        """The problem with these precisions in its model, and this choice among its anchors."""
        linear = Linear.of(problem.model)
        assert linear is not None
        assert linear.roughness is not None
        linear = replace(linear, roughness=on_device(linear.roughness.at(self.precisions)))
        problem = replace(problem, model=replace(problem.model, function=linear))
        return problem.with_origin(anchors={**(problem.origin.anchors or {}), "smoothness": self._asdict()})


class Expansion(NamedTuple):
    """The loss as ½ uᵀ D u − bᵀ u in the penalised coefficients, with the other coefficients at their best.

    Attributes:
        information: D.
        pull: b.
        members: As in `Roughness`.
        tilt: The gradient t in u of the log determinant of the Hessian. It is 0 if the loss is quadratic.
    """

    information: np.ndarray
    pull: np.ndarray
    members: np.ndarray
    tilt: np.ndarray

    @classmethod
    def at_mode(
        cls, penalty: Roughness, theta: np.ndarray, hessian: np.ndarray, loss: Objective | None = None
    ) -> Self:
        """The expansion from the minimiser of the loss and this penalty, and the Hessian of both.

        Without the `loss` itself, that Hessian is taken to be the same everywhere.
        """
        count = penalty.matrix.shape[1]
        root = Mode(theta[:count], 0.0, hessian[:count, :count]).root
        root = np.pad(root, ((0, theta.size - count), (0, 0)))  # The noise stays as it is.
        moves, gradient = penalty.moves(root), np.zeros(theta.size)
        if loss is not None:
            gradient = _log_determinant_gradient(loss, theta, root)
        precision = _inverse(moves @ moves.T)
        information, tilt = precision - np.diag(penalty.weights), precision @ moves @ (gradient @ root)
        return cls(information, precision @ penalty.coefficients(theta), penalty.members, tilt)

    def covariance(self, penalties: np.ndarray) -> np.ndarray:
        """C = (D + λ)⁻¹."""
        return _inverse(self.information + np.diag(penalties @ self.members))

    def edf(self, penalties: np.ndarray) -> np.ndarray:
        """Each smooth's effective degrees of freedom: 1 for its line, and its part of tr(C D)."""
        return 1 + self.members @ np.diag(self.covariance(penalties) @ self.information).clip(0, 1)

    def dispersions(self, penalties: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Each smooth's φ, from the sampling variance of each coefficient over its entry of C. At φ = 1, V = C D C."""
        covariance = self.covariance(penalties)
        implied = np.diag(covariance @ self.information @ covariance).clip(0)
        return self.members @ (variances * np.diag(covariance)) / (self.members @ implied + 1e-300)

    def best_penalties(self, penalties: np.ndarray, dispersions: np.ndarray) -> np.ndarray:
        """The λ of greatest marginal likelihood, found for one smooth at a time from these."""
        penalties = penalties.copy()
        for _ in range(_MAX_SWEEPS if penalties.size > 1 else 1):
            before = self.edf(penalties)
            for smooth, dispersion in enumerate(dispersions):
                penalties[smooth] = self._best_penalty(penalties, smooth, dispersion)
            if np.abs(self.edf(penalties) - before).max() < _SETTLED:
                break
        return penalties

    def _best_penalty(self, penalties: np.ndarray, smooth: int, dispersion: float) -> float:
        own, covariance = self.members[smooth] > 0, self.covariance(penalties)
        precision = _inverse(covariance[np.ix_(own, own)])
        d, axes = np.linalg.eigh(precision - penalties[smooth] * np.eye(own.sum()))
        if not d[-1] > 0:
            return penalties[smooth]
        is_informed = d > 1e-10 * max(d[-1], penalties[smooth])
        d, to_own = d[is_informed], covariance[:, own] @ precision @ axes[:, is_informed]
        b, t = self.pull @ to_own, self.tilt @ to_own

        # With the other smooths integrated out, û = b / (d + λ), and by Laplace's approximation
        # −2 log p(y | λ) = Σ log(1 + d / λ) + (t − b / φ) û + constant.
        tried = (d.max(initial=0) * _PENALTIES)[:, None]
        tried = tried[tried[:, 0] > 1e-5 * d.min(initial=np.inf)]
        if not tried.size:
            return penalties[smooth]
        criterion = np.sum(np.log1p(d / tried) + (t - b / dispersion) * b / (d + tried), axis=1)
        return float(tried[0, 0] * np.exp(-_STEP * _lowest_point(criterion)))


def _lowest_point(values: np.ndarray) -> float:
    """The position of the least value, refined by a parabola through its neighbours."""
    best = int(np.argmin(values))
    if not 0 < best < values.size - 1:
        return best
    before, least, after = values[best - 1 : best + 2]
    return best + (before - after) / (2 * (before - 2 * least + after))


@compiled
def _log_determinant_gradient(objective: Objective, theta: Array, root: Array) -> Array:
    """The gradient of tr(Rᵀ H R), which is that of log |H| where R whitens H."""

    def second_derivative(point: Array, axis: Array) -> Array:
        return jax.jvp(lambda at: jax.jvp(objective.total, (at,), (axis,))[1], (point,), (axis,))[1]

    return jax.grad(lambda point: jax.vmap(partial(second_derivative, point))(root.T).sum())(theta)


def _inverse(matrix: np.ndarray) -> np.ndarray:
    """The inverse of a positive definite matrix whose diagonal spans many orders of magnitude."""
    sizes = np.sqrt(np.abs(np.diag(matrix)))
    scale = np.outer(sizes, sizes)
    return np.linalg.inv(matrix / scale) / scale


def refuse_unsuited(problem: Problem, loss: Loss, rate: float | None) -> None:
    """Refuse a loss or a table with which the smoothness of this problem's smooths cannot be chosen."""
    if not problem.smooths:
        return
    is_by_sandwich = rate is None and not problem.has_latent_values and Smoothness.held_by(problem) is None
    if is_by_sandwich and problem.count <= problem.model.size + 1:
        raise DataError(
            f"{plural(problem.count, 'row')} cannot show the noise around {plural(problem.model.size, 'parameter')}. "
            "Give s() a smaller k, or use Bayes()."
        )
    if not (loss.smooth and (loss._sums_over_blocks or problem.is_partial)):
        raise ModelError(
            f"s() chooses its smoothness from the second derivatives of each row's loss, which {loss!r} does not give. "
            "Write ns(x, 4) for a curve of fixed smoothness, or use Calibrated() or Robust()."
        )
    if not problem.has_latent_values and problem.model.size > MAX_COORDINATES:
        raise ModelError(
            f"s() goes with at most {MAX_COORDINATES} parameters, and the model has {problem.model.size:,}. Lower k, "
            "or absorb a long factor, as in y ~ s(x) | g."
        )


def with_smoothness(
    problem: Problem, objective: Objective, loss: Loss, start: np.ndarray, rate: float | None, record: Record
) -> tuple[Problem, Objective, np.ndarray]:
    """The problem and its objective with their smooths' penalties, and a start that suits those.

    `rate` is None unless it is fixed. A choice that the problem holds for this loss is kept.
    """
    assert objective.penalty is not None
    chosen = Smoothness.held_by(problem)
    if chosen is None or chosen.loss != repr(loss):
        if problem.has_latent_values:
            raise ModelError(
                "Beside group terms, s() takes Bayes(), Power with a number, Calibrated(), Robust(), Variational() "
                "or Bagged(). Use one of those, pass the group as cluster, or write ns(x, 4)."
            )
        chosen, start = _choose(problem, objective, loss, start, rate)
        _warn_of_separation(problem, start, record)
    record.choose(edf={term.name: float(edf) for term, edf in zip(problem.smooths, chosen.edf, strict=True)})
    problem, penalty = chosen.applied_to(problem), objective.penalty.at(chosen.precisions, chosen.dispersions)
    return problem, objective.replace(model=problem.model, penalty=on_device(penalty)), start


def _choose(
    problem: Problem, objective: Objective, loss: Loss, theta: np.ndarray, rate: float | None
) -> tuple[Smoothness, np.ndarray]:
    """The smoothness, and the mode that goes with it. The prior takes part, so that there always is one."""
    linear, smooths, edf = Linear.of(problem.model), objective.penalty, np.zeros(1)
    assert linear is not None
    assert smooths is not None
    likelihood = objective if loss._is_likelihood and not linear.is_least_squares else None
    penalties, dispersions = _first_guess(problem, objective, theta)
    least = _least_dispersion(linear, loss, float(dispersions[0]))
    for _ in range(_MAX_ROUNDS):
        penalty, own_rate = smooths.at(penalties), rate or float(1 / dispersions.mean())
        mode = modes.find_mode(objective.replace(penalty=penalty, rate=own_rate), theta, min_gain=1e-3)
        if not np.isfinite(mode.log_density) or mode.flat_coordinates().size:
            raise FitError(
                f"The smoothness of s() cannot be chosen, since {loss!r} and the prior have no clear minimum. Use the "
                "default priors, lower k, or write ns(x, 4)."
            )
        theta, mode = mode.theta, replace(mode, curvature=mode.curvature / own_rate)
        expansion, before = Expansion.at_mode(penalty, theta, mode.curvature, likelihood), (edf, dispersions)
        if rate is None:
            dispersions = np.maximum(_by_sandwich(problem, objective, mode, expansion, penalties), least)
        else:
            dispersions = np.full(penalties.size, _noise_factor(problem, loss, expansion, penalties) / rate)
        penalties = expansion.best_penalties(penalties, dispersions)
        edf = expansion.edf(penalties)
        if max(np.abs(edf - before[0]).max(), np.abs(np.log(dispersions / before[1])).max()) < _SETTLED:
            break
    in_loss = dispersions if rate is None else np.full(penalties.size, 1 / rate)
    return Smoothness(repr(loss), penalties / dispersions, in_loss, edf), theta


def _warn_of_separation(problem: Problem, theta: np.ndarray, record: Record) -> None:
    """Warn if the fit parts binary responses perfectly. The penalty keeps it finite, so no other check would tell."""
    linear = Linear.of(problem.model)
    assert linear is not None
    moves = linear.predictor_moves(theta[:, None]) if FAMILIES[linear.family].is_binary else None
    if moves is None:
        return
    eta = np.asarray(linear.coefficients.origin) @ np.asarray(linear.x) + moves[:, 0]
    zeros, ones = (eta[problem.units.present & (problem.y[0] == value)] for value in (0, 1))
    if zeros.size and ones.size and zeros.max() < ones.min():
        record.warn(
            "The data show separation: the fitted curve predicts every row, so the penalty and the prior decide the "
            "size of the coefficients. Do not rely on their intervals."
        )


def _first_guess(problem: Problem, objective: Objective, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Light penalties, which halve only each smooth's roughest curve, and the dispersion of independent rows."""
    assert objective.penalty is not None
    first, second = row_derivatives(objective, theta, np.eye(theta.size))
    squares, curvatures = (
        np.abs(problem.units.loss_weights @ terms) + 1e-100 for terms in (first**2, second)
    )
    penalties = objective.penalty.light_penalties(curvatures)
    return penalties, np.full(penalties.size, np.median((squares / curvatures)[objective.penalty.positions]))


def _least_dispersion(linear: Linear, loss: Loss, at_start: float) -> float:
    """A floor for when the curve fits the rows exactly, so that they show no noise and would call for no penalty."""
    if FAMILIES[linear.family].is_binary:
        return (
            1.0 if loss._is_log_loss else at_start / 2
        )  # Binary rows have the variance that their mean implies.
    return 1e-3 if "sigma" in linear.extras and loss._scores_density else 1e-100


def _by_sandwich(
    problem: Problem, objective: Objective, mode: Mode, expansion: Expansion, penalties: np.ndarray
) -> np.ndarray:
    """Each smooth's dispersion, by HC2 or by the design's CR2."""
    assert objective.penalty is not None
    curvature = objective.replace(penalty=None).curvature(problem, mode, corrected=True)
    assert curvature.meat is not None
    positions = np.argsort(curvature.axes.coordinates)[objective.penalty.positions]
    dispersions = expansion.dispersions(penalties, curvature.meat.support.variance[positions])
    if curvature.spread is not None:
        by_design = expansion.dispersions(penalties, curvature.spread.variances[positions])
        dispersions = np.maximum(by_design, _LEAST_DISPERSION * dispersions)
    return dispersions


def _noise_factor(problem: Problem, loss: Loss, expansion: Expansion, penalties: np.ndarray) -> float:
    """n / (n − p), by which a noise variance that was fitted beside p effective coefficients is too small."""
    linear, count = Linear.of(problem.model), problem.units.loss_weights.sum()
    assert linear is not None
    if FAMILIES[linear.family].is_discrete or not loss._scores_density:
        return 1.0
    effective = len(linear.x) - expansion.pull.size + np.sum(expansion.edf(penalties) - 1)
    return float(count / max(count - effective, 1))
