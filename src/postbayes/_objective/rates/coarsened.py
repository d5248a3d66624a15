"""The coarsened posterior, which conditions only on the data being near the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from postbayes._data.design_limits import ANY_DESIGN
from postbayes._objective.rates import search
from postbayes._objective.rates.base import Calibration, Rate, warn_of_unused_design
from postbayes._objective.task import Task
from postbayes._validation import number
from postbayes.losses._base import Loss


@dataclass(frozen=True, repr=False)
class Coarsened(Rate):
    r"""The rate $\alpha / (\alpha + n)$, so that the data never count as more than $\alpha$ rows.

    It keeps small flaws of the model from being taken for structure, such as further lags or components.
    It neither calibrates intervals nor bounds an outlier's pull.

    Attributes:
        alpha: To tolerate a shift $\epsilon$ in a probability near a half, use $1 / (2\epsilon^2)$. Given
            several values or none, the rule traces the fit against alpha and takes the curve's elbow.

    Examples:
        >>> Coarsened(1250)
        Coarsened(1250.0)

    References:
        Miller and Dunson (2019).
    """

    alpha: float | Sequence[float] | np.ndarray | None = None

    _takes_design: ClassVar[tuple[str, ...]] = ANY_DESIGN  # It is a fixed rate, and warns as they do.

    def __post_init__(self) -> None:
        if np.iterable(self.alpha) and not isinstance(self.alpha, str):
            object.__setattr__(self, "alpha", search.checked_grid("Coarsened", "alpha", self.alpha, 3))
        elif self.alpha is not None:
            object.__setattr__(self, "alpha", number("Coarsened", "alpha", self.alpha, 0))

    def __repr__(self) -> str:
        return f"Coarsened({'' if self.alpha is None else repr(self.alpha)})"

    def _check_loss(self, loss: Loss) -> None:
        search.require_likelihood(self, loss)

    def _calibrate(self, task: Task) -> Calibration:
        rows, record = task.problem.count, task.run.record
        if isinstance(self.alpha, float):
            alpha = self.alpha
            grid = alpha * np.logspace(-2, 2, 17)
            search.record_curve(task, self, "alpha", grid, "rate", grid / (grid + rows), alpha)
        else:
            alpha = self._find_elbow(task)
        warn_of_unused_design(task.problem, record, "Calibrated() allows for that.", "under Coarsened")
        rate = alpha / (alpha + rows)
        search.report_shrinking(task, rate)
        record.choose(
            calibration=f"coarsened at alpha {alpha:.4g}; intervals are not calibrated", alpha=alpha
        )
        return Calibration(rate, task.pilot.start)

    def _find_elbow(self, task: Task) -> float:
        """The alpha at which the fit, as a curve in log alpha, stands farthest above the chord between its ends."""
        rows, lowest = task.problem.count, max(10, 2 * task.problem.model.size)
        highest = 10 * max(rows, lowest)
        grid = np.geomspace(lowest, highest, 12) if self.alpha is None else np.array(self.alpha)
        tick, fit = task.run.progress.stage("Tracing the fit against alpha"), np.zeros(len(grid))
        for index, rate in enumerate(grid / (grid + rows)):
            objective, theta = search.trial_posterior(task, Calibration(rate, task.pilot.start), 1000)
            fit[index] = -search.prior_and_loss(objective, theta)[1].mean() / rows
            tick((index + 1) / len(grid))
        chord = fit[0] + (fit[-1] - fit[0]) * np.log(grid / grid[0]) / np.log(grid[-1] / grid[0])
        above_chord = (fit - chord)[1:-1]
        alpha = float(grid[1 + np.argmax(above_chord)])
        search.record_curve(task, self, "alpha", grid, "mean log-likelihood of a row", fit, alpha)
        if above_chord.max() > 0.1 * abs(fit[-1] - fit[0]):
            task.run.record.note(
                f"alpha is {alpha:.4g}, the elbow of the fit between {grid[0]:.4g} and {grid[-1]:.4g}. "
                "An elbow moves with that range, so look at the curve."
            )
        else:
            task.run.record.warn(
                f"The fit has no clear elbow between {grid[0]:.4g} and {grid[-1]:.4g}, so alpha = "
                f"{alpha:.4g} is arbitrary. Give a wider range, or one number."
            )
        return alpha
