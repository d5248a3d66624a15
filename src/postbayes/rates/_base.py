"""What a rule for the learning rate is asked, and what it answers."""

import abc
from dataclasses import dataclass

import numpy as np

from postbayes._errors import FitError
from postbayes._gibbs.objective import Objective, Warp
from postbayes._gibbs.task import Task


class RefusedError(FitError):
    """A rule's conditions do not hold for this model and these data."""

    def __init__(self, rule: object, reason: str) -> None:
        super().__init__(
            f"{rule!r} does not apply: {reason}. Give a number as the rate, or leave it to the default."
        )
        self.reason = reason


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
        return objective.but(rate=float(self.rate), warp=self.warp or objective.warp)


class Rate(abc.ABC):
    """A rule for the learning rate."""

    @abc.abstractmethod
    def _calibrate(self, task: Task) -> Calibration:
        """Choose the rate, or raise `RefusedError`."""
