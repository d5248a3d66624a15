"""The interface of an update: what it requires of a model, and what it returns.

The updates are public classes, so their methods have a leading underscore although other packages call them.
"""

import abc
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import pandas as pd

from postbayes._engines.run import Run
from postbayes._errors import ModelError
from postbayes._models.model import Capability, Model
from postbayes._models.prediction import Predictor
from postbayes._models.problem import Labels, Problem
from postbayes._objective.objective import Objective
from postbayes._objective.robust.residuals import Band
from postbayes._objective.task import Task
from postbayes._objective.values import row_weights
from postbayes.losses._base import Loss

Predicts = Literal["response", "centre", "decision"]
"""What a fit can predict: a new response with its distribution, or only the number that its loss fitted."""


class Need(NamedTuple):
    """One thing that an update needs of a model.

    Attributes:
        any_of: The model must offer at least one of these.
        asker: The update or the loss that needs it, for the model to name in its own refusal.
        refusal: The whole message, where the update can give better advice than the model.
    """

    any_of: Capability
    asker: str = ""
    refusal: str = ""

    @classmethod
    def of_loss(cls, loss: Loss) -> "Need":
        """What a loss needs. On bare rows an update supplies a model that suits it."""
        return cls(loss._takes | Capability.BARE_ROWS, repr(loss))


@dataclass(frozen=True)
class Requirements:
    """What an update declares, so that a fit that makes no sense is refused before anything compiles.

    Attributes:
        needs: The first that a model does not meet gives the message.
        without_sampler: The update's name, if it runs no sampler and so takes no `engine`.
        own_model: The name of its rule, if that is a model of its own and wants only the columns bound.
    """

    needs: tuple[Need, ...]
    without_sampler: str | None = None
    own_model: str | None = None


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
    """What an update returns. It has `fitted`, `sample` or `predictor`.

    Attributes:
        draws: By the user's names, draws first and chain after chain.
        weights: How far each row was believed.
        rate: The scalar learning rate.
        predicts: What the draws can predict.
        chains: How many chains of equal length the draws form.
        diagnostics: Convergence measures by scalar name; it has no columns where they mean nothing.
        labels: The labels of the axes of any draws that are not parameters of the problem.
        fitted: The rows and the log density, for a model with parameters.
        sample: For a fit by partitions, the same on a random sample of its rows.
        predictor: What answers for the fit, if there are no parameters.
    """

    draws: dict[str, np.ndarray]
    weights: pd.Series
    rate: float = 1.0
    predicts: Predicts = "response"
    chains: int = 1
    diagnostics: pd.DataFrame = field(default_factory=pd.DataFrame)
    labels: Labels = field(default_factory=dict)
    fitted: Fitted | None = None
    sample: Fitted | None = None
    predictor: Predictor | None = None


class Update(abc.ABC):
    """A rule that turns a prior and data into a posterior."""

    _is_bayes: ClassVar[bool] = False
    """Whether it is Bayes' rule itself."""

    @abc.abstractmethod
    def _requires(self) -> Requirements:
        """What the update needs of a model, whatever the data."""

    @abc.abstractmethod
    def _run(self, problem: Problem, run: Run) -> Outcome:
        """Compute the posterior of a problem whose model meets the requirements."""

    @property
    def _on_all_rows(self) -> "Update":
        """The update whose fit to all the rows gives the rate and the rows' weights."""
        return self

    @property
    def _stated_loss(self) -> Loss | None:
        """The loss that the update was given, if it takes one."""
        return getattr(self._on_all_rows, "loss", None)

    @property
    def _rate_for_simulations(self) -> float | None:
        """The fixed rate for which a loaded fit must prepare a simulated loss again."""
        return None

    @property
    def _minimises_loss_alone(self) -> bool:
        """Whether its draws are minimisers of the reweighted rows' loss, with no prior of any kind."""
        return False


def check_update(update: Any) -> None:
    """Refuse anything that is not an update, and say what was probably meant."""
    if isinstance(update, type) and issubclass(update, Update):
        raise ModelError(f"update needs its brackets: {update.__name__}().")
    if not isinstance(update, Update):
        raise ModelError(f"update must be one such as Bayes(), Robust() or Gibbs(loss), not {update!r}.")


def refusal(model: Model, update: Update, engine: str = "auto") -> str | None:
    """Why this model, update and engine do not combine, with what would work. None if they do."""
    requirements = update._requires()
    for need in requirements.needs:
        if not need.any_of & model._offers:
            return need.refusal or model._refusal(need.asker)
    if engine != "auto" and requirements.without_sampler:
        return f'engine="{engine}" chooses a sampler, and {requirements.without_sampler} takes none. Leave it out.'
    return None


def believed_weights(task: Task, objective: Objective, points: np.ndarray) -> pd.Series:
    """How far the loss believes each row that is not masked, on average over these parameter vectors."""
    units = task.problem.units
    if task.loss._is_log_loss:
        weights = np.ones(len(units.index))
    else:
        weights = row_weights(objective, points[:1] if task.loss._is_score_loss else points)
    return pd.Series(weights[units.present], units.index[units.present], name="weight")


def predicts(task: Task) -> Predicts:
    """What a fit of this task can predict."""
    if task.loss.predictive and not task.problem.model.fixed:
        return "response"
    return "decision" if task.loss._is_margin_loss else "centre"
