"""Sandwich calibration: give the posterior the sampling covariance of the loss's minimiser."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from postbayes._engines.modes import Mode
from postbayes._engines.target import log_densities
from postbayes._errors import ModelError
from postbayes._objective.objective import Warp
from postbayes._objective.rates.base import Calibration, Rate
from postbayes._objective.rates.curvature import minimiser
from postbayes._objective.rates.kinks import kinked_spread
from postbayes._objective.rates.noise_bias import NoiseBias
from postbayes._objective.rates.rare_events import for_rare_events
from postbayes._objective.rates.refusal import RefusedError, UndeterminedError
from postbayes._objective.rates.rounded import matched, rounded
from postbayes._objective.rates.small_samples import student_factor, widened
from postbayes._objective.rates.spread import Axes, Spread, smooth_spread
from postbayes._objective.task import Task

_MOST_DISTORTION = 0.9
"""The sd, in nats, by which the tempered loss may depart from its quadratic."""

_MOST_LONE_SHARE = 0.25
"""A parameter has no interval if more of its information than this comes from units that are fitted exactly."""

_MOST_LOG_ERROR = 2.0
"""With so large a standard error in the log of a family's size or shape, the loss is nearly flat to infinity."""

_MOST_NOISE_PARAMETERS = 30
_FEW_ROWS_A_PARAMETER = 6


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
        correction: `HC3` allows for small samples: for each row's or cluster's leverage, for parameters that
            few of them inform, for rare events, and for the noise that the fitted coefficients absorb. `HC0` does
            none of this, and its intervals are too narrow there.
    """

    correction: Literal["HC0", "HC3"] = "HC3"

    def __post_init__(self) -> None:
        if self.correction not in ("HC0", "HC3"):
            raise ModelError(f'Sandwich: correction must be "HC3" or "HC0", not {self.correction!r}.')

    def _calibrate(self, task: Task) -> Calibration:
        spread = measure(task, self, corrected=self.correction == "HC3")
        loose = _loose_noise(task, spread)
        if loose.size:
            raise UndeterminedError(self, f"the rows hardly determine {task.names(loose)}", loose)
        return self._adjusted(task, spread)

    def _adjusted(self, task: Task, spread: Spread, *, is_quadratic: bool = False) -> Calibration:
        """The calibration, from the minimiser and its sampling covariance."""
        mode, moves = spread.mode, spread.axes.moves
        if not np.trace(spread.covariance) > 0:
            raise RefusedError(self, "the loss fits every row exactly")
        rate = float(spread.rate or mode.theta.size / np.trace(spread.covariance))
        gain = _gain(task, mode, rate) if _needs_gain(task) and not is_quadratic else 1.0

        covariance = self._covariance(task, spread, rate)
        matrix, shift = warp_matrix(spread, covariance, gain * rate), np.zeros(mode.theta.size)
        bias = noise_bias(task, spread, covariance) if self.correction == "HC3" else None
        if spread.ties:
            covariance, move = spread.ties.spanned(covariance, spread.axes.contrasts)
            gain, shift = spread.ties.gain, mode.root @ spread.axes.basis @ move
            matrix = warp_matrix(spread, covariance, gain * rate)
            task.run.record.note(
                "The response has many ties, so its quantile jumps between their values. Each interval spans "
                "those that a bootstrap reaches."
            )
        elif bias:
            shift = bias.correction()
            if not is_quadratic:  # A Gaussian at the mode has no skew or drift of its own to undo.
                covariance[np.ix_(moves, moves)] /= bias.swelling(gain * rate)
                matrix = warp_matrix(spread, covariance, gain * rate)
                lean = bias.lean(gain * rate) if task.loss.bounded else 0
                shift -= np.linalg.solve(matrix, bias.drift(gain * rate) + lean)

        by_cluster = ", by cluster" if task.problem.units.is_clustered else ""
        task.run.record.choose(calibration=f"sandwich ({self.correction}{by_cluster})")
        return Calibration(rate, mode.theta + shift, Warp(mode.theta, matrix, gain, shift), is_local=True)

    def _covariance(self, task: Task, spread: Spread, rate: float) -> np.ndarray:
        """V on the spread's axes, with no covariance between the location and the noise."""
        basis, moves = spread.axes.basis, spread.axes.moves
        variances, vectors = np.linalg.eigh(basis.T @ spread.covariance @ basis * (moves[:, None] == moves))
        # Where the rows show no noise at all, that of the others stands in.
        variances[variances < 1e-10 * variances[-1]] = 1 / rate
        covariance = vectors * variances @ vectors.T
        _withhold_lone(task, spread)
        if self.correction == "HC0":
            return covariance
        return for_rare_events(task, spread, _for_small_samples(spread, covariance, rate))


def measure(task: Task, rule: object, *, corrected: bool) -> Spread:
    """Find the loss's minimiser, and how it varies."""
    if task.loss.smooth:
        spread = smooth_spread(task, minimiser(task, rule), corrected)
        if task.noise is None:
            return spread
        root = spread.mode.root
        return replace(spread, covariance=spread.covariance + root.T @ task.noise @ root)
    smooth = rounded(task)
    if smooth is None:
        return kinked_spread(task, rule, corrected)
    mode = minimiser(smooth, rule)
    mode, covariance, rate = matched(task, mode, smooth_spread(smooth, mode, corrected).covariance)
    return Spread(mode, covariance, Axes.at(task, mode), rate=rate)


def warp_matrix(spread: Spread, covariance: np.ndarray, rate: float) -> np.ndarray:
    """The C for which λ Cᵀ H C = V⁻¹. Whitened by the curvature, H is the identity and C is (λ V)^(−½)."""
    root, basis = spread.mode.root, spread.axes.basis
    variances, vectors = np.linalg.eigh(basis @ covariance @ basis.T)
    return root @ (vectors / np.sqrt(rate * variances)) @ vectors.T @ np.linalg.inv(root)


def _loose_noise(task: Task, spread: Spread) -> np.ndarray:
    """The coordinates of a family's noise along which the loss is nearly flat, as far as infinity."""
    root, noise = spread.mode.root, spread.axes.coordinates[~spread.axes.moves]
    if not task.problem.likelihood.noise_blocks:  # Only a formula's are known to be logs.
        return noise[:0]
    # Far out the gradients vanish along with the curvature, so the others' variance is a floor.
    floor = np.median(np.linalg.eigvalsh(spread.covariance)) * np.sum(root[noise] ** 2, axis=1)
    variances = np.maximum(np.diag(root @ spread.covariance @ root.T)[noise], floor)
    return noise[variances > _MOST_LOG_ERROR**2]


def _withhold_lone(task: Task, spread: Spread) -> None:
    """Give no interval for the parameters that rest on a unit with no residual."""
    if spread.filling is None:
        return
    lone = spread.axes.coordinates[spread.filling.support.lone > _MOST_LONE_SHARE]
    unit = "row" if not task.problem.units.is_clustered else "cluster"
    task.run.record.withhold(
        [task.problem.parameters.coordinates[each] for each in map(int, lone)],
        f"the estimate rests on a single {unit}, which is fitted exactly and so shows nothing of its own noise",
    )


def _for_small_samples(spread: Spread, covariance: np.ndarray, rate: float) -> np.ndarray:
    """Widen the covariance until each parameter has at least Student's interval on its own degrees of freedom."""
    if spread.filling is None:
        return covariance
    support, count, axes = spread.filling.support, spread.filling.count, spread.axes
    location = support.variance * student_factor(np.minimum(support.design_df, support.tail_df))
    location = np.where(support.lone > _MOST_LONE_SHARE, support.variance, location) + support.lone / rate
    noise = support.variance * student_factor(support.tail_df) * count / max(count - axes.moves.sum(), 1)
    return widened(covariance, axes.contrasts, np.where(axes.moves, location, noise))


def noise_bias(task: Task, spread: Spread, covariance: np.ndarray) -> NoiseBias | None:
    """The means to correct the noise, if there is any and its bias is worth the work."""
    mode, moves, filling = spread.mode, spread.axes.moves, spread.filling
    if filling is None or task.noise is not None or not 0 < np.sum(~moves) <= _MOST_NOISE_PARAMETERS:
        return None
    if moves.sum() < 0.05 * np.sqrt(2 * filling.count):  # The bias is about p / √(2n) standard errors.
        return None
    directions = mode.root @ spread.axes.basis
    return NoiseBias(
        loss=task.objective.replace(with_prior=0.0, rate=1.0),
        theta=mode.theta,
        location=directions[:, moves],
        covariance=filling.unbiased[np.ix_(moves, moves)],
        noise=directions[:, ~moves],
        error=np.sqrt(np.diag(covariance)[~moves]),
    )


def _needs_gain(task: Task) -> bool:
    """A bounded loss keeps its own shape, which shows its rival modes, unless the rows are too few to hold it in."""
    if not task.loss.bounded:
        return task.loss.smooth
    return (
        task.loss._density_power is not None
        and task.problem.count < _FEW_ROWS_A_PARAMETER * task.problem.model.size
    )


def _gain(task: Task, mode: Mode, rate: float) -> float:
    """The least power of two by which to raise the rate, for the loss to be nearly quadratic over its posterior.

    The warp gives the right covariance at any rate, if the loss is quadratic. At a very low one the
    posterior spreads to where it is not, and the warp would turn that distortion into the parameters.
    """
    white, gain = np.random.default_rng(0).standard_normal((128, mode.theta.size)), 1.0
    while gain < 1e9:
        alone = task.objective.replace(with_prior=0.0, rate=float(gain * rate))
        heights = log_densities(alone, mode.theta + white @ mode.root.T / np.sqrt(alone.rate))
        gaps = (heights + np.sum(white**2, axis=1) / 2)[np.isfinite(heights)]
        if (
            gaps.size > 0.95 * len(white)
            and np.abs(gaps - np.median(gaps)).max() < 1e3
            and gaps.std() < _MOST_DISTORTION
        ):
            break
        gain *= 2
    task.run.record.choose(sandwich_gain=gain)
    return gain
