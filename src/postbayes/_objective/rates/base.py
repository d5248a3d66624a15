"""What a rule for the learning rate is asked, and what it answers."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from postbayes._errors import ModelError, plural
from postbayes._objective.objective import Objective, Warp
from postbayes._objective.rates.coordinates import jacobian_to_user
from postbayes._objective.rates.curvature import minimiser, row_derivatives
from postbayes._objective.rates.kinks import kinked_spread
from postbayes._objective.rates.refusal import RefusedError
from postbayes._objective.task import Task
from postbayes._validation import number
from postbayes.losses._base import Loss

_MOST_GRADIENTS = 2**27


@dataclass(frozen=True)
class Calibration:
    """A rule's answer.

    Attributes:
        rate: The scalar rate.
        start: Where to begin looking for the posterior's mode.
        warp: The curvature adjustment, if one number is not enough.
        is_local: Whether it was taken at one mode of the loss, so that the draws should stay in that basin.
    """

    rate: float
    start: np.ndarray
    warp: Warp | None = None
    is_local: bool = False

    def applied_to(self, objective: Objective) -> Objective:
        """The posterior under this calibration."""
        gain = self.warp.gain if self.warp else 1.0
        return objective.replace(rate=float(self.rate * gain), warp=self.warp or objective.warp)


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

    def choose(self, gradients: np.ndarray, hessian: np.ndarray) -> float:
        """The rate, from the loss's derivatives at its minimiser.

        Coefficients are in the units of the data, and constrained parameters on the real line (log sigma).

        Args:
            gradients: Shaped (n, parameters), with a row for each independent unit: each copy of a row of
                the data, or else each cluster.
            hessian: That of the total loss. It is positive definite.
        """
        raise ModelError(f"{type(self).__name__} does not define choose(gradients, hessian).")

    def __repr__(self) -> str:
        shown = [
            f"{each.name}={value!r}"
            for each in (dataclasses.fields(self) if dataclasses.is_dataclass(self) else ())
            if (value := getattr(self, each.name)) != each.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})"

    def _check_loss(self, loss: Loss) -> None:
        """Raise `ModelError` if the rule makes no sense for this loss, whatever the data."""

    def _calibrate(self, task: Task) -> Calibration:
        """Choose the rate, or raise `RefusedError`."""
        units = task.problem.units
        if units.count * task.problem.model.size > _MOST_GRADIENTS:
            raise RefusedError(self, f"the gradients of {plural(units.count, units.noun)} would fill memory")
        if not (task.loss.smooth or task.loss._is_sum):
            raise RefusedError(self, f"the kinks of {task.loss!r} hide its rows' gradients")
        mode = minimiser(task, self) if task.loss.smooth else kinked_spread(task, self, False).mode
        back = np.linalg.inv(jacobian_to_user(task.problem, mode.theta))
        gradients = units.totals(row_derivatives(task.objective, mode.theta, back)[0].T).T
        rate = self.choose(np.repeat(gradients, units.copies, axis=0), back.T @ mode.curvature @ back)
        task.run.record.choose(calibration=f"scalar rate, by {self!r}")
        return Calibration(number(repr(self), "the rate", rate, 0), mode.theta, is_local=True)
