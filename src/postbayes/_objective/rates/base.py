"""What a rule for the learning rate is asked, and what it answers."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from postbayes._data.design_limits import DesignLimit
from postbayes._data.units import Units
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError, listing, plural
from postbayes._models.problem import Problem
from postbayes._objective.objective import CurvatureAdjustment, Objective, row_derivatives
from postbayes._objective.rates.minimiser import RefusedError, find_minimiser, measure_curvature
from postbayes._objective.student_tails import StudentTails
from postbayes._objective.task import Task
from postbayes._objective.values import jacobian_to_user
from postbayes._validation import number
from postbayes.losses._base import Loss

_MAX_GRADIENTS = 2**27

_FEW_SWINGS = 14
"""T (1 − ρ) is below this for 95% of random walks (Dickey and Fuller 1979)."""


@dataclass(frozen=True)
class Calibration:
    """A rule's answer.

    Attributes:
        rate: The scalar rate.
        start: Where to begin looking for the posterior's mode.
        adjustment: The curvature adjustment, if one number is not enough.
        is_local: Whether it was taken at one mode of the loss, so that the draws should stay in that basin.
        tails: What to do to the draws of the parameters that have few degrees of freedom, if any have.
    """

    rate: float
    start: np.ndarray
    adjustment: CurvatureAdjustment | None = None
    is_local: bool = False
    tails: StudentTails | None = None

    def apply_to(self, objective: Objective) -> Objective:
        """The posterior under this calibration."""
        gain = self.adjustment.gain if self.adjustment else 1.0
        return objective.replace(
            rate=float(self.rate * gain), adjustment=self.adjustment or objective.adjustment
        )


class Rate:
    """A rule for the learning rate. To add one, subclass this and write `choose`.

    Examples:
        >>> class Cautious(Rate):
        ...     '''No direction's interval is too narrow.'''
        ...
        ...     def choose(self, gradients, hessian):
        ...         ratios = np.linalg.eigvals(np.linalg.solve(hessian, gradients.T @ gradients))
        ...         return 1 / ratios.real.max()
    """

    _needs_only_sums: ClassVar[bool] = False
    """Whether the rule needs nothing of the rows but sums of their losses and derivatives at their own weights."""

    _takes_design: ClassVar[tuple[str, ...]] = ("cluster", "weights")
    """The side columns that the rule honours. `choose` is given independent units, which other designs lack."""

    def choose(self, gradients: np.ndarray, hessian: np.ndarray) -> float:
        """The rate, from the loss's derivatives at its minimiser.

        Coefficients are in the units of the data, and constrained parameters on the real line (log sigma).

        Args:
            gradients: Shaped (n, parameters), with a row for each independent unit: each copy of a row of
                the data, or else each cluster. They include any sampling weights.
            hessian: That of the total loss. It is positive definite.
        """
        raise ModelError(f"{type(self).__name__} does not define choose(gradients, hessian).")

    def __repr__(self) -> str:
        settings = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        changed = [setting.name for setting in settings if getattr(self, setting.name) != setting.default]
        shown = [f"{name}={getattr(self, name)!r}" for name in changed]
        return f"{type(self).__name__}({', '.join(shown)})"

    @property
    def _design_limit(self) -> DesignLimit:
        advice = "Use Calibrated() or Gibbs(loss), or for a rate that is one number rates.Information()."
        return DesignLimit(repr(self), self._takes_design, advice)

    def _check_loss(self, loss: Loss) -> None:
        """Raise `ModelError` if the rule makes no sense for this loss, whatever the data."""

    def _calibrate(self, task: Task) -> Calibration:
        """Choose the rate, or raise `RefusedError`."""
        units = task.problem.units
        refuse_few_clusters(task, self)
        if units.count * task.problem.model.size > _MAX_GRADIENTS:
            raise RefusedError(self, f"the gradients of {plural(units.count, units.noun)} would fill memory")
        if not (task.loss.smooth or task.loss._is_sum):
            raise RefusedError(self, f"the kinks of {task.loss!r} hide its rows' gradients")
        if task.loss.smooth:
            mode = find_minimiser(task, self)
        else:
            curvature = measure_curvature(task, self, corrected=False)  # Its pilot run gives the Hessian.
            mode = curvature.mode
        from_users = np.linalg.inv(jacobian_to_user(task.problem, mode.theta))
        gradients = units.totals(row_derivatives(task.objective, mode.theta, from_users)[0].T).T
        hessian = from_users.T @ mode.curvature @ from_users
        rate = self.choose(np.repeat(gradients, units.copies, axis=0), hessian)
        task.run.record.choose(calibration=f"scalar rate, by {self!r}")
        return Calibration(number(repr(self), "the rate", rate, 0), mode.theta, is_local=True)


def refuse_few_clusters(task: Task, rule: object) -> None:
    """Refuse to choose one rate from no more clusters than parameters, as when each cluster has an effect.

    The clusters' scores are then 0 in some directions. One rate would average over those, and suit no parameter.
    """
    size = task.problem.model.size
    counts = [grouping.count for grouping in task.problem.units.groupings[:2] if not grouping.is_series]
    if counts and min(counts) <= size:
        reason = f"{plural(min(counts), task.problem.units.noun)} cannot show the spread of {plural(size, 'parameter')}"
        raise RefusedError(
            rule, reason, "Use Calibrated() or Gibbs(loss), which calibrate each parameter by itself"
        )


def warn_of_persistence(units: Units, persistence: np.ndarray, names: np.ndarray, record: Record) -> None:
    """Warn if a series is so short, for the lag-one correlations of some errors, that they may be a random walk."""
    length = next((grouping.count for grouping in units.groupings if grouping.is_series), np.inf)
    is_slow = (persistence > 0.7) & (length * (1 - persistence) < _FEW_SWINGS)
    if is_slow.any():
        record.warn(
            f"The errors of {listing(names[is_slow], 4)} change so slowly (a correlation of "
            f"{persistence[is_slow].max():.2f} from one time to the next) that they may be a random walk, for which "
            "no interval holds. Fit the changes from one time to the next, or add the last response as a predictor."
        )


def warn_of_unused_design(problem: Problem, record: Record, advice: str, at: str = "at a fixed rate") -> None:
    """Warn that the intervals do not allow for how the rows were gathered, if the user has said how that was."""
    units = problem.units
    if ignored := [name for name in units.arguments if name != "weights"]:
        verb = "has" if len(ignored) == 1 else "have"
        record.warn(
            f"{' and '.join(ignored)} {verb} no effect {at}, so these intervals treat the rows as independent. "
            f"{advice}".strip()
        )
    if units.is_weighted:
        record.warn(
            f"The weights move the estimates, but {at} the intervals do not allow for their being unequal. "
            f"{advice}".strip()
        )
