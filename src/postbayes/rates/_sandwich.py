"""Sandwich calibration: give the posterior the sampling covariance of the loss's minimiser."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from postbayes._engines.modes import Mode
from postbayes._engines.target import log_densities
from postbayes._errors import ModelError, plural
from postbayes._gibbs.objective import Warp
from postbayes._gibbs.task import Task
from postbayes.rates._base import Calibration, Rate, RefusedError
from postbayes.rates._spread import location_first, measure
from postbayes.rates._units import Units

_MOST_DISTORTION = 0.9
"""The sd, in nats, by which the tempered loss may depart from its quadratic."""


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
        correction: `HC3` allows for each row's or cluster's leverage, and for few clusters. `HC0` does
            neither, and its intervals are too narrow in small samples.
    """

    correction: Literal["HC0", "HC3"] = "HC3"

    def __post_init__(self) -> None:
        if self.correction not in ("HC0", "HC3"):
            raise ModelError(f'Sandwich: correction must be "HC3" or "HC0", not {self.correction!r}.')

    def _calibrate(self, task: Task) -> Calibration:
        return self._adjusted(task, *measure(task, self, corrected=self.correction == "HC3"))

    def _adjusted(
        self, task: Task, mode: Mode, spread: np.ndarray, rate: float | None, *, is_quadratic: bool = False
    ) -> Calibration:
        """The calibration, from the minimiser and its whitened sampling covariance."""
        # Whitened by the curvature, H is the identity and V is `spread`.
        basis, moves = location_first(task, mode)
        spread = basis @ (basis.T @ spread @ basis * (moves[:, None] == moves)) @ basis.T
        size, (variances, axes) = mode.theta.size, np.linalg.eigh(spread)
        if not variances[-1] > 0:
            raise RefusedError(self, "the loss fits every row exactly")
        rate = float(rate or size / variances.sum())
        gain = (
            _gain(task, mode, rate) if task.loss.smooth and not (task.loss.bounded or is_quadratic) else 1.0
        )
        if (unseen := variances < 1e-10 * variances[-1]).any():
            variances[unseen] = 1 / rate
            task.run.record.warn(
                "The rows show nothing of the noise in some combination of the parameters, as when a "
                "level has one row. There the interval is the model's own, and is not calibrated."
            )
        matrix = mode.root @ (axes / np.sqrt(gain * rate * variances)) @ axes.T @ np.linalg.inv(mode.root)

        units = Units.of(task.problem)
        count, noun = units.count, units.noun
        if count < 10 * size and (noun == "row" or count < 10):
            task.run.record.warn(
                f"There are only {plural(count, noun)} for {plural(size, 'parameter')}, so the "
                "calibration of the intervals is itself uncertain."
            )
        task.run.record.choose(calibration=f"sandwich ({self.correction}{', by cluster' * (noun != 'row')})")
        return Calibration(rate, mode.theta, Warp(mode.theta, matrix, gain), is_local=True)


def _gain(task: Task, mode: Mode, rate: float) -> float:
    """The least power of two by which to raise the rate, for the loss to be nearly quadratic over its posterior.

    The warp gives the right covariance at any rate, if the loss is quadratic. At a very low one the
    posterior spreads to where it is not, and the warp would turn that distortion into the parameters.
    """
    white, gain = np.random.default_rng(0).standard_normal((128, mode.theta.size)), 1.0
    while gain < 1e9:
        alone = task.objective.but(with_prior=0.0, rate=float(gain * rate))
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
