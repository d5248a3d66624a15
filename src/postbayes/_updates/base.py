"""What an update is asked, and what it answers."""

import abc
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from postbayes._models.problem import Problem, RowOptions
from postbayes._models.standalone import Standalone
from postbayes._objective.objective import Objective
from postbayes._objective.robust.residuals import Band
from postbayes._objective.task import Run, Task

Predicts = Literal["response", "centre", "decision"]
"""What a fit can predict: a new response with its distribution, or only the number that its loss fitted."""


@dataclass(frozen=True)
class Fitted:
    """The rows and the log density behind a fit, for whatever has to look at them again.

    Attributes:
        task: The problem and the loss.
        objective: The posterior that was sampled, calibration included.
        theta: The unconstrained draws.
        mode: The one peak around which they lie, if there is one.
        is_gibbs: Whether the draws follow the objective, so that reweighting them means something.
        is_calibrated: Whether draws that do not follow it have a spread that holds when the model is wrong.
        band: Outside it a robust fit sets rows aside, if it does so. Their weight in `objective` is 0.
    """

    task: Task
    objective: Objective
    theta: np.ndarray
    mode: np.ndarray | None
    is_gibbs: bool = True
    is_calibrated: bool = False
    band: Band | None = None


@dataclass(frozen=True)
class Outcome:
    """An update's answer.

    Attributes:
        draws: By the user's names, draws first and chain after chain.
        chains: How many chains of equal length they form.
        diagnostics: Convergence measures by scalar name; it has no columns where they mean nothing.
        weights: How far each row was believed.
        rate: The scalar learning rate.
        predicts: What the draws can predict.
        fitted: None once the rows are gone, or if there is no `Problem`.
        standalone: What answers for a fit with no `Problem`. Beside `fitted`, it gives only curves and minimisers.
        sample: For a fit by partitions, which has no `fitted`, the same on a random sample of its rows.
    """

    draws: dict[str, np.ndarray]
    chains: int
    diagnostics: pd.DataFrame
    weights: pd.Series
    rate: float
    predicts: Predicts
    fitted: Fitted | None
    standalone: Standalone | None = None
    sample: Fitted | None = None


class Update(abc.ABC):
    """A rule that turns a prior and data into a posterior."""

    @abc.abstractmethod
    def _run(self, problem: Problem, run: Run) -> Outcome:
        """Compute the posterior."""

    def _is_standalone(self, model: Any) -> bool:
        """Whether to call `_run_alone` for this model, which is not bound then. A formula is a `Regression`."""
        return False

    def _run_alone(self, model: Any, table: pd.DataFrame, options: RowOptions, run: Run) -> Outcome:
        """Compute the posterior from a private copy of the data."""
        raise NotImplementedError
