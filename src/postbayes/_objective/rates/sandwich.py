"""Sandwich calibration: give the posterior the sampling covariance of the loss's minimiser."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import jax
import numpy as np

from postbayes._data.design_limits import ANY_DESIGN
from postbayes._data.units import Units
from postbayes._engines import modes
from postbayes._engines.runtime.compiling import traced_once
from postbayes._engines.runtime.record import Record
from postbayes._engines.target import log_densities
from postbayes._errors import ModelError
from postbayes._models.compiled import CompiledModel
from postbayes._models.distributions import is_discrete
from postbayes._models.regression.linear import Linear
from postbayes._objective.curvature import Axes, Curvature, Meat
from postbayes._objective.objective import CurvatureAdjustment
from postbayes._objective.rates.base import Calibration, Rate, warn_of_persistence
from postbayes._objective.rates.minimiser import RefusedError, UndeterminedError, measure_curvature
from postbayes._objective.rates.model_rate import has_model_rate, rate_at_model
from postbayes._objective.rates.noise_bias import find_noise_bias
from postbayes._objective.small_samples import (
    MAX_LONE_SHARE,
    student_factor,
    top_up_covariance,
    widen_covariance,
)
from postbayes._objective.student_tails import FEW_DF, StudentTails
from postbayes._objective.task import Task
from postbayes._objective.values import jacobian_to_user

_MAX_DISTORTION = 0.9
"""The sd, in nats, by which the tempered loss may depart from its quadratic."""

_MAX_LOG_ERROR = 2.0
"""With so large a standard error in the log of a family's size or shape, the loss is nearly flat to infinity."""

_MAX_LOG_ERROR_BESIDE_KNOWN = 0.15
"""Beside known standard errors the loss levels off as sigma nears 0, and so is far from quadratic much sooner."""

_MAX_ERROR_NEAR_LIMIT = 0.6
"""With so large a standard error in its log, a probability is within 1.7 standard errors of 0."""

_FEW_ROWS_A_PARAMETER = 6

_WEAK_PRIOR_SHARE = 0.2
"""A prior that gives less than this share of a posterior's precision is weak, as the default ones are."""


@dataclass(frozen=True, kw_only=True)
class Sandwich(Rate):
    r"""Calibrate every interval at once, whether or not the model is right.

    With $H$ the loss's Hessian and $K$ the sum of its rows' squared gradients at the minimiser
    $\hat\theta$, that minimiser varies over data sets as $V = H^{-1} K H^{-1}$. The posterior is
    $\pi(\theta) \exp(-\lambda L(\hat\theta + C(\theta - \hat\theta)))$, with $\lambda = D / tr(H^{-1}K)$ and
    $C$ such that $\lambda C^T H C = V^{-1}$. The prior is left as it is.

    Two things keep this sound under heavy tails. Parameters of the noise, such as `sigma`, are calibrated
    apart from those of the location. And if an unbounded loss is far from quadratic over the posterior, it is
    read nearer to its minimiser and weighted more, which leaves $V$ as it is.

    Attributes:
        correction: `HC3` allows for small samples: for each row's leverage (each cluster's, by CR2), for parameters
            that few of them inform, for rare events, and for the noise that the fitted coefficients absorb. `HC0`
            does none of this, and its intervals are too narrow there.
    """

    correction: Literal["HC0", "HC3"] = "HC3"

    _needs_only_sums: ClassVar[bool] = True
    _takes_design: ClassVar[tuple[str, ...]] = ANY_DESIGN

    def __post_init__(self) -> None:
        if self.correction not in ("HC0", "HC3"):
            raise ModelError(f'Sandwich: correction must be "HC3" or "HC0", not {self.correction!r}.')

    def _calibrate(self, task: Task) -> Calibration:
        curvature = measure_curvature(task, self, corrected=self.correction == "HC3")
        undetermined = np.append(_undetermined_noise(task, curvature), _near_limits(task, curvature))
        if undetermined.size:
            reason = f"the rows hardly determine {task.names_of(undetermined)}"
            raise UndeterminedError(self, reason, undetermined, curvature.mode)
        mode, rate = curvature.mode, trace_rate_of(curvature, self)
        rate = float(curvature.rate or rate)

        gain = _gain(task, curvature, rate) if _needs_gain(task) else 1.0
        covariance, shift = self._covariance(task, curvature, rate), np.zeros(mode.theta.size)
        tails = self._report(task, curvature, covariance)
        if curvature.ties is not None:
            covariance, move = curvature.ties.span_bootstrap(covariance, curvature.axes.contrasts)
            gain, shift = curvature.ties.gain, curvature.directions @ move
            task.run.record.note(
                "The response has many ties, so its quantile jumps between their values. Each interval spans "
                "those that a bootstrap reaches."
            )
        elif self.correction == "HC3":
            covariance, shift = _correct_noise(task, curvature, covariance, gain * rate)

        matrix = adjustment_matrix(curvature, covariance, gain * rate)
        adjustment = CurvatureAdjustment(mode.theta, matrix, gain, shift)
        return Calibration(rate, mode.theta + shift, adjustment, is_local=True, tails=tails)

    def _covariance(self, task: Task, curvature: Curvature, rate: float) -> np.ndarray:
        """The V that the posterior is to have, on the axes, with no covariance between location and noise."""
        axes, meat = curvature.axes, curvature.meat
        is_same_block = axes.is_location[:, None] == axes.is_location
        variances, vectors = np.linalg.eigh(axes.basis.T @ curvature.covariance @ axes.basis * is_same_block)
        # Where the rows show no noise at all, that of the others stands in.
        variances[variances < 1e-10 * variances[-1]] = 1 / rate
        covariance = vectors * variances @ vectors.T
        if self.correction == "HC0":
            return covariance
        if curvature.spread is not None:
            prior = task.objective.replace(rate=0.0)
            covariance = detach_from_priors(
                curvature, covariance, lambda: modes.derivatives(prior, curvature.mode.theta)[2]
            )
        elif meat is not None:
            covariance = _widen_for_small_samples(axes, meat, covariance, rate)
        return covariance if meat is None else _widen_for_rare_events(task, curvature, meat, covariance)

    def _report(
        self, task: Task, curvature: Curvature, covariance: np.ndarray, skipped: np.ndarray | None = None
    ) -> StudentTails | None:
        """Record the method, and do the work of `_report_limits` for a task's parameters."""
        problem, record, order = task.problem, task.run.record, curvature.axes.coordinates
        record.choose(calibration=f"sandwich ({self._method(problem.units)})")
        names = np.array(problem.parameters.coordinates, dtype=object)[order]
        parameters = jacobian_to_user(problem, curvature.mode.theta)[order]
        return self._report_limits(curvature, covariance, parameters, names, problem.units, record, skipped)

    def _report_limits(
        self,
        curvature: Curvature,
        covariance: np.ndarray,
        parameters: np.ndarray,
        names: np.ndarray,
        units: Units,
        record: Record,
        skipped: np.ndarray | None,
    ) -> StudentTails | None:
        """Record what limits each parameter's interval, and give the tails that its degrees of freedom call for.

        Each row of `parameters` gives one as a linear function of the vector. They follow the axes, as do
        their `names`, and the mask of any that are `skipped` since the prior decides them.
        """
        axes = curvature.axes
        is_calibrated = np.ones(names.size, dtype=bool) if skipped is None else ~skipped
        support = f"a single {units.noun}, which is fitted exactly and so shows nothing of its own noise"
        if units.period is not None and not units.is_clustered:
            support = "a stretch of the series that is too short to show its own noise"
        record.withhold(names[curvature.is_lone & is_calibrated], f"the estimate rests on {support}")
        if self.correction == "HC0" or curvature.ties is not None:
            return None
        if curvature.spread is not None:
            persistence = curvature.spread.persistence * (axes.is_location & ~curvature.is_lone)
            warn_of_persistence(units, persistence, names, record)

        on_axes = parameters @ curvature.directions
        variances = np.sum(on_axes @ covariance * on_axes, axis=1)
        df, has_df = curvature.df, np.isfinite(curvature.df) & ~curvature.is_lone & is_calibrated
        record.choose(df=dict(zip(names[has_df], df[has_df].round(2).tolist(), strict=True)))
        is_shown = has_df & axes.is_location
        errors = np.sqrt(variances / student_factor(np.minimum(df, 1e9)))[is_shown]
        record.choose(standard_errors=dict(zip(names[is_shown], errors.tolist(), strict=True)))
        has_few = has_df & (df < FEW_DF)
        return StudentTails(parameters[has_few], variances[has_few], df[has_few]) if has_few.any() else None

    def _method(self, units: Units) -> str:
        """The correction and the design, in a few words."""
        if units.are_independent:
            return self.correction
        by = [word for word in units.arguments if word != "weights"]
        return f"{'HC0' if self.correction == 'HC0' else 'CR2'}, by {' and '.join(by)}"


def trace_rate_of(curvature: Curvature, rule: object) -> float:
    """The rate D / tr(H⁻¹ J), which calibrates the D parameters on average."""
    trace = np.trace(curvature.covariance)
    if not trace > 0:
        raise RefusedError(rule, "the loss fits every row exactly")
    return float(len(curvature.covariance) / trace)


def adjustment_matrix(curvature: Curvature, covariance: np.ndarray, rate: float) -> np.ndarray:
    """The C for which λ Cᵀ H C = V⁻¹. Whitened by the Hessian, H is the identity and C is (λ V)^(−½)."""
    root, basis = curvature.mode.root, curvature.axes.basis
    variances, vectors = np.linalg.eigh(basis @ covariance @ basis.T)
    return root @ (vectors / np.sqrt(rate * variances)) @ vectors.T @ np.linalg.inv(root)


def _undetermined_noise(task: Task, curvature: Curvature) -> np.ndarray:
    """The coordinates of a family's noise along which the loss is nearly flat, as far as infinity."""
    noise = curvature.axes.coordinates[~curvature.axes.is_location]
    if not task.problem.likelihood.noise_blocks:  # Only a formula's are known to be logs.
        return noise[:0]
    linear = Linear.of(task.problem.model)
    has_known_errors = linear is not None and linear.known.errors is not None
    most = _MAX_LOG_ERROR_BESIDE_KNOWN if has_known_errors else _MAX_LOG_ERROR
    return noise[_standard_errors(curvature)[noise] > most]


def _near_limits(task: Task, curvature: Curvature) -> np.ndarray:
    """The coordinates that the rows cannot tell from a limit of the family, where no Normal describes the estimate."""
    positions, near = task.problem.model.split(np.arange(task.problem.model.size)), []
    for name in task.problem.likelihood.limit_blocks:
        block = positions.get(name, np.zeros(0, dtype=int)).ravel()
        most = _MAX_ERROR_NEAR_LIMIT if block.size == 1 else _MAX_LOG_ERROR
        near.extend(block[_standard_errors(curvature)[block] > most])
    return np.array(near, dtype=int)


def _standard_errors(curvature: Curvature) -> np.ndarray:
    """Each coordinate's. Far out the scores vanish along with the Hessian, so the others' variance is a floor."""
    root = curvature.mode.root
    floor = np.median(np.linalg.eigvalsh(curvature.covariance)) * np.sum(root**2, axis=1)
    return np.sqrt(np.maximum(np.diag(root @ curvature.covariance @ root.T), floor))


def _widen_for_small_samples(axes: Axes, meat: Meat, covariance: np.ndarray, rate: float) -> np.ndarray:
    """Widen the covariance until each parameter has at least Student's interval on its own degrees of freedom."""
    support, count = meat.support, meat.unit_count
    location = support.variance * student_factor(np.minimum(support.design_df, support.tail_df))
    location = np.where(support.lone > MAX_LONE_SHARE, support.variance, location) + support.lone / rate
    noise = (
        support.variance * student_factor(support.tail_df) * count / max(count - axes.is_location.sum(), 1)
    )
    return widen_covariance(covariance, axes.contrasts, np.where(axes.is_location, location, noise))


def detach_from_priors(
    curvature: Curvature, covariance: np.ndarray, prior_hessian: Callable[[], np.ndarray]
) -> np.ndarray:
    """Keep an informative prior on some coefficients from narrowing the others through chance correlations in V.

    From few units, V predicts any coefficient almost exactly from a few others. So a direction that has the share s
    of its precision from the prior keeps about 1 − s of its correlations. The directions are orthogonal under the
    loss's Hessian, so a prior that fixes a coefficient leaves the sandwich of the model in which it is a constant.
    """
    axes, block = curvature.axes, np.ix_(curvature.axes.is_location, curvature.axes.is_location)
    df = curvature.df[axes.is_location & ~curvature.is_lone].min(initial=np.inf)
    if df >= FEW_DF * axes.is_location.sum():
        return covariance
    directions = curvature.directions[:, axes.is_location]
    precisions, vectors = np.linalg.eigh(np.nan_to_num(directions.T @ prior_hessian() @ directions))
    rotated = vectors.T @ covariance[block] @ vectors
    from_rows = 1 / (1 + precisions.clip(0) * np.diag(rotated))
    kept = np.minimum(from_rows / (1 - _WEAK_PRIOR_SHARE), 1)
    if df >= FEW_DF * np.sum(kept < 1):
        return covariance

    detached = (
        vectors @ (np.outer(kept, kept) * rotated + np.diag((1 - kept**2) * np.diag(rotated))) @ vectors.T
    )
    wanted, covariance = axes.variances(covariance)[axes.is_location], covariance.copy()
    covariance[block] = top_up_covariance(detached, detached, axes.contrasts[block], wanted)
    return covariance


def _widen_for_rare_events(
    task: Task, curvature: Curvature, meat: Meat, covariance: np.ndarray
) -> np.ndarray:
    """Widen the covariance towards the model's own, for each coefficient that rests on a few rare events."""
    if not (task.loss.smooth and has_model_rate(task)):
        return covariance
    axes = curvature.axes
    scarcity = axes.is_location * meat.support.scarcity(len(covariance) / np.trace(meat.products))
    if not (scarcity.any() and _has_discrete_rows(task.problem.model)):
        return covariance
    variances, model_variance = (
        axes.variances(covariance),
        1 / rate_at_model(task, curvature.mode.theta[None]),
    )
    wanted = variances + scarcity * np.maximum(model_variance - variances, 0)
    return widen_covariance(covariance, axes.contrasts, wanted)


@traced_once
def _has_discrete_rows(model: CompiledModel) -> bool:
    by_site: list[bool] = []

    def inspect(theta: jax.Array) -> None:
        by_site.extend(is_discrete(site.distribution) for site in model(theta).sites)

    jax.eval_shape(inspect, np.zeros(model.size))
    return any(by_site)


def _correct_noise(
    task: Task, curvature: Curvature, covariance: np.ndarray, rate: float
) -> tuple[np.ndarray, np.ndarray]:
    """The covariance and the shift to aim for, so that the posterior at this rate is centred on unbiased noise."""
    bias = find_noise_bias(task, curvature, covariance)
    if bias is None:
        return covariance, np.zeros(len(covariance))
    if task.is_gaussian:  # A Gaussian at the mode has no skew or shift of its own to undo.
        return covariance, bias.correction()
    covariance, is_location = covariance.copy(), curvature.axes.is_location
    covariance[np.ix_(is_location, is_location)] /= bias.variance_inflation(rate)
    own_shift = bias.marginal_shift(rate) + (bias.skew_shift(rate) if task.loss.bounded else 0)
    return covariance, bias.correction() - np.linalg.solve(
        adjustment_matrix(curvature, covariance, rate), own_shift
    )


def _needs_gain(task: Task) -> bool:
    """Whether to make the loss nearly quadratic over the posterior.

    A bounded loss keeps its own shape, which shows its rival modes, unless the rows are too few to hold it in, or
    their dependence may leave the rate too low for that, or it levels off towards a limit of the family.
    """
    if task.is_gaussian:
        return False
    if not task.loss.bounded:
        return task.loss.smooth
    if task.problem.likelihood.limit_blocks or task.problem.likelihood.spacing_blocks:
        return task.loss._density_power is not None
    has_few_rows = task.problem.count < _FEW_ROWS_A_PARAMETER * task.problem.model.size
    return task.loss._density_power is not None and (has_few_rows or not task.problem.units.are_independent)


def _gain(task: Task, curvature: Curvature, rate: float) -> float:
    """The least power of two by which to raise the rate, for the loss to be nearly quadratic over its posterior.

    The adjustment gives the right covariance at any rate, if the loss is quadratic. At a very low one the
    posterior spreads to where it is not, and the adjustment would carry that distortion into the parameters.

    For dependent rows the rate and the adjustment both hold Student's factor, which would multiply the loss's skew
    twice over, and move the mean far from the estimate. So the gain starts at that factor's square.
    """
    mode, gain = curvature.mode, 1.0
    if curvature.spread is not None:
        df = curvature.df[curvature.axes.is_location & ~curvature.is_lone].min(initial=FEW_DF)
        gain = float(2 ** np.floor(2 * np.log2(student_factor(df))))
    z = np.random.default_rng(0).standard_normal((128, mode.theta.size))
    while gain < 1e9:
        loss_alone = task.objective.replace(with_prior=0.0, rate=float(gain * rate))
        log_density = log_densities(loss_alone, mode.theta + z @ mode.root.T / np.sqrt(loss_alone.rate))
        remainders = (log_density + np.sum(z**2, axis=1) / 2)[np.isfinite(log_density)]
        is_tame = remainders.size > 0.95 * len(z) and np.abs(remainders - np.median(remainders)).max() < 1e3
        if is_tame and remainders.std() < _MAX_DISTORTION:
            break
        gain *= 2
    task.run.record.choose(sandwich_gain=gain)
    return gain
