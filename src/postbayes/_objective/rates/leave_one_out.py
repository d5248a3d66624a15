"""The rate under which each row is best predicted from all the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from postbayes._errors import ModelError, plural
from postbayes._objective.leave_out import leave_one_out
from postbayes._objective.objective import row_weights
from postbayes._objective.rates import search
from postbayes._objective.rates.base import Calibration, Rate
from postbayes._objective.rates.minimiser import RefusedError
from postbayes._objective.task import Task
from postbayes.losses._base import DISCOUNTED, Loss

_DRAWS = 4000


@dataclass(frozen=True, kw_only=True, repr=False)
class LeaveOneOut(Rate):
    """Maximise the leave-one-out log score. It aims at prediction, and does not calibrate intervals.

    The usual rate is kept unless the best one beats it by two paired standard errors. That is 1 for the log
    loss, and for any other the rate that `Gibbs` finds by default.

    Attributes:
        grid: The rates to try beside the usual one. By default, that times each power of 2 from 1/64 to 4.
    """

    grid: Sequence[float] | np.ndarray | None = None

    _takes_design: ClassVar[tuple[str, ...]] = ("cluster",)

    def __post_init__(self) -> None:
        if self.grid is not None:
            object.__setattr__(self, "grid", search.checked_grid("LeaveOneOut", "grid", self.grid))

    def _check_loss(self, loss: Loss) -> None:
        search.require_sum(self, loss)
        if not loss.predictive:
            raise ModelError(
                f"LeaveOneOut scores a predictive density, and {loss!r} fits none. rates.SafeBayes() scores "
                "the loss itself."
            )

    def _calibrate(self, task: Task) -> Calibration:
        units, record = task.problem.units, task.run.record
        if not task.problem.has_density:
            raise RefusedError(self, "it scores a predictive density, and the model has none")
        if task.problem.model.fixed:
            reason = f"{task.loss!r} leaves part of the distribution out"
            raise RefusedError(self, reason, "Use rates.SafeBayes()")
        if units.count < 3:
            raise RefusedError(self, f"{plural(units.count, units.noun)} cannot show a standard error")
        usual = search.usual_calibration(task)
        others = usual.rate * 2.0 ** np.arange(-6, 3) if self.grid is None else self.grid
        grid = np.union1d(others, usual.rate)
        default = int(np.searchsorted(grid, usual.rate))
        scores, unreliable = _score_rates(task, usual, grid)
        with np.errstate(invalid="ignore"):
            totals = scores @ units.copies
        if not np.isfinite(totals[default]):
            raise RefusedError(self, "the other rows give some row no probability at all")

        best = int(np.nanargmax(totals))
        gain = totals[best] - totals[default]
        deviations = scores[best] - scores[default] - gain / units.count
        error = np.sqrt(units.copies @ deviations**2 * units.count / (units.count - 1))
        chosen = best if gain > 2 * error else default
        comparison = f"gains {gain:.3g} ± {error:.2g} in log score over {usual.rate:.3g}"
        if chosen != default:
            record.note(f"The rate {grid[best]:.3g} {comparison}.")
            search.report_edge(task, self, grid, best)
        elif best != default:
            edge = ", at the edge of the grid," if best in (0, len(grid) - 1) else ""
            record.note(
                f"The rate {grid[best]:.3g}{edge} {comparison}, which is kept since that is within two "
                "standard errors."
            )
        unreliable_rows = max(unreliable[best], unreliable[default])
        if unreliable_rows:
            record.warn(
                f"The leave-one-out scores of {plural(unreliable_rows, 'row')} could not be estimated well, so the "
                "choice of rate is in doubt. rates.SafeBayes() does not need them."
            )
        search.report_shrinking(task, grid[chosen], usual.rate)
        search.record_curve(task, self, "rate", grid, "leave-one-out log score", totals, grid[chosen])
        record.choose(calibration=f"leave-one-out rate, {search.FOR_PREDICTION}")
        return replace(usual, rate=float(grid[chosen]))


def _score_rates(task: Task, usual: Calibration, grid: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The log scores, shaped (rates, distinct units), and for each rate the number of unreliable rows."""
    units, tick = task.problem.units, task.run.progress.stage("Leaving rows out")
    is_scored = units.present
    if task.loss.bounded:  # A robust fit predicts clean rows, and outliers would pull its rate to 0.
        is_scored = is_scored & (row_weights(task.objective, usual.start[None]) >= DISCOUNTED)
        discounted = int(units.frequency @ ~is_scored)
        if discounted:
            task.run.record.note(f"LeaveOneOut did not score {plural(discounted, 'discounted row')}.")
    scores, unreliable = [], []
    for rate in grid:
        objective, theta = search.trial_posterior(task, replace(usual, rate=rate), _DRAWS)
        left_out = leave_one_out(task, objective, theta, tails=False, centre=False)
        scores.append(units.totals(np.where(is_scored, left_out.log_score, 0)))
        unreliable.append(int(np.sum(left_out.unreliable & is_scored)))
        tick(len(scores) / len(grid))
    return np.array(scores), unreliable
